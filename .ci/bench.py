"""Archie's speed and memory targets, as ratios measured in one run.

usage: bench.py [GROUP...]

The commands being compared take turns, and each figure is a ratio of medians. Hooks run as a
harness runs them, through `sh -c`. The baseline is a bare `python -IS -c pass`, with no shell.
Exits 1 if a target is missed.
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
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import archie
import local
import losses
import set_ups
from crowd import crowded_world, folders, running_console
from world import Agent, Json, World, git_daemon, tool_call, wait_for

Job = Callable[[], object]

ARCHIE = Path(__file__).resolve().parent.parent / "archie.py"
PYTHON = os.path.realpath(sys.executable)
RELEASES = {"0.2.0": "c9c7fa4", "0.3.0": "bce9a41"}  # that some costs are compared with
WARM_UP = 2  # rounds that are not counted
RANDOM = random.Random(0)
KNOWN_WORDS = sorted(set(re.findall("[a-z]{4,}", archie.THESAURUS)))
WORDS = RANDOM.sample(KNOWN_WORDS, len(KNOWN_WORDS))
WEIGHTS = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(WORDS))))
CLEAN_EDIT = {"file_path": "p0/m.py", "old_string": "x + 7", "new_string": "x - 7"}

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


class Mcp:
    """An MCP server, started by `argv` or else by the entry that `init` writes."""

    def __init__(self, world: World, *argv: str) -> None:
        if not argv:
            entry = archie.mcp_entry(portable=False)
            argv = (entry["command"], *entry["args"])
        self.process = subprocess.Popen(
            argv, cwd=world.repo, env=world.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def ask(self, method: str, **params: object) -> Json:
        assert self.process.stdin
        assert self.process.stdout
        message = json.dumps({"id": 1, "method": method, "params": params})
        self.process.stdin.write(message.encode() + b"\n")
        self.process.stdin.flush()
        result: Json = json.loads(self.process.stdout.readline())["result"]
        return result

    def call(self, name: str, **arguments: object) -> str:
        result = self.ask("tools/call", name=name, arguments=arguments)
        assert not result["isError"], result
        return str(result["content"][0]["text"])

    def close(self) -> None:
        self.process.communicate()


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


def bench_hook() -> None:
    line = "sed -n '1,40p' src/a.py && make test 2>&1 | tail -n 5"
    for server, way, target in ((True, "with the server", 1.7), (False, "through the spool", 3.5)):
        with World(ARCHIE, server=server) as world:
            read = hook(world, "hook", "PostToolUse", **read_call(world))
            compare(f"hook, a read, {way}", read, target)
            shell = hook(world, "hook", "PostToolUse", **bash_call(line))
            compare(f"hook, a shell command, {way}", shell, target)
            assert world.ask("status")["sessions"][0]["events"] == 2 * (WARM_UP + 100)


def bench_plugin() -> None:
    with World(ARCHIE, server=True) as world:
        pasted = hook(world, "hook", "PostToolUse", **read_call(world))
        os.environ["ARCHIE_HOME"] = str(world.state)
        archie.place_copy()
        archie.write_plugin(archie.DEFAULT_HARNESS, guard=True, keep=True)
        del os.environ["ARCHIE_HOME"]
        hooks = world.state / "plugin/claude" / archie.PLUGIN_HOOKS
        world.hooks = json.loads(hooks.read_text())["hooks"]
        plugged = hook(world, "hook", "PostToolUse", **read_call(world))
        compare("hook, through the plugin against pasted settings", plugged, 1.05, pasted, 300)
        assert world.ask("status")["sessions"][0]["events"] == 2 * (WARM_UP + 300)


def bench_guard() -> None:
    for server, way, target in ((True, "with the server", 3), (False, "without it", 9)):
        with World(ARCHIE, server=server, guard=True, files=model_files(200, rules=50)) as world:
            time.sleep(0.1)  # a file that is read just after its last write is hashed every time
            names = " ".join(f"p{number}/m.py" for number in range(200))
            read_all = hook(world, "hook", "PostToolUse", **bash_call(f"cat {names}"))
            read_all()
            assert world.ask("drift")["checked"] == 200
            edit = hook(world, "guard", "PreToolUse", tool_name="Edit", tool_input=CLEAN_EDIT)
            compare(f"guard, a clean edit, 50 rules and 200 supported files, {way}", edit, target)
            if not server:
                make = hook(world, "guard", "PreToolUse", **bash_call("make"))
                compare("guard, a command that discards nothing", make, 1.7)
            assert_no_errors(world)


def compare_first_reply(name: str, target: float | None, world: World, *argv: str) -> None:
    servers: list[Mcp] = []

    def start() -> None:
        servers.append(Mcp(world, *argv))
        servers[-1].ask("initialize")

    compare(name, start, target, rounds=20)
    for server in servers:
        server.close()


def lease_to_live_agent(world: World, mcp: Mcp, number: int) -> None:
    session = f"agent{number}"
    touch = hook(world, "hook", "PostToolUse", session, **bash_call(f"touch p{number}/m.py"))
    touch()
    task = {"task": prose(6), "elements": [f"Part{number}"]}
    mcp.ask("tools/call", name="start_work_session", arguments=task, _meta={"sessionId": session})


def bench_work() -> None:
    with World(ARCHIE, server=False, files=model_files(200, rules=10)) as world:
        name = "MCP, first reply from `python archie.py mcp`, which compiles the file"
        compare_first_reply(name, None, world, PYTHON, str(ARCHIE), "mcp")
        compare_first_reply("MCP, first reply", 15, world)

        mcp = Mcp(world)
        for number in range(50):
            lease_to_live_agent(world, mcp, number)
        briefings = []

        def start() -> None:
            briefings.append(mcp.call("start_work_session", task=f"Fix Part7 {prose(4)}"))

        def finish() -> None:
            work = re.findall(r"w-\w+", briefings.pop())[0]
            mcp.call("finish_work_session", sessionId=work, summary=prose(12))

        compare("MCP start_work_session, 200 elements and 50 live leases", start, 2, tidy=finish)
        assert len(world.ask("lease", "list")["sessions"]) == 50
        report("MCP server, resident", megabytes(mcp.process.pid), 40, "MB")
        report("MCP tool list", len(json.dumps(mcp.ask("tools/list"))) / 1000, 10, "KB")
        mcp.close()


def bench_memory() -> None:
    with World(ARCHIE, server=False) as world:
        export = world.root / "memory.jsonl"
        lines = [json.dumps({"title": prose(4), "content": prose(25)}) for _ in range(10_000)]
        export.write_text("\n".join(lines))
        assert world.ask("memory", "import", str(export))["imported"] == 10_000
        mcp = Mcp(world)

        def remember() -> None:
            mcp.call("remember", title=prose(4), content=prose(25))

        compare("MCP recall among 10,000 memories", lambda: mcp.call("recall", query=prose(4)), 3)
        compare("MCP remember among 10,000 memories", remember, 3)
        mcp.close()


def bench_checkout() -> None:
    files = large_checkout()
    with World(ARCHIE, server=True, files=files) as large, World(ARCHIE, server=False) as tiny:
        # As in daily use, the index is old enough for git to trust its time stamps.
        time.sleep(1)
        large.shell("git status && echo x >> p0/c0/f0.py")

        large_gate = command(large, "gate", "Speed up parse_order in c7, and the docs")
        tiny_gate = command(tiny, "gate", "Speed up parse_order in c7, and the docs")
        tiny_gate()  # it compiles the bytecode
        command(large, "status")()
        report("gate, 30,000 files, the first time", seconds_for(large_gate), 15, "s")
        compare("gate, 30,000 files against 5", large_gate, 2, tiny_gate, rounds=20)

        stop = hook(large, "hook", "Stop")
        settle = functools.partial(time.sleep, 0.3)
        compare("Stop hook, 30,000 files, with the server", stop, 2.5, rounds=30, tidy=settle)

        os.environ["ARCHIE_HOME"] = str(large.state)
        root = str(large.repo)
        event = archie.Event(id="e", session="bench", kind="stop", at=time.time(), root=root)
        snapshot = functools.partial(archie.take_snapshot, event)
        status = functools.partial(subprocess.check_output, ["git", "-C", root, "status"])
        compare("snapshot, 30,000 files, against git status", snapshot, 1.5, status, rounds=20)


def past_event(session: str, number: int, at: float, root: str, paths: list[str]) -> Json:
    """A line of the first spool format. Calls open and close, and take turns at three tools."""
    call, closes = divmod(number, 2)
    tool = ("Read", "Edit", "Bash")[call % 3]
    event = {
        "v": 1,
        "id": f"{RANDOM.getrandbits(80):020x}",
        "session": session,
        "harness": "claude",
        "pid": 1,
        "at": at,
        "cwd": root,
        "root": root,
        "kind": "close" if closes else "open",
        "tool": tool,
        "call": f"toolu_{session[:18]}{call:06}",
    }
    if tool == "Bash":
        event.update(shell=True, programs=["make"], anywhere={root: "make"})
    elif closes:
        digest = f"{RANDOM.getrandbits(256):064x}"
        seen = {"path": RANDOM.choice(paths), "role": tool.lower(), "at": at, "ctime": at}
        event["sightings"] = [{**seen, "size": 900, "digest": digest, "text": digest[:16]}]
    return event


def spool_history(world: World, total: int) -> None:
    """Past sessions of 1,000 events each, on the checkout's own files."""
    spool = world.state / "spool"
    spool.mkdir(parents=True, exist_ok=True)
    root = str(world.repo)
    paths = [str(path) for path in world.repo.glob("p*/m.py")]
    began = time.time() - 3600 - total
    for first in range(0, total, 1000):
        session = str(uuid.uuid4())
        events = [past_event(session, n, began + first + n, root, paths) for n in range(1000)]
        events[-1].update(kind="end", call="")
        lines = [json.dumps(event, separators=(",", ":")) + "\n" for event in events]
        (spool / f"{session}.jsonl").write_text("".join(lines))


