"""The jobs and the made-up projects that several groups of benchmarks use."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import re
import shlex
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import archie
import local
from timing import Job
from world import Agent, Json, World

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"
RELEASES = {"0.2.0": "c9c7fa4", "0.3.0": "bce9a41"}  # that some costs are compared with
RANDOM = random.Random(0)
KNOWN_WORDS = sorted(set(re.findall("[a-z]{4,}", archie.THESAURUS)))
WORDS = RANDOM.sample(KNOWN_WORDS, len(KNOWN_WORDS))
WEIGHTS = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(WORDS))))
CLEAN_EDIT = {"file_path": "p0/m.py", "old_string": "x + 7", "new_string": "x - 7"}


def hook(world: World, verb: str, event: str, session: str = "bench", **fields: object) -> Job:
    """A job that runs an event's printed command, as a new call each time, and expects silence."""
    lines = [group["hooks"][0]["command"] for group in world.hooks[event]]
    [line] = [line for line in lines if f" {verb} claude" in line]
    argv = ["/bin/sh", "-c", line]
    payload = {"session_id": session, "cwd": str(world.repo), "hook_event_name": event, **fields}

    def job() -> None:
        if "tool_name" in payload:
            payload["tool_use_id"] = uuid.uuid4().hex
        feed = json.dumps(payload).encode()
        done = subprocess.run(argv, input=feed, env=world.env, capture_output=True, check=True)
        assert not done.stdout, done.stdout

    return job


def command(world: World, *args: str) -> Job:
    """A job that runs a command from cached bytecode, since compiling would hide what it costs."""
    launcher = archie.launcher().replace(str(ARCHIE), str(world.archie_path))
    argv = ["/bin/sh", "-c", f"exec {launcher} {shlex.join(args)}"]
    return lambda: subprocess.check_output(argv, cwd=world.repo, env=world.env)


@contextlib.contextmanager
def released(version: str) -> Iterator[Path]:
    """The file of an earlier release."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "archie.py")
        path.write_bytes(subprocess.check_output(["git", "show", f"{RELEASES[version]}:archie.py"]))
        yield path


def assert_no_errors(world: World) -> None:
    swallowed = world.take_log()
    assert not swallowed, swallowed


def read_call(world: World, name: str = "src/a.py") -> Json:
    path = world.repo / name
    text = path.read_text()
    lines = text.count("\n") + 1
    file = {"content": text, "startLine": 1, "numLines": lines, "totalLines": lines}
    return {
        "tool_name": "Read",
        "tool_input": {"file_path": str(path)},
        "tool_response": {"file": file},
        "duration_ms": 3,
    }


def bash_call(line: str) -> Json:
    return {"tool_name": "Bash", "tool_input": {"command": line}, "tool_response": {"stdout": "ok"}}


def megabytes(pid: int) -> float:
    """A process's peak resident memory."""
    status = Path(f"/proc/{pid}/status").read_text()
    kilobytes = status.partition("VmHWM:")[2].split()[0]
    return int(kilobytes) / 1024


def prose(length: int) -> str:
    """Software words, a few of them common and most of them rare."""
    return " ".join(RANDOM.choices(WORDS, cum_weights=WEIGHTS, k=length))


def element(number: int) -> Json:
    return {
        "name": f"Part{number}",
        "paths": [f"p{number}/"],
        "description": prose(8),
        "uses": [f"Part{number // 2}"],
    }


def rule(number: int) -> Json:
    """Rules of each kind in turn, none of which the files break."""
    checks = [
        {"forbid_import": f"banned{number}"},
        {"forbid_pattern": rf"\bbanned_{number}\s*\("},
        {"forbid_dependency": f"Part{number}"},
        {"require_pattern": rf"^def \w{{1,{number}}}"},
        {"file_name": rf"^[a-z_0-9]{{1,{number + 20}}}\.py$"},
    ]
    return {"title": f"Rule {number}", "severity": "critical", **checks[number % len(checks)]}


def model_files(elements: int, rules: int) -> dict[str, str]:
    source = "import os\nfrom p0 import m\n"
    for number in range(50):
        source += f"\n\ndef f{number}(x):\n    return x + {number}\n"
    files = {f"p{number}/m.py": source for number in range(elements)}
    model = {
        "elements": [element(number) for number in range(elements)],
        "rules": [rule(number) for number in range(rules)],
    }
    files[".archie.json"] = json.dumps(model)
    return files


def large_checkout() -> dict[str, str]:
    return {f"p{n % 30}/c{n % 300}/f{n}.py": f"import p{n % 7}.c{n % 7}\n" for n in range(30_000)}


def editing(world: World, name: str) -> Job:
    """A job that changes a file a little, and runs the hook that follows an edit."""
    path = world.repo / name
    numbers = itertools.count()

    def job() -> None:
        before = path.read_text()
        line = f"x{next(numbers)} = 1\n"
        path.write_text(before + line)
        swap = {"file_path": str(path), "old_string": before, "new_string": before + line}
        call: Json = {
            "tool_name": "Edit",
            "tool_input": swap,
            "tool_response": {"originalFile": before},
        }
        hook(world, "hook", "PostToolUse", **call)()

    return job


def snapshot_takers(world: World) -> int:
    """The processes that are asking git for this world's dirty files."""
    wanted = f"{world.repo}\0status\0".encode()
    takers = 0
    for command_line in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            takers += wanted in command_line.read_bytes()
    return takers


def record(world: World, session: str, event: str, **fields: object) -> None:
    """One event, recorded in this process, which is faster than through the printed hook."""
    os.environ["ARCHIE_HOME"] = str(world.state)
    feed = json.dumps(Agent(world, id=session).payload(event, **fields)).encode()
    request = archie.Request("hook", "claude", time.time(), {}, feed, keeps=True)
    local.record(request)
