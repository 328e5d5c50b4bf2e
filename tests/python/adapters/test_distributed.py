"""Runs sharded_cases.py and fsdp1_cases.py on four ranks, and checks the arithmetic of boxes."""

import itertools

import fsdp1_cases
import pytest
import torch
from gloo_ranks import gloo_ranks
from sharded_cases import CASES, RANKS

from weightcast._adapters._dtensor import Split, held_indices
from weightcast._adapters._holding import FlatHolding


@pytest.fixture(scope="module")
def on_ranks():
    with gloo_ranks(RANKS, preload=[__name__]) as run:
        yield run


@pytest.mark.parametrize("name", CASES)
def test_on_four_ranks(on_ranks, name):
    on_ranks(CASES[name])


@pytest.mark.parametrize("keeps_parameters", [False, True], ids=["flat", "use_orig_params"])
@pytest.mark.parametrize("name", fsdp1_cases.CASES)
def test_fsdp1(on_ranks, name, keeps_parameters):
    on_ranks(fsdp1_cases.CASES[name], keeps_parameters)


def test_uneven_rows_are_those_that_fsdp_holds_on_a_larger_mesh():
    # Tensor parallelism leaves 5 rows and 4, and fully_shard then cuts each of those in four.
    held = [[[0, 1], [2, 3], [4], []], [[5], [6], [7], [8]]]
    for tp in range(2):
        for dp in range(4):
            splits = [Split(ways=4, ours=dp, blocks=2), Split(ways=2, ours=tp)]
            assert held_indices(torch.arange(9), splits).tolist() == held[tp][dp]


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["contiguous", "permuted"])
def test_every_run_of_a_flattened_tensor_is_a_few_boxes(order):
    flat = torch.arange(24)
    whole = flat.view(2, 1, 3, 4).permute(order)
    for start, stop in itertools.combinations_with_replacement(range(25), 2):
        holding = FlatHolding(whole.shape, range(start, stop), whole.stride())
        views = holding.views(flat[start:stop].clone())
        assert len(views) <= 5
        assert sorted(it for view in views for it in view.flatten().tolist()) == [
            *range(start, stop)
        ]
        for box, view in zip(holding.boxes, views, strict=True):
            sides = zip(box.offset, box.extent, strict=True)
            assert torch.equal(view, whole[tuple(slice(at, at + size) for at, size in sides)])