def scan(world: World) -> tuple[float, float]:
    """A scan's processor seconds and peak megabytes."""
    process = subprocess.Popen([PYTHON, ARCHIE, "scan"], env=world.env, stdout=subprocess.DEVNULL)
    peak = 0.0
    while True:
        ended, _, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            return usage.ru_utime + usage.ru_stime, peak
        with contextlib.suppress(IndexError):  # it has just exited
            peak = megabytes(process.pid)
        time.sleep(0.1)


def database_size(world: World) -> int:
    return (world.state / "archie.db").stat().st_size


def daily_jobs(world: World) -> dict[str, Job]:
    """What two live agents do, one of whom has changed a file that the other read."""
    world.archie("serve", "--detach")
    reader = world.agent()
    writer = world.agent()
    reader.bash("cat p*/m.py")
    writer.bash("sed -i s/os/re/ p1/m.py")
    reader.fire("UserPromptSubmit", prompt="Go on.")
    edit: Json = {"tool_name": "Edit", "tool_input": CLEAN_EDIT}
    return {
        "hook": hook(world, "hook", "PostToolUse", writer.id, **read_call(world, "p0/m.py")),
        "guard": hook(world, "guard", "PreToolUse", reader.id, **edit),
        "status": command(world, "status"),
        "drift": command(world, "drift", reader.id),
        "gate": command(world, "gate", "Fix Part1"),
    }


