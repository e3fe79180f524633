"""Archie's speed and memory targets, as ratios measured in one run.

usage: bench.py [GROUP...]

The commands being compared take turns, and each figure is a ratio of medians. Hooks run as a harness runs them,
through `sh -c`; the baseline is a bare `python -IS -c pass`, with no shell. Exits 1 if a target is missed.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import random
import re
import shlex
import statistics
import subprocess
import sys
import time
import uuid
from collections.abc import Callable
from pathlib import Path

import archie
from world import Json, World

ARCHIE = Path(__file__).resolve().parent.parent / "archie.py"
PYTHON = os.path.realpath(sys.executable)
Job = Callable[[], object]
RANDOM = random.Random(0)
WORDS = RANDOM.sample(KNOWN := sorted(set(re.findall("[a-z]{4,}", archie.THESAURUS))), len(KNOWN))
WEIGHTS = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(WORDS))))
missed: list[str] = []


def report(name: str, figure: float, target: float | None, unit: str = "x") -> None:
    verdict = (
        "" if target is None else f"(at most {target:g})" + (" MISSED" if figure > target else "")
    )
    missed.extend([name] if target is not None and figure > target else [])
    print(f"{name:<76}{figure:9.2f} {unit:<3}{verdict}", flush=True)


def baseline() -> None:
    subprocess.run([PYTHON, "-IS", "-c", "pass"], input=b"", capture_output=True, check=True)


def compare(
    name: str,
    job: Job,
    target: float | None,
    base: Job = baseline,
    rounds: int = 100,
    tidy: Job = dict,
) -> None:
    """Report `job` against `base`. `tidy` runs after each job, off the clock."""
    times: tuple[list[float], list[float]] = ([], [])
    for _ in range(rounds + 2):
        for each, samples in zip((job, base), times):
            began = time.perf_counter()
            each()
            samples.append(time.perf_counter() - began)
            if each is job:
                tidy()
    report(name, statistics.median(times[0][2:]) / statistics.median(times[1][2:]), target)


def hook(world: World, verb: str, event: str, session: str = "bench", **fields: object) -> Job:
    """A job that runs the printed command for one event, as a new call each time, and expects silence."""
    lines = [entry["command"] for group in world.hooks[event] for entry in group["hooks"]]
    line = next(line for line in lines if f" {verb} claude" in line)
    payload = {"session_id": session, "cwd": str(world.repo), "hook_event_name": event, **fields}

    def job() -> None:
        call = {"tool_use_id": uuid.uuid4().hex} if "tool_name" in fields else {}
        feed = json.dumps({**payload, **call}).encode()
        done = subprocess.run(
            ["/bin/sh", "-c", line], input=feed, env=world.env, capture_output=True, check=True
        )
        assert not done.stdout, done.stdout

    return job


def read_call(world: World, name: str = "src/a.py") -> Json:
    text = (world.repo / name).read_text()
    file = {
        "content": text,
        "startLine": 1,
        "numLines": text.count("\n") + 1,
        "totalLines": text.count("\n") + 1,
    }
    given = {"file_path": str(world.repo / name)}
    return {
        "tool_name": "Read",
        "tool_input": given,
        "tool_response": {"file": file},
        "duration_ms": 3,
    }


def bash_call(command: str) -> Json:
    return {
        "tool_name": "Bash",
        "tool_input": {"command": command},
        "tool_response": {"stdout": "ok"},
    }


def bench_hook() -> None:
    for server, way, target in ((True, "with the server", 1.7), (False, "through the spool", 3.5)):
        with World(ARCHIE, server=server) as world:
            compare(
                f"hook, a read, {way}",
                hook(world, "hook", "PostToolUse", **read_call(world)),
                target,
            )
            shell = bash_call("sed -n '1,40p' src/a.py && make test 2>&1 | tail -n 5")
            compare(
                f"hook, a shell command, {way}", hook(world, "hook", "PostToolUse", **shell), target
            )
            assert world.ask("status")["sessions"][0]["events"] == 204


def command(world: World, *args: str) -> Job:
    """A job that runs a command from cached bytecode, so that compiling the file does not hide what it costs."""
    line = f"exec {archie.launcher()} {shlex.join(args)}"
    return lambda: subprocess.run(
        ["/bin/sh", "-c", line], cwd=world.repo, env=world.env, capture_output=True, check=True
    )


def megabytes(pid: int) -> float:
    """A process's peak resident memory."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


