"""Calls that run side by side. Their threads are daemons, because a call may never return."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Generic, Protocol, TypeVar

from weightcast import EngineError, PlanError
from weightcast._errors import reason_for

_log = logging.getLogger("weightcast")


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


def at_once(calls: Sequence[Callable[[], Result]]) -> list[Result]:
    """Waits for all, and then raises the error of the first in the list that has failed."""
    futures = [spawn(call) for call in calls]
    wait(futures)
    return [future.result() for future in futures]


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


class Requests(Generic[Target]):
    """Starts a step that is no part of the commit, such as `join`, on all servers at once."""

    def __init__(
        self, servers: Sequence[Target], doing: str, step: Callable[[Target], object]
    ) -> None:
        self._doing = doing
        self.futures = {it: spawn(partial(without_secret, partial(step, it))) for it in servers}

    def raise_failures(self) -> None:
        """Raises if any request has failed so far."""
        raise_all(self.failures(0, [it for it in self.futures if self.futures[it].done()]).values())

    def wait(self, timeout: float) -> None:
        raise_all(self.failures(timeout).values())

    def log_failures(
        self, timeout: float, level: int = logging.WARNING, among: Sequence[Target] | None = None
    ) -> None:
        for failure in self.failures(timeout, among).values():
            _log.log(level, "%s", failure)

    def failures(
        self, timeout: float, among: Sequence[Target] | None = None
    ) -> dict[Target, EngineError]:
        """Waits for the requests to all servers, or to those `among` them."""
        futures = self.futures if among is None else {it: self.futures[it] for it in among}
        wait(futures.values(), min(timeout, threading.TIMEOUT_MAX))
        failures = {}
        for server, future in futures.items():
            if not future.done():
                failures[server] = EngineError(
                    f"{server.name} did not {self._doing} within {timeout:g} s; "
                    "see whether it is alive, or raise Options.timeout"
                )
            elif error := future.exception():
                message = f"{server.name} failed to {self._doing}: {reason_for(error)}"
                failures[server] = EngineError(message)
                failures[server].__cause__ = error
        return failures


def raise_all(failures: Collection[EngineError], *remarks: str) -> None:
    """Raises one error that has a line for each, if there are any."""
    if failures:
        cause = next(iter(failures)).__cause__
        kind = PlanError if isinstance(cause, PlanError) else EngineError
        raise kind("\n".join([*map(str, failures), *remarks])) from cause
