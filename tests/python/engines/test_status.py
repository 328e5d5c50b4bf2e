"""Which stand-in servers are fit for traffic."""

import threading

import pytest
from driving import (
    OPTIONS,
    Source,
    attach,
    fail,
    fitness,
)
from ranks import in_threads
from stand_in import StandIn, weights

import weightcast as wc
from weightcast._engines._contents import Loss

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_a_server_is_unfit_once_a_worker_has_lost_or_replaced_the_version(options):
    engine = StandIn(2)
    contents = engine.models[1].contents
    upsets = {"it slept": lambda: contents.lose(Loss("it slept")), "loaded": contents.reload}
    with attach(engine, StandIn(), options=options) as engines:
        engines.update(1)
        for words, upset in upsets.items():
            upset()
            assert fitness(engines) == [False, True]
            assert words in engines.status()[0].reason
            engines.update(2)
            assert fitness(engines) == [True, True]


def test_a_server_prints_as_its_name_without_the_password():
    assert repr(wc.VLLM("http://me:secret@127.0.0.1:1")) == "<vLLM at http://127.0.0.1:1>"


def test_status_on_another_thread_asks_no_callable():
    engine = StandIn()
    with attach(engine) as engines:
        engines.update(1)
        engine.log.clear()
        ((status,),) = in_threads(engines.status)
        assert (status.version, status.is_fit, engine.log) == (1, True, [])


def test_status_gives_the_reason_for_each_server_that_is_unfit():
    engine, latch = StandIn(), threading.Event()

    def reason(**settings):
        return engines.status(**settings)[0].reason

    with wc.attach(Source().trainer, [server := wc.VLLM(engine)], options=OPTIONS) as engines:
        assert "no version is committed" in reason()
        engines.update(1, resume=False)
        assert reason() == "it is paused"
        engines.resume()
        assert engines.status() == [
            wc.ServerStatus(
                server=server, name=server.name, engine=0, version=1, is_fit=True, reason=None
            )
        ]
        engine.version = "0"
        assert reason() == "it reports version 0, and the last committed one is 1"
        engine.hooks["/weight_info"] = lambda: latch.wait(60)
        assert reason(timeout=0.01) == "it did not answer within 0.01 s"
        latch.set()
        engine.hooks["process"] = fail("out of memory")
        with pytest.raises(wc.EngineError, match="out of memory"):
            engines.update(2)
        assert "no version is committed" in reason()
    assert wc.VLLM(engine).version() is None


def test_no_server_is_fit_at_another_version_than_the_weights_that_it_holds(options, url):
    servers, seen = [StandIn(), StandIn()], []

    def look():
        for status, engine in zip(engines.status(), servers, strict=True):
            seen.append(status.is_fit)
            assert not status.is_fit or engine.holds(weights(status.version))

    routes = ["/pause", "/update_weights", "/reset_prefix_cache", "/update_weight_version"]
    with attach(*map(url, servers), options=options) as engines:
        engines.update(1)
        servers[0].hooks = dict.fromkeys([*routes, "/wake_up"], look)
        assert engines.update(2).dropped == []
    assert (seen[0], seen[-2]) == (True, False)
