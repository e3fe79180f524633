"""Archie's speed and memory targets, as ratios measured in one run.

usage: run.py [GROUP...]

The commands being compared take turns, and each figure is a ratio of medians. Hooks run as a
harness runs them, through `sh -c`. The baseline is a bare `python -IS -c pass`, with no shell.
Exits 1 if a target is missed.
"""

from __future__ import annotations

import os
import sys

from commands import (
    bench_edits,
    bench_launcher,
    bench_lines,
    bench_shares,
    bench_sweeps,
    bench_turns,
)
from console import bench_console, bench_idle_console
from coordination import bench_memory, bench_team, bench_work
from scale import bench_checkout, bench_clutter, bench_growth, bench_history, bench_room
from timing import missed
from tool_calls import (
    bench_guard,
    bench_hook,
    bench_opencode,
    bench_plugin,
    bench_protection,
    bench_rival,
    bench_set_ups,
)

GROUPS = {
    "hook": bench_hook,
    "plugin": bench_plugin,
    "guard": bench_guard,
    "work": bench_work,
    "memory": bench_memory,
    "checkout": bench_checkout,
    "history": bench_history,
    "growth": bench_growth,
    "protection": bench_protection,
    "set-ups": bench_set_ups,
    "room": bench_room,
    "clutter": bench_clutter,
    "lines": bench_lines,
    "edits": bench_edits,
    "turns": bench_turns,
    "shares": bench_shares,
    "sweeps": bench_sweeps,
    "launcher": bench_launcher,
    "team": bench_team,
    "console": bench_console,
    "idle-console": bench_idle_console,
    "rival": bench_rival,
    "opencode": bench_opencode,
}

if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")
