"""A layout for the tensors of a transformers model that cannot be written in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from weightcast._adapters._conversion import Recipe
from weightcast._layout import Layout, Parameter
from weightcast._tensors import CASTABLE, Box, LocalTensor, Part, TensorSpec


def sent_as(kept: torch.dtype, offer: TensorSpec | None) -> torch.dtype:
    """The offered dtype if it can be cast to `kept`. Otherwise `kept`, which the plan refuses."""
    return offer.dtype if offer and {offer.dtype, kept} <= set(CASTABLE) else kept


class Converted(Layout):
    """Receives whole tensors and runs transformers' converter, where views cannot express it."""

    def __init__(self, recipe: Recipe, runtime: Mapping[str, torch.Tensor]) -> None:
        self._recipe = recipe
        self._specs = [TensorSpec(name, it.dtype, tuple(it.shape)) for name, it in runtime.items()]
        self._runtime = list(runtime.values())

    def parameter(self, inputs: Sequence[TensorSpec]) -> Parameter:
        dtype = self._specs[0].dtype  # from_pretrained casts before it converts
        canonical = []
        for offer in inputs:
            sent = TensorSpec(offer.name, sent_as(dtype, offer), offer.shape)
            box = Box.whole(offer.shape)
            kept = TensorSpec(offer.name, dtype, offer.shape)
            canonical.append(LocalTensor(kept, [Part(sent, box, box.offset)]))
        return Parameter(self._recipe.target, canonical, self._runtime, self)

    def stageable(self) -> bool:
        return False  # transformers' converters are given the live model

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return self._specs

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        made = self._recipe.apply(dict(zip(self._recipe.inputs, canonical, strict=True)))
        for spec, tensor in zip(self._specs, parameter.runtime, strict=True):
            tensor.copy_(made[spec.name])
