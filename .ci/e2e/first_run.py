"""Takes the cost of Archie's first run out of a test, which is not about that."""

from __future__ import annotations

import subprocess
import sys

import archie
from world import World


def compile_hooks(world: World) -> None:
    """Fill the bytecode cache that the hooks use. On a busy machine, a real harness stops a first
    hook that is still compiling Archie, and the hook's reply is lost."""
    python = [sys.executable, "-IS", "-X", f"pycache_prefix={world.state}/cache"]
    for script in (world.archie_path, world.state / "plugin/archie.py"):
        if script.exists():
            command = [*python, "-c", archie.LOADER, str(script), "--version"]
            subprocess.run(command, env=world.env, umask=0o077, check=True, capture_output=True)
