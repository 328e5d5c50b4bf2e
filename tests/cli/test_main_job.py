"""SmolLM2-135M's shape goes from tp=3,pp=2 to three engines, byte for byte, with no download."""

import importlib.util
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from gpu_jobs import NCCL, lines_of, own_view, require_gpus
from launching import ranks_for
from oracle import check_dumps
from tensors import Tensor, write_file

TRAINER, ROLLOUT = "tp=3,pp=2", "tp=1,replicas=3"
HIDDEN, INNER, KEYS, VOCABULARY, LAYERS = 576, 1536, 192, 49152, 30
PARAMETERS = 134_515_008
CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "tie_word_embeddings": True,
}
LAYER = {
    "input_layernorm": [HIDDEN],
    "self_attn.q_proj": [HIDDEN, HIDDEN],
    "self_attn.k_proj": [KEYS, HIDDEN],
    "self_attn.v_proj": [KEYS, HIDDEN],
    "self_attn.o_proj": [HIDDEN, HIDDEN],
    "post_attention_layernorm": [HIDDEN],
    "mlp.gate_proj": [INNER, HIDDEN],
    "mlp.up_proj": [INNER, HIDDEN],
    "mlp.down_proj": [HIDDEN, INNER],
}
SHAPES = {"embed_tokens": [VOCABULARY, HIDDEN], "norm": [HIDDEN]} | {
    f"layers.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in LAYER.items()
}


def save(folder, seed):
    """Every bit is random, but for one of the exponent, which keeps the values finite."""
    generator = np.random.default_rng(seed)
    tensors = {
        f"model.{name}.weight": Tensor(
            "BF16", generator.integers(1 << 16, size=shape, dtype="u2") & 0xBFFF
        )
        for name, shape in SHAPES.items()
    }
    folder.mkdir()
    write_file(folder / "model.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    return folder


@pytest.fixture
def scratch():
    """pytest would keep its 1.3 GB."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def run_two_versions(scratch, transport, *flags, **how):
    first, second, dump = save(scratch / "first", 1), save(scratch / "second", 2), scratch / "dump"
    flags = ["--model", second, "--dump", dump, "--check", "--json", *flags]
    reports = lines_of(ranks_for(first, TRAINER, ROLLOUT, *flags), **how)
    check_dumps(dump, second, ROLLOUT)
    facts = [(it["version"], it["transport"], it["engines"], it["checked"]) for it in reports]
    assert facts == [(1, transport, 3, True), (2, transport, 3, True)]
    assert all(report["bytes_received_max"] >= 2 * PARAMETERS for report in reports)


def test_on_the_gpu(scratch):
    require_gpus()
    run_two_versions(scratch, "nccl", *NCCL)


def test_on_the_host(scratch):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    assert own_view()["torch_has_cuda"] == (torch / "lib/libtorch_cuda.so").exists()
    run_two_versions(scratch, "mpi", script='CUDA_VISIBLE_DEVICES= exec "$@"')
