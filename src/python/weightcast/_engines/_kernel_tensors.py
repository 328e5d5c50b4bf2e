"""Keeps kernel-owned tensors, such as derived scales, at the addresses that CUDA graphs captured.

Post-processing builds new kernel objects with new tensors. Their values go into the old tensors,
which then replace the new ones in those objects.
"""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

_Path = tuple[Any, ...]  # of attributes, keys and indices

KERNEL_ROOTS = ("quant_method", "scheme")
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType)
_DEPTH = 10


class KernelTensors:
    def __init__(self) -> None:
        # These are never freed, since a CUDA graph may use one that a later kernel object lacks.
        self._held: dict[nn.Module, dict[_Path, torch.Tensor]] = {}

    def find(self, layers: Iterable[nn.Module]) -> None:
        """Searches now, so that an update only follows the paths that were found."""
        tensorless: dict[int, object] = {}
        for layer in layers:
            roots = {root: getattr(layer, root, None) for root in KERNEL_ROOTS}
            found = dict(_search(roots, (), {id(layer)}, tensorless))
            self._held[layer] = self._held.get(layer, {}) | found

    def of(self, layer: nn.Module) -> list[torch.Tensor]:
        return list(self._held.get(layer, {}).values())

    def copy_back(self, layer: nn.Module) -> None:
        for (root, *path), old in self._held.get(layer, {}).items():
            _put_back(getattr(layer, root, None), tuple(path), old)


def items_of(value: object) -> dict[Any, object]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    return {} if isinstance(value, _OPAQUE) else getattr(value, "__dict__", {})


def _search(
    value: object, path: _Path, above: set[int], tensorless: dict[int, object]
) -> Iterator[tuple[_Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if not value.is_meta and value.layout == torch.strided:
            yield path, value.data
        return
    is_layer = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    if id(value) in above or id(value) in tensorless or len(path) > _DEPTH:
        return
    if (is_layer and len(path) > 1) or not (items := items_of(value)):
        return
    inside = above | {id(value)}
    found = [
        it for key, item in items.items() for it in _search(item, (*path, key), inside, tensorless)
    ]
    if not found:
        tensorless[id(value)] = value
    yield from found


def _put_back(value: Any, path: _Path, old: torch.Tensor) -> object:
    """Copies the tensor at `path` into `old`, and returns `value` with `old` in its place."""
    if not path:
        # A tensor of another shape or dtype is scratch, which kernels grow as they run.
        if not isinstance(value, torch.Tensor) or _form(value) != _form(old):
            return value
        if old.is_set_to(value.data):
            return value
        distinct = tuple(slice(None) if step else slice(1) for step in old.stride())
        with torch.inference_mode():  # in which `old` may have been made
            old[distinct].copy_(value.data[distinct])
        return old
    items = items_of(value)
    if path[0] not in items:
        return value
    item = _put_back(items[path[0]], path[1:], old)
    if item is items[path[0]]:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))((items | {path[0]: item}).values())
    (value if isinstance(value, list) else items)[path[0]] = item
    return value


def _form(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device
