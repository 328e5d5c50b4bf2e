"""A toy project for launch/test-gpu, on a machine of test doubles. CMake and Ninja are real."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Makes a virtual environment with one header for each package, and a pip that writes a wheel.
MICROMAMBA = """
import json, os, sys, venv
from pathlib import Path

prefix = Path(sys.argv[sys.argv.index("--prefix") + 1])
venv.create(prefix, symlinks=True)
(prefix / "conda-meta").mkdir()
for package in "asio cli11 fmt gtest libsodium nlohmann_json spdlog xxhash zstd".split():
    files = [f"include/{package}.h", f"lib/lib{package.removeprefix('lib')}.so"]
    for file in files:
        (prefix / file).write_text(f"\\0{os.environ.get('SYMBOL', 'GLIBCXX_3.4.30')}\\0")
    record = {"name": package, "files": files}
    (prefix / f"conda-meta/{package}.json").write_text(json.dumps(record))
[packages] = prefix.glob("lib/*/site-packages")
(packages / "torch.pth").write_text(os.environ["HOME"] + "/site")
(packages / "pip.py").write_text('''
import sys, zipfile
with zipfile.ZipFile(sys.argv[sys.argv.index("--dest") + 1] + "/openmpi.whl", "w") as wheel:
    wheel.writestr("openmpi-5.data/data/bin/mpirun", '#!/bin/sh\\\\nshift 2\\\\nexec "$@"\\\\n')
''')
"""
DOUBLES = {
    "bin/micromamba": f"#!{sys.executable}\n{MICROMAMBA}",
    "bin/python3": f'#!/bin/sh\nexec "{sys.executable}" "$@"\n',
    "bin/nvidia-smi": (  # its GPU has room for three ranks
        '#!/bin/sh\n[ "$1" = --list-gpus ] && echo "GPU 0" || echo "${GPU-8.9, 9216}"\n'
    ),
    "cuda/bin/nvcc": '#!/bin/sh\necho "Cuda compilation tools, release ${NVCC:-13.1}, V0"\n',
    "cuda/bin/compute-sanitizer": '#!/bin/sh\necho "sanitizing $*"\nexit "${FINDINGS:-0}"\n',
    "site/torch/version.py": "import os\n__version__ = '2.11'\ncuda = os.getenv('CUDA', '13.0')\n",
    "site/torch/__init__.py": (
        "from unittest.mock import Mock\nfrom .version import __version__\n"
        "ones = Mock(**{'return_value.sum.return_value.item.return_value': 3})\n"
    ),
}
PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(toy LANGUAGES NONE)
file(WRITE ${PROJECT_BINARY_DIR}/architectures "${CMAKE_CUDA_ARCHITECTURES}")
enable_testing()
add_custom_target(gpu_tests COMMAND touch built)
add_test(NAME cli.main_job.host COMMAND echo "on the host")

function(gpu_test name)
  add_test(NAME ${name} COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS "gpu;slow")
endfunction()
function(script name text)
  gpu_test(${name} sh -c "${text}")
endfunction()
function(cases name)
  gpu_test(${name} ${Python3_EXECUTABLE} -m pytest -q ${PROJECT_SOURCE_DIR}/test_${name}.py)
endfunction()
function(program name)
  add_executable(${name} ${name}.cpp)
  add_dependencies(gpu_tests ${name})
  gpu_test(${name}.gpu.np1 ${CMAKE_PREFIX_PATH}/bin/mpirun -n 1 $<TARGET_FILE:${name}>)
endfunction()
"""


class Toy:
    def __init__(self, home):
        self.home, self.root, self.out = home, home / "checkout", home / "out"
        shutil.copytree(ROOT / "launch", self.root / "launch")
        for path, text in DOUBLES.items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)
            (home / path).chmod(0o755)
        self.variables = {
            "HOME": str(home),
            "PATH": f"{home}/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(home / "site"),
            "CUDA_HOME": str(home / "cuda"),
        }

    def write(self, tests, **files):
        """A name of a file has an underscore in place of its dot."""
        (self.root / "CMakeLists.txt").write_text(PROJECT + tests)
        for name, text in files.items():
            (self.root / ".".join(name.rsplit("_", 1))).write_text(text)

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            ["bash", self.root / "launch/test-gpu", *arguments],
            cwd=self.home,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        streams = process.communicate(timeout=200)
        return subprocess.CompletedProcess(process.args, process.returncode, *streams)

    def offline(self, *arguments, **variables):
        return self.run("--offline", "--out", "out", *arguments, **variables)

    def log(self, name):
        return (self.out / f"{name}.log").read_text()

    def results(self):
        """The saved table's result for each step, in its order."""
        rows = (self.out / "summary.txt").read_text().split("\n\n")[0].splitlines()[1:]
        return dict(re.split(r"  +", row)[:2] for row in rows)
