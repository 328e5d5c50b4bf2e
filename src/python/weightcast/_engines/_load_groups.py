"""Layers that are loaded together, the boxes that they receive, and where those land.

The groups that are in scratch memory take at most `Options.max_open_bytes` together, or the size of
one group if that is larger.
"""

from __future__ import annotations

import dataclasses
import enum
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from weightcast import Box, LocalTensor, Part, TensorSpec
from weightcast._engines._contents import Place
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._tensors import CASTABLE, view_of
from weightcast._tracing._moves import Move
from weightcast._tracing._regions import Composite, Region, boxes_read

Specs = Mapping[str, TensorSpec]


class Way(enum.StrEnum):
    """How an update reaches a group. Each is the fallback of the one before."""

    in_place = "in place"
    """The boxes land in the live parameters, where deltas apply."""
    processed = "post-processed"
    """They land in the load-time parameters, and the engine's post-processing follows."""
    loader = "through their loader"
    """They land in scratch, and the engine's loader runs on them first."""
    whole = "as whole tensors"
    """As for `loader`, but the whole of each tensor arrives."""


@dataclass(frozen=True, slots=True)
class Landing:
    """One canonical tensor: a slot, a view of one, or a box that is given to the loader."""

    local: LocalTensor
    slot: Slot | None = None
    view: Region | None = None  # of the slot, unless it is all of it

    def in_slot(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if self.view is None else self.view.view_of(tensor)

    def slot_of(self, canonical: torch.Tensor) -> torch.Tensor:
        """The tensor that was given to `in_slot`."""
        if self.slot is None or self.view is None:
            return canonical
        shape, strides = self.slot.form.shape, self.slot.form.stride()
        skipped = sum(at * step for at, step in zip(self.view.source_offset, strides, strict=True))
        with torch.inference_mode(False):
            return canonical.as_strided(shape, strides, canonical.storage_offset() - skipped)

    def sources(self) -> list[str]:
        return [part.tensor.name for part in self.local.parts]


@dataclass(eq=False)
class LoadGroup:
    """Units that read the same tensors. Most groups are one layer."""

    units: list[Unit]
    specs: dict[str, TensorSpec]  # what the loader reads for them, in the order of the offer
    way: Way = Way.processed
    reason: str = ""  # why the preceding `Way` could not be used
    landings: list[Landing] = field(default_factory=list)
    # What a slot holds before the loader runs, or if nothing lands in it.
    blanks: dict[Slot, float | torch.Tensor] = field(default_factory=dict)
    buffers: list[Place] = field(default_factory=list)  # those that the loader writes
    # Memory that a slot must be loaded in, because the model has kept a view of it.
    viewed: dict[Slot, torch.Tensor] = field(default_factory=dict)
    # Offered tensors that the engine keeps in the memory of another, with the name of that.
    ties: list[tuple[str, TensorSpec]] = field(default_factory=list)

    @property
    def slots(self) -> list[Slot]:
        return [slot for unit in self.units for slot in unit.slots]

    @property
    def layers(self) -> list[nn.Module]:
        return [layer for unit in self.units for layer in unit.layers]

    @property
    def runs_loader(self) -> bool:
        return self.way in (Way.loader, Way.whole)

    def writable(self, slot: Slot, device: torch.device) -> torch.Tensor:
        return self.viewed[slot] if slot in self.viewed else slot.writable(device)

    def follow(self, model: LoadGroup) -> None:
        """Copies the way and the landings of a group whose trace differs only in its names."""
        specs = dict(zip(model.specs, self.specs.values(), strict=True))
        slots: dict[Slot | None, Slot] = dict(zip(model.slots, self.slots, strict=True))
        self.way, self.reason = model.way, model.reason
        self.blanks = {slots[slot]: blank for slot, blank in model.blanks.items()}
        for landing in model.landings:
            local, slot = landing.local, slots.get(landing.slot)
            parts = [Part(specs[it.tensor.name], it.box, it.at) for it in local.parts]
            name = slot.names[0] if slot and not landing.view else parts[0].tensor.name
            spec = TensorSpec(name, local.spec.dtype, local.spec.shape)
            local = LocalTensor(spec, parts, padding=local.padding)
            self.landings.append(Landing(local, slot, landing.view))

    def loader_inputs(
        self, canonical: Sequence[torch.Tensor], constants: Mapping[str, torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors for the loader, one at a time. They are zero outside the boxes."""
        boxes = defaultdict(list)
        for landing, tensor in zip(self.landings, canonical, strict=True):
            (part,) = landing.local.parts
            boxes[part.tensor.name].append((part.box, tensor))
        for name, spec in self.specs.items():
            if name in constants:
                yield name, constants[name].clone()
            elif (first := boxes[name][0][1]).shape == spec.shape:
                yield name, first
            else:
                whole = first.new_zeros(spec.shape)
                for box, tensor in boxes[name]:
                    view_of(whole, box).copy_(tensor)
                yield name, whole


def blank_of(live: LiveModel, slot: Slot) -> float:
    """What a slot holds before a load. The engines' loaders expect an input scale of one."""
    default = live.default_of(slot.form)
    return float(slot.names[0].endswith("input_scale")) if default is None else default


def fill(tensor: torch.Tensor, blank: float | torch.Tensor) -> None:
    if isinstance(blank, torch.Tensor):
        tensor.copy_(blank)
    else:
        tensor.fill_(blank)


def landings_in_slot(slot: Slot, made: Composite, specs: Specs) -> list[Landing] | None:
    """One landing for the slot if no box is transposed or reshaped, or else a view for each box."""
    parts, views = [], []
    for region in made.regions:
        spec, view = specs[region.source], region.reversed(slot.names[0])
        stacked = len(made.shape) - len(spec.shape)
        if stacked >= 0 and region.extent[stacked:] == view.extent:
            sides = enumerate(zip(view.extent, view.source_dims, strict=True))
            if all(size == 1 or along == stacked + dim for dim, (size, along) in sides):
                parts.append(Part(spec, view.box, region.offset))
        views.append((spec, view))
    dtype = slot.form.dtype
    if len(parts) == len(views):
        spec = TensorSpec(slot.names[0], dtype, made.shape)
        return [Landing(LocalTensor(spec, parts, padding=made.gaps), slot)]
    if made.gaps:
        return None
    return [Landing(_box_of(spec, view.box, dtype), slot, view) for spec, view in views]


def landings_for_loader(
    specs: Sequence[TensorSpec],
    moves: Sequence[tuple[Move, torch.dtype | None]],
    mixed: set[str],
    *,
    is_whole: bool,
) -> list[Landing]:
    """The boxes that the moves read. Each move comes with the dtype of the tensor it writes."""
    own = defaultdict(list)
    for move, dtype in moves:
        own[move.source].append((move, dtype))
    landings = []
    for spec in specs:
        read = [move for move, _ in own[spec.name]]
        boxes = [Box.whole(spec.shape)] if is_whole or not read else boxes_read(read, spec.shape)
        dtype = spec.dtype if spec.name in mixed else _as_kept(spec.dtype, own[spec.name])
        landings += [Landing(_box_of(spec, box, dtype)) for box in boxes]
    return landings


def renamed(local: LocalTensor, own: str, spec: TensorSpec) -> LocalTensor:
    """The same shard of `spec` as `local` is of the tensor called `own`."""
    if not any(part.tensor.name == own for part in local.parts):
        return local
    parts = [Part(spec, it.box, it.at) if it.tensor.name == own else it for it in local.parts]
    return dataclasses.replace(
        local, spec=dataclasses.replace(local.spec, name=spec.name), parts=parts
    )


def _box_of(spec: TensorSpec, box: Box, dtype: torch.dtype) -> LocalTensor:
    part = Part(spec, box, (0,) * len(box.extent))
    return LocalTensor(TensorSpec(spec.name, dtype, box.extent), [part])


def _as_kept(sent: torch.dtype, moves: Sequence[tuple[Move, torch.dtype | None]]) -> torch.dtype:
    """The dtype that the engine keeps, so that the core sees the loader's cast.

    The core then sends float32 unrounded, and refuses values that float16 cannot hold.
    """
    kept = {dtype for _, dtype in moves if dtype}
    if sent not in CASTABLE:
        return sent
    if torch.float32 in kept:
        return torch.float32
    if kept == {torch.float16}:
        return torch.float16
    if kept == {torch.bfloat16} and all(move.dtypes for move, _ in moves):
        return torch.bfloat16
    return sent
