"""Servers that are added and removed, against stand-in engines."""

import dataclasses

import pytest
from driving import (
    SPARING,
    OtherModel,
    Source,
    attach,
    await_reason,
    fail,
    fitness,
    is_held,
    on_two_ranks,
    serves,
)
from stand_in import StandIn

import weightcast as wc

pytestmark = pytest.mark.usefixtures("quick_retries")


def test_a_newcomer_catches_up_while_the_others_get_no_request(options):
    first, newcomer = StandIn(), StandIn(2)
    with attach(first, options=options) as engines:
        engines.update(1)
        first.log.clear()
        engines.add(wc.VLLM(newcomer))
        assert is_held(newcomer)
        report = engines.catch_up()
        assert (report.version, report.joined, first.log) == (1, [1], [])
        assert serves(newcomer, 1)
        assert engines.catch_up().joined == []
        assert engines.update(2).engines == 2
        engines.check()
    assert serves(first, 2)
    assert serves(newcomer, 2)


def test_a_newcomer_is_unfit_and_paused_until_a_full_update():
    first, newcomer = StandIn(), StandIn()
    with attach(first) as engines:
        engines.update(1)
        engines.add(wc.VLLM(newcomer))
        engines.update(2, only=["norm"], resume=False)
        engines.resume()
        assert is_held(newcomer)
        assert [(it.engine, it.version, it.is_fit) for it in engines.status()] == [
            (0, 2, True),
            (1, None, False),
        ]
        assert engines.update(3).joined == [1]
        assert fitness(engines) == [True, True]
    assert serves(newcomer, 3)


def test_a_server_that_is_added_before_the_first_update_runs_on_as_the_others_do():
    newcomer = StandIn()
    with attach(StandIn()) as engines:
        engines.add(wc.VLLM(newcomer))
        assert not newcomer.is_paused
        assert engines.update(1).engines == 2


def test_a_removed_server_runs_on_and_may_be_added_again(options, url):
    kept, removed = StandIn(), StandIn()
    address = url(removed)
    with attach(kept, address, options=options) as engines:
        engines.update(1)
        engines.remove(server := wc.VLLM(address + "/"))
        report = engines.update(2)
        assert (report.engines, report.dropped, len(engines.status())) == (1, [], 1)
        assert serves(removed, 1)
        for version in (3, 4):
            engines.add(server)
            assert engines.update(version).joined == [version - 1]
            assert serves(removed, version)
            engines.remove(server)
        with attach(removed, take_over=False):
            pass


def test_every_rank_gets_the_same_result_or_error(url):
    first, newcomer, other = StandIn(), StandIn(), StandIn(model=OtherModel)
    down = url(StandIn())

    def work(engines, rank):
        engines.update(1)
        outcomes = []
        for call, target in [("add", first), ("add", other), ("remove", down), ("remove", first)]:
            with pytest.raises(wc.Error) as caught:
                getattr(engines, call)(wc.VLLM(target))
            outcomes.append((caught.type, str(caught.value)))
        engines.add(wc.VLLM(newcomer))
        outcomes.append(engines.catch_up())
        engines.remove(wc.VLLM(first))
        if rank == 1:
            with pytest.raises(wc.UsageError, match="rank 0"):
                engines.status()
        return [*outcomes, engines.update(2)]

    outcomes, others = on_two_ranks([first], work)
    assert outcomes == others
    expected = ["added twice", "extra", "not among the servers", "would leave 0 servers"]
    assert all(words in message for words, (_, message) in zip(expected, outcomes, strict=False))
    assert outcomes[0][0] is wc.UsageError
    assert serves(first, 1)
    assert serves(newcomer, 2)


def test_a_failed_add_leaves_all_of_its_servers_as_they_were():
    first, sound, other = StandIn(), StandIn(), StandIn(2, model=OtherModel)
    sound.version = "7"
    with attach(first) as engines:
        engines.update(1)
        with pytest.raises(wc.Error, match="extra"):
            engines.add(server := wc.VLLM(sound), wc.VLLM(other))
        assert (sound.is_paused, sound.version, other.is_paused) == (False, "7", False)
        assert engines.update(2).engines == 1
        engines.add(server)
        assert engines.update(3).engines == 2


def test_one_server_under_two_urls_is_named_and_stays_attached(url):
    engine = StandIn(2)
    one, other = url(engine), url(engine)
    with pytest.raises(wc.EngineError, match="the same server as vLLM at"):
        attach(one, other, options=SPARING)
    with attach(one) as engines:
        with pytest.raises(wc.EngineError, match=f"{other}.*the same server as vLLM at {one}"):
            engines.add(wc.VLLM(other))
        engines.update(1)
    assert serves(engine, 1)


