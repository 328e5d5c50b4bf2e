"""What the first trainer rank knows of its job, for the progress line and for Prometheus."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, cast

from weightcast._progress import progress, servers_to, waiting_for
from weightcast._report import Fleet, Report
from weightcast._server import Server

_log = logging.getLogger("weightcast")

# The steps of a Server that the core calls and waits for, and how the progress line names them.
_ACTIONS = {
    "inspect": "get ready",
    "pause": "pause",
    "receive": "take the weights",
    "finish": "flush its caches",
    "set_version": "set its version",
    "resume": "resume",
    "wake": "resume",
    "check_whole": "confirm its version",
    "abandon": "give up the update",
}

listeners: list[Callable[[Report | BaseException], None]] = []
"""Each gets the outcome of every update, on the first trainer rank only."""

_lock = threading.RLock()  # reentrant, since a signal handler may close a Broadcaster
_watched: weakref.WeakValueDictionary[int, Monitor] = weakref.WeakValueDictionary()


def watched_jobs() -> dict[int, Monitor]:
    """The open jobs of which this process is the first trainer rank. Numbers are used again."""
    with _lock:
        return dict(_watched.items())


def _forget_parents_jobs() -> None:
    global _lock
    _lock = threading.RLock()
    _watched.clear()


os.register_at_fork(after_in_child=_forget_parents_jobs)


class Monitor:
    """Every Broadcaster has one. It shows and records nothing until `start` is called."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        """The name of each server that the core has been given, by its engine's number."""
        self.list_servers: Callable[[], Mapping[int, str]] = self.names.copy
        """An Attachment replaces it, since it also lists servers that have never joined."""
        self._requests: dict[object, tuple[str, str]] = {}  # in progress: action, server's name
        self._fleet: weakref.WeakMethod[Callable[[], Fleet]] | None = None
        self._number: int | None = None

    def start(self, fleet: Callable[[], Fleet]) -> None:
        """For the first trainer rank. `fleet` is a method, whose object is not kept alive."""
        self._fleet = weakref.WeakMethod(fleet)
        with _lock:
            self._number = next(it for it in itertools.count() if it not in _watched)
            _watched[self._number] = self

    def stop(self) -> None:
        with _lock:
            if self._number is not None and _watched.get(self._number) is self:
                del _watched[self._number]

    def fleet(self) -> Fleet | None:
        """None once the Broadcaster has been collected. Raises ClosedError once it is closed."""
        method = self._fleet and self._fleet()
        return method() if method else None

    def watch(self, server: Server) -> Server:
        """Gives what the core should call in place of `server`, so that its steps are seen."""
        if not isinstance(cast(object, server), Server):
            return server  # which the core refuses
        return cast(Server, _WatchedServer(server, self._requests))

    @contextlib.contextmanager
    def showing(self, title: str) -> Iterator[None]:
        """Shows the progress of a call in which the core may wait for servers."""
        with progress(title, is_shown=self._fleet is not None), waiting_for(self._awaited):
            yield

    def record(self, outcome: Report | BaseException) -> None:
        """Notes the end of an update. It never raises, as that would fail this rank alone."""
        self._requests.clear()  # the core no longer waits for those that have timed out
        if self._fleet is not None:
            for listener in listeners:
                try:
                    listener(outcome)
                except Exception as error:
                    _log.warning("weightcast's metrics are missing an update: %r", error)

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.record(error)
            raise

    def _awaited(self) -> str | None:
        requests = list(self._requests.copy().values())
        if not requests:
            return "the other ranks and the transfer"
        latest = requests[-1][0]  # a request of an earlier step has timed out
        return servers_to(latest, (name for action, name in requests if action == latest))


@Server.register
class _WatchedServer:
    """Passes everything on to a server, and lists each of its steps while that runs."""

    def __init__(self, server: Server, requests: dict[object, tuple[str, str]]) -> None:
        self._server, self._requests = server, requests

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._server, name)
        is_step = name in _ACTIONS and callable(value)
        return partial(self._run, _ACTIONS[name], value) if is_step else value

    def _run(self, action: str, step: Callable[..., object], *arguments: object) -> object:
        self._requests[key := object()] = action, self._server.name
        try:
            return step(*arguments)
        finally:
            self._requests.pop(key, None)
