"""Learns what an engine's loader does with each tensor, by running it on tensors without data."""

from __future__ import annotations

import contextlib
import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from weightcast import AsleepError, ModelError, TensorSpec
from weightcast._engines._contents import Place
from weightcast._engines._live import LiveModel, Slot, Unit, install
from weightcast._engines._snapshot import Snapshot, restoring, tables_of
from weightcast._tracing._moves import Move
from weightcast._tracing._operators import aten, tensors_in
from weightcast._tracing._sandbox import Sandbox
from weightcast._tracing._tracer import Reader, Record, Tracer

Load = Callable[[Iterable[tuple[str, torch.Tensor]]], object]

HOST: torch.device = torch.device("cpu")
_NUMBER = re.compile(r"\d+")
_REASON_LETTERS = 160
_ABSENT = object()


@dataclass
class LoaderTrace:
    moves: dict[Slot, list[Move]] = field(default_factory=dict)
    written: dict[Slot, int] = field(default_factory=dict)  # in elements, constants included
    sources: dict[Unit, set[str]] = field(default_factory=lambda: defaultdict(set))
    # The loader's writes to a unit's buffers and attributes, and the buffers that it writes.
    side_moves: dict[Unit, list[Move]] = field(default_factory=lambda: defaultdict(list))
    buffers: dict[Unit, list[Place]] = field(default_factory=lambda: defaultdict(list))
    # Why a unit's loader must run, and why it could not be followed at all.
    side_effects: dict[Unit, str] = field(default_factory=dict)
    untraced: dict[Unit, str] = field(default_factory=dict)
    steered: set[Unit] = field(default_factory=set)  # their weights' values may choose the boxes
    mixed: set[str] = field(default_factory=set)  # sources that are combined with others
    escaped: list[Move] = field(default_factory=list)  # writes to tensors of no unit

    def arrived(self) -> set[str]:
        return set().union(*self.sources.values())


def pattern_of(name: str) -> str:
    """What the name has in common with those of other layers and experts."""
    return _NUMBER.sub("#", name)


def reader_of(live: LiveModel) -> Reader:
    return live.read_asleep if live.is_asleep() else lambda tensor: tensor


def devices_to_try(live: LiveModel) -> list[torch.device]:
    """A loader runs on the host if it can, which spares the accelerator's memory."""
    has_accelerator = live.device.type not in ("cpu", "meta") and not live.is_asleep()
    return [HOST, live.device] if has_accelerator else [HOST]


def reason_of(error: Exception) -> str:
    return textwrap.shorten(f"{type(error).__name__}: {error}", _REASON_LETTERS)


@contextlib.contextmanager
def dry_run(
    live: LiveModel, tensors: dict[Slot, torch.Tensor], layers: Sequence[nn.Module] = ()
) -> Iterator[None]:
    """Installs `tensors` as the layers' parameters, and leaves every module as it was found.

    Given `layers`, it looks into the lists and helper objects of those alone, which is quicker.
    """
    modules = list(live.module.modules())
    with restoring(modules, layers or modules), torch.inference_mode(False), torch.no_grad():
        install(tensors)
        yield


def trace_loader(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], load: Load
) -> LoaderTrace:
    """Records what `load` writes. No weight is read or changed.

    A tensor at which the loader fails is tried again with data, to learn which layers take it. If
    the loader fails then too, this raises ModelError.
    """
    trace, tracer = LoaderTrace(), Tracer(reader_of(live))
    with torch.inference_mode(False):
        blanks = {slot: slot.new(torch.device("meta")) for unit in units for slot in unit.slots}
    records = {slot: tracer.watch(blank) for slot, blank in blanks.items()}
    for slot, record in records.items():
        if (held := slot.cached()) is not None:
            tracer.watch(held, record)

    with dry_run(live, blanks):
        loaded = set(records.values())
        seen: set[int] = set()
        states = [
            _LayerState(tracer, unit, it, loaded, seen) for unit in units for it in unit.layers
        ]
        failures = _load_around_failures(tracer, loaded, offered, load)
        for slot, record in records.items():
            trace.moves[slot], trace.written[slot] = record.moves, record.elements_written()
        for state in states:
            state.note_changes(tracer, blanks, trace)

    trace.mixed, trace.escaped = tracer.mixed, [it for it in tracer.escaped if it.source]
    shapes = {spec.name: spec.shape for spec in offered}
    escaped = {move.source for move in trace.escaped}
    for unit in units:
        sources = trace.sources[unit]
        for moves in (*(trace.moves[slot] for slot in unit.slots), trace.side_moves[unit]):
            sources.update(move.source for move in moves)
        sources.discard("")
        if any(math.prod(shapes[name]) > 1 for name in sources & tracer.inspected):
            trace.steered.add(unit)
        if not sources.isdisjoint(tracer.inspected):
            trace.side_effects.setdefault(unit, "its loader reads the values")
        if not sources.isdisjoint(escaped):
            trace.side_effects.setdefault(unit, "its loader writes a tensor outside the model")
    devices = devices_to_try(live) if failures.reasons else []
    for device in devices:
        with contextlib.suppress(*[ModelError] * (device != devices[-1])):
            _find_takers(live, units, offered, load, failures, trace, device)
            break
    return trace


