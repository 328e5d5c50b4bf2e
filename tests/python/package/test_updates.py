import gc
import threading
import weakref

import pytest
import ranks
import sample
import torch

import weightcast as wc


def test_an_update_lands_in_the_engines_own_tensors_and_runs_the_hooks_in_order():
    sent, held, calls = sample.weights(), sample.weights(1), []
    trainer = sample.trainer(sent, source_ready=lambda version: calls.append(("ready", version)))
    rollout = sample.rollout(
        held,
        pause=lambda: calls.append("pause"),
        invalidate_caches=lambda: calls.append("invalidate"),
        resume=lambda version: calls.append(("resume", version)),
    )
    with sample.pair(trainer, rollout) as (source, engine):
        assert (engine.gate.version, source.transport) == (None, "torch")
        report, received = ranks.in_threads(lambda: source.update(7), engine.receive)
        assert report == received
        assert (report.version, report.bytes_sent_max, report.changed) == (7, 2 * 48 * 4, True)
        assert calls == [("ready", 7), "pause", "invalidate", ("resume", 7)]
        with engine.gate.enter() as version:
            assert version == 7
            assert sample.equal(sent, held)


def test_a_delta_follows_a_dense_update():
    sent, held = sample.weights(), sample.weights(1)
    with sample.served(sample.trainer(sent), sample.rollout(held), wc.Options(delta=True)) as pair:
        first = pair[0].update(1)
        assert (first.delta_buckets, first.dense_bytes) == (0, {"first_update": 2 * 8 * 6 * 4})
        sent["b"][3, 2] += 1
        assert pair[0].update(2).delta_buckets == 1
        assert sample.equal(sent, held)


def test_strided_shards_of_two_ranks_are_cast_and_joined():
    whole = sample.weights()["a"]
    halves = [torch.nn.Parameter(half.T.contiguous()) for half in whole.chunk(2)]
    trainers = [
        wc.Trainer(shards=[wc.Shard("a", [8, 6], [4 * rank, 0], half.T, dtype=torch.bfloat16)])
        for rank, half in enumerate(halves)
    ]
    held = {"a": torch.zeros(8, 6, dtype=torch.bfloat16)}
    with ranks.broadcasters(trainers, [[sample.rollout(held)]]) as (first, second, engine):
        ranks.in_threads(lambda: first.update(1), lambda: second.update(1), engine.receive)
    assert torch.equal(held["a"], whole.bfloat16())


def test_a_partial_update_leaves_the_rest_and_a_check_finds_that():
    sent, held = sample.weights(), sample.weights(1)
    with sample.served(sample.trainer(sent), sample.rollout(held)) as (source, _):
        source.update(1)
        source.check()
        for tensor in sent.values():
            tensor.add_(1)
        source.update(2, only={"a"})
        assert torch.equal(sent["a"], held["a"])
        with pytest.raises(wc.MismatchError, match=r"\bb\b") as caught:
            source.check()
        assert (caught.value.rank, source.ticket) == (1, 4)


def test_a_getter_sends_what_was_rebound_and_keeps_no_tensor():
    sent, held = sample.weights(), sample.weights(1)
    trainer = wc.Trainer(get_shards=lambda: sample.shards(sent))
    with sample.served(trainer, sample.rollout(held)) as (source, _):
        source.update(1)
        old = weakref.ref(sent["a"])
        sent.update(sample.weights(2))
        assert old() is None
        source.update(2)
    assert sample.equal(sample.weights(2), held)


def test_a_stream_feeds_an_engine_that_learns_the_model():
    sent, held = sample.weights(), {}

    def learn(offered):
        held.update({spec.name: torch.zeros(spec.shape, dtype=spec.dtype) for spec in offered})
        return sample.parameters(held)

    trainer = wc.Trainer(stream=wc.Stream(sent.items))
    with sample.served(trainer, wc.Rollout(get_parameters=learn)) as (source, _):
        source.update(1)
    assert sample.equal(sent, held)


def test_a_stream_that_is_dropped_early_is_closed():
    def stray():
        yield "a", [1.0]
        yield "b", torch.zeros(8, 6)

    generator = stray()  # this reference keeps Python from closing it
    manifest = [wc.TensorSpec(name, torch.float32, (8, 6)) for name in "ab"]
    trainer = wc.Trainer(stream=wc.Stream(lambda: generator, manifest=manifest))
    with sample.served(trainer, sample.rollout()) as (source, _):
        with pytest.raises(wc.HookError, match=r"a: expected a torch\.Tensor, not list"):
            source.update(1)
        assert generator.gi_frame is None


