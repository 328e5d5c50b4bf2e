"""Keeps vLLM on loopback, silent towards the outside and quick to start, with the plug-in."""

import inspect
import os
import sys
import tomllib
from pathlib import Path

import pytest
from in_process import in_a_fork, inspect_models

# The environment comes without bytecode. The first process to import a file compiles it for all.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

os.environ.update(
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    TORCHDYNAMO_DISABLE="1",  # Even in eager mode, vLLM would compile its log-probabilities.
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_WORKER_MULTIPROC_METHOD="spawn",
)


@pytest.fixture(scope="session", autouse=True)
def plug_in(tmp_path_factory):
    """The checkout's build is not installed, so this writes the metadata that pip would."""
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    metadata = tmp_path_factory.mktemp("site") / "weightcast-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: weightcast\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(metadata.parent)
        patch.setenv("PYTHONPATH", str(metadata.parent), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def inspected_models(plug_in, tmp_path_factory):
    """Fills vLLM's cache of model classes. For each class that it lacks, vLLM starts a process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("cache")))
        in_a_fork(inspect_models)
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each test of a module that sets FORKED in a process of its own."""
    if not getattr(pyfuncitem.module, "FORKED", False):
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    in_a_fork(pyfuncitem.function, **{name: pyfuncitem.funcargs[name] for name in names})
    return True