class Mcp:
    """An MCP server, started by the entry that `init` writes."""

    def __init__(self, world: World, *instead: str) -> None:
        entry = archie.mcp_entry(portable=False)
        argv, pipe = instead or [entry["command"], *entry["args"]], subprocess.PIPE
        self.process = subprocess.Popen(
            argv, cwd=world.repo, env=world.env, stdin=pipe, stdout=pipe
        )

    def ask(self, method: str, **params: object) -> Json:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params}).encode() + b"\n"
        )
        self.process.stdin.flush()
        result: Json = json.loads(self.process.stdout.readline())["result"]
        return result

    def call(self, name: str, **arguments: object) -> str:
        result = self.ask("tools/call", name=name, arguments=arguments)
        assert not result["isError"], result
        return str(result["content"][0]["text"])


def model_files(elements: int, rules: int = 0) -> dict[str, str]:
    parts = [
        {
            "name": f"Part{n}",
            "paths": [f"p{n}/"],
            "description": prose(8),
            "uses": [f"Part{n // 2}"],
        }
        for n in range(elements)
    ]
    checks: list[Callable[[int], Json]] = [
        lambda n: {"forbid_import": [f"banned{n}"]},
        lambda n: {"forbid_pattern": rf"\bbanned_{n}\s*\("},
        lambda n: {"forbid_dependency": [f"Part{n}"]},
        lambda n: {"require_pattern": rf"^def \w{{1,{n}}}"},
        lambda n: {"file_name": rf"^[a-z_0-9]{{1,{n + 20}}}\.py$"},
    ]
    listed = [
        {"title": f"Rule {n}", "severity": "critical", **checks[n % 5](n)} for n in range(rules)
    ]
    source = "import os\nfrom p0 import m\n" + "".join(
        f"\n\ndef f{n}(x):\n    return x + {n}\n" for n in range(50)
    )
    return {".archie.json": json.dumps({"elements": parts, "rules": listed})} | {
        f"p{n}/m.py": source for n in range(elements)
    }


def prose(length: int) -> str:
    """Software words, a few of them common and most of them rare."""
    return " ".join(RANDOM.choices(WORDS, cum_weights=WEIGHTS, k=length))


def bench_guard() -> None:
    for server, way, target in ((True, "with the server", 3), (False, "without it", 9)):
        with World(ARCHIE, server=server, guard=True, files=model_files(200, rules=50)) as world:
            time.sleep(0.1)
            hook(
                world,
                "hook",
                "PostToolUse",
                **bash_call("cat " + " ".join(f"p{n}/m.py" for n in range(200))),
            )()
            assert world.ask("drift")["checked"] == 200
            edit = {
                "file_path": str(world.repo / "p0/m.py"),
                "old_string": "x + 7",
                "new_string": "x - 7",
            }
            job = hook(world, "guard", "PreToolUse", tool_name="Edit", tool_input=edit)
            compare(f"guard, a clean edit, 50 rules and 200 supported files, {way}", job, target)
            if not server:
                compare(
                    "guard, a command without git",
                    hook(world, "guard", "PreToolUse", **bash_call("make")),
                    1.7,
                )
            assert not (world.home / ".agentworth/archie.log").exists()


