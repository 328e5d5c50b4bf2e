"""A stack of experts is refused unless its matrices and their blocks can be told apart."""

import pytest
import torch

import weightcast as wc
from weightcast._engines._quantised._stacks import Stack


@pytest.mark.parametrize(
    ("shapes", "reason"),
    [
        ({"input_linear.weight": (4, 256, 64)}, "only as one of a gate_up_proj and a down_proj"),
        ({"gate_up_proj": (4, 256, 64)}, "only as one of"),
        ({"gate_up_proj": (4, 256, 64), "down_proj": (4, 128, 64)}, "only as one of"),
        ({"gate_up_proj": (4, 384, 64), "down_proj": (4, 64, 192)}, "128 rows would span gate"),
        (
            {
                "gate_up_proj": (4, 64, 256),
                "down_proj": (4, 128, 64),
                "gate_up_proj_bias": (4, 256),
            },
            "as in gpt-oss.*only to MXFP4",
        ),
    ],
)
def test_an_unclear_stack_is_refused(shapes, reason):
    specs = [wc.TensorSpec(f"mlp.experts.{end}", torch.bfloat16, it) for end, it in shapes.items()]
    with pytest.raises(wc.ModelError, match=f"{reason}.*; send "):
        Stack.of(specs[0], {spec.name: spec for spec in specs}, wc.Quantisation("fp8", (128, 128)))