def bench_history() -> None:
    options: Json = {"server": False, "guard": True, "files": model_files(20, rules=5)}
    with World(ARCHIE, **options) as large, World(ARCHIE, **options) as small:
        spool_history(large, 1_000_000)
        spool_history(small, 100_000)
        large_seconds, peak = scan(large)
        small_seconds, _ = scan(small)
        growth = large_seconds / small_seconds / 10
        report("scan, processor time for each event, 1,000,000 against 100,000", growth, 1.5)
        report("scan of 1,000,000 events, resident", peak, 100, "MB")
        report("stored for each event", database_size(large) / 1_000_000, None, "B")

        large_jobs = daily_jobs(large)
        small_jobs = daily_jobs(small)
        for name, job in large_jobs.items():
            title = f"{name}, 1,000,000 stored events against 100,000"
            compare(title, job, 1.5, small_jobs[name], rounds=30)

        small.archie("scan", "--prune", "0.01")
        report("database after a prune of 100,000 events", database_size(small) / 1e6, 1, "MB")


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


def busy_agents(world: World) -> None:
    """Ten agents whose every command calls for a snapshot."""
    most = 0

    def work(session: str) -> None:
        for _ in range(30):
            hook(world, "hook", "PostToolUse", session, **bash_call("./generate"))()

    with ThreadPoolExecutor(10) as pool:
        agents = [pool.submit(work, f"busy{number}") for number in range(10)]
        while not all(agent.done() for agent in agents):
            most = max(most, snapshot_takers(world))
    began = time.perf_counter()
    wait_for(lambda: not any(world.state.glob("checkouts/*/wanted")), "the last snapshot")
    lag = (time.perf_counter() - began) / seconds_for(lambda: world.shell("git status"))
    report("snapshots at once, under ten busy agents", most, 1, "")
    report("the last snapshot's start after their last command, against git status", lag, 10)


def bench_protection() -> None:
    settle = functools.partial(time.sleep, 0.3)
    for server in (True, False):
        with World(ARCHIE, server=server, guard=True, files=large_checkout()) as world:
            time.sleep(1)
            world.shell("git status")
            hook(world, "hook", "SessionStart")()
            status = functools.partial(world.shell, "git status")

            def measure(name: str, job: Job, target: float, server: bool = server) -> None:
                title = f"{name}, 30,000 files, {'with the server' if server else 'without it'}"
                compare(title, job, target if server else None, rounds=30, tidy=settle)

            measure("hook after an edit, keeping it", editing(world, "p0/c0/f0.py"), 1.5)
            script = hook(world, "hook", "PostToolUse", **bash_call("./generate"))
            measure("hook after a command that may write", script, 1.5)
            assert len(world.ask("versions", "p0/c0/f0.py")["versions"]) == WARM_UP + 30
            for line, target in (("git status && make", 1.5), ("rm p0/c0/f0.py", 4)):
                measure(
                    f"guard, `{line}`",
                    hook(world, "guard", "PreToolUse", **bash_call(line)),
                    target,
                )
            reset = hook(world, "guard", "PreToolUse", **bash_call("git reset --hard"))
            allowance = 4 + 1.5 * ratio_of(status, baseline, rounds=10)
            measure("guard, `git reset --hard`", reset, round(allowance, 1))
            if server:
                busy_agents(world)
            assert_no_errors(world)


def reset_in(world: World, set_up: str) -> Job:
    """The Guard on `git reset --hard`, over a change to a file with 80 recent commits."""
    world.shell(set_ups.SIGNED)
    world.shell(f"git config commit.gpgSign {set_up == 'signed'}")
    world.shell(f"git config log.showSignature {set_up == 'signed'}")
    world.shell("for n in {1..80}; do echo $n >> src/b.py; git commit -qam $n; done")
    if set_up == "partial":
        world.shell(set_ups.PARTIAL_CLONE)
    agent = world.agent()
    agent.edit("src/b.py", "B = 1", "B = 2")
    assert world.agent().verdict("git reset --hard") == "denied"
    return hook(world, "guard", "PreToolUse", agent.id, **bash_call("git reset --hard"))


