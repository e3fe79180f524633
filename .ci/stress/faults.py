"""Archie under load and faults. Bounded and local; Linux only.

usage: faults.py [TRIAL...]

Every hook goes through the printed command, and must exit 0 in silence. Run it in a mount
namespace of its own, as `make stress` does: the full disk and the read-only home are real.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import random
import re
import resource
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import archie
from world import FILES, Agent, Json, World, tool_call, wait_for

ARCHIE = Path(archie.__file__).resolve()
AGENTS = 32
EVENTS = 20_000
LATER_SCHEMA = 'MIGRATIONS.append("CREATE TABLE later (x)")\n'


def payload_of(world: World, session: str, event: str) -> bytes:
    tool = "Write" if event == "PreToolUse" else "Read"
    call = tool_call(tool, {"file_path": "src/a.py"})
    return json.dumps(Agent(world, id=session).payload(event, **call)).encode()


def fire(world: World, session: str, event: str = "PostToolUse") -> None:
    """One event, through the hook and the Guard."""
    feed = payload_of(world, session, event)
    for group in world.hooks[event]:
        command = ["sh", "-c", group["hooks"][0]["command"]]
        done = subprocess.run(command, input=feed, env=world.env, capture_output=True, timeout=30)
        assert done.returncode == 0, done
        assert done.stderr == b"", done
        assert set(json.loads(done.stdout or "{}")) <= {"systemMessage"}, done  # for the person


def calls_go_on(world: World, session: str = "during") -> None:
    for event in ("PreToolUse", "PostToolUse") * 5:
        fire(world, session, event)


def counts(world: World) -> dict[str, int]:
    return {row["session"]: row["events"] for row in world.ask("status", "--all")["sessions"]}


def recording_resumes(world: World) -> None:
    calls_go_on(world, "after")
    assert counts(world)["after"] == 10
    with contextlib.closing(sqlite3.connect(world.state / "archie.db")) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@contextlib.contextmanager
def small_disk(world: World) -> Iterator[None]:
    world.archie("serve", "--stop")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", world.state], check=True)
    try:
        calls_go_on(world, "before")
        world.archie("scan")
        yield
    finally:
        world.archie("serve", "--stop")
        subprocess.run(["umount", "--lazy", world.state], check=True)


def trial_kills(world: World) -> str:
    sessions = [f"agent{number}" for number in range(AGENTS)]

    def work(session: str) -> None:
        for _ in range(EVENTS // AGENTS):
            fire(world, session)

    def start(verb: str) -> subprocess.Popen[bytes]:
        line = f"exec {archie.launcher()} {verb} >/dev/null"
        return subprocess.Popen(line, shell=True, env=world.env, start_new_session=True)

    world.archie("serve", "--stop")
    rng = random.Random(0)
    victims = {verb: start(verb) for verb in ("serve", "scan")}
    kills = 0
    with ThreadPoolExecutor(AGENTS) as pool:
        agents = [pool.submit(work, session) for session in sessions]
        while not all(agent.done() for agent in agents):
            time.sleep(rng.uniform(0, 2))
            verb = rng.choice(["serve", "scan", "scan"])
            victim = victims[verb]
            if victim.poll() is None:
                kill = rng.choice([os.kill, os.killpg])  # without or with its workers
                kill(victim.pid, signal.SIGKILL)
                if victim.wait() == -signal.SIGKILL:
                    kills += 1
            victims[verb] = start(verb)
    for victim in victims.values():
        victim.terminate()
        victim.wait()
    for agent in agents:
        agent.result()
    assert counts(world) == dict.fromkeys(sessions, EVENTS // AGENTS)
    recording_resumes(world)
    return f"{EVENTS:,} events counted once each, through {kills} kills"


def trial_full_disk(world: World) -> str:
    with small_disk(world):
        world.archie("serve", "--detach")
        with contextlib.suppress(OSError):
            (world.state / "filler").write_bytes(bytes(9 << 20))
        calls_go_on(world)
        assert "No space left" in world.archie("doctor").stdout
        (world.state / "filler").unlink()
        recording_resumes(world)
        assert counts(world)["before"] == 10
    return "calls go on, doctor names the cause, recording resumes"


def trial_read_only_home(world: World) -> str:
    with small_disk(world):
        subprocess.run(["mount", "-o", "remount,bind,ro", world.state], check=True)
        calls_go_on(world)
        assert "Read-only file system" in world.archie("doctor").stdout
        subprocess.run(["mount", "-o", "remount,bind,rw", world.state], check=True)
        recording_resumes(world)
    return "calls go on, doctor names the cause, recording resumes"


def trial_locked_database(world: World) -> str:
    calls_go_on(world, "before")
    with contextlib.closing(sqlite3.connect(world.state / "archie.db")) as db:
        db.execute("BEGIN EXCLUSIVE")
        until = time.monotonic() + 60
        rounds = 0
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
    database = world.state / "archie.db"
    damaged = database.read_bytes()[:4096] + b"\xff" * 100_000
    database.write_bytes(damaged)
    world.archie("serve", "--detach")
    calls_go_on(world)
    assert "is corrupt" in world.archie("status").stderr
    assert database.read_bytes() == damaged
    for path in world.state.glob("archie.db*"):
        path.rename(world.root / path.name)
    recording_resumes(world)
    assert counts(world)["during"] == 10
    return "it was left alone, and the spool kept every event"


def trial_deleted_home(world: World) -> str:
    calls_go_on(world, "before")
    shutil.rmtree(world.state)
    recording_resumes(world)
    assert world.archie("serve", "--detach").returncode == 0
    return "recording resumes, and a new server starts"


def trial_clock_set_back(world: World) -> str:
    """Setting the clock back leaves the state dated in the future, so this dates it there."""
    ahead = "import runpy, time; now = time.time; time.time = lambda: now() + 3600; "
    ahead += f"runpy.run_path({str(ARCHIE)!r}, run_name='__main__')"
    world.archie("serve", "--stop")
    feed = payload_of(world, "after", "PostToolUse")
    subprocess.run([sys.executable, "-c", ahead, "hook"], input=feed, env=world.env, check=True)
    world.shell("echo x >> src/a.py")
    assert len(world.ask("drift", "after")["drift"]) == 1
    fire(world, "after")
    assert counts(world)["after"] == 2
    assert world.ask("drift", "after")["drift"] == []
    return "recording goes on, and reading again clears drift"


def trial_stalled_clients(world: World) -> str:
    with contextlib.ExitStack() as stack:
        for _ in range(50):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(world.state / "archie.sock"))
            client.send(b"0.")
        recording_resumes(world)
        time.sleep(3)
        assert "the server answers" in world.archie("doctor").stdout
    return "50 of them hold nobody up"


def trial_two_versions(world: World) -> str:
    source = ARCHIE.read_text().replace(f'VERSION = "{archie.VERSION}"', 'VERSION = "99.0.0"')
    before, last_lines, rest = source.rpartition('if __name__ == "__main__":')
    newer = world.root / "archie.py"
    newer.write_text(before + LATER_SCHEMA + last_lines + rest)
    calls_go_on(world, "before")
    world.archie_path = newer
    assert world.archie("serve", "--detach").returncode == 0
    assert counts(world) == {"before": 10}
    calls_go_on(world)  # the hooks are still the older copy's
    assert counts(world) == {"before": 10, "during": 10}
    world.archie_path = ARCHIE
    assert "newer Archie" in world.archie("status").stderr
    return "the older copy spools and refuses, and the newer one loses nothing"


def spool_calls(agent: Agent, calls: Iterable[tuple[str, Json, str]]) -> None:
    """Calls, each with the command that plays it, recorded faster than printed hooks would."""
    os.environ["ARCHIE_HOME"] = str(agent.world.state)
    env = {name.encode(): value.encode() for name, value in agent.variables().items()}
    for tool, arguments, effect in calls:
        call = tool_call(tool, arguments)
        for event in ("PreToolUse", "PostToolUse"):
            if effect and event == "PostToolUse":
                agent.world.shell(effect)
            feed = json.dumps(agent.payload(event, **call)).encode()
            request = archie.Request("hook", "claude", time.time(), env, feed)
            archie.spool(archie.take_evidence(*archie.parse_request(request)))
    del os.environ["ARCHIE_HOME"]


def commands(lines: Iterable[str], run: bool = False) -> list[tuple[str, Json, str]]:
    return [("Bash", {"command": line}, line if run else "") for line in lines]


def many_writes(caller: Agent, other: Agent) -> None:
    names = [f"gen/f{number}.py" for number in range(300)]
    spool_calls(caller, [("Write", {"file_path": name}, f"echo 2 > {name}") for name in names])


def a_backlog(caller: Agent, other: Agent) -> None:
    spool_calls(other, commands(["./run"] * 4000))


def many_commands(caller: Agent, other: Agent) -> None:
    spool_calls(caller, commands(["./run"] * 2000))
    spool_calls(caller, commands([f"rm gen/f{number}.py" for number in range(200)], run=True))


def large_files(caller: Agent, other: Agent) -> None:
    caller.bash("for n in $(seq 0 99); do head -c 2000000 /dev/urandom > gen/f$n.py; done")


def many_files(caller: Agent, other: Agent) -> None:
    caller.bash("find gen -type f -exec sed -i s/1/2/ {} +")


def trial_heavy_days(_: World) -> str:
    files = {**FILES, **{f"gen/f{number}.py": "x = 1\n" for number in range(10_000)}}
    days = (many_writes, a_backlog, many_commands, large_files, many_files)
    slowest = 0.0
    for day, server, by_a_person in itertools.product(days, (True, False), (False, True)):
        with World(ARCHIE, server=server, guard=True, files=files) as world:
            caller, other = world.agent(), world.agent()
            if by_a_person:
                world.outside("echo P >> src/b.py")
            else:
                other.edit("src/b.py", "1", "2")
            day(caller, other)
            began = time.monotonic()
            said = caller.guard("Bash", command="git reset --hard")
            slowest = max(slowest, time.monotonic() - began)
            assert re.match("(?s)deny.*src/b.py", said), (day.__name__, server, by_a_person, said)
    return f"a hard reset is denied on each, in {slowest:.2f} s at most"


def lose_large_files(world: World) -> dict[Path, tuple[bytes, bytes]]:
    """Tracked files whose changes have been lost, each with its bytes now and before."""
    rng = random.Random(0)
    paths = [world.repo / f"big{number}" for number in range(20)]
    world.save({path.name: "committed\n" for path in paths})
    world.shell("git add -A && git commit -qm big")
    texts = {path: (path.read_bytes(), rng.randbytes(100_000).hex().encode()) for path in paths}
    world.save({path.name: lost for path, (_, lost) in texts.items()})
    world.agent()
    wait_for(lambda: len(list(world.state.glob("versions/**/big*/" + "?" * 16))) == 20, "copies")
    world.outside("git checkout .")
    return texts


def trial_killed_restore(world: World) -> str:
    texts = lose_large_files(world)

    def is_all_back() -> bool:
        return all(path.read_bytes() == lost for path, (_, lost) in texts.items())

    for kills in range(10):
        changed = world.repo.stat().st_mtime_ns
        line = f"exec {archie.launcher()} restore . >/dev/null"
        with subprocess.Popen(line, shell=True, cwd=world.repo, env=world.env) as process:
            while process.poll() is None and world.repo.stat().st_mtime_ns == changed:
                pass
            time.sleep(kills / 5000)
            process.kill()
        assert all(path.read_bytes() in either for path, either in texts.items())
        wait_for(is_all_back, "the writer, which outlives its command")
        world.outside("git checkout .")
    return "after each of 10 kills, every file was old or new, and then all came back"


def trial_restore_on_a_full_disk(world: World) -> str:
    texts = lose_large_files(world)
    spare = shutil.copytree(world.repo, world.root / "spare")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", world.repo], check=True)
    try:
        shutil.copytree(spare, world.repo, dirs_exist_ok=True)
        done = world.archie("restore")
        assert (done.returncode, "No space left" in done.stderr) == (1, True), done
        assert all(path.read_bytes() == old for path, (old, _) in texts.items())
        assert not list(world.repo.glob("*.tmp"))
        subprocess.run(["mount", "-o", "remount,size=20m", world.repo], check=True)
        assert world.archie("restore").returncode == 0
        assert all(path.read_bytes() == lost for path, (_, lost) in texts.items())
    finally:
        subprocess.run(["umount", "--lazy", world.repo], check=True)
    return "no file was changed, and all came back once there was room"


def cap_memory() -> None:
    resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))


def trial_oversized_input(world: World) -> str:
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
            done = subprocess.run(
                [sys.executable, ARCHIE, *args],
                cwd=world.repo,
                env=world.env,
                stdin=feed,
                preexec_fn=cap_memory,
                capture_output=True,
                text=True,
                timeout=10,
            )
        assert said in done.stdout + done.stderr + world.take_log(), done
    return "2 GB of input is refused within 10 s and 400 MB"


# Each is a session's prompts, and then the person types /clear.
LONE_WEEK = [
    ["echo 'A = 1' >> src/a.py; echo 1 > try1.py; echo 2 > try2.py", "python3 try1.py > run.log"],
    ["rm try*.py run.log", "git stash -q", "git status", "git stash pop -q"],
    ["git reset -q --hard", "echo \"S = 's'\" >> src/b.py; mkdir tmp; echo x > tmp/x"],
    ["""sed -i "s/'/\\"/g" src/*.py""", "rm -r tmp", "git commit -qam strings"],
    ["git switch -qc topic; sed -i s/1/2/ src/b.py; git commit -qam two; git switch -q main"],
    ["sed -i s/1/3/ src/b.py; git commit -qam three", "git merge topic"],
    ["git merge --abort", "git merge topic", "git checkout --theirs src/b.py; git commit -qam m"],
    ["python3 tools/gen.py; echo draft > docs/draft.md", "git checkout -q .; git clean -fdq"],
    ["python3 tools/gen.py; echo draft > docs/draft.md"],
    ["git reset -q --hard && git clean -fdq"],
]


