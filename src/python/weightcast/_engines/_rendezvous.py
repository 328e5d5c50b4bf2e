"""The store at which the trainer's ranks and the engines meet, and how each finds it."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

import weightcast
from weightcast import Error, LostRankError, Options, TransportError, UsageError, host_store

_FAILURE = "attach/failure"
_FAREWELL_SECONDS = 5.0
_FOREVER = 1e7

_attachments = itertools.count()  # all trainer ranks attach equally often


def connect(host: str, port: int, timeout: float) -> dist.Store:
    try:
        return dist.TCPStore(host, port, timeout=timedelta(seconds=min(timeout, _FOREVER)))
    except RuntimeError as error:
        raise TransportError(f"cannot reach the store at {host}:{port}: {error}") from error


def give_up(store: dist.Store, error: Error) -> bool:
    """Ends the attaching of all who meet at `store`. Returns False if somebody else was first."""
    own = json.dumps([type(error).__name__, str(error)])
    return store.compare_set(_FAILURE, "", own).decode() == own


def raise_if_given_up(store: dist.Store) -> None:
    """Raises the error with which somebody gave up attaching, if anybody has."""
    if store.check([_FAILURE]):
        kind, message = json.loads(store.get(_FAILURE))
        known = getattr(weightcast, kind, None)
        raise (known if isinstance(known, type) and issubclass(known, Error) else Error)(message)


class Rendezvous:
    """Rank 0 hosts the store. The others learn its port from torch.distributed, or are told it."""

    def __init__(self, rank: int, size: int, host: str, port: int, options: Options) -> None:
        if size > 1 and port == 0 and not dist.is_initialized():
            raise UsageError(
                "the trainer's other ranks cannot find rank 0; initialise torch.distributed, "
                "or give all of them one `port`"
            )
        self._rank, self._size, self._options = rank, size, options
        self.host, self.port = host, port
        notice = f"weightcast/attach/{next(_attachments)}" if size > 1 and port == 0 else None
        if rank == 0:
            self._host(notice)
        elif notice:
            self._read(notice)
        self.store = connect(self.host, self.port, options.join_timeout)

    def _host(self, notice: str | None) -> None:
        place: object = "it was interrupted"
        try:
            self._server, self.port = host_store(self.host, self.port)
            place = [self.host, self.port]
        except Error as error:
            place = str(error)
            raise
        finally:
            if notice:
                dist.distributed_c10d._get_default_store().set(notice, json.dumps(place))

    def _read(self, notice: str) -> None:
        board = dist.distributed_c10d._get_default_store()
        self._await(lambda: board.check([notice]), "trainer rank 0")
        place = json.loads(board.get(notice))
        if isinstance(place, str):
            raise TransportError(f"trainer rank 0 could not host the store: {place}")
        self.host, self.port = place

    def await_trainers(self) -> None:
        """Comes before any request, so that no engine stands still for a slow trainer rank."""
        self.store.add("attach/arrived", 1)
        self._await(lambda: self.store.add("attach/arrived", 0) >= self._size, "some trainer rank")

    def give_up(self, error: BaseException) -> None:
        """Tells all who wait. If another rank was first, this raises that rank's error."""
        own = error if isinstance(error, Error) else Error(f"rank {self._rank}: {error!r}")
        with contextlib.suppress(dist.DistError):  # the store is gone, and so all know
            try:
                if not give_up(self.store, own):
                    raise_if_given_up(self.store)
            finally:
                self._leave()

    def _leave(self) -> None:
        """The store ends with rank 0, so that goes last."""
        self.store.add("attach/left", 1)
        deadline = time.monotonic() + (_FAREWELL_SECONDS if self._rank == 0 else 0)
        while time.monotonic() < deadline and self.store.add("attach/left", 0) < self._size:
            time.sleep(0.01)

    def _await(self, has_come: Callable[[], bool], who: str) -> None:
        deadline = time.monotonic() + self._options.join_timeout
        while not has_come():
            if time.monotonic() > deadline:
                raise LostRankError(
                    f"{who} did not call attach() within {self._options.join_timeout:g} s"
                )
            if self._options.on_wait:
                self._options.on_wait()
            time.sleep(0.02)
