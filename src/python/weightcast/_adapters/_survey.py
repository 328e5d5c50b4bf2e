"""A quick walk over a model, which finds its tensors and shows whether anything else has changed.

`state_dict` and the guards take seconds on a model of 100,000 parameters. They need run again only
if the outline differs.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from weightcast import _core


class Survey(NamedTuple):
    tensors: list[torch.Tensor]
    """Every parameter and buffer, once for each name."""
    outline: int | None
    """A digest of names, tensors' types, and how many attributes each module and tensor has.

    None if a hook of the program's must run before the tensors are read.
    """


def survey(model: nn.Module) -> Survey:
    """Walks the model, after FSDP2 has replaced any gathered copies with its shards."""
    return Survey(*_core.survey_module(model, _reshard))


def _reshard(module: nn.Module) -> bool:
    """Runs FSDP2's hooks, and says whether `state_dict` would run no others."""
    if "_fsdp_wrapped_module" in module._modules:
        return True  # FSDP1's hook gathers, so it is unwrapped before `state_dict` runs.
    hooks = module._state_dict_pre_hooks.values()
    ours = [it for it in hooks if str(it.__module__).startswith("torch.distributed.fsdp._fully")]
    for hook in ours:
        hook(module, "", True)
    return len(ours) == len(hooks)
