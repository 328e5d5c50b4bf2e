"""The build id follows the sources that ranks must share, and nothing else."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def copy(tmp_path):
    for folder in ["include", "src"]:
        shutil.copytree(ROOT / folder, tmp_path / "a [copy]" / folder)
    return tmp_path / "a [copy]"


@pytest.fixture
def id_of(tmp_path):
    def write(root):
        output = tmp_path / "build_id.cpp"
        script = ["-P", ROOT / "cmake/build_id.cmake"]
        cmake = os.environ.get("CMAKE", "cmake")
        subprocess.run([cmake, f"-DROOT={root}", f"-DOUTPUT={output}", *script], check=True)
        return re.search("0x[0-9a-f]{8};", output.read_text())[0], output.stat().st_mtime_ns

    return write


def test_the_path_line_endings_and_other_files_leave_the_id_and_its_file_alone(copy, id_of):
    original = id_of(ROOT)
    plan = copy / "src/plan/plan.cpp"
    plan.write_bytes(plan.read_bytes().replace(b"\n", b"\r\n"))
    for name in ["plan/._plan.cpp", "plan/plan.cpp.orig", "cli/main.cpp", "python/core/module.cpp"]:
        (copy / "src" / name).write_text("changed")
    assert id_of(copy) == original


def test_each_change_to_a_shared_source_gives_a_new_id(copy, id_of):
    ids = [id_of(copy)[0]]
    sources = ["src/commit/messages.hpp", "src/plan/routes.cpp", "include/weightcast/options.hpp"]
    for path in [*map(copy.joinpath, sources), next(copy.rglob("*.cu")), copy / "src/layout/x.cpp"]:
        with path.open("a") as file:
            file.write("int changed;\n")
        ids.append(id_of(copy)[0])
    (copy / "src/kernels/host").rename(copy / "src/kernels/cpu")
    ids.append(id_of(copy)[0])
    assert len(set(ids)) == len(ids)