def bench_work() -> None:
    with World(ARCHIE, server=False, files=model_files(200, rules=10)) as world:
        servers: list[Mcp] = []

        def first_reply(*argv: str) -> None:
            servers.append(Mcp(world, *argv))
            servers[-1].ask("initialize")

        as_script = functools.partial(first_reply, PYTHON, str(ARCHIE), "mcp")
        compare(
            "MCP, first reply from `python archie.py mcp`, which compiles the file",
            as_script,
            None,
            rounds=20,
        )
        compare("MCP, first reply", first_reply, 15, rounds=20)
        mcp = servers.pop()
        for server in servers:
            server.process.communicate()
        for n in range(50):  # each held by a live agent
            hook(
                world, "hook", "PostToolUse", session=f"agent{n}", **bash_call(f"touch p{n}/m.py")
            )()
            mcp.ask(
                "tools/call",
                name="start_work_session",
                arguments={"task": prose(6), "elements": [f"Part{n}"]},
                _meta={"sessionId": f"agent{n}"},
            )
        opened: list[str] = []

        def start() -> None:
            opened.extend(
                re.findall(r"w-\w+", mcp.call("start_work_session", task=f"Fix Part7 {prose(4)}"))[
                    :1
                ]
            )

        def tidy() -> None:
            mcp.call("finish_work_session", sessionId=opened.pop(), summary=prose(12))

        compare("MCP start_work_session, 200 elements and 50 live leases", start, 2, tidy=tidy)
        assert len(world.ask("lease", "list")["sessions"]) == 50
        report("MCP server, resident", megabytes(mcp.process.pid), 40, "MB")
        report("MCP tool list", len(json.dumps(mcp.ask("tools/list"))) / 1000, 10, "KB")
        mcp.process.communicate()


def bench_memory() -> None:
    with World(ARCHIE, server=False) as world:
        lines = (json.dumps({"title": prose(4), "content": prose(25)}) for _ in range(10_000))
        (world.root / "memory.jsonl").write_text("\n".join(lines))
        assert world.ask("memory", "import", str(world.root / "memory.jsonl"))["imported"] == 10_000
        mcp = Mcp(world)
        compare("MCP recall among 10,000 memories", lambda: mcp.call("recall", query=prose(4)), 3)
        compare(
            "MCP remember among 10,000 memories",
            lambda: mcp.call("remember", title=prose(4), content=prose(25)),
            3,
        )
        mcp.process.communicate()


def bench_checkout() -> None:
    files = {f"p{n % 30}/c{n % 300}/f{n}.py": f"import p{n % 7}.c{n % 7}\n" for n in range(30_000)}
    with World(ARCHIE, server=True, files=files) as large, World(ARCHIE, server=False) as tiny:
        time.sleep(1)
        large.shell(
            "git status && echo x >> p0/c0/f0.py"
        )  # an index that trusts its time stamps, as in daily use
        gates = [command(world, "gate", "Fix c7 and the docs") for world in (large, tiny)]
        compare("gate, 30,000 files against 5", gates[0], 3, gates[1], rounds=20)
        stop = hook(large, "hook", "Stop")
        compare(
            "Stop hook, 30,000 files, with the server",
            stop,
            2.5,
            rounds=30,
            tidy=lambda: time.sleep(0.3),
        )
        os.environ["ARCHIE_HOME"] = str(large.home / ".agentworth")
        event = archie.Event(
            id="e", session="bench", kind="stop", at=time.time(), root=str(large.repo)
        )
        status = ["git", "-C", str(large.repo), "status"]
        compare(
            "snapshot, 30,000 files, against git status",
            lambda: archie.take_snapshot(event),
            1.5,
            lambda: subprocess.run(status, capture_output=True),
            rounds=20,
        )


