"""Moves in the terms that the core uses: boxes of one tensor that equal boxes of others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import torch

from weightcast._tensors import Box
from weightcast._tracing._moves import (
    Index,
    Move,
    Piece,
    TooIntricateError,
    contiguous_strides,
    cut,
    digits_of,
)

_MOST_REGIONS = 256  # into which one move may be split


@dataclass(frozen=True, slots=True)
class Region:
    """A box of one tensor, which equals a box of the tensor called `source`."""

    offset: Index
    extent: Index
    source: str
    source_offset: Index
    # The source's dimension for each of this box's. It may be None where the extent is 1.
    source_dims: tuple[int | None, ...]

    @staticmethod
    def whole(source: str, shape: Sequence[int]) -> Region:
        origin = (0,) * len(shape)
        return Region(origin, tuple(shape), source, origin, tuple(range(len(shape))))

    @property
    def box(self) -> Box:
        return Box(self.offset, self.extent)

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

    def within(self, held: Region) -> Region | None:
        """Returns the part whose source elements lie in `held`, as a region of `held.source`.

        `held` is an untransposed region of this region's source.
        """
        offset, extent, source_offset = list(self.offset), list(self.extent), []
        for along, at in enumerate(self.source_offset):
            dim = self.source_dims.index(along) if along in self.source_dims else None
            first = max(at, held.offset[along])
            end = min(
                at + (1 if dim is None else self.extent[dim]),
                held.offset[along] + held.extent[along],
            )
            if end <= first and all(self.extent):
                return None
            if dim is not None:
                offset[dim], extent[dim] = offset[dim] + first - at, end - first
            source_offset.append(held.source_offset[along] + first - held.offset[along])
        return Region(
            tuple(offset), tuple(extent), held.source, tuple(source_offset), self.source_dims
        )


@dataclass(frozen=True, slots=True)
class Composite:
    """A tensor, with those of its boxes that are known to be boxes of other tensors."""

    shape: Index
    regions: Sequence[Region]
    gaps: Sequence[Box] = ()  # what no move has written

    @staticmethod
    def whole(source: str, shape: Sequence[int]) -> Composite:
        return Composite(tuple(shape), [Region.whole(source, shape)])


def composite_of(
    moves: Sequence[Move], shape: Index, strides: Index, shape_of: Callable[[str], Index]
) -> Composite | None:
    """The tensor that the moves fill, unless they compute, overwrite or are too intricate."""
    if not all(move.is_placed and (move.dtypes or not move.source) for move in moves):
        return None
    try:
        regions = [
            region
            for move in dict.fromkeys(moves)
            if move.source
            for region in _regions(move, shape, strides, shape_of(move.source))
        ]
        constants = [it for move in moves if not move.source for it in _boxes(move, shape, strides)]
    except TooIntricateError:
        return None
    if len(regions) == 1 and regions[0].extent == shape and not constants:
        return Composite(shape, regions)
    grid = Grid(shape, [region.box for region in regions] + constants)
    covered = Counter(cell for region in regions for cell in grid.cells(region.box))
    if max(covered.values(), default=0) > 1:
        return None
    if any(cell in covered for box in constants for cell in grid.cells(box)):
        return None
    gaps = [grid.box(cell) for cell in grid.cells(Box.whole(shape)) if cell not in covered]
    return Composite(shape, regions, gaps)


def boxes_read(moves: Sequence[Move], shape: Index) -> list[Box]:
    """Disjoint boxes of one source that hold all that these moves read from it."""
    boxes = list(dict.fromkeys(bounds_read(move, shape) for move in moves))
    if len(boxes) < 2:
        return boxes
    grid = Grid(shape, boxes)
    cells = [cell for box in boxes for cell in grid.cells(box)]
    if len(set(cells)) == len(cells):
        return boxes
    return [grid.box(cell) for cell in sorted(set(cells))]


class Grid:
    """The cells into which the faces of some boxes cut a tensor."""

    def __init__(self, shape: Index, boxes: Sequence[Box]) -> None:
        self._edges = [
            sorted({0, size}.union(*((it.offset[d], it.offset[d] + it.extent[d]) for it in boxes)))
            for d, size in enumerate(shape)
        ]
        self._numbers = [{edge: at for at, edge in enumerate(edges)} for edges in self._edges]

    def cells(self, box: Box) -> Iterator[Index]:
        sides = zip(self._numbers, box.offset, box.extent, strict=True)
        return product(*(range(numbers[at], numbers[at + size]) for numbers, at, size in sides))

    def box(self, cell: Index) -> Box:
        sides = [edges[at : at + 2] for edges, at in zip(self._edges, cell, strict=True)]
        return Box(tuple(first for first, _ in sides), tuple(end - first for first, end in sides))


def _levels(shape: Index, strides: Index) -> tuple[list[int | None], list[int]]:
    """A tensor's dimensions of more than one element, and their strides, from the outermost."""
    long = sorted((d for d, n in enumerate(shape) if n > 1), key=lambda dim: -strides[dim])
    dims: list[int | None] = list(long)
    levels = [strides[dim] for dim in long]
    if levels[-1:] != [1]:
        dims.append(None)
        levels.append(1)
    if any(outer == inner or outer % inner for outer, inner in pairwise(levels)):
        raise TooIntricateError
    return dims, levels


