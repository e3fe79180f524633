"""What the commands on lines cost: blame, conflicts, diff, commit, undo and restore."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import archie
from jobs import (
    ARCHIE,
    RANDOM,
    assert_no_errors,
    bash_call,
    command,
    hook,
    large_checkout,
    read_call,
    record,
    released,
    snapshot_takers,
)
from timing import PYTHON, WARM_UP, Job, baseline, compare, ratio_of, report, seconds_for
from world import Agent, World, tool_call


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
        while any(world.state.glob("checkouts/*/wanted")) or snapshot_takers(world):
            time.sleep(0.2)
        time.sleep(number / 1000)  # for the last snapshot, which is the hook's cost
        command(world, "status")()
        undo = childrens_cpu(command(world, "undo", "--last"))
        assert not world.shell("git status -s")
        world.shell(line)
        return undo, childrens_cpu(lambda: world.shell("git stash -qu"))


def bench_sweeps() -> None:
    for name, line in ("sed", "sed -i s/NAME/TITLE/ app/*/*.py"), ("move", "mv app lib"):
        runs = [cpu_of_undo_and_stash(line, 2000) for _ in range(5)]
        undo, stash = map(statistics.median, zip(*runs))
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
        for line, target in (("status", 8), ("--help", 8), ("diff --stat", 11 + status)):
            argv = [str(world.home / ".local/bin/archie"), *line.split()]
            job = functools.partial(subprocess.check_output, argv, cwd=world.repo, env=world.env)
            compare(f"archie {line}, through the launcher", job, round(target, 1), rounds=30)
