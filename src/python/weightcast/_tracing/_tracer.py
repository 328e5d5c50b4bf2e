"""Follows the elements of named tensors through any torch code, at any size and in no memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch.utils._pytree import tree_map_only

from weightcast._tracing._moves import (
    Index,
    Move,
    TooIntricateError,
    compose,
    contiguous_strides,
    last_of,
)
from weightcast._tracing._operators import Kind, Mode, aten, kind_of, tensors_in, written_by
from weightcast._tracing._regions import Composite, composite_of

Reader = Callable[[torch.Tensor], torch.Tensor]

_META = torch.device("meta")
# Code puts its indices on the device of the tensors that it indexes, where they would have no data.
_MAKING_INDICES = (
    aten._to_copy.default,
    aten.arange.default,
    aten.arange.start,
    aten.arange.start_step,
)
_MOST_RUNS = 1024


@dataclass(eq=False, slots=True)
class Record:
    """What one storage holds."""

    dtype: torch.dtype
    source: str | None = None  # set while it is that source, unchanged
    is_source: bool = False
    moves: list[Move] = field(default_factory=list)
    # The views that were written, each as its start, shape, strides and size in bytes.
    written: set[tuple[int, Index, Index, int]] = field(default_factory=set)
    spans: list[tuple[int, int]] = field(default_factory=list)  # cached extent of each move

    def elements_written(self) -> int:
        return sum(view[-1] for view in self.written) // self.dtype.itemsize


class Tracer(Mode):  # type: ignore[no-untyped-call]
    """While it is active, operators on sources are recorded and not run.

    No tensor that existed before is ever written. Views are free, because a view's strides say
    which elements it has. Only operators that copy or compute leave a record.

    Args:
        read: Gives what to read in the place of a real tensor, or raises if it has no values.
    """

    def __init__(self, read: Reader = lambda tensor: tensor) -> None:
        super().__init__()
        self.inspected: set[str] = set()
        """Sources whose values became Python numbers, and may have steered the code."""
        self.mixed: set[str] = set()
        """Sources whose values were combined with another's."""
        self.escaped: list[Move] = []
        """Writes to tensors that existed before the trace, and that were not given to `watch`."""
        self._read = read
        self._shapes: dict[str, Index] = {}
        self._records: WeakKeyDictionary[torch.UntypedStorage, Record] = WeakKeyDictionary()
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()  # while it was active
        self._watched: set[Record] = set()
        self._numbers: list[Move] = []  # what has become Python numbers since the last write

    def source(self, name: str, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._shapes[name] = tuple(shape)
        self._records[tensor.untyped_storage()] = Record(dtype, name, is_source=True)
        return tensor

    def watch(self, tensor: torch.Tensor, record: Record | None = None) -> Record:
        """Records all writes to the tensor's storage, in `record` or a new one, and returns it."""
        record = self._records.setdefault(tensor.untyped_storage(), record or Record(tensor.dtype))
        self._watched.add(record)
        return record

    def moves_of(self, tensor: torch.Tensor) -> list[Move]:
        """The moves that would fill a contiguous copy of the tensor."""
        shape = tuple(tensor.shape)
        return self._carry(tensor, shape, 0, contiguous_strides(shape), tensor.dtype)

    def composite(self, tensor: torch.Tensor, casts: int = 0) -> Composite | None:
        """Returns the tensor as boxes of sources, or None if it was computed or cast too often."""
        shape, record = tuple(tensor.shape), self._records.get(tensor.untyped_storage())
        strides = contiguous_strides(shape)
        if record and record.source and record.dtype == tensor.dtype:
            is_whole = self._shapes[record.source] == shape and tensor.stride() == strides
            if is_whole:
                return Composite.whole(record.source, shape)
        moves = self.moves_of(tensor)
        if any(len(move.dtypes) > 1 + casts or move.source in self.inspected for move in moves):
            return None
        made = composite_of(moves, shape, strides, self._shapes.__getitem__)
        return made if made and not made.gaps else None

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kind, kwargs = kind_of(func), kwargs or {}
        if kind is Kind.view:
            return func(*args, **kwargs)
        if func is aten.copy_.default and args[0].is_meta:  # by far the commonest
            return self._copy(args[0], args[1])
        if kind is Kind.composite:
            with self:
                return func.decompose(*args, **kwargs)

        inputs, written = tensors_in((args, kwargs)), written_by(func, args, kwargs)
        is_real = not any(map(self._is_traced, inputs)) and all(map(self._is_new, written))
        if is_real or kind is Kind.factory:
            if func in _MAKING_INDICES and kwargs.get("device") == _META:
                kwargs = kwargs | {"device": torch.device("cpu")}
            if kind is not Kind.factory:
                args, kwargs = tree_map_only(torch.Tensor, self._read, (args, kwargs))
            result = func(*args, **kwargs)
            self._made.update(it.untyped_storage() for it in tensors_in(result))
            return result
        if func is aten._local_scalar_dense.default:
            self._numbers += (moves := self._depend(args[0], keeps_values=False))
            self.inspected.update(move.source for move in moves)
            return False if args[0].dtype == torch.bool else 1
        if kind is Kind.copy and written:
            return self._copy(args[0], args[1] if len(inputs) > 1 else None)

        blank_args, blank_kwargs = tree_map_only(torch.Tensor, _blank, (args, kwargs))
        blank_kwargs.pop("device", None)
        blank_kwargs.pop("pin_memory", None)
        result = func(*blank_args, **blank_kwargs)
        if not written:
            self._made.update(it.untyped_storage() for it in tensors_in(result))
        read = [it for it in inputs if it is not kwargs.get("out")]
        for output in written or tensors_in(result):
            self._write(output, list(self._flow(func, kind, args, read, output)))
        if written and isinstance(result, torch.Tensor):
            return written[0]
        return tuple(written) if written and result is not None else result

    def _is_traced(self, tensor: torch.Tensor) -> bool:
        record = self._records.get(tensor.untyped_storage())
        return tensor.is_meta or bool(record and record.written)

    def _is_new(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage() in self._made

    def _copy(self, target: torch.Tensor, values: torch.Tensor | None) -> torch.Tensor:
        moves = []
        if values is not None:
            if values.shape != target.shape:
                values = values.expand(target.shape)  # raises as the copy would
            moves = self._carry_to(values, target)
        self._write(target, moves)
        return target

    def _flow(
        self,
        func: Any,
        kind: Kind,
        args: tuple[Any, ...],
        inputs: Sequence[torch.Tensor],
        output: torch.Tensor,
    ) -> Iterator[Move]:
        """What the output of an operator holds."""
        if kind is Kind.copy:
            yield from self._carry_to(args[0], output)
        elif kind is Kind.join:
            for part, place in _places(func, args, output):
                yield from self._carry_to(part, place)
        elif (runs := self._runs(func, args)) is not None:
            for dim, at, first, count in runs:
                yield from self._carry_to(
                    args[0].narrow(dim, first, count), output.narrow(dim, at, count)
                )
        else:
            moves = []
            for tensor in inputs:
                if kind is Kind.pointwise:
                    placed = self._carry_to(tensor.expand(output.shape), output)
                    moves += [move._replace(dtypes=()) for move in placed]
                else:
                    moves += self._depend(tensor, keeps_values=kind is Kind.rearrangement)
            sources = {move.source for move in moves if move.source}
            if len(sources) > 1 and len(inputs) > 1:
                self.mixed |= sources
            yield from moves

    def _runs(self, func: Any, args: tuple[Any, ...]) -> list[tuple[int, int, int, int]] | None:
        """For indexing along one dimension by known numbers, the runs of consecutive ones.

        Each is the dimension, its start in the result and in the input, and its length.
        """
        if func is aten.index_select.default:
            dim, index = args[1:3]
        elif func is aten.index.Tensor and all(it is None for it in args[1][:-1]):
            dim, index = len(args[1]) - 1, args[1][-1]
        else:
            return None
        if (
            self._is_traced(index)
            or index.dim() != 1
            or index.dtype not in (torch.int32, torch.int64)
        ):
            return None
        runs: list[tuple[int, int, int, int]] = []
        for at, number in enumerate(self._read(index).tolist()):
            first = number % args[0].shape[dim]
            if runs and runs[-1][2] + runs[-1][3] == first:
                runs[-1] = *runs[-1][:3], runs[-1][3] + 1
            else:
                runs.append((dim, at, first, 1))
        return runs if len(runs) <= _MOST_RUNS else None

    def _depend(self, tensor: torch.Tensor, *, keeps_values: bool) -> list[Move]:
        return [
            move._replace(is_placed=False, dtypes=move.dtypes if keeps_values else ())
            for move in self.moves_of(tensor)
            if move.source
        ]

    def _carry_to(self, values: torch.Tensor, target: torch.Tensor) -> list[Move]:
        start = int(target.storage_offset())
        return self._carry(values, tuple(target.shape), start, target.stride(), target.dtype)

    def _carry(
        self, values: torch.Tensor, shape: Index, start: int, strides: Index, dtype: torch.dtype
    ) -> list[Move]:
        """The moves that copying `values` to this view of some storage would leave there."""
        record = self._records.get(values.untyped_storage())
        if record is None or 0 in shape:
            return []
        first, steps, held = int(values.storage_offset()), values.stride(), values.dtype
        cast = () if dtype == held else (dtype,)
        read = Move(record.source or "", shape, first, steps, start, strides, (held, *cast))
        if record.source and held == record.dtype:
            return [read]

        is_reinterpreted = held != record.dtype
        if held.itemsize != record.dtype.itemsize:
            return [_unplaced(it) for it in self._contents(record) if it.source]
        moves = []
        last = last_of(first, shape, steps)
        for earlier, (low, high) in zip(self._contents(record), _spans(record), strict=True):
            if not earlier.is_placed:
                moves.append(earlier)
            elif low <= last and first <= high:
                try:
                    moves += list(compose(earlier, read))
                except TooIntricateError:
                    moves.append(earlier._replace(is_placed=False))
        return [
            it._replace(dtypes=(*it.dtypes, *cast) if it.dtypes and not is_reinterpreted else ())
            for it in moves
        ]

    def _contents(self, record: Record) -> list[Move]:
        if record.source and not record.moves:
            size = math.prod(self._shapes[record.source])
            record.moves.append(Move(record.source, (size,), 0, (1,), 0, (1,), (record.dtype,)))
        return record.moves

    def _write(self, target: torch.Tensor, moves: list[Move]) -> None:
        storage = target.untyped_storage()
        record = self._records.get(storage)
        if record is None:
            record = self._records[storage] = Record(target.dtype)
        if record in self._watched:
            moves, self._numbers = moves + self._numbers, []
        elif storage not in self._made and not record.is_source:
            self.escaped += moves
        shape, start, strides = tuple(target.shape), int(target.storage_offset()), target.stride()
        size = target.numel()
        if not size:
            return

        earlier = self._contents(record)
        if (
            record not in self._watched
            and target.is_contiguous()
            and target.nbytes == storage.nbytes()
        ):
            earlier.clear()
            record.spans.clear()
        if target.dtype != record.dtype:
            is_placed = target.dtype.itemsize == record.dtype.itemsize
            moves = [it._replace(dtypes=(), is_placed=it.is_placed and is_placed) for it in moves]
        # Constants need a record only where they may replace values of a source.
        if earlier and sum(math.prod(it.shape) for it in moves) < size:
            earlier.append(Move("", shape, 0, (0,) * len(shape), start, strides, ()))
        earlier += moves
        record.source = None
        record.written.add((start, shape, strides, size * target.dtype.itemsize))


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta:
        return tensor
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _unplaced(move: Move) -> Move:
    return move._replace(is_placed=False, dtypes=())


def _spans(record: Record) -> list[tuple[int, int]]:
    new = record.moves[len(record.spans) :]
    record.spans += [(it.start, last_of(it.start, it.shape, it.strides)) for it in new]
    return record.spans


def _places(
    func: Any, args: tuple[Any, ...], output: torch.Tensor
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each input of `cat`, `stack` or `pad`, with the view of the output that it fills."""
    if func is aten.constant_pad_nd.default:
        part, pads = args[0], args[1]
        for at in range(len(pads) // 2):
            dim, before, after = -1 - at, pads[2 * at], pads[2 * at + 1]
            length = part.shape[dim] + min(before, 0) + min(after, 0)
            part = part.narrow(dim, max(-before, 0), length)
            output = output.narrow(dim, max(before, 0), length)
        yield part, output
        return
    dim, start = args[1] if len(args) > 1 else 0, 0
    for part in args[0]:
        if func is aten.stack.default:
            yield part, output.select(dim, start)
            start += 1
        elif part.numel():
            yield part, output.narrow(dim, start, part.shape[dim])
            start += part.shape[dim]
