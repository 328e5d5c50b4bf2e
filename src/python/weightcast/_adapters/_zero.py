"""Parameters that DeepSpeed's ZeRO-3 has partitioned. Stages 1 and 2 leave parameters whole."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

from weightcast._adapters._holding import FlatHolding, outdated
from weightcast._errors import UsageError


def is_partitioned(tensor: torch.Tensor) -> bool:
    return vars(tensor).get("ds_tensor") is not None


class Zero3Holding(FlatHolding):
    """Each rank has an equal run of the flattened parameter in `ds_tensor`, padded at the end."""

    def __init__(self, name: str, parameter: Any) -> None:
        self._name = name
        self._group = parameter.ds_process_group
        self._device = parameter.device  # `ds_tensor` may be on the host
        size, total = parameter.ds_tensor.ds_numel, parameter.ds_numel
        if size != -(-total // dist.get_world_size(self._group)):
            raise UsageError(
                f"{name} is partitioned over fewer ranks than its process group has, as by "
                "DeepSpeed's MiCS; use ZeRO-3 or hpZ, or gather it in a from_stream"
            )
        start = min(size * dist.get_rank(self._group), total)
        super().__init__(parameter.ds_shape, range(start, min(start + size, total)))

    def peers(self) -> tuple[dist.ProcessGroup | None, torch.device]:
        return self._group or dist.group.WORLD, self._device

    def dtype_of(self, tensor: Any) -> torch.dtype:
        dtype: torch.dtype = tensor.ds_tensor.dtype
        return dtype

    def local(self, tensor: Any) -> torch.Tensor:
        if tensor.ds_shape != self.shape:
            raise outdated(f"{self._name} has been resized")
        if _is_gathered_by_program(tensor):
            gathered: torch.Tensor = tensor.data.reshape(-1)
            return gathered[self._run.start : self._run.stop]
        partition = tensor.ds_tensor
        if partition.status.name != "AVAILABLE":
            raise UsageError(
                f"DeepSpeed has swapped {self._name} out to NVMe; offload parameters to the CPU, "
                "or gather them in a from_stream"
            )
        if "ds_quant_scale" in vars(partition):
            raise UsageError(
                f"DeepSpeed holds {self._name} quantised; turn off "
                "zero_quantized_nontrainable_weights, or gather it in a from_stream"
            )
        memory: torch.Tensor = partition.data
        return memory[: len(self._run)]


def _is_gathered_by_program(parameter: Any) -> bool:
    """Whether it is inside `GatheredParameters`, where a program may edit the gathered copy.

    The copies that DeepSpeed gathers for itself may be rounded or quantised, so they are not sent.
    """
    if parameter.ds_status.name != "AVAILABLE" or parameter.shape != parameter.ds_shape:
        return False
    partitioning = sys.modules.get("deepspeed.runtime.zero.partition_parameters")
    mark = getattr(partitioning, "DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR", None)
    return mark is None or mark in vars(parameter)  # Older releases do not mark the context.
