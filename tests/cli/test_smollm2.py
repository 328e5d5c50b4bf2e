"""A real checkpoint, straight from the hub's cache. Without it, these fail."""

from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from launching import sync
from oracle import check_dumps


@pytest.fixture(scope="module")
def smollm2():
    files = ["config.json", "*.safetensors"]
    return Path(snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files))


@pytest.mark.parametrize(
    ("trainer", "rollout"), [("tp=3,pp=2", "tp=1,replicas=3"), ("tp=1", "tp=3")]
)
def test_dumps_are_slices_of_the_checkpoint(smollm2, dump, trainer, rollout):
    sync(smollm2, trainer, rollout, "--dump", dump)
    check_dumps(dump, smollm2, rollout)
