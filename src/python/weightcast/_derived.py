"""Lets an engine hold the tensors of a quantised checkpoint while its trainer offers floats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from weightcast._layout import Parameter
from weightcast._quantisation import Quantisation
from weightcast._tensors import LocalTensor, Part, TensorSpec


@dataclass(frozen=True, slots=True)
class Derived:
    """One output of quantising a trainer's float tensor: its codes, scales or global scale.

    An engine's `Part` may be any box of that output. The trainer quantises where its shards hold
    whole blocks, and otherwise the engine does. The bytes are the same either way.

    Attributes:
        source: A matrix or a stack of them, as the trainer declares it.
        output: An index into `Quantisation.outputs`.
        partners: The tensors that share the source's global scale. The source may be among them.
        transposed: If True, the source's last two dimensions are swapped before it is quantised.
    """

    source: TensorSpec
    quantisation: Quantisation
    output: int
    partners: Sequence[TensorSpec] = ()
    transposed: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "partners", tuple(self.partners))


def derived_parameter(parameter: Parameter, derived: Mapping[str, Derived]) -> Parameter:
    """Returns a copy of `parameter` whose tensors are quantised from the trainer's floats.

    `derived` maps the name of each quantised tensor to the way that it is made. The parts of those
    tensors get it as `Part.derived`.
    """

    def with_derived_parts(tensor: LocalTensor) -> LocalTensor:
        parts = [
            Part(part.tensor, part.box, part.at, derived.get(part.tensor.name, part.derived))
            for part in tensor.parts
        ]
        return replace(tensor, parts=parts)

    return replace(parameter, canonical=[with_derived_parts(it) for it in parameter.canonical])
