"""The progress line of long calls, on a pseudo-terminal and against stand-in engines."""

import logging
import threading
import time

import pytest
from driving import OPTIONS, Source, attach, fail, on_two_ranks
from stand_in import StandIn
from terminal import terminal

import weightcast as wc
from weightcast import _progress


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
