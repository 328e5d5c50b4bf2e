"""A pseudo-terminal in place of standard error."""

import contextlib
import os
import pty
import re
import termios
import threading
from unittest import mock

from weightcast import _progress

DEADLINE = 60


class Screen:
    def __init__(self):
        self.written = b""
        self._changed = threading.Condition()

    def await_text(self, pattern):
        """Waits until the line that has the cursor matches."""
        with self._changed:
            is_shown = self._changed.wait_for(
                lambda: re.search(pattern, self._rows()[-1]), DEADLINE
            )
        assert is_shown, self.written

    def lines(self):
        """What a user sees now, without blank lines."""
        return list(filter(None, self._rows()))

    def _rows(self):
        rows = []
        for row in self.written.decode(errors="replace").split("\n"):
            shown = ""
            for part in row.split("\r"):
                shown = part + shown[len(part) :]
            rows.append(shown.rstrip())
        return rows

    def _read(self, descriptor):
        with contextlib.suppress(OSError):  # the other end has closed
            while data := os.read(descriptor, 4096):
                with self._changed:
                    self.written += data
                    self._changed.notify_all()


@contextlib.contextmanager
def terminal(delay=0.0, size=(24, 120)):
    """Gives the Screen, which is complete once the block has ended."""
    outer, inner = pty.openpty()
    termios.tcsetwinsize(inner, size)
    screen = Screen()
    reader = threading.Thread(target=screen._read, args=[outer], daemon=True)
    reader.start()
    try:
        with (
            os.fdopen(inner, "w", encoding="utf-8") as stream,
            contextlib.redirect_stderr(stream),
            mock.patch.multiple(_progress, _DELAY_SECONDS=delay, _REDRAW_SECONDS=0.05),
        ):
            yield screen
    finally:
        reader.join(DEADLINE)
        os.close(outer)
