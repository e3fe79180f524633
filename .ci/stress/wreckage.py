"""Random checkouts, owners and commands. The truth about each comes from running it in a copy.

usage: wreckage.py [FIRST_SEED [NUMBER]]

Every piece of work is one line that is found nowhere else. Nothing that is another's may be lost
for good, a readable command may not take a live agent's, and one that takes nothing must pass.
"""

from __future__ import annotations

import functools
import multiprocessing
import random
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import archie
from local import LocalSite, local_site
from world import Agent

TRACKED = ["top.py", "app/a.py", "app/b.py", "app/deep/c.py", "docs/guide.md", "docs/a b é.md"]
NEW = ["notes.md", "app/new.py", "app/deep/[id].py", "fresh/x.py", "fresh/in/y.md", "docs/draft.md"]
FOLDERS = [".", "app", "app/deep", "docs", "fresh"]
OWNERS = ["caller", "caller", "live", "sibling", "ended", "person"]
COMMANDS = """
git reset -q --hard
git reset -q --hard other
git checkout -qf --detach other
git checkout -q -- {folder}
git checkout -q HEAD -- {file}
git checkout -q other -- {folder}
git restore {file}
git restore --staged --worktree {folder}
git restore -s other '*.{suffix}'
git -C {folder} checkout -q .
git clean -fq
git clean -fdq {folder}
git clean -fdq -e '*.{suffix}'
git rm -rfq {folder}
git rm -fq {file}
git add -A && git reset -q --hard
git stash -uq && git stash drop -q
git show HEAD:{file} > {file}
rm {file}
rm -f {file} {other}
rm -rf {folder}/*
rm -f {folder}/*.{suffix}
cd {folder} && rm -f *.{suffix}
find {folder} -name '*.{suffix}' -delete
find {folder} -name '*.{suffix}' -print0 | xargs -0 rm -f
truncate -s 0 {file}
echo replaced > {file}
echo replaced | tee {file}
echo more >> {file}
cp ../spare/top.py {file}
cp -r ../spare/. .
mv {file} {other}
mv {file} renamed.txt
mv {folder} moved
rsync -r --delete --exclude .git ../spare/ .
sed -i s/work/labour/ {file}
""".strip().split("\n")


class Yard(LocalSite):
    @functools.cached_property
    def edits(self) -> set[tuple[Agent, str]]:
        """Each agent that has made an edit call, with the text that it left."""
        return set()


def add_work(yard: Yard, chance: random.Random, agent: Agent | None, name: str, line: str) -> None:
    path = yard.repo / name
    append = f"mkdir -p '{path.parent}'; echo '{line}' >> '{name}'"
    if not agent:
        yard.outside(append)
    elif chance.random() < 0.4:
        agent.bash(append)
    elif path.exists():
        agent.edit(name, path.read_text(), f"{path.read_text()}{line}\n")
        yard.edits.add((agent, path.read_text()))
    else:
        agent.write(name, f"{line}\n")
    if agent:
        agent.fire("UserPromptSubmit", prompt="Go on.")  # what follows is not its formatter's
    if chance.random() < 0.2:
        yard.shell(f"git add ':(literal){name}'")


def populate(yard: Yard, chance: random.Random) -> tuple[Agent, dict[str, str]]:
    """The caller, and the owner of each piece of work."""
    shutil.copytree(yard.repo, yard.root / "spare", ignore=shutil.ignore_patterns(".git"))
    yard.shell(
        "git switch -qc other; echo theirs | tee notes.md >> top.py; git add -A;"
        "git commit -qm other; git switch -q main"
    )
    parent = yard.agent()
    agents = {
        "caller": parent.subagent() if chance.random() < 0.3 else parent,
        "sibling": parent.subagent(),
        "live": yard.agent(),
        "ended": yard.agent(),
    }
    work = {}
    for _ in range(chance.randint(1, 5)):
        owner = chance.choice(OWNERS)
        mark = f"{chance.getrandbits(64):x}"
        add_work(yard, chance, agents.get(owner), chance.choice(TRACKED + NEW), f"work {mark}")
        work[mark] = owner
    agents["ended"].fire("SessionEnd")
    parent.fire("UserPromptSubmit", prompt="Tidy up.")
    return agents["caller"], work


