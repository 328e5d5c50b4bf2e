"""What a generation step passes to read the weights."""

import contextlib
import math
import time
from collections.abc import Iterator

from weightcast import _core
from weightcast._errors import UsageError

_SIGNAL_INTERVAL = 0.1


def seconds_of(timeout: float | None) -> float:
    """None is for ever."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise UsageError(f"the timeout is {timeout}; give seconds from 0 up, or None for no limit")
    return timeout


class Gate:
    """Open only while every parameter is whole and of a committed version.

    Any number of threads may be inside. The ranks of an engine pause at the same step. For that,
    each enters once per step and waits for work outside. A thread inside must not enter again.
    """

    def __init__(self, native: _core.Gate) -> None:
        self._native = native

    @property
    def version(self) -> int | None:
        """The last committed version, or None while the weights are not whole."""
        return self._native.version

    @property
    def invalidations(self) -> int:
        """How often the weights have been given up, as each update does before it overwrites them.

        If a failed update has left this as it was, it wrote nothing on this rank. Nor did it on
        any other, unless `min_engines` let it go on without this one.
        """
        return self._native.invalidations

    @contextlib.contextmanager
    def enter(self, timeout: float | None = None) -> Iterator[int]:
        """Waits while the gate is shut, and gives the version. No weight changes inside.

        Raises TimeoutError after `timeout` seconds, ClosedError if the gate is shut and no update
        can come, and AsleepError after `sleep()`.
        """
        left = seconds_of(timeout)
        deadline = time.monotonic() + left
        while (step := self._native.try_enter(min(left, _SIGNAL_INTERVAL))) is None:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"the gate stayed shut for {timeout} s")
        try:
            yield step.version
        finally:
            step.leave()
