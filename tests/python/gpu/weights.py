"""A small model that every process can make for itself, at any version."""

import torch
from processes import DEVICE, ON_GPU

import weightcast as wc

BUCKET_BYTES = 1 << 16
"""The model then goes round the ring twice."""


def values(version, *, sparse=False):
    """With `sparse`, one element in a hundred differs from one version to the next."""
    generator = torch.Generator().manual_seed(0 if sparse else version)

    def random(*shape, dtype):
        tensor = torch.randn(shape, generator=generator) * 30
        tensor.view(-1)[::100] = version
        return tensor.to(dtype)

    return {
        "dense": random(300, 1001, dtype=torch.bfloat16).to(DEVICE),
        "transposed": random(257, 300, dtype=torch.float32).to(DEVICE).t(),
        "strided": random(200, 256, dtype=torch.float16).to(DEVICE)[:, 1:200:2],
        "odd": random(7, dtype=torch.int64).to(DEVICE),
        "on the host": random(100, 33, dtype=torch.float32),
    }


def shards(tensors):
    return [wc.Shard.whole(name, tensor) for name, tensor in tensors.items()]


def trainer(tensors):
    return wc.Trainer(shards=shards(tensors))


def rollout(tensors, **fields):
    parameters = [wc.Parameter.from_shards(shard.name, [shard]) for shard in shards(tensors)]
    return wc.Rollout(parameters=parameters, **fields)


def write_late(tensors, new):
    """On a GPU the writes are still queued on return, as an optimizer's would be."""
    if ON_GPU:
        torch.cuda._sleep(200_000_000)  # clock cycles: about 0.1 s
    for name, tensor in tensors.items():
        tensor.copy_(new[name])


def differing(found, expected):
    """The names of the tensors whose bytes differ."""

    def raw(tensor):
        return tensor.contiguous().view(torch.uint8)

    return [name for name in expected if not torch.equal(raw(found[name]), raw(expected[name]))]


def served(engine, tensors, expected=values):
    """The version that a step gets at once, and the tensors that do not hold it."""
    with engine.gate.enter(timeout=0) as version:
        return version, differing(tensors, expected(version))