def test_a_newcomer_must_freeze_what_the_others_do():
    with attach(StandIn()) as engines, pytest.raises(wc.UsageError, match=r"give it frozen=\[\]"):
        engines.add(wc.VLLM(StandIn(), frozen=["norm"]))


def test_without_min_engines_no_update_goes_on_without_a_newcomer_that_was_dropped():
    newcomer = StandIn()
    with attach(StandIn()) as engines:
        engines.update(1)
        engines.add(server := wc.VLLM(newcomer))
        newcomer.hooks["/is_paused"] = fail("broken")
        assert [it.engine for it in engines.catch_up().dropped] == [1]
        with pytest.raises(wc.EngineError, match=r"is absent.*broken\n.*remove\(\) it"):
            engines.update(2)
        engines.remove(server)
        engines.update(2)


def test_a_newcomer_that_is_paused_already_loses_its_kept_requests():
    newcomer = StandIn()
    newcomer.is_paused = True
    with attach(StandIn(), pause="keep") as engines:
        engines.update(1)
        engines.add(wc.VLLM(newcomer))
    assert newcomer.mode == "abort"


def test_without_min_engines_a_server_that_is_back_blocks_only_a_partial_update(options, url):
    sound, restarted = StandIn(), StandIn()
    options = dataclasses.replace(options, min_engines=None)
    with attach(sound, url(restarted), options=options) as engines:
        engines.update(1, resume=False)
        restarted.kill()
        restarted.start()
        await_reason(engines, 1, "waits for a version")
        engines.resume()
        engines.check()
        with pytest.raises(wc.EngineError, match="is back, and needs a full update"):
            engines.update(1, only=["norm"])
        assert (serves(sound, 1), is_held(restarted)) == (True, True)
        reports = [engines.update(2), engines.update(2, only=["norm"])]
    assert [(it.joined, it.dropped) for it in reports] == [([1], []), ([], [])]


@pytest.mark.parametrize("only", [None, ["norm"]])
def test_a_server_that_came_back_and_takes_no_part_is_among_the_dropped(url, only):
    engine = StandIn()
    with attach(StandIn(), url(engine), options=SPARING) as engines:
        engines.update(1)
        engine.kill()
        engine.start()
        await_reason(engines, 1, "waits for a version")
        if not only:
            engine.kill()
            await_reason(engines, 1, "it is down")
        report = engines.update(1, only=only)
    assert (report.joined, [it.engine for it in report.dropped]) == ([], [1])


def test_without_min_engines_no_update_goes_on_without_a_newcomer_that_has_died():
    newcomer = StandIn()
    (server := wc.VLLM(newcomer)).can_rejoin = False
    with attach(StandIn()) as engines:
        engines.update(1)
        engines.add(server)
        newcomer.kill()
        await_reason(engines, 1, "has restarted")
        with pytest.raises(wc.EngineError, match="is absent"):
            engines.update(2)


def test_catch_up_resumes_a_newcomer_after_an_update_that_resumed_nobody():
    first, newcomer = StandIn(), StandIn()
    with attach(first) as engines:
        engines.update(1, resume=False)
        engines.add(wc.VLLM(newcomer))
        engines.catch_up()
    assert (first.is_paused, serves(newcomer, 1)) == (True, True)


def test_a_newcomer_still_waits_after_a_failed_catch_up(options):
    source, newcomer = Source(), StandIn()
    source.trainer.source_ready = None
    with wc.attach(source.trainer, [wc.VLLM(StandIn())], options=options) as engines:
        engines.update(0)
        engines.add(wc.VLLM(newcomer))
        source.step(1)
        with pytest.raises(wc.WeightsError):
            engines.catch_up()
        source.step(0)
        engines.check()
        assert (engines.update(0, only=["norm"]).dropped, is_held(newcomer)) == ([], True)
        report = engines.catch_up()
    assert (report.joined, report.dropped, serves(newcomer, 0)) == ([1], [], True)


def test_a_server_that_is_added_before_the_first_update_runs_on_if_that_is_refused():
    first, newcomer = StandIn(), StandIn()
    with attach(first) as engines:
        engines.add(wc.VLLM(newcomer))
        first.hooks["/pause"] = fail("busy")
        with pytest.raises(wc.EngineError, match="busy"):
            engines.update(1)
    assert ("/pause" in newcomer.log, newcomer.is_paused) == (True, False)
