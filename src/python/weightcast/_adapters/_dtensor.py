"""Which boxes of a DTensor a rank holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from weightcast._errors import UsageError
from weightcast._tracing._regions import Composite, Region


class Split(NamedTuple):
    """What one dimension of the mesh does to one of the tensor's."""

    ways: int
    ours: int
    # A strided shard first cuts the dimension into this many blocks, and then splits each.
    blocks: int = 1


class _Run(NamedTuple):
    start: int
    length: int
    local_start: int


def held_part(name: str, tensor: DTensor) -> Composite:
    """The global tensor, with a region for each box that the local tensor `name` holds."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Composite(tuple(tensor.shape), [])

    splits: list[list[Split]] = [[] for _ in tensor.shape]
    for placement, ways, ours in zip(tensor.placements, mesh.shape, coordinate, strict=True):
        if isinstance(placement, _StridedShard):
            splits[placement.dim].append(Split(ways, ours, int(placement.split_factor)))
        elif isinstance(placement, Shard):
            splits[placement.dim].append(Split(ways, ours))
        elif not isinstance(placement, Replicate):
            raise UsageError(
                f"{name} is placed as {placement!r}, so no rank holds its values; "
                "redistribute it to Shard or Replicate"
            )

    runs = [
        _runs(held_indices(torch.arange(size, device="cpu"), its_splits))
        for size, its_splits in zip(tensor.shape, splits, strict=True)
    ]
    regions = [
        Region(
            offset=tuple(run.start for run in box),
            extent=tuple(run.length for run in box),
            source=name,
            source_offset=tuple(run.local_start for run in box),
            source_dims=tuple(range(tensor.ndim)),
        )
        for box in product(*runs)
    ]
    return Composite(tuple(tensor.shape), regions)


def held_indices(indices: torch.Tensor, splits: Sequence[Split]) -> torch.Tensor:
    """Those of `indices` that are left after `splits`, which are in the mesh's order."""
    if not splits:
        return indices
    split, *later = splits
    if split.blocks == math.prod(it.ways for it in later):
        # This is how FSDP2 says that it split what tensor parallelism had left. Where sizes are
        # uneven, reading it from left to right would give other rows than FSDP2 holds.
        return _chunk(held_indices(indices, later), split.ways, split.ours)
    blocks = (_chunk(indices, split.blocks, block) for block in range(split.blocks))
    return held_indices(torch.cat([_chunk(it, split.ways, split.ours) for it in blocks]), later)


def _chunk(indices: torch.Tensor, ways: int, which: int) -> torch.Tensor:
    step = -(-len(indices) // ways)
    return indices[which * step : (which + 1) * step]


def _runs(indices: torch.Tensor) -> list[_Run]:
    jumps = (indices.diff() != 1).nonzero().flatten() + 1
    edges = pairwise([0, *jumps.tolist(), len(indices)])
    return [_Run(int(indices[begin]), end - begin, begin) for begin, end in edges if end > begin]
