"""What the MCP tools, memory and sharing with a team cost."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path

import archie
from jobs import ARCHIE, bash_call, hook, megabytes, model_files, prose, read_call
from timing import PYTHON, Job, compare, report
from world import Json, World, git_daemon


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
            beating = desk.find_lease(lease)
            beating.heartbeat = desk.now - 100 * (beat % 2)
            desk.leases.save(beating)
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
