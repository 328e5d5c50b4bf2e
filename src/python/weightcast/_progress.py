"""A line on the terminal that says what a long call is waiting for."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from weightcast._text import abridged, printable

_DELAY_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
_ERASE_SECONDS = 1.0
_BYTES_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}B/{total_fmt}B"

Awaited = Callable[[], str | None]
"""Completes "waiting for", or gives None if it knows of nothing. Another thread calls it."""

_this_thread = threading.local()


@contextlib.contextmanager
def progress(title: str, *, is_shown: bool) -> Iterator[ProgressLine]:
    """Shows a line while the block runs, after a delay, and only if standard error is a terminal.

    A block inside another on the same thread shares the outer one's line and title.
    """
    if outer := getattr(_this_thread, "line", None):
        yield outer
        return
    line = ProgressLine(title)
    try:
        _this_thread.line = line
        if is_shown and _is_terminal(sys.stderr):
            line.start(sys.stderr)
        yield line
    finally:
        _this_thread.line = None
        line.stop()


@contextlib.contextmanager
def waiting_for(awaited: Awaited | str) -> Iterator[None]:
    """Tells this thread's line, if it has one, what the block waits for. The innermost is shown."""
    line: ProgressLine | None = getattr(_this_thread, "line", None)
    stack = line.awaited if line else []
    stack.append(awaited if callable(awaited) else lambda: awaited)
    try:
        yield
    finally:
        stack.pop()


def servers_to(action: str, names: Iterable[str]) -> str | None:
    """Gives text such as "vLLM at http://a:8000 and 2 more to pause", or None without names."""
    listed = list(names)
    return f"{abridged(listed, shown=1)} to {action}" if listed else None


class ProgressLine:
    """A thread of its own draws it, since the waiting thread may be inside the C++ library."""

    def __init__(self, title: str) -> None:
        self.awaited: list[Awaited] = []
        self._title, self._began, self._process = title, time.monotonic(), os.getpid()
        self._bytes: tuple[str, int, int] | None = None
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._drawing = threading.RLock()  # guards the next two
        self._bar: Any = None
        self._hidden_until = 0.0

    def count_bytes(self, stage: str, done: int, total: int) -> None:
        """Shows a bar in place of what is waited for, until `done` reaches `total`."""
        self._bytes = (stage, done, total) if done < total else None

    def start(self, terminal: TextIO) -> None:
        thread = threading.Thread(
            target=self._run, args=[terminal], name="weightcast progress", daemon=True
        )
        with contextlib.suppress(RuntimeError):  # without a thread, the call goes on unseen
            thread.start()
            self._thread = thread

    def stop(self) -> None:
        """Waits only briefly for the line to be erased, since the terminal may have stalled."""
        self._stopped.set()
        if self._thread:
            self._thread.join(_ERASE_SECONDS)

    def _run(self, terminal: TextIO) -> None:
        if self._stopped.wait(_DELAY_SECONDS):
            return
        # A terminal that has hung up or been closed must not disturb the call.
        with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as stack:
            while not self._stopped.is_set():
                for handler in _log_handlers():
                    if self._make_room not in handler.filters:
                        handler.addFilter(self._make_room)
                        stack.callback(handler.removeFilter, self._make_room)
                if _takes_output(terminal):
                    self._draw(terminal)
                self._stopped.wait(_REDRAW_SECONDS)
            with self._drawing:
                self._make_room()
                bar, self._bar = self._bar, None
            if bar is not None:
                bar.close()  # without the lock, since it waits for a terminal that has stalled

    def _draw(self, terminal: TextIO) -> None:
        tqdm = _bar_class()
        counted = self._bytes
        stage, done, total = counted or (self._describe_wait(), 0, None)
        elapsed = tqdm.format_interval(time.monotonic() - self._began)
        text = f"[{elapsed}] weightcast {self._title}: {stage}"
        size = os.get_terminal_size(terminal.fileno())  # zero if nobody has set it
        with self._drawing:
            if time.monotonic() < self._hidden_until:
                return
            if self._bar is None:
                self._bar = tqdm(
                    file=terminal,
                    leave=False,
                    bar_format="{desc}",
                    nrows=size.lines or 24,
                    unit_scale=True,
                    unit_divisor=1024,
                )
            bar = self._bar
            bar.desc = printable(text)
            bar.bar_format = _BYTES_FORMAT if counted else "{desc}"
            bar.n, bar.total, bar.ncols = done, total, (size.columns or 80) - 1
            bar.refresh()

    def _describe_wait(self) -> str:
        known = filter(None, (it() for it in self.awaited[::-1]))
        return f"waiting for {next(known, 'the other ranks')}"

    def _make_room(self, _: logging.LogRecord | None = None) -> bool:
        """A log filter that erases the line, and keeps it away while the handler writes."""
        # A forked child may have inherited the lock held. The drawing thread may also hold it while
        # it waits for tqdm's lock, which this thread has if it logs inside `tqdm.write`.
        if os.getpid() == self._process and self._drawing.acquire(timeout=_REDRAW_SECONDS):
            with contextlib.ExitStack() as stack, contextlib.suppress(OSError, ValueError):
                stack.callback(self._drawing.release)
                self._hidden_until = time.monotonic() + _REDRAW_SECONDS
                if self._bar is not None and not self._bar.disable and _takes_output(self._bar.fp):
                    self._bar.clear()
        return True


@functools.cache
def _bar_class() -> Any:
    """tqdm without its effects on the whole process.

    Its default lock fixes multiprocessing's start method, so that `set_start_method` would raise on
    this rank alone. Its monitor is a thread that never ends.
    """
    from tqdm.std import TqdmDefaultWriteLock, tqdm

    bar_class: Any = type("Bar", (tqdm,), {"monitor_interval": 0})
    bar_class.set_lock(TqdmDefaultWriteLock.th_lock)
    return bar_class


def _takes_output(terminal: TextIO) -> bool:
    """False while a write would block, as after Ctrl-S or when an SSH connection stalls."""
    poll = select.poll()
    poll.register(terminal.fileno(), select.POLLOUT)
    return bool(poll.poll(0))


def _is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and os.isatty(stream.fileno())
    except (AttributeError, OSError, ValueError):  # it has been replaced or closed
        return False


def _log_handlers() -> list[logging.Handler]:
    """Those of all loggers, the application's too, that may write to the terminal."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    handlers = [it for logger in loggers for it in getattr(logger, "handlers", ())]
    return [
        it
        for it in [*handlers, logging.lastResort]
        if it and not isinstance(it, logging.FileHandler | logging.NullHandler)
    ]