def bench_set_ups() -> None:
    guarded = functools.partial(World, ARCHIE, server=True, guard=True)
    for set_up, where in (("partial", "in a partial clone"), ("signed", "with signed commits")):
        with guarded() as plain, guarded() as world:
            title = f"guard, `git reset --hard`, {where}, against a plain clone"
            compare(title, reset_in(world, set_up), 1.2, reset_in(plain, "plain"), rounds=40)
            assert_no_errors(world)


def bench_room() -> None:
    source = "".join(ARCHIE.read_text().splitlines(keepends=True)[1000:1300])
    files = {f"m{number}.py": source for number in range(50)}
    with World(ARCHIE, server=True, files=files) as world:
        jobs = [editing(world, name) for name in files]
        for job in jobs * 20:
            job()
        wait_for(lambda: len(list(world.state.glob("versions/**/m*.py/*"))) == 1000, "the copies")
        blocks = sum(path.stat().st_blocks for path in (world.state / "versions").rglob("*"))
        title = f"on disk, 1,000 edits of 50 files of {len(source) / 1000:.0f} KB"
        report(title, blocks * 512 / 1e6, None, "MB")


def rescue_jobs(world: World) -> dict[str, tuple[Job, Job]]:
    """Commands on one agent's one file, each with what readies the checkout for it again."""
    path = world.repo / "src/b.py"
    numbers = itertools.count()

    def edit() -> None:
        path.write_text(f"{path.read_text()}x{next(numbers)} = 1\n")
        record(world, "a", "PostToolUse", **tool_call("Edit", {"file_path": str(path)}))
        world.tick()

    def lose() -> None:
        edit()
        command(world, "undo", "a")()

    record(world, "a", "SessionStart")
    script = tool_call("Bash", {"command": "./generate"})  # it may have written any file
    record(world, "a", "PreToolUse", **script)
    record(world, "a", "PostToolUse", **script)
    return {
        "diff ID": (command(world, "diff", "a"), edit),
        "lost": (command(world, "lost"), lose),
        "restore": (command(world, "restore"), lose),
        "commit": (command(world, "commit", "a", "-m", "x"), edit),
    }


def peak_megabytes(world: World, *args: str) -> float:
    argv = ["/bin/sh", "-c", f"exec {archie.launcher()} {shlex.join(args)}"]
    child = "os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:])"
    measure = f"import os, sys; print(os.wait4({child}, 0)[2].ru_maxrss)"
    printed = subprocess.check_output(
        [PYTHON, "-IS", "-c", measure, *argv], cwd=world.repo, env=world.env
    )
    return int(printed.split()[-1]) / 1024


def bench_clutter() -> None:
    with World(ARCHIE, server=False) as crowded, World(ARCHIE, server=False) as tidy:
        crowded.save({f"data/d{n // 50}/f{n}.py": f"x = {n}\n" for n in range(20_000)})
        time.sleep(1)
        status = functools.partial(crowded.shell, "git status -uall")
        tidy_jobs = rescue_jobs(tidy)
        for name, (job, prepare) in rescue_jobs(crowded).items():
            tidy_job, prepare_tidy = tidy_jobs[name]
            times = []
            for _ in range(WARM_UP + 25):
                prepare()
                prepare_tidy()
                times.append([seconds_for(each) for each in (job, tidy_job, status)])
            beside, without, asking = map(statistics.median, zip(*times[WARM_UP:]))
            title = f"{name} beside 20,000 untracked files, less git status, against none"
            report(title, (beside - asking) / without, 2)

    with World(ARCHIE, server=False) as large, World(ARCHIE, server=False) as small:
        large.shell("truncate -s 2G big; echo x >> src/b.py")
        small.shell("echo x >> src/b.py")
        title = "diff outside beside a 2 GB file against none"
        jobs = [command(world, "diff", "outside") for world in (large, small)]
        compare(f"{title}, time", jobs[0], 2, jobs[1], rounds=10)
        peaks = [peak_megabytes(world, "diff", "outside") for world in (large, small)]
        report(f"{title}, memory", peaks[0] / peaks[1], 2)


def bench_rival() -> None:
    """cc-safety-net, which goes by a command's words alone, on the commands of losses.py."""
    program = shutil.which("cc-safety-net")
    if not program:
        print("cc-safety-net is not on PATH, so it is not compared")
        return

    def ask_rival(world: World, line: str) -> bool:
        payload = Agent(world).payload("PreToolUse", **tool_call("Bash", {"command": line}))
        argv = [program, "hook", "--claude-code"]
        options: Json = {"cwd": world.repo, "env": world.env, "text": True}
        return "deny" in subprocess.check_output(argv, input=json.dumps(payload), **options)

    stopped: Counter[tuple[str, bool]] = Counter()
    with World(ARCHIE, server=True, guard=True, files=losses.FILES) as world:
        caller = losses.prepare(world, "agent")
        for line in losses.COMMANDS:
            is_harmful = losses.destroys(world, line)
            shutil.rmtree(world.root / "copy")
            stopped["all", is_harmful] += 1
            stopped["Archie", is_harmful] += caller.guard("Bash", command=line).startswith("deny")
            stopped["cc-safety-net", is_harmful] += ask_rival(world, line)
        for line in ("git status", "git reset --hard"):
            ours = functools.partial(caller.guard, "Bash", command=line)
            compare(f"Archie on `{line}`", ours, None, rounds=20)
            theirs = functools.partial(ask_rival, world, line)
            compare(f"cc-safety-net on `{line}`", theirs, None, rounds=20)
    for name in ("Archie", "cc-safety-net"):
        for is_harmful, kind in ((True, "that destroy another's work"), (False, "that do not")):
            title = f"{name} stops, of {stopped['all', is_harmful]} commands {kind}"
            report(title, stopped[name, is_harmful], None, "")


