"""Learns what an engine's loader does with each tensor, by running it on tensors without data."""

from __future__ import annotations

import contextlib
import math
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightcast import ModelError, TensorSpec
from weightcast._engines._contents import Place
from weightcast._engines._live import LiveModel, Slot, Unit, install

_aten = torch.ops.aten
_Region = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides

# Operations that give their inputs' values, at most in another dtype. Views need no listing.
_MOVES = {
    _aten._to_copy,
    _aten._unsafe_view,
    _aten.cat,
    _aten.clone,
    _aten.constant_pad_nd,
    _aten.copy_,
    _aten.flip,
    _aten.index,
    _aten.index_select,
    _aten.repeat,
    _aten.stack,
}
_REASON_LETTERS = 160


@dataclass(frozen=True)
class Write:
    """How the values of one offered tensor reach a parameter or a buffer."""

    dtype: torch.dtype  # of that parameter or buffer
    is_plain: bool  # no arithmetic is done on the way
    is_mixed: bool  # they are combined with other tensors' values, as in dequantising
    crosses: bool  # a bare cast converts to, from or between quantised dtypes, without the scales


@dataclass
class LoaderTrace:
    sources: dict[Unit, set[str]] = field(default_factory=lambda: defaultdict(set))
    # For each write, the tensors that it came from.
    writes: dict[Slot, dict[_Region, set[str]]] = field(default_factory=lambda: defaultdict(dict))
    # What was copied straight out of each tensor.
    reads: dict[str, set[_Region]] = field(default_factory=lambda: defaultdict(set))
    arrivals: dict[str, set[Write]] = field(default_factory=lambda: defaultdict(set))
    buffers: set[Place] = field(default_factory=set)  # those that offered tensors are written to

    def written(self, slot: Slot) -> int:
        return sum(math.prod(shape) for _, shape, _ in self.writes[slot])

    def read(self, tensor: str) -> tuple[int, int]:
        """How many elements were read, and how far into the tensor they reach."""
        regions = [region for region in self.reads[tensor] if all(region[1])]
        ends = (
            offset + 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
            for offset, shape, strides in regions
        )
        return sum(math.prod(shape) for _, shape, _ in regions), max(ends, default=0)


def trace_loader(
    live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec]
) -> LoaderTrace:
    """Runs the loader on meta tensors and records its writes. No weight is read or changed."""
    recorder = _Recorder(live)
    blanks = {slot: torch.empty_like(slot.form.data) for unit in units for slot in unit.slots}
    for unit in units:
        for layer in unit.layers:
            for name, tensor in layer.named_buffers(recurse=False):
                recorder.watch(tensor, unit, (layer, name))
        for slot in unit.slots:
            recorder.watch(blanks[slot], unit, slot)
            if (held := slot.live()) is not None:  # a loader may have cached its parameters
                recorder.watch(held, unit, slot)

    last = "its start"

    def tensors() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal last
        for spec in offered:
            last = f"{spec.name}, {list(spec.shape)}"
            yield spec.name, recorder.offer(spec)

    try:
        with _restoring(live.module), torch.no_grad(), torch.device("meta"):
            install(blanks)
            with recorder:
                live.load(tensors())
    except Exception as error:
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", _REASON_LETTERS)
        raise ModelError(
            f"the server's loader failed at {last} ({reason}); see that it runs the trainer's model"
        ) from error
    return recorder.trace


def is_code(dtype: torch.dtype) -> bool:
    """Whether the dtype holds quantised codes, which are weights only along with scales."""
    return _kind(dtype) not in (None, torch.float32)


def _kind(dtype: torch.dtype) -> torch.dtype | None:
    """The class of dtypes within which a cast keeps the meaning. None matches every class."""
    if dtype in (torch.bool, torch.int64, torch.float8_e8m0fnu):  # masks, sizes and exponents
        return None
    if not dtype.is_floating_point:
        return torch.int32
    return dtype if dtype.itemsize == 1 else torch.float32


def _crosses(source: torch.dtype, target: torch.dtype) -> bool:
    return len({_kind(source), _kind(target)} - {None}) > 1


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Restores every module's attributes, parameters and buffers when the block ends."""
    tables: list[dict[str, Any]] = [
        table for it in model.modules() for table in (vars(it), it._parameters, it._buffers)
    ]
    copies = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, copy in zip(tables, copies, strict=True):
            table.clear()
            table.update(copy)


