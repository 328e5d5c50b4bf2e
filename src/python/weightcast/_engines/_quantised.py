"""The tensors that a worker's loader takes, for those that the trainer offers."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from weightcast import Parameter, TensorSpec
from weightcast._engines._live import LiveModel, Unit
from weightcast._names import Names


class StoredOffer:
    def __init__(self, live: LiveModel, offered: Sequence[TensorSpec]) -> None:
        self._live = live
        self.specs = list(offered)
        """What the loader is traced with, the constants among it."""
        self.constants: dict[str, torch.Tensor] = {}
        """Host tensors that the trainer does not send, and that every load of their layer needs."""

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        """Runs the loader on any of `specs`, whose names begin with the model's prefix."""
        prefix = self._live.prefix
        return self._live.load((name.removeprefix(prefix), tensor) for name, tensor in tensors)

    def source_of(self, name: str) -> str:
        """The trainer's name for one of `specs`."""
        return name

    def parameter(self, parameter: Parameter) -> Parameter:
        """A parameter over `specs`, in terms of the trainer's tensors."""
        return parameter


def stored_offer(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec], frozen: Names
) -> StoredOffer:
    return StoredOffer(live, offered)
