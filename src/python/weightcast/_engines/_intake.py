"""The two ways in which a worker takes its weights: as its own shards, or whole by its loader."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from weightcast import EngineError, LocalTensor, Model, ModelError, TensorSpec
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._engines._rehearsal import Rehearsal, rehearse
from weightcast._names import Names
from weightcast._tensors import CASTABLE, whole_tensor
from weightcast._text import abridged


@dataclass(eq=False)
class Intake:
    """What some units receive, to be loaded and post-processed at one time."""

    units: list[Unit]
    canonical: list[LocalTensor]
    slots: list[Slot] | None  # which each canonical tensor is; None if they go through the loader
    blanks: dict[Slot, float]  # what to fill those with that are not wholly written


def by_shards(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> list[Intake]:
    """Raises ModelError or CheckpointError, with the reason, unless all fits a known family."""
    model = Model.parse(live.config)
    known = {spec.name: spec for spec in model.tensors()}
    for spec in offered:
        own = known.get(spec.name, spec)
        if own.shape != spec.shape and own.dtype in CASTABLE and spec.dtype in CASTABLE:
            raise EngineError(
                f"it runs another model, whose {spec.name} is {list(own.shape)}, "
                f"where the trainer's is {list(spec.shape)}"
            )
    kept = {name: spec for name, spec in known.items() if name in frozen}
    model.adopt(list((kept | {spec.name: spec for spec in offered}).values()))

    unplaced = {local.spec.name: local for local in live.local_tensors(model)}
    intakes = []
    for unit in units:
        canonical, slots, blanks = [], [], {}
        for slot in unit.slots:
            found = [unplaced.pop(name) for name in dict.fromkeys(slot.names) if name in unplaced]
            if found and all(local.parts == found[0].parts for local in found):
                canonical.append(_fit(found[0], slot))
                slots.append(slot)
            elif found:
                raise ModelError(f"it ties {abridged(slot.names)}, which {model.family} does not")
            elif (default := live.default_of(slot.form)) is not None:
                blanks[slot] = default
            else:
                raise ModelError(f"it has {slot.names[0]}, which {model.family} lacks")
        if slots:
            intakes.append(Intake([unit], canonical, slots, blanks))
    if unplaced:
        raise ModelError(f"it lacks {abridged(list(unplaced))}, which {model.family} has")
    return intakes


def _fit(local: LocalTensor, slot: Slot) -> LocalTensor:
    spec, form = local.spec, slot.form
    casts = spec.dtype in CASTABLE and form.dtype in CASTABLE
    if spec.shape != form.shape or (spec.dtype != form.dtype and not casts):
        raise ModelError(
            f"its {spec.name} is {list(form.shape)} {form.dtype}, "
            f"not {list(spec.shape)} {spec.dtype}"
        )
    return dataclasses.replace(local, spec=dataclasses.replace(spec, dtype=form.dtype))


def by_loader(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> list[Intake]:
    """Wants only what the loader uses, so the plan refuses a tensor that every worker ignores."""
    if live.is_asleep():  # a loader may read its buffers, such as the map of experts
        raise EngineError("it is asleep, and its loader cannot be tried; wake its `weights` first")
    rehearsal = rehearse(live, units, offered)
    _check_all_written(live, units, rehearsal, frozen)
    for spec in offered:
        read, end = rehearsal.read(spec.name)
        # The last share of a padded tensor is short, but reaches its end.
        if read and max(read * live.sharers, end) < math.prod(spec.shape):
            raise ModelError(
                f"its loader takes only {read} elements of {spec.name}, "
                f"{list(spec.shape)}; see that it runs the trainer's model"
            )

    position = {spec.name: index for index, spec in enumerate(offered)}
    intakes = []
    for group in _groups(units, rehearsal):
        names = set().union(*(rehearsal.sources[unit] for unit in group))
        canonical = [whole_tensor(offered[at]) for at in sorted(map(position.__getitem__, names))]
        blanks = {
            slot: live.default_of(slot.form) or 0.0
            for unit in group
            for slot in unit.slots
            if rehearsal.written(slot) < slot.form.numel()
        }
        intakes.append(Intake(group, canonical, None, blanks))
    return intakes


def _check_all_written(
    live: LiveModel, units: Sequence[Unit], rehearsal: Rehearsal, frozen: Names
) -> None:
    unwritten = []
    for unit in units:
        for slot in unit.slots:
            written, wanted = rehearsal.written(slot), live.elements_to_load(slot.form)
            is_kept = not rehearsal.sources[unit] and any(name in frozen for name in slot.names)
            if written < wanted and not is_kept and live.default_of(slot.form) is None:
                part = f" (but for {written} of {wanted} elements)" if written else ""
                unwritten.append(slot.names[0] + part)
            rivals = max(rehearsal.writes[slot].values(), key=len, default=set())
            if len(slot.places) > 1 and len(rivals) > 1:
                raise ModelError(
                    f"it keeps {abridged(sorted(rivals))} in one tensor; "
                    "if the trainer ties them too, have it ignore all but one"
                )
    if unwritten:
        raise ModelError(
            f"its loader never writes {abridged(unwritten)}; see that it runs the trainer's "
            "model, or name whole layers in `frozen`"
        )


def _groups(units: Sequence[Unit], rehearsal: Rehearsal) -> list[list[Unit]]:
    """Units that one tensor feeds are loaded together."""
    group_of: dict[Unit, list[Unit]] = {}
    first_fed: dict[str, Unit] = {}
    for unit in units:
        for name in sorted(rehearsal.sources[unit]):
            own = group_of.setdefault(unit, [unit])
            other = group_of[first_fed.setdefault(name, unit)]
            if other is not own:
                other.extend(own)
                group_of.update(dict.fromkeys(own, other))
    return [group for unit, group in group_of.items() if group[0] is unit]
