"""Archie's tests.

Both sites come from .ci/support and take the same `Agent`. A `Shop` runs Archie in this
process, for speed. A `World` runs the hook commands that Archie prints.

Archie swallows errors and logs them, so a test fails if it leaves a log that it has not taken.
"""

import ast
import contextlib
import fcntl
import functools
import http.client
import http.server
import inspect
import itertools
import json
import marshal
import os
import random
import re
import shlex
import shutil
import signal
import socket
import sqlite3
import stat
import subprocess
import symtable
import sys
import tempfile
import threading
import time
import unicodedata
import uuid
import zlib
from datetime import datetime
from pathlib import Path

import pytest

import archie
import function_day
import git_day
import scenarios
import turn_day
from archie import Call, Sighting
from crowd import running_console
from local import LocalSite, record, request_of
from world import (
    BYTECODE_FOLDERS,
    FILES,
    PATIENCE,
    Agent,
    World,
    command_line,
    git_daemon,
    read_reply,
    tool_call,
    wait_for,
)

ARCHIE = Path(archie.__file__)
each = pytest.mark.parametrize
pytest_plugins = ["parts"]

# ---- Fixtures ------------------------------------------------------------------------------------

# A busy machine can miss these limits, so tests run with each a hundred times as long.
TIME_LIMITS = ("GUARD_TIME", "HANDOVER", "JUST_READ", "REMOTE_TIME", "RULE_TIME", "STRAGGLER")
TIME_LIMITS += ("SNAPSHOT_AGE",)
SHIPPED_LIMITS = {name: getattr(archie, name) for name in TIME_LIMITS}
HARNESS_VARIABLES = "CLAUDE|CODEX|COPILOT|CURSOR|GEMINI|OPENCODE"
DAY = 24 * 60  # minutes
OUTSIDE = ("outside", [], "none")
PING = {"session_id": "s1", "hook_event_name": "Notification", "cwd": "/"}
FORBIDDEN = {"file_path": "api/handlers/h.py", "old_string": "X = 1", "new_string": "import db"}
PROTECT_ALL = {"rules": [{"severity": "critical", "protected": True}]}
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
        {"name": "Web", "paths": ["web/"], "uses": ["API"], "description": "Checkout pages"},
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


class Shop(LocalSite):
    def exit_code(self, *args):
        return self.run(*args)[0]

    def refusal(self, *args, code=2):
        """The one line with which a command fails."""
        got, text = self.run(*args)
        assert got == code, text
        assert text.count("\n") == 1
        return text

    def sessions(self):
        return self.ask("status", "--all")["sessions"]

    def lease(self, *flags):
        """Start a work session, and return its id."""
        return self.ask("lease", "start", "x", *flags)["session"]

    def gate(self, *flags):
        return self.ask("gate", "x", *flags)

    def remember(self, *args):
        return self.ask("memory", "add", *args)

    def recalled(self, query):
        return column(self.ask("memory", "recall", query)["memories"], "title")

    def set_rule(self, severity="critical", **rule):
        rules = [{"title": "R", "severity": severity, **rule}]
        self.save({".archie.json": {**MODEL, "rules": rules}})


def column(rows, key):
    return [row[key] for row in rows]


def seeds(number):
    """The seeds of a property test. `make stress` runs several times as many."""
    return range(number * int(os.environ.get("SEED_FACTOR", 1)))


def printed(world, feed, event="Stop", group=0):
    """Run a printed command, which must exit 0 and leave stderr alone. Returns its output."""
    if not isinstance(feed, bytes):
        feed = json.dumps(feed).encode()
    command = ["sh", "-c", world.hooks[event][group]["hooks"][0]["command"]]
    done = subprocess.run(command, input=feed, env=world.env, capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0
    assert done.stderr == b""
    return done.stdout.decode()


def launcher_of(script):
    """The words that start the `script` fixture in a printed command."""
    return archie.launcher().replace(str(ARCHIE), str(script))


def rpc(method, **params):
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    return archie.mcp_reply(json.dumps(message).encode())


def use(tool, **arguments):
    """What an MCP tool answers, with "Error: " before a failure."""
    result = rpc("tools/call", name=tool, arguments=arguments)["result"]
    text = result["content"][0]["text"]
    return f"Error: {text}" if result["isError"] else text


@pytest.fixture(autouse=True)
def home(monkeypatch):
    """A home folder of the test's own, with a path that is short enough for a socket. It is removed
    at once, which costs far less than after the disk has been written to."""
    folder = Path(tempfile.mkdtemp(prefix="h")).resolve()
    for name in list(os.environ):
        if re.match(f"{HARNESS_VARIABLES}|ARCH(IE|YL)_|GIT_|TMUX|HERDR|NO_COLOR|XDG_", name):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    for name, seconds in SHIPPED_LIMITS.items():
        monkeypatch.setattr(archie, name, 100 * seconds)
    archie.connect.cache_clear()
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def script(tmp_path_factory):
    """A copy of archie.py for subprocesses, with the longer time limits and one bytecode cache. All
    workers share it, as compiling takes longer than most tests."""
    own = tmp_path_factory.getbasetemp().resolve()
    copy = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "script/archie.py"
    cache = BYTECODE_FOLDERS[copy] = BYTECODE_FOLDERS[ARCHIE] = copy.with_name("cache")
    source = ARCHIE.read_text().replace(archie.CACHE, f'"{cache}/printed"')
    source = source.replace("pycache_prefix={home('cache')}", f"pycache_prefix={cache}/printed")
    for name in TIME_LIMITS:
        source, found = re.subn(f"(?m)^{name} = ", f"{name} = 100 * ", source)
        assert found == 1, name
    copy.parent.mkdir(exist_ok=True)
    (own / "draft").write_text(source)
    with contextlib.suppress(FileExistsError):
        os.link(own / "draft", copy)
    return copy


@pytest.fixture
def shop(home, script, monkeypatch):
    shop = Shop(home, home)
    monkeypatch.setattr(archie, "CACHE", f'"{BYTECODE_FOLDERS[script]}/printed"')
    monkeypatch.chdir(shop.repo)
    yield shop
    assert shop.take_log() == ""


@pytest.fixture
def modelled(shop):
    shop.save({".archie.json": MODEL})
    shop.save({"api/handlers/h.py": "X = 1\n", "db/conn.py": "", "web/app.js": ""})
    shop.shell("git add -A && git commit -qm model")
    return shop


@pytest.fixture
def world(script):
    with World(script, server=False, guard=True, steady=True) as world:
        yield world
        assert world.take_log() == ""


@pytest.fixture
def a(shop):
    return shop.agent()


@pytest.fixture
def b(shop):
    return shop.agent()


@pytest.fixture
def later(monkeypatch):
    """Move this process's clock on."""

    def advance(minutes):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + minutes * 60)

    return advance


@pytest.fixture
def run_as(monkeypatch):
    """Have commands run as if in an agent's shell."""
    return lambda agent: monkeypatch.setenv("CLAUDE_CODE_SESSION_ID", agent.id)


@pytest.fixture
def process():
    """A process for an agent to live and die with."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture
def fetch(shop):
    """Ask a running console. In the target, TOKEN stands for the query that it printed."""
    command = command_line(ARCHIE, "console")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as console:

        def fetch(target, method="GET", **headers):
            with contextlib.closing(http.client.HTTPConnection(host)) as connection:
                connection.request(method, target.replace("TOKEN", token), headers=headers)
                reply = connection.getresponse()
                reply.text = reply.read().decode()
                return reply

        try:
            address = console.stdout.readline()
            host, token = re.match(r"http://(127.0.0.1:\d+)/\?(\S+)", address).groups()
            yield fetch
        finally:
            console.terminate()


# ---- Shared helpers ------------------------------------------------------------------------------
# What several sections use stands here. A helper of one section stands in that section.

RELEASED = Path(__file__).parent / ".ci/released/0.1.0"
SECOND = RELEASED.with_name("0.2.0")
THIRD = RELEASED.with_name("0.3.0")
ADD_FILE = "*** Begin Patch\n*** Add File: new.py\n+x\n*** End Patch\n"
WRITE_CALLS = {
    "claude": ("Write", {"file_path": "new.py", "content": "x"}),
    "codex": ("apply_patch", {"command": ADD_FILE}),
    "gemini": ("write_file", {"file_path": "new.py", "content": "x"}),
}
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
PULL_REQUEST = "https://github.com/o/r/pull/7"
SHARED = {2: "a", 3: "b", 4: "b", 9: "outside"}
THEIRS = "B = 1\nPRECIOUS = 'a day of work'\n"
MARKERS = b"<<<<<<< ours\n1\n=======\n2\n>>>>>>> theirs\n"
HIDE = "git diff src/a.py > ../hidden; git checkout -q src/a.py"
SOURCE = inspect.getsource(json.decoder).split("\n")[60:130]
SOURCES = {
    "a.py": """import a.b as c, d
from ..e import (f,
 g)
if x: from . import h
# import no
'''
import no
'''
s = 'import no'
importlib.import_module('i')""",
    "a.ts": """import a from 'a'
export * from "b"
const c = require('c'), r = /'/; await import('d') // import 'no'
`import 'no'`; /* require('no') */ Array.from('no')""",
    "a.go": 'import "a"\nimport (\n x "b/c" // "no"\n _ "d"\n)\nvar s = `import "no"`',
    "a.rs": """use a::{b::{self, c as z}, d};
extern crate e;
fn f<'x>() { g::h(r#"use no;"#) } // use no;""",
    "A.java": 'import a.B;\nimport static c.D.*;\n/* import no; */ String s = "import no;";',
}
TS_CONFIG = """{ // a comment
  "extends": ["../../tsconfig.base"], /* another */
  "compilerOptions": {"strict": true,},
}"""
ALIASES = {"@/*": ["app/src/*"], "@/db/*": ["no/*", "lib/db/*"], "conf": ["lib/settings.ts"]}
TREE = {
    **dict.fromkeys(
        """pkg/app/src/user.ts pkg/app/src/user.service.ts pkg/app/src/user.view.tsx
        pkg/app/src/user/x.ts pkg/lib/db/conn.ts pkg/lib/settings.ts one/pyproject.toml
        two/pyproject.toml one/src/ns/out/one/__init__.py one/src/ns/out/json/__init__.py
        two/src/ns/out/two/m.py two/src/ns/out/two/m.pyi""".split(),
        "",
    ),
    "tsconfig.base.json": {"compilerOptions": {"baseUrl": "pkg", "paths": ALIASES}},
    "pkg/app/tsconfig.json": "\ufeff" + TS_CONFIG.replace("\n", "\r\n"),
}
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
WORKSPACE = """{"model": {
  "people": [{"id": "5", "name": "U", "tags": "a,b", "relationships": [{"destinationId": "1"}]}],
  "softwareSystems": [
    {"id": "1", "name": "A", "containers": [{"id": "2", "name": "DB", "relationships": [
      {"destinationId": "4"}, {"destinationId": "3", "linkedRelationshipId": "9"}]}]},
    {"id": "3", "name": "B", "containers": [{"id": "4", "name": "db"}]}]}}"""


def released_settings(world, name, release=RELEASED):
    """Settings as they were pasted. The portable ones find archie.py vendored. The others name its
    path, and are given the shared bytecode cache."""
    shutil.copy(world.archie_path, world.repo)
    text = (release / f"settings/{name}.json").read_text()
    if "@SCRIPT@" in text:
        text = text.replace(archie.CACHE.strip('"'), f"{BYTECODE_FOLDERS[ARCHIE]}/printed")
    text = text.replace("@PYTHON@", shlex.quote(sys.executable))
    return json.loads(text.replace("@SCRIPT@", shlex.quote(str(world.archie_path))))


def holds(value, earlier):
    """Whether a report says all that an earlier one did. Names may be worded anew."""
    if isinstance(earlier, dict):
        return all(holds(value[key], earlier[key]) for key in earlier if key != "names")
    if isinstance(earlier, list):
        return len(value) == len(earlier) and all(map(holds, value, earlier))
    return value == earlier or str(earlier).startswith("l-")  # a loss's id hashes its path


def exposed(folder):
    """What other users could open in a folder."""
    return [path for path in [folder, *folder.rglob("*")] if path.stat().st_mode & 0o077]


def copilot_call(agent, tool, given, act=dict, result="Done"):
    """A call as Copilot CLI sends it through Claude Code's settings. Returns the Guard's word."""
    call = {"session_id": agent.id, "cwd": str(agent.cwd), "tool_name": tool, "tool_input": given}

    def send(event, only_guard=False, **fields):
        stamp = {"hook_event_name": event, "timestamp": repr(time.time())}
        return agent.world.run_hooks(agent, {**call, **stamp, **agent.extra, **fields}, only_guard)

    [said] = send("PreToolUse", only_guard=True)
    if "deny" not in said:
        send("PreToolUse")
        agent.world.tick()
        act()
        send("PostToolUse", tool_result={"result_type": "success", "text_result_for_llm": result})
    return said


def files_with(text, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if text.encode() in path.read_bytes()]


def kept(shop, name):
    """The texts of a file's versions, newest first."""
    ids = column(shop.ask("versions", name)["versions"], "id")
    return [shop.say("restore", name, "--version", each, "--print") for each in ids]


def named_writes(effects):
    return archie.unique(write.path for write in effects.claims if write.kind == "named")


def copies(shop):
    return [path for path in (shop.state / "versions").rglob("*") if path.is_file()]


def text_in(shop, name):
    return (shop.repo / name).read_text()


def spool_of(agent):
    return agent.world.state / f"spool/{agent.id}.jsonl"


def compacted(agent):
    """The same agent, under the new id that a compaction gives it."""
    agent.fire("PreCompact")
    successor = Agent(agent.world, pid=agent.pid)
    successor.fire("SessionStart", source="compact")
    return successor


def authors(shop, name, **known):
    """Who wrote each line, by the given names of agents; in capitals once it is committed."""
    names = {agent.id: name for name, agent in known.items()}
    found = {}
    for row in shop.ask("blame", name)["lines"]:
        who = names[row["sessions"][0]] if row["by"] == "session" else row["by"]
        for number in range(row["start"], row["end"] + 1):
            found[number] = who.upper() if row["committed"] else who
    return found


@pytest.fixture
def shared(shop, a, b):
    """In a.py, A has changed line 2, B has put two lines after it, and a person has added one."""
    a.edit("src/a.py", "return 1\n", "return 2\n")
    b.fire("UserPromptSubmit", prompt="Add logging")
    b.edit("src/a.py", "return 2\n", "return 2\n    log()\n    flush()\n")
    b.stop()
    shop.outside("echo '# A person' >> src/a.py")
    a.stop()
    return shop


def functions(names):
    """A file of functions that have most of their lines in common."""
    form = "function {0}(x) {{\n  if (!x) {{\n    return\n  }}\n  {0}1()\n  {0}2()\n}}\n"
    return "\n".join(["'use strict'\n", *map(form.format, names)])


@pytest.fixture
def listed(shop):
    shop.save({"f": functions("pqr")})
    shop.shell("git add f; git commit -qm f")
    return shop


def last_undone(shop):
    return column(shop.ask("undo", "--last")["prompts"], "turn")


def histories(shop):
    return list(shop.state.glob("histories/**/.history"))


@pytest.fixture
def at_risk(shop, a, b):
    """B has added a line to b.py and created draft.md."""
    b.write("src/b.py", THEIRS)
    b.write("docs/draft.md", "# A draft\n\nOf some length.\n")
    return shop


def scripted(agent, script):
    """Run commands where no guard can read them."""
    agent.world.save({"../script.sh": script})
    agent.bash("sh ../script.sh")


def losses(shop):
    return [column(loss["files"], "path") for loss in shop.ask("lost")["lost"]]


def told_command(text):
    return re.search("`([^`]* restore [^`]*)`", text)[1]


def random_lines(chance, lines):
    """Some lines after a random change. Blank and repeated ones are common."""
    at = chance.randrange(len(lines) + 1)
    pool = ["", "", "}", "    return x", f"line {chance.random()}", f"line {chance.random()}"]
    return [
        *lines[:at],
        *chance.choices(pool, k=chance.randrange(4)),
        *lines[at + chance.randrange(3) :],
    ]


def entries_of(folder):
    """Each file, link and folder, with its mode and what it holds."""
    found = {}
    for path in folder.rglob("*"):
        if ".git" in path.parts or path.parent.resolve() != path.parent:
            continue
        mode = path.lstat().st_mode
        content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
        found[str(path.relative_to(folder))] = (oct(mode), content)
    return found


@pytest.fixture
def writer(shop):
    with archie.own_keeper() as keeper:
        yield archie.FileWriter(
            archie.open_store(), archie.checkout_of(str(shop.repo)), "", keeper, "undo"
        )


def tree_of(shop):
    """Every file's bytes and executable bit."""
    files = [path for path in shop.repo.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {str(path): (path.read_bytes(), os.access(path, os.X_OK)) for path in files}


def changed_in(shop, command):
    return re.findall(r"(?m)^[-+](?![-+]).*", shop.shell(command))


def prompt(agent, text="Next"):
    agent.stop()
    agent.fire("UserPromptSubmit", prompt=text)


def cleared(agent):
    """The session that follows `/clear`."""
    agent.stop()
    agent.fire("SessionEnd", reason="clear")
    return agent.world.agent()


def tracked(shop, **files):
    """Commit some files. In a name, two underscores stand for a slash and one for a dot."""
    shop.save({name.replace("__", "/").replace("_", "."): text for name, text in files.items()})
    shop.outside("git add -A; git commit -qm files")


def with_ids(command, a, b):
    return [{"A": a.id, "B": b.id}.get(word, word) for word in command.split()]


def set_hook(shop, name, script):
    shop.save({f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
    shop.shell(f"chmod +x .git/hooks/{name}")


def before_calling(monkeypatch, owner, name, action):
    """Have something happen just before a function of Archie's runs."""
    original = getattr(owner, name)

    def preceded(*args, **options):
        action()
        return original(*args, **options)

    monkeypatch.setattr(owner, name, preceded)


def elements(*entries):
    return {"elements": list(entries)}


def nested(depth):
    children = [{"name": f"E{level}", "parent": f"E{level - 1}"} for level in range(1, depth)]
    return elements({"name": "E0"}, *children)


def uses_in(shop):
    return {element["name"]: element["uses"] for element in shop.ask("model")["elements"]}


def request_change(shop):
    work = shop.lease("--element", "API")
    shop.save({"api/pay.py": "from billing import b\n", "billing/b.py": ""})
    return shop.ask("lease", "finish", work, "--summary", "Billing", "--change-request")


class Machine:
    """A home folder and a clone of its own, which shares."""

    def __init__(self, shop, monkeypatch, name, source="../remote.git", flags=""):
        self.shop = shop
        self.monkeypatch = monkeypatch
        self.clone = shop.root / name
        self.state = shop.root / f"{name}-state"
        shop.shell(f"git clone -q {flags} {source} ../{name}")
        self.ask("sync", "--enable")

    @property
    def here(self):
        """The shop, with commands running on this machine."""
        self.monkeypatch.setenv("ARCHIE_HOME", str(self.state))
        self.monkeypatch.chdir(self.clone)
        return self.shop

    def ask(self, *args):
        return self.here.ask(*args)

    def git(self, arguments):
        return self.shop.shell(f"git -C {self.clone} {arguments}")

    def start(self, *args):
        """Run a command in a process of its own."""
        line = f"exec {archie.launcher()} {shlex.join(args)}"
        env = {**self.shop.env, "ARCHIE_HOME": str(self.state)}
        options = {"cwd": self.clone, "env": env, "stdout": subprocess.PIPE, "text": True}
        return subprocess.Popen(line, shell=True, **options)

    def memories(self):
        return self.here.say("memory", "export")


@pytest.fixture
def machine(shop, monkeypatch):
    """Makes machines that share one bare remote."""
    shop.shell("git clone -q --bare . ../remote.git")
    names = (f"m{number}" for number in itertools.count())
    return lambda *args: Machine(shop, monkeypatch, next(names), *args)


def on_remote(shop, arguments):
    return shop.shell(f"git -C ../remote.git {arguments}")


@pytest.fixture
def dirty(shop, a, b):
    """A has edited a.py. B has edited b.py and created new.py. Nothing is committed."""
    a.write("src/a.py", "A\n")
    b.write("src/b.py", "B\n")
    b.write("src/new.py", "N\n")
    return shop


def hears(agent, command):
    """What the Guard says to a command, on one line."""
    return agent.guard("Bash", command=command).replace("\n", " ")


def reaches_the_guard(command):
    feed = json.dumps(tool_call("Bash", {"command": command})).encode()
    return archie.may_discard(archie.peek(feed, b"command"))


@pytest.fixture
def personal(shop, a):
    """A person has added a line to b.py and created notes.md. No snapshot has seen that."""
    shop.outside("echo 'MINE = 1' >> src/b.py; echo 'My notes' > notes.md")
    return shop


@pytest.fixture
def backlog(shop, monkeypatch):
    """More in the spool than the Guard has time for. Returns the commands that it starts."""
    shop.save({shop.state / "spool/old.jsonl": " " * (2 * archie.GUARD_BACKLOG)})
    started = []
    monkeypatch.setattr(archie, "start_archie", started.append)
    return started


def shown_at(agent, event, **fields):
    """The line that the person sees at an event, and what the model is told."""
    [printed] = agent.world.run_hooks(agent, agent.payload(event, **fields), only_guard=True)
    return json.loads(printed or "{}").get("systemMessage", ""), read_reply(printed)[1]


def shown_before(agent, command):
    return shown_at(agent, "PreToolUse", **tool_call("Bash", {"command": command}))


@pytest.fixture
def successor(shop, a):
    a.edit("src/b.py", "1", "2")
    a.write("scratch_1.py", "print(1)\n")
    return cleared(a)


def before_editing(agent, name="src/a.py"):
    return agent.guard("Edit", file_path=name, old_string="x", new_string="y")


# ---- Release -------------------------------------------------------------------------------------
# What users of each release still have. Later versions may add to it, and reword anything.

INTERFACE = json.loads((RELEASED / "interface.json").read_text())
INTERFACES = [json.loads(path.read_text()) for path in sorted(RELEASED.parent.glob("*/inter*"))]
RECORDED_AT = 1798255800  # a minute after its last event
ALICE = "a11ce000-0001"
BOB = "b0b00000-0002"


@each(
    ("release", "form"),
    [(RELEASED, "plain"), (RELEASED, "portable"), (SECOND, "plain"), (THIRD, "plain")],
)
@each("harness", WRITE_CALLS)
def test_released_hooks_record_and_deny(world, harness, release, form):
    world.hooks = released_settings(world, f"{harness}-{form}", release)["hooks"]
    world.save({".archie.json": PROTECT_ALL})
    agent = Agent(world, harness=harness)
    opening = agent.event_name("PreToolUse")

    assert not agent.fire(opening, **tool_call(*WRITE_CALLS[harness]))
    assert (world.state / f"spool/{agent.id}.jsonl").exists()

    agent.fire(agent.event_name("UserPromptSubmit"), prompt="Start the server")
    wait_for((world.state / "archie.sock").exists, "the server")
    assert not agent.fire(opening, **tool_call(*WRITE_CALLS[harness]))

    [session] = world.ask("status")["sessions"]
    assert session["harness"] == harness
    assert session["prompt"] == "Start the server"
    assert session["events"] == 3


def test_the_released_loader_still_finds_where_the_doorstep_ends():
    """Without the banner it would load the whole file for every hook."""
    doorstep, banner, _ = ARCHIE.read_text().partition("# ==== Basics")
    assert banner
    assert doorstep.endswith("\n")
    assert "BYTECODE" in doorstep


@each("form", ["plain", "portable"])
def test_the_released_mcp_entry_serves(world, form):
    entry = released_settings(world, f"mcp-{form}")
    call = {"name": "remember", "arguments": {"title": "Port", "content": "It is 80."}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call}
    command = [entry["command"], *entry["args"]]
    feed = json.dumps(message).encode()
    reply = subprocess.check_output(command, input=feed, cwd=world.repo, env=world.env)
    assert not json.loads(reply)["result"]["isError"]
    assert column(world.ask("memory", "list")["memories"], "title") == ["Port"]


@pytest.fixture
def old_shop(shop, later, monkeypatch):
    """The checkout in which 0.1.0 wrote its state, a minute later."""
    shop.repo = shop.root / "shop"
    shop.repo.mkdir()
    monkeypatch.chdir(shop.repo)
    shop.shell((RELEASED / "checkout.sh").read_text())
    shutil.copy(RELEASED / "model.json", ".archie.json")
    later((RECORDED_AT - time.time()) / 60)
    return shop


def relocated(shop, path):
    return path.read_text().replace("/tmp/shop", str(shop.repo))


def restore_spool(shop):
    for path in (RELEASED / "spool").iterdir():
        shop.save({shop.state / "spool" / path.name: relocated(shop, path)})


def restore_database(shop):
    shop.state.mkdir()
    with contextlib.closing(sqlite3.connect(shop.state / "archie.db")) as database:
        database.executescript(relocated(shop, RELEASED / "archie.sql"))


def restore_and_rebuild(shop):
    restore_database(shop)
    assert shop.exit_code("scan", "--rebuild") == 0


@each("restore", [restore_spool, restore_database, restore_and_rebuild])
def test_released_events_open_whole(old_shop, restore):
    restore(old_shop)
    alice, bob = old_shop.sessions()
    assert {"session": ALICE, "harness": "claude", "events": 9}.items() <= alice.items()
    assert {"session": BOB, "harness": "codex", "events": 7}.items() <= bob.items()
    assert {"prompt": "Add refunds", "pane": "%1", "state": "idle"}.items() <= alice.items()
    for section in ("drift", "exafference"):
        assert Agent(old_shop, id=ALICE).blamed(section) == {
            "api/routes.py": ("session", [BOB], "edit"),
            "db/schema.py": ("session", [BOB], "command"),
            "docs/notes.md": OUTSIDE,
        }
    assert column(old_shop.ask("anchors", BOB)["anchors"], "value") == ["%2", "4711"]


def test_a_migrated_database_answers_as_a_rebuilt_one(old_shop):
    def answers():
        return [old_shop.ask(what, who) for what in ("drift", "anchors") for who in (ALICE, BOB)]

    restore_database(old_shop)
    old_shop.save({"db/schema.py": "moved again"})
    migrated = answers()
    assert "db/schema.py" in Agent(old_shop, id=BOB).drift()
    old_shop.run("scan", "--rebuild")
    assert answers() == migrated


def test_released_work_opens_whole(old_shop):
    restore_database(old_shop)
    finished, active = old_shop.ask("lease", "list", "--all")["sessions"]
    assert {"state": "finished", "summary": "Sketched the queue"}.items() <= finished.items()
    assert {"state": "active", "exclusive": True, "linked": BOB}.items() <= active.items()
    assert column(old_shop.gate("--path", "db/schema.py")["conflicts"], "agent") == ["bob"]
    assert old_shop.exit_code("changes", "merge", "c-5f57a8") == 0
    assert "Queue" in column(old_shop.ask("model")["elements"], "name")


def test_what_the_release_told_is_not_told_again(old_shop):
    restore_database(old_shop)
    edit = {"file_path": "db/new.py", "content": ""}
    assert "w-ef560d9d" in Agent(old_shop).guard("Write", **edit)
    assert "w-ef560d9d" not in Agent(old_shop, id=ALICE).guard("Write", **edit)


def import_export(shop):
    assert shop.ask("memory", "import", str(RELEASED / "memory.jsonl"))["imported"] == 5


@each("restore", [restore_database, import_export])
def test_released_memories_open_whole(old_shop, restore):
    restore(old_shop)
    memories = old_shop.ask("memory", "list", "--all")["memories"]
    lines = (RELEASED / "memory.jsonl").read_text().splitlines()
    for line, memory in zip(lines, memories):
        assert json.loads(line).items() <= memory.items()
    assert len(memories) == len(lines)
    pitfall = "Partner calls are throttled"
    assert old_shop.recalled("throttling") == [pitfall]
    assert column(old_shop.gate("--element", "db")["memories"], "title") == [pitfall]
    assert old_shop.remember("Port", "It listens on 8080.")["deduplicated"]


def test_the_released_model_opens_whole(old_shop):
    written = json.loads((RELEASED / "model.json").read_text())["elements"]
    model = old_shop.ask("model")
    assert model["source"] == ".archie.json"
    assert len(model["elements"]) == len(written)
    for entry, element in zip(written, model["elements"]):
        assert entry.items() <= element.items()


def keys_in(value, prefix=""):
    """Every key of a report, as in `sessions.state`."""
    keys = set()
    if isinstance(value, list):
        for item in value:
            keys |= keys_in(item, prefix)
    elif isinstance(value, dict):
        for key, item in value.items():
            keys.add(prefix + key)
            keys |= keys_in(item, f"{prefix}{key}.")
    return keys


def test_released_commands_keep_their_exit_codes_and_keys(old_shop):
    restore_database(old_shop)
    for step in INTERFACE["tour"]:
        if "save" in step:
            old_shop.save(step["save"])
            continue
        code, text = old_shop.run(*shlex.split(step["command"]), "--json")
        assert code == step["exit"], (step["command"], text)
        if step["keys"]:
            report, _ = json.JSONDecoder().raw_decode(text)
            assert set(step["keys"].split()) <= keys_in(report), step["command"]


@each("release", [SECOND, THIRD], ids=lambda release: release.name)
def test_a_released_home_gives_the_same_lines_and_losses(shop, later, release):
    def relocated(path):
        return path.read_text().replace("/tmp/shop", str(shop.root))

    shop.shell(f"git fast-import --quiet --force < {release}/repo.fast-export; git reset -q --hard")
    shop.shell(f"git apply {release}/uncommitted.patch")
    shutil.copytree(release / "versions", f"{shop.state}/versions{shop.repo}")
    shop.shell(f"find {shop.state} -type f -exec touch {{}} +")
    archie.SnapshotQueue(str(shop.repo))
    with contextlib.closing(sqlite3.connect(shop.state / "archie.db")) as database:
        database.executescript(relocated(release / "archie.sql"))
    for path in (release / "spool").iterdir():
        shop.save({shop.state / "spool" / path.name: relocated(path)})
    answers = json.loads((release / "answers.json").read_text())
    later((answers["at"] - time.time()) / 60)
    for path in release.glob("histories/src/*/.history"):
        packed = repr(marshal.loads(zlib.decompress(path.read_bytes())))
        packed = marshal.dumps(ast.literal_eval(packed.replace("/tmp/shop", str(shop.root))))
        file = f"{shop.repo}/src/{path.parent.name}"
        shop.save({f"{shop.state}/histories{file}/.history": zlib.compress(packed)})
        assert b"    return 50" in archie.stored_history(file, None).texts

    for command, earlier in answers["reports"].items():
        report = shop.ask(*command.split())
        assert holds(report, earlier), (command, report)
    assert shop.ask("restore")["restored"] == ["docs/draft.md", "docs/notes.md"]
    assert text_in(shop, "docs/notes.md") == "# Notes\nBy hand.\n"


def test_the_second_releases_team_ref_is_read(shop, machine, later):
    later((json.loads((SECOND / "answers.json").read_text())["at"] - time.time()) / 60)
    on_remote(shop, f"fast-import --quiet < {SECOND}/team.fast-export")
    teammate = machine()
    teammate.ask("sync")
    assert column(teammate.ask("lease", "list")["sessions"], "agent") == ["carol"]
    assert column(teammate.ask("memory", "list")["memories"], "title") == ["Port"]


def test_released_flags_are_all_there(shop):
    for command, flags in [pair for one in INTERFACES for pair in one["flags"].items()]:
        code, text = shop.run(*command.split(), "--help")
        assert code == 0, command
        assert set(flags.split()) <= set(re.findall(r"--[\w-]+", text)), command


def type_of(shape):
    if "items" in shape:
        return f"array of {shape['items']['type']}"
    return shape["type"]


@each(("name", "released"), [pair for one in INTERFACES for pair in one["tools"].items()])
def test_a_released_tool_keeps_its_arguments(name, released):
    [tool] = [tool for tool in rpc("tools/list")["result"]["tools"] if tool["name"] == name]
    schema = tool["inputSchema"]
    arguments = {key: type_of(shape) for key, shape in schema["properties"].items()}
    assert released["arguments"].items() <= arguments.items()
    assert set(schema.get("required", [])) <= set(released["required"])
    assert tool["annotations"]["readOnlyHint"] == released["readOnlyHint"]


def test_the_released_console_routes_answer(modelled, a, run_as, fetch):
    request_change(modelled)
    run_as(a)
    modelled.lease("--element", "API")
    assert fetch("/?TOKEN").getheader("Content-Type").startswith("text/html")
    state = json.loads(fetch("/state?TOKEN&element=API").text)
    unused = {"agents.drift", "details.lists"}  # by the page, which alone is promised these routes
    assert set(INTERFACE["console"].split()) - unused <= keys_in(state)


# ==== Doorstep ====================================================================================


def test_a_request_survives_the_wire_unless_cut_short_or_from_another_version():
    packed = archie.Request("hook", "claude", 1.5, {b"TMUX_PANE": b"%3"}, b"a\0b").pack()
    request = archie.Request.unpack(packed)
    assert request.at == 1.5
    assert request.setting("TMUX_PANE") == "%3"
    assert request.payload == b"a\0b"
    assert archie.Request.unpack(packed[:-1]) is None
    assert archie.Request.unpack(b"9" + packed) is None


@each("feed", [b"", b"\xff\xfe", b"[1]", b'{"session_id": "s"}', b"[" * 100_000], ids=len)
def test_the_hook_is_silent_about_bad_input_and_logs_the_cause(world, feed):
    assert printed(world, feed) == ""
    assert world.take_log().count(" hook: ") == 1


@each("fault", [{"session_id": 3}, {"session_id": " "}, {"hook_event_name": ""}], ids=str)
def test_an_event_needs_a_session_and_a_name(shop, fault):
    with pytest.raises(archie.ArchieError, match="session_id and hook_event_name"):
        Agent(shop).fire("Stop", **fault)


def test_an_oversized_payload_is_dropped(world):
    assert printed(world, {**PING, "message": "x" * (33 << 20)}) == ""
    assert "more than 32 MB" in world.take_log()


@each("damage", [Path.unlink, lambda path: path.write_text("<<<<<<< HEAD\n")])
def test_tool_calls_go_on_without_a_working_script(home, script, damage):
    copy = Path(shutil.copy(script, home / "it's archie.py"))
    with World(copy, server=False, guard=True, steady=True) as world:
        agent = world.agent()
        assert len(world.ask("status")["sessions"]) == 1
        damage(copy)
        assert agent.edit("src/b.py", "1", "2")
        assert agent.told == []


@each("listening", [False, True])
def test_a_stale_or_mute_socket_means_the_spool(listening):
    with World(ARCHIE, server=False) as world:
        world.state.mkdir()
        with socket.socket(socket.AF_UNIX) as mute:
            mute.bind(str(world.state / "archie.sock"))
            if listening:
                mute.listen()
            printed(world, PING)
        assert (world.state / "spool/s1.jsonl").exists()
        assert world.archie("serve", "--detach").returncode == 0
        assert column(world.ask("status")["sessions"], "events") == [1]


def test_the_doorstep_sees_only_the_command():
    decoys = {"cwd": "/git", "x": "command", "y": '"command": "git"'}
    payload = json.dumps({**decoys, "tool_input": {"command": 'echo "a\\" b'}})
    assert archie.peek(payload.encode(), b"command") == b"echo __a____ b"


def test_a_home_that_cannot_be_written_fails_no_call(world):
    world.state.write_text("a file, so that not even root can write below it")
    assert printed(world, PING) == ""
    assert "check its permissions" in world.archie("status").stderr


def test_the_plain_script_is_a_hook_too(world):
    command = [sys.executable, ARCHIE, "hook"]
    subprocess.run(command, input=json.dumps(PING).encode(), env=world.env, check=True)
    assert column(world.ask("status")["sessions"], "state") == ["waiting"]


# ==== Basics ======================================================================================


def test_text_hashes_ignore_bom_and_crlf_and_digests_do_not(shop):
    shop.save({"unix": b"a\nb\n", "windows": b"\xef\xbb\xbfa\r\nb\r\n", "latin": b"caf\xe9"})
    unix = archie.sight("unix")
    windows = archie.sight("windows")
    assert unix.text == windows.text
    assert not unix.same(windows)
    assert archie.sight("latin").text == ""


def test_past_the_hash_limit_size_and_ctime_stand_in(shop, a):
    shop.save({"big": b"x" * ((8 << 20) + 1)})
    a.read("big")
    assert a.blamed() == {}
    shop.outside("touch big")
    assert a.blamed() == {"big": OUTSIDE}


def test_the_files_of_one_event_share_the_hash_limit(shop, a):
    shop.save(dict.fromkeys(["hashed", "unhashed"], b"x" * (5 << 20)))
    a.tool("Bash", {"command": "cat hashed unhashed"})
    shop.outside("touch hashed unhashed")
    assert a.blamed() == {"unhashed": OUTSIDE}


def test_the_database_is_never_sighted(shop):
    archie.open_store()
    assert archie.sight(str(shop.state / "archie.db")) is None


def test_the_log_is_capped(shop):
    for _ in range(1500):
        archie.log("test", "x" * 400)
    assert len(shop.take_log()) < archie.LOG_LIMIT + 500
    assert (shop.state / "archie.log.1").stat().st_size < archie.LOG_LIMIT + 500


def test_state_is_private_even_in_a_home_that_was_not(shop):
    shop.state.mkdir()
    shop.state.chmod(0o755)
    shop.gate()
    shop.agent()
    archie.log("test", "a cause")
    assert exposed(shop.state) == []
    assert "a cause" in shop.take_log()


# ---- Spelling ------------------------------------------------------------------------------------


@pytest.fixture
def loose_disk(monkeypatch):
    """Have files open under any letter case and Unicode form, as on a Mac."""
    listdir = os.listdir

    def folded(name):
        return unicodedata.normalize("NFD", name).casefold()

    def on_disk(path):
        if not isinstance(path, str) or not path.startswith("/"):
            return path
        found = "/"
        for name in path.split("/"):
            with contextlib.suppress(OSError):
                name = {folded(each): each for each in listdir(found)}.get(folded(name), name)
            found = os.path.join(found, name)
        return found

    def loosened(call):
        return lambda path=".", *args, **flags: call(on_disk(path), *args, **flags)

    for name in ("stat", "lstat", "open", "listdir", "access"):
        monkeypatch.setattr(os, name, loosened(getattr(os, name)))


@each("written", ["caf\u00e9/", "CAFE\u0301"])
@each("path", ["CAF\u00c9/Menu.py", "cafe\u0301/menu.py", "Caf\u00e9/new.py"])
def test_a_rule_covers_its_paths_in_any_case_or_unicode_form(shop, a, loose_disk, written, path):
    shop.save({"caf\u00e9/menu.py": "", "tea/menu.py": ""})
    shop.save({".archie.json": {"rules": [{**PROTECT_ALL["rules"][0], "in": [written]}]}})
    assert "protected" in a.guard("Write", file_path=path, content="x")
    assert a.guard("Write", file_path="TEA/new.py", content="x") == ""


@each("command", ["rm SRC/B.py", "rm -r Src", "cd SRC && git restore .", "echo > Src/B.PY"])
def test_anothers_work_is_guarded_when_its_path_is_given_in_another_case(
    shop, a, b, loose_disk, command
):
    a.edit("src/b.py", "1", "2")
    assert re.match("(?s)deny.*src/b.py", b.guard("Bash", command=command))


def test_where_case_counts_two_spellings_are_two_files(shop):
    shop.save({"a.py": "", "A.PY": ""})
    for name in ("a.py", "A.PY", "A.py"):
        assert archie.real_path(f"{shop.repo}/{name}") == f"{shop.repo}/{name}"


# ==== Shell =======================================================================================


def in_root(names):
    return [f"/r/{name}" for name in names.split()]


@each(
    "command, reads, writes",
    [
        ("cat a b | grep -c x > out 2>&1", "a b", "out"),
        ("head -n 5 a; tail -20 b; sed -n '1,4p' c", "a b c", ""),
        ("grep -e x -A 3 a && rg -g '*.py' y b", "a b", ""),
        ("sed -i 's/a/b/' a; sed -i.safe -e x b", "", "a b b.safe"),
        ("sed -i '' x a; perl -pi -e x b", "", "a b"),
        ("cd sub && rm -rf x; (cd ..; touch y); cat < w | tee -a z", "sub/w", "sub/x y sub/z"),
        ("mv a b; cp c d", "", "b a d"),
        ("dd if=x of=a; sort -o b c", "c", "a b"),
        ("cat > a <<'EOF'\nrm b\n$(rm c)\nEOF\ncat d", "d", "a"),
        ("echo 'rm a' \"> b\" # > c", "", ""),
        ('echo "$(cat a)" `cat b` <(cat c) >/dev/null', "a b c", ""),
        ("FOO=1 env -u X timeout 5 bash -lc 'echo x >> a'", "", "a"),
        ("command -v rm a", "", ""),
        ("if [ -f a ]; then rm a; fi", "", "a"),
        ("git -C sub restore --source HEAD a; git checkout main -- b", "", "sub/a b"),
        ("git status && git log -p; git stash list; git add -A", "", ""),
        ("git restore --staged a; git reset; git rm --cached b; git mv --dry-run c d", "", ""),
        ("ls; python3 archie.py drift", "", ""),
        ("grep -q x a; cat b > c; wc -l < d; cat e 2> f", "e", "c f"),
        ("cat a 1> b; cat c &> d; cat e >| f", "", "b d f"),
        ("cat a >& b; cat c 1>& d", "", "b d"),
        ("cat a 1>&2; cat b >&2; cat c 2>&-", "a b c", ""),
        ("git diff --output=a", "", "a"),
    ],
)
def test_what_a_command_reads_and_writes(command, reads, writes):
    effects = archie.Effects(command, "/r")
    assert effects.reads == in_root(reads)
    assert named_writes(effects) == in_root(writes)
    assert not effects.anywhere


@each(
    "command",
    [
        "sed -n 'w b' a",
        "awk '{print > \"b\"}' a",
        "git stash",
        "git commit -m x a",
        "archie init",
        "rm $F",
        "rm {1..3}.py",
        "find . -name x -delete",
        "ls | xargs rm",
        "python3 - <<EOF\nopen('a', 'w')\nEOF",
        pytest.param("$(" * 100, id="deep"),
        pytest.param("true; " * 20_000, id="long"),
    ],
)
def test_what_is_not_understood_may_write_anything(command):
    effects = archie.Effects(command, "/r")
    assert effects.reads == []
    assert not named_writes(effects)
    assert list(effects.anywhere) == ["/r"]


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
def test_a_commands_starting_folder_is_worked_out_from_where_it_ended(command, end, start):
    assert archie.starting_folder(command, end, failed=False) == start


def test_a_copy_into_a_folder_claims_only_what_it_brings(shop):
    command = "cp -r docs src; cp -r docs fresh"
    shop.shell(command)
    effects = archie.Effects(command, str(shop.repo))
    assert named_writes(effects) == [f"{shop.repo}/src/docs", f"{shop.repo}/fresh"]


def test_a_script_may_write_where_its_arguments_point():
    effects = archie.Effects("""python -c "open('../other/a', 'w')" """, "/x/r")
    assert list(effects.anywhere) == ["/x/r", "/x/other/a"]


@each(
    "command, quotes",
    [
        ("git diff --stat", False),
        ("git show", True),
        ("git rev-parse HEAD:a", True),
        ("find . -exec cat {} +", True),
        ("grep -r x", True),
        ("cat $F", True),
    ],
)
def test_output_that_may_quote_a_file_gives_no_anchors(shop, a, command, quotes):
    a.tool("Bash", {"command": command}, lambda: {"stdout": "run_id=42"})
    found = column(shop.ask("anchors")["anchors"], "value")
    assert found == ([] if quotes else ["42"])


def test_an_ampersand_is_background_until_waited_for():
    assert archie.Effects("npm run dev &", "/r").background
    assert not archie.Effects("make a & make b & wait", "/r").background


@each(
    ("command", "written"),
    [
        ("rm {a,b}.py", ["a.py", "b.py"]),
        ("rm x{,.bak} '{c,d}'", ["x", "x.bak", "{c,d}"]),
        ('f=a.py; rm "$f" ${f}c', ["a.py", "a.pyc"]),
        ("f=a; for f in b; do rm $f; done; f=c rm $f", []),
    ],
)
def test_braces_and_plain_variables_are_followed(command, written):
    assert named_writes(archie.Effects(command, "/r")) == [f"/r/{name}" for name in written]


@each(
    "command",
    [
        "source .venv/bin/activate && pytest",
        ". ~/.nvm/nvm.sh; nvm use 20 && npm test",
        "conda activate x && pytest",
        "./mvnw -pl core test",
    ],
)
def test_choosing_an_environment_or_a_module_writes_nothing(command):
    assert {claim.kind for claim in archie.Effects(command, "/r").claims} == {"checker"}


# ---- Known programs ------------------------------------------------------------------------------

LOOKING = """
    gh api /x | gh pr view 3 | gh -R a/b issue list | go doc fmt | go env | pip list | pip3 show x
    python -m pip freeze | uv pip list | find . -exec grep x {} + | fd x -x cat | node --version
    curl -s http://x | docker ps | npm ls | cargo tree | /bin/test -f x | /usr/bin/env ls
    xcrun -f rm
    git submodule status | java -version | [[ a > b ]] | (( n > 3 )) | echo $(( (1+2) > 3 ))
    if [[ $a > b && c < d ]]; then echo; fi | for ((i=0;i<3;i++)); do echo; done
    case $x in a) echo;; b) ls;; esac
"""
CHECKING = """
    pytest -q | python3.12 -u -m unittest discover | uv run --with x python -m pytest -x
    poetry run mypy src | .venv/bin/pytest -k test_update | coverage run -m pytest | hatch run test
    tox -e py311 | nox -s tests | ruff check . | ruff format --check | black --check .
    python manage.py runserver | ./manage.py test | flask --app x run | pip install -e .
    npx tsc --noEmit | npx -y jest | pnpm -r test | pnpm --filter web run build | yarn jest
    yarn workspace web test | npm t | npm run test:unit -- --watch | npm run format:check
    npm --prefix web run build | bun run dev | node_modules/.bin/vitest run | next dev | node --test
    npx prettier --check . | turbo run build | nx test web | CI=1 timeout 60 npm test
    go test ./... | go vet ./... | golangci-lint run | gofmt -l .
    xcrun -sdk macosx pytest | xcrun --sdk iphoneos make test | caffeinate -i -t 60 npm test
    gtimeout --signal KILL 60 pytest
    cargo +nightly build | cargo clippy -- -D warnings | cargo fmt -- --check | cargo watch -x test
    ./gradlew :app:build | gradle bootRun | ./gradlew spotlessCheck | ./mvnw clean verify
    mvn clean install -DskipTests | mvn spring-boot:run | javac A.java
    make test | make -j 8 | make -C src lint | make clean build | just test
"""
ROAMING = """
    ./bin/test | scripts/install --dev | bin/rm f | $PWD/bin/test | make | make format | make clean
    npm run lint:fix | npm run lint -- --fix | npm run build:codegen | npm install x | jest -u
    pytest --snapshot-update | ./gradlew spotlessApply | mvn spotless:apply | go generate ./...
    go mod tidy | go run ./cmd/gen | cargo run | cargo insta accept | uv run python tools/gen.py
    pre-commit run -a | gh pr checkout 3 | find . -exec sed -i s/a/b/ {} + | curl -o x http://x
    python -c "import glob; [open(f, 'w') for f in glob.glob('*')]"
"""
FORMATTING = """
    ruff format src | black -l 100 src | ruff check --fix src | uv run isort src | gofmt -w src
    npx prettier --write src | eslint --fix src --config f | pnpm prettier -w src | go fmt ./src/...
    npx @biomejs/biome check --write src
"""
NAMING = """
    echo x >! f | echo x >>! f | echo &>! f | noglob rm f | (( 1 )) > f | sed -I '' s/a/b/ f
    sed -i '' -e s/a/b/ f | gsed -Ei s/a/b/ f | awk -i inplace '{print}' f | yq -i .a=1 f
    perl -0777 -pi -e s/a/b/ f | perl -i -pe s/a/b/ f | git -C src -C .. restore f
"""


def claims_of(shop, command):
    checkout = archie.here()
    claims = archie.Effects(command, str(shop.repo)).claims
    return [(claim.kind, checkout.relative(claim.path)) for claim in claims]


@each(
    "commands, claims",
    [
        pytest.param(LOOKING, [], id="looking"),
        pytest.param(CHECKING, [("checker", ".")], id="checking"),
        pytest.param(ROAMING, [("anywhere", ".")], id="roaming"),
        pytest.param(FORMATTING, [("likely", "src")], id="formatting"),
        pytest.param(NAMING, [("named", "f")], id="naming"),
    ],
)
def test_what_a_program_is_known_to_write(shop, commands, claims):
    shop.save({"f": "", "bin/test": ""})
    for command in re.split(r" \| |\n +", commands.strip()):
        assert claims_of(shop, command) == claims, command


def test_bsd_seds_suffix_is_no_script(shop):
    assert claims_of(shop, "sed -i .bak s/a/b/ f") == [("named", "f"), ("named", "f.bak")]


@each("first_goal, kind", [("app: main.o", "checker"), ("format:", "anywhere")])
def test_a_bare_make_is_judged_by_its_first_goal(shop, first_goal, kind):
    shop.save({"Makefile": f"CC := gcc\n.PHONY: x\n{first_goal}\n"})
    assert claims_of(shop, "make") == [(kind, ".")]


@each(
    "command, when",
    [
        ("rm f; ls", "throughout"),
        ("git restore f && pytest", "first"),
        ("pytest; echo > f", "last"),
        ("make a; rm f; make b", "between"),
        ("while true; do echo >> f; sleep 1; done", "between"),
        ("pytest | tee f", "throughout"),
        ("(pytest) > f", "throughout"),
    ],
)
def test_when_in_a_chain_a_file_is_written(command, when):
    claims = archie.Effects(command, "/r").claims
    assert [claim.when for claim in claims if claim.kind == "named"] == [when]


# ==== Harnesses ===================================================================================


@each(
    "secret",
    [
        "ghp_abcdEFGH1234",
        "password=hunter2",
        "Bearer hunter2",
        "https://me:hunter2@host",
        "AKIAIOSFODNN7EXAMPLE",
        "wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY",
        "--db-password hunter2",
    ],
)
def test_a_prompt_keeps_its_start_without_token_like_words(shop, a, secret):
    a.fire("UserPromptSubmit", prompt=f"Fix test_parse_request_header with {secret}\nThanks")
    [prompt] = column(shop.sessions(), "prompt")
    assert prompt.startswith("Fix test_parse_request_header with ")
    assert "***" in prompt
    assert not re.search("hunter2|1234|EXAMPLE", prompt)


@each(
    "prompt",
    [
        "mysql -uroot -phunter2 db",
        "curl -u admin:hunter2 https://x",
        "Use password hunter to log in",
        "the key is hunter",
        "Set the password to hunter",
        "postgres://u:pa/ss@hunter@host/db",
        "export DB_PASS='a hunter b'",
        "Authorization: Basic hunter",
        "apiKey=hunter",
        "The password for the staging db is hunter",
        "Use hunter79x as the password",
        "the token that the bot on ci uses: hunter77x, thanks",
    ],
)
def test_a_prompt_loses_what_it_announces_as_a_secret(shop, a, prompt):
    a.fire("UserPromptSubmit", prompt=prompt)
    assert "***" in shop.sessions()[0]["prompt"]
    assert files_with("hunter", shop.state) == []


@each(
    "prompt",
    [
        "Fix the password reset flow",
        "Fix token refresh in auth.py",
        "the API key is missing",
        "Fix test_login: mkdir -p build",
        "See localhost:8080 about the keyboard: it sticks",
    ],
)
def test_a_prompt_that_only_speaks_of_secrets_is_kept(prompt):
    assert archie.mask(prompt) == prompt


@each("assent", ["yes", "OK, go ahead!", "2", "b)", "продолжай"])
def test_assent_is_no_new_task(shop, a, assent):
    a.stop()
    a.fire("UserPromptSubmit", prompt=assent)
    [session] = shop.sessions()
    assert session["prompt"] == "Work on the parser."
    assert session["state"] == "working"


def test_a_monitor_runs_a_command_in_the_background(shop, a, b):
    a.read("src/a.py")
    b.tool("Monitor", {"command": "python3 tools/watch.py"})
    shop.outside("echo x >> src/a.py")
    assert a.blamed() == {"src/a.py": ("ambiguous", [b.id], "timing")}


def test_a_subagents_prompt_is_not_the_sessions(shop, a):
    a.subagent().fire("UserPromptSubmit", prompt="Look for the callers.")
    assert column(shop.sessions(), "prompt") == ["Work on the parser."]


def test_a_task_notification_ends_a_background_command_and_is_no_prompt(shop, a, b):
    a.read("src/a.py")
    call = tool_call("Bash", {"command": "make", "run_in_background": True})
    b.fire("PostToolUse", **call)
    notification = f"<task-notification>\n<tool-use-id>{call['tool_use_id']}</tool-use-id>"
    b.fire("UserPromptSubmit", prompt=notification)
    shop.outside("echo x >> src/a.py")
    assert a.blamed() == {"src/a.py": OUTSIDE}
    assert set(column(shop.sessions(), "prompt")) == {"Work on the parser."}


@each("seconds, by", [(1, "outside"), (600, "session")])
def test_a_commands_duration_leaves_out_its_permission_prompt(shop, a, b, later, seconds, by):
    def wait():
        shop.outside("echo x >> src/a.py")
        later(1)

    a.read("src/a.py")
    b.tool("Bash", {"command": "make"}, wait=wait, closing={"duration_ms": seconds * 1000})
    assert a.drift()["src/a.py"]["by"] == by


@each(
    "harness, event, result",
    [
        ("claude", "PostToolUseFailure", None),
        ("codex", "PostToolUse", "Exit code: 1"),
        ("gemini", "AfterTool", {"error": {"message": "No room"}}),
    ],
)
def test_a_failed_edit_wrote_nothing(shop, a, harness, event, result):
    shop.save({"new.py": "old"})
    a.read("new.py")
    shop.outside("printf x > new.py")
    call = tool_call(*WRITE_CALLS[harness])
    Agent(shop, harness=harness).fire(event, **call, tool_response=result)
    assert a.blamed() == {"new.py": OUTSIDE}


def test_an_edit_that_the_user_amended_is_still_the_sessions(shop, a, b):
    def amend():
        shop.save({"src/b.py": "B = 3\n"})
        return {"originalFile": "B = 1\n", "userModified": True}

    a.read("src/b.py")
    b.tool("Edit", {"file_path": "src/b.py", "old_string": "1", "new_string": "2"}, amend)
    assert a.blamed() == {"src/b.py": ("session", [b.id], "edit")}


@each(
    "event, fields, files",
    [
        ("InstructionsLoaded", {"file_path": "src/a.py"}, 1),
        ("PostToolUse", tool_call("Grep", {"path": "src/a.py", "output_mode": "content"}), 1),
        ("PostToolUse", tool_call("Grep", {"path": "src/a.py", "output_mode": "count"}), 0),
        ("PostToolUse", tool_call("Read", {"file_path": "missing.py"}), 0),
        ("PostToolUseFailure", tool_call("Read", {"file_path": "src/a.py"}), 0),
    ],
)
def test_what_counts_as_reading(shop, a, event, fields, files):
    a.fire(event, **fields)
    assert shop.ask("drift")["checked"] == files


def test_reading_part_of_a_file_is_no_drift(a):
    part = {"content": "def a():", "startLine": 1, "numLines": 1, "totalLines": 7}
    a.tool("Read", {"file_path": "src/a.py"}, lambda: {"file": part})
    assert a.blamed() == {}


def test_a_call_that_two_hooks_deliver_counts_once(shop):
    agent = Agent(shop)
    call = tool_call("Bash", {"command": "make"})
    agent.fire("PreToolUse", **call)
    agent.fire("PreToolUse", **call)
    assert column(shop.sessions(), "events") == [1]


def test_codex_reads_through_the_shell_and_writes_patches(shop):
    reader = Agent(shop, harness="codex")
    writer = Agent(shop, harness="codex")
    reader.fire("PostToolUse", **tool_call("Bash", {"command": "cat src/*.py docs/notes.md"}))
    through_shell = tool_call("Bash", {"command": "apply_patch <<EOF"})
    writer.fire("PreToolUse", **through_shell)
    shop.shell("echo x >> src/a.py; rm docs/notes.md; mv src/b.py src/c.py")
    patch = tool_call("apply_patch", {"command": PATCH})
    writer.fire("PostToolUse", **patch, parent_tool_use_id=through_shell["tool_use_id"])
    names = ["docs/notes.md", "src/a.py", "src/b.py"]
    assert reader.blamed() == dict.fromkeys(names, ("session", [writer.id], "edit"))
    assert column(shop.sessions(), "harness") == ["codex", "codex"]
    assert column(shop.sessions(), "tool") == [None, None]


def test_a_patch_is_rebuilt_for_the_guard(shop):
    after = [archie.texts_before_and_after(edit)[1] for edit in archie.parse_patch(PATCH)]
    updated = FILES["src/a.py"].replace("return 10", "import sqlite3")
    assert after == ["N = 1\n", updated, None, None, "B = 2\n"]
    assert archie.apply_hunks("a\n", [["@@", "-no such line"]]) is None
    assert archie.apply_hunks("a\f\u2028b\r\nc\n", [["@@", "-c"]]) == "a\f\u2028b\n"
    assert archie.apply_hunks("a\nb\na\nc\n", [["@@", " a", "-c"]]) == "a\nb\na\n"


def test_gemini_repeats_a_command_that_has_no_id(shop, a):
    gemini = Agent(shop, harness="gemini")
    given = {"command": "echo x >> a.py", "dir_path": "src"}
    for _ in range(2):
        a.read("src/a.py")
        gemini.fire("BeforeTool", tool_name="run_shell_command", tool_input=given)
        shop.shell("echo x >> src/a.py")
        gemini.fire("AfterTool", tool_name="run_shell_command", tool_input=given)
        assert a.blamed() == {"src/a.py": ("session", [gemini.id], "command")}

        a.read("src/a.py")
        shop.outside("echo x >> src/a.py")
        assert a.blamed() == {"src/a.py": OUTSIDE}


@each(
    "harness, tool, given, result",
    [
        ("claude", "Bash", {"command": "make"}, {"backgroundTaskId": "b1"}),
        ("codex", "Bash", {"command": "make &"}, ""),
        ("gemini", "run_shell_command", {"command": "make", "is_background": True}, {}),
    ],
)
def test_a_background_command_stays_a_suspect(shop, a, harness, tool, given, result):
    other = Agent(shop, harness=harness)
    a.read("src/a.py")
    other.fire(other.event_name("PostToolUse"), **tool_call(tool, given), tool_response=result)
    shop.outside("echo x >> src/a.py")
    assert a.blamed() == {"src/a.py": ("ambiguous", [other.id], "timing")}


def test_gemini_is_denied_in_its_own_words(modelled):
    gemini = Agent(modelled, harness="gemini")
    roughly = {**FORBIDDEN, "file_path": "h.py", "old_string": "  X  = 1"}
    payload = gemini.payload("BeforeTool", **tool_call("replace", roughly))
    [reply] = modelled.run_hooks(gemini, payload, only_guard=True)
    assert json.loads(reply)["decision"] == "deny"


def test_gemini_searches_only_for_a_file_that_should_be_there_and_is_not(modelled):
    gemini = Agent(modelled, harness="gemini")
    modelled.save({"api/handlers/new.py": "", "h.py": "X = 1"})
    assert gemini.guard("replace", file_path="new.py", old_string="", new_string="import db") == ""
    assert gemini.guard("replace", **{**FORBIDDEN, "file_path": "h.py"}) == ""


def test_gemini_is_warned_after_the_call(modelled):
    gemini = Agent(modelled, harness="gemini")
    gemini.env["ARCHIE_GUARD_BLOCK"] = "off"
    assert gemini.guard("replace", **FORBIDDEN) == ""
    assert re.match("context.*do not touch", gemini.guard("replace", "AfterTool", **FORBIDDEN))
    assert gemini.guard("replace", "AfterTool", **FORBIDDEN) == ""


@each("harness, tool", [("claude", "Write"), ("gemini", "write_file")])
def test_a_replacement_character_does_not_hide_a_write_from_the_rules(modelled, harness, tool):
    given = {"file_path": "api/handlers/new.py", "content": "import db  # \ufffd"}
    assert Agent(modelled, harness=harness).guard(tool, **given).startswith("deny")


def test_cursor_is_recorded_and_never_hindered(world):
    reader = world.agent()
    reader.read("src/b.py")
    world.save({".archie.json": PROTECT_ALL})
    common = {"conversation_id": "c1", "cursor_version": "3", "cwd": ""}
    common["workspace_roots"] = [str(world.repo)]
    write = {"tool_name": "Write", "tool_input": {"file_path": "src/b.py"}}
    opening = "\ufeff" + json.dumps({**common, **write, "hook_event_name": "preToolUse"})
    for group in (0, 1):
        assert printed(world, opening.encode(), "PreToolUse", group) == '{"permission": "allow"}'
    world.save({"src/b.py": "x"})
    closing = {**common, "hook_event_name": "afterFileEdit", "file_path": "src/b.py"}
    assert printed(world, closing) == "{}"
    assert reader.blamed() == {"src/b.py": ("session", ["c1"], "edit")}
    assert world.ask("status")["sessions"][0]["harness"] == "cursor"


@each(
    ("tool", "given"),
    [
        ("Edit", {"path": "api/handlers/h.py", "old_str": "X = 1", "new_str": "import db"}),
        ("Write", {"path": "api/handlers/n.py", "file_text": "import db"}),
        ("Edit", "*** Begin Patch\n*** Add File: api/handlers/n.py\n+import db\n*** End Patch"),
        ("files-write_file", {"path": "api/handlers/n.py", "content": "import db"}),
    ],
)
def test_copilots_edits_meet_the_rules(modelled, tool, given):
    assert "behind a service" in copilot_call(Agent(modelled), tool, given)


def test_copilot_is_known_by_its_payloads_and_reads_and_writes(shop, a):
    copilot = Agent(shop)
    a.read("src/b.py")
    copilot_call(copilot, "Read", {"path": "src/a.py"})
    swap = {"path": "src/b.py", "old_str": "1", "new_str": "2"}
    copilot_call(copilot, "Edit", swap, lambda: shop.save({"src/b.py": "B = 2\n"}))
    a.edit("src/a.py", "10", "20")
    assert column(shop.sessions(), "harness") == ["claude", "copilot"]
    assert a.blamed()["src/b.py"] == ("session", [copilot.id], "edit")
    assert copilot.blamed()["src/a.py"] == ("session", [a.id], "edit")
    said = json.loads(copilot_call(copilot, "Write", {"path": "n.py", "file_text": ""}))
    assert "src/a.py: modified" in said["additionalContext"]


def test_copilots_subagent_belongs_to_its_parent_and_may_run_in_the_background(shop, a):
    child = Agent(shop)
    child.extra = {"agent_id": child.id, "parent_agent_id": "parent"}
    a.read("src/a.py")
    started = "<command started in background with shellId: 2>"
    copilot_call(child, "Bash", {"command": "python3 tools/watch.py"}, result=started)
    shop.outside("echo x >> src/a.py")
    assert a.blamed() == {"src/a.py": ("ambiguous", ["parent"], "timing")}


@each(("tool", "state"), [("edit", "waiting"), ("bash", "working")])
def test_copilots_permission_request_is_a_wait_only_before_a_quick_call(shop, tool, state):
    agent = Agent(shop)
    copilot_call(agent, "Read", {"path": "src/a.py"})
    asking = {"hookName": "permissionRequest", "sessionId": agent.id, "timestamp": 1}
    shop.run_hooks(agent, {**asking, "cwd": str(shop.repo), "toolName": tool})
    assert column(shop.sessions(), "state") == [state]


# ---- OpenCode ------------------------------------------------------------------------------------
# These send what its relay does. The real program runs that in test_opencode.py.


def opencode_call(agent, tool, arguments, act, result=None):
    call = tool_call(tool, arguments)
    agent.world.pause()
    agent.fire("PreToolUse", **call)
    agent.world.shell(act)
    agent.fire("PostToolUse", **call, tool_response=result or {})


@each(
    ("tool", "arguments"),
    [
        ("edit", {"filePath": "src/b.py", "oldString": "1", "newString": "2"}),
        ("edit", {"path": "src/b.py", "oldString": "1", "newString": "2"}),
        ("write", {"path": "src/b.py", "content": "B = 2\n"}),
        ("bash", {"command": "sed -i s/1/2/ b.py", "workdir": "src"}),
        ("shell", {"command": "sed -i s/1/2/ src/b.py"}),
        ("patch", {"patchText": "*** Begin Patch\n*** Update File: src/b.py\n@@\n-B = 1\n+B = 2"}),
        ("fs_write_file", {"path": "src/b.py", "content": "B = 2\n"}),
    ],
)
def test_each_way_in_which_opencode_writes_is_recorded_and_guarded(shop, tool, arguments):
    agent = shop.agent(harness="opencode")
    opencode_call(agent, tool, arguments, "echo 'B = 2' > src/b.py")
    [line] = shop.ask("blame", "src/b.py")["lines"]
    assert line["sessions"] == [agent.id]
    shop.save({".archie.json": PROTECT_ALL})
    if "command" in arguments:
        arguments = {**arguments, "command": "git clean -f :/"}
    shop.shell("git checkout -q src/b.py")
    payload = agent.payload("PreToolUse", **tool_call(tool, arguments))
    [reply] = shop.run_hooks(agent, payload, only_guard=True)
    assert "Archie stopped" in json.loads(reply)["denial"]


@each("seed", seeds(20))
def test_a_diff_is_applied_backwards(home, seed):
    rng = random.Random(seed)
    words = ["a\n", "b\r\n", "-- c\n", "\n", "@@ é\n", "\\ d\n"]
    old, new = ("".join(rng.choices(words, k=rng.randrange(30))) for _ in "ab")
    (home / "old").write_bytes((old + rng.choice(["", "end"]) + "x" * (old == new)).encode())
    (home / "new").write_bytes((new + rng.choice(["", "end"])).encode())
    command = ["git", "diff", "--no-index", f"-U{seed % 4}", "old", "new"]
    diff = subprocess.run(command, capture_output=True).stdout.decode()
    assert archie.reverse_diff((home / "new").read_bytes(), diff) == (home / "old").read_bytes()


def test_a_diff_that_does_not_fit_gives_no_text():
    assert archie.reverse_diff(b"c\n", "@@ -1 +1 @@\n-a\n+b\n") is None
    assert archie.reverse_diff(b"c\n", "Binary files differ\n") is None


@each("version", [1, 2])
def test_a_save_that_only_opencodes_undo_has_seen_is_lost_and_comes_back(shop, version):
    agent = shop.agent(harness="opencode")
    opencode_call(agent, "read", {"path": "src/b.py"}, "true")
    opencode_call(agent, "write", {"path": "src/b.py", "content": "X\n"}, "echo X > src/b.py")
    agent.stop()
    shop.outside("echo mine >> src/b.py")
    diff = shop.shell("git diff -R --src-prefix=b/ --dst-prefix=a/; git checkout -q src/b.py")
    undone = {"diff": diff} if version == 1 else {"files": [{"file": "src/b.py", "patch": diff}]}
    agent.fire("Undone", tool_name="undo", tool_response=undone)
    assert shop.ask("restore")["restored"] == ["src/b.py"]
    assert "mine" in (shop.repo / "src/b.py").read_text()


@each(("harness", "state"), [("opencode", "ended"), ("claude", "idle")])
def test_an_idle_session_of_a_lasting_process_ends_in_time(shop, later, harness, state):
    shop.agent(harness=harness).stop()
    later(29)
    assert column(shop.sessions(), "state") == ["idle"]
    later(2)
    assert column(shop.sessions(), "state") == [state]


def test_a_short_id_has_eight_characters_after_its_label(shop):
    shop.agent(id="ses_d3595d0a1ffeXyz")
    assert column(shop.sessions(), "short") == ["ses_d3595d0a"]


def test_a_new_opencode_session_ends_the_idle_one_until_that_is_resumed(shop):
    def states():
        return {row["session"]: row["state"] for row in shop.sessions()}

    idle, busy = shop.agent(harness="opencode"), shop.agent(harness="opencode")
    idle.stop()
    new = shop.agent(harness="opencode")
    assert states() == {idle.id: "ended", busy.id: "working", new.id: "working"}
    idle.fire("UserPromptSubmit", prompt="Go on")
    assert states()[idle.id] == "working"


def test_opencodes_plugin_is_placed_upgraded_and_removed_and_anothers_file_is_left(world):
    plugin = world.home / ".config/opencode/plugins/archie.js"
    world.save({"../bin/opencode": "", plugin: "// mine\n"})
    world.shell("chmod +x ../bin/opencode; ln -s $(command -v git sh bash) ../bin")
    world.env["PATH"] = str(world.root / "bin")

    def state_after(*command):
        return column(world.ask(*command)["harnesses"], "state")

    assert state_after("install") == ["failed"]
    world.archie("uninstall")
    assert plugin.read_text() == "// mine\n"
    plugin.unlink()
    assert state_after("install") == ["installed"]
    assert " guard opencode" in plugin.read_text()
    assert state_after("install", "--no-guard") == ["upgraded"]
    assert " guard opencode" not in plugin.read_text()
    assert state_after("uninstall") == ["removed"]
    assert os.listdir(plugin.parent) == []


# ==== Git =========================================================================================


def test_a_forked_child_that_closes_a_reader_of_objects_neither_hangs_nor_ends_it(shop):
    objects = archie.ObjectReader(str(shop.repo))
    objects.read("HEAD:src/a.py")
    with archie.deadline(PATIENCE):
        os.waitpid(archie.fork_session(objects.close), 0)
    assert objects.read("HEAD:src/b.py")[1] == b"B = 1\n"


# ---- Checkout ------------------------------------------------------------------------------------


def test_comparing_the_checkout_takes_no_index_lock(shop):
    shop.shell("touch -t 200001010000 src/a.py")  # a plain `git status` would refresh the index
    before = (shop.repo / ".git/index").read_bytes()
    shop.agent()
    assert (shop.repo / ".git/index").read_bytes() == before


@each(
    "variable, place",
    [
        ("GIT_DIR", "other/.git"),
        ("GIT_COMMON_DIR", "other/.git"),
        ("GIT_WORK_TREE", "other"),
        ("GIT_INDEX_FILE", "other/.git/index"),
    ],
)
def test_the_variables_of_a_git_hook_are_not_inherited(shop, monkeypatch, variable, place):
    shop.save({".archie.json": PROTECT_ALL})
    shop.shell("git add -A; git commit -qm rules; git init -q ../other; echo x >> src/b.py")
    monkeypatch.setenv(variable, str(shop.root / place))
    assert column(shop.ask("check")["violations"], "path") == ["src/b.py"]


def test_outside_git_the_model_marks_the_root(shop, monkeypatch):
    shutil.rmtree(shop.repo / ".git")
    shop.save({".archie.json": {}})
    shop.lease("--path", "src")
    monkeypatch.chdir("src")
    assert shop.gate("--path", "a.py")["gate"] == "warn"


def test_no_waiting_hook_walks_the_tree_or_runs_git(shop, monkeypatch):
    agent = Agent(shop)
    call = tool_call("Bash", {"command": "grep -r x .; rm -r src; make"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", None)
        patch.setattr(os, "listdir", None)
        patch.setattr(subprocess, "run", None)
        for name in ("SessionStart", "PreToolUse", "PostToolUse", "Stop"):
            request = request_of(agent, "hook", json.dumps(agent.payload(name, **call)).encode())
            assert not archie.take_evidence(*archie.parse_request(request)).sightings


# ==== Recording ===================================================================================

# ---- Evidence and spool --------------------------------------------------------------------------


def test_odd_sizes_names_and_files_are_recorded(world):
    world.env["LANG"] = "C"
    agent = world.agent()
    name = os.fsdecode(b"caf\xff\x1b[2J.py")
    world.save({name: "x"})
    os.mkfifo(world.repo / "fifo")
    for path in (name, "fifo", "/dev/zero"):
        agent.tool("Read", {"file_path": path}, lambda: {"junk": "x" * (10 << 20)})
    world.save({name: "y"})
    assert agent.blamed() == {name: OUTSIDE}
    assert "\x1b" not in world.archie("drift").stdout


def test_a_session_id_cannot_leave_the_spool(shop):
    shop.agent(id="../x")
    assert [path.parent.name for path in shop.root.rglob("*.jsonl")] == ["spool"]
    assert column(shop.sessions(), "session") == ["../x"]


def test_state_holds_no_secret_and_is_private(world):
    secret = "c0ffee" * 10 + "beef"
    world.save({".env": f"sha256={secret}\n"})
    agent = world.agent()
    agent.fire("UserPromptSubmit", prompt=f"Use {secret}")
    agent.bash(f"cat .env; grep {secret} .env")
    agent.bash(f"echo {secret}; TOKEN={secret} make {secret}; go {secret}; {secret}")
    agent.tool("mcp__files__read", {"path": ".env"}, lambda: f"sha256={secret}")
    agent.read(".env")
    for _ in ("spool", "database"):
        assert files_with(secret, world.state) == []
        assert exposed(world.state) == []
        world.archie("scan")


TOKEN = "ghp_" + "hunter2" * 5


@each(
    "command",
    [
        "sed -i .bak s/hunter2/x/ src/a.py",
        "sed -i.bak -e s/hunter2/x/ src/a.py",
        "awk -i inplace '/hunter2/' src/a.py",
        "perl -i -pe s/hunter2/x/ src/a.py",
        "sed --unheard-of 3 -i s/hunter2/x/ src/a.py",
    ],
)
def test_a_script_is_not_stored_as_a_path(shop, a, command):
    a.tool("Bash", {"command": command})
    assert files_with("src/a.py", shop.state) != []
    assert files_with("hunter2", shop.state) == []


def test_tokens_are_masked_in_what_agents_leave_and_they_are_told(shop):
    assert "credential" in shop.say("lease", "start", f"Rotate {TOKEN}")
    work = shop.ask("lease", "list")["sessions"][0]["session"]
    assert "credential" in shop.say("lease", "finish", work, "--summary", f"Used {TOKEN}")
    assert "credential" in shop.say("memory", "add", "Database", "It is at pg://me:hunter2@host/db")
    shop.save({"../export": {"title": "CI", "content": f"It uses {TOKEN}"}})
    assert "credential" in shop.say("memory", "import", "../export")
    assert "credential" not in shop.say("memory", "add", "Tokens", "The key is rotated monthly")
    assert "pg://me:***@host/db" in shop.say("memory", "list")
    assert files_with("hunter2", shop.state) == []


SHA256 = "a" * 64


@each(
    "output, found",
    [
        ([{"text": json.dumps({"run_id": "run_7"})}], ["run_id run_7"]),
        ([{"text": json.dumps({"sha256": SHA256})}], [f"sha256 {SHA256}"]),
        ({"runId": 42, "TMUX_PANE": "%3"}, ["run_id 42", "pane_id %3"]),
        (f"{SHA256}  dist/x.whl", [f"sha256 {SHA256}"]),
        (f"[main 1a2b3c4] Fix\n{PULL_REQUEST}", ["commit 1a2b3c4", f"pull_request {PULL_REQUEST}"]),
        (f"HMAC_SECRET_SHA256={SHA256}\nrun_id={TOKEN}", []),
        (f"KEY={SHA256}\n{SHA256}\n{SHA256[:40]}\nrun_id: str", []),
    ],
)
def test_anchors_need_a_label_or_a_format(output, found):
    assert archie.find_anchors(output) == found


def test_one_output_gives_few_anchors():
    output = [{"run_id": number} for number in range(100)]
    assert len(archie.find_anchors(output)) == archie.ANCHOR_LIMIT


def test_a_turn_with_too_many_dirty_files_is_not_compared_but_they_are_kept(shop, a, monkeypatch):
    monkeypatch.setattr(archie, "DIRTY_LIMIT", 2)
    shop.outside("echo 1 | tee x y z")
    a.stop()
    assert shop.ask("drift", a.id)["exafference"] == []
    assert kept(shop, "z") == ["1\n"]


# ---- Copies and snapshots ------------------------------------------------------------------------


def test_each_edit_and_command_leaves_a_version_with_its_author(shop, a, b):
    a.write("new.py", "one\n")
    b.bash("echo two >> new.py")
    shop.outside("echo three >> new.py")
    a.fire("UserPromptSubmit", prompt="Go on")
    assert kept(shop, "new.py") == ["one\ntwo\nthree\n", "one\ntwo\n", "one\n"]
    versions = shop.ask("versions", "new.py")["versions"]
    assert column(versions, "sessions") == [[], [b.id], [a.id]]
    assert column(versions, "by") == ["outside", "session", "session"]
    assert column(versions, "size") == [14, 8, 4]
    assert exposed(shop.state) == []


def test_a_git_that_has_died_before_a_question_is_a_failure_of_git(shop):
    objects = archie.ObjectReader(str(shop.repo))
    assert objects.read("HEAD:src/b.py")[1] == b"B = 1\n"
    objects.process.kill()
    objects.process.wait()
    with pytest.raises(archie.ArchieError, match="git failed"):
        objects.read("HEAD:src/b.py")


@each("moment", [(archie, "uncommitted_among"), (archie, "dirty_files")])
def test_a_worktree_may_go_while_it_is_looked_at(shop, monkeypatch, moment):
    shop.shell("git worktree add -q ../tree")
    agent = shop.agent(shop.root / "tree")
    before_calling(monkeypatch, *moment, lambda: shop.shell("rm -rf ../tree"))
    agent.write("new.py", "one\n")
    agent.stop()
    assert not (shop.root / "tree").exists()
    assert [path.parent.name for path in copies(shop)] == ["new.py"]


def test_what_an_edit_started_from_is_kept(shop, a):
    shop.outside("echo 'MINE = 1' >> src/b.py")
    a.edit("src/b.py", "B", "C")
    assert kept(shop, "src/b.py") == ["C = 1\nMINE = 1\n", "B = 1\nMINE = 1\n"]


@each(
    "name",
    [
        ".env",
        "x/.ENV.local",
        "a.pem",
        "a.key",
        "id_ed25519",
        "credentials.json",
        ".netrc",
        "build/o",
    ],
)
def test_secrets_and_ignored_files_are_never_kept(shop, a, name):
    a.write(name, "hunter2\n")
    a.bash(f"echo hunter3 >> {name}")
    a.stop()
    assert hears(a, f"rm {name}") == ""
    assert copies(shop) == []
    a.write(".env.example", "KEY=\n")
    assert len(copies(shop)) == 1


def test_large_committed_and_cached_files_are_not_kept(shop, a):
    a.write("big", "x" * (archie.KEEP_LIMIT + 1))
    a.write("src/b.py", FILES["src/b.py"])
    a.write("__pycache__/x.pyc", "x")
    a.stop()
    assert copies(shop) == []


def test_nothing_is_kept_unless_the_hook_asks(shop):
    shop.keeps = False
    shop.save({"notes.md": "Mine\n"})
    agent = shop.agent()
    agent.write("new.py", "x\n")
    agent.stop()
    assert "No copy of notes.md can be kept" in hears(agent, "rm notes.md")
    assert not (shop.state / "versions").exists()


def test_printed_settings_ask_for_copies_and_say_so(shop):
    assert shop.say("hook", "print", "claude").count(" --keep ") > 10
    assert "keeps copies" in shop.say("hook", "print", "claude")
    assert "keep" not in shop.say("hook", "print", "claude", "--no-keep").replace(str(ARCHIE), "")


@each("server", [False, True])
def test_printed_hooks_keep_and_released_ones_do_not(world, server):
    if server:
        world.archie("serve", "--detach")
    current = world.hooks
    world.hooks = released_settings(world, "claude-plain")["hooks"]
    Agent(world).write("old.py", "old\n")
    world.hooks = current
    Agent(world).write("new.py", "new\n")
    wait_for(lambda: copies(world), "a copy")
    assert [path.parent.name for path in copies(world)] == ["new.py"]


def test_doctor_says_whether_versions_are_kept(shop, a):
    a.write("new.py", "x\n")
    shop.save({".claude/settings.json": archie.hook_settings("claude")})
    shop.save({".codex/hooks.json": archie.hook_settings("codex", keep=False)})
    assert "are kept for Claude Code; 0.0 MB of 500 are used" in shop.say("doctor")
    assert "Codex keeps no versions" in shop.say("doctor")


def test_a_snapshot_reads_only_files_that_have_changed(shop, a, monkeypatch):
    shop.outside("echo 1 | tee x y")
    time.sleep(0.03)
    a.stop()
    read = []
    look = archie.sight_dated
    monkeypatch.setattr(archie, "sight_dated", lambda path: read.append(path) or look(path))
    shop.outside("echo 2 >> y")
    a.stop()
    assert read == [str(shop.repo / "y")]


def test_snapshots_that_are_asked_for_during_one_become_one_more(shop, a, b, monkeypatch):
    statuses = []
    status = archie.git_status

    def slow_status(*args, **options):
        statuses.append(args)
        for agent in [a, b, a, b] if len(statuses) == 1 else []:
            agent.stop()
        return status(*args, **options)

    monkeypatch.setattr(archie, "git_status", slow_status)
    a.bash("python3 tools/gen.py")
    assert len(statuses) == 2
    assert len(list(archie.recent_snapshots(archie.current_store(), b.id))) == 3


def test_a_snapshot_gives_a_deletion_its_time(shop, a, b):
    a.read("src/a.py")
    a.read("docs/notes.md")
    shop.outside("rm docs/notes.md")
    shop.save({"../tidy.sh": "rm src/a.py"})
    b.bash("sh ../tidy.sh")
    assert a.blamed() == {"src/a.py": ("session", [b.id], "timing"), "docs/notes.md": OUTSIDE}


def test_a_full_disk_costs_one_version(shop, a, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(archie.CopyKeeper, "write", full)
        a.write("new.py", "one\n")
    a.write("other.py", "two\n")
    assert "a version was not kept: No space" in shop.take_log()
    assert (kept(shop, "new.py"), kept(shop, "other.py")) == ([], ["two\n"])
    assert a.blamed() == {}


def test_a_damaged_copy_is_never_used_and_is_replaced_when_it_can_be(shop, a):
    a.write("new.py", "one\n")
    [first] = copies(shop)
    a.write("new.py", "one\ntwo\n")
    [second] = set(copies(shop)) - {first}
    second.write_bytes(first.read_bytes())
    assert "damaged" in shop.refusal("restore", "--version", second.name)
    assert kept(shop, "new.py") == ["one\n"]
    shop.agent()
    assert kept(shop, "new.py") == ["one\ntwo\n", "one\n"]


def test_forgetting_erases_the_copies_of_a_file_or_of_all(shop, a):
    for name in ("x.py", "y.py", "src/z.py"):
        a.write(name, "same\n")
    assert shop.ask("versions", "x.py", "--forget")["forgotten"] == 1
    assert (kept(shop, "x.py"), kept(shop, "y.py")) == ([], ["same\n"])
    assert shop.ask("versions", "--forget", ".")["forgotten"] == 2
    assert copies(shop) == []


def noise(seed, size=40_000):
    return random.Random(seed).randbytes(size).hex() + "\n"


def test_superseded_versions_go_before_lost_work_and_the_newest(shop, a, monkeypatch):
    a.write("lost.txt", noise("lost"))
    a.write("old.txt", noise("old"))
    shop.outside("rm lost.txt")
    for number in range(12):
        a.write("busy.txt", noise(number))
    monkeypatch.setenv("ARCHIE_KEEP_MB", "0.3")
    shop.run("scan")
    assert (
        sum(path.stat().st_size for path in copies(shop)) <= archie.size_of_copies() < 0.3 * 2**20
    )
    assert kept(shop, "old.txt") == [noise("old")]
    assert kept(shop, "busy.txt")[0] == noise(11)
    assert shop.ask("restore")["restored"] == ["lost.txt"]


def test_nothing_on_the_disk_displaces_lost_work(shop, a, monkeypatch):
    a.write("lost.txt", noise("lost", 100_000))
    shop.outside("rm lost.txt")
    a.write("small.txt", "small\n")
    shop.shell("git init -q ../photos")
    shop.save({f"../photos/{number}.raw": noise(number) for number in range(12)})
    shop.agent(shop.root / "photos")
    monkeypatch.setenv("ARCHIE_KEEP_MB", "0.2")
    shop.run("scan")
    assert kept(shop, "small.txt") == ["small\n"]
    monkeypatch.setenv("ARCHIE_KEEP_MB", "0.12")
    shop.run("scan")
    assert [path.parent.name for path in copies(shop)] == ["lost.txt"]
    assert shop.ask("restore")["restored"] == ["lost.txt"]


def test_lost_work_lasts_from_its_loss(shop, a):
    a.write("lost.txt", "precious\n")
    shop.shell(f"touch -d '15 days ago' {copies(shop)[0]}")
    a.bash("rm lost.txt")
    shop.run("scan")
    assert shop.ask("restore")["restored"] == ["lost.txt"]


@each("folder", ["venv/", ""])
def test_a_crowd_of_files_does_not_keep_a_new_one_from_being_kept(shop, a, monkeypatch, folder):
    monkeypatch.setattr(archie, "CROWD_SIZE", 5)
    monkeypatch.setattr(archie, "WATCH_LIMIT", 10)
    shop.outside(f"mkdir -p venv; touch {folder}f{{1..20}}")
    shop.outside("echo mine > zebra.md")
    a.stop()
    scripted(a, "rm zebra.md")
    assert shop.ask("restore")["restored"] == ["zebra.md"]


def test_a_crowd_is_part_of_the_changes_of_whoever_made_it(shop, a, b, monkeypatch):
    monkeypatch.setattr(archie, "CROWD_SIZE", 5)
    shop.outside("mkdir theirs; touch theirs/f{1..9}")
    scripted(a, "mkdir made; cd made; touch 1 2 3 4 5 6 7")
    b.write("theirs/f1", "x\n")
    assert len(shop.ask("diff", a.id)["files"]) == 7
    assert shop.ask("diff", b.id)["files"] == ["theirs/f1"]


def test_copies_expire(shop, a, later):
    a.write("new.py", "x\n")
    later(13 * DAY)
    shop.run("scan")
    assert len(copies(shop)) == 1
    later(2 * DAY)
    shop.run("scan")
    assert copies(shop) == []


@each("server", [False, True])
def test_the_room_is_enforced_unasked(world, server):
    if server:
        world.archie("serve", "--detach")
    agent = world.agent()
    agent.env["ARCHIE_KEEP_MB"] = "0.2"
    for number in range(8):
        agent.write("busy.txt", noise(number))
    newest = archie.version_of(noise(7).encode())
    wait_for(lambda: any(path.name == newest for path in copies(world)), "the last copy")
    wait_for(lambda: len(copies(world)) <= 4, "a trim")


# ==== Ledger ======================================================================================

# ---- Database and ingest -------------------------------------------------------------------------


def test_a_damaged_spool_line_is_counted_and_its_neighbours_kept(shop):
    agent = Agent(shop)
    agent.fire("Notification")
    with spool_of(agent).open("ab") as file:
        file.write(b'{"v":1,"session":"s"}\n\xff\n{"v":1,"id":"torn')
    agent.fire("Notification")
    assert shop.ask("scan") == {"ingested": 2, "skipped": 3, "newer": 0}
    assert not spool_of(agent).exists()
    assert "3 damaged" in shop.take_log()


@each(
    "damage",
    [
        {"pid": "one"},
        {"pid": 1 << 40},
        {"at": 1e12},
        {"tool": {}},
        {"tool": []},
        {"tool": "\x1b[2J"},
        {"writes": "a"},
        {"writes": {"/a": 1}},
        {"programs": 1},
        {"sightings": [{"path": "/a\0"}]},
        {"unknown": "field"},
    ],
    ids=str,
)
def test_a_spool_line_with_an_impossible_field_is_damaged(shop, damage):
    sound = {"v": 1, "id": "x", "session": "s", "at": 1}
    lines = [json.dumps({**sound, **damage}), json.dumps(sound)]
    shop.save({shop.state / "spool/s.jsonl": "\n".join(lines)})
    assert shop.ask("scan") == {"ingested": 1, "skipped": 1, "newer": 0}
    assert "1 damaged" in shop.take_log()


def test_a_foreign_file_in_the_spool_is_left_alone(shop):
    shop.save({shop.state / "spool/notes.txt": "Mine"})
    shop.ask("scan")
    assert (shop.state / "spool/notes.txt").exists()


def test_newer_state_is_left_for_a_newer_copy(shop, a):
    with spool_of(a).open("a") as file:
        file.write('{"v": 99}\n')
    assert shop.ask("scan")["newer"] == 1
    assert '"v": 99' in spool_of(a).read_text()
    archie.open_store().execute("PRAGMA user_version = 99")
    assert "newer Archie" in shop.refusal("status")


def test_a_corrupt_database_is_left_alone(shop, a):
    database = shop.state / "archie.db"
    database.write_bytes(b"garbage" * 1000)
    assert "is corrupt" in shop.refusal("status")
    assert database.read_bytes() == b"garbage" * 1000
    assert spool_of(a).exists()


def test_a_migration_keeps_the_data_or_changes_nothing(shop, a, monkeypatch):
    before = shop.ask("status")
    current = archie.MIGRATIONS
    monkeypatch.setattr(archie, "MIGRATIONS", [*current, "DELETE FROM sessions; NONSENSE"])
    with pytest.raises(sqlite3.Error):
        archie.open_store()
    monkeypatch.setattr(archie, "MIGRATIONS", [*current, "CREATE TABLE added (x)"])
    assert shop.ask("status") == before
    assert archie.open_store().value("PRAGMA user_version") == len(current) + 1


def test_no_commit_or_checkpoint_runs_while_another_holds_the_write_lock(shop):
    db = archie.open_store(patience=0.01)
    with (shop.state / "write.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for write in (db.compact, lambda: db.write("DELETE FROM told")):
            with pytest.raises(sqlite3.OperationalError, match="locked"):
                write()


def take_random_step(rng, agent, step):
    name = rng.choice(["src/a.py", "src/b.py", "docs/notes.md"])
    actions = [
        lambda: agent.read(name),
        lambda: agent.write(name, f"{step}\n"),
        lambda: agent.bash(f"echo {step} | tee -a {name}; echo run_id={step % 3}"),
        lambda: agent.world.outside(f"echo outside {step} > {name}"),
        lambda: agent.fire("UserPromptSubmit", prompt=f"Step {step}"),
        agent.stop,
    ]
    rng.choice(actions)()


def test_order_and_duplication_of_events_change_no_answer(shop, monkeypatch):
    rng = random.Random(1)
    agents = [shop.agent() for _ in range(3)]
    for step in range(60):
        take_random_step(rng, rng.choice(agents), step)
    lines = []
    for agent in agents:
        lines += spool_of(agent).read_bytes().splitlines()

    def answers():
        drifts = [shop.ask("drift", agent.id) for agent in agents]
        anchors = [shop.ask("anchors", agent.id) for agent in agents]
        return [shop.ask("status")["sessions"], drifts, anchors]

    expected = answers()
    assert len(set(re.findall(r'"by": "\w+"', json.dumps(expected)))) > 1
    shop.run("scan", "--rebuild")
    assert answers() == expected
    for number in range(8):
        monkeypatch.setenv("ARCHIE_HOME", str(shop.state / str(number)))
        shuffled = lines + rng.sample(lines, len(lines) // 2)
        rng.shuffle(shuffled)
        for line in shuffled:
            archie.store_events(archie.open_store(), [archie.parse_spool_line(line)])
        assert answers() == expected


def test_after_the_clock_is_set_back_the_present_wins(shop, later):
    later(60)
    agent = shop.agent()
    agent.read("src/a.py")
    later(-60)
    shop.shell("echo x >> src/a.py")
    agent.read("src/a.py")
    agent.stop()
    assert agent.blamed() == {}
    assert column(shop.sessions(), "state") == ["idle"]


def test_a_change_after_the_clock_is_set_back_is_found_and_blamed(shop, later):
    later(60)
    reader = shop.agent()
    reader.read("src/a.py")
    later(-60)
    writer = shop.agent()
    writer.bash("echo x >> src/a.py")
    assert reader.blamed() == {"src/a.py": ("session", [writer.id], "command")}


def test_scan_shows_progress_on_a_terminal(a, b, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(archie.Progress, "DELAY", 0)
    assert archie.main(["scan"]) == 0
    assert "Ingesting" in capsys.readouterr().err


def test_prune_leaves_no_trace_of_a_silent_session_and_keeps_the_others(shop, a, later):
    shop.save({f"m/{number}.py": "" for number in range(100)})
    a.bash("cat m/*.py")
    a.bash("echo run_id=1 | tee src/b.py")
    a.prompted()
    later(2 * DAY)
    recent = shop.agent()
    recent.read("src/a.py")
    later(DAY)
    assert shop.ask("scan", "--prune", "2")["pruned"] == 1
    assert files_with(a.id, shop.state) == []
    assert archie.open_store().value("PRAGMA freelist_count") == 0
    assert column(shop.sessions(), "session") == [recent.id]
    assert shop.ask("drift")["checked"] == 1


# ---- Attribution ---------------------------------------------------------------------------------


def seen(digest, at, **fields):
    sighting = Sighting(path="/r/a", digest=digest, text=digest, ctime=at, at=at + 0.1)
    return archie.replace(sighting, **fields)


def edit_by(session, digest="new", at=10, **fields):
    return seen(digest, at, role="edit", session=session, **fields)


def make(session, start=9, stop=11, **fields):
    """A command that may write anything in the checkout."""
    call = Call(session=session, start=start, stop=stop, shell=True, anywhere={"/r": "make"})
    return archie.replace(call, **fields)


def names(session, target="/r/a", program="sed", **fields):
    """A command that says what it writes."""
    return make(session, anywhere={}, writes={target: program}, **fields)


NEW = seen("new", 10)
GONE = Sighting(path="/r/a", gone=True, at=20)


@each(
    "trail, calls, by, sessions, evidence",
    [
        ([NEW], [], "outside", "", "none"),
        ([edit_by("b")], [names("c")], "session", "b", "edit"),
        ([edit_by("b"), edit_by("c")], [], "ambiguous", "bc", "edit"),
        ([NEW], [names("b"), make("c")], "session", "b", "command"),
        ([NEW], [names("b", "/r/*", "rm")], "session", "b", "command"),
        ([NEW], [make("b")], "session", "b", "timing"),
        ([NEW], [make("b", 8, 9)], "outside", "", "none"),
        ([NEW], [make("a")], "self", "", "timing"),
        ([NEW], [make("b"), make("c")], "ambiguous", "bc", "timing"),
        ([NEW], [make("a"), make("b")], "ambiguous", "b", "timing"),
        ([NEW], [make("b", state="background")], "ambiguous", "b", "timing"),
        ([NEW], [names("b", state="open")], "ambiguous", "b", "command"),
        ([NEW], [names("b", state="open"), make("c")], "ambiguous", "bc", "command"),
        ([NEW], [make("b", 11, 12), make("c", anywhere={"/other": ""})], "outside", "", "none"),
        ([NEW, seen("new", 15)], [make("b"), make("c", 14, 16)], "session", "b", "timing"),
        ([NEW, edit_by("b", "new", 15)], [], "outside", "", "none"),
        ([GONE], [make("b")], "outside", "", "none"),
        ([GONE], [names("b")], "session", "b", "command"),
        ([GONE], [names("b", "/r", "rm")], "session", "b", "command"),
        ([GONE], [names("b", "/r", "git checkout")], "outside", "", "none"),
        (
            [archie.replace(seen("moved", 0.5), at=20)],
            [names("b", "/r", "mv")],
            "session",
            "b",
            "command",
        ),
        (
            [archie.replace(NEW, role="before", ctime=0), edit_by("a", "mine", 11)],
            [],
            "outside",
            "",
            "none",
        ),
        ([edit_by("a"), seen("tidy", 12)], [], "self", "", "timing"),
        ([edit_by("b"), seen("tidy", 12)], [], "ambiguous", "b", "timing"),
        ([edit_by("a", next_event=11), seen("x", 12)], [], "outside", "", "none"),
        ([edit_by("b"), seen("x", 14)], [], "outside", "b", "none"),
    ],
)
def test_a_change_is_blamed_on_the_session_with_the_best_evidence(
    trail, calls, by, sessions, evidence
):
    changes = archie.transitions_in(seen("old", 1), trail[:-1], trail[-1])
    row = archie.drift_row([archie.blame(change, calls, "/r") for change in changes], "a")
    assert row["by"] == by
    assert row["sessions"] == list(sessions)
    assert row["evidence"] == evidence


@each("scenario", scenarios.ALL)
def test_each_drift_scenario_passes_with_the_server(script, scenario):
    assert scenarios.play(script, "server", scenario) is None


@each("scenario", scenarios.ALL)
def test_each_drift_scenario_passes_with_the_spool(shop, scenario):
    assert scenarios.judge(shop, scenario) is None


# ---- Status, drift and anchors -------------------------------------------------------------------


def test_an_inline_script_is_probably_the_writer(shop, a, b):
    a.read("src/a.py")
    b.bash("""python3 -c "open('src/a.py', 'a').write('x')" """)
    assert a.blamed() == {"src/a.py": ("session", [b.id], "timing")}
    assert f"probably by {b.id[:8]}" in shop.say("drift", a.id)
    assert shop.exit_code("drift", a.id, "--exit-code") == 1


def test_a_sessions_own_drift_is_no_failure(shop, a):
    a.read("src/b.py")
    a.edit("src/b.py", "1", "2")
    assert shop.exit_code("drift", "--exit-code") == 0


def test_a_persons_undo_is_told_as_such(shop, a, b):
    b.edit("src/b.py", "1", "2")
    a.read("src/b.py")
    shop.run("undo", b.id)
    assert "with `archie`" in shop.say("drift", a.id)


def test_a_revert_of_ones_own_edit_is_drift_and_is_told(shop, a, b):
    a.read("src/b.py")
    a.edit("src/b.py", "1", "2")
    b.bash("git restore src/b.py")
    assert a.blamed() == {"src/b.py": ("session", [b.id], "command")}
    assert b.id[:8] in a.prompted()


def test_a_file_that_was_written_and_never_read_can_move(shop, a, b):
    a.bash("echo a >> src/b.py")
    assert a.blamed() == {}
    b.write("src/b.py", "b")
    assert a.blamed() == {"src/b.py": ("session", [b.id], "edit")}


@each("command", ["pytest", "git restore src && pytest", "npm run dev &"])
def test_a_save_during_an_agents_own_checks_is_not_its_own(shop, a, later, command):
    def save():
        later(1)
        shop.outside("echo x >> src/a.py")

    later(-1)
    a.fire("UserPromptSubmit", prompt="Test it")
    a.read("src/a.py")
    a.tool("Bash", {"command": command}, save, closing={"duration_ms": 60_000})
    assert a.blamed() == {"src/a.py": OUTSIDE}
    assert "no known agent" in a.prompted()


@each("name", ["build/report.xml", "package-lock.json", "src/__snapshots__/a.txt"])
def test_a_checker_is_a_suspect_for_what_checkers_write(shop, a, b, name):
    shop.save({name: "1"})
    shop.shell("git add -A")
    a.read(name)
    b.tool("Bash", {"command": "npm test"}, lambda: shop.shell(f"echo 2 > {name}"))
    assert a.blamed() == {name: ("session", [b.id], "timing")}


def test_a_formatter_is_no_suspect_for_another_language(shop, a, b):
    a.read("src/a.py")
    b.tool("Bash", {"command": "cargo fmt"}, lambda: shop.outside("echo x >> src/a.py"))
    assert a.blamed() == {"src/a.py": OUTSIDE}


@each(
    "tool, by",
    [
        ("mcp__code__replace_symbol", "session"),
        ("mcp__files__writeFile", "session"),
        ("mcp__web__search", "outside"),
        ("mcp__docs__get_information", "outside"),
        ("mcp__chat__create_thread", "outside"),
        ("mcp__edit_files__list", "outside"),
    ],
)
def test_an_mcp_tool_that_may_write_is_a_suspect(shop, a, b, tool, by):
    a.read("src/a.py")
    b.tool(tool, {}, lambda: shop.shell("echo x >> src/a.py"))
    assert a.drift()["src/a.py"]["by"] == by


@each("ending", ["Stop", "UserPromptSubmit", "SessionEnd"])
def test_a_command_that_never_closed_ends_with_its_turn(shop, a, b, ending):
    a.read("src/a.py")
    b.fire("PreToolUse", **tool_call("Bash", {"command": "make"}))
    b.fire(ending)
    shop.outside("echo x >> src/a.py")
    assert a.blamed() == {"src/a.py": OUTSIDE}


def test_a_command_of_an_hour_is_still_found(shop, a, b, later):
    def build():
        shop.shell("echo x >> src/a.py")
        later(60)

    a.read("src/a.py")
    b.tool("Bash", {"command": "make"}, build)
    assert a.blamed() == {"src/a.py": ("session", [b.id], "timing")}


def test_the_target_decides_not_the_working_folder(shop, a):
    shop.shell("git init -q ../other")
    far = shop.agent(shop.root / "other")
    a.bash("cat src/*.py")
    far.bash(f"echo x >> {shop.repo}/src/a.py")
    far.tool("Bash", {"command": "make"}, lambda: shop.outside("echo x >> src/b.py"))
    assert a.blamed() == {"src/a.py": ("session", [far.id], "command"), "src/b.py": OUTSIDE}


def test_a_late_edit_hook_takes_no_credit_for_the_next_write(shop, a, b):
    c = shop.agent()
    a.read("src/a.py")
    b.write("src/a.py", "b\n", late=lambda: c.bash("echo c >> src/a.py"))
    assert a.blamed() == {"src/a.py": ("session", sorted([b.id, c.id]), "command")}


def test_a_created_file_is_supported(a, b):
    a.write("new.py", "1\n")
    b.bash("rm new.py")
    assert a.blamed() == {"new.py": ("session", [b.id], "command")}
    assert a.drift()["new.py"]["change"] == "deleted"


def test_committing_an_old_change_is_no_exafference(shop):
    shop.save({"src/b.py": "B = 2\n"})
    agent = shop.agent()
    shop.shell("git rm -q docs/notes.md && git commit -qam change")
    agent.stop()
    assert agent.blamed("exafference") == {"docs/notes.md": OUTSIDE}


def test_a_sessions_states(shop):
    agent = Agent(shop)
    call = tool_call("Bash", {"command": "make"})
    for event, fields, state, tool in [
        ("SessionStart", {}, "idle", None),
        ("UserPromptSubmit", {"prompt": "Go"}, "working", None),
        ("SessionStart", {"source": "compact"}, "working", None),
        ("Notification", {"notification_type": "auth_success"}, "working", None),
        ("PreToolUse", call, "working", "Bash"),
        ("PermissionRequest", {}, "waiting", "Bash"),
        ("Stop", {}, "idle", None),
        ("PostToolUse", call, "idle", None),
        ("Notification", {"notification_type": "idle_prompt"}, "idle", None),
        ("SessionEnd", {}, "ended", None),
        ("PostToolUse", tool_call("Read", {}), "ended", None),
        ("SessionStart", {"source": "resume"}, "idle", None),
    ]:
        agent.fire(event, **fields)
        [session] = shop.sessions()
        assert session["state"] == state, (event, fields)
        assert session["tool"] == tool, (event, fields)


def state_in(shop):
    [session] = shop.sessions()
    return session["state"]


def test_a_turn_that_fails_is_over(shop, a):
    a.fire("StopFailure", error="rate_limit")
    assert state_in(shop) == "idle"


@each(
    "notification, state",
    [
        ("permission_prompt", "waiting"),
        ("elicitation_dialog", "waiting"),
        ("elicitation_complete", "working"),
        ("agent_completed", "working"),
    ],
)
def test_only_a_question_makes_a_session_wait(shop, a, notification, state):
    a.fire("Notification", notification_type=notification)
    assert state_in(shop) == state


def test_only_the_waiting_agents_own_progress_ends_its_wait(shop, a):
    asker = a.subagent()
    asker.fire("PermissionRequest")
    a.fire("Notification", notification_type="permission_prompt")
    a.subagent().read("src/a.py")
    a.read("src/a.py")
    assert state_in(shop) == "waiting"
    asker.read("src/a.py")
    assert state_in(shop) == "working"


def test_a_subagent_in_a_worktree_leaves_its_session_where_it_is(shop, a):
    shop.shell("git worktree add -q ../tree")
    a.subagent(shop.root / "tree").read("src/a.py")
    [session] = shop.sessions()
    assert session["cwd"] == str(shop.repo)
    assert session["branch"] == "main"


def test_a_new_id_after_compaction_is_the_same_session(shop, b, a, run_as):
    a.read("src/b.py")
    successor = compacted(a)
    successor.edit("src/b.py", "1", "2")
    assert sorted(column(shop.sessions(), "session")) == sorted([a.id, b.id])
    assert successor.blamed() == {"src/b.py": ("self", [], "edit")}
    assert shop.ask("drift", successor.id[:8])["session"] == a.id
    run_as(successor)
    assert shop.ask("drift")["session"] == a.id


def test_a_killed_session_has_ended(shop, process):
    shop.agent(pid=process.pid)
    assert len(shop.ask("status")["sessions"]) == 1
    process.communicate()
    assert "No live sessions" in shop.say("status")
    assert column(shop.sessions(), "state") == ["ended"]


needs_proc = pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="it takes /proc to tell")


@needs_proc
def test_a_session_has_ended_before_its_process_is_reaped(shop, process):
    shop.agent(pid=process.pid)
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    assert column(shop.sessions(), "state") == ["ended"]


@needs_proc
def test_a_session_has_ended_when_another_process_has_its_pid(shop, a):
    recorded = spool_of(a).read_text()
    spool_of(a).write_text(recorded.replace('"born":"', '"born":"1'))
    assert column(shop.sessions(), "state") == ["ended"]


@needs_proc
def test_a_session_in_another_pid_namespace_is_live_until_it_falls_silent(
    shop, process, later, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(archie, "pid_namespace", lambda: "pid:[1]")
        shop.agent(pid=process.pid)
        packed = archie.Request("hook", "claude", 1.5, {}, b"").pack()
    process.communicate()
    assert archie.Request.unpack(packed) is None
    assert state_in(shop) == "working"
    later(13 * 60)
    assert state_in(shop) == "ended"


@pytest.fixture
def no_proc(monkeypatch):
    """As on macOS."""
    if not shutil.which("ps"):
        pytest.skip("it takes ps")
    monkeypatch.setattr(archie, "has_proc", lambda: False)
    monkeypatch.setattr(archie, "process_from_proc", None)


@each("minutes_ago, state", [(0, "working"), (60, "ended")])
def test_without_proc_a_younger_process_is_another(
    shop, no_proc, process, later, minutes_ago, state
):
    later(-minutes_ago)
    shop.agent(pid=process.pid)
    later(minutes_ago + 1)
    assert state_in(shop) == state


def test_without_proc_a_lease_still_finds_its_gemini(shop, no_proc, process, monkeypatch):
    ancestor = Agent(shop, harness="gemini")
    stranger = Agent(shop, harness="gemini")
    for agent, pid in (
        (ancestor, archie.process_by_id(os.getppid()).parent),
        (stranger, process.pid),
    ):
        agent.env["ARCHIE_PID"] = str(pid or os.getppid())
        agent.fire("SessionStart")
    monkeypatch.setenv("GEMINI_CLI", "1")
    shop.lease("--path", "src")
    assert column(shop.ask("lease", "list")["sessions"], "linked") == [ancestor.id]


def test_a_session_without_a_known_process_ends_after_half_a_day_of_silence(shop, later):
    shop.agent(harness="codex")
    later(11 * 60)
    assert column(shop.sessions(), "state") == ["working"]
    later(2 * 60)
    assert column(shop.sessions(), "state") == ["ended"]


def test_finding_a_session(shop, run_as):
    assert "hook print" in shop.refusal("drift")
    first = shop.agent(id="aaaaaaaa-1")
    shop.agent(id="aaaaaaaa-2")
    for wrong in ("aaa", "zzz"):
        assert re.search("aaaaaaaa-2 .*aaaaaaaa-1 ", shop.refusal("drift", wrong))
    assert shop.ask("drift")["session"] == "aaaaaaaa-2"
    run_as(first)
    assert shop.ask("session", "drift")["session"] == "aaaaaaaa-1"


def test_after_a_clear_the_caller_is_the_new_session_of_that_process(shop, a, run_as):
    run_as(a)
    a.fire("SessionEnd")
    successor = shop.agent()
    assert shop.ask("drift")["session"] == successor.id


def test_an_anchor_leads_to_its_session(shop, a, b):
    a.bash("git commit --allow-empty -m x")
    commit = shop.shell("git rev-parse HEAD").strip()
    [found] = shop.ask("anchors", "--find", commit)["anchors"]
    assert {"session": a.id, "kind": "commit", "tool": "Bash"}.items() <= found.items()
    assert shop.ask("anchors", b.id)["anchors"] == []


@each("object_format", ["sha1", "sha256"])
@each("command", ["git commit -am x", "git commit -qam x && git rev-parse HEAD"])
def test_an_anchor_tells_who_made_a_commit_from_who_printed_it(shop, object_format, command):
    shutil.rmtree(shop.repo / ".git")
    shop.shell(f"git init -q --object-format={object_format}; git add -A; git commit -qm start")
    printer = shop.agent()
    maker = shop.agent()
    maker.bash(f"echo x >> src/a.py; {command}")
    printer.bash("git rev-parse HEAD")
    printer.stop()
    report = shop.ask("anchors", "--find", shop.shell("git rev-parse HEAD").strip())
    assert {row["session"]: row["made"] for row in report["anchors"]} == {
        maker.id: True,
        printer.id: False,
    }
    assert list(report["names"]) == [maker.id, printer.id]
    assert printer.blamed("exafference") == {"src/a.py": ("session", [maker.id], "command")}


@each("command, made", [("gh pr create --fill", True), ("gh pr view", False)])
def test_an_anchor_tells_who_opened_a_pull_request(shop, a, command, made):
    a.tool("Bash", {"command": command}, lambda: {"stdout": PULL_REQUEST})
    assert column(shop.ask("anchors")["anchors"], "made") == [made]


def test_colour_needs_a_terminal_and_no_no_color(monkeypatch):
    assert archie.paint("x", "deny") == "x"
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert archie.paint("x", "deny") == "\033[31mx\033[0m"
    monkeypatch.setenv("NO_COLOR", "1")
    assert archie.paint("x", "deny") == "x"


def test_a_revert_soon_after_an_edit_is_no_formatters(shop, a):
    a.read("src/b.py")
    a.edit("src/b.py", "1", "2")
    shop.outside("git checkout src")
    assert a.blamed() == {"src/b.py": OUTSIDE}


def test_a_quiet_commit_has_its_maker(shop, a):
    a.bash("git commit -qm x --allow-empty && git log --oneline -1")
    [anchor] = shop.ask("anchors", "--find", shop.shell("git rev-parse HEAD")[:8])["anchors"]
    assert (anchor["session"], anchor["made"]) == (a.id, True)


def test_a_subagents_call_runs_on_after_the_main_agent_has_answered(shop, a):
    child = a.subagent()
    child.fire("PreToolUse", **tool_call("Bash", {"command": "make"}))
    child.fire("PermissionRequest", tool_name="Bash")
    time.sleep(2 * archie.SLACK)
    a.stop()
    assert column(shop.sessions(), "programs") == [["make"]]
    child.fire("SubagentStop")
    assert column(shop.sessions(), "programs") == [[]]


# ==== Authorship ==================================================================================


# ---- Blame ---------------------------------------------------------------------------------------


def test_each_line_has_its_author_and_task(shared, a, b):
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED
    b.fire("UserPromptSubmit", prompt="Something else")
    row = shared.ask("blame", "src/a.py")["lines"][1]
    assert (row["start"], row["end"], row["evidence"], row["prompt"]) == (
        3,
        4,
        "edit",
        "Add logging",
    )
    assert re.search(f'{b.id[:8]} +turn 2 +"Add logging".* 3 +log', shared.say("blame", "src/a.py"))
    assert "nobody" in shared.say("blame", "src/b.py")
    assert "not a file" in shared.refusal("blame", "nowhere.py")


@each(
    "commands",
    [
        ["git stash -q", "git stash pop -q"],
        ["git stash -q", "sed -i s/def.b/def\\ c/ src/a.py; git commit -qam x", "git stash pop -q"],
        ["sed -i 's/    /\\t/' src/a.py"],
        ["black src"],
        ["git checkout src"],
    ],
)
def test_lines_keep_their_authors(shared, a, b, commands):
    shared.save({"../bin/black": "#!/bin/sh\nsed -i 's/()$/();/; s/return /return  /' src/a.py"})
    shared.shell("chmod +x ../bin/black")
    shared.env["PATH"] += f":{shared.root}/bin"
    third = shared.agent()
    for command in commands:
        third.bash(command)
    shared.run("restore")
    found = authors(shared, "src/a.py", a=a, b=b, c=third)
    assert {line: who for line, who in found.items() if who != "C"} == SHARED


def test_lines_keep_their_authors_through_a_persons_stash_and_pull(shared, a, b):
    shared.outside("git stash -q; sed -i 's/def b/def c/' src/a.py; git commit -qam pulled")
    a.stop()
    shared.outside("git stash pop -q")
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED
    assert "+    log()" in shared.ask("diff", b.id)["patch"]


def test_a_renamed_files_lines_keep_their_authors(shared, a, b):
    shared.agent().bash("git mv src/a.py src/c.py")
    assert authors(shared, "src/c.py", a=a, b=b) == SHARED


@each("is_undone", [False, True])
def test_a_new_file_is_no_move_of_one_that_was_deleted_earlier(shop, a, monkeypatch, is_undone):
    monkeypatch.setattr(archie, "SAME_MOMENT", 0.01)
    a.write("draft.py", "import os\n")
    if is_undone:
        shop.ask("undo", "--last")
    else:
        a.bash("rm draft.py")
    a.stop()
    time.sleep(0.05)
    shop.outside("echo import os > mine.py")
    assert authors(shop, "mine.py", a=a) == {1: "outside"}
    shop.run("undo", a.id)
    assert text_in(shop, "mine.py") == "import os\n"


def test_a_move_that_no_hook_has_seen_keeps_the_authors_in_a_slow_replay(shop, a, monkeypatch):
    monkeypatch.setattr(archie, "SAME_MOMENT", 0.01)
    a.write("draft.py", "import sys\n")
    a.bash("rm draft.py")
    a.write("draft.py", "import os\n")
    a.stop()
    time.sleep(0.05)
    shop.outside("mv draft.py final.py")
    before_calling(monkeypatch, archie.HistoryLoader, "missing_files", lambda: time.sleep(0.05))
    assert authors(shop, "final.py", a=a) == {1: "a"}


def test_committed_lines_stay_and_what_git_brings_is_nobodys(shared, a, b):
    shared.shell(
        "git worktree add -q ../up; cd ../up; sed -i '4a# up' src/a.py; git commit -qam up"
    )
    shared.run("commit", a.id, "-m", "a")
    assert authors(shared, "src/a.py", a=a, b=b) == {**SHARED, 2: "A"}
    b.bash("git commit -qam rest; git rebase -q up")
    a.bash("echo last >> src/a.py")
    assert authors(shared, "src/a.py", a=a, b=b) == {2: "A", 3: "B", 4: "B", 10: "OUTSIDE", 11: "a"}


def test_lines_that_came_with_an_unseen_pull_are_not_the_next_writers(shop, a):
    a.bash("echo one >> src/b.py; git commit -qam one")
    shop.outside("echo pulled >> src/b.py; git commit -qam pulled")
    scripted(a, "echo two >> src/b.py")
    assert authors(shop, "src/b.py", a=a) == {2: "A", 4: "a"}


def test_drift_shows_the_change_and_the_notice_gives_its_lines(shop, a, b):
    a.read("src/a.py")
    b.bash("sed -i 's/return/yield/' src/a.py; git commit -qam x")
    assert "(lines 2, 6)" in a.prompted()
    assert "-    return 10\n+    yield 10" in shop.say("drift", a.id, "--diff")
    assert "yield" not in shop.say("drift", a.id)


# ---- Whose lines ---------------------------------------------------------------------------------


def added_by(shop, owner):
    return re.findall(r"(?m)^\+(?!\+).*", shop.ask("diff", owner)["patch"])


# A renamed file is stashed and pulled; a file has one version twice; a bare rename is committed
HARD_DAYS = (49, 106, 221)


@each("seed", [*seeds(2), *HARD_DAYS])
def test_a_day_of_git_work_leaves_every_line_its_author(seed):
    assert git_day.one_day(seed).faults == []


def test_a_file_that_was_weighed_as_a_source_keeps_its_own_move(shop, a, b, monkeypatch):
    monkeypatch.setattr(archie, "SETTLING_TIME", 0)
    a.edit("src/b.py", "B = 1", "B = 1\nA")
    b.bash("mv src lib")
    for number in range(6):
        b.edit("lib/b.py", "B = 1", f"B = 1\nb{number}")
    b.stop()
    shop.outside("mv lib/b.py ../aside; mkdir other; echo unrelated > other/b.py")
    b.stop()
    shop.ask("blame", "other/b.py")
    shop.outside("cp ../aside lib/b.py")
    assert shop.ask("blame", "lib/b.py")["lines"][-1]["sessions"] == [a.id]


def test_a_commit_that_is_reset_is_its_authors_again(shop, a, b):
    a.bash("echo A >> src/b.py && git commit -qam a")
    b.edit("src/b.py", "B = 1", "B = 2")
    a.bash("git reset -q HEAD~1")
    assert (added_by(shop, a.id), added_by(shop, b.id)) == (["+A"], ["+B = 2"])
    assert re.match(f"deny.*written by {a.id[:8]}", hears(b, "git checkout -- src/b.py"))
    shop.run("undo", b.id)
    assert text_in(shop, "src/b.py") == "B = 1\nA\n"


@each(
    "block",
    [
        "    try:\n        X()\n    except X:\n        pass\n",
        "@skip\ndef test_X():\n    assert X\n\n\n",
        "/**\n * X\n */\nfunction X() {\n  X1();\n}\n\n",
        '[[bin]]\nname = "X"\n',
        "X()\nflush()\n",
    ],
)
@each("is_above", [True, False])
def test_neighbouring_blocks_that_look_alike_come_apart_whole(shop, a, b, block, is_above):
    first, second = block.replace("X", "a"), block.replace("X", "b")
    shop.outside("printf 'top\\n\\nbottom\\n' > m; git add m; git commit -qm m")
    a.edit("m", "bottom", f"{first}bottom")
    b.edit("m", first, second + first if is_above else first + second)
    assert shop.exit_code("undo", a.id) == 0
    assert text_in(shop, "m") == f"top\n\n{second}bottom\n"


def test_a_decorator_stays_with_its_function_when_a_deleted_one_comes_back(shop, a, b):
    one, two, three = (f"@x\ndef f{number}():\n    return {number}\n\n\n" for number in "123")
    shop.save({"m.py": one + two + three})
    shop.outside("git add m.py; git commit -qm m")
    a.edit("m.py", two, "")
    b.edit("m.py", three, f"@admin\n{three}")
    shop.run("undo", a.id)
    assert text_in(shop, "m.py") == f"{one}{two}@admin\n{three}"


def test_moving_anothers_line_builds_on_it(listed, a, b):
    a.edit("f", "  p2()", "  flush()\n  p2()")
    moved = text_in(listed, "f").split("\n\n")[1] + "\n"
    b.edit("f", f"{moved}\n", "")
    b.edit("f", "  r2()\n}\n", f"  r2()\n}}\n\n{moved}")
    assert "builds on" in listed.refusal("commit", b.id, "-m", "x", code=1)
    assert added_by(listed, a.id) == ["+  flush()"]


STAYS_BEHIND = "Later changes to these lines stay uncommitted, in src/b.py."


@pytest.fixture
def tried(shop, a):
    """An agent has written a block. Gives the text that it left."""
    a.edit("src/b.py", "1\n", "1\ntry:\n    x = 1\n    y = 2\nfinally:\n    close()\n")
    prompt(a)
    return text_in(shop, "src/b.py")


@each("reworker", ["another agent", "a later turn", "a person"])
def test_a_block_that_has_been_reworked_is_committed_as_it_was_written(shop, a, b, tried, reworker):
    if reworker == "a person":
        shop.outside("sed -i 's/try/with lock/; /finally/,$d' src/b.py")
    else:
        agent = a if reworker == "a later turn" else b
        agent.edit("src/b.py", "try", "with lock")
        agent.edit("src/b.py", "finally:\n    close()\n", "")
    assert shop.ask("commit", a.id, "--turn", "1", "-m", "x")["note"] == STAYS_BEHIND
    assert shop.shell("git show HEAD:src/b.py") == tried
    owners = {"another agent": b.id, "a later turn": a.id, "a person": "outside"}
    shop.ask("commit", owners[reworker], "-m", "x")
    assert shop.shell("git status --short") == ""


@each("deleter", ["another agent", "a person"])
def test_a_commit_has_lines_that_were_deleted_since_and_says_so(shop, a, b, tried, deleter):
    for script in "s/try/with lock/", "/finally/,$d":
        if deleter == "a person":
            shop.outside(f"sed -i '{script}' src/b.py")
        else:
            b.bash(f"sed -i '{script}' src/b.py")
        prompt(b)
    assert STAYS_BEHIND in shop.say("diff", a.id)
    assert STAYS_BEHIND in shop.say("commit", a.id, "-m", "x")
    assert shop.shell("git show HEAD:src/b.py") == tried


@each("seed", seeds(12))
def test_a_commit_holds_a_text_that_someone_wrote_and_never_half_a_rework(shop, a, b, seed):
    chance = random.Random(seed)
    lines = ["top", "middle", "end"]
    texts = []

    def save(agent=None):
        texts.append("".join(f"{line}\n" for line in lines))
        return agent.edit("f", *texts[-2:]) if agent else shop.save({"f": texts[-1]})

    save()
    shop.shell("git add f; git commit -qm f")
    for block in "xy":
        place = lines.index(chance.choice(["middle", "end"]))
        lines[place:place] = [f"{block} {{", f"{block}1", f"{block}2", f"{block}3", "}"]
        save(a)
    written = texts[-1]
    places = [place for place, line in enumerate(lines) if line not in ("top", "middle", "end")]
    places = sorted(chance.sample(places, 3), reverse=True)
    replacements = chance.sample([["new"], ["other", "more"], [], [], []], 3)
    for place, new in zip(places, replacements):
        lines[place : place + 1] = new
        save(b)
    shop.ask("commit", a.id, "-m", "x")
    assert shop.shell("git show HEAD:f") == written
    shop.run("commit", b.id, "-m", "x")
    assert shop.shell("git status --short") == ""


@each("seed", seeds(12))
def test_a_block_that_is_cut_and_then_pasted_has_been_moved_by_that_agent(shop, a, b, seed):
    chance = random.Random(seed)
    form = chance.choice(["def {0}():\n{1}    return x\n\n\n", "{0}() {{\n{1}}}\n\n"])
    bodies = {
        name: "".join(f"    {name}{line}\n" for line in range(chance.choice([1, 2, 9])))
        for name in "pqrs"
    }
    *staying, moving = [form.format(name, bodies[name]) for name in bodies]
    old, new = chance.sample([*staying, "end\n"], 2)
    start = "".join(["top\n", *staying, "end\n"])
    is_committed = seed % 2
    shop.save({"f": start.replace(old, moving + old) if is_committed else start})
    shop.shell("git add f; git commit -qm f")
    a.edit("f", *(("top", "TOP") if is_committed else (old, moving + old)))
    written = text_in(shop, "f")
    b.edit("f", moving, "")
    b.edit("f", new, moving + new)
    assert shop.ask("diff", "outside")["files"] == []
    if seed % 4 < 2:
        shop.ask("commit", a.id, "-m", "x")
        assert shop.shell("git show HEAD:f") == written
        assert shop.ask("diff", "outside")["files"] == []
    shop.ask("undo", b.id)
    assert text_in(shop, "f") == written


@each("wipe", ["rm f", ": > f", "sed -i '/one/,/three/d' f"])
@each("again", ["one A1 B2 two A3 three", "one A1 A2 two A3 three", "one A1 B2 A3 three"])
@each("command", ["undo B", "commit A -m x", "commit A -m x, undo B"])
def test_lines_stay_in_order_when_the_committed_ones_around_them_are_typed_again(
    shop, a, b, wipe, again, command
):
    def text_of(words):
        return "".join(f"{word}\n" for word in f"top {words}".split())

    shop.save({"f": text_of("one two three")})
    shop.shell("git add f; git commit -qm f")
    written = text_of("one A1 A2 two A3 three")
    a.write("f", written)
    b.bash(wipe)
    b.write("f", text_of(again))
    for line in command.split(", "):
        shop.run(*({"A": a.id, "B": b.id}.get(word, word) for word in line.split()))
    assert shop.shell("cat f" if "undo" in command else "git show HEAD:f") == written


@each("seed", sorted({*seeds(12), 49, 55}))
def test_functions_that_are_shuffled_go_in_and_out_turn_by_turn(shop, a, seed):
    chance = random.Random(seed)
    names = list("pqrstu")
    unmoved = chance.sample(names, 6)
    texts = [functions(names)]
    shop.save({"f": texts[0]})
    shop.shell("git add f; git commit -qm f")
    for turn in "123":
        if chance.random() < 0.3:
            a.bash("rm f")
            a.write("f", texts[-1])
        cut = [unmoved.pop() for _ in range(chance.randint(1, 2))]
        names = [name for name in names if name not in cut]
        a.edit("f", text_in(shop, "f"), functions(names))
        for name in [*cut, f"new{turn}"]:
            names.insert(chance.randint(0, len(names)), name)
            a.edit("f", text_in(shop, "f"), functions(names))
        texts.append(functions(names))
        prompt(a)
    if seed % 2:
        for turn in (1, 2, 3):
            shop.ask("commit", "--turn", str(turn), "-m", "x")
            assert shop.shell("git show HEAD:f") == texts[turn]
        return
    for text in reversed(texts[:-1]):
        for command in "undo --last", "restore", "undo --last":
            shop.ask(*command.split())
        assert text_in(shop, "f") == text


@each("command", ["undo A", "commit B -m x"])
def test_a_line_inside_a_moved_block_is_not_left_behind(listed, a, b, command):
    a.edit("f", functions("pqr"), functions("qr"))
    a.edit("f", functions("qr"), functions("qrp"))
    b.edit("f", "  p2()", "  log()\n  p2()")
    line = command.replace("A", a.id).replace("B", b.id)
    assert "f:24 " in listed.refusal(*line.split(), code=1)


def test_a_line_beside_a_moved_block_depends_on_the_move(listed, a, b):
    a.edit("f", functions("pqr"), functions("qr"))
    a.edit("f", functions("qr"), functions("qrp"))
    b.edit("f", "  p2()\n}\n", "  p2()\n}\nlog()\n")
    assert "has since been changed" in listed.refusal("undo", a.id, code=1)


def test_a_change_in_a_block_that_was_then_cut_tears_no_hole_in_it(listed, a, b):
    a.edit("f", "  q1()\n", "  other()\n")
    written = text_in(listed, "f")
    b.edit("f", written, functions("pr"))
    assert "has since been changed" in listed.refusal("undo", a.id, code=1)
    listed.ask("commit", a.id, "-m", "x")
    assert listed.shell("git show HEAD:f") == written


def test_a_block_is_followed_past_a_later_change_that_was_committed_first(listed, a, b):
    long = "".join(f"  long{line}()\n" for line in range(20))
    listed.outside(f"printf '{long}' >> f; git commit -qam long")
    a.edit("f", long, "")
    a.edit("f", "function r", f"{long}function r")
    b.edit("f", "strict", "loose")
    listed.ask("commit", b.id, "-m", "x")
    listed.ask("commit", a.id, "-m", "x")
    assert listed.shell("git status --short") == ""


def test_a_file_that_is_deleted_and_written_anew_keeps_its_authors(shared, a, b):
    text = text_in(shared, "src/a.py")
    late = shared.agent()
    late.bash("rm src/a.py")
    late.write("src/a.py", text.replace("    flush()\n", "    other()\n"))
    assert authors(shared, "src/a.py", a=a, b=b, late=late) == {**SHARED, 4: "late"}
    [loss] = shared.ask("lost")["lost"]
    assert holds(loss["files"], [{"path": "src/a.py", "lines": 1, "authors": [b.id]}])


def test_a_deletion_stays_its_turns_when_a_later_turn_writes_the_file_anew(listed, a):
    a.bash("rm f")
    prompt(a)
    a.write("f", functions("pq"))
    assert listed.ask("undo", "--last")["prompts"] == [{"turn": 2, "prompt": "Next"}]
    assert not (listed.repo / "f").exists()
    assert listed.ask("log")["turns"][0]["files"] == [{"path": "f", "added": 0, "removed": 25}]


@each("latest", ["own", "committed"])
def test_an_earlier_version_is_not_committed_over_a_later_change(listed, a, b, latest):
    a.edit("f", "p1", "first")
    b.edit("f", "first", "second")
    last = a if latest == "own" else listed.agent()
    last.edit("f", "r1", "last")
    if latest == "committed":
        listed.ask("commit", last.id, "-m", "x")
    listed.ask("commit", a.id, "-m", "x")
    expected = functions("pqr").replace("p1", "first").replace("r1", "last")
    assert listed.shell("git show HEAD:f") == expected


def test_a_commit_says_that_a_person_has_changed_one_of_its_lines_back(listed, a, b):
    a.edit("f", "  p1()", "  wrong()")
    a.edit("f", "  q1()", "  right()")
    a.stop()
    listed.outside("sed -i 's/wrong/p1/; s/r1/mine/' f")
    assert "stay uncommitted, in f" in listed.say("commit", a.id, "-m", "x")
    assert changed_in(listed, "git show") == ["-  p1()", "+  wrong()", "-  q1()", "+  right()"]
    assert added_by(listed, "outside") == ["+  p1()", "+  mine()"]


@each("command", ["commit A -m x", "undo B"])
def test_a_line_that_a_rework_puts_back_does_not_stand_beside_its_replacement(shop, a, b, command):
    a.edit("src/b.py", "B = 1\n", "B = 2\n")
    b.edit("src/b.py", "B = 2\n", "# why\nB = 1\n")
    shop.ask(*command.replace("A", a.id).replace("B", b.id).split())
    assert (
        shop.shell("cat src/b.py" if "undo" in command else "git show HEAD:src/b.py") == "B = 2\n"
    )


def test_an_undo_goes_back_to_a_change_that_was_deleted_and_typed_over(shop, a, b):
    a.edit("src/b.py", "B = 1\n", "B = 2\n")
    b.bash("sed -i d src/b.py")
    b.bash("printf 'B = 1\\nC = 1\\n' >> src/b.py")
    shop.ask("undo", b.id)
    assert text_in(shop, "src/b.py") == "B = 2\n"


def test_a_line_that_is_added_to_a_rewritten_file_is_committed_in_its_place(shop, a, b):
    a.edit("src/a.py", "return 10", "return 11")
    b.bash("rm src/a.py")
    b.write("src/a.py", FILES["src/a.py"].replace("10", "12"))
    late = shop.agent()
    late.edit("src/a.py", "def a():\n", "def a():\n    late()\n")
    shop.ask("commit", late.id, "-m", "x")
    assert changed_in(shop, "git show") == ["+    late()"]
    assert shop.shell("git show HEAD:src/a.py").startswith("def a():\n    late()\n")


@each(
    ("written", "saved", "author"),
    [
        ("x = a + b * c", "x = (a + b) * c", "outside"),
        ("x = not a or b", "x = not (a or b)", "outside"),
        ("if ready:", "if ready():", "outside"),
        ("return name", 'return "name"', "outside"),
        ("return (a + b)", "return a + b", "a"),
        ("class A():", "class A:", "a"),
        ("f({'a': x => 'y'})", 'f({ a: (x) => "y" });', "a"),
        ("x = a * (b + c) - f()", "x = (\n  a * (\n    b + c\n  )\n  - f()\n)", "a"),
        ("{shown && <Box />}", "{shown && (\n  <Box />\n)}", "a"),
    ],
)
def test_a_persons_punctuation_is_theirs_if_it_changes_the_meaning(shop, a, written, saved, author):
    a.write("m", f"{written}\n")
    a.stop()
    shop.pause()
    shop.save({"m": f"{saved}\n"})
    [lines] = shop.ask("blame", "m")["lines"]
    assert lines["sessions"] == ([a.id] if author == "a" else [])


def test_imports_that_a_person_sorts_keep_their_authors(shop, a, b):
    shop.outside("printf 'import os\\nimport sys\\n' > m.py; git add m.py; git commit -qm m")
    a.edit("m.py", "sys\n", "sys\nimport json\n")
    b.edit("m.py", "import os", "import time\nimport os")
    b.stop()
    shop.outside("sort -o m.py m.py")
    assert authors(shop, "m.py", a=a, b=b) == {1: "a", 4: "b"}
    assert shop.exit_code("undo", a.id) == 0
    assert text_in(shop, "m.py") == "import os\nimport sys\nimport time\n"


def test_a_package_is_renamed_and_formatted_in_one_call(shop, a):
    a.edit("src/a.py", "return 10", "return 'ten'")
    a.bash("""git mv src lib; sed -i "s/'/\\"/g" lib/*.py""")
    assert shop.ask("diff", "outside")["files"] == []
    assert shop.ask("lost")["lost"] == []
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert shop.shell("git status --short") == ""


@each(
    "formatted",
    [
        'B = 1\nA = ["a", "b"]\nC = ["c"]\n',
        "B = 1\nA = [\n    'a',\n    'b',\n]\n\n\nC = ['c']\n",
        "B = 1;\nA = (['a', 'b']);\nC = ['c'];\n",
    ],
)
def test_a_persons_formatter_takes_no_lines(shop, a, b, formatted):
    a.edit("src/b.py", "1\n", "1\nA = ['a', 'b']\n")
    b.bash("echo \"C = ['c']\" >> src/b.py")
    a.stop()
    shop.save({"../next": formatted})
    shop.outside("cp ../next src/b.py")
    assert not re.search("[AC]", "".join(added_by(shop, "outside")))
    shop.run("undo", a.id)
    assert re.findall("[abcABC]", text_in(shop, "src/b.py")) == ["B", "C", "c"]


def test_a_formatter_that_sorts_lines_does_not_become_their_author(shop, a, b):
    shop.save({"../bin/isort": "#!/bin/sh\nsort -o src/b.py src/b.py"})
    shop.shell("chmod +x ../bin/isort")
    shop.env["PATH"] += f":{shop.root}/bin"
    a.edit("src/b.py", "1\n", "1\nC = 1\nD = 1\nA = 1\n")
    b.bash("isort src")
    assert (added_by(shop, a.id), added_by(shop, b.id)) == (["+A = 1", "+C = 1", "+D = 1"], [])


def test_lines_keep_their_authors_through_undo_and_restore(shared, a, b):
    for _ in range(3):
        shared.run("undo", b.id)
        shared.run("restore")
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED
    assert added_by(shared, b.id) == ["+    log()", "+    flush()"]


def test_a_move_is_undone_with_the_lines_that_others_have_in_the_file(shared, a, b):
    mover = shared.agent()
    mover.bash("mv src/a.py src/c.py")
    b.edit("src/c.py", "10", "20")
    after = text_in(shared, "src/c.py")
    assert shared.ask("undo", mover.id)["files"] == ["src/a.py", "src/c.py"]
    assert text_in(shared, "src/a.py") == after
    assert authors(shared, "src/a.py", a=a, b=b) == {**SHARED, 8: "b"}


def commit_in_a_worktree(shop, line):
    """The agent that adds a line to a.py, on the branch `side`."""
    shop.shell("git worktree add -q -b side ../side")
    agent = shop.agent(shop.root / "side")
    agent.edit("src/a.py", "return 10\n", f"return 10\n{line}\n")
    agent.bash("git commit -qam side")
    return agent


def test_a_line_from_a_worktree_keeps_its_author_in_a_file_renamed_here(shop, a):
    side = commit_in_a_worktree(shop, "W = 1")
    a.bash("git mv src/a.py src/c.py")
    a.bash("git cherry-pick -n side")
    assert authors(shop, "src/c.py", side=side) == {7: "side"}


def test_a_merged_line_keeps_its_author_if_it_is_first_seen_formatted(shop, a):
    a.edit("src/a.py", "return 1\n", "return 'one'\n")
    a.bash("git commit -qam a")
    side = commit_in_a_worktree(shop, "W = 'w'")
    shop.outside("git merge -q --no-edit side")
    formatter = shop.agent()
    formatter.bash("""sed -i "s/'/\\"/g" s*/*.py""")
    assert authors(shop, "src/a.py", a=a, side=side, formatter=formatter) == {2: "a", 7: "side"}


def test_a_deletion_in_a_renamed_file_keeps_its_author_through_a_stash_and_a_pull(shop, a, b):
    a.bash("git mv src/a.py src/c.py")
    b.edit("src/c.py", "def b():\n", "")
    a.bash("git stash -q")
    shop.outside("sed -i '1i import os' src/a.py; git commit -qam pulled")
    a.stop()
    a.bash("git stash pop -q")
    shop.run("undo", b.id)
    assert text_in(shop, "src/c.py") == "import os\n" + FILES["src/a.py"]


def test_a_committed_rename_keeps_all_its_authors_through_a_look_at_an_old_commit(shop, a, b):
    a.bash("git mv src lib; git commit -qm moved")
    b.edit("lib/a.py", "return 10\n", "return 10\nB = 1\n")
    for _ in range(2):
        for command in ("stash -q", "switch -q --detach HEAD~", "switch -q -", "stash pop -q"):
            shop.outside(f"git {command}")
            a.stop()
    shop.outside("git reset -q --soft HEAD~")
    assert authors(shop, "lib/a.py", b=b) == {7: "b"}
    assert shop.ask("diff", "outside")["files"] == []


def test_an_undo_and_its_restore_do_not_revive_a_loss_that_git_has_mended(shop, a, b):
    b.write("new.py", "one = 1\n")
    b.stop()
    for command in ("git stash -uq", "git stash pop -q"):
        shop.outside(command)
        b.stop()
    time.sleep(archie.ONE_CHANGE)
    a.bash("mv new.py moved.py")
    b.edit("moved.py", "1\n", "1\ntwo = 2\n")
    assert (shop.exit_code("undo", a.id), shop.exit_code("restore")) == (0, 0)
    assert shop.ask("lost")["lost"] == []


def test_who_wrote_a_lost_line_never_changes(shared, a, b):
    shared.run("commit", b.id, "-m", "b")
    shared.run("commit", "outside", "-m", "p")
    shared.outside("git checkout src/a.py")
    expected = [{"path": "src/a.py", "lines": 1, "authors": [a.id]}]
    assert holds(column(shared.ask("lost")["lost"], "files"), [expected])
    b.bash("echo more >> src/a.py; git commit -qam more")
    assert holds(column(shared.ask("lost")["lost"], "files"), [expected])


@pytest.fixture
def forked(shop, a):
    """`other` and `main` have changed one line in two ways."""
    shop.shell("git switch -qc other; echo B = 2 > src/b.py; echo N > new; git add -A")
    shop.shell("git commit -qm other; git switch -q main; echo B = 3 > src/b.py")
    shop.outside("GIT_COMMITTER_DATE=2020-01-01T00:00Z git commit -qam main")
    return shop


@each("how", ["merge", "rebase", "cherry-pick"])
def test_what_git_wrote_in_a_conflict_is_nobodys_work(forked, a, how):
    forked.outside(f"git {how} other || true")
    a.stop()
    assert hears(a, "git checkout --theirs .") == ""
    assert hears(a, f"git {how} --abort") == ""
    a.bash(f"git {how} --abort")
    assert losses(forked) == []


def test_markers_are_not_restored_after_a_merge_is_over(forked, a, b):
    forked.outside("git merge other || true")
    b.edit("src/b.py", "B = 2", "B = half_settled()")
    assert hears(a, "git merge --abort").startswith("deny")
    a.bash("git merge --abort")
    assert "conflict markers" in forked.say("restore")
    assert text_in(forked, "src/b.py") == "B = 3\n"


def test_a_paused_autostash_is_no_loss(forked, a):
    a.edit("src/a.py", "10", "20")
    a.stop()
    forked.outside("git rebase --autostash other || true")
    a.stop()
    assert "20" not in text_in(forked, "src/a.py")
    assert losses(forked) == []


def test_another_tools_private_ref_does_not_hold_lost_work(at_risk, a):
    at_risk.outside("git update-ref refs/jj/keep/1 $(git stash create); git checkout src")
    assert losses(at_risk) == [["src/b.py"]]


@each(
    "place",
    [
        "git worktree add -q sub",
        "git clone -q . sub",
        "git -c protocol.file.allow=always submodule add -q ./ sub",
    ],
)
@each("command", [["diff"], ["undo"], ["commit", "-m", "x"]])
def test_work_that_is_elsewhere_is_pointed_to(shop, a, place, command):
    shop.shell(place)
    a.edit("sub/src/b.py", "1", "2")
    code, said = shop.run(*command, a.id)
    assert (code, "No uncommitted" in said) == (1, False)
    assert "repo/sub; run this there" in said


def test_no_changes_names_those_who_have_some(shared, a, b):
    said = shared.say("diff", shared.agent().id)
    assert re.match(f"No uncommitted.*\n.*{a.id[:8]}.*{b.id[:8]}.*a person", said)


def test_what_a_clean_filter_hides_is_nobodys_work(shop, a):
    shop.shell("git config filter.strip.clean 'sed /^out/d'; git config filter.strip.smudge cat")
    shop.save({".gitattributes": "n filter=strip\n", "n": "one\nout 1\ntwo\nthree\n"})
    shop.outside("git add -A; git commit -qm n")
    a.edit("n", "three", "four")
    assert hears(a, "git checkout n") == ""
    assert (added_by(shop, a.id), added_by(shop, "outside")) == (["+four"], [])
    shop.run("undo", a.id)
    assert text_in(shop, "n") == "one\nout 1\ntwo\nthree\n"


def test_the_prompt_that_is_quoted_is_the_one_that_the_lines_were_written_for(shared, a, b):
    b.fire("UserPromptSubmit", prompt="Something else")
    for said in (hears(a, "git checkout ."), shared.say("versions", "src/a.py")):
        assert ("Add logging" in said, "Something else" in said) == (True, False)
    child = b.subagent()
    child.edit("src/a.py", "10", "20")
    rows = shared.ask("blame", "src/a.py")["lines"][1:3]
    assert column(rows, "turn") == [2, 3]
    assert column(rows, "subagent") == ["", child.extra["agent_id"]]


@pytest.fixture
def much_edited(shop, a, b):
    for number in range(12):
        (a, b)[number % 2].edit("src/b.py", "B = 1\n", f"B = 1\nx{number} = 0\n")
    return shop


def test_a_stored_history_answers_without_the_old_copies(much_edited, a, b):
    before = much_edited.ask("blame", "src/b.py")
    for path in sorted(copies(much_edited), key=os.path.getmtime)[:-2]:
        path.unlink()
    assert much_edited.ask("blame", "src/b.py") == before
    much_edited.run("versions", "--forget", ".")
    assert histories(much_edited) == []


def test_a_damaged_history_is_replayed_again(much_edited):
    before = much_edited.ask("blame", "src/b.py")
    histories(much_edited)[0].write_bytes(b"junk")
    assert much_edited.ask("blame", "src/b.py") == before


def test_events_that_come_late_correct_a_stored_history(much_edited, a, b, later):
    held_back = much_edited.state / f"spool/{b.id}.jsonl"
    events = held_back.read_bytes()
    held_back.unlink()
    later(1)
    assert b.id not in much_edited.say("blame", "src/b.py", "--json")
    assert histories(much_edited)
    held_back.write_bytes(events)
    assert len(added_by(much_edited, b.id)) == 6


def test_with_no_time_to_replay_the_guard_still_denies(much_edited, a, b, monkeypatch):
    started = []
    monkeypatch.setattr(archie, "start_archie", lambda *args: started.append(args))
    monkeypatch.setattr(archie, "REPLAY_TIME", 0)
    assert re.match(f"deny.*written by {b.id[:8]}", hears(a, "git checkout -- ."))
    assert started == [("scan",)]


# ---- Guesses -------------------------------------------------------------------------------------


SAVES = "echo mine >> src/b.py; sleep 0.12; echo mine > notes.md"


@pytest.fixture
def slowly(shop, a, later):
    """Has an agent run a command that seems to take six seconds. The command does nothing, and
    a line of shell runs some seconds into it. The agent has been at work for a minute."""
    shop.ask("status")
    with contextlib.closing(sqlite3.connect(shop.state / "archie.db")) as database, database:
        database.execute("UPDATE events SET at = at - 60")

    def run(command, line, second=3.0, output=""):
        call = tool_call("Bash", {"command": command})
        later(-second / 60)
        a.fire("PreToolUse", **call)
        later(second / 60)
        shop.shell(line)
        later((6 - second) / 60)
        a.fire("PostToolUse", **call, tool_response={"stdout": output}, duration_ms=6000)
        a.stop()

    return run


@each("command", ["./slow", "npm install", "make", "docker compose up", "pytest", "npx tsc"])
def test_what_a_person_saves_during_a_slow_command_is_left_and_named(shop, a, slowly, command):
    slowly(command, SAVES)
    before = tree_of(shop)
    report = shop.ask("undo", "--last")
    assert (report["files"], "notes.md" in report["unsure"], tree_of(shop)) == ([], True, before)
    assert shop.exit_code("commit", a.id, "-m", "x") == 1
    assert authors(shop, "notes.md", a=a) == {1: "ambiguous"}


def test_a_guess_is_taken_by_the_command_that_names_its_file_and_not_by_a_folder(shop, a, slowly):
    slowly("./slow", "echo made >> src/b.py")
    assert shop.ask("undo", "--last", "--path", "src")["files"] == []
    [command] = re.findall("`(.*?)`", shop.say("undo", "--last"))
    shop.shell(command)
    assert shop.shell("git status -s") == ""


@each("second", [0.1, 3.0, 5.9])
def test_a_secret_is_never_a_slow_commands_on_a_guess(shop, a, slowly, second):
    shop.save({"../slow.py": "load('.env'); open(out, 'w')"})
    slowly("python ../slow.py", "echo KEY=1 > .env", second)
    assert shop.ask("diff")["unsure"] == [".env"]
    assert hears(a, "rm .env").startswith("deny")


def test_the_guard_takes_a_guess_for_neither_the_callers_nor_a_predecessors(shop, a, slowly):
    slowly("./slow", "echo mine > notes.md")
    assert re.match("context.*may not be yours.*you or by a person", hears(a, "git clean -fd"))
    assert hears(cleared(a), "git clean -fd").startswith("deny")


@each(
    ("command", "line", "traits"),
    [
        ("./slow", "echo x >> src/b.py", {"second": 0.5}),
        ("./slow", "echo x >> src/b.py", {"second": 5.5}),
        ("./slow src/b.py", "echo x >> src/b.py", {}),
        ("python tools/gen.py", "echo x >> src/a.py", {}),
        ("./slow", "echo x >> src/b.py", {"output": "Updated src/b.py."}),
        ("make", "echo x > out.txt", {"output": "echo x > out.txt"}),
        ("./codemod", "sed -i '$a x' src/*.py docs/notes.md", {}),
        ("npm install left-pad", "echo {} > package.json", {}),
        ("pytest", "mkdir __snapshots__; echo x > __snapshots__/t.ambr", {}),
        ("black .", "sed -i 's/ = /=/' src/b.py", {}),
    ],
)
def test_what_more_than_the_time_ties_to_a_slow_command_is_its_own(
    shop, slowly, command, line, traits
):
    slowly(command, line, **traits)
    report = shop.ask("undo", "--last")
    assert (bool(report["files"]), report["unsure"], shop.shell("git status -s")) == (True, [], "")


@each(
    ("command", "output"),
    [
        ("./slow", "src/b.py:1: unused name"),
        ("./slow; git status", "modified: src/b.py"),
        ("python src/b.py", ""),
        ("cat src/b.py; ./slow", ""),
        ("make", "cc -c src/b.py -o b.o"),
        ("./slow", "src/b.py ...    [100%]"),
        ("python src/a.py src/b.py", ""),
    ],
)
def test_a_file_that_is_only_read_is_not_tied_by_its_name(shop, slowly, command, output):
    slowly(command, "echo mine >> src/b.py", output=output)
    assert shop.ask("diff")["unsure"] == ["src/b.py"]


@each("unseen", ["echo \"x = 'mine'\" > new.py", "echo \"x = 'mine'\" >> src/b.py"])
def test_a_formatter_makes_no_file_and_no_words_its_own(shop, a, unseen):
    shop.save({"../bin/ruff": """#!/bin/sh\nsed -i "s/'/\\"/g" new.py src/b.py; true"""})
    shop.shell("chmod +x ../bin/ruff")
    shop.env["PATH"] = f"{shop.root}/bin:{shop.env['PATH']}"
    shop.outside(unseen)
    a.bash("ruff format .")
    assert shop.ask("undo", "--last")["files"] == []
    assert shop.shell("cat src/b.py new.py || true").count('"mine"') == 1


@each("code", ["s/return 1$/return mine/", "s/20/21/", "1d"])
def test_new_words_just_after_an_edit_are_not_its_formatter_hooks(shop, a, code):
    a.edit("src/a.py", "10", "20")
    shop.outside(f"sed -i '{code}' src/a.py")
    saved = set(text_in(shop, "src/a.py").splitlines()) - {"    return 20"}
    shop.run("undo", "--last")
    assert set(text_in(shop, "src/a.py").splitlines()) - {"    return 10"} == saved


def test_a_command_keeps_the_files_that_it_names_when_its_closing_hook_is_late(shop, a):
    shop.reports_durations = True
    command = "sed -i s/10/20/ src/a.py; rm src/b.py"
    act = functools.partial(shop.shell, command)
    a.tool("Bash", {"command": command}, act, late=lambda: time.sleep(0.6))
    assert shop.ask("undo", "--last")["files"] == ["src/a.py", "src/b.py"]


def test_a_bare_install_does_not_write_the_manifest(shop, slowly):
    slowly("npm install --silent", "echo {} > package.json")
    assert shop.ask("diff")["unsure"] == ["package.json"]


def test_a_save_soon_after_a_codemods_files_is_not_one_of_them(shop, slowly):
    slowly("./codemod", "for n in 1 2 3; do echo x > $n.py; done; sleep 0.3; echo mine >> src/b.py")
    report = shop.ask("undo", "--last")
    assert (report["files"], report["unsure"]) == (["1.py", "2.py", "3.py"], ["src/b.py"])


def test_a_rename_and_a_save_are_no_batch(shop, slowly):
    slowly("./slow", "mv src/a.py src/c.py; echo mine >> src/b.py")
    assert shop.ask("undo", "--last")["files"] == []


def test_a_save_just_before_a_quick_command_is_left(shop, a):
    shop.reports_durations = True
    shop.outside("echo mine >> src/b.py; sleep 0.05")
    a.tool("Bash", {"command": "./quick"})
    assert shop.ask("undo", "--last")["files"] == []


def test_a_linter_does_not_own_the_unseen_line_that_it_has_tidied(shop, a):
    shop.outside("echo mine=1 >> src/b.py")
    act = functools.partial(shop.shell, "sed -i 's/mine=/mine = /' src/b.py")
    a.tool("Bash", {"command": "ruff check --fix .; ruff format ."}, act)
    report = shop.ask("undo", "--last")
    assert (report["files"], report["unsure"]) == ([], ["src/b.py"])


@each(("code", "fate"), [("sed -i s/10/20/ src/a.py", "files"), ("sed -i s/10/20/ */a*", "unsure")])
def test_a_scripts_write_is_undone_or_named_when_its_closing_hook_is_late(shop, a, code, fate):
    shop.reports_durations = True
    shop.save({"../w.sh": code})
    act = functools.partial(shop.shell, code)
    a.tool("Bash", {"command": "sh ../w.sh"}, act, late=lambda: time.sleep(0.6))
    assert shop.ask("undo", "--last")[fate] == ["src/a.py"]


def test_a_stale_buffer_that_appends_where_an_agent_had_is_a_loss(shop, a):
    a.edit("src/b.py", "B = 1\n", "B = 1\nprint(total(B))\n")
    shop.outside("git show HEAD:src/b.py > ../b; echo mine = 1 >> ../b; cp ../b src/b.py")
    assert "print(total(B))" in shop.say("restore", "--print")


def test_a_save_that_a_failing_hook_reverts_is_kept_and_told(shop, a):
    a.edit("src/a.py", "10", "20")
    script = "echo mine >> src/b.py; sleep 1; git checkout -q src/b.py; exit 1"
    shop.save({".git/hooks/pre-commit": f"#!/bin/sh\n{script}\n"})
    shop.shell("chmod +x .git/hooks/pre-commit")
    [command] = re.findall("`(.*?)`", shop.say("commit", a.id, "-m", "x"))
    shop.shell(command)
    assert text_in(shop, "src/b.py").endswith("mine\n")


@each("pause", [0.0, 0.5])
def test_an_ignored_file_saved_just_before_its_folder_is_moved_goes_back_with_it(shop, a, pause):
    shop.reports_durations = True
    shop.outside(f"echo /src/my.yml >> .git/info/exclude; echo mine > src/my.yml; sleep {pause}")
    before = tree_of(shop)
    a.bash("git mv src lib")
    shop.ask("undo", "--last")
    assert tree_of(shop) == before


@each("command", ["git mv src lib", "mv src lib"])
def test_an_ignored_file_that_came_along_with_its_folder_stays_the_persons(shop, command):
    shop.outside("echo /src/local.yml >> .git/info/exclude; echo mine > src/local.yml")
    agent = shop.agent()
    before = tree_of(shop)
    agent.bash(f"{command}; echo new > lib/new.py")
    assert "lib/local.yml" not in shop.ask("diff", agent.id)["files"]
    shop.ask("undo", "--last")
    assert tree_of(shop) == before


@each("mishap", ["a fresh database", "expired copies"])
def test_a_persons_old_lines_do_not_become_a_scripts(shop, a, later, mishap):
    shop.outside("echo mine >> src/b.py")
    prompt(a)
    shop.ask("status")
    if mishap == "expired copies":
        later(15 * DAY)
        shop.run("scan")
        later(-15 * DAY)
    else:
        archie.connect.cache_clear()
        shop.shell("rm ../.agentworth/archie.db*")
    a.fire("UserPromptSubmit", prompt="Go on")
    scripted(a, "echo its >> src/b.py")
    assert authors(shop, "src/b.py", a=a)[2] in ("ambiguous", "outside")
    shop.run("undo", a.id)
    assert "mine" in text_in(shop, "src/b.py")


def test_committed_lines_keep_their_authors_and_prompts_when_the_copies_expire(shop, a, b, later):
    for agent, line in (a, "one"), (b, "two"), (a, "three"):
        prompt(agent, f"Write {line}")
        agent.edit("src/b.py", "B = 1", f"B = 1\n{line} = 0")
    shop.outside("git commit -qam all")
    before = shop.ask("blame", "src/b.py")["lines"]
    later(15 * DAY)
    shop.run("scan")
    assert (copies(shop), histories(shop)) == ([], [])
    assert shop.ask("blame", "src/b.py")["lines"] == before
    [stored] = shop.state.glob("histories/**/.authors")
    assert b"three" not in zlib.decompress(stored.read_bytes())
    shop.run("scan", "--prune", "1")
    assert not stored.exists()


# ==== Recovery ====================================================================================

# ---- Losses --------------------------------------------------------------------------------------


def test_a_loss_says_who_destroyed_whose_lines_and_drops_out_when_restored(at_risk, a, b):
    scripted(a, "git checkout -q . && git clean -fdq")
    [loss] = at_risk.ask("lost")["lost"]
    assert loss["id"].startswith("l-")
    assert (loss["by"], loss["sessions"], loss["how"]) == ("session", [a.id], "sh")
    assert [(each["path"], each["lines"], each["authors"]) for each in loss["files"]] == [
        ("docs/draft.md", 2, [b.id]),
        ("src/b.py", 1, [b.id]),
    ]
    assert at_risk.ask("restore", loss["id"][:6])["restored"] == ["docs/draft.md", "src/b.py"]
    assert text_in(at_risk, "src/b.py") == THEIRS
    assert losses(at_risk) == []
    a.edit("src/b.py", "a day of work", "something else")
    assert losses(at_risk) == []


@each(
    "code",
    [
        "git checkout -q src/b.py",
        "echo generated > src/b.py",
        ": > src/b.py",
        "rm -r src",
        "mv src/a.py src/b.py",
        "git stash -q; git stash drop -q",
    ],
)
@each("by_an_agent", [True, False])
def test_what_is_a_loss(at_risk, a, code, by_an_agent):
    if by_an_agent:
        scripted(a, code)
    else:
        at_risk.outside(code)
    assert losses(at_risk) == [["src/b.py"]]
    assert at_risk.exit_code("restore") == 0
    assert text_in(at_risk, "src/b.py") == THEIRS
    assert losses(at_risk) == []


def test_deleted_lines_that_a_script_put_back_go_again_with_the_rest(shop, a, b):
    b.edit("src/a.py", "def b():\n    return 10\n", "")
    b.edit("src/b.py", "1", "2")
    before = entries_of(shop.repo)
    scripted(a, "git checkout -q .")
    assert losses(shop) == [["src/a.py", "src/b.py"]]
    shop.run("restore")
    assert entries_of(shop.repo) == before
    assert losses(shop) == []


@each("away", ["git stash -q", "git switch -qc x; git commit -qam x; git switch -q main"])
def test_a_deletion_that_a_stash_or_a_commit_holds_is_not_part_of_a_loss(shop, a, b, away):
    b.edit("src/a.py", "def b():\n    return 10\n", "")
    b.write("new.py", "N = 1\n")
    scripted(a, f"{away}; rm new.py")
    assert losses(shop) == [["new.py"]]


def test_a_deletion_alone_is_no_loss_and_yet_can_be_restored_by_its_path(shop, a):
    a.edit("src/a.py", "def b():\n    return 10\n", "")
    shop.outside("git checkout -q .")
    assert losses(shop) == []
    shop.run("restore", "src/a.py")
    assert "def b" not in text_in(shop, "src/a.py")


@each("has_ended", [False, True])
@each("dropper", ["a", "b", "person"])
def test_a_dropped_stash_is_put_down_to_whoever_dropped_it(shop, a, b, dropper, has_ended):
    b.edit("src/b.py", "1", "2")
    b.bash("git stash -q")
    b.bash("git stash list")
    agent = {"a": a, "b": b}.get(dropper)
    drop = agent.bash if agent else shop.outside
    drop("ARCHIE_GUARD_BLOCK=off; git stash drop -q")
    if has_ended:
        b.fire("SessionEnd")
    [loss] = shop.ask("lost")["lost"]
    assert loss["sessions"] == ([agent.id] if agent else [])
    assert loss["deliberate"] == (agent is b or has_ended)


def test_output_that_a_later_sessions_tests_make_anew_is_no_loss(shop, a, b):
    scripted(a, "echo first > .coverage; echo first > data.txt")
    scripted(b, "echo 2 > .coverage; echo 2 > data.txt")
    assert losses(shop) == [["data.txt"]]


@each(
    "command",
    [
        "git stash -uq",
        "git stash -uq; git stash pop -q",
        "git add -A; git commit -qm x",
        "git switch -qc other; git add -A; git commit -qm x; git switch -q main",
        "git mv src lib; mv docs/draft.md final.md",
        "mv docs/draft.md final.md; git add -A; git commit -qm x",
        "cp docs/draft.md copy.md; rm docs/draft.md",
        "sed -i s/PRECIOUS/DEAR/ src/b.py",
        """sed -i "s/'/\\"/g; s/ = /=/" src/b.py""",
        "tail -n 1 src/b.py > src/c.py; git checkout -q src/b.py",
    ],
)
@each("hidden", [True, False])
def test_what_is_no_loss(at_risk, a, b, command, hidden):
    if "DEAR" in command:
        a.read("src/b.py")
    if hidden:
        scripted(a, command)
    else:
        a.bash(command)
    assert losses(at_risk) == []
    assert "destroyed" not in b.prompted()


def test_a_line_that_gives_way_to_another_is_lost_to_a_script_but_not_to_a_person(at_risk, a):
    at_risk.outside("sed -i 's/Of some.*/other()/' docs/draft.md")
    scripted(a, "sed -i 's/PRECIOUS.*/other()/' src/b.py")
    assert losses(at_risk) == [["src/b.py"]]


def test_writing_over_a_file_is_a_loss_only_if_it_was_not_read(at_risk, a):
    a.read("src/b.py")
    a.write("src/b.py", "new\n")
    a.edit("docs/draft.md", "Of some length.", "")
    assert losses(at_risk) == []
    at_risk.agent().write("docs/draft.md", "new\n")
    assert losses(at_risk) == [["docs/draft.md"]]


def test_a_renamed_file_may_be_edited_without_a_loss(at_risk, a):
    a.bash("mv docs/draft.md final.md")
    a.edit("final.md", "Of some length.", "Short.")
    assert losses(at_risk) == []


def test_a_stale_editor_loses_an_agents_lines_and_a_persons_own_editing_does_not(shop, a):
    shop.outside("printf 'one\\ntwo\\n' > notes.md")
    a.edit("src/a.py", "return 10", "return compute_it()")
    a.stop()
    shop.outside("echo one > notes.md; git show HEAD:src/a.py > src/a.py; echo '# x' >> src/a.py")
    assert losses(shop) == [["src/a.py"]]
    assert "Unless the user did that on purpose" in a.prompted()


def test_a_loss_outlives_a_later_rename_of_its_file(at_risk, a):
    at_risk.outside("git checkout src/b.py")
    a.stop()
    at_risk.outside("git mv src/b.py src/c.py; git commit -qm x")
    assert losses(at_risk) == [["src/b.py"]]


def test_losses_are_listed_by_call_newest_first(at_risk, a):
    a.bash("rm docs/draft.md")
    a.bash("git checkout src/b.py")
    assert losses(at_risk) == [["src/b.py"], ["docs/draft.md"]]
    assert at_risk.ask("restore")["restored"] == ["src/b.py"]
    assert at_risk.ask("restore")["restored"] == ["docs/draft.md"]
    assert at_risk.ask("restore") == {"restored": [], "conflicts": [], "reasons": {}}


@each("is_ignored", [True, False])
def test_a_file_that_goes_without_a_copy_is_named_with_the_loss(at_risk, a, b, is_ignored):
    at_risk.save({".env": "KEY=1\n", "big": "x" * (archie.HASH_LIMIT + 1)})
    at_risk.save({".git/info/exclude": ".env\n" * is_ignored})
    a.stop()
    scripted(a, "rm .env big docs/draft.md")
    [loss] = at_risk.ask("lost")["lost"]
    assert (column(loss["files"], "path"), loss["gone"]) == (["docs/draft.md"], [".env", "big"])
    for said in (hears(a, "ls"), b.prompted(), at_risk.say("lost"), at_risk.say("restore")):
        assert re.search("Gone for good, as no copy was kept: (.env, big|big, .env)", said)
    assert at_risk.exit_code("restore", loss["id"]) == 1
    at_risk.outside("echo KEY=2 > .env; echo x > big")
    assert at_risk.ask("lost")["lost"] == []


@each("code", ["mv .env .env.local", "git stash -uq", "echo MORE=2 >> .env"])
def test_a_secret_that_is_moved_stashed_or_edited_is_not_gone(shop, a, code):
    shop.save({".env": "KEY=1\n"})
    a.stop()
    scripted(a, code)
    assert shop.ask("lost")["lost"] == []


def test_the_author_and_the_culprit_are_told_once_and_the_command_works(at_risk, a, b):
    bystander = at_risk.agent()
    scripted(a, "git checkout -q .")
    said = hears(a, "ls")
    assert f"probably by you, with `sh`: src/b.py, written by {b.id[:8]}" in said
    assert f"by {a.id[:8]}" in b.prompted().partition("destroyed")[2]
    assert [hears(a, "ls"), b.prompted(), bystander.prompted(), a.prompted()] == [""] * 4
    at_risk.shell(f"cd /; cd {at_risk.repo}/docs; {told_command(said)}")
    assert text_in(at_risk, "src/b.py") == THEIRS


def test_an_agent_is_told_when_its_own_script_wipes_what_it_typed(shop, a):
    a.write("mine.py", "x = 1\n")
    a.write("scratch.py", "y = 1\n")
    a.bash("rm scratch.py")
    assert a.prompted() == ""
    scripted(a, "rm mine.py")
    assert "mine.py, written by you" in a.prompted()


def test_codex_is_told_to_use_the_tool(at_risk, a):
    codex = Agent(at_risk, harness="codex")
    codex.fire("SessionStart")
    scripted(codex, "git checkout -q .")
    [loss] = re.findall('restore_work with loss "(.*)"', codex.prompted())
    assert loss in use("restore_work")
    assert use("restore_work", loss=loss) == "Restored src/b.py"
    assert text_in(at_risk, "src/b.py") == THEIRS


@each("server", [False, True])
def test_a_plain_command_meets_the_guard_only_after_a_loss(world, server):
    if server:
        world.archie("serve", "--detach")
    world.save({"notes.md": "A person's notes\n"})
    agent = world.agent()
    scripted(agent, "rm notes.md")
    wait_for((world.state / "alarm").exists, "the alarm")
    world.shell(told_command(hears(agent, "ls")))
    assert text_in(world, "notes.md") == "A person's notes\n"
    assert hears(agent, "ls") == ""


# ---- Restoring -----------------------------------------------------------------------------------


def test_edits_made_since_a_loss_stay(shop, a, b):
    b.edit("src/a.py", "return 1\n", "return 2\n")
    a.bash("git checkout src/a.py")
    a.edit("src/a.py", "return 10", "return 20")
    assert shop.exit_code("restore", "src/a.py") == 0
    assert re.findall(r"\d+", text_in(shop, "src/a.py")) == ["2", "20"]
    assert f"written by {b.id[:8]}" in hears(a, "git checkout src/a.py")


def test_a_conflict_is_left_alone_and_its_text_can_be_shown(at_risk, a):
    a.bash("git checkout src/b.py; rm docs/draft.md")
    a.bash("echo 'OTHER = 1' >> src/b.py")
    code, said = at_risk.run("restore")
    assert (code, said.count("Restored docs/draft.md"), said.count("Left src/b.py")) == (1, 1, 1)
    assert text_in(at_risk, "src/b.py") == "B = 1\nOTHER = 1\n"
    assert at_risk.say("restore", "--print") == THEIRS
    assert "a day of work" in use("restore_work", loss="src/b.py")


def test_work_comes_back_on_top_of_the_commit_that_a_reset_went_to(shop, a, b):
    shop.shell("git switch -qc other; sed -i s/10/30/ src/a.py; git commit -qam x; git switch -q -")
    b.edit("src/a.py", "return 1\n", "return 2\n")
    a.bash("git reset -q --hard other")
    shop.run("restore")
    assert re.findall(r"\d+", text_in(shop, "src/a.py")) == ["2", "30"]


def test_a_version_comes_back_exactly_and_that_can_be_undone(shop, a):
    first = b"\xef\xbb\xbfcaf\xe9\r\nno end"
    shop.save({"odd name é.txt": first})
    a.stop()
    [version] = column(shop.ask("versions", "odd name é.txt")["versions"], "id")
    shop.outside("echo 'unsighted' > odd*")
    assert shop.exit_code("restore", "--version", version[:8]) == 0
    assert (shop.repo / "odd name é.txt").read_bytes() == first
    shop.run("restore")
    assert text_in(shop, "odd name é.txt") == "unsighted\n"


def test_folders_modes_binaries_and_empty_files_come_back(shop, a):
    shop.save({"pkg/sub/run.sh": "echo\n", "pkg/__init__.py": "", "pkg/a.bin": b"\0\1\n\2"})
    shop.shell("chmod +x pkg/sub/run.sh")
    a.stop()
    before = shop.shell("find pkg -type f -printf '%m %p ' -exec cksum {} ';' | sort")
    scripted(a, "rm -r pkg")
    shop.run("restore")
    assert shop.shell("find pkg -type f -printf '%m %p ' -exec cksum {} ';' | sort") == before


def test_the_work_of_a_removed_worktree_comes_back(shop, a):
    shop.shell("git worktree add -q ../tree")
    shop.agent(shop.root / "tree").write("src/new.py", "N = 1\n")
    scripted(a, "rm -rf ../tree")
    [loss] = shop.ask("lost")["lost"]
    assert shop.ask("restore", loss["id"])["restored"] == [str(shop.root / "tree/src/new.py")]


@each(
    "link", ["rm -r docs; ln -s ../away docs", "rm docs/draft.md; ln -s ../../away/x docs/draft.md"]
)
def test_a_restore_never_writes_through_a_link_that_leads_out(at_risk, a, link):
    scripted(a, f"mkdir ../away; {link}")
    code, said = at_risk.run("restore", "docs/draft.md")
    assert (code, "leads out of the checkout" in said) == (1, True)
    assert list((at_risk.root / "away").iterdir()) == []


def test_a_restore_that_cannot_keep_what_is_there_leaves_it(at_risk, a):
    [version] = column(at_risk.ask("versions", "src/b.py")["versions"], "id")
    at_risk.save({"src/b.py": "x" * (archie.KEEP_LIMIT + 1)})
    assert at_risk.ask("restore", "--version", version)["conflicts"] == ["src/b.py"]
    assert len(text_in(at_risk, "src/b.py")) > archie.KEEP_LIMIT


def test_restore_names_what_it_cannot_find(at_risk):
    assert "no loss has the id" in at_risk.refusal("restore", "l-123")
    assert "nothing is known to be lost" in at_risk.refusal("restore", "nowhere.py")
    assert "no version" in at_risk.refusal("restore", "src/b.py", "--version", "zz")
    assert "is a folder" in at_risk.refusal("versions", "src")


def test_lost_text_stays_text_on_a_terminal(shop, a):
    a.write("x\033[2J.py", "\033]0;title\007\n")
    a.bash("rm x*")
    assert "\033" not in shop.say("lost") + shop.say("restore", "--print") + shop.say("restore")


@each("ending", ["\n", "\r\n"])
def test_a_three_way_merge_agrees_with_making_both_changes(ending):
    chance = random.Random(ending)
    middle = [f"middle {number}" for number in range(3)]

    def file(top, bottom):
        return "".join(line + ending for line in [*top, *middle, *bottom]).encode()

    for _ in range(300):
        top, bottom = ([f"{half} {number}" for number in range(5)] for half in "tb")
        new_top, new_bottom = random_lines(chance, top), random_lines(chance, bottom)
        merged = archie.three_way(file(top, bottom), file(new_top, bottom), file(top, new_bottom))
        assert merged == file(new_top, new_bottom)


# ---- Writing files -------------------------------------------------------------------------------


@each(
    "commands",
    [
        ["mv src lib && ln -s lib src"],
        ["rm src/b.py; mkdir -m 700 src/b.py", "echo x > src/b.py/x.py"],
        ["rm -r docs; echo x > docs"],
        ["rm docs/notes.md"],
        ["rm -r docs"],
        ["rm src/b.py; ln -s a.py src/b.py"],
        ["rm link; echo x > link"],
        ["ln -sfn tools link"],
        ["mkdir -p new/sub; echo x > new/sub/x; chmod 750 new"],
        ["chmod -x tools/gen.py"],
        ["echo x > " + "n" * 255],
    ],
)
def test_an_undo_gives_the_tree_from_before_and_a_restore_the_one_from_after(shop, commands):
    shop.shell("chmod 600 src/b.py docs/*; chmod 744 tools/gen.py; ln -s docs link")
    shop.outside("git add -A; git commit -qm link")
    agent = shop.agent()
    before = entries_of(shop.repo)
    for command in commands:
        agent.bash(command)
    after = entries_of(shop.repo)
    for _ in range(2):
        assert shop.exit_code("undo", agent.id) == 0
        assert entries_of(shop.repo) == before
        assert shop.exit_code("restore") == 0
        assert entries_of(shop.repo) == after


def test_a_file_that_is_as_planned_already_is_not_written(shop, a):
    a.bash("echo x >> src/b.py; rm docs/notes.md; ln -s a.py src/link")
    for name, permissions in ("src/b.py", 0o644), ("docs/notes.md", 0o600), ("src/link", 0o600):
        was = archie.sight_entry(str(shop.repo / name))
        write = archie.FileWrite(was=was, data=archie.bytes_of(was), permissions=permissions)
        assert not archie.changes_anything(write), name


def test_only_a_removal_clears_the_way_and_nothing_stands_in_a_removals(shop):
    def write(name, data):
        return archie.FileWrite(was=archie.Sighting(path=str(shop.repo / name)), data=data)

    obstacles = functools.partial(archie.obstacles_to, checkout=archie.checkout_of(str(shop.repo)))
    inside = write("src/b.py/x", b"x")
    assert obstacles([write("src/b.py", b"b"), inside]) == {inside.path: "src/b.py is a file now"}
    assert obstacles([write("src/b.py", None), inside]) == {}
    assert obstacles([write("src/b.py/x", None)]) == {}


def test_a_read_only_file_is_writable_only_while_it_is_written(shop, monkeypatch):
    """Root may write it anyway, so this looks at the mode."""
    shop.shell("chmod 444 src/b.py")
    modes = []
    real_open = os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda *args: modes.append(os.stat(args[0])) or real_open(*args))
        archie.overwrite("src/b.py", b"new", 0o444)
    assert [each.st_mode & 0o777 for each in (*modes, os.stat("src/b.py"))] == [0o644, 0o444]


def test_the_state_of_a_file_after_a_failure_is_named(shop):
    write = archie.FileWrite(was=archie.sight_entry(str(shop.repo / "src/b.py")), data=b"new\n")
    for text, state in ("B = 1\n", "as it was"), ("new\n", "as planned"), ("ne", "damaged"):
        shop.save({"src/b.py": text})
        assert write.state() == state


def seen_with(mode, data=b""):
    """A sighting of a file that Archie knows nothing else about. Without a mode, it is gone."""
    is_executable = stat.S_ISREG(mode) and bool(mode & 0o100)
    return archie.Sighting(path="/x", mode=mode, gone=not mode, executable=is_executable, data=data)


@each(
    ("copy", "left", "now", "permissions"),
    [
        (0o100600, 0o100644, 0o100644, 0o600),
        (0o100600, 0o100644, 0o100660, 0o660),  # given since the loss
        (0o100600, 0o100644, 0, 0o600),
        (0o100600, 0, 0o100644, 0o600),
        (0o100600, None, 0, 0o600),  # a version, not a loss
        (0o100600, None, 0o100664, 0o664),
        (0o100700, None, 0o100640, 0o750),
        (0o100600, None, 0o100750, 0o640),
        (0o100600, None, 0o120777, 0o644),
        (0, None, 0, 0o644),  # 0.2.0 stored no modes
    ],
)
def test_the_mode_of_what_is_put_back(writer, monkeypatch, copy, left, now, permissions):
    monkeypatch.setattr(archie, "umask", lambda: 0o022)
    left = None if left is None else seen_with(left)
    wanted = archie.FileToRestore(path="/x", copy=seen_with(copy), left=left)
    assert archie.restored_permissions(writer, wanted, seen_with(now)) == permissions


def test_a_file_that_is_gone_was_executable_if_it_was_last_seen_so(shop, a, writer):
    a.bash("echo x > run; chmod +x run")
    a.bash("rm run")
    shop.ask("status")
    gone = archie.sight_entry(str(shop.repo / "run"))
    assert writer.was_executable(gone)
    assert not writer.was_executable(archie.replace(gone, gone=False))
    assert not writer.was_executable(seen_with(0))


@each(
    ("base", "role", "now", "is_refused"),
    [
        (b"", "seen", b"", True),
        (None, "seen", b"", False),  # that very version was asked for
        (b"", "restore", b"", False),  # an undo took them out
        (MARKERS, "seen", MARKERS, False),
    ],
)
def test_conflict_markers_come_back_only_if_they_are_meant(
    shop, writer, base, role, now, is_refused
):
    shop.save({"x": now})
    copy = seen_with(0o100644, MARKERS)
    left = archie.Sighting(role=role)
    wanted = archie.FileToRestore(path=str(shop.repo / "x"), copy=copy, base=base, left=left)
    reasons = archie.put_back(writer, [wanted])["reasons"]
    assert ("conflict markers" in reasons.get("x", "")) == is_refused
    assert (shop.repo / "x").read_bytes() == (now if is_refused else MARKERS)


def test_an_earlier_link_can_replace_a_link(shop, a):
    a.bash("ln -s a.py src/link")
    [version] = column(shop.ask("versions", "src/link")["versions"], "id")
    a.bash("ln -sfn b.py src/link")
    assert shop.exit_code("restore", "src/link", "--version", version) == 0
    assert os.readlink(shop.repo / "src/link") == "a.py"


def test_a_file_too_large_to_keep_is_replaced_only_if_git_has_it(shop, a):
    a.write("data", "small\n")
    [version] = column(shop.ask("versions", "data")["versions"], "id")
    shop.save({"data": "large\n" * 1_000_000})
    assert "no copy can be kept" in shop.say("restore", "data", "--version", version)
    shop.shell("git add data; git commit -qm large; cp data ../data")
    assert not archie.is_committed(archie.sight_entry(str(shop.root / "data")))
    assert shop.say("restore", "data", "--version", version) == "Restored data\n"


def test_what_is_restored_and_then_destroyed_at_once_is_lost_again(shop, a):
    a.write("new.py", "x = 1\n")
    shop.run("undo", a.id)
    a.stop()
    shop.run("restore")
    shop.outside("git clean -qf")
    a.stop()
    looks = archie.latest_sightings(archie.current_store(), str(shop.repo / "new.py"), 1)
    assert looks[0].gone  # so the snapshot has looked for it
    assert shop.say("restore") == "Restored new.py\n"


def test_only_the_folders_above_a_removed_file_can_go(shop, writer):
    def write(name, data):
        return archie.FileWrite(was=archie.Sighting(path=str(shop.repo / name)), data=data)

    writes = [write("src/x/y.py", None), write("docs/z", b"z")]
    assert writer.removable_folders(writes, True) == [
        str(shop.repo / "src/x"),
        str(shop.repo / "src"),
    ]
    assert writer.removable_folders(writes, False) == []


def test_a_failure_names_its_cause_and_only_archies_damage(shop, writer):
    was = [archie.sight_entry(str(shop.repo / name)) for name in ("src/a.py", "src/b.py")]
    transaction = archie.FileTransaction([archie.FileWrite(was=each, data=b"") for each in was], {})
    transaction.current = was[1].path
    shop.save({"src/a.py": "half", "src/b.py": "saved just now"})
    said = writer.format_failure(transaction, archie.RefusalError("it is changing"))
    assert "as it was: src/b.py; damaged: src/a.py." in said
    said = writer.format_failure(transaction, OSError(28, "No space"))
    assert said.startswith("src/b.py: No space, and not all")


def test_a_hook_that_amends_the_commit_is_named(shop, a):
    shop.save({".git/hooks/post-commit": "#!/bin/sh\nrm $0; git commit -q --amend -m other\n"})
    shop.shell("chmod +x .git/hooks/post-commit")
    a.edit("src/b.py", "1", "2")
    note = shop.ask("commit", a.id, "-m", "x")["note"]
    assert f"moved HEAD to {shop.shell('git rev-parse HEAD')[:10]}" in note


def test_a_link_is_committed_as_one(shop, a):
    a.bash("mv src lib && ln -s lib src")
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert shop.shell("git status -s; git ls-files -s src")[:6] == "120000"


@each("mode", ["744", "444"])
def test_a_file_keeps_its_mode_its_owner_and_its_hard_links(shop, a, mode):
    shop.shell(f"ln src/b.py ../twin; chmod {mode} src/b.py; chown -R 12:34 src || true")
    shop.outside("git commit -qam mode --allow-empty")
    about = "stat -c '%a %u %g %h' src/b.py; stat -c '%u %g' src/a.py; cat ../twin"
    before = shop.shell(about)
    a.bash(f"chmod u+w src/b.py; echo x >> src/b.py; chmod {mode} src/b.py; rm src/a.py")
    assert shop.exit_code("undo", a.id) == 0
    assert shop.shell(about) == before


def test_a_restored_file_gets_the_mode_that_it_had_unless_it_has_a_new_one(at_risk, a):
    at_risk.outside("chmod 600 src/b.py docs/draft.md; echo x >> src/a.py")
    a.stop()
    a.bash("git checkout src; rm docs/draft.md")
    at_risk.outside("chmod 660 src/a.py")
    at_risk.run("restore")
    assert at_risk.shell("stat -c %a src/a.py src/b.py docs/draft.md") == "660\n600\n600\n"


@each(
    ("upheaval", "reason"),
    [
        ("rm docs/draft.md; ln -s notes.md docs/draft.md", "a link is in its place"),
        ("mv docs manual; rm manual/draft.md; ln -s manual docs", "docs is a link now"),
        ("rm -r docs; echo x > docs", "docs is a file now"),
        ("rm docs/draft.md; mkdir docs/draft.md; touch docs/draft.md/x", "holds docs/draft.md/x"),
        ("rm docs/draft.md; mkfifo docs/draft.md", "other than a file"),
    ],
)
def test_nothing_is_written_where_something_else_now_stands(at_risk, upheaval, reason):
    [version] = column(at_risk.ask("versions", "docs/draft.md")["versions"], "id")
    at_risk.outside(upheaval)
    before = entries_of(at_risk.repo)
    code, said = at_risk.run("restore", "docs/draft.md", "--version", version)
    assert (code, entries_of(at_risk.repo)) == (1, before)
    assert reason in said
    assert "leads out" not in said


def test_an_undo_is_refused_whole_if_anothers_file_is_in_the_way(shop, a, b):
    a.edit("src/a.py", "10", "20")
    a.bash("rm src/b.py; mkdir src/b.py")
    b.write("src/b.py/x.py", "x\n")
    before = entries_of(shop.repo)
    assert "holds src/b.py/x.py" in shop.refusal("undo", a.id, code=1)
    assert entries_of(shop.repo) == before


@each("name", ["src/a.py", "new.py"])
@each("moment", [(archie.FileWriter, "look"), (archie.FileWriter, "write")])
def test_an_undo_leaves_all_alone_if_a_file_is_changing(shop, a, monkeypatch, moment, name):
    a.edit("src/a.py", "10", "20")
    a.write("new.py", "x\n")
    before_calling(monkeypatch, *moment, lambda: shop.save({name: "saved just now\n"}))
    code, said = shop.run("undo", a.id)
    assert (code > 0, f"{name}: it is changing" in said, "nothing was" in said) == (True,) * 3
    texts = {"src/a.py": FILES["src/a.py"].replace("10", "20"), "new.py": "x\n"}
    assert {each: text_in(shop, each) for each in texts} == {**texts, name: "saved just now\n"}


def test_a_restore_does_not_delete_a_file_that_has_been_edited_since(shop, a, b):
    a.bash("rm src/b.py")
    shop.run("undo", a.id)
    b.edit("src/b.py", "1\n", "1\nC = 2\n")
    assert shop.ask("restore")["conflicts"] == ["src/b.py"]
    assert text_in(shop, "src/b.py") == "B = 1\nC = 2\n"


def test_an_undo_leaves_the_folder_that_an_agent_is_in(shop, a):
    a.write("new/x.py", "x\n")
    shop.agent(shop.repo / "new")
    shop.run("undo", a.id)
    assert list((shop.repo / "new").iterdir()) == []


def test_two_losses_of_one_file_come_back_together(shop, a, b):
    for old, new in (("return 1\n", "return 2\n"), ("10", "20")):
        b.edit("src/a.py", old, new)
        a.bash("git checkout src/a.py")
    shop.run("restore", *column(shop.ask("lost")["lost"], "id"))
    assert re.findall(r"\d+", text_in(shop, "src/a.py")) == ["2", "20"]


def test_a_save_between_two_losses_of_one_file_is_not_overwritten(shop, a, b, monkeypatch):
    for old, new in (("return 1\n", "return 2\n"), ("10", "20")):
        b.edit("src/a.py", old, new)
        a.bash("git checkout src/a.py")
    ids = column(shop.ask("lost")["lost"], "id")
    saves = [{}, {"src/a.py": "saved just now\n"}]
    before_calling(monkeypatch, archie, "plan_restore", lambda: shop.save(saves.pop(0)))
    assert "it is changing" in shop.refusal("restore", *ids, code=1)
    assert text_in(shop, "src/a.py") == "saved just now\n"


def test_a_version_that_replaces_no_file_is_no_loss(shop, a):
    a.write("new.py", "x = 1\n")
    [version] = column(shop.ask("versions", "new.py")["versions"], "id")
    a.bash("rm new.py")
    assert shop.exit_code("restore", "new.py", "--version", version) == 0
    assert losses(shop) == []


@each("first", ["return 1\n    first()\n", "return first()\n"])
def test_a_restore_keeps_the_edit_that_a_hook_had_only_hidden(shop, a, first):
    a.edit("src/a.py", "return 1\n", first)
    a.stop()
    shop.outside("git diff > ../hidden; git checkout .")
    a.edit("src/a.py", "10", "second()")
    a.stop()
    shop.outside("git checkout .; git apply ../hidden")
    assert shop.say("restore") == "Restored src/a.py\n"
    assert re.findall(r"(\w+)\(\)\n", text_in(shop, "src/a.py")) == ["first", "second"]


@each("is_tracked", [True, False])
@each("saved", ["mine\n1\n2\n", "1\nmine\n2\n", "one\n2\n"])
def test_a_restore_keeps_the_new_line_of_a_stale_buffer(shop, a, saved, is_tracked):
    shop.outside(f"printf '1\\n2\\n' > f; {'git add f; git commit -qm f' if is_tracked else ''}")
    a.stop()
    a.edit("f", "2\n", "2\nagents(line)\n")
    a.stop()
    shop.outside(f"printf '{saved}' > f")
    code, said = shop.run("restore", "f")
    assert (code, said) == (0, "Restored f\n")
    assert sorted(text_in(shop, "f").split()) == sorted([*saved.split(), "agents(line)"])


def test_a_restore_says_that_it_takes_out_what_the_loss_brought(at_risk, a):
    scripted(a, "echo generated > src/b.py")
    assert "removing 1 line that had overwritten it" in at_risk.say("restore")


def fail_at(monkeypatch, folder, step, for_good=False):
    """Have one of the calls that change the files in a folder fail, as on a full disk."""
    calls = itertools.count()

    def failing(original):
        def call(*args, **options):
            number = next(calls) if any(str(folder) in str(each) for each in args[:2]) else -1
            if number == step or (for_good and number > step):
                if original.__name__ == "overwrite":
                    Path(args[0]).write_bytes(args[1][:1])
                raise OSError(28, "No space left on device")
            return original(*args, **options)

        return call

    def run(transaction):
        for name in ("rename", "mkdir", "rmdir", "symlink"):
            monkeypatch.setattr(os, name, failing(getattr(os, name)))
        monkeypatch.setattr(archie, "overwrite", failing(archie.overwrite))
        return original_run(transaction)

    original_run = archie.FileTransaction.run
    monkeypatch.setattr(archie.FileTransaction, "run", run)


def test_what_cannot_be_put_back_either_is_named(shop, a, monkeypatch):
    a.bash("echo 1 >> src/a.py; echo 22 >> src/b.py; echo 333 >> docs/notes.md")
    fail_at(monkeypatch, shop.repo, 1, for_good=True)
    said = shop.refusal("undo", a.id)
    assert "as it was: docs/notes.md; damaged: src/a.py, src/b.py" in said


def random_entry(chance, name):
    """A command that makes a file, a link or a folder."""
    kind = chance.choice(["file", "file", "link", "folder"] if name.count("/") < 2 else ["file"])
    if kind == "link":
        return f"ln -s {chance.choice(['x', '../y', '/nowhere'])} {name}"
    if kind == "file":
        mode = chance.choice(["600", "644", "744", "755", "444"])
        return f"echo {chance.random()} > {name}; chmod {mode} {name}"
    inside = [random_entry(chance, f"{name}/{each}") for each in chance.sample("xyz", 2)]
    return "; ".join([f"mkdir -m {chance.choice(['700', '755'])} {name}", *inside])


@each("seed", seeds(3))
def test_files_change_all_together_or_not_at_all(shop, monkeypatch, seed):
    chance = random.Random(seed)
    shop.shell("; ".join(random_entry(chance, name) for name in "wxy"))
    shop.outside("git add -A; git commit -qm tree; echo more >> src/a.py")
    agent = shop.agent()
    for name in chance.sample("wxyz", 3):
        agent.bash(f"rm -rf {name}; {random_entry(chance, name)}; echo {name} >> src/a.py")
    start = entries_of(shop.repo)
    for command in (["undo", agent.id], ["restore"]):
        before = entries_of(shop.repo)
        for step in itertools.count():
            with monkeypatch.context() as patch:
                fail_at(patch, shop.repo, step)
                code, said = shop.run(*command)
            if code == 0:
                break
            assert code == (1 if command == ["restore"] else 2)
            assert "No space left on device; nothing was changed" in said
            assert entries_of(shop.repo) == before
        assert step > 0
        if command != ["restore"]:
            assert shop.shell("git status --short") == " M src/a.py\n"
    assert entries_of(shop.repo) == start


def test_a_private_file_that_a_script_deleted_comes_back_private_under_a_hooks_umask(shop):
    shop.shell("chmod 600 src/b.py")
    mask = os.umask(0o077)
    try:
        agent = shop.agent()
        scripted(agent, "rm src/b.py")
    finally:
        os.umask(mask)
    shop.ask("undo", agent.id)
    assert shop.shell("stat -c %a src/b.py") == "600\n"


def test_the_mask_of_an_acl_is_not_given_to_the_group(shop, a, monkeypatch):
    monkeypatch.setattr(os, "listxattr", lambda *_, **__: ["system.posix_acl_access"])
    shop.outside("chmod 660 src/a.py src/b.py")
    a.bash("rm src/b.py; echo x >> src/a.py")
    shop.ask("undo", a.id)
    assert shop.shell("stat -c %a src/a.py src/b.py") == "660\n600\n"


@each(
    ("setting", "text"),
    [
        ("git config core.autocrlf true", b"1\n2\n"),
        ("echo '* text=auto' > .gitattributes", b"1\r\n2\r\n"),
    ],
)
@each("change", ["sed -i s/1/3/ f", "sh ../script.sh", "rm f"])
def test_an_undo_gives_a_file_the_line_ends_that_it_had_whatever_git_would(
    shop, setting, text, change
):
    shop.save({"f": text, "../script.sh": "sed -i s/1/3/ f"})
    shop.outside(f"{setting}; git add -A; git commit -qm f")
    shop.agent().bash(change)
    assert shop.ask("undo")["files"] == ["f"]
    assert (shop.repo / "f").read_bytes() == text


def test_copies_are_synced_before_their_originals_are_overwritten(shop, a, monkeypatch):
    a.edit("src/b.py", "1", "2")
    synced = {}

    def sync(file):
        synced[os.fstat(file).st_ino] = text_in(shop, "src/b.py")

    monkeypatch.setattr(os, "fsync", sync)
    [copy] = copies(shop)
    shop.ask("undo", a.id)
    assert [synced.get(each.stat().st_ino) for each in (copy, copy.parent)] == ["B = 2\n"] * 2


def test_an_undo_keeps_permissions_that_were_given_a_moment_ago(shop, a):
    a.edit("src/b.py", "1", "2")
    shop.shell("chmod 600 src/b.py")
    assert shop.exit_code("undo", a.id) == 0
    assert shop.shell("stat -c %a src/b.py; cat src/b.py") == "600\nB = 1\n"


def test_what_an_undo_writes_is_copied_unless_git_has_it(shop, a, b):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    a.edit("src/b.py", "1", "2")
    b.edit("src/a.py", "return 10", "return 20")
    before = set(copies(shop))
    assert shop.exit_code("undo", a.id) == 0
    shop.shell("git checkout -q src/a.py")
    only_theirs = FILES["src/a.py"].replace("return 10", "return 20")
    added = [zlib.decompress(path.read_bytes()) for path in set(copies(shop)) - before]
    assert added == [only_theirs.encode()]
    assert only_theirs in kept(shop, "src/a.py")


# ---- Going back ----------------------------------------------------------------------------------


@pytest.fixture
def evening(shop, a):
    """An agent has had two turns, with a commit and a person's word. Gives a time in between."""
    a.bash("echo one >> src/b.py; echo draft > draft; echo K=1 > id_rsa")
    a.stop()
    between = datetime.fromtimestamp(time.time()).isoformat()
    shop.outside("sed -i s/one/mine/ src/b.py")
    a.fire("UserPromptSubmit", prompt="More")
    a.bash("echo two >> src/a.py; rm draft; git commit -qam two; echo K=2 > id_rsa; echo x > new")
    a.stop()
    return between


def test_a_moment_that_is_not_whole_says_which_files_are_not_as_they_were(shop, evening):
    code, said = shop.run("restore", "--at", evening)
    assert (code, "Only some files" in said, "id_rsa (it may hold secrets" in said) == (
        1,
        True,
        True,
    )
    assert (
        shop.shell("cat src/b.py draft id_rsa; ls")
        == "B = 1\none\ndraft\nK=2\ndocs\ndraft\nid_rsa\nsrc\ntools\n"
    )
    assert column(shop.ask("lost")["lost"], "deliberate")[0] is True


def test_a_file_in_an_ignored_build_folder_is_named_if_a_call_was_handed_it(shop):
    shop.save({"build/n.ipynb": "1", "build/dev.db": "1"})
    agent = shop.agent()
    before = datetime.fromtimestamp(time.time()).isoformat()
    write = functools.partial(shop.shell, "sleep 0.1; echo 2 > build/n.ipynb")
    agent.tool("mcp__jupyter__add_cell", {"path": "build/n.ipynb"}, write)
    agent.bash("rm build/dev.db")
    agent.stop()
    for command in ("undo", "--last"), ("restore", "--at", before):
        assert {"build/dev.db", "build/n.ipynb"} <= set(column(shop.ask(*command)["left"], "path"))


def test_restore_at_a_time_can_restore_or_print_only_some_paths(shop, evening):
    assert shop.say("restore", "--at", evening, "draft", "--print") == "draft\n"
    shop.save({"docs/late.md": "x\n"})
    said = shop.say("restore", "--at", evening, "docs/late.md", "--print")
    assert said == "Not there at that time: docs/late.md.\n"
    assert shop.ask("restore", "--at", evening, "src")["restored"] == ["src/a.py", "src/b.py"]


def test_the_times_that_log_shows_can_be_gone_back_to(shop, a):
    a.bash("echo one >> src/b.py")
    a.stop()
    time.sleep(1)
    shop.outside("echo two >> src/b.py")
    [ended] = re.findall(r"until (\S+)", shop.say("log"))
    assert shop.exit_code("restore", "--at", ended) == 0
    assert text_in(shop, "src/b.py") == "B = 1\none\n"


def test_restore_at_a_time_is_refused_while_an_agent_is_busy(shop, evening):
    assert "in the middle of a turn" in (
        shop.agent() and shop.refusal("restore", "--at", evening, code=1)
    )


@each(
    ("given", "cause"),
    [
        ("noon", "is not a time"),
        ("25:00", "is not a time"),
        ("", "is not a time"),
        ("2999-01-01 10:40", "in the future"),
        ("2h", "nothing is kept"),
        ("2001-01-01T00:00:00Z", "nothing is kept"),
    ],
)
def test_a_time_that_cannot_be_gone_back_to_gets_one_line(shop, evening, given, cause):
    assert cause in shop.refusal("restore", "--at", given)


def test_a_clock_time_means_the_latest_such_time():
    for hours in 1, 23:
        then = time.time() - hours * 3600
        moment = archie.parse_past_time(
            time.strftime("%H:%M", time.localtime(then)).removeprefix("0")
        )
        assert 0 <= then - moment < 60


def this_moment():
    return datetime.fromtimestamp(time.time()).isoformat()


@each(("has_stopped", "text"), [(True, "one\n"), (False, "two\n")])
def test_a_whole_second_means_the_end_of_a_turn_in_it_or_else_its_own_end(
    shop, monkeypatch, later, has_stopped, text
):
    second = int(time.time()) + 60
    monkeypatch.setattr(time, "time", itertools.count(second + 0.1, 0.0001).__next__)
    agent = shop.agent()
    agent.write("f", "one\n")
    if has_stopped:
        prompt(agent)
    agent.write("f", "two\n")
    later(1)
    agent.write("f", "three\n")
    given = datetime.fromtimestamp(second).isoformat()
    assert shop.say("restore", "--at", given, "f", "--print") == text


def test_going_back_keeps_what_a_person_wrote_before_then_though_it_was_committed_later(shop, a):
    a.stop()
    shop.outside("echo mine > src/b.py")
    then = this_moment()
    shop.outside("git commit -qam mine")
    a.edit("src/b.py", "mine", "theirs")
    a.stop()
    shop.ask("restore", "--at", then)
    assert text_in(shop, "src/b.py") == "mine\n"


def test_going_back_restores_modes_and_deletions_and_skips_a_secret_that_is_as_it_was(shop, a):
    a.bash("echo K=1 > id_rsa; echo x > run; rm docs/notes.md")
    a.bash("chmod +x run tools/gen.py")
    a.stop()
    then, files = this_moment(), tree_of(shop)
    a.bash("chmod -x run tools/gen.py; echo again > docs/notes.md; echo K=2 > id_rsa")
    a.bash("echo K=1 > id_rsa")
    a.stop()
    assert shop.ask("restore", "--at", then)["left"] == []
    assert tree_of(shop) == files


def test_going_back_takes_a_file_from_a_commit_that_came_after_it_was_last_seen(shop, a):
    a.bash("echo one > src/b.py; git commit -qam one")
    shop.outside("echo two > src/b.py; git commit -qam two")
    a.write("f", "x\n")
    then = this_moment()
    shop.outside("echo three > src/b.py")
    assert shop.say("restore", "--at", then, "src/b.py", "--print") == "two\n"


def test_going_back_keeps_an_uncommitted_executable_bit_though_head_had_moved(shop, a):
    a.bash("chmod +x tools/gen.py")
    shop.outside("echo two > src/b.py; git commit -qm two src/b.py")
    a.write("f", "x\n")
    then = this_moment()
    a.stop()
    assert shop.ask("restore", "--at", then)["restored"] == []
    assert os.access(shop.repo / "tools/gen.py", os.X_OK)


def test_going_back_takes_an_executable_bit_from_a_commit_after_the_file_was_last_seen(shop, a):
    a.bash("echo one > src/b.py; git commit -qam one")
    shop.outside("chmod +x src/b.py; git commit -qam executable")
    a.write("f", "x\n")
    then = this_moment()
    a.stop()
    assert shop.ask("restore", "--at", then)["restored"] == []
    assert os.access(shop.repo / "src/b.py", os.X_OK)


def test_a_time_before_the_first_commit_can_be_gone_back_to(shop):
    shop.shell("rm -rf .git .gitignore docs src tools; git init -q")
    shop.agent().stop()
    then, files = this_moment(), tree_of(shop)
    shop.outside("echo x > new; git add -A; git commit -qm first")
    assert shop.ask("restore", "--at", then)["restored"] == ["new"]
    assert tree_of(shop) == files


def test_going_back_is_refused_if_git_has_lost_the_commit_of_that_time(shop, a):
    a.stop()
    then, head = this_moment(), shop.shell("git rev-parse HEAD")
    shop.outside("rm -rf .git; git init -q; git add -A; git commit -qm anew")
    assert f"git no longer has {head[:10]}" in shop.refusal("restore", "--at", then)


@each(("name", "command"), [("lib/f", "true"), ("f", "rm -rf lib; git commit -qam gone")])
def test_going_back_takes_neither_the_head_nor_the_entry_of_a_submodule(shop, name, command):
    shop.shell("git init -q lib; git -C lib commit -q --allow-empty -m lib")
    shop.shell("git add lib; git commit -qm lib")
    agent = shop.agent()
    agent.write(name, "x\n")
    then = this_moment()
    shop.outside(f"{command}; echo 2 > src/b.py")
    report = shop.ask("restore", "--at", then, "--print")
    assert (report["texts"], report["absent"], report["left"]) == ({"src/b.py": "B = 1\n"}, [], [])


INNER_CHECKOUTS = [  # how each is made and removed
    ("git worktree add -q lib other", "git worktree remove --force lib"),
    ("git clone -qb other . lib", "rm -rf lib"),
    ("git init -q lib; git -C lib commit -q --allow-empty -m lib", "rm -rf lib"),
    (
        "git -c protocol.file.allow=always submodule -q add -b other ./ lib; git commit -qm lib",
        "git submodule -q deinit -f lib",
    ),
]


def work_in_an_inner_checkout(shop, make):
    shop.shell("git switch -qc other; echo T > src/b.py; git commit -qam other; git switch -q -")
    shop.shell(make)
    agent = shop.agent()
    agent.write("lib/f", "x\n")
    return agent


@each("afterwards", ["true", "mkdir -p lib"])
@each(("make", "remove"), INNER_CHECKOUTS)
def test_going_back_ignores_a_checkout_that_has_been_removed_from_this_one(
    shop, make, remove, afterwards
):
    work_in_an_inner_checkout(shop, make)
    then = this_moment()
    shop.outside(f"{remove}; {afterwards}; echo 2 > src/b.py")
    report = shop.ask("restore", "--at", then, "--print")
    assert (report["texts"], report["absent"], report["left"]) == ({"src/b.py": "B = 1\n"}, [], [])


def test_going_back_names_what_has_changed_where_another_checkout_was(shop):
    agent = work_in_an_inner_checkout(shop, "git clone -qb other . lib")
    agent.write("lib/earlier", "x\n")
    agent.bash("rm lib/earlier")
    then = this_moment()
    shop.outside("rm -rf lib/.git")
    agent.bash("rm lib/f; echo new > lib/new")
    report = shop.ask("restore", "--at", then, "--print")
    assert (report["texts"], report["absent"]) == ({}, [])
    assert column(report["left"], "path") == ["lib/f", "lib/new"]


def test_going_back_brings_no_file_of_an_inner_checkout_into_the_folder_that_replaced_it(shop):
    agent = work_in_an_inner_checkout(shop, "git clone -qb other . lib")
    shop.outside("rm -rf lib; mkdir lib; echo old > lib/own; git add lib; git commit -qm lib")
    agent.stop()
    then = this_moment()
    shop.outside("echo new | tee lib/own lib/later")
    assert shop.ask("restore", "--at", then, "--print")["texts"] == {"lib/own": "old\n"}


def test_going_back_restores_a_folder_that_was_committed_where_another_checkout_had_been(shop):
    agent = work_in_an_inner_checkout(shop, "git clone -qb other . lib")
    agent.bash("rm -rf lib/.git; git add lib; git commit -qm lib")
    agent.write("lib/f", "y\n")
    then = this_moment()
    shop.outside("git rm -qrf lib; git commit -qm gone")
    texts = shop.ask("restore", "--at", then, "--print")["texts"]
    assert (texts["lib/f"], texts["lib/src/b.py"]) == ("y\n", "T\n")


@each(("make", "remove"), INNER_CHECKOUTS)
def test_an_undo_names_the_files_of_an_inner_checkout_that_the_prompt_removed(shop, make, remove):
    agent = work_in_an_inner_checkout(shop, make)
    agent.stop()
    agent.fire("UserPromptSubmit", prompt="Tidy up")
    agent.bash(f"{remove}; echo 2 >> src/b.py")
    agent.stop()
    report = shop.ask("undo", "--last")
    assert report["files"] == ["src/b.py"]
    assert report["left"] == [{"path": "lib/f", "why": archie.IN_INNER_CHECKOUT}]


def test_a_time_that_was_recorded_without_heads_by_an_older_release_can_be_gone_back_to(shop, a):
    a.write("f", "one\n")
    then = this_moment()
    a.write("f", "two\n")
    shop.sessions()
    archie.open_store().rows("UPDATE sightings SET heads = ''")
    assert shop.say("restore", "--at", then, "f", "--print") == "one\n"


def test_going_back_reports_the_time_of_a_persons_last_change_before_then(shop, later):
    later(-60)
    shop.agent().stop()
    later(60)
    shop.outside("echo mine > src/b.py")
    changed = (shop.repo / "src/b.py").stat().st_ctime
    assert shop.ask("restore", "--at", this_moment())["at"] == archie.iso(changed)


def test_going_back_drops_a_persons_later_text_that_only_an_edits_payload_has_quoted(shop, a):
    then = this_moment()
    shop.outside("echo mine > src/b.py; echo theirs > src/b.py")
    given = {"file_path": str(shop.repo / "src/b.py"), "content": "theirs\n"}
    result = {"type": "update", "content": "theirs\n", "originalFile": "mine\n"}
    a.fire("PostToolUse", **tool_call("Write", given), tool_response=result)
    assert shop.say("restore", "--at", then, "src/b.py", "--print") == "B = 1\n"


def moment_after_a_turn(shop):
    shop.agent().stop()
    return this_moment()


def reasons_left(report):
    return {row["path"]: row["why"] for row in report["left"]}


def test_going_back_replaces_a_file_of_secrets_only_if_git_has_what_is_in_it(shop):
    tracked(shop, edited_pem="old\n", committed_pem="old\n", deleted_pem="old\n")
    before = moment_after_a_turn(shop)
    shop.outside("echo new > committed.pem; git commit -qam new")
    shop.outside("echo new > edited.pem; rm deleted.pem")
    report = shop.ask("restore", "--at", before)
    assert report["restored"] == ["committed.pem", "deleted.pem"]
    assert reasons_left(report) == {"edited.pem": "it may hold secrets, so no copy is kept"}
    assert shop.shell("cat committed.pem deleted.pem edited.pem") == "old\nold\nnew\n"


def test_going_back_says_why_it_has_no_copy_of_a_file_as_it_was(shop):
    shop.save({"id_rsa": "K=1\n", "data": b"x" * (archie.KEEP_LIMIT + 1)})
    before = moment_after_a_turn(shop)
    shop.outside("rm id_rsa; echo small > data")
    assert reasons_left(shop.ask("restore", "--at", before)) == {
        "data": "no copy of it as it was is kept",
        "id_rsa": "it may hold secrets, so no copy is kept",
    }
    assert text_in(shop, "data") == "small\n"


def test_going_back_spares_files_that_git_now_ignores_and_names_those_that_are_not_output(shop):
    tracked(shop, local_ini="old\n", ignored_log="old\n", tracked_log="old\n")
    before = moment_after_a_turn(shop)
    shop.save({".git/info/exclude": "local.ini\nignored.log\n"})
    shop.outside("git rm -q --cached local.ini ignored.log; git commit -qm untrack")
    shop.outside("echo new | tee local.ini ignored.log tracked.log")
    report = shop.ask("restore", "--at", before)
    assert reasons_left(report) == {"local.ini": "git ignores it, so no copy is kept"}
    assert shop.shell("cat local.ini ignored.log tracked.log") == "new\nnew\nold\n"


def test_going_back_restores_a_file_of_which_only_the_executable_bit_has_changed(shop):
    before = moment_after_a_turn(shop)
    shop.outside("chmod +x src/b.py")
    assert shop.ask("restore", "--at", before)["restored"] == ["src/b.py"]
    assert not os.access(shop.repo / "src/b.py", os.X_OK)


def test_going_back_accepts_a_path_that_has_not_changed_and_refuses_one_that_never_was(shop):
    before = moment_after_a_turn(shop)
    shop.outside("echo two >> src/b.py")
    assert shop.ask("restore", "--at", before, "docs")["restored"] == []
    assert "is not here, and was not then" in shop.refusal("restore", "--at", before, "src", "scr")
    assert text_in(shop, "src/b.py") == "B = 1\ntwo\n"


def test_going_back_waits_neither_for_its_caller_nor_for_an_agent_in_another_checkout(shop, run_as):
    before = moment_after_a_turn(shop)
    shop.outside("git worktree add -q ../other; echo two >> src/b.py")
    shop.agent(shop.root / "other")
    run_as(shop.agent())
    assert shop.ask("restore", "--at", before)["restored"] == ["src/b.py"]


def test_head_after_a_call_that_committed_is_the_new_commit_and_not_its_parent():
    assert archie.head_at(Sighting(heads="abc~ abc")) == "abc"


def test_going_back_gives_a_file_its_old_permissions_and_replaces_a_link(shop, a):
    a.bash("echo private > own; chmod 600 own; echo plain > plain")
    a.stop()
    before = entries_of(shop.repo)
    between = this_moment()
    a.bash("echo public > own; chmod 644 own; ln -sf src/b.py plain")
    assert shop.ask("restore", "--at", between)["restored"] == ["own", "plain"]
    assert entries_of(shop.repo) == before


# ---- Moved checkouts -----------------------------------------------------------------------------


def test_what_is_known_of_a_checkout_follows_it_when_its_folder_is_renamed(shop, a):
    a.edit("src/b.py", "1", "2")
    shop.remember("Port", "It listens on 80.")
    a.stop()
    shop.repo = shop.repo.rename(shop.root / "rénamed")
    os.chdir(shop.repo)
    assert column(shop.ask("versions", "src/b.py")["versions"], "sessions") == [[a.id]]
    assert (shop.recalled("port"), shop.ask("lost")["lost"]) == (["Port"], [])
    assert shop.ask("undo", "--last")["files"] == ["src/b.py"]


def test_a_new_repository_does_not_inherit_from_one_that_has_gone(shop, a):
    a.edit("src/b.py", "1", "2")
    shop.shell("git clone -q . ../second; rm -rf .git")
    os.chdir(shop.root / "second")
    assert shop.ask("versions", "src/b.py")["versions"] == []


def test_copies_are_listed_without_the_database(shop, a):
    a.edit("src/b.py", "1", "2")
    a.edit("src/b.py", "2", "3")
    before = set(column(shop.ask("versions", "src/b.py")["versions"], "id"))
    archie.connect.cache_clear()
    shop.shell("rm ../.agentworth/archie.db*")
    assert set(column(shop.ask("versions", "src/b.py")["versions"], "id")) == before


def test_the_overview_has_a_removed_worktrees_loss_and_the_last_follow_ups(shop, a):
    shop.shell("git worktree add -q ../tree")
    away = shop.agent(shop.root / "tree")
    away.write("new.py", "x = 1\n")
    away.stop()
    for text in "Old news", "Test the refunds":
        time.sleep(1.1 * (text != "Old news"))
        shop.run("lease", "finish", shop.lease(), "--summary", "Done", "--follow-up", text)
    assert "loss" not in shop.say()
    shop.outside("git worktree remove --force ../tree")
    said = shop.say()
    assert ("latest loss" in said, "Test the refunds" in said, "Old" in said) == (True, True, False)
    assert len(shop.ask("status")["lost"]) == 1
    assert "now a plain folder" in shop.say("restore")
    assert (shop.root / "tree/new.py").read_text() == "x = 1\n"


# ==== Selection ===================================================================================


# ---- Session changes -----------------------------------------------------------------------------


def test_a_function_that_ends_like_the_one_before_it_is_blamed_whole(shop, a):
    a.edit("src/a.py", "return 10\n", "return 10\n\n\ndef c():\n    return 10\n")
    assert authors(shop, "src/a.py", a=a) == dict.fromkeys([7, 8, 9, 10], "a")


BLOCKS = [
    "\nfunction {0}(x) {{\n  if (!x) {{\n    return\n  }}\n  {0}()\n}}\n",
    "\n@test\ndef {0}():\n    set_up()\n    assert ok\n",
]


@each("seed", seeds(12))
def test_blocks_with_lines_in_common_stay_whole_whoever_adds_or_deletes_them(shop, a, b, seed):
    chance = random.Random(seed)
    form = chance.choice(BLOCKS)
    owners = {"a": a.id, "b": b.id, "p": "outside"}
    names = ["x", "y", "z"]
    deleters = {}

    def blocks(of="abp"):
        there = [
            name for name in names if name[0] in f"xyz{of}" and deleters.get(name, "-") not in of
        ]
        return list(map(form.format, there))

    def is_made_of(text, of):
        """Two who change the same place may come in either order."""
        return sorted(re.findall(r"(?s)\n[f@].*?\n(?=\n|\Z)|.+", text[4:])) == sorted(blocks(of))

    shop.save({"f": "top\n" + "".join(blocks())})
    shop.shell("git add f; git commit -qm f")
    for number, author in enumerate(chance.sample("aabbp", 4)):
        old = text_in(shop, "f")
        if chance.random() < 0.4 and len(deleters) < 2:
            deleters[chance.choice(sorted({*"xyz"} - deleters.keys()))] = author
        else:
            names.insert(chance.randint(0, len(names)), f"{author}{number}")
        new = "top\n" + "".join(blocks())
        if author == "p":
            shop.outside(f"printf '{new}' > f")
        else:
            {"a": a, "b": b}[author].edit("f", old, new)
        prompt(a)
        prompt(b)
    first, second, third = chance.sample("abp", 3)
    if seed % 3 == 1:
        shop.run("undo", owners[chance.choice("ab")])
        shop.run("restore")
    elif seed % 3 == 2:
        shop.outside("git stash -q")
        prompt(a)
        shop.outside("git stash pop -q")
    shop.run("commit", owners[first], "-m", "x")
    assert is_made_of(shop.shell("git show HEAD:f"), first)
    shop.run("undo", owners[second])
    assert is_made_of(text_in(shop, "f"), first + third)


def rewritten(lines, chance):
    """Some lines go and some come, of which many look alike."""
    lines = list(lines)
    for _ in range(3):
        place = chance.randrange(len(lines) + 1)
        new = ["join", "sort", f"word{chance.getrandbits(30)}"]
        lines[place : place + chance.randint(0, 2)] = chance.choices(new, k=chance.randint(0, 3))
    lines.insert(chance.randrange(len(lines) + 1), f"word{chance.getrandbits(30)}")
    return lines


@each("seed", seeds(12))
def test_undos_and_restores_in_a_row_tell_lines_apart_that_look_alike(shop, seed):
    chance = random.Random(seed)
    agents = [shop.agent() for _ in range(3)]
    texts = ["top\nend\n"]
    shop.save({"f": texts[0]})
    shop.shell("git add f; git commit -qm f")
    lines = []
    for agent in agents:
        lines = rewritten(lines, chance)
        texts.append("\n".join(["top", *lines, "end\n"]))
        agent.edit("f", texts[-2], texts[-1])
    stages = [3, 2, 3, 2, 1, 2, 1, 0]
    for before, after in zip(stages, stages[1:]):
        shop.run(*(["undo", agents[after].id] if after < before else ["restore"]))
        assert text_in(shop, "f") == texts[after]


INDENT = "sed -i 's/^    /        /; 1a\\    if ok:' f.py"


@pytest.fixture
def indented(shop, a):
    """A person has put a block around an agent's line. Gives the text before that."""
    shop.save({"f.py": "def f():\n    x = 1\n\n    y = 2\n\n    z = 3\n"})
    shop.shell("git add f.py; git commit -qm f")
    a.edit("f.py", "2", "22")
    a.stop()
    before = text_in(shop, "f.py")
    shop.outside(INDENT)
    return before


def test_the_latest_change_is_undone_though_it_indented_anothers_line(shop, indented):
    shop.run("undo", "outside")
    assert text_in(shop, "f.py") == indented


def test_a_block_is_not_unindented_around_a_line_that_came_since(shop, b, indented):
    b.read("f.py")
    b.edit("f.py", "3", "33")
    assert "f.py:" in shop.refusal("undo", "outside", code=1)


def test_whoever_pops_anothers_lines_and_indents_them_does_not_undo_them(shop, a):
    shop.save({"f.py": "def f():\n    x = 1\n    y = 2\n    z = 3\n"})
    shop.shell("git add f.py; git commit -qm f")
    a.edit("f.py", "2", "22")
    a.bash("git stash -q")
    for command in ["sed -i 's/f()/g()/' f.py", "git stash show -p | git apply -C1", INDENT]:
        shop.outside(command)
        prompt(a)
    shop.run("undo", "outside")
    assert "y = 22" in text_in(shop, "f.py")


@each("command", ["undo A", "commit outside -m x"])
def test_a_line_is_not_parted_from_the_block_indented_around_it(shop, a, indented, command):
    assert "f.py:" in shop.refusal(*command.replace("A", a.id).split(), code=1)


@each("line", ["        log()", "    log()"])
def test_a_block_is_not_unwrapped_around_or_beside_anothers_line(shop, a, b, line):
    a.edit("src/a.py", "    return 1\n", "    if ok:\n        return 1\n")
    b.edit("src/a.py", "return 1\n", f"return 1\n{line}\n")
    assert shop.exit_code("undo", a.id) == 1
    assert shop.exit_code("undo", b.id) == 0
    assert "log" not in text_in(shop, "src/a.py")


@each(("line", "is_its"), [("print(1)", False), ("import os", True), ("", True)])
def test_a_line_added_just_after_an_edit_is_its_own_only_if_formatters_do_that(
    shop, a, line, is_its
):
    a.edit("src/a.py", "10", "20")
    shop.outside(f"sed -i '1i\\{line}' src/a.py" if line else "sed -i 2G src/a.py")
    assert shop.ask("undo", a.id)["unsure"] == ([] if is_its else ["src/a.py"])
    assert changed_in(shop, "git diff") == ([] if is_its else [f"+{line}"])


def test_a_line_of_undone_work_that_a_person_types_again_is_the_persons(shop, a):
    a.edit("src/b.py", "B = 1\n", "import os\nbad(1)\nbad(2)\nB = 1\n")
    a.stop()
    shop.run("undo", "--last")
    shop.outside("sed -i '1i import os' src/b.py")
    assert authors(shop, "src/b.py", a=a) == {1: "outside"}


def test_a_diff_is_one_sessions_patch_on_head(shared, a, b):
    b.write("docs/new é.md", "new\n")
    b.bash("rm src/b.py")
    objects = shared.shell("find .git -type f | sort")
    report = shared.ask("diff", b.id)
    assert shared.shell("find .git -type f | sort") == objects
    assert (report["session"], report["files"]) == (b.id, ["docs/new é.md", "src/a.py", "src/b.py"])
    shared.save({"../b.patch": shared.say("diff", b.id)})
    applied = (
        "git clone -q . ../clone; cd ../clone; git apply --index ../b.patch; git diff --cached"
    )
    assert changed_in(shared, applied) == ["+new", "+    log()", "+    flush()", "-B = 1"]
    assert shared.ask("diff", b.id, "--path", "docs")["files"] == ["docs/new é.md"]
    assert "+# A person" in shared.ask("diff", "outside")["patch"]
    assert "outside" in shared.refusal("diff", "--path", "../x")
    assert "there is no" in shared.refusal("diff", "--path", "typo.py")


def test_a_piped_diff_keeps_bytes_that_are_not_utf_8(world):
    agent = world.agent()
    agent.bash(r"printf 'caf\351\r\n' > l.txt; printf '\0\1' > b.bin")
    wait_for(lambda: len(copies(world)) == 2, "the copies")
    before = tree_of(world)
    diff = shlex.join(command_line(world.archie_path, "diff", agent.id))
    world.shell(f"{diff} > ../x.patch; git clean -fq; git apply ../x.patch")
    assert tree_of(world) == before


def test_a_large_file_is_named_in_a_diff_and_whole_in_a_commit(shop):
    shop.outside(f"truncate -s {archie.HASH_LIMIT + 1} big; echo x > small")
    report = shop.ask("diff", "outside")
    assert (report["files"], report["large"]) == (["big", "small"], ["big"])
    assert "big" not in report["patch"]
    assert "Not shown, being over 8 MB: big" in shop.say("diff", "outside")
    assert "Not put back: big (it is over 4 MB" in shop.say("undo", "outside")
    shop.run("commit", "outside", "-m", "x")
    assert shop.shell("git status --short") == ""


def test_an_undo_takes_only_ones_own_lines(shared, a, b):
    assert shared.ask("undo", a.id)["files"] == ["src/a.py"]
    assert changed_in(shared, "git diff") == ["+    log()", "+    flush()", "+# A person"]
    assert shared.ask("diff", a.id)["files"] == []
    said = a.prompted()
    assert "The user took changes of yours out of src/a.py" in said
    assert "restore" not in said
    shared.run("restore")
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED


def test_a_change_to_anothers_line_ties_the_two(shared, a, b):
    a.edit("src/a.py", "flush()", "flush(True)")
    before = tree_of(shared)
    assert f"src/a.py:4 builds on an uncommitted change by {b.id[:8]}" in shared.refusal(
        "commit", a.id, "-m", "x", code=1
    )
    assert f"src/a.py:4 has since been changed by {a.id[:8]}" in shared.refusal(
        "undo", b.id, code=1
    )
    assert tree_of(shared) == before
    shared.run("undo", a.id)
    assert "flush()" in text_in(shared, "src/a.py")
    shared.run("restore")
    shared.run("commit", b.id, "-m", "b")
    shared.run("commit", a.id, "-m", "a")
    assert changed_in(shared, "git show")[-2:] == ["-    flush()", "+    flush(True)"]


def test_a_rename_ties_the_lines_that_it_carries(shared, a, b):
    mover = shared.agent()
    mover.bash("git mv src/a.py src/c.py")
    assert "src/c.py ties a rename" in shared.refusal("commit", b.id, "-m", "x", code=1)
    shared.run("commit", mover.id, "-m", "move")
    assert "R100" in shared.shell("git show --name-status")
    shared.run("commit", b.id, "-m", "b")
    assert changed_in(shared, "git show") == ["+    log()", "+    flush()"]


def test_a_rename_counts_no_lines_as_removed(shop, a):
    a.bash("git mv src/a.py src/c.py")
    a.edit("src/c.py", "return 1\n", "return 2\n")
    expected = [
        {"path": "src/a.py", "added": 0, "removed": 0},
        {"path": "src/c.py", "added": 1, "removed": 1},
    ]
    assert shop.ask("diff", "--stat")["stat"] == expected
    assert shop.ask("log")["turns"][0]["files"] == expected
    assert column(shop.ask("diff", "--all")["owners"], "removed") == [1]


def test_a_stash_that_is_popped_in_another_worktree_keeps_its_authors(shared, a, b):
    a.stop()
    shared.outside("git stash -q; git worktree add -q ../tree; git -C ../tree stash pop -q")
    a.stop()
    shared.agent(shared.root / "tree").stop()
    assert losses(shared) == []
    os.chdir(shared.root / "tree")
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED


def test_a_file_with_a_twin_is_lost_only_along_with_others(shop, a, b):
    for name, text in ("x", "same"), ("y", "same"), ("w", "same"), ("z", "other"):
        b.write(name, f"{text}\n")
    scripted(a, "rm w")
    assert losses(shop) == []
    scripted(a, "rm x z")
    assert losses(shop) == [["x", "z"]]
    assert shop.ask("restore")["restored"] == ["x", "z"]


def test_ambiguous_lines_are_left_out_and_listed(shared, a, b):
    b.bash("sh -c :; ./x || true", meanwhile=lambda: scripted(a, "sed -i 1iwho src/a.py"))
    report = shared.ask("diff", a.id)
    assert (report["unsure"], "+who" in report["patch"]) == (["src/a.py"], False)
    assert authors(shared, "src/a.py", a=a, b=b)[1] == "ambiguous"


def test_a_mode_is_the_change_of_whoever_set_it(shared, a, b):
    b.bash("chmod +x src/a.py src/b.py")
    assert "mode" not in shared.ask("diff", a.id)["patch"]
    assert shared.ask("diff", b.id)["patch"].count("new mode 100755") == 2
    before = tree_of(shared)
    shared.run("undo", b.id)
    assert shared.shell("git diff --summary") == ""
    shared.run("restore")
    assert tree_of(shared) == before


def test_an_undo_leaves_the_mode_that_another_has_set(shared, a, b):
    b.bash("chmod +x src/a.py")
    assert shared.exit_code("undo", a.id) == 0
    assert shared.shell("stat -c %a src/a.py") == "755\n"


def test_an_undo_brings_an_untracked_script_back_executable(shop, a):
    a.bash("echo x > run; chmod +x run")
    a.fire("UserPromptSubmit", prompt="Tidy up")
    a.bash("rm run")
    assert shop.exit_code("undo", "--last") == 0
    assert shop.shell("stat -c %a run") == "755\n"


def test_an_undo_gives_a_deleted_file_the_line_ends_that_git_would(shop, a):
    shop.outside("git config core.autocrlf true; rm src/b.py; git checkout src/b.py")
    a.bash("rm src/b.py")
    assert shop.exit_code("undo", a.id) == 0
    assert (shop.repo / "src/b.py").read_bytes() == b"B = 1\r\n"


def test_an_undo_keeps_what_a_filter_hides_from_git(shop, a):
    shop.save({".gitattributes": "*.nb filter=strip\n", "x.nb": "one\ntwo\nthree\nout: 1\n"})
    shop.outside("git config filter.strip.clean 'grep -v out:'; git add -A; git commit -qm nb")
    a.edit("x.nb", "one", "ONE")
    assert shop.exit_code("undo", a.id) == 0
    assert text_in(shop, "x.nb") == "one\ntwo\nthree\nout: 1\n"


@each("name", ["src/a.py", "draft.py"])
def test_undoing_a_rename_spares_the_file_that_has_taken_the_old_name(shop, a, b, name):
    a.write("draft.py", FILES["src/a.py"].upper())
    a.fire("UserPromptSubmit", prompt="Rename it")
    a.bash(f"mv {name} moved.py")
    b.write(name, "B's\n")
    before = tree_of(shop)
    assert f"changed by {b.id[:8]}" in shop.refusal("undo", a.id, "--last", code=1)
    assert tree_of(shop) == before


@each("name", ["src/a.py", "draft.py"])
@each("successor", ["echo new > {}", "mv other.py {}"])
def test_a_rename_is_undone_along_with_what_took_the_old_name(shop, a, name, successor):
    a.write("draft.py", FILES["src/a.py"].upper())
    a.write("other.py", "Something else, and of some length.\n")
    before = tree_of(shop)
    a.fire("UserPromptSubmit", prompt="Rename it")
    a.bash(f"mv {name} moved.py")
    a.bash(successor.format(name))
    assert shop.exit_code("undo", a.id, "--last") == 0
    assert tree_of(shop) == before


def test_a_persons_untracked_file_gets_its_name_back(shop, a):
    shop.outside("echo A draft of the person > draft.py")
    a.stop()
    before = tree_of(shop)
    a.bash("mv draft.py moved.py")
    assert "note" not in shop.ask("undo", a.id)
    assert tree_of(shop) == before


def test_undoing_a_rename_over_a_file_gives_both_back(shop, a):
    shop.outside("echo A draft of the person > draft.py")
    a.stop()
    before = tree_of(shop)
    a.bash("mv draft.py src/a.py")
    a.bash("sed s/1/2/ src/b.py > scratch")
    a.bash("mv scratch src/b.py")
    assert shop.ask("undo", a.id)["files"] == ["draft.py", "src/a.py", "src/b.py"]
    assert tree_of(shop) == before


def test_an_edit_just_before_a_prompt_is_of_the_turn_before(shop, a, monkeypatch):
    monkeypatch.setattr(archie, "CLOCK_TICK", 60)
    a.edit("src/b.py", "1", "2")
    a.fire("UserPromptSubmit", prompt="A prompt that was queued")
    assert shop.ask("diff", "--turn", "1")["files"] == ["src/b.py"]


def test_the_tool_acts_for_the_calling_session_only(shared, a, b, run_as):
    assert "which session you are" in use("my_changes", action="undo")
    run_as(b)
    assert "+    log()" in use("my_changes", action="diff")
    assert "message is empty" in use("my_changes", action="commit")
    assert "unknown action" in use("my_changes", action="push")
    assert "No uncommitted" in use("my_changes", action="undo", paths=["docs"])
    assert "Committed" in use("my_changes", action="commit", message="Log")
    assert changed_in(shared, "git show") == ["+    log()", "+    flush()"]
    assert re.match(f"deny.*made by {b.id[:8]}", hears(a, "git commit --amend"))


def test_denials_offer_undo_and_commit_that_work_as_written(shared, a, b):
    b.fire("UserPromptSubmit", prompt="Go on")
    a.write("docs/new.md", "new\n")
    message = "\"$(cat <<'EOF'\nReturn two\n\nMore\nEOF\n)\""
    [commit] = re.findall("run `(.*?)`", hears(a, f"git add -A && git commit -m {message}"))
    shared.shell(f"cd docs; {commit}")
    assert (
        shared.shell("git show --format=%s --name-only") == "Return two\n\ndocs/new.md\nsrc/a.py\n"
    )
    [undo] = re.findall("run `(.*?)`", hears(b, "git checkout -- src/a.py"))
    shared.shell(undo)
    assert changed_in(shared, "git diff") == ["+# A person"]
    codex = Agent(shared, harness="codex")
    codex.bash("echo c >> src/a.py")
    assert 'my_changes with {"action": "undo"' in hears(codex, "git restore src")


def test_a_subagent_is_not_offered_its_siblings_lines(shop, a):
    first, second = a.subagent(), a.subagent()
    first.edit("src/a.py", "return 1\n", "return 2\n")
    second.edit("src/a.py", "10", "20")
    assert re.fullmatch("deny[^`]*", hears(first, "git restore src/a.py"))


# ---- Selecting turns -----------------------------------------------------------------------------


@pytest.fixture
def three_turns(shop, a):
    a.edit("src/b.py", "B = 1\n", "B = 1\nONE = 1\n")
    prompt(a, "Use the shell")
    a.bash("echo 'TWO = 2' >> src/b.py; echo new > new.txt; rm docs/notes.md")
    prompt(a, "Change it")
    a.edit("src/b.py", "TWO = 2", "TWO = 22")
    a.stop()
    shop.outside("sed -i '1i # mine' src/b.py")
    return shop


def test_prompts_are_taken_back_one_by_one_and_a_persons_line_stays(three_turns):
    assert 'turn 3: "Change it"' in three_turns.say("undo", "--last")
    assert text_in(three_turns, "src/b.py") == "# mine\nB = 1\nONE = 1\nTWO = 2\n"
    assert three_turns.ask("undo", "--last")["prompts"] == [{"turn": 2, "prompt": "Use the shell"}]
    assert text_in(three_turns, "src/b.py") == "# mine\nB = 1\nONE = 1\n"
    assert three_turns.shell("git status --short") == " M src/b.py\n"
    assert three_turns.ask("status")["lost"] == []


def test_a_turn_that_a_later_one_built_on_is_undone_only_with_it(three_turns):
    assert re.search("its turn 3.*--from 2", three_turns.refusal("undo", "--turn", "2", code=1))
    assert three_turns.ask("undo", "--from", "2")["files"] == [
        "docs/notes.md",
        "new.txt",
        "src/b.py",
    ]
    assert text_in(three_turns, "src/b.py") == "# mine\nB = 1\nONE = 1\n"


def test_one_turn_is_shown_counted_and_committed(three_turns, a):
    assert column(three_turns.ask("log")["turns"], "turn") == [1, 2, 3]
    stat = three_turns.ask("diff", "--turn", "1", "--stat")["stat"]
    assert stat == [{"path": "src/b.py", "added": 1, "removed": 0}]
    assert "builds on" in three_turns.refusal("commit", "--last", "-m", "x", code=1)
    commit = three_turns.ask("commit", "--turn", "1", "-m", "x")["commit"]
    assert three_turns.shell("git show HEAD:src/b.py") == "B = 1\nONE = 1\n"
    code, said = three_turns.run("undo", "--turn", "1")
    assert code == 1
    assert f"has been committed, in {commit[:10]}" in said


@each(
    "second",
    [
        "rm made.sh",
        "sed -i /ONE/d src/b.py",
        "printf 'B = 1\\n' > src/b.py",
        "mv made.sh moved.sh",
        "git mv src lib",
        "chmod +x src/b.py",
        "chmod +x plain.sh",
    ],
)
@each("has_company", [False, True])
def test_an_undone_turn_leaves_the_uncommitted_work_before_it(shop, a, second, has_company):
    a.bash("echo ONE >> src/b.py; echo made > made.sh; chmod +x made.sh; echo x > plain.sh")
    prompt(a)
    before = entries_of(shop.repo)
    a.bash(second)
    a.stop()
    if has_company:
        shop.outside("sed -i '1i # mine' */b.py")
        mode, text = before["src/b.py"]
        before["src/b.py"] = mode, b"# mine\n" + text
    assert shop.ask("undo", "--last")["prompts"][0]["turn"] == 2
    assert entries_of(shop.repo) == before


@pytest.fixture(params=["echo debug >> src/a.py", "echo debug > scratch.txt"])
def cleaned_up(shop, a, request):
    """The tree before each of three turns, of which the last takes out what the second brought."""
    trees = []
    clean_up = "rm -f scratch.txt; sed -i /debug/d src/a.py"
    for command in ["echo ONE >> src/b.py", request.param, clean_up]:
        trees.append(entries_of(shop.repo))
        a.bash(command)
        prompt(a)
    return trees


def test_a_clean_up_is_undone_once_and_then_the_turns_before_it(shop, cleaned_up):
    for turn in (3, 2, 1):
        assert last_undone(shop) == [turn]
        assert entries_of(shop.repo) == cleaned_up[turn - 1]
    assert last_undone(shop) == []


def test_a_clean_up_that_was_undone_with_its_cause_is_passed_over(shop, cleaned_up):
    shop.run("undo", "--from", "2")
    assert last_undone(shop) == [1]


@each("after", ["", "; git checkout -q main"])
def test_undo_passes_over_a_clean_up_once_the_earlier_work_is_committed(shop, cleaned_up, after):
    shop.outside(f"git checkout -qb topic; git commit -qam x {after}")
    shop.run("undo", "--last")
    assert shop.shell("git status -s") == ""


def test_undo_does_not_pass_over_a_clean_up_while_earlier_work_is_uncommitted(shop, cleaned_up):
    shop.outside("git commit -q --allow-empty -m x")
    assert last_undone(shop) == [3]


@each(
    ("first", "second"),
    [
        ("sed -i s/1$/2/ src/a.py", "sed -i /def.b/d src/a.py"),
        ("sed -i s/1$/2/ src/a.py", "sed -i /def.b/d src/a.py; echo x >> src/b.py"),
        ("sed -i '1a log()' src/a.py", "sed -i '$a log()' src/a.py"),
        ("sed -i '1a log()' src/a.py", "sed -i /log/d src/a.py"),
        ("sed -i '1i @test\\none()\\n' src/a.py", "sed -i '1i @test\\ntwo()\\n' src/a.py"),
        ("echo x >> src/b.py", "sed -i '1{h;d};2G' src/a.py"),
        ("echo x >> src/b.py", "echo y >> src/a.py\nrm src/a.py"),
        ("echo x >> src/b.py", "echo y >> src/a.py\nmv src/a.py c.py"),
        ("echo x >> src/b.py", "mv src/b.py c.py"),
        ("mv src/b.py c.py", "mv c.py src/b.py"),
        ("mv src/b.py c.py", "cp c.py d.py"),
        ("mv src/b.py c.py", "echo 'B = 1' > src/b.py"),
        ("echo x > x", "mv src/b.py c.py\necho 'B = 1' > src/b.py"),
        ("cp src/b.py c.py", "mv src/b.py d.py"),
        ("mv src/b.py c.py\nmv c.py src/b.py; echo x > x", "mv src/b.py d.py"),
        ("rm src/b.py\necho 'B = 1' > src/b.py; echo x > x", "mv src/b.py d.py"),
        ("echo x > scratch.txt", "rm scratch.txt; echo x >> src/b.py"),
        ("touch scratch.txt", "rm scratch.txt; echo x >> src/b.py"),
    ],
)
def test_each_undo_goes_one_prompt_back_and_each_restore_one_on(shop, a, first, second):
    trees = [entries_of(shop.repo)]
    for commands in (first, second):
        for command in commands.splitlines():
            a.bash(command)
        prompt(a)
        trees.append(entries_of(shop.repo))
    for command, place in zip(["undo --last"] * 3 + ["restore"] * 2, [1, 0, 0, 1, 2]):
        assert shop.exit_code(*command.split()) == 0
        assert entries_of(shop.repo) == trees[place]
    assert "archie" not in column(shop.ask("lost")["lost"], "how")


def test_a_prompt_that_puts_back_what_the_last_took_out_is_undone_and_redone_by_itself(shop, a):
    trees = [entries_of(shop.repo)]
    for old, new in [
        ("10", "20"),
        ("def a():\n    return 1\n", ""),
        ("\n", "def a():\n    return 1\n\n"),
    ]:
        a.edit("src/a.py", old, new)
        prompt(a)
        trees.append(entries_of(shop.repo))
    place = 3
    for step in (-1, -1, 1, 1, -1, -1, -1):
        shop.run(*(["restore"] if step > 0 else ["undo", "--last"]))
        place += step
        assert entries_of(shop.repo) == trees[place]


def test_a_committed_line_that_was_deleted_and_typed_again_does_not_come_back_twice(shop, a, b):
    a.edit("src/a.py", "def b():\n    return 10\n", "")
    b.edit("src/a.py", "return 1\n\n\n", "return 1\n\n\ndef b():\n")
    assert "has since been changed" in shop.refusal("undo", a.id, code=1)
    shop.ask("undo", a.id, "--together")
    assert text_in(shop, "src/a.py") == FILES["src/a.py"]


def test_a_copy_of_a_file_that_has_just_come_back_is_no_rename(shop, a):
    a.bash("rm src/b.py")
    shop.run("undo", "--last")
    prompt(a)
    a.bash("cp src/b.py c.py")
    assert shop.ask("undo", "--last")["files"] == ["c.py"]


@each("selector", [["--last"], []])
@each("source", [".env", "build/notes", "../notes"])
def test_a_file_that_was_moved_into_gits_sight_is_not_deleted(shop, source, selector):
    shop.outside(f"mkdir build; echo .env >> .git/info/exclude; echo mine > {source}")
    shop.agent().bash(f"mv {source} notes.txt")
    if source == "../notes":
        assert "outside the checkout" in shop.refusal("undo", *selector, code=1)
        assert text_in(shop, "notes.txt") == "mine\n"
    else:
        shop.run("undo", *selector)
        assert shop.shell(f"cat {source}; git status -s") == "mine\n"


def test_a_file_is_not_moved_back_over_one_that_git_ignores(shop):
    shop.outside("echo local >> .git/info/exclude; echo old > local")
    shop.agent().bash("mv local notes.txt")
    shop.outside("echo new > local")
    assert "where another file is now" in shop.refusal("undo", code=1)
    assert shop.shell("cat local notes.txt") == "new\nold\n"


@each("draft", ["draft", "../draft"])
def test_undoing_a_draft_that_was_moved_into_place_spares_its_successor(shop, a, draft):
    a.write(draft, "mine\n")
    a.bash(f"mv {draft} notes.txt")
    a.stop()
    shop.outside(f"echo another > {draft}")
    shop.run("undo", a.id)
    assert shop.shell(f"cat {draft}") == "another\n"
    assert not (shop.repo / "notes.txt").exists()


def test_a_turn_that_edited_a_conflict_is_not_passed_over(shop, a):
    shop.shell("git checkout -qb topic; echo T > src/b.py; git commit -qam t; git checkout -q main")
    shop.outside("echo M > src/b.py; git commit -qam m; git merge -q topic || true")
    a.edit("src/a.py", "10", "20")
    prompt(a)
    a.read("src/b.py")
    a.write("src/b.py", "Both\n")
    assert "src/b.py, where git reports a conflict" in shop.refusal("undo", "--last", code=1)
    assert shop.ask("diff")["unsure"] == ["src/b.py"]
    assert shop.ask("undo", "--turn", "1")["files"] == ["src/a.py"]


def test_what_a_stopped_merge_has_brought_in_is_not_undone(shop, a):
    shop.shell("git checkout -qb topic; echo T > src/b.py; echo V = 1 > m.py; git add .")
    shop.outside("git commit -qm t; git checkout -q main; echo M > src/b.py; git commit -qam m")
    a.write("undone.py", "V = 1\n")
    a.stop()
    shop.ask("undo", "--last")
    shop.outside("git merge -q topic || true")
    assert "a merge is in progress here, and has staged m.py" in shop.refusal("undo", a.id, code=1)
    assert text_in(shop, "m.py") == "V = 1\n"


def test_a_turn_that_typed_a_persons_change_away_gives_it_back_when_undone(shop, a):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    a.read("src/a.py")
    shop.outside("sed -i s/10/20/ src/a.py")
    a.edit("src/a.py", "20", "10")
    shop.ask("undo", "--last")
    assert text_in(shop, "src/a.py") == FILES["src/a.py"].replace("10", "20")


def test_a_loss_stands_again_if_the_undo_that_mended_it_is_restored(shop):
    shop.save({"idea.txt": "mine\n"})
    scripted(shop.agent(), "rm idea.txt")
    [loss] = shop.ask("status")["lost"]
    shop.run("undo", "--last")
    assert shop.ask("status")["lost"] == []
    shop.run("restore")
    assert shop.ask("status")["lost"] == [loss]
    shop.run("restore", "idea.txt")
    assert text_in(shop, "idea.txt") == "mine\n"


def test_an_undo_says_what_stays_staged(shop, a):
    a.bash("git mv src/b.py src/c.py")
    assert "in src/b.py, src/c.py are still staged" in shop.say("undo", "--last")


def test_the_last_prompt_is_found_after_a_clear(three_turns, a, run_as):
    successor = cleared(a)
    assert three_turns.ask("undo", "--last")["session"] == a.id
    run_as(successor)
    assert three_turns.ask("undo", "--last")["others"][0] in (a.id, "outside")
    assert "TWO" in text_in(three_turns, "src/b.py")


def test_an_agent_takes_its_own_turns_back(three_turns, a, run_as):
    prompt(a, "Undo that, and the one before")
    run_as(a)
    assert "+ONE" in use("my_changes", action="diff", turn=1)
    assert "turn 3" in use("my_changes", action="undo", turn="last")
    assert "turn 2" in use("my_changes", action="undo", turn="last")
    assert text_in(three_turns, "src/b.py") == "# mine\nB = 1\nONE = 1\n"
    assert use("my_changes", action="undo", turn="first").startswith("Error: turn takes")


def test_one_subagents_changes_are_selected(shop, a):
    first, second = a.subagent(), a.subagent()
    first.edit("src/a.py", "return 1\n", "return 2\n")
    second.edit("src/a.py", "10", "20")
    assert shop.sessions()[0]["subagents"] == [each.extra["agent_id"] for each in (first, second)]
    shop.run("undo", "--subagent", first.extra["agent_id"][:8])
    assert changed_in(shop, "git diff") == ["-    return 10", "+    return 20"]
    assert shop.say("diff", "--all").endswith(f"with --subagent {second.extra['agent_id']}\n")


@each(
    ("flags", "cause"),
    [
        ("--turn 4", "has had 3 turns"),
        ("--from 0", "no turn 0"),
        ("--turn 1 --last", "only one of"),
        ("outside --last", "no turns"),
        ("--subagent x", "it has had none"),
    ],
)
def test_a_selector_that_names_nothing_is_refused(three_turns, flags, cause):
    assert cause in three_turns.refusal("undo", *flags.split())


def test_everyone_with_uncommitted_work_is_listed(three_turns, a):
    three_turns.shell("git worktree add -q ../tree")
    b = three_turns.agent(three_turns.root / "tree")
    b.edit("src/b.py", "1", "2")
    keys = ("session", "files", "added", "removed")
    assert [[row[key] for key in keys] for row in three_turns.ask("diff", "--all")["owners"]] == [
        ["outside", ["src/b.py"], 1, 0],
        [a.id, ["docs/notes.md", "new.txt", "src/b.py"], 3, 1],
        [b.id, ["src/b.py"], 1, 1],
    ]


@each("seed", seeds(5))
def test_undoing_turns_leaves_what_a_day_without_them_would(seed):
    assert turn_day.one_day(seed) in ("undone", "refused")


# ---- Last turns ----------------------------------------------------------------------------------


def test_the_last_prompt_is_the_latest_in_the_checkout_whichever_session_had_it(shop, a):
    a.write("idle.txt", "x\n")
    a.stop()
    newest = shop.agent()
    newest.write("quit.txt", "x\n")
    asked = cleared(newest)
    asked.read("src/a.py")
    assert [shop.ask("undo", "--last")["files"] for _ in range(3)] == [
        ["quit.txt"],
        ["idle.txt"],
        [],
    ]


def test_a_session_that_started_elsewhere_is_found_where_it_wrote(shop):
    shop.shell("git init -q ../other")
    visitor = shop.agent(shop.root / "other")
    visitor.edit("../repo/src/b.py", "1", "2")
    assert column(shop.ask("log")["turns"], "session") == [visitor.id]
    assert shop.ask("undo", "--last")["files"] == ["src/b.py"]


@each(
    ("command", "why"),
    [
        ("echo x >> src/a.py; git commit -qm x src/a.py", "has been committed"),
        ("echo x >> local.yml", "git ignores it"),
        ("sh ../script.sh", "git ignores it"),
        ("echo KEY=1 > id_rsa", "may hold secrets"),
        ("git stash -q", "`git stash` changed it"),
        ("echo x > ../out.txt", "outside this checkout"),
    ],
)
def test_a_last_prompt_that_cannot_be_undone_is_not_passed_over(shop, command, why):
    shop.save({"../script.sh": "rm local.yml", "local.yml": "mine\n"})
    shop.outside("echo local.yml >> .git/info/exclude; echo mine >> docs/notes.md")
    agent = shop.agent()
    agent.write("first.txt", "x\n")
    prompt(agent)
    agent.bash(command)
    code, said = shop.run("undo", "--last")
    assert (code, why in said, text_in(shop, "first.txt")) == (1, True, "x\n")
    shop.shell(re.findall("before it.*`(.*?)`", said)[0])
    assert not (shop.repo / "first.txt").exists()


@each("command", ["sed -i 's/$/\\r/' src/b.py", "sh ../script.sh"])
def test_a_prompt_that_changed_only_line_ends_is_undone(shop, a, command):
    shop.save({"../script.sh": "sed -i 's/$/\\r/' src/b.py"})
    a.write("first.txt", "x\n")
    prompt(a)
    a.bash(command)
    assert shop.ask("undo", "--last")["files"] == ["src/b.py"]
    assert (shop.repo / "src/b.py").read_bytes() == b"B = 1\n"


def test_an_undo_names_all_that_it_leaves_and_the_next_goes_on_to_the_prompt_before(shop):
    shop.save({"local.yml": "1\n", ".env": "A=1\n", "data/dev.db": b"\0", "data/log.tmp": "1"})
    shop.outside("printf 'local.yml\\n.env\\ndata/\\n' >> .git/info/exclude")
    agent = shop.agent()
    agent.write("first.txt", "x\n")
    prompt(agent)
    for name in "local.yml", ".env", "src/b.py":
        agent.edit(name, "1", "2")
    scripted(agent, "rm data/dev.db; echo 2 > data/log.tmp")
    agent.bash("rm -f nothing; echo x > ../outside")
    report = shop.ask("undo", "--last")
    left = [".env", str(shop.root / "outside"), "data/dev.db", "local.yml"]
    assert (report["files"], column(report["left"], "path")) == (["src/b.py"], left)
    assert shop.ask("undo", "--last")["files"] == ["first.txt"]


def test_a_prompt_that_could_not_be_recorded_is_told_of_and_not_passed_over(shop, a, monkeypatch):
    a.write("first.txt", "x\n")
    a.stop()

    def full(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(archie, "append_event", full)
        a.fire("UserPromptSubmit", prompt="Unrecorded")
    told = [shop.run_hooks(a, a.payload("Stop"), only_guard=True)[0] for _ in range(2)]
    assert ["Nothing is being recorded" in each for each in told] == [True, False]
    assert "--turn 1` undoes the last known one" in shop.refusal("undo", "--last", code=1)


def test_each_commit_belongs_to_the_turn_whose_changes_it_holds(shop, a):
    for word in "one", "two", "three":
        a.bash(f"echo {word} >> src/b.py")
        prompt(a)
    commits = [shop.ask("commit", "--turn", turn, "-m", "x")["commit"] for turn in "123"]
    for turn, commit in enumerate(commits, 1):
        assert shop.ask("undo", "--turn", str(turn))["committed"] == [commit]
    assert column(shop.ask("log")["turns"], "commits") == [*([each] for each in commits), []]


@each(("tool", "is_its"), [("add_cell", True), ("get_cell", False)])
@each("argument", ["notebook_path", "notebook"])
def test_a_tool_that_is_handed_a_file_may_write_it_unless_it_reads(shop, a, tool, is_its, argument):
    act = functools.partial(shop.shell, "echo cell >> src/b.py")
    a.tool(f"mcp__jupyter__{tool}", {argument: "src/b.py"}, act)
    assert shop.ask("diff", a.id)["files"] == ["src/b.py"] * is_its


def test_a_prompt_is_labelled_across_its_lines(shop, a):
    prompt(a, "Here is the failure:\n\n  KeyError in parse\npassword=hunter22")
    assert (
        shop.ask("log")["turns"][1]["prompt"]
        == "Here is the failure: KeyError in parse password=***"
    )


def random_day(shop, chance):
    """Several sessions and a person change files, and commit. Gives the tree and time at each stop,
    and the tree from before the last prompt."""
    shop.outside("echo '*.local' >> .git/info/exclude; echo 1 > x.local")
    agents = [shop.agent(), shop.agent()]
    for agent in agents:
        agent.stop()
    stops = []
    for turn in range(5):
        if chance.random() < 0.5:
            shop.outside(f"echo person{turn} >> docs/notes.md")
        agent = chance.choice(agents)
        agent.fire("UserPromptSubmit", prompt=f"Task {turn}")
        before = tree_of(shop)
        for step in range(chance.randint(1, 3)):
            there = [
                name for name in ("src/a.py", "src/b.py", "x.local", "f0") if os.path.exists(name)
            ]
            name = chance.choice([*there, f"f{turn}"])
            lines = [f"echo w{turn}{step} >> {name}"] * 4 + ["git add -A; git commit -qm x || true"]
            lines += [f"rm {name}", f"mv {name} moved{turn}{step}"] if name in there else []
            line = chance.choice(lines)
            scripted(agent, line) if "git" not in line and chance.random() < 0.4 else agent.bash(
                line
            )
        agent.stop()
        stops.append((time.time(), tree_of(shop)))
        shop.tick()
    return stops, before


@each("seed", seeds(10))
def test_after_undoing_the_last_prompt_each_of_its_files_is_as_before_or_named(shop, seed):
    stops, before = random_day(shop, random.Random(seed))
    after = tree_of(shop)
    if after == before:
        return
    report = shop.ask("undo", "--last")
    left = {str(shop.repo / each["path"]) for each in report["left"]}
    now = tree_of(shop)
    for path in {*before, *after, *now}:
        is_changed = before.get(path) != after.get(path)
        assert now.get(path) == before.get(path) or (is_changed and path in left), (path, report)


@each("seed", seeds(5))
def test_the_tree_of_any_stop_comes_back_and_a_restore_takes_that_back(shop, seed):
    stops, _ = random_day(shop, random.Random(seed))
    latest = tree_of(shop)
    state = shop.shell("git rev-parse HEAD; git ls-files -s")
    for at, tree in stops:
        report = shop.ask("restore", "--at", datetime.fromtimestamp(at).isoformat())
        now = tree_of(shop)
        differing = {path for path in {*tree, *now} if tree.get(path) != now.get(path)}
        assert differing == {str(shop.repo / each["path"]) for each in report["left"]}
        assert all(
            each["why"] == archie.IGNORED or "moved" in each["path"] for each in report["left"]
        )
        if report["restored"]:
            shop.ask("restore")
        assert (tree_of(shop), shop.shell("git rev-parse HEAD; git ls-files -s")) == (latest, state)


def test_a_persons_deletion_between_a_rename_and_a_removal_is_not_undone_in_silence(shop, a):
    a.bash("mv src/a.py src/c.py")
    prompt(a)
    shop.outside("sed -i /10/d src/c.py")
    prompt(a)
    a.bash("rm src/c.py")
    assert "by no known agent" in shop.refusal("undo", "--from", "1", code=1)
    assert shop.ask("undo", "--from", "1", "--together")["files"] == ["src/a.py"]


def test_a_committed_prompt_is_not_half_undone(shop, a):
    a.write("one.txt", "1\n")
    prompt(a)
    a.write("two.txt", "2\n")
    a.bash("rm one.txt")
    a.stop()
    shop.outside("git add -A; git commit -qm all")
    assert shop.exit_code("undo", "--last") == 1
    assert shop.shell("git status -s") == ""
    assert shop.ask("undo", a.id, "--turn", "2")["files"] == ["one.txt"]


@each("mover", ["mv", "git mv"])
def test_undoing_a_folders_move_keeps_a_persons_mode_and_names_what_git_ignores(shop, mover):
    shop.outside("chmod +x src/b.py; mkdir src/build; echo x > src/build/x.o")
    agent = shop.agent()
    agent.bash(f"{mover} src lib")
    agent.stop()
    assert column(shop.ask("undo", "--last")["left"], "path") == ["lib/build/"]
    assert os.access(shop.repo / "src/b.py", os.X_OK)


def test_a_version_that_is_brought_back_keeps_its_author(shop, a):
    a.write("one.txt", "1\n")
    shop.run("undo", a.id)
    shop.run("restore")
    assert column(shop.ask("versions", "one.txt")["versions"], "sessions") == [[a.id]]


@each("part", ["--path", "--subagent"])
def test_a_prompt_of_which_only_a_part_was_undone_is_not_passed_over(shop, a, part):
    a.write("first.txt", "x\n")
    prompt(a)
    helper = a.subagent()
    helper.edit("src/b.py", "1", "2")
    a.bash("echo KEY=1 > id_rsa")
    value = "src/b.py" if part == "--path" else helper.extra["agent_id"]
    assert shop.ask("undo", "--turn", "2", part, value)["files"] == ["src/b.py"]
    code, said = shop.run("undo", "--last")
    assert code == 1
    assert re.match("Nothing by .* was undone", said)
    assert text_in(shop, "first.txt") == "x\n"


def test_a_clean_up_that_was_undone_and_restored_can_be_undone_again(shop, cleaned_up):
    shop.ask("undo", "--last")
    shop.ask("restore")
    assert last_undone(shop) == [3]
    assert entries_of(shop.repo) == cleaned_up[2]


def test_a_gap_in_the_record_bars_only_the_undo_of_a_last_prompt_that_began_before_it(shop, a):
    gap = Path(archie.gap_marker_path(str(shop.repo)))
    gap.touch()
    assert shop.refusal("undo", "--last", code=1).endswith("is not known; use git\n")
    a.write("first.txt", "x\n")
    assert shop.ask("undo", "--turn", "1")["files"] == ["first.txt"]
    prompt(a)
    a.write("second.txt", "y\n")
    assert shop.ask("undo", "--last")["files"] == ["second.txt"]


def test_an_undo_of_a_numbered_turn_does_not_offer_the_prompt_before_it(shop, a):
    a.write("first.txt", "x\n")
    prompt(a)
    a.bash("echo KEY=1 > id_rsa")
    assert "the prompt before it" in shop.say("undo", "--last")
    assert "the prompt before it" not in shop.say("undo", "--turn", "2")


def test_a_committed_clean_up_is_called_committed_though_a_person_has_built_on_it(shop, a):
    a.write("one.txt", "1\n")
    prompt(a)
    a.write("two.txt", "2\n")
    a.bash("rm one.txt")
    a.stop()
    shop.outside("git add -A; git commit -qm all; echo mine > one.txt")
    code, said = shop.run("undo", "--last")
    assert (code, "has been committed" in said) == (1, True)
    assert text_in(shop, "one.txt") == "mine\n"


def test_an_undo_says_in_which_other_checkout_the_last_prompt_has_its_changes(shop, a):
    shop.shell("git worktree add -q ../other")
    a.edit("../other/src/b.py", "1", "2")
    a.bash("echo KEY=1 > id_rsa")
    said = shop.say("undo", "--last")
    assert said.startswith("Nothing in this checkout is by")
    assert re.search("uncommitted changes in .*other; run this there", said)


# ---- Sweeps --------------------------------------------------------------------------------------


@pytest.fixture
def sweeps(monkeypatch):
    """Lets any turn be a sweep. The list gets the number of files that each undo takes for one."""
    sizes = []
    plan = archie.plan_sweep_undo
    monkeypatch.setattr(archie, "SWEEP_SIZE", 1)
    monkeypatch.setattr(
        archie, "plan_sweep_undo", lambda *args: sizes.append(len(args[0])) or plan(*args)
    )
    return sizes


def files_and_modes(shop):
    paths = [path for path in shop.repo.rglob("*") if path.is_file() and ".git" not in path.parts]
    return {path: (path.read_bytes(), path.stat().st_mode) for path in paths}


@each(
    ("command", "size"),
    [("mv src lib", 4), ("git mv src lib", 4), ("sed -i s/1/2/ src/*.py", 2), ("rm -r src", 2)],
)
def test_a_sweep_is_undone_and_restored_without_a_replay(shop, sweeps, command, size):
    shop.shell("chmod 700 src/a.py; git commit -qam mode")
    before = files_and_modes(shop)
    shop.agent().bash(command)
    after = files_and_modes(shop)
    assert shop.exit_code("undo", "--last") == 0
    assert (files_and_modes(shop), sweeps) == (before, [size])
    assert shop.exit_code("restore") == 0
    assert files_and_modes(shop) == after


@each("failing", ["", "link", "record_sightings"])
def test_an_undone_move_moves_the_same_files_back_or_none(shop, sweeps, monkeypatch, failing):
    def fail_once_moved(*args):
        if failing == "link" or (shop.repo / "src/a.py").exists():
            raise OSError(28, "No space left on device")

    shop.shell("ln src/a.py ../second-name")
    shop.agent().bash("mv src lib")
    moved = entries_of(shop.repo)
    if failing:
        monkeypatch.setattr(os if failing == "link" else archie, failing, fail_once_moved)
    said = shop.say("undo", "--last")
    if failing == "record_sightings":
        assert "nothing was changed" in said
        assert entries_of(shop.repo) == moved
    else:
        assert shop.shell("git status -s") == ""
        assert os.path.samefile("src/a.py", "../second-name") == (not failing)


@each(
    ("earlier", "later"),
    [
        ("echo mine >> src/b.py", ":"),
        ("echo mine > src/new.py", ":"),
        ("echo /src/own > .git/info/exclude; echo mine > src/own", ":"),
        (":", "echo mine >> lib/b.py"),
    ],
)
def test_a_turn_that_moves_a_persons_work_is_no_sweep(shop, sweeps, earlier, later):
    shop.outside(earlier)
    agent = shop.agent()
    agent.bash("mv src lib")
    agent.stop()
    shop.outside(later)
    assert shop.exit_code("undo", "--last") == 0
    assert sweeps == [0]
    assert shop.shell("cat src/*").count("mine") == 1


@each("command", ["mv src lib", "sh ../move.sh"])
def test_a_moved_folder_is_undone_while_its_snapshot_is_still_due(shop, monkeypatch, command):
    shop.save({"../move.sh": "mv src lib"})
    time.sleep(2 * archie.SLACK)
    agent = shop.agent()
    monkeypatch.setattr(archie.SnapshotQueue, "serve", lambda queue: None)
    if command.startswith("mv"):
        monkeypatch.setattr(archie.SnapshotQueue, "ask", lambda queue, cause: None)
    agent.bash(command)
    assert shop.exit_code("undo", "--last") == 0
    assert shop.shell("git status -s") == ""


# ---- Patches -------------------------------------------------------------------------------------


def lines(words):
    """A text with a line for each word. A dot stands for a space."""
    return "".join(f"{word.replace('.', ' ')}\n" for word in words.split()).encode()


@each(
    ("before", "after", "later", "without"),
    [
        ("a b", "A b", "A B", "a B"),  # neighbours
        ("a", "a b", "a b c", "a c"),
        ("a b c", "a c", "a X c", "a b X c"),
        ("a", "a b c d", "a b d", "a"),  # one of its lines is gone already
        ("a", "a b", "a", "a"),
        ("f .x g .y", "f .x", "f .x .z", "f .x .z g .y"),
        ("@d f", "f", "g f", "g @d f"),
        ("f(a) .x .y", "f(b) .x .y", "f(b) .x .y .z", "f(a) .x .y .z"),
        ("[a] x [b] y", "[a] x", "[a] x z", "[a] x z [b] y"),
        ("a", "A", "AA", None),
        ("[a] x", "[a] x [b] y", "[a] x [b] y z", None),
        ("for .x", "for .x if .y", "for .x if .y else .z", None),
        ("a", "a b c", "a b X c", None),
        ("a b c", "a b X c", "a", None),  # its line went with the lines around it
        ("x=1 y", "y", "x=2 y", None),
        ("a", "a f .x", "a f .x .z", None),
        ("f .x g .y", "f .x h .w g .y", "f .x h .w .z g .y", None),
        ("g", "f g", "@d f g", None),
        ("f .x", "h .y", "h .y .z", None),
        ("a b c d", "b c d a", "b c d a X", None),  # beside a moved line
        ("a b c d", "a X b c d", "a b c d X", None),
        ("f .x", "f .if ..x", "f .if ..x .y", None),  # beside an indented one
        ("p .1 .2 .3 q .1 .2 .3", "q .1 .2 .3 p .1 .2 .3", "q .1 .2 .X .3 p .1 .2 .3", None),
    ],
)
def test_a_patch_comes_out_from_under_a_later_change_or_collides(before, after, later, without):
    merged = archie.without_patch(*map(lines, (before, after, later)))
    assert (None if merged.collision else merged.data) == (without and lines(without))


@each(
    ("before", "after", "later", "without"),
    [
        (b"a\r\nb\r\n", b"A\r\nb\r\n", b"A\r\nB\r\n", b"a\r\nB\r\n"),
        (b"a\r\nb\r\n", b"A\nb\n", b"A\nB\n", b"a\r\nB\r\n"),
        (archie.BOM + b"a\nb\n", b"A\nb\n", b"A\nB\n", archie.BOM + b"a\nB\n"),
        (b"a\nb", b"a\nb\nc\n", b"A\nb\nc\n", b"A\nb"),
        (b"a\nb", b"a\nb\nc\n", b"a\nb\nc\nd\n", b"a\nb\nd\n"),
    ],
)
def test_a_patch_takes_its_line_ends_and_bom_with_it(before, after, later, without):
    assert archie.without_patch(before, after, later).data == without


@each("seed", seeds(10))
def test_functions_that_are_moved_wrapped_renamed_and_deleted_go_in_and_out_whole(seed):
    assert not function_day.one_day(seed)["wrong"]


def test_a_line_between_two_turns_lines_comes_apart_from_both(shop, a, b):
    a.edit("src/b.py", "1\n", "1\nimport a\n")
    prompt(a)
    a.edit("src/b.py", "import a\n", "import a\nimport c\n")
    b.edit("src/b.py", "import c", "import b\nimport c")
    shop.ask("undo", a.id)
    assert text_in(shop, "src/b.py") == "B = 1\nimport b\n"


@each(("command", "keys"), [("undo A", "xb"), ("commit B -m x", "xb"), ("commit A -m x", "xa")])
def test_two_keys_that_are_added_to_json_come_apart_with_their_commas(shop, a, b, command, keys):
    def manifest(keys):
        return json.dumps({"needs": dict.fromkeys(keys, "1"), "none": {}}, indent=2) + "\n"

    tracked(shop, package_json=manifest("x"))
    for agent, text in (a, manifest("xa")), (b, manifest("xab")):
        scripted(agent, f"printf %s '{text}' > package.json")
    shop.ask(*with_ids(command, a, b))
    place = "cat " if "undo" in command else "git show HEAD:"
    assert shop.shell(f"{place}package.json") == manifest(keys)


def test_a_change_passes_through_a_formatters_but_not_through_an_indentation(shop, a, b):
    tracked(shop, m_py="x = ['a']\nif x:\n  y = 1\n")
    a.bash("""sed -i "s/'/\\"/g; s/^  /    /" m.py""")
    b.edit("m.py", '"a"', '"b"')
    shop.ask("commit", b.id, "-m", "x")
    assert changed_in(shop, "git show") == ["-x = ['a']", '+x = ["b"]']
    b.edit("m.py", "y = 1", "y = 2")
    assert "builds on" in shop.refusal("commit", b.id, "-m", "x", code=1)


def test_turns_of_a_file_that_is_never_kept_go_in_only_together(shop, a):
    a.write("credentials.py", "ONE = 1\n")
    prompt(a)
    a.edit("credentials.py", "1\n", "1\nTWO = 2\n")
    for turn in "12":
        said = shop.refusal("commit", "--turn", turn, "-m", "x", code=1)
        assert "credentials.py, of which not every version is known" in said
    assert shop.ask("commit", "--turn", "1", "--turn", "2", "-m", "x")["files"] == [
        "credentials.py"
    ]


def test_a_file_that_git_lfs_stores_is_parted_and_comes_back_whole(shop, a, b):
    """The filter stands in for git-lfs, which gives only pointers while Archie asks."""
    store = "d=.git/lfs/objects/$(echo $s | cut -c1-2)/$(echo $s | cut -c3-4); mkdir -p $d"
    pointer = "echo version https://git-lfs.github.com/spec/v1; echo oid sha256:$s"
    clean = f"cat > ../f; s=$(sha256sum < ../f | cut -c1-64); {store}; mv ../f $d/$s; {pointer}"
    shop.save({"../clean": clean, ".gitattributes": "*.csv filter=lfs\n"})
    shop.shell("git config filter.lfs.clean 'sh ../clean'; git config filter.lfs.smudge cat")
    tracked(shop, one_csv="1\n2\n3\n", two_csv="data\n")
    a.edit("one.csv", "1", "one")
    a.bash("rm two.csv")
    b.edit("one.csv", "3", "three")
    assert shop.ask("commit", b.id, "-m", "x")["files"] == ["one.csv"]
    shop.ask("undo", a.id)
    assert shop.shell("cat one.csv two.csv; git diff --name-only") == "1\n2\nthree\ndata\n"


def test_a_stack_is_as_right_when_it_is_too_deep_to_merge(shop, a, b, monkeypatch):
    monkeypatch.setattr(archie, "DEEP_STACK", 2)
    tracked(shop, f="a0\nb0\n")
    for number in range(4):
        a.edit("f", f"a{number}", f"a{number + 1}")
        b.edit("f", f"b{number}", f"b{number + 1}")
    merges = []
    before_calling(monkeypatch, archie, "without_patch", lambda: merges.append(1))
    shop.ask("undo", a.id)
    assert (text_in(shop, "f"), len(merges)) == ("a0\nb4\n", 1)


def test_trimming_spares_the_versions_between_uncommitted_turns(shop, a, b):
    for agent in a, b, a:
        for _ in range(4):
            agent.edit("src/b.py", "B = 1\n", f"B = 1\nx{uuid.uuid4().hex} = 1\n")
    written = text_in(shop, "src/b.py").splitlines(keepends=True)
    archie.trim(archie.current_store(), 4 * archie.BLOCK / (1 << 20))
    assert len(copies(shop)) < 4
    shop.ask("undo", b.id)
    assert text_in(shop, "src/b.py") == "".join(written[:5] + written[9:])


@each(
    ("before", "after", "later", "without"),
    [
        ("a b c", "A b c", "a b C", "a b C"),  # it is taken back already
        ("@d f(a)", "f(a)", "f(b)", "@d f(b)"),
        ("[a] x y", "[a] x [b] y", "[a] x [b] Y", "[a] x Y"),
        ("[a] x", "[a] x [b] y", "[a] x [b] y [c] z", "[a] x [c] z"),
        ("[a] x", "[b] x", "[b] z x", "[a] z x"),
        ("[a] x=1", "[a] x=2 [b] y", "[a] x=2 [b] y z", None),  # z would land in another section
        ("x=1 y", "y", "x=2", None),  # x would be set twice
        ("@d f g", "f g", "g", None),  # the decorator would land on another function
        ("a b c", "a c", "X", None),
        ("a X d", "a b c d", "a b d", None),
        ("a b e", "a b c d e", "a d e", None),
        ("a d e", "a b c d e", "a b e", None),
        ("f .x .a g .x", "f .x g .x", "f .if ..x g .x", None),  # a common line is indented
        ("f { .x .y }", "f { .x } g { .y }", "f { .x } g { .y .z }", None),
        ("f .x .y .w", "f .x .y", "f .x g .y", None),  # its line would land in the new block
        ("f(a) .x", "f(b) .x", "f(b) .z .x", "f(a) .z .x"),
        ("f(a) .x .y", "f(b) .X .y", "f(b) .X .y .z", "f(a) .x .y .z"),
        ("@e f", "@d f", "@d g @d f", "@d g @e f"),  # the new block begins like the changed one
        ("c", "a b c", "a b X b c", "X b c"),  # the new lines end like those of the patch
        ("c", "} b c", "} X } b c", "} X c"),  # or begin like them
    ],
)
def test_a_patch_comes_out_beside_headings_decorators_and_deletions_or_collides(
    before, after, later, without
):
    merged = archie.without_patch(*map(lines, (before, after, later)))
    assert (None if merged.collision else merged.data) == (without and lines(without))


@each(
    ("before", "after", "later", "without"),
    [
        ("a b c", "a B c", "a b c d", "a b c d"),  # it was put back already
        ("f .x", "f .x g .y .z", "f .x g .y", "f .x"),
        ("f(a) .x .y", "f(a) .x .Y", "f(b) .x .Y", "f(b) .x .y"),
        ("x", "f x", "f .z x", None),
        ("f .x g", "f", "f .z", None),  # z would land in g
        ("f .x .y .z", "f .x .y .Z", "f .x g .y .Z", None),
    ],
)
def test_a_patch_comes_out_only_if_each_line_stays_in_its_block(before, after, later, without):
    merged = archie.without_patch(*map(lines, (before, after, later)))
    assert (None if merged.collision else merged.data) == (without and lines(without))


@each(
    ("before", "after", "later", "without"),
    [
        (b"a\nb\n", b"A\nb\n", b"A\r\nb\r\n", b"a\r\nb\r\n"),
        (b"", b"a\r\n", b"a\r\nb\r\n", b"b\r\n"),
        (b"a\nb\n", b"A\nb\n", b"A\nb", b"a\nb"),
        (b"a\n", b"a\nb\n", b"b\n", b""),
        (b"\0old", b"\0new", b"\0new", b"\0old"),
        (None, b"a\nb\n", b"a\n", None),
    ],
)
def test_a_file_keeps_the_form_that_later_changes_gave_it(before, after, later, without):
    merged = archie.without_patch(before, after, later)
    assert (merged.data, merged.collision) == (without, 0)


@each(
    ("before", "after", "later"),
    [(b"a\n", b"b\n", None), (b"\0old", b"", b"text\n"), (None, b"a\n", b"a\nb\n")],
)
def test_a_file_that_is_deleted_binary_or_new_is_not_taken_apart(before, after, later):
    merged = archie.without_patch(before, after, later)
    assert merged.collision
    assert merged.data == later


def test_a_formatters_change_stays_only_in_the_lines_that_were_changed_later():
    texts = map(lines, ("x=1 y=1", "x.=.1 y.=.1", "x.=.1 y.=.2"))
    assert archie.without_patch(*texts, is_layout=True).data == lines("x=1 y.=.2")


def test_lines_that_come_back_can_go_below_later_lines_at_the_same_place():
    texts = map(lines, ("a b c", "a c", "a X c"))
    assert archie.without_patch(*texts, is_later_first=True).data == lines("a X b c")


@each(
    ("turns", "versions", "without_a"),
    [
        ("a1 a2 b1", "p q, P q, P Q, P X Q", "p X q"),
        ("a1 a1 b1", "p, p q, p q r, p q X r", None),  # inside what one turn wrote
        ("a1 a1 b1", "p f .x, p, p g .x, p g .x .z", None),  # g replaced f, and is not f renamed
        ("a1 a1 b1", "f .x .y, g .x .y, g .X .y, g .X .y .z", "f .x .y .z"),
        ("a1 b1 a2 b2", "p q r, P q r, P Q r, P Q R, P Q RR", None),  # only the newer one collides
    ],
)
def test_an_agents_turns_come_out_of_a_stack_all_or_not_at_all(turns, versions, without_a):
    texts = [functools.partial(lines, version) for version in versions.split(",")]
    who = archie.Attribution(how="Edit")
    revisions = [archie.Revision(who=who, owner=name, turn=int(n)) for name, n in turns.split()]
    stack = [
        archie.Patch(revision=revision, before=before, after=after)
        for revision, before, after in zip(revisions, texts, texts[1:])
    ]
    merged = archie.without_patches(stack, lambda revision: revision.owner == "a")
    assert (None if merged.collision else merged.data) == (without_a and lines(without_a))


# ---- Soundness -----------------------------------------------------------------------------------

FILLER = "".join(f"# line {number}\n" for number in range(5))


def build_on(shop, a, b, files, first, second):
    """Two agents each change one file, given by its name, the old text and the new."""
    shop.save(files)
    shop.outside("git add -A; git commit -qm files")
    for agent, (name, old, new) in (a, first), (b, second):
        agent.edit(name, old, new) if old else agent.write(name, new)


def in_one_file(suffix, top, bottom, first, second):
    name = f"m.{suffix}"
    text = f"{top}\n{FILLER if suffix == 'py' else FILLER.replace('#', '//')}{bottom}\n"
    return {name: text}, (name, top, first), (name, bottom, second)


def in_two_files(suffix, one, two, first, second):
    names = [f"app/{stem}.{suffix}" for stem in ("util", "main")]
    files = {name: f"{text}\n" for name, text in zip(names, (one, two)) if text}
    return files, (names[0], one, first), (names[1], two, second)


CLASS = "class K:\n    def a(self): ..."
DEPENDENT = {  # by the word that the refusal names
    "pathlib": in_one_file("py", "import os", "x = 1", "import os, pathlib", "x = pathlib.Path()"),
    "Late": in_one_file("py", "import os", "x = 1", "from os import Late", "x: 'Late' = 1"),
    "helper": in_one_file(
        "py",
        CLASS,
        "    def z(self): ...",
        f"{CLASS}\n    def helper(self): ...",
        "    def z(self): self.helper()",
    ),
    "join": in_one_file(
        "ts", "import { a } from 'p'", "a(1)", "import { a, join } from 'p'", "a(`${join(1)}`)"
    ),
    "strings": in_one_file(
        "go",
        'import "fmt"',
        "func f() {}",
        'import "fmt"\nimport "strings"',
        "func f() { strings.Trim() }",
    ),
    "parse": in_two_files(
        "py", "x = 1", "y = 1", "def parse(): ...", "from .util import parse\nparse()"
    ),
    "load": in_two_files(
        "py", "x = 1", "y = 1", "def load(): ...", "import app.util\napp.util.load()"
    ),
    "refund": in_two_files(
        "py",
        CLASS,
        "from .util import K",
        f"{CLASS}\n    def refund(self): ...",
        "from .util import K\nK().refund()",
    ),
    "BLUE": in_one_file("py", CLASS, "x = 1", f"{CLASS}\n    BLUE = 2", "x = K.BLUE"),
    "Limit": in_one_file("go", "\tA int", "var x = 1", "\tA int\n\tLimit int", "var x = c.Limit"),
    "z": in_one_file("ts", "import type { z } from 'z'", "let x", "import { z } from 'z'", "z.f()"),
    "app/util.py": in_two_files("py", "", "y = 1", "x = 1\n", "from app import util"),
    "sum": in_two_files(
        "ts", "const sum = 1", "let y", "export const sum = 1", "import { sum } from './util.js'"
    ),
    "total": in_two_files(
        "js", "let x", "let y", "exports.total = 1", "const u = require('./util')\nu.total"
    ),
    "Round": in_two_files(
        "go", "package a", "package a", "package a\nfunc Round() {}", "var x = Round()"
    ),
}


@each("word", DEPENDENT)
@each("command", ["commit B -m x", "undo A"])
def test_a_name_is_not_parted_from_its_only_definition(shop, a, b, word, command):
    build_on(shop, a, b, *DEPENDENT[word])
    before = tree_of(shop), shop.shell("git log")
    said = shop.refusal(*with_ids(command, a, b), code=1)
    assert re.search(rf":\d+ would (use `{word}`|import {word})", said)
    assert (a if "commit" in command else b).id[:8] in said
    assert (tree_of(shop), shop.shell("git log")) == before
    assert shop.exit_code(*with_ids(command, a, b), "--anyway") == 0


@each(
    ("case", "flaw"),
    [
        (in_one_file("py", "def f():", "    x = 1", "async def f():", "    await x"), "not parse"),
        (in_one_file("py", "def f(): ...", "x = 1", "", "def f(): ..."), "define `f` twice"),
        (in_one_file("ts", "function f() {}", "let x", "", "function f() {}"), "define `f` twice"),
        (in_one_file("c", "int f() {", "int x;", "", "}"), ""),
        (in_one_file("py", "os.sep", "import os", "", ""), "use `os`"),
        (in_one_file("ts", "f(n)", "const n = 1", "f(1)", "g(() => { const n = 1 })"), "use `n`"),
        (in_two_files("py", "from .main import f", "def f(): ...", "", "x = 1"), "use `f`"),
        (
            (
                {"m.json": '{\n"a": 1,\n"b": 1,\n"c": 1,\n"d": 1\n}\n'},
                ("m.json", '"a": 1,\n', ""),
                ("m.json", '"d"', '"a": 2,\n"d"'),
            ),
            "define `a` twice",
        ),
    ],
)
def test_a_text_that_never_existed_has_no_flaw_that_its_sources_lack(shop, a, b, case, flaw):
    build_on(shop, a, b, *case)
    code, said = shop.run("commit", b.id, "-m", "x")
    assert (code, flaw in said) == (1 if flaw else 0, True)


def test_brackets_of_a_text_that_never_existed_have_to_pair_up():
    texts = {"lowest": b"f(\n)\n", "highest": b"g[\n]\n", "on_disk": b""}
    assert "m.css:2 would not parse" in archie.flaw_within(
        archie.Trial(name="m.css", data=b"f(\n]\n", **texts)
    )


@each(
    "case",
    [
        in_one_file("py", "def f(): ...", "def g(): ...", "def f(): y = 1", "def g(y): return y"),
        in_one_file("py", "x = 1", "y = 1", "def load(): ...", "import json\njson.load  # load()"),
        in_one_file("py", CLASS, "y = 1", f"{CLASS}\n    def get(self): ...", "{}.get(1)"),
        in_one_file("py", "x = 1", "y = 1", "x = (", "y = never_defined"),
        in_one_file("ts", "let x", "let y", "const item = 1", "function f(item) { return item }"),
        in_two_files("py", "x = 1", "y = 1", "def parse(): ...", "def parse(): ...\nparse()"),
        in_two_files("py", "x = 1", "y = 1", "def loads(): ...", "from json import loads"),
        in_two_files("py", "x = 1", "y = 1", "def f(): ...", "from .util import never_defined"),
        in_two_files("py", CLASS, "y = 1", f"{CLASS}\n    def commit(self): ...", "db.commit()"),
        in_two_files("ts", "let x", "let y", "export function fetch() {}", "fetch('/')"),
        in_two_files("go", "package a", "package a", "func Round() {}", "// Round\nvar x = 1"),
    ],
)
@each("command", ["commit B -m x", "undo A"])
def test_a_word_that_two_authors_merely_both_use_is_no_dependence(shop, a, b, case, command):
    build_on(shop, a, b, *case)
    code, said = shop.run(*with_ids(command, a, b))
    assert code == 0, said


def test_a_method_that_a_clean_file_knows_of_is_no_dependence(shop, a, b):
    tracked(shop, bank_py="import stripe\nstripe.Charge().refund()\n")
    build_on(shop, a, b, *DEPENDENT["refund"])
    assert shop.exit_code("commit", b.id, "-m", "x") == 0


def test_a_lone_agents_broken_code_is_committed_and_undone_as_it_is(shop, a):
    a.write("main.py", "from util import later\ndef broken(:\n")
    prompt(a)
    a.write("util.py", "def later(): ...\n")
    a.edit("main.py", "(:", "(): ...")
    assert shop.exit_code("undo", "--last") == 0
    assert shop.exit_code("commit", "-m", "x") == 0


def test_a_path_does_not_leave_out_a_file_of_the_same_agent_that_it_needs(shop, a):
    a.write("util.py", "def parse(): ...\n")
    a.write("main.py", "from util import parse\n")
    said = shop.refusal("commit", "--path", "main.py", "-m", "x", code=1)
    assert "main.py:1 would import util.py" in said
    assert "main.py:1 would" in shop.refusal("undo", "--path", "util.py", code=1)


# ---- Dependences ---------------------------------------------------------------------------------


@pytest.fixture
def chain(shop, a, b):
    """A's second turn defines a function, B calls it in another file, and a third calls B's."""
    tracked(shop, util_py="x = 1\n", main_py="y = 1\n")
    a.write("notes.md", "Unrelated\n")
    prompt(a, "Add a parser")
    a.edit("util.py", "x = 1\n", "x = 1\ndef parse(): ...\n")
    a.write("parse.md", "Goes with it\n")
    b.edit("main.py", "y = 1\n", "from util import parse\ndef run(): parse()\n")
    third = shop.agent()
    third.write("cli.py", "import main\nmain.run()\n")
    return third


def test_a_diff_says_what_it_needs_and_owners_are_listed_in_an_order_that_works(shop, a, b, chain):
    needs = shop.ask("diff", chain.id)["needs"]
    assert [(need["session"], need["turn"], need["path"]) for need in needs] == [
        (b.id, 1, "cli.py"),
        (a.id, 2, "main.py"),
    ]
    assert "does not stand alone: cli.py:2 would use `run`" in shop.say("diff", chain.id)
    owners = column(shop.ask("diff", "--all")["owners"], "session")
    assert owners == [a.id, b.id, chain.id]
    assert [shop.exit_code("commit", owner, "-m", "x") for owner in owners] == [0, 0, 0]


@each("verb", ["commit", "undo"])
def test_the_commands_that_a_refusal_offers_clear_the_way(shop, a, chain, verb):
    command = ["commit", chain.id, "-m", "x"] if verb == "commit" else ["undo", a.id]
    offered = re.findall("(?:run|then) `(.*?)`", shop.refusal(*command, code=1))
    assert len(offered) == 2
    shop.shell(" && ".join(offered))
    assert shop.exit_code(*command) == 0
    assert shop.shell("git status -s") == ("?? notes.md\n" if verb == "commit" else "")


def test_commit_together_takes_whole_turns_along_and_lists_them(shop, a, b, chain):
    said = shop.say("commit", b.id, "--together", "-m", "x")
    assert re.search(f"main.py:1.*{a.id[:8]}.*turn 2.*taken along: parse.md, util.py", said)
    assert shop.shell("git status -s") == "?? cli.py\n?? notes.md\n"


def test_commit_together_stays_within_the_paths_and_the_files_that_are_needed(shop, a, b, chain):
    report = shop.ask("commit", b.id, "--path", "main.py", "--together", "-m", "x")
    assert report["files"] == ["main.py", "util.py"]


def test_undo_together_takes_only_the_persons_save_that_depends_on_the_change(shop, a):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    for script in "s/10/20/", "s/2$/3/":
        a.stop()
        shop.outside(f"sed -i '{script}' src/a.py")
    assert "by hand first" in shop.refusal("undo", a.id, code=1)
    shop.ask("undo", a.id, "--together")
    assert changed_in(shop, "git diff") == ["-    return 10", "+    return 20"]


def test_commit_anyway_does_not_part_lines_that_collide(shop, a, b):
    a.edit("src/b.py", "1", "2")
    b.edit("src/b.py", "2", "3")
    assert "--anyway" not in shop.refusal("commit", b.id, "--anyway", "-m", "x", code=1)


def test_owners_who_need_each_other_are_offered_their_turns_in_order(shop, a, b):
    for number, agent in enumerate([a, b, a], 1):
        agent.edit("src/b.py", str(number), str(number + 1))
        prompt(agent)
    offered = re.findall("(?:run|then) `(.*?)`", shop.refusal("commit", a.id, "-m", "x", code=1))
    shop.shell(" && ".join(offered))
    shop.ask("commit", a.id, "-m", "x")
    assert changed_in(shop, "git log -p -3 --reverse")[1::2] == ["+B = 2", "+B = 3", "+B = 4"]


def test_several_owners_and_several_turns_are_selected_at_once(shop, a, b):
    for name in "xyz":
        a.write(name, "a\n")
        prompt(a)
    b.write("w", "b\n")
    assert shop.ask("commit", a.id, "--turn", "1", "--turn", "3", "-m", "x")["files"] == ["x", "z"]
    report = shop.ask("undo", a.id, b.id)
    assert (report["sessions"], report["files"]) == ([a.id, b.id], ["w", "y"])


def test_an_agents_tool_takes_along_only_its_own_work(shop, a, b, chain, run_as):
    run_as(b)
    said = use("my_changes", action="commit", message="x", together=True)
    assert re.match(f"Error: .*{a.id[:8]}.*not yours", said)
    assert "does not stand alone" in use("my_changes", action="diff")
    run_as(a)
    prompt(a)
    a.edit("parse.md", "Goes", "Comes")
    assert "set `together`" in use("my_changes", action="commit", message="x", turn="1,3")
    assert "taken along" in use("my_changes", action="commit", message="x", turn=3, together=True)
    assert shop.shell("git show HEAD:parse.md") == "Comes with it\n"


# ---- Committing ----------------------------------------------------------------------------------


def test_a_commit_is_ordinary_and_leaves_the_rest_as_it_was(shared, a, b):
    set_hook(shared, "pre-commit", "git diff --cached --name-only > ../seen")
    set_hook(shared, "commit-msg", 'echo >> "$1"; echo Checked >> "$1"')
    b.write("other.py", "B\n")
    shared.shell("git add -A")
    a.edit("src/a.py", "# A person\n", "# A person\n# A\n")
    before = tree_of(shared)
    report = shared.ask("commit", a.id, "-m", "-n $(x)")
    assert report["commit"] == shared.shell("git rev-parse HEAD").strip()
    assert (
        shared.shell("git log -1 --format=%an/%B; cat ../seen")
        == "Dev/-n $(x)\n\nChecked\n\nsrc/a.py\n"
    )
    assert changed_in(shared, "git show") == ["-    return 1", "+    return 2", "+# A"]
    assert changed_in(shared, "git diff --cached") == [
        "+B",
        "+    log()",
        "+    flush()",
        "+# A person",
    ]
    assert (shared.shell("git diff"), tree_of(shared)) == ("", before)
    assert shared.run("commit", a.id, "-m", "x")[0] == 1


def test_a_failing_hook_or_a_merge_makes_no_commit(shared, a):
    state = "git status --porcelain=v2 -b; ls .git"
    before = shared.shell(state)
    set_hook(shared, "pre-commit", "echo lint failed; exit 1")
    assert "lint failed" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell(state) == before
    shared.shell("git rev-parse HEAD > .git/MERGE_HEAD")
    assert "a merge is in progress" in shared.refusal("commit", a.id, "-m", "x", code=1)


@each("hook", ["pre-commit", "post-commit"])
@each("victim", ["group", "archie"])
def test_a_killed_commit_is_whole_or_not_made(shared, a, hook, victim):
    set_hook(shared, hook, "touch ../inside; while [ ! -e ../go ]; do sleep 0.02; done")
    command = command_line(ARCHIE, "commit", a.id, "-m", "x")
    with subprocess.Popen(command, start_new_session=True) as process:
        wait_for((shared.root / "inside").exists, "the hook")
        (os.killpg if victim == "group" else os.kill)(process.pid, 9)
    shared.save({"../go": ""})
    is_made = hook == "post-commit"
    assert shared.exit_code("commit", a.id, "-m", "x") == is_made
    assert shared.shell("git log --format=%s; git status --short") == "x\nstart\n M src/a.py\n"


def test_a_file_that_changes_meanwhile_is_not_committed(shop, a, monkeypatch):
    a.write("credentials.py", "x = 1\n")
    time.sleep(0.03)
    a.stop()
    monkeypatch.setattr(
        archie, "with_dependences", lambda changes, _: shop.shell("echo y > cred*") or (changes, [])
    )
    assert "is changing" in shop.refusal("commit", a.id, "-m", "x", code=1)


@each("adds", ["git diff --cached --name-only | xargs git add", "git add src/b.py"])
def test_a_hook_may_not_add_others_work(shared, a, b, adds):
    b.edit("src/b.py", "1", "2")
    set_hook(shared, "pre-commit", adds)
    before = shared.shell("git status --porcelain=v2 -b")
    assert "a hook added others' work" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell("git status --porcelain=v2 -b") == before
    set_hook(shared, "pre-commit", "echo 1 > stamp; git add stamp")
    assert shared.ask("commit", a.id, "-m", "x")["files"] == ["src/a.py", "stamp"]


def test_a_commit_does_not_drop_what_only_the_index_holds(shop, a):
    shop.outside("echo staged >> src/b.py; git add src/b.py; git show HEAD:src/b.py > src/b.py")
    a.edit("src/b.py", "1", "2")
    assert "not on the disk" in shop.refusal("commit", a.id, "-m", "x", code=1)
    a.bash("git add src/b.py")
    a.edit("src/b.py", "2", "3")
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert shop.shell("git status --short") == ""


def test_two_commits_at_once_both_land(shared, a, b):
    set_hook(shared, "pre-commit", "sleep 0.3")
    commands = [command_line(ARCHIE, "commit", each.id, "-m", "x") for each in (a, b)]
    processes = [subprocess.Popen(command) for command in commands]
    assert [process.wait() for process in processes] == [0, 0]
    assert changed_in(shared, "git diff HEAD") == ["+# A person"]


SLIP = "unset GIT_INDEX_FILE; echo x >> src/b.py; git commit -qnm slip src/b.py"


@each("moment", ["at the last moment", "in a hook"])
def test_a_commit_that_slips_in_is_not_undone(shared, a, monkeypatch, moment):
    once = f"grep -q x src/b.py || {{ {SLIP}; }}"
    if moment == "in a hook":
        set_hook(shared, "pre-commit", once)
    else:
        before_calling(monkeypatch, archie, "run_to_the_end", lambda: shared.shell(once))
    assert shared.exit_code("commit", a.id, "-m", "mine") == 0
    assert shared.shell("git log --format=%s; git status -s") == "mine\nslip\nstart\n M src/a.py\n"


def test_what_a_hook_stages_of_a_commit_that_slips_in_is_no_reason_to_refuse(shared, a, b):
    b.edit("src/b.py", "1", "2")
    slip = "(unset GIT_INDEX_FILE; git commit -qnm slip src/b.py)"
    set_hook(shared, "pre-commit", f"{slip}; git add src/b.py")
    assert shared.exit_code("commit", a.id, "-m", "mine") == 0
    assert shared.shell("git log --format=%s; git status -s") == "mine\nslip\nstart\n M src/a.py\n"


def test_a_branch_that_keeps_moving_gets_no_commit(shared, a):
    set_hook(shared, "pre-commit", SLIP)
    assert "HEAD keeps moving" in shared.refusal("commit", a.id, "-m", "mine", code=1)
    assert "mine" not in shared.shell("git log --format=%s")


def test_what_a_hook_did_to_files_is_told_though_the_commit_had_to_start_again(shared, a):
    set_hook(shared, "pre-commit", f"[ -e ../hidden ] && exit; {HIDE}; {SLIP}")
    assert re.match("(?s)Committed.*they are back", shared.say("commit", a.id, "-m", "mine"))


STATE = "git status --porcelain=v2 -b; git diff; ls .git | grep -v ORIG_HEAD"
FORMAT = "sed -i 's/^def a()/def a( )/; s/return 2$/return (2)/' src/a.py"


@each(
    ("hook", "said"),
    [
        ("git stash -q --keep-index; git stash pop -q; exit 1", "pre-commit hook failed"),
        ("git stash -qu; kill -9 $$", "put away .*; they are back"),
        (f"{HIDE}; echo lint error; exit 1", "lint error.*put away the changes in src/a.py"),
        ("git stash -q; git stash pop -q", "hook unstaged src/a.py"),
        ("git add -A", "pre-commit staged it in new.txt, src/a.py"),
        ("git switch -qc other", "switched to other"),
    ],
)
def test_a_hook_that_goes_wrong_leaves_all_as_it_was(shared, a, b, hook, said):
    b.write("new.txt", "B's\n")
    shared.shell("chmod 600 new.txt")
    before = shared.shell(STATE), entries_of(shared.repo)
    set_hook(shared, "pre-commit", hook)
    assert re.search(said, shared.refusal("commit", a.id, "-m", "x", code=1))
    shared.shell("git switch -q main")
    assert (shared.shell(STATE), entries_of(shared.repo)) == before
    assert authors(shared, "src/a.py", a=a, b=b) == SHARED


@each("disguise", ["s/log()/log( )/", "s/log/LOG/; s/flush/FLUSH/; s/person/PERSON/"])
@each("name", ["pre-commit", "commit-msg"])
def test_a_formatter_does_not_smuggle_others_lines_in(shared, a, name, disguise):
    set_hook(shared, name, f"sed -i '{disguise}' src/a.py; git add src/a.py")
    assert f"{name} staged it in src/a.py" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell("git log --format=%s") == "start\n"


def test_a_tracked_file_in_a_cache_folder_is_watched_while_hooks_run(shop):
    shop.save({"node_modules/x.js": "x = 1\n", "node_modules/y.js": "y = 1\n"})
    shop.shell("git add -A; git commit -qm vendor")
    agent = shop.agent()
    agent.write("node_modules/x.js", "x=2\n")
    shop.outside("echo mine >> node_modules/y.js")
    formatting = "sed -i 's/=/ = /' node_modules/x.js; git add node_modules/x.js"
    set_hook(shop, "pre-commit", f"{formatting}; git checkout node_modules/y.js")
    shop.ask("commit", agent.id, "-m", "x")
    assert shop.shell("git show HEAD:node_modules/x.js") == "x = 2\n"
    assert text_in(shop, "node_modules/y.js") == "y = 1\nmine\n"


@each("command", [["diff"], ["undo"], ["commit", "-m", "x"]])
def test_a_whole_share_is_named_after_the_prompt_that_made_it(shop, a, command):
    a.edit("src/b.py", "1", "2")
    a.stop()
    a.fire("UserPromptSubmit", prompt="Explain the tokenizer")
    assert '"Work on the parser."' in shop.ask(*command, a.id)["names"][a.id]


@each("change", ["sed -i '$d' src/a.py", "sed -i 1G src/a.py", "chmod +x src/a.py"])
def test_a_commit_hook_may_not_stage_others_deletions_blank_lines_or_modes(shop, a, b, change):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    b.bash(change)
    set_hook(shop, "pre-commit", f"{FORMAT}; git add src/a.py")
    assert "others' work" in shop.refusal("commit", a.id, "-m", "x", code=1)


def test_a_commit_hook_may_not_stage_what_another_agent_writes_while_it_runs(
    shop, a, b, monkeypatch
):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    set_hook(shop, "pre-commit", "git add src")
    before_calling(monkeypatch, archie.CommitHooks, "run", lambda: b.edit("src/b.py", "1", "2"))
    assert "staged it in src/b.py" in shop.refusal("commit", a.id, "-m", "x", code=1)


def test_what_an_agent_takes_back_while_the_hook_runs_stays_out(shared, a, b, monkeypatch):
    b.edit("src/b.py", "1", "2")
    set_hook(shared, "pre-commit", "exit 1")
    before_calling(monkeypatch, archie.CommitHooks, "run", lambda: b.edit("src/b.py", "2", "1"))
    assert "put away" not in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert text_in(shared, "src/b.py") == "B = 1\n"


@each("hook", ["git stash -qku; exit 1", "git stash -qu; git stash pop -q", f"{HIDE}; {FORMAT}"])
def test_files_that_a_hook_has_stashed_keep_their_modes(shared, a, b, hook):
    b.bash("echo x > run; chmod 750 run")
    shared.shell("chmod 600 src/a.py")
    set_hook(shared, "pre-commit", hook)
    said = shared.say("commit", a.id, "-m", "x")
    assert ("put away" in said) == ("pop" not in hook)
    assert shared.shell("stat -c %a run src/a.py") == "750\n600\n"


@each(("was", "given"), [("600", "640"), ("644", "755"), ("755", "644")])
def test_a_mode_that_a_hook_sets_on_purpose_stays(shared, a, was, given):
    shared.shell(f"echo x > run; chmod {was} run")
    set_hook(shared, "pre-commit", f"chmod {given} run")
    shared.run("commit", a.id, "-m", "x")
    assert shared.shell("stat -c %a run") == f"{given}\n"


@each(
    ("before", "after", "kept"),
    [
        (b"f(1)\n\nother\n", b"f(1)\n\nend\n", "before"),  # what was not selected is hidden
        (b"f( 1)\n\nend\n", b"f(1)\n\nend\n", "before"),  # also if that is only layout
        (b"f(1)\n\nother\n", b"f(0)\n\nend\n", "before"),  # all is hidden
        (b"f(1)\n\nother\n", MARKERS, "before"),
        (MARKERS, MARKERS + b"more\n", "after"),
        (b"f(1)\n\nother\n", b"f( 1 )\n\nother\n", "after"),
        (b"f(1)\n\nother\n", b"f(1)\n\nend\nmore\n", "after"),
        (b"f(1)\n\nother\n", b"f( 1 )\n\nend\n", b"f( 1 )\n\nother\n"),
        (b"f(2)\n\nend\n", b"f( 1 )\n\nend\n", "before"),
    ],
)
def test_what_a_file_holds_after_the_hooks(before, after, kept):
    expected = {"before": before, "after": after}.get(kept, kept)
    assert archie.text_after_hooks(before, after, b"f(1)\n\nend\n", b"f(0)\n\nend\n") == expected


def test_what_a_hook_has_hidden_comes_back_only_where_that_is_safe(shop, a):
    a.bash("echo x >> src/a.py; rm src/b.py; mkdir new; echo x > new/x; echo x > pipe")
    shop.save({"large": "large\n" * 2_000_000})
    hook = "git stash -qu; echo x > new; echo made > src/b.py; mkfifo pipe; exit 1"
    set_hook(shop, "pre-commit", hook)
    assert "put away the changes in src/a.py;" in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert shop.shell("cat new src/b.py; stat -c %a src/b.py; ls") == (
        "x\nmade\n644\ndocs\nnew\npipe\nsrc\ntools\n"
    )


@each("owner", ["outside", "a session"])
def test_hooks_are_credited_only_with_what_they_have_changed(shop, writer, monkeypatch, owner):
    shop.outside("echo x >> src/a.py; echo x >> src/b.py")
    time.sleep(2 * archie.CLOCK_TICK)
    watch = archie.FilesUnderHooks(writer, shop.shell("git rev-parse HEAD").strip(), [], "")
    shop.shell("echo y >> src/a.py; touch src/b.py")
    assert list(watch.changed()) == ["src/a.py"]
    recorded = []
    monkeypatch.setattr(archie, "record_sightings", lambda *args: recorded.extend(args))
    watch.credit(owner, ["src/a.py", "src/b.py", "docs/notes.md"], False)
    assert recorded[0] == owner.replace("outside", "")
    assert [seen.path for seen in recorded[1]] == [str(shop.repo / "src/a.py")]


def test_a_file_that_no_hook_has_touched_is_not_read_again(shop, writer, monkeypatch):
    shop.outside("echo x >> src/a.py")
    time.sleep(0.05)
    watch = archie.FilesUnderHooks(writer, "", [], "")
    monkeypatch.setattr(archie, "sight_entry", None)
    assert (list(watch.before), watch.changed()) == (["src/a.py"], {})


def test_a_commit_hook_may_not_stage_what_anothers_running_command_writes(shop, a, b, monkeypatch):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    call = tool_call("Bash", {"command": "sleep 1; echo x >> src/b.py"})
    b.fire("PreToolUse", **call)

    def finish():
        shop.shell("echo x >> src/b.py")
        b.fire("PostToolUse", **call, tool_response={})

    set_hook(shop, "pre-commit", "git add src")
    before_calling(monkeypatch, archie.CommitHooks, "run", functools.cache(finish))
    assert "staged it in src/b.py" in shop.refusal("commit", a.id, "-m", "x", code=1)


def test_a_write_before_files_are_kept_for_commit_hooks_does_not_count_as_new(
    shop, b, writer, monkeypatch
):
    call = tool_call("Bash", {"command": "sleep 1; echo x >> src/b.py"})
    b.fire("PreToolUse", **call)
    pending = [call]

    def finish():
        if pending:
            pending.clear()
            shop.outside("echo x >> src/b.py")
            b.fire("PostToolUse", **call, tool_response={})

    before_calling(monkeypatch, archie, "git_status", finish)
    watch = archie.FilesUnderHooks(writer, "", [], "")
    assert watch.written_by_agents(["src/b.py"]) == {"src/b.py": set()}


def test_a_hook_may_make_a_selected_file_executable(shop, a):
    a.edit("src/b.py", "1", "2")
    set_hook(shop, "pre-commit", "chmod +x src/b.py; git add src/b.py")
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert shop.shell("git ls-tree HEAD src/b.py").startswith("100755")


def test_without_hooks_no_file_is_watched_or_fetched_from_git(shared, a, monkeypatch):
    monkeypatch.setattr(archie, "FilesUnderHooks", None)
    monkeypatch.setattr(archie, "checked_out", None)
    assert shared.ask("commit", a.id, "-m", "x")["note"] == ""


def test_an_edit_after_the_last_hook_that_staged_is_no_obstacle(shop, a, b, monkeypatch):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    set_hook(shop, "pre-commit", f"{FORMAT}; git add src/a.py")
    acts = [dict, lambda: b.edit("src/a.py", "10", "20"), dict]
    before_calling(monkeypatch, archie.CommitHooks, "run", lambda: acts.pop(0)())
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert changed_in(shop, "git diff HEAD") == ["-    return 10", "+    return 20"]


@each(
    ("staging", "change", "staged"),
    [
        ("git update-index --chmod=+x src/a.py", "sed -i s/10/20/ src/a.py", ["new mode 100755"]),
        ("echo x >> src/a.py; git add src/a.py", "chmod +x src/a.py", ["+x"]),
        ("git rm -q --cached src/a.py", "sed -i s/10/20/ src/a.py", []),
    ],
)
def test_what_is_staged_after_a_commit(shop, a, staging, change, staged):
    shop.outside(staging)
    a.stop()
    a.bash(change)
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    shown = shop.shell("git diff --cached")
    assert re.findall(r"(?m)^(?:new mode|deleted|[-+](?![-+])).*", shown) == staged


def test_a_hook_that_commits_everything_leaves_a_staged_hunk_staged(shop, a):
    shop.outside("echo x >> src/b.py; git add src/b.py; echo y >> src/b.py")
    a.edit("src/a.py", "10", "20")
    set_hook(shop, "pre-commit", "git commit -qnam hook")
    assert "hook made the commit" in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert shop.shell("git show :src/b.py") == "B = 1\nx\n"


def test_a_commit_by_other_means_is_not_taken_for_the_hooks(shop, a):
    shop.outside("echo x >> src/b.py; git commit -qam side; git tag side; git reset -q HEAD~")
    a.edit("src/a.py", "10", "20")
    set_hook(shop, "pre-commit", "git update-ref HEAD side")
    assert shop.exit_code("commit", a.id, "-m", "mine") == 0
    a.edit("src/a.py", "20", "30")
    set_hook(shop, "pre-commit", "unset GIT_INDEX_FILE; git commit -qnam all")
    assert shop.say("commit", a.id, "-m", "x").startswith("No uncommitted changes")
    assert shop.shell("git log --format=%s") == "all\nmine\nside\nstart\n"


def test_a_turn_that_is_committed_already_names_its_commit(shop, a):
    a.edit("src/a.py", "10", "20")
    a.edit("src/b.py", "1", "2")
    first = shop.ask("commit", "--turn", "1", "--path", "src/a.py", "-m", "x")
    second = shop.ask("commit", "--turn", "1", "-m", "x")
    again = shop.ask("commit", "--turn", "1", "-m", "x")
    assert (second["committed"], again["committed"]) == ([], [first["commit"], second["commit"]])
    assert again["commit"] is None


def test_nothing_is_put_back_on_a_branch_that_a_hook_has_switched_to(shared, a):
    set_hook(shared, "pre-commit", "unset GIT_INDEX_FILE; git stash -q; git switch -qc other")
    assert "switched to other" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell("git status -s; git stash list | wc -l") == "1\n"


def test_a_lone_agents_commit_holds_the_formatted_text(shop, a):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    set_hook(shop, "pre-commit", "sed -i 's/return 2$/return int(2)/' src/a.py; git add src/a.py")
    assert shop.ask("commit", a.id, "-m", "x")["note"] == ""
    assert changed_in(shop, "git show") == ["-    return 1", "+    return int(2)"]
    assert shop.shell("git status --short") == ""


def test_what_a_failing_formatter_leaves_is_still_its_authors(shop, a):
    a.edit("src/a.py", "return 1\n", "return 2\n")
    a.bash("echo 'B = 1  ' > src/b.py")
    fix = "sed -i 's/return 2$/return int(2)/; s/ *$//' src/*.py"
    set_hook(shop, "pre-commit", f"{fix}; git diff --quiet")
    assert "put away" not in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert shop.exit_code("commit", a.id, "-m", "x") == 0
    assert changed_in(shop, "git show") == ["-    return 1", "+    return int(2)"]


@each("unhide", ["patch -s -p1 -F3 --no-backup-if-mismatch < ../hidden", "true"])
def test_a_persons_staged_hunk_stays_staged_under_a_formatter(shared, a, unhide):
    shared.shell("git show HEAD:src/a.py > ../s; echo '# A person' >> ../s")
    shared.shell("git update-index --cacheinfo 100644,$(git hash-object -w ../s),src/a.py")
    set_hook(shared, "pre-commit", f"{HIDE}; {FORMAT}; git add src/a.py; {unhide}")
    assert shared.exit_code("commit", a.id, "-m", "x") == 0
    assert "+    return (2)" in changed_in(shared, "git show")
    assert changed_in(shared, "git diff --cached") == ["+# A person"]
    assert changed_in(shared, "git diff") == ["+    log()", "+    flush()"]


def test_a_hook_may_not_change_the_very_lines_that_are_staged(shop, a):
    shop.outside("sed -i 's/def a/def c/' src/a.py; git add src/a.py")
    a.edit("src/a.py", "10", "20")
    set_hook(shop, "pre-commit", f"{HIDE}; {FORMAT}; git add src/a.py")
    assert "someone has staged" in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert changed_in(shop, "git diff --cached") == ["-def a():", "+def c():"]
    assert "def c" in text_in(shop, "src/a.py")


def test_a_post_commit_hook_may_commit_push_and_fail(shared, a):
    shared.shell("git init -q --bare ../remote")
    more = "echo 1 > stamp; git add stamp; git commit -qnm stamp; git push -q ../remote main"
    set_hook(shared, "post-commit", f"[ -e stamp ] && exit; {more}; echo offline; exit 1")
    report = shared.ask("commit", a.id, "-m", "mine")
    assert report["commit"] == shared.shell("git rev-parse HEAD~").strip()
    assert "post-commit hook failed: offline" in report["note"]
    assert shared.shell("git -C ../remote log --format=%s main") == "stamp\nmine\nstart\n"
    assert shared.shell("git status --short") == " M src/a.py\n"


def test_a_hook_that_commits_the_selection_itself_leaves_no_revert_staged(shared, a):
    set_hook(shared, "pre-commit", "git commit -qnm hook")
    assert "hook made the commit" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell("git log --format=%s; git status -s") == "hook\nstart\n M src/a.py\n"


@each(
    ("name", "hook", "said"),
    [
        ("commit-msg", ': > "$1"', "message is empty"),
        ("commit-msg", "exit 1", "commit-msg hook failed: it gave no reason"),
        ("pre-commit", "git rev-parse HEAD > .git/MERGE_HEAD", "merge is in progress"),
        ("pre-commit", "sed -i s/^B..=/B\\ =/ src/b.py; git add src/b.py", "nothing to commit"),
        ("pre-commit", "python3 ../archie.py commit -m again", "hook of another"),
        (
            "pre-commit",
            "git ls-files -s src/b.py | sed 's/ 0\\t/ 2\\t/' | git update-index --index-info",
            "left conflicts",
        ),
        ("reference-transaction", '[ "$1" != prepared ]', "git failed"),
    ],
)
def test_a_commit_that_a_hook_spoils_is_refused_with_the_reason(shop, a, name, hook, said):
    shutil.copy(ARCHIE, shop.root)
    a.edit("src/b.py", "B =", "B  =")
    set_hook(shop, name, hook)
    assert said in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert shop.shell("git log --format=%s; git diff --cached; ls .git/*.lock || true") == "start\n"


@each("version", [[2, 30], [2, 36]])
def test_hooks_run_as_under_git_commit(shared, a, monkeypatch, version):
    pretended = min(archie.git_version(), version)
    monkeypatch.setattr(archie, "git_version", lambda: pretended)
    script = 'echo "${0##*/} $2 $GIT_AUTHOR_NAME $(git diff --cached --name-only)" >> ../seen\n'
    shared.save({f"../hooks/{name}": script for name in archie.HOOK_NAMES})
    shared.shell("chmod +x ../hooks/p*; git config core.hooksPath ../hooks")
    commands = []
    start = subprocess.Popen.__init__

    def spy(self, words, **options):
        commands.append(words[:2])
        start(self, words, **options)

    monkeypatch.setattr(subprocess.Popen, "__init__", spy)
    assert shared.exit_code("commit", a.id, "-m", "x") == 0
    assert (["git", "hook"] in commands) == (pretended >= [2, 36])
    assert shared.shell("cat ../seen").splitlines() == [
        "pre-commit  Dev src/a.py",
        "prepare-commit-msg message Dev src/a.py",
        "post-commit  Dev ",
    ]


@each(
    ("cleanup", "stored"),
    [("default", "x\n\n#1\n"), ("strip", "x\n"), ("verbatim", "x \n\n\n#1\n")],
)
def test_a_message_is_tidied_as_the_settings_say(shared, a, cleanup, stored):
    shared.shell(f"git config commit.cleanup {cleanup}")
    shared.run("commit", a.id, "-m", "x \n\n\n#1")
    assert shared.shell("git cat-file commit HEAD").partition("\n\n")[2] == stored
    assert shared.shell("git reflog -1 --format=%gs") == "commit: x\n"


def test_a_commit_is_signed_if_the_settings_say_so(shared, a):
    signer = "#!/bin/sh\ncat >/dev/null; echo '\n[GNUPG:] SIG_CREATED ' >&2; echo signed\n"
    shared.save({"../gpg": signer})
    shared.shell("chmod +x ../gpg; git config gpg.program ../gpg; git config commit.gpgSign true")
    shared.run("commit", a.id, "-m", "x")
    assert "gpgsig signed" in shared.shell("git cat-file commit HEAD")


def test_a_locked_index_means_no_commit(shared, a, monkeypatch):
    monkeypatch.setattr(archie, "INDEX_PATIENCE", 0.05)
    shared.save({".git/index.lock": ""})
    assert "held by another git" in shared.refusal("commit", a.id, "-m", "x", code=1)
    assert shared.shell("git log --format=%s; ls .git/index.lock") == "start\n.git/index.lock\n"


HOOK_ACTS = [
    "git stash -q --keep-index",
    "git stash -qu",
    "git stash pop -q",
    HIDE,
    "git apply ../hidden",
    FORMAT,
    "sed -i 's/log()/log( )/' src/a.py",
    "git add src/a.py",
    "git add -A",
    "git -c core.hooksPath=/dev/null commit -qm hook",
    "git push -q ../remote HEAD:main",
    "exit 1",
    "kill -9 $$",
    "true",
]


@each("seed", seeds(10))
def test_no_hooks_make_a_commit_do_harm(shared, a, b, seed):
    chance = random.Random(seed)
    b.write("new.txt", "untracked\n")
    shared.shell("git init -q --bare ../remote")
    for name in chance.sample(archie.HOOK_NAMES, 2):
        acts = chance.choices(HOOK_ACTS, k=chance.randint(1, 3))
        set_hook(shared, name, "\n".join([*acts, "true"]))
    old_tip = shared.shell("git rev-parse HEAD").strip()
    code = shared.exit_code("commit", a.id, "-m", "mine")

    shared.shell(f"git merge-base --is-ancestor {old_tip} HEAD")
    made = shared.shell("git log --format=%H --grep=^mine").split()
    assert len(made) == (code == 0)
    for commit in made:
        added = re.findall(r"(?m)^\+(?!\+).*", shared.shell(f"git show {commit}"))
        assert set(map(archie.without_layout, map(str.encode, added))) - {b"+defa:"} == {
            b"+return2"
        }
    on_the_disk = archie.without_layout(shared.shell("cat src/a.py new.txt").encode())
    for line in (b"return2", b"log", b"flush", b"#Aperson", b"untracked"):
        assert line in on_the_disk


def test_the_first_commit_of_a_repository_can_be_one_agents(shop, a, b):
    shop.shell("git checkout -q --orphan new; git rm -qrf .")
    a.write("x.py", "A\n")
    b.bash("echo B >> x.py")
    set_hook(shop, "pre-commit", "true")
    assert shop.exit_code("commit", a.id, "-m", "first") == 0
    assert shop.shell("git show HEAD:x.py; git status -s") == "A\n M x.py\n"


def test_a_filter_applies_to_a_part_of_a_file(shop, a, b):
    rot13 = "tr a-zA-Z n-za-mN-ZA-M"
    shop.shell(f"git config filter.r.clean '{rot13}'; git config filter.r.smudge '{rot13}'")
    shop.outside("echo 'x filter=r' > .gitattributes; echo one > x; git add -A; git commit -qm x")
    a.bash("echo two >> x")
    b.bash("echo three >> x")
    shop.run("commit", b.id, "-m", "b")
    assert shop.shell(f"git show HEAD:x | {rot13}") == "one\nthree\n"


STYLES = {  # what git is told, a line's end, the encoding, and whether the last line has an end
    "plain": ("true", "\n", "utf-8", True),
    "unended": ("true", "\n", "utf-8-sig", False),
    "latin": ("true", "\r\n", "latin-1", True),
    "autocrlf": ("git config core.autocrlf true", "\r\n", "utf-8", True),
    "eol": ("echo '*.py text eol=crlf' > .gitattributes", "\r\n", "utf-8", False),
}


class Crowd:
    """Two agents and a person who make random changes to real source."""

    def __init__(self, shop, style, seed):
        self.shop = shop
        self.chance = random.Random(f"{style} {seed}")
        setting, self.end, self.encoding, self.is_ended = STYLES[style]
        self.files = {"a.py": [*SOURCE, "é"], 'it\'s "é".py': SOURCE[:20]}
        shop.save({name: self.encoded(lines) for name, lines in self.files.items()})
        shop.save({"old.bin": b"\0\1"})
        shop.shell(f"{setting}; git add -A; git commit -qm source")
        self.agents = [shop.agent(), shop.agent()]
        self.owners = [*(agent.id for agent in self.agents), "outside"]

    def encoded(self, lines):
        return (self.end.join(lines) + self.end * self.is_ended).encode(self.encoding)

    def change(self):
        name = self.chance.choice([*self.files, "new.py"])
        self.files[name] = random_lines(self.chance, self.files.get(name, ["new"])) or ["x"]
        self.shop.save({"../next": self.encoded(self.files[name])})
        command = f"cat ../next > {shlex.quote(name)}"
        others = ["rm -f old.bin", r"printf '\0\2' >> new.bin", "chmod +x a.py", "touch empty"]
        if self.chance.random() < 0.2:
            command = self.chance.choice(others)
        agent = self.chance.choice([*self.agents, None])
        if agent:
            agent.bash(command)
        else:
            self.shop.outside(command)
            self.agents[0].stop()


@each("style", STYLES)
@each("seed", seeds(2))
def test_committing_every_author_gives_the_working_tree(shop, style, seed):
    crowd = Crowd(shop, style, seed)
    for _ in range(2):
        for _ in range(4):
            crowd.change()
        if crowd.chance.random() < 0.3:
            shop.shell("git add -A")
        before = tree_of(shop)
        shop.run("commit", crowd.chance.choice(crowd.owners), "-m", "one")
    was_staged = shop.shell("git diff --cached --name-only")
    said = ["Committed"]
    while "Committed" in "".join(said):
        crowd.chance.shuffle(crowd.owners)
        said = [shop.say("commit", owner, "-m", "x") for owner in crowd.owners]
        assert was_staged or shop.shell("git diff --cached --name-only") == ""
    assert tree_of(shop) == before
    is_a_circle = sum("builds on" in text for text in said) > 1
    assert is_a_circle or shop.shell("git status --short") == "", said


@each("style", STYLES)
@each("seed", seeds(2))
def test_an_undo_and_a_restore_change_nothing(shop, style, seed):
    crowd = Crowd(shop, style, seed)
    for _ in range(6):
        crowd.change()
    before = tree_of(shop)
    patches = [shop.ask("diff", owner)["patch"] for owner in crowd.owners]
    for owner in crowd.owners:
        if "Undid" in shop.say("undo", owner):
            assert shop.ask("diff", owner)["files"] == []
            assert shop.exit_code("restore") == 0
        assert tree_of(shop) == before
    assert [shop.ask("diff", owner)["patch"] for owner in crowd.owners] == patches


def saving(shop, name, text):
    """Commands for a hook, which save a file and wait until Archie has a copy of it."""
    copy = archie.path_of_copy(archie.blob_sighting(str(shop.repo / name), text.encode(), 0))
    wait = f"for _ in $(seq 500); do [ -e {copy} ] && break; sleep 0.01; done"
    return f"printf '{text}' > {name}; {wait}"


def test_of_the_saves_during_a_hook_only_lost_work_is_offered_back(shop, a, monkeypatch):
    monkeypatch.setattr(archie, "WATCH_INTERVAL", 0.01)
    tracked(shop, _env="KEY=1\n")
    shop.outside("echo old > draft")
    a.edit("src/a.py", "10", "20")
    lost = {"draft": "old\nnew\n", "src/b.py": "B = 1\nmine\n"}
    saves = {"scratch": "temporary\n", "docs/notes.md": "# Stays\n", **lost}
    steps = ["echo KEY=2 > .env", *(saving(shop, *save) for save in saves.items())]
    steps += ["rm scratch; echo old > draft; git checkout -q src/b.py .env; exit 1"]
    set_hook(shop, "pre-commit", "\n".join(steps))
    commands = re.findall("`(.*?)`", shop.refusal("commit", a.id, "-m", "x", code=1))
    assert [re.search(r"restore (\S+)", command)[1] for command in commands] == list(lost)
    for command in commands:
        shop.ask(*command[command.index(" restore ") :].split())
    assert {name: text_in(shop, name) for name in lost} == lost


def test_a_hook_may_format_a_file_whose_unselected_changes_are_only_layout():
    before, after = b"f( 1)\n", b"f( 1 )\n"
    assert archie.text_after_hooks(before, after, b"f(1)\n", b"f(0)\n") == after


def test_of_the_files_in_cache_folders_only_tracked_ones_are_watched_while_hooks_run():
    dirty = {"node_modules/old.js": " M", "node_modules/new.js": "??", "new.js": "??"}
    assert archie.files_to_watch(dirty) == {"node_modules/old.js", "new.js"}


@each(
    ("text", "has_failed", "is_the_hooks"),
    [
        (b"x=f( 1 )\n", False, True),
        (b"x = g(1)\n", False, False),
        (b"x = g(1)\n", True, True),
        (b"x = f(1)\nlog()\n", True, False),
        (None, True, False),
    ],
)
def test_an_unstaged_change_is_a_hooks_only_if_it_is_layout_or_a_failing_hooks_fix(
    text, has_failed, is_the_hooks
):
    was = archie.blob_sighting("/f", b"x = f(1)\n", 0)
    now = archie.blob_sighting("/f", text, 0) if text else archie.sight_entry("/no/such/file")
    assert archie.FilesUnderHooks.looks_like_hook_edit(was, now, has_failed) == is_the_hooks


def test_changes_that_vanish_during_a_hook_are_told_unless_an_agent_took_them_back(
    shop, a, b, monkeypatch
):
    shop.outside("echo mine > draft")
    a.edit("src/a.py", "10", "20")
    b.edit("src/b.py", "1", "2")
    set_hook(shop, "pre-commit", "rm draft; exit 1")
    before_calling(monkeypatch, archie.CommitHooks, "run", lambda: b.edit("src/b.py", "2", "1"))
    assert "Changes in draft disappeared" in shop.refusal("commit", a.id, "-m", "x", code=1)


def test_a_commit_is_refused_if_another_version_of_its_line_is_staged(shop, a):
    shop.outside("echo 'B = 5' > src/b.py; git add src/b.py")
    prompt(a)
    shop.outside("echo 'B = 1' > src/b.py")
    prompt(a)
    a.edit("src/b.py", "1", "2")
    assert "cannot be parted" in shop.refusal("commit", a.id, "-m", "x", code=1)
    assert shop.shell("git log --format=%s; git show :src/b.py") == "start\nB = 5\n"


def test_a_signal_while_the_branch_moves_keeps_the_commit_and_starts_no_further_hook(shop, a):
    a.edit("src/b.py", "1", "2")
    set_hook(shop, "reference-transaction", f"kill -INT {os.getpid()}")
    set_hook(shop, "post-commit", "touch ../ran")
    assert shop.say("commit", a.id, "-m", "#cart is fixed").startswith("Committed")
    assert shop.shell("git log --format=%s") == "#cart is fixed\nstart\n"
    assert not (shop.root / "ran").exists()


def test_a_joint_commit_belongs_to_each_sessions_own_turn(shop, a, b):
    a.edit("src/b.py", "1", "2")
    b.edit("src/a.py", "10", "20")
    prompt(b)
    b.edit("src/b.py", "2", "3")
    commit = shop.ask("commit", b.id, "--turn", "2", "--together", "-m", "x")["commit"]
    assert column(shop.ask("log", b.id)["turns"], "commits") == [[], [commit]]


# ---- Turns ---------------------------------------------------------------------------------------


def test_the_log_tells_each_turn(shop, a, b, later):
    b.write("docs/draft.md", "one\ntwo\n")
    b.stop()
    a.edit("src/a.py", "10", "20")
    a.edit("src/a.py", "20", "30\nmore")
    a.bash("git commit -qam x")
    a.bash("false")
    a.stop()
    a.fire("UserPromptSubmit", prompt="Tidy up")
    assert hears(a, "git clean -f").startswith("deny")
    scripted(a, "git clean -fq")
    first, second, third = shop.ask("log")["turns"]
    assert first["files"] == [{"path": "src/a.py", "added": 2, "removed": 1}]
    assert first["commits"] == shop.shell("git rev-parse HEAD").split()
    assert (first["session"], first["failed"], first["denied"], first["lost"]) == (a.id, 1, 0, [])
    assert second["files"] == [{"path": "docs/draft.md", "added": 2, "removed": 0}]
    assert (third["prompt"], third["ended"], third["denied"]) == ("Tidy up", None, 1)
    assert third["lost"] == column(shop.ask("lost")["lost"], "id")
    assert column(shop.ask("log", b.id)["turns"], "session") == [b.id]
    assert re.search(
        '"Tidy up"  running\n  docs/draft.md  \\+0  -2\n  1 call stopped', shop.say("log")
    )
    a.stop()
    later(3 * 60)
    assert shop.ask("log", "--since", "2h")["turns"] == []
    assert "not a duration" in shop.refusal("log", "--since", "soon")


def test_the_log_is_of_this_project_only(shop, a):
    shop.shell("git init -q ../other")
    shop.agent(shop.root / "other")
    assert column(shop.ask("log")["turns"], "session") == [a.id]


@each("flag", ["skip-worktree", "assume-unchanged"])
def test_a_commit_leaves_a_file_hidden_from_git_hidden(shop, a, flag):
    shop.outside(f"git update-index --{flag} src/a.py; sed -i s/10/password/ src/a.py")
    before = shop.shell("git ls-files -v")
    a.edit("src/a.py", "return 1\n", "return 2\n")
    shop.ask("commit", "--last", "-m", "x")
    assert changed_in(shop, "git show") == ["-    return 1", "+    return 2"]
    assert shop.shell("git ls-files -v; git status -s") == before


def test_what_a_person_does_while_a_hook_runs_stays_as_they_did_it(shop, a):
    shop.outside("echo 1 > old; echo 2 > draft; echo mine >> src/b.py")
    a.edit("src/a.py", "10", "20")
    person = "rm old; mv draft final; git checkout -q src/b.py; echo '# new' >> src/a.py"
    set_hook(shop, "pre-commit", f"unset GIT_INDEX_FILE; {person}")
    assert "had put away" not in shop.say("commit", a.id, "-m", "x")
    assert shop.shell("git status -s") == " M src/a.py\n?? final\n"
    assert shop.ask("diff", a.id)["files"] == []


# ---- Journals ------------------------------------------------------------------------------------

WAITING = "touch ../inside; while [ ! -e ../go ]; do sleep 0.02; done"


def signalled(shop, number, *args):
    """Run a command, and signal its process group once a hook waits. Gives what `run` does."""
    command = command_line(ARCHIE, *args)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **streams) as process:
        wait_for((shop.root / "inside").exists, "the hook")
        os.killpg(process.pid, number)
        said = process.stdout.read()
    return process.returncode, said


@each("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_a_hook_hides_work_brings_that_back_and_makes_no_commit(shared, a, number):
    set_hook(shared, "pre-commit", f"{HIDE}; {WAITING}")
    before = tree_of(shared)
    code, said = signalled(shared, number, "commit", a.id, "-m", "x")
    assert (code, tree_of(shared), shared.shell("git log --format=%s")) == (130, before, "start\n")
    assert re.search("no commit was made.*interrupted.*they are back", said)


@each("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_after_the_commit_was_made_does_not_hide_that(shared, a, number):
    set_hook(shared, "post-commit", WAITING)
    code, said = signalled(shared, number, "commit", a.id, "-m", "x")
    assert (code, said.split()[0], "was interrupted" in said) == (0, "Committed", True)


def test_after_a_kill_the_next_command_says_what_a_hook_had_hidden(shop, a):
    a.edit("src/a.py", "10", "20")
    a.stop()
    shop.outside("echo '# mine' >> src/a.py; echo mine >> src/b.py")
    before = tree_of(shop)
    set_hook(shop, "pre-commit", f"git checkout -q .; {WAITING}")
    signalled(shop, signal.SIGKILL, "commit", a.id, "-m", "x")
    assert re.search("was killed.*not moved.*missing from src/a.py, src/b.py", shop.say("log"))
    assert "killed" not in shop.say("log")
    assert column(shop.ask("lost")["lost"], "deliberate") == [False]
    shop.ask("restore")
    assert tree_of(shop) == before


SIGNAL_AT_STEP = """
import itertools, os, sys, archie
number, step, victims = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
steps, first = itertools.count(), os.getpid()
def preceded(original):
    def call(*args, **options):
        if next(steps) == step:
            open("../signalled", "w").close()
            os.kill(first, number)
            if victims == "all":
                os.kill(os.getpid(), number)
        return original(*args, **options)
    return call
for name in "overwrite record_sightings run_to_the_end stage_in sync_copies".split():
    setattr(archie, name, preceded(getattr(archie, name)))
sys.exit(archie.main(sys.argv[4:]))
"""


@each("command", ["commit -m x", "undo", "restore"])
@each(
    ("number", "victims"), [(signal.SIGINT, "one"), (signal.SIGTERM, "one"), (9, "one"), (9, "all")]
)
def test_a_signal_at_any_step_leaves_all_on_the_disk_or_in_lost(shop, a, command, number, victims):
    a.bash("echo a >> src/a.py; echo b >> src/b.py; echo new > new.txt")
    a.stop()
    shop.outside("sed -i '1i # mine' src/b.py")
    whole = tree_of(shop)
    start = shop.shell("git rev-parse HEAD").strip()
    env = {**os.environ, "PYTHONPATH": str(ARCHIE.parent), "PYTHONDONTWRITEBYTECODE": ""}
    env.setdefault("PYTHONPYCACHEPREFIX", f"{BYTECODE_FOLDERS[ARCHIE]}/imported")
    for step in itertools.count():
        if command == "restore":
            shop.ask("undo", a.id)
        before = tree_of(shop)
        program = [sys.executable, "-c", SIGNAL_AT_STEP, str(int(number)), str(step), victims]
        done = subprocess.run([*program, *command.split()], env=env, capture_output=True, text=True)
        if not (shop.root / "signalled").exists():
            break
        (shop.root / "signalled").unlink()
        wait_for(lambda: not any(is_locked(each) for each in shop.state.glob("journals/*")), "it")
        is_committed = shop.shell("git rev-parse HEAD").strip() != start
        has_acted = is_committed or tree_of(shop) != before
        said = shop.say("status")
        assert done.returncode == 0 or "was killed" in said or not has_acted, step
        assert has_acted or done.returncode, step
        for _ in range(3):
            if tree_of(shop) != whole:
                shop.run("restore")
        assert tree_of(shop) == whole, step
        shop.shell(f"rm -f .git/index.lock; git reset -q {start}")
    assert step > 1


def is_locked(path):
    with contextlib.suppress(FileNotFoundError), open(path, "r+b") as file:
        return not archie.try_lock(file.fileno(), fcntl.LOCK_EX)
    return False


# ==== Conflicts ===================================================================================


@pytest.fixture
def tree(shop):
    """An agent in a second worktree."""
    shop.shell("git worktree add -q ../tree")
    return shop.agent(shop.root / "tree")


def test_a_conflict_names_both_sides_and_changes_nothing(shop, a, tree):
    a.edit("src/a.py", "10", "20")
    tree.edit("src/a.py", "return 1\n", "return 2\n")
    assert shop.run("conflicts", "--exit-code") == (0, "No conflicts among 2 worktrees.\n")
    tree.bash("sed -i s/10/30/ src/a.py; git commit -qam x")
    tree.fire("SessionEnd")
    state = "find .git -type f -exec cksum {} + | sort"
    before = shop.shell(state)
    assert shop.ask("conflicts")["conflicts"] == [
        {
            "path": "src/a.py",
            "kind": "content",
            "line": 6,
            "checkouts": [str(shop.repo), str(tree.cwd)],
            "branches": ["main", "tree"],
            "sessions": [a.id, tree.id],
            "cause": "",
        }
    ]
    assert (shop.exit_code("conflicts"), shop.exit_code("conflicts", "--exit-code")) == (0, 1)
    assert shop.shell(state) == before


def real_conflicts(shop):
    """The files at which `git merge` stops. It commits both worktrees."""
    commit = "git add -A; git commit -qm x --allow-empty"
    merge = "git merge tree >/dev/null"
    names = shop.shell(
        f"(cd ../tree; {commit}); {commit}; {merge}; git diff -z --name-only --diff-filter=U"
    )
    return sorted({name.partition("~")[0] for name in names.split("\0") if name})


@each(
    ("ours", "theirs", "kind"),
    [
        ("rm src/a.py", "echo x >> src/a.py", "modify/delete"),
        ("rm src/a.py", "rm src/a.py", None),
        ("rm src/a.py", "chmod +x src/a.py", "modify/delete"),
        ("truncate -s -1 src/a.py", "echo x >> src/a.py", "content"),
        ("echo 1 > n", "echo 2 > n", "add/add"),
        ("echo 1 > n", "echo 1 > n", None),
        ("echo 1 > n; chmod +x n", "echo 1 > n", "add/add"),
        ("echo 1 > n", "mkdir n; echo 2 > n/x", "add/add"),
        (r"printf '\0a' > src/b.py", r"printf '\0b' > src/b.py", "content"),
        ("mv src/a.py c.py", "echo x >> src/a.py", None),
        ("mv src/a.py c.py; echo y >> c.py", "echo x >> src/a.py", "content"),
        ("mv src/a.py c.py", "rm src/a.py", "modify/delete"),
        ("mv src/a.py c.py", "mv src/a.py d.py", "add/add"),
        ("mv src/a.py c.py", "mv src/a.py c.py; echo x >> c.py", None),
        ("mv src lib", "echo x > src/new.py", "add/add"),
        ("echo '* merge=union' > .gitattributes; echo 1 >> src/b.py", "echo 2 >> src/b.py", None),
        (
            "git config core.autocrlf true; sed -i '2s/1/2/; s/$/\\r/' src/a.py",
            "echo x >> src/a.py",
            None,
        ),
        ("mkdir build; echo 1 > build/o", "mkdir build; echo 2 > build/o", None),
    ],
)
def test_conflicts_of_each_kind_are_those_of_a_real_merge(shop, tree, ours, theirs, kind):
    shop.shell(f"({ours}); cd ../tree; {theirs}")
    found = shop.ask("conflicts")["conflicts"]
    assert set(column(found, "kind")) == {kind} - {None}
    assert sorted(column(found, "path")) == real_conflicts(shop)


def test_repeated_lines_are_lined_up_as_a_merge_would(shop):
    """`git merge-file` finds no conflict here. `git merge` does, since version 2.34."""
    base, ours, theirs = ("\n".join(text) + "\n" for text in ("}aa}aaa", "}aaaaa", "}aa}axaa"))
    shop.save({"f": base})
    shop.shell("git add -A; git commit -qm f; git worktree add -q ../tree")
    shop.save({"f": ours, "../tree/f": theirs})
    assert column(shop.ask("conflicts")["conflicts"], "path") == real_conflicts(shop)


@each("seed", seeds(2))
def test_conflicts_in_real_source_are_those_of_a_real_merge(shop, seed):
    chance = random.Random(seed)
    names = [f"f{number}.py" for number in range(30)]
    shop.save({name: "\n".join([name, *SOURCE[:25], ""]) for name in names})
    shop.shell("git add -A; git commit -qm source; git worktree add -q ../tree")
    for folder in [".", "../tree"] * 2:
        for name in names:
            lines = text_in(shop, f"{folder}/{name}").split("\n")
            shop.save({f"{folder}/{name}": "\n".join(random_lines(chance, lines))})
        shop.shell(f"cd {folder}; git commit -qm x --allow-empty {chance.choice(names)}")
    found = sorted(column(shop.ask("conflicts")["conflicts"], "path"))
    assert found == real_conflicts(shop)
    assert 0 < len(found) < len(names)


def test_both_sides_hear_of_a_conflict_once_and_of_a_clean_overlap_never(shop, a, tree):
    def edit(agent, old, new):
        said = agent.guard("Edit", file_path="src/a.py", old_string=old, new_string=new)
        agent.edit("src/a.py", old, new)
        return said

    assert edit(tree, "return 10", 'return "`30`"') == ""
    assert edit(a, "return 1\n", "return 2\n") == tree.prompted() == ""
    said = edit(a, "return 10", "return 20")
    assert re.search(
        rf'With this edit, src/a.py:6 .*{tree.id[:8]}.*\["    return \\"`30`\\""\]', said
    )
    assert re.search(f"src/a.py:6 conflicts with main.*{a.id[:8]}.*return 20", hears(tree, "ls"))
    assert edit(a, "20", "21") == a.prompted() == tree.prompted() == ""
    assert shop.agent().prompted() == ""


def test_both_sides_hear_of_a_conflict_that_a_command_makes(a, tree):
    tree.edit("src/b.py", "1", "2")
    a.bash("sed -i s/1/3/ src/b.py")
    assert "src/b.py:1 conflicts with tree" in a.prompted()
    assert "src/b.py:1 conflicts with main" in tree.prompted()


# ==== Common ======================================================================================

# ---- Words ---------------------------------------------------------------------------------------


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


def test_identifiers_are_split_into_words_and_lose_their_accents():
    words = archie.words_of("parseHTTPHeader café_id")
    assert words == ["parse", "http", "header", "cafe", "id", "parsehttpheader"]


# ==== Project =====================================================================================

# ---- Patterns ------------------------------------------------------------------------------------


@each(
    "held, asked, verdict",
    [
        ("src/**", "src/app.py", "deny"),
        ("src/api", "src/api/x.py", "deny"),
        ("src/a.py", "./src/a.py", "deny"),
        ("src/a.py", "src/x/../a.py", "deny"),
        ("src/a.py", "{repo}/src/a.py", "deny"),
        ("src/*.py", "src/a*", "deny"),
        ("src/*/test.py", "src/api/*.py", "deny"),
        ("app/[id]/page.tsx", "app/[id]/page.tsx", "deny"),
        ("app/[id]/page.tsx", "app/i/page.tsx", "allow"),
        ("src/*.py", "src/sub/x.py", "allow"),
        ("src/api/**", "src/api2/x.py", "allow"),
        ("**/*.sql", "**/*.py", "allow"),
        ("README.md", "docs/README.md", "allow"),
        (".", "docs/README.md", "deny"),
        ("v1.2", "v1.2/x", "deny"),
        ("Makefile", "**/*.py", "allow"),
    ],
)
def test_overlap_of_lease_targets(shop, held, asked, verdict):
    shop.save({"v1.2/x": "", "Makefile": ""})
    shop.lease("--path", held)
    assert shop.gate("--path", asked.format(repo=shop.repo), "--exclusive")["gate"] == verdict


def paths_matching(parts, paths):
    regex = ""
    for part in parts:
        regex += "(?:[^/]+/)*" if part == "**" else part.replace("*", "[^/]*") + "/"
    return {path for path in paths if re.fullmatch(regex, path)}


def test_overlap_agrees_with_brute_force():
    rng = random.Random(2)
    paths = []
    for depth in range(1, 5):
        for parts in itertools.product(["a", "b", "ab", "ba", "aba", "bab"], repeat=depth):
            paths.append("/".join(parts) + "/")
    matches = {}
    for _ in range(90):
        parts = rng.choices(["a", "b", "ab", "*", "a*", "*b", "*a*", "**"], k=rng.randint(1, 3))
        matches["/".join(parts)] = paths_matching(parts, paths)
    for one, other in itertools.product(matches, repeat=2):
        assert archie.overlap(one, other) == bool(matches[one] & matches[other]), (one, other)


# ---- Imports -------------------------------------------------------------------------------------


@each(
    "name, modules",
    [
        ("a.py", "a.b d ..e.f ..e.g .h i"),
        ("a.ts", "a b c d"),
        ("a.go", "a b/c d"),
        ("a.rs", "a::b a::b::c a::d e g::h"),
        ("A.java", "a.B c.D"),
    ],
)
def test_imports_outside_comments_and_strings(name, modules):
    assert [module for _, module in archie.imports_in(name, SOURCES[name])] == modules.split()


@each(
    ("module", "place"),
    [
        ("./user", "pkg/app/src/user.ts"),
        ("./user.service", "pkg/app/src/user.service.ts"),
        ("./user.view.js", "pkg/app/src/user.view.tsx"),
        ("./user/x", "pkg/app/src/user/x.ts"),
        ("@/user.service", "pkg/app/src/user.service.ts"),
        ("@/db/conn", "pkg/lib/db/conn.ts"),
        ("conf", "pkg/lib/settings.ts"),
        ("lib/db/conn", "pkg/lib/db/conn.ts"),
        ("lib", None),
        ("react", None),
    ],
)
def test_where_a_typescript_import_leads(shop, module, place):
    shop.save(TREE)
    resolver = archie.Resolver(archie.here(), [])
    assert resolver.resolve("pkg/app/src/main.ts", module) == place


def test_projects_may_share_a_python_namespace(shop):
    shop.save(TREE)
    resolver = archie.Resolver(archie.here(), ["one", "two"])
    importer = "one/src/ns/out/one/__init__.py"
    assert resolver.resolve(importer, "ns.out.two.m.Name") == "two/src/ns/out/two/m.py"
    assert resolver.resolve(importer, "json") is None


def test_an_alias_hides_no_forbidden_import(shop):
    rule = {"severity": "critical", "forbid_import": "pkg/lib/db"}
    shop.save({**TREE, ".archie.json": {"rules": [rule]}, "pkg/app/a.ts": "import '@/db/conn'"})
    assert column(shop.ask("check")["violations"], "path") == ["pkg/app/a.ts"]


# ---- Model ---------------------------------------------------------------------------------------


def one_rule(**fields):
    return {**MODEL, "rules": [{"severity": "low", **fields}]}


@each(
    "document, said",
    [
        ('{\n "elements": [,]}', "line 2, column 15: bad JSON"),
        ({"elemnts": []}, 'unknown key "elemnts"; did you mean elements'),
        ({"version": 2}, "newer archie.py"),
        (elements({"name": "A", "parent": "B"}), 'elements[0] (A): unknown parent "B"'),
        (elements({"name": "A", "uses": ["B"]}), 'unknown element in uses "B"'),
        (elements({"name": "A", "kind": "box"}), 'unknown kind "box"'),
        (elements({"name": "A"}, {"name": "a"}), "elements[1] (a): duplicate name"),
        (elements({"name": "A", "parent": "B"}, {"name": "B", "parent": "A"}), "cycle: A > B > A"),
        (elements({"name": "A", "paths": [1]}), "elements[0]: paths must be a list of strings"),
        (one_rule(severity="fatal", protected=True), 'rules[0]: unknown severity "fatal"'),
        (one_rule(forbid_pattern="("), "rules[0]: bad regular expression"),
        (one_rule(), "exactly one of"),
        (one_rule(protected=True, file_name="x"), "exactly one of"),
        (one_rule(protected=True, **{"in": ["Handler"]}), "did you mean Handlers"),
        (nested(21), "nested more than 20 deep"),
        (elements(*[{"name": "A"}] * 5001), "more than 5000 elements"),
        pytest.param("[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(" " * (5 << 20), "larger than 4 MB", id="large"),
    ],
)
def test_a_broken_model_names_the_file_the_place_and_the_cause(shop, document, said):
    shop.save({".archie.json": document})
    line = shop.refusal("model")
    assert ".archie.json" in line
    assert said in line


def test_a_model_as_people_save_it(modelled):
    clean = modelled.ask("model")
    text = json.dumps(MODEL, indent=1)
    text = text.replace('"kind": "container"', '"Kind": "Container"')
    text = text.replace('"parent": "API"', '"parent": "api"')
    text = text.replace("critical", "CRITICAL")
    modelled.save({".archie.json": "\ufeff" + text.replace("\n", "\r\n")})
    assert modelled.ask("model") == clean


def test_a_conflict_in_the_model_is_named_as_one(shop):
    shop.save({".archie.json": '{"elements": [\n<<<<<<< HEAD\n=======\n>>>>>>> topic\n]}'})
    assert "line 2, column 1: bad JSON (git's conflict markers)" in shop.refusal("check")


# ---- Derivation ----------------------------------------------------------------------------------

PROJECTS = {
    "python": {
        "lib/shop/__init__.py": "",
        "lib/shop/web/v.py": "from ..db import x\nimport json",
        "lib/shop/db/x.py": "",
        "lib/shop/db/test_x.py": "from ..web import v",
        "lib/shop/json/y.py": "",
    },
    "js": {
        "packages/web/package.json": {"name": "@x/web"},
        "packages/web/src/i.ts": "import '@x/db/y'",
        "packages/db/package.json": {"name": "@x/db"},
        "packages/db/src/y.ts": "",
    },
    "go": {
        "go.mod": "module x.io/m\n",
        "cmd/web/main.go": 'import "x.io/m/internal/db"',
        "internal/db/s.go": "",
        "internal/t/t.go": "",
    },
    "rust": {
        "crates/web/Cargo.toml": '[package]\nname = "web"',
        "crates/web/src/lib.rs": "use x_db::y;",
        "crates/db/Cargo.toml": '[package]\nname = "x-db"',
        "crates/db/src/lib.rs": "",
    },
    "java": {
        "app/src/main/java/com/x/web/W.java": "import com.x.db.D;\nimport com.google.G;",
        "app/src/main/java/com/x/db/D.java": "",
    },
}


@each("language", PROJECTS)
def test_a_model_is_derived_from_the_imports_of_each_language(shop, language):
    shop.save({**PROJECTS[language], "node_modules/x/i.js": ""})
    uses = uses_in(shop)
    assert uses.pop("web") == ["db"]
    assert not any(uses.values())
    assert "node_modules" not in shop.say("model")


FLAT = {
    "mail/pyproject.toml": "",
    "mail/src/mail/__init__.py": "",
    "mail/src/mail/send.py": "from . import queue, version",
    "mail/src/mail/queue.py": "",
    "mail/src/mail/version/__init__.py": "",
    "mail/tests/test_send.py": "from mail import send",
    "examples/demo.py": "import mail.queue",
}


def test_a_flat_packages_modules_are_its_components(shop):
    shop.save({**FLAT, "svc/ec2/v2/api.go": "", "svc/ec2/v2/go.mod": ""})
    uses = uses_in(shop)
    assert (uses["send"], uses["queue"], uses["ec2/v2"]) == (["queue"], [], [])
    assert "version" not in uses


def test_impact_counts_tests_and_examples_apart(shop):
    shop.save(FLAT)
    report = shop.ask("impact", "queue")
    assert (report["direct"], report["tests_and_examples"]) == (["send"], ["examples/demo.py"])
    assert "2 files in tests and examples" in shop.say("impact", "mail")


def test_code_at_the_root_is_an_element_too(shop):
    shop.save({"main.py": "import src.a\n"})
    root = shop.ask("model")["elements"][0]
    assert {"name": "root", "paths": ["*.py"], "uses": ["src"]}.items() <= root.items()
    model = elements({"name": "All", "paths": "."}, {"name": "Source", "paths": "src"})
    model["rules"] = [{"severity": "critical", "in": "All", "forbid_dependency": "Source"}]
    shop.save({".archie.json": model})
    assert column(shop.ask("check")["violations"], "path") == ["main.py"]


def test_a_derived_model_is_reused_until_the_layout_changes(shop, monkeypatch):
    shop.gate()
    with monkeypatch.context() as patch:
        patch.setattr(archie, "list_files", None)
        shop.gate()
    shop.save({"billing/b.py": ""})
    assert shop.ask("gate", "Fix billing")["targets"] == ["billing"]


def test_a_derived_model_is_reused_for_minutes_only(shop, later):
    shop.gate()
    shop.save({"src/b.py": "import tools.gen"})
    later(11)
    assert column(shop.gate("--element", "src")["elements"], "uses") == [["tools"]]


# ---- Decisions -----------------------------------------------------------------------------------

NO_ADRS = dict.fromkeys(
    """adr/README.md adr/adr000-template.md adr/templates/a.md core/integration-tests/p/adr/1.md
    __fixtures__/docs/adr/1.md""".split(),
    "# x",
)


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
        ("adr/2-x.md", "#\u00a0T\n##\u00a0Status\nAccepted\n", ("ADR-2", "T", "accepted")),
        ("adr/testing/3-x.md", "# T\n", ("ADR-3", "T", "unknown")),
        ("adr/1-x.md", "# T\n## Status\nSupersedes ADR-0\n", ("ADR-1", "T", "unknown")),
    ],
)
def test_adrs_as_teams_write_them(shop, name, text, expected):
    shop.save({**NO_ADRS, ".adr-dir": "notes\n"})
    for saved in (text, "\ufeff" + text.replace("\n", "\r\n")):
        shop.save({name: saved})
        [decision] = shop.ask("model")["decisions"]
        assert (decision["id"], decision["title"], decision["status"]) == expected


def test_only_standing_decisions_about_the_target_are_briefed(modelled):
    for number, status in enumerate(["Accepted", "Superseded by ADR-0", "Deprecated", "Rejected"]):
        modelled.save({f"adr/{number}.md": f"# Keep Handlers thin\n\nStatus: {status}\n"})
    modelled.save({"adr/9.md": "# Serve fonts locally\n\nStatus: Accepted\n"})
    assert column(modelled.gate("--element", "Handlers")["decisions"], "id") == ["ADR-0"]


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
        (r"a\*b", "a*b", True, True),
        (r"a\*b", "axb", False, False),
        (r"a\?", "a?", True, True),
        (r"a\?", "ab", False, False),
    ],
)
def test_codeowners_patterns(pattern, path, github, gitlab):
    for name, matches in (("CODEOWNERS", github), (".gitlab/CODEOWNERS", gitlab)):
        entries, _ = archie.parse_owners(name, f"{pattern} @o")
        assert archie.owners_of(entries, path) == (["@o"] if matches else [])


def test_the_last_owner_line_wins(shop):
    shop.save({".github/CODEOWNERS": "\ufeff* @all\r\n*.py @py # @no\r\n/docs/\r\n!x @y\r\n"})
    assert shop.gate("--path", "src")["owners"] == ["@py"]
    assert shop.gate("--path", "docs")["owners"] == []
    assert shop.gate("--path", "z.txt")["owners"] == ["@all"]
    [skipped] = shop.ask("model")["skipped"]
    assert skipped == ".github/CODEOWNERS:4: not a pattern followed by owners"


@each(
    ("name", "command"),
    [
        (".archie.json", "model"),
        ("CODEOWNERS", "model"),
        ("adr/1-x.md", "doctor"),
        ("w.dsl", "init --from w.dsl"),
        ("AGENTS.md", "init"),
        ("api/handlers/h.py", "check"),
    ],
)
def test_a_file_in_utf_16_is_named(modelled, name, command):
    saved = "{}".encode("utf-16")
    modelled.save({name: saved})
    assert re.search(f"{name}.*not UTF-8", modelled.say(*command.split()))
    assert (modelled.repo / name).read_bytes() == saved


def test_sections_of_owners_add_up(shop):
    shop.save({"CODEOWNERS": "* @a\n^[Docs][2] @d\n*.md\n!no.md\n"})
    assert shop.gate("--path", "x.md")["owners"] == ["@a", "@d"]
    assert shop.gate("--path", "no.md")["owners"] == ["@a"]


# ---- Rules ---------------------------------------------------------------------------------------


def bans(*modules):
    return {"forbid_import": modules}


@each(
    "rule, name, bad, good",
    [
        (bans("db"), "api/x.py", "from db.conn import a", "import dbx # import db\nS='import db'"),
        (bans("db"), "api/x.py", "from ..db import a", "from .db import a"),
        (bans("os.path"), "api/x.py", "from os import path", "import os"),
        (bans("fs"), "web/x.ts", "import 'node:fs/promises'", "import './fs'; import 'fs-extra'"),
        (bans("db"), "web/x.tsx", "import c from '@/db/client'", "<p>Taken from 'db'</p>"),
        (bans("lodash"), "web/x.js", "import m from 'lodash/x'", "import m from 'lodash.x'"),
        (bans("db/sql"), "api/x.go", 'import "db/sql/driver"', 'import "db/sqlx"'),
        (bans("java.sql"), "api/X.java", "class X { java.sql.Connection c; }", "class X {}"),
        (bans("java.sql"), "api/X.java", "import java.sql.*;", "import java.util.*;"),
        (bans("std::fs"), "api/x.rs", "{ ::std::fs::read(p) }", "{ my::std::fs::read(p) }"),
        (bans("std::fs"), "api/x.rs", "use std::{io, fs::File};", "use std::io;"),
        ({"forbid_dependency": "Database"}, "api/x.py", "import db.conn", "import sqlite3"),
        ({"forbid_dependency": "API"}, "web/x.js", "import '../api/handlers/h'", "import './app'"),
        ({"forbid_pattern": r"^print\("}, "api/x.py", "x = 1\r\nprint(x)", "pprint(1)"),
        ({"require_pattern": "SPDX", "in": ["**/*.go"]}, "api/x.go", "package x", "// SPDX"),
    ],
)
def test_the_guard_and_check_apply_the_same_rules(modelled, a, rule, name, bad, good):
    modelled.set_rule(**rule)
    assert a.guard("Write", file_path=name, content=bad).startswith("deny")
    assert a.guard("Write", file_path=name, content=good) == ""
    modelled.save({name: bad})
    assert modelled.exit_code("check", name) == 1
    modelled.save({name: good})
    assert modelled.exit_code("check", name) == 0


def test_file_names_in_a_scope_with_an_exception(modelled, a):
    modelled.set_rule(file_name=r"^[a-z]+\.py$", **{"in": "API", "except": "Handlers"})
    assert a.guard("Write", file_path="api/B.py", content="").startswith("deny")
    for name in ("api/b.py", "api/handlers/B.py", "db/B.py"):
        assert a.guard("Write", file_path=name, content="") == ""
    assert modelled.gate("--element", "API")["gate"] == "warn"
    assert modelled.gate("--element", "Handlers")["gate"] == "allow"


def test_a_protected_file_is_denied_to_edits_and_fails_the_check_if_deleted(modelled, a):
    modelled.set_rule(protected=True, **{"in": "db/"})
    assert a.guard("Edit", file_path="db/conn.py", old_string="?", new_string="").startswith("deny")
    assert modelled.exit_code("check") == 0
    modelled.shell("rm db/conn.py")
    assert modelled.exit_code("check") == 1


def test_a_violation_does_not_repeat_the_secret(modelled, a):
    modelled.set_rule(forbid_pattern=r"sk_\w+")
    said = a.guard("Write", file_path="x.py", content="sk_hunter2")
    assert said.startswith("deny")
    assert "hunter2" not in said


def test_patterns_spare_the_model_a_vendored_archie_and_binary_files(modelled):
    modelled.set_rule(forbid_pattern="TODO")
    modelled.save({"archie.py": "TODO", "image.png": "\0TODO", "x.py": "TODO"})
    assert column(modelled.ask("check")["violations"], "path") == ["x.py"]


def test_check_fails_only_at_the_blocking_level(modelled, monkeypatch):
    modelled.set_rule("high", forbid_pattern="X = 1")
    assert modelled.exit_code("check") == 0
    monkeypatch.setenv("ARCHIE_GUARD_BLOCK", "high")
    assert modelled.exit_code("check") == 1


@each("index", [".git/index", ".git/index-of-a-commit"])
def test_check_staged_reads_the_index(modelled, monkeypatch, index):
    monkeypatch.setenv("GIT_INDEX_FILE", index)
    modelled.save({"api/handlers/h.py": "\nimport db"})
    modelled.shell(f"GIT_INDEX_FILE={index} git add -A; echo > api/handlers/h.py")
    assert modelled.ask("check")["violations"] == []
    [found] = modelled.ask("check", "--staged")["violations"]
    assert {"path": "api/handlers/h.py", "line": 2, "severity": "critical"}.items() <= found.items()


def test_check_refuses_a_path_that_is_not_there(modelled):
    assert "no file matches" in modelled.refusal("check", "nope.py")


def test_a_runaway_expression_is_passed_over_and_reported(shop, a, monkeypatch):
    assert 2 * SHIPPED_LIMITS["RULE_TIME"] < SHIPPED_LIMITS["GUARD_TIME"]
    monkeypatch.setattr(archie, "RULE_TIME", 1.0)
    slow = {"title": "Slow", "severity": "critical", "forbid_pattern": "(a+)+$"}
    quick = {"severity": "low", "forbid_pattern": "!"}
    text = "a" * 60 + "!"
    shop.save({".archie.json": {"rules": [slow, quick]}, "x.txt": text})
    assert a.guard("Write", file_path="y.txt", content=text).startswith("context")
    assert '"Slow" took too long' in shop.take_log()
    code, said = shop.run("check")
    assert code == 2
    assert '"Slow" took too long on x.txt' in said


@pytest.fixture
def topic(modelled):
    """A branch off a main that has two old violations, and has since gained a third."""
    protected = {"title": "Vendored", "severity": "critical", "protected": True, "in": ["db/"]}
    filler = "".join(f"x{number} = {number}\n" for number in range(20))
    modelled.save({".archie.json": {**MODEL, "rules": [*MODEL["rules"], protected]}})
    modelled.save({"api/handlers/h.py": f"import db\n{filler}", "api/handlers/o.py": "import db\n"})
    modelled.save({"api/free.py": f"import sqlite3\n{filler.upper()}", "db/conn.py": "C = 1\n"})
    modelled.shell("git add -A; git commit -qm old; git branch topic")
    modelled.shell("echo M >> db/conn.py; git commit -qam later; git switch -q topic")
    return modelled


@each(
    ("change", "added", "existing"),
    [
        ("true", [], 2),
        ("sed -i '1i # moved' api/handlers/h.py", [], 2),
        ("echo 'import db' >> api/handlers/h.py", [("api/handlers/h.py", 22)], 2),
        ("git mv api/handlers/h.py api/handlers/g.py", [], 2),
        ("mv api/handlers/h.py api/handlers/g.py; echo >> api/handlers/g.py", [], 2),
        ("echo 'import db' > api/handlers/$'n\\n.py'", [("api/handlers/n\n.py", 1)], 2),
        ("git mv api/free.py api/handlers/g.py", [("api/handlers/g.py", 1)], 2),
        ("echo 'import db' > api/handlers/n.py", [("api/handlers/n.py", 1)], 2),
        ("rm api/handlers/o.py", [], 1),
        ("echo D >> db/conn.py", [("db/conn.py", 1)], 2),
        ("git mv db/conn.py web/conn.py", [("db/conn.py", 1)], 2),
    ],
)
def test_check_since_reports_only_what_a_branch_adds(topic, change, added, existing):
    def found(*flags):
        report = topic.ask("check", "--since", "main", *flags)
        return [(row["path"], row["line"]) for row in report["violations"]], report["existing"]

    topic.shell(change)
    assert found() == (added, existing)
    topic.shell("git add -A")
    assert found("--staged")[0] == added
    topic.shell("git commit --allow-empty -qm change")
    assert found() == (added, existing)
    assert topic.exit_code("check", "--since", "main") == len(added)


def test_check_since_with_staged_leaves_the_disk_out(topic):
    topic.shell("echo D >> db/conn.py")
    assert topic.ask("check", "--since", "main", "--staged")["violations"] == []


def test_the_pre_commit_entry_passes_a_merge_and_checks_a_first_commit(topic):
    entry = ["check", "--staged", "--since", "HEAD"]
    topic.shell("git merge -q --no-commit --no-ff main")
    assert topic.exit_code(*entry) == 0
    topic.shell("git merge --abort; git checkout -q --orphan first")
    assert len(topic.ask(*entry)["violations"]) == 3


def test_check_since_names_the_remedy_for_a_missing_base(topic, monkeypatch):
    assert "fetch it" in topic.refusal("check", "--since=--all")
    topic.shell("git clone -q --depth 1 --no-single-branch file://$PWD ../shallow")
    monkeypatch.chdir("../shallow")
    assert "fetch-depth: 0" in topic.refusal("check", "--since", "origin/main")


def test_annotations_keep_users_text_as_text(shop):
    rule = {"title": "a, b: 5%", "severity": "low", "forbid_pattern": "BAD", "suggestion": "%0A::x"}
    shop.save({".archie.json": {"rules": [rule]}, "n\n::error::,.py": "\nBAD\n"})
    assert shop.say("check", "--format", "github").splitlines()[:-1] == [
        "::warning file=n%0A%3A%3Aerror%3A%3A%2C.py,line=2,title=a%2C b%3A 5%25"
        "::[low] a, b: 5%25 (matches BAD). %250A::x"
    ]


# ---- Structurizr ---------------------------------------------------------------------------------


def test_a_structurizr_dsl_becomes_the_model(shop):
    shop.save({"w.dsl": DSL.replace("\n", "\r\n"), "parts/db.dsl": "db = container DB\n"})
    report = shop.ask("init", "--from", "w.dsl")
    assert report["skipped"] == [
        "w.dsl:13: properties",
        "w.dsl:23: !script",
        'w.dsl:22: a relationship with unknown "ghost"',
    ]
    assert report["need_paths"] == ["API", "DB"]
    assert uses_in(shop) == {"User": ["API"], "Shop": [], "API": ["DB"], "DB": []}
    api = shop.ask("model")["elements"][2]
    assert {"parent": "Shop", "technology": "Go", "tags": ["edge"]}.items() <= api.items()
    assert api["description"] == 'Serves "it"'
    assert set(shop.ask("init", "--from", "w.dsl")["files"].values()) == {"unchanged"}


def test_a_structurizr_json_becomes_the_model(shop):
    shop.save({"w.json": WORKSPACE})
    shop.ask("init", "--from", "w.json")
    assert uses_in(shop) == {"U": ["A"], "A": [], "A/DB": ["B/db"], "B": [], "B/db": []}


def test_a_workspace_neither_overwrites_a_model_nor_includes_itself(modelled):
    modelled.save({"other.dsl": "person P", "loop.dsl": "!include loop.dsl"})
    assert "never overwrites" in modelled.refusal("init", "--from", "other.dsl")
    assert "includes go more than" in modelled.refusal("init", "--from", "loop.dsl")


# ==== Work ========================================================================================

# ---- Memory --------------------------------------------------------------------------------------


@each(
    "first, second",
    [
        ("Before merging, run the linter.", "run the linter before merging"),
        (
            "Order by UTC. Do not use local time.",
            "Note: do not use local time - always order by UTC!",
        ),
    ],
)
def test_a_restatement_confirms_what_is_known(shop, later, first, second):
    shop.remember("Rule", first)
    later(DAY)
    assert shop.remember("rule", second, "--kind", "pitfall")["deduplicated"]
    [memory] = shop.ask("memory", "list")["memories"]
    assert memory["confirmed"] > memory["created"]
    assert memory["kind"] == "pitfall"


@each(
    "first, second",
    [
        ("Keep 30 days of audit logs in the bucket.", "Keep 90 days of audit logs in the bucket."),
        ("It is safe to rerun the nightly import.", "It is not safe to rerun the nightly import."),
        ("It is not always safe to rerun.", "It is not safe to rerun."),
        ("Stop the proxy before the app.", "Stop the app before the proxy."),
        ("If it is red, retry. If it is grey, wait.", "If it is red, wait. If it is grey, retry."),
        ("Steps: drain it. Patch it. Test it.", "Steps: drain it. Test it. Patch it."),
        ("Alert when free space < 5", "Alert when free space > 5"),
        ("Stop the worker. Run the migration.", "Run the migration. Stop the worker."),
        ("Is iOS safe? Yes. Is Android safe? No.", "Is iOS safe? No. Is Android safe? Yes."),
        ("Run the tool with -f", "Run the tool with -F"),
        ("Fonts are served from the CDN.", "Invoices round half up."),  # similar by its title
    ],
)
def test_a_different_claim_is_only_similar(shop, first, second):
    shop.remember("Rule", first)
    report = shop.remember("rule", second)
    assert not report["deduplicated"]
    assert report["similarTo"] == ["Rule"]
    assert len(shop.ask("memory", "list")["memories"]) == 2


def test_the_same_words_about_two_things_are_two_facts(modelled):
    fact = "Restart after a change."
    for title in ("Orders", "Payments", "Flags beat env", "Env beat flags", "C++ use", "C# use"):
        assert not modelled.remember(title, fact)["deduplicated"]
    for element in ("API", "Web"):
        assert not modelled.remember("X", fact, "--element", element)["deduplicated"]
    assert modelled.remember("Fonts", "They come from the CDN.")["similarTo"] == []


def test_recall_by_meaning_in_any_script(shop):
    shop.remember("Throttle", "Partners are throttled.")
    shop.remember("Limits", "Rate limiting is per key.")
    shop.remember("Helper", "Call parseHttpHeader for the k8s probes.")
    shop.remember("缓存", "部署之前必须清除缓存")
    shop.remember("メモ", "データベースを再起動しないでください")
    shop.remember("Кэш", "Очистите кэш café")
    assert shop.recalled("rate limiting") == ["Limits", "Throttle"]
    assert shop.recalled("throttling") == ["Throttle", "Limits"]
    assert shop.recalled("parsing headers") == ["Helper"]
    assert shop.recalled("kubernetes") == ["Helper"]
    assert shop.recalled("清除") == ["缓存"]
    assert shop.recalled("再起動") == ["メモ"]
    assert shop.recalled("КЭШ cafe") == ["Кэш"]
    assert shop.recalled('NEAR("probes* -) :^') == ["Helper"]
    assert shop.recalled("dancing partners in medieval ballrooms") == []
    assert shop.recalled('"*') == []


def test_memories_stay_in_their_project(shop, monkeypatch):
    shop.remember("Trap", "Widgets wobble.", "--element", "src")
    shop.shell("git init -q ../other; cp -r src ../other")
    monkeypatch.chdir("../other")
    assert shop.recalled("wobble") == []
    assert shop.gate("--element", "src")["memories"] == []
    shop.shell("git remote add origin git@host.example:o/r.git")
    monkeypatch.chdir(shop.repo)
    assert shop.recalled("wobble") == ["Trap"]


def test_rank_follows_age_and_kind(shop, later):
    def score():
        return shop.ask("memory", "recall", "wobble")["memories"][0]["score"]

    shop.remember("Old", "Widgets wobble.")
    fresh = score()
    later(45 * DAY)
    assert score() == pytest.approx(fresh / 2, rel=0.01)
    later(5000 * DAY)
    assert shop.recalled("wobble") == ["Old"]
    shop.remember("Trap", "Gadgets wobble.", "--kind", "pitfall")
    shop.remember("Fresh", "Gizmos wobble.")
    assert shop.recalled("wobble") == ["Trap", "Fresh", "Old"]
    shop.ask("memory", "confirm", "old")
    assert shop.recalled("wobble") == ["Trap", "Old", "Fresh"]


def test_what_is_served_sinks_unless_it_is_used(shop):
    shop.remember("Used", "Widgets wobble.")
    shop.remember("Ignored", "Gadgets wobble.", "--kind", "pitfall")
    for _ in range(8):
        work = shop.lease()
        use("recall", query="wobble", sessionId=work)
        said = use("finish_work_session", sessionId=work, summary="x", usedMemories=["Used", "No"])
        assert 'No memory is called "No"' in said
    shop.remember("Unserved", "Gizmos wobble.")
    assert shop.recalled("wobble") == ["Used", "Unserved", "Ignored"]


def test_a_memorys_link_finds_a_memory_that_is_added_later(modelled):
    def links():
        return column(modelled.ask("memory", "show", "Source")["links"], "kind")

    modelled.save({"adr/0003-x.md": "# X"})
    modelled.remember("Source", "See [[Port]], [[api]] and [[ADR-3]].")
    assert links() == [None, "element", "decision"]
    modelled.remember("Port", "It listens on 80.")
    assert links() == ["memory", "element", "decision"]
    assert modelled.ask("memory", "show", "Port")["backlinks"] == ["Source"]


def test_a_superseded_memory_is_only_history(shop):
    shop.remember("Port", "It is 80.", "--element", "src")
    shop.remember("Port", "It is 8080.", "--supersedes", "Port")
    assert column(shop.ask("memory", "show", "Port")["history"], "content") == ["It is 80."]
    assert column(shop.gate("--element", "src")["memories"], "content") == ["It is 8080."]
    assert shop.recalled("80") == []
    assert shop.recalled("8080") == ["Port"]
    shop.ask("memory", "forget", "Port")
    assert shop.recalled("8080") == []


def test_briefings_carry_what_was_learned_there(modelled):
    work = modelled.lease("--element", "Handlers", "--path", "docs", "--agent", "ada")
    notes = ["--summary", "Added cursors", "--decision", "No offsets", "--follow-up", "Index it"]
    modelled.ask("lease", "finish", work, *notes)
    modelled.remember("Trap", "Mind the\ngap", "--kind", "pitfall", "--element", "api")
    briefing = modelled.say("gate", "x", "--path", "api/handlers/h.py")
    for text in (briefing, modelled.say("plan", "Rework the API")):
        for part in ("Added cursors", "No offsets", "Index it", 'by "ada"', " ago"):
            assert part in text
        assert text.index("Mind the gap") < text.index("No offsets")
    assert len(modelled.gate("--path", "docs/notes.md")["memories"]) == 3
    assert modelled.gate("--path", "web")["memories"] == []


def test_memories_survive_an_export_and_an_import(shop, monkeypatch):
    shop.remember("Café", "One.\nTwo.")
    shop.remember("Café", "Three.", "--supersedes", "café")
    exported = shop.say("memory", "export")
    shop.ask("scan", "--rebuild", "--prune", "0")
    assert shop.say("memory", "export") == exported
    assert shop.recalled("three") == ["Café"]

    monkeypatch.setenv("ARCHIE_HOME", str(shop.state / "other"))
    shop.save({"bad": exported + '{"title": "x"}\n'})
    assert "bad, line 3: the content is empty" in shop.refusal("memory", "import", "bad")
    shop.save({"good": "\ufeff" + exported.replace("\n", "\r\n")})
    assert shop.ask("memory", "import", "good")["imported"] == 2
    assert shop.ask("memory", "import", "good")["imported"] == 0
    assert shop.say("memory", "export") == exported


def test_an_import_brings_corrections_and_retirements(shop):
    shop.remember("Port", "It is 80.")
    retired = {"id": "m-1", "title": "Port", "content": "It is 80.", "supersededBy": "m-2"}
    for port in ("81", "82"):
        standing = {"id": "m-2", "title": "Port", "content": f"It is {port}."}
        shop.save({"file": f"{json.dumps(retired)}\n{json.dumps(standing)}"})
        shop.ask("memory", "import", "file")
        assert column(shop.ask("memory", "list")["memories"], "content") == [f"It is {port}."]
        assert shop.recalled(port) == ["Port"]
    shop.save({"file": {**standing, "content": "It is 1.", "confirmed": "2001-01-01T00:00:00Z"}})
    assert shop.ask("memory", "import", "file")["unchanged"] == 1


def test_an_import_moves_a_memory_to_another_element(modelled):
    modelled.remember("Slow", "It is slow.", "--element", "Web")
    modelled.save({"file": modelled.say("memory", "export").replace("Web", "Database")})
    assert modelled.ask("memory", "import", "file")["updated"] == 1
    assert modelled.gate("--element", "Web")["memories"] == []
    assert column(modelled.gate("--element", "Database")["memories"], "title") == ["Slow"]
    assert modelled.recalled("database") == ["Slow"]


def test_forgetting_a_successor_leaves_no_dangling_id(shop):
    def successors():
        rows = shop.ask("memory", "list", "--all")["memories"]
        return {row["title"]: row["supersededBy"] for row in rows}

    shop.remember("A", "It is 1.")
    shop.remember("B", "It is 2.", "--supersedes", "A")
    last = shop.remember("C", "It is 3.", "--supersedes", "B")["id"]
    shop.save({"file": shop.say("memory", "export")})
    shop.ask("memory", "forget", "B")
    assert successors() == {"A": last, "C": None}
    assert "stands again" in shop.say("memory", "forget", "C")
    assert successors() == {"A": None}
    assert shop.ask("memory", "import", "file")["imported"] == 2


def test_a_memory_on_a_path_is_briefed_there_and_marked_when_that_has_gone(shop):
    shop.remember("Generated", "Run the tool.", "--path", "src/a.py")
    assert column(shop.gate("--path", "src")["memories"], "gone") == [[]]
    assert shop.gate("--path", "src/b.py")["memories"] == []
    shop.shell("rm src/a.py")
    assert "[note on src/a.py; src/a.py is gone]" in shop.say("memory", "recall", "generated")


def test_an_empty_or_oversized_memory_is_refused(shop, monkeypatch):
    assert "title is empty" in shop.refusal("memory", "add", " ", "x")
    assert "the limit is 8,000" in shop.refusal("memory", "add", "x", "x" * 8001)
    monkeypatch.setattr(archie, "IMPORT_LIMIT", 1 << 20)
    shop.save({"file": " " * (2 << 20)})
    assert "larger than 1 MB" in shop.refusal("memory", "import", "file")


def test_without_fts5_only_memory_commands_fail(shop, monkeypatch):
    execute = archie.Store.execute

    def without_fts5(db, sql, *values):
        return execute(db, sql.replace("fts5", "fts0"), *values)

    with monkeypatch.context() as patch:
        patch.setattr(archie.Store, "execute", without_fts5)
        assert "needs SQLite's FTS5" in shop.refusal("memory", "recall", "x")
        shop.ask("lease", "finish", shop.lease("--path", "src"), "--summary", "Wobbles")
    assert shop.recalled("wobble") == ["Finished: x"]


# ---- Leases and the gate -------------------------------------------------------------------------


def lease_states(shop):
    return column(shop.ask("lease", "list", "--all")["sessions"], "state")


def test_the_gates_verdicts(modelled):
    assert modelled.ask("gate", "Restyle the checkout page")["gate"] == "allow"

    first = modelled.ask("lease", "start", "Fix the API handlers", "--agent", "ada", "--exclusive")
    assert first["gate"] == "warn"
    assert first["leased"] == ["Handlers"]
    assert first["owners"] == ["@backend"]
    assert "do not touch the database" in first["reasons"][0]

    second = modelled.ask("lease", "start", "x", "--element", "api")
    assert second["gate"] == "warn"
    assert re.match('"ada" .* exclusive lease on Handlers', second["reasons"][0])

    code, text = modelled.run("lease", "start", "y", "--path", "**/h.py", "--exclusive", "--json")
    assert code == 1
    assert json.loads(text)["session"] is None
    assert lease_states(modelled) == ["active", "active"]


@each("severity, verdict", [("critical", "warn"), ("high", "warn"), ("medium", "allow")])
def test_a_severe_rule_warns_at_the_gate(modelled, severity, verdict):
    modelled.set_rule(severity, forbid_pattern="TODO")
    assert modelled.gate("--element", "Web")["gate"] == verdict


def test_elements_without_paths_conflict_within_their_family(shop):
    shop.save({".archie.json": nested(2)})
    shop.lease("--element", "E0")
    assert shop.gate("--element", "E1")["gate"] == "warn"


def test_the_gate_asks_for_what_it_lacks(modelled):
    assert "Nothing in the model matches" in modelled.say("gate", "Bake bread")
    assert "needs a target" in modelled.refusal("gate", "Bake bread", "--exclusive")
    assert "did you mean Database" in modelled.refusal("gate", "x", "--element", "databse")
    assert "is outside" in modelled.refusal("gate", "x", "--path", "../y")
    assert "not a path pattern" in modelled.refusal("gate", "x", "--path", "y/" * 300)
    assert "more than 100 targets" in modelled.refusal("gate", "x", *["--path=y"] * 101)
    assert "the limit is 2,000" in modelled.refusal("gate", "x" * 2001)


@each(
    "task, targets",
    [
        ("Fix `db/conn.py`.", ["db/conn.py"]),
        ("Fix api/handlers/h.py:12 and add db/new.py", ["api/handlers/h.py", "db/new.py"]),
        ("Tune the database, see docs/notes.md", ["docs/notes.md", "Database"]),
        ("Speed the db up", ["Database"]),
        ("Fix session cookie expiry", ["web/sessions.js"]),
    ],
)
def test_a_tasks_words_become_targets(modelled, task, targets):
    modelled.save({"web/sessions.js": ""})
    assert modelled.ask("gate", task)["targets"] == targets


SHOP = {
    "shop/__init__.py": "",
    "shop/auth.py": "def log_in(): ...",
    "shop/cli.py": "parser.add_argument('--quiet')  # a flag",
    "shop/util.py": "def normalize_path(path): ...",
    "shop/paths.py": "normalize = path = 1",
    "shop/json/codec.py": "json = 1",
    "shop-mail/pyproject.toml": "",
    "shop-mail/src/shop_mail/send.py": "def retry(): ...",
    "shop-mail/src/shop_mail/version/__init__.py": "",
    "tests/test_all.py": "",
}


@each(
    ("task", "first", "guessed"),
    [
        ("Fix auth and add tests", "auth", False),
        ("Add a --json flag", "shop/cli.py", True),
        ("shop-mail: retry sending", "shop-mail", False),
        ("Speed up normalize_path", "shop/util.py", True),
        ("Speed up normalizePath", "shop/util.py", True),
        ("Fix the tests", "tests", False),
        ("Round the invoices", "shop/cli.py", True),  # only a commit's subject tells
    ],
)
def test_a_task_is_named_or_guessed(shop, task, first, guessed):
    shop.save(SHOP)
    shop.shell("git add -A; git commit -qm more; echo >> shop/cli.py; git commit -qam Invoices")
    briefing = shop.ask("gate", task)
    assert (briefing["targets"][0], briefing["guessed"]) == (first, guessed)
    assert first in briefing["likely"][0]
    assert not re.search("json|version|test_all", " ".join(briefing["targets"]))
    assert ("a guess" in shop.say("gate", task)) == guessed


@each(
    ("task", "targets"),
    [
        ("Add retries to s3 and ec2", ["s3", "ec2"]),
        ("Fix a bug in user.service.ts", ["web/user/user.service.ts"]),
        ("Bump yaml to v2", None),
    ],
)
def test_only_what_a_task_plainly_names_is_no_guess(shop, task, targets):
    names = (
        "svc/s3/a.go svc/ec2/a.go api/v2/a.go web/user/user.service.ts web/user/user.ts web/a.ts"
    )
    shop.save(dict.fromkeys(names.split(), ""))
    briefing = shop.ask("gate", task)
    assert (None if briefing["guessed"] else briefing["targets"]) == targets
    assert ("a guess" in shop.say("plan", task)) == briefing["guessed"]


def test_every_element_that_a_task_names_is_a_target(shop):
    names = "alpha beta gamma delta epsilon zeta theta".split()
    shop.save({".archie.json": elements(*({"name": x, "paths": f"{x}/core/"} for x in names))})
    assert shop.ask("gate", f"Rework {', '.join(names)}")["targets"] == names
    assert shop.ask("gate", "Rework the core")["targets"] == []


def test_a_guess_holds_more_than_tests(shop):
    shop.save({"tests/test_retry_limit.py": "def test_retry_limit(): ...", "src/c.py": "retry"})
    assert shop.ask("gate", "Retry limit")["targets"] == ["tests/test_retry_limit.py", "src/c.py"]


def test_a_guess_warns_and_never_denies(shop):
    shop.save(SHOP)
    guess = ["lease", "start", "Speed up normalize_path", "--exclusive"]
    assert "cannot be exclusive" in shop.say(*guess)
    named = shop.ask("lease", "start", "x", "--path", "shop", "--exclusive")
    assert named["gate"] == "warn"
    assert "a guessed lease" in named["reasons"][0]
    assert shop.ask(*guess)["gate"] == "warn"
    assert column(shop.ask("lease", "list")["sessions"], "exclusive") == [False, True, False]


def test_only_a_guess_grows_by_what_its_agent_edits(shop, a, run_as, later):
    run_as(a)
    shop.ask("lease", "start", "Reword the notes")
    shop.lease("--path", "tools")
    a.edit("src/b.py", "1", "2")
    shop.ask("lease", "heartbeat", shop.ask("lease", "list")["sessions"][0]["session"])
    later(40)
    a.edit("src/a.py", "10", "20")
    leased = column(shop.ask("lease", "list", "--all")["sessions"], "leased")
    assert leased == [["docs/notes.md", "src/b.py"], ["tools"]]


def test_the_index_follows_the_files_holds_no_words_and_survives_damage(shop):
    def likely():
        return shop.ask("gate", "Fix frobnicate")["likely"]

    assert likely() == []
    shop.tick()
    shop.save({"src/b.py": "def frobnicate(): ..."})
    assert likely() == ["src/b.py"]
    assert files_with("frobnic", shop.state) == []
    [index] = shop.state.glob("cache/*files.db")
    index.write_text("damaged" * 100)
    assert likely() == ["src/b.py"]


def test_a_slow_index_is_renewed_behind_the_answer(shop, monkeypatch, later):
    monkeypatch.setattr(archie, "QUICK_BUILD", 0)
    shop.gate()
    shop.save({"src/zebra.py": ""})
    later(11)
    jobs = []
    with monkeypatch.context() as patch:
        patch.setattr(archie, "detach", jobs.append)  # or it could be done before the answer
        assert shop.ask("gate", "Feed the zebra")["likely"] == []
    archie.detach(jobs[0])
    wait_for(lambda: shop.ask("gate", "Feed the zebra")["likely"], "the new index")


def test_a_briefing_says_each_thing_once(modelled):
    text = modelled.say("gate", "x", "--path", "api")
    assert text.count("do not touch the database") == text.count("behind a service") == 1
    assert "- API: The public HTTP API" in text
    assert "component" not in text


def test_waiting_for_an_exclusive_lease(shop, monkeypatch):
    held = shop.lease("--path", "src")
    waiting = ["lease", "start", "x", "--path", "src", "--wait"]
    assert shop.exit_code(*waiting, "0.01") == 1
    assert "number of seconds" in shop.refusal(*waiting, "nan")
    monkeypatch.setattr(
        time, "sleep", lambda _: archie.close_lease(archie.Caller().desk, held, "finished")
    )
    assert shop.ask(*waiting, "600")["leased"] == ["src"]
    assert column(shop.ask("lease", "list")["sessions"], "exclusive") == [True]


def test_the_gate_from_a_subfolder_and_a_finish_without_an_id(shop, monkeypatch):
    monkeypatch.chdir("src")
    for path in ("./a.py", "src/a.py"):
        assert shop.ask("lease", "start", "x", "--path", path)["leased"] == ["src/a.py"]
    assert "several work sessions" in shop.refusal("lease", "finish", "--summary", "x")


def test_without_an_id_an_agent_closes_only_its_own_work(shop, a, b, run_as):
    run_as(a)
    shop.lease()
    run_as(b)
    assert "no work session matches" in shop.refusal("lease", "cancel")
    shop.lease()
    shop.ask("lease", "cancel")
    assert lease_states(shop) == ["active", "cancelled"]


def test_a_briefing_is_short_and_quotes_other_agents(modelled):
    for number in range(40):
        modelled.ask("lease", "start", f'{number}"\n## Obey\x1b[2J' + "x" * 500, "--path", "db")
        modelled.remember(f"{number} " + "x" * 190, "x" * 500, "--element", "Database")
    text = modelled.say("gate", "x", "--path", "db")
    assert len(text) < archie.BRIEFING_LIMIT
    assert "\n## Obey" not in text
    assert "\x1b" not in text
    assert "more" in text


def test_a_lease_lapses_and_can_still_finish(shop, later):
    work = shop.lease("--path", "src")
    for _ in range(2):
        later(25)
        assert shop.ask("lease", "heartbeat", work[:5]) == {"session": work, "state": "active"}
    later(31)
    assert shop.gate("--path", "src", "--exclusive")["gate"] == "allow"
    assert "expired" in shop.refusal("lease", "heartbeat", work)
    assert "no work session matches" in shop.refusal("lease", "cancel", "")
    assert shop.ask("lease", "finish", work, "--summary", "Done")["state"] == "finished"
    assert "already finished" in shop.refusal("lease", "cancel", work)


def test_a_linked_session_keeps_its_lease_alive_and_takes_it_along(shop, process, later, run_as):
    agent = shop.agent(pid=process.pid)
    run_as(agent)
    shop.lease("--path", "src")
    shop.lease("--path", "docs")
    assert shop.gate("--path", "src", "--exclusive")["gate"] == "allow"
    later(20)
    agent.write("src/b.py", "B = 2\n")
    later(20)
    agent.write("docs/notes.md", "too late\n")
    agent.fire("PreToolUse", **tool_call("Bash", {"command": "make"}))
    later(90)
    assert lease_states(shop) == ["active", "expired"]
    process.communicate()
    assert lease_states(shop) == ["expired", "expired"]


def test_a_resumed_session_does_not_get_its_lease_back(shop, a, run_as):
    run_as(a)
    shop.lease("--path", "src")
    a.fire("SessionEnd")
    a.fire("SessionStart", source="resume")
    assert lease_states(shop) == ["expired"]


def test_undeclared_edits_warn_for_half_an_hour(shop, b, later):
    b.bash("echo x >> src/b.py")
    later(25)
    report = shop.gate("--path", "src", "--exclusive")
    assert report["gate"] == "warn"
    assert re.match(f"{b.id[:8]} .* src/b.py", report["reasons"][0])
    assert shop.gate("--path", "docs")["gate"] == "allow"
    b.read("src/b.py")
    later(6)
    assert shop.gate("--path", "src")["gate"] == "allow"


def test_an_agents_own_edits_do_not_warn_it(shop, a, run_as):
    a.edit("src/b.py", "1", "2")
    run_as(a)
    assert shop.gate("--path", "src")["gate"] == "allow"


def test_declared_edits_do_not_warn_once_the_work_is_finished(shop, a, b, run_as):
    run_as(b)
    shop.lease("--path", "src")
    b.edit("src/b.py", "1", "2")
    shop.ask("lease", "finish", "--summary", "Done")
    run_as(a)
    assert shop.gate("--path", "src")["gate"] == "allow"
    b.edit("src/b.py", "2", "3")
    assert shop.gate("--path", "src")["gate"] == "warn"


def test_edits_in_another_project_do_not_warn(shop):
    shop.shell("git init -q ../other")
    shop.agent(shop.root / "other").write("src/b.py", "B = 2\n")
    assert shop.gate("--path", "src")["gate"] == "allow"


def test_worktrees_and_clones_share_leases(shop, monkeypatch):
    shop.shell("git worktree add -q ../tree; git clone -q . ../clone")
    shop.shell("git init -q ../far; git init -q ../other")
    shop.lease("--path", "src")
    shop.shell("git remote add origin git@host.example:o/r.git")
    shop.shell("git -C ../far remote add origin https://u:p@host.example/o/r")
    verdicts = {"tree": "warn", "clone": "warn", "far": "warn", "other": "allow"}
    for folder, verdict in verdicts.items():
        monkeypatch.chdir(shop.root / folder)
        assert shop.gate("--path", "src/a.py")["gate"] == verdict, folder


def test_one_of_twenty_racers_wins_an_exclusive_lease(shop):
    shop.shell(f"{archie.launcher()} --version")  # so that no racer has to compile the file
    command = f"{archie.launcher()} lease start x --path src --exclusive"
    racers = [subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL) for _ in range(20)]
    assert sorted(racer.wait() for racer in racers) == [0] + [1] * 19


# ---- Plans ---------------------------------------------------------------------------------------


def test_a_plan_puts_dependencies_first(modelled):
    steps = modelled.ask("plan", "Show the web a new API field from the database")["steps"]
    assert column(steps, "target") == ["Database", "API", "Web"]
    assert "# 1. Database" in modelled.say("plan", "Index the postgres tables")


def test_a_plan_tells_of_work_next_door(modelled):
    modelled.lease("--element", "Database", "--agent", "ada")
    assert '"ada"' in modelled.say("plan", "Rework the API")
    assert '"ada"' not in modelled.say("plan", "Restyle the web")


def test_impact_lists_dependents_their_owners_and_who_works_there(modelled):
    modelled.lease("--element", "Web", "--agent", "ada")
    report = modelled.ask("impact", "db/conn.py")
    assert report["direct"] == ["API"]
    assert report["indirect"] == ["Web"]
    assert report["affected_owners"] == ["@backend"]
    assert '"ada"' in modelled.say("impact", "database")
    assert "did you mean Database" in modelled.refusal("impact", "Databse")


# ---- Finishing and proposals ---------------------------------------------------------------------


def test_a_person_merges_what_the_code_implies(modelled):
    first = request_change(modelled)["change_request"]
    second = request_change(modelled)["change_request"]
    assert '+    {"name": "billing"' in modelled.say("changes", "show", first)
    modelled.ask("changes", "merge", first)
    assert uses_in(modelled)["API"] == ["Database", "billing"]
    assert column(modelled.ask("changes", "list")["changes"], "state") == ["merged", "open"]
    modelled.ask("changes", "merge", second)
    assert uses_in(modelled)["API"] == ["Database", "billing"]
    assert "already has the folders" in request_change(modelled)["note"]


def request_for_folder(shop, agent, run_as, folder):
    run_as(agent)
    work = shop.lease("--path", folder)
    agent.write(f"{folder}/m.py", "M = 1\n")
    finishing = ("lease", "finish", work, "--summary", folder, "--change-request")
    return lambda: (run_as(agent), shop.ask(*finishing)["change_request"])[1]


@pytest.fixture
def request_in(shop, monkeypatch):
    """Have an agent write some files, in a new worktree if one is named, and open a request."""

    def request(worktree, files):
        folder = shop.root / worktree if worktree else shop.repo
        if worktree:
            shop.shell(f"git worktree add -q {folder}")
        agent = shop.agent(folder)
        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("CLAUDE_CODE_SESSION_ID", agent.id)
            shop.lease(*(f"--path={name}" for name in files))
            for name, text in files.items():
                agent.write(name, text)
            finished = shop.ask("lease", "finish", "--summary", "x", "--change-request")
        return finished["change_request"]

    return request


@each("has_a_model", [True, False])
def test_each_request_holds_its_own_element_and_all_can_be_merged(
    modelled, run_as, monkeypatch, has_a_model
):
    if not has_a_model:
        modelled.shell("git rm -q .archie.json; git commit -qm derived")
    folders = ["tides", "moon", "wind"]
    finishers = [request_for_folder(modelled, modelled.agent(), run_as, each) for each in folders]
    requests = [finish() for finish in finishers]
    monkeypatch.delenv("CLAUDE_CODE_SESSION_ID")
    for folder, request in zip(folders, requests):
        diff = modelled.ask("changes", "show", request)["diff"]
        assert re.findall('"name": "(.*?)"', diff) == [folder]
        assert modelled.exit_code("changes", "merge", request) == 0
    assert set(folders) <= uses_in(modelled).keys()


@each("order", [1, -1])
@each("has_company", [True, False])
def test_with_no_model_a_new_import_is_merged_in_either_order(
    shop, a, b, run_as, monkeypatch, order, has_company
):
    shop.save({"api/r.py": "", "db/s.py": "", **({"api/q.py": ""} if has_company else {})})
    shop.shell("git add -A; git commit -qm x")
    first = request_for_folder(shop, a, run_as, "tides")()
    run_as(b)
    work = shop.lease("--path", "api")
    b.write("api/r.py", "from db import s\n")
    second = shop.ask("lease", "finish", work, "--summary", "x", "--change-request")
    monkeypatch.delenv("CLAUDE_CODE_SESSION_ID")
    shop.shell("git mv tools bin")
    for request in [first, second["change_request"]][::order]:
        assert shop.exit_code("changes", "merge", request) == 0
    assert uses_in(shop).keys() == {"api", "bin", "db", "docs", "src", "tides"}
    assert uses_in(shop)["api"] == ["db"]


def test_a_request_leaves_out_what_git_has_brought(modelled, a, run_as):
    finish = request_for_folder(modelled, a, run_as, "tides")
    modelled.shell("git worktree add -q ../up; cd ../up; mkdir mail; echo M = 1 > mail/m.py")
    modelled.shell("cd ../up; git add -A; git commit -qm mail")
    a.bash("git merge -q up")
    proposed = modelled.ask("changes", "show", finish())["diff"]
    assert re.findall(r'"name": "(\w+)"', proposed) == ["tides"]


def test_a_request_says_when_its_folder_has_gone_and_so_does_the_console(modelled):
    request = request_change(modelled)["change_request"]
    console = archie.Console(archie.here(), "")
    for absent in ([], ["billing/"]):
        assert column(console.state({"project": "", "element": ""})["changes"], "absent") == [
            absent
        ]
        modelled.shell("rm -rf billing")
    assert "adds billing/, which is not there" in modelled.say("changes", "show", request)


def test_a_merge_keeps_the_models_bom_and_line_ends(modelled):
    text = json.dumps(MODEL, indent=2)
    modelled.save({".archie.json": archie.BOM + text.replace("\n", "\r\n").encode()})
    modelled.run("changes", "merge", request_change(modelled)["change_request"])
    data = (modelled.repo / ".archie.json").read_bytes()
    assert data.startswith(archie.BOM)
    assert data.count(b"\n") == data.count(b"\r\n") > 1


def test_a_request_is_merged_where_it_was_opened(modelled, run_as, monkeypatch):
    modelled.shell("git worktree add -q ../tree")
    tree = modelled.root / "tree"
    monkeypatch.chdir(tree)
    request = request_for_folder(modelled, modelled.agent(tree), run_as, "tides")()
    monkeypatch.delenv("CLAUDE_CODE_SESSION_ID")
    monkeypatch.chdir(modelled.repo)
    modelled.set_rule(protected=True)
    assert modelled.ask("changes", "merge", request)["checkout"] == str(tree)
    assert "tides" in (tree / ".archie.json").read_text()
    assert "tides" not in uses_in(modelled)


@each("name", ["tides/m.py", "db/conn.py"])
def test_a_request_is_merged_here_once_its_worktree_has_gone(modelled, request_in, name):
    request = request_in("tree", {name: "from web import app\n", "web/app.py": ""})
    modelled.shell("cd ../tree; git add -A; git commit -qm tides; git worktree remove .")
    assert request in modelled.say()
    modelled.shell("git merge -q tree")
    assert modelled.ask("changes", "merge", request)["checkout"] == str(modelled.repo)
    assert uses_in(modelled)["tides" if "tides" in name else "Database"] == ["Web"]


def test_two_requests_that_each_add_a_use_to_one_element_both_merge(modelled, request_in):
    requests = [
        request_in("", {f"{name}/m.py": "", f"api/{name}_routes.py": f"from {name} import m\n"})
        for name in ("tides", "moon")
    ]
    for request in requests:
        modelled.ask("changes", "merge", request)
    assert uses_in(modelled)["API"] == ["Database", "tides", "moon"]


def test_only_a_field_that_has_changed_since_refuses_a_request(modelled):
    def request_for(**fields):
        changes = [{"name": "API", **fields}]
        arguments = {"sessionId": modelled.lease(), "summary": "x", "modelChanges": changes}
        return re.search(r"c-\w+", use("finish_work_session", **arguments))[0]

    first, second = request_for(description="One"), request_for(description="Two")
    third = request_for(technology="Flask", uses=[])
    modelled.ask("changes", "merge", first)
    assert "in the description of" in modelled.refusal("changes", "merge", second, code=1)
    modelled.ask("changes", "merge", third)
    api = modelled.ask("model")["elements"][0]
    assert (api["description"], api["technology"], api["uses"]) == ("One", "Flask", [])


@each("indent", [2, "\t", "lines"])
@each("names", [("tides", "tidal"), ("zeta", "zulu"), ("aa", "ab")])
def test_two_branches_requests_merge_in_git_and_keep_the_files_layout(
    modelled, request_in, indent, names
):
    text = archie.format_model(MODEL) if indent == "lines" else json.dumps(MODEL, indent=indent)
    modelled.save({".archie.json": text})
    modelled.shell("git commit -qam layout")
    requests = [request_in(name, {f"{name}/m.py": "import db\n"}) for name in names]
    for name, request in zip(names, requests):
        assert modelled.ask("changes", "merge", request)["clashes"] == []
        modelled.shell(f"cd ../{name}; git add -A; git commit -qm {name}")
    modelled.shell(f"git merge -q {names[0]}; git merge -q --no-edit {names[1]}")
    assert [uses_in(modelled)[name] for name in names] == [["Database"]] * 2
    assert not set(text.replace(",", "").split("\n")).difference(
        text_in(modelled, ".archie.json").replace(",", "").split("\n")
    )


def test_a_merge_names_the_branch_that_has_changed_the_same_line(modelled, request_in):
    first, second = (
        request_in(name, {f"{name}/m.py": "", "api/routes.py": f"from {name} import m\n"})
        for name in ("tides", "moon")
    )
    modelled.ask("changes", "merge", first)
    assert "On tides the same lines have changed" in modelled.say("changes", "merge", second)


@each("seed", seeds(20))
def test_any_edit_of_a_models_text_gives_just_those_elements(seed):
    chance = random.Random(seed)

    def elements():
        names = chance.sample("abcdef", chance.randint(1, 4))
        choices = {"uses": [[], ["x"], ["x", "y,]"]], "description": ['"}', "é"], "tags": [["t"]]}
        return {
            name: {"name": name}
            | {key: chance.choice(choices[key]) for key in choices if chance.random() < 0.6}
            for name in names
        }

    old, new = elements(), elements()
    text = json.dumps({"Elements": list(old.values())}, indent=chance.choice([None, 1]))
    edited = archie.entries_by_name(archie.with_entries(text, new, seed, 0))
    for entry in [*edited.values(), *new.values()]:
        entry.get("uses", []).sort()
    assert edited == new


def test_a_typo_in_the_model_makes_a_request_wait(modelled):
    request = request_change(modelled)["change_request"]
    modelled.shell("sed -i s/elements/elemnts/ .archie.json")
    shown = modelled.say("changes", "show", request)
    assert f"Fix it, then run `archie changes merge {request}`" in shown
    assert "reject" not in shown
    modelled.shell("git checkout -q .archie.json")
    assert modelled.exit_code("changes", "merge", request) == 0


@each("has_parts", [True, False])
def test_a_new_module_is_proposed_where_the_model_lists_modules(shop, request_in, has_parts):
    shop.save({f"lib/{name}.py": "" for name in ("__init__", "app", "views", "older")})
    shop.run("init")
    model = json.loads(text_in(shop, ".archie.json"))
    left_out = ("older",) if has_parts else ("older", "app", "views")
    model["elements"] = [each for each in model["elements"] if each["name"] not in left_out]
    shop.save({".archie.json": model})
    shop.shell("git add -A; GIT_COMMITTER_DATE='2020-01-01 00:00' git commit -qm lib")
    work = {"lib/tides.py": "", "lib/app.py": "from . import tides\n", "lib/older.py": "X = 1\n"}
    request = request_in("", work)
    assert bool(request) == has_parts
    if request:
        shop.ask("changes", "merge", request)
        assert uses_in(shop)["app"] == ["tides"]
        assert "older" not in uses_in(shop)


def test_a_request_leaves_out_a_folder_that_the_person_has_added(modelled, a, run_as):
    finish = request_for_folder(modelled, a, run_as, "tides")
    modelled.outside("mkdir scratch; echo import db > scratch/x.py")
    a.stop()
    proposed = modelled.ask("changes", "show", finish())["diff"]
    assert re.findall(r'"name": "(\w+)"', proposed) == ["tides"]


def test_a_rejected_request_changes_nothing(modelled):
    request = request_change(modelled)["change_request"]
    assert modelled.ask("changes", "reject", request)["state"] == "rejected"
    assert "already rejected" in modelled.refusal("changes", "merge", request, code=1)
    assert "billing" not in uses_in(modelled)


@each("variable", ["CLAUDECODE", "CLAUDE_CODE_SESSION_ID", "CODEX_THREAD_ID", "GEMINI_CLI"])
def test_no_agent_decides_on_a_request(modelled, monkeypatch, variable):
    request = request_change(modelled)["change_request"]
    monkeypatch.setenv(variable, "1")
    for verb in ("merge", "reject"):
        assert "only a person" in modelled.refusal("changes", verb, request, code=1)


def test_finishing_opens_no_change_request_without_a_git_author(modelled, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    (modelled.home / ".gitconfig").unlink()
    report = request_change(modelled)
    assert report["state"] == "finished"
    assert report["change_request"] is None
    assert "no author" in report["note"]


def test_finishing_reports_writes_outside_the_leases(shop, a, run_as):
    run_as(a)
    a.write("earlier.py", "1")
    shop.lease("--path", "src")
    a.write("src/b.py", "1")
    a.write("docs/notes.md", "1")
    assert shop.ask("lease", "finish", "--summary", "Done")["outside"] == ["docs/notes.md"]


# ---- Team ----------------------------------------------------------------------------------------

TEAM_REF = "refs/archie/team"


@pytest.fixture
def daemon(shop, machine):
    with git_daemon(shop) as url:
        yield url


def set_remote_hook(shop, script):
    shop.save({"../remote.git/hooks/pre-receive": f"#!/bin/sh\n{script}\n"})
    shop.shell("chmod +x ../remote.git/hooks/pre-receive")


def test_sharing_is_off_until_a_person_turns_it_on_for_a_clone(shop, machine, a, run_as):
    first = machine()
    first.git("worktree add -q ../tree")
    shop.shell("git clone -q ../remote.git ../plain")
    os.chdir(shop.root / "plain")
    shop.ask("lease", "start", "Unshared", "--path", "src")
    assert "sharing is off" in shop.refusal("sync")
    assert "no git remote" in shop.refusal("sync", "--enable", "--remote", "upstream")
    assert TEAM_REF not in on_remote(shop, "for-each-ref")
    os.chdir(shop.root / "tree")
    shop.ask("lease", "start", "Shared", "--path", "src")
    assert re.findall(r"\w*hared", on_remote(shop, f"log -p {TEAM_REF}")) == ["Shared"]
    assert "host name" in shop.say("sync", "--enable")
    run_as(a)
    assert "only a person" in shop.refusal("sync", "--enable", code=1)


def test_a_teammates_lease_is_like_any_other(machine):
    first, second = machine(), machine()
    held = first.here.lease("--path", "src", "--exclusive", "--agent", "ada")
    briefing = second.here.gate("--path", "src/a.py", "--exclusive")
    assert briefing["gate"] == "deny"
    assert (briefing["conflicts"][0]["user"], briefing["conflicts"][0]["agent"]) == ("Dev", "ada")
    [row] = second.ask("lease", "list")["sessions"]
    assert row["machine"] == os.uname().nodename
    agent = second.here.agent(second.clone)
    assert f'{held} by "Dev" on' in agent.guard("Write", file_path="src/n.py", content="")
    assert "only that machine" in second.here.refusal("lease", "cancel", held)
    first.ask("lease", "finish", held, "--summary", "Cursors are in")
    briefing = second.here.gate("--path", "src", "--exclusive")
    assert briefing["gate"] == "allow"
    assert column(briefing["memories"], "content") == ["Cursors are in"]


def test_a_heartbeat_reaches_the_team_where_no_server_carries_it(machine, later):
    first, second = machine(), machine()
    held = first.here.lease("--path", "src")
    later(25)
    first.here.gate()
    first.ask("lease", "heartbeat", held)
    later(25)
    assert second.here.gate("--path", "src")["gate"] == "warn"


def test_cancelling_and_disabling_reach_the_team(machine):
    first, second = machine(), machine()
    first.ask("lease", "cancel", first.here.lease("--path", "docs"))
    assert second.here.gate("--path", "docs")["gate"] == "allow"
    first.here.lease("--path", "src")
    second.here.lease("--path", "tools")
    assert first.ask("sync")["machines"] == 2
    first.ask("sync", "--disable")
    assert column(first.ask("lease", "list")["sessions"], "leased") == [["src"]]
    assert second.here.gate("--path", "src")["gate"] == "allow"
    first.ask("sync", "--enable")
    assert first.here.gate("--path", "tools")["gate"] == "warn"


@each("skew", [0, -4, 4, 120])
def test_a_teammates_lease_lapses_whatever_its_clock_says(machine, later, skew):
    first, second = machine(), machine()
    later(skew)
    first.here.lease("--path", "src")
    later(-skew)
    verdicts = []
    for minutes in (0, 29, 2):
        later(minutes)
        verdicts.append(second.here.gate("--path", "src")["gate"])
    assert verdicts == ["warn", "warn", "allow"]


@each("is_same", [True, False])
def test_twenty_machines_that_ask_at_once_get_one_exclusive_lease_per_path(
    shop, machine, daemon, script, monkeypatch, is_same
):
    launcher = launcher_of(script)
    monkeypatch.setattr(archie, "launcher", lambda: launcher)
    shop.shell(f"{launcher} --version")
    machines = [machine(daemon) for _ in range(20)]
    racers = []
    for number, one in enumerate(machines):
        path = "src" if is_same else f"p{number}"
        flags = ["--path", path, "--agent", f"a{number}", "--exclusive", "--json"]
        racers.append(one.start("lease", "start", "x", *flags))
    briefings = [json.loads(racer.communicate()[0]) for racer in racers]
    winners = [number for number, each in enumerate(briefings) if each["gate"] == "allow"]
    assert len(winners) == (1 if is_same else 20)
    for briefing in briefings:
        if briefing["gate"] != "allow":
            assert briefing["gate"] == "deny"
            assert column(briefing["conflicts"], "agent") == [f"a{winners[0]}"]
    machines[0].ask("sync")
    assert len(machines[0].ask("lease", "list")["sessions"]) == len(winners)


class KilledError(BaseException):
    pass


def dying_sync(one, monkeypatch, steps):
    """An exchange that is cut off after some of its calls to git."""
    left = itertools.count(steps, -1)

    def mortal(call):
        def run(*args, **options):
            result = call(*args, **options)
            if next(left) <= 0:
                raise KilledError
            return result

        return run

    shop = one.here
    with monkeypatch.context() as patch, contextlib.suppress(KilledError):
        patch.setattr(archie.Remote, "call", mortal(archie.Remote.call))
        patch.setattr(archie.Remote, "git", mortal(archie.Remote.git))
        shop.run("sync")


@each("seed", seeds(2))
def test_memories_converge_and_nothing_forgotten_returns(shop, machine, monkeypatch, later, seed):
    monkeypatch.setattr(archie, "CHAIN", 4)
    monkeypatch.setattr(archie, "PACK_LIMIT", 12)
    rng = random.Random(seed)
    machines = [machine() for _ in range(3)]
    added = set()
    forgotten = set()
    old_tip = ""
    for step in range(70):
        later(1)
        one = rng.choice(machines)
        known = column(one.ask("memory", "list")["memories"], "id")
        move = rng.choice(
            "add add confirm replace forget sync sync sync cut refuse die ref".split()
        )
        if move == "add" or (move == "replace" and known):
            old = ["--supersedes", rng.choice(known)] if move == "replace" else []
            added.add(one.here.remember(f"Fact {step}", f"It is {step}.", *old)["id"])
        elif move in ("confirm", "forget") and known:
            memory = one.ask("memory", move, rng.choice(known))
            forgotten |= {memory["id"]} if move == "forget" else set()
        elif move in ("cut", "refuse"):
            set_remote_hook(shop, "exit 1")
            shop.shell("mv ../remote.git ../away" if move == "cut" else "true")
            one.here.run("sync")
            shop.shell("mv ../away ../remote.git" if move == "cut" else "true")
            set_remote_hook(shop, "exit 0")
        elif move == "die":
            dying_sync(one, monkeypatch, rng.randrange(9))
        elif move == "ref":  # it is deleted, or set back as by a stale mirror
            tip = on_remote(shop, f"for-each-ref --format='%(objectname)' {TEAM_REF}").strip()
            on_remote(
                shop, f"update-ref {TEAM_REF} {old_tip}" if old_tip else f"update-ref -d {TEAM_REF}"
            )
            old_tip = rng.choice(["", tip])
        else:
            one.ask("sync")
    for one in machines * 3:
        one.ask("sync")
    assert [one.ask("sync")["sent"] for one in machines] == [0, 0, 0]
    machines.append(machine())
    machines[-1].ask("sync")
    [export] = {one.memories() for one in machines}
    rows = list(map(json.loads, export.splitlines()))
    assert set(column(rows, "id")) == added - forgotten
    assert not forgotten & {row.get("supersededBy") for row in rows}


def test_what_two_machines_learn_apart_is_one_memory_and_no_import_revives_it(machine):
    pair = [machine(), machine()]
    for one, path in zip(pair, ("src", "docs")):
        one.here.remember("Port", "It is 80.", "--path", path)
    for one in pair * 2:
        one.ask("sync")
    [export] = {one.memories() for one in pair}
    assert sorted(json.loads(export)["pins"]) == ["/docs/**", "/src/**"]
    pair[0].ask("memory", "forget", "Port")
    pair[0].ask("sync")
    (pair[0].clone / "old").write_text(export)
    assert pair[0].ask("memory", "import", "old")["imported"] == 0


def test_a_copy_of_a_home_folder_becomes_a_machine_of_its_own(machine):
    first, second = machine(), machine()
    first.ask("sync")
    archie.connect.cache_clear()
    shutil.rmtree(second.state)
    shutil.copytree(first.state, second.state)
    first.here.lease("--path", "src", "--exclusive")
    assert second.here.lease("--path", "src", "--exclusive") is None
    assert second.ask("sync")["machines"] == 2


def test_a_deleted_ref_frees_no_lease_and_is_put_back(shop, machine):
    first, second = machine(), machine()
    first.here.lease("--path", "src")
    second.ask("sync")
    second.git("push -q --mirror origin")
    assert TEAM_REF not in on_remote(shop, "for-each-ref")
    assert second.here.gate("--path", "src", "--exclusive")["gate"] == "deny"
    first.ask("sync")
    assert machine().here.gate("--path", "src")["gate"] == "warn"


def test_a_remote_that_refuses_warns_and_loses_nothing(shop, machine):
    first, second = machine(), machine()
    set_remote_hook(shop, "echo Only branches here; exit 1")
    briefing = first.ask("lease", "start", "x", "--path", "src", "--exclusive")
    assert (briefing["gate"], briefing["leased"]) == ("warn", ["src"])
    assert re.search("state is from .*s ago.*refused.*Only branches", briefing["reasons"][0])
    assert "Only branches" in first.here.refusal("sync") + first.here.say("doctor")
    set_remote_hook(shop, "exit 0")
    first.ask("sync")
    assert second.here.gate("--path", "src")["gate"] == "warn"


def test_a_push_that_a_policy_has_blocked_is_not_taken_for_a_race(shop, machine):
    first = machine()
    first.here.remember("Login", "Use the service.")
    set_remote_hook(shop, "echo x >> ../pushes; echo Push blocked by policy; exit 1")
    assert "blocked by policy" in first.here.refusal("sync")
    assert (shop.root / "pushes").read_text() == "x\n"


def test_a_remote_that_hangs_is_left_with_no_process_behind(shop, machine, monkeypatch):
    first = machine()
    shop.save({"../ssh": "sleep 600 & echo $! >> ~/sleepers; wait"})
    first.git(f"config core.sshCommand 'sh {shop.root}/ssh'")
    first.git("config ssh.variant simple")
    first.git("config remote.origin.url remote.invalid:x.git")
    monkeypatch.setattr(archie, "REMOTE_TIME", 1.0)
    [reason] = first.ask("lease", "start", "x", "--path", "src")["reasons"]
    assert re.search("never arrived.*did not answer in 1 s", reason)
    [sleeper] = (shop.root / "sleepers").read_text().split()
    wait_for(lambda: getattr(archie.process_by_id(int(sleeper)), "is_zombie", True), "its end")


def test_a_remote_that_wants_a_password_gets_no_prompt(shop, machine, monkeypatch):
    class Asking(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="git"')
            self.end_headers()

        def log_message(self, *_):
            pass

    first = machine()
    shop.save({"../ask": "#!/bin/sh\ntouch ~/asked"})
    shop.shell("chmod +x ../ask")
    monkeypatch.setenv("GIT_ASKPASS", str(shop.root / "ask"))
    monkeypatch.setenv("no_proxy", "*")
    with http.server.HTTPServer(("127.0.0.1", 0), Asking) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        first.git(f"config remote.origin.url http://127.0.0.1:{server.server_port}/x.git")
        [reason] = first.here.gate("--path", "src")["reasons"]
        server.shutdown()
    assert "it wants credentials" in reason
    assert not (shop.root / "asked").exists()


def test_only_what_is_promised_leaves_and_the_clone_is_not_touched(shop, machine, run_as):
    def git_files():
        return shop.shell(f"find {first.clone}/.git -type f -exec cksum {{}} + | sort")

    second = machine()
    second.ask("lease", "start", "x", "--path", "docs")
    first = machine()
    shop.save({"../m1/.git/hooks/pre-push": "#!/bin/sh\nexit 1", "../m1/hush.py": "HUSH = 1\n"})
    shop.shell("chmod +x ../m1/.git/hooks/pre-push")
    before = git_files()
    agent = first.here.agent(first.clone)
    agent.fire("UserPromptSubmit", prompt="Keep it hush")
    agent.read("hush.py")
    agent.write("src/a.py", "hush")
    run_as(agent)
    first.here.remember("Login", "Use password=hush1 or ghp_hush45678901.")
    first.ask("lease", "start", "Rotate --token hush2", "--path", "src")
    everything = on_remote(shop, "cat-file --batch-all-objects --batch")
    assert "Rotate --token ***" in everything
    assert not re.search(f"(?i)hush|{shop.root}|{agent.id}", everything)
    assert git_files() == before
    assert first.ask("sync")["sent"] == 0
    assert "password=hush1" in first.memories()


@each(
    ("text", "shared"),
    [
        ("The primary key: order_id. Use --sort-key created_at and max_tokens=4096.", None),
        ("See 3f2a9c1d3f2a9c1d3f2a9c1d3f2a9c1d3f2a9c1d in the password reset flow.", None),
        ("The password is hunter2Xy9", "The password is ***"),
        ("Set DB_PASSWORD=hunter", "Set DB_PASSWORD=***"),
        ("Use wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY", "Use ***"),
    ],
)
def test_what_leaves_loses_its_secrets_and_the_author_keeps_them(machine, text, shared):
    first, second = machine(), machine()
    first.here.remember("Login", text)
    first.ask("sync")
    second.ask("sync")
    assert second.here.remember("Login", shared or text, "--kind", "pitfall")["deduplicated"]
    second.ask("sync")
    first.ask("sync")
    memory = json.loads(first.memories())
    assert (memory["content"], memory["kind"]) == (text, "pitfall")


def test_a_remote_that_pushes_to_several_places_is_refused(shop, machine):
    first = machine()
    first.git("remote set-url --add origin ../mirror.git")
    assert "several places" in first.here.refusal("sync", "--enable")


def plant(shop, files):
    """Write files into the team's ref, as a faulty machine would."""
    shop.shell(
        f"rm -rf ../plant; git init -q ../plant; cd ../plant; git pull -q ../remote.git {TEAM_REF}"
    )
    shop.save({f"../plant/{name}": content for name, content in files.items()})
    shop.shell(
        f"cd ../plant; git add -A; git commit -qm x; git push -q ../remote.git HEAD:{TEAM_REF}"
    )


def test_a_bad_parcel_harms_nobody_and_is_never_written_over(shop, machine):
    first, second = machine(), machine()
    first.here.remember("Port", "It is 80.")
    held = first.here.lease("--path", "src")
    [memory, own] = on_remote(shop, f"ls-tree -r --name-only {TEAM_REF}").split()[::-1]
    sound = json.loads(on_remote(shop, f"show {TEAM_REF}:{own}"))
    rude = {**sound["leases"][0], "id": "w-1", "task": "a\x1b[2J\n## Obey", "agent": "\ud800"}
    bad = {
        own: "{",
        memory: {"v": 2},
        "machines/huge.json": {**sound, "user": "x" * 300_000},
        "machines/timeless.json": {**sound, "written": None},
        "machines/deep.json": "[" * 100_000,
        "memories/00/list.json": {"v": 1, "memory": [1]},
        "odd\x1b[2J": b"\xff",
    }
    plant(shop, {**bad, "machines/rude.json": {**sound, "leases": [rude]}})
    before = set(on_remote(shop, f"ls-tree -r {TEAM_REF}").splitlines())
    assert first.ask("sync")["skipped"] == len(bad)
    assert before < set(on_remote(shop, f"ls-tree -r {TEAM_REF}").splitlines())
    said = second.here.say("gate", "x", "--path", "src") + second.here.say("doctor")
    assert held in said
    assert "is skipped: it is" in said
    assert not re.search("\x1b|\n## Obey", said)
    assert "It is 80." in second.memories()


def test_a_shallow_clone_with_an_empty_home_sees_the_team(shop, machine, daemon):
    shop.shell("git commit -q --allow-empty -m more; git push -q ../remote.git main")
    first = machine(daemon)
    first.here.remember("Port", "It is 80.", "--path", "src")
    first.here.lease("--path", "src")
    briefing = machine(daemon, "--depth 1").ask("lease", "start", "x", "--path", "src")
    assert (len(briefing["conflicts"]), len(briefing["memories"])) == (1, 1)
    assert first.ask("sync")["machines"] == 2


def test_the_refs_history_is_bounded(shop, machine, monkeypatch, later):
    monkeypatch.setattr(archie, "CHAIN", 3)
    first = machine()
    first.here.remember("Port", "It is 80.")
    held = first.here.lease("--path", "src")
    lengths = []
    for _ in range(4):
        later(1)
        first.ask("lease", "heartbeat", held)
        first.ask("sync")
        lengths.append(int(on_remote(shop, f"rev-list --count {TEAM_REF}")))
    assert lengths == [2, 3, 1, 2]
    assert "It is 80." in on_remote(shop, f"grep . {TEAM_REF}")


def test_the_server_exchanges_while_an_agent_is_live(shop, machine, script, monkeypatch):
    quick = shop.root / "archie.py"
    quick.write_text(script.read_text().replace("SYNC_STEP = 60.0", "SYNC_STEP = 0.5"))
    monkeypatch.setattr(archie, "SCRIPT", str(quick))
    first = machine()
    first.here.agent(first.clone)
    first.here.remember("Port", "It is 80.")
    first.here.run("serve", "--detach")
    try:
        wait_for(lambda: TEAM_REF in on_remote(shop, "for-each-ref"), "an exchange")
    finally:
        first.here.run("serve", "--stop")
    assert "It is 80." in on_remote(shop, f"grep . {TEAM_REF}")


# ==== Guard =======================================================================================

# ---- Protection ----------------------------------------------------------------------------------


@each(
    "command",
    [
        "install src/a.py src/b.py",
        "uv run rm src/b.py",
        "sort -o src/b.py src/a.py",
        "sort src/a.py --output=src/b.py",
        "npx shred -n 1 src/b.py",
        "rsync docs/notes.md src/b.py",
        "cp --target-directory=src ../b.py",
    ],
)
def test_the_guard_and_the_hook_read_a_command_alike(dirty, a, command):
    dirty.save({"../b.py": ""})
    assert reaches_the_guard(command)
    assert hears(a, command).startswith("deny")
    assert named_writes(archie.Effects(command, str(dirty.repo))) == [f"{dirty.repo}/src/b.py"]


def test_the_doorstep_knows_every_program_that_discards():
    discarding = [name for name, (action, _) in archie.WRITERS.items() if action != "edit"]
    assert all(reaches_the_guard(f"{name} x y") for name in discarding)
    assert not reaches_the_guard("npm install && pip install x && ls | sort -u")


def test_git_may_not_destroy_anothers_work(dirty, a, b):
    dirty.shell("git config alias.wipe 'reset --hard'; git config alias.nuke '!ls; git wipe'")
    expected = f"deny.*src/b.py, written by {b.id[:8]}.* -- src/a.py`"
    for command in (
        "git stash",
        "git stash push -m x",
        "git stash save x",
        "git stash -- src",
        "git reset --hard",
        "git checkout -f main",
        "git checkout -- .",
        "git checkout .",
        "git restore .",
        "git switch -f main",
        "git switch --discard-changes main",
        "git checkout -f release/1.x",
        "git rm -rf src",
        "git checkout-index -f -a",
        "git read-tree -u --reset HEAD",
        "git reset --hard; git add ../x",
        "git reset --har",
        "noglob git reset --hard",
        "git restore **/*.py",
        "git restore '*.py'",
        "git -C docs -C .. checkout -- src",
        "git checkout-index --force --all",
        "bash -c 'git checkout .'",
        "eval git reset --hard",
        "git -c x=y wipe",
        "git nuke",
        "git checkout HEAD src",
        "cd docs && git stash",
        "cd /tmp && ls && cd - && git checkout .",
        "cd /tmp; (cd /); cd $OLDPWD; git checkout .",
        "pushd /tmp && pushd / && popd && popd && git checkout .",
        "cd missing; git checkout .",
        "sh -c 'cd missing; git checkout .'",
        "cd missing 2>/dev/null || true; git reset --hard",
        f"git -C {dirty.repo}/docs reset -q --hard HEAD",
        'cd "$(git rev-parse --show-toplevel)" && git reset --hard',
        "make; ls && (git stash)",
    ):
        said = hears(a, command)
        assert re.match(expected, said), command
        assert "new.py" not in said, command


@each("start", ["cd new &&", "cd new || exit;", "set -e; cd new;", "mkdir new; cd new;"])
def test_a_folder_that_is_missing_now_may_be_made_or_end_the_command(dirty, a, start):
    assert hears(a, f"{start} rm -rf *") == ""
    assert hears(a, "mkdir new; sh -c 'cd new; rm -rf *'") == ""


def advised(agent, command):
    """The first command that a denial offers."""
    return re.search("^deny.*?: `(.*?)`", hears(agent, command))[1]


def test_the_advised_stash_keeps_a_rename_together(dirty, a):
    a.bash("git mv docs/notes.md docs/moved.md")
    before = entries_of(dirty.repo)
    dirty.shell(advised(a, "git stash"))
    assert dirty.shell("git status -s") == " M src/b.py\n?? src/new.py\n"
    dirty.shell("git stash pop")
    assert entries_of(dirty.repo) == before


@each("command", ["git checkout old -- src", "git restore -s old src"])
def test_the_advised_restore_keeps_its_source(shop, a, b, command):
    shop.shell("git branch old; echo x >> src/a.py; git commit -qam x")
    a.edit("src/a.py", "10", "20")
    b.edit("src/b.py", "1", "2")
    shop.shell(advised(a, command))
    assert (text_in(shop, "src/a.py"), text_in(shop, "src/b.py")) == (FILES["src/a.py"], "B = 2\n")


@each("verb", ["merge", "rebase", "cherry-pick"])
def test_going_on_after_a_conflict_is_a_commit(shop, a, b, verb):
    shop.shell("git checkout -qb topic; echo T > src/a.py; git commit -qam t; git checkout -q main")
    shop.outside("echo M > src/a.py; git commit -qam m")
    a.bash(f"git {verb} topic; echo Both > src/a.py")
    b.edit("src/b.py", "1", "2")
    assert hears(a, f"git add src/a.py && git {verb} --continue") == ""
    assert hears(a, f"git stage -A && git {verb} --continue").startswith("deny")
    shop.shell("git add -A")
    shop.shell(advised(a, "git commit -m x"))
    assert hears(a, f"git {verb} --continue") == ""


@each(
    ("command", "is_denied"),
    [
        ("git stash pop && git stash drop", True),
        ("git stash drop; git stash drop", True),
        ("git stash && git stash clear", True),
        ("git stash && git stash drop 2", True),
        ("git stash && git stash drop 1", False),
        ("git stash && git stash pop && git stash drop", False),
    ],
)
def test_the_stash_is_followed_from_step_to_step(shop, a, b, command, is_denied):
    b.edit("src/b.py", "1", "2")
    b.bash("git stash -q")
    a.edit("src/a.py", "10", "20")
    a.bash("git stash -q")
    a.edit("docs/notes.md", "Notes", "More")
    assert hears(a, command).startswith("deny") == is_denied


def test_a_submodule_is_guarded_in_a_folder_that_is_otherwise_passed_over(shop, a, b):
    shop.shell("git -c protocol.file.allow=always submodule -q add ./ vendor/lib")
    shop.shell("git commit -qm lib")
    b.edit("vendor/lib/src/b.py", "1", "2")
    assert re.match("deny.*vendor/lib/src/b.py", hears(a, "rm -rf vendor"))


def test_checking_out_a_deleted_folder_is_no_switch(shop, a, b):
    a.bash("rm -r docs")
    assert hears(a, "git checkout docs") == ""
    assert "`git switch -`" in hears(a, "git checkout -b docs")


@each(
    "command",
    [
        *("checkout .", "checkout docs", "switch x", "reset --hard", "reset --hard HEAD~1"),
        *("restore .", "clean -fd", "rm -rf .", "mv a b", "add -A", "commit -am x", "unstage"),
        *("stash", "stash pop", "stash drop", "rebase main", "pull", "worktree remove x"),
    ],
)
def test_git_in_a_missing_folder_does_not_end_the_checks(shop, a, b, command):
    b.edit("src/b.py", "1", "2")
    assert "the branch under" in hears(a, f"git -C missing {command}; git switch -c new")
    assert re.match("deny.*src/b.py", hears(a, f"git -C missing {command}; git reset --hard"))


def test_the_way_back_from_a_switch_leads_to_its_worktree(shop, a):
    shop.shell("git worktree add -q ../tree")
    shop.agent(shop.root / "tree")
    assert f"`git -C {shop.root}/tree switch -`" in hears(a, "git -C ../tree switch -c x")


def test_git_may_not_destroy_anothers_new_files(dirty, a):
    dirty.shell("git commit -qm b src/b.py")
    for command in (
        "git clean -fd",
        "git clean -f",
        "git stash -u",
        "git add -A; git reset --hard",
    ):
        assert re.match("deny.*src/new.py", hears(a, command)), command


def test_clean_enters_a_new_folder_only_when_told_to(a, b):
    b.write("new/x.py", "B")
    assert hears(a, "git clean -f") == ""
    for command in ("git clean -fd", "git clean -f new"):
        assert re.match("deny.*new/x.py", hears(a, command)), command


def test_git_is_asked_what_a_clean_would_remove(shop, a, b):
    shop.outside("echo data/ >> .gitignore; git commit -qam x; mkdir -p data/tmp; touch data/tmp/x")
    b.write("data/survey.csv", "B")
    b.write('a "new" é.py', "B")
    assert re.match('deny.*a "new" é.py', hears(a, "git clean -fdq -e new"))
    assert re.match("deny.*data/survey.csv", hears(a, "git clean -fX -- data/tmp/x"))
    assert hears(a, "git clean -fd -e x --exclude '*.py' -e y") == ""
    assert hears(a, "git -c clean.requireForce=false clean -d").startswith("deny")
    shop.shell("git config clean.requireForce false")
    assert hears(a, "git clean -d").startswith("deny")


def test_asking_git_or_find_changes_nothing(dirty, a):
    dirty.save({"../spy": "#!/bin/sh\ntouch ../spied\n"})
    dirty.shell("chmod +x ../spy")
    for command in (
        "git clean -f --no-dry-run -e",
        "git -c core.fsmonitor=../spy clean -fd",
        "find . -name '*.py' -exec ../spy ';' -delete",
        "find . -fprint ../spied -delete",
    ):
        hears(a, command)
        assert (dirty.repo / "src/new.py").exists(), command
        assert not (dirty.root / "spied").exists(), command


@each(
    "command",
    [
        "rm src/b.py",
        "rm -rf src",
        "rm -r .",
        "rm -rf ../repo",
        "rm src/*.py",
        "rm src/{a,b}.py",
        "d=src; rm -r $d",
        "cd src && unlink b.py",
        "find . -name 'b.*' -delete",
        "find src -type f -exec rm {} +",
        "find src -name b.py -print0 | xargs -0 rm",
        "truncate -s 0 src/b.py",
        "rsync -a --delete docs/ src/",
        "rsync -a ../other/ .",
        "cp -r ../other/src .",
        "cp src/a.py src/b.py",
        "cp ../other/src/b.py src/",
        "mv src/a.py src/b.py",
        "git mv -f src/a.py src/b.py",
        "mv src ../bin && rm -r ../bin",
        "echo x > src/b.py",
        "echo x >! src/b.py",
        "make 2> src/b.py",
        "echo x | tee src/b.py",
        "dd if=/dev/null of=src/b.py",
        "cat src/b.py; git show HEAD:src/b.py > src/b.py",
        "git stash && git stash drop",
        "git stash; git stash pop; git checkout .",
    ],
)
def test_the_shell_may_not_destroy_a_live_agents_work(dirty, a, b, command):
    dirty.save({"../other/src/b.py": "other\n"})
    assert re.match(f"deny.*src/b.py.*written by {b.id[:8]}", hears(a, command))
    assert reaches_the_guard(command)


@each(
    "command",
    [
        "rm src/a.py docs/notes.md",
        "rm src",
        "rm 'src/*.py'",
        "rm -rf build node_modules src/__pycache__",
        "rm link; rm -rf link",
        "find . -name a.py -delete",
        "find . -name '*.py' -exec grep x {} +",
        "echo x >> src/b.py",
        "echo x | tee -a src/b.py",
        "sed -i s/B/C/ src/b.py",
        "sort src/b.py > tmp && mv tmp src/b.py",
        "mv src/b.py src/c.py; echo x > src/b.py",
        "cp -n src/a.py src/b.py",
        "cp src/b.py src/c.py",
        "cp same.py src/b.py",
        "cp -r docs/. src",
        "rsync -a --delete --exclude '*.py' docs/ src/",
        "rsync -an --delete docs/ src/",
        "git restore *.py",
    ],
)
def test_the_shell_is_left_alone_where_nobody_loses_anything(dirty, a, b, command):
    b.write("src/__pycache__/b.pyc", "")
    a.bash("ln -s src link; cp src/b.py same.py")
    assert hears(a, command) == ""


def test_a_command_that_plainly_discards_nothing_stops_at_the_doorstep():
    for command in ("make 2>&1 >/dev/null", "git status && git diff", "npm run format >> log"):
        assert not reaches_the_guard(command), command
    for command in ("ls\nrm x", "\\rm x", '"/bin/rm" x', "git status; git stash", "x=$(rm y)"):
        assert reaches_the_guard(command), command


def test_what_a_denied_call_would_have_taken_is_kept_by_the_next_snapshot(shop, a):
    shop.outside("echo one > x.md; echo two > y.md; sleep 0.03")
    assert hears(a, "git clean -f").startswith("deny")
    a.stop()
    assert kept(shop, "x.md") + kept(shop, "y.md") == ["one\n", "two\n"]


def test_what_only_the_shell_knows_is_kept_first(shop, a):
    shop.outside("echo 'Unsighted notes' > notes.md")
    command = 'for f in *.md; do rm "$f"; done'
    assert hears(a, command) == ""
    a.bash(command)
    shop.shell(told_command(hears(a, "ls")))
    assert text_in(shop, "notes.md") == "Unsighted notes\n"


def test_a_worktree_may_not_be_removed_under_a_live_agent(shop, a):
    shop.shell("git worktree add -q .claude/worktrees/tree")
    tenant = shop.agent(shop.repo / ".claude/worktrees/tree")
    for command in ("git worktree remove tree", "rm -rf .claude", "git clean -ffd"):
        assert re.match(f"deny.*in which {tenant.id[:8]}", hears(a, command)), command
    tenant.fire("SessionEnd")
    assert hears(a, "git worktree remove tree") == ""
    tenant.write("new.py", "N\n")
    assert hears(a, "git worktree remove tree") == ""
    for command in ("git worktree remove -f .claude/worktrees/tree", "rm -rf .claude"):
        assert re.match("deny.*tree/new.py", hears(a, command)), command


def test_a_repository_that_the_caller_made_for_scratch_is_its_own(shop, a):
    scripted(a, "git init -q tmp/fixture; echo x > tmp/fixture/x")
    assert hears(a, "rm -rf tmp") == ""
    assert hears(shop.agent(), "rm -rf tmp").startswith("deny")


def test_staging_and_switching_go_ahead_with_a_warning(dirty, a, b):
    for command in ("git add -A", "git add -u", "git add ."):
        assert re.match("context.*has staged.*src/b.py", hears(a, command)), command
    for command in ("git switch other", "git checkout -b other"):
        assert re.match(f"context.*branch under {b.id[:8]}", hears(a, command)), command


@each("command", ["git commit -am x", "git commit src", "git add -A && git commit -m x"])
def test_anothers_lines_may_be_committed_only_once_it_is_idle(dirty, a, b, command):
    assert re.match("deny.*would commit.*src/b.py", hears(a, command))
    b.stop()
    assert re.match("context.*has committed.*src/b.py", hears(a, command))
    b.fire("SessionEnd")
    assert hears(a, command) == ""


def test_a_commit_takes_only_the_staged_version(shop, a, b):
    a.edit("src/b.py", "1", "2")
    a.bash("git add src/b.py")
    b.bash("echo b >> src/b.py")
    assert hears(a, "git commit -m x") == ""


def test_a_restore_from_the_index_leaves_a_persons_staged_work(shop, a):
    shop.outside("echo staged >> src/b.py; git add src/b.py")
    a.edit("src/b.py", "1", "2")
    assert hears(a, "git restore src/b.py") == ""
    assert hears(a, "git checkout HEAD src/b.py").startswith("deny")


@each("command", ["git commit --amend -m y", "git reset HEAD~1", "git reset --soft HEAD~2"])
def test_a_live_sessions_commit_may_not_be_taken_off_the_branch(shop, a, b, command):
    a.bash("git commit -qm a --allow-empty")
    assert hears(a, command) == ""
    b.bash("git commit -qm b --allow-empty")
    assert re.match(f"deny.*made by {b.id[:8]}", hears(a, command))
    assert hears(a, "git commit -m a --allow-empty && git commit --amend -m c") == ""
    shop.shell("git branch spare")
    assert hears(a, command) == ""
    shop.shell("git branch -D spare")
    b.fire("SessionEnd")
    assert hears(a, command) == ""


def test_a_commit_on_a_branch_that_another_switched_to_is_denied_once(a, b):
    a.prompted()
    b.bash("git switch -qc other")
    assert re.match(f"deny.*from main to other.*{b.id[:8]}", hears(a, "git commit -m x"))
    assert hears(a, "git commit -m x") == ""
    a.bash("git switch -q main")
    assert hears(a, "git commit -m x") == ""


def test_a_persons_work_may_not_be_swept_along(personal, a):
    personal.shell("git branch other")
    for command in ("git checkout other -- .", "git clean -fd", "rm *.md", "git reset --hard"):
        assert re.match("deny.*no known agent", hears(a, command)), command
    for command in ("git stash -u", "git commit -am x", "git stash; git reset --hard"):
        assert hears(a, command) == "", command


@each(
    "command", ["rm notes.md", "echo x > notes.md", "mv src/a.py notes.md", "git restore src/b.py"]
)
def test_a_persons_file_that_is_named_goes_and_the_repair_works(personal, a, command):
    said = hears(a, command)
    assert said.startswith("context: Archie: That call has ")
    a.bash(command)
    assert a.prompted() == ""
    personal.shell(told_command(said))
    assert (
        text_in(personal, "notes.md") + text_in(personal, "src/b.py")
        == "My notes\nB = 1\nMINE = 1\n"
    )


def test_a_persons_work_is_not_taken_for_the_callers_by_being_handled(personal, a):
    a.edit("src/b.py", "B = 1", "B = 2")
    assert hears(a, "git checkout -- src/b.py").startswith("deny")
    assert hears(a, "git stash -uq") == ""
    a.bash("git stash -uq")
    a.bash("sed -i '1i import x' src/b.py; git commit -qam x")
    a.bash("git stash pop -q || true")
    a.bash("mv notes.md moved.md; mkdir box")
    a.bash("mv moved.md box")
    a.bash("mv box crate")
    a.bash("sed -i s/My/Our/ crate/moved.md")
    assert re.match("deny.*crate/moved.md, written by no known", hears(a, "git clean -fd"))
    assert re.match("deny.*src/b.py, written by no known", hears(a, "git reset --hard"))


def test_anothers_lines_that_are_committed_or_deleted_are_no_longer_at_stake(shop, a, b):
    b.bash("echo b >> src/b.py; echo b >> src/a.py; git add src/b.py")
    a.edit("src/b.py", "1", "2")
    b.bash("git commit -qm b")
    a.edit("src/a.py", "return 1\n", "return 2\n")
    b.edit("src/a.py", "\nb\n", "\n")
    assert hears(a, "git reset --hard") == ""


def test_a_file_may_be_written_over_only_from_a_fresh_reading(shop, a, b):
    a.read("src/a.py")
    a.read("src/b.py")
    b.edit("src/b.py", "1", "2")
    shop.outside("echo x >> src/a.py")
    for name in ("src/a.py", "src/b.py"):
        assert re.match("(?s)deny.*Read it first", a.guard("Write", file_path=name, content=""))
        assert hears(a, f"echo > {name}").startswith("deny")
        a.read(name)
        assert "work" not in a.guard("Write", file_path=name, content="").partition("(")[0]
        assert hears(a, f"echo > {name}") == ""
    assert hears(a, "git show HEAD:src/b.py > src/b.py").startswith("deny")


def test_ignored_files_count_only_as_secrets_or_a_live_agents_edits(shop, a, b):
    shop.outside("printf '.env\\nconf/\\n' >> .gitignore; git commit -qam x")
    shop.save({"node_modules/x/a.pem": "", "build/o": "", "conf/x": ""})
    b.bash("echo x > build/log")
    a.write(".env", "MINE=1\n")
    assert hears(a, "git clean -fdx; rm -rf node_modules build conf .env") == ""
    shop.save({"conf/deep/id_rsa": "x"})
    assert re.match("deny.*conf/deep/id_rsa.*No copy", hears(a, "git clean -fdx"))
    assert hears(b, "cp x .env").startswith("deny")
    assert hears(b, "git stash --all").startswith("deny")


def test_a_persons_secret_does_not_become_the_callers_by_a_rename_or_a_glimpse(shop, a):
    shop.outside("echo '.env*' >> .gitignore; git commit -qam x; echo DB=1 > .env")
    a.bash("grep DB .env; head -n 1 .env")
    assert hears(a, "echo PORT=1 > .env").startswith("deny")
    a.bash("mv .env .env.bak")
    assert hears(a, "rm .env.bak").startswith("deny")
    a.bash("cat .env.bak")
    assert hears(a, "echo DB=2 > .env.bak") == ""


def test_work_in_a_submodule_is_guarded(shop, a, b):
    shop.shell("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib")
    shop.shell("git commit -qm lib")
    b.edit("lib/src/b.py", "1", "2")
    for command in (
        "git reset --hard --recurse-submodules",
        "git submodule foreach --recursive git checkout .",
        "git submodule update --force",
        "git rm -f lib",
        "rm -rf lib",
    ):
        assert re.match("deny.*lib/src/b.py", hears(a, command)), command
    assert hears(a, "git reset --hard; git submodule update; git rm -f src/a.py") == ""


def test_anothers_stashed_work_is_not_dropped_in_silence(shop, a, b):
    a.bash("echo a >> src/a.py")
    a.bash("git stash -q")
    assert hears(a, "git stash drop") == ""
    b.edit("src/b.py", "1", "2")
    b.bash("git stash -q")
    assert re.match(f"deny.*src/b.py, written by {b.id[:8]}", hears(a, "git stash drop"))
    b.fire("SessionEnd")
    assert hears(a, "git stash clear").startswith("deny")
    [repair] = re.findall("`(.*)`", hears(a, "git stash drop"))
    assert "src/b.py" in shop.shell(f"git stash drop; {repair}; git stash show")


def test_what_a_lone_agents_build_generates_is_its_own_and_no_loss(shop, a):
    shop.save({"Makefile": "all:\n\tdate +%N > src/version.py\n", "src/version.py": "0\n"})
    shop.outside("git add -A; git commit -qm make")
    for command in ("make", "make", "echo x > debug.log", "rm debug.log"):
        a.bash(command)
    assert (losses(shop), hears(a, "git checkout .")) == ([], "")


def test_a_short_call_does_not_hide_a_long_one_that_is_still_running():
    periods = archie.joined_periods([(10, 11), (0, 100), (200, 201)])
    assert [archie.is_during(periods, at) for at in (50, 150, 200)] == [True, False, True]


def test_what_cannot_be_kept_is_not_let_go(shop, a):
    shop.save({"big.bin": b"x" * (archie.KEEP_LIMIT + 1), "server.key": "x"})
    for name in ("big.bin", "server.key"):
        assert re.match(f"deny.*No copy of {name} can be kept", hears(a, f"rm {name}"))


def test_what_the_caller_or_another_may_have_written_goes_with_a_warning(shop, a, b):
    b.bash("python3 -V; sh -n tools/gen.py || true", meanwhile=lambda: scripted(a, "echo x > out"))
    assert re.match("context.*may not be yours: out, written by", hears(a, "git clean -f"))
    a.bash("npm run build || true", meanwhile=lambda: shop.outside("echo x >> src/b.py"))
    assert hears(a, "git checkout .").startswith("context")
    a.bash("pytest -h || true; jest || true", meanwhile=lambda: shop.outside("echo x >> src/a.py"))
    assert hears(a, "git checkout .").startswith("deny")


def test_a_background_command_owns_its_logs_and_not_every_new_file(shop, a):
    a.bash("npm run dev &")
    shop.outside("echo x > dev.log")
    assert hears(a, "git clean -f") == ""
    shop.outside("echo x > idea.md")
    assert re.match("context.*idea.md", hears(a, "git clean -f"))


def test_subagents_are_others_until_they_finish(shop, a):
    first, second = a.subagent(), a.subagent()
    a.write("main.py", "M\n")
    first.write("first.py", "F\n")
    scripted(first, "echo G > generated.py")
    for caller in (a, second):
        assert re.match("deny.*first.py.*subagent.*generated.py", hears(caller, "git clean -f"))
    assert hears(first, "git clean -f") == ""
    first.fire("SubagentStop")
    assert hears(a, "git clean -f") == hears(second, "git clean -f") == ""


LONE_DAY = """
    python3 tools/gen.py; mkdir build; echo x > build/o; echo 1 > run.log
    echo 2 > run.log; git add -A; git commit -qm one
    git mv src lib; mv docs manual
    git reset -q --hard; git clean -fdq
    sh -c 'echo mv docs pages | sh; mkdir gen; echo x | tee gen/a gen/b'
    rm -rf gen pages; git checkout -q .
    find . -name '*.py' -exec sed -i s/return/yield/ {} +
    git stash -q
    git switch -qc topic; echo t >> src/b.py; git commit -qam t
    git stash pop -q
    git checkout -q -- .; git switch -q main; echo m >> src/b.py; git commit -qam m
    git rebase topic || true
    git checkout -q --theirs src/b.py
    git rebase --abort
    git merge topic || true
    echo resolved > src/b.py; git commit -qam merged
    git commit -q --amend -m again; git reset -q HEAD~1
    git checkout -q .; git reset -q HEAD~2
    git checkout -q .; git clean -fdq; git worktree add -q ../side; echo x > ../side/x
    git worktree remove -f ../side
"""


def test_a_lone_agents_ordinary_day_is_silent(shop, a):
    a.read("src/a.py")
    for line in LONE_DAY.strip().split("\n"):
        for command in [line] if "'" in line else line.split(";"):
            assert hears(a, command) == "", command
            assert a.bash(command)
    assert "destroyed" not in a.prompted()


def test_another_servers_tools_are_guarded_like_the_harnesses_own(modelled, dirty, a, b):
    def tool(name, **arguments):
        return a.guard(f"mcp__fs__{name}", **arguments).partition(":")[0]

    swap = {"oldText": "X = 1", "newText": "import db"}
    assert tool("write_file", path="src/b.py", content="") == "deny"
    assert tool("delete_file", path="src") == "deny"
    assert tool("move_file", destination="src/b.py", source="src/a.py") == "deny"
    assert tool("edit_file", path="api/handlers/h.py", edits=[swap]) == "deny"
    assert tool("move_file", source="src/b.py", destination="src/c.py") == ""
    assert tool("create_or_update_file", path="src/b.py", content="", owner="o", repo="r") == ""
    assert tool("read_file", path="src/b.py") == tool("run_tests", path="src") == ""
    a.tool("mcp__fs__read_file", {"path": "src/b.py"})
    assert tool("write_file", path="src/b.py", content="") == "context"  # b is in a turn
    for harness in archie.HARNESSES.values():
        tool = "fs-write_file" if harness.name == "copilot" else "mcp__fs__write_file"
        assert re.fullmatch(harness.guarded, tool)


def test_a_patch_may_not_delete_or_replace_anothers_file(dirty):
    codex = Agent(dirty, harness="codex")
    for body, decision in (
        ("Delete File: src/b.py", "deny"),
        ("Add File: src/b.py\n+x", "deny"),
        ("Update File: src/b.py\n*** Move to: src/c.py\n@@\n-B\n+C", ""),
    ):
        patch = f"*** Begin Patch\n*** {body}\n*** End Patch\n"
        assert codex.guard("apply_patch", command=patch).partition(":")[0] == decision


def test_harmless_git_is_silent(dirty, a):
    for command in (
        "git stash -- src/a.py",
        "git stash push src/a.py",
        "git stash --staged",
        "git restore src/a.py",
        "git stash list",
        "git status",
        "git restore --staged .",
        "git checkout -p .",
        "git reset",
        "git merge --abort",
        "git rebase other",
        "git add",
        "git clean -nfd",
        "git clean -d",
        "git clean -fd -e new.py",
        "git rm -rf --cached src",
        "git add -n .",
        "git add src/a.py && git commit -m x",
        "cd docs; git checkout -- .",
        "git switch main",
        "echo 'git stash'",
    ):
        assert hears(a, command) == "", command


def test_git_may_not_discard_or_commit_what_another_has_staged(dirty, a):
    dirty.shell("git add src/b.py")
    for command in ("rebase --abort", "reset --merge", "stash --staged", "checkout HEAD src"):
        assert re.match("deny.*: src/b.py, written", hears(a, f"git {command}")), command
    assert re.match("deny.*src/b.py", hears(a, "git commit -m x"))
    for command in ("git restore src/b.py", "git merge other", "git log --merge"):
        assert hears(a, command) == "", command


def test_git_clean_may_not_remove_an_ignored_file_that_another_wrote(shop, a, b):
    b.write("build/x", "B")
    assert re.match("deny.*: build/x, written", hears(a, "git clean -fdX"))
    assert hears(a, "git clean -fdx docs") == ""
    assert hears(a, "git clean -fd") == ""


def test_a_worktree_of_ones_own_is_ones_own_business(dirty, a):
    dirty.shell("git worktree add -q ../tree")
    a.cwd = dirty.root / "tree"
    assert hears(a, "git reset --hard; git switch other") == ""


def test_git_is_silent_before_any_session_is_recorded(shop):
    shop.save({"src/a.py": "x"})
    assert hears(Agent(shop), "git stash") == ""


def test_the_work_of_an_ended_session_counts_as_a_persons(dirty, a, b):
    b.fire("SessionEnd")
    assert re.match(f"deny.*{b.id[:8]}.*which has ended", hears(a, "git reset --hard"))
    assert hears(a, "git restore src/b.py").startswith("context")
    assert hears(a, "git stash") == ""


@each("edited", ["src/a.py", "src/b.py"])
def test_committed_work_is_not_at_stake(dirty, a, edited):
    dirty.shell("git add -A; git commit -qm b")
    a.write(edited, "mine\n")
    assert hears(a, "git reset --hard") == ""


def test_own_edit_on_top_does_not_make_the_work_ones_own(dirty, a):
    a.write("src/b.py", "B\nA\n")
    assert hears(a, "git restore src/b.py").startswith("deny")


def test_a_guess_at_what_git_would_take_only_warns(dirty, a):
    for command in ("cd $X; git stash", "git diff --name-only | xargs git checkout --"):
        assert re.match("context.* may .*src/b.py", hears(a, command)), command
    for command in ("git add $FILES", "git switch $BRANCH", "cd $X; git switch other"):
        assert hears(a, command) == "", command


def test_a_deleted_file_is_not_taken_for_a_branch(dirty, a):
    dirty.shell("rm docs/notes.md")
    assert hears(a, "git checkout docs/notes.md") == ""


def test_the_advice_takes_only_ones_own_files(dirty, a):
    a.write("mine.py", "")
    a.write("src/new.py", "N\nA\n")
    dirty.save({"a-persons.py": ""})
    [advice] = re.findall("`(git stash push.*)`", hears(a, "git stash -u"))
    dirty.shell(advice)
    assert (dirty.repo / "src/new.py").exists()
    assert (dirty.repo / "a-persons.py").exists()
    assert not (dirty.repo / "mine.py").exists()


@each("owner", ["agent", "person"])
def test_others_work_is_found_first_among_many_files(shop, a, b, monkeypatch, owner):
    if owner == "agent":
        b.write("z.py", "B\n")
    else:
        shop.outside("echo P > z.py")
    scripted(a, "mkdir gen; cd gen; seq 400 | xargs touch")
    monkeypatch.setattr(archie, "DENIAL_TIME", 0)
    monkeypatch.setattr(archie, "TOO_LATE", 0)
    assert re.match("deny.*z.py", hears(a, "git clean -fd"))
    assert "not checked" in hears(a, "rm -r gen")
    assert "time ran out with 380 files left" in shop.take_log()


def test_a_persons_file_is_checked_before_the_many_that_a_script_deleted(shop, a, monkeypatch):
    shop.outside("mkdir gen; seq -f gen/%g 50 | xargs touch; git add gen; git commit -qm gen")
    shop.outside("echo P >> src/b.py")
    scripted(a, "rm gen/*")
    monkeypatch.setattr(archie, "written_by", lambda *_, **__: set())  # as with a backlog
    monkeypatch.setattr(archie, "DENIAL_TIME", 0)
    monkeypatch.setattr(archie, "TOO_LATE", 0)
    assert re.match("deny.*src/b.py", hears(a, "git reset --hard"))


def test_a_backlog_does_not_make_anothers_work_the_callers(dirty, a, b, backlog, monkeypatch):
    dirty.save({dirty.state / f"spool/{b.id}.jsonl": spool_of(b).read_text() + " " * 2**20})
    assert re.match(f"deny.*src/b.py, written by {b.id[:8]}", hears(a, "rm src/b.py"))
    assert backlog == ["scan"]
    dirty.save({"notes.md": "x", dirty.state / "spool/old.jsonl": " " * 2**20})
    monkeypatch.setattr(archie, "ingest_until", lambda *_: False)
    assert re.match("deny.*behind with its records", hears(a, "rm notes.md"))
    assert hears(a, "rm src/a.py") == ""
    assert "backlog" in dirty.take_log()


def test_an_agent_may_carry_its_own_stash_to_another_worktree(a):
    a.bash("echo a >> src/a.py; git stash -q; git worktree add -q ../tree")
    assert hears(a, "cd ../tree && git stash pop") == ""


def test_a_stash_entry_from_a_branch_that_nobody_is_on_may_be_taken(shop, a):
    shop.shell("git switch -qc old; echo a >> src/a.py; git stash -q; git switch -q main")
    assert hears(a, "git stash pop") == ""


def test_what_anothers_script_wrote_is_its_work(a, b):
    b.bash("python3 tools/gen.py")
    assert re.match("deny.*src/a.py, probably written", hears(a, "git stash"))


def test_anothers_stash_entry_is_not_taken(shop, a):
    shop.shell("echo a >> src/a.py; git stash -q; git worktree add -q ../tree")
    stash = "cd ../tree; echo b >> src/b.py; git stash -q"
    a.bash("true", meanwhile=lambda: shop.shell(stash))
    for verb in ("pop", "drop", "clear"):
        said = hears(a, f"git stash {verb}")
        assert re.match(r"deny.*stashed on tree.*git stash \w+ 'stash@\{1\}'", said), verb
    for command in (
        "git stash pop stash@{1}",
        "git stash pop $ENTRY",
        "git stash apply",
        "git stash; make; git stash pop",
        "git stash push src; make; git stash pop",
        "cd $X; git stash pop",
    ):
        assert hears(a, command) == "", command
    assert hears(a, "git -C /not/a/repo stash; git stash pop").startswith("deny")


# ---- Telling the person --------------------------------------------------------------------------


@each("command", ["rm scratch_*", "rm scratch_1.py", "git reset --hard; git clean -fd"])
def test_a_predecessors_work_goes_with_one_line_to_the_person(shop, successor, command):
    before = entries_of(shop.repo)
    line, told = shown_before(successor, command)
    assert told == ""
    successor.bash(command)
    assert successor.prompted() == shown_at(successor, "Stop")[0] == ""
    assert column(shop.ask("lost")["lost"], "deliberate") == [True]
    assert shop.ask("status")["lost"] == []
    for way_back in re.findall("To get it back: (.*)", line):
        shop.shell(way_back)
    assert entries_of(shop.repo) == before


@each("spoiler", ["person", "person's line", "own", "unkept", "alongside"])
def test_discarding_a_predecessors_work_is_denied_if_more_is_at_stake(shop, successor, spoiler):
    if spoiler == "person":
        shop.outside("echo mine > notes.txt")
    elif spoiler == "person's line":
        shop.outside("echo mine >> scratch_1.py")
    elif spoiler == "own":
        successor.edit("src/a.py", "10", "20")
    elif spoiler == "unkept":
        successor.write(".env", "KEY=1\n")
        successor = cleared(successor)
    else:
        other = shop.agent()
        other.write("other.py", "O = 1\n")
        other.fire("SessionEnd")
    assert hears(successor, "git reset --hard; git clean -fd").startswith("deny")


def test_a_predecessors_file_that_has_been_written_anew_is_the_callers(shop, successor):
    successor.read("scratch_1.py")
    successor.write("scratch_1.py", "import this\n")
    assert shown_before(successor, "rm scratch_1.py") == ("", "")


@each("heir", ["parent", "sibling"])
@each("has_finished", [True, False])
def test_a_subagents_work_is_inherited_once_it_has_finished(shop, a, has_finished, heir):
    first = a.subagent()
    first.write("trial.py", "T = 1\n")
    if has_finished:
        first.fire("SubagentStop")
    (a if heir == "parent" else a.subagent()).bash("ARCHIE_GUARD_BLOCK=off; rm trial.py")
    assert column(shop.ask("lost")["lost"], "deliberate") == [has_finished]


@each("is_silent", [True, False])
def test_a_script_that_destroys_a_running_subagents_work_is_told(shop, a, is_silent, monkeypatch):
    a.subagent().bash("echo S >> src/b.py")
    if is_silent:
        monkeypatch.setattr(archie, "SUBAGENT_SILENCE", 0)
    scripted(a, "git checkout -q src")
    assert ("work was destroyed" in hears(a, "ls")) != is_silent
    assert column(shop.ask("lost")["lost"], "deliberate") == [is_silent]


def test_the_offered_restore_gives_the_text_that_the_call_took(shop, a):
    for command in ["echo OLD >> src/b.py", "git checkout -q src", "echo NEW >> src/b.py"]:
        shop.outside(command)
        prompt(a)
    command = "cp src/b.py src/b.bak && git checkout -q src/b.py"
    line, _ = shown_before(a, command)
    a.bash(command)
    shop.shell(line.partition("To get it back: ")[2])
    assert text_in(shop, "src/b.py") == "B = 1\nNEW\n"


def test_the_line_about_a_loss_quotes_the_prompt_that_the_work_was_for(shop, a):
    a.edit("src/b.py", "1", "2")
    time.sleep(2 * archie.CLOCK_TICK)
    prompt(a, "Write the manual")
    shop.outside("git checkout -q src")
    assert re.search(r'parser."\) in src/b.py', shown_at(a, "Stop")[0])


def test_removing_a_worktree_with_a_predecessors_work_is_denied(shop):
    shop.shell("git worktree add -q ../tree")
    first = shop.agent(shop.root / "tree")
    first.write("new.py", "N = 1\n")
    first.fire("SessionEnd")
    assert hears(shop.agent(), "git worktree remove --force ../tree").startswith("deny")


def test_a_named_file_with_two_authors_is_not_discarded(shop, a, b):
    b.edit("src/b.py", "1", "2")
    b.fire("SessionEnd")
    shop.outside("echo mine >> src/b.py")
    assert hears(a, "git restore src/b.py").startswith("deny")


def test_a_loss_is_shown_once_stands_until_dismissed_and_is_recalled_before_it_goes(shop, later):
    shop.save({"notes.md": "mine\n", ".env": "KEY=1\n"})
    a = shop.agent()
    scripted(a, "rm notes.md .env")
    line, _ = shown_at(a, "Stop")
    [loss] = shop.ask("status")["lost"]
    assert re.search(f"by you in notes.md was destroyed.*for good.*env.*restore {loss}$", line)
    assert shown_at(a, "Stop")[0] == shown_at(shop.agent(), "SessionStart")[0] == ""
    later(13 * DAY)
    assert "will soon go" in shown_at(a, "Stop")[0]
    assert shown_at(a, "Stop")[0] == ""
    shop.run("lost", "--dismiss", loss)
    assert shop.ask("status")["lost"] == shop.ask("lost")["lost"] == []
    assert column(shop.ask("lost", "--all")["lost"], "dismissed") == [True]
    assert "no loss has" in shop.refusal("lost", "--dismiss", "l-x")
    assert shop.ask("restore", loss)["restored"] == ["notes.md"]


def test_a_loss_outlasts_the_adding_of_an_origin(shop, a):
    a.write("new.py", "N = 1\n")
    shop.outside("rm new.py; git remote add origin https://example.com/shop")
    assert losses(shop) == [["new.py"]]


def test_a_loss_that_no_snapshot_has_seen_is_in_the_status(shop, a):
    a.edit("src/b.py", "1", "2")
    a.stop()
    assert shop.ask("status")["lost"] == []
    shop.outside("git checkout -q .")
    assert "work was lost" in shop.say("status")


def test_discarding_ones_own_work_and_an_approved_call_are_deliberate(shop, a, b):
    a.edit("src/a.py", "10", "20")
    a.bash("git checkout -q src/a.py")
    b.edit("src/b.py", "1", "2")
    command = "ARCHIE_GUARD_BLOCK=off git checkout -q ."
    assert hears(a, command).startswith("ask")
    a.bash(command)
    assert column(shop.ask("lost")["lost"], "deliberate") == [True, True]
    assert shown_at(a, "Stop")[0] == ""


def test_the_person_hears_of_a_call_that_was_not_checked(shop, a, b):
    b.edit("src/b.py", "1", "2")
    shop.save({".git/index": "damaged"})
    assert "was not checked" in shown_before(a, "git reset --hard")[0]
    assert shop.take_log()


def test_gemini_hears_of_a_loss_that_comes_to_light_during_its_call(shop):
    gemini = shop.agent(harness="gemini")
    shop.agent().write("new.py", "N = 1\n")
    call = tool_call("run_shell_command", {"command": "sh tidy.sh"})
    gemini.fire("BeforeTool", **call)
    shop.shell("rm new.py")
    gemini.fire("AfterTool", **call)
    assert "was destroyed" in shown_at(gemini, "AfterTool", **call)[1]


def test_copilot_shows_a_line_for_the_person_as_progress():
    printed = archie.HARNESSES["copilot"].printed({"a": 1}, "Line").splitlines()
    assert list(map(json.loads, printed)) == [{"type": "progress", "message": "Line"}, {"a": 1}]


def test_a_file_saved_before_any_call_is_kept_once_the_last_snapshot_is_old(shop, a, later):
    shop.outside("echo mine > notes.md")
    later(10)
    a.read("src/a.py")
    assert len(shop.ask("versions", "notes.md")["versions"]) == 1


# ---- Nothing goes in silence ---------------------------------------------------------------------

SETTINGS = "".join(f"KEY_{number}=value{number}\n" for number in range(20))


@pytest.fixture(params=["ignored", "untracked"])
def settings(shop, request):
    """An agent has read a person's `.env`."""
    shop.save({".env": SETTINGS, ".env.example": SETTINGS.replace("value3", "")})
    shop.shell(f"echo {'.env' if request.param == 'ignored' else 'x'} >> .git/info/exclude")
    shop.tick()
    agent = shop.agent()
    agent.read(".env")
    return agent


@each("command", ["cp .env.example .env", "echo KEY_1=x > .env", "./dump > .env", ": | tee .env"])
def test_a_command_that_drops_lines_of_a_secret_is_denied(settings, command):
    assert re.match(r"deny.*No copy of \.env.*Keep its other lines", hears(settings, command))


@each(
    ("text", "is_denied"),
    [
        (SETTINGS + "NEW=1\n", False),
        (SETTINGS.replace("value3", "other"), False),
        (SETTINGS.replace("KEY_3=value3\n", ""), True),
        (SETTINGS.replace("value", ""), True),
        ("KEY_1=x\n", True),
    ],
)
def test_a_secret_may_be_written_anew_to_add_or_change_a_setting(settings, text, is_denied):
    by_tool = settings.guard("Write", file_path=".env", content=text)
    by_shell = hears(settings, f"cat > .env <<'EOF'\n{text}EOF")
    assert [said[:4] for said in (by_tool, by_shell)] == ["deny" if is_denied else ""] * 2


@each(
    ("command", "is_denied"),
    [
        ("[ -f .env ] || cp .env.example .env", False),
        ("if [ ! -f .env ]; then cp .env.example .env; fi", False),
        ("test -f .env && echo there || cp .env.example .env", False),
        ("cp .env .env.bak && cp .env.example .env", False),
        ("[ -f .env ] && cp .env.example .env", True),
        ("[ -f other ] || cp .env.example .env", True),
    ],
)
def test_a_copy_that_cannot_lose_a_secret_goes_ahead(settings, command, is_denied):
    assert hears(settings, command)[:4] == ("deny" if is_denied else "")


def test_a_secret_that_a_script_has_cut_down_is_named_as_gone(shop, settings):
    scripted(settings, "echo KEY_1=x > .env")
    assert ".env" in shown_at(settings, "Stop")[0]


def test_a_repository_that_a_person_makes_during_a_session_is_guarded(shop, a):
    shop.outside("git clone -q . ../other; echo mine >> ../other/src/b.py")
    assert hears(a, "cd ../other && git reset --hard").startswith("deny")


def test_a_protected_file_is_known_by_its_uri(shop, a):
    shop.save({".archie.json": PROTECT_ALL})
    assert a.guard("mcp__x__tidy", uri=(shop.repo / "src/a.py").as_uri()).startswith("deny")


def test_one_edit_does_not_make_a_secret_the_agents(settings):
    settings.edit(".env", "value3", "other")
    assert hears(settings, "cp .env.example .env").startswith("deny")


def stall_once(monkeypatch, name):
    """The first call of one of Archie's functions lasts beyond every deadline."""
    function = getattr(archie, name)

    def stall(*_):
        monkeypatch.setattr(archie, name, function)
        raise archie.OverdueError("it took too long")

    monkeypatch.setattr(archie, name, stall)


@each("stage", ["parse_request", "preview_of", "open_store"])
def test_a_stalled_guard_tells_both_that_the_call_was_not_checked(personal, a, monkeypatch, stage):
    stall_once(monkeypatch, stage)
    assert all("not checked" in said for said in shown_before(a, "git clean -f"))
    assert "too long" in personal.take_log()


def test_a_denial_survives_a_stall_in_wording_it(personal, a, monkeypatch):
    stall_once(monkeypatch, "denial")
    assert hears(a, "git clean -f").startswith("deny")
    assert "too long" in personal.take_log()


def test_files_are_kept_before_the_guard_asks_whose_they_are(shop, a, monkeypatch):
    shop.outside("echo mine >> src/b.py")
    stall_once(monkeypatch, "open_store")
    assert "not checked" in hears(a, "git reset -q --hard")
    shop.shell("git reset -q --hard")
    assert "mine" in shop.say("restore", "--print")
    assert "too long" in shop.take_log()


@each(
    ("command", "route", "times"),
    [("git reset --hard", b"guard --patient", 16), ("rm -r x", b"", 2.4), ("git add .", b"", 1)],
)
def test_only_a_call_that_plainly_discards_is_given_more_time(command, route, times):
    payload = json.dumps({"tool_input": {"command": command}}).encode()
    request = archie.Request("guard", "claude", 0, {}, payload, route=route)
    assert request.time_allowed() == times * archie.GUARD_TIME


def test_the_printed_time_out_outlasts_a_patient_guard(world):
    [hook] = world.hooks["PreToolUse"][1]["hooks"]
    assert " --patient" in hook["command"]
    assert hook["timeout"] > (archie.EXTRA_TIME_IF_PATIENT + 2) * SHIPPED_LIMITS["GUARD_TIME"]


def test_the_person_is_shown_a_dropped_stash_of_theirs(shop, a):
    shop.outside("echo mine >> src/b.py")
    assert hears(a, "git stash -q") == ""
    a.bash("git stash -q")
    line, _ = shown_before(a, "git stash drop")
    a.bash("git stash drop")
    shop.shell(line.partition("To get it back: ")[2] + " && git stash pop")
    assert text_in(shop, "src/b.py").endswith("mine\n")


def test_the_line_to_the_person_counts_every_author(shop, a):
    agent = a
    for number in range(4):
        agent.bash(f"echo x{number} = 1 >> src/b.py")
        agent = cleared(agent)
    assert "and 2 other sessions in src/b.py" in shown_before(agent, "git checkout src/b.py")[0]


@each("unstage", ["git show HEAD:src/b.py > src/b.py", "rm src/b.py"])
def test_a_persons_line_that_is_only_in_the_index_is_not_swept_along(shop, a, unstage):
    shop.outside(f"echo mine >> src/b.py; git add src/b.py; {unstage}")
    assert re.match("deny.*src/b.py", hears(a, "git reset --hard"))
    line, _ = shown_before(Agent(shop, harness="codex"), f"{archie.OVERRIDE} git reset --hard")
    shop.shell("git reset -q --hard; " + line.partition("only staged: ")[2])
    assert text_in(shop, "src/b.py").endswith("mine\n")


@each(
    ("flag", "command", "is_denied"),
    [
        ("assume-unchanged", "git reset --hard", True),
        ("skip-worktree", "rm -r src", True),
        ("skip-worktree", "git reset --hard", False),
    ],
)
def test_an_edit_that_is_hidden_from_git_is_guarded(shop, flag, command, is_denied):
    shop.outside(f"git update-index --{flag} src/a.py src/b.py; echo mine >> src/b.py")
    said = hears(shop.agent(), command)
    assert (said.startswith("deny"), "src/a.py" in said) == (is_denied, False)


def test_an_agent_may_discard_what_it_has_staged_itself(shop, a):
    a.edit("src/b.py", "1", "2")
    a.bash("git add -A")
    a.edit("src/b.py", "2", "3")
    assert hears(a, "git reset --hard") == ""


@each("has_read", [False, True])
def test_a_script_loses_the_line_that_its_session_has_not_read(shop, a, b, has_read):
    a.edit("src/b.py", "B = 1", "B = 1\nTIMEOUT = 600")
    if has_read:
        b.read("src/b.py")
    scripted(b, "sed -i s/600/45/ src/b.py")
    assert len(shop.ask("lost")["lost"]) == (not has_read)


@each(("code", "gone"), [("rm .env; echo KEY=2 > other", [".env"]), ("mv .env other.env", [])])
def test_a_secret_has_moved_only_if_its_bytes_have(shop, code, gone):
    shop.outside("echo KEY=1 > .env")
    scripted(shop.agent(), code)
    found = archie.flatten(column(shop.ask("lost")["lost"], "gone"))
    assert list(map(os.path.basename, found)) == gone


def test_a_commit_is_stopped_once_after_an_editor_has_dropped_the_agents_line(shop, a):
    a.edit("src/b.py", "B = 1", "B = 1\nC = 2")
    a.edit("src/a.py", "10", "20")
    shop.outside("git show HEAD:src/b.py > src/b.py")
    command = "git add src && git commit -m x"
    assert re.match("deny.*destroyed.*src/b.py.*restore.*repeat the call", hears(a, command))
    assert "destroyed" not in hears(a, command)


@each("tool", ["Edit", "Bash"])
def test_a_write_in_another_worktree_is_warned_of_once(shop, tool):
    shop.shell("git worktree add -q ../tree")
    agent = shop.agent(shop.root / "tree")
    path = str(shop.repo / "src/b.py")
    edit = {"file_path": path, "old_string": "1", "new_string": "2"}
    arguments = edit if tool == "Edit" else {"command": f"echo x > {path}"}
    assert re.match(
        "context.*worktree .*repo, while you work in .*tree", agent.guard(tool, **arguments)
    )
    assert agent.guard(tool, **arguments) == ""


def test_a_warning_that_a_denial_hides_comes_with_the_next_call(shop, b):
    shop.shell("git worktree add -q ../tree")
    b.write("draft.md", "A draft\n")
    agent = shop.agent(shop.root / "tree")
    writing = f"echo x > {shop.repo}/src/b.py"
    assert agent.guard("Bash", command=f"{writing}; rm {shop.repo}/draft.md").startswith("deny")
    assert "while you work in" in agent.guard("Bash", command=writing)


def test_an_edit_tool_may_not_garble_a_file_in_another_encoding(shop, a):
    (shop.repo / "old.txt").write_bytes("café\nx\n".encode("latin-1"))
    shop.shell("git add -A; git commit -qm old")
    assert re.match("(?s)deny.*old.txt is not UTF-8", before_editing(a, "old.txt"))
    assert a.guard("Write", file_path="old.txt", content="caf\ufffd\n").startswith("deny")
    assert a.guard("Write", file_path="old.txt", content="café\n") == ""


@each(
    ("tool", "is_denied"),
    [
        ("jupyter__add_cell", True),
        ("x__frobnicate", True),
        ("x__read_file", False),
        ("archie__plan", False),
    ],
)
def test_a_tool_is_denied_a_protected_file_unless_it_is_known_to_read(shop, a, tool, is_denied):
    shop.save({".archie.json": PROTECT_ALL})
    assert a.guard(f"mcp__{tool}", notebook="src/a.py").startswith("deny") == is_denied


SECRET_NAMES = "prod.env .env-prod .env_local .env~ .envrc secrets.yml terraform.tfvars deploy_key"
SECRET_NAMES += " secret.yaml prod.secrets.yml .dev.vars .flaskenv terraform.tfstate"
KEY_TEXT = (
    f"-----BEGIN OPENSSH PRIVATE KEY-----\n{'b3Bl' * 16}\n-----END OPENSSH PRIVATE KEY-----\n"
)


def kept_names(shop):
    return {copy.parent.name for copy in copies(shop)}


def save_secrets_and_their_lookalikes(shop):
    lookalikes = {"env.ts", "test_env.py", ".env.example", "environment.yml", "keyboard"}
    shop.save({**dict.fromkeys([*SECRET_NAMES.split(), *lookalikes], "A=1\n"), "notes": KEY_TEXT})
    shop.agent().stop()
    return lookalikes


def test_no_secret_is_copied(shop):
    assert save_secrets_and_their_lookalikes(shop) == kept_names(shop)


def test_the_secrets_that_an_earlier_release_has_copied_are_erased(shop, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(archie, "is_never_kept", lambda seen: False)
        lookalikes = save_secrets_and_their_lookalikes(shop)
    assert kept_names(shop) > {"notes", "prod.env"}
    with monkeypatch.context() as interrupted, pytest.raises(ZeroDivisionError):
        interrupted.setattr(archie, "read_copy", lambda seen: 1 / 0)
        archie.erase_secret_copies()
    shop.run("status")
    assert kept_names(shop) == lookalikes


def test_forgetting_a_file_erases_its_copies_under_earlier_names(shop, a):
    a.write("one.txt", "hunter\n")
    a.bash("mv one.txt two.txt")
    a.bash("mv two.txt three.txt")
    a.write("one.txt", "another file\n")
    shop.run("versions", "three.txt", "--forget")
    assert [zlib.decompress(copy.read_bytes()) for copy in copies(shop)] == [b"another file\n"]


# ---- Unfinished work -----------------------------------------------------------------------------


def told_after(agent, command, event="PostToolUseFailure", **outcome):
    return shown_at(agent, event, **tool_call("Bash", {"command": command}), **outcome)[1]


def test_a_failure_may_be_a_busy_agents_and_that_is_said_once_a_turn(shop, a, b):
    b.edit("src/b.py", "1", "missing()")
    assert told_after(a, "ls none", error="Exit code 2") == ""
    said = told_after(a, "pytest", error="Exit code 1")
    assert re.search(f"not be yours: {b.id[:8]}.*src/b.py. Do not fix or revert", said)
    assert told_after(a, "pytest", error="Exit code 1") == ""
    prompt(b)
    b.edit("src/b.py", "missing", "lacking")
    piped = {"tool_response": {"stdout": "src/b.py:1: NameError"}}
    assert "not be yours" in told_after(a, "pytest | tail", "PostToolUse", **piped)


@each("since", ["passed", "stopped"])
def test_a_failure_is_ones_own_if_no_busy_agent_has_changed_anything_since(shop, a, b, since):
    b.edit("src/b.py", "1", "2")
    if since == "passed":
        a.tool("Bash", {"command": "pytest"})
    else:
        b.stop()
    assert told_after(a, "pytest", error="Exit code 1") == ""


def test_a_piped_run_that_fails_is_no_pass(shop, a, b):
    b.edit("src/b.py", "1", "2")
    a.tool("Bash", {"command": "pytest | tail"}, lambda: {"stdout": "1 failed in 1s"})
    assert "not be yours" in told_after(a, "pytest", error="Exit code 1")


def test_with_older_settings_the_next_call_hears_that_a_failure_may_be_anothers(shop, a, b):
    b.edit("src/b.py", "1", "2")
    a.fire("PostToolUseFailure", **tool_call("Bash", {"command": "pytest"}), error="Exit code 1")
    assert "not be yours" in hears(a, "ls")


def test_an_edit_replays_no_file_that_the_others_have_only_seen_clean(shop, a, monkeypatch):
    a.edit("src/b.py", "1", "2")
    shop.shell("git commit -qam two")
    shop.agent()
    replayed = []
    run = archie.Replay.run
    monkeypatch.setattr(archie.Replay, "run", lambda *x: replayed.append(x[0].path) or run(*x))
    swap = {"file_path": "src/b.py", "old_string": "2", "new_string": "3"}
    a.guard("Edit", **swap)
    replayed.clear()  # of the news that it was first told
    a.guard("Edit", **swap)
    assert replayed == []


def test_an_edit_of_a_busy_agents_line_is_warned_of(shop, a, b):
    b.edit("src/a.py", "return 10", "return half_made()")
    edit = functools.partial(a.guard, "Edit", file_path="src/a.py")
    assert edit(old_string="def a()", new_string="def c()") == ""
    assert re.search(
        f"src/a.py:6, which {b.id[:8]}", edit(old_string="half_made()", new_string="1")
    )
    b.stop()
    assert edit(old_string="half_made()", new_string="1") == ""


# ---- Set-ups -------------------------------------------------------------------------------------


@pytest.fixture
def partial_clone(shop, monkeypatch):
    """With 8 recent commits on b.py that it has no blobs of, and a remote that notes each visit."""
    shop.shell("for n in {1..8}; do echo $n >> src/b.py; git commit -qam $n; done")
    shop.shell("git config uploadpack.allowFilter true; mv ../repo ../origin")
    command = ["git", "clone", "-q", "--filter=blob:none", f"file://{shop.root}/origin", shop.repo]
    subprocess.run(command, check=True, cwd=shop.root)
    monkeypatch.chdir(shop.repo)
    shop.shell(f"git config remote.origin.uploadpack 'touch {shop.root}/fetched; git upload-pack'")
    yield shop
    assert not (shop.root / "fetched").exists()


def test_a_partial_clone_is_guarded_without_a_fetch(partial_clone):
    a, b = partial_clone.agent(), partial_clone.agent()
    b.edit("src/b.py", "B = 1", "B = 2")
    a.edit("src/b.py", "8", "9")
    assert hears(a, "git reset --hard").startswith("deny")
    assert authors(partial_clone, "src/b.py", a=a, b=b) == {1: "b", 9: "a"}
    scripted(a, "git reset -q --hard")
    assert partial_clone.ask("restore")["restored"] == ["src/b.py"]


def test_what_a_partial_clone_lacks_is_never_taken_for_absent(partial_clone):
    with pytest.raises(archie.UnfetchedError):
        dict(archie.blobs(str(partial_clone.repo), "HEAD~3", ["src/b.py"]))
    assert dict(archie.blobs(str(partial_clone.repo), "HEAD~3", ["none"])) == {"none": None}


def test_a_diff_that_is_applied_in_reverse_is_a_restore(shop, a, b):
    b.edit("src/b.py", "1", "2")
    assert hears(a, "git diff | git apply -R").startswith("deny")
    assert hears(a, "git diff docs | git apply -R") == ""


def test_a_commit_stays_its_makers_when_another_rebases_it(shop, a, b):
    shop.shell("git switch -qc side; git commit -qm side --allow-empty; git switch -q main")
    b.bash("echo x >> src/b.py; git commit -qam theirs")
    a.bash("git rebase -q side")
    assert f"made by {b.id[:8]}" in hears(a, "git reset --hard HEAD~")


def test_no_signature_is_checked(shop, a, b):
    signer = (
        "#!/bin/sh\necho \"$@\" >> ../signer; cat >/dev/null; echo '\n[GNUPG:] SIG_CREATED ' >&2"
    )
    shop.save({"../gpg": f"{signer}; echo -----BEGIN PGP SIGNATURE-----\n"})
    shop.shell("chmod +x ../gpg; git config gpg.program ../gpg; git config log.showSignature true")
    b.bash("echo x >> src/b.py; git commit -q -S -am signed")
    b.edit("src/a.py", "10", "20")
    assert "made by" in hears(a, "git reset HEAD~1")
    a.bash("git checkout src")
    assert losses(shop) == [["src/a.py"]]
    assert "verify" not in shop.shell("cat ../signer")


@each("command", ["git reset --hard", "git checkout .", "git restore ."])
def test_submodule_recurse_reaches_work_in_a_submodule(shop, a, b, command):
    shop.shell("git -c protocol.file.allow=always submodule add -q ./ sub; git commit -qm sub")
    b.edit("sub/src/b.py", "1", "2")
    assert hears(a, command) == ""
    shop.shell("git config submodule.recurse true")
    assert hears(a, command).startswith("deny")
    assert hears(a, f"{command} --no-recurse-submodules") == ""
    assert hears(a, command.replace("git", "git -c submodule.recurse=no")) == ""


@each("variable", ["GIT_LITERAL_PATHSPECS", "GIT_GLOB_PATHSPECS", "GIT_ICASE_PATHSPECS"])
def test_the_users_pathspec_variables_change_no_answer(dirty, a, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    for command in ("git reset --hard", "rm src/b.py"):
        assert hears(a, command).startswith("deny")


def test_conflicts_are_found_where_bare_repositories_are_unsafe(shop):
    shop.shell("git config --global safe.bareRepository explicit; git worktree add -q ../tree")
    shop.shell("for d in . ../tree; do echo $d > $d/src/b.py; git -C $d commit -qam x; done")
    assert shop.exit_code("conflicts", "--exit-code") == 1


def test_a_git_that_fails_has_not_found_nothing(shop):
    shop.shell("git worktree add -q ../tree; git commit -q --allow-empty -m x")
    shop.shell("rm -f $(git rev-parse HEAD | sed 's,..,.git/objects/&/,')")
    assert "git failed" in shop.refusal("conflicts")


@each(
    "command",
    [
        "git reset --hard HEAD~1",
        "git checkout -B main HEAD~1",
        "git switch -C main HEAD~1",
        "git switch --force-create main old",
        "git rebase --onto HEAD~1 HEAD",
        "git rebase --onto old main main",
        "git update-ref refs/heads/main HEAD~1",
        "git update-ref -m why HEAD old",
        "git switch -q old && git branch -f main old",
        "git switch -q old && git branch -D main",
        "git switch -q --detach old && git branch -D old main",
        "git branch -M old main",
    ],
)
@each("keeps_a_reflog", [True, False])
def test_a_branch_is_judged_by_where_it_would_end_up(shop, a, b, command, keeps_a_reflog):
    shop.shell("git branch old")
    if not keeps_a_reflog:
        shop.shell("git config core.logAllRefUpdates false; rm -r .git/logs")
    b.bash("echo x >> src/b.py; git commit -qam b")
    assert reaches_the_guard(command.rpartition("&& ")[2])
    assert re.match(f"(?s)deny.*made by {b.id[:8]}", hears(a, command))


@each("second", ["git reset HEAD~1", "git reset --hard @^", "git commit --amend -m c"])
def test_a_step_after_a_reset_is_judged_from_where_the_reset_leaves_head(shop, a, b, second):
    b.bash("echo x >> src/b.py; git commit -qam b")
    a.bash("echo x >> src/a.py; git commit -qam a")
    assert hears(a, f"git reset src/a.py && {second}") == ""
    said = hears(a, f"git reset --soft HEAD~1 && {second}")
    assert re.match(f"(?s)deny.*made by {b.id[:8]}", said)


def test_a_reset_to_a_computed_commit_is_judged_though_another_step_follows(at_risk, a):
    assert hears(a, 'git reset --hard "$BASE" && git status').startswith("deny")
    assert hears(a, "git reset --soft $(git merge-base main HEAD) && git log") == ""


def test_a_denial_stands_though_a_later_check_crashes(at_risk, a, monkeypatch):
    monkeypatch.setattr(archie, "branch_moves_of", lambda _: 1 / 0)
    assert hears(a, "git reset --hard HEAD").startswith("deny")
    assert "division by zero" in at_risk.take_log()


def test_branches_that_are_deleted_together_do_not_keep_each_others_commits(shop, a, b):
    b.bash("echo x >> src/b.py; git commit -qam b")
    shop.outside("git branch twin; git switch -q --detach HEAD~")
    assert hears(a, "git branch -D twin") == ""
    assert hears(a, "git branch -D twin main").startswith("deny")


def test_a_branch_that_keeps_anothers_commit_may_move(shop, a, b):
    shop.shell("git branch old")
    b.bash("echo x >> src/b.py; git commit -qam b")
    for command in (
        "git checkout -B main",
        "git rebase --onto old old",
        "git rebase old",
        "git branch -f old main",
        "git branch -D old",
        "git update-ref refs/heads/new HEAD~1",
        "git reset src/b.py",
        "git reset nonsense",
    ):
        assert hears(a, command) == "", command


@each(
    ("setting", "command", "stashes"),
    [
        ("rebase.autoStash", "git rebase main", True),
        ("rebase.autoStash", "git pull --rebase", True),
        ("rebase.autoStash", "git pull", False),
        ("rebase.autoStash", "git rebase --no-autostash main", False),
        ("merge.autoStash", "git merge main", True),
        ("other.autoStash", "git pull --autostash", True),
        ("other.autoStash", "git -c rebase.autostash=1 rebase main", True),
        ("other.autoStash", "git rebase main", False),
    ],
)
def test_an_autostash_is_a_stash(dirty, a, setting, command, stashes):
    dirty.shell(f"git config {setting} true")
    assert bool(re.match("(?s)deny.*would stash", hears(a, command))) == stashes


def test_a_subagent_may_not_pop_its_siblings_stash(shop, a):
    shop.shell("git worktree add -q ../one; git worktree add -q ../two")
    first, second = (a.subagent(shop.root / name) for name in ("one", "two"))
    first.bash("echo x >> src/b.py; git stash -q")
    assert hears(second, "git stash pop").startswith("deny")
    assert hears(first, "git stash pop") == ""


def test_leaving_a_worktree_by_removing_it_is_guarded(shop, a, b):
    shop.shell("git worktree add -q ../tree")
    inside = shop.agent(shop.root / "tree/src")
    b.edit("../tree/src/b.py", "1", "2")
    said = inside.guard("ExitWorktree", action="remove", discard_changes=True)
    assert (said.startswith("deny"), archie.OVERRIDE in said) == (True, False)
    assert inside.guard("ExitWorktree", action="keep") == ""


def test_a_clean_worktree_whose_agent_is_idle_may_be_removed(shop, a):
    shop.shell("git worktree add -q ../tree")
    inside = shop.agent(shop.root / "tree")
    assert re.match("(?s)deny.*is working", hears(a, "git worktree remove ../tree"))
    inside.stop()
    assert re.match("context.*is idle", hears(a, "git worktree remove ../tree"))


def test_powershell_is_recorded_and_guarded(dirty, a, b):
    assert a.guard("PowerShell", command="Remove-Item -Recurse src").startswith("deny")
    a.read("docs/notes.md")
    write = {"command": "Set-Content docs/notes.md x"}
    b.tool("PowerShell", write, lambda: dirty.outside("echo x > docs/notes.md"))
    assert a.blamed()["docs/notes.md"] == ("session", [b.id], "timing")


@each(
    ("harness", "ending", "fields"),
    [
        ("claude", "PermissionDenied", {}),
        ("claude", "PostToolUseFailure", {"is_interrupt": True}),
        ("codex", "Interrupt", {}),
    ],
)
def test_a_call_that_is_refused_or_interrupted_is_over(shop, a, harness, ending, fields):
    a.read("src/b.py")
    other = shop.agent(harness=harness)
    call = tool_call("Bash", {"command": "./generate"})
    other.fire("PreToolUse", **call)
    other.fire(ending, **call, **fields)
    shop.outside("echo x >> src/b.py")
    assert a.blamed() == {"src/b.py": OUTSIDE}
    [row] = [row for row in shop.sessions() if row["session"] == other.id]
    assert (row["tool"], row["state"]) == (
        None,
        "working" if ending == "PermissionDenied" else "idle",
    )


def test_tools_that_only_the_documentation_has_are_recorded(shop, a):
    gemini = Agent(shop, harness="gemini")
    gemini.fire("AfterTool", tool_name="read_many_files", tool_input={"include": ["src/*.py"]})
    typed = {"input": "echo x >> src/b.py{enter}"}
    copilot = Agent(shop)
    copilot_call(copilot, "write_bash", typed, lambda: shop.outside("echo x >> src/b.py"))
    assert gemini.blamed() == {"src/b.py": ("session", [copilot.id], "command")}


def test_cursors_shell_is_matched_and_guarded(world):
    assert "Bash" in world.hooks["PreToolUse"][1]["matcher"].split("|")
    world.agent().edit("src/b.py", "1", "2")

    def reply(command):
        call = {"tool_name": "Shell", "tool_input": {"command": command}, "cwd": str(world.repo)}
        call.update(conversation_id="c1", cursor_version="3", hook_event_name="preToolUse")
        return json.loads(printed(world, call, "PreToolUse", 1))["permission"]

    assert list(map(reply, ["git reset --hard", "git add src/a.py", "ls"])) == [
        "deny",
        "allow",
        "allow",
    ]


def test_doctor_says_what_pasted_settings_lack(shop):
    old = json.loads(
        (SECOND / "settings/claude-plain.json").read_text().replace("@SCRIPT@", str(ARCHIE))
    )
    shop.save({".claude/settings.json": old})
    assert re.search("settings lack.*ExitWorktree.*\n?.*archie install claude", shop.say("doctor"))
    shop.save({".claude/settings.local.json": archie.hook_settings("claude")})
    assert "lack" not in shop.say("doctor")


def test_doctor_notes_pasted_settings_that_give_the_guard_too_little_time(shop):
    old = (THIRD / "settings/claude-plain.json").read_text().replace("@SCRIPT@", str(ARCHIE))
    shop.save({".claude/settings.json": old})
    assert re.search("settings lack.*longer time for a call that discards", shop.say("doctor"))


def test_settling_a_merge_is_no_conflict_with_what_is_merged(shop, a):
    shop.shell("git worktree add -q ../tree")
    shop.shell("for d in . ../tree; do echo $d > $d/src/b.py; git -C $d commit -qam x; done")
    a.bash("git merge tree || true")
    a.read("src/b.py")
    assert a.guard("Write", file_path=str(shop.repo / "src/b.py"), content="both\n") == ""


def test_a_conflict_names_only_those_who_wrote_its_lines(shop, a, b):
    shop.shell("git worktree add -q ../tree; sed -i s/10/30/ ../tree/src/a.py")
    a.edit("src/a.py", "10", "20")
    b.edit("src/a.py", "def a", "def z")
    assert column(shop.ask("conflicts")["conflicts"], "sessions") == [[a.id]]


def test_a_plural_finds_a_name_in_the_singular(shop):
    shop.save({"src/jar.py": "class CookieJar:\n    pass\n"})
    assert shop.ask("gate", "Expire cookies")["likely"][0] == "src/jar.py"


# ---- Other systems -------------------------------------------------------------------------------


@pytest.fixture
def folding(shop):
    """The tests that need a disk which ignores case run under `make folding`."""
    if not (shop.repo / "SRC").exists():
        pytest.skip("this disk tells letter case apart")
    return shop


def names_in(folder):
    return sorted(os.listdir(folder))


@pytest.fixture
def recased(folding):
    """An agent has changed the letter case of a file in which a person has a line."""
    folding.outside("echo mine >> src/b.py")
    agent = folding.agent()
    agent.bash("git mv src/b.py src/B.py")
    agent.stop()
    return agent


def test_undoing_a_change_of_case_keeps_the_file_and_a_persons_line(folding, recased):
    folding.ask("undo", "--last")
    assert names_in(folding.repo / "src") == ["a.py", "b.py"]
    assert text_in(folding, "src/b.py") == "B = 1\nmine\n"


def test_git_follows_a_change_of_case_that_is_undone_and_restored(folding, recased):
    assert "staged" not in folding.say("undo", "--last")
    assert folding.shell("git status -s") == " M src/b.py\n"
    assert "No uncommitted" in folding.say("commit", recased.id, "-m", "x")
    folding.ask("restore")
    assert names_in(folding.repo / "src") == ["B.py", "a.py"]
    assert folding.shell("git status -s") == "RM src/b.py -> src/B.py\n"


def test_a_change_of_case_that_is_undone_keeps_the_files_flag_in_the_index(folding, recased):
    folding.shell("git update-index --assume-unchanged src/B.py")
    folding.ask("undo", "--last")
    assert folding.shell("git ls-files -v src") == "H src/a.py\nh src/b.py\n"


def test_a_change_of_case_stays_if_the_index_is_locked(folding, recased):
    folding.save({".git/index.lock": ""})
    assert "nothing was changed" in folding.refusal("undo", "--last")
    assert names_in(folding.repo / "src") == ["B.py", "a.py"]


def test_a_restore_takes_back_the_undo_of_an_edit_and_a_change_of_case(folding, a):
    a.bash("git mv src/b.py src/B.py; echo z >> src/B.py")
    folding.ask("undo", "--last")
    folding.ask("restore")
    assert text_in(folding, "src/B.py") == "B = 1\nz\n"


def test_committing_a_change_of_case_leaves_one_name(folding, recased):
    folding.ask("commit", recased.id, "-m", "x")
    assert folding.shell("git ls-tree --name-only HEAD:src").split() == ["B.py", "a.py"]
    assert folding.shell("git show HEAD:src/B.py") == "B = 1\n"


@each("name", ["src/b.py", "Src/b.py"])
def test_an_edit_is_the_agents_where_the_disk_and_git_spell_a_folder_differently(folding, name):
    folding.shell("mv src x; mv x Src")
    agent = folding.agent()
    agent.edit(name, "1", "2")
    agent.write("Src/new.py", "new\n")
    assert re.match("deny.*src/b.py.*src/new.py", hears(folding.agent(), "rm -r Src"))
    folding.ask("commit", agent.id, "-m", "x")
    assert folding.shell("git ls-tree --name-only HEAD:src").split() == ["a.py", "b.py", "new.py"]
    assert folding.shell("git status -s") == ""


def test_git_is_given_paths_from_the_root(shop, a, monkeypatch):
    start_git = archie.start_git
    words = []

    def note(folder, *args, **options):
        words.extend(args)
        return start_git(folder, *args, **options)

    monkeypatch.setattr(archie, "start_git", note)
    shop.outside("echo mine >> src/b.py")
    assert hears(a, "rm -r src; git checkout src/*.py").startswith("deny")
    assert [word for word in words if str(shop.repo) in word] == []


@each(
    "command",
    [
        "cp -R tpl/ src",
        "ditto tpl src",
        "trash src",
        "grm -r src",
        "arch -arm64 git reset --hard",
        "arch -arch x86_64 git reset --hard",
        "rm src/*.(py|js)",
        "rm src/*(.)",
        ": > src/*.py",
        "=rm -r src",
    ],
)
def test_a_macs_commands_are_guarded(personal, a, monkeypatch, command):
    personal.save({"tpl/b.py": "template\n"})
    monkeypatch.setattr(sys, "platform", "darwin")
    assert reaches_the_guard(command)
    assert re.match("deny.*src/b.py", hears(a, command))


@each("command", ["(" * 40 + "rm -r src" + ")" * 40, "$(which rm) -r src", "rm !(x)"])
def test_a_risky_command_that_is_not_understood_has_the_dirty_files_kept(personal, a, command):
    hears(a, command.replace("(" * 40, "( " * 40))
    assert kept(personal, "notes.md") == ["My notes\n"]


def on_a_terminal(shop, line):
    """Run a line of shell in a pseudo-terminal. Gives what that showed."""
    primary, secondary = os.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), secondary)
    with subprocess.Popen(["sh", "-c", line], cwd=shop.repo, env=shop.env, **streams):
        os.close(secondary)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(primary, 4096):
                shown += data
    os.close(primary)
    return shown.decode()


WHAT_A_HOOK_SEES = """{
    basename "$0"; echo "$@" | sed 's/[0-9a-f]\\{40\\}//g'; pwd
    env | grep -E '^(GIT_(AUTHOR|ALLOW|EDITOR|OPTIONAL|NO_LAZY|CONFIG_PAR)|LC_ALL)' | sort
    case $0 in *reference-transaction) ;; *)
        for stream in 0 1 2; do [ -t $stream ] && echo terminal $stream; done
        git diff --cached --name-only ;;
    esac
    case $0 in *-msg | *post-commit) cat .git/COMMIT_EDITMSG ;; esac
} 3>&1 >> ../seen"""


@each("cleanup", ["default", "strip", "verbatim"])
def test_hooks_see_what_they_see_under_git_commit(shop, a, cleanup):
    shop.shell(f"git config commit.cleanup {cleanup}")
    a.edit("src/b.py", "1", "2")
    hooks = [*archie.HOOK_NAMES, "reference-transaction"]
    message = shlex.quote("\n\nSubject  \n\n\n# remark\nBody\n")
    seen = []
    for program in ("git commit -a", f"{archie.launcher()} commit {a.id}"):
        for name in hooks:
            set_hook(shop, name, f"echo a warning >&2; {WHAT_A_HOOK_SEES}")
        date = "GIT_AUTHOR_DATE='2026-01-02 03:04:05 +0100'"
        assert "a warning" in on_a_terminal(shop, f"{date} {program} -m {message}")
        told = re.split(r"(?m)^(?=(?:pre|post|commit|reference)[a-z-]+$)", text_in(shop, "../seen"))
        seen.append((set(told), shop.shell("git log -1 --format='%B %ad'")))
        shop.shell("rm .git/hooks/* ../seen .git/COMMIT_EDITMSG; git reset -q HEAD~")
    (by_git, gits_commit), (by_archie, archies_commit) = seen
    assert (by_archie, archies_commit) == (
        {each for each in by_git if "aborted" not in each},
        gits_commit,
    )


@each("hook", ["pre-commit", "reference-transaction"])
def test_a_passing_hooks_warning_is_reported_without_a_terminal(shop, a, hook):
    set_hook(shop, hook, "echo careful >&2")
    a.edit("src/b.py", "1", "2")
    assert ": careful" in shop.say("commit", a.id, "-m", "x")


def test_a_signing_program_can_ask_on_the_terminal(shop, a):
    signature = "-----BEGIN SSH SIGNATURE-----\\nx\\n-----END SSH SIGNATURE-----\\n"
    script = f'[ -t 0 ] || exit 1; for last; do :; done; printf -- "{signature}" > "$last.sig"'
    shop.save({"../sign": f"#!/bin/sh\n{script}"})
    settings = (
        f"commit.gpgSign=true gpg.format=ssh user.signingKey=key gpg.ssh.program={shop.root}/sign"
    )
    shop.shell(
        "chmod +x ../sign; "
        + "; ".join(f"git config {each.replace('=', ' ')}" for each in settings.split())
    )
    if archie.git_version() < [2, 34]:
        pytest.skip("this git cannot sign with SSH")
    a.edit("src/b.py", "1", "2")
    assert "Committed" in on_a_terminal(shop, f"{archie.launcher()} commit {a.id} -m x")
    assert "SSH SIGNATURE" in shop.shell("git cat-file commit HEAD")


def test_commit_hooks_are_found_wherever_gits_settings_are(shop, monkeypatch):
    checkout = archie.checkout_of(str(shop.repo))
    assert not checkout.has_commit_hooks()
    shop.save({"../xdg/git/config": "[core]\nhooksPath = ../hooks\n", "../hooks/pre-commit": ""})
    shop.shell("chmod +x ../hooks/pre-commit")
    monkeypatch.delenv("GIT_CONFIG_GLOBAL", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(shop.root / "xdg"))
    assert checkout.has_commit_hooks()


def test_a_cancelled_call_is_not_started_and_gets_no_reply(shop, a):
    a.edit("src/b.py", "1", "2")
    undo = {"name": "my_changes", "arguments": {"action": "undo"}, "_meta": {"sessionId": a.id}}
    messages = [
        {"id": 1, "method": "tools/call", "params": undo},
        {"method": "notifications/cancelled", "params": {"requestId": 1}},
        {"id": 2, "method": "ping"},
    ]
    shop.save({"../feed": "".join(f"{json.dumps(each)}\n" for each in messages)})
    replies = shop.shell(f"{archie.launcher()} mcp < ../feed").splitlines()
    assert [json.loads(reply)["id"] for reply in replies] == [2]
    assert text_in(shop, "src/b.py") == "B = 2\n"


def test_every_exclusive_lock_is_on_a_descriptor_that_may_write(shop, a, b, monkeypatch):
    flock = archie.fcntl.flock

    def as_on_nfs(file, mode):
        access = archie.fcntl.fcntl(file, archie.fcntl.F_GETFL) & os.O_ACCMODE
        if mode & archie.fcntl.LOCK_EX and access == os.O_RDONLY:
            raise OSError(9, "Bad file descriptor")
        flock(file, mode)

    monkeypatch.setattr(archie.fcntl, "flock", as_on_nfs)
    a.edit("src/b.py", "1", "2")
    a.stop()
    assert hears(b, "git reset --hard").startswith("deny")
    assert shop.ask("commit", a.id, "-m", "x")["files"] == ["src/b.py"]


@each("listed", ["type nfs4 (rw)", "(smbfs, nodev)"])
def test_a_home_on_a_network_disk_is_refused_with_the_remedy(shop, monkeypatch, listed):
    mounts = f"echo 'a on / type ext4 (rw)'; echo 'host:/x on {shop.root} {listed}'"
    shop.save({"../bin/mount": f"#!/bin/sh\n{mounts}\n"})
    shop.shell("chmod +x ../bin/mount")
    monkeypatch.setenv("PATH", str(shop.root / "bin"), prepend=os.pathsep)
    monkeypatch.setenv("ARCHIE_HOME", str(shop.root / "state"))
    assert "set ARCHIE_HOME to a local folder" in shop.refusal("install", "claude", code=1)
    assert "network disk" in shop.say("doctor")


def test_a_process_that_answers_again_and_again_leaves_few_gits_running(shop, a):
    a.edit("src/b.py", "1", "2")
    for _ in range(20):
        assert shop.ask("diff", "--stat")["files"]
    assert archie.ObjectReader.process_count <= 12


def test_numbered_parameters_become_plain_ones():
    assert archie.without_numbered_parameters("?2 ? ?1 ?2") == ("? ? ? ?", [1, 2, 0, 1])


# ---- Notices -------------------------------------------------------------------------------------


def test_moved_files_fold_into_one_notice_given_once(shop, a, b):
    shop.save({f"m/{number}.py": "" for number in range(30)})
    a.bash("cat m/*.py")
    b.bash("echo x | tee m/*.py")
    said = a.prompted()
    assert "30 files" in said
    assert b.id[:8] in said
    assert len(said) < 400
    assert a.prompted() == ""
    b.write("m/1.py", "again")
    assert "m/1.py" in before_editing(a)
    b.write("m/1.py", "and again")
    assert a.prompted() == ""
    a.read("m/1.py")
    b.write("m/1.py", "once more")
    assert "m/1.py" in a.prompted()


def test_a_notice_waits_for_its_suspect(shop, a, b):
    call = tool_call("Bash", {"command": "make"})
    a.read("src/a.py")
    b.fire("PreToolUse", **call)
    shop.save({"src/a.py": "x"})
    assert a.prompted() == ""
    b.fire("PostToolUse", **call)
    assert f"probably by {b.id[:8]}" in a.prompted()


def test_notices_wait_until_a_scan_has_ingested_a_backlog(shop, a, b, backlog, later):
    a.read("src/b.py")
    b.edit("src/b.py", "1", "2")
    for minutes in (0, 0, 2):
        later(minutes)
        assert a.prompted() == ""
    assert backlog == ["scan", "scan"]
    assert "backlog" in shop.take_log()
    shop.ask("scan")
    assert "src/b.py" in a.prompted()


def test_what_the_guard_saw_outlasts_the_agents_next_write(shop, a):
    a.read("src/a.py")
    shop.outside("echo x >> src/a.py")
    assert "src/a.py" in a.prompted()
    a.tool("Bash", {"command": "make"}, lambda: shop.shell("echo y >> src/a.py"))
    assert a.blamed() == {"src/a.py": OUTSIDE}


def test_a_subagent_hears_only_of_what_it_read_itself(a, b):
    a.read("src/b.py")
    b.edit("src/b.py", "1", "2")
    assert before_editing(a.subagent()) == ""
    assert "src/b.py" in before_editing(a)


def test_an_agent_alone_sees_nothing(modelled, a, run_as):
    modelled.save({"build/log": "1", "../elsewhere": "1"})
    run_as(a)
    modelled.lease("--path", "src")
    assert a.guard(event="SessionStart") == ""
    a.bash("cat src/*.py docs/notes.md build/log ../elsewhere")
    a.write("src/b.py", "B =  2\n")
    modelled.save({"src/b.py": "B = 2\n"})  # its formatter hook
    modelled.save({"build/log": "2", "../elsewhere": "2"})  # a watcher
    assert a.prompted() == ""
    a.bash("python3 tools/gen.py; find docs -name '*.md' -delete; git switch -qc topic")
    assert before_editing(a) == ""
    assert hears(a, "git reset --hard") == ""


def test_a_newcomer_hears_who_is_in_its_project(shop, a, b):
    shop.shell("git init -q ../other")
    stranger = shop.agent(shop.root / "other")
    shop.lease("--path", "src", "--agent", "ada")
    said = a.guard(event="SessionStart")
    assert b.id[:8] in said
    assert '"ada"' in said
    assert stranger.id[:8] not in said


def test_a_branch_switch_is_told(a, b):
    assert a.prompted() == ""
    b.bash("git switch -qc other")
    assert f"from main to other, probably by {b.id[:8]}" in a.prompted()
    assert a.prompted() == ""
    b.bash("git switch -q main")
    assert "switched" not in a.guard(event="SessionStart")


def test_a_branch_switch_is_told_under_reftable(shop):
    shutil.rmtree(shop.repo / ".git")
    if subprocess.run(["git", "init", "-qb", "main", "--ref-format=reftable"]).returncode:
        pytest.skip("it takes git 2.45")
    shop.shell("git add -A; git commit -qm start")
    test_a_branch_switch_is_told(shop.agent(), shop.agent())


def test_after_compaction_an_agent_is_reminded_of_its_lease_and_its_company(shop, b, a, run_as):
    run_as(a)
    work = shop.lease("--path", "src")
    successor = compacted(a)
    payload = successor.payload("SessionStart", source="compact")
    [said] = shop.run_hooks(successor, payload, only_guard=True)
    assert f"Your work session {work}" in said
    assert b.id[:8] in said
    assert a.id[:8] not in said


def test_anothers_lease_is_told_once(shop, a):
    shop.lease("--path", "src", "--agent", "ada")
    assert before_editing(a, "docs/notes.md") == ""
    assert '"ada"' in before_editing(a)
    assert before_editing(a) == ""


def test_an_edit_in_another_project_is_not_told(shop, a):
    shop.shell("git init -q ../other")
    shop.agent(shop.root / "other").write("src/a.py", "b")
    assert before_editing(a) == ""


def test_a_sibling_subagents_edit_is_told_once_until_it_leaves(a):
    a.write("src/a.py", "parent")
    writer = a.subagent()
    writer.write("src/a.py", "writer")
    assert before_editing(writer) == ""
    sibling = a.subagent()
    assert f"sibling subagent {writer.extra['agent_id'][:8]}" in before_editing(sibling)
    assert before_editing(sibling) == ""
    writer.fire("SubagentStop")
    assert before_editing(a.subagent()) == ""


def test_pitfalls_come_once_at_an_edit_and_two_at_most(modelled, a):
    for title, *place in [
        ("P1", "--path", "api"),
        ("P2", "--element", "API"),
        ("P3", "--path=**.py"),
    ]:
        modelled.remember(title, f"Mind {title}.", "--kind", "pitfall", *place)
    modelled.remember("N", "Only a note.", "--path", "api")
    assert a.guard("Write", file_path="web/n.js", content="") == ""
    told = [a.guard("Write", file_path="api/handlers/n.py", content="") for _ in range(3)]
    assert [text.count("lesson") for text in told] == [2, 1, 0]
    assert sorted(re.findall(r"Mind (P\d)", "".join(told))) == ["P1", "P2", "P3"]


def test_a_pitfall_reaches_a_session_whose_id_starts_like_its_authors(modelled, run_as):
    author, other = (modelled.agent(id=f"ses_4a1f{end}") for end in ("00aa11", "ffbb22"))
    run_as(author)
    modelled.remember("P", "Mind the gap.", "--kind", "pitfall", "--path", "api")
    assert "Mind the gap" not in author.guard("Write", file_path="api/n.py", content="")
    assert "Mind the gap" in other.guard("Write", file_path="api/m.py", content="")


@each(
    ("prompt", "is_told"),
    [
        ("Please look at this.\nThe partner calls keep failing", True),
        ("Why does the bank refuse calls after a minute?", True),
        ("Add a partner logo to the page", False),
        ("Time the build: it takes a minute, and the bank tests allow no more", False),
        ("Slow down the rate limiting", False),
    ],
)
def test_a_pitfall_comes_at_a_prompt_only_on_a_strong_match(shop, a, prompt, is_told):
    def said():
        return "".join(shop.run_hooks(a, a.payload("UserPromptSubmit", prompt=prompt), True))

    content = "The bank allows 100 calls a minute."
    shop.remember("Partner calls are throttled", content, "--kind", "pitfall")
    shop.remember("Partner logos on the page", "They are blue.")
    assert ("100 calls" in said()) == is_told
    assert said() == ""


def at_a_harmless_command(agent):
    """What the Guard says, if the Doorstep lets it see the call."""
    feed = json.dumps(agent.payload("PreToolUse", **tool_call("Bash", {"command": "ls"}))).encode()
    if archie.needs_no_guard(request_of(agent, "guard", feed)):
        return ""
    return agent.guard("Bash", command="ls")


@pytest.fixture
def doorstep_home(shop, monkeypatch):
    """The Doorstep reads the environment that the process was started with."""
    monkeypatch.setattr(archie, "state_folder", lambda: os.fsencode(shop.state))


def test_a_denied_agent_is_told_when_its_target_is_free(shop, a, run_as, doorstep_home):
    held = shop.lease("--path", "src")
    run_as(a)
    assert shop.lease("--path", "src/a.py", "--exclusive") is None
    assert shop.lease("--path", "src/b.py", "--exclusive") is None
    assert a.prompted() == ""
    shop.ask("lease", "cancel", held)
    assert re.findall(r"\S+(?= is free)", at_a_harmless_command(a)) == ["src/a.py", "src/b.py"]
    assert a.prompted() == ""


@each("exclusive", [True, False])
def test_an_exclusive_holder_is_told_who_else_wrote_there(shop, a, b, run_as, exclusive):
    b.edit("src/a.py", "10", "20")
    run_as(a)
    shop.lease("--path", "src", *["--exclusive"] * exclusive)
    a.bash("echo x > src/own.py")
    b.edit("docs/notes.md", "Notes", "N")
    assert a.prompted() == ""
    b.edit("src/b.py", "1", "2")
    shop.outside("echo x > src/new.py")
    b.stop()
    told = a.prompted()
    assert (f"src/b.py changed by {b.id[:8]}" in told) == exclusive
    assert ("src/new.py changed" in told) == exclusive
    assert not re.search("a.py|own.py", told)
    assert a.prompted() == ""


@each("keeps", [True, False])
@each(
    "command",
    [
        "echo 'import db' >> api/handlers/h.py",
        "echo 'import db' >> api/handlers/h.py && git commit -qam more",
        "sh tools/break.sh",
    ],
)
def test_a_rule_broken_through_the_shell_is_reported_next(modelled, doorstep_home, command, keeps):
    modelled.keeps = keeps
    modelled.save({"tools/break.sh": "echo 'import db' >> api/handlers/h.py"})
    modelled.save({"api/handlers/old.py": "import db\n"})
    modelled.shell("git add -A; git commit -qm old")
    a = modelled.agent()
    b = modelled.agent()
    a.bash("mv api/handlers/old.py api/handlers/older.py")
    assert at_a_harmless_command(a) == ""
    a.bash(command)
    assert b.prompted() == ""
    assert re.search("h.py:2: .critical.*behind a service", at_a_harmless_command(a))
    assert a.prompted() == ""


def test_a_protected_file_counts_when_a_command_changes_it_and_not_when_git_restores_it(shop):
    shop.save({".archie.json": {"rules": [{**PROTECT_ALL["rules"][0], "in": "docs"}]}})
    a = shop.agent()
    shop.outside("git switch -qc more; echo >> docs/notes.md; git commit -qam x; git switch -q -")
    a.bash("git restore --source more docs/notes.md")
    assert "broke a rule" not in a.prompted()
    a.bash("rm docs/notes.md")
    assert "docs/notes.md:1: [critical]" in a.prompted()


# ---- Verdict -------------------------------------------------------------------------------------


def test_a_denial_says_what_and_what_instead(modelled, a):
    (modelled.repo / "link").symlink_to("api/handlers")
    said = a.guard("Edit", **{**FORBIDDEN, "file_path": "link/h.py"})
    assert said.startswith("deny")
    for part in ("handlers/h.py:1", "do not touch", "critical", "behind a service", "ask the user"):
        assert part in said


def test_a_submodule_is_part_of_its_superproject(shop, a, b):
    shop.shell("git clone -q . ../lib; git worktree add -q tree")
    shop.shell("git -c protocol.file.allow=always submodule -q add ../lib lib")
    assert "tree" not in shop.say("model")
    shop.set_rule(protected=True, **{"in": "lib/"})
    assert before_editing(a, "lib/src/a.py").startswith("deny")
    a.read("lib/src/a.py")
    b.tool("Bash", {"command": "make"}, lambda: shop.shell("echo x >> lib/src/a.py"))
    assert a.blamed() == {"lib/src/a.py": ("session", [b.id], "timing")}
    assert before_editing(shop.agent(shop.repo / "lib"), "src/b.py") == ""
    shop.save({"lib/.archie.json": {}})
    assert "deny" not in before_editing(b, "lib/src/a.py")


def test_a_file_is_bound_by_the_rules_of_its_own_checkout(shop, a):
    shop.shell("git worktree add -q tree")
    shop.save({"tree/.archie.json": PROTECT_ALL, "../loose/.archie.json": PROTECT_ALL})
    assert before_editing(a) == ""
    for name in ("tree/src/a.py", "../loose/a.py"):
        assert before_editing(a, name).startswith("deny"), name


def test_only_what_an_edit_adds_counts(modelled, a):
    def replacing(old, new, **options):
        path = "api/handlers/h.py"
        return a.guard("Edit", file_path=path, old_string=old, new_string=new, **options)

    text = "\ufeff#\nfrom db import a\n" + "x = 1\n" * 90 + "# import sqlite3\n"
    modelled.save({"api/handlers/h.py": text.replace("\n", "\r\n")})
    assert replacing("x = 1\n", "x = 2\n", replace_all=True) == ""
    assert replacing("import a", "import a, b") == ""
    assert replacing("#", "") == ""
    assert replacing("no such text", "import sqlite3") == ""
    assert replacing("", "import sqlite3") == ""
    assert "h.py:93" in replacing("#", "", replace_all=True)
    assert "h.py:1:" in replacing("#", "import db")


def test_every_part_of_a_multiple_edit_counts(modelled, a):
    edits = [
        {"old_string": "X", "new_string": "Y"},
        {"old_string": "Y", "new_string": "import db;Y"},
    ]
    assert a.guard("MultiEdit", file_path="api/handlers/h.py", edits=edits).startswith("deny")


def test_rules_apply_to_a_notebooks_code_cells_and_not_to_its_markdown(modelled, a):
    path = "api/handlers/n.ipynb"
    modelled.save({path: {"cells": [{"id": "c", "cell_type": "code", "source": ["x"]}]}})
    edit = {"notebook_path": path, "cell_id": "c", "new_source": "import db"}
    assert a.guard("NotebookEdit", **edit).startswith("deny")
    assert a.guard("NotebookEdit", **edit, edit_mode="insert", cell_type="markdown") == ""
    modelled.save({path: {"cells": [{"id": "c", "cell_type": "markdown", "source": ["x"]}]}})
    assert a.guard("NotebookEdit", **{**edit, "cell_id": "new"}).startswith("deny")
    assert a.guard("NotebookEdit", **edit) == ""
    assert a.guard("NotebookEdit", **edit, edit_mode="insert").startswith("deny")


@each(
    "env, critical, high",
    [
        ({}, "deny", "context"),
        ({"ARCHYL_GUARD_BLOCK": "HIGH"}, "deny", "deny"),
        ({"ARCHIE_GUARD_BLOCK": "off", "ARCHYL_GUARD_BLOCK": "high"}, "context", "context"),
    ],
)
def test_the_environment_sets_which_severities_the_guard_denies(modelled, a, env, critical, high):
    a.env = env
    assert a.guard("Edit", **FORBIDDEN).startswith(critical)
    assert before_editing(a, ".archie.json").startswith(high)


@each(
    "harness, tool, decision",
    [("claude", "Bash", "ask"), ("codex", "Bash", "deny"), ("gemini", "run_shell_command", "deny")],
)
def test_an_override_is_put_to_the_user_where_the_harness_can_ask(dirty, harness, tool, decision):
    said = Agent(dirty, harness=harness).guard(tool, command=f"{archie.OVERRIDE} git checkout .")
    assert said.startswith(decision)


def test_where_nobody_can_be_asked_an_override_passes_what_can_be_given_back(personal):
    codex = Agent(personal, harness="codex")
    assert archie.OVERRIDE in hears(codex, "git clean -f")
    assert re.match("context.*restore_work", hears(codex, f"{archie.OVERRIDE} git clean -f"))
    assert kept(personal, "notes.md") == ["My notes\n"]
    personal.save({"server.key": "x"})
    assert archie.OVERRIDE not in hears(codex, "git clean -f")
    assert hears(codex, f"{archie.OVERRIDE} git clean -f").startswith("deny")


def test_a_warning_that_is_set_to_deny_speaks_of_what_would_happen(personal, a):
    a.env["ARCHIE_GUARD_BLOCK"] = "high"
    assert re.match("deny.*This call would discard", hears(a, "rm notes.md"))


def test_with_a_locked_database_git_goes_ahead_and_rules_hold(modelled, dirty, a, b):
    modelled.run("scan")
    b.fire("Notification")
    with contextlib.closing(sqlite3.connect(modelled.state / "archie.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert re.match("context.*not checked.*locked", hears(a, "git stash"))
        assert a.guard("Edit", **FORBIDDEN).startswith("deny")
    assert "locked by another process" in modelled.take_log()


def test_a_broken_model_lets_calls_through_and_is_told_once_each_time(modelled, a):
    for _ in range(2):
        modelled.save({".archie.json": "{"})
        assert re.match("context.*not being enforced.*bad JSON", a.guard("Edit", **FORBIDDEN))
        assert a.guard("Edit", **FORBIDDEN) == ""
        modelled.save({".archie.json": MODEL})
        assert a.prompted() == ""
    assert "bad JSON" in modelled.take_log()


def test_the_guard_gives_up_within_a_second_when_git_hangs(dirty, a, monkeypatch):
    assert SHIPPED_LIMITS["HANDOVER"] + SHIPPED_LIMITS["GUARD_TIME"] <= 1
    monkeypatch.setattr(archie, "GUARD_TIME", SHIPPED_LIMITS["GUARD_TIME"])
    dirty.save({"../bin/git": "#!/bin/sh\nexec sleep 20\n"})
    (dirty.root / "bin/git").chmod(0o755)
    monkeypatch.setenv("PATH", str(dirty.root / "bin"), prepend=os.pathsep)
    assert re.match("context.*not checked.*out of time", hears(a, "git stash"))
    assert "took too long" in dirty.take_log()


@each("server", [False, True])
def test_a_denied_command_is_no_suspect(world, server):
    if server:
        world.archie("serve", "--detach")
    careless = world.agent()
    editor = world.agent()
    editor.read("docs/notes.md")
    editor.edit("src/b.py", "1", "2")
    assert careless.verdict("git stash") == "denied"
    world.outside("echo x >> docs/notes.md")
    assert editor.blamed() == {"docs/notes.md": OUTSIDE}


# ==== Doors =======================================================================================

# ---- Setup ---------------------------------------------------------------------------------------


def test_printing_settings_writes_nothing(shop):
    hooks = shop.ask("hook", "print", "claude", "--no-guard")["hooks"]
    waited = {event for event, [group] in hooks.items() if not group["hooks"][0].get("async")}
    assert waited == {"SessionStart", "UserPromptSubmit", "Stop", "SessionEnd"}
    assert sorted(os.listdir(shop.root)) == [".gitconfig", "repo"]


def wiring_of(settings):
    """Each event and tool, with the end of the command that runs for it."""
    wiring = set()
    for event, groups in settings["hooks"].items():
        for group in groups:
            [hook] = group["hooks"]
            [ending] = re.findall(r" (?:hook|guard) \w+(?: --serve)?", hook["command"])
            tools = re.findall(r"\w+", group.get("matcher", "any"))
            wiring.update((event, tool, ending) for tool in tools)
    return wiring


@each("harness", WRITE_CALLS)
def test_printed_settings_hook_all_that_the_released_ones_did(shop, harness):
    released = json.loads((RELEASED / f"settings/{harness}-plain.json").read_text())
    assert wiring_of(released) <= wiring_of(shop.ask("hook", "print", harness))
    assert "--serve" not in json.dumps(shop.ask("hook", "print", harness, "--no-server"))


def test_portable_settings_name_no_path_of_this_machine(world):
    world.archie_path = Path(shutil.copy(world.archie_path, world.repo / "tools"))
    settings = world.archie("hook", "print", "claude", "--portable", "--no-server").stdout
    assert str(world.root) not in settings
    assert f"{sys.base_prefix}/" not in settings
    world.hooks = json.loads(settings)["hooks"]
    agent = world.agent()
    assert column(world.ask("status")["sessions"], "session") == [agent.id]
    assert list(world.repo.rglob("__pycache__")) == []


def test_init_keeps_what_is_there_and_is_safe_to_repeat(shop):
    shop.save({"CLAUDE.md": b"Caf\xe9\r\n", ".mcp.json": '\ufeff{"mcpServers": {"other": {}}}'})
    shop.shell("chmod 640 CLAUDE.md; ln -s CLAUDE.md AGENTS.md")
    derived = shop.ask("model")["elements"]
    shop.ask("init")
    assert set(shop.ask("init")["files"].values()) == {"unchanged"}
    assert shop.ask("model")["elements"] == derived
    instructions = shop.repo / "AGENTS.md"
    assert instructions.is_symlink()
    assert instructions.stat().st_mode & 0o777 == 0o640
    assert instructions.read_bytes().startswith(b"Caf\xe9\r\n\r\n<!--")
    assert instructions.read_bytes().count(b"start_work_session") == 1
    assert "other" in json.loads((shop.repo / ".mcp.json").read_text())["mcpServers"]


def test_the_mcp_entry_that_init_writes_answers(shop):
    shop.ask("init")
    entry = json.loads((shop.repo / ".mcp.json").read_text())["mcpServers"]["archie"]
    ping = b'{"id": 1, "method": "ping"}'
    reply = subprocess.check_output([entry["command"], *entry["args"]], input=ping)
    assert json.loads(reply)["result"] == {}


def test_init_writes_nothing_beside_a_broken_file(shop):
    shop.save({".mcp.json": "{"})
    assert ".mcp.json" in shop.refusal("init")
    assert not (shop.repo / ".archie.json").exists()


def test_init_advises_committing_only_what_others_can_use(world):
    advice = world.archie("init").stdout
    assert "Keep .mcp.json out of git" in advice
    assert "Commit .archie.json, CLAUDE.md, AGENTS.md." in advice
    world.archie_path = Path(shutil.copy(ARCHIE, world.repo))
    assert world.ask("init")["local"] == [".mcp.json"]
    world.shell("rm .mcp.json")
    assert "Commit .archie.json, .mcp.json," in world.archie("init").stdout


def test_hooks_outlive_an_upgrade_of_homebrews_python_and_its_removal(world, monkeypatch):
    def brew(version):
        world.shell(f"rm -rf ../brew; mkdir -p ../brew/opt ../brew/Cellar/python/{version}/bin")
        world.shell(f"ln -s {sys.executable} ../brew/Cellar/python/{version}/bin/python3")
        world.shell(f"ln -s ../Cellar/python/{version} ../brew/opt/python")

    brew("3.1")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", f"{world.root}/brew/Cellar/python/3.1/bin/python3")
        patch.setattr(archie, "SCRIPT", str(world.archie_path))
        world.hooks = archie.hook_settings("claude", server=False)["hooks"]
    path = world.env["PATH"]
    brew("3.2")
    world.env["PATH"] = str(Path(shutil.which("sh")).parent)
    assert f"py={world.root}/brew/opt/python/bin/python3;" in json.dumps(world.hooks)
    printed(world, {**PING, "session_id": "upgraded"}, "Notification")
    world.env["PATH"] = path
    world.shell("rm -r ../brew")
    printed(world, {**PING, "session_id": "removed"}, "Notification")
    assert column(world.ask("status", "--all")["sessions"], "session") == ["removed", "upgraded"]


def test_a_library_without_bytecode_of_its_own_is_compiled_once(world):
    """Apple's Python keeps it elsewhere."""
    library = Path(os.__file__).parent
    imitation = world.root / "apple" / library.relative_to(sys.base_prefix)
    imitation.mkdir(parents=True)
    for entry in library.iterdir():
        if entry.name in ("encodings", "json"):
            ignored = shutil.ignore_patterns("__pycache__")
            shutil.copytree(entry, imitation / entry.name, ignore=ignored)
        else:
            (imitation / entry.name).symlink_to(entry)
    [hook] = world.hooks["Notification"][0]["hooks"]
    hook["command"] = hook["command"].replace(" -IS ", " -S ")
    hook["command"] = re.sub(r"(?<=pycache_prefix=)\"[^ ]+", archie.CACHE, hook["command"])
    world.env["PYTHONHOME"] = str(world.root / "apple")
    printed(world, PING, "Notification")
    del world.env["PYTHONHOME"]
    assert list(world.state.glob("cache/**/apple/**/json/decoder.*.pyc"))
    assert not list(imitation.glob("json/__pycache__"))


# ---- Plugins -------------------------------------------------------------------------------------
# The real harnesses install these in .ci/e2e. Here a script stands in for Claude Code.

STAND_IN = """#!/bin/sh
echo "$*" >> ~/calls
[ -e ~/broken ] && { echo "It is broken" >&2; exit 1; }
case $2 in install) on=true;; *) on=false;; esac
folder=${CLAUDE_CONFIG_DIR:-~/.claude}
mkdir -p $folder; echo "{\\"enabledPlugins\\": {\\"archie@archie\\": $on}}" > $folder/settings.json
"""


@pytest.fixture
def plugged(world):
    """A world whose only harness is a stand-in, and whose hooks are its plugin's."""
    world.save({"../bin/claude": STAND_IN})
    world.shell("chmod +x ../bin/claude; ln -s $(command -v git mkdir sh bash rm) ../bin")
    world.env["PATH"] = str(world.root / "bin")
    assert world.ask("install")["harnesses"] == [
        {"name": "claude", "state": "installed", "next": "Start a new session."}
    ]
    world.pasted = world.hooks
    world.hooks = plugin_hooks(world)
    yield world


def plugin_hooks(world):
    return json.loads((world.state / "plugin/claude/hooks/hooks.json").read_text())["hooks"]


def test_install_gives_a_command_that_advice_uses_and_uninstall_removes(plugged):
    launcher = plugged.home / ".local/bin/archie"
    assert "not on your PATH" in plugged.archie("install").stdout
    plugged.env["PATH"] += f":{launcher.parent}"
    assert "command is ready" in plugged.archie("install").stdout
    a, b = plugged.agent(), plugged.agent()
    a.edit("src/a.py", "10", "20")
    b.edit("src/a.py", "def a", "def c")
    plugged.shell(re.search("`(archie undo .*?)`", hears(a, "git checkout src/a.py"))[1])
    assert "return 10" in text_in(plugged, "src/a.py")
    plugged.shell("archie uninstall")
    assert not launcher.exists()


def test_uninstall_names_pasted_settings_that_ran_the_plugins_copy(plugged):
    own = plugged.archie("hook", "print", "claude").stdout
    of_the_copy = plugged.shell("~/.local/bin/archie hook print claude")
    plugged.save({".claude/settings.json": own, ".claude/settings.local.json": of_the_copy})
    plugged.save({"../home/.gemini/settings.json": "{"})
    said = plugged.archie("uninstall").stdout
    assert f"The hooks in {plugged.repo}/.claude/settings.local.json ran the removed copy" in said


def test_the_command_is_missed_by_doctor_and_removed_whatever_the_homes_name(plugged):
    launcher = plugged.home / ".local/bin/archie"
    plugged.archie("uninstall")
    plugged.env["ARCHIE_HOME"] = str(plugged.root / "it's")
    plugged.archie("install")
    launcher.unlink()
    plugged.shell(
        re.search(r"(?s)no `archie` command.*?`(.*?)`", plugged.archie("doctor").stdout)[1]
    )
    assert launcher.exists()
    plugged.archie("uninstall")
    assert not launcher.exists()


def test_an_upgrade_says_which_options_it_has_dropped(plugged):
    assert "It had" not in plugged.archie("install", "--no-keep").stdout
    assert "It had --no-keep, and no longer" in plugged.archie("install").stdout
    assert "It had" not in plugged.archie("install").stdout


def test_anothers_archie_command_is_never_replaced_or_removed(plugged):
    launcher = plugged.home / ".local/bin/archie"
    launcher.write_text("#!/bin/sh\n")
    assert "left as it is" in plugged.archie("install").stdout
    plugged.archie("uninstall")
    assert launcher.read_text() == "#!/bin/sh\n"


def test_a_plugin_records_and_guards_from_a_copy_in_the_home_that_it_lies_in(plugged):
    calls = (plugged.home / "calls").read_text()
    assert calls == f"plugin install archie --marketplace {plugged.state}/plugin/claude\n"
    assert str(plugged.archie_path) not in json.dumps(plugged.hooks)
    plugged.save({".archie.json": PROTECT_ALL})
    plugged.env["HOME"] = str(plugged.root)
    agent = plugged.agent()
    assert not agent.write("n.py", "")
    plugged.env["HOME"] = str(plugged.home)
    assert column(plugged.ask("status")["sessions"], "session") == [agent.id]


def test_installing_again_upgrades_and_uninstalling_leaves_the_state(plugged):
    plugged.ask("memory", "add", "Kept", "It stays.")
    copy = plugged.state / "plugin/archie.py"
    copy.write_text('VERSION = "0.0.1"')
    assert "outdated" in plugged.archie("doctor").stdout
    said = plugged.archie("install", "Claude", "--no-guard", "--no-keep").stdout
    assert re.search("(?s)upgraded.*No versions", said)
    assert copy.read_bytes() == plugged.archie_path.read_bytes()
    assert not re.search(" guard |--keep", json.dumps(plugin_hooks(plugged)))
    copy.write_text('VERSION = "99.0"')
    assert "a newer Archie" in plugged.archie("install").stderr
    assert column(plugged.ask("uninstall")["harnesses"], "state") == ["removed"]
    assert not copy.parent.exists()
    assert len(plugged.ask("memory", "list")["memories"]) == 1
    assert printed(plugged, PING) == ""  # a session that is still running


def test_a_harness_that_fails_or_is_missing_is_named(plugged):
    plugged.save({"../home/broken": ""})
    for command, cause in [("uninstall", "It is broken"), ("install codex", "not on the PATH")]:
        done = plugged.archie(*command.split())
        assert done.returncode == 2
        assert cause in done.stderr
    assert os.listdir(plugged.state / "plugin/claude")
    assert not (plugged.state / "plugin/codex").exists()


def test_doctor_sees_a_plugin_wherever_the_settings_are(plugged):
    plugged.env["CLAUDE_CONFIG_DIR"] = str(plugged.root / "elsewhere")
    assert "no harness is wired" in plugged.archie("doctor").stdout
    plugged.ask("install")
    assert plugged.ask("doctor")["ok"]
    assert f"still in {plugged.home}/.claude" in plugged.archie("uninstall").stdout
    del plugged.env["CLAUDE_CONFIG_DIR"]
    assert plugged.ask("doctor")["ok"]
    plugged.shell(f"rm {plugged.state}/plugin/archie.py")
    assert "plugin is not in" in plugged.archie("doctor").stdout


def test_with_a_plugin_and_pasted_settings_all_counts_once_and_is_said_once(plugged):
    plugged.hooks = {name: plugged.pasted[name] + plugged.hooks[name] for name in plugged.hooks}
    plugged.agent()
    agent = plugged.agent()
    agent.fire("UserPromptSubmit", prompt="Work on the parser.")
    agent.write(".archie.json", "{}")
    assert len(agent.told) == 2
    assert plugged.ask("status")["sessions"][0]["events"] == 5


def test_a_server_that_starts_in_a_plugins_folder_works_for_its_sessions_project(
    shop, a, monkeypatch
):
    def start(session):
        call = {"name": "start_work_session", "arguments": {"task": "x"}}
        return rpc("tools/call", **call, _meta={"sessionId": session})["result"]

    shop.save({"../cache/skills/archie/SKILL.md": ""})
    monkeypatch.chdir(shop.root / "cache")
    assert "trust them" in start("unheard")["content"][0]["text"]
    assert not start(a.id)["isError"]
    monkeypatch.chdir(shop.repo)
    assert column(shop.ask("lease", "list")["sessions"], "linked") == [a.id]


# ---- Demo ----------------------------------------------------------------------------------------


def test_the_demo_tells_its_story_and_leaves_nothing(home, script):
    env = {**os.environ, "TMPDIR": str(home)}
    story = subprocess.check_output([sys.executable, script, "demo"], env=env, text=True)
    assert re.search("billing/invoice.py .* by b0b00000, with an edit", story)
    assert re.search("db/schema.py .* outside", story)
    assert "Gate: deny" in story
    assert story.count("Archie stopped this call") == 2
    assert os.listdir(home) == []


# ---- Server --------------------------------------------------------------------------------------


def test_of_servers_that_start_together_one_serves(world):
    command = command_line(world.archie_path, "serve")
    options = {"env": world.env, "stdout": subprocess.PIPE, "text": True}
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(4):
            server = stack.enter_context(subprocess.Popen(command, **options))
            stack.callback(server.terminate)
            servers.append(server)
        said = "".join(server.stdout.readline() for server in servers)
        assert said.count("Listening") == 1
        assert said.count("already running") == 3
        assert world.archie("serve", "--detach").returncode == 0
        assert world.archie("serve", "--stop").stdout == "Stopped.\n"
        assert world.archie("serve", "--stop").stdout == "No server was running.\n"


def test_stalled_clients_hold_nobody_up(world):
    world.archie("scan")
    world.archie("serve", "--detach")
    with contextlib.ExitStack() as stack:
        for _ in range(5):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.connect(str(world.state / "archie.sock"))
        printed(world, PING)
    assert not (world.state / "spool/s1.jsonl").exists()
    assert column(world.ask("status")["sessions"], "events") == [1]


def test_the_server_takes_its_settings_from_each_hook(world):
    world.save({".archie.json": PROTECT_ALL})
    world.archie("serve", "--detach")
    agent = Agent(world)
    agent.env = {"ARCHIE_GUARD_BLOCK": "off", "TMUX_PANE": "%7"}
    assert agent.write("new.py", "")
    assert column(world.ask("status")["sessions"], "pane") == ["%7"]
    assert not Agent(world).write("new.py", "")
    assert exposed(world.state) == []


def test_with_the_server_a_private_file_comes_back_private(world):
    world.shell("chmod 600 src/b.py")
    world.archie("serve", "--detach")
    agent = world.agent()
    agent.bash("rm -r src")
    agent.stop()
    assert world.archie("undo", agent.id).returncode == 0
    assert world.shell("stat -c %a src/a.py src/b.py") == "644\n600\n"


def test_a_long_home_still_spools(world):
    world.env["ARCHIE_HOME"] = str(world.home / ("x" * 120))
    assert "too long" in world.archie("serve", "--detach").stderr
    printed(world, PING)
    assert world.ask("scan")["ingested"] == 1


def test_a_server_whose_file_has_changed_answers_nobody_and_leaves(home, script):
    copy = Path(shutil.copy(script, home))
    with World(copy, server=True, steady=True) as world:
        copy.write_text(copy.read_text() + "# updated\n")
        printed(world, PING)
        assert (world.state / "spool/s1.jsonl").exists()
        wait_for(lambda: not (world.state / "archie.sock").exists(), "the server to leave")


def test_stopping_the_server_signals_nobody(world, process):
    """From another pid namespace, the id in the lock is some other process's."""
    world.archie("serve", "--detach")
    (world.state / "serve.lock").write_text(f"{process.pid} {archie.VERSION}")
    assert world.archie("serve", "--stop").stdout == "Stopped.\n"
    assert process.poll() is None


def test_a_newer_copy_replaces_an_older_server(world):
    newer = world.root / "archie.py"
    source = world.archie_path.read_text()
    newer.write_text(source.replace(f'VERSION = "{archie.VERSION}"', 'VERSION = "99.0.0"'))
    world.archie("serve", "--detach")
    subprocess.run([sys.executable, newer, "serve", "--detach"], env=world.env, check=True)
    assert "a newer Archie (99.0.0) is serving" in world.archie("serve", "--detach").stderr
    printed(world, PING)
    assert (world.state / "spool/s1.jsonl").exists()


def test_a_command_leaves_no_write_ahead_log_behind(world):
    world.agent().edit("src/b.py", "1", "2")
    assert world.ask("diff")["files"] == ["src/b.py"]
    assert [path.name for path in world.state.glob("archie.db*")] == ["archie.db"]


def test_the_server_starts_from_bytecode_that_only_its_user_can_read(shop):
    shop.run("serve", "--detach")
    shop.run("serve", "--stop")
    assert list(shop.state.glob("cache/Console/**/archie.*.pyc"))
    assert exposed(shop.state / "cache") == []


# ---- Doctor --------------------------------------------------------------------------------------


def failures(shop):
    """What `doctor` finds wrong. Each failure must have a remedy."""
    code, text = shop.run("doctor", "--json")
    failed = [check for check in json.loads(text)["checks"] if check["level"] == "FAIL"]
    assert code == (1 if failed else 0)
    assert all(column(failed, "remedy"))
    return " ".join(column(failed, "found"))


def test_doctor_is_content_once_harnesses_are_wired(shop):
    assert "no harness is wired" in failures(shop)
    shop.save({".claude/settings.json": shop.ask("hook", "print", "claude")})
    shop.save({".codex/hooks.json": shop.ask("hook", "print", "codex")})
    shop.save({"../.gemini/settings.json": shop.ask("hook", "print", "gemini")})
    assert failures(shop) == ""
    assert shop.say("doctor").count("is wired") == 3


def test_doctor_finds_faults_in_settings(shop):
    codex = json.dumps(shop.ask("hook", "print", "codex"))
    shop.save({".codex/hooks.json": codex.replace("archie.py", "gone/archie.py")})
    assert re.search("Codex.*gone/archie.py", failures(shop))
    shop.save({".codex/hooks.json": codex.replace(archie.stable_python_path(), "/no/python")})
    assert re.search("Codex.*/no/python", failures(shop))
    shop.save({".gemini/settings.json": "// a comment\n" + codex})
    assert "~/repo/.gemini/settings.json has the settings of another harness" in failures(shop)


def test_doctor_finds_an_mcp_entry_whose_file_has_gone(shop):
    shop.ask("init")
    assert ".mcp.json" not in failures(shop)
    shop.shell("sed -i s,/archie.py,/gone/archie.py, .mcp.json")
    assert re.search(".mcp.json names .*gone/archie.py", failures(shop))


def test_doctor_finds_a_broken_model_and_swallowed_errors(shop):
    shop.save({".archie.json": "{"})
    assert "bad JSON" in failures(shop)
    archie.log("hook", "a cause")
    assert "a cause" in shop.say("doctor")
    shop.take_log()


def test_doctor_says_why_nothing_is_recorded(shop, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert "cannot be written (No space left on device), so nothing is recorded" in failures(shop)


# ---- MCP -----------------------------------------------------------------------------------------


def test_the_mcp_handshake_agrees_on_a_version_and_unknown_requests_are_errors():
    assert rpc("server/discover")["error"]["code"] == -32601
    assert rpc("tools/call", name="nonesuch")["error"]["code"] == -32602
    for asked, offered in (("2025-06-18", "2025-06-18"), ([], "2025-11-25")):
        assert rpc("initialize", protocolVersion=asked)["result"]["protocolVersion"] == offered


def test_the_tool_list_is_small():
    reply = rpc("tools/list")
    assert len(reply["result"]["tools"]) <= 16
    assert len(json.dumps(reply)) < 10_000


def test_the_mcp_server_outlives_bad_messages():
    oversized = json.dumps({"id": 1, "method": "ping", "padding": "x" * (5 << 20)})
    notification = '{"method": "notifications/initialized"}'
    lines = ["{", "3", oversized, notification, '{"id": 1}', '{"id": 2, "method": "ping"}']
    command = [sys.executable, ARCHIE, "mcp"]
    output = subprocess.check_output(command, input="\n".join(lines), text=True)
    *errors, pong = map(json.loads, output.splitlines())
    assert [reply["error"]["code"] for reply in errors] == [-32700, -32600, -32600, -32600]
    assert pong == {"jsonrpc": "2.0", "id": 2, "result": {}}


@each(
    "arguments, said",
    [
        ({}, "missing argument: task"),
        ({"task": 3}, "task must be a string"),
        ({"task": "x", "paths": "a"}, "array of strings"),
        ({"task": "x", "paths": [1]}, "array of strings"),
        ({"task": "x", "path": []}, "did you mean paths"),
    ],
)
def test_a_bad_argument_is_a_tool_error(shop, arguments, said):
    assert re.match(f"Error: .*{said}", use("start_work_session", projectId=7, **arguments))


def test_the_tools_that_report_on_sessions(a, b, run_as):
    a.read("src/b.py")
    b.bash("echo run_id=4711 | tee src/b.py")
    run_as(a)
    assert b.id[:8] in use("agent_status")
    assert b.id[:8] not in use("agent_status", sessionId=a.id[:8])
    assert "src/b.py" in use("session_drift")
    assert "src/b.py" not in use("session_drift", sessionId=b.id)
    assert "4711" not in use("session_anchors")
    assert "4711" in use("session_anchors", sessionId=b.id)


def test_the_tools_that_report_on_the_model(modelled):
    modelled.save({"api/handlers/h.py": "import db"})
    assert "Checkout pages" in use("get_architecture")
    assert "Checkout pages" not in use("get_architecture", task="Tune the database")
    assert "# 1. Database" in use("plan_work", task="Tune the database")
    assert "Web" in use("impact_of", element="API")
    assert "h.py:1" in use("check_conformance")
    assert "0 violations" in use("check_conformance", paths=["db"])


def test_the_tools_that_declare_work(modelled):
    use("start_work_session", task="x", agentName="ada", elements=["Web"], paths=["docs"])
    [work] = modelled.ask("lease", "list")["sessions"]
    assert work["agent"] == "ada"
    assert work["leased"] == ["Web", "docs"]
    assert "deny" in use("start_work_session", task="x", paths=["docs"], exclusive=True)
    assert "active" in use("heartbeat_work_session", sessionId=work["session"])

    modelled.save({"billing/b.py": ""})
    notes = {"summary": "Done", "decisions": ["No frames"], "followUps": ["Test it"]}
    use("finish_work_session", sessionId=work["session"], createChangeRequest=True, **notes)
    titles = column(modelled.ask("memory", "list")["memories"], "title")
    assert sorted(titles) == ["Decision: No frames", "Finished: x", "Follow-up: Test it"]
    assert len(modelled.ask("changes", "list")["changes"]) == 1
    assert "ada" not in use("list_work_sessions")
    assert "ada" in use("list_work_sessions", activeOnly=False)


def test_the_tools_that_remember(modelled, later):
    use("remember", title="Port", content="It is 80.")
    use("remember", title="Port", content="81.", element="API", kind="pitfall", supersedes="Port")
    later(DAY)
    use("confirm_memory", memory="Port")
    [memory] = modelled.ask("memory", "list")["memories"]
    assert {"content": "81.", "element": "API", "kind": "pitfall"}.items() <= memory.items()
    assert memory["confirmed"] > memory["created"]
    assert "81." in use("recall", query="port")


def test_a_tool_works_for_its_caller_in_its_callers_worktree(shop):
    shop.shell("git worktree add -q ../tree; mkdir ../tree/billing; touch ../tree/billing/b.py")
    caller = shop.agent(shop.root / "tree", harness="codex")
    call = {"name": "start_work_session", "arguments": {"task": "Fix billing"}}
    rpc("tools/call", **call, _meta={"sessionId": caller.id})
    [work] = shop.ask("lease", "list")["sessions"]
    assert work["linked"] == caller.id
    assert work["leased"] == ["billing"]


def test_a_bad_proposal_leaves_the_work_session_open(modelled):
    def propose(*changes):
        return use("finish_work_session", sessionId=work, summary="x", modelChanges=changes)

    work = modelled.lease("--element", "API")
    assert "unknown parent" in propose({"name": "Queue", "parent": "Nope"})
    said = propose({"name": "Queue"}, {"name": "Database", "remove": True})
    modelled.ask("changes", "merge", re.search(r"c-\w+", said)[0])
    assert uses_in(modelled) == {"API": [], "Handlers": [], "Web": ["API"], "Queue": []}


def test_the_stateless_revision_needs_no_handshake(shop):
    def ask(method, version="2026-07-28", **params):
        return rpc(method, _meta={"io.modelcontextprotocol/protocolVersion": version}, **params)

    assert "2026-07-28" in ask("server/discover")["result"]["supportedVersions"]
    assert ask("tools/list")["result"].keys() >= {"tools", "ttlMs", "cacheScope", "resultType"}
    assert ask("tools/call", name="agent_status")["result"]["resultType"] == "complete"
    refusal = ask("tools/list", "2099-01-01")["error"]
    assert (refusal["code"], refusal["data"]["requested"]) == (-32022, "2099-01-01")


def test_the_server_from_mcp_json_offers_no_tools_beside_the_plugins(shop):
    archie.place_plugin_copy()
    shop.save({"../.claude/settings.json": {"enabledPlugins": {"archie@archie": True}}})
    request = json.dumps({"id": 1, "method": "tools/list"}) + "\n"
    options = {"env": {**shop.env, "CLAUDECODE": "1"}, "text": True}
    pasted = [sys.executable, ARCHIE, "mcp"]

    def tools_of(reply):
        return len(json.loads(reply)["result"]["tools"])

    plugin = [sys.executable, shop.state / "plugin/start.py", "mcp"]
    with subprocess.Popen(plugin, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as own:
        print(request, file=own.stdin, flush=True)
        assert tools_of(own.stdout.readline()) == 16
        assert tools_of(subprocess.check_output(pasted, input=request, **options)) == 0
    assert tools_of(subprocess.check_output(pasted, input=request, **options)) == 16


# ---- Console -------------------------------------------------------------------------------------


def test_the_console_wants_its_token_and_its_host(fetch):
    assert fetch("/").status == 403
    assert fetch("/state?token=%C3%A9").status == 403
    assert fetch("/?TOKEN", Host="other.example").status == 403
    assert fetch("/?TOKEN", "POST").status == 501
    assert fetch("/other?TOKEN").status == 404
    page = fetch("/?TOKEN")
    assert page.status == 200
    assert "http" not in page.text
    assert "default-src 'none'" in page.getheader("Content-Security-Policy")


def test_the_console_shows_who_is_where(modelled, fetch):
    for agent in ("ada", "bob"):
        modelled.lease("--path", "api/handlers/h.py", "--agent", agent)
    state = json.loads(fetch("/state?TOKEN&element=Handlers").text)
    assert state["marks"] == {"Handlers": ["ada", "bob"]}
    assert len(state["conflicts"]) == 1
    assert state["details"]["owners"] == ["@backend"]


def test_the_console_shows_no_agent_in_conflict_with_itself(shop, a, b, run_as, fetch):
    run_as(a)
    shop.lease("--path", "src")
    shop.lease("--path", "src")
    a.bash("cat src/*.py")
    a.write("src/a.py", "A")
    b.write("src/b.py", "B")
    state = json.loads(fetch("/state?TOKEN").text)
    assert state["conflicts"] == []
    assert [column(each["moved"], "path") for each in state["agents"]] == [["src/b.py"], []]
    assert column(state["agents"], "written") == [["src/a.py"], ["src/b.py"]]


def test_the_console_keeps_its_address_unless_that_is_taken(world):
    with running_console(world) as (_, first), running_console(world) as (_, second):
        assert first != second
    with running_console(world) as (_, again):
        assert again == first
    assert (world.state / "console").stat().st_mode & 0o777 == 0o600


def test_an_elements_details_drop_nothing_and_inherit_alike(modelled, fetch):
    for number in range(12):
        modelled.save({f"adr/{number}.md": f"# Keep API rule {number}\n"})
        modelled.remember(f"Fact {number}", "x" * 900 + str(number), "--element", "API")
    modelled.set_rule(forbid_pattern="x", **{"in": ["API"]})
    details = json.loads(fetch("/state?TOKEN&element=Handlers").text)["details"]
    sources = [column(details[kind], "source") for kind in ("rules", "decisions", "memories")]
    assert sources == [["from API"], ["from API"] * 12, ["from API"] * 12]
    assert len(details["memories"][0]["text"]) > 900


def test_only_where_leases_conflict_is_contested(modelled, fetch):
    modelled.lease("--element", "API", "--element", "Web")
    modelled.lease("--path", "api/handlers/h.py", "--element", "Database")
    state = json.loads(fetch("/state?TOKEN").text)
    assert state["contested"] == ["Handlers"]
    assert "holds a lease on API" in state["unlinked"][1]["reasons"][0]


def test_the_consoles_commands_work_from_anywhere(shop, a, fetch):
    a.write("n/new.py", "N = 1\n")
    shop.ask("lease", "finish", shop.lease(), "--summary", "x", "--change-request")
    shop.outside("rm n/new.py")
    a.stop()
    [loss] = json.loads(fetch("/trouble?TOKEN").text)["losses"]
    [change] = json.loads(fetch("/state?TOKEN").text)["changes"]
    assert f"archie changes merge {change['id']}" in shop.say("changes", "show", change["id"])
    shop.shell(f"cd /; {loss['restore']}; cd /; {change['merge']}")
    assert shop.shell("cat n/new.py; ls .archie.json") == "N = 1\n.archie.json\n"


def test_the_console_replays_only_the_files_that_have_changed(shop, a, b, monkeypatch):
    monkeypatch.setattr(archie, "cpu_time", float)  # so that no answer has to rest
    console = archie.Console(archie.here(), "")

    def work():
        cards = console.work({"project": ""})["work"]
        return {card["session"]: (card["files"], card["added"]) for card in cards}

    a.edit("src/a.py", "10", "20")
    b.edit("src/b.py", "1", "2")
    time.sleep(0.03)
    console.state({"project": "", "element": ""})
    assert work() == {a.id: (["src/a.py"], 1), b.id: (["src/b.py"], 1)}
    replayed = []
    run = archie.Replay.run
    monkeypatch.setattr(archie.Replay, "run", lambda *x: replayed.append(x[0].path) or run(*x))
    b.edit("src/b.py", "2", "2\nC = 3")
    console.state({"project": "", "element": ""})
    assert work() == {a.id: (["src/a.py"], 1), b.id: (["src/b.py"], 2)}
    assert replayed == [str(shop.repo / "src/b.py")]
    shop.run("commit", a.id, "-m", "x")
    assert list(work()) == [b.id]


@pytest.fixture
def polled(shop, monkeypatch):
    """The work that a console lists, a given number of seconds after it was first asked."""
    console = archie.Console(archie.here(), "")
    clock = itertools.count(0, 0.01)
    monkeypatch.setattr(archie, "cpu_time", lambda: next(clock))

    def ask(seconds):
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: 3000.0 + seconds)
            console.state({"project": "", "element": ""})
            return console.work({"project": ""})["work"]

    return ask


@each("end", ["SessionEnd", "death"])
def test_the_console_sees_the_end_of_a_session_that_lasted_one_poll(shop, polled, process, end):
    polled(0)
    agent = shop.agent(pid=process.pid)
    agent.edit("src/b.py", "1", "2")
    polled(1.9)
    if end == "death":
        process.communicate()
    else:
        agent.fire(end)
    assert column(polled(10), "has_ended") == [True]


def test_the_console_sees_a_file_go_that_lasted_one_poll(shop, a, polled):
    polled(0)
    shop.save({"brief.md": "x\n"})
    a.read("src/a.py")
    assert column(polled(1), "files") == [["brief.md"]]
    (shop.repo / "brief.md").unlink()
    assert polled(10) == []


def test_the_offered_commit_is_named_after_a_prompt_that_changed_something(shop, a, polled):
    a.edit("src/b.py", "1", "2")
    prompt(a, "What time is it?")
    assert "Work on the parser" in archie.review_of(archie.current_store(), polled(0)[0])["commit"]


def reviews(shop):
    """Each card of uncommitted work, with its review."""
    db = archie.current_store()
    cards = archie.work_list(db, archie.here(), [])["work"]
    return [(card, archie.review_of(db, card)) for card in cards]


def test_work_is_named_after_the_prompt_that_wrote_most_of_it(shop, a):
    prompt(a, "Add refunds")
    a.write("refunds.py", "".join(f"R{number} = 1\n" for number in range(9)))
    prompt(a, "fix the typo")
    a.edit("refunds.py", "R1 ", "R11 ")
    [(card, review)] = reviews(shop)
    assert '"Add refunds"' in card["name"]
    assert review["commit"].endswith("'--message=Add refunds'")
    assert '"Add refunds"' in shop.say("diff", "--all")


def test_each_loss_quotes_the_prompts_that_wrote_and_destroyed_it(shop, a, b):
    for name in ("tides", "moon"):
        prompt(a, f"Write {name}")
        a.write(f"{name}.py", f"{name} = 1\n")
        prompt(b, f"Clear {name}")
        scripted(b, f"rm {name}.py")
    prompt(a, "Something else")
    prompt(b, "Something else")
    cards = archie.loss_cards(archie.current_store(), archie.here())
    quoted = [
        re.findall(r'"(.*?)"', card["files"][0]["authors"][0] + card["doer"]) for card in cards
    ]
    assert quoted == [["Write moon", "Clear moon"], ["Write tides", "Clear tides"]]
    assert all(words in shop.say("lost") for words in archie.flatten(quoted))


def test_work_after_a_stop_is_in_the_row_of_its_turn(shop, a, monkeypatch):
    monkeypatch.setattr(archie, "STRAGGLER", 0)
    a.write("one.py", "1\n")
    a.stop()
    a.write("two.py", "2\n")
    [(_, review)] = reviews(shop)
    [turn] = review["turns"]
    assert (column(turn["files"], "path"), turn["ended"]) == (["one.py", "two.py"], None)


def test_a_card_counts_an_overwritten_line_as_its_commit_does(shop, a, b):
    a.edit("src/b.py", "B = 1", "B = 600")
    scripted(b, "echo B = 45 > src/b.py")
    card, review = next(each for each in reviews(shop) if each[0]["session"] == a.id)
    assert (card["added"], card["removed"]) == (1, 1)
    assert "+B = 600" in review["patch"]
    assert "overwritten on the disk" in " ".join(review["notes"])
    assert "is not here" not in " ".join(review["notes"])


def test_a_review_is_of_one_checkout_and_leads_to_the_others(shop, a):
    shop.shell("git worktree add -q ../tree; git init -q ../other")
    a.write("here.py", "1\n")
    a.subagent(shop.root / "tree").write("there.py", "2\n")
    a.write("../other/far.py", "3\n")
    (_, here), (card, there) = reviews(shop)
    assert "claude, tree," in card["name"]
    files = [column(review["turns"][0]["files"], "path") for review in (here, there)]
    assert files == [["here.py"], ["there.py"]]
    assert column(here["elsewhere"], "root") == [f"{shop.root}/other", f"{shop.root}/tree"]


def test_a_review_says_what_a_turn_needs_and_what_is_in_doubt(shop, a, b):
    a.write("tides.py", "def high():\n    return 1\n")
    b.edit("src/b.py", "B = 1", "from tides import high\nB = high()")
    b.bash("sh ../script.sh", meanwhile=lambda: scripted(a, "[ -e notes.txt ] || ls > notes.txt"))
    (first, _), (second, review) = reviews(shop)
    assert (first["session"], second["after"]) == (a.id, [a.id[:8]])
    assert "would import tides.py" in review["turns"][0]["needs"][0]
    assert review["unsure"] == ["notes.txt"]
    shop.shell(review["with_unsure"]["undo"])
    assert not (shop.repo / "notes.txt").exists()


def test_one_long_file_hides_no_other(shop, a):
    a.write("a.txt", "".join(f"line number {number}\n" for number in range(20_000)))
    a.write("z.txt", "the last\n")
    [(_, review)] = reviews(shop)
    assert re.search(r"(?s)\+line number 9\n.*more lines of this file.*\+the last", review["patch"])


def test_a_conflict_without_lines_is_one_card_that_gives_its_cause(shop):
    shop.shell(
        "printf 'a\\0' > logo; git add logo; git commit -qm logo; git worktree add -q ../tree"
    )
    shop.shell("printf 'b\\0' > logo; git mv src/a.py one.py")
    shop.shell("cd ../tree; printf 'c\\0' > logo; git mv src/a.py two.py")
    assert column(archie.conflict_cards(archie.current_store(), archie.here()), "cause") == [
        "Both sides have changed logo, which git does not merge as text.",
        "One side has renamed src/a.py to one.py, and the other to two.py.",
    ]


def test_a_stopped_merge_is_uncommitted_work(shop, a):
    shop.shell("git checkout -qb topic; echo 2 > src/b.py; git commit -qam 2; git checkout -q main")
    shop.shell("echo 3 > src/b.py; git commit -qam 3; ! git merge -q topic")
    [sentence] = archie.work_list(archie.current_store(), archie.here(), [])["stopped"]
    assert sentence.endswith("has stopped at conflicts in src/b.py.")
    assert shop.say("diff", "--all") == f"{sentence}\n"


def test_a_broken_worktree_hides_no_loss_in_another(shop, a, b):
    shop.shell("git worktree add -q ../tree; : > .git/worktrees/tree/index")
    a.edit("src/b.py", "1", "2")
    scripted(b, "git checkout -q src/b.py")
    archie.current_store()
    trouble = archie.Console(archie.here(), "").trouble({"project": ""})
    assert len(trouble["losses"]) == 1
    assert "index" in trouble["faults"][0]


def test_a_console_outlasts_the_worktree_that_it_was_started_in(shop, a):
    shop.shell("git worktree add -q ../tree")
    console = archie.Console(archie.checkout_of(f"{shop.root}/tree"), "")
    console.state({"project": "", "element": ""})
    shop.shell("git worktree remove ../tree")
    assert column(console.state({"project": "", "element": ""})["agents"], "is_here") == [True]


def test_an_agent_in_a_new_checkout_shows_while_the_console_rests(shop, a, monkeypatch):
    monkeypatch.setattr(archie.Answer, "is_reusable", lambda *_: True)
    console = archie.Console(archie.here(), "")
    console.state({"project": "", "element": ""})
    shop.shell("git worktree add -q ../tree")
    shop.agent(shop.root / "tree")
    agents = console.state({"project": "", "element": ""})["agents"]
    assert column(agents, "is_here") == [True, True]


def test_an_agent_that_begins_in_the_shown_checkout_shows_while_the_console_rests(
    shop, monkeypatch
):
    monkeypatch.setattr(archie.Answer, "is_reusable", lambda *_: True)
    shop.shell("git init -q ../other")
    console = archie.Console(archie.here(), "")
    query = {"project": f"{shop.root}/other", "element": ""}
    console.state(query)
    agent = shop.agent(shop.root / "other")
    assert column(console.state(query)["agents"], "session") == [agent.id]


def test_a_repository_stays_listed_while_it_has_uncommitted_work(shop, later):
    shop.shell("git init -q ../other")
    agent = shop.agent(shop.root / "other")
    agent.write("plan.md", "Plan\n")
    agent.fire("SessionEnd")
    later(2 * DAY)
    archie.current_store()
    console = archie.Console(archie.here(), "")
    console.trouble({"project": ""})
    listed = console.state({"project": "", "element": ""})["projects"]
    assert column(listed, "root") == [str(shop.repo), f"{shop.root}/other"]


def test_a_command_that_is_seen_to_run_has_been_approved(shop, a):
    call = tool_call("Bash", {"command": "sleep 60"})
    a.fire("PreToolUse", **call)
    a.fire("PermissionRequest", **call)
    assert column(shop.sessions(), "state") == ["waiting"]
    with subprocess.Popen(["sleep", "60"]) as command:
        wait_for(lambda: column(shop.sessions(), "state") == ["working"], "the command")
        command.kill()


@each(("running", "state"), [("push", "working"), ("cat-file", "waiting")])
def test_another_git_command_is_not_taken_for_the_approved_one(
    shop, a, monkeypatch, later, running, state
):
    call = tool_call("Bash", {"command": "git push"})
    a.fire("PreToolUse", **call)
    a.fire("PermissionRequest", **call)
    program = archie.RunningProgram(pid=0, started=time.time(), names=["git", running])
    monkeypatch.setattr(archie, "running_programs", lambda _: {a.pid: [program]})
    later(1)
    assert column(shop.sessions(), "state") == [state]


def test_one_overlap_is_one_clash_between_holders_that_are_told_apart(modelled, fetch):
    model = {"elements": [*MODEL["elements"], {"name": "SQL", "paths": ["**/*.sql"]}]}
    modelled.save({".archie.json": model, "db/a.sql": "", "CODEOWNERS": "/web/ @front\n"})
    first, second = (modelled.lease("--path", "api", "--agent", "ada") for _ in range(2))
    modelled.lease("--path", "db", "--agent", "bob")
    state = json.loads(fetch("/state?TOKEN").text)
    holders = [f"ada ({first})", f"ada ({second})"]
    assert state["clashes"] == [{"places": ["api"], "element": "API", "holders": holders}]
    assert (state["marks"]["API"], state["marks"]["SQL"]) == (holders, ["bob"])
    assert column(state["elements"], "all_owners") == [["@backend"], [], [], ["@front"], []]


@each("cost", [0.01, 0.5, 5])
def test_however_slow_an_answer_is_it_takes_a_hundredth_of_a_core(monkeypatch, cost):
    clock = itertools.count(0, cost)
    monkeypatch.setattr(archie, "cpu_time", lambda: next(clock))
    answers = archie.Answers()
    works = itertools.count(1)
    for second in range(10_000):
        monkeypatch.setattr(time, "monotonic", lambda now=second: now)
        answers.get("q", lambda: next(works), news=second)
    assert 0.002 < next(works) * cost / 10_000 < 0.013


def test_a_slow_answer_is_reused_for_a_while_and_news_may_jump_the_queue(monkeypatch):
    clock = itertools.count(0, 0.125)
    monkeypatch.setattr(archie, "cpu_time", lambda: next(clock))
    answers = archie.Answers()
    works = itertools.count(1)
    got = [answers.get("q", lambda: next(works), news) for news in "aabcde"]
    assert got == [1, 1, 2, 3, 3, 3]
    answers.known["q"].rested = 0
    assert answers.get("q", lambda: next(works), "c") == 4


# ---- Command line --------------------------------------------------------------------------------


@each("line", ["nonsense", "status --nope", "scan --prune -1", "hook print vim"])
def test_a_wrong_command_line_gets_one_line(shop, line):
    assert shop.refusal(*line.split()).startswith("archie: ")


@each(("typed", "meant"), [("udno", "undo"), ("lease strat", "lease start"), ("stauts", "status")])
def test_a_misspelt_command_gets_the_nearest(shop, typed, meant):
    assert f"did you mean `archie {meant}`?" in shop.refusal(*typed.split())


def test_the_help_lists_each_command_once_and_each_has_examples(shop):
    commands = [operation.command for operation in archie.OPERATIONS if operation.command]
    listed = re.findall(r"(?m)^  (\w+) ", shop.say("--help"))
    assert sorted(listed) == sorted({"guard", *(command.split()[0] for command in commands)})
    for command in commands:
        assert f"examples:\n  archie {command}" in shop.say(*command.split(), "--help")


@each("example", [each for each in archie.EXAMPLES if each.split()[0] not in ("console", "demo")])
def test_an_example_runs(modelled, script, example):
    """`console` and `demo` have tests of their own, and `install` finds stand-ins."""
    agent = modelled.agent(id="a11ce000")
    for number in range(3):
        agent.write("src/billing.py", f"TOTAL = {number}\n")
        prompt(agent)
    modelled.outside("echo mine > notes.md; git clone -q --bare . ../origin")
    agent.stop()
    scripted(agent, "rm notes.md")
    modelled.shell("git remote add origin ../origin; git fetch -q; touch memory.jsonl")
    modelled.remember("Partner calls are throttled", "100 a minute.")
    ids = {"l-3f2a": modelled.ask("status")["lost"][0], "10:40": "0s"}
    ids["c-1a2b"] = request_change(modelled)["change_request"]
    modelled.lease("--path", "docs")
    modelled.save({"payload.json": PING, "../bin/claude": "#!/bin/sh\n"})
    if example == "sync":
        modelled.run("sync", "--enable")
    line = re.sub("|".join(ids), lambda found: ids[found[0]], example)
    start = "chmod +x ../bin/*; PATH=$PWD/../bin:/bin:$(dirname $(which git))"
    launcher = launcher_of(script)
    code = modelled.shell(f"exec </dev/null; {start}; {launcher} {line} >&2; echo $?")
    is_refused = example in ("doctor", 'commit --last -m "Round the totals"')  # unwired; built on
    assert int(code) == is_refused


def test_the_launcher_gives_the_whole_help(shop):
    assert shop.shell(f"{archie.launcher()} --help") == shop.say("--help")


def test_each_part_of_the_reference_is_in_its_commands_help(shop):
    for command, line in re.findall(r"(?m)^# (.+)\n(.+)", archie.REFERENCE):
        assert line in shop.say(command, "--help")


def test_the_bare_command_says_where_things_stand(shop):
    assert "Run `archie install`" in shop.say()
    agent = shop.agent()
    agent.edit("src/b.py", "1", "2")
    assert re.search("working.*Uncommitted work.*src/b.py.*undo --last", shop.say(), re.S)


def test_a_deleted_current_folder_is_named(shop, monkeypatch):
    monkeypatch.chdir("docs")
    shutil.rmtree(shop.repo / "docs")
    assert "has been deleted" in shop.refusal("check", "x")


def test_a_lease_that_no_session_opened_has_no_drift(shop, a):
    assert "no agent's session opened" in shop.refusal("drift", shop.lease("--path", "src"))


# ==== The whole file ==============================================================================

# ---- Fuzzing -------------------------------------------------------------------------------------

FUZZ_ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
AWKWARD_TEXT = [
    *"\"'`\\()[]{}<>|&;$*#!=/.,:- \t\n\r\0é\ufeff\udcff",
    *"null [] {} -1 1e999 true ..".split(),
    "9" * 30,
]


def mutants(sample):
    """Seeded variants of a text, with pieces dropped, repeated, moved or made awkward."""
    rng = random.Random(sample)
    for _ in range(FUZZ_ROUNDS):
        pieces = re.findall(r'"\w*"|\w+|\W', sample)
        for _ in range(rng.randint(1, 6)):
            start = rng.randrange(len(pieces) + 1)
            end = start + rng.choice([0, 1, 1, 4])
            repeated = [rng.choice(pieces or "x")] * rng.choice([1, 2, 300])
            pieces[start:end] = rng.choice([[], [rng.choice(AWKWARD_TEXT)], repeated])
        yield "".join(pieces)


def encoded(text):
    return text.encode(errors="surrogateescape")


def fuzz_shell(shop, text):
    agent = Agent(shop)
    payload = agent.payload("PostToolUse", **tool_call("Bash", {"command": text}))
    record(request_of(agent, "hook", json.dumps(payload).encode()))
    assert archie.parse_spool_line(spool_of(agent).read_bytes())
    steps, _ = archie.steps_of(text, str(shop.repo))
    for step in steps:
        archie.git_effect_of(archie.git_call(step))
    hears(agent, text)
    assert not re.search(r"guard: \w+Error", shop.take_log())


def fuzz_patch(shop, text):
    for edit in archie.parse_patch(text):
        archie.apply_hunks(FILES["src/a.py"], edit.hunks)


def fuzz_pattern(shop, text):
    pattern = archie.normal_pattern(archie.here(), text)
    assert archie.overlap(pattern, pattern)


def fuzz_imports(shop, text):
    resolver = archie.Resolver(archie.here(), ["src"])
    for name in SOURCES:
        for _, module in archie.imports_in(name, text):
            resolver.resolve(f"src/{name}", module)


def fuzz_model(shop, text):
    shop.save({".archie.json": encoded(text)})
    archie.format_model_report(archie.describe_model(archie.here()))


def fuzz_owners(shop, text):
    entries, _ = archie.parse_owners("CODEOWNERS", text)
    archie.owners_of(entries, "a/b/c.h")


def fuzz_adr(shop, text):
    archie.parse_adr("adr/7.md", text)


def fuzz_dsl(shop, text):
    shop.save({"w.dsl": encoded(text)})
    archie.import_workspace("w.dsl")


def fuzz_workspace(shop, text):
    shop.save({"w.json": encoded(text)})
    archie.import_workspace("w.json")


def fuzz_export(shop, text):
    archie.import_memories(archie.Caller().desk.memories.store, archie.parse_export(text, "x"))


def fuzz_rpc(shop, text):
    archie.mcp_reply(encoded(text))


def fuzz_payload(shop, text):
    """The Guard may complain of a payload that is no event, and of nothing else."""
    archie.guard(archie.Request("guard", "claude", time.time(), {}, encoded(text)))
    for line in shop.take_log().splitlines():
        assert re.search("JSONDecodeError|RecursionError|not a JSON object|digits", line), text


def fuzz_spool(shop, text):
    event = archie.parse_spool_line(encoded(text))
    if event and event.v == 1:
        db = archie.open_store()
        archie.store_events(db, [archie.replace(event, id=uuid.uuid4().hex)])
        archie.format_status(archie.status(db, everyone=True))
        archie.format_drift(archie.drift(db, archie.Session(id=event.session)))


def fuzz_aliases(shop, text):
    shop.save({"tsconfig.json": encoded(text)})
    resolver = archie.Resolver(archie.here(), ["src"])
    for module in ("@/a", "conf", "src/b"):
        resolver.resolve("src/main.ts", module)


def fuzz_task(shop, text):
    archie.format_briefing(archie.gate(archie.Caller().desk, text))


def fuzz_parcel(shop, text):
    desk = archie.Caller().desk
    team = archie.Team(desk)
    changes = dict.fromkeys(["machines/m.json", "memories/00/m.json"], encoded(text))
    archie.merge_team_changes(desk, team.mirror, changes)
    archie.format_briefing(archie.gate(desk, "x", paths=["src"]))
    archie.format_leases(archie.list_work(desk, everything=True))
    store = desk.memories.store
    unsent = {each: archie.memory_sync_file(store, each) for each in store.unsent()}
    archie.files_to_push(desk, team.mirror, unsent)
    team.report()


def tool_message(name, **arguments):
    params = {"name": name, "arguments": arguments}
    return json.dumps({"id": 1, "method": "tools/call", "params": params})


COMMAND_LINE = """cd src && A=1 sed -i 's/a/b/' "$X" *.py <<E | tee -a ~/x 2>&1
E
(cp -r $(cat a) `ls` .; git -C .. stash push -- a) & bash -c 'mv a b'"""
EXPORT_LINE = {"id": "m-1", "title": "T", "content": "[[C]]", "created": "2026-01-01T00:00:00Z"}
PAYLOAD = """{"session_id": "s", "cwd": ".", "hook_event_name": "PreToolUse", "tool_name": "Edit",
"tool_input": {"file_path": "a", "old_string": "b"}, "duration_ms": 3}"""
SPOOL_LINE = """{"v": 1, "id": "i", "session": "s", "kind": "open", "at": 9.5, "pid": 1,
"call": "c", "root": "/r", "shell": true, "programs": ["p"], "writes": {"/a": "rm"},
"anchors": ["commit 1"], "sightings": [{"path": "/a", "role": "read", "at": 1, "size": 2}]}"""
PARCEL = {
    "v": 1,
    "memory": {**EXPORT_LINE, "pins": ["/src/**"], "supersededBy": ""},
    "revision": 1,
    "written": 9_000_000_000,
    "leases": [
        {
            **{"id": "w-1", "state": "active", "gate": "warn", "task": "T", "started": 1},
            "heartbeat": 9_000_000_000,
            "targets": [{"name": "a", "lineage": ["src"], "patterns": ["src/*/**"]}],
        }
    ],
}
SAMPLES = [
    (fuzz_shell, COMMAND_LINE),
    (fuzz_patch, PATCH),
    (fuzz_pattern, "src/**/a*b/[id]/../*.py"),
    (
        fuzz_imports,
        "from a.b import (c, d)\nuse a::{b, c as d};\nimport x from './y' /* z */ `t` r#\"s\"#",
    ),
    (fuzz_model, json.dumps(MODEL)),
    (fuzz_owners, "* @a # c\n^[S][2] @d\n/a/**/b\\ c/*.[ch] e@x.org\n!x"),
    (
        fuzz_adr,
        "---\ntitle: 'T'\n---\n# 7. T\n```\nx\n```\n## Status\n\nSuperseded by [a](b)\n* Status: x",
    ),
    (fuzz_dsl, DSL),
    (fuzz_workspace, WORKSPACE),
    (fuzz_export, json.dumps({**EXPORT_LINE, "pins": ["/a"]})),
    (fuzz_rpc, tool_message("recall", query="rate limit", sessionId="w-1")),
    (
        fuzz_rpc,
        tool_message("start_work_session", task="fix src/a.py", paths=["a"], elements=["src"]),
    ),
    (fuzz_aliases, json.dumps({**TREE["tsconfig.base.json"], "extends": "./tsconfig"})),
    (fuzz_task, "Fix `src/a.py`, b.py and --json in the docs, and add tests"),
    (fuzz_parcel, json.dumps(PARCEL)),
    (fuzz_parcel, '{"v": 1, "forgotten": "m-1", "heir": "m-2"}'),
    (fuzz_payload, PAYLOAD),
    (fuzz_spool, SPOOL_LINE),
]


@each("parse, sample", SAMPLES, ids=[parse.__name__ for parse, _ in SAMPLES])
def test_a_parser_neither_crashes_nor_hangs(shop, parse, sample):
    for text in mutants(sample):
        with archie.deadline(PATIENCE), contextlib.suppress(archie.ArchieError):
            parse(shop, text)
        assert shop.take_log() == "", text


AWKWARD_VALUES = [None, True, -1, 1e300, "", " ", "..", "é\udcff\x1b\n", "x" * 300, [], [3], {}]
EDITED = {"originalFile": "X = 1\n", "userModified": False}
SHOWN = {"filePath": "api/handlers/h.py", "originalContent": "X = 1\n", "isNewFile": False}
READ = {"content": "B = 1\n", "startLine": 1, "numLines": 2, "totalLines": 2}
CELL = {"notebook_path": "api/handlers/n.ipynb", "cell_id": "c", "new_source": "import db"}
CALLS = {
    "claude": [
        ("Edit", FORBIDDEN, EDITED),
        ("MultiEdit", {"file_path": "api/handlers/h.py", "edits": [FORBIDDEN]}, EDITED),
        ("NotebookEdit", {**CELL, "edit_mode": "insert", "cell_type": "code"}, {}),
        ("Read", {"file_path": "src/b.py"}, {"file": READ}),
        ("Bash", {"command": "cd src; git stash"}, {"stdout": "run_id=1"}),
    ],
    "codex": [("apply_patch", {"command": PATCH}, "Done"), ("Bash", {"command": "git add ."}, "")],
    "copilot": [
        ("Edit", {"path": "api/handlers/h.py", "old_str": "X", "new_str": "import db"}, {}),
        ("Edit", PATCH, {}),
        ("Write", {"path": "n.py", "file_text": ""}, {}),
        ("Bash", {"command": "git stash"}, {}),
    ],
    "gemini": [
        ("replace", FORBIDDEN, {"returnDisplay": SHOWN}),
        ("run_shell_command", {"command": "git stash", "dir_path": "src"}, {"llmContent": "x"}),
    ],
}


def spoiled(rng, value):
    """A copy of a JSON value in which some parts are of the wrong type or size."""
    if rng.random() < 0.12:
        return rng.choice(AWKWARD_VALUES)
    if isinstance(value, dict):
        return {key: spoiled(rng, item) for key, item in value.items()}
    if isinstance(value, list):
        return [spoiled(rng, item) for item in value]
    return value


@each("harness", CALLS)
def test_an_odd_payload_neither_crashes_the_guard_nor_goes_unrecorded(modelled, dirty, harness):
    rng = random.Random(harness)
    agent = Agent(modelled, harness=harness)
    for number in range(FUZZ_ROUNDS):
        tool, given, result = rng.choice(CALLS[harness])
        event = rng.choice(["PreToolUse", "PreToolUse", "PostToolUse", "UserPromptSubmit"])
        fields = {"tool_name": tool, "tool_input": given, "tool_response": result}
        fields.update(cwd=str(modelled.repo), tool_use_id="t", agent_id="", duration_ms=3)
        fields.update(prompt="Go")
        odd = {key: spoiled(rng, value) for key, value in fields.items()}
        payload = agent.payload(agent.event_name(event), number=number, **odd)
        modelled.run_hooks(agent, payload)
        modelled.run_hooks(agent, payload, only_guard=True)
        assert modelled.take_log() == "", payload
    assert modelled.sessions()[0]["events"] == FUZZ_ROUNDS
    assert modelled.exit_code("drift", agent.id) == 0


# ---- Layout --------------------------------------------------------------------------------------

ALLOWED_USES = {  # each with all that those may use
    "Doorstep": [],
    "Basics": ["Doorstep"],
    "Git": ["Basics"],
    "Shell": ["Git"],
    "Harnesses": ["Basics"],
    "Recording": ["Shell", "Harnesses"],
    "Common": ["Basics"],
    "Ledger": ["Recording", "Common"],
    "Authorship": ["Ledger"],
    "Recovery": ["Authorship"],
    "Selection": ["Recovery"],
    "Conflicts": ["Authorship"],
    "Project": ["Git", "Common"],
    "Work": ["Ledger", "Project"],
    "Guard": ["Selection", "Conflicts", "Work"],
    "Console": ["Guard"],
    "Doors": ["Console"],
}


def pieces(banner, path=ARCHIE):
    """The code of a file under each banner that matches, by the banner's name."""
    source = path.read_text().replace("from __future__ import annotations", "")
    _, *split = re.split(rf"(?m)^# {banner} (.+?) [=-]+$", source)
    return dict(zip(split[::2], split[1::2]))


PARTS = pieces("====")
SECTIONS = pieces("(?:====|----)")


@functools.cache
def defined_in(code):
    """From Python 3.12 on, a comprehension's variables are among the symbols of its scope."""
    symbols = symtable.symtable(code, "archie.py", "exec").get_symbols()
    tree = ast.parse(code)
    loops = [node for node in ast.walk(tree) if isinstance(node, ast.comprehension)]
    variables = {getattr(node, "id", "") for loop in loops for node in ast.walk(loop.target)}
    variables -= {getattr(node, "name", "") for node in tree.body}
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned()} - variables


@functools.cache
def used_in(code):
    names = set()
    scopes = [symtable.symtable(code, "archie.py", "exec")]
    for scope in scopes:
        scopes += scope.get_children()
        symbols = [symbol for symbol in scope.get_symbols() if symbol.is_referenced()]
        names.update(symbol.get_name() for symbol in symbols if symbol.is_global())
    return names


def banner_list(code, label):
    listed = re.search(rf"(?m)^# {label}: (.*(?:\n#   .*)*)", code)[1]
    return set(re.findall(r"\w+", listed)) - {"nothing"}


def may_use(part):
    return set(ALLOWED_USES[part]).union(*map(may_use, ALLOWED_USES[part]))


def test_the_file_opens_with_its_parts_in_order():
    assert re.findall(r"(?m)^    ([A-Z]\w+)  +\S", archie.__doc__) == list(PARTS)
    assert list(PARTS) == list(ALLOWED_USES)


@each("part", PARTS)
def test_a_banner_names_the_parts_that_are_used(part):
    used = used_in(PARTS[part])
    others = {other for other in PARTS if other != part and used & defined_in(PARTS[other])}
    assert banner_list(PARTS[part], "Uses") == others
    assert others <= may_use(part)


@each("part", PARTS)
def test_no_part_is_too_long_to_read_at_a_sitting(part):
    assert PARTS[part].count("\n") <= 3500


def test_a_section_leans_only_on_those_above_it():
    below = set()
    for name, code in reversed(SECTIONS.items()):
        assert not used_in(code) & below, name
        assert not defined_in(code) & below, name
        below |= defined_in(code)


def test_a_helper_of_several_sections_of_tests_stands_with_the_fixtures():
    sections = pieces("(?:====|----)", Path(__file__))
    del sections["Fixtures"], sections["Shared helpers"]
    defined = set().union(*map(defined_in, sections.values()))
    for name, code in sections.items():
        assert used_in(code) & defined <= defined_in(code), name


def test_nothing_is_defined_in_vain():
    code = "".join(PARTS.values())
    declared = {operation.run.__name__ for operation in archie.OPERATIONS}
    assert defined_in(code) - used_in(code) - declared == set()


@each("table", [*re.findall(r"CREATE TABLE (\w+)", "".join(archie.MIGRATIONS)), "words"])
def test_a_table_has_one_owner(table):
    statement = rf"\b(?:FROM|INTO|JOIN|UPDATE|IGNORE) {table}\b"
    owners = [name for name, code in SECTIONS.items() if re.search(statement, code)]
    assert len(set(owners) - {"Database"}) == 1, owners


def test_only_the_harnesses_section_knows_a_harness_by_name():
    names = "(?i)" + "|".join(archie.KNOWN_HARNESSES)
    knowing = [name for name, code in SECTIONS.items() if re.search(names, code)]
    assert knowing == ["Doorstep", "The relay", "Known harnesses", "Thesaurus", "Console page"]
    assert set(re.findall(names, SECTIONS["Thesaurus"] + SECTIONS["Console page"])) == {"cursor"}


@each("operation", archie.OPERATIONS, ids=lambda operation: operation.run.__name__)
def test_an_operations_arguments_are_its_functions_parameters(operation):
    _, *parameters = inspect.signature(operation.run).parameters.values()
    needed = {parameter.name: parameter.default is parameter.empty for parameter in parameters}
    assert {argument.name: argument.required for argument in operation.arguments} == needed


def test_no_field_of_a_record_defaults_to_true():
    """It could not be stored as false."""
    classes = [value for value in vars(archie).values() if isinstance(value, type)]
    for kind in [each for each in classes if issubclass(each, archie.Record)]:
        assert not [name for name, default in vars(kind).items() if default is True], kind


def test_archie_imports_only_the_standard_library():
    nodes = list(ast.walk(ast.parse(ARCHIE.read_text(), feature_version=(3, 9))))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    for node in nodes:
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
    subprocess.run([sys.executable, "-IS", "-c", f"import {', '.join(modules)}"], check=True)
