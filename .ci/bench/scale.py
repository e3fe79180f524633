"""How costs grow with the checkout, the events that are stored, and the copies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import shlex
import sqlite3
import statistics
import subprocess
import time
import uuid
from collections.abc import Iterator

import archie
from jobs import (
    ARCHIE,
    CLEAN_EDIT,
    RANDOM,
    bash_call,
    command,
    editing,
    hook,
    large_checkout,
    megabytes,
    model_files,
    read_call,
    record,
)
from timing import PYTHON, WARM_UP, Job, compare, report, seconds_for
from world import Json, World, tool_call, wait_for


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
    """A scan's processor seconds and peak megabytes, from bytecode, as a hook starts it."""
    command(world, "--version")()
    line = f"exec {archie.launcher()} scan"
    process = subprocess.Popen(line, shell=True, env=world.env, stdout=subprocess.DEVNULL)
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

        def is_told_at_an_edit() -> bool:
            reader.fire("PreToolUse", **tool_call("Write", {"file_path": "new.py", "content": ""}))
            return bool(reader.told)

        def guard() -> None:
            """Time all calls up to the notice. A Guard that is short of time gives it later."""
            with contextlib.closing(sqlite3.connect(world.state / "archie.db")) as db, db:
                db.execute("DELETE FROM told")
            reader.told.clear()
            wait_for(is_told_at_an_edit, "the notice")
            assert "that you read changed" in reader.told[0]

        yield {"drift": command(world, "drift", reader.id), "the Guard's notice": guard}
        for line in world.take_log().splitlines():
            assert "guard: it took too long" in line or "guard: notices wait" in line, line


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
