"""Refuses an offer that the loader would not turn into the trainer's model, and says why."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from weightcast import ModelError, TensorSpec, _core
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._engines._loader_trace import LoaderTrace, trace_loader
from weightcast._engines._quantised import ServerCheckpoint, StoredOffer, changes_meaning, is_code
from weightcast._names import Names
from weightcast._text import abridged
from weightcast._tracing._moves import last_of

_SEND_CODES = (
    "send the quantised checkpoint's own tensors, or start the server unquantised or with the "
    "quantization_config of a format in docs/quantised.md"
)


def checked_trace(
    live: LiveModel, units: Sequence[Unit], stored: StoredOffer, frozen: Names, *, is_draft: bool
) -> LoaderTrace:
    """Raises ModelError, with the deepest cause that it finds, unless every slot is loaded.

    A layer of which nothing is sent is left as it is if it is frozen, or part of a draft model.
    """
    try:
        trace = trace_loader(live, units, stored.specs, stored.load)
    except ModelError as error:
        is_about_names = isinstance(error.__cause__, KeyError | ValueError | AttributeError)
        if cause := _find_cause(live, units, stored, frozen, is_about_names):
            raise ModelError(cause) from error
        raise
    _check_casts(live, units, trace)

    unwritten = []
    for unit in units:
        is_fed = not trace.sources[unit] <= stored.constants.keys()
        for slot in () if unit in trace.untraced else unit.slots:
            is_kept = not is_fed and (is_draft or any(name in frozen for name in slot.names))
            if not is_kept and (lack := shortfall(live, slot, trace.written[slot])):
                unwritten.append(lack)
    if not unwritten:
        _check_shares(live, stored.specs, trace)
        return trace

    arrived = trace.arrived()
    skipped = [spec.name for spec in stored.specs if spec.name not in arrived]
    if cause := _find_cause(live, units, stored, frozen, bool(skipped)):
        raise ModelError(f"the server's loader never writes {abridged(unwritten, 1)}: {cause}")
    if skipped and not is_draft:
        raise ModelError(
            f"the server's loader never writes {abridged(unwritten)}, and skips the trainer's "
            f"{abridged(skipped)}; see that it runs the trainer's model, and that the trainer uses "
            "the checkpoint's names"
        )
    raise never_written(unwritten)


def shortfall(live: LiveModel, slot: Slot, written: int) -> str | None:
    """The slot's name for a message, unless enough of it is written."""
    wanted = live.elements_to_load(slot.form)
    if written >= wanted or live.default_of(slot.form) is not None:
        return None
    return slot.names[0] + (f" (except {written} of {wanted} elements)" if written else "")


def never_written(unwritten: Sequence[str]) -> ModelError:
    return ModelError(
        f"the server's loader never writes {abridged(unwritten)}; have the trainer send them, or "
        "name the checkpoint's tensors that are not trained in `frozen`"
    )


def _check_casts(live: LiveModel, units: Sequence[Unit], trace: LoaderTrace) -> None:
    """A slot with a default, such as a zero point that the engine keeps as a float, is exempt."""
    for unit in units:
        slots = (slot for slot in unit.slots if live.default_of(slot.form) is None)
        for moves in (*(trace.moves[slot] for slot in slots), trace.side_moves[unit]):
            for move in moves:
                if len(move.dtypes) > 1 and changes_meaning(move.dtypes):
                    sent, kept = move.dtypes[0], move.dtypes[-1]
                    raise ModelError(
                        f"the trainer's {move.source} is {sent}, which the server would cast to "
                        f"{kept} without applying the quantised scales; "
                        + (_SEND_CODES if is_code(kept) else "send it dequantised")
                    )


def _check_shares(live: LiveModel, offered: Sequence[TensorSpec], trace: LoaderTrace) -> None:
    """Refuses a tensor that is too large for the workers to read all of it between them."""
    reads = defaultdict(list)
    for moves in (*trace.moves.values(), *trace.side_moves.values()):
        for move in moves:
            reads[move.source].append(move)
    for spec in offered:
        moves, size = reads.get(spec.name, []), math.prod(spec.shape)
        count = sum(math.prod(move.shape) for move in moves)
        if not count or count * live.sharers >= size:
            continue
        # The last share of a padded tensor is short, but reaches its end.
        if max(last_of(it.source_start, it.shape, it.source_strides) for it in moves) < size - 1:
            raise ModelError(
                f"the server's loader takes only {count} elements of {spec.name}, "
                f"{list(spec.shape)}; see that it runs the trainer's model"
            )


def _find_cause(
    live: LiveModel, units: Sequence[Unit], stored: StoredOffer, frozen: Names, has_unknown: bool
) -> str | None:
    """Why the offer does not fit. `has_unknown` says that the loader did not know some name."""
    slots = [it for unit in units for it in unit.slots if live.default_of(it.form) is None]
    coded = [it for it in slots if is_code(it.form.dtype) and it.names[0] not in frozen]
    if coded and not stored.can_quantise and not any(is_code(it.dtype) for it in stored.specs):
        return (
            f"the server keeps {coded[0].names[0]} as quantised codes ({coded[0].form.dtype}), but "
            f"the trainer sends only floats; {_SEND_CODES}"
        )
    names = [spec.name for spec in stored.specs if stored.source_of(spec.name) not in frozen]
    if not coded and (own_specs := ServerCheckpoint(live).specs):
        for spec in stored.specs:
            if own_specs.get(spec.name, spec).shape != spec.shape:
                return (
                    f"the server runs another model, whose {spec.name} is "
                    f"{list(own_specs[spec.name].shape)}, where the trainer's is {list(spec.shape)}"
                )
        return _core.explain_names(names, [name for name in own_specs if name not in frozen])
    # The engine's names are not the checkpoint's, but they can reveal a wrapper's added prefix.
    own = [slot.names[0] for slot in slots]
    if has_unknown and any(_wraps(name, it) for name in names[:200] for it in own):
        return _core.explain_names(names, own)
    return None


def _wraps(name: str, inner: str) -> bool:
    """Whether `name` is `inner` with further components."""
    components = iter(name.split("."))
    return name != inner and all(it in components for it in inner.split("."))
