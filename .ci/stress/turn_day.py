"""Does `undo --from N` leave what a day without those turns would have?

usage: turn_day.py [FIRST_SEED [DAYS]]

One agent works turn by turn, with edits and through the shell, beside a second agent and a person.
Every line is unique, so the day can be replayed on a model of the files with some steps left out.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import sys
from collections import Counter
from typing import NamedTuple

from local import LocalSite, local_site
from world import Agent

TURNS = 5
START = {f"f{file}.py": [f"base_{file}_{line}" for line in range(4)] for file in range(3)}
KINDS = ["add"] * 5 + ["change"] * 3 + ["delete"] * 2 + ["revert", "create", "rename", "remove"]

Files = dict[str, list[str]]


class Step(NamedTuple):
    turn: int  # 0 for someone else's
    kind: str
    file: str  # the name that it first had
    line: str = ""  # that it changes or deletes, or adds below
    new: str = ""


def replay(steps: list[Step]) -> Files | None:
    """The files after some steps. None if one of them cannot be made."""
    lines = {name: list(START[name]) for name in START}
    names = {name: name for name in START}
    for step in steps:
        held = lines.get(step.file)
        if step.kind == "create":
            lines[step.file] = [step.new]
            names[step.file] = step.file
        elif step.kind in ("remove", "delete") and step.line not in [*(held or ()), ""]:
            continue
        elif step.kind == "remove":
            lines.pop(step.file, None)
        elif held is None or (step.kind != "add" and step.line and step.line not in held):
            return None
        elif step.kind == "rename":
            names[step.file] = step.new
        elif step.kind == "add":
            held.insert(held.index(step.line) + 1 if step.line in held else len(held), step.new)
        else:
            place = held.index(step.line)
            held[place : place + 1] = [step.new] if step.new else []
    return {names[file]: lines[file] for file in lines}


def text_of(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def random_step(chance: random.Random, steps: list[Step], turn: int) -> Step:
    files = replay(steps) or {}
    kind = chance.choice(KINDS if turn else KINDS[:10]) if files else "create"
    new = f"word_{chance.getrandbits(40):x}"
    if kind == "create":
        return Step(turn, kind, f"{new}.py", new=new)
    name = chance.choice(sorted(files))
    file = next((step.file for step in steps if step.new == name), name)
    if kind in ("rename", "remove"):
        return Step(turn, kind, file, new=f"{new}.py")
    changes = [step for step in steps if step.kind == "change" and step.new in files[name]]
    if kind == "revert" and changes:
        return Step(turn, "revert", file, changes[-1].new, changes[-1].line)
    if kind == "revert" or len(files[name]) < 2:
        kind = "add"
    return Step(turn, kind, file, chance.choice(files[name]), "" if kind == "delete" else new)


def act(site: LocalSite, agent: Agent | None, by_shell: bool, old: Files, new: Files) -> None:
    gone = sorted(old.keys() - new.keys())
    written = [name for name in new if new[name] != old.get(name)]
    if gone:
        command = f"mv {gone[0]} {written[0]}" if written else f"rm {gone[0]}"
    else:
        command = f"printf '{text_of(new[written[0]])}' > {written[0]}"
    if not agent:
        site.outside(command)
    elif gone or by_shell or written[0] not in old:
        agent.bash(command)
    else:
        agent.edit(written[0], text_of(old[written[0]]), text_of(new[written[0]]))
        agent.read(written[0])  # so that what follows is not taken for its formatter's


def on_disk(site: LocalSite) -> Files:
    return {path.name: path.read_text().split() for path in site.repo.glob("*.py")}


def unordered(files: Files) -> Files:
    return {name: sorted(lines) for name, lines in files.items()}


def one_day(seed: int) -> str:
    """Whether the turns were "undone" or that was "refused"; or else what went wrong."""
    chance = random.Random(seed)
    with local_site({name: text_of(lines) for name, lines in START.items()}) as site:
        agent = site.agent()
        others = [site.agent(), None]
        steps: list[Step] = []
        for turn in range(1, TURNS + 1):
            for actor in [agent] * chance.randint(1, 3) + [chance.choice(others)]:
                step = random_step(chance, steps, turn if actor is agent else 0)
                old = replay(steps) or {}
                steps.append(step)
                act(site, actor, chance.random() < 0.5, old, replay(steps) or {})
            agent.stop()
            agent.fire("UserPromptSubmit", prompt=f"Task {turn + 1}")
        start = chance.randint(2, TURNS)
        before = on_disk(site)
        code, said = site.run("undo", agent.id, "--from", str(start), "--json")
        after = on_disk(site)
        story = "\n".join([f"--from {start}: {said[:300]}", *map(str, steps), str(after)])
        if code:
            return "refused" if code == 1 and after == before else f"HARM {story}"
        expected = replay([step for step in steps if step.turn < start])
        if expected is not None and unordered(expected) != unordered(after):
            return f"WRONG {story}\nexpected {expected}"
        is_alone = not any(step.kind == "add" for step in steps if not step.turn)
        if is_alone and expected not in (None, after):
            return f"OUT OF ORDER {story}\nexpected {expected}"
        if json.loads(said)["files"]:
            site.run("restore")
        return site.take_log() or ("undone" if on_disk(site) == before else f"NOT BACK {story}")


def main(first: int = 0, number: int = 200) -> bool:
    seeds = range(first, first + number)
    with multiprocessing.Pool() as pool:
        days = pool.map(one_day, seeds, chunksize=1)
    wrong = {seed: day for seed, day in zip(seeds, days) if day not in ("undone", "refused")}
    for seed, day in wrong.items():
        print(f"day {seed}: {day}")
    outcomes = Counter(days)
    print(f"{outcomes['undone']} undone, {outcomes['refused']} refused, {len(wrong)} wrong")
    return not wrong


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
