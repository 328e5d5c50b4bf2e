"""What this machine has: GPUs, torch, the CUDA toolkit and loopback."""

import importlib.util
import os
import re
import runpy
import shutil
import socket
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from . import RefusalError

# A rank holds a CUDA context, torch's kernels and NCCL's buffers. This is an estimate.
MIB_FOR_A_RANK = 3072


@dataclass(frozen=True)
class Gpu:
    architecture: str
    free_mib: int | None  # None where the GPU shares the host's memory


class NoGpuError(RefusalError):
    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"there is no GPU: {evidence}. These tests need an NVIDIA GPU and its driver."
        )


def cores() -> int:
    return len(os.sched_getaffinity(0))


def find_gpus() -> list[Gpu]:
    """Gives at least one, or raises NoGpuError."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise NoGpuError("CUDA_VISIBLE_DEVICES hides them all")
    query = ["nvidia-smi", "--query-gpu=compute_cap,memory.free", "--format=csv,noheader,nounits"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=60, check=False)
    except FileNotFoundError:
        raise NoGpuError("nvidia-smi is not on PATH") from None
    except subprocess.TimeoutExpired:
        raise NoGpuError("nvidia-smi did not answer in a minute") from None
    rows = re.findall(r"^(\d+)\.(\d+), *(\d*)", answer.stdout, re.MULTILINE)
    if not rows:
        said = " ".join((answer.stdout + answer.stderr).split())
        raise NoGpuError(f"nvidia-smi says '{said}'" if said else "nvidia-smi lists none")
    return [Gpu(major + minor, int(free) if free else None) for major, minor, free in rows]


def ranks_at_once(gpus: list[Gpu]) -> int:
    """Tests begin with the first GPU, so all ranks must fit on any one. They mostly wait."""
    fitting = [gpu.free_mib // MIB_FOR_A_RANK for gpu in gpus if gpu.free_mib is not None]
    return max(1, min([3 * cores() // 2, *fitting]))


def find_torch() -> Path:
    """Gives torch's folder without importing it, which takes seconds."""
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise RefusalError(
            f"{sys.executable} finds no torch. Put a python3 that has it first on PATH."
        )
    return Path(spec.origin).parent


def find_cuda_tool(name: str) -> str | None:
    """Looks where cmake/cuda.cmake looks for nvcc, and then where NVIDIA's wheels install."""
    variables = ["CUDAToolkit_ROOT", "CUDA_HOME", "CUDA_PATH"]
    named = [f"{os.environ[variable]}/bin" for variable in variables if variable in os.environ]
    wheels = map(str, Path(sysconfig.get_path("purelib")).glob("nvidia/cu*/bin"))
    folders = [*named, os.environ["PATH"], "/usr/local/cuda/bin", *wheels]
    return shutil.which(name, path=":".join(folders))


def find_nvcc(torch: Path) -> str:
    """Gives the nvcc to use, if it has the major version that torch was built for."""
    facts = runpy.run_path(str(torch / "version.py"))
    release, cuda = facts["__version__"], facts.get("cuda")
    if not cuda:
        raise RefusalError(f"torch {release} in {torch} has no CUDA. Install one that has.")
    major = cuda.split(".")[0]
    remedy = f"Set CUDAToolkit_ROOT to a toolkit of CUDA {major}."
    chosen = os.environ.get("CUDACXX")
    nvcc = shutil.which(chosen) if chosen else find_cuda_tool("nvcc")
    if nvcc is None:
        raise RefusalError(f"found no {chosen or 'nvcc'}. {remedy}")
    banner = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    found = re.search(r"release ((\d+)\.\d+)", banner.stdout)
    if found is None:
        raise RefusalError(f"{nvcc} --version names no release. {remedy}")
    if found[2] != major:
        raise RefusalError(
            f"{nvcc} is of CUDA {found[1]}, but torch {release} was built for CUDA {cuda}, and "
            f"their major versions must be equal. {remedy}"
        )
    return nvcc


def check_loopback() -> None:
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            socket.create_connection(server.getsockname(), timeout=5).close()
    except OSError as error:
        raise RefusalError(
            f"MPI and NCCL need the loopback interface, which does not work: {error}. "
            "Run: ip link set lo up"
        ) from None
