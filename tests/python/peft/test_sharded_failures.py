"""What goes wrong on one rank reaches all of them, although they gather in each update."""

import pytest
import torch
import torch.distributed as dist
from gloo_ranks import gloo_ranks, job
from policies import lora, merged, policy_of
from tiny_models import tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import weightcast as wc


@pytest.fixture(scope="module")
def on_ranks():
    with gloo_ranks(2, preload=[__name__]) as run:
        yield run


def fail_on_rank_1(store, culprit):
    config = lora(["q_proj"], use_dora=True)
    policy = fully_shard(policy_of("llama", config), mesh=init_device_mesh("cpu", (2,)))
    is_failing, received = False, {}

    def fail(step):
        if is_failing and culprit in step:
            raise KeyError("no luck")

    def get(name, tensor):
        fail(name)
        return tensor.double() if "lora_" in name else tensor  # The gathers have that dtype.

    trainer = wc.from_module(policy, get=get)
    trainer.source_ready = lambda _: fail("source_ready")
    error, words = (
        (wc.PlanError, "version 2") if culprit == "version" else (wc.HookError, "no luck")
    )
    with job(store, trainer, received) as broadcaster:
        is_failing = dist.get_rank() == 1
        with pytest.raises(error, match=words):
            broadcaster.update(1 + (is_failing and culprit == "version"))
        assert not received
        is_failing = False
        broadcaster.update(3)
    torch.testing.assert_close(received, merged(policy_of("llama", config)))


@pytest.mark.parametrize("culprit", ["version", "source_ready", "lora_B", "base_layer"])
def test_no_rank_is_left_waiting_in_a_gather(on_ranks, culprit):
    on_ranks(fail_on_rank_1, culprit)


def fail_before_a_converter(store):
    model = fully_shard(tiny("kimi-k2.5"), mesh=init_device_mesh("cpu", (2,)))
    is_failing = False
    trainer = wc.from_module(model, get=lambda _, it: None if is_failing else it)
    with job(store, trainer, {}) as broadcaster:
        is_failing = dist.get_rank() == 1
        with pytest.raises(wc.HookError, match=r"rank 1.*`get` returned NoneType"):
            broadcaster.update(1)
        is_failing = False
        broadcaster.update(2)


def test_nor_in_the_gather_for_a_converter_that_cannot_be_traced(on_ranks):
    on_ranks(fail_before_a_converter)