def record(world: World, session: str, event: str, **fields: object) -> None:
    """One event, recorded in this process, which is faster than through the printed hook."""
    os.environ["ARCHIE_HOME"] = str(world.state)
    feed = json.dumps(Agent(world, id=session).payload(event, **fields)).encode()
    request = archie.Request("hook", "claude", time.time(), {}, feed, keeps=True)
    local.record(request)


def compare_blame(lines: int, versions: int) -> None:
    text = ARCHIE.read_text().splitlines(keepends=True) * 2
    del text[lines:]
    files = {"f.py": "".join(text)}
    with (
        World(ARCHIE, server=False, files=files) as world,
        World(ARCHIE, server=False, files=files) as twin,
    ):
        for number in range(versions):
            text[RANDOM.randrange(lines)] = f"x{number} = 1\n"
            for site in (world, twin):
                site.save({"f.py": "".join(text)})
            twin.shell("git commit -qam x")
            record(
                world,
                f"agent{number % 3}",
                "PostToolUse",
                **tool_call("Edit", {"file_path": "f.py"}),
            )
        assert len(world.ask("blame", "f.py")["lines"]) > versions / 2
        git_blame = functools.partial(
            subprocess.check_output, ["git", "blame", "f.py"], cwd=twin.repo
        )
        title = f"blame, {lines:,} lines and {versions:,} versions, against git blame"
        compare(title, command(world, "blame", "f.py"), 5, git_blame, rounds=8)


def compare_conflicts(size: int) -> None:
    files = dict(itertools.islice(large_checkout().items(), size))
    files["shared.py"] = "".join(f"x{number} = 0\n" for number in range(200))
    with World(ARCHIE, server=True, guard=True, files=files) as world:
        roots = [world.repo, *(world.root / f"tree{number}" for number in range(9))]
        for number, root in enumerate(roots):
            world.shell(
                f"[ -d {root} ] || git worktree add -q {root}; cd {root};"
                f"echo {number} > own{number}; git add own{number}; git commit -qm own;"
                f"sed -i 's/^x{20 * number} = 0/x = 1/' shared.py;"
                f"[ {number} -gt 1 ] || echo {number} >> p0/c0/f0.py"
            )
        time.sleep(1)

        def statuses() -> None:
            for root in roots:
                subprocess.check_output(["git", "status"], cwd=root)

        statuses()
        assert len(world.ask("conflicts")["conflicts"]) == 1
        title = f"conflicts, 10 worktrees of {size:,} files, against their git status"
        compare(
            title, command(world, "conflicts"), 2 if size >= 30_000 else None, statuses, rounds=6
        )
        swap = {"file_path": "shared.py", "old_string": "x10 = 0", "new_string": "x10 = 2"}
        edit = hook(world, "guard", "PreToolUse", tool_name="Edit", tool_input=swap)
        compare(
            f"guard, an edit of a file that 10 worktrees of {size:,} files have changed", edit, 3
        )
        assert_no_errors(world)


def bench_lines() -> None:
    for lines, versions in ((2000, 200), (20_000, 200), (2000, 2000)):
        compare_blame(lines, versions)
    for size in (3000, 30_000):
        compare_conflicts(size)


@contextlib.contextmanager
def shared_file(edits: int, places: int = 6) -> Iterator[World]:
    """A file of 3,000 lines. Two agents and a person have each edited some places in turns."""
    text = [f"value_{number} = compute({number})\n" for number in range(3000)]
    with World(ARCHIE, server=False, guard=True, files={"f.py": "".join(text)}) as world:
        for number in range(edits):
            who = "abp"[number % 3]
            place = 3000 // places * (number // 3 % places) + number % 3  # each has its own
            text[place] = f"{who}{number} = {number}\n"
            if who == "p":
                for session in "ab":
                    record(world, session, "UserPromptSubmit", prompt=f"Task {number}")
                world.tick()
            world.save({"f.py": "".join(text)})
            if who == "p":
                record(world, "a", "Stop")
            else:
                record(world, who, "PostToolUse", **tool_call("Edit", {"file_path": "f.py"}))
            world.tick()
        time.sleep(archie.SETTLING_TIME)
        world.archie("scan")
        world.archie("serve", "--detach")
        yield world


def state_size(world: World) -> int:
    return sum(path.stat().st_size for path in world.state.rglob("*") if path.is_file())