def _spread(values: Sequence[int], dims: Sequence[int | None], count: int, other: int) -> Index:
    """Values for the dimensions of `_levels`, as values for all `count` dimensions."""
    by_dim = dict(zip(dims, values, strict=True))
    return tuple(by_dim.get(dim, other) for dim in range(count))


def _boxes(move: Move, shape: Index, strides: Index) -> Iterator[Box]:
    dims, levels = _levels(shape, strides)
    for piece in cut(move, levels):
        count = len(shape)
        yield Box(_spread(piece.offset, dims, count, 0), _spread(piece.extent, dims, count, 1))


def _regions(move: Move, shape: Index, strides: Index, source_shape: Index) -> list[Region]:
    """Cuts the move by each tensor's dimensions in turn, until each piece is a box of both."""
    dims, levels = _levels(shape, strides)
    source_dims, source_levels = _levels(source_shape, contiguous_strides(source_shape))
    regions: list[Region] = []
    pending = [move]
    while pending:
        for offset, extent, source_start, steps in cut(pending.pop(), levels):
            start = sum(at * level for at, level in zip(offset, levels, strict=True))
            piece = Move(move.source, extent, source_start, steps, start, tuple(levels), ())
            parts = list(cut(piece.reversed(), source_levels))
            ours = sorted(it for it in zip(levels, extent, strict=True) if it[1] > 1)
            theirs = zip(parts[0].other_strides, parts[0].extent, strict=True)
            if len(parts) == 1 and ours == sorted(it for it in theirs if it[1] > 1):
                along = dict(zip(source_levels, source_dims, strict=True))
                paired = {
                    dim: along[step]
                    for dim, size, step in zip(dims, extent, steps, strict=True)
                    if size > 1
                }
                regions.append(
                    Region(
                        _spread(offset, dims, len(shape), 0),
                        _spread(extent, dims, len(shape), 1),
                        move.source,
                        _spread(parts[0].offset, source_dims, len(source_shape), 0),
                        tuple(paired.get(dim) for dim in range(len(shape))),
                    )
                )
            else:
                pending += _simpler(piece, parts, source_levels)
        if len(regions) + len(pending) > _MOST_REGIONS:
            raise TooIntricateError
    return regions


def _simpler(move: Move, parts: Sequence[Piece], source_levels: Sequence[int]) -> list[Move]:
    """Splits a move into its boxes of the source, or if it is one already, into slices."""
    moves = [
        Move(
            move.source,
            extent,
            sum(at * level for at, level in zip(offset, source_levels, strict=True)),
            tuple(source_levels),
            start,
            strides,
            (),
        )
        for offset, extent, start, strides in parts
    ]
    if len(moves) > 1:
        return moves
    # One tensor has a dimension that is several of the other's. The shortest is taken apart.
    finer = max(move, moves[0], key=lambda it: sum(size > 1 for size in it.shape))
    size, dim = min((size, dim) for dim, size in enumerate(finer.shape) if size > 1)
    if size > _MOST_REGIONS:
        raise TooIntricateError
    return [
        finer._replace(
            shape=(*finer.shape[:dim], 1, *finer.shape[dim + 1 :]),
            source_start=finer.source_start + index * finer.source_strides[dim],
            start=finer.start + index * finer.strides[dim],
        )
        for index in range(size)
    ]


def bounds_read(move: Move, shape: Index) -> Box:
    """A box of the source around all that the move reads."""
    levels = contiguous_strides(shape)
    first = digits_of(move.source_start, levels)
    last = list(first)
    for size, stride in zip(move.shape, move.source_strides, strict=True):
        last = [
            at + (size - 1) * it for at, it in zip(last, digits_of(stride, levels), strict=True)
        ]
    for dim in reversed(range(len(shape))):
        if last[dim] >= shape[dim]:  # the move wraps around this dimension
            if dim:
                last[dim - 1] += last[dim] // shape[dim]
                first[dim] = 0
            last[dim] = shape[dim] - 1
    return Box(tuple(first), tuple(end - at + 1 for at, end in zip(first, last, strict=True)))
