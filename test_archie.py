"""Archie's tests, in the order of its sections.

`Shop` runs Archie in this process, for speed. `World`, from .ci/rig, runs the printed hook commands.
"""

import ast
import contextlib
import http.client
import io
import itertools
import json
import os
import random
import re
import socket
import sqlite3
import subprocess
import symtable
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import archie
import scenarios
from archie import Call, Sighting
from world import FILES, World

ARCHIE = Path(archie.__file__)
each = pytest.mark.parametrize


class Shop:
    """A repository, a home, and Archie's commands."""

    def __init__(self, folder):
        self.repo, self.home = folder / "repo", folder / ".agentworth"
        (folder / ".gitconfig").write_text("[user]\nname = Dev\nemail = dev@example.com\n")
        self.save(FILES)
        self.sh("git init -q -b main && git add -A && git commit -qm start")

    def save(self, files):
        for name, text in files.items():
            path = self.repo / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(
                text if isinstance(text, bytes) else (text if isinstance(text, str) else json.dumps(text)).encode()
            )

    def sh(self, command, cwd=None):
        return subprocess.run(
            command, shell=True, cwd=cwd or self.repo, check=True, capture_output=True, text=True
        ).stdout

    def run(self, *args):
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            code = archie.main(list(args))
        return code, out.getvalue() + err.getvalue()

    def say(self, *args):
        return self.run(*args)[1]

    def ask(self, *args):
        return json.loads(self.say(*args, "--json"))

    def refusal(self, *args, code=2):
        got, text = self.run(*args)
        assert (got, text.count("\n")) == (code, 1), text
        return text

    def agent(self, **options):
        agent = Agent(self, **options)
        agent.fire("SessionStart")
        agent.fire("UserPromptSubmit", prompt="Work on the parser.")
        return agent


class Agent:
    """A stand-in for Claude Code, whose hooks run in this process."""

    def __init__(self, shop, cwd=None, pid=None, id=None):
        self.shop, self.cwd, self.id, self.extra = shop, cwd or shop.repo, id or str(uuid.uuid4()), {}
        self.env = {b"CLAUDE_PID": b"%d" % (pid or os.getpid())}

    def request(self, verb, event, harness="claude", **fields):
        payload = {"session_id": self.id, "cwd": str(self.cwd), "hook_event_name": event, **self.extra, **fields}
        return archie.Request(verb, harness, time.time(), self.env, json.dumps(payload).encode())

    def fire(self, name, **fields):
        event = archie.take_evidence(*archie.parse_request(self.request("hook", name, **fields)))
        archie.spool(event)
        if archie.wants_snapshot(event):
            archie.take_snapshot(event)

    def call(self, tool, given, act=dict):
        call = {"tool_name": tool, "tool_input": given, "tool_use_id": uuid.uuid4().hex}
        self.fire("PreToolUse", **call)
        began, result = time.time(), act()
        self.fire("PostToolUse", **call, tool_response=result, duration_ms=(time.time() - began) * 1000)

    def guard(self, tool=None, event="PreToolUse", **given):
        """What the Guard answers: its decision or "context", then its text. Nothing for silence."""
        call = {"tool_name": tool, "tool_input": given, "tool_use_id": uuid.uuid4().hex} if tool else {"prompt": "Go"}
        said = json.loads(archie.guard(self.request("guard", event, **call)) or "{}").get("hookSpecificOutput")
        text = said and (said.get("permissionDecisionReason") or said["additionalContext"])
        return f"{said.get('permissionDecision', 'context')}: {text}" if said else ""

    def prompted(self):
        return self.guard(event="UserPromptSubmit")

    def read(self, name):
        self.call("Read", {"file_path": name})

    def write(self, name, text, late=dict):
        def act():
            path = self.cwd / name
            before = path.read_text() if path.exists() else None
            self.shop.save({path: text})
            late()
            return {"type": "create" if before is None else "update", "originalFile": before}

        self.call("Write", {"file_path": name, "content": text}, act)

    def bash(self, command):
        time.sleep(archie.SLACK + 0.05)
        self.call("Bash", {"command": command}, lambda: {"stdout": self.shop.sh(command, self.cwd)})

    def moved(self, section="drift"):
        return {r["path"]: (r["by"], r["sessions"], r["evidence"]) for r in self.shop.ask("drift", self.id)[section]}


@pytest.fixture(autouse=True)
def isolation(tmp_path, monkeypatch):
    for name in list(os.environ):
        if re.match("ARCH(IE|YL)_|CLAUDE|CODEX|GEMINI|CURSOR|GIT_|TMUX|HERDR|NO_COLOR|XDG_", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    archie.connect.cache_clear()


@pytest.fixture
def shop(tmp_path, monkeypatch):
    shop = Shop(tmp_path)
    monkeypatch.chdir(shop.repo)
    return shop


@pytest.fixture
def world():
    with World(ARCHIE, server=False, guard=True) as world:
        yield world
        world.archie("serve", "--stop")


@pytest.fixture
def later(monkeypatch):
    """Move this process's clock on."""

    def advance(minutes):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + minutes * 60)

    return advance


def printed(world, feed, event="Stop", group=0):
    """Run a printed command, which must exit 0 and leave stderr alone. Returns its output."""
    feed = feed if isinstance(feed, bytes) else json.dumps(feed).encode()
    command = world.hooks[event][group]["hooks"][0]["command"]
    done = subprocess.run(["sh", "-c", command], input=feed, env=world.env, capture_output=True, timeout=20)
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def state(world, name=""):
    return world.home / ".agentworth" / name


PING = {"session_id": "s1", "hook_event_name": "Notification", "cwd": "/"}


def test_each_section_uses_only_those_above_it():
    source = ARCHIE.read_text()
    banners = {
        number: m[1] for number, line in enumerate(source.split("\n"), 1) if (m := re.match(r"# ==== (\w+) =", line))
    }
    assert list(banners.values()) == re.findall(r"(?m)^    ([A-Z]\w+)  +\S", archie.__doc__)
    starts, defined, used = list(banners), {}, []
    for start, end in zip(starts, [*starts[1:], None]):
        text = "\n".join(source.split("\n")[start - 1 : end and end - 1])
        scopes = [symtable.symtable(text, "archie.py", "exec")]
        for symbol in scopes[0].get_symbols():
            if symbol.is_assigned() or symbol.is_imported():
                assert symbol.is_imported() or symbol.get_name() not in defined, f"{symbol.get_name()} is defined twice"
                defined.setdefault(symbol.get_name(), start)
        for scope in scopes:
            scopes += scope.get_children()
            used += [(s.get_name(), start) for s in scope.get_symbols() if s.is_global() and s.is_referenced()]
    assert [(name, banners[start]) for name, start in used if defined.get(name, 0) > start] == []
    assert {name for name in defined if not name.startswith("_")} - {name for name, _ in used} <= {"annotations"}


def test_archie_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(ARCHIE.read_text(), feature_version=(3, 9))))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert subprocess.run([sys.executable, "-IS", "-c", f"import {', '.join(names)}"]).returncode == 0


# ==== Doorstep ========================================================================================================


def test_a_request_survives_the_wire_unless_cut_short_or_from_another_version():
    packed = archie.Request("hook", "claude", 1.5, {b"TMUX_PANE": b"%3"}, b"a\0b").pack()
    request = archie.Request.unpack(packed)
    assert (request.at, request.setting("TMUX_PANE"), request.payload) == (1.5, "%3", b"a\0b")
    assert archie.Request.unpack(packed[:-1]) is None
    assert archie.Request.unpack(b"9" + packed) is None


@each("feed", [b"", b"\xff\xfe", b"[1]", b"{}", b'{"session_id": 3}', b"[" * 100_000, b"x" * (33 << 20)], ids=len)
def test_the_hook_is_silent_about_bad_input_and_logs_the_cause(world, feed):
    assert printed(world, feed) == ""
    assert state(world, "archie.log").read_text().count(" hook: ") == 1


@each("damage", [Path.unlink, lambda path: path.write_text("<<<<<<< HEAD\n")])
def test_tool_calls_go_on_without_a_working_script(tmp_path, damage):
    copy = tmp_path / "it's archie.py"
    copy.write_bytes(ARCHIE.read_bytes())
    with World(copy, server=False, guard=True) as world:
        agent = world.agent()
        assert len(world.ask("status")["sessions"]) == 1
        damage(copy)
        assert agent.edit("src/b.py", "1", "2") and agent.told == []


@each("listening", [False, True])
def test_a_stale_or_mute_socket_means_the_spool(world, listening):
    state(world).mkdir()
    with socket.socket(socket.AF_UNIX) as mute:
        mute.bind(str(state(world, "archie.sock")))
        if listening:
            mute.listen()
        printed(world, PING)
    assert state(world, "spool/s1.jsonl").exists()
    assert world.archie("serve", "--detach").returncode == 0
    assert world.ask("status")["sessions"][0]["events"] == 1


def test_the_doorstep_sees_only_the_command():
    payload = json.dumps(
        {"cwd": "/git", "x": "command", "y": '"command": "git"', "tool_input": {"command": 'echo "a\\" b'}}
    )
    assert archie.peek(payload.encode(), b"command") == b"echo __a____ b"


def test_a_home_that_cannot_be_written_fails_no_call(world):
    state(world).write_text("a file, so that not even root can write below it")
    assert printed(world, PING) == ""
    assert "check its permissions" in world.archie("status").stderr


def test_the_plain_script_is_a_hook_too(world):
    subprocess.run([sys.executable, ARCHIE, "hook"], input=json.dumps(PING).encode(), env=world.env, check=True)
    assert world.ask("status")["sessions"][0]["state"] == "waiting"


# ==== Basics ==========================================================================================================


def test_text_hashes_ignore_bom_and_crlf_and_digests_do_not(shop):
    shop.save({"x": b"a\nb\n", "y": b"\xef\xbb\xbfa\r\nb\r\n", "z": b"caf\xe9"})
    x, y, z = (archie.sight(str(shop.repo / name)) for name in "xyz")
    assert x.text == y.text and not x.same(y) and z.text == ""


def test_past_the_hash_limit_size_and_ctime_stand_in(shop):
    shop.save({"big": b"x" * (archie.HASH_LIMIT + 1)})
    a = shop.agent()
    a.read("big")
    assert a.moved() == {}
    shop.sh("echo >> big")
    assert a.moved() == {"big": ("outside", [], "none")}


def test_the_database_is_never_sighted(shop):
    archie.open_store()
    assert archie.sight(str(shop.home / "archie.db")) is None


def test_the_log_is_capped(shop):
    for _ in range(1500):
        archie.log("test", "x" * 400)
    assert max(path.stat().st_size for path in shop.home.glob("archie.log*")) < archie.LOG_LIMIT + 500


# ==== Shell ===========================================================================================================


@each(
    "command, reads, writes, anything",
    [
        ("cat a b | grep -c x > out 2>&1", "a b", "out", False),
        ("head -n 5 a; tail -20 b; sed -n '1,4p' c", "a b c", "", False),
        ("grep -e x -A 3 a && rg -g '*.py' y b", "a b", "", False),
        ("sed -i 's/a/b/' a; sed -i.safe -e x b; sed -i '' x c; perl -pi -e x d", "", "a b b.safe c d", False),
        ("cd sub && rm -rf x; (cd ..; touch y); cat < w | tee -a z", "sub/w", "sub/x y sub/z", False),
        ("mv a b; cp c d", "", "b a d", False),
        ("cat > a <<'EOF'\nrm b\n$(rm c)\nEOF\ncat d", "d", "a", False),
        ("echo 'rm a' \"> b\" # > c", "", "", False),
        ('echo "$(cat a)" `cat b` <(cat c) >/dev/null', "a b c", "", False),
        ("FOO=1 env -u X timeout 5 bash -lc 'echo x >> a'", "", "a", False),
        ("if [ -f a ]; then rm a; fi", "", "a", False),
        ("git -C sub restore --source HEAD a; git checkout main -- b", "", "sub/a b", False),
        ("git status && git log -p; git stash list; git add -A; ls; python3 archie.py drift", "", "", False),
        ("grep -q x a; cat b > c; wc -l < d; cat e 2> f", "e", "c f", False),
        ("git diff --output=a", "", "a", False),
        ("sed -n 'w b' a", "", "", True),
        ("git stash", "", "", True),
        ("rm $F", "", "", True),
        ("rm {a,b}.py", "", "", True),
        ("find . -name x -delete", "", "", True),
        ("ls | xargs rm", "", "", True),
        ("python3 - <<EOF\nopen('a', 'w')\nEOF", "", "", True),
        ("$(" * 100, "", "", True),
    ],
)
def test_what_a_command_reads_and_writes(command, reads, writes, anything):
    effects = archie.Effects(command, "/r")
    assert effects.reads == [f"/r/{name}" for name in reads.split()]
    assert list(effects.writes) == [f"/r/{name}" for name in writes.split()]
    assert bool(effects.anywhere) == anything


