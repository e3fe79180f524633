"""Do lines keep their authors through ordinary git work? Each line spells out who wrote it.

usage: git_day.py [FIRST_SEED [DAYS]]

Two agents and a person edit three files, and a third agent does in a worktree. Between the edits
they commit, stash, pull, reset, rebase, merge, rename and format. Then `diff`, `blame`, the Guard,
`undo` and `lost` are held against the truth. A day that goes wrong is printed step by step.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

import archie
from local import LocalSite, local_site

STEPS = 14
NAMES = ["tides/table.py", "tides/moon.py", "tides/wind.py"]
HEADER = ["# upstream writes here", "", "", "", ""]  # so that a pull never conflicts
FOOTER = ["", "", "", "# the worktree writes here"]
QUOTES = """sed -i "s/'/\\"/g" tides*/*.py"""
TOKEN = re.compile(r"\b(?:[abpw]\d+|spare\d_\d)(?= = )")
MOVES = {  # " | " parts one command from the next
    "commit all": "git add -A && git commit -qm all --allow-empty",
    "commit one": "git add {file} && git commit -qm one --allow-empty -- {file}",
    "amend": "git diff --quiet origin/main HEAD || git commit -qa --amend -m more --allow-empty",
    "stage": "git add {file}",
    "uncommit": "git commit -qam wip --allow-empty; git reset -q HEAD~1",
    "mixed reset": "git diff --quiet origin/main HEAD || git reset -q HEAD~1",
    "soft reset": "git diff --quiet origin/main HEAD || git reset -q --soft HEAD~1",
    "stash and pop": "git stash -q && true; git stash pop -q",
    "stash, and pop later": "git stash -uq | git stash pop -q",
    "pull": "git stash -uq | git pull -q --rebase origin main | git stash pop -q",
    "autostash": "git pull -q --rebase --autostash origin main",
    "interactive rebase": "GIT_SEQUENCE_EDITOR='sed -i 2,9s/^pick/fixup/' "
    "git rebase -qi --autostash origin/main",
    "rename": "git add {file} && git mv {file} {folder}/{new name}.py",
    "plain mv": "mv {file} {folder}/new{number}.py",
    "rename the package": "git add -A && git mv {folder} tides{number}",
    "rename and commit": "git add {file} && git mv {file} {folder}/new{number}.py && "
    "git commit -qm moved",
    "format": "black -q {folder}",
    "format by hand": QUOTES,
    "branch": "git checkout -qb branch{number}",
    "switch and return": "git stash -uq | git switch -q --detach origin/main | git switch -q - | "
    "git stash pop -q",
    "merge": "git merge -q --no-edit side{number}",
    "squash": "git merge -q --squash side{number}",
    "cherry-pick": "git cherry-pick side{number}",
    "cherry-pick without a commit": "git cherry-pick -n side{number}",
    "merge and tidy up": "git merge -q --no-edit side{number} | "
    "git worktree remove ../side{number}",
    "merge without a commit": "git stash -uq | git merge -q --no-ff --no-commit side{number} | "
    "git merge --abort | git stash pop -q",
    "mail a patch": "git stash -uq | git format-patch -1 --stdout side{number} > ../patch | "
    "git am -q ../patch | git stash pop -q",
    "pull with a merge": "git pull -q --no-rebase --no-edit --autostash origin main",
    "unstage": "git restore --staged .",
    "apply a stash": "git stash -uq | git stash apply -q | git stash drop -q",
    "stash one file": "git stash push -uq {file} | git stash pop -q",
    "stash to a branch": "git stash -uq | git stash branch saved{number}",
    "fix up": "git diff --quiet origin/main HEAD || git commit -qa --fixup HEAD | "
    "GIT_SEQUENCE_EDITOR=: git rebase -qi --autosquash --autostash origin/main",
    "commit and look back": "git add -A && git commit -qm all --allow-empty | "
    "git checkout -q HEAD~1 | git checkout -q -",
    "reset and recover": "git add -A && git commit -qm all --allow-empty | "
    "git reset -q --hard HEAD~1 | git reset -q --hard ORIG_HEAD",
    "set aside as a patch": "git diff > ../patch | git apply -R ../patch | git apply ../patch",
}


class Outcome(NamedTuple):
    story: list[str]
    faults: list[str]
    answers: Counter[str]


def tokens(lines: Iterable[str]) -> set[str]:
    return set(TOKEN.findall("\n".join(lines)))


