"""Parameters are what an engine's kernels read. Layouts make them from the checkpoint's form."""

import abc
import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import torch

from weightcast import _core
from weightcast._tensors import LocalTensor, Shard, TensorSpec


class Overwrite(enum.StrEnum):
    """How much of a parameter an update is about to write."""

    whole = "whole"
    part = "part"


class Layout(abc.ABC):
    """A pure function from canonical tensors to runtime tensors.

    In each update that writes a parameter, `restore` runs once before its first byte lands and
    `post_process` once after its last. Both run on the thread that takes the update, with autograd
    off. `check()` runs both on a shadow copy of the parameter, so use only the arguments' tensors.
    """

    def in_place(self) -> bool:
        """True if `restore` gives views of the runtime tensors."""
        return False

    def invertible(self) -> bool:
        """True if `restore` can recover the present values, which partial updates need."""
        return self.in_place()

    def stageable(self) -> bool:
        """False if `post_process` changes anything but its parameter's runtime tensors.

        Staged mode then keeps the canonical tensors, and runs the layout after the commit, in the
        pause. It runs any other layout on a shadow copy, while the engine generates.
        """
        return True

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> Sequence[TensorSpec]:
        """The runtime tensors that a parameter must have. By default, like the canonical ones."""
        return [tensor.spec for tensor in canonical]

    def restore(self, parameter: "Parameter", overwrite: Overwrite) -> Sequence[torch.Tensor]:
        """Writable tensors, one for each of `parameter.canonical`; by default, new ones.

        For `Overwrite.part` they hold the present values, and the runtime tensors keep their bytes.
        """
        # Converting the parts would take long, and allocating needs only the specs.
        specs = [LocalTensor(tensor.spec, ()) for tensor in parameter.canonical]
        return _core.default_restore(Parameter(parameter.name, specs, parameter.runtime), overwrite)

    @abc.abstractmethod
    def post_process(self, parameter: "Parameter", canonical: Sequence[torch.Tensor]) -> None:
        """Writes `parameter.runtime` from what `restore` gave, into the storage that it has."""


Layout.register(_core.BuiltInLayout)

LayoutRule: TypeAlias = Callable[[Sequence[LocalTensor]], Layout]
"""Picks the layout for a weight, which comes with its scale if it is stored quantised."""


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    """One or more runtime tensors that are restored, written and post-processed together."""

    name: str
    canonical: Sequence[LocalTensor]
    runtime: Sequence[torch.Tensor]
    layout: Layout = field(default_factory=_core.plain_layout)

    @staticmethod
    def from_shards(name: str, shards: Sequence[Shard]) -> "Parameter":
        """A plain parameter over memory that the engine already has."""
        return _core.parameter_from_shards(name, shards)

    @staticmethod
    def allocate(
        canonical: Sequence[LocalTensor],
        layout: Layout | None = None,
        device: torch.device | str = "cpu",
    ) -> "Parameter":
        """A parameter named after its first tensor, with new, uninitialised runtime tensors."""
        layout = _core.plain_layout() if layout is None else layout
        return _core.allocate_parameter(canonical, layout, device)
