"""Archie in the real harnesses, on its default printed settings. Run by `make e2e`."""

import asyncio
import json
import os
import re
import shutil
import tempfile
import threading
import time
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import claude_rig
import codex_rig
import copilot_rig
import gemini_rig
from first_run import compile_hooks
from world import Agent, World, wait_for

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"
RIGS = {"claude": claude_rig, "codex": codex_rig, "gemini": gemini_rig, "copilot": copilot_rig}
RULE = {
    "title": "No SQL here",
    "severity": "critical",
    "forbid_import": ["sqlite3"],
    "suggestion": "Use the service.",
}
TOOL_PREFIXES = {
    "claude": "mcp__archie__",
    "codex": "mcp__archie.",
    "gemini": "mcp_archie_",
    "copilot": "archie-",
}
PLUGIN_PREFIXES = {**TOOL_PREFIXES, "claude": "mcp__plugin_archie_archie__"}


@pytest.fixture
def world():
    with World(ARCHIE, server=False) as world:
        yield world


def run_harness(world, harness, steps, pasted=True, **options):
    hooks = json.loads(world.archie("hook", "print", harness).stdout)["hooks"] if pasted else {}
    place = {"binary": shutil.which(harness), "cwd": world.repo, "home": world.home}
    compile_hooks(world)
    run = RIGS[harness].run(list(steps), **place, hooks=hooks, **options)
    assert run["returncode"] == 0, run["stderr"][-2000:]
    return run


def play(world, harness, *steps, **options):
    """One headless session. Returns the model's requests, each as text."""
    requests = run_harness(world, harness, steps, **options)["requests"]
    return [json.dumps(request, ensure_ascii=False) for request in requests]


def tool(name, **arguments):
    return {"tool": name, "input": arguments}


def between(action):
    return {"call": action}


def sessions(world, harness):
    """That harness's session ids, from the one that was last heard from."""
    rows = world.ask("status", "--all")["sessions"]
    return [row["session"] for row in rows if row["harness"] == harness]


def read(world, harness, name):
    if harness == "claude":
        return tool("Read", file_path=str(world.repo / name))
    if harness == "codex":
        return tool("exec_command", cmd=f"sed -n '1,40p' {name}")
    if harness == "copilot":
        return tool("view", path=str(world.repo / name))
    return tool("read_file", file_path=name)


def create(world, harness, name, line):
    if harness == "claude":
        return tool("Write", file_path=str(world.repo / name), content=f"{line}\n")
    if harness == "codex":
        patch = f"*** Begin Patch\n*** Add File: {name}\n+{line}\n*** End Patch\n"
        return {"tool": "apply_patch", "input": patch}
    if harness == "copilot":
        return tool("create", path=str(world.repo / name), file_text=f"{line}\n")
    return tool("write_file", file_path=name, content=f"{line}\n")


def shell(harness, command):
    if harness == "claude":
        return tool("Bash", command=command)
    if harness == "codex":
        return tool("exec_command", cmd=command)
    if harness == "copilot":
        return tool("bash", command=command, description="Run it")
    return tool("run_shell_command", command=command)


def mcp_server(world):
    """The entry that `init` writes, with archie.py vendored."""
    world.archie_path = Path(shutil.copy(ARCHIE, world.repo))
    world.archie("init")
    return json.loads((world.repo / ".mcp.json").read_text())["mcpServers"]


def test_drift_names_the_session_that_ran_sed(world):
    sed = between(lambda: play(world, "claude", shell("claude", "sed -i 's/10/20/' src/a.py")))
    play(world, "claude", read(world, "claude", "src/a.py"), sed)
    reader, writer = sessions(world, "claude")
    assert Agent(world, id=reader).blamed() == {"src/a.py": ("session", [writer], "command")}
    assert world.ask("status") == {"sessions": [], "lost": []}
    assert world.archie("serve", "--stop").stdout == "Stopped.\n"
    assert world.take_faults() == ""


