"""Archie under load and faults. Bounded and local; Linux only.

usage: stress.py [TRIAL...]

Every hook goes through the printed command, and must exit 0 in silence. Run it in a mount namespace of its own, as
`make stress` does: the full disk and the read-only home are real file systems.
"""

from __future__ import annotations

import contextlib
import json
import os
import random
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import archie
from world import Json, World

ARCHIE = Path(archie.__file__).resolve()
AGENTS, EVENTS = 32, 20_000


def state(world: World) -> Path:
    return world.home / ".agentworth"


def fire(world: World, session: str = "s", event: str = "PostToolUse") -> None:
    """One event, through the hook and the Guard."""
    tool = "Write" if event == "PreToolUse" else "Read"
    call = {
        "tool_name": tool,
        "tool_input": {"file_path": "src/a.py"},
        "tool_use_id": uuid.uuid4().hex,
    }
    payload = json.dumps(
        {"session_id": session, "cwd": str(world.repo), "hook_event_name": event, **call}
    ).encode()
    for group in world.hooks[event]:
        command = ["sh", "-c", group["hooks"][0]["command"]]
        done = subprocess.run(
            command, input=payload, env=world.env, capture_output=True, timeout=30
        )
        assert (done.returncode, done.stdout, done.stderr) == (0, b"", b""), done


def calls_go_on(world: World, session: str = "during") -> None:
    for event in ("PreToolUse", "PostToolUse") * 5:
        fire(world, session, event)


def counts(world: World) -> dict[str, int]:
    return {row["session"]: row["events"] for row in world.ask("status", "--all")["sessions"]}


