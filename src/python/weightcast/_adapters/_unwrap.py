"""A model as it was before DDP, FSDP, DeepSpeed, compilation or checkpointing wrapped it."""

from __future__ import annotations

import sys
from collections.abc import Mapping

import torch
from torch import nn

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def unwrap(
    module: nn.Module, replaced: Mapping[nn.Module, Mapping[str, nn.Parameter | None]] | None = None
) -> nn.Module:
    """A module tree with the original names and classes, which shares all tensors and hooks.

    Args:
        replaced: For some modules, parameters that their copies have instead. None removes one.
    """
    if (wrapped := wrapped_by(module)) is not None:
        return unwrap(wrapped, replaced)

    children = {
        name: it if it is None else unwrap(it, replaced) for name, it in module._modules.items()
    }
    if replaced and (own := replaced.get(module)):
        kept = {name: it for name, it in module._parameters.items() if name not in own}
        parameters = kept | {name: it for name, it in own.items() if it is not None}
        clone = shallow_copy(module, _modules=children, _parameters=parameters)
        for name in own:
            vars(clone).pop(name, None)  # FSDP1 leaves views as plain attributes.
        return clone
    if children == module._modules and _original_class(module) is type(module):
        return module
    return shallow_copy(module, _modules=children)


def wrapped_by(module: nn.Module) -> nn.Module | None:
    engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", ())
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel, engine)):
        return module._modules["module"]
    return next((module._modules[it] for it in _WRAPPED_CHILDREN if it in module._modules), None)


def shallow_copy(module: nn.Module, **attributes: object) -> nn.Module:
    """A shallow copy, of the original class, in which `attributes` are replaced."""
    clone = object.__new__(_original_class(module))
    vars(clone).update(vars(module), **attributes)
    return clone


def live_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and persistent buffers themselves, under every name that they have."""
    # Unlike named_parameters(), this makes FSDP2 put its shards back. After a forward pass a
    # module may hold gathered copies instead, which an optimizer step leaves stale.
    state = unwrap(model).state_dict(keep_vars=True)
    return {name: it for name, it in state.items() if name.rpartition(".")[2] != "_extra_state"}


def _original_class(module: nn.Module) -> type[nn.Module]:
    # fully_shard makes a subclass, and transformers looks its converters up by the class's name.
    return next(
        cls
        for cls in type(module).__mro__
        if issubclass(cls, nn.Module) and not cls.__module__.startswith("torch.distributed.")
    )
