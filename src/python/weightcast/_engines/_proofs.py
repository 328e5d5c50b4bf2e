"""Proves what a trace says, by running the engine's own code on made-up values, in scratch.

Each function gives the reason why the claim is wrong, or None. No live tensor changes.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from weightcast import AsleepError, Box, ModelError, Part
from weightcast._devices import is_same_memory
from weightcast._engines._live import LiveModel, Slot, install
from weightcast._engines._load_groups import Landing, LoadGroup, blank_of, fill
from weightcast._engines._loader_trace import (
    HOST,
    devices_to_try,
    dry_run,
    pattern_of,
    reader_of,
    reason_of,
)
from weightcast._engines._quantised import StoredOffer
from weightcast._engines._snapshot import restoring
from weightcast._tensors import view_of
from weightcast._tracing._moves import last_of
from weightcast._tracing._sandbox import Sandbox, as_integers, is_filled

_Named = Iterator[tuple[str, torch.Tensor]]
_Inputs = Callable[[Sandbox], _Named]
_Blanks = Mapping[Slot, float | torch.Tensor]

_BAND_ELEMENTS = 1 << 20
_STEPS = (23, 19, 13, 7, 3, 1)  # the strides of made-up values in the random numbers behind them


class WritesOtherLayersError(Exception):
    """Loading one layer changes others, as when a loader ends with a step over all of them."""


def disprove_landings(live: LiveModel, stored: StoredOffer, group: LoadGroup) -> str | None:
    """The loader must put each box where its landing does, and leave all else blank.

    Of tensors that differ only in their numbers, such as experts, it tries the first two and the
    last. Of a large box, it tries some rows, and leaves the others zero.
    """
    parts: dict[str, list[tuple[Landing, Part]]] = defaultdict(list)
    for landing in group.landings:
        for part in landing.local.parts:
            parts[part.tensor.name] += [(landing, band) for band in _bands(part)]
    alike = defaultdict(list)
    for name in group.specs:
        if name in parts:
            alike[pattern_of(name)].append(name)
    tried = {name for names in alike.values() for name in (*names[:2], names[-1])}

    def tensors(sandbox: Sandbox) -> _Named:
        for name, spec in group.specs.items():
            if name in tried:
                tensor = sandbox.zeros(spec.shape, spec.dtype)
                for _, part in parts[name]:
                    view_of(tensor, part.box).copy_(_values_of(part, spec.dtype))
                yield name, tensor

    blanks = {slot: blank_of(live, slot) for slot in group.slots}
    try:
        slots, sandbox = _load(live, stored, group, tensors, blanks)
    except AsleepError:
        raise
    except Exception as error:
        return f"its loader failed on made-up values ({reason_of(error)})"
    for landing, part in (it for name in tried for it in parts[name]):
        assert landing.slot
        tensor = landing.in_slot(slots[landing.slot])
        stacked = len(part.at) - len(part.box.extent)
        box = Box(part.at[stacked:], part.box.extent)
        found = view_of(tensor[part.at[:stacked]], box)
        if not _are_same(found, _values_of(part, found.dtype)):
            return "its loader treats real tensors otherwise than in its trace"
        found.fill_(blanks[landing.slot])
    written = (
        (view, blanks[slot])
        for slot, tensor in slots.items()
        for view in sandbox.views.get(tensor.untyped_storage(), [tensor])
    )
    if sandbox.written() or not all(is_filled(*it) for it in written):
        return "its loader writes more than its trace shows"
    return None


def disprove_boxes(live: LiveModel, stored: StoredOffer, group: LoadGroup) -> str | None:
    """The loader must give the same result for the boxes alone as for the whole tensors.

    Raises WritesOtherLayersError if it changes a parameter outside the group.
    """
    parts = [landing.local.parts[0] for landing in group.landings]
    are_whole = all(part.box.extent == part.tensor.shape for part in parts)
    kept = {it.local.parts[0].tensor.name: it.local.spec.dtype for it in group.landings}

    def wholes(_: Sandbox) -> _Named:
        for name, spec in group.specs.items():
            if name in stored.constants:
                yield name, stored.constants[name].clone()
            else:
                whole = Part(spec, Box.whole(spec.shape), ())
                yield (
                    name,
                    _values_of(whole, kept[name]).clone(memory_format=torch.contiguous_format),
                )

    def boxes(_: Sandbox) -> _Named:
        canonical = [_values_of(part, kept[part.tensor.name]) for part in parts]
        copies = [it.clone(memory_format=torch.contiguous_format) for it in canonical]
        return group.loader_inputs(copies, stored.constants)

    try:
        one = _load(live, stored, group, wholes, group.blanks)
        other = one if are_whole else _load(live, stored, group, boxes, group.blanks)
    except AsleepError:
        raise
    except Exception as error:
        return None if are_whole else f"its loader failed on made-up values ({reason_of(error)})"
    _check_confined(live, one[1])
    ours, theirs = ({**slots, **sandbox.written()} for slots, sandbox in (one, other))
    if ours.keys() != theirs.keys() or not all(_are_same(ours[it], theirs[it]) for it in ours):
        return "its loader reads more than its trace shows"
    return None


def elements_written(live: LiveModel, stored: StoredOffer, group: LoadGroup) -> dict[Slot, int]:
    """For a loader that cannot be traced: the elements that do not depend on what they held."""

    def ones(_: Sandbox) -> _Named:
        for name, spec in group.specs.items():
            constant = stored.constants.get(name)
            yield (
                name,
                torch.ones(spec.shape).to(spec.dtype) if constant is None else constant.clone(),
            )

    (one, sandbox), (other, _) = (
        _load_anywhere(live, stored, group, ones, dict.fromkeys(group.slots, it))
        for it in (0.0, 1.0)
    )
    _check_confined(live, sandbox)
    return {slot: int((as_integers(one[slot]) == as_integers(other[slot])).sum()) for slot in one}


def load_constants(
    live: LiveModel, stored: StoredOffer, group: LoadGroup, slots: Sequence[Slot]
) -> dict[Slot, torch.Tensor]:
    """What the loader makes of the group's constants, in the slots that only those reach."""

    def constants(_: Sandbox) -> _Named:
        return ((it, stored.constants[it].clone()) for it in group.specs if it in stored.constants)

    loaded, _ = _load_anywhere(live, stored, group, constants, group.blanks, group.layers)
    return {slot: loaded[slot] for slot in slots}


