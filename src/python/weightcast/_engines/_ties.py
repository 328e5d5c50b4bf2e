"""Finds offered tensors that an engine keeps in one parameter, such as a head and its embedding."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Sequence

from weightcast import ModelError, TensorSpec
from weightcast._engines._live import LiveModel, Unit
from weightcast._engines._loader_trace import LoaderTrace
from weightcast._text import abridged

_EMBEDDINGS = ("embed_tokens.weight", "wte.weight", "word_embeddings.weight")


def untie(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], trace: LoaderTrace
) -> dict[Unit, list[tuple[str, TensorSpec]]]:
    """Removes all but the first tensor of each tie from the trace.

    Returns the removed tensors by unit, each with the name of the tensor that was kept.
    """
    arrived = trace.arrived()
    skipped = [spec for spec in offered if spec.name not in arrived]
    # Some models have no head at all, and compute their logits with the embedding.
    is_head_tied = json.loads(live.config).get("tie_word_embeddings")
    heads = [spec for spec in skipped if is_head_tied and spec.name.endswith("lm_head.weight")]
    position = {spec.name: at for at, spec in enumerate(offered)}
    ties: dict[Unit, list[tuple[str, TensorSpec]]] = defaultdict(list)
    for unit in units:
        for slot in unit.slots:
            moves = trace.moves[slot]
            is_embedding = any(move.source.endswith(_EMBEDDINGS) for move in moves[:2])
            if not (len(slot.places) > 1 or is_embedding):
                continue
            by_view = defaultdict(set)
            for move in moves:
                if move.source:
                    by_view[move.start, move.shape, move.strides].add(move.source)
            writers = max(by_view.values(), key=len, default=set())
            if not writers or not writers.isdisjoint(trace.mixed):
                continue
            own, *others = (offered[at] for at in sorted(map(position.__getitem__, writers)))
            # An engine may put a prefix of its own before the checkpoint's names.
            others += [
                spec
                for spec in skipped
                if any(f".{name}".endswith(f".{spec.name}") for name in slot.names)
                or (is_embedding and spec in heads and spec.shape == own.shape)
            ]
            if any(spec.shape != own.shape for spec in others):
                raise ModelError(
                    f"the server keeps {abridged([it.name for it in (own, *others)])} in one "
                    "tensor, but they differ in shape; see that it runs the trainer's model"
                )
            names = {spec.name for spec in others}
            trace.moves[slot] = [move for move in moves if move.source not in names]
            trace.sources[unit] -= names
            ties[unit] += [(own.name, spec) for spec in others]
    return ties
