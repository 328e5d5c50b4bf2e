"""Ranks in one Gloo group. They are forks of one process, so they import torch only once."""

import contextlib
import datetime
import itertools
import multiprocessing
import traceback

import torch.distributed as dist
from jobs import DEADLINE, assert_same, options

import weightcast as wc

_jobs = itertools.count()


def _serve(rank, size, port, pipe):
    timeout = datetime.timedelta(seconds=DEADLINE)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        function, arguments = pipe.recv()
        try:
            function(store, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


@contextlib.contextmanager
def gloo_ranks(size, preload):
    """Gives `run(function, *arguments)`, which has each rank call it with the store before them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    _store, port = wc.host_store()
    pipes, processes = [], []
    for rank in range(size):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        process = context.Process(target=_serve, args=(rank, size, port, theirs), daemon=True)
        processes.append(process)
        process.start()
        theirs.close()

    def run(function, *arguments):
        for pipe in pipes:
            pipe.send((function, arguments))
        replies = [pipe.recv() if pipe.poll(2 * DEADLINE) else "no reply" for pipe in pipes]
        assert not any(replies), next(filter(None, replies))

    try:
        yield run
    finally:
        for process in processes:
            process.kill()
            process.join()


def job(store, trainer, received, **changes):
    """Each rank trains, and also receives everything."""
    seat = {"rank": dist.get_rank(), "size": dist.get_world_size(), "engines": 0}
    world = wc.join_trainer(store, **seat, name=f"job-{next(_jobs)}", join_timeout=DEADLINE)
    return wc.Broadcaster(
        world, trainer, wc.into_loader(received.__setitem__), options=options(**changes)
    )


def assert_sends(store, trainer, expected, **changes):
    received = {}
    with job(store, trainer, received, **changes) as broadcaster:
        broadcaster.update(1)
        broadcaster.check()
    assert_same(received, expected)


def assert_offers_its_share(trainer, expected, ways):
    """`ways` ranks share the model."""
    offered = sum(it.view.numel() for it in trainer.get_shards())
    assert offered <= 1.1 * sum(it.numel() for it in expected.values()) / ways
