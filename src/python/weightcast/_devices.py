"""Resolves device arguments, and tells where tensors are stored."""

from collections.abc import Iterable

import torch


def resolve_device(device: torch.device | str) -> torch.device:
    """Gives an accelerator its index now, because the current one differs from thread to thread."""
    place = torch.device(device)
    if place.type in ("cpu", "meta") or place.index is not None:
        return place
    return torch.device(place.type, torch.get_device_module(place).current_device())


def gpu_of(tensors: Iterable[torch.Tensor]) -> int | None:
    return next((tensor.device.index for tensor in tensors if tensor.is_cuda), None)


def is_same_memory(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and one.is_set_to(other)
