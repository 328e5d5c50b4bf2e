import contextlib
import json
import sys

import pytest
from jobs import LOADER
from stand_in import MODEL_LOADER, StandIn
from stand_in_model import CONFIG, checkpoint

import weightcast as wc

NAMES = tuple(checkpoint(0))


@pytest.fixture
def serve(tmp_path_factory, monkeypatch):
    """Starts stand-ins, which end with the test. Each has a folder with its config, and
    with the tensors that are `stored` or else an index of those that are `listed`."""

    def start(*args, config=CONFIG, stored=None, listed=NAMES, **kwargs):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(config))
        if stored:
            wc.write_safetensors(folder / "model.safetensors", stored)
        elif listed:
            index = {"weight_map": dict.fromkeys(listed, "absent.safetensors")}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        server = StandIn(*args, config=config, **{"model_path": str(folder)} | kwargs)
        return stack.enter_context(contextlib.closing(server))

    monkeypatch.setitem(sys.modules, "sglang.srt.model_loader.loader", MODEL_LOADER)
    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(params=["gateway", "loader"])
def either(request, serve):
    """Like `serve`. The test runs once through the gateway, and once with weightcast's loader."""
    loaders = [LOADER] if request.param == "loader" else []
    return lambda **settings: serve(blocked=False, custom_weight_loader=loaders, **settings)
