"""What `from_module` sends of a PEFT model."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import nn

from weightcast._adapters._checkpoint import Checkpoint
from weightcast._adapters._failures import DeferredFailure
from weightcast._adapters._gathered import GatheredShards
from weightcast._adapters._held import HeldShards
from weightcast._adapters._holding import outdated
from weightcast._adapters._live import LiveTensors
from weightcast._adapters._memory import Getter, Memory
from weightcast._adapters._saving import Tensors, Untraced
from weightcast._adapters.peft._quantised import recognise
from weightcast._adapters.peft.base import BaseModel, adapted_scope
from weightcast._adapters.peft.merged import MergedShards
from weightcast._errors import UsageError
from weightcast._names import Names
from weightcast._tensors import Shard
from weightcast._text import abridged
from weightcast._tracing._regions import Composite, Region


class PeftShards:
    """The base model's checkpoint. A tensor that no adapter bears on is sent as any model's is."""

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None,
        keep_dtype: Sequence[str],
        get: Getter | None,
        ignore: Names,
    ) -> None:
        self._live = LiveTensors(model, recognise)
        base = BaseModel(self._live, self._live.now())
        saved = Checkpoint(base.model, base.tensors, dtype, keep_dtype, ignore, get is not None)
        self._checkpoint, self._scope = saved, adapted_scope(self._live.look())
        self._names = set(BaseModel(self._live, self._live.now(), self._scope).tensors)
        self.config = base.config()
        self.untrained = _untrained(base, saved)

        weights = base.weights
        plain = {name: weights[name].source for name in saved.sources if weights[name].is_plain}
        base_names = {source: name for name, source in plain.items()}

        def cast_of(name: str, source: str) -> torch.dtype | None:
            return saved.cast_of(name, base_names[source])

        held = _selected(
            saved.composites,
            lambda it: replace(it, source=plain[it.source]) if it.source in plain else None,
        )
        merged = _selected(saved.composites, lambda it: None if it.source in plain else it)
        untraced = [_with_live_inputs(it, plain) for it in saved.untraced]
        memory = Memory(model, self._live, get)
        self._held = HeldShards(memory, list(base_names), held, cast_of)
        self._gathered = GatheredShards(memory, untraced, cast_of)
        self._merged = MergedShards(memory, base, merged, saved.cast_of, ignore)

    def __call__(self, is_reading: bool) -> Iterable[Shard]:
        live = self._live.now()
        base = BaseModel(self._live, live, self._scope)
        if changed := self._names ^ base.tensors.keys():
            raise outdated(f"the base model has gained or lost {abridged(sorted(changed))}")
        more: list[Shard] = []
        with DeferredFailure() as failure:
            with failure.deferred():  # It raises only after its own collectives.
                more += self._gathered(live, is_reading)
            more += self._merged(base, live, is_reading)
        self._checkpoint.check_ties(base.tensors)
        return self._held(live, more=more)


def _selected(
    checkpoint: Mapping[str, Composite], select: Callable[[Region], Region | None]
) -> dict[str, Composite]:
    """The tensors that are left with any region once `select` has dropped or changed each."""
    return {
        name: Composite(whole.shape, regions)
        for name, whole in checkpoint.items()
        if (regions := list(filter(None, map(select, whole.regions))))
    }


def _with_live_inputs(untraced: Untraced, plain: Mapping[str, str]) -> Untraced:
    if changed := [name for name in untraced.inputs if name not in plain]:
        raise UsageError(
            f"{changed[0]} has an adapter or is quantised, and the converter that saves it cannot "
            "be traced; leave that layer as it is, or send what merge_and_unload() gives"
        )

    def save(live: Tensors) -> dict[str, torch.Tensor]:
        return untraced.save({name: live[plain[name]] for name in untraced.inputs})

    return replace(untraced, inputs=[plain[name] for name in untraced.inputs], save=save)


def _untrained(base: BaseModel, saved: Checkpoint) -> list[str]:
    """Buffers count as trained, since a forward pass may change them."""
    frozen = {
        name
        for name, it in base.tensors.items()
        if isinstance(it, nn.Parameter) and not it.requires_grad
        if not base.weights[name].layers and not base.weights[name].is_replaceable
    }
    sources = {
        name: [it.source for it in whole.regions] for name, whole in saved.composites.items()
    }
    sources |= {name: list(it.inputs) for it in saved.untraced for name in it.outputs}
    return [name for name, its in sources.items() if frozen.issuperset(its)]
