"""Turns a live model and its drafts into a Rollout's parameters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch

from weightcast import EngineError, ModelError, Parameter, TensorSpec
from weightcast._devices import is_same_memory
from weightcast._engines._contents import Place, bytes_of
from weightcast._engines._live import LiveModel, Slot, Unit, find_units, reloading
from weightcast._engines._load_groups import LoadGroup, Way, fill, landings_for_loader, renamed
from weightcast._engines._offer_checks import checked_trace
from weightcast._engines._quantised import ServerCheckpoint, StoredOffer, stored_offer
from weightcast._engines._reload import Discard, Reload
from weightcast._engines._ways import Ways
from weightcast._names import Names
from weightcast._tensors import whole_tensor


class Parameters:
    def __init__(
        self, live: LiveModel, frozen: Sequence[str], delta: bool, *, is_staged: bool = False
    ) -> None:
        self._is_staged = is_staged
        self._live, self._frozen, self.delta = live, Names("frozen", frozen), delta
        self._wanted: set[str] = set()  # the trainer's names for what the groups read
        self.groups: list[LoadGroup] = []
        self.unsent_drafts: list[str] = []  # the drafts' layers that no update writes
        self._last_steps: list[Callable[[], None]] = []
        self._bound: list[tuple[str, Place, torch.Tensor]] = []  # the memory that updates write

    def make(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        models = self._live.with_drafts()
        parameters: list[Parameter] = []
        dropped: list[Parameter] = []
        self._live.check()
        for at, live in enumerate(models):
            others = tuple(it.prefix for it in models if len(it.prefix) > len(live.prefix))
            own = [it for it in offered if it.name.startswith(live.prefix)]
            own = [it for it in own if not it.name.startswith(others)]
            parameters += self._make_model(live, models[:at], own, dropped)

        # The plan wants a place for each offered tensor, also for those that nothing keeps.
        wanted, discard = self._wanted, Discard()
        for spec in offered:
            if spec.name in self._frozen and spec.name not in wanted:
                parameters.append(Parameter(spec.name, [whole_tensor(spec)], [], discard))
        return parameters + [it for it in dropped if it.name not in wanted]

    def check_bound(self) -> None:
        for name, (layer, attribute), tensor in self._bound:
            now = layer._parameters.get(attribute)
            if now is None or not is_same_memory(now.data, tensor):
                raise EngineError(f"the server's {name} has moved to other memory; attach again")

    def finish(self) -> None:
        for step in self._last_steps:
            step()

    def _make_model(
        self,
        live: LiveModel,
        targets: Sequence[LiveModel],
        offered: Sequence[TensorSpec],
        dropped: list[Parameter],
    ) -> list[Parameter]:
        """Adds to `dropped` what a draft's loader writes into layers that it shares."""
        units, frozen = find_units(live, targets), self._frozen
        stored = stored_offer(live, units, [*offered, *self._unoffered(live, offered)], frozen)
        trace = checked_trace(live, units, stored, frozen, is_draft=bool(targets))
        groups = Ways(live, stored, trace, frozen, self.delta).groups(units)
        if targets:
            if groups:
                live.check()
            written = {unit for group in groups for unit in group.units}
            self.unsent_drafts += [it.name for it in units if it.slots and it not in written]
            shared = {move.source for move in trace.escaped} - stored.constants.keys()
            for spec in stored.specs:
                if spec.name in shared and (name := stored.source_of(spec.name)) not in frozen:
                    moves = [(it, spec.dtype) for it in trace.escaped if it.source == spec.name]
                    boxes = landings_for_loader([spec], moves, set(), is_whole=False)
                    canonical, layout = [it.local for it in boxes], Discard()
                    dropped.append(stored.parameter(Parameter(name, canonical, [], layout)))

        self._account_for(live, stored, units, groups)
        self.groups += groups
        for group in groups:
            names = (*group.specs, *(spec.name for _, spec in group.ties))
            self._wanted.update(map(stored.source_of, names))
        parameters = [it for group in groups for it in self._parameters_of(live, stored, group)]
        self._last_steps.append(live.finish)
        return [stored.parameter(parameter) for parameter in parameters]

    def _unoffered(self, live: LiveModel, offered: Sequence[TensorSpec]) -> list[TensorSpec]:
        """The frozen tensors of the server's own checkpoint that the trainer does not offer.

        The trace shows which layers those reach, whatever the engine calls the layers.
        """
        names = {spec.name for spec in offered}
        stored = ServerCheckpoint(live).specs.values() if self._frozen else ()
        return [spec for spec in stored if spec.name in self._frozen and spec.name not in names]

    def _account_for(
        self,
        live: LiveModel,
        stored: StoredOffer,
        units: Sequence[Unit],
        groups: Sequence[LoadGroup],
    ) -> None:
        """Tells the model's Contents which tensors updates write, and which they leave."""
        sent: set[Slot] = set()
        buffers: set[Place] = set()
        sources: set[str] = set()
        for group in groups:
            frozen = {name for name in group.specs if stored.source_of(name) in self._frozen}
            sources.update(stored.source_of(name) for name in group.specs if name not in frozen)
            if not frozen:
                sent.update(group.slots)
                buffers.update(group.buffers)
            elif not group.runs_loader:
                left = [it for it in group.landings if not frozen.isdisjoint(it.sources())]
                sent.update(set(group.slots) - {landing.slot for landing in left})

        paths = {layer: path for path, layer in live.module.named_modules()}
        kept: list[Place] = []
        written = list(buffers)
        for unit in units:
            own = [(it, name) for it in unit.layers for name in it._parameters]
            left_slots = [slot for slot in unit.slots if slot not in sent and slot.form.numel()]
            kept += [place for slot in left_slots for place in slot.places]
            is_remade = all(live.default_of(slot.form) is not None for slot in left_slots)
            if not is_remade and any(map(live.is_processed, unit.layers)):
                kept += own
            if not sent.isdisjoint(unit.slots):
                written += own
            kept += [(it, n) for it in unit.layers for n in it._buffers if (it, n) not in buffers]
        names = {(it, name): live.name_of(f"{paths[it]}.{name}".lstrip(".")) for it, name in kept}
        sources -= stored.constants.keys()
        live.contents.attach(
            names | live.unsent(), written, sources, self._frozen, live.is_asleep()
        )

        live.kernel_tensors.find(filter(live.is_processed, paths))
        self._bound += [
            (slot.names[0], (layer, name), tensor.data)
            for group in groups
            for slot in group.slots
            for layer, name in (slot.places if slot.is_strided else ())
            if (tensor := layer._parameters.get(name)) is not None and bytes_of(tensor) is not None
        ]

    def _parameters_of(
        self, live: LiveModel, stored: StoredOffer, group: LoadGroup
    ) -> list[Parameter]:
        """Each tie adds a Parameter over the same memory, whose tensors the core compares."""
        if group.way is Way.in_place:
            parameters = self._in_place(live, group)
            if group.ties or stored.derived.keys().isdisjoint(group.specs) or not parameters:
                return parameters
            # As one parameter, codes and scales share the floats that the worker may quantise.
            canonical = [tensor for it in parameters for tensor in it.canonical]
            runtime = [tensor for it in parameters for tensor in it.runtime]
            return [Parameter(parameters[0].name, canonical, runtime)]
        held = [it for unit in group.units for it in unit.runtime() if live.is_strided(it)]
        is_together = any(map(live.is_processed_together, group.layers))
        is_deferred = is_together and not self._is_staged  # which installs in the parameters' order
        if is_together and self._is_staged and not group.landings:
            raise ModelError(
                f"this worker holds nothing of {group.units[0].name}, so it cannot post-process "
                "that in step with the others; split it among fewer workers, or update in place"
            )
        # `check()` records its digest right after `post_process`, too early for a deferred layer.
        runtime = [] if is_deferred else [view for it in held if (view := bytes_of(it)) is not None]
        if group.ties and not runtime:  # the core detects a tie by the shared memory
            with torch.inference_mode(False):
                runtime = [torch.zeros(1, dtype=torch.uint8, device=live.device)]
        layout = Reload(live, stored, group, runtime, is_deferred)
        if not group.landings:  # the layer has only constants, such as calibrated scales
            self._last_steps.append(partial(layout.load, []))
            return []
        self._last_steps.append(layout.load_deferred)
        canonical = [landing.local for landing in group.landings]
        return [Parameter(group.units[0].name, canonical, runtime, layout)] + [
            Parameter(spec.name, [renamed(it, own, spec) for it in canonical], runtime, layout)
            for own, spec in group.ties
        ]

    def _in_place(self, live: LiveModel, group: LoadGroup) -> list[Parameter]:
        """Plain parameters. Post-processing, which changes none of them, follows at the end."""
        tensors = {
            slot: group.writable(slot, live.device) if (held := slot.live()) is None else held
            for slot in group.slots
        }
        if group.blanks or any(map(live.is_processed, group.layers)):
            self._last_steps.append(partial(_process, live, group, tensors))
        parameters = []
        for slot, tensor in tensors.items():
            if landings := [landing for landing in group.landings if landing.slot is slot]:
                canonical = [landing.local for landing in landings]
                runtime = [landing.in_slot(tensor) for landing in landings]
                parameters.append(Parameter(slot.names[0], canonical, runtime))
                parameters += [
                    Parameter(spec.name, [renamed(it, own, spec) for it in canonical], runtime)
                    for own, spec in group.ties
                    if any(own in landing.sources() for landing in landings)
                ]
        return parameters


def _process(live: LiveModel, group: LoadGroup, tensors: dict[Slot, torch.Tensor]) -> None:
    with reloading(live, group.units, tensors):
        for slot, blank in group.blanks.items():
            fill(tensors[slot], blank)
