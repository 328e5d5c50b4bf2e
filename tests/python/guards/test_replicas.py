"""Trainer replicas that differ, and a trainer that steps too early."""

import threading

import pytest
import torch
from guarded import job, sending, streaming, taking

import weightcast as wc

LARGE = 1 << 19


@pytest.mark.parametrize(
    ("offer", "options"),
    [
        (sending, {}),
        (sending, {"delta": True}),
        (sending, {"mode": "staged", "schedule": "broadcast"}),
        (streaming, {}),
        (streaming, {"max_open_bytes": LARGE}),
    ],
)
def test_engines_get_the_first_replica_and_the_report_names_what_differs(offer, options):
    replicas = [{"same": torch.ones(LARGE), "w": torch.ones(LARGE)} for _ in range(3)]
    targets = [{name: torch.zeros(LARGE) for name in replicas[0]} for _ in range(2)]
    with job(
        [*map(offer, replicas)], [*map(taking, targets)], bucket_bytes=1 << 16, **options
    ) as it:
        assert it.update(1).diverged == []
        for version in (2, 3):
            for rank, replica in enumerate(replicas):
                replica["w"].fill_(version + rank)
            assert it.update(version).diverged == ["w"]
            assert all(target["w"].eq(version).all() for target in targets)
        with pytest.raises(wc.MismatchError, match="replicas disagree"):
            it.check()
        for replica in replicas:
            replica["w"].fill_(9)
        assert it.update(4).diverged == []
        it.check()


def test_a_norm_that_drifts_by_one_bit_does_not_stop_the_replicas_sharing_the_matrices():
    replicas = [{"w": torch.ones(LARGE), "norm": torch.ones(8)} for _ in range(2)]
    replicas[1]["norm"].view(torch.int32)[3] += 1
    target = {"w": torch.zeros(LARGE), "norm": torch.zeros(8)}
    with job([*map(sending, replicas)], [taking(target)], bucket_bytes=1 << 16) as it:
        report = it.update(1)
    assert report.diverged == ["norm"]
    assert target["norm"].eq(1).all()
    assert report.bytes_sent_max < 0.6 * report.bytes_received_max


def test_sharded_replicas_give_one_replicas_whole_tensor():
    def half(value, index):
        return wc.Trainer(shards=[wc.Shard("w", (128,), (64 * index,), torch.full((64,), value))])

    target = torch.zeros(128)
    trainers = [half(value, index) for value in (1.0, 2.0) for index in range(2)]
    with job(trainers, [taking({"w": target})], bucket_bytes=32) as it:
        assert it.update(1).diverged == ["w"]
    assert target.eq(1).all()


def test_ranks_that_train_and_serve_get_the_first_replica_too():
    targets = [torch.zeros(64), torch.zeros(64)]
    both = [
        (sending({"w": torch.full((64,), rank + 1.0)}), taking({"w": target}))
        for rank, target in enumerate(targets)
    ]
    with job(both, []) as it:
        assert it.update(1).diverged == ["w"]
    assert all(target.eq(1).all() for target in targets)


def quantising(name, shape):
    spec = wc.TensorSpec(name, torch.bfloat16, shape)
    box = wc.Box.whole(shape)
    local = wc.LocalTensor(spec, [wc.Part(spec, box, box.offset)], role=wc.Role.projection)
    return wc.Parameter.allocate([local], wc.fp8_layout("block"), "cpu")


@pytest.mark.parametrize("kind", ["in_place", "staged", "quantised", "replanned"])
def test_a_step_before_the_source_is_free_fails_the_update_even_if_it_is_a_whole_one(kind):
    """The engine holds the update up until the step is over, so no tensor is torn."""
    replicas = [{"w": torch.ones(128, 128, dtype=torch.bfloat16)} for _ in range(2)]
    may_go_on = threading.Event()
    rollout = taking({"w": replicas[0]["w"] * 0}, target_ready=may_go_on.wait)
    if kind == "quantised":
        rollout.parameters = [quantising("w", (128, 128))]
    if kind == "replanned":
        replicas[1]["w"] += 1
    mode = "staged" if kind == "staged" else "in_place"
    with job([*map(sending, replicas)], [rollout], mode=mode) as it:
        pending = {trainer: trainer.update_async(1) for trainer in it.trainers}
        for replica in replicas:
            replica["w"].data.add_(1)  # which no version counter sees
        may_go_on.set()
        with pytest.raises(wc.WeightsError, match="changed w while"):
            it.on_all(lambda trainer: pending[trainer].result())
        assert it.engines[0].gate.version is None
        it.update(2)
        assert it.versions() == [2]


def test_weights_that_are_swapped_out_and_back_during_an_update_fail_it():
    source, target = torch.ones(64), torch.zeros(64)
    is_swapped = threading.Event()

    def swap_back():
        source.fill_(1)

    rollout = taking({"w": target}, target_ready=is_swapped.wait, invalidate_caches=swap_back)
    with job([sending({"w": source})], [rollout]) as it:
        pending = it.trainers[0].update_async(1)
        source.fill_(7)
        is_swapped.set()
        with pytest.raises(wc.WeightsError, match="changed"):
            pending.result()


def test_another_thread_that_steps_during_a_plain_update_fails_it():
    source = torch.ones(64)
    rollout = taking({"w": torch.zeros(64)}, pause=lambda: source.add_(1))
    with (
        job([sending({"w": source})], [rollout]) as it,
        pytest.raises(wc.WeightsError, match="changed w while"),
    ):
        it.update(1)
