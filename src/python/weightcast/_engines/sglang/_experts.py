"""What one rank's `FusedMoE` holds, which differs from vLLM's in its order and padding."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from weightcast import Box, LocalTensor, ModelError, Part, Role, TensorSpec


def expert_shape(layer: Any, elements: int, *, is_down: bool) -> tuple[int, int, int]:
    experts, hidden = layer.num_local_experts, layer.hidden_size
    rows = elements // (experts * hidden)
    return (experts, hidden, rows) if is_down else (experts, rows, hidden)


def share_of_experts(layer: Any, whole: Sequence[LocalTensor]) -> LocalTensor:
    """`whole` is an uncut w13 or w2, and then the shared expert's matrix if that is fused in."""
    is_down = whole[0].role == Role.experts_down
    halves = 1 if is_down else 2
    matrices = [
        part.tensor for local in whole for part in sorted(local.parts, key=lambda it: it.at)
    ]
    experts = [matrices[at : at + halves] for at in range(0, len(matrices), halves)]
    count, width = layer.num_local_experts, layer.intermediate_size_per_partition
    if count * layer.moe_ep_size != len(experts) or len({it.shape for it in matrices}) > 1:
        raise ModelError(f"the server's {whole[0].spec.name} is not an even share of the experts")
    hidden, length = matrices[0].shape if is_down else matrices[0].shape[::-1]

    # With padded loading, the last ranks get all of the padding.
    step = width if layer.use_padded_loading else length // layer.moe_tp_size
    start = min(step * layer.moe_tp_rank, length)
    real = min(step, length - start)
    is_up_first = layer.use_flashinfer_trtllm_moe != bool(
        getattr(layer.quant_method, "load_up_proj_weight_first", False)
    )

    def pair(across: int, along: int) -> tuple[int, int]:
        return (across, along) if is_down else (along, across)

    parts, padding = [], []
    for slot, own in enumerate(experts[count * layer.moe_ep_rank :][:count]):
        for half, matrix in enumerate(own[::-1] if is_up_first else own):
            if real:
                box = Box(pair(0, start), pair(hidden, real))
                parts.append(Part(matrix, box, (slot, *pair(0, half * width))))
            if real < width:
                at = (slot, *pair(0, half * width + real))
                padding.append(Box(at, (1, *pair(hidden, width - real))))
    spec = TensorSpec(
        whole[0].spec.name, whole[0].spec.dtype, (count, *pair(hidden, halves * width))
    )
    return dataclasses.replace(whole[0], spec=spec, parts=parts, padding=padding)
