"""`archie commit` under the real husky, pre-commit and lefthook. Run by `make e2e`."""

import json
import re
import shutil
from pathlib import Path

import pytest

import archie
import claude_rig
from first_run import compile_hooks
from world import World, wait_for

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"
SOURCE = "".join(f"export const v{number} = {number};\n" for number in range(30))
PRE_COMMIT_HOOK = {
    "id": "prettier",
    "name": "prettier",
    "entry": "prettier --write",
    "language": "system",
    "files": r"\.js$",
}
LEFTHOOK_COMMAND = {"glob": "*.js", "run": "prettier --write {staged_files}", "stage_fixed": True}
MANAGERS = {  # each one's files, and the command that installs it. JSON will do for YAML
    "husky": (
        {".husky/pre-commit": "lint-staged\n", ".lintstagedrc.json": {"*.js": "prettier --write"}},
        "husky",
    ),
    "pre-commit": (
        {".pre-commit-config.yaml": {"repos": [{"repo": "local", "hooks": [PRE_COMMIT_HOOK]}]}},
        "pre-commit install",
    ),
    "lefthook": (
        {"lefthook.yml": {"pre-commit": {"commands": {"prettier": LEFTHOOK_COMMAND}}}},
        "lefthook install",
    ),
}
TIDY = 'export const v2 = "a";'
UNTIDY = "export const v2 =   'a'"
BROKEN = "export const v2 = (;"
THEIRS = ["-export const v15 = 15;", "+export const v15 = 'b';"]
STAGED = ["-export const v28 = 28;", "+export const v28 = 0;"]


def managed(world, manager):
    files, install = MANAGERS[manager]
    world.save({"s.js": SOURCE, **files})
    world.shell(f"git add -A; git commit -qm hooks; {install}")
    return world


@pytest.fixture(params=MANAGERS)
def world(request):
    with World(ARCHIE, server=False, steady=True) as world:
        yield managed(world, request.param)
        assert world.take_faults() == ""


def changed(world, command):
    return re.findall(r"(?m)^[-+](?![-+]).*", world.shell(command))


def write_as(agent, old, new):
    agent.edit("s.js", old, new)
    agent.stop()


def author_among_others(world, line):
    """An agent with a line in a file that also holds another's, and a person's staged hunk."""
    world.outside("sed -i 's/= 28/= 0/' s.js; git add s.js")
    write_as(world.agent(), "= 15", "= 'b'")
    author = world.agent()
    write_as(author, "export const v2 = 2;", line)
    return author


def commit(world, agent):
    """pre-commit fails when it has reformatted a file, and its users then try again."""
    done = world.archie("commit", agent.id, "-m", "mine")
    if "files were modified by this hook" in done.stderr:
        return world.archie("commit", agent.id, "-m", "mine")
    return done


@pytest.mark.parametrize("line", [TIDY, UNTIDY])
def test_a_commit_takes_only_its_authors_line(world, line):
    done = commit(world, author_among_others(world, line))
    assert done.returncode == 0, done.stderr
    assert changed(world, "git show") == ["-export const v2 = 2;", f"+{TIDY}"]
    assert changed(world, "git diff --cached") == STAGED
    assert changed(world, "git diff") == THEIRS
    assert world.shell("git stash list; git log --format=%s") == "mine\nhooks\nstart\n"
    assert world.ask("lost")["lost"] == []


def test_a_lint_error_changes_nothing(world):
    author = author_among_others(world, BROKEN)
    state = "git status --porcelain=v2 -b; git diff; git log; git stash list"
    before = world.shell(state)
    done = commit(world, author)
    assert done.returncode == 1
    assert re.search("no commit was made: the pre-commit hook failed.*SyntaxError", done.stderr)
    assert world.shell(state) == before


def test_a_lone_agents_commit_holds_the_formatted_text(world):
    author = world.agent()
    write_as(author, "export const v2 = 2;", UNTIDY)
    assert commit(world, author).returncode == 0
    assert changed(world, "git show") == ["-export const v2 = 2;", f"+{TIDY}"]
    assert world.shell("git status --short") == ""


def test_claude_code_commits_its_own_lines_as_it_was_told_to():
    def bash(command):
        return {"tool": "Bash", "input": {"command": command}}

    def edit(old, new):
        return {"tool": "Edit", "input": {"file_path": path, "old_string": old, "new_string": new}}

    def run_directive(request):
        return bash(re.findall("own changes, run `(.*?)`", json.dumps(request))[0])

    def await_copy():
        copy = Path(f"{world.state}/versions{path}", archie.version_of(Path(path).read_bytes()))
        wait_for(copy.exists, "a copy")

    with World(ARCHIE, server=False) as world:
        path = str(managed(world, "husky").repo / "s.js")
        world.agent().edit("s.js", "= 15", "= 'b'")
        logs = []
        steps = [
            {"tool": "Read", "input": {"file_path": path}},
            edit("export const v2 = 2;", BROKEN),
            {"call": await_copy},
            bash("git commit -am mine"),
            {"choose": run_directive},
            {"call": lambda: logs.append(world.shell("git log --format=%s"))},
            edit(BROKEN, UNTIDY),
            {"call": await_copy},
            {"choose": run_directive},
        ]
        hooks = json.loads(world.archie("hook", "print", "claude").stdout)["hooks"]
        compile_hooks(world)
        binary = shutil.which("claude")
        run = claude_rig.run(steps, binary=binary, cwd=world.repo, home=world.home, hooks=hooks)
        assert "SyntaxError" in json.dumps(run["requests"][-1])
        assert logs == ["hooks\nstart\n"]
        assert changed(world, "git show") == ["-export const v2 = 2;", f"+{TIDY}"]
        assert changed(world, "git diff HEAD") == THEIRS
