"""What a user at a terminal sees of a push, and how Ctrl-C ends one."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TextIO

from weightcast._progress import ProgressLine, progress
from weightcast._push._ranks import Ranks
from weightcast._push._trainer import Stage

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def tell(kind: str, message: object) -> None:
    """Names come from users' files, so control characters are spelled out."""
    shown = re.sub(r"[\0-\t\v-\x1f\x7f]", lambda it: f"\\x{ord(it[0]):02x}", str(message))
    _write(sys.stderr, f"weightcast: {kind}: " + shown.replace("\n", "\n  "))


def show_result(text: str) -> None:
    if error := _write(sys.stdout, text):
        tell("note", f"the push has succeeded, but its result could not be printed: {error}")


def _write(stream: TextIO | None, text: str) -> OSError | None:
    """A closed pipe, or a terminal that has hung up, must not change the outcome of a push."""
    if stream is None:
        return None
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        with Path(os.devnull).open("wb") as null:  # Python flushes again at its exit.
            os.dup2(null.fileno(), stream.fileno())
        return error
    return None


class Notes(logging.Handler):
    """Shows the library's warnings as the command's notes."""

    def emit(self, record: logging.LogRecord) -> None:
        tell("note", record.getMessage())


class ByteCounts:
    """Adds up the bytes that all ranks have read, and shows them on rank 0's progress line."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._line: ProgressLine | None = None
        self._label: str | None = None
        self.total = 0
        """The checkpoint's size, of which servers may take less."""

    @contextlib.contextmanager
    def showing(self, label: str | None = None) -> Iterator[None]:
        """With a `label`, what the block reads is counted under that and not under its stage."""
        with progress("push", is_shown=self._ranks.rank == 0) as line:
            self._line, self._label = line, label
            yield

    def advance(self, stage: Stage, size: int) -> None:
        name = self._label or stage
        done = self._ranks.store.add(name, size)
        if self._line and self._ranks.rank == 0:
            total = self.bytes_checked() if name == "sending" else self.total
            self._line.count_bytes(name, done, total)

    def bytes_checked(self) -> int:
        """Once sending has begun, these are the bytes that the servers take."""
        return self._ranks.store.add("checking", 0)


class Interrupts:
    """Turns the signals that ask for an end into KeyboardInterrupt, at a time that does no harm."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.must_defer: Callable[[], bool] = lambda: False
        """While it holds, only `raise_if_received` or a second Ctrl-C raises."""

    @contextlib.contextmanager
    def handled(self) -> Iterator[None]:
        heeded = [it for it in _SIGNALS if signal.getsignal(it) != signal.SIG_IGN]  # as by nohup
        former = {it: signal.signal(it, self._handle) for it in heeded}
        try:
            yield
        finally:
            for number, handler in former.items():
                signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received:
            raise KeyboardInterrupt

    def _handle(self, number: int, _: object) -> None:
        # torchrun passes on a Ctrl-C that its workers may have had already.
        is_second = number == self.received == signal.SIGINT and "RANK" not in os.environ
        is_first, self.received = self.received is None, number
        if is_second or (is_first and not self.must_defer()):
            raise KeyboardInterrupt
        if is_first:
            note = "ending as soon as that leaves the servers serving; Ctrl-C again ends it now"
            with contextlib.suppress(OSError):  # `print` cannot be entered twice.
                os.write(2, f"\nweightcast: note: {note}\n".encode())
