"""Lets a rank that has failed take part in the collectives that the other ranks wait in."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import torch

from weightcast._errors import UsageError


class DeferredFailure:
    """A `with` block around a series of collectives, which raises the first failure at its end."""

    def __init__(self) -> None:
        self._first: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        first, self._first = self._first, None
        if first is not None and isinstance(error, Exception | None):
            raise first

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Records an exception from the block, and goes on. The block must run no collective."""
        try:
            yield
        except Exception as error:
            self._first = self._first or error

    def values(
        self, read: Callable[[], torch.Tensor], name: str, shape: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        """What `read` gives, or ones on the host if it raises or gives a tensor without memory."""
        with self.deferred():
            tensor = read()
            shape, dtype = tensor.shape, tensor.dtype
            if tensor.numel() and not tensor.untyped_storage().nbytes():
                raise UsageError(f"{name} has no memory; if it was offloaded, bring it back first")
            return tensor
        return torch.ones(tuple(shape), dtype=dtype, device="cpu")