class _Recorder(TorchDispatchMode):
    """Follows each offered tensor through all operations, and only notes the writes."""

    def __init__(self, live: LiveModel) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace = LoaderTrace()
        self._live = live
        # These are keyed on storage, which views share.
        self._targets: dict[torch.UntypedStorage, tuple[Unit, Slot | Place]] = {}
        self._offered: dict[torch.UntypedStorage, str] = {}
        self._origins: dict[torch.UntypedStorage, set[str]] = {}
        self._computed: set[torch.UntypedStorage] = set()
        self._crossed: set[torch.UntypedStorage] = set()
        # The origins of what became Python numbers since the last write.
        self._scalars: set[str] = set()

    def watch(self, tensor: torch.Tensor, unit: Unit, target: Slot | Place) -> None:
        self._targets[tensor.untyped_storage()] = unit, target

    def offer(self, spec: TensorSpec) -> torch.Tensor:
        tensor = torch.empty(spec.shape, dtype=spec.dtype, device="meta")
        self._offered[tensor.untyped_storage()] = spec.name
        self._origins[tensor.untyped_storage()] = {spec.name}
        return tensor

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        origins = {name for it in _storages((args, kwargs)) for name in self._origins.get(it, ())}
        first = args[0] if args and isinstance(args[0], torch.Tensor) else None
        if first is not None and _writes_first(func) and first.untyped_storage() in self._targets:
            self._note_write(first, origins, args[1] if func is _aten.copy_.default else None)
            return first
        if first is not None and first.is_meta:
            if func is _aten._local_scalar_dense.default:
                self._scalars |= origins
                return False if first.dtype == torch.bool else 1
            if func is _aten._to_copy.default:
                kwargs = {"dtype": kwargs.get("dtype")}
        result = func(*args, **kwargs)
        if origins:
            self._follow(func, (args, kwargs), result, origins)
        return result

    def _follow(self, func: Any, arguments: object, result: object, origins: set[str]) -> None:
        inputs = [it for it in _tensors(arguments) if it.untyped_storage() in self._origins]
        read = set(_storages(inputs))
        for output in _tensors(result):
            storage = output.untyped_storage()
            self._origins.setdefault(storage, set()).update(origins)
            if storage in read and not _writes_first(func):
                continue  # a view
            if func.overloadpacket not in _MOVES or read & self._computed:
                self._computed.add(storage)
                self._crossed.discard(storage)
            elif read & self._crossed or any(_crosses(it.dtype, output.dtype) for it in inputs):
                self._crossed.add(storage)

    def _note_write(self, view: torch.Tensor, origins: set[str], copied: object) -> None:
        unit, target = self._targets[view.untyped_storage()]
        origins, self._scalars = origins | self._scalars, set()
        self.trace.sources[unit] |= origins
        if isinstance(target, Slot):
            self.trace.writes[target].setdefault(_region(view), set()).update(origins)
        elif origins:
            self.trace.buffers.add(target)

        is_plain = crosses = False
        if isinstance(copied, torch.Tensor):
            copied.expand(view.shape)  # raises as the copy would
            storage = copied.untyped_storage()
            if name := self._offered.get(storage):
                self.trace.reads[name].add(_region(copied))
            is_plain = storage in self._origins and storage not in self._computed
            crosses = is_plain and (storage in self._crossed or _crosses(copied.dtype, view.dtype))
        if isinstance(target, Slot) and self._live.default_of(target.form) is not None:
            crosses = False  # a zero point, say, which the engine keeps as a float
        write = Write(view.dtype, is_plain, len(origins) > 1 and not is_plain, crosses)
        for name in origins:
            self.trace.arrivals[name].add(write)


def _writes_first(func: Any) -> bool:
    alias = func._schema.arguments[0].alias_info
    return alias is not None and alias.is_write and torch.Tag.inplace_view not in func.tags


def _tensors(tree: object) -> list[torch.Tensor]:
    return [it for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [it.untyped_storage() for it in _tensors(tree)]


def _region(view: torch.Tensor) -> _Region:
    return int(view.storage_offset()), tuple(view.shape), view.stride()
