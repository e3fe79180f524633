# The repository in which the state was recorded. Fixed dates give its commit the same id.
set -e
mkdir -p api db docs/adr
echo 'from db import schema' > api/routes.py
echo 'TABLES = []' > db/schema.py
echo '# Notes' > docs/notes.md
printf '# 1. Keep the api thin\n\nStatus: accepted\n' > docs/adr/0001-thin.md
git init -q -b main
git remote add origin https://example.com/team/shop.git
git add -A
export GIT_AUTHOR_DATE=2026-01-01T00:00:00Z GIT_COMMITTER_DATE=2026-01-01T00:00:00Z
git -c user.name=Dev -c user.email=dev@example.com commit -qm Start

echo 'By hand.' >> docs/notes.md
echo 'TIMEOUT = 30' >> api/routes.py
echo 'VIEWS = []' >> db/schema.py
