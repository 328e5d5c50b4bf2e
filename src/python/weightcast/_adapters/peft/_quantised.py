"""Base weights that bitsandbytes has quantised, which are dequantised one box at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

from weightcast._adapters._holding import Holding, boxes_of_run
from weightcast._adapters._whole import is_dtensor
from weightcast._adapters._zero import Zero3Holding, is_partitioned
from weightcast._errors import UsageError
from weightcast._tensors import Box, Shape, slices_of
from weightcast._tracing._moves import contiguous_strides


def is_quantised(module: nn.Module) -> bool:
    """Whether the module's `weight` is in one of bitsandbytes' formats."""
    own = vars(module)
    if not any(it.__module__.startswith("bitsandbytes.") for it in type(module).__mro__):
        return False
    return "quant_state" in own or ("state" in own and not own["state"].has_fp16_weights)


def recognise(module: nn.Module, parameter: torch.Tensor) -> Holding | None:
    """Has `LiveTensors` take a packed weight as the tensor of bytes that it is."""
    if not is_quantised(module) or parameter is module._parameters.get("bias"):
        return None
    if is_partitioned(parameter):
        return Zero3Holding("a quantised weight", parameter)
    return None if is_dtensor(parameter) else Holding(parameter.shape)


class FourBit:
    """Codes of half a byte in row-major order, with a scale for each block of them.

    A rank may hold any run of the codes, as under FSDP and ZeRO-3, but it has all the scales.
    """

    def __init__(self, name: str, state: Any, holding: Holding, itemsize: int) -> None:
        if getattr(state, "packing_format_for_cpu", False):
            raise UsageError(
                f"bitsandbytes has repacked {name} for inference on this CPU; call the model's "
                "state_dict() first, which undoes that"
            )
        self._state = state
        self.shape: Shape = tuple(state.shape)
        self.dtype: torch.dtype | None = state.dtype
        self._strides = contiguous_strides(self.shape)
        first = min((box.offset[0] for box in holding.boxes), default=0)
        count = sum(box.extent[0] for box in holding.boxes)
        self._start, total = 2 * itemsize * first, math.prod(self.shape)
        run = range(self._start, min(self._start + 2 * itemsize * count, total))
        self.boxes = list(boxes_of_run(run, self.shape, self._strides))

    def values(self, local: torch.Tensor, box: Box) -> torch.Tensor:
        from bitsandbytes import functional

        state, size = self._state, self._state.blocksize
        first = sum(map(int.__mul__, box.offset, self._strides))
        last = first + sum((it - 1) * by for it, by in zip(box.extent, self._strides, strict=True))
        blocks = range(first // size, last // size + 1)

        # The rank may lack the ends of the first block and the last, which zeros stand in for.
        held = local.reshape(-1).view(torch.uint8)
        begin, end = ((it * size - self._start) // 2 for it in (blocks.start, blocks.stop))
        padding = max(-begin, 0), max(end - len(held), 0)
        codes = nn.functional.pad(held[max(begin, 0) : end], padding)

        scales = state.absmax
        if state.nested:
            scales = functional.dequantize_blockwise(scales, state.state2) + state.offset
        part = functional.QuantState(
            scales[blocks.start : blocks.stop].to(local.device, torch.float32, copy=True),
            shape=torch.Size((len(blocks), size)),
            blocksize=size,
            quant_type=state.quant_type,
            dtype=state.dtype,
        )
        values: torch.Tensor = functional.dequantize_4bit(codes.view(-1, 1), part).contiguous()
        origin = int(values.storage_offset()) + first - blocks.start * size
        return values.as_strided(box.extent, self._strides, origin)


class EightBit:
    """A matrix of int8, with a scale for each row."""

    def __init__(self, scales: torch.Tensor, holding: Holding) -> None:
        self._scales = scales
        self.shape, self.boxes = holding.shape, holding.boxes
        self.dtype: torch.dtype | None = None  # It is not recorded.

    def values(self, local: torch.Tensor, box: Box) -> torch.Tensor:
        from bitsandbytes import functional

        rows, columns = slices_of(box)
        scales = self._scales[rows].to(local.device)
        values: torch.Tensor = functional.int8_vectorwise_dequant(local[rows, columns], scales)
        return values


def packing_of(name: str, module: Any, weight: Any, holding: Holding) -> FourBit | EightBit:
    """Finds a quantised weight's scales, which are on it or, after a forward pass, its module."""
    if "quant_state" in vars(module):
        if (state := vars(weight).get("quant_state") or module.quant_state) is not None:
            return FourBit(name, state, holding, holding.dtype_of(weight).itemsize)
    elif type(holding) is Holding:
        for scales in (vars(weight).get("SCB"), module.state.SCB):
            if scales is not None:
                return EightBit(scales, holding)
    raise UsageError(
        f"{name} belongs to a bitsandbytes layer, but has no scales yet, or is in 8 bits and "
        "sharded; move the model to its device before from_module, and shard only 4-bit layers"
    )
