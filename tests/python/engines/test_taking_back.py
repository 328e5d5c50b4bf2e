"""Servers that restart or are absent, against stand-in engines."""

import dataclasses
import threading

import pytest
from driving import (
    OPTIONS,
    SPARING,
    OtherModel,
    Source,
    attach,
    await_reason,
    eventually,
    fail,
    fitness,
    is_held,
    on_two_ranks,
    serves,
)
from stand_in import StandIn

import weightcast as wc

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_a_restarted_server_is_paused_and_taken_back_by_itself(options, url):
    sound, restarted = StandIn(), StandIn(2)
    with attach(url(sound), url(restarted), options=options) as engines:
        engines.update(1)
        for version, misses_an_update in [(2, False), (3, True)]:
            restarted.kill()
            if misses_an_update:
                assert [it.engine for it in engines.update(version).dropped] == [1]
            await_reason(engines, 1, "it is down")
            sound.log.clear()
            restarted.start()
            eventually(lambda: is_held(restarted))
            assert (sound.log, restarted.mode) == ([], "abort")
            await_reason(engines, 1, "waits for a version")
            report = engines.catch_up() if misses_an_update else engines.update(version)
            assert (report.joined, fitness(engines)) == ([1], [True, True])
            assert serves(restarted, version)


@pytest.mark.parametrize("is_callable", [False, True])
def test_without_min_engines_an_update_needs_every_server_and_waits_for_it(url, is_callable):
    engine = StandIn()
    with attach(engine if is_callable else url(engine)) as engines:
        engines.update(1)
        engine.kill()
        with pytest.raises(wc.EngineError, match="it is down"):
            engines.update(2)
        await_reason(engines, 0, "it is down")
        engine.start()
        engines.update(3)
    assert serves(engine, 3)


def test_a_callable_is_asked_only_during_a_call(url):
    in_process, remote = StandIn(), StandIn()
    with attach(in_process, url(remote), StandIn(), options=SPARING) as engines:
        engines.update(1)
        in_process.log.clear()
        for engine in (in_process, remote):
            engine.kill()
            engine.start()
        eventually(lambda: is_held(remote))
        assert [it for it in in_process.log if it != "process"] == []
        assert 0 in engines.update(2).joined


def test_attach_starts_without_servers_that_are_down_or_frozen(url, caplog):
    down, sound, frozen, latch = StandIn(), StandIn(), StandIn(), threading.Event()
    down.kill()
    frozen.hooks["/is_paused"] = lambda: latch.wait(60)
    targets = [url(down), sound, url(frozen)]

    def work(engines, rank):
        reports = [engines.update(1)]
        if rank == 0:
            down.start()
            latch.set()
            for place in (0, 2):
                await_reason(engines, place, "waits for a version")
        barrier.wait(60)
        return [(it.engines, it.joined) for it in [*reports, engines.update(2)]]

    barrier, options = threading.Barrier(2), wc.Options(min_engines=1, timeout=2)
    assert on_two_ranks(targets, work, options) == [[(1, []), (3, [0, 2])]] * 2
    assert all(serves(it, 2) for it in (down, sound, frozen))
    assert all(f"{targets[place]} is absent: it " in caplog.text for place in (0, 2))


def test_attach_names_each_server_that_is_down_if_too_few_are_left(url):
    engines = StandIn(), StandIn()
    for engine in engines:
        engine.kill()
    one, other = map(url, engines)
    with pytest.raises(wc.EngineError, match=f"(?s){one}.*{other}.*leaves 1, and min_engines is 2"):
        attach(one, other, StandIn(), options=dataclasses.replace(OPTIONS, min_engines=2))


def test_a_server_that_returns_with_another_model_stays_unfit_and_is_logged_once(url, caplog):
    engine = StandIn()
    with attach(StandIn(), url(engine), options=SPARING) as engines:
        engines.update(1)
        engine.kill()
        engine.start(OtherModel)
        eventually(lambda: engine.log.count("/pause") > 3)
        assert "extra" in engines.status()[1].reason
        assert engines.update(2).engines == 1
        assert is_held(engine)
        assert sum("is absent" in it and "extra" in it for it in caplog.messages) == 1
        engine.start()
        await_reason(engines, 1, "waits for a version")


