"""Shards that are views of this rank's own memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from weightcast import _core
from weightcast._adapters._live import Present
from weightcast._adapters._memory import Memory, is_freed, without_storage
from weightcast._tensors import Box, Shape, Shard
from weightcast._tracing._regions import Composite, Region

# Takes a tensor's checkpoint name and live name, and returns the dtype to cast to, or None.
CastOf = Callable[[str, str], torch.dtype | None]


class HeldShards:
    """What this rank holds of each of the checkpoint's tensors.

    Args:
        sources: The live tensors to read at each call, in the order in which `get` sees them.
        checkpoint: The checkpoint's tensors, as boxes of the whole live tensors.
    """

    def __init__(
        self,
        memory: Memory,
        sources: Sequence[str],
        checkpoint: Mapping[str, Composite],
        cast_of: CastOf,
    ) -> None:
        holdings = memory.live.holdings
        self._memory = memory
        # Plain tensors come first. They are looked up together, with no Python call for each.
        self._direct = [name for name in sources if memory.is_direct(name)]
        self._others = [name for name in sources if not memory.is_direct(name)]
        self._numbers = [memory.live.numbers[name] for name in self._direct]
        firsts: dict[str, int] = {}
        shapes: list[Shape] = []
        for name in self._direct + self._others:
            firsts[name] = len(shapes)
            shapes += [box.extent for box in holdings[name].boxes]
        rows = (
            (
                name,
                whole.shape,
                part.offset,
                part.extent,
                firsts[part.source] + number,
                part.source_offset,
                [-1 if dim is None else dim for dim in part.source_dims],
                cast_of(name, part.source),
            )
            for name, whole in checkpoint.items()
            for region in whole.regions
            for number, part in parts_of(region, holdings[region.source].boxes)
        )
        self._table = _core.ShardTable(shapes, rows)

    def __call__(self, present: Present, more: Sequence[Shard]) -> Iterable[Shard]:
        views = present.numbered(self._numbers)
        for name in self._others:
            views += views_of(self._memory, name, present)
        for number in self._table.misfits(views):  # `local` raises, unless the tensor was freed.
            views[number] = self._memory.local(self._direct[number], present)
        return self._table.shards(views, list(more))


def parts_of(region: Region, boxes: Sequence[Box]) -> Iterator[tuple[int, Region]]:
    """Intersects a region with boxes of its source. Yields each box's index with the overlap."""
    origin = (0,) * len(region.source_offset)
    for number, box in enumerate(boxes):
        if part := region.within(Region(box.offset, box.extent, region.source, origin, ())):
            yield number, part


def views_of(memory: Memory, name: str, present: Present) -> list[torch.Tensor]:
    """The memory of each box that this rank holds of a live tensor."""
    holding, local = memory.live.holdings[name], memory.local(name, present)
    if is_freed(local):
        return [without_storage(box.extent, local.dtype) for box in holding.boxes]
    return holding.views(local)
