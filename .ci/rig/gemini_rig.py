"""Drive the real Gemini CLI with a scripted model served on loopback."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
MODEL = "gemini-2.5-pro"  # naming a model keeps the CLI from asking a router model to pick one


class ScriptedModel(ThreadingHTTPServer):
    """Answers each Gemini API request that offers tools with the next step."""

    def __init__(self, steps: list[Json]) -> None:
        super().__init__(("127.0.0.1", 0), GenerateHandler)
        self.steps = list(steps)
        self.requests: list[Json] = []

    def next_part(self, request: Json) -> Json:
        self.requests.append(request)
        while request.get("tools") and self.steps:
            step = self.steps.pop(0)
            if "call" in step:
                step["call"]()
            elif "say" in step:
                return {"text": step["say"]}
            else:
                return {"functionCall": {"name": step["tool"], "args": step["input"]}}
        return {"text": "Done."}


class GenerateHandler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method = self.path.split("?")[0].rpartition(":")[2]
        if method not in ("generateContent", "streamGenerateContent"):
            self.send_error(404)
            return
        content = {"role": "model", "parts": [self.server.next_part(request)]}
        usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
        reply = json.dumps({"candidates": [{"content": content, "finishReason": "STOP"}], "usageMetadata": usage})
        streamed = method == "streamGenerateContent"
        body = (f"data: {reply}\n\n" if streamed else reply).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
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
    {"say": text} (ends the turn). The steps after `invoke_agent` go to the subagent until
    it calls `complete_task`. `args` adds flags such as ("--resume", "latest"). Runs that
    share `home` share one settings.json.
    """
    (home / ".gemini").mkdir(parents=True, exist_ok=True)
    (home / ".gemini" / "settings.json").write_text(
        json.dumps(
            {
                "hooks": hooks,
                "mcpServers": mcp or {},
                "security": {"auth": {"selectedType": "gemini-api-key"}},
                "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
                "privacy": {"usageStatisticsEnabled": False},
            }
        )
    )
    command = [
        binary,
        "-p",
        "Do the scripted task.",
        "--model",
        MODEL,
        "--approval-mode",
        "yolo",
        "--output-format",
        "json",
        *args,
    ]
    with ScriptedModel(steps) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "LANG": "C.UTF-8",
            "GEMINI_API_KEY": "dummy",
            "GOOGLE_GEMINI_BASE_URL": f"http://127.0.0.1:{model.server_port}",
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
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
