"""Finds views that a model took of a parameter before post-processing moved the parameter.

Mamba's mixer, say, convolves with a view of its `conv1d.weight`, which a CPU then packs into new
memory. The view alone keeps the first memory alive, and an update must load into that too.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn

from weightcast import ModelError
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._engines._snapshot import tables_of


def first_memory(live: LiveModel, units: Sequence[Unit]) -> dict[Slot, torch.Tensor]:
    """The memory in which a slot was first loaded, if the model still reads it through a view."""
    slots = {place: slot for unit in units for slot in unit.slots for place in slot.places}
    current = {it.untyped_storage() for it in live.module.parameters()}
    found = {}
    for path, layer in live.module.named_modules():
        for name, view in (item for table in tables_of(layer) for item in table.items()):
            base = view._base if isinstance(view, torch.Tensor) else None
            if not isinstance(base, nn.Parameter) or view.untyped_storage() in current:
                continue
            inside = set(layer.modules())
            fitting = {
                slot: owner._parameters.get(attribute) is base
                for (owner, attribute), slot in slots.items()
                if slot.form.dtype == view.dtype
                and slot.form.nbytes == view.untyped_storage().nbytes()
                and (owner in inside or owner._parameters.get(attribute) is base)
            }
            # A parameter that was replaced, and not only rebound, is known by its size alone.
            candidates = [slot for slot, is_base in fitting.items() if is_base] or list(fitting)
            if len(candidates) > 1:
                raise ModelError(
                    f"the server's {path}.{name} is a view of one of several parameters that "
                    "post-processing has replaced, so no update would reach it"
                )
            for slot in candidates:
                found[slot] = view.data.as_strided(slot.form.shape, slot.form.stride(), 0)
    return found
