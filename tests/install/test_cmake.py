"""`cmake --install` of the build in BUILD, moved elsewhere, and used from another project."""

import os
import shutil
import sys

import pytest
from installed import ROOT, check_command, run

BUILD = os.environ["BUILD"]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    run(folder, "cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "a prefix")


def test_the_command_runs_on_the_installed_library(prefix, tmp_path):
    assert str(prefix) in run(tmp_path, "ldd", prefix / "bin/weightcast")
    check_command(tmp_path, prefix / "bin/weightcast")


def test_the_python_package_holds_the_command_too(tmp_path):
    check_command(tmp_path, sys.executable, "-m", "weightcast", PYTHONPATH=f"{BUILD}/python")


def test_another_project_finds_the_package(prefix, tmp_path):
    shutil.copy(ROOT / "tests/install/project/CMakeLists.txt", tmp_path)
    shutil.copy(ROOT / "examples/train_and_serve.cpp", tmp_path)
    run(tmp_path, "cmake", "-B", "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    commands = run(tmp_path, "cmake", "--build", "build", "--verbose")
    assert str(ROOT / "include") not in commands
    assert BUILD not in commands
    output = run(tmp_path, "mpirun", "-np", "4", "build/my_engine")
    assert output.count("read the right weights") == 2
