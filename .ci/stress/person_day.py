"""Does `undo` leave a person's saves, and take a script's writes, when the two overlap in time?

usage: person_day.py [FIRST_SEED [DAYS]]

An agent runs commands of 0.1 to 60 seconds, in real time, while a person saves a file at random
moments. Each write goes to a file of its own, so the truth is known. Exits 1 if a target is missed.
"""

from __future__ import annotations

import functools
import math
import multiprocessing
import random
import sys
import threading
import time
from collections import Counter

from local import LocalSite, local_site
from world import Json

SECONDS = 150  # in a day
FILES = {f"src/m{number}.py": "x = 1\n" for number in range(200)}
# How often each kind of command runs. A generator writes as it ends; the last names nothing.
KINDS = {"idle": 30, "named": 20, "codemod": 15, "generator": 20, "installer": 10, "unnamed": 5}


class Day:
    def __init__(self, site: LocalSite, seed: int) -> None:
        self.site = site
        self.chance = random.Random(seed)
        self.agent = site.agent()
        self.unused = list(FILES)
        self.running = 0.0  # how long the command lasts that runs now
        self.truth: dict[str, str] = {}  # who wrote each file, and for a person when
        site.reports_durations = True

    def write(self, name: str, writer: str) -> None:
        self.truth[name] = writer
        self.site.save({name: f"x = 1\ny = '{writer}'\n"})

    def person(self, chance: random.Random, until: float) -> None:
        while time.time() < until:
            time.sleep(chance.uniform(3, 15))
            name = self.unused.pop() if chance.random() < 0.7 else f"note{len(self.truth)}.md"
            when = "in a long command" if self.running > 5 else "in a short command"
            self.write(name, f"person {when}" if self.running else "person between commands")

    def act(self, kind: str, names: list[str], seconds: float) -> Json:
        moment = max(seconds - 0.2, 0) if kind == "generator" else self.chance.uniform(0, seconds)
        time.sleep(moment)
        for name in names:
            self.write(name, "script")
        time.sleep(seconds - moment)
        return {"stdout": ""}

    def command(self) -> None:
        [kind] = self.chance.choices(list(KINDS), list(KINDS.values()))
        names = [self.unused.pop() for _ in range({"idle": 0, "codemod": 4}.get(kind, 1))]
        line = f"./{kind} {names[0]}" if kind == "named" else f"./{kind}"
        if kind == "installer":
            line = "npm install left-pad"
            names = [f"app{len(self.unused)}/{name}" for name in ("package.json", "yarn.lock")]
        seconds = math.exp(self.chance.uniform(math.log(0.1), math.log(60)))
        act = functools.partial(self.act, kind, names, seconds)
        self.running = seconds
        self.agent.tool("Bash", {"command": line}, act)
        self.running = 0

    def live(self) -> None:
        until = time.time() + SECONDS
        person = threading.Thread(
            target=self.person, args=(random.Random(self.chance.random()), until)
        )
        person.start()
        while time.time() < until:
            self.command()
            time.sleep(self.chance.uniform(1, 4))  # the model thinks
        person.join()
        self.agent.stop()

    def outcomes(self) -> Counter[tuple[str, str]]:
        report = self.site.ask("undo", self.agent.id)
        fates = {
            **dict.fromkeys(report["unsure"], "named"),
            **dict.fromkeys(report["files"], "undone"),
        }
        return Counter((writer, fates.get(name, "left")) for name, writer in self.truth.items())


def one_day(seed: int) -> Counter[tuple[str, str]]:
    time.sleep(seed % 16 * 0.7)  # days that run side by side do not start and end at once
    with local_site(FILES) as site:
        day = Day(site, seed)
        day.live()
        return day.outcomes()


def main(first: int = 0, number: int = 16) -> bool:
    with multiprocessing.Pool(16) as pool:
        counts: Counter[tuple[str, str]] = sum(
            pool.map(one_day, range(first, first + number), 1), Counter()
        )
    undone = {}
    for writer in sorted({writer for writer, _ in counts}):
        fates = {fate: counts[writer, fate] for fate in ("undone", "named", "left")}
        undone[writer] = fates["undone"] / sum(fates.values())
        print(f"{writer}: {', '.join(f'{fates[fate]} {fate}' for fate in fates)}")
    spares_the_person = (
        undone["person in a long command"] <= 0.1 and not undone["person between commands"]
    )
    return spares_the_person and undone["script"] >= 0.9 and not counts["script", "left"]


if __name__ == "__main__":
    sys.exit(not main(*map(int, sys.argv[1:])))
