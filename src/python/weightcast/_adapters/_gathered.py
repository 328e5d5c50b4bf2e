"""Shards of the tensors whose converter cannot be traced, and so runs at each update."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence

import torch

from weightcast._adapters._failures import DeferredFailure
from weightcast._adapters._held import CastOf
from weightcast._adapters._holding import boxes_of_run
from weightcast._adapters._live import Present
from weightcast._adapters._memory import Memory, without_storage
from weightcast._adapters._saving import Tensors, Untraced
from weightcast._tensors import CASTABLE, Shard, view_of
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

    def __call__(self, present: Present, is_reading: bool) -> list[Shard]:
        """Returns the shards. Unless `is_reading`, they have no memory and no collective runs."""
        shards: list[Shard] = []
        with DeferredFailure() as failure, torch.no_grad():
            for untraced in self._untraced:
                inputs = untraced.inputs
                seats = [seat for it in inputs if (seat := self._memory.live.holdings[it].seat())]
                if not seats:
                    continue
                seat = max(seats, key=lambda it: it[1])
                if is_reading:
                    shards += self._convert(untraced, present, seat, failure)
                else:
                    self._memory.learn_dtypes(inputs, present)
                    shards += self._share(untraced, None, *seat)
        return shards

    def _convert(
        self, untraced: Untraced, present: Present, seat: tuple[int, int], failure: DeferredFailure
    ) -> list[Shard]:
        whole = {name: self._memory.gather(name, present, failure) for name in untraced.inputs}
        with failure.deferred():
            return list(self._share(untraced, untraced.save(whole), *seat))
        return []

    def _share(
        self, untraced: Untraced, made: Tensors | None, number: int, count: int
    ) -> Iterator[Shard]:
        for name, spec in untraced.outputs.items():
            cast = self._cast_of(name, untraced.inputs[0])
            dtype = cast if cast and spec.dtype in CASTABLE else spec.dtype
            size = math.prod(spec.shape)
            share = range(size * number // count, size * (number + 1) // count)
            for box in boxes_of_run(share, spec.shape, contiguous_strides(spec.shape)):
                if made is None:
                    view = without_storage(box.extent, spec.dtype)
                else:
                    view = view_of(made[name], box)
                    view = view.clone() if count > 1 else view  # so the whole tensor can be freed
                yield Shard(name, spec.shape, box.offset, view, dtype=dtype)
