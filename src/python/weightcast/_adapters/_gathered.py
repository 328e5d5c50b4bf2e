"""Shards of the tensors whose converter cannot be traced, and so runs at each update."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence

import torch

from weightcast._adapters._held import CastOf
from weightcast._adapters._holding import boxes_of_run
from weightcast._adapters._live import Present
from weightcast._adapters._memory import Memory, is_freed, without_storage
from weightcast._adapters._saving import Untraced
from weightcast._tensors import CASTABLE, Shard
from weightcast._text import abridged
from weightcast._tracing._moves import contiguous_strides

_log = logging.getLogger("weightcast")


class GatheredShards:
    """Gathers one converter's inputs at a time. Each rank keeps only its share of the outputs."""

    def __init__(self, memory: Memory, untraced: Sequence[Untraced], cast_of: CastOf) -> None:
        self._memory, self._untraced, self._cast_of = memory, untraced, cast_of
        if names := [name for it in untraced for name in it.outputs]:
            _log.warning(
                "the converter of %s cannot be traced to boxes, so each update gathers and "
                "converts what it needs; all other tensors travel as shards",
                abridged(names),
            )

    def __call__(self, present: Present) -> list[Shard]:
        with torch.no_grad():
            return [shard for it in self._untraced for shard in self._shards(it, present)]

    def _shards(self, untraced: Untraced, present: Present) -> Iterator[Shard]:
        holdings = {name: self._memory.live.holdings[name] for name in untraced.inputs}
        seats = [seat for it in holdings.values() if (seat := it.seat())]
        if not seats:
            return
        number, count = max(seats, key=lambda it: it[1])

        whole, is_away = {}, False
        for name, holding in holdings.items():
            local = self._memory.local(name, present)
            if local.numel() and is_freed(local):
                # A plan can still be made. Should an update go on, no rank would send these.
                filling = math.nan if local.is_floating_point() else 0
                local, is_away = torch.full(local.shape, filling, dtype=local.dtype), True
            whole[name] = holding.gather(local)

        for name, tensor in untraced.save(whole).items():
            shape, size = tuple(tensor.shape), tensor.numel()
            cast = self._cast_of(name, untraced.inputs[0])
            dtype = cast if cast and tensor.dtype in CASTABLE else tensor.dtype
            share = range(size * number // count, size * (number + 1) // count)
            for box in boxes_of_run(share, shape, contiguous_strides(shape)):
                sides = zip(box.offset, box.extent, strict=True)
                view = tensor[tuple(slice(at, at + length) for at, length in sides)]
                if is_away:
                    view = without_storage(box.extent, tensor.dtype)
                elif count > 1:
                    view = view.clone()  # which lets the rest go
                yield Shard(name, shape, box.offset, view, dtype=dtype)