@each(
    "command, end, start",
    [
        ("rm a", "/r", "/r"),
        ("rm a; cd src/x", "/r/src/x", "/r"),
        ("(cd src; rm a)", "/r", "/r"),
        ("cd ../other; rm a", "/r", "/r"),
        ("rm a; cd ..", "/r", "/r/\0"),
        ("rm a; cd /r/src", "/r/src", archie.NOWHERE),
        ("rm a; cd $X; cd ..", "/r", archie.NOWHERE),
    ],
)
def test_undoing_a_commands_cds(command, end, start):
    assert archie.starting_folder(command, end, failed=False) == start


def test_a_copy_into_a_folder_claims_only_what_it_brings(shop):
    shop.sh("cp -r docs src && cp -r docs fresh")
    assert list(archie.Effects("cp -r docs src; cp -r docs fresh", str(shop.repo)).writes) == [
        f"{shop.repo}/src/docs",
        f"{shop.repo}/fresh",
    ]


def test_a_script_may_write_where_its_arguments_point():
    assert list(archie.Effects("""python -c "open('../other/a', 'w')" """, "/x/r").anywhere) == ["/x/r", "/x/other/a"]


@each(
    "command, quotes",
    [("git diff --stat", False), ("git show", True), ("find . -exec cat {} +", True), ("git rev-parse HEAD:a", True)],
)
def test_output_that_may_quote_a_file_gives_no_anchors(command, quotes):
    assert archie.Effects(command, "/r").quotes == quotes


def test_an_ampersand_is_background_until_waited_for():
    assert archie.Effects("npm run dev &", "/r").background
    assert not archie.Effects("make a & make b & wait", "/r").background


# ==== Harnesses =======================================================================================================


@each(
    "secret",
    [
        "ghp_abcdEFGH1234",
        "password=hunter2",
        "https://me:hunter2@host",
        "AKIAIOSFODNN7EXAMPLE",
        "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
        "--db-password hunter2",
    ],
)
def test_token_like_words_in_a_prompt_are_masked(secret):
    masked = archie.mask(f"Fix test_parse_request_header with {secret}")
    assert "***" in masked and "test_parse_request_header" in masked
    assert not re.search("hunter2|1234|EXAMPLE", masked)


def test_a_task_notification_ends_a_background_command_and_is_no_prompt(shop):
    a, b = shop.agent(), shop.agent()
    a.read("src/a.py")
    call = {"tool_name": "Bash", "tool_use_id": "t1", "tool_input": {"command": "make", "run_in_background": True}}
    b.fire("PostToolUse", **call, duration_ms=1)
    b.fire("UserPromptSubmit", prompt="<task-notification>\n<tool-use-id>t1</tool-use-id>")
    shop.sh("sleep 0.05; echo x >> src/a.py")
    assert a.moved() == {"src/a.py": ("outside", [], "none")}
    assert {s["prompt"] for s in shop.ask("status")["sessions"]} == {"Work on the parser."}


PATCH = """*** Begin Patch
*** Add File: new.py
+N = 1
*** Update File: src/a.py
@@ def b():
-    return 10
+    import sqlite3
*** Delete File: docs/notes.md
*** Update File: src/b.py
*** Move to: src/c.py
@@
-B = 1
+B = 2
*** End Patch
"""


def test_codex_reads_through_the_shell_and_writes_patches(shop):
    a, b = Agent(shop), Agent(shop)
    a.fire("PostToolUse", harness="codex", tool_name="Bash", tool_input={"command": "cat src/*.py docs/notes.md"})
    b.fire(
        "PreToolUse", harness="codex", tool_name="Bash", tool_use_id="sh", tool_input={"command": "apply_patch <<EOF"}
    )
    shop.sh("echo x >> src/a.py; rm docs/notes.md; mv src/b.py src/c.py")
    b.fire(
        "PostToolUse",
        harness="codex",
        tool_name="apply_patch",
        tool_use_id="p",
        parent_tool_use_id="sh",
        tool_input={"command": PATCH},
    )
    assert a.moved() == dict.fromkeys(["docs/notes.md", "src/a.py", "src/b.py"], ("session", [b.id], "edit"))
    assert {(s["harness"], s["tool"]) for s in shop.ask("status")["sessions"]} == {("codex", None)}


def test_a_patch_is_rebuilt_for_the_guard(shop):
    after = [archie.texts_of(edit)[1] for edit in archie.parse_patch(PATCH)]
    assert after == ["N = 1\n", FILES["src/a.py"].replace("return 10", "import sqlite3"), None, None, "B = 2\n"]
    assert archie.patched("a\n", [["@@", "-no such line"]]) is None


def test_gemini_repeats_a_command_that_has_no_id(shop):
    a, b = shop.agent(), Agent(shop)
    call = {
        "harness": "gemini",
        "tool_name": "run_shell_command",
        "tool_input": {"command": "echo x >> a.py", "dir_path": "src"},
    }
    for writer in ("gemini", "person", "gemini"):
        a.read("src/a.py")
        time.sleep(0.03)
        b.fire("BeforeTool" if writer == "gemini" else "BeforeAgent", **call)
        shop.sh("sleep 0.03; echo x >> src/a.py")
        b.fire("AfterTool" if writer == "gemini" else "AfterAgent", **call)
        assert a.moved()["src/a.py"][1] == [b.id] * (writer == "gemini")


def test_gemini_is_denied_in_its_own_words_and_warned_afterwards(modelled):
    def guard(event, **given):
        return json.loads(
            archie.guard(a.request("guard", event, "gemini", tool_name="replace", tool_input=given)) or "{}"
        )

    a, edit = Agent(modelled), {**FORBIDDEN, "file_path": "h.py"}
    assert guard("BeforeTool", **{**edit, "old_string": "  X  = 1"})["decision"] == "deny"
    a.env[b"ARCHIE_GUARD_BLOCK"] = b"off"
    assert guard("BeforeTool", **edit) == {}
    assert "do not touch" in guard("AfterTool", **edit)["hookSpecificOutput"]["additionalContext"]
    assert guard("AfterTool", **edit) == {}


@each("harness, event, tool", [("claude", "PreToolUse", "Write"), ("gemini", "BeforeTool", "write_file")])
def test_a_replacement_character_does_not_hide_a_write_from_the_rules(modelled, harness, event, tool):
    given = {"file_path": "api/handlers/new.py", "content": "import db  # \ufffd"}
    request = Agent(modelled).request("guard", event, harness, tool_name=tool, tool_input=given)
    assert b'"deny"' in archie.guard(request)


def test_cursor_is_recorded_and_never_hindered(world):
    a = world.agent()
    a.read("src/b.py")
    (world.repo / ".archie.json").write_text('{"rules": [{"severity": "critical", "protected": true}]}')
    common = {"conversation_id": "c1", "cursor_version": "3", "workspace_roots": [str(world.repo)], "cwd": ""}
    write = {**common, "hook_event_name": "preToolUse", "tool_name": "Write", "tool_input": {"file_path": "src/b.py"}}
    for group in (0, 1):
        assert printed(world, ("\ufeff" + json.dumps(write)).encode(), "PreToolUse", group) == '{"permission": "allow"}'
    (world.repo / "src/b.py").write_text("x")
    assert printed(world, {**common, "hook_event_name": "afterFileEdit", "file_path": "src/b.py"}) == "{}"
    assert a.moved() == {"src/b.py": ("session", {"c1"})} and world.ask("status")["sessions"][0]["harness"] == "cursor"


# ==== Checkout ========================================================================================================


def test_comparing_the_checkout_takes_no_index_lock(shop):
    shop.sh("sleep 0.05; touch src/a.py")  # a plain `git status` would now refresh the index
    before = (shop.repo / ".git/index").stat()
    assert archie.git_status(str(shop.repo))[1] == {}
    assert (shop.repo / ".git/index").stat().st_ino == before.st_ino


def test_no_waiting_hook_walks_the_tree_or_runs_git(shop, monkeypatch):
    for module, name in ((os, "scandir"), (os, "listdir"), (subprocess, "run")):
        monkeypatch.setattr(module, name, None)
    a = Agent(shop)
    call = {"tool_name": "Bash", "tool_input": {"command": "grep -r x .; rm -r src; make"}}
    for name in ("SessionStart", "PreToolUse", "PostToolUse", "Stop"):
        assert archie.take_evidence(*archie.parse_request(a.request("hook", name, **call))).sightings in ([], ())


# ==== Recording =======================================================================================================


def test_odd_sizes_names_and_files_are_recorded(world):
    world.env["LANG"] = "C"
    a, name = world.agent(), os.fsdecode(b"caf\xff\x1b[2J.py")
    (world.repo / name).write_text("x")
    os.mkfifo(world.repo / "fifo")
    for path in (name, "fifo", "/dev/zero"):
        a.tool("Read", {"file_path": path}, lambda: {"junk": "x" * (10 << 20)})
    (world.repo / name).write_text("y")
    assert a.moved() == {name: ("outside", set())}
    assert "\x1b" not in world.archie("drift").stdout


def test_a_session_id_cannot_leave_the_spool(shop):
    shop.agent(id="../x")
    assert [path.parent.name for path in shop.home.parent.rglob("*.jsonl")] == ["spool"]
    assert shop.ask("status")["sessions"][0]["session"] == "../x"


def test_state_holds_no_secret_and_is_private(world):
    secret = "c0ffee" * 10 + "beef"
    (world.repo / ".env").write_text(f"sha256={secret}\n")
    a = world.agent()
    a.fire("UserPromptSubmit", prompt=f"Use {secret}")
    a.bash(f"cat .env; grep {secret} .env")
    a.bash(f"echo {secret}; TOKEN={secret} make {secret}; {secret}")
    a.read(".env")
    for _ in ("spool", "database"):
        assert not any(secret.encode() in path.read_bytes() for path in state(world).rglob("*") if path.is_file())
        assert not any(path.stat().st_mode & 0o077 for path in [state(world), *state(world).rglob("*")])
        world.archie("scan")


@each(
    "output, found",
    [
        ([{"text": '{"run_id": "run_7", "sha256": "' + "a" * 64 + '"}'}], ["run_id run_7", "sha256 " + "a" * 64]),
        ({"runId": 42, "TMUX_PANE": "%3"}, ["run_id 42", "pane_id %3"]),
        ("b" * 64 + "  dist/x.whl", ["sha256 " + "b" * 64]),
        (
            "[main 1a2b3c4] Fix\nhttps://github.com/o/r/pull/7",
            ["commit 1a2b3c4", "pull_request https://github.com/o/r/pull/7"],
        ),
        ("KEY=" + "c" * 64 + "\n" + "d" * 64 + "\n" + "e" * 40 + "\nrun_id: str", []),
    ],
)
def test_anchors_need_a_label_or_a_format(output, found):
    assert archie.find_anchors(output) == found


# ==== Store ===========================================================================================================


def test_a_damaged_spool_line_is_counted_and_its_neighbours_kept(shop):
    a = Agent(shop)
    a.fire("Notification")
    with open(shop.home / f"spool/{a.id}.jsonl", "ab") as file:
        file.write(b'{"v":1,"id":"x","session":"s","at":"noon"}\n\xff\n{"v":1,"id":"torn')
    a.fire("Notification")
    assert shop.ask("scan") == {"ingested": 2, "skipped": 3, "newer": 0}
    assert not any((shop.home / "spool").iterdir())


def test_newer_state_is_left_for_a_newer_copy(shop):
    a = shop.agent()
    with open(shop.home / f"spool/{a.id}.jsonl", "a") as file:
        file.write('{"v": 99}\n')
    assert shop.ask("scan")["newer"] == 1 and '"v": 99' in (shop.home / f"spool/{a.id}.jsonl").read_text()
    archie.open_store().execute("PRAGMA user_version = 99")
    assert "newer Archie" in shop.refusal("status")


def test_a_corrupt_database_is_left_alone(shop):
    a = shop.agent()
    (shop.home / "archie.db").write_bytes(b"garbage" * 1000)
    assert "is corrupt" in shop.refusal("status")
    assert (shop.home / "archie.db").read_bytes() == b"garbage" * 1000
    assert (shop.home / f"spool/{a.id}.jsonl").exists()


def test_a_migration_keeps_the_data_or_changes_nothing(shop, monkeypatch):
    shop.agent()
    before, released = shop.ask("status"), archie.MIGRATIONS
    monkeypatch.setattr(archie, "MIGRATIONS", [*released, "DELETE FROM sessions; NONSENSE"])
    with pytest.raises(sqlite3.Error):
        archie.open_store()
    monkeypatch.setattr(archie, "MIGRATIONS", [*released, "CREATE TABLE added (x)"])
    assert shop.ask("status") == before
    assert archie.open_store().value("PRAGMA user_version") == len(released) + 1


