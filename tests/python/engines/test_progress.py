"""The progress line of long calls, on a pseudo-terminal and against stand-in engines."""

import contextlib
import io
import logging
import os
import pty
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import ranks
from driving import OPTIONS, Source, attach, fail, on_two_ranks
from stand_in import StandIn
from terminal import terminal

import weightcast as wc
from weightcast import _monitor, _progress


def hold(engine, route, screen, pattern):
    """The engine answers `route` only once the terminal shows `pattern`."""
    engine.hooks[route] = lambda: engine.hooks.pop(route) and screen.await_text(pattern)


def hold_join(server, screen, pattern):
    join = server.join
    server.join = lambda info: screen.await_text(pattern) or join(info)
    return server


def test_it_names_the_server_and_the_step_and_leaves_nothing_behind(url):
    slow = StandIn()
    server = wc.VLLM(url(slow))
    waits = f"waiting for {server.name} to"
    with terminal() as screen:
        hold(slow, "/is_paused", screen, rf"^\[\d\d:\d\d\] weightcast attach: {waits} get ready$")
        servers = [wc.VLLM(StandIn()), hold_join(server, screen, "attach: .*to join$")]
        with wc.attach(Source().trainer, servers, options=OPTIONS) as engines:
            hold(slow, "/pause", screen, f"update 7: {waits} pause$")
            hold(slow, "/reset_prefix_cache", screen, f"update 7: {waits} flush its caches$")
            engines.update(7)
            engines.add(hold_join(wc.VLLM(StandIn()), screen, "add: .* StandIn to join$"))
    assert (slow.hooks, screen.lines()) == ({}, [])


def test_an_update_in_the_background_shows_only_while_it_is_waited_for():
    engine, has_paused = StandIn(), threading.Event()
    with attach(engine) as engines, terminal(delay=0.2) as screen:
        engine.hooks["/pause"] = lambda: has_paused.set() or screen.await_text("3: .* to pause")
        pending = engines.update_async(3)
        assert has_paused.wait(60)
        time.sleep(0.3)
        assert screen.lines() == []
        assert pending.result().version == 3
    assert screen.lines() == []


def test_only_rank_0_draws(monkeypatch):
    drawn, start = [], _progress.ProgressLine.start

    def note_start(*arguments):
        drawn.append(threading.current_thread())
        start(*arguments)

    monkeypatch.setattr(_progress.ProgressLine, "start", note_start)
    with terminal():
        threads = on_two_ranks(
            [StandIn()], lambda it, _: it.update(1) and threading.current_thread()
        )
    assert drawn == [threads[0]] * 2  # for the attach and for the update


def test_a_request_that_has_timed_out_is_not_shown_as_awaited():
    monitor, entered, freed = _monitor.Monitor(), threading.Event(), threading.Event()
    frozen, sound = wc.VLLM(StandIn()), wc.VLLM(StandIn())
    frozen.name, frozen.pause = "frozen", lambda: entered.set() or freed.wait(60)
    sound.name, sound.finish = "sound", monitor._awaited
    request = threading.Thread(target=monitor.watch(frozen).pause)
    request.start()
    try:
        assert entered.wait(60)
        assert monitor._awaited() == "frozen to pause"
        assert monitor.watch(sound).finish() == "sound to flush its caches"
        monitor.record(wc.EngineError("the update has ended"))
        assert "frozen" not in monitor._awaited()
    finally:
        freed.set()
        request.join(60)


def test_an_update_goes_on_if_the_line_gets_no_thread(monkeypatch):
    start = threading.Thread.start

    def start_others(thread):
        if thread.name == "weightcast progress":
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_others)
    with terminal(), attach(StandIn()) as engines:
        assert engines.update(1).version == 1


def test_a_terminal_that_stalls_holds_up_neither_an_update_nor_the_log(monkeypatch):
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    monkeypatch.setattr(_progress, "_REDRAW_SECONDS", 0.01)
    engine, log, kept = StandIn(), logging.getLogger("an.application"), io.StringIO()
    monkeypatch.setattr(log, "handlers", [logging.StreamHandler(kept)])
    outer, inner = pty.openpty()

    def stall():
        shown = b""
        while b"to pause" not in shown:
            shown += os.read(outer, 4096)
        filler = os.open(os.ttyname(inner), os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
        for _ in range(3):  # the kernel makes more room at first
            with contextlib.suppress(BlockingIOError):
                while True:
                    os.write(filler, b"x" * 64)
            time.sleep(0.05)
        os.close(filler)
        log.warning("during the update")

    def update():
        engines.update(1)
        log.warning("after the update")

    with attach(engine) as engines, os.fdopen(inner, "wb", buffering=0) as raw:
        engine.hooks["/pause"] = stall
        with contextlib.redirect_stderr(io.TextIOWrapper(raw, write_through=True)):
            updating = threading.Thread(target=update, daemon=True)
            updating.start()
            updating.join(30)
            logged = kept.getvalue().splitlines()
            os.close(outer)  # which ends every write that waits
            updating.join(30)
    assert logged == ["during the update", "after the update"]


PROGRAM = """
import multiprocessing, threading
from terminal import terminal
from weightcast._progress import progress

with terminal() as screen, progress("attach", is_shown=True):
    screen.await_text("waiting for")
multiprocessing.set_start_method("spawn")
assert threading.active_count() == 1, threading.enumerate()
"""


def test_the_line_leaves_no_thread_and_no_start_method_behind():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        cwd=Path(__file__).parents[1],
        env=ranks.environment(),
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr


def test_a_short_call_shows_nothing():
    with terminal(delay=300) as screen, attach(StandIn()) as engines:
        engines.update(1)
    assert screen.written == b""


def test_a_file_gets_nothing(capfd, monkeypatch):
    monkeypatch.setattr(_progress, "_DELAY_SECONDS", 0)
    engine = StandIn()
    engine.hooks["/pause"] = lambda: time.sleep(0.2)
    with attach(engine) as engines:
        engines.update(1)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("has_handler", [False, True])
def test_log_lines_stay_whole_and_a_failure_erases_the_line(monkeypatch, has_handler):
    engine, log = StandIn(), logging.getLogger("an.application")
    monkeypatch.setattr(log, "propagate", False)

    def log_twice_and_fail():
        for text in ("one", "two"):
            screen.await_text("to pause")
            log.warning(text)
        screen.await_text("to pause")
        fail("busy")()

    with attach(engine) as engines, terminal() as screen:
        monkeypatch.setattr(log, "handlers", [logging.StreamHandler()] * has_handler)
        engine.hooks["/pause"] = log_twice_and_fail
        with pytest.raises(wc.EngineError, match="busy"):
            engines.update(1)
    assert screen.lines()[:2] == ["one", "two"]
    assert not any("waiting for" in it for it in screen.lines())
    assert not any(it.filters for it in [*log.handlers, logging.lastResort])


def test_a_name_stays_one_line_of_text_on_a_terminal_of_no_size():
    engine = StandIn()
    server = wc.VLLM(engine)
    server.name = "{bar}\n\x1b[2J" + "é" * 100
    with (
        wc.attach(Source().trainer, [server], options=OPTIONS) as engines,
        terminal(size=(0, 0)) as screen,
    ):
        hold(engine, "/pause", screen, r"^(?=.{79}$).*waiting for \{bar\}\\n\\x1b\[2Jé+$")
        engines.update(1)
    assert (engine.hooks, screen.lines()) == ({}, [])
