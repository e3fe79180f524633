#!/usr/bin/env python3
"""A busy day in one checkout, with ground truth: how often does `drift` name the right mover?

usage: busy_day.py ARCHIE_PY [SEED...]

A seed fixes each actor's choices; how their calls interleave is up to the scheduler. Calls last
seconds where real ones last minutes. Command lines are what an agent would type, and their effects
are played by this file or by git. Exits 1 if a target is missed.
"""

from __future__ import annotations

import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from world import Json, World

SECONDS = 35
OUTSIDE = "outside"
NAMES = [f"pkg{package}/m{module}.py" for package in range(8) for module in range(5)]
COMMANDS = {
    "redirect": ["echo 'x = 1' >> {name}"],
    "script": ["python3 - <<'EOF'\np = '{name}'\nopen(p, 'a').write('x = 1')\nEOF"],
    "formatter": ["ruff format {folder}", "uv run black {folder}", "ruff check --fix {folder}"],
    "generator": ["python3 tools/gen.py"],
    "commit": ["git commit -qm wip -- {name}"],
    "restore": ["git checkout -- {name}"],
    "look": ["git status", "git diff --stat", "ls -R", "gh pr view 7", "go doc fmt"],
    "test": ["pytest -q", "npm test", "make test", "cargo test", "go test ./...", "mvn verify"],
    "build": ["npm run build", "./gradlew assemble", "npx tsc --noEmit", "uv run mypy ."],
}
DURATIONS = {  # in seconds; any other command is over at once
    "script": (0.1, 0.1),
    "formatter": (0.4, 0.4),
    "generator": (0.8, 0.8),
    "test": (2, 6),
    "build": (1, 3),
}
MIX = {  # how often an agent does each
    "read": 22,
    "edit": 22,
    "ask": 14,
    "test": 10,
    "look": 8,
    "redirect": 6,
    "script": 6,
    "prompt": 4,
    "build": 3,
    "commit": 3,
    "formatter": 3,
    "generator": 2,
    "restore": 2,
}


class Move(NamedTuple):
    actor: str
    kind: str


class Answer(NamedTuple):
    verdict: str
    evidence: str
    cause: str  # the kind of move that it was about


class Reading(NamedTuple):
    text: str
    moves: int  # that the file had seen until then


class Truth:
    """Every change to every file. The lock keeps the files still while an answer is judged."""

    def __init__(self, world: World) -> None:
        self.world = world
        self.lock = threading.RLock()
        self.answers: list[Answer] = []
        self.text = {name: (world.repo / name).read_text() for name in NAMES}
        self.moves: dict[str, list[Move]] = {name: [] for name in NAMES}

    def change(self, move: Move, names: Sequence[str], command: str = "") -> None:
        """Run a command that may change these files, or without one add a line to each."""
        with self.lock:
            if command:
                self.world.shell(f"{command} || true")
            for name in names:
                path = self.world.repo / name
                if not command:
                    path.write_text(f"{self.text[name]}x{len(self.moves[name])} = 1\n")
                text = path.read_text()
                if text != self.text[name]:
                    self.text[name] = text
                    self.moves[name].append(move)


def verdict_on(row: Json | None, last: Move, foreign: Sequence[Move]) -> str:
    """How a row compares with the latest foreign move, or else with the reader's own."""
    if not row:
        return "missed"
    if row["by"] == "ambiguous":
        is_fair = last.actor in (*row["suspects"], OUTSIDE)
        return "ambiguous" if is_fair else "ambiguous, without the mover"
    named = row["suspects"][0] if row["suspects"] else OUTSIDE
    if named == last.actor:
        return "right"
    return "an earlier mover" if named in {move.actor for move in foreign} else "wrong"


