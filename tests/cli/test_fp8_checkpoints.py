"""Checkpoints that are already FP8 send their weights and scales as they are."""

import json

import numpy as np
import pytest
from launching import plan, plan_refusal, ranks_for, refusal, sync
from oracle import check_dumps
from tensors import Tensor, read_file, to_floats

CASES = [
    # These trainers hold a block twice, cut through blocks, and share blocks among ranks.
    ("llama-wide-block", "plain", "tp=1", "tp=2"),
    ("llama-wide-block", "fp8-block", "tp=4", "tp=1"),
    ("qwen3_moe-wide-block", "transposed", "tp=2,etp=2", "tp=4,ep=4"),
    ("deepseek_v3-wide-block", "fp8-block,transposed,mla", "tp=4,etp=4", "tp=2"),
    ("llama-wide-channel", "plain", "tp=2", "tp=4"),
    ("deepseek_v3-wide-channel", "fp8-channel,transposed,mla", "tp=2,etp=2", "tp=2"),
]
DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "attention_bias": False,
    "first_k_dense_replace": 3,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "kv_lora_rank": 512,
    "model_type": "deepseek_v3",
    "moe_intermediate_size": 2048,
    "moe_layer_freq": 1,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_attention_heads": 128,
    "num_hidden_layers": 61,
    "num_key_value_heads": 128,
    "num_nextn_predict_layers": 1,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "quantization_config": {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
    },
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "v_head_dim": 128,
    "vocab_size": 129280,
}
WEIGHT = "model.layers.1.self_attn.v_proj.weight"
SCALE = f"{WEIGHT}_scale_inv"


@pytest.mark.parametrize(("name", "layout", "trainer", "rollout"), CASES)
def test_a_b_a_leaves_the_stored_bytes(models, dump, name, layout, trainer, rollout):
    flags = ["--model", models / name, "--steps", 4, "--layout", layout, "--check"]
    sync(models / f"{name}-next", trainer, rollout, "--dump", dump, *flags)
    check_dumps(dump, models / name, rollout, layout)


@pytest.mark.parametrize("name", ["llama-wide-block", "deepseek_v3-wide-channel"])
def test_the_config_alone_gives_the_checkpoints_plan(models, copy_of, name):
    from_config = plan(copy_of(name, weights=False), "tp=2", "tp=2")
    assert from_config == plan(models / name, "tp=2", "tp=2") | {"dtypes_from": "config"}


@pytest.mark.parametrize("name", ["deepseek_v3-wide-block", "deepseek_v3-wide-channel"])
def test_random_codes_times_their_scales_look_like_weights(copy_of, tmp_path, name):
    folder = copy_of(name, weights=False)
    files = []
    for trainer in ["tp=1", "tp=4,etp=4"]:
        sync(folder, trainer, "tp=1", "--random", "--layout", "mla", "--dump", tmp_path / trainer)
        files.append(tmp_path / trainer / "engine0-rank0.safetensors")
    assert files[0].read_bytes() == files[1].read_bytes()

    held = read_file(files[0])
    assert held["model.layers.1.mlp.experts.w13_weight"].dtype == "F8_E4M3"
    for key, tensor in held.items():
        assert np.isfinite(to_floats(tensor)).all(), key
        assert "_scale" not in key or (to_floats(tensor) > 0).all(), key
    dequantised = to_floats(held["model.layers.1.self_attn.W_UV"])
    assert dequantised.std() == pytest.approx(0.02, rel=0.2)


def test_deepseek_v3_plans_at_its_published_size(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V3))
    flags = ["--layout", "fp8-block,mla", "--bucket-size", "256MiB"]
    forecast = plan(tmp_path, "tp=8,ep=8", "tp=8,ep=8", *flags)
    assert 671e9 < forecast["model_bytes"] < 674e9
    message = plan_refusal(tmp_path, "--rollout", "tp=32")
    assert "576 of the rows of model.layers.0.mlp.gate_proj.weight (18432)" in message
    assert "tp can be 1, 2, 4, 8, 16" in message


def unquantise(tensors):
    tensors[WEIGHT] = Tensor("BF16", tensors[WEIGHT].array.astype(np.uint16))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: x.pop(SCALE), f"FP8 with no scale: {WEIGHT} needs {SCALE}"),
        (unquantise, f"{SCALE} with {WEIGHT} (bfloat16)"),
        (lambda x: x.update({SCALE: Tensor("F32", x[SCALE].array[:1])}), f"{SCALE} is [1, 2]"),
        (lambda x: (unquantise(x), x.pop(SCALE)), f"different dtypes: {WEIGHT} (bfloat16) with"),
    ],
    ids=["no scale", "stray scale", "wrong shape", "half of a fusion"],
)
def test_a_weight_at_odds_with_its_scale_is_refused(edited, dump, spoil, cause):
    with edited("llama-wide-block") as (folder, tensors):
        spoil(tensors)
    assert cause in refusal(ranks_for(folder, "tp=1", "tp=1", "--dump", dump))
    assert not dump.exists()


def test_an_engine_that_cuts_a_block_is_refused(models):
    message = refusal(ranks_for(models / "qwen3_moe-wide-block", "tp=1", "tp=4"))
    assert "64 of the rows of model.layers.0.mlp.experts.0.gate_proj.weight (256)" in message
    assert "tp can be 1, 2; or make ep equal to tp" in message


def test_another_quantisation_is_refused_with_those_that_work(tmp_path):
    config = DEEPSEEK_V3 | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = plan_refusal(tmp_path)
    assert all(word in message for word in ["awq", "[128, 128]", "per channel"])
