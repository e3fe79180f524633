"""Archie's plugin in the real OpenCode, on both major versions. Run by `make e2e`."""

import contextlib
import functools
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import pytest

import claude_rig
import opencode_rig
from copilot_rig import ChatModel
from first_run import compile_hooks
from world import World, wait_for

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"


def tool(name, **arguments):
    return {"tool": name, "input": arguments}


class OpenCode:
    """One version's tools, and runs of it in a world."""

    def __init__(self, world, version):
        self.world = world
        self.version = version

    def shell(self, command):
        return tool("bash" if self.version == 1 else "shell", command=command)

    def on_file(self, name, path, **arguments):
        return tool(name, **{"filePath" if self.version == 1 else "path": path}, **arguments)

    def subagent(self):
        kind = {"subagent_type" if self.version == 1 else "agent": "general"}
        return tool(
            "task" if self.version == 1 else "subagent", description="d", prompt="p", **kind
        )

    def archies_tool(self, name, **arguments):
        if self.version == 1:
            return tool(f"archie_{name}", **arguments)
        return tool("execute", code=f"return await tools.archie.{name}({json.dumps(arguments)})")

    def play(self, *steps, **options):
        """One headless run. Returns the model's last request, as text."""
        place = {"cwd": self.world.repo, "home": self.world.home}
        run = opencode_rig.run(list(steps), version=self.version, **place, **options)
        assert run["returncode"] == 0, run["stderr"][-2000:]
        return json.dumps([each for each in run["requests"] if each.get("tools")][-1])

    @contextlib.contextmanager
    def terminal(self, *steps):
        """Its interactive program in tmux. Version 2 then starts its lasting service."""
        model = ChatModel(list(steps))
        env = {**self.world.env, **opencode_rig.environment(model, self.world.repo)}
        binary = opencode_rig.binary_of(self.version)
        run = functools.partial(subprocess.check_output, env=env, cwd=self.world.repo, text=True)

        def tmux(*words):
            return run(["tmux", "-u", "-S", self.world.root / "tmux", *words])

        with model.serving():
            tmux("new-session", "-d", "-x", "200", "-y", "50", shlex.quote(binary))
            try:
                yield Terminal(tmux)
            finally:
                print(tmux("capture-pane", "-p"))
                tmux("kill-server")
                if self.version == 2:
                    run([binary, "service", "stop"])


class Terminal:
    def __init__(self, tmux):
        self.tmux = tmux

    def await_text(self, text):
        wait_for(lambda: text in self.tmux("capture-pane", "-p"), text)

    def enter(self, text, until):
        """Type a prompt, and press Enter until some text shows: it is ignored during start-up."""

        def is_answered():
            self.tmux("send-keys", "Enter")
            time.sleep(0.5)
            return until in self.tmux("capture-pane", "-p")

        self.await_text("ctrl+p")
        self.tmux("send-keys", "-l", text)
        self.await_text(text)
        wait_for(is_answered, until)


@pytest.fixture
def world():
    with World(ARCHIE, server=False) as world:
        assert world.ask("install", "opencode")["harnesses"][0]["state"] == "installed"
        compile_hooks(world)
        yield world


@pytest.fixture(params=[1, 2])
def opencode(request, world):
    return OpenCode(world, request.param)


def states(world):
    return [row["state"] for row in world.ask("status", "--all")["sessions"]]


