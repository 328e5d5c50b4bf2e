"""A trainer rank dies while an engine is in its first layout.

On a GPU, the engine's NCCL kernel is then waiting for that rank. The layout's first launch of a
kernel waits for the GPU to drain, and holds up other threads' CUDA calls meanwhile. So the engine
recovers only if hearing of the death, and aborting NCCL, take no such call.
"""

import threading
import time
from functools import partial

import pytest
import torch
from processes import DEVICE, ON_GPU, Job, Route

import weightcast as wc

SHAPE = (256, 512)
SPECS = [wc.TensorSpec(f"layer{index}", torch.float32, SHAPE) for index in range(6)]
TIMEOUT = 25 if ON_GPU else 4
# A trainer sends each tensor of its stream before it reads on. The engine's ring has room for the
# whole model, so it posts its receives far ahead.
OPTIONS = {"timeout": TIMEOUT, "max_open_bytes": 0, "bucket_bytes": 1 << 18, "ring_slots": 16}
STALL = 3
"""The victim stops before this tensor, and the one before it has the layout."""


class FirstLaunches(wc.Layout):
    def __init__(self, rank):
        self._rank = rank

    def post_process(self, parameter, canonical):
        time.sleep(0.3)  # The rank posts its next receives meanwhile.
        self._rank.tell("in a layout")
        parameter.runtime[0].copy_(canonical[0].erfinv().cumsum(1).sort(0).values)
        self._rank.wait_for("killed")


def failure_of(call):
    with pytest.raises(wc.RankError) as caught:
        call()
    return caught.type, caught.value.rank, str(caught.value)


def train(rank, victim):
    tensor = torch.full(SHAPE, 0.5, device=DEVICE)

    def stream():
        for index, spec in enumerate(SPECS):
            if rank.number == victim and index == STALL:
                rank.tell("stalled")
                threading.Event().wait()
            yield spec.name, tensor

    role = wc.Trainer(stream=wc.Stream(stream, manifest=SPECS), gpu=0 if ON_GPU else None)
    with rank.join(role, **OPTIONS) as trainer:
        return failure_of(lambda: trainer.update(1))


def serve(rank):
    def parameter(spec):
        shard = wc.Shard.whole(spec.name, torch.zeros(SHAPE, device=DEVICE))
        plain = wc.Parameter.from_shards(spec.name, [shard])
        if spec is not SPECS[STALL - 1]:
            return plain
        return wc.Parameter(plain.name, plain.canonical, plain.runtime, FirstLaunches(rank))

    rollout = wc.Rollout(parameters=[parameter(spec) for spec in SPECS], initial_version=0)
    with rank.join(rollout, **OPTIONS) as engine:
        failure = failure_of(engine.receive)
        assert engine.gate.version is None, "the engine serves half of an update"
    # Waiting for the whole GPU would hang if a kernel of NCCL's were still running.
    if ON_GPU:
        torch.cuda.synchronize()
    return failure


# Rank 0 leads the update. When it lives, it also decides whom to blame.
@pytest.mark.parametrize("victim", [0, 1])
def test_the_survivors_blame_the_dead_rank_and_do_not_hang(victim):
    with Job(Route.wire, [partial(train, victim=victim)] * 2, [serve]) as job:
        job.wait_for("stalled")
        job.wait_for("in a layout")
        time.sleep(0.5)  # The layout reaches its first launch meanwhile.
        job.kill(victim)
        job.tell("killed")
        failures = job.results(within=TIMEOUT + 20)
    assert len(failures) == 2
    for kind, blamed, message in failures:
        assert issubclass(kind, wc.LostRankError | wc.TransportError), message
        assert blamed == victim, message
