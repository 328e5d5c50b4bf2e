"""Messages that pass through an attachment's store, which strangers may be able to write to."""

from __future__ import annotations

import contextlib
import hmac
import json
import socket
import weakref
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from weightcast import Error, TransportError, _errors
from weightcast._engines._http import KEEP_ALIVE
from weightcast._store import split_address

FAILURES = "attach/failures"
_CONNECT_SECONDS = 10.0


def sign(key: bytes, text: str) -> str:
    return hmac.new(key, text.encode(), "sha256").hexdigest()


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class SignedStore:
    """A client of the store at "host:port". It ignores messages that `secret` has not signed.

    torch prints a C++ stack trace for each call to a store that has gone. So a second connection,
    on which nothing is sent, shows before each call whether the store is still there.
    """

    def __init__(self, address: str, secret: str) -> None:
        self.address, self.secret = address, secret
        host, port = split_address(address)
        try:
            self._probe = socket.create_connection((host, port), _CONNECT_SECONDS)
        except OSError as error:
            raise TransportError(f"cannot reach the store at {address}: {error}") from None
        weakref.finalize(self, self._probe.close)
        self._probe.setblocking(False)
        for option in KEEP_ALIVE:
            self._probe.setsockopt(*option)
        with self._checked():
            self.client = dist.TCPStore(host, port, timeout=timedelta(seconds=_CONNECT_SECONDS))

    def is_alive(self) -> bool:
        """Whether the store is still there. It does not wait, and a frozen store counts."""
        try:
            self._probe.recv(1)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def post(self, key: str, message: object) -> None:
        text = json.dumps(message)
        self.append(key, f"{self._tag(key, text)} {text}")

    def messages(self, key: str) -> list[Any]:
        """Each distinct message that was posted under `key`, in order."""
        signed = (line.partition(" ") for line in dict.fromkeys(self.lines(key)))
        return [
            json.loads(text)
            for tag, _, text in signed
            if hmac.compare_digest(tag.encode(), self._tag(key, text).encode())
        ]

    def give_up(self, error: Error, key: str = FAILURES) -> Error | None:
        """Fails a join in each process that watches `key`. Returns any earlier error there."""
        self.post(key, [type(error).__name__, str(error)])
        first = self.first_failure(key)
        return None if str(first) == str(error) else first

    def raise_if_given_up(self, key: str = FAILURES) -> None:
        if failure := self.first_failure(key):
            raise failure

    def first_failure(self, key: str) -> Error | None:
        for kind, message in self.messages(key):
            error: Error = getattr(_errors, kind, Error)(message)
            return error
        return None

    def append(self, key: str, line: str) -> None:
        with self._checked():
            self.client.append(key, f"\n{line}\n")  # type: ignore[attr-defined]
            self.client.check([key])  # `append` alone does not wait for the store

    def lines(self, key: str) -> list[str]:
        with self._checked():  # unlike `get`, this does not wait for a missing key
            value = self.client.compare_set(key, "\n", "\n")
        return [line for line in value.decode(errors="replace").split("\n") if line]

    def add(self, key: str, amount: int) -> int:
        with self._checked():
            return self.client.add(key, amount)

    def delete(self, key: str) -> None:
        with self._checked():
            self.client.delete_key(key)

    def _tag(self, key: str, text: str) -> str:
        return sign(self.secret.encode(), f"{key} {text}")

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            if not self.is_alive():
                raise ConnectionResetError
            yield
        except (ConnectionError, TimeoutError, dist.DistError):
            raise TransportError(
                f"the store at {self.address} has gone; see the log of trainer rank 0"
            ) from None