def test_codex_is_told_that_gemini_moved_its_file(world):
    swap = {"old_string": "B = 1", "new_string": "B = 2"}
    replace = tool("replace", file_path="b.py", instruction="Set B.", **swap)
    claude = between(lambda: play(world, "claude", create(world, "claude", "src/c.py", "C = 1")))
    gemini = between(lambda: play(world, "gemini", replace, claude))
    play(world, "codex", read(world, "codex", "src/b.py"), gemini)
    [reader] = sessions(world, "codex")
    writers = sessions(world, "gemini")
    assert Agent(world, id=reader).blamed() == {"src/b.py": ("session", writers, "edit")}
    assert len(sessions(world, "claude")) == 1


@pytest.mark.parametrize("harness", RIGS)
def test_a_denial_a_notice_and_a_lease(world, harness):
    world.save({".archie.json": {"rules": [RULE]}})
    servers = mcp_server(world)
    other = world.agent()
    world.archie("lease", "start", "Parser", "--path", "docs", "--agent", "other-agent")
    start = TOOL_PREFIXES[harness] + "start_work_session"
    during = []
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
    *_, after_read, after_denial, after_write, after_lease = requests
    assert (world.repo / "src/good.py").exists()
    assert not (world.repo / "src/bad.py").exists()
    assert "Use the service." not in after_read
    assert "Use the service." in after_denial
    notice = f"src/a.py: modified by {other.id[:8]}"
    assert notice not in after_denial
    assert notice in after_write
    assert after_lease.count(notice) == 1
    assert re.search("Gate: warn.*other-agent", after_lease)
    [session] = set(sessions(world, harness)) - {other.id}
    assert [work["linked"] for work in during] == [None, session]
    assert [work["agent"] for work in world.ask("lease", "list")["sessions"]] == ["other-agent"]
    assert world.take_faults() == ""


@pytest.mark.parametrize("harness", RIGS)
def test_a_plugin_from_install_to_uninstall(world, harness):
    def states(command):
        return [row["state"] for row in world.ask(command, harness)["harnesses"]]

    world.save({".archie.json": {"rules": [RULE]}})
    forbidden = create(world, harness, "src/bad.py", "import sqlite3")
    assert states("install") == ["installed"]
    assert states("install") == ["upgraded"]
    assert "is wired by its plugin" in world.archie("doctor").stdout
    start = tool(PLUGIN_PREFIXES[harness] + "start_work_session", task="Notes", paths=["docs"])
    first, *_, last = play(world, harness, forbidden, start, pasted=False)
    assert "archie" in first  # the skill
    assert "Use the service." in last
    assert not (world.repo / "src/bad.py").exists()
    [lease] = world.ask("lease", "list", "--all")["sessions"]
    assert [lease["linked"]] == sessions(world, harness)

    assert states("uninstall") == ["removed"]
    play(world, harness, forbidden, pasted=False)
    assert (world.repo / "src/bad.py").exists()
    assert [lease["linked"]] == sessions(world, harness)
    assert world.take_faults() == ""


@pytest.mark.parametrize("harness", RIGS)
def test_a_plugin_and_pasted_settings_count_and_speak_once(world, harness):
    def run():
        last = play(world, harness, read(world, harness, "src/a.py"), shell(harness, "ls"))[-1]
        latest = world.ask("status", "--all")["sessions"][0]
        return last.count("Others are working"), latest["events"]

    world.agent()
    alone = run()
    assert alone[0] == 1
    world.ask("install", harness)
    assert run() == alone


def test_copilot_through_claude_codes_settings_is_known_and_guarded(world):
    protected = {"severity": "critical", "protected": True, "in": ["src/b.py"]}
    world.save({".archie.json": {"rules": [protected]}})
    world.save({".claude/settings.json": world.archie("hook", "print", "claude").stdout})
    edit = tool("edit", path=str(world.repo / "src/b.py"), old_str="1", new_str="2")
    assert "Archie stopped" in play(world, "copilot", edit, pasted=False)[-1]
    assert (world.repo / "src/b.py").read_text() == "B = 1\n"
    assert len(sessions(world, "copilot")) == 1
    assert world.take_faults() == ""


