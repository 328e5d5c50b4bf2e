"""Small jobs in one process, whose ranks are threads."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import weightcast as wc

DEADLINE = 60.0


def options(**changes):
    return wc.Options(**{"timeout": DEADLINE, "join_timeout": DEADLINE} | changes)


def alone(trainer, rollout, **changes):
    """A job of one rank, which has both roles."""
    world = wc.join_trainer(dist.HashStore(), rank=0, size=1, engines=0)
    return wc.Broadcaster(world, trainer, rollout, options=options(**changes))


def sending(tensors, **arguments):
    shards = [wc.Shard.whole(name, tensor) for name, tensor in tensors.items()]
    return wc.Trainer(shards=shards, **arguments)


def sent_by(trainer):
    received = {}
    with alone(trainer, wc.into_loader(received.__setitem__)) as job:
        job.update(1)
    return received


@contextlib.contextmanager
def trainer_thread(trainer, work, **changes):
    """Runs `work(broadcaster)` on a trainer rank. Gives an engine's World, and work's future."""
    store = dist.HashStore()

    def run():
        world = wc.join_trainer(store, rank=0, size=1, engines=1, join_timeout=DEADLINE)
        with wc.Broadcaster(world, trainer, options=options(**changes)) as broadcaster:
            return work(broadcaster)

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run)
        yield wc.join_engine(store, engine=0, join_timeout=DEADLINE), future


def assert_same(found, expected):
    assert sorted(found) == sorted(expected)
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)


def scramble(model, seed):
    """Gives every weight values of its own. Initial ones are often all 0 or all 1."""
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(torch.randn(tensor.shape, generator=generator) / 8)
    return model
