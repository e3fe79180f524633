"""Drive the real Claude Code binary with a scripted model served on loopback."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from pathlib import Path

from scripted import Json, Reply, ScriptedModel, event_stream


class MessagesModel(ScriptedModel):
    """Answers each Messages API request that offers tools with the next step."""

    def answer(self, path: str, request: Json) -> Reply | None:
        if path != "/v1/messages":
            return None
        step = self.next_step(request, bool(request.get("tools")))
        if "say" in step:
            block = {"type": "text", "text": step["say"]}
        else:
            call_id = f"toolu_{uuid.uuid4().hex[:24]}"
            block = {
                "type": "tool_use",
                "id": call_id,
                "name": step["tool"],
                "input": step["input"],
            }
        return event_stream(stream_events(block, request["model"]))


def stream_events(block: Json, model: str) -> list[Json]:
    """One assistant message holding `block`, as Messages API stream events."""
    if block["type"] == "tool_use":
        stop = "tool_use"
        opening = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    else:
        stop = "end_turn"
        opening = {**block, "text": ""}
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


def run(
    steps: list[Json],
    *,
    binary: str,
    cwd: Path,
    home: Path,
    hooks: Json,
    mcp: Json | None = None,
    flags: Sequence[str] = (),
    resumes: bool = False,
) -> Json:
    """Play `steps` through one headless run."""
    (home / ".claude").mkdir(parents=True, exist_ok=True)
    settings = home / ".claude" / f"settings-{uuid.uuid4().hex[:8]}.json"
    settings.write_text(json.dumps({"hooks": hooks}))
    tools = ["Bash", "Read", "Edit", "Write", "NotebookEdit", "Glob", "Grep", "Agent"]
    tools += [f"mcp__{name}" for name in [*(mcp or {}), "plugin_archie_archie"]]
    command = [binary, "-p", "Do the scripted task.", "--output-format", "json", *flags]
    command += ["--continue"] * resumes
    command += ["--settings", str(settings)]
    command += ["--permission-mode", "acceptEdits", "--allowedTools", ",".join(tools)]
    command += ["--mcp-config", json.dumps({"mcpServers": mcp or {}})]
    model = MessagesModel(steps)
    env = {
        "SHELL": "/bin/bash",
        "ANTHROPIC_BASE_URL": model.url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return model.drive(command, cwd, home, env)
