"""Turns a live model into a Rollout's parameters, whose layout is the engine's own code."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence

import torch

from weightcast import (
    CheckpointError,
    EngineError,
    Layout,
    LocalTensor,
    ModelError,
    Overwrite,
    Parameter,
    TensorSpec,
)
from weightcast._devices import is_same_memory
from weightcast._engines._contents import Place, bytes_of
from weightcast._engines._live import LiveModel, Slot, Unit, find_units, reloading
from weightcast._engines._load_groups import LoadGroup, by_loader, by_shards
from weightcast._names import Names

_log = logging.getLogger("weightcast")


class Parameters:
    def __init__(self, live: LiveModel, frozen: Sequence[str]) -> None:
        self._live = live
        self._frozen = Names("frozen", frozen)
        self._layouts: list[_Reload] = []
        self._bound: list[tuple[str, Place, torch.Tensor]] = []  # the memory that updates write

    def make(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        self._live.check()
        units = find_units(self._live)
        try:
            groups = by_shards(self._live, units, offered, self._frozen)
            _log.info("weightcast: this worker takes its own shards")
        except (ModelError, CheckpointError) as reason:
            _log.warning("weightcast: this worker takes whole tensors by its loader: %s", reason)
            groups = by_loader(self._live, units, offered, self._frozen)
        self._account_for(units, groups)
        return [parameter for group in groups for parameter in self._parameters_of(group)]

    def check_bound(self) -> None:
        for name, (layer, attribute), tensor in self._bound:
            now = layer._parameters.get(attribute)
            if now is None or not is_same_memory(now.data, tensor):
                raise EngineError(f"the server's {name} has moved to other memory; attach again")

    def finish(self) -> None:
        for layout in self._layouts:
            layout.load_deferred()
        self._live.finish()

    def _account_for(self, units: Sequence[Unit], groups: Sequence[LoadGroup]) -> None:
        """Tells the engine's Contents which tensors updates write, and which they leave."""
        live = self._live
        sent = {slot for group in groups for slot in self._sent_slots(group)}
        buffers = {
            place for group in groups if not self._frozen_in(group) for place in group.buffers
        }
        paths = {layer: path for path, layer in live.module.named_modules()}
        kept: list[Place] = []
        written = list(buffers)
        for unit in units:
            own = [(it, name) for it in unit.layers for name in it._parameters]
            left = [slot for slot in unit.slots if slot not in sent and slot.form.numel()]
            kept += [place for slot in left for place in slot.places]
            is_remade = all(live.default_of(slot.form) is not None for slot in left)
            if not is_remade and any(map(live.is_processed, unit.layers)):
                kept += own
            if not sent.isdisjoint(unit.slots):
                written += own
            kept += [(it, n) for it in unit.layers for n in it._buffers if (it, n) not in buffers]
        names = {(it, name): live.name_of(f"{paths[it]}.{name}".lstrip(".")) for it, name in kept}
        parts = (part for group in groups for local in group.canonical for part in local.parts)
        sources = {part.tensor.name for part in parts if part.tensor.name not in self._frozen}
        live.contents.attach(
            names | live.unsent(), written, sources, self._frozen, live.is_asleep()
        )

        live.kernel_tensors.find(filter(live.is_processed, paths))
        self._bound = [
            (slot.names[0], (layer, name), tensor.data)
            for group in groups
            for unit in group.units
            for slot in unit.slots
            for layer, name in slot.places
            if (tensor := layer._parameters.get(name)) is not None and bytes_of(tensor) is not None
        ]

    def _frozen_in(self, group: LoadGroup) -> list[int]:
        """The indices of the canonical tensors that have a frozen part."""
        return [
            index
            for index, local in enumerate(group.canonical)
            if any(part.tensor.name in self._frozen for part in local.parts)
        ]

    def _sent_slots(self, group: LoadGroup) -> list[Slot]:
        frozen = self._frozen_in(group)
        if not frozen:
            return [slot for unit in group.units for slot in unit.slots]
        return [slot for index, slot in enumerate(group.slots or ()) if index not in frozen]

    def _parameters_of(self, group: LoadGroup) -> list[Parameter]:
        """Each tie adds a Parameter over the same memory, whose tensors the core compares."""
        live, canonical = self._live, group.canonical
        tied = [(index, self._tied(canonical[index], spec)) for index, spec in group.ties]
        layers = [layer for unit in group.units for layer in unit.layers]
        if group.slots and not any(map(live.is_processed, layers)):
            tensors = [tensor for slot in group.slots if (tensor := slot.live()) is not None]
            if len(tensors) == len(group.slots):
                return [
                    Parameter(local.spec.name, [local], [tensors[index]])
                    for index, local in (*enumerate(canonical), *tied)
                ]

        held = [it for unit in group.units for it in unit.runtime()]
        is_deferred = any(map(live.is_processed_together, layers))
        # `check()` records its digest right after `post_process`, too early for a deferred layer.
        runtime = [] if is_deferred else [view for it in held if (view := bytes_of(it)) is not None]
        if tied and not runtime:  # the core detects a tie by the shared memory
            with torch.inference_mode(False):
                runtime = [torch.zeros(1, dtype=torch.uint8, device=live.device)]
        layout = _Reload(live, group, runtime, is_deferred)
        self._layouts.append(layout)
        return [Parameter(group.units[0].name, canonical, runtime, layout)] + [
            Parameter(it.spec.name, [*canonical[:at], it, *canonical[at + 1 :]], runtime, layout)
            for at, it in tied
        ]

    def _tied(self, local: LocalTensor, spec: TensorSpec) -> LocalTensor:
        """Describes the same shard of `spec`, which the engine ties to `local`."""
        own = local.parts[0].tensor.name
        if (own in self._frozen) != (spec.name in self._frozen):
            raise ModelError(
                f"the server keeps {own} and {spec.name} in one tensor, and only one of them is "
                "`frozen`; send both, or freeze both if neither is trained"
            )
        return dataclasses.replace(
            local,
            spec=dataclasses.replace(local.spec, name=spec.name),
            parts=[dataclasses.replace(part, tensor=spec) for part in local.parts],
        )


