"""How floats become codes and scales. docs/layouts.md gives the formulas."""

from dataclasses import dataclass
from typing import Literal

import torch

from weightcast import _core
from weightcast._tensors import TensorSpec


@dataclass(frozen=True, slots=True)
class Quantisation:
    """A quantisation format, with its block size and rounding.

    Each matrix of a stack, such as a layer's experts, is quantised separately.

    Fields that do not go together raise `UsageError`.

    Attributes:
        block: The rows and columns that one scale covers, with None for all of them. A group is (1,
            32), a channel is (1, None), and the whole matrix is (None, None).
        convention: The library whose rounding and tensor names are followed.
        scale_dtype: The dtype in which the scales are stored, if it is not the one that the library
            chooses.
    """

    format: Literal["fp8", "fp8_ue8m0", "int8", "int4", "mxfp8", "mxfp4", "nvfp4"]
    block: tuple[int | None, int | None]
    convention: Literal["compressed_tensors", "slime", "modelopt", "torchao"] = "compressed_tensors"
    scale_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        _core.check_quantisation(self)
        object.__setattr__(self, "block", tuple(self.block))

    @property
    def needs_largest(self) -> bool:
        """Whether the bytes depend on the largest magnitude in the whole matrix."""
        return _core.needs_largest(self)

    def outputs(self, weight: TensorSpec) -> list[TensorSpec]:
        """Describes the codes, the scales and NVFP4's global scale, under a checkpoint's names."""
        return _core.quantised_outputs(self, weight)

    def quantise(
        self, weight: torch.Tensor, largest: torch.Tensor | None = None
    ) -> list[torch.Tensor]:
        """Quantises a matrix or a stack of them on its device, and returns the `outputs`.

        If `needs_largest`, `largest` may replace the weight's own largest magnitude, as when fused
        matrices share a scale. It has one element, or one for each matrix.
        """
        return _core.quantise(self, weight, largest)
