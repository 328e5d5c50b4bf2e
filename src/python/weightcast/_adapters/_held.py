"""Shards that are views of this rank's own memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from weightcast._adapters._live import Present
from weightcast._adapters._memory import Memory, is_freed, without_storage
from weightcast._tensors import CASTABLE, Box, Shard
from weightcast._tracing._regions import Composite, Region

# Takes the names of a checkpoint's tensor and of the live one. None leaves the dtype as it is.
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
        self._memory, self._sources = memory, list(sources)
        self._rows = [
            (name, whole.shape, number, part, cast_of(name, region.source))
            for name, whole in checkpoint.items()
            for region in whole.regions
            for number, part in parts_of(region, memory.live.holdings[region.source].boxes)
        ]

    def __call__(self, present: Present, more: Sequence[Shard] = ()) -> Iterable[Shard]:
        views = {name: views_of(self._memory, name, present) for name in self._sources}
        shards = []
        for name, shape, number, part, cast in self._rows:
            source = views[part.source][number]
            freed = is_freed(source)
            view = without_storage(part.extent, source.dtype) if freed else part.view_of(source)
            dtype = cast if cast and view.dtype in CASTABLE else view.dtype
            shards.append(Shard(name, shape, part.offset, view, dtype=dtype))
        return [*shards, *more]


def parts_of(region: Region, boxes: Sequence[Box]) -> Iterator[tuple[int, Region]]:
    """What lies of a region in each box of its source: the box's number, and a region of it."""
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
