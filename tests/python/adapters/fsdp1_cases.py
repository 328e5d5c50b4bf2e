"""FullyShardedDataParallel on four ranks. The oracle is its own full state_dict."""

import copy
import itertools

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_offers_its_share, assert_sends, job
from jobs import assert_same, scramble
from sharded_cases import RANKS, mlp, square, weights_of
from tiny_models import saved_with, tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import weightcast as wc

CASES = {}
HALF = MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)


def case(function):
    CASES[function.__name__] = function
    return function


def flattened(model, keeps_parameters, strategy="FULL_SHARD", **arguments):
    return FullyShardedDataParallel(
        model,
        device_id=torch.device("cpu"),
        use_orig_params=keeps_parameters,
        sharding_strategy=ShardingStrategy[strategy],
        **arguments,
    )


def follow_training(store, keeps_parameters, architecture, ways, **arguments):
    model = tiny(architecture)
    plain, layer = copy.deepcopy(model), type(model.model.layers[0])
    wrapped = flattened(
        model, keeps_parameters, auto_wrap_policy=ModuleWrapPolicy([layer]), **arguments
    )
    apply_activation_checkpointing(wrapped, check_fn=lambda it: isinstance(it, layer))
    optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.5)
    tokens = torch.arange(8).view(1, 8) + dist.get_rank()
    trainer, received = wc.from_module(wrapped), {}
    with job(store, trainer, received) as broadcaster:
        broadcaster.update(1)
        assert_same(received, before := saved_with(plain, plain.state_dict()))
        wrapped(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        expected = saved_with(plain, copy.deepcopy(wrapped.state_dict()))
        assert not torch.equal(expected["model.norm.weight"], before["model.norm.weight"])
        broadcaster.update(2)
        assert_same(received, expected)

        wrapped(tokens, use_cache=False)  # which leaves at least the root unsharded
        broadcaster.update(3)
        broadcaster.check()
        assert_same(received, expected)
    assert_offers_its_share(trainer, expected, ways)
    assert_sends(store, wc.from_module(wrapped), expected)


@case
def fused_experts_in_mixed_precision(store, keeps_parameters):
    follow_training(store, keeps_parameters, "qwen3-moe", RANKS, mixed_precision=HALF)


@case
def tied_weights_that_stay_gathered(store, keeps_parameters):
    follow_training(store, keeps_parameters, "llama-tied", RANKS, strategy="SHARD_GRAD_OP")


@case
def hybrid_shards(store, keeps_parameters):
    mesh = square()
    groups = mesh.get_group("inner"), mesh.get_group("outer")
    arguments = {"strategy": "HYBRID_SHARD", "process_group": groups}
    follow_training(store, keeps_parameters, "mixtral", 2, **arguments)


@case
def no_shards_in_mixed_precision(store, keeps_parameters):
    follow_training(store, keeps_parameters, "llama", 1, strategy="NO_SHARD", mixed_precision=HALF)


@case
def channels_last_and_a_buffer_that_is_narrowed_later(store, keeps_parameters):
    model = scramble(nn.Conv2d(3, 5, 2), 0).to(memory_format=torch.channels_last)
    model.register_buffer("scale", torch.full([2], 0.5))
    expected, received = weights_of(model), {}
    wrapped = flattened(model, keeps_parameters, mixed_precision=HALF)
    with job(store, wc.from_module(wrapped), received) as broadcaster:
        wrapped(torch.ones(1, 3, 2, 2))
        assert model.scale.dtype == torch.bfloat16
        broadcaster.update(1)
    assert_same(received, expected)


@case
def edits_of_summoned_parameters_are_sent(store, keeps_parameters):
    model = mlp(3, 9, 5)
    expected = {name: -it for name, it in weights_of(model).items()}
    wrapped = flattened(model, keeps_parameters, mixed_precision=HALF)
    trainer = wc.from_module(wrapped)
    with FullyShardedDataParallel.summon_full_params(wrapped):
        for parameter in model.parameters():
            parameter.data.neg_()
        assert_sends(store, trainer, expected)
    assert_sends(store, trainer, expected)


@case
def new_memory_is_followed(store, keeps_parameters):
    model = mlp(3, 9, 5)
    expected = {name: -it for name, it in weights_of(model).items()}
    wrapped = flattened(model, keeps_parameters)
    trainer = wc.from_module(wrapped)
    assert_sends(store, wc.from_module(wrapped, get=lambda _, local: -local), expected)
    for parameter in wrapped.parameters():
        parameter.data = -parameter.data
    assert_sends(store, trainer, expected)


@case
def a_module_inside_the_wrapper_is_refused(_, keeps_parameters):
    inner = mlp(4, 4)
    wrapper = flattened(inner, keeps_parameters)
    for module in inner, inner[0]:
        with pytest.raises(wc.UsageError, match="pass the outermost FullyShardedDataParallel"):
            wc.from_module(module)
    for module in itertools.chain([wrapper], inner.modules()):
        with pytest.raises(wc.UsageError, match="partitioned by FullyShardedDataParallel"):
            wc.into_module(module)
