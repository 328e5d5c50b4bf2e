import contextlib
import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from weightcast._doctor._command import main

_TESTS = Path(__file__).parents[1]
# Both stand-ins are named stand_in. An import gives vLLM's, and a fixture loads SGLang's.
sys.path += [str(_TESTS / "engines"), str(_TESTS / "sglang/stand_in")]


@pytest.fixture
def doctor(capfd, monkeypatch):
    """Runs the command in this process. `found` gives a server's messages of one status."""
    for variable in ("WEIGHTCAST_API_KEY", "WEIGHTCAST_ADMIN_KEY"):
        monkeypatch.delenv(variable, raising=False)

    def run(*words):
        status = main([*map(str, words), "--json"])
        servers = json.loads(capfd.readouterr().out)["servers"]

        def found(kind, place=0):
            checks = servers[place]["checks"]
            return "\n".join(
                f"{it['check']}: {it['message']}" for it in checks if it["status"] == kind
            )

        return SimpleNamespace(status=status, found=found)

    return run


@pytest.fixture
def url():
    """Serves a stand-in for vLLM until the test ends."""
    from stand_in import served

    with contextlib.ExitStack() as stack:
        yield lambda engine: stack.enter_context(served(engine))


@pytest.fixture
def folder(tmp_path_factory):
    """Makes a folder that holds only a config."""

    def make(config):
        path = tmp_path_factory.mktemp("model")
        (path / "config.json").write_text(json.dumps(config))
        return path

    return make


@pytest.fixture
def sglang(folder, monkeypatch):
    """Starts a stand-in for SGLang, which ends with the test."""
    path = _TESTS / "sglang/stand_in/stand_in.py"
    spec = importlib.util.spec_from_file_location("sglang_stand_in", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, spec.name, module)
    spec.loader.exec_module(module)
    monkeypatch.setitem(sys.modules, "sglang.srt.model_loader.loader", module.MODEL_LOADER)

    def start(*arguments, **flags):
        flags.setdefault("model_path", str(folder(module.CONFIG)))
        return stack.enter_context(contextlib.closing(module.StandIn(*arguments, **flags)))

    with contextlib.ExitStack() as stack:
        yield start
