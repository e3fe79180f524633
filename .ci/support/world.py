"""A throwaway repository, and stand-in agents that work in it.

An `Agent` changes real files and sends payloads shaped like those of Claude Code. Its `Site`
decides how hooks are run: a `World` runs the commands that Archie prints, as subprocesses.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import json
import os
import re
import shlex
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Action = Callable[[], Any]

PAUSE = 0.5  # seconds between two actors, so that timing evidence can tell them apart
PATIENCE = int(os.environ.get("PATIENCE", 120))  # seconds after which something counts as hanging
GIT_SETTINGS = "[user]\nname = Dev\nemail = dev@example.com\n[maintenance]\nauto = false\n"
FILES = {
    "src/a.py": "def a():\n    return 1\n\n\ndef b():\n    return 10\n",
    "src/b.py": "B = 1\n",
    "docs/notes.md": "# Notes\n",
    "tools/gen.py": (
        "import pathlib\np = pathlib.Path('src') / 'a.py'\n"
        "p.write_text(p.read_text() + '# gen\\n')\n"
    ),
    ".gitignore": "build/\n",
}
# Runs a script as `python SCRIPT` does, but from cached bytecode: compiling Archie takes a second.
RUN_FROM_BYTECODE = """
import sys, importlib.machinery
sys.pycache_prefix = sys.argv[1]
del sys.argv[:2]
__file__ = sys.argv[0]
code = importlib.machinery.SourceFileLoader("", __file__).get_code("")
sys.pycache_prefix = None
exec(code)
"""
BYTECODE_FOLDERS: dict[Path, Path] = {}  # the scripts that are run so, each with its cache
GEMINI_EVENTS = {
    "UserPromptSubmit": "BeforeAgent",
    "PreToolUse": "BeforeTool",
    "PostToolUse": "AfterTool",
    "Stop": "AfterAgent",
}


def wait_for(condition: Callable[[], object], what: str) -> None:
    stop_at = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < stop_at, f"gave up waiting for {what}"
        time.sleep(0.01)


def command_line(script: Path, *args: str) -> list[str]:
    cache = BYTECODE_FOLDERS.get(script)
    options = ["-c", RUN_FROM_BYTECODE, str(cache)] if cache else []
    return [sys.executable, *options, str(script), *args]


def from_bytecode(command: str) -> str:
    """A shell command, such as one that Archie has advised, with `python SCRIPT` made quick."""
    for script in BYTECODE_FOLDERS:
        for plain in re.findall(rf"\S+/python[\d.]* {re.escape(str(script))}", command):
            command = command.replace(plain, shlex.join(command_line(script)))
    return command


class Site:
    """A repository and a home folder. A subclass says how Archie is run there."""

    keeps = True  # whether its hooks ask for copies
    reports_durations = False  # whether a call's closing payload says how long it took

    def __init__(self, root: Path, home: Path, files: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.repo = root / "repo"
        self.home = home
        self.state = home / ".agentworth"
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(home),
            "LANG": "C.UTF-8",
        }
        home.mkdir(exist_ok=True)
        (home / ".gitconfig").write_text(GIT_SETTINGS)
        self.save(files or FILES)
        if files:
            self.shell("git init -q -b main && git add -A && git commit -qm start")
        else:
            self.copy_first_commit()

    def copy_first_commit(self) -> None:
        """Give the usual files their git folder, which is three times as fast as making one."""
        for name, data in first_commit().items():
            path = self.repo / name
            if data is None:
                path.mkdir()
            else:
                path.write_bytes(data)
        subprocess.run(
            ["git", "update-index", "--refresh"], cwd=self.repo, env=self.env, check=True
        )

    def ask(self, *args: str) -> Any:
        """What a command prints with --json."""
        raise NotImplementedError

    def run_hooks(self, agent: Agent, payload: Json, only_guard: bool = False) -> list[str]:
        """Run the hooks for one payload, and return what each printed."""
        raise NotImplementedError

    def pause(self) -> None:
        """Let enough time pass that what happens next is not taken for what came before."""
        self.tick()

    def await_snapshots(self, agent: Agent) -> None:
        """Wait until the checkout has been compared, which may be after a hook has returned."""

    def tick(self) -> None:
        """Wait until files are dated later than now. Their clock lags by some milliseconds."""
        now = time.time_ns()
        with tempfile.NamedTemporaryFile(dir=self.root) as probe:
            while os.fstat(probe.fileno()).st_ctime_ns <= now:
                time.sleep(0.001)
                os.utime(probe.fileno())

    def save(self, files: Mapping[str, object]) -> None:
        """Write files into the repository: bytes and text as they are, anything else as JSON."""
        for name, content in files.items():
            path = self.repo / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif isinstance(content, str):
                path.write_bytes(content.encode())
            else:
                path.write_text(json.dumps(content))

    def shell(self, command: str) -> str:
        argv = ["bash", "-c", from_bytecode(command)]
        done = subprocess.run(argv, cwd=self.repo, env=self.env, check=True, capture_output=True)
        return os.fsdecode(done.stdout)

    def outside(self, command: str) -> None:
        """A change that no agent made: an editor, a watcher, a person's terminal."""
        self.pause()
        self.shell(command)
        self.pause()

    def take_log(self) -> str:
        """The errors that Archie has swallowed since this was last asked."""
        path = self.state / "archie.log"
        if not path.is_file():
            return ""
        text = path.read_text()
        path.unlink()
        return text

    def take_faults(self) -> str:
        """The swallowed errors without missed deadlines, which a real harness's load may cause."""
        return re.sub(r"(?m)^.*: it took too long\n", "", self.take_log())

    def agent(self, cwd: Path | None = None, **traits: Any) -> Agent:
        """An agent that has started and been given a task."""
        agent = Agent(self, cwd, **traits)
        agent.fire("SessionStart", source="startup")
        agent.turns += 1
        self.await_snapshots(agent)
        agent.fire(agent.event_name("UserPromptSubmit"), prompt="Work on the parser.")
        return agent


