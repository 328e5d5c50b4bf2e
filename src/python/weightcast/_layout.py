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
    """Converts weights from the checkpoint's form to the form that an engine's kernels read.

    The former are called canonical tensors, and the latter runtime tensors.

    In each update that writes a parameter, `restore` runs once before its first byte arrives and
    `post_process` once after its last. Both run on the thread that takes the update, with autograd
    off. `check()` runs both on a temporary copy of the parameter, so they must use only the tensors
    in their arguments.
    """

    def in_place(self) -> bool:
        """True if `restore` gives views of the runtime tensors."""
        return False

    def invertible(self) -> bool:
        """True if `restore` can recover the present values, which partial updates need."""
        return self.in_place()

    def stageable(self) -> bool:
        """False if `post_process` changes anything but its parameter's runtime tensors.

        Staged mode then keeps the canonical tensors, and runs the layout after the commit, while
        the engine is paused. A stageable layout runs on a second copy of the parameter, while the
        engine generates.
        """
        return True

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> Sequence[TensorSpec]:
        """Describes the runtime tensors. By default they have the canonical shapes and dtypes."""
        return [tensor.spec for tensor in canonical]

    def restore(self, parameter: "Parameter", overwrite: Overwrite) -> Sequence[torch.Tensor]:
        """Returns a tensor to receive into for each of `parameter.canonical`, by default a new one.

        For `Overwrite.part`, the tensors must hold the present values, and the runtime tensors must
        not change.
        """
        # Converting the parts would take long, and allocating needs only the specs.
        specs = [LocalTensor(tensor.spec, ()) for tensor in parameter.canonical]
        return _core.default_restore(Parameter(parameter.name, specs, parameter.runtime), overwrite)

    @abc.abstractmethod
    def post_process(self, parameter: "Parameter", canonical: Sequence[torch.Tensor]) -> None:
        """Writes `parameter.runtime` in place, from the tensors that `restore` returned."""


Layout.register(_core.BuiltInLayout)

LayoutRule: TypeAlias = Callable[[Sequence[LocalTensor]], Layout]
"""Picks a weight's layout. It is given the weight, and its scale if that is stored quantised."""


@dataclass(frozen=True, slots=True, eq=False)
class Parameter:
    """One or more runtime tensors that are restored, written and post-processed together.

    Attributes:
        canonical: Describes what this rank receives, in the checkpoint's form.
        runtime: The memory that the engine's kernels read.
        layout: Makes `runtime` from `canonical`. The default leaves the values as they arrive.
    """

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
