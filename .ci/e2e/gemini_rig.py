"""Drive the real Gemini CLI with a scripted model served on loopback."""

from __future__ import annotations

import json
from pathlib import Path

from scripted import Json, Reply, ScriptedModel

MODEL = "gemini-2.5-pro"  # naming a model keeps the CLI from asking a router model to pick one


class GenerateModel(ScriptedModel):
    """Answers each Gemini API request that offers tools with the next step."""

    def answer(self, path: str, request: Json) -> Reply | None:
        method = path.rpartition(":")[2]
        if method not in ("generateContent", "streamGenerateContent"):
            return None
        step = self.next_step(request, bool(request.get("tools")))
        if "say" in step:
            part = {"text": step["say"]}
        else:
            part = {"functionCall": {"name": step["tool"], "args": step["input"]}}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
        reply = json.dumps({"candidates": [candidate], "usageMetadata": usage})
        if method == "generateContent":
            return "application/json", reply
        return "text/event-stream", f"data: {reply}\n\n"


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
    """Play `steps` through one headless run. Runs that share `home` share one settings.json."""
    settings = {
        "hooks": hooks,
        "mcpServers": mcp or {},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    (home / ".gemini").mkdir(parents=True, exist_ok=True)
    (home / ".gemini" / "settings.json").write_text(json.dumps(settings))
    command = [binary, "-p", "Do the scripted task.", "--model", MODEL, "--approval-mode", "yolo"]
    command += ["--resume", "latest"] * resumes
    model = GenerateModel(steps)
    env = {
        "GEMINI_API_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": model.url,
        "GEMINI_CLI_TRUST_WORKSPACE": "true",
    }
    return model.drive([*command, "--output-format", "json"], cwd, home, env)