def recording_resumes(world: World) -> None:
    calls_go_on(world, "after")
    assert counts(world)["after"] == 10
    with contextlib.closing(sqlite3.connect(state(world) / "archie.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@contextlib.contextmanager
def small_disk(world: World) -> Iterator[None]:
    world.archie("serve", "--stop")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", state(world)], check=True)
    try:
        calls_go_on(world, "before")
        world.archie("scan")
        yield
    finally:
        world.archie("serve", "--stop")
        subprocess.run(["umount", "--lazy", state(world)], check=True)


def trial_kills(world: World) -> str:
    def agent(number: int) -> None:
        for _ in range(EVENTS // AGENTS):
            fire(world, f"agent{number}")

    def start(verb: str) -> subprocess.Popen[bytes]:
        line = f"exec {archie.launcher()} {verb} >/dev/null"
        return subprocess.Popen(line, shell=True, env=world.env, start_new_session=True)

    world.archie("serve", "--stop")
    rng, kills, victims = random.Random(0), 0, {verb: start(verb) for verb in ("serve", "scan")}
    with ThreadPoolExecutor(AGENTS) as pool:
        agents = [pool.submit(agent, number) for number in range(AGENTS)]
        while not all(each.done() for each in agents):
            time.sleep(rng.uniform(0, 2))
            victim = victims[verb := rng.choice(["serve", "scan", "scan"])]
            if victim.poll() is None:
                rng.choice([os.kill, os.killpg])(
                    victim.pid, signal.SIGKILL
                )  # with or without its workers
                kills += victim.wait() == -signal.SIGKILL
            victims[verb] = start(verb)
    for victim in victims.values():
        victim.terminate()
        victim.wait()
    assert [each.result() for each in agents] and counts(world) == {
        f"agent{n}": EVENTS // AGENTS for n in range(AGENTS)
    }
    recording_resumes(world)
    return f"{EVENTS:,} events counted once each, through {kills} kills"


def trial_full_disk(world: World) -> str:
    with small_disk(world):
        world.archie("serve", "--detach")
        with contextlib.suppress(OSError):
            (state(world) / "filler").write_bytes(bytes(9 << 20))
        calls_go_on(world)
        assert "No space left" in world.archie("doctor").stdout
        (state(world) / "filler").unlink()
        recording_resumes(world)
        assert counts(world)["before"] == 10
    return "calls go on, doctor names the cause, recording resumes"


def trial_read_only_home(world: World) -> str:
    with small_disk(world):
        subprocess.run(["mount", "-o", "remount,bind,ro", state(world)], check=True)
        calls_go_on(world)
        assert "Read-only file system" in world.archie("doctor").stdout
        subprocess.run(["mount", "-o", "remount,bind,rw", state(world)], check=True)
        recording_resumes(world)
    return "calls go on, doctor names the cause, recording resumes"


def trial_locked_database(world: World) -> str:
    calls_go_on(world, "before")
    with contextlib.closing(sqlite3.connect(state(world) / "archie.db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        until, rounds = time.monotonic() + 60, 0
        while time.monotonic() < until:
            calls_go_on(world)
            rounds += 1
        assert "is locked" in world.archie("status").stderr
    recording_resumes(world)
    assert counts(world)["during"] == 10 * rounds
    return f"all {10 * rounds} events of that minute were kept"


def trial_corrupt_database(world: World) -> str:
    calls_go_on(world, "before")
    world.archie("serve", "--stop")
    world.archie("scan", "--prune", "1")
    database = state(world) / "archie.db"
    database.write_bytes(damaged := database.read_bytes()[:4096] + b"\xff" * 100_000)
    world.archie("serve", "--detach")
    calls_go_on(world)
    assert "is corrupt" in world.archie("status").stderr and database.read_bytes() == damaged
    for path in state(world).glob("archie.db*"):
        path.rename(world.root / path.name)
    recording_resumes(world)
    assert counts(world)["during"] == 10
    return "it was left alone, and the spool kept every event"


def trial_deleted_home(world: World) -> str:
    calls_go_on(world, "before")
    shutil.rmtree(state(world))
    recording_resumes(world)
    assert world.archie("serve", "--detach").returncode == 0
    return "recording resumes, and a new server starts"


def trial_clock_set_back(world: World) -> str:
    """Setting the clock back leaves the state dated in the future, so this dates it there."""
    call = {"tool_name": "Read", "tool_input": {"file_path": "src/a.py"}}
    payload = json.dumps(
        {"session_id": "after", "cwd": str(world.repo), "hook_event_name": "PostToolUse", **call}
    )
    ahead = "import runpy, time; now = time.time; time.time = lambda: now() + 3600; "
    ahead += f"runpy.run_path({str(ARCHIE)!r}, run_name='__main__')"
    world.archie("serve", "--stop")
    subprocess.run(
        [sys.executable, "-c", ahead, "hook"], input=payload.encode(), env=world.env, check=True
    )
    world.shell("echo x >> src/a.py")
    assert len(world.ask("drift", "after")["drift"]) == 1
    fire(world, "after")
    assert counts(world)["after"] == 2 and world.ask("drift", "after")["drift"] == []
    return "recording goes on, and reading again clears drift"


def trial_stalled_clients(world: World) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(state(world) / "archie.sock"))
            client.send(b"0.")
        recording_resumes(world)
        time.sleep(3)
        assert "the server answers" in world.archie("doctor").stdout
    return "50 of them hold nobody up"


def trial_two_versions(world: World) -> str:
    newer, source = world.root / "archie.py", ARCHIE.read_text()
    source = source.replace(f'VERSION = "{archie.VERSION}"', 'VERSION = "99.0.0"')
    newer.write_text(
        source.replace(
            "\nSIGHTING_FIELDS =", '\nMIGRATIONS += ["CREATE TABLE later (x)"]\nSIGHTING_FIELDS ='
        )
    )
    calls_go_on(world, "before")
    older, world.archie_path = world.archie_path, newer
    assert world.archie("serve", "--detach").returncode == 0 and counts(world) == {"before": 10}
    calls_go_on(world)  # the hooks are still the older copy's
    assert counts(world) == {"before": 10, "during": 10}
    world.archie_path = older
    assert "newer Archie" in world.archie("status").stderr
    return "the older copy spools and refuses, and the newer one loses nothing"


def trial_oversized_input(world: World) -> str:
    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))

    huge = world.repo / ".archie.json"
    with huge.open("wb") as file:
        file.truncate(2 << 30)
    for args, said in (
        (["model"], "larger than 4 MB"),
        (["memory", "import", str(huge)], "larger than 64 MB"),
        (["mcp"], "at most 4 MB"),
        (["hook"], "more than 32 MB"),
    ):
        with huge.open("rb") as feed:
            options: Json = {"cwd": world.repo, "env": world.env, "stdin": feed, "preexec_fn": cap}
            done = subprocess.run(
                [sys.executable, ARCHIE, *args],
                capture_output=True,
                text=True,
                timeout=10,
                **options,
            )
        assert said in done.stdout + done.stderr + archie.read_text(
            str(state(world) / "archie.log")
        ), done
    return "2 GB of input is refused within 10 s and 400 MB"


if __name__ == "__main__":
    trials = {name[6:]: trial for name, trial in globals().items() if name.startswith("trial_")}
    for name in sys.argv[1:] or trials:
        with World(ARCHIE, server=True, guard=True) as world:
            print(f"{name}: {trials[name](world)}", flush=True)
