#!/usr/bin/env python3
"""Archie tells coding agents that share a machine what the others are doing to their files.

    harness -> hook --socket, 50 ms--> serve --> SQLite <-- status, drift, anchors
                 '- no answer -> spool/ -> scan --^  ^      gate, lease, memory
    harness <> guard --------------------------------'      mcp, console

`hook` listens and `guard` speaks. Each hook payload becomes one Event, which keeps paths, hashes and
times but no contents. Events are append-only and arrive in any order; every answer is derived from
them when someone asks. An operation is one function that returns plain data and one, `word_*`, that
puts it in words.

Each section has one job and uses only those above it. A hook runs the file from the top and leaves
as early as it can, so imports stand where they are first needed, and the file is compiled in three
stretches that end at the banners of Basics and Store: keep those two as they are.

    Doorstep     Hand stdin to the server and leave, before any costly import
    Basics       The error type, the home folder, sightings
    Shell        What a command line reads and writes
    Harnesses    Turn each harness's payload into one Event; word its replies
    Checkout     Everything that asks git or walks a tree
    Recording    Take evidence for an event and spool it. A hook leaves here at the latest
    Store        Schema, migrations, ingest
    Attribution  Pure: sightings and calls in, who moved what out
    Reports      Status, drift, anchors
    Words        Pure: match text by meaning
    Patterns     Path patterns, and whether two overlap
    Imports      What a source file imports, and where that leads
    Model        Elements and rules, from .archie.json
    Derivation   A model for a checkout that has none
    Decisions    ADRs and CODEOWNERS
    Rules        Text and rules in, violations out
    Memory       Remember, recall, rank
    Work         Gate, leases, briefings
    Plans        Plans and impact
    Changes      Finishing work; change requests
    Protection   What a git command would do to others' work
    Notices      What an agent would want to know unasked
    Guard        Decide on one pending call
    Structurizr  A workspace, turned into elements
    Setup        Printed settings and init
    Demo         Two stand-in agents in a throwaway repository
    Server       A warm interpreter for hooks
    Doctor       Is everything wired?
    MCP          The same operations as tools
    Console      The fleet on one live page
    CLI          The command line

Copyright (c) 2026 The Archie authors. MIT licence.
"""

# ==== Doorstep ========================================================================================================
# Python's start-up is what a hook costs, so this section does without even `os` and `json`.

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

VERSION = "0.1.0"  # also the socket protocol's: a server serves only its own version
HANDOVER = 0.05  # seconds that a hook waits for the server
GUARD_TIME = 0.9  # seconds after which the Guard lets a call go ahead
PAYLOAD_LIMIT = 32 << 20
PASSED_ON = (b"CLAUDE_PID", b"ARCHIE_PID", b"HERDR_PANE_ID", b"TMUX_PANE", b"ARCHIE_GUARD_BLOCK", b"ARCHYL_GUARD_BLOCK")


class Request:
    """One run of `hook` or `guard`: all that the server needs to act in its place."""

    def __init__(self, verb: str, harness: str, at: float, env: dict[bytes, bytes], payload: bytes) -> None:
        self.verb, self.harness, self.at, self.env, self.payload = verb, harness, at, env, payload

    def pack(self) -> bytes:
        head = f"{VERSION} {self.verb} {self.harness} {self.at!r} {len(self.payload)}".encode(errors="replace")
        return b"\0".join([head, *(self.env.get(name, b"") for name in PASSED_ON), self.payload])

    @staticmethod
    def unpack(data: bytes) -> Request | None:
        """The request in `data`, unless it is from another version or its sender gave up halfway."""
        if not data.startswith(f"{VERSION} ".encode()) or data.count(b"\0") <= len(PASSED_ON):
            return None
        head, *values, payload = data.split(b"\0", len(PASSED_ON) + 1)
        _, verb, harness, at, length = head.decode().split(" ")
        whole = len(payload) == int(length)
        return Request(verb, harness, float(at), dict(zip(PASSED_ON, values)), payload) if whole else None

    def setting(self, name: str) -> str:
        return self.env.get(name.encode(), b"").decode(errors="replace")


def hand_over(request: Request, patience: float = HANDOVER) -> bytes | None:
    """The server's reply, or None if it has not taken the request in time. Its first byte says that it has."""
    folder = posix.environ.get(b"ARCHIE_HOME") or posix.environ.get(b"HOME", b"") + b"/.agentworth"
    give_up = time.monotonic() + patience
    server, reply = _socket.socket(_socket.AF_UNIX), None
    try:
        server.settimeout(patience)
        server.connect(folder + b"/archie.sock")
        server.sendall(request.pack())
        server.shutdown(_socket.SHUT_WR)
        server.settimeout(max(give_up - time.monotonic(), 0.001))
        if server.recv(1) != b"+":
            return None
        reply, give_up = b"", give_up + GUARD_TIME
        while request.verb == "guard" and not reply.endswith(b"\n"):
            server.settimeout(max(give_up - time.monotonic(), 0.001))
            reply += server.recv(1 << 16) or b"\n"
        return reply.strip()
    except OSError:
        return None if reply is None else b""
    finally:
        server.close()


def peek(payload: bytes, key: bytes) -> bytes:
    """A string value of a JSON text, found without parsing it: inside a string, every quote is escaped."""
    if key not in payload:
        return b""
    pieces = payload.replace(b"\\\\", b"__").replace(b'\\"', b"__").split(b'"%s"' % key)[1:]
    values = [piece.split(b'"', 2) for piece in pieces]
    return next((value[1] for value in values if len(value) > 1 and value[0].strip() == b":"), b"")


def leave(reply: bytes = b"") -> None:
    """Exit 0 at once: tidying the interpreter up would only keep the agent waiting."""
    try:
        posix.write(1, reply)
    finally:
        posix._exit(0)


def doorstep(argv: list[str]) -> Request | None:
    """Leave if there is nothing to do, or the server does it. None for any command but `hook` and `guard`."""
    if argv[:1] not in (["hook"], ["guard"]) or {"print", "-h", "--help"} & set(argv):
        return None
    at = time.time()
    payload = sys.stdin.buffer.read(PAYLOAD_LIMIT + 1) if sys.stdin else b""
    while len(payload) > PAYLOAD_LIMIT and time.time() < at + 0.5 and sys.stdin.buffer.read(1 << 20):
        pass  # a harness reports a broken pipe as an error
    harness = next((word for word in argv[1:] if not word.startswith("-")), "claude")
    request = Request(argv[0], harness, at, posix.environ, payload)
    if peek(payload, b"cursor_version"):  # Cursor runs Claude Code's hooks, and takes silence for a denial
        posix.write(1, b'{"permission": "allow"}' if peek(payload, b"hook_event_name") == b"preToolUse" else b"{}")
        request.harness = "cursor"
        if request.verb == "guard":
            leave()
    shell = request.verb == "guard" and peek(payload, b"tool_name") in (b"Bash", b"run_shell_command")
    if shell and b"git" not in peek(payload, b"command"):
        leave()
    if (reply := hand_over(request)) is not None:
        leave(reply)
    return request


def load_sections(cache: str, first: str, until: str = "") -> None:
    """Run a stretch of this file from bytecode of its own. Even unmarshalling all of it would slow a hook down."""
    from _frozen_importlib_external import SourceFileLoader

    def compile_stretch(source: bytes, path: str, *_: object) -> object:
        banner = b"\n# ==== %s ="
        start, end = source.index(banner % first.encode()), source.index(banner % until.encode()) if until else None
        return compile(b"\n" * source.count(b"\n", 0, start) + source[start:end], path, "exec")

    loader = SourceFileLoader("", __file__)
    vars(loader)["source_to_code"], sys.pycache_prefix = compile_stretch, f"{cache}/{first}"
    code, sys.pycache_prefix = loader.get_code(""), None
    exec(code or "", globals())


REQUEST = doorstep(sys.argv[1:]) if __name__ == "__main__" else None
if "BYTECODE" in globals():  # the printed command loads this section alone; see LOADER
    load_sections(globals()["BYTECODE"], "Basics", until="Store")
    load_sections(globals()["BYTECODE"], "Store")


# ==== Basics ==========================================================================================================
# The error type, the home folder, sightings.

import fcntl
import hashlib
import json
import os
import re
import stat

TYPE_CHECKING = False  # importing `typing` would cost a spooling hook a fifth of its time
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
    from typing import Any, TypeVar

    Json = dict[str, Any]
    R = TypeVar("R", bound="Record")
    T = TypeVar("T")

HASH_LIMIT = 8 << 20  # bytes that one event may hash
LOG_LIMIT = 256 << 10
SCRIPT = os.path.abspath(__file__)


class ArchieError(Exception):
    """A failure that one line explains: the cause, then the remedy."""


class Record:
    """Named fields, whose defaults stand in the class. Only those that were set are stored."""

    def __init__(self, **fields: Any) -> None:
        vars(self).update(fields)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"

    def but(self: R, **fields: Any) -> R:
        return type(self)(**{**vars(self), **fields})

    def dumps(self) -> str:
        return json.dumps(
            self, default=lambda record: {k: v for k, v in vars(record).items() if v}, separators=(",", ":")
        )


def home(*names: str) -> str:
    """A path in the folder that holds Archie's state."""
    return os.path.join(os.path.abspath(os.environ.get("ARCHIE_HOME") or os.path.expanduser("~/.agentworth")), *names)


def make_home(*folders: str) -> str:
    os.makedirs(home(*folders), 0o700, exist_ok=True)
    if os.stat(home()).st_mode & 0o077:  # the bytecode cache got there first
        os.chmod(home(), 0o700)
    return home(*folders)


def open_private(path: str, flags: int = 0) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NONBLOCK | flags, 0o600)


def log(where: str, error: BaseException | str) -> None:
    """Leave the cause of a swallowed error for `doctor`. Never raises."""
    cause = error if isinstance(error, (str, ArchieError)) else f"{type(error).__name__}: {error}"
    try:
        path = os.path.join(make_home(), "archie.log")
        if os.path.exists(path) and os.path.getsize(path) > LOG_LIMIT:
            os.replace(path, path + ".1")
        with open(open_private(path, os.O_APPEND), "ab") as file:
            file.write(f"{iso(time.time())} {where}: {one_line(str(cause), 400)}\n".encode())
    except OSError:
        pass


def iso(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(at))


def printable(text: str) -> str:
    """`text` with nothing in it that a terminal would obey or an encoder refuse."""
    if text.isprintable():
        return text
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", "\ufffd", text)


def one_line(text: str, limit: int = 200) -> str:
    line = printable(" ".join(text.split()))
    return line if len(line) <= limit else line[: limit - 1] + "…"


def digest_of(text: str, length: int = 16) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:length]


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def unique(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def read_text(path: str, limit: int = HASH_LIMIT) -> str:
    """Up to `limit` characters of a regular file, without BOM and CRLF. Nothing, if there is no such file."""
    if not os.path.isfile(path):
        return ""
    with open(path, encoding="utf-8-sig", errors="replace") as file:
        return file.read(limit)


def replace_file(path: str, text: str, mode: int = 0o666) -> None:
    """Write a file whole or not at all, keeping its mode and any link to it."""
    path = os.path.realpath(path)
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT, mode), "wb") as file:
            file.write(text.encode(errors="surrogateescape"))
        if os.path.exists(path):
            os.chmod(draft, os.stat(path).st_mode)
        os.replace(draft, path)
    finally:
        if os.path.exists(draft):
            os.unlink(draft)


def process_status(pid: int) -> list[str]:
    """The fields after the name in /proc/PID/stat: state, parent, ..., and at 19 the start time. Linux only."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].decode().split()
    except OSError:
        return []


class Sighting(Record):
    """A file as it was at one moment.

    The role says how it came to be seen: `read` by the session; left by an `edit` call, or by one that had to
    `create` it; the text `before` an edit; a target that a command `wrote`; or merely `seen`.
    """

    path = ""  # real and absolute
    role = "seen"
    at = 0.0
    gone = False
    ctime = 0.0  # 0 where the bytes are known only from a payload or from git
    size = 0
    digest = ""  # of the bytes
    text = ""  # a hash without BOM and CRLF, as payloads quote it; only for UTF-8
    # The rest comes from the event, and is filled in by the store.
    session = ""
    agent = ""
    next_event = 0.0  # when an editing session was next heard from

    def same(self, other: Sighting) -> bool:
        if self.gone or other.gone:
            return self.gone == other.gone
        if self.digest and other.digest:
            return self.digest == other.digest
        if self.text and other.text:
            return self.text == other.text
        return bool(self.ctime) and (self.ctime, self.size) == (other.ctime, other.size)


def text_hash(data: bytes) -> str:
    try:
        return digest_of(data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        return ""


def sight(path: str, budget: int = HASH_LIMIT) -> Sighting | None:
    """Look at a file now. None for a folder, FIFO or device, and for what may not be read."""
    try:
        status, hashes = os.stat(path), {}
        if not stat.S_ISREG(status.st_mode) or path.startswith(("/proc/", "/sys/")):
            return None
        if os.path.basename(path).startswith("archie.db"):  # closing it would drop this process's SQLite locks
            return None
        if status.st_size <= budget:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data, status = file.read(status.st_size), os.fstat(file.fileno())
            hashes = {"digest": hashlib.sha256(data).hexdigest(), "text": text_hash(data)}
    except (FileNotFoundError, NotADirectoryError):
        return Sighting(path=path, at=time.time(), gone=True)
    except OSError:
        return None
    return Sighting(path=path, at=time.time(), ctime=status.st_ctime, size=status.st_size, **hashes)


def sight_all(paths: Iterable[str]) -> dict[str, Sighting]:
    found, budget = {}, HASH_LIMIT
    for path in unique(paths):
        if seen := sight(path, budget):
            found[path] = seen
            budget -= seen.size if seen.digest else 0
    return found


# ==== Shell ===========================================================================================================
# What a command line reads and writes. What this section does not understand "may write anything".

UNKNOWN = "\0"  # stands for a part of a word or folder that only the running shell knew
NOWHERE = f"/{UNKNOWN}" * 32  # an unknown folder, too deep for `cd ..` to climb out of
SHELL_TOKENS, SHELL_DEPTH, SHELL_PATHS = 20_000, 16, 200  # limits for one command line

HARMLESS = frozenset(
    """: [ [[ alias apply_patch base64 basename cal cd cksum cmp column comm date df dirname du echo exit export expr
    false fd file find for free hexdump hostname id jobs kill ls lsof md5sum mkdir od pgrep pkill popd printenv printf
    ps pushd pwd read readlink realpath return rmdir seq set sha1sum sha256sum shasum sleep stat strings test tr tree
    true type uname unset uptime wait wc which whoami""".split()
)
KEYWORDS = frozenset("! { } do done elif else fi if then until while".split())
# The next tables give, for each program, the options that take a value.
WRAPPERS = {
    **dict.fromkeys(("builtin", "command", "exec", "nohup", "time"), ""),
    **{"env": "-u", "nice": "-n", "stdbuf": "-i -o -e", "sudo": "-u -g", "timeout": "-k -s", "xargs": "-I -n -P -L -d"},
}
SEARCH_OPTIONS = "-e -f -m -A -B -C --regexp --file --include --exclude --exclude-dir --context --max-count"
READERS = {
    **dict.fromkeys(("bat", "cat", "diff", "less", "more", "nl", "paste", "tac", "uniq", "xxd"), ""),
    **dict.fromkeys(("egrep", "fgrep", "grep"), SEARCH_OPTIONS),
    **{"head": "-n -c", "tail": "-n -c", "cut": "-d -f -c -b", "sort": "-k -t -o", "jq": "-f", "awk": "-F -v -f -i"},
    **{"rg": SEARCH_OPTIONS + " -g -t -T -r --glob --type", "sed": "-e -f --expression --file"},
}
SCRIPTED = ("awk", "egrep", "fgrep", "grep", "jq", "perl", "rg", "sed")  # their first operand is no file
WRITERS = {
    **dict.fromkeys(("rm", "tee", "unlink"), ""),
    **dict.fromkeys(("cp", "ln", "mv"), "-t -S"),
    **{"install": "-t -m -o -g", "perl": "-e -E -M -I", "touch": "-r -t -d", "truncate": "-s -r"},
}
GIT_OPTIONS = {
    **{"checkout": "-b -B --orphan", "switch": "-c -C --orphan", "restore": "-s --source", "clean": "-e --exclude"},
    **{"commit": "-m -F -c -C --message --file --author --date --fixup", "stash": "-m --message"},
}
GIT_HARMLESS = frozenset(
    """add blame branch cat-file check-ignore config describe diff diff-tree fetch for-each-ref grep help log ls-files
    ls-remote ls-tree merge-base push reflog remote rev-list rev-parse shortlog show show-ref status symbolic-ref tag
    version""".split()
)
IN_PLACE = r"^(-[A-Za-z]*?i)([.~_].*)"
SCRIPT_WRITES = {"awk": r"print[^;}]*[>|]|system", "sed": r"(?:^|[;/\d])w \S", "perl": ""}
FIND_ACTIONS = ("-delete", "-exec", "-ok", "-fprint", "-x", "-X", "--exec")
WITH_SUBCOMMANDS = ("cargo", "docker", "gh", "go", "npm", "pip", "pnpm", "uv", "yarn")


class Step(Record):
    """One simple command, and the folder that it runs in."""

    words: Sequence[str] = ()
    folder = ""
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()  # where its standard output goes
    others: Sequence[str] = ()  # other files that it is redirected to
    background = False

    @property
    def program(self) -> str:
        return os.path.basename(self.words[0]) if self.words else ":"

    def path(self, word: str) -> str:
        return os.path.normpath(os.path.join(self.folder, word)) if UNKNOWN not in word else NOWHERE


class ShellParser:
    """Splits a command line into steps, following `cd`, subshells and substitutions."""

    OPERATOR = r"[ \t\r]+|\\\n|#.*|(?P<redirect>\d*(?:<<[<-]?|&>>?|>[>|&]?|<&?)(?!\())|(?P<end>&&|\|[|&]?|[;&()\n])"
    BARE = r"""[^\s;&|()<>'"\\$`]+|[^\S \t\r\n]"""

    def __init__(self, text: str, depth: int = 0) -> None:
        self.text, self.at, self.depth, self.tokens = text, 0, depth, 0
        self.steps: list[Step] = []
        self.heredocs: list[str] = []

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern).match(self.text, self.at):
            self.at, self.tokens = match.end(), self.tokens + 1
        if self.tokens > SHELL_TOKENS or self.depth > SHELL_DEPTH:
            raise ValueError("the command is too intricate")
        return match

    def sequence(self, folder: str, nested: bool = False) -> str:
        """Parse up to the end or the closing parenthesis, and return the folder that the shell is left in."""
        self.depth += 1
        words: list[str] = []
        files: dict[str, list[str]] = {"inputs": [], "outputs": [], "others": []}
        while True:
            operator = self.take(self.OPERATOR)
            if operator and operator["redirect"]:
                self.redirect(operator["redirect"], folder, files)
            elif not operator and self.at < len(self.text):
                words.append(self.word(folder))
            elif not operator or operator["end"]:
                end = operator["end"] if operator else ""
                folder = self.run(Step(words=unwrap(words), folder=folder, background=end == "&", **files))
                words, files = [], {"inputs": [], "outputs": [], "others": []}
                if end == "(":
                    self.sequence(folder, nested=True)
                elif end == "\n":
                    self.skip_heredocs()
                elif not end or (end == ")" and nested):
                    self.depth -= 1
                    return folder

    def redirect(self, written: str, folder: str, files: dict[str, list[str]]) -> None:
        operator = written.lstrip("0123456789")
        while self.text.startswith((" ", "\t"), self.at):
            self.at += 1
        target = self.word(folder)
        if operator in ("<<", "<<-"):
            self.heredocs.append(target)
        elif operator == "<":
            files["inputs"].append(target)
        elif ">" in operator and not (operator == ">&" and target.strip("0123456789-") == ""):
            files["outputs" if written[0] in "1>&" else "others"].append(target)

    def skip_heredocs(self) -> None:
        while self.heredocs:
            end = re.compile(rf"^\t*{re.escape(self.heredocs.pop(0))}\r?$", re.M).search(self.text, self.at)
            self.at = end.end() if end else len(self.text)

    def word(self, folder: str) -> str:
        word, quoted, tilde = "", False, self.text.startswith("~", self.at)
        while self.at < len(self.text):
            char = self.text[self.at]
            if char == '"':
                self.at, quoted = self.at + 1, not quoted
            elif char == "\\":
                word += self.text[self.at + 1 : self.at + 2].strip("\n")
                self.at += 2
            elif char == "'" and not quoted:
                literal = self.take(r"'([^']*)'?")
                word += literal[1] if literal else ""
            elif char in "$`" or (not quoted and self.text.startswith(("<(", ">("), self.at)):
                word += self.expansion(folder, quoted)
            elif plain := self.take(r'[^"\\$`]+' if quoted else self.BARE):
                word += UNKNOWN if not quoted and "{" in plain[0] and "," in plain[0] else plain[0]
            else:
                break
        return os.path.expanduser(word) if tilde and UNKNOWN not in word else word

    def expansion(self, folder: str, quoted: bool) -> str:
        if self.take(r"[$<>]\((?!\()"):
            self.sequence(folder, nested=True)
        elif inner := self.take(r"`([^`]*)`?"):
            self.nest(inner[1], folder)
        elif not quoted and self.take(r"\$'(?:[^'\\]|\\.)*'?"):
            pass
        elif variable := self.take(r"\$\(\([^)]*\)*|\$\{[^}]*\}?|\$[\w@*#?$!]*|[<>]"):
            name = variable[0].strip("${}")
            return {"PWD": folder, "HOME": os.path.expanduser("~"), "": "$"}.get(name, UNKNOWN)
        return UNKNOWN

    def nest(self, command: str, folder: str) -> None:
        inner = ShellParser(command, self.depth)
        inner.tokens = self.tokens
        inner.sequence(folder)
        self.steps, self.tokens = self.steps + inner.steps, inner.tokens

    def run(self, step: Step) -> str:
        options, operands = split_options(step.words[1:], "-o")
        if step.program in ("bash", "dash", "sh", "zsh") and "-c" in options and operands:
            self.nest(operands[0], step.folder)
            step = step.but(words=[])
        if step.words or step.outputs or step.others or step.background:
            self.steps.append(step)
        if step.program not in ("cd", "pushd", "popd"):
            return step.folder
        target = operands[0] if operands else os.path.expanduser("~") if step.program == "cd" else "-"
        return step.path(UNKNOWN if target == "-" else target)


def split_options(args: Sequence[str], valued: str = "", stop: bool = False) -> tuple[dict[str, str], list[str]]:
    """Options and operands, as getopt would split them. With `stop`, the first operand ends the options."""
    options: dict[str, str] = {}
    operands: list[str] = []
    rest, takes_value = iter(args), valued.split()
    for arg in rest:
        if arg == "--":
            options["--"] = str(len(operands))
            operands += rest
        elif arg.startswith("--"):
            name, equals, value = arg.partition("=")
            options[name] = next(rest, "") if name in takes_value and not equals else value
        elif arg.startswith("-") and arg != "-":
            for index, letter in enumerate(arg[1:], 2):
                if f"-{letter}" in takes_value:
                    options[f"-{letter}"] = arg[index:] or next(rest, "")
                    break
                options[f"-{letter}"] = ""
        else:
            operands += [arg, *rest] if stop else [arg]
    return options, operands


def unwrap(words: list[str]) -> list[str]:
    """The command proper, without keywords, assignments and wrappers such as `env`."""
    while words:
        name, (variable, equals, _) = os.path.basename(words[0]), words[0].partition("=")
        if words[0] in KEYWORDS or (equals and variable.isidentifier()):
            words = words[1:]
        elif name in WRAPPERS:
            options, words = split_options(words[1:], WRAPPERS[name], stop=True)
            words = words[1:] if name == "timeout" else [] if name == "command" and "-v" in options else words
            words += [UNKNOWN] if name == "xargs" and words else []
        else:
            break
    return words


def steps_of(command: str, folder: str) -> tuple[list[Step], str]:
    """A command line's steps, and the folder that it ends in."""
    parser = ShellParser(command)
    try:
        end = parser.sequence(folder)
    except ValueError:
        return [*parser.steps, Step(words=[UNKNOWN], folder=folder)], folder
    return parser.steps, end


def starting_folder(command: str, end: str, failed: bool) -> str:
    """Where a command began that left its shell in `end`. A harness undoes a `cd` that fails or strays."""
    if "cd" not in command and "pushd" not in command:
        return end
    origin = f"/{UNKNOWN}start" * SHELL_DEPTH  # follow its `cd`s from a made-up folder, to learn where they lead
    reached = steps_of(command, origin)[1]
    if not reached.startswith(f"/{UNKNOWN}start"):  # somewhere absolute, which says nothing about where from
        return NOWHERE if UNKNOWN in reached or os.path.realpath(reached) == end else end
    ups = SHELL_DEPTH - reached.count(UNKNOWN)  # `cd ../a/b` goes up once, and then down "/a/b"
    down = reached.rpartition(f"{UNKNOWN}start")[2]
    if not end.endswith(down) or (failed and down and os.path.isdir(end + down)):
        return end
    return (end.removesuffix(down) + f"/{UNKNOWN}" * ups) or "/"


class GitCall(Record):
    """A git step, taken apart."""

    verb = ""
    folder = ""
    options: Mapping[str, str] = {}
    operands: Sequence[str] = ()

    def has(self, names: str) -> bool:
        return any(name in self.options for name in names.split())

    def pathspecs(self) -> list[str]:
        """The operands that name files."""
        if self.verb == "stash" and self.operands[:1] == ["push"]:
            return list(self.operands[1:])
        if "--" in self.options and self.verb in ("checkout", "stash"):
            return list(self.operands[int(self.options["--"]) :])
        if self.verb == "checkout" and not self.has("-b -B --orphan"):
            return list(self.operands[0 if self.operands and self.is_path(self.operands[0]) else 1 :])
        if self.verb == "clean":
            return list(self.operands or ["."])
        return list(self.operands) if self.verb in ("add", "commit", "mv", "restore", "rm") else []

    def is_path(self, word: str) -> bool:
        """Whether a word that could be a branch is a file, perhaps a deleted one: `src/a.py`, but not `rel/1.x`."""
        folder, name = os.path.split(path := os.path.join(self.folder, word))
        was_file = re.fullmatch(r"(?!v?\d).+\.[A-Za-z]+", name) and os.path.isdir(folder)
        return bool("*" in word or word.startswith(":/") or was_file or os.path.lexists(path))

    def only_reads(self) -> bool:
        return (
            self.verb in GIT_HARMLESS
            or self.has("--help --dry-run")
            or (self.verb in ("stash", "worktree") and self.operands[:1] in (["list"], ["show"], ["drop"], ["clear"]))
            or (self.verb == "restore" and self.has("-S --staged") and not self.has("-W --worktree"))
            or (self.verb == "reset" and not self.has("--hard --merge --keep"))
            or (self.verb in ("clean", "rm") and self.has("-n --cached"))
        )


def git_call(step: Step) -> GitCall:
    common, words = split_options(step.words[1:], "-C -c --git-dir --work-tree", stop=True)
    verb = words[0] if words else "help"
    options, operands = split_options(words[1:], GIT_OPTIONS.get(verb, ""))
    folder = step.but(folder=step.path(common.get("-C", "."))).path(common.get("--work-tree", "."))
    return GitCall(verb=verb, folder=folder, options=options, operands=operands)


class Effects:
    """What a command line does to files."""

    def __init__(self, command: str, folder: str) -> None:
        self.programs: list[str] = []
        self.reads: list[str] = []
        self.writes: dict[str, str] = {}  # files, folders and globs, and the program that writes each
        self.anywhere: dict[str, str] = {}  # folders in whose checkout a program may write anything
        self.quotes = self.background = False  # its output may quote files; it leaves a process running
        self.current = ""  # the program being looked at
        self.fallback = folder.partition(UNKNOWN)[0]
        for step in steps_of(command, folder)[0] if command else ():
            self.background = step.background or (self.background and step.program != "wait")
            self.current = ">"
            self.add(step, writes=[*step.outputs, *step.others])
            self.quotes |= bool(step.inputs) or (step.program in ("fd", "find") and bool(READERS.keys() & step.words))
            if step.program == "git":
                self.git(git_call(step))
            else:
                self.program(step)

    def add(self, step: Step, reads: Iterable[str] = (), writes: Iterable[str] = ()) -> None:
        for path in map(step.path, filter(None, reads)):
            self.quotes = True
            self.reads += [] if UNKNOWN in path else [path]
        for path in map(step.path, filter(None, writes)):
            if UNKNOWN in path or "{}" in path or len(self.writes) >= SHELL_PATHS:
                self.may_write(step.folder)
            elif not path.startswith("/dev/") or path.startswith("/dev/shm/"):
                self.writes[path] = self.current

    def may_write(self, folder: str) -> None:
        self.anywhere.setdefault(self.fallback if UNKNOWN in folder else folder, self.current)

    def enter(self, name: str, subcommand: str = "") -> None:
        self.current = " ".join(filter(is_plain_word, (name, subcommand))) if is_plain_word(name) else ""
        self.programs += [self.current] if self.current and name not in HARMLESS else []

    def git(self, call: GitCall) -> None:
        self.enter("git", call.verb)
        shows = call.verb in ("blame", "cat-file", "diff", "grep", "show") or call.has("-p --patch")
        self.quotes |= shows and not call.has("--stat --name-only --name-status")
        self.quotes |= call.verb == "rev-parse" and any(":" in operand for operand in call.operands)
        self.add(Step(folder=call.folder), writes=[call.options.get("--output", "")])
        if call.only_reads():
            return
        if call.verb != "commit" and (paths := call.pathspecs()) and not any(path.startswith(":") for path in paths):
            self.add(Step(folder=call.folder), writes=paths)
        else:  # a commit too, whose hooks may reformat files
            self.may_write(call.folder)

    def program(self, step: Step) -> None:
        name, args = step.program, list(step.words[1:])
        if name.startswith("python") and args and args[0].endswith("archie.py"):
            name, args = "archie", args[1:]
        self.enter(name, args[0] if name in WITH_SUBCOMMANDS and args else "")
        if name in READERS or name in WRITERS:
            self.file_tool(step, name, args)
        elif name == "dd":
            self.add(step, writes=[arg[3:] for arg in args if arg.startswith("of=")])
        elif name in ("archie", "archie.py") and args[:1] not in (["init"], ["changes"]):
            pass
        elif name not in HARMLESS or (name in ("fd", "find") and any(a.startswith(FIND_ACTIONS) for a in args)):
            elsewhere = re.findall(r"""(?<![^\s'"=])(?:\.\.)?/[^\s'"\0]+""", " ".join(args)[:4096])
            for folder in [step.folder, *map(step.path, elsewhere)][:8]:
                self.may_write(folder)

    def file_tool(self, step: Step, name: str, args: list[str]) -> None:
        backup = ""
        if name in ("sed", "perl"):  # a backup suffix is no bundle of options
            backup = "".join(suffix for arg in args for _, suffix in re.findall(IN_PLACE, arg))
            args = [re.sub(IN_PLACE, r"\1", arg) for arg in args if arg]
        options, files = split_options(args, READERS.get(name) or WRITERS.get(name, ""))
        script = ""
        if name in SCRIPTED and not options.keys() & {"-f", "--file", "--regexp", "--expression"}:
            given = ("-e" in options and name != "jq") or ("-E" in options and name == "perl")
            script, files = ("", files) if given or not files else (files[0], files[1:])
        if name in ("sed", "perl", "awk") and options.keys() & {"-i", "--in-place"}:
            self.add(step, writes=files + [file + backup for file in files if backup])
        elif (name in SCRIPT_WRITES and re.search(SCRIPT_WRITES[name], script)) or (
            name in ("uniq", "xxd") and files[1:]
        ):
            self.may_write(step.folder)
        elif name in READERS:
            self.quotes |= name == "rg" or bool(options.keys() & {"-r", "-R"} and name.endswith("grep"))
            unseen = step.outputs or (name.endswith(("grep", "rg")) and options.keys() & {"-q", "-l", "-L", "--quiet"})
            self.add(step, reads=[] if unseen else [*files, *step.inputs])
            self.add(step, writes=[options.get("-o", "")] if name == "sort" else [])
        elif name in ("cp", "install", "ln", "mv") and files:
            into = options.get("-t") or files.pop()
            self.add(step, writes=[into] if "-T" in options else self.destinations(step, files, into))
            self.add(step, writes=files if name == "mv" else [])
        else:
            self.add(step, writes=files)

    @staticmethod
    def destinations(step: Step, sources: list[str], target: str) -> list[str]:
        """Where a finished copy or move put its sources: inside `target`, unless it had to make `target`."""
        if UNKNOWN in step.path(target) or not os.path.isdir(step.path(target)):
            return [target]
        inside = [os.path.join(target, os.path.basename(source.rstrip("/"))) for source in sources]
        if len(inside) != 1 or set(inside[0]) & {UNKNOWN, "*"} or os.path.lexists(step.path(inside[0])):
            return inside
        return inside if os.path.isfile(step.path(sources[0]).replace(UNKNOWN, "")) else [target]


def is_plain_word(word: str) -> bool:
    """Whether this looks like a program or subcommand, and so not like a secret."""
    letters = word.rstrip("0123456789.").replace("-", "").replace(".", "")
    return len(word) <= 20 and letters.isascii() and letters.isalpha() and letters.islower()


# ==== Harnesses =======================================================================================================
# Each harness's payload becomes one Event, which is stored, and one Action, which holds user data and never is.

EVENT_FORMAT = 1


class Event(Record):
    """Something that happened in a session.

    Kinds: a session's `start`, `prompt`, `stop` and `end`; a tool call's `open` and `close`, and `done` for one
    that went on in the background; `wait` and `idle` notifications; a subagent's `leave`; any `other`.
    Archie adds its own: a `snapshot` of the checkout, and the Guard's `look` at files and `deny` of a call.
    """

    v = EVENT_FORMAT
    id = ""
    session = ""
    agent = ""  # the subagent, if any
    harness = ""
    pid = 0
    born = ""  # when that process started, since ids are reused
    pane = ""
    kind = "other"
    at = 0.0
    cwd = ""
    root = ""
    prompt = ""
    tool = ""
    call = ""
    duration = 0.0
    shell = False  # a command, or a tool that may write like one
    background = False
    programs: Sequence[str] = ()
    writes: Mapping[str, str] = {}  # paths, and the program that writes each
    anywhere: Mapping[str, str] = {}  # likewise, checkouts in which it may write any file
    anchors: Sequence[str] = ()  # "kind value"
    sightings: Sequence[Sighting] = ()
    head = ""  # of a snapshot, with the kind of event that it follows
    after = ""


class Edit(Record):
    """One file's part in an edit call."""

    path = ""
    content: str | None = None  # the whole new text, or else:
    swaps: Sequence[tuple[str, str, bool]] = ()  # old, new, everywhere
    cell: Json | None = None  # a notebook edit
    before: str | None = None  # the text that it started from, where a closing payload quotes it
    creates = False
    hunks: Sequence[Sequence[str]] = ()  # or a patch's lines, each hunk starting with its @@ line
    source = ""  # the file that a patch moves here
    deletes = False
    forgiving = False  # the harness will search for the file, and for the old text under other indentation


class Action(Record):
    """What a tool call does, in no harness's terms."""

    moment = ""  # the harness's name for the event
    command = ""
    folder = ""  # where the command started
    reads: Sequence[str] = ()
    quoted: str | None = None  # the text that was read, if the payload has all of it
    edits: Sequence[Edit] = ()
    output: object = None
    failed = False


def field(source: object, key: str, kind: type[T]) -> T:
    """One value of a payload; an empty one where it is missing or of another type."""
    value = source.get(key) if isinstance(source, dict) else None
    return value if isinstance(value, kind) else kind()


def text_of(value: object, label: str = "", depth: int = 0) -> str:
    """A tool result as lines of text, in which a key labels its value."""
    if isinstance(value, (dict, list)) and depth < 8:
        items = value.items() if isinstance(value, dict) else (("", item) for item in value)
        return "\n".join(text_of(item, key, depth + 1) for key, item in items)
    if not isinstance(value, (str, int)):
        return ""
    return f"{label}: {value}\n{value}" if label and len(str(value)) <= 200 else str(value)


def quote_in(source: object, *keys: str) -> str | None:
    """The first of these values that is a file's text, and that the harness has not mangled."""
    values = (source.get(key) for key in keys) if isinstance(source, dict) else ()
    return next((value for value in values if isinstance(value, str) and "\ufffd" not in value), None)


def swap_in(source: object) -> tuple[str, str, bool]:
    everywhere = field(source, "replace_all", bool) or field(source, "allow_multiple", bool)
    return field(source, "old_string", str), field(source, "new_string", str), everywhere


def adapt_claude(payload: Json, event: Event) -> Action:
    given, result = field(payload, "tool_input", dict), payload.get("tool_response")
    path = field(given, "file_path", str) or field(given, "notebook_path", str)
    action = Action(failed=payload["hook_event_name"] == "PostToolUseFailure")
    if payload["hook_event_name"] == "InstructionsLoaded":
        action.reads = [field(payload, "file_path", str)]
    elif event.kind == "prompt" and field(payload, "prompt", str).lstrip().startswith("<task-notification>"):
        call = re.search(r"<tool-use-id>([\w-]{1,200})<", payload["prompt"])
        event.kind, event.call, event.prompt = "done", call[1] if call else "", ""
    elif event.tool == "Bash":
        action.command = field(given, "command", str)
        action.output = payload.get("error") or [field(result, "stdout", str), field(result, "stderr", str)]
        event.background = field(given, "run_in_background", bool) or bool(field(result, "backgroundTaskId", str))
        event.background &= not action.failed
        if event.kind == "close":
            action.folder = starting_folder(action.command, event.cwd, action.failed)
    elif event.tool == "Read":
        file = field(result, "file", dict)
        whole = file.get("startLine") == 1 and file.get("numLines") == file.get("totalLines")
        action.reads, action.quoted = [path], quote_in(file, "content") if whole else None
    elif event.tool == "Grep":
        action.reads = [field(given, "path", str)] if given.get("output_mode") == "content" else []
    elif event.tool in ("Edit", "MultiEdit", "Write", "NotebookEdit"):
        edit = Edit(path=path, before=quote_in(result, "originalFile", "original_file"))
        if event.tool == "Write":
            edit.content, edit.creates = field(given, "content", str), field(result, "type", str) == "create"
        elif event.tool == "NotebookEdit":
            edit.cell, edit.content = given, quote_in(result, "updated_file")
        else:
            edit.swaps = [swap_in(swap) for swap in field(given, "edits", list) or [given]]
            edit.creates = not edit.swaps[0][0] and not edit.before
        action.edits = [edit.but(content=None, swaps=()) if field(result, "userModified", bool) else edit]
    else:
        action.output = result
    return action


def parse_patch(patch: str) -> list[Edit]:
    """The files in one of Codex's patches."""
    edits = []
    pieces = re.split(r"(?m)^[ \t]*\*\*\* (Add|Update|Delete) File: (.*)\n?", patch.replace("\r\n", "\n"))
    for verb, path, body in zip(pieces[1::3], map(str.strip, pieces[2::3]), pieces[3::3]):
        lines = [line for line in body.partition("\n*** End Patch")[0].splitlines() if not line.startswith("***")]
        hunks = [["@@"]]
        for line in lines:
            if line.startswith("@@"):
                hunks.append([line])
            else:
                hunks[-1].append(line or " ")
        if verb == "Add":
            edits.append(Edit(path=path, creates=True, content="".join(f"{x[1:]}\n" for x in lines if x[:1] == "+")))
        elif move := re.match(r"\*\*\* Move to: (.*)", body):
            edits += [Edit(path=path, deletes=True), Edit(path=move[1].strip(), source=path, hunks=hunks, creates=True)]
        else:
            edits.append(Edit(path=path, deletes=verb == "Delete", hunks=hunks))
    return edits


def adapt_codex(payload: Json, event: Event) -> Action:
    command, result = field(payload.get("tool_input"), "command", str), payload.get("tool_response")
    if event.tool == "apply_patch":
        # A patch sent through the shell is that command's only ending.
        event.call = one_line(field(payload, "parent_tool_use_id", str)) or event.call
        return Action(edits=parse_patch(command), failed=bool(re.match("Exit code: [1-9]", text_of(result)[:20])))
    return Action(command=command if event.tool == "Bash" else "", output=result)


def adapt_gemini(payload: Json, event: Event) -> Action:
    given, result = field(payload, "tool_input", dict), field(payload, "tool_response", dict)
    path, shown = field(given, "file_path", str), result.get("returnDisplay")
    action = Action(failed=bool(result.get("error")))
    if event.tool:  # it has no call ids, but a call's two events have the same input
        event.call = "~" + digest_of(json.dumps([event.tool, given.get("command") or path or given], sort_keys=True))
    if event.tool == "run_shell_command":
        action.command, action.output = field(given, "command", str), shown or result.get("llmContent")
        action.folder = os.path.realpath(os.path.join(event.cwd, field(given, "dir_path", str)))
        event.background = field(given, "is_background", bool)
    elif event.tool == "read_file":
        action.reads = [path]
    elif event.tool in ("write_file", "replace"):
        edit = Edit(path=field(shown, "filePath", str) or path, before=quote_in(shown, "originalContent"))
        edit.creates, edit.forgiving = field(shown, "isNewFile", bool), event.tool == "replace" and not shown
        if event.kind == "open":  # afterwards the disk is the better witness, since this harness waits for its hooks
            edit.swaps = [swap_in(given)]
            edit.content = field(given, "content", str) if event.tool == "write_file" else None
        action.edits = [edit]
    elif event.tool.startswith("mcp_"):
        action.output = result.get("llmContent")
    return action


def adapt_cursor(payload: Json, event: Event) -> Action:
    given = field(payload, "tool_input", dict) or payload
    path = field(given, "file_path", str) or field(given, "path", str)
    action = Action(failed=payload["hook_event_name"] == "postToolUseFailure")
    event.pid = 0  # what starts its hooks may not outlive them
    if event.tool == "Shell":
        action.command, action.output = field(given, "command", str), payload.get("tool_output")
    elif event.tool == "Read" or payload["hook_event_name"] == "beforeReadFile":
        action.reads = [path]
    elif event.tool in ("Write", "Delete") or payload["hook_event_name"] == "afterFileEdit":
        action.edits = [Edit(path=path)]
    return action


def from_cursor(payload: Json) -> Json:
    """Cursor's payload, with its common fields under the names that the other harnesses use."""
    roots = [*field(payload, "workspace_roots", list), ""]
    session = field(payload, "conversation_id", str) or payload.get("session_id")
    return {
        **payload,
        "session_id": session,
        "cwd": payload.get("cwd") or roots[0],
        "duration_ms": payload.get("duration"),
    }


def context_reply(moment: str, text: str) -> Json:
    return {"hookSpecificOutput": {"hookEventName": moment, "additionalContext": text}}


def permission_reply(decision: str, reason: str) -> Json:
    output = {"hookEventName": "PreToolUse", "permissionDecision": decision, "permissionDecisionReason": reason}
    return {"hookSpecificOutput": output}


class Harness(Record):
    """How one harness differs from the others."""

    title = ""
    adapt: Callable[[Json, Event], Action]
    decide: Callable[[str, str], Json]
    asks = False  # it can put a call to the user
    guarded = ""  # the tools that the Guard sees
    kinds: Mapping[str, str] = {}  # its hook events, and what Archie calls them
    late_context = False  # it drops context before a call, so warnings wait until after it
    timeout = 3  # of a hook, in its own unit
    trust = ""  # what the user must do before it runs hooks
    mcp = ""  # how to register the MCP server, given a JSON {entry} or its {command} and {args}
    settings: Sequence[str] = ()  # files that hold its hooks, under the checkout or the user's home
    project_folder = ""  # the checkout, in a hook's shell


GIT_ROOT = "$(git rev-parse --show-toplevel 2>/dev/null || pwd)"
TURN_KINDS = {"SessionStart": "start", "UserPromptSubmit": "prompt", "Stop": "stop", "SessionEnd": "end"}
CALL_KINDS = {"PreToolUse": "open", "PostToolUse": "close", "PermissionRequest": "wait", "SubagentStop": "leave"}
HARNESSES = {
    "claude": Harness(
        title="Claude Code",
        adapt=adapt_claude,
        decide=permission_reply,
        asks=True,
        guarded="Bash|Edit|MultiEdit|NotebookEdit|Write",
        kinds={
            **TURN_KINDS,
            **CALL_KINDS,
            "PostToolUseFailure": "close",
            "Notification": "wait",
            "InstructionsLoaded": "other",
        },
        settings=(".claude/settings.json", ".claude/settings.local.json"),
        project_folder="${CLAUDE_PROJECT_DIR}",
        trust="Trust the folder when asked; /hooks shows what is active.",
        mcp='run `archie init`, or add to "mcpServers" in .mcp.json:\n"archie": {entry}',
    ),
    "codex": Harness(
        title="Codex",
        adapt=adapt_codex,
        decide=permission_reply,
        guarded="Bash|apply_patch",
        kinds={**TURN_KINDS, **CALL_KINDS},
        settings=(".codex/hooks.json",),
        project_folder=GIT_ROOT,
        trust="Codex skips these hooks silently until you trust them in /hooks, and again after each change.",
        mcp="add to ~/.codex/config.toml:\n[mcp_servers.archie]\ncommand = {command}\nargs = {args}\n"
        'env_vars = ["ARCHIE_HOME"]\ndefault_tools_approval_mode = "approve"',
    ),
    "gemini": Harness(
        title="Gemini CLI",
        adapt=adapt_gemini,
        decide=lambda decision, reason: {"decision": decision, "reason": reason},
        guarded="^(replace|run_shell_command|write_file)$",
        kinds={"SessionStart": "start", "BeforeAgent": "prompt", "AfterAgent": "stop", "SessionEnd": "end"}
        | {"BeforeTool": "open", "AfterTool": "close", "Notification": "wait"},
        late_context=True,
        timeout=3000,
        settings=(".gemini/settings.json",),
        project_folder="${GEMINI_PROJECT_DIR}",
        trust='Trust the folder when asked. To have it read AGENTS.md, set "context": {"fileName": ["AGENTS.md", '
        '"GEMINI.md"]}.',
        mcp='add to "mcpServers" in the same file:\n"archie": {entry}',
    ),
}
CURSOR = Harness(  # it has no settings of its own here, and the Guard stays out of its way
    adapt=adapt_cursor,
    kinds={"sessionStart": "start", "beforeSubmitPrompt": "prompt", "stop": "stop", "sessionEnd": "end"}
    | {"preToolUse": "open", **dict.fromkeys(("postToolUse", "postToolUseFailure", "afterFileEdit"), "close")},
)
NOTIFICATIONS = {"idle_prompt": "idle", "auth_success": "other"}  # the others wait for the user


def mask(line: str) -> str:
    """`line` without the words that could be credentials."""

    def masked(match: re.Match[str]) -> str:
        word = match[0]
        mixed = any(map(str.isdigit, word)) and any(map(str.isalpha, word))
        return "***" if (mixed and len(word) >= 16) or (len(word) >= 32 and word.count("_") < 3) else word

    line = re.sub(r"(?i)((?:passw(?:or)?d|secret|token|key)\w*\W?\s*[=:]\s*|password is |bearer )\S+", r"\1***", line)
    line = re.sub(r"(?<=://)[^\s/@]+@|\b(?:sk|pk|gh[pousr]|github_pat|xox[abp]|glpat)[-_][\w-]{6,}", "***", line)
    line = re.sub(r"(?i)(--[\w-]*(?:password|secret|token|key) +)\S+", r"\1***", line)
    line = re.sub(r"[A-Za-z0-9+/]{30,}", lambda m: "***" if sum(map(str.isupper, m[0])) > 7 else m[0], line)  # base64
    return re.sub(r"[A-Za-z0-9_+=-]{16,}", masked, line)


def parse_request(request: Request) -> tuple[Event, Action]:
    if not (harness := {**HARNESSES, "cursor": CURSOR}.get(request.harness)):
        raise ArchieError(f"unknown harness {request.harness!r}; the settings must name one of {', '.join(HARNESSES)}")
    if len(request.payload) > PAYLOAD_LIMIT:
        raise ArchieError(f"dropped a payload of more than {PAYLOAD_LIMIT >> 20} MB")
    payload = json.loads(request.payload.decode("utf-8-sig", "surrogateescape"))
    payload = from_cursor(payload) if harness is CURSOR and isinstance(payload, dict) else payload
    session, name = field(payload, "session_id", str), field(payload, "hook_event_name", str)
    if not session.strip() or not name:
        raise ArchieError("the payload is not a JSON object with session_id and hook_event_name")
    pid = (request.harness == "claude" and request.setting("CLAUDE_PID")) or request.setting("ARCHIE_PID")
    duration = payload.get("duration_ms")
    event = Event(
        session=one_line(session),
        agent=one_line(field(payload, "agent_id", str)),
        harness=request.harness,
        pid=int(pid) if pid.isdecimal() and len(pid) < 10 else 0,
        pane=one_line(request.setting("HERDR_PANE_ID") or request.setting("TMUX_PANE")),
        kind=NOTIFICATIONS.get(field(payload, "notification_type", str)) or harness.kinds.get(name, "other"),
        at=request.at,
        cwd=os.path.realpath(field(payload, "cwd", str) or "/"),
        tool=one_line(field(payload, "tool_name", str)),
        call=one_line(field(payload, "tool_use_id", str)),
        duration=max(duration, 1) / 1000 if isinstance(duration, (int, float)) and 0 <= duration < 1e10 else 0.0,
    )
    # A call's payload is unique, so one that is delivered twice counts once even if it came through two hooks.
    moment = b"" if event.call else repr(request.at).encode()
    event.id = hashlib.sha256(request.payload + moment).hexdigest()[:20]
    if (event.kind == "prompt" and event.agent) or (event.kind == "start" and payload.get("source") == "compact"):
        event.kind = "other"
    if event.kind == "prompt":
        event.prompt = one_line(mask(field(payload, "prompt", str).strip()[:1000].partition("\n")[0]), 120)
    action = harness.adapt(payload, event)
    action.moment, action.folder = name, action.folder or event.cwd
    action.reads = [os.path.realpath(os.path.join(event.cwd, path)) for path in action.reads if path]
    action.edits = [edit for edit in action.edits if edit.path]
    for edit in action.edits:
        edit.path, edit.source = (p and os.path.realpath(os.path.join(event.cwd, p)) for p in (edit.path, edit.source))
    return event, action


def swapped(text: str, swaps: Iterable[tuple[str, str, bool]], any_spacing: bool = False) -> str | None:
    """`text` after an edit's replacements, or None where one does not apply."""
    for old, new, everywhere in swaps:
        old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
        if any_spacing and old not in text and (near := re.search(r"\s+".join(map(re.escape, old.split())), text)):
            old = near[0]
        if old not in text or (not old and text.strip()):
            return None
        text = text.replace(old, new, -1 if everywhere else 1) if old else new
    return text


def patched(text: str, hunks: Iterable[Sequence[str]]) -> str | None:
    """`text` after a patch's hunks, or None where one does not apply. Like Codex, this forgives white space."""
    lines, at = text.splitlines(), 0

    def find(wanted: list[str]) -> int | None:
        for tidy in (str.rstrip, str.strip):
            want = list(map(tidy, wanted))
            for start in range(at, len(lines)):
                if tidy(lines[start]) == want[0] and list(map(tidy, lines[start : start + len(want)])) == want:
                    return start
        return None

    for header, *body in hunks:
        if header[2:].strip() and (anchor := find([header[2:].strip()])) is not None:
            at = anchor
        while body[-1:] == [" "]:
            body.pop()
        old, new = ([line[1:] for line in body if line[0] != sign] for sign in "+-")
        if (start := find(old) if old else len(lines)) is None:
            return None
        lines[start : start + len(old)] = new
        at = start + len(new) if old else at
    return "".join(f"{line}\n" for line in lines)


# ==== Checkout ========================================================================================================
# Everything that asks git or walks a tree. Finding a checkout, its branch and its project takes no process.

MODEL_FILE = ".archie.json"
WALK_LIMIT = 50_000  # files looked at outside git
FOREIGN = frozenset("__pycache__ dist node_modules site-packages target third_party vendor venv".split())
GIT_LOCATORS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_COMMON_DIR", "GIT_INDEX_FILE", "GIT_PREFIX")


class Checkout(Record):
    """One working tree, or outside git one folder."""

    root = ""
    git_dir = ""

    def path(self, name: str) -> str:
        return os.path.join(self.root, name)

    def relative(self, path: str) -> str:
        return path[len(self.root) :].lstrip("/") or "." if within(path, self.root) else path

    def outermost(self) -> Checkout:
        """The checkout that this one is a submodule of, or else itself."""
        above = "/modules/" in self.git_dir and checkout_of(os.path.dirname(self.root))
        return above.outermost() if above and self.git_dir.startswith(f"{above.git_dir}/modules/") else self

    def branch(self) -> str:
        head = read_text(os.path.join(self.git_dir, "HEAD")).strip() if self.git_dir else ""
        if head == "ref: refs/heads/.invalid":  # the reftable format keeps no HEAD file
            head = "ref: " + git(self.root, "symbolic-ref", "-q", "HEAD", check=False).strip()
        return one_line(head.partition("refs/heads/")[2]) or ("detached HEAD" if head else "")

    def project(self, by_origin: bool = True, hops: int = 3) -> str:
        """What worktrees and clones share: the origin's host and path, else the git common directory."""
        if not self.git_dir:
            return printable(self.root)
        common = os.path.normpath(os.path.join(self.git_dir, read_text(f"{self.git_dir}/commondir").strip()))
        config = read_text(f"{common}/config") if by_origin and hops else ""
        origin = re.search(r'(?i)\[remote "origin"\][^\[]*?\n\s*url\s*=\s*"?([^"\n]+)', config)
        url = origin[1].strip().removeprefix("file://") if origin else ""
        if remote := re.fullmatch(r"(?:\w+://(?:[^/]*@)?([^/:]+)(?::\d*)?/|(?:[^/@]*@)?([^/:]+):)(.*)", url):
            return printable(f"{remote[1] or remote[2]}/{remote[3].strip('/').removesuffix('.git')}".lower())
        if not url:
            return printable(common)
        source = os.path.realpath(os.path.join(os.path.dirname(common), url))  # a clone of a folder on this machine
        cloned = checkout_of(source)
        return cloned.project(hops=hops - 1) if source in (cloned.root, cloned.git_dir) else printable(source)


def checkout_of(path: str) -> Checkout:
    folder, modelled = path, ""
    while True:
        marker = os.path.join(folder, ".git")
        if os.path.isfile(marker):  # a linked worktree or a submodule
            link = read_text(marker).removeprefix("gitdir:").strip()
            return Checkout(root=folder, git_dir=os.path.realpath(os.path.join(folder, link)))
        if os.path.exists(os.path.join(marker, "HEAD")):
            return Checkout(root=folder, git_dir=marker)
        modelled = modelled or (folder if os.path.exists(os.path.join(folder, MODEL_FILE)) else "")
        if folder == os.path.dirname(folder):
            return Checkout(root=modelled or path)
        folder = os.path.dirname(folder)


def run_git(folder: str, *args: str, feed: bytes = b"", check: bool = True, index: str = "") -> bytes:
    """What git prints. It takes no lock, and is deaf to the variables by which a git hook names a repository."""
    import subprocess

    env = {name: value for name, value in os.environ.items() if name not in GIT_LOCATORS}
    env.update({"GIT_INDEX_FILE": index} if index else {})
    command = ["git", "--no-optional-locks", "-C", folder, *args]
    try:
        done = subprocess.run(command, input=feed, capture_output=True, env=env, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ArchieError(f"git did not run in {folder} ({type(error).__name__}); check that it works there") from error
    if done.returncode and check:
        raise ArchieError(f"git {args[0]} failed in {folder}: {one_line(os.fsdecode(done.stderr))}")
    return done.stdout


def git(folder: str, *args: str, check: bool = True, index: str = "") -> str:
    return os.fsdecode(run_git(folder, *args, check=check, index=index))


def git_status(folder: str, *pathspecs: str, untracked: str = "all") -> tuple[str, dict[str, str]]:
    """HEAD's commit, and each dirty file's two status letters (staged, unstaged) by its path from the root."""
    flags = ("--porcelain=v2", "--branch", "--no-ahead-behind", "-z", "--no-renames", "--ignore-submodules")
    head, dirty = "", {}
    for entry in git(folder, "status", *flags, f"--untracked-files={untracked}", "--", *pathspecs).split("\0"):
        if entry.startswith("# branch.oid ") and "(initial)" not in entry:
            head = entry.split()[2]
        elif entry.startswith(("1 ", "u ")):
            dirty[entry.split(" ", 8 if entry[0] == "1" else 10)[-1]] = entry[2:4]
        elif entry.startswith("? "):
            dirty[entry[2:]] = "??"
    return head, dirty


def changed_between(root: str, old: str, new: str) -> list[str]:
    """The files that differ between two commits, of which the first may be none yet."""
    if old == new or not new:
        return []
    listing = ("diff-tree", "--no-renames", old) if old else ("ls-tree",)
    return git(root, *listing, "-r", "-z", "--name-only", new).split("\0")[:-1]


def blobs(root: str, revision: str, names: Sequence[str], index: str = "") -> Iterator[tuple[str, bytes | None]]:
    """Each file's bytes in a commit, or for the revision "" in the index; None where it is not there."""
    names = [name for name in names if "\n" not in name]
    for start in range(0, len(names), 200):
        batch, at = names[start : start + 200], 0
        feed = os.fsencode("".join(f"{revision}:{name}\n" for name in batch))
        output = run_git(root, "cat-file", "--batch", feed=feed, index=index)
        for name in batch:
            end = output.index(b"\n", at)
            header, at = output[at:end].split(), end + 1
            size = int(header[-1]) if header[-1].isdigit() else -1
            yield name, output[at : at + size] if header[-2] == b"blob" and size >= 0 else None
            at += size + 1


def staged_files(checkout: Checkout) -> list[str]:
    """`git commit -a` hands its hooks an index of its own, so this one question does heed GIT_INDEX_FILE."""
    if not checkout.git_dir:
        raise ArchieError(f"{checkout.root} is not in a git repository, so nothing is staged; leave --staged out")
    flags = ("--cached", "--name-only", "--no-renames", "-z")
    return git(checkout.root, "diff", *flags, index=os.environ.get("GIT_INDEX_FILE", "")).split("\0")[:-1]


def file_texts(checkout: Checkout, names: Sequence[str], staged: bool) -> Iterator[tuple[str, str | None]]:
    """Each file's text, on the disk or as it is staged; None where it has been deleted."""
    if staged:
        found = blobs(checkout.root, "", names, os.environ.get("GIT_INDEX_FILE", ""))
        return ((name, None if data is None else data[:HASH_LIMIT].decode(errors="replace")) for name, data in found)
    return ((name, read_text(path) if os.path.isfile(path := checkout.path(name)) else None) for name in names)


def committed(root: str, head: str, names: Sequence[str], at: float) -> dict[str, Sighting]:
    """Sightings of files as a commit has them. Text is known by its text hash, since git may convert line ends."""
    found = {}
    for name, data in blobs(root, head, names) if head else ((name, None) for name in names):
        seen = found[name] = Sighting(path=os.path.join(root, name), at=at, gone=data is None)
        if data is not None:
            seen.text = text_hash(data)
            seen.digest = "" if seen.text else hashlib.sha256(data).hexdigest()
    return found


def ignored_files(checkout: Checkout, paths: Sequence[str]) -> set[str]:
    feed = os.fsencode("".join(f"{path}\0" for path in paths if within(path, checkout.root)))
    output = run_git(checkout.root, "check-ignore", "-z", "--stdin", feed=feed, check=False) if feed else b""
    return set(os.fsdecode(output).split("\0"))


def list_files(checkout: Checkout) -> list[str]:
    """Every file that git does not ignore. Outside git, a bounded walk."""
    if checkout.git_dir:
        names = git(checkout.root, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
        deleted = set(git(checkout.root, "ls-files", "-z", "--deleted").split("\0"))
        return sorted(name for name in set(names) - deleted if not name.endswith("/"))  # those are other checkouts
    found: list[str] = []
    for folder, folders, names in os.walk(checkout.root):
        folders[:] = sorted(name for name in folders if name not in FOREIGN and not name.startswith("."))
        found += (checkout.relative(os.path.join(folder, name)) for name in names)
        if len(found) > WALK_LIMIT:
            break
    return sorted(found)


def outline(checkout: Checkout) -> list[object]:
    """A cheap sign of a checkout's layout: its index's size, and its folders down to the second level."""

    def folders(parent: str) -> list[str]:
        if not os.access(parent, os.R_OK):
            return []
        with os.scandir(parent) as entries:
            return sorted(e.path for e in entries if e.is_dir() and e.name[0] != "." and e.name not in FOREIGN)

    index = os.path.join(checkout.git_dir or checkout.root, "index")
    return [os.path.exists(index) and os.path.getsize(index), *((top, folders(top)) for top in folders(checkout.root))]


def files_changed_since(checkout: Checkout, since: float) -> list[str]:
    """The files that are dirty, or that have been written and committed since a time."""
    if not checkout.git_dir:
        return list_files(checkout)
    recent = ("log", f"--since={iso(since)}", "--name-only", "--format=", "-z")
    paths = [checkout.path(name) for name in git(checkout.root, *recent, check=False).split("\0")]
    written = (path for path in paths if os.path.isfile(path) and os.path.getctime(path) >= since)
    return sorted({*git_status(checkout.root)[1], *map(checkout.relative, written)})


def expand(paths: Iterable[str]) -> list[str]:
    """The real paths that a command's words stand for. A glob is followed through one folder only."""
    found: list[str] = []
    for path in paths:
        folder, name = os.path.split(path)
        if is_glob(path) and not os.path.lexists(path):
            from fnmatch import filter as matching

            names = sorted(matching(os.listdir(folder), name)) if os.access(folder + "/.", os.R_OK) else []
            found += [os.path.join(folder, n) for n in names if name.startswith(".") or not n.startswith(".")]
        else:
            found.append(path)
    return unique(map(os.path.realpath, found[:SHELL_PATHS]))


def is_glob(path: str) -> bool:
    return any(char in path for char in "*?[")


# ==== Recording =======================================================================================================
# Evidence is taken when the event happens, by one function, whether the server or the hook itself runs it.

SLACK = 0.25  # seconds by which a write may precede a closing event less its duration
JUST_READ = 2.0  # a file that changed this recently may have done so between a read and its hook
TICK = 1e-5  # orders the sightings that are dated "just before" a change
WRITING_VERBS = "apply create delete edit exec format insert move patch rename replace write".split()  # in MCP tools
DIRTY_LIMIT = 5000  # files in a snapshot
ANCHOR_WINDOW, ANCHOR_LIMIT = 128 << 10, 20  # characters searched at each end of an output; anchors kept
LABEL = r"""["']?[ \t]*[:=][ \t]*["']?"""
ANCHORS = (  # kind; a cheap cue, so that most hooks compile none of these; pattern
    ("run_id", "run", rf"(?i)(?:\brun[_ -]?id{LABEL}|/actions/runs/)(\w[\w.-]{{0,78}}\w|\d)"),
    ("sha256", "sha", rf"(?i)sha-?256(?:sum)?(?: ?\(.{{1,300}}\))?{LABEL}([0-9a-f]{{64}})\b"),
    ("sha256", " ", r"(?m)^([0-9a-f]{64}) [ *]\S"),
    ("pane_id", "pane", rf"(?i)(?:pane[_ -]?id|TMUX_PANE){LABEL}([\w%][\w%:.-]{{0,39}})"),
    ("commit", "]", r"(?m)^\[[^\s\]]+(?: HEAD| \(root-commit\))? ([0-9a-f]{7,40})\] "),
    ("commit", "commit", rf"(?im)(?:^commit |\bcommit(?:[_ ]?(?:id|sha|hash))?{LABEL})([0-9a-f]{{7,40}})\b"),
    ("pull_request", "/pull/", r"(https://[\w.-]+/[\w.-]+/[\w.-]+/pull/\d+)"),
    ("pull_request", "/merge_requests/", r"(https://[\w./-]{1,200}/merge_requests/\d+)"),
    ("pull_request", "pull_request", rf"\bpull_request{LABEL}#?(\d+)"),
)


def find_anchors(output: object, programs: Sequence[str] = ()) -> list[str]:
    text = text_of(output)
    if len(text) > 2 * ANCHOR_WINDOW:
        text = f"{text[:ANCHOR_WINDOW].rpartition(' ')[0]}\n{text[-ANCHOR_WINDOW:]}"
    lowered = text.lower()
    rules = [*ANCHORS, ("commit", "", r"(?m)^([0-9a-f]{40})$")] if "git rev-parse" in programs else ANCHORS
    found = (f"{kind} {value}" for kind, cue, pattern in rules if cue in lowered for value in re.findall(pattern, text))
    return unique(anchor for anchor in found if not re.fullmatch(r"\w+_id [A-Za-z.]+", anchor))[:ANCHOR_LIMIT]


def quoted_sighting(disk: Sighting, text: str | None, role: str, at: float) -> list[Sighting]:
    """The sighting that a payload's text amounts to, if text can be compared with this file at all."""
    if text is None or not disk.text:
        return []
    return [Sighting(path=disk.path, role=role, at=at, text=text_hash(text.encode(errors="replace")))]


def read_sightings(disk: Sighting, quoted: str | None) -> list[Sighting]:
    if disk.gone:
        return []
    if disk.at - disk.ctime < JUST_READ:
        for read in quoted_sighting(disk, quoted, "read", disk.ctime - 4 * TICK):
            if not read.same(disk):
                return [read, disk]
    return [disk.but(role="read")]


def edit_sightings(disk: Sighting, edit: Edit) -> list[Sighting]:
    """What an edit started from and what it left, which is not on the disk if another write beat the hook there."""
    role, written, at = "create" if edit.creates else "edit", edit.content, disk.ctime
    # A harness adjusts curly quotes, and the line end after a removed text, so those results cannot be foretold.
    if edit.before is not None and edit.swaps and all(new and old.isascii() for old, new, _ in edit.swaps):
        written = swapped(edit.before.replace("\r\n", "\n"), edit.swaps)
    found = [disk.but(role=role)]
    for left in quoted_sighting(disk, written, role, at - 2 * TICK):
        if not left.same(disk):
            found, at = [left, disk], left.at
    return quoted_sighting(disk, None if edit.creates else edit.before, "before", at - TICK) + found


def describe_command(event: Event, effects: Effects) -> None:
    event.shell, event.programs = True, unique(effects.programs)[:8]
    event.background |= effects.background
    event.writes = {os.path.realpath(path): program for path, program in effects.writes.items()}
    places = {os.path.realpath(event.cwd if p == "/" else p): program for p, program in effects.anywhere.items()}
    event.anywhere = {checkout_of(p).outermost().root: program for p, program in places.items() if os.path.exists(p)}


def closing_sightings(event: Event, action: Action, effects: Effects) -> list[Sighting]:
    """What a call has left and read. A tool that failed has done neither, but a command that failed may have."""
    edits, targets = () if action.failed else action.edits, expand(effects.writes)
    reads = [*(() if action.failed else action.reads), *expand(effects.reads)]
    disk = sight_all([*(edit.path for edit in edits), *targets, *reads])
    began = event.at - event.duration - SLACK if event.duration else 0.0
    return [
        *(seen for edit in edits if edit.path in disk for seen in edit_sightings(disk[edit.path], edit)),
        *(s.but(role="wrote") if s.gone or s.ctime >= began else s for path in targets if (s := disk.get(path))),
        *(seen for path in reads if path in disk for seen in read_sightings(disk[path], action.quoted)),
    ]


def take_evidence(event: Event, action: Action) -> Event:
    event.root = checkout_of(event.cwd).root
    event.born = "".join(process_status(event.pid)[19:20]) if event.pid else ""
    effects = Effects(action.command if event.kind in ("open", "close") else "", action.folder)
    if action.command and event.kind in ("open", "close"):
        describe_command(event, effects)
    elif event.tool.lower().startswith("mcp") and any(verb in event.tool.lower() for verb in WRITING_VERBS):
        event.shell, event.anywhere = True, {event.root: event.tool}  # it is a suspect, like an unknown command
    if event.kind == "open":
        # This hook may run during or after the write, so what it sees blames nobody; nor is an empty file trusted.
        edited = [edit.path for edit in action.edits]
        event.writes = event.writes or dict.fromkeys(edited, "")
        event.sightings = [seen for seen in sight_all(edited + expand(effects.writes)).values() if seen.size]
    elif event.kind in ("close", "other"):
        event.sightings = closing_sightings(event, action, effects)
        if not effects.quotes and "read" not in event.tool.lower():
            event.anchors = find_anchors(action.output, event.programs)
    elif event.kind == "start" and event.pane:
        event.anchors = [f"pane_id {event.pane}"]
    return event


def take_snapshot(event: Event) -> None:
    """Spool the state of the checkout at a session's start or stop: HEAD stands for the clean files."""
    head, dirty = git_status(event.root)
    if len(dirty) > DIRTY_LIMIT:
        raise ArchieError(f"no snapshot of {event.root}: over {DIRTY_LIMIT} files are dirty; commit or ignore them")
    paths = (os.path.join(event.root, name) for name in dirty)
    sightings = list(sight_all(path for path in paths if not os.path.islink(path)).values())
    spool(own_event(event, "snapshot", root=event.root, head=head, after=event.kind, sightings=sightings))


def wants_snapshot(event: Event) -> bool:
    return event.kind in ("start", "stop") and bool(checkout_of(event.root).git_dir)


def own_event(cause: Event, kind: str, **fields: Any) -> Event:
    """An event that Archie adds to a session because of another."""
    return Event(id=f"{cause.id}.{kind}", session=cause.session, kind=kind, at=cause.at, **fields)


def spool(event: Event) -> None:
    plain = event.session.isascii() and event.session.replace("-", "").replace("_", "").isalnum()
    path = os.path.join(make_home("spool"), f"{event.session if plain else digest_of(event.session)}.jsonl")
    line = event.but(v=EVENT_FORMAT).dumps().encode() + b"\n"
    while True:
        with open(open_private(path, os.O_APPEND), "ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if status.st_nlink:  # else it was ingested while we waited for the lock
                torn = status.st_size and os.pread(file.fileno(), 1, status.st_size - 1) != b"\n"
                file.write(b"\n" + line if torn else line)
                return


def detach(job: Callable[[], object]) -> None:
    """Run `job` in a process that outlives this one, and that no harness waits for."""
    if child := os.fork():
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


def start_archie(*args: str) -> None:
    """Start another command of this file, detached."""
    env = {**os.environ, "ARCHIE_HOME": home()}
    detach(lambda: os.execve(sys.executable, [sys.executable, "-IS", SCRIPT, *args], env))


def run_hook(request: Request, then_serve: bool) -> None:
    """Record an event that no server took, and leave."""
    try:
        event = take_evidence(*parse_request(request))
        spool(event)
        if wants_snapshot(event):
            detach(lambda: take_snapshot(event))
        if then_serve:
            start_archie("serve")
    except BaseException as error:
        log("hook", error)
    leave()


if REQUEST and REQUEST.verb == "hook":
    run_hook(REQUEST, then_serve="--serve" in sys.argv)


# ==== Store ===========================================================================================================
# Events are the truth. The tables beside them are derived, the same whatever order the events come in.

import contextlib
import functools
import itertools
import math
import signal
import sqlite3
from collections import Counter

LONG_CALL = 600  # seconds, as in the index `long_calls`, which leaves only a bounded scan for the shorter ones
SILENCE = 12 * 3600  # after this long, a session whose process is unknown counts as ended
CLOCK_SKEW = 60  # seconds; what is dated further ahead was recorded before the clock was set back
BATCH = 500  # events in one transaction
OWN_KINDS = ("snapshot", "look", "deny")
EDITS = ("edit", "create")
IS_WRITE = "role IN ('edit', 'create', 'wrote')"  # to the letter as in the index `writes_by_session`
DERIVED = ("sessions", "sightings", "support", "calls", "anchors")

# The position in this list is the schema's version. Append to it; never edit an entry that has been released.
MIGRATIONS = [
    """
    CREATE TABLE events (id TEXT UNIQUE, session TEXT, kind TEXT, at REAL, call TEXT, body TEXT);
    CREATE INDEX events_by_kind ON events (session, kind, at);
    CREATE INDEX events_by_call ON events (call) WHERE call != '';
    CREATE TABLE sessions (id TEXT PRIMARY KEY, last REAL, ended INTEGER, body TEXT);
    CREATE INDEX sessions_by_end ON sessions (ended, last);
    CREATE TABLE sightings (
        id INTEGER PRIMARY KEY, path BLOB, role TEXT, at REAL, gone INTEGER, ctime REAL, size INTEGER, digest TEXT,
        text TEXT, session TEXT, agent TEXT, call TEXT);
    CREATE INDEX sightings_by_path ON sightings (path, at);
    CREATE INDEX writes_by_session ON sightings (session, at) WHERE role IN ('edit', 'create', 'wrote');
    CREATE TABLE support (
        session TEXT, agent TEXT, path BLOB, at REAL, sighting INTEGER, PRIMARY KEY (session, agent, path))
        WITHOUT ROWID;
    CREATE TABLE calls (session TEXT, call TEXT, start REAL, stop REAL, body TEXT);
    CREATE INDEX calls_by_id ON calls (call);
    CREATE INDEX calls_by_session ON calls (session, stop);
    CREATE INDEX calls_by_stop ON calls (stop);
    CREATE INDEX long_calls ON calls (stop) WHERE stop - start > 600;
    CREATE TABLE anchors (
        session TEXT, kind TEXT, value TEXT, tool TEXT, at REAL, PRIMARY KEY (session, kind, value)) WITHOUT ROWID;
    CREATE TABLE work (id TEXT PRIMARY KEY, project TEXT, state TEXT, started REAL, link TEXT, body TEXT);
    CREATE INDEX work_by_state ON work (project, state, started);
    CREATE INDEX work_by_link ON work (project, link);
    CREATE TABLE told (session TEXT, agent TEXT, key TEXT, value TEXT, PRIMARY KEY (session, agent, key)) WITHOUT ROWID;
    CREATE TABLE memories (
        row INTEGER PRIMARY KEY, project TEXT, id TEXT, title TEXT, fingerprint TEXT, retired INTEGER, indexed INTEGER,
        body TEXT, UNIQUE (project, id));
    CREATE INDEX memories_by_title ON memories (project, title);
    CREATE INDEX memories_by_words ON memories (project, fingerprint);
    CREATE INDEX memories_to_index ON memories (indexed) WHERE indexed = 0;
    CREATE TABLE pins (project TEXT, place TEXT, memory TEXT, PRIMARY KEY (project, place, memory)) WITHOUT ROWID;
    CREATE TABLE served (work TEXT, memory TEXT, PRIMARY KEY (work, memory)) WITHOUT ROWID;
    CREATE TABLE changes (id TEXT PRIMARY KEY, project TEXT, body TEXT)
    """,
]
SIGHTING_FIELDS = ("path", "role", "at", "gone", "ctime", "size", "digest", "text", "session", "agent")


class Store(sqlite3.Connection):
    def rows(self, sql: str, *values: object) -> list[Any]:
        return self.execute(sql, values).fetchall()

    def value(self, sql: str, *values: object) -> Any:
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def records(self, kind: type[R], sql: str, *values: object) -> list[R]:
        return [kind(**json.loads(body)) for (body,) in self.execute(sql, values)]

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        if self.in_transaction:
            yield
            return
        try:
            self.execute("BEGIN IMMEDIATE")
            yield
            self.commit()
        finally:
            self.rollback()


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
    db.execute(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
    version = db.value("PRAGMA user_version")
    if version > len(MIGRATIONS):
        raise ArchieError(f"{path} was written by a newer Archie; update {SCRIPT}. Events are spooled meanwhile")
    if version < len(MIGRATIONS):
        migrate(db)
    db.execute("PRAGMA synchronous = NORMAL")
    return db


def migrate(db: Store) -> None:
    with open(open_private(home("migrate.lock")), "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # SQLite does not queue those who switch to WAL at the same time
        db.execute("PRAGMA journal_mode = WAL")
        with db.transaction():
            version = db.value("PRAGMA user_version")
            for number, migration in enumerate(MIGRATIONS[version:], version + 1):
                for statement in migration.split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA user_version = {number}")


def explain(error: Exception) -> str:
    """One line for a failure: its cause and its remedy."""
    text, path = str(error), home("archie.db")
    if isinstance(error, sqlite3.Error) and ("malformed" in text or "not a database" in text):
        return (
            f"{path} is corrupt ({text}) and was left as it is; hooks keep spooling. Move it and its -wal and -shm"
            " files aside to start afresh; `sqlite3 FILE .recover` can save its memories"
        )
    if isinstance(error, sqlite3.Error) and "locked" in text:
        return f"{path} is locked by another process; try again when that has finished. Hooks keep spooling"
    about_home = isinstance(error, OSError) and within(str(error.filename), home())
    if isinstance(error, sqlite3.Error) or about_home:
        if os.environ.get("CODEX_SESSION_ID"):
            return f"Codex's sandbox keeps this command from {home()} ({text}); use Archie's MCP tools instead"
        return f"cannot use {home()} ({text}); check its permissions and free space, or set ARCHIE_HOME"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}; check that path"
    return text


FAILURES = (ArchieError, OSError, sqlite3.Error)  # what `explain` explains; anything else is a bug


class OverdueError(Exception):
    """The Guard or a request has run out of time."""


class SlowRuleError(Exception):
    """One rule has, which leaves time for the others."""


@contextlib.contextmanager
def deadline(seconds: float, error: type[Exception] = OverdueError) -> Iterator[None]:
    """Interrupt the body, a runaway regular expression too, after `seconds` or at an enclosing deadline."""

    def interrupt(*_: object) -> None:
        raise error("it took too long")

    outer, began = signal.getitimer(signal.ITIMER_REAL)[0], time.monotonic()
    if 0 < outer <= seconds:
        yield
        return
    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, outer and max(outer - (time.monotonic() - began), 0.001))
        signal.signal(signal.SIGALRM, handler)


class Session(Record):
    """What a session's events add up to."""

    id = ""
    harness = ""
    pid = 0
    born = ""
    pane = ""
    cwd = ""
    root = ""
    prompt = ""
    first = math.inf
    last = 0.0
    events = 0
    times: Mapping[str, float] = {}  # the latest event of each kind

    def latest(self, *kinds: str) -> float:
        return max(self.times.get(kind, 0.0) for kind in kinds)

    def add(self, event: Event) -> None:
        if self.last > time.time() + CLOCK_SKEW:
            self.last, self.times = 0.0, {}
        if event.at >= self.last:
            self.harness, self.cwd, self.root, self.last = event.harness, event.cwd, event.root, event.at
            self.pid, self.born, self.pane = event.pid, event.born, event.pane
        if event.kind == "prompt" and event.at >= self.latest("prompt"):
            self.prompt = event.prompt
        self.times = {**self.times, event.kind: max(event.at, self.latest(event.kind))}
        self.first, self.events = min(self.first, event.at), self.events + 1

    def ended(self) -> bool:
        """Whether it said so. A resumed session keeps its id, and a late tool event revives nothing."""
        return self.latest("end") > self.latest("start", "prompt")

    def live(self) -> bool:
        if self.ended() or not self.pid:
            return not self.ended() and time.time() - self.last < SILENCE
        if self.born:
            status = process_status(self.pid)
            return status[19:20] == [self.born] and status[0] != "Z"
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return True


class Call(Record):
    """A tool call, and the time in which it can have written."""

    session = ""
    tool = ""
    state = "closed"  # or "open", or "background"
    start = 0.0
    stop = 0.0  # 0 while nothing has ended it
    shell = False
    programs: Sequence[str] = ()
    writes: Mapping[str, str] = {}
    anywhere: Mapping[str, str] = {}


def pair_up(events: Iterable[Event]) -> list[Call]:
    """The calls that one call id's events describe. An id that Archie made up (`~...`) may be used many times."""
    groups: list[dict[str, Event]] = []
    for event in sorted(events, key=lambda event: (event.at, event.id)):
        over = groups and (event.kind in groups[-1] or "close" in groups[-1])
        if not groups or (event.call.startswith("~") and event.kind in ("open", "deny") and over):
            groups.append({})
        groups[-1].setdefault(event.kind, event)
    calls = []
    for group in groups:
        opened, closed = group.get("open"), group.get("close")
        told = opened or closed  # the opening event knows the folder that a command started in
        if not told or ("deny" in group and not closed) or (closed and not told.shell):
            continue
        call = Call(**{name: getattr(told, name) for name in ("session", "tool", "shell", "programs", "anywhere")})
        last = closed or told  # but the closing event knows where a copy ended up
        call.writes = last.writes if last.anywhere == told.anywhere else {**told.writes, **last.writes}
        if not closed:
            call.state, call.start = "open", told.at - SLACK
        else:
            call.start = opened.at if opened and not closed.duration else closed.at - closed.duration - SLACK
            call.state, call.stop = ("background", 0.0) if closed.background else ("closed", closed.at)
        if "done" in group and not call.stop:
            call.stop = group["done"].at
        calls.append(call)
    return calls


def event_from(fields: Json) -> Event:
    return Event(**{**fields, "sightings": [Sighting(**seen) for seen in fields.get("sightings", ())]})


def session_by_id(db: Store, session: str) -> Session | None:
    return next(iter(db.records(Session, "SELECT body FROM sessions WHERE id = ?", session)), None)


def store_events(db: Store, events: Iterable[Event]) -> int:
    """Add the events that are new, and count them."""
    with db.transaction():
        insert = "INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)"
        new = [e for e in events if db.execute(insert, (e.id, e.session, e.kind, e.at, e.call, e.dumps())).rowcount]
        derive(db, new)
    return len(new)


def derive(db: Store, events: Sequence[Event]) -> None:
    sessions: dict[str, Session] = {}
    for event in events:
        derive_evidence(db, event)
        if event.kind not in OWN_KINDS:
            if event.session not in sessions:
                sessions[event.session] = session_by_id(db, event.session) or Session(id=event.session)
            sessions[event.session].add(event)
    for s in sessions.values():
        db.rows("INSERT OR REPLACE INTO sessions VALUES (?, ?, ?, ?)", s.id, s.last, s.ended(), s.dumps())
    for key in {(event.call, event.session) for event in events if event.call}:
        bodies = db.rows("SELECT body FROM events WHERE call = ? AND call != '' AND +session = ?", *key)
        db.rows("DELETE FROM calls WHERE call = ? AND +session = ?", *key)
        for call in pair_up(Event(**json.loads(body)) for (body,) in bodies):
            db.rows("INSERT INTO calls VALUES (?, ?, ?, ?, ?)", key[1], key[0], call.start, call.stop, call.dumps())
    if any(event.kind == "start" for event in events):  # killed sessions would pile up among those to look at
        dead = [(s.id,) for s in db.records(Session, "SELECT body FROM sessions WHERE ended = 0") if not s.live()]
        db.executemany("UPDATE sessions SET ended = 1 WHERE id = ?", dead)


def derive_evidence(db: Store, event: Event) -> None:
    for seen in event.sightings:
        path, who = os.fsencode(seen.path), (event.session, event.agent)
        values = (path, seen.role, seen.at, seen.gone, seen.ctime, seen.size, seen.digest, seen.text, *who, event.call)
        row = db.execute("INSERT INTO sightings VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values).lastrowid
        if seen.role in ("read", "create"):
            db.execute(
                "INSERT INTO support VALUES (?, ?, ?, ?, ?) ON CONFLICT (session, agent, path)"
                " DO UPDATE SET at = excluded.at, sighting = excluded.sighting WHERE excluded.at > at OR at > ?",
                (*who, path, seen.at, row, time.time() + CLOCK_SKEW),
            )
    for kind, _, value in (anchor.partition(" ") for anchor in event.anchors):
        db.execute(
            "INSERT INTO anchors VALUES (?, ?, ?, ?, ?) ON CONFLICT (session, kind, value)"
            " DO UPDATE SET at = excluded.at, tool = excluded.tool WHERE excluded.at < at",
            (event.session, kind, value, event.tool, event.at),
        )


def well_formed(record: Record) -> bool:
    """Whether each field of an event or sighting is one that Archie writes, and of its type."""
    for name, value in vars(record).items():
        default = vars(type(record)).get(name)
        if isinstance(default, tuple) and isinstance(value, list):
            fits = all(well_formed(x) if isinstance(x, Sighting) else is_path_like(x) for x in value)
        elif isinstance(default, dict) and isinstance(value, dict):
            fits = all(is_path_like(path) and isinstance(x, str) and x.isprintable() for path, x in value.items())
        elif isinstance(default, (int, float)):
            fits = isinstance(value, (int, type(default))) and 0 <= value < (1 << 31 if name == "pid" else 1e15)
        else:
            fits = isinstance(default, str) and is_path_like(value)
            fits = fits and (name in ("path", "cwd", "root") or printable(value) == value)
        if not fits:
            return False
    return True


def is_path_like(value: object) -> bool:
    return isinstance(value, str) and b"\0" not in os.fsencode(value)


def parse_spool_line(line: bytes) -> Event | None:
    """The event on a line, unless the line is damaged. One in a newer format is returned unchecked."""
    try:
        fields = json.loads(line)
        if fields["v"] > EVENT_FORMAT:
            return Event(v=fields["v"])
        event = event_from(fields)
        whole = event.id and event.session and event.at < 1e11 and "".join(event.anchors).isprintable()
        return event if whole and well_formed(event) else None
    except (ValueError, TypeError, KeyError, RecursionError):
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


def ingest_file(db: Store, path: str, counts: Counter[str]) -> Iterator[int]:
    """Store a spool file's events, yielding each batch's size, then remove it. No hook waits for the database."""
    with contextlib.suppress(FileNotFoundError), open(path, "rb", buffering=1 << 16) as file:
        newer = counts["newer"]
        while True:
            fcntl.flock(file, fcntl.LOCK_EX)
            status = os.fstat(file.fileno())
            if file.tell() >= status.st_size or not status.st_nlink:
                if status.st_nlink and counts["newer"] == newer:  # else a newer copy will come for it
                    os.unlink(path)
                return
            fcntl.flock(file, fcntl.LOCK_UN)
            events: list[Event] = []
            began = file.tell()
            while file.tell() < min(status.st_size, began + (1 << 20)) and len(events) < BATCH:
                line = file.readline(min(status.st_size - file.tell(), HASH_LIMIT))
                if not line:
                    break
                if not (event := parse_spool_line(line)):
                    counts["skipped"] += bool(line.strip())
                elif event.v > EVENT_FORMAT:
                    counts["newer"] += 1
                else:
                    events.append(event)
            counts["ingested"] += store_events(db, events)
            yield file.tell() - began


def ingest(db: Store, files: Mapping[str, int], progress: Callable[[float], None] | None = None) -> Counter[str]:
    """Move some of `spool_files` into the database. `progress` hears what share is done."""
    counts, done, total = Counter(ingested=0, skipped=0, newer=0), 0, sum(files.values()) or 1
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


def rebuild(db: Store) -> None:
    with db.transaction():
        for table in DERIVED:
            db.execute(f"DELETE FROM {table}")
        bodies = db.execute("SELECT body FROM events ORDER BY rowid")
        while batch := bodies.fetchmany(BATCH):
            derive(db, [event_from(json.loads(body)) for (body,) in batch])


def prune(db: Store, days: float) -> int:
    """Forget the sessions that have been silent for `days`, give the space back, and count them."""
    cutoff = time.time() - days * 86400
    with db.transaction():
        for table in ("events", "told", *DERIVED[1:]):
            db.rows(f"DELETE FROM {table} WHERE session IN (SELECT id FROM sessions WHERE last < ?)", cutoff)
        count = db.execute("DELETE FROM sessions WHERE last < ?", (cutoff,)).rowcount
    db.execute("VACUUM")
    db.rows("PRAGMA wal_checkpoint(TRUNCATE)")
    return count


def live_sessions(db: Store) -> list[Session]:
    return [s for s in db.records(Session, "SELECT body FROM sessions WHERE ended = 0 ORDER BY last DESC") if s.live()]


def sightings_where(db: Store, clause: str, *values: object) -> list[Sighting]:
    """Sightings, selected as `s`. An edit's knows when its session was next heard from."""
    columns = ", ".join(f"s.{name}" for name in SIGHTING_FIELDS)
    following = (
        "SELECT min(e.at) FROM events e WHERE e.session = s.session AND e.at > s.at AND e.at < s.at + 5"
        " AND e.kind IN ('open', 'close', 'prompt', 'stop', 'end') AND (e.call != s.call OR s.call = '')"
    )
    sql = f"SELECT {columns}, CASE WHEN s.role IN {EDITS} THEN ({following}) END FROM sightings s {clause}"
    return [
        Sighting(**dict(zip(SIGHTING_FIELDS[1:], row)), path=os.fsdecode(path), next_event=next_event or 0.0)
        for path, *row, next_event in db.execute(sql, values)
    ]


def support_of(db: Store, session: str, agent: str | None = None) -> dict[str, Sighting]:
    """The latest reading of each file by a session, or by just one of its agents."""
    clause = "JOIN support p ON p.sighting = s.id WHERE p.session = ? AND p.agent = coalesce(?, p.agent)"
    return {seen.path: seen for seen in sightings_where(db, f"{clause} ORDER BY p.at", session, agent)}


def trail_of(db: Store, path: str, since: float, until: float = math.inf) -> list[Sighting]:
    return sightings_where(db, "WHERE s.path = ? AND s.at > ? AND s.at <= ?", os.fsencode(path), since, until)


def settle(db: Store, call: Call) -> Call:
    """Give a call without an end the latest one that it can have: infinity while it may still be running."""
    if call.stop:
        return call
    kinds = ("end",) if call.state == "background" else ("prompt", "stop", "idle", "end")
    sql = "SELECT min(at) FROM events WHERE session = ? AND kind = ? AND at > ?"
    ends = [at for kind in kinds if (at := db.value(sql, call.session, kind, call.start + SLACK))]
    if not ends and (session := session_by_id(db, call.session)):
        ends = [math.inf if session.live() else session.last]
    return call.but(stop=min(ends, default=call.start))


def calls_between(db: Store, earliest: float, latest: float) -> list[Call]:
    """The commands, and the other calls that never closed, that were running at some time in a period."""
    found = db.records(
        Call,
        f"SELECT body FROM calls WHERE stop BETWEEN ? AND ? + {LONG_CALL} AND start <= ? UNION "
        f"SELECT body FROM calls INDEXED BY long_calls WHERE stop - start > {LONG_CALL} AND stop >= ? AND start <= ?"
        " UNION SELECT c.body FROM sessions s CROSS JOIN calls c ON c.session = s.id AND c.stop = 0"
        " WHERE (s.ended = 0 OR s.ended = 1 AND s.last >= ?) AND c.start <= ?",
        *(earliest, latest, latest, earliest, latest, earliest, latest),
    )
    return [call for call in (settle(db, call) for call in found) if call.stop >= earliest]


def running_calls(db: Store, session: str) -> list[Call]:
    sql = "SELECT body FROM calls WHERE session = ? AND stop = 0 ORDER BY start DESC LIMIT 20"
    return [c for c in db.records(Call, sql, session) if c.state == "open" and settle(db, c).stop == math.inf]


# ==== Attribution =====================================================================================================
# Pure: sightings and calls in, who moved what out. No clock, disk or database.

FORMATTER_DELAY = 3.0  # seconds after an edit in which a rewrite is taken for the session's formatter hook
MOVERS = ("rm", "mv", "git rm", "git mv")  # they affect every file of a folder that they name


class Change(Record):
    """One step from some bytes to others, and who took it."""

    before: Sequence[Sighting] = ()  # the run of sightings of the old bytes
    after: Sequence[Sighting] = ()
    earliest = 0.0  # the two are equal where the change has a time of its own
    latest = 0.0
    evidence = "none"
    suspects: Sequence[str] = ()
    sure = False  # that the one suspect did it
    how = ""  # the programs that were running, or "formatter"
    unsettled = False  # a suspect's call has yet to close
    nearby: Sequence[str] = ()  # sessions whose commands ran in the period of a change that has no time

    def by(self, session: str) -> str:
        if list(self.suspects) == [session] and (self.sure or self.how == "formatter"):
            return "self"
        return "session" if self.sure else "ambiguous" if self.suspects else "outside"


def changes_in(first: Sighting, between: Iterable[Sighting], last: Sighting) -> list[Change]:
    """The steps in a file's history, not yet blamed on anyone."""
    runs = [[first]]
    for seen in [*sorted(between, key=lambda s: (s.at, s.role, s.session, s.digest, s.text)), last]:
        if seen.same(runs[-1][-1]):
            runs[-1].append(seen)
        else:
            runs.append([seen])
    changes = []
    for before, after in zip(runs, runs[1:]):
        earliest, latest = min(before[-1].at, after[0].at), after[0].at
        ctime = next((seen.ctime for seen in after if seen.ctime), 0.0)
        # A ctime outside the period is that of a later touch, or of a file whose folder was moved into place.
        if ctime and earliest - (0.1 if ctime % 1 else 2) <= ctime <= latest + SLACK:
            earliest = latest = ctime
        changes.append(Change(before=before, after=after, earliest=earliest, latest=latest))
    return changes


def is_target(target: str, path: str) -> bool:
    """Whether a command's target is this file, a folder above it, or a glob that matches either."""
    if within(path, target) or not is_glob(target):
        return within(path, target)
    from fnmatch import fnmatchcase

    wanted, parts = target.split("/"), path.split("/")
    return len(wanted) <= len(parts) and all(a == b or fnmatchcase(a, b) for a, b in zip(parts, wanted))


def editors_of(change: Change) -> list[str]:
    """The sessions whose edit call left the new bytes, and did not merely find them there."""
    ctime = next((seen.ctime for seen in change.after if seen.ctime), 0.0)
    found_so = {seen.session for seen in change.after if seen.role == "before"}
    edits = [seen for seen in change.after if seen.role in EDITS and seen.ctime in (0.0, ctime)]
    first = change.after[0]
    return sorted({seen.session for seen in edits if seen is first or seen.session not in found_so})


def blame(change: Change, calls: Iterable[Call], root: str) -> Change:
    """Weigh the evidence for one change. `root` is the file's git checkout, if it has one."""
    path, dated = change.after[0].path, change.earliest == change.latest
    if editors := editors_of(change):
        return change.but(evidence="edit", suspects=editors, sure=len(editors) == 1)
    running = [call for call in calls if call.start <= change.latest and call.stop >= change.earliest]
    named = [(c, how) for c in running if c.shell for target, how in c.writes.items() if is_target(target, path)]
    near = [(c, how) for c in running for f, how in c.anywhere.items() if (f == root if root else within(path, f))]
    if not dated:  # over a long period, only what must have hit this very file counts
        near += named
        named = [(call, how) for call, how in named if path in call.writes or how in MOVERS]
    best = named if any(call.state == "closed" for call, _ in named) or not dated else named + near
    if suspects := [call for call, _ in best]:
        sessions = sorted({call.session for call in suspects})
        return change.but(
            evidence="command" if named else "timing",
            suspects=sessions,
            sure=len(sessions) == 1 and any(call.state == "closed" for call in suspects),
            how=", ".join(sorted({how for _, how in best if how})[:3]),
            unsettled=any(call.state == "open" and call.stop == math.inf for call in suspects),
        )
    for edit in (seen for seen in reversed(change.before) if seen.role in EDITS and dated):
        if change.latest < min(edit.at + FORMATTER_DELAY, edit.next_event or math.inf):
            return change.but(evidence="timing", suspects=[edit.session], how="formatter")
    # An edit call is no suspect until it closes, but its closing event may be on its way.
    editing = any(not call.shell and call.stop == math.inf and path in call.writes for call in running)
    return change.but(nearby=sorted({call.session for call, _ in near}), unsettled=editing)


def decisive(changes: Sequence[Change], session: str) -> Change:
    """The change that a session is told about: the latest that was not its own, if there is one."""
    return next((change for change in reversed(changes) if change.by(session) != "self"), changes[-1])


def drift_row(changes: Sequence[Change], session: str) -> Json:
    change, was, now = decisive(changes, session), changes[0].before[0], changes[-1].after[-1]
    return {
        "path": now.path,
        "change": "deleted" if now.gone else "created" if was.gone else "modified",
        "changed_at": iso(change.latest),
        "by": change.by(session),
        "sessions": sorted({suspect for each in changes for suspect in each.suspects} - {session}),
        "evidence": change.evidence,
        "suspects": list(change.suspects),
        "nearby": list(change.nearby),
        "how": change.how,
        "dated": change.earliest == change.latest or change.evidence != "none",
    }


# ==== Reports =========================================================================================================
# Status, drift and anchors, as data and in words.

SESSION_VARIABLES = ("CODEX_SESSION_ID", "GEMINI_SESSION_ID", "CURSOR_CONVERSATION_ID", "CLAUDE_CODE_SESSION_ID")
STRAGGLER = 2.0  # seconds after a stop in which a tool event is a late hook, not new work
COLOURS = {
    **{"working": "32", "self": "2", "idle": "2", "ended": "2", "heading": "1", "faint": "2"},
    **{"waiting": "33", "ambiguous": "33", "outside": "36", "session": "31"},
    **{"allow": "32", "ok": "32", "warn": "33", "note": "33", "deny": "31", "FAIL": "31"},
}
NO_SESSIONS = "no session has been recorded yet; paste what `archie hook print claude` prints, then start an agent"


def paint(text: str, style: str) -> str:
    coloured = style in COLOURS and sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    return f"\033[{COLOURS[style]}m{text}\033[0m" if coloured and text else text


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    """Rows of painted or plain cells in columns. Columns that are empty throughout take no room."""
    sizes = [[len(re.sub(r"\033\[\d+m", "", cell)) for cell in row] for row in rows]
    widths = [max(column) for column in zip(*sizes)]
    lines = (
        "  ".join(cell + " " * (width - size) for cell, size, width in zip(row, measured, widths) if width)
        for row, measured in zip(rows, sizes)
    )
    return "\n".join(indent + line.rstrip() for line in lines)


def seconds_of(stamp: str) -> float:
    from datetime import datetime

    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def ago(stamp: str) -> str:
    age = max(time.time() - seconds_of(stamp), 0)
    size, unit = next(step for step in ((86400, "d"), (3600, "h"), (60, "m"), (1, "s")) if max(age, 1) >= step[0])
    return f"{age // size:.0f}{unit} ago"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def some(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")


def capped(lines: Sequence[str], most: int) -> list[str]:
    return [*lines[:most], f"and {len(lines) - most} more"] if len(lines) > most else list(lines)


def quote(text: str, limit: int = 200) -> str:
    """Someone's words as data: on one line, in quotes that they cannot close."""
    return json.dumps(one_line(text, limit), ensure_ascii=False)


def tilde(path: str) -> str:
    user = os.path.expanduser("~")
    return one_line("~" + path[len(user) :] if within(path, user) and user != "/" else path)


def short_id(db: Store, session: str) -> str:
    """An id's first eight characters, or as many more as it takes: time-ordered ids start alike."""
    sql = "SELECT id FROM sessions WHERE id >= ? AND id < ? AND id != ?"
    twins = db.rows(sql, session[:8], session[:8] + "\U0010ffff", session)
    return session[: max([8, *(len(os.path.commonprefix([session, twin])) + 1 for (twin,) in twins)])]


def traits(session: Session) -> str:
    """What a person can recognise a session by."""
    pane, prompt = session.pane and f"pane {session.pane}", session.prompt and quote(session.prompt, 60)
    return ", ".join(filter(None, (session.harness, checkout_of(session.root).branch(), pane, prompt)))


def label(db: Store, session_id: str) -> str:
    session = session_by_id(db, session_id)
    return f"{short_id(db, session_id)} ({traits(session)})" if session else session_id[:8]


def calling_session(db: Store) -> str:
    """The id of the session in whose shell or under whose harness this process runs, if any."""
    named = [one_line(os.environ[name]) for name in SESSION_VARIABLES if os.environ.get(name)]
    if len(named) > 1:  # one harness has started another, and the inner one is the later
        named.sort(key=lambda name: -(session_by_id(db, name) or Session(first=0)).first)
    if named and (session := session_by_id(db, named[0])) and session.ended():
        # An MCP server outlives `/clear`, which gives its harness a new session.
        return next((s.id for s in live_sessions(db) if s.pid and s.pid == session.pid), session.id)
    if named or not os.environ.get("GEMINI_CLI"):
        return named[0] if named else ""
    # Gemini CLI names no session to its children, so look for one among this process's ancestors.
    ancestors = [os.getppid()]
    while parent := process_status(ancestors[-1])[1:2]:
        ancestors.append(int(parent[0]))
    candidates = [s for s in live_sessions(db) if s.harness == "gemini"]
    above = [s for pid in ancestors for s in candidates if s.pid and s.pid == pid]
    nearby = [s for s in candidates if within(os.getcwd(), s.root)]
    return above[0].id if above else nearby[0].id if len(nearby) == 1 else ""


def find_session(db: Store, checkout: Checkout, prefix: str | None) -> Session:
    """The session that an id or a prefix names; without one, the calling agent's or else this checkout's latest."""
    wanted = one_line(prefix or "")
    if session := session_by_id(db, wanted or calling_session(db)):
        return session
    everyone = db.execute("SELECT body FROM sessions ORDER BY ended, last DESC")
    sessions = (Session(**json.loads(body)) for (body,) in everyone)
    if not wanted:
        live = [s for s in live_sessions(db) if s.root == checkout.root]
        matching = live[:1] or list(itertools.islice((s for s in sessions if s.root == checkout.root), 1))
    else:
        sql = "SELECT body FROM sessions WHERE id >= ? AND id < ? ORDER BY last DESC"
        matching = db.records(Session, sql, wanted, wanted + "\U0010ffff")
    everyone.close()
    if len(matching) == 1:
        return matching[0]
    candidates = matching or db.records(Session, "SELECT body FROM sessions ORDER BY last DESC LIMIT 6")
    if not candidates:
        raise ArchieError(NO_SESSIONS)
    cause = f"{'several sessions start' if matching else 'no session starts'} with {quote(wanted)}"
    listing = some([label(db, session.id) for session in candidates])
    raise ArchieError(f"{cause if wanted else 'no session has run in this checkout'}; name one of {listing}")


def state_of(session: Session, running: Sequence[Call]) -> str:
    if not session.live():
        return "ended"
    if session.latest("wait") > session.latest("close", "prompt", "done", "stop", "idle", "start"):
        return "waiting"
    rested = session.latest("stop", "idle", "start")
    late = STRAGGLER if rested > session.latest("start") else 0
    busy = session.latest("prompt", "done") > rested or session.latest("open", "close") > rested + late
    return "working" if busy or running else "idle"


def status_row(db: Store, session: Session) -> Json:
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


def status(db: Store, everyone: bool = False) -> Json:
    sessions = db.records(Session, "SELECT body FROM sessions ORDER BY last DESC") if everyone else live_sessions(db)
    return {"sessions": [status_row(db, session) for session in sessions]}


def word_status(report: Json) -> str:
    if not report["sessions"]:
        return "No live sessions. `archie status --all` lists ended ones; `archie hook print claude` wires an agent up."
    rows = [
        [
            paint(s["short"], "heading"),
            s["harness"],
            paint(s["state"], s["state"]),
            one_line(": ".join(filter(None, (s["tool"], ", ".join(s["programs"])))), 30),
            ago(s["last_seen"]),
            tilde(s["cwd"]) + (f" on {s['branch']}" if s["branch"] else ""),
            s["pane"] and f"pane {s['pane']}",
            s["prompt"] and quote(s["prompt"], 60),
        ]
        for s in report["sessions"]
    ]
    return table(rows)


def history(db: Store, first: Sighting, last: Sighting, until: float = math.inf) -> list[Change]:
    """Every sighted change of a file between two sightings, each with who made it."""
    checkout = checkout_of(os.path.dirname(first.path)).outermost()
    root = checkout.root if checkout.git_dir else ""
    return [
        blame(change, [] if editors_of(change) else calls_between(db, change.earliest, change.latest), root)
        for change in changes_in(first, trail_of(db, first.path, first.at, until), last)
    ]


def untouched(seen: Sighting) -> bool:
    """Whether `stat` alone shows that a file is as it was. A write in the same clock tick would not show."""
    try:
        now = os.stat(seen.path)
    except OSError:
        return False
    tick = 2.0 if seen.ctime % 1 == 0 else 0.02
    return (now.st_ctime, now.st_size) == (seen.ctime, seen.size) and seen.at - seen.ctime > tick


def moved_files(db: Store, support: Mapping[str, Sighting]) -> list[list[Change]]:
    """The history of each supported file whose bytes differ now."""
    looks = ((read, sight(read.path)) for read in support.values() if not untouched(read))
    return [history(db, read, now) for read, now in looks if now and not now.same(read)]


def last_turn(db: Store, session: str) -> tuple[Event, Event] | None:
    """The snapshots at a session's last two stops, or at its start and its first stop."""
    sql = "SELECT body FROM events WHERE session = ? AND kind = 'snapshot' ORDER BY at DESC LIMIT 10"
    snapshots = (event_from(json.loads(body)) for (body,) in db.rows(sql, session))
    last, first = next((snapshot for snapshot in snapshots if snapshot.after == "stop"), None), None
    for snapshot in snapshots:
        if last and snapshot.root == last.root:
            first = snapshot
            if snapshot.after == "stop":
                break
    return (first, last) if first and last else None


def exafference(db: Store, first: Event, last: Event) -> list[list[Change]]:
    """The history of each file that differs between two snapshots."""
    checkout = Checkout(root=last.root)
    old, new = ({checkout.relative(seen.path): seen for seen in each.sightings} for each in (first, last))
    names = sorted({*old, *new, *changed_between(last.root, first.head, last.head)})
    names = [name for name in names if not os.path.islink(checkout.path(name))]
    old.update(committed(last.root, first.head, [name for name in names if name not in old], first.at))
    for name, clean in committed(last.root, last.head, [name for name in names if name not in new], last.at).items():
        now = sight(clean.path)  # if it has not been touched since, it still carries the time of the change
        new[name] = now.but(at=last.at) if now and 0 < now.ctime <= last.at else clean
    pairs = ((old[name], new[name]) for name in names if name in old and name in new)
    return [history(db, before, after, after.at) for before, after in pairs if not before.same(after)]


def drift(db: Store, session: Session) -> Json:
    checkout, support, turn = Checkout(root=session.root), support_of(db, session.id), last_turn(db, session.id)

    def rows(histories: Iterable[list[Change]]) -> list[Json]:
        found = [drift_row(changes, session.id) for changes in histories if changes]
        return sorted(({**row, "path": checkout.relative(row["path"])} for row in found), key=lambda row: row["path"])

    moved, around, note = rows(moved_files(db, support)), [], ""
    try:
        around = [row for row in rows(exafference(db, *turn)) if row["by"] != "self"] if turn else []
    except ArchieError as error:  # its worktree has been removed, or its commits collected
        note = f"Its last turn could not be compared: {error}"
    involved = unique([session.id, *(s for row in moved + around for s in row["sessions"] + row["nearby"])])
    return {
        "session": session.id,
        "checked": len(support),
        "drift": moved,
        "exafference": around,
        "names": {each: label(db, each) for each in involved},
        "note": note,
    }


def word_culprit(row: Json, name: Callable[[str], str]) -> str:
    """Who moved a file, and how that is known."""
    who, how = " or ".join(map(name, row["suspects"])), f"`{row['how']}`" if row["how"] else "a command"
    how = "a shell redirect" if row["how"] == ">" else how
    if row["how"] == "formatter":
        said = f"{'probably' if row['by'] == 'self' else 'perhaps'} by a formatter after an edit by {who}"
    elif row["by"] == "ambiguous":
        said = f"by {who}, or by no agent" + (f" ({how} was running)" if row["evidence"] != "edit" else "")
    elif row["evidence"] == "timing":
        said = f"probably by {who}, while {how} ran"
    elif row["evidence"] != "none":
        said = f"by {who}, with {'an edit' if row['evidence'] == 'edit' else how}"
    elif row["nearby"]:
        said = f"by someone unknown; {' and '.join(map(name, row['nearby']))} ran commands in that time"
    else:
        said = "outside: no agent was writing it"
    earlier = [name(session) for session in row["sessions"] if session not in row["suspects"]]
    return said + (f"; earlier by {some(earlier)}" if earlier else "")


def word_drift(report: Json) -> str:
    names, me = report["names"], report["session"]

    def name(session: str) -> str:
        return "this session" if session == me else str(names[session].split()[0])

    def rows(section: str) -> str:
        cells = [
            [
                one_line(row["path"]),
                f"{row['change']} {ago(row['changed_at']) if row['dated'] else 'at an unknown time'}",
                paint(word_culprit(row, name), row["by"]),
            ]
            for row in report[section]
        ]
        return table(cells, "  ")

    read, moved = count(report["checked"], "file"), len(report["drift"])
    parts = [paint(names[me], "heading")]
    if moved:
        parts.append(f"Of {read} that it read, {moved} moved:\n{rows('drift')}")
    else:
        parts.append(f"Nothing moved: {read} checked." if report["checked"] else "It has read no files yet.")
    if report["exafference"]:
        parts.append(f"Changed during its last turn, and not known to be its own doing:\n{rows('exafference')}")
    others = [paint(described, "faint") for session, described in names.items() if session != me]
    return "\n".join(filter(None, [*parts, report["note"], *others]))


def anchors(db: Store, session: str | None, find: str | None = None) -> Json:
    """A session's anchors; with `find`, those that start with it, or are a commit that it spells out further."""
    found = "instr(value, ?) = 1 OR kind = 'commit' AND instr(?, value) = 1"
    sql = f"SELECT * FROM anchors WHERE ({found}) AND session {'=' if session else '!='} ? ORDER BY at, kind, value"
    rows = db.rows(sql, *[one_line(find or "")] * 2, session or "")
    return {
        "anchors": [{"session": s, "kind": k, "value": v, "tool": tool, "at": iso(at)} for s, k, v, tool, at in rows],
        "names": {each: label(db, each) for each in unique(row[0] for row in rows)},
    }


def word_anchors(report: Json) -> str:
    parts = []
    for session, name in report["names"].items():
        rows = [[a["kind"], a["value"], a["tool"], ago(a["at"])] for a in report["anchors"] if a["session"] == session]
        parts.append(f"{paint(name, 'heading')}\n{table(rows, '  ')}")
    return "\n".join(parts) or "No anchors. They appear when a tool prints a commit, pull request, run id or SHA-256."


# ==== Words ===========================================================================================================
# Matching by meaning without a model: stems, split identifiers and a thesaurus. Pure.

import unicodedata

STOP_WORDS = frozenset(
    """a about after again all also am an and any anything are as at be because been before being but by can could d did
    do does doesn doing don each else for from get gets getting go goes got had has have how i if in into is isn it its
    just ll m make may me might more much must my need needs no not now of off on one only or other our out over re s
    should so some someone something still such t than that the their them then there these they thing things this those
    to too up us use used uses using ve very want was way we were what when where which while who why will with without
    won would you your""".split()
)
CHORES = frozenset(  # what any task may say, whatever it is about
    """add adjust bug change clean code create file fix handle implement improve issue move new refactor remove rename
    rewrite rework src support tidy tune update work write""".split()
)
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # matched in pairs
SUFFIXES = """ization isation ability ibility istic ism ation ition ment ness ance ence able ible ator
    ize ise ate ure ity ion ing ed er ly al""".split()
# Words whose ending is no suffix, or whose stem would be another word.
WHOLE_WORDS = frozenset(
    """alias canvas comment container corner customer docker early example filter folder former general header however
    leader local master member meter news number offer order partner portal position proper query render server
    signal station string terminal user worker""".split()
)
IRREGULAR = dict(
    pair.split(":")
    for pair in """broke:break broken:break built:build caught:catch children:child frozen:freeze froze:freeze
    held:hold hidden:hide hung:hang indices:index kept:keep lost:lose paid:pay ran:run sent:send shown:show
    thrown:throw written:write wrote:write""".split()
)
EXACT, SYNONYM, RELATED, DISTANT, IN_TITLE = 1.0, 0.7, 0.45, 0.2, 1.3  # weights
PLENTY = 100  # with this many close matches for a word, its looser kin are not looked for
PREFIXES = ("auto", "de", "mis", "pre", "re", "sub", "un")
# One idea to a line: its synonyms, then after a bar the words that are only related to it.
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
expire, expiry, expiration, ttl, lifetime, time to live, lapse, valid for | timeout, retention, how long, renew
retention, retain, keep, kept for | archive, purge, how long, expire
delete, remove, erase, drop, destroy, wipe, purge, get rid of | soft delete, cleanup, truncate, forget
cleanup, clean up, teardown, tear down, garbage collect, gc, prune | leak, leftover, orphan
create, add, insert, new, generate | scaffold, register
update, modify, change, edit, alter, mutate | patch, overwrite
rename, new name | move, alias
duplicate, dupe, twice, double, repeated, more than once, redundant | idempotent, dedupe, replay, unique
idempotent, idempotency, dedupe, deduplicate, dedup, exactly once | retry, replay, duplicate, twice
unique, distinct | constraint, collision
id, identifier, uuid, guid, ulid, primary key | key, slug
null, nil, none, undefined, missing value | empty, optional, blank
empty, blank
missing, absent, not found, 404, lost, disappear, vanish, gone | dropped
rate limit, throttle, ratelimit, quota, too many requests, 429, request limit | backpressure, burst, token bucket, per
    minute, per second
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
metric, telemetry, stats, statistics, instrumentation | prometheus, counter, gauge, histogram, dashboard, cardinality
monitor, monitoring, observability, watch | dashboard, grafana, datadog, alert, metric
alert, alarm, page, pager, paging | on call, pagerduty, incident, notify, wake
on call, oncall, on duty | pager, rotation, escalate, incident
incident, outage, downtime, down, unavailable | postmortem, sev, emergency, 503
postmortem, post mortem, retrospective, root cause, rca | incident
health check, healthcheck, liveness, readiness, probe, heartbeat | ping, alive, healthz
slow, sluggish, latency, lag, laggy, takes long, takes forever, delay | performance, bottleneck, timeout, p99, fast, n 1
performance, perf, speed, fast, quick, speed up, optimize, optimise, efficient | slow, latency, throughput, benchmark,
    profile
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
deploy, release, ship, rollout, roll out, go live, push to production, publish, launch | promote, canary, production,
    helm
rollback, roll back, revert, undo, back out, downgrade | previous, restore
canary, gradual rollout, staged rollout, blue green, progressive delivery | percent, traffic
feature flag, flag, toggle, feature switch, kill switch, feature gate | launchdarkly, experiment, enable, disable
experiment, a b test, ab test, split test | variant, cohort
enable, turn on, switch on, activate, opt in
disable, turn off, switch off, deactivate, opt out, skip, mute, silence, suppress
production, prod, live
staging, preprod, pre production, uat, sandbox | test environment, preview
development, dev, local, locally, localhost, laptop, my machine, workstation
environment, env | staging, production
environment variable, env var, envvar, dotenv | config, export
config, configuration, setting, option, preference, conf, cfg | yaml, toml, configmap, environment variable, parameter
parameter, param, argument, arg
secret, credential, creds, api key, password, private key | token, vault, kms, keychain, sensitive
password, passphrase, passwd, pwd | hash, bcrypt, argon2, argon2id, scrypt, salt
token, jwt, bearer | session, refresh, oauth, cookie
rotate, renew, roll over, reissue, refresh | expire, revoke
authentication, authenticate, auth, authn, login, log in, sign in, signin, logon, logged in, signed in | sso, oauth,
    oidc, saml, session, password, 401, token
logout, log out, sign out, signed out, logged out, kicked out | session, revoke, expire
signup, sign up, register, registration, onboarding | account
authorization, authorize, authz, permission, access control, rbac, acl, privilege, access, role | scope, admin,
    forbidden, 403, policy, allowed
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
pii, personal data, personal information, private data, sensitive data, privacy, gdpr | consent, redact, erasure, email
    address, compliance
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
queue, broker, message bus, topic, pubsub, pub sub | kafka, rabbitmq, sqs, consumer, producer, backlog, message
consumer, subscriber, listener | offset, queue
producer, publisher, emit, publish | event
message, event, msg
dead letter, dlq, poison message | failed, queue
job, task, background job, worker | celery, sidekiq, queue, background
cron, schedule, scheduler, periodic, recurring, nightly, daily, timer, crontab | job, hourly, midnight, overnight
pipeline, workflow, dag | etl, airflow, stage
import, ingest, load, etl | csv, feed, upload
export, download, extract | csv, report
upload, attach, attachment | file, multipart
sync, synchronize, synchronise, replicate, reconcile, mirror | conflict, drift
notification, notify, push notification | email, sms, alert
email, e mail, mail, smtp | inbox, newsletter, bounce, spam
sms, text message | phone
test, spec, testing, test suite, unit test | pytest, jest, vitest, junit, assert, coverage
e2e, end to end, integration test, browser test, acceptance test, ui test | playwright, cypress, selenium
flaky, flake, intermittent, sporadic, nondeterministic, non deterministic, unreliable, unstable, randomly, sometimes,
    occasionally | rerun, quarantine, race, random
mock, stub, fake, test double, spy, simulate, emulator, simulator, monkeypatch | fixture, cassette, patch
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
dependency, dep, library, lib, package, module, crate, gem | npm, pip, requirement, lockfile, third party
lockfile, lock file, pin, pinned version | dependency
upgrade, bump, update, newer version | renovate, dependabot, migrate
version, revision, semver, ver | tag, release
deprecate, legacy, obsolete, sunset, retire, end of life, eol, phase out | old, remove
compatible, compatibility, backward compatible, backwards compatible, breaking change, compat | version, old client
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
accessibility, a11y, accessible, screen reader, aria, wcag | keyboard, focus, contrast, alt text, blind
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
i18n, internationalization, internationalisation, l10n, localization, localisation, translate, translation, locale,
    language | rtl, plural, string
unicode, utf 8, utf8, encoding, charset, character set, non ascii | emoji, accent, garbled, mojibake, bom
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
mismatch, inconsistent, differ, different, disagree, discrepancy, diverge, out of sync | drift, match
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
optimistic locking, lost update, etag, if match, concurrent edit | version, conflict, overwrite, 409, 412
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


@functools.lru_cache(maxsize=20_000)
def stem(word: str) -> str:
    word = IRREGULAR.get(word, word)
    if len(word) < 3 or not word.isascii() or not word.isalpha() or word in WHOLE_WORDS or word in STOP_WORDS:
        return word
    if word.endswith(("ies", "ied")) and len(word) > 4:
        return stem(word[:-3] + "y")
    if word.endswith("s") and not word.endswith(("ss", "us", "sis")) and len(word) > 3:
        return stem(word[:-1])
    for suffix in SUFFIXES:
        rest = word.removesuffix(suffix)
        shortest = 3 if suffix in ("ing", "ed", "er") else 4
        if rest != word and len(rest) >= shortest and set(rest) & set("aeiouy") and not word.endswith("eed"):
            return stem(rest + "e" if rest.endswith(("at", "iz", "is", "ur")) and len(rest) > 5 else rest)
    if len(word) > 3 and (word[-1] == "e" or word[-1] == word[-2] != "s"):
        return word[:-1]
    return word


def words_of(text: str) -> list[str]:
    """Words without case or accents. An identifier gives its parts, and at the end itself."""
    if not text.isascii():
        marks = (char for char in unicodedata.normalize("NFKD", text) if unicodedata.category(char)[0] != "M")
        text = unicodedata.normalize("NFC", "".join(marks))
        runs = re.split(f"([{UNSPACED}]+)", text)
        pairs = (" ".join(["", *(run[i : i + 2] for i in range(len(run))), ""]) for run in runs[1::2])
        text = "".join(itertools.chain(*itertools.zip_longest(runs[::2], pairs, fillvalue="")))
    words, wholes = [], []
    for token in re.findall(r"[^\W_]+", text):
        parts = [token] if token.islower() else re.split(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", token)
        words += parts
        wholes += [token] if len(parts) > 1 else []
    return [word.casefold() for word in words + wholes]


def stems_of(text: str) -> str:
    return " ".join(map(stem, words_of(text)))


@functools.cache
def thesaurus() -> dict[str, dict[str, float]]:
    """For each stemmed word or phrase, the others that may stand for it, and how well."""
    table: dict[str, dict[str, float]] = {}
    for line in THESAURUS.replace("\n ", " ").strip().splitlines():
        close, _, loose = (
            [" ".join(map(stem, term.split())) for term in side.split(",") if term.strip()]
            for side in line.partition("|")
        )
        for term in close + loose:
            kin = table.setdefault(term, {})
            for other in close + loose:
                weight = (DISTANT, RELATED, SYNONYM)[(term in close) + (other in close)]
                kin[other] = max(kin.get(other, 0.0), weight)
    return table


def prefix_variants(word: str) -> dict[str, float]:
    """What a word becomes with a prefix such as "un" or without its own, and what it may be short for."""
    bare = [word.removeprefix(prefix) for prefix in PREFIXES if word.startswith(prefix) and len(word) > len(prefix) + 4]
    prefixed = [prefix + word for prefix in PREFIXES if len(word) > 3 and word.isascii()]
    return dict.fromkeys(map(stem, bare + prefixed), RELATED) | ({f"{word}*": DISTANT} if prefixed else {})


def ideas_in(query: str, ignored: frozenset[str] = STOP_WORDS) -> dict[str, dict[str, float]]:
    """A query's words and known phrases, each with what may stand for it. In a phrase, a word's kin count less."""
    words, known = words_of(query)[:40], thesaurus()
    stems, ideas, phrased = [stem(word) for word in words], {}, set[int]()
    for size, start in itertools.product((4, 3, 2), range(len(words))):
        if start + size <= len(words) and (phrase := " ".join(stems[start : start + size])) in known:
            ideas[phrase] = known[phrase]
            phrased.update(range(start, start + size))
    for index, word in enumerate(words):
        if word not in ignored and (len(word) > 1 or len(words) == 1):
            kin = prefix_variants(word) | known.get(stems[index], {})
            ideas.setdefault(stems[index], dict.fromkeys(kin, DISTANT) if index in phrased else kin)
    return ideas


def relevance(
    ideas: Mapping[str, Mapping[str, float]], find: Callable[[list[str], bool], set[int]], total: int
) -> dict[int, float]:
    """Score `total` documents. `find` gives those that have any of some phrases, anywhere or in the title."""
    scores: dict[int, float] = {}
    hits: dict[int, int] = {}
    strangers = 0
    for term, kin in ideas.items():
        matched, known = set[int](), term in thesaurus()
        for weight in (EXACT, SYNONYM, RELATED, DISTANT):
            phrases = [term] if weight == EXACT else [k for k, w in kin.items() if w == weight and k != term]
            plenty = weight < SYNONYM and len(matched) > PLENTY
            if plenty or not phrases or not (found := find(phrases, False) - matched):
                continue
            matched |= found
            worth, titled = weight * math.log(1 + (total + 1) / len(matched)), find(phrases, True)
            for key in found:
                scores[key] = scores.get(key, 0.0) + (worth * IN_TITLE if key in titled else worth)
                hits[key] = hits.get(key, 0) + (2 if term in thesaurus() and weight > DISTANT else 1)
            known = True
        strangers += not known
    # Where most of a query is foreign to both the documents and software, a shared word or two is a coincidence.
    needed = strangers if 2 * strangers > len(ideas) else 0
    return {key: score for key, score in scores.items() if hits[key] >= min(needed, 3)}


@functools.lru_cache(maxsize=4096)
def padded_stems(text: str) -> str:
    return f" {stems_of(text)} "


def finder(documents: Sequence[tuple[str, str]]) -> Callable[[list[str], bool], set[int]]:
    """A `find` for a few titles and texts that are at hand."""
    titles = [padded_stems(title) for title, _ in documents]
    texts = [f"{title}.{padded_stems(text)}" for title, (_, text) in zip(titles, documents)]
    everything = "".join(texts)

    def find(phrases: list[str], in_title: bool) -> set[int]:
        present = [f" {phrase} " for phrase in phrases if f" {phrase} " in everything]
        return {key for phrase in present for key, text in enumerate(titles if in_title else texts) if phrase in text}

    return find


def nearest(name: str, names: Iterable[str]) -> list[str]:
    from difflib import get_close_matches

    spelled = {each.casefold(): each for each in names}
    close = get_close_matches(name.casefold(), spelled) + [each for each in spelled if name.casefold() in each]
    return [spelled[each] for each in unique(close)[:3]]


def suggestion(name: str, names: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    names = list(names)
    if close := nearest(name, names):
        return f"did you mean {' or '.join(close)}?"
    return f"the choices are {some(names, 10)}" if names else "there are none"


# ==== Patterns ========================================================================================================
# Path patterns. `*` stays inside a folder, `**` crosses folders, and a folder covers what is in it.
# A pattern in normal form is relative to the root and spells that last rule out: `api` is `api/**`.

PATTERN_LIMIT = 500  # characters


def normal_pattern(checkout: Checkout, pattern: str) -> str:
    if not pattern.strip() or len(pattern) > PATTERN_LIMIT or printable(pattern) != pattern:
        raise ArchieError(f"{quote(pattern, 40)} is no path pattern; one has 1 to {PATTERN_LIMIT} printable characters")
    path = os.path.normpath(checkout.path(pattern))
    if not within(path, checkout.root):  # it may name the checkout through a link
        path = os.path.realpath(path)
    if not within(path, checkout.root):
        raise ArchieError(f"{quote(pattern)} is outside {checkout.root}; give a path relative to that folder")
    name, parts = os.path.basename(path), []
    for part in checkout.relative(path).split("/"):
        parts += ["**", part[1:]] if part.startswith("**") and part.strip("*") else [part] if part != "." else []
    is_file = os.path.isfile(path) or (os.path.splitext(name)[1] and not os.path.isdir(path))
    if name == "**" or pattern.endswith("/"):
        return "/".join([*(parts[:-1] if name == "**" else parts), "*", "**"])
    return "/".join(parts if is_file else [*parts, "**"])


def intersect(a: Sequence[str], b: Sequence[str], star: str, agree: Callable[[str, str], bool]) -> bool:
    """Whether some sequence fits both `a` and `b`, in which `star` stands for any run of items."""
    reached, todo = set(), [(0, 0)]
    while todo:
        i, j = state = todo.pop()
        if state in reached or i > len(a) or j > len(b):
            continue
        reached.add(state)
        if (i < len(a) and a[i] == star) or (j < len(b) and b[j] == star):
            todo += [(i + 1, j), (i, j + 1)]  # the star ends here, or takes the other's item
        elif i < len(a) and j < len(b) and agree(a[i], b[j]):
            todo.append((i + 1, j + 1))
    return (len(a), len(b)) in reached


def names_overlap(a: str, b: str) -> bool:
    return a == b or "*" in (a, b) or ("*" in a + b and intersect(a, b, "*", str.__eq__))


def overlap(a: str, b: str) -> bool:
    """Whether some file could match both of two patterns in normal form."""
    head, other = a.partition("*")[0], b.partition("*")[0]
    if not (head.startswith(other.rstrip("/")) or other.startswith(head.rstrip("/"))):
        return False
    return intersect(a.split("/"), b.split("/"), "**", names_overlap)


def any_overlap(these: Iterable[str], those: Sequence[str]) -> bool:
    return any(overlap(a, b) for a in these for b in those)


def covers(patterns: Sequence[str], path: str) -> bool:
    """Whether a file matches one of these patterns. In its name, a star is just a character."""
    return any_overlap([path.replace("*", "\0")], patterns)


def fixed_part(pattern: str) -> str:
    """The folder or file that a pattern cannot leave."""
    return pattern.partition("*")[0].rpartition("/")[0] if "*" in pattern else pattern


def parents(path: str) -> Iterator[str]:
    """The folders above a relative path, nearest first and ending with ""."""
    while path:
        path = path.rpartition("/")[0]
        yield path


def with_parents(folders: Iterable[str]) -> list[str]:
    return unique(each for folder in folders for each in (folder, *parents(folder)))


# ==== Imports =========================================================================================================
# What a source file imports, outside comments and strings, and where in the checkout that leads.

LANGUAGES = {
    **dict.fromkeys((".py", ".pyi", ".ipynb"), "python"),
    **dict.fromkeys((".js", ".jsx", ".mjs", ".cjs", ".ts", ".tsx", ".mts", ".cts", ".vue", ".svelte"), "js"),
    **{".go": "go", ".rs": "rust", ".java": "java"},
}
DOUBLE, SINGLE, SLASHES = r'"(?:[^"\\\n]|\\.)*"', r"'(?:[^'\\\n]|\\.)*'", r"//[^\n]*|/\*.*?(?:\*/|\Z)"
TRIPLE = r'"""(?:[^\\]|\\.)*?(?:"""|\Z)'
JS_REGEX = r"(?<=[=(,:!&|?]) ?/(?![/*])(?:[^/\\\n\[]|\\.|\[[^\]\n]{0,200}\]){1,400}/"
NOT_CODE = {
    "python": "|".join((r"#[^\n]*", TRIPLE, TRIPLE.replace('"', "'"), DOUBLE, SINGLE)),
    "js": "|".join((SLASHES, DOUBLE, SINGLE, r"`(?:[^`\\]|\\.)*`", JS_REGEX)),
    "go": "|".join((SLASHES, DOUBLE, SINGLE, r"`[^`]*`")),
    "rust": "|".join((SLASHES, r'\bb?r(#*)".*?(?:"\1|\Z)', r'"(?:[^"\\]|\\.)*"', r"'(?:[^'\\]|\\.)'")),
    "java": "|".join((SLASHES, TRIPLE, DOUBLE, SINGLE)),
}
PYTHON_IMPORT = r"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^()]*\)|(?:[^\n;\\]|\\\n)+)"
JS_FROM = r"(?:im|ex)port\b[\w\s{},*$]{0,9000}?\bfrom"
JS_IMPORT = rf"""(?<![\w.$])(?:{JS_FROM}|import|(?:require|import)\s*\()\s*(["'`]\0*["'`])"""
JAVA_IMPORT = r"\bimport\s+(?:static\s+)?([\w.]+)|(?<![\w.])((?:[a-z]\w*\.){2,}[A-Z]\w*)"  # or a name in full
RUST_USE = r"\b(?:use|extern\s+crate)\s+([\w\s:{},*]{1,4000});"
MANIFESTS = ("package.json", "pyproject.toml", "setup.py", "Cargo.toml", "go.mod", "pom.xml", "build.gradle")


def language_of(path: str) -> str:
    return LANGUAGES.get(os.path.splitext(path)[1].lower(), "")


def code_of(text: str, language: str) -> str:
    """`text` with its comments blanked and its strings hollowed out, and everything else in its place."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        return found[0] + "\0" * (len(found) - 2) + found[-1] if found[0] in "\"'`" else " " * len(found)

    return re.sub(NOT_CODE[language], blank, text, flags=re.S)


def python_imports(text: str, code: str) -> Iterator[tuple[int, str]]:
    for match in re.finditer(PYTHON_IMPORT, code):
        prefix = match[1] + ("" if match[1].endswith(".") else ".") if match[1] else ""
        for names in filter(None, map(str.split, re.sub(r"[()\\]", " ", match[2]).split(","))):
            yield match.start(2), prefix + names[0] if names[0] != "*" else match[1] or ""
    for match in re.finditer(r"""\b(?:import_module|__import__)\(\s*(["']\0+["'])""", code):
        yield match.start(), text[match.start(1) + 1 : match.end(1) - 1]


def rust_imports(code: str) -> Iterator[tuple[int, str]]:
    for match in re.finditer(RUST_USE, code):
        stack: list[list[str]] = [[]]
        path: list[str] = []
        for token in re.findall(r"\bas\s+\w+|\w+|[{},]", match[1] + ","):
            if token == "{":
                stack, path = [*stack, stack[-1] + path], []
            elif token in ",}":
                if path:
                    yield match.start(), "::".join(stack[-1] + path).removesuffix("::self")
                stack, path = stack[:-1] if token == "}" and len(stack) > 1 else stack, []
            elif len(token.split()) == 1:
                path.append(token)
    # A crate needs no `use`: a full path reaches it.
    rest = re.sub(RUST_USE, lambda match: " " * len(match[0]), code)
    yield from ((match.start(), match[0]) for match in re.finditer(r"(?<![\w.])(?<![\w>]::)[a-z_]\w*(?:::\w+)+", rest))


def imports_in(path: str, text: str) -> list[tuple[int, str]]:
    """Each imported module, with its offset in the text."""
    if not (language := language_of(path)):
        return []
    code = code_of(text, language)
    if language == "python":
        return list(python_imports(text, code))
    if language == "rust":
        return list(rust_imports(code))
    if language == "java":
        return [(match.start(), (match[1] or match[2]).rstrip(".")) for match in re.finditer(JAVA_IMPORT, code)]
    if language == "js":
        spans = [match.span(1) for match in re.finditer(JS_IMPORT, code)]
    else:
        blocks = re.finditer(r'\bimport\b\s*(?:\([^()]*\)|[\w. ]*["`]\0*["`])', code)
        spans = [m.span() for block in blocks for m in re.compile('["`]\0*["`]').finditer(code, *block.span())]
    return [(start, text[start + 1 : end - 1]) for start, end in spans]


def manifest_field(text: str, name: str) -> str:
    """A package's `name` or `description` from a manifest in JSON, TOML or Python, or a Go module's path."""
    with contextlib.suppress(ValueError, RecursionError):
        return field(json.loads(text), name, str)
    section = re.split(r"(?m)^\[(?:package|project|tool\.poetry)\]", text)[-1]
    found = re.search(rf"""(?m)^\s*{name}\s*=\s*(?:"{{3}}\s*([^"]+)|["']([^"'\n]+))""", section)
    found = found or (re.search(r"(?m)^module\s+()(\S+)", text) if name == "name" else None)
    return one_line((found[1] or found[2]).replace("\\\n", "")) if found else ""


class Resolver:
    """Finds the file or folder that an import means, by looking only where it could be."""

    def __init__(self, checkout: Checkout, folders: Iterable[str]) -> None:
        self.checkout, self.folders = checkout, with_parents(folders)
        self.listing = functools.cache(self.list_folder)
        self.package_in = functools.cache(self.read_package)

    def list_folder(self, folder: str) -> dict[str, str]:
        """A folder's entries, under their own names and, for source files, under the names that import them."""
        try:
            names = sorted(os.listdir(self.checkout.path(folder)))
        except OSError:
            return {}
        return {**{name.partition(".")[0]: name for name in names if language_of(name)}, **{n: n for n in names}}

    def read_package(self, folder: str, manifest: str) -> str:
        return manifest_field(read_text(self.checkout.path(os.path.join(folder, manifest))), "name")

    def descend(self, folder: str, parts: Sequence[str], at_least: int = 1) -> str | None:
        """The deepest entry on the way down from `folder`, if `at_least` steps of that way exist."""
        for steps, part in enumerate(parts):
            entries = self.listing(folder)
            if not (entry := entries.get(part) or entries.get(part.removesuffix(".js"))):
                return os.path.join(folder, part) if steps >= at_least else None
            folder = os.path.join(folder, entry)
        return folder

    def first(self, folders: Iterable[str], parts: Sequence[str], at_least: int = 1) -> str | None:
        return next(filter(None, (self.descend(folder, parts, at_least) for folder in folders)), None)

    def in_package(self, path: str, module: str, manifest: str) -> tuple[str, list[str]] | None:
        """The folder of the checkout's own package that `module` starts with, and the rest of the module's parts."""
        names = {self.package_in(folder, manifest): folder for folder in [*self.folders, *parents(path)]}
        for name in sorted(filter(None, names), key=len, reverse=True):
            if within(module, spelled := name.replace("-", "_") if manifest == "Cargo.toml" else name):
                return names[name], module[len(spelled) :].split("/")[1:]
        return None

    def resolve(self, path: str, module: str) -> str | None:
        found: str | None = getattr(self, language_of(path))(path, module)
        return None if found is None or found.startswith(("..", "/")) else found

    @functools.cached_property
    def python_projects(self) -> list[str]:
        return [folder for folder in self.folders if self.listing(folder).keys() & {"pyproject.toml", "setup.py"}]

    def python(self, path: str, module: str) -> str | None:
        parts = module.lstrip(".").split(".")
        if dots := len(module) - len(module.lstrip(".")):
            return self.first(list(parents(path))[dots - 1 : dots], parts, 0)
        above = [folder for folder in parents(path) if not folder or "__init__.py" not in self.listing(folder)]
        for folder in (f for base in above + self.python_projects for f in (base, os.path.join(base, "src"))):
            top = os.path.join(folder, self.listing(folder).get(parts[0], "\0"))
            # Any folder can be a namespace package, but `import docker` does not mean a folder of Dockerfiles.
            if "\0" not in top and any(
                language_of(n) == "python" or n in parts[1:2] for n in [top, *self.listing(top)]
            ):
                return self.descend(folder, parts)
        return None

    def js(self, path: str, module: str) -> str | None:
        if module.startswith("."):
            return self.descend("", os.path.normpath(os.path.join(os.path.dirname(path), module)).split("/"))
        if package := self.in_package(path, module, "package.json"):
            return self.first([os.path.join(package[0], "src"), package[0]], package[1]) or package[0]
        own = next((folder for folder in parents(path) if "package.json" in self.listing(folder)), "")
        if module.startswith(("@/", "~/")):
            return self.first([os.path.join(own, "src"), own], module.split("/")[1:])
        return self.descend(own, module.split("/")) if module.startswith("src/") else None

    def go(self, path: str, module: str) -> str | None:
        package = self.in_package(path, module, "go.mod")
        return os.path.join(package[0], *package[1]) if package else None

    def rust(self, path: str, module: str) -> str | None:
        first, *rest = module.split("::")
        if first == "crate":
            crate = next((folder for folder in parents(path) if "Cargo.toml" in self.listing(folder)), "")
            roots = [folder for folder in parents(path) if self.listing(folder).keys() & {"lib.rs", "main.rs"}]
            return self.first([*roots[:1], os.path.join(crate, "src")], rest)
        if first in ("self", "super"):
            own = re.sub(r"(/mod|/lib|/main)?\.rs$", "", path)
            ups = [first, *rest].count("super")
            return self.first([own, *parents(own)][ups : ups + 1], [part for part in rest if part != "super"])
        package = self.in_package(path, module.replace("::", "/"), "Cargo.toml")
        return (self.descend(os.path.join(package[0], "src"), package[1]) or package[0]) if package else None

    def java(self, path: str, module: str) -> str | None:
        packages = [part for part in module.split(".") if part[:1].islower()]
        roots = [*parents(path), *(os.path.join(f, sub) for f in self.folders for sub in ("src/main/java", "src"))]
        return self.first(roots, module.split("."), max(len(packages), 1))


# ==== Model ===========================================================================================================
# Elements and rules, as .archie.json gives them.

MODEL_FORMAT = 1
MODEL_LIMIT, ELEMENT_LIMIT, NESTING_LIMIT = 4 << 20, 5000, 20
KINDS = ("person", "system", "container", "component")
SEVERITIES = ("critical", "high", "medium", "low")
CHECKS = ("forbid_import", "forbid_dependency", "forbid_pattern", "require_pattern", "file_name", "protected")
ELEMENT_KEYS = {
    **dict.fromkeys(("name", "kind", "parent", "description", "technology"), str),
    **dict.fromkeys(("paths", "uses", "owners", "tags"), list),
}
RULE_KEYS = {
    **dict.fromkeys(("title", "severity", "suggestion", "description"), str),
    **dict.fromkeys(("in", "except", *CHECKS[:-1]), list),
    "protected": bool,
}


class Element(Record):
    name = ""
    kind = "component"
    parent = ""
    description = ""
    technology = ""
    paths: Sequence[str] = ()
    uses: Sequence[str] = ()
    owners: Sequence[str] = ()
    tags: Sequence[str] = ()

    def data(self) -> Json:
        return {key: kind(getattr(self, key)) for key, kind in ELEMENT_KEYS.items()}


class Target(Record):
    """An element or a path pattern, resolved so that it can be compared across checkouts whose models differ."""

    name = ""
    lineage: Sequence[str] = ()  # an element's name, then its ancestors'; nothing for a pattern
    patterns: Sequence[str] = ()  # in normal form, its descendants' included

    def meets(self, other: Target) -> bool:
        mine, theirs = ([name.casefold() for name in target.lineage] for target in (self, other))
        related = bool(mine and theirs) and (mine[0] in theirs or theirs[0] in mine)
        return related or any_overlap(self.patterns, other.patterns)


class Rule(Record):
    title = ""
    severity = ""
    suggestion = ""
    check = ""  # one of CHECKS
    values: Sequence[str] = ()
    inside: Sequence[Target] = ()  # nothing means everywhere
    excepted: Sequence[Target] = ()
    source: Mapping[str, Any] = {}  # as it was written


def checked_fields(source: object, keys: Mapping[str, type], place: str, objects: bool = False) -> Json:
    """An object's fields, each known and of its type. Keys ignore case, and one string will do for a list."""
    if not isinstance(source, dict):
        raise ArchieError(f"{place}: expected an object in braces")
    fields = {}
    for written, value in source.items():
        if (key := written.lower()) not in keys:
            raise ArchieError(f"{place}: unknown key {quote(written)}; {suggestion(key, keys)}")
        value = [value] if keys[key] is list and isinstance(value, str) else value
        strings = objects or not isinstance(value, list) or all(isinstance(item, str) for item in value)
        if value is not None and not (isinstance(value, keys[key]) and strings):
            wanted = {str: "a string", bool: "true or false", int: "a number"}.get(keys[key], "a list")
            raise ArchieError(f"{place}: {key} must be {wanted}{'' if strings else ' of strings'}")
        fields.update({} if value is None else {key: value})
    return fields


def one_of(value: str, choices: Sequence[str], what: str) -> str:
    if value.strip().lower() not in choices:
        raise ArchieError(f"unknown {what} {quote(value)}; use one of {', '.join(choices)}")
    return value.strip().lower()


@contextlib.contextmanager
def at_place(place: str) -> Iterator[None]:
    """Put the place in front of any complaint."""
    try:
        yield
    except ArchieError as error:
        raise ArchieError(f"{place}: {error}") from None


def parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = f", line {error.lineno}" if "\n" in text else ""
        raise ArchieError(f"{place}{line}, column {error.colno}: bad JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise ArchieError(f"{place}: the JSON is nested too deeply, or holds an absurd number") from None


class Model:
    """A checked model. The constructor names the place and the cause of the first fault."""

    def __init__(self, checkout: Checkout, document: object, source: str = MODEL_FILE) -> None:
        keys = {"version": int, "elements": list, "rules": list, "$schema": str}
        self.checkout, self.source = checkout, source
        self.document = checked_fields(document, keys, source, objects=True)
        self.elements: dict[str, Element] = {}  # by folded name
        self.own_patterns: dict[str, list[str]] = {}
        self.targets: dict[str, Target] = {}
        self.by_folder: dict[str, list[tuple[str, str]]] = {}  # patterns and their elements, by fixed part
        with at_place(source):
            if self.document.get("version", MODEL_FORMAT) != MODEL_FORMAT:
                raise ArchieError(f"this Archie reads version {MODEL_FORMAT} only; a later one needs a newer archie.py")
            if max(len(self.document.get(key, ())) for key in ("elements", "rules")) > ELEMENT_LIMIT:
                raise ArchieError(f"more than {ELEMENT_LIMIT} elements or rules; merge some")
            for index, entry in enumerate(self.document.get("elements", ())):
                self.add_element(entry, f"elements[{index}]")
            for index, element in enumerate(self.elements.values()):
                with at_place(f"elements[{index}] ({element.name})"):
                    element.parent = element.parent and self.element(element.parent, "parent").name
                    element.uses = [self.element(name, "element in uses").name for name in element.uses]
            self.index()
            self.rules = [self.parse_rule(r, f"rules[{i}]") for i, r in enumerate(self.document.get("rules", ()))]

    def add_element(self, entry: object, place: str) -> None:
        element = Element(**checked_fields(entry, ELEMENT_KEYS, place))
        for key in ("name", "description", "technology"):
            setattr(element, key, one_line(getattr(element, key), 500))
        element.owners, element.tags = [one_line(x) for x in element.owners], [one_line(x) for x in element.tags]
        with at_place(f"{place} ({element.name})" if element.name else place):
            if not element.name or element.name.casefold() in self.elements:
                raise ArchieError("duplicate name (names ignore case)" if element.name else "an element needs a name")
            default = "component" if element.parent else "container"
            element.kind = one_of(vars(element).get("kind", default), KINDS, "kind")
            self.own_patterns[element.name] = [normal_pattern(self.checkout, p.lstrip("/") or p) for p in element.paths]
        self.elements[element.name.casefold()] = element

    def index(self) -> None:
        for element in self.elements.values():
            lineage = [element.name]
            while parent := self.element(lineage[-1]).parent:
                if parent in lineage:
                    raise ArchieError(f"parent cycle: {' > '.join([*lineage, parent])}; remove one of these parents")
                if len(lineage) >= NESTING_LIMIT:
                    raise ArchieError(f"{element.name} is nested more than {NESTING_LIMIT} deep; flatten it")
                lineage.append(parent)
            self.targets[element.name] = Target(name=element.name, lineage=lineage)
        family: dict[str, list[str]] = {name: [] for name in self.targets}
        for name, patterns in self.own_patterns.items():
            for pattern in patterns:
                self.by_folder.setdefault(fixed_part(pattern), []).append((pattern, name))
                for holder in self.targets[name].lineage:
                    family[holder].append(pattern)
        for name, patterns in family.items():
            folders = {fixed_part(p) for p in patterns if p.removeprefix(fixed_part(p)) in ("/**", "/*/**")}
            self.targets[name].patterns = [p for p in unique(patterns) if folders.isdisjoint(parents(fixed_part(p)))]

    def parse_rule(self, entry: object, place: str) -> Rule:
        fields = checked_fields(entry, RULE_KEYS, place)
        title, checks = one_line(fields.get("title", "")), [check for check in CHECKS if fields.get(check)]
        with at_place(f"{place} ({title})" if title else place):
            if len(checks) != 1:
                raise ArchieError(f"a rule takes exactly one of {', '.join(CHECKS)}")
            check = checks[0]
            values = [] if check == "protected" else fields[check]
            if check == "forbid_dependency":
                values = [self.element(name).name for name in values]
            for expression in values if check in ("forbid_pattern", "require_pattern", "file_name") else ():
                try:
                    re.compile(expression, re.M)
                except (re.error, RecursionError, OverflowError) as error:
                    raise ArchieError(f"bad regular expression {quote(expression)} in {check}: {error}") from None
            return Rule(
                title=title or one_line(f"{check} {', '.join(values)}"),
                severity=one_of(fields.get("severity", ""), SEVERITIES, "severity"),
                suggestion=one_line(fields.get("suggestion", ""), 500),
                check=check,
                values=values,
                inside=[self.target(name) for name in fields.get("in", ())],
                excepted=[self.target(name) for name in fields.get("except", ())],
                source=fields,
            )

    def element(self, name: str, what: str = "element") -> Element:
        if element := self.elements.get(name.casefold()) or self.elements.get(one_line(name).casefold()):
            return element
        raise ArchieError(f"unknown {what} {quote(name)}; {suggestion(name, (e.name for e in self.elements.values()))}")

    def path_target(self, pattern: str) -> Target:
        normal = normal_pattern(self.checkout, pattern)
        name = self.checkout.relative(os.path.normpath(self.checkout.path(pattern)))
        return Target(name=normal.removesuffix("/**") if os.path.isabs(name) else name, patterns=[normal])

    def target(self, name: str) -> Target:
        """An element, or else a pattern. A bare word that is no file but is nearly an element is a slip."""
        pathlike = set(name) & set("/*.") or (name.isprintable() and os.path.exists(self.checkout.path(name)))
        if name.casefold() in self.elements or (not pathlike and nearest(name, self.targets)):
            return self.targets[self.element(name).name]
        return self.path_target(name)

    def family(self, names: Iterable[str]) -> list[str]:
        """These elements and their descendants."""
        heads = set(names)
        return [name for name, target in self.targets.items() if not heads.isdisjoint(target.lineage)]

    def lineage_of(self, path: str) -> Sequence[str]:
        """The most specific element that covers a file, then its ancestors."""
        candidates = (entry for folder in (path, *parents(path)) for entry in self.by_folder.get(folder, ()))
        ranked = [
            (len(fixed_part(pattern)), len(pattern.strip("*/")), len(self.targets[name].lineage), name)
            for pattern, name in candidates
            if covers([pattern], path)
        ]
        return self.targets[max(ranked)[-1]].lineage if ranked else ()

    def elements_in(self, targets: Iterable[Target]) -> list[Element]:
        """The elements that targets stand for: a pattern's are the one that holds it and those that it reaches."""
        names: list[str] = []
        for target in targets:
            names += target.lineage[:1]
            for pattern in () if target.lineage else target.patterns:
                holders = self.lineage_of(pattern.replace("*", "_"))
                names += holders[:1]
                if "*" in pattern:
                    reached = (name for name, own in self.own_patterns.items() if any_overlap([pattern], own))
                    names += (name for name in reached if name not in holders)
        return [self.elements[name.casefold()] for name in unique(names) if name.casefold() in self.elements]

    def rules_on(self, targets: Sequence[Target]) -> list[Rule]:
        def binds(rule: Rule, target: Target) -> bool:
            for spared in rule.excepted:
                whole = target.patterns and all(covers(spared.patterns, pattern) for pattern in target.patterns)
                if whole or (spared.lineage and spared.name in target.lineage):
                    return False
            return not rule.inside or any(scope.meets(target) for scope in rule.inside)

        rules = [rule for rule in self.rules if any(binds(rule, target) for target in targets)]
        return sorted(rules, key=lambda rule: SEVERITIES.index(rule.severity))

    def resolver(self) -> Resolver:
        return Resolver(self.checkout, self.by_folder)

    def dependencies(self, resolver: Resolver, path: str, text: str) -> set[tuple[str, str]]:
        """Which element uses which, going by one file's imports. Use within one family does not count."""
        user = self.lineage_of(path)
        places = {resolver.resolve(path, module) for module in {module for _, module in imports_in(path, text)}}
        used = (self.lineage_at(place) for place in places if place and user)
        return {
            (user[0], lineage[0]) for lineage in used if lineage and lineage[0] not in user and user[0] not in lineage
        }

    def lineage_at(self, place: str) -> Sequence[str]:
        """Like `lineage_of`, for what an import leads to, which may be a folder."""
        return self.lineage_of(f"{place}/_" if os.path.isdir(self.checkout.path(place)) else place)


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


def format_model(document: Mapping[str, Any]) -> str:
    """A model as people like to edit it and git to merge it: one element or rule to a line."""

    def value(item: object) -> str:
        if not item or not isinstance(item, list):
            return json.dumps(item)
        return "[\n" + ",\n".join(f"    {json.dumps(entry, ensure_ascii=False)}" for entry in item) + "\n  ]"

    return "{\n" + ",\n".join(f"  {json.dumps(key)}: {value(item)}" for key, item in document.items()) + "\n}\n"


# ==== Derivation ======================================================================================================
# A model for a checkout that has none: packages and top folders are containers, source folders are components.

AUXILIARY = frozenset(
    """__tests__ bench benches benchmarks doc docs e2e example examples fixture fixtures sample samples spec template
    templates test testdata tests""".split()
)
OTHER_SOURCES = (".c", ".cc", ".cpp", ".cs", ".ex", ".h", ".kt", ".php", ".rb", ".scala", ".sql", ".swift")
LARGE_COMPONENT, DERIVED_LIMIT = 40, 400  # source files beyond which a folder is split; elements
SAMPLE, SAMPLE_SIZE = 3000, 64 << 10  # files whose imports are read; characters of each
SURVEY_AGE = 600  # seconds for which the walk of an unchanged checkout is reused


def is_source(path: str) -> bool:
    """Whether this is the product's own code, and not a test or an example."""
    *folders, name = path.lower().split("/")
    testing = name.startswith("test_") or any(mark in name for mark in ("_test.", ".test.", ".spec.", ".config."))
    return bool(language_of(name) or name.endswith(OTHER_SOURCES)) and not testing and AUXILIARY.isdisjoint(folders)


def is_modelled(path: str) -> bool:
    *folders, name = path.split("/")
    hidden = any(folder.startswith(".") or folder in FOREIGN for folder in folders)
    return not hidden and name != "archie.py" and path.isprintable() and "*" not in path and len(path) < PATTERN_LIMIT


def subfolders(folder: str, files: Iterable[str]) -> dict[str, list[str]]:
    """Files by the subfolder that they lie in, and under `folder` itself those that lie in none."""
    groups: dict[str, list[str]] = {}
    for path in files:
        end = path.find("/", len(folder) + 1)
        groups.setdefault(path[:end] if end >= 0 else folder, []).append(path)
    return groups


def source_root(folder: str, sources: Sequence[str]) -> tuple[str, dict[str, list[str]]]:
    """The folder in which a container's code fans out, past `src` and the likes of `main/java/com/shop`."""
    while True:
        groups = subfolders(folder, sources)
        loose, src = groups.pop(folder, []), os.path.join(folder, "src")
        if src in groups:
            folder, sources = src, groups[src]
        elif len(groups) == 1 and all(os.path.basename(path) == "setup.py" for path in loose):
            [(folder, sources)] = groups.items()
        else:
            return folder, groups


def find_containers(files: Sequence[str]) -> dict[str, list[str]]:
    """The files of each package and top folder."""
    manifests = (os.path.split(path) for path in files)
    packages = {f for f, name in manifests if name in MANIFESTS and f and AUXILIARY.isdisjoint(f.split("/"))}
    workspaces = {above for package in packages for above in parents(package)} - packages
    containers: dict[str, list[str]] = {}
    for path in files:
        above = list(parents(path))[::-1]
        # In a folder of packages, a folder without a manifest is their equal.
        folder = next((f for f in above if f not in workspaces and f), "")
        containers.setdefault(folder if folder or len(above) == 1 else "..", []).append(path)
    containers.pop("..", None)  # loose files between packages
    return containers


def describe_folder(checkout: Checkout, folder: str) -> str:
    for manifest in MANIFESTS:
        if found := manifest_field(read_text(checkout.path(os.path.join(folder, manifest))), "description"):
            return one_line(found, 160) if " " in found else ""  # some only repeat their name
    docstring = re.match(r'\s*"""\s*([^"\n]+)', read_text(checkout.path(os.path.join(folder, "__init__.py")), 1000))
    return one_line(docstring[1], 160) if docstring else ""


def derive_elements(checkout: Checkout, files: Sequence[str]) -> list[Json]:
    found: list[Json] = []
    for folder, members in sorted(find_containers(files).items()):
        sources = [path for path in members if is_source(path)]
        if not folder:
            sources = [path for path in sources if path not in ("setup.py", "conftest.py", "noxfile.py", "build.rs")]
            globs = sorted({"*" + os.path.splitext(path)[1] for path in sources})
            found += [{"name": "root", "kind": "container", "folder": "", "paths": globs}] if globs else []
            continue
        root, groups = source_root(folder, sources)
        if folder == "src" and root != folder and os.path.exists(checkout.path(f"{root}/__init__.py")):
            name, about = os.path.basename(root), describe_folder(checkout, "")
        else:
            name, about = os.path.basename(folder), describe_folder(checkout, "" if folder == "src" else folder)
        found.append({"name": name, "kind": "container", "folder": folder, "description": about})
        if not groups and os.path.basename(root) not in (name, "src", "lib"):  # one folder holds all the code
            groups = {root: sources}
        for sub, own in sorted(groups.items()):
            inner = {path: inside for path, inside in subfolders(sub, own).items() if path != sub}
            split = [(each, sub) for each in sorted(inner)] if len(own) > LARGE_COMPONENT and len(inner) > 2 else []
            for path, parent in [(sub, folder), *split]:
                entry = {"name": os.path.basename(path), "kind": "component", "parent": parent, "folder": path}
                found.append({**entry, "description": describe_folder(checkout, path)})
    kept = {e["folder"] for e in sorted(found, key=lambda e: ("parent" in e, e["folder"].count("/")))[:DERIVED_LIMIT]}
    return name_elements([entry for entry in found if entry["folder"] in kept])


def claim(name: str, taken: set[str]) -> str:
    """`name`, numbered if it is among these folded names, which it then joins."""
    numbered = (name if number == 1 else f"{name} {number}" for number in itertools.count(1))
    free = next(each for each in numbered if each.casefold() not in taken)
    taken.add(free.casefold())
    return free


def name_elements(found: list[Json]) -> list[Json]:
    """Make names unique: a container keeps a name that it shares with components, which take their parent's too."""
    rivals: dict[str, list[str]] = {}
    for entry in found:
        rivals.setdefault(entry["name"].casefold(), []).append(entry["kind"])
    names: dict[str, str] = {}
    taken: set[str] = set()
    for entry in found:
        kinds, folder = rivals[entry["name"].casefold()], entry.pop("folder")
        if len(kinds) > 1 and (entry["kind"] == "component" or kinds.count("container") > 1):
            entry["name"] = f"{names[entry['parent']]}/{entry['name']}" if "parent" in entry else folder or "./"
        names[folder] = entry["name"] = claim(one_line(entry["name"]) or "_", taken)
        entry.update(
            parent=names[entry["parent"]] if "parent" in entry else "", paths=entry.get("paths", [folder + "/"])
        )
    return [{key: entry[key] for key in ELEMENT_KEYS if entry.get(key)} for entry in found]


def derive_model(checkout: Checkout, files: Sequence[str]) -> Json:
    files = [path for path in files if is_modelled(path)]
    document = {"version": MODEL_FORMAT, "elements": derive_elements(checkout, files), "rules": []}
    model, sources = Model(checkout, document), [path for path in files if is_source(path) and language_of(path)]
    by_folder = [list(group) for _, group in itertools.groupby(sorted(sources, key=os.path.split), os.path.dirname)]
    spread = (path for row in itertools.zip_longest(*by_folder) for path in row if path)
    resolver, uses = model.resolver(), set()
    for path in itertools.islice(spread, SAMPLE):
        with contextlib.suppress(OSError):
            uses |= model.dependencies(resolver, path, read_text(checkout.path(path), SAMPLE_SIZE))
    for user, used in sorted(uses):
        next(entry for entry in model.document["elements"] if entry["name"] == user).setdefault("uses", []).append(used)
    return document


def surveyed(checkout: Checkout, what: str, survey: Callable[[Checkout, list[str]], Json], fresh: bool) -> str:
    """A survey of the checkout's files as JSON, reused while the index and the upper folders are the same."""
    path = os.path.join(make_home("cache"), f"{what}-{digest_of(checkout.root)}.json")
    stamp, _, result = read_text(path).partition("\n")
    shape = digest_of(f"{VERSION} {outline(checkout)}")
    if fresh or stamp != shape or not 0 <= time.time() - os.path.getmtime(path) < SURVEY_AGE:
        result = json.dumps(survey(checkout, list_files(checkout)))
        replace_file(path, f"{shape}\n{result}", 0o600)
    return result


def load_model(checkout: Checkout, fresh: bool = False) -> Model:
    if (text := model_text(checkout)) is not None:
        return parse_model(checkout.root, text)
    return parse_model(checkout.root, surveyed(checkout, "model", derive_model, fresh), "derived")


# ==== Decisions =======================================================================================================
# ADRs and CODEOWNERS, read where teams keep them.

ADR_FOLDER = r"(?i)(?:^|/)(?:\.?adrs?|decisions|architecture[-_]decisions?(?:[-_]records)?|decision[-_]records)/"
NOT_AN_ADR = r"(?i)(?:^|/)(?:templates/|(?:readme|index|backlog|(?:adr-?)?\d*-?template|adr-template.*)\.\w+$)"
OWNER_FILES = (".github/CODEOWNERS", "CODEOWNERS", "docs/CODEOWNERS", ".gitlab/CODEOWNERS")


class Decision(Record):
    id = ""
    title = ""
    status = "unknown"
    path = ""
    text = ""

    def data(self) -> Json:
        return {"id": self.id, "title": self.title, "status": self.status, "path": self.path}


def find_adrs(checkout: Checkout, files: Sequence[str]) -> Json:
    """The folders that hold ADRs."""
    named = []
    for path in files:
        if path.endswith((".adr-dir", ".log4brains.yml")):
            text = read_text(checkout.path(path))
            listed = re.findall(r"adrFolder:\s*['\"]?([^'\"\n]+)", text) if path.endswith("yml") else [text]
            named += [os.path.normpath(os.path.join(os.path.dirname(path), each.strip())) for each in listed]
    pages = (path for path in files if path.lower().endswith(".md") and FOREIGN.isdisjoint(path.split("/")))
    found = (path for path in pages if re.search(ADR_FOLDER, path) or any(within(path, folder) for folder in named))
    return {"folders": sorted({os.path.dirname(path) for path in found})}


def adr_status(front: str, body: str) -> str:
    written = (
        re.search(r"(?im)^status:[ \t]*(.+)", front)
        or re.search(r"(?im)^[ \t]*(?:[*-][ \t]+)?\**status\**:\**[ \t]*(\S.*)", body)
        or re.search(r"(?im)^#+[ \t]*status:?[ \t]*\n((?:[^#\n].*\n?|\n)*)", body)
    )
    lines = re.sub(r"\[([^\[\]]*)\]\([^()]*\)", r"\1", written[1] if written else "").lower().splitlines()
    lines = [one_line(line.strip("*-_'\" \t."), 100).replace("superceded", "superseded") for line in lines]
    standing = [line for line in lines if line and not line.startswith(("supersedes", "supercedes"))]
    return next((line for line in standing if line.startswith("superseded")), standing[0] if standing else "unknown")


@functools.lru_cache(maxsize=1024)
def parse_adr(path: str, text: str) -> Decision:
    front, body = "", text
    if text.startswith("---\n") and "\n---" in text[3:]:
        front, _, body = text[3:].partition("\n---")
    body = "".join(re.split(r"(?m)^[ \t]*(?:```|~~~).*$", body)[::2])
    name = os.path.splitext(os.path.basename(path))[0]
    title = re.search(r"(?im)^title:[ \t]*(.+)", front) or re.search(r"(?m)^#+[ \t]+(.+)", body)
    number = re.match(r"(?i)(?:adr[-_ ]?)?(\d{1,6})(?!\d)", name)
    heading = (title[1] if title else name).strip("'\" \t")
    return Decision(
        id=f"ADR-{int(number[1])}" if number else one_line(f"ADR-{name}"),
        title=one_line(re.sub(r"(?i)^(?:adr[- ]?\d+[ \t]*[.:-]?|\d+[.:])[ \t]*", "", heading)),
        status=adr_status(front, body),
        path=one_line(path),
        text=" " + " ".join(re.findall(r"[\w/-]+", body.casefold())) + " ",
    )


def load_decisions(checkout: Checkout, fresh: bool = False) -> list[Decision]:
    paths: list[str] = []
    for folder in json.loads(surveyed(checkout, "decisions", find_adrs, fresh))["folders"]:
        with contextlib.suppress(OSError):
            paths += (os.path.join(folder, name) for name in sorted(os.listdir(checkout.path(folder))))
    pages = [path for path in paths if path.lower().endswith(".md") and not re.search(NOT_AN_ADR, path)]
    return [parse_adr(path, read_text(checkout.path(path), SAMPLE_SIZE)) for path in pages]


def decisions_on(decisions: Sequence[Decision], elements: Sequence[Element], task: str = "") -> list[Decision]:
    """The standing decisions that mention an element or its folder, or whose title shares a word with the task."""
    names = [" ".join(re.findall(r"[\w/-]+", element.name.casefold())) for element in elements]
    folders = [fixed_part(path).casefold().rstrip("/") for element in elements for path in element.paths]
    marks = [f" {name} " for name in names if name] + [f" {folder}/" for folder in folders if folder]
    titles, terms = finder([(d.title, "") for d in decisions]), list(ideas_in(task, STOP_WORDS | CHORES))
    on_task = titles(terms, True)
    scored = [(sum(d.text.count(m) for m in marks) + 3 * (i in on_task), d) for i, d in enumerate(decisions)]
    standing = [pair for pair in scored if not pair[1].status.startswith(("superseded", "deprecated", "rejected"))]
    return [decision for score, decision in sorted(standing, key=lambda pair: -pair[0]) if score]


class Ownership(Record):
    """One line of CODEOWNERS."""

    section = ""
    parts: Sequence[str] = ()  # of its pattern
    owners: Sequence[str] = ()
    excludes = False


def owner_pattern(pattern: str, gitlab: bool) -> list[str]:
    anchored = pattern.startswith("/") or (not gitlab and "/" in pattern.rstrip("/"))
    parts = ([] if anchored else ["**"]) + [part for part in pattern.split("/") if part]
    if pattern.endswith(("/", "/**")):
        return [*parts, "*", "**"]
    return parts if pattern.endswith("/*") else [*parts, "**"]


@functools.lru_cache(maxsize=8)
def parse_owners(name: str, text: str) -> tuple[list[Ownership], list[str]]:
    """The lines of a CODEOWNERS file, and what was skipped."""
    header = r"\^?\[([^\]]+)\](?:\[\d+\])?(?=\s|$)"
    gitlab = name.startswith(".gitlab") or bool(re.search(f"(?m)^{header}", text))
    entries, skipped, section, defaults = [], [], "", list[str]()
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        heading = re.match(header, line)
        line = line[heading.end() :] if heading else line if gitlab or line[:1] == "#" else line.partition(" #")[0]
        words = [word.replace("\\ ", " ").replace("\\#", "#") for word in re.findall(r"(?:\\ |\S)+", line)]
        owners = [one_line(word) for word in words[0 if heading else 1 :] if "@" in word]
        if heading:
            section, defaults = heading[1].casefold(), owners
        elif not words or line.startswith("#"):
            continue
        elif len(words[0]) > PATTERN_LIMIT or (not gitlab and (line[0] == "!" or len(owners) < len(words) - 1)):
            skipped.append(f"{name}:{number}: not a pattern followed by owners")
        else:
            parts = [p if gitlab else p.replace("[", "[[]") for p in owner_pattern(words[0].lstrip("!"), gitlab)]
            entries.append(Ownership(section=section, parts=parts, owners=owners or defaults, excludes=line[0] == "!"))
    return entries, skipped


def load_owners(checkout: Checkout) -> tuple[list[Ownership], list[str]]:
    name = next((name for name in OWNER_FILES if os.path.isfile(checkout.path(name))), OWNER_FILES[0])
    return parse_owners(name, read_text(checkout.path(name), MODEL_LIMIT))


def owners_of(entries: Sequence[Ownership], path: str) -> list[str]:
    """In each section the last match wins, and the sections add up."""
    from fnmatch import fnmatchcase

    parts = path.replace("*", "_").split("/")
    matching = [entry for entry in entries if intersect(parts, entry.parts, "**", fnmatchcase)]
    excluded = {entry.section for entry in matching if entry.excludes}
    last = {entry.section: entry for entry in matching if entry.section not in excluded}
    return unique(owner for entry in last.values() for owner in entry.owners)


def owners_on(model: Model, targets: Sequence[Target]) -> list[str]:
    """Who owns these targets, by the model and by CODEOWNERS."""
    entries, found = load_owners(model.checkout)[0], list[str]()
    for element in model.elements_in(targets):
        lineage = (model.element(name).owners for name in model.targets[element.name].lineage)
        found += next(filter(None, lineage), ())
    for pattern in [pattern for target in targets for pattern in target.patterns][:20] if entries else ():
        place = model.checkout.path(fixed_part(pattern))
        names = sorted(os.listdir(place)) if os.path.isdir(place) else []
        inside = [
            os.path.join(fixed_part(pattern), n) + ("/_" if os.path.isdir(f"{place}/{n}") else "") for n in names[:30]
        ]
        samples = [path for path in inside if covers([pattern], path)] or [pattern]
        found += (owner for path in samples for owner in owners_of(entries, path))
    return unique(found)


def describe_model(checkout: Checkout) -> Json:
    model = load_model(checkout, fresh=True)
    return {
        "source": model.source,
        "elements": [element.data() for element in model.elements.values()],
        "rules": [{"title": rule.title, **rule.source, "severity": rule.severity} for rule in model.rules],
        "decisions": [decision.data() for decision in load_decisions(checkout, fresh=True)],
        "skipped": load_owners(checkout)[1],
    }


def listing(title: str, lines: Sequence[str], most: int = 10_000) -> str:
    """A Markdown section, or nothing if it has no lines."""
    shown = capped(lines, most)
    return f"{paint('## ' + title, 'heading')}\n" + "\n".join(f"- {line}" for line in shown) if lines else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def word_element(element: Json) -> str:
    facts = [element["kind"], some(element["paths"], 3), element["uses"] and f"uses {some(element['uses'], 6)}"]
    about = f": {one_line(element['description'], 120)}" if element["description"] else ""
    return f"{element['name']} ({'; '.join(filter(None, facts))}){about}"


def word_rule(rule: Json) -> str:
    return one_line(f"[{rule['severity']}] {rule['title'].rstrip('.')}. {rule.get('suggestion', '')}", 240)


def word_decision(decision: Json) -> str:
    return f"{decision['id']} {decision['title']} ({decision['status']}; {decision['path']})"


def word_model(report: Json) -> str:
    def tree(parent: str, indent: str) -> Iterator[str]:
        for element in children.get(parent, ()):
            yield f"{indent}- {word_element(element)}"
            yield from tree(element["name"], indent + "  ")

    children: dict[str, list[Json]] = {}
    for element in report["elements"]:
        children.setdefault(element["parent"], []).append(element)
    origin = (
        "derived from the checkout; `archie init` writes them down" if report["source"] == "derived" else MODEL_FILE
    )
    return paragraphs(
        "\n".join([paint(f"## {count(len(report['elements']), 'element')} ({origin})", "heading"), *tree("", "")]),
        listing("Rules", [word_rule(rule) for rule in report["rules"]]),
        listing("Decisions", [word_decision(decision) for decision in report["decisions"]]),
        listing("Skipped", report["skipped"]),
    )


# ==== Rules ===========================================================================================================
# A file's text and the rules in, violations out.

RULE_TIME = 0.3  # seconds that one rule may take on a file, and again for each 100,000 characters
OFFENCE_LIMIT = 1000  # reported for one value in one file
OFFENCES = dict(zip(CHECKS, ("imports", "depends on", "matches", "lacks", "the name must match", "protected")))


class Violation(Record):
    path = ""
    line = 1
    value = ""  # of the rule. The text that offends it is never repeated: it may be a secret
    key = ""  # the same for a violation that has only moved
    rule = Rule()

    def data(self) -> Json:
        rule = {"rule": self.rule.title, "severity": self.rule.severity, "suggestion": self.rule.suggestion}
        return {
            "path": self.path,
            "line": self.line,
            **rule,
            "found": one_line(f"{OFFENCES[self.rule.check]} {self.value}", 100),
        }


def blocking(setting: Callable[[str], str | None]) -> Sequence[str]:
    """The severities that are denied."""
    level = (setting("ARCHIE_GUARD_BLOCK") or setting("ARCHYL_GUARD_BLOCK") or "").strip().lower()
    return SEVERITIES[: {"off": 0, "high": 2}.get(level, 1)]


def rules_for(model: Model, path: str) -> list[Rule]:
    lineage = model.lineage_of(path)

    def among(scopes: Sequence[Target]) -> bool:
        return any(s.name in lineage if s.lineage else covers(s.patterns, path) for s in scopes)

    # The model quotes every forbidden pattern, and Archie's own source is not the project's.
    rules = [rule for rule in model.rules if path not in (MODEL_FILE, "archie.py") or rule.check == "protected"]
    return [rule for rule in rules if (not rule.inside or among(rule.inside)) and not among(rule.excepted)]


def notebook_cells(text: str) -> list[Json]:
    with contextlib.suppress(ValueError, RecursionError):
        return [cell for cell in field(json.loads(text), "cells", list) if isinstance(cell, dict)]
    return []


def source_of(path: str, text: str) -> str:
    """What rules see of a file. Of a notebook, that is its code."""
    if not path.endswith(".ipynb"):
        return text.removeprefix("\ufeff").replace("\r\n", "\n")
    code = (cell for cell in notebook_cells(text) if cell.get("cell_type") == "code")
    return "\n".join(field(cell, "source", str) or "".join(map(str, field(cell, "source", list))) for cell in code)


def module_parts(module: str, path: str) -> list[str]:
    """A module's name as the language of the file at `path` divides it: `lodash.merge` is no part of `lodash`."""
    if language_of(path) not in ("js", "go"):
        return re.findall(r"[^./:]+", module.removeprefix("crate::"))
    return re.sub(r"^(?:node:|[@~]/)|(?<=/)([^/]*)\.[cm]?[jt]sx?$", r"\1", module).strip("/").split("/")


class Inspection:
    """One file's text, as the rules see it."""

    def __init__(self, model: Model, resolver: Resolver, path: str, text: str) -> None:
        self.model, self.resolver, self.path, self.text = model, resolver, path, source_of(path, text)

    @functools.cached_property
    def imports(self) -> list[tuple[int, str]]:
        return imports_in(self.path, self.text)

    @functools.cached_property
    def spellings(self) -> list[tuple[int, str, list[list[str]]]]:
        """Each import's parts as written and, for a relative one, from each folder that it could be named from."""
        found = []
        for at, module in self.imports:
            names = [module_parts(module, self.path)]
            if module.startswith(".") and language_of(self.path) == "python":
                ups = len(module) - len(module.lstrip("."))
                package = self.path.split("/")[:-ups]
                roots = [
                    n
                    for n in range(1, len(package))
                    if "__init__.py" not in self.resolver.listing("/".join(package[:n]))
                ]
                names = [package[n:] + names[0] for n in [0, *roots]]
            elif module.startswith("."):
                path = os.path.normpath(os.path.join(os.path.dirname(self.path), module))
                names = [module_parts(each, self.path) for each in (path, path.removeprefix("src/"))]
            found.append((at, module, names))
        return found

    @functools.cached_property
    def reached(self) -> list[tuple[int, Sequence[str]]]:
        """Each import that stays in the checkout, with the lineage of the element that it leads to."""
        places = ((at, self.resolver.resolve(self.path, module)) for at, module in self.imports)
        return [(at, self.model.lineage_at(place)) for at, place in places if place]

    def offences(self, check: str, value: str) -> Iterator[tuple[int, str]]:
        """Where the text offends one of a rule's values, each with what would be the same if it only moved."""
        if check == "forbid_import":
            parts = module_parts(value, self.path)
            for at, module, names in self.spellings:
                if module == value or any(name[: len(parts)] == parts for name in names):
                    yield at, value
        elif check == "forbid_dependency" and value not in self.model.lineage_of(self.path):
            yield from ((at, value) for at, lineage in self.reached if value in lineage)
        elif check == "forbid_pattern":
            yield from ((match.start(), match[0]) for match in re.finditer(value, self.text, re.M))
        elif check == "require_pattern" and not re.search(value, self.text, re.M):
            yield 0, value

    def violations(self, rule: Rule) -> list[Violation]:
        """One for each line and offended value, however many names an import lists."""
        found = {
            (self.text.count("\n", 0, at) + 1, value): key
            for value in rule.values
            for at, key in itertools.islice(self.offences(rule.check, value), OFFENCE_LIMIT)
        }
        if rule.check == "file_name" and not any(re.search(v, os.path.basename(self.path)) for v in rule.values):
            found = {(1, " or ".join(rule.values)): ""}
        here = Violation(path=self.path, rule=rule)
        return [here.but(line=line, value=value, key=key) for (line, value), key in sorted(found.items())]


def added_violations(rule: Rule, before: Inspection | None, after: Inspection | None) -> list[Violation]:
    """The violations in `after` that `before` did not have. None stands for a file that is not there."""
    if rule.check == "protected":
        return [Violation(path=file.path, rule=rule) for file in [before or after] if file]
    new = after.violations(rule) if after else []
    if not new or not before or not after:
        return new
    old, old_lines, lines = before.violations(rule), before.text.split("\n"), after.text.split("\n")
    allowance, old_text = Counter(v.key for v in old), {old_lines[v.line - 1] for v in old}
    added = []
    for violation in sorted(new, key=lambda v: lines[v.line - 1] not in old_text):  # old lines use the allowance first
        allowance[violation.key] -= 1
        added += [violation] if allowance[violation.key] < 0 else []
    return added


class Inspector:
    """Applies a model's rules to files. A rule that runs away is given up on, and leaves an error."""

    def __init__(self, model: Model) -> None:
        self.model, self.resolver, self.errors = model, model.resolver(), dict[Rule, str]()

    def added(self, path: str, old: str | None, new: str | None, rules: Iterable[Rule]) -> list[Violation]:
        before, after = (None if t is None else Inspection(self.model, self.resolver, path, t) for t in (old, new))
        found = []
        for rule in (rule for rule in rules if rule not in self.errors):
            try:
                with deadline(RULE_TIME * (1 + len(new or "") / 1e5), SlowRuleError):
                    found += added_violations(rule, before, after)
            except SlowRuleError:
                self.errors[rule] = f"rule {quote(rule.title)} took too long on {one_line(path)}; simplify it"
        return found


def among_paths(checkout: Checkout, names: Sequence[str], paths: Sequence[str], staged: bool) -> list[str]:
    """The files that some paths mean. One that is named outright counts even if git ignores it."""
    chosen = []
    for path in paths:
        pattern = normal_pattern(checkout, os.path.realpath(checkout.path(path)))
        is_file = not staged and os.path.isfile(checkout.path(pattern))
        found = [pattern] if is_file else [name for name in names if covers([pattern], name)]
        if not found and not staged and not os.path.exists(checkout.path(path)):
            raise ArchieError(f"no file matches {quote(path)}")
        chosen += found
    return unique(chosen)


def check(checkout: Checkout, paths: Sequence[str] = (), staged: bool = False) -> Json:
    """Every violation in some files, or in all. A protected file is one only if it differs from HEAD."""
    inspector, violations = Inspector(load_model(checkout)), []
    changed = set(staged_files(checkout) if staged else git_status(checkout.root)[1] if checkout.git_dir else ())
    names = sorted(changed if staged else {*list_files(checkout), *changed})
    names = among_paths(checkout, names, paths, staged) if paths else names
    ruled = {name: rules for name in names if (rules := rules_for(inspector.model, name))}
    for name, text in file_texts(checkout, list(ruled), staged):
        applicable = {"protected": name in changed, "file_name": True}
        rules = [rule for rule in ruled[name] if applicable.get(rule.check, "\0" not in (text or ""))]
        violations += inspector.added(name, "" if text is None else None, text, rules)
    violations.sort(key=lambda violation: (violation.path, violation.line))
    return {"violations": [v.data() for v in violations], "checked": len(ruled), "errors": [*inspector.errors.values()]}


def word_violation(violation: Json) -> str:
    where = f"{one_line(violation['path'])}:{violation['line']}: [{violation['severity']}]"
    return f"{where} {violation['rule']} ({violation['found']}). {violation['suggestion']}".strip()


def word_check(report: Json, most: int = 100_000) -> str:
    found = report["violations"]
    total = f"{count(len(found), 'violation')} in the {count(report['checked'], 'file')} that rules apply to."
    return "\n".join([*map(word_violation, found[:most]), total])


# ==== Memory ==========================================================================================================
# Remember, recall, rank. The full-text index is derived, and is brought up to date by whoever needs it.

MEMORY_KINDS = {"note": 1.0, "convention": 1.15, "pitfall": 1.3}  # and their weights
TITLE_LIMIT, CONTENT_LIMIT, IMPORT_LIMIT = 200, 8000, 64 << 20  # characters
HALF_LIFE = 45 * 86400
SIMILAR = 0.6  # the share of their words that two memories have in common
FILLER = frozenset("a actually also always an basically fyi just note please really remember simply the".split())
LEADS = frozenset("after at before during for if in on once since unless until when whenever while with".split())
CLAIMS = frozenset("are avoid can cannot don't has have is must needs never no not only prefer should use".split())
IN_ORDER = frozenset("afterwards finally first next otherwise step steps then".split())
EXPORT_KEYS = {
    **dict.fromkeys(("id", "title", "content", "kind", "element", "author", "created", "confirmed"), str),
    **{"supersededBy": str, "pins": list},
}


class Memory(Record):
    id = ""
    title = ""
    content = ""
    kind = "note"
    element = ""
    pins: Sequence[str] = ()  # further elements, and after a slash patterns, whose briefings carry it
    author = ""
    created = 0.0
    confirmed = 0.0
    successor = ""  # the memory that superseded it
    served = 0
    cited = 0

    def links(self) -> list[str]:
        return unique(one_line(name) for name in re.findall(r"\[\[([^\[\]\n]{1,200})\]\]", self.content))

    def vocabulary(self) -> frozenset[str]:
        return frozenset(
            stem(word) for word in words_of(f"{self.title} {self.content}".casefold()) if word not in FILLER
        )

    def fingerprint(self) -> str:
        return digest_of(" ".join(sorted(self.vocabulary())))

    def weight(self, now: float) -> float:
        """Freshness x kind x use."""
        freshness = 0.5 ** min(max(now - self.confirmed, 0) / HALF_LIFE, 200)
        use = (1 + self.cited) / (1 + 0.1 * max(self.served - 2, 0))
        return float(freshness * MEMORY_KINDS[self.kind] * min(max(use, 0.3), 1.5))

    def data(self) -> Json:
        return {
            **{name: getattr(self, name) for name in ("id", "title", "content", "kind", "author")},
            "element": self.element or None,
            "pins": list(self.pins),
            "created": iso(self.created),
            "confirmed": iso(self.confirmed),
            "supersededBy": self.successor or None,
        }


def statements_in(text: str) -> list[list[str]]:
    """Each sentence's words, filler aside. Signs, numbers and the case of flags all count."""
    statements = []
    for sentence in re.split(r"[.;!?]+(?:\s|$)|\s[-–—]\s(?=[^\W\d]{2})|\n", text):
        tokens = (token.lstrip("\"'`(").rstrip("\"'`),:") for token in sentence.split())
        words = [token if token.startswith("-") else token.casefold() for token in tokens if token]
        words[-1:] = ["A" if word == "a" else word for word in words[-1:]]  # as in "plan A", it is no article
        kept = [w for before, w in zip(["", *words], words) if w not in FILLER or before.endswith(("not", "n't"))]
        statements += [kept] if kept else []
    return statements


def same_statement(a: list[str], b: list[str]) -> bool:
    """The same words, but perhaps with a closing phrase such as "before pushing" moved to the front."""
    fronted = ((x[cut:] + x[:cut], y) for x, y in ((a, b), (b, a)) for cut, word in enumerate(x) if word in LEADS)
    return a == b or (len(a) == len(b) and any(moved == other for moved, other in fronted))


def same_title(a: Memory, b: Memory) -> bool:
    """Whether the titles say the same, or say nothing that the content does not."""
    said = set(stems_of(a.content).split()) | FILLER
    if all(stem(word) in said for title in (a.title, b.title) for word in itertools.chain(*statements_in(title))):
        return True
    turned = " ".join(reversed(b.title.split(": ", 1)))
    ours, *theirs = (list(itertools.chain(*statements_in(title))) for title in (a.title, b.title, turned))
    return any(same_statement(ours, words) for words in theirs)


def same_fact(a: Memory, b: Memory) -> bool:
    if a.vocabulary() != b.vocabulary() or not same_title(a, b):
        return False
    ours, theirs = statements_in(a.content), statements_in(b.content)
    words = list(itertools.chain(*ours))
    if words == list(itertools.chain(*theirs)):
        return True
    # Sentences may trade places, unless they could be steps, a list, or questions and answers.
    steps = sum(CLAIMS.isdisjoint(statement) for statement in ours)
    if steps > 1 or IN_ORDER.intersection(words) or re.search(r"[\n?]", a.content + b.content):
        return len(ours) == len(theirs) and all(map(same_statement, ours, theirs))
    for statement in ours:
        if not (twin := next((other for other in theirs if same_statement(statement, other)), None)):
            return False
        theirs.remove(twin)
    return not theirs


def limited(text: str, limit: int, what: str, raw: bool = False) -> str:
    if not text.strip() or len(text) > limit:
        cause = f"has {len(text):,} characters, and the limit is {limit:,}" if text.strip() else "is empty"
        raise ArchieError(f"the {what} {cause}")
    return text if raw else printable(text.replace("\r\n", "\n").strip())


def checked_memory(memory: Memory) -> Memory:
    return memory.but(
        title=one_line(limited(memory.title, TITLE_LIMIT, "title"), TITLE_LIMIT),
        content=limited(memory.content, CONTENT_LIMIT, "content"),
        kind=one_of(memory.kind, list(MEMORY_KINDS), "kind"),
        author=one_line(memory.author, 80),
        element=one_line(memory.element),
        pins=[one_line(pin, 2 * PATTERN_LIMIT) for pin in memory.pins],
    )


class Memories:
    """One project's memory."""

    def __init__(self, db: Store, project: str) -> None:
        self.db, self.project, self.now = db, project, time.time()

    def where(self, clause: str, *values: object) -> list[Memory]:
        return self.db.records(
            Memory, f"SELECT body FROM memories WHERE project = ? AND {clause}", self.project, *values
        )

    def numbered(self, rows: Iterable[int]) -> dict[int, Memory]:
        sql = f"SELECT row, body FROM memories WHERE row IN ({', '.join(map(str, rows))})"
        return {row: Memory(**json.loads(body)) for row, body in self.db.execute(sql)}

    def save(self, memory: Memory) -> None:
        """Store a memory, to be indexed again only if its words or its standing have changed."""
        new = "(excluded.title, excluded.fingerprint, excluded.retired)"
        self.db.rows(
            "INSERT INTO memories VALUES (NULL, ?, ?, ?, ?, ?, 0, ?) ON CONFLICT (project, id) DO UPDATE"
            f" SET body = excluded.body, (title, fingerprint, retired) = {new},"
            f" indexed = indexed AND (title, fingerprint, retired) = {new}",
            *(self.project, memory.id, memory.title.casefold(), memory.fingerprint(), bool(memory.successor)),
            memory.dumps(),
        )
        names = [name.casefold() for name in (memory.element, *memory.links()) if name]
        for place in names + [pin if pin.startswith("/") else pin.casefold() for pin in memory.pins]:
            self.db.rows("INSERT OR IGNORE INTO pins VALUES (?, ?, ?)", self.project, place, memory.id)

    def index(self) -> None:
        try:
            self.db.execute(
                "CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(title, text, project, tokenize = ascii)"
            )
            self.db.rows("SELECT 1 FROM words LIMIT 1")
        except sqlite3.OperationalError as error:
            if "no such module" not in str(error):
                raise
            raise ArchieError(f"memory needs SQLite's FTS5, which {sys.executable} lacks; use another Python") from None
        pending = "SELECT row, project, retired, body FROM memories WHERE indexed = 0"
        with self.db.transaction() if self.db.rows(f"{pending} LIMIT 1") else contextlib.nullcontext():
            for row, project, retired, body in self.db.rows(pending):
                memory = Memory(**json.loads(body))
                self.db.rows("DELETE FROM words WHERE rowid = ?", row)
                if not retired:
                    words = stems_of(memory.title), stems_of(f"{memory.content} {memory.element}"), digest_of(project)
                    self.db.rows("INSERT INTO words (rowid, title, text, project) VALUES (?, ?, ?, ?)", row, *words)
                self.db.rows("UPDATE memories SET indexed = 1 WHERE row = ?", row)

    def find(self, phrases: list[str], in_title: bool = False) -> set[int]:
        """The standing memories that have any of these phrases, of letters, digits, spaces and a final star."""
        wanted = " OR ".join(f'"{phrase}"'.replace('*"', '"*') for phrase in phrases)
        query = f'{{title{"" if in_title else " text"}}}: ({wanted}) AND project: "{digest_of(self.project)}"'
        return set(json.loads(f"[{self.db.value('SELECT group_concat(rowid) FROM words(?)', query) or ''}]"))

    def named(self, name: str) -> list[Memory]:
        """The memory with this id, else the standing ones with this title, else the retired ones."""
        name = one_line(name)
        titled = self.where("title = ? ORDER BY row", name.casefold())
        return self.where("id = ?", name) or [memory for memory in titled if not memory.successor] or titled[-1:]

    def one(self, name: str) -> Memory:
        found = self.named(name) or (self.where("id LIKE ?", f"{name}%") if re.fullmatch(r"m-\w+", name) else [])
        if len(found) > 1:
            choices = some([f"{memory.id} ({quote(memory.content, 50)})" for memory in found])
            raise ArchieError(f"several memories match {quote(name)}; name one of {choices}")
        if not found:
            close = [quote(memory["title"]) for memory in self.recall(name or "?", 3, lenient=True)["memories"]]
            hint = f"did you mean {' or '.join(close)}?" if close else "`archie memory list` shows them all"
            raise ArchieError(f"no memory is called {quote(name)}; {hint}")
        return found[0]

    def twin_of(self, memory: Memory) -> Memory | None:
        alike = self.where("fingerprint = ? AND retired = 0", memory.fingerprint())
        placed = (old for old in alike if len({old.element.casefold(), memory.element.casefold()} - {""}) < 2)
        return next((old for old in placed if same_fact(old, memory)), None)

    def similar_to(self, memory: Memory) -> list[Memory]:
        words = memory.vocabulary()
        telling = sorted(words - STOP_WORDS, key=lambda word: (-len(word), word))[:8]
        shared = Counter(row for word in telling for row in self.find([word]))
        shares = [
            (len(words & (theirs := old.vocabulary())) / len(words | theirs), old)
            for old in self.numbered(row for row, _ in shared.most_common(10)).values()
        ]
        namesakes = self.where("title = ? AND retired = 0 ORDER BY row DESC LIMIT 3", memory.title.casefold())
        close = [old for share, old in sorted(shares, key=lambda pair: -pair[0]) if share >= SIMILAR]
        return list({old.id: old for old in close + namesakes}.values())[:3]

    def keep(self, memory: Memory, replacing: Memory | None = None) -> tuple[Memory, bool]:
        """Store a fact, or confirm it if it is known. Returns it, and whether it was known."""
        memory = checked_memory(memory).but(id=f"m-{os.urandom(5).hex()}", created=self.now, confirmed=self.now)
        with self.db.transaction():
            if twin := self.twin_of(memory):
                kind = max(twin.kind, memory.kind, key=MEMORY_KINDS.__getitem__)
                pins = unique([*twin.pins, *memory.pins])
                memory = twin.but(confirmed=self.now, kind=kind, element=twin.element or memory.element, pins=pins)
            if replacing and replacing.id != memory.id:
                memory.element = memory.element or replacing.element
                self.save(replacing.but(successor=memory.id))
            self.save(memory)
        return memory, bool(twin)

    def remember(self, memory: Memory, supersedes: str | None = None) -> Json:
        self.index()
        with self.db.transaction():
            old = self.standing(supersedes) if supersedes else None
            similar = self.similar_to(checked_memory(memory))
            memory, known = self.keep(memory, old)
            self.index()
        others = [] if known else [each for each in similar if not old or each.id != old.id]
        return {
            "id": memory.id,
            "title": memory.title,
            "deduplicated": known,
            "similarTo": [each.title for each in others],
            "similarIds": [each.id for each in others],
            "supersedes": old.id if old and old.id != memory.id else None,
        }

    def standing(self, name: str) -> Memory:
        if (memory := self.one(name)).successor:
            raise ArchieError(f"{memory.id} has been superseded by {memory.successor}; use that one")
        return memory

    def recall(self, query: str, limit: int = 5, lenient: bool = False) -> Json:
        self.index()
        if limit < 1:
            raise ArchieError("the limit must be at least 1")
        query = query if lenient else limited(query, CONTENT_LIMIT, "query")
        total = self.db.value("SELECT count(*) FROM memories WHERE project = ?", self.project)
        scores = relevance(ideas_in(query), self.find, total)
        best = sorted(scores, key=lambda row: (-scores[row], -row))[: max(limit, 100)]
        ranked = [(scores[row] * memory.weight(self.now), memory) for row, memory in self.numbered(best).items()]
        ranked.sort(key=lambda pair: -pair[0])
        return {"memories": [{**memory.data(), "score": float(f"{score:.4g}")} for score, memory in ranked[:limit]]}

    def pinned(self, names: Iterable[str], patterns: Sequence[str] = ()) -> list[Memory]:
        """The standing memories that are pinned or linked to some names or paths: pitfalls first."""
        paths = self.db.rows("SELECT DISTINCT place FROM pins WHERE project = ? AND place GLOB '/*'", self.project)
        places = [name.casefold() for name in names][:400] + [p for (p,) in paths if any_overlap([p[1:]], patterns)][
            :400
        ]
        pins = f"SELECT memory FROM pins WHERE project = ? AND place IN ({', '.join('?' * len(places))})"
        found = self.where(f"id IN ({pins}) AND retired = 0", self.project, *places)
        return sorted(found, key=lambda memory: (memory.kind != "pitfall", -memory.weight(self.now)))

    def serve(self, work: str, served: Iterable[Json]) -> None:
        """Count each memory as served, once for a work session."""
        with self.db.transaction():
            for each in served:
                if self.db.execute("INSERT OR IGNORE INTO served VALUES (?, ?)", (work, each["id"])).rowcount:
                    for memory in self.where("id = ?", each["id"]):
                        self.save(memory.but(served=memory.served + 1))

    def credit(self, work: str, names: Sequence[str]) -> list[str]:
        """Count memories as used, and return the names that match none. Of namesakes, those served are meant."""
        served = {memory for (memory,) in self.db.rows("SELECT memory FROM served WHERE work = ?", work)}
        found = {name: self.named(name) for name in names}
        meant = ([memory for memory in each if memory.id in served] or each for each in found.values())
        for memory in {memory.id: memory for each in meant for memory in each}.values():
            self.save(memory.but(cited=memory.cited + 1))
        self.db.rows("DELETE FROM served WHERE work = ?", work)
        return [name for name, each in found.items() if not each]

    def confirm(self, name: str) -> Json:
        self.index()
        with self.db.transaction():
            self.save(memory := self.standing(name).but(confirmed=self.now))
        return {**memory.data(), "state": "confirmed"}

    def forget(self, name: str) -> Json:
        self.index()
        with self.db.transaction():
            memory = self.one(name)
            key = self.project, memory.id
            self.db.rows(
                "DELETE FROM words WHERE rowid = (SELECT row FROM memories WHERE project = ? AND id = ?)", *key
            )
            self.db.rows("DELETE FROM memories WHERE project = ? AND id = ?", *key)
            self.db.rows("DELETE FROM pins WHERE project = ? AND memory = ?", *key)
        return {**memory.data(), "state": "forgotten"}

    def show(self, name: str, checkout: Checkout) -> Json:
        """A memory, where its links lead now, what links to it, and what it superseded."""
        self.index()
        memory, retired = self.one(name), self.where("retired = 1 ORDER BY row DESC")
        line = [memory]
        for newer in line:
            line += [old for old in retired if old.successor == newer.id and old not in line and old.id != memory.id]
        known = {}
        if memory.links():
            known = {decision.id.casefold(): "decision" for decision in load_decisions(checkout)}
            known.update(dict.fromkeys(load_model(checkout).elements, "element"))
        kinds = {
            link: "memory" if self.named(link) else known.get(re.sub(r"^adr-0+(?=\d)", "adr-", link.casefold()))
            for link in memory.links()
        }
        titles = {each.title.casefold() for each in line}
        return {
            **memory.data(),
            "served": memory.served,
            "cited": memory.cited,
            "links": [{"name": link, "kind": kind} for link, kind in kinds.items()],
            "backlinks": [m.title for m in self.pinned(titles) if titles & {link.casefold() for link in m.links()}],
            "history": [old.data() for old in line[1:]],
        }

    def everything(self, retired: bool) -> list[Json]:
        self.index()
        found = [memory.data() for memory in self.where("retired <= ?", retired)]
        return sorted(found, key=lambda memory: (memory["created"], memory["id"]))

    def export(self) -> str:
        """JSON Lines that change only when a memory does: counts of use stay on this machine."""
        rows = ({key: memory[key] for key in EXPORT_KEYS if memory[key]} for memory in self.everything(retired=True))
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)

    def absorb(self, incoming: Sequence[Memory]) -> Json:
        """Merge imported memories. A correction, a later confirmation and a retirement all carry over."""
        self.index()
        counts, ids = {"imported": 0, "updated": 0, "unchanged": 0}, {memory.id for memory in incoming}
        with self.db.transaction():
            for new in incoming:
                old = next(iter(self.where("id = ?", new.id)), None)
                twin = None if old else self.twin_of(new)
                if twin and new.successor and twin.id not in ids:  # learned here too, and since found wrong
                    self.save(twin.but(successor=new.successor))
                if not (known := old or (None if new.successor else twin)):
                    created = new.created or self.now
                    self.save(new.but(created=created, confirmed=new.confirmed or created))
                    counts["imported"] += 1
                    continue
                corrects = old and not 0 < new.confirmed < int(known.confirmed)  # an older export corrects nothing
                merged = known.but(title=new.title, content=new.content, kind=new.kind) if corrects else known.but()
                merged.confirmed = max(known.confirmed, new.confirmed)
                merged.successor = known.successor or new.successor
                counts["updated" if merged.data() != known.data() else "unchanged"] += 1
                self.save(merged)
            self.index()
        return counts


def parse_export(text: str, name: str) -> list[Memory]:
    if len(text) > IMPORT_LIMIT:
        raise ArchieError(f"{name} is larger than {IMPORT_LIMIT >> 20} MB; split it")
    keys, memories = {key.lower(): kind for key, kind in EXPORT_KEYS.items()}, dict[str, Memory]()
    for number, line in ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()):
        place = f"nothing was imported: {name}, line {number}"
        fields = checked_fields(parse_json(line, place), keys, place)
        with at_place(place):
            for key in fields.keys() & {"created", "confirmed"}:
                try:
                    fields[key] = min(max(seconds_of(fields[key]), 1.0), 1e11)
                except (ValueError, OverflowError):
                    raise ArchieError(f"{key} must be a time such as 2026-01-31T09:00:00Z") from None
            memory = checked_memory(Memory(successor=one_line(fields.pop("supersededby", "")), **fields))
            memory.id = one_line(memory.id, 40) or f"m-{digest_of(memory.title + memory.content, 10)}"
            if memories.setdefault(memory.id, memory).content != memory.content:
                raise ArchieError(f"an earlier line has the id {memory.id} too; remove the id from one of them")
    return list(memories.values())


def word_memory(memory: Json, limit: int = CONTENT_LIMIT) -> str:
    """One line, on which what an agent wrote stays data."""
    kind = memory["kind"] + (f" on {memory['element']}" if memory["element"] else "")
    source = f"{memory['id']}, by {quote(memory['author'] or 'unknown')}, {ago(memory['confirmed'])}"
    retired = f", superseded by {memory['supersededBy']}" if memory["supersededBy"] else ""
    return f"[{kind}] {quote(memory['title'])}: {quote(memory['content'], limit)} ({source}{retired})"


def word_memories(report: Json, limit: int = CONTENT_LIMIT) -> str:
    lines = [f"- {word_memory(memory, limit)}" for memory in report["memories"]]
    return "\n".join(lines) or "No memories found. `archie memory add` or the remember tool stores one."


def word_remembered(report: Json) -> str:
    if report["deduplicated"]:
        return f"Already known as {quote(report['title'])} ({report['id']}), so that was confirmed (deduplicated)."
    similar = some([f"{quote(title)} ({id})" for title, id in zip(report["similarTo"], report["similarIds"])])
    return (
        f"Remembered {quote(report['title'])} as {report['id']}."
        + (f" It supersedes {report['supersedes']}." if report["supersedes"] else "")
        + (f" It is similar to {similar}; if that is now wrong, supersede it (similarTo)." if similar else "")
    )


def word_shown(report: Json) -> str:
    links = [f"{quote(link['name'])} ({link['kind'] or 'nothing by that name yet'})" for link in report["links"]]
    return paragraphs(
        word_memory(report),
        listing("Links to", links),
        listing("Linked from", [quote(title) for title in report["backlinks"]]),
        listing("Supersedes", [word_memory(old) for old in report["history"]]),
    )


def word_touched(report: Json) -> str:
    return f"{quote(report['title'])} ({report['id']}) is {report['state']}."


# ==== Work ============================================================================================================
# The gate, leases and briefings. Whether a lease still holds is derived when someone asks, so there is no timer.

LEASE_TIME = 30 * 60
TASK_LIMIT, TARGET_LIMIT, BRIEFING_LIMIT = 2000, 100, 6000  # characters, targets, characters
NO_MATCH = "Nothing in the model matches this task."
NO_TARGET = f"{NO_MATCH} Name elements (see the model) or paths to have them checked."


class Work(Record):
    """A work session: a declared task, and leases on its targets."""

    id = ""
    agent = ""
    task = ""
    state = "active"  # or "expired", "finished", "cancelled"
    gate = ""
    exclusive = False
    targets: Sequence[Target] = ()
    link = ""  # the harness session that opened it
    root = ""
    started = 0.0
    heartbeat = 0.0
    closed = 0.0
    summary = ""

    def holds(self, path: str) -> bool:
        return any(covers(target.patterns, path) for target in self.targets)

    def data(self) -> Json:
        names = ("agent", "task", "state", "gate", "exclusive", "summary")
        return {
            "session": self.id,
            **{name: getattr(self, name) for name in names},
            "leased": [target.name for target in self.targets],
            "heartbeat_at": iso(self.heartbeat),
            "linked": self.link or None,
        }


class Desk:
    """Where an operation happens and who asks for it."""

    def __init__(self, db: Store, checkout: Checkout, caller: str = "") -> None:
        self.db, self.checkout, self.caller, self.now = db, checkout, caller, time.time()
        self.project = checkout.project()
        self.memories = Memories(db, self.project)
        self.locate = functools.cache(self.locate_folder)
        if (before := checkout.project(by_origin=False)) != self.project:
            self.adopt(before)

    def adopt(self, before: str) -> None:
        """A project that gains an origin keeps what it had."""
        for name in ("work", "changes", "memories", "pins"):
            if self.db.value(f"SELECT 1 FROM {name} WHERE project = ? LIMIT 1", before):
                also = ", indexed = 0" if name == "memories" else ""
                self.db.rows(f"UPDATE OR IGNORE {name} SET project = ?{also} WHERE project = ?", self.project, before)

    def author(self) -> str:
        """The caller, by the name that it declared its work under if it has."""
        if declared := self.latest_of(self.caller):
            return declared.agent
        if session := session_by_id(self.db, self.caller):
            return f"{session.harness} {session.id[:8]}"
        return self.caller[:8] or os.environ.get("USER") or os.path.basename(os.path.expanduser("~"))

    def locate_folder(self, folder: str) -> Checkout | None:
        """The checkout of this project that a folder lies in, if any."""
        checkout = checkout_of(folder)
        if not checkout.git_dir:
            return self.checkout if within(folder, self.checkout.root) else None
        return checkout if checkout.root == self.checkout.root or checkout.project() == self.project else None

    def writes(self, session: str, since: float) -> list[tuple[float, str]]:
        """When a session wrote in this project, and to which path from its checkout's root."""
        sql = f"SELECT at, path FROM sightings WHERE session = ? AND {IS_WRITE} AND at > ?"
        rows = ((at, os.fsdecode(path)) for at, path in self.db.rows(sql, session, since))
        return [(at, c.relative(path)) for at, path in rows if (c := self.locate(os.path.dirname(path)))]

    def works(self, clause: str, *values: object) -> list[Work]:
        found = self.db.records(Work, f"SELECT body FROM work WHERE project = ? AND {clause}", self.project, *values)
        for work in found:
            work.targets = [Target(**target) for target in vars(work).get("targets", ())]
        return [self.as_of_now(work) for work in found]

    def as_of_now(self, work: Work) -> Work:
        """An active work session with the heartbeats that its agent's activity implies, or else expired."""
        if work.state != "active":
            return work
        session = session_by_id(self.db, work.link) if work.link else None
        if session and (session.latest("end") > work.started or not session.live()):
            return work.but(state="expired")
        if session:
            sql = "SELECT body FROM calls WHERE session = ? AND stop > ?"
            calls = self.db.records(Call, sql, session.id, work.heartbeat) + running_calls(self.db, session.id)
            signs = [(c.start, c.stop or self.now) for c in calls if c.shell and c.state != "background"]
            signs += [(at, at) for at, path in self.writes(session.id, work.heartbeat) if work.holds(path)]
            for start, stop in sorted(signs):
                if start <= work.heartbeat + LEASE_TIME:  # nothing revives a lease that has lapsed
                    work.heartbeat = max(work.heartbeat, stop)
        return work.but(state="expired") if self.now > work.heartbeat + LEASE_TIME else work

    def latest_of(self, session: str) -> Work | None:
        """The work session that a harness session opened last."""
        return next(iter(self.works("link = ? ORDER BY started DESC LIMIT 1", session)), None) if session else None

    def active(self) -> list[Work]:
        return [work for work in self.works("state = 'active' ORDER BY started") if work.state == "active"]

    def rivals(self) -> list[Work]:
        return [work for work in self.active() if not (work.link and work.link == self.caller)]

    def save(self, work: Work) -> None:
        sql = "INSERT OR REPLACE INTO work VALUES (?, ?, ?, ?, ?, ?)"
        self.db.rows(sql, work.id, self.project, work.state, work.started, work.link, work.dumps())

    def find(self, prefix: str | None) -> Work:
        """The work session that an id or prefix names; without one, the caller's or else this checkout's only one."""
        wanted = one_line(prefix or "")
        if prefix is not None:
            found = self.works("id >= ? AND id < ?", wanted, wanted and wanted + "~")
        else:
            still_open = self.works("state IN ('active', 'expired') ORDER BY started DESC LIMIT 100")
            found = [w for w in still_open if (w.link == self.caller if self.caller else w.root == self.checkout.root)]
            found = [work for work in found if work.state == "active"] or found[:1]
        if len(found) == 1:
            return found[0]
        names = some([f"{work.id} ({quote(work.task, 40)})" for work in found or self.active()])
        cause = "several work sessions could be meant" if found else "no work session matches"
        raise ArchieError(f"{cause}; {f'name one of {names}' if names else 'none is active in this project'}")


def paths_in(checkout: Checkout, task: str) -> dict[str, str]:
    """The words of a task that spell a path out, and those paths. A new file counts where its folder exists."""
    found = {}
    for word in task.split():
        path = re.sub(r":\d.*", "", word.lstrip("`'\"(")).rstrip("`'\",;:!?).")
        place = checkout.path(path)
        if set(path) & set("/.") and path.strip("./") and within(os.path.normpath(place), checkout.root):
            is_new = "/" in path and os.path.splitext(path)[1] and os.path.isdir(os.path.dirname(place))
            found.update({word: path} if len(path) <= PATTERN_LIMIT and (is_new or os.path.lexists(place)) else {})
    return found


def index_file_names(checkout: Checkout, files: Sequence[str]) -> Json:
    """Source files by the stems of their names, where a name is rare enough to mean something."""
    index: dict[str, list[str]] = {}
    for path in [path for path in files if is_source(path) and is_modelled(path)][: SAMPLE * 3]:
        index.setdefault(stems_of(os.path.basename(path).partition(".")[0]), []).append(path)
    return {name: paths for name, paths in index.items() if len(paths) <= 2 and len(name) > 3}


def targets_in(model: Model, task: str) -> list[Target]:
    """The few targets that a task's words point to: paths that it spells out and elements, or failing that files."""
    paths = paths_in(model.checkout, task)
    spelled = [model.path_target(path) for path in unique(paths.values())[:10]]
    rest = " ".join(word for word in task.split() if word not in paths)
    named = [t for t in elements_meant(model, rest, by_name=bool(paths)) if not any(map(t.meets, spelled))]
    if spelled or named or not (words := ideas_in(task, STOP_WORDS | CHORES).keys()):
        return spelled + named
    index = json.loads(surveyed(model.checkout, "names", index_file_names, fresh=False))
    files = [path for name, paths in index.items() if words >= set(name.split()) for path in paths]
    return [model.path_target(path) for path in files] if len(files) <= 3 else []


def elements_meant(model: Model, task: str, by_name: bool) -> list[Target]:
    elements = [element for element in model.elements.values() if element.kind != "person"]
    texts = [(e.name, "" if by_name else " ".join([e.description, e.technology, *e.tags, *e.paths])) for e in elements]
    find, ideas = finder(texts), ideas_in(task, STOP_WORDS | CHORES)
    close = {term: {k: w for k, w in kin.items() if w >= SYNONYM and not by_name} for term, kin in ideas.items()}
    # A task is mostly about things that no model mentions, so those words do not count against a match.
    scores = relevance({t: k for t, k in close.items() if find([t, *k], False)}, find, len(elements))
    for key in scores:  # the larger the share of an element's name that the task has, the better
        name = set(stems_of(elements[key].name).split())
        scores[key] *= 1 + len(name & ideas.keys()) / max(len(name), 1)
    enough = 0.6 * max(scores.values(), default=0)
    best = sorted((key for key in scores if scores[key] >= enough), key=lambda key: (-scores[key], key))
    targets = [model.targets[elements[key].name] for key in best]
    return [t for t in targets if not any(t.name in other.lineage[1:] for other in targets[:3])][:3]


def resolve_targets(model: Model, task: str, elements: Sequence[str], paths: Sequence[str]) -> list[Target]:
    if len(elements) + len(paths) > TARGET_LIMIT:
        raise ArchieError(f"more than {TARGET_LIMIT} targets; name their folders instead")
    given = [model.targets[model.element(name).name] for name in elements] + [model.path_target(p) for p in paths]
    return list({target.name: target for target in given}.values()) or targets_in(model, task)


def conflicts_with(targets: Sequence[Target], rivals: Sequence[Work]) -> list[Json]:
    return [
        {"target": held.name, "agent": w.agent, "task": w.task, "session": w.id, "exclusive": w.exclusive}
        for w in rivals
        for held in w.targets
        if any(held.meets(target) for target in targets)
    ]


def word_conflict(conflict: Json) -> str:
    holds = "holds an exclusive lease on" if conflict["exclusive"] else "holds a lease on"
    who = f"{quote(conflict['agent'], 60)} ({conflict['session']})"
    return f"{who} {holds} {conflict['target']} for {quote(conflict['task'], 120)}"


def undeclared_edits(desk: Desk, targets: Sequence[Target]) -> list[str]:
    """What other live sessions have lately written in the targets, outside any lease of theirs."""
    patterns, found = [pattern for target in targets for pattern in target.patterns], []
    for session in live_sessions(desk.db):
        if session.id == desk.caller or session.last < desk.now - LEASE_TIME:
            continue
        writes = desk.writes(session.id, desk.now - LEASE_TIME)
        inside = {path for path in {path for _, path in writes} if covers(patterns, path)}
        declared = desk.works("link = ?", session.id) if inside else []
        bare = {
            one_line(path): at
            for at, path in writes
            if path in inside
            and not any(at <= (w.closed or w.heartbeat + LEASE_TIME) and w.holds(path) for w in declared)
        }
        if bare:
            when = ago(iso(max(bare.values())))
            found.append(f"{label(desk.db, session.id)} edited {some(list(bare), 3)} {when}, without declaring it")
    return found


def context_of(desk: Desk, model: Model, targets: Sequence[Target], task: str) -> Json:
    """What binds work on these targets."""
    elements = model.elements_in(targets)
    rules, decisions = model.rules_on(targets), decisions_on(load_decisions(desk.checkout), elements, task)[:8]
    names = [name for element in elements for name in model.targets[element.name].lineage]
    names += [decision.id for decision in decisions] + model.family(t.name for t in targets if t.lineage)
    memories = desk.memories.pinned(unique(names), [pattern for target in targets for pattern in target.patterns])
    return {
        "elements": [element.data() for element in elements],
        "decisions": [decision.data() for decision in decisions],
        "rules": [{"title": r.title, "severity": r.severity, "suggestion": r.suggestion} for r in rules],
        "owners": owners_on(model, targets),
        "memories": [memory.data() for memory in memories[:10]],
    }


def gate(
    desk: Desk,
    task: str,
    elements: Sequence[str] = (),
    paths: Sequence[str] = (),
    exclusive: bool = False,
    lease: bool = False,
    agent: str = "",
) -> Json:
    """The briefing for a task. With `lease`, also open a work session, unless the gate denies it."""
    task, model = one_line(limited(task, TASK_LIMIT, "task"), TASK_LIMIT), load_model(desk.checkout)
    targets = resolve_targets(model, task, elements, paths)
    if exclusive and not targets:
        raise ArchieError("an exclusive lease needs a target, and the task matches none; name elements or paths")
    context, work = context_of(desk, model, targets, task), None
    warnings = undeclared_edits(desk, targets) + [
        f"{rule['severity']} rule {quote(rule['title'])} applies"
        for rule in context["rules"]
        if rule["severity"] in ("critical", "high")
    ]
    with desk.db.transaction() if lease else contextlib.nullcontext():
        conflicts = conflicts_with(targets, desk.rivals())
        verdict = "deny" if exclusive and conflicts else "warn" if conflicts or warnings else "allow"
        if lease and verdict != "deny":
            work = open_work(desk, Work(agent=agent, task=task, gate=verdict, exclusive=exclusive, targets=targets))
            desk.memories.serve(work.id, context["memories"])
    names = [target.name for target in targets]
    return {
        "session": work.id if work else None,
        "gate": verdict,
        "reasons": [word_conflict(conflict) for conflict in conflicts] + warnings + ([] if targets else [NO_TARGET]),
        "targets": names,
        "leased": names if work else [],
        "conflicts": conflicts,
        **context,
    }


def open_work(desk: Desk, work: Work) -> Work:
    if desk.db.value(
        "SELECT 1 FROM work WHERE project = ? AND state = 'active' AND started < ?", desk.project, desk.now - 86400
    ):
        for old in desk.works("state = 'active'"):  # write down what has been derived, to keep the active ones few
            desk.save(old)
    work = work.but(id=f"w-{os.urandom(4).hex()}", agent=one_line(work.agent or desk.author(), 80), link=desk.caller)
    work = work.but(root=desk.checkout.root, started=desk.now, heartbeat=desk.now)
    desk.save(work)
    return work


def word_context(report: Json, most: int) -> str:
    return paragraphs(
        listing("Elements", [word_element(element) for element in report["elements"]], most),
        listing("Decisions", [word_decision(decision) for decision in report["decisions"]], most),
        listing("Rules", [word_rule(rule) for rule in report["rules"]], most),
        listing("What others learned here", [word_memory(memory, 320) for memory in report["memories"]], most),
        f"Owners: {some(report['owners'], 10)}" if report["owners"] else "",
    )


def fitted(word: Callable[[int], str]) -> str:
    """The fullest wording that an agent can take in, given how many lines each of its lists may have."""
    for most in (10, 6, 4, 2):
        if len(text := word(most)) <= BRIEFING_LIMIT:
            return text
    return word(1)


def word_briefing(report: Json) -> str:
    verdict, targets = report["gate"], one_line(some(report["targets"], 8), 600) or "nothing"
    if report["session"]:
        outcome = f"Work session {report['session']} is open, with leases on: {targets}."
    elif verdict == "deny":
        outcome = f"No work session was opened for: {targets}. Tell the user, and do not work around it."
    else:
        outcome = f"Checked, and not leased: {targets}."
    head = f"Gate: {paint(verdict, verdict)}. {outcome}"
    title = "Address each of these before you edit" if verdict == "warn" else "Reasons"
    return fitted(
        lambda most: paragraphs(head, listing(title, report["reasons"], most + 2), word_context(report, most))
    )


def heartbeat(desk: Desk, prefix: str | None) -> Json:
    with desk.db.transaction():
        work = desk.find(prefix)
        if work.state != "active":
            raise ArchieError(f"{work.id} is {work.state} and holds no leases; start a new work session to go on")
        desk.save(work.but(heartbeat=desk.now))
    return {"session": work.id, "state": work.state}


def close_work(desk: Desk, prefix: str | None, state: str, summary: str = "") -> Work:
    with desk.db.transaction():
        work = desk.find(prefix)
        if work.closed:
            raise ArchieError(f"{work.id} is already {work.state}")
        work = work.but(state=state, closed=desk.now, summary=summary)
        desk.save(work)
    return work


def remember(desk: Desk, title: str, content: str, kind: str, element: str | None, supersedes: str | None) -> Json:
    element = load_model(desk.checkout).element(element).name if element else ""
    memory = Memory(title=title, content=content, kind=kind, element=element, author=desk.author())
    return desk.memories.remember(memory, supersedes)


def list_work(desk: Desk, everything: bool = False) -> Json:
    return {"sessions": [w.data() for w in (desk.works("1 ORDER BY started") if everything else desk.active())]}


def word_work(report: Json) -> str:
    lines = [
        f"{work['session']} {work['state']}, heartbeat {ago(work['heartbeat_at'])}: {quote(work['agent'])} on "
        f"{some(work['leased']) or 'nothing'}{' (exclusive)' * work['exclusive']}, for {quote(work['task'], 120)}"
        for work in report["sessions"][-200:]
    ]
    return "\n".join(lines) or "No work sessions. `archie lease start TASK` or the start_work_session tool opens one."


def word_state(report: Json) -> str:
    return f"{report['session']} is {report['state']}."


# ==== Plans ===========================================================================================================
# What a change reaches, and in which order to make it.


def dependents(model: Model, names: Sequence[str]) -> list[list[str]]:
    """The elements that use these, those that use them, and so on. To use a whole is to use its parts."""
    users: dict[str, list[str]] = {}
    for element in model.elements.values():
        for used in element.uses:
            users.setdefault(used, []).append(element.name)
    ring = model.family(names)
    rings, reached = [], set(ring)
    while ring:
        wholes = unique(whole for name in ring for whole in model.targets[name].lineage)
        ring = sorted({user for name in wholes for user in users.get(name, ())} - reached)
        reached.update(ring)
        rings += [ring] if ring else []
    return rings


def work_around(desk: Desk, targets: Sequence[Target]) -> list[str]:
    return [word_conflict(c) for c in conflicts_with(targets, desk.rivals())] + undeclared_edits(desk, targets)


def impact(desk: Desk, subject: str) -> Json:
    model = load_model(desk.checkout, fresh=True)
    target = model.target(subject)
    names = [element.name for element in model.elements_in([target])]
    if not names and not os.path.exists(desk.checkout.path(fixed_part(target.patterns[0]))):
        hint = suggestion(os.path.basename(subject), model.targets)
        raise ArchieError(f"{quote(subject)} is no element and no path; {hint}")
    rings = dependents(model, names)
    affected = [model.targets[name] for ring in rings for name in ring]
    return {
        "target": target.name,
        "elements": names,
        "direct": rings[0] if rings else [],
        "indirect": [name for ring in rings[1:] for name in ring],
        "owners": owners_on(model, [target]),
        "affected_owners": owners_on(model, affected),
        "in_progress": work_around(desk, [target, *affected]),
    }


def word_impact(report: Json) -> str:
    lines = {
        "Elements": report["elements"] or ["none covers it"],
        "Used directly by": report["direct"] or ["no other element (use inside an element is not tracked)"],
        "Further out": report["indirect"],
        "Owners": report["owners"],
        "Owners of what depends on it": report["affected_owners"],
    }
    facts = [f"{title}: {some(items, 30)}" for title, items in lines.items() if items]
    return paragraphs(
        listing(f"Impact of {report['target']}", facts), listing("In there now", report["in_progress"], 10)
    )


def plan(desk: Desk, task: str) -> Json:
    task, model = one_line(limited(task, TASK_LIMIT, "task"), TASK_LIMIT), load_model(desk.checkout)
    targets, steps, neighbours = targets_in(model, task), [], []
    holders = {t.name: [e.name for e in model.elements_in([t])] for t in targets}
    users = {t.name: dependents(model, holders[t.name]) for t in targets}
    # What is used has more dependents than its users have, so this puts it first.
    for target in sorted(targets, key=lambda t: (-sum(map(len, users[t.name])), t.name)):
        direct = users[target.name][0] if users[target.name] else []
        steps.append({"target": target.name, "used_by": direct, **context_of(desk, model, [target], task)})
        neighbours += [
            *direct,
            *(used for name in model.family(holders[target.name]) for used in model.element(name).uses),
        ]
    around = [*targets, *(model.targets[name] for name in sorted(set(neighbours)))]
    return {"task": task, "steps": steps, "in_progress": work_around(desk, around)}


def word_plan(report: Json) -> str:
    def step(number: int, each: Json, most: int) -> str:
        users = f"Check afterwards, since they use it: {some(each['used_by'], 10)}" if each["used_by"] else ""
        return paragraphs(paint(f"# {number}. {each['target']}", "heading"), word_context(each, most), users)

    def word(most: int) -> str:
        steps = (step(number, each, most) for number, each in enumerate(report["steps"], 1))
        busy = listing("In progress here and nearby", report["in_progress"], most)
        return paragraphs(f"Plan for {quote(report['task'])}, dependencies first.", *steps, busy)

    return fitted(word) if report["steps"] else f"{NO_MATCH} Name elements or paths in it."


# ==== Changes =========================================================================================================
# Finishing work, and the requests by which an agent proposes and a person changes the model.

AGENT_VARIABLES = (*SESSION_VARIABLES, "CLAUDECODE", "CODEX_THREAD_ID", "GEMINI_CLI")


class RefusalError(ArchieError):
    """A request that was understood and declined: exit 1."""


class ChangeRequest(Record):
    id = ""
    state = "open"  # or "merged", "rejected"
    author = ""
    agent = ""
    summary = ""
    opened = 0.0
    before = ""  # the text of the model that it was opened on, if there was one
    after = ""

    def data(self) -> Json:
        fields = {name: getattr(self, name) for name in ("id", "state", "author", "agent", "summary")}
        return {**fields, "opened_at": iso(self.opened)}


def apply_proposals(elements: list[Json], proposals: Sequence[object]) -> list[Json]:
    """Each proposal is an element: a new one, the fields to change in an old one, or one marked `remove`."""
    by_name = {one_line(element["name"]).casefold(): element for element in elements}
    for index, proposal in enumerate(proposals):
        fields = checked_fields(proposal, {**ELEMENT_KEYS, "remove": bool}, f"modelChanges[{index}]")
        key = one_line(fields.get("name", "")).casefold()
        if not fields.pop("remove", False):
            by_name[key] = {**by_name.get(key, {}), **fields}
        elif not by_name.pop(key, None):
            raise ArchieError(f"modelChanges[{index}]: no element {quote(key)} to remove; {suggestion(key, by_name)}")
        else:
            for element in (element for element in by_name.values() if "uses" in element):
                element["uses"] = [name for name in element["uses"] if name.casefold() != key]
    return list(by_name.values())


def apply_implied(model: Model, elements: list[Json], files: Sequence[str]) -> None:
    """Add what these files now imply: an element for each new source folder, and the uses that they import."""
    checkout, sources = model.checkout, [path for path in files if is_source(path) and is_modelled(path)]
    homeless = [path for path in sources if not model.lineage_of(path)]
    taken_up = {"", *with_parents(model.by_folder)}
    highest = (next((up for up in list(parents(path))[::-1] if up not in taken_up), "") for path in homeless)
    for folder in sorted(set(highest) - {""}):
        name = os.path.basename(folder)
        taken = any(element["name"].casefold() == name.casefold() for element in elements)
        elements.append({"name": f"{folder}/" if taken else name, "kind": "container", "paths": [f"{folder}/"]})
    model = Model(checkout, {**model.document, "elements": elements})
    resolver, entries = model.resolver(), dict(zip(model.targets, elements))
    for path in sources[:SAMPLE]:
        for user, used in sorted(model.dependencies(resolver, path, read_text(checkout.path(path), SAMPLE_SIZE))):
            known = {name.casefold() for up in model.targets[user].lineage for name in entries[up].get("uses", ())}
            if known.isdisjoint(name.casefold() for name in model.targets[used].lineage):
                entries[user]["uses"] = [*entries[user].get("uses", ()), used]


def draft_request(desk: Desk, work: Work, proposals: Sequence[object]) -> tuple[ChangeRequest | None, str]:
    """A change request that has yet to be stored, or the reason why there is none."""
    checkout, model = desk.checkout, load_model(desk.checkout, fresh=True)
    current = [checked_fields(entry, ELEMENT_KEYS, model.source) for entry in model.document.get("elements", ())]
    elements = apply_proposals([dict(entry) for entry in current], proposals)
    proposed = Model(checkout, {**model.document, "elements": elements}, "modelChanges")
    name, email = (git(checkout.root, "config", f"user.{key}", check=False).strip() for key in ("name", "email"))
    name, email = os.environ.get("GIT_AUTHOR_NAME", name), os.environ.get("GIT_AUTHOR_EMAIL", email)
    if not name:
        return None, "No change request: git has no author here. Set user.name and user.email."
    apply_implied(proposed, elements, files_changed_since(checkout, work.started))
    before = model_text(checkout)
    if before is not None and elements == current:
        return None, "No change request: the model already matches the code."
    request = ChangeRequest(id=f"c-{os.urandom(3).hex()}", agent=work.agent, opened=desk.now, before=before or "")
    request.author = one_line(f"{name} <{email}>" if email else name)
    request.after = format_model({**model.document, "elements": elements})
    return request, f"Opened change request {request.id}. A person reviews it with `archie changes show {request.id}`."


def save_request(desk: Desk, request: ChangeRequest) -> None:
    desk.db.rows("INSERT OR REPLACE INTO changes VALUES (?, ?, ?)", request.id, desk.project, request.dumps())


def lessons_of(desk: Desk, work: Work, notes: Sequence[tuple[str, str]]) -> list[Memory]:
    """What finished work has to say, pinned to the elements and paths that it held."""
    names, lessons = [target.name for target in work.targets if target.lineage], []
    with contextlib.suppress(ArchieError):  # a broken model must not keep work from finishing
        names = unique(names + [element.name for element in load_model(desk.checkout).elements_in(work.targets)])
    paths = [f"/{pattern}" for target in work.targets if not target.lineage for pattern in target.patterns]
    pinned = Memory(element="".join(names[:1]), pins=names[1:] + paths, author=work.agent)
    for heading, text in notes:
        title = f"{heading}: {one_line(work.task if heading == 'Finished' else text, 60)}"
        kind = "convention" if heading == "Decision" else "note"
        with at_place(heading.lower()):
            lessons.append(checked_memory(pinned.but(title=title, content=text, kind=kind)))
    return lessons


def finish(
    desk: Desk,
    prefix: str | None,
    summary: str,
    decisions: Sequence[str] = (),
    follow_ups: Sequence[str] = (),
    proposals: Sequence[object] | None = None,
    used: Sequence[str] = (),
) -> Json:
    """Close a work session. With `proposals`, even none, also open a change request."""
    summary, work = limited(summary, CONTENT_LIMIT, "summary"), desk.find(prefix)
    request, note = draft_request(desk, work, proposals) if proposals is not None else (None, "")
    written = unique(path for _, path in desk.writes(work.link, work.started)) if work.link else []
    notes = [("Finished", summary), *(("Decision", d) for d in decisions), *(("Follow-up", f) for f in follow_ups)]
    lessons = lessons_of(desk, work, [(heading, text) for heading, text in notes if text.strip()])
    with desk.db.transaction():
        work = close_work(desk, work.id, "finished", summary)
        unmatched = desk.memories.credit(work.id, used)
        for lesson in lessons:
            desk.memories.keep(lesson)
        if request:
            save_request(desk, request.but(summary=summary))
    return {
        "session": work.id,
        "state": work.state,
        "outside": [path for path in written if not work.holds(path)],
        "change_request": request.id if request else None,
        "unmatched": unmatched,
        "note": note,
    }


def word_finish(report: Json) -> str:
    strays = report["outside"] and f"Written outside its leases: {one_line(some(report['outside'], 10), 1000)}."
    unknown = report["unmatched"] and f"No memory is called {some([quote(name) for name in report['unmatched']], 10)}."
    return "\n".join(filter(None, (word_state(report), strays, unknown, report["note"])))


def change_requests(desk: Desk) -> list[ChangeRequest]:
    found = desk.db.records(ChangeRequest, "SELECT body FROM changes WHERE project = ?", desk.project)
    return sorted(found, key=lambda request: request.opened)


def find_request(desk: Desk, prefix: str) -> ChangeRequest:
    requests = change_requests(desk)
    found = [request for request in requests if request.id.startswith(prefix)]
    if len(found) != 1:
        names = [request.id for request in found or requests]
        raise ArchieError(f"{quote(prefix)} names no single change request; {suggestion(prefix, names)}")
    return found[0]


def show_request(desk: Desk, prefix: str) -> Json:
    from difflib import unified_diff

    request = find_request(desk, prefix)
    before = request.before and format_model(parse_model(desk.checkout.root, request.before).document)
    old, new = ([line.rstrip(",") for line in text.splitlines()] for text in (before, request.after))
    diff = "\n".join(unified_diff(old, new, MODEL_FILE, f"{MODEL_FILE} (proposed)", n=1, lineterm=""))
    return {**request.data(), "diff": diff, "mergeable": (model_text(desk.checkout) or "") == request.before}


def decide_request(desk: Desk, prefix: str, state: str) -> Json:
    if any(os.environ.get(name) for name in AGENT_VARIABLES):
        raise RefusalError("only a person merges or rejects a change request; ask the user to run this in a terminal")
    with desk.db.transaction():
        request = find_request(desk, prefix)
        if request.state != "open":
            raise RefusalError(f"{request.id} is already {request.state}")
        if state == "merged" and (model_text(desk.checkout) or "") != request.before:
            raise RefusalError(
                f"{MODEL_FILE} has changed since {request.id} was opened; apply it by hand, or reject it"
            )
        save_request(desk, request.but(state=state))
        if state == "merged":
            replace_file(desk.checkout.path(MODEL_FILE), request.after)
    return request.but(state=state).data()


def word_request(request: Json) -> str:
    head = f"{request['id']} {request['state']}, {ago(request['opened_at'])}, by {request['author']}"
    stale = request["state"] == "open" and not request.get("mergeable", True)
    diff = (
        paint(x, {"+": "allow", "-": "deny"}.get(x[:1], "")) for x in printable(request.get("diff", "")).split("\n")
    )
    return paragraphs(
        f"{head} with {quote(request['agent'])}: {quote(request['summary'])}",
        "\n".join(diff),
        f"{MODEL_FILE} has changed since, so this cannot be merged." if stale else "",
    )


def word_requests(report: Json) -> str:
    return "\n".join(map(word_request, report["changes"])) or "No change requests. Finishing work can open one."


# ==== Protection ======================================================================================================
# What a git command would do to other agents' uncommitted work.

CHECKOUT_SPELLINGS = r"\$\(git rev-parse --show-toplevel\)|\$\{?(?:CLAUDE|GEMINI)_PROJECT_DIR\}?"
SUSPECT_LIMIT = 300  # dirty files whose authors are looked up: first those that agents wrote, then the newest


class Finding(Record):
    severity = ""
    text = ""


class Hazard(Record):
    """How a git command touches dirty files."""

    verb = "discard"  # or "stash", "sweep in"
    pathspecs: Sequence[str] = (":/",)
    untracked = "no"  # which untracked files it takes, in the words of `git status`
    reaches = "any"  # or only files that are "staged", "unstaged" or "untracked"
    ignored = False  # it takes ignored files too
    guessed = False  # only the shell knows its folder or its paths
    instead = ""  # the form that takes named files

    def takes(self, code: str) -> bool:
        tests = {"staged": code[0] not in ".?", "unstaged": code[1] != ".", "untracked": code == "??"}
        return tests.get(self.reaches, True)


def hazard_of(call: GitCall) -> Hazard | None:
    verb, paths = call.verb, call.pathspecs()
    scope = {"pathspecs": paths} if paths else {}
    restore = Hazard(instead="git restore --staged --worktree --", **scope)
    if call.has("--help --dry-run -p --patch --pathspec-from-file"):
        return None
    if verb == "stash" and (call.operands[:1] in ([], ["push"], ["save"]) or call.options.get("--") == "0"):
        untracked = "all" if call.has("-u -a --include-untracked --all") else "no"
        reaches = "staged" if call.has("-S --staged") else "any"
        instead = f"git stash push{' -u' * (untracked == 'all')} --"
        return Hazard(verb="stash", untracked=untracked, reaches=reaches, instead=instead, **scope)
    if verb in ("checkout", "restore") and paths and not call.only_reads():
        from_index = not call.has("-s --source -S --staged") and len(paths) == len(call.operands)
        return restore.but(reaches="unstaged", instead="git restore --") if from_index else restore
    forced = verb in ("checkout", "rm", "switch") and call.has("-f --force --discard-changes") and not call.only_reads()
    plumbing = (verb == "checkout-index" and call.has("-f") and call.has("-a")) or (
        verb == "read-tree" and call.has("-u")
    )
    if forced or plumbing or (verb == "reset" and call.has("--hard")):
        return restore
    if verb in ("am", "rebase") and call.has("--abort --skip"):
        return Hazard()
    if verb in ("cherry-pick", "merge", "reset", "revert") and call.has("--abort --skip --merge"):
        return Hazard(reaches="staged")
    if verb == "clean" and call.has("-f --force") and not call.has("-n"):
        spared = [f":(exclude)*{call.options[name]}*" for name in ("-e", "--exclude") if name in call.options]
        depth = "all" if call.has("-d") or call.operands else "normal"
        clean = Hazard(
            pathspecs=paths + spared, reaches="untracked", ignored=call.has("-x -X"), instead="git clean -f --"
        )
        return clean if call.has("-X") else clean.but(untracked=depth)
    if verb == "worktree" and call.operands[:1] == ["remove"] and call.has("-f --force"):
        return Hazard(untracked="all")
    if verb == "add" and (paths or call.has("-A -u --all --update")) and not call.has("-n -i"):
        untracked = "no" if call.has("-u --update") else "all"
        return Hazard(verb="sweep in", untracked=untracked, reaches="unstaged", instead="git add --", **scope)
    if verb == "commit":
        reaches = "any" if paths or call.has("-a --all") else "staged"
        return Hazard(verb="sweep in", reaches=reaches, instead="git commit --", **scope)
    return None


def written_by(db: Store, sessions: Iterable[str]) -> set[str]:
    sql = f"SELECT DISTINCT path FROM sightings WHERE session = ? AND {IS_WRITE}"
    return {os.fsdecode(path) for session in sessions for (path,) in db.rows(sql, session)}


def uncommitted_changes(
    db: Store, root: str, head: str, names: Sequence[str], sessions: Sequence[Session]
) -> dict[str, list[Change]]:
    """For each dirty file, the changes since it was last as HEAD has it."""
    written = written_by(db, (session.id for session in sessions))
    since, paths = min(session.first for session in sessions) - 1, {name: os.path.join(root, name) for name in names}
    times = {name: os.path.getctime(path) if os.path.exists(path) else math.inf for name, path in paths.items()}
    recent = sorted((n for n in names if times[n] >= since), key=lambda n: (paths[n] not in written, -times[n]))
    found = {}
    for name, base in committed(root, head, recent[:SUSPECT_LIMIT], since).items():
        if not os.path.islink(base.path) and (now := sight(base.path)):
            alike = [seen for seen in trail_of(db, base.path, since) if seen.same(base)]
            found[name] = history(db, max([base, *alike], key=lambda seen: seen.at), now)
    return found


def authors_of(changes: Sequence[Change], sessions: Iterable[str]) -> dict[str, bool]:
    """Which of these sessions made any of the changes, and whether that is certain."""
    certain = {change.suspects[0] for change in changes if change.sure and change.evidence != "timing"}
    return {each: each in certain for each in sessions if any(each in change.suspects for change in changes)}


def work_at_risk(db: Store, me: str, others: Mapping[str, Session], call: GitCall, hazard: Hazard) -> list[Finding]:
    folder = Step(folder=call.folder).path(call.operands[-1]) if call.verb == "worktree" else call.folder
    if UNKNOWN in folder or not os.path.isdir(folder := os.path.realpath(folder)):
        return []
    try:
        head, dirty = git_status(folder, *hazard.pathspecs, untracked=hazard.untracked)
    except ArchieError:  # git will refuse these paths to the agent too
        return []
    checkout, everyone = checkout_of(folder), [*others.values(), *filter(None, [session_by_id(db, me)])]
    names = [name for name, code in dirty.items() if hazard.takes(code)]
    if hazard.ignored:  # git would list every dependency and build product, so ask only about what others wrote
        places = [Step(folder=folder).path(pathspec) for pathspec in hazard.pathspecs]
        written = [path for path in written_by(db, others) if any(is_target(place, path) for place in places)]
        names += [checkout.relative(path) for path in ignored_files(checkout, written) if os.path.isfile(path)]
    theirs: dict[tuple[str, bool], list[str]] = {}  # files by author, and by whether that is certain
    mine = []
    for name, changes in sorted(uncommitted_changes(db, checkout.root, head, names, everyone).items()):
        authors = authors_of(changes, others)
        for author, certain in authors.items():
            theirs.setdefault((author, certain), []).append(one_line(name))
        if not authors and any(change.by(me) == "self" for change in changes):
            mine.append(one_line(os.path.relpath(checkout.path(name), folder)))
    if not theirs:
        return []
    critical = hazard.verb != "sweep in" and not hazard.guessed and any(certain for _, certain in theirs)
    return [Finding(severity="critical" if critical else "high", text=word_hazard(db, call, hazard, theirs, mine))]


def word_hazard(
    db: Store, call: GitCall, hazard: Hazard, theirs: dict[tuple[str, bool], list[str]], mine: list[str]
) -> str:
    from shlex import join

    blamed = "; ".join(
        f"{some(files)}, {'written' if certain else 'probably written'} by {label(db, author)}"
        for (author, certain), files in list(theirs.items())[:4]
    )
    harm = f"`git {call.verb}` {'may' if hazard.guessed else 'would'} {hazard.verb} another agent's uncommitted work"
    advice = f" To touch only your own files: `{hazard.instead} {join(mine[:10]) or 'FILE...'}`."
    return f"{harm}: {blamed}.{advice if hazard.instead else ''}"


def foreign_stash(db: Store, me: str, call: GitCall, checkout: Checkout) -> list[Finding]:
    """Worktrees share one stash, so its top entry may well be someone else's."""
    action, wanted = "".join(call.operands[:1]), "".join(call.operands[1:2]) or "0"
    number = re.fullmatch(r"(?:stash@\{)?(\d{1,6})\}?", wanted)
    if action not in ("pop", "drop", "clear") or not number:
        return []
    own, branches = checkout.branch(), []
    for entry in git(checkout.root, "stash", "list", "--format=%ct %gs").split("\n")[:-1]:
        at, _, subject = entry.partition(" ")
        stashers = {
            c.session
            for c in calls_between(db, int(at), int(at) + 1)
            if "git stash" in c.programs and c.state == "closed"
        }
        # An agent may well carry its own work from one worktree to another.
        branches.append(own if stashers == {me} else re.sub(r"^(?:WIP on|On) ([^:]*):.*", r"\1", subject))
    trees = git(checkout.root, "worktree", "list", "--porcelain")
    holders = {branch: tree for tree, branch in re.findall(r"worktree (.*)\nHEAD .*\nbranch refs/heads/(.*)", trees)}
    hit = branches if action == "clear" else branches[int(number[1]) :][:1]
    if not (branch := next((each for each in hit if each in holders and each != own), "")):
        return []
    advice = f"None was made on {own}."
    if own in branches:
        advice = f"Yours is `git stash {action.replace('clear', 'drop')} 'stash@{{{branches.index(own)}}}'`."
    text = (
        f"`git stash {action}` would take an entry that was stashed on {one_line(branch)}, which is checked out in "
        f"{tilde(holders[branch])}; worktrees share one stash. "
    )
    return [Finding(severity="critical", text=text + advice)]


def switch_under_others(db: Store, call: GitCall, checkout: Checkout, others: Iterable[Session]) -> list[Finding]:
    new = next((call.options[name] for name in ("-b", "-B", "-c", "-C", "--orphan") if name in call.options), "")
    branch = new or next(iter(call.operands), "")
    present = [label(db, session.id) for session in others if session.root == checkout.root]
    stays = branch in ("", "HEAD", checkout.branch()) or call.pathspecs() or call.has("--help -p --patch")
    if stays or UNKNOWN in branch or not present:
        return []
    text = f"`git {call.verb}` changes the branch under {some(present, 3)}, working in this checkout."
    return [Finding(severity="high", text=f"{text} A worktree of your own would not: `git worktree add`.")]


def git_findings(db: Store, event: Event, action: Action) -> list[Finding]:
    command = re.sub(CHECKOUT_SPELLINGS, lambda _: event.root, action.command)
    others = {session.id: session for session in live_sessions(db) if session.id != event.session}
    findings, earlier = [], list[str]()  # the verbs so far that took dirty files
    for call in (git_call(step) for step in steps_of(command, action.folder)[0] if step.program == "git"):
        lost = UNKNOWN in call.folder
        call.folder = event.root if lost else call.folder
        if not (checkout := checkout_of(os.path.realpath(call.folder))).git_dir:
            continue
        if hazard := hazard_of(call):
            if lost or UNKNOWN in "".join(hazard.pathspecs):
                hazard = hazard.but(pathspecs=[":/"], guessed=True)
            if earlier[-1:] == ["add"] and hazard.verb != "sweep in":  # what was untracked will be staged by then
                hazard.untracked = "all"
            if others and not (hazard.guessed and hazard.verb == "sweep in"):
                findings += work_at_risk(db, event.session, others, call, hazard)
            earlier += [call.verb] if call.verb != "add" or set(hazard.pathspecs) <= {".", ":/"} else []
        if call.verb == "stash" and "stash" not in earlier and not lost:  # else the top entry is this command's
            findings += foreign_stash(db, event.session, call, checkout)
        elif call.verb in ("checkout", "switch") and not lost:
            findings += switch_under_others(db, call, checkout, others.values())
    return findings


# ==== Notices =========================================================================================================
# What an agent would want to know unasked. Each has a key, by which it is given once.

NOTICE_FILES = 5  # files that one notice names
REMINDERS = 2  # changes to a file that an agent hears of, until it reads that file again
CLOSING_EVENT = 5.0  # seconds that a notice waits for an edit call's closing event


class Told:
    """What one agent has been told. News counts as told only once it is saved."""

    def __init__(self, db: Store, event: Event) -> None:
        self.db, self.who, self.news = db, (event.session, event.agent), dict[str, str]()

    def get(self, key: str) -> str | None:
        sql = "SELECT value FROM told WHERE session = ? AND agent = ? AND key = ?"
        value: str | None = self.news.get(key, self.db.value(sql, *self.who, digest_of(key)))
        return value

    def is_news(self, key: str, value: str = "") -> bool:
        if news := self.get(key) != value:
            self.news[key] = value
        return news

    def save(self) -> None:
        with self.db.transaction() if self.news else contextlib.nullcontext():
            for key, value in self.news.items():
                self.db.rows("INSERT OR REPLACE INTO told VALUES (?, ?, ?, ?)", *self.who, digest_of(key), value)


def moved_notice(db: Store, event: Event, told: Told) -> list[str]:
    """Files that this agent read and someone else has moved. Says nothing of what it may have done itself."""
    checkout, me, news = checkout_of(event.root), event.session, []
    histories = moved_files(db, support_of(db, me, event.agent))
    # What was seen just now dates each change, before this agent's next write can hide it.
    looks = [run[0] for changes in histories if len(run := changes[-1].after) == 1]
    if looks:
        store_events(db, [own_event(event, "look", sightings=looks)])
    for changes in histories:
        change = decisive(changes, me)
        waits = change.unsettled and (change.suspects or event.at < change.latest + CLOSING_EVENT)
        if not waits and list(change.suspects or change.nearby) != [me]:
            reading = f"{change.after[0].path} {changes[0].before[0].at}"
            known = (told.get(reading) or "").split()
            if len(known) < REMINDERS and str(change.before[0].at) not in known:
                told.is_news(reading, " ".join([*known, str(change.before[0].at)]))
                news.append(drift_row(changes, me))
    strays = [row["path"] for row in news if row["by"] == "outside"]
    noise = {path for path in strays if not within(path, checkout.root)} | ignored_files(checkout, strays)
    if not (news := [row for row in news if row["path"] not in noise]):  # logs and build output move all the time
        return []
    by_culprit: dict[str, list[str]] = {}
    for row in news:
        what = f"{row['change']} {word_culprit(row, lambda s: 'you' if s == me else label(db, s))}"
        by_culprit.setdefault(what, []).append(one_line(checkout.relative(row["path"])))
    lines = capped([f"{some(paths, NOTICE_FILES)}: {what}" for what, paths in by_culprit.items()], 3)
    return ["\n  ".join([f"{count(len(news), 'file')} that you read changed. Read again before you go on:", *lines])]


def branch_notice(db: Store, event: Event, told: Told) -> list[str]:
    checkout = checkout_of(event.root)
    key, branch = f"branch {checkout.root}", checkout.branch()
    was = told.get(key)
    if not branch or not told.is_news(key, branch) or was is None or event.kind == "start":
        return []
    head = Sighting(path=os.path.join(checkout.git_dir, "HEAD"))
    at = os.path.getctime(head.path)
    calls = calls_between(db, at, at)
    by_git = [call for call in calls if any(program.startswith("git ") for program in call.programs)]
    change = blame(Change(after=[head], earliest=at, latest=at), by_git or calls, checkout.outermost().root)
    if event.session in change.suspects:
        return []
    who = f", probably by {' or '.join(label(db, s) for s in change.suspects)}" if change.suspects else " by no agent"
    return [f"The branch here was switched from {was} to {branch}{who}."]


def company_notice(desk: Desk, event: Event) -> list[str]:
    """Who else is in this project."""
    others = [s for s in live_sessions(desk.db) if s.id != event.session and desk.locate(s.root)]
    lines = [f"{label(desk.db, s.id)} in {'this checkout' if s.root == event.root else tilde(s.root)}" for s in others]
    lines += [
        f"{quote(w.agent, 60)} holds {some([t.name for t in w.targets], 3)} for {quote(w.task, 80)}"
        for w in desk.rivals()
        if w.targets
    ]
    return ["\n  ".join(["Others are working in this project:", *capped(lines, 5)])] if lines else []


def crowding_notices(db: Store, event: Event, told: Told, path: str) -> list[str]:
    """Who else has a claim on the file that is about to be edited."""
    checkout = checkout_for(event, path)
    desk, name, notices = Desk(db, checkout, event.session), checkout.relative(path), {}
    shown = one_line(name)
    for work in desk.rivals():
        for conflict in conflicts_with([Target(patterns=[name.replace("*", "\0")])], [work]):
            notices[work.id] = f"{shown} is in another's lease: {word_conflict(conflict)}."
    sql = f"SELECT DISTINCT agent FROM sightings WHERE path = ? AND +session = ? AND {IS_WRITE}"
    for other in live_sessions(db):
        elsewhere = other.id != event.session and other.root != checkout.root and desk.locate(other.root)
        twin = os.path.join(other.root, name)
        if elsewhere and db.rows(sql, os.fsencode(twin), other.id) and read_text(twin) != read_text(path):
            where = f"in the worktree {tilde(other.root)}"
            notices[f"{other.id} {name}"] = f"{label(db, other.id)} has also edited {shown}, {where}; expect to merge."
    if event.agent:
        left = db.records(Event, "SELECT body FROM events WHERE session = ? AND kind = 'leave'", event.session)
        writers = {agent for (agent,) in db.rows(sql, os.fsencode(path), event.session)}
        for sibling in writers - {"", event.agent} - {each.agent for each in left}:
            notices[f"{sibling} {name}"] = f"Your sibling subagent {sibling[:8]} has also edited {shown}."
    return [text for key, text in notices.items() if told.is_news(key)]


def checkout_for(event: Event, path: str) -> Checkout:
    """The checkout whose rules and leases bind a file: its own or its superproject, or outside git the session's."""
    checkout = checkout_of(os.path.dirname(path))
    if checkout.root != event.root and not os.path.exists(checkout.path(MODEL_FILE)):
        checkout = checkout.outermost()
    return checkout if checkout.git_dir or not within(checkout.root, event.root) else checkout_of(event.root)


def notices_for(db: Store, event: Event, action: Action) -> list[str]:
    told = Told(db, event)
    notices = branch_notice(db, event, told)
    if event.kind == "start":
        notices += company_notice(Desk(db, checkout_of(event.root), event.session), event)
    else:
        notices += moved_notice(db, event, told)
        notices += [text for edit in action.edits[:20] for text in crowding_notices(db, event, told, edit.path)][:4]
    told.save()
    return notices


# ==== Guard ===========================================================================================================
# Decide on one pending call. It denies or says nothing about permission, and on any failure the call goes ahead.

GUARD_BACKLOG = 512 << 10  # spooled bytes that the Guard will ingest itself
OVERRIDE = "ARCHIE_GUARD_BLOCK=off "


def notebook_after(text: str, edit: Json) -> str:
    cells, mode, wanted = notebook_cells(text), edit.get("edit_mode") or "replace", edit.get("cell_id")
    at = next((i for i, cell in enumerate(cells) if wanted in (cell.get("id") or f"cell-{i}", f"cell-{i}")), -1)
    kind = edit.get("cell_type") or (cells[at].get("cell_type") if at >= 0 and mode == "replace" else "code")
    new = [] if mode == "delete" else [{"cell_type": kind, "source": field(edit, "new_source", str)}]
    inserts = mode == "insert" or at < 0
    return json.dumps({"cells": cells[: at + inserts] + new + cells[at + 1 :]})


def texts_of(edit: Edit) -> tuple[str | None, str | None] | None:
    """A file's text before and after an edit, each None for no file. None if the edit will fail anyway."""
    before = read_text(edit.path) if os.path.isfile(edit.path) else None
    if edit.deletes:
        return before, None
    if edit.cell is not None:
        return before, notebook_after(before or "", edit.cell)
    if edit.hunks:
        after = patched(read_text(edit.source) if edit.source else before or "", edit.hunks)
    else:
        after = edit.content if edit.content is not None else swapped(before or "", edit.swaps, edit.forgiving)
    return None if after is None else (before, after)


def located(event: Event, edit: Edit) -> Edit:
    """The edit, on the file that a harness which searches will find for it."""
    if not edit.forgiving or os.path.exists(edit.path) or not edit.swaps[0][0] or not within(edit.path, event.cwd):
        return edit
    checkout, ending = checkout_of(event.cwd), edit.path[len(event.cwd) :]
    found = [path for path in map(checkout.path, list_files(checkout)) if path.endswith(ending)]
    return edit.but(path=os.path.realpath(found[0])) if len(found) == 1 else edit


def rule_findings(event: Event, edit: Edit) -> list[Finding]:
    checkout = checkout_for(event, edit.path)
    path, findings = checkout.relative(edit.path), []
    if path == MODEL_FILE:
        text = f"{MODEL_FILE} holds the project's rules, and people edit it. Agents propose edits in a change request."
        findings.append(Finding(severity="high", text=text))
    try:
        written = model_text(checkout)
        model = parse_model(checkout.root, written) if written is not None else None
    except ArchieError as error:
        log("guard", error)
        return findings
    if model and (rules := rules_for(model, path)):
        texts = texts_of(edit)
        rules = rules if texts else [rule for rule in rules if rule.check == "protected"]
        inspector = Inspector(model)
        violations = inspector.added(path, *(texts or ("", "")), rules)
        for error_text in inspector.errors.values():
            log("guard", error_text)
        findings += [Finding(severity=v.rule.severity, text=word_violation(v.data())) for v in violations]
    return findings


def catch_up(db: Store) -> bool:
    """Ingest what there is time for, and leave a backlog to a scan. False if there is one."""
    files = spool_files()
    paths = sorted(files, key=files.__getitem__)
    totals = itertools.accumulate(files[path] for path in paths)
    ingest(db, {path: files[path] for path, total in zip(paths, totals) if total <= GUARD_BACKLOG})
    if sum(files.values()) <= GUARD_BACKLOG:
        return True
    marker = os.path.join(make_home("cache"), "scan-started")
    if not os.path.exists(marker) or abs(time.time() - os.path.getmtime(marker)) > 60:
        replace_file(marker, "", 0o600)
        log("guard", "notices wait until a scan has ingested the spool's backlog")
        start_archie("scan")
    return False


def word_findings(findings: Sequence[Finding]) -> list[str]:
    texts = unique(finding.text for finding in sorted(findings, key=lambda finding: SEVERITIES.index(finding.severity)))
    return capped(texts, 5)


def denial(harness: Harness, event: Event, action: Action, findings: Sequence[Finding]) -> Json:
    reasons = word_findings(findings)
    if harness.asks and action.command.lstrip().startswith(OVERRIDE):
        return harness.decide("ask", "\n".join(["Archie would have stopped this:", *reasons]))
    with contextlib.suppress(OSError):
        spool(own_event(event, "deny", call=event.call))
    severity = min((finding.severity for finding in findings), key=SEVERITIES.index)
    lines = [f"Archie stopped this call ({severity}):", *reasons, "Change your approach, or ask the user."]
    return harness.decide("deny", "\n".join(lines))


def held_back(event: Event, text: str) -> str:
    """Keep what there is to say before a call, and give it after."""
    told = Told(open_store(patience=0.2), event)
    kept = told.get("held back") or ""
    if kept or text:
        told.is_news("held back", "\n".join(filter(None, (kept, text))) if event.kind == "open" else "")
        told.save()
    return "" if event.kind == "open" else "\n".join(filter(None, (kept, text)))


def verdict(request: Request, event: Event, action: Action) -> Json:
    """The harness's reply: a denial, context for the model, or nothing."""
    harness, blocked, notices = HARNESSES[request.harness], blocking(request.setting), []
    action.edits = [located(event, edit) for edit in action.edits if event.kind == "open"]
    findings = [finding for edit in action.edits for finding in rule_findings(event, edit)]
    if event.kind != "close" and not any(finding.severity in blocked for finding in findings):
        try:
            db = open_store(patience=0.2)
            current = catch_up(db)
            if action.command:
                findings += git_findings(db, event, action)
            elif current and (action.edits or event.kind in ("start", "prompt")):
                notices = notices_for(db, event, action)
        except FAILURES as error:
            log("guard", explain(error))
    if denied := [finding for finding in findings if finding.severity in blocked]:
        return denial(harness, event, action, denied)
    said = "\n".join(f"Archie: {text}" for text in [*word_findings(findings), *notices])
    said = held_back(event, said) if harness.late_context else said
    return context_reply(action.moment, said) if said else {}


def guard(request: Request) -> bytes:
    try:
        with deadline(GUARD_TIME - min(max(time.time() - request.at, 0), GUARD_TIME / 2)):
            event, action = parse_request(request)
            event.root = checkout_of(event.cwd).root
            reply = verdict(request, event, action)
        return json.dumps(reply).encode() if reply else b""
    except Exception as error:
        log("guard", error)
        return b""


if REQUEST:
    leave(guard(REQUEST))


# ==== Structurizr =====================================================================================================
# A workspace, as JSON or in the common subset of its DSL, turned into elements. Nothing in it is run or fetched.

DSL_KINDS = {"person": "person", "softwaresystem": "system", "container": "container", "component": "component"}
DEFAULT_TAGS = ("Element", "Person", "Software System", "Container", "Component")
INCLUDE_LIMIT = 500  # files


class Workspace:
    """Elements and relationships, by their position in `nodes` until they have names that are unique."""

    def __init__(self) -> None:
        self.nodes: list[Json] = []
        self.ids: dict[str, int] = {}
        self.links: list[tuple[str, str, str, str]] = []  # source, destination, the scope of their ids, place
        self.skipped: list[str] = []

    def add(self, kind: str, parent: int | None, details: Mapping[str, str], *ids: str) -> int:
        self.nodes.append({"kind": kind, "parent": parent, "uses": [], **details})
        self.ids.update(dict.fromkeys([*filter(None, ids), f"#{len(self.nodes) - 1}"], len(self.nodes) - 1))
        if len(self.nodes) > ELEMENT_LIMIT:
            raise ArchieError(f"the workspace has more than {ELEMENT_LIMIT} elements; import a part of it")
        return len(self.nodes) - 1

    def find(self, name: str, scope: str) -> int | None:
        """Hierarchical ids are tried from the innermost scope out."""
        parts = scope.split(".")
        spellings = (".".join([*parts[:depth], name.lower()]) for depth in range(len(parts), -1, -1))
        return next((self.ids[spelling] for spelling in spellings if spelling in self.ids), None)

    def elements(self) -> list[Json]:
        for source, destination, scope, place in self.links:
            user, used = self.find(source, scope), self.find(destination, scope)
            if user is None or used is None:
                self.skipped.append(
                    f"{place}: a relationship with unknown {quote(source if user is None else destination)}"
                )
            else:
                self.nodes[user]["uses"].append(used)
        taken: set[str] = set()
        plain = Counter(one_line(node["name"]).casefold() for node in self.nodes)
        for node in self.nodes:
            name = one_line(node["name"]) or node["kind"]
            if plain[name.casefold()] > 1 and node["parent"] is not None:
                name = one_line(f"{self.nodes[node['parent']]['name']}/{name}")
            node["name"] = claim(name, taken)
        for node in self.nodes:
            node["parent"] = "" if node["parent"] is None else self.nodes[node["parent"]]["name"]
            node["uses"] = unique(self.nodes[used]["name"] for used in node["uses"])
            node["tags"] = [t for t in map(str.strip, node.get("tags", "").split(",")) if t and t not in DEFAULT_TAGS]
        return [{key: node[key] for key in ELEMENT_KEYS if node.get(key)} for node in self.nodes]


def read_workspace_json(workspace: Workspace, holder: object, parent: int | None, keys: Sequence[str]) -> None:
    below = {"softwareSystems": ["containers"], "containers": ["components"]}
    for key in keys:
        kind = {"people": "person", "softwareSystems": "system"}.get(key, key[:-1])
        for node in field(holder, key, list):
            details = {name: field(node, name, str) for name in ("name", "description", "technology", "tags")}
            index = workspace.add(kind, parent, details, field(node, "id", str).lower())
            for link in field(node, "relationships", list):
                if not field(link, "linkedRelationshipId", str):  # else a lower one implies it
                    workspace.links.append((f"#{index}", field(link, "destinationId", str), "", quote(details["name"])))
            read_workspace_json(workspace, node, index, below.get(key, ()))


class DslReader:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.hierarchical, self.files = workspace, False, 0
        self.constants: dict[str, str] = {}
        self.blocks: list[tuple[int | None, str] | None] = []  # each one's element and id; None if it is skipped

    def include(self, path: str, place: str, depth: int) -> None:
        self.files += 1
        if depth > NESTING_LIMIT or self.files > INCLUDE_LIMIT:
            raise ArchieError(f"{place}: includes go more than {NESTING_LIMIT} deep or past {INCLUDE_LIMIT} files")
        if os.path.isdir(path):
            for name in sorted(name for name in os.listdir(path) if not name.startswith(".")):
                self.include(os.path.join(path, name), place, depth + 1)
        elif os.path.isfile(path):
            self.read(
                path, limited(read_text(path, MODEL_LIMIT + 1) or "#", MODEL_LIMIT, f"file {path}", raw=True), depth
            )
        else:
            self.workspace.skipped.append(f"{place}: an include that is no local file")

    def read(self, path: str, text: str, depth: int = 0) -> None:
        pending, in_comment = "", False
        for number, written in enumerate(text.split("\n"), 1):
            line, pending = pending + written.strip(), ""
            if in_comment or line.startswith("/*"):
                in_comment = "*/" not in line
            elif line.endswith("\\"):
                pending = line[:-1][:CONTENT_LIMIT]
            elif line and not line.startswith(("#", "//")):
                line = re.sub(r"\$\{([\w.-]+)\}", lambda m: self.constants.get(m[1], m[0]), line[:CONTENT_LIMIT])
                tokens = re.findall(r'"((?:[^"\\]|\\.)*)"|(\S+)', line)
                opens = tokens[-1][1] == "{"
                words = [bare or quoted.replace('\\"', '"') for quoted, bare in tokens[: len(tokens) - opens]]
                if line == "}":
                    del self.blocks[-1:]
                    continue
                skipping = not words or self.blocks[-1:] == [None]
                block = None if skipping else self.statement(words, path, f"{os.path.basename(path)}:{number}", depth)
                self.blocks += [block] * opens

    def statement(self, words: list[str], path: str, place: str, depth: int) -> tuple[int | None, str] | None:
        """Take one statement in, and return the block that it opens if it ends in a brace."""
        block = node, scope = (self.blocks[-1] if self.blocks else None) or (None, "")
        name, words = (words[0].lower(), words[2:]) if words[1:2] == ["="] and words[2:] else ("", words)
        keyword, rest = words[0].lower(), words[1:]
        if "->" in words[:2] and words[-1] != "->":
            arrow = words.index("->")
            source, destination = (
                f"#{node}" if end.lower() in ("this", "->") else end for end in (words[0], words[arrow + 1])
            )
            self.workspace.links.append((source, destination, scope, place))
            return None
        if keyword in DSL_KINDS and rest:
            kind = DSL_KINDS[keyword]
            keys = ("name", "description", *(["technology"] if kind in ("container", "component") else []), "tags")
            name = f"{scope}.{name}" if self.hierarchical and scope and name else name
            return self.workspace.add(kind, node, dict(zip(keys, rest)), name), name or scope
        if keyword in ("description", "technology", "tags", "tag") and node is not None:
            details = self.workspace.nodes[node]
            key = "tags" if keyword == "tag" else keyword
            details[key] = ",".join([details.get(key, ""), *rest]) if key == "tags" else "".join(rest[:1])
        elif (
            keyword in ("!element", "!extend", "!ref")
            and rest
            and (found := self.workspace.find(rest[0], scope)) is not None
        ):
            return found, rest[0].lower()
        elif keyword == "!identifiers":
            self.hierarchical = "hierarchical" in map(str.lower, rest)
        elif keyword in ("!const", "!constant", "!var") and len(rest) == 2:
            self.constants[rest[0]] = rest[1][:1000]
        elif rest and (keyword == "!include" or (keyword, rest[0].lower()) == ("workspace", "extends")):
            self.include(os.path.join(os.path.dirname(path), rest[-1]), place, depth + 1)
        elif keyword not in ("workspace", "model", "group", "enterprise", "name", "description", "url"):
            why = ", since ADRs are read where they stand" if keyword in ("!adrs", "!decisions") else ""
            self.workspace.skipped.append(f"{place}: {one_line(words[0], 40)}{why}")
            return None
        return block


def import_workspace(path: str) -> tuple[list[Json], list[str]]:
    """A workspace's elements, and what was skipped."""
    if not os.path.isfile(path):
        raise ArchieError(f"{path} is no file; give a Structurizr workspace.json or workspace.dsl")
    workspace = Workspace()
    if path.lower().endswith(".json"):
        document = parse_json(limited(read_text(path, IMPORT_LIMIT + 1), IMPORT_LIMIT, f"file {path}", raw=True), path)
        model = field(document, "model", dict)
        read_workspace_json(workspace, model, None, ("people", "softwareSystems"))
        others = {**model, **field(document, "documentation", dict), "views": field(document, "views", dict)}
        workspace.skipped += [
            key for key in ("deploymentNodes", "customElements", "decisions", "views") if others.get(key)
        ]
    else:
        DslReader(workspace).include(path, path, 0)
    if not (elements := workspace.elements()):
        raise ArchieError(f"{path} has no people or software systems; is it a Structurizr workspace?")
    return elements, workspace.skipped


# ==== Setup ===========================================================================================================
# What wires Archie into a harness and a repository. Hook settings are printed, never written.

# Running a script compiles it every time. This runs its Doorstep from cached bytecode, and keeps its folder off
# sys.path. Users paste it into their settings, so later versions must go on honouring the banner and BYTECODE.
LOADER = (
    'import sys,_frozen_importlib_external as i;del sys.argv[0];__file__=sys.argv[0];l=i.SourceFileLoader("",__file__);'
    'l.source_to_code=lambda s,p,*_:compile(s.split(b"# ==== Basics")[0],p,"exec");c=l.get_code("");'
    "BYTECODE,sys.pycache_prefix=sys.pycache_prefix,None;exec(c)"
)
CACHE = '"${ARCHIE_HOME:-$HOME/.agentworth}/cache"'
NOT_VENDORED = "This archie.py is outside the checkout, so others cannot run it. Before you commit, use a copy inside."
BEGIN, END = "<!-- archie:begin -->", "<!-- archie:end -->"
INSTRUCTIONS = """## Working beside other agents

Other agents may be working in this project now. Use the `archie` MCP server's tools:

1. For non-trivial work, call `plan_work` first.
2. Before your first edit, call `start_work_session` with the task and, if you know them, the paths.
3. On `warn`, address every reason. On `deny`, tell the user, and do not work around it.
4. On a long task, call `heartbeat_work_session`: leases lapse after 30 minutes.
5. In unfamiliar code, call `recall`. When you learn what the code cannot show, call `remember`.
6. End with `finish_work_session` and an honest summary: what was done, and what was not.

`session_drift` tells you which files have changed since you read them, and who changed them."""


def launcher(project_folder: str = "") -> str:
    """The shell words that start Archie: for this machine, or given the checkout's folder, for any."""
    from shlex import quote as escape

    python, script = escape(os.path.realpath(sys.executable)), escape(SCRIPT)
    if project_folder:
        checkout = checkout_of(os.getcwd())
        vendored = checkout.relative(os.path.realpath(SCRIPT))
        if os.path.isabs(vendored) or "site-packages" in vendored:
            return "archie"
        python, script = "python3", f'"{project_folder}"/{escape(vendored)}'
    return f"{python} -IS -X pycache_prefix={CACHE} -c '{LOADER}' {script}"


def is_stray() -> bool:
    """Whether no committed setting could name this file."""
    return launcher(GIT_ROOT) == "archie" and "site-packages" not in SCRIPT


def hook_settings(name: str, server: bool = True, guard: bool = True, portable: bool = False) -> Json:
    harness = HARNESSES[name]
    start = launcher(harness.project_folder if portable else "")

    def entry(verb: str, flags: str = "", background: bool = False) -> Json:
        # Harnesses take exit code 2 for a denial, and Python gives it for a missing file.
        command = f"umask 077; ARCHIE_PID=$PPID {start} {verb} {name}{flags} 2>/dev/null || true"
        return {
            "type": "command",
            "command": command,
            **({"async": True} if background else {"timeout": harness.timeout}),
        }

    hooks: Json = {}
    for event, kind in harness.kinds.items():
        flags = " --serve" if server and kind in ("start", "prompt") else ""
        # A harness that exits kills its async hooks, so it must wait for those that mark a turn.
        hooks[event] = [{"hooks": [entry("hook", flags, name == "claude" and event not in TURN_KINDS)]}]
        if guard and (kind in ("start", "prompt", "open") or (kind == "close" and harness.late_context)):
            matcher = {"matcher": harness.guarded} if kind in ("open", "close") else {}
            hooks[event].append({**matcher, "hooks": [entry("guard")]})
    return {"hooks": hooks}


def mcp_entry(portable: bool) -> Json:
    """How a harness starts the MCP server. A portable entry falls back to this machine's paths if it must."""
    start = launcher(GIT_ROOT if portable and not is_stray() else "")
    return (
        {"command": start, "args": ["mcp"]}
        if start == "archie"
        else {"command": "sh", "args": ["-c", f"exec {start} mcp"]}
    )


def word_directions(name: str, portable: bool) -> str:
    harness, entry = HARNESSES[name], mcp_entry(portable and name != "codex")  # whose entry serves every project
    place = f"{harness.settings[0]}, to be committed" if portable else f"~/{harness.settings[0]}, for every project"
    mcp = harness.mcp.format(entry=json.dumps(entry), **{key: json.dumps(value) for key, value in entry.items()})
    return paragraphs(
        f"1. Merge the JSON into {place}.\n   Its loader runs archie.py from bytecode, and never fails a call.",
        f"2. {harness.trust}",
        f"3. For leases and memory, register the MCP server: {mcp}",
        f"4. Start a new {harness.title} session. `archie doctor` checks the wiring.",
        NOT_VENDORED if portable and is_stray() else "",
    )


def with_mcp_server(text: str) -> str:
    settings = parse_json(text.lstrip("\ufeff").strip() or "{}", ".mcp.json")
    if not isinstance(settings, dict) or not isinstance(settings.setdefault("mcpServers", {}), dict):
        raise ArchieError('.mcp.json: expected {"mcpServers": {...}}; mend it and run init again')
    if "archie" in settings["mcpServers"]:
        return text
    settings["mcpServers"]["archie"] = mcp_entry(portable=True)
    return json.dumps(settings, indent=2, ensure_ascii=False) + "\n"


def with_instructions(text: str) -> str:
    newline = "\r\n" if "\r\n" in text else "\n"
    block = f"{BEGIN}\n{INSTRUCTIONS}\n{END}".replace("\n", newline)
    before, begun, rest = text.partition(BEGIN)
    if not begun:
        return text + (newline * (1 if text.endswith("\n") else 2) if text else "") + block + newline
    if END not in rest:
        raise ArchieError(f"{BEGIN} has no {END} after it; mend that and run init again")
    return before + block + rest.partition(END)[2]


def init(checkout: Checkout, workspace: str | None = None) -> Json:
    """Set a checkout up. Everything is worked out before anything is written."""
    model, skipped = load_model(checkout, fresh=True), list[str]()
    if workspace:
        elements, skipped = import_workspace(workspace)
        if model.source == MODEL_FILE and [e["name"] for e in elements] != list(model.targets):
            raise ArchieError(f"{MODEL_FILE} exists, and init never overwrites it; move it aside to import {workspace}")
        if model.source != MODEL_FILE:
            model = Model(checkout, {"version": MODEL_FORMAT, "elements": elements, "rules": []}, workspace)
    edits: dict[str, Callable[[str], str]] = {
        MODEL_FILE: lambda text: text or format_model(model.document),
        ".mcp.json": with_mcp_server,
        "CLAUDE.md": with_instructions,
        "AGENTS.md": with_instructions,
    }
    drafts = {}
    for name, edit in edits.items():
        text = ""
        with contextlib.suppress(FileNotFoundError), open(checkout.path(name), "rb") as file:
            text = file.read().decode(errors="surrogateescape")
        with at_place(name) if edit is with_instructions else contextlib.nullcontext():
            drafts[name] = (text, edit(text))
    for name, (old, new) in drafts.items():
        if new != old:
            replace_file(checkout.path(name), new)
    states = {
        name: "unchanged" if new == old else "updated" if old else "created" for name, (old, new) in drafts.items()
    }
    pathless = [e.name for e in model.elements.values() if e.kind in KINDS[2:] and not model.targets[e.name].patterns]
    return {"files": states, "elements": len(model.elements), "skipped": skipped, "need_paths": pathless}


def word_init(report: Json) -> str:
    return paragraphs(
        table([[state, name] for name, state in report["files"].items()]),
        listing("Skipped", report["skipped"], 20),
        f"These need paths in {MODEL_FILE}: {some(report['need_paths'], 50)}" if report["need_paths"] else "",
        f"The model has {count(report['elements'], 'element')}: read it with `archie model`, and commit these files.\n"
        "Hooks are yours to add: `archie hook print claude`.",
        NOT_VENDORED if is_stray() else "",
    )


# ==== Demo ============================================================================================================
# Two stand-in agents go through the printed hook commands, and the real commands report on them.

DEMO_FILES = {
    "api/routes.py": "from billing import invoice\n\nTIMEOUT = 30\n",
    "billing/invoice.py": "def total(lines):\n    return sum(lines)\n",
    "db/schema.py": "TABLES = ['orders']\n",
    MODEL_FILE: """{"elements": [{"name": "API", "paths": ["api/"]}, {"name": "Billing", "paths": ["billing/"]}],
        "rules": [{"title": "The API does not touch the database", "severity": "critical", "in": ["API"],
        "forbid_import": ["db"], "suggestion": "Go through Billing."}]}""",
}


class Stage:
    """A throwaway repository and home."""

    def __init__(self, folder: str, witness: int) -> None:
        self.repo, self.witness = os.path.join(folder, "shop"), witness
        self.env = {"PATH": os.environ.get("PATH", os.defpath), "HOME": folder, "GIT_CONFIG_NOSYSTEM": "1"}
        files = {**DEMO_FILES, "../.gitconfig": "[user]\nname = Demo\nemail = demo@example.com\n"}
        for name, text in files.items():
            self.save(name, text)
        self.run("git init -q && git symbolic-ref HEAD refs/heads/main && git add -A && git commit -qm Start")
        self.hooks = hook_settings("claude", server=False)["hooks"]

    def save(self, name: str, text: str) -> None:
        os.makedirs(os.path.dirname(os.path.join(self.repo, name)), exist_ok=True)
        with open(os.path.join(self.repo, name), "w") as file:
            file.write(text)

    def run(self, command: str, feed: str = "", session: str = "") -> str:
        import subprocess

        env = {**self.env, "CLAUDE_CODE_SESSION_ID": session}
        options: Json = {"cwd": self.repo, "env": env, "pass_fds": [self.witness], "encoding": "utf-8"}
        done = subprocess.run(command, shell=True, input=feed, capture_output=True, **options)
        if done.returncode > 1:
            raise ArchieError(f"the demo could not go on: {one_line(done.stderr)}")
        return str(done.stdout)

    def show(self, command: str, session: str = "") -> None:
        print(paint(f"$ archie {command}", "heading"))
        print(self.run(f"{launcher()} {command}", session=session))

    def fire(self, session: str, event: str, **fields: object) -> bool:
        """Run an event's hooks and show what they tell the agent. False if they deny the call."""
        payload = json.dumps({"session_id": session, "cwd": self.repo, "hook_event_name": event, **fields})
        said: Json = {}
        for group in self.hooks[event]:
            if re.fullmatch(group.get("matcher", ".*"), str(fields.get("tool_name", ""))):
                said = json.loads(self.run(group["hooks"][0]["command"], payload) or "{}").get("hookSpecificOutput", {})
        if text := said.get("permissionDecisionReason") or said.get("additionalContext"):
            print(paint(f"{session[:8]} is told:", "heading"), text, "", sep="\n")
        return "permissionDecision" not in said

    def call(self, session: str, tool: str, act: Callable[[], object], **given: str) -> None:
        call = {"tool_name": tool, "tool_input": given, "tool_use_id": os.urandom(8).hex()}
        if self.fire(session, "PreToolUse", **call):
            began, result = time.monotonic(), act()
            duration = (time.monotonic() - began) * 1000
            self.fire(session, "PostToolUse", **call, tool_response={"stdout": result}, duration_ms=duration)

    def bash(self, session: str, command: str) -> None:
        self.call(session, "Bash", lambda: self.run(command), command=command)

    def write(self, session: str, name: str, text: str) -> None:
        self.call(session, "Write", lambda: self.save(name, text), file_path=name, content=text)


def play_demo(stage: Stage) -> None:
    a, b = "a11ce000-demo", "b0b00000-demo"

    def scene(text: str) -> None:
        print(paint(f"# {text}\n", "faint"))

    scene("Two agents start in one checkout.")
    for session, prompt in ((a, "Add refunds to billing"), (b, "Tune the API timeouts")):
        stage.fire(session, "SessionStart")
        stage.fire(session, "UserPromptSubmit", prompt=prompt)
    stage.show("status")
    scene("One reads three files. Then a person saves one in an editor, and the other agent changes two.")
    stage.bash(a, "cat api/routes.py billing/invoice.py db/schema.py")
    stage.save("db/schema.py", "TABLES = ['orders', 'refunds']\n")
    time.sleep(2 * SLACK)
    stage.bash(b, "echo 'RETRIES = 3' >> api/routes.py && git commit -qm 'Retry' api/routes.py && git rev-parse HEAD")
    stage.write(b, "billing/invoice.py", "def total(lines):\n    return round(sum(lines))\n")
    stage.show(f"drift {a[:8]}")
    stage.show(f"anchors {b[:8]}")
    scene("They declare their work, and learn of a collision before it happens.")
    stage.show("lease start 'Add refunds to billing' --agent refunds --exclusive", a)
    stage.show("lease start 'Round invoice totals' --path billing/invoice.py --agent timeouts --exclusive", b)
    scene("The Guard needs no cooperation. It says what moved, and stops a forbidden import and a reckless command.")
    stage.fire(a, "UserPromptSubmit", prompt="Carry on")
    stage.write(b, "api/routes.py", "from db import schema\n")
    stage.bash(a, "git reset --hard")
    scene("What one agent learns, the next can find in other words.")
    stage.show("memory add 'Partner calls are throttled' 'The bank allows 100 calls a minute.' --kind pitfall", a)
    stage.show("memory recall 'rate limiting'", b)


def demo() -> None:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="archie-demo-") as folder:
        silence, witness = os.pipe()  # every process inherits one end, so the other tells when the last has gone
        try:
            play_demo(Stage(os.path.realpath(folder), witness))
        finally:
            os.close(witness)
            os.read(silence, 1)
    print("That ran in a temporary folder, now removed. For your own agents: archie hook print claude")


# ==== Server ==========================================================================================================
# A warm interpreter that owns no state. Each worker process serves one request at a time, and another is forked
# whenever a request finds all of them busy, so that no request holds up another.

import select
import socketserver

IDLE_EXIT, SPARE_EXIT = 3600, 60  # seconds without a request after which the server, or a spare worker, leaves
MIN_WORKERS, MAX_WORKERS = 2, 32
SOCKET_PATH_LIMIT = 103  # bytes, on macOS


def serve_request(client: _socket.socket) -> None:
    chunks, size = [], 0
    with deadline(1.0):
        while size <= 2 * PAYLOAD_LIMIT and (chunk := client.recv(1 << 20)):
            chunks.append(chunk)
            size += len(chunk)
    request = Request.unpack(b"".join(chunks))
    if request and request.verb == "ping":
        client.sendall(b"+")
    elif request and request.verb == "guard":
        client.sendall(b"+")  # this fails if the caller has given up, so that only one of us uses a notice up
        client.sendall(guard(request) + b"\n")
    elif request:
        try:
            event = take_evidence(*parse_request(request))
            store_events(open_store(patience=HANDOVER / 2), [event])
        except Exception as error:  # unanswered, the hook spools the event, or meets the same fault and logs it
            if isinstance(error, sqlite3.Error) and "locked" not in str(error):
                log("serve", explain(error))
            return
        client.sendall(b"+")
        if wants_snapshot(event):
            take_snapshot(event)
            ingest(open_store(patience=1.0), spool_files())


def running_server() -> tuple[int, str] | None:
    """The process id and version of the server that holds the lock."""
    with contextlib.suppress(FileNotFoundError), open(home("serve.lock")) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            pid, _, version = lock.read().partition(" ")
            return (int(pid), version) if version else None
    return None


def server_answers() -> bool:
    return hand_over(Request("ping", "-", time.time(), {}, b""), patience=0.5) is not None


def wait_until(condition: Callable[[], object], seconds: float = 5.0) -> bool:
    give_up = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > give_up:
            return False
        time.sleep(0.01)
    return True


def stop_server() -> bool:
    if not (server := running_server()):
        return False
    with contextlib.suppress(ProcessLookupError):
        os.kill(server[0], signal.SIGTERM)
    if not wait_until(lambda: running_server() != server):
        raise ArchieError(f"the server, process {server[0]}, did not stop; end it with kill -9")
    return True


def clear_the_way() -> None:
    """Stop an older server, and refuse where this one could not run."""
    make_home()
    if len(os.fsencode(home("archie.sock"))) > SOCKET_PATH_LIMIT:
        raise ArchieError(f"{home()} is too long a path for a socket; shorten ARCHIE_HOME. Hooks spool meanwhile")
    if server := running_server():
        theirs, ours = ([int(part) for part in re.findall(r"\d+", version)] for version in (server[1], VERSION))
        if theirs > ours:
            raise ArchieError(f"a newer Archie ({server[1]}) is serving; update {SCRIPT}. Its hooks spool meanwhile")
        if theirs < ours:
            stop_server()


class Server(socketserver.UnixStreamServer):
    """The first process only keeps enough workers. They inherit its socket, but not the lock that makes it the one."""

    request_queue_size = 128

    def __init__(self, lock: int) -> None:
        self.path, self.lock, self.used = home("archie.sock"), lock, time.monotonic()
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.path)
        super().__init__(self.path, socketserver.BaseRequestHandler)
        self.socket.setblocking(False)  # every idle worker wakes for a request, and one gets it
        self.inode, self.workers = os.stat(self.path).st_ino, list[int]()

    def is_reachable(self) -> bool:
        return os.path.exists(self.path) and os.stat(self.path).st_ino == self.inode

    def is_called(self, seconds: float) -> bool:
        if called := bool(select.select([self], [], [], seconds)[0]):
            self.used = time.monotonic()
        return called

    def finish_request(self, request: Any, client_address: object) -> None:
        request.setblocking(True)  # on macOS it inherits the listener's mode
        try:
            serve_request(request)
        except (ConnectionError, OverdueError):
            pass  # the hook gave up, and has spooled the event
        except Exception as error:
            log("serve", error)

    def add_worker(self) -> None:
        parent, patience = os.getpid(), SPARE_EXIT if len(self.workers) >= MIN_WORKERS else math.inf
        if pid := os.fork():
            self.workers.append(pid)
            return
        try:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            os.close(self.lock)
            with contextlib.suppress(*FAILURES):
                open_store(patience=HANDOVER)
            while os.getppid() == parent and time.monotonic() < self.used + patience:
                if self.is_called(1.0):
                    self.handle_request()
        finally:
            os._exit(0)

    def supervise(self) -> None:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        while self.is_reachable() and time.monotonic() < self.used + IDLE_EXIT:
            self.workers = [pid for pid in self.workers if not os.waitpid(pid, os.WNOHANG)[0]]
            if len(self.workers) < MIN_WORKERS:
                self.add_worker()
            elif self.is_called(1.0):
                time.sleep(0.005)  # an idle worker has taken the request by then
                if self.is_called(0) and len(self.workers) < MAX_WORKERS:
                    self.add_worker()

    def retire(self) -> None:
        if self.is_reachable():
            os.unlink(self.path)
        for pid in self.workers:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
                os.waitpid(pid, 0)


def serve(announce: Callable[[], object]) -> bool:
    """Serve until stopped or idle. False if another server has the job."""

    def locked() -> bool:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False

    clear_the_way()
    lock = open_private(home("serve.lock"))
    if not wait_until(locked, 0.1):  # someone who only asks who serves holds it for a moment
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
        raise ArchieError("the server did not start; run `archie serve` to see why. Hooks spool meanwhile")


# ==== Doctor ==========================================================================================================
# Is everything wired, and what has been swallowed? Each check yields its level, what it found, and the remedy.

if TYPE_CHECKING:
    Checkup = Iterator[tuple[str, str, str]]


def wired_commands(path: str) -> list[str]:
    text = code_of(written := read_text(path), "go")  # Gemini CLI allows comments
    text = "".join(" " if kept == " " else char for kept, char in zip(text, written))
    hooks = field(parse_json(text.strip() or "{}", tilde(path)), "hooks", dict)
    groups = (group for event in hooks for group in field(hooks, event, list))
    entries = (entry for group in groups for entry in field(group, "hooks", list))
    commands = (" ".join([field(entry, "command", str), *map(str, field(entry, "args", list))]) for entry in entries)
    return [command for command in commands if re.search(r"(?i)archie.* (?:hook|guard)\b", command)]


def missing_parts(command: str, name: str, checkout: Checkout) -> list[str]:
    """The interpreter and script that a hook command names, where they do not exist."""
    import shlex
    import shutil

    for spelling in (HARNESSES[name].project_folder, "$CLAUDE_PROJECT_DIR", "$GEMINI_PROJECT_DIR"):
        command = command.replace(spelling, checkout.root)
    try:
        words = [os.path.expanduser(os.path.expandvars(word)) for word in shlex.split(command)]
    except ValueError:
        return ["a well-quoted command"]
    programs = unwrap(words[2:] if words[0] == "umask" else words)[:1]
    scripts = [word for word in words if word.endswith(".py")]
    return [p for p in programs if not shutil.which(p)] + [s for s in scripts if not os.path.isfile(checkout.path(s))]


def check_harnesses(checkout: Checkout) -> Checkup:
    wired = False
    for name, harness in HARNESSES.items():
        remedy = f"merge in what `archie hook print {name}` prints"
        folders = unique([checkout.root, os.path.expanduser("~")])
        paths = [os.path.join(folder, file) for folder in folders for file in harness.settings]
        try:
            found = {path: commands for path in paths if (commands := wired_commands(path))}
        except ArchieError as error:
            yield "FAIL", f"{harness.title}: {error}", "mend that file"
            continue
        for path, commands in found.items():
            missing = unique(part for command in commands for part in missing_parts(command, name, checkout))
            named = {each for command in commands for each in re.findall(r" (?:hook|guard)\b ?([a-z]*)", command)}
            if {each or "claude" for each in named} != {name}:
                yield "FAIL", f"{harness.title}: {tilde(path)} has the settings of another harness", remedy
            elif missing:
                yield "FAIL", f"{harness.title}: {tilde(path)} needs {some(missing)}, which is not there", remedy
            else:
                yield "ok", f"{harness.title} is wired in {tilde(path)}", ""
        if not found:
            yield "note", f"{harness.title} is not wired", f"if you use it, {remedy}"
        wired |= bool(found)
    if not wired:
        yield "FAIL", "no harness is wired, so nothing is recorded", "start with `archie hook print claude`"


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
    if (result := db.value("PRAGMA quick_check(1)")) != "ok":
        raise sqlite3.DatabaseError(f"malformed: {result}")
    yield "ok", "the database is sound", ""
    latest = {s.harness: s.last for s in db.records(Session, "SELECT body FROM sessions ORDER BY last")}
    if latest:
        yield "ok", "events arrive: " + ", ".join(f"{name} {ago(iso(at))}" for name, at in latest.items()), ""
    else:
        yield "note", "no event has arrived yet", "start a new agent session; in Codex, trust the hooks in /hooks first"
    Memories(db, "").index()


def check_server(checkout: Checkout) -> Checkup:
    server = running_server()
    if server_answers():
        yield "ok", "the server answers", ""
    elif server:
        remedy = "use one version of archie.py" if server[1] != VERSION else "run `archie serve --stop`"
        yield "FAIL", f"the server (version {server[1]}, process {server[0]}) does not answer", remedy
    else:
        clear_the_way()
        yield "note", "no server is running, so hooks spool", "the next session starts it, or `archie serve --detach`"


def check_model(checkout: Checkout) -> Checkup:
    model = load_model(checkout)
    sizes = f"{count(len(model.elements), 'element')}, {count(len(model.rules), 'rule')}"
    yield "ok", f"the model is sound ({model.source}: {sizes})", ""
    for skipped in load_owners(checkout)[1][:5]:
        yield "note", skipped, "mend that line"


def check_log(checkout: Checkout) -> Checkup:
    recent = [line for line in read_text(home("archie.log")).splitlines() if line >= iso(time.time() - 86400)]
    causes = Counter(one_line(line.partition(" ")[2]) for line in recent)
    for cause, times in causes.most_common(5):
        yield "note", f"swallowed {count(times, 'time')} in the last day: {cause}", f"see {tilde(home('archie.log'))}"
    if not causes:
        yield "ok", "no error was swallowed in the last day", ""


def doctor(checkout: Checkout) -> Json:
    results: list[tuple[str, str, str]] = []
    for checkup in (check_harnesses, check_home, check_database, check_server, check_model, check_log):
        try:
            for result in checkup(checkout):
                results.append(result)
        except FAILURES as error:
            cause, _, remedy = explain(error).partition("; ")
            results.append(("FAIL", cause, remedy or "mend that, and run `archie doctor` again"))
    checks = [
        {"level": level, "found": one_line(found, 500), "remedy": remedy} for level, found, remedy in unique(results)
    ]
    return {"ok": all(check["level"] != "FAIL" for check in checks), "checks": checks}


def word_doctor(report: Json) -> str:
    rows = []
    for each in report["checks"]:
        rows.append([paint(each["level"], each["level"]), each["found"]])
        rows += [["", paint(f"-> {one_line(each['remedy'], 500)}", "faint")]] if each["remedy"] else []
    return table(rows)


# ==== MCP =============================================================================================================
# The same operations over stdio, as tools that answer in Markdown.

MCP_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
MESSAGE_LIMIT = 4 << 20
JSON_TYPES: dict[str, type] = {"string": str, "boolean": bool, "array": list, "object": dict}


class Tool(Record):
    summary = ""
    arguments: Mapping[str, str] = {}  # name, with ? if optional: "type: description"
    run: Callable[[Desk, Json], str]
    writes = False

    def schema(self) -> Json:
        properties: Json = {}
        for name, text in {**self.arguments, "projectId?": "string: Ignored"}.items():
            kind, _, about = text.partition(": ")
            shape = {"type": "array", "items": {"type": kind[:-2]}} if kind.endswith("[]") else {"type": kind}
            properties[name.rstrip("?")] = {**shape, **({"description": about} if about else {})}
        required = [name for name in self.arguments if not name.endswith("?")]
        return {"type": "object", "properties": properties, "required": required}

    def checked(self, given: object) -> Json:
        if not isinstance(given, dict):
            raise ArchieError("the arguments must be an object")
        schema = self.schema()
        arguments = {name: value for name, value in given.items() if value is not None and name != "projectId"}
        for name, value in arguments.items():
            if not (shape := schema["properties"].get(name)):
                raise ArchieError(f"unknown argument {quote(name)}; {suggestion(name, schema['properties'])}")
            item = shape.get("items", {}).get("type")
            if not isinstance(value, JSON_TYPES[shape["type"]]) or (
                item and not all(isinstance(each, JSON_TYPES[item]) for each in arguments[name])
            ):
                raise ArchieError(f"{name} must be {f'an array of {item}s' if item else 'a ' + shape['type']}")
        if missing := [name for name in schema["required"] if name not in arguments]:
            raise ArchieError(f"missing argument: {', '.join(missing)}")
        return arguments


def tool_session(desk: Desk, given: Json) -> Session:
    """A harness session, which an agent may also name by its work session."""
    wanted = given.get("sessionId", "")
    wanted = desk.find(wanted).link if wanted.startswith("w-") else wanted
    return find_session(
        desk.db, desk.checkout, wanted or (desk.caller if session_by_id(desk.db, desk.caller) else None)
    )


def tool_status(desk: Desk, given: Json) -> str:
    if not given.get("sessionId"):
        return word_status(status(desk.db))
    return word_status({"sessions": [status_row(desk.db, tool_session(desk, given))]})


def tool_architecture(desk: Desk, given: Json) -> str:
    model = load_model(desk.checkout)
    if targets := targets_in(model, given.get("task", "")[:TASK_LIMIT]):
        context = context_of(desk, model, targets, given["task"])
        return fitted(lambda most: word_context(context, most))
    whole = word_model(describe_model(desk.checkout))
    cut = "\n\nThere is more. Give a task to see the part that concerns it."
    return whole if len(whole) < 4 * BRIEFING_LIMIT else whole[: 4 * BRIEFING_LIMIT].rpartition("\n")[0] + cut


def tool_start(desk: Desk, given: Json) -> str:
    targets = given.get("elements", ()), given.get("paths", ())
    exclusive, agent = given.get("exclusive", False), given.get("agentName", "")
    return word_briefing(gate(desk, given["task"], *targets, exclusive, lease=True, agent=agent))


def tool_finish(desk: Desk, given: Json) -> str:
    proposals = given.get("modelChanges") or ([] if given.get("createChangeRequest") else None)
    notes = given.get("decisions", ()), given.get("followUps", ())
    return word_finish(
        finish(desk, given["sessionId"], given["summary"], *notes, proposals, given.get("usedMemories", ()))
    )


def tool_check(desk: Desk, given: Json) -> str:
    report = check(desk.checkout, given.get("paths", ()))
    if report["errors"]:
        raise ArchieError("; ".join(report["errors"]))
    return word_check(report, most=50)


def tool_remember(desk: Desk, given: Json) -> str:
    details = given.get("kind", "note"), given.get("element"), given.get("supersedes")
    return word_remembered(remember(desk, given["title"], given["content"], *details))


def tool_recall(desk: Desk, given: Json) -> str:
    report = desk.memories.recall(given["query"])
    if wanted := one_line(given.get("sessionId", "")):  # a work session, or the harness session that opened one
        work = desk.latest_of(wanted) or desk.find(wanted)
        desk.memories.serve(work.id, report["memories"])
    return word_memories(report)


HARNESS_SESSION = {"sessionId?": "string: An agent's session id or its start. Default: yours"}
WORK_SESSION = {"sessionId": "string: The id that start_work_session gave, w-..."}
TOOLS = {
    "agent_status": Tool(
        summary="What the coding agents on this machine are doing now.",
        arguments={"sessionId?": "string: Only this session"},
        run=tool_status,
    ),
    "session_drift": Tool(
        summary="Which files have changed since you read them, and who changed them.",
        arguments=HARNESS_SESSION,
        run=lambda desk, given: word_drift(drift(desk.db, tool_session(desk, given))),
    ),
    "session_anchors": Tool(
        summary="The commits, pull requests, run ids and hashes in a session's tool results.",
        arguments=HARNESS_SESSION,
        run=lambda desk, given: word_anchors(anchors(desk.db, tool_session(desk, given).id)),
    ),
    "get_architecture": Tool(
        summary="The project's elements, rules and decisions: all of them, or those that concern a task.",
        arguments={"task?": "string"},
        run=tool_architecture,
    ),
    "plan_work": Tool(
        summary="Plan non-trivial work: the elements to change in dependency order, what binds each, who is nearby.",
        arguments={"task": "string"},
        run=lambda desk, given: word_plan(plan(desk, given["task"])),
    ),
    "impact_of": Tool(
        summary="What depends on an element or path, who owns it, and who is working there.",
        arguments={"element": "string: An element's name, or a path"},
        run=lambda desk, given: word_impact(impact(desk, given["element"])),
    ),
    "start_work_session": Tool(
        summary="Call before your first edit. Leases the targets and returns a briefing with a verdict. "
        "On warn, address every reason. On deny, tell the user and do not work around it.",
        arguments={
            "task": "string: What you are about to do, in a sentence",
            "agentName?": "string: How other agents should refer to you",
            "elements?": "string[]: Elements to lease. Default: matched from the task",
            "paths?": "string[]: Files, folders or globs to lease, from the repository's root",
            "exclusive?": "boolean: Be denied if anyone else holds a conflicting lease",
        },
        run=tool_start,
        writes=True,
    ),
    "heartbeat_work_session": Tool(
        summary="Keep your leases for another 30 minutes.",
        arguments=WORK_SESSION,
        run=lambda desk, given: word_state(heartbeat(desk, given["sessionId"])),
        writes=True,
    ),
    "list_work_sessions": Tool(
        summary="Who has declared which work in this project.",
        arguments={"activeOnly?": "boolean: Default: true"},
        run=lambda desk, given: word_work(list_work(desk, not given.get("activeOnly", True))),
    ),
    "finish_work_session": Tool(
        summary="Release your leases, and leave an honest account for whoever works here next.",
        arguments={
            **WORK_SESSION,
            "summary": "string: What was done, and what was not",
            "decisions?": "string[]",
            "followUps?": "string[]",
            "usedMemories?": "string[]: Titles or ids of the memories that helped",
            "createChangeRequest?": "boolean: Propose the model edits that the code now implies, for a person to merge",
            "modelChanges?": "object[]: Elements to add or change: {name, kind?, parent?, description?, paths?, "
            "uses?, owners?, tags?}, or {name, remove: true}. Opens a change request",
        },
        run=tool_finish,
        writes=True,
    ),
    "check_conformance": Tool(
        summary="Apply the project's rules to files. Use it after writing through the shell.",
        arguments={"paths?": "string[]: Files, folders or globs. Default: every file"},
        run=tool_check,
    ),
    "remember": Tool(
        summary="Store one lesson that the code cannot show, for later agents. Restating a known fact confirms it.",
        arguments={
            "title": "string",
            "content": "string: May link to [[Another title]], [[Element]] or [[ADR-3]]",
            "element?": "string: The element whose briefings should carry it",
            "kind?": "string: note (default), convention or pitfall",
            "supersedes?": "string: The title or id of a memory that is now wrong",
        },
        run=tool_remember,
        writes=True,
    ),
    "recall": Tool(
        summary="Search what earlier agents learned in this project. Use it in unfamiliar code.",
        arguments={"query": "string", "sessionId?": "string: Your work session"},
        run=tool_recall,
    ),
    "confirm_memory": Tool(
        summary="Say that a memory still holds, which keeps it fresh.",
        arguments={"memory": "string: Its title or id"},
        run=lambda desk, given: word_touched(desk.memories.confirm(given["memory"])),
        writes=True,
    ),
}


class ProtocolError(Exception):
    """A JSON-RPC error: its code and message."""


def call_tool(params: Json) -> Json:
    name, meta = field(params, "name", str), field(params, "_meta", dict)
    if name not in TOOLS:
        raise ProtocolError(-32602, f"Unknown tool {quote(name)}; {suggestion(name, TOOLS)}")
    try:
        arguments, db = TOOLS[name].checked(params.get("arguments") or {}), current_store()
        caller = one_line(field(meta, "sessionId", str)) or calling_session(db)
        checkout = checkout_of(os.path.realpath(os.environ.get("CLAUDE_PROJECT_DIR") or os.getcwd()))
        # This process stays where it was started, while its agent may have moved on to a worktree.
        if (session := session_by_id(db, caller)) and checkout_of(session.root).project() == checkout.project():
            checkout = checkout_of(session.root)
        text, failed = TOOLS[name].run(Desk(db, checkout, caller), arguments), False
    except FAILURES as error:
        text, failed = one_line(explain(error), 1000), True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def mcp_result(method: str, params: Json) -> Json:
    if method == "initialize":
        asked = params.get("protocolVersion")
        return {
            "protocolVersion": asked if asked in MCP_VERSIONS else MCP_VERSIONS[0],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "archie", "version": VERSION},
            "instructions": "Other agents may share this checkout. Call start_work_session before your first edit.",
        }
    if method == "tools/list":
        hints = {"destructiveHint": False, "openWorldHint": False}
        return {
            "tools": [
                {"name": name, "description": tool.summary, "inputSchema": tool.schema()}
                | {"annotations": {"readOnlyHint": not tool.writes, **hints}}
                for name, tool in TOOLS.items()
            ]
        }
    if method == "tools/call":
        return call_tool(params)
    if method == "ping":
        return {}
    raise ProtocolError(-32601, f"Method not found: {one_line(method)}")


def rpc_error(ident: object, code: int, message: str) -> Json:
    return {"jsonrpc": "2.0", "id": ident, "error": {"code": code, "message": message}}


def rpc_reply(message: object) -> Json | None:
    """The reply to one message; None to a notification or a response."""
    if not isinstance(message, dict):
        return rpc_error(None, -32600, "A message must be an object")
    is_notification = "method" in message and "id" not in message
    if is_notification or message.keys() & {"result", "error"}:
        return None
    ident = message["id"] if type(message.get("id")) in (str, int) else None
    if ident is None or not field(message, "method", str):
        return rpc_error(ident, -32600, "A request needs an id and a method")
    try:
        return {"jsonrpc": "2.0", "id": ident, "result": mcp_result(message["method"], field(message, "params", dict))}
    except ProtocolError as error:
        return rpc_error(ident, *error.args)
    except Exception as error:
        log("mcp", error)
        return rpc_error(ident, -32603, f"Internal error; see {home('archie.log')}")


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


def serve_mcp() -> None:
    while line := sys.stdin.buffer.readline(MESSAGE_LIMIT + 1):
        rest = line
        while rest and not rest.endswith(b"\n"):
            rest = sys.stdin.buffer.readline(MESSAGE_LIMIT)
        if line.strip() and (reply := mcp_reply(line)):
            print(json.dumps(reply, separators=(",", ":")), flush=True)


# ==== Console =========================================================================================================
# One read-only page on loopback. It asks for its data every second, and puts it on the page as text nodes only.

PAGE_STYLE = """
:root { color-scheme: light dark; --page: #f5f6f8; --card: #fff; --ink: #1b2029; --faint: #5f6978; --line: #d5dae2;
  --blue: #2360c4; --tint: #e9f0fc; --green: #17773d; --amber: #9a5b00; --glow: #fff1d2; --red: #bf2a2a }
@media (prefers-color-scheme: dark) { :root { --page: #11141a; --card: #1a1f27; --ink: #e5e9ef; --faint: #98a2b1;
  --line: #343c49; --blue: #7cacf8; --tint: #1c2a41; --green: #5ccb83; --amber: #f0b552; --glow: #3b2f14;
  --red: #ff8b85 } }
* { box-sizing: border-box }
body { margin: 0; background: var(--page); color: var(--ink); font: 14px/1.45 system-ui, sans-serif }
header { display: flex; gap: 14px; align-items: baseline; padding: 12px 20px; background: var(--card);
  border-bottom: 1px solid var(--line) }
h1 { margin: 0; font-size: 17px } #link { margin-left: auto }
h2 { margin: 16px 0 8px; font-size: 12px; letter-spacing: .06em; text-transform: uppercase; color: var(--faint) }
main { display: flex; height: calc(100vh - 50px) } #fleet, #details { flex: 0 0 370px } #middle { flex: 1 }
#details:empty { display: none } .head { white-space: nowrap }
main > div { overflow: auto; padding: 0 20px 20px } main > div + div { padding-left: 0 }
@media (max-width: 900px) { main { display: block; height: auto } main > div + div { padding-left: 20px } }
.card { margin-bottom: 8px; padding: 9px 12px; background: var(--card); border: 1px solid var(--line);
  border-radius: 8px; overflow-wrap: anywhere }
.card.alert { border-left: 4px solid var(--red) } .row { display: flex; gap: 7px; align-items: baseline }
.row > :last-child { margin-left: auto; white-space: nowrap } .faint { color: var(--faint); font-size: 12.5px }
.working, .live { color: var(--green) } .waiting, .warn { color: var(--amber) } .deny, .lost { color: var(--red) }
.idle { color: var(--faint) } .lease { margin-top: 5px; padding-top: 5px; border-top: 1px dashed var(--line) }
.chip { margin-right: 4px; padding: 0 6px; border-radius: 4px; background: var(--glow); font-size: 12.5px }
#details .card h2 { margin: 12px 0 2px } #details .card div + div { margin-top: 5px }
svg { overflow: visible; display: block; max-width: 100%; margin: auto } svg g { cursor: pointer; outline: none }
rect { fill: var(--tint); stroke: var(--blue) } .holder > rect { fill: var(--card); stroke: var(--faint);
  stroke-dasharray: 5 4 } .person > rect { fill: var(--page); stroke: var(--faint) }
.leased > rect { fill: var(--glow); stroke: var(--amber); stroke-width: 2 } circle { fill: var(--amber) }
.chosen > rect, g:focus-visible > rect { stroke: var(--ink); stroke-width: 3; stroke-dasharray: none }
text { fill: var(--ink); font-size: 13px; font-weight: 600 } text + text { fill: var(--faint); font: 11px system-ui }
.leased text + text { fill: var(--amber) } marker path { fill: var(--faint) }
.uses { fill: none; stroke: var(--faint); opacity: .55; marker-end: url(#tip); pointer-events: none }
.uses.near { stroke: var(--blue); stroke-width: 2; opacity: 1 } .uses.far { opacity: .25 }
"""
PAGE_SCRIPT = """
const $ = id => document.getElementById(id), W = 156, H = 50, GAP = 16, RISE = 44, PAD = 14, TITLE = 48;
let state, chosen = "", drawn = {};
function make(tag, attributes, ...children) {
  const svg = /^(svg|g|rect|text|path|circle|marker|title)$/.test(tag);
  const node = svg ? document.createElementNS($("diagram").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(typeof attributes == "string" ? {class: attributes} : attributes))
    name.startsWith("on") ? node[name] = value : node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const div = (...args) => make("div", ...args), span = (...args) => make("span", ...args);
const cut = (text, most) => text.length > most ? text.slice(0, most - 1) + "…" : text;
const section = (title, items) => items.length ? [make("h2", "", title), ...items] : [];
function show(id, data, build) {  // leaves alone what has not changed, so that selections and focus survive
  const key = JSON.stringify(data);
  if (drawn[id] != key) $(id).replaceChildren(...build());
  drawn[id] = key;
}
const lease = work => div("lease", div("", make("b", "", work.agent), " ", work.task),
  div("row", span("", work.leased.map(name => span("chip", name)), work.exclusive && span("faint", "exclusive "),
    work.gate != "allow" && make("b", work.gate, work.gate)), span("faint", "heartbeat " + work.beat)));
const agent = a => div(a.in_conflict ? "card alert" : "card",
  div("row head", make("b", "", a.short), span("faint", a.harness), span(a.state, "● " + a.state),
    span("faint", a.seen)), div("", a.prompt),
  div("faint", [a.place != state.project && a.place, a.branch, a.pane && "pane " + a.pane,
    a.tool && [a.tool, ...a.programs].join(" ")].filter(Boolean).join(" · ")),
  a.drift.length && div("warn", `Moved under it: ${cut(a.drift.join(", "), 90)}`), a.work.map(lease));

// Boxes go in rows, with users above what they use. Sizes are worked out from the inside, places from the outside.
function arrange(boxes, edges, width) {
  const depth = new Map(), inside = (end, box) => end.lineage.includes(box.name);
  const users = box => boxes.filter(b => b != box && edges.some(([from, to]) => inside(from, b) && inside(to, box)));
  const level = box => depth.get(box) ?? (depth.set(box, 0), depth.set(box, Math.max(0, ...users(box).map(
    user => level(user) + 1))).get(box));
  const linked = new Set(boxes.flatMap(box => users(box).flatMap(user => [box, user])));
  boxes.forEach(box => linked.has(box) ? level(box) : depth.set(box, boxes.length));  // the unconnected go last
  const layered = boxes.length < 16, rows = [];
  for (const box of [...boxes].sort((a, b) => level(a) - level(b))) {
    const most = Math.ceil(Math.sqrt(box.size * 1.6)) * (W + GAP) + 2 * PAD;
    const inner = box.children.length && arrange(box.children, edges, Math.min(width, most) - 2 * PAD);
    Object.assign(box, inner ? {w: inner.w + 2 * PAD, h: inner.h + TITLE + PAD} : {w: W, h: H});
    let row = rows.at(-1);
    if (!row || row.w + GAP + box.w > width || layered && row.level != level(box))
      rows.push(row = {boxes: [], w: -GAP, h: 0, level: level(box)});
    Object.assign(row, {boxes: [...row.boxes, box], w: row.w + GAP + box.w, h: Math.max(row.h, box.h)});
  }
  const w = Math.max(W, ...rows.map(row => row.w));
  let h = 0;
  rows.forEach((row, index) => {
    h += !index ? 0 : layered && row.level != rows[index - 1].level ? RISE : GAP;
    let x = (w - row.w) / 2;
    for (const box of row.boxes) x += Object.assign(box, {x, y: h}).w + GAP;
    h += row.h;
  });
  return {w, h};
}
function draw(box, left, top) {
  const x = box.x += left, y = box.y += top, holders = state.marks[box.name], fits = box.w / 8.2 - 2;
  const kinds = [box.kind, box.children.length && "holder", holders && "leased", box.name == chosen && "chosen"];
  const choose = event => { event.stopPropagation(); chosen = chosen == box.name ? "" : box.name; poll(); };
  const about = holders ? holders.join(", ") : `[${[box.kind, box.technology].filter(Boolean).join(": ")}]`;
  return [make("g", {class: kinds.filter(Boolean).join(" "), tabindex: 0, role: "button", "aria-label": box.name,
      onclick: choose, onkeydown: event => event.key == "Enter" && choose(event)},
    make("title", {}, [box.name, box.description].filter(Boolean).join(": ")),
    make("rect", {x, y, width: box.w, height: box.h, rx: box.kind == "person" ? 24 : 7}),
    make("text", {x: x + 13, y: y + 21}, cut(box.name.replace(box.parent + "/", ""), fits)),
    make("text", {x: x + 13, y: y + 37}, cut(about, fits + 6)),
    holders && make("circle", {cx: x + box.w - 2, cy: y + 2, r: 6})),
    ...box.children.flatMap(child => draw(child, x + PAD, y + TITLE))];
}
function arrow(a, b, emphasis) {
  const down = b.y >= a.y + a.h, level = !down && a.y < b.y + b.h, side = down ? 1 : -1;
  const toward = (p, q) => p.x + p.w / 2 + Math.max(-.3, Math.min(.3, (q.x + q.w / 2 - p.x - p.w / 2) / 900)) * p.w;
  const x1 = toward(a, b), x2 = toward(b, a), y1 = down ? a.y + a.h : a.y, y2 = down || level ? b.y : b.y + b.h;
  const bend = level ? 22 : Math.min(60, Math.abs(y2 - y1) / 2);
  // An arrow that skips a row bows out, downward ones to the right, so that no two lie on one line.
  const bow = level ? 0 : side * Math.min(Math.max(Math.abs(y2 - y1) - RISE - TITLE, 0) * .7, 420);
  const lane = level ? 0 : down ? bow / 9 : bow / 9 - 14, pull = y2 + (down || level ? -bend : bend);
  const d = `M${x1 + lane} ${y1}C${x1 + lane + bow} ${y1 + side * bend} ${x2 + lane + bow} ${pull} ${x2 + lane} ${y2}`;
  return make("path", {class: "uses " + emphasis, d});
}
function diagram(width) {
  const boxes = new Map(state.elements.map(e => [e.name, {...e, children: [], size: 0}])), roots = [];
  for (const box of boxes.values()) {
    (boxes.get(box.parent)?.children ?? roots).push(box);
    box.lineage.forEach(name => boxes.get(name).size++);
  }
  const edges = [...boxes.values()].flatMap(box => box.uses.map(name => [box, boxes.get(name)]));
  const room = Math.max(width - 48, 400) * (boxes.size > 40 ? 1.3 : 1);  // a large model is drawn smaller
  const {w, h} = arrange(roots, edges, room), shapes = roots.flatMap(box => draw(box, 12, 22));
  // Past a few dozen arrows, only those between outermost boxes are drawn, and those of the selection.
  const near = edges.filter(edge => edge.some(end => end.lineage.includes(chosen)));
  const lift = (a, b) => boxes.get(a.lineage.filter(name => !b.lineage.includes(name)).at(-1)) ?? a;
  const lifted = edges.map(([a, b]) => [lift(a, b), lift(b, a)]).filter(([a]) => a.kind != "component");
  const rest = new Map((edges.length > 30 ? lifted : edges).map(edge => [edge.map(end => end.name).join(), edge]));
  for (const [name, value] of Object.entries({viewBox: `0 0 ${w + 24} ${h + 34}`, width: w + 24}))
    $("diagram").setAttribute(name, value);
  const tip = {id: "tip", viewBox: "0 0 8 8", refX: 8, refY: 4, markerWidth: 9, markerHeight: 9, orient: "auto"};
  return [make("marker", {...tip, markerUnits: "userSpaceOnUse"}, make("path", {d: "M0 0L8 4L0 8z"})),
    ...shapes.filter(g => g.matches(".holder")), ...[...rest.values()].map(edge => arrow(...edge, chosen && "far")),
    ...shapes.filter(g => !g.matches(".holder")), ...near.map(edge => arrow(...edge, "near"))];
}
function render() {
  const {agents, unlinked, conflicts, changes, details} = state;
  $("project").textContent = state.project;
  show("fleet", [agents, unlinked, conflicts, changes], () => [
    ...section("Conflicts", conflicts.map(text => div("card alert", text))),
    ...section(`Agents (${agents.length})`, agents.length ? agents.map(agent) : [div("card faint",
      "No agent is running. Start one, or run “archie doctor” if it does not show up here.")]),
    ...section("Other declared work", unlinked.map(work => div("card", [...lease(work).children]))),
    ...section("Open change requests", changes.map(c => div("card", make("b", "", c.id), " ", cut(c.summary, 200),
      div("faint", `${c.author} · archie changes show ${c.id}`))))]);
  $("hint").textContent = state.error || (state.elements.length ? "Select an element to see what binds it. " +
    "Arrows point to what it uses; amber is being worked on." : "No elements yet. Describe them in .archie.json.");
  show("details", details, () => details ? [make("h2", "", "Selected"),
    div("card", make("b", "", details.name), div("faint", details.about),
    Object.entries(details.lists).flatMap(([title, lines]) => section(title, lines.map(x => div("", x)))))] : []);
  const width = $("model").clientWidth;
  show("diagram", [state.elements, state.marks, chosen, width], () => diagram(width));
}
async function poll() {
  const reply = await fetch(`/state${location.search}&element=${encodeURIComponent(chosen)}`).catch(() => null);
  const problem = reply?.ok ? "" : reply ? await reply.text() : "Disconnected. Is “archie console” still running?";
  Object.assign($("link"), {textContent: problem || "● live", className: problem ? "lost" : "live"});
  if (!problem) render(state = await reply.json());
}
(async () => { for (;;) { await poll().catch(console.error); await new Promise(go => setTimeout(go, 1000)); } })();
"""
PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Archie</title><style nonce="{nonce}">{style}</style>
<header><h1>Archie</h1><span id="project" class="faint"></span><span id="link"></span></header>
<main><div id="fleet"></div><div id="middle"><h2>Model</h2><div class="card" id="model">
<div id="hint" class="faint"></div><svg id="diagram"></svg></div></div><div id="details"></div></main>
<script nonce="{nonce}">{script}</script></html>"""


def element_details(desk: Desk, model: Model, name: str) -> Json:
    element, targets = model.element(name), [model.targets[name]]
    context = context_of(desk, model, targets, "")
    lists = {
        "In there now": work_around(desk, targets),
        "Owners": [", ".join(context["owners"])] * bool(context["owners"]),
        "Decisions": [word_decision(decision) for decision in context["decisions"]],
        "Rules": [word_rule(rule) for rule in context["rules"]],
        "Memories": [word_memory(memory, 400) for memory in context["memories"]],
    }
    about = " · ".join(filter(None, (element.kind, element.description, some(element.paths))))
    return {"name": name, "about": about, "lists": lists}


def model_view(desk: Desk, works: Sequence[Work], selected: str) -> Json:
    try:
        model = load_model(desk.checkout)
    except ArchieError as error:
        return {"elements": [], "marks": {}, "details": None, "error": str(error)}
    marks: dict[str, list[str]] = {}
    for work in works:
        for element in model.elements_in(work.targets):
            marks.setdefault(element.name, []).append(work.agent)
    return {
        "elements": [{**e.data(), "lineage": model.targets[e.name].lineage} for e in model.elements.values()],
        "marks": marks,
        "details": element_details(desk, model, selected) if selected in model.targets else None,
    }


def fleet(desk: Desk, selected: str = "") -> Json:
    """Everything that the console shows."""
    works, conflicts, clashing, agents = desk.active(), [], set(), []
    for first, second in itertools.combinations(works, 2):
        if (not first.link or first.link != second.link) and (found := conflicts_with(second.targets, [first])):
            wanted = some([target.name for target in second.targets])
            conflicts.append(f"{quote(second.agent)} is working on {wanted}, while {word_conflict(found[0])}")
            clashing |= {first.link, second.link}
    declared = [{**work.data(), "beat": ago(iso(work.heartbeat))} for work in works]
    for session in sorted(live_sessions(desk.db), key=lambda session: session.first):
        moved = (drift_row(changes, session.id) for changes in moved_files(desk.db, support_of(desk.db, session.id)))
        extra = {
            "place": tilde(session.root),
            "seen": ago(iso(session.last)),
            "in_conflict": session.id in clashing,
            "work": [work for work in declared if work["linked"] == session.id],
            "drift": [one_line(Checkout(root=session.root).relative(r["path"])) for r in moved if r["by"] != "self"],
        }
        agents.append({**status_row(desk.db, session), **extra})
    return {
        "project": tilde(desk.checkout.root),
        "agents": sorted(agents, key=lambda agent: (not agent["in_conflict"], agent["state"] != "waiting")),
        "unlinked": [work for work in declared if not any(work in agent["work"] for agent in agents)],
        "conflicts": conflicts,
        "changes": [request.data() for request in change_requests(desk) if request.state == "open"],
        **model_view(desk, works, selected),
    }


class Console:
    """What the console answers to whom."""

    def __init__(self, checkout: Checkout) -> None:
        import threading

        self.checkout, self.database = checkout, threading.Lock()  # requests share one connection
        self.token, self.nonce = os.urandom(16).hex(), os.urandom(16).hex()
        own = f"'nonce-{self.nonce}'"
        self.policy = (
            f"default-src 'none'; connect-src 'self'; script-src {own}; style-src {own}; frame-ancestors 'none'"
        )

    def respond(self, host: str, port: int, target: str) -> tuple[int, str, str]:
        from hmac import compare_digest
        from urllib.parse import parse_qsl

        path, _, query = target.partition("?")
        given = dict(parse_qsl(query))
        # Any site can make a name of its own resolve to loopback, but it cannot make the browser send this Host.
        known = host in (f"127.0.0.1:{port}", f"localhost:{port}")
        if not known or not compare_digest(given.get("token", "").encode(), self.token.encode()):
            return 403, "text/plain", "Open the address that `archie console` printed."
        if path == "/":
            return 200, "text/html", PAGE.format(nonce=self.nonce, style=PAGE_STYLE, script=PAGE_SCRIPT)
        if path != "/state":
            return 404, "text/plain", "There is no such page."
        try:
            with self.database:
                state = fleet(Desk(current_store(), self.checkout), given.get("element", ""))
        except FAILURES as error:
            return 503, "text/plain", one_line(explain(error), 500)
        return 200, "application/json", json.dumps(state)


def serve_console(console: Console, port: int) -> None:
    from http.server import BaseHTTPRequestHandler

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            code, kind, text = console.respond(self.headers.get("Host", ""), port, self.path)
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
        daemon_threads = allow_reuse_address = True

    try:
        listener = Listener(("127.0.0.1", port), Handler)
    except (OSError, OverflowError) as error:
        raise ArchieError(f"cannot listen on port {port} ({error}); choose another, or leave --port out") from None
    with listener:
        port = listener.server_address[1]
        print(f"http://127.0.0.1:{port}/?token={console.token}", flush=True)
        print("Open that address in a browser. Ctrl-C stops the console.", file=sys.stderr)
        listener.serve_forever()


# ==== CLI =============================================================================================================
# Each `run_*` prints its answer and returns the exit code: 0 an answer, 1 a refusal, 2 an error.

if TYPE_CHECKING:
    from argparse import ArgumentParser
    from argparse import Namespace as Args

SPELLINGS = {("session", "drift"), ("session", "anchors"), ("agent", "status")}


def here() -> Checkout:
    try:
        return checkout_of(os.getcwd())
    except FileNotFoundError:
        raise ArchieError("the current folder has been deleted; change to another") from None


def answer(args: Args, report: Json, word: Callable[[Json], str], refused: object = False) -> int:
    print(json.dumps(report, indent=2) if args.json else word(report))
    return 1 if refused else 0


def run_hook_print(args: Args) -> int:
    print(json.dumps(hook_settings(args.harness, not args.no_server, not args.no_guard, args.portable), indent=2))
    print(word_directions(args.harness, args.portable), file=sys.stderr)
    return 0


def run_serve(args: Args) -> int:
    listening = f"Listening on {tilde(home('archie.sock'))}."
    if args.stop:
        print("Stopped." if stop_server() else "No server was running.")
    elif args.detach:
        start_server()
        print(listening)
    elif not serve(lambda: print(listening, flush=True)):
        print("A server is already running; `archie serve --stop` stops it.")
    return 0


def run_scan(args: Args) -> int:
    def progress(share: float) -> None:
        if sys.stderr.isatty():
            print(f"\rIngesting {share:4.0%}" if share < 1 else "\r\033[K", end="", file=sys.stderr, flush=True)

    def word(report: Json) -> str:
        return " ".join(
            [f"Ingested {count(report['ingested'], 'event')}."]
            + [f"Skipped {count(report['skipped'], 'damaged line')}."] * bool(report["skipped"])
            + [f"Left {count(report['newer'], 'line')} for a newer Archie."] * bool(report["newer"])
            + [f"Forgot {count(report.get('pruned', 0), 'session')}."] * ("pruned" in report)
            + ["Rebuilt what is derived from events."] * args.rebuild
        )

    if args.prune is not None and not args.prune >= 0:
        raise ArchieError("--prune takes a number of days, 0 or more")
    db = open_store()
    report = dict(ingest(db, spool_files(), progress))
    if args.prune is not None:
        report["pruned"] = prune(db, args.prune)
    if args.rebuild:
        rebuild(db)
    return answer(args, report, word)


def run_status(args: Args) -> int:
    while args.watch:
        report = status(current_store(), args.all)
        clear = "\033[H\033[2J" if sys.stdout.isatty() else ""
        print(json.dumps(report) if args.json else f"{clear}{word_status(report)}\n", flush=True)
        time.sleep(1)
    return answer(args, status(current_store(), args.all), word_status)


def run_drift(args: Args) -> int:
    db = current_store()
    report = drift(db, find_session(db, here(), args.id))
    return answer(args, report, word_drift, args.exit_code and any(row["by"] != "self" for row in report["drift"]))


def run_anchors(args: Args) -> int:
    db = current_store()
    session = None if args.find and not args.id else find_session(db, here(), args.id).id
    return answer(args, anchors(db, session, args.find), word_anchors)


def desk() -> Desk:
    db = current_store()
    return Desk(db, here(), calling_session(db))


def as_meant(path: str) -> str:
    """Paths start at the checkout's root, but one that can only mean the current folder's file does mean that."""
    local = path.startswith(("./", "../")) or os.path.lexists(path)
    return os.path.abspath(path) if local and not os.path.lexists(here().path(path)) else path


def run_gate(args: Args) -> int:
    report = gate(
        desk(), args.task, args.element, [as_meant(path) for path in args.path], args.exclusive, args.lease, args.agent
    )
    return answer(args, report, word_briefing, refused=report["gate"] == "deny")


def run_cancel(args: Args) -> int:
    return answer(args, close_work(desk(), args.id, "cancelled").data(), word_state)


def run_finish(args: Args) -> int:
    report = finish(desk(), args.id, args.summary, args.decision, args.follow_up, [] if args.change_request else None)
    return answer(args, report, word_finish)


def run_check(args: Args) -> int:
    report = check(here(), [os.path.abspath(path) for path in args.paths], args.staged)
    blocked = any(violation["severity"] in blocking(os.environ.get) for violation in report["violations"])
    code = answer(args, report, word_check, refused=blocked)
    if report["errors"]:
        raise ArchieError("; ".join(report["errors"]))
    return code


def run_doctor(args: Args) -> int:
    report = doctor(here())
    return answer(args, report, word_doctor, refused=not report["ok"])


def run_console(args: Args) -> int:
    serve_console(Console(here()), args.port)
    return 0


def run_export(args: Args) -> int:
    text = desk().memories.export()
    if args.file == "-":
        sys.stdout.write(text)
    else:
        with open(args.file, "w", encoding="utf-8") as file:
            file.write(text)
    return 0


def import_memories(args: Args) -> Json:
    with open(0 if args.file == "-" else args.file, encoding="utf-8-sig") as file:
        try:
            text = file.read(IMPORT_LIMIT + 1)
        except UnicodeDecodeError:
            raise ArchieError(f"nothing was imported: {args.file} is not UTF-8; save it as that") from None
    return desk().memories.absorb(parse_export(text, args.file))


def reporting(operation: Callable[[Args], Json], word: Callable[[Json], str]) -> Callable[[Args], int]:
    """A command that has an answer and no verdict."""
    return lambda args: answer(args, operation(args), word)


def running(job: Callable[[], None]) -> Callable[[Args], int]:
    """A command that speaks for itself."""

    def run(args: Args) -> int:
        job()
        return 0

    return run


class Commands:
    """One level of subcommands."""

    def __init__(self, parser: ArgumentParser) -> None:
        self.choices = parser.add_subparsers(metavar="COMMAND", required=True)

    def add(self, name: str, run: Callable[[Args], int] | None, summary: str, reports: bool = True) -> ArgumentParser:
        parser = self.choices.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        parser.set_defaults(run=run)
        if run and reports:
            parser.add_argument("--json", action="store_true", help="print JSON")
        return parser

    def group(self, name: str, summary: str) -> Commands:
        return Commands(self.add(name, None, summary))


def add_switches(parser: Any, **switches: str) -> None:
    for name, summary in switches.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="store_true", help=summary)


def add_lists(parser: ArgumentParser, **lists: str) -> None:
    for name, summary in lists.items():
        parser.add_argument(f"--{name.replace('_', '-')}", action="append", default=[], help=f"{summary}; repeatable")


def add_loop_commands(commands: Commands) -> None:
    session = "a session id or a unique prefix (default: the calling agent's, else this checkout's latest)"
    parser = commands.add("status", run_status, "what each agent is doing now")
    add_switches(parser, all="include ended sessions", watch="redraw every second")
    parser = commands.add("drift", run_drift, "which files moved under a session, and who moved them")
    parser.add_argument("id", nargs="?", metavar="ID", help=session)
    add_switches(parser, exit_code="exit 1 if someone else moved a file that it read")
    parser = commands.add("anchors", run_anchors, "commits, pull requests, run ids and hashes in a session's results")
    parser.add_argument("id", nargs="?", metavar="ID", help=session)
    parser.add_argument("--find", metavar="VALUE", help="search every session for a value, or the start of one")


def add_lease_commands(commands: Commands) -> None:
    check = commands.add("gate", run_gate, "check a task against leases and rules, taking no lease")
    lease = commands.group("lease", "declare work, keep it alive, finish it")
    start = lease.add("start", run_gate, "pass the gate and lease the task's targets")
    check.set_defaults(lease=False, agent="")
    start.set_defaults(lease=True)
    start.add_argument("--agent", default="", metavar="NAME", help="how others should refer to you")
    for parser in (check, start):
        parser.add_argument(
            "task", metavar="TASK", help="what you are about to do; without targets, matched to the model"
        )
        add_lists(parser, path="a file, folder or glob, from the checkout's root", element="an element of the model")
        add_switches(parser, exclusive="be denied if anyone else holds a conflicting lease")
    done = lease.add("finish", run_finish, "release the leases and leave an account")
    done.add_argument("--summary", required=True, help="what was done, and what was not")
    add_lists(done, decision="something that was decided", follow_up="something that is left to do")
    add_switches(done, change_request="propose the model edits that the code now implies")
    beat = lease.add(
        "heartbeat", reporting(lambda a: heartbeat(desk(), a.id), word_state), "keep leases for 30 minutes"
    )
    for parser in (done, beat, lease.add("cancel", run_cancel, "release the leases without an account")):
        parser.add_argument("id", nargs="?", metavar="ID", help="a work session (default: your only one)")
    parser = lease.add("list", reporting(lambda a: list_work(desk(), a.all), word_work), "who has declared what")
    add_switches(parser, all="include expired, finished and cancelled work")


def add_model_commands(commands: Commands) -> None:
    commands.add("model", reporting(lambda a: describe_model(here()), word_model), "the elements, rules and decisions")
    parser = commands.add("plan", reporting(lambda a: plan(desk(), a.task), word_plan), "a task's elements, in order")
    parser.add_argument("task", metavar="TASK")
    run = reporting(lambda a: impact(desk(), as_meant(a.subject)), word_impact)
    commands.add("impact", run, "what depends on this, and who is there").add_argument(
        "subject", metavar="ELEMENT_OR_PATH"
    )
    parser = commands.add("check", run_check, "apply the rules to files, for CI and pre-commit")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="files, folders or globs (default: every file)")
    add_switches(parser, staged="check what is staged, as it is staged")
    changes = commands.group("changes", "review what agents propose for the model")
    run = reporting(lambda a: {"changes": [request.data() for request in change_requests(desk())]}, word_requests)
    changes.add("list", run, "every change request")
    for name, operation, summary in (
        ("show", lambda a: show_request(desk(), a.id), "a request as a diff"),
        ("merge", lambda a: decide_request(desk(), a.id, "merged"), f"write a request into {MODEL_FILE}"),
        ("reject", lambda a: decide_request(desk(), a.id, "rejected"), "close a request unmerged"),
    ):
        changes.add(name, reporting(operation, word_request), summary).add_argument("id", metavar="ID")


def add_memory_commands(commands: Commands) -> None:
    memory = commands.group("memory", "what agents have learned in this project")
    run = reporting(lambda a: remember(desk(), a.title, a.content, a.kind, a.element, a.supersedes), word_remembered)
    parser = memory.add("add", run, "store a lesson, or confirm it if it is known")
    parser.add_argument("title", metavar="TITLE", help=f"up to {TITLE_LIMIT} characters")
    parser.add_argument("content", metavar="CONTENT", help=f"up to {CONTENT_LIMIT} characters; [[Title]] is a link")
    parser.add_argument("--kind", default="note", help="note (the default), convention or pitfall")
    parser.add_argument("--element", help="the element whose briefings carry it")
    parser.add_argument("--supersedes", metavar="TITLE", help="a memory to retire into this one's history")
    run = reporting(lambda a: desk().memories.recall(a.query, a.limit), word_memories)
    parser = memory.add("recall", run, "search by meaning")
    parser.add_argument("query", metavar="QUERY")
    parser.add_argument("--limit", type=int, default=5, metavar="N", help="how many to show (default: 5)")
    for name, run, summary in (
        ("show", reporting(lambda a: desk().memories.show(a.name, here()), word_shown), "one, with links and history"),
        ("confirm", reporting(lambda a: desk().memories.confirm(a.name), word_touched), "say that one still holds"),
        ("forget", reporting(lambda a: desk().memories.forget(a.name), word_touched), "delete one"),
    ):
        memory.add(name, run, summary).add_argument("name", metavar="TITLE_OR_ID")
    run = reporting(lambda a: {"memories": desk().memories.everything(a.all)}, lambda report: word_memories(report, 80))
    add_switches(memory.add("list", run, "every memory"), all="include superseded ones")
    parser = memory.add("export", run_export, "write them as JSON Lines that a team can commit")
    parser.add_argument("file", nargs="?", default="-", metavar="FILE", help="default: standard output")
    run = reporting(import_memories, "{imported} imported, {updated} updated, {unchanged} unchanged.".format_map)
    memory.add("import", run, "merge an export").add_argument("file", metavar="FILE", help="or - for standard input")


def add_setup_commands(commands: Commands) -> None:
    commands.add("demo", running(demo), "watch two stand-in agents in a temporary repository", reports=False)
    run = reporting(lambda a: init(here(), a.workspace), word_init)
    parser = commands.add("init", run, "write the model, the MCP entry and the agents' instructions")
    parser.add_argument("--from", dest="workspace", help="take the model from a Structurizr workspace.json or .dsl")
    commands.add("doctor", run_doctor, "check the wiring, the state and the model")
    parser = commands.add("console", run_console, "show the fleet and the model on a live page", reports=False)
    parser.add_argument("--port", type=int, default=0, help="on 127.0.0.1 (default: any that is free)")
    commands.add("mcp", running(serve_mcp), "serve the MCP tools on stdin and stdout", reports=False)
    hook = commands.group("hook", "record one event from stdin (`hook [HARNESS]`), or print settings (`hook print`)")
    parser = hook.add("print", run_hook_print, "print the settings that wire a harness to Archie")
    parser.add_argument("harness", choices=list(HARNESSES), type=str.lower)
    add_switches(
        parser,
        no_server="never start the server; events go through the spool",
        no_guard="only record: deny nothing and tell the agent nothing",
        portable="name no path of this machine, for a committed settings file",
    )
    commands.add("guard", None, "decide on one pending call from stdin (`guard [HARNESS]`); harnesses run this")
    parser = commands.add("serve", run_serve, "keep a warm interpreter that makes hooks faster", reports=False)
    add_switches(parser.add_mutually_exclusive_group(), detach="start it in the background", stop="stop it")
    parser = commands.add("scan", run_scan, "move spooled events into the database")
    add_switches(parser, rebuild="redo everything that is derived from events")
    parser.add_argument("--prune", type=float, metavar="DAYS", help="forget sessions that have been silent this long")


def build_parser() -> ArgumentParser:
    import argparse

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> Any:
            raise ArchieError(f"{message}; see `{self.prog} --help`")

    parser = Parser(prog="archie", description="Keeps coding agents on one machine from tripping over each other.")
    parser.add_argument("--version", action="version", version=f"archie {VERSION}")
    commands = Commands(parser)
    for add in (add_loop_commands, add_lease_commands, add_model_commands, add_memory_commands, add_setup_commands):
        add(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if request := doorstep(argv):  # the installed command comes here with all of the file loaded
        if request.verb == "guard":
            leave(guard(request))
        run_hook(request, then_serve="--serve" in argv)
    if reconfigure := getattr(sys.stdout, "reconfigure", None):
        reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        if argv == ["mcp"]:  # a harness is waiting, so spare it the building of the parser
            serve_mcp()
            return 0
        args = build_parser().parse_args(argv[1:] if tuple(argv[:2]) in SPELLINGS else argv or ["--help"])
        code = int(args.run(args))
        sys.stdout.flush()
        return code
    except BrokenPipeError:  # as in `archie status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except KeyboardInterrupt:
        return 130
    except FAILURES as error:
        print(f"archie: {one_line(explain(error), 1000)}", file=sys.stderr)
        return 1 if isinstance(error, RefusalError) else 2


if __name__ == "__main__":
    sys.exit(main())
