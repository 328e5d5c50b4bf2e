"""PEFT models that are sharded over three ranks, which cuts most tensors unevenly."""

import copy
import os
import sys

import deepspeed
import peft
import pytest
import torch
import torch.distributed as dist
from gloo_ranks import assert_offers_its_share, gloo_ranks, job
from policies import EXPERTS, lora, merged, policy_of, quantised, with_adapters_of
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import weightcast as wc

RANKS = 3
BF16 = torch.bfloat16


@pytest.fixture(scope="module")
def on_ranks():
    with gloo_ranks(RANKS, preload=[__name__]) as run:
        yield run


def fsdp2(policy):
    mesh = init_device_mesh("cpu", (RANKS,))
    for layer in policy.get_base_model().model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(policy, mesh=mesh)


def fsdp1(policy, keeps_parameters=False):
    usual = peft.utils.other.fsdp_auto_wrap_policy(policy)

    def wraps(module, **arguments):  # PEFT's own policy overlooks an embedding's adapter.
        return usual(module=module, **arguments) or (type(module) is nn.ParameterDict and module)

    return FullyShardedDataParallel(
        policy,
        auto_wrap_policy=wraps,
        device_id=torch.device("cpu"),
        use_orig_params=keeps_parameters,
    )


def fsdp1_with_original_parameters(policy):
    return fsdp1(policy, keeps_parameters=True)


def zero3(policy):
    rank = str(dist.get_rank())
    os.environ.update(LOCAL_RANK=rank, RANK=rank, WORLD_SIZE=str(RANKS))
    # This kernel is optional, and DeepSpeed would compile it.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    zero = {"stage": 3, "reduce_bucket_size": 1 << 16, "stage3_param_persistence_threshold": 0}
    config = {"train_batch_size": RANKS, "zero_optimization": zero}
    config["bf16"] = {"enabled": next(policy.parameters()).dtype == BF16}
    return deepspeed.initialize(model=policy, config=config)[0]


def halve_what_trains(model):
    for parameter in model.parameters():
        if parameter.requires_grad:
            vars(parameter).get("ds_tensor", parameter).detach().mul_(0.5)


def floats(architecture, *targets, **settings):
    policy = policy_of(architecture, lora(*targets, **settings))
    return policy, copy.deepcopy(policy)


def qlora():
    storage = {"bnb_4bit_quant_storage": BF16, "bnb_4bit_compute_dtype": BF16}
    model, plain = quantised(load_in_4bit=True, bnb_4bit_use_double_quant=True, **storage)
    policy = policy_of(model, lora(), autocast_adapter_dtype=False)
    return policy.train(), with_adapters_of(policy, plain, lora()).to(BF16)


MODELS = {
    "lora": lambda: floats("llama", ["q_proj", "embed_tokens"], modules_to_save=["lm_head"]),
    "dora": lambda: floats("llama", ["q_proj", "embed_tokens"], use_dora=True),
    "experts": lambda: floats("qwen3-moe", target_parameters=EXPERTS),
    "qlora": qlora,
}


def follow(store, shard, name):
    policy, twin = MODELS[name]()
    wrapped = shard(policy)
    trainer, received = wc.from_module(wrapped), {}
    with job(store, trainer, received) as broadcaster:
        broadcaster.update(1)
        held = dict(received)
        torch.testing.assert_close(held, first := merged(twin))

        received.clear()
        halve_what_trains(wrapped)
        halve_what_trains(twin)
        broadcaster.update(2)
        broadcaster.check()
        torch.testing.assert_close(held | received, second := merged(twin))
    assert set(received) == {it for it in first if not torch.equal(first[it], second[it])}
    if shard is zero3:  # The others cut by rows, which are few here.
        assert_offers_its_share(trainer, second, RANKS)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("shard", [fsdp2, fsdp1, fsdp1_with_original_parameters, zero3])
def test_ranks_send_what_merge_and_unload_saves(on_ranks, shard, name):
    on_ranks(follow, shard, name)


class Largest(TorchDispatchMode):
    """The most elements of any plain tensor that an operator has given."""

    elements = 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if type(result) is torch.Tensor and not result.is_meta:
            self.elements = max(self.elements, result.numel())
        return result


def compute_own_rows(_store, is_dora):
    layers = nn.Sequential(nn.Linear(96, 96))
    policy = policy_of(layers, lora(["0"], use_dora=is_dora))
    trainer = wc.from_module(fully_shard(policy, mesh=init_device_mesh("cpu", (RANKS,))))
    if dist.get_rank() == 0:
        trainer.get_shards()  # as a rank does alone when it sleeps
    with Largest() as largest:
        trainer.gather()
        (values,) = [it.compute() for it in trainer.get_shards() if it.compute]
    assert largest.elements == values.numel() == 96 * 96 // RANKS


@pytest.mark.parametrize("is_dora", [False, True])
def test_no_rank_makes_a_whole_weight(on_ranks, is_dora):
    on_ranks(compute_own_rows, is_dora)
