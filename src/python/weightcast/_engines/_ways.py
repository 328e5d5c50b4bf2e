"""Chooses, from the loader's trace, the way in which updates reach each layer, and proves it.

A layer takes the first way that passes its proof: in place, post-processed, through its loader, or
as whole tensors. Layers whose names and traces differ only in their numbers share one proof. With
deltas, or for a partly frozen layer, post-processing is tried on made-up values to see whether it
changes them. A sleeping server cannot run that trial.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import torch

from weightcast import ModelError, TensorSpec
from weightcast._engines._aliases import first_memory
from weightcast._engines._live import LiveModel, Slot, Unit, format_of
from weightcast._engines._load_groups import (
    Landing,
    LoadGroup,
    Way,
    blank_of,
    landings_for_loader,
    landings_in_slot,
)
from weightcast._engines._loader_trace import LoaderTrace, pattern_of
from weightcast._engines._offer_checks import never_written, shortfall
from weightcast._engines._proofs import (
    WritesOtherLayersError,
    disprove_boxes,
    disprove_landings,
    disprove_unchanged,
    elements_written,
    load_constants,
)
from weightcast._engines._quantised import StoredOffer
from weightcast._engines._ties import untie
from weightcast._names import Names
from weightcast._tensors import CASTABLE
from weightcast._tracing._moves import Move
from weightcast._tracing._regions import composite_of


class Ways:
    """`delta` says that writing in place is worth a trial of each layer's post-processing."""

    def __init__(
        self, live: LiveModel, stored: StoredOffer, trace: LoaderTrace, frozen: Names, delta: bool
    ) -> None:
        self._live, self._stored, self._trace = live, stored, trace
        self._frozen, self._delta = frozen, delta

    def groups(self, units: Sequence[Unit]) -> list[LoadGroup]:
        """The groups that updates write. Those whose tensors are all frozen are left out."""
        ties = untie(self._live, units, self._stored.specs, self._trace)
        try:
            return self._groups(units, ties, at_once=self._live.loads_at_once())
        except WritesOtherLayersError:
            try:
                return self._groups(units, ties, at_once=True)
            except WritesOtherLayersError:
                raise ModelError(
                    "the server's loader changes parameters for which it is given nothing; have "
                    "the trainer send all of the model"
                ) from None

    def _groups(
        self,
        units: Sequence[Unit],
        ties: Mapping[Unit, list[tuple[str, TensorSpec]]],
        *,
        at_once: bool,
    ) -> list[LoadGroup]:
        stored, trace = self._stored, self._trace
        position = {spec.name: at for at, spec in enumerate(stored.specs)}
        models: dict[Hashable, LoadGroup] = {}
        viewed = first_memory(self._live, units)
        groups = []
        for connected in _connected_units(units, trace, at_once=at_once):
            names = set().union(*(trace.sources[unit] for unit in connected))
            specs = [stored.specs[at] for at in sorted(map(position.__getitem__, names))]
            group = LoadGroup(connected, {spec.name: spec for spec in specs})
            group.buffers = [place for unit in connected for place in trace.buffers[unit]]
            group.ties = [tie for unit in connected for tie in ties.get(unit, ())]
            group.viewed = {slot: viewed[slot] for slot in group.slots if slot in viewed}
            self._check_ties(group)
            frozen = [self._is_frozen(name) for name in names if name not in stored.constants]
            if frozen and all(frozen):
                continue
            # Layers are alike, so one choice and one proof serve many.
            model = models.setdefault(self._signature(group), group)
            if model is group:
                self._choose(group)
            else:
                group.follow(model)
            groups.append((group, any(frozen)))
        for group, is_partly_frozen in groups:
            self._complete(group, is_partly_frozen)
        return [group for group, _ in groups]

    def _is_frozen(self, name: str) -> bool:
        return self._stored.source_of(name) in self._frozen

    def _check_ties(self, group: LoadGroup) -> None:
        for own, spec in group.ties:
            if self._is_frozen(own) != self._is_frozen(spec.name):
                raise ModelError(
                    f"the server keeps {own} and {spec.name} in one tensor, and only one of them "
                    "is `frozen`; send both, or freeze both if neither is trained"
                )

    def _signature(self, group: LoadGroup) -> Hashable:
        """Everything on which a group's way depends, without the numbers in the names."""
        live, trace, constants = self._live, self._trace, self._stored.constants
        if any(unit in trace.untraced for unit in group.units):
            return group
        number = {name: at for at, name in enumerate(group.specs)} | {"": -1}

        def nameless(moves: Sequence[Move]) -> Hashable:
            return tuple((number[move.source], move[1:]) for move in moves)

        return (
            pattern_of(group.units[0].name),
            tuple(type(layer) for layer in group.layers),
            tuple(
                (it.dtype, it.shape, name in constants, name in trace.mixed)
                for name, it in group.specs.items()
            ),
            tuple(
                (format_of(it.form), blank_of(live, it), nameless(trace.moves[it]))
                for it in group.slots
            ),
            tuple(nameless(trace.side_moves[unit]) for unit in group.units),
            self._side_effect(group),
        )

    def _side_effect(self, group: LoadGroup) -> str | None:
        traced = (self._trace.side_effects.get(unit) for unit in group.units)
        return next(filter(None, (*traced, *map(self._live.needs_loader, group.layers))), None)

    def _choose(self, group: LoadGroup) -> None:
        live, stored, trace = self._live, self._stored, self._trace
        if failure := next(filter(None, map(trace.untraced.get, group.units)), None):
            self._use_loader(group, Way.whole, f"its loader cannot be traced ({failure})")
            written = elements_written(live, stored, group)
            if lacks := [it for slot in written if (it := shortfall(live, slot, written[slot]))]:
                raise never_written(lacks)
            return
        reason = self._side_effect(group) or self._land(group)
        if reason := reason or disprove_landings(live, stored, group):
            is_steered = not trace.steered.isdisjoint(group.units)
            self._use_loader(group, Way.whole if is_steered else Way.loader, reason)
            if reason := disprove_boxes(live, stored, group):
                self._use_loader(group, Way.whole, reason)

    def _land(self, group: LoadGroup) -> str | None:
        """Lets the boxes land in the load-time parameters, or gives the reason why they cannot."""
        constants = self._stored.constants
        for slot in group.slots:
            moves, default = self._trace.moves[slot], blank_of(self._live, slot)
            sources = {move.source for move in moves} - {""}
            if sources <= constants.keys():
                group.blanks[slot] = default
                continue
            if not all(move.dtypes for move in moves if move.source):
                return "its loader computes with the values"
            landings = self._landings_in(slot, group) if sources.isdisjoint(constants) else None
            if not landings or (default and landings[0].local.padding):
                return "its loader does more than copy a few boxes"
            group.landings += landings
        return None

    def _landings_in(self, slot: Slot, group: LoadGroup) -> list[Landing] | None:
        moves, form = self._trace.moves[slot], slot.form
        for dtypes in {move.dtypes for move in moves if len(move.dtypes) > 1}:
            # The core casts once, which rounds as a path through float32 does.
            if not set(dtypes) <= {dtypes[0], torch.float32, form.dtype} & set(CASTABLE):
                return None
        shape, strides = tuple(form.shape), form.stride()
        made = composite_of(moves, shape, strides, lambda name: group.specs[name].shape)
        return landings_in_slot(slot, made, group.specs) if made else None

    def _use_loader(self, group: LoadGroup, way: Way, reason: str) -> None:
        live, trace = self._live, self._trace
        moves: list[tuple[Move, torch.dtype | None]]
        moves = [(move, slot.form.dtype) for slot in group.slots for move in trace.moves[slot]]
        side_moves = (move for unit in group.units for move in trace.side_moves[unit])
        moves += [(move, move.dtypes[-1] if move.dtypes else None) for move in side_moves]
        specs = [it for it in group.specs.values() if it.name not in self._stored.constants]
        group.way, group.reason = way, reason
        group.landings = landings_for_loader(specs, moves, trace.mixed, is_whole=way is Way.whole)
        group.blanks = {slot: blank_of(live, slot) for slot in group.slots}

    def _complete(self, group: LoadGroup, is_partly_frozen: bool) -> None:
        """Loads constants and tries writing in place, which may differ within a signature."""
        if group.runs_loader:
            return
        if fixed := [slot for slot in group.blanks if self._trace.moves[slot]]:
            group.blanks.update(load_constants(self._live, self._stored, group, fixed))
        if group.landings:
            group.reason = self._why_not_in_place(group, is_partly_frozen) or ""
            group.way = Way.processed if group.reason else Way.in_place

    def _why_not_in_place(self, group: LoadGroup, is_partly_frozen: bool) -> str | None:
        live, reason = self._live, "the engine post-processes it"
        if not self._delta and not self._stored.derived.keys().isdisjoint(group.specs):
            return "it is quantised"
        absent = [slot for slot in group.slots if slot.live() is None and slot.form.numel()]
        if group.viewed.keys() - absent:
            return "post-processing moves its weights"
        if not any(map(live.is_processed, group.layers)):
            return "its live parameters have another form" if absent else None
        if not (self._delta or is_partly_frozen) or not live.may_try_processing:
            return reason
        if any(map(live.is_processed_together, group.layers)):
            return reason
        if live.is_asleep():
            return f"{reason}, which could not be tried while the server slept"
        # A CPU's kernels may keep a matrix in a handle. The worker then keeps what was loaded.
        may_keep = live.device.type == "cpu" and not is_partly_frozen and not group.ties
        if not all(may_keep and slot.is_released() for slot in absent):
            return "post-processing changes its weights"
        return disprove_unchanged(live, group)


def _connected_units(
    units: Sequence[Unit], trace: LoaderTrace, *, at_once: bool
) -> list[list[Unit]]:
    """Groups the units, so that all that read the same offered tensor are loaded together."""
    if at_once and (fed := [unit for unit in units if trace.sources[unit]]):
        return [fed]
    group_of: dict[Unit, list[Unit]] = {}
    first_fed: dict[str, Unit] = {}
    for unit in units:
        for name in sorted(trace.sources[unit]):
            own = group_of.setdefault(unit, [unit])
            other = group_of[first_fed.setdefault(name, unit)]
            if other is not own:
                other.extend(own)
                group_of.update(dict.fromkeys(own, other))
    return [group for unit, group in group_of.items() if group[0] is unit]
