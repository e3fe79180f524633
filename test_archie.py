"""Archie's tests, in the order of its sections.

`Shop` runs Archie in this process, for speed. `World`, from .ci/rig, runs the printed hook commands.
"""

import contextlib
import io
import json
import os
import random
import re
import socket
import sqlite3
import subprocess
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
        ("sed -i 's/a/b/' a; sed -i.safe -e x b; sed -i '' x c; perl -pi -e x d", "", "a b c d", False),
        ("cd sub && rm -rf x; (cd ..; touch y); tee -a z < w", "sub/w", "sub/x y sub/z", False),
        ("mv a b; cp c d", "", "b a d", False),
        ("cat > a <<'EOF'\nrm b\n$(rm c)\nEOF\ncat d", "d", "a", False),
        ("echo 'rm a' \"> b\" # > c", "", "", False),
        ('echo "$(cat a)" `cat b` <(cat c) >/dev/null', "a b c", "", False),
        ("FOO=1 env -u X timeout 5 bash -lc 'echo x >> a'", "", "a", False),
        ("if [ -f a ]; then rm a; fi", "", "a", False),
        ("git -C sub restore --source HEAD a; git checkout main -- b", "", "sub/a b", False),
        ("git status && git log -p; git stash list; git add -A; ls; python3 archie.py drift", "", "", False),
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
        ("rm a; cd /r/src", "/r/src", "/\0"),
        ("rm a; cd $X", "/r", "/\0"),
    ],
)
def test_undoing_a_commands_cds(command, end, start):
    assert archie.starting_folder(command, end, failed=False) == start


def test_an_ampersand_is_background_until_waited_for():
    assert archie.Effects("npm run dev &", "/r").background
    assert not archie.Effects("make a & make b & wait", "/r").background


# ==== Harnesses =======================================================================================================


@each("secret", ["ghp_abcdEFGH1234", "password=hunter2", "https://me:hunter2@host", "AKIAIOSFODNN7EXAMPLE"])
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
        ("KEY=" + "c" * 64 + "\n" + "d" * 64 + "\n" + "e" * 40, []),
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


# ==== Setup ===========================================================================================================


def test_printing_settings_writes_nothing(shop):
    hooks = json.JSONDecoder().raw_decode(shop.say("hook", "print", "claude", "--no-guard"))[0]["hooks"]
    waited = {event for event, [group] in hooks.items() if not group["hooks"][0].get("async")}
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


# ==== Demo ============================================================================================================


def test_the_demo_tells_its_story_and_leaves_nothing(tmp_path):
    env = {**os.environ, "TMPDIR": str(tmp_path)}
    story = subprocess.run([sys.executable, ARCHIE, "demo"], env=env, capture_output=True, text=True, check=True).stdout
    assert re.search(r"billing/invoice.py .* by b0b00000, with an edit\n +db/schema.py .* outside", story)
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


# ==== CLI =============================================================================================================


@each("args", [["nonsense"], ["status", "--nope"], ["scan", "--prune", "-1"], ["hook", "print", "vim"]])
def test_a_wrong_command_line_gets_one_line(shop, args):
    assert shop.refusal(*args).startswith("archie: ")
