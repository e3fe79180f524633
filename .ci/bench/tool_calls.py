"""What a tool call costs in hooks and in the Guard, and how that compares with others."""

from __future__ import annotations

import functools
import json
import os
import shutil
import statistics
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import archie
import losses
import opencode_rig
import set_ups
from jobs import (
    ARCHIE,
    CLEAN_EDIT,
    assert_no_errors,
    bash_call,
    editing,
    hook,
    large_checkout,
    model_files,
    read_call,
    snapshot_takers,
)
from timing import WARM_UP, Job, baseline, compare, ratio_of, report, seconds_for
from world import Agent, Json, World, tool_call, wait_for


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
        archie.place_plugin_copy()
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


def seconds_per_call(world: World, version: int, calls: int = 40) -> float:
    """The median time between the model's requests, as the real OpenCode runs shell commands."""
    times: list[float] = []
    tool = "bash" if version == 1 else "shell"
    steps: list[Json] = []
    for number in range(calls):  # OpenCode stops a model that repeats a call
        steps.append({"call": lambda: times.append(time.perf_counter())})
        steps.append({"tool": tool, "input": {"command": f"echo {number}"}})
    opencode_rig.run(steps, version=version, cwd=world.repo, home=world.home)
    assert len(times) == calls
    return statistics.median(after - before for before, after in zip(times, times[1:]))


def bench_opencode() -> None:
    for version in (1, 2):
        with World(ARCHIE, server=False) as bare, World(ARCHIE, server=False) as plugged:
            plugged.archie("install", "opencode")
            runs = [[seconds_per_call(each, version) for each in (plugged, bare)] for _ in range(3)]
            with_plugin, without = map(statistics.median, zip(*runs))
            interpreter = statistics.median(seconds_for(baseline) for _ in range(100))
            title = f"a tool call in OpenCode {version}, longer with the plugin than without by"
            report(title, (with_plugin - without) / interpreter, 6)
            assert plugged.ask("status", "--all")["sessions"][0]["events"] > 80
            assert_no_errors(plugged)