class Player:
    def __init__(self, truth: Truth, seed: str) -> None:
        self.truth = truth
        self.rng = random.Random(seed)
        self.agent = truth.world.agent()
        self.readings: dict[str, Reading] = {}

    def run(self, command: str, seconds: float, effect: Callable[[], object]) -> None:
        def act() -> Json:
            time.sleep(seconds * 0.7)
            effect()
            time.sleep(seconds * 0.3)
            return {"stdout": "", "stderr": ""}

        self.agent.tool("Bash", {"command": command}, act)

    def read(self, name: str) -> None:
        with self.truth.lock:
            self.agent.read(name)
            self.readings[name] = Reading(self.truth.text[name], len(self.truth.moves[name]))

    def edit(self, name: str) -> None:
        mark = f"# {self.rng.getrandbits(24)}"

        def act() -> Json:
            with self.truth.lock:
                before = self.truth.text[name]
                command = f"sed -i '1s/^#/{mark}/' {name}"
                self.truth.change(Move(self.agent.id, "edit"), [name], command)
            return {"originalFile": before}

        given = {"file_path": str(self.agent.cwd / name), "old_string": "#", "new_string": mark}
        self.agent.tool("Edit", given, act)

    def command(self, kind: str, name: str) -> None:
        folder = name.split("/")[0]
        typed = self.rng.choice(COMMANDS[kind]).format(name=name, folder=folder)
        names = [] if kind in ("look", "test", "build") else [name]
        if kind in ("formatter", "generator"):
            names = self.rng.sample([each for each in NAMES if each.startswith(folder)], 2)
        real = typed if kind in ("commit", "restore") else ""
        seconds = self.rng.uniform(*DURATIONS.get(kind, (0.02, 0.02)))
        self.run(typed, seconds, lambda: self.truth.change(Move(self.agent.id, kind), names, real))

    def ask(self) -> None:
        truth = self.truth
        with truth.lock:
            rows = self.agent.drift()
            moved = [name for name, was in self.readings.items() if was.text != truth.text[name]]
            for name in moved:
                moves = truth.moves[name][self.readings[name].moves :]
                foreign = [move for move in moves if move.actor != self.agent.id]
                last = (foreign or moves)[-1]
                verdict = verdict_on(rows.get(name), last, foreign)
                evidence = rows[name]["evidence"] if name in rows else "-"
                truth.answers.append(Answer(verdict, evidence, last.kind))
        for name in moved:  # so that no change is counted twice for one reader
            self.read(name)

    def step(self, kind: str) -> None:
        if kind == "read":
            self.read(self.rng.choice(NAMES))
        elif kind == "edit":
            self.edit(self.rng.choice(sorted(self.readings)))
        elif kind == "ask":
            self.ask()
        elif kind == "prompt":
            self.agent.fire("Stop")
            self.agent.fire("UserPromptSubmit", prompt="Go on.")
        else:
            self.command(kind, self.rng.choice(NAMES))

    def play(self, until: float) -> None:
        for name in self.rng.sample(NAMES, 10):
            self.read(name)
        while time.time() < until:
            [kind] = self.rng.choices(list(MIX), list(MIX.values()))
            self.step(kind)
            time.sleep(self.rng.uniform(0.2, 0.8))  # the model thinks


def simulate(archie: Path, seed: int) -> list[Answer]:
    """Four to six agents and a person who saves files; on odd seeds, a dev server too."""
    rng = random.Random(seed)
    with World(archie, server=True, guard=True, files=dict.fromkeys(NAMES, "# module\n")) as world:
        truth = Truth(world)
        players = [Player(truth, f"{seed}.{number}") for number in range(4 + seed % 3)]
        if seed % 2:
            players[0].agent.tool("Bash", {"command": "npm run dev", "run_in_background": True})
        until = time.time() + SECONDS
        with ThreadPoolExecutor(len(players)) as pool:
            playing = [pool.submit(player.play, until) for player in players]
            while time.time() < until:
                time.sleep(rng.uniform(1, 3))
                truth.change(Move(OUTSIDE, "save"), [rng.choice(NAMES)])
        for player, played in zip(players, playing):
            played.result()
            player.ask()
        return truth.answers


def main(archie: Path, seeds: Sequence[int]) -> int:
    answers: list[Answer] = []
    with ThreadPoolExecutor(2) as pool:
        for day in pool.map(lambda seed: simulate(archie, seed), seeds):
            answers += day
    verdicts = Counter(answer.verdict for answer in answers)
    shares = {verdict: number / len(answers) for verdict, number in verdicts.most_common()}
    worded = ", ".join(f"{share:.1%} {verdict}" for verdict, share in shares.items())
    print(f"busy_day: of {len(answers)} answers, {worded}")
    wrong = Counter(answer for answer in answers if answer.verdict == "wrong")
    for answer, number in wrong.items():
        print(f"  {number} wrong on {answer.evidence} evidence, about a {answer.cause}")
    was_falsely_sure = any(answer.evidence in ("edit", "command") for answer in wrong)
    return int(shares["right"] < 0.9 or shares.get("wrong", 0) > 0.03 or was_falsely_sure)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), [int(seed) for seed in sys.argv[2:]] or [1, 2, 3, 4]))
