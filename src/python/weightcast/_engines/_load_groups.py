"""Groups a worker's weights for loading, either as its shards or whole through its loader."""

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
from weightcast._engines._loader_trace import LoaderTrace, Write, is_code, trace_loader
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
    """Units that are loaded and post-processed together, with the tensors that they receive."""

    units: list[Unit]
    canonical: list[LocalTensor]
    slots: list[Slot] | None  # one for each canonical tensor, or None if the loader places them
    blanks: dict[Slot, float]  # the fill value of each slot that is not wholly written
    buffers: list[Place] = field(default_factory=list)  # buffers that the loader also writes
    # Offered tensors that the engine ties to a canonical tensor, each with that tensor's index.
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
                f"the server runs another model, whose {spec.name} is {list(own.shape)}, "
                f"where the trainer's is {list(spec.shape)}"
            )
    kept = {name: spec for name, spec in known.items() if name in frozen}
    model.adopt(list((kept | {spec.name: spec for spec in offered}).values()))

    unplaced = {local.spec.name: local for local in live.local_tensors(model)}
    spare = {spec.name: spec for spec in offered if spec.name not in known}
    groups = []
    for unit in units:
        canonical, slots, blanks = [], [], {}
        for slot in unit.slots:
            found = [unplaced.pop(name) for name in dict.fromkeys(slot.names) if name in unplaced]
            if found and all(local.parts == found[0].parts for local in found):
                canonical.append(_fit(found[0], slot))
                slots.append(slot)
            elif found:
                raise ModelError(
                    f"the server ties {abridged(slot.names)}, which {model.family} does not"
                )
            elif (default := live.default_of(slot.form)) is not None:
                blanks[slot] = default
            else:
                raise ModelError(f"the server has {slot.names[0]}, which {model.family} lacks")
        if slots:
            ties = [
                (index, spare[name])
                for index, (slot, local) in enumerate(zip(slots, canonical, strict=True))
                for name in dict.fromkeys(slot.names)
                if name in spare and spare[name].shape == local.parts[0].tensor.shape
            ]
            groups.append(LoadGroup([unit], canonical, slots, blanks, ties=ties))
    if unplaced:
        raise ModelError(f"the server lacks {abridged(list(unplaced))}, which {model.family} has")
    return groups


def _fit(local: LocalTensor, slot: Slot) -> LocalTensor:
    spec, form = local.spec, slot.form
    casts = spec.dtype in CASTABLE and form.dtype in CASTABLE
    if spec.shape != form.shape or (spec.dtype != form.dtype and not casts):
        raise ModelError(
            f"the server's {spec.name} is {list(form.shape)} {form.dtype}, "
            f"not {list(spec.shape)} {spec.dtype}"
        )
    return dataclasses.replace(local, spec=dataclasses.replace(spec, dtype=form.dtype))


