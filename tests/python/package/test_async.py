"""`update_async`, whose hooks run on a thread of the library's."""

import gc
import threading
import time
import weakref

import pytest
import ranks
import sample

import weightcast as wc


def alone(trainer, rollout, **options):
    [world] = ranks.worlds(engines=())
    return wc.Broadcaster(world, trainer, rollout, options=wc.Options(**options))


def test_the_trainer_works_on_once_its_source_is_free():
    sent, held, latch, threads = sample.weights(), sample.weights(1), threading.Event(), []
    trainer = sample.trainer(
        sent, source_ready=lambda _: threads.append(threading.current_thread())
    )
    rollout = sample.rollout(held, initial_version=0, pause=latch.wait)
    with sample.served(trainer, rollout, wc.Options(mode="staged")) as (source, engine):
        with source.update_async(1) as pending:
            try:
                assert threads == [threading.current_thread()]
                pending.wait_source_free(ranks.DEADLINE)
                assert (pending.source_free, pending.done) == (True, False)
                sent["a"].zero_()
                with pytest.raises(TimeoutError):
                    pending.result(timeout=0.01)
                with pytest.raises(wc.UsageError, match="already"):
                    source.update_async(2)
            finally:
                latch.set()
        assert (pending.done, pending.result().version, engine.gate.version) == (True, 1, 1)
        assert sample.equal(held, sample.weights())
        assert source.update_async(2, only=["a"]).result().version == 2
    assert sample.equal(held, sent)


def test_a_failure_is_raised_by_the_handle_or_else_logged(caplog):
    with alone(sample.trainer(), sample.rollout(pause=sample.raising(ValueError("busy")))) as both:
        with pytest.raises(wc.HookError, match="ValueError: busy"), both.update_async(1) as heard:
            pass
        assert heard.source_free
        unheard = both.update_async(2)
    del heard, unheard
    deadline = time.monotonic() + ranks.DEADLINE
    while not caplog.records and time.monotonic() < deadline:  # until the thread lets go
        gc.collect()
    (record,) = caplog.records
    assert "nobody asked for its result()" in record.message
    assert "busy" in record.message


def test_an_update_outlives_its_handle_and_its_broadcaster():
    held, latch, resumed = sample.weights(1), threading.Event(), threading.Event()

    def pause():
        latch.wait()
        gc.collect()

    both = alone(
        sample.trainer(), sample.rollout(held, pause=pause, resume=lambda _: resumed.set())
    )
    gone = threading.Event()
    weakref.finalize(both, gone.set)
    both.update_async(1)
    del both
    gc.collect()
    latch.set()
    assert resumed.wait(ranks.DEADLINE)
    assert sample.equal(held, sample.weights())
    assert gone.wait(ranks.DEADLINE)


def test_a_hook_may_close_the_broadcaster_but_not_wait_for_its_update():
    begun, refusals = threading.Event(), []

    def pause():
        begun.wait()
        with pytest.raises(wc.UsageError, match="cannot wait") as caught:
            pending.result()
        refusals.append(caught.value)
        both.close()

    both = alone(sample.trainer(), sample.rollout(pause=pause))
    pending = both.update_async(1)
    begun.set()
    assert (pending.result(ranks.DEADLINE).version, len(refusals)) == (1, 1)
    with pytest.raises(wc.ClosedError):
        both.update_async(2)


def test_a_hook_may_leave_once_its_update_has_ended():
    both = alone(sample.trainer(), sample.rollout(resume=lambda _: both.leave()))
    assert both.update_async(1).result(ranks.DEADLINE).version == 1
    with pytest.raises(wc.ClosedError):
        both.update(2)


def test_a_stream_is_refused_and_holds_nothing_up():
    with alone(wc.Trainer(stream=wc.Stream(sample.weights().items)), sample.rollout()) as both:
        with pytest.raises(wc.UsageError, match=r"[Ss]tream"):
            both.update_async(1)
        assert both.update(1).version == 1
