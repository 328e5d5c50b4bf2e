"""A trainer's tensors, and an engine's copy of them."""

import contextlib

import ranks
import torch

import weightcast as wc


def weights(seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(8, 6, generator=generator) for name in ("a", "b")}


def shards(tensors):
    return [wc.Shard.whole(name, tensor) for name, tensor in tensors.items()]


def parameters(tensors):
    return [wc.Parameter.from_shards(shard.name, [shard]) for shard in shards(tensors)]


def trainer(tensors=None, **fields):
    return wc.Trainer(shards=shards(tensors or weights()), **fields)


def rollout(tensors=None, **fields):
    return wc.Rollout(parameters=parameters(tensors or weights(1)), **fields)


def pair(sender, receiver, options=None, **join_options):
    return ranks.broadcasters([sender], [[receiver]], options, **join_options)


@contextlib.contextmanager
def served(sender, receiver, options=None, **join_options):
    """Like `pair`, with the engine serving."""
    with pair(sender, receiver, options, **join_options) as (source, engine), engine.serve():
        yield source, engine


def equal(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def outcomes(*functions):
    """Calls all at once, and gives what each returned or raised."""

    def outcome(function):
        try:
            return function()
        except BaseException as error:
            return error

    return ranks.in_threads(
        *(lambda function=function: outcome(function) for function in functions)
    )


def raising(error):
    def hook(*_):
        raise error

    return hook
