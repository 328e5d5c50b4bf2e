"""Which tensors a trainer adapter's `dtype` applies to."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch

from weightcast._errors import UsageError

CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


class Cast:
    def __init__(self, dtype: torch.dtype | None, keep_dtype: Iterable[str]) -> None:
        if dtype is not None and dtype not in CASTABLE:
            raise UsageError(f"dtype is {dtype}; choose float32, bfloat16 or float16")
        if isinstance(keep_dtype, str):
            raise UsageError(f"keep_dtype takes a list of names; write [{keep_dtype!r}]")
        self._dtype = dtype
        self._kept = [name_pattern(pattern) for pattern in keep_dtype]

    def dtype_of(self, name: str, held: torch.dtype) -> torch.dtype:
        """What the checkpoint's tensor `name` travels as."""
        if self._dtype is None or held not in CASTABLE:
            return held
        return held if any(kept.fullmatch(name) for kept in self._kept) else self._dtype


def name_pattern(pattern: str) -> re.Pattern[str]:
    """As in `Trainer.ignore`: `*` matches any text, and nothing else is special."""
    return re.compile(".*".join(map(re.escape, pattern.split("*"))), re.DOTALL)
