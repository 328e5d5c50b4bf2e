"""A receiver that simply yields whole tensors."""

from __future__ import annotations

import atexit
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from queue import SimpleQueue
from typing import NoReturn, Self

import torch

from weightcast._adapters.loader import into_loader
from weightcast._broadcaster import Broadcaster
from weightcast._core import World
from weightcast._devices import resolve_device
from weightcast._errors import ClosedError, UsageError
from weightcast._options import Options
from weightcast._report import Report

# A tensor, or how the update ended. None means that the trainer has left.
_Event = tuple[str, torch.Tensor] | Report | BaseException | None


def _refuse_staging(offered: object) -> NoReturn:
    raise UsageError(
        "a TensorReceiver cannot take staged updates, because it must read an update before the "
        'commit; set Options.mode to "in_place"'
    )


class TensorReceiver:
    """Receives each update as `(name, tensor)` pairs, until the trainer leaves.

        with TensorReceiver(world) as receiver:
            for update in receiver:
                weights = dict(update)
                print(update.version)

    The receiver takes part in updates and checks only while it is iterated, so the loop must ask
    for the next update within `Options.timeout` of the trainer's call. An error ends one update,
    and iteration may go on. The arguments are those of `into_loader` and `Broadcaster`. Use it from
    one thread.
    """

    def __init__(
        self,
        world: World,
        device: torch.device | str = "cpu",
        *,
        frozen: Sequence[str] = (),
        initial_version: int | None = None,
        options: Options | None = None,
    ) -> None:
        self._device = resolve_device(device)
        self._update: TensorUpdate | None = None
        self._closed = False
        rollout = into_loader(
            self._load, self._device, frozen=frozen, initial_version=initial_version
        )
        if options and options.mode == "staged":
            rollout.get_parameters = _refuse_staging  # so that every rank gets the error
        self._broadcaster = Broadcaster(world, rollout, options=options)
        # At exit the Broadcaster waits for its update, which may be waiting for the consumer.
        atexit.register(self.close)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> TensorUpdate:
        if self._closed:
            raise ClosedError("this TensorReceiver is closed")
        # If Ctrl-C interrupted the last call, its thread is still waiting, and is reused.
        if self._update is None or self._update._announced:
            if self._update is not None:
                self._update._abandon()
                self._update._thread.join()
            self._update = TensorUpdate(self._broadcaster, self._device)
            self._update._thread.start()
        if not self._update._await_start():
            raise StopIteration
        return self._update

    def close(self) -> None:
        """Leaves the job. An update that has not been read to its end fails on every rank."""
        atexit.unregister(self.close)
        self._closed = True
        update = self._update
        if update is not None:
            update._abandon()
            if update._announced:
                update._thread.join()  # so that the other ranks receive the cause
        self._broadcaster.close()
        if update is not None:
            update._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _load(self, name: str, tensor: torch.Tensor) -> None:
        assert self._update is not None
        self._update._hand_over(name, tensor)


class TensorUpdate:
    """An iterable of one update's `(name, tensor)` pairs, in no set order. You may keep them.

    The loop over them ends once every rank has committed, and raises if the update failed. This
    rank agrees to commit only when the loop has run to its end. So leaving the loop early, by
    `break` or by an exception, fails the update on every rank.

    If the update starts over without a lost engine, the loop gives names a second time.
    """

    def __init__(self, broadcaster: Broadcaster, device: torch.device) -> None:
        # The thread and the consumer take turns. They share the consumer's stream, which orders
        # their work and keeps the caching allocator from reusing memory too early.
        backend = torch.get_device_module(device)
        has_streams = device.type != "cpu" and hasattr(backend, "stream")
        stream = backend.stream(backend.current_stream(device)) if has_streams else nullcontext()
        self._thread = threading.Thread(
            target=self._receive, args=(broadcaster, stream), name="weightcast", daemon=True
        )
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._go_on: SimpleQueue[bool] = SimpleQueue()
        self._event: _Event = None
        self._announced = False
        self._readable = True
        self._abandoned = False

    @property
    def version(self) -> int:
        """The committed version. It is available only after the loop over the tensors ends."""
        if not isinstance(self._event, Report):
            raise UsageError("this update is not committed; read its tensors to the end first")
        return self._event.version

    def __iter__(self) -> Iterator[tuple[str, torch.Tensor]]:
        if not self._readable:
            raise UsageError("an update's tensors can be read only once, before the next update")
        self._readable = False
        try:
            while isinstance(self._event, tuple):
                yield self._event
                if self._abandoned:
                    raise UsageError("this update was abandoned when the next one was requested")
                self._event = None
                self._go_on.put(True)
                self._take_event()
        finally:
            self._abandon()

    def _await_start(self) -> bool:
        self._take_event()
        return self._event is not None

    def _take_event(self) -> None:
        event = self._events.get()
        if event is None and self._announced:
            event = ClosedError("the receiver was closed in the middle of an update")
        self._announced = True
        if isinstance(event, BaseException):
            raise event
        self._event = event

    def _abandon(self) -> None:
        """Fails the update, unless it has already ended."""
        self._abandoned = True
        self._readable = False
        if isinstance(self._event, tuple):
            self._event = None
        self._go_on.put(False)

    # The rest runs on the thread.

    def _receive(self, broadcaster: Broadcaster, stream: AbstractContextManager[object]) -> None:
        try:
            with stream:
                report = broadcaster.receive()
                while report is not None and report.is_check:
                    report = broadcaster.receive()
            self._events.put(report)
        except BaseException as error:
            self._events.put(error)

    def _hand_over(self, name: str, tensor: torch.Tensor) -> None:
        self._events.put((name, tensor))
        if not self._go_on.get():
            raise UsageError(f"the TensorReceiver's consumer stopped reading at {name}")
