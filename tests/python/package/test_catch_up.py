"""Late engines that get the committed version while the others take no part."""

import contextlib
import threading
import time

import pytest
import ranks
import sample
import torch
import torch.distributed as dist

import weightcast as wc


class Job:
    """An elastic job of one trainer rank. Its first engine counts its pauses."""

    def __init__(self, stack, trainer, **options):
        self._stack, self._store, self._options = stack, dist.HashStore(), wc.Options(**options)
        self.pauses = []
        first = sample.rollout(pause=lambda: self.pauses.append(True))
        joining = {"store": self._store, "elastic": True}
        self.trainer, _ = ranks.in_threads(
            lambda: wc.Broadcaster(
                wc.join_trainer(rank=0, size=1, engines=1, **joining),
                trainer,
                options=self._options,
            ),
            lambda: self.start(0, first),
        )
        stack.callback(self.trainer.leave)

    def start(self, number, rollout):
        world = wc.join_engine(self._store, engine=number, rank=0, size=1)
        engine = self._stack.enter_context(wc.Broadcaster(world, rollout, options=self._options))
        engine.serve(on_error=lambda _: None)
        return engine


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.mark.parametrize(
    ("streams", "options"),
    [(False, {}), (False, {"mode": "staged"}), (False, {"delta": True}), (True, {})],
)
def test_a_newcomer_gets_the_committed_version_and_no_other(stack, streams, options):
    sent, held = sample.weights(), sample.weights(1)
    trainer = wc.Trainer(stream=wc.Stream(sent.items)) if streams else sample.trainer(sent)
    job = Job(stack, trainer, **options)
    job.trainer.update(7)
    newcomer = job.start(3, sample.rollout(held))
    assert job.trainer.fleet() == wc.Fleet(version=7, current=[0], waiting=[3])

    committed = sent["b"].clone()
    sent["b"][5, 1] += 1
    with pytest.raises(wc.WeightsError, match="has changed b since the version"):
        job.trainer.catch_up()
    assert newcomer.gate.version is None
    assert job.trainer.fleet().waiting == [3]

    sent["b"].copy_(committed)
    job.trainer.check()  # which passes over the newcomer
    report = job.trainer.catch_up()
    assert (report.version, report.joined, report.engines) == (7, [3], 2)
    assert newcomer.gate.version == 7
    assert sample.equal(sent, held)
    assert len(job.pauses) == 1
    assert job.trainer.fleet() == wc.Fleet(version=7, current=[0, 3], waiting=[])

    job.trainer.check()
    sent["a"].neg_()
    assert job.trainer.update(8).engines == 2
    assert sample.equal(sent, held)


def test_the_committed_version_is_made_of_all_partial_updates_since_the_last_full_one(stack):
    sent, held = sample.weights(), sample.weights(1)
    job = Job(stack, sample.trainer(sent))
    job.trainer.update(0)
    for version in range(1, 40):  # each is planned anew, so their records must be merged
        sent["a"] += 1
        job.trainer.update(version, only=["a" + "*" * version])
    job.start(1, sample.rollout(held))
    sent["b"].neg_()
    with pytest.raises(wc.WeightsError, match="has changed b since"):
        job.trainer.catch_up()
    sent["b"].neg_()
    assert job.trainer.catch_up().version == 39
    assert sample.equal(sent, held)


def test_catching_up_nobody_keeps_the_base_of_deltas(stack):
    sent = {name: torch.randn(8, 6) for name in "ab"}
    job = Job(stack, sample.trainer(sent), delta=True)
    assert job.trainer.catch_up().joined == []
    job.trainer.update(1)
    sent["a"][0, 0] += 1
    assert job.trainer.catch_up().buckets == 0
    assert job.trainer.update(2).dense_bytes == {}


def test_there_is_nothing_to_catch_up_to_before_the_first_update(stack):
    job = Job(stack, sample.trainer())
    job.start(1, sample.rollout())
    with pytest.raises(wc.EngineError, match="update them before catching any up"):
        job.trainer.catch_up()
    assert job.trainer.update(1).joined == [1]


def test_a_newcomer_that_fails_is_dropped_and_one_that_has_gone_is_in_neither_list(stack):
    job = Job(stack, sample.trainer())
    job.trainer.update(1)
    job.start(1, sample.rollout(finish=sample.raising(ValueError("no room"))))
    (dropped,) = job.trainer.catch_up().dropped
    assert dropped.engine == 1
    assert "no room" in dropped.reason

    second = job.start(2, sample.rollout())
    job.trainer.catch_up()
    second.close()
    deadline = time.monotonic() + ranks.DEADLINE
    while job.trainer.fleet() != wc.Fleet(version=1, current=[0], waiting=[]):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_paused_part_of_a_staged_update_runs_on_the_thread_that_asks_to_install():
    sent, held = sample.weights(), sample.weights(1)
    calls = []

    def note(hook):
        return lambda: calls.append((hook, threading.get_ident(), sample.equal(sent, held)))

    hooks = {name: note(name) for name in ("target_ready", "finish")}
    rollout = sample.rollout(held, installs_on_request=True, **hooks)
    with sample.served(sample.trainer(sent), rollout, wc.Options(mode="staged")) as (
        source,
        engine,
    ):
        engine.install(after=0)  # no update runs, so this returns at once
        pending = source.update_async(1)
        pending.wait_source_free()
        engine.install(after=0)
        assert engine.gate.version == 1
        pending.result()
    own = threading.get_ident()
    assert calls[0][1] != own
    assert calls[1:] == [("target_ready", own, False), ("finish", own, True)]
