"""Updates under `attach` that go on without an engine."""

import dataclasses
import functools
import threading

import pytest
from driving import OPTIONS, SPARING, Source, attach, await_reason, eventually, fail, is_held
from ranks import free_port, in_threads
from stand_in import StandIn, served, weights

import weightcast as wc


def is_retired(engine):
    return engine.is_paused and not any(it._updates for it in engine.receivers)


@pytest.mark.parametrize(
    "route", ["/is_paused", "/start_weight_update", "/reset_prefix_cache", "/wake_up"]
)
def test_min_engines_goes_on_without_a_server_that_fails_a_request(route, tmp_path):
    sound, faulty = StandIn(), StandIn(2)
    options = dataclasses.replace(OPTIONS, min_engines=1, trace=tmp_path / "trace.json")
    with attach(faulty, sound, options=options) as engines:
        assert engines.update(1).engines == 2
        faulty.hooks[route] = fail("dead")
        first = engines.update(2)
        assert (sound.holds(weights(2)), sound.is_paused) == (True, False)
        eventually(lambda: is_retired(faulty))
        assert faulty.version == "incomplete"

        faulty.hooks = {"/is_paused": fail("still dead")}
        second = engines.update(3)
        engines.check()
    assert (sound.holds(weights(3)), sound.is_paused, faulty.is_paused) == (True, False, True)
    (dropped,) = first.dropped
    assert (dropped.engine, dropped.ranks, "dead" in dropped.reason) == (0, [1, 2], True)
    assert (first.engines, second.engines, second.dropped) == (1, 1, [])


def test_min_engines_never_resumes_a_server_that_froze_in_an_update():
    sound, frozen, latch, port = StandIn(2), StandIn(), threading.Event(), free_port()
    options = wc.Options(timeout=3, min_engines=1)

    def train(rank):
        trainer = Source([("embed", "gate"), ("up", "norm")][rank]).trainer
        targets = [wc.VLLM(sound), wc.VLLM(frozen)]
        with wc.attach(trainer, targets, options=options, rank=rank, size=2, port=port) as engines:
            report = engines.update(1)
            latch.set()
            eventually(lambda: is_retired(frozen))
            frozen.is_down = True
            return report, engines.update(2)

    frozen.hooks["process"] = latch.wait
    first, second = in_threads(*(functools.partial(train, rank) for rank in (0, 1)))
    assert first == second
    assert [[it.engine for it in report.dropped] for report in first] == [[1], []]
    assert "rank 4" in first[0].dropped[0].reason
    assert (sound.holds(weights(2)), sound.is_paused) == (True, False)
    assert ("/wake_up" in frozen.log, frozen.version) == (False, "incomplete")


def test_min_engines_drops_a_server_that_refuses_connections_without_waiting():
    sound, gone = StandIn(), StandIn()
    with served(gone) as url:
        engines = attach(sound, url, options=dataclasses.replace(OPTIONS, min_engines=1))
    with engines:
        (dropped,) = engines.update(1).dropped
    gone.receivers[0].close()
    assert f"{url} failed to get ready: /is_paused got no reply" in dropped.reason
    assert (sound.holds(weights(1)), sound.is_paused) == (True, False)


def test_a_dropped_server_that_refuses_orders_is_paused_if_it_has_the_old_version(url):
    engine = StandIn()
    with attach(StandIn(), url(engine), options=SPARING) as engines:
        engines.update(1)
        engine.hooks["/init_weight_transfer_engine"] = fail("broken")
        assert [it.engine for it in engines.update(2).dropped] == [1]
        eventually(lambda: is_held(engine))


def test_a_server_that_is_dropped_from_the_first_update_does_not_serve_an_earlier_trainers(url):
    engine = StandIn()
    engine.version = "5"
    with attach(StandIn(), url(engine), options=SPARING) as engines:
        engine.hooks["/is_paused"] = fail("broken")
        engine.receivers[0].close()
        await_reason(engines, 1, "broken")
        assert [it.engine for it in engines.update(6).dropped] == [1]
        eventually(lambda: is_held(engine))


def test_a_server_that_falls_silent_before_any_write_stays_paused_until_it_is_resumed():
    sound, silent = StandIn(), StandIn()

    def fall_silent():
        silent.hooks["/init_weight_transfer_engine"] = fail("gone")
        raise RuntimeError("gone")

    with attach(sound, silent, options=dataclasses.replace(OPTIONS, min_engines=2)) as engines:
        engines.update(1)
        silent.hooks["/update_weights"] = fall_silent
        with pytest.raises(wc.EngineError, match="gone"):
            engines.update(2)
        silent.hooks.clear()
        assert (sound.is_paused, silent.is_paused) == (False, True)
        engines.resume()
    assert (silent.holds(weights(1)), silent.is_paused, silent.version) == (True, False, "1")


def test_a_server_that_is_silent_after_a_failure_keeps_no_other_paused():
    sound, silent, resumed = StandIn(), StandIn(), threading.Event()

    def fall_silent():
        silent.hooks["/init_weight_transfer_engine"] = resumed.wait
        raise RuntimeError("busy")

    with attach(sound, silent) as engines:
        engines.update(1)
        silent.hooks["/pause"], sound.hooks["/wake_up"] = fall_silent, resumed.set
        with pytest.raises(wc.EngineError, match="busy"):
            in_threads(lambda: engines.update(2), timeout=60)
    assert (sound.is_paused, sound.version) == (False, "1")


def test_min_engines_is_a_floor_and_spares_another_trainers_engine():
    one, other = StandIn(), StandIn()
    with attach(one, other, options=dataclasses.replace(OPTIONS, min_engines=1)) as engines:
        one.hooks["/pause"] = other.hooks["/pause"] = fail("busy")
        with pytest.raises(wc.EngineError, match="would leave 0 engines"):
            engines.update(1)
        one.hooks, other.hooks = {}, {}
        assert engines.update(1).engines == 2
        with attach(other), pytest.raises(wc.EngineError, match="another trainer"):
            engines.update(2)
    assert not other.is_paused
