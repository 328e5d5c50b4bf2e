"""The parameters and persistent buffers of a live Megatron model, under its own names."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightcast import TensorSpec, UsageError
from weightcast._adapters.module import Getter
from weightcast._names import Names


@dataclass(frozen=True)
class Member:
    """Where a model keeps one tensor. It holds no tensor, so that it cannot go stale."""

    name: str
    model: torch.nn.Module
    path: str

    def live(self) -> torch.Tensor:
        tensor: torch.Tensor = operator.attrgetter(self.path)(self.model)
        return tensor

    def spec(self) -> TensorSpec:
        """A router's bias counts as float32, to which a forward pass restores it."""
        live = self.live()
        dtype = torch.float32 if self.path.endswith("router.expert_bias") else live.dtype
        return TensorSpec(self.name, dtype, tuple(live.shape))

    def memory(self, get: Getter | None = None) -> torch.Tensor:
        """The model's current tensor at `path`, or what `get` returns for it."""
        tensor = self.live()
        if get is not None and not isinstance(tensor := get(self.name, tensor), torch.Tensor):
            raise UsageError(f"`get` returned {type(tensor).__name__} for {self.name}")
        data = memory_of(tensor)
        if data.is_meta or data.untyped_storage().nbytes() == 0:
            raise UsageError(
                f"{self.name} has no memory; if it is offloaded, bring it back, or on a trainer "
                "return its copy from `get`"
            )
        return data


def memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's data, which for Transformer Engine's GroupedTensor is an attribute."""
    flat: torch.Tensor | None = getattr(tensor, "rowwise_data", None)
    if flat is not None and flat.dtype == tensor.dtype:
        return flat.detach().view(tensor.shape)
    return tensor.detach()


def members_of(models: Sequence[Any], skip: Names) -> list[Member]:
    members = (
        Member(prefix + path, model, path)
        for prefix, model in prefixed(models)
        for path, _ in state_of(model)
    )
    return [it for it in members if it.name not in skip]


def prefixed(models: Sequence[Any]) -> list[tuple[str, Any]]:
    return [(f"model{index}." if len(models) > 1 else "", it) for index, it in enumerate(models)]


def state_of(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """Parameters and persistent buffers. state_dict() would pickle Transformer Engine's extras."""
    yield from model.named_parameters(remove_duplicate=False)
    for path, buffer in model.named_buffers(remove_duplicate=False):
        owner, _, name = path.rpartition(".")
        if name not in model.get_submodule(owner)._non_persistent_buffers_set:
            yield path, buffer
