"""One order for the collectives that trainer rank 0's process runs on its GPU.

NCCL can deadlock when two communicators are active on one GPU at once. Each server behind a gateway
has a communicator of its own, and a trainer's stream may gather on the trainer's.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import torch

from weightcast import EngineError
from weightcast._engines._threads import spawn
from weightcast._errors import reason_for

_Item = tuple[str, torch.Tensor]


@dataclass(eq=False)
class _Entry:
    is_reading: bool


class CollectiveQueue:
    """Broadcasts and readings of the stream run one at a time, in the order of their requests."""

    def __init__(self, gpu: int | None) -> None:
        self.gpu = gpu  # trainer rank 0's, if it named one
        self._changed = threading.Condition()
        self._queue: deque[_Entry] = deque()
        self._device: torch.device | None = None  # of the broadcasts, if there are any
        self._failure: str | None = None

    def expect_broadcasts(self, device: torch.device) -> None:
        """Makes readings of the stream go through the queue from now on."""
        if self._device is None or device.type == "cuda":
            self._device = device

    def begin_update(self) -> None:
        self._failure = None

    def broadcast(self, name: str, work: Callable[[], object]) -> Future[None]:
        """Queues `work`. Returns when it has run, or earlier if the stream is being read.

        The caller must not wait for a reading: that may be a gather, which waits for trainer ranks
        that are still sending to the caller.

        One failure fails the update, so no later work of it runs. Servers that are dead therefore
        cost one timeout together.
        """
        entry = self._enqueue(is_reading=False)

        def run() -> None:
            with self._running(entry):
                if self._failure:
                    raise EngineError(f"the update has already failed at {self._failure}")
                try:
                    work()
                except Exception as error:
                    self._failure = f"{name}: {reason_for(error)}"
                    raise

        future = spawn(run)
        with self._changed:
            self._changed.wait_for(lambda: entry not in self._queue or self._queue[0].is_reading)
            has_run = entry not in self._queue
        if has_run:
            future.result()
        return future

    def read(self, open: Callable[[], Iterable[_Item]]) -> Iterable[_Item]:
        """Opens a stream, each of whose items is made through the queue."""
        if self._device is None:
            return open()
        with self._reading():
            return _Reading(iter(open()), self._reading)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with self._running(self._enqueue(is_reading=True)):
            try:
                yield
            finally:
                if self._device and self._device.type == "cuda":
                    torch.cuda.synchronize(self._device)  # a gather returns once it is enqueued

    def _enqueue(self, is_reading: bool) -> _Entry:
        with self._changed:
            self._queue.append(entry := _Entry(is_reading))
        return entry

    @contextlib.contextmanager
    def _running(self, entry: _Entry) -> Iterator[None]:
        try:
            with self._changed:
                self._changed.wait_for(lambda: self._queue[0] is entry)
            yield
        finally:
            with self._changed:
                self._queue.remove(entry)
                self._changed.notify_all()


class _Reading(Iterator[_Item]):
    """Unlike a generator, it can be read on after an item has failed, if `items` can."""

    def __init__(
        self, items: Iterator[_Item], queued: Callable[[], contextlib.AbstractContextManager[None]]
    ) -> None:
        self._items, self._queued = items, queued

    def __next__(self) -> _Item:
        with self._queued():
            return next(self._items)

    def close(self) -> None:
        if close := getattr(self._items, "close", None):
            with self._queued():
                close()
