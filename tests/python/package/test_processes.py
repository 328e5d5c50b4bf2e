import shlex
import sys
from pathlib import Path

import pytest
import ranks
import torch

import weightcast as wc
from weightcast import _core

HERE = Path(__file__).parent

OTHER_TORCH = """
import sys, types
stand_in = sys.modules["torch"] = types.ModuleType("torch")
stand_in.version = types.SimpleNamespace(__version__="2.99.0+cu999", cuda="99.9")
try:
    import weightcast
except ImportError as error:
    print(error, "weightcast._core" in sys.modules)
"""


def test_ctrl_c_ends_every_wait_and_the_interpreter_exits_with_nothing_closed():
    output = ranks.succeed([sys.executable, HERE / "interrupted_job.py"], timeout=100)
    waits = [line.split()[1] for line in output.splitlines() if line.startswith("interrupted ")]
    assert " ".join(waits) == (
        "join connect constructor receive gate service update source result sleep hook layout"
    )
    assert "resumed at exit" in output
    assert "Exception ignored" not in output


def test_neither_a_fork_nor_hooks_that_still_run_disturb_the_exit():
    output = ranks.succeed([sys.executable, HERE / "exiting_job.py"], timeout=100)
    assert "gave up with EngineError" in output
    assert "Exception ignored" not in output


def test_tensors_on_a_device_without_kernels():
    job = ["-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "foreign_job.py"]
    ranks.succeed([sys.executable, *job], timeout=100)


def test_another_torch_is_refused_before_the_extension_is_loaded():
    output = ranks.succeed([sys.executable, "-c", OTHER_TORCH])
    assert f"has builds for torch {torch.__version__.partition('+')[0]}" in output
    assert "but this is torch 2.99.0 (CUDA 99)" in output
    assert f"launch/wheel --install {shlex.quote(sys.executable)}" in output
    assert output.endswith("False\n")


def test_a_build_without_mpi_says_what_to_do(monkeypatch):
    monkeypatch.setattr(_core, "HAS_MPI", False)
    with pytest.raises(wc.UsageError, match="WEIGHTCAST_MPI=ON"):
        wc.mpi_world()


@pytest.mark.skipif(not _core.HAS_MPI, reason="this build has no MPI")
def test_mpi_is_shared_with_mpi4py():
    output = ranks.mpirun(2, HERE / "mpi_job.py")
    assert output.count("is up to date over mpi") == 2
