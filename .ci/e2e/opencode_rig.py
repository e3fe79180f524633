"""Drive the real OpenCode, of either major version, with a scripted model served on loopback."""

from __future__ import annotations

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

from copilot_rig import ChatModel
from scripted import Json

PACKAGES = {1: "opencode-linux-x64", 2: "@opencode/cli-linux-x64"}


def binary_of(version: int) -> str:
    """Both packages lie beside the one of Claude Code, whose command is on the PATH."""
    modules = Path(shutil.which("claude") or "").parent.parent
    return str(modules / PACKAGES[version] / "bin/opencode")


def environment(model: ChatModel, cwd: Path, name: str = "scripted") -> dict[str, str]:
    """The settings travel in the environment, so the home holds none."""
    options = {"baseURL": f"{model.url}/v1", "apiKey": "dummy"}
    provider = {"npm": "@ai-sdk/openai-compatible", "models": {name: {"tool_call": True}}}
    settings = {
        "model": f"rig/{name}",
        "small_model": f"rig/{name}",
        "enabled_providers": ["rig"],
        "autoupdate": False,
        "share": "disabled",
        "provider": {"rig": {**provider, "options": options}},
    }
    return {
        "PWD": str(cwd),
        "SHELL": "/bin/bash",
        "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        "OPENCODE_DISABLE_AUTOUPDATE": "1",
        "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
        "npm_config_offline": "true",
    }


def run(
    steps: list[Json],
    *,
    version: int,
    cwd: Path,
    home: Path,
    flags: Sequence[str] = (),
    name: str = "scripted",
) -> Json:
    """Play `steps` through one headless run. A model with the `name` gpt-5 gets the patch tool."""
    model = ChatModel(steps)
    alone = ["--standalone"] if version == 2 else []  # or it starts a service that outlives the run
    command = [binary_of(version), "run", *alone, *flags, *"Do the scripted task.".split()]
    return model.drive(command, cwd, home, environment(model, cwd, name))
