"""A server's config gives the formats that its layers may have, and names those that none makes."""

import json

import pytest
import torch

import weightcast as wc
from weightcast import Quantisation
from weightcast._engines._quantised._config import Scheme, read_config

CHANNEL, TENSOR = (1, None), (None, None)
BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
FP8_BLOCKS = Scheme(Quantisation("fp8", (128, 128), "slime"))
MODELOPT_FP8 = Scheme(Quantisation("fp8", TENSOR, scale_dtype=torch.float32), is_calibrated=True)
MODELOPT_NVFP4 = Quantisation("nvfp4", (1, 16), "modelopt")
INT4 = {"num_bits": 4, "group_size": 64}


def read(section, folder=None):
    return read_config(json.dumps({"quantization_config": section}), folder)


def compressed(storage, *weights, inputs=None, **more):
    groups = {
        str(at): {"weights": it, "input_activations": inputs} for at, it in enumerate(weights)
    }
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups} | more


@pytest.mark.parametrize(
    ("section", "scheme"),
    [
        (BLOCKS, FP8_BLOCKS),
        (BLOCKS | {"weight_block_size": [128.0, "128"]}, FP8_BLOCKS),
        (BLOCKS | {"scale_fmt": "ue8m0"}, Scheme(Quantisation("fp8_ue8m0", (128, 128), "slime"))),
        (
            {
                "quant_method": "fp8",
                "activation_scheme": "static",
                "weight_block_size": None,
                "fmt": None,
            },
            Scheme(Quantisation("fp8", TENSOR, "slime"), is_calibrated=True),
        ),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "fp8"}}, MODELOPT_FP8),
        ({"quant_algo": "NVFP4"}, Scheme(MODELOPT_NVFP4, is_calibrated=True)),
        ({"quant_method": "modelopt_fp4", "quant_algo": "W4A16_NVFP4"}, Scheme(MODELOPT_NVFP4)),
        # compressed-tensors has defaults for the type, the strategy and the symmetry.
        (compressed("pack-quantized", INT4), Scheme(Quantisation("int4", (1, 64)))),
        (
            compressed("pack-quantized", INT4 | {"actorder": "weight", "group_size": -1}),
            Scheme(Quantisation("int4", CHANNEL)),
        ),
        (
            compressed("int-quantized", {"strategy": "channel"}, inputs={"num_bits": 8}),
            Scheme(Quantisation("int8", CHANNEL), is_calibrated=True),
        ),
        (
            compressed(
                "float-quantized",
                {
                    "type": "float",
                    "block_structure": "64x128",
                    "strategy": "block",
                    "scale_dtype": "torch.float32",
                },
                inputs={"dynamic": True},
                sparsity_config={},
                transform_config={},
            ),
            Scheme(Quantisation("fp8", (64, 128), scale_dtype=torch.float32)),
        ),
    ],
)
def test_a_config_gives_its_scheme(section, scheme):
    config = read(section)
    assert (config.schemes, config.unsupported) == ((scheme,), ())


@pytest.mark.parametrize(
    ("section", "name"),
    [
        *(({"quant_method": it}, it) for it in ("awq", "gptq", "bitsandbytes", "quark")),
        (BLOCKS | {"fmt": "e5m2"}, "E5M2"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        (
            compressed("pack-quantized", INT4 | {"symmetric": False}),
            "INT4 by group with asymmetric",
        ),
        (compressed("pack-quantized", INT4 | {"actorder": "group"}), "activation ordering"),
        (compressed("pack-quantized", INT4 | {"actorder": True}), "activation ordering"),
        (
            compressed("pack-quantized", INT4, transform_config={"config_groups": {"u": {}}}),
            "transforms",
        ),
        (
            compressed("pack-quantized", INT4, sparsity_config={"format": "sparse-24-bitmask"}),
            "sparsity",
        ),
        (compressed("pack-quantized", INT4 | {"num_bits": 8}), "INT8 by group, stored as pack-"),
        (compressed("int-quantized", INT4), "INT4 by group, stored as int-"),
    ],
)
def test_what_cannot_be_made_is_named(section, name):
    config = read(section)
    assert config.schemes == ()
    [unsupported] = config.unsupported
    assert name in unsupported


def test_an_unsupported_group_does_not_hide_the_others():
    config = read(compressed("pack-quantized", INT4 | {"num_bits": 2}, INT4, None))
    assert config.schemes == (Scheme(Quantisation("int4", (1, 64))),)
    assert config.unsupported == ("compressed-tensors' INT2 by group, stored as pack-quantized",)


def test_the_config_is_found_wherever_the_engines_find_it(tmp_path):
    assert read_config('{"quantization_config": null, "text_config": null}', tmp_path) is None
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4"}, "c": {"quant_algo": "FP8"}}
    file = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(file), encoding="utf-8-sig")
    mixed = (MODELOPT_FP8, Scheme(MODELOPT_NVFP4, is_calibrated=True))
    assert read_config("{}", tmp_path).schemes == mixed
    assert read({"quant_algo": "MIXED_PRECISION"}, tmp_path).schemes == mixed
    for key in ("quantization_config", "compression_config"):
        for config in ({key: BLOCKS}, {"text_config": {key: BLOCKS}}):
            assert read_config(json.dumps(config), tmp_path).schemes == (FP8_BLOCKS,)


@pytest.mark.parametrize(
    "text", ["", "{", "[]", '{"quantization": {"quant_algo": "MIXED_PRECISION"}}']
)
def test_a_broken_file_is_refused(tmp_path, text):
    (tmp_path / "hf_quant_config.json").write_text(text)
    with pytest.raises(wc.ModelError, match=r"cannot be read.*hf_quant_config\.json"):
        read_config("{}", tmp_path)
