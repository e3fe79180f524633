"""What the rigs share: a model on loopback that plays a script, and a harness run against it."""

from __future__ import annotations

import json
import os
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Reply = tuple[str, str]  # content type, body


class Handler(BaseHTTPRequestHandler):
    server: ScriptedModel

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.answer(self.path.split("?")[0], request)
        if not reply:
            self.send_error(404)
            return
        content_type, text = reply
        body = text.encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class ScriptedModel(ThreadingHTTPServer):
    """A step is {"tool", "input"}, {"say": text}, {"call": callable} to run between turns, or
    {"choose": callable}, which makes a step from the request."""

    def __init__(self, steps: list[Json]) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.steps = list(steps)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Json] = []
        self.failures: list[Exception] = []  # raised by steps; a harness would just ask again

    def answer(self, path: str, request: Json) -> Reply | None:
        raise NotImplementedError

    def next_step(self, request: Json, plays: bool = True) -> Json:
        self.requests.append(request)
        while plays and self.steps:
            step = self.steps.pop(0)
            try:
                if "choose" in step:
                    return dict(step["choose"](request))
                if "call" not in step:
                    return step
                step["call"]()
            except Exception as failure:
                self.failures.append(failure)
                self.steps.clear()
        return {"say": "Done."}

    @contextmanager
    def serving(self) -> Iterator[None]:
        with self:
            threading.Thread(target=self.serve_forever, daemon=True).start()
            try:
                yield
            finally:
                self.shutdown()
        if self.failures:
            raise self.failures[0]

    def drive(self, command: list[str], cwd: Path, home: Path, env: dict[str, str]) -> Json:
        """Run a harness in a bare environment. Returns its output and the model's requests."""
        env = {"PATH": os.environ["PATH"], "HOME": str(home), "LANG": "C.UTF-8", **env}
        with self.serving():
            done = subprocess.run(
                command,
                cwd=cwd,
                env=env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=180,
            )
        return {
            "returncode": done.returncode,
            "stdout": done.stdout,
            "stderr": done.stderr,
            "requests": self.requests,
        }


def event_stream(events: list[Json]) -> Reply:
    chunks = [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]
    return "text/event-stream", "".join(chunks)
