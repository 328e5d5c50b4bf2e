"""What an adapter does to any box of a weight.

Each formula rounds where PEFT's `merge` does, so that the result has the same bytes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch

from weightcast._tensors import Box, slices_of

Keep = Callable[[torch.Tensor], torch.Tensor]


class Formula(Protocol):
    def cropped(self, box: Box, keep: Keep = torch.Tensor.detach) -> Self:
        """The formula for that box of the weight. `keep` is applied to each tensor that it cuts."""

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        """The merged values, as a new tensor of the same dtype."""


@dataclass(frozen=True)
class LowRank:
    """Adds `scaling * b @ a` to a matrix, to each matrix of a stack, or to a convolution."""

    a: torch.Tensor  # [rank, inputs, *kernel], or [experts, rank, inputs]
    b: torch.Tensor  # [outputs, rank], or [experts, outputs, rank]
    scaling: float
    is_transposed: bool  # the weight's inputs come before its outputs
    rounds_first: bool  # the product is rounded to the weight's dtype before it is added
    gain: torch.Tensor | None = None  # DoRA multiplies the sum by one factor for each output

    @property
    def output_dim(self) -> int:
        return self.b.ndim - 2 + self.is_transposed

    def cropped(self, box: Box, keep: Keep = torch.Tensor.detach) -> Self:
        inputs = list(slices_of(box))
        outputs = inputs.pop(self.output_dim)
        experts = [inputs.pop(0)] if self.b.ndim == 3 else []
        return replace(
            self,
            a=keep(self.a[*experts, :, *inputs]),
            b=keep(self.b[*experts, outputs]),
            gain=None if self.gain is None else keep(self.gain[outputs]),
        )

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        merged = self.added_to(values)
        if self.gain is not None:
            sizes = [-1 if dim == self.output_dim else 1 for dim in range(values.ndim)]
            merged.mul_(self.gain.to(values.device).view(sizes))
        return merged.to(values.dtype)

    def added_to(self, values: torch.Tensor) -> torch.Tensor:
        """The sum, in the wider of the weight's dtype and the adapter's."""
        a, b = self.a.to(values.device), self.b.to(values.device)
        if values.is_cpu and b.ndim == 2 and b.itemsize == 2:
            a, b = a.float(), b.float()
        product = (b @ a.flatten(b.ndim - 1)).mul_(self.scaling).to(self.b.dtype)
        product = product.mT if self.is_transposed else product.view(values.shape)
        wider = torch.promote_types(values.dtype, product.dtype)
        return product.to(values.dtype if self.rounds_first else wider).add_(values)


@dataclass(frozen=True)
class Addend:
    """Adds the adapter's own bias to the layer's."""

    addend: torch.Tensor

    def cropped(self, box: Box, keep: Keep = torch.Tensor.detach) -> Self:
        return replace(self, addend=keep(self.addend[slices_of(box)]))

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        return (values + self.addend.to(values.device)).to(values.dtype)


@dataclass(frozen=True)
class Tokens:
    """Replaces the rows of an embedding that belong to some tokens."""

    tokens: list[int]
    rows: torch.Tensor

    def cropped(self, box: Box, keep: Keep = torch.Tensor.detach) -> Self:
        rows, columns = slices_of(box)
        inside = [at for at, token in enumerate(self.tokens) if rows.start <= token < rows.stop]
        tokens = [self.tokens[at] - rows.start for at in inside]
        return replace(self, tokens=tokens, rows=self.rows[inside, columns])

    def apply(self, values: torch.Tensor) -> torch.Tensor:
        merged = values.clone()
        merged[self.tokens] = self.rows.to(values)
        return merged
