"""Processes that die, freeze or fall out of step must not hang or abort the others."""

import contextlib
import itertools
import os
import signal
import time

import member
import pytest
import ranks
from member import hear_all

import weightcast as wc

SPARING = wc.Options(min_engines=1, timeout=5)
# A test that waited for this timeout would reach its own deadline first.
UNHURRIED = wc.Options(timeout=10 * member.DEADLINE)


@pytest.fixture
def start():
    with member.starter() as start:
        yield start


def eventually(condition):
    deadline = time.monotonic() + member.DEADLINE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_an_engine_is_killed_and_replaced_and_then_the_trainer(start):
    port = start().ask("host_store")
    trainer = start().tell("train", port, SPARING, engines=2, elastic=True)
    survivor, victim = (start().tell("serve", port, SPARING, engine=it) for it in (0, 1))
    hear_all(trainer, survivor, victim)
    assert (trainer.ask("update", 10).engines, victim.ask("look")) == (2, 10)

    victim.kill()
    report = trainer.ask("update", 11)
    assert (report.engines, [it.engine for it in report.dropped]) == (1, [1])
    assert survivor.ask("look") == 11

    spare = start()
    spare.ask("serve", port, SPARING, engine=1)
    assert spare.ask("look") is None
    report = trainer.ask("update", 12)
    assert (report.engines, report.joined, report.dropped) == (2, [1], [])

    trainer.kill()
    assert (survivor.ask("look"), spare.ask("look")) == (12, 12)
    successor = start()
    successor.ask("train", port, SPARING, engines=2, elastic=True)
    assert successor.ask("update", 5).engines == 2
    successor.ask("call", "leave")
    for engine in (survivor, spare):
        engine.ask("await_service")
        assert engine.ask("look") == 5


def test_an_elastic_trainer_takes_the_replacement_of_an_engine_that_died_while_it_loaded(start):
    port = start().ask("host_store")
    trainer, first = start().tell("train", port, SPARING, elastic=True), start()
    first.ask("join", port)
    first.kill()
    second = start().tell("serve", port, SPARING)
    hear_all(trainer, second)
    assert (trainer.ask("update", 1).engines, second.ask("look")) == (1, 1)


def test_a_child_of_the_trainer_does_not_hide_its_death(start):
    port = start().ask("host_store")
    trainer, engine = start().tell("train", port, UNHURRIED), start().tell("load", port, UNHURRIED)
    hear_all(trainer, engine)
    child = trainer.ask("fork")
    try:
        trainer.process.kill()
        with pytest.raises(wc.LostRankError, match="has died"):
            engine.ask("call", "receive")
    finally:
        os.kill(child, signal.SIGKILL)


def test_engines_outlive_a_trainer_that_is_killed_after_it_has_closed(start):
    port = start().ask("host_store")
    trainer = start().tell("train", port, SPARING, elastic=True)
    engine = start().tell("serve", port, SPARING)
    hear_all(trainer, engine)
    trainer.ask("update", 1)
    trainer.ask("call", "close")
    time.sleep(2)  # its World goes on rewriting its record
    trainer.kill()
    successor = start()
    successor.ask("train", port, SPARING, elastic=True)
    assert (successor.ask("update", 2).engines, engine.ask("look")) == (1, 2)


def test_an_engine_that_a_new_trainer_goes_on_without_stops_serving_until_the_next(start):
    port, other = start().ask("host_store"), wc.Options(min_engines=1, timeout=6)
    first, engine = start().tell("train", port, SPARING, elastic=True), start()
    hear_all(first, engine.tell("serve", port, SPARING))
    first.ask("update", 1)
    first.kill()

    engine.signal(signal.SIGSTOP)  # as the first engine to come, it would fail the new trainer too
    second = start().tell("train", port, other, elastic=True)
    newer = start().tell("serve", port, other, engine=1)
    hear_all(second, newer)
    engine.signal(signal.SIGCONT)
    eventually(lambda: "give every rank the same options" in engine.output())
    assert engine.ask("look") is None
    second.ask("update", 2)
    assert (engine.ask("look"), newer.ask("look")) == (None, 2)

    newer.kill()
    second.kill()
    third = start()
    third.ask("train", port, SPARING, elastic=True)
    assert (third.ask("update", 3).engines, engine.ask("look")) == (1, 3)


@pytest.mark.parametrize("is_store_apart", [False, True])
@pytest.mark.parametrize("moment", ["before", "between", "during"])
def test_engines_hear_that_the_trainer_was_killed(start, moment, is_store_apart):
    store = start().ask("host_store") if is_store_apart else f"127.0.0.1:{ranks.free_port()}"
    trainer = start().tell("train", store, UNHURRIED, engines=2)
    serving = start().tell("serve", store, UNHURRIED, engine=0)
    victim = trainer.process.pid if moment == "during" else None
    receiving = start().tell("load", store, UNHURRIED, kills=victim, engine=1)
    hear_all(trainer, serving, receiving)
    for engine in (serving, receiving):
        engine.ask("queue_at_gate")

    if moment != "before":
        trainer.tell("update", 1)
        receiving.tell("call", "receive")
    if moment == "between":
        hear_all(trainer, receiving)
    if moment != "during":
        trainer.kill()
        receiving.tell("call", "receive")
    with pytest.raises(wc.LostRankError, match=r"rank 0.* has died"):
        receiving.hear()
    trainer.kill()

    assert receiving.ask("call", "receive") is None
    serving.ask("await_service")
    for engine in (serving, receiving):
        if moment == "between":
            assert (engine.ask("hear_from_gate"), engine.ask("look")) == (1, 1)
        else:
            with pytest.raises(wc.ClosedError):
                engine.ask("hear_from_gate")


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_a_dead_engine_fails_the_update_without_the_timeout(start, backend):
    store = f"127.0.0.1:{ranks.free_port()}"
    options = wc.Options(timeout=UNHURRIED.timeout, share_rings=False)
    trainer, engine = start().tell("train", store, options, backend=backend), start()
    engine.tell("serve", store, options, kills=engine.process.pid, backend=backend)
    hear_all(trainer, engine)
    for version in (1, 2):
        with pytest.raises(wc.LostRankError, match="rank 1"):
            trainer.ask("update", version)
    trainer.ask("call", "close")


