"""Shows a loader the quantised stacks of experts in the way that checkpoints store them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from weightcast import ModelError, Quantisation, TensorSpec

_NAME = re.compile(r"(.*experts)\.(gate_up_proj|down_proj)(\.weight|)")
_MX_BLOCK_BYTES = 16


@dataclass(frozen=True)
class Stack:
    """A float tensor with one matrix for each expert, which may fuse gate and up."""

    spec: TensorSpec
    parent: str
    projections: tuple[str, ...]  # those in each matrix, in order
    is_transposed: bool  # a matrix is [in, out]
    is_kept_whole: bool  # as in gpt-oss, whose gate and up are interleaved

    @staticmethod
    def of(
        spec: TensorSpec, offered: Mapping[str, TensorSpec], quantisation: Quantisation
    ) -> Stack:
        """Raises ModelError unless the two stacks of the layer show how they are laid out."""
        remedy = "send each expert's matrices on their own, or the quantised checkpoint's tensors"
        match = _NAME.fullmatch(spec.name)
        parent, projection, end = match.groups() if match else ("", "", "")
        up, down = (offered.get(f"{parent}.{it}{end}") for it in ("gate_up_proj", "down_proj"))
        shapes = (up.shape[1:], down.shape[1:]) if up and down else None
        match shapes:
            case (rows, columns), (hidden, inner) if (rows, columns) == (2 * inner, hidden):
                is_transposed = False
            case (rows, columns), (inner, hidden) if (rows, columns) == (hidden, 2 * inner):
                is_transposed = True
            case _:
                raise ModelError(
                    f"the server keeps {spec.name} quantised, and weightcast can quantise a stack "
                    f"only as one of a gate_up_proj and a down_proj of experts; {remedy}"
                )
        # Only gpt-oss's layout has stacks of biases.
        is_kept_whole = f"{parent}.gate_up_proj_bias" in offered
        if is_kept_whole and quantisation.format != "mxfp4":
            raise ModelError(
                f"{spec.name} is laid out as in gpt-oss, which weightcast quantises only to MXFP4; "
                "send the quantised checkpoint's own tensors"
            )
        if inner % (quantisation.block[0] or 1):
            raise ModelError(
                f"a block of {quantisation.block[0]} rows would span gate and up in "
                f"{parent}.gate_up_proj, which have {inner} rows each; {remedy}"
            )
        projections = ("down_proj",) if projection == "down_proj" else ("gate_proj", "up_proj")
        return Stack(spec, parent, projections, is_transposed, is_kept_whole)

    def upright(self) -> TensorSpec:
        """The stack with matrices of [out, in]."""
        count, rows, columns = self.spec.shape
        shape = (count, columns, rows) if self.is_transposed else self.spec.shape
        return TensorSpec(self.spec.name, self.spec.dtype, shape)

    def layers(self) -> list[str]:
        """The layers that hold the matrices in a quantised checkpoint."""
        experts = range(0 if self.is_kept_whole else self.spec.shape[0])
        return [f"{self.parent}.{at}.{it}" for at in experts for it in self.projections]

    def views(self, ending: str, stored: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
        """Splits one output, such as the stack's `weight_scale`, into the checkpoint's tensors."""
        count = len(self.projections)
        if self.is_kept_whole and "scale" in ending:
            yield f"{self.spec.name}_scales", stored
        elif self.is_kept_whole:
            yield f"{self.spec.name}_blocks", stored.view(*stored.shape[:2], -1, _MX_BLOCK_BYTES)
        else:
            # Gate and up share a scale that belongs to a whole matrix.
            parts = stored.chunk(count, 1) if stored.dim() > 1 else [stored] * count
            for projection, part in zip(self.projections, parts, strict=True):
                for at, matrix in enumerate(part.unbind()):
                    yield f"{self.parent}.{at}.{projection}.{ending}", matrix
