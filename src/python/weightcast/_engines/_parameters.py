"""Turns a live model into a Rollout's parameters, whose layout is the engine's own code."""

from __future__ import annotations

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
from weightcast._engines._intake import Intake, by_loader, by_shards
from weightcast._engines._live import LiveModel, Slot, find_units, reloading
from weightcast._names import Names

_log = logging.getLogger("weightcast")


class Parameters:
    def __init__(self, live: LiveModel, frozen: Sequence[str]) -> None:
        self._live = live
        self._frozen = Names("frozen", frozen)
        self._layouts: list[_Reload] = []
        self._bound: list[tuple[Slot, torch.Tensor]] = []  # those that are written in place

    def make(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        self._live.check()
        units = find_units(self._live)
        try:
            intakes = by_shards(self._live, units, offered, self._frozen)
            _log.info("weightcast: this worker takes its own shards")
        except (ModelError, CheckpointError) as reason:
            _log.warning("weightcast: this worker takes whole tensors by its loader: %s", reason)
            intakes = by_loader(self._live, units, offered, self._frozen)
        return [parameter for intake in intakes for parameter in self._parameters_of(intake)]

    def check_bound(self) -> None:
        for slot, tensor in self._bound:
            now = slot.live()
            if now is None or not is_same_memory(now, tensor):
                raise EngineError(f"its {slot.names[0]} has moved to other memory; attach again")

    def finish(self) -> None:
        for layout in self._layouts:
            layout.load_parked()
        self._live.finish()

    def _parameters_of(self, intake: Intake) -> list[Parameter]:
        live = self._live
        layers = [layer for unit in intake.units for layer in unit.layers]
        if intake.slots and not any(map(live.is_processed, layers)):
            tensors = [tensor for slot in intake.slots if (tensor := slot.live()) is not None]
            if len(tensors) == len(intake.slots):
                self._bound += zip(intake.slots, tensors, strict=True)
                pairs = zip(intake.canonical, tensors, strict=True)
                return [Parameter(local.spec.name, [local], [tensor]) for local, tensor in pairs]

        held = [it for unit in intake.units for it in unit.runtime()]
        parks = any(map(live.is_processed_together, layers))
        # `check()` records its digest right after `post_process`, too early for a parked layer.
        runtime = [] if parks else [view for it in held if (view := _bytes_of(it)) is not None]
        layout = _Reload(live, intake, runtime, parks)
        self._layouts.append(layout)
        return [Parameter(intake.units[0].name, intake.canonical, runtime, layout)]


class _Reload(Layout):
    """It cannot be inverted, so an update writes all of its layers or none."""

    def __init__(
        self, live: LiveModel, intake: Intake, runtime: Sequence[torch.Tensor], parks: bool
    ) -> None:
        self._live, self._intake, self._parks = live, intake, parks
        name = intake.units[0].name
        self._specs = [TensorSpec(name, tensor.dtype, tensor.shape) for tensor in runtime]
        # Workers finish their layers in no set order, which collectives need. So such a layer's
        # tensors wait on the host until all have come.
        self._parked: list[torch.Tensor] | None = None

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return self._specs

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        device = self._live.device
        if self._intake.slots:
            return [slot.writable(device) for slot in self._intake.slots]
        with torch.inference_mode(False):
            specs = (local.spec for local in self._intake.canonical)
            return [torch.empty(spec.shape, dtype=spec.dtype, device=device) for spec in specs]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        if self._parks:
            with torch.inference_mode(False):
                self._parked = [tensor.cpu() for tensor in canonical]
        else:
            self._load(canonical)

    def load_parked(self) -> None:
        parked, self._parked = self._parked, None
        if parked is not None:
            self._load([tensor.to(self._live.device) for tensor in parked])

    def _load(self, canonical: Sequence[torch.Tensor]) -> None:
        live, intake = self._live, self._intake
        tensors = dict(zip(intake.slots, canonical, strict=True)) if intake.slots else {}
        for slot in (slot for unit in intake.units for slot in unit.slots if slot not in tensors):
            tensors[slot] = slot.writable(live.device)
            if slot in intake.blanks:
                tensors[slot].fill_(intake.blanks[slot])
        with reloading(live, intake.units, tensors):
            if not intake.slots:
                names = (local.spec.name for local in intake.canonical)
                live.load(zip(names, canonical, strict=True))


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view that `check()` can digest whatever the dtype, if the tensor is dense."""
    dense = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.is_meta or not tensor.numel() or not dense.is_contiguous():
        return None
    return dense.view(-1).view(torch.uint8)
