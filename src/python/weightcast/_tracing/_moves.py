"""Strided copies between flat storages, and how they compose. Everything here is arithmetic."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

Index = tuple[int, ...]

_MOST_PIECES = 256  # into which one move is cut


class TooIntricateError(Exception):
    """The elements of a move do not form a few boxes, as when it takes every second column."""


class Move(NamedTuple):
    """Elements of the contiguous tensor called `source`, and where they lie in another storage.

    A move without a source writes constants over what earlier moves put there.
    """

    source: str
    shape: Index
    source_start: int
    source_strides: Index
    start: int
    strides: Index
    # The dtypes that the values have had, from the source's on. Arithmetic empties it.
    dtypes: tuple[torch.dtype, ...]
    # False if any element of the storage may depend on them. `start` and `strides` are then void.
    is_placed: bool = True

    def reversed(self) -> Move:
        return self._replace(
            source_start=self.start,
            source_strides=self.strides,
            start=self.source_start,
            strides=self.source_strides,
        )


class Piece(NamedTuple):
    """A box whose dimensions are given strides of one storage, and its view in the other."""

    offset: Index
    extent: Index
    other_start: int
    other_strides: Index


_Dim = tuple[int, int, int]  # a stride, the extent, and the stride in the other storage


def contiguous_strides(shape: Sequence[int]) -> Index:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def last_of(start: int, shape: Index, strides: Index) -> int:
    return start + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def digits_of(position: int, levels: Sequence[int]) -> list[int]:
    """The index of a position in a storage whose strides are `levels`, from the largest."""
    digits = []
    for level in levels:
        digit, position = divmod(position, level)
        digits.append(digit)
    return digits


def cut(move: Move, levels: Sequence[int]) -> Iterator[Piece]:
    """Cuts what a move writes into boxes. Each of `levels` divides the one before, down to 1."""
    pending = [(move.start, move.source_start, _merged(move))]
    count = 0
    while pending:
        start, other, dims = pending.pop()
        offset = digits_of(start, levels)
        if parts := _split(dims, offset, levels):
            count += len(parts)
            if count > _MOST_PIECES:
                raise TooIntricateError
            pending += [(start + a, other + b, rest) for a, b, rest in reversed(parts)]
            continue
        own = {stride: (extent, step) for stride, extent, step in dims}
        extent, steps = zip(*(own.get(level, (1, 0)) for level in levels), strict=True)
        yield Piece(tuple(offset), extent, other, steps)


def compose(earlier: Move, read: Move) -> Iterator[Move]:
    """The part of `earlier` that `read` takes from its storage, as moves to where it puts that."""
    dims = list(zip(read.shape, read.source_strides, read.strides, strict=True))
    repeats = [(size, stride) for size, step, stride in dims if size > 1 and not step]
    once = read._replace(shape=tuple(size if step else 1 for size, step, _ in dims)).reversed()
    levels = _chain(stride for it in (earlier, once) for stride, _, _ in _merged(it))
    wanted = list(cut(once, levels))
    for held in cut(earlier, levels):
        for want in wanted:
            first = list(map(max, held.offset, want.offset))
            shape = [
                min(a + m, b + n) - at
                for a, m, b, n, at in zip(*held[:2], *want[:2], first, strict=True)
            ]
            if min(shape) > 0:
                yield earlier._replace(
                    shape=(*shape, *(size for size, _ in repeats)),
                    source_start=_position(held, first),
                    source_strides=(*held.other_strides, *(0 for _ in repeats)),
                    start=_position(want, first),
                    strides=(*want.other_strides, *(stride for _, stride in repeats)),
                )


def _position(piece: Piece, index: Sequence[int]) -> int:
    steps = zip(index, piece.offset, piece.other_strides, strict=True)
    return piece.other_start + sum((at - origin) * stride for at, origin, stride in steps)


def _merged(move: Move) -> list[_Dim]:
    """The move's dimensions from the innermost, joined where both sides are contiguous."""
    dims: list[_Dim] = []
    for stride, size, step in sorted(
        zip(move.strides, move.shape, move.source_strides, strict=True)
    ):
        if size == 1:
            continue
        if dims and (stride, step) == (dims[-1][0] * dims[-1][1], dims[-1][2] * dims[-1][1]):
            dims[-1] = dims[-1][0], dims[-1][1] * size, dims[-1][2]
        else:
            dims.append((stride, size, step))
    return dims


def _chain(strides: Iterable[int]) -> list[int]:
    """Those of the strides that divide one another, from the largest down to 1."""
    levels = [1]
    for stride in sorted(set(strides)):
        if stride > levels[-1] and stride % levels[-1] == 0:
            levels.append(stride)
    return levels[::-1]


def _split(
    dims: list[_Dim], offset: Sequence[int], levels: Sequence[int]
) -> list[tuple[int, int, list[_Dim]]]:
    """Splits a move into parts that are closer to boxes, each with its offset in both storages.

    There are none if the dimensions already form a box at `offset`.
    """
    for at, (stride, size, step) in enumerate(dims):
        others = dims[:at] + dims[at + 1 :]
        if stride not in levels or any(stride == it[0] for it in others):
            if size > _MOST_PIECES:
                raise TooIntricateError
            return [(index * stride, index * step, others) for index in range(size)]
        if not (level := levels.index(stride)):
            continue
        radix = levels[level - 1] // stride
        if offset[level] + size <= radix:
            continue
        # Either a head up to the next boundary, or all the whole rows. The rest follows it.
        rows = 1 if offset[level] else size // radix
        length = radix - offset[level]
        head = [(stride, length, step), (stride * radix, rows, step * radix)]
        done = length * rows
        tail = [(stride, size - done, step)]
        parts = [(0, 0, head), (done * stride, done * step, tail)][: 1 + (done < size)]
        return [(a, b, sorted(others + [it for it in new if it[1] > 1])) for a, b, new in parts]
    return []
