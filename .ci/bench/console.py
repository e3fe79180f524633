"""What the console costs while its page is open."""

from __future__ import annotations

import itertools
import json
import os
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from crowd import crowded_world, folders, running_console
from jobs import ARCHIE, released
from timing import report
from world import Agent, Json, World


def cpu_seconds(pid: int) -> float:
    """Of a process and the children that it has waited for."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")


def polls_until_shown(world: World, ask: Callable[[str], Json]) -> int:
    """For a file that a person saves, of which no hook tells. The page asks every two seconds."""
    ask("work")
    world.save({"saved.txt": "x\n"})
    for polls in itertools.count(1):
        time.sleep(2)
        if "saved.txt" in json.dumps(ask("work")):
            return polls
    raise AssertionError


def asker(url: str, agent: Agent) -> Callable[[str], Json]:
    """Asks a console's routes as its page does, with one agent open."""
    origin, _, query = url.partition("/?")
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route: str) -> Json:
        with client.open(f"{origin}/{route}?{query}&session={agent.id}") as reply:
            return dict(json.load(reply))

    return ask


def idle_cost(archie_path: Path, routes: Sequence[str]) -> float:
    """The console's seconds of CPU for a minute's polls with nothing new, at 30 agents."""
    with crowded_world(archie_path, 30) as (world, agents), running_console(world) as running:
        process, url = running
        ask = asker(url, agents[0])
        for route in routes:  # works the answers out
            ask(route)
        before = cpu_seconds(process.pid)
        for _ in range(30):
            for route in ["state", "state", *routes[1:]]:
                ask(route)
            time.sleep(2)
        return cpu_seconds(process.pid) - before


def bench_idle_console() -> None:
    with released("0.2.0") as old:
        before = idle_cost(old, ["state", "trouble", "agent"])
    now = idle_cost(ARCHIE, ["state", "trouble", "agent", "work"])
    report("console, polls with nothing new, against 0.2.0", now / before, 1)


def bench_console() -> None:
    """The page's requests, with one agent open, while the agents go on editing."""
    with crowded_world(ARCHIE, 40) as (world, agents), running_console(world) as (process, url):
        ask = asker(url, agents[0])
        assert len(ask("state")["agents"]) > 40
        assert ask("trouble")["losses"]
        assert ask("agent")["patch"]
        report("console, polls until a change shows", polls_until_shown(world, ask), 3, "")
        began = time.monotonic()
        before = cpu_seconds(process.pid)
        ages = []
        for beat in range(60):
            pause = ask("state")["pause"]
            if beat % 2:
                ages += [ask(route)["age"] for route in ("trouble", "agent", "work")]
            due = time.monotonic() + pause
            agents[beat % 30].write(f"{folders()[beat % 30]}/m.py", f"RATE = {beat}\n")
            time.sleep(max(due - time.monotonic(), 0))
        share = (cpu_seconds(process.pid) - before) / (time.monotonic() - began)
        report(
            "console, 40 agents, 20 leases and 100 elements: share of a core", 100 * share, 5, "%"
        )
        report("console, meanwhile: its oldest answer", max(ages), None, "s")