def disprove_unchanged(live: LiveModel, group: LoadGroup) -> str | None:
    """Post-processing must leave each parameter's memory and values as they were loaded.

    It may let go of a parameter, as when it makes a kernel's handle of it.
    """
    sandbox, changed = Sandbox(live.device, reader_of(live)), "post-processing changes its weights"
    expected, slots = {}, {}
    try:
        for slot in group.slots:
            form = slot.form
            expected[slot] = _values(slot.names[0], form.dtype, tuple(form.shape), live.device)
            slots[slot] = sandbox.zeros(form.shape, form.dtype, form.stride()).copy_(expected[slot])
        with restoring(group.layers, group.layers), torch.inference_mode(False), torch.no_grad():
            install(slots)
            with sandbox:
                for layer in group.layers:
                    live.process(layer)
            after = {slot: getattr(*slot.places[0], None) for slot in slots}
    except Exception as error:
        return f"post-processing failed on made-up values ({reason_of(error)})"
    for slot, tensor in slots.items():
        now = after[slot]
        if now is not None and now.numel() and not is_same_memory(now.data, tensor):
            return changed
        if not _are_same(tensor, expected[slot]):
            return changed
    return None


def _check_confined(live: LiveModel, sandbox: Sandbox) -> None:
    written = sandbox.written()
    if written and any(it.untyped_storage() in written for it in live.module.parameters()):
        raise WritesOtherLayersError