def test_an_agent_in_a_container_is_seen_and_stopped(world):
    """The README's recipe: the checkout at its own path, the state mounted, no server inside."""
    mcp_server(world)
    world.shell("git add -A; git commit -qm archie")
    world.archie("serve", "--detach")
    world.agent().edit("src/b.py", "1", "2")
    settings = world.archie("hook", "print", "claude", "--portable", "--no-server").stdout
    inside = world.root / "inside"
    inside.mkdir()
    guest = world.root / "guest"
    container = world.root / "container"
    mounted = f"mount --bind {world.state} {inside} && ARCHIE_HOME={inside} exec claude"
    namespaces = "unshare --map-root-user --mount --pid --fork --mount-proc"
    container.write_text(f'#!/bin/sh\nexec {namespaces} sh -c \'{mounted} "$@"\' sh "$@"\n')
    container.chmod(0o755)
    steps = [shell("claude", "git reset --hard"), create(world, "claude", "src/c.py", "C = 1")]
    hooks = json.loads(settings)["hooks"]
    compile_hooks(world)
    run = claude_rig.run(steps, binary=str(container), cwd=world.repo, home=guest, hooks=hooks)
    assert "Archie stopped" in json.dumps(run["requests"][-1])
    assert (world.repo / "src/b.py").read_text() == "B = 2\n"
    assert "src/c.py" in world.archie("diff", sessions(world, "claude")[0]).stdout


def test_a_hard_reset_over_another_sessions_edit_is_stopped(world):
    told = []
    edit = tool("Edit", file_path=str(world.repo / "src/b.py"), old_string="1", new_string="2")
    reset = between(lambda: told.extend(play(world, "claude", shell("claude", "git reset --hard"))))
    play(world, "claude", read(world, "claude", "src/b.py"), edit, reset)
    assert (world.repo / "src/b.py").read_text() == "B = 2\n"
    assert f"src/b.py, written by {sessions(world, 'claude')[0][:8]}" in told[-1]


def test_claude_code_may_not_remove_a_worktree_over_anothers_edit(world):
    tree = world.repo / ".claude/worktrees/trial"
    steps = [
        tool("ToolSearch", query="select:EnterWorktree,ExitWorktree"),
        {"tool": "EnterWorktree", "input": {"name": "trial"}},
        between(lambda: world.agent(tree).edit(str(tree / "src/b.py"), "1", "2")),
        tool("ExitWorktree", action="remove", discard_changes=True),
    ]
    assert "Archie stopped this call" in play(world, "claude", *steps)[-1]
    assert (tree / "src/b.py").read_text() == "B = 2\n"


@pytest.mark.parametrize("harness", RIGS)
def test_an_agent_alone_hears_nothing(world, harness):
    command = "python3 tools/gen.py && git stash -q && git stash pop -q && git switch -qc topic"
    requests = play(
        world,
        harness,
        read(world, harness, "src/a.py"),
        shell(harness, command),
        create(world, harness, "src/new.py", "N = 1"),
    )
    assert "Archie" not in requests[-1]
    assert [row["by"] for row in world.ask("drift")["drift"]] == ["self"]


LONE_DAY = [
    "mkdir build && echo o > build/a.o && python3 tools/gen.py > run.log",
    "python3 tools/gen.py > run.log && rm -rf build run.log",
    "git mv docs manual && mv src/new.py src/newer.py",
    "find src -name '*.py' -exec sed -i s/return/yield/ {} +",
    "git stash -uq",
    "git switch -qc topic && echo T >> src/b.py && git commit -qam topic && git switch -q main",
    "git stash pop -q",
    "git checkout -q -- src && rm src/newer.py",
    "echo M >> src/b.py && git commit -qam main",
    "git rebase topic",
    "git checkout --theirs src/b.py",
    "git rebase --abort",
    "git rebase topic",
    "echo resolved > src/b.py && git add -A && GIT_EDITOR=true git rebase --continue",
    "git commit -q --amend -m better",
    "sh -c 'mkdir gen; seq 30 | (cd gen; xargs touch)'; python3 tools/gen.py",
    "git reset -q --hard && git clean -fdq",
]


def test_a_lone_agents_day_in_claude_code_is_silent(world):
    steps = [shell("claude", command) for command in LONE_DAY]
    requests = play(world, "claude", create(world, "claude", "src/new.py", "N = 1"), *steps)
    assert "Archie" not in requests[-1]
    assert world.shell("git status --short; git log --format=%s") == "better\ntopic\nstart\n"
    assert world.take_faults() == ""


