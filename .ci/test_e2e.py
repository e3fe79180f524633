"""Archie in the real harnesses, on its default printed settings. Run by `make e2e`."""

import json
import shutil
from pathlib import Path

import pytest

import claude_rig
import codex_rig
import gemini_rig
from world import FILES, World

ARCHIE = Path(__file__).resolve().parent.parent / "archie.py"
RIGS = {"claude": claude_rig, "codex": codex_rig, "gemini": gemini_rig}


@pytest.fixture
def world():
    with World(ARCHIE, server=False, files=FILES) as world:
        yield world
        world.archie("serve", "--stop")


def play(world, harness, *steps, mcp=None):
    """One headless session. Returns the model's requests, each as text."""
    hooks = json.loads(world.archie("hook", "print", harness).stdout)["hooks"]
    run = RIGS[harness].run(
        list(steps), binary=shutil.which(harness), cwd=world.repo, home=world.home, hooks=hooks, mcp=mcp
    )
    assert run["returncode"] == 0, run["stderr"][-2000:]
    return [json.dumps(request, ensure_ascii=False) for request in run["requests"]]


def tool(name, **arguments):
    return {"tool": name, "input": arguments}


def between(action):
    return {"call": action}


def sessions(world, harness):
    """That harness's session ids, from the one that was last heard from."""
    return [s["session"] for s in world.ask("status", "--all")["sessions"] if s["harness"] == harness]


def test_drift_names_the_session_that_ran_sed(world):
    play(
        world,
        "claude",
        tool("Read", file_path=str(world.repo / "src/a.py")),
        between(lambda: play(world, "claude", tool("Bash", command="sed -i 's/10/20/' src/a.py"))),
    )
    a, b = sessions(world, "claude")
    [row] = world.ask("drift", a)["drift"]
    assert (row["path"], row["by"], row["sessions"], row["evidence"]) == ("src/a.py", "session", [b], "command")
    assert world.ask("status") == {"sessions": []}
    assert world.archie("serve", "--stop").stdout == "Stopped.\n"
    assert not (world.home / ".agentworth/archie.log").exists()
