"""Refreshes the copies of weights that some layers make in their first forward pass.

SGLang never makes them again, so they would go on serving the old weights.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _padded_mix(layer: Any) -> Any:
    kernels = importlib.import_module("sglang.kernels.ops.gemm.hc_mix_splitk")
    return kernels.permute_pad_up_weight(layer.input_mix_weight_up.weight, layer.hc_count)


# By the attribute that holds the copy.
_CACHES: dict[str, Callable[[Any], Any]] = {
    "_weight_fp32": lambda layer: layer.weight,  # GLM's router, in 0.5.15
    "_mix_up_weight_padded": _padded_mix,  # hyper-connections
    "_qk_gamma_bf16": lambda layer: (layer.q_norm.weight, layer.k_norm.weight),  # Inkling
}


def refresh_forward_caches(model: nn.Module) -> None:
    for layer in model.modules():
        for name in _CACHES.keys() & (vars(layer).keys() | layer._buffers.keys()):
            if (old := getattr(layer, name)) is None:
                continue
            new = _CACHES[name](layer)
            pairs = zip(old, new, strict=True) if isinstance(old, tuple) else [(old, new)]
            with torch.inference_mode():  # in which the copy may have been made
                for copy, weight in pairs:
                    copy.copy_(weight)
