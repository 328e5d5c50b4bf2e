"""The tracer, against the same code on tensors that hold their own indices."""

import math
import random

import pytest
import torch
from torch.nn.functional import pad

from weightcast._tracing._rearrangements import rearrangements_of
from weightcast._tracing._regions import boxes_read
from weightcast._tracing._sandbox import Sandbox
from weightcast._tracing._tracer import Tracer

SHAPES = {"a": (4, 6, 2), "b": (12, 4), "c": (48,)}
SIZE = 48


def numbered():
    """Every element of every source differs from all others, and from zero."""
    return {
        name: torch.arange(SIZE, dtype=torch.float64).view(shape) + 1 + at * SIZE
        for at, (name, shape) in enumerate(SHAPES.items())
    }


def traced(code):
    with Tracer() as tracer:
        result = code({name: tracer.source(name, torch.float64, it) for name, it in SHAPES.items()})
    return tracer, result


def rebuilt(composite):
    tensor, sources = torch.zeros(composite.shape, dtype=torch.float64), numbered()
    for region in composite.regions:
        box = tuple(slice(at, at + n) for at, n in zip(region.offset, region.extent, strict=True))
        tensor[box] = region.view_of(sources[region.source])
    return tensor


def random_step(choose, tensor, sources):
    dim = choose.randrange(tensor.dim())
    size = tensor.shape[dim]
    start = choose.randrange(size)
    length = choose.randint(1, size - start)
    match choose.randrange(12):
        case 0:
            return tensor.narrow(dim, start, length)
        case 1:
            return tensor.permute(choose.sample(range(tensor.dim()), tensor.dim()))
        case 2:
            rows = choose.choice([n for n in range(1, 13) if tensor.numel() % n == 0])
            return tensor.reshape(rows, -1)
        case 3:
            return tensor.contiguous()
        case 4:
            return torch.cat([tensor.narrow(dim, start, length), tensor], dim)
        case 5 if tensor.dim() < 4:
            return torch.stack(tensor.chunk(1) * 2, dim)
        case 6 if tensor.dim() > 1:
            return tensor.select(dim, start)
        case 7:
            return tensor.transpose(0, dim)[::2]
        case 8:
            other = choose.choice(list(sources.values())).flatten()
            return torch.cat([tensor.flatten(), other[: choose.randint(1, SIZE)]])
        case 9:
            return tensor.repeat_interleave(2, dim)
        case 10:
            index = torch.tensor([*range(start, start + length), -1]).to(tensor.device)
            return tensor[(slice(None),) * dim + (index,)]
        case _:
            made = torch.empty(tensor.shape, dtype=tensor.dtype)
            for first, count in ((0, start), (start, size - start)):
                made.narrow(dim, first, count).copy_(tensor.narrow(dim, first, count))
            return made


def random_code(seed, last=lambda tensor: tensor):
    def code(sources):
        choose = random.Random(seed)
        tensor = choose.choice(list(sources.values()))
        for _ in range(choose.randint(1, 6)):
            tensor = random_step(choose, tensor, sources)
        return last(tensor)

    return code


@pytest.mark.parametrize("is_inference", [False, True])
def test_code_that_only_moves_values_gives_the_boxes_that_it_moves(is_inference):
    followed = 0
    for seed in range(300):
        with torch.inference_mode(is_inference):
            tracer, result = traced(code := random_code(seed))
        if composite := tracer.composite(result):
            followed += 1
            assert rebuilt(composite).equal(code(numbered())), seed
    assert followed > 285  # the rest are too many boxes


def test_rearrangements_hold_what_the_code_puts_in_their_boxes():
    followed = 0
    for seed in range(300):
        tracer, result = traced(code := random_code(seed))
        boxes = rearrangements_of(tracer.moves_of(result), tuple(result.shape), lambda it: it)
        followed += boxes is not None
        rest = code(numbered()).clone()
        for it in boxes or ():
            assert len({move.source for move in it.moves}) == 1
            sides = zip(it.box.offset, it.box.extent, strict=True)
            place = rest[tuple(slice(at, at + size) for at, size in sides)]
            assert place.equal(it.make(numbered(), torch.float64)), seed
            place.zero_()
        assert boxes is None or not rest.any()
    assert followed > 250  # in the rest, two sources share a box


@pytest.mark.parametrize("last", [torch.neg, lambda it: it.sum(0), lambda it: it.flip(0)])
def test_code_that_computes_needs_only_the_boxes_that_it_reads(last):
    spared = 0
    for seed in range(100):
        tracer, result = traced(code := random_code(seed, last))
        assert tracer.composite(result) is None
        moves, sources = tracer.moves_of(result), numbered()
        sparse = {name: torch.zeros_like(it) for name, it in sources.items()}
        for name, shape in SHAPES.items():
            for box in boxes_read([it for it in moves if it.source == name], shape):
                index = tuple(
                    slice(at, at + n) for at, n in zip(box.offset, box.extent, strict=True)
                )
                sparse[name][index] += sources[name][index]  # so boxes must not overlap
            spared += 0 < sparse[name].count_nonzero() < math.prod(shape)
        assert code(sparse).equal(code(sources)), seed
    assert spared > 20


def overwritten(write):
    def code(sources):
        tensor = sources["b"].clone()
        write(tensor[2:4], sources["c"][:8].view(2, 4))
        return tensor

    return code


@pytest.mark.parametrize(
    "code",
    [
        overwritten(lambda part, _: part.zero_()),
        overwritten(lambda part, _: part.fill_(2)),
        overwritten(lambda part, _: part.add_(1)),
        overwritten(lambda part, other: torch.neg(other, out=part)),
        overwritten(lambda part, other: part.copy_(pad(other[:, :2], (0, 2)))),
        overwritten(lambda part, other: part.masked_fill_(other > 0, 0)),
        lambda sources: sources["b"].mul_(2)[:2],
        lambda sources: sources["b"].half().double(),
        lambda sources: sources["b"].view(torch.int64),
        lambda sources: sources["b"].view(torch.uint8),
        lambda sources: pad(sources["b"], (0, 1)),
        lambda sources: sources["b"][: int(sources["b"][0, 0].item())],
    ],
)
def test_nothing_else_passes_for_a_move(code):
    tracer, result = traced(code)
    assert tracer.composite(result) is None


@pytest.mark.parametrize("write", [lambda it, new: it.copy_(new), lambda it, _: it[1:].add_(1)])
def test_neither_mode_changes_a_tensor_that_existed_before(write):
    live = torch.ones(SIZE, dtype=torch.float64)
    traced(lambda sources: write(live, sources["c"]))
    with Sandbox(torch.device("cpu"), lambda tensor: tensor):
        write(live, numbered()["c"])
        seen = live.sum().item()
    assert live.equal(torch.ones_like(live))
    expected = torch.ones_like(live)
    write(expected, numbered()["c"])
    assert seen == expected.sum()
