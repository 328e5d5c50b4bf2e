"""The tensors that a worker's loader takes, for those that the trainer offers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from weightcast import Derived, Parameter, TensorSpec, derived_parameter
from weightcast._engines._live import LiveModel

_Tensors = Iterable[tuple[str, torch.Tensor]]


@dataclass
class StoredOffer:
    live: LiveModel
    specs: list[TensorSpec] = field(default_factory=list)
    """What the loader is traced with: the trainer's tensors, derived ones and constants."""
    can_quantise: bool = False
    """Whether the server's config has a format that weightcast makes."""
    derived: dict[str, Derived] = field(default_factory=dict)
    constants: dict[str, torch.Tensor] = field(default_factory=dict)
    """Host tensors that the trainer does not send, and that every load of their layer needs."""
    views: dict[str, Callable[[torch.Tensor], _Tensors]] = field(default_factory=dict)
    """For a tensor that checkpoints store in pieces or in another shape, what makes those."""

    def load(self, tensors: _Tensors) -> object:
        """Runs the loader on any of `specs`, whose names begin with the model's prefix."""

        def as_stored() -> Iterator[tuple[str, torch.Tensor]]:
            for name, tensor in tensors:
                yield from self.views[name](tensor) if name in self.views else [(name, tensor)]

        prefix = self.live.prefix
        return self.live.load((name.removeprefix(prefix), tensor) for name, tensor in as_stored())

    def source_of(self, name: str) -> str:
        """The trainer's name for one of `specs`."""
        return self.derived[name].source.name if name in self.derived else name

    def parameter(self, parameter: Parameter) -> Parameter:
        """A parameter over `specs`, in terms of the trainer's tensors."""
        return derived_parameter(parameter, self.derived) if self.derived else parameter
