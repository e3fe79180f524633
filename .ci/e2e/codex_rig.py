"""Drive the real Codex CLI binary with a scripted model served on loopback."""

from __future__ import annotations

import json
import uuid
from pathlib import Path
from typing import Any

from scripted import Json, Reply, ScriptedModel, event_stream

MODEL = "gpt-5.5"  # calls tools directly; newer models call them from a script passed to `exec`


class ResponsesModel(ScriptedModel):
    """Answers each Responses API request with the next step."""

    def answer(self, path: str, request: Json) -> Reply | None:
        if path != "/v1/responses":
            return None
        step = self.next_step(request)
        item = message(step["say"]) if "say" in step else tool_call(step["tool"], step["input"])
        return event_stream(stream_events(item))


def message(text: str) -> Json:
    return {
        "type": "message",
        "role": "assistant",
        "id": f"msg_{uuid.uuid4().hex[:24]}",
        "content": [{"type": "output_text", "text": text}],
    }


def tool_call(tool: str, arguments: Json | str) -> Json:
    namespace, _, name = tool.rpartition(".")
    call = {
        "call_id": f"call_{uuid.uuid4().hex[:24]}",
        "name": name,
        "namespace": namespace or None,
    }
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


def toml(value: Any) -> str:
    """`value` as an inline TOML value."""
    if isinstance(value, dict):
        pairs = [f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()]
        return "{" + ", ".join(pairs) + "}"
    return json.dumps(value, ensure_ascii=False)


def run(
    steps: list[Json],
    *,
    binary: str,
    cwd: Path,
    home: Path,
    hooks: Json,
    mcp: Json | None = None,
    resumes: bool = False,
) -> Json:
    """Play `steps` through one headless run. Runs that share `home` share one hooks.json.

    Tools go by the model's names: `exec_command` takes {"cmd"}, `apply_patch` takes the patch
    as a string, and a namespace comes before a dot (`mcp__demo.echo`).
    """
    (home / ".codex").mkdir(parents=True, exist_ok=True)
    (home / ".codex" / "hooks.json").write_text(json.dumps({"hooks": hooks}))
    model = ResponsesModel(steps)
    profile = uuid.uuid4().hex[:8]
    provider = {
        "name": "scripted",
        "base_url": f"{model.url}/v1",
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
    }
    approved = {"default_tools_approval_mode": "approve", "required": True}
    config = {
        "model": MODEL,
        "model_provider": "scripted",
        "model_providers": {"scripted": provider},
        "sandbox_mode": "workspace-write",
        "approval_policy": "never",
        "check_for_update_on_startup": False,
        "analytics": {"enabled": False},
        "features": {"plugins": (home / ".codex/plugins").exists(), "apps": False},
        "mcp_servers": {name: {**approved, **server} for name, server in (mcp or {}).items()},
    }
    lines = (f"{key} = {toml(value)}\n" for key, value in config.items())
    (home / ".codex" / f"{profile}.config.toml").write_text("".join(lines))
    command = [binary, "exec", "--profile", profile, "--json", "--dangerously-bypass-hook-trust"]
    command += ["resume", "--last"] * resumes
    return model.drive([*command, "Do the scripted task."], cwd, home, {"OPENAI_API_KEY": "dummy"})
