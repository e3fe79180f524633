"""Break each condition in the code that writes files or refs, and see whether a test notices.

usage: mutate.py [NAME...]

A NAME is a section, class or function of archie.py. Each test of an `if` is made false, and that of
a conditional expression also true; each operand of `and` and `or` is left out; each filter of a
comprehension lets all through. A mutant meets only the tests that reach its line. Exits 1 if one
survives.
"""

from __future__ import annotations

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[2]
SOURCE = (PROJECT / "archie.py").read_bytes()
LINES = SOURCE.splitlines(keepends=True)
SECTIONS = ["Writing files", "Putting back", "Going back", "Patches", "Undoing"]
SECTIONS += ["Commit hooks", "Committing"]
TESTS = "recovery,selection,other systems"  # parts and sections of test_archie.py
# What a probe runs: it notes the test, and gives the condition's own value.
PROBE = """
def reached(number, value):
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

    def source(self) -> bytes:
        start, end = self.span()
        return SOURCE[:start] + self.replacement.encode() + SOURCE[end:]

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


def run_tests(source: bytes, *args: str) -> str:
    """The first test that fails with this source, if any does."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(PROJECT, f"{folder}/p", ignore=shutil.ignore_patterns(".git"))
        Path(copy, "archie.py").write_bytes(source)
        command = [sys.executable, "-m", "pytest", "-qx", "--tb=no", "--assert=plain", *args]
        env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", "PART": TESTS}
        try:
            done = subprocess.run(command, cwd=copy, env=env, capture_output=True, timeout=400)
        except subprocess.TimeoutExpired:
            return "a hang"
    failed = re.findall(r"(?m)^(?:FAILED|ERROR) (.*?)(?: - .*)?$", done.stdout.decode())
    assert failed or not done.returncode, done.stdout + done.stderr
    return str(failed[0]) if failed else ""


def tests_reaching(mutants: list[Mutant]) -> list[list[str]]:
    """Run the tests once, with a probe around each condition."""
    edits = []
    for number, mutant in enumerate(mutants):
        start, end = mutant.span()
        edits += [(start, -end, f"reached({number}, "), (end, 0, ")")]
    source = SOURCE
    for at, _, text in sorted(edits, reverse=True):
        source = source[:at] + text.encode() + source[at:]
    with tempfile.NamedTemporaryFile("r") as log:
        probe = PROBE.format(log=log.name).encode()
        source = source.replace(b"\n# ---- Text ", probe + b"\n# ---- Text ")
        failed = run_tests(source, "-n", "2")
        assert not failed, failed
        reaching: list[dict[str, None]] = [{} for _ in mutants]
        for number, test in map(json.loads, log):
            reaching[number][test.rpartition(" (")[0]] = None
    return [list(filter(None, tests)) for tests in reaching]


def main(names: list[str]) -> int:
    mutants = [mutant for node in definitions(names) for mutant in mutants_in(node)]
    kills: Counter[str] = Counter()

    def survives(mutant: Mutant, tests: list[str]) -> bool:
        # Tests that have caught much, and those that few mutants reach, are likeliest to catch it.
        likeliest = sorted(tests, key=lambda test: (-kills[test], reach[test]))
        killer = run_tests(mutant.source(), *likeliest) if tests else ""
        kills[killer] += 1
        if not killer:
            print(f"survived {len(tests)} tests: {mutant}", flush=True)
        return not killer

    reaching = tests_reaching(mutants)
    reach = Counter(test for tests in reaching for test in tests)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        survivors = sum(pool.map(survives, mutants, reaching))
    print(f"{len(mutants) - survivors} of {len(mutants)} mutants were caught")
    return int(survivors > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or SECTIONS))
