"""Drive the real GitHub Copilot CLI with a scripted model served on loopback."""

from __future__ import annotations

import json
import uuid
from pathlib import Path

from scripted import Json, Reply, ScriptedModel

MODEL = "gpt-4.1"  # the model's name decides which editing tools the CLI offers


class ChatModel(ScriptedModel):
    """Answers each chat-completions request that offers tools with the next step."""

    def answer(self, path: str, request: Json) -> Reply | None:
        if path != "/v1/chat/completions":
            return None
        step = self.next_step(request, bool(request.get("tools")))
        message: Json = {"role": "assistant", "content": step.get("say")}
        if "say" not in step:
            function = {"name": step["tool"], "arguments": json.dumps(step["input"])}
            call_id = f"call_{uuid.uuid4().hex[:24]}"
            call = {"index": 0, "id": call_id, "type": "function", "function": function}
            message["tool_calls"] = [call]
        choice = {"index": 0, "finish_reason": "stop" if "say" in step else "tool_calls"}
        reply = {
            "id": f"chatcmpl-{uuid.uuid4().hex[:24]}",
            "created": 0,
            "model": request["model"],
            "usage": {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2},
        }
        if not request.get("stream"):
            reply.update(object="chat.completion", choices=[{**choice, "message": message}])
            return "application/json", json.dumps(reply)
        reply.update(object="chat.completion.chunk", choices=[{**choice, "delta": message}])
        return "text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n"


def run(
    steps: list[Json], *, binary: str, cwd: Path, home: Path, hooks: Json, mcp: Json | None = None
) -> Json:
    """Play `steps` through one headless run. Runs that share `home` share its hooks and servers."""
    config = home / ".copilot"
    (config / "hooks").mkdir(parents=True, exist_ok=True)
    (config / "hooks" / "archie.json").write_text(json.dumps({"version": 1, "hooks": hooks}))
    (config / "mcp-config.json").write_text(json.dumps({"mcpServers": mcp or {}}))
    model = ChatModel(steps)
    env = {
        "COPILOT_OFFLINE": "true",
        "COPILOT_PROVIDER_BASE_URL": f"{model.url}/v1",
        "COPILOT_MODEL": MODEL,
        "COPILOT_ALLOW_ALL": "true",  # also trusts the folder, so its own hooks run
        "COPILOT_AUTO_UPDATE": "false",
    }
    return model.drive([binary, "-p", "Do the scripted task.", "--allow-all"], cwd, home, env)
