"""Refreshes the copies of weights that some layers make in their first forward pass.

SGLang never makes them again, so they would go on serving the old weights. They are listed here
because a trace of the loader does not see the forward pass.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from weightcast._tracing._operators import tensors_in


def _padded_mix(layer: Any) -> Any:
    kernels = importlib.import_module("sglang.kernels.ops.gemm.hc_mix_splitk")
    return kernels.permute_pad_up_weight(layer.input_mix_weight_up.weight, layer.hc_count)


def _packed_mix(layer: Any) -> Any:
    kernels = importlib.import_module("aiter.ops.flydsl.hc_mix")
    down, up = layer.input_mix_weight_down.weight, layer.input_mix_weight_up.weight
    return kernels.pack_hc_weights(down, up, layer.hc_count)


# By the attribute that holds the copy.
_CACHES: dict[str, Callable[[Any], Any]] = {
    "_weight_fp32": lambda layer: layer.weight,  # GLM's router, in 0.5.15
    "_mix_up_weight_padded": _padded_mix,  # hyper-connections
    "_mix_flydsl_weights": _packed_mix,  # the same, on ROCm
    "_qk_gamma_bf16": lambda layer: (layer.q_norm.weight, layer.k_norm.weight),  # Inkling
    "_hpc_q_norm_w_fp32": lambda layer: layer.q_norm.weight,  # HunYuan V3
    "_hpc_k_norm_w_fp32": lambda layer: layer.k_norm.weight,
}


def refresh_forward_caches(model: nn.Module) -> None:
    for layer in model.modules():
        for name in _CACHES.keys() & (vars(layer).keys() | layer._buffers.keys()):
            if (old := getattr(layer, name)) is None:
                continue
            new = _CACHES[name](layer)
            pairs = zip(tensors_in(old), tensors_in(new), strict=True)
            with torch.inference_mode():  # in which the copy may have been made
                for copy, weight in pairs:
                    copy.copy_(weight)
