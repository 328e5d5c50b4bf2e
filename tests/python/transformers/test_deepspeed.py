"""The real DeepSpeed on three ranks, which pads most partitions. Its own gather is the oracle."""

import copy
import os
import sys

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus
from deepspeed.runtime.zero import GatheredParameters
from gloo_ranks import assert_offers_its_share, assert_sends, job
from jobs import assert_same, sent_by
from tiny_models import saved_with, tiny

import weightcast as wc

RANKS = 3
STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 20}  # The norms stay gathered.


def initialised(model, zero, **settings):
    rank = str(dist.get_rank())
    os.environ.update(LOCAL_RANK=rank, RANK=rank, WORLD_SIZE=str(RANKS))
    # This kernel is optional, and DeepSpeed would compile it.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    config = settings | {
        "train_batch_size": RANKS,
        "zero_optimization": zero | {"reduce_bucket_size": 1 << 16},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    optimizer = torch.optim.AdamW([it for it in model.parameters() if it.requires_grad], lr=0.05)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def gathered(engine):
    with GatheredParameters(list(engine.parameters())):
        return {name: it.clone() for name, it in engine.module.state_dict().items()}


def follow_training(store, architecture, zero, settings):
    model = tiny(architecture).train()
    plain = copy.deepcopy(model).to(torch.bfloat16 if "bf16" in settings else torch.float32)
    model.model.layers[0].self_attn.q_proj.requires_grad_(False)
    engine = initialised(model, zero, **settings)
    tokens = torch.arange(8).view(1, 8) + dist.get_rank()
    trainer, received, last = wc.from_module(engine), {}, None
    with job(store, trainer, received) as broadcaster:
        for version in 1, 2:
            engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
            engine.step()
            if version == 2:
                with torch.no_grad():
                    engine(tokens, use_cache=False)  # which leaves parameters gathered
            states = [vars(it).get("ds_status") for it in model.parameters()]
            broadcaster.update(version)
            broadcaster.check()
            assert states == [vars(it).get("ds_status") for it in model.parameters()]
            assert_same(received, expected := saved_with(plain, gathered(engine)))
            assert last is None or not torch.equal(last, expected["model.norm.weight"])
            last = expected["model.norm.weight"]
    assert_offers_its_share(trainer, expected, RANKS if zero["stage"] == 3 else 1)
    assert_sends(store, wc.from_module(engine.module), expected)


@pytest.mark.parametrize(
    ("architecture", "zero", "settings"),
    [
        ("llama-tied", {"stage": 1}, {}),
        ("llama", {"stage": 2}, {"bf16": {"enabled": True}}),
        ("llama-tied", STAGE_3, {}),
        ("qwen3-moe", STAGE_3, {"bf16": {"enabled": True}}),
        ("llama", STAGE_3 | {"zero_hpz_partition_size": RANKS}, {}),
        ("mixtral", STAGE_3 | {"offload_param": {"device": "cpu"}}, {}),
    ],
    ids=["stage 1", "stage 2", "stage 3", "fused experts", "hpZ", "offloaded"],
)
def test_updates_follow_training(on_ranks, architecture, zero, settings):
    on_ranks(follow_training, architecture, zero, settings)


def edit_while_gathered(store):
    model = tiny("llama")
    before = copy.deepcopy(model.state_dict())
    trainer = wc.from_module(initialised(model, STAGE_3))
    with GatheredParameters(list(model.parameters())):
        model.lm_head.weight.data.neg_()  # as TRL merges adapters
        assert_sends(store, trainer, before | {"lm_head.weight": -before["lm_head.weight"]})
    assert_sends(store, trainer, before)
    negated = wc.from_module(model, get=lambda _, partition: -partition)
    assert_sends(store, negated, {name: -it for name, it in before.items()})


def test_what_a_program_has_gathered_or_gets_is_sent(on_ranks):
    on_ranks(edit_while_gathered)


def refuse(_):
    model = tiny("llama")
    trainer = wc.from_module(model)
    initialised(model, STAGE_3)
    with pytest.raises(wc.Error, match="sharded in another way"):
        sent_by(trainer)
    with pytest.raises(wc.UsageError, match="partitioned by DeepSpeed ZeRO-3"):
        wc.into_module(model)

    # These states need NVMe, a GPU or an older release, so they are set here.
    partition = model.lm_head.weight.ds_tensor
    for name, value, cause in [
        ("ds_quant_scale", torch.ones(1), "holds lm_head.weight quantised"),
        ("status", PartitionedParamStatus.NOT_AVAILABLE, "swapped lm_head.weight out to NVMe"),
        ("ds_numel", model.lm_head.weight.ds_numel, "lm_head.weight .* MiCS"),
    ]:
        setattr(partition, name, value)
        with pytest.raises(wc.Error, match=cause):
            sent_by(wc.from_module(model))


def test_partitions_that_cannot_be_read_are_refused(on_ranks):
    on_ranks(refuse)
