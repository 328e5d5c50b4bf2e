"""Counts the elements of vLLM's padded experts that a checkpoint fills.

vLLM rounds the sizes of experts up for its kernels, and records the true ones only if unquantised.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

import torch

_MX_GROUP = 32


def unpadded_elements(layer: Any, name: str, form: torch.Tensor) -> int:
    """`form` is the load-time parameter of `layer` that is called `name`."""
    if hasattr(form, "weight_loader_numel"):
        return int(form.weight_loader_numel)
    config = getattr(layer, "moe_config", None)
    has_rows = form.dim() == 3 or (form.dim() == 2 and name.endswith("_bias"))
    if config is None or not has_rows or not name.startswith(("w13_", "w2_")):
        return form.numel()

    size = config.intermediate_size_per_partition_unpadded
    if layer.quant_config and layer.quant_config.get_name() == "gpt_oss_mxfp4":
        # Its loader gives each rank whole groups, and the last ranks what is left.
        share = math.ceil(size / _MX_GROUP) * _MX_GROUP
        size = min(share, max(size * config.tp_size - share * config.tp_rank, 0))
    inner = Fraction(size, config.intermediate_size_per_partition)
    hidden = Fraction(config.hidden_dim_unpadded, config.hidden_dim)
    is_inner_first = name.startswith("w13_") != getattr(form, "is_transposed", False)
    shares = (inner, hidden) if is_inner_first else (hidden, inner)
    experts, *sides = form.shape
    return experts * math.prod(
        math.ceil(side * it) for side, it in zip(sides, shares, strict=False)
    )
