"""What a stand-in's workers do when something interrupts a staged update."""

import dataclasses
import functools
import threading
import time

import pytest
from driving import OPTIONS, attach, fail
from stand_in import StandIn, weights

import weightcast as wc

STAGED = dataclasses.replace(OPTIONS, mode="staged")


def once(engine, route, action):
    engine.hooks[route] = lambda: (engine.hooks.pop(route), action())


def await_no_service():
    deadline = time.monotonic() + 30
    while any(it.name == "weightcast-serve" for it in threading.enumerate()):
        assert time.monotonic() < deadline, "a service still runs"
        time.sleep(0.01)


def test_the_engines_code_runs_in_the_pause_on_the_thread_of_the_order():
    engine, threads = StandIn(size=2), []
    with attach(engine, options=STAGED) as engines:
        engine.hooks["process"] = lambda: threads.append(threading.current_thread().name)
        engine.log.clear()
        engines.update(1)
        engines.check()
    assert engine.holds(weights(1))
    assert engine.log.index("/update_weights") < engine.log.index("process")
    assert len(threads) == 2
    assert "weightcast-serve" not in threads
    await_no_service()


def test_collectives_of_post_processing_run_in_one_order_on_all_workers():
    engine, calls = StandIn(size=2), ([], [])
    engine.collective = lambda rank, is_head: calls[rank].append(is_head)
    with attach(engine, options=STAGED) as engines:
        for each in calls:
            each.clear()
        engines.update(1)
        engines.check()
    assert calls == ([True, False], [True, False])
    assert engine.holds(weights(1))


def test_a_sleep_or_a_load_fails_the_update_and_the_next_one_works():
    engine = StandIn(size=2)

    def interrupt():
        with engine.models[1].exclusively(), engine.models[1].exclusively():
            pass

    with attach(engine, options=STAGED) as engines:
        engines.update(1)
        once(engine, "/pause", interrupt)
        with pytest.raises(wc.EngineError, match="went to sleep, loaded other weights"):
            engines.update(2)
        assert engine.holds(weights(1))
        assert not engine.is_paused
        interrupt()  # between updates it costs nothing
        engines.update(1, only=["norm"])
        engines.release()
        engines.update(3)
    assert engine.holds(weights(3))


def test_a_change_that_nobody_reports_is_noticed_before_the_vote():
    engine = StandIn()
    with attach(engine, options=STAGED) as engines:
        engines.update(1)
        once(engine, "/pause", engine.models[0].module.embed.weight.data.zero_)
        with pytest.raises(wc.EngineError, match="changed while the update was staged"):
            engines.update(2, only=["norm"])
        assert engine.is_paused
        engines.update(3)
    assert engine.holds(weights(3))


def test_only_a_version_that_arrived_is_the_base_of_a_delta():
    engine = StandIn()
    with attach(engine, options=dataclasses.replace(STAGED, delta=True)) as engines:
        engines.update(1)
        assert engines.update(1).delta_buckets > 0
        with engine.models[0].exclusively():
            engine.models[0].contents.reload()
            engine.models[0].module.norm.weight.data.zero_()
        assert "weights_lost" in engines.update(1).dense_bytes
        assert engines.update(1).delta_buckets > 0
    assert engine.holds(weights(1))


@pytest.mark.parametrize("step", ["process", "finish"])
def test_a_failure_after_the_commit_needs_a_full_update(step):
    engine = StandIn()
    engine.models[0].finish = lambda: engine.before("finish")
    with attach(engine, options=STAGED) as engines:
        engines.update(1)
        once(engine, step, fail("no luck"))
        with pytest.raises(wc.HookError, match="no luck"):
            engines.update(2)
        assert engine.is_paused
        assert engine.models[0].contents.loss() == "an update failed part-way"
        with pytest.raises(wc.Error, match="full update"):
            engines.update(3, only=["norm"])
        engines.update(3)
    assert engine.holds(weights(3))


@pytest.mark.parametrize("event", ["shutdown", "sleep"])
def test_min_engines_goes_on_without_a_server_that_leaves_in_mid_update(event):
    kept, gone = StandIn(), StandIn()
    sleep = functools.partial(setattr, gone, "is_asleep", True)
    with attach(kept, gone, options=dataclasses.replace(STAGED, min_engines=1)) as engines:
        engines.update(1)
        once(gone, "/pause", sleep if event == "sleep" else gone.receivers[0].close)
        assert len(engines.update(2).dropped) == 1
        assert kept.holds(weights(2))
        assert gone.holds(weights(1))


def test_a_sleep_between_updates_or_a_detach_logs_no_failed_update(caplog, monkeypatch):
    stop = wc.Service.stop
    monkeypatch.setattr(wc.Service, "stop", lambda it: (time.sleep(0.25), stop(it)))
    engine = StandIn()
    with attach(engine, options=STAGED) as engines:
        engines.update(1)
        with engine.models[0].exclusively():
            pass
        engines.update(2)
    assert "did not take the update" not in caplog.text


def test_the_service_ends_when_the_trainer_goes_without_a_word():
    engine = StandIn()
    engines = attach(engine, options=STAGED)
    engines.update(1)
    engine.hooks["/init_weight_transfer_engine"] = fail("the order is lost")
    engines.close()
    del engines
    await_no_service()
    assert engine.models[0].contents.loss() is None
