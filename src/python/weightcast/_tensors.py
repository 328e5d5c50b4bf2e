"""Descriptions of tensors, and the shards that tie a rank's memory to them."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

import torch

from weightcast import _core

if TYPE_CHECKING:
    from weightcast._derived import Derived

Shape: TypeAlias = tuple[int, ...]

CASTABLE = (torch.float32, torch.bfloat16, torch.float16)


def _freeze(value: object, *fields: str) -> None:
    """Makes tuples of lists and `torch.Size`s, so that values compare and hash alike."""
    for field in fields:
        object.__setattr__(value, field, tuple(getattr(value, field)))


@dataclass(frozen=True, slots=True)
class Box:
    """The elements from `offset` up to `offset + extent`, in every dimension."""

    offset: Shape
    extent: Shape

    def __post_init__(self) -> None:
        _freeze(self, "offset", "extent")

    @classmethod
    def whole(cls, shape: Shape) -> Self:
        return cls((0,) * len(shape), shape)


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(box.offset, box.extent, strict=True))


def view_of(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[slices_of(box)]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: torch.dtype
    shape: Shape

    def __post_init__(self) -> None:
        _freeze(self, "shape")

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, slots=True)
class Part:
    """A box of one checkpoint tensor, and where a local tensor keeps it."""

    tensor: TensorSpec
    """The checkpoint's tensor. A dtype other than the local tensor's declares a cast."""
    box: Box
    at: Shape
    """The local index of the box's first element. A stack has leading dimensions of its own."""
    derived: "Derived | None" = None
    """Set if `tensor` is made by quantising another of the trainer's."""

    def __post_init__(self) -> None:
        _freeze(self, "at")


class Role(enum.StrEnum):
    """What a tensor does in the model, which decides the layouts that apply to it."""

    other = "other"
    """Embeddings, heads, norms, biases and routers."""
    projection = "projection"
    """The matrix of an attention or MLP layer."""
    latent_up = "latent_up"
    """`kv_b_proj` in multi-head latent attention."""
    experts_gate_up = "experts_gate_up"
    """`w13`: [experts, 2 * intermediate, hidden]."""
    experts_down = "experts_down"
    """`w2`: [experts, hidden, intermediate]."""
    scale = "scale"
    """The scale of the tensor listed before it, which is stored quantised."""


@dataclass(frozen=True, slots=True)
class LatentHead:
    """The rows that each head has in a `kv_b_proj`: those for keys, then those for values."""

    key_rows: int = 0
    value_rows: int = 0


@dataclass(frozen=True, slots=True)
class LocalTensor:
    """A tensor as one rank holds it: sliced, fused, stacked or padded, in no kernel's layout."""

    spec: TensorSpec
    parts: Sequence[Part]
    _: KW_ONLY
    padding: Sequence[Box] = ()
    """Boxes of this tensor that hold zeros. With the parts, they cover it exactly once."""
    role: Role = Role.other
    head: LatentHead = LatentHead()

    def __post_init__(self) -> None:
        _freeze(self, "parts", "padding")


def whole_tensor(spec: TensorSpec) -> LocalTensor:
    box = Box.whole(spec.shape)
    return LocalTensor(spec, [Part(spec, box, box.offset)])


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A box of one checkpoint tensor, and the memory that holds it, which is never copied."""

    name: str
    """The tensor's name in the Hugging Face checkpoint."""
    shape: Shape
    """The shape of the whole tensor."""
    offset: Shape
    """Where the view starts within the whole tensor."""
    view: torch.Tensor
    """The memory, with any strides, on the host or on this rank's GPU."""
    _: KW_ONLY
    dtype: torch.dtype | None = None
    """Declares a cast among float32, bfloat16 and float16: the tensor travels as this."""
    compute: Callable[[], torch.Tensor] | None = None
    """Makes a trainer's values on demand. `view` then gives only their shape, dtype and device. It
    runs several times in an update, must give the same bytes each time, and may run no collective.
    """

    def __post_init__(self) -> None:
        _core.check_tensor(self.name, self.view)
        _freeze(self, "shape", "offset")

    @classmethod
    def whole(cls, name: str, view: torch.Tensor) -> Self:
        """A shard that is the entire tensor."""
        _core.check_tensor(name, view)
        return cls(name, view.shape, (0,) * view.dim(), view)
