"""What all the end-to-end tests share."""

from pathlib import Path

import pytest

from world import BYTECODE_FOLDERS

ARCHIE = Path(__file__).resolve().parents[2] / "archie.py"


@pytest.fixture(scope="session", autouse=True)
def bytecode(tmp_path_factory: pytest.TempPathFactory) -> None:
    """Compile Archie once for the commands that the tests themselves run."""
    BYTECODE_FOLDERS[ARCHIE] = tmp_path_factory.mktemp("bytecode")