class Day:
    def __init__(self, site: LocalSite, seed: int) -> None:
        self.site = site
        self.chance = random.Random(seed)
        self.story: list[str] = []
        self.faults: list[str] = []
        self.answers: Counter[str] = Counter()
        self.deleters: dict[str, str] = {}  # of the spare lines
        site.save({"../bin/black": f"#!/bin/sh\n{QUOTES}\n"})
        site.env["PATH"] += f":{site.root}/bin"
        site.shell("chmod +x ../bin/black")
        self.agents = {"a": site.agent(), "b": site.agent()}
        self.owners = {"a": self.agents["a"].id, "b": self.agents["b"].id, "p": "outside"}

    def git(self, *args: str) -> list[str]:
        command = ["git", *args]
        done = subprocess.run(command, cwd=self.site.repo, env=self.site.env, capture_output=True)
        return done.stdout.decode().splitlines()

    def files(self) -> dict[str, list[str]]:
        repo = self.site.repo
        paths = sorted(repo.glob("tides*/*.py"))
        return {str(path.relative_to(repo)): path.read_text().splitlines() for path in paths}

    def on_disk(self) -> set[str]:
        return tokens(line for lines in self.files().values() for line in lines)

    def is_stuck(self) -> bool:
        """Whether git has stopped at a conflict, which nobody here would settle."""
        is_rebasing = any(self.site.repo.glob(".git/rebase-*"))
        return bool(is_rebasing or self.git("ls-files", "--unmerged") or self.git("stash", "list"))

    def has_twins(self) -> bool:
        """Half a rename has been committed or undone. A line that stands twice has no one truth."""
        texts = [self.git("grep", "-h", "", "HEAD"), archie.flatten(self.files().values())]
        return any(text.count(f"base{number}_0 = 0") != 1 for text in texts for number in range(3))

    def run(self, who: str, command: str) -> None:
        self.story.append(f"{who}: {command}")
        if who != "p":
            self.agents[who].bash(command)
            return
        for agent in self.agents.values():  # or a save would be taken for its formatter hook
            agent.stop()
        self.site.outside(f"{command} || true")
        self.agents["a"].fire("UserPromptSubmit", prompt="Go on.")

    def edit(self, who: str, name: str, old: str, new: str) -> None:
        if who == "p":
            replacement = new.rstrip("\n").replace("\n", "\\n")
            script = f"s/^{old}$/{replacement}/" if new else f"/^{old}$/d"
            self.run(who, f'sed -i "{script}" {name}')
        else:
            self.story.append(f"{who}: in {name}, {old!r} becomes {new!r}")
            self.agents[who].edit(name, f"{old}\n", new)

    def write(self, who: str, number: int) -> None:
        name, lines = self.chance.choice(list(self.files().items()))
        spares = [line for line in lines if line.startswith("spare")]
        if spares and self.chance.random() < 0.2:
            line = self.chance.choice(spares)
            self.deleters[line.split()[0]] = who
            self.edit(who, name, line, "")
            return
        anchor = self.chance.choice([line for line in lines if line.startswith("base")])
        self.edit(who, name, anchor, f"{anchor}\n{who}{number} = ['x']\n")

    def write_in_a_worktree(self, number: int) -> None:
        """A third agent commits one line on a branch of its own."""
        self.site.shell(f"git worktree add -q -b side{number} ../side{number}")
        folder = self.site.root / f"side{number}"
        agent = self.site.agent(folder)
        name = str(self.chance.choice(sorted(folder.glob("tides*/*.py"))))
        agent.edit(name, f"{FOOTER[-1]}\n", f"{FOOTER[-1]}\nw{number} = ['x']\n")
        agent.bash("git commit -qam side")
        self.owners[f"w{number}"] = agent.id
        self.story.append(f"w{number} commits a line in {name}")

    def move(self, who: str, number: int) -> None:
        line = self.chance.choice(list(MOVES.values()))
        name = self.chance.choice(list(self.files()))
        if "pull" in line:
            news = f"sed -i '1a up{number} = 0' {self.chance.choice(NAMES)} && git commit -qam up"
            self.site.shell(f"cd ../upstream && {news}")
        if "side" in line:
            self.write_in_a_worktree(number)
        in_other_case = name.partition("/")[2].removesuffix(".py").swapcase()
        line = line.replace("{new name}", in_other_case if number % 2 else f"new{number}")
        line = line.replace("{file}", name).replace("{folder}", name.partition("/")[0])
        for command in line.replace("{number}", str(number)).split(" | "):
            self.run(who, command)

    def live(self) -> None:
        for number in range(STEPS):
            who = self.chance.choice("aabbp")
            act = self.move if number > 2 and self.chance.random() < 0.55 else self.write
            act(who, number)
            if self.is_stuck():
                return

    def judge(self, question: str, is_right: bool, detail: object) -> None:
        self.answers[question] += 1
        if not is_right:
            self.faults.append(f"{question}: {detail}")
            self.answers[f"{question} wrong"] += 1

    def author(self, token: str) -> str:
        """Who wrote a line, or deleted a spare one."""
        return self.deleters.get(token) or (token if token[0] == "w" else token[0])

    def uncommitted(self) -> set[str]:
        """The lines that have been added or deleted."""
        return self.on_disk() ^ tokens(self.git("grep", "-h", "", "HEAD"))

    def of(self, who: str, found: Iterable[str]) -> set[str]:
        return {token for token in found if self.author(token) == who}

    def examine_diffs(self) -> None:
        for who, owner in self.owners.items():
            patch = self.site.ask("diff", owner)["patch"].splitlines()
            added, removed = (tokens(each for each in patch if each[:1] == sign) for sign in "+-")
            own = self.of(who, self.uncommitted())
            self.judge("diff", added ^ removed == own, f"{who} has {added ^ removed}, not {own}")

    def examine_blame(self) -> None:
        for name, lines in self.files().items():
            named = {}
            for row in self.site.ask("blame", name)["lines"]:
                for token in tokens(lines[row["start"] - 1 : row["end"]]):
                    named[token] = row["sessions"] or ["outside"]
            for token in [each for each in tokens(lines) if not each.startswith("spare")]:
                is_right = named.get(token) == [self.owners[self.author(token)]]
                self.judge("blame", is_right, f"{token} goes to {named.get(token)}")

    def examine_guard(self) -> None:
        for name, lines in self.files().items():
            authors = set(map(self.author, tokens(lines) & self.uncommitted()))
            said = self.agents["b"].guard("Bash", command=f"rm {name}")
            if authors - {"b", "p"}:
                self.judge("guard", said.startswith("deny"), f"b may remove {name}")
            elif "p" in authors:
                self.judge("guard", "by a person" in said or "deny" in said, f"{name}: {said}")

    def examine_undo(self) -> None:
        before = self.on_disk()
        own = self.of("a", self.uncommitted())
        said = self.site.say("undo", self.owners["a"], "--json")
        changed = before ^ self.on_disk()
        movers = {step[0] for step in self.story if " mv " in step}
        if "ties a rename" in said and len(movers) > 1:  # another has moved it on from there
            own = set()
        self.judge("undo", changed == own, f"took {changed}, not {own}: {said[:200]}")
        if said.startswith("{") and json.loads(said)["files"]:
            self.site.run("restore")
        self.judge("restore", self.on_disk() == before, f"{before ^ self.on_disk()} differ")

    def examine_losses(self) -> None:
        lost = self.site.ask("lost")["lost"]
        self.judge("lost", not lost, f"nothing is lost, yet {lost}")
        name, lines = self.chance.choice(list(self.files().items()))
        own = self.git("log", "-p", "--no-color", "--reflog", "--branches", "^origin/main")
        held = tokens(own) | tokens(self.git("grep", "--no-color", "-h", "", "origin/main"))
        destroyed = tokens(lines) - held
        self.site.save({"../wipe.sh": f"rm {name}"})
        self.run("b", "sh ../wipe.sh")
        files = [file for loss in self.site.ask("lost")["lost"] for file in loss["files"]]
        named = {author for file in files for author in file["authors"]}
        wanted = {self.owners[self.author(token)] for token in destroyed}
        if destroyed and not tokens(lines) & self.uncommitted() & held:
            is_right = named == wanted and files[0]["lines"] == len(destroyed)
            self.judge("lost", is_right, f"{destroyed} are listed as {files}")

    def examine(self) -> None:
        self.examine_diffs()
        self.examine_blame()
        self.examine_guard()
        self.examine_undo()
        self.examine_diffs()
        self.examine_losses()


