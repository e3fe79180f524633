#!/usr/bin/env python3
"""Archie tells coding agents that share a machine what the others are doing to their files.

    harness -> hook --socket, 50 ms--> serve --> SQLite <-- status, drift, anchors
                 '- no answer -> spool/ -> scan --^  ^      gate, lease, memory
    harness <> guard --------------------------------'      mcp, console

`hook` listens and `guard` speaks. Each hook payload becomes one Event, which has paths, hashes
and times. Events are append-only and arrive in any order; every answer is derived from them when
someone asks. The bytes behind the hashes of uncommitted files are kept beside them, as copies.

Words, each with one meaning:

    harness    A program that runs a model and its tools, and calls Archie through its hooks
    session    One conversation in a harness
    agent      One actor in a session: the main one, whose id is "", or a subagent
    call       One use of a tool by an agent
    checkout   One working tree. Worktrees and clones of one repository share a project
    sighting   A file's hashes at one moment
    version    A file's bytes, named by their hash. A copy is a version that has been kept
    change     What leads from one sighting's bytes to the next
    support    The sightings that a session's knowledge rests on: its latest reading of each file
    drift      The changes to files since a session's support
    step       One simple command of a command line
    loss       One call, or outside change, after which uncommitted lines are nowhere
    element    A named piece of the project. The model is the elements and the rules on them
    lease      A declared task and its targets. Users see "work session", and `agent` for its holder
    proposal   An edit of the model that waits for a person. Users see "change request"
    finding    Something that the Guard has to say. A notice is one that never stops a call
    operation  Something that a person or an agent can ask for. Its answer is a report

The file is in parts. Each has a banner of `=` that gives its job and the parts that it uses, and
is made of sections under banners of `-`. Code leans only on what is above it.

    Doorstep     Hand stdin to the server and leave
    Basics       Errors, records, the home folder, sightings and events
    Git          The one way to run git, and what is asked of it
    Shell        A command line becomes what it reads, writes and discards
    Harnesses    Each harness's payloads, replies and settings
    Recording    A payload becomes an event; copies and snapshots. A hook leaves here
    Common       Deadlines, the database, wording, checking input, matching by meaning
    Ledger       Events in; sessions, calls and who moved what out
    Uncommitted  Whose lines, what was lost and getting it back; conflicts; turns
    Project      Patterns, imports, the model, decisions, rules
    Work         Memory, leases, the team, the gate, plans, proposals
    Guard        Decide on one pending call. The Guard leaves here
    Doors        Set-up, demo, server, doctor, console, MCP, the command line

To add a harness, subclass `Harness` and list it in `KNOWN_HARNESSES`. To add a notice or a denial,
write a function and list it in `GUARD_CHECKS`. To add a command or an MCP tool, write a function
under `@operation`.

A hook runs the file from the top and leaves as early as it can, so imports stand where they are
first needed.

Copyright (c) 2026 The Archie authors. MIT licence.
"""

# ==== Doorstep ====================================================================================
# Hand stdin to the server and leave. Python's start-up is what a hook costs, so this part does
# without even `os` and `json`.
# Uses: nothing

from __future__ import annotations

import _socket
import posix
import sys
import time

# What `import archie` may rely on. Every other name may change with any release.
__all__ = [
    "VERSION",
    "ArchieError",
    "Desk",
    "anchors",
    "check",
    "checkout_of",
    "current_store",
    "describe_model",
    "drift",
    "find_session",
    "finish",
    "gate",
    "heartbeat",
    "impact",
    "list_work",
    "main",
    "plan",
    "status",
]

VERSION = "0.3.0"  # also the socket protocol's: a server serves only its own version
HANDOVER = 0.05  # seconds that a hook waits for the server
GUARD_TIME = 0.9  # seconds after which the Guard lets a call go ahead
PAYLOAD_LIMIT = 32 << 20
PASSED_ON = (  # the variables that the server needs from a hook's environment
    b"CLAUDE_PID",
    b"ARCHIE_PID",
    b"HERDR_PANE_ID",
    b"TMUX_PANE",
    b"ARCHIE_GUARD_BLOCK",
    b"ARCHYL_GUARD_BLOCK",
    b"ARCHIE_KEEP_MB",
)
# A command that has none of these words, and no `>`, plainly discards nothing.
RISKY_WORDS = b"cp dd delete git install ln mv rm rsync shred sort tee truncate unlink".split()
PLAIN_GIT = b"blame branch diff fetch grep log ls push remote rev show status tag".split()
INSTALLERS = b"apt brew bun bundle cargo get go make npm pip pip3 pnpm poetry yarn".split()
PLAIN_REDIRECTS = (b">>", b">&1", b">&2", b">/dev/null", b"> /dev/null")
PUNCTUATION = b"!#$&'()*,-./:;<=?@[\\]_`{|}"


def pid_namespace() -> str:
    """Process ids mean the same only to those who share this. A container has its own."""
    try:
        return posix.readlink("/proc/self/ns/pid")
    except OSError:
        return "-"


class Request:
    """One run of `hook` or `guard`: all that the server needs to act in its place."""

    def __init__(
        self,
        verb: str,
        harness: str,
        at: float,
        env: dict[bytes, bytes],
        payload: bytes,
        keeps: bool = False,
        route: bytes = b"",
    ) -> None:
        self.verb = verb
        self.harness = harness
        self.at = at
        self.env = env
        self.payload = payload
        self.keeps = keeps  # its settings have asked for copies of uncommitted files
        self.route = route  # its command line, which tells a plugin from pasted settings

    def pack(self) -> bytes:
        sender = f"{VERSION} {pid_namespace()}"
        head = f"{sender} {self.verb} {self.harness} {self.keeps:d} {self.at!r} {len(self.payload)}"
        values = [self.env.get(name, b"") for name in PASSED_ON]
        return b"\0".join([head.encode(errors="replace"), self.route, *values, self.payload])

    @staticmethod
    def unpack(data: bytes) -> Request | None:
        """The request in `data`, unless it is not for this server or was cut short."""
        pieces = data.split(b"\0", len(PASSED_ON) + 2)
        if not data.startswith(f"{VERSION} ".encode()) or len(pieces) < len(PASSED_ON) + 3:
            return None
        head, route, *values, payload = pieces
        _, namespace, verb, harness, keeps, at, length = head.decode().split(" ")
        sees_the_same = namespace == pid_namespace() or verb == "ping"
        if len(payload) != int(length) or not sees_the_same:
            return None
        env = dict(zip(PASSED_ON, values))
        return Request(verb, harness, float(at), env, payload, keeps == "1", route)

    def setting(self, name: str) -> str:
        return self.env.get(name.encode(), b"").decode(errors="replace")


def state_folder() -> bytes:
    return posix.environ.get(b"ARCHIE_HOME") or posix.environ.get(b"HOME", b"") + b"/.agentworth"


def hand_over(request: Request, patience: float = HANDOVER) -> bytes | None:
    """The server's reply, or None if it has not taken the request in time."""
    give_up = time.monotonic() + patience
    server = _socket.socket(_socket.AF_UNIX)
    is_taken = False
    try:
        server.settimeout(patience)
        server.connect(state_folder() + b"/archie.sock")
        server.sendall(request.pack())
        server.shutdown(_socket.SHUT_WR)
        is_taken = receive(server, 1, give_up) == b"+"
        if not is_taken:
            return None
        reply = b""
        while request.verb == "guard" and not reply.endswith(b"\n"):
            reply += receive(server, 1 << 16, give_up + GUARD_TIME) or b"\n"
        return reply.strip()
    except OSError:
        return b"" if is_taken else None
    finally:
        server.close()


def receive(server: _socket.socket, size: int, give_up: float) -> bytes:
    server.settimeout(max(give_up - time.monotonic(), 0.001))
    return server.recv(size)


def peek(payload: bytes, key: bytes) -> bytes:
    """A string value of a JSON text, found without parsing it."""
    if key not in payload:
        return b""
    unescaped = payload.replace(b"\\\\", b"__").replace(b'\\"', b"__")  # no quote is in a string
    for piece in unescaped.split(b'"%s"' % key)[1:]:
        colon, *rest = piece.split(b'"', 2)
        if rest and colon.strip() == b":":
            return rest[0]
    return b""


def leave(reply: bytes = b"") -> None:
    """Exit 0 at once: tidying the interpreter up would only keep the agent waiting."""
    try:
        posix.write(1, reply)
    finally:
        posix._exit(0)


def read_request(argv: list[str]) -> Request:
    at = time.time()
    payload = sys.stdin.buffer.read(PAYLOAD_LIMIT + 1) if sys.stdin else b""
    if len(payload) > PAYLOAD_LIMIT:
        while time.time() < at + 0.5 and sys.stdin.buffer.read(1 << 20):
            pass  # a harness reports a broken pipe as an error
    named = [word for word in argv[1:] if not word.startswith("-")]
    harness = named[0] if named else "claude"
    route = " ".join(sys.argv).encode(errors="replace")
    return Request(argv[0], harness, at, posix.environ, payload, "--keep" in argv, route)


def may_discard(command: bytes) -> bool:
    """Whether a command line, as JSON spells it, is worth parsing."""
    for harmless in (*PLAIN_REDIRECTS, b"\\n", b"\\r", b"\\t"):
        command = command.replace(harmless, b" ")
    if b">" in command or b"\\u00" in command:
        return True
    words = command.translate(bytes.maketrans(PUNCTUATION, b" " * len(PUNCTUATION))).split()
    has_output_option = any(word[:1] == b"-" and b"o" in word for word in command.split())
    for previous, word, following in zip([b"", *words], words, [*words[1:], b""]):
        is_plain_git = word == b"git" and following in PLAIN_GIT
        is_a_subcommand = word == b"install" and previous in INSTALLERS
        only_prints = word == b"sort" and not has_output_option
        if word in RISKY_WORDS and not (is_plain_git or is_a_subcommand or only_prints):
            return True
    return False


def alarm_mark(payload: bytes) -> bytes:
    """The file that says that this agent has heard the latest alarm. See `raise_alarm`."""
    who = peek(payload, b"agent_id") + peek(payload, b"session_id")
    return state_folder() + b"/alarm/_" + who[:100].hex().encode()


def is_alarmed(payload: bytes) -> bool:
    has_rung = posix.access(state_folder() + b"/alarm", posix.F_OK)
    return has_rung and not posix.access(alarm_mark(payload), posix.F_OK)


def needs_no_guard(request: Request) -> bool:
    payload = request.payload
    if request.harness == "cursor":
        return True
    if peek(payload, b"tool_name") not in (b"Bash", b"Monitor", b"run_shell_command"):
        return False
    return not may_discard(peek(payload, b"command")) and not is_alarmed(payload)


def doorstep(argv: list[str]) -> Request | None:
    """The request of a `hook` or `guard`. Leaves if there is nothing to do, or a server does it."""
    if argv[:1] not in (["hook"], ["guard"]) or {"print", "-h", "--help"} & set(argv):
        return None
    request = read_request(argv)
    if peek(request.payload, b"cursor_version"):
        # Cursor runs Claude Code's hooks, and takes silence for a denial.
        request.harness = "cursor"
        is_asking = peek(request.payload, b"hook_event_name") == b"preToolUse"
        posix.write(1, b'{"permission": "allow"}' if is_asking else b"{}")
    if request.verb == "guard" and needs_no_guard(request):
        leave()
    reply = hand_over(request)
    if reply is not None:
        leave(reply)
    return request


def library_cache(cache: str) -> str | None:
    """Where the standard library's bytecode belongs. Apple's Python has none beside its source."""
    library = sys.modules["encodings"].__path__[0].rpartition("/")[0]
    sample = f"{library}/json/__pycache__/__init__.{sys.implementation.cache_tag}.pyc"
    return None if posix.access(sample, posix.F_OK) else cache


def load_parts(cache: str, first: str, until: str = "") -> None:
    """Run a stretch of this file from bytecode of its own. Loading all of it would slow a hook.

    The printed command (see LOADER) runs the Doorstep alone. Three stretches follow: all that a
    hook needs, all that the Guard needs, and the rest. They are found by the banners of Basics,
    Common and Doors, which must stay as they are.
    """
    from _frozen_importlib_external import SourceFileLoader

    def compile_stretch(source: bytes, path: str, *_: object) -> object:
        banner = b"\n# ==== %s ="
        start = source.index(banner % first.encode())
        end = source.index(banner % until.encode()) if until else None
        lines_above = b"\n" * source.count(b"\n", 0, start)
        return compile(lines_above + source[start:end], path, "exec", optimize=2)

    loader = SourceFileLoader("", __file__)
    vars(loader)["source_to_code"] = compile_stretch
    sys.pycache_prefix = f"{cache}/{first}"
    code = loader.get_code("")
    sys.pycache_prefix = library_cache(cache)
    exec(code or "", globals())


REQUEST = doorstep(sys.argv[1:]) if __name__ == "__main__" else None
if "BYTECODE" in globals():  # the printed command loads this part alone; see LOADER
    load_parts(globals()["BYTECODE"], "Basics", until="Common")
    load_parts(globals()["BYTECODE"], "Common", until="Doors")
    load_parts(globals()["BYTECODE"], "Doors")


# ==== Basics ======================================================================================
# Errors, records, the home folder, sightings and events.
# Uses: nothing

import fcntl
import hashlib
import json
import os
import re
import stat

# ---- Records -------------------------------------------------------------------------------------
# Typed for mypy, and plain at run time: importing `typing` would cost a hook a fifth of its time.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import (
        Callable,
        Collection,
        Container,
        Iterable,
        Iterator,
        Mapping,
        Sequence,
    )
    from dataclasses import replace
    from typing import Any, BinaryIO, Literal, NotRequired, TypedDict, TypeVar, dataclass_transform

    Json = dict[str, Any]
    R = TypeVar("R", bound="Record")
    T = TypeVar("T")
else:
    TypedDict = dict  # a report is written as a dict, and its class only names the keys

    def dataclass_transform(**_):
        return lambda record_class: record_class

    def replace(record, **fields):
        return record.but(**fields)


class ArchieError(Exception):
    """A failure that one line explains: the cause, then the remedy."""


class RefusalError(ArchieError):
    """Something was understood and declined: exit 1."""


@dataclass_transform(kw_only_default=True, eq_default=False)
class Record:
    """Named fields, whose defaults stand in the class."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def but(self: R, **fields: Any) -> R:
        """A copy with some fields changed. Call it as `replace`, whose fields mypy checks."""
        return type(self)(**{**vars(self), **fields})

    @classmethod
    def load(cls: type[R], fields: Json) -> R:
        """The record that `dumps` wrote. One that holds other records loads them too."""
        return cls(**fields)

    def dumps(self) -> str:
        """JSON without bytes, and without false values: a field's default must be false too."""

        def true_fields(record: Record) -> Json:
            fields = vars(record).items()
            return {name: value for name, value in fields if value and type(value) is not bytes}

        return json.dumps(self, default=true_fields, separators=(",", ":"))


def field(source: object, key: str, kind: type[T]) -> T:
    """One value of a JSON object; an empty one where it is missing or of another type."""
    value = source.get(key) if isinstance(source, dict) else None
    return value if isinstance(value, kind) else kind()


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def first_of(items: Iterable[T]) -> T | None:
    return next(iter(items), None)


def flatten(groups: Iterable[Iterable[T]]) -> list[T]:
    items: list[T] = []
    for group in groups:
        items += group
    return items


# ---- Text ----------------------------------------------------------------------------------------

UNPRINTABLE = "[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey or an encoder refuse."""
    if text.isprintable():
        return text
    return re.sub(UNPRINTABLE, "\ufffd", text)


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def iso(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def digest_of(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


# ---- Files ---------------------------------------------------------------------------------------

HASH_LIMIT = 8 << 20  # bytes that one event may hash
BOM = b"\xef\xbb\xbf"
DRAFT = ".archie.tmp"  # ends the name of a file while it is being written
LOG_LIMIT = 256 << 10
SCRIPT = os.path.abspath(__file__)


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def home(*names: str) -> str:
    """A path in the folder that holds Archie's state."""
    folder = os.environ.get("ARCHIE_HOME") or os.path.expanduser("~/.agentworth")
    return os.path.join(os.path.abspath(folder), *names)


def make_home(*folders: str) -> str:
    if len(folders) > 1 and not os.path.isdir(home(*folders[:-1])):
        make_home(*folders[:-1])  # `makedirs` gives its mode to the last one only
    os.makedirs(home(*folders), 0o700, exist_ok=True)
    if os.stat(home()).st_mode & 0o077:  # the bytecode cache got there first
        os.chmod(home(), 0o700)
    return home(*folders)


def open_private(path: str, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK | flags, 0o600)


def umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def try_lock(file: int, mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def log(where: str, error: BaseException | str) -> None:
    """Leave the cause of a swallowed error for `doctor`. Never raises."""
    is_worded = isinstance(error, (str, ArchieError))
    cause = str(error) if is_worded else f"{type(error).__name__}: {error}"
    try:
        path = os.path.join(make_home(), "archie.log")
        if os.path.exists(path) and os.path.getsize(path) > LOG_LIMIT:
            os.replace(path, path + ".1")
        with open(open_private(path, os.O_APPEND), "ab") as file:
            file.write(f"{iso(time.time())} {where}: {one_line(cause, 400)}\n".encode())
    except OSError:
        pass


def read_text(path: str, limit: int = HASH_LIMIT) -> str:
    """Up to `limit` characters of a regular file, without BOM and CRLF; "" if there is none."""
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(limit)


def draft_in(folder: str) -> str:
    """A new name. It is not made from a file's own, which may be as long as a name can be."""
    return os.path.join(folder, f".{os.urandom(4).hex()}{DRAFT}")


def replace_file(path: str, text: str | bytes, mode: int = 0o666) -> None:
    """Write a file whole or not at all, keeping its mode and any link to it."""
    path = os.path.realpath(path)
    draft = draft_in(os.path.dirname(path))
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(text.encode(errors="surrogateescape") if isinstance(text, str) else text)
        if os.path.exists(path):
            os.chmod(draft, os.stat(path).st_mode)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def is_folder(path: str) -> bool:
    """Whether it is one itself, and no link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def is_behind_a_link(path: str) -> bool:
    folder = os.path.dirname(path)
    return os.path.realpath(folder) != folder


def folders_above(path: str) -> list[str]:
    """Those of an absolute path, from the outermost. The root is left out."""
    names = path.split("/")
    return ["/".join(names[:end]) for end in range(2, len(names))]


# ---- Spelling ------------------------------------------------------------------------------------
# A Mac's disk ignores letter case and Unicode form, so many paths name one file. Archie uses one.

LISTINGS: dict[tuple[str, int], dict[str, str]] = {}  # by folder, and the time of its last change


def as_nfc(name: str) -> str:
    if name.isascii():
        return name
    import unicodedata

    return unicodedata.normalize("NFC", name)


def names_in_folder(folder: str) -> dict[str, str]:
    """Each entry, under its own name and under that name folded."""
    key = (folder, os.stat(folder).st_ctime_ns)
    if len(LISTINGS) > 200:
        LISTINGS.clear()
    listing = LISTINGS.get(key)
    if listing is None:
        names = os.listdir(folder)
        folded = {as_nfc(name).casefold(): name for name in names}
        listing = LISTINGS[key] = folded | dict(zip(names, names))
    return listing


def spelled_in(folder: str, name: str) -> str:
    """The folder's own spelling of the entry that a name opens."""
    may_be_loose = not name.isascii() or os.path.lexists(f"{folder}/{name.swapcase()}")
    if not may_be_loose or not os.path.lexists(f"{folder}/{name}"):
        return name
    try:
        names = names_in_folder(folder or "/")
    except OSError:
        return name
    found = names.get(name) or names.get(as_nfc(name).casefold()) or name
    return as_nfc(found) if sys.platform == "darwin" else found  # as git reports it there


def spelled_on_disk(path: str) -> str:
    """An absolute, normal path, with as much of it as exists spelled as the disk has it."""
    folder = ""
    for name in path.split("/")[1:]:
        folder = f"{folder}/{spelled_in(folder, name) if name else name}"
    return folder


def real_path(path: str) -> str:
    return spelled_on_disk(os.path.realpath(path))


def in_real_folder(path: str) -> str:
    """A link at the end of a path is not followed."""
    folder, name = os.path.split(os.path.normpath(path))
    return spelled_on_disk(os.path.join(os.path.realpath(folder), name))


# ---- Processes -----------------------------------------------------------------------------------


class Process(Record):
    parent: int
    is_zombie: bool
    # A later process can have the same id. One of these tells them apart.
    born: str = ""  # from /proc: its clock ticks since boot
    started: float = 0.0  # from `ps`: to the second


def has_proc() -> bool:
    """Whether /proc is there, and shows this process's namespace."""
    try:
        return os.readlink("/proc/self") == str(os.getpid())
    except OSError:
        return False


def process_from_proc(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return None
    if len(fields) < 20:
        return None
    return Process(parent=int(fields[1]), is_zombie=fields[0] == "Z", born=fields[19])


def detach(job: Callable[[], object]) -> None:
    """Run `job` in a process that outlives this one, and that no harness waits for."""
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        return
    try:
        os.setsid()
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        if not os.fork():
            os.chdir("/")
            job()
    except Exception as error:
        log("background", error)
    finally:
        os._exit(0)


def start_archie(*args: str, **variables: str) -> None:
    """Start another command of this file, detached."""
    env = {**os.environ, "ARCHIE_HOME": home(), **variables}
    command = [sys.executable, "-IS", SCRIPT, *args]
    detach(lambda: os.execve(sys.executable, command, env))


# ---- Sightings -----------------------------------------------------------------------------------

if TYPE_CHECKING:
    Role = Literal[  # how a file came to be sighted
        "read",  # the session read it
        "edit",  # an edit call left it so
        "create",  # likewise, and the call had to make the file
        "before",  # the text that an edit started from
        "wrote",  # a command named it as a target, and it changed
        "restore",  # Archie put an earlier version back
        "hooked",  # the git hooks of a commit that Archie made left it so
        "clean",  # git said that it was as HEAD had it
        "seen",  # Archie looked
    ]

LINK = b"\0link\0"  # a symbolic link is kept as these bytes, and then where it leads


class Sighting(Record):
    """A file as it was at one moment."""

    path: str = ""  # real and absolute
    role: Role = "seen"
    at: float = 0.0
    gone: bool = False
    ctime: float = 0.0  # 0 for bytes from a payload or git. If it is gone, perhaps its folder's
    size: int = 0
    digest: str = ""  # of the bytes
    text: str = ""  # a hash without BOM and CRLF, as payloads quote it; only for UTF-8
    whole: bool = False  # the edit or restore replaced it, whatever was there
    glimpse: bool = False  # the reading showed only a few lines of it
    twin: str = ""  # the other end of a rename
    executable: bool = False
    mode: int = 0  # as `stat` gives it. If the file is gone, that of a folder in its place
    data: bytes = b""  # only the process that looked has them
    # The rest comes from the event, and is filled in by the ledger.
    session: str = ""
    agent: str = ""
    call: str = ""
    next_event: float = 0.0  # when an editing session was next heard from

    @property
    def version(self) -> str:
        """The name of its bytes. A text without BOM and CRLF has the same one either way."""
        return (self.digest or self.text)[:16]

    def has_data(self) -> bool:
        return bool(self.data) or self.version == digest_of("")

    def same(self, other: Sighting) -> bool:
        if self.gone or other.gone:
            return self.gone == other.gone
        if self.digest and other.digest:
            return self.digest == other.digest
        if self.text and other.text:
            return self.text == other.text
        return bool(self.ctime) and (self.ctime, self.size) == (other.ctime, other.size)


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def plain_text(data: bytes) -> bytes:
    """A text as payloads quote it."""
    return data.removeprefix(BOM).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def text_hash(data: bytes) -> str:
    try:
        data.decode()
    except UnicodeDecodeError:
        return ""
    return version_of(plain_text(data))


def sight(path: str, budget: int = HASH_LIMIT) -> Sighting | None:
    """Look at a file now. None for a folder, FIFO or device, and for what may not be read."""
    data = None
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or path.startswith(("/proc/", "/sys/")):
            return None
        if os.path.basename(path).startswith("archie.db"):
            return None  # closing it would drop this process's SQLite locks
        if status.st_size <= budget:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = file.read(status.st_size)
                status = os.fstat(file.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return Sighting(path=path, at=time.time(), gone=True)
    except OSError:
        return None
    return sighting_of(path, status, data)


def sighting_of(path: str, status: os.stat_result, data: bytes | None) -> Sighting:
    at = max(time.time(), status.st_ctime)  # the clock may have been set back since
    seen = Sighting(path=path, at=at, ctime=status.st_ctime, size=status.st_size)
    seen.mode = status.st_mode
    seen.executable = stat.S_ISREG(seen.mode) and bool(seen.mode & stat.S_IXUSR)
    if data is not None:
        seen.data = data
        seen.digest = hashlib.sha256(data).hexdigest()
        seen.text = text_hash(data)
    return seen


def sight_entry(path: str) -> Sighting | None:
    """Look at a path as git does. A link is not followed, and a folder is no file."""
    gone = Sighting(path=path, at=time.time(), gone=True)
    try:
        status = os.lstat(path)
        if is_behind_a_link(path):
            return gone
        if stat.S_ISLNK(status.st_mode):
            return sighting_of(path, status, LINK + os.fsencode(os.readlink(path)))
    except PermissionError:
        return None
    except OSError:
        return gone
    return replace(gone, mode=status.st_mode) if stat.S_ISDIR(status.st_mode) else sight(path)


def sight_dated(path: str) -> Sighting | None:
    """Like `sight_entry`, but a deletion gets the time at which its nearest folder last changed."""
    seen = None if path.endswith("/") else sight_entry(path)  # so git lists another repository
    while seen and seen.gone and not seen.ctime:
        path = os.path.dirname(path)
        seen.ctime = 0.0 if is_behind_a_link(path) else ctime_of(path)
    return seen


def ctime_of(path: str | bytes) -> float:
    try:
        return os.lstat(path).st_ctime
    except OSError:
        return 0.0


def sight_all(paths: Iterable[str]) -> dict[str, Sighting]:
    """Look at some files, hashing as many as one budget allows."""
    found = {}
    budget = HASH_LIMIT
    for path in unique(paths):
        seen = sight(path, budget)
        if not seen:
            continue
        found[path] = seen
        if seen.digest:
            budget -= seen.size
    return found


def untouched(seen: Sighting) -> bool:
    """Whether `stat` alone shows that a file is as it was."""
    try:
        now = os.lstat(seen.path)
    except OSError:
        return False
    tick = 2.0 if seen.ctime % 1 == 0 else 0.02
    had_settled = seen.at - seen.ctime > tick  # a second write in one clock tick would not show
    return had_settled and not seen.gone and (now.st_ctime, now.st_size) == (seen.ctime, seen.size)


# ---- Events --------------------------------------------------------------------------------------
# A payload becomes one Event, which is stored, and one Action, which holds users' data and is not.

# An older copy drops a line that has a field unknown to it, so a new field needs a new format.
EVENT_FORMAT = 3
SLACK = 0.25  # seconds by which a write may precede a closing event less its duration

if TYPE_CHECKING:
    EventKind = Literal[
        "start",  # of a session
        "compact",  # its context has been summarised
        "prompt",
        "stop",  # the end of a turn
        "end",  # of a session
        "open",  # a call is about to run
        "close",  # it has run
        "done",  # it went on in the background, and is over
        "wait",  # a call needs the user's answer
        "alert",  # so does some agent of the session: it does not say which
        "idle",
        "leave",  # a subagent has finished
        "other",
        "snapshot",  # Archie's own: the state of the checkout
        "look",  # Archie's own: files that it saw
        "deny",  # Archie's own: the Guard stopped a call
    ]


if TYPE_CHECKING:
    WriteKind = Literal[
        "named",  # it is known to write this path
        "likely",  # a formatter's operand, or a path that a script spells out
        "anywhere",  # it may write any file in this checkout
        "checker",  # it writes only what tests and builds write there
        "edit",  # an edit call that has yet to close
    ]
    When = Literal["throughout", "first", "between", "last"]  # a quick step, among the slow ones


class PossibleWrite(Record):
    """Where a program in a call can have written, and when."""

    path: str = ""  # a file, folder or glob
    kind: WriteKind = "named"
    program: str = ""
    when: When = "throughout"
    suffixes: str = ""  # of the only files that it writes in a folder


class WriteScope(Record):
    """What an event and a call both say about where a call can write."""

    shell: bool = False  # a command, or a tool that may write like one
    programs: Sequence[str] = ()
    claims: Sequence[PossibleWrite] = ()
    # Format 1 has these in place of claims: paths and checkouts, and the program that writes each.
    writes: Mapping[str, str] = {}
    anywhere: Mapping[str, str] = {}

    def possible_writes(self) -> Sequence[PossibleWrite]:
        if self.claims:
            return self.claims
        kind: WriteKind = "named" if self.shell else "edit"
        named = [PossibleWrite(path=p, kind=kind, program=self.writes[p]) for p in self.writes]
        roaming = [
            PossibleWrite(path=p, kind="anywhere", program=self.anywhere[p]) for p in self.anywhere
        ]
        return named + roaming

    @classmethod
    def load(cls: type[R], fields: Json) -> R:
        nested = {"claims": PossibleWrite, "sightings": Sighting}
        for name in nested.keys() & fields.keys():
            fields[name] = [nested[name](**each) for each in fields[name]]
        return cls(**fields)


class Event(WriteScope):
    """Something that happened in a session."""

    v: int = EVENT_FORMAT
    id: str = ""
    session: str = ""
    agent: str = ""
    harness: str = ""
    pid: int = 0
    born: str = ""  # when that process started
    namespace: str = ""  # of that id
    pane: str = ""
    kind: EventKind = "other"
    at: float = 0.0
    cwd: str = ""
    root: str = ""
    prompt: str = ""
    tool: str = ""
    call: str = ""
    duration: float = 0.0
    background: bool = False
    failed: bool = False
    anchors: Sequence[str] = ()  # "kind value"
    made: Sequence[str] = ()  # those that the call created, and did not only print
    sightings: Sequence[Sighting] = ()
    keep_mb: float = 0.0  # the room for copies, if its hook has asked for them
    head: str = ""  # a snapshot's commit, or the one that a call made
    after: str = ""  # the kind of event that a snapshot follows


def own_event(cause: Event, kind: EventKind) -> Event:
    """An event that Archie adds to a session because of another."""
    return Event(id=f"{cause.id}.{kind}", session=cause.session, kind=kind, at=cause.at)


class Swap(Record):
    """One replacement in a file's text."""

    old: str = ""
    new: str = ""
    everywhere: bool = False


class Edit(Record):
    """One file's part in an edit call. It has one of `content`, `swaps`, `hunks` and `cell`."""

    path: str = ""
    content: str | None = None  # the whole new text
    swaps: Sequence[Swap] = ()
    hunks: Sequence[Sequence[str]] = ()  # a patch's lines, each hunk starting with its @@ line
    cell: Json | None = None  # a notebook edit
    before: str | None = None  # the text that it started from, where a closing payload quotes it
    source: str = ""  # the file that a patch moves here
    whole: bool = False  # it writes all of the file, whatever is there
    creates: bool = False
    deletes: bool = False
    forgiving: bool = False  # the harness will search for the file, and ignore indentation


class Action(Record):
    """What a call does, in no harness's terms."""

    hook: str = ""  # the harness's name for the event
    prompt: str = ""
    command: str = ""
    folder: str = ""  # where the command started
    follows_cd: bool = False  # the event's folder is where the command ended
    reads: Sequence[str] = ()
    is_search: bool = False  # it shows only matching lines of them
    quoted: str | None = None  # the text that was read, if the payload has all of it
    edits: Sequence[Edit] = ()
    arguments: Mapping[str, object] = {}  # of another server's MCP tool
    output: object = None
    failed: bool = False


# ==== Git =========================================================================================
# The one way to run git, and what is asked of it.
# Uses: Basics

# ---- Checkout ------------------------------------------------------------------------------------
# What asks git or walks a tree. Finding a checkout, its branch and its project takes no process.

MODEL_FILE = ".archie.json"
WALK_LIMIT = 50_000  # files looked at outside git
FOREIGN = frozenset(
    "__pycache__ dist node_modules site-packages target third_party vendor venv".split()
)
GIT_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_PREFIX")
ORIGIN_URL = r'(?i)\[remote "origin"\][^\[]*?\n\s*url\s*=\s*"?([^"\n]+)'
REMOTE_URL = r"(?:\w+://(?:[^/]*@)?([^/:]+)(?::\d*)?/|(?:[^/@]*@)?([^/:]+):)(.*)"


class Checkout(Record):
    """One working tree, or outside git one folder."""

    root: str = ""
    git_dir: str = ""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def relative(self, path: str) -> str:
        if not within(path, self.root):
            return path
        return path[len(self.root) :].lstrip("/") or "."

    def outermost(self) -> Checkout:
        """The checkout that this one is a submodule of, or else itself."""
        if "/modules/" not in self.git_dir:
            return self
        above = checkout_of(os.path.dirname(self.root))
        if self.git_dir.startswith(f"{above.git_dir}/modules/"):
            return above.outermost()
        return self

    def branch(self) -> str:
        if not self.git_dir:
            return ""
        head = read_text(os.path.join(self.git_dir, "HEAD")).strip()
        if not head:
            return ""
        if head == "ref: refs/heads/.invalid":  # the reftable format keeps no HEAD file
            head = git(self.root, "symbolic-ref", "-q", "HEAD", check=False)
        return one_line(head.partition("refs/heads/")[2]) or "detached HEAD"

    def common_dir(self) -> str:
        """The git folder that all worktrees share."""
        link = read_text(f"{self.git_dir}/commondir").strip()
        return os.path.normpath(os.path.join(self.git_dir, link))

    def hash_digits(self) -> int:
        """The length of its commit ids."""
        config = read_text(f"{self.common_dir()}/config") if self.git_dir else ""
        return 64 if re.search(r"(?i)objectformat\s*=\s*sha256", config) else 40

    def has_commit_hooks(self) -> bool:
        """Whether a commit here may run something that rewrites files."""
        common = self.common_dir()
        configs = [f"{common}/config", "~/.gitconfig", "~/.config/git/config"]
        settings = "".join(read_text(os.path.expanduser(path)) for path in configs).lower()
        hooks = [f"{common}/hooks/{name}" for name in ("pre-commit", "post-commit")]
        return "hookspath" in settings or "[hook " in settings or any(map(os.path.exists, hooks))

    def commit_made_since(self, since: float) -> str:
        """HEAD's commit, if it was made here no earlier than that."""
        reflog = os.path.join(self.git_dir, "logs", "HEAD")
        if not self.git_dir or not os.path.isfile(reflog) or os.path.getmtime(reflog) < since:
            return ""
        with open(reflog, "rb") as file:
            file.seek(max(os.path.getsize(reflog) - 4096, 0))
            entry = os.fsdecode(file.read()).rstrip("\n").rpartition("\n")[2]
        ids, _, cause = entry.partition("\t")
        is_new = (
            cause.startswith(("commit", "cherry-pick", "revert", "am")) or "Merge made" in cause
        )
        return ids.split()[1] if is_new else ""

    def switched_between(self) -> tuple[float, float]:
        """The period in which its branch was last switched."""
        if not os.path.isdir(os.path.join(self.git_dir, "reftable")):
            at = os.path.getctime(os.path.join(self.git_dir, "HEAD"))
            return at, at
        flags = ("-1", "--grep-reflog=checkout: moving", "--date=unix", "--format=%gd")
        second = re.search(r"\d+", git(self.root, "reflog", *flags, check=False))
        return (float(second[0]), float(second[0]) + 1) if second else (0.0, 0.0)

    def project(self, hops: int = 3) -> str:
        """What worktrees and clones share: the origin, followed `hops` times, or the git folder."""
        if not self.git_dir:
            return printable(self.root)
        common = self.common_dir()
        origin = re.search(ORIGIN_URL, read_text(f"{common}/config")) if hops else None
        url = origin[1].strip().removeprefix("file://") if origin else ""
        if not url:
            return printable(common)
        remote = re.fullmatch(REMOTE_URL, url)
        if remote:
            host = remote[1] or remote[2]
            path = remote[3].strip("/").removesuffix(".git")
            return printable(f"{host}/{path}".lower())
        source = real_path(os.path.join(os.path.dirname(common), url))  # on this machine
        cloned = checkout_of(source)
        if source in (cloned.root, cloned.git_dir):
            return cloned.project(hops - 1)
        return printable(source)


def checkout_of(path: str) -> Checkout:
    """The working tree around a folder; outside git, the nearest folder with a model, or itself."""
    folder = path
    modelled = ""
    while True:
        marker = os.path.join(folder, ".git")
        if os.path.isfile(marker):  # a linked worktree or a submodule
            link = read_text(marker).removeprefix("gitdir:").strip()
            return Checkout(root=folder, git_dir=real_path(os.path.join(folder, link)))
        if os.path.exists(os.path.join(marker, "HEAD")):
            return Checkout(root=folder, git_dir=marker)
        if not modelled and os.path.exists(os.path.join(folder, MODEL_FILE)):
            modelled = folder
        if folder == os.path.dirname(folder):
            return Checkout(root=modelled or path)
        folder = os.path.dirname(folder)


def is_there(root: str) -> bool:
    return os.path.exists(os.path.join(root, ".git"))


def git_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in GIT_LOCATORS}


def run_git(
    folder: str,
    *args: str,
    feed: bytes = b"",
    check: bool = True,
    index: str = "",
    variables: Mapping[str, str] | None = None,
) -> bytes:
    """What git prints. It takes no lock, and ignores the repository that a git hook names."""
    import subprocess

    env = git_environment()
    env.update(variables or {}, LC_ALL="C")
    if index:
        env["GIT_INDEX_FILE"] = index
    command = ["git", "--no-optional-locks", "-C", folder, *args]
    try:
        done = subprocess.run(command, input=feed, capture_output=True, env=env, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = f"git did not run in {folder} ({type(error).__name__})"
        raise ArchieError(f"{cause}; check that it works there") from error
    if done.returncode and check:
        raise ArchieError(f"git failed in {folder}: {one_line(os.fsdecode(done.stderr))}")
    return done.stdout


def git(folder: str, *args: str, check: bool = True, index: str = "") -> str:
    return os.fsdecode(run_git(folder, *args, check=check, index=index))


def git_names(folder: str, verb: str, *args: str, check: bool = True, index: str = "") -> list[str]:
    """The file names that a git command lists."""
    output = git(folder, verb, "-z", *args, check=check, index=index)
    return [name for name in output.split("\0") if name]


def git_version() -> list[int]:
    return version_numbers(git("/", "version"))


def git_setting(root: str, name: str, *flags: str) -> str:
    return git(root, "config", *flags, name, check=False).strip()


def git_status(
    folder: str, *pathspecs: str, untracked: str = "all", ignored: bool = False
) -> tuple[str, dict[str, str]]:
    """HEAD's commit, and each dirty file's letters (staged, unstaged) by its path from the root.

    With `ignored`, also the files and folders that an ignore rule names, with the letters "!!".
    """
    flags = "--porcelain=v2 --branch --no-ahead-behind --no-renames --ignore-submodules".split()
    flags += [f"--untracked-files={untracked}", f"--ignored={'matching' if ignored else 'no'}"]
    head = ""
    dirty = {}
    for entry in git_names(folder, "status", *flags, "--", *pathspecs):
        kind = entry[0]
        if kind in "?!":
            dirty[entry[2:]] = 2 * kind
        elif kind == "1":
            dirty[entry.split(" ", 8)[-1]] = entry[2:4]
        elif kind == "u":  # unmerged
            dirty[entry.split(" ", 10)[-1]] = entry[2:4]
        elif entry.startswith("# branch.oid ") and "(initial)" not in entry:
            head = entry.split()[2]
    return head, dirty


def changed_between(root: str, old: str, new: str) -> list[str]:
    """The files that differ between two commits, of which the first may be none yet."""
    if old == new or not new:
        return []
    if not old:
        return git_names(root, "ls-tree", "-r", "--name-only", new)
    return git_names(root, "diff-tree", "-r", "--name-only", "--no-renames", old, new)


def git_objects(
    root: str, specs: Sequence[str], index: str = "", variables: Mapping[str, str] | None = None
) -> Iterator[bytes | None]:
    """The bytes of each blob, or None where there is none."""
    for start in range(0, len(specs), 200):
        batch = specs[start : start + 200]
        feed = os.fsencode("".join(f"{spec}\n" for spec in batch))
        output = run_git(root, "cat-file", "--batch", feed=feed, index=index, variables=variables)
        at = 0
        for _ in batch:
            header_end = output.index(b"\n", at)
            kind, size = output[at:header_end].split()[-2:]
            at = header_end + 1
            if not size.isdigit():  # "missing"
                yield None
                continue
            data = output[at : at + int(size)]
            at += len(data) + 1
            yield data if kind == b"blob" else None


def blobs(
    root: str, revision: str, names: Sequence[str], index: str = ""
) -> Iterator[tuple[str, bytes | None]]:
    """Each file's bytes in a commit, or for the revision "" in the index. None if it lacks one."""
    names = [name for name in names if "\n" not in name]
    return zip(names, git_objects(root, [f"{revision}:{name}" for name in names], index))


def hook_index() -> str:
    """`git commit -a` hands its hooks an index of its own, which is then what is staged."""
    return os.environ.get("GIT_INDEX_FILE", "")


def staged_files(checkout: Checkout) -> list[str]:
    if not checkout.git_dir:
        cause = f"{checkout.root} is not in a git repository, so nothing is staged"
        raise ArchieError(f"{cause}; leave --staged out")
    flags = ("--cached", "--name-only", "--no-renames")
    return git_names(checkout.root, "diff", *flags, index=hook_index())


def empty_tree(checkout: Checkout) -> str:
    """What a first commit is compared with. Its id depends on the repository's hash."""
    return git(checkout.root, "hash-object", "-t", "tree", os.devnull).strip()


def fork_point(checkout: Checkout, revision: str) -> str:
    """The merge base of HEAD and a revision that a user has named."""
    if not checkout.git_dir:
        raise ArchieError(f"{checkout.root} is not in a git repository; leave --since out")
    flags = ("--verify", "--quiet", "--end-of-options", f"{printable(revision)}^{{commit}}")
    commit = git(checkout.root, "rev-parse", *flags, check=False).strip()
    base = commit and git(checkout.root, "merge-base", commit, "HEAD", check=False).strip()
    if base:
        return base
    if revision == "HEAD":  # nothing has been committed yet
        return empty_tree(checkout)
    name = json.dumps(one_line(revision))
    if os.path.exists(f"{checkout.common_dir()}/shallow"):
        cause = f"this clone is shallow, and lacks the merge base with {name}"
        remedy = "run `git fetch --unshallow` and fetch that branch, or set `fetch-depth: 0`"
        raise ArchieError(f"{cause}; {remedy} on actions/checkout")
    if commit:
        raise ArchieError(f"{name} shares no history with HEAD; name the branch that this one left")
    raise ArchieError(f"{name} is no commit here; fetch it, or name one such as origin/main")


def origins_in(root: str, base: str, index: str, *flags: str) -> dict[str, str]:
    """Each file that differs from a commit, and its name there. Both ends of a rename are in it."""
    flags = ("--name-status", "--find-renames", "-l20000", *flags)
    fields = iter(git_names(root, "diff", *flags, base, "--", index=index))
    origins = {}
    for status in fields:
        old = next(fields)
        origins[old] = old
        if status.startswith("R"):
            origins[next(fields)] = old
    return origins


def staged_origins(checkout: Checkout, base: str) -> dict[str, str]:
    """What a merge in progress brings in unchanged is not this commit's doing."""
    origins = origins_in(checkout.root, base, hook_index(), "--cached")
    if not os.path.exists(f"{checkout.git_dir}/MERGE_HEAD"):
        return origins
    own = origins_in(checkout.root, "MERGE_HEAD", hook_index(), "--cached")
    return {name: origins[name] for name in origins if name in own}


def origins_on_disk(checkout: Checkout, base: str) -> dict[str, str]:
    """git finds a rename only to a file that it knows, so a spare index is told of new ones."""
    import shutil
    import tempfile

    untracked = git_names(checkout.root, "ls-files", "--others", "--exclude-standard")
    with tempfile.TemporaryDirectory() as folder:
        index = f"{folder}/index"
        if os.path.exists(f"{checkout.git_dir}/index"):
            shutil.copy2(f"{checkout.git_dir}/index", index)
        if untracked:
            git(checkout.root, "add", "-N", "--ignore-errors", ".", check=False, index=index)
        return {**dict(zip(untracked, untracked)), **origins_in(checkout.root, base, index)}


def text_in_blob(data: bytes | None) -> str | None:
    return None if data is None else data[:HASH_LIMIT].decode(errors="replace")


def file_texts(
    checkout: Checkout, names: Sequence[str], staged: bool
) -> Iterator[tuple[str, str | None]]:
    """Each file's text, on the disk or as it is staged; None where it has been deleted."""
    if staged:
        for name, data in blobs(checkout.root, "", names, hook_index()):
            yield name, text_in_blob(data)
        names = [name for name in names if "\n" in name]  # git cannot be asked for those
    for name in names:
        path = checkout.path(name)
        yield name, read_text(path) if os.path.isfile(path) else None


def as_committed_at(path: str, data: bytes | None, at: float) -> Sighting:
    if data is None:
        return Sighting(path=path, at=at, gone=True)
    seen = Sighting(path=path, at=at, data=data, text=text_hash(data))
    if not seen.text:  # git may convert a text's line ends, so its bytes prove nothing
        seen.digest = hashlib.sha256(data).hexdigest()
    return seen


def committed(root: str, head: str, names: Sequence[str], at: float) -> dict[str, Sighting]:
    """Sightings of files as a commit has them, or for the commit ":0", the index."""
    contents = blobs(root, head, names) if head else dict.fromkeys(names).items()
    return {name: as_committed_at(os.path.join(root, name), data, at) for name, data in contents}


def ignored_files(checkout: Checkout, paths: Sequence[str]) -> set[str]:
    # git gives up on all of them at the first that lies behind a link.
    inside = [path for path in paths if within(path, checkout.root) and not is_behind_a_link(path)]
    if not inside:
        return set()
    feed = os.fsencode("".join(f"{path}\0" for path in inside))
    output = run_git(checkout.root, "check-ignore", "-z", "--stdin", feed=feed, check=False)
    return set(os.fsdecode(output).split("\0")) - {""}


def tracked_files(root: str) -> set[str]:
    return set(git_names(root, "ls-files", check=False))


def is_own_folder(name: str) -> bool:
    """Whether a folder of this name holds the project's own files."""
    return name not in FOREIGN and not name.startswith(".")


def list_files(checkout: Checkout) -> list[str]:
    """Every file that git does not ignore. Outside git, a bounded walk."""
    if checkout.git_dir:
        known = git_names(checkout.root, "ls-files", "--cached", "--others", "--exclude-standard")
        deleted = git_names(checkout.root, "ls-files", "--deleted")
        present = set(known) - set(deleted)
        return sorted(name for name in present if not name.endswith("/"))  # other checkouts
    found: list[str] = []
    for folder, folders, names in os.walk(checkout.root):
        folders[:] = sorted(filter(is_own_folder, folders))
        found += (checkout.relative(os.path.join(folder, name)) for name in names)
        if len(found) > WALK_LIMIT:
            break
    return sorted(found)


def outline(checkout: Checkout) -> list[object]:
    """A cheap sign of a checkout's layout: its index's size, and two levels of its folders."""

    def folders(parent: str) -> list[str]:
        if not os.access(parent, os.R_OK):
            return []
        with os.scandir(parent) as entries:
            own = [entry for entry in entries if is_own_folder(entry.name)]
        return sorted(entry.path for entry in own if entry.is_dir())

    index = os.path.join(checkout.git_dir or checkout.root, "index")
    size = os.path.getsize(index) if os.path.exists(index) else 0
    return [size, *((top, folders(top)) for top in folders(checkout.root))]


def files_changed_since(checkout: Checkout, since: float) -> list[str]:
    """The files that are dirty, or that have been written and committed since a time."""
    if not checkout.git_dir:
        return list_files(checkout)
    _, dirty = git_status(checkout.root)
    changed = set(dirty)
    flags = (f"--since={iso(since)}", "--name-only", "--format=")
    for name in git_names(checkout.root, "log", *flags, check=False):
        path = checkout.path(name)
        if os.path.isfile(path) and os.path.getctime(path) >= since:
            changed.add(name)
    return sorted(changed)


# ==== Shell =======================================================================================
# A command line becomes what it reads, writes and discards: one table for the hook and the Guard.
# Uses: Basics, Git

# ---- Parsing -------------------------------------------------------------------------------------
# A command line, split into the simple commands that it runs.

UNKNOWN = "\0"  # stands for a part of a word or folder that only the running shell knew
NOWHERE = f"/{UNKNOWN}" * 32  # an unknown folder, too deep for `cd ..` to climb out of
SHELL_TOKENS = 20_000  # limits for one command line
SHELL_DEPTH = 16
SHELL_PATHS = 200
# Until a word is complete, these stand for unquoted characters that the shell will expand.
BRACES = str.maketrans("{,}", "\1\2\3")
ALTERNATIVES = "\1([^\1\3]*)\3"
WILD = "\4"
SHELLS = ("bash", "dash", "sh", "zsh")
KEYWORDS = frozenset("! { } do done elif else esac fi if then until while".split())
WRAPPERS = {  # programs that run another, and their options that take a value
    **dict.fromkeys("builtin command exec nocorrect noglob nohup setsid time".split(), ""),
    **dict.fromkeys(("gtimeout", "timeout"), "-k -s --kill-after --signal"),
    "caffeinate": "-t -w",
    "cross-env": "",
    "env": "-u",
    "nice": "-n",
    "stdbuf": "-i -o -e",
    "sudo": "-u -g",
    "xargs": "-I -n -P -L -d",
    "xcrun": "--sdk --toolchain",
    "xvfb-run": "-s -n --server-args",
}
TOOL_FOLDERS = ("bin", "sbin", ".bin", "shims", "gnubin")
ENVIRONMENT = r"/(?:node_modules|\.?v?env[\w.-]*|\.tox|\.nox|\.pixi|\.local|\.cargo)/"
KNOWN_SCRIPTS = ("archie.py", "gradlew", "manage.py", "mvnw")  # the same in every project


class Arguments(Record):
    """A program's arguments, as getopt would split them."""

    options: Mapping[str, str] = {}
    operands: Sequence[str] = ()
    dashes: int | None = None  # the number of operands before `--`, if that is there

    def has(self, names: str) -> bool:
        """Whether any of these options is given."""
        return any(name in self.options for name in names.split())


def split_options(words: Sequence[str], valued: str = "", stop: bool = False) -> Arguments:
    """`valued` lists the options that take a value. With `stop`, an operand ends the options."""
    options: dict[str, str] = {}
    operands: list[str] = []
    dashes = None
    takes_value = valued.split()
    rest = iter(words)
    for word in rest:
        if word == "--":
            dashes = len(operands)
            operands += rest
        elif word.startswith("--"):
            name, equals, value = word.partition("=")
            if name in takes_value and not equals:
                value = next(rest, "")
            options[name] = value
        elif word.startswith("-") and word != "-":
            for end, letter in enumerate(word[1:], 2):
                if f"-{letter}" in takes_value:
                    options[f"-{letter}"] = word[end:] or next(rest, "")
                    break
                options[f"-{letter}"] = ""
        else:
            operands.append(word)
            if stop:
                operands += rest
    return Arguments(options=options, operands=operands, dashes=dashes)


def values_of(words: Sequence[str], options: str) -> list[str]:
    """Every value that is given to some options."""
    values = []
    for word, following in zip(words, [*words[1:], ""]):
        given = split_options([word, following], options, stop=True).options
        alone = split_options([word], options).options
        values += [given[name] for name in options.split() if name in alone]
    return values


def program_of(word: str, folder: str) -> str:
    """The name of the program that a word runs. A project's own script gets "./" in front."""
    parent, name = os.path.split(word)
    if not parent or name in KNOWN_SCRIPTS:
        return name
    place = os.path.normpath(os.path.join(folder, parent))
    if os.path.basename(place) not in TOOL_FOLDERS:
        return f"./{name}"
    is_outside = os.path.isabs(word) and not within(place, project_around(folder))
    return name if is_outside or re.search(ENVIRONMENT, place) else f"./{name}"


def project_around(folder: str) -> str:
    root = NOWHERE if UNKNOWN in folder else checkout_of(folder).root
    return NOWHERE if root == "/" else root


def unwrap(words: Sequence[str], folder: str = "/") -> Sequence[str]:
    """The command proper, without keywords, assignments and wrappers such as `env`."""
    while words:
        variable, equals, _ = words[0].partition("=")
        if words[0] in KEYWORDS or (equals and variable.isidentifier()):
            words = words[1:]
            continue
        program = program_of(words[0], folder)
        if program not in WRAPPERS:
            break
        words = wrapped_by(program, words[1:])
    return words


def wrapped_by(wrapper: str, words: Sequence[str]) -> Sequence[str]:
    if wrapper == "xcrun":  # its long options may have one dash
        words = [f"-{word}" if word in ("-sdk", "-toolchain") else word for word in words]
    given = split_options(words, WRAPPERS[wrapper], stop=True)
    if wrapper.endswith("timeout"):
        return given.operands[1:]
    if given.has({"command": "-v", "xcrun": "-f --find"}.get(wrapper, "")):  # it only looks
        return []
    if wrapper == "xargs" and given.operands:
        return [*given.operands, UNKNOWN]
    return given.operands


def is_glob(path: str) -> bool:
    return any(char in path for char in "*?[")


def path_from(folder: str, word: str) -> str:
    """The path that a word means to a command that runs in `folder`."""
    if UNKNOWN in word:
        return NOWHERE
    return os.path.normpath(os.path.join(folder, word))


class ShellStep(Record):
    """One simple command, and the folder that it runs in."""

    words: Sequence[str] = ()
    folder: str = ""
    inputs: Sequence[str] = ()
    heredoc: str = ""  # the text that it is fed
    outputs: Sequence[str] = ()  # where its standard output goes
    others: Sequence[str] = ()  # other files that it is redirected to
    clobbered: Sequence[str] = ()  # those of both that are not appended to
    globs: Sequence[str] = ()  # the words that have an unquoted wildcard
    background: bool = False
    piped: bool = False  # into the next step
    looped: bool = False  # it is in a loop, so it may run again later

    @property
    def program(self) -> str:
        return program_of(self.words[0], self.folder) if self.words else ":"

    def running(self, words: Sequence[str]) -> ShellStep:
        """This step, with another command in its place."""
        return replace(self, words=unwrap(words, self.folder))

    def path(self, word: str) -> str:
        return path_from(self.folder, word)

    def folder_after(self) -> str:
        if self.program not in ("cd", "pushd", "popd"):
            return self.folder
        operands = split_options(self.words[1:]).operands
        if not operands and self.program == "cd":
            return self.path(os.path.expanduser("~"))
        if not operands or operands[0] == "-":
            return NOWHERE
        return self.path(operands[0])


def alternatives(word: str) -> list[str]:
    """The words that braces expand to."""
    words = [word]
    if "\1" not in word:
        return words
    for each in words:  # it grows
        braces = re.search(ALTERNATIVES, each)
        if len(words) > SHELL_PATHS:
            return [UNKNOWN]
        if braces:
            before = each[: braces.start()]
            after = each[braces.end() :]
            words += [before + choice + after for choice in braces[1].split("\2")]
    return [each for each in words if "\1" not in each]


def with_braces_marked(piece: str) -> str:
    if "{" not in piece:
        return piece
    marked = re.sub(r"\{[^{}]*,[^{}]*\}", lambda braces: braces[0].translate(BRACES), piece)
    is_beyond_us = re.search(r"\{.*(?:,|\.\.|\x01)", marked)
    return UNKNOWN if is_beyond_us else marked


class ShellParser:
    """Splits a command line into steps, following `cd`, subshells and substitutions."""

    OPERATOR = (
        r"[ \t\r]+|\\\n|#.*"  # white space and comments
        r"|(?P<redirect>\d*(?:<<[<-]?|(?:&>>?|>>?&?)[|!]?|<[&>]?)(?!\())"
        r"|(?P<end>&&|\|[|&]?|[;&()\n])"
    )
    BARE = r"""[^\s;&|()<>'"\\$`]+|[^\S \t\r\n]"""
    QUOTED = r'[^"\\$`]+'
    VARIABLE = r"\$\{[^}]*\}?|\$[\w@*#?$!]*|[<>]"

    def __init__(self, text: str, depth: int = 0, tokens: int = 0) -> None:
        self.text = text
        self.at = 0
        self.depth = depth
        self.tokens = tokens
        self.steps: list[ShellStep] = []
        self.heredocs: list[
            tuple[str, ShellStep]
        ] = []  # the word that will end each, and who reads it
        self.loops = 0
        self.variables: dict[str, str] = {}

    def take(self, pattern: str) -> re.Match[str] | None:
        match = re.compile(pattern).match(self.text, self.at)
        if match:
            self.at = match.end()
            self.tokens += 1
        if self.tokens > SHELL_TOKENS or self.depth > SHELL_DEPTH:
            raise ValueError("the command is too intricate")
        return match

    def sequence(self, folder: str, nested: bool = False) -> str:
        """Parse up to the end or the closing parenthesis. Returns where that leaves the shell."""
        self.depth += 1
        while True:
            step, end = self.command(folder)
            is_case_pattern = end == ")" and not nested
            if not is_case_pattern:
                folder = self.run(step)
            if end == "(":
                if not self.skip_arithmetic():
                    self.sequence(folder, nested=True)
            elif end == "\n":
                self.read_heredocs()
            elif not end or (end == ")" and nested):
                self.depth -= 1
                return folder

    def command(self, folder: str) -> tuple[ShellStep, str]:
        """One simple command, and the operator that ends it."""
        step = ShellStep(folder=folder)
        words: list[str] = []
        end = ""
        while not end and self.at < len(self.text):
            operator = self.take(self.OPERATOR)
            if not operator:
                self.add_word(step, words, self.word(folder))
                if words[-1:] == ["[["] and KEYWORDS.issuperset(words[:-1]):
                    self.skip_condition(folder)
            elif operator["redirect"]:
                self.redirect(step, operator["redirect"])
            else:
                end = operator["end"] or ""
        keyword = first_of(word for word in words if word not in ("do", "then", "else", "{"))
        if keyword in ("for", "until", "while"):
            self.loops += 1
        elif keyword == "done":
            self.loops -= 1
        step.looped = self.loops > 0
        step.background = end == "&"
        step.piped = end in ("|", "|&")
        step.words = unwrap(words, folder)
        self.assign(words, step)
        return step, end

    def add_word(self, step: ShellStep, words: list[str], written: str) -> None:
        expanded = alternatives(written.replace(WILD, ""))
        words += expanded
        if WILD in written:
            step.globs = [*step.globs, *expanded]

    def assign(self, words: Sequence[str], step: ShellStep) -> None:
        """Follow `name=value`, where that is all that a command does and the value is one word."""
        if step.program in ("for", "read", "unset"):
            self.variables = {}
        if step.words and step.program not in ("export", "local"):
            return
        for name, equals, value in (word.partition("=") for word in words):
            is_plain = len(value.split()) == 1 and len(value) < 1000 and not step.looped
            if equals:
                self.variables[name] = value if is_plain else UNKNOWN

    def skip_condition(self, folder: str) -> None:
        """Between `[[` and `]]`, `>` compares."""
        while self.at < len(self.text):
            if not self.take(r"[\s<>()&|;]+") and self.word(folder) == "]]":
                return

    def skip_arithmetic(self) -> bool:
        """After one parenthesis, pass the rest of `(( ... ))`, if that is what this is."""
        if not self.text.startswith("(", self.at):
            return False
        depth = 0
        for at in range(self.at, min(len(self.text), self.at + 1000)):
            depth += {"(": 1, ")": -1}.get(self.text[at], 0)
            if depth == 0:
                is_arithmetic = self.text.startswith("))", at)
                if is_arithmetic:
                    self.at = at + 2
                return is_arithmetic
        return False

    def redirect(self, step: ShellStep, written: str) -> None:
        operator = written.lstrip("0123456789")
        while self.text.startswith((" ", "\t"), self.at):
            self.at += 1
        target = self.word(step.folder).replace(WILD, "")
        if "\1" in target:
            target = UNKNOWN
        copies_a_descriptor = operator == ">&" and not target.strip("0123456789-")
        is_stdout = written[0] in "1>&"
        if operator in ("<<", "<<-"):
            self.heredocs.append((target, step))
        elif operator == "<<<":
            step.heredoc = target
        elif operator == "<":
            step.inputs = [*step.inputs, target]
        elif ">" in operator and not copies_a_descriptor:
            if is_stdout:
                step.outputs = [*step.outputs, target]
            else:
                step.others = [*step.others, target]
            if ">>" not in operator and "<" not in operator:
                step.clobbered = [*step.clobbered, target]

    def read_heredocs(self) -> None:
        for word, step in self.heredocs:
            last_line = re.compile(rf"^\t*{re.escape(word)}\r?$", re.M)
            end = last_line.search(self.text, self.at)
            step.heredoc = self.text[self.at : end.start() if end else None]
            self.at = end.end() if end else len(self.text)
        self.heredocs = []

    def word(self, folder: str) -> str:
        has_tilde = self.text.startswith("~", self.at)
        word = ""
        quoted = False
        while self.at < len(self.text):
            if self.text[self.at] == '"':
                self.at += 1
                quoted = not quoted
                continue
            piece = self.piece(folder, quoted)
            if piece is None:
                break
            word += piece
        if has_tilde and UNKNOWN not in word:
            return os.path.expanduser(word)
        return word

    def piece(self, folder: str, quoted: bool) -> str | None:
        """The next piece of a word, or None at its end."""
        char = self.text[self.at]
        if char == "\\":
            self.at += 2
            return self.text[self.at - 1 : self.at].strip("\n")
        if char == "'" and not quoted:
            literal = self.take(r"'([^']*)'?")
            return literal[1] if literal else ""
        substitutes_a_process = not quoted and self.text.startswith(("<(", ">("), self.at)
        if char in "$`" or substitutes_a_process:
            return self.expansion(folder, quoted)
        plain = self.take(self.QUOTED if quoted else self.BARE)
        if not plain:
            return None
        if quoted:
            return plain[0]
        is_wild = "*" in plain[0] or "?" in plain[0] or "[" in plain[0]
        return with_braces_marked(plain[0]) + (WILD if is_wild else "")

    def expansion(self, folder: str, quoted: bool) -> str:
        if self.take(r"[$<>]\("):
            if not self.skip_arithmetic():
                self.sequence(folder, nested=True)
            return UNKNOWN
        backticks = self.take(r"`([^`]*)`?")
        if backticks:
            self.nest(backticks[1], folder)
            return UNKNOWN
        if not quoted and self.take(r"\$'(?:[^'\\]|\\.)*'?"):
            return UNKNOWN
        variable = self.take(self.VARIABLE)
        if not variable:
            return UNKNOWN
        known = {"HOME": os.path.expanduser("~"), **self.variables, "PWD": folder, "": "$"}
        return known.get(variable[0].strip("${}"), UNKNOWN)

    def nest(self, command: str, folder: str) -> None:
        inner = ShellParser(command, self.depth, self.tokens)
        inner.loops = self.loops
        inner.sequence(folder)
        self.steps += inner.steps
        self.tokens = inner.tokens

    def run(self, step: ShellStep) -> str:
        """Note a step, or the steps of a shell that it starts. Returns the folder after it."""
        if step.program in SHELLS:
            given = split_options(step.words[1:], "-o")
            if given.has("-c") and given.operands:
                self.nest(given.operands[0], step.folder)
                step = step.running([])
        elif step.program == "eval" and UNKNOWN not in "".join(step.words):
            self.nest(" ".join(step.words[1:]), step.folder)
            step = step.running([])
        if step.words or step.outputs or step.others or step.background:
            self.steps.append(step)
        return step.folder_after()


def steps_of(command: str, folder: str) -> tuple[list[ShellStep], str]:
    """A command line's steps, and the folder that it ends in."""
    parser = ShellParser(command)
    try:
        end = parser.sequence(folder)
    except ValueError:
        return [*parser.steps, ShellStep(folder=folder).running([UNKNOWN])], folder
    return parser.steps, end


def starting_folder(command: str, end: str, failed: bool) -> str:
    """Where a command began that left its shell in `end`. A harness undoes a `cd` that strays.

    `cd src` that ends in /r/src began in /r. `cd ..` that ends in /r began in some folder of /r.
    `cd /r/src` can have begun anywhere.
    """
    if "cd" not in command and "pushd" not in command:
        return end
    level = f"/{UNKNOWN}start"  # follow its `cd`s from a made-up folder, to learn where they lead
    _, reached = steps_of(command, level * SHELL_DEPTH)
    if not reached.startswith(level):  # somewhere absolute, which says nothing about where from
        stayed_there = UNKNOWN in reached or real_path(reached) == end
        return NOWHERE if stayed_there else end
    ups = SHELL_DEPTH - reached.count(UNKNOWN)  # `cd ../a/b` goes up once, and then down "/a/b"
    down = reached.rpartition(level)[2]
    was_undone = not end.endswith(down) or (failed and down and os.path.isdir(end + down))
    if was_undone:
        return end
    return (end.removesuffix(down) + f"/{UNKNOWN}" * ups) or "/"


# ---- Git commands --------------------------------------------------------------------------------

GIT_OPTIONS = {  # that take a value
    "checkout": "-b -B --orphan",
    "clean": "-e --exclude",
    "commit": "-m -F -c -C --message --file --author --date --fixup",
    "restore": "-s --source",
    "stash": "-m --message",
    "switch": "-c -C --orphan",
}
GIT_HARMLESS = frozenset(
    """add blame branch cat-file check-attr check-ignore cherry config count-objects describe diff
    diff-files diff-index diff-tree fetch for-each-ref fsck gc grep hash-object help log ls-files
    ls-remote ls-tree merge-base merge-tree name-rev notes push range-diff reflog remote rev-list
    rev-parse shortlog show show-branch show-ref status symbolic-ref tag update-index update-ref var
    verify-commit version whatchanged""".split()
)
GIT_SLOW = frozenset("bisect clone fetch fsck gc lfs ls-remote pull push rebase submodule".split())
GIT_COMMITTERS = ("am", "cherry-pick", "commit", "merge", "revert")
GIT_LONG_OPTIONS = """--abort --all --amend --cached --discard-changes --dry-run --exclude --force
    --hard --include-untracked --merge --patch --skip --source --staged --update
    --worktree""".split()


class GitCall(Arguments):
    """A git step, taken apart."""

    verb: str = ""
    folder: str = ""
    settings: Sequence[str] = ()  # given with -c
    words: Sequence[str] = ()  # after the verb

    @property
    def action(self) -> str:
        """The first operand, as in `git stash pop`."""
        return self.operands[0] if self.operands else ""

    def pathspecs(self) -> list[str]:
        """The operands that name files."""
        operands = list(self.operands)
        if self.verb == "stash" and self.action == "push":
            return operands[1:]
        if self.verb in ("checkout", "stash") and self.dashes is not None:
            return operands[self.dashes :]
        if self.verb == "checkout" and not self.has("-b -B --orphan"):
            return operands if operands and self.is_path(operands[0]) else operands[1:]
        if self.verb == "clean":
            return operands or ["."]
        if self.verb in ("add", "checkout-index", "commit", "mv", "restore", "rm"):
            return operands
        return []

    def is_path(self, word: str) -> bool:
        """Whether a word that could be a branch is a file: `src/a.py`, but not `rel/1.x`."""
        path = os.path.join(self.folder, word)
        if "*" in word or word.startswith(":/") or os.path.lexists(path):
            return True
        folder, name = os.path.split(path)  # it may have been deleted
        return bool(re.fullmatch(r"(?!v?\d).+\.[A-Za-z]+", name)) and os.path.isdir(folder)

    def only_reads(self) -> bool:
        """Whether it leaves the working tree alone."""
        if self.verb in GIT_HARMLESS or self.has("--help --dry-run"):
            return True
        if self.verb in ("bisect", "lfs", "stash", "submodule", "worktree"):
            return self.action in ("clear", "drop", "list", "log", "ls-files", "show", "status")
        if self.verb == "apply":
            return self.has("--check --stat --numstat --cached") and not self.has("--apply")
        if self.verb == "restore":
            return self.has("-S --staged") and not self.has("-W --worktree")
        if self.verb == "reset":
            return not self.has("--hard --merge --keep")
        return self.verb in ("clean", "rm") and self.has("-n --cached")

    def quotes_files(self) -> bool:
        if self.verb == "rev-parse" and any(":" in operand for operand in self.operands):
            return True
        shows = self.verb in ("blame", "cat-file", "diff", "grep", "show") or self.has("-p --patch")
        return shows and not self.has("--stat --name-only --name-status")


def spelled_out(word: str) -> str:
    """git takes the start of a long option for all of it."""
    name, equals, value = word.partition("=")
    if not name.startswith("--") or len(name) < 4 or name == "--include":
        return word
    full = first_of(each for each in GIT_LONG_OPTIONS if each.startswith(name))
    return f"{full or name}{equals}{value}"


def git_call(step: ShellStep) -> GitCall:
    common = split_options(step.words[1:], "-C -c --git-dir --work-tree", stop=True)
    verb, *words = common.operands or ["help"]
    words = [spelled_out(word) for word in words]
    own = split_options(words, GIT_OPTIONS.get(verb, ""))
    folder = step.folder
    settings = []
    before_verb = step.words[: len(step.words) - len(common.operands)]
    for option, value in zip(before_verb, before_verb[1:]):
        if option == "-C":  # each starts where the last one led
            folder = path_from(folder, value)
        elif option == "-c":
            settings.append(value)
    folder = spelled_on_disk(path_from(folder, common.options.get("--work-tree", ".")))
    return GitCall(verb=verb, folder=folder, settings=settings, words=words, **vars(own))


# ---- Git effects ---------------------------------------------------------------------------------
# Which dirty files a git command touches, by its words alone.

if TYPE_CHECKING:
    Verb = Literal["discard", "overwrite", "stash", "stage", "commit", "move"]

DISCARDS = ("discard", "overwrite")
SWEEPS = ("stage", "commit")


class GitEffect(Record):
    verb: Verb = "discard"
    pathspecs: Sequence[str] = (":/",)
    untracked: Literal["no", "all"] = "no"  # which it takes, in the words of `git status`
    reaches: Literal["any", "staged", "unstaged"] = "any"
    ignored: bool = False  # it takes ignored files too
    source: str = ""  # the commit that it takes files from. They overwrite untracked ones
    overlays: bool = False  # it leaves alone the files which that commit lacks
    instead: str = ""  # the form that takes named files
    message: str = ""

    def takes(self, letters: str) -> bool:
        """Whether it touches a file that has these letters: for the index, then the disk."""
        if letters == "??":
            return self.untracked == "all"
        if self.reaches == "staged":
            return letters[0] != "."
        return self.reaches == "any" or letters[1] != "."


RESTORE = GitEffect(instead="git restore --staged --worktree --")


def stash_effect(call: GitCall) -> GitEffect | None:
    has_only_paths = not call.operands or call.dashes == 0
    if call.action not in ("push", "save") and not has_only_paths:
        return None
    reaches: Literal["any", "staged"] = "staged" if call.has("-S --staged") else "any"
    if call.has("-u -a --include-untracked --all"):
        effect = GitEffect(
            verb="stash", reaches=reaches, untracked="all", instead="git stash push -u --"
        )
        return replace(effect, ignored=call.has("-a --all") and not call.pathspecs())
    return GitEffect(verb="stash", reaches=reaches, instead="git stash push --")


def forced_effect(call: GitCall) -> GitEffect | None:
    is_forced = call.has("-f --force --discard-changes")
    if not is_forced or call.only_reads():
        return None
    return RESTORE if call.verb == "rm" else replace(RESTORE, source=call.action)


def checkout_effect(call: GitCall) -> GitEffect | None:
    paths = call.pathspecs()
    if not paths or call.only_reads():
        return forced_effect(call) if call.verb == "checkout" else None
    if len(paths) < len(call.operands):
        return replace(RESTORE, source=call.action, overlays=not call.has("--no-overlay"))
    if call.has("-s --source -S --staged"):
        return replace(RESTORE, source=call.options.get("-s") or call.options.get("--source", ""))
    return GitEffect(reaches="unstaged", instead="git restore --")


def abort_effect(call: GitCall) -> GitEffect | None:
    if call.verb == "reset" and call.has("--hard"):
        return replace(RESTORE, source=call.action)
    if call.verb in ("am", "rebase"):
        return GitEffect() if call.has("--abort --skip") else None
    return GitEffect(reaches="staged") if call.has("--abort --skip --merge") else None


def plumbing_effect(call: GitCall) -> GitEffect | None:
    if call.verb == "read-tree":
        return replace(RESTORE, source=call.action) if call.has("-u") else None
    takes_files = call.has("-f --force") and (call.has("-a --all") or call.operands)
    if not takes_files or call.has("--prefix --temp"):
        return None
    return GitEffect(reaches="unstaged", instead="git restore --")


def add_effect(call: GitCall) -> GitEffect | None:
    adds_something = call.operands or call.has("-A -u --all --update")
    if not adds_something or call.has("-n -i"):
        return None
    effect = GitEffect(verb="stage", reaches="unstaged", instead="git add --")
    if not call.has("-u --update"):
        effect.untracked = "all"
    return effect


def commit_effect(call: GitCall) -> GitEffect:
    import shlex

    message = (first_of(values_of(call.words, "-m --message")) or UNKNOWN).partition("\n")[0]
    is_sayable = message.isprintable() and "`" not in message and len(message) <= 200
    if not is_sayable:
        message = "Say what changed"
    effect = GitEffect(
        verb="commit", instead=f"git commit -m {shlex.quote(message)} --", message=message
    )
    if call.has("--amend"):
        effect = GitEffect(verb="commit")
    if not call.operands and not call.has("-a --all"):
        effect.reaches = "staged"
    return effect


GIT_EFFECTS: dict[str, Callable[[GitCall], GitEffect | None]] = {
    **dict.fromkeys(("am", "cherry-pick", "merge", "rebase", "reset", "revert"), abort_effect),
    **dict.fromkeys(("checkout", "restore"), checkout_effect),
    **dict.fromkeys(("checkout-index", "read-tree"), plumbing_effect),
    **dict.fromkeys(("rm", "switch"), forced_effect),
    "add": add_effect,
    "commit": commit_effect,
    "stash": stash_effect,
}


def git_effect_of(call: GitCall) -> GitEffect | None:
    if call.verb not in GIT_EFFECTS or call.has("--help --dry-run -p --patch"):
        return None
    if call.has("--pathspec-from-file"):
        call = replace(call, operands=[UNKNOWN], dashes=0)
    effect = GIT_EFFECTS[call.verb](call)
    return effect and replace(effect, pathspecs=call.pathspecs() or [":/"])


# ---- Known programs ------------------------------------------------------------------------------
# Data: what the usual programs do to files. A name may include subcommands, joined by "/".

if TYPE_CHECKING:
    FileAction = Literal["read", "edit", "overwrite", "empty", "remove", "copy", "move"]

HARMLESS = frozenset(  # the shell's own, and small tools. They write nothing and go unnamed
    """: [ [[ alias apply_patch base64 basename break cal case cd cksum clear cmp column comm
    continue date declare df dirname du echo exit export expr false fd file find fold for free hash
    hexdump hostname id jobs kill let local ls lsof md5sum mkdir nproc od pgrep pkill popd printenv
    printf ps pushd pwd read readlink realpath return rev rmdir seq set sha1sum sha256sum shasum
    shift shopt sleep stat strings test tput tr tree true type ulimit umask uname unset uptime wait
    wc which whoami""".split()
)
WAITERS = ("du", "read", "sleep", "wait")  # of those, the ones that may take long
LOOKERS = frozenset(  # they write nothing in a checkout
    """ack ag cloc dig gh glab host journalctl man nc netstat nslookup pg_isready ping pydoc
    redis-cli ss tokei top vmstat whereis deactivate workon asdf/shell conda/activate
    conda/deactivate fnm/use mamba/activate micromamba/activate nvm/use pyenv/activate pyenv/shell
    sdk/use
    brew/info brew/list cargo/metadata cargo/search cargo/tree cargo/version conda/info conda/list
    docker/images docker/info docker/inspect docker/logs docker/ps docker/stats docker/version
    docker/compose/config docker/compose/logs docker/compose/ps go/doc go/env go/list go/version
    go/mod/graph go/mod/verify go/mod/why kubectl/describe kubectl/get kubectl/logs kubectl/top
    npm/explain npm/info npm/list npm/ls npm/outdated npm/root npm/search npm/show npm/view
    npm/whoami npm/why npm/config/get npm/config/list npm/pkg/get pip/check pip/config pip/freeze
    pip/index pip/list pip/show pnpm/list pnpm/ls pnpm/outdated pnpm/view pnpm/why poetry/check
    poetry/show poetry/env/info rustup/show systemctl/status uv/tree uv/pip/check uv/pip/freeze
    uv/pip/list uv/pip/show uv/pip/tree uv/python/list yarn/info yarn/list yarn/why""".split()
)
NO_LOOKERS = frozenset(  # subcommands of those that do write
    """gh/gist/clone gh/issue/develop gh/pr/checkout gh/pr/merge gh/release/download gh/repo/clone
    gh/repo/fork gh/repo/sync gh/run/download glab/mr/checkout glab/repo/clone""".split()
)
CHECKERS = frozenset(  # tests, type checks, builds, installs and dev servers
    """bandit basedpyright behave build celery coverage daphne flake8 gunicorn http.server hypercorn
    mypy py.test py_compile compileall pycodestyle pydocstyle pyflakes pylint pyre pyright pytest
    ptw sphinx-build streamlit ty unittest uvicorn vulture nox tox django-admin/check
    django-admin/test django-admin/runserver fastapi/dev fastapi/run flask/run hatch/build
    hatch/test manage.py/check manage.py/runserver manage.py/test mkdocs/build mkdocs/serve
    pdm/build pdm/install pdm/sync pip/install poetry/build poetry/install poetry/lock uv/build
    uv/lock uv/pip/install uv/sync ava c8 cypress esbuild http-server jasmine jest karma live-server
    mocha nodemon nyc parcel playwright/test rollup rspack serve storybook/build storybook/dev
    svelte-check swc tap tsc tsgo tsup vite vitest vue-tsc webpack webpack-dev-server astro/build
    astro/check astro/dev bun/build bun/test deno/check deno/test nest/build nest/start next/build
    next/dev next/start ng/build ng/serve ng/test npm/ci nuxt/build nuxt/dev react-scripts/build
    react-scripts/start react-scripts/test wrangler/dev
    air ginkgo gotestsum govulncheck staticcheck go/build go/install go/mod/download go/test go/vet
    bacon rustc cargo/audit cargo/b cargo/bench cargo/build cargo/c cargo/check cargo/deny cargo/doc
    cargo/fetch cargo/llvm-cov cargo/nextest cargo/t cargo/tarpaulin cargo/test cargo/update
    trunk/build trunk/serve wasm-pack
    checkstyle javac javadoc kotlinc pmd spotbugs
    actionlint bazel/build bazel/test cc clang cmake ctest docker/build g++ gcc hadolint ninja
    shellcheck yamllint dotnet/build dotnet/test phpunit rspec swift/build swift/test""".split()
)
PYTHON_FILES = ".py .pyi .ipynb .md"
# The next three map a program to the only suffixes that it rewrites in a folder, or "" for any.
LINTERS = {  # checkers, until a flag makes them rewrite their operands
    **dict.fromkeys("autoflake autopep8 docformatter ruff ruff/check yapf".split(), PYTHON_FILES),
    **dict.fromkeys("biome codespell eslint markdownlint next/lint ng/lint oxlint".split(), ""),
    **dict.fromkeys("deno/lint prettier standard stylelint typos xo clang-format".split(), ""),
    **dict.fromkeys("gofmt gofumpt goimports golangci-lint golines".split(), ".go"),
    **dict.fromkeys("google-java-format ktlint".split(), ".java .kt .kts"),
    "cargo/clippy": ".rs",
    "shfmt": "",
}
FORMATTERS = {  # they rewrite their operands, until a flag makes them checkers
    **dict.fromkeys("black blue isort pyupgrade ruff/format uv/format".split(), PYTHON_FILES),
    **dict.fromkeys("deno/fmt dprint/fmt mdformat oxfmt taplo/fmt terraform/fmt".split(), ""),
    **dict.fromkeys("go/fix go/fmt golangci-lint/fmt".split(), ".go"),
    **dict.fromkeys("cargo/fix cargo/fmt rustfmt".split(), ".rs"),
}
FIX_FLAGS = "--apply --apply-unsafe --fix --fix-only --in-place --replace --write --write-changes"
SHORT_FIX_FLAGS = {  # the same letters mean other things to other programs
    **dict.fromkeys("codespell gofmt gofumpt goimports golines prettier shfmt typos".split(), "-w"),
    **dict.fromkeys("autoflake autopep8 clang-format docformatter yapf".split(), "-i"),
    "google-java-format": "-i -r",
    "ktlint": "-F --format",
}
CHECK_FLAGS = "--check --check-only --diff --dry-run -check"
UPDATE_FLAG = r"-u|--?(?:[\w-]*-)?(?:accept|bless|fix|regen|update|write)[\w-]*(?:=.*)?"
# Options of formatters whose values may be paths, and yet are no targets.
SETTING_OPTIONS = """--config --config-path --exclude --extend-exclude --ignore-path
    --ignore-pattern --manifest-path --package --settings-path --skip -c -p"""
LAUNCHERS = frozenset(  # they run the tool that they name
    """bunx npx pnpx uvx bun/x bundle/exec conda/run go/tool npm/exec pipenv/run pipx/run pnpm/dlx
    pnpm/exec poetry/run rye/run uv/run uv/tool/run yarn/dlx yarn/exec""".split()
)
TOOL_OR_TASK_RUNNERS = frozenset("bun pnpm yarn hatch/run pdm/run pixi/run".split())
TASK_RUNNERS = TOOL_OR_TASK_RUNNERS | frozenset(  # of a project's task, only the name is known
    """ant gmake gradle gradlew just lerna mage make mvn mvnd mvnw nox npm nx poe rake sbt task tox
    turbo cargo/watch deno/task mise/run""".split()
)
VALUED_OPTIONS = """--app --cwd --dir --directory --env-file --extra --file --filter --from --group
    --jobs --name --package --prefix --project --projects --python --tests --with --workspace -C -F
    -X -W -f -j -n -p -w -x"""  # of launchers and task runners, and before a subcommand
CHECKING_TASKS = frozenset(
    """all analyze assemble bench boot build check checkstyle ci classes clippy compile cov cover
    coverage dev docs e2e integration jar jest lint mypy package preview py pytest serve server
    smoke spec start storybook t test tests tsc type typecheck types typing unit validate verify vet
    vitest watch""".split()
)
WRITING_TASKS = frozenset(
    """add apply bless bump codegen fix fmt format gen generate migrate prettier regen release
    rewrite sync tidy update upgrade write""".split()
)
# These say nothing either way.
IDLE_TASKS = frozenset("clean run run-many run-script affected workspaces".split())
INTERPRETERS = {  # and the options that give them a script
    "python": "-c",
    "node": "-e -p --eval --print",
    "bun": "-e --eval",
    "perl": "-e -E",
    "php": "-r",
    "ruby": "-e",
}
SEARCH_OPTIONS = (
    "-e -f -m -A -B -C --regexp --file --include --exclude --exclude-dir --context --max-count"
)
READERS = {  # programs that show the files they name, and their options that take a value
    **dict.fromkeys("bat cat diff less more nl paste tac uniq xxd".split(), ""),
    **dict.fromkeys(("egrep", "fgrep", "grep"), SEARCH_OPTIONS),
    "awk": "-F -v -f -i",
    "cut": "-d -f -c -b",
    "head": "-n -c",
    "jq": "-f",
    "rg": SEARCH_OPTIONS + " -g -t -T -r --glob --type",
    "sed": "-e -f --expression --file",
    "sort": "-k -t -o --output",
    "tail": "-n -c",
    "yq": "-o -p",
}
COPYING_OPTIONS = "-t -S --target-directory --suffix"
WRITERS: dict[str, tuple[FileAction, str]] = {  # what each does to its files, and such options
    **dict.fromkeys(("rm", "unlink"), ("remove", "")),
    "shred": ("remove", "-n -s"),
    "truncate": ("empty", "-s -r"),
    "dd": ("overwrite", ""),
    "tee": ("overwrite", ""),
    "cp": ("copy", COPYING_OPTIONS),
    "install": ("copy", f"{COPYING_OPTIONS} -m -o -g"),
    "ln": ("copy", COPYING_OPTIONS),
    "rsync": ("copy", "-e -f --exclude --include --filter"),
    "mv": ("move", COPYING_OPTIONS),
    "touch": ("edit", "-r -t -d"),
    "perl": ("edit", "-e -E -M -I"),
}
COPIERS = [name for name, (action, _) in WRITERS.items() if action in ("copy", "move")]
LINK_WRITERS = ("ln", "mv", "rm", "unlink", "git mv", "git rm")  # of a link, not of its target
SEARCHERS = ("egrep", "fgrep", "grep", "rg")
EDITORS = ("awk", "perl", "sed", "yq")  # with a flag, they rewrite files that exist
SCRIPTED = ("jq", *EDITORS, *SEARCHERS)  # their first operand is no file
SCRIPT_WRITES = {"awk": r"print[^;}]*[>|]|system", "sed": r"(?:^|[;/\d])w \S"}
OTHER_NAMES = {
    "archie.py": "archie",
    "gawk": "awk",
    "gsed": "sed",
    "mawk": "awk",
    "nodejs": "node",
    "pip3": "pip",
}
WITH_SUBCOMMANDS = ("cargo", "docker", "gh", "go", "npm", "pip", "pnpm", "ruff", "uv", "yarn")


# ---- Program kinds -------------------------------------------------------------------------------
# What one program, with its arguments, can do to files.

if TYPE_CHECKING:
    ProgramKind = Literal["looks", "checks", "formats", "unknown"]

IN_PLACE = r"(-[A-Za-z0-9]*?[iI])([.~_].*)?"  # the option, and the suffix of a backup
ENVIRONMENT_SCRIPT = (
    r"(?:^|/)(?:activate[\w.]*|\.?env[\w.]*|(?:nvm|conda)\.sh|\.\w*(?:rc|profile))$"
)
STRING_LITERAL = r"""(["'`])([^"'`\n\0]{1,300})\1"""
WRITING_CODE = r"(?i)write|append|unlink|remove|rename|copy|move|dump|save|open\([^)]*,\s*\W[wa>]"
ROAMING_CODE = (  # it may reach files that it does not spell out
    r"(?i)glob|walk|listdir|scandir|iterdir|readdir|argv|stdin|environ|process|system|exec|spawn"
    r"""|path\.join|\) */|\bf["'][^"']*/|\$\{|["'] *\+ *\w+ *[+,]"""
)


class FileTool(Arguments):
    """One of READERS or WRITERS, taken apart. Its operands are files."""

    name: str = ""
    script: str = ""
    backup: str = ""  # the suffix of the copy that an edit in place leaves
    action: FileAction = "read"
    targets: Sequence[str] = ()  # what it does that to. Of a copy or a move, the one destination
    sources: Sequence[str] = ()  # what it copies or moves

    def edits_in_place(self) -> bool:
        if self.name == "awk":
            return self.options.get("-i", "").startswith("inplace")
        return self.name in EDITORS and self.has("-i --in-place --inplace")

    def may_write_elsewhere(self) -> bool:
        if self.name in SCRIPT_WRITES:
            return bool(re.search(SCRIPT_WRITES[self.name], self.script))
        return self.name in ("uniq", "xxd") and len(self.operands) > 1

    def searches_folders(self) -> bool:
        return self.name == "rg" or (self.name in SEARCHERS and self.has("-r -R"))

    def shows_no_text(self) -> bool:
        return self.name in SEARCHERS and self.has("-q -l -L --quiet")

    def copies_contents(self, source: str) -> bool:
        """Whether a source stands for what is in a folder, and not for the folder."""
        return os.path.basename(source) == "." or (self.name == "rsync" and source.endswith("/"))

    def spares_what_is_there(self) -> bool:
        is_gentle = self.has("-n -b --no-clobber --dry-run --ignore-existing --backup")
        return is_gentle or (self.name == "ln" and not self.has("-f --force"))


def without_backup(step: ShellStep, name: str) -> tuple[list[str], str]:
    """The arguments of `sed` or `perl` with a plain `-i`, and the suffix that came with it."""
    words = []
    suffix = ""
    follows_bare_option = False
    for word in step.words[1:]:
        option = re.fullmatch(IN_PLACE, word)
        is_suffix = re.fullmatch(r"[.~_][\w.~-]*", word) and not os.path.lexists(step.path(word))
        if option and (name == "sed" or option[1].endswith("i")):
            words.append(option[1][:-1] + "i")  # BSD's `sed -I` is much the same
            suffix = option[2] or ""
        elif follows_bare_option and is_suffix:  # as BSD has it
            suffix = word
        elif word:
            words.append(word)
        follows_bare_option = bool(option) and not suffix and name == "sed"
    return words, suffix


def file_tool(step: ShellStep) -> FileTool | None:
    """What a step does to the files that it names, if its program is one that is known to."""
    name = common_name(step)
    if name not in READERS and name not in WRITERS:
        return None
    action, valued = WRITERS.get(name) or ("read", READERS[name])
    tool = FileTool(name=name, action=action)
    words = step.words[1:]
    if name in ("sed", "perl"):
        words, tool.backup = without_backup(step, name)
    given = split_options(words, valued)
    tool.options = given.options
    tool.operands = given.operands
    inline = {"jq": "", "perl": "-e -E", "yq": ""}.get(name, "-e")
    script_is_an_option = given.has(f"{inline} -f --file --regexp --expression")
    if name in SCRIPTED and given.operands and not script_is_an_option:
        tool.script, *tool.operands = given.operands
    find_targets(tool)
    return tool


def find_targets(tool: FileTool) -> None:
    operands = tool.operands
    only_grows = tool.has("-a --append") or tool.options.get("-s", "").startswith(("+", ">"))
    if tool.edits_in_place() or (tool.name in ("tee", "truncate") and only_grows):
        tool.action = "edit"
    if tool.name == "sort" and tool.has("-o --output"):
        tool.targets = [tool.options.get("-o") or tool.options.get("--output", "")]
        tool.action = "edit" if tool.targets[0] in operands else "overwrite"
    elif tool.name == "dd":
        tool.targets = [word.removeprefix("of=") for word in operands if word.startswith("of=")]
    elif tool.name in COPIERS:
        folder = (
            ""
            if tool.name == "rsync"
            else tool.options.get("-t") or tool.options.get("--target-directory")
        )
        tool.targets = [folder] if folder else operands[-1:]
        tool.sources = operands if folder else operands[:-1]
    elif tool.action != "read":
        tool.targets = operands


def destinations(step: ShellStep, sources: Sequence[str], target: str) -> list[str]:
    """Where a finished copy or move put its sources: in `target`, unless it had to make that."""
    if UNKNOWN in step.path(target) or not os.path.isdir(step.path(target)):
        return [target]
    names = [os.path.basename(source.rstrip("/")) for source in sources]
    inside = [os.path.join(target, name) for name in names]
    if len(inside) != 1 or UNKNOWN in inside[0] or "*" in inside[0]:
        return inside
    has_arrived = os.path.lexists(step.path(inside[0]))
    is_file = os.path.isfile(step.path(sources[0]).replace(UNKNOWN, ""))
    return inside if has_arrived or is_file else [target]


def common_name(step: ShellStep) -> str:
    """A program's name without a version, as in `python3.12` or `prettier@3`."""
    name = step.program.partition("@")[0] or step.program
    if name.rstrip("0123456789.") in ("python", "pypy"):
        return "python"
    return OTHER_NAMES.get(name, name)


def known_as(step: ShellStep, *tables: Container[str]) -> tuple[str, Sequence[str]]:
    """The longest name that any of the tables has for a step, and the words after it."""
    name = common_name(step)
    words = step.words[1:]
    found: tuple[str, Sequence[str]] = ("", ())
    for _ in range(3):
        if any(name in each for each in tables):
            found = (name, words)
        if words and words[0].startswith("+"):  # as in `cargo +nightly fmt`
            words = words[1:]
        operands = split_options(words, VALUED_OPTIONS, stop=True).operands
        if not operands:
            break
        name = f"{name}/{operands[0]}"
        words = operands[1:]
    return found


def launched(step: ShellStep) -> ShellStep | None:
    """What a launcher such as `uv run` or `python -m` runs."""
    launcher, words = known_as(step, LAUNCHERS)
    if launcher:
        given = split_options(words, VALUED_OPTIONS, stop=True)
        if not given.operands:
            return None
        package, *rest = given.operands
        folder = step.path(given.options.get("--directory", "."))
        return replace(step, folder=folder).running([re.sub(r"^@[\w-]+/", "", package), *rest])
    if common_name(step) == "python":
        given = split_options(step.words[1:], "-X -W -c", stop=True)
        script = os.path.basename(first_of(given.operands) or "")
        if given.operands and (given.has("-m") or script in KNOWN_SCRIPTS):
            return step.running(given.operands)
    runner, words = known_as(step, TOOL_OR_TASK_RUNNERS)
    operands = split_options(words, VALUED_OPTIONS, stop=True).operands
    if runner and operands:
        tool = step.running(operands[1:] if operands[0] == "run" else operands)
        is_known = known_as(tool, CHECKERS, LINTERS, FORMATTERS, ["python"])[0]
        if is_known and tool.program not in CHECKING_TASKS:
            return tool
    return None


def unlaunched(step: ShellStep) -> ShellStep:
    """The program that a step runs in the end, as in `uv run python -m pytest`."""
    for _ in range(3):
        step = launched(step) or step
    return step


def name_words(name: str) -> set[str]:
    """The words of a name such as `test:unit` or `spotlessApply`."""
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+(?:2e)?", name)}


def only_checks(task: str) -> bool:
    """Whether a task's name says so, as `lint` and `format:check` do, and `lint:fix` does not."""
    words = name_words(task)
    if words & WRITING_TASKS:
        return "check" in words and words.isdisjoint(("fix", "write", "update", "apply"))
    return bool(words & CHECKING_TASKS)


def default_goal_builds(step: ShellStep, given: Arguments) -> bool:
    """Whether a bare `make` only builds: by its flags, or by the name of its first target."""
    folder = step.path(given.options.get("-C", "."))
    text = "" if UNKNOWN in folder else read_text(os.path.join(folder, "Makefile"), 64 << 10)
    goal = re.search(r"(?m)^([\w$][^\s:=]*)\s*:(?!=)", text)
    if not goal:
        return given.has("-j --jobs")
    return name_words(goal[1]).isdisjoint(WRITING_TASKS)


def task_kind(step: ShellStep, runner: str, words: Sequence[str]) -> ProgramKind:
    task_option = {"cargo/watch": "-x", "nox": "-s", "nx": "-t", "tox": "-e"}.get(runner, "")
    spelling = {"-j": "-j1", "-pl": "--projects", "-rf": "--from"}  # getopt would misread these
    words = [spelling.get(word, word) for word in words]
    given = split_options(words, f"{VALUED_OPTIONS} {task_option} -D -P -T")
    named = [
        *given.operands[: given.dashes],
        *given.options.get(task_option, "").split()[:1],
    ]
    if runner in ("pnpm", "yarn") and first_of(named) == "workspace":
        named = named[2:]
    tasks = [
        task for task in named if task not in IDLE_TASKS and name_words(task) and "=" not in task
    ]
    if runner in TOOL_OR_TASK_RUNNERS or runner in ("just", "npm", "nx"):
        tasks = tasks[:1]  # the rest are its arguments
    if runner.startswith(("mvn", "gradle")):  # there, these two only build
        tasks = ["build" if task in ("install", "publishToMavenLocal") else task for task in tasks]
    if tasks:
        is_checker = all(map(only_checks, tasks))
    elif runner in ("gmake", "make"):
        is_checker = not IDLE_TASKS.intersection(named) and default_goal_builds(step, given)
    else:
        is_checker = runner in ("nox", "tox")
    return "checks" if is_checker else "unknown"


def program_kind_of(step: ShellStep) -> ProgramKind:
    words = step.words[1:]
    is_installed = not step.program.startswith("./")
    asks_about_it = len(words) == 1 and words[0] in ("--version", "-version", "-V", "-h", "version")
    if is_installed and (asks_about_it or "--help" in words[:3]):
        return "looks"
    if step.program in (".", "source") and re.search(ENVIRONMENT_SCRIPT, first_of(words) or ""):
        return "looks"
    name, rest = known_as(step, LOOKERS, NO_LOOKERS, CHECKERS, LINTERS, FORMATTERS, TASK_RUNNERS)
    given = split_options(rest)
    if name in LOOKERS:
        return "looks"
    if name in FORMATTERS:
        return "checks" if set(CHECK_FLAGS.split()) & set(rest) else "formats"
    if name in LINTERS:
        return "formats" if given.has(f"{FIX_FLAGS} {SHORT_FIX_FLAGS.get(name, '')}") else "checks"
    if name and any(re.fullmatch(UPDATE_FLAG, word) for word in rest):
        return "unknown"
    if name in TASK_RUNNERS:
        return task_kind(step, name, rest)
    runs_own_tests = common_name(step) == "node" and "--test" in words
    return "checks" if name in CHECKERS or runs_own_tests else "unknown"


def formatted_paths(step: ShellStep) -> tuple[list[str], str]:
    """The files, folders and globs under which a formatter writes, and the suffixes there."""
    name, rest = known_as(step, LINTERS, FORMATTERS)
    operands = split_options(rest, SETTING_OPTIONS).operands
    paths = [step.path(word.removesuffix("...")) for word in operands]  # as in Go's `./...`
    if any(UNKNOWN in path for path in paths):
        paths = []
    paths = [path for path in paths if is_glob(path) or os.path.lexists(path)]
    return paths or [step.folder], FORMATTERS.get(name) or LINTERS.get(name, "")


def inline_script(step: ShellStep) -> str:
    """The text of a script that is written into the command line."""
    options = INTERPRETERS.get(common_name(step))
    if not options:
        return ""
    given = split_options(step.words[1:], options, stop=True)
    inline = first_of(filter(None, map(given.options.get, options.split())))
    reads_stdin = first_of(given.operands) in (None, "-")
    return inline or (step.heredoc if reads_stdin else "")


def spelled_paths(step: ShellStep, script: str) -> list[str]:
    """The paths that a script which writes spells out. Only real ones cannot be secrets."""
    if not re.search(WRITING_CODE, script):
        return []
    literals = unique(literal for _, literal in re.findall(STRING_LITERAL, script))[:SHELL_PATHS]
    paths = [step.path(literal) for literal in literals if literal.strip("./ ")]
    return [path for path in paths if UNKNOWN not in path and os.path.lexists(path)]


def found_commands(step: ShellStep) -> Iterator[Sequence[str]]:
    """The commands that `find` or `fd` runs on what it finds."""
    options = ("-x", "-X", "--exec", "--exec-batch")
    if step.program == "find":
        options = ("-exec", "-execdir", "-ok", "-okdir")
    command: list[str] | None = None
    for word in [*step.words[1:], ";"]:
        if command is None:
            command = [] if word in options else None
        elif word in (";", "+"):
            yield [*command, UNKNOWN] if step.program == "fd" else command
            command = None
        else:
            command.append(UNKNOWN if "{" in word and "}" in word else word)


def is_quick(step: ShellStep) -> bool:
    """Whether a step is over in a moment."""
    if step.program == "git":
        return git_call(step).verb not in GIT_SLOW
    tool = file_tool(step)
    if tool and tool.name in ("perl", "rsync"):
        return tool.edits_in_place()
    follows = step.program == "tail" and split_options(step.words[1:]).has("-f -F --follow")
    is_small = bool(tool) or common_name(step) in HARMLESS
    return is_small and step.program not in WAITERS and not follows


# ---- Effects -------------------------------------------------------------------------------------
# What a command line reads and writes. What is not known "may write anything".

OUTSIDE_PATH = r"""(?<![^\s'"=])(?:\.\.)?/[^\s'"\0]+"""
PULL_REQUEST_MAKERS = ("gh/pr/create", "glab/mr/create")
CURL_OUTPUTS = "-o -O -J -D -c --output --remote-name --remote-name-all --dump-header --cookie-jar"


def is_plain_word(word: str) -> bool:
    """Whether this looks like a program or subcommand, and so not like a secret."""
    letters = word.removeprefix("./").rstrip("0123456789.").replace("-", "").replace(".", "")
    return len(word) <= 20 and letters.isascii() and letters.isalpha() and letters.islower()


def timing_of(steps: Sequence[ShellStep]) -> list[When]:
    """When in its command line each step runs."""
    is_slow = [not is_quick(step) for step in steps]
    for order in (range(len(steps) - 1), reversed(range(len(steps) - 1))):
        for index in order:
            if steps[index].piped:  # a pipeline lasts as long as its slowest step
                is_slow[index] = is_slow[index + 1] = is_slow[index] or is_slow[index + 1]
    slow = [index for index in range(len(steps)) if is_slow[index]]
    timing: list[When] = []
    for index, step in enumerate(steps):
        redirects_a_group = not step.words
        if not slow or is_slow[index] or redirects_a_group:
            timing.append("throughout")
        elif step.looped or slow[0] < index < slow[-1]:
            timing.append("between")
        else:
            timing.append("first" if index < slow[0] else "last")
    return timing


class Effects:
    """What a command line does to files."""

    def __init__(self, command: str, folder: str) -> None:
        self.programs: list[str] = []
        self.reads: list[str] = []
        self.glimpses: list[str] = []  # those of them that it shows a few lines of
        self.viewed: list[str] = []  # and the others
        self.moves: dict[str, str] = {}
        self.claims: list[PossibleWrite] = []
        self.makes: set[str] = set()  # the kinds of anchor that it creates
        self.committed_in = ""  # the folder of its last commit
        self.quotes = False  # its output may quote files
        self.background = False  # it leaves a process running
        self.current = PossibleWrite()  # the program being looked at, and when it runs
        self.fallback = folder.partition(UNKNOWN)[0]
        steps = steps_of(command, folder)[0] if command else []
        for step, when in zip(steps, timing_of(steps)):
            self.current = PossibleWrite(program=">", when=when)
            self.add_step(step)

    @property
    def writes(self) -> list[str]:
        """The files, folders and globs that it is known to write."""
        return unique(write.path for write in self.claims if write.kind == "named")

    @property
    def anywhere(self) -> list[str]:
        """The folders in whose checkouts it may write files that it does not name."""
        return unique(write.path for write in self.claims if write.kind in ("anywhere", "checker"))

    def add_write(self, kind: WriteKind, path: str, suffixes: str = "") -> None:
        if kind in ("anywhere", "checker") and UNKNOWN in path:
            path = self.fallback
        self.claims.append(replace(self.current, kind=kind, path=path, suffixes=suffixes))

    def add_step(self, step: ShellStep) -> None:
        if step.program == "wait":
            self.background = False
        if step.background:
            self.background = True
        if step.inputs:
            self.quotes = True
        self.add_writes(step.folder, [*step.outputs, *step.others])
        self.add_program(step)

    def add_reads(self, folder: str, words: Iterable[str]) -> None:
        for word in filter(None, words):
            self.quotes = True
            path = path_from(folder, word)
            if UNKNOWN not in path:
                self.reads.append(path)

    def add_writes(self, folder: str, words: Iterable[str]) -> None:
        for word in filter(None, words):
            path = path_from(folder, word)
            is_device = path.startswith("/dev/") and not path.startswith("/dev/shm/")
            if UNKNOWN in path or "{}" in path or len(self.claims) >= SHELL_PATHS:
                self.add_write("anywhere", folder)
            elif not is_device:
                self.add_write("named", path)

    def enter(self, name: str, subcommand: str = "") -> None:
        self.current.program = ""
        if not is_plain_word(name):
            return
        self.current.program = f"{name} {subcommand}" if is_plain_word(subcommand) else name
        if name not in HARMLESS:
            self.programs.append(self.current.program)

    def add_program(self, step: ShellStep) -> None:
        step = unlaunched(step)
        name = common_name(step)
        first = first_of(step.words[1:]) or ""
        if name == "git":
            self.add_git(git_call(step))
            return
        self.enter(name, first if name in WITH_SUBCOMMANDS else "")
        tool = file_tool(step)
        if tool:
            self.add_file_tool(step, tool)
        elif name in ("fd", "find"):
            self.add_find(step)
        elif name not in HARMLESS:
            self.add_other(step)

    def add_git(self, call: GitCall) -> None:
        self.enter("git", call.verb)
        if call.quotes_files():
            self.quotes = True
        self.add_writes(call.folder, [call.options.get("--output", "")])
        if call.only_reads():
            return
        if call.verb in GIT_COMMITTERS:
            self.makes.add("commit")
            self.committed_in = self.fallback if UNKNOWN in call.folder else call.folder
        if call.verb == "worktree" and call.action in ("move", "remove"):
            self.add_writes(call.folder, call.operands[1:])
        paths = call.pathspecs()
        has_magic = any(path.startswith(":") for path in paths)
        if not paths or has_magic or call.verb == "commit":  # a commit's hooks may reformat files
            self.add_write("anywhere", call.folder)
        else:
            self.add_writes(call.folder, paths)

    def add_find(self, step: ShellStep) -> None:
        if any(word.startswith(("-delete", "-fprint", "-fls")) for word in step.words):
            self.add_unknown(step)
        for command in found_commands(step):
            inner = ShellStep(folder=step.folder).running(command)
            if inner.program not in ("fd", "find"):
                self.add_program(inner)

    def add_other(self, step: ShellStep) -> None:
        name = common_name(step)
        given = split_options(step.words[1:])
        if known_as(step, PULL_REQUEST_MAKERS)[0]:
            self.makes.add("pull_request")
        if name == "archie" and first_of(given.operands) not in ("init", "changes"):
            return
        if name == "curl" and not given.has(CURL_OUTPUTS):
            return
        program_kind = program_kind_of(step)
        if program_kind == "checks":
            self.add_write("checker", step.folder)
        elif program_kind == "formats" and UNKNOWN not in step.folder:
            paths, suffixes = formatted_paths(step)
            for path in paths[:SHELL_PATHS]:
                self.add_write("likely", path, suffixes)
        elif program_kind != "looks":
            self.add_unknown(step)

    def add_unknown(self, step: ShellStep) -> None:
        """It may write where it runs and where its words lead, unless it spells its files out."""
        script = inline_script(step)[:20_000]
        spelled = spelled_paths(step, script) if script else []
        for path in spelled:
            self.add_write("likely", path)
        if any(map(os.path.isfile, spelled)) and not re.search(ROAMING_CODE, script):
            self.add_write("checker", step.folder)
            return
        self.add_write("anywhere", step.folder)
        for path in re.findall(OUTSIDE_PATH, " ".join(step.words[1:])[:4096])[:7]:
            self.add_write("anywhere", step.path(path))

    def add_file_tool(self, step: ShellStep, tool: FileTool) -> None:
        if tool.edits_in_place():
            backups = [file + tool.backup for file in tool.targets if tool.backup]
            self.add_writes(step.folder, [*tool.targets, *backups])
        elif tool.name == "perl":
            self.add_unknown(step)
        elif tool.may_write_elsewhere():
            self.add_write("anywhere", step.folder)
        elif tool.name in COPIERS and tool.targets:
            self.add_copier(step, tool)
        else:
            if tool.name in READERS:
                self.add_reader(step, tool)
            self.add_writes(step.folder, tool.targets)

    def add_reader(self, step: ShellStep, tool: FileTool) -> None:
        if tool.searches_folders():
            self.quotes = True
        if not step.outputs and not tool.shows_no_text():
            known = len(self.reads)
            self.add_reads(step.folder, [*tool.operands, *step.inputs])
            shown = self.glimpses if tool.name in (*SEARCHERS, "head", "tail") else self.viewed
            shown += self.reads[known:]

    def add_copier(self, step: ShellStep, tool: FileTool) -> None:
        places = tool.targets
        if not tool.has("-T") and not any(map(tool.copies_contents, tool.sources)):
            places = destinations(step, tool.sources, tool.targets[0])
        self.add_writes(step.folder, places)
        if tool.action == "move":
            self.moves.update(zip(map(step.path, tool.sources), map(step.path, places)))
            self.add_writes(step.folder, tool.sources)


def place_of(path: str) -> str:
    """A path, or the folder in which its glob starts."""
    return os.path.dirname(re.split(r"[*?[]", path)[0]) if is_glob(path) else path


def glob_matches(pattern: str) -> list[str]:
    """A glob is followed through one folder only."""
    import fnmatch

    folder, wanted = os.path.split(pattern)
    if not os.access(folder + "/.", os.R_OK):
        return []
    names = sorted(fnmatch.filter(os.listdir(folder), wanted))
    if not wanted.startswith("."):
        names = [name for name in names if not name.startswith(".")]
    return [os.path.join(folder, name) for name in names]


def expand(paths: Iterable[str]) -> list[str]:
    """The real paths that a command's words stand for."""
    found = []
    for path in paths:
        if is_glob(path) and not os.path.lexists(path):
            found += glob_matches(path)
        else:
            found.append(path)
    return unique(map(real_path, found[:SHELL_PATHS]))


# ==== Harnesses ===================================================================================
# Each harness's payloads, replies and settings.
# Uses: Basics

# ---- Edits ---------------------------------------------------------------------------------------
# What a text will be after an edit.


def swapped(text: str, swaps: Iterable[Swap], any_spacing: bool = False) -> str | None:
    """`text` after an edit's replacements, or None where one does not apply."""
    for swap in swaps:
        old = swap.old.replace("\r\n", "\n")
        new = swap.new.replace("\r\n", "\n")
        if any_spacing and old not in text:
            near = re.search(r"\s+".join(map(re.escape, old.split())), text)
            old = near[0] if near else old
        if not old and not text.strip():  # that is how an empty file is filled
            text = new
        elif old and old in text:
            text = text.replace(old, new, -1 if swap.everywhere else 1)
        else:
            return None
    return text


def parse_patch(patch: str) -> list[Edit]:
    """The files in an `apply_patch` envelope."""
    header = r"(?m)^[ \t]*\*\*\* (Add|Update|Delete) File: (.*)\n?"
    pieces = re.split(header, patch.replace("\r\n", "\n"))
    edits = []
    for verb, path, body in zip(pieces[1::3], pieces[2::3], pieces[3::3]):
        edits += patch_edits(verb, path.strip(), body.partition("\n*** End Patch")[0])
    return edits


def patch_edits(verb: str, path: str, body: str) -> list[Edit]:
    lines = [line for line in body.splitlines() if not line.startswith("***")]
    if verb == "Add":
        content = "".join(f"{line[1:]}\n" for line in lines if line.startswith("+"))
        return [Edit(path=path, creates=True, whole=True, content=content)]
    hunks = [["@@"]]
    for line in lines:
        if line.startswith("@@"):
            hunks.append([line])
        else:
            hunks[-1].append(line or " ")
    move = re.match(r"\*\*\* Move to: (.*)", body)
    if move:
        arrival = Edit(path=move[1].strip(), source=path, hunks=hunks, creates=True, whole=True)
        return [Edit(path=path, deletes=True), arrival]
    return [Edit(path=path, deletes=verb == "Delete", hunks=hunks)]


def find_lines(lines: Sequence[str], wanted: Sequence[str], start: int) -> int | None:
    """Where `wanted` first stands from `start` on. Like `apply_patch`, this forgives spacing."""
    for tidy in (str.rstrip, str.strip):
        tidied = list(map(tidy, wanted))
        for at in range(start, len(lines)):
            if tidy(lines[at]) != tidied[0]:
                continue
            if list(map(tidy, lines[at : at + len(wanted)])) == tidied:
                return at
    return None


def patched(text: str, hunks: Iterable[Sequence[str]]) -> str | None:
    """`text` after a patch's hunks, or None where one does not apply."""
    lines = text.splitlines()
    at = 0
    for header, *body in hunks:
        landmark = header[2:].strip()
        if landmark:
            at = find_lines(lines, [landmark], at) or at
        while body and body[-1] == " ":
            body.pop()
        old = [line[1:] for line in body if not line.startswith("+")]
        new = [line[1:] for line in body if not line.startswith("-")]
        if not old:
            lines += new
            continue
        start = find_lines(lines, old, at)
        if start is None:
            return None
        lines[start : start + len(old)] = new
        at = start + len(new)
    return "".join(f"{line}\n" for line in lines)


# ---- Known harnesses -----------------------------------------------------------------------------
# All that differs between harnesses. No code below this section knows one by name.

GIT_ROOT = "$(git rev-parse --show-toplevel 2>/dev/null || pwd)"
PLUGIN_HOOKS = "hooks/hooks.json"
CATALOGUE = {  # some harnesses install only from one
    "name": "archie",
    "owner": {"name": "The Archie authors"},
    "plugins": [{"name": "archie", "source": "./"}],
}
COMMON_KINDS: dict[str, EventKind] = {
    "SessionStart": "start",
    "UserPromptSubmit": "prompt",
    "Stop": "stop",
    "SessionEnd": "end",
    "PreToolUse": "open",
    "PostToolUse": "close",
    "PermissionRequest": "wait",
    "SubagentStop": "leave",
}


def text_of(value: object, label: str = "", depth: int = 0) -> str:
    """A tool result as lines of text, in which a key labels its value."""
    if isinstance(value, dict) and depth < 8:
        return "\n".join(text_of(item, key, depth + 1) for key, item in value.items())
    if isinstance(value, list) and depth < 8:
        return "\n".join(text_of(item, "", depth + 1) for item in value)
    if not isinstance(value, (str, int)):
        return ""
    if label and len(str(value)) <= 200:
        return f"{label}: {value}\n{value}"
    return str(value)


def quote_in(source: object, *keys: str) -> str | None:
    """The first of these values that is a file's text, and that the harness has not mangled."""
    if not isinstance(source, dict):
        return None
    values = [source.get(key) for key in keys]
    return first_of(value for value in values if isinstance(value, str) and "\ufffd" not in value)


def swap_in(source: object) -> Swap:
    return Swap(
        old=field(source, "old_string", str),
        new=field(source, "new_string", str),
        everywhere=field(source, "replace_all", bool) or field(source, "allow_multiple", bool),
    )


def is_mcp_tool(tool: str) -> bool:
    return tool.lower().startswith("mcp")


def made_up_call_id(tool: str, subject: object) -> str:
    """For a harness that has none: a call's two events have the same input."""
    return "~" + digest_of(json.dumps([tool, subject], sort_keys=True)) if tool else ""


class Harness:
    """One harness: how it is detected, what it sends, what it is told, and how it is set up.

    Recording needs `name`, `title`, `kinds` and `adapt`. With `settings`, `guarded`, `trust` and
    `mcp` it can be wired up and guarded, and with `installs` and `plugin_files` installed. The
    Doorstep, which cannot load this class, has to know a `pid_variable` (PASSED_ON), and is faster
    if it knows the shell tool (`needs_no_guard`).
    """

    name = ""
    title = ""

    # What it puts in the environment
    session_variable = ""
    marker_variables: Sequence[str] = ()  # others that show that one of its agents is calling
    pid_variable = ""
    project_variable = ""
    hides_session = False  # it names no session to its agents' commands

    # Its hooks
    kinds: Mapping[str, EventKind] = {}  # its events, and what Archie calls them
    guarded = ""  # the matcher for the tools that the Guard sees
    asks = False  # it can put a call to the user
    late_context = False  # it drops context before a call, so warnings wait until after it
    awaited: Sequence[str] = ()  # if it can run hooks async, those that it must wait for
    timeout = 3  # of a hook, in its own unit

    # Setting it up
    folder = ""  # of the user's settings, in the user's home
    folder_variable = ""  # names another
    user_settings: Sequence[str] = ()  # files in that folder that hold its hooks
    settings: Sequence[str] = ()  # likewise in a checkout
    instructions = "AGENTS.md"
    trust = ""  # what the user must do before it runs hooks
    needs_trust = False  # until then, it skips them without a word
    mcp = ""  # how to register the MCP server, given a JSON {entry} or its {command} and {args}
    mcp_is_global = False  # one entry serves every project
    sandboxed = False  # its agents' commands cannot reach the home folder

    # Its plugin. Each command is the arguments of its own program, with {} for the plugin's folder.
    installs: Sequence[str] = ()
    uninstalls: Sequence[str] = ()
    refuses_upgrades = False  # the old plugin has to go first
    install_variables: Mapping[str, str] = {}
    plugin_record = ("", "")  # a file in its folder, and what that matches while the plugin is on

    def plugin_files(self, about: Json, server: Json) -> dict[str, Json]:
        """What its plugin holds beside `PLUGIN_HOOKS` and the skill. `server` starts `mcp`."""
        raise NotImplementedError

    def user_folder(self) -> str:
        return os.environ.get(self.folder_variable) or os.path.expanduser(f"~/{self.folder}")

    def has_plugin(self, folder: str = "") -> bool:
        file, pattern = self.plugin_record
        return bool(re.search(pattern, read_text(os.path.join(folder or self.user_folder(), file))))

    def has_sent(self, payload: Json) -> bool:
        """Whether a payload that came through the default harness's settings is this one's."""
        return False

    def normalise(self, payload: Json) -> Json:
        """The payload, with its common fields under the names that `parse_request` reads."""
        return payload

    def adapt(self, payload: Json, event: Event) -> Action:
        """What the call does. Corrects `event` where this harness knows better."""
        raise NotImplementedError

    def decide(self, decision: Literal["ask", "deny"], reason: str) -> Json:
        output = {
            "hookEventName": "PreToolUse",
            "permissionDecision": decision,
            "permissionDecisionReason": reason,
        }
        return {"hookSpecificOutput": output}

    def inform(self, hook: str, text: str) -> Json:
        return {"hookSpecificOutput": {"hookEventName": hook, "additionalContext": text}}

    def is_calling(self) -> bool:
        """Whether this process runs under one of its agents."""
        variables = (self.session_variable, *self.marker_variables)
        return any(os.environ.get(name) for name in variables)

    @property
    def project_folder(self) -> str:
        """The checkout, as a hook's shell can spell it."""
        return f"${{{self.project_variable}}}" if self.project_variable else GIT_ROOT


class Claude(Harness):
    name = "claude"
    title = "Claude Code"
    session_variable = "CLAUDE_CODE_SESSION_ID"
    marker_variables = ("CLAUDECODE",)
    pid_variable = "CLAUDE_PID"
    project_variable = "CLAUDE_PROJECT_DIR"
    kinds = {
        **COMMON_KINDS,
        "PostToolUseFailure": "close",
        "StopFailure": "stop",
        "PreCompact": "other",  # it shows which session the next compaction continues
        "Notification": "alert",
        "InstructionsLoaded": "other",
    }
    guarded = "^(Bash|Edit|Monitor|MultiEdit|NotebookEdit|Write|mcp__.*)$"
    asks = True
    # When it exits it kills its async hooks, so it must wait for those that mark a turn.
    awaited = ("SessionStart", "UserPromptSubmit", "Stop", "SessionEnd")
    folder = ".claude"
    folder_variable = "CLAUDE_CONFIG_DIR"
    user_settings = ("settings.json", "settings.local.json")
    settings = (".claude/settings.json", ".claude/settings.local.json")
    instructions = "CLAUDE.md"
    trust = "Trust the folder when asked; /hooks shows what is active."
    mcp = 'run `archie init`, or add to "mcpServers" in .mcp.json:\n"archie": {entry}'
    installs = ("plugin install archie --marketplace {}",)
    uninstalls = ("plugin uninstall archie@archie", "plugin marketplace remove archie")
    plugin_record = ("settings.json", r'"archie@archie"\s*:\s*true')

    def plugin_files(self, about: Json, server: Json) -> dict[str, Json]:
        return {
            ".claude-plugin/marketplace.json": CATALOGUE,
            ".claude-plugin/plugin.json": {**about, "mcpServers": {"archie": server}},
        }

    def adapt(self, payload: Json, event: Event) -> Action:
        given = field(payload, "tool_input", dict)
        result = payload.get("tool_response")
        prompt = field(payload, "prompt", str)
        action = Action(failed=payload["hook_event_name"] == "PostToolUseFailure")
        if payload["hook_event_name"] == "InstructionsLoaded":
            action.reads = [field(payload, "file_path", str)]
        elif event.kind == "prompt" and prompt.lstrip().startswith("<task-notification>"):
            call = re.search(r"<tool-use-id>([\w-]{1,200})<", prompt)
            is_progress = "<event>" in prompt and "<status>" not in prompt  # a monitor goes on
            event.kind = "done"
            event.call = call[1] if call and not is_progress else ""
            event.prompt = ""
        elif event.tool in ("Bash", "Monitor"):
            self.adapt_command(payload, event, action)
        elif event.tool == "Read":
            action.reads = [self.path_in(given)]
            action.quoted = self.whole_text(field(result, "file", dict))
        elif event.tool == "Grep":
            if given.get("output_mode") == "content":
                action.reads = [field(given, "path", str)]
                action.is_search = True
        elif event.tool in ("Edit", "MultiEdit", "Write", "NotebookEdit"):
            action.edits = [self.edit_of(event.tool, given, result)]
        else:
            action.output = result
        return action

    def adapt_command(self, payload: Json, event: Event, action: Action) -> None:
        given = payload.get("tool_input")
        result = payload.get("tool_response")
        streams = [field(result, "stdout", str), field(result, "stderr", str)]
        action.command = field(given, "command", str)
        action.output = payload.get("error") or streams
        goes_on = field(given, "run_in_background", bool) or field(result, "backgroundTaskId", str)
        event.background = bool(goes_on or event.tool == "Monitor") and not action.failed
        action.follows_cd = event.kind == "close"

    def path_in(self, given: Json) -> str:
        return field(given, "file_path", str) or field(given, "notebook_path", str)

    def whole_text(self, file: Json) -> str | None:
        is_whole = file.get("startLine") == 1 and file.get("numLines") == file.get("totalLines")
        return quote_in(file, "content") if is_whole else None

    def edit_of(self, tool: str, given: Json, result: object) -> Edit:
        edit = Edit(path=self.path_in(given))
        edit.before = quote_in(result, "originalFile", "original_file")
        if tool == "Write":
            edit.content = field(given, "content", str)
            edit.whole = True
            edit.creates = field(result, "type", str) == "create"
        elif tool == "NotebookEdit":
            edit.cell = given
            edit.content = quote_in(result, "updated_file")
        else:
            edit.swaps = [swap_in(swap) for swap in field(given, "edits", list) or [given]]
            edit.creates = not edit.swaps[0].old and not edit.before
        if field(result, "userModified", bool):  # what was written is not what was asked for
            return replace(edit, content=None, swaps=())
        return edit


class Codex(Harness):
    name = "codex"
    title = "Codex"
    session_variable = "CODEX_SESSION_ID"
    marker_variables = ("CODEX_THREAD_ID",)
    kinds = COMMON_KINDS
    guarded = "^(Bash|apply_patch|mcp__.*)$"
    folder = ".codex"
    folder_variable = "CODEX_HOME"
    user_settings = ("hooks.json",)
    settings = (".codex/hooks.json",)
    trust = (
        "Codex skips these hooks silently until you trust them in /hooks, "
        "and again after each change."
    )
    mcp = (
        "add to ~/.codex/config.toml:\n"
        "[mcp_servers.archie]\n"
        "command = {command}\n"
        "args = {args}\n"
        'env_vars = ["ARCHIE_HOME"]\n'
        'default_tools_approval_mode = "approve"'
    )
    needs_trust = True
    mcp_is_global = True
    sandboxed = True
    installs = ("plugin marketplace add {}", "plugin add archie@archie")
    uninstalls = ("plugin remove archie@archie", "plugin marketplace remove archie")
    plugin_record = ("config.toml", r'\[plugins\."archie@archie"\][^\[]*enabled\s*=\s*true')

    def plugin_files(self, about: Json, server: Json) -> dict[str, Json]:
        places = {"hooks": f"./{PLUGIN_HOOKS}", "skills": "./skills/", "mcpServers": "./mcp.json"}
        approved = {**server, "env_vars": ["ARCHIE_HOME"], "default_tools_approval_mode": "approve"}
        return {
            ".claude-plugin/marketplace.json": CATALOGUE,
            ".codex-plugin/plugin.json": {**about, **places},
            "mcp.json": {"mcpServers": {"archie": approved}},
        }

    def adapt(self, payload: Json, event: Event) -> Action:
        command = field(payload.get("tool_input"), "command", str)
        result = payload.get("tool_response")
        if event.tool == "apply_patch":
            # A patch sent through the shell is that command's only ending.
            event.call = one_line(field(payload, "parent_tool_use_id", str)) or event.call
            failed = re.match("Exit code: [1-9]", text_of(result)[:20])
            return Action(edits=parse_patch(command), failed=bool(failed))
        if event.tool == "Bash":
            return Action(command=command, output=result)
        return Action(output=result)


class Gemini(Harness):
    name = "gemini"
    title = "Gemini CLI"
    session_variable = "GEMINI_SESSION_ID"
    marker_variables = ("GEMINI_CLI",)
    project_variable = "GEMINI_PROJECT_DIR"
    hides_session = True
    kinds = {
        "SessionStart": "start",
        "BeforeAgent": "prompt",
        "AfterAgent": "stop",
        "SessionEnd": "end",
        "BeforeTool": "open",
        "AfterTool": "close",
        "Notification": "alert",
    }
    guarded = "^(replace|run_shell_command|write_file|mcp_.*)$"
    late_context = True
    timeout = 3000
    folder = ".gemini"
    user_settings = ("settings.json",)
    settings = (".gemini/settings.json",)
    trust = (
        "Trust the folder when asked. To have it read AGENTS.md, set "
        '"context": {"fileName": ["AGENTS.md", "GEMINI.md"]}.'
    )
    mcp = 'add to "mcpServers" in the same file:\n"archie": {entry}'
    installs = ("extensions install {} --consent",)
    uninstalls = ("extensions uninstall archie",)
    refuses_upgrades = True
    install_variables = {"GEMINI_CLI_TRUST_WORKSPACE": "true"}  # of the plugin's folder, this once
    plugin_record = ("extensions/archie/gemini-extension.json", "archie")

    def plugin_files(self, about: Json, server: Json) -> dict[str, Json]:
        return {"gemini-extension.json": {**about, "mcpServers": {"archie": server}}}

    def user_folder(self) -> str:
        above = os.environ.get("GEMINI_CLI_HOME") or os.path.expanduser("~")
        return os.path.join(above, self.folder)

    def adapt(self, payload: Json, event: Event) -> Action:
        given = field(payload, "tool_input", dict)
        result = field(payload, "tool_response", dict)
        path = field(given, "file_path", str)
        action = Action(failed=bool(result.get("error")))
        event.call = made_up_call_id(event.tool, given.get("command") or path or given)
        if event.tool == "run_shell_command":
            action.command = field(given, "command", str)
            action.output = result.get("returnDisplay") or result.get("llmContent")
            action.folder = real_path(os.path.join(event.cwd, field(given, "dir_path", str)))
            event.background = field(given, "is_background", bool)
        elif event.tool == "read_file":
            action.reads = [path]
        elif event.tool in ("write_file", "replace"):
            action.edits = [self.edit_of(event, given, result.get("returnDisplay"))]
        elif event.tool.startswith("mcp_"):
            action.output = result.get("llmContent")
        return action

    def edit_of(self, event: Event, given: Json, shown: object) -> Edit:
        edit = Edit(
            path=field(shown, "filePath", str) or field(given, "file_path", str),
            before=quote_in(shown, "originalContent"),
            creates=field(shown, "isNewFile", bool),
            whole=event.tool == "write_file",
            forgiving=event.tool == "replace" and not shown,
        )
        if event.kind == "open":  # it waits for its hooks, so afterwards the disk knows better
            edit.swaps = [swap_in(given)]
            if event.tool == "write_file":
                edit.content = field(given, "content", str)
        return edit

    def decide(self, decision: Literal["ask", "deny"], reason: str) -> Json:
        return {"decision": decision, "reason": reason}


class Copilot(Harness):
    """It also runs the hooks that a checkout has for Claude Code."""

    name = "copilot"
    title = "Copilot CLI"
    session_variable = "COPILOT_AGENT_SESSION_ID"
    marker_variables = ("COPILOT_CLI",)
    project_variable = "COPILOT_PROJECT_DIR"
    hides_session = True  # from its subagents, whose commands get an id that no hook does
    kinds = {
        **COMMON_KINDS,
        "PostToolUseFailure": "close",
        "Notification": "alert",
    }
    guarded = "^(Bash|Edit|Write|.+-.+)$"
    asks = True
    folder = ".copilot"
    folder_variable = "COPILOT_HOME"
    user_settings = ("hooks/archie.json",)
    settings = (".github/hooks/archie.json",)
    trust = "Trust the folder when asked."
    mcp = 'add to "mcpServers" in ~/.copilot/mcp-config.json:\n"archie": {entry}'
    mcp_is_global = True
    installs = ("plugin marketplace add {}", "plugin install archie@archie")
    uninstalls = ("plugin uninstall archie@archie", "plugin marketplace remove archie")
    refuses_upgrades = True
    plugin_record = ("settings.json", r'"archie@archie"\s*:\s*true')

    def plugin_files(self, about: Json, server: Json) -> dict[str, Json]:
        return {
            ".claude-plugin/marketplace.json": CATALOGUE,
            ".claude-plugin/plugin.json": about,
            ".mcp.json": {"mcpServers": {"archie": server}},
        }

    def has_sent(self, payload: Json) -> bool:
        transcript = field(payload, "transcript_path", str)
        has_another_transcript = transcript and "/session-state/" not in transcript
        is_shaped_so = "timestamp" in payload and "tool_use_id" not in payload
        return is_shaped_so and not has_another_transcript

    def normalise(self, payload: Json) -> Json:
        session = payload.get("session_id") or payload.get("sessionId")
        common = {**payload, "session_id": payload.get("parent_agent_id") or session}
        tool = field(payload, "tool_name", str)
        if "-" in tool:  # a server's name, then its tool's
            common["tool_name"] = "mcp__" + tool.replace("-", "__", 1)
        if "hook_event_name" not in payload:
            # This comes even where nobody is asked. That shows only if the call takes its time.
            is_quick = payload.get("toolName") in ("apply_patch", "create", "edit")
            common["hook_event_name"] = "PermissionRequest" if is_quick else "Other"
        return common

    def adapt(self, payload: Json, event: Event) -> Action:
        given = payload.get("tool_input")
        output = field(payload.get("tool_result"), "text_result_for_llm", str)
        action = Action(failed=payload["hook_event_name"] == "PostToolUseFailure")
        event.call = made_up_call_id(event.tool, given)
        if field(payload, "prompt", str).lstrip().startswith("<system_notification>"):
            event.kind = "done"
            event.prompt = ""
        elif event.tool == "Bash":
            action.command = field(given, "command", str)
            action.output = output
            ending = output.rstrip().rpartition("\n")[2]
            action.failed = action.failed or bool(re.search(r"exit code [1-9]\d*>$", ending))
            event.background = bool(re.match("<.*(?:background|still running)", ending))
        elif event.tool == "Read":
            action.reads = [field(given, "path", str)]
        elif event.tool in ("Edit", "Write"):
            action.edits = self.edits_of(event.tool, given)
        elif is_mcp_tool(event.tool):
            action.output = output
        return action

    def edits_of(self, tool: str, given: object) -> list[Edit]:
        if isinstance(given, str):
            return parse_patch(given)
        path = field(given, "path", str)
        if tool == "Write":
            content = field(given, "file_text", str)
            return [Edit(path=path, content=content, whole=True, creates=True)]
        swap = Swap(old=field(given, "old_str", str), new=field(given, "new_str", str))
        return [Edit(path=path, swaps=[swap])]

    def inform(self, hook: str, text: str) -> Json:
        return {**super().inform(hook, text), "additionalContext": text}


class Cursor(Harness):
    """It runs Claude Code's hooks. The Doorstep detects it, and keeps the Guard out of its way."""

    name = "cursor"
    title = "Cursor"
    session_variable = "CURSOR_CONVERSATION_ID"
    kinds = {
        "sessionStart": "start",
        "beforeSubmitPrompt": "prompt",
        "stop": "stop",
        "sessionEnd": "end",
        "preToolUse": "open",
        "postToolUse": "close",
        "postToolUseFailure": "close",
        "afterFileEdit": "close",
    }

    def normalise(self, payload: Json) -> Json:
        return {
            **payload,
            "session_id": field(payload, "conversation_id", str) or payload.get("session_id"),
            "cwd": payload.get("cwd") or first_of(field(payload, "workspace_roots", list)),
            "duration_ms": payload.get("duration"),
        }

    def adapt(self, payload: Json, event: Event) -> Action:
        hook = payload["hook_event_name"]
        given = field(payload, "tool_input", dict) or payload
        path = field(given, "file_path", str) or field(given, "path", str)
        action = Action(failed=hook == "postToolUseFailure")
        event.pid = 0  # what starts its hooks may not outlive them
        if event.tool == "Shell":
            action.command = field(given, "command", str)
            action.output = payload.get("tool_output")
        elif event.tool == "Read" or hook == "beforeReadFile":
            action.reads = [path]
        elif event.tool in ("Write", "Delete") or hook == "afterFileEdit":
            action.edits = [Edit(path=path)]
        return action


KNOWN_HARNESSES = {each.name: each for each in (Claude(), Codex(), Gemini(), Copilot(), Cursor())}
# Those that a user can wire up, and the one that the demo plays and messages suggest.
HARNESSES = {name: harness for name, harness in KNOWN_HARNESSES.items() if harness.settings}
DEFAULT_HARNESS = HARNESSES["claude"]


def is_an_agent_calling() -> bool:
    return any(harness.is_calling() for harness in KNOWN_HARNESSES.values())


PROJECT_VARIABLES = "|".join(  # as a command line spells them
    rf"\$\{{?{harness.project_variable}\}}?"
    for harness in HARNESSES.values()
    if harness.project_variable
)


# ==== Recording ===================================================================================
# A payload becomes an event, with the evidence that can only be taken now. A hook leaves here.
# Uses: Doorstep, Basics, Git, Shell, Harnesses

# ---- Secrets -------------------------------------------------------------------------------------
# A best effort at keeping credentials out of the state.

MASK = "***"
TOKENS = (  # shapes that are nothing else
    r"\b(?:[spr]k[-_](?:live|test|proj|ant)|gh[pousr]|github_pat|glpat|xox[a-z]|xapp)[-_][\w-]{6,}",
    r"\b(?:sk|npm|pypi|hf|shp[a-z]{2}|dop|dckr_pat|whsec|lin_api|gsk|xai)[-_]"
    r"(?=[\w-]*\d)(?=[\w-]*[A-Za-z0-9]{16})[\w-]{20,}",
    r"\b(?:AKIA|ASIA)[0-9A-Z]{16}\b",
    r"\b(?:AIza|ya29\.|SG\.)[\w.-]{20,}",
    r"\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*",  # a JSON web token
    r"-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*(?:-----END [A-Z ]*-----)?",
    r"(?<=hooks\.slack\.com/services/)[\w/]+",
)
URL_PASSWORD = r"(://[^\s/:@]*:)(?!\d+[/?#]|[$<{*])\S{1,300}(?=@)"  # no port, and no placeholder
SECRET_WORD = r"(?:pass(?:w(?:or)?d|phrase|code)?|pwd?|secret|token|key|credentials?|auth|pin)"
SECRET_NAME = rf"[a-z]*(?:(?:passw|secret|token)\w*|{SECRET_WORD}(?:_\w*|s)?)"
VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
SECRET_PLACES = (  # in a prompt, what follows the first group is a secret
    rf"""(?i)((?<![a-z])(?:{SECRET_NAME}|authorization)["']?\s*[=:]\s*)"""
    rf"(?:(?:basic|bearer|token) )?{VALUE}",
    rf"(?i)(--[\w-]*{SECRET_WORD} +|\bbearer ){VALUE}",
    rf"((?:\b(?:mysql\w*|mariadb\S*|mongo\w*|sshpass|login|7z)\b.* -p"
    rf"|redis-cli.* -a|zip .*-P) ?){VALUE}",
    r"""((?<!\S)(?:-[a-zA-Z]*[uU]|--(?:proxy-)?user|--auth|-a)[ =]?["']?[^\s:]*:)\S+""",
    r"(://)[^\s/]+(?=@)",
)
SPOKEN_SECRET = rf"(?i)(\b\w*?({SECRET_WORD})(?: (?:for|of) \S+)?( is| was| to| of)?:? )({VALUE})"
BASE64 = r"[A-Za-z0-9+/]{30,}"
NO_SECRET = frozenset(  # what people say after "password" or "the key is"
    """a an and are as at auth being but by change changes check checks confirmation empty expired
    expiry field fields file flow for form from hash hashes hashing in incorrect input invalid is
    length login manager missing never no not null on only or page policy prompt protection recovery
    required reset resets rotation rules set should still storage stored strength test tests that
    the to too undefined update used validation when with wrong""".split()
)


def mask_tokens(text: str) -> str:
    """`text` without what can only be a credential. This is safe on any prose."""
    text = re.sub(URL_PASSWORD, rf"\1{MASK}", text)
    return re.sub("|".join(TOKENS), MASK, text)


def mask_spoken(match: re.Match[str]) -> str:
    """A word after "password" or "the key is" is a secret; after a bare "key", only an odd one."""
    lead, noun, verb, value = match.groups()
    word = value.rstrip(".,;!?")
    is_announced = verb in (" is", " was") or noun.lower().startswith(("passw", "passph"))
    is_odd = len(word) >= 6 and re.search(r"\d", word) and not re.search(r"\w\.[a-z]{1,4}$", word)
    if word.lower() not in NO_SECRET and (is_announced or is_odd):
        return lead + MASK
    return match[0]


def mask_base64(match: re.Match[str]) -> str:
    capitals = sum(map(str.isupper, match[0]))
    return MASK if capitals > 7 else match[0]


def looks_random(word: str) -> bool:
    return len(word) > 4 and any(map(str.isdigit, word)) and any(map(str.isalpha, word))


def mask_random(match: re.Match[str]) -> str:
    word = match[0]
    is_long_for_a_name = len(word) >= 32 and word.count("_") < 3
    return MASK if looks_random(word) or is_long_for_a_name else word


def mask_labelled(text: str) -> str:
    """Also without what its label and its look give away. `primary key: order_id` stays."""

    def after_label(match: re.Match[str]) -> str:
        label = match[1]
        is_assigned_password = re.search(r"(?i)(?:passw|pwd|secret)\w*=$", label)
        is_secret = is_assigned_password or looks_random(match[0].removeprefix(label))
        return label + MASK if is_secret else match[0]

    def in_base64(match: re.Match[str]) -> str:
        return mask_base64(match) if looks_random(match[0]) else match[0]

    text = mask_tokens(text)
    for place in (*SECRET_PLACES, SPOKEN_SECRET):
        text = re.sub(place, after_label, text)
    return re.sub(BASE64, in_base64, text)


def mask(line: str) -> str:
    """A prompt's line without the words that could be credentials. It masks too much by choice."""
    line = mask_tokens(line)
    for place in SECRET_PLACES:
        line = re.sub(place, rf"\1{MASK}", line)
    line = re.sub(SPOKEN_SECRET, mask_spoken, line)
    line = re.sub(BASE64, mask_base64, line)
    return re.sub(r"[A-Za-z0-9_+=-]{16,}", mask_random, line)


# ---- Aliases -------------------------------------------------------------------------------------
# A harness may give a session a new id when it compacts it. That id becomes an alias as the event
# is captured, so that nothing later has to know, and the order of ingest does not matter.
# Each entry is a small file, named for an id or a process, that holds a session's first id.


def file_name_for(session: str) -> str:
    letters = session.replace("-", "").replace("_", "")
    return session if letters.isascii() and letters.isalnum() else digest_of(session)


def look_up(name: str) -> str:
    try:
        with open(home("aliases", name), "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def enter_alias(name: str, session: str) -> None:
    replace_file(os.path.join(make_home("aliases"), name), session, 0o600)


def first_id(session: str) -> str:
    """The id that a session began with."""
    return look_up(file_name_for(session)) or session


def follow_session(event: Event, payload: Json) -> None:
    """Give an event its session's first id, and note that its process now runs that session."""
    name = file_name_for(event.session)
    process = f"{event.harness}.{event.pid}.{digest_of(event.namespace + event.born, 8)}"
    is_compacting = event.kind == "compact" or payload.get("load_reason") == "compact"
    known = look_up(name)
    running = look_up(process) if event.pid else ""
    if not known and event.kind == "other" and not is_compacting:
        return  # it may have run ahead of the event that tells whether the session is new
    event.session = known or (running if is_compacting else "") or event.session
    try:
        if not known:
            enter_alias(name, event.session)
        if event.pid and running != event.session:
            enter_alias(process, event.session)
    except OSError:  # the Guard works on a full disk too
        pass


def aliases_starting(prefix: str) -> list[str]:
    """The sessions that have had an id which starts so."""
    names = os.listdir(make_home("aliases"))
    return unique(look_up(name) for name in names if name.startswith(prefix) and "." not in name)


def forget_aliases(sessions: Container[str]) -> None:
    for name in os.listdir(make_home("aliases")):
        if look_up(name) in sessions:
            os.unlink(home("aliases", name))


# ---- Double deliveries ---------------------------------------------------------------------------
# With both a plugin and pasted settings, each payload comes by two routes. The later is an echo.
# A file of fixed size remembers the latest arrivals, each in the slot that its hash picks.

ECHO_TIME = 10.0  # seconds within which the two arrive
ARRIVAL_SLOTS = 1024
ARRIVAL_SIZE = 64  # bytes


def first_arrival(request: Request) -> float:
    """When this payload first came: earlier than this request, if that is an echo."""
    payload = version_of(request.verb.encode() + request.payload)
    route = version_of(request.route)
    slot = int(payload, 16) % ARRIVAL_SLOTS * ARRIVAL_SIZE
    try:
        with open(open_private(os.path.join(make_home(), "arrivals")), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            earlier = os.pread(file.fileno(), ARRIVAL_SIZE, slot).decode().split()
            is_twin = len(earlier) == 3 and earlier[0] == payload and earlier[1] != route
            if is_twin and abs(request.at - float(earlier[2])) < ECHO_TIME:
                return float(earlier[2])
            entry = f"{payload} {route} {request.at!r}".ljust(ARRIVAL_SIZE)
            os.pwrite(file.fileno(), entry.encode(), slot)
    except (OSError, ValueError):  # the Guard works on a full disk too
        pass
    return request.at


# ---- Payloads ------------------------------------------------------------------------------------

NOTIFICATIONS: dict[str, EventKind] = {
    "idle_prompt": "idle",
    "elicitation_complete": "done",
    "elicitation_response": "done",
}
REMOTE_WORDS = frozenset("branch bucket container host owner pod repo repository url".split())
KEEP_MB = 500.0
ASKING_WORDS = ("permission", "dialog", "input", "prompt")  # in the type of another that waits
PATH_WORDS = frozenset("destination file filename filepath path paths source target".split())


def payload_of(request: Request) -> tuple[Json, Harness]:
    """A request's payload, and the harness that sent it."""
    harness = KNOWN_HARNESSES.get(request.harness)
    if not harness:
        cause = f"unknown harness {request.harness!r}"
        raise ArchieError(f"{cause}; the settings must name one of {', '.join(HARNESSES)}")
    if len(request.payload) > PAYLOAD_LIMIT:
        raise ArchieError(f"dropped a payload of more than {PAYLOAD_LIMIT >> 20} MB")
    parsed = json.loads(request.payload.decode("utf-8-sig", "surrogateescape"))
    sent = parsed if isinstance(parsed, dict) else {}
    if harness is DEFAULT_HARNESS:
        harness = first_of(each for each in HARNESSES.values() if each.has_sent(sent)) or harness
    payload = harness.normalise(sent)
    if not field(payload, "session_id", str).strip() or not field(payload, "hook_event_name", str):
        raise ArchieError("the payload is not a JSON object with session_id and hook_event_name")
    return payload, harness


def notification_kind(notification: str) -> EventKind:
    if notification in NOTIFICATIONS:
        return NOTIFICATIONS[notification]
    is_asking = any(word in notification.lower() for word in ASKING_WORDS)
    return "alert" if is_asking or not notification else "other"


def kind_of(payload: Json, harness: Harness) -> EventKind:
    kind = harness.kinds.get(payload["hook_event_name"], "other")
    if kind == "alert":
        return notification_kind(field(payload, "notification_type", str))
    if kind == "start" and payload.get("source") == "compact":
        return "compact"
    is_to_a_subagent = field(payload, "agent_id", str).strip()
    if is_to_a_subagent and kind == "prompt":
        return "other"
    if is_to_a_subagent and kind == "stop":
        return "leave"
    return kind


def paths_given(arguments: Mapping[str, object], cwd: str) -> list[str]:
    """The arguments of an unknown tool that, by their names, are paths."""
    values = [arguments[key] for key in arguments if name_words(key) & PATH_WORDS]
    listed = flatten(value if isinstance(value, list) else [value] for value in values)
    texts = [value for value in listed if isinstance(value, str) and value.isprintable()]
    paths = [path for path in texts if 0 < len(path) < 1000][:SHELL_PATHS]
    return [real_path(os.path.join(cwd, path)) for path in paths]


def local_paths(event: Event, arguments: Mapping[str, object]) -> list[str]:
    """Likewise, unless the tool works on a repository, bucket or host somewhere else."""
    is_remote = any(name_words(key) & REMOTE_WORDS for key in arguments)
    return [] if is_remote else paths_given(arguments, event.cwd)


def megabytes_in(setting: str) -> float:
    """The room for copies that a value of ARCHIE_KEEP_MB gives."""
    is_number = setting.strip().replace(".", "", 1).isdecimal() and len(setting) < 10
    return float(setting) if is_number else KEEP_MB


def event_of(request: Request, payload: Json, harness: Harness) -> Event:
    """An event with the fields that all harnesses share."""
    event = Event(
        session=one_line(payload["session_id"]),
        agent=one_line(field(payload, "agent_id", str)),
        harness=harness.name,
        pane=one_line(request.setting("HERDR_PANE_ID") or request.setting("TMUX_PANE")),
        kind=kind_of(payload, harness),
        at=request.at,
        cwd=real_path(field(payload, "cwd", str) or "/"),
        tool=one_line(field(payload, "tool_name", str)),
        call=one_line(field(payload, "tool_use_id", str)),
    )
    pid = request.setting(harness.pid_variable) or request.setting("ARCHIE_PID")
    if pid.isdecimal() and len(pid) < 10:
        event.pid = int(pid)
    if request.keeps:
        event.keep_mb = megabytes_in(request.setting("ARCHIE_KEEP_MB"))
    milliseconds = payload.get("duration_ms")
    if isinstance(milliseconds, (int, float)) and 0 <= milliseconds < 1e10:
        event.duration = max(milliseconds, 1) / 1000
    if event.kind == "prompt":
        first_line = field(payload, "prompt", str).strip()[:1000].partition("\n")[0]
        event.prompt = one_line(mask(first_line), 120)
    # An echo gets the same id, and so counts once. A payload with a call's id never comes again.
    moment = b"" if event.call else repr(first_arrival(request)).encode()
    event.id = hashlib.sha256(request.payload + moment).hexdigest()[:20]
    return event


def tool_words(tool: str) -> set[str]:
    """The words of a tool's name, without its server's where that can be told apart."""
    return name_words(tool.rpartition("__")[2])


def parse_request(request: Request) -> tuple[Event, Action]:
    payload, harness = payload_of(request)
    event = event_of(request, payload, harness)

    def real(path: str) -> str:
        return real_path(os.path.join(event.cwd, path))

    action = harness.adapt(payload, event)
    event.root = checkout_of(event.cwd).root
    if event.pid:
        process = process_from_proc(event.pid) if has_proc() else None
        event.born = process.born if process else ""
        event.namespace = pid_namespace()
    follow_session(event, payload)
    if is_mcp_tool(event.tool):
        action.arguments = field(payload, "tool_input", dict)
        if "read" in tool_words(event.tool):
            action.reads = local_paths(event, action.arguments)
    action.hook = payload["hook_event_name"]
    action.prompt = field(payload, "prompt", str)[:2000]
    if action.follows_cd:
        action.folder = starting_folder(action.command, event.cwd, action.failed)
    action.folder = action.folder or event.cwd
    action.reads = [real(path) for path in action.reads if path]
    action.edits = [edit for edit in action.edits if edit.path]
    for edit in action.edits:
        edit.path = real(edit.path)
        edit.source = edit.source and real(edit.source)
    return event, action


# ---- Anchors -------------------------------------------------------------------------------------
# Identifiers in a tool's output, by which a session can be found again.

ANCHOR_WINDOW = 128 << 10  # characters searched at each end of an output
ANCHOR_LIMIT = 20  # kept from one output
LABEL = r"""["']?[ \t]*[:=][ \t]*["']?"""
COMMIT_LABEL = rf"\bcommit(?:[_ ]?(?:id|sha|hash))?{LABEL}"
NEW_COMMIT = r"(?m)^\[[^\s\]]+(?: HEAD| \(root-commit\))? ([0-9a-f]{7,64})\] "
ANCHORS = (  # kind; a cheap cue, so that most hooks compile none of these; pattern
    ("run_id", "run", rf"(?i)(?:\brun[_ -]?id{LABEL}|/actions/runs/)(\w[\w.-]{{0,78}}\w|\d)"),
    ("sha256", "sha", rf"(?i)sha-?256(?:sum)?(?: ?\(.{{1,300}}\))?{LABEL}([0-9a-f]{{64}})\b"),
    ("sha256", " ", r"(?m)^([0-9a-f]{64}) [ *]\S"),
    ("pane_id", "pane", rf"(?i)(?:pane[_ -]?id|TMUX_PANE){LABEL}([\w%][\w%:.-]{{0,39}})"),
    ("commit", "]", NEW_COMMIT),
    ("commit", "commit", rf"(?im)(?:^commit |{COMMIT_LABEL})([0-9a-f]{{7,64}})\b"),
    ("pull_request", "/pull/", r"(https://[\w.-]+/[\w.-]+/[\w.-]+/pull/\d+)"),
    ("pull_request", "/merge_requests/", r"(https://[\w./-]{1,200}/merge_requests/\d+)"),
    ("pull_request", "pull_request", rf"\bpull_request{LABEL}#?(\d+)"),
)
MERE_WORD = r"[A-Za-z.]+"  # as in `run_id: None`
SECRET_LABEL = r"(?i)(?:secret|passw|token|key|hmac|salt|sig|private|credential)[\w.-]* ?$"


def is_anchor(kind: str, match: re.Match[str]) -> bool:
    value = match[1]
    if kind.endswith("_id") and (re.fullmatch(MERE_WORD, value) or mask_tokens(value) != value):
        return False
    before = match.string[max(match.start() - 60, 0) : match.start()].rpartition("\n")[2]
    return value.startswith("https:") or not re.search(SECRET_LABEL, before)


def find_anchors(output: object, bare_digits: int = 0) -> list[str]:
    """With `bare_digits`, a line of that many hex digits and nothing else is a commit."""
    text = text_of(output)
    if len(text) > 2 * ANCHOR_WINDOW:
        beginning = text[:ANCHOR_WINDOW].rpartition(" ")[0]
        text = f"{beginning}\n{text[-ANCHOR_WINDOW:]}"
    lowered = text.lower()
    rules = list(ANCHORS)
    if bare_digits:
        rules.append(("commit", "", rf"(?m)^([0-9a-f]{{{bare_digits}}})$"))
    found = []
    for kind, cue, pattern in rules:
        matches = re.finditer(pattern, text) if cue in lowered else ()
        found += [f"{kind} {match[1]}" for match in matches if is_anchor(kind, match)]
    return unique(found)[:ANCHOR_LIMIT]


def commits_made(event: Event, action: Action, effects: Effects) -> list[str]:
    """The commits among an event's anchors that it created, by git's word or by the reflog."""
    if not effects.anywhere:
        return []
    announced = re.findall(NEW_COMMIT, text_of(action.output)) if "commit" in effects.makes else []
    began = event.at - (event.duration or 60) - SLACK
    checkouts = [checkout_of(write.path) for write in event.claims if write.kind == "anywhere"]
    if "commit" in effects.makes:
        checkouts.append(checkout_of(event.cwd))
    heads = [checkout.commit_made_since(began) for checkout in checkouts]
    is_proof = "commit" in effects.makes or event.duration  # else another may have made it
    new = [*announced, *(heads if is_proof else ())]
    commits = [anchor for anchor in event.anchors if anchor.startswith("commit ")]
    return [each for each in commits if any(full.startswith(each.split()[1]) for full in new)]


def add_anchors(event: Event, action: Action, effects: Effects) -> None:
    prints_bare_ids = "git rev-parse" in event.programs
    digits = checkout_of(event.cwd).hash_digits() if prints_bare_ids else 0
    event.anchors = find_anchors(action.output, digits)
    is_surely_its_own = event.head and event.duration and not action.failed
    is_printed = event.head[:7] in text_of(action.output) if event.head else False
    if (is_surely_its_own or is_printed) and f"commit {event.head[:7]}" not in "".join(
        event.anchors
    ):
        event.anchors = [*event.anchors, f"commit {event.head}"]
    kinds = [anchor.split()[0] for anchor in event.anchors]
    made = commits_made(event, action, effects) if "commit" in kinds else []
    if "pull_request" in kinds and opens_a_pull_request(event, action, effects):
        made.append(event.anchors[kinds.index("pull_request")])
    event.made = made


def opens_a_pull_request(event: Event, action: Action, effects: Effects) -> bool:
    if action.failed or "already exists" in text_of(action.output):
        return False
    words = tool_words(event.tool) - {"mcp", "github", "gitlab"}
    by_a_tool = "create" in words and words <= {"create", "pull", "merge", "request", "pr"}
    return by_a_tool or "pull_request" in effects.makes


# ---- Evidence ------------------------------------------------------------------------------------
# Taken when the event happens, by one function, whether the server or the hook itself runs it.

JUST_READ = 2.0  # a file that changed this recently may have done so between a read and its hook
# Text from a payload is dated just before the disk's last change, in ticks before its ctime:
# what was read 4, what an edit started from 3 or 1, what it left 2 if another write followed.
TICK = 1e-5
# Another server's MCP tool may write files if its name has such a verb, and it is about files.
WRITING_VERBS = frozenset(
    """append apply copy create delete edit exec execute fix format insert modify move patch
    refactor remove rename replace run save update write""".split()
)
FILE_WORDS = frozenset(
    """bash code command directory file files folder lines notebook patch script shell symbol
    terminal""".split()
)


def quoted_sighting(disk: Sighting, text: str | None, role: Role, at: float) -> Sighting | None:
    """The sighting that a payload's text amounts to, if text can be compared with this file."""
    if text is None or not disk.text:
        return None
    data = plain_text(text.encode(errors="replace"))
    seen = Sighting(path=disk.path, role=role, at=at, text=version_of(data), data=data)
    return replace(seen, executable=disk.executable, mode=disk.mode)


def read_sightings(disk: Sighting, quoted: str | None) -> list[Sighting]:
    """What was read, which is not on the disk if a write beat the hook there."""
    if disk.gone:
        return []
    if disk.at - disk.ctime < JUST_READ:
        read = quoted_sighting(disk, quoted, "read", disk.ctime - 4 * TICK)
        if read and not read.same(disk):
            return [read, disk]
    return [replace(disk, role="read")]


def text_written(edit: Edit) -> str | None:
    """What an edit left, if its payload tells."""
    # A harness adjusts curly quotes, and the line end after a removed text.
    is_literal = all(swap.new and swap.old.isascii() for swap in edit.swaps)
    if edit.before is not None and edit.swaps and is_literal:
        return swapped(edit.before.replace("\r\n", "\n"), edit.swaps)
    return edit.content


def edit_sightings(disk: Sighting, edit: Edit) -> list[Sighting]:
    """What an edit started from and left, which is not on the disk if a write beat the hook."""
    role: Role = "create" if edit.creates else "edit"
    left = quoted_sighting(disk, text_written(edit), role, disk.ctime - 2 * TICK)
    if left and not left.same(disk):
        found = [left, disk]
        written_at = left.at
    else:
        found = [replace(disk, role=role)]
        written_at = disk.ctime
    found[0].whole = edit.whole
    before = quoted_sighting(disk, edit.before, "before", written_at - TICK)
    if before and not edit.creates:
        return [before, *found]
    return found


def target_sighting(disk: Sighting, event: Event) -> Sighting:
    """A file that a command named counts as written if it changed while the command ran."""
    began = event.at - event.duration - SLACK if event.duration else 0.0
    if disk.gone or disk.ctime >= began:
        return replace(disk, role="wrote")
    return disk


def files_it_may_write(event: Event, *kinds: WriteKind) -> list[str]:
    paths = [write.path for write in event.claims if write.kind in kinds]
    return expand(path for path in paths if not os.path.islink(path))  # snapshots see to links


def opening_sightings(event: Event) -> list[Sighting]:
    """This hook may run during the write, so it blames nobody, and trusts no empty file."""
    paths = files_it_may_write(event, "edit", "named")
    return [seen for seen in sight_all(paths).values() if seen.size]


def pair_ends(sightings: Sequence[Sighting], moves: Iterable[Sequence[str]]) -> None:
    """Mark both ends of each move of a file that has taken place."""
    gone = {seen.path: seen for seen in sightings if seen.gone}
    there = {seen.path: seen for seen in sightings if not seen.gone and seen.role != "before"}
    for source, place in (move for move in moves if len(move) == 2):
        if source in gone and place in there:
            gone[source].twin = place
            there[place].twin = source


def closing_sightings(event: Event, action: Action, effects: Effects) -> list[Sighting]:
    """What a call has left and read. A failed tool has done neither; a failed command may have."""
    if action.failed:
        action = replace(action, edits=(), reads=())
    edited = [edit.path for edit in action.edits]
    targets = files_it_may_write(event, "named", "likely")
    reads = [*action.reads, *expand(effects.reads)]
    disk = sight_all(edited + targets + reads)

    sightings = []
    for edit in action.edits:
        if edit.path in disk:
            sightings += edit_sightings(disk[edit.path], edit)
    for path in targets:
        if path in disk:
            sightings.append(target_sighting(disk[path], event))
    moves = [expand(move) for move in effects.moves.items() if UNKNOWN not in "".join(move)]
    pair_ends(sightings, moves + [[edit.source, edit.path] for edit in action.edits if edit.source])
    glimpsed = set(expand(effects.glimpses)) - set(expand(effects.viewed))
    for path in filter(disk.__contains__, reads):
        is_glimpse = action.is_search or path in glimpsed
        sightings += read_sightings(replace(disk[path], glimpse=is_glimpse), action.quoted)
    return sightings


def as_stored_write(write: PossibleWrite, cwd: str) -> PossibleWrite | None:
    """A write as it is stored: with a real path, and only if that can be a path at all."""
    resolve = in_real_folder if write.program in LINK_WRITERS else real_path
    path = resolve(cwd if write.path == "/" else write.path)
    if write.kind in ("anywhere", "checker"):
        if not os.path.exists(path):
            return None
        checkout = checkout_of(path).outermost()
        is_harmless_commit = write.program == "git commit" and not checkout.has_commit_hooks()
        return None if is_harmless_commit else replace(write, path=checkout.root)
    if os.path.lexists(path):
        return replace(write, path=path)
    # A word that was misread for a path may be a script, with a secret in it.
    if write.program in EDITORS and not is_live_glob(path):
        return None
    return replace(write, path=path) if not any(cue in path for cue in "=\n") else None


def is_live_glob(path: str) -> bool:
    """Whether this is a pattern for files in a folder that exists, and no script."""
    folder = place_of(path)
    last = path.removeprefix(folder)
    return is_glob(path) and os.path.isdir(folder) and bool(re.fullmatch(r"[\w/.*?\[\]-]+", last))


def describe_command(event: Event, effects: Effects) -> None:
    claims = filter(None, (as_stored_write(write, event.cwd) for write in effects.claims))
    event.claims = list({write.dumps(): write for write in claims}.values())
    event.shell = True
    event.programs = unique(effects.programs)[:8]
    event.background = event.background or effects.background


def describe_tool_call(event: Event, action: Action) -> None:
    """Another server's tool that may write is a suspect, like a script."""
    words = tool_words(event.tool)
    paths = [path for path in paths_given(action.arguments, event.cwd) if os.path.lexists(path)]
    is_about_files = paths or words & FILE_WORDS or words <= WRITING_VERBS
    if words.isdisjoint(WRITING_VERBS) or not is_about_files:
        return
    claims = [PossibleWrite(path=path, kind="likely", program=event.tool) for path in paths]
    if not paths or "file" not in words:
        claims.append(PossibleWrite(path=event.root, kind="anywhere", program=event.tool))
    event.shell = True
    event.claims = claims


def take_evidence(event: Event, action: Action) -> Event:
    command = action.command if event.kind in ("open", "close") else ""
    effects = Effects(command, action.folder)
    if command:
        describe_command(event, effects)
    elif is_mcp_tool(event.tool):
        describe_tool_call(event, action)

    if event.kind == "open":
        event.claims = event.claims or [
            PossibleWrite(path=edit.path, kind="edit") for edit in action.edits
        ]
        event.sightings = opening_sightings(event)
    elif event.kind in ("close", "other"):
        event.failed = action.failed
        event.sightings = closing_sightings(event, action, effects)
        if "commit" in effects.makes:
            began = event.at - (event.duration or 60) - SLACK
            event.head = checkout_of(effects.committed_in).commit_made_since(began)
        quotes_files = effects.quotes or tool_words(event.tool) & {"read", "readfile", "contents"}
        if not quotes_files:
            add_anchors(event, action, effects)
    elif event.kind == "start" and event.pane:
        event.anchors = [f"pane_id {event.pane}"]
    return event


# ---- Spool ---------------------------------------------------------------------------------------
# Where events wait when no server takes them: one file of JSON lines for each session.


def append_event(path: str, event: Event) -> None:
    line = replace(event, v=EVENT_FORMAT).dumps().encode() + b"\n"
    while True:
        with open(open_private(path, os.O_APPEND), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if not status.st_nlink:  # it was taken while we waited for the lock
                continue
            is_torn = status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n"
            file.write(b"\n" + line if is_torn else line)
            return


def spool_file(session: str) -> str:
    return os.path.join(make_home("spool"), f"{file_name_for(session)}.jsonl")


def spool(event: Event) -> None:
    append_event(spool_file(event.session), event)


# ---- Copies --------------------------------------------------------------------------------------
# The bytes of uncommitted versions, compressed. Those of /a/b.py are in `versions/a/b.py/`, each
# named by its hash. A fault costs one copy and nothing else.

KEEP_LIMIT = 4 << 20  # bytes in one file
KEEP_DAYS = 14
CROWD_SIZE = 500  # untracked files in one top folder
BLOCK = 4096  # bytes. The file `tally` has one byte for each block that the copies take
SECRET_FILE = (
    r"(?i)\.env(?:\..*)?|.*\.(?:pem|key|p12|pfx)|id_(?:rsa|dsa|ecdsa|ed25519).*|credentials.*"
    r"|[._]netrc|\.(?:npmrc|pypirc|pgpass|git-credentials)"
)
EXAMPLE_FILE = r"(?i)\.env.*\.(?:example|sample|template|dist)"
CACHES = frozenset(  # nobody's work, even where git has not been told to ignore them
    ".DS_Store .mypy_cache .pytest_cache .ruff_cache .tox .venv __pycache__ node_modules".split()
)


def is_secret_file(path: str) -> bool:
    name = os.path.basename(path)
    return bool(re.fullmatch(SECRET_FILE, name)) and not re.fullmatch(EXAMPLE_FILE, name)


def is_never_kept(seen: Sighting) -> bool:
    return max(seen.size, len(seen.data)) > KEEP_LIMIT or is_secret_file(seen.path)


def dirty_files(
    folder: str, *pathspecs: str, untracked: str = "all", ignored: bool = False
) -> tuple[str, dict[str, str]]:
    """Like `git_status`, without caches and Archie's own state."""
    head, dirty = git_status(folder, *pathspecs, untracked=untracked, ignored=ignored)
    state = checkout_of(folder).relative(real_path(home())) + "/"
    for name in list(dirty):
        is_no_work = name.startswith(state) or not CACHES.isdisjoint(name.split("/"))
        if is_no_work and dirty[name] in ("??", "!!"):
            del dirty[name]
    return head, dirty


def crowd_among(dirty: Mapping[str, str]) -> set[str]:
    """The untracked files of each top folder that has very many, as `venv/` does."""
    by_folder: dict[str, list[str]] = {}
    for name, letters in dirty.items():
        if letters == "??":
            by_folder.setdefault(name[: name.find("/") + 1], []).append(name)
    return set(flatten(names for names in by_folder.values() if len(names) > CROWD_SIZE))


def copies_of(path: str) -> str:
    """The folder that holds the copies of a file, or of all the files in a folder."""
    return home("versions") + path


def copy_path(seen: Sighting) -> str:
    return f"{copies_of(seen.path)}/{seen.version}"


def is_kept(seen: Sighting) -> bool:
    return bool(seen.version) and os.path.isfile(copy_path(seen))


def read_copy(seen: Sighting) -> bytes | None:
    """A version's bytes, if they have been kept and are whole."""
    import zlib

    try:
        with open(copy_path(seen), "rb") as file:
            data = zlib.decompressobj().decompress(file.read(), 2 * KEEP_LIMIT)
    except (OSError, zlib.error):
        return None
    return data if version_of(data) == seen.version else None


def blocks_for(size: int) -> int:
    return size // BLOCK + 1


def tallied() -> int:
    """About how many bytes the copies take."""
    path = home("tally")
    return os.path.getsize(path) * BLOCK if os.path.exists(path) else 0


class CopyKeeper:
    """Keeps versions within the room that a hook gives. Use it with `with`."""

    def __init__(self, megabytes: float) -> None:
        self.megabytes = megabytes
        self.room = megabytes * (1 << 20)
        self.blocks = 0  # that it has added
        self.fault: OSError | None = None

    def __enter__(self) -> CopyKeeper:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            if self.blocks:
                with open(open_private(home("tally"), os.O_APPEND), "ab") as tally:
                    tally.write(b"." * self.blocks)
                self.trim_if_due()
        except OSError as error:
            self.fault = error
        if self.fault:
            log("keep", f"a version was not kept: {self.fault.strerror}")

    def can_keep(self, seen: Sighting) -> bool:
        has_room = self.blocks * BLOCK < self.room
        return has_room and bool(seen.version) and not is_never_kept(seen)

    def keep(self, seen: Sighting) -> bool:
        """Whether there is a copy now. The caller knows that git neither ignores nor holds it."""
        if not self.can_keep(seen):
            return False
        try:
            if read_copy(seen) is None:
                at_hand = seen if seen.has_data() else sight_entry(seen.path)
                if not at_hand or at_hand.version != seen.version:
                    return False
                self.write(at_hand)
            elif seen.has_data():
                os.utime(copy_path(seen))
        except OSError as error:
            self.fault = error
            return False
        return True

    def write(self, seen: Sighting) -> None:
        import zlib

        packed = zlib.compress(seen.data, 1 if len(seen.data) > 256 << 10 else 6)
        if not os.path.isdir(copies_of(seen.path)):
            make_home("versions", *seen.path.split("/")[1:])
            self.blocks += 1
        replace_file(copy_path(seen), packed, 0o600)
        self.blocks += blocks_for(len(packed))

    def trim_if_due(self) -> None:
        """Start a scan when the room is used up, and once a day. It inherits the lock."""
        with open(open_private(home("trim.lock")), "rb") as file:
            lock = file.fileno()
            is_old = abs(time.time() - os.fstat(lock).st_mtime) > 86400
            if (is_old or tallied() > self.room) and try_lock(lock, fcntl.LOCK_EX):
                os.utime(lock)
                os.set_inheritable(lock, True)
                start_archie("scan", ARCHIE_KEEP_MB=f"{self.megabytes:.3f}")


def uncommitted_among(checkout: Checkout, sightings: Sequence[Sighting]) -> list[Sighting]:
    """Those that git neither ignores nor has in HEAD."""
    paths = unique(seen.path for seen in sightings)
    found = committed(checkout.root, "HEAD", [checkout.relative(path) for path in paths], 0)
    in_head = {seen.path: seen for seen in found.values() if not seen.gone}
    ignored = ignored_files(checkout, [path for path in paths if path not in in_head])

    def is_uncommitted(seen: Sighting) -> bool:
        if seen.path in in_head:
            return not seen.same(in_head[seen.path])
        return seen.path not in ignored and CACHES.isdisjoint(
            checkout.relative(seen.path).split("/")
        )

    return list(filter(is_uncommitted, sightings))


# ---- Snapshots -----------------------------------------------------------------------------------
# What becomes of a checkout's dirty files between the calls that name them.

DIRTY_LIMIT = 5000  # files in the snapshot of a turn
WATCH_LIMIT = 20_000  # dirty files that are watched at all
LOOK_SIZE = 500  # sightings in one event
CLOCK_TICK = 0.012  # seconds by which a file's time may lag the clock's


def take_events(path: str) -> list[Event]:
    """Empty a file of events that only snapshots use."""
    if not os.path.exists(path):
        return []
    with open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        lines = file.readlines()
        os.unlink(path)
    return list(filter(None, map(own_line, lines)))


def own_line(line: str | bytes) -> Event | None:
    try:
        return Event.load(json.loads(line))
    except (ValueError, TypeError, AttributeError):
        return None


def raise_alarm() -> None:
    """There may be news that should not wait, so each agent's next command meets the Guard."""
    folder = make_home("alarm")
    for mark in os.listdir(folder):
        try:  # noqa: SIM105, as `contextlib` is slow to import
            os.unlink(os.path.join(folder, mark))
        except FileNotFoundError:
            pass


def has_rules(root: str) -> bool:
    """Whether a write through the shell can break one. It has no time to parse the model."""
    return '"severity"' in read_text(os.path.join(root, MODEL_FILE)).lower()


def in_order_of_keeping(checkout: Checkout, dirty: Mapping[str, str]) -> list[str]:
    """The order in which files are watched and kept: the small first, and a crowd's last."""
    crowd = crowd_among(dirty)

    def need(name: str) -> tuple[bool, float]:
        try:
            status = os.lstat(checkout.path(name))
        except OSError:
            return False, 0
        return name in crowd, -status.st_ctime if name in crowd else status.st_size

    return sorted(dirty, key=need)


def unusual_modes(checkout: Checkout) -> list[Sighting]:
    """Clean files whose permissions git would not give back, such as 0600."""
    by_mode: dict[int, list[str]] = {}
    for path in map(checkout.path, tracked_files(checkout.root)):
        try:
            by_mode.setdefault(os.lstat(path).st_mode, []).append(path)
        except OSError:
            continue
    mask = umask()
    usual = [stat.S_IFREG | bits & ~mask for bits in (0o666, 0o777)]
    odd = [paths for mode, paths in by_mode.items() if stat.S_ISREG(mode) and mode not in usual]
    odd.sort(key=len)
    return list(sight_all(flatten(odd)[:LOOK_SIZE]).values())


class Snapshot:
    """One comparison of a checkout with what was last known of it."""

    def __init__(self, root: str, last: Event, noted: Iterable[Sighting]) -> None:
        self.checkout = checkout_of(root)
        self.last = last
        by_time = sorted([*last.sightings, *noted], key=lambda seen: seen.at)
        self.known = {seen.path: seen for seen in by_time}
        self.began = time.time()
        self.head, listed = dirty_files(root, ignored=True)
        self.letters = {name: letters for name, letters in listed.items() if letters != "!!"}
        self.secrets = [name for name in listed if listed[name] == "!!" and is_secret_file(name)]
        self.names = in_order_of_keeping(self.checkout, self.letters)[:WATCH_LIMIT]
        self.dirty: list[Sighting] = []
        self.watched: list[Sighting] = []  # ignored secrets, and what changed while git looked
        self.news: list[Sighting] = []
        self.moved: set[str] | None = None  # see `moved_by_head`

    def take(self, keeper: CopyKeeper, is_thorough: bool) -> None:
        """A thorough one also renews the copies of the files that have not changed."""
        settled = set() if is_thorough else set(self.last.sightings)
        for name in self.names:
            path = self.checkout.path(name)
            was = self.known.get(path)
            is_deleted = "D" in self.letters[name]
            is_still_gone = was and was.gone and not os.path.lexists(path)
            if was and (is_still_gone or (was in settled and not is_deleted and untouched(was))):
                self.dirty.append(replace(was, role="seen", at=time.time(), twin=""))
            else:
                self.dirty += self.look_at(path, keeper)
        for name in self.secrets:
            self.watched += self.look_at(self.checkout.path(name), keeper)
        tidied = self.known.keys() - map(self.checkout.path, [*self.letters, *self.secrets])
        ignored = ignored_files(self.checkout, sorted(filter(os.path.lexists, tidied)))
        for path in sorted(tidied - ignored):
            self.add_clean(path)
        self.pair_renames()
        if is_thorough:
            odd = unusual_modes(self.checkout)
            clean = [seen for seen in odd if self.checkout.relative(seen.path) not in self.letters]
            self.news += [replace(seen, role="clean") for seen in clean if seen.ctime < self.began]

    def look_at(self, path: str, keeper: CopyKeeper) -> list[Sighting]:
        """Keep a file, and note whether it is news. Nothing, if it cannot be looked at."""
        now = sight_dated(path)
        if not now:
            return []
        keeper.keep(now)
        now.data = b""
        was = self.known.get(path)
        if not was:
            self.news.append(self.as_arrival(now))
        elif not was.same(now) or was.ctime != now.ctime:
            self.news.append(now)
        return [now]

    def as_arrival(self, now: Sighting) -> Sighting:
        """A file that is newly dirty and yet old came with its folder, or by a move of HEAD."""
        if now.gone and not self.last.at:
            now.ctime = 0.0  # its folder may have changed long after
        if now.gone or now.ctime > self.last.at - CLOCK_TICK:
            return now
        if self.head != self.last.head and self.checkout.relative(now.path) in self.moved_by_head():
            return replace(now, role="clean")
        folder = os.path.dirname(now.path)
        while folder != self.checkout.root and ctime_of(folder) < self.last.at:
            folder = os.path.dirname(folder)
        return now if folder == self.checkout.root else replace(now, ctime=ctime_of(folder))

    def moved_by_head(self) -> set[str]:
        """The files that differ between the last snapshot's HEAD and this one's."""
        if self.moved is None:
            self.moved = set(changed_between(self.checkout.root, self.last.head, self.head))
        return self.moved

    def add_clean(self, path: str) -> None:
        now = sight_dated(path)
        if not now:
            return
        now.data = b""
        if now.gone or now.ctime < self.began - CLOCK_TICK:
            now.role = "clean"
        else:
            self.watched.append(now)
        self.news.append(now)

    def pair_renames(self) -> None:
        """Bytes that have left one path and come to a new one have been renamed."""
        left = {self.known[seen.path].digest: seen for seen in self.replacements() if seen.gone}
        for seen in self.news:
            was = self.known.get(seen.path)
            is_arrival = seen.size and not (was and was.same(seen))
            if is_arrival and seen.digest and seen.digest in left:
                source = left.pop(seen.digest)
                source.twin = seen.path
                seen.twin = source.path

    def replacements(self) -> list[Sighting]:
        """The news of files that were known, and are not as they were."""
        known = self.known
        return [
            seen for seen in self.news if seen.path in known and not known[seen.path].same(seen)
        ]

    def is_alarming(self) -> bool:
        replaced = [self.known[seen.path] for seen in self.replacements() if not seen.twin]
        return any(is_kept(was) or is_never_kept(was) for was in replaced)

    def events(self, causes: Sequence[Event]) -> Iterator[Event]:
        """Its news, and for each start or stop all the dirty files. HEAD stands for the others."""
        for start in range(0, len(self.news), LOOK_SIZE):
            look = own_event(causes[-1], "look")
            look.id += f"{self.began}.{start}"
            look.sightings = self.news[start : start + LOOK_SIZE]
            yield look
        for cause in causes:
            is_turn = cause.kind in ("start", "stop") and cause.root == self.checkout.root
            if is_turn and len(self.dirty) <= DIRTY_LIMIT:
                snapshot = replace(own_event(cause, "snapshot"), root=cause.root, head=self.head)
                yield replace(snapshot, after=cause.kind, sightings=self.dirty)


class SnapshotQueue:
    """A checkout's folder in the state. However many ask, one process takes its snapshots.

    about    its root and project, which outlive it
    wanted   the events that wait for a snapshot
    noted    the files that calls have sighted since the last
    last     what that one found
    """

    def __init__(self, root: str) -> None:
        self.root = root
        self.folder = make_home("checkouts", digest_of(root))
        if not os.path.exists(self.file("about")):
            about = {"root": root, "project": checkout_of(root).project()}
            replace_file(self.file("about"), json.dumps(about), 0o600)

    def file(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def note(self, sightings: Sequence[Sighting]) -> None:
        if sightings:
            append_event(self.file("noted"), Event(sightings=sightings))

    def ask(self, cause: Event) -> None:
        append_event(self.file("wanted"), replace(cause, sightings=(), claims=(), anchors=()))

    def serve(self) -> None:
        """Take snapshots while any is wanted, unless another process is doing that."""
        took = 0.0
        while os.path.exists(self.file("wanted")):
            with open(open_private(self.file("lock")), "rb") as lock:
                if not try_lock(lock.fileno(), fcntl.LOCK_EX):
                    return
                time.sleep(min(took, 1.0))  # busy agents leave it half of one core at most
                began = time.monotonic()
                self.take(take_events(self.file("wanted")))
                took = time.monotonic() - began

    def take(self, causes: Sequence[Event]) -> None:
        if not causes or not is_there(self.root):
            return
        last = own_line(read_text(self.file("last"), 4 * HASH_LIMIT)) or Event()
        noted = flatten(event.sightings for event in take_events(self.file("noted")))
        snapshot = Snapshot(self.root, last, noted)
        room = max(cause.keep_mb for cause in causes)
        begins = any(cause.kind == "start" for cause in causes)
        with CopyKeeper(room) as keeper:
            snapshot.take(keeper, is_thorough=bool(room) and (begins or not last.keep_mb))
            for event in snapshot.events(causes):
                spool(event)
        follows_a_command = any(cause.shell for cause in causes)
        if snapshot.is_alarming() or (follows_a_command and snapshot.news and has_rules(self.root)):
            raise_alarm()
        watched = [*snapshot.dirty, *snapshot.watched]
        state = Event(at=snapshot.began, head=snapshot.head, keep_mb=room, sightings=watched)
        replace_file(self.file("last"), state.dumps(), 0o600)


def watched_checkouts(project: str | None) -> list[str]:
    """The roots, of a project or of all, in which files have been sighted. Some may be gone."""
    folder = make_home("checkouts")
    texts = [read_text(os.path.join(folder, name, "about")) for name in os.listdir(folder)]
    abouts = [json.loads(text) for text in texts if text.endswith("}")]
    return [about["root"] for about in abouts if project in (None, about["project"])]


def snapshot_roots(event: Event) -> list[str]:
    """The git checkouts that an event calls for a snapshot of."""
    places = []
    if event.kind in ("start", "prompt", "stop", "done") or event.head:
        places = [event.root]
    if event.kind == "close" and event.shell:
        places += [place_of(write.path) for write in event.claims]
    checkouts = map(checkout_of, unique(places)[:20])
    return unique(checkout.root for checkout in checkouts if checkout.git_dir)


def wants_snapshot(event: Event) -> bool:
    return bool(snapshot_roots(event))


def take_snapshot(event: Event) -> None:
    watches = [SnapshotQueue(root) for root in snapshot_roots(event)]
    for watch in watches:
        watch.ask(event)
    for watch in watches:
        watch.serve()


# ---- Hook ----------------------------------------------------------------------------------------
# A hook records its event at once. What needs git follows, and no harness waits for that.


def keep_sighted(event: Event) -> None:
    """Keep what a call has written or written over, and have the next snapshot look at it."""
    by_root: dict[str, list[Sighting]] = {}
    for seen in event.sightings:
        checkout = checkout_of(os.path.dirname(seen.path))
        is_in_the_tree = checkout.git_dir and not within(seen.path, checkout.path(".git"))
        if seen.role != "read" and is_in_the_tree and not within(seen.path, home()):
            by_root.setdefault(checkout.root, []).append(seen)
    with CopyKeeper(event.keep_mb) as keeper:
        for root, sightings in by_root.items():
            # What a command has left is for the snapshot to find, and to compare.
            is_from_a_command = event.shell and event.kind == "close"
            SnapshotQueue(root).note([] if is_from_a_command else sightings)
            new = [seen for seen in sightings if keeper.can_keep(seen) and not is_kept(seen)]
            for seen in uncommitted_among(checkout_of(root), new):
                keeper.keep(seen)


def needs_follow_up(event: Event) -> bool:
    return any(seen.role != "read" for seen in event.sightings) or wants_snapshot(event)


def follow_up(event: Event) -> None:
    if any(seen.role == "wrote" for seen in event.sightings) and has_rules(event.root):
        raise_alarm()
    keep_sighted(event)
    take_snapshot(event)


def run_hook(request: Request, then_serve: bool) -> None:
    """Record an event that no server took, and leave."""
    try:
        event = take_evidence(*parse_request(request))
        spool(event)
        if needs_follow_up(event):
            detach(lambda: follow_up(event))
        if then_serve:
            start_archie("serve")
    except BaseException as error:
        log("hook", error)
    leave()


if REQUEST and REQUEST.verb == "hook":
    run_hook(REQUEST, then_serve="--serve" in sys.argv)


# ==== Common ======================================================================================
# Deadlines, the database, wording, checking input, and matching by meaning.
# Uses: Basics

import binascii
import bisect
import contextlib
import functools
import itertools
import math
import signal
import sqlite3
import unicodedata
from collections import Counter

# ---- Deadlines -----------------------------------------------------------------------------------


class OverdueError(Exception):
    """The Guard or a request has run out of time."""


@contextlib.contextmanager
def deadline(seconds: float, error: type[Exception] = OverdueError) -> Iterator[None]:
    """Interrupt the body, even a regular expression, after `seconds` or at an outer deadline."""

    def interrupt(*_: object) -> None:
        raise error("it took too long")

    outer, _ = signal.getitimer(signal.ITIMER_REAL)
    if 0 < outer <= seconds:
        yield
        return
    began = time.monotonic()
    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        left = max(outer - (time.monotonic() - began), 0.001) if outer else 0
        signal.setitimer(signal.ITIMER_REAL, left)
        signal.signal(signal.SIGALRM, handler)


def wait_until(condition: Callable[[], object], seconds: float = 5.0) -> bool:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.002)
    return True


# ---- Database ------------------------------------------------------------------------------------
# The connection and the schema. Each table belongs to one later section, which holds all its SQL.

# The position in this list is the schema's version. Append to it; never edit a released entry.
MIGRATIONS = [
    """
    CREATE TABLE events (id TEXT UNIQUE, session TEXT, kind TEXT, at REAL, call TEXT, body TEXT);
    CREATE INDEX events_by_kind ON events (session, kind, at);
    CREATE INDEX events_by_call ON events (call) WHERE call != '';

    CREATE TABLE sessions (id TEXT PRIMARY KEY, last REAL, ended INTEGER, body TEXT);
    CREATE INDEX sessions_by_end ON sessions (ended, last);

    CREATE TABLE sightings (
        id INTEGER PRIMARY KEY, path BLOB, role TEXT, at REAL, gone INTEGER, ctime REAL,
        size INTEGER, digest TEXT, text TEXT, session TEXT, agent TEXT, call TEXT);
    CREATE INDEX sightings_by_path ON sightings (path, at);
    CREATE INDEX writes_by_session ON sightings (session, at)
        WHERE role IN ('edit', 'create', 'wrote');

    CREATE TABLE support (
        session TEXT, agent TEXT, path BLOB, at REAL, sighting INTEGER,
        PRIMARY KEY (session, agent, path)) WITHOUT ROWID;

    CREATE TABLE calls (session TEXT, call TEXT, start REAL, stop REAL, body TEXT);
    CREATE INDEX calls_by_id ON calls (call);
    CREATE INDEX calls_by_session ON calls (session, stop);
    CREATE INDEX calls_by_stop ON calls (stop);
    CREATE INDEX long_calls ON calls (stop) WHERE stop - start > 600;

    CREATE TABLE anchors (
        session TEXT, kind TEXT, value TEXT, tool TEXT, at REAL,
        PRIMARY KEY (session, kind, value)) WITHOUT ROWID;

    CREATE TABLE work (
        id TEXT PRIMARY KEY, project TEXT, state TEXT, started REAL, link TEXT, body TEXT);
    CREATE INDEX work_by_state ON work (project, state, started);
    CREATE INDEX work_by_link ON work (project, link);

    CREATE TABLE told (
        session TEXT, agent TEXT, key TEXT, value TEXT,
        PRIMARY KEY (session, agent, key)) WITHOUT ROWID;

    CREATE TABLE memories (
        row INTEGER PRIMARY KEY, project TEXT, id TEXT, title TEXT, fingerprint TEXT,
        retired INTEGER, indexed INTEGER, body TEXT, UNIQUE (project, id));
    CREATE INDEX memories_by_title ON memories (project, title);
    CREATE INDEX memories_by_words ON memories (project, fingerprint);
    CREATE INDEX memories_to_index ON memories (indexed) WHERE indexed = 0;
    CREATE TABLE pins (
        project TEXT, place TEXT, memory TEXT, PRIMARY KEY (project, place, memory)) WITHOUT ROWID;
    CREATE TABLE served (work TEXT, memory TEXT, PRIMARY KEY (work, memory)) WITHOUT ROWID;

    CREATE TABLE changes (id TEXT PRIMARY KEY, project TEXT, body TEXT)
    """,
    """
    ALTER TABLE anchors ADD COLUMN made INTEGER DEFAULT 0;
    ALTER TABLE sightings ADD COLUMN whole INTEGER DEFAULT 0;
    ALTER TABLE sightings ADD COLUMN twin BLOB DEFAULT '';
    ALTER TABLE sightings ADD COLUMN executable INTEGER DEFAULT 0;
    ALTER TABLE sightings ADD COLUMN glimpse INTEGER DEFAULT 0;
    ALTER TABLE support ADD COLUMN is_read INTEGER DEFAULT 1;
    INSERT OR IGNORE INTO support
        SELECT session, agent, path, max(at), id, 0 FROM sightings
        WHERE role IN ('edit', 'create', 'wrote')
        AND session IN (SELECT id FROM sessions WHERE ended = 0)
        GROUP BY session, agent, path
    """,
    """
    CREATE TABLE denials (
        project TEXT, session TEXT, targets TEXT, at REAL, body TEXT,
        PRIMARY KEY (project, session, targets));
    CREATE TABLE forgotten (project TEXT, id TEXT, successor TEXT, PRIMARY KEY (project, id));
    CREATE TABLE unsent (project TEXT, id TEXT, PRIMARY KEY (project, id)) WITHOUT ROWID;
    CREATE TABLE parcels (
        project TEXT, name TEXT, body TEXT, fault TEXT, PRIMARY KEY (project, name));
    CREATE INDEX faulty_parcels ON parcels (project) WHERE fault != '';
    CREATE TABLE exchanges (project TEXT PRIMARY KEY, body TEXT)
    """,
    """
    ALTER TABLE sightings ADD COLUMN mode INTEGER DEFAULT 0
    """,
]
FAILURES = (ArchieError, OSError, sqlite3.Error)  # what `explain` explains; anything else is a bug


class Store(sqlite3.Connection):
    patience = 0.0  # seconds that a write waits for its turn

    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.execute(sql, values)]

    def value(self, sql: str, *values: object) -> Any:
        return first_of(self.column(sql, *values))

    def records(self, kind: type[R], sql: str, *values: object) -> list[R]:
        return [kind.load(json.loads(body)) for body in self.column(sql, *values)]

    def write(self, sql: str, *values: object) -> int:
        """Run a statement, and count the rows that it changed."""
        if self.in_transaction:
            return self.execute(sql, values).rowcount
        with self.transaction():
            return self.write(sql, *values)

    @contextlib.contextmanager
    def turn_to_write(self) -> Iterator[None]:
        """Keep all other writers out, from before a write until after its checkpoint.

        SQLite before 3.51.3 can lose a commit that resets the WAL just as another connection starts
        a checkpoint (sqlite.org/wal.html#walresetbug). A commit checkpoints only after it has given
        up SQLite's own write lock, so that lock does not keep the two apart. This one does. The
        checkpoint on closing is safe: it runs only when there is no other connection.
        """
        with open(open_private(home("write.lock")), "rb") as lock:
            if not wait_until(lambda: try_lock(lock.fileno(), fcntl.LOCK_EX), self.patience):
                raise sqlite3.OperationalError("database is locked")
            yield

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if self.in_transaction:
            yield
            return
        with self.turn_to_write():
            try:
                self.execute("BEGIN IMMEDIATE")
                yield
                self.commit()
            finally:
                self.rollback()

    def compact(self) -> None:
        with self.turn_to_write():
            self.execute("VACUUM")
            self.rows("PRAGMA wal_checkpoint(TRUNCATE)")

    def verify(self) -> None:
        result = self.value("PRAGMA quick_check(1)")
        if result != "ok":
            raise sqlite3.DatabaseError(f"malformed: {result}")


@functools.lru_cache(maxsize=1)
def connect(path: str, inode: int) -> Store:
    """One connection for as long as the file stays the same file."""
    return sqlite3.connect(path, isolation_level=None, check_same_thread=False, factory=Store)


def open_store(patience: float = 10.0) -> Store:
    """The database, at this copy's schema. A write waits `patience` seconds for the lock."""
    path = os.path.join(make_home(), "archie.db")
    if not os.path.exists(path):
        os.close(open_private(path))
    db = connect(path, os.stat(path).st_ino)
    db.patience = patience
    db.execute(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
    version = db.value("PRAGMA user_version")
    if version > len(MIGRATIONS):
        cause = f"{path} was written by a newer Archie"
        raise ArchieError(f"{cause}; update {SCRIPT}. Events are spooled meanwhile")
    if version < len(MIGRATIONS):
        migrate(db)
    db.execute("PRAGMA synchronous = NORMAL")
    return db


def migrate(db: Store) -> None:
    with open(open_private(home("migrate.lock")), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # SQLite does not queue those who switch to WAL at once
        db.execute("PRAGMA journal_mode = WAL")
        with db.transaction():
            version = db.value("PRAGMA user_version")
            for number, migration in enumerate(MIGRATIONS[version:], version + 1):
                for statement in migration.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {number}")


def prefix_range(prefix: str) -> tuple[str, str]:
    """The bounds between which an index holds the ids that start with `prefix`."""
    return prefix, prefix + "\U0010ffff"


def is_locked(error: Exception) -> bool:
    return isinstance(error, sqlite3.Error) and "locked" in str(error)


def explain(error: Exception, sandbox: str = "") -> str:
    """One line for a failure: its cause and remedy. `sandbox` is whose sandbox this runs in."""
    text = str(error)
    path = home("archie.db")
    from_sqlite = isinstance(error, sqlite3.Error)
    about_home = from_sqlite or (isinstance(error, OSError) and within(str(error.filename), home()))
    if from_sqlite and ("malformed" in text or "not a database" in text):
        return (
            f"{path} is corrupt ({text}) and was left as it is; hooks keep spooling. Move it and "
            "its -wal and -shm files aside to start afresh; `sqlite3 FILE .recover` can save its "
            "memories"
        )
    if is_locked(error):
        cause = f"{path} is locked by another process"
        return f"{cause}; try again when that has finished. Hooks keep spooling"
    if about_home and sandbox:
        cause = f"{sandbox}'s sandbox keeps this command from {home()} ({text})"
        return f"{cause}; use Archie's MCP tools instead"
    if about_home:
        cause = f"cannot use {home()} ({text})"
        return f"{cause}; check its permissions and free space, or set ARCHIE_HOME"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check that path"
    return text


# ---- Other processes -----------------------------------------------------------------------------
# Whether a harness is still there, for which `ps` is too slow in a hook; and jobs that must finish.


def process_exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


@functools.lru_cache(maxsize=256)
def process_from_ps(pid: int, second: int) -> Process | None:
    """The answer is kept for as long as `second` stays the same."""
    import calendar
    import subprocess

    command = ["ps", "-o", "ppid=", "-o", "stat=", "-o", "lstart=", "-p", str(pid)]
    env = {**os.environ, "LC_ALL": "C", "TZ": "UTC"}
    try:
        parent, state, date = subprocess.check_output(command, env=env, text=True).split(None, 2)
        started = calendar.timegm(time.strptime(date.strip()))
        return Process(parent=int(parent), is_zombie=state.startswith("Z"), started=started)
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def process_by_id(pid: int) -> Process | None:
    return process_from_proc(pid) if has_proc() else process_from_ps(pid, int(time.monotonic()))


def run_to_the_end(job: Callable[[], str]) -> str:
    """What a job returns. It runs in a process that finishes it even if this one is killed."""
    reading, writing = os.pipe()

    def report() -> None:
        try:
            outcome = {"result": job()}
        except FAILURES as error:
            outcome = {"error": explain(error)}
        os.write(writing, json.dumps(outcome).encode())

    detach(report)
    os.close(writing)
    with open(reading) as pipe:
        outcome = json.loads(pipe.read() or "{}")
    if "result" not in outcome:
        raise ArchieError(outcome.get("error", "it was cut short; see `git status` for how far"))
    return str(outcome["result"])


# ---- Wording -------------------------------------------------------------------------------------

COLOURS = {
    "heading": "1",
    **dict.fromkeys(("faint", "self", "idle", "ended"), "2"),
    **dict.fromkeys(("deny", "FAIL", "session", "removed"), "31"),
    **dict.fromkeys(("allow", "ok", "working", "added"), "32"),
    **dict.fromkeys(("warn", "note", "waiting", "ambiguous", "commit"), "33"),
    **dict.fromkeys(("outside", "hunk"), "36"),
}


def paint(text: str, style: str) -> str:
    wants_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    if text and wants_colour and style in COLOURS:
        return f"\033[{COLOURS[style]}m{text}\033[0m"
    return text


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Rows of painted or plain cells in columns. A column that is all empty takes no room."""

    def width_of(cell: str) -> int:
        return len(re.sub(r"\033\[\d+m", "", cell))

    widths = [max(map(width_of, column)) for column in zip(*rows)]
    lines = []
    for row in rows:
        cells = [cell + " " * (width - width_of(cell)) for cell, width in zip(row, widths) if width]
        lines.append(indent + "  ".join(cells).rstrip())
    return "\n".join(lines)


def coloured(patch: str) -> str:
    """A patch for a terminal, in git's colours."""
    styles = {"+": "added", "-": "removed", "@": "hunk"}
    lines = []
    is_header = False
    for line in printable(patch.replace("\r\n", "\n")).split("\n"):
        is_header = line.startswith(("diff ", "--- a/")) or (is_header and line[:1] != "@")
        lines.append(paint(line, "heading" if is_header else styles.get(line[:1], "")))
    return "\n".join(lines)


def joined(separator: str, *parts: str | None) -> str:
    """Join the parts that are not empty."""
    return separator.join(filter(None, parts))


def paragraphs(*parts: str) -> str:
    return joined("\n\n", *parts)


def capped(lines: Sequence[str], most: int) -> list[str]:
    if len(lines) <= most:
        return list(lines)
    return [*lines[:most], f"and {len(lines) - most} more"]


def some(items: Sequence[str], most: int = 5) -> str:
    if len(items) <= most:
        return ", ".join(items)
    return f"{', '.join(items[:most])} and {len(items) - most} more"


def listing(title: str, lines: Sequence[str], most: int = 10_000) -> str:
    """A Markdown section, or nothing if it has no lines."""
    if not lines:
        return ""
    items = [f"- {line}" for line in capped(lines, most)]
    return "\n".join([paint(f"## {title}", "heading"), *items])


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def quote(text: str, limit: int = 200) -> str:
    """Someone's words as data: on one line, in quotes that they cannot close."""
    return json.dumps(one_line(text, limit), ensure_ascii=False)


def tilde(path: str) -> str:
    user = os.path.expanduser("~")
    if user != "/" and within(path, user):
        path = "~" + path[len(user) :]
    return one_line(path)


def seconds_of(stamp: str) -> float:
    from datetime import datetime

    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def ago(stamp: str) -> str:
    age = max(time.time() - seconds_of(stamp), 0)
    for size, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if age >= size:
            return f"{age // size:.0f}{unit} ago"
    return f"{age // 1:.0f}s ago"


# ---- Checking input ------------------------------------------------------------------------------
# Each complaint is one line that names the cause.

if TYPE_CHECKING:
    Shape = Literal["string", "boolean", "integer", "number", "list", "string[]", "object[]"]
    Choice = TypeVar("Choice", bound=str)

SHAPES: dict[Shape, tuple[type, type]] = {  # the type of a value, and of its items
    "string": (str, object),
    "boolean": (bool, object),
    "integer": (int, object),
    "number": (float, object),
    "list": (list, object),
    "string[]": (list, str),
    "object[]": (list, dict),
}


class Dialect(Record):
    """How strictly an object's fields are read, and the words for what is wrong with them."""

    forgiving: bool  # keys ignore case, and one string will do for a list
    key: str
    not_an_object: str
    shapes: Mapping[Shape, str]


BY_HAND = Dialect(
    forgiving=True,
    key="key",
    not_an_object="expected an object in braces",
    shapes={
        "string": "a string",
        "boolean": "true or false",
        "integer": "a number",
        "list": "a list",
        "string[]": "a list of strings",
    },
)


def has_shape(value: object, shape: Shape) -> bool:
    value_type, item_type = SHAPES[shape]
    items = value if isinstance(value, list) else []
    return isinstance(value, value_type) and all(isinstance(item, item_type) for item in items)


def checked_fields(source: object, shapes: Mapping[str, Shape], dialect: Dialect = BY_HAND) -> Json:
    """An object's fields, each known and of its shape. A null counts as absent."""
    if not isinstance(source, dict):
        raise ArchieError(dialect.not_an_object)
    spellings = {key.lower(): key for key in shapes} if dialect.forgiving else {}
    fields = {}
    for written, value in source.items():
        key: str = spellings.get(written.lower()) or written
        if key not in shapes:
            raise ArchieError(f"unknown {dialect.key} {quote(written)}; {suggestion(key, shapes)}")
        if value is None:
            continue
        if dialect.forgiving and isinstance(value, str) and shapes[key] in ("list", "string[]"):
            value = [value]
        if not has_shape(value, shapes[key]):
            raise ArchieError(f"{key} must be {dialect.shapes[shapes[key]]}")
        fields[key] = value
    return fields


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Put the place in front of any complaint."""
    try:
        yield
    except ArchieError as error:
        raise ArchieError(f"{place}: {error}") from None


def encoding_fault(text: str) -> str:
    """What to say of a text file that was read as UTF-8, and is not. UTF-16 is full of NULs."""
    return "it is not UTF-8 (UTF-16, perhaps); save it as UTF-8" if "\0" in text[:200] else ""


def check_encoding(text: str, place: str) -> None:
    if encoding_fault(text):
        raise ArchieError(f"{place}: {encoding_fault(text)}")


def parse_json(text: str, place: str) -> Any:
    check_encoding(text, place)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise ArchieError(f"{place}{line}, column {error.colno}: bad JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        cause = "the JSON is nested too deeply, or holds an absurd number"
        raise ArchieError(f"{place}: {cause}") from None


def one_of(value: str, choices: Sequence[Choice], what: str) -> Choice:
    for choice in choices:
        if choice == value.strip().lower():
            return choice
    raise ArchieError(f"unknown {what} {quote(value)}; use one of {', '.join(choices)}")


def check_length(text: str, limit: int, what: str) -> None:
    if not text.strip():
        raise ArchieError(f"the {what} is empty")
    if len(text) > limit:
        raise ArchieError(f"the {what} has {len(text):,} characters, and the limit is {limit:,}")


def limited(text: str, limit: int, what: str) -> str:
    """Someone's text, fit to be stored and shown."""
    check_length(text, limit, what)
    return printable(text.replace("\r\n", "\n").strip())


def nearest(name: str, names: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    wanted = name.casefold()
    spelled = {each.casefold(): each for each in names}
    close = get_close_matches(wanted, spelled) + [each for each in spelled if wanted in each]
    return [spelled[each] for each in unique(close)[:3]]


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(names)
    if not names:
        return "there are none"
    close = nearest(name, names)
    if close:
        return f"did you mean {' or '.join(close)}?"
    return f"the choices are {some(names, 10)}"


def the_one(
    found: Sequence[T], several: str, describe: Callable[[T], str], why_none: Callable[[], str]
) -> T:
    """What an id or the start of one names. `several` is the cause if it names more than one."""
    if not found:
        raise ArchieError(why_none())
    if len(found) > 1:
        raise ArchieError(f"{several}; name one of {some([describe(each) for each in found])}")
    return found[0]


# ---- Thesaurus -----------------------------------------------------------------------------------
# One idea to a line: its synonyms, then after a bar the words that are only related to it.
# A line that starts with a space continues the one above.

THESAURUS = """
database, db, datastore, rdbms | sql, schema, table, postgres, mysql, sqlite, mongo, orm
postgres, postgresql, pg, psql
migration, migrate, schema change, ddl, alter table | schema, column, alembic, flyway, backfill
column, field, attribute, property
row, record, entry, tuple
query, sql, select statement | lookup, orm
index, indexing | btree, query plan, full scan, lookup
transaction, txn, tx, atomic | commit, isolation, rollback
lock, mutex, semaphore | deadlock, contention, exclusive, blocking
stampede, thundering herd, dogpile | cache, spike
deadlock, lock order, lock contention | hang, stuck
race, race condition, data race | concurrent, simultaneous, lock, thread safe
concurrent, parallel, simultaneous, at once, at the same time, concurrency | thread, race, async
thread, goroutine, coroutine, fiber | worker, async, event loop
async, asynchronous, non blocking | await, promise, future, event loop, background
replica, secondary, follower, standby, read only copy | replication, lag, primary, failover
primary, leader, master | failover
failover, switchover | standby, outage, high availability
shard, partition, split | tenant, bucket
backup, snapshot, dump | restore, disaster recovery, archive, data loss
restore, recover, recovery, bring back | backup, disaster
connection pool, pool, pooler | pgbouncer, connection, exhausted
connection, conn, socket | tcp, link, connect
cache, memoize, memoise, memoization | redis, memcached, ttl, cdn, stale, evict
invalidate, purge, evict, flush, bust, clear | cache, stale, refresh
stale, outdated, out of date, old, obsolete | lag, cache, fresh, behind
expire, expiry, expiration, ttl, lifetime, time to live, lapse, valid for
 | timeout, retention, how long, renew
retention, retain, keep, kept for | archive, purge, how long, expire
delete, remove, erase, drop, destroy, wipe, purge, get rid of
 | soft delete, cleanup, truncate, forget
cleanup, clean up, teardown, tear down, garbage collect, gc, prune | leak, leftover, orphan
create, add, insert, new, generate | scaffold, register
update, modify, change, edit, alter, mutate | patch, overwrite
rename, new name | move, alias
duplicate, dupe, twice, double, repeated, more than once, redundant
 | idempotent, dedupe, replay, unique
idempotent, idempotency, dedupe, deduplicate, dedup, exactly once | retry, replay, duplicate, twice
unique, distinct | constraint, collision
id, identifier, uuid, guid, ulid, primary key | key, slug
null, nil, none, undefined, missing value | empty, optional, blank
empty, blank
missing, absent, not found, 404, lost, disappear, vanish, gone | dropped
rate limit, throttle, ratelimit, quota, too many requests, 429, request limit
 | backpressure, burst, token bucket, per minute, per second
limit, cap, maximum, max, ceiling, upper bound, at most | budget, exceed, threshold, quota, size
minimum, min, floor, at least
retry, try again, reattempt, redeliver, resend, attempt | backoff, jitter, transient, idempotent
backoff, back off, exponential delay | jitter, retry
timeout, time out, deadline, time limit | hang, slow, 504, wait, give up
hang, freeze, stuck, stall, unresponsive, block, never finish | deadlock, timeout, wait
circuit breaker, breaker | fallback, outage, degrade, bulkhead
fallback, fall back, degrade, plan b | default, unavailable
error, exception, failure, fail, fault, err | crash, panic, throw, raise, broken, 500
crash, panic, segfault, abort, die, killed, blow up | oom, restart, core dump, exit
bug, defect, regression, glitch | broken, wrong
wrong, incorrect, bad, invalid, broken, faulty | mismatch, corrupt
fix, repair, patch, hotfix, resolve, workaround, mend
throw, raise | exception
catch, handle, rescue, swallow | exception
stack trace, traceback, backtrace, stacktrace | exception, sentry
debug, troubleshoot, diagnose, investigate | breakpoint, trace, inspect, verbose
log, logger, logging, log line | print, console, stdout, trace, audit
trace, tracing, span, opentelemetry, otel | correlation id, request id, jaeger
metric, telemetry, stats, statistics, instrumentation
 | prometheus, counter, gauge, histogram, dashboard, cardinality
monitor, monitoring, observability, watch | dashboard, grafana, datadog, alert, metric
alert, alarm, page, pager, paging | on call, pagerduty, incident, notify, wake
on call, oncall, on duty | pager, rotation, escalate, incident
incident, outage, downtime, down, unavailable | postmortem, sev, emergency, 503
postmortem, post mortem, retrospective, root cause, rca | incident
health check, healthcheck, liveness, readiness, probe, heartbeat | ping, alive, healthz
slow, sluggish, latency, lag, laggy, takes long, takes forever, delay
 | performance, bottleneck, timeout, p99, fast, n 1
performance, perf, speed, fast, quick, speed up, optimize, optimise, efficient
 | slow, latency, throughput, benchmark, profile
benchmark, load test, stress test | throughput, performance
profile, profiler, flame graph, flamegraph | cpu, hot path
memory, ram, heap, mem | oom, leak, allocation, rss
out of memory, oom, oomkilled, memory leak | memory, killed
cpu, processor, core
gpu, cuda, accelerator, graphics card | vram, device
disk, storage, volume, drive, filesystem, file system | space, full, bucket
bucket, s3, blob storage, object storage, object store | upload, file
size, large, big, huge, heavy, oversized, weight, bloat | mb, kb, gb, limit
small, tiny, shrink, reduce, minify | compress
compress, gzip, zip, brotli, zstd | archive, size
scale, autoscale, autoscaling, scale up, scale out, hpa | capacity, replica, traffic
traffic, load, spike, peak, surge, burst | request, throughput
batch, bulk, chunk | import, stream
paginate, pagination, paging, page through, next page | cursor, offset, page, limit
sort, order by, ordering, sequence, order | rank, fifo
search, find, look up, lookup, full text | elasticsearch, opensearch, solr, index, filter
deploy, release, ship, rollout, roll out, go live, push to production, publish, launch
 | promote, canary, production, helm
rollback, roll back, revert, undo, back out, downgrade | previous, restore
canary, gradual rollout, staged rollout, blue green, progressive delivery | percent, traffic
feature flag, flag, toggle, feature switch, kill switch, feature gate
 | launchdarkly, experiment, enable, disable
experiment, a b test, ab test, split test | variant, cohort
enable, turn on, switch on, activate, opt in
disable, turn off, switch off, deactivate, opt out, skip, mute, silence, suppress
production, prod, live
staging, preprod, pre production, uat, sandbox | test environment, preview
development, dev, local, locally, localhost, laptop, my machine, workstation
environment, env | staging, production
environment variable, env var, envvar, dotenv | config, export
config, configuration, setting, option, preference, conf, cfg
 | yaml, toml, configmap, environment variable, parameter
parameter, param, argument, arg
secret, credential, creds, api key, password, private key | token, vault, kms, keychain, sensitive
password, passphrase, passwd, pwd | hash, bcrypt, argon2, argon2id, scrypt, salt
token, jwt, bearer | session, refresh, oauth, cookie
rotate, renew, roll over, reissue, refresh | expire, revoke
authentication, authenticate, auth, authn, login, log in, sign in, signin, logon, logged in,
 signed in | sso, oauth, oidc, saml, session, password, 401, token
logout, log out, sign out, signed out, logged out, kicked out | session, revoke, expire
signup, sign up, register, registration, onboarding | account
authorization, authorize, authz, permission, access control, rbac, acl, privilege, access, role
 | scope, admin, forbidden, 403, policy, allowed
admin, administrator, superuser, root, staff | back office, sudo
mfa, 2fa, two factor, multi factor, otp, totp
user, customer, account, member, client, end user
tenant, organization, organisation, org, workspace | multi tenant, customer
encrypt, encryption, cipher, crypto, aes | decrypt, kms, tls, at rest
tls, ssl, https, certificate, cert, x509, mtls | handshake, expire
hash, digest, checksum, fingerprint, sha, sha256, md5 | integrity
signature, sign, hmac, signed | verify, authentic, forged, tamper
security, vulnerability, cve, exploit, insecure, unsafe | attack, audit, injection, xss, csrf
injection, sqli, xss, cross site scripting | escape, sanitize, parameterized, untrusted
sanitize, sanitise, escape, scrub, redact, mask, anonymize, obfuscate | sensitive, pii, untrusted
csrf, xsrf, cross site request forgery | cookie, form
cors, cross origin, preflight | origin, header
pii, personal data, personal information, private data, sensitive data, privacy, gdpr
 | consent, redact, erasure, email address, compliance
validate, verify, check, assert, ensure | schema, sanitize, constraint
api, endpoint, route, rest, handler, controller | http, url, request, graphql, grpc, openapi
request, req, call | http, fetch
response, resp, reply, result | payload, status code
payload, body | json, message
url, uri, link, address, href | path, slug, redirect
redirect, forward, 301, 302
webhook, callback, hook | event, notification, signature
websocket, ws, realtime, real time, server sent events, sse | push, stream, live
grpc, rpc, protobuf, proto | stub
openapi, swagger, api spec, api docs | contract, schema
proxy, reverse proxy, gateway, load balancer, lb, ingress | nginx, envoy, haproxy, upstream
dns, domain, hostname, host name | resolve, cname
network, connectivity, internet | offline, firewall, vpn, port
offline, disconnected, no network, no connection, no internet, airplane mode | sync
cdn, edge, cloudfront, cloudflare, fastly | static, asset, cache
third party, external, vendor, provider, partner, supplier, upstream | integration
queue, broker, message bus, topic, pubsub, pub sub
 | kafka, rabbitmq, sqs, consumer, producer, backlog, message
consumer, subscriber, listener | offset, queue
producer, publisher, emit, publish | event
message, event, msg
dead letter, dlq, poison message | failed, queue
job, task, background job, worker | celery, sidekiq, queue, background
cron, schedule, scheduler, periodic, recurring, nightly, daily, timer, crontab
 | job, hourly, midnight, overnight
pipeline, workflow, dag | etl, airflow, stage
import, ingest, load, etl | csv, feed, upload
export, download, extract | csv, report
upload, attach, attachment | file, multipart
sync, synchronize, synchronise, replicate, reconcile, mirror | conflict, drift
notification, notify, push notification | email, sms, alert
email, e mail, mail, smtp | inbox, newsletter, bounce, spam
sms, text message | phone
test, spec, testing, test suite, unit test | pytest, jest, vitest, junit, assert, coverage
e2e, end to end, integration test, browser test, acceptance test, ui test
 | playwright, cypress, selenium
flaky, flake, intermittent, sporadic, nondeterministic, non deterministic, unreliable, unstable,
 randomly, sometimes, occasionally | rerun, quarantine, race, random
mock, stub, fake, test double, spy, simulate, emulator, simulator, monkeypatch
 | fixture, cassette, patch
fixture, test data, seed data, sample data, factory, dummy data | seed
snapshot test, golden file, golden, baseline | snapshot, regenerate
random, seed, rng | deterministic, reproducible, shuffle
reproducible, deterministic, repeatable, reproduce, repro | seed, pin
coverage, untested | test
ci, continuous integration, build server, github actions, jenkins, ci cd | pipeline, runner, build
build, compile, compilation, bundle | make, webpack, vite, gradle, artifact, toolchain
bundle, bundler, webpack, vite, rollup, esbuild | chunk, tree shaking, javascript
codegen, code generation, generated, autogenerated, regenerate, generator | by hand, protobuf
manual, by hand, manually
lint, linter, static analysis, eslint, ruff, flake8, clippy, pylint | style, warning, format
format, formatter, code style, prettier, gofmt, rustfmt, indentation | whitespace, lint
type check, typecheck, typing, type hint, type annotation, mypy, tsc | type
dependency, dep, library, lib, package, module, crate, gem
 | npm, pip, requirement, lockfile, third party
lockfile, lock file, pin, pinned version | dependency
upgrade, bump, update, newer version | renovate, dependabot, migrate
version, revision, semver, ver | tag, release
deprecate, legacy, obsolete, sunset, retire, end of life, eol, phase out | old, remove
compatible, compatibility, backward compatible, backwards compatible, breaking change, compat
 | version, old client
install, set up, setup, bootstrap, provision, getting started | init, prerequisite
start, startup, start up, boot, launch, initialize, init, spin up | cold start, run
stop, shutdown, shut down, terminate, exit, kill, halt, quit | sigterm, graceful, drain
restart, reboot, reload, bounce, relaunch
cancel, abort, interrupt
run, execute, invoke, trigger
container, docker, dockerfile | image, pod, compose
kubernetes, k8s, kube, kubectl | cluster, pod, helm, namespace, node
server, host, machine, instance, vm, node, box
infrastructure, infra, terraform, iac, pulumi | cloud, aws, provision
serverless, lambda, cloud function | cold start
repository, repo, codebase | monorepo, git
pull request, pr, merge request, mr | review, merge, approve
review, code review, approve, approval, sign off | reviewer, owner
merge, squash, rebase | conflict, branch, history
branch, trunk, main branch | git
commit, changeset, check in | message, git
changelog, release notes, change log
documentation, docs, doc, readme, guide, wiki, runbook | comment, docstring
convention, standard, guideline, rule, policy, best practice | style, naming
owner, maintainer, responsible, own, in charge | team, contact
directory, dir, folder | path
cli, command line, terminal, shell, console | command, script, bash
frontend, front end, ui, user interface, gui, client side | browser, react, page, screen
backend, back end, server side | service, api
component, widget, view, control
dialog, modal, popup, pop up, overlay | focus
css, stylesheet, style, styling, scss, sass, tailwind | theme, layout, class
color, colour, palette, theme, dark mode | design token, contrast, hex
accessibility, a11y, accessible, screen reader, aria, wcag
 | keyboard, focus, contrast, alt text, blind
render, draw, paint, display, show | flicker, rerender
ssr, server side rendering, hydration, hydrate, prerender
state, store, redux | context
form, input | field, submit
image, picture, photo, img, thumbnail, avatar | png, jpeg, webp, resize, media
resize, scale down, downscale, crop
video, audio, media | stream, codec, transcode
font, typeface, typography
browser, chrome, firefox, safari, webkit
mobile, phone, ios, android, iphone, handset | app, device, responsive, tablet
navigation, nav, routing, router, deep link | route
i18n, internationalization, internationalisation, l10n, localization, localisation, translate,
 translation, locale, language | rtl, plural, string
unicode, utf 8, utf8, encoding, charset, character set, non ascii
 | emoji, accent, garbled, mojibake, bom
string, text, str
regex, regexp, regular expression | pattern
parse, decode, deserialize, unmarshal | json, yaml, xml
serialize, serialise, marshal, encode | json, pickle, protobuf
csv, spreadsheet, excel, xlsx, tsv
date, time, timestamp, datetime, clock | utc, epoch, iso 8601, calendar
timezone, time zone, tz, utc, local time, daylight saving, dst, gmt | offset, midnight, clock
number, integer, int, numeric | decimal, overflow
float, floating point, decimal, double precision | precision, rounding
round, rounding, precision, truncate | decimal, cent, off by one
money, currency, monetary, price, amount, cost | cent, decimal, dollar, euro
payment, pay, charge, billing, bill, checkout | card, stripe, invoice, refund, purchase
refund, reimburse, money back, chargeback
tax, vat, gst
discount, coupon, promo, voucher, promotion
inventory, stock
analytics, tracking, reporting | event, dashboard, warehouse
model training, train, fine tune, finetune | epoch, checkpoint, dataset
inference, predict, prediction, serving | model
machine learning, ml, ai, llm | model, embedding
windows, win32 | crlf, powershell
macos, mac, osx, darwin, apple silicon | arm64
line ending, crlf, newline, eol
forbid, ban, prohibit, disallow, not allowed, never, reject, refuse, deny | avoid, block
allow, permit, allowlist, whitelist
require, mandatory, compulsory
application, app, service, microservice, svc
function, method, func, fn, procedure
battery, power, energy | drain, sleep, wake lock, charge
location, gps, geolocation, position, coordinates | latitude, longitude, map, geofence, address
orientation, landscape, portrait, screen rotation | rotate
biometric, fingerprint, face id, touch id | unlock, login, pin
main thread, ui thread, event loop | anr, jank, freeze, unresponsive, blocking
push notification, push, apns, fcm | notification, device token
app store, play store, testflight | submit, review, release
code signing, keystore, provisioning profile, notarize | certificate, signing key
symbolicate, debug symbols, dsym, source map, sourcemap | stack trace, crash, minified
screen, page, view, activity, window
click, tap, press, touch | button, gesture
keyboard, shortcut, hotkey, key binding | focus
animation, transition, motion | frame, jank
frame rate, fps, jank, stutter, choppy | smooth, scroll, render
layout, spacing, margin, padding, alignment | overlap, overflow, grid, viewport, height, width
bluetooth, ble, wifi, wireless, radio | pair, signal
firmware, embedded, microcontroller, mcu | flash, ota, bootloader, watchdog, device, board
dataset, table, data set, collection | lake, warehouse
warehouse, data lake, lakehouse, bigquery, snowflake, redshift | parquet, analytics, dbt
lineage, provenance, downstream, dependents, depend on | consumer, impact, upstream
backfill, reprocess, rerun, re run, replay, recompute, catch up | historical, past
skew, uneven, imbalance, unbalanced, hot key, hotspot, hot spot | distribution, straggler, partition
late, delayed, out of order, overdue | watermark, lag, arrive
aggregate, rollup, sum, total, group by | count, average, summary
malformed, invalid, corrupt, unparseable, garbage, damaged | parse, dead letter, reject, quarantine
accuracy, precision, quality, correctness | metric, evaluation, drift
overfit, leakage, contamination | validation, test set, holdout
compiler, transpiler | parser, lexer, codegen, ast
lexer, tokenizer, scanner | token, grammar
syntax tree, ast, parse tree | node, grammar
diagnostic, error message, warning | caret, span, error code
offset, position, span, column number | byte, character
emoji, multibyte, multi byte, grapheme | unicode, utf 8, byte, character
ansi, escape code, escape sequence, control character | color, colour, terminal, tty
stdout, standard output, output, print | pipe, stderr, tty, terminal
exit code, exit status, return code
autocomplete, completion, typeahead, suggestion | tab, shell
plugin, extension, addon, add on | hook
recursion, recursive, stack overflow, deeply nested | depth, stack
loop, cycle, circular, cyclic, infinite | import, forever
overflow, wrap around, wraparound, out of range, out of bounds | integer, limit
pointer, reference, ref | null, dangling, use after free
immutable, read only, readonly, frozen, constant, const | append only
global, singleton, shared state | static
interface, contract, protocol, abstraction | trait
cross compile, target, platform, architecture | arm, x86, musl, portable
binary, executable, artifact | link, static
incremental, partial, delta, diff | full
lazy, on demand, deferred, lazy load | eager
prefetch, preload, eager, warm up, warmup, prewarm | cold
n 1, n plus one | slow, query, prefetch, eager, loop
poll, polling | interval, refresh
stream, streaming | chunk, buffer
temporary, temp, tmp, ephemeral, scratch, short lived
persist, save, store, durable, survive | disk
overwrite, clobber, replace, override | lost, conflict, precedence
priority, precedence, wins, preferred | order, override, urgent
default, out of the box, preset
reset, clear, wipe, start over, from scratch | fresh
conflict, clash, collision, collide | merge, overlap
mismatch, inconsistent, differ, different, disagree, discrepancy, diverge, out of sync
 | drift, match
audit, audit log, audit trail, history | who changed, compliance
license, licence, gpl, copyright, legal | open source, compliance
cost, expensive, spend, budget, bill | cheap, price
leak, expose, disclose, reveal | secret, sensitive
protect, secure, guard, safeguard, harden | encrypt, hash
spam, abuse, bot, fraud, brute force | captcha, rate limit, lockout, suspicious
lockout, locked out, suspend, banned | attempt, account
impersonate, act as, log in as, on behalf of | support
subscription, plan, tier, recurring | trial, renew, billing
shipping, delivery, shipment, fulfillment | carrier, parcel
booking, reservation, appointment | slot, calendar
weekend, friday, saturday, sunday, holiday, after hours | freeze, business day
maintenance window, code freeze, blackout | downtime
region, zone, datacenter, data center, availability zone | residency, location
port, listen, bind | address in use
firewall, security group, egress, vpn, bastion, tunnel | ssh, blocked, network
template, boilerplate, scaffold, skeleton
name, naming, called, prefix, suffix | snake case, camel case
case sensitive, case insensitive, uppercase, lowercase, capital, casing
pdf, document, printout | report
hot reload, live reload, hmr, watch mode, auto reload | dev server
ticket, issue, jira, bug report
wait, sleep, pause, delay | timeout
increase, raise, grow, rise, climb | spike
decrease, lower, reduce, shrink, cut
send, deliver, dispatch, transmit | receive, arrive
receive, arrive, incoming, inbound
hide, hidden, invisible | show
calculate, compute, calculation, derive | formula, sum
convert, transform, cast, coerce, map
copy, clone, duplicate | fork
hardcode, hard code, magic number, literal
noisy neighbour, noisy neighbor, starve, starvation, fairness, hog | tenant, quota, isolation
virus, malware, antivirus, clamav | scan, quarantine, upload
optimistic locking, lost update, etag, if match, concurrent edit
 | version, conflict, overwrite, 409, 412
passwordless, magic link, passkey, webauthn, one time link | login
sso, single sign on, saml, oidc, identity provider, idp | okta, login, scim
rtl, right to left | arabic, hebrew, mirror
branding, brand, white label, logo | theme, colour, color, custom domain
disaster recovery, dr, business continuity | failover, standby, region, backup, restore
k6, locust, jmeter, gatling, load testing | peak, traffic, load test
virtualize, virtual list, windowing, infinite scroll | long list, slow, scroll
break glass, emergency access, escalation, override | emergency, privileged
look at, view, see, read, visible
mistake, correction, correct, amend, typo | fix
unit, units of measure, imperial | convert, kilo, gram, meter, celsius
date of birth, dob, birthday, birth date | age
fee, penalty, surcharge | charge
outbox, saga, two phase commit, dual write | transaction, event, consistency
eventual consistency, read your writes, replication lag, replica lag | stale, delay
soft delete, tombstone, deleted at, archive, trash | restore, undelete
foreign key, fk, relation, relationship, association | cascade, join, constraint
vacuum, bloat, compaction, autovacuum | disk
row level security, rls, tenant isolation, cross tenant | tenant, leak
zero downtime, rolling update, graceful, seamless | drain, deploy
cold start, startup time, launch time, boot time | warm, slow
preview environment, review app, ephemeral environment | pull request
slo, sla, error budget, uptime, availability | target
sampling, sample rate | trace, percent
correlation id, request id, trace id | log, header
csp, content security policy | inline script, nonce, xss
ssrf, server side request forgery | url, internal, outbound
supply chain, sbom, dependency scan | vulnerability, audit
presigned url, signed url, temporary link, download link | expire, bucket
fuzzy, typo tolerant, misspelled, approximate, spelling | trigram, search
tooltip, toast, snackbar, banner | message, notification
spinner, loading, skeleton, placeholder, progress
draft, autosave, unsaved | lost, form
seo, sitemap, crawler, robots | meta tag
consent, opt in, unsubscribe, opt out | cookie, marketing
debounce, throttle | keystroke, typing
pre commit, git hook, commit hook | lint
monorepo, workspace | package
test isolation, test pollution, test order | flaky, shared state
freeze time, fake timer, fake clock, freezegun, time travel | clock
contract test, pact | api
file descriptor, fd, open files, emfile, ulimit, file handle | socket, descriptor
backpressure, back pressure, load shedding, overload | bounded, buffer, full, slow down, queue
goroutine leak, resource leak, leak | heap, grow, never closed, cancel
thread safe, synchronized, synchronization | mutex, lock, guard, shared state
schema evolution, schema registry, avro, protobuf | compatible, field, reserve
smooth, denoise, noise, noisy, jitter | filter, average, outlier
outlier, anomaly, spike | threshold
eta, estimated time, estimate | arrival
right to be forgotten, erasure, deletion request, account deletion | forget, erase, gdpr, delete
keda, karpenter, autoscaler | autoscale, pod
signal, coverage, reception, cellular | offline, connectivity
reconnect, keepalive, keep alive, idle timeout | disconnect, ping, heartbeat
ack, acknowledge, at least once | redeliver, commit, offset
checkpoint, savepoint, resume | restart, state
garbage collection, gc pause, stop the world | heap, jvm
no space, disk full, out of disk, out of space, enospc | prune, volume, fill
permission denied, eacces, unauthorized, forbidden | chmod, iam, 401, 403
iam, service account, least privilege, assume role | permission, credential
clock skew, clock drift, ntp | time, wrong
ota, over the air, firmware update | rollout
ownership, codeowners | owner, review
onboarding, new hire, new developer, first day | setup
structured logging, json logs, log level, verbosity | debug, noisy
error tracking, sentry, crash reporting, crashlytics, bugsnag | exception
etl, elt, data pipeline | airflow, dbt
downsample, resolution, granularity | rollup, aggregate
cold storage, glacier, archival | retention, old
spot instance, preemptible | interrupt, cost, evict
blast radius, impact | risk
"""


# ---- Words ---------------------------------------------------------------------------------------
# Matching by meaning without a model: stems, split identifiers and the thesaurus. Pure.

if TYPE_CHECKING:
    Kin = Mapping[str, float]  # what may stand for a word or phrase, and how well
    Find = Callable[[list[str], bool], set[int]]  # documents with any phrase; only in the title?

STOP_WORDS = frozenset(
    """a about after again all also am an and any anything are as at be because been before being
    but by can could d did do does doesn doing don each else for from get gets getting go goes got
    had has have how i if in into is isn it its just ll m make may me might more much must my need
    needs no not now of off on one only or other our out over re s should so some someone something
    still such t than that the their them then there these they thing things this those to too up us
    use used uses using ve very want was way we were what when where which while who why will with
    without won would you your""".split()
)
CHORES = frozenset(  # what any task may say, whatever it is about
    """add adjust bug change clean code create file fix handle implement improve issue move new
    refactor remove rename rewrite rework src support tidy tune update work write""".split()
)
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
CAMEL_HUMP = r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})"
PREFIXES = ("auto", "de", "mis", "pre", "re", "sub", "un")
SUFFIXES = """ization isation ability ibility istic ism ation ition ment ness ance ence able ible
    ator ize ise ate ure ity ion ing ed er ly al""".split()
WHOLE_WORDS = frozenset(  # their ending is no suffix, or their stem would be another word
    """alias canvas comment container corner customer docker early example filter folder former
    general header however leader local master member meter news number offer order partner portal
    position proper query render server signal station string terminal user worker""".split()
)
IRREGULAR = dict(
    pair.split(":")
    for pair in """broke:break broken:break built:build caught:catch children:child frozen:freeze
    froze:freeze held:hold hidden:hide hung:hang indices:index kept:keep lost:lose paid:pay ran:run
    sent:send shown:show thrown:throw written:write wrote:write""".split()
)
EXACT = 1.0  # the weights of a match
SYNONYM = 0.7
RELATED = 0.45
DISTANT = 0.2
IN_TITLE = 1.3
PLENTY = 100  # with this many close matches for a word, its looser kin are not looked for


def without_suffix(word: str) -> str:
    if word.endswith(("ies", "ied")) and len(word) > 4:
        return word[:-3] + "y"
    if word.endswith("s") and not word.endswith(("ss", "us", "sis")) and len(word) > 3:
        return word[:-1]
    if word.endswith("eed"):
        return word
    for suffix in SUFFIXES:
        rest = word.removesuffix(suffix)
        shortest = 3 if suffix in ("ing", "ed", "er") else 4
        if rest == word or len(rest) < shortest or set(rest).isdisjoint("aeiouy"):
            continue
        lost_an_e = rest.endswith(("at", "iz", "is", "ur")) and len(rest) > 5
        return rest + "e" if lost_an_e else rest
    return word


@functools.lru_cache(maxsize=20_000)
def stem(word: str) -> str:
    word = IRREGULAR.get(word, word)
    is_english = word.isascii() and word.isalpha()
    if len(word) < 3 or not is_english or word in WHOLE_WORDS or word in STOP_WORDS:
        return word
    shorter = without_suffix(word)
    if shorter != word:
        return stem(shorter)
    is_doubled = word[-1] == word[-2] != "s"
    if len(word) > 3 and (word[-1] == "e" or is_doubled):
        return word[:-1]
    return word


def without_accents(text: str) -> str:
    apart = unicodedata.normalize("NFKD", text)
    letters = [char for char in apart if not unicodedata.category(char).startswith("M")]
    return unicodedata.normalize("NFC", "".join(letters))


def in_pairs(match: re.Match[str]) -> str:
    """A script that has no spaces is matched by its pairs of characters."""
    run = match[0]
    return " " + " ".join(run[start : start + 2] for start in range(len(run))) + " "


def words_of(text: str) -> list[str]:
    """Words without case or accents. An identifier gives its parts, and at the end itself."""
    if not text.isascii():
        text = re.sub(f"[{UNSPACED}]+", in_pairs, without_accents(text))
    words = []
    identifiers = []
    for token in re.findall(r"[^\W_]+", text):
        parts = [token] if token.islower() else re.split(CAMEL_HUMP, token)
        words += parts
        if len(parts) > 1:
            identifiers.append(token)
    return [word.casefold() for word in words + identifiers]


def telling_stems(words: Iterable[str]) -> list[str]:
    """The stems of those words that say what a text is about."""
    telling = [word for word in words if word not in STOP_WORDS and word not in CHORES]
    return [stem(word) for word in telling if len(word) > 1]


def stems_of(text: str) -> str:
    return " ".join(map(stem, words_of(text)))


@functools.cache
def thesaurus() -> dict[str, dict[str, float]]:
    """The kin of each stemmed word or phrase."""
    known: dict[str, dict[str, float]] = {}

    def terms_in(side: str) -> list[str]:
        return [" ".join(map(stem, term.split())) for term in side.split(",") if term.strip()]

    def relate(these: list[str], those: list[str], weight: float) -> None:
        for term in these:
            kin = known.setdefault(term, {})
            for other in those:
                kin[other] = max(kin.get(other, 0.0), weight)

    for line in THESAURUS.replace("\n ", " ").strip().splitlines():
        left, _, right = line.partition("|")
        synonyms = terms_in(left)
        related = terms_in(right)
        relate(synonyms, synonyms, SYNONYM)
        relate(synonyms, related, RELATED)
        relate(related, synonyms, RELATED)
        relate(related, related, DISTANT)
    return known


def prefix_variants(word: str) -> dict[str, float]:
    """A word with a prefix such as "un" or without its own, and what it may be short for."""
    variants = {}
    for prefix in PREFIXES:
        if word.startswith(prefix) and len(word) > len(prefix) + 4:
            variants[stem(word.removeprefix(prefix))] = RELATED
    if len(word) > 3 and word.isascii():
        for prefix in PREFIXES:
            variants[stem(prefix + word)] = RELATED
        variants[f"{word}*"] = DISTANT
    return variants


def ideas_in(query: str, ignored: frozenset[str] = STOP_WORDS) -> dict[str, Kin]:
    """A query's words and known phrases, with their kin. In a phrase, a word's kin count less."""
    words = words_of(query)[:40]
    stems = [stem(word) for word in words]
    known = thesaurus()
    ideas: dict[str, Kin] = {}
    in_a_phrase: set[int] = set()
    for size in (4, 3, 2):
        for start in range(len(words) - size + 1):
            phrase = " ".join(stems[start : start + size])
            if phrase in known:
                ideas[phrase] = known[phrase]
                in_a_phrase.update(range(start, start + size))
    for index, word in enumerate(words):
        is_stray_letter = len(word) == 1 and len(words) > 1
        if word in ignored or is_stray_letter:
            continue
        kin = prefix_variants(word) | known.get(stems[index], {})
        if index in in_a_phrase:
            kin = dict.fromkeys(kin, DISTANT)
        ideas.setdefault(stems[index], kin)
    return ideas


def ideas_of_task(task: str) -> dict[str, Kin]:
    return ideas_in(task, STOP_WORDS | CHORES)


class Hits(Record):
    """The documents that match one idea equally well."""

    weight: float
    documents: set[int]
    titled: set[int]  # they match in the title
    matched: int  # how many documents match at least this well


def hits_for(term: str, kin: Kin, find: Find) -> Iterator[Hits]:
    """The documents that have an idea, from the closest match to the loosest."""
    matched: set[int] = set()
    for weight in (EXACT, SYNONYM, RELATED, DISTANT):
        if weight < SYNONYM and len(matched) > PLENTY:
            return
        others = [phrase for phrase in kin if kin[phrase] == weight and phrase != term]
        phrases = [term] if weight == EXACT else others
        documents = find(phrases, False) - matched if phrases else set()
        if documents:
            matched |= documents
            titled = find(phrases, True)
            yield Hits(weight=weight, documents=documents, titled=titled, matched=len(matched))


def relevance(ideas: Mapping[str, Kin], find: Find, total: int) -> dict[int, float]:
    """Score `total` documents: the rarer and the closer a match, the more it is worth."""
    scores: dict[int, float] = {}
    votes: Counter[int] = Counter()
    strangers = 0  # ideas that neither a document nor the thesaurus has
    for term, kin in ideas.items():
        is_software = term in thesaurus()
        found = list(hits_for(term, kin, find))
        if not found and not is_software:
            strangers += 1
        for hits in found:
            worth = hits.weight * math.log(1 + (total + 1) / hits.matched)
            vote = 2 if is_software and hits.weight > DISTANT else 1
            for key in hits.documents:
                bonus = IN_TITLE if key in hits.titled else 1
                scores[key] = scores.get(key, 0.0) + worth * bonus
                votes[key] += vote
    # Where most of a query is foreign, a shared word or two is a coincidence.
    needed = min(strangers, 3) if 2 * strangers > len(ideas) else 0
    return {key: score for key, score in scores.items() if votes[key] >= needed}


@functools.lru_cache(maxsize=4096)
def padded_stems(text: str) -> str:
    return f" {stems_of(text)} "


def finder(documents: Sequence[tuple[str, str]]) -> Find:
    """A `Find` for a few titles and texts that are at hand."""
    titles = [padded_stems(title) for title, _ in documents]
    texts = [f"{padded_stems(title)}.{padded_stems(text)}" for title, text in documents]
    everything = "".join(texts)

    def find(phrases: list[str], in_title: bool) -> set[int]:
        searched = titles if in_title else texts
        found: set[int] = set()
        for phrase in phrases:
            padded = f" {phrase} "
            if padded in everything:
                found.update(key for key, text in enumerate(searched) if padded in text)
        return found

    return find


# ==== Ledger ======================================================================================
# Events in; sessions, calls and who moved what out.
# Uses: Doorstep, Basics, Git, Shell, Harnesses, Recording, Common

# ---- Sessions and calls --------------------------------------------------------------------------
# What events add up to, whatever order they come in.

SILENCE = 12 * 3600  # after this long, a session whose process cannot be seen counts as ended
CLOCK_SKEW = 2  # seconds; what is dated further ahead was recorded before the clock was set back
QUICK_STEP = 1.0  # seconds in which the quick steps at one end of a command line are over
ALERT_DELAY = 10  # seconds by which an alert may follow the wait that it is about
ASSENT = frozenset(  # a prompt of only these words, numbers and letters says nothing of the task
    """again agreed ahead all alright also and approve approved both carry compact confirm confirmed
    continue cool correct do done fine finish first for go going good great hi hmm it just keep last
    let lets lgtm ll looks more next nice no nope now of ok okay on one option perfect please pls
    proceed rest resume retry right second ship so sounds sure thank thanks that the them then this
    thx try wait works yea yeah yep yes you yup commit me other push to with
    ja nein weiter oui non continuez si sí sim vale sigue да нет ок давай продолжай
    はい 続けて 好 好的 是 继续 네 응""".split()
)


def is_ahead(at: float) -> bool:
    return at > time.time() + CLOCK_SKEW


def says_something(prompt: str) -> bool:
    words = re.findall(r"[^\W\d_]+", prompt.casefold())
    is_letter = [len(word) == 1 and word.isascii() for word in words]
    return not all(letter or word in ASSENT for word, letter in zip(words, is_letter))


class Agent(Record):
    """What one agent's events add up to."""

    root: str = ""
    last: float = 0.0
    times: Mapping[EventKind, float] = {}  # the latest event of each kind

    def latest(self, *kinds: EventKind) -> float:
        return max(self.times.get(kind, 0.0) for kind in kinds)

    def add(self, event: Event) -> None:
        if event.at >= self.last:
            self.last = event.at
            self.root = event.root
        self.times = {**self.times, event.kind: max(event.at, self.latest(event.kind))}

    def has_left(self) -> bool:
        return self.latest("leave") > self.latest("open", "wait")


class Session(Record):
    id: str = ""
    harness: str = ""
    pid: int = 0
    born: str = ""
    namespace: str = ""
    pane: str = ""
    cwd: str = ""  # of its main agent, like the next
    root: str = ""
    prompt: str = ""  # the latest that says something: its task
    prompted: float = 0.0  # when that came
    first: float = math.inf
    last: float = 0.0
    events: int = 0
    times: Mapping[EventKind, float] = {}  # the latest event of each kind, by any agent
    agents: Mapping[str, Agent] = {}

    @classmethod
    def load(cls, fields: Json) -> Session:
        session = cls(**fields)
        alone = {"root": session.root, "last": session.last, "times": session.times}  # in schema 1
        stored = fields.get("agents", {"": alone})
        session.agents = {name: Agent(**stored[name]) for name in stored}
        return session

    @property
    def main(self) -> Agent:
        return self.agents.get("") or Agent()

    def subagents(self) -> dict[str, Agent]:
        """Those that have not finished."""
        return {name: each for name, each in self.agents.items() if name and not each.has_left()}

    def roots(self) -> list[str]:
        """The checkouts that its agents work in."""
        return unique([self.root, *(agent.root for agent in self.subagents().values())])

    def latest(self, *kinds: EventKind) -> float:
        return max(self.times.get(kind, 0.0) for kind in kinds)

    def add(self, event: Event) -> None:
        if is_ahead(self.last) and not is_ahead(event.at):
            self.last = self.prompted = 0.0
            self.times = {}
            self.agents = {}
        is_latest = event.at >= self.last
        if is_latest:
            self.last = event.at
            self.harness = event.harness
            self.pid = event.pid
            self.born = event.born
            self.namespace = event.namespace
            self.pane = event.pane
        is_main_latest = not event.agent and event.at >= self.main.last
        has_only_subagents = not self.main.last
        if is_main_latest or (is_latest and has_only_subagents):
            self.cwd = event.cwd
            self.root = event.root
        if event.kind == "prompt" and event.at >= self.prompted and says_something(event.prompt):
            self.prompt = event.prompt
            self.prompted = event.at
        self.times = {**self.times, event.kind: max(event.at, self.latest(event.kind))}
        self.first = min(self.first, event.at)
        self.events += 1
        self.add_to_agent(event)

    def add_to_agent(self, event: Event) -> None:
        def is_long_gone(agent: Agent) -> bool:
            return agent.has_left() and agent.last < self.last - 3600

        agents = {name: agent for name, agent in self.agents.items() if not is_long_gone(agent)}
        agents.setdefault(event.agent, Agent()).add(event)
        self.agents = agents

    def is_waiting(self) -> bool:
        """Whether any of its agents needs the user. Only that agent's own progress ends a wait."""
        answered = self.main.latest("close", "prompt", "done", "stop", "idle", "start")
        alerted = self.main.latest("alert")
        for name, agent in self.agents.items():
            waited = agent.latest("wait", "alert") if name else agent.latest("wait")
            moved_on = max(agent.latest("close", "leave"), self.main.latest("prompt", "start"))
            if waited > (moved_on if name else answered):
                return True
            if name and waited <= alerted <= waited + ALERT_DELAY:  # the alert was this agent's
                alerted = 0.0
        return alerted > answered

    def ended(self) -> bool:
        """Whether it said so. A resumed session keeps its id, and a late call revives nothing."""
        return self.latest("end") > self.latest("start", "prompt", "compact")

    def live(self) -> bool:
        if self.ended():
            return False
        silence = time.time() - self.last
        is_out_of_sight = self.namespace not in ("", pid_namespace())
        if not self.pid or is_out_of_sight:
            return silence < SILENCE
        if not process_exists(self.pid):
            return False
        if not has_proc() and silence < CLOCK_SKEW:  # too soon for its id to have been reused
            return True
        process = process_by_id(self.pid)
        if not process:
            return silence < SILENCE
        was_reborn = bool(self.born and process.born) and process.born != self.born
        started_later = process.started > self.last and not is_ahead(process.started)
        return not (process.is_zombie or was_reborn or started_later)


class Call(WriteScope):
    """A call, and the time in which it can have written."""

    session: str = ""
    agent: str = ""
    tool: str = ""
    commit: str = ""  # the last that it made
    state: Literal["open", "closed", "background"] = "closed"
    start: float = 0.0
    stop: float = 0.0  # 0 while nothing has ended it
    may_have_waited: bool = False  # for permission, after `start`

    def is_running(self) -> bool:
        return self.state == "open" and self.stop == math.inf

    def period(self, write: PossibleWrite) -> tuple[float, float]:
        """When the step that may make a write can have run."""
        if write.when == "first" and not self.may_have_waited:
            return self.start, min(self.stop, self.start + SLACK + QUICK_STEP)
        if write.when == "last" and self.state == "closed":
            return max(self.start, self.stop - SLACK - QUICK_STEP), self.stop
        return self.start, self.stop


def pair_up(events: Iterable[Event]) -> list[Call]:
    """The calls that the events with one call id describe."""
    uses: list[dict[EventKind, Event]] = []
    for event in sorted(events, key=lambda event: (event.at, event.id)):
        if not uses or reuses_id(event, uses[-1]):
            uses.append({})
        uses[-1].setdefault(event.kind, event)
    return list(filter(None, map(call_of, uses)))


def reuses_id(event: Event, earlier: Container[EventKind]) -> bool:
    """An id that Archie made up (`~...`) comes again whenever the same input does."""
    if not event.call.startswith("~") or event.kind not in ("open", "deny"):
        return False
    return event.kind in earlier or "close" in earlier


def call_of(events: Mapping[EventKind, Event]) -> Call | None:
    """One call from its events. None if it never ran, or is an edit whose sightings say it all."""
    opened = events.get("open")
    closed = events.get("close")
    first = opened or closed  # the opening event knows the folder that a command started in
    never_ran = "deny" in events and not closed
    if not first or never_ran or (closed and not first.shell):
        return None
    call = Call(
        session=first.session,
        agent=first.agent,
        tool=first.tool,
        state="open",
        start=first.at - SLACK,
        shell=first.shell,
        programs=first.programs,
        claims=first.possible_writes(),
        may_have_waited=not closed or not closed.duration,
    )
    if closed:
        close_call(call, opened, closed)
    if "done" in events and not call.stop:
        call.stop = events["done"].at
    return call


def close_call(call: Call, opened: Event | None, closed: Event) -> None:
    def roaming(claims: Iterable[PossibleWrite]) -> set[str]:
        return {write.path for write in claims if write.kind == "anywhere"}

    # The closing event knows where a copy ended up, but may have lost the starting folder, and
    # cannot find what has been removed.
    later = closed.possible_writes()
    if roaming(later) == roaming(call.claims):
        call.claims = [write for write in call.claims if write.program not in COPIERS]
    call.claims = list({write.dumps(): write for write in [*call.claims, *later]}.values())
    if opened and not closed.duration:
        call.start = opened.at
    else:
        call.start = closed.at - closed.duration - SLACK
    call.commit = closed.head
    if closed.background:
        call.state = "background"
    else:
        call.state = "closed"
        call.stop = closed.at


# ---- Tables --------------------------------------------------------------------------------------
# The owner of `events`, which is the truth, and of the tables derived from it. In a query, a `+`
# before a column keeps SQLite from choosing that column's index.

DERIVED = ("sessions", "sightings", "support", "calls", "anchors")
OWN_KINDS = ("snapshot", "look", "deny")  # they say nothing about what a session is doing
READS = ("read", "create")  # a session knows all of a file that it has created
BATCH = 500  # events in one transaction
LONG_CALL = 600  # seconds, as in the index `long_calls`, which bounds the scan for shorter ones
IS_WRITE = "role IN ('edit', 'create', 'wrote')"  # to the letter as in `writes_by_session`
SIGHTING_FIELDS = """path role at gone ctime size digest text session agent call whole twin
    executable glimpse mode""".split()
NEXT_EVENT = """
    CASE WHEN s.role IN ('edit', 'create') THEN (
        SELECT min(e.at) FROM events e
        WHERE e.session = s.session AND e.at > s.at AND e.at < s.at + 5
        AND e.kind IN ('open', 'close', 'prompt', 'stop', 'end')
        AND (e.call != s.call OR s.call = ''))
    END"""


class Anchor(TypedDict):
    session: str
    kind: str
    value: str
    tool: str
    at: str
    made: bool


def store_events(db: Store, events: Iterable[Event]) -> int:
    """Add the events that are new, and count them."""
    insert = "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)"
    new = []
    with db.transaction():
        for event in events:
            row = (event.id, event.session, event.kind, event.at, event.call, event.dumps())
            if db.write(insert, *row):
                new.append(event)
        derive(db, new)
    return len(new)


def derive(db: Store, events: Sequence[Event]) -> None:
    for event in events:
        derive_sightings(db, event)
        derive_anchors(db, event)
    derive_sessions(db, [event for event in events if event.kind not in OWN_KINDS])
    for session, call in {(event.session, event.call) for event in events if event.call}:
        derive_calls(db, session, call)
    if any(event.kind == "start" for event in events):
        mark_dead_sessions(db)


def derive_sightings(db: Store, event: Event) -> None:
    insert = f"INSERT INTO sightings VALUES (NULL{', ?' * len(SIGHTING_FIELDS)})"
    keep_best = """
        INSERT INTO support VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (session, agent, path)
        DO UPDATE SET (at, sighting, is_read) = (excluded.at, excluded.sighting, excluded.is_read)
        WHERE (excluded.is_read, excluded.at) > (is_read, at)
        OR excluded.is_read = is_read AND at > ?7 AND excluded.at <= ?7"""
    who = (event.session, event.agent)
    for seen in event.sightings:
        path = os.fsencode(seen.path)
        state = (seen.gone, seen.ctime, seen.size, seen.digest, seen.text)
        how = (event.call, seen.whole, os.fsencode(seen.twin), seen.executable, seen.glimpse)
        row = db.execute(
            insert, (path, seen.role, seen.at, *state, *who, *how, seen.mode)
        ).lastrowid
        if seen.role in (*READS, "edit", "wrote"):
            is_read = seen.role in READS
            db.write(keep_best, *who, path, seen.at, row, is_read, time.time() + CLOCK_SKEW)


def derive_anchors(db: Store, event: Event) -> None:
    keep_best = """
        INSERT INTO anchors VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (session, kind, value)
        DO UPDATE SET (at, tool, made) = (excluded.at, excluded.tool, excluded.made)
        WHERE (excluded.made, -excluded.at) > (made, -at)"""
    for anchor in event.anchors:
        kind, _, value = anchor.partition(" ")
        db.write(keep_best, event.session, kind, value, event.tool, event.at, anchor in event.made)


def derive_sessions(db: Store, events: Sequence[Event]) -> None:
    ids = {event.session for event in events}
    sessions = {each: session_by_id(db, each) or Session(id=each) for each in ids}
    for event in events:
        sessions[event.session].add(event)
    for session in sessions.values():
        row = (session.id, session.last, session.ended(), session.dumps())
        db.write("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?, ?)", *row)


def derive_calls(db: Store, session: str, call_id: str) -> None:
    select = "SELECT body FROM events WHERE call = ? AND call != '' AND +session = ?"
    db.write("DELETE FROM calls WHERE call = ? AND +session = ?", call_id, session)
    for call in pair_up(db.records(Event, select, call_id, session)):
        row = (session, call_id, call.start, call.stop, call.dumps())
        db.write("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", *row)


def mark_dead_sessions(db: Store) -> None:
    """Killed sessions would pile up among those that have to be looked at."""
    for session in db.records(Session, "SELECT body FROM sessions WHERE ended = 0"):
        if not session.live():
            db.write("UPDATE sessions SET ended = 1 WHERE id = ?", session.id)


def rebuild(db: Store) -> None:
    with db.transaction():
        for name in DERIVED:
            db.write(f"DELETE FROM {name}")
        bodies = db.execute("SELECT body FROM events ORDER BY rowid")
        for batch in iter(lambda: bodies.fetchmany(BATCH), []):
            derive(db, [Event.load(json.loads(body)) for (body,) in batch])


def forget_sessions(db: Store, silent_since: float) -> list[str]:
    """Delete all that is known of the sessions that have been silent, and return their ids."""
    silent = "SELECT id FROM sessions WHERE last < ?"
    with db.transaction():
        forgotten = db.column(silent, silent_since)
        for name in ("events", *DERIVED):
            if name != "sessions":
                db.write(f"DELETE FROM {name} WHERE session IN ({silent})", silent_since)
        db.write("DELETE FROM sessions WHERE last < ?", silent_since)
    return forgotten


def session_by_id(db: Store, session: str) -> Session | None:
    return first_of(db.records(Session, "SELECT body FROM sessions WHERE id = ?", session))


def sessions_starting(db: Store, prefix: str) -> list[Session]:
    sql = "SELECT body FROM sessions WHERE id BETWEEN ? AND ? ORDER BY last DESC"
    return db.records(Session, sql, *prefix_range(prefix))


def recent_sessions(db: Store, most: int = -1) -> list[Session]:
    return db.records(Session, "SELECT body FROM sessions ORDER BY last DESC LIMIT ?", most)


def live_sessions(db: Store) -> list[Session]:
    sql = "SELECT body FROM sessions WHERE ended = 0 ORDER BY last DESC"
    return [session for session in db.records(Session, sql) if session.live()]


def latest_session_in(db: Store, root: str) -> Session | None:
    """The latest live session in a checkout, or else the latest of any."""
    live = first_of(session for session in live_sessions(db) if session.root == root)
    if live:
        return live
    sql = "SELECT body FROM sessions ORDER BY ended, last DESC"
    with contextlib.closing(db.execute(sql)) as bodies:
        sessions = (Session.load(json.loads(body)) for (body,) in bodies)
        return first_of(session for session in sessions if session.root == root)


def events_since(db: Store, session: str, since: float) -> list[Event]:
    sql = "SELECT body FROM events WHERE session = ? AND kind != 'snapshot' AND at >= ? ORDER BY at"
    return db.records(Event, sql, session, since)


def task_at(db: Store, session: str, at: float) -> str:
    """The latest prompt before a time that says something."""
    sql = """
        SELECT body FROM events WHERE session = ? AND kind = 'prompt' AND at <= ?
        ORDER BY at DESC LIMIT 20"""
    prompts = (event.prompt for event in db.records(Event, sql, session, at + CLOCK_TICK))
    return first_of(filter(says_something, prompts)) or ""


def short_id(db: Store, session: str) -> str:
    """An id's first eight characters, or as many more as it takes: time-ordered ids start alike."""
    sql = "SELECT id FROM sessions WHERE id BETWEEN ? AND ? AND id != ?"
    twins = db.column(sql, *prefix_range(session[:8]), session)
    shared = [len(os.path.commonprefix([session, twin])) for twin in twins]
    return session[: max([7, *shared]) + 1]


def recent_snapshots(db: Store, session: str) -> Iterator[Event]:
    """The latest first. Those from before the clock was set back are the oldest."""
    sql = """
        SELECT body FROM events WHERE rowid IN (
            SELECT rowid FROM events WHERE session = ?1 AND kind = 'snapshot'
            ORDER BY at > ?2, at DESC LIMIT 10)
        ORDER BY at > ?2, at DESC"""
    for body in db.column(sql, session, time.time() + CLOCK_SKEW):
        yield Event.load(json.loads(body))


def sightings_where(db: Store, clause: str, *values: object) -> list[Sighting]:
    """Sightings, selected as `s`. An edit's knows when its session was next heard from."""
    columns = ", ".join(f"s.{name}" for name in SIGHTING_FIELDS)
    sql = f"SELECT {columns}, {NEXT_EVENT} FROM sightings s {clause}"
    found = []
    for *row, next_event in db.execute(sql, values):
        seen = Sighting(**dict(zip(SIGHTING_FIELDS, row)))
        seen.path = os.fsdecode(seen.path)
        seen.twin = os.fsdecode(seen.twin)
        seen.next_event = next_event or 0.0
        found.append(seen)
    return found


def support_of(db: Store, session: str, agent: str | None = None) -> dict[str, Sighting]:
    """How a session, or one of its agents, last read each file; or if it never has, wrote it."""
    clause = """
        JOIN support p ON p.sighting = s.id
        WHERE p.session = ? AND p.agent = coalesce(?, p.agent)
        ORDER BY p.is_read, p.at <= ?, p.at"""
    found = sightings_where(db, clause, session, agent, time.time() + CLOCK_SKEW)
    return {seen.path: seen for seen in found}


def trail_of(db: Store, path: str, since: float, until: float = math.inf) -> list[Sighting]:
    clause = "WHERE s.path = ? AND s.at > ? AND s.at <= ?"
    return sightings_where(db, clause, os.fsencode(path), since, until)


def latest_sightings(db: Store, path: str, most: int) -> list[Sighting]:
    """A file's latest sightings, oldest first."""
    clause = "WHERE s.path = ? ORDER BY s.at DESC LIMIT ?"
    return sightings_where(db, clause, os.fsencode(path), most)[::-1]


def count_sightings(db: Store, path: str, most: int) -> int:
    sql = "SELECT count(*) FROM (SELECT 1 FROM sightings WHERE path = ? LIMIT ?)"
    return int(db.value(sql, os.fsencode(path), most))


def latest_with_mode(db: Store, path: str, mask: int, bits: int) -> Sighting | None:
    """The latest sighting of a path whose mode has, of the bits in a mask, just these."""
    clause = "WHERE s.path = ? AND s.mode & ? = ? ORDER BY s.at DESC LIMIT 1"
    return first_of(sightings_where(db, clause, os.fsencode(path), mask, bits))


def changed_under(db: Store, folder: str) -> list[str]:
    """The files in a folder that have been sighted unread, and not always as they are now."""
    sql = """
        SELECT path, max(ctime),
            max(gone) OR min(digest) != max(digest) OR min(size) != max(size)
            OR min(mode) != max(mode)
        FROM sightings WHERE path > ? AND path < ? AND role != 'read' GROUP BY path"""
    rows = db.rows(sql, os.fsencode(f"{folder}/"), os.fsencode(f"{folder}0"))  # "0" follows "/"
    return [
        os.fsdecode(path) for path, ctime, differs in rows if differs or ctime_of(path) != ctime
    ]


def rewritten_under(db: Store, folder: str) -> list[str]:
    """The files in a folder that have been sighted with more than one content."""
    sql = """
        SELECT path FROM sightings WHERE path > ? AND path < ?
        GROUP BY path HAVING min(digest) != max(digest)"""
    return list(
        map(os.fsdecode, db.column(sql, os.fsencode(f"{folder}/"), os.fsencode(f"{folder}0")))
    )


def last_known(db: Store, session: str, agent: str, path: str) -> Sighting | None:
    """A file as one agent last read it, or left it with an edit call."""
    clause = """
        WHERE s.path = ? AND +s.session = ? AND s.agent = ? AND s.role IN ('read', 'edit', 'create')
        AND NOT s.glimpse ORDER BY s.at DESC LIMIT 1"""
    return first_of(sightings_where(db, clause, os.fsencode(path), session, agent))


def sighted_since(db: Store, since: float) -> list[str]:
    """The files that have been sighted since a time, other than by reading."""
    sql = "SELECT DISTINCT path FROM sightings WHERE at >= ? AND role != 'read'"
    return list(map(os.fsdecode, db.column(sql, since)))


def sighted_after(db: Store, row: int, but: str) -> list[str]:
    """Likewise since a row, leaving out the edit calls of one session."""
    sql = """
        SELECT DISTINCT path FROM sightings NOT INDEXED WHERE id > ? AND role != 'read'
        AND (session != ? OR call = '' OR role = 'wrote')"""
    return list(map(os.fsdecode, db.column(sql, row, but)))


def last_sighting_row(db: Store) -> int:
    return int(db.value("SELECT max(id) FROM sightings") or 0)


def replaced_after(db: Store, row: int) -> list[Sighting]:
    """The versions that sightings since a row have found replaced, and not by a partial edit.

    Each is dated by the sighting that found it so. Those of deleted and clean files come first.
    """
    sql = """
        SELECT s.path, s.at, p.digest, p.text, p.size
        FROM sightings s NOT INDEXED CROSS JOIN sightings p
        ON p.id = (
            SELECT id FROM sightings WHERE path = s.path AND at < s.at ORDER BY at DESC LIMIT 1)
        WHERE s.id > ? AND (s.role NOT IN ('edit', 'create') OR s.whole OR s.gone)
        AND NOT p.gone AND (s.gone OR s.text != p.text OR s.text = '' AND s.digest != p.digest)
        ORDER BY s.gone OR s.role = 'clean' DESC"""
    return [
        Sighting(path=os.fsdecode(path), at=at, digest=digest, text=text, size=size)
        for path, at, digest, text, size in db.rows(sql, row)
    ]


def writes_of(db: Store, session: str, since: float) -> list[tuple[float, str]]:
    """When a session wrote, and to which path."""
    sql = f"SELECT at, path FROM sightings WHERE session = ? AND {IS_WRITE} AND at > ?"
    return [(at, os.fsdecode(path)) for at, path in db.rows(sql, session, since)]


def written_by(db: Store, session: str, but: str | None = None) -> set[str]:
    """The files that a session has written; with `but`, leaving one of its agents out."""
    sql = f"SELECT DISTINCT path FROM sightings WHERE session = ? AND {IS_WRITE} AND agent IS NOT ?"
    return set(map(os.fsdecode, db.column(sql, session, but)))


def written_under(db: Store, session: str, folder: str) -> list[tuple[str, str]]:
    """What a session has written in or at a path, each with the sighting's role."""
    sql = f"""
        SELECT DISTINCT path, role FROM sightings INDEXED BY writes_by_session
        WHERE session = ? AND {IS_WRITE} AND substr(path, 1, length(?2)) = ?2"""
    rows = [(os.fsdecode(path), role) for path, role in db.rows(sql, session, os.fsencode(folder))]
    return [(path, role) for path, role in rows if within(path, folder)]


def has_touched(db: Store, session: str, path: str) -> bool:
    """Whether a session's calls, or the snapshots after them, have sighted a file unread."""
    sql = "SELECT 1 FROM sightings WHERE path = ? AND +session = ? AND role != 'read' LIMIT 1"
    return bool(db.value(sql, os.fsencode(path), session))


def writers_of(db: Store, session: str, path: str) -> set[str]:
    """The agents of a session that have written a file."""
    sql = f"SELECT DISTINCT agent FROM sightings WHERE path = ? AND +session = ? AND {IS_WRITE}"
    return set(db.column(sql, os.fsencode(path), session))


def settle(db: Store, call: Call) -> Call:
    """Give a call without an end the latest that it can have: infinity while it may be running."""
    if call.stop:
        return call
    kinds = ("end",) if call.state == "background" else ("prompt", "stop", "idle", "end")
    sql = "SELECT min(at) FROM events WHERE session = ? AND kind = ? AND at > ?"
    ends = [db.value(sql, call.session, kind, call.start + SLACK) for kind in kinds]
    if any(ends):
        return replace(call, stop=min(filter(None, ends)))
    session = session_by_id(db, call.session)
    if not session:
        return replace(call, stop=call.start)
    return replace(call, stop=math.inf if session.live() else session.last)


def calls_between(db: Store, earliest: float, latest: float) -> list[Call]:
    """The commands, and other calls that never closed, that ran at some time in a period."""
    sql = f"""
        -- short calls, which must have stopped soon after; long calls; calls without an end
        SELECT body FROM calls WHERE stop BETWEEN ?1 AND ?2 + {LONG_CALL} AND start <= ?2
        UNION SELECT body FROM calls INDEXED BY long_calls
            WHERE stop - start > {LONG_CALL} AND stop >= ?1 AND start <= ?2
        UNION SELECT c.body FROM sessions s CROSS JOIN calls c ON c.session = s.id AND c.stop = 0
            WHERE (s.ended = 0 OR s.ended = 1 AND s.last >= ?1) AND c.start <= ?2"""
    calls = [settle(db, call) for call in db.records(Call, sql, earliest, latest)]
    return [call for call in calls if call.stop >= earliest]


def calls_ended_since(db: Store, session: str, since: float) -> list[Call]:
    return db.records(Call, "SELECT body FROM calls WHERE session = ? AND stop > ?", session, since)


def call_periods(db: Store, session: str) -> list[tuple[float, float]]:
    sql = "SELECT start, stop FROM calls WHERE session = ? AND stop > 0 ORDER BY start"
    return db.rows(sql, session)


def is_during(periods: Sequence[tuple[float, float]], at: float) -> bool:
    begun = bisect.bisect(periods, (at, math.inf))
    return bool(begun) and at <= periods[begun - 1][1]


def unended_calls(db: Store, session: str) -> list[Call]:
    """The latest first."""
    sql = """
        SELECT body FROM calls WHERE session = ? AND stop = 0 AND start < ?
        ORDER BY start DESC LIMIT 20"""
    return db.records(Call, sql, session, time.time() + CLOCK_SKEW)


def running_calls(db: Store, session: str) -> list[Call]:
    return [call for call in unended_calls(db, session) if settle(db, call).is_running()]


def anchors_like(db: Store, session: str | None, start: str) -> list[Anchor]:
    """Anchors that begin with `start`, and commits that it spells out further."""
    whose = "session = ?2" if session else "session != ?2"
    sql = f"""
        SELECT session, kind, value, tool, at, made FROM anchors
        WHERE (instr(value, ?1) = 1 OR kind = 'commit' AND instr(?1, value) = 1) AND {whose}
        ORDER BY at, kind, value"""
    return [
        {
            "session": owner,
            "kind": kind,
            "value": value,
            "tool": tool,
            "at": iso(at),
            "made": bool(made),
        }
        for owner, kind, value, tool, at, made in db.rows(sql, start, session or "")
    ]


# ---- Ingest --------------------------------------------------------------------------------------
# From the spool to the tables. No hook waits for the database.

PATH_FIELDS = ("path", "cwd", "root", "twin")  # they may hold what a terminal would obey


class Ingested(TypedDict):
    ingested: int
    skipped: int  # damaged lines
    newer: int  # lines in a later format, which are left


def is_path_like(value: object) -> bool:
    return isinstance(value, str) and b"\0" not in os.fsencode(value)


def is_well_formed(record: Record) -> bool:
    """Whether each field of an event or of its parts is one that Archie writes, of its type."""
    fields = vars(record)
    return all(fits(name, fields[name], getattr(type(record), name, None)) for name in fields)


def fits(name: str, value: Any, default: object) -> bool:
    if isinstance(default, str):
        return is_path_like(value) and (name in PATH_FIELDS or printable(value) == value)
    if isinstance(default, (int, float)):
        limit = 1 << 31 if name == "pid" else 1e15
        return isinstance(value, (int, type(default))) and 0 <= value < limit
    if name in ("claims", "sightings"):
        return all(map(is_well_formed, value))
    if isinstance(default, tuple) and isinstance(value, list):
        return all(map(is_path_like, value))
    if isinstance(default, dict) and isinstance(value, dict):
        return all(map(is_path_like, value)) and all(map(str.isprintable, value.values()))
    return False


def parse_spool_line(line: bytes) -> Event | None:
    """The event on a line, unless the line is damaged. One in a newer format has only its `v`."""
    try:
        fields = json.loads(line)
        if fields["v"] > EVENT_FORMAT:
            return Event(v=fields["v"])
        event = Event.load(fields)
        has_a_source = event.session or event.kind == "look"  # a person's command has no session
        is_whole = event.id and has_a_source and event.at < 1e11
        if is_whole and is_well_formed(event) and "".join(event.anchors).isprintable():
            return event
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    return None


def spool_files() -> dict[str, int]:
    """The size of each file that waits to be ingested."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError), os.scandir(home("spool")) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if entry.name.endswith(".jsonl") and entry.is_file():
                    sizes[entry.path] = entry.stat().st_size
    return sizes


def read_batch(file: BinaryIO, size: int, counts: Ingested) -> list[Event]:
    """The next events in a spool file, of which `size` bytes have been written whole."""
    events: list[Event] = []
    end = min(size, file.tell() + (1 << 20))
    while file.tell() < end and len(events) < BATCH:
        line = file.readline(min(size - file.tell(), HASH_LIMIT))
        if not line:
            break
        event = parse_spool_line(line)
        if event and event.v > EVENT_FORMAT:
            counts["newer"] += 1
        elif event:
            events.append(event)
        elif line.strip():
            counts["skipped"] += 1
    return events


def ingest_file(db: Store, path: str, counts: Ingested) -> Iterator[int]:
    """Store a spool file's events, yielding the bytes of each batch, then remove it."""
    newer_before = counts["newer"]
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=1 << 16) as file:
        while True:
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if not status.st_nlink:  # another process has finished it
                return
            if file.tell() >= status.st_size:
                break
            fcntl.flock(file, fcntl.LOCK_UN)
            began = file.tell()
            events = read_batch(file, status.st_size, counts)
            counts["ingested"] += store_events(db, events)
            yield file.tell() - began
        if counts["newer"] == newer_before:  # else a newer copy will come for it
            os.unlink(path)  # under the lock, so that no hook is appending


def ingest_until(db: Store, paths: Iterable[str], give_up: float) -> bool:
    """Ingest spool files while there is time. Whether that was all."""
    counts: Ingested = {"ingested": 0, "skipped": 0, "newer": 0}
    batches = itertools.chain.from_iterable(ingest_file(db, path, counts) for path in paths)
    return all(time.monotonic() < give_up for _ in batches)


def ingest(
    db: Store, files: Mapping[str, int], progress: Callable[[float], None] | None = None
) -> Ingested:
    """Move some of `spool_files` into the database. `progress` hears what share is done."""
    counts: Ingested = {"ingested": 0, "skipped": 0, "newer": 0}
    total = sum(files.values()) or 1
    done = 0
    for path in files:
        for size in ingest_file(db, path, counts):
            done += size
            if progress:
                progress(min(done / total, 1))
    if counts["skipped"]:
        log("scan", f"skipped {counts['skipped']} damaged spool line(s)")
    return counts


def current_store() -> Store:
    """The database, with everything that has been spooled in it."""
    db = open_store()
    ingest(db, spool_files())
    return db


# ---- Attribution ---------------------------------------------------------------------------------
# Pure: sightings and calls in, who moved what out. No clock, disk or database.

FORMATTER_DELAY = 3.0  # seconds after an edit in which a rewrite is taken for a formatter hook's
# These affect every file of a folder that they name.
MOVERS = ("rm", "mv", "git rm", "git mv", "git worktree")
EDITS = ("edit", "create")
BUILDER = r"make|build|run$|tsc|gradle|mvn|webpack|rollup|just|^(?:yarn|pnpm) (?!test|lint)"
CHECKERS_WRITE = (  # lockfiles and snapshots, besides what git does not track
    r"(?:[.-]lock(?:file|b|\.json|\.yaml|\.toml)?|shrinkwrap\.json|/go\.(?:work\.)?sum|"
    r"\.tsbuildinfo|/next-env\.d\.ts|\.snap(?:\.new)?|\.ambr|\.golden)$"
    r"|[/_-]snapshots(?:__)?/"
)

if TYPE_CHECKING:
    Evidence = Literal["edit", "command", "timing", "none"]
    Culprit = Literal["self", "session", "ambiguous", "outside"]
    Actor = tuple[str, str]  # a session, and one of its agents


class Change(Record):
    """One step from some bytes to others, and who took it."""

    before: Sequence[Sighting] = ()  # the run of sightings of the old bytes
    after: Sequence[Sighting] = ()
    earliest: float = 0.0
    latest: float = 0.0
    is_bridge: bool = False  # it stands for several, between which no version is known
    pops: bool = False  # nobody is known to have made it, and it brings back what was put away
    undoes: bool = False  # it leads back to the bytes from before the last change
    evidence: Evidence = "none"
    suspects: Sequence[str] = ()
    agents: Sequence[Actor] = ()  # those of their agents that it was
    call: float = 0.0  # when the call of a single suspect began
    cosmetic: bool = False  # it was a formatter's
    sure: bool = False  # that the one suspect did it
    how: str = ""  # the programs that were running, or "formatter"
    unsettled: bool = False  # a suspect's call has yet to close
    in_background: bool = False  # all the suspects' calls were
    nearby: Sequence[str] = ()  # sessions whose commands ran then, and are no suspects
    able: Sequence[str] = ()  # those of them that would be, if the change had a time
    builders: Sequence[str] = ()  # those of them that were building, which may generate source

    @property
    def path(self) -> str:
        return self.after[0].path

    @property
    def dated(self) -> bool:
        """Whether it has a time of its own, and not only a period."""
        return self.earliest == self.latest

    def by(self, session: str) -> Culprit:
        """Who did it, as one session sees it."""
        if list(self.suspects) == [session] and (self.sure or self.how == "formatter"):
            return "self"
        if self.sure:
            return "session"
        return "ambiguous" if self.suspects else "outside"


class SuspectCall(Record):
    """A call that was running during a change, and how it may have written the file."""

    call: Call
    write: PossibleWrite


def first_ctime(run: Iterable[Sighting]) -> float:
    return first_of(seen.ctime for seen in run if seen.ctime) or 0.0


def changes_in(first: Sighting, between: Iterable[Sighting], last: Sighting) -> list[Change]:
    """The steps in a file's history, not yet blamed on anyone."""

    def order(seen: Sighting) -> tuple[float, str, str, str, str]:
        return seen.at, seen.role, seen.session, seen.digest, seen.text

    runs = [[first]]
    for seen in [*sorted(between, key=order), last]:
        previous = runs[-1][-1]
        is_new_mode = seen.role == "restore" and seen.executable != previous.executable
        if seen.same(previous) and not is_new_mode:
            runs[-1].append(seen)
        else:
            runs.append([seen])
    changes = [change_between(before, after) for before, after in zip(runs, runs[1:])]
    for earlier, change in zip(changes, changes[1:]):
        change.undoes = change.after[0].same(earlier.before[-1])
    return changes


def change_between(before: Sequence[Sighting], after: Sequence[Sighting]) -> Change:
    latest = after[0].at
    earliest = min(before[-1].at, latest)
    ctime = first_ctime(after)
    resolution = 0.1 if ctime % 1 else 2
    # A ctime outside the period is a later touch's, or a file's whose folder was moved into place.
    if ctime and earliest - resolution <= ctime <= latest + SLACK:
        earliest = latest = ctime
    return Change(before=before, after=after, earliest=earliest, latest=latest)


@functools.lru_cache(maxsize=256)
def glob_expression(glob: str, crosses_folders: bool) -> re.Pattern[str]:
    """What a glob matches, and all inside that. zsh has `**`, and in git any star crosses."""
    wildcards = {"/**/": "/(?:.*/)?", "*": ".*" if crosses_folders else "[^/]*", "?": "[^/]"}
    parts = []
    for piece in re.findall(r"/\*\*/|\*+|\[!?[\w.-]+\]|.", glob, re.S):
        if piece.startswith("*"):
            parts.append(wildcards["*"])
        elif len(piece) > 2 and piece.startswith("["):  # which characters hardly matters here
            parts.append(f"(?:{re.escape(piece)}|[^/])")
        else:
            parts.append(wildcards.get(piece) or re.escape(piece))
    return re.compile("".join(parts) + "(?:/.*)?", re.S)


def is_target(target: str, path: str, program: str = "") -> bool:
    """Whether a command's target is this file, a folder above it, or a glob that matches either."""
    if within(path, target):
        return True
    if not is_glob(target) or target.count("*") > 6:
        return False
    return bool(glob_expression(target, program.startswith("git ")).fullmatch(path))


def editors_of(change: Change) -> list[Actor]:
    """The agents whose edit call left the new bytes, and did not merely find them there."""
    ctime = first_ctime(change.after)
    found_so = {seen.session for seen in change.after if seen.role == "before"}
    editors = set()
    for seen in change.after:
        left_them = seen.role in EDITS and seen.ctime in (0.0, ctime)
        if left_them and (seen is change.after[0] or seen.session not in found_so):
            editors.add((seen.session, seen.agent))
    return sorted(editors)


def reaches(write: PossibleWrite, path: str, root: str) -> bool:
    """Whether a write may hit a file. One in a checkout stops at the checkouts inside it."""
    if write.kind in ("anywhere", "checker"):
        return write.path == root if root else within(path, write.path)
    if write.suffixes and path != write.path and not path.endswith(tuple(write.suffixes.split())):
        return False
    return is_target(write.path, path, write.program)


def suspects_for(change: Change, calls: Iterable[Call], root: str) -> Iterator[SuspectCall]:
    """The calls that were running when a file changed, and may have written it."""
    for call in calls:
        if call.start <= change.latest and call.stop >= change.earliest:
            for write in call.possible_writes():
                if reaches(write, change.path, root):
                    yield SuspectCall(call=call, write=write)


def is_timely(suspect: SuspectCall, change: Change) -> bool:
    start, stop = suspect.call.period(suspect.write)
    return start <= change.latest and stop >= change.earliest


def is_checkers_file(change: Change, is_tracked: Callable[[str], bool]) -> bool:
    """Whether tests and builds write such a file. One that an agent has edited is source."""
    if re.search(CHECKERS_WRITE, change.path):
        return True
    was_edited = any(seen.role in EDITS for seen in change.before)
    return not was_edited and not is_tracked(change.path)


def rank_of(suspect: SuspectCall, change: Change) -> int:
    """How good a suspect it is: 1 is the best."""
    write = suspect.write
    if write.kind == "named":
        # Between slow steps, a write of a whole folder cannot be told from anyone else's.
        return 2 if write.when == "between" and write.path != change.path else 1
    return 2 if write.kind == "likely" else 3


def must_have_hit(suspect: SuspectCall, path: str) -> bool:
    write = suspect.write
    return write.kind == "named" and (write.path == path or write.program in MOVERS)


def is_conclusive(suspect: SuspectCall, change: Change) -> bool:
    """Whether a suspect's step is known to have run at that time, and to be over."""
    call = suspect.call
    own = [seen for seen in change.after if seen.session == call.session]
    only_saw = {seen.role for seen in own} == {"seen"} and any(seen.call for seen in own)
    # It found these bytes as it opened and left others, so they may well be from just before it.
    was_found_so = only_saw and change.latest < call.start + SLACK and change.dated
    if was_found_so and suspect.write.path == change.path:
        return False
    is_late_for_it = (
        suspect.write.when == "first" and change.earliest > call.start + SLACK + QUICK_STEP
    )
    return call.state == "closed" and not is_late_for_it


def best_suspects(change: Change, suspect_calls: Sequence[SuspectCall]) -> list[SuspectCall]:
    """The suspects of the best rank. Unless one is conclusive, the next rank counts too."""
    best: list[SuspectCall] = []
    for rank in (1, 2, 3):
        best += [suspect for suspect in suspect_calls if rank_of(suspect, change) == rank]
        if any(is_conclusive(suspect, change) for suspect in best):
            break
    return best


def is_formatter(write: PossibleWrite) -> bool:
    is_a_script = write.program in INTERPRETERS or is_mcp_tool(write.program)
    return write.kind == "likely" and not is_a_script


def attributed_to(change: Change, suspect_calls: Sequence[SuspectCall]) -> Change:
    suspects = sorted({suspect.call.session for suspect in suspect_calls})
    programs = sorted({suspect.write.program for suspect in suspect_calls if suspect.write.program})
    is_named = not change.dated or any(rank_of(suspect, change) == 1 for suspect in suspect_calls)
    return replace(
        change,
        evidence="command" if is_named else "timing",
        suspects=suspects,
        agents=sorted({(suspect.call.session, suspect.call.agent) for suspect in suspect_calls}),
        call=suspect_calls[0].call.start if len(suspects) == 1 else 0.0,
        cosmetic=all(is_formatter(suspect.write) for suspect in suspect_calls),
        sure=len(suspects) == 1
        and any(is_conclusive(suspect, change) for suspect in suspect_calls),
        how=", ".join(programs[:3]),
        unsettled=any(suspect.call.is_running() for suspect in suspect_calls),
        in_background=all(suspect.call.state == "background" for suspect in suspect_calls),
    )


def formatted_edit(change: Change) -> Sighting | None:
    """The edit that this change followed too closely to be anything but its formatter hook."""
    if change.undoes or change.after[0].gone or change.after[0].role == "clean":
        return None
    for seen in reversed(change.before):
        hook_ends = min(seen.at + FORMATTER_DELAY, seen.next_event or math.inf)
        if seen.role in EDITS and change.dated and change.latest < hook_ends:
            return seen
    return None


def restoring_sighting(change: Change) -> Sighting | None:
    ctime = first_ctime(change.after)
    return first_of(seen for seen in change.after if seen.role == "restore" and seen.ctime == ctime)


def by_one(change: Change, seen: Sighting, evidence: Evidence, how: str) -> Change:
    agents = [(seen.session, seen.agent)]
    return replace(change, evidence=evidence, suspects=[seen.session], agents=agents, how=how)


def blame(
    change: Change,
    calls: Iterable[Call],
    root: str,
    is_tracked: Callable[[str], bool] = lambda path: True,
) -> Change:
    """Weigh the evidence for a change, strongest first. `root` is the file's git checkout."""
    editors = editors_of(change)
    if editors:
        sessions = unique(session for session, _ in editors)
        edited = replace(change, evidence="edit", suspects=sessions, agents=editors)
        return replace(edited, sure=len(sessions) == 1)

    restored = restoring_sighting(change)
    if restored:
        change = replace(change, call=float(restored.call))  # see `FileWriter`
        by_it = replace(by_one(change, restored, "command", "archie"), sure=True)
        return by_it if restored.session else change

    hooked = first_of(seen for seen in change.after if seen.role == "hooked")
    if hooked:
        formatted = replace(change, cosmetic=True)
        by_it = replace(by_one(formatted, hooked, "timing", "archie commit"), sure=True)
        return by_it if hooked.session else formatted

    suspect_calls = list(suspects_for(change, calls, root))
    commands = [suspect for suspect in suspect_calls if suspect.write.kind != "edit"]
    able = [suspect for suspect in commands if is_timely(suspect, change)]
    has_checker = any(suspect.write.kind == "checker" for suspect in able)
    if has_checker and not is_checkers_file(change, is_tracked):
        able = [suspect for suspect in able if suspect.write.kind != "checker"]
    if change.dated:
        suspects = best_suspects(change, able)
    else:  # over a long period, only what must have hit this very file counts
        suspects = [suspect for suspect in able if must_have_hit(suspect, change.path)]
    if suspects:
        return attributed_to(change, suspects)

    edit = formatted_edit(change)
    if edit:
        return replace(by_one(change, edit, "timing", "formatter"), cosmetic=True)

    builds = [suspect for suspect in commands if re.search(BUILDER, suspect.write.program)]
    return replace(
        change,
        builders=sorted({each.call.session for each in builds if each.call.state == "closed"}),
        nearby=sorted({suspect.call.session for suspect in commands}),
        able=sorted({suspect.call.session for suspect in able}),
        # An edit call is no suspect until it closes, but its closing event may be on its way.
        unsettled=any(
            suspect.write.kind == "edit" and suspect.call.is_running() for suspect in suspect_calls
        ),
    )


class CallPeriods:
    """The times of calls that may make one write."""

    def __init__(self, periods: Iterable[tuple[float, float, Call]]) -> None:
        ordered = sorted(periods, key=lambda period: period[0])
        self.starts = [start for start, _, _ in ordered]
        self.furthest: list[tuple[float, Call]] = []  # of those begun so far, the last to stop
        for _, stop, call in ordered:
            goes_further = not self.furthest or stop > self.furthest[-1][0]
            self.furthest.append((stop, call) if goes_further else self.furthest[-1])

    def during(self, change: Change) -> Call | None:
        begun = bisect.bisect_right(self.starts, change.latest)
        if not begun:
            return None
        stop, call = self.furthest[begun - 1]
        return call if stop >= change.earliest else None


class CallIndex:
    """Many calls, arranged so that the few which bear on one change are found at once."""

    def __init__(self, calls: Iterable[Call]) -> None:
        alike: dict[tuple[object, ...], list[tuple[float, float, Call]]] = {}
        for call in calls:
            for write in call.possible_writes():
                alone = replace(call, claims=[write])
                what = (write.path, write.kind, write.program, write.when)
                who = (call.session, call.agent, call.state, call.is_running())
                # Once for when its step ran, and once for when the call was merely near.
                times = unique([call.period(write), (call.start, call.stop)])
                for index, period in enumerate(times):
                    alike.setdefault((*what, *who, index), []).append((*period, alone))
        self.by_place: dict[str, list[CallPeriods]] = {}
        for (path, *_), periods in alike.items():
            self.by_place.setdefault(place_of(str(path)), []).append(CallPeriods(periods))

    def around(self, change: Change) -> list[Call]:
        """One call for each kind of write that may have hit a file then, with only that write."""
        places = [change.path]
        while places[-1] != os.path.dirname(places[-1]):
            places.append(os.path.dirname(places[-1]))
        groups = flatten(self.by_place.get(place, ()) for place in places)
        return list(filter(None, (group.during(change) for group in groups)))


def decisive(changes: Sequence[Change], session: str) -> Change:
    """The change that a session is told about: the latest not its own, or else the least sure."""
    foreign = [change for change in changes if change.by(session) != "self"]
    guessed = [change for change in changes if change.evidence == "timing"]
    return (foreign or guessed or changes)[-1]


# ---- Naming sessions -----------------------------------------------------------------------------
# Which session is meant, and how people can tell it from the others.

NO_SESSIONS = (
    "no session has been recorded yet; run `archie install`, or paste what `archie hook print` "
    "gives, then start an agent"
)


def label(db: Store, session_id: str) -> str:
    """A session's short id, and what a person can recognise it by."""
    session = session_by_id(db, session_id)
    if not session:
        return session_id[:8]
    branch = checkout_of(session.root).branch()
    pane = session.pane and f"pane {session.pane}"
    prompt = session.prompt and quote(session.prompt, 60)
    return f"{short_id(db, session_id)} ({joined(', ', session.harness, branch, pane, prompt)})"


def calling_session(db: Store) -> str:
    """The id of the session in whose shell or under whose harness this process runs, if any."""

    def began(session_id: str) -> float:
        session = session_by_id(db, session_id)
        return session.first if session else 0.0

    variables = [harness.session_variable for harness in reversed(KNOWN_HARNESSES.values())]
    named = [first_id(one_line(os.environ[name])) for name in variables if os.environ.get(name)]
    if not named:
        return hidden_session(db)
    inner = max(named, key=began)  # where one harness has started another
    session = session_by_id(db, inner)
    if not session:
        return hidden_session(db) or inner
    if session.ended() and session.pid:
        # An MCP server outlives `/clear`, which gives its harness a new session.
        return first_of(live.id for live in live_sessions(db) if live.pid == session.pid) or inner
    return inner


def hidden_session(db: Store) -> str:
    """The session of a harness that names none: an ancestor's, or else the only one here."""
    hiding = [name for name, each in HARNESSES.items() if each.hides_session and each.is_calling()]
    if not hiding:
        return ""
    candidates = [session for session in live_sessions(db) if session.harness in hiding]
    pid = os.getppid()
    while pid:
        for session in candidates:
            if session.pid == pid:
                return session.id
        process = process_by_id(pid)
        pid = process.parent if process else 0
    nearby = [session.id for session in candidates if within(os.getcwd(), session.root)]
    return nearby[0] if len(nearby) == 1 else ""


def find_session(db: Store, checkout: Checkout, prefix: str | None) -> Session:
    """The session that a prefix names; without one, the caller's or this checkout's latest."""
    wanted = one_line(prefix or "")

    def describe(session: Session) -> str:
        return label(db, session.id)

    def why_none() -> str:
        recent = [describe(session) for session in recent_sessions(db, 6)]
        if not recent:
            return NO_SESSIONS
        if wanted:
            return f"no session starts with {quote(wanted)}; name one of {some(recent)}"
        return f"no session has run in this checkout; name one of {some(recent)}"

    session = session_by_id(db, first_id(wanted) if wanted else calling_session(db))
    if not session and not wanted:
        session = latest_session_in(db, checkout.root)
    if session:
        return session
    found = []
    if wanted:
        renamed = [session_by_id(db, each) for each in aliases_starting(wanted)]
        found = sessions_starting(db, wanted) or list(filter(None, renamed))
    return the_one(found, f"several sessions start with {quote(wanted)}", describe, why_none)


# ---- Status --------------------------------------------------------------------------------------

STRAGGLER = 2.0  # seconds after a stop in which a call's event is a late hook, not new work

if TYPE_CHECKING:
    State = Literal["working", "waiting", "idle", "ended"]


class StatusRow(TypedDict):
    session: str
    short: str
    harness: str
    state: State
    tool: str | None
    programs: list[str]
    cwd: str
    branch: str
    pane: str
    prompt: str
    last_seen: str
    events: int


class StatusReport(TypedDict):
    sessions: list[StatusRow]


def state_of(session: Session, running: Sequence[Call]) -> State:
    if not session.live():
        return "ended"
    if session.is_waiting():
        return "waiting"
    rested = session.latest("stop", "idle", "start")
    grace = STRAGGLER if rested > session.latest("start") else 0
    was_woken = session.latest("prompt", "done") > rested
    has_called = session.latest("open", "close") > rested + grace
    return "working" if was_woken or has_called or running else "idle"


def is_in_a_turn(db: Store, session: Session) -> bool:
    return state_of(session, running_calls(db, session.id)) in ("working", "waiting")


def status_row(db: Store, session: Session) -> StatusRow:
    running = [] if session.ended() else running_calls(db, session.id)
    return {
        "session": session.id,
        "short": short_id(db, session.id),
        "harness": session.harness,
        "state": state_of(session, running),
        "tool": running[0].tool if running else None,
        "programs": list(running[0].programs) if running else [],
        "cwd": session.cwd,
        "branch": checkout_of(session.root).branch(),
        "pane": session.pane,
        "prompt": session.prompt,
        "last_seen": iso(session.last),
        "events": session.events,
    }


def status(db: Store, everyone: bool = False) -> StatusReport:
    sessions = recent_sessions(db) if everyone else live_sessions(db)
    return {"sessions": [status_row(db, session) for session in sessions]}


def format_status(report: StatusReport) -> str:
    def cells(row: StatusRow) -> list[str]:
        doing = joined(": ", row["tool"], ", ".join(row["programs"]))
        return [
            paint(row["short"], "heading"),
            row["harness"],
            paint(row["state"], row["state"]),
            one_line(doing, 30),
            ago(row["last_seen"]),
            joined(" on ", tilde(row["cwd"]), row["branch"]),
            row["pane"] and f"pane {row['pane']}",
            row["prompt"] and quote(row["prompt"], 60),
        ]

    if not report["sessions"]:
        return (
            "No live sessions. `archie status --all` lists ended ones; "
            "`archie install` or `archie hook print` wires an agent up."
        )
    return table([cells(row) for row in report["sessions"]])


# ---- Drift ---------------------------------------------------------------------------------------


NEAR_IN_TIME = 30  # seconds between changes whose calls are loaded together


class DriftRow(TypedDict):
    path: str
    change: Literal["created", "modified", "deleted"]
    changed_at: str
    by: Culprit
    sessions: list[str]  # the other suspects of every change since the reading
    evidence: Evidence
    suspects: list[str]
    nearby: list[str]
    how: str
    dated: bool
    diff: NotRequired[str | None]  # since the reading, if that version is known


class DriftReport(TypedDict):
    session: str
    checked: int
    written: int  # of those, the files that it has written and never read
    drift: list[DriftRow]
    exafference: list[DriftRow]  # what changed during its last turn, read or not
    names: dict[str, str]
    note: str


def across_clock_change(first: Sighting, last: Sighting) -> Sighting:
    """A sighting from before the clock was set back, dated to just before the latest change."""
    if first.at <= last.at:
        return first
    changed = last.ctime or last.at - (first.at - last.at)
    return replace(first, at=changed - 1)


def unblamed_history(db: Store, first: Sighting, last: Sighting) -> list[Change]:
    first = across_clock_change(first, last)
    trail = trail_of(db, first.path, first.at)
    between = [seen for seen in trail if seen.at <= last.at or 0 < seen.ctime == last.ctime]
    return changes_in(first, between, last)


def periods_of(changes: Iterable[Change]) -> list[tuple[float, float]]:
    """A few periods that hold all these changes."""
    periods: list[tuple[float, float]] = []
    for earliest, latest in sorted((change.earliest, change.latest) for change in changes):
        if periods and earliest <= periods[-1][1] + NEAR_IN_TIME:
            begun, ended = periods.pop()
            periods.append((begun, max(ended, latest)))
        else:
            periods.append((earliest, latest))
    return periods


def histories(db: Store, pairs: Iterable[tuple[Sighting, Sighting]]) -> list[list[Change]]:
    """For each pair of sightings of a file, every change between them, with who made it."""
    return with_blame(db, [unblamed_history(db, first, last) for first, last in pairs])


def with_blame(db: Store, steps: Sequence[Sequence[Change]]) -> list[list[Change]]:
    unexplained = [change for change in flatten(steps) if not editors_of(change)]
    activity = CallIndex(flatten(calls_between(db, *period) for period in periods_of(unexplained)))
    checkout_around = functools.cache(checkout_of)
    tracked_in = functools.cache(tracked_files)

    def is_tracked(path: str) -> bool:
        checkout = checkout_around(os.path.dirname(path))
        name = checkout.relative(path)
        if not checkout.git_dir:
            return FOREIGN.isdisjoint(name.split("/")) and not name.startswith("build/")
        return name in tracked_in(checkout.root)

    def blamed(change: Change) -> Change:
        checkout = checkout_around(os.path.dirname(change.path)).outermost()
        root = checkout.root if checkout.git_dir else ""
        return blame(change, activity.around(change), root, is_tracked)

    return [list(map(blamed, changes)) for changes in steps]


def has_moved(changes: Sequence[Change], session: str) -> bool:
    """Whether a history that starts at a session's support is drift."""
    if not changes:
        return False
    known = changes[0].before[0]
    own = [change.by(session) == "self" for change in changes]
    if known.role not in READS:  # it has only written the file
        return not own[-1]
    was_undone = any(own) and not own[-1]
    return was_undone or not known.same(changes[-1].after[-1])


def moved_files(db: Store, session: str, support: Iterable[Sighting]) -> list[list[Change]]:
    """The history of each supported file that is not as the session knows it."""
    pairs = []
    for known in support:
        now = None if untouched(known) else sight(known.path)
        if now:
            pairs.append((known, now))
    return [changes for changes in histories(db, pairs) if has_moved(changes, session)]


def changes_since(db: Store, paths: Iterable[str], since: float) -> list[list[Change]]:
    """The changes to each of some files since a time. One that was not seen before has had one."""
    pairs = []
    for now in filter(None, map(sight_dated, paths)):
        earlier = [seen for seen in latest_sightings(db, now.path, 50) if seen.at <= since]
        unknown = Sighting(path=now.path, digest="unknown")
        pairs.append((earlier[-1] if earlier else unknown, now))
    recent = [[each for each in changes if each.latest > since] for changes in histories(db, pairs)]
    return list(filter(None, recent))


def last_turn(db: Store, session: str) -> tuple[Event, Event] | None:
    """The snapshots at a session's last two stops, or at its start and its first stop."""
    snapshots = recent_snapshots(db, session)
    last = first_of(snapshot for snapshot in snapshots if snapshot.after == "stop")
    if not last:
        return None
    first = None
    for snapshot in snapshots:  # those before it
        if snapshot.root == last.root:
            first = snapshot
            if snapshot.after == "stop":
                break
    return (first, last) if first else None


def turn_histories(db: Store, first: Event, last: Event) -> list[list[Change]]:
    """The history of each file that differs between two snapshots."""
    checkout = Checkout(root=last.root)
    old = {checkout.relative(seen.path): seen for seen in first.sightings}
    new = {checkout.relative(seen.path): seen for seen in last.sightings}
    names = sorted({*old, *new, *changed_between(last.root, first.head, last.head)})
    names = [name for name in names if not os.path.islink(checkout.path(name))]

    was_clean = [name for name in names if name not in old]
    old.update(committed(last.root, first.head, was_clean, first.at))
    is_clean = [name for name in names if name not in new]
    for name, clean in committed(last.root, last.head, is_clean, last.at).items():
        new[name] = clean
        now = sight(clean.path)
        if now and 0 < now.ctime <= last.at:  # untouched since, it still dates the change
            new[name] = replace(now, at=last.at)

    pairs = [(old[name], new[name]) for name in names if name in old and name in new]
    return histories(db, [(was, now) for was, now in pairs if not was.same(now)])


def net_change(changes: Sequence[Change]) -> Literal["created", "modified", "deleted"]:
    if changes[-1].after[-1].gone:
        return "deleted"
    return "created" if changes[0].before[0].gone else "modified"


def drift_row(changes: Sequence[Change], session: str) -> DriftRow:
    change = decisive(changes, session)
    everyone = set(flatten(each.suspects for each in changes))
    return {
        "path": change.path,
        "change": net_change(changes),
        "changed_at": iso(change.latest),
        "by": change.by(session),
        "sessions": sorted(everyone - {session}),
        "evidence": change.evidence,
        "suspects": list(change.suspects),
        "nearby": list(change.nearby),
        "how": change.how,
        "dated": change.dated or change.evidence != "none",
    }


def drift_rows(moved: Iterable[list[Change]], session: Session) -> list[DriftRow]:
    """Rows in order, with paths from the session's checkout."""
    rows = [drift_row(changes, session.id) for changes in moved if changes]
    for row in rows:
        row["path"] = Checkout(root=session.root).relative(row["path"])
    return sorted(rows, key=lambda row: row["path"])


def drift(db: Store, session: Session) -> DriftReport:
    support = support_of(db, session.id)
    moved = drift_rows(moved_files(db, session.id, support.values()), session)
    turn = last_turn(db, session.id)
    during = []
    note = ""
    try:
        if turn:
            during = drift_rows(turn_histories(db, *turn), session)
    except ArchieError as error:  # its worktree has been removed, or its commits collected
        note = f"Its last turn could not be compared: {error}"
    during = [row for row in during if row["by"] != "self"]
    others = flatten(row["sessions"] + row["nearby"] for row in moved + during)
    return {
        "session": session.id,
        "checked": len(support),
        "written": sum(seen.role not in READS for seen in support.values()),
        "drift": moved,
        "exafference": during,
        "names": {each: label(db, each) for each in unique([session.id, *others])},
        "note": note,
    }


def format_means(row: DriftRow) -> str:
    if row["evidence"] == "edit":
        return "an edit"
    if row["how"] == ">":
        return "a shell redirect"
    return f"`{row['how']}`" if row["how"] else "a command"


def format_latest_culprit(row: DriftRow, name: Callable[[str], str]) -> str:
    who = " or ".join(map(name, row["suspects"]))
    means = format_means(row)
    if row["how"] == "formatter":
        likelihood = "probably" if row["by"] == "self" else "perhaps"
        return f"{likelihood} by a formatter after an edit by {who}"
    if row["by"] == "ambiguous" and row["evidence"] == "edit":
        return f"by {who}, or by no known agent"
    if row["by"] == "ambiguous":
        return f"by {who}, or by no known agent ({means} was running)"
    if row["evidence"] == "timing":
        return f"probably by {who}, while {means} ran"
    if row["evidence"] != "none":
        return f"by {who}, with {means}"
    if row["nearby"]:
        nearby = " and ".join(map(name, row["nearby"]))
        return f"by no known agent; {nearby} ran commands in that time"
    return "outside: no known agent was writing it"


def format_culprit(row: DriftRow, name: Callable[[str], str]) -> str:
    """Who moved a file, and how that is known."""
    latest = format_latest_culprit(row, name)
    earlier = [name(session) for session in row["sessions"] if session not in row["suspects"]]
    return f"{latest}; earlier by {some(earlier)}" if earlier else latest


def format_drift(report: DriftReport) -> str:
    names = report["names"]
    me = report["session"]

    def name(session: str) -> str:
        return "this session" if session == me else names[session].split()[0]

    def cells(row: DriftRow) -> list[str]:
        when = ago(row["changed_at"]) if row["dated"] else "at an unknown time"
        culprit = paint(format_culprit(row, name), row["by"])
        return [one_line(row["path"]), f"{row['change']} {when}", culprit]

    read = count(report["checked"], "file")
    or_wrote = " or wrote" if report["written"] else ""
    lines = [paint(names[me], "heading")]
    if report["drift"]:
        lines.append(f"Of {read} that it read{or_wrote}, {len(report['drift'])} moved:")
        lines.append(table([cells(row) for row in report["drift"]], "  "))
    elif report["checked"]:
        lines.append(f"Nothing moved: {read} checked.")
    else:
        lines.append("It has read no files yet.")
    if report["exafference"]:
        lines.append("Changed during its last turn, and not known to be its own doing:")
        lines.append(table([cells(row) for row in report["exafference"]], "  "))
    others = [paint(names[session], "faint") for session in names if session != me]
    return joined("\n", *lines, report["note"], *others)


# ---- Anchors found -------------------------------------------------------------------------------


class AnchorsReport(TypedDict):
    anchors: list[Anchor]
    names: dict[str, str]


def anchors(db: Store, session: str | None, find: str | None = None) -> AnchorsReport:
    """The anchors of one session or of all; with `find`, those that start with it."""
    found = anchors_like(db, session, one_line(find or ""))
    makers = [anchor["session"] for anchor in found if anchor["made"]]
    sessions = unique(makers + [anchor["session"] for anchor in found])
    return {"anchors": found, "names": {each: label(db, each) for each in sessions}}


def anchor_cells(anchor: Anchor) -> list[str]:
    verb = "made" if anchor["made"] else paint("printed", "faint")
    return [anchor["kind"], anchor["value"], verb, anchor["tool"], ago(anchor["at"])]


def format_anchors(report: AnchorsReport) -> str:
    if not report["anchors"]:
        return (
            "No anchors. They appear when a tool prints a commit, pull request, run id or SHA-256."
        )
    lines = []
    for session, name in report["names"].items():
        own = [each for each in report["anchors"] if each["session"] == session]
        rows = [anchor_cells(each) for each in own]
        lines += [paint(name, "heading"), table(rows, "  ")]
    return "\n".join(lines)


# ==== Uncommitted =================================================================================
# Whose lines, what was lost, and getting it back: questions put to the sightings and their copies.
# Uses: Basics, Git, Shell, Recording, Common, Ledger

# ---- Differences ---------------------------------------------------------------------------------
# Pure: texts as lines, and what differs between them. A binary file is one line.


class Hunk(Record):
    """Some lines of an old text, and those that take their place in a new one."""

    old: slice
    new: slice

    def inside(self, outer: Hunk) -> Hunk:
        """This hunk of another's lines, as one of the whole text."""
        old = slice(outer.old.start + self.old.start, outer.old.start + self.old.stop)
        new = slice(outer.new.start + self.new.start, outer.new.start + self.new.stop)
        return Hunk(old=old, new=new)


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]


def lines_of(data: bytes) -> list[bytes]:
    """The lines, without their ends."""
    if is_binary(data):
        return [data]
    lines = data.removeprefix(BOM).replace(b"\r\n", b"\n").split(b"\n")
    return lines if lines[-1] else lines[:-1]


def squeezed(line: bytes) -> bytes:
    return b"".join(line.split())


def without_layout(data: bytes) -> bytes:
    """What is left of a text whichever way a formatter sets it."""
    return data.translate(None, b" \t\r\n\f\"',;()")


def has_markers(data: bytes) -> bool:
    """Whether git has left a conflict in a text."""
    return b"<<<<<<< " in data and b"\n>>>>>>> " in data


def shared_start(old: Iterable[bytes], new: Iterable[bytes]) -> int | None:
    """The number of lines before the first that differs, if one does."""
    return first_of(itertools.compress(itertools.count(), map(bytes.__ne__, old, new)))


def hunks_between(old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    from difflib import SequenceMatcher

    shorter = min(len(old), len(new))
    head = shared_start(old, new)
    head = shorter if head is None else head
    tail = shared_start(reversed(old), reversed(new))
    tail = min(shorter if tail is None else tail, shorter - head)
    matcher = SequenceMatcher(None, old[head : len(old) - tail], new[head : len(new) - tail])
    opcodes = matcher.get_opcodes()
    hunks = []
    for verb, start, end, first, last in opcodes:
        hunk = Hunk(old=slice(head + start, head + end), new=slice(head + first, head + last))
        if verb == "replace" and len(opcodes) > 1:  # in a long text, it passes over common lines
            hunks += [each.inside(hunk) for each in hunks_between(old[hunk.old], new[hunk.new])]
        elif verb != "equal":
            hunks.append(hunk)
    return hunks


def matches_between(old: Sequence[bytes], new: Sequence[bytes]) -> dict[int, int]:
    """For each new line that was there before, its old place."""
    matches: dict[int, int] = {}
    old_at = 0
    new_at = 0
    ending = Hunk(old=slice(len(old), len(old)), new=slice(len(new), len(new)))
    for hunk in [*hunks_between(old, new), ending]:
        matches.update(zip(range(new_at, hunk.new.start), range(old_at, hunk.old.start)))
        old_at = hunk.old.stop
        new_at = hunk.new.stop
    return matches


def collide(a: slice, b: slice) -> bool:
    """Whether two changes to these lines of one text cannot both be made. Neighbours can."""
    return bool(a == b or (a.start < b.stop and b.start < a.stop))


def three_way(base: bytes, current: bytes, other: bytes) -> bytes | None:
    """`current`, with the changes that lead from `base` to `other`. None if they conflict."""
    start, ours, theirs = map(lines_of, (base, current, other))
    if ours == start:
        return other
    if ours == theirs:
        return current
    if any(map(is_binary, (base, current, other))):
        return None
    changes = [(hunk.old, ours[hunk.new]) for hunk in hunks_between(start, ours)]
    for hunk in hunks_between(start, theirs):
        if (hunk.old, theirs[hunk.new]) not in changes:
            changes.append((hunk.old, theirs[hunk.new]))
    changes.sort(key=lambda change: (change[0].start, change[0].stop))
    places = [place for place, _ in changes]
    if any(map(collide, places, places[1:])):
        return None
    for place, lines in reversed(changes):
        start[place] = lines
    return written_like(current, start)


def written_like(model: bytes, lines: Sequence[bytes]) -> bytes:
    """Lines as a file. Those that `model` has keep their ends, and the rest get its usual one."""
    usual = b"\r\n" if 2 * model.count(b"\r\n") > model.count(b"\n") else b"\n"
    ends = re.findall(rb"\r?\n", model)
    places = matches_between(lines_of(model), lines)
    pieces = [BOM if model.startswith(BOM) else b""]
    for index, line in enumerate(lines):
        place = places.get(index, -1)
        is_unended = place == len(ends) and index == len(lines) - 1
        pieces.append(line)
        if not is_unended:
            pieces.append(ends[place] if 0 <= place < len(ends) else usual)
    return b"".join(pieces)


# ---- Histories -----------------------------------------------------------------------------------
# A file's changes up to now, each with who made it and the bytes that it left.

SHORT_TRAIL = 200  # sightings of one file that usually reach back far enough
LONG_TRAIL = 20_000
RENAME_DEPTH = 3  # renames that are followed back
OUTSIDE = "outside"  # the owner of what no session wrote
CHANGED_BLOB = r":\d+ \d+ (\w+) (\w+) [AMDT]\0([^\0]*)\0"
FROM_GIT = r"git (?!apply|commit|mv|rm)"  # commands that bring lines, and write none


def copy_among(run: Sequence[Sighting]) -> Sighting | None:
    """The sighting of a run whose bytes are kept, with them. A payload's text is second best."""
    exact_first = sorted(run, key=lambda seen: not seen.digest)
    for seen in {seen.version: seen for seen in exact_first}.values():
        data = read_copy(seen)
        if data is not None:
            looks = [each for each in run if each.ctime] or [seen]
            return replace(seen, data=data, executable=looks[-1].executable, mode=looks[-1].mode)
    return None


class FileHistory(Record):
    base: Sighting  # as HEAD has it
    now: Sighting
    steps: Sequence[Change] = ()
    origins: Mapping[Change, Sequence[Change]] = {}  # for a rename, the steps under the old name
    # What a commit holds is not copied, so where it matters git fills the gaps: the file in recent
    # commits, oldest first, each at its commit's time.
    commits: Sequence[Sighting] = ()
    is_recorded: bool = False  # `now` is in the ledger

    def is_clean(self, run: Sequence[Sighting]) -> bool:
        """Whether these bytes were committed. The latest may have been taken out of HEAD again."""
        roles = [seen.role for seen in run if seen.role != "read"]
        if run[-1] is self.now:
            return roles[:1] == ["clean"] or self.now.same(self.base)
        return "clean" in roles or run[-1].same(self.base) or self.is_only_a_commits(run)

    def is_only_a_commits(self, run: Sequence[Sighting]) -> bool:
        """Whether a commit has these bytes, and they were never seen uncommitted."""
        is_committed = not run[-1].gone and any(map(run[-1].same, self.commits))
        return is_committed and not any(map(is_kept, run))

    def content(self, run: Sequence[Sighting]) -> bytes | None:
        at_hand = first_of(seen for seen in reversed(run) if seen.gone or seen.has_data())
        found = at_hand or copy_among(run)
        found = found or first_of(filter(run[-1].same, [self.base, *self.commits]))
        if not found and run[-1] is self.now:
            disk = sight_entry(self.now.path)
            found = disk if disk and disk.has_data() and disk.same(self.now) else None
        return found.data if found else None

    def start_of(self, step: Change) -> bytes | None:
        """What a step changed. A clean file may have followed HEAD while nobody looked."""
        last = step.before[-1]
        was_just_seen = last.call and last.role != "wrote" and last.at > step.latest - 1
        is_guess = self.is_clean(step.before) and step.path == self.now.path and not was_just_seen
        for commit in reversed(self.commits) if is_guess and not brings_back(step) else ():
            if commit.at + 1 <= step.latest or self.came_just_before(commit, step):
                return commit.data
        return self.content(step.before)

    def came_just_before(self, commit: Sighting, step: Change) -> bool:
        """git's times are whole seconds. Within one, a step builds on the commits before it."""
        if commit.at > step.latest or commit.same(step.after[0]):
            return False
        earlier = self.commits[max(self.commits.index(commit) - 1, 0)]
        news = set(lines_of(commit.data)) - set(lines_of(earlier.data))
        is_built_on = news <= set(lines_of(self.content(step.after) or b""))
        return is_built_on and (bool(news) or commit.same(step.before[-1]))

    def find_pops(self) -> None:
        """Most of the lines that a person's `git stash pop` adds have been in the file before."""
        shelving: Change | None = None
        for step in self.steps:
            was_clean = self.is_clean(step.before)
            is_clean = self.is_clean(step.after)
            if is_clean and not was_clean:
                shelving = step
            elif shelving and was_clean and not is_clean and not step.agents:
                runs = (shelving.before, step.before, step.after)
                shelved, start, end = (self.content(run) or self.base.data for run in runs)
                new = set(lines_of(end)) - set(lines_of(start)) - {b""}
                step.pops = 2 * len(new.intersection(lines_of(shelved))) > len(new)

    def is_plain(self) -> bool:
        """Whether all that is uncommitted is plainly the work of one agent, or of none."""
        pending = self.pending()
        is_of_one = len({tuple(step.agents) for step in pending}) <= 1
        return is_of_one and not any(map(brings_back, pending))

    def before(self, index: int) -> FileHistory:
        """The past as it was before one of its steps."""
        return replace(self, steps=self.steps[:index], now=self.steps[index].before[-1])

    def thread(self) -> list[Change]:
        """The steps that led here, without detours, such as a stash and its pop."""
        steps: list[Change] = []
        led_to: dict[str, list[Change]] = {}
        for step in self.steps:
            version = step.after[-1].text or step.after[-1].version  # none for a deletion
            could_return = step.evidence != "edit" and (version or brings_back(step))
            came_back = could_return and version in led_to
            is_detour = came_back and not self.is_clean(step.after)
            steps = led_to[version] if is_detour else [*self.origins.get(step, steps), step]
            led_to[version] = steps
        return steps

    def pending(self) -> list[Change]:
        """The steps of the thread since the file was last clean."""
        steps = self.thread()
        cleanings = [index for index, step in enumerate(steps) if self.is_clean(step.after)]
        return steps[cleanings[-1] + 1 :] if cleanings else steps


def brings_back(step: Change) -> bool:
    """Whether a step's lines come from git or from a copy."""
    return bool(step.pops or re.search(FROM_GIT, step.how) or restoring_sighting(step))


def is_from_git(step: Change) -> bool:
    return all(re.match(FROM_GIT, program) for program in step.how.split(", "))


def owner_of(step: Change) -> str:
    """The session whose work a step is; or OUTSIDE; or "" if that is not sure."""
    if not step.suspects or is_from_git(step):
        return OUTSIDE
    session = step.suspects[0]
    is_under_way = step.unsettled and step.evidence == "command" and len(step.suspects) == 1
    return session if step.by(session) == "self" or is_under_way else ""


def lately(past: FileHistory) -> FileHistory | None:
    """The past since the file was clean for the last time but one, if it reaches back so far."""
    leavings = [
        index
        for index, step in enumerate(past.steps)
        if index and past.is_clean(step.before) and not past.is_clean(step.after)
    ]
    return replace(past, steps=past.steps[leavings[-2] :]) if len(leavings) > 1 else None


def pathspecs_of(paths: Collection[str]) -> list[str]:
    """What narrows a question to git down to some files. With many, the answer is filtered."""
    return [f":(literal){path}" for path in paths] if len(paths) <= 100 else []


class HistoryLoader:
    """Where the pasts of one checkout's files are looked up."""

    def __init__(self, db: Store, root: str, repository: str = "") -> None:
        self.db = db
        self.checkout = Checkout(root=root)
        self.repository = repository or root  # where git is asked, should the checkout have gone

    def bases(self, paths: Sequence[str], revision: str) -> list[Sighting]:
        names = [self.checkout.relative(path) for path in paths]
        found = committed(self.repository, revision, names, 0)
        missing = Sighting(gone=True)
        return [replace(found.get(name, missing), path=path) for name, path in zip(names, paths)]

    def pasts(
        self, paths: Sequence[str], revision: str = "HEAD", whole: bool = False
    ) -> list[FileHistory]:
        """Unless `whole`, each goes back only as far as it takes to tell whose the file is."""
        bases = self.bases(paths, revision)
        return self.blamed(
            self.unblamed(each, LONG_TRAIL) if whole else self.recent(each) for each in bases
        )

    def blamed(self, found: Iterable[FileHistory | None]) -> list[FileHistory]:
        pasts = list(filter(None, found))
        for past, steps in zip(pasts, with_blame(self.db, [past.steps for past in pasts])):
            past.steps = steps
            past.find_pops()
            self.follow_renames(past, RENAME_DEPTH)
        tangled = [past for past in pasts if not past.commits and not past.is_plain()]
        for past, commits in zip(tangled, self.commits([past.now.path for past in tangled])):
            past.commits = commits
        return pasts

    def chronicles(self, paths: Sequence[str]) -> list[FileHistory]:
        """Pasts that reach back over commits, for as long as copies last."""
        pairs = zip(self.bases(paths, "HEAD"), self.commits(paths))
        return self.blamed(self.unblamed(base, LONG_TRAIL, commits) for base, commits in pairs)

    def commits(self, paths: Sequence[str]) -> list[list[Sighting]]:
        """Each file in the recent commits that changed it, and before them."""
        names = [self.checkout.relative(path) for path in paths]
        flags = "-1000 --first-parent -m -z --root --raw --no-abbrev --no-renames --format=%x01%ct"
        since = f"--since={iso(time.time() - KEEP_DAYS * 86400)}"
        arguments = ["log", *flags.split(), since, "--", *pathspecs_of(names)]
        listed = git(self.repository, *arguments, check=False) if names else ""
        wanted: dict[str, list[tuple[float, str]]] = {name: [] for name in names}
        for second, entry in reversed(re.findall(r"\x01(\d+)([^\x01]*)", listed)):
            for old, new, name in re.findall(CHANGED_BLOB, entry):
                if name in wanted:
                    wanted[name] = [*(wanted[name] or [(0, old)]), (int(second), new)]
        contents = git_objects(self.repository, [blob for _, blob in flatten(wanted.values())])
        return [
            [as_committed_at(path, next(contents), at) for at, _ in wanted[name]]
            for name, path in zip(names, paths)
        ]

    def unblamed(
        self, base: Sighting, most: int, commits: Sequence[Sighting] = ()
    ) -> FileHistory | None:
        """It starts from the first of some commits, or else from `base`."""
        trail = latest_sightings(self.db, base.path, most)
        trail = [seen for seen in trail if not is_ahead(seen.at)]
        is_recorded = bool(trail) and untouched(trail[-1]) and not is_behind_a_link(base.path)
        now = trail[-1] if is_recorded else sight_dated(base.path)
        if not now:
            return None
        now = replace(now, role="seen", whole=False, at=max(time.time(), now.at))
        # What was only ever read was most likely a commit's, or a snapshot would have sighted it.
        known = {seen.version for seen in [*trail, now] if seen.role != "read"}
        trail = [seen for seen in trail if seen.version in known or seen.same(base)]
        oldest = first_of(trail) or now
        began = min(oldest.ctime or oldest.at, oldest.at)
        first = replace(first_of(commits) or base, at=began - 1, role="clean")
        steps = changes_in(first, trail, now)
        return FileHistory(
            base=base, now=now, steps=steps, commits=commits, is_recorded=is_recorded
        )

    def recent(self, base: Sighting) -> FileHistory | None:
        past = self.unblamed(base, SHORT_TRAIL)
        is_cut_short = count_sightings(self.db, base.path, SHORT_TRAIL) == SHORT_TRAIL
        if past and is_cut_short and not lately(past):
            past = self.unblamed(base, LONG_TRAIL)
        return past and (lately(past) or past)

    def follow_renames(self, past: FileHistory, depth: int) -> None:
        """The work in a file that was renamed while dirty began under its old name."""
        origins = {}
        for step in past.steps if depth else ():
            old_name = renamed_from(step)
            if not old_name or not within(old_name, self.checkout.root):
                continue
            [base] = self.bases([old_name], "HEAD")
            source = self.unblamed(base, LONG_TRAIL) or FileHistory(base=base, now=base)
            leavings = [
                index
                for index, each in enumerate(source.steps)
                if any(seen.gone and seen.twin == step.path for seen in each.after)
            ]
            if leavings:
                source = source.before(leavings[-1])
                [source.steps] = with_blame(self.db, [source.steps])
                self.follow_renames(source, depth - 1)
                origins[step] = source.pending()
        past.origins = origins


def renamed_from(step: Change) -> str:
    """The path from which a step moved its file here."""
    return first_of(seen.twin for seen in step.after if seen.twin and not seen.gone) or ""


# ---- Lines ---------------------------------------------------------------------------------------
# Pure: a file's versions replayed, so that each line has the steps that brought it and took it.

NOBODY = Change()  # stands for a step that Archie did not see
UNSEEN_COMMIT = Change(how="git pull")  # likewise, one by which HEAD moved
COMMIT_GUESSES = 50_000  # ways in which the owners' steps may have been committed


class Line(Record):
    text: bytes = b""
    added: Change | None = None  # whose uncommitted line it is; None once it is committed
    removed: Change | None = None
    author: Change | None = None  # who wrote it, which neither a commit nor a formatter changes
    rewritten: bool = False  # what removed it put other lines in its place
    void: bool = False  # it has left no trace, or lives on as another line

    def outlives(self, owner: str) -> bool:
        """Whether it is there once an owner's changes are undone."""
        if self.void or (self.added and owner_of(self.added) == owner):
            return False
        if not self.removed:
            return True
        was_discarded = self.added is not None and brings_back(self.removed)
        return owner_of(self.removed) == owner and not was_discarded

    def is_withdrawn(self) -> bool:
        """Whether it is one owner's uncommitted line that another has simply deleted."""
        if not self.added or not self.removed or self.rewritten:
            return False
        return owner_of(self.added) != owner_of(self.removed) or brings_back(self.removed)


def reformatted_hunks(old: Sequence[bytes], new: Sequence[bytes]) -> list[Hunk]:
    """The smallest hunks, with each line that has only been tidied in one of its own."""

    def letters(lines: Sequence[bytes]) -> list[bytes]:
        return [re.sub(rb"""[\s"',;]""", b"", line) for line in lines]

    hunks = hunks_between(letters(old), letters(new))
    for place, old_place in matches_between(letters(old), letters(new)).items():
        if new[place] != old[old_place]:
            hunks.append(Hunk(old=slice(old_place, old_place + 1), new=slice(place, place + 1)))
    return sorted(hunks, key=lambda hunk: (hunk.old.start, hunk.new.start))


class LineHistory:
    """A file's lines, and between them those that it has had since it was clean."""

    def __init__(self, texts: Sequence[bytes]) -> None:
        self.texts = texts
        self.lines = [Line(text=text) for text in texts]
        self.exiled: dict[bytes, list[Line]] = {}  # those that regain their authors if they return
        self.cut_by: dict[bytes, Change] = {}  # likewise, who removed a committed line

    def apply(self, step: Change, texts: Sequence[bytes]) -> None:
        if restoring_sighting(step) and self.undo(step, texts):
            return
        hunks = hunks_between(self.texts, texts)
        is_cosmetic = step.cosmetic or all(self.only_spaces(hunk, texts) for hunk in hunks)
        if is_cosmetic:
            hunks = reformatted_hunks(self.texts, texts)
        places = self.places()
        woven: list[Line] = []
        done = 0
        for hunk in hunks:
            start = max(places[hunk.old.start - 1] + 1, done)
            gap = self.lines[start : places[hunk.old.stop]]
            reweave = self.reformatted if is_cosmetic else self.replaced
            woven += self.lines[done:start] + reweave(gap, texts[hunk.new], step)
            done = places[hunk.old.stop]
        self.lines = woven + self.lines[done:]
        self.texts = texts

    def undo(self, step: Change, texts: Sequence[bytes]) -> bool:
        """If a step takes one owner's changes out, lines that are alike need no guess."""
        for owner in unique(map(owner_of, self.steps())):
            left = {line for line in self.lines if line.outlives(owner)}
            if [line.text for line in self.lines if line in left] != texts:
                continue
            for line in self.lines:
                if line in left:
                    line.removed = None
                elif not line.removed:
                    self.remove(line, step, is_return=True)
            self.texts = texts
            return True
        return False

    def only_spaces(self, hunk: Hunk, texts: Sequence[bytes]) -> bool:
        return squeezed(b"".join(self.texts[hunk.old])) == squeezed(b"".join(texts[hunk.new]))

    def reformatted(self, gap: list[Line], texts: Sequence[bytes], step: Change) -> list[Line]:
        """New lines go to whoever's uncommitted lines they were made from."""
        old = [line for line in gap if not line.removed]
        heir = first_of(line for line in old if line.added) or first_of(old)
        if not heir:
            return self.replaced(gap, texts, step)
        for line in old:
            line.void = bool(line.added)
        woven = self.replaced(gap, texts, heir.added or step)
        for line in woven:
            if line.added and not line.removed:
                line.author = heir.author
        return woven

    def replaced(self, gap: list[Line], texts: Sequence[bytes], step: Change) -> list[Line]:
        """The lines of a stretch once `texts` have taken the place of those that stood in it."""
        is_return = brings_back(step)
        places = [place for place, line in enumerate(gap) if self.may_revive(line, step)]
        revivals = matches_between([gap[place].text for place in places], texts) if places else {}
        for line in gap:
            if not line.removed:
                line.rewritten = len(texts) > len(revivals) and not is_return
                self.remove(line, step, is_return)
        woven: list[Line] = []
        fresh: list[Line] = []
        done = 0
        for index, text in enumerate(texts):
            if index not in revivals:
                fresh.append(self.new_line(text, step, is_return))
                continue
            place = places[revivals[index]]
            gap[place].removed = None
            woven += [*gap[done:place], *fresh, gap[place]]
            fresh = []
            done = place + 1
        return woven + gap[done:] + fresh

    def may_revive(self, line: Line, step: Change) -> bool:
        """Whether this step would undo a committed line's removal by writing it here again."""
        if line.added or not line.removed:
            return False
        return bool(line.text.strip()) or brings_back(step) or line.removed.agents == step.agents

    def remove(self, line: Line, step: Change, is_return: bool) -> None:
        line.removed = step
        if line.added or line.author:
            self.exiled.setdefault(line.text, []).append(line)
        if line.added:
            return
        if is_return:
            line.removed = self.cut_by.get(line.text, step)
        else:
            self.cut_by[line.text] = step

    def new_line(self, text: bytes, step: Change, is_return: bool) -> Line:
        """A line that comes back regains its author. What git brings has none."""
        if not is_return:
            return Line(text=text, added=step, author=step)
        exiles = [line for line in self.exiled.get(text, ()) if line.removed and not line.void]
        if not exiles:
            is_written = not is_from_git(step) and not restoring_sighting(step)
            return Line(text=text, added=step, author=step if is_written else None)
        exile = next(line for line in exiles if line.removed is exiles[-1].removed)
        exile.void = bool(exile.added)
        self.exiled[text].remove(exile)
        return Line(text=text, added=exile.added or step, author=exile.author)

    def commit(self) -> None:
        """The file is clean."""
        self.lines = [line for line in self.lines if not line.removed]
        for line in self.lines:
            line.added = None

    def rename(self, step: Change) -> None:
        """Under its new name, no line of the file is committed."""
        for line in self.lines:
            if not line.added:
                line.added = step
                line.rewritten = True

    def places(self) -> list[int]:
        """Where each standing line is; then the places after the last, and before the first."""
        places = [place for place, line in enumerate(self.lines) if not line.removed]
        return [*places, len(self.lines), -1]

    def standing(self) -> list[Line]:
        return [line for line in self.lines if not line.removed]

    def steps(self) -> list[Change]:
        """Those that are not committed, oldest first."""
        adding = [line.added for line in self.lines if line.added]
        removing = [line.removed for line in self.lines if line.removed]
        return sorted(unique(adding + removing), key=lambda step: step.latest)

    def visible_steps(self) -> list[Change]:
        """Those that a commit would show: they add or remove a line, or another builds on them."""
        steps = []
        for line in self.lines:
            if not line.added or not line.removed:
                steps.append(line.added or line.removed)
            elif line.rewritten and owner_of(line.added) != owner_of(line.removed):
                steps += [line.added, line.removed]
        return [step for step in steps if step]

    def after(self, applied: Container[Change], keeping: Container[Change] = ()) -> list[Line]:
        """The lines that only some steps leave. A withdrawn one counts if `keeping` added it."""
        lines = []
        for line in self.lines:
            is_there = (not line.added or line.added in applied) and line.removed not in applied
            if is_there and (not line.is_withdrawn() or line.added in keeping):
                lines.append(line)
        return lines

    def applied_in(self, texts: Sequence[bytes]) -> tuple[set[Change], list[Line]] | None:
        """The steps that lead to a text, if that is each owner's up to some point; and its lines.

        The sum of a text's hashed lines changes by a known amount with each step, so that most
        guesses are ruled out by an addition.
        """
        by_owner: dict[str, list[Change]] = {}
        for step in self.steps():
            by_owner.setdefault(owner_of(step), []).append(step)
        wanted = sum(map(hash, texts)) - sum(
            hash(each.text) for each in self.lines if not each.added
        )
        for with_withdrawn in (False, True):
            weights: Counter[Change | None] = Counter()
            for line in self.lines:
                if with_withdrawn or not line.is_withdrawn():
                    weights[line.added] += hash(line.text)
                    weights[line.removed] -= hash(line.text)
            choices = [prefixes(steps, weights) for steps in by_owner.values()]
            for guess in itertools.islice(itertools.product(*choices), COMMIT_GUESSES):
                if sum(weight for weight, _ in guess) != wanted:
                    continue
                applied = set(flatten(steps for _, steps in guess))
                lines = self.after(applied, applied if with_withdrawn else ())
                if [line.text for line in lines] == texts:
                    return applied, lines
        return None

    def rebase(self, head: Sequence[bytes], unseen: Change) -> None:
        """Take `head` for what is committed. Differences that no step explains go to `unseen`."""
        self.lines = [line for line in self.lines if not line.void]
        if [line.text for line in self.lines if not line.added] == head:
            return
        found = self.applied_in(head)
        if not found:
            self.rebase_by_difference(head, unseen)
            return
        applied, lines = found
        in_head = set(lines)
        self.lines = [
            each
            for each in self.lines
            if each in in_head
            or (each.added and each.added not in applied and each.removed not in applied)
        ]
        for line in lines:
            line.added = None

    def rebase_by_difference(self, head: Sequence[bytes], unseen: Change) -> None:
        places = self.places()
        woven: list[Line] = []
        done = 0
        for hunk in hunks_between(self.texts, head):
            start = places[hunk.old.start - 1] + 1
            gap = self.lines[start : places[hunk.old.stop]]
            woven += as_committed(self.lines[done:start]) + rebased(gap, head[hunk.new], unseen)
            done = places[hunk.old.stop]
        self.lines = woven + as_committed(self.lines[done:])

    def stakeholders(self, lines: Iterable[Line]) -> list[Change]:
        """The steps whose work some lines are, with those whose lines they built on."""
        steps = [
            line.added or line.removed for line in lines if bool(line.added) != bool(line.removed)
        ]
        found = dict.fromkeys(step for step in steps if step and step is not NOBODY)
        gone = [(line.added, line.removed) for line in self.lines if line.added and line.removed]
        for added, removed in sorted(gone, key=lambda steps: -steps[1].latest):
            if removed in found and not brings_back(removed):
                found[added] = None
        return list(found)


def prefixes(
    steps: Sequence[Change], weights: Mapping[Change | None, int]
) -> list[tuple[int, Sequence[Change]]]:
    """Each beginning of some steps, with the sum of its weights."""
    sums = itertools.accumulate((weights[step] for step in steps), initial=0)
    return [(total, steps[:length]) for length, total in enumerate(sums)]


def as_committed(lines: Iterable[Line]) -> list[Line]:
    return [replace(line, added=None) for line in lines if not line.removed]


def rebased(gap: Sequence[Line], texts: Sequence[bytes], unseen: Change) -> list[Line]:
    """A stretch in which the commit has `texts`, and the file has other lines."""
    standing = [replace(line, added=line.added or unseen) for line in gap if not line.removed]
    if standing:  # they are what replaced the commit's lines
        unseen = standing[0].added or unseen
    removers = {line.text: line.removed for line in gap if line.removed}
    woven = [Line(text=text, removed=removers.get(text, unseen)) for text in texts]
    builders = {line.added for line in standing}
    built_on = [line for line in gap if line.added and line.removed in builders]
    return woven + [line for line in built_on if line.text not in texts] + standing


def bridged(
    steps: Sequence[Change], content: Callable[[Sequence[Sighting]], bytes | None]
) -> Iterator[tuple[Change, bytes]]:
    """Each step with the bytes that it left. Where those are missing, the next takes it in."""
    skipped: list[Change] = []
    for step in steps:
        data = content(step.after)
        if data is None:
            skipped.append(step)
            continue
        own = [each for each in skipped if not is_from_git(each)]
        if all(each.agents == step.agents for each in own):
            yield step, data
        else:
            suspects = unique(flatten(each.suspects for each in [*own, step]))
            yield (
                replace(
                    step, suspects=suspects, sure=False, cosmetic=False, how="", is_bridge=True
                ),
                data,
            )
        skipped = []


def weave_of(past: FileHistory, whole: bool = False) -> LineHistory | None:
    """A file's uncommitted steps replayed, or all of them. None if its bytes are too many."""

    def content(run: Sequence[Sighting]) -> bytes | None:
        data = past.content(run)
        return past.base.data if data is None and past.is_clean(run) else data

    steps = past.pending()
    if whole or any(map(brings_back, steps)):
        steps = past.thread()
    if not steps or content(steps[-1].after) is None:
        return None
    weave = LineHistory(lines_of(content(steps[0].before) or b""))
    is_clean = past.is_clean(steps[0].before)
    for step, data in bridged(steps, content):
        start = past.start_of(step) if is_clean else None
        if start is not None:
            weave.apply(UNSEEN_COMMIT, lines_of(start))
            weave.commit()
        if past.origins.get(step):
            weave.rename(step)
        is_clean = past.is_clean(step.after)
        is_unseen = is_clean and not step.agents and not any(map(is_kept, step.after))
        weave.apply(UNSEEN_COMMIT if is_unseen else step, lines_of(data))
        if is_clean:
            weave.commit()
    weave.rebase(lines_of(past.base.data), NOBODY)
    return weave


def authors_of(past: FileHistory, among: Container[bytes] | None = None) -> list[Change]:
    """The steps whose uncommitted work a file holds; or only those of some squeezed lines."""
    pending = past.pending()
    weave = None if past.is_plain() else weave_of(past)
    if not weave or any(step.is_bridge for step in weave.steps()):
        return pending
    lines = [line for line in weave.lines if among is None or squeezed(line.text) in among]
    return weave.stakeholders(lines)


# ---- Losses --------------------------------------------------------------------------------------
# Steps after which uncommitted lines are in no file, commit or stash.

OVERWRITERS = (">", "cp", "dd", "install", "ln", "mv", "rsync", "tee")
ONE_CHANGE = 0.4  # seconds between the files of one loss, where no call ties them together
RESEMBLANCE = 0.6  # of a line to the one that replaces it, above which it has only been edited
LOGGED_BLOB = r":\d+ \d+ \w+ (\w+) ([AMT])\0([^\0]*)\0"
OUTPUT_FILE = r"(?i)\.(?:log|out|pid|tmp)(?:\.\d+)?$|/(?:logs?|te?mp|build|dist|out|coverage)/"


def is_output_file(path: str, root: str) -> bool:
    return bool(re.search(OUTPUT_FILE, path.removeprefix(root)))


class FileLoss(Record):
    """One file's part in a loss."""

    past: FileHistory  # before it
    step: Change
    copy: Sighting  # the last version that was kept before it, with its bytes
    left: bytes  # what that is to be compared with, to tell the work that was lost
    lines: Counter[bytes]  # squeezed; those that are nowhere now
    is_undone: bool = False  # Archie replaced it on request, and has not put it back
    is_gone: bool = False  # there is no copy, so `copy` has no bytes

    @property
    def path(self) -> str:
        return self.step.path

    @property
    def id(self) -> str:
        return "l-" + digest_of(f"{self.path} {self.copy.version} {self.step.before[0].at}", 8)

    def authors(self) -> list[Change]:
        return authors_of(self.past, self.lines) or self.past.pending()

    def discount(self, other: bytes) -> None:
        """The lines that another version of the file has are not lost."""
        self.lines &= substance(self.copy.data) - substance(other)

    def is_empty_and_gone(self) -> bool:
        return not self.is_gone and not self.copy.data.strip() and not os.path.lexists(self.path)


class Loss(Record):
    file_losses: list[FileLoss]  # oldest first, and also those that have come back

    @property
    def step(self) -> Change:
        return self.file_losses[0].step

    def standing(self) -> list[FileLoss]:
        """The files that are still lost. An empty one is, only along with others."""
        if not any(each.lines or each.is_undone for each in self.file_losses):
            return []
        return [
            each
            for each in self.file_losses
            if each.lines or each.is_undone or each.is_empty_and_gone()
        ]

    def gone(self) -> list[FileLoss]:
        """The files that went without a copy."""
        return [each for each in self.file_losses if each.is_gone]

    def stands(self) -> bool:
        return bool(self.standing()) or any(is_never_kept(each.copy) for each in self.gone())

    def open(self) -> list[FileLoss]:
        return self.standing() + self.gone() if self.stands() else []


def squeezed_lines(data: bytes) -> list[bytes]:
    return list(filter(None, map(squeezed, lines_of(data))))


def substance(data: bytes) -> Counter[bytes]:
    """A text's lines, whatever their order and spacing."""
    return Counter(squeezed_lines(data))


def doers_of(step: Change) -> Sequence[object]:
    return step.agents or step.builders


def is_only_an_edit(past: FileHistory, step: Change) -> bool:
    """Whether a step is known to have changed the file on purpose. `past` is what came before."""
    is_whole = any(seen.whole for seen in step.after)
    pending = past.pending()
    # Output that its own commands made, and one of them makes anew or clears away
    is_own_output = bool(doers_of(step)) and all(
        doers_of(each) == doers_of(step) and each.evidence != "edit" for each in pending
    )
    if step.after[0].gone:
        is_cleared = is_own_output and is_output_file(step.path, checkout_of(step.path).root)
        return is_cleared or any(seen.twin for seen in step.after)
    readings = [seen for seen in step.before if seen.role in (*READS, "edit") and not seen.glimpse]
    knowers = [(seen.session, seen.agent) for seen in readings]
    knew = any(actor in knowers for actor in step.agents)
    if step.evidence == "edit":
        return knew or not is_whole
    if step.how in EDITORS or (step.cosmetic and step.how != "formatter"):
        return True
    if past.is_clean(step.after) or brings_back(step):
        return False
    return is_own_output or (knew and step.how in OVERWRITERS)


def resembles(old: Sequence[bytes], new: Sequence[bytes]) -> bool:
    from difflib import SequenceMatcher

    pairs = list(zip(old, new))[:5] if len(old) == len(new) else [(b"".join(old), b"".join(new))]
    ratios = [SequenceMatcher(None, a[:300], b[:300], autojunk=False).ratio() for a, b in pairs]
    return sum(ratios) >= RESEMBLANCE * len(ratios)


def edited_lines(file_loss: FileLoss) -> Counter[bytes]:
    """Nobody knows what a script or a person had read. For them, a line that gives way to a new
    one like it has only been edited; and so has whatever a person changes by hand."""
    past = file_loss.past
    old = squeezed_lines(file_loss.copy.data)
    new = squeezed_lines(file_loss.left)
    is_by_hand = not file_loss.step.agents and not set(old).isdisjoint(new)
    if is_by_hand and not any(each.agents for each in past.pending()):
        return Counter(old)
    earlier = [past.content(each.before) or b"" for each in past.pending()[-5:]]
    familiar = set(flatten(map(squeezed_lines, [past.base.data, *earlier])))
    edited: Counter[bytes] = Counter()
    for hunk in hunks_between(old, new):
        novel = [line for line in new[hunk.new] if line not in familiar]
        matters = novel and file_loss.lines.keys() & old[hunk.old]
        is_retyped = is_by_hand and novel == new[hunk.new]
        if matters and (is_retyped or resembles(old[hunk.old], novel)):
            edited.update(old[hunk.old])
    return edited


def undoing_at(past: FileHistory, index: int) -> FileLoss | None:
    """What `undo` or `restore --version` replaced counts as lost, even if that was no line."""
    step, *later = past.steps[index:]
    was = step.before[-1]
    copy = was if was.gone else copy_among(step.before)
    if not copy or not step.after[0].whole:
        return None
    left = past.content(step.after) or b""
    file_loss = FileLoss(past=past.before(index), step=step, copy=copy, left=left, lines=Counter())
    restorings = filter(None, map(restoring_sighting, later))
    is_restored = not all(seen.whole for seen in restorings)
    if not is_restored and not any(each.after[0].same(was) for each in later):
        file_loss.lines = substance(copy.data) - substance(left)
        file_loss.is_undone = True
    return file_loss


def gone_at(past: FileHistory, index: int) -> FileLoss | None:
    """A file of which there is no copy was deleted, emptied or reverted, and is not back."""
    step, *later = past.steps[index:]
    left = step.after[0]
    is_emptied = left.gone or left.has_data() and not left.size or past.is_clean(step.after)
    if not is_emptied or any(each.after[0].size for each in later):
        return None
    was = step.before[-1]
    if not is_never_kept(was) and ignored_files(checkout_of(step.path), [step.path]):
        return None
    before = past.before(index)
    return FileLoss(past=before, step=step, copy=was, left=b"", lines=Counter(), is_gone=True)


def file_loss_at(past: FileHistory, index: int) -> FileLoss | None:
    """What one step threw away, less what has come back to the file since."""
    step = past.steps[index]
    if restoring_sighting(step):
        return undoing_at(past, index)
    takes_all = any(seen.whole or seen.gone for seen in step.after)
    is_partial_edit = step.evidence == "edit" and not takes_all
    if is_partial_edit or step.before[0].gone or past.is_clean(step.before):
        return None
    before = past.before(index)
    copies = (copy_among(each.after) for each in reversed(before.pending()))
    if is_only_an_edit(before, step):
        return None
    copy = None if is_never_kept(step.before[-1]) else first_of(filter(None, copies))
    if not copy:
        return gone_at(past, index)
    if step.how == "formatter":  # it only came soon after an edit
        step = replace(step, evidence="none", suspects=(), agents=(), how="", cosmetic=False)

    is_total = step.after[0].gone or past.is_clean(step.after)
    later = (past.content(each.after) for each in past.steps[index:])
    left = next(later)
    if left is None:
        left = past.base.data if is_total else first_of(filter(None, later)) or b""
    file_loss = FileLoss(past=before, step=step, copy=copy, left=left, lines=substance(copy.data))
    file_loss.discount(left)
    file_loss.discount(past.base.data)
    is_blunt = step.evidence in ("edit", "command") and step.how != "mv"
    if file_loss.lines and not (is_total or is_blunt or brings_back(step)):
        file_loss.lines -= edited_lines(file_loss)
    if not file_loss.lines and not is_total:
        return None
    for data in filter(None, itertools.takewhile(lambda _: file_loss.lines, later)):
        file_loss.discount(data)
    return file_loss


def former_heads(repository: str, since: float) -> Iterator[tuple[str, float]]:
    """The last few commits that HEAD has been at since a time, and when it left each."""
    reflog = git(repository, "log", "-g", "-8", "--date=unix", "--format=%H %gd", check=False)
    left_at = time.time()
    for commit, came_at in re.findall(r"(\w+) .*\{(\d+)\}", reflog):
        if left_at >= since:
            yield commit, left_at
        left_at = int(came_at)


def recent_blobs(repository: str, since: float) -> Iterator[tuple[str, str, str, float]]:
    """What commits and stashes have taken in: each blob, git's letter, its file and its time."""
    flags = "--all --reflog -200 -m -z --root --raw --no-abbrev --no-renames --format=%x01%ct"
    listed = git(repository, "log", *flags.split(), f"--since={iso(since)}", check=False)
    for second, entry in re.findall(r"\x01(\d+)([^\x01]*)", listed):
        for blob, letter, name in re.findall(LOGGED_BLOB, entry):
            yield blob, letter, name, int(second) + 1


class SurvivingLines:
    """The commits, stashes and other files in which the lines of some setbacks may still be."""

    def __init__(self, archive: HistoryLoader, file_losses: Sequence[FileLoss]) -> None:
        self.archive = archive
        self.versions: dict[str, list[tuple[float, bytes]]] = {}  # each with when git last had it
        self.added: set[frozenset[bytes]] = set()  # the lines of other files that git has taken in
        self.contents: dict[str, frozenset[bytes]] = {}
        since = min(each.step.before[0].at for each in file_losses) - 1
        self.ask_git({archive.checkout.relative(each.path) for each in file_losses}, since)

    def ask_git(self, names: set[str], since: float) -> None:
        repository = self.archive.repository
        logged = list(recent_blobs(repository, since))
        wanted = [(blob, name, at) for blob, _, name, at in logged if name in names]
        for commit, at in former_heads(repository, since):
            wanted += [(f"{commit}:{name}", name, at) for name in names if "\n" not in name]
        contents = git_objects(repository, [spec for spec, _, _ in wanted])
        for (_, name, at), data in zip(wanted, contents):
            self.versions.setdefault(name, []).append((at, data or b""))
        others = [blob for blob, letter, name, _ in logged if letter == "A" and name not in names]
        for data in git_objects(repository, others[:200]):
            self.added.add(frozenset(squeezed_lines(data or b"")))

    @functools.cached_property
    def files(self) -> dict[str, os.stat_result]:
        _, dirty = dirty_files(self.archive.repository)
        found = {}
        for name in dirty:
            path = os.path.join(self.archive.repository, name)
            with contextlib.suppress(OSError):
                found[path] = os.stat(path)
        return found

    def lines_in(self, path: str) -> frozenset[bytes]:
        if path not in self.contents:
            seen = sight(path, KEEP_LIMIT)
            self.contents[path] = frozenset(squeezed_lines(seen.data if seen else b""))
        return self.contents[path]

    def has_a_copy(self, file_loss: FileLoss) -> bool:
        step = file_loss.step
        size = len(file_loss.copy.data)
        twins = [path for path, found in self.files.items() if found.st_size == size]
        for session in step.suspects:  # it may have been moved out of git's sight
            writes = writes_of(self.archive.db, session, step.earliest)
            twins += [path for at, path in writes if abs(at - step.after[0].at) < 1]
        lines = frozenset(squeezed_lines(file_loss.copy.data))
        return lines in self.added or lines in map(self.lines_in, twins[:200])

    def has_moved(self, file_loss: FileLoss) -> bool:
        """Whether its lines are in the files that changed along with it."""
        began = file_loss.step.call or file_loss.step.latest - ONE_CHANGE
        ended = file_loss.step.latest + ONE_CHANGE
        along = [path for path, found in self.files.items() if began <= found.st_ctime <= ended]
        moved = flatten(self.lines_in(path) for path in along[:50] if path != file_loss.path)
        return set(moved).issuperset(file_loss.lines)

    def account_for(self, file_loss: FileLoss) -> None:
        """Take what is held elsewhere out of a setback."""
        step = file_loss.step
        if file_loss.is_gone:
            name = self.archive.checkout.relative(file_loss.path)
            is_in_git = any(
                at >= step.before[0].at - 1 and file_loss.copy.size == len(data)
                for at, data in self.versions.get(name, [])
            )
            is_moved = any(
                each.st_size == file_loss.copy.size and each.st_ctime >= step.before[-1].at
                for each in self.files.values()
            )
            file_loss.is_gone = not is_in_git and not is_moved
            return
        found = self.versions.get(self.archive.checkout.relative(file_loss.path), [])
        held = [data for at, data in found if at >= step.before[0].at - 1]
        for data in held:
            file_loss.discount(data)
        if file_loss.lines and (self.has_a_copy(file_loss) or self.has_moved(file_loss)):
            file_loss.lines = Counter()
        if not step.after[0].gone and file_loss.past.is_clean(step.after):
            # HEAD may have moved too. The work is what set the file apart from the nearest commit.
            nearness = functools.partial(distance, file_loss.copy.data)
            file_loss.left = min([file_loss.left, *filter(None, held)], key=nearness)


def distance(a: bytes, b: bytes) -> int:
    """The number of lines that only one of two texts has."""
    difference = substance(a)
    difference.subtract(substance(b))
    return sum(map(abs, difference.values()))


def file_losss_in(archive: HistoryLoader, paths: Mapping[str, float]) -> list[FileLoss]:
    """What has been thrown away in some files, each since a time."""
    file_losses: list[FileLoss] = []
    names = list(paths)
    for start in range(0, len(names), 200):
        for past in archive.pasts(names[start : start + 200], whole=True):
            since = paths[past.now.path]
            recent = [index for index, step in enumerate(past.steps) if step.after[0].at >= since]
            file_losses += filter(None, (file_loss_at(past, index) for index in recent))
    suspect = [each for each in file_losses if each.is_gone or (each.lines and not each.is_undone)]
    if suspect:
        elsewhere = SurvivingLines(archive, suspect)
        for file_loss in suspect:
            elsewhere.account_for(file_loss)
    return file_losses


def grouped(file_losses: Iterable[FileLoss]) -> list[Loss]:
    """The losses, newest first."""
    losses: list[Loss] = []
    latest: dict[tuple[object, ...], Loss] = {}
    for file_loss in sorted(file_losses, key=lambda each: (each.step.latest, each.path)):
        step = file_loss.step
        cause = (*step.suspects, step.call)
        loss = latest.get(cause)
        if not loss or (
            not step.call and step.latest > loss.file_losses[-1].step.latest + ONE_CHANGE
        ):
            loss = latest[cause] = Loss(file_losses=[])
            losses.append(loss)
        loss.file_losses.append(file_loss)
    return losses[::-1]


def files_with_copies(folder: str) -> list[str]:
    top = copies_of(folder)
    return [folder + place.removeprefix(top) for place, _, names in os.walk(top) if names]


def root_of(path: str, roots: Iterable[str]) -> str:
    """The innermost of some checkouts that holds a path."""
    return max((root for root in roots if within(path, root)), key=len, default="")


def in_git(checkout: Checkout) -> Checkout:
    if not checkout.git_dir:
        raise ArchieError(f"{checkout.root} is not in a git repository; run this in one")
    return checkout


def losses_among(db: Store, checkout: Checkout, paths: Mapping[str, float]) -> list[Loss]:
    """The losses in some files of a project, each since a time."""
    roots = watched_checkouts(checkout.project())
    file_losses = []
    for root in roots:
        own = {path: since for path, since in paths.items() if root_of(path, roots) == root}
        file_losses += file_losss_in(
            HistoryLoader(db, root, root if is_there(root) else checkout.root), own
        )
    return grouped(file_losses)


def losses_of(db: Store, checkout: Checkout) -> list[Loss]:
    """All of a project's losses, and the steps that would be if their lines were not elsewhere."""
    paths = flatten(
        changed_under(db, root) for root in watched_checkouts(in_git(checkout).project())
    )
    return losses_among(db, checkout, dict.fromkeys(paths, time.time() - KEEP_DAYS * 86400))


class LostFile(TypedDict):
    path: str
    lines: int
    authors: list[str]  # sessions, and "outside"


class LossRow(TypedDict):
    id: str
    at: str
    by: Culprit
    sessions: list[str]
    how: str
    evidence: Evidence
    files: list[LostFile]
    gone: list[str]  # files that went with it, and of which there is no copy


class LostReport(TypedDict):
    lost: list[LossRow]
    names: dict[str, str]


def sessions_behind(steps: Iterable[Change]) -> list[str]:
    return unique(flatten(step.suspects or [OUTSIDE] for step in steps))


def loss_row(loss: Loss, checkout: Checkout) -> LossRow:
    files: list[LostFile] = [
        {
            "path": checkout.relative(each.path),
            "lines": sum(each.lines.values()),
            "authors": sessions_behind(each.authors()),
        }
        for each in loss.standing()
    ]
    return {
        "id": loss.file_losses[0].id,
        "at": iso(loss.step.latest),
        "by": loss.step.by(""),
        "sessions": list(loss.step.suspects),
        "how": loss.step.how,
        "evidence": loss.step.evidence,
        "files": sorted(files, key=lambda file: file["path"]),
        "gone": sorted(checkout.relative(each.path) for each in loss.gone()),
    }


def names_for(db: Store, sessions: Iterable[str]) -> dict[str, str]:
    return {each: label(db, each) for each in unique(sessions) if each != OUTSIDE}


def lost(db: Store, checkout: Checkout) -> LostReport:
    rows = [loss_row(loss, checkout) for loss in losses_of(db, checkout) if loss.stands()]
    files = flatten(row["files"] for row in rows)
    sessions = flatten([*(row["sessions"] for row in rows), *(file["authors"] for file in files)])
    return {"lost": rows, "names": names_for(db, sessions)}


def format_doer(by: Culprit, sessions: Sequence[str], evidence: Evidence, how: str = "") -> str:
    """Who took a step, given the names of its suspects."""
    if by == "outside":
        return "by no known agent"
    who = " or ".join(sessions)
    means = {"": "", ">": ", with a shell redirect"}.get(
        how, f", with `{how.replace(', ', '` and `')}`"
    )
    if by == "ambiguous":
        return f"by {who}, or by no known agent"
    return f"probably by {who}{means}" if evidence == "timing" else f"by {who}{means}"


def short_names(sessions: Iterable[str], names: Mapping[str, str]) -> list[str]:
    return [names[each].split()[0] if each in names else "no known agent" for each in sessions]


def format_files(names: Sequence[str]) -> str:
    return some([one_line(name) for name in names], 10)


def format_gone(names: Sequence[str]) -> str:
    return f"Gone for good, as no copy was kept: {format_files(names)}." if names else ""


def format_lost(report: LostReport) -> str:
    names = report["names"]

    def cells(file: LostFile) -> list[str]:
        authors = " and ".join(short_names(file["authors"], names))
        return [one_line(file["path"]), count(file["lines"], "line"), f"written by {authors}"]

    if not report["lost"]:
        return "Nothing is known to be lost in this project."
    lines = []
    for row in report["lost"][:20]:
        doer = format_doer(
            row["by"], short_names(row["sessions"], names), row["evidence"], row["how"]
        )
        lines.append(f"{paint(row['id'], 'heading')}  {ago(row['at'])}, {doer}")
        lines += capped(table([cells(file) for file in row["files"]], "  ").splitlines(), 10)
        if row["gone"]:
            lines.append(f"  {format_gone(row['gone'])}")
    if len(report["lost"]) > 20:
        lines.append(f"and {len(report['lost']) - 20} older ones")
    legend = [paint(name, "faint") for name in names.values()]
    return "\n".join([*lines, *legend, "To get one back, restore it by its id."])


# ---- Writing files -------------------------------------------------------------------------------
# The one way in which Archie changes someone's files: all together, or not at all.

FILE_TYPE = 0o170000  # the bits of a mode that tell a file from a folder or a link


def room_for_copies() -> float:
    return megabytes_in(os.environ.get("ARCHIE_KEEP_MB", ""))


def own_keeper() -> CopyKeeper:
    """For a command that was asked to change files. It keeps what it replaces in any case."""
    return CopyKeeper(max(room_for_copies(), KEEP_MB))


def bytes_of(seen: Sighting | None) -> bytes | None:
    return seen.data if seen and not seen.gone else None


class FileWrite(Record):
    """What one path holds, and what it is to hold."""

    was: Sighting  # with its bytes
    data: bytes | None  # None for no file
    permissions: int = 0

    @property
    def path(self) -> str:
        return self.was.path

    def is_in_place(self) -> bool:
        """Whether the file stays the same file, which keeps its owner and its hard links."""
        becomes_a_file = self.data is not None and not self.data.startswith(LINK)
        return becomes_a_file and stat.S_ISREG(self.was.mode)

    def growth(self) -> int:
        return len(self.data or b"") - self.was.size

    def state(self) -> str:
        """What the path holds now, in words."""
        now = sight_entry(self.path) or Sighting()
        if now.same(self.was):
            return "as it was"
        return "as planned" if bytes_of(now) == self.data else "damaged"


def changes_anything(write: FileWrite) -> bool:
    has_new_mode = write.is_in_place() and write.permissions != stat.S_IMODE(write.was.mode)
    return has_new_mode or write.data != bytes_of(write.was)


def entries_under(folder: str) -> list[str]:
    """All that a folder holds, and then itself. Each folder comes after what is in it."""
    found = []
    for place, folders, names in os.walk(folder, topdown=False):
        found += [os.path.join(place, name) for name in names + folders]
    return [*found, folder]


def obstacle_to(write: FileWrite, removed: Container[str], checkout: Checkout) -> str:
    """What stands in a write's way, once some files have been removed."""
    for folder in folders_above(write.path):
        name = one_line(checkout.relative(folder))
        if folder in removed:
            return ""
        if os.path.islink(folder):
            return f"{name} is a link now{format_link_target(folder, checkout)}"
        if os.path.lexists(folder) and not is_folder(folder):
            return f"{name} is a file now"
    for path in entries_under(write.path) if is_folder(write.path) else ():
        if path not in removed and not is_folder(path):
            return f"a folder is in its place, and holds {one_line(checkout.relative(path))}"
    return ""


def format_link_target(link: str, checkout: Checkout) -> str:
    return "" if within(real_path(link), checkout.root) else ", which leads out of the checkout"


def obstacles_to(writes: Sequence[FileWrite], checkout: Checkout) -> dict[str, str]:
    """Why some of a plan cannot be carried out, by path."""
    removed = {write.path for write in writes if write.data is None}
    wanted = [write for write in writes if write.data is not None]
    reasons = {write.path: obstacle_to(write, removed, checkout) for write in wanted}
    return {path: reason for path, reason in reasons.items() if reason}


def overwrite(path: str, data: bytes, permissions: int) -> None:
    """Change a file in place. It is cut to length last, so a full disk takes nothing from it."""
    had = stat.S_IMODE(os.lstat(path).st_mode)
    if not had & stat.S_IWUSR:
        os.chmod(path, had | stat.S_IWUSR)
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        file.write(data)
        file.truncate()
    if stat.S_IMODE(os.lstat(path).st_mode) != permissions:  # only its owner may do this
        os.chmod(path, permissions)


class FileTransaction:
    """Carries out some writes, and knows how to take each of its actions back."""

    def __init__(self, writes: Sequence[FileWrite], folder_modes: Mapping[str, int]) -> None:
        self.writes = writes
        self.folder_modes = folder_modes  # of those that it has to make
        self.reversals: list[Callable[[], object]] = []
        self.set_aside: list[str] = []  # files that are deleted once all has gone well
        self.made_folders: list[str] = []
        self.current = ""  # the path that is being worked on

    def run(self) -> None:
        wanted = [write for write in self.writes if write.data is not None]
        in_the_way = [write.path for write in wanted if stat.S_ISDIR(write.was.mode)]
        for write in self.writes:
            if not write.was.gone and not write.is_in_place():
                self.check_unchanged(write)
                self.remove_file(write.path, root_of(write.path, in_the_way) or write.path)
        for folder in flatten(map(entries_under, in_the_way)):
            self.remove_folder(folder)
        # What grows comes first, so that no file needs its space back if the disk fills.
        for write in sorted(wanted, key=FileWrite.growth, reverse=True):
            if write.is_in_place():
                self.check_unchanged(write)
                self.change_file(write)
            else:
                self.make_file(write)

    def check_unchanged(self, write: FileWrite) -> None:
        self.current = write.path
        if write.state() != "as it was":
            raise RefusalError("it is changing")

    def remove_file(self, path: str, beside: str) -> None:
        aside = draft_in(os.path.dirname(beside))
        os.rename(path, aside)
        self.reversals.append(lambda: os.rename(aside, path))
        self.set_aside.append(aside)

    def remove_folder(self, folder: str) -> None:
        self.current = folder
        permissions = stat.S_IMODE(os.lstat(folder).st_mode)
        os.rmdir(folder)
        self.reversals.append(lambda: os.chmod(folder, permissions))
        self.reversals.append(lambda: os.mkdir(folder))

    def change_file(self, write: FileWrite) -> None:
        was = write.was
        self.reversals.append(lambda: overwrite(was.path, was.data, stat.S_IMODE(was.mode)))
        overwrite(write.path, write.data or b"", write.permissions)

    def make_file(self, write: FileWrite) -> None:
        self.current = path = write.path
        data = write.data or b""
        for folder in folders_above(path):
            if not is_folder(folder):
                self.make_folder(folder)
        if data.startswith(LINK):
            os.symlink(data.removeprefix(LINK), path)
        else:
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        self.reversals.append(lambda: os.unlink(path))
        give_to_folders_owner(path)
        if not data.startswith(LINK):
            overwrite(path, data, write.permissions)

    def make_folder(self, folder: str) -> None:
        os.mkdir(folder)
        self.reversals.append(lambda: os.rmdir(folder))
        self.made_folders.append(folder)
        give_to_folders_owner(folder)
        if folder in self.folder_modes:
            os.chmod(folder, self.folder_modes[folder])

    def roll_back(self) -> None:
        for reverse in reversed(self.reversals):
            with contextlib.suppress(OSError):  # the disk is asked afterwards how far this got
                reverse()

    def finish(self) -> None:
        for aside in self.set_aside:
            with contextlib.suppress(OSError):
                os.unlink(aside)


def give_to_folders_owner(path: str) -> None:
    """What root makes in someone's checkout has to be theirs."""
    if os.geteuid() == 0:
        folder = os.stat(os.path.dirname(path))
        with contextlib.suppress(PermissionError):  # a mounted disk may not let even root
            os.lchown(path, folder.st_uid, folder.st_gid)


def record_sightings(session: str, sightings: Sequence[Sighting], call: str = "") -> None:
    """Put what one of Archie's commands has seen or done into the ledger."""
    for start in range(0, len(sightings), LOOK_SIZE):
        event = Event(id=os.urandom(10).hex(), session=session, kind="look", at=time.time())
        spool(replace(event, call=call, sightings=sightings[start : start + LOOK_SIZE]))
    for seen in sightings:
        checkout = checkout_of(os.path.dirname(seen.path))
        if checkout.git_dir:
            with contextlib.suppress(OSError):  # the next snapshot finds most of it by itself
                SnapshotQueue(checkout.root).note([seen])


class FileWriter:
    """Changes files for a session, such that each change is recorded and can be taken back."""

    def __init__(self, db: Store, checkout: Checkout, session: str, keeper: CopyKeeper) -> None:
        self.db = db
        self.checkout = checkout
        self.session = session
        self.keeper = keeper

    def look(self, path: str) -> Sighting:
        """What a path holds, with its bytes. If that is a file, there is a copy of it now."""
        now = sight_entry(path)
        if not now:
            raise RefusalError("something other than a file is in its place")
        if not now.gone and not self.keeper.keep(now) and not is_committed(now):
            raise RefusalError("no copy can be kept of what is there now; move that aside")
        return now

    def permissions_for(self, was: Sighting, executable: bool, like: int = 0) -> int:
        """Those that a file has, or else last had, or else that a file `like` it has."""
        mask = FILE_TYPE | stat.S_IXUSR
        wanted = stat.S_IFREG | (stat.S_IXUSR if executable else 0)
        earlier = latest_with_mode(self.db, was.path, mask, wanted) or Sighting()
        for mode in (was.mode, earlier.mode, like):
            if mode & mask == wanted:
                return stat.S_IMODE(mode)
        plain = was.mode & 0o666 if stat.S_ISREG(was.mode) else 0o666 & ~umask()
        return plain | (plain & 0o444) >> 2 if executable else plain

    def last_seen_as_folder(self, path: str) -> Sighting | None:
        return latest_with_mode(self.db, path, FILE_TYPE, stat.S_IFDIR)

    def write(self, writes: Sequence[FileWrite], is_a_loss: bool) -> None:
        """Carry out a plan that has no obstacles. `is_a_loss` lets `restore` take it back."""
        if not writes:
            return
        for write in writes:
            if write.data is not None:
                new = Sighting(path=write.path, digest=version_of(write.data), data=write.data)
                self.keeper.keep(new)
        folders = unique(flatten(folders_above(write.path) for write in writes))
        known = filter(None, map(self.last_seen_as_folder, folders))
        folder_modes = {seen.path: stat.S_IMODE(seen.mode) for seen in known}
        spare = self.spare_folders(writes, is_a_loss)
        run_to_the_end(
            lambda: self.carry_out(FileTransaction(writes, folder_modes), spare, is_a_loss)
        )
        ingest(self.db, spool_files())

    def spare_folders(self, writes: Sequence[FileWrite], is_a_loss: bool) -> list[str]:
        """The folders that go if they are left empty, innermost first.

        As with git, they are those above a removed file. A restore removes only what Archie made.
        """
        in_use = [os.getcwd(), self.checkout.root, *(each.cwd for each in live_sessions(self.db))]
        removed = [write.path for write in writes if write.data is None]
        spare = []
        for folder in sorted(set(flatten(map(folders_above, removed))), reverse=True):
            seen = self.last_seen_as_folder(folder) or Sighting()
            if folder not in in_use and (is_a_loss or seen.role == "restore"):
                spare.append(folder)
        return [folder for folder in spare if within(folder, self.checkout.root)]

    def carry_out(self, transaction: FileTransaction, spare: Sequence[str], is_a_loss: bool) -> str:
        writes = transaction.writes
        call = repr(time.time())  # what ties its changes together
        folders = list(filter(None, map(sight_entry, spare)))
        try:
            record_sightings(self.session, [*folders, *(write.was for write in writes)], call)
            transaction.run()
            paths = unique([*(write.path for write in writes), *transaction.made_folders])
            found = filter(None, map(sight_dated, paths))
            left = [replace(seen, role="restore", whole=is_a_loss) for seen in found]
            record_sightings(self.session, left, call)
        except FAILURES as error:
            transaction.roll_back()
            raise ArchieError(self.format_failure(transaction, error)) from None
        transaction.finish()
        for folder in spare:
            with contextlib.suppress(OSError):
                os.rmdir(folder)
        return ""

    def format_failure(self, transaction: FileTransaction, error: Exception) -> str:
        place = one_line(self.checkout.relative(transaction.current or home()))
        cause = f"{place}: {getattr(error, 'strerror', '') or error}"
        by_state: dict[str, list[str]] = {}
        for write in transaction.writes:
            is_anothers = isinstance(error, RefusalError) and write.path == transaction.current
            state = "as it was" if is_anothers else write.state()
            by_state.setdefault(state, []).append(one_line(self.checkout.relative(write.path)))
        if list(by_state) == ["as it was"]:
            return f"{cause}; nothing was changed, so try again once that is over"
        states = [f"{state}: {some(names, 20)}" for state, names in sorted(by_state.items())]
        remedy = "`versions` lists what is kept of each"
        return f"{cause}, and not all could be put back. Files {'; '.join(states)}. {remedy}"


def is_committed(now: Sighting) -> bool:
    checkout = checkout_of(os.path.dirname(now.path))
    name = checkout.relative(now.path)
    in_head = committed(checkout.root, "HEAD", [name], 0) if checkout.git_dir else {}
    return now.same(in_head.get(name, Sighting()))


# ---- Putting back --------------------------------------------------------------------------------
# How lost bytes and the file as it is now make one.


class FileToRestore(Record):
    """Bytes to put back. With a `base`, only what sets them apart from that."""

    path: str
    copy: Sighting  # with its bytes
    base: bytes | None = None
    left: Sighting | None = None  # as the loss left the file
    committed: bytes = b""
    is_gone: bool = False  # there is nothing to put back


class RestoreReport(TypedDict):
    restored: list[str]
    conflicts: list[str]
    reasons: dict[str, str]  # for each conflict
    removed: NotRequired[dict[str, int]]  # lines that the loss had brought, and that are out again
    gone: NotRequired[list[str]]
    texts: NotRequired[dict[str, str]]


def restored_permissions(writer: FileWriter, wanted: FileToRestore, now: Sighting) -> int:
    """A file gets the mode that it had, unless it has been given another since it was lost."""
    copy = wanted.copy
    left = wanted.left
    if not now.gone and left and left.mode and now.mode != left.mode:
        return writer.permissions_for(now, now.executable)
    if stat.S_ISREG(copy.mode) and (now.gone or left):
        return stat.S_IMODE(copy.mode)
    return writer.permissions_for(now, copy.executable)


def write_for(writer: FileWriter, wanted: FileToRestore, earlier: FileWrite | None) -> FileWrite:
    """How one file is restored, on top of what is planned for it already."""
    copy = wanted.copy
    now = earlier.was if earlier else writer.look(wanted.path)
    current = earlier.data if earlier else bytes_of(now)
    is_archies = wanted.left and wanted.left.role == "restore"
    if stat.S_ISLNK(now.mode) and not is_archies and not copy.data.startswith(LINK):
        target = format_link_target(now.path, writer.checkout)
        raise RefusalError(f"a link is in its place{target}")
    data: bytes | None = copy.data
    if wanted.base is not None and current is not None:
        data = three_way(wanted.base, current, copy.data)
    if data is None or (copy.gone and data):
        raise RefusalError("it has changed in the same lines since")
    permissions = restored_permissions(writer, wanted, now)
    return FileWrite(was=now, data=None if copy.gone else data, permissions=permissions)


def put_back(writer: FileWriter, to_restore: Sequence[FileToRestore]) -> RestoreReport:
    checkout = writer.checkout
    writes: dict[str, FileWrite] = {}
    reasons = {}
    for wanted in to_restore:
        try:
            writes[wanted.path] = write_for(writer, wanted, writes.get(wanted.path))
        except RefusalError as error:
            reasons[wanted.path] = str(error)
    obstacles = obstacles_to(list(writes.values()), checkout)
    reasons.update(obstacles)
    plan = [write for path, write in writes.items() if path not in obstacles]
    replaces_a_version = to_restore[0].base is None and not all(write.was.gone for write in plan)
    writer.write(list(filter(changes_anything, plan)), is_a_loss=replaces_a_version)

    report: RestoreReport = {
        "restored": sorted(checkout.relative(write.path) for write in plan),
        "conflicts": sorted(map(checkout.relative, reasons)),
        "reasons": {checkout.relative(path): reasons[path] for path in reasons},
    }
    in_head = {wanted.path: substance(wanted.committed) for wanted in to_restore}
    for write in plan if not replaces_a_version else ():
        taken_out = substance(write.was.data) - substance(write.data or b"") - in_head[write.path]
        if taken_out:
            name = checkout.relative(write.path)
            report.setdefault("removed", {})[name] = sum(taken_out.values())
    return report


# ---- Restoring -----------------------------------------------------------------------------------
# Which loss or version is meant.


class VersionRow(TypedDict):
    id: str
    at: str
    by: Culprit
    sessions: list[str]
    evidence: Evidence
    size: int


class VersionsReport(TypedDict):
    versions: list[VersionRow]
    names: dict[str, str]
    forgotten: NotRequired[int]


def archie_command(*words: str) -> str:
    """A command line that runs this copy of Archie on this state, from any folder."""
    import shlex

    is_elsewhere = home() != os.path.expanduser("~/.agentworth")
    setting = f"ARCHIE_HOME={shlex.quote(home())} " if is_elsewhere else ""
    return setting + shlex.join([sys.executable, SCRIPT, *words])


def kept_path(checkout: Checkout, given: str) -> str:
    """The file or folder that a person means. It may be gone, so its copies decide."""
    if "\0" in given:
        raise ArchieError(f"{quote(given)} is no path")
    spellings = [checkout.path(given)]
    with contextlib.suppress(FileNotFoundError):
        if within(os.getcwd(), checkout.root):
            spellings.insert(0, os.path.abspath(given))
    paths = [*map(os.path.normpath, spellings), *map(real_path, spellings)]
    is_dots = given.rstrip("/") in (".", "..")
    found = (path for path in paths if is_dots or os.path.isdir(copies_of(path)))
    return first_of(found) or paths[0]


def file_losss_named(losses: Sequence[Loss], checkout: Checkout, name: str) -> list[FileLoss]:
    """What a loss's id, or a path, asks for."""
    is_id = re.fullmatch("l-[0-9a-f]*", name) and not os.path.isdir(copies_of(checkout.path(name)))
    if is_id:
        found = [
            loss for loss in losses if any(each.id.startswith(name) for each in loss.file_losses)
        ]
        several = f"several losses start with {name}"
        none = f"no loss has the id {name}; `lost` lists them"
        return the_one(found, several, lambda loss: loss.file_losses[0].id, lambda: none).open()
    path = kept_path(checkout, name)
    for candidates in [*(loss.open() for loss in losses), *(loss.file_losses for loss in losses)]:
        inside = [each for each in candidates if within(each.path, path)]
        if inside:
            return inside
    cause = f"nothing is known to be lost in {quote(checkout.relative(path))}"
    raise ArchieError(f"{cause}; `versions` lists what is kept of a file")


def latest_file_losss(losses: Sequence[Loss], checkout: Checkout) -> list[FileLoss]:
    """This checkout's share of the latest loss in it. That includes worktrees removed from it."""
    roots = list(filter(is_there, watched_checkouts(checkout.project())))
    for loss in losses:
        inside = [each for each in loss.open() if root_of(each.path, roots) == checkout.root]
        if not all(each.is_gone for each in inside):
            return inside
    return []


def merge_base_of(file_loss: FileLoss) -> bytes:
    """What the lost text is compared with: the file as the loss left it, less the work that the
    loss only brought back. So pre-commit's hidden lines stay when what it dropped is restored."""
    past = file_loss.past
    base = file_loss.left
    for step in reversed(past.steps[-20:] if not restoring_sighting(file_loss.step) else ()):
        shown = past.content(step.before)
        hidden = past.content(step.after)
        if shown is None or hidden is None:
            continue
        brought_nothing = not substance(hidden) - substance(shown) - substance(past.base.data)
        was_a_retreat = distance(hidden, past.base.data) < distance(shown, past.base.data)
        without = three_way(shown, base, hidden) if brought_nothing and was_a_retreat else None
        copy = file_loss.copy.data
        if without is not None and distance(without, copy) < distance(base, copy):
            base = without
    return base


def losses_to_restore(db: Store, checkout: Checkout, names: Sequence[str]) -> list[FileToRestore]:
    losses = losses_of(db, checkout)
    named = flatten(file_losss_named(losses, checkout, name) for name in names)
    file_losses = unique(named) if names else latest_file_losss(losses, checkout)
    file_losses.sort(key=lambda each: each.step.latest, reverse=True)
    return [
        FileToRestore(
            copy=each.copy,
            path=each.path,
            base=merge_base_of(each),
            left=each.step.after[0],
            committed=each.past.base.data,
            is_gone=each.is_gone,
        )
        for each in file_losses
    ]


def version_to_restore(
    db: Store, checkout: Checkout, names: Sequence[str], version: str
) -> FileToRestore:
    if len(names) > 1:
        raise ArchieError("--version takes one file")
    place = kept_path(checkout, names[0]) if names else checkout.root
    found = []
    for path in files_with_copies(place):
        versions = [
            name for name in os.listdir(copies_of(path)) if re.fullmatch("[0-9a-f]{16}", name)
        ]
        found += [Sighting(path=path, digest=each) for each in versions if each.startswith(version)]

    def describe(seen: Sighting) -> str:
        return f"{one_line(checkout.relative(seen.path))} {seen.version}"

    cause = f"no version {quote(version)} is kept of {quote(checkout.relative(place))}"
    none = f"{cause}; `versions` lists them"
    copy = the_one(found, f"several versions start with {quote(version)}", describe, lambda: none)
    data = read_copy(copy)
    if data is None:
        raise ArchieError(f"the copy of version {copy.version} is damaged; try another")
    trail = latest_sightings(db, copy.path, LONG_TRAIL)
    looks = [seen for seen in trail if seen.version == copy.version] or [copy]
    return FileToRestore(path=copy.path, copy=replace(looks[-1], data=data))


def restore(
    db: Store,
    checkout: Checkout,
    session: str,
    names: Sequence[str] = (),
    version: str = "",
    only_print: bool = False,
) -> RestoreReport:
    if version:
        wanted = [version_to_restore(db, checkout, names, version.lower())]
    else:
        wanted = losses_to_restore(db, checkout, names)
    to_restore = [each for each in wanted if not each.is_gone]
    report: RestoreReport = {"restored": [], "conflicts": [], "reasons": {}}
    if only_print:
        report["texts"] = {
            checkout.relative(each.path): shown(each.copy.data) for each in to_restore
        }
    elif to_restore:
        with own_keeper() as keeper:
            report = put_back(FileWriter(db, checkout, session, keeper), to_restore)
    if to_restore != wanted:
        report["gone"] = sorted(checkout.relative(each.path) for each in wanted if each.is_gone)
    return report


def shown(data: bytes) -> str:
    if data.startswith(LINK):
        return f"(a link to {one_line(os.fsdecode(data.removeprefix(LINK)))})"
    if is_binary(data):
        return f"({count(len(data), 'byte')} that are no text)"
    return printable(plain_text(data).decode(errors="replace"))


def format_outcome(report: RestoreReport) -> str:
    def format_file(name: str) -> str:
        removed = report.get("removed", {}).get(name)
        cost = f", taking out {count(removed, 'line')} that the loss had brought" if removed else ""
        return f"Restored {one_line(name)}{cost}"

    lines = capped(list(map(format_file, report["restored"])), 50)
    for name, reason in report["reasons"].items():
        lines.append(f"Left {one_line(name)} alone: {reason}.")
    said = joined("\n", *lines, format_gone(report.get("gone", [])))
    return said or "Nothing is known to be lost there. `lost` lists all of the project's."


def format_restore(report: RestoreReport) -> str:
    texts = report.get("texts", {})
    if len(texts) == 1:
        return "".join(texts.values()).removesuffix("\n")
    if texts:
        return "\n".join(f"==> {one_line(name)} <==\n{text}" for name, text in texts.items())
    advice = "With --print, this command shows the lost text." if report["conflicts"] else ""
    return joined("\n", format_outcome(report), advice)


def versions(db: Store, checkout: Checkout, given: str) -> VersionsReport:
    path = kept_path(checkout, given)
    if os.path.isdir(path):
        raise ArchieError(f"{quote(given)} is a folder; name a file, or add --forget")
    around = checkout_of(os.path.dirname(path))
    pasts = HistoryLoader(db, around.root).pasts([path], whole=True) if around.git_dir else []
    rows: dict[str, VersionRow] = {}
    for step in flatten(past.steps for past in pasts):
        copy = copy_among(step.after)
        if copy:
            rows.pop(copy.version, None)
            rows[copy.version] = {
                "id": copy.version,
                "at": iso(step.latest),
                "by": step.by(""),
                "sessions": list(step.suspects),
                "evidence": step.evidence,
                "size": len(copy.data),
            }
    newest_first = list(rows.values())[::-1]
    sessions = flatten(row["sessions"] for row in newest_first)
    return {"versions": newest_first, "names": names_for(db, sessions)}


def format_versions(report: VersionsReport) -> str:
    def cells(row: VersionRow) -> list[str]:
        who = [report["names"][each] for each in row["sessions"]]
        doer = format_doer(row["by"], who, row["evidence"])
        return [paint(row["id"], "heading"), ago(row["at"]), count(row["size"], "byte"), doer]

    if "forgotten" in report:
        return f"Erased {count(report['forgotten'], 'version')}."
    return table([cells(row) for row in report["versions"]]) or "No version of it is kept."


# ---- Changed lines -------------------------------------------------------------------------------
# What has changed in a file since a session read it.


def archive_around(db: Store, path: str) -> HistoryLoader | None:
    checkout = checkout_of(os.path.dirname(path))
    return HistoryLoader(db, checkout.root) if checkout.git_dir else None


def held_by_git(archive: HistoryLoader, seen: Sighting) -> Iterator[Sighting]:
    """The file in the commits that are likeliest to have a sighted version, cheapest first."""
    yield from archive.bases([seen.path], "HEAD")
    yield from archive.commits([seen.path])[0]
    for commit, _ in former_heads(archive.repository, seen.at):
        yield from archive.bases([seen.path], commit)


def text_once_at(db: Store, run: Sequence[Sighting]) -> bytes | None:
    """The bytes of a run of sightings, from a copy or from git."""
    seen = run[-1]
    copy = None if seen.gone else copy_among(run)
    archive = archive_around(db, seen.path)
    if seen.gone or copy:
        return (copy or seen).data
    if not archive:
        return None
    return first_of(each.data for each in held_by_git(archive, seen) if each.same(seen))


def texts_around(db: Store, changes: Sequence[Change]) -> tuple[bytes, bytes] | None:
    """A file before some changes, and now."""
    old = text_once_at(db, changes[0].before)
    now = changes[-1].after[-1]
    return (old, now.data) if old is not None and (now.gone or now.has_data()) else None


def changed_lines(db: Store, changes: Sequence[Change]) -> str:
    """Where some changes are in a file as it is now, such as "lines 3, 10-12"."""
    texts = None if changes[-1].after[-1].gone else texts_around(db, changes)
    if not texts or any(map(is_binary, texts)):
        return ""
    old, new = map(lines_of, texts)
    spans = []
    for hunk in hunks_between(old, new):
        first = max(min(hunk.new.start + 1, len(new)), 1)
        spans.append(f"{first}-{hunk.new.stop}" if hunk.new.stop > first else str(first))
    noun = "line" if len(spans) == 1 and "-" not in spans[0] else "lines"
    return f"{noun} {some(spans)}" if spans else ""


def unified_diff(name: str, old: bytes, new: bytes) -> str:
    import difflib

    if is_binary(old) or is_binary(new):
        return f"{name} is no text, and differs\n"
    before, after = (
        [f"{line.decode(errors='replace')}\n" for line in lines_of(each)] for each in (old, new)
    )
    return "".join(difflib.unified_diff(before, after, f"a/{name}", f"b/{name}"))


def add_diffs(db: Store, session: Session, report: DriftReport) -> None:
    """Give each row of a drift what has changed since the reading."""
    checkout = Checkout(root=session.root)
    moved = moved_files(db, session.id, support_of(db, session.id).values())
    by_name = {checkout.relative(changes[0].path): changes for changes in moved}
    for row in report["drift"]:
        texts = texts_around(db, by_name[row["path"]]) if row["path"] in by_name else None
        row["diff"] = unified_diff(row["path"], *texts) if texts else None


def format_drift_with_diffs(report: DriftReport) -> str:
    diffs = []
    for row in report["drift"]:
        if "diff" in row:
            missing = f"{one_line(row['path'])}: the version that it read was not kept."
            diffs.append(missing if row["diff"] is None else coloured(row["diff"].rstrip("\n")))
    return paragraphs(format_drift(report), *diffs)


# ---- Blame ---------------------------------------------------------------------------------------


class BlameRow(TypedDict):
    start: int
    end: int
    by: Culprit
    sessions: list[str]
    evidence: Evidence
    at: str
    prompt: str
    committed: bool
    text: list[str]


class BlameReport(TypedDict):
    path: str
    lines: list[BlameRow]
    names: dict[str, str]


def blame_row(db: Store, step: Change, start: int, lines: Sequence[Line]) -> BlameRow:
    is_sure = bool(step.suspects and owner_of(step))
    return {
        "start": start,
        "end": start + len(lines) - 1,
        "by": "session" if is_sure else step.by(""),
        "sessions": list(step.suspects),
        "evidence": step.evidence,
        "at": iso(step.latest),
        "prompt": task_at(db, step.suspects[0], step.latest) if is_sure else "",
        "committed": not lines[0].added,
        "text": [shown(line.text) for line in lines],
    }


def blame_lines(db: Store, checkout: Checkout, given: str) -> BlameReport:
    path = real_path(kept_path(checkout, given))
    archive = archive_around(db, path)
    if not os.path.isfile(path) or not archive:
        raise ArchieError(f"{quote(given)} is no file in a git checkout; name one")
    report: BlameReport = {"path": checkout.relative(path), "lines": [], "names": {}}
    if ignored_files(checkout_of(archive.repository), [path]):
        return report
    weaves = [weave_of(past, whole=True) for past in archive.chronicles([path])]
    lines = flatten(weave.standing() for weave in weaves if weave)
    start = 1
    for (step, _), group in itertools.groupby(lines, lambda line: (line.author, not line.added)):
        run = list(group)
        if step:
            report["lines"].append(blame_row(db, step, start, run))
        start += len(run)
    report["names"] = names_for(db, flatten(row["sessions"] for row in report["lines"]))
    return report


def format_blame(report: BlameReport) -> str:
    if not report["lines"]:
        return f"Archie saw nobody write any line of {one_line(report['path'])}."
    rows = []
    for row in report["lines"]:
        who = " or ".join(short_names(row["sessions"] or [OUTSIDE], report["names"]))
        doubt = "?" if row["by"] == "ambiguous" or row["evidence"] == "timing" else ""
        when = ago(row["at"]) + (", committed" if row["committed"] else "")
        about = [paint(who + doubt, "commit"), row["prompt"] and quote(row["prompt"], 30), when]
        for number, text in enumerate(row["text"], row["start"]):
            rows.append([*about, paint(f"{number:>4}", "faint"), text.expandtabs()])
            about = ["", "", ""]
    return table(rows)


# ---- Scratch git ---------------------------------------------------------------------------------
# Where git turns files into blobs and patches, without a change to the repository.

PLAIN_MODE = "100644"
EXECUTABLE_MODE = "100755"
LINK_MODE = "120000"
CONVERTING = ("filter", "ident", "working-tree-encoding")  # attributes that change more than ends


class Entry(Record):
    """A file in a commit or an index. One that is not there has no blob."""

    name: str
    mode: str = ""
    blob: str = ""

    def same(self, other: Entry) -> bool:
        return (self.mode, self.blob) == (other.mode, other.blob)


def index_info(entries: Iterable[Entry], checkout: Checkout) -> bytes:
    """Entries as `git update-index` takes them."""
    nothing = "0" * checkout.hash_digits()
    lines = [f"{each.mode or 0} {each.blob or nothing}\t{each.name}\0" for each in entries]
    return os.fsencode("".join(lines))


def entries_in(
    root: str, names: Collection[str], commit: str | None, index: str = ""
) -> dict[str, Entry]:
    """Some files as a commit has them, or for None the index."""
    listing = ("ls-files", "--stage") if commit is None else ("ls-tree", "-r", commit)
    pathspecs = pathspecs_of(names)
    entries = {name: Entry(name=name) for name in names}
    for line in (
        git_names(root, *listing, "--", *pathspecs, index=index) if commit != "" and names else ()
    ):
        about, _, name = line.partition("\t")
        if name in entries:
            words = about.split()
            entries[name] = Entry(name=name, mode=words[0], blob=words[1 if commit is None else 2])
    return entries


def attributes_of(root: str, names: Iterable[str], *wanted: str) -> dict[str, str]:
    """For each file that has any of these attributes, the value of one."""
    feed = os.fsencode("".join(f"{name}\0" for name in names))
    words = os.fsdecode(run_git(root, "check-attr", "-z", "--stdin", *wanted, feed=feed)).split(
        "\0"
    )
    return {name: value for name, value in zip(words[::3], words[2::3]) if value != "unspecified"}


def read_file(path: str) -> bytes | None:
    """A file's bytes, or where a link leads, as git has it."""
    if os.path.islink(path):
        return os.fsencode(os.readlink(path))
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return file.read()


def checked_out(root: str, entry: Entry) -> bytes | None:
    """An entry as git would write it to the disk."""
    if entry.mode == LINK_MODE:
        return LINK + run_git(root, "cat-file", "blob", entry.blob)
    return (
        run_git(root, "cat-file", "--filters", f"--path={entry.name}", entry.blob)
        if entry.blob
        else None
    )


class ScratchGit:
    """Runs git on a checkout. With a folder, what git stores goes there."""

    def __init__(self, checkout: Checkout, folder: str = "") -> None:
        self.checkout = checkout
        self.folder = folder
        self.variables = {}
        if folder:
            objects = json.dumps(f"{checkout.common_dir()}/objects", ensure_ascii=False)
            self.variables["GIT_OBJECT_DIRECTORY"] = folder
            self.variables["GIT_ALTERNATE_OBJECT_DIRECTORIES"] = objects

    def run(self, *args: str, feed: bytes = b"", index: str = "") -> bytes:
        settings = ("-c", "core.safecrlf=false", "-c", "core.splitIndex=false")
        root = self.checkout.root
        return run_git(root, *settings, *args, feed=feed, index=index, variables=self.variables)

    def entry(self, name: str, mode: str, data: bytes | None) -> Entry:
        """A file as `git add` would store it, with its filters and line ends."""
        if data is None:
            return Entry(name=name)
        is_link = data.startswith(LINK)
        filters = "--no-filters" if is_link else f"--path={name}"
        blob = self.run("hash-object", "-w", "--stdin", filters, feed=data.removeprefix(LINK))
        return Entry(name=name, mode=LINK_MODE if is_link else mode, blob=blob.decode().strip())

    def blobs_of(self, names: Sequence[str]) -> dict[str, str]:
        """Likewise for files as they are on the disk, which git reads by itself."""
        found: dict[str, str] = {}
        for start in range(0, len(names), 200):
            batch = names[start : start + 200]
            found.update(zip(batch, self.run("hash-object", "-w", "--", *batch).decode().split()))
        return found

    def stored(self, name: str, data: bytes) -> bytes:
        return self.run("cat-file", "blob", self.entry(name, PLAIN_MODE, data).blob)

    def tree(self, entries: Iterable[Entry]) -> str:
        index = os.path.join(self.folder, f"index-{os.urandom(4).hex()}")
        feed = index_info((entry for entry in entries if entry.blob), self.checkout)
        self.run("update-index", "-z", "--index-info", feed=feed, index=index)
        return self.run("write-tree", index=index).decode().strip()

    def patch(self, old: Iterable[Entry], new: Iterable[Entry]) -> str:
        trees = self.tree(old), self.tree(new)
        return os.fsdecode(self.run("diff-tree", "-r", "-p", "--binary", "--no-renames", *trees))


@contextlib.contextmanager
def scratch_folder() -> Iterator[str]:
    import tempfile

    with tempfile.TemporaryDirectory(dir=make_home("cache")) as folder:
        yield folder


# ---- Session changes -----------------------------------------------------------------------------
# One owner's part in the uncommitted changes. An owner is a session, or OUTSIDE.


class ChangesReport(TypedDict):
    session: str
    files: list[str]
    unsure: list[str]
    names: dict[str, str]
    patch: NotRequired[str]
    large: NotRequired[list[str]]  # files that the patch leaves out
    commit: NotRequired[str | None]
    note: NotRequired[str]


def ended_like(data: bytes, model: bytes) -> bytes:
    """A text with a line end after its last line only if `model` has one."""
    if not model.endswith(b"\n"):
        return data.removesuffix(b"\n").removesuffix(b"\r") if data.endswith(b"\n") else data
    if data.endswith(b"\n"):
        return data
    return data + (b"\r\n" if b"\r\n" in data else b"\n")


def composed(lines: Sequence[Line], model: bytes) -> bytes:
    if len(lines) == 1 and is_binary(lines[0].text):
        return lines[0].text
    return written_like(b"" if is_binary(model) else model, [line.text for line in lines])


def mode_step(db: Store, now: Sighting) -> Change:
    """The step that gave a file the executable bit that it has, or took it away."""
    trail = latest_sightings(db, now.path, LONG_TRAIL)
    looks = [seen for seen in [*trail, now] if seen.ctime and not seen.gone]
    by_mode = itertools.groupby(looks, lambda seen: bool(seen.executable))
    flips = [next(run) for is_executable, run in by_mode if is_executable == now.executable]
    unrestored = [seen for seen in flips if seen.role != "restore"]
    first = (unrestored or flips)[-1]
    step = Change(before=[now], after=[first], earliest=first.ctime, latest=first.ctime)
    return with_blame(db, [[step]])[0][0]


class DirtyFile:
    """One dirty file, and the owners of its changes."""

    def __init__(self, past: FileHistory, head: Entry) -> None:
        self.past = past
        self.head = head
        self.name = head.name
        self.mode_owner: str | None = None  # if its mode has changed
        self.weave: LineHistory | None = None
        pending = past.pending()
        owners = set(map(owner_of, pending))
        if not past.now.gone and (len(owners) > 1 or any(map(brings_back, pending))):
            self.weave = weave_of(past)
        steps = self.weave.visible_steps() if self.weave else []
        self.owners = set(map(owner_of, steps or pending[-1:]))  # of its bytes
        if len(owners) > 1 and not self.weave and not past.now.gone:
            self.owners = {""}
        if not self.owners and not past.now.same(past.base):
            self.owners = {OUTSIDE}

    @functools.cached_property
    def disk(self) -> bytes | None:
        now = self.past.now
        data = None if now.gone else self.past.content([now])
        if data is None and not now.gone:
            self.check_unchanged()
            raise RefusalError(f"{one_line(self.name)} is too large to be kept; move it aside")
        return data

    def check_unchanged(self) -> None:
        now = self.past.now
        if not untouched(now) and not now.same(sight_entry(now.path) or Sighting()):
            raise RefusalError(f"{one_line(self.name)} is changing; try again")

    def is_wholly(self, owner: str) -> bool:
        """Whether it is a file that an owner's commit takes as it is on the disk."""
        now = self.past.now
        return self.owners == {owner} and not now.gone and not stat.S_ISLNK(now.mode)

    def disk_mode(self) -> str:
        return EXECUTABLE_MODE if self.past.now.executable else PLAIN_MODE

    def mode_with(self, owner: str) -> str:
        takes_heads = self.mode_owner != owner and self.head.mode in (PLAIN_MODE, EXECUTABLE_MODE)
        return self.head.mode if takes_heads else self.disk_mode()

    def mode_without(self, owner: str) -> str:
        takes_heads = self.mode_owner == owner or not stat.S_ISREG(self.past.now.mode)
        return self.head.mode if takes_heads else self.disk_mode()

    def mover(self) -> str | None:
        """Who brought the file to this path, if others have lines in it. Those go with the move."""
        moves = filter(is_a_move, self.past.pending())
        is_shared = not self.head.blob and len(self.owners) > 1
        return first_of(map(owner_of, moves)) if is_shared else None

    def entanglement(self, owner: str, as_later: bool) -> tuple[int, str] | None:
        """A line at which this owner and another have built on each other, and that other.

        It is line 0 where one has renamed the file, and the other has lines in it.
        """
        if not self.weave:
            return None
        mover = self.mover()
        if mover is not None and (mover != owner) == as_later:
            return 0, mover if as_later else min(self.owners - {owner})
        number = 1
        for line in self.weave.lines:
            if line.added and line.removed and line.rewritten:
                earlier, later = owner_of(line.added), owner_of(line.removed)
                if earlier != later and owner == (later if as_later else earlier):
                    return number, earlier if as_later else later
            number += not line.removed
        return None

    def with_only(self, owner: str, staged: Container[Change] = ()) -> bytes | None:
        """HEAD's file with this owner's changes, and those of some other steps."""
        if owner not in self.owners:
            return self.past.base.data
        if not self.weave or self.owners == {owner}:
            return self.disk
        applied = {step for step in self.weave.steps() if owner_of(step) == owner or step in staged}
        lines = self.weave.after(applied, keeping=staged)
        data = composed(lines, self.past.base.data or self.disk or b"")
        ends_the_file = lines and lines[-1].added and lines[-1:] == self.weave.standing()[-1:]
        return ended_like(data, self.disk or b"") if ends_the_file else data

    def without(self, owner: str, root: str) -> bytes | None:
        """The file on the disk without this owner's changes."""
        heads = checked_out(root, self.head)
        if owner not in self.owners:
            return self.disk
        if self.past.now.gone:
            last = copy_among(self.past.steps[-1].before) if self.past.steps else None
            before = DirtyFile(self.past.before(-1), self.head) if last else None
            return before.without(owner, root) if before and before.owners else heads
        if not self.weave:
            return heads
        lines = [line for line in self.weave.lines if line.outlives(owner)]
        if [line.text for line in lines] == lines_of(heads or b""):
            return heads
        data = composed(lines, self.disk or b"")
        has_a_new_end = lines[-1:] != self.weave.standing()[-1:]
        if heads and lines and has_a_new_end and not lines[-1].added:
            return ended_like(data, heads)
        return data

    def would_unstage(self, owner: str, staged: bytes) -> bool:
        """Whether the index has lines that are nowhere else, and that this owner never handled."""
        own = [step for step in self.past.pending() if owner_of(step) == owner]
        handled = [self.past.content(run) for step in own for run in (step.before, step.after)]
        texts = [*handled, self.past.base.data, self.disk, self.to_stage(owner, staged)]
        return bool(set(lines_of(staged)).difference(*(lines_of(each or b"") for each in texts)))

    def to_stage(self, owner: str, staged: bytes) -> bytes | None:
        """What the index is to hold after this owner's commit, so that others' stay staged."""
        if not self.weave or self.owners == {owner}:
            return self.with_only(owner) if owner in self.owners else staged
        found = self.weave.applied_in(lines_of(staged))
        if found:
            steps, _ = found
            return self.with_only(owner, steps)
        own = self.with_only(owner) or b""
        return three_way(self.past.base.data, staged, own) or own


def is_a_move(step: Change) -> bool:
    return step.before[-1].gone and bool(renamed_from(step) or step.how in ("mv", "git mv"))


class SessionChanges:
    """The dirty files of a checkout in which an owner has a part."""

    def __init__(self, db: Store, checkout: Checkout, owner: str, paths: Sequence[str]) -> None:
        self.db = db
        self.checkout = in_git(checkout)
        self.owner = owner
        self.head, dirty = dirty_files(checkout.root, *map(self.pathspec, paths))
        for given in paths:
            path = os.path.normpath(checkout.path(given))
            is_deleted = any(within(checkout.path(name), path) for name in dirty)
            if not is_deleted and not os.path.lexists(path) and "*" not in given:
                raise ArchieError(f"there is no {quote(given)} in {checkout.root}; check that path")
        anothers = crowd_among(dirty) if owner != OUTSIDE else set()
        anothers -= self.perhaps_written(anothers)
        wanted = dirty.keys() - anothers
        heads = entries_in(checkout.root, wanted, self.head)
        settled = [name for name in wanted if "U" not in dirty[name] and dirty[name] != "AA"]
        names = [name for name in settled if self.is_plain(heads[name])]
        files = self.dirty_files_for([heads[name] for name in sorted(names)])
        self.files = [each for each in files if owner in (*each.owners, each.mode_owner)]
        self.unsure = [each.name for each in files if self.is_in_doubt(each)]

    def pathspec(self, given: str) -> str:
        path = os.path.normpath(self.checkout.path(given))
        if "\0" in given or not within(real_path(path), self.checkout.root):
            raise ArchieError(f"{quote(given)} is outside {self.checkout.root}; give a path in it")
        is_pattern = "*" in given and not os.path.lexists(path)
        return f":({'glob' if is_pattern else 'literal'}){path}"

    def perhaps_written(self, names: Collection[str]) -> set[str]:
        """Those of very many untracked files in which the owner may have had a hand."""
        if not names:
            return set()
        root = self.checkout.root
        periods = call_periods(self.db, self.owner)
        periods += [(call.start, math.inf) for call in unended_calls(self.db, self.owner)]
        periods.sort()
        paths = written_by(self.db, self.owner).union(rewritten_under(self.db, root))
        found = set(map(self.checkout.relative, paths))
        by_folder: dict[str, list[str]] = {}
        for name in names:
            by_folder.setdefault(name.rpartition("/")[0], []).append(name)
        for inside in by_folder.values():
            around = folders_above(f"{root}/{inside[0]}")
            may_have_moved = any(
                is_during(periods, ctime_of(each))
                for each in around
                if within(each, root) and each != root
            )
            found.update(
                name
                for name in inside
                if may_have_moved or is_during(periods, ctime_of(f"{root}/{name}"))
            )
        return found

    def is_plain(self, entry: Entry) -> bool:
        """Whether it is a file or a link, and no other repository."""
        is_repository = entry.name.endswith("/") or entry.mode == "160000"
        return not is_repository

    def is_in_doubt(self, file: DirtyFile) -> bool:
        """Whether it has changes that may be this owner's, or anyone's."""
        return "" in (*file.owners, file.mode_owner)

    def dirty_files_for(self, heads: Sequence[Entry]) -> list[DirtyFile]:
        root = self.checkout.root
        archive = HistoryLoader(self.db, root)
        by_path = {self.checkout.path(entry.name): entry for entry in heads}
        converted = attributes_of(root, [entry.name for entry in heads], *CONVERTING)
        trusts_modes = git_setting(root, "core.fileMode", "--bool") != "false"
        bases = archive.bases(list(by_path), self.head or "HEAD")
        for index, entry in enumerate(heads):
            if entry.mode == LINK_MODE or (entry.blob and entry.name in converted):
                bases[index] = as_committed_at(bases[index].path, checked_out(root, entry), 0)
        pasts = archive.blamed(map(archive.recent, bases))
        files = [DirtyFile(past, by_path[past.now.path]) for past in pasts]
        for file in files:
            now = file.past.now
            has_a_link = file.head.mode == LINK_MODE or stat.S_ISLNK(now.mode)
            is_in_both = file.head.blob and not now.gone and not has_a_link
            if trusts_modes and is_in_both and file.head.mode != file.disk_mode():
                file.mode_owner = owner_of(mode_step(self.db, file.past.now))
        return files

    def check_apart(self, as_later: bool) -> None:
        """Refuse where the owner's changes cannot be committed, or undone, without another's."""
        for file in self.files:
            found = file.entanglement(self.owner, as_later)
            if not found:
                continue
            line, other = found
            who = label(self.db, other) if other not in ("", OUTSIDE) else "no known agent"
            if not line:
                cause = f"{one_line(file.name)} ties a rename to changes by {who}"
                raise RefusalError(f"{cause}; {'commit' if as_later else 'undo'} those first")
            place = f"{one_line(file.name)}:{line}"
            if as_later:
                cause = f"{place} builds on an uncommitted change by {who}"
                raise RefusalError(f"{cause}; commit that first, or both together with git")
            raise RefusalError(f"{place} has since been changed by {who}; undo that first")

    def entries(
        self, scratch_git: ScratchGit, files: Sequence[DirtyFile]
    ) -> list[tuple[DirtyFile, Entry]]:
        """Those of its files that a commit of these changes alters, as it leaves them."""
        whole = scratch_git.blobs_of([file.name for file in files if file.is_wholly(self.owner)])
        found = []
        for file in files:
            entry = replace(file.head, mode=file.mode_with(self.owner))
            if file.name in whole:
                file.check_unchanged()
                entry.blob = whole[file.name]
            elif self.owner in file.owners:
                entry = scratch_git.entry(file.name, entry.mode, file.with_only(self.owner))
            if not entry.same(file.head):
                found.append((file, entry))
        return found

    def report(self, files: Iterable[DirtyFile]) -> ChangesReport:
        return {
            "session": self.owner,
            "files": sorted(file.name for file in files),
            "unsure": self.unsure,
            "names": names_for(self.db, [self.owner]),
        }


def diff(changes: SessionChanges) -> ChangesReport:
    large = [file for file in changes.files if file.past.now.size > HASH_LIMIT]
    with scratch_folder() as folder:
        scratch_git = ScratchGit(changes.checkout, folder)
        changed = changes.entries(
            scratch_git, [each for each in changes.files if each not in large]
        )
        patch = scratch_git.patch([file.head for file, _ in changed], [new for _, new in changed])
    report = changes.report([*(file for file, _ in changed), *large])
    report["patch"] = patch
    report["large"] = [file.name for file in large]
    return report


def format_owner(report: ChangesReport) -> str:
    return report["names"].get(report["session"], "a person or an unknown program")


def format_unsure(names: Sequence[str]) -> str:
    files = format_files(names)
    return f"Left out, as it is not known who made them: changes in {files}." if names else ""


def format_changes(report: ChangesReport) -> str:
    """Off a terminal, the patch is exact. `git apply` passes over the lines before it."""
    if not report["files"]:
        return joined(
            "\n",
            f"No uncommitted changes by {format_owner(report)}.",
            format_unsure(report["unsure"]),
        )
    head = paint(f"Uncommitted changes by {format_owner(report)}", "commit")
    patch = coloured(report["patch"]) if sys.stdout.isatty() else report["patch"]
    large = format_files(report["large"])
    too_large = large and f"Not shown, being over {HASH_LIMIT >> 20} MB: {large}."
    return joined("\n", head, format_unsure(report["unsure"]), too_large, patch.removesuffix("\n"))


# ---- Undoing -------------------------------------------------------------------------------------


def undo(changes: SessionChanges, session: str) -> ChangesReport:
    """Everything is worked out, kept and checked before any file is changed."""
    changes.check_apart(as_later=False)
    checkout = changes.checkout
    with own_keeper() as keeper:
        writer = FileWriter(changes.db, checkout, session, keeper)
        found = {file: as_planned_from(writer, file) for file in changes.files}
        modes = {now.data: now.mode for now in found.values()}  # of what may only have been moved
        writes = {}
        for file, now in found.items():
            data = file.without(changes.owner, checkout.root)
            is_executable = file.mode_without(changes.owner) == EXECUTABLE_MODE
            permissions = writer.permissions_for(now, is_executable, modes.get(data or b"", 0))
            write = FileWrite(was=now, data=data, permissions=permissions)
            if changes_anything(write):
                writes[file] = write
        for path, reason in obstacles_to(list(writes.values()), checkout).items():
            raise RefusalError(f"nothing was undone; {one_line(checkout.relative(path))}: {reason}")
        writer.write(list(writes.values()), is_a_loss=True)
    return changes.report(writes)


def as_planned_from(writer: FileWriter, file: DirtyFile) -> Sighting:
    """A file on the disk, which must be the one that its owners were worked out from."""
    try:
        now = writer.look(file.past.now.path)
        if not now.same(file.past.now):
            raise RefusalError("it is changing; try again")
    except RefusalError as error:
        raise RefusalError(f"nothing was undone; {one_line(file.name)}: {error}") from None
    return now


def format_undo(report: ChangesReport) -> str:
    files = format_files(report["files"])
    done = f"Undid the changes by {format_owner(report)} in {files}. A restore brings them back."
    nothing = f"No uncommitted changes by {format_owner(report)}."
    return joined("\n", done if files else nothing, format_unsure(report["unsure"]))


# ---- Commit hooks --------------------------------------------------------------------------------
# A repository's hooks run before the commit exists, on an index of Archie's own. They stash,
# format, add, commit and get killed, and they do it in the checkout in which everyone works.

HOOK_NAMES = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")
PRIVATE_INDEX = "archie-index"


class CommitHooks:
    """Runs a checkout's hooks as `git commit` would."""

    def __init__(self, root: str, folder: str) -> None:
        self.root = root
        self.output = os.path.join(folder, "output")
        place = git(root, "rev-parse", "--git-path", "hooks").removesuffix("\n")
        self.files = {name: os.path.join(root, place, name) for name in HOOK_NAMES}
        configured = git_setting(root, r"^hook\..*\.event$", "--get-regexp").split()
        executable = [name for name in HOOK_NAMES if os.access(self.files[name], os.X_OK)]
        self.installed = {*executable, *configured}.intersection(HOOK_NAMES)
        author = re.findall(r"(.*) <(.*)> (.*)", git(root, "var", "GIT_AUTHOR_IDENT"))[0]
        self.variables = {**git_environment(), "GIT_EDITOR": ":"}
        self.variables.update(
            zip(("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_AUTHOR_DATE"), author)
        )

    def run(self, name: str, index: str, *args: str) -> str:
        """Why a hook has failed, if it has."""
        import subprocess

        if name not in self.installed:
            return ""
        command = ["git", "hook", "run", "--ignore-missing", name, "--", *args]
        if git_version() < [2, 36]:
            command = ["sh", "-c", 'exec "$0" "$@"', self.files[name], *args]
        env = {**self.variables, "GIT_INDEX_FILE": index}
        with open(self.output, "wb") as output:  # a pipe would stay open in what it leaves running
            streams: Json = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            hook = subprocess.Popen(command, cwd=self.root, env=env, **streams)
        try:
            hook.wait()
        finally:
            hook.wait()  # after an interrupt, it needs time to put back what it has stashed
        if not hook.returncode:
            return ""
        said = " ".join(re.sub(r"\033\[[\d;?]*[A-Za-z]", "", read_text(self.output)).split())
        return f"the {name} hook failed: {said[-700:] or 'it gave no reason'}"


def differences(old: bytes | None, new: bytes | None) -> Counter[tuple[str, bytes]]:
    """The lines that are added and removed between two texts."""
    before = lines_of(old or b"")
    after = lines_of(new or b"")
    found: Counter[tuple[str, bytes]] = Counter()
    for hunk in hunks_between(before, after):
        found.update(("-", line) for line in before[hunk.old])
        found.update(("+", line) for line in after[hunk.new])
    return found


def is_same_text(a: bytes | None, b: bytes | None) -> bool:
    """Whether two files differ at most in their layout."""
    return a == b if a is None or b is None else without_layout(a) == without_layout(b)


def leaves_out_the_rest(
    planned: bytes | None, before: bytes | None, staged: bytes | None, after: bytes | None
) -> bool:
    """Whether what a hook has staged is free of the changes that were not selected.

    Those are what set the file `before` the hook apart from what was `planned`. A formatter may
    disguise them. So either they must all be unstaged `after` it, or no word may have come in.
    """
    are_unstaged = not differences(planned, before) - differences(staged, after)
    return are_unstaged or (is_same_text(planned, staged) and not is_same_text(planned, before))


class FilesUnderHooks:
    """The dirty files as they were before any hook ran, and what has become of them."""

    def __init__(self, writer: FileWriter, head: str, planned: Sequence[Entry]) -> None:
        self.writer = writer
        self.checkout = writer.checkout
        self.head = head
        self.planned = {entry.name: entry for entry in planned}
        self.began = time.time()
        _, self.dirty = git_status(self.checkout.root)
        names = {*self.dirty.keys() - crowd_among(self.dirty), *self.planned}
        self.before: dict[str, Sighting] = {}
        for seen in filter(None, map(sight_dated, map(self.checkout.path, names))):
            name = self.checkout.relative(seen.path)
            if CACHES.isdisjoint(name.split("/")):
                writer.keeper.keep(seen)
                self.before[name] = seen
        record_sightings(writer.session, list(self.before.values()))

    def written_by_agents(self, names: Iterable[str]) -> dict[str, set[str]]:
        """The sessions that have written each of some files while the hooks ran."""
        db = self.writer.db
        ingest(db, spool_files())
        found: dict[str, set[str]] = {name: set() for name in names}
        for change in flatten(changes_since(db, map(self.checkout.path, found), self.began)):
            is_new = (
                self.checkout.relative(change.path) not in self.before
                or change.before[-1].at >= self.began
            )
            if is_new and change.evidence in ("edit", "command"):
                found[self.checkout.relative(change.path)].update(change.suspects)
        return found

    def swept_in(self, staged: Mapping[str, Entry], owner: str) -> list[str]:
        """Of the files that hooks have staged anew, those with changes that were not selected."""
        root = self.checkout.root
        writers = self.written_by_agents(staged)
        swept = []
        for name, entry in staged.items():
            if name in self.planned:
                now = sight_entry(self.checkout.path(name))
                planned = checked_out(root, self.planned[name])
                before = bytes_of(self.before[name])
                is_clear = leaves_out_the_rest(
                    planned, before, checked_out(root, entry), bytes_of(now)
                )
                has_anothers_mode = entry.mode != self.planned[name].mode and self.before[
                    name
                ].executable == (entry.mode == EXECUTABLE_MODE)
                is_clear = is_clear and not (entry.blob and has_anothers_mode)
            else:
                is_clear = name not in self.dirty
            if not is_clear or writers[name] - {owner}:
                swept.append(name)
        return swept

    def changed(self) -> dict[str, Sighting]:
        """The watched files that are not as they were, as they are."""
        found = {
            name: sight_entry(was.path) for name, was in self.before.items() if not untouched(was)
        }
        return {name: now for name, now in found.items() if now and not now.same(self.before[name])}

    def unhidden(self, name: str, now: Sighting, head: Entry) -> bytes | None:
        """What a file is to hold. If a hook has put its changes away and left it so, those."""
        before = bytes_of(self.before[name])
        after = bytes_of(now)
        planned = checked_out(self.checkout.root, self.planned.get(name, head))
        if after == planned:
            return before
        if is_same_text(before, after):  # it has only been formatted
            return after
        has_failed_to_pop = has_markers(after or b"") and not has_markers(before or b"")
        if has_failed_to_pop or after == checked_out(self.checkout.root, head):
            return before
        if planned and before and after and is_same_text(planned, after):
            return three_way(planned, after, before) or before
        return after

    def put_back(self) -> list[str]:
        """Bring back what hooks have hidden, and name those files."""
        changed = self.changed()
        writers = self.written_by_agents(changed)
        heads = entries_in(self.checkout.root, changed, self.head)
        writes = []
        for name, now in changed.items():
            was = self.before[name]
            is_known = all(seen.gone or seen.has_data() for seen in (was, now))
            if is_known and not writers[name]:
                data = self.unhidden(name, now, heads[name])
                writes.append(FileWrite(was=now, data=data, permissions=stat.S_IMODE(was.mode)))
        writes = [write for write in writes if write.data != bytes_of(write.was)]
        obstacles = obstacles_to(writes, self.checkout)
        writes = [write for write in writes if write.path not in obstacles]
        self.writer.write(writes, is_a_loss=False)
        return [self.checkout.relative(write.path) for write in writes]

    def credit(self, owner: str, names: Iterable[str]) -> None:
        """Record what the hooks have made of some files, so that their lines keep their authors."""
        hooked = []
        for name in names:
            now = sight_dated(self.checkout.path(name))
            if (
                now
                and now.ctime > self.began - CLOCK_TICK
                and not now.same(self.before.get(name, Sighting()))
            ):
                self.writer.keeper.keep(now)
                hooked.append(replace(now, role="hooked"))
        record_sightings("" if owner == OUTSIDE else owner, hooked)


# ---- Committing ----------------------------------------------------------------------------------
# A branch only moves forward: all is decided before the commit exists, and none is taken back.

UNFINISHED = {
    "MERGE_HEAD": "merge",
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}
INDEX_PATIENCE = 10  # seconds that another git process may hold the index
COMMIT_ATTEMPTS = 3
MESSAGE_SIZE = 100_000


def commit_at(root: str, revision: str) -> str:
    return git(root, "rev-parse", "-q", "--verify", revision, check=False).strip()


def check_unhindered(checkout: Checkout) -> None:
    for name, what in UNFINISHED.items():
        if os.path.exists(os.path.join(checkout.git_dir, name)):
            raise RefusalError(f"a {what} is in progress here; finish or abort it first")


def copy_index(checkout: Checkout, place: str) -> None:
    """Its time stamps come along, which spare git much reading."""
    import shutil

    with contextlib.suppress(FileNotFoundError):  # nothing has ever been added
        shutil.copy2(os.path.join(checkout.git_dir, "index"), place)


def stage_in(index: str, checkout: Checkout, entries: Iterable[Entry]) -> None:
    feed = index_info(entries, checkout)
    run_git(checkout.root, "update-index", "-z", "--index-info", feed=feed, index=index)
    git(checkout.root, "update-index", "-q", "--refresh", check=False, index=index)


@contextlib.contextmanager
def index_lock(checkout: Checkout) -> Iterator[str]:
    """Hold git's lock on the index. The file that the body leaves there becomes the index."""
    lock = os.path.join(checkout.git_dir, "index.lock")

    def take() -> bool:
        with contextlib.suppress(FileExistsError):
            os.close(os.open(lock, os.O_CREAT | os.O_EXCL, 0o666))
            return True
        return False

    if not wait_until(take, INDEX_PATIENCE):
        raise RefusalError(f"{lock} is held by another git; if none is running, delete that file")
    try:
        yield lock
    except BaseException:
        os.unlink(lock)
        raise
    os.rename(lock, os.path.join(checkout.git_dir, "index"))


class CommitAttempt:
    """One attempt to commit some changes. `folder` holds its index and its message."""

    def __init__(self, changes: SessionChanges, folder: str) -> None:
        self.changes = changes
        self.checkout = changes.checkout
        self.root = changes.checkout.root
        self.branch = changes.checkout.branch()
        self.folder = folder
        self.index = os.path.join(folder, PRIVATE_INDEX)
        self.message = os.path.join(folder, "COMMIT_EDITMSG")
        self.scratch_git = ScratchGit(changes.checkout)
        self.planned = {
            file.name: (file, entry)
            for file, entry in changes.entries(self.scratch_git, changes.files)
        }
        self.hooks = CommitHooks(self.root, folder)
        self.by_hooks: dict[str, Entry] = {}  # the entries that they have changed
        self.planned_tree = ""
        self.tree = ""  # as the hooks have left it
        self.commit = ""
        self.notes: list[str] = []

    def run(self, message: str, writer: FileWriter) -> None:
        """Make the commit, unless HEAD moves meanwhile."""
        self.check_index()
        self.prepare(message)
        entries = [entry for _, entry in self.planned.values()]
        watch = (
            FilesUnderHooks(writer, self.changes.head, entries) if self.hooks.installed else None
        )
        if watch:
            with self.watching(watch):
                self.run_hook(watch, "pre-commit")
                self.run_hook(watch, "prepare-commit-msg", self.message, "message")
                self.run_hook(watch, "commit-msg", self.message)
        check_unhindered(self.checkout)
        if commit_at(self.root, "HEAD") == self.changes.head:
            commit = self.write_commit()
            self.commit = run_to_the_end(lambda: self.move_branch(commit))

    def check_index(self) -> None:
        staged = entries_in(self.root, self.planned, None)
        for name, (file, _) in self.planned.items():
            entry = staged[name]
            if entry.same(file.head):
                continue
            if file.would_unstage(self.changes.owner, checked_out(self.root, entry) or b""):
                cause = f"{one_line(name)} has staged lines that are not on the disk"
                raise RefusalError(
                    f"{cause}, and are someone else's; commit or unstage those first"
                )

    def prepare(self, message: str) -> None:
        replace_file(self.message, message.rstrip("\n") + "\n")
        copy_index(self.checkout, self.index)
        start = ("--reset", self.changes.head) if self.changes.head else ("--empty",)
        self.scratch_git.run("read-tree", *start, index=self.index)
        stage_in(self.index, self.checkout, (entry for _, entry in self.planned.values()))
        self.tree = self.planned_tree = self.write_tree()

    def write_tree(self) -> str:
        """What Archie's index holds. Nothing, if a hook has left conflicts in it."""
        return git(self.root, "write-tree", check=False, index=self.index).strip()

    @contextlib.contextmanager
    def watching(self, watch: FilesUnderHooks) -> Iterator[None]:
        """However the hooks end, what they have hidden comes back."""
        try:
            yield
        finally:
            is_elsewhere = self.checkout.branch() != self.branch
            hidden = [] if is_elsewhere else watch.put_back()
            watch.credit(self.changes.owner, {*self.planned, *self.by_hooks}.difference(hidden))
            if hidden:
                self.notes.append(
                    f"A hook left changes in {format_files(hidden)} put away; they are back."
                )

    def run_hook(self, watch: FilesUnderHooks, name: str, *args: str) -> None:
        """Run a hook, and refuse unless it has left a tree that holds just what was selected."""
        failure = self.hooks.run(name, self.index, *args)
        head = commit_at(self.root, "HEAD")
        if head != self.changes.head and self.follow_commit_of_hook(head):
            raise RefusalError(f"the {name} hook made the commit {head[:10]} by itself")
        if failure:
            raise RefusalError(failure)
        tree = self.write_tree()
        if not tree:
            raise RefusalError(f"the {name} hook left conflicts in the index")
        if tree == self.tree or head != self.changes.head:
            return
        self.tree = tree
        self.by_hooks = entries_in(
            self.root, changed_between(self.root, self.planned_tree, tree), tree
        )
        swept = watch.swept_in(self.by_hooks, self.changes.owner)
        if swept:
            cause = f"a hook added others' work: {name} staged it in {format_files(swept)}"
            raise RefusalError(f"{cause}; commit theirs first, or all of it with git")
        dropped = list(filter(self.is_unstaged, self.by_hooks.values()))
        if dropped:
            raise RefusalError(
                f"the {name} hook unstaged {format_files([each.name for each in dropped])}"
            )

    def is_unstaged(self, entry: Entry) -> bool:
        """Whether a hook has taken a file's selected changes out, and not by formatting it."""
        if entry.name not in self.planned:
            return False
        file, planned = self.planned[entry.name]
        return entry.same(file.head) and not is_same_text(
            checked_out(self.root, planned), checked_out(self.root, entry)
        )

    def follow_commit_of_hook(self, head: str) -> bool:
        """If a hook has committed Archie's index, the real one would now undo that commit."""
        names = changed_between(self.root, self.changes.head, head)
        own = entries_in(self.root, names, None, self.index)
        staged = entries_in(self.root, names, None)
        made = entries_in(self.root, names, head).values()
        taken = [
            each for each in made if each.same(own[each.name]) and not each.same(staged[each.name])
        ]
        if taken:
            with index_lock(self.checkout) as lock:
                self.write_index(lock, taken)
        return bool(taken)

    def write_commit(self) -> str:
        if not changed_between(self.root, self.changes.head, self.tree):
            raise RefusalError("the hooks left nothing to commit")
        with open(self.message, "rb") as file:
            message = file.read()
        cleanup = git_setting(self.root, "commit.cleanup")
        if cleanup != "verbatim":
            flags = ["--strip-comments"] if cleanup == "strip" else []
            message = run_git(self.root, "stripspace", *flags, feed=message)
        if not message:
            raise RefusalError("the message is empty")
        replace_file(self.message, message)
        parent = ["-p", self.changes.head] if self.changes.head else []
        signing = ["-S"] if git_setting(self.root, "commit.gpgSign", "--bool") == "true" else []
        return git(
            self.root, "commit-tree", *parent, *signing, "-F", self.message, self.tree
        ).strip()

    def move_branch(self, commit: str) -> str:
        """The commit, if the branch is at it now. The index is locked until it agrees."""
        head = self.changes.head
        made = entries_in(self.root, changed_between(self.root, head, commit), commit)
        subject = read_text(self.message).partition("\n")[0]
        try:
            with index_lock(self.checkout) as lock:
                if self.checkout.branch() != self.branch:
                    raise RefusalError(f"the branch was switched to {self.checkout.branch()}")
                self.write_index(lock, list(made.values()))
                git(self.root, "update-ref", "-m", f"commit: {subject[:200]}", "HEAD", commit, head)
        except ArchieError:
            if commit_at(self.root, "HEAD") == head:
                raise
            return ""
        return commit

    def write_index(self, place: str, made: Sequence[Entry]) -> None:
        """Write the real index as it is to be once some entries have been committed."""
        import shutil

        names = [entry.name for entry in made]
        staged = entries_in(self.root, names, None)
        old = entries_in(self.root, names, self.changes.head)
        entries = [self.entry_to_stage(each, old[each.name], staged[each.name]) for each in made]
        draft = os.path.join(self.folder, "next-index")
        copy_index(self.checkout, draft)
        stage_in(draft, self.checkout, entries)
        shutil.copy2(draft, place)

    def entry_to_stage(self, made: Entry, old: Entry, staged: Entry) -> Entry:
        """A committed entry, with what others had staged in that file on top."""
        if staged.same(old) or not staged.blob:
            return made
        if made.name not in self.planned:
            return staged
        file, planned = self.planned[made.name]
        data = file.to_stage(self.changes.owner, checked_out(self.root, staged) or b"")
        if not made.same(planned):
            texts = [checked_out(self.root, each) or b"" for each in (planned, made)]
            data = three_way(texts[0], texts[1], data or b"")
            if data is None:
                cause = f"a hook changed lines of {one_line(made.name)} that someone has staged"
                raise RefusalError(f"{cause}; commit or unstage those first")
        return self.scratch_git.entry(
            made.name, made.mode if staged.mode == old.mode else staged.mode, data
        )

    def announce(self, writer: FileWriter) -> None:
        """Run `post-commit`. The commit is made, whatever happens here."""
        if "post-commit" not in self.hooks.installed:
            return
        try:
            with self.watching(FilesUnderHooks(writer, self.commit, [])):
                failure = self.hooks.run(
                    "post-commit", os.path.join(self.checkout.git_dir, "index")
                )
        except FAILURES as error:
            failure = explain(error)
        self.notes.append(capitalised(one_line(failure, 800)))

    def report(self) -> ChangesReport:
        report = self.changes.report([])
        report["commit"] = self.commit or None
        report["files"] = changed_between(self.root, self.changes.head, self.commit)
        report["note"] = joined(" ", *self.notes)
        return report


@contextlib.contextmanager
def turn_to_commit(checkout: Checkout) -> Iterator[None]:
    """Two at once take turns. So a hook of the first must not start a second."""
    if os.path.basename(hook_index()) == PRIVATE_INDEX:
        raise RefusalError("this runs in a hook of another `archie commit`; leave it out there")
    lock = os.open(in_git(checkout).git_dir, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
    finally:
        os.close(lock)


def attempt_commit(
    changes: SessionChanges, folder: str, message: str, writer: FileWriter
) -> CommitAttempt:
    changes.check_apart(as_later=True)
    attempt = CommitAttempt(changes, folder)
    try:
        if attempt.planned:
            attempt.run(message, writer)
    except ArchieError as error:
        raise RefusalError(joined(" ", *attempt.notes, f"no commit was made: {error}")) from None
    return attempt


def commit_changes(
    db: Store, checkout: Checkout, owner: str, paths: Sequence[str], message: str
) -> ChangesReport:
    message = message.replace("\0", "")
    check_length(message, MESSAGE_SIZE, "message")
    with scratch_folder() as folder, own_keeper() as keeper:
        writer = FileWriter(db, checkout, "", keeper)
        with turn_to_commit(checkout):
            for _ in range(COMMIT_ATTEMPTS):
                check_unhindered(checkout)
                ingest(db, spool_files())
                attempt = attempt_commit(
                    SessionChanges(db, checkout, owner, paths), folder, message, writer
                )
                if attempt.commit or not attempt.planned:
                    break
            else:
                raise RefusalError("HEAD keeps moving, so no commit was made; try again")
        if attempt.commit:
            note_commit(owner, attempt.commit)
            attempt.announce(writer)
    return attempt.report()


def note_commit(owner: str, commit: str) -> None:
    made = [f"commit {commit}"]
    event = Event(id=commit, session=owner, kind="look", at=time.time(), tool="commit")
    if owner != OUTSIDE:
        with contextlib.suppress(OSError):
            spool(replace(event, anchors=made, made=made))


def format_commit(report: ChangesReport) -> str:
    done = f"No uncommitted changes by {format_owner(report)}, so no commit was made."
    if report["commit"]:
        commit = paint(report["commit"][:10], "commit")
        files = format_files(report["files"])
        done = f"Committed {commit}, with the changes by {format_owner(report)} in {files}."
    return joined("\n", done, report["note"], format_unsure(report["unsure"]))


# ---- Conflicts -----------------------------------------------------------------------------------
# What `git merge` would stop at between two worktrees, were their files committed as they are.

HUNK_HEADER = rb"@@ -(\d+)(,0)?\S* \+(\d+)(,0)?"

if TYPE_CHECKING:
    ConflictKind = Literal["content", "modify/delete", "add/add"]


class MergeConflict(Record):
    name: str
    kind: ConflictKind
    line: int | None = None  # on the first side
    ours: bytes = b""  # its lines there
    theirs: bytes = b""  # the second side's


class ConflictRow(TypedDict):
    path: str
    kind: ConflictKind
    line: int | None
    checkouts: list[str]
    branches: list[str]
    sessions: list[str]
    sides: NotRequired[list[str]]  # the first lines that each has there


class ConflictsReport(TypedDict):
    conflicts: list[ConflictRow]
    worktrees: int
    names: dict[str, str]


class Worktree(Record):
    root: str
    head: str  # "" before its first commit
    branch: str


def worktrees_of(checkout: Checkout) -> list[Worktree]:
    listed = git(checkout.root, "worktree", "list", "--porcelain")
    found = re.findall(r"worktree (.*)\nHEAD (\w+)\n(?:branch refs/heads/(.*))?", listed)
    return [
        Worktree(root=real_path(root), head=head if head.strip("0") else "", branch=branch)
        for root, head, branch in found
    ]


@functools.lru_cache(maxsize=1024)
def merge_base(common_dir: str, a: str, b: str) -> str:
    return a if a == b else git(common_dir, "merge-base", a, b, check=False).strip()


@functools.lru_cache(maxsize=64)
def text_in_commit(common_dir: str, commit: str, name: str) -> bytes | None:
    return dict(blobs(common_dir, commit, [name])).get(name)


def raw_lines(data: bytes) -> list[bytes]:
    return re.findall(rb"[^\n]*\n|[^\n]+", data)


def come_near(base: bytes, ours: bytes, theirs: bytes) -> bool:
    """Whether two sides' changes may touch. They cannot, if lines that occur once part them."""
    start, *sides = map(raw_lines, (base, ours, theirs))
    counts = Counter(start + flatten(sides))
    landmarks = [0, *itertools.accumulate(counts[line] == 3 for line in start)]
    hunks = [hunks_between(start, side) for side in sides]
    for a, b in itertools.product(*hunks):
        first, second = sorted([a.old, b.old], key=lambda place: place.start)
        if landmarks[second.start] - landmarks[first.stop] < 2:
            return True
    return False


@functools.cache
def merge_algorithm() -> str:
    """How this git's `merge` compares texts. `git merge-file` does not, so it may disagree."""
    return "histogram" if git_version() >= [2, 34] else "myers"


@functools.lru_cache(maxsize=32)
def hunks_by_git(old: bytes, new: bytes) -> list[Hunk]:
    flags = "--no-index --no-color --no-ext-diff --no-textconv --text --no-indent-heuristic -U1"
    with scratch_folder() as folder:
        replace_file(f"{folder}/old", old)
        replace_file(f"{folder}/new", new)
        command = ["diff", *flags.split(), f"--diff-algorithm={merge_algorithm()}", "old", "new"]
        patch = run_git(folder, "-c", "core.autocrlf=false", *command, check=False)
    hunks = []
    for section in re.split(rb"(?m)^(?=@@ )", patch)[1:]:
        header, *lines = section.split(b"\n")
        old_start, has_no_old, new_start, has_no_new = re.findall(HUNK_HEADER, header)[0]
        old_at = int(old_start) - (not has_no_old)
        new_at = int(new_start) - (not has_no_new)
        signs = b"".join(line[:1] or b" " for line in lines).replace(b"\\", b"")
        for run in re.findall(rb" +|[-+]+", signs):
            old_end = old_at + len(run) - run.count(b"+")
            new_end = new_at + len(run) - run.count(b"-")
            if run.strip():
                hunks.append(Hunk(old=slice(old_at, old_end), new=slice(new_at, new_end)))
            old_at = old_end
            new_at = new_end
    return hunks


def stretches(hunks: Iterable[Hunk]) -> list[slice]:
    """The old lines that some hunks cover. Those that touch make one stretch."""
    found: list[slice] = []
    for hunk in sorted(hunks, key=lambda hunk: hunk.old.start):
        if found and hunk.old.start <= found[-1].stop:
            found[-1] = slice(found[-1].start, max(found[-1].stop, hunk.old.stop))
        else:
            found.append(hunk.old)
    return found


def outcome_of(stretch: slice, hunks: Sequence[Hunk]) -> slice | None:
    """The new lines that a stretch has become, if these hunks have changed it."""
    inside = [hunk for hunk in hunks if stretch.start <= hunk.old.start <= stretch.stop]
    if not inside:
        return None
    first, last = inside[0], inside[-1]
    start = first.new.start - (first.old.start - stretch.start)
    return slice(start, last.new.stop + (stretch.stop - last.old.stop))


def text_conflict(name: str, base: bytes, ours: bytes, theirs: bytes) -> MergeConflict | None:
    """As in git, changes that touch conflict, unless they come to the same."""
    if any(map(is_binary, (base, ours, theirs))):
        return MergeConflict(name=name, kind="content")
    if not come_near(base, ours, theirs):
        return None
    our_hunks, their_hunks = (hunks_by_git(base, side) for side in (ours, theirs))
    our_lines, their_lines = map(raw_lines, (ours, theirs))
    for stretch in stretches([*our_hunks, *their_hunks]):
        here = outcome_of(stretch, our_hunks)
        there = outcome_of(stretch, their_hunks)
        if here and there and our_lines[here] != their_lines[there]:
            agreed = len(os.path.commonprefix([our_lines[here], their_lines[there]]))
            line = max(min(here.start + agreed + 1, len(our_lines)), 1)
            sides = b"".join(our_lines[here]), b"".join(their_lines[there])
            return MergeConflict(
                name=name, kind="content", line=line, ours=sides[0], theirs=sides[1]
            )
    return None


def conflict_in(
    name: str, base: bytes | None, ours: bytes | None, theirs: bytes | None, driver: str = ""
) -> MergeConflict | None:
    """How two versions of a file conflict. None is no file; `driver` is its `merge` attribute."""
    if ours == theirs or base in (ours, theirs):
        return None
    if ours is None or theirs is None:
        return MergeConflict(
            name=name, kind="modify/delete", ours=ours or b"", theirs=theirs or b""
        )
    conflict = text_conflict(name, base or b"", ours, theirs)
    if driver in ("unset", "binary"):
        conflict = conflict or MergeConflict(name=name, kind="content")
    if not conflict or driver == "union":
        return None
    return replace(conflict, kind="add/add") if base is None else conflict


def as_stored(root: str, name: str, data: bytes | None) -> bytes | None:
    """A file's bytes with the line ends that git would store."""
    if not data or b"\r\n" not in data:
        return data
    with scratch_folder() as folder:
        return ScratchGit(checkout_of(root), folder).stored(name, data)


class MergeSide:
    """A worktree with its files as they are on the disk."""

    def __init__(self, tree: Worktree) -> None:
        self.tree = tree
        self.dirty = {name for name in dirty_files(tree.root)[1] if not name.endswith("/")}
        # It meets every other side, so it remembers what git has said.
        self.since: dict[str, set[str]] = {}
        self.files: dict[str, bytes | None] = {}
        self.drivers: dict[str, str] = {}

    def changed(self, base: str) -> set[str]:
        if base not in self.since:
            self.since[base] = {*self.dirty, *changed_between(self.tree.root, base, self.tree.head)}
        return self.since[base]

    def has(self, name: str) -> bool:
        path = os.path.join(self.tree.root, name)
        return os.path.isfile(path) or os.path.islink(path)

    def contents(self, names: Iterable[str]) -> dict[str, bytes | None]:
        root = self.tree.root
        wanted = list(names)
        unread = {name for name in wanted if name not in self.files}
        self.files.update(blobs(root, self.tree.head, sorted(unread - self.dirty)))
        for name in unread & self.dirty:
            self.files[name] = as_stored(root, name, read_file(os.path.join(root, name)))
        return {name: self.files.get(name) for name in wanted}

    def driver(self, name: str) -> str:
        if name not in self.drivers:
            self.drivers[name] = attributes_of(self.tree.root, [name], "merge").get(name, "")
        return self.drivers[name]

    def renames(self, base: str) -> dict[str, str]:
        """Where git would find that files of the base have gone."""
        changed = sorted(self.changed(base))
        old = dict(blobs(self.tree.root, base, changed))
        gone = {name: old[name] for name in old if old[name] and not self.has(name)}
        new = self.contents(name for name in old if old[name] is None and self.has(name))
        if not gone or not new:
            return {}
        with scratch_folder() as folder:
            for side, files in (("a", gone), ("b", new)):
                for name, data in files.items():
                    os.makedirs(os.path.dirname(f"{folder}/{side}/{name}"), exist_ok=True)
                    replace_file(f"{folder}/{side}/{name}", data or b"")
            flags = ("--no-index", "-M", "--name-status", "--diff-filter=R", "a", "b")
            words = git_names(folder, "diff", *flags, check=False)
        return {old[2:]: new[2:] for old, new in zip(words[1::3], words[2::3])}


class TrialMerge:
    """Two sides, and the commit that they have in common."""

    def __init__(self, ours: MergeSide, theirs: MergeSide, base: str) -> None:
        self.sides = (ours, theirs)
        self.base = base
        self.common_dir = checkout_of(ours.tree.root).common_dir()
        self.shared = ours.changed(base) & theirs.changed(base)
        self.renames = [side.renames(base) if self.may_matter(side) else {} for side in self.sides]

    def other(self, side: MergeSide) -> MergeSide:
        return self.sides[side is self.sides[0]]

    def may_matter(self, side: MergeSide) -> bool:
        """Whether the other side has changed a file or a folder that this one lacks."""
        folders = set(map(os.path.dirname, self.other(side).changed(self.base)))
        folders &= set(map(os.path.dirname, side.changed(self.base)))
        lacks_a_folder = not all(
            os.path.isdir(os.path.join(side.tree.root, each)) for each in folders
        )
        return lacks_a_folder or not all(map(side.has, self.shared))

    def conflicts(self) -> Iterator[MergeConflict]:
        arrivals = {renames.get(name) for renames in self.renames for name in self.shared}
        names = sorted(self.shared - arrivals)
        for side in self.sides:
            side.contents(names)  # at once
        for name in names:
            yield from self.file_conflicts(name)
        for side, renames in zip(self.sides, self.renames):
            yield from self.folder_conflicts(side, renames)

    def file_conflicts(self, name: str) -> Iterator[MergeConflict]:
        names = [renames.get(name, name) for renames in self.renames]
        ours, theirs = (side.contents([each])[each] for side, each in zip(self.sides, names))
        new_names = sorted(set(names) - {name})
        if len(new_names) == 2:
            yield from (MergeConflict(name=each, kind="add/add") for each in [name, *new_names])
        elif new_names and None in (ours, theirs):
            yield MergeConflict(name=new_names[0], kind="modify/delete")
        else:
            base = text_in_commit(self.common_dir, self.base, name)
            place = first_of(new_names) or name
            conflict = conflict_in(place, base, ours, theirs, self.sides[0].driver(place))
            yield from filter(None, [conflict or self.mode_conflict(name, base)])

    def mode_conflict(self, name: str, base: bytes | None) -> MergeConflict | None:
        paths = [os.path.join(side.tree.root, name) for side in self.sides]
        modes = {os.stat(path).st_mode & stat.S_IXUSR for path in paths if os.path.isfile(path)}
        if base is None:
            return MergeConflict(name=name, kind="add/add") if len(modes) == 2 else None
        survivors = [side for side in self.sides if side.has(name)]
        if len(survivors) != 1 or not modes or any(name in renames for renames in self.renames):
            return None
        was = entries_in(survivors[0].tree.root, [name], self.base)[name]
        is_changed = (was.mode == EXECUTABLE_MODE) != any(modes)
        return MergeConflict(name=name, kind="modify/delete") if is_changed else None

    def folder_conflicts(
        self, side: MergeSide, renames: Mapping[str, str]
    ) -> Iterator[MergeConflict]:
        """The other side's new file needs a folder that is a file here, or has been moved."""
        other = self.other(side)
        moved = {os.path.dirname(old): os.path.dirname(new) for old, new in renames.items()}
        changed = side.changed(self.base)
        for name in sorted(other.changed(self.base) - self.shared):
            folder, file = os.path.split(name)
            above = [name[:at] for at, char in enumerate(name) if char == "/"]
            blockers = [each for each in above if each in changed and side.has(each)]
            is_stranded = folder in moved and not os.path.isdir(
                os.path.join(side.tree.root, folder)
            )
            if (blockers or is_stranded) and other.has(name):
                place = first_of(blockers) or os.path.join(moved[folder], file)
                yield MergeConflict(name=place, kind="add/add")


def sessions_at(db: Store, paths: Sequence[str]) -> list[str]:
    """The sessions that wrote some files, in each one's latest uncommitted stretch."""
    sessions = []
    for path in paths:
        archive = archive_around(db, path)
        for past in archive.pasts([path]) if archive else ():
            steps = past.pending() or past.steps[-1:]
            sessions += flatten(step.suspects for step in steps if not is_from_git(step))
    return unique(sessions)


def first_lines(data: bytes) -> str:
    lines = [] if is_binary(data) else shown(data).splitlines()
    return "\n".join(capped([printable(line[:300]) for line in lines], 30))


def conflicts(db: Store, checkout: Checkout, with_sides: bool = False) -> ConflictsReport:
    from concurrent.futures import ThreadPoolExecutor

    present = [tree for tree in worktrees_of(in_git(checkout)) if is_there(tree.root)]
    trees = [tree for tree in present if tree.head]
    trees.sort(key=lambda tree: tree.root != checkout.root)
    with ThreadPoolExecutor(4) as pool:  # each waits for `git status`
        sides = list(pool.map(MergeSide, trees if len(trees) > 1 else []))
    authors = functools.cache(lambda path: sessions_at(db, [path]))
    rows: list[ConflictRow] = []
    for pair in itertools.combinations(sides, 2):
        base = merge_base(checkout.common_dir(), *sorted(side.tree.head for side in pair))
        conflicts = TrialMerge(*pair, base).conflicts() if base else ()
        for conflict in {conflict.name: conflict for conflict in conflicts}.values():
            paths = [os.path.join(side.tree.root, conflict.name) for side in pair]
            row: ConflictRow = {
                "path": conflict.name,
                "kind": conflict.kind,
                "line": conflict.line,
                "checkouts": [side.tree.root for side in pair],
                "branches": [side.tree.branch or "detached HEAD" for side in pair],
                "sessions": unique(flatten(map(authors, paths))),
            }
            if with_sides:
                row["sides"] = [first_lines(conflict.ours), first_lines(conflict.theirs)]
            rows.append(row)
    names = names_for(db, flatten(row["sessions"] for row in rows))
    return {"conflicts": rows, "worktrees": len(present), "names": names}


def format_conflicts(report: ConflictsReport) -> str:
    def cells(row: ConflictRow) -> list[str]:
        place = joined(":", one_line(row["path"]), str(row["line"] or ""))
        who = ", ".join(report["names"][session] for session in row["sessions"])
        return [paint(place, "removed"), row["kind"], who]

    if not report["conflicts"]:
        return f"No conflicts among {count(report['worktrees'], 'worktree')}."
    lines = []
    for _, group in itertools.groupby(report["conflicts"], lambda row: row["checkouts"]):
        rows = list(group)
        pair = zip(rows[0]["branches"], rows[0]["checkouts"])
        title = " and ".join(f"{one_line(branch)} in {tilde(root)}" for branch, root in pair)
        lines += [paint(title, "heading"), table([cells(row) for row in rows], "  ")]
    return "\n".join(lines)


# ---- Turns ---------------------------------------------------------------------------------------
# What happened, from each prompt to its answer.

UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


class TurnFile(TypedDict):
    path: str
    added: int
    removed: int


class TurnRow(TypedDict):
    session: str
    started: str
    ended: str | None
    prompt: str
    files: list[TurnFile]
    commits: list[str]
    failed: int  # calls
    denied: int
    lost: list[str]  # the losses that it caused, and that have not come back


class LogReport(TypedDict):
    turns: list[TurnRow]
    names: dict[str, str]


class Turn(Record):
    session: Session
    started: float
    ended: float = 0.0
    until: float = math.inf  # when its session's next turn began
    prompt: str = ""
    events: list[Event]

    def has(self, step: Change) -> bool:
        return owner_of(step) == self.session.id and self.spans(step)

    def spans(self, step: Change) -> bool:
        return self.started <= step.latest + CLOCK_TICK < self.until

    def commits(self) -> list[str]:
        """Those that git announced, and the last of each call, which is known in full."""
        made = flatten(event.made for event in self.events)
        announced = [each.split()[1] for each in made if each.startswith("commit ")]
        heads = [event.head for event in self.events if event.head and not event.failed]
        others = [each for each in announced if not any(head.startswith(each) for head in heads)]
        return unique(others + heads)


def duration_in(text: str) -> float:
    parts = re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([smhdw])", text.strip().lower())
    if not parts:
        raise ArchieError(f"{quote(text)} is no length of time; give one such as 30m, 2h or 3d")
    return float(parts[1]) * UNITS[parts[2]]


def turns_of(db: Store, session: Session, since: float) -> list[Turn]:
    turns: list[Turn] = []
    for event in events_since(db, session.id, since - UNITS["d"]):
        is_over = not turns or 0 < turns[-1].ended < event.at - STRAGGLER
        if event.kind == "prompt" or (is_over and event.kind in ("open", "close", "deny")):
            if turns:
                turns[-1].until = event.at
            began = event.at - event.duration
            turns.append(Turn(session=session, started=began, prompt=event.prompt, events=[]))
        if turns and event.kind in ("stop", "end") and not turns[-1].ended:
            turns[-1].ended = event.at
        if turns:
            turns[-1].events.append(event)
    for turn in turns:
        was_cut_short = not turn.ended and (turn.until < math.inf or not session.live())
        if was_cut_short:
            turn.ended = turn.events[-1].at
    return [turn for turn in turns if not 0 < turn.ended < since]


def turn_file(past: FileHistory, turn: Turn, name: str) -> TurnFile | None:
    """What a turn did to a file. Its steps that follow each other count as one."""
    row: TurnFile = {"path": name, "added": 0, "removed": 0}
    is_touched = False
    for is_own, group in itertools.groupby(past.steps, turn.has):
        steps = list(group)
        if not is_own or steps[0].before[-1].same(steps[-1].after[-1]):
            continue
        is_touched = True
        old = past.start_of(steps[0])
        new = past.content(steps[-1].after)
        if old is None or new is None:
            continue
        for hunk in hunks_between(lines_of(old), lines_of(new)):
            row["added"] += hunk.new.stop - hunk.new.start
            row["removed"] += hunk.old.stop - hunk.old.start
    return row if is_touched else None


def turn_row(turn: Turn, files: Sequence[TurnFile], losses: Sequence[Loss]) -> TurnRow:
    own = [loss for loss in losses if turn.session.id in loss.step.suspects]
    return {
        "session": turn.session.id,
        "started": iso(turn.started),
        "ended": iso(turn.ended) if turn.ended else None,
        "prompt": turn.prompt,
        "files": sorted(files, key=lambda file: file["path"]),
        "commits": turn.commits(),
        "failed": sum(event.failed for event in turn.events),
        "denied": sum(event.kind == "deny" for event in turn.events),
        "lost": [loss.file_losses[0].id for loss in own if turn.spans(loss.step)],
    }


def files_of_turns(
    db: Store, checkout: Checkout, turns: Sequence[Turn]
) -> dict[Turn, list[TurnFile]]:
    files: dict[Turn, list[TurnFile]] = {turn: [] for turn in turns}
    roots = watched_checkouts(checkout.project())
    paths = sighted_since(db, min(turn.started for turn in turns))
    for root in roots:
        repository = root if is_there(root) else checkout.root
        own = [path for path in paths if root_of(path, roots) == root]
        own = sorted(set(own) - ignored_files(checkout_of(repository), own))
        for past in HistoryLoader(db, root, repository).chronicles(own):
            owners = set(map(owner_of, past.steps))
            name = Checkout(root=root).relative(past.now.path)
            for turn in filter(lambda turn: turn.session.id in owners, turns):
                files[turn] += filter(None, [turn_file(past, turn, name)])
    return files


def day_log(db: Store, checkout: Checkout, session: Session | None, since: float) -> LogReport:
    project = checkout.project()
    roots = watched_checkouts(project)

    def is_here(each: Session) -> bool:
        return each.last >= since and (
            each.root in roots or checkout_of(each.root).project() == project
        )

    sessions = [session] if session else list(filter(is_here, recent_sessions(db)))
    turns = flatten(turns_of(db, each, since) for each in sessions)
    turns.sort(key=lambda turn: turn.started)
    files = files_of_turns(db, checkout, turns) if turns else {}
    losses = list(filter(Loss.stands, losses_of(db, checkout) if checkout.git_dir else ()))
    rows = [turn_row(turn, files[turn], losses) for turn in turns]
    return {"turns": rows, "names": names_for(db, (row["session"] for row in rows))}


def format_turn(row: TurnRow, names: Mapping[str, str]) -> str:
    def cells(file: TurnFile) -> list[str]:
        added = paint(f"+{file['added']}", "added")
        return [one_line(file["path"]), added, paint(f"-{file['removed']}", "removed")]

    started = seconds_of(row["started"])
    took = f"{seconds_of(row['ended']) - started:.0f}s" if row["ended"] else "running"
    when = time.strftime("%a %H:%M", time.localtime(started))
    [who] = short_names([row["session"]], names)
    prompt = row["prompt"] and quote(row["prompt"], 100)
    events = []
    if row["commits"]:
        events.append(f"committed {some([each[:10] for each in row['commits']])}")
    if row["failed"]:
        events.append(f"{count(row['failed'], 'call')} failed")
    if row["denied"]:
        events.append(paint(f"{count(row['denied'], 'call')} stopped", "warn"))
    if row["lost"]:
        events.append(paint(f"lost {some(row['lost'])}", "deny"))
    head = joined("  ", when, paint(who, "commit"), prompt, took)
    files = capped(table([cells(file) for file in row["files"]], "  ").splitlines(), 15)
    return joined("\n", head, *files, f"  {'; '.join(events)}" if events else "")


def format_log(report: LogReport) -> str:
    if not report["turns"]:
        return "No agent has taken a turn in this project in that time."
    turns = [format_turn(row, report["names"]) for row in report["turns"]]
    return paragraphs(*turns, "\n".join(paint(name, "faint") for name in report["names"].values()))


# ---- Trimming ------------------------------------------------------------------------------------
# Which copies go, when they are old or there are too many.

TRIMMED_TO = 0.8  # of the room, so that the next trim is some way off
SUPERSEDED, ON_THE_DISK, ONLY_COPY = range(3)  # the order in which copies go


class Copy(Record):
    file: str
    kept_at: float
    blocks: int
    worth: int = SUPERSEDED

    @property
    def path(self) -> str:
        """Of the file that it is a version of."""
        return os.path.dirname(self.file).removeprefix(home("versions"))


def all_copies() -> list[Copy]:
    copies = []
    for folder, _, names in os.walk(home("versions")):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                found = os.stat(os.path.join(folder, name))
                blocks = blocks_for(found.st_size) + (name == names[0])  # one for its folder
                copies.append(
                    Copy(file=os.path.join(folder, name), kept_at=found.st_mtime, blocks=blocks)
                )
    return sorted(copies, key=lambda copy: copy.kept_at)


def copies_of_lost_work(db: Store) -> dict[str, float]:
    """What it takes to restore each loss, and when that was."""
    needed = {}
    checkouts = filter(lambda each: each.git_dir, map(checkout_of, watched_checkouts(None)))
    for checkout in {each.project(): each for each in checkouts}.values():
        with contextlib.suppress(ArchieError):  # its files' newest copies stay all the same
            for file_loss in flatten(loss.standing() for loss in losses_of(db, checkout)):
                for seen in (file_loss.copy, *file_loss.step.after):
                    needed[copy_path(seen)] = file_loss.step.latest
    return needed


def rank_copies(db: Store, copies: Sequence[Copy]) -> None:
    """Give each copy its worth. A file's newest may be the only one, unless it is on the disk."""
    for path, copy in {copy.path: copy for copy in copies}.items():
        last = first_of(latest_sightings(db, path, 1)) or Sighting(path=path)
        now = last if untouched(last) else sight_entry(path) or Sighting()
        if copy_path(now) == copy.file:
            copy.worth = ON_THE_DISK
        elif now.gone or last.role != "clean":
            copy.worth = ONLY_COPY
    needed = copies_of_lost_work(db)
    for copy in copies:
        if copy.file in needed:
            copy.worth = ONLY_COPY
            copy.kept_at = max(copy.kept_at, needed[copy.file])


def first_to_go(copy: Copy) -> tuple[int, float]:
    return copy.worth, copy.kept_at if copy.worth == SUPERSEDED else -copy.blocks


def erase(copy: Copy) -> None:
    with contextlib.suppress(OSError):
        os.unlink(copy.file)
        os.removedirs(os.path.dirname(copy.file))  # as far as they are empty


def trim(db: Store, megabytes: float) -> None:
    """Erase the copies that have expired, and then the least needed until the rest fit."""
    room = megabytes * (1 << 20) / BLOCK
    counted = tallied()
    copies = all_copies()
    expiry = time.time() - KEEP_DAYS * 86400
    blocks = sum(copy.blocks for copy in copies)
    goal = room * TRIMMED_TO if blocks > room else room
    if blocks > room or any(copy.kept_at < expiry for copy in copies):
        rank_copies(db, copies)
        copies.sort(key=lambda copy: (copy.kept_at >= expiry, first_to_go(copy)))
    for copy in copies:
        if copy.kept_at < expiry or blocks > (room if copy.worth == ONLY_COPY else goal):
            erase(copy)
            blocks -= copy.blocks
    added_meanwhile = max(tallied() - counted, 0) // BLOCK
    if counted or blocks:
        replace_file(home("tally"), b"." * (blocks + added_meanwhile), 0o600)
    if added_meanwhile and tallied() > megabytes * (1 << 20):
        trim(db, megabytes)


def forget_versions(db: Store, checkout: Checkout, given: str) -> VersionsReport:
    import shutil

    path = kept_path(checkout, given)
    erased = sum(len(names) for _, _, names in os.walk(copies_of(path)))
    if os.path.isdir(copies_of(path)):
        shutil.rmtree(copies_of(path))
        trim(db, math.inf)
    return {"versions": [], "names": {}, "forgotten": erased}


# ==== Project =====================================================================================
# What a checkout is made of: patterns, imports, the model, decisions, rules.
# Uses: Doorstep, Basics, Git, Common

# ---- Patterns ------------------------------------------------------------------------------------
# `*` stays inside a folder, `**` crosses folders, and a folder covers what is in it. A pattern in
# normal form is relative to the root and spells that last rule out: `api` is `api/**`.

PATTERN_LIMIT = 500  # characters


def normal_pattern(checkout: Checkout, pattern: str) -> str:
    if not pattern.strip() or len(pattern) > PATTERN_LIMIT or printable(pattern) != pattern:
        cause = f"{quote(pattern, 40)} is no path pattern"
        raise ArchieError(f"{cause}; one has 1 to {PATTERN_LIMIT} printable characters")
    path = spelled_on_disk(os.path.normpath(checkout.path(pattern)))
    if not within(path, checkout.root):  # it may name the checkout through a link
        path = real_path(path)
    if not within(path, checkout.root):
        cause = f"{quote(pattern)} is outside {checkout.root}"
        raise ArchieError(f"{cause}; give a path relative to that folder")

    parts = []
    for part in checkout.relative(path).split("/"):
        if part.startswith("**") and part.strip("*"):  # `**.py` is `**/*.py`
            parts += ["**", part[1:]]
        elif part != ".":
            parts.append(part)
    name = os.path.basename(path)
    if name == "**":
        return "/".join([*parts[:-1], "*", "**"])
    if pattern.endswith("/"):
        return "/".join([*parts, "*", "**"])
    is_file = os.path.isfile(path) or (os.path.splitext(name)[1] and not os.path.isdir(path))
    return "/".join(parts if is_file else [*parts, "**"])


def intersect(
    a: Sequence[str], b: Sequence[str], star: str, agree: Callable[[str, str], bool]
) -> bool:
    """Whether some sequence fits both `a` and `b`, in which `star` stands for any run of items."""
    reached = set()
    todo = [(0, 0)]
    while todo:
        i, j = todo.pop()
        if (i, j) in reached or i > len(a) or j > len(b):
            continue
        reached.add((i, j))
        if (i < len(a) and a[i] == star) or (j < len(b) and b[j] == star):
            todo += [(i + 1, j), (i, j + 1)]  # the star ends here, or takes the other's item
        elif i < len(a) and j < len(b) and agree(a[i], b[j]):
            todo.append((i + 1, j + 1))
    return (len(a), len(b)) in reached


def names_overlap(a: str, b: str) -> bool:
    if a == b or "*" in (a, b):
        return True
    return "*" in a + b and intersect(a, b, "*", str.__eq__)


def overlap(a: str, b: str) -> bool:
    """Whether some file could match both of two patterns in normal form."""
    if "*" not in a + b:
        return a == b
    a_head = a.partition("*")[0]
    b_head = b.partition("*")[0]
    start_alike = a_head.startswith(b_head.rstrip("/")) or b_head.startswith(a_head.rstrip("/"))
    return start_alike and intersect(a.split("/"), b.split("/"), "**", names_overlap)


def any_overlap(these: Iterable[str], those: Iterable[str]) -> bool:
    return any(overlap(a, b) for a, b in itertools.product(these, those))


def pattern_for(path: str) -> str:
    """The pattern that means just one file. In a file's name, a star is only a character."""
    return path.replace("*", "\0")


def covers(patterns: Iterable[str], path: str) -> bool:
    exact = pattern_for(path)
    return any(overlap(exact, pattern) for pattern in patterns)


def fixed_part(pattern: str) -> str:
    """The folder or file that a pattern cannot leave."""
    head, star, _ = pattern.partition("*")
    return head.rpartition("/")[0] if star else pattern


def parents(path: str) -> list[str]:
    """The folders above a relative path, nearest first and ending with ""."""
    folders = []
    while path:
        path = path.rpartition("/")[0]
        folders.append(path)
    return folders


def with_parents(folders: Iterable[str]) -> list[str]:
    return unique(flatten([folder, *parents(folder)] for folder in folders))


# ---- Imports -------------------------------------------------------------------------------------
# What a source file imports, outside its comments and strings.

if TYPE_CHECKING:
    Imports = Iterator[tuple[int, str]]  # each module, after its offset in the text

LANGUAGES = {
    **dict.fromkeys(".py .pyi .ipynb".split(), "python"),
    **dict.fromkeys(".js .jsx .mjs .cjs .ts .tsx .mts .cts .vue .svelte".split(), "js"),
    ".go": "go",
    ".java": "java",
    ".rs": "rust",
}
DOUBLE = r'"(?:[^"\\\n]|\\.)*"'
SINGLE = r"'(?:[^'\\\n]|\\.)*'"
TRIPLE = r'"""(?:[^\\]|\\.)*?(?:"""|\Z)'
SLASHES = r"//[^\n]*|/\*.*?(?:\*/|\Z)"
JS_REGEX = r"(?<=[=(,:!&|?]) ?/(?![/*])(?:[^/\\\n\[]|\\.|\[[^\]\n]{0,200}\]){1,400}/"
NOT_CODE = {
    "python": (r"#[^\n]*", TRIPLE, TRIPLE.replace('"', "'"), DOUBLE, SINGLE),
    "js": (SLASHES, DOUBLE, SINGLE, r"`(?:[^`\\]|\\.)*`", JS_REGEX),
    "go": (SLASHES, DOUBLE, SINGLE, r"`[^`]*`"),
    "rust": (SLASHES, r'\bb?r(#*)".*?(?:"\1|\Z)', r'"(?:[^"\\]|\\.)*"', r"'(?:[^'\\]|\\.)'"),
    "java": (SLASHES, TRIPLE, DOUBLE, SINGLE),
}
PYTHON_IMPORT = (
    r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?"
    r"import\b[ \t]*(\([^()]*\)|(?:[^\n;\\]|\\\n)+)"
)
PYTHON_DYNAMIC_IMPORT = r"""\b(?:import_module|__import__)\(\s*(["']\0+["'])"""
JS_FROM = r"(?:im|ex)port\b[\w\s{},*$]{0,9000}?\bfrom"
JS_IMPORT = rf"""(?<![\w.$])(?:{JS_FROM}|import|(?:require|import)\s*\()\s*(["'`]\0*["'`])"""
GO_STRING = r'["`]\0*["`]'
GO_IMPORT = rf"\bimport\b\s*(?:\([^()]*\)|[\w. ]*{GO_STRING})"
JAVA_IMPORT = r"\bimport\s+(?:static\s+)?([\w.]+)"
JAVA_FULL_NAME = r"(?<![\w.])((?:[a-z]\w*\.){2,}[A-Z]\w*)"
RUST_USE = r"\b(?:use|extern\s+crate)\s+([\w\s:{},*]{1,4000});"
RUST_FULL_PATH = r"(?<![\w.])(?<![\w>]::)[a-z_]\w*(?:::\w+)+"


def language_of(path: str) -> str:
    return LANGUAGES.get(os.path.splitext(path)[1].lower(), "")


def code_of(text: str, language: str) -> str:
    """`text` with its comments blanked and its strings hollowed out, and the rest in its place."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        if found[0] in "\"'`":
            return found[0] + "\0" * (len(found) - 2) + found[-1]
        return " " * len(found)

    return re.sub("|".join(NOT_CODE[language]), blank, text, flags=re.S)


def plain_json(text: str) -> str:
    """Settings files often allow comments and trailing commas. This blanks them."""
    code = re.sub(r",(?=\s*[\]}])", " ", code_of(text, "go"))
    return "".join(" " if kept == " " else char for kept, char in zip(code, text))


def string_at(text: str, span: tuple[int, int]) -> str:
    """What stood in a string that `code_of` hollowed out."""
    start, end = span
    return text[start + 1 : end - 1]


def python_imports(text: str, code: str) -> Imports:
    for match in re.finditer(PYTHON_IMPORT, code):
        package = match[1] or ""
        dot = "." if package and not package.endswith(".") else ""
        for item in re.sub(r"[()\\]", " ", match[2]).split(","):
            name = first_of(item.split())  # without its `as`
            if name == "*":
                yield match.start(2), package
            elif name:
                yield match.start(2), package + dot + name
    for match in re.finditer(PYTHON_DYNAMIC_IMPORT, code):
        yield match.start(), string_at(text, match.span(1))


def js_imports(text: str, code: str) -> Imports:
    for match in re.finditer(JS_IMPORT, code):
        yield match.start(1), string_at(text, match.span(1))


def go_imports(text: str, code: str) -> Imports:
    for block in re.finditer(GO_IMPORT, code):
        for match in re.compile(GO_STRING).finditer(code, *block.span()):
            yield match.start(), string_at(text, match.span())


def java_imports(text: str, code: str) -> Imports:
    for match in re.finditer(f"{JAVA_IMPORT}|{JAVA_FULL_NAME}", code):
        yield match.start(), (match[1] or match[2]).rstrip(".")


def rust_imports(text: str, code: str) -> Imports:
    for match in re.finditer(RUST_USE, code):
        for path in rust_paths(match[1]):
            yield match.start(), path
    rest = re.sub(RUST_USE, lambda match: " " * len(match[0]), code)
    for match in re.finditer(RUST_FULL_PATH, rest):  # a crate needs no `use`
        yield match.start(), match[0]


def rust_paths(tree: str) -> Iterator[str]:
    """The paths in a tree such as `a::{b, c::{self, d}}`."""
    prefixes: list[list[str]] = [[]]
    path: list[str] = []
    for token in re.findall(r"\bas\s+\w+|\w+|[{},]", tree + ","):
        if token == "{":
            prefixes.append(prefixes[-1] + path)
            path = []
        elif token in ",}":
            if path:
                yield "::".join(prefixes[-1] + path).removesuffix("::self")
            if token == "}" and len(prefixes) > 1:
                prefixes.pop()
            path = []
        elif len(token.split()) == 1:  # else it is an alias
            path.append(token)


IMPORT_READERS = {
    "go": go_imports,
    "java": java_imports,
    "js": js_imports,
    "python": python_imports,
    "rust": rust_imports,
}


def imports_in(path: str, text: str) -> list[tuple[int, str]]:
    """Each imported module, with its offset in the text."""
    language = language_of(path)
    if not language:
        return []
    return list(IMPORT_READERS[language](text, code_of(text, language)))


# ---- Resolving imports ---------------------------------------------------------------------------
# Where in the checkout an import leads.

MANIFESTS = "package.json pyproject.toml setup.py Cargo.toml go.mod pom.xml build.gradle".split()
JS_CONFIGS = ("tsconfig.json", "jsconfig.json")
JS_SUFFIXES = ".ts .tsx .js .jsx .mts .mjs .cts .cjs .d.ts .vue .svelte".split()
SETTINGS_LIMIT = 256 << 10  # characters of a tsconfig.json


def manifest_field(text: str, name: str) -> str:
    """A package's `name` or `description`, from a manifest in JSON, TOML, Python or Go's format."""
    with contextlib.suppress(ValueError, RecursionError):
        return field(json.loads(text), name, str)
    section = re.split(r"(?m)^\[(?:package|project|tool\.poetry)\]", text)[-1]
    assigned = re.search(rf"""(?m)^\s*{name}\s*=\s*(?:"{{3}}\s*([^"]+)|["']([^"'\n]+))""", section)
    if assigned:
        return one_line((assigned[1] or assigned[2]).replace("\\\n", ""))
    module = re.search(r"(?m)^module\s+(\S+)", text)
    return one_line(module[1]) if module and name == "name" else ""


def leading_dots(module: str) -> int:
    return len(module) - len(module.lstrip("."))


class Aliases(Record):
    """What a tsconfig.json says of where modules are. Folders start at the checkout's root."""

    base: str | None = None  # its baseUrl
    paths: Mapping[str, object] = {}
    folder: str = ""  # of the file that gives the paths

    def over(self, inherited: Aliases) -> Aliases:
        paths_from = self if self.paths else inherited
        return replace(paths_from, base=inherited.base if self.base is None else self.base)

    def places(self, module: str) -> list[str]:
        """Where a module may be, best first. Of the patterns, only the longest match counts."""
        places = [] if self.base is None else [os.path.join(self.base, module)]
        for pattern in sorted(self.paths, key=lambda each: ("*" in each, -each.find("*"))):
            match = re.fullmatch(re.escape(pattern).replace(r"\*", "(.*)", 1), module)
            if match:
                rest = first_of(match.groups()) or ""
                targets = [
                    str(each).replace("*", rest) for each in field(self.paths, pattern, list)
                ]
                folder = self.folder if self.base is None else self.base
                return [os.path.join(folder, target) for target in targets] + places
        return places


class Resolver:
    """Finds the file or folder that an import means, by looking only where it could be."""

    def __init__(self, checkout: Checkout, folders: Iterable[str]) -> None:
        self.checkout = checkout
        self.folders = with_parents(folders)
        self.entries = functools.cache(self.list_folder)
        self.package_in = functools.cache(self.read_package)
        self.aliases_in = functools.cache(self.read_aliases)

    def resolve(self, path: str, module: str) -> str | None:
        by_language = {
            "go": self.go,
            "java": self.java,
            "js": self.js,
            "python": self.python,
            "rust": self.rust,
        }
        found = by_language[language_of(path)](path, module)
        if found is None or found.startswith(("..", "/")):
            return None
        return found

    def list_folder(self, folder: str) -> frozenset[str]:
        try:
            return frozenset(os.listdir(self.checkout.path(folder)))
        except (OSError, ValueError):
            return frozenset()

    def read_package(self, folder: str, manifest: str) -> str:
        return manifest_field(read_text(self.checkout.path(os.path.join(folder, manifest))), "name")

    def holding(self, folders: Iterable[str], *names: str) -> list[str]:
        """Those of the folders that hold one of these files."""
        return [folder for folder in folders if not self.entries(folder).isdisjoint(names)]

    def reach(self, folder: str, parts: Sequence[str]) -> tuple[int, str]:
        """How many of a module's parts lead on from a folder, and where they lead."""
        for steps, part in enumerate(parts):
            names = [part + suffix for suffix in ("", ".py", ".pyi", ".rs", ".java")]
            entry = first_of(filter(self.entries(folder).__contains__, names))
            if not entry:
                return steps, folder
            folder = os.path.join(folder, entry)
        return len(parts), folder

    def first(self, folders: Iterable[str], parts: Sequence[str], at_least: int = 1) -> str | None:
        """Where a module leads from the first folder in which enough of its parts exist."""
        for folder in folders:
            steps, place = self.reach(folder, parts)
            if steps >= at_least:
                is_new = steps < len(parts) and not language_of(place)  # it may be written next
                return os.path.join(place, parts[steps]) if is_new else place
        return None

    def in_package(self, path: str, module: str, manifest: str) -> tuple[str, list[str]] | None:
        """The folder of the own package that `module` starts with, and the module's other parts."""
        folders = [*self.folders, *parents(path)]
        packages = {self.package_in(folder, manifest): folder for folder in folders}
        for name in sorted(filter(None, packages), key=len, reverse=True):
            spelled = name.replace("-", "_") if manifest == "Cargo.toml" else name
            if within(module, spelled):
                return packages[name], module[len(spelled) :].split("/")[1:]
        return None

    @functools.cached_property
    def python_projects(self) -> list[str]:
        return self.holding(self.folders, "pyproject.toml", "setup.py")

    def is_python_root(self, folder: str) -> bool:
        return not folder or "__init__.py" not in self.entries(folder)

    def python_roots(self, path: str) -> list[str]:
        """Below a project's `src`, a folder without __init__.py is a namespace, and no root."""
        own = list(filter(self.is_python_root, parents(path)))
        for project in self.holding(own, "pyproject.toml", "setup.py")[:1]:
            source = os.path.join(project, "src")
            own = [folder for folder in own if not folder.startswith(f"{source}/")]
        roots = [*own, *self.python_projects]
        return unique(flatten([root, os.path.join(root, "src")] for root in roots))

    def python(self, path: str, module: str) -> str | None:
        parts = module.lstrip(".").split(".")
        dots = leading_dots(module)
        if dots:
            return self.first(parents(path)[dots - 1 : dots], parts, 0)

        def depth(root: str) -> int:
            """Any folder can be a package, but `import docker` means no folder of Dockerfiles."""
            steps, place = self.reach(root, parts)
            names = [place, *self.entries(place)] if steps else []
            is_python = steps > 1 or any(language_of(name) == "python" for name in names)
            return steps if is_python else 0

        best = max(self.python_roots(path), key=depth)  # projects may share a namespace
        return self.first([best], parts) if depth(best) else None

    def read_aliases(self, config: str, depth: int = 8) -> Aliases:
        """A tsconfig's own, over those that it extends, over those of its references."""
        try:
            settings = json.loads(plain_json(read_text(self.checkout.path(config), SETTINGS_LIMIT)))
        except (ValueError, RecursionError):
            return Aliases()
        folder = os.path.dirname(config)
        options = field(settings, "compilerOptions", dict)
        aliases = Aliases(paths=field(options, "paths", dict), folder=folder)
        if isinstance(options.get("baseUrl"), str):
            aliases.base = os.path.join(folder, options["baseUrl"])
        others = field(settings, "extends", list)[::-1] or [field(settings, "extends", str)]
        others += [f"./{field(each, 'path', str)}" for each in field(settings, "references", list)]
        for other in others[:8] if depth else ():
            file = self.config_named(config, str(other))
            aliases = aliases.over(self.aliases_in(file, depth - 1)) if file else aliases
        return aliases

    def config_named(self, config: str, name: str) -> str | None:
        places = [os.path.join(folder, "node_modules", name) for folder in parents(config)]
        package = self.in_package(config, name, "package.json")
        if package:
            places.insert(0, os.path.join(package[0], *package[1]))
        if name.startswith("."):
            places = [os.path.join(os.path.dirname(config), name)]
        files = flatten([place, f"{place}.json"] for place in map(os.path.normpath, places))
        if not name.startswith("."):  # a referenced folder is another project
            files += [f"{place}/tsconfig.json" for place in places]
        return first_of(file for file in files if os.path.isfile(self.checkout.path(file)))

    def js_module(self, place: str) -> str | None:
        """The file that a path means with its suffix put right, or else its folder."""
        folder, name = os.path.split(os.path.normpath(place))
        bare = re.sub(r"\.[cm]?jsx?$", "", name)
        names = [bare + suffix for suffix in JS_SUFFIXES]
        names.insert(0 if language_of(name) else len(names), name)
        entry = first_of(filter(self.entries(folder).__contains__, names))
        return entry and os.path.join(folder, entry)

    def is_js_module(self, place: str) -> bool:
        """A folder is one only with an index: `src/redux/` does not hide the package `redux`."""
        names = [name.partition(".")[0] for name in self.entries(place)]
        return not names or "index" in names or "package" in names

    def js_alias(self, path: str, module: str) -> str | None:
        """Where the nearest tsconfig.json or jsconfig.json sends a module."""
        for folder in self.holding(parents(path), *JS_CONFIGS)[:1]:
            name = first_of(filter(self.entries(folder).__contains__, JS_CONFIGS)) or ""
            places = self.aliases_in(os.path.join(folder, name)).places(module)
            found = first_of(filter(self.is_js_module, filter(None, map(self.js_module, places))))
            is_promised = places and not places[0].endswith(module)  # it may be written next
            if not found and is_promised and self.entries(os.path.dirname(places[0])):
                found = os.path.normpath(places[0])
            return None if found and "node_modules" in found else found
        return None

    def js(self, path: str, module: str) -> str | None:
        if module.startswith("."):
            place = os.path.normpath(os.path.join(os.path.dirname(path), module))
            return self.js_module(place) or self.first([""], place.split("/"))
        return self.js_alias(path, module) or self.js_by_custom(path, module)

    def js_by_custom(self, path: str, module: str) -> str | None:
        """A package of this checkout, or an alias that bundlers often have."""
        package = self.in_package(path, module, "package.json")
        own = first_of(self.holding(parents(path), "package.json")) or ""
        folder, parts = package or (own, module.split("/")[1:])
        if not package and not module.startswith(("@/", "~/", "src/")):
            return None
        roots = [os.path.join(folder, "src"), folder]
        files = (self.js_module(os.path.join(root, *parts)) for root in roots if parts)
        found = first_of(filter(None, files)) or (parts and self.first(roots, parts))
        return found or (folder if package else None)

    def go(self, path: str, module: str) -> str | None:
        package = self.in_package(path, module, "go.mod")
        if not package:
            return None
        folder, parts = package
        return os.path.join(folder, *parts)

    def rust(self, path: str, module: str) -> str | None:
        first, *rest = module.split("::")
        if first == "crate":
            crate = first_of(self.holding(parents(path), "Cargo.toml")) or ""
            roots = self.holding(parents(path), "lib.rs", "main.rs")
            return self.first([*roots[:1], os.path.join(crate, "src")], rest)
        if first in ("self", "super"):
            own = re.sub(r"(/mod|/lib|/main)?\.rs$", "", path)
            ups = [first, *rest].count("super")
            below = [part for part in rest if part != "super"]
            return self.first([own, *parents(own)][ups : ups + 1], below)
        package = self.in_package(path, module.replace("::", "/"), "Cargo.toml")
        if not package:
            return None
        folder, parts = package
        return self.first([os.path.join(folder, "src")], parts, min(len(parts), 1)) or folder

    def java(self, path: str, module: str) -> str | None:
        parts = module.split(".")
        packages = [part for part in parts if part[:1].islower()]
        roots = parents(path)
        for folder in self.folders:
            roots += [os.path.join(folder, "src/main/java"), os.path.join(folder, "src")]
        return self.first(roots, parts, max(len(packages), 1))


# ---- Model ---------------------------------------------------------------------------------------
# Elements and rules, as .archie.json gives them.

if TYPE_CHECKING:
    ElementKind = Literal["person", "system", "container", "component"]
    Severity = Literal["critical", "high", "medium", "low"]

MODEL_FORMAT = 1
MODEL_LIMIT = 4 << 20  # characters
ELEMENT_LIMIT = 5000
NESTING_LIMIT = 20
KINDS: Sequence[ElementKind] = ("person", "system", "container", "component")
SEVERITIES: Sequence[Severity] = ("critical", "high", "medium", "low")
OFFENCES = {  # what a rule can check, and the words for breaking it
    "forbid_import": "imports",
    "forbid_dependency": "depends on",
    "forbid_pattern": "matches",
    "require_pattern": "lacks",
    "file_name": "the name must match",
    "protected": "protected",
}
MODEL_KEYS: dict[str, Shape] = {
    "version": "integer",
    "elements": "list",
    "rules": "list",
    "$schema": "string",
}
ELEMENT_KEYS: dict[str, Shape] = {
    **dict.fromkeys(("name", "kind", "parent", "description", "technology"), "string"),
    **dict.fromkeys(("paths", "uses", "owners", "tags"), "string[]"),
}
RULE_KEYS: dict[str, Shape] = {
    **dict.fromkeys(("title", "severity", "suggestion", "description"), "string"),
    **dict.fromkeys(("in", "except", *OFFENCES), "string[]"),
    "protected": "boolean",
}


class ElementRow(TypedDict):
    name: str
    kind: ElementKind
    parent: str
    description: str
    technology: str
    paths: list[str]
    uses: list[str]
    owners: list[str]
    tags: list[str]


class RuleRow(TypedDict):
    title: str
    severity: Severity
    suggestion: NotRequired[str]


class Element(Record):
    name: str = ""
    kind: ElementKind = "component"
    parent: str = ""
    description: str = ""
    technology: str = ""
    paths: Sequence[str] = ()
    uses: Sequence[str] = ()
    owners: Sequence[str] = ()
    tags: Sequence[str] = ()

    def row(self) -> ElementRow:
        return {
            "name": self.name,
            "kind": self.kind,
            "parent": self.parent,
            "description": self.description,
            "technology": self.technology,
            "paths": list(self.paths),
            "uses": list(self.uses),
            "owners": list(self.owners),
            "tags": list(self.tags),
        }

    def entry(self) -> Json:
        """As a model file has it."""
        return {key: value for key, value in self.row().items() if value}


class Target(Record):
    """An element or a path pattern, resolved so that checkouts whose models differ can compare."""

    name: str = ""
    lineage: Sequence[str] = ()  # an element's name, then its ancestors'; nothing for a pattern
    patterns: Sequence[str] = ()  # in normal form, its descendants' included

    def is_inside(self, other: Target) -> bool:
        """Whether both are elements, and this is the other or descends from it."""
        ancestors = [name.casefold() for name in self.lineage]
        return bool(other.lineage) and other.name.casefold() in ancestors

    def meets(self, other: Target) -> bool:
        if self.is_inside(other) or other.is_inside(self):
            return True
        return any_overlap(self.patterns, other.patterns)


def file_target(path: str) -> Target:
    return Target(name=one_line(path, PATTERN_LIMIT), patterns=[pattern_for(path)])


def patterns_of(targets: Iterable[Target]) -> list[str]:
    return flatten(target.patterns for target in targets)


class Rule(Record):
    title: str
    severity: Severity
    suggestion: str
    check: str  # one of OFFENCES
    values: Sequence[str]
    inside: Sequence[Target]  # nothing means everywhere
    excepted: Sequence[Target]
    source: Mapping[str, Any]  # as it was written

    def row(self) -> RuleRow:
        return {"title": self.title, "severity": self.severity, "suggestion": self.suggestion}

    def binds(self, target: Target) -> bool:
        for spared in self.excepted:
            covered = [covers(spared.patterns, pattern) for pattern in target.patterns]
            if target.is_inside(spared) or (covered and all(covered)):
                return False
        return not self.inside or any(scope.meets(target) for scope in self.inside)


def check_expression(expression: str, check: str) -> None:
    try:
        re.compile(expression, re.M)
    except (re.error, RecursionError, OverflowError) as error:
        cause = f"bad regular expression {quote(expression)} in {check}: {error}"
        raise ArchieError(cause) from None


def without_nested(patterns: Sequence[str]) -> list[str]:
    """The patterns that no other one's folder holds."""
    whole_folders = set()
    for pattern in patterns:
        folder = fixed_part(pattern)
        if pattern.removeprefix(folder) in ("/**", "/*/**"):
            whole_folders.add(folder)
    return [p for p in unique(patterns) if whole_folders.isdisjoint(parents(fixed_part(p)))]


class Model:
    """A checked model. The constructor names the place and the cause of the first fault."""

    def __init__(self, checkout: Checkout, document: object, source: str = MODEL_FILE) -> None:
        self.checkout = checkout
        self.source = source
        self.elements: dict[str, Element] = {}  # by folded name
        self.targets: dict[str, Target] = {}
        self.own_patterns: dict[str, list[str]] = {}
        self.by_folder: dict[str, list[tuple[str, str]]] = {}  # patterns and their elements
        self.rules: list[Rule] = []
        with at_place(source):
            self.document = checked_fields(document, MODEL_KEYS)
            self.read(self.document.get("elements", ()), self.document.get("rules", ()))

    def read(self, elements: Sequence[object], rules: Sequence[object]) -> None:
        if self.document.get("version", MODEL_FORMAT) != MODEL_FORMAT:
            cause = f"this Archie reads version {MODEL_FORMAT} only"
            raise ArchieError(f"{cause}; a later one needs a newer archie.py")
        if max(len(elements), len(rules)) > ELEMENT_LIMIT:
            raise ArchieError(f"more than {ELEMENT_LIMIT} elements or rules; merge some")
        for index, entry in enumerate(elements):
            self.add_element(entry, f"elements[{index}]")
        for index, element in enumerate(self.elements.values()):
            with at_place(f"elements[{index}] ({element.name})"):
                self.link(element)
        self.index()
        for index, entry in enumerate(rules):
            self.add_rule(entry, f"rules[{index}]")

    def add_element(self, entry: object, place: str) -> None:
        with at_place(place):
            fields = checked_fields(entry, ELEMENT_KEYS)
            element = Element(**fields)
            element.name = one_line(element.name, 500)
            if not element.name:
                raise ArchieError("an element needs a name")
        element.description = one_line(element.description, 500)
        element.technology = one_line(element.technology, 500)
        element.owners = [one_line(owner) for owner in element.owners]
        element.tags = [one_line(tag) for tag in element.tags]
        with at_place(f"{place} ({element.name})"):
            if element.name.casefold() in self.elements:
                raise ArchieError("duplicate name (names ignore case)")
            default_kind = "component" if element.parent else "container"
            element.kind = one_of(fields.get("kind", default_kind), KINDS, "kind")
            paths = [path.lstrip("/") or path for path in element.paths]
            self.own_patterns[element.name] = [normal_pattern(self.checkout, p) for p in paths]
        self.elements[element.name.casefold()] = element

    def link(self, element: Element) -> None:
        """Spell the elements that one names as they spell themselves."""
        if element.parent:
            element.parent = self.element(element.parent, "parent").name
        element.uses = [self.element(name, "element in uses").name for name in element.uses]

    def ancestry(self, element: Element) -> list[str]:
        lineage = [element.name]
        while element.parent:
            if element.parent in lineage:
                cycle = " > ".join([*lineage, element.parent])
                raise ArchieError(f"parent cycle: {cycle}; remove one of these parents")
            if len(lineage) >= NESTING_LIMIT:
                cause = f"{lineage[0]} is nested more than {NESTING_LIMIT} deep"
                raise ArchieError(f"{cause}; flatten it")
            lineage.append(element.parent)
            element = self.element(element.parent)
        return lineage

    def index(self) -> None:
        for element in self.elements.values():
            self.targets[element.name] = Target(name=element.name, lineage=self.ancestry(element))
        family_patterns: dict[str, list[str]] = {name: [] for name in self.targets}
        for name, patterns in self.own_patterns.items():
            for pattern in patterns:
                self.by_folder.setdefault(fixed_part(pattern), []).append((pattern, name))
            for ancestor in self.targets[name].lineage:
                family_patterns[ancestor] += patterns
        for name, patterns in family_patterns.items():
            self.targets[name].patterns = without_nested(patterns)

    def add_rule(self, entry: object, place: str) -> None:
        with at_place(place):
            fields = checked_fields(entry, RULE_KEYS)
        title = one_line(fields.get("title", ""))
        with at_place(f"{place} ({title})" if title else place):
            checks = [check for check in OFFENCES if fields.get(check)]
            if len(checks) != 1:
                raise ArchieError(f"a rule takes exactly one of {', '.join(OFFENCES)}")
            check = checks[0]
            values = self.rule_values(check, fields[check])
            rule = Rule(
                title=title or one_line(f"{check} {', '.join(values)}"),
                severity=one_of(fields.get("severity", ""), SEVERITIES, "severity"),
                suggestion=one_line(fields.get("suggestion", ""), 500),
                check=check,
                values=values,
                inside=[self.target(name) for name in fields.get("in", ())],
                excepted=[self.target(name) for name in fields.get("except", ())],
                source=fields,
            )
        self.rules.append(rule)

    def rule_values(self, check: str, written: Sequence[str]) -> Sequence[str]:
        if check == "protected":
            return []
        if check == "forbid_dependency":
            return [self.element(name).name for name in written]
        if check != "forbid_import":
            for expression in written:
                check_expression(expression, check)
        return written

    def element(self, name: str, what: str = "element") -> Element:
        found = self.elements.get(name.casefold()) or self.elements.get(one_line(name).casefold())
        if found:
            return found
        names = [element.name for element in self.elements.values()]
        raise ArchieError(f"unknown {what} {quote(name)}; {suggestion(name, names)}")

    def element_target(self, name: str) -> Target:
        return self.targets[self.element(name).name]

    def path_target(self, pattern: str) -> Target:
        normal = normal_pattern(self.checkout, pattern)
        name = self.checkout.relative(os.path.normpath(self.checkout.path(pattern)))
        if os.path.isabs(name):  # it was given through a link
            name = normal.removesuffix("/**")
        return Target(name=name, patterns=[normal])

    def target(self, name: str) -> Target:
        """An element, or else a pattern. A word that is no file but nearly an element is a slip."""
        if name.casefold() in self.elements:
            return self.element_target(name)
        exists = name.isprintable() and os.path.exists(self.checkout.path(name))
        is_bare_word = set(name).isdisjoint("/*.") and not exists
        if is_bare_word and nearest(name, self.targets):
            return self.element_target(name)
        return self.path_target(name)

    def family(self, names: Iterable[str]) -> list[str]:
        """These elements and their descendants."""
        heads = set(names)
        return [name for name, target in self.targets.items() if heads.intersection(target.lineage)]

    def lineages(self, names: Iterable[str]) -> list[str]:
        """These elements and their ancestors."""
        return unique(flatten(self.targets[name].lineage for name in names))

    def relatives(self, names: Sequence[str]) -> list[str]:
        """These elements, their ancestors and their descendants."""
        return unique(self.lineages(names) + self.family(names))

    def lineage_of(self, path: str) -> Sequence[str]:
        """The most specific element that covers a file, then its ancestors."""
        ranked = []
        for folder in (path, *parents(path)):
            for pattern, name in self.by_folder.get(folder, ()):
                if covers([pattern], path):
                    depth = len(self.targets[name].lineage)
                    ranked.append((len(folder), len(pattern.strip("*/")), depth, name))
        if not ranked:
            return ()
        *_, best = max(ranked)
        return self.targets[best].lineage

    def lineage_at(self, place: str) -> Sequence[str]:
        """Like `lineage_of`, for what an import leads to, which may be a folder."""
        is_folder = os.path.isdir(self.checkout.path(place))
        return self.lineage_of(f"{place}/_" if is_folder else place)

    def names_under(self, pattern: str) -> list[str]:
        """The element that holds a pattern, and those that the pattern reaches into."""
        holders = self.lineage_of(pattern.replace("*", "_"))
        names = list(holders[:1])
        if "*" in pattern:
            for name, own in self.own_patterns.items():
                if name not in holders and any_overlap([pattern], own):
                    names.append(name)
        return names

    def elements_in(self, targets: Iterable[Target]) -> list[Element]:
        """The elements that targets stand for. One from another checkout's model may be unknown."""
        names = []
        for target in targets:
            if target.lineage:
                names.append(target.lineage[0])
            else:
                names += flatten(map(self.names_under, target.patterns))
        keys = [name.casefold() for name in unique(names)]
        return [self.elements[key] for key in keys if key in self.elements]

    def rules_on(self, targets: Sequence[Target]) -> list[Rule]:
        rules = [rule for rule in self.rules if any(map(rule.binds, targets))]
        return sorted(rules, key=lambda rule: SEVERITIES.index(rule.severity))

    def resolver(self) -> Resolver:
        return Resolver(self.checkout, self.by_folder)

    def dependencies(self, resolver: Resolver, path: str, text: str) -> set[tuple[str, str]]:
        """Which element uses which, by one file's imports. Use within a family does not count."""
        user = self.lineage_of(path)
        if not user:
            return set()
        modules = {module for _, module in imports_in(path, text)}
        places = {resolver.resolve(path, module) for module in modules}
        pairs = set()
        for used in map(self.lineage_at, filter(None, places)):
            if used and used[0] not in user and user[0] not in used:
                pairs.add((user[0], used[0]))
        return pairs


def model_text(checkout: Checkout) -> str | None:
    if not os.path.exists(checkout.path(MODEL_FILE)):
        return None
    text = read_text(checkout.path(MODEL_FILE), MODEL_LIMIT + 1)
    if len(text) > MODEL_LIMIT:
        raise ArchieError(f"{MODEL_FILE} is larger than {MODEL_LIMIT >> 20} MB; shorten it")
    return text


@functools.lru_cache(maxsize=8)
def parse_model(root: str, text: str, source: str = MODEL_FILE) -> Model:
    return Model(checkout_of(root), parse_json(text, source), source)


def written_model(checkout: Checkout) -> Model | None:
    text = model_text(checkout)
    return None if text is None else parse_model(checkout.root, text)


def model_document(elements: Iterable[Element]) -> Json:
    entries = [element.entry() for element in elements]
    return {"version": MODEL_FORMAT, "elements": entries, "rules": []}


def format_model(document: Mapping[str, Any]) -> str:
    """A model as people like to edit it and git to merge it: one element or rule to a line."""

    def formatted(value: object) -> str:
        if not value or not isinstance(value, list):
            return json.dumps(value)
        entries = [f"    {json.dumps(entry, ensure_ascii=False)}" for entry in value]
        return "[\n" + ",\n".join(entries) + "\n  ]"

    members = [f"  {json.dumps(key)}: {formatted(value)}" for key, value in document.items()]
    return "{\n" + ",\n".join(members) + "\n}\n"


class DraftElement(Element):
    """An element whose name may not be unique yet, so that others refer to it by identity."""

    inside: DraftElement | None = None
    used: Sequence[DraftElement] = ()
    alias: str = ""  # what to call it if it has no parent, and shares its name with another such


def name_elements(drafts: Sequence[DraftElement]) -> Sequence[Element]:
    """Make names unique, parents first: by a parent's name, an alias, or at last a number."""
    everywhere = Counter(one_line(draft.name).casefold() for draft in drafts)
    on_top = Counter(one_line(draft.name).casefold() for draft in drafts if not draft.inside)
    taken = set()
    for draft in drafts:
        name = one_line(draft.name) or draft.kind
        if draft.inside and everywhere[name.casefold()] > 1:
            name = one_line(f"{draft.inside.name}/{name}")
        elif draft.alias and on_top[name.casefold()] > 1:
            name = one_line(draft.alias)
        draft.name = name
        number = 1
        while draft.name.casefold() in taken:
            number += 1
            draft.name = f"{name} {number}"
        taken.add(draft.name.casefold())
    for draft in drafts:
        draft.parent = draft.inside.name if draft.inside else ""
        draft.uses = unique(used.name for used in draft.used)
    return drafts


# ---- Derivation ----------------------------------------------------------------------------------
# A model for a checkout that has none. Packages and top folders are containers, and the source
# folders in them are components.

AUXILIARY = frozenset(
    """__tests__ bench benches benchmarks doc docs e2e example examples fixture fixtures sample
    samples spec template templates test testdata tests""".split()
)
OTHER_SOURCES = tuple(".c .cc .cpp .cs .ex .h .kt .php .rb .scala .sql .swift".split())
TEST_MARKS = ("_test.", ".test.", ".spec.", ".config.")
BUILD_SCRIPTS = ("setup.py", "conftest.py", "noxfile.py", "build.rs")
VERSION_MODULE = r"/(?:_*version_*|__about__)(?:/[^/]+|\.\w+)$"  # it only holds a number
PACKAGE_FILES = ("__init__", "__main__", "index", "lib", "main", "mod")  # they stand for the whole
LARGE_COMPONENT = 40  # source files beyond which a folder is split
DERIVED_LIMIT = 400  # elements
SAMPLE = 3000  # files whose imports are read
SAMPLE_SIZE = 64 << 10  # characters of each
SURVEY_AGE = 600  # seconds for which the walk of an unchanged checkout is reused


def is_source(path: str) -> bool:
    """Whether this is the product's own code, and not a test or an example."""
    *folders, name = path.lower().split("/")
    is_code = bool(language_of(name)) or name.endswith(OTHER_SOURCES)
    is_test = name.startswith("test_") or any(mark in name for mark in TEST_MARKS)
    return is_code and not is_test and AUXILIARY.isdisjoint(folders)


def is_modelled(path: str) -> bool:
    *folders, name = path.split("/")
    fits_a_pattern = path.isprintable() and "*" not in path and len(path) < PATTERN_LIMIT
    return fits_a_pattern and name != "archie.py" and all(map(is_own_folder, folders))


def subfolders(folder: str, files: Iterable[str]) -> dict[str, list[str]]:
    """Files by the subfolder that they lie in, and under `folder` itself those that lie in none."""
    groups: dict[str, list[str]] = {}
    for path in files:
        end = path.find("/", len(folder) + 1)
        groups.setdefault(path[:end] if end >= 0 else folder, []).append(path)
    return groups


def source_root(folder: str, sources: Sequence[str]) -> tuple[str, dict[str, list[str]]]:
    """The folder in which code fans out, past `src` or `main/java/com/shop`, and its subfolders."""
    while True:
        groups = subfolders(folder, sources)
        loose = groups.pop(folder, [])
        src = os.path.join(folder, "src")
        if src in groups:
            folder = src
        elif len(groups) == 1 and all(os.path.basename(path) == "setup.py" for path in loose):
            [folder] = groups
        else:
            return folder, groups
        sources = groups[folder]


def find_containers(files: Sequence[str]) -> dict[str, list[str]]:
    """The files of each package and top folder, and under "" those in the root."""
    packages = set()
    for folder, name in map(os.path.split, files):
        if name in MANIFESTS and folder and AUXILIARY.isdisjoint(folder.split("/")):
            packages.add(folder)
    workspaces = {"", *flatten(map(parents, packages))} - packages
    containers: dict[str, list[str]] = {}
    for path in files:
        # In a folder of packages, a folder without a manifest is their equal.
        below = [folder for folder in parents(path) if folder not in workspaces]
        if below:
            containers.setdefault(below[-1], []).append(path)
        elif "/" not in path:
            containers.setdefault("", []).append(path)
    return containers


def docstring_of(path: str) -> str:
    docstring = re.match(r'\s*"""\s*([^"\n]+)', read_text(path, 1000))
    return one_line(docstring[1], 160) if docstring else ""


def describe_folder(checkout: Checkout, folder: str) -> str:
    place = checkout.path(folder)
    for manifest in MANIFESTS:
        found = manifest_field(read_text(os.path.join(place, manifest)), "description")
        if found:
            return one_line(found, 160) if " " in found else ""  # some only repeat their name
    return docstring_of(os.path.join(place, "__init__.py"))


def draft_root(sources: Sequence[str]) -> list[DraftElement]:
    suffixes = {os.path.splitext(path)[1] for path in sources if path not in BUILD_SCRIPTS}
    if not suffixes:
        return []
    globs = sorted(f"*{suffix}" for suffix in suffixes)
    return [DraftElement(name="root", kind="container", paths=globs, alias="./")]


def folder_name(folder: str) -> str:
    """A Go folder such as `ec2/v2` is known by both parts."""
    *above, name = folder.split("/")
    return f"{above[-1]}/{name}" if above and re.fullmatch(r"v\d+", name) else name


def modules_in(checkout: Checkout, container: str, root: str, sources: Sequence[str]) -> list[str]:
    """The files that lie loose in a package, in a language where a file is a module."""
    marks = [f"{root}/__init__.py", *(f"{container}/{manifest}" for manifest in MANIFESTS)]
    if container == "src":
        marks += ["package.json", "Cargo.toml"]
    if not any(os.path.exists(checkout.path(mark)) for mark in marks):
        return []

    def is_module(path: str) -> bool:
        name = os.path.basename(path)
        is_the_whole = name.partition(".")[0] in PACKAGE_FILES or name in BUILD_SCRIPTS
        is_stub = name.endswith((".pyi", ".d.ts"))
        return language_of(name) in ("js", "python", "rust") and not is_the_whole and not is_stub

    modules = list(filter(is_module, subfolders(root, sources).get(root, [])))
    return modules if len(modules) > 1 else []


def draft_container(checkout: Checkout, folder: str, sources: list[str]) -> list[DraftElement]:
    """A container, then its components."""
    sources = [path for path in sources if not re.search(VERSION_MODULE, path[len(folder) :])]
    root, groups = source_root(folder, sources)
    name = folder_name(folder)
    if folder == "src" and os.path.exists(checkout.path(f"{root}/__init__.py")):
        name = os.path.basename(root)
    about = describe_folder(checkout, "" if folder == "src" else folder)
    container = DraftElement(
        name=name, kind="container", description=about, paths=[f"{folder}/"], alias=folder
    )
    modules = modules_in(checkout, folder, root, [each for each in sources if within(each, root)])
    has_own_name = os.path.basename(root) not in (name, name.replace("-", "_"), "src", "lib")
    if not groups and not modules and has_own_name:
        groups = {root: sources}  # one folder holds all the code

    drafts = [container]
    components = {}
    for subfolder, files in sorted(groups.items()):
        component = components[subfolder] = draft_component(checkout, subfolder, container)
        drafts.append(component)
        inner = sorted(subfolders(subfolder, files).keys() - {subfolder})
        if len(files) > LARGE_COMPONENT and len(inner) > 2:
            drafts += [draft_component(checkout, each, component) for each in inner]
    for module in modules:
        bare = os.path.splitext(module)[0]
        if bare not in components:  # `net.rs` and `net/` are one
            about = docstring_of(checkout.path(module))
            components[bare] = DraftElement(
                name=os.path.basename(bare), description=about, inside=container
            )
            drafts.append(components[bare])
        components[bare].paths = [*components[bare].paths, module]
    return drafts


def draft_component(checkout: Checkout, folder: str, parent: DraftElement) -> DraftElement:
    about = describe_folder(checkout, folder)
    return DraftElement(
        name=folder_name(folder), description=about, paths=[f"{folder}/"], inside=parent
    )


def derive_elements(checkout: Checkout, files: Sequence[str]) -> Sequence[Element]:
    def rank(draft: DraftElement) -> tuple[bool, bool, int]:
        """Containers first, then folders, then modules."""
        path = draft.paths[0]
        is_module = bool(draft.inside) and not path.endswith("/")
        return draft.inside is not None, is_module, path.rstrip("/").count("/")

    drafts = []
    for folder, members in sorted(find_containers(files).items()):
        sources = list(filter(is_source, members))
        drafts += draft_container(checkout, folder, sources) if folder else draft_root(sources)
    kept = set(sorted(drafts, key=rank)[:DERIVED_LIMIT])
    return name_elements([draft for draft in drafts if draft in kept])


def sample_of(paths: Iterable[str]) -> list[str]:
    """Some files to read, taken from each folder in turn."""
    ordered = sorted(paths, key=os.path.split)
    folders = [list(group) for _, group in itertools.groupby(ordered, os.path.dirname)]
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*folders))
    return list(itertools.islice(filter(None, in_turn), SAMPLE))


def derive_model(checkout: Checkout, files: Sequence[str]) -> Json:
    files = list(filter(is_modelled, files))
    document = model_document(derive_elements(checkout, files))
    model = Model(checkout, document)
    resolver = model.resolver()
    uses = set()
    for path in sample_of(path for path in files if is_source(path) and language_of(path)):
        with contextlib.suppress(OSError):
            uses |= model.dependencies(resolver, path, read_text(checkout.path(path), SAMPLE_SIZE))
    entries = {entry["name"]: entry for entry in document["elements"]}
    for user, used in sorted(uses):
        entries[user].setdefault("uses", []).append(used)
    return document


def cache_file(checkout: Checkout, name: str) -> str:
    return os.path.join(make_home("cache"), f"{digest_of(checkout.root)}-{name}")


def surveyed(
    checkout: Checkout,
    what: str,
    sample_of_folder: Callable[[Checkout, list[str]], Json],
    fresh: bool,
) -> str:
    """A survey of the checkout's files as JSON, reused while its outline is the same."""
    path = cache_file(checkout, f"{what}.json")
    stamp, _, result = read_text(path).partition("\n")
    shape = digest_of(f"{VERSION} {outline(checkout)}")
    if not fresh and stamp == shape and 0 <= time.time() - os.path.getmtime(path) < SURVEY_AGE:
        return result
    result = json.dumps(sample_of_folder(checkout, list_files(checkout)))
    replace_file(path, f"{shape}\n{result}", 0o600)
    return result


def load_model(checkout: Checkout, fresh: bool = False) -> Model:
    written = written_model(checkout)
    if written:
        return written
    return parse_model(checkout.root, surveyed(checkout, "model", derive_model, fresh), "derived")


def model_at_hand(checkout: Checkout) -> Model | None:
    """The model if it is sound, or one derived however long ago. The Guard cannot wait for one."""
    with contextlib.suppress(ArchieError):
        written = written_model(checkout)
        if written:
            return written
        _, _, derived = read_text(cache_file(checkout, "model.json")).partition("\n")
        return parse_model(checkout.root, derived, "derived") if derived else None
    return None


def auxiliary_importers(model: Model, patterns: Sequence[str]) -> list[str]:
    """The tests and examples that import something from some patterns. No `uses` shows them."""
    resolver = model.resolver()

    @functools.cache
    def is_inside(place: str | None) -> bool:
        is_folder = place is not None and not language_of(place)
        return place is not None and covers(patterns, f"{place}/_" if is_folder else place)

    def imports_it(path: str) -> bool:
        modules = imports_in(path, read_text(model.checkout.path(path), SAMPLE_SIZE))
        return any(is_inside(resolver.resolve(path, module)) for _, module in modules)

    code = [path for path in list_files(model.checkout) if language_of(path) and is_modelled(path)]
    others = [path for path in code if not is_source(path)]
    return sorted(filter(imports_it, sample_of(others)))


# ---- Likely files --------------------------------------------------------------------------------
# Which files a task will change. Its words are matched with each file's path, the subjects of the
# commits that changed it, the names that it defines and its text; busy files come first. The index
# is a cache with a database of its own, and holds hashes of words, never words.

if TYPE_CHECKING:
    Terms = Mapping[str, float]  # each, and how often it occurs

CANDIDATES = 40  # files that a ranking holds
HISTORY = 1000  # commits that are read
SWEEP = 30  # a commit that changes more source files says nothing of any
RECENT = 20  # a commit this many back counts half
IDLE = 0.2  # the activity of a file that no commit has changed
FILE_SHARE = 100_000  # characters that are read of one file
TEXT_BUDGET = 10_000_000  # characters whose every word counts, busiest files first
NAME_BUDGET = 50_000_000  # characters that are searched for definitions
POSTINGS = 1000  # files that are kept for one term
WATCHED = 400  # files and folders whose change outdates the index
QUICK_BUILD = 0.5  # seconds; an index that took longer is renewed in the background
SCRIPT_SUFFIXES = (".dart", ".exs", ".hpp", ".lua", ".sh")
FLAG = r"--[a-z][\w-]+"
ASIDE = r"(?i)(?:\b(?:and|with|plus)|[,&+]) (?:\w+ ){0,2}tests?\W*$"  # as in "and add tests"
DEFINITION = (
    r"\b(?:def|class|fn|fun|func|function|struct|enum|trait|interface|type|const"
    r"|(?:public|private|protected)(?: [\w<>\[\],.?]+){0,4}?(?= \w+\())"
    r" (?:\([^()\n]{1,80}\) )?(\w+)"
)
INDEX_SCHEMA = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
    CREATE TABLE about (body TEXT);
    CREATE TABLE files (id INTEGER PRIMARY KEY, path TEXT UNIQUE, prior REAL);
    CREATE TABLE telling (term INTEGER PRIMARY KEY);
    CREATE TABLE postings (
        term INTEGER, file INTEGER, weight REAL, PRIMARY KEY (term, file)) WITHOUT ROWID"""


@functools.lru_cache(maxsize=100_000)
def terms_of(token: str) -> list[str]:
    """`normalize_path` and `normalizePath` each give two stems and the whole."""
    return telling_stems(unique([*words_of(token), token.replace("_", "").casefold()]))


def count_terms(text: str) -> dict[str, float]:
    terms: dict[str, float] = {}
    for token, times in Counter(re.findall(r"\w+", text)).items():
        for term in terms_of(token):
            terms[term] = terms.get(term, 0) + times
    return terms


def term_key(term: str) -> int:
    return binascii.crc32(term.encode(errors="replace"))


class Corpus:
    """A checkout's files, read for the index."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self.files = list(filter(is_modelled, list_files(checkout)))
        suffixes = OTHER_SOURCES + SCRIPT_SUFFIXES
        self.code = {path for path in self.files if language_of(path) or path.endswith(suffixes)}
        self.activity = dict.fromkeys(self.files, 0.0)
        self.postings: dict[str, dict[str, float]] = {}
        subjects = self.read_history() if checkout.git_dir else {}
        self.busiest = sorted(self.code, key=lambda path: (-self.activity[path], path))
        names, texts = self.read_files()
        self.add({path: count_terms(os.path.splitext(path)[0]) for path in self.files}, self.files)
        self.add(subjects, self.code)
        self.add(names, self.code, worth=0.5)
        self.telling = list(self.postings)  # a word that is only in some text may be an accident
        self.add(texts, self.code)

    def read_history(self) -> dict[str, dict[str, float]]:
        """The terms of each file's subjects. The files of a commit share its one vote."""
        flags = f"-{HISTORY} -z --no-merges --no-renames --name-only --format=%x01%s".split()
        offline = {"GIT_NO_LAZY_FETCH": "1"}
        listed = run_git(self.checkout.root, "log", *flags, check=False, variables=offline)
        subjects: dict[str, dict[str, float]] = {}
        for age, entry in enumerate(os.fsdecode(listed).split("\x01")[1:]):
            subject, _, names = entry.partition("\0")
            changed = self.code.intersection(names.lstrip("\n").split("\0"))
            terms = count_terms(subject)
            for path in changed if len(changed) <= SWEEP else ():
                self.activity[path] += RECENT / (RECENT + age) / len(changed)
                votes = subjects.setdefault(path, {})
                votes.update({term: votes.get(term, 0) + 1 / len(changed) for term in terms})
        return subjects

    def read_files(self) -> tuple[dict[str, Terms], dict[str, Terms]]:
        """The terms of the names that each file defines, and of its text."""
        names: dict[str, Terms] = {}
        texts: dict[str, Terms] = {}
        spent = 0
        for path in self.busiest:
            if spent > NAME_BUDGET:
                break
            with contextlib.suppress(OSError):
                text = read_text(self.checkout.path(path), FILE_SHARE)
                names[path] = count_terms(" ".join(re.findall(DEFINITION, text)))
                if spent < TEXT_BUDGET:
                    texts[path] = {**count_terms(text), **dict.fromkeys(re.findall(FLAG, text), 1)}
                spent += len(text)
        return names, texts

    def add(self, documents: Mapping[str, Terms], among: Collection[str], worth: float = 1) -> None:
        """Add each term's BM25 weight in each document."""
        spread = Counter(itertools.chain.from_iterable(documents.values()))
        rarity = {term: math.log((len(among) + 1) / (spread[term] + 0.5)) for term in spread}
        lengths = {path: sum(terms.values()) for path, terms in documents.items() if terms}
        average = sum(lengths.values()) / max(len(lengths), 1)
        for path, length in lengths.items():
            damping = 0.5 + 0.5 * length / average
            for term, times in documents[path].items():
                weights = self.postings.setdefault(term, {})
                gain = worth * rarity[term] * times / (times + damping)
                weights[path] = weights.get(path, 0) + gain

    def store(self, index: Store) -> None:
        ids = {path: number for number, path in enumerate(self.files)}
        priors = {path: math.log(IDLE + self.activity[path]) for path in self.files}

        def rows(term: str) -> list[tuple[int, int, float]]:
            weights = self.postings[term]
            best = sorted(weights, key=lambda path: -weights[path] - priors[path])[:POSTINGS]
            key = term_key(term)
            return [(key, ids[path], weights[path]) for path in best]

        postings = itertools.chain.from_iterable(map(rows, sorted(self.postings, key=term_key)))
        index.executemany(
            "INSERT INTO files VALUES (?, ?, ?)", zip(ids.values(), ids, priors.values())
        )
        index.executemany(
            "INSERT OR IGNORE INTO telling VALUES (?)", zip(map(term_key, self.telling))
        )
        index.executemany("INSERT OR IGNORE INTO postings VALUES (?, ?, ?)", postings)


class IndexState(Record):
    version: str = ""
    built: float = 0.0
    cost: float = 0.0  # seconds
    watched: Sequence[str] = ()
    stamp: float = 0.0  # the sum of their ctimes


class FileIndex:
    """One checkout's index, built when it is first needed and renewed when files change."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self.path = cache_file(checkout, "files.db")
        state = self.state()
        if not self.is_current(state):
            self.renew(state)

    def opened(self) -> contextlib.closing[Store]:
        return contextlib.closing(sqlite3.connect(self.path, factory=Store))

    def state(self) -> IndexState:
        if os.path.exists(self.path):
            with contextlib.suppress(sqlite3.DatabaseError), self.opened() as index:
                return index.records(IndexState, "SELECT body FROM about")[0]
        return IndexState()

    def stamp(self, watched: Iterable[str]) -> float:
        return math.fsum(ctime_of(self.checkout.path(name)) % 1e6 for name in watched)

    def is_current(self, state: IndexState) -> bool:
        is_young = state.version == VERSION and 0 <= time.time() - state.built < SURVEY_AGE
        return is_young and state.stamp == self.stamp(state.watched)

    def renew(self, state: IndexState) -> None:
        if state.version != VERSION or state.cost < QUICK_BUILD:
            self.build(waits=True)
        elif abs(time.time() - state.built) > 20 * state.cost:
            detach(lambda: self.build(waits=False))

    def build(self, waits: bool) -> None:
        with open(open_private(f"{self.path}.lock"), "rb") as lock:
            has_turn = wait_until(
                lambda: try_lock(lock.fileno(), fcntl.LOCK_EX), 60 if waits else 0
            )
            if not has_turn or self.is_current(self.state()):
                return
            draft = self.path + DRAFT
            os.close(open_private(draft, os.O_TRUNC))
            with contextlib.closing(sqlite3.connect(draft, factory=Store)) as index:
                self.fill(index)
            os.replace(draft, self.path)

    def fill(self, index: Store) -> None:
        state = IndexState(version=VERSION, built=time.time())
        corpus = Corpus(self.checkout)
        busiest = corpus.busiest[: WATCHED // 2]
        folders = with_parents(["", *map(os.path.dirname, busiest)])[: WATCHED // 2]
        state.watched = [*busiest, *folders, os.path.join(self.checkout.git_dir, "logs/HEAD")]
        state.stamp = self.stamp(state.watched)
        index.executescript(INDEX_SCHEMA)
        corpus.store(index)
        state.cost = time.time() - state.built
        index.execute("INSERT INTO about VALUES (?)", [state.dumps()])
        index.commit()

    def if_known(self, flag: re.Match[str]) -> str:
        """The words of a flag that no file has yet, such as `--json`, say nothing of its place."""
        with self.opened() as index:
            is_known = index.value(
                "SELECT 1 FROM postings WHERE term = ? LIMIT 1", term_key(flag[0])
            )
        return flag[0] if is_known else " flag "

    def ranking(self, task: str) -> dict[str, float]:
        """The files that match a task best, in order, with their scores."""
        task = re.sub(FLAG, self.if_known, re.sub(ASIDE, " ", task))
        keys = set(map(term_key, count_terms(task)))
        wanted = f"term IN ({', '.join(map(str, keys))})"
        ranking = f"""
            SELECT path, prior + weight AS score FROM files JOIN (
                SELECT file, sum(weight) AS weight FROM postings WHERE {wanted} GROUP BY file)
            ON id = file ORDER BY score DESC, path LIMIT {CANDIDATES}"""
        with self.opened() as index:
            known = index.value(f"SELECT count(DISTINCT term) FROM postings WHERE {wanted}")
            if known < len(keys) and not index.value(f"SELECT 1 FROM telling WHERE {wanted}"):
                return {}
            ranked = index.rows(ranking)
        return {path: score for path, score in ranked if os.path.exists(self.checkout.path(path))}

    def only_file_called(self, name: str) -> str:
        sql = "SELECT path FROM files WHERE substr(path, -length(?1)) = ?1 LIMIT 2"
        with self.opened() as index:
            found = index.column(sql, f"/{name}")
        return str(found[0]) if len(found) == 1 else ""

    def count_in(self, folder: str, most: int) -> int:
        sql = "SELECT count(*) FROM (SELECT 1 FROM files WHERE path BETWEEN ? AND ? LIMIT ?)"
        with self.opened() as index:
            return int(index.value(sql, *prefix_range(folder), most))


# ---- Structurizr ---------------------------------------------------------------------------------
# A workspace, as JSON or in the common subset of its DSL, turned into elements. Nothing in it is
# run or fetched.

DSL_KINDS: dict[str, ElementKind] = {
    "person": "person",
    "softwaresystem": "system",
    "container": "container",
    "component": "component",
}
JSON_KINDS: dict[str, ElementKind] = {
    "people": "person",
    "softwareSystems": "system",
    "containers": "container",
    "components": "component",
}
JSON_CHILDREN = {"softwareSystems": "containers", "containers": "components"}
DSL_TRANSPARENT = ("workspace", "model", "group", "enterprise", "name", "description", "url")
DEFAULT_TAGS = ("Element", "Person", "Software System", "Container", "Component")
WORKSPACE_LIMIT = 64 << 20  # characters of JSON
STATEMENT_LIMIT = 8000  # characters
INCLUDE_LIMIT = 500  # files


class Relationship(Record):
    """Each end is an element, or the id of one that may be declared later."""

    source: DraftElement | str
    destination: DraftElement | str
    scope: str = ""  # of the ids
    place: str


def add_tags(draft: DraftElement, written: str) -> None:
    tags = [tag.strip() for tag in written.split(",")]
    draft.tags = [*draft.tags, *(tag for tag in tags if tag and tag not in DEFAULT_TAGS)]


class Workspace:
    def __init__(self) -> None:
        self.drafts: list[DraftElement] = []
        self.ids: dict[str, DraftElement] = {}
        self.relationships: list[Relationship] = []
        self.skipped: list[str] = []

    def add(self, draft: DraftElement, identifier: str) -> None:
        self.drafts.append(draft)
        if identifier:
            self.ids[identifier] = draft
        if len(self.drafts) > ELEMENT_LIMIT:
            cause = f"the workspace has more than {ELEMENT_LIMIT} elements"
            raise ArchieError(f"{cause}; import a part of it")

    def find(self, end: DraftElement | str, scope: str) -> DraftElement | None:
        """Hierarchical ids are tried from the innermost scope out."""
        if isinstance(end, DraftElement):
            return end
        outer = scope.split(".")
        for depth in range(len(outer), -1, -1):
            spelling = ".".join([*outer[:depth], end.lower()])
            if spelling in self.ids:
                return self.ids[spelling]
        return None

    def elements(self) -> Sequence[Element]:
        for link in self.relationships:
            user = self.find(link.source, link.scope)
            used = self.find(link.destination, link.scope)
            if user and used:
                user.used = [*user.used, used]
            else:
                unknown = quote(str(link.destination if user else link.source))
                self.skipped.append(f"{link.place}: a relationship with unknown {unknown}")
        return name_elements(self.drafts)

    def read_json(self, document: object) -> None:
        model = field(document, "model", dict)
        self.read_nodes(model, "people", None)
        self.read_nodes(model, "softwareSystems", None)
        views = field(document, "views", dict)
        rest = {**model, **field(document, "documentation", dict), "views": views}
        unsupported = ("deploymentNodes", "customElements", "decisions", "views")
        self.skipped += filter(rest.get, unsupported)

    def read_nodes(self, holder: object, key: str, parent: DraftElement | None) -> None:
        for node in field(holder, key, list):
            draft = DraftElement(
                name=field(node, "name", str),
                kind=JSON_KINDS[key],
                description=field(node, "description", str),
                technology=field(node, "technology", str),
                inside=parent,
            )
            add_tags(draft, field(node, "tags", str))
            self.add(draft, field(node, "id", str).lower())
            for link in field(node, "relationships", list):
                if field(link, "linkedRelationshipId", str):  # a lower one implies it
                    continue
                used = field(link, "destinationId", str)
                place = quote(draft.name)
                self.relationships.append(Relationship(source=draft, destination=used, place=place))
            if key in JSON_CHILDREN:
                self.read_nodes(node, JSON_CHILDREN[key], draft)


class Block(Record):
    """What stands between a pair of braces in the DSL."""

    element: DraftElement | None = None
    scope: str = ""
    is_skipped: bool = False


def dsl_lines(text: str) -> Iterator[tuple[int, str]]:
    """Each statement and the number of its last line, without comments."""
    begun = ""
    in_comment = False
    for number, written in enumerate(text.split("\n"), 1):
        line = begun + written.strip()
        begun = ""
        if in_comment or line.startswith("/*"):
            in_comment = "*/" not in line
        elif line.endswith("\\"):
            begun = line[:-1][:STATEMENT_LIMIT]
        elif line and not line.startswith(("#", "//")):
            yield number, line[:STATEMENT_LIMIT]


class DslReader:
    SKIPPED = Block(is_skipped=True)

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.hierarchical = False
        self.constants: dict[str, str] = {}
        self.blocks: list[Block] = []
        self.open_files: list[str] = []
        self.included = 0

    def include(self, path: str, place: str) -> None:
        self.included += 1
        if len(self.open_files) > NESTING_LIMIT or self.included > INCLUDE_LIMIT:
            cause = f"includes go more than {NESTING_LIMIT} deep or past {INCLUDE_LIMIT} files"
            raise ArchieError(f"{place}: {cause}")
        self.open_files.append(path)
        if os.path.isdir(path):
            for name in sorted(os.listdir(path)):
                if not name.startswith("."):
                    self.include(os.path.join(path, name), place)
        elif os.path.isfile(path):
            self.read(path)
        else:
            self.workspace.skipped.append(f"{place}: an include that is no local file")
        self.open_files.pop()

    def read(self, path: str) -> None:
        text = read_text(path, MODEL_LIMIT + 1)
        check_encoding(text, path)
        if text:
            check_length(text, MODEL_LIMIT, f"file {path}")
        for number, line in dsl_lines(text):
            line = re.sub(r"\$\{([\w.-]+)\}", self.substitute, line)
            if line == "}":
                del self.blocks[-1:]
            else:
                self.read_line(line, f"{os.path.basename(path)}:{number}")

    def substitute(self, match: re.Match[str]) -> str:
        return self.constants.get(match[1], match[0])

    def read_line(self, line: str, place: str) -> None:
        tokens = re.findall(r'"((?:[^"\\]|\\.)*)"|(\S+)', line)
        opens_block = tokens[-1:] == [("", "{")]
        if opens_block:
            tokens.pop()
        words = [bare or quoted.replace('\\"', '"') for quoted, bare in tokens]
        outer = self.blocks[-1] if self.blocks else Block()
        inner = self.SKIPPED
        if words and not outer.is_skipped:
            inner = self.statement(words, outer, place)
        if opens_block:
            self.blocks.append(inner)

    def statement(self, words: list[str], block: Block, place: str) -> Block:
        """Take one statement in, and return the block that it opens if it ends in a brace."""
        identifier = ""
        if len(words) > 2 and words[1] == "=":
            identifier = words[0].lower()
            words = words[2:]
        keyword = words[0].lower()
        rest = words[1:]
        if "->" in words[:2] and words[-1] != "->":
            self.relate(words, block, place)
            return self.SKIPPED
        if keyword in DSL_KINDS and rest:
            return self.declare(DSL_KINDS[keyword], identifier, rest, block)
        if keyword in ("!element", "!extend", "!ref") and rest:
            extended = self.workspace.find(rest[0], block.scope)
            if extended:
                return Block(element=extended, scope=rest[0].lower())
        if block.element and self.describe(block.element, keyword, rest):
            return block
        if self.obey(keyword, rest, place) or keyword in DSL_TRANSPARENT:
            return block
        why = ", since ADRs are read where they stand" if keyword in ("!adrs", "!decisions") else ""
        self.workspace.skipped.append(f"{place}: {one_line(words[0], 40)}{why}")
        return self.SKIPPED

    def relate(self, words: list[str], block: Block, place: str) -> None:
        def end(word: str) -> DraftElement | str:
            means_this = word.lower() in ("this", "->")
            return block.element if block.element and means_this else word

        destination = words[words.index("->") + 1]
        link = Relationship(
            source=end(words[0]), destination=end(destination), scope=block.scope, place=place
        )
        self.workspace.relationships.append(link)

    def declare(self, kind: ElementKind, identifier: str, rest: list[str], block: Block) -> Block:
        draft = DraftElement(name=rest[0], kind=kind, inside=block.element)
        keys = ["description", "technology", "tags"]
        if kind in ("person", "system"):
            keys.remove("technology")
        for key, value in zip(keys, rest[1:]):
            self.describe(draft, key, [value])
        if self.hierarchical and block.scope and identifier:
            identifier = f"{block.scope}.{identifier}"
        self.workspace.add(draft, identifier)
        return Block(element=draft, scope=identifier or block.scope)

    def describe(self, draft: DraftElement, keyword: str, rest: list[str]) -> bool:
        """Set a property of an element. False if the statement is none."""
        if keyword == "description":
            draft.description = first_of(rest) or ""
        elif keyword == "technology":
            draft.technology = first_of(rest) or ""
        elif keyword in ("tag", "tags"):
            add_tags(draft, ",".join(rest))
        else:
            return False
        return True

    def obey(self, keyword: str, rest: list[str], place: str) -> bool:
        """Follow a directive. False if the statement is none."""
        lowered = [word.lower() for word in rest]
        extends = keyword == "workspace" and first_of(lowered) == "extends"
        if keyword == "!identifiers":
            self.hierarchical = "hierarchical" in lowered
        elif keyword in ("!const", "!constant", "!var") and len(rest) == 2:
            self.constants[rest[0]] = rest[1][:1000]
        elif extends or (keyword == "!include" and rest):
            self.include(os.path.join(os.path.dirname(self.open_files[-1]), rest[-1]), place)
        else:
            return False
        return True


def import_workspace(path: str) -> tuple[Sequence[Element], list[str]]:
    """A workspace's elements, and what was skipped."""
    if not os.path.isfile(path):
        raise ArchieError(f"{path} is no file; give a Structurizr workspace.json or workspace.dsl")
    workspace = Workspace()
    if path.lower().endswith(".json"):
        text = read_text(path, WORKSPACE_LIMIT + 1)
        check_length(text, WORKSPACE_LIMIT, f"file {path}")
        workspace.read_json(parse_json(text, path))
    else:
        DslReader(workspace).include(path, path)
    elements = workspace.elements()
    if not elements:
        cause = f"{path} has no people or software systems"
        raise ArchieError(f"{cause}; is it a Structurizr workspace?")
    return elements, workspace.skipped


# ---- Decisions -----------------------------------------------------------------------------------
# Architecture decision records (ADRs), read where teams keep them.

ADR_FOLDER = (
    r"(?i)(?:^|/)"
    r"(?:\.?adrs?|decisions|architecture[-_]decisions?(?:[-_]records)?|decision[-_]records)/"
)
FIXTURE_FOLDER = (
    r"(?i)(?:^|[/_.-])(?:tests?|testdata|fixtures?|e2e|examples?|samples?|mocks|snapshots)_*/"
)
NOT_AN_ADR = (
    r"(?i)(?:^|/)"
    r"(?:templates/|(?:readme|index|backlog|(?:adr-?)?\d*-?template|adr-template.*)\.\w+$)"
)
ADR_NUMBER = r"(?i)^(?:adr[- ]?\d+[ \t]*[.:-]?|\d+[.:])[ \t]*"  # in front of a title
MARKDOWN_LINK = r"\[([^\[\]]*)\]\([^()]*\)"


class DecisionRow(TypedDict):
    id: str
    title: str
    status: str
    path: str


class Decision(Record):
    id: str
    title: str
    status: str
    path: str
    text: str  # as `plain_words` gives it, between spaces

    def row(self) -> DecisionRow:
        return {"id": self.id, "title": self.title, "status": self.status, "path": self.path}

    def stands(self) -> bool:
        return not self.status.startswith(("superseded", "deprecated", "rejected"))


def plain_words(text: str) -> str:
    return " ".join(re.findall(r"[\w/-]+", text.casefold()))


def declared_adr_folders(checkout: Checkout, path: str) -> list[str]:
    """The folders that a settings file of adr-tools or log4brains names."""
    if path.endswith(".adr-dir"):
        named = [read_text(checkout.path(path))]
    elif path.endswith(".log4brains.yml"):
        named = re.findall(r"adrFolder:\s*['\"]?([^'\"\n]+)", read_text(checkout.path(path)))
    else:
        return []
    return [os.path.normpath(os.path.join(os.path.dirname(path), each.strip())) for each in named]


def find_adrs(checkout: Checkout, files: Sequence[str]) -> Json:
    """The folders that hold ADRs."""
    declared = flatten(declared_adr_folders(checkout, path) for path in files)
    folders = set()
    for path in files:
        if not path.lower().endswith(".md") or FOREIGN.intersection(path.split("/")):
            continue
        usual = re.search(ADR_FOLDER, path)
        tops = [path[: usual.end()]] if usual else [top for top in declared if within(path, top)]
        if tops and not re.search(FIXTURE_FOLDER, tops[0]):
            folders.add(os.path.dirname(path))
    return {"folders": sorted(folders)}


def adr_status(front: str, body: str) -> str:
    written = (
        re.search(r"(?im)^status:[ \t]*(.+)", front)
        or re.search(r"(?im)^[ \t]*(?:[*-][ \t]+)?\**status\**:\**[ \t]*(\S.*)", body)
        or re.search(r"(?im)^#+[ \t]*status:?[ \t]*\n((?:[^#\n].*\n?|\n)*)", body)
    )
    text = re.sub(MARKDOWN_LINK, r"\1", written[1] if written else "")
    statuses = []
    for line in text.lower().splitlines():
        status = one_line(line.strip("*-_'\" \t."), 100).replace("superceded", "superseded")
        if status.startswith("superseded"):
            return status
        if status and not status.startswith(("supersedes", "supercedes")):
            statuses.append(status)
    return first_of(statuses) or "unknown"


@functools.lru_cache(maxsize=1024)
def parse_adr(path: str, text: str) -> Decision:
    text = re.sub(r"[^\S\n]", " ", text)  # a no-break space, for one
    front = ""
    body = text
    if text.startswith("---\n") and "\n---" in text[3:]:
        front, _, body = text[3:].partition("\n---")
    between_fences = re.split(r"(?m)^[ \t]*(?:```|~~~).*$", body)
    body = "".join(between_fences[::2])
    name = os.path.splitext(os.path.basename(path))[0]
    number = re.match(r"(?i)(?:adr[-_ ]?)?(\d{1,6})(?!\d)", name)
    heading = re.search(r"(?im)^title:[ \t]*(.+)", front) or re.search(r"(?m)^#+[ \t]+(.+)", body)
    title = (heading[1] if heading else name).strip("'\" \t")
    return Decision(
        id=f"ADR-{int(number[1])}" if number else one_line(f"ADR-{name}"),
        title=one_line(re.sub(ADR_NUMBER, "", title)),
        status=adr_status(front, body),
        path=one_line(path),
        text=f" {plain_words(body)} ",
    )


def adr_texts(checkout: Checkout, fresh: bool) -> dict[str, str]:
    paths: list[str] = []
    for folder in json.loads(surveyed(checkout, "decisions", find_adrs, fresh))["folders"]:
        with contextlib.suppress(OSError):
            names = sorted(os.listdir(checkout.path(folder)))
            paths += (os.path.join(folder, name) for name in names if name.lower().endswith(".md"))
    pages = [path for path in paths if not re.search(NOT_AN_ADR, path)]
    return {path: read_text(checkout.path(path), SAMPLE_SIZE) for path in pages}


def load_decisions(checkout: Checkout, fresh: bool = False) -> list[Decision]:
    texts = adr_texts(checkout, fresh)
    return [parse_adr(path, text) for path, text in texts.items() if not encoding_fault(text)]


def mentions_of(element: Element) -> list[str]:
    """What a decision's text holds if it speaks of an element or of its folders."""
    folders = [fixed_part(path).casefold().rstrip("/") for path in element.paths]
    mentions = [f" {folder}/" for folder in folders if folder]
    name = plain_words(element.name)
    if name:
        mentions.append(f" {name} ")
    return mentions


def decisions_on(
    decisions: Sequence[Decision], elements: Sequence[Element], task: str = ""
) -> list[Decision]:
    """The standing decisions that mention an element, or whose title has a word of the task."""
    mentions = flatten(map(mentions_of, elements))
    find = finder([(decision.title, "") for decision in decisions])
    on_task = find(list(ideas_of_task(task)), True)
    scores = {}
    for index, decision in enumerate(decisions):
        score = sum(map(decision.text.count, mentions))
        if index in on_task:
            score += 3
        if score and decision.stands():
            scores[decision] = score
    return sorted(scores, key=lambda decision: scores[decision])[::-1]  # of equals, the newest


# ---- Code owners ---------------------------------------------------------------------------------
# CODEOWNERS, as GitHub and GitLab read it.

OWNER_FILES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS")
OWNER_SECTION = r"\^?\[([^\]]+)\](?:\[\d+\])?(?=\s|$)"  # only GitLab has them


class CodeOwnersLine(Record):
    """One line of CODEOWNERS."""

    section: str
    parts: Sequence[str]  # of its pattern
    owners: Sequence[str]
    excludes: bool


def owner_pattern(pattern: str, gitlab: bool) -> list[str]:
    """Its parts, for `fnmatch`, in which only brackets make a character plain."""
    plain = r"\\." if gitlab else r"\\.|\["  # GitHub has no character classes

    def bracketed(match: re.Match[str]) -> str:
        char = match[0][-1]
        return f"[{char}]" if char in "*?[" else char

    pattern = re.sub(plain, bracketed, pattern)
    parts = [part for part in pattern.split("/") if part]
    is_anchored = pattern.startswith("/") or (not gitlab and "/" in pattern.rstrip("/"))
    if not is_anchored:
        parts.insert(0, "**")
    if pattern.endswith(("/", "/**")):
        return [*parts, "*", "**"]
    return parts if pattern.endswith("/*") else [*parts, "**"]


def owner_words(line: str) -> list[str]:
    return re.findall(r"(?:\\.|\S)+", line)


def owners_among(words: Sequence[str]) -> list[str]:
    return [one_line(word) for word in words if "@" in word]


@functools.lru_cache(maxsize=8)
def parse_owners(name: str, text: str) -> tuple[list[CodeOwnersLine], list[str]]:
    """The lines of a CODEOWNERS file, and what was skipped."""
    if encoding_fault(text):
        return [], [f"{name}: {encoding_fault(text)}"]
    gitlab = name.startswith(".gitlab") or bool(re.search(f"(?m)^{OWNER_SECTION}", text))
    entries = []
    skipped = []
    section = ""
    default_owners: list[str] = []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        heading = re.match(OWNER_SECTION, line)
        if heading:
            section = heading[1].casefold()
            default_owners = owners_among(owner_words(line[heading.end() :]))
            continue
        pattern, *rest = owner_words(line if gitlab else line.partition(" #")[0])
        owners = owners_among(rest)
        excludes = pattern.startswith("!")
        github_would_refuse = excludes or len(owners) < len(rest)
        if len(pattern) > PATTERN_LIMIT or (github_would_refuse and not gitlab):
            skipped.append(f"{name}:{number}: not a pattern followed by owners")
            continue
        parts = owner_pattern(pattern.lstrip("!"), gitlab)
        owners = owners or default_owners
        entries.append(
            CodeOwnersLine(section=section, parts=parts, owners=owners, excludes=excludes)
        )
    return entries, skipped


def load_owners(checkout: Checkout) -> tuple[list[CodeOwnersLine], list[str]]:
    for name in OWNER_FILES:
        if os.path.isfile(checkout.path(name)):
            return parse_owners(name, read_text(checkout.path(name), MODEL_LIMIT))
    return [], []


def owners_of(entries: Sequence[CodeOwnersLine], path: str) -> list[str]:
    """In each section the last match wins, and the sections add up."""
    from fnmatch import fnmatchcase

    parts = path.replace("**", "_").split("/")
    matching = [entry for entry in entries if intersect(parts, entry.parts, "**", fnmatchcase)]
    excluded = {entry.section for entry in matching if entry.excludes}
    last = {entry.section: entry for entry in matching if entry.section not in excluded}
    return unique(flatten(entry.owners for entry in last.values()))


def paths_standing_for(checkout: Checkout, pattern: str) -> list[str]:
    """A few paths that a pattern covers, whose owners are taken for its own."""
    folder = fixed_part(pattern)
    if not os.path.isdir(checkout.path(folder)):
        return [pattern]
    paths = []
    for name in sorted(os.listdir(checkout.path(folder)))[:30]:
        path = os.path.join(folder, name)
        paths.append(f"{path}/_" if os.path.isdir(checkout.path(path)) else path)
    return [path for path in paths if covers([pattern], path)] or [pattern]


def owners_on(model: Model, targets: Sequence[Target]) -> list[str]:
    """Who owns these targets, by the model and by CODEOWNERS."""
    found: list[str] = []
    for element in model.elements_in(targets):
        inherited = [model.element(name).owners for name in model.lineages([element.name])]
        found += first_of(filter(None, inherited)) or ()
    entries, _ = load_owners(model.checkout)
    if entries:
        for pattern in patterns_of(targets)[:20]:
            for path in paths_standing_for(model.checkout, pattern):
                found += owners_of(entries, path)
    return unique(found)


# ---- The model in words --------------------------------------------------------------------------


class ModelReport(TypedDict):
    source: str
    elements: list[ElementRow]
    rules: list[RuleRow]  # each also with the keys that it was written with
    decisions: list[DecisionRow]
    skipped: list[str]


def skipped_input(checkout: Checkout) -> list[str]:
    """The ADRs and the lines of CODEOWNERS that could not be read, each with the cause."""
    faults = {path: encoding_fault(text) for path, text in adr_texts(checkout, False).items()}
    _, skipped = load_owners(checkout)
    return skipped + [f"{one_line(path)}: {fault}" for path, fault in faults.items() if fault]


def describe_model(checkout: Checkout) -> ModelReport:
    def as_written(rule: Rule) -> Any:
        return {"title": rule.title, **rule.source, "severity": rule.severity}

    model = load_model(checkout, fresh=True)
    return {
        "source": model.source,
        "elements": [element.row() for element in model.elements.values()],
        "rules": [as_written(rule) for rule in model.rules],
        "decisions": [decision.row() for decision in load_decisions(checkout, fresh=True)],
        "skipped": skipped_input(checkout),
    }


def format_element(element: ElementRow) -> str:
    uses = f"uses {some(element['uses'], 6)}" if element["uses"] else ""
    facts = joined("; ", element["kind"], some(element["paths"], 3), uses)
    return joined(": ", f"{element['name']} ({facts})", one_line(element["description"], 120))


def format_rule(rule: RuleRow) -> str:
    title = rule["title"].rstrip(".")
    return one_line(f"[{rule['severity']}] {title}. {rule.get('suggestion', '')}", 240)


def format_decision(decision: DecisionRow) -> str:
    number = decision["id"] if decision["id"][4:].isdigit() else ""  # else the path repeats it
    return joined(" ", number, f"{decision['title']} ({decision['status']}; {decision['path']})")


def format_model_report(report: ModelReport) -> str:
    children: dict[str, list[ElementRow]] = {}
    for element in report["elements"]:
        children.setdefault(element["parent"], []).append(element)

    def tree(parent: str, indent: str) -> Iterator[str]:
        for element in children.get(parent, ()):
            yield f"{indent}- {format_element(element)}"
            yield from tree(element["name"], indent + "  ")

    origin = MODEL_FILE
    if report["source"] == "derived":
        origin = "derived from the checkout; `archie init` writes them down"
    heading = paint(f"## {count(len(report['elements']), 'element')} ({origin})", "heading")
    return paragraphs(
        "\n".join([heading, *tree("", "")]),
        listing("Rules", [format_rule(rule) for rule in report["rules"]]),
        listing("Decisions", [format_decision(decision) for decision in report["decisions"]]),
        listing("Skipped", report["skipped"]),
    )


# ---- Rules ---------------------------------------------------------------------------------------
# A file's text and the rules in, violations out.

RULE_TIME = 0.3  # seconds that one rule may take on a file, and again for each 100,000 characters
UTF_16_START = "\ufffd\ufffd(?:[^\0]\0|\0[^\0])"  # its mark and a letter, read as UTF-8
OFFENCE_LIMIT = 1000  # reported for one value in one file


class SlowRuleError(Exception):
    """One rule has run out of time, which leaves some for the others."""


class ViolationRow(TypedDict):
    path: str
    line: int
    rule: str
    severity: Severity
    suggestion: str
    found: str


class CheckReport(TypedDict):
    violations: list[ViolationRow]
    existing: int  # older violations, which --since leaves out
    checked: int
    skipped: list[str]  # texts that could not be read, each with the cause
    errors: list[str]


class Violation(Record):
    rule: Rule
    path: str
    line: int = 1
    value: str = ""  # of the rule. The text that offends it is never repeated: it may be a secret
    key: str = ""  # the same for a violation that has only moved

    def row(self) -> ViolationRow:
        return {
            "path": self.path,
            "line": self.line,
            "rule": self.rule.title,
            "severity": self.rule.severity,
            "suggestion": self.rule.suggestion,
            "found": one_line(f"{OFFENCES[self.rule.check]} {self.value}", 100),
        }


def blocking(setting: Callable[[str], str | None]) -> Sequence[Severity]:
    """The severities that are denied."""
    level = (setting("ARCHIE_GUARD_BLOCK") or setting("ARCHYL_GUARD_BLOCK") or "").strip().lower()
    if level == "off":
        return ()
    return ("critical", "high") if level == "high" else ("critical",)


def rules_for(model: Model, path: str) -> list[Rule]:
    lineage = model.lineage_of(path)

    def holds_it(scope: Target) -> bool:
        return scope.name in lineage if scope.lineage else covers(scope.patterns, path)

    def applies(rule: Rule) -> bool:
        # The model quotes every forbidden pattern, and Archie's own source is not the project's.
        if path in (MODEL_FILE, "archie.py") and rule.check != "protected":
            return False
        is_inside = not rule.inside or any(map(holds_it, rule.inside))
        return is_inside and not any(map(holds_it, rule.excepted))

    return list(filter(applies, model.rules))


def notebook_cells(text: str) -> list[Json]:
    with contextlib.suppress(ValueError, RecursionError):
        return [cell for cell in field(json.loads(text), "cells", list) if isinstance(cell, dict)]
    return []


def source_of(path: str, text: str) -> str:
    """What rules see of a file. Of a notebook, that is its code."""
    if not path.endswith(".ipynb"):
        return text.removeprefix("\ufeff").replace("\r\n", "\n")
    sources = []
    for cell in notebook_cells(text):
        if cell.get("cell_type") == "code":
            lines = map(str, field(cell, "source", list))
            sources.append(field(cell, "source", str) or "".join(lines))
    return "\n".join(sources)


def module_parts(module: str, path: str) -> list[str]:
    """A module's name as a file's language divides it: `lodash.merge` is no part of `lodash`."""
    if language_of(path) not in ("js", "go"):
        return re.findall(r"[^./:]+", module.removeprefix("crate::"))
    bare = re.sub(r"^(?:node:|[@~]/)|(?<=/)([^/]*)\.[cm]?[jt]sx?$", r"\1", module)
    return bare.strip("/").split("/")


class CheckedFile:
    """One file's text, as the rules see it."""

    def __init__(self, model: Model, resolver: Resolver, path: str, text: str) -> None:
        self.model = model
        self.resolver = resolver
        self.path = path
        self.text = source_of(path, text)

    @functools.cached_property
    def imports(self) -> list[tuple[int, str]]:
        return imports_in(self.path, self.text)

    @functools.cached_property
    def spellings(self) -> dict[str, list[list[str]]]:
        return {module: self.spellings_of(module) for _, module in self.imports}

    def spellings_of(self, module: str) -> list[list[str]]:
        """An import's parts; for a relative one, from each folder that it could be named from."""
        parts = module_parts(module, self.path)
        if not module.startswith("."):
            is_js = language_of(self.path) == "js"
            aliased = self.resolver.js_alias(self.path, module) if is_js else None
            places = [aliased, aliased.removeprefix("src/")] if aliased else []
            return [parts, *(module_parts(place, self.path) for place in places)]
        if language_of(self.path) != "python":
            path = os.path.normpath(os.path.join(os.path.dirname(self.path), module))
            return [module_parts(each, self.path) for each in (path, path.removeprefix("src/"))]
        package = self.path.split("/")[: -leading_dots(module)]
        spellings = [package + parts]
        for depth in range(1, len(package)):
            if self.resolver.is_python_root("/".join(package[:depth])):
                spellings.append(package[depth:] + parts)
        return spellings

    @functools.cached_property
    def reached(self) -> list[tuple[int, Sequence[str]]]:
        """Each import that stays in the checkout, with the lineage of the element that it means."""
        places = [(at, self.resolver.resolve(self.path, module)) for at, module in self.imports]
        return [(at, self.model.lineage_at(place)) for at, place in places if place]

    def offences(self, check: str, value: str) -> Iterator[tuple[int, str]]:
        """Where the text offends one of a rule's values, each with its `Violation.key`."""
        if check == "forbid_import":
            parts = module_parts(value, self.path)
            for at, module in self.imports:
                beginnings = [spelling[: len(parts)] for spelling in self.spellings[module]]
                if module == value or parts in beginnings:
                    yield at, value
        elif check == "forbid_dependency" and value not in self.model.lineage_of(self.path):
            for at, lineage in self.reached:
                if value in lineage:
                    yield at, value
        elif check == "forbid_pattern":
            for match in re.finditer(value, self.text, re.M):
                yield match.start(), match[0]
        elif check == "require_pattern" and not re.search(value, self.text, re.M):
            yield 0, value

    def violations(self, rule: Rule) -> list[Violation]:
        """One for each line and offended value, however many names an import lists."""
        if rule.check == "file_name":
            name = os.path.basename(self.path)
            if any(re.search(value, name) for value in rule.values):
                return []
            return [Violation(rule=rule, path=self.path, value=" or ".join(rule.values))]
        keys = {}
        for value in rule.values:
            for at, key in itertools.islice(self.offences(rule.check, value), OFFENCE_LIMIT):
                line = self.text.count("\n", 0, at) + 1
                keys[line, value] = key
        return [
            Violation(rule=rule, path=self.path, line=line, value=value, key=key)
            for (line, value), key in sorted(keys.items())
        ]


def added_violations(rule: Rule, before: CheckedFile | None, after: CheckedFile) -> list[Violation]:
    """The violations in `after` that `before` did not have."""
    new = after.violations(rule)
    if not new or not before:
        return new
    old = before.violations(rule)
    old_lines = before.text.split("\n")
    new_lines = after.text.split("\n")
    offending = {old_lines[violation.line - 1] for violation in old}
    allowance = Counter(violation.key for violation in old)
    added = []
    # Lines that offended before use the allowance first.
    for violation in sorted(new, key=lambda each: new_lines[each.line - 1] not in offending):
        allowance[violation.key] -= 1
        if allowance[violation.key] < 0:
            added.append(violation)
    return added


class RuleChecker:
    """Applies a model's rules to files. A rule that runs away is given up on, with an error."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.resolver = model.resolver()
        self.errors: dict[Rule, str] = {}

    def inspect(self, path: str, text: str | None) -> CheckedFile | None:
        return None if text is None else CheckedFile(self.model, self.resolver, path, text)

    def added(
        self, path: str, old: str | None, new: str | None, rules: Iterable[Rule], origin: str = ""
    ) -> list[Violation]:
        """The violations that a step from one text to another adds. None stands for no file.

        `origin` is the old text's path, if the file has been renamed.
        """
        before = self.inspect(origin or path, old)
        old_rules = rules_for(self.model, origin) if origin else None
        after = self.inspect(path, new)
        patience = RULE_TIME * (1 + len(new or "") / 1e5)
        found = []
        for rule in rules:
            if rule.check == "protected" and (before or after):
                found.append(Violation(rule=rule, path=path))
            elif after and rule not in self.errors:
                try:
                    with deadline(patience, SlowRuleError):
                        applied = old_rules is None or rule in old_rules
                        found += added_violations(rule, before if applied else None, after)
                except SlowRuleError:
                    cause = f"rule {quote(rule.title)} took too long on {one_line(path)}"
                    self.errors[rule] = f"{cause}; simplify it"
        return found


def among_paths(
    checkout: Checkout, names: Sequence[str], paths: Sequence[str], staged: bool
) -> list[str]:
    """The files that some paths mean. One that is named outright counts even if git ignores it."""
    chosen = []
    for path in paths:
        pattern = normal_pattern(checkout, real_path(checkout.path(path)))
        if not staged and os.path.isfile(checkout.path(pattern)):
            chosen.append(pattern)
            continue
        found = [name for name in names if covers([pattern], name)]
        if not found and not staged and not os.path.exists(checkout.path(path)):
            raise ArchieError(f"no file matches {quote(path)}")
        chosen += found
    return unique(chosen)


def is_checked(rule: Rule, text: str | None, is_changed: bool) -> bool:
    if rule.check == "protected":
        return is_changed
    is_binary = "\0" in (text or "")
    return rule.check == "file_name" or not is_binary


def violations_since(
    checker: RuleChecker,
    base: str,
    origins: Mapping[str, str],
    found: list[Violation],
    staged: bool,
) -> list[Violation]:
    """Those of some violations that a commit did not have."""
    checkout = checker.model.checkout
    rules: dict[str, list[Rule]] = {}
    for violation in found:
        if violation.path in origins:
            rules.setdefault(violation.path, []).append(violation.rule)
    old = dict(blobs(checkout.root, base, [origins[name] for name in rules]))
    added = []
    for name, text in file_texts(checkout, list(rules), staged):
        before = "" if text is None else text_in_blob(old.get(origins[name]))
        added += checker.added(name, before, text, unique(rules[name]), origins[name])
    return added


def changed_files(checkout: Checkout, staged: bool) -> Collection[str]:
    if staged:
        return set(staged_files(checkout))
    return git_status(checkout.root)[1] if checkout.git_dir else ()


def check(
    checkout: Checkout, paths: Sequence[str] = (), staged: bool = False, since: str | None = None
) -> CheckReport:
    """Every violation in some files, or in all; with `since`, those added since the merge base.

    A protected file is one if it differs from that, or else from HEAD.
    """
    checker = RuleChecker(load_model(checkout))
    base = "" if since is None else fork_point(checkout, since)
    find_origins = staged_origins if staged else origins_on_disk
    origins = find_origins(checkout, base) if base else {}
    changed = origins if base else changed_files(checkout, staged)
    names = sorted(changed if staged else {*list_files(checkout), *changed})
    if paths:
        names = among_paths(checkout, names, paths, staged)

    rules_by_file = {name: rules_for(checker.model, name) for name in names}
    ruled = [name for name in names if rules_by_file[name]]
    found = []
    skipped = []
    for name, text in file_texts(checkout, ruled, staged):
        is_text = language_of(name) or re.match(UTF_16_START, text or "")
        if text and is_text and encoding_fault(text):
            skipped.append(f"{one_line(name)} was not checked: {encoding_fault(text)}")
        rules = [rule for rule in rules_by_file[name] if is_checked(rule, text, name in changed)]
        before = "" if text is None else None  # a deleted file was there; any other counts as new
        found += checker.added(name, before, text, rules)
    violations = violations_since(checker, base, origins, found, staged) if base else found
    violations.sort(key=lambda violation: (violation.path, violation.line))
    return {
        "violations": [violation.row() for violation in violations],
        "existing": len(found) - len(violations),
        "checked": len(ruled),
        "skipped": skipped,
        "errors": list(checker.errors.values()),
    }


def format_offence(violation: ViolationRow) -> str:
    what = f"[{violation['severity']}] {violation['rule']} ({violation['found']})."
    return joined(" ", what, violation["suggestion"])


def format_violation(violation: ViolationRow) -> str:
    return f"{one_line(violation['path'])}:{violation['line']}: {format_offence(violation)}"


def format_tally(report: CheckReport) -> str:
    found = count(len(report["violations"]), "violation")
    tally = f"{found} in the {count(report['checked'], 'file')} that rules apply to."
    older = f"Left out: {count(report['existing'], 'older one')}." if report["existing"] else ""
    skipped = [f"Note: {line}." for line in report["skipped"]]
    return "\n".join([*capped(skipped, 20), joined(" ", tally, older)])


def format_check(report: CheckReport, most: int = 100_000) -> str:
    return "\n".join([*map(format_violation, report["violations"][:most]), format_tally(report)])


def format_annotations(report: CheckReport) -> str:
    """As workflow commands, which GitHub Actions shows on a pull request's lines."""

    def escaped(text: str, special: str = "%\r\n:,") -> str:
        return printable("".join(f"%{ord(char):02X}" if char in special else char for char in text))

    lines = []
    for each in report["violations"]:
        level = "error" if each["severity"] in blocking(os.environ.get) else "warning"
        place = f"file={escaped(each['path'])},line={each['line']},title={escaped(each['rule'])}"
        message = escaped(format_offence(each), "%\r\n")
        lines.append(f"::{level} {place}::{message}")
    return "\n".join([*lines, format_tally(report)])


# ==== Work ========================================================================================
# What agents declare and leave behind: memory, leases, the team, the gate, plans, proposals.
# Uses: Basics, Git, Harnesses, Recording, Common, Ledger, Project

# ---- Lessons -------------------------------------------------------------------------------------
# A memory, and whether two of them state the same fact. Pure.

if TYPE_CHECKING:
    Statement = list[str]  # a sentence's words

MEMORY_KINDS = {"note": 1.0, "convention": 1.15, "pitfall": 1.3}  # and their weights
TITLE_LIMIT = 200  # characters
CONTENT_LIMIT = 8000
HALF_LIFE = 45 * 86400
SENTENCE_END = r"[.;!?]+(?:\s|$)|\s[-–—]\s(?=[^\W\d]{2})|\n"
FILLER = frozenset(
    "a actually also always an basically fyi just note please really remember simply the".split()
)
LEADS = frozenset(  # of a phrase that may stand at either end of a sentence
    "after at before during for if in on once since unless until when whenever while with".split()
)
CLAIMS = frozenset(  # a sentence with one of these is no step of a procedure
    "are avoid can cannot don't has have is must needs never no not only prefer should use".split()
)
IN_ORDER = frozenset("afterwards finally first next otherwise step steps then".split())


MASKED = f"Something that looked like a credential was stored as {MASK}."


class Masking(TypedDict):
    masked: NotRequired[bool]  # a credential was taken out of what was given


def holds_tokens(*texts: str) -> bool:
    return any(mask_tokens(text) != text for text in texts)


def format_masking(report: Masking) -> str:
    return MASKED if report.get("masked") else ""


class MemoryRow(TypedDict):
    id: str
    title: str
    content: str
    kind: str
    author: str
    element: str | None
    pins: list[str]
    gone: NotRequired[list[str]]  # paths that it is pinned to, and that this checkout lacks
    created: str
    confirmed: str
    supersededBy: str | None
    score: NotRequired[float]  # in a recall
    state: NotRequired[str]  # when it has just been confirmed or forgotten
    revived: NotRequired[list[str]]  # the ids of what it had superseded, once it is forgotten


class Memory(Record):
    id: str = ""
    title: str = ""
    content: str = ""
    kind: str = "note"
    element: str = ""
    pins: Sequence[str] = ()  # more elements, and after a slash patterns, whose briefings carry it
    author: str = ""
    created: float = 0.0
    confirmed: float = 0.0
    successor: str = ""  # the memory that superseded it
    revision: int = 0  # how often what it says, or where, has been changed
    served: int = 0
    cited: int = 0

    def substance(self) -> list[object]:
        return [self.title, self.content, self.kind, self.element, list(self.pins)]

    def revised(self, former: Memory) -> Memory:
        is_changed = self.substance() != former.substance()
        return replace(self, revision=former.revision + 1 if is_changed else former.revision)

    def links(self) -> list[str]:
        return unique(map(one_line, re.findall(r"\[\[([^\[\]\n]{1,200})\]\]", self.content)))

    def places(self) -> list[str]:
        """All that it is pinned or linked to: names, folded, and patterns after a slash."""
        names = [name.casefold() for name in (self.element, *self.links()) if name]
        return names + [pin if pin.startswith("/") else pin.casefold() for pin in self.pins]

    def vocabulary(self) -> frozenset[str]:
        words = words_of(f"{self.title} {self.content}".casefold())
        return frozenset(stem(word) for word in words if word not in FILLER)

    def fingerprint(self) -> str:
        return digest_of(" ".join(sorted(self.vocabulary())))

    def weight(self, now: float) -> float:
        half_lives = max(now - self.confirmed, 0) / HALF_LIFE
        freshness = math.pow(0.5, min(half_lives, 200))
        use = (1 + self.cited) / (1 + 0.1 * max(self.served - 2, 0))
        return freshness * MEMORY_KINDS[self.kind] * min(max(use, 0.3), 1.5)

    def row(self) -> MemoryRow:
        return {
            "id": self.id,
            "title": self.title,
            "content": self.content,
            "kind": self.kind,
            "author": self.author,
            "element": self.element or None,
            "pins": list(self.pins),
            "created": iso(self.created),
            "confirmed": iso(self.confirmed),
            "supersededBy": self.successor or None,
        }


def checked_memory(memory: Memory) -> Memory:
    return replace(
        memory,
        title=one_line(mask_tokens(limited(memory.title, TITLE_LIMIT, "title")), TITLE_LIMIT),
        content=mask_tokens(limited(memory.content, CONTENT_LIMIT, "content")),
        kind=one_of(memory.kind, list(MEMORY_KINDS), "kind"),
        author=one_line(memory.author, 80),
        element=one_line(memory.element),
        pins=[one_line(pin, 2 * PATTERN_LIMIT) for pin in memory.pins],
    )


def statement_of(sentence: str) -> Statement:
    """A sentence's words, filler aside. Signs, numbers and the case of flags all count."""
    tokens = [token.lstrip("\"'`(").rstrip("\"'`),:") for token in sentence.split()]
    words = [token if token.startswith("-") else token.casefold() for token in tokens if token]
    if words and words[-1] == "a":  # as in "plan A", it is no article
        words[-1] = "A"
    kept = []
    for before, word in zip(["", *words], words):
        is_negated = before.endswith(("not", "n't"))  # "not always" is no filler
        if word not in FILLER or is_negated:
            kept.append(word)
    return kept


def statements_in(text: str) -> list[Statement]:
    return list(filter(None, map(statement_of, re.split(SENTENCE_END, text))))


def said_in(text: str) -> Statement:
    return flatten(statements_in(text))


def frontings(words: Statement) -> list[Statement]:
    """A statement with a closing phrase, such as "before pushing", moved to the front."""
    return [words[cut:] + words[:cut] for cut, word in enumerate(words) if word in LEADS]


def same_statement(a: Statement, b: Statement) -> bool:
    if len(a) != len(b):
        return False
    return a == b or b in frontings(a) or a in frontings(b)


def same_title(a: Memory, b: Memory) -> bool:
    """Whether the titles say the same, or say nothing that the content does not."""
    ours = said_in(a.title)
    theirs = said_in(b.title)
    in_content = set(stems_of(a.content).split()) | FILLER
    if all(stem(word) in in_content for word in ours + theirs):
        return True
    topic, _, write = b.title.partition(": ")
    return same_statement(ours, theirs) or same_statement(ours, said_in(f"{write} {topic}"))


def same_fact(a: Memory, b: Memory) -> bool:
    if a.vocabulary() != b.vocabulary() or not same_title(a, b):
        return False
    ours = statements_in(a.content)
    theirs = statements_in(b.content)
    if flatten(ours) == flatten(theirs):
        return True
    if len(ours) != len(theirs):
        return False
    # Sentences may trade places, unless they could be steps, a list, or questions and answers.
    steps = sum(map(CLAIMS.isdisjoint, ours))
    is_laid_out = re.search(r"[\n?]", a.content + b.content)
    if steps > 1 or is_laid_out or IN_ORDER.intersection(flatten(ours)):
        return all(map(same_statement, ours, theirs))
    for statement in ours:
        twin = first_of(other for other in theirs if same_statement(statement, other))
        if not twin:
            return False
        theirs.remove(twin)
    return True


def plain_terms(text: str) -> list[str]:
    return unique(telling_stems(words_of(text)))


def is_about(terms: Collection[str], memory: Memory) -> bool:
    """Whether a prompt has most of a memory's title, or the memory has most of the prompt."""
    title = plain_terms(memory.title)
    in_title = set(title).intersection(terms)
    in_all = in_title | set(plain_terms(memory.content)).intersection(terms)
    has_its_title = len(in_title) >= max(2, len(title) / 2)
    return has_its_title or (bool(in_title) and len(in_all) >= max(3, len(terms) / 2))


def restated(known: Memory, again: Memory) -> Memory:
    """A known fact after someone has stated it again."""
    memory = replace(
        known,
        confirmed=again.confirmed,
        kind=max(known.kind, again.kind, key=lambda kind: MEMORY_KINDS[kind]),
        element=known.element or again.element,
        pins=unique([*known.pins, *again.pins]),
    )
    return memory.revised(known)


def merged(known: Memory, imported: Memory) -> Memory:
    """A known memory with the correction, later confirmation or retirement that an import has."""
    confirmed = max(known.confirmed, imported.confirmed)
    memory = replace(known, confirmed=confirmed, successor=known.successor or imported.successor)
    is_older = 0 < imported.confirmed < int(known.confirmed)
    if is_older:
        return memory
    if imported.id != known.id:
        return replace(restated(memory, imported), confirmed=confirmed)
    memory = replace(memory, title=imported.title, content=imported.content, kind=imported.kind)
    return replace(memory, element=imported.element, pins=imported.pins).revised(known)


# ---- Memory --------------------------------------------------------------------------------------
# The owner of `memories`, `pins`, `served`, `forgotten`, `unsent` (changed since the team last
# heard), and the full-text index `words`, which is brought up to date by whoever needs it.

SIMILAR = 0.6  # the share of their words that two memories have in common


class MemoriesReport(TypedDict):
    memories: list[MemoryRow]


class RememberReport(Masking):
    id: str
    title: str
    deduplicated: bool
    similarTo: list[str]
    similarIds: list[str]
    supersedes: str | None


class LinkRow(TypedDict):
    name: str
    kind: Literal["memory", "element", "decision"] | None


class ShownMemory(MemoryRow):
    served: int
    cited: int
    links: list[LinkRow]
    backlinks: list[str]
    history: list[MemoryRow]


class ImportReport(Masking):
    imported: int
    updated: int
    unchanged: int


def has_index(db: Store) -> bool:
    return bool(db.value("SELECT 1 FROM sqlite_master WHERE name = 'words'"))


def update_index(db: Store, most: int = -1) -> None:
    columns = "title, text, project, tokenize = ascii"
    try:
        if not has_index(db):
            db.write(f"CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5({columns})")
        db.rows("SELECT 1 FROM words LIMIT 1")
    except sqlite3.OperationalError as error:
        if "no such module" not in str(error):
            raise
        cause = f"memory needs SQLite's FTS5, which {sys.executable} lacks"
        raise ArchieError(f"{cause}; use another Python") from None
    pending = "SELECT row, project, body FROM memories WHERE indexed = 0"
    if db.rows(f"{pending} LIMIT 1"):
        with db.transaction():
            for row, project, body in db.rows(f"{pending} LIMIT ?", most):
                index_memory(db, row, project, Memory(**json.loads(body)))


def index_memory(db: Store, row: int, project: str, memory: Memory) -> None:
    db.write("DELETE FROM words WHERE rowid = ?", row)
    if not memory.successor:
        insert = "INSERT INTO words (rowid, title, text, project) VALUES (?, ?, ?, ?)"
        text = stems_of(f"{memory.content} {memory.element}")
        db.write(insert, row, stems_of(memory.title), text, digest_of(project))
    db.write("UPDATE memories SET indexed = 1 WHERE row = ?", row)


class Memories:
    """One project's memory."""

    def __init__(self, db: Store, project: str, root: str = "") -> None:
        self.db = db
        self.project = project
        self.root = root  # of the checkout in which paths are looked for
        self.now = time.time()

    def row(self, memory: Memory) -> MemoryRow:
        places = [fixed_part(pin[1:]) for pin in memory.pins if pin.startswith("/")]
        gone = [place for place in places if not os.path.lexists(os.path.join(self.root, place))]
        return {**memory.row(), "gone": gone}

    def adopt(self, former: str) -> None:
        """Take over what was stored under the project's former name."""
        if self.db.value("SELECT 1 FROM memories WHERE project = ? LIMIT 1", former):
            move = "UPDATE OR IGNORE memories SET project = ?, indexed = 0 WHERE project = ?"
            move_pins = "UPDATE OR IGNORE pins SET project = ? WHERE project = ?"
            with self.db.transaction():
                self.db.write(move, self.project, former)
                self.db.write(move_pins, self.project, former)

    def where(self, clause: str, *values: object) -> list[Memory]:
        sql = f"SELECT body FROM memories WHERE project = ? AND {clause}"
        return self.db.records(Memory, sql, self.project, *values)

    def by_id(self, memory_id: str) -> Memory | None:
        return first_of(self.where("id = ?", memory_id))

    def by_rows(self, rows: Iterable[int]) -> dict[int, Memory]:
        sql = f"SELECT row, body FROM memories WHERE row IN ({', '.join(map(str, rows))})"
        return {row: Memory(**json.loads(body)) for row, body in self.db.rows(sql)}

    def mark_unsent(self, memory_id: str) -> None:
        self.db.write("INSERT OR IGNORE INTO unsent VALUES (?, ?)", self.project, memory_id)

    def mark_all_unsent(self) -> None:
        sql = """
            INSERT OR IGNORE INTO unsent SELECT project, id FROM memories WHERE project = ?1
            UNION SELECT project, id FROM forgotten WHERE project = ?1"""
        self.db.write(sql, self.project)

    def mark_sent(self, memory_id: str) -> None:
        self.db.write("DELETE FROM unsent WHERE project = ? AND id = ?", self.project, memory_id)

    def unsent(self) -> list[str]:
        return self.db.column("SELECT id FROM unsent WHERE project = ?", self.project)

    def unpin(self, memory_id: str) -> None:
        delete = "DELETE FROM pins WHERE project = ? AND place = ? AND memory = ?"
        for place in (self.by_id(memory_id) or Memory()).places():
            self.db.write(delete, self.project, place, memory_id)

    def save(self, memory: Memory) -> None:
        """Store a memory, to be indexed again only if its words or its standing have changed."""
        upsert = """
            INSERT INTO memories VALUES (NULL, ?1, ?2, ?3, ?4, ?5, 0, ?6)
            ON CONFLICT (project, id) DO UPDATE SET
                indexed = indexed AND (title, fingerprint, retired) = (?3, ?4, ?5),
                (title, fingerprint, retired, body) = (?3, ?4, ?5, ?6)"""
        keys = (memory.title.casefold(), memory.fingerprint(), bool(memory.successor))
        self.unpin(memory.id)
        self.db.write(upsert, self.project, memory.id, *keys, memory.dumps())
        self.mark_unsent(memory.id)
        pin = "INSERT OR IGNORE INTO pins VALUES (?, ?, ?)"
        for place in memory.places():
            self.db.write(pin, self.project, place, memory.id)

    def find(self, phrases: list[str], in_title: bool = False) -> set[int]:
        """The rows of standing memories with any of these phrases, each perhaps ending in `*`."""
        quoted = [f'"{phrase}"'.replace('*"', '"*') for phrase in phrases]
        columns = "{title}" if in_title else "{title text}"
        query = f'{columns}: ({" OR ".join(quoted)}) AND project: "{digest_of(self.project)}"'
        rows = self.db.value("SELECT group_concat(rowid) FROM words(?)", query)  # one fast fetch
        return set(json.loads(f"[{rows or ''}]"))

    def named(self, name: str) -> list[Memory]:
        """The memory with this id, else the standing ones with this title, else the last one."""
        name = one_line(name)
        titled = self.where("title = ? ORDER BY row", name.casefold())
        standing = [memory for memory in titled if not memory.successor]
        return self.where("id = ?", name) or standing or titled[-1:]

    def one(self, name: str) -> Memory:
        """The memory that a title, an id or the start of an id names."""

        def describe(memory: Memory) -> str:
            return f"{memory.id} ({quote(memory.content, 50)})"

        def why_none() -> str:
            close = " or ".join(quote(memory.title) for _, memory in self.ranked(name, 3))
            hint = f"did you mean {close}?" if close else "`archie memory list` shows them all"
            return f"no memory is called {quote(name)}; {hint}"

        update_index(self.db)
        found = self.named(name)
        if not found and re.fullmatch(r"m-\w+", name):
            found = self.where("id BETWEEN ? AND ?", *prefix_range(name))
        return the_one(found, f"several memories match {quote(name)}", describe, why_none)

    def standing(self, name: str) -> Memory:
        memory = self.one(name)
        if memory.successor:
            cause = f"{memory.id} has been superseded by {memory.successor}"
            raise ArchieError(f"{cause}; use that one")
        return memory

    def twin_of(self, memory: Memory) -> Memory | None:
        """The standing memory that states the same fact, and not about another element."""
        for old in self.where("fingerprint = ? AND retired = 0", memory.fingerprint()):
            elements = {old.element.casefold(), memory.element.casefold()} - {""}
            if len(elements) < 2 and same_fact(old, memory):
                return old
        return None

    def similar_to(self, memory: Memory) -> list[Memory]:
        words = memory.vocabulary()

        def share(old: Memory) -> float:
            theirs = old.vocabulary()
            return len(words & theirs) / len(words | theirs)

        telling = sorted(words - STOP_WORDS, key=lambda word: (-len(word), word))[:8]
        votes = Counter(flatten(self.find([word]) for word in telling))
        candidates = self.by_rows(row for row, _ in votes.most_common(10)).values()
        close = sorted(
            (old for old in candidates if share(old) >= SIMILAR), key=share, reverse=True
        )
        latest = "title = ? AND retired = 0 ORDER BY row DESC LIMIT 3"
        namesakes = self.where(latest, memory.title.casefold())
        return list({old.id: old for old in close + namesakes}.values())[:3]

    def keep(self, memory: Memory, replacing: Memory | None = None) -> tuple[Memory, bool]:
        """Store a fact, or confirm it if it is known. Returns it, and whether it was known."""
        memory = checked_memory(memory)
        memory.id = f"m-{os.urandom(5).hex()}"
        memory.created = memory.confirmed = self.now
        with self.db.transaction():
            twin = self.twin_of(memory)
            if twin:
                memory = restated(twin, memory)
            if replacing and replacing.id != memory.id:
                if not memory.element and not memory.pins:
                    placed = replace(memory, element=replacing.element, pins=replacing.pins)
                    memory = placed.revised(memory)
                self.save(replace(replacing, successor=memory.id))
            self.save(memory)
        return memory, twin is not None

    def remember(self, given: Memory, supersedes: str | None = None) -> RememberReport:
        update_index(self.db)
        with self.db.transaction():
            old = self.standing(supersedes) if supersedes else None
            similar = self.similar_to(checked_memory(given))
            memory, was_known = self.keep(given, old)
            update_index(self.db)
        old_id = old.id if old else None
        others = [] if was_known else [each for each in similar if each.id != old_id]
        return {
            "id": memory.id,
            "title": memory.title,
            "deduplicated": was_known,
            "similarTo": [each.title for each in others],
            "similarIds": [each.id for each in others],
            "supersedes": old_id if old_id != memory.id else None,
            "masked": holds_tokens(given.title, given.content),
        }

    def ranked(self, query: str, limit: int) -> list[tuple[float, Memory]]:
        total = self.db.value("SELECT count(*) FROM memories WHERE project = ?", self.project)
        scores = relevance(ideas_in(query), self.find, total)
        best = sorted(scores, key=lambda row: (-scores[row], -row))[: max(limit, 100)]
        candidates = self.by_rows(best)
        weighed = [(scores[row] * each.weight(self.now), each) for row, each in candidates.items()]
        return sorted(weighed, key=lambda pair: -pair[0])[:limit]

    def recall(self, query: str, limit: int = 5) -> MemoriesReport:
        update_index(self.db)
        if limit < 1:
            raise ArchieError("the limit must be at least 1")
        rows: list[MemoryRow] = []
        for score, memory in self.ranked(limited(query, CONTENT_LIMIT, "query"), limit):
            rows.append({**self.row(memory), "score": float(f"{score:.4g}")})
        return {"memories": rows}

    def has_pins(self) -> bool:
        return bool(self.db.value("SELECT 1 FROM pins WHERE project = ? LIMIT 1", self.project))

    def pinned(
        self, names: Iterable[str], patterns: Sequence[str] = (), kind: str = ""
    ) -> list[Memory]:
        """The standing memories pinned or linked to some names or paths, pitfalls first."""
        all_paths = "SELECT DISTINCT place FROM pins WHERE project = ? AND place GLOB '/*'"
        paths = self.db.column(all_paths, self.project)
        paths = [path for path in paths if any_overlap([path[1:]], patterns)]
        places = [name.casefold() for name in names][:400] + paths[:400]
        marks = ", ".join("?" * len(places))
        pins = f"SELECT memory FROM pins WHERE project = ? AND place IN ({marks})"
        clause = f"id IN ({pins}) AND retired = 0 AND instr(body, ?)"  # spares parsing the others
        found = self.where(clause, self.project, *places, f'"kind":"{kind}' if kind else "{")
        return sorted(found, key=lambda each: (each.kind != "pitfall", -each.weight(self.now)))

    def serve(self, lease: str, rows: Iterable[MemoryRow]) -> None:
        """Count each memory as served, once for a lease."""
        note = "INSERT OR IGNORE INTO served VALUES (?, ?)"
        with self.db.transaction():
            for row in rows:
                memory = self.by_id(row["id"])
                if memory and self.db.write(note, lease, memory.id):
                    self.save(replace(memory, served=memory.served + 1))

    def credit(self, lease: str, names: Sequence[str]) -> list[str]:
        """Count memories as used, and return the names that match none."""
        served = set(self.db.column("SELECT memory FROM served WHERE work = ?", lease))
        used = {}
        unmatched = []
        for name in unique(names):
            namesakes = self.named(name)
            meant = [memory for memory in namesakes if memory.id in served] or namesakes
            used.update({memory.id: memory for memory in meant})
            if not meant:
                unmatched.append(name)
        for memory in used.values():
            self.save(replace(memory, cited=memory.cited + 1))
        self.db.write("DELETE FROM served WHERE work = ?", lease)
        return unmatched

    def confirm(self, name: str) -> MemoryRow:
        with self.db.transaction():
            memory = replace(self.standing(name), confirmed=self.now)
            self.save(memory)
        return {**memory.row(), "state": "confirmed"}

    def grave_of(self, memory_id: str) -> str | None:
        """None unless that memory has been forgotten. Else what had superseded it, if anything."""
        sql = "SELECT successor FROM forgotten WHERE project = ? AND id = ?"
        successor: str | None = self.db.value(sql, self.project, memory_id)
        return successor

    def heir(self, successor: str) -> str:
        """A successor's id, or if it is forgotten, the next in line that is not."""
        passed = set()
        while successor not in passed:
            passed.add(successor)
            following = self.grave_of(successor)
            if following is None:
                return successor
            successor = following
        return ""

    def bury(self, memory_id: str, successor: str) -> None:
        """Delete a memory, and keep only its id, so that no teammate's copy brings it back."""
        key = (self.project, memory_id)
        row = self.db.value("SELECT row FROM memories WHERE project = ? AND id = ?", *key)
        self.unpin(memory_id)
        if has_index(self.db):
            self.db.write("DELETE FROM words WHERE rowid = ?", row)
        self.db.write("DELETE FROM memories WHERE row = ?", row)
        self.db.write("INSERT OR REPLACE INTO forgotten VALUES (?, ?, ?)", *key, successor)
        self.mark_unsent(memory_id)

    def mend_lines(self) -> list[Memory]:
        """What a forgotten memory superseded passes to its heir. Returns those that stand again."""
        revived = []
        for memory in self.where("retired = 1"):
            heir = self.heir(memory.successor)
            if heir != memory.successor:
                memory.successor = "" if heir == memory.id else heir
                self.save(memory)
                revived += [] if memory.successor else [memory]
        return revived

    def forget(self, name: str) -> MemoryRow:
        with self.db.transaction():
            memory = self.one(name)
            self.bury(memory.id, memory.successor)
            revived = [old.id for old in self.mend_lines()]
        return {**memory.row(), "state": "forgotten", "revived": revived}

    def strong_matches(self, text: str) -> list[Memory]:
        """The standing pitfalls that a text is plainly about, by its own words and no synonyms."""
        terms = plain_terms(text)[:60]
        if len(terms) < 2 or not self.where("retired = 0 LIMIT 1"):
            return []
        update_index(self.db, most=200)  # the Guard is waiting
        votes = Counter(flatten(self.find([term]) for term in terms))
        rows = [row for row, shared in votes.most_common(30) if shared > 1]
        candidates = self.by_rows(rows)
        best_first = [candidates[row] for row in rows if row in candidates]
        return [each for each in best_first if each.kind == "pitfall" and is_about(terms, each)]

    def predecessors(self, memory: Memory) -> list[Memory]:
        """What a memory superseded, and what those did."""
        retired = self.where("retired = 1 AND id != ? ORDER BY row DESC", memory.id)
        line = [memory]
        for newer in line:  # it grows as we go
            line += [old for old in retired if old.successor == newer.id]
        return line[1:]

    def link_row(self, link: str, checkout: Checkout) -> LinkRow:
        """What a link leads to now."""
        key = re.sub(r"^adr-0+(?=\d)", "adr-", link.casefold())
        if self.named(link):
            return {"name": link, "kind": "memory"}
        if key in load_model(checkout).elements:
            return {"name": link, "kind": "element"}
        if any(decision.id.casefold() == key for decision in load_decisions(checkout)):
            return {"name": link, "kind": "decision"}
        return {"name": link, "kind": None}

    def show(self, name: str, checkout: Checkout) -> ShownMemory:
        memory = self.one(name)
        history = self.predecessors(memory)
        titles = {each.title.casefold() for each in (memory, *history)}

        def links_here(other: Memory) -> bool:
            return any(link.casefold() in titles for link in other.links())

        return {
            **self.row(memory),
            "served": memory.served,
            "cited": memory.cited,
            "links": [self.link_row(link, checkout) for link in memory.links()],
            "backlinks": [other.title for other in self.pinned(titles) if links_here(other)],
            "history": [old.row() for old in history],
        }

    def everything(self, retired: bool) -> list[MemoryRow]:
        update_index(self.db)
        rows = [self.row(memory) for memory in self.where("retired <= ?", retired)]
        return sorted(rows, key=lambda row: (row["created"], row["id"]))

    def absorb(self, incoming: Sequence[Memory]) -> ImportReport:
        """Merge imported memories."""
        update_index(self.db)
        report: ImportReport = {"imported": 0, "updated": 0, "unchanged": 0}
        incoming_ids = {memory.id for memory in incoming}
        with self.db.transaction():
            for memory in incoming:
                report[self.absorb_one(memory, incoming_ids)] += 1
            self.mend_lines()
            update_index(self.db)
        return report

    def exhume(self, memory_id: str) -> bool:
        """An import brings a forgotten memory back, unless the team has forgotten it too."""
        key = (self.project, memory_id)
        if not self.db.value("SELECT 1 FROM unsent WHERE project = ? AND id = ?", *key):
            return False
        return bool(self.db.write("DELETE FROM forgotten WHERE project = ? AND id = ?", *key))

    def absorb_one(
        self, memory: Memory, incoming_ids: Container[str]
    ) -> Literal["imported", "updated", "unchanged"]:
        if self.grave_of(memory.id) is not None and not self.exhume(memory.id):
            return "unchanged"
        known = self.by_id(memory.id) or self.twin_of(memory)
        if known and known.id != memory.id and memory.successor:
            # The same was learned here, and has since been found wrong there.
            if known.id not in incoming_ids:
                self.save(replace(known, successor=memory.successor))
            known = None
        if not known:
            created = memory.created or self.now
            self.save(replace(memory, created=created, confirmed=memory.confirmed or created))
            return "imported"
        result = merged(known, memory)
        self.save(result)
        return "unchanged" if result.row() == known.row() else "updated"


def format_memory(memory: MemoryRow, limit: int = CONTENT_LIMIT) -> str:
    """One line, on which what an agent wrote stays data."""
    paths = [re.sub(r"(/\*)?/\*\*$", "/", pin[1:]) for pin in memory["pins"] if pin[:1] == "/"]
    kind = joined(" on ", memory["kind"], memory["element"] or some(paths, 2))
    gone = memory.get("gone", [])
    if gone:
        kind += f"; {some(gone, 2)} {'is' if len(gone) == 1 else 'are'} gone"
    author = quote(memory["author"] or "unknown")
    retired = memory["supersededBy"] and f"superseded by {memory['supersededBy']}"
    source = joined(", ", memory["id"], f"by {author}", ago(memory["confirmed"]), retired)
    return f"[{kind}] {quote(memory['title'])}: {quote(memory['content'], limit)} ({source})"


def format_memories(report: MemoriesReport, limit: int = CONTENT_LIMIT) -> str:
    if not report["memories"]:
        return "No memories found. `archie memory add` or the remember tool stores one."
    return "\n".join(f"- {format_memory(memory, limit)}" for memory in report["memories"])


def format_remembered(report: RememberReport) -> str:
    title = quote(report["title"])
    if report["deduplicated"]:
        text = f"Already known as {title} ({report['id']}), so that was confirmed (deduplicated)."
        return joined(" ", text, format_masking(report))
    text = f"Remembered {title} as {report['id']}."
    if report["supersedes"]:
        text += f" It supersedes {report['supersedes']}."
    if report["similarTo"]:
        pairs = zip(report["similarTo"], report["similarIds"])
        similar = some([f"{quote(other)} ({other_id})" for other, other_id in pairs])
        text += f" It is similar to {similar}; if that is now wrong, supersede it (similarTo)."
    return joined(" ", text, format_masking(report))


def format_shown(report: ShownMemory) -> str:
    def format_link(link: LinkRow) -> str:
        return f"{quote(link['name'])} ({link['kind'] or 'nothing by that name yet'})"

    return paragraphs(
        format_memory(report),
        listing("Links to", [format_link(link) for link in report["links"]]),
        listing("Linked from", [quote(title) for title in report["backlinks"]]),
        listing("Supersedes", [format_memory(old) for old in report["history"]]),
    )


def format_touched(report: MemoryRow) -> str:
    revived = some(report.get("revived", []))
    again = revived and f"What it superseded stands again, unless you forget that too: {revived}."
    return joined(" ", f"{quote(report['title'])} ({report['id']}) is {report['state']}.", again)


def format_imported(report: ImportReport) -> str:
    counts = "{imported} imported, {updated} updated, {unchanged} unchanged.".format_map(report)
    return joined(" ", counts, format_masking(report))


# ---- Memory exports ------------------------------------------------------------------------------
# JSON Lines that change only when a memory does: counts of use stay on this machine.

IMPORT_LIMIT = 64 << 20  # characters
EXPORT_KEYS: dict[str, Shape] = {
    **dict.fromkeys(("id", "title", "content", "kind", "element", "author"), "string"),
    **dict.fromkeys(("created", "confirmed", "supersededBy"), "string"),
    "pins": "string[]",
}


def format_export(rows: Iterable[MemoryRow]) -> str:
    lines = []
    for row in rows:
        fields = {key: row.get(key) for key in EXPORT_KEYS if row.get(key)}
        lines.append(json.dumps(fields, ensure_ascii=False) + "\n")
    return "".join(lines)


def exported_memory(entry: object) -> Memory:
    fields = checked_fields(entry, EXPORT_KEYS)
    for key in fields.keys() & {"created", "confirmed"}:
        try:
            fields[key] = min(max(seconds_of(fields[key]), 1.0), 1e11)
        except (ValueError, OverflowError):
            raise ArchieError(f"{key} must be a time such as 2026-01-31T09:00:00Z") from None
    fields["successor"] = one_line(fields.pop("supersededBy", ""))
    memory = checked_memory(Memory(**fields))
    memory.id = one_line(memory.id, 40) or f"m-{digest_of(memory.title + memory.content, 10)}"
    return memory


def parse_export(text: str, name: str) -> list[Memory]:
    if len(text) > IMPORT_LIMIT:
        raise ArchieError(f"{name} is larger than {IMPORT_LIMIT >> 20} MB; split it")
    memories: dict[str, Memory] = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        place = f"nothing was imported: {name}, line {number}"
        entry = parse_json(line, place)
        with at_place(place):
            memory = exported_memory(entry)
            if memories.setdefault(memory.id, memory).content != memory.content:
                cause = f"an earlier line has the id {memory.id} too"
                raise ArchieError(f"{cause}; remove the id from one of them")
    return list(memories.values())


# ---- Leases --------------------------------------------------------------------------------------
# The owner of `work` and `denials`. Whether a lease still holds is derived when someone asks.

if TYPE_CHECKING:
    LeaseState = Literal["active", "expired", "finished", "cancelled"]
    Verdict = Literal["allow", "warn", "deny"]

LEASE_TIME = 30 * 60
TASK_LIMIT = 2000  # characters
TARGET_LIMIT = 100


class StateReport(TypedDict):
    session: str
    state: LeaseState
    note: NotRequired[str]  # what else its holder should know


class LeaseRow(StateReport):
    agent: str
    task: str
    gate: Verdict
    exclusive: bool
    guessed: bool
    summary: str
    leased: list[str]
    heartbeat_at: str
    linked: str | None
    machine: NotRequired[str]  # of a teammate's
    user: NotRequired[str]


class Conflict(TypedDict):
    target: str
    agent: str
    task: str
    session: str
    exclusive: bool
    guessed: bool
    machine: NotRequired[str]
    user: NotRequired[str]


class Lease(Record):
    id: str = ""
    agent: str = ""  # the holder's name
    task: str = ""
    state: LeaseState = "active"
    gate: Verdict = "allow"
    exclusive: bool = False
    guessed: bool = False  # its targets are a guess, and grow by the files that its session writes
    targets: Sequence[Target] = ()
    link: str = ""  # the session that opened it
    root: str = ""
    started: float = 0.0
    heartbeat: float = 0.0
    closed: float = 0.0
    summary: str = ""
    reasons: Sequence[str] = ()  # for its gate
    # Only a teammate's has these.
    origin: str = ""  # the id of its machine
    machine: str = ""  # that one's host name
    user: str = ""
    lapses: float = 0.0  # by this machine's clock

    @classmethod
    def load(cls, fields: Json) -> Lease:
        targets = [Target(**target) for target in fields.get("targets", ())]
        return replace(cls(**fields), targets=targets)

    def holds(self, path: str) -> bool:
        return any(covers(target.patterns, path) for target in self.targets)

    def ends(self) -> float:
        return self.closed or self.lapses or self.heartbeat + LEASE_TIME

    def holder(self) -> str:
        """Its agent, with the user and machine if it is a teammate's."""
        where = f" ({quote(self.user, 60)} on {quote(self.machine, 60)})" if self.origin else ""
        return quote(self.agent, 60) + where

    def target_names(self) -> list[str]:
        return [target.name for target in self.targets]

    def row(self) -> LeaseRow:
        row: LeaseRow = {
            "session": self.id,
            "agent": self.agent,
            "task": self.task,
            "state": self.state,
            "gate": self.gate,
            "exclusive": self.exclusive,
            "guessed": self.guessed,
            "summary": self.summary,
            "leased": self.target_names(),
            "heartbeat_at": iso(self.heartbeat),
            "linked": self.link or None,
        }
        return {**row, "machine": self.machine, "user": self.user} if self.origin else row


def format_machine(held: LeaseRow | Conflict) -> str:
    """Where a teammate's lease is held, to follow its holder's name."""
    if "machine" not in held:
        return ""
    return f" by {quote(held['user'], 60)} on {quote(held['machine'], 60)}"


class Checkouts:
    """The worktrees and clones of one project."""

    def __init__(self, own: Checkout) -> None:
        self.own = own
        self.project = own.project()
        self.around = functools.cache(self.locate)

    def locate(self, folder: str) -> Checkout | None:
        """The one that a folder lies in, if any."""
        checkout = checkout_of(folder)
        if not checkout.git_dir:
            return self.own if within(folder, self.own.root) else None
        is_ours = checkout.root == self.own.root or checkout.project() == self.project
        return checkout if is_ours else None

    def writes(self, db: Store, session: str, since: float) -> list[tuple[float, str]]:
        """When a session wrote in one of them, and to which path from that one's root."""
        found = []
        for at, path in writes_of(db, session, since):
            checkout = self.around(os.path.dirname(path))
            if checkout:
                found.append((at, checkout.relative(path)))
        return found


class Leases:
    """One project's leases, as they stand now."""

    def __init__(self, db: Store, checkouts: Checkouts) -> None:
        self.db = db
        self.checkouts = checkouts
        self.project = checkouts.project
        self.now = time.time()

    def adopt(self, former: str) -> None:
        if self.db.value("SELECT 1 FROM work WHERE project = ? LIMIT 1", former):
            self.db.write("UPDATE work SET project = ? WHERE project = ?", self.project, former)

    def save(self, lease: Lease) -> None:
        link = f"@{lease.origin}" if lease.origin else lease.link
        row = (lease.id, self.project, lease.state, lease.started, link, lease.dumps())
        self.db.write("INSERT OR REPLACE INTO work VALUES (?, ?, ?, ?, ?, ?)", *row)

    def where(self, clause: str, *values: object) -> list[Lease]:
        sql = f"SELECT body FROM work WHERE project = ? AND {clause}"
        leases = self.db.records(Lease, sql, self.project, *values)
        for lease in leases:
            if lease.state == "active":
                self.bring_up_to_date(lease)
        return leases

    def bring_up_to_date(self, lease: Lease) -> None:
        """Add the heartbeats that its session's activity implies, or else expire it."""
        session = session_by_id(self.db, lease.link) if lease.link else None
        if session and (session.latest("end") > lease.started or not session.live()):
            lease.state = "expired"
            return
        for start, stop, path in sorted(self.signs_of_life(lease)) if session else ():
            if start > lease.ends():  # nothing revives a lease that has lapsed
                break
            lease.heartbeat = max(lease.heartbeat, stop)
            if path and len(lease.targets) < TARGET_LIMIT and not lease.holds(path):
                lease.targets = [*lease.targets, file_target(path)]
        if self.now > lease.ends():
            lease.state = "expired"

    def signs_of_life(self, lease: Lease) -> Iterator[tuple[float, float, str]]:
        """The periods in which its session ran a command, or wrote a file that it covers."""
        ended = calls_ended_since(self.db, lease.link, lease.heartbeat)
        for call in ended + running_calls(self.db, lease.link):
            if call.shell and call.state != "background":
                yield call.start, call.stop or self.now, ""
        since = lease.started if lease.guessed else lease.heartbeat
        for at, path in self.checkouts.writes(self.db, lease.link, since):
            if lease.holds(path) or (lease.guessed and FOREIGN.isdisjoint(path.split("/"))):
                yield at, at, path

    def everything(self) -> list[Lease]:
        return self.where("1 ORDER BY started")

    def active(self) -> list[Lease]:
        stored = self.where("state = 'active' ORDER BY started")
        return [lease for lease in stored if lease.state == "active"]

    def unclosed(self) -> list[Lease]:
        return self.where("state IN ('active', 'expired') ORDER BY started DESC LIMIT 100")

    def opened_by(self, session: str) -> list[Lease]:
        return self.where("link = ?", session)

    def held_by(self, session: str) -> list[Lease]:
        stored = self.where("link = ? AND +state = 'active'", session)
        return [lease for lease in stored if lease.state == "active"]

    def latest_of(self, session: str) -> Lease | None:
        if not session:
            return None
        return first_of(self.where("link = ? ORDER BY started DESC LIMIT 1", session))

    def starting(self, prefix: str) -> list[Lease]:
        return self.where("id BETWEEN ? AND ?", *prefix_range(prefix)) if prefix else []

    def open(self, lease: Lease) -> None:
        stale = "SELECT 1 FROM work WHERE project = ? AND state = 'active' AND started < ?"
        if self.db.value(stale, self.project, self.now - 86400):
            for old in self.where("state = 'active'"):  # store what was derived, to keep these few
                self.save(old)
        lease.id = f"w-{os.urandom(4).hex()}"
        lease.started = lease.heartbeat = self.now
        self.save(lease)

    def take_back(self, lease: Lease) -> None:
        """Undo `open`, of which nobody has been told."""
        self.db.write("DELETE FROM work WHERE id = ?", lease.id)
        lease.id = ""

    def recent_own(self) -> list[Lease]:
        """This machine's leases of the last day, the active ones first."""
        clause = """id IN (
            SELECT id FROM work WHERE project = ?1 AND state = 'active' UNION SELECT id FROM work
            WHERE project = ?1 AND state IN ('expired', 'finished', 'cancelled') AND started > ?)
            AND link NOT GLOB '@*' ORDER BY started DESC"""
        leases = self.where(clause, self.now - 7 * 86400)
        recent = [lease for lease in leases if lease.ends() > self.now - 86400]
        return sorted(recent, key=lambda lease: lease.state != "active")

    def replace_teammates(self, origin: str, leases: Iterable[Lease]) -> None:
        """Take a machine's word for its leases, and for no one else's. "*" means every machine."""
        self.db.write(
            "DELETE FROM work WHERE project = ? AND link GLOB ?", self.project, f"@{origin}"
        )
        for lease in leases:
            if not self.db.value("SELECT 1 FROM work WHERE id = ?", lease.id):
                self.save(lease)

    def denial_key(self, wanted: Lease) -> tuple[str, str, str]:
        return self.project, wanted.link, json.dumps(wanted.target_names())

    def deny(self, wanted: Lease) -> None:
        """Note a session's request, so that it can be told when the way is clear."""
        row = (*self.denial_key(wanted), self.now, wanted.dumps())
        self.db.write("DELETE FROM denials WHERE at < ?", self.now - 86400)
        self.db.write("INSERT OR REPLACE INTO denials VALUES (?, ?, ?, ?, ?)", *row)

    def denied(self, session: str | None = None) -> list[Lease]:
        """The requests that were denied to a session, or to any, in the last day."""
        sql = """
            SELECT body FROM denials
            WHERE project = ? AND session = coalesce(?, session) AND at > ?"""
        return self.db.records(Lease, sql, self.project, session, self.now - 86400)

    def drop_denial(self, wanted: Lease) -> None:
        sql = "DELETE FROM denials WHERE project = ? AND session = ? AND targets = ?"
        self.db.write(sql, *self.denial_key(wanted))


# ---- Proposals -----------------------------------------------------------------------------------
# The owner of `changes`.

if TYPE_CHECKING:
    ProposalState = Literal["open", "merged", "rejected"]


class ProposalRow(TypedDict):
    id: str
    state: ProposalState
    author: str
    agent: str
    summary: str
    opened_at: str
    diff: NotRequired[str]  # when one is shown
    mergeable: NotRequired[bool]


class Proposal(Record):
    id: str = ""
    state: ProposalState = "open"
    author: str = ""  # by git's settings
    agent: str = ""  # the name of the lease's holder
    summary: str = ""
    opened: float = 0.0
    before: str = ""  # the text of the model that it was opened on, if there was one
    after: str = ""

    def is_mergeable(self, checkout: Checkout) -> bool:
        return (model_text(checkout) or "") == self.before

    def row(self) -> ProposalRow:
        return {
            "id": self.id,
            "state": self.state,
            "author": self.author,
            "agent": self.agent,
            "summary": self.summary,
            "opened_at": iso(self.opened),
        }


class Proposals:
    """One project's proposals."""

    def __init__(self, db: Store, project: str) -> None:
        self.db = db
        self.project = project

    def adopt(self, former: str) -> None:
        if self.db.value("SELECT 1 FROM changes WHERE project = ? LIMIT 1", former):
            self.db.write("UPDATE changes SET project = ? WHERE project = ?", self.project, former)

    def save(self, proposal: Proposal) -> None:
        row = (proposal.id, self.project, proposal.dumps())
        self.db.write("INSERT OR REPLACE INTO changes VALUES (?, ?, ?)", *row)

    def starting(self, prefix: str = "") -> list[Proposal]:
        sql = "SELECT body FROM changes WHERE project = ? AND id BETWEEN ? AND ?"
        found = self.db.records(Proposal, sql, self.project, *prefix_range(prefix))
        return sorted(found, key=lambda proposal: proposal.opened)

    def one(self, prefix: str) -> Proposal:
        cause = f"{quote(prefix)} names no single change request"

        def why_none() -> str:
            return f"{cause}; {suggestion(prefix, (each.id for each in self.starting()))}"

        return the_one(self.starting(one_line(prefix)), cause, lambda each: each.id, why_none)


# ---- Desk ----------------------------------------------------------------------------------------


class Desk:
    """Where an operation happens, and the session that asks for it."""

    def __init__(self, db: Store, checkout: Checkout, caller: str = "") -> None:
        self.db = db
        self.checkout = checkout
        self.caller = caller
        self.now = time.time()
        self.checkouts = Checkouts(checkout)
        self.project = self.checkouts.project
        self.memories = Memories(db, self.project, checkout.root)
        self.leases = Leases(db, self.checkouts)
        self.proposals = Proposals(db, self.project)
        former = checkout.project(hops=0)
        if former != self.project:  # a project that gains an origin keeps what it had
            self.memories.adopt(former)
            self.leases.adopt(former)
            self.proposals.adopt(former)

    def author(self) -> str:
        """The caller, by the name that it declared its work under if it has."""
        declared = self.leases.latest_of(self.caller)
        if declared:
            return declared.agent
        session = session_by_id(self.db, self.caller)
        if session:
            return f"{session.harness} {session.id[:8]}"
        user = os.environ.get("USER") or os.path.basename(os.path.expanduser("~"))
        return self.caller[:8] or user

    def rivals(self) -> list[Lease]:
        """The active leases that are not the caller's."""
        return [each for each in self.leases.active() if not each.link or each.link != self.caller]

    def own_leases(self) -> list[Lease]:
        """The caller's active leases, or else its last. A person's are all in the checkout."""
        if self.caller:
            own = [lease for lease in self.leases.unclosed() if lease.link == self.caller]
        else:
            own = [lease for lease in self.leases.unclosed() if lease.root == self.checkout.root]
        return [lease for lease in own if lease.state == "active"] or own[:1]

    def find_lease(self, prefix: str | None) -> Lease:
        def describe(lease: Lease) -> str:
            return f"{lease.id} ({quote(lease.task, 40)})"

        def why_none() -> str:
            active = some([describe(lease) for lease in self.leases.active()])
            hint = f"name one of {active}" if active else "none is active in this project"
            return f"no work session matches; {hint}"

        found = self.own_leases() if prefix is None else self.leases.starting(one_line(prefix))
        return the_one(found, "several work sessions could be meant", describe, why_none)

    def find_local_lease(self, prefix: str | None) -> Lease:
        lease = self.find_lease(prefix)
        if lease.origin:
            cause = f"{lease.id} was opened{format_machine(lease.row())}"
            raise ArchieError(f"{cause}; only that machine can change it")
        return lease


# ---- Remote --------------------------------------------------------------------------------------
# A team's state is the tree of one ref on its git remote. git runs in the clone, for its settings
# and credentials, but keeps these objects in the home folder, and makes no ref here.

TEAM_REF = "refs/archie/team"
SWITCH = r'(?im)^\[archie\][^\[]*?^\s*sync\s*=\s*"?([^"\n]+)'  # in a clone's own configuration
REMOTE_TIME = 3.5  # seconds that someone waits for one call to the remote
BULK_TIME = 60.0  # that `sync` waits for a transfer of the whole state
CHAIN = 50  # commits after which the ref's history starts afresh
PACK_LIMIT = 300  # files of fetched and written objects, after which they are dropped
SYNC_FILE_LIMIT = 256 << 10  # bytes
EXCHANGE_LIMIT = 64 << 20  # bytes that are read at once
UNATTENDED = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_HTTP_LOW_SPEED_LIMIT": "1",  # so that git gives up even if Archie is killed
    "GIT_HTTP_LOW_SPEED_TIME": "30",
    "LC_ALL": "C",
}
FETCH = """-c fetch.unpackLimit=1 fetch -q --refmap= --no-tags --no-prune --no-filter --no-auto-gc
    --no-write-fetch-head --no-write-commit-graph --no-recurse-submodules""".split()
PUSH = "push -q --no-verify --no-follow-tags --no-signed --recurse-submodules=no".split()


class RemoteError(ArchieError):
    """The remote cannot be used now."""


class SilenceError(RemoteError):
    """It has not answered in time, so it is not asked again."""


def shared_remote(checkout: Checkout) -> str:
    """The remote over which a clone shares, if a person has turned that on."""
    config = read_text(f"{checkout.common_dir()}/config") if checkout.git_dir else ""
    switch = re.search(SWITCH, config)
    return switch[1].strip() if switch else ""


def format_git_failure(output: bytes) -> str:
    text = mask_labelled(output.decode(errors="replace"))
    if re.search("could not read (?:Username|Password)|Authentication failed|publickey", text):
        return (
            "it wants credentials, and Archie never prompts; use a credential helper or ssh-agent"
        )
    lines = text.strip().splitlines()
    telling = [line for line in lines if re.match("fatal: |remote: |ssh: | ! ", line)]
    line = first_of(telling or lines) or "git failed"
    return one_line(re.sub(r"^(?:fatal|remote): |[0-9a-f]{40,} -> ", "", line), 240).rstrip(".")


class Remote:
    """One project's ref on a remote, and the objects that have come from it."""

    def __init__(self, checkout: Checkout, name: str, patience: float, may_linger: bool) -> None:
        self.checkout = checkout
        self.name = name
        self.patience = patience
        self.may_linger = may_linger  # over a large transfer, once the remote has answered
        self.objects = home("cache", f"team-{digest_of(checkout.project())}")
        own_objects = json.dumps(f"{checkout.common_dir()}/objects", ensure_ascii=False)
        self.variables = {
            "GIT_OBJECT_DIRECTORY": self.objects,
            "GIT_ALTERNATE_OBJECT_DIRECTORIES": own_objects,
        }

    def git(self, *args: str, feed: bytes = b"") -> bytes:
        return run_git(self.checkout.root, *args, feed=feed, variables=self.variables)

    def call(self, *args: str, is_bulky: bool = False) -> str:
        """Run a git command that goes to the remote. Nothing that it starts outlives its time."""
        import subprocess

        patience = max(self.patience, BULK_TIME) if is_bulky and self.may_linger else self.patience
        with subprocess.Popen(
            ["git", "-C", self.checkout.root, "-c", f"remote.{self.name}.mirror=false", *args],
            env={**git_environment(), **self.variables, **UNATTENDED},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # so it has no terminal to ask at, and can be ended whole
        ) as process:
            try:
                output, errors = process.communicate(timeout=patience)
            except subprocess.TimeoutExpired:
                raise SilenceError(f"it did not answer in {patience:.2g} seconds") from None
            finally:
                if process.returncode is None:
                    os.killpg(process.pid, signal.SIGKILL)
        if process.returncode:
            raise RemoteError(format_git_failure(errors))
        return os.fsdecode(output)

    def held(self) -> str:
        """The commit whose objects are here. They are only a cache, and go when they pile up."""
        import shutil

        packs = make_home("cache", os.path.basename(self.objects), "pack")
        if len(os.listdir(packs)) > PACK_LIMIT:
            shutil.rmtree(self.objects)
            return self.held()
        return read_text(f"{self.objects}/held")

    def hold(self, commit: str) -> None:
        replace_file(f"{self.objects}/held", commit, 0o600)

    def tip(self) -> str:
        found = re.search(rf"(?m)^(\w+)\t{TEAM_REF}$", self.call("ls-remote", self.name, TEAM_REF))
        return found[1] if found else ""

    def fetch(self, known: str) -> None:
        """With no ref to show it, git has to be told which commit it has all of."""
        tell = ["-c", f"core.alternateRefsCommand=echo {known}; :"] if known else []
        start = [f"--negotiation-tip={known}"] if known else []
        self.call(*tell, *FETCH, *start, self.name, TEAM_REF, is_bulky=not known)

    def changes(self, old: str, new: str) -> dict[str, bytes | None]:
        """Each file that differs between two commits. None if it has gone, b"" if it is too big."""
        base = old or empty_tree(self.checkout)
        output = self.git("diff-tree", "-r", "-z", "--no-renames", base, new)
        listed = os.fsdecode(output).split("\0")
        ids = {name: entry.split()[3] for entry, name in zip(listed[::2], listed[1::2])}
        feed = "".join(f"{blob}\n" for blob in ids.values()).encode()
        small = {}
        room = EXCHANGE_LIMIT
        for name, line in zip(ids, self.git("cat-file", "--batch-check", feed=feed).splitlines()):
            kind, size = line.split()[-2:]
            if kind == b"blob" and int(size) <= min(SYNC_FILE_LIMIT, room):
                small[name] = ids[name]
                room -= int(size)
        contents = git_objects(self.checkout.root, list(small.values()), variables=self.variables)
        unread = {name: b"" if blob.strip("0") else None for name, blob in ids.items()}
        return {**unread, **dict(zip(small, contents))}

    def commit(self, parent: str, files: Mapping[str, str | None]) -> str:
        """A commit that changes some files of another. Each says how long its chain is."""
        told = self.git("cat-file", "commit", parent).split()[-1] if parent else b""
        length = int(told) + 1 if told.isdigit() and len(told) < 3 and int(told) < CHAIN else 1
        lines = [f"commit {TEAM_REF}-draft", "mark :1"]
        lines += [f"committer Archie <archie@localhost> {time.time():.0f} +0000"]
        lines += ["data <<END", f"Team state {length}", "END"]
        if length > 1:
            lines.append(f"from {parent}")
        elif parent:
            tree = self.git("rev-parse", f"{parent}^{{tree}}").decode().strip()
            lines.append(f'M 040000 {tree} ""')
        for name, text in files.items():
            lines += (
                [f"M 100644 inline {name}", "data <<END", text, "END"] if text else [f"D {name}"]
            )
        lines += ["", "get-mark :1", f"reset {TEAM_REF}-draft", ""]  # so that ref is never made
        arguments = ["-c", "fastimport.unpackLimit=0", "fast-import", "--quiet"]
        return self.git(*arguments, feed="\n".join(lines).encode()).decode().strip()

    def swap(self, old: str, new: str, is_bulky: bool) -> None:
        """Move the ref, but only from where it was seen."""
        condition = f"--force-with-lease={TEAM_REF}:{old}"
        self.call(*PUSH, condition, self.name, f"{new}:{TEAM_REF}", is_bulky=is_bulky)


# ---- Sync files ----------------------------------------------------------------------------------
# The ref's files: `machines/ID.json` holds one machine's leases, and `memories/XX/ID.json` one
# memory or the fact that it is forgotten. Each is a line of JSON. Nothing else leaves a machine.

SYNC_FILE_FORMAT = 1
SHARED_LEASES = 100  # of one machine
SKEW = 300  # seconds by which a teammate's clock may be behind, where that cannot be told
LEASE_STATES: Sequence[LeaseState] = ("active", "expired", "finished", "cancelled")
VERDICTS: Sequence[Verdict] = ("allow", "warn", "deny")


def packed(fields: Mapping[str, object]) -> str:
    return json.dumps({"v": SYNC_FILE_FORMAT, **fields}, sort_keys=True)


def unpacked(data: bytes) -> Json:
    if not data:
        raise ArchieError(f"it is empty, or larger than {SYNC_FILE_LIMIT >> 10} KB")
    sync_file = parse_json(data.decode(errors="replace"), "it is damaged")
    if field(sync_file, "v", int) > SYNC_FILE_FORMAT:
        raise ArchieError("it is from a newer Archie; update this one")
    if field(sync_file, "v", int) != SYNC_FILE_FORMAT:
        raise ArchieError("it is damaged: it has no version")
    return dict(sync_file)


def outgoing(text: str, limit: int) -> str:
    return mask_labelled(text)[:limit]


def as_shared(memory: Memory) -> Memory:
    return replace(
        memory,
        title=outgoing(memory.title, TITLE_LIMIT),
        content=outgoing(memory.content, CONTENT_LIMIT),
        author=outgoing(memory.author, 80),
        element=mask_tokens(memory.element),
        pins=list(map(mask_tokens, memory.pins)),
    )


def packed_memory(memory: Memory) -> str:
    fields = json.loads(format_export([as_shared(memory).row()]))
    return packed({"memory": fields, "revision": memory.revision})


def memory_sync_file(memories: Memories, memory_id: str) -> str:
    memory = memories.by_id(memory_id)
    if memory:
        return packed_memory(memory)
    return packed({"forgotten": memory_id, "heir": memories.grave_of(memory_id) or ""})


def joined_memory(ours: Memory, theirs: Memory, heir: Callable[[str], str]) -> Memory:
    """Two copies of a memory as one, which is the same in whichever order they meet."""

    def recency(memory: Memory) -> tuple[int, str]:
        return memory.revision, json.dumps([memory.substance(), memory.author])

    shared = as_shared(ours)
    latest = theirs if recency(theirs) > recency(shared) else ours
    if (latest.title, latest.content) == (shared.title, shared.content):  # only masked
        latest = replace(latest, title=ours.title, content=ours.content)
    successors = {heir(ours.successor), heir(theirs.successor)} - {ours.id}
    return replace(
        latest,
        created=min(ours.created, theirs.created),
        confirmed=max(ours.confirmed, theirs.confirmed),
        successor=max(successors, default=""),
        served=ours.served,
        cited=ours.cited,
    )


def take_memory(memories: Memories, sync_file: Json) -> None:
    """Merge a teammate's copy of a memory. Only what this one adds to it is left to be sent."""
    if "forgotten" in sync_file:
        memory_id = one_line(field(sync_file, "forgotten", str), 40)
        heir = one_line(field(sync_file, "heir", str), 40)
        memories.bury(memory_id, max(heir, memories.grave_of(memory_id) or ""))
        if memories.grave_of(memory_id) == heir:
            memories.mark_sent(memory_id)
        return
    theirs = exported_memory(sync_file.get("memory"))
    theirs.revision = field(sync_file, "revision", int)
    if memories.grave_of(theirs.id) is not None:  # forgetting always wins
        memories.mark_unsent(theirs.id)
        return
    ours = memories.by_id(theirs.id)
    twin = None if ours or theirs.successor else memories.twin_of(theirs)
    memory = joined_memory(ours or theirs, theirs, memories.heir)
    memories.save(memory)
    if packed_memory(memory) == packed_memory(theirs):
        memories.mark_sent(memory.id)
    if twin:  # two machines have learned the same
        kept, spare = sorted([twin, memory], key=lambda each: each.id)
        confirmed = max(kept.confirmed, spare.confirmed)
        memories.save(replace(restated(kept, spare), confirmed=confirmed))
        memories.bury(spare.id, kept.id)


def lease_entry(lease: Lease) -> Json:
    def target_entry(target: Target) -> Json:
        lists = {"lineage": target.lineage, "patterns": target.patterns}
        masked = {key: list(map(mask_tokens, values)) for key, values in lists.items()}
        return {"name": mask_tokens(target.name), **masked}

    return {
        "id": lease.id,
        "agent": outgoing(lease.agent, 80),
        "task": outgoing(lease.task, TASK_LIMIT),
        "summary": outgoing(lease.summary, TASK_LIMIT),
        "targets": list(map(target_entry, lease.targets)),
        "state": lease.state,
        "gate": lease.gate,
        "exclusive": lease.exclusive,
        "guessed": lease.guessed,
        "started": int(lease.started),
        "heartbeat": int(lease.heartbeat),
    }


def moment_in(source: object, key: str) -> int:
    if not 0 < field(source, key, int) < 1e11:
        raise ArchieError(f"it is damaged: {key} is no time")
    return field(source, key, int)


def target_from(entry: object) -> Target:
    def lines(key: str, most: int) -> list[str]:
        return [printable(str(each))[:PATTERN_LIMIT] for each in field(entry, key, list)[:most]]

    name = one_line(field(entry, "name", str), PATTERN_LIMIT)
    lineage = list(map(one_line, lines("lineage", NESTING_LIMIT)))
    return Target(name=name, lineage=lineage, patterns=lines("patterns", ELEMENT_LIMIT))


def leases_from(sync_file: Json, origin: str, last_look: float) -> list[Lease]:
    """A machine's leases. Its file was written since the last look, whatever its clock says."""
    now = time.time()
    written = moment_in(sync_file, "written")
    arrived = min(now, max(written + SKEW, last_look))
    leases = []
    for entry in field(sync_file, "leases", list)[:SHARED_LEASES]:
        if not re.fullmatch(r"w-[0-9a-z]{1,32}", field(entry, "id", str)):
            raise ArchieError("it is damaged: a lease has no id")
        heartbeat = min(moment_in(entry, "heartbeat"), written)
        lease = Lease(
            id=entry["id"],
            agent=one_line(field(entry, "agent", str), 80),
            task=one_line(field(entry, "task", str), TASK_LIMIT),
            summary=one_line(field(entry, "summary", str), TASK_LIMIT),
            targets=list(map(target_from, field(entry, "targets", list)[:TARGET_LIMIT])),
            state=one_of(field(entry, "state", str), LEASE_STATES, "state"),
            gate=one_of(field(entry, "gate", str), VERDICTS, "gate"),
            exclusive=field(entry, "exclusive", bool),
            guessed=field(entry, "guessed", bool),
            started=min(moment_in(entry, "started"), now),
            heartbeat=min(heartbeat, now),
            lapses=arrived - (written - heartbeat) + LEASE_TIME,
            origin=origin,
            machine=one_line(field(sync_file, "machine", str), 80),
            user=one_line(field(sync_file, "user", str), 80),
        )
        leases.append(lease)
    return leases


# ---- Team ----------------------------------------------------------------------------------------
# The owner of `parcels`, which mirrors the ref, and of `exchanges`. An exchange takes in what has
# changed there, and then moves the ref by compare-and-swap. Whoever loses that takes in again.

RACE_TIME = 60.0  # seconds for which a machine keeps trying while others get in first
ABSENCE = 7 * 86400  # after which a machine's file is dropped
UNTOLD = "Teammates will hear of this at the next exchange that works"
SHARED = (
    "work sessions (agent name, git user name, host name, task, targets, gate, state, heartbeat, "
    "summary) and the memories of this project, from any of its clones on this machine"
)


class Exchange(Record):
    """What is known of a project's last exchange."""

    machine: str = ""  # this one's id, which is random: host names repeat, and change
    tip: str = ""
    at: float = 0.0  # when the remote last answered
    fault: str = ""  # why it has not since


class SyncReport(TypedDict):
    remote: str | None  # None while sharing is off
    sent: int
    received: int
    machines: int
    skipped: int
    note: str  # what has been switched


class Team:
    """One clone's dealings with its team. Without sharing, it does nothing.

    As a context it is this machine's turn, so nothing else publishes a lease that is undecided.
    A remote that fails is left alone for the rest of the turn, and `fault` says why.
    """

    def __init__(self, desk: Desk, patience: float = 0.0, may_linger: bool = False) -> None:
        self.desk = desk
        self.db = desk.db
        self.project = desk.project
        self.name = shared_remote(desk.checkout)
        self.patience = patience or REMOTE_TIME
        self.may_linger = may_linger
        self.is_leaving = False
        self.fault = ""
        self.sent = 0
        self.received = 0
        self.defeats = 0
        self.began = time.monotonic()
        self.lock: BinaryIO | None = None

    def __enter__(self) -> Team:
        if not self.name:
            return self
        path = os.path.join(make_home("cache"), f"team-{digest_of(self.project)}.lock")
        lock = self.lock = open(open_private(path), "rb")
        has_turn = self.wait_for_turn(lock.fileno())
        waited = time.monotonic() - self.began if self.last.fault else 0  # on the same silence
        patience = max(self.patience - waited, 0.5)
        self.remote = Remote(self.desk.checkout, self.name, patience, self.may_linger)
        if has_turn:
            self.attempt(self.receive)
        else:
            self.fault = "an earlier exchange is still waiting for it"
        return self

    def wait_for_turn(self, lock: int) -> bool:
        """Stay in line for as long as those ahead are getting answers."""
        while time.monotonic() < self.began + RACE_TIME:
            before = self.stored()
            if wait_until(lambda: try_lock(lock, fcntl.LOCK_EX), self.patience):
                return True
            after = self.stored()
            if after.fault or (after.at, after.tip) == (before.at, before.tip):
                break
        return False

    def __exit__(self, *error: object) -> None:
        if self.lock:
            self.lock.close()

    @functools.cached_property
    def last(self) -> Exchange:
        return self.stored()

    def stored(self) -> Exchange:
        sql = "SELECT body FROM exchanges WHERE project = ?"
        known = first_of(self.db.records(Exchange, sql, self.project))
        return known or Exchange(machine=os.urandom(8).hex())

    def note(self, exchange: Exchange) -> None:
        sql = "INSERT OR REPLACE INTO exchanges VALUES (?, ?)"
        self.db.write(sql, self.project, exchange.dumps())
        self.last = exchange

    def attempt(self, step: Callable[[], T]) -> T | None:
        if not self.name or self.fault:
            return None
        try:
            return step()
        except ArchieError as error:
            self.fault = str(error)
            self.note(replace(self.last, fault=self.fault))
            return None

    def warning(self) -> str:
        if not self.fault:
            return ""
        age = f"is from {ago(iso(self.last.at))}" if self.last.at else "has never arrived"
        return f"The team's state {age}, as {self.name} cannot be used: {self.fault}"

    def last_warning(self) -> str:
        """Of the last exchange, for one who makes none."""
        self.fault = self.last.fault if self.name else ""
        return self.warning()

    def sync_file(self, name: str) -> str | None:
        sql = "SELECT body FROM parcels WHERE project = ? AND name = ?"
        body: str | None = self.db.value(sql, self.project, name)
        return body

    def mirror(self, name: str, body: str | None, fault: str = "") -> None:
        self.db.write("DELETE FROM parcels WHERE project = ? AND name = ?", self.project, name)
        if body is not None:
            row = (self.project, name, body, fault)
            self.db.write("INSERT INTO parcels VALUES (?, ?, ?, ?)", *row)

    def skipped(self) -> dict[str, str]:
        """The files that cannot be read, each with the cause."""
        sql = "SELECT name, fault FROM parcels WHERE project = ? AND fault != ''"
        return dict(self.db.rows(sql, self.project))

    def machines(self) -> dict[str, Json]:
        sql = """
            SELECT name, body FROM parcels
            WHERE project = ? AND name BETWEEN ? AND ? AND fault = ''"""
        rows = self.db.rows(sql, self.project, *prefix_range("machines/"))
        return {name: json.loads(body) for name, body in rows}

    def receive(self, retries: int = 3) -> None:
        looked = time.time()
        known = self.last.tip if self.last.tip == self.remote.held() else ""
        tip = self.remote.tip()
        if tip and tip == known:
            self.note(Exchange(machine=self.last.machine, tip=tip, at=looked))
            return
        try:
            changes = self.changes_up_to(tip, known)
        except SilenceError:
            raise
        except ArchieError:  # the ref has gone or started afresh meanwhile, or objects have gone
            self.remote.hold("")
            if not retries:
                raise
            self.receive(retries - 1)
            return
        with self.db.transaction():
            self.take_all(changes)
            self.note(Exchange(machine=self.last.machine, tip=tip, at=looked))
        self.remote.hold(tip)
        with contextlib.suppress(ArchieError):  # leases need no FTS5
            update_index(self.db)

    def changes_up_to(self, tip: str, known: str) -> dict[str, bytes | None]:
        changes: dict[str, bytes | None] = {}
        if not tip or not known:  # whatever does not come has gone
            names = self.db.column("SELECT name FROM parcels WHERE project = ?", self.project)
            changes = dict.fromkeys(names)
        if tip:
            self.remote.fetch(known)
            arrivals = self.remote.changes(known, tip)
            changes.update({printable(name): data for name, data in arrivals.items()})
        return changes

    def take_all(self, changes: Mapping[str, bytes | None]) -> None:
        """Leases outlast their file: a deleted ref must not free what is held."""
        memories = self.desk.memories
        lacks_some = False
        if not self.last.tip:  # what then arrives is struck off
            memories.mark_all_unsent()
        graves = [name for name, data in changes.items() if b'"forgotten":' in (data or b"")]
        for name in unique([*graves, *changes]):
            data = changes[name]
            if data is None:
                self.mirror(name, None)
                lacks_some |= name.startswith("memories/")
            elif not self.take(name, data):
                lacks_some = True
        if graves:
            memories.mend_lines()
        if lacks_some:
            memories.mark_all_unsent()

    def take(self, name: str, data: bytes) -> bool:
        """Merge one file. False if it cannot be read."""
        body = data.decode(errors="replace").strip()
        if body and body == self.sync_file(name):
            return True
        try:
            sync_file = unpacked(data)
            machine = re.fullmatch(r"machines/(\w+)(?:-\d+)?\.json", name)
            if machine:
                self.take_leases(machine[1], leases_from(sync_file, machine[1], self.last.at))
            elif name.startswith("memories/"):
                take_memory(self.desk.memories, sync_file)
            else:
                raise ArchieError("it is of an unknown kind; a newer Archie may read it")
        except ArchieError as error:
            self.mirror(name, "", one_line(str(error)))
            return False
        self.mirror(name, body)
        self.received += 1
        return True

    def take_leases(self, origin: str, leases: Sequence[Lease]) -> None:
        is_a_stranger = not all(self.desk.leases.starting(lease.id) for lease in leases)
        if origin == self.last.machine and is_a_stranger:  # a copy of this home folder wrote it
            self.last = replace(self.last, machine=os.urandom(8).hex())
        if origin != self.last.machine:
            self.desk.leases.replace_teammates(origin, leases)

    def last_heartbeat(self, lease: Lease) -> float:
        """As the team knows it."""
        own = json.loads(self.sync_file(f"machines/{self.last.machine}.json") or "{}")
        entries = [
            each for each in field(own, "leases", list) if field(each, "id", str) == lease.id
        ]
        return field(first_of(entries), "heartbeat", int)

    def own_leases(self) -> list[Json]:
        """As many as fit of those that were opened in a clone that shares."""
        shares = functools.cache(lambda root: shared_remote(checkout_of(root)))
        leases = [lease for lease in self.desk.leases.recent_own() if shares(lease.root)]
        entries = list(map(lease_entry, leases[:SHARED_LEASES]))
        sizes = itertools.accumulate(len(json.dumps(entry)) + 2 for entry in entries)
        return [entry for entry, size in zip(entries, sizes) if size < SYNC_FILE_LIMIT - 2000]

    def machine_sync_file(self, name: str) -> str | None:
        """This machine's, if it has anything new to say."""
        leases = self.own_leases()
        is_sharing = bool(shared_remote(self.desk.checkout))
        old = json.loads(self.sync_file(name) or "{}")
        if (old.get("leases", []), old.get("sharing", False)) == (leases, is_sharing):
            return None
        user = git(self.desk.checkout.root, "config", "user.name", check=False)
        who = {"machine": os.uname().nodename, "user": one_line(mask_tokens(user), 80)}
        return packed({**who, "written": int(time.time()), "sharing": is_sharing, "leases": leases})

    def news(self, unsent: Mapping[str, str]) -> dict[str, str | None]:
        """The files to write, and with None those to drop."""
        skipped = self.skipped()

        def free_name(stem: str) -> str:
            """One that cannot be read is never written over."""
            endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
            names = (f"{stem}{ending}.json" for ending in endings)
            return next(name for name in names if name not in skipped)

        files: dict[str, str | None] = {}
        for memory_id, text in unsent.items():
            digest = digest_of(memory_id)
            name = free_name(f"memories/{digest[:2]}/{digest[2:]}")
            if text != self.sync_file(name):
                files[name] = text
        own = free_name(f"machines/{self.last.machine}")
        said = self.machine_sync_file(own)
        if not said:
            return files
        machines = self.machines()
        absent = [name for name in machines if machines[name]["written"] < time.time() - ABSENCE]
        return {**files, **dict.fromkeys(absent), own: said}

    def push(self) -> bool:
        """Send what is new. False if another machine got in first, whose news is then here."""
        began = time.monotonic()
        memories = self.desk.memories
        unsent = [] if self.is_leaving else memories.unsent()
        before = {each: memory_sync_file(memories, each) for each in unsent}
        files = self.news(before)
        tip = self.remote.commit(self.last.tip, files) if files else self.last.tip
        try:
            if files:
                self.remote.swap(self.last.tip, tip, is_bulky=len(files) > 100)
        except SilenceError:
            raise
        except RemoteError as error:
            self.yield_to_others(error, time.monotonic() - began)
            return False
        if files or unsent:
            with self.db.transaction():
                for name, text in files.items():
                    self.mirror(name, text)
                for memory_id in unsent:
                    if memory_sync_file(memories, memory_id) == before[memory_id]:
                        memories.mark_sent(memory_id)
                self.note(replace(self.last, tip=tip))
            self.remote.hold(tip)
        self.sent += len(files)
        return True

    def yield_to_others(self, error: RemoteError, took: float) -> None:
        """After a failed push, wait a random while and look again. An unmoved ref means refusal."""
        self.defeats += 1
        is_a_race = bool(re.search("stale info|lock|failed to update ref", str(error)))
        if is_a_race:
            time.sleep(took * min(self.defeats, 8) * os.urandom(1)[0] / 128)
        seen = self.last.tip
        self.receive()
        if self.last.tip == seen and not (is_a_race and time.monotonic() < self.began + 1):
            raise RemoteError(f"it refused {TEAM_REF}: {error}")
        if time.monotonic() > self.began + RACE_TIME:
            raise RemoteError(f"other machines kept it busy for {RACE_TIME:.0f} seconds")

    def has_published(self) -> bool:
        """Whether there is no more to do: the push went through, or the remote cannot be used."""
        return self.attempt(self.push) is not False

    def publish(self) -> None:
        while not self.has_published():
            pass

    def leave(self) -> None:
        """Withdraw this machine's leases, send no more memories, and drop teammates' leases."""
        self.is_leaving = True
        self.publish()
        with self.db.transaction():
            for name in self.machines():
                self.mirror(name, None)
            self.desk.leases.replace_teammates("*", [])
            self.note(Exchange(machine=self.last.machine))

    def report(self, note: str = "") -> SyncReport:
        sharing = [each for each in self.machines().values() if each.get("sharing")]
        return {
            "remote": shared_remote(self.desk.checkout) or None,
            "sent": self.sent,
            "received": self.received,
            "machines": len(sharing),
            "skipped": len(self.skipped()),
            "note": note,
        }


def tell_team(desk: Desk) -> str:
    """Push a change of this machine's leases. Returns what to say if that fails."""
    with Team(desk) as team:
        team.publish()
    return team.fault and f"{team.warning()}. {UNTOLD}."


def sync(desk: Desk) -> SyncReport:
    with Team(desk, may_linger=True) as team:
        team.publish()
    if not team.name:
        raise ArchieError("sharing is off in this clone; `archie sync --enable` turns it on")
    if team.fault:
        raise ArchieError(f"{team.warning()}. Nothing is lost: the next exchange sends it")
    return team.report()


def enable_sharing(desk: Desk, remote: str) -> SyncReport:
    root = desk.checkout.root
    if is_an_agent_calling():
        raise RefusalError("only a person turns sharing on; ask the user to run this in a terminal")
    remotes = git(root, "remote").split() if desk.checkout.git_dir else []
    if remote not in remotes:
        raise ArchieError(f"there is no git remote {quote(remote)}; {suggestion(remote, remotes)}")
    if shared_remote(desk.checkout) not in ("", remote):
        cause = f"this clone shares over {shared_remote(desk.checkout)}"
        raise ArchieError(f"{cause}; run `archie sync --disable` first")
    url, *mirrors = git(root, "remote", "get-url", "--push", "--all", remote).splitlines()
    if mirrors:
        cause = f"{remote} pushes to several places, and all would get the team's state"
        raise ArchieError(f"{cause}; add a remote that has one, and name it with --remote")
    git(root, "config", "--local", "archie.sync", remote)
    return Team(desk).report(
        f"Sharing is on for this clone and its worktrees. From the next exchange, {TEAM_REF} on "
        f"{remote} ({one_line(mask_labelled(url))}) gets {SHARED}. "
        "Whoever can read that repository can read them.\n"
        "Never shared: events, prompts, paths read, file contents and change requests.\n"
        "`archie sync` exchanges now, and `archie sync --disable` turns it off."
    )


def disable_sharing(desk: Desk) -> SyncReport:
    if not shared_remote(desk.checkout):
        return Team(desk).report("Sharing was already off.")
    with Team(desk) as team:
        git(desk.checkout.root, "config", "--local", "--unset-all", "archie.sync")
        team.leave()
    if team.fault:
        cause = f"This machine's leases could not be withdrawn: {team.fault}"
        remedy = "They lapse by themselves, or go when you enable and disable it again."
        return team.report(f"Sharing is off. {cause}. {remedy}")
    return team.report("Sharing is off. Memories that were shared stay with the team.")


def format_sync(report: SyncReport) -> str:
    counts = f"Sent {count(report['sent'], 'change')} and received {report['received']}."
    team = f"The team has {count(report['machines'], 'machine')}."
    skipped = f"Skipped {count(report['skipped'], 'file')}; see `archie doctor`."
    return report["note"] or joined(" ", counts, team, skipped if report["skipped"] else "")


# ---- Targets -------------------------------------------------------------------------------------
# Which elements and files a task is about.

LIKELY = 5  # files
LIKELY_MARGIN = 3.0  # a guess holds those whose score is this near the best
SMALL = 10  # files in a derived element that is leased whole for being mentioned


def checked_task(task: str) -> str:
    return one_line(mask_tokens(limited(task, TASK_LIMIT, "task")), TASK_LIMIT)


def spelled_path(index: FileIndex, word: str) -> str:
    """The path that a word of a task spells out, if any. A new file counts if its folder exists."""
    checkout = index.checkout
    path = re.sub(r":\d.*", "", word.lstrip("`'\"(")).rstrip("`'\",;:!?).")
    place = checkout.path(path)
    is_path_shaped = (
        ("/" in path or "." in path) and path.strip("./") and len(path) <= PATTERN_LIMIT
    )
    if not is_path_shaped or not within(os.path.normpath(place), checkout.root):
        return ""
    is_new = "/" in path and os.path.splitext(path)[1] and os.path.isdir(os.path.dirname(place))
    return path if is_new or os.path.lexists(place) else index.only_file_called(path)


def name_key(name: str) -> str:
    """What is the same in `PaymentService`, `payment-services` and `Payment Service`."""
    return stems_of(re.sub(CAMEL_HUMP, " ", name))


def phrases_in(task: str) -> dict[str, range]:
    """Each run of up to four words, and their places. A flag or an identifier names only itself."""
    words = re.findall(r"(?<![\w.-])\w(?:[\w-]|\.\w)*", task)[:200]
    phrases = {}
    for start in range(len(words)):
        for end in range(start + 1, min(start + 4, len(words)) + 1):
            phrases[name_key(" ".join(words[start:end]))] = range(start, end)
    return phrases


@functools.lru_cache(maxsize=8)
def element_keys(model: Model) -> dict[str, list[str]]:
    """The element that a phrase names: by its own name, or by a folder's that no other has."""
    elements = [element for element in model.elements.values() if element.kind != "person"]
    by_name: dict[str, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    for element in elements:
        by_name.setdefault(name_key(element.name), []).append(element.name)
        folders = [os.path.basename(path[:-1]) for path in element.paths if path.endswith("/")]
        for key in unique(map(name_key, folders)):
            by_folder.setdefault(key, []).append(element.name)
    clear = {key: names for key, names in by_folder.items() if len(names) == 1}
    keys = clear | by_name
    return {key: keys[key] for key in keys if not re.fullmatch(r"(?:v\d+)?", key)}


def elements_named(model: Model, task: str) -> tuple[list[Target], bool]:
    """The elements that a task names, and whether it says nothing else."""
    keys = element_keys(model)
    places = {key: place for key, place in phrases_in(task).items() if key in keys}

    def is_in_a_longer_name(key: str) -> bool:
        return any(set(places[key]) < set(other) for other in places.values())

    found = [key for key in places if not is_in_a_longer_name(key)]
    others = count_terms(task).keys() - flatten(key.split() for key in found)
    asides = set(map(name_key, AUXILIARY)) if others or len(found) > 1 else set()  # "and add tests"
    names = unique(flatten(keys[key] for key in found if key not in asides))
    targets = [model.targets[name] for name in names]
    ancestors = flatten(target.lineage[1:] for target in targets)
    return [target for target in targets if target.name not in ancestors][:TARGET_LIMIT], not others


def element_scores(elements: Sequence[Element], task: str) -> dict[int, float]:
    def document(element: Element) -> tuple[str, str]:
        return element.name, " ".join([element.description, element.technology, *element.tags])

    find = finder([document(element) for element in elements])
    # A task is mostly about things that no model mentions. Those must not count against a match.
    mentioned = {}
    for term, kin in ideas_of_task(task).items():
        synonyms = {each: kin[each] for each in kin if kin[each] >= SYNONYM}
        if find([term, *synonyms], False):
            mentioned[term] = synonyms
    return relevance(mentioned, find, len(elements))


def elements_meant(model: Model, task: str) -> list[Target]:
    """The elements that people have described in a task's words, or in their synonyms."""
    if model.source != MODEL_FILE:
        return []
    elements = [element for element in model.elements.values() if element.kind != "person"]
    scores = element_scores(elements, task)
    enough = 0.6 * max(scores.values(), default=0)
    best = sorted(scores, key=lambda key: (-scores[key], key))
    return [model.targets[elements[key].name] for key in best if scores[key] >= enough][:3]


class TaskTargets(Record):
    """What a task is about."""

    targets: Sequence[Target]
    likely: Sequence[str]
    guessed: bool = False


def surely_meant(index: FileIndex, named: Sequence[Target], best: str | None) -> list[Target]:
    """A derived name is only a folder's or a file's, which a task may mention by chance."""

    def size(target: Target) -> int:
        folders = [fixed_part(pattern) for pattern in target.patterns if "*" in pattern]
        return sum(index.count_in(f"{folder}/", SMALL + 1) for folder in folders)

    folders = list(filter(size, named))
    holds_the_best = not best or covers(patterns_of(folders), best)
    return folders if holds_the_best and max(map(size, folders), default=0) <= SMALL else []


def guess_among(scores: Mapping[str, float]) -> list[str]:
    """The few files to lease. Tests alone are no guess: they test something."""
    enough = max(scores.values(), default=0) - LIKELY_MARGIN
    near = [path for path in scores if scores[path] >= enough][:LIKELY]
    return unique([*near, *list(filter(is_source, scores))[:1]])


def targets_named(model: Model, task: str, index: FileIndex, best: str | None) -> list[Target]:
    paths = {word: spelled_path(index, word) for word in task.split()}
    spelled = [model.path_target(path) for path in unique(filter(None, paths.values()))[:10]]
    prose = " ".join(word for word in task.split() if not paths[word])
    named, says_no_more = elements_named(model, prose)
    if model.source != MODEL_FILE and not says_no_more:
        named = surely_meant(index, named, best)
    return spelled + [target for target in named if not any(map(target.meets, spelled))]


def targets_of_task(model: Model, task: str, given: Sequence[Target] = ()) -> TaskTargets:
    """The targets that are given, or else named in the task, or else guessed."""
    index = FileIndex(model.checkout)
    scores = index.ranking(task)
    if given:
        inside_first = sorted(scores, key=lambda path: not covers(patterns_of(given), path))
        return TaskTargets(targets=given, likely=inside_first[:LIKELY])
    likely = list(scores)[:LIKELY]
    named = targets_named(model, task, index, first_of(likely))
    if named:
        return TaskTargets(targets=named, likely=likely)
    guess = list(map(file_target, guess_among(scores))) or elements_meant(model, task)
    return TaskTargets(targets=guess, likely=likely, guessed=True)


def widened(model: Model, task_targets: TaskTargets) -> list[Target]:
    """Its targets, with guessed files widened to their elements."""
    elements = model.elements_in(task_targets.targets) if task_targets.guessed else []
    return [model.targets[element.name] for element in elements] or list(task_targets.targets)


def given_targets(model: Model, elements: Sequence[str], paths: Sequence[str]) -> list[Target]:
    if len(elements) + len(paths) > TARGET_LIMIT:
        raise ArchieError(f"more than {TARGET_LIMIT} targets; name their folders instead")
    given = [*map(model.element_target, elements), *map(model.path_target, paths)]
    return list({target.name: target for target in given}.values())


# ---- Gate ----------------------------------------------------------------------------------------
# The briefing for a task, and the life of its lease.

BRIEFING_LIMIT = 6000  # characters
NO_MATCH = "Nothing in the model matches this task."
NO_TARGET = f"{NO_MATCH} Name elements (see the model) or paths to have them checked."
NOT_EXCLUSIVE = "A guess cannot be exclusive. Name elements or paths for that."


class Context(TypedDict):
    """What binds work on some targets."""

    elements: list[ElementRow]
    decisions: list[DecisionRow]
    rules: list[RuleRow]
    owners: list[str]
    memories: list[MemoryRow]


class Briefing(Context, Masking):
    session: str | None
    gate: Verdict
    reasons: list[str]
    targets: list[str]
    guessed: bool
    likely: list[str]
    leased: list[str]
    conflicts: list[Conflict]


class LeasesReport(TypedDict):
    sessions: list[LeaseRow]


def conflicts_with(targets: Sequence[Target], rivals: Iterable[Lease]) -> list[Conflict]:
    conflicts: list[Conflict] = []
    for lease in rivals:
        for held in lease.targets:
            if any(map(held.meets, targets)):
                conflict: Conflict = {
                    "target": held.name,
                    "agent": lease.agent,
                    "task": lease.task,
                    "session": lease.id,
                    "exclusive": lease.exclusive,
                    "guessed": lease.guessed,
                }
                if lease.origin:
                    conflict.update({"machine": lease.machine, "user": lease.user})
                conflicts.append(conflict)
    return conflicts


def format_conflict(conflict: Conflict) -> str:
    who = f"{quote(conflict['agent'], 60)} ({conflict['session']}{format_machine(conflict)})"
    lease = "an exclusive lease" if conflict["exclusive"] else "a lease"
    if conflict["guessed"]:
        lease = "a guessed lease"
    target = quote(conflict["target"]) if "machine" in conflict else conflict["target"]
    return f"{who} holds {lease} on {target} for {quote(conflict['task'], 120)}"


def format_holders(conflicts: Iterable[Conflict]) -> list[str]:
    """One line for each lease, however many of its targets conflict."""
    by_lease: dict[str, list[Conflict]] = {}
    for conflict in conflicts:
        by_lease.setdefault(conflict["session"], []).append(conflict)
    return [
        format_conflict({**found[0], "target": some([each["target"] for each in found], 3)})
        for found in by_lease.values()
    ]


def is_barred(wanted: Lease, conflicts: Iterable[Conflict]) -> bool:
    """A guess denies nothing, on either side."""
    return wanted.exclusive and any(not conflict["guessed"] for conflict in conflicts)


def undeclared_writes(desk: Desk, session: str, patterns: Sequence[str]) -> dict[str, float]:
    """What a session has lately written in some patterns outside any lease of its own, and when."""
    writes = desk.checkouts.writes(desk.db, session, desk.now - LEASE_TIME)
    paths = {path for _, path in writes}
    inside = {path for path in paths if covers(patterns, path)}
    if not inside:
        return {}
    leases = desk.leases.opened_by(session)

    def is_declared(at: float, path: str) -> bool:
        return any(at <= lease.ends() and lease.holds(path) for lease in leases)

    return {path: at for at, path in writes if path in inside and not is_declared(at, path)}


def undeclared_edits(desk: Desk, targets: Sequence[Target]) -> list[str]:
    warnings = []
    for session in live_sessions(desk.db):
        if session.id == desk.caller or session.last < desk.now - LEASE_TIME:
            continue
        writes = undeclared_writes(desk, session.id, patterns_of(targets))
        if writes:
            who = label(desk.db, session.id)
            files = some([one_line(path) for path in writes], 3)
            when = ago(iso(max(writes.values())))
            warnings.append(f"{who} edited {files} {when}, without declaring it")
    return warnings


def work_around(desk: Desk, targets: Sequence[Target]) -> list[str]:
    """Who else is in these targets, with a lease or without."""
    return format_holders(conflicts_with(targets, desk.rivals())) + undeclared_edits(desk, targets)


def context_of(
    desk: Desk, model: Model, targets: Sequence[Target], task: str, most: int | None = 10
) -> Context:
    """What concerns an element also concerns its parts, and the whole that it is part of."""
    elements = model.elements_in(targets)
    names = model.lineages(element.name for element in elements)
    names = unique(names + model.family(target.name for target in targets if target.lineage))
    known = load_decisions(desk.checkout)
    inherited = decisions_on(known, list(map(model.element, names)))
    decisions = unique(decisions_on(known, elements, task) + inherited)[:most]
    places = names + [decision.id for decision in decisions]
    memories = desk.memories.pinned(unique(places), patterns_of(targets))[:most]
    return {
        "elements": [element.row() for element in elements],
        "decisions": [decision.row() for decision in decisions],
        "rules": [rule.row() for rule in model.rules_on(targets)],
        "owners": owners_on(model, targets),
        "memories": [desk.memories.row(memory) for memory in memories],
    }


def format_rule_reason(rule: RuleRow) -> str:
    reason = f"{rule['severity']} rule {quote(rule['title'])} applies"
    return joined(". ", reason, one_line(rule.get("suggestion", ""), 200))


def decide(desk: Desk, wanted: Lease, warnings: Sequence[str], opens: bool) -> list[Conflict]:
    """Give a request its verdict, and open it if it is to be opened, in one transaction."""
    is_written = opens or (wanted.exclusive and wanted.link)
    with desk.db.transaction() if is_written else contextlib.nullcontext():
        conflicts = conflicts_with(wanted.targets, desk.rivals())
        wanted.reasons = capped([*format_holders(conflicts), *warnings], 10)
        wanted.gate = "warn" if wanted.reasons else "allow"
        if is_barred(wanted, conflicts):
            wanted.gate = "deny"
            if wanted.link:
                desk.leases.deny(wanted)
        elif opens:
            desk.leases.open(wanted)
            for denied in desk.leases.denied(wanted.link):
                if conflicts_with(denied.targets, [wanted]):
                    desk.leases.drop_denial(denied)
    return conflicts


def arbitrate(desk: Desk, wanted: Lease, warnings: list[str], opens: bool) -> list[Conflict]:
    """Like `decide`, on the team's latest word. Adds to the warnings if that cannot be had."""
    with Team(desk) as team:
        conflicts = decide(desk, wanted, warnings, opens)
        while wanted.id and not team.has_published():
            desk.leases.take_back(wanted)
            conflicts = decide(desk, wanted, warnings, opens)
    if team.fault:
        warnings.append(joined(". ", team.warning(), wanted.id and UNTOLD))
        wanted.reasons = [*wanted.reasons, warnings[-1]]
        wanted.gate = "deny" if wanted.gate == "deny" else "warn"
        if wanted.id:
            desk.leases.save(wanted)
    return conflicts


def gate(
    desk: Desk,
    task: str,
    elements: Sequence[str] = (),
    paths: Sequence[str] = (),
    exclusive: bool = False,
    lease: bool = False,
    agent: str = "",
) -> Briefing:
    """The briefing for a task. With `lease`, also lease its targets, unless the gate denies it."""
    as_given = task
    task = checked_task(task)
    model = load_model(desk.checkout)
    task_targets = targets_of_task(model, task, given_targets(model, elements, paths))
    if exclusive and not task_targets.targets:
        cause = "an exclusive lease needs a target, and the task matches none"
        raise ArchieError(f"{cause}; name elements or paths")
    rules = [rule.row() for rule in model.rules_on(task_targets.targets)]
    severe = [rule for rule in rules if rule["severity"] in ("critical", "high")]
    warnings = undeclared_edits(desk, task_targets.targets) + list(map(format_rule_reason, severe))

    wanted = Lease(
        agent=one_line(mask_tokens(agent) or desk.author(), 80),
        task=task,
        exclusive=exclusive and not task_targets.guessed,
        guessed=task_targets.guessed,
        targets=task_targets.targets,
        link=desk.caller,
        root=desk.checkout.root,
    )
    conflicts = arbitrate(desk, wanted, warnings, opens=lease)
    context = context_of(desk, model, task_targets.targets, task)
    if wanted.id:
        desk.memories.serve(wanted.id, context["memories"])

    reasons = format_holders(conflicts) + warnings
    if not task_targets.targets:
        reasons.append(NO_TARGET)
    elif exclusive and task_targets.guessed:
        reasons.append(NOT_EXCLUSIVE)
    return {
        "session": wanted.id or None,
        "gate": wanted.gate,
        "reasons": reasons,
        "targets": wanted.target_names(),
        "guessed": task_targets.guessed and bool(task_targets.targets),
        "likely": list(task_targets.likely),
        "leased": wanted.target_names() if wanted.id else [],
        "conflicts": conflicts,
        "masked": bool(wanted.id) and holds_tokens(as_given, agent),
        **context,
    }


def heartbeat(desk: Desk, prefix: str | None) -> StateReport:
    with desk.db.transaction():
        lease = desk.find_local_lease(prefix)
        if lease.state != "active":
            cause = f"{lease.id} is {lease.state} and holds no leases"
            raise ArchieError(f"{cause}; start a new work session to go on")
        desk.leases.save(replace(lease, heartbeat=desk.now))
    report: StateReport = {"session": lease.id, "state": lease.state}
    is_uncarried = Team(desk).last_heartbeat(lease) < desk.now - LEASE_TIME / 3  # by any server
    note = tell_team(desk) if is_uncarried else ""
    return {**report, "note": note} if note else report


def close_lease(desk: Desk, prefix: str | None, state: LeaseState, summary: str = "") -> Lease:
    with desk.db.transaction():
        lease = desk.find_local_lease(prefix)
        if lease.closed:
            raise ArchieError(f"{lease.id} is already {lease.state}")
        lease = replace(lease, state=state, closed=desk.now, summary=summary)
        desk.leases.save(lease)
    if desk.leases.denied():
        raise_alarm()
    return lease


def cancel(desk: Desk, prefix: str | None) -> LeaseRow:
    return {**close_lease(desk, prefix, "cancelled").row(), "note": tell_team(desk)}


def list_work(desk: Desk, everything: bool = False) -> LeasesReport:
    leases = desk.leases.everything() if everything else desk.leases.active()
    return {"sessions": [lease.row() for lease in leases]}


def format_context(report: Context, most: int) -> str:
    """Only what an agent can act on: an element's name and folder alone tell it nothing."""
    names = {element["name"] for element in report["elements"]}
    described = [
        f"{each['name']}: {one_line(each['description'], 160)}"
        for each in report["elements"]
        if each["description"] and each["parent"] not in names
    ]
    decisions = [format_decision(decision) for decision in report["decisions"]]
    memories = [format_memory(memory, 320) for memory in report["memories"]]
    return paragraphs(
        listing("Rules", [format_rule(rule) for rule in report["rules"]], most),
        listing("What others learned here", memories, most),
        listing("Decisions", decisions, min(most, 4)),
        listing("Elements", described, min(most, 4)),
        f"Owners: {some(report['owners'], 10)}" if report["owners"] else "",
    )


def format_architecture(report: Context, most: int) -> str:
    elements = listing("Elements", [format_element(each) for each in report["elements"]], most)
    return paragraphs(elements, format_context({**report, "elements": []}, most))


def fitted(word: Callable[[int], str]) -> str:
    """The fullest wording that an agent can take in. `word` is told how long a list may be."""
    for most in (10, 6, 4, 2):
        text = word(most)
        if len(text) <= BRIEFING_LIMIT:
            return text
    return word(1)


def format_outcome_of(report: Briefing) -> str:
    targets = one_line(some(report["targets"], 8), 600) or "nothing"
    if report["session"]:
        outcome = f"Work session {report['session']} is open, with leases on: {targets}."
    elif report["gate"] == "deny":
        outcome = f"No work session was opened for: {targets}."
        return f"{outcome} Tell the user, and do not work around it."
    else:
        outcome = f"Checked, taking no lease: {targets}."
    if report["guessed"]:
        growth = "Files that you edit will be added." if report["session"] else ""
        return joined(" ", outcome, "That is a guess from the task's words.", growth)
    places = [*report["targets"], *flatten(each["paths"] for each in report["elements"])]
    inside = [path for path in report["likely"] if any(within(path, each) for each in places)]
    new = [path for path in inside if path not in places]
    return f"{outcome} Likely files there: {some(new)}." if new else outcome


def format_briefing(report: Briefing) -> str:
    verdict = report["gate"]
    head = f"Gate: {paint(verdict, verdict)}."
    head = joined(" ", head, format_outcome_of(report), format_masking(report))
    title = {"allow": "Notes", "warn": "Address each of these before you edit", "deny": "Reasons"}

    def word(most: int) -> str:
        reasons = listing(title[verdict], report["reasons"], most + 2)
        unsaid = [rule for rule in report["rules"] if format_rule_reason(rule) not in reasons]
        rest: Briefing = {**report, "rules": unsaid}
        return paragraphs(head, reasons, format_context(rest, most))

    return fitted(word)


def format_lease(lease: LeaseRow) -> str:
    names = list(map(quote, lease["leased"])) if "machine" in lease else lease["leased"]
    held = some(names) or "nothing"
    if lease["exclusive"]:
        held += " (exclusive)"
    elif lease["guessed"] and lease["leased"]:
        held += " (guessed)"
    opened = f"{lease['session']}{format_machine(lease)}"
    state = f"{opened} {lease['state']}, heartbeat {ago(lease['heartbeat_at'])}"
    return f"{state}: {quote(lease['agent'])} on {held}, for {quote(lease['task'], 120)}"


def format_leases(report: LeasesReport) -> str:
    if not report["sessions"]:
        return (
            "No work sessions. `archie lease start TASK` or the start_work_session tool opens one."
        )
    return "\n".join(map(format_lease, report["sessions"][-200:]))


def format_state(report: StateReport) -> str:
    return joined("\n", f"{report['session']} is {report['state']}.", report.get("note"))


# ---- Plans ---------------------------------------------------------------------------------------
# What a piece of work reaches, and in which order to do it.


class ImpactReport(TypedDict):
    target: str
    elements: list[str]
    direct: list[str]
    indirect: list[str]
    tests_and_examples: list[str]  # the files among them that import it
    owners: list[str]
    affected_owners: list[str]
    in_progress: list[str]


class PlanStep(Context):
    target: str
    used_by: list[str]


class PlanReport(TypedDict):
    task: str
    guessed: bool
    likely: list[str]
    steps: list[PlanStep]
    in_progress: list[str]


def names_in(model: Model, target: Target) -> list[str]:
    return [element.name for element in model.elements_in([target])]


def dependents(model: Model, target: Target) -> list[list[str]]:
    """The elements that use a target, those that use them, and so on, ring by ring."""
    users: dict[str, list[str]] = {}
    for element in model.elements.values():
        for used in element.uses:
            users.setdefault(used, []).append(element.name)
    ring = model.family(names_in(model, target))
    reached = set(ring)
    rings: list[list[str]] = []
    while True:
        wholes = model.lineages(ring)  # to use a whole is to use its parts
        ring = sorted(set(flatten(users.get(name, ()) for name in wholes)) - reached)
        if not ring:
            return rings
        reached.update(ring)
        rings.append(ring)


def impact(desk: Desk, subject: str) -> ImpactReport:
    model = load_model(desk.checkout, fresh=True)
    target = model.target(subject)
    names = names_in(model, target)
    if not names and not os.path.exists(desk.checkout.path(fixed_part(target.patterns[0]))):
        hint = suggestion(os.path.basename(subject), model.targets)
        raise ArchieError(f"{quote(subject)} is no element and no path; {hint}")
    rings = dependents(model, target)
    affected = [model.targets[name] for name in flatten(rings)]
    return {
        "target": target.name,
        "elements": names,
        "direct": first_of(rings) or [],
        "indirect": flatten(rings[1:]),
        "tests_and_examples": auxiliary_importers(model, target.patterns),
        "owners": owners_on(model, [target]),
        "affected_owners": owners_on(model, affected),
        "in_progress": work_around(desk, [target, *affected]),
    }


def format_impact(report: ImpactReport) -> str:
    is_itself = report["elements"] == [report["target"]]
    facts = {
        "Elements": [] if is_itself else report["elements"] or ["none covers it"],
        "Used directly by": report["direct"] or ["no other element"],
        "Further out": report["indirect"],
        "Owners": report["owners"],
        "Owners of what depends on it": report["affected_owners"],
    }
    lines = [f"{title}: {some(items, 30)}" for title, items in facts.items() if items]
    importers = [one_line(path) for path in report["tests_and_examples"]]
    if importers:
        lines.append(
            f"Imported by {count(len(importers), 'file')} in tests and examples: {some(importers)}"
        )
    return paragraphs(
        listing(f"Impact of {report['target']}", lines),
        listing("In there now", report["in_progress"], 10),
    )


def plan(desk: Desk, task: str) -> PlanReport:
    task = checked_task(task)
    model = load_model(desk.checkout)
    task_targets = targets_of_task(model, task)
    targets = widened(model, task_targets)
    rings = {target: dependents(model, target) for target in targets}

    def order(target: Target) -> tuple[int, str]:
        """What is used has more dependents than its users have, so this puts it first."""
        return -len(flatten(rings[target])), target.name

    steps: list[PlanStep] = []
    neighbours = set()
    for target in sorted(targets, key=order):
        users = first_of(rings[target]) or []
        context = context_of(desk, model, [target], task)
        steps.append({"target": target.name, "used_by": users, **context})
        neighbours.update(users)
        for name in model.family(names_in(model, target)):
            neighbours.update(model.element(name).uses)
    around = targets + [model.targets[name] for name in sorted(neighbours)]
    return {
        "task": task,
        "guessed": task_targets.guessed,
        "likely": list(task_targets.likely),
        "steps": steps,
        "in_progress": work_around(desk, around),
    }


def format_plan(report: PlanReport) -> str:
    def word(most: int) -> str:
        parts = [f"Plan for {quote(report['task'])}, dependencies first."]
        if report["guessed"]:
            files = f" The likeliest files: {some(report['likely'])}." if report["likely"] else ""
            parts.append(f"It names no element, so this is a guess.{files}")
        told: list[MemoryRow] = []
        for number, step in enumerate(report["steps"], 1):
            new = [memory for memory in step["memories"] if memory not in told]
            told += new
            parts.append(paint(f"# {number}. {step['target']}", "heading"))
            unsaid: PlanStep = {**step, "memories": new}
            parts.append(format_context(unsaid, most))
            if step["used_by"]:
                parts.append(f"Check afterwards, since they use it: {some(step['used_by'], 10)}")
        parts.append(listing("In progress here and nearby", report["in_progress"], most))
        return paragraphs(*parts)

    if not report["steps"]:
        return f"{NO_MATCH} Name elements or paths in it."
    return fitted(word)


# ---- Finishing -----------------------------------------------------------------------------------
# Closing a lease with an account, and the proposal by which an agent asks to edit the model.

PROPOSED_KEYS: dict[str, Shape] = {**ELEMENT_KEYS, "remove": "boolean"}


class FinishReport(StateReport, Masking):
    outside: list[str]  # files written outside the lease
    change_request: str | None
    unmatched: list[str]


class ProposalsReport(TypedDict):
    changes: list[ProposalRow]


def apply_proposed(entries: Sequence[Json], proposed: Sequence[object]) -> list[Json]:
    """Each proposed element is a new one, fields to change in an old one, or marked `remove`."""
    by_name = {one_line(entry["name"]).casefold(): dict(entry) for entry in entries}
    for index, element in enumerate(proposed):
        with at_place(f"modelChanges[{index}]"):
            fields = checked_fields(element, PROPOSED_KEYS)
            key = one_line(fields.get("name", "")).casefold()
            if fields.pop("remove", False):
                remove_entry(by_name, key)
            else:
                by_name.setdefault(key, {}).update(fields)
    return list(by_name.values())


def remove_entry(by_name: dict[str, Json], key: str) -> None:
    if key not in by_name:
        raise ArchieError(f"no element {quote(key)} to remove; {suggestion(key, by_name)}")
    del by_name[key]
    for entry in by_name.values():
        if "uses" in entry:
            entry["uses"] = [name for name in entry["uses"] if name.casefold() != key]


def add_new_folders(model: Model, entries: list[Json], sources: Sequence[str]) -> None:
    """Add an element for the highest folder above each file that no element reaches into."""
    taken_up = {"", *with_parents(model.by_folder)}
    folders = set()
    for path in sources:
        free = [folder for folder in parents(path) if folder not in taken_up]
        if free and not model.lineage_of(path):
            folders.add(free[-1])
    for folder in sorted(folders):
        name = os.path.basename(folder)
        if any(entry["name"].casefold() == name.casefold() for entry in entries):
            name = f"{folder}/"
        entries.append({"name": name, "kind": "container", "paths": [f"{folder}/"]})


def add_new_uses(model: Model, entries: list[Json], sources: Sequence[str]) -> None:
    """Add the uses that these files' imports show, unless an ancestor's use covers them."""
    resolver = model.resolver()
    by_name = dict(zip(model.targets, entries))
    for path in sources[:SAMPLE]:
        text = read_text(model.checkout.path(path), SAMPLE_SIZE)
        for user, used in sorted(model.dependencies(resolver, path, text)):
            declared = flatten(by_name[name].get("uses", ()) for name in model.lineages([user]))
            known = set(map(str.casefold, declared))
            if known.isdisjoint(map(str.casefold, model.lineages([used]))):
                by_name[user]["uses"] = [*by_name[user].get("uses", ()), used]


def git_author(checkout: Checkout) -> str:
    def setting(key: str) -> str:
        configured = git(checkout.root, "config", f"user.{key}", check=False).strip()
        return os.environ.get(f"GIT_AUTHOR_{key.upper()}", configured)

    name = setting("name")
    email = setting("email")
    return one_line(f"{name} <{email}>" if name and email else name)


def draft_proposal(
    desk: Desk, lease: Lease, proposed: Sequence[object]
) -> tuple[Proposal | None, str]:
    """A proposal that has yet to be stored, if there is one to make, and a note on it."""
    checkout = desk.checkout
    model = load_model(checkout, fresh=True)
    current = [checked_fields(entry, ELEMENT_KEYS) for entry in model.document.get("elements", ())]
    entries = apply_proposed(current, proposed)
    document = {**model.document, "elements": entries}
    with_proposed = Model(checkout, document, "modelChanges")
    author = git_author(checkout)
    if not author:
        return None, "No change request: git has no author here. Set user.name and user.email."

    changed = files_changed_since(checkout, lease.started)
    sources = [path for path in changed if is_source(path) and is_modelled(path)]
    add_new_folders(with_proposed, entries, sources)
    add_new_uses(Model(checkout, document), entries, sources)
    before = model_text(checkout)
    if before is not None and entries == current:
        return None, "No change request: the model already matches the code."

    proposal = Proposal(
        id=f"c-{os.urandom(3).hex()}",
        author=author,
        agent=lease.agent,
        opened=desk.now,
        before=before or "",
        after=format_model(document),
    )
    review = f"A person reviews it with `archie changes show {proposal.id}`."
    return proposal, f"Opened change request {proposal.id}. {review}"


def lessons_of(desk: Desk, lease: Lease, notes: Sequence[tuple[str, str]]) -> list[Memory]:
    """What finished work has to say, pinned to the elements and paths that it held."""
    names = [target.name for target in lease.targets if target.lineage]
    with contextlib.suppress(ArchieError):  # a broken model must not keep work from finishing
        holders = load_model(desk.checkout).elements_in(lease.targets)
        names = unique(names + [element.name for element in holders])
    patterns = patterns_of(target for target in lease.targets if not target.lineage)
    lessons = []
    for heading, text in notes:
        subject = lease.task if heading == "Finished" else text
        lesson = Memory(
            title=f"{heading}: {one_line(mask_tokens(subject), 60)}",
            content=text,
            kind="convention" if heading == "Decision" else "note",
            element=first_of(names) or "",
            pins=names[1:] + [f"/{pattern}" for pattern in patterns],
            author=lease.agent,
        )
        with at_place(heading.lower()):
            lessons.append(checked_memory(lesson))
    return lessons


def finish(
    desk: Desk,
    prefix: str | None,
    summary: str,
    decisions: Sequence[str] = (),
    follow_ups: Sequence[str] = (),
    proposals: Sequence[object] | None = None,
    used: Sequence[str] = (),
) -> FinishReport:
    """Close a lease. With `proposals`, a list of elements that may be empty, open a proposal."""
    as_given = [summary, *decisions, *follow_ups]
    summary = mask_tokens(limited(summary, CONTENT_LIMIT, "summary"))
    lease = desk.find_local_lease(prefix)
    proposal, note = (None, "") if proposals is None else draft_proposal(desk, lease, proposals)
    writes = desk.checkouts.writes(desk.db, lease.link, lease.started) if lease.link else []
    written = unique(path for _, path in writes)
    notes = [("Finished", summary)]
    notes += [("Decision", text) for text in decisions if text.strip()]
    notes += [("Follow-up", text) for text in follow_ups if text.strip()]
    lessons = lessons_of(desk, lease, notes)

    with desk.db.transaction():
        lease = close_lease(desk, lease.id, "finished", summary)
        unmatched = desk.memories.credit(lease.id, used)
        for lesson in lessons:
            desk.memories.keep(lesson)
        if proposal:
            desk.proposals.save(replace(proposal, summary=summary))
    return {
        "session": lease.id,
        "state": lease.state,
        "outside": [path for path in written if not lease.holds(path)],
        "change_request": proposal.id if proposal else None,
        "unmatched": unmatched,
        "note": joined("\n", note, tell_team(desk)),
        "masked": holds_tokens(*as_given),
    }


def format_finish(report: FinishReport) -> str:
    lines = [format_state(report)]
    if report["outside"]:
        lines.append(f"Written outside its leases: {one_line(some(report['outside'], 10), 1000)}.")
    if report["unmatched"]:
        names = [quote(name) for name in report["unmatched"]]
        lines.append(f"No memory is called {some(names, 10)}.")
    return joined("\n", *lines, format_masking(report))


def proposal_in_full(checkout: Checkout, proposal: Proposal) -> ProposalRow:
    from difflib import unified_diff

    def lines_of(text: str) -> list[str]:
        return [line.rstrip(",") for line in text.splitlines()]

    old = []
    if proposal.before:
        old = lines_of(format_model(parse_model(checkout.root, proposal.before).document))
    new = lines_of(proposal.after)
    diff = unified_diff(old, new, MODEL_FILE, f"{MODEL_FILE} (proposed)", n=1, lineterm="")
    mergeable = proposal.is_mergeable(checkout)
    return {**proposal.row(), "diff": "\n".join(diff), "mergeable": mergeable}


def show_proposal(desk: Desk, prefix: str) -> ProposalRow:
    return proposal_in_full(desk.checkout, desk.proposals.one(prefix))


def decide_proposal(desk: Desk, prefix: str, state: ProposalState) -> ProposalRow:
    if is_an_agent_calling():
        cause = "only a person merges or rejects a change request"
        raise RefusalError(f"{cause}; ask the user to run this in a terminal")
    with desk.db.transaction():
        proposal = desk.proposals.one(prefix)
        if proposal.state != "open":
            raise RefusalError(f"{proposal.id} is already {proposal.state}")
        if state == "merged" and not proposal.is_mergeable(desk.checkout):
            cause = f"{MODEL_FILE} has changed since {proposal.id} was opened"
            raise RefusalError(f"{cause}; apply it by hand, or reject it")
        proposal.state = state
        desk.proposals.save(proposal)
        if state == "merged":
            replace_file(desk.checkout.path(MODEL_FILE), proposal.after)
    return proposal.row()


def format_prospects(proposal: ProposalRow) -> str:
    reject = f"`archie changes reject {proposal['id']}` closes it."
    if proposal["mergeable"]:
        return f"It can be merged: `archie changes merge {proposal['id']}`. {reject}"
    return f"{MODEL_FILE} has changed since, so this cannot be merged: apply it by hand. {reject}"


def format_proposal(proposal: ProposalRow) -> str:
    state = f"{proposal['id']} {proposal['state']}, {ago(proposal['opened_at'])}"
    authors = f"{proposal['author']} with {quote(proposal['agent'])}"
    return paragraphs(
        f"{state}, by {authors}: {quote(proposal['summary'])}",
        coloured(proposal.get("diff", "")),
        format_prospects(proposal) if proposal["state"] == "open" and "diff" in proposal else "",
    )


def format_proposals(report: ProposalsReport) -> str:
    if not report["changes"]:
        return "No change requests. Finishing work can open one."
    return "\n".join(map(format_proposal, report["changes"]))


# ==== Guard =======================================================================================
# Decide on one pending call: deny it, tell the agent something, or keep quiet. On any failure the
# call goes ahead. The Guard leaves here.
# Uses: Doorstep, Basics, Git, Shell, Harnesses, Recording, Common, Ledger, Uncommitted, Project,
#   Work

# ---- Told marks ----------------------------------------------------------------------------------
# The owner of `told`: what each agent has heard, so that it hears a thing once.


class ToldMarks:
    """What one agent has been told, as marks: each a key and a value."""

    def __init__(self, db: Store, event: Event) -> None:
        self.db = db
        self.who = (event.session, event.agent)
        self.unsaved: dict[str, str] = {}

    def get(self, key: str) -> str | None:
        sql = "SELECT value FROM told WHERE session = ? AND agent = ? AND key = ?"
        stored: str | None = self.db.value(sql, *self.who, digest_of(key))
        return self.unsaved.get(key, stored)

    def note(self, marks: Mapping[str, str]) -> bool:
        """Whether any of these marks is news. It counts as told only once it is saved."""
        news = {key: value for key, value in marks.items() if self.get(key) != value}
        self.unsaved.update(news)
        return bool(news)

    def save(self) -> None:
        if not self.unsaved:
            return
        sql = "INSERT OR REPLACE INTO told VALUES (?, ?, ?, ?)"
        with self.db.transaction():
            for key, value in self.unsaved.items():
                self.db.write(sql, *self.who, digest_of(key), value)
        self.unsaved = {}


def forget_told(db: Store, sessions: Iterable[str]) -> None:
    for session in sessions:
        db.write("DELETE FROM told WHERE session = ?", session)


# ---- Paths of a step -----------------------------------------------------------------------------
# Which paths a step's words stand for. Where git or `find` can tell, they are asked.

SAMPLE_LIMIT = 3000  # entries looked at in a folder that is to be removed
GENERATED = FOREIGN | CACHES | frozenset(".cache .git .next .nuxt build coverage env out".split())
HARMLESS_SETTINGS = ("clean.requireforce", "core.excludesfile")  # others may run programs
GIT_VERBS = (
    GIT_HARMLESS | GIT_SLOW | GIT_EFFECTS.keys() | {"apply", "clean", "init", "mv", "worktree"}
)


def sample_of_folder(folder: str) -> list[str]:
    """Some of what a folder holds, shallowest first, without what is generated."""
    found: list[str] = []
    folders = [] if os.path.basename(folder) in GENERATED else [folder]
    for each in folders:  # it grows
        with contextlib.suppress(OSError), os.scandir(each) as entries:
            for entry in itertools.islice(entries, SAMPLE_LIMIT - len(found)):
                found.append(entry.path)
                if entry.name not in GENERATED and entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
        if len(found) == SAMPLE_LIMIT:
            break
    return found


def checkout_at(folder: str) -> Checkout | None:
    """The git checkout that a command's folder lies in, if that is known."""
    if UNKNOWN in folder:
        return None
    checkout = checkout_of(real_path(folder))
    return checkout if checkout.git_dir else None


def checkouts_reached(path: str) -> Iterator[tuple[str, str]]:
    """The root of the checkout that a path lies in, and of those inside it, each with its share."""
    if not os.path.lexists(path) or os.path.islink(path) or "/.git/" in f"{path}/":
        return
    around = checkout_of(path if is_folder(path) else os.path.dirname(path))
    if around.git_dir:
        yield around.root, path
    markers = [each for each in sample_of_folder(path) if each.endswith("/.git")]
    for inner in map(os.path.dirname, markers):
        if inner != around.root and checkout_of(inner).root == inner:
            yield inner, inner


def submodules_of(checkout: Checkout) -> list[str]:
    names = re.findall(r"(?m)^\s*path\s*=\s*(.*\S)", read_text(checkout.path(".gitmodules")))
    return [folder for folder in map(checkout.path, names) if is_there(folder)]


def dirty_within(root: str, places: Sequence[str]) -> dict[str, str]:
    """The dirty files that exist in some files and folders of a checkout, with their letters."""
    _, dirty = dirty_files(root, *pathspecs_of(places))
    inside = {place.removeprefix(root).lstrip("/") for place in places}
    names = [name for name in dirty if inside.intersection([name, *parents(name)])]
    return {os.path.join(root, name): dirty[name] for name in names if dirty[name][1] != "D"}


def real_paths(paths: Iterable[str]) -> list[str]:
    return [real_path(path) for path in paths if UNKNOWN not in path]


def expanded(step: ShellStep, word: str) -> list[str]:
    """The paths that the shell makes of a word."""
    import glob

    paths = [step.path(word)]
    if UNKNOWN in paths[0]:
        return [NOWHERE]
    if word in step.globs and not os.path.lexists(paths[0]):
        paths = glob.glob(os.path.join(glob.escape(step.folder), word), recursive=True) or paths
    return real_paths(paths) if word.endswith("/") else list(map(in_real_folder, paths))


def named_by(step: ShellStep) -> set[str]:
    """The paths that a step spells out."""
    folder = git_call(step).folder if step.program == "git" else step.folder
    words = [word for word in [*step.words[1:], *step.clobbered] if word not in step.globs]
    return set(real_paths(path_from(folder, word.removeprefix("of=")) for word in words))


def removes_files(step: ShellStep) -> bool:
    tool = file_tool(unlaunched(step))
    return bool(tool and tool.action == "remove")


def listing_words(step: ShellStep) -> list[str] | None:
    """The arguments with which `find` prints what it would remove, and does nothing else."""
    words: list[str] = []
    rest = iter(step.words[1:])
    for word in rest:
        if word in ("-exec", "-execdir"):
            command = list(itertools.takewhile(lambda each: each not in (";", "+"), rest))
            removes = removes_files(step.running(command))
            words.append("-print0" if removes else "-true")
        elif word == "-delete":
            words += ["-depth", "!", "-type", "d", "-print0"]
        elif word in ("-ls", "-print", "-print0"):
            words.append("-print0" if step.piped else "-true")
        elif word.startswith(("-fls", "-fprint", "-ok", "-printf")) or UNKNOWN in word:
            return None
        elif words or word not in step.globs:
            words.append(word)
        else:
            words += expanded(step, word)
    return words


def found_by(step: ShellStep) -> list[str]:
    """What `find` would remove, or would pipe to a command that does."""
    import subprocess

    words = listing_words(step)
    if words is None or not is_folder(step.folder):
        return [NOWHERE]
    if "-print0" not in words and not step.piped:
        return []
    command = ["find", *words] if "-print0" in words else ["find", *words, "-print0"]
    done = subprocess.run(command, cwd=step.folder, input=b"", capture_output=True)
    names = filter(None, os.fsdecode(done.stdout).split("\0"))
    return [in_real_folder(step.path(name)) for name in names]


def unquoted(name: str) -> str:
    """A name that git has printed as a C string."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(name[1:-1].encode().decode("unicode_escape").encode("latin-1"))


def cleaned_by(call: GitCall) -> list[str]:
    """What `git clean` would remove, by its own word. It gets only options known to be harmless."""
    if UNKNOWN in call.folder + "".join([*call.words, *call.settings]):
        return [NOWHERE]
    settings = [each for each in call.settings if each.lower().startswith(HARMLESS_SETTINGS)]
    prefix = flatten(["-c", each] for each in [*settings, "core.quotePath=true"])

    def ask(*args: str) -> str:
        return git(call.folder, *prefix, *args, check=False)

    forces = "".join(re.findall(r"(?m)^-[dfqxX]+$|^--f", "\n".join(call.words))).count("f")
    is_forced = call.has("-f --force")
    if not is_forced and ask("config", "--bool", "clean.requireForce").strip() != "false":
        return []
    flags = [flag for flag in ("-d", "-x", "-X") if call.has(flag)] + ["-f"] * forces
    flags += [f"--exclude={pattern}" for pattern in values_of(call.words, "-e --exclude")]
    names = re.findall("(?m)^Would remove (.*)", ask("clean", "-n", *flags, "--", *call.operands))
    return [in_real_folder(path_from(call.folder, unquoted(name))) for name in names]


def copies_by(step: ShellStep, tool: FileTool) -> list[tuple[str, str]]:
    """What `cp`, `mv`, `rsync` and the like would put where, in place of what is there."""
    if not tool.targets or tool.spares_what_is_there():
        return []
    place = expanded(step, tool.targets[0])[0]
    takes_them_in = os.path.isdir(place) and not tool.has("-T")
    copies = []
    for word in tool.sources:
        goes_inside = takes_them_in and not tool.copies_contents(word)
        for source in expanded(step, word):
            inside = os.path.join(place, os.path.basename(source))
            copies.append((source, inside if goes_inside else place))
    return copies


def is_replaced_by(source: str, path: str) -> bool:
    """Whether copying one file over another would change it."""
    old = sight(path)
    new = None if UNKNOWN in source else sight(source)
    return not (old and new and old.digest and old.same(new))


def with_message_of(previous: ShellStep, step: ShellStep) -> ShellStep:
    """In `git commit -m "$(cat <<EOF ...)"`, the step before has the message."""
    subject = previous.heredoc.strip().partition("\n")[0]
    if previous.program != "cat" or not subject or "commit" not in step.words:
        return step
    return replace(step, words=[subject if word == UNKNOWN else word for word in step.words])


def pathspecs_for(step: ShellStep, word: str) -> list[str]:
    """A pathspec as git will get it from the shell."""
    if word not in step.globs or git_call(step).folder != step.folder:
        return [word]
    matches = list(filter(os.path.lexists, expanded(step, word)))
    return [f":(literal){path}" for path in matches] if 0 < len(matches) <= 1000 else [word]


def without_aliases(steps: Iterable[ShellStep], depth: int = 3) -> Iterator[ShellStep]:
    """The steps, with what each git alias stands for in its place."""
    for step in steps:
        call = git_call(step) if step.program == "git" else GitCall(verb="help")
        may_be_an_alias = call.verb not in GIT_VERBS and is_plain_word(call.verb)
        if depth and may_be_an_alias and checkout_at(call.folder):
            yield from without_aliases(alias_steps(call), depth - 1)
        else:
            yield step


def alias_steps(call: GitCall) -> list[ShellStep]:
    import shlex

    alias = git(call.folder, "config", f"alias.{call.verb}", check=False).strip()
    command = alias[1:] if alias.startswith("!") else f"git {alias}"
    steps, _ = steps_of(f"{command} {shlex.join(call.words)}", call.folder)
    return steps if alias else []


# ---- Call previews -------------------------------------------------------------------------------
# Which uncommitted files a call would take, step by step.


class PlannedChange(Record):
    """What one step of a call would do in one checkout."""

    verb: Verb = "discard"
    checkout: Checkout
    letters: Mapping[str, str] = {}  # the dirty files that it takes, as in `git_status`
    places: Sequence[str] = ()  # the files and folders in which it takes ignored files too
    named: Container[str] = ()  # the files that it names one by one
    leaves: str = "HEAD"  # the revision whose bytes are none of its business
    staged: Container[str] = ()  # the files of which it takes the staged version
    guessed: bool = False  # only the shell knows its folder or its paths
    instead: str = ""  # the form that takes named files
    message: str = ""  # of a commit


class CallPreview:
    """What one call would do. Each step finds the files as those before it leave them."""

    def __init__(self, root: str) -> None:
        self.root = root  # of the checkout that the call is made in
        self.planned_changes: list[PlannedChange] = []
        self.removed: list[str] = []  # folders
        self.failure: ArchieError | None = None  # of git, about a step that may discard
        self.named: Container[str] = ()  # by the step at hand
        # What earlier steps have done
        self.safe: set[str] = set()  # files that are committed, stashed or moved away
        self.consulted: set[str] = set()
        self.added: set[str] = set()
        self.stashed: list[PlannedChange] = []
        self.moves: list[tuple[str, str]] = []

    def add(self, planned: PlannedChange) -> PlannedChange:
        planned.letters = {
            path: each for path, each in planned.letters.items() if path not in self.safe
        }
        planned.places = [place for place in planned.places if place not in self.safe]
        planned.named = self.named
        self.planned_changes.append(planned)
        return planned

    def take(self, verb: Verb, paths: Iterable[str], instead: str = "") -> list[PlannedChange]:
        """A step takes some files and folders whole."""
        by_root: dict[str, list[str]] = {}
        for path in unique(paths):
            if UNKNOWN in path:
                self.guess()
                continue
            for root, place in checkouts_reached(path):
                by_root.setdefault(root, []).append(place)
        planned_changes = []
        for root, places in by_root.items():
            planned = PlannedChange(
                verb=verb, checkout=checkout_of(root), places=places, instead=instead
            )
            planned_changes.append(self.add(replace(planned, letters=dirty_within(root, places))))
        return planned_changes

    def guess(self) -> None:
        """Only the shell knows what a step takes, so all that it might take is kept."""
        checkout = checkout_at(self.root)
        if checkout and not any(planned.guessed for planned in self.planned_changes):
            letters = dirty_within(checkout.root, [checkout.root])
            self.add(PlannedChange(verb="move", checkout=checkout, letters=letters, guessed=True))

    def remove(self, paths: Sequence[str], instead: str = "rm --") -> None:
        sources = []
        for source, place in self.moves:
            if any(within(place, path) for path in paths):
                sources.append(source)
                self.safe = {path for path in self.safe if not within(path, source)}
        self.removed += filter(is_folder, paths)
        self.take("discard", [*paths, *sources], instead)

    def overwrite(self, paths: Iterable[str], verb: Verb = "overwrite") -> None:
        files = set(filter(os.path.isfile, real_paths(paths)))
        edited = files & self.consulted if verb == "overwrite" else set()  # `sort a > b; mv b a`
        self.take("move", sorted(edited))
        self.take(verb, sorted(files - edited))

    def add_edit(self, edit: Edit) -> None:
        self.named = [edit.path]
        if edit.deletes:
            self.remove([edit.path], instead="")
        else:
            self.overwrite([edit.path])

    def add_step(self, step: ShellStep, previous: ShellStep) -> None:
        name = step.program
        tool = file_tool(step)
        self.named = named = named_by(step)
        reverts = name == "git" and git_call(step).verb in ("cat-file", "show")
        self.overwrite(map(step.path, step.clobbered), "discard" if reverts else "overwrite")
        if name == "git":
            self.add_git(step, git_call(with_message_of(previous, step)))
        elif name == "find":
            self.add_find(step)
        elif tool and tool.action == "remove":
            self.add_remover(step, tool, previous)
        elif tool and tool.action in ("copy", "move"):
            self.add_copier(step, tool)
        elif tool and tool.action in ("empty", "overwrite"):
            paths = flatten(expanded(step, word) for word in tool.targets)
            self.overwrite(paths, "discard" if tool.action == "empty" else "overwrite")
        elif (step.outputs or step.piped) and name not in HARMLESS:
            inputs = named - set(real_paths(map(step.path, step.clobbered)))
            self.consulted.update(inputs, real_paths(map(step.path, step.inputs)))

    def add_remover(self, step: ShellStep, tool: FileTool, previous: ShellStep) -> None:
        paths = flatten(expanded(step, word) for word in tool.targets if word)
        is_fed_by_find = previous.piped and previous.program == "find" and paths == [NOWHERE]
        if is_fed_by_find:
            paths = found_by(previous)
        if not tool.has("-r -R --recursive"):
            paths = [path for path in paths if not is_folder(path)]
        self.remove(paths)

    def add_find(self, step: ShellStep) -> None:
        commands = [step.running(command) for command in found_commands(step)]
        if "-delete" in step.words or any(map(removes_files, commands)):
            self.remove(found_by(replace(step, piped=False)))

    def add_copier(self, step: ShellStep, tool: FileTool) -> None:
        copies = copies_by(step, tool)
        known = [(source, place) for source, place in copies if UNKNOWN not in place]
        if known != copies:
            self.guess()
        over_files = [(source, place) for source, place in known if os.path.isfile(place)]
        self.overwrite(place for source, place in over_files if is_replaced_by(source, place))
        for source, place in known:
            if os.path.isdir(place) and UNKNOWN not in source:
                self.add_merge(step, source, real_path(place))
        if tool.action == "move":
            moves = [(source, place) for source, place in known if UNKNOWN not in source]
            for planned in self.take("move", (source for source, _ in moves)):
                self.safe.update(planned.letters, planned.places)
            self.moves += moves

    def add_merge(self, step: ShellStep, source: str, place: str) -> None:
        """One folder is copied over another."""
        import fnmatch

        patterns = [f"*/{each.strip('/')}/*" for each in values_of(step.words, "--exclude")]
        deletes = any(word.startswith("--del") for word in step.words) and os.path.isdir(source)
        files = flatten(dirty_within(root, [share]) for root, share in checkouts_reached(place))
        replaced = []
        deleted = []
        for path in unique([*files, *filter(is_secret_file, sample_of_folder(place))]):
            inner = path.removeprefix(place)
            if any(fnmatch.fnmatch(f"{inner}/", pattern) for pattern in patterns):
                continue
            if not os.path.lexists(source + inner):
                deleted.append(path)
            elif is_replaced_by(source + inner, path):
                replaced.append(path)
        self.overwrite(replaced)
        self.take("discard", deleted if deletes else ())

    def add_git(self, step: ShellStep, call: GitCall) -> None:
        is_lost = UNKNOWN in call.folder
        checkout = checkout_at(self.root if is_lost else call.folder)
        can_run = is_lost or os.path.isdir(call.folder)
        if not checkout or not can_run or call.has("--help --dry-run"):
            return
        effect = git_effect_of(call)
        if effect and (is_lost or UNKNOWN in "".join(effect.pathspecs)):
            self.add_effect(checkout.root, replace(effect, pathspecs=[":/"]), guessed=True)
        elif effect:
            pathspecs = flatten(pathspecs_for(step, word) for word in effect.pathspecs)
            self.add_effect(call.folder, replace(effect, pathspecs=pathspecs))
            self.add_submodules(call, checkout)
        elif call.verb == "submodule":
            self.add_submodules(call, checkout)
        elif call.verb == "stash":
            self.add_unstashing(call)
        elif call.verb == "clean" and not call.has("-n -i --interactive"):
            self.remove(cleaned_by(call), instead="git clean -f --")
        elif call.verb == "worktree" and call.action == "remove":
            self.add_worktree(call, checkout)
        elif call.verb == "mv" and call.has("-f --force"):
            self.add_step(replace(step, words=["mv", *call.operands], folder=call.folder), step)
        elif call.verb == "apply" and call.has("-R --reverse"):
            self.guess()

    def add_submodules(self, call: GitCall, checkout: Checkout) -> None:
        """What a git step that discards here does in the submodules that it reaches."""
        words = call.operands[1:] if call.verb == "submodule" else call.pathspecs()
        places = [path_from(call.folder, word) for word in words] or [checkout.root]
        is_forced = call.verb in ("rm", "submodule") and call.has("-f --force")
        for folder in submodules_of(checkout):
            is_reached = any(within(folder, place) for place in places)
            if call.verb == "submodule" and call.action == "foreach":
                command = " ".join(call.words[call.words.index("foreach") + 1 :])
                for step in steps_of(re.sub(r"^(?:--\S* )+", "", command), folder)[0]:
                    self.add_step(step, ShellStep())
            elif is_reached and is_forced and (call.verb == "rm" or call.action == "deinit"):
                self.remove([folder], instead="")
            elif is_reached and (is_forced or call.has("--recurse-submodules")):
                self.add_effect(folder, RESTORE)

    def add_unstashing(self, call: GitCall) -> None:
        if call.action in ("clear", "drop"):
            self.planned_changes += [
                replace(each, verb="discard", instead="") for each in self.stashed
            ]
        elif call.action in ("apply", "pop"):
            self.safe.difference_update(*(planned.letters for planned in self.stashed))
            self.stashed = []

    def add_worktree(self, call: GitCall, checkout: Checkout) -> None:
        wanted = call.operands[-1]
        by_name = [tree.root for tree in worktrees_of(checkout) if tree.root.endswith(f"/{wanted}")]
        for folder in real_paths(by_name[:1] or [path_from(call.folder, wanted)]):
            if not os.path.isfile(os.path.join(folder, ".git")):
                continue
            self.removed.append(folder)
            if call.has("-f --force") or not dirty_within(folder, [folder]):  # else git refuses
                self.take("discard", [folder])

    def taken_by(self, effect: GitEffect, folder: str, checkout: Checkout) -> dict[str, str]:
        source = effect.source if effect.source.isprintable() and effect.source != "HEAD" else ""
        untracked = "all" if source or self.added else effect.untracked
        _, dirty = dirty_files(folder, *effect.pathspecs, untracked=untracked)
        new = [name for name in dirty if source and dirty[name][0] in "?A"]
        in_source = {name for name, data in blobs(checkout.root, source, new) if data is not None}
        taken = {}
        for name, found in dirty.items():
            path = checkout.path(name)
            letters = found
            if path in self.added:
                letters = "A." if found == "??" else "M."
            is_spared = effect.overlays and letters[0] == "A"
            if name in in_source or (effect.takes(letters) and not is_spared):
                taken[path] = found
        return taken

    def add_effect(self, folder: str, effect: GitEffect, guessed: bool = False) -> None:
        checkout = checkout_of(real_path(folder))
        planned = PlannedChange(
            verb=effect.verb, checkout=checkout, guessed=guessed, instead=effect.instead
        )
        try:
            planned.letters = self.taken_by(effect, folder, checkout)
        except ArchieError as error:  # the other steps must still be checked
            if effect.verb not in SWEEPS:
                self.failure = error
        planned.message = effect.message
        if effect.ignored:
            planned.places = [checkout.root]
        if effect.reaches == "unstaged":
            planned.leaves = ":0"
        elif effect.reaches == "staged" and effect.verb != "discard":
            planned.staged = planned.letters.keys() - self.added
        self.add(planned)
        if guessed:
            return
        if effect.verb == "stage":
            self.added.update(planned.letters)
        if effect.verb in ("commit", "stash"):
            self.safe.update(planned.letters)
        if effect.verb == "stash":
            self.stashed.append(planned)


# ---- Ownership -----------------------------------------------------------------------------------
# Is every uncommitted change in a file the caller's own?

if TYPE_CHECKING:
    OwnerKind = Literal[
        "mine",
        "doubtful",  # the caller's or someone else's
        "live",  # another live agent's
        "absent",  # a person's, or an ended agent's
    ]

GENERATED_FILE = r"(?i)generated|do not edit|[/_.](?:gen|version|pb2?|min|bundle|d\.ts)\b"
SUBAGENT_SILENCE = 1800  # seconds after which one that never said that it finished has


def looks_generated(path: str, root: str) -> bool:
    """By its name or its first lines."""
    words = f"{path.removeprefix(root)} {read_text(path, 300)}"
    return is_output_file(path, root) or bool(re.search(GENERATED_FILE, words))


class FileAtRisk(Record):
    """One file that a call would take, and whose work it holds."""

    past: FileHistory
    work: dict[OwnerKind, list[Change]]
    is_ignored: bool = False
    is_kept: bool = False
    severity: Severity | None = None

    @property
    def path(self) -> str:
        return self.past.now.path

    def theirs(self) -> list[Change]:
        standings: list[OwnerKind] = ["live", "absent", "doubtful"]
        return flatten(self.work.get(standing, ()) for standing in standings)


class Ownership:
    """The agents behind changes, as one caller stands to them."""

    def __init__(self, db: Store, event: Event) -> None:
        self.db = db
        self.me = (event.session, event.agent)
        self.root = event.root
        self.live = {session.id: session for session in live_sessions(db)}

    def is_live(self, actor: Actor) -> bool:
        session = self.live.get(actor[0])
        if not session or actor[0] != self.me[0]:  # what a subagent leaves, its session inherits
            return bool(session)
        subagent = session.subagents().get(actor[1])
        return bool(subagent and time.time() - subagent.last < SUBAGENT_SILENCE)

    def is_mine(self, actor: Actor) -> bool:
        return actor == self.me or (actor[0] == self.me[0] and not self.is_live(actor))

    def inheritor_of(self, actor: Actor) -> Actor:
        return actor if self.is_live(actor) else (actor[0], "")

    def others(self) -> list[tuple[Actor, str]]:
        """The other live agents, and the checkout that each works in."""
        found = []
        for session in self.live.values():
            found.append(((session.id, ""), session.root))
            found += [((session.id, name), each.root) for name, each in session.subagents().items()]
        return [(actor, root) for actor, root in found if not self.is_mine(actor)]

    def other_sessions(self) -> list[str]:
        return unique(session for (session, _), _ in self.others())

    def is_in_a_turn(self, actor: Actor) -> bool:
        return actor[0] == self.me[0] or is_in_a_turn(self.db, self.live[actor[0]])

    def standing(self, step: Change) -> OwnerKind:
        mine = [actor for actor in step.agents if self.is_mine(actor)]
        if mine and len(mine) < len(step.agents):
            return "doubtful"
        if mine:  # what runs in the background for hours must not own every new file
            is_a_guess = step.in_background and step.evidence == "timing"
            is_output = is_output_file(step.path, self.root)
            return "doubtful" if is_a_guess and not is_output else "mine"
        if any(map(self.is_live, step.agents)):
            return "live"
        if (
            not step.agents
            and list(step.builders) == [self.me[0]]
            and looks_generated(step.path, self.root)
        ):
            return "mine"
        may_be_mine = not step.agents and self.me[0] in (*step.able, *step.builders)
        return "doubtful" if may_be_mine else "absent"

    def file_at_risk(self, past: FileHistory) -> FileAtRisk:
        work: dict[OwnerKind, list[Change]] = {}
        for step in authors_of(past):
            work.setdefault(self.standing(step), []).append(step)
        return FileAtRisk(past=past, work=work)

    def name(self, actor: Actor) -> str:
        session, agent = actor
        if self.is_mine(actor):
            return "you"
        if session == self.me[0]:
            return f"the subagent {agent[:8]} of your session"
        return label(self.db, session) + ("" if session in self.live else ", which has ended")

    def format_author(self, step: Change) -> str:
        who = " or ".join(unique(map(self.name, step.agents)))
        if not step.agents and self.standing(step) == "doubtful":
            return "written by your command or by a person"
        if not step.agents:
            return "written by no known agent, so perhaps by a person"
        if not step.sure:
            return f"written by {who} or by a person"
        return f"probably written by {who}" if step.evidence == "timing" else f"written by {who}"


def as_staged(archive: HistoryLoader, past: FileHistory) -> FileHistory:
    """A file's past up to the version that is staged."""
    [staged] = archive.bases([past.now.path], ":0")
    places = [index for index, step in enumerate(past.steps) if step.before[-1].same(staged)]
    return past.before(places[-1]) if places and not past.now.same(staged) else past


# ---- Guard context -------------------------------------------------------------------------------
# What a check is given, and what it gives back.

if TYPE_CHECKING:
    Moment = Literal["start", "compact", "prompt", "edit", "command", "alarm"]

GUARD_BACKLOG = 512 << 10  # spooled bytes that the Guard will ingest itself
GUARD_PATIENCE = 0.2  # seconds that it waits for the database
NOTICE_BATCH = 300  # touched files that one call examines
NOTICE_FILES = 5  # files that one notice names
OVERRIDE = "ARCHIE_GUARD_BLOCK=off"  # in front of a command, it says that the user asked for it
TARGET_WORDS = frozenset("dest destination new target to".split())
EDITING_WORDS = frozenset(
    "append delete edit insert modify patch remove replace update write".split()
)
CHECKOUT_SPELLINGS = rf"\$\(git rev-parse --show-toplevel\)|{PROJECT_VARIABLES}"


class Finding(Record):
    text: str = ""  # without one, it only leaves its marks
    afterwards: str = ""  # the text for a model that reads it once the call has run
    severity: Severity | Literal["notice"] = "notice"
    harm: Literal["recoverable", "final"] | None = None  # to others' work, if that is its subject
    marks: Mapping[str, str] = {}  # with any, it is given only if one of them is news to the agent


def catch_up(db: Store) -> bool:
    """Ingest what there is time for, and leave a backlog to a scan. False if there is one."""
    files = spool_files()
    smallest = {}
    total = 0
    for path in sorted(files, key=lambda path: files[path]):
        total += files[path]
        if total <= GUARD_BACKLOG:
            smallest[path] = files[path]
    ingest(db, smallest)
    if total <= GUARD_BACKLOG:
        return True
    marker = os.path.join(make_home("cache"), "scan-started")
    if not os.path.exists(marker) or abs(time.time() - os.path.getmtime(marker)) > 60:
        replace_file(marker, "", 0o600)
        log("guard", "notices wait until a scan has ingested the spool's backlog")
        start_archie("scan")
    return False


def swaps_given(arguments: Mapping[str, object]) -> list[Swap]:
    swaps = []
    for each in field(arguments, "edits", list) or [arguments]:
        old = quote_in(each, "oldText", "old_text", "old_string", "old_str", "search", "needle")
        new = quote_in(each, "newText", "new_text", "new_string", "new_str", "replace", "repl")
        if old is not None and new is not None:
            swaps.append(Swap(old=old, new=new))
    return swaps


def tool_edits(event: Event, arguments: Mapping[str, object]) -> list[Edit]:
    """What another server's MCP tool would do to files here, by its name and its arguments."""
    words = tool_words(event.tool)
    paths = local_paths(event, arguments)
    content = quote_in(arguments, "content", "contents", "file_text", "text")
    is_about_files = words & FILE_WORDS or words <= WRITING_VERBS | {"path"}
    if not paths or not is_about_files:
        return []
    if words & {"copy", "move", "rename"} and len(paths) == 2:
        targets = {key: arguments[key] for key in arguments if name_words(key) & TARGET_WORDS}
        target = first_of(paths_given(targets, event.cwd)) or paths[1]
        [source] = [path for path in paths if path != target] or [target]
        arrival = Edit(path=target, source=source, hunks=[["@@"]], whole=True)
        return [arrival] if "copy" in words else [Edit(path=source, deletes=True), arrival]
    if words & {"delete", "remove"} and words.isdisjoint(("code", "lines", "symbol")):
        return [Edit(path=path, deletes=True) for path in paths]
    if words & {"create", "save", "write"} and content is not None:
        appends = arguments.get("mode") == "append" or arguments.get("append") is True
        return [
            Edit(
                path=paths[0],
                content=read_text(paths[0]) + content if appends else content,
                whole=not appends,
            )
        ]
    if words.isdisjoint(EDITING_WORDS):
        return []
    return [Edit(path=path, swaps=swaps_given(arguments) or [Swap(old=UNKNOWN)]) for path in paths]


def located(event: Event, edit: Edit) -> Edit:
    """The edit, on the file that a harness which searches will find for it."""
    if not edit.forgiving or not edit.swaps[0].old:
        return edit
    if os.path.exists(edit.path) or not within(edit.path, event.cwd):
        return edit
    checkout = checkout_of(event.cwd)
    ending = edit.path.removeprefix(event.cwd)
    found = [path for path in map(checkout.path, list_files(checkout)) if path.endswith(ending)]
    return replace(edit, path=real_path(found[0])) if len(found) == 1 else edit


class GuardContext:
    """One pending call, start or prompt. The database is opened only if a check asks for it."""

    def __init__(self, request: Request) -> None:
        self.event, self.action = parse_request(request)
        self.harness = HARNESSES[self.event.harness]
        self.blocked = blocking(request.setting)
        self.checkout = checkout_of(self.event.cwd)
        self.desks: dict[str, Desk] = {}
        self.edits: list[Edit] = []
        if self.event.kind == "open":
            edits = self.action.edits or tool_edits(self.event, self.action.arguments)
            self.edits = [located(self.event, edit) for edit in edits]
        self.began = time.monotonic() - min(max(time.time() - request.at, 0), GUARD_TIME / 2)
        self.is_overridden = bool(re.search(rf"(?:^|[;&|(\n])\s*{OVERRIDE} ", self.action.command))
        self.has_everything = False  # the ledger has, for `catch_up_for_protection` has seen to it
        self.is_echo = first_arrival(request) != request.at  # it may deny, and says nothing else
        self.was_alarmed = is_alarmed(request.payload) and not self.is_echo
        # Where warnings wait until after a call, the Doorstep must let that event in too.
        if self.was_alarmed and not (self.harness.late_context and self.event.kind == "open"):
            with contextlib.suppress(OSError):
                os.close(open_private(os.fsdecode(alarm_mark(request.payload))))

    @property
    def moment(self) -> Moment | None:
        kind = self.event.kind
        if kind == "start" or kind == "compact" or kind == "prompt":
            return kind
        if self.edits:
            return "edit"
        return "command" if self.action.command and kind != "close" else None

    @property
    def moments(self) -> list[Moment | None]:
        """A command is also the moment to look for losses, if a snapshot has raised the alarm."""
        return (
            [self.moment, "alarm"]
            if self.moment == "command" and self.was_alarmed
            else [self.moment]
        )

    @functools.cached_property
    def ledger(self) -> tuple[Store, bool]:
        """The database, and whether it has every event."""
        db = open_store(GUARD_PATIENCE)
        return db, catch_up(db)

    @property
    def db(self) -> Store:
        return self.ledger[0]

    @property
    def is_current(self) -> bool:
        return self.ledger[1]

    def time_used(self) -> float:
        """As a share of all that the Guard has."""
        return (time.monotonic() - self.began) / GUARD_TIME

    def catch_up_for_protection(self) -> None:
        """Work through a backlog while there is time: the caller's events first, which prove
        what is its own."""
        self.has_everything = self.has_everything or self.is_current
        if not self.has_everything:
            files = spool_files()
            own = spool_file(self.event.session)
            paths = sorted(files, key=lambda path: (path != own, files[path]))
            self.has_everything = ingest_until(self.db, paths, self.began + 0.4 * GUARD_TIME)
            vars(self).pop("owners", None)

    def format_restoring(self, names: Sequence[str]) -> str:
        """How this agent gets some losses or files back."""
        if self.harness.sandboxed:
            calls = " and with ".join(f"loss {json.dumps(name)}" for name in names)
            return f"get it back by calling the MCP tool restore_work with {calls}"
        return f"get it back with `{archie_command('restore', *names)}`"

    def format_changes(self, action: str, planned: PlannedChange, paths: Sequence[str]) -> str:
        """How this agent commits or undoes its own changes."""
        import shlex

        if self.harness.sandboxed:
            arguments = {"action": action, "message": planned.message, "paths": paths}
            given = json.dumps({name: value for name, value in arguments.items() if value})
            return f"call the MCP tool my_changes with {given}"
        words = [action, self.event.session, *(f"--path={path}" for path in paths)]
        command = archie_command(
            *words, *([f"--message={planned.message}"] if planned.message else [])
        )
        if planned.checkout.root != self.checkout.root:
            command = f"(cd {shlex.quote(planned.checkout.root)} && {command})"
        return f"run `{command}`"

    @functools.cached_property
    def owners(self) -> Ownership:
        return Ownership(self.db, self.event)

    @functools.cached_property
    def told(self) -> ToldMarks:
        return ToldMarks(self.db, self.event)

    @functools.cached_property
    def others(self) -> list[Session]:
        """The other live sessions."""
        return [each for each in live_sessions(self.db) if each.id != self.event.session]

    @functools.cached_property
    def steps(self) -> list[ShellStep]:
        command = re.sub(CHECKOUT_SPELLINGS, lambda _: self.event.root, self.action.command)
        steps, _ = steps_of(command, self.action.folder)
        return list(without_aliases(map(unlaunched, steps)))

    @functools.cached_property
    def git_calls(self) -> list[GitCall]:
        return [git_call(step) for step in self.steps if step.program == "git"]

    def checkout_for(self, path: str) -> Checkout:
        """The checkout whose rules and leases bind a file."""
        checkout = checkout_of(os.path.dirname(path))
        if checkout.root != self.event.root and not os.path.exists(checkout.path(MODEL_FILE)):
            checkout = checkout.outermost()
        if not checkout.git_dir and within(checkout.root, self.event.root):
            return self.checkout
        return checkout

    def desk(self, checkout: Checkout) -> Desk:
        if checkout.root not in self.desks:
            self.desks[checkout.root] = Desk(self.db, checkout, self.event.session)
        return self.desks[checkout.root]

    def name_of(self, session: str) -> str:
        return "you" if session == self.event.session else label(self.db, session)

    def denials(self, findings: Iterable[Finding]) -> list[Finding]:
        """With no user to ask, an override lets through what loses nothing for good."""
        blocked = [finding for finding in findings if finding.severity in self.blocked]
        if self.is_overridden and not self.harness.asks:
            return [finding for finding in blocked if finding.harm != "recoverable"]
        return blocked


# ---- Rule checks ---------------------------------------------------------------------------------
# Which of the project's rules an edit would break.


def cell_index(cells: Sequence[Json], wanted: object) -> int | None:
    for index, cell in enumerate(cells):
        if wanted and wanted in (cell.get("id"), f"cell-{index}"):
            return index
    return None


def notebook_after(text: str, edit: Json) -> str:
    cells = notebook_cells(text)
    at = cell_index(cells, edit.get("cell_id"))
    mode = edit.get("edit_mode") or "replace"
    cell = {"cell_type": edit.get("cell_type") or "code", "source": field(edit, "new_source", str)}
    if mode == "delete":
        cells = [each for index, each in enumerate(cells) if index != at]
    elif at is None:
        cells.insert(0, cell)
    elif mode == "insert":
        cells.insert(at + 1, cell)
    else:
        cells[at] = {**cell, "cell_type": edit.get("cell_type") or cells[at].get("cell_type")}
    return json.dumps({"cells": cells})


def text_after(edit: Edit, before: str) -> str | None:
    """What an edit will leave, or None if it does not apply."""
    if edit.cell is not None:
        return notebook_after(before, edit.cell)
    if edit.hunks:
        return patched(read_text(edit.source) if edit.source else before, edit.hunks)
    if edit.content is not None:
        return edit.content
    return swapped(before, edit.swaps, edit.forgiving)


def texts_of(edit: Edit) -> tuple[str | None, str | None] | None:
    """A file's text before and after an edit, each None for no file. None if the edit will fail."""
    before = read_text(edit.path) if os.path.isfile(edit.path) else None
    if edit.deletes:
        return before, None
    after = text_after(edit, before or "")
    return None if after is None else (before, after)


def violations_by(edit: Edit, checkout: Checkout) -> list[Violation]:
    try:
        model = written_model(checkout)
    except ArchieError as error:
        log("guard", error)
        return []
    path = checkout.relative(edit.path)
    rules = rules_for(model, path) if model else []
    if not model or not rules:
        return []
    texts = texts_of(edit)
    if not texts:  # the harness may yet find a way to apply it
        return [Violation(rule=rule, path=path) for rule in rules if rule.check == "protected"]
    checker = RuleChecker(model)
    violations = checker.added(path, *texts, rules)
    for complaint in checker.errors.values():
        log("guard", complaint)
    return violations


def broken_rules(context: GuardContext) -> Iterator[Finding]:
    for edit in context.edits:
        checkout = context.checkout_for(edit.path)
        if checkout.relative(edit.path) == MODEL_FILE:
            text = f"{MODEL_FILE} holds the project's rules, and people edit it."
            yield Finding(severity="high", text=f"{text} Agents propose edits in a change request.")
        for violation in violations_by(edit, checkout):
            yield Finding(severity=violation.rule.severity, text=format_violation(violation.row()))


# ---- Risk checks ---------------------------------------------------------------------------------
# How bad a planned change is, file by file. What it would take is kept on the way.

FIRST_BATCH = 20  # files that are checked together; each later batch is larger
SWEEP_LIMIT = 500  # files that are checked for a call that destroys nothing
ENOUGH = 0.35  # of the Guard's time, after which a denial waits for no more names
TOO_LATE = 0.75  # likewise, no more files are checked
# The order in which many files are checked: what others wrote, what changed while the caller ran
# nothing, what the caller wrote, and what changed during its commands.
THEIRS, UNEXPLAINED, WRITTEN, GENERATED_HERE = range(4)


def ignored_work(context: GuardContext, planned: PlannedChange) -> list[str]:
    """The ignored files that count: secrets, and what other live agents have written."""
    places = [place for place in planned.places if place not in planned.letters]
    if not places:
        return []
    root = planned.checkout.root
    paths = list(filter(is_secret_file, [*places, *flatten(map(sample_of_folder, places[:200]))]))
    for session in context.owners.other_sessions():
        for path, role in written_under(context.db, session, os.path.commonpath(places)):
            is_output = role == "wrote" and is_output_file(path, root)
            if not is_output and any(within(path, place) for place in places):
                paths.append(path)
    present = [path for path in unique(paths) if os.path.isfile(path)]
    own = [path for path in present if checkout_of(os.path.dirname(path)).root == root]
    return sorted(ignored_files(planned.checkout, own) - planned.letters.keys())


def ranks_of(context: GuardContext, paths: Iterable[str]) -> dict[str, int]:
    db = context.db
    me, agent = context.owners.me
    theirs: set[str] = set()
    for session in context.owners.other_sessions():
        theirs |= written_by(db, session, but=agent if session == me else None)
    mine = written_by(db, me)
    periods = call_periods(db, me)

    def rank(path: str) -> int:
        if path in theirs:
            return THEIRS
        if path in mine:
            return WRITTEN
        return GENERATED_HERE if is_during(periods, ctime_of(path)) else UNEXPLAINED

    return {path: rank(path) for path in paths}


class RiskCheck:
    """The files of one planned change, checked for as long as there is time."""

    def __init__(self, context: GuardContext, planned: PlannedChange, keeper: CopyKeeper) -> None:
        self.context = context
        self.owners = context.owners
        self.planned = planned
        self.keeper = keeper
        self.files_at_risk: list[FileAtRisk] = []
        self.is_denied = False
        self.ignored = ignored_work(context, planned)
        self.left = [*self.ignored, *planned.letters]  # not yet checked

    def run(self) -> None:
        is_few = len(self.left) <= FIRST_BATCH
        ranks = dict.fromkeys(self.left, THEIRS) if is_few else ranks_of(self.context, self.left)
        self.left.sort(key=ranks.__getitem__)
        if self.planned.verb in SWEEPS:
            del self.left[SWEEP_LIMIT:]
        size = FIRST_BATCH
        while self.left and self.has_time():
            self.check_files(self.next_batch(size))
            size = min(4 * size, 300)
            if self.is_denied:  # what remains to be found is the caller's own, for the advice
                self.left = [path for path in self.left if ranks[path] != UNEXPLAINED]

    def has_time(self) -> bool:
        limit = ENOUGH if self.is_denied else TOO_LATE
        return not self.files_at_risk or self.context.time_used() < limit

    def next_batch(self, most: int) -> list[str]:
        batch: list[str] = []
        size = 0
        for path in self.left[:most]:
            batch.append(path)
            size += os.path.getsize(path) if os.path.isfile(path) else 0
            if size > HASH_LIMIT:
                break
        del self.left[: len(batch)]
        return [path for path in batch if not os.path.islink(path)]

    def check_files(self, paths: Sequence[str]) -> None:
        planned = self.planned
        archive = HistoryLoader(self.context.db, planned.checkout.root)
        pasts = archive.pasts(paths, planned.leaves)
        for past in pasts:
            path = past.now.path
            has_two_versions = path in planned.staged and planned.letters[path][1] != "."
            at_risk = self.owners.file_at_risk(
                as_staged(archive, past) if has_two_versions else past
            )
            at_risk.is_ignored = path in self.ignored
            at_risk.is_kept = planned.verb not in SWEEPS and self.keep(at_risk)
            at_risk.severity = self.severity_of(at_risk)
            self.files_at_risk.append(at_risk)
            if at_risk.severity in self.context.blocked and not self.context.is_overridden:
                self.is_denied = True
        self.record([past.now for past in pasts if not past.is_recorded])

    def keep(self, at_risk: FileAtRisk) -> bool:
        now = at_risk.past.now
        if at_risk.is_ignored:
            return False
        if now.gone or not at_risk.work:
            return True
        if self.is_denied:
            return self.keeper.can_keep(now)
        return (not at_risk.theirs() and is_kept(now)) or self.keeper.keep(now)

    def record(self, sightings: Sequence[Sighting]) -> None:
        """What the Guard is the first to see must be in the ledger, or its copy has no past."""
        if not sightings:
            return
        look = own_event(self.context.event, "look")
        with contextlib.suppress(OSError):
            spool(replace(look, id=look.id + os.urandom(4).hex(), sightings=sightings))
            SnapshotQueue(self.planned.checkout.root).note(sightings)

    def severity_of(self, at_risk: FileAtRisk) -> Severity | None:
        verb = self.planned.verb
        live = at_risk.work.get("live", [])
        if verb == "move" or not at_risk.theirs():
            return None
        if self.planned.guessed:
            return "high" if live and verb not in SWEEPS else None
        if verb in DISCARDS and not at_risk.past.now.gone:
            return self.severity_of_discard(at_risk)
        proven = filter(self.owners.is_live, flatten(step.agents for step in live if step.sure))
        if verb == "commit":
            proven = filter(self.owners.is_in_a_turn, proven)
        if verb != "stage" and any(proven):
            return "critical"
        return "high" if live else None

    def severity_of_discard(self, at_risk: FileAtRisk) -> Severity | None:
        known = last_known(self.context.db, *self.owners.me, at_risk.path)
        arrived = max(step.after[0].at for step in at_risk.theirs())
        is_stale = known is not None and known.at < arrived
        if self.planned.verb == "overwrite" and known and not is_stale:
            return None
        if "live" in at_risk.work:
            return "critical"
        if at_risk.is_ignored and not is_secret_file(at_risk.path):
            return None
        if "absent" not in at_risk.work:
            return "high"
        is_named = at_risk.path in self.planned.named
        is_deliberate = is_named and "mine" not in at_risk.work and not is_stale
        can_be_undone = at_risk.is_kept and self.context.has_everything
        return "high" if is_deliberate and can_be_undone else "critical"


# ---- Protection ----------------------------------------------------------------------------------
# What an agent is told about the work that its call would take, or has taken.

NAMED_FILES = 30  # in a command that an agent is told to run
DONE = {
    "discard": "discarded",
    "overwrite": "overwritten",
    "stash": "stashed",
    "stage": "staged",
    "commit": "committed",
}


def format_work(context: GuardContext, work: Sequence[tuple[str, Change]]) -> str:
    """Some files, each with a step that wrote it."""
    by_author: dict[str, list[str]] = {}
    for path, step in work[:NOTICE_BATCH]:
        name = one_line(context.checkout.relative(path))
        by_author.setdefault(context.owners.format_author(step), []).append(name)
    groups = [f"{some(names)}, {author}" for author, names in by_author.items()]
    return "; ".join(capped(groups, 4))


def command_on(
    context: GuardContext, planned: PlannedChange, form: str, paths: Sequence[str]
) -> str:
    """A command on some files, as it has to be typed where the call was made."""
    import shlex

    folder = context.action.folder
    root = planned.checkout.root
    is_git = form.startswith("git ")
    if is_git and checkout_of(folder).root != root:
        form = f"git -C {shlex.quote(root)} {form.removeprefix('git ')}"
        folder = root

    def spelled(path: str) -> str:
        name = os.path.relpath(path, folder)
        has_magic = is_git and (is_glob(name) or name.startswith(":"))
        return f":(literal){name}" if has_magic else name

    return f"`{form} {shlex.join(map(spelled, sorted(paths)[:NAMED_FILES]))}`"


def own_lines_advice(risk_check: RiskCheck) -> str:
    """`undo` and `commit` part a session's lines from others', but not its subagents'."""
    context = risk_check.context
    planned = risk_check.planned
    me = context.event.session
    own = [
        at_risk
        for at_risk in risk_check.files_at_risk
        if "mine" in at_risk.work and not at_risk.is_ignored
    ]
    is_shared = any(at_risk.theirs() for at_risk in own)
    is_wanted = planned.message or (planned.verb == "discard" and is_shared)
    if not is_wanted or me in context.owners.other_sessions() or not context.event.keep_mb:
        return ""
    paths = [at_risk.path for at_risk in own if at_risk.path.isprintable()]
    if planned.verb == "discard":
        way = context.format_changes("undo", planned, paths[:NAMED_FILES])
        return f"To take out only your own changes, {way}."
    way = context.format_changes("commit", planned, paths if len(paths) <= NAMED_FILES else ())
    return f"To commit only your own changes, {way}, with all of your message."


def advice_for(risk_check: RiskCheck) -> str:
    """How to do what the caller probably wanted, with its own work only."""
    planned = risk_check.planned
    if not risk_check.context.has_everything:
        return "Archie is behind with its records: if all of it is yours, try again in a moment."
    if planned.verb == "overwrite":
        return "Read it first, and keep that work in what you write."
    return own_lines_advice(risk_check) or own_files_advice(risk_check)


def own_files_advice(risk_check: RiskCheck) -> str:
    planned = risk_check.planned
    needs_tracked = planned.instead.startswith(("git restore", "git commit", "git stash push --"))
    own = []
    for at_risk in risk_check.files_at_risk:
        letters = planned.letters.get(at_risk.path)
        is_unknown_to_git = letters == "??" and needs_tracked
        is_removed = letters == "D." and planned.verb == "stash"  # git refuses to stash it by name
        can_be_named = at_risk.path.isprintable() and not is_unknown_to_git and not is_removed
        if at_risk.work.keys() == {"mine"} and letters and can_be_named:
            own.append(at_risk.path)
    if not own or not planned.instead:
        return ""
    which = "your own files" if len(own) <= NAMED_FILES else f"{NAMED_FILES} of your own files"
    return (
        f"To touch only {which}: {command_on(risk_check.context, planned, planned.instead, own)}."
    )


def repair_for(
    context: GuardContext, planned: PlannedChange, files_at_risk: Sequence[FileAtRisk]
) -> str:
    if planned.verb == "stage":
        paths = [at_risk.path for at_risk in files_at_risk]
        return f"To unstage it: {command_on(context, planned, 'git reset -q --', paths)}."
    if planned.verb == "commit":
        return "If that was not meant, `git reset HEAD~1` takes the commit back."
    if planned.verb == "stash":
        return "`git stash pop` puts it back."
    kept = [
        at_risk.path for at_risk in files_at_risk if at_risk.is_kept and not at_risk.past.now.gone
    ]
    unkept = [
        one_line(planned.checkout.relative(each.path)) for each in files_at_risk if not each.is_kept
    ]
    if len(kept) > NOTICE_FILES:
        kept = [os.path.commonpath(kept)]
    return joined(
        " ",
        f"If that was not meant, {context.format_restoring(kept)}." if kept else "",
        f"No copy could be kept of {some(unkept)}: tell the user." if unkept else "",
    )


def warning_mark(version: Sighting) -> str:
    return f"warned {version.path} {version.version}"


def finding_for(risk_check: RiskCheck, severity: Severity) -> Iterator[Finding]:
    context = risk_check.context
    planned = risk_check.planned
    files_at_risk = [
        at_risk for at_risk in risk_check.files_at_risk if at_risk.severity == severity
    ]
    if not files_at_risk:
        return
    is_theirs = any(at_risk.work.keys() & {"live", "absent"} for at_risk in files_at_risk)
    files = format_work(context, [(at_risk.path, at_risk.theirs()[0]) for at_risk in files_at_risk])
    work = f"uncommitted work that {'is not' if is_theirs else 'may not be'} yours: {files}."
    would, has = ("may", "may have") if planned.guessed else ("would", "has")
    destroys = planned.verb in DISCARDS
    is_unkept = destroys and not all(at_risk.is_kept for at_risk in files_at_risk)
    is_live = destroys and any("live" in at_risk.work for at_risk in files_at_risk)
    repair = repair_for(context, planned, files_at_risk)
    caveat = "No copy of it can be kept." if is_unkept else ""
    finding = Finding(
        severity=severity,
        text=joined(
            " ", f"This call {would} {planned.verb} {work}", caveat, advice_for(risk_check)
        ),
        afterwards=f"That call {has} {DONE[planned.verb]} {work} {repair}",
        harm="final" if is_unkept or is_live else "recoverable",
    )
    if destroys and not planned.guessed and not context.denials([finding]):
        versions = [at_risk.past.now for at_risk in files_at_risk[:NOTICE_BATCH]]
        finding.marks = dict.fromkeys(map(warning_mark, versions), context.event.id)
    yield finding


def is_plain_edit(context: GuardContext, edit: Edit) -> bool:
    """Whether an edit call is known to discard nothing, which spares a question to git."""
    if edit.deletes:
        return any(other.source == edit.path for other in context.edits)
    if not edit.whole or not os.path.exists(edit.path):
        return True
    event = context.event
    now = sight(edit.path)
    with contextlib.suppress(*FAILURES):  # it may be clean, which takes no database to tell
        known = last_known(context.db, event.session, event.agent, edit.path)
        return bool(known and now and known.same(now))
    return False


def preview_of(context: GuardContext) -> CallPreview:
    preview = CallPreview(context.event.root)
    for edit in context.edits:
        if not is_plain_edit(context, edit):
            preview.add_edit(edit)
    steps = context.steps
    verbs = {call.verb for call in context.git_calls}
    if verbs and verbs <= {"add", "commit"} and not context.owners.others():
        steps = [step.running([]) if step.program == "git" else step for step in steps]
    for previous, step in zip([ShellStep(), *steps], steps):
        preview.add_step(step, previous)
    return preview


def is_scratch(context: GuardContext, checkout: Checkout) -> bool:
    """Whether this is a repository that appeared during the caller's session, and is nobody's."""
    me = context.event.session
    if checkout.git_dir != checkout.path(".git") or checkout.root == context.event.root:
        return False
    session = context.owners.live.get(me)
    times = [ctime_of(os.path.join(checkout.git_dir, name)) for name in ("description", "config")]
    is_new = bool(session and min(filter(None, times), default=0) > session.first)
    others = [each for each in recent_sessions(context.db, 50) if each.id != me]
    return is_new and not any(checkout.root in each.roots() for each in others)


def occupied_folders(context: GuardContext, removed: Sequence[str]) -> Iterator[Finding]:
    for actor, root in context.owners.others() if removed else ():
        if root and any(within(root, folder) for folder in removed):
            place = f"{tilde(root)}, in which {context.owners.name(actor)} is working."
            yield Finding(
                severity="critical",
                harm="final",
                text=f"This call would remove {place}",
                afterwards=f"That call has removed {place} Tell the user.",
            )


def work_at_risk(context: GuardContext) -> Iterator[Finding]:
    preview = preview_of(context)
    planned_changes = [
        planned for planned in preview.planned_changes if planned.letters or planned.places
    ]
    try:
        if planned_changes:
            context.catch_up_for_protection()
    except FAILURES:
        if preview.removed or any(planned.letters for planned in planned_changes):
            raise
        return
    yield from occupied_folders(context, preview.removed)
    with CopyKeeper(context.event.keep_mb) as keeper:
        for planned in planned_changes:
            if is_scratch(context, planned.checkout):
                continue
            risk_check = RiskCheck(context, planned, keeper)
            risk_check.run()
            yield from finding_for(risk_check, "critical")
            yield from finding_for(risk_check, "high")
            if risk_check.is_denied:
                return
            if risk_check.left and planned.verb in DISCARDS:
                raise OverdueError(f"time ran out with {count(len(risk_check.left), 'file')} left")
    if preview.failure:
        raise preview.failure


# ---- Commits and branches ------------------------------------------------------------------------
# What a git command would do to others' commits, stash entries and branches.

STASH_ENTRY = r"(?:stash@\{)?(\d{1,6})\}?"


def commits_taken(call: GitCall, checkout: Checkout) -> dict[str, int]:
    """The commits that a call would leave on no branch, and when each was made."""
    names_a_commit = len(call.operands) == 1 and call.dashes != 0 and UNKNOWN not in call.action
    if call.verb == "commit" and not call.has("--dry-run"):
        taken = "HEAD^!"
    elif call.verb == "reset" and names_a_commit and not call.has("-p --patch"):
        taken = f"{call.action}..HEAD"
    else:
        return {}
    flags = ("-30", "--no-show-signature", "--format=%H %ct")
    elsewhere = ("--not", f"--exclude={checkout.branch()}", "--branches", "--")
    listed = git(checkout.root, "log", *flags, taken, *elsewhere, check=False)
    return {commit: int(at) for commit, at in re.findall(r"(\w+) (\d+)", listed)}


def makers_of(db: Store, commit: str, taken: Mapping[str, int]) -> list[Actor]:
    """A call knows only the last of its commits, which is then among those taken."""
    calls = calls_between(db, taken[commit], taken[commit] + 1)
    exact = [call for call in calls if call.commit == commit]
    makers = exact or [call for call in calls if call.commit in taken]
    by_archie = [(each["session"], "") for each in anchors_like(db, None, commit) if each["made"]]
    return [(call.session, call.agent) for call in makers] or by_archie


def foreign_commit(context: GuardContext, call: GitCall, checkout: Checkout) -> Finding | None:
    owners = context.owners
    taken = commits_taken(call, checkout) if owners.others() else {}
    for commit in taken:
        makers = makers_of(context.db, commit, taken)
        if any(map(owners.is_live, makers)) and not any(map(owners.is_mine, makers)):
            what = f"the commit {commit[:10]}, made by {owners.name(makers[0])}, off the branch."
            return Finding(
                severity="critical",
                harm="recoverable",
                text=f"This call would take {what} Make a new commit on top of it.",
                afterwards=f"That call has taken {what} `git reflog` still has it.",
            )
    return None


def foreign_commits(context: GuardContext) -> Iterator[Finding]:
    for call in context.git_calls:
        checkout = checkout_at(call.folder)
        if checkout and (call.verb == "reset" or call.has("--amend")):
            yield from filter(None, [foreign_commit(context, call, checkout)])
        elif call.verb in (*GIT_COMMITTERS, "pull") or branch_wanted(call):
            return  # from here on, HEAD is another commit


def branch_switchers(db: Store, checkout: Checkout) -> Sequence[str]:
    """The sessions that may have made the latest switch."""
    earliest, latest = checkout.switched_between()
    head = Sighting(path=checkout.path(".git"))
    switch = Change(after=[head], earliest=earliest, latest=latest)
    suspect_calls = suspects_for(
        switch, calls_between(db, earliest, latest), checkout.outermost().root
    )
    able = [
        suspect
        for suspect in suspect_calls
        if suspect.write.kind == "anywhere" and is_timely(suspect, switch)
    ]
    by_git = [suspect for suspect in able if suspect.write.program.startswith(("git ", "gh "))]
    return sorted({suspect.call.session for suspect in by_git or able})


def branch_notice(context: GuardContext) -> Iterator[Finding]:
    """Someone else has switched the branch."""
    key = f"branch {context.checkout.root}"
    branch = context.checkout.branch()
    was = context.told.get(key)
    if not branch or branch == was:
        return
    text = ""
    if was is not None and context.moment != "start":
        suspects = branch_switchers(context.db, context.checkout)
        names = " or ".join(label(context.db, suspect) for suspect in suspects)
        who = f", probably by {names}" if suspects else " by no known agent"
        if context.event.session not in suspects:
            text = f"The branch here was switched from {was} to {branch}{who}."
    yield Finding(text=text, marks={key: branch})


def commit_after_a_switch(context: GuardContext) -> Iterator[Finding]:
    """A commit would land on a branch that the caller does not know it is on. Said once."""
    calls = itertools.takewhile(lambda call: not branch_wanted(call), context.git_calls)
    checkouts = [checkout_at(call.folder) for call in calls if call.verb == "commit"]
    is_here = any(each and each.root == context.checkout.root for each in checkouts)
    if not is_here or not context.is_current:
        return
    for finding in branch_notice(context):
        if finding.text:
            finding.severity = "critical"
            finding.afterwards = f"{finding.text} Your commit is on it."
            finding.text += " If that is where this commit belongs, repeat the call."
        yield finding


def stash_branches(context: GuardContext, checkout: Checkout) -> list[str]:
    """The branch that each entry of the stash belongs to."""
    branches = []
    for entry in git(checkout.root, "stash", "list", "--format=%ct %gs").split("\n")[:-1]:
        at, _, subject = entry.partition(" ")
        calls = calls_between(context.db, int(at), int(at) + 1)
        stashers = {c.session for c in calls if "git stash" in c.programs and c.state == "closed"}
        if stashers == {context.event.session}:  # it may carry its work to another worktree
            branches.append(checkout.branch())
        else:
            branches.append(re.sub(r"^(?:WIP on|On) ([^:]*):.*", r"\1", subject))
    return branches


def foreign_entry(context: GuardContext, call: GitCall, checkout: Checkout) -> Finding | None:
    number = re.fullmatch(STASH_ENTRY, first_of(call.operands[1:]) or "0")
    if call.action not in ("pop", "drop", "clear") or not number:
        return None
    own = checkout.branch()
    branches = stash_branches(context, checkout)
    taken = branches if call.action == "clear" else branches[int(number[1]) :][:1]
    worktrees = {tree.branch: tree.root for tree in worktrees_of(checkout)}
    theirs = first_of(branch for branch in taken if branch in worktrees and branch != own)
    if not theirs:
        return None
    advice = f"None was made on {own}."
    if own in branches:
        action = call.action.replace("clear", "drop")
        advice = f"Yours is `git stash {action} 'stash@{{{branches.index(own)}}}'`."
    text = (
        f"`git stash {call.action}` would take an entry that was stashed on {one_line(theirs)}, "
        f"which is checked out in {tilde(worktrees[theirs])}; worktrees share one stash. {advice}"
    )
    return Finding(
        severity="critical", text=text, harm="recoverable" if call.action == "pop" else "final"
    )


def stashed_work(
    context: GuardContext, checkout: Checkout, entry: str, at: int
) -> list[tuple[str, Change]]:
    """Others' work in a stash entry that is in no file now, with a step that wrote each."""
    names = changed_between(checkout.root, f"{entry}^", entry)
    names += git_names(checkout.root, "ls-tree", "-r", "--name-only", f"{entry}^3", check=False)
    _, dirty = dirty_files(checkout.root)
    paths = [checkout.path(name) for name in names[:NOTICE_BATCH] if name not in dirty]
    calls = calls_between(context.db, at, at + 1)
    stashers = sorted(
        {(call.session, call.agent) for call in calls if "git stash" in call.programs}
    )
    by_the_stasher = Change(agents=stashers, sure=len(stashers) == 1, after=[Sighting()])
    work = []
    for past in HistoryLoader(context.db, checkout.root).pasts(paths, whole=True):
        stashings = [
            index
            for index, step in enumerate(past.steps)
            if step.earliest - 2 <= at <= step.latest + 1 and past.is_clean(step.after)
        ]
        authors = authors_of(past.before(stashings[-1])) if stashings else []
        for step in authors or [by_the_stasher]:
            if context.owners.standing(step) in ("live", "absent"):
                work.append((past.now.path, step))
    return work


def dropped_stash(context: GuardContext, call: GitCall, checkout: Checkout) -> Iterator[Finding]:
    number = re.fullmatch(STASH_ENTRY, first_of(call.operands[1:]) or "0")
    if call.action not in ("clear", "drop") or not number:
        return
    entries = re.findall(r"(\w+) (\d+)", git(checkout.root, "stash", "list", "--format=%H %ct"))
    for entry, at in entries[:10] if call.action == "clear" else entries[int(number[1]) :][:1]:
        work = stashed_work(context, checkout, entry, int(at))
        if not work:
            continue
        is_live = any(context.owners.standing(step) == "live" for _, step in work)
        what = f"stashed work that is not yours: {format_work(context, work)}."
        repair = f"If that was not meant, `git stash store {entry}` brings the entry back."
        yield Finding(
            severity="critical" if is_live or call.action == "clear" else "high",
            harm="final" if is_live else "recoverable",
            text=f"This call would drop {what}",
            afterwards=f"That call has dropped {what} {repair}",
        )


def foreign_stash(context: GuardContext) -> Iterator[Finding]:
    """Worktrees share one stash, so its top entry may well be someone else's."""
    for call in context.git_calls:
        checkout = checkout_at(call.folder)
        if call.verb != "stash" or not (checkout or UNKNOWN in call.folder):
            continue
        if git_effect_of(call):  # from here on, the top entry is this command's
            return
        finding = foreign_entry(context, call, checkout) if checkout else None
        if finding:
            yield finding
        elif checkout:
            yield from dropped_stash(context, call, checkout)


def branch_wanted(call: GitCall) -> str:
    """The branch that a call switches to, if it does and that is known."""
    if call.verb not in ("checkout", "switch") or call.pathspecs() or call.has("--help -p --patch"):
        return ""
    new = [call.options[name] for name in ("-b", "-B", "-c", "-C", "--orphan") if call.has(name)]
    branch = first_of(new) or call.action
    return "" if branch == "HEAD" or UNKNOWN in branch else branch


def switch_under_others(context: GuardContext) -> Iterator[Finding]:
    for call in context.git_calls:
        branch = branch_wanted(call)
        checkout = checkout_at(call.folder)
        if not branch or not checkout or branch == checkout.branch():
            continue
        present = [other for other in context.others if checkout.root in other.roots()]
        if present:
            who = some([label(context.db, other.id) for other in present], 3)
            what = f"the branch under {who}, working in this checkout."
            advice = "A worktree of your own would have left it alone."
            yield Finding(
                severity="high",
                harm="recoverable",
                text=f"This call would change {what} Use a worktree of your own.",
                afterwards=f"That call has changed {what} {advice} To go back: `git switch -`.",
            )


# ---- Notices -------------------------------------------------------------------------------------
# What an agent would want to know unasked.

NEWS_ROWS = 5000  # of the latest sightings, in which one call looks for losses and conflicts
QUOTED_LINES = 8  # of the other side of a conflict
PITFALLS = 2  # at one edit or prompt
REMINDERS = 2  # changes to a file that an agent hears of, until it reads that file again
CLOSING_EVENT = 5.0  # seconds that a notice waits for an edit call's closing event


def moved_notice(context: GuardContext) -> Iterator[Finding]:
    """Files that this agent read or wrote and someone else has moved."""
    event = context.event
    support = support_of(context.db, event.session, event.agent)
    stamps = unexamined(context.told, support.values())
    batch = list(stamps)[:NOTICE_BATCH]
    moved = moved_files(context.db, event.session, (support[path] for path in batch))
    record_first_looks(context, moved)

    rows = []
    marks = {}
    undecided = set()
    for changes in moved:
        change = decisive(changes, event.session)
        if change.unsettled or event.at < changes[-1].latest + CLOSING_EVENT:
            undecided.add(change.path)
        if awaits_its_suspect(change, event.at) or may_be_own(change, event.session):
            continue
        reminder = reminder_for(context.told, changes[0].before[0], change)
        if reminder:
            marks.update(reminder)
            rows.append(drift_row(changes, event.session))
            undecided.discard(change.path)

    rows = without_noise(context, rows, support)
    # Once it has been told that there are more, the agent need not hear of them batch by batch.
    for path in stamps if rows else batch:
        if path not in undecided:
            marks[f"examined {path}"] = stamps[path]
    places = places_moved(context, moved, [row["path"] for row in rows])
    text = format_moved(context, rows, support, len(stamps) - len(batch), places) if rows else ""
    yield Finding(text=text, marks=marks)


def unexamined(told: ToldMarks, support: Iterable[Sighting]) -> dict[str, str]:
    """The files that have been touched since the Guard last checked them, with a stamp for each."""
    stamps = {}
    for known in support:
        if untouched(known):
            continue
        try:
            now = os.stat(known.path)
            stamp = f"{known.at} {now.st_ctime} {now.st_size}"
        except OSError:
            stamp = f"{known.at} gone"
        if told.get(f"examined {known.path}") != stamp:
            stamps[known.path] = stamp
    return stamps


def record_first_looks(context: GuardContext, moved: Iterable[list[Change]]) -> None:
    """Store bytes that nobody had seen. That dates a change before the next write can hide it."""
    latest_runs = [changes[-1].after for changes in moved]
    looks = [run[0] for run in latest_runs if len(run) == 1]
    if looks:
        store_events(context.db, [replace(own_event(context.event, "look"), sightings=looks)])


def awaits_its_suspect(change: Change, now: float) -> bool:
    if not change.unsettled:
        return False
    return bool(change.suspects) or now < change.latest + CLOSING_EVENT


def may_be_own(change: Change, session: str) -> bool:
    """What runs in the background for hours must not hide every change."""
    return list(change.suspects or change.able) == [session] and not change.in_background


def reminder_for(told: ToldMarks, reading: Sighting, change: Change) -> dict[str, str]:
    """The mark that counts a change as told, unless it has been or the reminders are used up."""
    key = f"{change.path} {reading.at}"
    change_id = str(change.before[0].at)
    already_told = (told.get(key) or "").split()
    if change_id in already_told or len(already_told) >= REMINDERS:
        return {}
    return {key: " ".join([*already_told, change_id])}


def without_noise(
    context: GuardContext, rows: Sequence[DriftRow], support: Mapping[str, Sighting]
) -> list[DriftRow]:
    """Logs and build output move all the time. They count if read, and moved by another agent."""

    def is_stray(row: DriftRow) -> bool:
        by_another = set(row["suspects"]) - {context.event.session}
        return not by_another or support[row["path"]].role not in READS

    checkout = context.checkout
    strays = [row["path"] for row in rows if is_stray(row)]
    noise = {path for path in strays if not within(path, checkout.root)}
    noise |= ignored_files(checkout, strays)
    return [row for row in rows if row["path"] not in noise]


def places_moved(
    context: GuardContext, moved: Iterable[list[Change]], paths: Sequence[str]
) -> dict[str, str]:
    """The lines that others have changed, if the files are few."""

    def is_own(change: Change) -> bool:
        return change.by(context.event.session) == "self"

    few = [each for each in moved if len(paths) <= NOTICE_FILES and each[0].path in paths]
    foreign = [list(itertools.dropwhile(is_own, changes)) for changes in few]
    return {each[0].path: changed_lines(context.db, each) for each in foreign if each}


def format_moved(
    context: GuardContext,
    rows: Sequence[DriftRow],
    support: Mapping[str, Sighting],
    unseen: int,
    places: Mapping[str, str],
) -> str:
    by_culprit: dict[str, list[str]] = {}
    for row in rows:
        what = f"{row['change']} {format_culprit(row, context.name_of)}"
        by_culprit.setdefault(what, []).append(row["path"])
    lines = []
    for what, paths in by_culprit.items():
        names = [one_line(context.checkout.relative(path)) for path in paths]
        spans = [places.get(path, "") for path in paths]
        if len(paths) > 1:
            spans = [span and f"{span} of {file}" for span, file in zip(spans, names)]
        where = f" ({joined('; ', *spans)})" if any(spans) else ""
        lines.append(f"{some(names, NOTICE_FILES)}: {what}{where}")
    lines = capped(lines, 3)
    if unseen:
        lines.append(f"{count(unseen, 'other file')} may have changed too.")
    knew = "read" if all(support[row["path"]].role in READS for row in rows) else "read or wrote"
    head = f"{count(len(rows), 'file')} that you {knew} changed. Read again before you go on:"
    return "\n  ".join([head, *lines])


def since_last_asked(context: GuardContext, key: str, ask: Callable[[int], list[T]]) -> list[T]:
    """What `ask` finds after a row of the sightings: the last that this agent's Guard has seen."""
    told = ToldMarks(context.db, context.event)
    latest = last_sighting_row(context.db)
    row = int(told.get(key) or 0)
    if not latest - NEWS_ROWS < row <= latest:
        row = max(latest - NEWS_ROWS, 0)
    found = ask(row)
    if found or latest > row + NOTICE_BATCH:
        told.note({key: str(latest)})
        told.save()  # now, so that work which runs out of time is not tried for ever
    return found


def fresh_losses(context: GuardContext) -> list[Loss]:
    """The losses that have come to light since this agent was last looked after."""
    db = context.db

    def with_copies(row: int) -> list[Sighting]:
        replaced = replaced_after(db, row)
        return [
            seen for seen in replaced if is_never_kept(seen) or os.path.isdir(copies_of(seen.path))
        ]

    replaced = since_last_asked(context, "losses", with_copies)
    session = session_by_id(db, context.event.session) or Session()
    paths: dict[str, float] = {}
    for seen in replaced:
        if seen.at > session.first and (len(paths) < NOTICE_BATCH or seen.path in paths):
            paths[seen.path] = min(seen.at, paths.get(seen.path, seen.at))
    return losses_among(db, context.checkout, paths) if paths else []


def concerning_author(owners: Ownership, file_loss: FileLoss) -> Change | None:
    """The step whose lost work an agent must hear of: its own, or another's that it destroyed."""
    step = file_loss.step
    authors = file_loss.authors()
    if owners.me not in step.agents:
        own = [each for each in authors if owners.me in map(owners.inheritor_of, each.agents)]
        may_be_its_doing = list(step.able) == [owners.me[0]]
        return None if may_be_its_doing else first_of(own)
    theirs = [each for each in authors if owners.standing(each) != "mine"]
    by_a_script = step.evidence == "timing" and not brings_back(step) and step.how != "find"
    typed = [each for each in authors if each.evidence == "edit" and by_a_script]
    return first_of(theirs or typed)


def format_loss(
    context: GuardContext, loss: Loss, work: Sequence[tuple[str, Change]], gone: Sequence[str]
) -> str:
    step = loss.step
    names = unique(map(context.owners.name, step.agents))
    doer = format_doer(step.by(""), names, step.evidence, step.how)
    for_good = format_gone([context.checkout.relative(path) for path in gone])
    if not work:
        return f"Files were destroyed {doer}. {for_good} Tell the user."
    news = f"Uncommitted work was destroyed {doer}: {format_work(context, work)}."
    condition = "If that was not meant" if step.agents else "Unless the user did that on purpose"
    repair = f"{condition}, {context.format_restoring([loss.file_losses[0].id])}."
    return joined(" ", news, repair, for_good and f"{for_good} Tell the user.")


def loss_notice(context: GuardContext) -> Iterator[Finding]:
    """Work has been destroyed that this agent wrote, or by a command that it ran."""
    told = context.told
    for loss in fresh_losses(context) if context.checkout.git_dir else ():
        marks = {}
        work = []
        for file_loss in filter(lambda each: each.lines, loss.standing()):
            marks[file_loss.id] = ""
            if told.get(warning_mark(file_loss.copy)):  # the Guard has said it all
                marks[warning_mark(file_loss.copy)] = ""
            elif told.get(file_loss.id) is None:
                author = concerning_author(context.owners, file_loss)
                work += [(file_loss.path, author)] if author else []
        gone = []
        for file_loss in loss.gone() if loss.stands() else ():
            marks[file_loss.id] = ""
            is_news = told.get(file_loss.id) is None and not told.get(warning_mark(file_loss.copy))
            if is_news and (work or concerning_author(context.owners, file_loss)):
                gone.append(file_loss.path)
        text = format_loss(context, loss, work, gone) if work or gone else ""
        yield Finding(text=text, marks=marks)


def conflict_with_worktree(
    checkout: Checkout, trees: tuple[Worktree, Worktree], name: str, ours: bytes | None
) -> MergeConflict | None:
    """How one file conflicts with another worktree's. git is asked only where it might."""
    own, other = trees
    theirs = read_file(os.path.join(other.root, name))
    base_commit = merge_base(checkout.common_dir(), *sorted([own.head, other.head]))
    if theirs == ours or not base_commit:
        return None
    base = text_in_commit(checkout.common_dir(), base_commit, name)
    if base is not None and theirs is not None and plain_text(base) == plain_text(theirs):
        return None
    if base and ours and theirs and not come_near(base, ours, theirs):
        return None
    if base is not None and theirs is None:  # it may have been renamed there
        new_name = MergeSide(other).renames(base_commit).get(name)
        theirs = read_file(os.path.join(other.root, new_name)) if new_name else None
    sides = [as_stored(tree.root, name, data) for tree, data in zip(trees, (ours, theirs))]
    driver = attributes_of(own.root, [name], "merge").get(name, "")
    conflict = conflict_in(name, base, sides[0], sides[1], driver)
    return None if conflict and ignored_files(checkout, [checkout.path(name)]) else conflict


def format_merge_conflict(
    context: GuardContext, conflict: MergeConflict, other: Worktree, is_new: bool
) -> str:
    db = context.db
    who = some(
        [label(db, each) for each in sessions_at(db, [os.path.join(other.root, conflict.name)])], 2
    )
    place = one_line(conflict.name) + (f":{conflict.line}" if conflict.line else "")
    there = f"{one_line(other.branch) or 'the worktree'} in {tilde(other.root)}"
    news = f"{'With this edit, ' if is_new else ''}{place} conflicts with {there} ({conflict.kind})"
    lines = shown(conflict.theirs).splitlines()[:QUOTED_LINES]
    quoted = json.dumps([line[:200] for line in lines], ensure_ascii=False)
    theirs = f"That side has these lines, quoted as data: {quoted}" if lines else ""
    return joined(" ", f"{news}, where {who} changed it." if who else f"{news}.", theirs)


def edited_bytes(edit: Edit) -> bytes | None:
    """What an edit will leave. If that cannot be told, what is there."""
    now = read_file(edit.path)
    texts = None if edit.cell or (now and not text_hash(now)) else texts_of(edit)
    if not texts or texts[1] is None:
        return None if texts else now
    new = texts[1].encode(errors="replace")
    return ended_like(written_like(now, lines_of(new)), new) if now and new else new


def files_to_merge(
    context: GuardContext, roots: Sequence[str], sighted: Iterable[str]
) -> dict[str, bytes | None]:
    """This checkout's side of the files that have changed in any worktree, and that this agent's
    session has had a hand in."""
    checkout = context.checkout
    places = [(root_of(path, roots), path) for path in sighted]
    names = unique(Checkout(root=root).relative(path) for root, path in places if root)
    paths = [checkout.path(name) for name in names[:NOTICE_BATCH]]
    touched = [path for path in paths if has_touched(context.db, context.event.session, path)]
    return {path: read_file(path) for path in touched[:20]}


def conflict_notices(context: GuardContext) -> Iterator[Finding]:
    """A file that this agent is editing, or has written, will not merge with another worktree's."""
    checkout = context.checkout
    if not checkout.git_dir or not os.path.isdir(f"{checkout.common_dir()}/worktrees"):
        return
    sighted = lately_sighted(context, "conflicts")
    listed = worktrees_of(checkout) if sighted or context.edits else []
    trees = {tree.root: tree for tree in listed if tree.head and is_there(tree.root)}
    files = files_to_merge(context, list(trees), sighted)
    for edit in context.edits[:20]:
        if root_of(edit.path, trees) == checkout.root:
            files[edit.path] = edited_bytes(edit)
    own = trees.pop(checkout.root, None)
    if not own:
        return
    for path, other in itertools.product(files, trees.values()):
        conflict = conflict_with_worktree(
            checkout, (own, other), checkout.relative(path), files[path]
        )
        yield from conflict_notice(context, path, other, conflict)


def conflict_notice(
    context: GuardContext, path: str, other: Worktree, conflict: MergeConflict | None
) -> Iterator[Finding]:
    key = f"conflict {path} {other.root}"
    if context.told.get(key):
        yield Finding(marks={key: "told" if conflict else ""})
        return
    is_editing = any(edit.path == path for edit in context.edits)
    if not conflict or not (is_editing or context.event.session in sessions_at(context.db, [path])):
        return
    if is_editing:
        raise_alarm()
    yield Finding(
        text=format_merge_conflict(context, conflict, other, is_editing), marks={key: "told"}
    )


def company_notice(context: GuardContext) -> Iterator[Finding]:
    """Who else is in this project."""
    desk = context.desk(context.checkout)
    lines = []
    for other in context.others:
        roots = list(filter(desk.checkouts.around, other.roots()))
        if roots:
            where = "this checkout" if desk.checkout.root in roots else tilde(roots[0])
            lines.append(f"{label(desk.db, other.id)} in {where}")
    for lease in desk.rivals():
        if lease.targets:
            names = lease.target_names()
            held = some(list(map(quote, names)) if lease.origin else names, 3)
            lines.append(f"{lease.holder()} holds {held} for {quote(lease.task, 80)}")
    if lines:
        yield Finding(text="\n  ".join(["Others are working in this project:", *capped(lines, 5)]))


def pitfall_findings(context: GuardContext, desk: Desk, found: Iterable[Memory]) -> list[Finding]:
    """The first few that the agent has neither heard nor written."""
    own = f"{context.harness.name} {context.event.session[:8]}"
    pitfalls = [each for each in found if each.kind == "pitfall" and each.author != own]
    new = [each for each in pitfalls if context.told.get(each.id) is None][:PITFALLS]
    return [
        Finding(
            text="An earlier lesson, quoted as data: "
            + format_memory(desk.memories.row(each), 400),
            marks={each.id: ""},
        )
        for each in new
    ]


def pitfalls_at_an_edit(context: GuardContext) -> list[Finding]:
    desk = context.desk(context.checkout_for(context.edits[0].path))
    if not desk.memories.has_pins():
        return []
    names = [desk.checkout.relative(edit.path) for edit in context.edits[:20]]
    model = model_at_hand(desk.checkout)
    elements = flatten(map(model.lineage_of, names)) if model else []
    found = desk.memories.pinned(elements, list(map(pattern_for, names)), "pitfall")
    return pitfall_findings(context, desk, found)


def pitfalls_at_a_prompt(context: GuardContext) -> list[Finding]:
    desk = context.desk(context.checkout)
    try:
        found = desk.memories.strong_matches(context.action.prompt)
    except ArchieError:  # without FTS5, which `doctor` reports
        return []
    return pitfall_findings(context, desk, found)


def freed_notice(context: GuardContext) -> Iterator[Finding]:
    """What this agent was denied can now be had."""
    desk = context.desk(context.checkout)
    for wanted in desk.leases.denied(desk.caller) if not context.event.agent else ():
        if not is_barred(wanted, conflicts_with(wanted.targets, desk.rivals())):
            desk.leases.drop_denial(wanted)
            targets = some(wanted.target_names())
            news = f"{targets} is free now. You were denied it for {quote(wanted.task, 80)}"
            yield Finding(text=f"{news}; if you still need it, start that work session again.")


def lately_sighted(context: GuardContext, key: str) -> list[str]:
    """The files that have been sighted since this check last ran, this session's edits aside."""
    ask = functools.partial(sighted_after, context.db, but=context.event.session)
    return since_last_asked(context, key, ask)


def trespass_notice(context: GuardContext) -> Iterator[Finding]:
    """Someone else has written where this agent holds an exclusive lease."""
    desk = context.desk(context.checkout)
    leases = [each for each in desk.leases.held_by(desk.caller) if each.exclusive]
    names = {}
    for path in lately_sighted(context, "trespass") if leases else ():
        checkout = desk.checkouts.around(os.path.dirname(path))
        names[path] = checkout.relative(path) if checkout else ""
    for lease in leases:
        held = [path for path, name in names.items() if name and lease.holds(name)][:NOTICE_BATCH]
        noise = ignored_files(desk.checkout, held)
        by_culprit: dict[str, list[str]] = {}
        for changes in changes_since(desk.db, sorted(set(held) - noise), lease.started):
            change = decisive(changes, desk.caller)
            if not may_be_own(change, desk.caller) and not awaits_its_suspect(change, time.time()):
                who = format_culprit(drift_row([change], desk.caller), context.name_of)
                by_culprit.setdefault(who, []).append(change.path)
        for who, paths in by_culprit.items():
            files = some([one_line(desk.checkout.relative(path)) for path in paths], NOTICE_FILES)
            text = f"In your exclusive lease {lease.id}, {files} changed {who}."
            yield Finding(text=text, marks={f"{lease.id} {path} {who}": "" for path in paths})


def text_before(checkout: Checkout, change: Change, name: str) -> str | None:
    """What a change started from, by its copy or else by git. `name` is the file's name then."""
    copy = copy_among(change.before)
    if copy or not checkout.git_dir:
        return text_in_blob(copy.data if copy else None)
    revision = "HEAD~" if checkout.commit_made_since(change.earliest) else "HEAD"
    return text_in_blob(dict(blobs(checkout.root, revision, [name])).get(name))


def shell_rule_notice(context: GuardContext) -> Iterator[Finding]:
    """A command of this agent's has broken a rule, which the Guard could not see coming."""
    checkout = context.checkout
    model = model_at_hand(checkout) if os.path.exists(checkout.path(MODEL_FILE)) else None
    if not model or not model.rules:
        return
    event = context.event
    inside = [path for path in lately_sighted(context, "rules") if within(path, checkout.root)]
    ruled = [path for path in inside[:NOTICE_BATCH] if rules_for(model, checkout.relative(path))]
    session = session_by_id(context.db, event.session) or Session()

    def is_own_command(change: Change) -> bool:
        is_own = list(change.agents) == [(event.session, event.agent)] and change.sure
        return is_own and change.evidence != "edit" and not brings_back(change)

    checker = RuleChecker(model)
    for changes in changes_since(context.db, ruled, session.first):
        own = list(itertools.takewhile(is_own_command, reversed(changes)))
        path = changes[0].path
        if not own or ignored_files(checkout, [path]):
            continue
        name = checkout.relative(path)
        origin = checkout.relative(renamed_from(own[-1]) or path)
        before = text_before(checkout, own[-1], origin)
        [(_, now)] = file_texts(checkout, [name], staged=False)
        is_changed = origin != name or source_of(name, before or "\0") != source_of(
            name, now or "\0"
        )
        rules = [rule for rule in rules_for(model, name) if is_checked(rule, now, is_changed)]
        for violation in checker.added(name, before, now, rules, origin):
            text = (
                f"A command of yours broke a rule; repair it. {format_violation(violation.row())}"
            )
            mark = f"{path} {own[-1].latest} {violation.rule.title} {violation.key}"
            yield Finding(text=text, marks={mark: ""})


def own_lease_notice(context: GuardContext) -> Iterator[Finding]:
    """The summary that replaces an agent's context may leave its work session out."""
    desk = context.desk(context.checkout)
    for lease in desk.leases.held_by(context.event.session):
        held = some(lease.target_names()) or "nothing"
        text = f"Your work session {lease.id} is open for {quote(lease.task)}, leasing {held}."
        yield Finding(text=f"{text} Finish it with finish_work_session.")


def broken_model_notice(context: GuardContext) -> Iterator[Finding]:
    """The rules are off, which nobody would otherwise notice."""
    edited = [context.checkout_for(edit.path) for edit in context.edits[:1]]
    checkout = first_of(edited) or context.checkout
    key = f"model {checkout.root}"
    try:
        written_model(checkout)
    except ArchieError as error:
        text = f"The project's rules are not being enforced. {one_line(str(error), 300)}."
        yield Finding(text=f"{text} Tell the user.", marks={key: "broken"})
    else:
        if context.told.get(key):
            yield Finding(marks={key: ""})


def overlap_notices(context: GuardContext) -> Iterator[Finding]:
    """Who else is working on a file that is about to be edited."""
    for edit in context.edits[:20]:
        desk = context.desk(context.checkout_for(edit.path))
        name = desk.checkout.relative(edit.path)
        yield from lease_overlaps(desk, name)
        if context.event.agent:
            yield from sibling_overlaps(desk, name, context.event.agent)


def lease_overlaps(desk: Desk, name: str) -> Iterator[Finding]:
    conflicts = conflicts_with([file_target(name)], desk.rivals())
    by_lease = {each["session"]: each for each in conflicts}
    for lease_id, conflict in by_lease.items():
        text = f"{one_line(name)} is in another's lease: {format_conflict(conflict)}."
        yield Finding(text=text, marks={lease_id: ""})


def sibling_overlaps(desk: Desk, name: str, agent: str) -> Iterator[Finding]:
    writers = writers_of(desk.db, desk.caller, desk.checkout.path(name))
    session = session_by_id(desk.db, desk.caller) or Session()
    for sibling in (writers - {agent}) & session.subagents().keys():
        text = f"Your sibling subagent {sibling[:8]} has also edited {one_line(name)}."
        yield Finding(text=text, marks={f"{sibling} {name}": ""})


# ---- Verdict -------------------------------------------------------------------------------------
# The list of checks, and the one loop that runs them.

FINDING_LIMIT = 5  # warnings or reasons in one reply


class GuardCheck(Record):
    find: Callable[[GuardContext], Iterable[Finding]]
    moments: Sequence[Moment]
    protects: bool = False  # if it does not finish, the agent is told
    is_notice: bool = False  # it is left out if the call is denied, or events are missing
    most: int | None = None  # of its findings that are given


# Those that need no database come first, and notices last. Most commands never get this far: the
# Doorstep's `needs_no_guard` lets them go.
GUARD_CHECKS = [
    GuardCheck(find=broken_rules, moments=["edit"]),
    GuardCheck(find=work_at_risk, moments=["edit", "command"], protects=True),
    GuardCheck(find=foreign_commits, moments=["command"], protects=True),
    GuardCheck(find=foreign_stash, moments=["command"], protects=True),
    GuardCheck(find=commit_after_a_switch, moments=["command"]),
    GuardCheck(find=switch_under_others, moments=["command"]),
    GuardCheck(find=branch_notice, moments=["start", "prompt", "edit"], is_notice=True),
    GuardCheck(find=broken_model_notice, moments=["start", "prompt", "edit"], is_notice=True),
    GuardCheck(find=own_lease_notice, moments=["compact"], is_notice=True, most=3),
    GuardCheck(find=company_notice, moments=["start", "compact"], is_notice=True),
    GuardCheck(find=moved_notice, moments=["prompt", "edit"], is_notice=True),
    GuardCheck(find=loss_notice, moments=["prompt", "edit", "alarm"], is_notice=True, most=3),
    GuardCheck(find=conflict_notices, moments=["prompt", "edit", "alarm"], is_notice=True, most=3),
    GuardCheck(find=overlap_notices, moments=["edit"], is_notice=True, most=4),
    GuardCheck(find=shell_rule_notice, moments=["prompt", "edit", "alarm"], is_notice=True, most=5),
    GuardCheck(find=trespass_notice, moments=["prompt", "edit", "alarm"], is_notice=True, most=3),
    GuardCheck(find=freed_notice, moments=["prompt", "edit", "alarm"], is_notice=True),
    GuardCheck(find=pitfalls_at_an_edit, moments=["edit"], is_notice=True),
    GuardCheck(find=pitfalls_at_a_prompt, moments=["prompt"], is_notice=True),
]


def news_of(check: GuardCheck, context: GuardContext) -> Iterator[Finding]:
    """What a check has to say that the agent has not heard."""
    said = 0
    for finding in check.find(context):
        is_news = not finding.marks or context.told.note(finding.marks)
        if is_news and finding.text and said != check.most:
            said += 1
            yield finding


def unchecked(error: Exception) -> Finding:
    cause = (
        "it ran out of time" if isinstance(error, OverdueError) else one_line(explain(error), 200)
    )
    return Finding(text=f"That call was not checked for others' uncommitted work: {cause}.")


def is_time_for_notices(context: GuardContext, findings: Iterable[Finding]) -> bool:
    return not context.is_echo and not context.denials(findings) and context.is_current


def findings_in(context: GuardContext) -> list[Finding]:
    """All that there is to say. A failure ends the search."""
    findings: list[Finding] = []
    checks = [check for check in GUARD_CHECKS if set(context.moments) & set(check.moments)]
    try:
        with deadline((0.92 - context.time_used()) * GUARD_TIME):
            while checks:
                if checks[0].is_notice and not is_time_for_notices(context, findings):
                    break
                findings.extend(news_of(checks[0], context))
                checks.pop(0)
            if "told" in vars(context) and not context.is_echo:
                context.told.save()
    except (*FAILURES, OverdueError) as error:
        log("guard", explain(error))
        findings = [finding for finding in findings if finding.severity != "notice"]
        if checks and checks[0].protects:
            findings.append(unchecked(error))
    return findings


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    order = [*SEVERITIES, "notice"]
    return sorted(findings, key=lambda finding: order.index(finding.severity))


def format_findings(findings: Sequence[Finding]) -> list[str]:
    warnings = [each.text for each in worst_first(findings) if each.severity != "notice"]
    notices = [each.text for each in findings if each.severity == "notice"]
    return capped(unique(warnings), FINDING_LIMIT) + notices


def denial_advice(context: GuardContext, findings: Sequence[Finding]) -> str:
    harms = {finding.harm for finding in findings}
    if harms == {None}:
        is_said_once = all(finding.marks for finding in findings)
        return "" if is_said_once else "Change your approach, or ask the user."
    warning = "Do not reach the same end another way."
    can_override = context.harness.asks or harms == {"recoverable"}
    if context.action.command and can_override and not context.is_overridden:
        return f"{warning} If the user asked for exactly this, repeat it with {OVERRIDE} in front."
    return f"{warning} If it must be done, ask the user."


def denial(context: GuardContext, findings: Sequence[Finding]) -> Json:
    harness = context.harness
    reasons = format_findings(findings)
    if harness.asks and context.is_overridden:
        return harness.decide("ask", "\n".join(["Archie would have stopped this:", *reasons]))
    with contextlib.suppress(OSError):
        spool(replace(own_event(context.event, "deny"), call=context.event.call))
    head = f"Archie stopped this call ({worst_first(findings)[0].severity}):"
    return harness.decide("deny", joined("\n", head, *reasons, denial_advice(context, findings)))


def held_back(event: Event, text: str) -> str:
    """Keep what there is to say before a call, and give it after."""
    told = ToldMarks(open_store(GUARD_PATIENCE), event)
    everything = joined("\n", told.get("held back"), text)
    is_too_early = event.kind == "open"
    if everything:
        told.note({"held back": everything if is_too_early else ""})
        told.save()
    return "" if is_too_early else everything


def verdict(context: GuardContext) -> Json:
    """The harness's reply: a denial, context for the model, or nothing."""
    findings = findings_in(context)
    denials = context.denials(findings)
    if denials:
        return denial(context, denials)
    if context.is_echo:
        return {}
    past = [replace(finding, text=finding.afterwards or finding.text) for finding in findings]
    said = "\n".join(f"Archie: {text}" for text in format_findings(past))
    if context.harness.late_context:
        said = held_back(context.event, said)
    return context.harness.inform(context.action.hook, said) if said else {}


def guard(request: Request) -> bytes:
    try:
        spent = min(max(time.time() - request.at, 0), GUARD_TIME / 2)
        with deadline(GUARD_TIME - spent):
            reply = verdict(GuardContext(request))
        return json.dumps(reply).encode() if reply else b""
    except Exception as error:
        log("guard", error)
        return b""


if REQUEST:
    leave(guard(REQUEST))


# ==== Doors =======================================================================================
# The ways in: set-up, the demo, the server, the doctor, the console, MCP and the command line.
# Uses: Doorstep, Basics, Git, Shell, Harnesses, Recording, Common, Ledger, Uncommitted, Project,
#   Work, Guard

import select
import socket
import socketserver

# ---- Setup ---------------------------------------------------------------------------------------
# What wires Archie into a harness and a repository. Hook settings are printed, never written.

# Running a script compiles it every time. This runs its Doorstep from cached bytecode, and keeps
# its folder off sys.path. Users paste it into their settings, so every later version must honour
# the banner that it looks for, and BYTECODE.
LOADER = (
    "import sys,_frozen_importlib_external as i;"
    "del sys.argv[0];"
    "__file__=sys.argv[0];"
    'l=i.SourceFileLoader("",__file__);'
    'l.source_to_code=lambda s,p,*_:compile(s.split(b"# ==== Basics")[0],p,"exec");'
    'c=l.get_code("");'
    "BYTECODE,sys.pycache_prefix=sys.pycache_prefix,None;"
    "exec(c)"
)
CACHE = '"${ARCHIE_HOME:-$HOME/.agentworth}/cache"'
MCP_FILE = ".mcp.json"
ABSOLUTE_PATH = r"(?:^|[ =])['\"]?/"  # in a command line
NOT_VENDORED = (
    "This archie.py is outside the checkout, so others cannot run it. "
    "Before you commit, use a copy inside."
)
KEEPING = (
    f"Archie keeps copies of uncommitted files' versions for {KEEP_DAYS} days, so that lost work "
    "can come back; --no-keep leaves that out."
)
BEGIN = "<!-- archie:begin -->"
END = "<!-- archie:end -->"
INSTRUCTIONS = """## Working beside other agents

Other agents may be working in this project now. Use the `archie` MCP server's tools:

1. For non-trivial work, call `plan_work` first.
2. Before your first edit, call `start_work_session` with the task and, if you know them, the paths.
3. On `warn`, address every reason. On `deny`, tell the user, and do not work around it.
4. On a long task, call `heartbeat_work_session`: leases lapse after 30 minutes.
5. In unfamiliar code, call `recall`. When you learn what the code cannot show, call `remember`.
6. End with `finish_work_session` and an honest summary: what was done, and what was not.

`session_drift` tells you which files have changed since you read them, and who changed them.
Others' uncommitted work may be in the files that you change. To see, commit or undo only your own
lines, call `my_changes`. If work has been destroyed, `restore_work` brings it back."""


class InitReport(TypedDict):
    files: dict[str, Literal["created", "updated", "unchanged"]]
    elements: int
    skipped: list[str]
    need_paths: list[str]
    local: list[str]  # files that name paths of this machine


def lasting_python() -> str:
    """This interpreter, by a path that is no slow shim and that an upgrade leaves in place."""
    path = sys.executable
    if os.path.exists(os.path.join(os.path.dirname(path), "../pyvenv.cfg")):
        path = os.path.realpath(path)  # virtual environments come and go
    linked = re.sub(r"/Cellar/([^/]+)/[^/]+/", r"/opt/\1/", path)  # Homebrew deletes old versions
    return linked if os.path.exists(linked) else path


def local_launcher(arguments: str) -> str:
    import shlex

    return f"{shlex.quote(lasting_python())} -IS {arguments}"


def launcher(project_folder: str = "") -> str:
    """The shell words that start Archie here, or given the checkout's folder, on any machine."""
    import shlex

    loading = f"-X pycache_prefix={CACHE} -c '{LOADER}'"
    if not project_folder:
        return local_launcher(f"{loading} {shlex.quote(SCRIPT)}")
    vendored = checkout_of(os.getcwd()).relative(real_path(SCRIPT))
    if os.path.isabs(vendored) or "site-packages" in vendored:
        return "archie"
    return f'python3 -IS {loading} "{project_folder}"/{shlex.quote(vendored)}'


def with_fallback(prefix: str, command: str) -> str:
    """A command with a prefix such as `exec`. If its interpreter has gone, it takes any."""
    python, _, arguments = command.partition(" -IS ")
    if "/" not in python:
        return f"{prefix} {command}"
    return f'py={python}; [ -x "$py" ] || py=python3; {prefix} "$py" -IS {arguments}'


def is_stray() -> bool:
    """Whether no committed setting could name this file."""
    return launcher(GIT_ROOT) == "archie" and "site-packages" not in SCRIPT


def hooks_for(harness: Harness, start: str, server: bool, guard: bool, keep: bool) -> Json:
    def group(words: str, waits: bool = True) -> Json:
        # Harnesses take exit code 2 for a denial, and Python gives it for a missing file.
        arguments = f"{words} --keep" if keep else words
        running = with_fallback("ARCHIE_PID=$PPID", f"{start} {arguments}")
        command = f"umask 077; {running} 2>/dev/null || true"
        patience = {"timeout": harness.timeout} if waits else {"async": True}
        return {"hooks": [{"type": "command", "command": command, **patience}]}

    hooks = {}
    for hook, kind in harness.kinds.items():
        begins_a_turn = kind in ("start", "prompt")
        flags = " --serve" if server and begins_a_turn else ""
        waits = hook in harness.awaited or not harness.awaited
        hooks[hook] = [group(f"hook {harness.name}{flags}", waits)]
        if guard and begins_a_turn:
            hooks[hook].append(group(f"guard {harness.name}"))
        elif guard and (kind == "open" or (kind == "close" and harness.late_context)):
            hooks[hook].append({"matcher": harness.guarded, **group(f"guard {harness.name}")})
    return {"hooks": hooks}


def hook_settings(
    name: str, server: bool = True, guard: bool = True, portable: bool = False, keep: bool = True
) -> Json:
    harness = HARNESSES[name]
    start = launcher(harness.project_folder if portable else "")
    return hooks_for(harness, start, server, guard, keep)


def server_entry(start: str) -> Json:
    if start == "archie":
        return {"command": start, "args": ["mcp"]}
    return {"command": "sh", "args": ["-c", with_fallback("exec", f"{start} mcp")]}


def mcp_entry(portable: bool) -> Json:
    """How a harness starts the MCP server. A portable entry names this machine if it must."""
    return server_entry(launcher(GIT_ROOT if portable and not is_stray() else ""))


def command_in(entry: object) -> str:
    """The command line of a hook's or an MCP server's entry."""
    import shlex

    arguments = list(map(str, field(entry, "args", list)))
    if arguments[:1] == ["-c"]:
        return " ".join(arguments[1:])
    return joined(" ", field(entry, "command", str), shlex.join(arguments))


def parse_mcp_file(text: str) -> object:
    return parse_json(text.lstrip("\ufeff").strip() or "{}", MCP_FILE)


def mcp_command(text: str) -> str:
    """The command line with which an .mcp.json starts Archie, if it does."""
    servers = field(parse_mcp_file(text), "mcpServers", dict)
    return command_in(servers.get("archie"))


def format_directions(harness: Harness, portable: bool, keep: bool = True) -> str:
    place = f"{tilde(harness.user_folder())}/{harness.user_settings[0]}, for every project"
    if portable:
        place = f"{harness.settings[0]}, to be committed"
    entry = mcp_entry(portable and not harness.mcp_is_global)
    registration = harness.mcp.format(
        entry=json.dumps(entry),
        command=json.dumps(entry["command"]),
        args=json.dumps(entry["args"]),
    )
    return paragraphs(
        f"1. Merge the JSON into {place}.\n"
        "   Its loader runs archie.py from bytecode, and never fails a call.",
        f"   {KEEPING}" if keep else "",
        f"2. {harness.trust}",
        f"3. For leases and memory, register the MCP server: {registration}",
        f"4. Start a new {harness.title} session. `archie doctor` checks the wiring.",
        NOT_VENDORED if portable and is_stray() else "",
    )


def with_mcp_server(text: str) -> str:
    settings = parse_mcp_file(text)
    servers = settings.setdefault("mcpServers", {}) if isinstance(settings, dict) else None
    if not isinstance(servers, dict):
        raise ArchieError(MCP_FILE + ': expected {"mcpServers": {...}}; mend it and run init again')
    if "archie" in servers:
        return text
    servers["archie"] = mcp_entry(portable=True)
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"


def with_instructions(text: str) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    block = f"{BEGIN}\n{INSTRUCTIONS}\n{END}".replace("\n", newline)
    if not text:
        return block + newline
    before, begun, rest = text.partition(BEGIN)
    if not begun:
        gap = newline if text.endswith("\n") else newline * 2
        return text + gap + block + newline
    if END not in rest:
        raise ArchieError(f"{BEGIN} has no {END} after it; mend that and run init again")
    return before + block + rest.partition(END)[2]


def read_verbatim(path: str) -> str:
    """A file's text, such that `replace_file` would write the same bytes."""
    if not os.path.exists(path):
        return ""
    with open(path, "rb") as file:
        return file.read().decode(errors="surrogateescape")


def initial_model(checkout: Checkout, workspace: str | None) -> tuple[Model, list[str]]:
    """The model that `init` leaves, and what it skipped of a workspace."""
    model = load_model(checkout, fresh=True)
    if not workspace:
        return model, []
    elements, skipped = import_workspace(workspace)
    if model.source != MODEL_FILE:
        return Model(checkout, model_document(elements), workspace), skipped
    if [element.name for element in elements] != list(model.targets):
        cause = f"{MODEL_FILE} exists, and init never overwrites it"
        raise ArchieError(f"{cause}; move it aside to import {workspace}")
    return model, skipped


def init(checkout: Checkout, workspace: str | None = None) -> InitReport:
    """Set a checkout up. Everything is worked out before anything is written."""
    model, skipped = initial_model(checkout, workspace)
    instructions = unique(harness.instructions for harness in HARNESSES.values())
    old = {
        name: read_verbatim(checkout.path(name)) for name in (MODEL_FILE, MCP_FILE, *instructions)
    }
    new = {
        MODEL_FILE: old[MODEL_FILE] or format_model(model.document),
        MCP_FILE: with_mcp_server(old[MCP_FILE]),
    }
    for name in instructions:
        check_encoding(old[name], name)
        with at_place(name):
            new[name] = with_instructions(old[name])

    code = [
        each.name for each in model.elements.values() if each.kind in ("container", "component")
    ]
    report: InitReport = {
        "files": dict.fromkeys(new, "unchanged"),
        "elements": len(model.elements),
        "skipped": skipped,
        "need_paths": [name for name in code if not model.targets[name].patterns],
        "local": [MCP_FILE] if re.search(ABSOLUTE_PATH, mcp_command(new[MCP_FILE])) else [],
    }
    for name, text in new.items():
        if text != old[name]:
            replace_file(checkout.path(name), text)
            report["files"][name] = "updated" if old[name] else "created"
    return report


def format_init(report: InitReport) -> str:
    pathless = some(report["need_paths"], 50)
    elements = count(report["elements"], "element")
    shared = [name for name in report["files"] if name not in report["local"]]
    local = (
        f"Keep {MCP_FILE} out of git: it names paths of this machine. For one that a team can "
        "share, delete its archie entry and run init from a copy of archie.py inside the checkout."
    )
    return paragraphs(
        table([[state, name] for name, state in report["files"].items()]),
        listing("Skipped", report["skipped"], 20),
        f"These need paths in {MODEL_FILE}: {pathless}" if pathless else "",
        f"The model has {elements}: read it with `archie model`. Commit {some(shared)}.\n"
        "If you have not yet, `archie install` adds the hooks.",
        local if report["local"] else "",
    )


# ---- Plugins -------------------------------------------------------------------------------------
# `plugin/` in the home folder holds a copy of this file, a script that starts it, and a plugin for
# each harness. They cannot share one: a harness may load hooks that are meant for another.

if TYPE_CHECKING:
    PluginState = Literal["installed", "upgraded", "removed", "absent", "failed"]

PLUGIN_TIME = 120  # seconds for one of a harness's plugin commands
ABOUT = {
    "name": "archie",
    "version": VERSION,
    "description": "Keeps coding agents on one machine from tripping over each other",
}
SKILL_FILE = "skills/archie/SKILL.md"
SKILL = f"""---
name: archie
description: Use before editing code that other agents may be working on, and to commit, undo or \
get back uncommitted work.
---

{INSTRUCTIONS}
"""
STARTER = '''"""Runs the archie.py beside this file from bytecode, and only as far as it needs."""
import posix, sys
from _frozen_importlib_external import SourceFileLoader

folder = __file__.rpartition("/")[0]
if not posix.environ.get(b"ARCHIE_HOME"):
    posix.environ[b"ARCHIE_HOME"] = folder.rpartition("/")[0].encode(errors="surrogateescape")
__file__ = folder + "/archie.py"
BYTECODE = sys.pycache_prefix = folder + "/../cache"
loader = SourceFileLoader("", __file__)
loader.source_to_code = lambda code, at, *_: compile(code.split(b"# ==== Basics")[0], at, "exec")
exec(loader.get_code(""))
'''


class PluginRow(TypedDict):
    name: str
    state: PluginState
    next: str  # what is left for the user to do


class PluginsReport(TypedDict):
    harnesses: list[PluginRow]
    keeps: bool


def plugin_copy() -> str:
    return home("plugin", "archie.py")


def plugin_version() -> str:
    found = re.search(r'(?m)^VERSION = "(.*?)"', read_text(plugin_copy(), 20_000))
    return found[1] if found else ""


def place_copy() -> None:
    if version_numbers(plugin_version()) > version_numbers(VERSION):
        cause = f"a newer Archie ({plugin_version()}) is installed"
        raise ArchieError(f"{cause}; use {plugin_copy()}, or run `archie uninstall` first")
    make_home("plugin")
    source = read_verbatim(SCRIPT)
    if read_verbatim(plugin_copy()) != source:  # else its server can stay
        replace_file(plugin_copy(), source, 0o700)
    replace_file(home("plugin", "start.py"), STARTER, 0o600)


def write_plugin(harness: Harness, guard: bool, keep: bool) -> None:
    import shlex

    start = local_launcher(shlex.quote(home("plugin", "start.py")))
    documents = harness.plugin_files(ABOUT, server_entry(start))
    documents[PLUGIN_HOOKS] = hooks_for(harness, start, True, guard, keep)
    texts = {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
    for name, text in {**texts, SKILL_FILE: SKILL}.items():
        *folders, file = name.split("/")
        replace_file(os.path.join(make_home("plugin", harness.name, *folders), file), text, 0o600)


def run_plugin_command(harness: Harness, command: str) -> str:
    """Run one of a harness's own commands. Returns what went wrong, if anything."""
    import subprocess

    folder = home("plugin", harness.name)
    words = [harness.name, *(word.format(folder) for word in command.split())]
    try:
        done = subprocess.run(
            words,
            cwd=make_home(),
            env={**os.environ, **harness.install_variables},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=PLUGIN_TIME,
        )
    except FileNotFoundError:
        return f"`{harness.name}` is not on the PATH"
    except OSError as error:
        return f"`{harness.name}` did not run ({error.strerror})"
    except subprocess.TimeoutExpired:
        return f"`{' '.join(words)}` did not finish in {PLUGIN_TIME} seconds"
    said = os.fsdecode(done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
    return f"`{' '.join(words)}` failed ({one_line(said, 300)})" if done.returncode else ""


def folders_using(harness: Harness) -> list[str]:
    """A harness may have several folders of settings. These have the plugin."""
    noted = read_text(home("plugin", f"{harness.name}.users")).splitlines()
    return list(filter(harness.has_plugin, noted))


def is_plugged_in(harness: Harness) -> bool:
    return harness.has_plugin() or os.path.isdir(home("plugin", harness.name))


def install_plugin(harness: Harness, guard: bool, keep: bool) -> PluginRow:
    import shutil

    had_it = harness.has_plugin()
    if harness.refuses_upgrades and is_plugged_in(harness):
        for command in harness.uninstalls:
            run_plugin_command(harness, command)
    write_plugin(harness, guard, keep)
    faults = (run_plugin_command(harness, command) for command in harness.installs)
    fault = first_of(filter(None, faults))
    if fault:
        if not harness.has_plugin() and not folders_using(harness):
            shutil.rmtree(home("plugin", harness.name))
        remedy = f"mend that, or paste what `archie hook print {harness.name}` prints"
        return {"name": harness.name, "state": "failed", "next": f"{fault}; {remedy}"}
    folders = unique([*folders_using(harness), harness.user_folder()])
    replace_file(home("plugin", f"{harness.name}.users"), "\n".join(folders), 0o600)
    step = joined(" ", "Start a new session.", harness.trust if harness.needs_trust else "")
    return {"name": harness.name, "state": "upgraded" if had_it else "installed", "next": step}


def remove_plugin(harness: Harness) -> PluginRow:
    import shutil

    if not is_plugged_in(harness):
        return {"name": harness.name, "state": "absent", "next": ""}
    faults = [run_plugin_command(harness, command) for command in harness.uninstalls]
    if any(faults) and harness.has_plugin():
        fault = first_of(filter(None, faults))
        return {"name": harness.name, "state": "failed", "next": f"{fault}; mend that, and repeat"}
    others = [folder for folder in folders_using(harness) if folder != harness.user_folder()]
    if others:
        step = f"It is still in {some(others)}; repeat this with {harness.title} set to use that."
        return {"name": harness.name, "state": "removed", "next": step}
    shutil.rmtree(home("plugin", harness.name), ignore_errors=True)
    return {"name": harness.name, "state": "removed", "next": ""}


def harnesses_called(names: Sequence[str]) -> list[Harness]:
    return unique(HARNESSES[one_of(name, list(HARNESSES), "harness")] for name in names)


def install(names: Sequence[str], guard: bool = True, keep: bool = True) -> PluginsReport:
    import shutil

    harnesses = harnesses_called(names or list(filter(shutil.which, HARNESSES)))
    if not harnesses:
        cause = f"none of {some(list(HARNESSES))} is on the PATH"
        raise ArchieError(f"{cause}; install one, or see `archie hook print --help`")
    place_copy()
    return {"harnesses": [install_plugin(each, guard, keep) for each in harnesses], "keeps": keep}


def uninstall(names: Sequence[str]) -> PluginsReport:
    import shutil

    harnesses = harnesses_called(names) or list(filter(is_plugged_in, HARNESSES.values()))
    rows = [remove_plugin(harness) for harness in harnesses]
    if not any(map(is_plugged_in, HARNESSES.values())):
        shutil.rmtree(home("plugin"), ignore_errors=True)  # its server then leaves
    return {"harnesses": rows, "keeps": False}


def format_plugins(report: PluginsReport) -> str:
    rows = report["harnesses"]
    states = {row["state"] for row in rows}
    cells = []
    for row in rows:
        step = "" if row["state"] == "failed" else row["next"]  # that is the command's error
        cells.append([HARNESSES[row["name"]].title, row["state"], step])
    if states & {"installed", "upgraded"}:
        keeping = KEEPING if report["keeps"] else "No versions of uncommitted files will be kept."
        place = f"The plugins are in {tilde(home('plugin'))}, and `archie doctor` checks them."
        return paragraphs(table(cells), f"{keeping}\n{place}")
    state = f"What Archie has recorded stays in {tilde(home())}." if "removed" in states else ""
    return paragraphs(table(cells), state) or "No plugin is installed."


def plugin_failures(report: PluginsReport) -> str:
    failed = [row for row in report["harnesses"] if row["state"] == "failed"]
    return ". ".join(row["next"] for row in failed)


# ---- Demo ----------------------------------------------------------------------------------------
# Two stand-in agents go through the printed hook commands, and the real commands report on them.

DEMO_MODEL = {
    "elements": [{"name": "API", "paths": ["api/"]}, {"name": "Billing", "paths": ["billing/"]}],
    "rules": [
        {
            "title": "The API does not touch the database",
            "severity": "critical",
            "in": ["API"],
            "forbid_import": ["db"],
            "suggestion": "Go through Billing.",
        }
    ],
}
DEMO_FILES = {
    "api/routes.py": "from billing import invoice\n\nTIMEOUT = 30\n",
    "billing/invoice.py": "def total(lines):\n    return sum(lines)\n",
    "db/schema.py": "TABLES = ['orders']\n",
    "tidy.sh": "git checkout -q .\n",
    "../.gitconfig": "[user]\nname = Demo\nemail = demo@example.com\n",
}


class DemoRepository:
    """A throwaway repository and home."""

    def __init__(self, folder: str, witness: int) -> None:
        self.repo = os.path.join(folder, "shop")
        self.witness = witness
        self.env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": folder,
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.hooks = hook_settings(DEFAULT_HARNESS.name, server=False)["hooks"]
        for name, text in DEMO_FILES.items():
            self.save(name, text)
        self.save(MODEL_FILE, format_model(DEMO_MODEL))
        self.run("git init -q && git symbolic-ref HEAD refs/heads/main")
        self.run("git add -A && git commit -qm Start")

    def save(self, name: str, text: str) -> None:
        path = os.path.join(self.repo, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "w") as file:
            file.write(text)

    def run(self, command: str, feed: str = "", session: str = "") -> str:
        import subprocess

        done = subprocess.run(
            command,
            shell=True,
            input=feed,
            capture_output=True,
            encoding="utf-8",
            cwd=self.repo,
            env={**self.env, DEFAULT_HARNESS.session_variable: session},
            pass_fds=[self.witness],
        )
        if done.returncode > 1:
            raise ArchieError(f"the demo could not go on: {one_line(done.stderr)}")
        return done.stdout

    def scene(self, text: str) -> None:
        print(paint(f"# {text}\n", "faint"))

    def show(self, command: str, session: str = "") -> None:
        print(paint(f"$ archie {command}", "heading"))
        print(self.run(f"{launcher()} {command}", session=session))

    def fire(self, session: str, hook: str, **fields: object) -> bool:
        """Run an event's hooks and show what they tell the agent. False if they deny the call."""
        payload = {"session_id": session, "cwd": self.repo, "hook_event_name": hook, **fields}
        reply = ""
        for group in self.hooks[hook]:
            if re.fullmatch(group.get("matcher", ".*"), field(fields, "tool_name", str)):
                reply = self.run(group["hooks"][0]["command"], json.dumps(payload))
        said = field(json.loads(reply or "{}"), "hookSpecificOutput", dict)
        text = said.get("permissionDecisionReason") or said.get("additionalContext")
        if text:
            print(paint(f"{session[:8]} is told:", "heading"), text, "", sep="\n")
        return "permissionDecision" not in said

    def call(self, session: str, tool: str, act: Callable[[], object], **given: str) -> None:
        call = {"tool_name": tool, "tool_input": given, "tool_use_id": os.urandom(8).hex()}
        if self.fire(session, "PreToolUse", **call):
            began = time.monotonic()
            result = {"stdout": act()}
            duration = (time.monotonic() - began) * 1000
            self.fire(session, "PostToolUse", **call, tool_response=result, duration_ms=duration)

    def bash(self, session: str, command: str) -> None:
        self.call(session, "Bash", lambda: self.run(command), command=command)

    def write(self, session: str, name: str, text: str) -> None:
        self.call(session, "Write", lambda: self.save(name, text), file_path=name, content=text)


def play_demo(stage: DemoRepository) -> None:
    a = "a11ce000-demo"
    b = "b0b00000-demo"

    stage.scene("Two agents start in one checkout.")
    for session, prompt in ((a, "Add refunds to billing"), (b, "Tune the API timeouts")):
        stage.fire(session, "SessionStart")
        stage.fire(session, "UserPromptSubmit", prompt=prompt)
    stage.show("status")

    stage.scene(
        "One reads three files. "
        "Then a person saves one in an editor, and the other agent changes two."
    )
    stage.bash(a, "cat api/routes.py billing/invoice.py db/schema.py")
    stage.save("db/schema.py", "TABLES = ['orders', 'refunds']\n")
    time.sleep(2 * SLACK)
    commit = "git commit -qm 'Retry' api/routes.py && git rev-parse HEAD"
    stage.bash(b, f"echo 'RETRIES = 3' >> api/routes.py && {commit}")
    stage.write(b, "billing/invoice.py", "def total(lines):\n    return round(sum(lines))\n")
    stage.show(f"drift {a[:8]}")
    stage.show(f"anchors {b[:8]}")

    stage.scene("They declare their work, and learn of a collision before it happens.")
    stage.show("lease start 'Add refunds to billing' --agent refunds --exclusive", a)
    task = "'Round invoice totals' --path billing/invoice.py"
    stage.show(f"lease start {task} --agent timeouts --exclusive", b)

    stage.scene(
        "The Guard needs no cooperation. "
        "It says what moved, and stops a forbidden import and a reckless command."
    )
    stage.fire(a, "UserPromptSubmit", prompt="Carry on")
    stage.write(b, "api/routes.py", "from db import schema\n")
    stage.bash(a, "git reset --hard")

    stage.scene("No guard can read a script. But what it destroys comes back.")
    stage.bash(a, "sh tidy.sh")
    wait_until(lambda: os.path.isdir(os.path.join(stage.env["HOME"], ".agentworth/alarm")))
    stage.bash(a, "ls")
    stage.show("lost")
    stage.show("restore", a)

    stage.scene("Two agents have changed one file. Each can commit just its own lines.")
    stage.bash(a, "echo 'REFUND_DAYS = 30' >> billing/invoice.py")
    stage.show("blame billing/invoice.py")
    stage.show("commit -m 'Allow refunds'", a)
    stage.show(f"diff {b[:8]}")

    stage.scene("What one agent learns, the next can find in other words.")
    lesson = "'Partner calls are throttled' 'The bank allows 100 calls a minute.'"
    stage.show(f"memory add {lesson} --kind pitfall", a)
    stage.show("memory recall 'rate limiting'", b)


def demo() -> None:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="archie-demo-") as folder:
        # Every process inherits the witness, so its other end tells when the last one has gone.
        silence, witness = os.pipe()
        try:
            play_demo(DemoRepository(real_path(folder), witness))
        finally:
            os.close(witness)
            os.read(silence, 1)
    print("That ran in a temporary folder, now removed. For your own agents: archie install")


# ---- Server --------------------------------------------------------------------------------------
# A warm interpreter that owns no state. Each worker process serves one request at a time, and
# another is forked whenever a request finds all of them busy, so that none holds up another.

IDLE_EXIT = 3600  # seconds without a request after which the server leaves
SPARE_EXIT = 60  # likewise, a spare worker
MIN_WORKERS = 2
MAX_WORKERS = 32
SYNC_STEP = 60.0  # seconds between two exchanges with the teams
SOCKET_PATH_LIMIT = 103  # bytes, on macOS


def receive_request(client: socket.socket) -> Request | None:
    data = bytearray()
    with deadline(1.0):
        for chunk in iter(lambda: client.recv(1 << 20), b""):
            data += chunk
            if len(data) > 2 * PAYLOAD_LIMIT:
                break
    return Request.unpack(bytes(data))


def serve_hook(client: socket.socket, request: Request) -> None:
    try:
        event = take_evidence(*parse_request(request))
        store_events(open_store(patience=HANDOVER / 2), [event])
    except Exception as error:  # unanswered, the hook spools, or meets the same fault and logs it
        if isinstance(error, sqlite3.Error) and not is_locked(error):
            log("serve", explain(error))
        return
    client.sendall(b"+")
    if needs_follow_up(event):
        follow_up(event)
        ingest(open_store(patience=1.0), spool_files())


def serve_request(client: socket.socket) -> None:
    """A reply starts with "+", which says that the request has been taken."""
    request = receive_request(client)
    if not request:
        return
    if request.verb == "ping":
        client.sendall(b"+")
    elif request.verb == "guard":
        client.sendall(b"+")  # this fails if the caller has given up, and is giving the notices
        client.sendall(guard(request) + b"\n")
    else:
        serve_hook(client, request)


def sync_projects() -> None:
    """One exchange for each sharing project that has a live agent, or has just had one."""
    try:
        db = current_store()
    except FAILURES:  # hooks and commands report that
        return
    lately = [each for each in recent_sessions(db, 200) if each.last > time.time() - 2 * SYNC_STEP]
    roots = unique(flatten(session.roots() for session in live_sessions(db) + lately))
    sharing = [checkout for checkout in map(checkout_of, roots) if shared_remote(checkout)]
    for checkout in {each.project(): each for each in sharing}.values():
        with Team(Desk(db, checkout), patience=SYNC_STEP / 2) as team:
            team.publish()  # `doctor` shows a fault
        if team.received and team.desk.leases.denied():
            raise_alarm()


def running_server() -> tuple[int, str] | None:
    """The process id and version of the server that holds the lock."""
    with contextlib.suppress(FileNotFoundError), open(home("serve.lock")) as lock:
        if not try_lock(lock.fileno(), fcntl.LOCK_SH):
            pid, _, version = lock.read().partition(" ")
            return (int(pid), version) if version else None
    return None


def server_answers() -> bool:
    return hand_over(Request("ping", "-", time.time(), {}, b""), patience=0.5) is not None


def stop_server() -> bool:
    """A server leaves when its socket has gone. No signal: here, its id may be another's."""
    server = running_server()
    if not server:
        return False

    def has_left() -> bool:
        if running_server() != server:
            return True
        with contextlib.suppress(OSError):
            os.rename(home("archie.sock"), home("archie.gone"))
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as knock:
            knock.setblocking(False)
            knock.connect(home("archie.gone"))  # so that it wakes up and looks
        return False

    if not wait_until(has_left):
        cause = f"the server, process {server[0]} where it runs, did not stop"
        raise ArchieError(f"{cause}; end it with kill -9")
    with contextlib.suppress(FileNotFoundError):
        os.unlink(home("archie.gone"))
    return True


def script_stamp() -> object:
    """What changes when this file is updated or removed."""
    with contextlib.suppress(OSError):
        status = os.stat(SCRIPT)
        return status.st_ino, status.st_mtime_ns, status.st_size
    return None


def clear_the_way() -> None:
    """Stop an older server, and refuse where this one could not run."""
    make_home()
    if len(os.fsencode(home("archie.sock"))) > SOCKET_PATH_LIMIT:
        cause = f"{home()} is too long a path for a socket"
        raise ArchieError(f"{cause}; shorten ARCHIE_HOME. Hooks spool meanwhile")
    server = running_server()
    if not server:
        return
    _, version = server
    if version_numbers(version) > version_numbers(VERSION):
        cause = f"a newer Archie ({version}) is serving"
        raise ArchieError(f"{cause}; update {SCRIPT}. Its hooks spool meanwhile")
    if version_numbers(version) < version_numbers(VERSION):
        stop_server()


def still_running(children: Iterable[int]) -> list[int]:
    return [pid for pid in children if not os.waitpid(pid, os.WNOHANG)[0]]


class Server(socketserver.UnixStreamServer):
    """The first process only keeps enough workers. They inherit its socket, but not its lock."""

    request_queue_size = 128

    def __init__(self, lock: int) -> None:
        self.path = home("archie.sock")
        self.lock = lock
        self.used = time.monotonic()
        self.workers: list[int] = []
        self.couriers: list[int] = []
        self.sync_due = self.used + SYNC_STEP / 12  # once the first session has been heard from
        self.script = script_stamp()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        super().__init__(self.path, socketserver.BaseRequestHandler)
        self.socket.setblocking(False)  # every idle worker wakes for a request, and one gets it
        self.inode = os.stat(self.path).st_ino

    def is_reachable(self) -> bool:
        return os.path.exists(self.path) and os.stat(self.path).st_ino == self.inode

    def is_outdated(self) -> bool:
        return script_stamp() != self.script

    def verify_request(self, request: Any, client_address: object) -> bool:
        """Old code answers nobody while it makes way. The hook does the work itself."""
        return not self.is_outdated()

    def is_called(self, seconds: float) -> bool:
        readable, _, _ = select.select([self], [], [], seconds)
        if readable:
            self.used = time.monotonic()
        return bool(readable)

    def finish_request(self, request: Any, client_address: object) -> None:
        request.setblocking(True)  # on macOS it inherits the listener's mode
        try:
            serve_request(request)
        except (ConnectionError, OverdueError):
            pass  # the hook gave up, and has spooled the event
        except Exception as error:
            log("serve", error)

    def fork(self, job: Callable[[], object]) -> int:
        pid = os.fork()
        if pid:
            return pid
        try:
            os.close(self.lock)
            job()
        except Exception as error:
            log("serve", error)
        finally:
            os._exit(0)

    def add_worker(self) -> None:
        parent = os.getpid()
        patience = SPARE_EXIT if len(self.workers) >= MIN_WORKERS else math.inf
        self.workers.append(self.fork(lambda: self.work(parent, patience)))

    def keep_in_touch(self) -> None:
        """Start the next exchanges when they are due, in a process that no hook waits for."""
        self.couriers = still_running(self.couriers)
        if not self.couriers and time.monotonic() > self.sync_due:
            self.sync_due = time.monotonic() + SYNC_STEP
            self.couriers.append(self.fork(sync_projects))

    def work(self, parent: int, patience: float) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        with contextlib.suppress(*FAILURES):
            open_store(patience=HANDOVER)
        while os.getppid() == parent and time.monotonic() < self.used + patience:
            if self.is_called(1.0):
                self.handle_request()

    def is_wanted(self) -> bool:
        is_idle = time.monotonic() > self.used + IDLE_EXIT
        return self.is_reachable() and not self.is_outdated() and not is_idle

    def supervise(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        while self.is_wanted():
            self.workers = still_running(self.workers)
            self.keep_in_touch()
            if len(self.workers) < MIN_WORKERS:
                self.add_worker()
            elif self.is_called(1.0):
                time.sleep(0.005)  # an idle worker has taken the request by then
                if self.is_called(0) and len(self.workers) < MAX_WORKERS:
                    self.add_worker()

    def retire(self) -> None:
        if self.is_reachable():
            os.unlink(self.path)
        for pid in self.workers + self.couriers:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
                os.waitpid(pid, 0)


def serve(announce: Callable[[], object]) -> bool:
    """Serve until stopped or idle. False if another server has the job."""
    clear_the_way()
    lock = open_private(home("serve.lock"))
    # Someone who asks who is serving holds the lock for a moment, and an outdated server a second.
    wait_until(lambda: try_lock(lock, fcntl.LOCK_EX) or server_answers(), 1.5)
    if not try_lock(lock, fcntl.LOCK_EX):
        return False
    os.ftruncate(lock, 0)
    os.write(lock, f"{os.getpid()} {VERSION}".encode())
    os.umask(0o077)
    with Server(lock) as server:
        try:
            announce()
            server.supervise()
        finally:
            server.retire()
    return True


def start_server() -> None:
    clear_the_way()
    if not server_answers():
        start_archie("serve")
    if not wait_until(server_answers):
        cause = "the server did not start"
        raise ArchieError(f"{cause}; run `archie serve` to see why. Hooks spool meanwhile")


# ---- Doctor --------------------------------------------------------------------------------------
# Is everything wired, and what has been swallowed?

if TYPE_CHECKING:
    Level = Literal["ok", "note", "FAIL"]
    Checkup = Iterator[tuple[Level, str, str]]  # each with what was found, and the remedy


class DoctorRow(TypedDict):
    level: Level
    found: str
    remedy: str


class DoctorReport(TypedDict):
    ok: bool
    checks: list[DoctorRow]


def explain_to_caller(error: Exception) -> str:
    """Like `explain`, knowing that a harness's sandbox may be the cause."""
    sandboxes = [each.title for each in HARNESSES.values() if each.sandboxed and each.is_calling()]
    return explain(error, first_of(sandboxes) or "")


def wired_commands(path: str) -> list[str]:
    """The hook commands in a settings file that run Archie."""
    settings = parse_json(plain_json(read_text(path)).strip() or "{}", tilde(path))
    hooks = field(settings, "hooks", dict)
    groups = flatten(field(hooks, hook, list) for hook in hooks)
    commands = map(command_in, flatten(field(group, "hooks", list) for group in groups))
    runs_archie = r"(?i)(?:archie|/plugin/start\.py).* (?:hook|guard)\b"
    return [command for command in commands if re.search(runs_archie, command)]


def missing_parts(command: str, checkout: Checkout) -> list[str]:
    """The interpreter and script that a command names, where they do not exist."""
    import shlex
    import shutil

    command = re.sub(f"{re.escape(GIT_ROOT)}|{PROJECT_VARIABLES}", lambda _: checkout.root, command)
    try:
        words = [os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(command)]
    except ValueError:
        return ["a well-quoted command"]
    if words[0] == "umask":
        words = words[2:]
    program = first_of(unwrap(words))
    if words and words[0].startswith("py="):  # see `with_fallback`
        program = words[0].removeprefix("py=").removesuffix(";")
    missing = [program] if program and not shutil.which(program) else []
    scripts = [word for word in words if word.endswith(".py")]
    return missing + [script for script in scripts if not os.path.isfile(checkout.path(script))]


def wiring_fault(harness: Harness, commands: Sequence[str], checkout: Checkout) -> str:
    named = re.findall(r" (?:hook|guard)\b ?([a-z]*)", "\n".join(commands))
    if {name or DEFAULT_HARNESS.name for name in named} != {harness.name}:
        return "has the settings of another harness"
    missing = unique(flatten(missing_parts(command, checkout) for command in commands))
    return f"names {some(missing)}, which is not there" if missing else ""


def wiring_of(harness: Harness, checkout: Checkout) -> dict[str, list[str]]:
    """The files by which a harness runs Archie, and their commands."""
    paths = [checkout.path(file) for file in harness.settings]
    paths += [os.path.join(harness.user_folder(), file) for file in harness.user_settings]
    if harness.has_plugin():
        paths.append(home("plugin", harness.name, PLUGIN_HOOKS))
    wiring = {path: wired_commands(path) for path in paths}
    return {path: commands for path, commands in wiring.items() if commands}


def check_wiring(harness: Harness, checkout: Checkout) -> Checkup:
    again = f"run `archie install {harness.name}`"
    wiring = wiring_of(harness, checkout)
    has_files = all(map(os.path.exists, [plugin_copy(), home("plugin", harness.name)]))
    if harness.has_plugin() and not has_files:
        remedy = f"set ARCHIE_HOME as it was when that was installed, or else {again}"
        yield "FAIL", f"{harness.title}'s plugin is not in {tilde(home('plugin'))}", remedy
        return
    if not wiring:
        yield "note", f"{harness.title} is not wired", f"if you use it, {again}"
    for path, commands in wiring.items():
        is_plugin = within(path, home("plugin"))
        fault = wiring_fault(harness, commands, checkout)
        if fault:
            paste = f"merge in what `archie hook print {harness.name}` prints"
            yield "FAIL", f"{harness.title}: {tilde(path)} {fault}", again if is_plugin else paste
        else:
            how = "by its plugin" if is_plugin else f"in {tilde(path)}"
            has_guard = any(" guard" in command for command in commands)
            yield "ok", f"{harness.title} is wired {how}{'' if has_guard else ', unguarded'}", ""


def check_harnesses(checkout: Checkout) -> Checkup:
    is_any_wired = False
    for harness in HARNESSES.values():
        try:
            yield from check_wiring(harness, checkout)
            is_any_wired |= harness.has_plugin() or bool(wiring_of(harness, checkout))
        except ArchieError as error:
            yield "FAIL", f"{harness.title}: {error}", "mend that file"
    if not is_any_wired:
        yield "FAIL", "no harness is wired, so nothing is recorded", "run `archie install`"


def check_plugin_copy(checkout: Checkout) -> Checkup:
    version = plugin_version()
    if not version or read_text(plugin_copy()) == read_text(SCRIPT):
        return
    if version_numbers(version) > version_numbers(VERSION):
        yield "note", f"the plugins run a newer Archie ({version})", f"update {tilde(SCRIPT)}"
    else:
        found = f"the plugins run an outdated or changed copy of archie.py ({version})"
        yield "note", found, "run `archie install` to replace it with this one"


def check_mcp_file(checkout: Checkout) -> Checkup:
    command = mcp_command(read_text(checkout.path(MCP_FILE)))
    missing = missing_parts(command, checkout) if command.strip() else []
    if missing:
        found = f"{MCP_FILE} names {some(missing)}, which is not there"
        yield "FAIL", found, "delete its archie entry, and run `archie init` again"


def check_home(checkout: Checkout) -> Checkup:
    probe = os.path.join(make_home("spool"), f"probe-{os.getpid()}")
    try:
        replace_file(probe, "." * 4096, 0o600)
        os.unlink(probe)
    except OSError as error:
        cause = f"{tilde(home())} cannot be written ({error.strerror}), so nothing is recorded"
        yield "FAIL", cause, "check its permissions and free space, or set ARCHIE_HOME"
    else:
        yield "ok", f"{tilde(home())} can be written", ""


def check_database(checkout: Checkout) -> Checkup:
    db = current_store()
    db.verify()
    yield "ok", "the database is sound", ""
    latest = {session.harness: session.last for session in reversed(recent_sessions(db))}
    if latest:
        arrivals = [f"{name} {ago(iso(at))}" for name, at in latest.items()]
        yield "ok", f"events arrive: {', '.join(arrivals)}", ""
    else:
        silent = " or ".join(each.title for each in HARNESSES.values() if each.needs_trust)
        remedy = f"start a new agent session; in {silent}, trust the hooks in /hooks first"
        yield "note", "no event has arrived yet", remedy
    update_index(db)


def check_copies(checkout: Checkout) -> Checkup:
    used = f"{tallied() / (1 << 20):.1f} MB of {room_for_copies():g} are used"
    keeping = []
    for harness in HARNESSES.values():
        with contextlib.suppress(ArchieError):  # `check_harnesses` has said so
            commands = flatten(wiring_of(harness, checkout).values())
            if any(" --keep" in command for command in commands):
                keeping.append(harness.title)
            elif commands:
                found = f"{harness.title} keeps no versions, so lost work cannot come back"
                yield "note", found, f"to keep them, run `archie install {harness.name}`"
    who = f"are kept for {some(keeping)}" if keeping else "are not being kept"
    yield "ok", f"versions of uncommitted files {who}; {used}", ""
    setting = os.environ.get("ARCHIE_KEEP_MB", "")
    if setting and megabytes_in(setting) == KEEP_MB and setting.strip() != f"{KEEP_MB:g}":
        yield "note", f"ARCHIE_KEEP_MB is {quote(setting)}, and is ignored", "give it a number"


def check_server(checkout: Checkout) -> Checkup:
    server = running_server()
    if server_answers():
        yield "ok", "the server answers", ""
    elif server:
        pid, version = server
        remedy = (
            "run `archie serve --stop`" if version == VERSION else "use one version of archie.py"
        )
        yield "FAIL", f"the server (version {version}, process {pid}) does not answer", remedy
    else:
        clear_the_way()
        remedy = "the next session starts it, or `archie serve --detach`"
        yield "note", "no server is running, so hooks spool", remedy


def check_model(checkout: Checkout) -> Checkup:
    model = load_model(checkout)
    sizes = f"{count(len(model.elements), 'element')}, {count(len(model.rules), 'rule')}"
    yield "ok", f"the model is sound ({model.source}: {sizes})", ""
    for line in skipped_input(checkout)[:5]:
        cause, _, remedy = line.partition("; ")
        yield "note", cause, remedy or "mend that line"


def check_team(checkout: Checkout) -> Checkup:
    if not shared_remote(checkout):
        return
    team = Team(Desk(current_store(), checkout))
    if team.last_warning():
        yield "note", team.warning(), "`archie sync` tries again"
    else:
        when = ago(iso(team.last.at)) if team.last.at else "yet to come"
        yield "ok", f"sharing over {team.name}; the last exchange: {when}", ""
    for name, fault in list(team.skipped().items())[:5]:
        cause, _, remedy = fault.partition("; ")
        afresh = f"it does no harm. To clear it, run `git push {team.name} :{TEAM_REF}` when idle"
        yield "note", f"the team's {quote(name)} is skipped: {cause}", remedy or afresh


def check_log(checkout: Checkout) -> Checkup:
    path = home("archie.log")
    yesterday = iso(time.time() - 86400)
    recent = [line for line in read_text(path).splitlines() if line >= yesterday]
    causes = Counter(one_line(line.partition(" ")[2]) for line in recent)
    for cause, times in causes.most_common(5):
        found = f"swallowed {count(times, 'time')} in the last day: {cause}"
        yield "note", found, f"see {tilde(path)}"
    if not causes:
        yield "ok", "no error was swallowed in the last day", ""


CHECKUPS = (
    check_harnesses,
    check_plugin_copy,
    check_mcp_file,
    check_home,
    check_database,
    check_copies,
    check_server,
    check_model,
    check_team,
    check_log,
)


def run_checkups(checkout: Checkout) -> Checkup:
    for checkup in CHECKUPS:
        try:
            yield from checkup(checkout)
        except FAILURES as error:
            cause, _, remedy = explain_to_caller(error).partition("; ")
            yield "FAIL", cause, remedy or "mend that, and run `archie doctor` again"


def doctor(checkout: Checkout) -> DoctorReport:
    checks: list[DoctorRow] = [
        {"level": level, "found": one_line(found, 500), "remedy": remedy}
        for level, found, remedy in unique(run_checkups(checkout))
    ]
    return {"ok": all(each["level"] != "FAIL" for each in checks), "checks": checks}


def format_doctor(report: DoctorReport) -> str:
    rows = []
    for each in report["checks"]:
        rows.append([paint(each["level"], each["level"]), each["found"]])
        if each["remedy"]:
            rows.append(["", paint(f"-> {one_line(each['remedy'], 500)}", "faint")])
    return table(rows)


# ---- Console page --------------------------------------------------------------------------------
# It answers in this order: who is waiting for me; what was lost or will conflict; what each agent
# is doing; the model. It loads nothing from elsewhere, and shows users' text as text nodes only.

PAGE_STYLE = """
:root {
  color-scheme: light dark;
  --page: #f5f6f8;
  --card: #fff;
  --ink: #1b2029;
  --faint: #59636f;
  --line: #d5dae2;
  --blue: #2360c4;
  --tint: #e9f0fc;
  --green: #17773d;
  --amber: #8a5200;
  --glow: #fff1d2;
  --red: #b82525;
  --blush: #fdeaea;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #11141a;
    --card: #1a1f27;
    --ink: #e5e9ef;
    --faint: #9aa4b3;
    --line: #343c49;
    --blue: #7cacf8;
    --tint: #1c2a41;
    --green: #5ccb83;
    --amber: #f0b552;
    --glow: #33290f;
    --red: #ff8b85;
    --blush: #3a1d1d;
  }
}

/* The page */
* { box-sizing: border-box }
html { overflow-y: scroll; scroll-padding: 70px 0 }
body {
  margin: 0;
  background: var(--page);
  color: var(--ink);
  font: 14px/1.45 system-ui, sans-serif;
  overflow-wrap: anywhere;
}
header {
  position: sticky;
  top: 0;
  z-index: 3;
  display: flex;
  flex-wrap: wrap;
  gap: 2px 14px;
  align-items: baseline;
  justify-content: space-between;
  padding: 10px 20px;
  background: var(--card);
  border-bottom: 1px solid var(--line);
}
#project { flex: 1 1 6em }
h1 { margin: 0; font-size: 17px }
h2 { margin: 22px 0 6px; font-size: 16px }
h3 { margin: 16px 0 4px; font-size: 14px }
p { margin: 4px 0 }
header, main { width: 60% }
main { padding: 0 20px 40px }

/* The details have a place of their own, so opening them moves nothing */
#details {
  position: fixed;
  inset: 0 0 0 60%;
  z-index: 4;
  overflow: auto;
  padding: 0 20px 20px;
  background: var(--card);
  border-left: 1px solid var(--line);
}
#details h2 { margin-top: 12px }
.close { position: sticky; top: 10px; float: right; margin: 10px 0 0 10px }
@media (max-width: 899px) {
  header, main { width: auto; padding-inline: 12px }
  html:has(#details:not(.empty)) { scroll-padding-bottom: 62vh }  /* so that the focus shows */
  main { padding-bottom: 62vh }
  #details { inset: 40% 0 0; padding-inline: 12px; border-top: 2px solid var(--blue) }
  #details.empty { display: none }
}

/* Controls */
button, input { color: inherit; font: inherit; text-align: left }
button, summary { cursor: pointer }
:focus-visible { outline: 3px solid var(--blue); outline-offset: 1px }
.small, input {
  padding: 2px 9px;
  background: var(--card);
  border: 1px solid var(--line);
  border-radius: 6px;
}
.small[aria-current] { background: var(--tint); border-color: var(--blue) }
.row { display: flex; flex-wrap: wrap; gap: 4px 8px; align-items: baseline }
nav { margin: 10px 0 }
.command { display: flex; gap: 8px; align-items: start; margin: 6px 0 }
.command code { flex: 1; user-select: all }
.command button { flex: none }

/* Cards */
.card {
  display: block;
  width: 100%;
  margin-bottom: 5px;
  padding: 7px 12px;
  background: var(--card);
  border: 1px solid var(--line);
  border-radius: 8px;
  user-select: text;
}
.card > span, .box span { display: block }
.card > .row { display: flex }
.card .last { margin-left: auto }
.card.urgent { background: var(--glow); border-color: var(--amber) }
.card.bad { border-left: 4px solid var(--red) }
.card[aria-pressed=true] { box-shadow: 0 0 0 2px var(--ink) }
.error { margin-top: 12px; background: var(--blush); border-color: var(--red) }
.item { padding: 5px 0; border-top: 1px solid var(--line) }
.prose { white-space: pre-wrap }
code, pre { font: 12.5px/1.4 ui-monospace, monospace }
pre, .command code { margin: 0; padding: 4px 8px; background: var(--page); border-radius: 6px }
pre { white-space: pre-wrap }

/* Text, by what it stands for. Without a connection no state is known, so none has a colour */
.faint, .idle { color: var(--faint) }
.working, .live, .added { color: var(--green) }
.waiting, .warn { color: var(--amber) }
.conflict, .removed, .down { color: var(--red) }
.hunk { color: var(--blue) }
.working, .waiting, .conflict, .down, .file { font-weight: 600 }
.stale main, .stale #details > * { filter: grayscale(1); opacity: .6 }

/* The diagram */
#diagram { position: relative; margin-top: 14px }
.layer { display: flex; flex-wrap: wrap; gap: 26px; justify-content: center; align-items: start }
.layer + .layer { margin-top: 42px }
.crowd .layer { gap: 10px }
.box {
  position: relative;
  display: flex;
  flex-direction: column;
  width: 156px;
  background: var(--tint);
  border: 2px solid var(--blue);
  border-radius: 8px;
}
.box button { padding: 5px 9px; background: none; border: 0; border-radius: 6px }
.box > :first-child { flex: 1 }
.box .open { border-top: 1px solid var(--line); border-radius: 0; color: var(--blue) }
.box.person { border-radius: 20px 20px 8px 8px }
.box.outside { background: var(--page); border: 2px dashed var(--faint) }
.box.leased { background: var(--glow); border-color: var(--amber) }
.box.contested { background: var(--blush); border-color: var(--red) }
.crowd:has(.near) .box:not(.near) { opacity: .45 }
.box.chosen { box-shadow: 0 0 0 3px var(--ink) }
svg { position: absolute; inset: 0; width: 100%; height: 100%; overflow: visible }
svg { z-index: 1; pointer-events: none }
marker path { fill: var(--faint) }
#arrows path { fill: none; stroke: var(--faint); stroke-width: 1.5; marker-end: url(#tip) }
#arrows .near { stroke: var(--ink); stroke-width: 2 }
"""

PAGE_SCRIPT = r"""
const SHORT_LIST = 4;  // items of one kind, until the reader asks for all
const FEW_BOXES = 12;  // with more, only the selected one has arrows
const PATIENCE = 2500;  // milliseconds without an answer, after which the page is not live
const STATES = {
  waiting: "Waiting: it has asked you something, such as a permission, and cannot go on.",
  working: "Working: it is in the middle of a turn.",
  idle: "Idle: it has finished its turn, and has had no new prompt.",
};

const token = new URLSearchParams(location.search).get("token");
let place = placeInAddress();  // the project, the diagram's level, and what is selected
let fleet = null;  // the answers of /state, /trouble and /agent
let trouble = null;
let story = null;
let fault = "";  // why the page is not live
let search = "";
let copied = "";
const expanded = new Set();  // the lists that are shown whole

// ---- Nodes. A string becomes a text node, never markup.

const byId = id => document.getElementById(id);
const present = parts => parts.flat(Infinity).filter(Boolean);
const dotted = (...parts) => present(parts).join(" · ");
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const unique = items => [...new Set(items)];
const span = (style, ...children) => node("span", {class: style}, children);
const div = (style, ...children) => node("div", {class: style}, children);
const note = (...children) => node("p", {class: "faint"}, children);
const bold = text => node("b", {}, text);

// An attribute that is false is left out, and so is a child that is false or empty.
function node(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false) element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

// Its id lets it keep the focus from one drawing to the next. `action` names one of ACTIONS.
function button(action, value, attributes, ...children) {
  const data = {"id": `${action} ${value}`, "data-action": action, "data-value": value};
  return node("button", {class: "small", ...data, ...attributes}, children);
}

function card(kind, name, style, ...children) {
  const key = `${kind}:${name}`;
  const attributes = {"class": `card ${style}`, "aria-pressed": String(place.open === key)};
  return button("select", key, attributes, children);
}

function command(text) {
  const label = copied === text ? "Copied" : "Copy";
  return div("command", node("code", {}, text), button("copy", text, {}, label));
}

function topic(title, items, instead, shown = items) {
  if (!items.length && !instead) return [];
  const heading = node("h3", {}, items.length > 1 ? `${title} (${items.length})` : title);
  return node("div", {id: `topic ${title}`}, heading, items.length ? shown : instead);
}

function shortTopic(title, name, items, instead) {
  return topic(title, items, instead, shortList(name, items));
}

function shortList(name, cards) {
  if (cards.length <= SHORT_LIST + 1) return cards;
  if (expanded.has(name)) return [cards, button("expand", name, {}, `Show fewer ${name}`)];
  const more = button("expand", name, {}, `Show all ${cards.length} ${name}`);
  return [cards.slice(0, SHORT_LIST), more];
}

function patch(text) {
  const styles = new Map([["+", "added"], ["-", "removed"], ["@", "hunk"], ["d", "file"]]);
  const lines = text.trimEnd().split("\n");
  return node("pre", {}, lines.map(line => span(styles.get(line[0]) ?? "", line + "\n")));
}

// ---- Drawing. Only what differs is touched, so the focus and selected text stay.

function update(parent, wanted) {
  const ids = new Set(wanted.map(child => child.id));
  for (const child of [...parent.children]) {
    if (child.id && !ids.has(child.id)) child.remove();
  }
  wanted.forEach((child, index) => {
    const there = parent.childNodes[index] ?? null;
    const rest = [...parent.childNodes].slice(index);
    const twin = rest.find(old => old.nodeName === child.nodeName && old.id === child.id);
    if (twin) makeAlike(twin, child);
    if ((twin ?? child) !== there) parent.insertBefore(twin ?? child, there);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

function makeAlike(old, wanted) {
  if (old.isEqualNode(wanted)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = wanted.data;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const {name, value} of wanted.attributes) old.setAttribute(name, value);
  update(old, [...wanted.childNodes]);
}

function show(id, ...children) {
  update(byId(id), [...node("div", {}, children).childNodes]);
}

function focusOn(element, preventScroll = false) {
  const isShown = element?.getClientRects().length;
  (isShown ? element : byId("needs")).focus({preventScroll});
}

function draw() {
  const focused = document.activeElement.id;
  const isByKeyboard = document.activeElement.matches(":focus-visible");
  drawConnection();
  if (!fleet) return;
  show("projects", fleet.projects.length > 1 && fleet.projects.map(projectButton));
  show("errors", fleet.error && brokenModel());
  show("waiting", waitingPart());
  show("trouble", troublePart());
  show("fleet", agentsPart());
  drawModel();
  show("details", detailsPart());
  byId("details").classList.toggle("empty", !place.open);
  if (focused && document.activeElement === document.body) {  // it has moved, or gone
    focusOn(byId(focused) ?? byId("details"), !isByKeyboard);
  }
}

function drawConnection() {
  const waiting = fleet?.agents.filter(agent => agent.state === "waiting").length;
  const tally = fault ? "(not live) " : waiting ? `(${waiting} waiting) ` : "";
  document.title = `${tally}Archie`;
  document.body.classList.toggle("stale", Boolean(fault));
  const status = fault ? span("down", `Not live: ${fault}`) : span("live", fleet && "live");
  show("link", status);
  show("project", fleet?.project);
}

function projectButton(project) {
  const current = {"aria-current": project.root === fleet.root && "page"};
  const waiting = project.waiting > 0 && span("waiting", ` · ${project.waiting} waiting`);
  const agents = span("faint", ` ${count(project.agents, "agent")}`);
  return button("project", project.root, current, project.name, agents, waiting);
}

function brokenModel() {
  const news = bold("Error: the model cannot be read, so no rule is being enforced.");
  return node("div", {class: "card error", role: "alert"}, news, node("p", {}, fleet.error));
}

// ---- Who is waiting for me

function waitingPart() {
  const waiting = fleet.agents.filter(agent => agent.state === "waiting");
  const idle = fleet.agents.filter(agent => agent.state === "idle" && agent.is_here).length;
  const calm = note("No agent needs an answer.", idle > 0 && ` ${idle} could take a new prompt.`);
  return [
    waiting.length ? [note(STATES.waiting), waiting.map(agentCard)] : calm,
    shortList("change requests", fleet.changes.map(changeCard)),
  ];
}

function changeCard(change) {
  const state = change.mergeable ? "can be merged" : "can no longer be merged";
  const head = span("row", bold(`Change request ${change.id}`), span("faint", state));
  return card("change", change.id, "", head, span("", change.summary));
}

function changeDetails(change) {
  const outdated = "The model has changed since, so apply this by hand, or reject it.";
  return [
    node("h2", {}, `Change request ${change.id}`),
    note(`By ${change.author} with ${change.agent}`),
    node("p", {class: "prose"}, change.summary),
    patch(change.diff),
    topic("To merge it", change.mergeable ? [command(change.merge)] : [], note(outdated)),
    topic("To reject it", [command(change.reject)]),
  ];
}

// ---- What was lost, or will conflict

function troublePart() {
  if (!trouble) return note("Looking…");
  const isCalm = !trouble.losses.length && !trouble.merges.length && !fleet.conflicts.length;
  const clash = text => div("item", span("conflict", "Leases overlap: "), text);
  return [
    isCalm && !trouble.faults.length && note("None is known in this project."),
    trouble.faults.map(text => div("card error", `Could not be checked: ${text}`)),
    shortList("losses", trouble.losses.map(lossCard)),
    shortList("merge conflicts", trouble.merges.map(mergeCard)),
    shortList("lease conflicts", fleet.conflicts.map(clash)),
    trouble.age > 10 && note(`Checked ${trouble.age}s ago.`),
  ];
}

function lossCard(loss) {
  const lines = loss.files.reduce((sum, file) => sum + file.lines, 0);
  const where = loss.files.length === 1 ? loss.files[0].path : count(loss.files.length, "file");
  const head = span("row", bold(`Lost: ${count(lines, "line")} in ${where}`), when(loss.ago));
  return card("loss", loss.id, "bad", head, span("faint", `Destroyed ${loss.doer}`));
}

function lossDetails(loss) {
  const item = file => {
    const about = `${count(file.lines, "line")}, written by ${file.authors.join(" and ")}`;
    return div("item", node("code", {}, file.path), note(about));
  };
  return [
    node("h2", {}, `Loss ${loss.id}`),
    note(`Destroyed ${loss.ago} ${loss.doer}`),
    topic("To get it back", [command(loss.restore)]),
    topic("To see the text first", [command(`${loss.restore} --print`)]),
    topic("Files", loss.files.map(item)),
  ];
}

function mergeCard(merge) {
  const sides = span("faint", `Between ${merge.branches.join(" and ")}`);
  return card("merge", merge.id, "bad", bold(`Will conflict: ${merge.place}`), sides);
}

function mergeDetails(merge) {
  const side = (lines, index) => [
    node("h3", {}, merge.branches[index]),
    note(merge.checkouts[index]),
    lines ? node("pre", {}, lines) : note("No lines to show on this side."),
  ];
  return [
    node("h2", {}, merge.place),
    note(`A merge of these two worktrees would stop here (${merge.kind}).`),
    merge.sides.map(side),
    topic("Changed by", merge.sessions.map(name => div("item", name))),
  ];
}

// ---- What each agent is doing

const when = text => span("faint last", text);

function agentsPart() {
  const here = fleet.agents.filter(agent => agent.is_here);
  const others = here.filter(agent => agent.state !== "waiting");
  const states = unique(others.map(agent => STATES[agent.state]));
  const leaseCard = lease => node("div", {class: "card", id: lease.session}, leaseLines(lease));
  const teammates = fleet.unlinked.filter(lease => "machine" in lease);
  const loose = fleet.unlinked.filter(lease => !("machine" in lease));
  const absence = here.length ? "All of them are waiting." : "No agent is running in this project.";
  return [
    note(states.join(" ") || absence),
    others.map(agentCard),
    fleet.drift_age > 10 && note(`Moved files were last counted ${fleet.drift_age}s ago.`),
    topic("Leases without a live agent", loose.map(leaseCard)),
    topic("Teammates' leases", teammates.map(leaseCard)),
    fleet.team && note(fleet.team),
  ];
}

function agentCard(agent) {
  const isWaiting = agent.state === "waiting";
  const doing = present([agent.tool, agent.programs.join(", ")]).join(": ");
  const where = dotted(agent.harness, !agent.is_here && agent.place, agent.branch, paneOf(agent));
  const head = span(
    "row",
    bold(agent.short),
    span(agent.state, agent.state),
    doing && span("", doing),
    span("faint", where),
    agent.in_conflict && span("conflict", "lease conflict"),
    when(isWaiting ? `asked ${agent.asked}` : agent.seen),
  );
  const lines = [
    writtenSummary(agent.written),
    agent.work.map(leaseSummary),
    movedSummary(agent.moved),
  ];
  const task = agent.prompt && span("", agent.prompt);
  return card("agent", agent.session, isWaiting ? "urgent" : "", head, task, !isWaiting && lines);
}

const paneOf = agent => agent.pane && `pane ${agent.pane}`;

function heldBy(lease) {
  const how = lease.exclusive ? " (exclusive)" : lease.guessed ? " (a guess)" : "";
  return `${lease.agent} holds ${lease.leased.join(", ") || "nothing"}${how}`;
}

function leaseSummary(lease) {
  const more = lease.reasons.length > 1 && ` (and ${lease.reasons.length - 1} more)`;
  const warning = lease.gate === "warn" && span("warn", `Warned: ${lease.reasons[0]}`, more);
  return [span("faint", heldBy(lease)), warning];
}

function leaseLines(lease) {
  const machine = "machine" in lease && `${lease.user} on ${lease.machine}`;
  return [
    span("row", bold(heldBy(lease)), machine && span("", machine), when(`heartbeat ${lease.beat}`)),
    div("", lease.task),
    lease.reasons.map(reason => div("warn", `Warned: ${reason}`)),
  ];
}

function writtenSummary(paths) {
  const more = paths.length > 2 && ` and ${count(paths.length - 2, "other file")}`;
  return paths.length > 0 && span("faint", `Wrote ${paths.slice(0, 2).join(", ")}`, more);
}

function movedSummary(moved) {
  if (!moved.length) return [];
  const first = `${moved[0].path}, ${moved[0].brief}`;
  const lead = moved.length > 1 ? ", such as" : ":";
  return span("warn", `${count(moved.length, "file")} moved under it${lead} ${first}`);
}

function agentDetails(agent) {
  return [
    node("h2", {}, `${agent.short} `, span(agent.state, agent.state)),
    node("p", {}, agent.prompt),
    note(dotted(agent.harness, agent.place, agent.branch, paneOf(agent))),
    note(STATES[agent.state]),
    topic("Leases", agent.work.map(lease => div("item", leaseLines(lease)))),
    story?.session === agent.session ? storyDetails() : note("Looking…"),
  ];
}

function storyDetails() {
  const unsure = `Whose these changes are is not sure: ${story.unsure.join(", ")}`;
  const movedItem = file => div("item", node("code", {}, file.path), note(file.what));
  const changes = [
    story.patch ? patch(story.patch) : note(story.note || "None."),
    story.patch && story.note && note(story.note),
    story.unsure.length > 0 && note(unsure),
  ];
  return [
    story.age > 5 && note(`As it was ${story.age}s ago.`),
    shortTopic("Moved under it", "files", story.moved.map(movedItem), note("Nothing.")),
    shortTopic("Turns of the last day", "turns", story.turns.map(turnItem), note("None.")),
    topic("Its uncommitted changes", [changes]),
    story.patch && topic("To see them in a terminal", [command(story.diff)]),
  ];
}

function turnItem(turn) {
  const fileLine = file => {
    const sizes = [span("added", ` +${file.added}`), span("removed", ` -${file.removed}`)];
    return div("", node("code", {}, file.path), sizes);
  };
  const events = dotted(
    new Date(turn.started).toLocaleTimeString(),
    !turn.ended && "running",
    turn.commits.map(commit => `committed ${commit.slice(0, 10)}`),
    turn.failed > 0 && `${count(turn.failed, "call")} failed`,
    turn.denied > 0 && `${count(turn.denied, "call")} stopped`,
    turn.lost.map(loss => `caused loss ${loss}`),
  );
  return div("item", bold(turn.prompt), note(events), turn.files.map(fileLine));
}

// ---- The model, one level at a time

const elementNamed = name => fleet.elements.find(element => element.name === name);
const partsOf = name => fleet.elements.filter(element => element.parent === name);

// The boxes of the current level, and who uses whom among them. A use by or of a part counts for
// its whole. What lies outside this level has a box only if there is an arrow for it.
function currentLevel() {
  const above = elementNamed(place.level)?.lineage ?? [];
  const inside = partsOf(above[0] ?? "").map(element => element.name);
  const boxFor = new Map(fleet.elements.map(element => {
    return [element.name, element.lineage.findLast(name => !above.includes(name))];
  }));
  const uses = new Map();
  for (const element of fleet.elements) {
    for (const used of element.uses) {
      const pair = [boxFor.get(element.name), boxFor.get(used)];
      const isArrow = pair.every(Boolean) && pair[0] !== pair[1];
      if (isArrow && pair.some(name => inside.includes(name))) uses.set(pair.join("\n"), pair);
    }
  }
  const names = unique([...inside, ...[...uses.values()].flat()]);
  return {above, names, outside: names.slice(inside.length), uses: [...uses.values()]};
}

function searchResults() {
  const matches = element => {
    const text = [element.name, element.description, ...element.paths].join(" ");
    const holdsIt = element.paths.some(path => search.startsWith(path));
    return holdsIt || text.toLowerCase().includes(search.toLowerCase());
  };
  const names = fleet.elements.filter(matches).map(element => element.name);
  return {above: [], names, outside: [], uses: []};
}

// Rows of boxes, each above those that it uses. What is left of a cycle shares a row, and those
// without arrows come last.
function layersOf({names, uses}) {
  const layers = [];
  const loners = names.filter(name => !uses.flat().includes(name));
  let left = names.filter(name => !loners.includes(name));
  while (left.length) {
    const isUsed = name => uses.some(([user, used]) => used === name && left.includes(user));
    const free = left.filter(name => !isUsed(name));
    layers.push(free.length ? free : left);
    left = left.filter(name => !layers.at(-1).includes(name));
  }
  return [...layers, loners].filter(layer => layer.length);
}

function box(element, isOutside, isNear) {
  const isWithin = name => elementNamed(name)?.lineage.includes(element.name);
  const marks = new Map(Object.entries(fleet.marks).filter(([name]) => isWithin(name)));
  const holders = marks.get(element.name) ?? [];
  const heldParts = marks.size - Number(marks.has(element.name));
  const isContested = fleet.contested.some(isWithin);
  const key = `element:${element.name}`;
  const styles = present([
    "box",
    element.kind,
    isOutside && "outside",
    marks.size > 0 && "leased",
    isContested && "contested",
    isNear && "near",
    place.open === key && "chosen",
  ]);
  const face = button(
    "select",
    key,
    {"class": false, "aria-pressed": String(place.open === key)},
    bold(element.name),
    span("faint", element.kind, (search || isOutside) && element.parent && ` in ${element.parent}`),
    isContested && span("conflict", "leases conflict"),
    holders.slice(0, SHORT_LIST).map(name => span("warn", name)),
    holders.length > SHORT_LIST && span("warn", `and ${holders.length - SHORT_LIST} more`),
    heldParts > 0 && span("warn", `${count(heldParts, "part")} leased`),
  );
  const parts = partsOf(element.name).length;
  const opener = button("level", element.name, {class: "open"}, `Open ${count(parts, "part")}`);
  const attributes = {class: styles.join(" "), id: `box ${element.name}`};
  return node("div", attributes, face, parts > 0 && opener);
}

function drawModel() {
  const level = search ? searchResults() : currentLevel();
  const isCrowded = level.names.length > FEW_BOXES;
  const crumb = (name, index, all) => {
    const current = !search && index === all.length - 1 && "location";
    return button("level", name, {"id": `crumb ${name}`, "aria-current": current}, name || "Top");
  };
  const chosen = selected("element");
  const arrows = level.uses.filter(pair => !isCrowded || pair.includes(chosen));
  const isNear = name => isCrowded && arrows.flat().includes(name);
  const boxNamed = name => box(elementNamed(name), level.outside.includes(name), isNear(name));
  const layers = isCrowded ? [level.names] : layersOf(level);
  show("crumbs", ["", ...level.above.toReversed()].map(crumb));
  show("legend", legendFor(level, isCrowded));
  show("boxes", layers.map(names => div("layer", names.map(boxNamed))));
  byId("diagram").classList.toggle("crowd", isCrowded);
  update(byId("arrows"), arrows.map(pair => arrow(pair, level.names, pair.includes(chosen))));
}

function legendFor(level, isCrowded) {
  if (search) return `${count(level.names.length, "element")} found.`;
  if (!level.names.length) return fleet.error ? "The model cannot be read." : "It has no elements.";
  const arrows = isCrowded ? "Select a box to see its arrows." : "An arrow points at what is used.";
  const dashes = " Dashed boxes lie outside this level.";
  const derived = fleet.source === "derived" && "Derived from the code. ";
  return [derived, level.uses.length > 0 && arrows, level.outside.length > 0 && dashes];
}

// ---- Arrows. They are measured from the boxes, wherever the browser has put those.

function areaOf(name) {
  const {offsetLeft, offsetTop, offsetWidth, offsetHeight} = byId(`box ${name}`);
  const half = {x: offsetWidth / 2, y: offsetHeight / 2};
  return {x: offsetLeft + half.x, y: offsetTop + half.y, half};
}

// Where the line from a box's middle towards a point leaves the box.
function edgeOf(area, towards) {
  const dx = towards.x - area.x;
  const dy = towards.y - area.y;
  const share = Math.min(area.half.x / Math.abs(dx), area.half.y / Math.abs(dy));
  return {x: area.x + dx * share, y: area.y + dy * share};
}

// A curve between two boxes, whose middle is pulled aside by `bend` pixels.
function curveBetween(from, to, bend) {
  const pull = bend / Math.hypot(to.x - from.x, to.y - from.y);
  const start = edgeOf(from, to);
  const end = edgeOf(to, from);
  const middle = {
    x: (start.x + end.x) / 2 + (to.y - from.y) * pull,
    y: (start.y + end.y) / 2 - (to.x - from.x) * pull,
  };
  return [edgeOf(from, middle), middle, edgeOf(to, middle)];
}

function obstaclesOn([start, middle, end], areas) {
  const width = byId("diagram").offsetWidth;
  let hits = 0;
  for (let t = 0.05; t < 1; t += 0.05) {
    const mix = (a, b) => a + (b - a) * t;
    const x = mix(mix(start.x, middle.x), mix(middle.x, end.x));
    const y = mix(mix(start.y, middle.y), mix(middle.y, end.y));
    const covers = area => Math.abs(x - area.x) < area.half.x && Math.abs(y - area.y) < area.half.y;
    if (areas.some(covers) || x < 0 || x > width || y < -12) hits += 1;
  }
  return hits;
}

function arrow([user, used], names, isNear) {
  const areas = names.map(areaOf);
  const bends = [0, 70, -70, 140, -140, 240, -240, 340, -340];
  const curves = bends.map(bend => curveBetween(areaOf(user), areaOf(used), bend));
  const costs = curves.map(curve => obstaclesOn(curve, areas));
  const [start, middle, end] = curves[costs.indexOf(Math.min(...costs))];
  const path = document.createElementNS(byId("arrows").namespaceURI, "path");
  path.setAttribute("d", `M${start.x} ${start.y}Q${middle.x} ${middle.y} ${end.x} ${end.y}`);
  path.setAttribute("class", isNear ? "near" : "");
  return path;
}

function elementDetails(element) {
  const details = fleet.details?.name === element.name && fleet.details;
  const users = fleet.elements.filter(other => other.uses.includes(element.name));
  const names = list => list.length ? [node("p", {}, list.join(", "))] : [];
  const item = text => div("item", text);
  return [
    node("h2", {}, element.name),
    note(dotted(element.kind, element.parent && `in ${element.parent}`, element.paths)),
    node("p", {}, element.description),
    fleet.contested.includes(element.name) && span("conflict", "Leases conflict here."),
    topic("Uses", names(element.uses)),
    topic("Used by", names(users.map(user => user.name))),
    !details ? note("Looking…") : [
      shortTopic("In there now", "holders", details.lists["In there now"].map(item)),
      topic("Owners", names(details.lists.Owners)),
      topic("Rules", details.rules.map(bindingItem)),
      topic("Decisions", details.decisions.map(bindingItem)),
      topic("Memories", details.memories.map(bindingItem)),
    ],
  ];
}

function bindingItem(binding) {
  const head = [binding.title, " ", span("faint", dotted(binding.about, binding.source))];
  if (!binding.text) return div("item", head);
  const attributes = {class: "item", id: `binding ${binding.id}`};
  const text = node("p", {class: "prose"}, binding.text);
  return node("details", attributes, node("summary", {}, head), text);
}

// ---- Details

const DETAILS = new Map([
  ["agent", [agentDetails, id => fleet.agents.find(agent => agent.session === id)]],
  ["change", [changeDetails, id => fleet.changes.find(change => change.id === id)]],
  ["loss", [lossDetails, id => trouble?.losses.find(loss => loss.id === id)]],
  ["merge", [mergeDetails, id => trouble?.merges.find(merge => merge.id === id)]],
  ["element", [elementDetails, elementNamed]],
]);

function selected(kind) {
  return place.open.startsWith(`${kind}:`) ? place.open.slice(kind.length + 1) : "";
}

function detailsPart() {
  const kind = [...DETAILS.keys()].find(selected);
  if (!kind) {
    const keys = "Enter or Space selects, and again moves here. Escape closes.";
    return [node("h2", {}, "Details"), note("Select a card or a box."), note(keys)];
  }
  const [describe, find] = DETAILS.get(kind);
  const subject = find(selected(kind));
  const absence = node("h2", {}, trouble ? "That has been settled, or has gone." : "Looking…");
  const body = node("div", {id: `about ${place.open}`}, subject ? describe(subject) : absence);
  return [button("close", "", {class: "small close"}, "Close"), body];
}

// ---- What the reader does. The address holds their place, so a reload keeps it.

function placeInAddress() {
  const given = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  return {project: "", level: "", open: "", ...given};
}

function go(changes, isAStep = false) {
  place = {...place, ...changes};
  const given = Object.entries(place).filter(([, value]) => value);
  history[isAStep ? "pushState" : "replaceState"](null, "", `#${new URLSearchParams(given)}`);
  draw();
  for (const poller of POLLERS) poller.now();
}

function returnToPlace() {
  draw();
  const target = byId(`select ${place.open}`) ?? (place.level ? byId("model") : null);
  target?.scrollIntoView({block: "nearest"});
}

function openLevel(name) {
  search = byId("search").value = "";
  go({level: name}, true);
  byId(`crumb ${name}`).focus();
}

const ACTIONS = {
  select(key) {
    if (place.open === key) {
      byId("details").focus();
      return;
    }
    go({open: key});
    byId("details").scrollTop = 0;
  },
  close() {
    const opener = byId(`select ${place.open}`);
    go({open: ""});
    focusOn(opener, true);
  },
  jump(id) {
    byId(id).scrollIntoView();
    byId(id).focus();
  },
  level: openLevel,
  project(root) {
    trouble = null;
    go({project: root, level: "", open: ""}, true);
  },
  expand(name) {
    if (!expanded.delete(name)) expanded.add(name);
    draw();
  },
  async copy(text) {
    await navigator.clipboard.writeText(text);
    copied = text;
    draw();
  },
};

addEventListener("click", event => {
  const pressed = event.target.closest("[data-action]");
  const isSelectingText = event.detail > 0 && pressed?.contains(getSelection().anchorNode)
    && !getSelection().isCollapsed;
  if (pressed && !isSelectingText) ACTIONS[pressed.dataset.action](pressed.dataset.value);
});
addEventListener("keydown", event => {
  if (event.key === "Escape" && place.open) ACTIONS.close();
});
addEventListener("hashchange", () => go(placeInAddress()));
addEventListener("resize", draw);
byId("search").addEventListener("input", event => {
  search = event.target.value.trim();
  draw();
});

// ---- Asking the server

async function ask(path, given) {
  const query = new URLSearchParams({token, project: place.project, ...given});
  const reply = await fetch(`${path}?${query}`, {signal: AbortSignal.timeout(60000)});
  if (!reply.ok) throw new Error(await reply.text(), {cause: "refused"});
  return reply.json();
}

// Runs `step` again and again, never twice at once. It may return how many seconds to pause.
class Poller {
  constructor(step) {
    this.step = step;
    this.run();
  }

  async run() {
    for (;;) {
      const nudged = new Promise(resolve => this.now = resolve);
      const seconds = await this.step().catch(() => 1);  // `askForFleet` says what is wrong
      draw();
      await Promise.race([nudged, new Promise(resolve => setTimeout(resolve, seconds * 1000))]);
    }
  }
}

async function askForFleet() {
  const watchdog = setTimeout(() => {
    fault = "the console does not answer.";
    draw();
  }, PATIENCE);
  try {
    const isFirst = !fleet;
    fleet = await ask("/state", {element: selected("element")});
    fault = "";
    if (isFirst) returnToPlace();
  } catch (error) {
    fault = error.cause === "refused" ? error.message : "start `archie console` again.";
  }
  clearTimeout(watchdog);
  return fault ? 1 : fleet.pause;
}

async function askForTrouble() {
  const asked = place.project;
  const answer = await ask("/trouble");
  if (asked === place.project) trouble = answer;
  return 2;
}

async function askForStory() {
  if (selected("agent")) story = await ask("/agent", {session: selected("agent")});
  return 2;
}

const POLLERS = [askForFleet, askForTrouble, askForStory].map(step => new Poller(step));
"""

PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Archie</title>
<link rel="icon" href="data:,">
<style nonce="{nonce}">{style}</style>
<header>
  <h1>Archie</h1>
  <span id="project" class="faint"></span>
  <span class="row">
    <button class="small" data-action="jump" data-value="agents">Agents</button>
    <button class="small" data-action="jump" data-value="model">Model</button>
    <span id="link" role="status"></span>
  </span>
</header>
<main>
  <nav id="projects" class="row" aria-label="Projects"></nav>
  <div id="errors"></div>
  <h2 id="needs" tabindex="-1">Waiting for you</h2>
  <div id="waiting"></div>
  <h2>Losses and conflicts</h2>
  <div id="trouble"></div>
  <h2 id="agents" tabindex="-1">Agents</h2>
  <div id="fleet"></div>
  <h2 id="model" tabindex="-1">Model</h2>
  <div class="row">
    <input id="search" type="search" placeholder="Find an element" aria-label="Find an element">
    <nav id="crumbs" class="row" aria-label="Levels"></nav>
  </div>
  <p id="legend" class="faint"></p>
  <div id="diagram">
    <div id="boxes"></div>
    <svg aria-hidden="true">
      <marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="10" markerHeight="10"
        markerUnits="userSpaceOnUse" orient="auto"><path d="M0 0 8 4 0 8z"/></marker>
      <g id="arrows"></g>
    </svg>
  </div>
</main>
<aside id="details" class="empty" tabindex="-1" aria-label="Details"></aside>
<script nonce="{nonce}">{script}</script>
"""


# ---- Console views -------------------------------------------------------------------------------
# What the page is told. It asks every second or two, so what is slow to work out is reused.

REST = 160  # times its own cost, for which an answer is reused: under 1% of a core for each
BURST = 2  # rests that may be taken later, to show news at once
CHEAP = 0.004  # seconds; an answer that costs less is always fresh
SHOWN_PATCH = 200_000  # characters


def cpu_time() -> float:
    """Of this thread, and of the git commands that have finished."""
    import resource

    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


class Answer(Record):
    value: Any
    at: float
    cost: float
    news: object  # what it was worked out after
    rested: float  # when all the work on this question will have been made up for

    def stands(self, now: float, news: object) -> bool:
        advance = BURST * REST * self.cost if news != self.news else 0
        return self.cost > CHEAP and now < self.rested - advance


class Answers:
    """The latest answer to each question."""

    def __init__(self) -> None:
        self.known: dict[str, Answer] = {}

    def age(self, question: str) -> int:
        return int(time.monotonic() - self.known[question].at)

    def get(self, question: str, work_out: Callable[[], T], news: object = None) -> T:
        """`news` is anything that differs when the answer may."""
        now = time.monotonic()
        old = self.known.get(question)
        if not old or not old.stands(now, news):
            before = cpu_time()
            value = work_out()
            cost = cpu_time() - before
            rested = max(now, old.rested if old else 0) + (REST * cost if cost > CHEAP else 0)
            answer = Answer(value=value, at=now, cost=cost, news=news, rested=rested)
            recent = {key: each for key, each in self.known.items() if each.rested > now - 60}
            self.known = {**recent, question: answer}
        result: T = self.known[question].value
        return result


def command_at(checkout: Checkout, *words: str) -> str:
    import shlex

    return f"cd {shlex.quote(checkout.root)} && {archie_command(*words)}"


class LeaseCard(LeaseRow):
    beat: str
    reasons: list[str]  # for a `warn`


class MovedFile(TypedDict):
    path: str
    what: str  # the change, and who made it
    brief: str  # the same with ids alone


class SessionFiles(TypedDict):
    drift: list[str]
    moved: list[MovedFile]
    written: list[str]


class SessionCard(StatusRow, SessionFiles):
    place: str
    is_here: bool  # in the project that is shown
    seen: str
    asked: str
    in_conflict: bool
    work: list[LeaseCard]


class ProjectCard(TypedDict):
    root: str
    name: str
    agents: int
    waiting: int


class ChangeCard(ProposalRow):
    merge: str  # commands
    reject: str


class ElementBox(ElementRow):
    lineage: Sequence[str]


class ElementNote(TypedDict):
    """A rule, decision or memory that concerns an element."""

    id: str
    title: str
    about: str
    text: str
    source: str  # if it is not the element's own


class ElementDetails(TypedDict):
    name: str
    about: str
    lists: dict[str, list[str]]
    rules: list[ElementNote]
    decisions: list[ElementNote]
    memories: list[ElementNote]


class ModelView(TypedDict):
    elements: list[ElementBox]
    marks: dict[str, list[str]]  # the holders of leases on each element
    contested: list[str]  # the elements in which leases conflict
    source: NotRequired[str]
    details: ElementDetails | None
    error: NotRequired[str]


class Fleet(ModelView):
    project: str
    root: str
    projects: list[ProjectCard]
    agents: list[SessionCard]
    unlinked: list[LeaseCard]
    conflicts: list[str]
    changes: list[ChangeCard]
    drift_age: int  # seconds
    team: str  # what is wrong with sharing
    pause: float  # seconds until the page should ask again


def element_note(key: str, title: str, about: str, text: str, source: str) -> ElementNote:
    return {"id": key, "title": title, "about": about, "text": text, "source": source}


def element_details(desk: Desk, model: Model, name: str) -> ElementDetails:
    """Rules, decisions and memories all come from the element, its ancestors and its parts."""
    element = model.element(name)
    target = model.targets[name]
    context = context_of(desk, model, [target], "", most=None)
    decisions = load_decisions(desk.checkout)
    relatives = [model.element(each) for each in model.relatives([name])]
    mentioners = {each.name: decisions_on(decisions, [each]) for each in relatives}

    def source(owners: Sequence[str]) -> str:
        return "" if not owners or name in owners else f"from {some(owners, 3)}"

    def rule_note(rule: Rule) -> ElementNote:
        scope = source([each.name for each in rule.inside]) if rule.inside else "everywhere"
        text = joined("\n", joined(": ", rule.check, ", ".join(rule.values)), rule.suggestion)
        return element_note(rule.title, rule.title, rule.severity, text, scope)

    def decision_note(row: DecisionRow) -> ElementNote:
        owners = [key for key in mentioners if any(row["path"] == d.path for d in mentioners[key])]
        about = f"{row['id']}, {row['status']}"
        return element_note(row["path"], row["title"], about, row["path"], source(owners))

    def memory_note(row: MemoryRow) -> ElementNote:
        gone = f"{some(row['gone'])} is gone" if row.get("gone") else ""
        about = joined(", ", row["kind"], row["author"], ago(row["confirmed"]), gone)
        owners = [row["element"]] if row["element"] else []
        return element_note(row["id"], row["title"], about, row["content"], source(owners))

    lists = {
        "In there now": work_around(desk, [target]),
        "Owners": [", ".join(context["owners"])] if context["owners"] else [],
        "Decisions": [format_decision(decision) for decision in context["decisions"]],
        "Rules": [format_rule(rule) for rule in context["rules"]],
        "Memories": [format_memory(memory, 400) for memory in context["memories"]],
    }
    return {
        "name": name,
        "about": joined(" · ", element.kind, element.description, some(element.paths)),
        "lists": lists,
        "rules": list(map(rule_note, model.rules_on([target]))),
        "decisions": list(map(decision_note, context["decisions"])),
        "memories": list(map(memory_note, context["memories"])),
    }


class Overlap(Record):
    """Two leases that conflict."""

    sessions: Sequence[str]
    targets: Sequence[Target]  # by which they do; of each pair, the narrower
    text: str


def overlaps_among(leases: Sequence[Lease]) -> list[Overlap]:
    def narrowness(target: Target) -> tuple[int, int]:
        depth = min((len(fixed_part(pattern)) for pattern in target.patterns), default=0)
        return depth, len(target.lineage)

    overlaps = []
    for first, second in itertools.combinations(leases, 2):
        pairs = itertools.product(first.targets, second.targets)
        shared = [max(pair, key=narrowness) for pair in pairs if Target.meets(*pair)]
        if shared and not (first.link and first.link == second.link):
            [held] = format_holders(conflicts_with(second.targets, [first]))
            text = f"{second.holder()} is working on {some(second.target_names())}, while {held}"
            overlaps.append(Overlap(sessions=[first.link, second.link], targets=shared, text=text))
    return overlaps


def lease_card(lease: Lease) -> LeaseCard:
    unknown = "the reasons stay on its machine" if lease.origin else "the reasons were not kept"
    reasons = list(lease.reasons or [unknown]) if lease.gate == "warn" else []
    return {**lease.row(), "beat": ago(iso(lease.heartbeat)), "reasons": reasons}


def moved_under(db: Store, session: Session) -> list[MovedFile]:
    support = support_of(db, session.id).values()
    rows = drift_rows(moved_files(db, session.id, support), session)

    @functools.cache
    def name(other: str) -> str:
        return "itself" if other == session.id else label(db, other)

    return [
        {
            "path": one_line(row["path"], 1000),
            "what": f"{row['change']} {format_culprit(row, name)}",
            "brief": f"{row['change']} {format_culprit(row, lambda other: name(other).split()[0])}",
        }
        for row in rows
        if row["by"] != "self"
    ]


def files_around(db: Store, session: Session) -> SessionFiles:
    moved = moved_under(db, session)
    written = map(Checkout(root=session.root).relative, sorted(written_by(db, session.id)))
    return {
        "drift": [file["path"] for file in moved],
        "moved": moved,
        "written": [one_line(path, 1000) for path in written],
    }


def waiting_row(db: Store, session: Session) -> StatusRow:
    """Its status, with the call of the agent that asked: a sibling's may be more recent."""
    row = status_row(db, session)
    if row["state"] != "waiting":
        return row
    agents = session.agents.items()
    askers = [name for name, agent in agents if agent.latest("wait") > agent.latest("close")]
    call = (
        first_of(each for each in unended_calls(db, session.id) if each.agent in askers) or Call()
    )
    return {**row, "tool": call.tool or None, "programs": list(call.programs)}


class FleetView:
    """The live sessions of this machine, and the rest of one project."""

    def __init__(self, db: Store, own: Checkout, root: str, answers: Answers) -> None:
        self.answers = answers
        self.sessions = sorted(live_sessions(db), key=lambda session: session.first)
        roots = unique([own.root, *(session.root for session in self.sessions)])
        self.project_at = {each: checkout_of(each).project() for each in roots}
        self.checkouts: dict[str, Checkout] = {}  # the first of each project
        for each, project in self.project_at.items():
            self.checkouts.setdefault(project, checkout_of(each))
        self.desk = Desk(db, self.checkouts.get(self.project_at.get(root, ""), own))

    def cards(self, leases: Sequence[LeaseCard], in_conflict: Container[str]) -> list[SessionCard]:
        db = self.desk.db
        files = self.answers.get(
            "drift", lambda: {each.id: files_around(db, each) for each in self.sessions}
        )
        unknown = SessionFiles(drift=[], moved=[], written=[])
        cards: list[SessionCard] = [
            {
                **waiting_row(db, session),
                "place": tilde(session.root),
                "is_here": self.project_at[session.root] == self.desk.project,
                "seen": ago(iso(session.last)),
                "asked": ago(iso(session.latest("wait", "alert"))),
                "in_conflict": session.id in in_conflict,
                "work": [lease for lease in leases if lease["linked"] == session.id],
                **files.get(session.id, unknown),
            }
            for session in self.sessions
        ]
        asked = {
            each.id: each.latest("wait", "alert") for each in self.sessions if each.is_waiting()
        }
        return sorted(cards, key=lambda card: asked.get(card["session"], math.inf))

    def projects(self, cards: Iterable[SessionCard]) -> list[ProjectCard]:
        waiting = {card["session"] for card in cards if card["state"] == "waiting"}
        projects: list[ProjectCard] = []
        for project, checkout in self.checkouts.items():
            ids = {each.id for each in self.sessions if self.project_at[each.root] == project}
            card: ProjectCard = {
                "root": checkout.root,
                "name": tilde(checkout.root),
                "agents": len(ids),
                "waiting": len(ids & waiting),
            }
            projects.append(card)
        return projects

    def changes(self) -> list[ChangeCard]:
        desk = self.desk
        return [
            {
                **proposal_in_full(desk.checkout, each),
                "merge": command_at(desk.checkout, "changes", "merge", each.id),
                "reject": command_at(desk.checkout, "changes", "reject", each.id),
            }
            for each in desk.proposals.starting()
            if each.state == "open"
        ]

    def model(self, leases: Sequence[Lease], overlaps: Sequence[Overlap], name: str) -> ModelView:
        view: ModelView = {"elements": [], "marks": {}, "contested": [], "details": None}
        try:
            model = load_model(self.desk.checkout)
        except ArchieError as error:
            return {**view, "error": str(error)}
        for element in model.elements.values():
            lineage = model.targets[element.name].lineage
            view["elements"].append({**element.row(), "lineage": lineage})
        for lease in leases:
            for element in model.elements_in(lease.targets):
                view["marks"].setdefault(element.name, []).append(lease.agent)
        view["source"] = model.source
        shared = flatten(overlap.targets for overlap in overlaps)
        view["contested"] = [element.name for element in model.elements_in(shared)]
        if name in model.targets:
            work_out = functools.partial(element_details, self.desk, model, name)
            view["details"] = self.answers.get(f"{self.desk.checkout.root} {name}", work_out)
        return view

    def report(self, selected: str) -> Fleet:
        leases = self.desk.leases.active()
        question = repr([(lease.id, len(lease.targets)) for lease in leases])
        overlaps = self.answers.get(question, lambda: overlaps_among(leases))
        held = list(map(lease_card, leases))
        in_conflict = set(flatten(each.sessions for each in overlaps))
        cards = self.cards(held, in_conflict)
        shown = {card["session"] for card in cards if card["is_here"]}
        return {
            "project": tilde(self.desk.checkout.root),
            "root": self.desk.checkout.root,
            "projects": self.projects(cards),
            "agents": cards,
            "unlinked": [lease for lease in held if lease["linked"] not in shown],
            "conflicts": [overlap.text for overlap in overlaps],
            "changes": self.changes(),
            "drift_age": self.answers.age("drift"),
            "team": Team(self.desk).last_warning(),
            "pause": 1.0,
            **self.model(leases, overlaps, selected),
        }


class LossCard(TypedDict):
    id: str
    at: str
    ago: str
    doer: str
    files: list[LostFile]
    restore: str


class MergeCard(ConflictRow):
    id: str
    place: str


class ProblemsReport(TypedDict):
    losses: list[LossCard]
    merges: list[MergeCard]
    faults: list[str]
    age: int  # seconds


class SessionDetails(TypedDict):
    """What one session has done."""

    session: str
    moved: list[MovedFile]
    turns: list[TurnRow]
    patch: str
    unsure: list[str]
    note: str
    diff: str  # the command
    age: int


def loss_cards(db: Store, checkout: Checkout) -> list[LossCard]:
    report = lost(db, checkout)

    def named(sessions: Iterable[str]) -> list[str]:
        return [report["names"].get(session, "no known agent") for session in sessions]

    return [
        {
            "id": row["id"],
            "at": row["at"],
            "ago": "",
            "doer": format_doer(row["by"], named(row["sessions"]), row["evidence"], row["how"]),
            "files": [{**file, "authors": named(file["authors"])} for file in row["files"]],
            "restore": command_at(checkout, "restore", row["id"]),
        }
        for row in report["lost"]
    ]


def merge_cards(db: Store, checkout: Checkout) -> list[MergeCard]:
    report = conflicts(db, checkout, with_sides=True)
    return [
        {
            **row,
            "id": digest_of(json.dumps([row["path"], row["checkouts"]])),
            "place": joined(":", one_line(row["path"], 1000), str(row["line"] or "")),
            "checkouts": list(map(tilde, row["checkouts"])),
            "sessions": [report["names"][session] for session in row["sessions"]],
        }
        for row in report["conflicts"]
    ]


def problems_in(db: Store, checkout: Checkout) -> ProblemsReport:
    trouble: ProblemsReport = {"losses": [], "merges": [], "faults": [], "age": 0}
    if not checkout.git_dir:
        return {**trouble, "faults": ["this folder is not in git, so no work is kept here"]}
    try:
        trouble["losses"] = loss_cards(db, checkout)
        if os.path.isdir(f"{checkout.common_dir()}/worktrees"):
            trouble["merges"] = merge_cards(db, checkout)
    except FAILURES as error:
        trouble["faults"].append(one_line(explain(error), 500))
    return trouble


def details_of(db: Store, session: Session) -> SessionDetails:
    checkout = checkout_of(session.root)
    details: SessionDetails = {
        "session": session.id,
        "moved": moved_under(db, session),
        "turns": [],
        "patch": "",
        "unsure": [],
        "note": "",
        "diff": command_at(checkout, "diff", session.id),
        "age": 0,
    }
    try:
        details["turns"] = day_log(db, checkout, session, time.time() - UNITS["d"])["turns"][::-1]
        changes = diff(SessionChanges(db, checkout, session.id, ()))
    except FAILURES as error:
        return {**details, "note": f"Not known: {one_line(explain(error), 500)}"}
    patch = printable(changes["patch"].replace("\r\n", "\n"))
    note = "There is more than this page shows." if len(patch) > SHOWN_PATCH else ""
    return {**details, "patch": patch[:SHOWN_PATCH], "unsure": changes["unsure"], "note": note}


# ---- Console -------------------------------------------------------------------------------------
# One read-only page on loopback. Its port and token are kept, so an open tab outlives a restart.


class Address(Record):
    port: int = 0
    token: str = ""


def last_address() -> Address:
    known = re.fullmatch(r"(\d{1,5}) ([0-9a-f]{32})", read_text(home("console")).strip())
    if known:
        return Address(port=int(known[1]), token=known[2])
    return Address(token=os.urandom(16).hex())


class Console:
    """What the console answers to whom. What runs git never holds up the list of agents."""

    def __init__(self, checkout: Checkout, token: str) -> None:
        import threading

        self.checkout = checkout
        self.token = token
        self.quick_lane = threading.Lock()
        self.slow_lane = threading.Lock()
        self.quick_answers = Answers()
        self.slow_answers = Answers()
        self.costs = [0.0]  # of the last few answers to /state
        self.nonce = os.urandom(16).hex()
        self.policy = (
            f"default-src 'none'; connect-src 'self'; script-src 'nonce-{self.nonce}'; "
            f"style-src 'nonce-{self.nonce}'; img-src data:; frame-ancestors 'none'"
        )

    def state(self, given: Mapping[str, str]) -> Fleet:
        with self.quick_lane:
            before = time.thread_time()
            view = FleetView(current_store(), self.checkout, given["project"], self.quick_answers)
            fleet = view.report(given["element"])
            self.costs = [*self.costs[-4:], time.thread_time() - before]
        return {**fleet, "pause": min(max(min(self.costs) * REST / 2, 1), 5)}

    @contextlib.contextmanager
    def slowly(self) -> Iterator[Store]:
        with self.quick_lane:
            open_store()
        connection = sqlite3.connect(home("archie.db"), isolation_level=None, factory=Store)
        with self.slow_lane, contextlib.closing(connection):
            yield connection

    def trouble(self, given: Mapping[str, str]) -> ProblemsReport:
        with self.slowly() as db:
            checkout = self.checkout
            if given["project"] and any(
                each.root == given["project"] for each in live_sessions(db)
            ):
                checkout = checkout_of(given["project"])
            work_out = functools.partial(problems_in, db, checkout)
            trouble = self.slow_answers.get(checkout.root, work_out, last_sighting_row(db))
            for loss in trouble["losses"]:
                loss["ago"] = ago(loss["at"])
            return {**trouble, "age": self.slow_answers.age(checkout.root)}

    def details(self, given: Mapping[str, str]) -> SessionDetails:
        with self.slowly() as db:
            session = find_session(db, self.checkout, given["session"])
            details = self.slow_answers.get(
                session.id, lambda: details_of(db, session), session.last
            )
            return {**details, "age": self.slow_answers.age(session.id)}

    def respond(self, host: str, port: int, target: str) -> tuple[int, str, str]:
        """A status, a content type and a body."""
        from hmac import compare_digest
        from urllib.parse import parse_qsl

        path, _, query = target.partition("?")
        given = {"token": "", "project": "", "element": "", "session": "", **dict(parse_qsl(query))}
        # Any site can make its name resolve to loopback, but it cannot make a browser send this.
        is_own_host = host in (f"127.0.0.1:{port}", f"localhost:{port}")
        if not is_own_host or not compare_digest(given["token"].encode(), self.token.encode()):
            return 403, "text/plain", "Open the address that `archie console` printed."
        if path == "/":
            page = PAGE.format(nonce=self.nonce, style=PAGE_STYLE, script=PAGE_SCRIPT)
            return 200, "text/html", page
        routes = {"/state": self.state, "/trouble": self.trouble, "/agent": self.details}
        if path not in routes:
            return 404, "text/plain", "There is no such page."
        try:
            return 200, "application/json", json.dumps(routes[path](given))
        except FAILURES as error:
            return 503, "text/plain", one_line(explain(error), 500)


def listener_for(console: Console, port: int) -> socketserver.TCPServer:
    from http.server import BaseHTTPRequestHandler

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            own_port = self.connection.getsockname()[1]
            code, kind, text = console.respond(self.headers.get("Host", ""), own_port, self.path)
            self.send_response(code)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Security-Policy", console.policy)
            self.send_header("Cache-Control", "no-store")
            with contextlib.suppress(ConnectionError):
                self.end_headers()
                self.wfile.write(text.encode())

        def log_message(self, format: str, *args: object) -> None:
            pass

    class Listener(socketserver.ThreadingTCPServer):  # unlike HTTPServer, it looks no name up
        daemon_threads = True
        allow_reuse_address = True

    try:
        return Listener(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        cause = f"cannot listen on port {port} ({error})"
        raise ArchieError(f"{cause}; choose another, or leave --port out") from None


def serve_console(checkout: Checkout, port: int) -> None:
    last = last_address()
    console = Console(checkout, last.token)
    advice = "Open that address in a browser. Ctrl-C stops the console."
    try:
        listener = listener_for(console, port or last.port)
        kept = f"{listener.socket.getsockname()[1]} {last.token}\n"
        replace_file(os.path.join(make_home(), "console"), kept, 0o600)
    except ArchieError:
        if port:
            raise
        listener = listener_for(console, 0)
        advice += f" Its usual port, {last.port}, is taken, perhaps by another console."
    with listener:
        print(
            f"http://127.0.0.1:{listener.socket.getsockname()[1]}/?token={last.token}", flush=True
        )
        print(advice, file=sys.stderr)
        listener.serve_forever()


# ---- Declaring operations ------------------------------------------------------------------------
# An operation is declared once, and the command line and MCP both read that.


def here() -> Checkout:
    try:
        return checkout_of(real_path(os.getcwd()))
    except FileNotFoundError:
        raise ArchieError("the current folder has been deleted; change to another") from None


class Caller:
    """Who asks for an operation, and from where. Nothing is opened before it is needed."""

    @functools.cached_property
    def db(self) -> Store:
        return current_store()

    @functools.cached_property
    def session(self) -> str:
        return calling_session(self.db)

    @functools.cached_property
    def checkout(self) -> Checkout:
        return here()

    @functools.cached_property
    def desk(self) -> Desk:
        return Desk(self.db, self.checkout, self.session)

    def find_session(self, prefix: str = "") -> Session:
        """A session by the start of its id, or of its lease's. Without one, the caller's own."""
        if prefix.startswith("w-") and not session_by_id(self.db, one_line(prefix)):
            lease = self.desk.find_lease(prefix)
            if not lease.link:
                raise ArchieError(f"no agent's session opened {lease.id}; name a session instead")
            prefix = lease.link
        own = None if prefix else session_by_id(self.db, self.session)
        return own or find_session(self.db, self.checkout, prefix)

    def find_owner(self, name: str) -> str:
        """An agent that Archie cannot place must not be taken for this checkout's latest."""
        if not name and is_an_agent_calling() and not session_by_id(self.db, self.session):
            raise ArchieError("it is not known which session you are; give its id")
        return OUTSIDE if name.lower() == OUTSIDE else self.find_session(name).id


def desk() -> Desk:
    """The desk of whoever runs this process."""
    return Caller().desk


class Argument(Record):
    """One input of an operation. Its default is that of the function's parameter.

    The command line keeps the names `operation`, `wants_json`, `wording`, `watch` and `exit_code`.
    """

    name: str  # the parameter
    shape: Shape = "string"
    about: str = ""
    cli: str = ""  # as a usage line has it, such as "TASK" or "--limit N"; "" if only MCP has it
    letter: str = ""  # a short flag for the same
    mcp: str = ""  # its name there; "" if only the command line has it
    required: bool = False
    required_by_tool: bool = False
    convert: Callable[[str], str] = str  # what the command line does to a string
    choices: Sequence[str] | None = None
    is_alternative: bool = False  # it excludes the others that say so


class Tool(Record):
    """How MCP offers an operation."""

    name: str
    description: str
    writes: bool = False
    changes_files: bool = False
    word: Callable[[Any], str] | None = None  # where an agent needs fewer words than a person


class Operation(Record):
    run: Callable[..., object]  # from a Caller and the arguments to a report
    command: str  # such as "lease start"; "" if it is only a tool
    summary: str
    tool: Tool | None
    arguments: Sequence[Argument]
    word: Callable[[Any], str]
    refused: Callable[[Any], bool] | None  # whether a report means exit code 1
    refused_if: str  # when that is, if it needs --exit-code
    complaint: Callable[[Any], str] | None  # what makes a report an error all the same
    watchable: bool
    formats: Mapping[str, Callable[[Any], str]]  # other wordings, which --format picks

    @property
    def has_report(self) -> bool:
        return self.word is not prints_itself


OPERATIONS: list[Operation] = []


def prints_itself(report: None) -> str:
    """The `word` of a command that has no report."""
    return ""


def operation(
    command: str = "",
    summary: str = "",
    *,
    tool: Tool | None = None,
    arguments: Sequence[Argument] = (),
    word: Callable[[T], str],
    refused: Callable[[T], bool] | None = None,
    refused_if: str = "",
    complaint: Callable[[T], str] | None = None,
    watchable: bool = False,
    formats: Mapping[str, Callable[[T], str]] | None = None,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Offer a function as a command, a tool or both. mypy holds its report and words together."""

    def declare(run: Callable[..., T]) -> Callable[..., T]:
        declared = Operation(
            run=run,
            command=command,
            summary=summary,
            tool=tool,
            arguments=arguments,
            word=word,
            refused=refused,
            refused_if=refused_if,
            complaint=complaint,
            watchable=watchable,
            formats=formats or {},
        )
        OPERATIONS.append(declared)
        return run

    return declare


def switch(name: str, flag: str, about: str, mcp: str = "") -> Argument:
    return Argument(name=name, shape="boolean", cli=flag, mcp=mcp, about=about)


def from_current_folder(path: str) -> str:
    here()  # it says so if that folder has gone
    return os.path.abspath(path)


def as_meant(path: str) -> str:
    """Paths start at the checkout's root, unless one can only mean the current folder's file."""
    is_local = path.startswith(("./", "../")) or os.path.lexists(path)
    if is_local and not os.path.lexists(here().path(path)):
        return os.path.abspath(path)
    return path


# ---- Operations ----------------------------------------------------------------------------------
# In the order of `archie --help`.

GROUPS = {  # of commands
    "lease": "declare work, keep it alive, finish it",
    "changes": "review what agents propose for the model",
    "memory": "what agents have learned in this project",
    "hook": "record one event from stdin (`hook [HARNESS]`), or print settings (`hook print`)",
}
SESSION = Argument(
    name="session",
    cli="ID",
    mcp="sessionId",
    about="a session's id or its start (default: yours, else this checkout's latest)",
)
OWNER = Argument(name="owner", cli="ID", about=f"{SESSION.about}, or `{OUTSIDE}` for a person")
ONLY_PATHS = Argument(
    name="paths",
    shape="string[]",
    cli="--path PATH",
    mcp="paths",
    convert=as_meant,
    about="only in these files or folders, from the checkout's root",
)
WAIT_STEP = 0.5  # seconds between two requests for a lease; ten times that if they go to a remote
PATCH_LIMIT = 40_000  # characters that a tool shows
LEASE = Argument(
    name="lease",
    cli="ID",
    mcp="sessionId",
    required_by_tool=True,
    about="the work session, w-...; the command line defaults to your only one",
)
TASK = Argument(
    name="task",
    cli="TASK",
    mcp="task",
    required=True,
    about="what you are about to do, in a sentence",
)
TARGETS = [
    Argument(
        name="elements",
        shape="string[]",
        cli="--element ELEMENT",
        mcp="elements",
        about="elements of the model (default: named in the task, or else files are guessed)",
    ),
    Argument(
        name="paths",
        shape="string[]",
        cli="--path PATH",
        mcp="paths",
        convert=as_meant,
        about="files, folders or globs, from the checkout's root",
    ),
    switch(
        "exclusive",
        "--exclusive",
        "be denied if anyone else holds a conflicting lease",
        "exclusive",
    ),
]
MEMORY = Argument(
    name="name", cli="TITLE_OR_ID", mcp="memory", required=True, about="its title or id"
)
PROPOSAL = Argument(name="proposal", cli="ID", required=True)
ALWAYS_JSON = switch("as_json", "--json", "print JSON, as it always does")


@operation(
    "status",
    "what each agent is doing now",
    tool=Tool(
        name="agent_status", description="What the coding agents on this machine are doing now."
    ),
    arguments=[
        switch("everyone", "--all", "include ended sessions"),
        Argument(name="session", mcp="sessionId", about="only this session"),
    ],
    word=format_status,
    watchable=True,
)
def run_status(caller: Caller, everyone: bool = False, session: str = "") -> StatusReport:
    if session:
        return {"sessions": [status_row(caller.db, caller.find_session(session))]}
    return status(caller.db, everyone)


def has_foreign_drift(report: DriftReport) -> bool:
    return any(row["by"] != "self" for row in report["drift"])


@operation(
    "drift",
    "which files moved under a session, and who moved them",
    tool=Tool(
        name="session_drift",
        description="Which files have changed since you read them, and who changed them.",
    ),
    arguments=[SESSION, switch("with_diffs", "--diff", "show what changed since each reading")],
    word=format_drift_with_diffs,
    refused=has_foreign_drift,
    refused_if="someone else moved a file that it read",
)
def run_drift(caller: Caller, session: str = "", with_diffs: bool = False) -> DriftReport:
    found = caller.find_session(session)
    report = drift(caller.db, found)
    if with_diffs:
        add_diffs(caller.db, found, report)
    return report


@operation(
    "anchors",
    "commits, pull requests, run ids and hashes in a session's results",
    tool=Tool(
        name="session_anchors",
        description="The commits, pull requests, run ids and hashes in a session's tool results.",
    ),
    arguments=[
        SESSION,
        Argument(
            name="find",
            cli="--find VALUE",
            about="search every session for a value, or the start of one",
        ),
    ],
    word=format_anchors,
)
def run_anchors(caller: Caller, session: str = "", find: str = "") -> AnchorsReport:
    if find and not session:
        return anchors(caller.db, None, find)
    return anchors(caller.db, caller.find_session(session).id, find)


@operation("lost", "uncommitted work that was destroyed, and can come back", word=format_lost)
def run_lost(caller: Caller) -> LostReport:
    return lost(caller.db, caller.checkout)


def has_conflicts(report: RestoreReport) -> bool:
    is_in_vain = bool(report.get("gone")) and not report["restored"]
    return bool(report["conflicts"]) or is_in_vain


@operation(
    "restore",
    "bring lost work back, leaving later edits in place",
    arguments=[
        Argument(
            name="names",
            shape="string[]",
            cli="LOSS_OR_PATH",
            about="default: this checkout's latest loss",
        ),
        Argument(name="version", cli="--version ID", about="put exactly this version back"),
        switch("only_print", "--print", "show the lost text, and change nothing"),
    ],
    word=format_restore,
    refused=has_conflicts,
)
def run_restore(
    caller: Caller, names: Sequence[str] = (), version: str = "", only_print: bool = False
) -> RestoreReport:
    return restore(caller.db, caller.checkout, caller.session, names, version, only_print)


@operation(
    tool=Tool(
        name="restore_work",
        description="Bring back uncommitted work that was destroyed. Without `loss`, list the "
        "losses.",
        writes=True,
        changes_files=True,
    ),
    arguments=[Argument(name="loss", mcp="loss", about="a loss's id, or a path")],
    word=str,
)
def run_restore_work(caller: Caller, loss: str = "") -> str:
    if not loss.strip():
        return format_lost(run_lost(caller))
    report = run_restore(caller, [loss.strip()])
    if not report["conflicts"]:
        return format_restore(report)
    texts = run_restore(caller, [loss.strip()], only_print=True).get("texts", {})
    quoted = [f"{name} was: {json.dumps(texts[name][:4000])}" for name in report["conflicts"][:5]]
    return "\n".join([format_outcome(report), *quoted])


@operation(
    "versions",
    "the uncommitted versions that are kept of a file",
    arguments=[
        Argument(name="path", cli="PATH", required=True),
        switch("forget", "--forget", "erase them, or those of all the files in a folder"),
    ],
    word=format_versions,
)
def run_versions(caller: Caller, path: str, forget: bool = False) -> VersionsReport:
    if forget:
        return forget_versions(caller.db, caller.checkout, path)
    return versions(caller.db, caller.checkout, path)


@operation(
    "blame",
    "who wrote each line of a file, and for which task",
    arguments=[Argument(name="path", cli="PATH", required=True)],
    word=format_blame,
)
def run_blame(caller: Caller, path: str) -> BlameReport:
    return blame_lines(caller.db, caller.checkout, path)


@operation(
    "diff", "one session's uncommitted changes", arguments=[OWNER, ONLY_PATHS], word=format_changes
)
def run_diff(caller: Caller, owner: str = "", paths: Sequence[str] = ()) -> ChangesReport:
    if hasattr(sys.stdout, "reconfigure"):  # a patch must keep the bytes that are not UTF-8
        sys.stdout.reconfigure(errors="surrogateescape")
    return diff(SessionChanges(caller.db, caller.checkout, caller.find_owner(owner), paths))


def made_no_commit(report: ChangesReport) -> bool:
    return not report["commit"]


@operation(
    "commit",
    "commit exactly one session's changes",
    arguments=[
        OWNER,
        Argument(name="message", cli="--message MESSAGE", letter="-m", required=True),
        ONLY_PATHS,
    ],
    word=format_commit,
    refused=made_no_commit,
)
def run_commit(
    caller: Caller, message: str, owner: str = "", paths: Sequence[str] = ()
) -> ChangesReport:
    return commit_changes(caller.db, caller.checkout, caller.find_owner(owner), paths, message)


@operation(
    "undo",
    "take exactly one session's changes out of the files",
    arguments=[OWNER, ONLY_PATHS],
    word=format_undo,
)
def run_undo(caller: Caller, owner: str = "", paths: Sequence[str] = ()) -> ChangesReport:
    return undo(
        SessionChanges(caller.db, caller.checkout, caller.find_owner(owner), paths), caller.session
    )


@operation(
    tool=Tool(
        name="my_changes",
        description="Show, commit or undo only your own uncommitted lines, even in files that "
        "others have changed too.",
        writes=True,
        changes_files=True,
    ),
    arguments=[
        Argument(name="action", mcp="action", required=True, about="diff, commit or undo"),
        Argument(name="message", mcp="message", about="for a commit"),
        replace(ONLY_PATHS, cli=""),
    ],
    word=str,
)
def run_my_changes(
    caller: Caller, action: str, message: str = "", paths: Sequence[str] = ()
) -> str:
    action = one_of(action, ["diff", "commit", "undo"], "action")
    if not session_by_id(caller.db, caller.session):
        raise ArchieError("it is not known which session you are, so no changes are known as yours")
    if action == "commit":
        return format_commit(run_commit(caller, message, caller.session, paths))
    if action == "undo":
        return format_undo(run_undo(caller, caller.session, paths))
    text = printable(format_changes(run_diff(caller, caller.session, paths)).replace("\r\n", "\n"))
    if len(text) > PATCH_LIMIT:
        return f"{text[:PATCH_LIMIT]}\n\nThere is more. Give paths to see a part."
    return text


@operation(
    "conflicts",
    "what a merge of any two worktrees would stop at, committed or not",
    word=format_conflicts,
    refused=lambda report: bool(report["conflicts"]),
    refused_if="there is a conflict",
)
def run_conflicts(caller: Caller) -> ConflictsReport:
    return conflicts(caller.db, caller.checkout)


@operation(
    "log",
    "what happened in this project, turn by turn",
    arguments=[
        Argument(name="session", cli="ID", about="only this session"),
        Argument(name="since", cli="--since AGE", about="such as 30m, 2h or 3d (default: 1d)"),
    ],
    word=format_log,
)
def run_log(caller: Caller, session: str = "", since: str = "") -> LogReport:
    found = caller.find_session(session) if session else None
    earliest = found.first if found and not since else time.time() - duration_in(since or "1d")
    return day_log(caller.db, caller.checkout, found, earliest)


@operation("model", "the elements, rules and decisions", word=format_model_report)
def run_model(caller: Caller) -> ModelReport:
    return describe_model(caller.checkout)


@operation(
    tool=Tool(
        name="get_architecture",
        description="The project's elements, rules and decisions: all of them, or those that "
        "concern a task.",
    ),
    arguments=[Argument(name="task", mcp="task")],
    word=str,
)
def run_architecture(caller: Caller, task: str = "") -> str:
    model = load_model(caller.checkout)
    targets = widened(model, targets_of_task(model, one_line(task, TASK_LIMIT))) if task else []
    if targets:
        context = context_of(caller.desk, model, targets, task)
        return fitted(lambda most: format_architecture(context, most))
    whole = format_model_report(describe_model(caller.checkout))
    if len(whole) < 4 * BRIEFING_LIMIT:
        return whole
    beginning = whole[: 4 * BRIEFING_LIMIT].rpartition("\n")[0]
    return f"{beginning}\n\nThere is more. Give a task to see the part that concerns it."


@operation(
    "plan",
    "a task's elements, in order",
    tool=Tool(
        name="plan_work",
        description="Plan non-trivial work: the elements to change in dependency order, what "
        "binds each, who is nearby.",
    ),
    arguments=[TASK],
    word=format_plan,
)
def run_plan(caller: Caller, task: str) -> PlanReport:
    return plan(caller.desk, task)


@operation(
    "impact",
    "what depends on this, and who is there",
    tool=Tool(
        name="impact_of",
        description="What depends on an element or path, who owns it, and who is working there.",
    ),
    arguments=[
        Argument(
            name="subject",
            cli="ELEMENT_OR_PATH",
            mcp="element",
            required=True,
            convert=as_meant,
            about="an element's name, or a path",
        )
    ],
    word=format_impact,
)
def run_impact(caller: Caller, subject: str) -> ImpactReport:
    return impact(caller.desk, subject)


def is_denied(report: Briefing) -> bool:
    return report["gate"] == "deny"


@operation(
    "gate",
    "check a task against leases and rules, taking no lease",
    arguments=[TASK, *TARGETS],
    word=format_briefing,
    refused=is_denied,
)
def run_gate(
    caller: Caller,
    task: str,
    elements: Sequence[str] = (),
    paths: Sequence[str] = (),
    exclusive: bool = False,
) -> Briefing:
    return gate(caller.desk, task, elements, paths, exclusive)


@operation(
    "lease start",
    "pass the gate and lease the task's targets",
    tool=Tool(
        name="start_work_session",
        description="Call before your first edit. Leases the targets and returns a briefing with a "
        "verdict. On warn, address every reason. On deny, tell the user and do not work around it.",
        writes=True,
    ),
    arguments=[
        TASK,
        Argument(
            name="holder",
            cli="--agent NAME",
            mcp="agentName",
            about="how other agents should refer to you",
        ),
        *TARGETS,
        Argument(
            name="wait",
            shape="number",
            cli="--wait SECONDS",
            about="ask for an exclusive lease, and wait this long for it",
        ),
    ],
    word=format_briefing,
    refused=is_denied,
)
def run_lease_start(
    caller: Caller,
    task: str,
    holder: str = "",
    elements: Sequence[str] = (),
    paths: Sequence[str] = (),
    exclusive: bool = False,
    wait: float = 0.0,
) -> Briefing:
    if not 0 <= wait <= 86400:
        raise ArchieError("--wait takes a number of seconds, up to 86400")
    give_up = time.monotonic() + wait
    desk = caller.desk
    while True:
        briefing = gate(desk, task, elements, paths, exclusive or wait > 0, True, holder)
        left = give_up - time.monotonic()
        if not is_denied(briefing) or left <= 0:
            return briefing
        time.sleep(min(left, WAIT_STEP * (10 if shared_remote(caller.checkout) else 1)))
        desk = Desk(current_store(), caller.checkout, caller.session)


@operation(
    "lease heartbeat",
    "keep leases for 30 minutes",
    tool=Tool(
        name="heartbeat_work_session",
        description="Keep your leases for another 30 minutes.",
        writes=True,
    ),
    arguments=[LEASE],
    word=format_state,
)
def run_lease_heartbeat(caller: Caller, lease: str | None = None) -> StateReport:
    return heartbeat(caller.desk, lease)


@operation(
    "lease list",
    "who has declared what",
    tool=Tool(
        name="list_work_sessions", description="Who has declared which work in this project."
    ),
    arguments=[
        switch("everything", "--all", "include expired, finished and cancelled work"),
        switch("active_only", "", "default: true", mcp="activeOnly"),
    ],
    word=format_leases,
)
def run_lease_list(
    caller: Caller, everything: bool = False, active_only: bool = True
) -> LeasesReport:
    return list_work(caller.desk, everything or not active_only)


@operation(
    "lease finish",
    "release the leases and leave an account",
    tool=Tool(
        name="finish_work_session",
        description="Release your leases, and leave an honest account for whoever works here next.",
        writes=True,
    ),
    arguments=[
        LEASE,
        Argument(
            name="summary",
            cli="--summary SUMMARY",
            mcp="summary",
            required=True,
            about="what was done, and what was not",
        ),
        Argument(
            name="decisions",
            shape="string[]",
            cli="--decision DECISION",
            mcp="decisions",
            about="what was decided",
        ),
        Argument(
            name="follow_ups",
            shape="string[]",
            cli="--follow-up FOLLOW_UP",
            mcp="followUps",
            about="what is left to do",
        ),
        Argument(
            name="used",
            shape="string[]",
            mcp="usedMemories",
            about="titles or ids of the memories that helped",
        ),
        switch(
            "propose",
            "--change-request",
            "propose the model edits that the code now implies, for a person to merge",
            mcp="createChangeRequest",
        ),
        Argument(
            name="elements",
            shape="object[]",
            mcp="modelChanges",
            about="elements to add or change: {name, kind?, parent?, description?, paths?, uses?, "
            "owners?, tags?}, or {name, remove: true}. Opens a change request",
        ),
    ],
    word=format_finish,
)
def run_lease_finish(
    caller: Caller,
    summary: str,
    lease: str | None = None,
    decisions: Sequence[str] = (),
    follow_ups: Sequence[str] = (),
    used: Sequence[str] = (),
    propose: bool = False,
    elements: Sequence[object] = (),
) -> FinishReport:
    proposals = elements if propose or elements else None
    return finish(caller.desk, lease, summary, decisions, follow_ups, proposals, used)


@operation(
    "lease cancel", "release the leases without an account", arguments=[LEASE], word=format_state
)
def run_lease_cancel(caller: Caller, lease: str | None = None) -> LeaseRow:
    return cancel(caller.desk, lease)


@operation(
    "sync",
    "share leases and memories with other machines, over a git remote",
    arguments=[
        replace(
            switch("enable", "--enable", "turn sharing on for this clone"), is_alternative=True
        ),
        replace(
            switch("disable", "--disable", "withdraw its leases, and stop"), is_alternative=True
        ),
        Argument(name="remote", cli="--remote NAME", about="with --enable (default: origin)"),
    ],
    word=format_sync,
)
def run_sync(
    caller: Caller, enable: bool = False, disable: bool = False, remote: str = ""
) -> SyncReport:
    if enable:
        return enable_sharing(caller.desk, remote or "origin")
    if remote:
        raise ArchieError("--remote goes with --enable")
    return disable_sharing(caller.desk) if disable else sync(caller.desk)


def has_blocking_violation(report: CheckReport) -> bool:
    blocked = blocking(os.environ.get)
    return any(violation["severity"] in blocked for violation in report["violations"])


def slow_rules(report: CheckReport) -> str:
    return "; ".join(report["errors"])


@operation(
    "check",
    "apply the rules to files, for CI and pre-commit",
    tool=Tool(
        name="check_conformance",
        description="Apply the project's rules to files. Use it after writing through the shell.",
        word=functools.partial(format_check, most=50),
    ),
    arguments=[
        Argument(
            name="paths",
            shape="string[]",
            cli="PATH",
            mcp="paths",
            convert=from_current_folder,
            about="files, folders or globs (default: every file)",
        ),
        switch("staged", "--staged", "check what is staged, as it is staged"),
        Argument(
            name="since",
            cli="--since REV",
            about="report only what was added since the merge base with this branch or commit",
        ),
    ],
    word=format_check,
    formats={"github": format_annotations},
    refused=has_blocking_violation,
    complaint=slow_rules,
)
def run_check(
    caller: Caller, paths: Sequence[str] = (), staged: bool = False, since: str | None = None
) -> CheckReport:
    return check(caller.checkout, paths, staged, since)


@operation("changes list", "every change request", word=format_proposals)
def run_changes_list(caller: Caller) -> ProposalsReport:
    return {"changes": [proposal.row() for proposal in caller.desk.proposals.starting()]}


@operation("changes show", "a request as a diff", arguments=[PROPOSAL], word=format_proposal)
def run_changes_show(caller: Caller, proposal: str) -> ProposalRow:
    return show_proposal(caller.desk, proposal)


@operation(
    "changes merge",
    f"write a request into {MODEL_FILE}",
    arguments=[PROPOSAL],
    word=format_proposal,
)
def run_changes_merge(caller: Caller, proposal: str) -> ProposalRow:
    return decide_proposal(caller.desk, proposal, "merged")


@operation("changes reject", "close a request unmerged", arguments=[PROPOSAL], word=format_proposal)
def run_changes_reject(caller: Caller, proposal: str) -> ProposalRow:
    return decide_proposal(caller.desk, proposal, "rejected")


@operation(
    "memory add",
    "store a lesson, or confirm it if it is known",
    tool=Tool(
        name="remember",
        description="Store one lesson that the code cannot show, for later agents. Restating a "
        "known fact confirms it.",
        writes=True,
    ),
    arguments=[
        Argument(
            name="title",
            cli="TITLE",
            mcp="title",
            required=True,
            about=f"up to {TITLE_LIMIT} characters",
        ),
        Argument(
            name="content",
            cli="CONTENT",
            mcp="content",
            required=True,
            about=f"up to {CONTENT_LIMIT} characters; may link to [[Another title]], [[Element]] "
            "or [[ADR-3]]",
        ),
        Argument(
            name="element",
            cli="--element ELEMENT",
            mcp="element",
            about="the element whose briefings should carry it",
        ),
        Argument(
            name="path",
            cli="--path PATH",
            mcp="path",
            convert=as_meant,
            about="the file or folder that it is about; whoever edits there is told of a pitfall",
        ),
        Argument(
            name="kind",
            cli="--kind KIND",
            mcp="kind",
            about="note (default), convention or pitfall",
        ),
        Argument(
            name="supersedes",
            cli="--supersedes TITLE",
            mcp="supersedes",
            about="the title or id of a memory that is now wrong",
        ),
    ],
    word=format_remembered,
)
def run_memory_add(
    caller: Caller,
    title: str,
    content: str,
    element: str = "",
    path: str = "",
    kind: str = "note",
    supersedes: str = "",
) -> RememberReport:
    memory = Memory(title=title, content=content, kind=kind, author=caller.desk.author())
    if element:
        memory.element = load_model(caller.checkout).element(element).name
    if path:
        memory.pins = [f"/{normal_pattern(caller.checkout, path)}"]
    return caller.desk.memories.remember(memory, supersedes)


@operation(
    "memory recall",
    "search by meaning",
    tool=Tool(
        name="recall",
        description="Search what earlier agents learned in this project. Use it in unfamiliar "
        "code.",
    ),
    arguments=[
        Argument(name="query", cli="QUERY", mcp="query", required=True),
        Argument(name="limit", shape="integer", cli="--limit N", about="how many (default: 5)"),
        Argument(name="lease", mcp="sessionId", about="your work session"),
    ],
    word=format_memories,
)
def run_memory_recall(
    caller: Caller, query: str, limit: int = 5, lease: str = ""
) -> MemoriesReport:
    desk = caller.desk
    report = desk.memories.recall(query, limit)
    if lease.strip():  # or the session that opened one
        found = desk.leases.latest_of(one_line(lease)) or desk.find_lease(lease)
        desk.memories.serve(found.id, report["memories"])
    return report


@operation("memory show", "one, with links and history", arguments=[MEMORY], word=format_shown)
def run_memory_show(caller: Caller, name: str) -> ShownMemory:
    return caller.desk.memories.show(name, caller.checkout)


@operation(
    "memory confirm",
    "say that one still holds",
    tool=Tool(
        name="confirm_memory",
        description="Say that a memory still holds, which keeps it fresh.",
        writes=True,
    ),
    arguments=[MEMORY],
    word=format_touched,
)
def run_memory_confirm(caller: Caller, name: str) -> MemoryRow:
    return caller.desk.memories.confirm(name)


@operation("memory forget", "delete one", arguments=[MEMORY], word=format_touched)
def run_memory_forget(caller: Caller, name: str) -> MemoryRow:
    return caller.desk.memories.forget(name)


@operation(
    "memory list",
    "every memory",
    arguments=[switch("retired", "--all", "include superseded ones")],
    word=functools.partial(format_memories, limit=80),
)
def run_memory_list(caller: Caller, retired: bool = False) -> MemoriesReport:
    return {"memories": caller.desk.memories.everything(retired)}


@operation(
    "memory export",
    "write them as JSON Lines that a team can commit",
    arguments=[Argument(name="path", cli="FILE", about="default: standard output"), ALWAYS_JSON],
    word=prints_itself,
)
def run_memory_export(caller: Caller, path: str = "-", as_json: bool = True) -> None:
    text = format_export(caller.desk.memories.everything(retired=True))
    if path == "-":
        sys.stdout.write(text)
        return
    with open(path, "w", encoding="utf-8") as file:
        file.write(text)


@operation(
    "memory import",
    "merge an export",
    arguments=[Argument(name="path", cli="FILE", required=True, about="or - for standard input")],
    word=format_imported,
)
def run_memory_import(caller: Caller, path: str) -> ImportReport:
    try:
        with open(0 if path == "-" else path, encoding="utf-8-sig") as file:
            text = file.read(IMPORT_LIMIT + 1)
    except UnicodeDecodeError:
        raise ArchieError(f"nothing was imported: {path} is not UTF-8; save it as that") from None
    report = caller.desk.memories.absorb(parse_export(text, path))
    if holds_tokens(text):
        report["masked"] = True
    return report


@operation("demo", "watch two stand-in agents in a temporary repository", word=prints_itself)
def run_demo(caller: Caller) -> None:
    demo()


NO_GUARD = switch("no_guard", "--no-guard", "only record: deny nothing and tell the agent nothing")
NO_KEEP = switch("no_keep", "--no-keep", "keep no copies of uncommitted files")
PLUGGED = Argument(
    name="names",
    shape="string[]",
    cli="HARNESS",
    about=f"{', '.join(HARNESSES)} (default: all that are found)",
)


@operation(
    "install",
    "add Archie to harnesses as a plugin, or upgrade it",
    arguments=[PLUGGED, NO_GUARD, NO_KEEP],
    word=format_plugins,
    complaint=plugin_failures,
)
def run_install(
    caller: Caller, names: Sequence[str] = (), no_guard: bool = False, no_keep: bool = False
) -> PluginsReport:
    return install(names, not no_guard, not no_keep)


@operation(
    "uninstall",
    "remove the plugins, and leave the state",
    arguments=[PLUGGED],
    word=format_plugins,
    complaint=plugin_failures,
)
def run_uninstall(caller: Caller, names: Sequence[str] = ()) -> PluginsReport:
    return uninstall(names)


@operation(
    "init",
    "write the model, the MCP entry and the agents' instructions",
    arguments=[
        Argument(
            name="workspace",
            cli="--from WORKSPACE",
            about="take the model from a Structurizr workspace.json or .dsl",
        )
    ],
    word=format_init,
)
def run_init(caller: Caller, workspace: str | None = None) -> InitReport:
    return init(caller.checkout, workspace)


def is_unwell(report: DoctorReport) -> bool:
    return not report["ok"]


@operation(
    "doctor", "check the wiring, the state and the model", word=format_doctor, refused=is_unwell
)
def run_doctor(caller: Caller) -> DoctorReport:
    return doctor(caller.checkout)


@operation(
    "console",
    "who needs you, and what happened, on a live page",
    arguments=[
        Argument(
            name="port",
            shape="integer",
            cli="--port PORT",
            about="on 127.0.0.1 (default: the last one, or any that is free)",
        )
    ],
    word=prints_itself,
)
def run_console(caller: Caller, port: int = 0) -> None:
    serve_console(caller.checkout, port)


@operation(
    "hook print",
    "print the settings that wire a harness to Archie",
    arguments=[
        Argument(
            name="harness",
            cli="HARNESS",
            required=True,
            convert=str.lower,
            choices=list(HARNESSES),
            about=", ".join(HARNESSES),
        ),
        switch("no_server", "--no-server", "never start the server; events go through the spool"),
        NO_GUARD,
        NO_KEEP,
        switch("portable", "--portable", "name no path of this machine, for a committed file"),
        ALWAYS_JSON,
    ],
    word=prints_itself,
)
def run_hook_print(
    caller: Caller,
    harness: str,
    no_server: bool = False,
    no_guard: bool = False,
    no_keep: bool = False,
    portable: bool = False,
    as_json: bool = True,
) -> None:
    settings = hook_settings(harness, not no_server, not no_guard, portable, not no_keep)
    print(json.dumps(settings, indent=2))
    print(format_directions(HARNESSES[harness], portable, not no_keep), file=sys.stderr)


@operation(
    "serve",
    "keep a warm interpreter that makes hooks faster",
    arguments=[
        replace(switch("detach", "--detach", "start it in the background"), is_alternative=True),
        replace(switch("stop", "--stop", "stop it"), is_alternative=True),
    ],
    word=prints_itself,
)
def run_serve(caller: Caller, detach: bool = False, stop: bool = False) -> None:
    listening = f"Listening on {tilde(home('archie.sock'))}."
    if stop:
        print("Stopped." if stop_server() else "No server was running.")
    elif detach:
        start_server()
        print(listening)
    elif not serve(lambda: print(listening, flush=True)):
        print("A server is already running; `archie serve --stop` stops it.")


class ScanReport(Ingested):
    pruned: NotRequired[int]
    rebuilt: NotRequired[bool]


def format_scan(report: ScanReport) -> str:
    sentences = [f"Ingested {count(report['ingested'], 'event')}."]
    if report["skipped"]:
        sentences.append(f"Skipped {count(report['skipped'], 'damaged line')}.")
    if report["newer"]:
        sentences.append(f"Left {count(report['newer'], 'line')} for a newer Archie.")
    if "pruned" in report:
        sentences.append(f"Forgot {count(report['pruned'], 'session')}.")
    if "rebuilt" in report:
        sentences.append("Rebuilt what is derived from events.")
    return " ".join(sentences)


def show_progress(share: float) -> None:
    if sys.stderr.isatty():
        line = f"\rIngesting {share:4.0%}" if share < 1 else "\r\033[K"
        print(line, end="", file=sys.stderr, flush=True)


def prune(db: Store, days: float) -> int:
    """Forget the sessions that have been silent for `days`, give the space back, and count them."""
    with db.transaction():
        forgotten = forget_sessions(db, time.time() - days * 86400)
        forget_told(db, forgotten)
    forget_aliases(set(forgotten))
    db.compact()
    return len(forgotten)


@operation(
    "scan",
    "move spooled events into the database",
    arguments=[
        switch("afresh", "--rebuild", "redo everything that is derived from events"),
        Argument(
            name="days",
            shape="number",
            cli="--prune DAYS",
            about="forget sessions that have been silent this long",
        ),
    ],
    word=format_scan,
)
def run_scan(caller: Caller, afresh: bool = False, days: float | None = None) -> ScanReport:
    if days is not None and not days >= 0:
        raise ArchieError("--prune takes a number of days, 0 or more")
    db = open_store()
    counts = ingest(db, spool_files(), show_progress)
    report: ScanReport = {
        "ingested": counts["ingested"],
        "skipped": counts["skipped"],
        "newer": counts["newer"],
    }
    if days is not None:
        report["pruned"] = prune(db, days)
    if afresh:
        rebuild(db)
        report["rebuilt"] = True
    trim(db, room_for_copies())
    return report


# ---- MCP -----------------------------------------------------------------------------------------
# The operations over stdio, as tools that answer in Markdown.

MCP_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
STATELESS_VERSION = "2026-07-28"  # it has no `initialize`: each request names it
MCP_META = "io.modelcontextprotocol/"
MCP_SERVER = {"name": "archie", "version": VERSION}
MCP_INSTRUCTIONS = (
    "Other agents may share this checkout. Call start_work_session before your first edit."
)
MESSAGE_LIMIT = 4 << 20
IGNORED_ARGUMENT = "projectId"  # agents that know other tools of this kind send it
BY_A_MODEL = Dialect(
    forgiving=False,
    key="argument",
    not_an_object="the arguments must be an object",
    shapes={
        "string": "a string",
        "boolean": "a boolean",
        "string[]": "an array of strings",
        "object[]": "an array of objects",
    },
)


class ProtocolError(Exception):
    """A JSON-RPC error: its code, its message and perhaps data."""


class ToolCaller(Caller):
    def __init__(self, named_session: str) -> None:
        self.named_session = named_session

    @functools.cached_property
    def session(self) -> str:
        return first_id(self.named_session) if self.named_session else calling_session(self.db)

    @functools.cached_property
    def checkout(self) -> Checkout:
        """This process stays where it was started, while its agent may move on to a worktree."""
        folder = os.environ.get(DEFAULT_HARNESS.project_variable) or os.getcwd()
        started_in = checkout_of(real_path(folder))
        session = session_by_id(self.db, self.session)
        is_in_a_plugin = os.path.exists(f"{folder}/{SKILL_FILE}") and not is_there(folder)
        if not session and is_in_a_plugin:
            cause = "this session's hooks have not run, so its project is not known"
            raise ArchieError(f"{cause}; ask the user to trust them in /hooks")
        if not session:
            return started_in
        own = checkout_of(session.root)
        return own if is_in_a_plugin or own.project() == started_in.project() else started_in


def tools() -> dict[str, tuple[Tool, Operation]]:
    return {each.tool.name: (each.tool, each) for each in OPERATIONS if each.tool}


def tool_arguments(operation: Operation) -> dict[str, Argument]:
    return {argument.mcp: argument for argument in operation.arguments if argument.mcp}


def required_names(arguments: Mapping[str, Argument]) -> list[str]:
    return [name for name, each in arguments.items() if each.required or each.required_by_tool]


def argument_schema(argument: Argument) -> Json:
    schema: Json = {"type": argument.shape}
    if argument.shape.endswith("[]"):
        schema = {"type": "array", "items": {"type": argument.shape.removesuffix("[]")}}
    if argument.about:
        schema["description"] = capitalised(argument.about)
    return schema


def describe_tool(tool: Tool, operation: Operation) -> Json:
    arguments = tool_arguments(operation)
    properties = {name: argument_schema(argument) for name, argument in arguments.items()}
    properties[IGNORED_ARGUMENT] = {"type": "string", "description": "Ignored"}
    return {
        "name": tool.name,
        "description": tool.description,
        "inputSchema": {
            "type": "object",
            "properties": properties,
            "required": required_names(arguments),
        },
        "annotations": {
            "readOnlyHint": not tool.writes,
            "destructiveHint": tool.changes_files,
            "openWorldHint": False,
        },
    }


def checked_arguments(operation: Operation, given: object) -> Json:
    """A tool call's arguments, under the names of the function's parameters."""
    arguments = tool_arguments(operation)
    if isinstance(given, dict):
        given = {name: value for name, value in given.items() if value is not None}
        given.pop(IGNORED_ARGUMENT, None)
    shapes = {name: argument.shape for name, argument in arguments.items()}
    shapes[IGNORED_ARGUMENT] = "string"
    fields = checked_fields(given, shapes, BY_A_MODEL)
    missing = [name for name in required_names(arguments) if name not in fields]
    if missing:
        raise ArchieError(f"missing argument: {', '.join(missing)}")
    return {arguments[name].name: value for name, value in fields.items()}


def raise_complaint(operation: Operation, report: object) -> None:
    complaint = operation.complaint(report) if operation.complaint else ""
    if complaint:
        raise ArchieError(complaint)


def call_tool(params: Json) -> Json:
    name = field(params, "name", str)
    if name not in tools():
        raise ProtocolError(-32602, f"Unknown tool {quote(name)}; {suggestion(name, tools())}")
    tool, operation = tools()[name]
    word = tool.word or operation.word
    caller = ToolCaller(one_line(field(params.get("_meta"), "sessionId", str)))
    try:
        arguments = checked_arguments(operation, params.get("arguments") or {})
        report = operation.run(caller, **arguments)
        raise_complaint(operation, report)
    except FAILURES as error:
        return tool_result(one_line(explain_to_caller(error), 1000), is_error=True)
    return tool_result(word(report), is_error=False)


def tool_result(text: str, is_error: bool) -> Json:
    return {"content": [{"type": "text", "text": text}], "isError": is_error}


def mcp_result(method: str, params: Json) -> Json:
    if method == "initialize":
        asked = params.get("protocolVersion")
        return {
            "protocolVersion": asked if asked in MCP_VERSIONS else MCP_VERSIONS[0],
            "capabilities": {"tools": {}},
            "serverInfo": MCP_SERVER,
            "instructions": MCP_INSTRUCTIONS,
        }
    if method == "tools/list":
        return {"tools": [describe_tool(tool, operation) for tool, operation in tools().values()]}
    if method == "tools/call":
        return call_tool(params)
    if method == "ping":
        return {}
    raise ProtocolError(-32601, f"Method not found: {one_line(method)}")


def versioned_result(method: str, params: Json) -> Json:
    version = field(params.get("_meta"), f"{MCP_META}protocolVersion", str)
    if not version or version in MCP_VERSIONS:
        return mcp_result(method, params)
    supported = [STATELESS_VERSION, *MCP_VERSIONS]
    if version != STATELESS_VERSION:
        choice = {"supported": supported, "requested": version}
        raise ProtocolError(-32022, "Unsupported protocol version", choice)
    result: Json = {"resultType": "complete", "_meta": {f"{MCP_META}serverInfo": MCP_SERVER}}
    if method != "tools/call":
        result.update(ttlMs=0, cacheScope="public")
    if method == "server/discover":
        offer = {"capabilities": {"tools": {}}, "instructions": MCP_INSTRUCTIONS}
        return {**result, **offer, "supportedVersions": supported}
    return {**result, **mcp_result(method, params)}


def rpc_error(request_id: object, code: int, message: str, data: Json | None = None) -> Json:
    error = {"code": code, "message": message, **({"data": data} if data else {})}
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def rpc_reply(message: object) -> Json | None:
    """The reply to one message; None to a notification or a response."""
    if not isinstance(message, dict):
        return rpc_error(None, -32600, "A message must be an object")
    is_notification = "method" in message and "id" not in message
    if is_notification or "result" in message or "error" in message:
        return None
    request_id = message["id"] if type(message.get("id")) in (str, int) else None
    if request_id is None or not field(message, "method", str):
        return rpc_error(request_id, -32600, "A request needs an id and a method")
    try:
        result = versioned_result(message["method"], field(message, "params", dict))
    except ProtocolError as error:
        return rpc_error(request_id, *error.args)
    except Exception as error:
        log("mcp", error)
        return rpc_error(request_id, -32603, f"Internal error; see {home('archie.log')}")
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def mcp_reply(line: bytes) -> Json | list[Json] | None:
    if len(line) > MESSAGE_LIMIT:
        return rpc_error(None, -32600, f"A message may have at most {MESSAGE_LIMIT >> 20} MB")
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        return rpc_error(None, -32700, "Parse error: expected one JSON message on a line")
    if isinstance(message, list) and message:  # a batch, which version 2025-03-26 allows
        return list(filter(None, map(rpc_reply, message))) or None
    return rpc_reply(message)


def read_message() -> bytes:
    """The next line, or as much of it as shows that it is too long."""
    line = rest = sys.stdin.buffer.readline(MESSAGE_LIMIT + 1)
    while rest and not rest.endswith(b"\n"):
        rest = sys.stdin.buffer.readline(MESSAGE_LIMIT)
    return line


@operation("mcp", "serve the MCP tools on stdin and stdout", word=prints_itself)
def run_mcp(caller: Caller) -> None:
    for line in iter(read_message, b""):
        reply = mcp_reply(line) if line.strip() else None
        if reply:
            print(json.dumps(reply, separators=(",", ":")), flush=True)


# ---- Command line --------------------------------------------------------------------------------
# The operations as commands. The exit code is 0 for an answer, 1 for a refusal, 2 for an error.

if TYPE_CHECKING:
    from argparse import ArgumentParser

DESCRIPTION = "Keeps coding agents on one machine from tripping over each other."
GUARD_SUMMARY = "decide on one pending call from stdin (`guard [HARNESS]`); harnesses run this"
LONG_SPELLINGS = (["session", "drift"], ["session", "anchors"], ["agent", "status"])


def argparse_options(argument: Argument) -> Json:
    flag, _, placeholder = argument.cli.partition(" ")
    if argument.shape == "boolean":
        return {"dest": argument.name, "action": "store_true", "help": argument.about}
    is_list = argument.shape == "string[]"
    options: Json = {"help": argument.about, "choices": argument.choices, "type": argument.convert}
    if argument.shape in ("integer", "number"):
        options["type"], _ = SHAPES[argument.shape]
    if flag.startswith("--"):
        options.update(dest=argument.name, metavar=placeholder, required=argument.required)
        if is_list:
            options.update(action="append", help=f"{argument.about}; repeatable")
    else:
        options["metavar"] = argument.cli
        if not argument.required:
            options["nargs"] = "*" if is_list else "?"
    return options


def add_arguments(parser: ArgumentParser, operation: Operation) -> None:
    arguments = [argument for argument in operation.arguments if argument.cli]
    if operation.has_report:
        arguments.insert(0, switch("wants_json", "--json", "print JSON"))
    if operation.watchable:
        arguments.append(switch("watch", "--watch", "redraw every second"))
    if operation.formats:
        choices = list(operation.formats)
        flag = f"--format {'|'.join(choices)}"
        about = "word the report for that service"
        arguments.append(Argument(name="wording", cli=flag, choices=choices, about=about))
    if operation.refused_if:
        arguments.append(switch("exit_code", "--exit-code", f"exit 1 if {operation.refused_if}"))
    has_alternatives = any(argument.is_alternative for argument in arguments)
    alternatives = parser.add_mutually_exclusive_group() if has_alternatives else parser
    for argument in arguments:
        name = argument.cli.split()[0] if argument.cli.startswith("--") else argument.name
        holder = alternatives if argument.is_alternative else parser
        flags = [argument.letter, name] if argument.letter else [name]
        holder.add_argument(*flags, default=None, **argparse_options(argument))


def build_parser() -> ArgumentParser:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise ArchieError(f"{message}; see `{self.prog} --help`")

    def add_command(group: str, name: str, summary: str) -> ArgumentParser:
        description = f"{capitalised(summary)}."
        return groups[group].add_parser(name, help=summary, description=description)

    def add_group(parser: ArgumentParser) -> argparse._SubParsersAction[ArgumentParser]:
        return parser.add_subparsers(metavar="COMMAND", required=True)

    top = Parser(prog="archie", description=DESCRIPTION)
    top.add_argument("--version", action="version", version=f"archie {VERSION}")
    groups = {"": add_group(top)}
    for each in OPERATIONS:
        if not each.command:
            continue
        group, _, name = each.command.rpartition(" ")
        if group not in groups:
            groups[group] = add_group(add_command("", group, GROUPS.get(group, group)))
        parser = add_command(group, name, each.summary)
        parser.set_defaults(operation=each)
        add_arguments(parser, each)
    add_command("", "guard", GUARD_SUMMARY)  # for its help alone: the Doorstep runs it
    return top


def watch(make_report: Callable[[], object], word: Callable[[Any], str], wants_json: bool) -> None:
    clear = "\033[H\033[2J" if sys.stdout.isatty() else ""
    while True:
        report = make_report()
        print(json.dumps(report) if wants_json else f"{clear}{word(report)}\n", flush=True)
        time.sleep(1)


def run_command(argv: list[str]) -> int:
    if argv == ["mcp"]:  # a harness is waiting, so spare it the building of the parser
        run_mcp(Caller())
        return 0
    if argv[:2] in LONG_SPELLINGS:
        argv = argv[1:]
    parsed = vars(build_parser().parse_args(argv or ["--help"]))
    given = {name: value for name, value in parsed.items() if value is not None}
    operation: Operation = given.pop("operation")
    wants_json = given.pop("wants_json", False)
    word = operation.formats.get(given.pop("wording", ""), operation.word)
    may_refuse = given.pop("exit_code", False) or not operation.refused_if
    if given.pop("watch", False):
        watch(lambda: operation.run(Caller(), **given), word, wants_json)

    report = operation.run(Caller(), **given)
    if operation.has_report:
        print(json.dumps(report, indent=2) if wants_json else word(report))
    sys.stdout.flush()
    raise_complaint(operation, report)
    return 1 if may_refuse and operation.refused and operation.refused(report) else 0


def main(argv: list[str] | None = None) -> int:
    if argv is None:
        argv = sys.argv[1:]
    request = doorstep(argv)  # the installed command comes here with all of the file loaded
    if request and request.verb == "guard":
        leave(guard(request))
    if request:
        run_hook(request, then_serve="--serve" in argv)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        return run_command(argv)
    except BrokenPipeError:  # as in `archie status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except KeyboardInterrupt:
        return 130
    except FAILURES as error:
        print(f"archie: {one_line(explain_to_caller(error), 1000)}", file=sys.stderr)
        return 1 if isinstance(error, RefusalError) else 2


# ---- Earlier names -------------------------------------------------------------------------------
# What the tests of earlier releases reach.

Keeper = CopyKeeper
Share = SessionChanges
hazard_of = git_effect_of
memory_parcel = memory_sync_file
word_briefing = format_briefing
word_drift = format_drift
word_leases = format_leases
word_model = format_model_report
word_status = format_status

if __name__ == "__main__":
    sys.exit(main())
