"""Times jobs against each other, and reports each ratio beside its target."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

Job = Callable[[], object]
PYTHON = os.path.realpath(sys.executable)
WARM_UP = 2  # rounds that are not counted
missed: list[str] = []


def report(name: str, figure: float, target: float | None, unit: str = "x") -> None:
    line = f"{name:<84}{figure:9.2f} {unit:<3}"
    if target is not None:
        line += f"(at most {target:g})"
        if figure > target:
            line += " MISSED"
            missed.append(name)
    print(line, flush=True)


def baseline() -> None:
    subprocess.run([PYTHON, "-IS", "-c", "pass"], input=b"", capture_output=True, check=True)


def seconds_for(job: Job) -> float:
    began = time.perf_counter()
    job()
    return time.perf_counter() - began


def ratio_of(job: Job, base: Job, rounds: int, tidy: Job | None = None) -> float:
    """`tidy` runs after each job, off the clock."""
    job_times = []
    base_times = []
    for _ in range(WARM_UP + rounds):
        job_times.append(seconds_for(job))
        if tidy:
            tidy()
        base_times.append(seconds_for(base))
    return statistics.median(job_times[WARM_UP:]) / statistics.median(base_times[WARM_UP:])


def compare(
    name: str,
    job: Job,
    target: float | None,
    base: Job = baseline,
    rounds: int = 100,
    tidy: Job | None = None,
) -> None:
    report(name, ratio_of(job, base, rounds, tidy), target)