@functools.cache
def first_commit() -> dict[Path, bytes | None]:
    """The git folder of a site with the usual files: each file's bytes, or None for a folder."""
    with tempfile.TemporaryDirectory() as folder:
        repo = Site(Path(folder), Path(folder, "home"), FILES).repo
        paths = sorted([repo / ".git", *(repo / ".git").rglob("*")])
        return {
            path.relative_to(repo): None if path.is_dir() else path.read_bytes()
            for path in paths
            if path.suffix != ".sample"
        }


class World(Site):
    """A site where Archie is only ever run as a subprocess.

    In a `steady` world no answer depends on how fast the machine is. Calls have no duration, so
    a hook that is slow to start cannot shift their windows, and snapshots are waited for.
    """

    def __init__(
        self,
        archie: Path,
        *,
        server: bool,
        guard: bool = False,
        files: dict[str, str] | None = None,
        steady: bool = False,
    ) -> None:
        root = Path(tempfile.mkdtemp(prefix="w")).resolve()
        super().__init__(root, root / "home", files)
        self.archie_path = archie.resolve()
        self.server = server
        self.steady = steady
        self.reports_durations = not steady
        flags = ["--no-server"] if guard else ["--no-server", "--no-guard"]
        settings = self.archie("hook", "print", "claude", *flags).stdout
        self.hooks: Json = json.loads(settings)["hooks"]
        if server:
            self.archie("serve", "--detach")

    def __enter__(self) -> World:
        return self

    def __exit__(self, *error: object) -> None:
        if self.server or (self.state / "serve.lock").exists():
            self.archie("serve", "--stop")
        shutil.rmtree(self.root, ignore_errors=True)

    def archie(self, *args: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command_line(self.archie_path, *args),
            cwd=cwd or self.repo,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def ask(self, *args: str, cwd: Path | None = None) -> Any:
        done = self.archie(*args, "--json", cwd=cwd)
        complaint = done.stderr.strip()[-200:]
        assert done.stdout, f"archie {' '.join(args)}: exit {done.returncode}: {complaint}"
        return json.loads(done.stdout)

    def run_hooks(self, agent: Agent, payload: Json, only_guard: bool = False) -> list[str]:
        replies = []
        for group in self.hooks.get(payload["hook_event_name"], []):
            for hook in group["hooks"]:
                if only_guard and " guard " not in hook["command"]:
                    continue
                if applies(group, hook, payload):
                    replies.append(self.run_hook(hook, agent, payload))
        return replies

    def run_hook(self, hook: Json, agent: Agent, payload: Json) -> str:
        argv = ["sh", "-c", hook["command"]]
        if "args" in hook:
            argv = [hook["command"], *hook["args"]]
        done = subprocess.run(
            argv,
            input=json.dumps(payload),
            cwd=agent.cwd,
            env={**self.env, **agent.variables()},
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        event = payload["hook_event_name"]
        assert done.returncode == 0, f"{event} hook exited {done.returncode}: {done.stderr[-200:]}"
        return done.stdout

    def pause(self) -> None:
        if self.steady:
            self.tick()
        else:
            time.sleep(PAUSE)

    def await_snapshots(self, agent: Agent) -> None:
        if self.steady:
            wait_for(lambda: len(self.snapshots(agent)) >= agent.turns, "a snapshot")
        elif agent.turns > 1:
            time.sleep(2 * PAUSE)

    def snapshots(self, agent: Agent) -> set[str]:
        """The ids of a session's snapshots. They move from the spool to the database."""
        found = set()
        with contextlib.suppress(FileNotFoundError, ValueError):
            for line in (self.state / f"spool/{agent.id}.jsonl").read_text().splitlines():
                event = json.loads(line)
                if event.get("kind") == "snapshot":
                    found.add(event["id"])
        address = f"file:{self.state}/archie.db?mode=ro"
        query = "SELECT id FROM events WHERE session = ? AND kind = 'snapshot'"
        with contextlib.suppress(sqlite3.OperationalError):
            database = sqlite3.connect(address, uri=True)
            with contextlib.closing(database):
                found.update(row[0] for row in database.execute(query, [agent.id]))
        return found


@contextlib.contextmanager
def git_daemon(site: Site) -> Iterator[str]:
    """Serve `remote.git` beside a site's repository on loopback, and give its address."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = f"{site.shell('git --exec-path').strip()}/git-daemon"
    flags = f"--listen=127.0.0.1 --port={port} --reuseaddr --export-all --enable=receive-pack"
    command = [program, *flags.split(), f"--base-path={site.root}"]
    url = f"git://127.0.0.1:{port}/remote.git"
    with subprocess.Popen(command, env=site.env, stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: site.shell(f"git ls-remote {url} || true"), "git daemon")
            yield url
        finally:
            process.terminate()


def applies(group: Json, hook: Json, payload: Json) -> bool:
    """Whether a settings.json matcher and `if` filter select this payload."""
    subject = payload.get("tool_name") or payload.get("source", "")
    matcher = group.get("matcher", "")
    if matcher not in ("", "*") and not re.fullmatch(matcher, subject):
        return False
    tool, _, pattern = hook.get("if", "").rstrip(")").partition("(")
    if not tool:
        return True
    command = payload.get("tool_input", {}).get("command", "")
    return tool == subject and fnmatch.fnmatch(command, pattern or "*")


def read_reply(printed: str) -> tuple[str, str]:
    """A hook's decision, or "context" if it only informs, and its text. Nothing for silence."""
    reply = json.loads(printed or "{}")
    if "decision" in reply:
        return reply["decision"], reply["reason"]
    output = reply.get("hookSpecificOutput", {})
    if "permissionDecision" in output:
        return output["permissionDecision"], output["permissionDecisionReason"]
    if "additionalContext" in output:
        return "context", output["additionalContext"]
    return "", ""


def tool_call(name: str, arguments: Json) -> Json:
    """The fields that a call's opening and closing payloads share."""
    call_id = f"toolu_{uuid.uuid4().hex[:24]}"
    return {"tool_name": name, "tool_input": arguments, "tool_use_id": call_id}


class Agent:
    """A session. Its tool calls are Claude Code's; for another harness use `fire` and `guard`."""

    def __init__(
        self,
        world: Site,
        cwd: Path | None = None,
        *,
        id: str = "",
        pid: int = 0,
        harness: str = "claude",
    ) -> None:
        self.world = world
        self.cwd = cwd or world.repo
        self.id = id or str(uuid.uuid4())
        self.pid = pid or os.getpid()
        self.harness = harness
        self.turns = 0  # its start and its stops, each of which earns a snapshot
        self.told: list[str] = []  # context and denial reasons that would reach the model
        self.extra: Json = {}  # fields added to every payload, such as agent_id
        self.env: dict[str, str] = {}  # variables added for every hook

    def variables(self) -> dict[str, str]:
        """What the harness adds to the environment of its hooks."""
        own = {
            "claude": {
                "CLAUDE_PROJECT_DIR": str(self.cwd),
                "CLAUDE_CODE_SESSION_ID": self.id,
                "CLAUDE_PID": str(self.pid),
            },
            "gemini": {"GEMINI_PROJECT_DIR": str(self.cwd)},
        }
        return {**own.get(self.harness, {}), **self.env}

    def event_name(self, claudes: str) -> str:
        """What this agent's harness calls one of Claude Code's events."""
        if self.harness == "gemini":
            return GEMINI_EVENTS.get(claudes, claudes)
        return claudes

    def payload(self, event: str, **fields: Any) -> Json:
        return {
            "session_id": self.id,
            "transcript_path": str(self.world.home / f"{self.id}.jsonl"),
            "cwd": str(self.cwd),
            "hook_event_name": event,
            **self.extra,
            **fields,
        }

    def fire(self, event: str, **fields: Any) -> bool:
        """Run the hooks for one event; False where one denied the tool call."""
        allowed = True
        for printed in self.world.run_hooks(self, self.payload(event, **fields)):
            decision, text = read_reply(printed)
            if decision:
                self.told.append(text)
            if decision == "deny":
                allowed = False
        self.world.tick()
        return allowed

    def guard(self, tool: str = "", event: str = "", **arguments: Any) -> str:
        """Ask only the Guard, and do nothing. Returns "DECISION: TEXT", or nothing for silence."""
        fields = tool_call(tool, arguments) if tool else {"prompt": "Go"}
        payload = self.payload(event or self.event_name("PreToolUse"), **fields)
        printed = "".join(self.world.run_hooks(self, payload, only_guard=True))
        decision, text = read_reply(printed)
        return f"{decision}: {text}" if decision else ""

    def prompted(self) -> str:
        """What the Guard says at a prompt."""
        return self.guard(event=self.event_name("UserPromptSubmit"))

    def tool(
        self,
        name: str,
        arguments: Json,
        act: Action = dict,
        *,
        wait: Action | None = None,
        late: Action | None = None,
        closing: Json | None = None,
    ) -> bool:
        """One tool call. `wait` runs at its permission prompt, `late` before its closing hook."""
        call = tool_call(name, arguments)
        if not self.fire("PreToolUse", **call):
            return False
        if wait:
            wait()
        started = time.monotonic()
        try:
            event = "PostToolUse"
            outcome = {"tool_response": act()}
        except subprocess.CalledProcessError as error:
            event = "PostToolUseFailure"
            outcome = {"error": f"Exit code {error.returncode}", "is_interrupt": False}
        if self.world.reports_durations:
            outcome["duration_ms"] = round((time.monotonic() - started) * 1000)
        if late:
            late()
        self.fire(event, **call, **outcome, **(closing or {}))
        return True

    def read(self, name: str, *, late: Action | None = None) -> None:
        path = self.cwd / name
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        shown = lines[:2000]
        file = {
            "filePath": str(path),
            "content": "\n".join(shown),
            "numLines": len(shown),
            "startLine": 1,
            "totalLines": len(lines),
        }
        result = {"type": "text", "file": file}
        self.tool("Read", {"file_path": str(path)}, lambda: result, late=late)

    def edit(self, name: str, old: str, new: str, *, late: Action | None = None) -> bool:
        path = self.cwd / name

        def act() -> Json:
            newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
            before = path.read_text()
            assert old in before, f"{old!r} is not in {name}"
            after = before.replace(old, new, 1)
            path.write_bytes(after.replace("\n", newline).encode())
            return {
                "filePath": str(path),
                "oldString": old,
                "newString": new,
                "originalFile": before,
                "userModified": False,
                "replaceAll": False,
            }

        arguments = {
            "file_path": str(path),
            "old_string": old,
            "new_string": new,
            "replace_all": False,
        }
        return self.tool("Edit", arguments, act, late=late)

    def write(self, name: str, content: str, *, late: Action | None = None) -> bool:
        path = self.cwd / name

        def act() -> Json:
            before = path.read_text() if path.exists() else None
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)
            return {
                "type": "create" if before is None else "update",
                "filePath": str(path),
                "content": content,
                "originalFile": before,
                "userModified": False,
            }

        return self.tool("Write", {"file_path": str(path), "content": content}, act, late=late)

    def bash(
        self, command: str, *, wait: Action | None = None, meanwhile: Action | None = None
    ) -> bool:
        """Run a command. `meanwhile` is what others do while it runs."""
        closing: Json = {}  # as in Claude Code, its cwd is the folder after the command's `cd`
        note = self.world.root / f"cwd-{uuid.uuid4().hex}"

        def act() -> Json:
            if meanwhile:
                meanwhile()
            done = subprocess.run(
                ["bash", "-c", f"trap 'pwd -P >\"{note}\"' EXIT; {command}"],
                cwd=self.cwd,
                env=self.world.env,
                capture_output=True,
                text=True,
                check=True,
            )
            if note.exists():
                ended_in = Path(note.read_text().rstrip("\n"))
                if self.cwd in ended_in.parents:
                    closing["cwd"] = str(ended_in)
            return {"stdout": done.stdout.rstrip("\n"), "stderr": done.stderr, "interrupted": False}

        self.world.pause()
        return self.tool("Bash", {"command": command}, act, wait=wait, closing=closing)

    def subagent(self, cwd: Path | None = None) -> Agent:
        child = Agent(self.world, cwd or self.cwd, id=self.id, pid=self.pid)
        child.extra = {"agent_id": f"a{uuid.uuid4().hex[:16]}", "agent_type": "general-purpose"}
        child.fire("SubagentStart")
        return child

    def verdict(self, command: str) -> str:
        """Run a command, and say whether it was denied, warned of or silent."""
        self.told.clear()
        if not self.bash(command):
            return "denied"
        return "warned" if self.told else "silent"

    def stop(self) -> None:
        self.fire(self.event_name("Stop"), stop_hook_active=False, last_assistant_message="Done.")
        self.turns += 1
        self.world.await_snapshots(self)

    def drift(self, section: str = "drift") -> dict[str, Json]:
        """The rows of `archie drift`, by path."""
        report = self.world.ask("drift", self.id)
        return {row["path"]: row for row in report[section]}

    def moved(self, section: str = "drift") -> dict[str, tuple[str, set[str]]]:
        """`archie drift` as {path: (by, other sessions named)}."""
        rows = self.drift(section)
        return {path: (row["by"], set(row["sessions"])) for path, row in rows.items()}

    def blamed(self, section: str = "drift") -> dict[str, tuple[str, list[str], str]]:
        """`archie drift` as {path: (by, other sessions named, evidence)}."""
        rows = self.drift(section)
        return {path: (row["by"], row["sessions"], row["evidence"]) for path, row in rows.items()}
