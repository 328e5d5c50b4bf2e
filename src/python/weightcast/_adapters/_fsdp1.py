"""Reads parameters that `FullyShardedDataParallel` has flattened, without importing FSDP."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from weightcast._adapters._holding import FlatHolding
from weightcast._errors import UsageError


class Fsdp1Holding(FlatHolding):
    """One of the parameters in a handle's flat parameter, of which each rank has an equal run."""

    def __init__(self, handle: Any, index: int) -> None:
        flat = handle.flat_param
        self._handle, self._index = handle, index
        if flat._param_extensions[index] is not None:
            raise UsageError(
                f"{flat._fqns[index]} is sliced by tensor parallelism and then flattened by "
                "FullyShardedDataParallel; use fully_shard, or gather it in a from_stream"
            )
        share = flat._shard_param_infos[index]
        start, count = share.intra_param_start_idx or 0, share.numel_in_shard or 0
        self._offset = share.offset_in_shard or 0
        strides = None if flat._contiguities[index] else tuple(flat._strides[index])
        super().__init__(flat._shapes[index], range(start, start + count), strides)

    def peers(self) -> tuple[dist.ProcessGroup | None, torch.device]:
        handle = self._handle
        return handle.process_group if handle.uses_sharded_strategy else None, handle.device

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        flat = self._handle.flat_param
        dtype: torch.dtype = vars(flat).get("_local_shard", flat).dtype
        return dtype

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        handle, flat = self._handle, self._handle.flat_param
        start, count = self._offset, len(self._run)
        memory: torch.Tensor = flat.data
        master = vars(flat).get("_local_shard", memory)  # set by the first forward pass
        is_sharded = memory.shape == flat._sharded_size
        if handle._training_state.name == "SUMMON_FULL_PARAMS" and not is_sharded:
            start += handle.rank * flat._sharded_size.numel()  # The program may edit this copy.
        elif not is_sharded or memory.dtype != master.dtype:
            memory = master  # A forward pass has left a gathered or rounded copy in its place.
        elif (rebound := self._rebound()) is not None:
            return rebound
        return memory[start : start + count]

    def _rebound(self) -> torch.Tensor | None:
        """Returns the parameter's own memory, if the program has assigned it new `data`.

        With `use_orig_params`, FSDP copies that into the flat parameter only in the next forward
        pass.
        """
        flat = self._handle.flat_param
        name, module, _ = flat._param_infos[self._index]
        own = module._parameters.get(name)
        if not isinstance(own, nn.Parameter) or own.numel() != len(self._run):
            return None
        if own.untyped_storage() is flat.untyped_storage():
            return None
        return own.detach().reshape(-1)


def flattened_by(
    wrapper: nn.Module,
) -> Iterator[tuple[Fsdp1Holding, torch.Tensor, list[tuple[nn.Module, str]]]]:
    """Each parameter of this one wrapper, with each module that has it and its name there.

    Without `use_orig_params`, FSDP drops the parameter, so one on the meta device stands for it.
    """
    handle = vars(wrapper).get("_handle") if "_fsdp_wrapped_module" in wrapper._modules else None
    if handle is None:
        return
    flat = handle.flat_param
    places = {(it.module, it.param_name): [(it.module, it.param_name)] for it in flat._param_infos}
    for tie in flat._shared_param_infos:
        places[tie.prim_module, tie.prim_param_name].append((tie.module, tie.param_name))
    for index, ((module, name), names) in enumerate(places.items()):
        if flat._params:
            original = flat._params[index]
        else:
            original = torch.empty(0, device="meta", requires_grad=flat.requires_grad)
            vars(original)["_fsdp_flattened"] = True
            if name == "weight":  # bitsandbytes' layers have their weight's mark too.
                vars(original)["quant_state"] = vars(module).get("quant_state")
        yield Fsdp1Holding(handle, index), original, names