class _Reload(Layout):
    """Runs the engine's loading code. It has no inverse, so an update writes all layers or none."""

    def __init__(
        self, live: LiveModel, group: LoadGroup, runtime: Sequence[torch.Tensor], is_deferred: bool
    ) -> None:
        self._live, self._group, self._is_deferred = live, group, is_deferred
        name = group.units[0].name
        self._specs = [TensorSpec(name, tensor.dtype, tensor.shape) for tensor in runtime]
        # Collectives need all workers to process layers in one order, but layers arrive in any. So
        # a layer that may run one is deferred: its tensors wait on the host until all have arrived.
        self._pending: list[torch.Tensor] | None = None

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return self._specs

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        device = self._live.device
        if self._group.slots and not self._group.ties:  # tied tensors each need their own memory
            return [slot.writable(device) for slot in self._group.slots]
        with torch.inference_mode(False):
            specs = (local.spec for local in self._group.canonical)
            return [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        if self._is_deferred:
            with torch.inference_mode(False):
                self._pending = [tensor.cpu() for tensor in canonical]
        else:
            self._load(canonical)

    def load_deferred(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            self._load([tensor.to(self._live.device) for tensor in pending])

    def _load(self, canonical: Sequence[torch.Tensor]) -> None:
        live, group = self._live, self._group
        tensors = dict(zip(group.slots, canonical, strict=True)) if group.slots else {}
        for slot in (slot for unit in group.units for slot in unit.slots if slot not in tensors):
            tensors[slot] = slot.writable(live.device)
            if slot in group.blanks:
                tensors[slot].fill_(group.blanks[slot])
        with reloading(live, group.units, tensors):
            if not group.slots:
                names = (local.spec.name for local in group.canonical)
                live.load(zip(names, canonical, strict=True))
