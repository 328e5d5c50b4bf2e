"""`update_async` on an attachment, against stand-in engines."""

import dataclasses
import threading

import pytest
from driving import OPTIONS, Source, attach, fail, on_two_ranks
from stand_in import StandIn, weights

import weightcast as wc


@pytest.mark.parametrize("min_engines", [None, 1])
def test_in_staged_mode_the_source_is_free_before_any_server_pauses(min_engines):
    servers, source, latch = [StandIn(), StandIn(2)], Source(), threading.Event()
    for it in servers:
        it.hooks["/pause"] = lambda: latch.wait(60)
    options = dataclasses.replace(OPTIONS, mode="staged", min_engines=min_engines)
    with wc.attach(source.trainer, [wc.VLLM(it) for it in servers], options=options) as engines:
        pending = engines.update_async(1)
        pending.wait_source_free(60)
        source.step(2)
        assert not pending.done
        assert not any(it.is_paused or it.holds(weights(1)) for it in servers)
        latch.set()
        assert pending.result().version == 1
    assert all(it.holds(weights(1)) and not it.is_paused for it in servers)


def test_each_later_call_waits_for_it_on_every_rank():
    first, newcomer = StandIn(), StandIn()

    def work(engines, rank):
        pending = [engines.update_async(1), engines.update_async(2, only=["norm"])]
        engines.add(wc.VLLM(newcomer))
        assert all(it.done for it in pending)
        return [*pending, engines.update_async(3)]  # for which `close` waits

    for pending in on_two_ranks([first], work):
        assert [it.result(0).engines for it in pending] == [1, 1, 2]
    assert all(it.holds(weights(3)) and not it.is_paused for it in (first, newcomer))


def test_a_failure_that_nobody_asks_for_is_logged(caplog):
    engine = StandIn()
    engine.hooks["/pause"] = lambda: engine.hooks.clear() or fail("busy")()
    with attach(engine) as engines:
        engines.update_async(1)
        engines.update(2)
    assert "nobody asked for its result(): vLLM at StandIn failed to pause" in caplog.text


def test_what_cannot_overlap_is_refused_before_any_pause():
    engine = StandIn()
    stream = wc.Trainer(stream=wc.Stream(lambda: weights(1).items()))
    with wc.attach(stream, [server := wc.VLLM(engine)], options=OPTIONS) as engines:
        with pytest.raises(wc.UsageError, match="Stream"):
            engines.update_async(1)
        server._why_not_async = "it shares the GPU"
        with pytest.raises(wc.UsageError, match=r"StandIn cannot take update_async.*shares"):
            engines.update_async(1)
        assert "/pause" not in engine.log
        engines.update(1)
