#!/usr/bin/env python3
"""Does `archie gate` find a task's files? Real commits are the truth, and Archie sees none of them.

usage: targets.py ARCHIE_PY REPOSITORY...

Each repository is cloned and wound back by 60 tasks. A task is the subject of a later commit that
changed one to ten source files, all of which exist at that point. The baseline is BM25 over paths,
defined names and older subjects.
"""

from __future__ import annotations

import contextlib
import fnmatch
import io
import json
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

TASKS = 60
SOURCE = re.compile(r"\.(py|go|rs|java|[jt]sx?)$")
DEFINITION = re.compile(
    r"\b(?:def|class|fn|func|function|struct|enum|trait|interface|type|const)\s+(\w+)"
)
STOP = set("a an and are as at be by for from in is it not of on or the to when with".split())


class Commit(NamedTuple):
    subject: str
    files: frozenset[str]


def git(*args: object) -> str:
    return subprocess.check_output(["git", *map(str, args)], text=True, errors="replace")


def commits_in(revisions: str) -> list[Commit]:
    """Oldest first."""
    log = git(
        "log",
        "--no-merges",
        "--no-renames",
        "--reverse",
        "--name-only",
        "--format=%x01%s",
        revisions,
    )
    entries = [entry.split("\n") for entry in log.split("\x01")[1:]]
    commits = [
        Commit(subject, frozenset(filter(SOURCE.search, names))) for subject, *names in entries
    ]
    return [commit for commit in commits if 1 <= len(commit.files) <= 10]


def wind_back() -> tuple[set[str], list[Commit]]:
    tip = git("rev-parse", "HEAD").strip()
    for point in git("rev-list", "--first-parent", "HEAD").split()[20::10]:
        sources = set(filter(SOURCE.search, git("ls-tree", "-r", "--name-only", point).split("\n")))
        tasks = [commit for commit in commits_in(f"{point}..{tip}") if commit.files <= sources]
        if len(tasks) >= TASKS:
            git("reset", "-q", point)
            subprocess.run(
                ["git", "checkout-index", "-a"], capture_output=True
            )  # a copy may lack its largest files
            git("remote", "remove", "origin")  # and with it every ref to the future
            return sources, tasks[:TASKS]
    raise SystemExit(f"fewer than {TASKS} usable commits")


def terms_of(text: str) -> list[str]:
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", text)]
    return [
        re.sub(r"(?<=...)(?:ing|ed|es|s|e)$", "", word)
        for word in words
        if len(word) > 1 and word not in STOP
    ]


def bm25(documents: dict[str, list[str]]) -> Callable[[str], dict[str, float]]:
    """A search whose best score is 1."""
    postings: dict[str, Counter[str]] = defaultdict(Counter)
    for path, terms in documents.items():
        for term in terms:
            postings[term][path] += 1
    average = sum(map(len, documents.values())) / len(documents)

    def search(query: str) -> dict[str, float]:
        scores: dict[str, float] = defaultdict(float)
        for term in set(terms_of(query)):
            rarity = math.log(
                1 + (len(documents) - len(postings[term]) + 0.5) / (len(postings[term]) + 0.5)
            )
            for path, count in postings[term].items():
                scores[path] += (
                    rarity * count / (count + 0.3 + 0.9 * len(documents[path]) / average)
                )
        best = max(scores.values(), default=1)
        return {path: score / best for path, score in scores.items()}

    return search


def baseline(sources: set[str]) -> Callable[[str], list[str]]:
    paths = {path: terms_of(os.path.splitext(path)[0]) for path in sources}
    texts = {
        path: Path(path).read_text(errors="replace") if os.path.isfile(path) else ""
        for path in sources
    }
    names = {path: " ".join(DEFINITION.findall(text)) for path, text in texts.items()}
    history: dict[str, list[str]] = defaultdict(list)
    for commit in commits_in("HEAD"):
        for path in commit.files & sources:
            history[path] += terms_of(commit.subject)
    searches = [
        bm25(paths),
        bm25({path: paths[path] * 3 + terms_of(names[path]) for path in sources}),
        bm25(history),
    ]

    def rank(task: str) -> list[str]:
        total: Counter[str] = Counter()
        for search in searches:
            total.update(search(task))
        return sorted(total, key=lambda path: (-total[path], path))

    return rank


def covered(patterns: Iterable[str], sources: set[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        folder = "" if pattern in (".", "./") else pattern.rstrip("/") + "/"
        found |= {
            path for path in sources if path.startswith(folder) or fnmatch.fnmatch(path, pattern)
        }
    return found


def measure(main: Callable[[list[str]], int]) -> Counter[str]:
    def ask(*args: str) -> Any:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            main([args[0], "--json", *args[1:]])
        return json.loads(output.getvalue())

    sources, tasks = wind_back()
    rank = baseline(sources)
    elements = {element["name"]: element["paths"] for element in ask("model")["elements"]}
    counts: Counter[str] = Counter(tasks=len(tasks))
    for task in tasks:
        briefing = ask("gate", "--", task.subject)
        patterns = [
            pattern for name in briefing["targets"] for pattern in elements.get(name, [name])
        ]
        ranking = rank(task.subject)
        guesses = {
            "targets": covered(patterns, sources),
            "likely": set(briefing.get("likely", [])[:5]),
            "baseline 2": set(ranking[:2]),
            "baseline 5": set(ranking[:5]),
        }
        for name, files in guesses.items():
            counts.update({name: bool(files & task.files), f"{name} size": len(files)})
    return counts


def show(title: str, counts: Counter[str]) -> None:
    cells = [
        f"{name} {counts[name] / counts['tasks']:.0%} "
        f"in {counts[f'{name} size'] / counts['tasks']:.1f} files"
        for name in ("targets", "baseline 2", "likely", "baseline 5")
    ]
    print(f"{title}: {'; '.join(cells)}")


def run(archie: Path, repositories: Sequence[Path]) -> Counter[str]:
    main = runpy.run_path(str(archie.resolve()))["main"]
    total: Counter[str] = Counter()
    for repository in [path.resolve() for path in repositories]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ARCHIE_HOME"] = f"{folder}/home"
            git("clone", "-q", "--no-checkout", "--no-tags", repository, f"{folder}/repo")
            os.chdir(f"{folder}/repo")
            counts = measure(main)
            os.chdir(repository)
        show(repository.name, counts)
        total.update(counts)
    show("A changed file is among them", total)
    return total


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    run(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]])