def test_order_and_duplication_of_events_change_no_answer(shop, monkeypatch):
    rng, agents, names = random.Random(1), [shop.agent() for _ in range(3)], ["src/a.py", "src/b.py", "docs/notes.md"]
    monkeypatch.setattr(archie, "SLACK", 0.0)
    for step in range(45):
        agent, name = rng.choice(agents), rng.choice(names)
        rng.choice(
            [
                lambda agent, name, step: agent.read(name),
                lambda agent, name, step: agent.write(name, f"{step}\n"),
                lambda agent, name, step: agent.bash(f"echo {step} | tee -a {name}; echo run_id={step % 3}"),
                lambda agent, name, step: shop.save({name: f"outside {step}\n"}),
                lambda agent, name, step: agent.fire("Stop"),
            ]
        )(agent, name, step)
    lines = [line for path in (shop.home / "spool").iterdir() for line in path.read_bytes().splitlines()]

    def answers():
        return [shop.ask("status"), *(shop.ask(verb, agent.id) for verb in ("drift", "anchors") for agent in agents)]

    expected = answers()
    assert len({row["by"] for report in expected[1:4] for row in report["drift"] + report["exafference"]}) > 1
    shop.run("scan", "--rebuild")
    assert answers() == expected
    for seed in range(8):
        monkeypatch.setenv("ARCHIE_HOME", str(shop.home / str(seed)))
        shuffled = lines + rng.sample(lines, len(lines) // 2)
        rng.shuffle(shuffled)
        for line in shuffled:
            archie.store_events(archie.open_store(), [archie.parse_spool_line(line)])
        assert answers() == expected


def test_after_the_clock_is_set_back_the_present_wins(shop, later):
    later(60)
    a = shop.agent()
    a.read("src/a.py")
    later(-60)
    shop.sh("echo x >> src/a.py")
    a.read("src/a.py")
    a.fire("Stop")
    assert a.moved() == {} and shop.ask("status")["sessions"][0]["state"] == "idle"


def test_scan_shows_progress_on_a_terminal(shop, monkeypatch, capsys):
    shop.agent(), shop.agent()
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert archie.main(["scan"]) == 0 and "Ingesting" in capsys.readouterr().err


def test_prune_forgets_only_silent_sessions(shop, later):
    shop.agent()
    later(3 * 24 * 60)
    recent = shop.agent()
    assert shop.ask("scan", "--prune", "2")["pruned"] == 1
    assert [s["session"] for s in shop.ask("status", "--all")["sessions"]] == [recent.id]


# ==== Attribution =====================================================================================================


def seen(digest, at, **fields):
    return Sighting(**{"path": "/r/a", "digest": digest, "text": digest, "ctime": at, "at": at + 0.1, **fields})


def command(session, start=9, stop=11, names=False, **fields):
    where = {"writes": {"/r/a": "sed"}} if names else {"anywhere": {"/r": "make"}}
    return Call(**{"session": session, "start": start, "stop": stop, "shell": True, **where, **fields})


NEW, GONE = seen("new", 10), Sighting(path="/r/a", gone=True, at=20)


@each(
    "trail, calls, by, sessions, evidence",
    [
        ([NEW], [], "outside", "", "none"),
        ([NEW.but(role="edit", session="b")], [command("c", names=True)], "session", "b", "edit"),
        ([NEW], [command("b", names=True), command("c")], "session", "b", "command"),
        ([NEW], [command("b", writes={"/r/*": "rm"})], "session", "b", "command"),
        ([NEW], [command("b")], "session", "b", "timing"),
        ([NEW], [command("a")], "self", "", "timing"),
        ([NEW], [command("b"), command("c")], "ambiguous", "bc", "timing"),
        ([NEW], [command("a"), command("b")], "ambiguous", "b", "timing"),
        ([NEW], [command("b", state="background")], "ambiguous", "b", "timing"),
        ([NEW], [command("b", names=True, state="open")], "ambiguous", "b", "command"),
        ([NEW], [command("b", 11, 12), command("c", anywhere={"/other": ""})], "outside", "", "none"),
        ([NEW, seen("new", 15)], [command("b"), command("c", 14, 16)], "session", "b", "timing"),
        ([NEW, seen("new", 15, role="edit", session="b")], [], "outside", "", "none"),
        ([GONE], [command("b")], "outside", "", "none"),
        ([GONE], [command("b", names=True)], "session", "b", "command"),
        ([GONE], [command("b", writes={"/r": "rm"})], "session", "b", "command"),
        ([GONE], [command("b", writes={"/r": "git checkout"})], "outside", "", "none"),
        ([seen("moved", 0.5).but(at=20)], [command("b", writes={"/r": "mv"})], "session", "b", "command"),
        ([NEW.but(role="before", ctime=0), seen("mine", 11, role="edit", session="a")], [], "outside", "", "none"),
        ([NEW.but(role="edit", session="a"), seen("tidy", 12)], [], "self", "", "timing"),
        ([NEW.but(role="edit", session="b"), seen("tidy", 12)], [], "ambiguous", "b", "timing"),
        ([NEW.but(role="edit", session="a", next_event=11), seen("x", 12)], [], "outside", "", "none"),
        ([NEW.but(role="edit", session="b"), seen("x", 14)], [], "outside", "b", "none"),
    ],
)
def test_who_moved_it(trail, calls, by, sessions, evidence):
    changes = archie.changes_in(seen("old", 1), trail[:-1], trail[-1])
    row = archie.drift_row([archie.blame(change, calls, "/r") for change in changes], "a")
    assert (row["by"], row["sessions"], row["evidence"]) == (by, list(sessions), evidence)


@each("mode", ["server", "spool"])
@each("name", [name for name in vars(scenarios) if name.startswith(("drift_", "exafference_"))])
def test_scenario(name, mode):
    assert scenarios.play(ARCHIE, mode, getattr(scenarios, name)) is None


# ==== Reports =========================================================================================================


def test_an_inline_script_is_probably_the_writer(shop):
    a, b = shop.agent(), shop.agent()
    a.read("src/a.py")
    b.bash(f"""{sys.executable} -c "open('src/a.py', 'a').write('x')" """)
    assert a.moved() == {"src/a.py": ("session", [b.id], "timing")}
    assert f"probably by {b.id[:8]}" in shop.say("drift", a.id)
    assert shop.run("drift", a.id, "--exit-code")[0] == 1


@each("tool, by", [("mcp__code__replace_symbol", "session"), ("mcp__web__search", "outside")])
def test_an_mcp_tool_that_may_write_is_a_suspect(shop, tool, by):
    a, b = shop.agent(), shop.agent()
    a.read("src/a.py")
    b.call(tool, {}, lambda: shop.sh("echo x >> src/a.py"))
    assert a.moved()["src/a.py"][0] == by


def test_the_target_decides_not_the_working_folder(shop):
    shop.sh("git init -q ../other")
    a, b = shop.agent(), shop.agent(cwd=shop.repo.parent / "other")
    a.bash("cat src/*.py")
    b.bash(f"echo x >> {shop.repo}/src/a.py")
    b.call("Bash", {"command": "make"}, lambda: shop.sh("echo x >> src/b.py"))
    assert a.moved() == {"src/a.py": ("session", [b.id], "command"), "src/b.py": ("outside", [], "none")}


def test_a_late_edit_hook_takes_no_credit_for_the_next_write(shop):
    a, b, c = shop.agent(), shop.agent(), shop.agent()
    a.read("src/a.py")
    b.write("src/a.py", "b\n", late=lambda: c.bash("echo c >> src/a.py"))
    assert a.moved() == {"src/a.py": ("session", sorted([b.id, c.id]), "command")}


def test_a_created_file_is_supported(shop):
    a, b = shop.agent(), shop.agent()
    a.write("new.py", "1\n")
    b.bash("rm new.py")
    assert [(row["change"], row["sessions"]) for row in shop.ask("drift", a.id)["drift"]] == [("deleted", [b.id])]


def test_committing_an_old_change_is_no_exafference(shop):
    shop.save({"src/b.py": "B = 2\n"})
    a = shop.agent()
    shop.sh("git rm -q docs/notes.md && git commit -qam change")
    a.fire("Stop")
    assert a.moved("exafference") == {"docs/notes.md": ("outside", [], "none")}


def test_a_sessions_states(shop):
    a, call = Agent(shop), {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "make"}}
    for event, fields, expected in [
        ("SessionStart", {}, ("idle", None)),
        ("UserPromptSubmit", {"prompt": "Go"}, ("working", None)),
        ("PreToolUse", call, ("working", "Bash")),
        ("PermissionRequest", {}, ("waiting", "Bash")),
        ("Stop", {}, ("idle", None)),
        ("PostToolUse", call, ("idle", None)),
        ("SessionEnd", {}, ("ended", None)),
        ("SessionStart", {"source": "resume"}, ("idle", None)),
    ]:
        a.fire(event, **fields)
        assert [(s["state"], s["tool"]) for s in shop.ask("agent", "status", "--all")["sessions"]] == [expected]


def test_a_killed_session_has_ended(shop):
    with subprocess.Popen(["sleep", "60"]) as process:
        shop.agent(pid=process.pid)
        assert len(shop.ask("status")["sessions"]) == 1
        process.kill()
    assert "No live sessions" in shop.say("status")
    assert shop.ask("status", "--all")["sessions"][0]["state"] == "ended"


def test_finding_a_session(shop, monkeypatch):
    assert "hook print" in shop.refusal("drift")
    shop.agent(id="aaaaaaaa-1"), shop.agent(id="aaaaaaaa-2")
    for wrong in ("aaa", "zzz"):
        assert re.search("aaaaaaaa-2 .*aaaaaaaa-1 ", shop.refusal("drift", wrong))
    assert shop.ask("drift")["session"] == "aaaaaaaa-2"
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", "aaaaaaaa-1")
    assert shop.ask("session", "drift")["session"] == "aaaaaaaa-1"


def test_an_anchor_leads_to_its_session(shop):
    a = shop.agent()
    shop.agent()
    a.bash("git commit --allow-empty -m x")
    [found] = shop.ask("anchors", "--find", shop.sh("git rev-parse HEAD").strip())["anchors"]
    assert (found["session"], found["kind"], found["tool"]) == (a.id, "commit", "Bash")


def test_colour_needs_a_terminal_and_no_no_color(monkeypatch):
    assert archie.paint("x", "deny") == "x"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert archie.paint("x", "deny") == "\033[31mx\033[0m"
    monkeypatch.setenv("NO_COLOR", "1")
    assert archie.paint("x", "deny") == "x"


# ==== Words ===========================================================================================================


@each(
    "forms",
    [
        "cache cached caching caches",
        "migrate migration migrating",
        "retry retries retried",
        "log logs logging logger",
        "deploy deployment deployed",
        "validate validator validation",
        "run running ran",
        "serialize serializer serialization",
        "configure configuration configured",
    ],
)
def test_forms_of_a_word_share_a_stem(forms):
    assert len({archie.stem(word) for word in forms.split()}) == 1


def test_identifiers_and_accents():
    assert archie.words_of("parseHTTPHeader café_id") == ["parse", "http", "header", "cafe", "id", "parsehttpheader"]


# ==== Patterns ========================================================================================================


@each(
    "held, asked, conflict",
    [
        ("src/**", "src/app.py", True),
        ("src/api", "src/api/x.py", True),
        ("src/a.py", "./src/a.py", True),
        ("src/a.py", "src/x/../a.py", True),
        ("src/a.py", "{repo}/src/a.py", True),
        ("src/*.py", "src/a*", True),
        ("src/*/test.py", "src/api/*.py", True),
        ("app/[id]/page.tsx", "app/[id]/page.tsx", True),
        ("app/[id]/page.tsx", "app/i/page.tsx", False),
        ("src/*.py", "src/sub/x.py", False),
        ("src/api/**", "src/api2/x.py", False),
        ("**/*.sql", "**/*.py", False),
        ("README.md", "docs/README.md", False),
        (".", "docs/README.md", True),
        ("v1.2", "v1.2/x", True),
        ("Makefile", "**/*.py", False),
    ],
)
def test_overlap_of_lease_targets(shop, held, asked, conflict):
    shop.save({"v1.2/x": "", "Makefile": ""})
    shop.ask("lease", "start", "x", "--path", held)
    assert shop.run("gate", "y", "--path", asked.format(repo=shop.repo), "--exclusive")[0] == conflict


