"""Drive the real Codex CLI binary with a scripted model served on loopback."""

from __future__ import annotations

import json
import os
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MODEL = "gpt-5.5"  # calls tools directly; newer models call them from a script passed to `exec`


class ScriptedModel(ThreadingHTTPServer):
    """Answers each Responses API request with the next step."""

    def __init__(self, steps: list[Json]) -> None:
        super().__init__(("127.0.0.1", 0), ResponsesHandler)
        self.steps = list(steps)
        self.requests: list[Json] = []
        self.parents_turn = threading.Event()
        self.parents_turn.set()

    def next_item(self, request: Json) -> Json:
        self.requests.append(request)
        if request["client_metadata"]["thread_id"] == request["client_metadata"]["session_id"]:
            self.parents_turn.wait(30)  # a subagent runs beside its parent, so hold the parent back
        while self.steps:
            step = self.steps.pop(0)
            if "call" in step:
                step["call"]()
            elif "say" in step:
                self.parents_turn.set()
                return message(step["say"])
            else:
                if step["tool"].endswith("spawn_agent"):
                    self.parents_turn.clear()
                return tool_call(step["tool"], step["input"])
        return message("Done.")


def message(text: str) -> Json:
    return {
        "type": "message",
        "role": "assistant",
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "content": [{"type": "output_text", "text": text}],
    }


def tool_call(tool: str, arguments: Json | str) -> Json:
    namespace, _, name = tool.rpartition(".")
    call = {"call_id": f"call_{uuid.uuid4().hex[:24]}", "name": name, "namespace": namespace or None}
    if isinstance(arguments, str):
        return {"type": "custom_tool_call", "input": arguments, **call}
    return {"type": "function_call", "arguments": json.dumps(arguments), **call}


def stream_events(item: Json) -> list[Json]:
    """One response holding `item`, as Responses API stream events."""
    response = {"id": f"resp_{uuid.uuid4().hex[:24]}"}
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {**response, "usage": usage}},
    ]


class ResponsesHandler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.split("?")[0] != "/v1/responses":
            self.send_error(404)
            return
        events = stream_events(self.server.next_item(request))
        body = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def toml(value: Any) -> str:
    """`value` as an inline TOML value."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False)


def run(
    steps: list[Json],
    *,
    binary: str,
    cwd: Path,
    home: Path,
    hooks: Json,
    mcp: Json | None = None,
    env: dict[str, str] | None = None,
    timeout: float = 120,
    args: tuple[str, ...] = (),
) -> Json:
    """Play `steps` through one headless run and return its output and the model's requests.

    A step is {"tool", "input"}, {"call": callable} (run between model turns), or
    {"say": text} (ends a subagent's turn). Tools go by the model's names: `exec_command`
    takes {"cmd"}, `apply_patch` takes the patch as a string, and a namespace comes before
    a dot (`mcp__demo.echo`, `multi_agent_v1.spawn_agent`). `args` adds arguments such as
    ("resume", "--last"). Runs that share `home` share one hooks.json.
    """
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex" / "hooks.json").write_text(json.dumps({"hooks": hooks}))
    profile = uuid.uuid4().hex[:8]
    command = [
        binary,
        "exec",
        "--profile",
        profile,
        "--json",
        "--dangerously-bypass-hook-trust",
        *args,
        "Do the scripted task.",
    ]
    with ScriptedModel(steps) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        provider = {
            "name": "scripted",
            "base_url": f"http://127.0.0.1:{model.server_port}/v1",
            "env_key": "OPENAI_API_KEY",
            "wire_api": "responses",
        }
        config = {
            "model": MODEL,
            "model_provider": "scripted",
            "model_providers": {"scripted": provider},
            "sandbox_mode": "workspace-write",
            "approval_policy": "never",
            "check_for_update_on_startup": False,
            "analytics": {"enabled": False},
            "features": {"plugins": False, "apps": False},
            "mcp_servers": {
                name: {"default_tools_approval_mode": "approve", "required": True, **server}
                for name, server in (mcp or {}).items()
            },
        }
        (home / ".codex" / f"{profile}.config.toml").write_text(
            "".join(f"{key} = {toml(value)}\n" for key, value in config.items())
        )
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "OPENAI_API_KEY": "dummy",
            **(env or {}),
        }
        try:
            done = subprocess.run(
                command,
                cwd=cwd,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=timeout,
            )
        finally:
            model.shutdown()
    return {"returncode": done.returncode, "stdout": done.stdout, "stderr": done.stderr, "requests": model.requests}