def bench_edits() -> None:
    def guard(world: World) -> Job:
        def job() -> None:
            said = Agent(world, id="a").guard("Bash", command="git checkout -- .")
            assert said.startswith("deny"), said

        return job

    with shared_file(2000) as many, shared_file(200) as tenth, shared_file(20) as few:
        report("the state after 2,000 edits against 200", state_size(many) / state_size(tenth), 10)
        compare(
            "log after 2,000 edits against 200", command(many, "log"), 10, command(tenth, "log"), 5
        )
        title = "of a 3,000-line file after 2,000 edits against 20"
        compare(f"guard on `git checkout -- .` {title}", guard(many), 1.5, guard(few), 20)
        for args in (["blame", "f.py"], ["diff", "a"]):
            compare(f"{args[0]} {title}", command(many, *args), 1.5, command(few, *args), 10)

        def restore() -> None:
            for world in (many, few):
                world.archie("restore")

        undo = [command(world, "undo", "a") for world in (many, few)]
        times = []
        for _ in range(WARM_UP + 5):
            times.append(list(map(seconds_for, undo)))
            restore()
        after_many, after_few = map(statistics.median, zip(*times[WARM_UP:]))
        report(f"undo {title}", after_many / after_few, 1.5)
        edit = tool_call("Edit", {"file_path": "f.py"})
        after_an_edit = hook(many, "hook", "PostToolUse", "a", **edit)
        compare("hook after one more edit of it, with the server", after_an_edit, 1.5, rounds=30)


@contextlib.contextmanager
def long_session(prompts: int) -> Iterator[World]:
    """Each prompt has added a line to one of ten files, and none is committed."""
    files = large_checkout()
    names = list(files)[:10]
    with World(ARCHIE, server=False, guard=True, files=files) as world:
        for number in range(prompts):
            record(world, "a", "UserPromptSubmit", prompt=f"Task {number}")
            name = names[number % 10]
            world.tick()
            world.save({name: f"{(world.repo / name).read_text()}x{number} = 1\n"})
            record(world, "a", "PostToolUse", **tool_call("Edit", {"file_path": name}))
        time.sleep(archie.SETTLING_TIME)
        world.archie("serve", "--detach")
        yield world


def bench_turns() -> None:
    with long_session(300) as many, long_session(3) as few:
        times = []
        for _ in range(WARM_UP + 5):
            times.append(
                [seconds_for(command(each, "undo", "a", "--last")) for each in (many, few)]
            )
            for world in (many, few):
                assert world.ask("restore")["restored"]
        after_many, after_few = map(statistics.median, zip(*times[WARM_UP:]))
        report("undo --last after 300 prompts against 3, 30,000 files", after_many / after_few, 1.5)
        failure = {**bash_call("pytest"), "error": "Exit code 1"}
        jobs = {
            "guard at a stop": hook(many, "guard", "Stop", "a"),
            "guard after a call": hook(many, "guard", "PostToolUse", "a", **bash_call("pytest")),
            "guard after a failed call": hook(many, "guard", "PostToolUseFailure", "a", **failure),
            "hook after a read": hook(
                many, "hook", "PostToolUse", "a", **read_call(many, "p0/c0/f0.py")
            ),
        }
        for name, job in jobs.items():
            compare(f"{name}, 30,000 files, with the server", job, 1.5, rounds=300)
        assert_no_errors(many)


@contextlib.contextmanager
def two_shares(archie_path: Path) -> Iterator[dict[str, Job]]:
    """On 30,000 files, two agents share a module, and one imports a file that the other changed.

    Gives the commands that take one share, and that put things back as they were.
    """
    functions = "".join(f"\n\ndef f{n}(x):\n    return x + {n}\n" for n in range(75))
    files = {**large_checkout(), "main.py": f"import os\n{functions}"}
    with World(archie_path, server=False, files=files, steady=True) as world:
        first, second = world.agent(id="a"), world.agent(id="b")
        for name in list(files)[:5]:
            first.edit(name, "\n", "\n\n\ndef added(): ...\n")
        first.edit("main.py", "x + 1\n", "x - 1\n")
        second.edit("main.py", "import os", "import os\nfrom p0.c0 import f0 as other")
        first.edit("main.py", "x + 70", "x - 70")
        yield {
            "commit": command(world, "commit", "b", "-m", "x"),
            "after commit": lambda: world.shell("git reset -q HEAD~"),
            "undo": command(world, "undo", "a"),
            "after undo": command(world, "restore"),
        }


def bench_shares() -> None:
    with released("0.3.0") as old, two_shares(old) as before, two_shares(ARCHIE) as now:
        for verb in ("commit", "undo"):
            times = []
            for jobs in [now, before] * (WARM_UP + 9):
                times.append(seconds_for(jobs[verb]))
                jobs[f"after {verb}"]()
            medians = [statistics.median(times[2 * WARM_UP + side :: 2]) for side in (0, 1)]
            title = f"{verb} of one of two agents on 30,000 files, against 0.3.0"
            report(title, medians[0] / medians[1], 1.2)


