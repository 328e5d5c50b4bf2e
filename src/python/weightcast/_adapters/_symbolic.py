"""Tensors without data, which remember the boxes of other tensors that they are made of.

Code that only cuts, joins and transposes tensors runs on these unchanged, at any size and in no
memory. Its results then say where each element came from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import torch

Index = tuple[int, ...]
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Region:
    """A box of one tensor, which equals a box of the tensor called `source`."""

    offset: Index
    extent: Index
    source: str
    source_offset: Index
    # The source's dimension for each of this box's, or None for a new dimension of extent 1.
    source_dims: tuple[int | None, ...]

    def view_of(self, source: torch.Tensor) -> torch.Tensor:
        strides = source.stride()
        first = sum(at * stride for at, stride in zip(self.source_offset, strides, strict=True))
        return source.as_strided(
            self.extent,
            [1 if dim is None else strides[dim] for dim in self.source_dims],
            source.storage_offset() + first,
        )

    def reversed(self, name: str) -> Region:
        """The inverse mapping, from the source's box to that of this tensor, called `name`."""
        ours = {source_dim: dim for dim, source_dim in enumerate(self.source_dims)}
        dims = tuple(ours.get(dim) for dim in range(len(self.source_offset)))
        extent = tuple(1 if dim is None else self.extent[dim] for dim in dims)
        return Region(self.source_offset, extent, name, self.offset, dims)

    def _moved(self, dim: int, distance: int) -> Region:
        return replace(self, offset=_put(self.offset, dim, self.offset[dim] + distance))

    def _clipped(self, dim: int, start: int, stop: int) -> Region | None:
        first = max(start, self.offset[dim])
        length = min(stop, self.offset[dim] + self.extent[dim]) - first
        if length <= 0:
            return None
        source_offset = self.source_offset
        if (along := self.source_dims[dim]) is not None:
            skipped = first - self.offset[dim]
            source_offset = _put(source_offset, along, source_offset[along] + skipped)
        return replace(
            self,
            offset=_put(self.offset, dim, first),
            extent=_put(self.extent, dim, length),
            source_offset=source_offset,
        )


class SymbolicTensor:
    """A stand-in for a tensor. An operation that it lacks raises TypeError or AttributeError.

    The regions need not cover the tensor: a rank knows only its own part of a DTensor.
    """

    def __init__(self, shape: Sequence[int], regions: Iterable[Region]) -> None:
        self.shape = torch.Size(shape)
        self.ndim = len(shape)
        self.regions = list(regions)

    @staticmethod
    def whole(source: str, shape: Sequence[int]) -> SymbolicTensor:
        origin = (0,) * len(shape)
        region = Region(origin, tuple(shape), source, origin, tuple(range(len(shape))))
        return SymbolicTensor(shape, [region])

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        method = getattr(cls, func.__name__, None)
        return NotImplemented if method is None else method(*args, **(kwargs or {}))

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> SymbolicTensor:
        return self

    def transpose(self, dim0: int, dim1: int) -> SymbolicTensor:
        dims = list(range(self.ndim))
        dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
        return self._with_dims(dims)

    def squeeze(self, dim: int | None = None) -> SymbolicTensor:
        asked = range(self.ndim) if dim is None else [dim % self.ndim]
        return self._with_dims([d for d, n in enumerate(self.shape) if n != 1 or d not in asked])

    def unsqueeze(self, dim: int) -> SymbolicTensor:
        dims: list[int | None] = list(range(self.ndim))
        dims.insert(dim % (self.ndim + 1), None)
        return self._with_dims(dims)

    def chunk(self, chunks: int, dim: int = 0) -> tuple[SymbolicTensor, ...]:
        return self.split(-(-self.shape[dim] // chunks), dim)

    def split(self, sizes: int | Sequence[int], dim: int = 0) -> tuple[SymbolicTensor, ...]:
        size = self.shape[dim]
        bounds = (
            [*range(0, size, sizes), size] if isinstance(sizes, int) else [0, *accumulate(sizes)]
        )
        if bounds[-1] != size:
            raise ValueError(f"cannot split {self.shape} into {sizes} along {dim}")
        return tuple(self._slice(dim, start, stop) for start, stop in pairwise(bounds))

    def unbind(self, dim: int = 0) -> tuple[SymbolicTensor, ...]:
        return tuple(piece.squeeze(dim) for piece in self.chunk(self.shape[dim], dim))

    @staticmethod
    def cat(tensors: Sequence[SymbolicTensor], dim: int = 0) -> SymbolicTensor:
        if len({_put(tensor.shape, dim, 0) for tensor in tensors}) != 1:
            raise ValueError(f"cannot join {[tensor.shape for tensor in tensors]} along {dim}")
        *starts, size = accumulate((tensor.shape[dim] for tensor in tensors), initial=0)
        regions = [
            region._moved(dim, start)
            for tensor, start in zip(tensors, starts, strict=True)
            for region in tensor.regions
        ]
        return SymbolicTensor(_put(tensors[0].shape, dim, size), regions)

    @staticmethod
    def stack(tensors: Sequence[SymbolicTensor], dim: int = 0) -> SymbolicTensor:
        return SymbolicTensor.cat([tensor.unsqueeze(dim) for tensor in tensors], dim)

    def _slice(self, dim: int, start: int, stop: int) -> SymbolicTensor:
        clipped = (region._clipped(dim, start, stop) for region in self.regions)
        regions = [region._moved(dim, -start) for region in clipped if region]
        return SymbolicTensor(_put(self.shape, dim, stop - start), regions)

    def _with_dims(self, dims: Sequence[int | None]) -> SymbolicTensor:
        """Permutes the dimensions. None inserts a dimension of size 1."""

        def pick(values: Sequence[T], new: T) -> tuple[T, ...]:
            return tuple(new if dim is None else values[dim] for dim in dims)

        regions = [
            replace(
                region,
                offset=pick(region.offset, 0),
                extent=pick(region.extent, 1),
                source_dims=pick(region.source_dims, None),
            )
            for region in self.regions
        ]
        return SymbolicTensor(pick(self.shape, 1), regions)


def _put(values: Sequence[int], dim: int, value: int) -> Index:
    result = list(values)
    result[dim] = value
    return tuple(result)
