"""Tells quantised codes from floats by their dtypes."""

from __future__ import annotations

from collections.abc import Iterable

import torch


def is_code(dtype: torch.dtype) -> bool:
    """Whether the dtype holds quantised codes, which are weights only along with scales."""
    return _kind(dtype) not in (None, torch.float32)


def changes_meaning(dtypes: Iterable[torch.dtype]) -> bool:
    """Whether casts among these go to, from or between kinds of codes."""
    return len(set(map(_kind, dtypes)) - {None}) > 1


def _kind(dtype: torch.dtype) -> torch.dtype | None:
    """The class of dtypes within which a cast keeps the meaning. None matches every class."""
    if dtype in (torch.bool, torch.int64, torch.float8_e8m0fnu):  # masks, sizes and exponents
        return None
    if not dtype.is_floating_point:
        return torch.int32
    return dtype if dtype.itemsize == 1 else torch.float32