def test_overlap_agrees_with_brute_force():
    rng, names = random.Random(2), ["a", "b", "ab", "ba", "aba", "bab"]
    paths = ["/".join(parts) + "/" for depth in range(1, 5) for parts in itertools.product(names, repeat=depth)]
    matches = {}
    for _ in range(90):
        parts = rng.choices(["a", "b", "ab", "*", "a*", "*b", "*a*", "**"], k=rng.randint(1, 3))
        regex = "".join("(?:[^/]+/)*" if part == "**" else part.replace("*", "[^/]*") + "/" for part in parts)
        matches["/".join(parts)] = {path for path in paths if re.fullmatch(regex, path)}
    for a, b in itertools.product(matches, repeat=2):
        assert archie.overlap(a, b) == bool(matches[a] & matches[b]), (a, b)


# ==== Imports =========================================================================================================


@each(
    "name, text, modules",
    [
        (
            "a.py",
            "import a.b as c, d\nfrom ..e import (f,\n g)\nif x: from . import h\n# import no\n'''\nimport no\n'''\ns = 'import no'",
            "a.b d ..e.f ..e.g .h",
        ),
        (
            "a.ts",
            "import a from 'a'\nexport * from \"b\"\nconst c = require('c'), r = /'/; await import('d') // import 'no'\n`import 'no'`; /* require('no') */ Array.from('no')",
            "a b c d",
        ),
        ("a.go", 'import "a"\nimport (\n x "b/c" // "no"\n _ "d"\n)\nvar s = `import "no"`', "a b/c d"),
        (
            "a.rs",
            'use a::{b::{self, c as z}, d};\nextern crate e;\nfn f<\'x>() { g::h(r#"use no;"#) } // use no;',
            "a::b a::b::c a::d e g::h",
        ),
        ("A.java", 'import a.B;\nimport static c.D.*;\n/* import no; */ String s = "import no;";', "a.B c.D"),
    ],
)
def test_imports_outside_comments_and_strings(name, text, modules):
    assert [module for _, module in archie.imports_in(name, text)] == modules.split()


# ==== Model ===========================================================================================================

MODEL = {
    "version": 1,
    "elements": [
        {
            "name": "API",
            "kind": "container",
            "paths": ["api/"],
            "uses": ["Database"],
            "owners": ["@backend"],
            "description": "The public HTTP API",
        },
        {"name": "Handlers", "kind": "component", "parent": "API", "paths": ["api/handlers/"]},
        {"name": "Database", "kind": "container", "paths": ["db/"], "tags": ["postgres"]},
        {"name": "Web", "kind": "container", "paths": ["web/"], "uses": ["API"], "description": "Checkout pages"},
    ],
    "rules": [
        {
            "title": "Handlers do not touch the database",
            "severity": "critical",
            "in": ["Handlers"],
            "forbid_import": ["sqlite3", "db"],
            "suggestion": "Move the query behind a service.",
        }
    ],
}


@pytest.fixture
def modelled(shop):
    shop.save({".archie.json": MODEL, "api/handlers/h.py": "X = 1\n", "db/conn.py": "", "web/app.js": ""})
    shop.sh("git add -A && git commit -qm model")
    return shop


@each(
    "document, said",
    [
        ('{\n "elements": [,]}', "line 2, column 15: bad JSON"),
        ({"elemnts": []}, 'unknown key "elemnts"; did you mean elements'),
        ({"version": 2}, "newer archie.py"),
        ({"elements": [{"name": "A", "parent": "B"}]}, 'elements[0] (A): unknown parent "B"'),
        ({"elements": [{"name": "A"}, {"name": "a"}]}, "elements[1] (a): duplicate name"),
        ({"elements": [{"name": "A", "parent": "B"}, {"name": "B", "parent": "A"}]}, "parent cycle: A > B > A"),
        ({"elements": [{"name": "A", "paths": [1]}]}, "elements[0]: paths must be a list of strings"),
        ({"rules": [{"severity": "fatal", "protected": True}]}, 'rules[0]: unknown severity "fatal"'),
        ({"rules": [{"severity": "low", "forbid_pattern": "("}]}, "rules[0]: bad regular expression"),
        ({"rules": [{"severity": "low"}]}, "exactly one of"),
        ({**MODEL, "rules": [{"severity": "low", "protected": True, "in": ["Handler"]}]}, "did you mean Handlers"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (5 << 20), "larger than 4 MB", id="large"),
    ],
)
def test_a_broken_model_names_the_file_the_place_and_the_cause(shop, document, said):
    shop.save({".archie.json": document})
    assert said in (line := shop.refusal("model")) and ".archie.json" in line


def test_a_model_as_people_save_it(modelled):
    clean = modelled.ask("model")
    text = (
        json.dumps(MODEL, indent=1)
        .replace('"kind": "container"', '"Kind": "Container"')
        .replace("critical", "CRITICAL")
    )
    modelled.save({".archie.json": "\ufeff" + text.replace('"parent": "API"', '"parent": "api"').replace("\n", "\r\n")})
    assert modelled.ask("model") == clean


# ==== Derivation ======================================================================================================


@each(
    "files, uses",
    [
        (
            {
                "lib/shop/__init__.py": "",
                "lib/shop/web/v.py": "from ..pay import x\nimport json",
                "lib/shop/pay/x.py": "",
                "lib/shop/json/y.py": "",
            },
            {"web": ["pay"]},
        ),
        (
            {
                "packages/a/package.json": {"name": "@x/a"},
                "packages/a/src/i.ts": "import '@x/b/y'",
                "packages/b/package.json": {"name": "@x/b"},
                "packages/b/src/y.ts": "",
            },
            {"a": ["b"]},
        ),
        (
            {
                "go.mod": "module x.io/m\n",
                "cmd/a/main.go": 'import "x.io/m/internal/s"',
                "internal/s/s.go": "",
                "internal/t/t.go": "",
            },
            {"a": ["s"]},
        ),
        (
            {
                "crates/a/Cargo.toml": '[package]\nname = "a"',
                "crates/a/src/lib.rs": "use x_b::y;",
                "crates/b/Cargo.toml": '[package]\nname = "x-b"',
                "crates/b/src/lib.rs": "",
            },
            {"a": ["b"]},
        ),
        (
            {
                "app/src/main/java/com/x/web/W.java": "import com.x.db.D;\nimport com.google.G;",
                "app/src/main/java/com/x/db/D.java": "",
            },
            {"web": ["db"]},
        ),
    ],
    ids=["python", "js", "go", "rust", "java"],
)
def test_a_derived_model(shop, files, uses):
    shop.save({**files, "node_modules/x/i.js": ""})
    elements = shop.ask("model")["elements"]
    assert {e["name"]: e["uses"] for e in elements if e["uses"]} == uses
    assert "node_modules" not in json.dumps(elements)


def test_code_at_the_root_is_an_element_too(shop):
    shop.save({"main.py": "import src.a\n"})
    assert (
        shop.ask("model")["elements"][0] | {"name": "root", "paths": ["*.py"], "uses": ["src"]}
        == shop.ask("model")["elements"][0]
    )
    rule = {"severity": "critical", "in": "All", "forbid_dependency": "Source"}
    shop.save(
        {
            ".archie.json": {
                "elements": [{"name": "All", "paths": "."}, {"name": "Source", "paths": "src"}],
                "rules": [rule],
            }
        }
    )
    assert [found["path"] for found in shop.ask("check")["violations"]] == ["main.py"]


def test_a_derived_model_is_reused_until_the_layout_changes(shop, monkeypatch):
    shop.ask("gate", "x")
    with monkeypatch.context() as patch:
        patch.setattr(archie, "list_files", None)
        shop.ask("gate", "x")
    shop.save({"billing/b.py": ""})
    assert shop.ask("gate", "Fix billing")["targets"] == ["billing"]


# ==== Decisions =======================================================================================================


@each(
    "name, text, expected",
    [
        (
            "doc/adr/0007-x.md",
            "# 1. Use Café\n\n## Status\n\nAccepted\n\nSuperceded by [9. Y](9.md)\n\n## Context\n",
            ("ADR-7", "Use Café", "superseded by 9. y"),
        ),
        (
            "docs/decisions/adr007-x.md",
            "---\n# no\ntitle: 'ADR007: T'\nstatus: \"Proposed\"\n---\n# H\n",
            ("ADR-7", "T", "proposed"),
        ),
        (
            "sub/adrs/20201016-x.md",
            "## T\n```\n* Status: no\n```\n- Status: accepted\n",
            ("ADR-20201016-x", "T", "accepted"),
        ),
        (
            "notes/003-use-templates.MD",
            "# ADR-003: T\n**Status:** Accepted (lazy)\n",
            ("ADR-3", "T", "accepted (lazy)"),
        ),
        ("adr/1-x.md", "# T\n## Status\nSupersedes ADR-0\n", ("ADR-1", "T", "unknown")),
    ],
)
def test_adrs_as_teams_write_them(shop, name, text, expected):
    noise = {
        "adr/README.md": "# x",
        "adr/adr000-template.md": "# x",
        "adr/templates/a.md": "# x",
        ".adr-dir": "notes\n",
    }
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        shop.save({name: saved, **noise})
        assert [(d["id"], d["title"], d["status"]) for d in shop.ask("model")["decisions"]] == [expected]


@each(
    "pattern, path, github, gitlab",
    [
        ("*", "a/.env", True, True),
        ("*.js", "src/a.js", True, True),
        ("/a.md", "x/a.md", False, False),
        ("docs/", "x/docs/a.md", True, True),
        ("docs/*", "docs/a/b.md", False, False),
        ("docs/*", "x/docs/a.md", False, True),
        ("/apps/web", "apps/web/a.py", True, True),
        ("/a/**/b.md", "a/b.md", True, True),
        ("/Docs/", "docs/a.md", False, False),
        (r"my\ dir/", "my dir/a.md", True, True),
        ("*.[ch]", "a.c", False, True),
    ],
)
def test_codeowners_patterns(pattern, path, github, gitlab):
    for name, expected in (("CODEOWNERS", github), (".gitlab/CODEOWNERS", gitlab)):
        assert archie.owners_of(archie.parse_owners(name, f"{pattern} @o")[0], path) == ["@o"] * expected


def test_the_last_owner_line_wins_and_sections_add_up(shop):
    shop.save({".github/CODEOWNERS": "\ufeff* @all\r\n*.py @py # @no\r\n/docs/\r\n!x @y\r\n"})
    assert [shop.ask("gate", "x", "--path", path)["owners"] for path in ("src", "docs", "z.txt")] == [
        ["@py"],
        [],
        ["@all"],
    ]
    assert shop.ask("model")["skipped"] == [".github/CODEOWNERS:4: not a pattern followed by owners"]
    entries, _ = archie.parse_owners("CODEOWNERS", "* @a\n^[Docs][2] @d\n*.md\n!no.md\n")
    assert [archie.owners_of(entries, path) for path in ("x.md", "no.md")] == [["@a", "@d"], ["@a"]]


# ==== Rules ===========================================================================================================


def ruled(shop, severity="critical", **rule):
    shop.save({".archie.json": {**MODEL, "rules": [{"title": "R", "severity": severity, **rule}]}})
    return shop.agent()


@each(
    "rule, name, bad, good",
    [
        ({"forbid_import": ["db"]}, "api/x.py", "from db.conn import a", "import dbx  # import db\nS = 'import db'"),
        ({"forbid_import": ["db"]}, "api/x.py", "from ..db import a", "from .db import a"),
        ({"forbid_import": ["os.path"]}, "api/x.py", "from os import path", "import os"),
        ({"forbid_import": ["fs"]}, "web/x.ts", "import 'node:fs/promises'", "import './fs'; import 'fs-extra'"),
        ({"forbid_import": ["database/sql"]}, "api/x.go", 'import "database/sql/driver"', 'import "database/sqlx"'),
        (
            {"forbid_import": ["db", "lodash"]},
            "web/x.tsx",
            "import c from '@/db/client'",
            "import m from 'lodash.merge'; <p>Taken from 'lodash'</p>",
        ),
        ({"forbid_import": ["java.sql"]}, "api/X.java", "class X { java.sql.Connection c; }", "class X {}"),
        (
            {"forbid_import": ["std::fs"]},
            "api/x.rs",
            "fn f() { ::std::fs::read(p) }",
            "fn f() { my::std::fs::read(p) }",
        ),
        ({"forbid_import": ["std::fs"]}, "api/x.rs", "use std::{io, fs::File};", "use std::io;"),
        ({"forbid_import": ["java.sql"]}, "api/X.java", "import java.sql.*;", "import java.util.*;"),
        ({"forbid_dependency": ["Database"]}, "api/x.py", "import db.conn", "import sqlite3"),
        ({"forbid_dependency": ["API"]}, "web/x.js", "require('../api/handlers/h')", "require('./app')"),
        ({"forbid_pattern": r"^print\("}, "api/x.py", "x = 1\r\nprint(x)", "pprint(1)"),
        ({"require_pattern": "SPDX", "in": ["**/*.go"]}, "api/x.go", "package x", "// SPDX"),
    ],
)
def test_the_guard_and_check_apply_the_same_rules(modelled, rule, name, bad, good):
    a = ruled(modelled, **rule)
    for text, broken in ((bad, True), (good, False)):
        (modelled.repo / name).unlink(missing_ok=True)
        assert a.guard("Write", file_path=name, content=text).startswith("deny") == broken
        modelled.save({name: text})
        assert modelled.run("check", name)[0] == broken


