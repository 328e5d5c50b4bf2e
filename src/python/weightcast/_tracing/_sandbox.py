"""Runs torch code on real data, without letting it change any tensor that existed before."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from weightcast._tracing._moves import contiguous_strides, last_of
from weightcast._tracing._operators import Kind, Mode, aten, kind_of, tensors_in, written_by
from weightcast._tracing._tracer import Reader

_SLAB_BYTES = 1 << 22


class Sandbox(Mode):  # type: ignore[no-untyped-call]
    """While it is active, a storage that existed before is copied when it is first written.

    Operators then use the copy. They run on `device`, to which tensors of accelerators are copied.
    """

    def __init__(self, device: torch.device, read: Reader) -> None:
        super().__init__()
        self.views: dict[torch.UntypedStorage, list[torch.Tensor]] = {}
        """The caller adds storages as keys. Each list gains the views that operators write."""
        self._device, self._read = device, read
        self._own: WeakSet[torch.UntypedStorage] = WeakSet()
        self._copies: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        self._written: dict[torch.UntypedStorage, torch.Tensor] = {}

    def zeros(
        self, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None
    ) -> torch.Tensor:
        """A tensor that the code may write. On the host, only written pages take memory."""
        shape = tuple(shape)
        strides = contiguous_strides(shape) if strides is None else tuple(strides)
        size = max(last_of(0, shape, strides) + 1 if math.prod(shape) else 0, 1) * dtype.itemsize
        with _disable_current_modes():
            if self._device.type == "cpu" and size >= 1 << 20:
                memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
                flat = torch.frombuffer(memory, dtype=torch.uint8)
            else:
                flat = torch.zeros(size, dtype=torch.uint8, device=self._device)
            tensor = flat.view(dtype).as_strided(shape, strides).detach()
        self._own.add(tensor.untyped_storage())
        return tensor

    def redirect(self, tensor: torch.Tensor, to: torch.Tensor) -> None:
        """Makes operators use the storage of `to` in the place of the tensor's."""
        self._copies[tensor.untyped_storage()] = to
        self._own.add(tensor.untyped_storage())

    def written(self) -> dict[Any, torch.Tensor]:
        """The copies that were written in the place of storages that were not redirected."""
        return dict(self._written)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = kind_of(func), kwargs or {}
        if kind is Kind.view:
            return func(*args, **kwargs)
        if kind is Kind.composite:
            with self:
                return func.decompose(*args, **kwargs)
        written = written_by(func, args, kwargs)
        for tensor in written:
            self._copy(tensor)
            if (storage := tensor.untyped_storage()) not in self._own:
                self._written[storage] = self._copies[storage]
        if kwargs.get("device") and kwargs["device"].type != "cpu":
            kwargs = kwargs | {"device": self._device}
        inside_args, inside_kwargs = tree_map_only(torch.Tensor, self._inside, (args, kwargs))
        for view in map(self._inside, written):
            self.views.get(view.untyped_storage(), []).append(view)
        if func is aten.copy_.default and args[0].nbytes > _SLAB_BYTES:
            _copy_sparingly(*inside_args[:2])
            return args[0]
        result = func(*inside_args, **inside_kwargs)
        if written:
            return written[0] if isinstance(result, torch.Tensor) else result
        self._own.update(it.untyped_storage() for it in tensors_in(result))
        return result

    def _copy(self, tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage in self._own or storage in self._copies:
            return
        count = storage.nbytes() // tensor.dtype.itemsize
        copy = self._copies[storage] = self.zeros([count], tensor.dtype)
        if not tensor.is_meta:
            copy.copy_(self._read(tensor.as_strided([count], [1], 0)))

    def _inside(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu and tensor.device != self._device:
            self._copy(tensor)
        copy = self._copies.get(tensor.untyped_storage())
        return tensor if copy is None else same_view(tensor, copy)


def _copy_sparingly(target: torch.Tensor, values: torch.Tensor) -> None:
    """Copies `values`, but skips slabs that are zero on both sides, so their pages stay unused."""
    rows = max(_SLAB_BYTES * len(target) // target.nbytes, 1)
    slabs = (torch.split(it, rows) for it in (target, values.expand_as(target)))
    for ours, theirs in zip(*slabs, strict=True):
        if not (is_filled(theirs, 0) and is_filled(ours, 0)):
            ours.copy_(theirs)


def is_filled(tensor: torch.Tensor, value: float) -> bool:
    return as_integers(tensor).equal(as_integers(tensor.new_full((), value)).expand(tensor.shape))


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view that compares by its bits, whatever the dtype."""
    dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32}
    return tensor.view(dtypes.get(tensor.itemsize, torch.int64))


def same_view(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The view of `other`'s storage that `tensor` is of its own."""
    empty = torch.empty(0, dtype=tensor.dtype, device=other.device)
    return empty.set_(
        other.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
