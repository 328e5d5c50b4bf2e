"""Which boxes of a live tensor this rank holds, and how to get their memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from weightcast._errors import UsageError
from weightcast._tensors import Box, Shape
from weightcast._tracing._moves import contiguous_strides, digits_of


class Holding:
    """A tensor that this rank holds whole. Subclasses are the ways of sharding one.

    It keeps no tensor, so the trainer may move or free its memory between updates.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape: Shape = tuple(shape)
        """The shape of the whole tensor."""
        self.boxes: list[Box] = [Box.whole(self.shape)]
        """The parts of the whole that this rank holds."""
        self.local_shape: Shape = self.shape
        """The shape of what `local` gives, if there is any box."""

    def sharding(self) -> object:
        """A value that changes if the tensor is sharded in another way."""
        return None

    def dtype_of(self, tensor: torch.Tensor) -> torch.dtype:
        return tensor.dtype

    def local(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's memory, given the tensor that `LiveTensors.now` has under this name."""
        return tensor

    def substitute(self, given: torch.Tensor) -> torch.Tensor | None:
        """What `get` returned, in the form of `local`. None if it is sharded in another way."""
        return given

    def for_getter(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the tensor that is passed to the program's `get`."""
        return tensor

    def views(self, local: torch.Tensor) -> list[torch.Tensor]:
        """A view of the local memory for each box."""
        return [local]

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        """The whole tensor. Every rank that shares the tensor must call it."""
        return local

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        """The sum of a small tensor over the ranks that hold different parts. All must call it."""
        return partial

    def seat(self) -> tuple[int, int] | None:
        """Returns this rank's index and the size of the group that gathers, or None outside it."""
        return 0, 1


class FlatHolding(Holding):
    """A run of consecutive elements of the flattened tensor, as in ZeRO-3 and FSDP1.

    Args:
        run: The positions of this rank's elements, without any padding.
        strides: Those of the tensor that was flattened, if it was not contiguous.
    """

    def __init__(self, shape: Sequence[int], run: range, strides: Shape | None = None) -> None:
        super().__init__(shape)
        self._run = run
        self._strides = strides or contiguous_strides(shape)
        self.boxes = list(boxes_of_run(run, self.shape, self._strides))
        self.local_shape = (len(run),)

    def sharding(self) -> object:
        return self.shape, self._run, self._strides

    def peers(self) -> tuple[dist.ProcessGroup | None, torch.device]:
        """The ranks that share the tensor, if there are several, and their collectives' device."""
        raise NotImplementedError

    def substitute(self, given: torch.Tensor) -> torch.Tensor | None:
        if given.shape != self.shape or given.shape == self.local_shape:
            return given
        order = sorted(range(given.ndim), key=lambda dim: -self._strides[dim])
        return given.permute(order).reshape(-1)[self._run.start : self._run.stop]

    def for_getter(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.local(tensor)

    def views(self, local: torch.Tensor) -> list[torch.Tensor]:
        (step,) = local.stride()
        strides = [step * it for it in self._strides]
        origin = int(local.storage_offset()) - step * self._run.start
        return [
            local.as_strided(
                box.extent, strides, origin + sum(map(int.__mul__, box.offset, strides))
            )
            for box in self.boxes
        ]

    def gather(self, local: torch.Tensor) -> torch.Tensor:
        group, device = self.peers()
        flat = torch.zeros(math.prod(self.shape), dtype=local.dtype, device=device)
        flat[self._run.start : self._run.stop] = local.detach()
        if group is not None:
            # Runs differ in length, so all_reduce gathers. Each byte is 0 on all ranks but one.
            dist.all_reduce(flat.view(torch.uint8), group=group)
        return flat.as_strided(self.shape, self._strides)

    def sum(self, partial: torch.Tensor) -> torch.Tensor:
        group, device = self.peers()
        total = partial.to(device, copy=True)
        if group is not None:
            dist.all_reduce(total, group=group)
        return total

    def seat(self) -> tuple[int, int] | None:
        group, _ = self.peers()
        return (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))


def outdated(change: str) -> UsageError:
    return UsageError(f"{change} since from_module; call it again, and make new Broadcasters")


def boxes_of_run(run: range, shape: Shape, strides: Shape) -> Iterator[Box]:
    """The boxes that a run of a dense tensor's storage fills: at most two for each dimension."""
    if len(run) == math.prod(shape):
        yield Box.whole(shape)
        return
    dims = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda it: -strides[it])
    levels = [strides[dim] for dim in dims]
    at = run.start
    while at < run.stop:
        index, left = digits_of(at, levels), run.stop - at
        outer = next(i for i, it in enumerate(levels) if at % it == 0 and it <= left)
        count = min(left // levels[outer], shape[dims[outer]] - index[outer])
        offset, extent = [0] * len(shape), list(shape)
        for level, dim in enumerate(dims[: outer + 1]):
            offset[dim], extent[dim] = index[level], count if level == outer else 1
        yield Box(tuple(offset), tuple(extent))
        at += count * levels[outer]