def test_from_install_to_uninstall(world, opencode):
    again = {"flags": ["--continue"]}
    opencode.play(opencode.on_file("write", "one.py", content="ONE = 1\n"))
    opencode.play(opencode.shell("echo TWO | tee two.py >> one.py"), **again)
    edit = opencode.on_file("edit", "src/b.py", oldString="1", newString="3")
    assert "Archie:" not in opencode.play(opencode.on_file("read", "src/b.py"), edit, **again)
    world.outside("echo mine >> one.py")
    for turn in (3, 2):
        assert world.ask("undo", "--last")["prompts"][0]["turn"] == turn
    assert world.shell("git status --short; cat one.py") == "?? one.py\nONE = 1\nmine\n"
    assert "OpenCode is wired by its plugin" in world.archie("doctor").stdout

    told = []
    reset = {"call": lambda: told.append(opencode.play(opencode.shell("git reset --hard")))}
    write = tool("Write", file_path=str(world.repo / "src/c.py"), content="C = 1\n")
    steps = [write, tool("Bash", command="git add src/c.py"), reset]
    hooks = json.loads(world.archie("hook", "print", "claude").stdout)["hooks"]
    place = {"binary": shutil.which("claude"), "cwd": world.repo, "home": world.home}
    claude_rig.run(steps, **place, hooks=hooks)
    assert re.search(
        r"Others are working.*Archie stopped.*src/c.py, written by \w+ \(claude", told[0]
    )
    assert (world.repo / "src/c.py").exists()

    assert world.ask("uninstall")["harnesses"][0]["state"] == "removed"
    assert os.listdir(world.home / ".config/opencode/plugins") == []
    assert (states(world), world.take_faults()) == (["ended"] * 3, "")


def test_subagents_patches_notices_and_tools_are_known_as_the_callers(world, opencode):
    other = world.agent()
    patch = "*** Begin Patch\n*** Add File: new.py\n+N = 1\n*** End Patch\n"
    last = opencode.play(
        opencode.on_file("read", "src/a.py"),
        {"call": lambda: other.edit("src/a.py", "10", "20")},
        tool("apply_patch" if opencode.version == 1 else "patch", patchText=patch),
        opencode.subagent(),
        opencode.shell("echo S > sub.py; ~/.local/bin/archie diff --stat > ../seen"),
        {"say": "Done."},
        opencode.archies_tool("my_changes", action="diff"),
        name="gpt-5",
    )
    assert f"src/a.py: modified by {other.id[:8]}" in last
    assert re.search(r"Uncommitted changes by ses_.*\+N = 1.*\+S", last)
    assert "new.py" in (world.root / "seen").read_text()
    subagents = [world.ask("blame", name)["lines"][0]["subagent"] for name in ("new.py", "sub.py")]
    assert [each[:4] for each in subagents] == ["", "ses_"]
    assert world.take_faults() == ""


def test_a_broken_archie_fails_no_call(world, opencode):
    script = world.state / "plugin/start.py"
    last = opencode.play(
        {"call": lambda: script.write_text("print('no JSON'); raise SystemExit(2)")},
        opencode.shell("touch one"),
        {"call": lambda: script.write_text("import time; time.sleep(5)")},
        opencode.on_file("read", "src/b.py"),
        {"call": lambda: shutil.rmtree(world.state / "plugin")},
        opencode.on_file("write", "two", content="2"),
    )
    assert world.shell("ls one two") == "one\ntwo\n"
    assert "B = 1" in last


def test_what_its_own_undo_takes_of_a_persons_is_shown_and_comes_back(world, opencode):
    write = opencode.on_file("write", "src/b.py", content="B = 2\n")
    steps = [opencode.on_file("read", "src/b.py"), write, {"say": "Written."}]
    with opencode.terminal(*steps) as terminal:
        terminal.enter("Raise B", until="Written.")
        wait_for(lambda: states(world) == ["idle"], "the answer")
        world.outside("echo mine >> src/b.py")
        terminal.tmux("send-keys", "C-x", "u")  # the keys for /undo
        terminal.await_text("Archie:")
        assert (world.repo / "src/b.py").read_text() == "B = 1\n"
        assert world.ask("restore")["restored"] == ["src/b.py"]
        assert "mine" in (world.repo / "src/b.py").read_text()


def test_the_session_before_is_a_predecessor_in_a_lasting_process(world, opencode):
    first = [opencode.shell("echo A >> src/b.py"), {"say": "Written."}]
    with opencode.terminal(*first, opencode.shell("git reset -q --hard")) as terminal:
        terminal.enter("Add a line", until="Written.")
        wait_for(lambda: states(world) == ["idle"], "the answer")
        terminal.enter("/new", until="Ask anything")
        terminal.enter("Start afresh", until="Archie:")
        wait_for(lambda: states(world) == ["idle", "ended"], "the second answer")
    assert world.shell("git status --short") == ""
