"""Break each condition in the code that writes files or refs, and see whether a test notices.

usage: mutate.py [NAME...]

A NAME is a section, class or function of archie.py. Each test of an `if` is made false, and that of
a conditional expression also true; each operand of `and` and `or` is left out; each filter of a
comprehension lets all through. A mutant meets the likeliest of the tests in which it would change
its condition, 40 unless MOST_TESTS says otherwise. Exits 1 if one survives.
"""

from __future__ import annotations

import ast
import faulthandler
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pytest
from _pytest.runner import runtestprotocol

PROJECT = Path(__file__).resolve().parents[2]
SOURCE = (PROJECT / "archie.py").read_bytes()
LINES = SOURCE.splitlines(keepends=True)
SECTIONS = ["Writing files", "Putting back", "Going back", "Patches", "Undoing"]
SECTIONS += ["Commit hooks", "Committing"]
TESTS = "recovery,selection,other systems"  # parts and sections of test_archie.py
PYTEST_FLAGS = ["-q", "--tb=short", "--assert=plain", "-p", "no:cacheprovider"]
TIME_LIMIT = 60  # seconds in one test after which a mutant counts as hanging, and so as caught
MOST_TESTS = int(os.environ.get("MOST_TESTS", 40))
SURVIVED = 77  # a trial's exit code
# All mutants stand in one source, so that it is compiled once. Without a MUTANT, the switch notes
# the tests in which each of them would have made a difference.
SWITCH = """
MUTANT = os.environ.get("MUTANT")

def unmutated(number, replacement, value):
    if MUTANT is None and bool(value) != replacement:
        with open({log!r}, "a") as log:
            log.write(json.dumps([number, os.environ.get("PYTEST_CURRENT_TEST", "")]) + "\\n")
    return value
"""


class Mutant(NamedTuple):
    node: ast.expr
    replacement: str

    def span(self) -> tuple[int, int]:
        node = self.node
        assert node.end_lineno and node.end_col_offset
        start = sum(map(len, LINES[: node.lineno - 1])) + node.col_offset
        return start, sum(map(len, LINES[: node.end_lineno - 1])) + node.end_col_offset

    def __str__(self) -> str:
        return f"archie.py:{self.node.lineno}: {ast.unparse(self.node)} -> {self.replacement}"


def mutants_in(definition: ast.AST) -> Iterator[Mutant]:
    for node in ast.walk(definition):
        if isinstance(node, (ast.If, ast.IfExp)):
            yield Mutant(node.test, "False")
        if isinstance(node, ast.IfExp):
            yield Mutant(node.test, "True")
        if isinstance(node, ast.comprehension):
            yield from (Mutant(test, "True") for test in node.ifs)
        if isinstance(node, ast.BoolOp):
            is_a_default = isinstance(node.values[-1], (ast.Constant, ast.Call, ast.List))
            is_or = isinstance(node.op, ast.Or)
            if not (is_or and is_a_default and ast.unparse(node).endswith(("''", "()", "]"))):
                yield from (Mutant(operand, str(not is_or)) for operand in node.values)


def definitions(names: list[str]) -> Iterator[ast.AST]:
    for node in ast.parse(SOURCE).body:
        above = b"".join(LINES[: node.lineno]) if hasattr(node, "name") else b""
        sections = re.findall(rb"\n# ---- (.+?) -", above[-100_000:])
        if sections and {getattr(node, "name", ""), sections[-1].decode()} & set(names):
            yield node


def source_with(mutants: list[Mutant], log: Path) -> bytes:
    """The source with each mutant behind a switch."""
    edits = []
    for number, mutant in enumerate(mutants):
        start, end = mutant.span()
        original = f"unmutated({number}, {mutant.replacement}, ("
        opening = f"({mutant.replacement} if MUTANT == '{number}' else {original}"
        edits += [(start, -end, opening), (end, 0, ")))")]
    source = SOURCE
    for at, _, text in sorted(edits, reverse=True):
        source = source[:at] + text.encode() + source[at:]
    switch = SWITCH.format(log=str(log)).encode()
    return source.replace(b"\n# ---- Text ", switch + b"\n# ---- Text ")


def tests_reaching(log: Path) -> dict[int, list[str]]:
    """Run the tests with no mutant, and return the ids of those that each mutant would affect."""
    subprocess.run([sys.executable, "-m", "pytest", *PYTEST_FLAGS, "-n", "3"], check=True)
    reaching = defaultdict(list)
    for line in dict.fromkeys(log.read_text().splitlines()):
        number, test = json.loads(line)
        if test:
            reaching[number].append(test.rpartition(" (")[0])
    return reaching


class Trials:
    """A pytest plugin that tries each mutant in a fork, so that tests are collected only once."""

    def __init__(self, mutants: list[Mutant], reaching: dict[int, list[str]], log: Path) -> None:
        self.mutants = mutants
        self.reaching = reaching
        self.reach = Counter(test for tests in reaching.values() for test in tests)
        self.kills = log.with_name("kills")  # for each mutant that was caught, the test's id
        self.kills.write_text("")
        self.survivors = 0

    def is_caught(self, number: int, items: dict[str, pytest.Item]) -> bool:
        os.environ["MUTANT"] = vars(sys.modules["archie"])["MUTANT"] = str(number)
        kills = Counter(self.kills.read_text().splitlines())
        # Tests that have caught much, and those that few mutants reach, are likeliest to catch it.
        tests = sorted(set(self.reaching[number]), key=lambda id: (-kills[id], self.reach[id]))
        for test in tests[:MOST_TESTS]:
            faulthandler.dump_traceback_later(TIME_LIMIT, exit=True)
            other = next(item for id, item in items.items() if id != test)
            if any(each.failed for each in runtestprotocol(items[test], False, other)):
                with self.kills.open("a") as log:
                    log.write(f"{test}\n")
                return True
        tried = f"{min(len(tests), MOST_TESTS)} of {len(tests)} tests"
        print(f"survived {tried}: {self.mutants[number]}", flush=True)
        return False

    def await_one(self) -> None:
        self.survivors += os.waitstatus_to_exitcode(os.wait()[1]) == SURVIVED

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        runtestprotocol(session.items[0], False, session.items[1])  # sets up shared fixtures
        items = {item.nodeid: item for item in session.items}
        cores = min(os.cpu_count() or 1, len(self.mutants))
        for number in range(len(self.mutants)):
            if number >= cores:
                self.await_one()
            if not os.fork():
                os._exit(0 if self.is_caught(number, items) else SURVIVED)
        for _ in range(cores):
            self.await_one()
        return True


def main(names: list[str]) -> int:
    mutants = [mutant for node in definitions(names) for mutant in mutants_in(node)]
    os.environ.setdefault("PART", TESTS)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        os.chdir(shutil.copytree(PROJECT, f"{folder}/p", ignore=shutil.ignore_patterns(".git")))
        Path("archie.py").write_bytes(source_with(mutants, log))
        trials = Trials(mutants, tests_reaching(log), log)
        os.environ["MUTANT"] = "none"
        code = pytest.main([*PYTEST_FLAGS, "--capture=no"], [trials])
        assert code == 0, code
    print(f"{len(mutants) - trials.survivors} of {len(mutants)} mutants were caught")
    return int(trials.survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SECTIONS))
