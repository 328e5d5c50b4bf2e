"""The shards of a Megatron model whose checkpoint a framework's converter defines."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence

import torch

from weightcast import ModelError, Shard, UsageError
from weightcast._adapters.megatron._converters import Converter
from weightcast._adapters.megatron._proof import box_of, prove, random_like
from weightcast._adapters.megatron._state import Member, memory_of
from weightcast._adapters.megatron._trace import (
    Output,
    Unit,
    cause_of,
    is_own,
    own_rearrangements,
    trace,
    with_attributes,
)
from weightcast._adapters.module import Getter
from weightcast._tensors import CASTABLE
from weightcast._text import abridged
from weightcast._tracing._gathers import LocalGathers, ObservedGathers

_log = logging.getLogger("weightcast")
_TIED = ("word_embeddings.weight", "output_layer.weight")
Tensors = Mapping[str, torch.Tensor]


class Export:
    """Traces the converter once. At an update it runs only where it changes values."""

    def __init__(self, converter: Converter, members: Sequence[Member]) -> None:
        _refuse_wrapped(members)
        self._converter = converter
        self._shapes = {it.name: it.live().shape for it in members}
        self._units = trace(converter)
        prove(self._units, converter)
        # This rank's place among those that all get the whole tensors of a unit.
        self._places = {unit: self._try(unit) for unit in self._units if unit.obstacle}
        _refuse_unused(members, self._units)
        for unit in self._units:
            unit.outputs = [own for it in unit.outputs if (own := _own_part(it))]
        self._units = [it for it in self._units if it.outputs or it.obstacle]
        self._report()

    def shards(self, get: Getter | None) -> Iterator[Shard]:
        for unit in self._units:
            tensors = {it.name: self._memory(it, get) for it in unit.members}
            yield from self._gathered(unit, tensors) if unit.obstacle else self._held(unit, tensors)

    def _memory(self, member: Member, get: Getter | None) -> torch.Tensor:
        data = member.memory(get)
        if data.shape != self._shapes[member.name]:
            raise UsageError(
                f"{member.name} should have shape {list(self._shapes[member.name])} but has "
                f"{list(data.shape)}; if it was resized, call from_megatron again"
            )
        return data

    def _held(self, unit: Unit, tensors: Tensors) -> Iterator[Shard]:
        made: Tensors = {}
        if any(output.computed for output in unit.outputs):
            made = self._convert(unit, tensors, LocalGathers(lambda _, it: torch.zeros_like(it)))
        for output in unit.outputs:
            name, shape, dtype = output.spec.name, output.spec.shape, output.spec.dtype
            cast = dtype if dtype in CASTABLE else None
            for region in output.views:
                view = region.view_of(tensors[region.source])
                yield Shard(name, shape, region.offset, view, dtype=cast)
            for part in output.rearranged:
                yield Shard(name, shape, part.box.offset, part.make(tensors, dtype))
            for box in output.computed:
                yield Shard(name, shape, box.offset, box_of(made[name], box).clone(), dtype=cast)

    def _gathered(self, unit: Unit, tensors: Tensors) -> Iterator[Shard]:
        """Each of the ranks that gather keeps only its share of the rows."""
        rank, size = self._places[unit]
        for name, whole in self._convert(unit, tensors, contextlib.nullcontext()).items():
            if whole.dim() == 0:
                yield Shard.whole(name, whole)
                continue
            first, end = (len(whole) * it // size for it in (rank, rank + 1))
            if first < end:
                offset = (first, *(0,) * (whole.dim() - 1))
                yield Shard(name, tuple(whole.shape), offset, whole[first:end].clone())

    def _try(self, unit: Unit) -> tuple[int, int]:
        """Really runs the converter on random values, so that its refusals come now."""
        generator = torch.Generator().manual_seed(0)
        tensors = {it.name: random_like(it.live(), generator) for it in unit.members}
        observed = ObservedGathers()
        if self._convert(unit, tensors, observed):
            unit.used.update(tensors)
        return observed.rank, observed.size

    def _convert(
        self, unit: Unit, tensors: Tensors, mode: contextlib.AbstractContextManager[object]
    ) -> dict[str, torch.Tensor]:
        """The converter gets copies, since it may write to them, and NCCL needs them on the GPU."""
        copies = {}
        for member in unit.members:
            live = member.live()
            is_offloaded = live.is_cpu and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            device = torch.device("cuda") if is_offloaded else live.device
            copy = tensors[member.name].to(device, live.dtype, copy=True)
            copies[member.name] = with_attributes(copy, member)
        made: dict[str, torch.Tensor] = {}
        try:
            with torch.no_grad(), mode:
                for step in unit.steps:
                    made.update(self._converter.convert({it.name: copies[it.name] for it in step}))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise ModelError(
                f"the converter fails on {abridged(list(copies))} ({cause_of(error)}); if engines "
                "do not compute with a tensor, name it in skip"
            ) from error
        return made

    def _report(self) -> None:
        """Logs on the first of the ranks that gather together, and once for each cause."""
        names: dict[str, list[str]] = {}
        for unit, (rank, _) in self._places.items():
            if rank == 0:
                names.setdefault(unit.obstacle, []).extend(it.name for it in unit.members)
        for obstacle, members in names.items():
            _log.warning(
                "the converter cannot be traced for %s, so each update gathers and converts "
                "these whole. The cause: %s",
                abridged(members),
                obstacle,
            )


def _own_part(output: Output) -> Output | None:
    views = [it for it in output.views if is_own(it.source)]
    own = Output(output.spec, views, own_rearrangements(output.rearranged), output.computed)
    return own if own.views or own.rearranged or own.computed else None


def _refuse_wrapped(members: Sequence[Member]) -> None:
    wrapped = [it for it in members if type(memory_of(it.live())) is not torch.Tensor]
    if wrapped:
        raise ModelError(
            f"{abridged([it.name for it in wrapped])} cannot be sent, since a "
            f"{type(wrapped[0].live()).__name__} is not plain memory; keep the parameters "
            "unquantised, and whole across data-parallel ranks"
        )


def _refuse_unused(members: Sequence[Member], units: Sequence[Unit]) -> None:
    """A rank's slice of the vocabulary may be all padding, or a copy of a tied one."""
    used = {id(it.live()) for unit in units for it in unit.members if it.name in unit.used}
    unused = [
        it.name
        for it in members
        if it.live().requires_grad and id(it.live()) not in used and not it.path.endswith(_TIED)
    ]
    if unused:
        raise ModelError(
            f"the converter makes nothing of {abridged(unused)}, which training changes; if "
            "engines do not compute with these tensors, name them in skip"
        )
