#!/usr/bin/env python3
"""Who moved it? Known-answer scenarios for `archie drift`, with a server and without.

usage: scenarios.py ARCHIE_PY [server|spool] [NAME...]

Each scenario gets agents `a` (who has read src/a.py) and `b`, and returns what
`a` must be told as {path: (by, other sessions)}.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from world import Agent, Site, World

Answer = dict[str, tuple[str, set[str]]]
Scenario = Callable[[Site, Agent, Agent], Answer]
A = "src/a.py"
SELF: tuple[str, set[str]] = ("self", set())
OUTSIDE: tuple[str, set[str]] = ("outside", set())


def by(agent: Agent) -> tuple[str, set[str]]:
    return "session", {agent.id}


def drift_own_edit(w: Site, a: Agent, b: Agent) -> Answer:
    a.edit(A, "return 1\n", "return 2\n")
    return {A: SELF}


def drift_other_edit(w: Site, a: Agent, b: Agent) -> Answer:
    b.edit(A, "return 1\n", "return 2\n")
    return {A: by(b)}


def drift_editor_save(w: Site, a: Agent, b: Agent) -> Answer:
    w.outside(f"echo '# mine' >> {A}")
    return {A: OUTSIDE}


def drift_touched_but_same_bytes(w: Site, a: Agent, b: Agent) -> Answer:
    w.outside(f"touch {A}")
    return {}


def drift_same_size_and_mtime(w: Site, a: Agent, b: Agent) -> Answer:
    w.outside(f"cp -p {A} ../old && sed -i 's/10/20/' {A} && touch -r ../old {A}")
    return {A: OUTSIDE}


def drift_cleared_by_reading_again(w: Site, a: Agent, b: Agent) -> Answer:
    b.edit(A, "return 1\n", "return 2\n")
    a.read(A)
    return {}


def drift_own_edit_does_not_hide_another(w: Site, a: Agent, b: Agent) -> Answer:
    b.edit(A, "return 10", "return 20")
    a.edit(A, "return 1\n", "return 2\n")
    return {A: by(b)}


def drift_edit_that_never_ran(w: Site, a: Agent, b: Agent) -> Answer:
    b.fire(
        "PreToolUse",
        tool_name="Write",
        tool_use_id="toolu_refused",
        tool_input={"file_path": str(w.repo / A), "content": "never written\n"},
    )
    w.outside(f"echo '# mine' >> {A}")
    return {A: OUTSIDE}


def drift_edit_before_the_read(w: Site, a: Agent, b: Agent) -> Answer:
    b.edit(A, "return 1\n", "return 2\n")
    b.stop()
    a.read(A)
    w.outside(f"echo '# mine' >> {A}")
    return {A: OUTSIDE}


def drift_subagent_edit(w: Site, a: Agent, b: Agent) -> Answer:
    b.extra = {"agent_id": "a1b2c3", "agent_type": "general-purpose"}
    b.edit(A, "return 1\n", "return 2\n")
    return {A: by(b)}


def drift_edit_through_symlink(w: Site, a: Agent, b: Agent) -> Answer:
    (w.root / "link").symlink_to(w.repo)
    c = w.agent(w.root / "link")
    c.edit(A, "return 1\n", "return 2\n")
    return {A: by(c)}


def drift_same_path_in_another_worktree(w: Site, a: Agent, b: Agent) -> Answer:
    w.shell("git worktree add -q ../tree")
    w.agent(w.root / "tree").edit(A, "return 1\n", "return 2\n")
    w.outside(f"echo '# mine' >> {A}")
    return {A: OUTSIDE}


def drift_read_through_the_shell(w: Site, a: Agent, b: Agent) -> Answer:
    a.bash("cat src/b.py")
    b.edit("src/b.py", "1", "2")
    return {"src/b.py": by(b)}


def drift_sed_in_place(w: Site, a: Agent, b: Agent) -> Answer:
    b.bash(f"sed -i 's/10/20/' {A}")
    return {A: by(b)}


def drift_removed_by_shell(w: Site, a: Agent, b: Agent) -> Answer:
    b.bash(f"rm {A}")
    return {A: by(b)}


def drift_generator_that_names_no_file(w: Site, a: Agent, b: Agent) -> Answer:
    b.bash("python3 tools/gen.py")
    return {A: by(b)}


def drift_own_generator(w: Site, a: Agent, b: Agent) -> Answer:
    a.bash("python3 tools/gen.py")
    return {A: SELF}


def drift_stash_by_another(w: Site, a: Agent, b: Agent) -> Answer:
    a.edit(A, "return 1\n", "return 2\n")
    a.read(A)
    b.bash("git stash")
    return {A: by(b)}


def drift_during_a_read_only_command(w: Site, a: Agent, b: Agent) -> Answer:
    b.bash(f"grep -c def {A}", meanwhile=lambda: w.outside(f"echo '# mine' >> {A}"))
    return {A: OUTSIDE}


def drift_two_commands_overlap(w: Site, a: Agent, b: Agent) -> Answer:
    c = w.agent()
    c.bash("python3 -c pass", meanwhile=lambda: b.bash("python3 tools/gen.py"))
    return {A: ("ambiguous", {b.id, c.id})}


def drift_naming_the_file_beats_overlap(w: Site, a: Agent, b: Agent) -> Answer:
    c = w.agent()
    c.bash("python3 -c pass", meanwhile=lambda: b.bash(f"echo '# b' >> {A}"))
    return {A: by(b)}


def drift_read_hook_runs_late(w: Site, a: Agent, b: Agent) -> Answer:
    a.read("src/b.py", late=lambda: b.edit("src/b.py", "1", "2"))
    return {"src/b.py": by(b)}


def drift_own_formatter_hook(w: Site, a: Agent, b: Agent) -> Answer:
    a.edit(A, "return 1\n", "return  2\n")
    w.shell(f"sed -i 's/return  /return /' {A}")
    return {A: SELF}


def drift_touch_keeps_the_writer(w: Site, a: Agent, b: Agent) -> Answer:
    b.bash(f"sed -i 's/10/20/' {A}")
    w.outside(f"touch {A}")
    return {A: by(b)}


def drift_command_still_running(w: Site, a: Agent, b: Agent) -> Answer:
    b.fire(
        "PreToolUse",
        tool_name="Bash",
        tool_use_id="toolu_open",
        tool_input={"command": "make format"},
    )
    w.outside("python3 tools/gen.py")
    return {A: ("ambiguous", {b.id})}


def drift_dev_server_is_not_blamed(w: Site, a: Agent, b: Agent) -> Answer:
    b.tool(
        "Bash",
        {"command": "npm run dev", "run_in_background": True},
        lambda: {"stdout": "", "stderr": "", "backgroundTaskId": "b1"},
    )
    w.outside(f"echo '# mine' >> {A}")
    return {A: OUTSIDE}


def drift_unknown_background_command(w: Site, a: Agent, b: Agent) -> Answer:
    b.tool(
        "Bash",
        {"command": "python3 tools/watch.py", "run_in_background": True},
        lambda: {"stdout": "", "stderr": "", "backgroundTaskId": "b1"},
    )
    w.outside(f"echo '# mine' >> {A}")
    return {A: ("ambiguous", {b.id})}


def drift_own_edit_wiped_back_to_what_was_read(w: Site, a: Agent, b: Agent) -> Answer:
    a.edit(A, "return 1\n", "return 2\n")
    b.bash(f"git show HEAD:{A} > {A}")
    return {A: by(b)}


def drift_save_during_a_test_run(w: Site, a: Agent, b: Agent) -> Answer:
    b.tool("Bash", {"command": "pytest -q"}, lambda: w.outside(f"echo '# mine' >> {A}"))
    return {A: OUTSIDE}


def drift_save_long_after_a_chains_first_step(w: Site, a: Agent, b: Agent) -> Answer:
    b.tool(
        "Bash",
        {"command": "sed -i s/B/C/ src/*.py && pytest -q"},
        lambda: w.outside(f"sleep 2; echo '# mine' >> {A}"),
        closing={"duration_ms": 600_000},  # so that a slow hook cannot move the first step here
    )
    return {A: OUTSIDE}


def drift_inline_script_that_names_the_file_beats_overlap(w: Site, a: Agent, b: Agent) -> Answer:
    c = w.agent()
    script = f"""python3 -c "open('{A}', 'a').write('# b')" """
    c.bash("python3 -c pass", meanwhile=lambda: b.bash(script))
    return {A: by(b)}


def drift_project_script_named_like_a_builtin(w: Site, a: Agent, b: Agent) -> Answer:
    w.save({"tools/install": "#!/bin/sh\npython3 tools/gen.py\n"})
    w.outside("chmod +x tools/install")
    b.bash("tools/install --dev")
    return {A: by(b)}


def exafference_names_the_mover(w: Site, a: Agent, b: Agent) -> Answer:
    a.edit(A, "return 1\n", "return 2\n")
    b.edit("src/b.py", "1", "2")
    w.outside("echo new > docs/new.md; mkdir build; echo x > build/out")
    a.stop()
    return {"src/b.py": by(b), "docs/new.md": OUTSIDE}


def exafference_only_since_the_last_stop(w: Site, a: Agent, b: Agent) -> Answer:
    w.outside("echo one >> docs/notes.md; echo one >> src/b.py")
    a.stop()
    a.fire("UserPromptSubmit", prompt="Carry on.")
    w.outside("echo two >> docs/notes.md")
    a.stop()
    return {"docs/notes.md": OUTSIDE}


def exafference_includes_committed_changes(w: Site, a: Agent, b: Agent) -> Answer:
    b.edit("src/b.py", "1", "2")
    b.bash("git commit -qam change")
    a.stop()
    return {"src/b.py": by(b)}


def exafference_leaves_out_own_shell_writes(w: Site, a: Agent, b: Agent) -> Answer:
    a.bash("python3 tools/gen.py && echo x > docs/new.md")
    a.stop()
    return {}


ALL = [
    each for name, each in list(globals().items()) if name.startswith(("drift_", "exafference_"))
]


def judge(site: Site, scenario: Scenario) -> str | None:
    """Run one scenario; None where Archie answered right, else what differed."""
    a = site.agent()
    b = site.agent()
    a.read(A)
    site.pause()
    wanted = scenario(site, a, b)
    section = scenario.__name__.split("_")[0]
    got = a.moved(section)
    if got == wanted:
        return None
    return f"wanted {wanted}, got {got}".replace(a.id, "a").replace(b.id, "b")


def play(archie: Path, mode: str, scenario: Scenario) -> str | None:
    """Judge a scenario in a world of its own."""
    try:
        with World(archie, server=mode == "server", steady=True) as world:
            return judge(world, scenario)
    except Exception as error:  # a crash is a wrong answer, and the other scenarios still run
        return f"{type(error).__name__}: {error}"


def main(argv: list[str]) -> int:
    modes = [mode for mode in ("server", "spool") if mode in argv] or ["server", "spool"]
    chosen = [each for each in ALL if each.__name__ in argv] or ALL
    runs = list(itertools.product(modes, chosen))
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(lambda run: play(Path(argv[0]), *run), runs))
    for (mode, scenario), fault in zip(runs, faults):
        if fault:
            print(f"WRONG {mode} {scenario.__name__}: {fault}")
    print(f"{faults.count(None)} of {len(runs)} right")
    return int(any(faults))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]) if sys.argv[1:] else __doc__)
