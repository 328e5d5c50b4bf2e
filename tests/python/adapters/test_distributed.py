"""Runs sharded_cases.py. The ranks are forks of one process, so they import torch only once."""

import datetime
import multiprocessing
import traceback

import pytest
import torch
import torch.distributed as dist
from jobs import DEADLINE
from sharded_cases import CASES, RANKS

import weightcast as wc
from weightcast._adapters._dtensor import Split, held_indices


def serve(rank, port, pipe):
    timeout = datetime.timedelta(seconds=DEADLINE)
    store = dist.TCPStore("127.0.0.1", port, timeout=timeout)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timeout)
    while name := pipe.recv():
        try:
            CASES[name](store)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


@pytest.fixture(scope="module")
def ranks():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    _store, port = wc.host_store()
    pipes, processes = [], []
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        pipes.append(ours)
        processes.append(context.Process(target=serve, args=(rank, port, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
    yield pipes
    for process in processes:
        process.kill()
        process.join()


@pytest.mark.parametrize("name", CASES)
def test_on_four_ranks(ranks, name):
    for pipe in ranks:
        pipe.send(name)
    replies = [pipe.recv() if pipe.poll(2 * DEADLINE) else "no reply" for pipe in ranks]
    assert not any(replies), "\n".join(filter(None, replies))


def test_uneven_rows_are_those_that_fsdp_holds_on_a_larger_mesh():
    # Tensor parallelism leaves 5 rows and 4, and fully_shard then cuts each of those in four.
    held = [[[0, 1], [2, 3], [4], []], [[5], [6], [7], [8]]]
    for tp in range(2):
        for dp in range(4):
            splits = [Split(ways=4, ours=dp, blocks=2), Split(ways=2, ours=tp)]
            assert held_indices(torch.arange(9), splits).tolist() == held[tp][dp]
