"""Keeps vLLM on loopback, silent towards the outside and quick to start, with the plug-in."""

import inspect
import os
import sys

import pytest
from in_process import in_a_fork, inspect_models
from vllm_servers import VARIABLES, write_plug_in

# The environment comes without bytecode. The first process to import a file compiles it for all.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

os.environ.update(VARIABLES)


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: only `launch/test vllm_models` runs it")


@pytest.fixture(scope="session", autouse=True)
def plug_in(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    write_plug_in(site)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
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
