"""Servers that are added, removed and taken back, against stand-in engines."""

import contextlib
import dataclasses
import threading

import pytest
from driving import OPTIONS, Source, attach, eventually, fail, on_two_ranks
from stand_in import StandIn, Toy, layer_of, served, weights

import weightcast as wc
from weightcast._engines._live import like

SPARING = dataclasses.replace(OPTIONS, min_engines=1)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr("weightcast._engines._member._FIRST_DELAY", 0.02)
    monkeypatch.setattr("weightcast._engines._roster._WATCH_SECONDS", 0.01)


@pytest.fixture
def url():
    with contextlib.ExitStack() as stack:
        yield lambda engine: stack.enter_context(served(engine))


@pytest.fixture(params=["in_place", "staged"])
def options(request):
    return dataclasses.replace(SPARING, mode=request.param)


class OtherModel(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.module["extra"] = layer = layer_of(3)
        self.forms[layer] = like(layer.weight, layer.weight.data.to("meta"))


def serves(engine, version):
    return engine.holds(weights(version)) and (engine.version, engine.is_paused) == (
        str(version),
        False,
    )


def is_held(engine):
    return (engine.is_paused, engine.version) == (True, "incomplete")


def fitness(engines):
    return [it.is_fit for it in engines.status()]


def await_reason(engines, place, words):
    eventually(lambda: words in (engines.status()[place].reason or ""))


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


def test_a_server_that_was_taken_is_never_paused_or_taken_back_until_it_is_added(url):
    engine = StandIn()
    address = url(engine)
    with attach(StandIn(), address, options=SPARING) as engines:
        engines.update(1)
        with attach(engine) as other:
            other.update(5)
        await_reason(engines, 1, "another trainer")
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


def test_no_server_is_fit_at_another_version_than_the_weights_that_it_holds(options):
    servers, seen = [StandIn(), StandIn()], []

    def look():
        for status, engine in zip(engines.status(), servers, strict=True):
            seen.append(status.is_fit)
            assert not status.is_fit or engine.holds(weights(status.version))

    routes = ["/pause", "/update_weights", "/reset_prefix_cache", "/update_weight_version"]
    with attach(*servers, options=options) as engines:
        engines.update(1)
        servers[0].hooks = dict.fromkeys([*routes, "/wake_up"], look)
        assert engines.update(2).dropped == []
    assert (seen[0], seen[-2]) == (True, False)
