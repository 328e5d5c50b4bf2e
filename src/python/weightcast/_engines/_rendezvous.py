"""How the trainer's ranks find an attachment's store, agree on its secret, and share errors."""

from __future__ import annotations

import contextlib
import itertools
import json
import secrets
import time
from collections.abc import Callable

import torch.distributed as dist

from weightcast import (
    Broadcaster,
    Error,
    HookError,
    LostRankError,
    Options,
    TransportError,
    UsageError,
    _core,
    host_store,
)
from weightcast._engines._signed_store import SignedStore, join_address, sign

_LEAVE_SECONDS = 5.0

_attachments = itertools.count()  # The count is the same on all trainer ranks.


class Rendezvous:
    """Rank 0 hosts the store. The others learn its port from torch.distributed, or are told it."""

    def __init__(self, rank: int, size: int, host: str, port: int, options: Options) -> None:
        if size > 1 and port == 0 and not dist.is_initialized():
            raise UsageError(
                "the trainer's other ranks cannot find rank 0; initialise torch.distributed, "
                "or give all of them one `port`"
            )
        self.rank, self.size, self._options = rank, size, options
        self._hosted: dist.Store | None = None
        self._store: SignedStore | None = None
        key = f"weightcast/attach/{next(_attachments)}" if size > 1 and port == 0 else None
        if rank == 0:
            port = self._host(host, port, key)
        elif key:
            host, port = self._look_up(key)
        self._address = join_address(host, port)

    @property
    def store(self) -> SignedStore:
        assert self._store
        return self._store

    def await_trainers(self) -> SignedStore:
        """Waits for all trainer ranks first, so that no engine has to wait for a slow one."""

        def has_connected() -> bool:
            try:
                self._store = SignedStore(self._address, secrets.token_hex())
            except TransportError:
                if self.rank == 0:
                    raise
            return self._store is not None

        self._await(has_connected, f"trainer rank 0, at {self._address},")
        assert self._store
        if self.size > 1:
            self._store.secret = self._agree_on_secret(self._store)
        return self._store

    def share(self, name: str, value: int) -> int:
        """Gives rank 0's `value` on every rank."""
        store, key = self.store, f"attach/{name}"
        if self.rank == 0:
            store.post(key, value)

        def has_come() -> bool:
            store.raise_if_given_up()
            return bool(store.messages(key))

        self._await(has_come, "trainer rank 0")
        return int(store.messages(key)[0])

    def on_rank_0(self, broadcaster: Broadcaster, work: Callable[[], object]) -> None:
        """Every rank calls it, and raises what `work` does on rank 0, with the same type."""
        store, key = self.store, f"failures/{broadcaster.ticket}"
        failures: list[Error] = []

        def run() -> None:
            try:
                work()
            except Error as error:
                failures.append(error)
                store.give_up(error, key)
                raise

        try:
            broadcaster.together(run if self.rank == 0 else lambda: None)
            return
        except HookError:
            if self.rank != 0:
                with contextlib.suppress(TransportError):
                    failures += filter(None, [store.first_failure(key)])
            if not failures:
                raise
        with contextlib.suppress(TransportError):
            self._leave(store, f"{key}/read")
        raise failures[0]

    def raise_if_given_up(self) -> None:
        if self._store:
            self._store.raise_if_given_up()

    def give_up(self, error: BaseException) -> None:
        """Fails the join on all ranks. If another process failed first, this raises its error."""
        if not (store := self._store):
            return
        own = error if isinstance(error, Error) else Error(f"rank {self.rank}: {error!r}")
        earlier = None
        with contextlib.suppress(TransportError):  # all ranks notice a store that has gone
            earlier = store.give_up(own)
            self._leave(store, "attach/left")
        if earlier:
            raise earlier

    def close(self) -> None:
        self._hosted = self._store = None

    def _leave(self, store: SignedStore, key: str) -> None:
        """The store may end once rank 0 has raised an error, so that rank leaves last."""
        store.add(key, 1)
        deadline = time.monotonic() + (_LEAVE_SECONDS if self.rank == 0 else 0)
        while time.monotonic() < deadline and store.add(key, 0) < self.size:
            time.sleep(0.01)

    def _agree_on_secret(self, store: SignedStore) -> str:
        """Derives the attachment's secret from the job's default one and a nonce of each rank's.

        Only the nonces pass through the store, each with a tag that reveals a rank whose default
        secret differs. A rank that finds its own nonce among them knows that the result is new.
        """
        nonce, line = secrets.token_hex(16), "no secret"
        try:
            key = _core.derive_key("attach")
            line = f"{nonce} {sign(key, f'nonce {nonce}')}"
        finally:  # a rank without a secret arrives too, so that the others do not wait for it
            store.append("attach/nonces", line)
            store.add("attach/arrived", 1)
        self._await(lambda: store.add("attach/arrived", 0) >= self.size, "some trainer rank")
        lines = store.lines("attach/nonces")
        tagged = (it.partition(" ") for it in lines)
        if line not in lines or any(tag != sign(key, f"nonce {it}") for it, _, tag in tagged):
            raise UsageError(
                "the trainer's ranks have different secrets; if their hosts share no home folder, "
                "set WEIGHTCAST_SECRET to the same value on all of them"
            )
        return sign(key, f"secret {lines}")

    def _host(self, host: str, port: int, key: str | None) -> int:
        result: object = "it was interrupted"
        try:
            self._hosted, port = host_store(host, port)
            result = [host, port]
            return port
        except Error as error:
            result = str(error)
            raise
        finally:
            if key:
                dist.distributed_c10d._get_default_store().set(key, json.dumps(result))

    def _look_up(self, key: str) -> tuple[str, int]:
        default_store = dist.distributed_c10d._get_default_store()
        self._await(lambda: default_store.check([key]), "trainer rank 0")
        result = json.loads(default_store.get(key))
        if isinstance(result, str):
            raise TransportError(f"trainer rank 0 could not host the store: {result}")
        return result[0], result[1]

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