def childrens_cpu(job: Job) -> float:
    """The CPU seconds of the processes that a job starts and waits for."""
    before = os.times()
    job()
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def cpu_of_undo_and_stash(line: str, number: int) -> tuple[float, float]:
    """Of `undo --last` and of `git stash -u`, after a command that has changed so many files."""
    code = "".join(f"def f{n}(x):\n    return x + {n}\n" for n in range(20))
    files = {f"app/p{n // 100}/m{n}.py": f"NAME = 'm{n}'\n{code}" for n in range(number)}
    with World(ARCHIE, server=False, files=files, steady=True) as world:
        agent = world.agent(id="a")
        agent.bash(line)
        agent.fire("Stop")
        while snapshot_takers(world):
            time.sleep(0.2)
        command(world, "status")()
        undo = childrens_cpu(command(world, "undo", "--last"))
        assert not world.shell("git status -s")
        world.shell(line)
        return undo, childrens_cpu(lambda: world.shell("git stash -qu"))


def bench_sweeps() -> None:
    for name, line in ("sed", "sed -i s/NAME/TITLE/ app/*/*.py"), ("move", "mv app lib"):
        undo, stash = cpu_of_undo_and_stash(line, 2000)
        report(f"undo --last of a {name} of 2,000 files against git stash -u, CPU", undo / stash, 4)
    many, _ = cpu_of_undo_and_stash(line, 20_000)
    report("undo --last of a move of 20,000 files against 2,000, CPU", many / undo, 12)


def bench_launcher() -> None:
    with World(ARCHIE, server=False) as world:
        world.agent().edit("src/b.py", "1", "2")
        world.save({"../bin/codex": "#!/bin/sh\n"})
        world.shell(
            f"chmod +x ../bin/codex; PATH=$PWD/../bin:$PATH {PYTHON} {ARCHIE} install codex"
        )
        status = ratio_of(functools.partial(world.shell, "git status"), baseline, rounds=20)
        for line, target in (("status", 8), ("--help", 6), ("diff --stat", 8 + 1.5 * status)):
            argv = [str(world.home / ".local/bin/archie"), *line.split()]
            job = functools.partial(subprocess.check_output, argv, cwd=world.repo, env=world.env)
            compare(f"archie {line}, through the launcher", job, round(target, 1), rounds=30)


def spool_day(world: World, commands: int) -> None:
    """Four live agents that have been running commands, each of which may write anywhere."""
    spool = world.state / "spool"
    root = str(world.repo)
    now = time.time()
    lines = []
    for number in range(commands):
        event = {
            "v": archie.EVENT_FORMAT,
            "id": f"day{number}",
            "session": f"busy{number % 4}",
            "harness": "claude",
            "pid": os.getpid(),
            "at": now - 0.5 + 0.5 * number / commands,
            "cwd": root,
            "root": root,
            "kind": "close",
            "tool": "Bash",
            "call": f"toolu_{number}",
            "duration": 0.001,
            "shell": True,
            "claims": [{"path": root, "kind": "anywhere", "program": "./run"}],
        }
        lines.append(json.dumps(event) + "\n")
    (spool / "day.jsonl").write_text("".join(lines))