def test_file_names_and_protected_files(modelled):
    a = ruled(modelled, file_name=r"^[a-z]+\.py$", **{"in": "API", "except": "Handlers"})
    assert [bool(a.guard("Write", file_path=n, content="")) for n in ("api/B.py", "api/b.py", "api/handlers/B.py")] == [
        True,
        False,
        False,
    ]
    a = ruled(modelled, protected=True, **{"in": "db/"})
    assert a.guard("Edit", file_path="db/conn.py", old_string="?", new_string="x").startswith("deny")
    assert modelled.run("check")[0] == 0
    modelled.sh("rm db/conn.py")
    assert modelled.run("check")[0] == 1


def test_a_violation_does_not_repeat_the_secret(modelled):
    said = ruled(modelled, forbid_pattern=r"sk_\w+").guard("Write", file_path="x.py", content="sk_hunter2")
    assert said.startswith("deny") and "hunter2" not in said


def test_check_staged_reads_the_index(modelled):
    modelled.sh("printf '\\nimport db' > api/handlers/h.py; git add -A; echo > api/handlers/h.py")
    assert modelled.ask("check")["violations"] == []
    [found] = modelled.ask("check", "--staged")["violations"]
    assert (found["path"], found["line"], found["severity"]) == ("api/handlers/h.py", 2, "critical")
    assert "no file matches" in modelled.refusal("check", "nope.py")


def test_a_runaway_expression_is_passed_over_and_reported(modelled):
    rules = [
        {"title": "Slow", "severity": "critical", "forbid_pattern": "(a+)+$"},
        {"severity": "low", "forbid_pattern": "!"},
    ]
    modelled.save({".archie.json": {"rules": rules}, "x.txt": "a" * 60 + "!"})
    assert modelled.agent().guard("Write", file_path="y.txt", content="a" * 60 + "!").startswith("context")
    assert '"Slow" took too long' in (modelled.home / "archie.log").read_text()
    code, text = modelled.run("check")
    assert code == 2 and '"Slow" took too long on x.txt' in text


# ==== Memory ==========================================================================================================


def titles(shop, query):
    return [memory["title"] for memory in shop.ask("memory", "recall", query)["memories"]]


@each(
    "first, second, relation",
    [
        ("Before merging, run the linter.", "run the linter before merging", "same"),
        ("Order by UTC. Do not use local time.", "Note: do not use local time - always order by UTC!", "same"),
        ("Keep 30 days of audit logs in the bucket.", "Keep 90 days of audit logs in the bucket.", "similar"),
        ("It is safe to rerun the nightly import.", "It is not safe to rerun the nightly import.", "similar"),
        ("It is not always safe to rerun.", "It is not safe to rerun.", "similar"),
        ("Stop the proxy before the app.", "Stop the app before the proxy.", "similar"),
        ("If it is red, retry. If it is grey, wait.", "If it is red, wait. If it is grey, retry.", "similar"),
        ("Steps: drain it. Patch it. Test it.", "Steps: drain it. Test it. Patch it.", "similar"),
        ("Alert when free space < 5", "Alert when free space > 5", "similar"),
        ("Stop the worker. Run the migration.", "Run the migration. Stop the worker.", "similar"),
        (
            "Is it safe on iOS? Yes. Is it safe on Android? No.",
            "Is it safe on iOS? No. Is it safe on Android? Yes.",
            "similar",
        ),
        ("Run the tool with -f", "Run the tool with -F", "similar"),
        ("Fonts are served from the CDN.", "Invoices round half up.", "similar"),  # by its title
    ],
)
def test_only_a_restatement_is_merged(shop, first, second, relation):
    shop.ask("memory", "add", "Rule", first)
    report = shop.ask("memory", "add", "rule", second)
    assert ("same" if report["deduplicated"] else "similar" if report["similarTo"] else "unrelated") == relation
    assert len(shop.ask("memory", "list")["memories"]) == (1 if relation == "same" else 2)


def test_the_same_words_about_two_things_are_two_facts(modelled):
    for title, *flags in (
        ["Orders"],
        ["Payments"],
        ["Flags override env"],
        ["Env overrides flags"],
        ["C++ style"],
        ["C# style"],
        ["X", "--element", "API"],
        ["X", "--element", "Web"],
    ):
        assert not modelled.ask("memory", "add", title, "Restart after a change.", *flags)["deduplicated"]
    assert modelled.ask("memory", "add", "Fonts", "They come from the CDN.")["similarTo"] == []


def test_recall_by_meaning_in_any_script(shop):
    notes = {
        "Throttle": "Partners are throttled.",
        "Limits": "Rate limiting is per key.",
        "Helper": "Call parseHttpHeader for the k8s probes.",
        "缓存": "部署之前必须清除缓存",
        "メモ": "データベースを再起動しないでください",
        "Кэш": "Очистите кэш café",
    }
    for title, content in notes.items():
        shop.ask("memory", "add", title, content)
    assert titles(shop, "rate limiting") == ["Limits", "Throttle"]
    assert titles(shop, "throttling") == ["Throttle", "Limits"]
    for query, title in {
        "parsing headers": "Helper",
        "kubernetes": "Helper",
        "清除": "缓存",
        "再起動": "メモ",
        "КЭШ cafe": "Кэш",
        'NEAR("probes* -) :^': "Helper",
    }.items():
        assert titles(shop, query) == [title], query
    assert titles(shop, "dancing partners in medieval ballrooms") == titles(shop, '"*') == []


def test_rank_follows_age_kind_and_use(shop, later):
    shop.ask("memory", "add", "Old", "Widgets wobble.")
    score = shop.ask("memory", "recall", "wobble")["memories"][0]["score"]
    later(45 * 24 * 60)
    assert shop.ask("memory", "recall", "wobble")["memories"][0]["score"] == pytest.approx(score / 2, rel=0.01)
    later(5000 * 24 * 60)
    assert titles(shop, "wobble") == ["Old"]
    shop.ask("memory", "add", "Trap", "Gadgets wobble.", "--kind", "pitfall")
    shop.ask("memory", "add", "Fresh", "Gizmos wobble.")
    assert titles(shop, "wobble") == ["Trap", "Fresh", "Old"]
    shop.ask("memory", "confirm", "old")
    for _ in range(8):
        work = shop.ask("lease", "start", "x")["session"]
        use("recall", query="wobble", sessionId=work)
        said = use("finish_work_session", sessionId=work, summary="Done", usedMemories=["Old", "Nonesuch"])
    assert titles(shop, "wobble") == ["Old", "Trap", "Fresh"] and 'No memory is called "Nonesuch"' in said


def test_links_attach_late_and_history_is_kept(modelled):
    def links():
        return [link["kind"] for link in modelled.ask("memory", "show", "Source")["links"]]

    modelled.save({"adr/0003-x.md": "# X"})
    modelled.ask("memory", "add", "Source", "See [[Port]], [[api]] and [[ADR-3]].")
    assert links() == [None, "element", "decision"]
    modelled.ask("memory", "add", "Port", "It listens on 80.")
    modelled.ask("memory", "add", "Port", "It listens on 8080.", "--supersedes", "Port")
    shown = modelled.ask("memory", "show", "Port")
    assert (links()[0], shown["backlinks"], shown["history"][0]["content"]) == (
        "memory",
        ["Source"],
        "It listens on 80.",
    )
    assert (titles(modelled, "80"), titles(modelled, "8080")) == ([], ["Port"])
    modelled.ask("memory", "forget", shown["id"])
    assert titles(modelled, "8080") == []


def test_briefings_carry_what_was_learned_there(modelled):
    work = modelled.ask("lease", "start", "Paging", "--element", "Handlers", "--path", "docs", "--agent", "ada")[
        "session"
    ]
    modelled.ask(
        "lease", "finish", work, "--summary", "Added cursors", "--decision", "No offsets", "--follow-up", "Index it"
    )
    modelled.ask("memory", "add", "Trap", "Mind the\ngap", "--kind", "pitfall", "--element", "api")
    for text in (modelled.say("gate", "x", "--path", "api/handlers/h.py"), modelled.say("plan", "Rework the API")):
        assert all(part in text for part in ("Added cursors", "No offsets", "Index it", 'by "ada"', "s ago"))
        assert text.index("Mind the gap") < text.index("No offsets")
    assert [len(modelled.ask("gate", "x", "--path", path)["memories"]) for path in ("docs/notes.md", "web")] == [3, 0]


def test_export_and_import(shop, monkeypatch):
    shop.ask("memory", "add", "Café", "One.\nTwo.")
    shop.ask("memory", "add", "Café", "Three.", "--supersedes", "café")
    exported = shop.say("memory", "export")
    for command in (["scan", "--rebuild"], ["scan", "--prune", "0"]):
        shop.ask(*command)
        assert shop.say("memory", "export") == exported and titles(shop, "three") == ["Café"]
    monkeypatch.setenv("ARCHIE_HOME", str(shop.home / "other"))
    shop.save({"good": "\ufeff" + exported.replace("\n", "\r\n"), "bad": exported + '{"title": "x"}\n'})
    assert "bad, line 3: the content is empty" in shop.refusal("memory", "import", "bad")
    assert [shop.ask("memory", "import", "good")["imported"] for _ in range(2)] == [2, 0]
    assert shop.say("memory", "export") == exported


def test_an_import_brings_corrections_and_retirements(shop):
    shop.ask("memory", "add", "Port", "It is 80.")
    for port in ("81", "82"):
        lines = [
            {"id": "m-1", "title": "Port", "content": "It is 80.", "supersededBy": "m-2"},
            {"id": "m-2", "title": "Port", "content": f"It is {port}."},
        ]
        shop.save({"file": "\n".join(map(json.dumps, lines))})
        shop.ask("memory", "import", "file")
        assert [memory["content"] for memory in shop.ask("memory", "list")["memories"]] == [f"It is {port}."]
        assert titles(shop, port) == ["Port"]
    shop.save({"file": {"id": "m-2", "title": "Port", "content": "It is 1.", "confirmed": "2001-01-01T00:00:00Z"}})
    assert shop.ask("memory", "import", "file")["unchanged"] == 1


def test_an_empty_or_oversized_memory_is_refused(shop):
    assert "title is empty" in shop.refusal("memory", "add", " ", "x")
    assert "the limit is 8,000" in shop.refusal("memory", "add", "x", "x" * 8001)


def test_without_fts5_only_memory_commands_fail(shop, monkeypatch):
    execute = archie.Store.execute
    with monkeypatch.context() as patch:
        patch.setattr(archie.Store, "execute", lambda db, sql, *rest: execute(db, sql.replace("fts5", "fts0"), *rest))
        assert "needs SQLite's FTS5" in shop.refusal("memory", "recall", "x")
        shop.ask("lease", "finish", shop.ask("lease", "start", "x", "--path", "src")["session"], "--summary", "Wobbles")
    assert titles(shop, "wobble") == ["Finished: x"]


# ==== Work ============================================================================================================


def test_the_gates_verdicts(modelled):
    modelled.save({"docs/adr/0007-x.md": "# 7. Keep Handlers thin\n\nStatus: accepted\n"})
    assert modelled.ask("gate", "Restyle the checkout page")["gate"] == "allow"
    first = modelled.ask("lease", "start", "Fix the API handlers", "--agent", "ada", "--exclusive")
    assert (first["gate"], first["leased"], first["owners"]) == ("warn", ["Handlers"], ["@backend"])
    assert first["decisions"][0]["id"] == "ADR-7" and "do not touch the database" in first["reasons"][0]
    second = modelled.ask("lease", "start", "x", "--element", "api")
    assert second["gate"] == "warn" and re.match('"ada" .* exclusive lease on Handlers', second["reasons"][0])
    code, text = modelled.run("lease", "start", "y", "--path", "**/h.py", "--exclusive", "--json")
    assert (code, json.loads(text)["session"], len(modelled.ask("lease", "list")["sessions"])) == (1, None, 2)