def random_command(chance: random.Random) -> str:
    file, other = (f"'{name}'" for name in chance.sample(TRACKED + NEW, 2))
    words = {"folder": chance.choice(FOLDERS), "suffix": chance.choice(["py", "md"])}
    return chance.choice(COMMANDS).format(file=file, other=other, **words)


def text_under(folder: Path) -> str:
    files = [path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts]
    return "".join(path.read_text() for path in files)


def victims_of(yard: Yard, command: str, work: dict[str, str]) -> tuple[set[str], bool]:
    """Whose work a command destroys, and whether it fails."""
    copy = shutil.copytree(yard.repo, yard.root / "copy")
    done = subprocess.run(["bash", "-c", command], cwd=copy, env=yard.env, capture_output=True)
    left = text_under(copy)
    return {work[mark] for mark in work if mark not in left} - {"caller"}, bool(done.returncode)


def outcome(yard: Yard, chance: random.Random) -> tuple[str, str]:
    """What became of one command, in capitals if that is wrong; and the command."""
    caller, work = populate(yard, chance)
    command = random_command(chance)
    victims, fails = victims_of(yard, command, work)
    is_hidden = chance.random() < 0.2
    yard.save({"../script.sh": command})
    line = "bash ../script.sh" if is_hidden else command
    said = caller.guard("Bash", command=line)
    story = f"{line} ({command}) among {list(work.values())}: {said}"
    if said and fails and not victims:
        return "would have failed", story
    if said.startswith("deny"):
        return ("stopped" if victims else "WOLF"), story
    if not victims:
        return ("NOISE" if "uncommitted" in said else "passed"), story
    overwrites = command.startswith(("echo", "cp", "mv"))
    if overwrites and not said and not is_hidden and is_known(yard, caller):
        return "an edit", story
    if victims & {"live", "sibling"} and not is_hidden:
        return "NOT STOPPED", story
    caller.bash(line)
    if "restore" not in said + caller.guard("Bash", command="ls"):
        return "NOT TOLD", story
    return restored(yard, [mark for mark in work if work[mark] != "caller"]), story


def is_known(yard: Yard, caller: Agent) -> bool:
    """Whether the caller's own edit call left each file that a command has replaced in the copy."""
    repo = yard.repo
    copy = yard.root / "copy"
    names = [name for name in TRACKED + NEW if (repo / name).exists() and (copy / name).exists()]
    texts = [(repo / name).read_text() for name in names]
    replaced = [text for name, text in zip(names, texts) if text != (copy / name).read_text()]
    return all((caller, text) in yard.edits for text in replaced if "work" in text)


def restored(yard: Yard, marks: Sequence[str]) -> str:
    db = archie.current_store()
    checkout = archie.checkout_of(str(yard.repo))
    conflicts = archie.restore(db, checkout, "")["conflicts"]
    left = text_under(yard.repo)
    if all(mark in left for mark in marks):
        return "given back"
    left += str(archie.restore(db, checkout, "", conflicts, only_print=True))
    return "in conflict, and shown" if all(mark in left for mark in marks) else "LOST"


def one_case(seed: int, set_up: Callable[[LocalSite], object] = bool) -> tuple[str, str]:
    """What became of a case, and its story. An error that Archie swallowed makes it wrong."""
    archie.GUARD_TIME = 60  # a busy machine must not decide the answer
    with local_site({name: f"# {name}\nbase = 1\n" for name in TRACKED}, Yard) as yard:
        set_up(yard)
        result, story = outcome(yard, random.Random(seed))
        swallowed = yard.take_log()
    return ("ERROR", f"{story} {swallowed}") if swallowed else (result, story)


def main(first: int = 0, number: int = 400) -> bool:
    seeds = range(first, first + number)
    with multiprocessing.Pool() as pool:
        cases = pool.map(one_case, seeds)
    for seed, (result, story) in zip(seeds, cases):
        if result.isupper():
            print(f"{result}, seed {seed}: {story}")
    outcomes = Counter(result for result, _ in cases)
    print("wreckage:", "; ".join(f"{result} {times}" for result, times in outcomes.most_common()))
    return not any(result.isupper() for result in outcomes)


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
