"""The shards of a Megatron model whose checkpoint a framework's converter defines."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch

from weightcast import ModelError, Shard, UsageError
from weightcast._adapters._failures import DeferredFailure
from weightcast._adapters.megatron._converters import Converter
from weightcast._adapters.megatron._proof import prove, random_like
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
from weightcast._tensors import CASTABLE, Box, Shape, TensorSpec, view_of
from weightcast._text import abridged
from weightcast._tracing._gathers import LocalGathers, ObservedGathers

_log = logging.getLogger("weightcast")
_TIED = ("word_embeddings.weight", "output_layer.weight")
Tensors = Mapping[str, torch.Tensor]


class _Share(NamedTuple):
    """What this rank sends of a tensor that several ranks gather."""

    spec: TensorSpec
    box: Box
    device: torch.device


class _Untraced(NamedTuple):
    unit: Unit
    is_first_rank: bool
    shares: list[_Share]


class Export:
    """Traces the converter once. At an update it runs only where it changes values."""

    def __init__(self, converter: Converter, members: Sequence[Member], get: Getter | None) -> None:
        _refuse_wrapped(members)
        self._converter, self._get = converter, get
        self._specs = {it.name: it.spec() for it in members}
        units = trace(converter)
        prove(units, converter)
        self._untraced = [self._try(unit) for unit in units if unit.obstacle]
        _refuse_unused(members, units)
        for unit in units:
            unit.outputs = [own for it in unit.outputs if (own := _own_part(it))]
        self._traced = [it for it in units if it.outputs and not it.obstacle]
        self._gathered: dict[str, torch.Tensor] = {}  # from `gather` until `shards`
        _report(self._untraced)

    def gather(self) -> None:
        """Runs the untraced converters. Each rank keeps only its share of each result's rows."""
        gathered = {}
        with DeferredFailure() as failure:
            for unit, _, shares in self._untraced:
                tensors = None
                with failure.deferred():
                    tensors = self._memory(unit)
                made = self._convert(unit, tensors or self._random(unit), contextlib.nullcontext())
                for spec, box, _ in shares:
                    gathered[spec.name] = view_of(made[spec.name], box).clone()
        self._gathered = gathered

    def shards(self) -> Iterator[Shard]:
        for unit in self._traced:
            yield from self._held(unit, self._memory(unit))
        gathered, self._gathered = self._gathered, {}
        for share in (share for it in self._untraced for share in it.shares):
            yield _on_demand(*share, partial(gathered.__getitem__, share.spec.name))

    def _memory(self, unit: Unit) -> Tensors:
        tensors = {it.name: it.memory(self._get) for it in unit.members}
        for member in unit.members:
            traced, now = (
                self._specs[member.name],
                (member.spec().dtype, tensors[member.name].shape),
            )
            if now != (traced.dtype, traced.shape):
                raise UsageError(
                    f"{member.name} was {traced.dtype} {list(traced.shape)} when it was traced, "
                    f"but is {now[0]} {list(now[1])}; call from_megatron again"
                )
        return tensors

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
                device = tensors[part.moves[0].source].device
                yield _on_demand(output.spec, part.box, device, partial(part.make, tensors, dtype))
            for box in output.computed:
                yield Shard(name, shape, box.offset, view_of(made[name], box).clone(), dtype=cast)

    def _try(self, unit: Unit) -> _Untraced:
        """Really runs the converter on random values, to learn what it gives or why it fails."""
        tensors, group = self._random(unit), ObservedGathers()
        shares = []
        for name, whole in self._convert(unit, tensors, group).items():
            unit.used.update(tensors)
            spec = TensorSpec(name, whole.dtype, tuple(whole.shape))
            box = _rows(spec.shape, group.rank, group.size)
            if all(box.extent):
                shares.append(_Share(spec, box, whole.device))
        return _Untraced(unit, group.rank == 0, shares)

    def _random(self, unit: Unit) -> Tensors:
        generator = torch.Generator().manual_seed(0)
        return {it.name: random_like(self._specs[it.name], generator) for it in unit.members}

    def _convert(
        self, unit: Unit, tensors: Tensors, mode: contextlib.AbstractContextManager[object]
    ) -> dict[str, torch.Tensor]:
        """Runs the converter on copies, since it may write to them and NCCL needs GPU memory."""
        copies = {}
        for member in unit.members:
            live = member.live()
            is_offloaded = live.is_cpu and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            device = torch.device("cuda") if is_offloaded else live.device
            copy = tensors[member.name].to(device, self._specs[member.name].dtype, copy=True)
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


def _on_demand(
    spec: TensorSpec, box: Box, device: torch.device, compute: Callable[[], torch.Tensor]
) -> Shard:
    like = torch.empty((), dtype=spec.dtype, device=device).expand(box.extent)
    return Shard(spec.name, spec.shape, box.offset, like, compute=compute)


def _rows(shape: Shape, rank: int, size: int) -> Box:
    if not shape:
        return Box.whole(shape)
    first, end = (shape[0] * it // size for it in (rank, rank + 1))
    return Box((first, *(0 for _ in shape[1:])), (end - first, *shape[1:]))


def _report(untraced: Sequence[_Untraced]) -> None:
    """Logs on the first of the ranks that gather together, and once for each cause."""
    names: dict[str, list[str]] = {}
    for unit, is_first, _ in untraced:
        if is_first:
            names.setdefault(unit.obstacle, []).extend(it.name for it in unit.members)
    for obstacle, members in names.items():
        _log.warning(
            "the converter cannot be traced for %s, so each update gathers and converts these "
            "whole. The cause: %s",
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
    """Refuses trained tensors that the converter does not export.

    Embeddings and heads are exempt, since a rank's slice may be all padding or a copy of a tied
    one.
    """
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
