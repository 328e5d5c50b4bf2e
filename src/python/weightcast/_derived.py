"""Lets an engine hold the tensors of a quantised checkpoint while its trainer offers floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from weightcast._layout import Parameter
from weightcast._quantisation import Quantisation
from weightcast._tensors import LocalTensor, Part, TensorSpec


@dataclass(frozen=True, slots=True)
class Derived:
    """The codes, the scales or the global scale that quantising all of a float tensor gives.

    A part may be any box of it. The trainer quantises where its shards hold whole blocks, and
    otherwise the engine does; the bytes are the same.
    """

    source: TensorSpec
    """A matrix or a stack of them, as the trainer declares it."""
    quantisation: Quantisation
    output: int
    """An index into `Quantisation.outputs`."""
    partners: Sequence[TensorSpec] = ()
    """The tensors that share the source's global scale. The source may be among them."""
    transposed: bool = False
    """The source's last two dimensions are exchanged first."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "partners", tuple(self.partners))


def derived_parameter(parameter: Parameter, derived: Mapping[str, Derived]) -> Parameter:
    """Sets `Part.derived` in each part whose tensor is named in `derived`."""

    def with_derived_parts(tensor: LocalTensor) -> LocalTensor:
        parts = [
            Part(part.tensor, part.box, part.at, derived.get(part.tensor.name, part.derived))
            for part in tensor.parts
        ]
        return replace(tensor, parts=parts)

    return replace(parameter, canonical=[with_derived_parts(it) for it in parameter.canonical])
