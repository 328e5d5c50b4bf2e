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
        """Returns the box that covers a whole tensor of this shape."""
        return cls((0,) * len(shape), shape)


def slices_of(box: Box) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(box.offset, box.extent, strict=True))


def view_of(tensor: torch.Tensor, box: Box) -> torch.Tensor:
    return tensor[slices_of(box)]


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor's name, dtype and shape, without its data."""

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
    """A box of one checkpoint tensor, and where a local tensor keeps it.

    Attributes:
        tensor: The checkpoint's tensor. A dtype other than the local tensor's declares a cast.
        at: The local index of the box's first element. A stack has leading dimensions of its own.
        derived: Set if `tensor` is made by quantising one of the trainer's float tensors.
    """

    tensor: TensorSpec
    box: Box
    at: Shape
    derived: "Derived | None" = None

    def __post_init__(self) -> None:
        _freeze(self, "at")


class Role(enum.StrEnum):
    """What a tensor does in the model, which decides the layouts that apply to it.

    Attributes:
        other: Embeddings, heads, norms, biases and routers.
        projection: The matrix of an attention or MLP layer.
        latent_up: `kv_b_proj` in multi-head latent attention.
        experts_gate_up: `w13`: [experts, 2 * intermediate, hidden].
        experts_down: `w2`: [experts, hidden, intermediate].
        scale: The scale of the tensor listed before it, which is stored quantised.
    """

    other = "other"
    projection = "projection"
    latent_up = "latent_up"
    experts_gate_up = "experts_gate_up"
    experts_down = "experts_down"
    scale = "scale"


@dataclass(frozen=True, slots=True)
class LatentHead:
    """The rows that each head has in a `kv_b_proj`: those for keys, then those for values."""

    key_rows: int = 0
    value_rows: int = 0


@dataclass(frozen=True, slots=True)
class LocalTensor:
    """Describes one rank's tensor as boxes of checkpoint tensors.

    It may be sliced, fused, stacked or padded, but no kernel's layout has been applied to it.

    Attributes:
        padding: Boxes of this tensor that hold zeros. With the parts, they cover it exactly once.
    """

    spec: TensorSpec
    parts: Sequence[Part]
    _: KW_ONLY
    padding: Sequence[Box] = ()
    role: Role = Role.other
    head: LatentHead = LatentHead()

    def __post_init__(self) -> None:
        _freeze(self, "parts", "padding")


def whole_tensor(spec: TensorSpec) -> LocalTensor:
    box = Box.whole(spec.shape)
    return LocalTensor(spec, [Part(spec, box, box.offset)])


@dataclass(frozen=True, slots=True, eq=False)
class Shard:
    """A box of one checkpoint tensor, and the memory that holds it, which is never copied.

    Attributes:
        name: The tensor's name in the Hugging Face checkpoint.
        shape: The shape of the whole tensor.
        offset: Where the view starts within the whole tensor.
        view: The memory, with any strides, on the host or on this rank's GPU.
        dtype: The dtype in which the tensor is sent, if it is cast among float32, bfloat16 and
            float16.
        compute: Makes a trainer's values on demand. `view` then gives only their shape, dtype and
            device. The function runs several times in an update. It must return the same bytes each
            time, and must not run a collective.
    """

    name: str
    shape: Shape
    offset: Shape
    view: torch.Tensor
    _: KW_ONLY
    dtype: torch.dtype | None = None
    compute: Callable[[], torch.Tensor] | None = None

    def __post_init__(self) -> None:
        _core.check_tensor(self.name, self.view)
        _freeze(self, "shape", "offset")

    @classmethod
    def whole(cls, name: str, view: torch.Tensor) -> Self:
        """A shard that is the entire tensor."""
        _core.check_tensor(name, view)
        return cls(name, view.shape, (0,) * view.dim(), view)