@dataclass
class _Failures:
    reasons: dict[str, str] = field(default_factory=dict)  # by the pattern of the tensor's name
    is_listing: bool = False  # the loader lists its tensors first, so it must be given one a call

    def of(self, spec: TensorSpec) -> str | None:
        return self.reasons.get(pattern_of(spec.name)) if self.reasons else None


def _load_around_failures(
    tracer: Tracer, records: Iterable[Record], offered: Sequence[TensorSpec], load: Load
) -> _Failures:
    """Starts the loader again after each failure, and passes over tensors like the failed one."""
    failures = _Failures()

    def attempt(specs: Iterable[TensorSpec]) -> tuple[list[TensorSpec], Exception | None]:
        given = []

        def tensors() -> Iterator[tuple[str, torch.Tensor]]:
            for spec in filterfalse(failures.of, specs):
                given.append(spec)
                yield spec.name, tracer.source(spec.name, spec.dtype, spec.shape)

        try:
            with tracer:
                load(tensors())
        except AsleepError:
            raise
        except Exception as error:
            return given, error
        return given, None

    remaining = iter(offered)
    while True:
        given, error = attempt(remaining)
        if error and not given and not failures.reasons:
            raise _failed_at(None, error) from error
        if not error or not given:
            return failures
        if given[-1] is offered[-1]:
            break
        failures.reasons[pattern_of(given[-1].name)] = reason_of(error)

    arrived = {move.source for record in records for move in record.moves}
    for spec in given:
        if spec.name not in arrived and not failures.of(spec) and (alone := attempt([spec])[1]):
            failures.reasons[pattern_of(spec.name)] = reason_of(alone)
            failures.is_listing |= spec is not given[-1]
    if not failures.reasons:
        failures.reasons[pattern_of(given[-1].name)] = reason_of(error)
    return failures


def _failed_at(spec: TensorSpec | None, error: Exception) -> ModelError:
    place = f"{spec.name}, {list(spec.shape)}" if spec else "its start"
    return ModelError(
        f"the server's loader failed at {place} ({reason_of(error)}); "
        "see that it runs the trainer's model"
    )


class _LayerState:
    """Finds what a loader does to a layer besides writing its parameters."""

    def __init__(
        self, tracer: Tracer, unit: Unit, layer: Any, loaded: set[Record], seen: set[int]
    ) -> None:
        """`loaded` has the slots' records, which any view of a live parameter shares."""
        self._unit, self._layer = unit, layer
        self._slots = {
            name: slot for slot in unit.slots for owner, name in slot.places if owner is layer
        }
        owners = [layer, *(layer._parameters[name] for name in self._slots)]
        self._tables = [(table, dict(table)) for it in owners for table in tables_of(it)]
        self._snapshot = Snapshot(layer, seen)
        self._others = {
            name: record
            for table in tables_of(layer)
            for name, it in table.items()
            if isinstance(it, torch.Tensor) and it.layout == torch.strided
            if name not in self._slots and (record := tracer.watch(it)) not in loaded
        }

    def note_changes(
        self, tracer: Tracer, blanks: dict[Slot, torch.Tensor], trace: LoaderTrace
    ) -> None:
        changed = {name: record.moves for name, record in self._others.items() if record.written}
        for table, before in self._tables:
            for name, value in table.items():
                if before.get(name, _ABSENT) is not value and name not in self._slots:
                    changed[name] = [it for new in tensors_in(value) for it in tracer.moves_of(new)]
        for name, value in self._snapshot.new_values():
            if moves := [it for new in tensors_in(value) for it in tracer.moves_of(new)]:
                changed[name] = [*changed.get(name, ()), *moves]
        for name, slot in self._slots.items():
            now = getattr(self._layer, name, None)
            if isinstance(now, torch.Tensor) and not _is_same_view(now, blanks[slot]):
                changed[name] = tracer.moves_of(now)
                trace.written[slot] = max(trace.written[slot], now.numel())
        for name, moves in changed.items():
            trace.side_effects.setdefault(self._unit, f"its loader sets `{name}`")
            trace.side_moves[self._unit] += moves
            if moves and name in self._layer._buffers:
                trace.buffers[self._unit].append((self._layer, name))


