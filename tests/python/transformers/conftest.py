"""These tests share the helpers of the adapters' tests."""

import os
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "adapters"))
os.environ.update(DS_ACCELERATOR="cpu", TQDM_DISABLE="1")


@pytest.fixture(scope="session")
def on_ranks():
    from gloo_ranks import gloo_ranks

    preload = ["deepspeed", "transformers.models.llama.modeling_llama", "weightcast"]
    with gloo_ranks(3, preload) as run:
        yield run