@contextlib.contextmanager
def after_a_day(files: int, upheaval: str) -> Iterator[dict[str, Job]]:
    """A reader's jobs, once twice as many commands as files have run, and then `upheaval`."""
    sources = {f"pkg/d{n // 100}/f{n}.py": f"x = {n}\n" for n in range(files)}
    with World(ARCHIE, server=False, guard=True, files=sources) as world:
        reader = world.agent()
        for folder in range(files // 100):
            hook(world, "hook", "PostToolUse", reader.id, **bash_call(f"cat pkg/d{folder}/*"))()
        time.sleep(1)
        spool_day(world, 2 * files)
        world.archie("scan")
        other = world.agent()
        time.sleep(1)
        began = time.monotonic()
        world.shell(upheaval)
        took = (time.monotonic() - began) * 1000
        line = upheaval if upheaval.startswith("rm") else "black pkg"
        hook(world, "hook", "PostToolUse", other.id, **bash_call(line), duration_ms=took)()
        blamed = {row["by"] for row in world.ask("drift", reader.id)["drift"]}
        assert blamed == {"session"}, blamed

        def guard() -> None:
            with contextlib.closing(sqlite3.connect(world.state / "archie.db")) as db, db:
                db.execute("DELETE FROM told")
            reader.told.clear()
            payload = {"tool_name": "Write", "tool_input": {"file_path": "new.py", "content": ""}}
            reader.fire("PreToolUse", **payload, tool_use_id=uuid.uuid4().hex)
            assert "that you read changed" in reader.told[0]

        yield {"drift": command(world, "drift", reader.id), "the Guard's notice": guard}
        assert_no_errors(world)


def bench_growth() -> None:
    upheavals = {
        "rm -r": "rm -r pkg",
        "a formatter": "find pkg -type f -exec sed -i 's/ = /=/' {} +",
    }
    for cause, upheaval in upheavals.items():
        with after_a_day(5000, upheaval) as large, after_a_day(500, upheaval) as small:
            for name, job in large.items():
                title = f"{name} after {cause}, 5,000 files and 10,000 commands against a tenth"
                compare(title, job, 12, small[name], rounds=5)


class Teammate:
    """A clone and a home folder that share. It runs in this process, so start-up is left out."""

    def __init__(self, world: World, name: str, url: str) -> None:
        self.home = world.root / f"{name}-home"
        world.shell(f"git clone -q {url} ../{name}")
        self.checkout = archie.checkout_of(str(world.root / name))
        archie.git(self.checkout.root, "config", "archie.sync", "origin")

    def desk(self) -> archie.Desk:
        os.environ["ARCHIE_HOME"] = str(self.home)
        return archie.Desk(archie.current_store(), self.checkout)

    def sync(self) -> None:
        archie.sync(self.desk())

    def lease(self) -> str:
        path = f"p{uuid.uuid4().hex}"
        briefing = archie.gate(self.desk(), prose(6), paths=[path], exclusive=True, lease=True)
        assert briefing["gate"] == "allow", briefing
        return str(briefing["session"])

    def learn(self, facts: int = 1) -> None:
        desk = self.desk()
        with desk.db.transaction():
            for _ in range(facts):
                desk.memories.keep(archie.Memory(title=prose(4), content=prose(25)))
        archie.sync(desk)


@contextlib.contextmanager
def team_of(machines: int, memories: int) -> Iterator[tuple[World, list[Teammate]]]:
    """Machines that each hold a lease, around `git daemon` on loopback."""
    with World(ARCHIE, server=False, guard=True) as world:
        world.shell("git clone -q --bare . ../remote.git")
        with git_daemon(world) as url:
            team = [Teammate(world, f"m{number}", url) for number in range(machines)]
            for machine in team:
                machine.lease()
            team[0].learn(memories)
            team[1].sync()
            yield world, team


def one_change(team: list[Teammate]) -> Job:
    def job() -> None:
        team[0].learn()
        team[1].sync()

    return job


def plain_git(root: str, *args: str) -> None:
    """Unlike `archie.git`, it may reach a remote."""
    subprocess.run(["git", *args], cwd=root, check=True, capture_output=True)


def bare_fetch_and_push(root: str) -> tuple[Job, Job]:
    """A job that fetches and pushes one small commit, and one that makes the next."""

    def commit() -> None:
        Path(root, "small").write_text(uuid.uuid4().hex)
        subprocess.run("git add small && git commit -qm more", shell=True, cwd=root, check=True)

    def exchange() -> None:
        plain_git(root, "fetch", "-q", "origin")
        plain_git(root, "push", "-q", "origin", "HEAD:refs/heads/plain")

    archie.git(root, "config", "user.name", "Dev")
    archie.git(root, "config", "user.email", "dev@example.com")
    commit()
    return exchange, commit


def bench_team() -> None:
    with team_of(5, 500) as (world, team), team_of(50, 5000) as (_, large):
        first = team[0]
        ls_remote = functools.partial(plain_git, first.checkout.root, "ls-remote", "origin")
        compare("sync with nothing new, against git ls-remote", first.sync, 1.5, ls_remote)

        exchange, commit = bare_fetch_and_push(first.checkout.root)
        held: list[str] = []

        def tidy() -> None:
            archie.cancel(first.desk(), held.pop())
            commit()

        name = "lease start, against a bare fetch and push"
        compare(name, lambda: held.append(first.lease()), 2, exchange, 20, tidy)
        name = "one change sent and received, 50 machines and 5,000 memories against a tenth"
        compare(name, one_change(large), 1.5, one_change(team), rounds=30)

        lease = team[1].lease()
        most = 0
        for beat in range(1, 1001):
            desk = team[1].desk()
            desk.leases.save(desk.find_lease(lease).but(heartbeat=desk.now - 100 * (beat % 2)))
            assert archie.sync(desk)["sent"]
            if beat % 50 == 49 or beat > 940:
                listed = f"rev-list --objects --disk-usage {archie.TEAM_REF}"
                most = max(most, int(world.shell(f"git -C ../remote.git {listed}")))
        report("the ref over 1,000 heartbeats, with 500 memories, at most", most / 1e6, 1, "MB")

        world.repo = Path(first.checkout.root)
        world.env["ARCHIE_HOME"] = str(first.home)
        edit = {"file_path": "src/b.py", "old_string": "1", "new_string": "2"}
        sharing = hook(world, "guard", "PreToolUse", tool_name="Edit", tool_input=edit)
        with World(ARCHIE, server=False, guard=True) as alone:
            lone = hook(alone, "guard", "PreToolUse", tool_name="Edit", tool_input=edit)
            compare("guard, sharing against not", sharing, 1.1, lone)
            read = hook(world, "hook", "PostToolUse", **read_call(world))
            lone = hook(alone, "hook", "PostToolUse", **read_call(alone))
            compare("hook, sharing against not", read, 1.1, lone)
    del os.environ["ARCHIE_HOME"]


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
}

if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, {os.cpu_count()} cores")
    for group in sys.argv[1:] or GROUPS:
        GROUPS[group]()
    if missed:
        sys.exit(f"Missed: {'; '.join(missed)}")
