"""Learns what an engine's loader does with each tensor, by running it on tensors without data."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from weightcast import ModelError, TensorSpec
from weightcast._engines._live import LiveModel, Slot, Unit, install

_aten = torch.ops.aten
_Region = tuple[int, tuple[int, ...], tuple[int, ...]]  # offset, shape and strides


@dataclass
class Rehearsal:
    sources: dict[Unit, set[str]] = field(default_factory=lambda: defaultdict(set))
    # For each write, the tensors that it came from.
    writes: dict[Slot, dict[_Region, set[str]]] = field(default_factory=lambda: defaultdict(dict))
    # What was copied straight out of each tensor.
    reads: dict[str, set[_Region]] = field(default_factory=lambda: defaultdict(set))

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


def rehearse(live: LiveModel, units: Sequence[Unit], offered: Sequence[TensorSpec]) -> Rehearsal:
    """Changes nothing in the model, and reads no weight."""
    recorder = _Recorder()
    blanks = {slot: torch.empty_like(slot.form.data) for unit in units for slot in unit.slots}
    for unit in units:
        for tensor in (it for layer in unit.layers for it in layer.buffers(recurse=False)):
            recorder.watch(tensor, unit, None)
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
        raise ModelError(
            f"its loader failed at {last} ({type(error).__name__}: {error}); "
            "see that it runs the trainer's model"
        ) from error
    return recorder.rehearsal


@contextlib.contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Undoes whatever the block binds in any module."""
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

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.rehearsal = Rehearsal()
        # All three are keyed on storage, which views share.
        self._targets: dict[torch.UntypedStorage, tuple[Unit, Slot | None]] = {}
        self._offered: dict[torch.UntypedStorage, str] = {}
        self._origins: dict[torch.UntypedStorage, set[str]] = {}
        self._scalars: set[str] = (
            set()
        )  # origins of what became Python numbers since the last write

    def watch(self, tensor: torch.Tensor, unit: Unit, slot: Slot | None) -> None:
        self._targets[tensor.untyped_storage()] = unit, slot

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
        for storage in _storages(result) if origins else ():
            self._origins.setdefault(storage, set()).update(origins)
        return result

    def _note_write(self, view: torch.Tensor, origins: set[str], copied: object) -> None:
        unit, slot = self._targets[view.untyped_storage()]
        origins, self._scalars = origins | self._scalars, set()
        self.rehearsal.sources[unit] |= origins
        if slot:
            self.rehearsal.writes[slot].setdefault(_region(view), set()).update(origins)
        if isinstance(copied, torch.Tensor):
            copied.expand(view.shape)  # raises as the copy would
            if name := self._offered.get(copied.untyped_storage()):
                self.rehearsal.reads[name].add(_region(copied))


def _writes_first(func: Any) -> bool:
    alias = func._schema.arguments[0].alias_info
    return alias is not None and alias.is_write and torch.Tag.inplace_view not in func.tags


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [it.untyped_storage() for it in tree_leaves(tree) if isinstance(it, torch.Tensor)]


def _region(view: torch.Tensor) -> _Region:
    return int(view.storage_offset()), tuple(view.shape), view.stride()