def test_updates_go_on_after_release_and_sleep():
    sent, held, cache = sample.weights(), sample.weights(1), torch.ones(1 << 16)
    rollout = sample.rollout(held, memory=wc.Memory(kv_cache=[cache]))
    with sample.served(sample.trainer(sent), rollout) as (source, engine):
        source.update(1)
        source.release()
        engine.release()
        engine.sleep(2)
        assert cache[1 << 15] == 0
        with pytest.raises(wc.AsleepError), engine.gate.enter():
            pass
        engine.wake_up()
        sent["a"].neg_()
        source.update(2)
        assert engine.gate.version == 2
    assert sample.equal(sent, held)


def test_one_rank_may_have_both_roles():
    sent, held = sample.weights(), sample.weights(1)
    [world] = ranks.worlds(engines=())
    with wc.Broadcaster(world, sample.trainer(sent), sample.rollout(held)) as both:
        both.update(3)
        assert both.gate.version == 3
    assert sample.equal(sent, held)


def test_waits_time_out_and_receive_gives_none_once_the_trainer_has_left():
    with sample.pair(sample.trainer(), sample.rollout()) as (source, engine):
        with pytest.raises(TimeoutError):
            engine.receive(timeout=0.05)
        with pytest.raises(TimeoutError), engine.gate.enter(timeout=0):
            pass
        source.close()
        assert engine.receive(timeout=60) is None
        with pytest.raises(wc.ClosedError), engine.gate.enter():
            pass


def test_polling_takes_an_update_and_its_timeout_does_not_cut_that_short():
    rollout = sample.rollout(pause=lambda: threading.Event().wait(0.2))
    with sample.pair(sample.trainer(), rollout, wc.Options(timeout=20)) as (source, engine):

        def poll():
            while True:
                try:
                    return engine.receive(timeout=0)
                except TimeoutError:
                    continue

        report, received = ranks.in_threads(lambda: source.update(1), poll)
        assert report == received


def test_a_service_tells_its_observers_and_ends_when_the_trainer_leaves():
    updates, errors, failures = [], [], [ValueError("once")]

    def pause():
        if failures:
            raise failures.pop()

    with sample.pair(sample.trainer(), sample.rollout(pause=pause)) as (source, engine):
        service = engine.serve(on_update=updates.append, on_error=errors.append)
        with pytest.raises(wc.UsageError, match="already"):
            engine.receive()
        with pytest.raises(wc.HookError):
            source.update(1)
        report = source.update(2)
        source.check()
        with pytest.raises(TimeoutError):
            service.join(timeout=0)
        source.close()
        service.join(timeout=60)
    assert updates == [report]
    assert [str(error.__cause__) for error in errors] == ["once"]


def test_a_service_logs_each_failure_with_its_own_cause(caplog):
    causes = [ValueError("first"), ValueError("second")]
    left = list(causes)
    rollout = sample.rollout(pause=lambda: sample.raising(left.pop(0))())
    with sample.served(sample.trainer(), rollout) as (source, _):
        for version in (1, 2):
            with pytest.raises(wc.HookError):
                source.update(version)
    assert [record.exc_info[1] for record in caplog.records] == causes


def test_an_exit_from_an_observer_ends_the_service_and_is_raised_by_join():
    with sample.pair(sample.trainer(), sample.rollout()) as (source, engine):
        service = engine.serve(on_update=sample.raising(SystemExit(3)))
        source.update(1)
        with pytest.raises(SystemExit):
            service.join(timeout=60)


def test_closing_lets_the_update_in_hand_finish_although_its_hooks_need_the_gil():
    paused = threading.Event()

    def pause():
        paused.set()
        threading.Event().wait(0.2)

    with sample.pair(sample.trainer(), sample.rollout(pause=pause)) as (source, engine):
        engine.serve()
        ranks.in_threads(lambda: source.update(1), lambda: paused.wait() and engine.close())
        assert engine.gate.version == 1
        with pytest.raises(wc.ClosedError):
            engine.receive()
        with pytest.raises(wc.LostRankError):
            source.update(2)


def test_an_observer_may_close_its_broadcaster():
    with sample.pair(sample.trainer(), sample.rollout()) as (source, engine):
        service = engine.serve(on_update=lambda _: engine.close())
        source.update(1)
        service.join(timeout=60)
        with pytest.raises(wc.LostRankError):
            source.update(2)


def test_closing_lets_go_of_hooks_and_frees_the_world():
    class Hook:
        def __call__(self, _):
            pass

    [world] = ranks.worlds(engines=())
    hook = Hook()
    watched = weakref.ref(hook)
    first = wc.Broadcaster(world, sample.trainer(source_ready=hook), sample.rollout())
    del hook
    gc.collect()
    assert watched() is not None
    first.close()
    assert watched() is None
    with wc.Broadcaster(world, sample.trainer(), sample.rollout()) as second:
        assert second.update(1).version == 1
