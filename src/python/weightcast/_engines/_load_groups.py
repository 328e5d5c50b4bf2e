"""The two ways in which a worker takes its weights: as its own shards, or whole by its loader."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from weightcast import EngineError, LocalTensor, Model, ModelError, TensorSpec, _core
from weightcast._engines._contents import Place
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._engines._loader_trace import LoaderTrace, Write, is_code, rehearse
from weightcast._names import Names
from weightcast._tensors import CASTABLE, whole_tensor
from weightcast._text import abridged

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")
_SEND_CODES = (
    "send the quantised checkpoint's own tensors, or start it from an unquantised checkpoint, "
    "which it may quantise itself"
)


@dataclass(eq=False)
class LoadGroup:
    """What some units receive, to be loaded and post-processed at one time."""

    units: list[Unit]
    canonical: list[LocalTensor]
    slots: list[Slot] | None  # which each canonical tensor is; None if they go through the loader
    blanks: dict[Slot, float]  # what to fill those with that are not wholly written
    buffers: list[Place] = field(default_factory=list)  # which the loader writes too
    # Offered tensors that the engine keeps in one with a canonical tensor, whose index they have.
    ties: list[tuple[int, TensorSpec]] = field(default_factory=list)


def by_shards(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> list[LoadGroup]:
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
    spare = {spec.name: spec for spec in offered if spec.name not in known}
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
            ties = [
                (index, spare[name])
                for index, (slot, local) in enumerate(zip(slots, canonical, strict=True))
                for name in dict.fromkeys(slot.names)
                if name in spare and spare[name].shape == local.parts[0].tensor.shape
            ]
            intakes.append(LoadGroup([unit], canonical, slots, blanks, ties=ties))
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
) -> list[LoadGroup]:
    """Wants only what the loader uses, so the plan refuses a tensor that every worker ignores."""
    if live.is_asleep():  # a loader may read its buffers, such as the map of experts
        raise EngineError("it is asleep, and its loader cannot be tried; wake its `weights` first")
    rehearsal = _rehearse_all(live, units, offered, frozen)
    for spec in offered:
        read, end = rehearsal.read(spec.name)
        # The last share of a padded tensor is short, but reaches its end.
        if read and max(read * live.sharers, end) < math.prod(spec.shape):
            raise ModelError(
                f"its loader takes only {read} elements of {spec.name}, "
                f"{list(spec.shape)}; see that it runs the trainer's model"
            )

    position = {spec.name: index for index, spec in enumerate(offered)}
    ties = _find_ties(live, units, offered, rehearsal)
    intakes = []
    for group in _groups(units, rehearsal):
        slots = [slot for unit in group for slot in unit.slots]
        tied = {spec: ties[slot][0] for slot in slots for spec in ties.get(slot, ())[1:]}
        names = set().union(*(rehearsal.sources[unit] for unit in group))
        specs = [offered[at] for at in sorted(map(position.__getitem__, names))]
        specs = [spec for spec in specs if spec not in tied]
        layers = {layer for unit in group for layer in unit.layers}
        intakes.append(
            LoadGroup(
                group,
                [_as_kept(spec, rehearsal.arrivals[spec.name]) for spec in specs],
                None,
                {
                    slot: live.default_of(slot.form) or 0.0
                    for slot in slots
                    if rehearsal.written(slot) < slot.form.numel()
                },
                [place for place in rehearsal.buffers if place[0] in layers],
                [(specs.index(own), spec) for spec, own in tied.items()],
            )
        )
    return intakes


def _rehearse_all(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> LoaderTrace:
    """Raises ModelError, with the deepest cause that it finds, unless every slot is loaded."""
    try:
        rehearsal = rehearse(live, units, offered)
    except ModelError as error:
        is_about_names = isinstance(error.__cause__, KeyError | ValueError | AttributeError)
        if cause := _find_cause(live, units, offered, frozen, is_about_names):
            raise ModelError(cause) from error
        raise
    _check_casts(offered, rehearsal)
    if not (unwritten := _unwritten(live, units, rehearsal, frozen)):
        return rehearsal
    problem = f"its loader never writes {abridged(unwritten)}"
    skipped = [spec.name for spec in offered if not rehearsal.arrivals[spec.name]]
    if cause := _find_cause(live, units, offered, frozen, bool(skipped)):
        raise ModelError(f"its loader never writes {abridged(unwritten, 1)}: {cause}")
    if skipped:
        raise ModelError(
            f"{problem}, and skips the trainer's {abridged(skipped)}; see that it runs the "
            "trainer's model, and that the trainer uses the checkpoint's names"
        )
    raise ModelError(
        f"{problem}; have the trainer send them, or name layers that are not trained in `frozen`"
    )


def _find_cause(
    live: LiveModel,
    units: Sequence[Unit],
    offered: Sequence[TensorSpec],
    frozen: Names,
    has_strangers: bool,
) -> str | None:
    """Why the offer does not fit. `has_strangers` says that the loader did not know some name."""
    slots = [it for unit in units for it in unit.slots if live.default_of(it.form) is None]
    coded = [it for it in slots if is_code(it.form.dtype) and it.names[0] not in frozen]
    if coded and not any(is_code(spec.dtype) for spec in offered):
        return (
            f"it keeps {coded[0].names[0]} as quantised codes ({coded[0].form.dtype}), but the "
            f"trainer sends only floats; {_SEND_CODES}"
        )
    names = [spec.name for spec in offered if spec.name not in frozen]
    with contextlib.suppress(ModelError):
        if not coded:
            wanted = (spec.name for spec in Model.parse(live.config).tensors())
            return _core.explain_names(names, [name for name in wanted if name not in frozen])
    # The engine's own names differ from the checkpoint's in other ways too, but show a wrapper.
    own = [slot.names[0] for slot in slots]
    if has_strangers and any(_wraps(name, it) for name in names[:200] for it in own):
        return _core.explain_names(names, own)
    return None


def _wraps(name: str, inner: str) -> bool:
    """Whether `name` is `inner` with further components."""
    components = iter(name.split("."))
    return name != inner and all(it in components for it in inner.split("."))


def _check_casts(offered: Sequence[TensorSpec], rehearsal: LoaderTrace) -> None:
    for spec in offered:
        for write in rehearsal.arrivals[spec.name]:
            if write.crosses:
                remedy = _SEND_CODES if is_code(write.dtype) else "send it dequantised"
                raise ModelError(
                    f"the trainer's {spec.name} is {spec.dtype}, which it would cast to "
                    f"{write.dtype} with no regard to the quantised scales; {remedy}"
                )


def _as_kept(spec: TensorSpec, writes: set[Write]) -> LocalTensor:
    """The tensor in the dtype that the engine keeps, so that the core sees the loader's cast.

    It then sends float32 unrounded, and refuses what float16 cannot hold.
    """
    whole, kept = whole_tensor(spec), {write.dtype for write in writes}
    if spec.dtype not in CASTABLE or any(write.is_mixed for write in writes):
        return whole
    if torch.float32 in kept:
        dtype = torch.float32
    elif kept == {torch.float16}:
        dtype = torch.float16
    elif kept == {torch.bfloat16} and all(write.is_plain for write in writes):
        dtype = torch.bfloat16
    else:
        return whole
    return dataclasses.replace(whole, spec=dataclasses.replace(spec, dtype=dtype))


def _find_ties(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], rehearsal: LoaderTrace
) -> dict[Slot, list[TensorSpec]]:
    """The offered tensors that each slot which may be tied stands for. The first is loaded."""
    skipped = [spec for spec in offered if not rehearsal.arrivals[spec.name]]
    # Some models have no head at all, and compute their logits with the embedding.
    is_head_tied = json.loads(live.config).get("tie_word_embeddings")
    heads = [spec for spec in skipped if is_head_tied and spec.name.endswith("lm_head.weight")]
    ties = {}
    for slot in (slot for unit in units for slot in unit.slots):
        rivals = max(rehearsal.writes[slot].values(), key=len, default=set())
        is_embedding = any(name.endswith(_EMBEDDINGS) for name in rivals)
        if not (len(slot.places) > 1 or is_embedding):
            continue
        loaded = [spec for spec in offered if spec.name in rivals]
        if not loaded or any(it.is_mixed for name in rivals for it in rehearsal.arrivals[name]):
            continue
        # An engine may put a prefix of its own before the checkpoint's names.
        specs = loaded + [
            spec
            for spec in skipped
            if any(f".{name}".endswith(f".{spec.name}") for name in slot.names)
            or (is_embedding and spec in heads and spec.shape == loaded[0].shape)
        ]
        if any(spec.shape != specs[0].shape for spec in specs):
            raise ModelError(
                f"it keeps {abridged([spec.name for spec in specs])} in one tensor, but they "
                "differ in shape; see that it runs the trainer's model"
            )
        ties[slot] = specs
    return ties


def _unwritten(
    live: LiveModel, units: Sequence[Unit], rehearsal: LoaderTrace, frozen: Names
) -> list[str]:
    unwritten = []
    for unit in units:
        for slot in unit.slots:
            written, wanted = rehearsal.written(slot), live.elements_to_load(slot.form)
            is_kept = not rehearsal.sources[unit] and any(name in frozen for name in slot.names)
            if written < wanted and not is_kept and live.default_of(slot.form) is None:
                part = f" (but for {written} of {wanted} elements)" if written else ""
                unwritten.append(slot.names[0] + part)
    return unwritten


def _groups(units: Sequence[Unit], rehearsal: LoaderTrace) -> list[list[Unit]]:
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
