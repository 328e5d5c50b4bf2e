"""Detects parameters that are only a shard or a packed form of the weight that they name.

Each library is recognised by the attributes that it sets, so none of them is imported.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import nn

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_FLATTENED = "is flattened and partitioned by FullyShardedDataParallel (unlike fully_shard)"
_ZERO_3 = "is partitioned by DeepSpeed ZeRO-3"
_SLICED = "is one rank's slice of a tensor-parallel layer"
# What modules call the number of ranks that share their weights.
_RANK_COUNTS = ("tp_size", "tp_world_size")
_MEGATRON_RANK_COUNTS = (
    "tensor_model_parallel_size",
    "expert_tensor_parallel_size",
    "expert_model_parallel_size",
    "pipeline_model_parallel_size",
)
# The size of a layer, and that of this rank's slice, in Megatron and the libraries derived from it.
_SLICED_SIZES = (
    ("output_size", "output_size_per_partition"),
    ("out_features", "output_size_per_partition"),
    ("input_size", "input_size_per_partition"),
    ("in_features", "input_size_per_partition"),
    ("num_embeddings", "num_embeddings_per_partition"),
)


def is_dtensor(tensor: torch.Tensor) -> TypeGuard[DTensor]:
    # DTensor is slow to import, and a model that has any has imported it.
    package = sys.modules.get("torch.distributed.tensor")
    return package is not None and isinstance(tensor, package.DTensor)


def is_flattened(tensor: torch.Tensor) -> bool:
    return bool(vars(tensor).get("_fsdp_flattened"))


def why_partial(model: nn.Module, *, for_writing: bool) -> str | None:
    """Names a parameter whose shape or elements are not those of the weight, with the cause."""
    return next(_faults(model, "", for_writing, is_one_rank=False), None)


def why_not_gathered(name: str, tensor: torch.Tensor) -> str | None:
    """Says why a stream's tensor is certainly partial or packed, or returns None.

    Only the tensor is available, and a gathered one may still have its parameter's attributes.
    """
    marks = vars(tensor)
    if is_dtensor(tensor):
        return None
    if cause := _why_marked(tensor, for_writing=False):
        return cause
    is_empty = tensor.shape == (0,)
    if marks.get("_is_flat_param") or (is_flattened(tensor) and is_empty):
        return _FLATTENED
    if is_empty and name.endswith("weight") and "deepspeed" in sys.modules:
        return _ZERO_3  # `state_dict` drops the marks
    is_sliced = marks.get("tensor_model_parallel") and marks.get("parallel_mode") != "duplicated"
    if is_sliced and isinstance(tensor, nn.Parameter) and _megatron_slices(name) > 1:
        return _SLICED
    return None


def _megatron_slices(name: str) -> int:
    state = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return 1
    if ".experts." in name:
        return int(state.get_expert_tensor_parallel_world_size())
    return int(state.get_tensor_model_parallel_world_size())


def why_unreadable(tensor: torch.Tensor) -> str | None:
    """The cause, if the tensor's values do not lie in its own memory."""
    if tensor.is_meta:
        return "is offloaded, or has not been loaded from the meta device"
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return f"is sharded or packed inside a {type(tensor).__name__}"
    if tensor.is_quantized or tensor.layout != torch.strided:
        return f"is packed as {tensor.dtype if tensor.is_quantized else tensor.layout}"
    return None


def merged_adapters(model: nn.Module) -> list[str]:
    """The PEFT layers whose base weights now include their adapters, which they do not apply."""
    return [name for name, it in model.named_modules() if vars(it).get("merged_adapters")]


def _faults(module: nn.Module, path: str, for_writing: bool, is_one_rank: bool) -> Iterator[str]:
    own = vars(module)
    is_megatron, counts = _rank_counts(own)
    is_one_rank = all(it == 1 for it in counts) if counts else is_one_rank
    tensors = {name: it for name, it in module._parameters.items() if it is not None}

    for name, tensor in tensors.items():
        if cause := _fault_of(tensor, for_writing, is_one_rank):
            yield f"{path}{name} {cause}"
        elif _is_sliced(own) and not is_dtensor(tensor):
            yield f"{path}{name} {_SLICED}"
    where = path.removesuffix(".") or "the model"
    if is_megatron and not is_one_rank:
        yield f"{where} is one rank's part of a Megatron model (see docs/megatron.md)"
    if "bucket_groups" in own and getattr(own.get("ddp_config"), "overlap_param_gather", False):
        yield f"{where} overlaps Megatron's parameter gathers (see docs/megatron.md)"
    if "_packed_params" in module._modules:
        yield f"{where} is quantised and packed by torch.ao"
    if "_fsdp_wrapped_module" in module._modules or _has_lost_parameters(own):
        yield f"{where} {_FLATTENED}"

    for name, child in module._modules.items():
        if child is not None:
            yield from _faults(child, f"{path}{name}.", for_writing, is_one_rank)


def _rank_counts(own: Mapping[str, Any]) -> tuple[bool, list[int]]:
    """Whether the module is Megatron's, and over how many ranks it says that it is spread."""
    settings = getattr(own.get("config"), "__dict__", {})
    if all(name in settings for name in _MEGATRON_RANK_COUNTS):
        return True, [settings[name] or 1 for name in _MEGATRON_RANK_COUNTS]
    return False, [own[name] for name in _RANK_COUNTS if isinstance(own.get(name), int)]


def _is_sliced(own: Mapping[str, Any]) -> bool:
    sizes = [(own[part], own.get(whole)) for whole, part in _SLICED_SIZES if part in own]
    return any(isinstance(a, int) and isinstance(b, int) and a < b for a, b in sizes)


def _has_lost_parameters(own: Mapping[str, Any]) -> bool:
    """Whether FSDP1 has replaced parameters by plain attributes, which `state_dict` omits."""
    views = [it for it in own.values() if type(it) is torch.Tensor]
    return any(getattr(it._base, "_is_flat_param", False) for it in views)


def _fault_of(tensor: torch.Tensor, for_writing: bool, is_one_rank: bool) -> str | None:
    marks = vars(tensor)
    if isinstance(tensor, nn.UninitializedParameter):
        return "belongs to a lazy module that has not run yet"
    if not marks or is_dtensor(tensor):
        return None
    if cause := _why_marked(tensor, for_writing):
        return cause
    if marks.get("_is_flat_param") or is_flattened(tensor):
        return _FLATTENED
    if marks.get("tensor_model_parallel") and not is_one_rank:
        return _SLICED
    if marks.get("allreduce") is False and marks.get("group_name", "ep_size_1") != "ep_size_1":
        return "belongs to experts that DeepSpeed numbers anew on each rank"
    return None


def _why_marked(tensor: torch.Tensor, for_writing: bool) -> str | None:
    """Checks DeepSpeed's and bitsandbytes' attributes, which give the tensor's present state."""
    marks = vars(tensor)
    if "ds_id" in marks:
        is_gathered = getattr(marks.get("ds_status"), "name", None) == "AVAILABLE"
        if for_writing or not is_gathered or tensor.shape != marks.get("ds_shape"):
            return _ZERO_3
    has_scales = marks.get("quant_state") is not None or marks.get("SCB") is not None
    if has_scales or ("SCB" in marks and not tensor.is_floating_point()):
        return "is quantised and packed by bitsandbytes"
    return None
