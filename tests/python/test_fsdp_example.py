"""examples/fsdp.py under torchrun, with a real checkpoint from the hub's cache."""

from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from ranks import torchrun
from transformers import AutoModelForCausalLM

EXAMPLE = Path(__file__).parents[2] / "examples" / "fsdp.py"
TRAINERS, ENGINES, STEPS = 2, 2, 2


@pytest.fixture(scope="module")
def checkpoint():
    files = ["*.json", "*.safetensors", "merges.txt"]
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)


@pytest.fixture(scope="module")
def record(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    flags = [f"--model={checkpoint}", f"--engines={ENGINES}", f"--steps={STEPS}"]
    print(torchrun(TRAINERS + ENGINES, EXAMPLE, *flags, f"--record={folder}", timeout=500))
    yield lambda name: torch.load(folder / f"{name}.pt", mmap=True)
    for file in folder.glob("*.pt"):
        file.unlink()  # a gigabyte, which pytest would keep


@pytest.fixture(scope="module")
def models(checkpoint, record):
    """Each version, loaded cold: the checkpoint, then the trainer's own exports."""
    torch.set_num_threads(1)  # as in the engines, so that sums are taken in the same order
    models = [
        AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.bfloat16)
        for _ in range(STEPS + 1)
    ]
    for version in range(1, STEPS + 1):
        models[version].load_state_dict(record(f"version-{version}"))
    return models


@pytest.fixture(scope="module")
def engines(record):
    """For each engine: its steps, as (version, tokens, logits), and its last weights."""
    return [record(f"engine-{number}") for number in range(ENGINES)]


@torch.inference_mode()
def next_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0, -1]


def test_engines_hold_the_trainers_export_bit_for_bit(record, engines):
    export = record(f"version-{STEPS}")
    for _, weights in engines:
        assert weights.keys() == export.keys()
        for name, tensor in export.items():
            assert torch.equal(weights[name].view(torch.int16), tensor.view(torch.int16)), name


def test_engines_generated_with_every_version_in_turn(engines):
    for steps, _ in engines:
        versions = [version for version, _, _ in steps]
        assert versions == sorted(versions)
        assert set(versions) == set(range(STEPS + 1))


def test_every_step_saw_the_one_version_that_the_gate_gave(engines, models):
    expected = {}
    for steps, _ in engines:
        for version, tokens, logits in steps:
            if (version, tokens) not in expected:
                expected[version, tokens] = next_logits(models[version], tokens)
            assert torch.equal(logits, expected[version, tokens]), (version, tokens)


def test_engines_agree_with_the_trainers_forward_pass_to_rounding(record, engines, models):
    tokens, trained = record("trainer-0")
    for steps, _ in engines:
        # The steps of the last version whose tokens begin the text that the trainer read
        shared = {
            prefix: logits
            for version, prefix, logits in steps
            if version == STEPS and list(prefix) == tokens[0, : len(prefix)].tolist()
        }
        assert shared
        for prefix, logits in shared.items():
            expected = trained[len(prefix) - 1]
            error = (logits - expected).norm() / expected.norm()
            stale = (next_logits(models[STEPS - 1], prefix) - expected).norm() / expected.norm()
            print(f"after {len(prefix)} tokens: off by {error:.4f}; a version before, {stale:.4f}")
            assert error < 0.1 < stale