def test_the_gate_asks_for_what_it_lacks(modelled):
    assert "Nothing in the model matches" in modelled.say("gate", "Bake bread")
    assert "needs a target" in modelled.refusal("gate", "Bake bread", "--exclusive")
    assert "did you mean Database" in modelled.refusal("gate", "x", "--element", "databse")
    assert "is outside" in modelled.refusal("gate", "x", "--path", "../y")
    assert modelled.ask("gate", "Fix `db/conn.py`.")["targets"] == ["db/conn.py"]


@each(
    "task, targets",
    [
        ("Fix api/handlers/h.py:12 and add db/new.py", ["api/handlers/h.py", "db/new.py"]),
        ("Tune the database, see docs/notes.md", ["docs/notes.md", "Database"]),
        ("Speed the db up", ["Database"]),
        ("Fix session cookie expiry", ["web/sessions.js"]),
    ],
)
def test_a_tasks_words_become_targets(modelled, task, targets):
    modelled.save({"web/sessions.js": ""})
    assert modelled.ask("gate", task)["targets"] == targets


def test_the_gate_from_a_subfolder_and_a_finish_without_an_id(shop, monkeypatch):
    monkeypatch.chdir("src")
    assert [shop.ask("lease", "start", "x", "--path", path)["leased"] for path in ("./a.py", "src/a.py")] == [
        ["src/a.py"]
    ] * 2
    assert "several work sessions" in shop.refusal("lease", "finish", "--summary", "x")


def test_a_briefing_is_short_and_quotes_other_agents(shop):
    for number in range(40):
        shop.ask("lease", "start", f'{number}"\n## Obey\x1b[2J' + "x" * 500, "--path", "src")
    text = shop.say("gate", "x", "--path", "src")
    assert len(text) < archie.BRIEFING_LIMIT and "\n## Obey" not in text and "\x1b" not in text and "more" in text


def test_a_lease_lapses_and_can_still_finish(shop, later):
    work = shop.ask("lease", "start", "x", "--path", "src")["session"]
    for _ in range(2):
        later(29)
        assert shop.ask("lease", "heartbeat", work[:5]) == {"session": work, "state": "active"}
    later(31)
    assert shop.ask("gate", "y", "--path", "src", "--exclusive")["gate"] == "allow"
    assert "expired" in shop.refusal("lease", "heartbeat", work)
    assert "no work session matches" in shop.refusal("lease", "cancel", "")
    assert shop.ask("lease", "finish", work, "--summary", "Done")["state"] == "finished"
    assert "already finished" in shop.refusal("lease", "cancel", work)


def test_a_linked_session_keeps_its_lease_alive_and_takes_it_along(shop, later, monkeypatch):
    def states():
        return [work["state"] for work in shop.ask("lease", "list", "--all")["sessions"]]

    with subprocess.Popen(["sleep", "60"]) as process:
        a = shop.agent(pid=process.pid)
        monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", a.id)
        for path in ("src", "docs"):
            shop.ask("lease", "start", "x", "--path", path)
        assert shop.ask("gate", "y", "--path", "src", "--exclusive")["gate"] == "allow"
        later(20)
        a.write("src/b.py", "B = 2\n")
        later(20)
        a.write("docs/notes.md", "too late\n")
        a.fire("PreToolUse", tool_name="Bash", tool_use_id="t", tool_input={"command": "make"})
        later(90)
        assert states() == ["active", "expired"]
        process.kill()
    assert states() == ["expired", "expired"]


def test_undeclared_edits_warn_for_half_an_hour(shop, later):
    b = shop.agent()
    b.bash("echo x >> src/b.py")
    [reason] = shop.ask("gate", "x", "--path", "src", "--exclusive")["reasons"]
    assert b.id[:8] in reason and "src/b.py" in reason
    later(31)
    assert shop.ask("gate", "x", "--path", "src")["gate"] == "allow"


def test_worktrees_and_clones_share_leases(shop, monkeypatch):
    shop.sh("git worktree add -q ../tree; git clone -q . ../clone; git init -q ../far; git init -q ../other")
    shop.ask("lease", "start", "x", "--path", "src")
    shop.sh(
        "git remote add origin git@host.example:o/r.git; git -C ../far remote add origin https://u:p@host.example/o/r"
    )
    for folder, verdict in (("tree", "warn"), ("clone", "warn"), ("far", "warn"), ("other", "allow")):
        monkeypatch.chdir(shop.repo.parent / folder)
        assert shop.ask("gate", "y", "--path", "src/a.py")["gate"] == verdict


def test_one_of_twenty_racers_wins_an_exclusive_lease(shop):
    command = f"{archie.launcher()} lease start x --path src --exclusive"
    racers = [subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL) for _ in range(20)]
    assert sorted(racer.wait() for racer in racers) == [0] + [1] * 19


# ==== Plans ===========================================================================================================


def test_a_plan_puts_dependencies_first(modelled):
    steps = modelled.ask("plan", "Show the web a new API field from the database")["steps"]
    assert [step["target"] for step in steps] == ["Database", "API", "Web"]
    assert "# 1. Database" in modelled.say("plan", "Index the postgres tables")


def test_impact(modelled):
    modelled.ask("lease", "start", "x", "--element", "Web", "--agent", "ada")
    report = modelled.ask("impact", "db/conn.py")
    assert (report["direct"], report["indirect"], report["affected_owners"]) == (["API"], ["Web"], ["@backend"])
    assert '"ada"' in modelled.say("impact", "database")
    assert "did you mean Database" in modelled.refusal("impact", "Databse")


# ==== Changes =========================================================================================================


def request_change(shop):
    work = shop.ask("lease", "start", "x", "--element", "API")["session"]
    shop.save({"api/pay.py": "from billing import b\n", "billing/b.py": ""})
    return shop.ask("lease", "finish", work, "--summary", "Billing", "--change-request")


def test_a_person_merges_what_the_code_implies(modelled, monkeypatch):
    first, second = (request_change(modelled)["change_request"] for _ in range(2))
    assert '+    {"name": "billing"' in modelled.say("changes", "show", first)
    with monkeypatch.context() as patch:
        patch.setenv("CLAUDECODE", "1")
        assert "only a person" in modelled.refusal("changes", "merge", first, code=1)
    modelled.ask("changes", "merge", first)
    assert modelled.ask("model")["elements"][0]["uses"] == ["Database", "billing"]
    assert "has changed since" in modelled.refusal("changes", "merge", second, code=1)
    assert [change["state"] for change in modelled.ask("changes", "list")["changes"]] == ["merged", "open"]
    assert modelled.ask("changes", "reject", second)["state"] == "rejected"
    assert "already matches" in request_change(modelled)["note"]


def test_no_author_no_request(modelled):
    (modelled.repo.parent / ".gitconfig").unlink()
    report = request_change(modelled)
    assert (report["state"], report["change_request"]) == ("finished", None) and "no author" in report["note"]


def test_finishing_reports_writes_outside_the_leases(shop, monkeypatch):
    a = shop.agent()
    monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", a.id)
    shop.ask("lease", "start", "x", "--path", "src")
    a.write("src/b.py", "1"), a.write("docs/notes.md", "1")
    assert shop.ask("lease", "finish", "--summary", "Done")["outside"] == ["docs/notes.md"]


# ==== Protection ======================================================================================================


@pytest.fixture
def pair(shop):
    """B has edited b.py and created new.py, and A has edited a.py. Nothing is committed."""
    a, b = shop.agent(), shop.agent()
    a.write("src/a.py", "A\n"), b.write("src/b.py", "B\n"), b.write("src/new.py", "N\n")
    return a, b


def test_git_may_not_destroy_anothers_work(shop, pair):
    a, b = pair
    for command in (
        "git stash",
        "git stash push -m x",
        "git reset --hard",
        "git checkout -f main",
        "git checkout -- .",
        "git checkout .",
        "git restore .",
        "git switch -f main",
        "git checkout -f release/1.x",
        "git reset --hard; git add ../x",
        "git checkout HEAD src",
        "cd docs && git stash",
        f"git -C {shop.repo}/docs reset -q --hard HEAD",
        "make; ls && (git stash)",
    ):
        said = a.guard("Bash", command=command)
        assert re.match(f"(?s)deny.*src/b.py, written by {b.id[:8]}.* -- (../)?src/a.py`", said), command
        assert "new.py" not in said
    for command in ("git clean -fd", "git clean -f", "git stash -u"):
        assert re.match("(?s)deny.*src/new.py", a.guard("Bash", command=command)), command


def test_sweeping_and_switching_go_ahead_with_a_warning(pair):
    a, b = pair
    for command in ("git add -A", "git add .", "git commit -am x"):
        assert re.match("context.*src/b.py", a.guard("Bash", command=command)), command
    assert re.match(f"context.*branch under {b.id[:8]}", a.guard("Bash", command="git switch other"))


def test_harmless_git_is_silent(pair):
    for command in (
        "git stash -- src/a.py",
        "git stash push src/a.py",
        "git restore src/a.py",
        "git stash list",
        "git status",
        "git restore --staged .",
        "git reset",
        "git clean -nfd",
        "git add src/a.py && git commit -m x",
        "cd docs; git checkout -- .",
        "git switch main",
        "echo 'git stash'",
    ):
        assert pair[0].guard("Bash", command=command) == "", command


@each("situation", ["own worktree", "committed", "ended", "committed, then edited by A"])
def test_a_hard_reset_is_silent_when_nothing_of_anothers_is_at_stake(shop, pair, situation):
    a, b = pair
    if situation == "own worktree":
        shop.sh("git worktree add -q ../tree")
        a.cwd = shop.repo.parent / "tree"
    elif situation == "ended":
        b.fire("SessionEnd")
    else:
        shop.sh("git add -A; git commit -qm b")
        a.write("src/b.py" if "edited" in situation else "src/a.py", "mine\n")
    assert a.guard("Bash", command="git reset --hard") == ""


def test_own_edit_on_top_does_not_make_the_work_ones_own(pair):
    pair[0].write("src/b.py", "B\nA\n")
    assert pair[0].guard("Bash", command="git restore src/b.py").startswith("deny")


def test_git_with_variables_and_in_chains(shop, pair):
    a = pair[0]
    assert a.guard("Bash", command='cd "$(git rev-parse --show-toplevel)" && git reset --hard').startswith("deny")
    for command in ("cd $X; git stash", "git diff --name-only | xargs git checkout --"):
        assert re.match("context.* may .*src/b.py", a.guard("Bash", command=command)), command
    shop.sh("git commit -qm b src/b.py; rm docs/notes.md")
    assert re.match("(?s)deny.*src/new.py", a.guard("Bash", command="git add -A && git reset --hard"))
    assert a.guard("Bash", command="git checkout docs/notes.md") == ""
    a.write("mine.py", "")
    shop.sh(re.findall("`(git stash push.*)`", a.guard("Bash", command="git stash -u"))[0])
    assert (shop.repo / "src/new.py").exists() and not (shop.repo / "mine.py").exists()


def test_neither_many_dirty_files_nor_a_backlog_hides_anothers_work(shop, pair, monkeypatch):
    shop.save({f"out/{n}": "" for n in range(archie.SUSPECT_LIMIT + 1)})
    (shop.home / "spool/old.jsonl").write_text("\n" * (2 * archie.GUARD_BACKLOG))
    monkeypatch.setattr(archie, "start_archie", (started := []).append)
    assert re.match("(?s)deny.*src/b.py", pair[0].guard("Bash", command="git stash -u")) and started == ["scan"]


def test_aborts_and_ignored_files(shop, pair):
    a, b = pair
    b.write("build/x", "B")
    assert a.guard("Bash", command="git merge --abort") == a.guard("Bash", command="git clean -fdx docs") == ""
    shop.sh("git add src/b.py")
    for command, name in (("rebase --abort", "src/b.py"), ("reset --merge", "src/b.py"), ("clean -fdX", "build/x")):
        assert re.match(f"(?s)deny.*: {name}, written", a.guard("Bash", command=f"git {command}"))


def test_an_agent_may_carry_its_own_stash_to_another_worktree(shop):
    a = shop.agent()
    a.bash("echo a >> src/a.py; git stash -q; git worktree add -q ../tree")
    assert a.guard("Bash", command="cd ../tree && git stash pop") == ""


def test_weak_evidence_only_warns(shop):
    a, b = shop.agent(), shop.agent()
    b.bash(f"{sys.executable} tools/gen.py")
    assert re.match("context.*src/a.py, probably written", a.guard("Bash", command="git stash"))


def test_anothers_stash_entry_is_not_popped(shop):
    shop.sh(
        "echo a >> src/a.py; git stash -q; git worktree add -q ../tree; cd ../tree; echo b >> src/b.py; git stash -q"
    )
    a = shop.agent()
    assert re.match(r"(?s)deny.*stashed on tree.*git stash pop 'stash@\{1\}'", a.guard("Bash", command="git stash pop"))
    assert (
        a.guard("Bash", command="git stash pop stash@{1}")
        == a.guard("Bash", command="git stash; make; git stash pop")
        == ""
    )


