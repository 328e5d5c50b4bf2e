"""Finds values that no sound checkpoint has. safetensors itself has no checksums."""

import math

import torch

from weightcast._errors import CheckpointError
from weightcast._tensors import CASTABLE, Box, TensorSpec

_WIDE_FLOATS = (*CASTABLE, torch.float64)
_LEAST_GAP_BYTES = 64 << 10  # Smaller matrices, such as gates, often start as zeros.


def check_values(spec: TensorSpec, box: Box, values: torch.Tensor) -> None:
    if damage := _find_damage(spec, box, values):
        raise CheckpointError(
            f"the checkpoint has {damage} in {spec.name}; use a sound copy, or if that is meant, "
            "name the tensor in --unchecked, or in from_checkpoint's `unchecked`"
        )


def _find_damage(spec: TensorSpec, box: Box, values: torch.Tensor) -> str | None:
    """What is wrong with one piece of a tensor, if anything. The guards find a NaN in FP8."""
    if values.dtype in _WIDE_FLOATS and values.numel():
        extremes = [it.item() for it in torch.aminmax(values)]
        if any(map(math.isnan, extremes)):
            return "a NaN"
        if any(map(math.isinf, extremes)) and math.prod(spec.shape) > 1:  # or it may be a bound
            return "an infinity"
    if values.nbytes >= _LEAST_GAP_BYTES and not _may_be_zeros(spec, box):
        held = values.view(-1).view(torch.uint8)
        if not (held[:64].any() or held.max()):
            return f"{values.nbytes >> 10} KiB of zeros, as after an interrupted download or copy,"
    return None


def _may_be_zeros(spec: TensorSpec, box: Box) -> bool:
    """Zeros are normal in biases, in zero points, and in the last rows of a padded matrix."""
    if sum(size > 1 for size in spec.shape) < 2 or "zero" in spec.name.rpartition(".")[2]:
        return True
    return len(spec.shape) == 2 and 0 < box.offset[0] == spec.shape[0] - box.extent[0]