def _is_same_view(one: torch.Tensor, other: torch.Tensor) -> bool:
    is_alike = (one.shape, one.stride()) == (other.shape, other.stride())
    return is_alike and one.untyped_storage() is other.untyped_storage()


class _Touches(Sandbox):  # type: ignore[no-untyped-call]
    """Notes the storages that operators are given, and copies nothing into the parameters."""

    def __init__(self, device: torch.device, read: Reader) -> None:
        super().__init__(device, read)
        self.units: dict[torch.UntypedStorage, Unit] = {}
        self.touched: set[torch.UntypedStorage] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.touched.update(it.untyped_storage() for it in tensors_in((args, kwargs)))
        if func is aten.copy_.default and args[0].untyped_storage() in self.units:
            args[1].expand(args[0].shape)  # raises as the copy would
            return args[0]
        return super().__torch_dispatch__(func, types, args, kwargs)


def _find_takers(
    live: LiveModel,
    units: Sequence[Unit],
    offered: Sequence[TensorSpec],
    load: Load,
    failures: _Failures,
    trace: LoaderTrace,
    device: torch.device,
) -> None:
    """Gives the loader zeros for each tensor that has not arrived, and sees what it touches.

    That includes tensors that it skipped, because it may have kept one for a partner that failed.
    """
    sandbox, arrived = _Touches(device, reader_of(live)), trace.arrived()
    blanks = {}
    for unit in units:
        for slot in unit.slots:
            form = slot.form  # only the host has room for zeros in the place of every slot
            blanks[slot] = (
                sandbox.zeros(form.shape, form.dtype, form.stride())
                if device == HOST
                else slot.new(torch.device("meta"))
            )
            sandbox.units[blanks[slot].untyped_storage()] = unit
        buffers = (it for layer in unit.layers for it in layer.buffers(recurse=False))
        sandbox.units |= {it.untyped_storage(): unit for it in buffers if it.is_floating_point()}
    names: WeakKeyDictionary[torch.UntypedStorage, str] = WeakKeyDictionary()
    last: TensorSpec | None = None

    def note_touches() -> None:
        takers = {sandbox.units[it] for it in sandbox.touched if it in sandbox.units}
        taken = {names[it] for it in sandbox.touched if it in names}
        if last and (reason := failures.of(last)):
            taken.add(last.name)
        else:
            reason = next(iter(failures.reasons.values()))
        for unit in takers if taken else ():
            trace.sources[unit] |= taken
            trace.untraced.setdefault(unit, reason)
        sandbox.touched.clear()

    def tensors(specs: Sequence[TensorSpec]) -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal last
        for last in specs:
            tensor = sandbox.zeros(last.shape, last.dtype)
            names[tensor.untyped_storage()] = last.name
            yield last.name, tensor
            note_touches()

    left = [spec for spec in offered if spec.name not in arrived or failures.of(spec)]
    calls = [[spec] for spec in left if failures.of(spec)] if failures.is_listing else [left]
    try:
        with dry_run(live, blanks), sandbox:
            for specs in calls:
                load(tensors(specs))
                note_touches()
    except AsleepError:
        raise
    except Exception as error:
        raise _failed_at(last, error) from error
