"""The gate that keeps generation steps and weight updates from overlapping."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from weightcast import _core
from weightcast._errors import UsageError

_SIGNAL_INTERVAL = 0.1
_Result = TypeVar("_Result")


def seconds_of(timeout: float | None) -> float:
    """Checks a timeout. None means no limit."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise UsageError(f"the timeout is {timeout}; give seconds from 0 up, or None for no limit")
    return timeout


def wait_for(
    attempt: Callable[[float], _Result | None], timeout: float | None, complaint: str
) -> _Result:
    """Calls `attempt` with short timeouts until its result is true, so that Ctrl-C is handled."""
    left = seconds_of(timeout)
    deadline = time.monotonic() + left
    while not (result := attempt(min(left, _SIGNAL_INTERVAL))):
        if (left := deadline - time.monotonic()) <= 0:
            raise TimeoutError(f"{complaint} {timeout} s")
    return result


class Gate:
    """Keeps an engine's generation steps from overlapping with updates.

    Run each step inside `with gate.enter() as version:`. The gate is open only while every
    parameter holds the same committed version.

    Any number of threads may be inside, but a thread that is inside must not enter again. The ranks
    of an engine pause at the same step, provided that each enters once per step and waits for work
    outside the gate.
    """

    def __init__(self, native: _core.Gate) -> None:
        self._native = native

    @property
    def version(self) -> int | None:
        """The last committed version, or None while the weights are not consistent."""
        return self._native.version

    @property
    def invalidations(self) -> int:
        """How often the weights have been marked invalid, as each update does before it writes.

        If a failed update did not change this count, it wrote nothing on this rank. It then wrote
        nothing on any other rank either, unless `min_engines` let it drop this one.
        """
        return self._native.invalidations

    @contextlib.contextmanager
    def enter(self, timeout: float | None = None) -> Iterator[int]:
        """Waits while the gate is closed, and gives the version. No weight changes inside.

        Raises TimeoutError after `timeout` seconds, ClosedError if no update can open the gate any
        more, and AsleepError after `sleep()`.
        """
        step = wait_for(self._native.try_enter, timeout, "the gate stayed closed for")
        try:
            yield step.version
        finally:
            step.leave()
