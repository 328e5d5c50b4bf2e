"""The handle through which the core drives a server, from one join until the next."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from weightcast import EngineError, Error, JoinInfo, Server, UsageError
from weightcast._engines._http import RefusalError
from weightcast._engines._threads import spawn
from weightcast._engines._workers import DISCONNECTED, DetachedError

Result = TypeVar("Result")

# How long a dropped server may go on serving while it is asked whether another trainer has it.
_PATIENCE_SECONDS = 1.0


class Link(Server):
    """Passes each step on to the server, until it is revoked.

    The core does not cancel a request that has timed out, and does not wait for `retire`. Revoking
    the link keeps such late calls from reaching a server that has joined again.
    """

    def __init__(self, server: Server, retire_revoked: Callable[[Link], None]) -> None:
        """`retire` calls `retire_revoked` if the server may already be joining again."""
        self.name, self.engine = server.name, server.engine
        self.pause_timeout = server.pause_timeout
        self.is_lost = False
        """The workers are not connected, so other processes may now answer at this address."""
        self.is_over = False
        """The link has been retired or revoked."""
        self.is_paused = False
        """The server has been asked to pause, and has not resumed since."""
        self.last_version: int | None = None
        """The latest version that the server has been told to report."""
        self._server, self._retire_revoked = server, retire_revoked
        self._changed = threading.Condition()
        self._requests = 0
        self._refusal: Error | None = None
        self._holding = threading.Lock()
        self._is_admitted = False

    def revoke(self, refusal: Error) -> None:
        """Every later step raises `refusal`."""
        with self._changed:
            self._refusal, self.is_lost, self.is_over = refusal, True, True

    def await_requests(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._requests)

    def hold(self) -> None:
        """Pauses the server until it has a version, unless an update has already included it."""
        with self._holding:
            if not (self._is_admitted or self.is_paused):
                self.is_paused = True
                self._call(self._server._hold)

    def may_be_stale(self) -> bool:
        """Whether the server may still be serving a version that this link gave it.

        A server that reports no version, or another, has restarted or belongs to another trainer.
        """
        try:
            reported = self._server.version()
        except Exception:
            return True
        return reported is not None and self.last_version in (None, reported)

    def inspect(self, is_partial: bool) -> bool:
        with self._holding:
            self._is_admitted = True
        return self._call(self._server.inspect, is_partial)

    def join(self, info: JoinInfo) -> None:
        self._call(self._server.join, info)

    def pause(self) -> None:
        self.is_paused = True
        self._call(self._server.pause)

    def receive(self, after: int, is_check: bool) -> None:
        self._call(self._server.receive, after, is_check)

    def finish(self) -> None:
        self._call(self._server.finish)

    def set_version(self, version: int) -> None:
        self._check_connected()
        self._call(self._server.set_version, version)
        self.last_version = version

    def resume(self) -> None:
        self._check_connected()
        self._call(self._server.resume)
        self.is_paused = False

    def abandon(self, is_written: bool) -> bool:
        return self._call(self._server.abandon, is_written)

    def check_whole(self) -> None:
        self._call(self._server.check_whole)

    def wake(self) -> None:
        self._check_connected()
        self._call(self._server.wake)
        self.is_paused = False

    def retire(self) -> None:
        with self._changed:
            self.is_lost = self.is_over = True
            # A new join first waits for this link's requests, so none has begun while one runs.
            is_before_new_join = self._refusal is None or self._requests > 0
            self._requests += is_before_new_join
        if is_before_new_join:
            self._run_counted(self._retire_unless_taken)
        else:
            self._retire_revoked(self)

    def release(self) -> None:
        self._call(self._server.release)

    def close(self) -> None:
        self._call(self._server.close)

    def _retire_unless_taken(self) -> None:
        """Pauses a dropped server, unless another trainer has it or it has no plug-in any more.

        No new join has begun, so the client can still ask the workers whose they are.
        """
        if not self._server.can_rejoin:
            self._server.retire()
            return
        check = spawn(self._server.check_whole)
        wait([check], _PATIENCE_SECONDS)
        try:
            error = check.exception() if check.done() else None
            lacks_plug_in = isinstance(error, RefusalError) and not self.may_be_stale()
            if not (isinstance(error, UsageError) or lacks_plug_in):
                self._server.retire()
        finally:
            wait([check])

    def _check_connected(self) -> None:
        if self.is_lost:
            raise EngineError(DISCONNECTED)

    def _call(self, step: Callable[..., Result], *arguments: object) -> Result:
        with self._changed:
            if self._refusal:
                raise type(self._refusal)(str(self._refusal))
            self._requests += 1
        return self._run_counted(step, *arguments)

    def _run_counted(self, step: Callable[..., Result], *arguments: object) -> Result:
        try:
            return step(*arguments)
        except DetachedError:
            self.is_lost = True
            raise
        finally:
            with self._changed:
                self._requests -= 1
                self._changed.notify_all()
