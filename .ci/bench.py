"""Archie's speed and memory targets, as ratios measured in one run.

usage: bench.py [GROUP...]

The commands being compared take turns, and each figure is a ratio of medians. Hooks run as a harness runs them,
through `sh -c`; the baseline is a bare `python -IS -c pass`, with no shell. Exits 1 if a target is missed.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

from world import Json, World

ARCHIE = Path(__file__).resolve().parent.parent / "archie.py"
PYTHON = os.path.realpath(sys.executable)
Job = Callable[[], object]
missed: list[str] = []


def report(name: str, figure: float, target: float | None, unit: str = "x") -> None:
    verdict = "" if target is None else f"(at most {target:g})" + (" MISSED" if figure > target else "")
    missed.extend([name] if target is not None and figure > target else [])
    print(f"{name:<66}{figure:9.2f} {unit:<3}{verdict}", flush=True)


def baseline() -> None:
    subprocess.run([PYTHON, "-IS", "-c", "pass"], input=b"", capture_output=True, check=True)


def compare(
    name: str, job: Job, target: float | None, base: Job = baseline, rounds: int = 100, rest: float = 0
) -> None:
    """Report `job` against `base`. `rest` lets what a job left in the background finish, off the clock."""
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds + 2):
        for each, samples in zip((job, base), times):
            began = time.perf_counter()
            each()
            samples.append(time.perf_counter() - began)
            time.sleep(rest if each is job else 0)
    report(name, statistics.median(times[0][2:]) / statistics.median(times[1][2:]), target)


def hook(world: World, verb: str, event: str, session: str = "bench", **fields: object) -> Job:
    """A job that runs the printed command for one event, as a new call each time, and expects silence."""
    commands = [entry["command"] for group in world.hooks[event] for entry in group["hooks"]]
    command = next(command for command in commands if f" {verb} claude" in command)
    payload = {"session_id": session, "cwd": str(world.repo), "hook_event_name": event, **fields}

    def job() -> None:
        call = {"tool_use_id": uuid.uuid4().hex} if "tool_name" in fields else {}
        feed = json.dumps({**payload, **call}).encode()
        done = subprocess.run(["/bin/sh", "-c", command], input=feed, env=world.env, capture_output=True, check=True)
        assert not done.stdout, done.stdout

    return job


def read_call(world: World, name: str = "src/a.py") -> Json:
    text = (world.repo / name).read_text()
    file = {"content": text, "startLine": 1, "numLines": text.count("\n") + 1, "totalLines": text.count("\n") + 1}
    given = {"file_path": str(world.repo / name)}
    return {"tool_name": "Read", "tool_input": given, "tool_response": {"file": file}, "duration_ms": 3}


def bash_call(command: str) -> Json:
    return {"tool_name": "Bash", "tool_input": {"command": command}, "tool_response": {"stdout": "ok"}}


def bench_hook() -> None:
    for server, way, target in ((True, "with the server", 1.7), (False, "through the spool", 3.5)):
        with World(ARCHIE, server=server) as world:
            compare(f"hook, a read, {way}", hook(world, "hook", "PostToolUse", **read_call(world)), target)
            command = bash_call("sed -n '1,40p' src/a.py && make test 2>&1 | tail -n 5")
            compare(f"hook, a shell command, {way}", hook(world, "hook", "PostToolUse", **command), target)
            assert world.ask("status")["sessions"][0]["events"] == 204


if __name__ == "__main__":
    groups = {name[6:]: job for name, job in globals().items() if name.startswith("bench_")}
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for group in sys.argv[1:] or groups:
        groups[group]()
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
