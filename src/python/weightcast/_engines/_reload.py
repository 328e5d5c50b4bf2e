"""The layout of layers that an engine's own code finishes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from weightcast import Layout, LocalTensor, Overwrite, Parameter, TensorSpec
from weightcast._engines._live import LiveModel, Slot, reloading
from weightcast._engines._load_groups import LoadGroup, fill
from weightcast._engines._quantised import StoredOffer


class Reload(Layout):
    """Runs the engine's loading code. It has no inverse, so an update writes all layers or none."""

    def __init__(
        self,
        live: LiveModel,
        stored: StoredOffer,
        group: LoadGroup,
        runtime: Sequence[torch.Tensor],
        is_deferred: bool,
    ) -> None:
        self._live, self._stored, self._group, self._is_deferred = live, stored, group, is_deferred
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
        return self._allocate()

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        if self._is_deferred:
            with torch.inference_mode(False):
                self._pending = [tensor.to("cpu", copy=True) for tensor in canonical]
        else:
            self.load(canonical)

    def load_deferred(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            canonical = self._allocate()
            for tensor, values in zip(canonical, pending, strict=True):
                tensor.copy_(values)
            self.load(canonical)

    def load(self, canonical: Sequence[torch.Tensor]) -> None:
        live, group = self._live, self._group
        tensors: dict[Slot, torch.Tensor] = {}
        for landing, tensor in zip(group.landings, canonical, strict=True):
            if landing.slot and landing.slot not in tensors:
                tensors[landing.slot] = landing.slot_of(tensor)
        for slot in tensors.keys() & group.viewed.keys() if group.ties else ():
            tensors[slot] = group.viewed[slot].copy_(tensors[slot])
        for slot, blank in group.blanks.items():
            tensors[slot] = group.writable(slot, live.device)
            fill(tensors[slot], blank)
        with reloading(live, group.units, {slot: tensors[slot] for slot in group.slots}):
            if group.runs_loader:
                self._stored.load(group.loader_inputs(canonical, self._stored.constants))

    def _allocate(self) -> list[torch.Tensor]:
        group, device = self._group, self._live.device
        # Tied tensors each need their own memory, since the core compares them.
        slots = {
            slot: slot.new(device) if group.ties else group.writable(slot, device)
            for slot in dict.fromkeys(landing.slot for landing in group.landings)
            if slot
        }
        with torch.inference_mode(False):
            return [
                landing.in_slot(slots[landing.slot])
                if landing.slot
                else torch.empty(
                    landing.local.spec.shape, dtype=landing.local.spec.dtype, device=device
                )
                for landing in group.landings
            ]


class Discard(Layout):
    """For tensors that an engine must accept, and does not keep."""

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return []

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        pass