@pytest.mark.parametrize("harness", ["claude", "codex", "gemini"])
def test_two_prompts_are_taken_back_and_the_persons_line_stays(world, harness):
    play(world, harness, create(world, harness, "one.py", "ONE = 1"))
    play(world, harness, shell(harness, "echo TWO | tee two.py >> one.py"), resumes=True)
    play(world, harness, create(world, harness, "three.py", "THREE = 3"), resumes=True)
    world.outside("echo mine >> one.py")
    for turn in (3, 2):
        assert world.ask("undo", "--last")["prompts"][0]["turn"] == turn
    assert world.shell("git status --short; cat one.py") == "?? one.py\nONE = 1\nmine\n"
    assert world.take_faults() == ""


def test_the_person_is_shown_a_loss_once_with_a_command_that_works(world):
    world.save({"notes.md": "mine\n", "../tidy.sh": "rm notes.md\n"})
    is_kept = between(lambda: wait_for(lambda: any(world.state.glob("versions/**/notes.md/*")), ""))
    steps = [is_kept, shell("claude", "sh ../tidy.sh"), shell("claude", "ls")]
    run = run_harness(world, "claude", steps, flags=["--output-format=stream-json", "--verbose"])
    lines = [line for line in run["stdout"].splitlines() if "To get it back: " in line]
    [command] = re.findall(r"To get it back: (.*? restore l-\w+)", "\n".join(lines))
    assert "To get it back: " not in json.dumps(run["requests"])
    world.shell(command)
    assert (world.repo / "notes.md").read_text() == "mine\n"


def test_a_newcomer_gets_by_with_the_readmes_commands(world):
    readme = (ARCHIE.parent / "README.md").read_text()

    pips_bin = os.environ.get("PIPS_BIN")  # test_package.py runs this after `pip install`

    def run(command):
        assert f"\n{command} " in readme or f"`{command}`" in readme
        return world.shell(f'PATH="{pips_bin or "$HOME/.local/bin"}:$PATH"; {command}')

    if pips_bin:
        run("archie install")
    else:
        shutil.copy(ARCHIE, world.repo)
        run("python3 archie.py install")
    run("archie doctor")
    for name in ("one.py", "two.py"):
        play(world, "claude", shell("claude", f"echo N = 1 > {name}"), pasted=False)
    assert "+++ b/two.py" in run("archie diff --last")
    run("archie undo --last")
    assert world.shell("ls one.py t*.py || true") == "one.py\n"
    run("archie restore")
    assert world.shell("cat two.py") == "N = 1\n"
    assert "undo --last" in run("archie")


def last_match(pattern, request):
    return re.findall(pattern, json.dumps(request))[-1]


@pytest.mark.parametrize("harness", RIGS)
def test_the_model_gets_a_persons_work_back_as_it_was_told_to(world, harness):
    servers = mcp_server(world)
    # Codex's sandbox keeps git from writing its index, so the script does without that.
    world.save({"tidy.sh": "git show HEAD:src/b.py > src/b.py && rm docs/draft.md\n"})
    statuses = []
    world.shell("git add -A; git commit -qm tidy; echo MINE | tee -a src/b.py docs/draft.md")
    before = world.shell("git diff; cat docs/draft.md")

    def run_directive(request):
        statuses.append(world.shell("git status --short"))
        if harness == "codex":
            loss = last_match(r"restore_work with loss \W+(l-\w+)", request)
            return tool("mcp__archie.restore_work", loss=loss)
        return shell(harness, last_match("get it back with `(.*?)`", request))

    play(
        world,
        harness,
        between(
            lambda: wait_for(lambda: any(world.state.glob("versions/**/draft.md/*")), "copies")
        ),
        shell(harness, "sh tidy.sh"),
        between(lambda: wait_for((world.state / "alarm").exists, "the snapshot")),
        shell(harness, "ls"),
        {"choose": run_directive},
        mcp=servers,
    )
    assert statuses == [""]  # it had all been destroyed
    assert world.shell("git diff; cat docs/draft.md") == before
    assert world.ask("lost")["lost"] == []
    assert world.take_faults() == ""


