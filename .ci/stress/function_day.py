"""Does each commit and undo stand alone when agents add, change, move, wrap and rename functions?

usage: function_day.py [FIRST_SEED [DAYS]]

Three agents take turns at one module, whose functions have most of their lines in common. Then
their shares are committed or undone one after another, in any order. Each text that comes with
exit 0 must compile, and must be what the same day gives without the steps that were left out.
"""

from __future__ import annotations

import copy
import itertools
import json
import multiprocessing
import random
import sys
from collections import Counter
from typing import NamedTuple

from local import LocalSite, local_site

KINDS = ["add", "add", "change", "change", "call", "move", "wrap", "rename", "delete", "append"]


class Function:
    def __init__(self, name: str) -> None:
        self.name = name
        self.value = f"'{name}'"
        self.calls: list[str] = []  # the functions that it calls, by their first names
        self.notes: list[str] = []
        self.wrappers: list[str] = []

    def text(self, module: Module) -> str:
        body = ["if not x:", "    return None", f"y = [x, {self.value}]"]
        body += [f"{module[each].name}(y)" for each in self.calls]
        body += ["print(y)", *(f"print('{note}')" for note in self.notes)]
        for wrapper in self.wrappers:
            body = [
                "try:",
                *(f"    {line}" for line in body),
                "finally:",
                f"    print('{wrapper}')",
            ]
        return "".join([f"def {self.name}(x):\n", *(f"    {line}\n" for line in body)])


Module = dict[str, Function]  # by their first names, in order


class Step(NamedTuple):
    agent: int
    kind: str
    function: str
    word: str  # a new name or value, or the function that it calls


def text_of(module: Module) -> str:
    return "\n\n".join(["import sys\n", *(each.text(module) for each in module.values())])


def placed(module: Module, name: str, function: Function, place: int) -> Module:
    items = [item for item in module.items() if item[0] != name]
    items.insert(place, (name, function))
    return dict(items)


def with_step(module: Module, step: Step, place: int) -> Module:
    """A module after a step. It raises KeyError if the step needs a function that is not there."""
    module = copy.deepcopy(module)
    if step.kind == "add":
        return placed(module, step.word, Function(step.word), place)
    function = module[step.function]
    if step.kind == "move":
        return placed(module, step.function, function, place)
    if step.kind == "delete":
        del module[step.function]
    elif step.kind == "rename":
        function.name = step.word
    elif step.kind == "change":
        function.value = f"'{step.word}'"
    else:
        lists = {"call": function.calls, "append": function.notes, "wrap": function.wrappers}
        lists[step.kind].append(step.word)
    return module


def functions_in(text: str) -> list[str]:
    return [block.rstrip("\n") for block in text.split("\n\n\n")]


