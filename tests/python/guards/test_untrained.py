"""Untrained tensors travel whenever an engine may lack them, and only then."""

import pytest
import torch
import torch.distributed as dist
from guarded import job, sending, taking
from ranks import in_threads

import weightcast as wc

BASE, TRAINED = 4096 * 4, 16 * 4  # bytes


def weights(seed=None):
    make = torch.zeros if seed is None else torch.randn
    torch.manual_seed(seed or 0)
    return {"base": make(64, 64), "trained": make(16)}


def step(it, ours, theirs, version):
    """Trains, updates, and gives the bytes that travelled."""
    ours["trained"] += 1
    report = it.update(version)
    torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
    it.check()
    return report.bytes_received_max


@pytest.mark.parametrize("options", [{}, {"mode": "staged"}, {"delta": True}], ids=str)
def test_they_travel_once(options):
    ours, theirs = weights(1), weights()
    trainers = [sending(ours, untrained=["ba*"]) for _ in range(2)]
    with job(trainers, [taking(theirs)], **options) as it:
        assert [step(it, ours, theirs, n) for n in range(3)] == [BASE + TRAINED, TRAINED, TRAINED]


def test_they_travel_again_after_any_change_on_either_side():
    ours, theirs = weights(1), weights()
    with job([sending(ours, untrained=["base"])], [taking(theirs)]) as it:
        (engine,) = it.engines

        def send_another_base_by_name():
            ours["base"].neg_()
            it.update(-1, only=["base"])
            ours["base"].neg_()

        step(it, ours, theirs, 0)
        for change in (
            lambda: ours["base"].data[63, 63:].add_(1),
            lambda: theirs["base"].data[63, 63:].add_(1),
            lambda: (engine.sleep(2), engine.wake_up()),
            engine.forget_delta_base,
            send_another_base_by_name,
        ):
            change()
            assert [step(it, ours, theirs, n) for n in (1, 2)] == [BASE + TRAINED, TRAINED]
        engine.sleep(1)
        engine.wake_up()
        assert step(it, ours, theirs, 3) == TRAINED


def test_they_travel_after_a_torn_update_but_not_after_a_refused_one():
    ours, theirs, failures = weights(1), weights(), []
    rollout = taking(theirs, invalidate_caches=lambda: failures and failures.pop() / 0)
    with job([sending(ours, untrained=["base"])], [rollout]) as it:
        step(it, ours, theirs, 0)
        failures.append(1)
        with pytest.raises(wc.HookError):
            it.update(1)
        assert step(it, ours, theirs, 1) == BASE + TRAINED

        kept = ours["base"].clone()
        ours["base"][0, 0] = torch.nan
        with pytest.raises(wc.WeightsError, match="a NaN in base"):
            it.update(2)
        ours["base"].copy_(kept)
        assert it.versions() == [1]
        assert step(it, ours, theirs, 2) == TRAINED


def test_an_asynchronous_update_omits_them_unless_they_have_changed():
    ours, theirs = weights(1), weights()
    with job([sending(ours, untrained=["base"])], [taking(theirs)]) as it:
        sent = []
        for version, changed in enumerate([ours["trained"], ours["base"], theirs["base"]] * 2):
            changed += 1
            sent.append(it.trainers[0].update_async(version).result().bytes_received_max > BASE)
            torch.testing.assert_close(theirs, ours, rtol=0, atol=0)
        assert sent == [True, True, True, False, True, True]


def test_one_that_trains_on_any_rank_travels():
    ours, theirs = weights(1), weights()
    with job([sending(ours, untrained=["base"]), sending(ours)], [taking(theirs)]) as it:
        assert [step(it, ours, theirs, n) for n in range(2)] == [BASE + TRAINED] * 2


def test_if_nothing_trains_everything_travels():
    ours, theirs = weights(1), weights()
    with job([sending(ours, untrained=["*"])], [taking(theirs)]) as it:
        assert [step(it, ours, theirs, n) for n in range(2)] == [BASE + TRAINED] * 2


@pytest.mark.parametrize(("is_quantised", "again"), [(False, ["q"]), (True, ["q", "k"])])
def test_a_fused_layer_travels_whole_if_it_cannot_be_written_in_part(is_quantised, again):
    ours = {name: torch.randn(32, 32) for name in "qkv"}
    parts = [
        wc.Part(wc.TensorSpec(name, torch.float32, (32, 32)), wc.Box.whole((32, 32)), (at, 0))
        for name, at in (("q", 0), ("k", 32))
    ]
    fused = wc.LocalTensor(wc.TensorSpec("qk", torch.float32, (64, 32)), parts)
    layout = (
        wc.quantised_layout(wc.Quantisation("fp8", (1, None)))
        if is_quantised
        else wc.plain_layout()
    )
    rollout = taking({"v": torch.zeros(32, 32)})
    rollout.parameters.append(wc.Parameter.allocate([fused], layout))
    with job([sending(ours, untrained=["k", "v"])], [rollout]) as it:
        it.update(0)
        ours["q"] *= 3
        assert it.update(1).bytes_received_max == it.update(2, only=again).bytes_received_max
        it.check()


def test_a_newcomer_gets_them():
    ours, theirs, store = weights(1), [weights(), weights()], dist.HashStore()

    def engine(number):
        world = wc.join_engine(store, engine=number, join_timeout=60)
        return wc.Broadcaster(world, taking(theirs[number]))

    def trainer():
        world = wc.join_trainer(store, rank=0, size=1, engines=1, elastic=True, join_timeout=60)
        return wc.Broadcaster(world, sending(ours, untrained=["base"]))

    source, first = in_threads(trainer, lambda: engine(0))
    with source, first, first.serve():
        assert [source.update(n).bytes_received_max for n in range(2)] == [BASE + TRAINED, TRAINED]
        with engine(1) as second, second.serve():
            assert source.update(2).joined == [1]
            assert source.update(3).bytes_received_max == TRAINED
    torch.testing.assert_close(theirs, [ours, ours], rtol=0, atol=0)
