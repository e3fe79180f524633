"""A throwaway repository with stand-in agents that fire the hooks Archie prints.

Agents change real files and send payloads shaped like those of
Claude Code. Archie is only ever run as a subprocess.
"""

from __future__ import annotations

import fnmatch
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
PAUSE = 0.5  # seconds between two actors, so that timing evidence can tell them apart
FILES = {
    "src/a.py": "def a():\n    return 1\n\n\ndef b():\n    return 10\n",
    "src/b.py": "B = 1\n",
    "docs/notes.md": "# Notes\n",
    "tools/gen.py": "import pathlib\np = pathlib.Path('src') / 'a.py'\np.write_text(p.read_text() + '# gen\\n')\n",
    ".gitignore": "build/\n",
}


class World:
    def __init__(self, archie: Path, *, server: bool, guard: bool = False, files: dict[str, str] | None = None) -> None:
        self.archie_path, self.server = archie.resolve(), server
        self.root = Path(tempfile.mkdtemp(prefix="w")).resolve()
        self.repo, self.home = self.root / "repo", self.root / "home"
        self.home.mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
        }
        (self.home / ".gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.com\n")
        for name, text in (files or FILES).items():
            (self.repo / name).parent.mkdir(parents=True, exist_ok=True)
            (self.repo / name).write_text(text)
        self.shell("git init -q -b main && git add -A && git commit -qm start")
        flags = ["--no-server"] + ([] if guard else ["--no-guard"])
        self.hooks: Json = json.loads(self.archie("hook", "print", "claude", *flags).stdout)["hooks"]
        if server:
            self.archie("serve", "--detach")

    def __enter__(self) -> World:
        return self

    def __exit__(self, *error: object) -> None:
        if self.server:
            self.archie("serve", "--stop")
        shutil.rmtree(self.root, ignore_errors=True)

    def archie(self, *args: str, cwd: Path | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [sys.executable, str(self.archie_path), *args],
            cwd=cwd or self.repo,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def ask(self, *args: str, cwd: Path | None = None) -> Any:
        done = self.archie(*args, "--json", cwd=cwd)
        assert done.stdout, f"archie {' '.join(args)}: exit {done.returncode}: {done.stderr.strip()[-200:]}"
        return json.loads(done.stdout)

    def shell(self, command: str) -> None:
        subprocess.run(["bash", "-c", command], cwd=self.repo, env=self.env, check=True, capture_output=True)

    def outside(self, command: str) -> None:
        """A change that no agent made: an editor, a watcher, a person's terminal."""
        time.sleep(PAUSE)
        self.shell(command)
        time.sleep(PAUSE)

    def agent(self, cwd: Path | None = None) -> Agent:
        agent = Agent(self, cwd or self.repo)
        agent.fire("SessionStart", source="startup")
        agent.fire("UserPromptSubmit", prompt="Work on the parser.")
        return agent


def applies(group: Json, hook: Json, payload: Json) -> bool:
    """Whether a settings.json matcher and `if` filter select this payload."""
    subject = payload.get("tool_name") or payload.get("source", "")
    if group.get("matcher", "") not in ("", "*") and not re.fullmatch(group["matcher"], subject):
        return False
    tool, _, pattern = hook.get("if", "").rstrip(")").partition("(")
    command = payload.get("tool_input", {}).get("command", "")
    return not tool or (tool == subject and fnmatch.fnmatch(command, pattern or "*"))


class Agent:
    def __init__(self, world: World, cwd: Path) -> None:
        self.world, self.cwd, self.id = world, cwd, str(uuid.uuid4())
        self.told: list[str] = []  # context and denial reasons that would reach the model
        self.extra: Json = {}  # fields added to every payload, such as agent_id

    def fire(self, event: str, **fields: Any) -> bool:
        """Run the hooks for one event; False where one denied the tool call."""
        payload = {
            "session_id": self.id,
            "transcript_path": str(self.world.home / f"{self.id}.jsonl"),
            "cwd": str(self.cwd),
            "hook_event_name": event,
            **self.extra,
            **fields,
        }
        env = {
            **self.world.env,
            "CLAUDE_PROJECT_DIR": str(self.cwd),
            "CLAUDE_CODE_SESSION_ID": self.id,
            "CLAUDE_PID": str(os.getpid()),
        }
        allowed = True
        for group in self.world.hooks.get(event, []):
            for hook in (h for h in group["hooks"] if applies(group, h, payload)):
                argv = [hook["command"], *hook["args"]] if "args" in hook else ["sh", "-c", hook["command"]]
                done = subprocess.run(
                    argv, input=json.dumps(payload), cwd=self.cwd, env=env, capture_output=True, text=True, timeout=30
                )
                assert done.returncode == 0, f"{event} hook exited {done.returncode}: {done.stderr[-200:]}"
                said = json.loads(done.stdout or "{}").get("hookSpecificOutput", {})
                self.told += [said[key] for key in ("additionalContext", "permissionDecisionReason") if key in said]
                allowed &= said.get("permissionDecision") != "deny"
        return allowed

    def tool(
        self,
        name: str,
        arguments: Json,
        act: Callable[[], Any],
        *,
        wait: Callable[[], Any] | None = None,
        late: Callable[[], Any] | None = None,
        closing: Json | None = None,
    ) -> bool:
        """One tool call. `wait` runs at its permission prompt, `late` before its closing hook gets to run."""
        call = {"tool_name": name, "tool_input": arguments, "tool_use_id": f"toolu_{uuid.uuid4().hex[:24]}"}
        if not self.fire("PreToolUse", **call):
            return False
        if wait:
            wait()
        started = time.monotonic()
        try:
            event, outcome = "PostToolUse", {"tool_response": act()}
        except subprocess.CalledProcessError as error:
            event, outcome = "PostToolUseFailure", {"error": f"Exit code {error.returncode}", "is_interrupt": False}
        duration = round((time.monotonic() - started) * 1000)
        if late:
            late()
        self.fire(event, **call, **outcome, **(closing or {}), duration_ms=duration)
        return True

    def read(self, name: str, *, late: Callable[[], Any] | None = None) -> None:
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
        self.tool("Read", {"file_path": str(path)}, lambda: {"type": "text", "file": file}, late=late)

    def edit(self, name: str, old: str, new: str) -> bool:
        path = self.cwd / name

        def act() -> Json:
            newline = "\r\n" if b"\r\n" in path.read_bytes() else "\n"
            before = path.read_text()
            assert old in before, f"{old!r} is not in {name}"
            path.write_bytes(before.replace(old, new, 1).replace("\n", newline).encode())
            return {
                "filePath": str(path),
                "oldString": old,
                "newString": new,
                "originalFile": before,
                "userModified": False,
                "replaceAll": False,
            }

        return self.tool(
            "Edit", {"file_path": str(path), "old_string": old, "new_string": new, "replace_all": False}, act
        )

    def write(self, name: str, content: str) -> bool:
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

        return self.tool("Write", {"file_path": str(path), "content": content}, act)

    def bash(self, command: str, *, wait: Callable[[], Any] | None = None) -> bool:
        closing: Json = {}  # as in Claude Code, the closing event's cwd is the folder after the command's `cd`
        note = self.world.root / f"cwd-{uuid.uuid4().hex}"

        def act() -> Json:
            done = subprocess.run(
                ["bash", "-c", f"trap 'pwd -P >\"{note}\"' EXIT; {command}"],
                cwd=self.cwd,
                env=self.world.env,
                capture_output=True,
                text=True,
                check=True,
            )
            if note.exists() and self.cwd in (ended := Path(note.read_text().rstrip("\n"))).parents:
                closing["cwd"] = str(ended)
            return {"stdout": done.stdout.rstrip("\n"), "stderr": done.stderr, "interrupted": False}

        time.sleep(PAUSE)
        return self.tool("Bash", {"command": command}, act, wait=wait, closing=closing)

    def stop(self) -> None:
        self.fire("Stop", stop_hook_active=False, last_assistant_message="Done.")
        time.sleep(2 * PAUSE)  # the checkout may be compared after the hook has returned

    def moved(self, section: str = "drift") -> dict[str, tuple[str, set[str]]]:
        """`archie drift` as {path: (by, other sessions named)}."""
        report = self.world.ask("drift", self.id, cwd=self.cwd)
        return {row["path"]: (row["by"], set(row["sessions"])) for row in report[section]}