def edit_settings(agent: Agent, day: int) -> None:
    """Change and add settings in the person's `.env`, in each of the ways that agents do."""
    agent.read(".env")
    agent.edit(".env", f"PORT={day}", "PORT=x")
    agent.write(".env", (agent.cwd / ".env").read_text().replace("PORT=x", "PORT=y"))
    agent.bash(f"sed -i s/PORT=y/PORT={day + 1}/ .env; echo A{day}=1 >> .env")
    agent.read(".env")
    agent.bash(f"cat > .env <<'EOF'\n{(agent.cwd / '.env').read_text()}B{day}=1\nEOF")


def trial_lone_week(world: World) -> str:
    told = []
    world.outside("echo .env >> .git/info/exclude; printf 'KEY=secret\\nPORT=0\\n' > .env")
    for day, commands in enumerate(LONE_WEEK):
        agent = world.agent()
        edit_settings(agent, day)
        for command in commands:
            agent.read("src/a.py")
            agent.bash(command)
            agent.stop()
            agent.fire("UserPromptSubmit", prompt="And now the next thing.")
        agent.write(f"docs/day{day}.md", f"Day {day}\n")
        agent.bash(f"git add docs/day{day}.md; git commit -qm notes docs/day{day}.md")
        agent.stop()
        agent.fire("SessionEnd", reason="clear")
        told += agent.told
    assert not told, told
    assert not world.ask("status")["lost"], world.archie("lost").stdout
    assert not world.take_log()
    return f"{len(LONE_WEEK)} sessions in a row: no denial, no notice and no standing loss"


if __name__ == "__main__":
    trials = [name.removeprefix("trial_") for name in globals() if name.startswith("trial_")]
    for name in sys.argv[1:] or trials:
        with World(ARCHIE, server=True, guard=True) as world:
            outcome = globals()[f"trial_{name}"](world)
        print(f"{name}: {outcome}", flush=True)
