"""For the few tensors of a transformers model on which an update cannot simply land."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from weightcast._adapters._conversion import Recipe
from weightcast._errors import UsageError
from weightcast._layout import Layout, Overwrite, Parameter
from weightcast._tensors import LocalTensor, TensorSpec, whole_tensor


class Tied(Layout):
    """The first name lands in place. The others land beside it, and must equal it."""

    def invertible(self) -> bool:
        return True

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return [canonical[0].spec]

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        (weight,) = parameter.runtime
        make = torch.clone if overwrite == Overwrite.part else torch.empty_like
        return [weight, *(make(weight) for _ in parameter.canonical[1:])]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        first, *others = (
            it.reshape(-1).view(torch.uint8) for it in canonical
        )  # NaNs are equal too
        if not all(torch.equal(first, other) for other in others):
            names = " and ".join(tensor.spec.name for tensor in parameter.canonical)
            raise UsageError(
                f"this model ties {names}, but the update leaves them different; tie them on the "
                "trainer and send them together, or load the engine with tie_word_embeddings=False"
            )


class Converted(Layout):
    """For a conversion that is more than views: whole tensors arrive, and transformers runs it."""

    def __init__(self, recipe: Recipe, runtime: Mapping[str, torch.Tensor]) -> None:
        self._recipe = recipe
        self._specs = [TensorSpec(name, it.dtype, tuple(it.shape)) for name, it in runtime.items()]
        self._runtime = list(runtime.values())

    def parameter(self, inputs: Sequence[TensorSpec]) -> Parameter:
        return Parameter(
            self._recipe.target, [whole_tensor(it) for it in inputs], self._runtime, self
        )

    def stageable(self) -> bool:
        return False  # transformers' converters are given the live model

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return self._specs

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        dtype = self._specs[0].dtype  # from_pretrained casts before it converts
        inputs = (it.to(dtype) if it.is_floating_point() else it for it in canonical)
        made = self._recipe.apply(dict(zip(self._recipe.inputs, inputs, strict=True)))
        for spec, tensor in zip(self._specs, parameter.runtime, strict=True):
            tensor.copy_(made[spec.name])
