import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tensors import read_file, write_file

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
def edited(copy_of):
    """Gives a copy of a checkpoint and its tensors, which are saved at the end of the block."""

    @contextlib.contextmanager
    def edit(name):
        file = copy_of(name) / "model.safetensors"
        tensors = read_file(file)
        for tensor in tensors.values():
            tensor.array = tensor.array.copy()
        yield file.parent, tensors
        write_file(file, tensors)

    return edit


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "dump"