def _load_anywhere(
    live: LiveModel,
    stored: StoredOffer,
    group: LoadGroup,
    tensors: _Inputs,
    blanks: _Blanks,
    layers: Sequence[nn.Module] = (),
) -> tuple[dict[Slot, torch.Tensor], Sandbox]:
    """As `_load`, but tries the accelerator too, and raises ModelError if the loader fails."""
    for device in devices_to_try(live):
        try:
            return _load(live, stored, group, tensors, blanks, layers, device)
        except AsleepError:
            raise
        except Exception as error:
            failure = error
    raise ModelError(
        f"the server's loader failed at {group.units[0].name} ({reason_of(failure)}); "
        "see that it runs the trainer's model"
    ) from failure


def _load(
    live: LiveModel,
    stored: StoredOffer,
    group: LoadGroup,
    tensors: _Inputs,
    blanks: _Blanks,
    layers: Sequence[nn.Module] = (),
    device: torch.device = HOST,
) -> tuple[dict[Slot, torch.Tensor], Sandbox]:
    """Runs the loader in a sandbox. Gives the slots, and the sandbox, which knows what it wrote."""
    sandbox, slots = Sandbox(device, reader_of(live)), {}
    for slot in group.slots:
        slots[slot] = sandbox.zeros(slot.form.shape, slot.form.dtype, slot.form.stride())
        if isinstance(blank := blanks.get(slot, 0.0), torch.Tensor) or blank:
            fill(slots[slot], blank)
        sandbox.views[slots[slot].untyped_storage()] = []
        if (held := slot.cached()) is not None:
            sandbox.redirect(held, slots[slot])
    with dry_run(live, slots, layers):
        with sandbox:
            stored.load((name, tensor.to(device)) for name, tensor in tensors(sandbox))
        return {slot: getattr(*slot.places[0]).data for slot in slots}, sandbox


def _bands(part: Part) -> list[Part]:
    """The part, or if it is large its first, middle and last rows, so that the proof is small."""
    extent = part.box.extent
    count = math.prod(extent) // _BAND_ELEMENTS
    if count < 4 or extent[0] < 4:
        return [part]
    rows, dim = max(extent[0] // count, 1), len(part.at) - len(extent)
    return [
        Part(
            part.tensor,
            Box((part.box.offset[0] + first, *part.box.offset[1:]), (rows, *extent[1:])),
            (*part.at[:dim], part.at[dim] + first, *part.at[dim + 1 :]),
        )
        for first in (0, (extent[0] - rows) // 2, extent[0] - rows)
    ]


def _values_of(part: Part, dtype: torch.dtype) -> torch.Tensor:
    """Made-up values for a box of an offered tensor, cast to `dtype`."""
    spec = part.tensor
    return view_of(_values(spec.name, spec.dtype, spec.shape, HOST, dtype), part.box)


def _values(
    name: str,
    dtype: torch.dtype,
    shape: tuple[int, ...],
    device: torch.device,
    cast: torch.dtype | None = None,
) -> torch.Tensor:
    """Values that follow from the name. They overlap in memory, so any shape costs little."""
    strides = _STEPS[len(_STEPS) - len(shape) :]
    count = max(last_of(0, shape, strides), 0) + 1
    with torch._C._DisableTorchDispatch():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        if dtype.is_floating_point and dtype.itemsize > 1:
            numbers = torch.randn(count, generator=generator, device=HOST, dtype=torch.float32).to(
                dtype
            )
        else:  # these are finite in every 8-bit float
            numbers = torch.randint(1, 120, [count], generator=generator, device=HOST)
            is_float = dtype.is_floating_point
            numbers = numbers.to(torch.uint8).view(dtype) if is_float else numbers.to(dtype)
        return numbers.to(device, cast or dtype).as_strided(shape, strides)


def _are_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and as_integers(one).equal(as_integers(other))
