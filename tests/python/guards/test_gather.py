"""Hooks that may run collectives run on every trainer rank, or on none."""

import pytest
import ranks
import torch
from guarded import job, sending, taking

import weightcast as wc

CALLS = {
    "update": lambda it: it.update(1),
    "other version": lambda it: it.update(2),
    "check": wc.Broadcaster.check,
    "together": lambda it: it.together(lambda: None),
}


def disagree(trainers, calls):
    def refused(trainer, call):
        with pytest.raises(wc.PlanError, match="make the same calls"):
            CALLS[call](trainer)

    with job(trainers, [taking({"w": torch.zeros(4)})]) as it:
        pairs = zip(it.trainers, calls, strict=True)
        ranks.in_threads(*(lambda pair=pair: refused(*pair) for pair in pairs))


@pytest.mark.parametrize(
    ("calls", "expected"),
    [
        (["update", "other version"], [0, 1]),
        (["check", "update"], [0, 1]),
        (["update", "together"], [0, 1]),
        (["together", "update"], []),
    ],
)
def test_ranks_that_disagree_gather_alike(calls, expected):
    gathered = []
    trainers = [
        sending({"w": torch.ones(4)}, gather=lambda rank=rank: gathered.append(rank))
        for rank in range(2)
    ]
    disagree(trainers, calls)
    assert sorted(gathered) == expected


@pytest.mark.parametrize("calls", [["update", "check"], ["check", "update"]])
def test_ranks_that_disagree_read_their_streams_alike(calls):
    reads = [0, 0]

    def stream(rank):
        reads[rank] += 1
        yield "w", torch.ones(4)

    disagree([wc.from_stream(lambda rank=rank: stream(rank)) for rank in range(2)], calls)
    assert reads[0] == reads[1]
