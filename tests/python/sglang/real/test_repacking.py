"""Layers that SGLang quantises or repacks come back as a cold load leaves them.

SGLang's own layers and post-processing run. The kernels that they call are stand-ins.
"""

import pytest
from cold_loads import assert_equals_cold_load
from delta_net import FEW_STATES
from kernels import as_on_a_gpu, with_amx, with_flashinfer
from models import quantised, rewrite, save_pair
from test_models import TWO

import weightcast as wc


def compressed(form, weights, activations=None, ignore=()):
    symmetric = {"symmetric": True, "dynamic": False}
    group = {"targets": ["Linear"], "weights": symmetric | weights}
    if activations:
        group["input_activations"] = symmetric | activations
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$", *ignore],
    }


BYTES = {"num_bits": 8, "type": "int"}
SCHEMES = {
    # Post-processing transposes each matrix, also the one from which MLA's are derived before that.
    "int8": (
        "deepseek_v3",
        wc.Quantisation("int8", (1, None)),
        lambda name: "_proj" in name and "experts" not in name,
        compressed(
            "int-quantized",
            BYTES | {"strategy": "channel"},
            BYTES | {"strategy": "token", "dynamic": True},
            ["re:.*experts.*"],
        ),
    ),
    # Marlin's experts have another shape, and are marked as converted.
    "int4": (
        "qwen3_moe",
        wc.Quantisation("int4", (1, 32)),
        lambda name: "experts" in name,
        compressed(
            "pack-quantized",
            {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
            ignore=["re:.*self_attn.*"],
        ),
    ),
    # Attention has scales that the checkpoint lacks, and MLA's matrices get a scale of their own.
    "fp8": (
        "deepseek_v3",
        wc.Quantisation("fp8", (64, 64), "slime"),
        lambda name: "_proj" in name,
        {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [64, 64]},
    ),
}


@pytest.mark.parametrize(
    ("scheme", "sends"),
    [
        ("int8", "floats"),
        pytest.param("int4", "floats", marks=pytest.mark.slow),
        pytest.param("fp8", "floats", marks=pytest.mark.slow),
        pytest.param("int4", "codes", marks=pytest.mark.slow),
        pytest.param("fp8", "codes", marks=pytest.mark.slow),
    ],
)
def test_a_quantised_model(tmp_path, scheme, sends):
    model_type, quantisation, is_chosen, config = SCHEMES[scheme]
    for name, floats in zip(("first", "second"), save_pair(tmp_path, model_type), strict=True):
        codes = quantised(floats, quantisation, is_chosen)
        rewrite(tmp_path / name / "target", codes, quantization_config=config)
    weights = codes if sends == "codes" else floats
    assert assert_equals_cold_load(tmp_path, weights, TWO, as_on_a_gpu) <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["flashinfer_trtllm", "flashinfer_trtllm_routed"])
def test_padded_experts_in_flashinfers_blocks(tmp_path, backend):
    _, weights = save_pair(tmp_path, "qwen3_moe", moe_intermediate_size=192)
    flags = f"{TWO} --moe-runner-backend {backend}"
    assert assert_equals_cold_load(tmp_path, weights, flags, with_flashinfer) <= 1.1


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "flags"), [("deepseek_v3", ""), ("qwen3_next", FEW_STATES)])
def test_weights_packed_for_amx(tmp_path, model_type, flags):
    """MLA's matrices are packed too, and so is the delta net's view of its convolution."""
    _, weights = save_pair(tmp_path, model_type)
    assert assert_equals_cold_load(tmp_path, weights, flags, with_amx) <= 1.1
