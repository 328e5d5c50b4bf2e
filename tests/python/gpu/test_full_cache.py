"""torch's cache has reserved nearly all of the GPU, as after a training step, and uses none of it.

Nothing else may use the GPU meanwhile.
"""

import pytest
import torch
import weights
from processes import DEVICE, TIMEOUT, Route, run

MIB = 1 << 20
BUCKET_BYTES = 32 * MIB
LEFT_FREE = 32 * MIB
VERSIONS = (1, 2)


def values(version):
    """Eight buckets, which fill a ring."""
    generator = torch.Generator(DEVICE).manual_seed(version)
    shape = (BUCKET_BYTES // 4,)
    return {f"w{i}": torch.randn(shape, device=DEVICE, generator=generator) for i in range(8)}


def free_bytes():
    return torch.cuda.mem_get_info()[0]


def reserve_down_to(free):
    """The blocks go back to torch's cache on return."""
    blocks = []
    for size in (1024 * MIB, 128 * MIB, 16 * MIB):
        while free_bytes() >= free + size:
            blocks.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))


def fill_caches(rank, version):
    """A process can empty only its own cache, so each of the two gets half of the GPU."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    rank.meet(f"emptied {version}")
    for turn in range(2):
        if turn == rank.number:
            reserve_down_to(LEFT_FREE if turn else free_bytes() // 2)
        rank.meet(f"filled {version} {turn}")
    free, cached = free_bytes(), torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    assert free < 2 * BUCKET_BYTES, f"a ring could fit in the {free} bytes that are free"
    assert cached > 2048 * MIB, f"the cache has only {cached} bytes to give"
    rank.meet(f"full {version}")


def send(rank):
    held = values(0)
    with rank.join(weights.trainer(held), bucket_bytes=BUCKET_BYTES) as trainer:
        for version in VERSIONS:
            weights.write_late(held, values(version))
            fill_caches(rank, version)
            trainer.update(version)
            trainer.release()  # The next update makes its ring and communicator again.
        rank.meet("done")


def receive(rank):
    held = values(0)
    seen = []
    with rank.join(weights.rollout(held), bucket_bytes=BUCKET_BYTES) as engine:
        for version in VERSIONS:
            fill_caches(rank, version)
            engine.receive(TIMEOUT)
            engine.release()
            torch.cuda.empty_cache()  # The comparison's own kernels need room to load.
            seen.append(weights.served(engine, held, values))
        rank.meet("done")
    return seen


@pytest.mark.parametrize("route", [Route.wire, Route.colocated])
def test_an_update_succeeds(route):
    _, seen = run(route, [send], [receive])
    assert seen == [(version, []) for version in VERSIONS]