def spool_history(world: World, events: int) -> None:
    """Past sessions of 1,000 events each, which read, edit and run commands on the checkout's own files."""
    spool, began = world.home / ".agentworth/spool", time.time() - 3600 - events
    spool.mkdir(parents=True, exist_ok=True)
    paths, root = [str(path) for path in world.repo.glob("p*/m.py")], str(world.repo)
    for first in range(0, events, 1000):
        session, lines = str(uuid.uuid4()), []
        for n in range(1000):
            at, turn, tool = began + first + n, n // 2, ("Read", "Edit", "Bash")[n // 2 % 3]
            event = archie.Event(
                v=1,
                id=f"{RANDOM.getrandbits(80):020x}",
                session=session,
                harness="claude",
                pid=1,
                at=at,
            )
            event.cwd = event.root = root
            event.kind, event.tool, event.call = (
                ("open", "close")[n % 2],
                tool,
                f"toolu_{session[:18]}{turn:06}",
            )
            digest = f"{RANDOM.getrandbits(256):064x}"
            if tool == "Bash":
                event.shell, event.programs, event.anywhere = True, ["make"], {root: "make"}
            elif n % 2:
                seen = archie.Sighting(
                    path=RANDOM.choice(paths), role=tool.lower(), at=at, ctime=at, size=900
                )
                event.sightings = [seen.but(digest=digest, text=digest[:16])]
            lines.append((event if n < 999 else event.but(kind="end", call="")).dumps())
        (spool / f"{session}.jsonl").write_text("\n".join(lines) + "\n")


def scan(world: World) -> tuple[float, float]:
    """A scan's processor seconds and peak megabytes."""
    process = subprocess.Popen([PYTHON, ARCHIE, "scan"], env=world.env, stdout=subprocess.DEVNULL)
    peak = 0.0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(IndexError):  # it has just exited
            peak = megabytes(process.pid)
        time.sleep(0.1)
    return ended[2].ru_utime + ended[2].ru_stime, peak


def bench_history() -> None:
    options: Json = {"server": False, "guard": True, "files": model_files(20, rules=5)}
    with World(ARCHIE, **options) as large, World(ARCHIE, **options) as small:
        spool_history(large, 1_000_000)
        spool_history(small, 100_000)
        (slow, peak), (quick, _) = scan(large), scan(small)
        report(
            "scan, processor time for each event, 1,000,000 against 100,000", slow / quick / 10, 1.5
        )
        report("scan of 1,000,000 events, resident", peak, 100, "MB")
        database = large.home / ".agentworth/archie.db"
        report("stored for each event", database.stat().st_size / 1e6, None, "B")
        jobs = []
        for world in (large, small):
            world.archie("serve", "--detach")
            world.server, a, b = True, world.agent(), world.agent()
            a.bash("cat p*/m.py")
            b.bash("sed -i s/os/re/ p1/m.py")
            edit = {"file_path": "p0/m.py", "old_string": "x + 7", "new_string": "x - 7"}
            a.fire("UserPromptSubmit", prompt="Go on.")
            jobs.append(
                {
                    "hook": hook(world, "hook", "PostToolUse", b.id, **read_call(world, "p0/m.py")),
                    "guard": hook(
                        world, "guard", "PreToolUse", a.id, tool_name="Edit", tool_input=edit
                    ),
                    "status": command(world, "status"),
                    "drift": command(world, "drift", a.id),
                    "gate": command(world, "gate", "Fix Part1"),
                }
            )
        for name in jobs[0]:
            compare(
                f"{name}, 1,000,000 stored events against 100,000",
                jobs[0][name],
                1.5,
                jobs[1][name],
                rounds=30,
            )
        small.archie("scan", "--prune", "0.01")
        report(
            "database after a prune of 100,000 events",
            (small.home / ".agentworth/archie.db").stat().st_size / 1e6,
            1,
            "MB",
        )


if __name__ == "__main__":
    groups = {name[6:]: job for name, job in globals().items() if name.startswith("bench_")}
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for group in sys.argv[1:] or groups:
        groups[group]()
    sys.exit(f"Missed: {'; '.join(missed)}" if missed else 0)
