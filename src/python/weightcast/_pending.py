"""An update that goes on while the trainer works."""

import logging
import threading
import weakref
from collections.abc import Callable
from typing import Self

from weightcast import _core
from weightcast._errors import UsageError
from weightcast._gate import wait_for
from weightcast._monitor import Monitor
from weightcast._report import Report

_log = logging.getLogger("weightcast")


class PendingUpdate:
    """Made by `Broadcaster.update_async`. Leaving a `with` block is like calling `result`.

    A timeout or Ctrl-C ends only the wait. The update goes on, also if this object is dropped.
    """

    def __init__(
        self,
        native: _core.PendingUpdate,
        version: int,
        monitor: Monitor,
        on_end: Callable[[], None],
    ) -> None:
        self._native, self._title, self._monitor = native, f"update {version}", monitor
        self._ended = threading.Event()
        self._outcome: Report | Exception
        self._unheard: weakref.finalize[..., PendingUpdate] | None = None
        # The callback keeps this object alive, so the collector never waits for the update.
        native.when_done(lambda: self._end(on_end))

    @property
    def source_free(self) -> bool:
        """Whether this rank's shards may change again."""
        return self._native.source_free()

    @property
    def done(self) -> bool:
        """Whether the update has ended, well or not."""
        return self._ended.is_set()

    def wait_source_free(self, timeout: float | None = None) -> None:
        """Waits until the shards may change, whether or not the update succeeds.

        Raises TimeoutError after `timeout` seconds.
        """
        self._wait(self._native.wait_source_free, timeout, "still reads the shards")

    def result(self, timeout: float | None = None) -> Report:
        """Returns or raises what `update` would, or raises TimeoutError after `timeout` seconds."""
        self._await_end(timeout)
        if isinstance(self._outcome, Report):
            return self._outcome
        if self._unheard:
            self._unheard.detach()
        raise self._outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.result()
        elif not issubclass(kind, KeyboardInterrupt):
            self._ended.wait()

    def _await_end(self, timeout: float | None = None) -> None:
        self._wait(self._ended.wait, timeout, "is still running")

    def _wait(self, attempt: Callable[[float], bool], timeout: float | None, state: str) -> None:
        if _core.is_library_thread() and not attempt(0):
            raise UsageError("a hook cannot wait for the update that runs it")
        with self._monitor.showing(self._title):
            wait_for(attempt, timeout, f"the update {state} after")

    def _end(self, on_end: Callable[[], None]) -> None:
        try:
            with self._monitor.recording_failure():
                self._outcome = self._native.result()
            self._monitor.record(self._outcome)
        except Exception as error:
            self._outcome = error.with_traceback(None)  # a traceback would keep `self` alive
            message = "an update failed, and nobody asked for its result(): %s"
            self._unheard = weakref.finalize(self, _log.warning, message, str(error))
        finally:
            on_end()
            self._ended.set()
