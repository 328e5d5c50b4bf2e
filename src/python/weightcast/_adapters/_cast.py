"""Which tensors a trainer adapter's `dtype` applies to."""

from __future__ import annotations

import logging
from collections.abc import Iterable

import torch

from weightcast._errors import UsageError
from weightcast._names import Names
from weightcast._tensors import CASTABLE
from weightcast._text import abridged

_log = logging.getLogger("weightcast")


class Cast:
    def __init__(self, dtype: torch.dtype | None, keep_dtype: Iterable[str]) -> None:
        if dtype is not None and dtype not in CASTABLE:
            raise UsageError(f"dtype is {dtype}; choose float32, bfloat16 or float16")
        self._dtype = dtype
        self._kept = Names("keep_dtype", keep_dtype)
        self._has_reviewed = False

    def dtype_of(self, name: str, held: torch.dtype) -> torch.dtype:
        """The dtype in which the checkpoint's tensor `name` is sent."""
        return (held in CASTABLE and self.target_of(name)) or held

    def target_of(self, name: str) -> torch.dtype | None:
        """What the checkpoint's tensor `name` is cast to, if it is held in a dtype that can be."""
        return None if self._dtype is None or name in self._kept else self._dtype

    def review(self, names: Iterable[str]) -> None:
        """Warns once of unmatched patterns, which another pipeline stage may still match."""
        if not self._has_reviewed and (unmatched := self._kept.unmatched(names)):
            _log.warning(
                "keep_dtype has %s, which matches no tensor on this rank; use the checkpoint's "
                "names, or the tensor that you meant is cast",
                abridged(unmatched),
            )
        self._has_reviewed = True
