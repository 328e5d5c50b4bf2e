"""Saves the Python state around layers, so that a trial of the engine's code can be undone."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from weightcast._engines._kernel_tensors import KERNEL_ROOTS, items_of

_DEPTH = 4
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"_modules"}
_ABSENT = object()


def tables_of(owner: object) -> list[dict[str, Any]]:
    if isinstance(owner, nn.Module):
        return [vars(owner), owner._parameters, owner._buffers]
    return [getattr(owner, "__dict__", {})]


class Snapshot:
    """What a layer holds in lists and dicts, and in the objects of its quantisation and kernels.

    Args:
        seen: The ids of what other layers' snapshots have saved.
    """

    def __init__(self, layer: nn.Module, seen: set[int]) -> None:
        self._containers: list[tuple[str, Any, Any]] = []  # the attribute, the container, its copy
        self._tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
        for table in tables_of(layer):
            for name, value in table.items():
                if name not in _OF_EVERY_MODULE:
                    self._save(name, value, _DEPTH, seen)

    def new_values(self) -> Iterator[tuple[str, object]]:
        """What has been put into the containers since, each with the layer's attribute."""
        for name, container, saved in self._containers:
            before = items_of(saved)
            for key, value in items_of(container).items():
                if before.get(key, _ABSENT) is not value:
                    yield name, value

    def restore(self) -> None:
        for _, container, saved in self._containers:
            now, before = items_of(container), items_of(saved)
            if len(container) != len(saved) or any(
                now.get(key, _ABSENT) is not value for key, value in before.items()
            ):
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(saved)
        for tensor, data in self._tensors:
            if tensor.untyped_storage() is not data.untyped_storage():
                tensor.data = data

    def _save(self, name: str, value: object, depth: int, seen: set[int]) -> None:
        if id(value) in seen or isinstance(value, str | int | float | None):
            return
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided:
                self._tensors.append((value, value.data))
            return
        if isinstance(value, nn.Module) and (name not in KERNEL_ROOTS or depth < _DEPTH):
            return
        is_container = isinstance(value, dict | list | set | tuple)
        if not depth or not (is_container or name in KERNEL_ROOTS):
            return
        seen.add(id(value))
        container = value if is_container else items_of(value)
        if isinstance(container, dict | list | set):
            self._containers.append((name, container, copy.copy(container)))
        for item in list(items_of(container).values()):
            self._save(name, item, depth - 1, seen)


@contextlib.contextmanager
def restoring(modules: Iterable[nn.Module], deeply: Iterable[nn.Module] = ()) -> Iterator[None]:
    """Restores the modules' attributes, parameters and buffers, and snapshots of some of them."""
    tables = [table for module in modules for table in tables_of(module)]
    copies = [dict(table) for table in tables]
    seen: set[int] = set()
    snapshots = [Snapshot(layer, seen) for layer in deeply]
    try:
        yield
    finally:
        for table, saved in zip(tables, copies, strict=True):
            table.clear()
            table.update(saved)
        for snapshot in snapshots:
            snapshot.restore()
