"""A pytest plugin that chooses tests.

With PART=guard or PART=losses,blame only the tests under those banners run. With SEED_FACTOR, only
the property tests run.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

import pytest

BANNER = r"# (====|----) (.+?) [=-]+"


def names_by_line(path: Path) -> list[set[str]]:
    """For each line, the names of the part and the section that it stands in."""
    names = []
    part = ""
    section = ""
    for line in path.read_text().splitlines():
        banner = re.fullmatch(BANNER, line)
        if banner:
            section = banner[2].lower()
            part = section if banner[1] == "====" else part
        names.append({part, section})
    return names


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if "SEED_FACTOR" in os.environ:
        items[:] = [item for item in items if "seed" in getattr(item, "fixturenames", ())]
    wanted = set(filter(None, os.environ.get("PART", "").lower().split(",")))
    if not wanted or not items:
        return
    names = names_by_line(items[0].path)
    known = set().union(*names) - {""}
    if not wanted <= known:
        pytest.exit(f"PART takes some of: {', '.join(sorted(known))}", returncode=2)
    items[:] = [item for item in items if wanted & names[item.location[1] or 0]]