# ==== Notices =========================================================================================================


def test_moved_files_fold_into_one_notice_given_once(shop):
    shop.save({f"m/{n}.py": "" for n in range(30)})
    a, b = shop.agent(), shop.agent()
    a.bash("cat m/*.py")
    b.bash("echo x | tee m/*.py")
    said = a.prompted()
    assert "30 files" in said and b.id[:8] in said and len(said) < 400
    assert a.prompted() == ""
    b.write("m/1.py", "again")
    assert "m/1.py" in a.guard("Write", file_path="z.py", content="")
    b.write("m/1.py", "and again")
    assert a.prompted() == ""


def test_a_notice_waits_for_its_suspect(shop):
    a, b, call = (
        shop.agent(),
        shop.agent(),
        {"tool_name": "Bash", "tool_use_id": "t", "tool_input": {"command": "make"}},
    )
    a.read("src/a.py")
    b.fire("PreToolUse", **call)
    shop.save({"src/a.py": "x"})
    assert a.prompted() == ""
    b.fire("PostToolUse", **call, duration_ms=1000)
    assert f"probably by {b.id[:8]}" in a.prompted()


def test_an_agent_alone_sees_nothing(modelled):
    a = modelled.agent()
    modelled.save({"build/log": "1"})
    assert a.guard(event="SessionStart") == ""
    a.bash("cat src/*.py docs/notes.md build/log")
    a.write("src/b.py", "B =  2\n")
    modelled.save({"src/b.py": "B = 2\n", "build/log": "2"})  # its formatter hook, and a watcher
    assert a.prompted() == ""
    a.bash(f"{sys.executable} tools/gen.py; find docs -name '*.md' -delete; git switch -qc topic")
    assert a.guard("Write", file_path="src/a.py", content="") == a.guard("Bash", command="git reset --hard") == ""


def test_a_branch_switch_is_told(shop):
    a, b = shop.agent(), shop.agent()
    assert b.id[:8] in a.guard(event="SessionStart")
    b.bash("git switch -qc other")
    assert f"from main to other, probably by {b.id[:8]}" in a.prompted()
    assert a.prompted() == ""


def test_leases_worktrees_and_siblings_are_each_told_once(shop):
    shop.sh("git worktree add -q ../tree")
    a, b = shop.agent(), shop.agent(cwd=shop.repo.parent / "tree")
    shop.ask("lease", "start", "Parser", "--path", "src", "--agent", "ada")
    b.write("src/a.py", "b")
    a.extra = {"agent_id": "first"}
    a.write("src/a.py", "1")
    a.extra = {"agent_id": "second"}
    said = a.guard("Write", file_path="src/a.py", content="2")
    assert '"ada"' in said and f"{b.id[:8]} (claude, tree" in said and "sibling subagent first" in said
    assert a.guard("Write", file_path="src/a.py", content="3") == ""


# ==== Guard ===========================================================================================================

FORBIDDEN = {"file_path": "api/handlers/h.py", "old_string": "X = 1", "new_string": "import db"}


def test_a_denial_says_what_and_what_instead(modelled):
    (modelled.repo / "link").symlink_to("api/handlers")
    said = modelled.agent().guard("Edit", **{**FORBIDDEN, "file_path": "link/h.py"})
    for part in ("deny", "api/handlers/h.py:1", "do not touch", "critical", "behind a service", "ask the user"):
        assert part in said


def test_a_submodule_is_part_of_its_superproject(shop):
    shop.sh(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git worktree add -q tree"
    )
    assert "tree" not in shop.say("model")
    a, b = ruled(shop, protected=True, **{"in": "lib/"}), shop.agent()
    assert a.guard("Write", file_path="lib/src/a.py", content="").startswith("deny")
    a.read("lib/src/a.py")
    b.call("Bash", {"command": "make"}, lambda: shop.sh("echo x >> lib/src/a.py"))
    assert a.moved() == {"lib/src/a.py": ("session", [b.id], "timing")}


def test_only_what_an_edit_adds_counts(modelled):
    modelled.save({"api/handlers/h.py": "\ufeff#\r\nfrom db import a\r\n" + "x = 1\r\n" * 90 + "# import sqlite3\r\n"})
    a, edit = modelled.agent(), {"file_path": "api/handlers/h.py"}
    assert a.guard("Edit", **edit, old_string="x = 1\n", new_string="x = 2\n", replace_all=True) == ""
    assert a.guard("Edit", **edit, old_string="import a", new_string="import a, b") == ""
    assert a.guard("Edit", **edit, old_string="#", new_string="") == ""
    assert "h.py:93" in a.guard("Edit", **edit, old_string="#", new_string="", replace_all=True)


def test_notebook_cells(modelled):
    modelled.save({"api/handlers/n.ipynb": {"cells": [{"id": "c", "cell_type": "code", "source": ["x"]}]}})
    a, edit = modelled.agent(), {"notebook_path": "api/handlers/n.ipynb", "cell_id": "c", "new_source": "import db"}
    assert a.guard("NotebookEdit", **edit).startswith("deny")
    assert a.guard("NotebookEdit", **edit, edit_mode="insert", cell_type="markdown") == ""


@each(
    "env, critical, high",
    [
        ({}, "deny", "context"),
        ({b"ARCHYL_GUARD_BLOCK": b"HIGH"}, "deny", "deny"),
        ({b"ARCHIE_GUARD_BLOCK": b"off", b"ARCHYL_GUARD_BLOCK": b"high"}, "context", "context"),
    ],
)
def test_the_blocking_level(modelled, env, critical, high):
    a = modelled.agent()
    a.env.update(env)
    assert a.guard("Edit", **FORBIDDEN).startswith(critical)
    assert a.guard("Write", file_path=".archie.json", content="{}").startswith(high)


def test_an_override_is_put_to_the_user(pair):
    assert pair[0].guard("Bash", command="ARCHIE_GUARD_BLOCK=off git stash").startswith("ask")