def test_an_engine_that_may_have_been_dropped_stops_until_it_hears_from_the_trainer(start):
    store, options = f"127.0.0.1:{ranks.free_port()}", wc.Options(min_engines=1, timeout=3)
    trainer, engine = start().tell("train", store, options), start().tell("serve", store, options)
    hear_all(trainer, engine)
    trainer.ask("update", 1)
    trainer.signal(signal.SIGSTOP)
    eventually(lambda: engine.ask("look") is None)
    trainer.signal(signal.SIGCONT)
    assert engine.ask("look", None) == 1
    assert (trainer.ask("update", 2).engines, engine.ask("look")) == (1, 2)


def test_a_frozen_elastic_trainer_is_replaced_and_cannot_come_back(start):
    port, options = start().ask("host_store"), wc.Options(min_engines=1, timeout=3, join_timeout=5)
    old = start().tell("train", port, options, elastic=True)
    engine = start().tell("serve", port, options)
    hear_all(old, engine)
    old.ask("update", 7)
    old.signal(signal.SIGSTOP)
    new = start()
    new.ask("train", port, options, elastic=True)
    assert (new.ask("update", 3).engines, engine.ask("look")) == (1, 3)

    old.signal(signal.SIGCONT)
    with pytest.raises(wc.Error):
        old.ask("update", 8)
    old.ask("call", "leave")
    assert (new.ask("update", 4).engines, engine.ask("look")) == (1, 4)


def test_many_late_engines_are_admitted_by_one_update(start):
    port = start().ask("host_store")
    trainer = start().tell("train", port, SPARING, elastic=True)
    hear_all(trainer, start().tell("serve", port, SPARING))
    late = [start().tell("serve", port, SPARING, engine=it) for it in range(1, 9)]
    hear_all(*late)
    assert trainer.ask("update", 1).joined == list(range(1, 9))
    assert [engine.ask("look") for engine in late] == [1] * 8


def test_a_trainer_without_descriptors_lives_and_goes_on_once_it_has_some(start):
    port, options = start().ask("host_store"), wc.Options(min_engines=1, timeout=3)
    trainer = start().tell("train", port, options, elastic=True)
    engine = start().tell("serve", port, options)
    hear_all(trainer, engine)
    trainer.ask("update", 1)
    trainer.ask("limit_descriptors", 4)
    late = [start().tell("serve", port, options, engine=it) for it in range(1, 9)]
    eventually(lambda: "descriptor" in trainer.output())
    with contextlib.suppress(wc.Error):
        trainer.ask("update", 2)
    for it in late:
        it.kill()
    assert (trainer.ask("update", 3).engines, engine.ask("look")) == (1, 3)


def good_call(method, version):
    return {"check": (method,), "together": (method, int)}.get(method, (method, version))


def fall_out_of_step(method, odd_rank, is_retry, has_barrier):
    """One rank's first call is refused. To the library, that is a call that is skipped."""
    case = f"{method}, {odd_rank=}, {is_retry=}, {has_barrier=}"
    if is_retry:
        calls = [good_call(method, 1)] * 3
    else:
        calls = [good_call(method, 1), *(("update", version) for version in (2, 3, 4))]
        calls[2] = good_call(method, 3)
    scripts = [list(calls), list(calls)]
    scripts[odd_rank][0] = (method, 1.5)

    with member.starter() as start:
        store, options = f"127.0.0.1:{ranks.free_port()}", wc.Options(timeout=3)
        trainers = [start().tell("train", store, options, rank=it, size=2) for it in (0, 1)]
        engine = start().tell("serve", store, options)
        hear_all(*trainers, engine)

        def run(scripts):
            told = [
                it.tell("try_each", own, is_retry)
                for it, own in zip(trainers, scripts, strict=True)
            ]
            return hear_all(*told)

        assert run([[("update", 0)]] * 2) == [[True], [True]], case
        if has_barrier:
            # A rank that retries cannot know that it is not just late, so that try may fail too.
            for index in range(len(calls)):
                first, second = run([[it[index]] for it in scripts])
                assert first == second, (case, index)
                assert first == [index > 0] or (is_retry and index == 1), (case, index)
                if is_retry and first == [True]:
                    break
        elif is_retry:
            worked = run(scripts)
            assert (worked[odd_rank], worked[1 - odd_rank]) == ([False, True], [True]), case
        else:
            first, second = run(scripts)
            assert (first, first[0], first[2:]) == (second, False, [True, True]), case
        assert run([[("update", 9)]] * 2) == [[True], [True]], case
        assert engine.ask("version") == 9, case


@pytest.mark.parametrize("methods", [("update", "check"), ("update_async", "together")])
def test_trainer_ranks_get_back_in_step_after_one_has_missed_a_call(methods):
    """The cases run side by side, because most of their time goes to waiting for a timeout."""
    cases = itertools.product(methods, (0, 1), (False, True), (False, True))
    ranks.in_threads(*(lambda case=case: fall_out_of_step(*case) for case in cases))
