"""What `from_megatron` sends of one real Megatron model, in this process."""

import dataclasses
import gc
import json
import weakref

import models
import pytest
import ranks
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.module import Float16Module
from one_rank import DEEPSEEK, FP8, NORM, QWEN, assert_equal, build, exported, loading, sent

import weightcast as wc

pytestmark = pytest.mark.usefixtures("process_group")


def test_the_config_may_be_a_folder_or_a_dict(model, tmp_path):
    QWEN.save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())

    for config in (tmp_path, str(tmp_path), fields, fields | {"dtype": torch.float32}):
        assert_equal(sent(wc.from_megatron(model, config)), exported(model))


def test_a_family_overrides_the_model_type(model):
    config = QWEN.to_dict() | {"model_type": "unheard_of"}
    with pytest.raises(wc.ModelError, match="unheard_of"):
        wc.from_megatron(model, config)

    def table(config):
        attention = wc.blocks.attention(config, qk_norm=True)
        ends = wc.blocks.embedding(config), wc.blocks.head(config)
        return wc.Table(blocks=[*ends, attention, wc.blocks.dense_mlp(config)])

    for family in ("qwen3", wc.Family(name="own", table=table)):
        assert_equal(sent(wc.from_megatron(model, config, family=family)), exported(model))


def test_tensors_travel_in_the_checkpoints_dtypes():
    model = build(DEEPSEEK)

    received = sent(wc.from_megatron(model, DEEPSEEK))

    assert_equal(received, exported(model, DEEPSEEK))
    assert received["model.layers.1.mlp.gate.e_score_correction_bias"].dtype == torch.float32
    assert received["model.layers.1.mlp.gate.weight"].dtype == torch.bfloat16


def test_a_router_bias_that_float16module_cast_is_followed_back_to_float32():
    trainer, engine = (build(DEEPSEEK, seed, bf16=True) for seed in (0, 1))
    roles = (
        wc.from_megatron(Float16Module(trainer.config, trainer), DEEPSEEK),
        wc.into_megatron(Float16Module(engine.config, engine), DEEPSEEK),
    )
    with ranks.broadcasters([roles[0]], [[roles[1]]]) as (sender, receiver), receiver.serve():
        models.logits_of([trainer])
        models.logits_of([engine])
        trainer.decoder.layers[1].mlp.router.expert_bias += 2**-20
        sender.update(1)

    assert_equal(exported(engine, DEEPSEEK), exported(trainer, DEEPSEEK))


def test_rebound_and_replaced_parameters_are_never_stale(model):
    with loading(wc.from_megatron(model, QWEN)) as update:
        update()
        model.output_layer.weight.data = model.output_layer.weight.data + 1
        model.decoder.final_layernorm.weight = torch.nn.Parameter(torch.rand(32))
        assert_equal(update(), exported(model))


def test_the_getter_sends_copies_while_the_model_is_offloaded(model):
    expected = exported(model)
    copies = {name: tensor.detach().clone() for name, tensor in model.named_parameters()}
    trainer = wc.from_megatron(model, QWEN, get=lambda name, _: copies[name])
    for tensor in model.parameters():
        tensor.untyped_storage().resize_(0)

    with loading(trainer) as update:
        assert_equal(update(), expected)
        copies[NORM] = torch.rand(32)
        assert_equal(update(), expected | {"model.norm.weight": copies[NORM]})


@pytest.mark.parametrize(
    ("get", "message"),
    [
        (None, f"{NORM} has no memory"),
        (lambda *_: None, "`get` returned NoneType for embedding"),
        (lambda *_: torch.zeros(3), r"word_embeddings.weight should be .*\[128, 32\]"),
    ],
)
def test_memory_that_is_gone_or_misshapen_is_refused(model, get, message):
    model.get_parameter(NORM).untyped_storage().resize_(0)
    with pytest.raises(wc.UsageError, match=message):
        wc.from_megatron(model, QWEN, get=get).get_shards()


def test_no_process_group_is_kept_or_needed(model):
    expected = exported(model)
    group = torch.distributed.new_group([0])
    model.pg_collection.tp, alive = group, weakref.ref(group)
    trainer = wc.from_megatron(model, QWEN)

    model.pg_collection.tp = None
    torch.distributed.destroy_process_group(group)
    del group
    gc.collect()
    assert alive() is None
    assert_equal(sent(trainer), expected)


def test_buckets_that_are_whole_are_not_gathered_again(model, monkeypatch):
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    wrapped = DistributedDataParallel(model.config, settings, model)
    wrapped.start_param_sync(force_sync=True)
    monkeypatch.delattr(type(wrapped.bucket_groups[0]), "start_param_sync")

    assert_equal(sent(wc.from_megatron([wrapped], QWEN)), exported(model))


def test_a_hook_that_is_added_comes_before_the_gather_and_not_in_its_place(model, monkeypatch):
    settings = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    wrapped, calls = DistributedDataParallel(model.config, settings, model), []
    [buckets] = wrapped.bucket_groups
    monkeypatch.setattr(buckets, "start_param_sync", lambda force_sync: calls.append("gather"))

    trainer = dataclasses.replace(wc.from_megatron(wrapped, QWEN), source_ready=calls.append)
    sent(dataclasses.replace(trainer, gpu=None))

    assert calls == [1, "gather"]

    trainer.source_ready = lambda _: calls.append("assigned")
    sent(trainer)
    trainer.source_ready = None
    sent(trainer)
    assert calls[2:] == ["assigned", "gather", "gather"]


def test_a_quantised_checkpoints_config_gives_the_same_floats(model):
    config = QWEN.to_dict()
    plain = sent(wc.from_megatron(model, config))
    quantised = sent(wc.from_megatron(model, config | {"quantization_config": FP8}))
    torch.testing.assert_close(quantised, plain, rtol=0, atol=0)


def test_fp8_arithmetic_does_not_hinder_sending(model):
    model.config.fp8 = "e4m3"
    assert_equal(sent(wc.from_megatron(model, QWEN)), exported(model))
