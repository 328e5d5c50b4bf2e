"""Learns which boxes of the checkpoint this rank holds, by tracing the framework's converter."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import torch

from weightcast._adapters.megatron._converters import Converter
from weightcast._adapters.megatron._state import Member
from weightcast._tensors import CASTABLE, Box, TensorSpec
from weightcast._tracing._gathers import CollectiveError, GatherTracer
from weightcast._tracing._rearrangements import Rearrangement, rearrangements_of
from weightcast._tracing._regions import Region

_PEER = "#"  # separates the parts of a `peer_name`, and occurs in no tensor's name


def peer_name(step: Sequence[Member], number: int, rank: int) -> str:
    """The source that stands for a step's n-th tensor from other ranks, which `rank` gave."""
    return f"{step[0].name}{_PEER}{number}{_PEER}{rank}"


def _holder_of(source: str) -> str:
    return "" if is_own(source) else source.rpartition(_PEER)[2]


def is_own(source: str) -> bool:
    return _PEER not in source


@dataclass
class Output:
    """A tensor of the checkpoint, and where its boxes come from. Sources may be other ranks'."""

    spec: TensorSpec
    views: Sequence[Region] = ()
    rearranged: Sequence[Rearrangement] = ()
    computed: Sequence[Box] = ()
    """Boxes of this rank whose values the converter changes, without need of another rank's."""


@dataclass(eq=False)
class Unit:
    """Steps that the converter must be given together, and what it makes of them."""

    steps: list[list[Member]]
    outputs: list[Output] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    """The members that the outputs are made of."""
    obstacle: str = ""
    """Why the outputs are not known. The converter must then really run, with its gathers."""

    @property
    def members(self) -> list[Member]:
        return [member for step in self.steps for member in step]


def trace(converter: Converter) -> list[Unit]:
    """Traces every step of the converter.

    Every decision treats all ranks' tensors alike, so that ranks agree on which units they gather.
    """
    return _Trace(converter).units()


def with_attributes(tensor: torch.Tensor, member: Member) -> torch.Tensor:
    """Copies Megatron's attributes to `tensor`. They tell a converter how it is sharded."""
    vars(tensor).update(vars(member.live()))
    return tensor


def cause_of(error: Exception) -> str:
    text = re.split(r"\n|(?<=\w)\. ", str(error))[0]
    return text if isinstance(error, CollectiveError) else f"{type(error).__name__}: {text}"


class _Trace:
    def __init__(self, converter: Converter) -> None:
        self._converter = converter
        self._tracer = GatherTracer(self._peer)
        self._unit_of: dict[str, Unit] = {}  # by the name of a member
        self._step: list[Member] = []
        self._peers = 0

    def units(self) -> list[Unit]:
        steps = self._converter.steps()
        for step in steps:
            self._follow(step)
        units = list(dict.fromkeys(self._unit_of[step[0].name] for step in steps))
        order = {step[0].name: index for index, step in enumerate(steps)}
        for unit in units:
            unit.steps.sort(key=lambda step: order[step[0].name])
        return units

    def _follow(self, step: list[Member]) -> None:
        self._step, self._peers, unit = step, 0, Unit([step])
        sources = {}
        for member in step:
            spec = member.spec()
            source = self._tracer.source(spec.name, spec.dtype, spec.shape)
            sources[member.name] = with_attributes(source, member)
            self._unit_of[member.name] = unit
        self._tracer.inspected.clear()
        try:
            with torch.no_grad(), self._tracer:
                made = list(self._converter.convert(sources))
        except Exception as error:
            unit.obstacle = cause_of(error)
            return
        if self._tracer.inspected:
            unit.obstacle = "it reads values to decide what to do"
        for name, tensor in made:
            self._add(unit, TensorSpec(name, tensor.dtype, tuple(tensor.shape)), tensor)

    def _peer(self, rank: int, like: torch.Tensor) -> torch.Tensor:
        name = peer_name(self._step, self._peers, rank)
        self._peers += 1
        return self._tracer.source(name, like.dtype, like.shape)

    def _add(self, unit: Unit, spec: TensorSpec, tensor: torch.Tensor) -> None:
        output: Output | None
        if (made := self._tracer.composite(tensor)) is not None:
            output, sources = Output(spec, made.regions), {it.source for it in made.regions}
        else:
            output = self._describe(spec, tensor)
            sources = {it.source for it in self._tracer.moves_of(tensor) if it.source}
        # A converter may hold a tensor back, and give it with that of a later step.
        for earlier in {self._unit_of[it.partition(_PEER)[0]] for it in sources} - {unit}:
            self._join(unit, earlier)
        unit.used.update(filter(is_own, sources))
        if output is not None:
            unit.outputs.append(output)
        elif not unit.obstacle:
            unit.obstacle = "it combines the values of several ranks"

    def _describe(self, spec: TensorSpec, tensor: torch.Tensor) -> Output | None:
        moves = self._tracer.moves_of(tensor)
        is_copy = all(_is_at_most_a_cast(move.dtypes) for move in moves)
        if is_copy and (made := self._tracer.composite(tensor, casts=1)) is not None:
            return Output(spec, made.regions)
        boxes = rearrangements_of(moves, spec.shape, _holder_of)
        if boxes is not None and is_copy:
            return Output(spec, rearranged=boxes)
        if len(holders := {_holder_of(move.source) for move in moves if move.source}) <= 1:
            return Output(spec, computed=[] if any(holders) else [Box.whole(spec.shape)])
        if boxes is not None:
            return Output(spec, computed=[it.box for it in own_rearrangements(boxes)])
        return None

    def _join(self, unit: Unit, earlier: Unit) -> None:
        unit.steps += earlier.steps
        unit.outputs += earlier.outputs
        unit.used |= earlier.used
        unit.obstacle = unit.obstacle or earlier.obstacle
        self._unit_of |= {member.name: unit for member in earlier.members}


def own_rearrangements(boxes: Iterable[Rearrangement]) -> list[Rearrangement]:
    return [it for it in boxes if is_own(it.moves[0].source)]


def _is_at_most_a_cast(dtypes: tuple[torch.dtype, ...]) -> bool:
    return len(dtypes) == 1 or (len(dtypes) == 2 and set(dtypes) <= set(CASTABLE))
