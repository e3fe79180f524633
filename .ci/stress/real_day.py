"""Are `commit` and `undo` right on changes that people really made?

usage: real_day.py GIT_DIR py|ts|json [FILES [SEED [KEEP_IN]]]

Four commits that follow each other in a real file's history become the turns of four agents in one
checkout. Each agent's share is then committed alone, and undone alone. A text is *sound* if it
parses, and names nothing undefined that the real versions do not. git's own merge is the reference,
and is scored beside Archie:

    exact     the sound text that git gives; for the first commit and the last undo, a real version
    beyond    a sound text, where git stops or gives an unsound one
    refused   refused, where git stops or gives an unsound text
    needless  refused, though git gives a sound text
    differs   exit 0, with another text than git's sound one
    broken    exit 0, with an unsound text

Commits that change only layout or order are left out. It needs `ruff` for py, and `oxlint` for ts.
"""

from __future__ import annotations

import functools
import json
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from local import LocalSite, local_site

AGENTS = 4
FAULTS = ("differs", "broken", "not restored")
UNPARSED = "does not parse"
UNDEFINED = ("F821", "eslint(no-undef)")
LINTERS = {
    "py": "ruff check --isolated --no-cache --select=F821 --output-format=json .",
    "ts": "oxlint -A all -D no-undef --format json .",
}


def git(folder: str | Path, *args: str) -> str:
    command = ["git", "-C", str(folder), *args]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout


@functools.cache
def flaws_in(text: str, suffix: str) -> set[str]:
    """The undefined names in a text, or that it does not parse."""
    if suffix == "json":
        try:
            json.loads(text)
        except ValueError:
            return {UNPARSED}
        return set()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, f"m.{suffix}").write_text(text)
        done = subprocess.run(LINTERS[suffix].split(), cwd=folder, capture_output=True)
    report = json.loads(done.stdout)
    found = report if suffix == "py" else report["diagnostics"]
    return {each["message"] if each.get("code") in UNDEFINED else UNPARSED for each in found}


def is_usable(texts: list[str], suffix: str) -> bool:
    """Whether each of some versions is plain, parses, and has other words than the rest."""
    is_plain = all(text.isascii() and text.endswith("\n") and len(text) < 200_000 for text in texts)
    words = {tuple(sorted(re.findall(r"\w+", text))) for text in texts}
    if not is_plain or len(words) < len(texts):
        return False
    return not any(UNPARSED in flaws_in(text, suffix) for text in texts)


def runs_of(folder: str, suffix: str, wanted: int, seed: int) -> list[list[str]]:
    """Runs of versions of a file that follow each other, one more than there are agents."""
    flags = "--first-parent -m --raw --no-abbrev --no-renames --format=".split()
    blobs: dict[str, list[str]] = {}
    for line in reversed(git(folder, "log", *flags, f"*.{suffix}").splitlines()):
        if line.startswith(":") and line.split()[4] == "M":
            blobs.setdefault(line.split("\t")[1], []).append(line.split()[3])
    starts = []
    for ids in blobs.values():
        starts += [ids[at : at + AGENTS + 1] for at in range(0, len(ids) - AGENTS, AGENTS)]
    random.Random(seed).shuffle(starts)
    found: list[list[str]] = []
    for ids in starts:
        texts = [git(folder, "cat-file", "blob", each) for each in ids]
        if is_usable(texts, suffix):
            found.append(texts)
        if len(found) == wanted:
            break
    return found


def merged_by_git(ours: str, base: str, theirs: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in (("o", ours), ("b", base), ("t", theirs)):
            Path(folder, name).write_text(text)
        command = ["git", "merge-file", "-p", "o", "b", "t"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return None if done.returncode else done.stdout


def verdicts(got: str | None, gits: str | None, versions: list[str], suffix: str) -> list[str]:
    """The verdict on Archie's text, and that on git's."""

    def is_sound(text: str) -> bool:
        known = set().union(*(flaws_in(each, suffix) for each in versions))
        return flaws_in(text, suffix) <= known

    if gits is None or not is_sound(gits):
        of_git = "git stops" if gits is None else "git broken"
        if got is None:
            return ["refused", of_git]
        return ["beyond" if is_sound(got) else "broken", of_git]
    if got is None:
        return ["needless", "git sound"]
    return ["exact" if got == gits else "differs", "git sound"]


class Day:
    def __init__(self, site: LocalSite, files: dict[str, list[str]], keep_in: Path | None) -> None:
        self.site = site
        self.files = files
        self.keep_in = keep_in
        self.counts: Counter[str] = Counter()
        self.start = site.shell("git rev-parse HEAD").strip()
        self.said = ""
        self.agents = [site.agent() for _ in range(AGENTS)]
        for turn, agent in enumerate(self.agents, 1):
            for name, versions in files.items():
                agent.read(name)
                agent.write(name, versions[turn])
            agent.stop()

    def is_done(self, *args: str) -> bool:
        code, self.said = self.site.run(*args)
        assert code in (0, 1), self.said
        return code == 0

    def judge(self, case: str, name: str, got: str | None, gits: str | None) -> None:
        versions = self.files[name]
        found = verdicts(got, gits, versions, name.rpartition(".")[2])
        self.counts.update(found)
        if found[0] not in (*FAULTS, "needless"):
            return
        print(f"{found[0]}: {case} in {name}: {self.said[:150].splitlines()[0]}", flush=True)
        if self.keep_in:
            self.keep_in.mkdir(parents=True, exist_ok=True)
            kept = json.dumps({"versions": versions, "got": got, "git": gits})
            (self.keep_in / f"{found[0]} {case} in {name}.json").write_text(kept)

    def commit_each(self, name: str) -> None:
        versions = self.files[name]
        for turn, agent in enumerate(self.agents, 1):
            is_made = self.is_done("commit", agent.id, "--path", name, "-m", "One share")
            got = self.site.shell(f"git show HEAD:{name}") if is_made else None
            gits = merged_by_git(versions[0], versions[turn - 1], versions[turn])
            self.judge(f"commit of agent {turn}", name, got, gits)
            self.site.shell(f"git reset -q {self.start}")

    def undo_each(self, name: str) -> None:
        versions = self.files[name]
        path = self.site.repo / name
        for turn, agent in enumerate(self.agents, 1):
            got = path.read_text() if self.is_done("undo", agent.id, "--path", name) else None
            gits = merged_by_git(versions[-1], versions[turn], versions[turn - 1])
            self.judge(f"undo of agent {turn}", name, got, gits)
            if got not in (None, versions[-1]):
                self.is_done("restore")
            if path.read_text() != versions[-1]:
                print(f"not restored: undo of agent {turn} in {name}")
                self.counts["not restored"] += 1
                return


def main(source: str, suffix: str, wanted: str = "20", seed: str = "1", keep_in: str = "") -> bool:
    runs = runs_of(source, suffix, int(wanted), int(seed))
    files = {f"m{number}.{suffix}": versions for number, versions in enumerate(runs)}
    with local_site({name: versions[0] for name, versions in files.items()}) as site:
        day = Day(site, files, Path(keep_in).resolve() if keep_in else None)
        for name in files:
            day.commit_each(name)
            day.undo_each(name)
    words = sorted(day.counts, key=lambda word: (word.startswith("git"), word))
    print(", ".join(f"{day.counts[word]} {word}" for word in words))
    return not any(day.counts[word] for word in FAULTS)


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