def by_loader(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> list[LoadGroup]:
    """Asks only for tensors that the loader uses, so the plan refuses any that no worker loads."""
    if live.is_asleep():  # a loader may read its buffers, such as the map of experts
        raise EngineError(
            "the server is asleep, and its loader cannot be traced; wake its `weights` first"
        )
    trace = _trace_and_check(live, units, offered, frozen)
    for spec in offered:
        read, end = trace.read(spec.name)
        # The last share of a padded tensor is short, but reaches its end.
        if read and max(read * live.sharers, end) < math.prod(spec.shape):
            raise ModelError(
                f"the server's loader takes only {read} elements of {spec.name}, "
                f"{list(spec.shape)}; see that it runs the trainer's model"
            )

    position = {spec.name: index for index, spec in enumerate(offered)}
    ties = _find_ties(live, units, offered, trace)
    groups = []
    for group in _connected_units(units, trace):
        slots = [slot for unit in group for slot in unit.slots]
        tied = {spec: ties[slot][0] for slot in slots for spec in ties.get(slot, ())[1:]}
        names = set().union(*(trace.sources[unit] for unit in group))
        specs = [offered[at] for at in sorted(map(position.__getitem__, names))]
        specs = [spec for spec in specs if spec not in tied]
        layers = {layer for unit in group for layer in unit.layers}
        groups.append(
            LoadGroup(
                group,
                [_as_kept(spec, trace.arrivals[spec.name]) for spec in specs],
                None,
                {
                    slot: live.default_of(slot.form) or 0.0
                    for slot in slots
                    if trace.written(slot) < slot.form.numel()
                },
                [place for place in trace.buffers if place[0] in layers],
                [(specs.index(own), spec) for spec, own in tied.items()],
            )
        )
    return groups


def _trace_and_check(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> LoaderTrace:
    """Raises ModelError, with the deepest cause that it finds, unless every slot is loaded."""
    try:
        trace = trace_loader(live, units, offered)
    except ModelError as error:
        is_about_names = isinstance(error.__cause__, KeyError | ValueError | AttributeError)
        if cause := _find_cause(live, units, offered, frozen, is_about_names):
            raise ModelError(cause) from error
        raise
    _check_casts(offered, trace)
    if not (unwritten := _unwritten(live, units, trace, frozen)):
        return trace
    problem = f"the server's loader never writes {abridged(unwritten)}"
    skipped = [spec.name for spec in offered if not trace.arrivals[spec.name]]
    if cause := _find_cause(live, units, offered, frozen, bool(skipped)):
        raise ModelError(f"the server's loader never writes {abridged(unwritten, 1)}: {cause}")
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
    has_unknown: bool,
) -> str | None:
    """Why the offer does not fit. `has_unknown` says that the loader did not know some name."""
    slots = [it for unit in units for it in unit.slots if live.default_of(it.form) is None]
    coded = [it for it in slots if is_code(it.form.dtype) and it.names[0] not in frozen]
    if coded and not any(is_code(spec.dtype) for spec in offered):
        return (
            f"the server keeps {coded[0].names[0]} as quantised codes ({coded[0].form.dtype}), but "
            f"the trainer sends only floats; {_SEND_CODES}"
        )
    names = [spec.name for spec in offered if spec.name not in frozen]
    with contextlib.suppress(ModelError):
        if not coded:
            wanted = (spec.name for spec in Model.parse(live.config).tensors())
            return _core.explain_names(names, [name for name in wanted if name not in frozen])
    # The engine's names are not the checkpoint's, but they can reveal a wrapper's added prefix.
    own = [slot.names[0] for slot in slots]
    if has_unknown and any(_wraps(name, it) for name in names[:200] for it in own):
        return _core.explain_names(names, own)
    return None


def _wraps(name: str, inner: str) -> bool:
    """Whether `name` is `inner` with further components."""
    components = iter(name.split("."))
    return name != inner and all(it in components for it in inner.split("."))


def _check_casts(offered: Sequence[TensorSpec], trace: LoaderTrace) -> None:
    for spec in offered:
        for write in trace.arrivals[spec.name]:
            if write.crosses:
                remedy = _SEND_CODES if is_code(write.dtype) else "send it dequantised"
                raise ModelError(
                    f"the trainer's {spec.name} is {spec.dtype}, which the server would cast to "
                    f"{write.dtype} without applying the quantised scales; {remedy}"
                )


def _as_kept(spec: TensorSpec, writes: set[Write]) -> LocalTensor:
    """The tensor in the dtype that the engine keeps, so that the core sees the loader's cast.

    The core then sends float32 unrounded, and refuses values that float16 cannot hold.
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
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], trace: LoaderTrace
) -> dict[Slot, list[TensorSpec]]:
    """The offered tensors that share each tied slot. Only the first of them is loaded."""
    skipped = [spec for spec in offered if not trace.arrivals[spec.name]]
    # Some models have no head at all, and compute their logits with the embedding.
    is_head_tied = json.loads(live.config).get("tie_word_embeddings")
    heads = [spec for spec in skipped if is_head_tied and spec.name.endswith("lm_head.weight")]
    ties = {}
    for slot in (slot for unit in units for slot in unit.slots):
        writers = max(trace.writes[slot].values(), key=len, default=set())
        is_embedding = any(name.endswith(_EMBEDDINGS) for name in writers)
        if not (len(slot.places) > 1 or is_embedding):
            continue
        loaded = [spec for spec in offered if spec.name in writers]
        if not loaded or any(it.is_mixed for name in writers for it in trace.arrivals[name]):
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
                f"the server keeps {abridged([spec.name for spec in specs])} in one tensor, but "
                "they differ in shape; see that it runs the trainer's model"
            )
        ties[slot] = specs
    return ties


def _unwritten(
    live: LiveModel, units: Sequence[Unit], trace: LoaderTrace, frozen: Names
) -> list[str]:
    unwritten = []
    for unit in units:
        for slot in unit.slots:
            written, wanted = trace.written(slot), live.elements_to_load(slot.form)
            is_kept = not trace.sources[unit] and any(name in frozen for name in slot.names)
            if written < wanted and not is_kept and live.default_of(slot.form) is None:
                part = f" (except {written} of {wanted} elements)" if written else ""
                unwritten.append(slot.names[0] + part)
    return unwritten


def _connected_units(units: Sequence[Unit], trace: LoaderTrace) -> list[list[Unit]]:
    """Groups the units, so that all that read the same offered tensor are loaded together."""
    group_of: dict[Unit, list[Unit]] = {}
    first_fed: dict[str, Unit] = {}
    for unit in units:
        for name in sorted(trace.sources[unit]):
            own = group_of.setdefault(unit, [unit])
            other = group_of[first_fed.setdefault(name, unit)]
            if other is not own:
                other.extend(own)
                group_of.update(dict.fromkeys(own, other))
    return [group for unit, group in group_of.items() if group[0] is unit]
