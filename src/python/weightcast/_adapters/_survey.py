"""A quick walk over a model, which finds its tensors and shows whether anything else has changed.

`state_dict` and the guards take seconds on a model of 100,000 parameters. They need run again only
if the outline differs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import nn


class Survey(NamedTuple):
    tensors: list[torch.Tensor]
    """Every parameter and buffer, once for each name."""
    outline: list[object] | None
    """Names, types, and how many attributes each module and tensor has. It refers to none of them.

    None if a hook of the program's must run before the tensors are read.
    """


def survey(model: nn.Module) -> Survey:
    """It first has FSDP2 put its shards back, in place of any copies that it has gathered."""
    modules: list[Any] = [model]
    tensors: list[Any] = []
    outline: list[object] = []
    has_hooks = False
    for module in modules:
        if module is None:
            outline.append(None)
            continue
        own = module.__dict__
        if own["_state_dict_pre_hooks"] and "_fsdp_wrapped_module" not in own["_modules"]:
            has_hooks |= not _reshard(module)
        outline.append(len(own) + len(own["_state_dict_hooks"]))
        if named := own["_parameters"]:
            outline += named
            tensors += named.values()
        if named := own["_buffers"]:
            outline += (*named, frozenset(own["_non_persistent_buffers_set"]))
            tensors += named.values()
        if named := own["_modules"]:
            outline += named
            modules += named.values()
    outline += map(type, tensors)
    tensors = [it for it in tensors if it is not None]
    outline += [len(it.__dict__) for it in tensors]
    return Survey(tensors, None if has_hooks else outline)


def _reshard(module: nn.Module) -> bool:
    """Runs FSDP2's hooks, and says whether they are all that the module has."""
    hooks = module._state_dict_pre_hooks.values()
    ours = [it for it in hooks if str(it.__module__).startswith("torch.distributed.fsdp._fully")]
    for hook in ours:
        hook(module, "", True)
    return len(ours) == len(hooks)