class Day:
    def __init__(self, site: LocalSite, chance: random.Random, start: Module) -> None:
        self.site = site
        self.chance = chance
        self.agents = [site.agent() for _ in range(3)]
        self.modules = [start]  # before each step, and after the last
        self.steps: list[Step] = []
        self.turns: list[tuple[str, int]] = []  # of each step, as Archie names it
        self.story: list[str] = []

    def random_step(self, agent: int) -> Step:
        module = self.modules[-1]
        kind = self.chance.choice(KINDS)
        name = self.chance.choice(list(module))
        is_called = any(name in each.calls for each in module.values())
        if kind == "delete" and (is_called or len(module) < 3):
            kind = "add"
        word = self.chance.choice(list(module)) if kind == "call" else f"word{len(self.steps)}"
        if word in module[name].calls:  # nobody could tell two such lines apart
            return self.random_step(agent)
        return Step(agent, kind, "" if kind == "add" else name, word)

    def take_step(self, agent: int, turn: int) -> None:
        step = self.random_step(agent)
        old = self.modules[-1]
        new = with_step(old, step, self.chance.randint(0, len(old)))
        texts = [text_of(old), text_of(new)]
        if texts[0] == texts[1]:
            return
        if step.kind == "move" and not any(step.function in each.calls for each in old.values()):
            texts.insert(1, text_of(with_step(old, step._replace(kind="delete"), 0)))
        for before, after in zip(texts, texts[1:]):
            self.agents[agent].edit("m.py", before, after)
        self.modules.append(new)
        self.steps.append(step)
        self.turns.append((self.agents[agent].id, turn))
        self.story.append(f"{step} gives {list(new)}")

    def work(self) -> None:
        turns = [1, 1, 1]
        for agent in [0, 1, 2, *self.chance.choices(range(3), k=self.chance.randint(0, 2))]:
            for _ in range(self.chance.choice([1, 1, 2])):
                self.take_step(agent, turns[agent])
            self.agents[agent].stop()
            self.agents[agent].fire("UserPromptSubmit", prompt="Go on.")
            turns[agent] += 1

    def known_order(self, taken: set[int]) -> list[tuple[str, str]]:
        """The pairs of functions whose order no step that was left out can have had a say in."""
        moves = [number for number, step in enumerate(self.steps) if step.kind == "move"]
        moved = {self.steps[number].function for number in moves}
        in_doubt = {self.steps[number].function for number in moves if number not in taken}
        moved.update(step.function for step in self.steps if step.kind == "delete" and moves)
        pairs = [pair for each in self.modules for pair in itertools.combinations(each, 2)]
        final = itertools.combinations(self.modules[-1], 2)
        return [*filter(moved.isdisjoint, pairs), *filter(in_doubt.isdisjoint, final)]

    def is_right(self, text: str, taken: set[int]) -> bool:
        """Whether a text is what some of the steps give. One on a missing function does nothing."""
        module = self.modules[0]
        for step in (self.steps[number] for number in sorted(taken)):
            if step.kind == "add" or step.function in module:
                module = with_step(module, step, len(module))
        try:
            compile(text, "m.py", "exec")
            expected = dict(zip(module, functions_in(text_of(module))[1:]))
        except (SyntaxError, KeyError):
            return False
        found = functions_in(text)
        if sorted(found[1:]) != sorted(expected.values()) or not text.endswith(")\n"):
            return False
        pairs = [pair for pair in self.known_order(taken) if expected.keys() >= set(pair)]
        return all(found.index(expected[a]) < found.index(expected[b]) for a, b in pairs)

    def texts(self) -> list[str]:
        return [self.site.shell("git show HEAD:m.py"), (self.site.repo / "m.py").read_text()]

    def part(self) -> Counter[str]:
        """Commit or undo each agent's share. After a refusal, take all that it depends on."""
        counts: Counter[str] = Counter()
        committed: set[int] = set()
        on_disk = set(range(len(self.steps)))
        for agent in self.chance.sample(self.agents, 3):
            command = self.chance.choice([["commit", agent.id, "-m", "x"], ["undo", agent.id]])
            before = self.texts()
            code, said = self.site.run(*command, "--json")
            if code and "--together" in said:
                assert self.texts() == before
                counts["refused"] += 1
                code, said = self.site.run(*command, "--json", "--together")
            self.story.append(f"{command[0]} {self.agents.index(agent)}: {said}")
            assert said.startswith("{"), "\n".join(self.story)
            needs = {(each["session"], each["turn"]) for each in json.loads(said)["needs"]}
            turns = enumerate(self.turns)
            share = {number for number, turn in turns if turn[0] == agent.id or turn in needs}
            if command[0] == "commit":
                committed |= share & on_disk
            else:
                on_disk -= share - committed
            are_right = all(map(self.is_right, self.texts(), [committed, on_disk]))
            counts["right" if are_right else "wrong"] += 1
            if not are_right:
                print("\n".join([*self.story, *self.texts()]))
                break
        return counts


def one_day(seed: int) -> Counter[str]:
    start = {name: Function(name) for name in "pqrs"}
    with local_site({"m.py": text_of(start)}) as site:
        day = Day(site, random.Random(seed), start)
        day.work()
        counts = day.part()
        assert not site.take_log()
    return counts


def main(first: int = 0, number: int = 200) -> bool:
    seeds = range(first, first + number)
    with multiprocessing.Pool() as pool:
        days = pool.map(one_day, seeds, chunksize=1)
    counts: Counter[str] = sum(days, Counter())
    wrong = [seed for seed, day in zip(seeds, days) if day["wrong"]]
    print(f"{counts['right']} right, {counts['refused']} of them only with --together")
    print(f"wrong on {len(wrong)} days: {wrong}")
    return not wrong


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
