"""Which boxes of a DTensor a rank holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from weightcast._adapters._holding import Holding, outdated
from weightcast._errors import UsageError
from weightcast._tensors import Box
from weightcast._tracing._moves import contiguous_strides


class Split(NamedTuple):
    """One mesh dimension cuts a tensor dimension into `ways` parts. This rank has `ours`."""

    ways: int
    ours: int
    # A strided shard first cuts the dimension into this many blocks, and then splits each.
    blocks: int = 1


class _Run(NamedTuple):
    start: int
    length: int
    local_start: int


class DTensorHolding(Holding):
    def __init__(self, name: str, tensor: DTensor) -> None:
        super().__init__(tensor.shape)
        self._name = name
        self._mesh, self._placements = tensor.device_mesh, tensor.placements
        runs = _runs_of(name, tensor)
        boxes = [] if runs is None else list(product(*runs))
        self.boxes = [
            Box(tuple(run.start for run in box), tuple(run.length for run in box)) for box in boxes
        ]
        self.local_shape = tuple(sum(run.length for run in its) for its in runs or ())
        self._slices = [
            tuple(slice(run.local_start, run.local_start + run.length) for run in box)
            for box in boxes
        ]

    def sharding(self) -> object:
        return self._mesh, self._placements

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(tensor, DTensor) or _sharding_of(tensor) != self.sharding():
            raise outdated(f"{self._name} has been sharded in another way")
        with torch.no_grad():
            return tensor.to_local()

    def substitute(self, given: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(given, DTensor):
            return given
        return self.local(given) if self.sharding() == _sharding_of(given) else None

    def views(self, local: torch.Tensor) -> list[torch.Tensor]:
        return [local] if len(self._slices) == 1 else [local[it] for it in self._slices]

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        shape, stride = torch.Size(self.shape), contiguous_strides(self.shape)
        with torch.no_grad():
            moved = local.to(self._mesh.device_type)  # FSDP2 may keep its shards on the host
            sharded = DTensor.from_local(
                moved, self._mesh, self._placements, shape=shape, stride=stride
            )
            return sharded.full_tensor()

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        total = partial.to(self._mesh.device_type, copy=True)
        for dim, placement in enumerate(self._placements):
            if self.seat() and not isinstance(placement, Replicate):
                dist.all_reduce(total, group=self._mesh.get_group(dim))
        return total

    def seat(self) -> tuple[int, int] | None:
        if (coordinate := self._mesh.get_coordinate()) is None:
            return None
        number = sum(map(int.__mul__, coordinate, contiguous_strides(self._mesh.shape)))
        return number, self._mesh.size()


def _sharding_of(tensor: DTensor) -> object:
    return tensor.device_mesh, tensor.placements


def _runs_of(name: str, tensor: DTensor) -> list[list[_Run]] | None:
    """The runs of indices that this rank holds in each dimension, if it is in the mesh."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None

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

    return [
        _runs(held_indices(torch.arange(size, device="cpu"), its_splits))
        if its_splits
        else [_Run(0, size, 0)]
        for size, its_splits in zip(tensor.shape, splits, strict=True)
    ]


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
