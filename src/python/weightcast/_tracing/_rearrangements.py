"""Boxes that hold elements of other tensors in an order that no view has, as when interleaved."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from weightcast._tensors import Box
from weightcast._tracing._moves import Index, Move, contiguous_strides, digits_of
from weightcast._tracing._regions import bounds_read


@dataclass(frozen=True, slots=True)
class Rearrangement:
    """A box of a tensor of `shape`, with the moves that fill it."""

    shape: Index
    box: Box
    moves: Sequence[Move]

    def make(self, sources: Mapping[str, torch.Tensor], dtype: torch.dtype) -> torch.Tensor:
        """The box's values, on the device of its sources."""
        levels, strides = contiguous_strides(self.shape), contiguous_strides(self.box.extent)

        def in_box(distance: int) -> int:
            return _dot(digits_of(distance, levels), strides)

        made = sources[self.moves[0].source].new_empty(self.box.extent, dtype=dtype)
        origin = _dot(self.box.offset, strides)
        for move in self.moves:
            source = sources[move.source].contiguous()
            first = source.storage_offset() + move.source_start
            place = made.as_strided(
                move.shape, list(map(in_box, move.strides)), in_box(move.start) - origin
            )
            place.copy_(source.as_strided(move.shape, move.source_strides, first))
        return made


def rearrangements_of(
    moves: Sequence[Move], shape: Index, holder_of: Callable[[str], Hashable]
) -> list[Rearrangement] | None:
    """Cuts a contiguous tensor into boxes, each of which the sources of one holder fill.

    Gives None if there are no such boxes, or if the moves leave gaps.
    """
    if not all(move.source and move.is_placed for move in moves):
        return None
    by_holder: dict[Hashable, list[Rearrangement]] = defaultdict(list)
    for move in dict.fromkeys(moves):
        found = by_holder[holder_of(move.source)]
        new = Rearrangement(shape, bounds_read(move.reversed(), shape), [move])
        while (met := next((it for it in found if _overlap(it.box, new.box)), None)) is not None:
            found.remove(met)
            new = Rearrangement(shape, _hull(met.box, new.box), [*met.moves, *new.moves])
        found.append(new)
    boxes = [it for found in by_holder.values() for it in found]
    sizes = [math.prod(it.box.extent) for it in boxes]
    filled = [sum(math.prod(move.shape) for move in it.moves) for it in boxes]
    return boxes if sizes == filled and sum(sizes) == math.prod(shape) else None


def _dot(index: Sequence[int], strides: Index) -> int:
    return sum(at * stride for at, stride in zip(index, strides, strict=True))


def _ends(box: Box) -> list[int]:
    return [at + size for at, size in zip(box.offset, box.extent, strict=True)]


def _overlap(one: Box, other: Box) -> bool:
    firsts, ends = map(max, one.offset, other.offset), map(min, _ends(one), _ends(other))
    return all(first < end for first, end in zip(firsts, ends, strict=True))


def _hull(one: Box, other: Box) -> Box:
    firsts, ends = tuple(map(min, one.offset, other.offset)), map(max, _ends(one), _ends(other))
    return Box(firsts, tuple(end - first for first, end in zip(firsts, ends, strict=True)))
