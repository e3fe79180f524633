"""Drive the real Claude Code binary with a scripted model served on loopback."""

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


class ScriptedModel(ThreadingHTTPServer):
    """Answers each Messages API request that offers tools with the next step."""

    def __init__(self, steps: list[Json]) -> None:
        super().__init__(("127.0.0.1", 0), MessagesHandler)
        self.steps = list(steps)
        self.requests: list[Json] = []

    def next_block(self, request: Json) -> Json:
        self.requests.append(request)
        while request.get("tools") and self.steps:
            step = self.steps.pop(0)
            if "call" in step:
                step["call"]()
            elif "say" in step:
                return {"type": "text", "text": step["say"]}
            else:
                call_id = f"toolu_{uuid.uuid4().hex[:24]}"
                return {"type": "tool_use", "id": call_id, "name": step["tool"], "input": step["input"]}
        return {"type": "text", "text": "Done."}


def stream_events(block: Json, model: str) -> list[Json]:
    """One assistant message holding `block`, as Messages API stream events."""
    if block["type"] == "tool_use":
        opening, stop = {**block, "input": {}}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        opening, stop = {**block, "text": ""}, "end_turn"
        delta = {"type": "text_delta", "text": block["text"]}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message: Json = {
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": [],
        "stop_reason": None,
        "usage": usage,
    }
    return [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": opening},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


class MessagesHandler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path.split("?")[0] != "/v1/messages":
            self.send_error(404)
            return
        events = stream_events(self.server.next_block(request), request["model"])
        body = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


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
    {"say": text} (ends a subagent's turn). `args` adds flags such as ("--continue",).
    """
    (home / ".claude").mkdir(parents=True, exist_ok=True)
    settings = home / ".claude" / f"settings-{uuid.uuid4().hex[:8]}.json"
    settings.write_text(json.dumps({"hooks": hooks}))
    tools = ["Bash", "Read", "Edit", "Write", "NotebookEdit", "Glob", "Grep", "Agent"]
    tools += [f"mcp__{name}" for name in mcp or {}]
    command = [
        binary,
        "-p",
        "Do the scripted task.",
        "--settings",
        str(settings),
        "--permission-mode",
        "acceptEdits",
        "--allowedTools",
        ",".join(tools),
        "--mcp-config",
        json.dumps({"mcpServers": mcp or {}}),
        "--output-format",
        "json",
        *args,
    ]
    with ScriptedModel(steps) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{model.server_port}",
            "ANTHROPIC_API_KEY": "dummy",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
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
