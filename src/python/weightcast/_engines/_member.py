"""One server on an attachment's list, and the steps by which it joins and leaves."""

from __future__ import annotations

import dataclasses
import logging
import math
import re
import threading
import time
from concurrent.futures import Future
from functools import partial

from weightcast import Broadcaster, EngineError, JoinInfo, Server, UsageError
from weightcast._engines._collective_queue import CollectiveQueue
from weightcast._engines._link import Link
from weightcast._engines._threads import without_secret
from weightcast._engines._workers import DISCONNECTED, InUseError
from weightcast._errors import reason_for

_log = logging.getLogger("weightcast")

_FIRST_DELAY = 1.0
_LONGEST_DELAY = 60.0
_NUMBER = re.compile(r"\d+")


class Member:
    def __init__(self, server: Server, engine: int, collectives: CollectiveQueue) -> None:
        self.server, self.name, self.engine = server, server.name, engine
        self._collectives = collectives
        self._former, server._member = server._member, self
        self.link: Link | None = None
        """The latest link that the core was given."""
        self.turn = threading.RLock()
        """A thread holds this lock while it makes a request that bypasses `link`."""
        self.is_listed = False
        self.worker_ids: frozenset[str] = frozenset()
        self.absence: EngineError | UsageError = EngineError(DISCONNECTED)
        """Why the server is absent, if it is."""
        self.attempt: Future[None] | None = None
        """The latest attempt to take the server back."""
        self.next_attempt = 0.0
        """When the next attempt is due. It is infinite if there will be none."""
        self.leaving: Future[None] | None = None
        """Done when a server that was removed, or could not be added, has no request left."""
        self.question: Future[tuple[int | None, bool | None]] | None = None
        """The latest request by `status`, for the server's version and whether it generates."""
        self._delay = _FIRST_DELAY
        self._is_prepared = False  # If so, it must be closed although it has no link yet.

    @property
    def is_present(self) -> bool:
        return self.link is not None and not self.link.is_lost

    @property
    def is_refused(self) -> bool:
        """The server may belong to another trainer, and so this one never pauses it."""
        return isinstance(self.absence, UsageError)

    @property
    def is_returning(self) -> bool:
        """The server has been taken back, and has had no version since."""
        return self.link is not None and self._info._is_returning and self.link.last_version is None

    @property
    def may_rejoin(self) -> bool:
        return self.server.can_rejoin and self.next_attempt < math.inf

    @property
    def is_busy(self) -> bool:
        if is_free := self.turn.acquire(blocking=False):
            self.turn.release()
        return not is_free

    def shares_endpoint(self, server: Server) -> bool:
        return any(it in server._endpoints() for it in self.server._endpoints())

    def claim(self) -> None:
        """Takes the client from its former member, since a client keeps the state of one join."""
        if former := self._former:
            with former.turn:
                former.claim()
                former.note_absence(UsageError("another trainer has taken the server"))
                former._is_prepared = False
                if former.link:
                    former.link.await_requests()
            self._former = None

    def prepare(self, info: JoinInfo) -> None:
        """Readies the client for a join, once the last link's requests have all ended."""
        self.claim()
        if self.link:
            self.link.revoke(self.absence)
            self.link.await_requests()
        self._info = dataclasses.replace(info, engine=self.engine)
        self.server.engine, self.server._collectives = self.engine, self._collectives
        self.server.pause_timeout = info.options.join_timeout if info.pause == "wait" else None
        self.server.prepare(self._info)
        self._is_prepared = True

    def inspect(self) -> None:
        with self.turn:
            without_secret(partial(self.server.inspect, False))
            check_mode(self.server, self._info.options.mode)

    def join(self) -> None:
        without_secret(partial(self.server.join, self._info))

    def first_link(self) -> Link:
        self.link, self._is_prepared = Link(self.server, self._retire_revoked), False
        return self.link

    def enter(self, broadcaster: Broadcaster, is_held: bool = False) -> None:
        """Gives the core a server that has joined late. The server then waits for a version."""
        link = Link(self.server, self._retire_revoked)
        link.is_paused = is_held
        broadcaster.add_server(link)
        self.link, self._is_prepared = link, False
        self.absence = EngineError(DISCONNECTED)
        self.next_attempt, self._delay = 0.0, _FIRST_DELAY

    def hold(self) -> None:
        """Pauses the server after `enter`. Even if that fails, `status` calls it unfit."""
        assert self.link
        try:
            self.link.hold()
        except Exception as error:
            _log.warning("%s serves on while it waits for a version: %s", self.name, error)

    def note_absence(self, cause: Exception, *, was_joining: bool = False) -> None:
        """Logs each new reason, and sets the next attempt. Each failed join doubles the delay."""
        reason = f"it failed to join: {reason_for(cause)}" if was_joining else reason_for(cause)
        # Workers get new ranks at each join, so numbers do not make a reason new.
        if self.is_listed and _NUMBER.sub("", reason) != _NUMBER.sub("", str(self.absence)):
            _log.warning("%s is absent: %s", self.name, reason)
        self.absence = (UsageError if isinstance(cause, UsageError) else EngineError)(reason)
        self._delay = min(2 * self._delay, _LONGEST_DELAY) if was_joining else _FIRST_DELAY
        is_final = self.is_refused and not isinstance(cause, InUseError)
        self.next_attempt = math.inf if is_final else time.monotonic() + self._delay
        if self.link:
            self.link.revoke(self.absence)

    def detach(self) -> None:
        """Closes the client, and leaves the server paused or running as it is."""
        with self.turn:
            is_prepared, self._is_prepared = self._is_prepared, False
            is_linked = self.link is not None and not self.link.is_over
            if self.link:
                self.link.revoke(self.absence)
            if is_prepared or is_linked:
                self.server.close()

    def _retire_revoked(self, link: Link) -> None:
        """Pauses a dropped server whose link was revoked before the core retired it.

        An attempt to take the server back may have reset its client, so `Link` cannot ask the
        workers whose they are. This waits for that attempt, and goes by what the attempt found.
        """
        with self.turn:
            if self.is_listed and self.link is link and not self.is_refused and link.may_be_stale():
                self.server.retire()


def check_mode(server: Server, mode: str) -> None:
    if mode == "staged" and not server.can_stage:
        raise UsageError(f"{server.name} cannot stage an update; leave Options.mode at 'in_place'")
