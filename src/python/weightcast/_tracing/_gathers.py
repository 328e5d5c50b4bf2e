"""Answers the all-gathers in a framework's converter, so that one rank can run it alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from weightcast._tracing._operators import Mode
from weightcast._tracing._tracer import Tracer

Peer = Callable[[int, torch.Tensor], torch.Tensor]
"""Takes another rank's number in the group and the place for its tensor, and gives that tensor."""


class CollectiveError(Exception):
    """The code communicates by another means than an all-gather of the tensors that it is given."""


class GatherTracer(Tracer):  # type: ignore[no-untyped-call]
    """A tracer in which every other rank's part of an all-gather is what `peer` gives."""

    def __init__(self, peer: Peer) -> None:
        super().__init__()
        self._peer = peer

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if not _is_collective(func):
            return super().__torch_dispatch__(func, types, args, kwargs)
        own = _parts(func, args)[1]
        if not self._is_traced(own):
            raise CollectiveError("it exchanges objects with other ranks")
        return _answer(func, args, self._peer, self._copy)


class LocalGathers(Mode):  # type: ignore[no-untyped-call]
    """Runs code on real tensors, but fills other ranks' parts of an all-gather from `peer`."""

    def __init__(self, peer: Peer) -> None:
        super().__init__()
        self._peer = peer

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _is_collective(func):
            return _answer(func, args, self._peer, torch.Tensor.copy_)
        return func(*args, **kwargs or {})


class ObservedGathers(Mode):  # type: ignore[no-untyped-call]
    """Lets collectives run, and notes this rank's place among those that gather together."""

    def __init__(self) -> None:
        super().__init__()
        self.rank, self.size = 0, 1
        self._seen: set[int] = set()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if _is_collective(func) and func.overloadpacket.__name__ in _GATHERS:
            group = _group(args)
            others = set(dist.get_process_group_ranks(group)) - {dist.get_rank()}
            if others.isdisjoint(self._seen):  # such as the experts' group after the tensors'
                self._seen |= others
                self.rank, self.size = (
                    self.rank * group.size() + group.rank(),
                    self.size * group.size(),
                )
        return func(*args, **kwargs or {})


_GATHERS = ("allgather_", "_allgather_base_")


def _is_collective(operator: Any) -> bool:
    return "c10d" in operator.namespace


def _group(args: Sequence[Any]) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(args[2])


def _parts(operator: Any, args: Sequence[Any]) -> tuple[Sequence[torch.Tensor], torch.Tensor]:
    """Where an all-gather puts each rank's tensor, and this rank's tensor."""
    name = operator.overloadpacket.__name__
    if name not in _GATHERS:
        raise CollectiveError(f"it calls {operator.overloadpacket}")
    if name == "allgather_":
        return args[0][0], args[1][0]
    return args[0].view(-1, *args[1].shape).unbind(), args[1]


def _answer(
    operator: Any,
    args: Sequence[Any],
    peer: Peer,
    copy: Callable[[torch.Tensor, torch.Tensor], object],
) -> tuple[Any, Any]:
    places, own = _parts(operator, args)
    ours = _group(args).rank()
    for rank, place in enumerate(places):
        copy(place, own if rank == ours else peer(rank, place))
    return args[0], torch._C._distributed_c10d.FakeWork().boxed()