@pytest.mark.parametrize("harness", RIGS)
def test_a_denied_commit_leads_the_model_to_commit_its_own_lines(world, harness):
    servers = mcp_server(world)
    world.shell("git add -A; git commit -qm archie")
    world.agent().edit("src/b.py", "1", "2")
    copies = Path(f"{world.state}/versions{world.repo}/src/b.py")

    def run_directive(request):
        if harness == "codex":
            given = json.loads(f'"{last_match("my_changes with ({.*?})", request)}"')
            return tool("mcp__archie.my_changes", **json.loads(given))
        return shell(harness, last_match("own changes, run `(.*?)`", request))

    play(
        world,
        harness,
        shell(harness, "echo MINE >> src/b.py"),
        between(lambda: wait_for(lambda: len(list(copies.glob("*"))) == 2, "the second copy")),
        shell(harness, "git commit -am 'Add mine'"),
        {"choose": run_directive},
        mcp=servers,
    )
    assert (
        world.shell("git log -1 --format=%s; git show HEAD:src/b.py") == "Add mine\nB = 1\nMINE\n"
    )
    assert world.take_faults() == ""


def test_in_codexs_sandbox_the_cli_points_to_the_mcp_tools(world):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as state:  # its sandbox may write in /tmp
        status = shell("codex", f"ARCHIE_HOME={state} python3 {ARCHIE} status")
        assert "use Archie's MCP tools" in play(world, "codex", status)[-1]


async def call_every_tool(server):
    """Call each tool with the arguments that it requires, and count them."""
    known = {
        "task": "Edit src",
        "element": "src",
        "summary": "Done",
        "query": "wobble",
        "title": "Widgets",
        "content": "They wobble.",
        "memory": "Widgets",
        "action": "diff",
    }
    async with Client(server) as client:
        listing = await client.list_tools()
        for each in listing.tools:
            arguments = {key: known[key] for key in each.input_schema["required"]}
            result = await client.call_tool(each.name, arguments)
            assert not result.is_error, (each.name, result)
            assert result.content[0].text, each.name
            work = re.search(r"w-\w{8}", result.content[0].text)
            if work:
                known["sessionId"] = work[0]
    return len(listing.tools)


def test_the_official_client_lists_and_calls_every_tool(world):
    env = {**world.env, **world.agent().variables()}
    server = StdioServerParameters(**mcp_server(world)["archie"], env=env, cwd=world.repo)
    assert asyncio.run(call_every_tool(server)) == 16


def test_three_agents_that_build_on_each_other_land_as_archie_says(world):
    steps = [
        "echo 'def half(x): return x / 2' >> src/b.py",
        "printf 'from b import half\\ndef quarter(x): return half(half(x))\\n' >> src/a.py",
        "printf 'import a\\nassert a.quarter(8) == 2\\n' > src/check.py",
    ]
    for command in steps:
        play(world, "claude", shell("claude", command))
    last = sessions(world, "claude")[0]
    refusal = world.archie("commit", last, "-m", "Check quarters").stderr
    world.shell(" && ".join(re.findall("(?:run|then) `(.*?)`", refusal)))
    assert world.archie("commit", last, "-m", "Check quarters").returncode == 0
    landed = world.shell("git log -3 --reverse --format= --name-only; git status -s").split()
    assert landed == ["src/b.py", "src/a.py", "src/check.py"]


def test_a_save_during_a_long_script_survives_an_undo(world):
    world.save({"../slow.sh": "echo made >> src/a.py; touch ../started; sleep 6"})

    def save():
        wait_for((world.root / "started").exists, "the script")
        time.sleep(3)
        world.shell("echo mine >> src/b.py; echo mine > notes.md")

    person = threading.Thread(target=save)
    play(world, "claude", between(person.start), shell("claude", "sh ../slow.sh"))
    person.join()
    report = world.ask("undo", "--last")
    assert (report["files"], report["unsure"]) == (["src/a.py"], ["notes.md", "src/b.py"])
    assert world.shell("git status -s") == " M src/b.py\n?? notes.md\n"
