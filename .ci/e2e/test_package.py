"""Archie as pip installs it. Run by `make e2e`, since building needs a package index."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import archie

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_archie_works(tmp_path, source):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    wanted = f"git+{CHECKOUT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "-q", CHECKOUT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        [wanted] = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", wanted)
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/venv/bin:{os.environ['PATH']}"}
    assert run("archie", "--version", env=env) == f"archie {archie.VERSION}\n"
    assert "Archie stopped this call" in run("archie", "demo", env=env)
    for number, flags in enumerate(([], ["--portable"]), 1):
        hooks = json.loads(run("archie", "hook", "print", "claude", *flags, env=env))["hooks"]
        payload = {"session_id": f"s{number}", "hook_event_name": "Stop", "cwd": str(tmp_path)}
        run("sh", "-c", hooks["Stop"][0]["hooks"][0]["command"], input=json.dumps(payload), env=env)
        assert len(json.loads(run("archie", "status", "--json", env=env))["sessions"]) == number
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ".ci/e2e/test_harnesses.py",
    ]
    command = [".ci/support/isolated", *tests, "-k", "newcomer"]
    env = {**os.environ, "PIPS_BIN": f"{tmp_path}/venv/bin"}
    subprocess.run(command, cwd=CHECKOUT, env=env, check=True)


def test_mypy_rejects_a_misspelt_or_mistyped_field(tmp_path):
    slips = [
        'Finding(severty="critical")',
        "Finding(text=3)",
        'Finding(severity="critcal")',
        "replace(Event(), sesion='s')",
        'status(open_store())["sesions"]',
    ]
    source = (CHECKOUT / "archie.py").read_text()
    (tmp_path / "slips.py").write_text(source + "\n".join(slips) + "\n")
    command = [sys.executable, "-m", "mypy", "--strict", "--python-version=3.11", "slips.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert f"Found {len(slips)} errors" in done.stdout
