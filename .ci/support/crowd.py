"""A crowded day for the console: many agents, leases and elements, and some trouble."""

from __future__ import annotations

import contextlib
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from world import Agent, Json, World, tool_call, wait_for

AREAS = "billing catalogue checkout identity inventory notifications reporting search shipping"
PARTS = "api domain events jobs metrics policies repository schemas validation views"
TASK = "Make the {} {} cope with partial refunds, and keep the old behaviour behind a flag"


def folders() -> list[str]:
    return [f"{area}/{part}" for area in AREAS.split() for part in PARTS.split()]


def model() -> Json:
    """One system and a person; nine containers of ten components each."""
    areas = AREAS.split()
    elements: list[Json] = [
        {"name": "Customer", "kind": "person", "uses": ["checkout"]},
        {"name": "Shop", "kind": "system"},
    ]
    for number, area in enumerate(areas):
        uses = areas[2 * number + 1 : 2 * number + 3]
        container = {"name": area, "kind": "container", "parent": "Shop", "uses": uses}
        elements.append({**container, "paths": [f"{area}/"]})
    for folder in folders():
        area, part = folder.split("/")
        uses = [f"{area}/domain"] if part in ("api", "jobs", "views") else []
        elements.append({"name": folder, "parent": area, "paths": [f"{folder}/"], "uses": uses})
    rule = {"title": "No floats for money", "severity": "high", "forbid_pattern": r"float\("}
    return {"elements": elements, "rules": [{**rule, "in": ["billing"]}]}


def as_agent(world: World, agent: Agent, *args: str) -> Json:
    """Run a command in an agent's shell, from the bytecode that its hooks use."""
    hook = world.hooks["Stop"][0]["hooks"][0]["command"]
    line = hook.partition(" hook claude")[0] + ' "$@" --json'
    env = {**world.env, **agent.variables()}
    printed = subprocess.check_output(["sh", "-c", line, "sh", *args], cwd=agent.cwd, env=env)
    report: Json = json.loads(printed)
    return report


def ask_permission(agent: Agent) -> None:
    call = tool_call("Bash", {"command": "git push"})
    agent.fire("PreToolUse", **call)
    agent.fire("PermissionRequest", **call)


def add_trouble(world: World, agents: list[Agent]) -> None:
    """A loss, a conflict between worktrees, and a change request."""
    agents[5].write("notes/plan.md", "Refund in two steps.\n")
    wait_for(lambda: any(world.state.glob("versions/**/plan.md/*")), "a copy")
    agents[6].bash("rm notes/plan.md")
    world.shell("git worktree add -q -b topic ../topic")
    world.agent(world.root / "topic").edit("billing/api/m.py", "RATE = 1", "RATE = 3")
    work = as_agent(world, agents[7], "lease", "start", "Add an audit log", "--path", "audit")
    agents[7].write("audit/log.py", "LINES = []\n")
    account = ["--summary", "Added the audit log", "--change-request"]
    as_agent(world, agents[7], "lease", "finish", work["session"], *account)


@contextlib.contextmanager
def crowded_world(archie: Path, size: int) -> Iterator[tuple[World, list[Agent]]]:
    """Each agent has read twenty files and edited one. The last two wait for the user."""
    files = {f"{folder}/m.py": "RATE = 1\n" for folder in folders()}
    files[".archie.json"] = json.dumps(model())
    with World(archie, server=True, files=files, steady=True) as world:
        agents = [world.agent() for _ in range(size)]
        for number, (agent, folder) in enumerate(zip(agents, folders())):
            agent.fire("UserPromptSubmit", prompt=TASK.format(*folder.split("/")))
            read = [f"{each}/m.py" for each in folders()[number : number + 20]]
            agent.bash(f"cat {' '.join(read)}")
            if number < 20:
                held = folders()[number % 7]
                flags = ["--element", held, "--agent", f"refunds-agent-{number}"]
                as_agent(world, agent, "lease", "start", f"Rework {held}", *flags)
        for agent, folder in zip(agents, folders()):
            agent.edit(f"{folder}/m.py", "RATE = 1", "RATE = 2")
        add_trouble(world, agents)
        for agent in agents[-6:-2]:
            agent.stop()
        for agent in agents[-2:]:
            ask_permission(agent)
        yield world, agents


@contextlib.contextmanager
def running_console(world: World) -> Iterator[tuple[subprocess.Popen[str], str]]:
    """The console's process, and the address that it prints."""
    command = [sys.executable, str(world.archie_path), "console"]
    with subprocess.Popen(
        command, cwd=world.repo, env=world.env, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stdout
            yield process, process.stdout.readline().strip()
        finally:
            process.kill()
