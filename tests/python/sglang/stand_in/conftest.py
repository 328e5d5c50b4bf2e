import contextlib
import json

import pytest
from stand_in import StandIn
from stand_in_model import CONFIG

import weightcast as wc


@pytest.fixture
def serve(tmp_path_factory):
    """Starts stand-ins, which end with the test. Each has a folder with its config."""

    def start(*args, config=CONFIG, stored=None, **kwargs):
        folder = tmp_path_factory.mktemp("model")
        (folder / "config.json").write_text(json.dumps(config))
        if stored:
            wc.write_safetensors(folder / "model.safetensors", stored)
        server = StandIn(*args, config=config, **{"model_path": str(folder)} | kwargs)
        return stack.enter_context(contextlib.closing(server))

    with contextlib.ExitStack() as stack:
        yield start
