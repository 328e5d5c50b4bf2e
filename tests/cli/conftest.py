import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.register_assert_rewrite("launching", "oracle")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folders of make_checkpoints.py, which CTest runs once for all of these files."""
    if "CHECKPOINTS" in os.environ:
        return Path(os.environ["CHECKPOINTS"])
    folder = tmp_path_factory.mktemp("checkpoints")
    script = Path(__file__).with_name("make_checkpoints.py")
    subprocess.run([sys.executable, script, folder], check=True)
    return folder


@pytest.fixture
def copy_of(models, tmp_path):
    """Copies a checkpoint, for the test to change."""

    def copy(name, *, weights=True):
        left_out = None if weights else shutil.ignore_patterns("model*")
        return shutil.copytree(models / name, tmp_path / f"copy of {name}", ignore=left_out)

    return copy


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "dump"