def source(number: int) -> str:
    body = [f"base{number}_{line} = 0\nspare{number}_{line} = 0" for line in range(6)]
    return "\n".join([*HEADER, *body, *FOOTER, ""])


def one_day(seed: int, set_up: Callable[[LocalSite], object] = bool) -> Outcome:
    archie.GUARD_TIME = 60  # a busy machine must not decide the answer
    with local_site({name: source(number) for number, name in enumerate(NAMES)}) as site:
        set_up(site)
        site.shell("[ -d ../upstream ] || git clone -q . ../upstream")
        site.shell("git remote add origin ../upstream; git fetch -q origin")
        day = Day(site, seed)
        day.live()
        if not day.is_stuck() and not day.has_twins():
            day.examine()
        faults = day.faults + site.take_log().splitlines()
        return Outcome(day.story, faults, day.answers)


def main(first: int = 0, number: int = 200) -> int:
    """Play until so many days have been judged."""
    days: list[Outcome] = []
    missing = number
    with multiprocessing.Pool() as pool:
        while missing and len(days) < 2 * number:
            start = first + len(days)
            days += pool.map(one_day, range(start, start + missing), chunksize=1)
            missing = number - sum(bool(day.answers) for day in days)
    for seed, day in enumerate(days, first):
        if day.faults:
            print(f"day {seed}", *day.story, *(f"WRONG {each}" for each in day.faults), sep="\n  ")
    answers: Counter[str] = sum((day.answers for day in days), Counter())
    judged = [day for day in days if day.answers]
    questions = [each for each in answers if not each.endswith("wrong")]
    wrong = ", ".join(f"{each} {answers[f'{each} wrong']} of {answers[each]}" for each in questions)
    print(f"{sum(not day.faults for day in judged)} of {len(judged)} days right; wrong: {wrong}")
    print(
        f"{len(days) - len(judged)} more ended in a conflict or half a rename, and were not judged"
    )
    return int(any(day.faults for day in days) or missing > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
