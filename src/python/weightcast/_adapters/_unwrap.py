"""A model as it was before DDP, FSDP2, compilation and activation checkpointing wrapped it."""

from __future__ import annotations

import torch
from torch import nn

_WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrap(module: nn.Module) -> nn.Module:
    """A module tree with the original names and classes, which shares all tensors and hooks."""
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(module.module)
    for name in _WRAPPED_CHILDREN:
        if (wrapped := module._modules.get(name)) is not None:
            return unwrap(wrapped)

    children = {name: it if it is None else unwrap(it) for name, it in module._modules.items()}
    if children == module._modules and _original_class(module) is type(module):
        return module
    return shallow_copy(module, _modules=children)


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
