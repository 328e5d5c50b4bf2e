"""What torch's operators do to their arguments, as far as a dispatch mode needs to know."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class Mode(TorchDispatchMode):
    """A dispatch mode for eager code. torch's wrapper against compilation would double its cost."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]


class Kind(enum.Enum):
    view = enum.auto()
    composite = enum.auto()  # made of other operators, which inference mode would hide
    factory = enum.auto()  # reads no values
    copy = enum.auto()  # gives or writes the values of one tensor, at most in another dtype
    join = enum.auto()
    rearrangement = enum.auto()  # gives its inputs' values in an order that is not followed
    pointwise = enum.auto()
    other = enum.auto()


_KINDS = {
    aten._unsafe_view: Kind.view,
    aten.lift_fresh: Kind.factory,
    aten._to_copy: Kind.copy,
    aten.clone: Kind.copy,
    aten.copy_: Kind.copy,
    aten.fill_: Kind.copy,
    aten.zero_: Kind.copy,
    aten.cat: Kind.join,
    aten.constant_pad_nd: Kind.join,
    aten.stack: Kind.join,
    aten.flip: Kind.rearrangement,
    aten.gather: Kind.rearrangement,
    aten.index: Kind.rearrangement,
    aten.index_select: Kind.rearrangement,
    aten.repeat: Kind.rearrangement,
    aten.roll: Kind.rearrangement,
}


@functools.cache
def kind_of(operator: Any) -> Kind:
    if (kind := _KINDS.get(operator.overloadpacket)) is not None:
        return Kind.other if "out" in operator._overloadname else kind
    name = operator.overloadpacket.__name__
    if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
        return Kind.composite
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return Kind.view
    if name.startswith("new_") or name.endswith("_like"):
        return Kind.factory
    return Kind.pointwise if torch.Tag.pointwise in operator.tags else Kind.other


def tensors_in(tree: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


def written_by(
    operator: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[torch.Tensor]:
    places = _written_arguments(operator)
    if not places:
        return []
    return tensors_in([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]