def test_a_dropped_server_joins_again_only_once_its_last_request_has_ended(url):
    slow, latch, is_retired = StandIn(), threading.Event(), threading.Event()
    with attach(StandIn(), url(slow), options=SPARING) as engines:
        engines.update(1)
        slow.hooks["/pause"] = lambda: (is_retired.set(), latch.wait(60))
        slow.hooks["/is_paused"] = fail("hiccup")
        assert [it.engine for it in engines.update(2).dropped] == [1]
        assert is_retired.wait(60)
        slow.hooks = {}
        assert engines.update(3).engines == 1
        assert slow.log[-1] == "/pause"
        latch.set()
        await_reason(engines, 1, "waits for a version")
        assert engines.update(4).joined == [1]
    assert serves(slow, 4)


def test_a_server_that_restarts_after_the_commit_is_neither_labelled_nor_resumed(url):
    slow, restarted = StandIn(), StandIn()

    def restart():
        eventually(lambda: "/reset_encoder_cache" in restarted.log)
        restarted.kill()
        restarted.start()
        eventually(lambda: is_held(restarted))

    slow.hooks["/reset_encoder_cache"] = restart
    with attach(slow, url(restarted), options=SPARING) as engines:
        assert [it.engine for it in engines.update(1).dropped] == [1]
        assert is_held(restarted)


def restart_unnoticed(engine):
    """As if its host had vanished: the old workers' connections stay open."""
    engine.former = engine.receivers
    engine.start()


@pytest.mark.parametrize(
    "route",
    [
        "/pause",
        "/start_weight_update",
        "/finish_weight_update",
        "/reset_encoder_cache",
        "/update_weight_version",
    ],
)
def test_a_server_that_restarts_after_any_step_is_not_labelled_resumed_or_counted(options, route):
    engine = StandIn()

    def call(name, arguments):
        reply = engine(name, arguments)
        if name == route and arguments.get("new_version") != "incomplete":
            restart_unnoticed(engine)
            engine.log.clear()
        return reply

    with attach(call, options=dataclasses.replace(options, min_engines=None)) as engines:
        with pytest.raises(wc.EngineError):
            engines.update(1)
        assert (wc.VLLM(engine).version(), fitness(engines)) == (None, [False])
        assert "/wake_up" not in engine.log


def test_resume_gives_no_label_back_to_a_server_that_has_just_restarted():
    engine = StandIn()
    with wc.attach(Source().trainer, [server := wc.VLLM(engine)], options=OPTIONS) as engines:
        engines.update(1, resume=False)
        engine.hooks = {"/start_weight_update": fail("no room")}
        engine.hooks["/pause"] = lambda: setattr(engine, "is_asleep", True)  # so no label returns
        with pytest.raises(wc.EngineError, match="no room"):
            engines.update(2)
        server.check_whole = lambda: restart_unnoticed(engine)
        with pytest.raises(wc.EngineError, match="restarted"):
            engines.resume()
    assert engine.version is None


def test_a_server_whose_old_connections_stay_open_is_taken_back_after_one_failure(url):
    engine = StandIn()
    with attach(url(engine)) as engines:
        engines.update(1)
        restart_unnoticed(engine)
        with pytest.raises(wc.EngineError, match="restarted"):
            engines.update(2)
        eventually(lambda: is_held(engine))
        engines.update(2)
    assert serves(engine, 2)


def test_an_update_waits_for_no_more_servers_than_it_needs(url):
    frozen, restarted, latch = StandIn(), StandIn(), threading.Event()
    options = dataclasses.replace(OPTIONS, min_engines=2)
    with attach(StandIn(), url(frozen), restarted, options=options) as engines:
        engines.update(1)
        frozen.hooks["/is_paused"] = latch.wait
        for engine in (frozen, restarted):
            engine.kill()
            engine.start()
        eventually(lambda: engines._broadcaster.fleet().current == [0])
        assert engines.update(2).joined == [2]
        latch.set()
