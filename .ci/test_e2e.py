"""Archie in the real harnesses, on its default printed settings. Run by `make e2e`."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters
from playwright.sync_api import expect, sync_playwright

import claude_rig
import codex_rig
import gemini_rig
from world import FILES, World

ARCHIE = Path(__file__).resolve().parent.parent / "archie.py"
RIGS = {"claude": claude_rig, "codex": codex_rig, "gemini": gemini_rig}


@pytest.fixture
def world():
    with World(ARCHIE, server=False, files=FILES) as world:
        yield world
        world.archie("serve", "--stop")


def play(world, harness, *steps, mcp=None):
    """One headless session. Returns the model's requests, each as text."""
    hooks = json.loads(world.archie("hook", "print", harness).stdout)["hooks"]
    run = RIGS[harness].run(
        list(steps),
        binary=shutil.which(harness),
        cwd=world.repo,
        home=world.home,
        hooks=hooks,
        mcp=mcp,
    )
    assert run["returncode"] == 0, run["stderr"][-2000:]
    return [json.dumps(request, ensure_ascii=False) for request in run["requests"]]


def tool(name, **arguments):
    return {"tool": name, "input": arguments}


def between(action):
    return {"call": action}


def sessions(world, harness):
    """That harness's session ids, from the one that was last heard from."""
    return [
        s["session"] for s in world.ask("status", "--all")["sessions"] if s["harness"] == harness
    ]


def test_drift_names_the_session_that_ran_sed(world):
    play(
        world,
        "claude",
        tool("Read", file_path=str(world.repo / "src/a.py")),
        between(lambda: play(world, "claude", tool("Bash", command="sed -i 's/10/20/' src/a.py"))),
    )
    a, b = sessions(world, "claude")
    [row] = world.ask("drift", a)["drift"]
    assert (row["path"], row["by"], row["sessions"], row["evidence"]) == (
        "src/a.py",
        "session",
        [b],
        "command",
    )
    assert world.ask("status") == {"sessions": []}
    assert world.archie("serve", "--stop").stdout == "Stopped.\n"
    assert not (world.home / ".agentworth/archie.log").exists()


RULE = {
    "title": "No SQL here",
    "severity": "critical",
    "forbid_import": ["sqlite3"],
    "suggestion": "Use the service.",
}


def read(world, harness, name):
    return {
        "claude": tool("Read", file_path=str(world.repo / name)),
        "codex": tool("exec_command", cmd=f"sed -n '1,40p' {name}"),
        "gemini": tool("read_file", file_path=name),
    }[harness]


def create(world, harness, name, line):
    return {
        "claude": tool("Write", file_path=str(world.repo / name), content=f"{line}\n"),
        "codex": {
            "tool": "apply_patch",
            "input": f"*** Begin Patch\n*** Add File: {name}\n+{line}\n*** End Patch\n",
        },
        "gemini": tool("write_file", file_path=name, content=f"{line}\n"),
    }[harness]


def mcp_server(world):
    """The entry that `init` writes, with archie.py vendored."""
    world.archie_path = Path(shutil.copy(ARCHIE, world.repo))
    world.archie("init")
    return json.loads((world.repo / ".mcp.json").read_text())["mcpServers"]


def test_codex_is_told_that_gemini_moved_its_file(world):
    replace = tool(
        "replace", file_path="b.py", instruction="Set B.", old_string="B = 1", new_string="B = 2"
    )
    claude = between(lambda: play(world, "claude", create(world, "claude", "src/c.py", "C = 1")))
    play(
        world,
        "codex",
        read(world, "codex", "src/b.py"),
        between(lambda: play(world, "gemini", replace, claude)),
    )
    [row] = world.ask("drift", *sessions(world, "codex"))["drift"]
    assert (row["path"], row["sessions"], row["evidence"]) == (
        "src/b.py",
        sessions(world, "gemini"),
        "edit",
    )
    assert len(sessions(world, "claude")) == 1