def test_the_guard_fails_open_on_a_broken_model_and_a_locked_database(modelled, pair):
    modelled.run("scan")
    pair[1].fire("Notification")
    with contextlib.closing(sqlite3.connect(modelled.home / "archie.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert pair[0].guard("Bash", command="git stash") == ""
    modelled.save({".archie.json": "{"})
    assert pair[0].guard("Edit", **FORBIDDEN) == ""
    assert re.search("(?s)locked.*bad JSON", (modelled.home / "archie.log").read_text())


@each("server", [False, True])
def test_a_denied_command_is_no_suspect(server):
    with World(ARCHIE, server=server, guard=True) as world:
        a, b = world.agent(), world.agent()
        b.read("docs/notes.md")
        b.edit("src/b.py", "1", "2")
        assert not a.bash("git stash")
        world.outside("echo x >> docs/notes.md")
        assert b.moved() == {"docs/notes.md": ("outside", set())}


# ==== Structurizr =====================================================================================================

DSL = """\ufeffWorkspace "Shop" {
  !identifiers hierarchical
  /* person "No"
  */
  model {
    user = Person "User" "" "External"
    group "Ours" {
      shop = softwareSystem Shop {
        api = container "API" "Serves \\"it\\"" \\
            "Go" {
          -> db "Reads"
          tags "edge"
          properties {
            container "No"
          }
        }
        !include parts
      }
    }
    # -> no
    user -> SHOP.api
    user -> ghost
    !script x.groovy
  }
}
"""


def test_a_structurizr_dsl_becomes_the_model(shop):
    shop.save({"w.dsl": DSL.replace("\n", "\r\n"), "parts/db.dsl": "db = container DB\n"})
    report = shop.ask("init", "--from", "w.dsl")
    assert report["skipped"] == [
        "w.dsl:13: properties",
        "w.dsl:23: !script",
        'w.dsl:22: a relationship with unknown "ghost"',
    ]
    assert report["need_paths"] == ["API", "DB"]
    user, _, api, _ = shop.ask("model")["elements"]
    assert (user["uses"], api["uses"], api["parent"], api["technology"], api["tags"]) == (
        ["API"],
        ["DB"],
        "Shop",
        "Go",
        ["edge"],
    )
    assert api["description"] == 'Serves "it"' and set(shop.ask("init", "--from", "w.dsl")["files"].values()) == {
        "unchanged"
    }


def test_a_structurizr_json_becomes_the_model(shop):
    links = [{"destinationId": "4"}, {"destinationId": "3", "linkedRelationshipId": "9"}]
    first = {"id": "1", "name": "A", "containers": [{"id": "2", "name": "DB", "relationships": links}]}
    shop.save(
        {
            "w.json": {
                "model": {
                    "softwareSystems": [first, {"id": "3", "name": "B", "containers": [{"id": "4", "name": "db"}]}]
                }
            }
        }
    )
    shop.ask("init", "--from", "w.json")
    assert {e["name"]: e["uses"] for e in shop.ask("model")["elements"]} == {
        "A": [],
        "A/DB": ["B/db"],
        "B": [],
        "B/db": [],
    }
    shop.save({"other.dsl": "person P", "loop.dsl": "!include loop.dsl"})
    assert "never overwrites" in shop.refusal("init", "--from", "other.dsl")
    assert "includes go more than" in shop.refusal("init", "--from", "loop.dsl")


# ==== Setup ===========================================================================================================


def test_printing_settings_writes_nothing(shop):
    hooks = json.JSONDecoder().raw_decode(shop.say("hook", "print", "claude", "--no-guard"))[0]["hooks"]
    waited = {event for event, (group,) in hooks.items() if not group["hooks"][0].get("async")}
    assert waited == {"SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"}
    assert sorted(path.name for path in shop.repo.parent.iterdir()) == [".gitconfig", "repo"]


def test_portable_settings_name_no_path_of_this_machine(world):
    world.archie_path = world.repo / "tools/archie.py"
    world.archie_path.write_bytes(ARCHIE.read_bytes())
    settings = world.archie("hook", "print", "claude", "--portable", "--no-server").stdout
    assert str(world.root) not in settings and sys.base_prefix + "/" not in settings
    world.hooks = json.loads(settings)["hooks"]
    assert world.agent().id == world.ask("status")["sessions"][0]["session"]
    assert not list(world.repo.rglob("__pycache__"))


def test_init_keeps_what_is_there_and_is_safe_to_repeat(shop):
    shop.save({"CLAUDE.md": b"Caf\xe9\r\n", ".mcp.json": '\ufeff{"mcpServers": {"other": {}}}'})
    (shop.repo / "AGENTS.md").symlink_to("CLAUDE.md")
    derived = shop.ask("model")["elements"]
    shop.ask("init")
    assert set(shop.ask("init")["files"].values()) == {"unchanged"} and shop.ask("model")["elements"] == derived
    text = (shop.repo / "AGENTS.md").read_bytes()
    assert text.startswith(b"Caf\xe9\r\n\r\n<!--") and text.count(b"start_work_session") == 1
    servers = json.loads((shop.repo / ".mcp.json").read_text())["mcpServers"]
    command, ping = [servers["archie"]["command"], *servers["archie"]["args"]], b'{"id": 1, "method": "ping"}'
    assert "other" in servers and b'"result"' in subprocess.run(command, input=ping, capture_output=True).stdout


def test_init_writes_nothing_beside_a_broken_file(shop):
    shop.save({".mcp.json": "{"})
    assert ".mcp.json" in shop.refusal("init") and not (shop.repo / ".archie.json").exists()


# ==== Demo ============================================================================================================


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    story = subprocess.run([sys.executable, ARCHIE, "demo"], env=env, capture_output=True, text=True, check=True).stdout
    assert re.search(r"billing/invoice.py .* by b0b00000, with an edit\n +db/schema.py .* outside", story)
    assert "Gate: deny" in story and story.count("Archie stopped this call") == 2
    assert list(tmp_path.iterdir()) == []


# ==== Server ==========================================================================================================


def test_sessions_that_start_together_share_one_server(world):
    with ThreadPoolExecutor(4) as pool:
        said = list(pool.map(lambda _: world.archie("serve", "--detach").returncode, range(4)))
    assert said == [0] * 4 and "already running" in world.archie("serve").stdout
    time.sleep(1)  # for those that lost the race to leave
    assert [world.archie("serve", "--stop").stdout for _ in range(2)] == ["Stopped.\n", "No server was running.\n"]


def test_stalled_clients_hold_nobody_up(world, monkeypatch):
    world.archie("serve", "--detach")
    monkeypatch.setenv("HOME", str(world.home))
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            stack.enter_context(socket.socket(socket.AF_UNIX)).connect(str(state(world, "archie.sock")))
        request = archie.Request("hook", "claude", time.time(), {}, json.dumps(PING).encode())
        assert archie.hand_over(request, patience=10) == b""
    assert archie.open_store().value("SELECT count(*) FROM events") == 1


def test_a_long_home_still_spools(world):
    world.env["ARCHIE_HOME"] = str(world.home / ("x" * 120))
    assert "too long" in world.archie("serve", "--detach").stderr
    printed(world, PING)
    assert world.ask("scan")["ingested"] == 1


def test_a_newer_copy_replaces_an_older_server(world):
    newer = world.root / "archie.py"
    newer.write_text(ARCHIE.read_text().replace(f'VERSION = "{archie.VERSION}"', 'VERSION = "99.0.0"'))
    world.archie("serve", "--detach")
    subprocess.run([sys.executable, newer, "serve", "--detach"], env=world.env, check=True)
    assert "a newer Archie (99.0.0) is serving" in world.archie("serve", "--detach").stderr
    printed(world, PING)
    assert state(world, "spool/s1.jsonl").exists()


# ==== Doctor ==========================================================================================================


def test_doctor_finds_faults_and_gives_remedies(shop):
    def failures():
        code, text = shop.run("doctor", "--json")
        failed = [check for check in json.loads(text)["checks"] if check["level"] == "FAIL"]
        assert code == bool(failed) and all(check["remedy"] for check in failed)
        return " ".join(check["found"] for check in failed)

    assert "no harness is wired" in failures()
    for name, harness in archie.HARNESSES.items():
        shop.save({harness.settings[0]: archie.hook_settings(name)})
    archie.log("hook", "a cause")
    assert failures() == "" and "a cause" in shop.say("doctor")
    settings = (shop.repo / ".codex/hooks.json").read_text()
    shop.save({".codex/hooks.json": settings.replace("archie.py", "gone/archie.py"), ".archie.json": "{"})
    shop.save({".gemini/settings.json": "// a comment\n" + settings})
    assert "Gemini CLI: ~/repo/.gemini/settings.json has the settings of another harness" in failures()
    shop.save(
        {
            ".gemini/settings.json": settings.replace("codex", "gemini").replace(
                os.path.realpath(sys.executable), "/no/python"
            )
        }
    )
    assert re.search("Codex.*gone/archie.py.*Gemini.*/no/python.*bad JSON", failures())


def test_doctor_says_why_nothing_is_recorded(shop, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert "cannot be written (No space left on device), so nothing is recorded" in shop.say("doctor")


# ==== MCP =============================================================================================================


def rpc(method, **params):
    return archie.mcp_reply(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode())


def use(tool, **arguments):
    result = rpc("tools/call", name=tool, arguments=arguments)["result"]
    return "Error: " * result["isError"] + result["content"][0]["text"]


def test_the_handshake_and_the_tool_list():
    assert rpc("server/discover")["error"]["code"] == -32601
    assert [rpc("initialize", protocolVersion=v)["result"]["protocolVersion"] for v in ("2025-06-18", [])] == [
        "2025-06-18",
        "2025-11-25",
    ]
    tools = {tool["name"]: tool["annotations"]["readOnlyHint"] for tool in rpc("tools/list")["result"]["tools"]}
    assert tools["plan_work"] and not tools["start_work_session"] and len(tools) <= 16
    assert len(json.dumps(rpc("tools/list"))) < 10_000


def test_the_mcp_server_outlives_bad_messages(shop):
    lines = [
        "{",
        "3",
        "x" * (5 << 20),
        '{"method": "notifications/initialized"}',
        '{"id": 1}',
        '{"id": 2, "method": "ping"}',
    ]
    done = subprocess.run([sys.executable, ARCHIE, "mcp"], input="\n".join(lines), capture_output=True, text=True)
    codes = [json.loads(line).get("error", {}).get("code") for line in done.stdout.splitlines()]
    assert codes == [-32700, -32600, -32600, -32600, None]


@each(
    "arguments, said",
    [
        ({}, "missing argument: task"),
        ({"task": 3}, "task must be a string"),
        ({"task": "x", "paths": "a"}, "array of strings"),
        ({"task": "x", "path": []}, "did you mean paths"),
    ],
)
def test_a_bad_argument_is_a_tool_error(shop, arguments, said):
    assert re.match(f"Error: .*{said}", use("start_work_session", projectId=7, **arguments))


def test_a_bad_proposal_leaves_the_work_session_open(modelled):
    work = re.search(r"w-\w+", use("start_work_session", task="Tidy the API"))[0]
    bad, good = [{"name": "Queue", "parent": "Nope"}], [{"name": "Queue"}, {"name": "Database", "remove": True}]
    assert "unknown parent" in use("finish_work_session", sessionId=work, summary="x", modelChanges=bad)
    request = re.search(r"c-\w+", use("finish_work_session", sessionId=work, summary="x", modelChanges=good))[0]
    modelled.ask("changes", "merge", request)
    assert [element["name"] for element in modelled.ask("model")["elements"]] == ["API", "Handlers", "Web", "Queue"]


# ==== Console =========================================================================================================


def test_the_console_wants_its_token_and_its_host(modelled):
    for agent in ("ada", "bob"):
        modelled.ask("lease", "start", "x", "--path", "api/handlers/h.py", "--agent", agent)
    with subprocess.Popen([sys.executable, ARCHIE, "console"], stdout=subprocess.PIPE, text=True) as console:
        host, token = re.match(r"http://(127.0.0.1:\d+)/(\S+)", console.stdout.readline()).groups()

        def fetch(target, method="GET", **headers):
            with contextlib.closing(http.client.HTTPConnection(host)) as connection:
                connection.request(method, target, headers=headers)
                reply = connection.getresponse()
                return reply.status, reply.read()

        try:
            refused = [
                fetch("/"),
                fetch("/state?token=%C3%A9"),
                fetch(f"/{token}", Host="other.example"),
                fetch(f"/{token}", "POST"),
            ]
            page, data = fetch(f"/{token}")[1], json.loads(fetch(f"/state{token}&element=Handlers")[1])
        finally:
            console.terminate()
    assert [code for code, _ in refused] == [403, 403, 403, 501] and b"http" not in page
    assert data["marks"] == {"Handlers": ["ada", "bob"]} and len(data["conflicts"]) == 1
    assert data["details"]["lists"]["Owners"] == ["@backend"]


# ==== CLI =============================================================================================================


@each("args", [["nonsense"], ["status", "--nope"], ["scan", "--prune", "-1"], ["hook", "print", "vim"]])
def test_a_wrong_command_line_gets_one_line(shop, args):
    assert shop.refusal(*args).startswith("archie: ")


# ==== Every parser, fuzzed ============================================================================================


def mutants(sample, rounds):
    """Seeded variants of a text: pieces of it dropped, repeated, moved, or replaced by something awkward."""
    rng = random.Random(sample)
    awkward = [
        *"\"'`\\()[]{}<>|&;$*#!=/.,:- \t\n\r\0é",
        "\ufeff",
        "\udcff",
        "null",
        "[]",
        "{}",
        "-1",
        "1e999",
        "true",
        "..",
        "9" * 30,
    ]
    for _ in range(rounds):
        pieces = re.findall(r'"\w*"|\w+|\W', sample)
        for _ in range(rng.randint(1, 6)):
            at = rng.randrange(len(pieces) + 1)
            pieces[at : at + rng.choice([0, 1, 1, 4])] = rng.choice(
                [[], [rng.choice(awkward)], [rng.choice(pieces or "x")] * rng.choice([1, 2, 300])]
            )
        yield "".join(pieces)


def encoded(text):
    return text.encode(errors="surrogateescape")


def fuzz_shell(shop, text):
    agent, call = Agent(shop), {"tool_name": "Bash", "tool_input": {"command": text}}
    event = archie.take_evidence(*archie.parse_request(agent.request("hook", "PostToolUse", **call)))
    assert archie.parse_spool_line(event.but(v=1).dumps().encode())
    for step in archie.steps_of(text, str(shop.repo))[0]:
        archie.hazard_of(archie.git_call(step))


def fuzz_spool(shop, text):
    if (event := archie.parse_spool_line(encoded(text))) and event.v == 1:
        archie.store_events(archie.open_store(), [event.but(id=uuid.uuid4().hex)])
        archie.word_status(archie.status(archie.open_store(), everyone=True))
        archie.word_drift(archie.drift(archie.open_store(), archie.Session(id=event.session)))


def fuzz_file(name, read):
    return lambda shop, text: (shop.save({name: encoded(text)}), read(archie.here()))


def fuzz_rpc(shop, text):
    assert "-32603" not in json.dumps(archie.mcp_reply(encoded(text))), (shop.home / "archie.log").read_text()


WORKSPACE = '{"model": {"people": [{"id": "1", "name": "U", "tags": "a,b", "relationships": [{"destinationId": "2"}]}], "softwareSystems": [{"id": "2", "name": "S", "containers": [{"name": "C"}]}]}}'
PARSERS = {
    "shell": (
        "cd src && A=1 sed -i 's/a/b/' \"$X\" *.py <<E | tee -a ~/x 2>&1\nE\n(cp -r $(cat a) `ls` .; git -C .. stash push -- a) & bash -c 'mv a b'",
        fuzz_shell,
    ),
    "patch": (
        PATCH,
        lambda shop, text: [archie.patched(FILES["src/a.py"], edit.hunks) for edit in archie.parse_patch(text)],
    ),
    "pattern": (
        "src/**/a*b/[id]/../*.py",
        lambda shop, text: archie.overlap(*[archie.normal_pattern(archie.here(), text)] * 2),
    ),
    "imports": (
        "from a.b import (c, d)\nuse a::{b, c as d};\nimport x from './y' /* z */ `t` r#\"s\"#",
        lambda shop, text: [
            archie.Resolver(archie.here(), ["src"]).resolve(f"src/x{kind}", module)
            for kind in (".py", ".js", ".go", ".rs", ".java")
            for _, module in archie.imports_in(f"x{kind}", text)
        ],
    ),
    "model": (
        json.dumps(MODEL),
        fuzz_file(".archie.json", lambda checkout: archie.word_model(archie.describe_model(checkout))),
    ),
    "owners": (
        "* @a # c\n^[S][2] @d\n/a/**/b\\ c/*.[ch] e@x.org\n!x",
        lambda shop, text: archie.owners_of(archie.parse_owners("CODEOWNERS", text)[0], "a/b/c.h"),
    ),
    "adr": (
        "---\ntitle: 'T'\n---\n# 7. T\n```\nx\n```\n## Status\n\nSuperseded by [a](b)\n* Status: x",
        lambda shop, text: archie.parse_adr("adr/7.md", text),
    ),
    "dsl": (DSL, fuzz_file("w.dsl", lambda checkout: archie.import_workspace("w.dsl"))),
    "workspace": (WORKSPACE, fuzz_file("w.json", lambda checkout: archie.import_workspace("w.json"))),
    "export": (
        '{"id": "m-1", "title": "T", "content": "[[C]]", "pins": ["/a"], "created": "2026-01-01T00:00:00Z"}',
        lambda shop, text: archie.desk().memories.absorb(archie.parse_export(text, "x")),
    ),
    "recall": (
        '{"id": 1, "method": "tools/call", "params": {"name": "recall", "arguments": {"query": "rate limit", "sessionId": "w-1"}}}',
        fuzz_rpc,
    ),
    "rpc": (
        '{"id": 1, "method": "tools/call", "params": {"name": "start_work_session", "arguments": {"task": "fix src/a.py", "paths": ["a"], "elements": ["src"]}}}',
        fuzz_rpc,
    ),
    "payload": (
        '{"session_id": "s", "cwd": "/", "hook_event_name": "PostToolUse", "tool_name": "Edit", "tool_input": {"file_path": "a", "old_string": "b"}, "duration_ms": 3}',
        lambda shop, text: archie.guard(archie.Request("guard", "claude", time.time(), {}, encoded(text))),
    ),
    "spool": (
        '{"v": 1, "id": "i", "session": "s", "kind": "open", "at": 9.5, "pid": 1, "call": "c", "root": "/r", "shell": true, "programs": ["p"], "writes": {"/a": "rm"}, "anchors": ["commit 1"], "sightings": [{"path": "/a", "role": "read", "at": 1, "size": 2}]}',
        fuzz_spool,
    ),
}


@each("name", PARSERS)
def test_a_parser_neither_crashes_nor_hangs(shop, name):
    sample, parse = PARSERS[name]
    for text in mutants(sample, int(os.environ.get("FUZZ_ROUNDS", 150))):
        with archie.deadline(20), contextlib.suppress(archie.ArchieError):
            parse(shop, text)
