"""Calls that run side by side. Their threads are daemons, because a call may never return."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol, TypeVar

from weightcast import EngineError
from weightcast._errors import reason_for
from weightcast._server import Server


class Named(Protocol):
    name: str


Result = TypeVar("Result")
Target = TypeVar("Target", bound=Named)

# A server may quote a request that holds the secret, as it is or in base64.
_SECRET = re.compile(r"[0-9a-f]{32,}|[A-Za-z0-9+/]{80,}")


def spawn(work: Callable[[], Result]) -> Future[Result]:
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="weightcast request", daemon=True).start()
    return future


def on_each(targets: Sequence[Target], step: Callable[[Target], object]) -> None:
    """Waits for `step` on all servers, and then names each one on which it failed."""
    if len(targets) == 1:  # the caller names it
        step(targets[0])
        return
    futures = [spawn(partial(step, target)) for target in targets]
    wait(futures)
    failures = [
        (it.name, error)
        for it, done in zip(targets, futures, strict=True)
        if (error := done.exception())
    ]
    if failures:
        lines = [f"{name}: {reason_for(why)}" for name, why in failures]
        raise EngineError("\n".join(lines)) from failures[0][1]


def without_secret(step: Callable[[], object]) -> None:
    """Runs a step that sends the secret, and removes the secret from what the step raises."""
    try:
        step()
    except Exception as error:
        reason, count = _SECRET.subn("...", reason_for(error))
        if count:
            raise EngineError(reason) from None
        raise


class Requests:
    """Starts a step that is no part of the commit, such as `join`, on all servers at once."""

    def __init__(
        self, servers: Sequence[Server], doing: str, step: Callable[[Server], object]
    ) -> None:
        self._doing = doing
        self._futures = {spawn(partial(without_secret, partial(step, it))): it for it in servers}

    def raise_failures(self) -> None:
        """Raises EngineError if any request has failed so far."""
        failures = [
            (f"{server.name} failed to {self._doing}: {reason_for(error)}", error)
            for future, server in self._futures.items()
            if future.done() and (error := future.exception())
        ]
        if failures:
            raise EngineError("\n".join(line for line, _ in failures)) from failures[0][1]

    def wait(self, timeout: float) -> None:
        _, late = wait(self._futures, min(timeout, threading.TIMEOUT_MAX))
        self.raise_failures()
        if names := [server.name for future, server in self._futures.items() if future in late]:
            raise EngineError(
                f"{' and '.join(names)} did not {self._doing} within {timeout:g} s; "
                "see whether it is alive, or raise Options.timeout"
            )