@pytest.mark.parametrize("harness", RIGS)
def test_a_denial_a_notice_and_a_lease(world, harness):
    (world.repo / ".archie.json").write_text(json.dumps({"rules": [RULE]}))
    servers, other, during = mcp_server(world), world.agent(), []
    world.archie("lease", "start", "Parser", "--path", "docs", "--agent", "other-agent")
    start = {"claude": "mcp__archie__", "codex": "mcp__archie.", "gemini": "mcp_archie_"}[
        harness
    ] + "start_work_session"
    requests = play(
        world,
        harness,
        read(world, harness, "src/a.py"),
        create(world, harness, "src/bad.py", "import sqlite3"),
        between(lambda: other.edit("src/a.py", "10", "20")),
        create(world, harness, "src/good.py", "G = 1"),
        tool(start, task="Write the notes", paths=["docs/notes.md"]),
        between(lambda: during.extend(world.ask("lease", "list")["sessions"])),
        mcp=servers,
    )
    assert (world.repo / "src/good.py").exists() and not (world.repo / "src/bad.py").exists()
    assert "Use the service." in requests[-3] and "Use the service." not in requests[-4]
    notice = f"src/a.py: modified by {other.id[:8]}"
    assert notice not in requests[-3] and notice in requests[-2] and requests[-1].count(notice) == 1
    assert re.search("Gate: warn.*other-agent", requests[-1])
    [session] = set(sessions(world, harness)) - {other.id}
    assert [work["linked"] for work in during] == [None, session]
    assert [work["agent"] for work in world.ask("lease", "list")["sessions"]] == ["other-agent"]
    assert not (world.home / ".agentworth/archie.log").exists()


def test_a_hard_reset_over_another_sessions_edit_is_stopped(world):
    told = []
    play(
        world,
        "claude",
        read(world, "claude", "src/b.py"),
        tool("Edit", file_path=str(world.repo / "src/b.py"), old_string="1", new_string="2"),
        between(
            lambda: told.extend(play(world, "claude", tool("Bash", command="git reset --hard")))
        ),
    )
    assert (world.repo / "src/b.py").read_text() == "B = 2\n"
    assert f"src/b.py, written by {sessions(world, 'claude')[0][:8]}" in told[-1]


@pytest.mark.parametrize("harness", RIGS)
def test_an_agent_alone_hears_nothing(world, harness):
    command = "python3 tools/gen.py && git stash -q && git stash pop -q && git switch -qc topic"
    shell = {"claude": tool("Bash", command=command), "codex": tool("exec_command", cmd=command)}
    steps = [
        read(world, harness, "src/a.py"),
        shell.get(harness, tool("run_shell_command", command=command)),
    ]
    assert (
        "Archie"
        not in play(world, harness, *steps, create(world, harness, "src/new.py", "N = 1"))[-1]
    )
    assert [row["by"] for row in world.ask("drift")["drift"]] == ["self"]


def test_in_codexs_sandbox_the_cli_points_to_the_mcp_tools(world):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:  # its sandbox may write in /tmp
        command = f"ARCHIE_HOME={state} python3 {ARCHIE} status"
        assert (
            "use Archie's MCP tools" in play(world, "codex", tool("exec_command", cmd=command))[-1]
        )


def test_the_official_client_lists_and_calls_every_tool(world):
    async def exercise():
        entry = mcp_server(world)["archie"]
        async with Client(StdioServerParameters(**entry, env=world.env, cwd=world.repo)) as client:
            known = {"task": "Edit src", "element": "src", "summary": "Done", "query": "wobble"}
            known |= {"title": "Widgets", "content": "They wobble.", "memory": "Widgets"}
            tools = (await client.list_tools()).tools
            for each in tools:
                result = await client.call_tool(
                    each.name, {key: known[key] for key in each.input_schema["required"]}
                )
                assert not result.is_error and result.content[0].text, (each.name, result)
                if work := re.search(r"w-\w{8}", result.content[0].text):
                    known["sessionId"] = work[0]
            return len(tools)

    world.agent()
    assert asyncio.run(exercise()) == 14


def test_the_console_is_live_and_keeps_text_as_text(world):
    task, alerts = "<script>alert(1)</script>", []
    world.archie("memory", "add", "Trap", "<img src=x onerror=alert(2)>", "--element", "src")
    command = [sys.executable, ARCHIE, "console"]
    with subprocess.Popen(
        command, cwd=world.repo, env=world.env, stdout=subprocess.PIPE, text=True
    ) as console:
        try:
            url, asked = console.stdout.readline().strip(), []
            with sync_playwright() as playwright:
                page = playwright.chromium.launch(
                    executable_path=shutil.which("chromium")
                ).new_page()
                page.on("dialog", alerts.append), page.on("pageerror", alerts.append)
                page.on("request", lambda request: asked.append(request.url))
                page.goto(url)
                expect(page.locator("#fleet")).to_contain_text("No agent is running")
                world.agent()
                world.archie("lease", "start", task, "--element", "src")
                expect(page.locator("#fleet")).to_contain_text(task)
                page.locator("g.leased").click()
                expect(page.locator("#details")).to_contain_text("<img src=x")
        finally:
            console.terminate()
    assert (
        not alerts
        and asked.count(url) == 1
        and all(each.startswith(url.partition("?")[0]) for each in asked)
    )
