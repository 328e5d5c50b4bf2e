"""Calls that run side by side. Their threads are daemons, because a call may never return."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Protocol, TypeVar

from weightcast import EngineError
from weightcast._errors import reason_for


class Named(Protocol):
    name: str


Result = TypeVar("Result")
Target = TypeVar("Target", bound=Named)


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
    if len(targets) == 1:  # the driver names it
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
