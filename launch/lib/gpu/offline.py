"""Sets a build up from the pack and this machine's own Python, compilers and CMake."""

import fcntl
import os
import shutil
import sys
import time
from pathlib import Path

from . import ROOT, RefusalError, machine, pack, say

BUILD = ROOT / "build-offline"
PREFIX = BUILD / "prefix"
ARCHITECTURE_WITHOUT_A_GPU = "90"


def prepend(variable: str, *folders: Path) -> None:
    os.environ[variable] = ":".join(filter(None, [*map(str, folders), os.environ.get(variable)]))


def find_program(name: str) -> str:
    if found := shutil.which(name):
        return found
    raise RefusalError(f"found no {name} on PATH. Install it, or add its folder to PATH.")


def lock() -> None:
    """The lock lasts as long as this process."""
    (ROOT / ".launch").mkdir(exist_ok=True)
    descriptor = os.open(ROOT / ".launch/offline-lock", os.O_CREAT | os.O_WRONLY, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RefusalError(f"another launch/test-gpu is using {BUILD}. Wait for it.") from None


def date_sources_no_later_than_now() -> None:
    """A tree may come from a machine whose clock is ahead, and Ninja would configure it forever."""
    now = time.time()
    folders = [ROOT / name for name in ("cmake", "include", "src", "tests")]
    for path in [ROOT / "CMakeLists.txt", *(it for folder in folders for it in folder.rglob("*"))]:
        if path.is_file() and path.stat().st_mtime > now:
            path.touch()


def prepare(gpus: list[machine.Gpu]) -> list[str]:
    """Checks the input, unpacks, sets this process's variables, and gives CMake's command line."""
    packed = pack.verify()
    torch = machine.find_torch()
    nvcc = machine.find_nvcc(torch)
    # A virtual environment that is not activated still has its own cmake and ninja.
    prepend("PATH", Path(sys.executable).parent)
    architectures = sorted({gpu.architecture for gpu in gpus}) or [ARCHITECTURE_WITHOUT_A_GPU]
    settings = {
        "CMAKE_MAKE_PROGRAM": find_program("ninja"),
        "CMAKE_CXX_COMPILER": find_program(os.environ.get("CXX") or "g++"),
        "CMAKE_CUDA_COMPILER": nvcc,
        "CMAKE_CUDA_ARCHITECTURES": ";".join(f"{number}-real" for number in architectures),
        "CMAKE_PREFIX_PATH": PREFIX,
        "MPI_CXX_COMPILER": PREFIX / "bin/mpicxx",
        "MPIEXEC_EXECUTABLE": PREFIX / "bin/mpiexec",
        "Python3_EXECUTABLE": sys.executable,
        "WEIGHTCAST_CUDA": "ON",
        "WEIGHTCAST_MPI": "ON",
        "WEIGHTCAST_TESTS": "ON",
        "WEIGHTCAST_EXAMPLES": "OFF",
    }
    command = [find_program("cmake"), "-S", str(ROOT), "-B", str(BUILD), "-G", "Ninja"]
    command += [f"-D{name}={value}" for name, value in settings.items()]

    lock()
    stamp, recipe = BUILD / ".made-from", "\n".join([packed, str(torch), *command])
    if not stamp.is_file() or stamp.read_text() != recipe:
        say(f"unpacking .offline, to build from nothing in {BUILD}")
        shutil.rmtree(BUILD, ignore_errors=True)
        pack.unpack(PREFIX)
        stamp.write_text(recipe)
    date_sources_no_later_than_now()

    # These paths may lead to another Open MPI, or to another NCCL or CUDA runtime than torch's.
    for variable in "OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX":
        os.environ.pop(variable, None)
    prepend("PATH", PREFIX / "bin")
    wheels = sorted(torch.parent.glob("nvidia/*/lib"))
    prepend("LD_LIBRARY_PATH", PREFIX / "lib", torch / "lib", *wheels)
    os.environ.setdefault("HOME", str(BUILD))  # Open MPI does not start without one
    return command
