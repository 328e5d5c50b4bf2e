"""Shards whose values are made on demand pass the same guards as any others."""

import collections
import contextlib
import weakref

import pytest
import ranks
import torch
from guarded import job, taking

import weightcast as wc

SHAPE = (48, 32)


def doubling(tensors, compute=lambda it: it * 2, **arguments):
    like = torch.empty(()).expand(SHAPE)
    return wc.Trainer(
        shards=[
            wc.Shard(name, SHAPE, (0, 0), like, compute=lambda it=it: compute(it), **arguments)
            for name, it in tensors.items()
        ]
    )


def tensors(count=8):
    return {f"w{n}": torch.randn(SHAPE) for n in range(count)}


@pytest.mark.parametrize("options", [{}, {"bucket_bytes": 1000}, {"delta": True}], ids=str)
def test_few_are_alive_at_once(options):
    ours, made, most = tensors(), [], []
    theirs = {name: it.bfloat16() for name, it in tensors().items()}

    def compute(source):
        most.append(sum(it() is not None for it in made))
        result = (source.T * 2).contiguous().T
        made.append(weakref.ref(result.untyped_storage()))
        return result

    with job([doubling(ours, compute, dtype=torch.bfloat16)], [taking(theirs)], **options) as it:
        for update in (it.update, lambda version: it.trainers[0].update_async(version).result()):
            ours["w3"][5] += 1
            update(1)
            assert all(torch.equal(theirs[name], (ours[name] * 2).bfloat16()) for name in ours)
            it.check()
        ours["w3"][5] += 1
        with pytest.raises(wc.MismatchError, match="w3"):
            it.check()
    assert max(most) == 1
    assert not any(it() for it in made)


def rows_of(rank, size, wholes):
    rows = SHAPE[0] // size
    first = rank * rows
    return [wc.Shard(name, SHAPE, (first, 0), it[first : first + rows]) for name, it in wholes]


def own_tensors(rank, size, wholes):
    return [wc.Shard.whole(*it) for it in list(wholes)[rank::size]]


def send_to_ranks(engines, **options):
    """Gives how often each shard was computed, and the most results that were alive at once."""
    ours, calls, made, alive = tensors(32), collections.Counter(), [], []

    def compute(source):
        calls[id(source)] += 1
        made.append(weakref.ref((result := source * 2).untyped_storage()))
        alive.append(sum(it() is not None for it in made))
        return result

    def rollout(shards):
        return wc.Rollout(parameters=[wc.Parameter.from_shards(it.name, [it]) for it in shards])

    theirs = [tensors(32) for _ in engines]
    rollouts = [
        [rollout(split(rank, 4, held.items())) for rank in range(4)]
        for split, held in zip(engines, theirs, strict=True)
    ]
    with (
        ranks.broadcasters([doubling(ours, compute)], rollouts, wc.Options(**options)) as everyone,
        contextlib.ExitStack() as services,
    ):
        for engine in everyone[1:]:
            services.enter_context(engine.serve())
        everyone[0].update(1)
    assert all(torch.equal(held[name], ours[name] * 2) for held in theirs for name in ours)
    return set(calls.values()), max(alive)


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(
    ("split", "bucket_bytes", "most"),
    [(own_tensors, 512, 4), (rows_of, 512, 2), (rows_of, 8192, 8)],
)
def test_each_is_computed_once_to_scan_and_once_to_send(split, bucket_bytes, most, delta):
    counts, alive = send_to_ranks([split], bucket_bytes=bucket_bytes, delta=delta)
    assert counts == {2}
    assert alive <= most


def test_memory_is_bounded_when_routes_need_a_shard_at_distant_times():
    def own_run(rank, size, wholes):
        return [wc.Shard.whole(*it) for it in list(wholes)[rank * 8 : (rank + 1) * 8]]

    _, alive = send_to_ranks([rows_of, own_run], bucket_bytes=512)
    assert alive <= 4 * 4 + 1  # one for each pair of the engines' ranks, and the newest


def test_they_are_quantised_as_stored_ones_are():
    ours, results = tensors(1), []
    spec = wc.TensorSpec("w0", torch.float32, SHAPE)
    whole = wc.LocalTensor(spec, [wc.Part(spec, wc.Box.whole(SHAPE), (0, 0))])
    for trainer in (doubling(ours), wc.Trainer(shards=[wc.Shard.whole("w0", ours["w0"] * 2)])):
        parameter = wc.Parameter.allocate(
            [whole], wc.quantised_layout(wc.Quantisation("fp8", (1, None)))
        )
        with job([trainer], [wc.Rollout(parameters=[parameter])], bucket_bytes=512) as it:
            it.update(1)
            it.check()
        results.append([tensor.float() for tensor in parameter.runtime])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("compute", "error", "words"),
    [
        (lambda it: it * torch.nan, wc.WeightsError, "a NaN in w0"),
        (lambda it: it[1:], wc.HookError, "computing w0"),
        (lambda it: it.double(), wc.HookError, "computing w0"),
        (lambda _: 1 / 0, wc.HookError, "computing w0.*division"),
        (torch.rand_like, wc.WeightsError, "changed w0"),
    ],
)
def test_wrong_values_are_refused(compute, error, words):
    with job([doubling(tensors(1), compute)], [taking(tensors(1))]) as it:
        with pytest.raises(error, match=words):
            it.update(1)
        assert it.engines[0].gate.version is None


def test_an_engine_cannot_receive_into_one():
    with pytest.raises(wc.UsageError, match="w0, which is computed"):
        wc.Parameter.from_shards("w0", doubling(tensors(1)).shards)
