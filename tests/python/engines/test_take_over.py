"""A stand-in server that passes from one attachment to another."""

import dataclasses
import gc
import threading
from contextlib import ExitStack

import pytest
from driving import (
    OPTIONS,
    SPARING,
    Source,
    attach,
    await_reason,
    eventually,
    fail,
    fitness,
    serves,
)
from stand_in import StandIn

import weightcast as wc

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_only_attach_takes_a_server_from_a_live_trainer_and_it_warns(caplog):
    engine = StandIn(2)
    with attach(engine) as owner, attach(StandIn()) as other:
        refusal = r"StandIn failed to get ready.*belongs to another trainer, at 127\.0\.0\.1:"
        with pytest.raises(wc.EngineError, match=refusal):
            other.add(wc.VLLM(engine))
        with pytest.raises(wc.EngineError, match=refusal):
            attach(engine, take_over=False)
        owner.update(1)
        assert "over from" not in caplog.text
        attach(engine).close()
    assert "StandIn over from the live trainer at 127.0.0.1:" in caplog.text


def test_a_trainer_of_another_config_leaves_a_server_with_its_owner(options):
    engine = StandIn(2)
    trainer = dataclasses.replace(Source().trainer, config='{"model_type": "other"}')
    with attach(engine, options=options) as owner:
        owner.update(1)
        with pytest.raises(wc.EngineError, match=r"stays with its trainer at 127.*model_type"):
            wc.attach(trainer, [wc.VLLM(engine)], options=OPTIONS)
        assert fitness(owner) == [True]
        assert owner.update(2).joined == []
        server = wc.VLLM(engine, config_differences=["model_type"])
        with wc.attach(trainer, [server], options=OPTIONS) as other:
            other.update(3)
    assert serves(engine, 3)


def test_a_server_that_was_taken_is_never_paused_or_taken_back_until_it_is_added(url):
    engine = StandIn()
    address = url(engine)
    with attach(StandIn(), address, options=SPARING) as engines:
        engines.update(1)
        with attach(engine) as other:
            other.update(5)
        await_reason(engines, 1, "another trainer has taken")
        engine.log.clear()
        with pytest.raises(wc.EngineError, match="another trainer"):
            engines.update(2)
        assert (serves(engine, 5), engine.log) == (True, [])
        engines.add(wc.VLLM(address))
        assert engines.update(2).joined == [1]
    assert serves(engine, 2)


def test_a_server_that_is_taken_in_an_update_is_dropped_but_not_paused():
    engine, others = StandIn(), []

    def take():
        engine.hooks.clear()
        others.append(attach(engine))
        raise RuntimeError("busy")

    with attach(StandIn(), engine, options=SPARING) as engines:
        engine.hooks["/is_paused"] = take
        assert [it.engine for it in engines.update(1).dropped] == [1]
        assert engines.update(2).engines == 1  # which waits for `retire`, and tries to take it back
        assert "another trainer" in engines.status()[1].reason
    others[0].close()
    assert "/pause" not in engine.log


@pytest.mark.parametrize("is_refused", [True, False])
def test_a_server_comes_back_from_a_trainer_that_committed_nothing(options, url, is_refused):
    engine = StandIn(2)
    with attach(StandIn(), url(engine), options=options) as engines:
        engines.update(1)
        if is_refused:
            with pytest.raises(wc.EngineError, match="never writes"):
                wc.attach(Source(["embed"]).trainer, [wc.VLLM(engine)], options=OPTIONS)
        else:
            with attach(engine):
                await_reason(engines, 1, "belongs to another trainer")
                with pytest.raises(wc.EngineError, match="another trainer"):
                    engines.update(2)
                assert serves(engine, 1)
        engines.update(2)
        eventually(lambda: engines.catch_up() and serves(engine, 2))


def test_a_refused_add_neither_removes_a_server_nor_ends_the_attempts_to_take_it_back(url):
    engine = StandIn()
    with attach(StandIn(), address := url(engine), options=SPARING) as engines:
        engines.update(1)
        with attach(engine):
            await_reason(engines, 1, "belongs to another trainer")
            with pytest.raises(wc.EngineError, match="another trainer"):
                engines.add(wc.VLLM(address))
            with pytest.raises(wc.EngineError, match="another trainer"):
                engines.update(2)
        await_reason(engines, 1, "waits for a version")
        assert engines.update(2).joined == [1]


@pytest.mark.parametrize("has_plug_in", [True, False])
def test_dropping_a_server_that_has_restarted_for_another_trainer_leaves_it_running(
    url, monkeypatch, has_plug_in
):
    monkeypatch.setattr("weightcast._engines._member._FIRST_DELAY", 600)  # so only one attempt
    engine, retired = StandIn(), threading.Event()
    with attach(StandIn(), url(engine), options=SPARING) as engines, ExitStack() as stack:
        engines.update(1)
        link = engines._roster.listed[1].link
        retire = link._retire_revoked
        link._retire_revoked = lambda it: (retire(it), retired.set())
        engine.kill()
        await_reason(engines, 1, "it is down")
        engine.start()
        if has_plug_in:
            stack.enter_context(attach(engine, take_over=False)).update(50)
        else:
            engine.hooks["/init_weight_transfer_engine"] = fail("no such backend")
        assert [it.engine for it in engines.update(2).dropped] == [1]
        assert retired.wait(60)
        assert not engine.is_paused


def test_a_second_attachment_may_be_given_the_same_clients(url):
    engine = StandIn()
    servers = [wc.VLLM(url(engine))]
    with wc.attach(Source().trainer, servers, options=OPTIONS) as old:
        old.update(1)
        with wc.attach(Source().trainer, servers, options=OPTIONS) as new:
            for call in (lambda: old.update(2), lambda: old.add(*servers)):
                with pytest.raises(wc.EngineError, match="another trainer"):
                    call()
            new.update(2)
        old.add(*servers)
        old.update(3)
        with wc.attach(Source().trainer, servers, options=OPTIONS) as new:
            old.close()
            new.update(4)
    assert serves(engine, 4)


def test_an_attachment_that_is_deleted_takes_no_server_back():
    before = set(threading.enumerate())
    pending = attach(StandIn()).update_async(1)
    (thread,) = [it for it in {*threading.enumerate()} - before if it.name == "weightcast roster"]
    assert pending.result().engines == 1
    eventually(lambda: (gc.collect(), thread.join(0.3), not thread.is_alive())[-1])
