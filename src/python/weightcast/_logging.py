"""Passes the C++ library's log to the logger `weightcast`, which the Python code uses too."""

import logging

from weightcast import _core

_log = logging.getLogger("weightcast")


def _emit(is_warning: bool, message: bytes, created: float) -> None:
    """Runs on the library's logging thread, possibly some time after the line was logged."""
    level = logging.WARNING if is_warning else logging.DEBUG
    if not _log.isEnabledFor(level):
        return
    text = message.decode(errors="backslashreplace")
    record = _log.makeRecord(_log.name, level, "libweightcast", 0, text, (), None)
    record.relativeCreated -= (record.created - created) * 1000
    record.created, record.msecs = created, created % 1 * 1000 // 1
    _log.handle(record)


_core.forward_log(_emit)
