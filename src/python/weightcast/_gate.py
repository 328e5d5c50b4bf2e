"""The gate that keeps generation steps and weight updates from overlapping."""

import contextlib
import math
import time
from collections.abc import Iterator

from weightcast import _core
from weightcast._errors import UsageError

_SIGNAL_INTERVAL = 0.1


def seconds_of(timeout: float | None) -> float:
    """Checks a timeout. None means no limit."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise UsageError(f"the timeout is {timeout}; give seconds from 0 up, or None for no limit")
    return timeout


class Gate:
    """Open only while every parameter holds the same committed version.

    Any number of threads may be inside. The ranks of an engine pause at the same step. For that,
    each enters once per step and waits for work outside. A thread inside must not enter again.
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

        If a failed update has left this as it was, it wrote nothing on this rank. Nor did it on
        any other, unless `min_engines` let it go on without this one.
        """
        return self._native.invalidations

    @contextlib.contextmanager
    def enter(self, timeout: float | None = None) -> Iterator[int]:
        """Waits while the gate is closed, and gives the version. No weight changes inside.

        Raises TimeoutError after `timeout` seconds, ClosedError if no update can open the gate any
        more, and AsleepError after `sleep()`.
        """
        left = seconds_of(timeout)
        deadline = time.monotonic() + left
        while (step := self._native.try_enter(min(left, _SIGNAL_INTERVAL))) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the gate stayed closed for {timeout} s")
        try:
            yield step.version
        finally:
            step.leave()
