"""The thread that takes updates while an engine generates."""

import functools
import logging
import threading
from collections.abc import Callable
from typing import Self, TypeVar

from weightcast import _core
from weightcast._errors import ClosedError, Error, UsageError, reason_for
from weightcast._gate import wait_for
from weightcast._report import Report

_log = logging.getLogger("weightcast")
_News = TypeVar("_News")


def _log_failure(error: Error) -> None:
    _log.warning("an update failed: %s", error, exc_info=error.__cause__)


class Service:
    """The background thread on which an engine receives updates.

    `Broadcaster.serve` returns it. Leaving a `with` block stops it.
    """

    def __init__(
        self,
        native: _core.Broadcaster,
        stop: _core.Stop,
        on_update: Callable[[Report], object] | None,
        on_error: Callable[[Error], object] | None,
        on_crash: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self._stop = stop
        self._ended = threading.Event()  # Ctrl-C in Thread.join() marks the thread as ended
        self._crash: BaseException | None = None

        def run() -> None:
            try:
                native.serve(
                    stop,
                    functools.partial(self._notify, on_update),
                    functools.partial(self._notify, on_error or _log_failure),
                )
            except BaseException as error:
                _log.exception("serve() has ended")
                self._crash = error
                on_crash()
                reason = f"this rank takes no more updates: {reason_for(error)}"
                self._notify(on_error, ClosedError(reason))
            finally:
                on_end()
                self._ended.set()

        # A daemon, since Python would join any other thread before it closed the Broadcaster.
        self._thread = threading.Thread(target=run, name="weightcast-serve", daemon=True)

    def join(self, timeout: float | None = None) -> None:
        """Waits until the trainer has left or the service is stopped, or raises TimeoutError."""
        if threading.current_thread() is self._thread:
            raise UsageError("a hook or an observer cannot wait for its own service; call stop()")
        wait_for(self._ended.wait, timeout, "the service is still running after")
        if self._crash is not None:
            raise self._crash

    def stop(self) -> None:
        """Ends the service once any update in progress is over, and waits for that."""
        self._stop.request()
        if threading.current_thread() is not self._thread:
            self.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._stop.request()
        else:
            self.stop()

    def _notify(self, observer: Callable[[_News], object] | None, news: _News) -> None:
        try:
            if observer is not None:
                observer(news)
        except Exception:
            _log.exception("an observer of serve() raised")
        except BaseException:
            self._stop.request()  # the native call then raises it again
            raise
