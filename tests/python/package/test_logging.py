"""The C++ library's log goes through `logging`."""

import ctypes
import logging
import math
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ranks
import sample

from weightcast import _core

DEADLINE = 30
QUEUE_LINES = 4096

# A PyDLL keeps the GIL during a call, so a call that needed another thread to run would hang.
_warn = ctypes.PyDLL(_core.__file__)[
    "_ZN10weightcast3log4warnESt17basic_string_viewIcSt11char_traitsIcEE"
]
_warn.argtypes, _warn.restype = [ctypes.c_size_t, ctypes.c_char_p], None


def warn(text):
    """Calls `log::warn` in the C++ library."""
    _warn(len(text), text)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("level", [logging.DEBUG, logging.WARNING, logging.ERROR])
def test_pythons_level_decides_what_is_shown(caplog, capfd, level):
    caplog.set_level(level, "weightcast")
    caplog.handler.setLevel(logging.NOTSET)
    weights = sample.weights()
    weights["a"][0, 0] = -math.inf  # of which the first update warns
    with sample.served(sample.trainer(weights), sample.rollout()) as (source, _):
        source.update(1)
    shown = [(it.levelname, it.message) for it in caplog.records if it.name == "weightcast"]
    assert any(it[0] == "DEBUG" and "planned" in it[1] for it in shown) == (level == logging.DEBUG)
    has_warned = any(it[0] == "WARNING" and "infinities" in it[1] for it in shown)
    assert has_warned == (level <= logging.WARNING)
    assert not capfd.readouterr().err


def test_a_line_stays_text(caplog):
    warn("100%s é".encode() + b"\xff\x1b[2J\nnext")
    wait_until(lambda: caplog.messages)
    assert caplog.messages == ["100%s é\\xff\\x1b[2J\n  next"]


def test_a_stuck_handler_stops_no_update_and_dropped_lines_are_counted(caplog):
    entered, freed = threading.Event(), threading.Event()

    def stall(_):
        entered.set()
        return freed.wait(DEADLINE)

    log = logging.getLogger("weightcast")
    with sample.served(sample.trainer(), sample.rollout()) as (source, _):
        source.update(1)
        log.addFilter(stall)
        try:
            warn(b"first")
            assert entered.wait(DEADLINE)
            for number in range(QUEUE_LINES + 7):
                warn(b"%d" % number)
            assert source.update(2).version == 2
            assert not caplog.records
            freed_at = time.time()
        finally:
            log.removeFilter(stall)
            freed.set()
        wait_until(lambda: len(caplog.records) == QUEUE_LINES + 2)
    assert caplog.messages[:-1] == ["first", *map(str, range(QUEUE_LINES))]
    assert caplog.messages[-1].startswith("7 lines of weightcast's log were dropped")
    assert caplog.records[-2].created < freed_at


PROGRAM = """
import atexit, logging, os, sys, threading, warnings
atexit.register(lambda: warn(b"after the hook"))
from test_logging import warn

log, entered, freed = logging.getLogger("weightcast"), threading.Event(), threading.Event()
log.addFilter(lambda it: it.msg != "busy" or entered.set() or freed.wait())
warn(b"busy")
entered.wait()
warn(b"queued at the fork")
with warnings.catch_warnings(action="ignore"):
    child = os.fork()
if child == 0:
    warn(b"the child's last")
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
freed.set()
warn(b"the parent's last")
"""


def test_each_line_appears_once_by_default_across_a_fork_and_the_exit():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=Path(__file__).parent,
        env=ranks.environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert [it.rpartition("] [weightcast] ")[2] for it in done.stderr.splitlines()] == [
        "the child's last",
        "[warning] after the hook",
        "busy",
        "queued at the fork",
        "the parent's last",
        "[warning] after the hook",
    ]
