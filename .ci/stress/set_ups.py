"""Archie's answers must not depend on git's settings, or on the kind of repository.

usage: set_ups.py [SEEDS]

The cases of wreckage.py and the days of git_day.py are run with no settings, and then in each
set-up. One that this git does not have is named, and left out.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import subprocess
import sys
from dataclasses import dataclass

import git_day
import wreckage
from local import LocalSite, local_site

# The commits in between have blobs that the clone lacks, and its remote is then taken away.
PARTIAL_CLONE = """
git ls-files -z | xargs -0 sed -i '$a old'; git commit -qam old; git revert -n HEAD
git commit -qm new; git config uploadpack.allowFilter true
git clone -q --filter=blob:none -o lazy "file://$PWD" ../clone
cp -a . ../upstream; rm -rf .git; mv ../clone/.git .; git config remote.lazy.url ../gone
"""
SIGNED = """
printf '#!/bin/sh\\ncat >/dev/null; echo >&2; echo "[GNUPG:] SIG_CREATED " >&2
echo -----BEGIN PGP SIGNATURE-----\\n' > ../gpg
chmod +x ../gpg; git config --global gpg.program "$PWD/../gpg"
"""
ANEW = "rm -rf .git; git init -q -b main {}; git add -A; git commit -qm start"


@dataclass
class SetUp:
    name: str
    settings: str = ""
    commands: str = ""
    variables: str = ""  # for Archie only, as they would change what the agents' commands do

    def __call__(self, site: LocalSite) -> None:
        site.shell(f"set -e; {self.commands}")
        for setting in self.settings.split():
            site.shell(f"git config --global {setting.replace('=', ' ')}")
        os.environ.update(re.findall(r"(\w+)=(\S+)", self.variables))


PLAIN = SetUp("no settings")
SET_UPS = [
    SetUp("a partial clone", commands=PARTIAL_CLONE),
    SetUp("signatures", "commit.gpgSign=true log.showSignature=true", SIGNED),
    SetUp("reftable", commands=ANEW.format("--ref-format=reftable")),
    SetUp("SHA-256", commands=ANEW.format("--object-format=sha256")),
    SetUp("no reflog", commands="git config core.logAllRefUpdates false; rm -r .git/logs"),
    SetUp("strictness", "safe.bareRepository=explicit submodule.recurse=true"),
    SetUp("autostash", "rebase.autoStash=true merge.autoStash=true merge.conflictStyle=diff3"),
    SetUp("a split index", "core.splitIndex=true"),
    SetUp("many files", "feature.manyFiles=true"),
    SetUp(
        "output",
        "color.ui=always diff.noprefix=true diff.relative=true diff.external=false "
        "diff.renames=copies status.showUntrackedFiles=no status.branch=true core.abbrev=5 "
        "log.decorate=full log.showRoot=false log.follow=true column.ui=always",
    ),
    SetUp("literal pathspecs", variables="GIT_LITERAL_PATHSPECS=1 GIT_DIFF_OPTS=-u0"),
    SetUp("other pathspecs", variables="GIT_GLOB_PATHSPECS=1 GIT_ICASE_PATHSPECS=1"),
]


def can_be_made(set_up: SetUp) -> bool:
    with local_site({}) as site:
        try:
            set_up(site)
        except subprocess.CalledProcessError:
            return False
    return True


def answers(set_up: SetUp, seed: int) -> list[object]:
    cases = [wreckage.one_case(each, set_up)[0] for each in (2 * seed, 2 * seed + 1)]
    return [*cases, git_day.one_day(seed, set_up).faults]


def main(seeds: int = 20) -> bool:
    print(subprocess.check_output(["git", "--version"], text=True).strip())
    all_equal = True
    with multiprocessing.Pool() as pool:
        expected = pool.starmap(answers, [(PLAIN, seed) for seed in range(seeds)])
        for set_up in SET_UPS:
            if not can_be_made(set_up):
                print(f"{set_up.name}: this git does not have it")
                continue
            found = pool.starmap(answers, [(set_up, seed) for seed in range(seeds)])
            wrong = [seed for seed in range(seeds) if found[seed] != expected[seed]]
            print(f"{set_up.name}: {seeds - len(wrong)} of {seeds} seeds equal", flush=True)
            for seed in wrong:
                print(f"  seed {seed}: {found[seed]}, not {expected[seed]}")
            all_equal = all_equal and not wrong
    return all_equal


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
