"""What the adapters do with one real Megatron model, in this process."""

import contextlib
import dataclasses
import functools
import gc
import json
import types
import weakref

import export
import models
import pytest
import ranks
import torch
import transformers
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    TorchFullyShardedDataParallel,
)
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer import MLATransformerConfig, multi_latent_attention
from megatron.core.transformer.module import Float16Module
from models import Build, config_of
from te_stand_in import GroupedTensor

import weightcast as wc
from weightcast._adapters.megatron import _options, _settings

QWEN = config_of("qwen3")
DEEPSEEK = config_of("deepseek_v3", dtype="bfloat16")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NORM = "decoder.final_layernorm.weight"


@pytest.fixture(scope="module", autouse=True)
def process_group():
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    parallel_state.destroy_model_parallel()
    torch.distributed.destroy_process_group()


def build(config=QWEN, seed=0, **settings):
    return models.build_chunks(config, Build(settings=settings), seed)[0]


@pytest.fixture
def model():
    return build()


def exported(model, config=QWEN):
    return export.export([models.snapshot([model])], config)


def sent(trainer):
    """The whole tensors that an update delivers."""
    with loading(trainer) as update:
        return update()


@contextlib.contextmanager
def loading(trainer):
    received = {}
    rollout = wc.into_loader(lambda name, tensor: received.update({name: tensor.clone()}))
    with ranks.broadcasters([trainer], [[rollout]]) as (sender, receiver), receiver.serve():

        def update():
            received.clear()
            sender.update(sender.ticket + 1)
            return dict(received)

        yield update


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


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


def test_a_tensor_that_the_model_gains_later_is_refused_unless_it_is_skipped(model):
    expected = exported(model)
    with loading(wc.from_megatron(model, QWEN, skip=["value_*"])) as update:
        model.value_head = torch.nn.Linear(32, 1, bias=False)
        assert_equal(update(), expected)
        model.lora_a = torch.nn.Parameter(torch.zeros(1))
        with pytest.raises(wc.HookError, match="gained or lost lora_a since"):
            update()


def test_a_name_that_no_rule_maps_is_refused_until_it_is_skipped(model):
    expected = exported(model)
    model.value_head = torch.nn.Linear(32, 1, bias=False)
    model.decoder.layers[2].register_buffer("kept", torch.zeros(1))
    model.decoder.layers[2].register_buffer("scratch", torch.zeros(1), persistent=False)

    with pytest.raises(wc.ModelError, match=r"maps: value_head.weight, decoder.layers.2.kept\. "):
        wc.from_megatron(model, QWEN)
    assert_equal(sent(wc.from_megatron(model, QWEN, skip=["value_*", "*.kept"])), expected)


def test_multi_token_prediction_is_refused_until_it_is_skipped():
    model = build(mtp_num_layers=1)
    with pytest.raises(wc.ModelError, match=r'maps: mtp\.layers\.0.*skip=\["mtp\.\*"\]'):
        wc.from_megatron(model, QWEN)

    assert_equal(sent(wc.from_megatron(model, QWEN, skip=["mtp.*"])), exported(model))


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3", {"attention_bias": True}, r"Missing: decoder.layers.0.*linear_qkv.bias"),
        (
            "qwen3",
            {"intermediate_size": 64},
            r"linear_fc1.weight is \[96, 32\] and not \[128, 32\]",
        ),
        (
            "qwen3",
            {"vocab_size": 200},
            r"word_embeddings.weight is \[128, 32\] and not \[200, 32\]",
        ),
        ("qwen3", {"num_hidden_layers": 5}, "num_hidden_layers=5, but .* built for 4;"),
        ("qwen3", {"tie_word_embeddings": True}, "tie_word_embeddings=True, but .* False"),
        # Every shape fits, but the rows of linear_qkv would go to the wrong tensors.
        ("qwen2", {"num_attention_heads": 4, "num_key_value_heads": 2}, "num_attention_heads=4"),
    ],
)
def test_another_models_config_is_refused(family, changes, message):
    with pytest.raises(wc.ModelError, match=message):
        wc.from_megatron(build(config_of(family)), config_of(family, **changes))


MOE = config_of("qwen3_moe")
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3["original_max_position_embeddings"] = 8192


@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        (QWEN, {"layernorm_epsilon": 1e-5}, "rms_norm_eps=1e-06 in .* layernorm_epsilon=1e-05 in"),
        (QWEN, {"activation_func": torch.nn.functional.gelu}, "hidden_act=silu .*=gelu"),
        (QWEN, {"window_size": (4, 0)}, "sliding_window=None"),
        (QWEN, {"softmax_scale": 0.25}, "softmax_scale"),
        (QWEN, {"attn_logit_softcapping": 30.0}, "attn_logit_softcapping=30"),
        (QWEN, {"apply_residual_connection_post_layernorm": True}, "post_layernorm=True"),
        (config_of("qwen3", rope_theta=1e6), {}, "rope_theta=1000000.0 .* rotary_base=10000.0"),
        (config_of("qwen3", rope_scaling=dict(YARN)), {}, "rope_scaling=.*yarn"),
        (config_of("qwen3", partial_rotary_factor=0.5), {}, "partial_rotary_factor=4"),
        (config_of("qwen3", residual_multiplier=0.2), {}, "residual_multiplier=0.2"),
        (MOE, {"moe_router_topk": 3}, "num_experts_per_tok=2 .* moe_router_topk=3"),
        (MOE, {"moe_router_pre_softmax": True}, "norm_topk_prob=True"),
        (MOE, {"moe_router_score_function": "sigmoid"}, "scoring_func=softmax"),
        (DEEPSEEK, {"moe_router_topk_scaling_factor": None}, "routed_scaling_factor=2.5"),
        (DEEPSEEK, {"moe_router_num_groups": 2, "moe_router_group_topk": 1}, "topk_group"),
        (DEEPSEEK, {"rotary_base": 500}, "rotary_base=500"),
        (DEEPSEEK, {"mscale_all_dim": 1.0}, "mscale_all_dim=1.0"),
    ],
    ids=lambda it: it if isinstance(it, str) else "",
)
def test_a_model_that_computes_otherwise_than_its_config_is_refused(config, settings, message):
    model = build(config, **settings)
    for adapter in wc.from_megatron, wc.into_megatron, wc.check_megatron:
        with pytest.raises(wc.ModelError, match=message):
            adapter(model, config)


def test_a_quantised_checkpoints_config_gives_the_same_floats(model):
    config = QWEN.to_dict()
    plain = sent(wc.from_megatron(model, config))
    quantised = sent(wc.from_megatron(model, config | {"quantization_config": FP8}))
    torch.testing.assert_close(quantised, plain, rtol=0, atol=0)


def test_a_model_that_is_exported_another_way_is_checked_too(model):
    model.value_head = torch.nn.Linear(32, 1)
    wrapped = [Float16Module(dataclasses.replace(model.config, bf16=True), model)]
    for change in {"model_type": "unheard_of"}, {"quantization_config": FP8}:
        config = QWEN.to_dict() | change
        wc.check_megatron(wrapped, config)
        for wrong in {"rms_norm_eps": 0.1}, {"tie_word_embeddings": True}:
            with pytest.raises(wc.ModelError, match=next(iter(wrong))):
                wc.check_megatron(wrapped, config | wrong)
    with pytest.raises(wc.UsageError, match="no GPTModel"):
        wc.check_megatron(model.decoder, QWEN)


@pytest.mark.parametrize("adapter", [wc.from_megatron, wc.into_megatron, wc.check_megatron])
def test_a_difference_on_purpose_excuses_only_itself(adapter):
    config = config_of("mixtral", sliding_window=4)
    model = build(config, moe_router_pre_softmax=True)
    for routing in "norm_topk_prob", "moe_router_pre_softmax":
        adapter(model, config, config_differences=["sliding_window", routing])
    with pytest.raises(wc.ModelError, match=r"says: sliding_window=4 [^.]*\. Build"):
        adapter(model, config, config_differences=["norm_topk_prob"])

    model = build()
    adapter(model, config_of("qwen3", rope_theta=1e6), config_differences=["rope_theta"])
    config = config_of("qwen3", rope_theta=1e6, rope_scaling=dict(YARN))
    with pytest.raises(wc.ModelError, match="says: rope_scaling"):
        adapter(model, config, config_differences=["rope_theta"])


def test_layers_without_a_rotary_embedding_must_be_the_configs():
    smol = transformers.SmolLM3Config(**models.SIZES, pad_token_id=0, tie_word_embeddings=False)
    llama = config_of("llama", attention_bias=False, mlp_bias=False)
    wc.from_megatron(build(llama, add_bias_linear=False, no_rope_freq=4), smol, family="llama")
    for config, frequency in (smol, None), (smol, 2), (llama, 4):
        model = build(llama, add_bias_linear=False, no_rope_freq=frequency)
        with pytest.raises(wc.ModelError, match="no_rope_layers"):
            wc.from_megatron(model, config, family="llama")


def test_llama_3s_scaling_must_have_the_configs_factor():
    config = config_of("llama", head_dim=64, rope_scaling=dict(LLAMA3))
    model = build(config)
    model.rotary_pos_emb = RotaryEmbedding(64, 1.0, rope_scaling=True)  # whose factor is 8
    with pytest.raises(wc.ModelError, match=r"'factor': 32.0.* divisor=8 in"):
        wc.from_megatron(model, config)
    model.rotary_pos_emb = RotaryEmbedding(64, 1.0, rope_scaling=True, rope_scaling_factor=32)
    wc.from_megatron(model, config)


class OnGpuStandIn(torch.Tensor):
    is_cpu, is_cuda = False, True


@pytest.mark.parametrize("is_mapped", [True, False])
def test_a_rotary_table_on_a_gpu_is_read_only_while_it_is_mapped(monkeypatch, is_mapped):
    def stand_in_for_the_driver(result, attribute, address):
        result._obj.value = is_mapped
        return 0

    def send(config, **scaling):
        model = build(config)
        model.rotary_pos_emb = RotaryEmbedding(64, 1.0, **scaling)
        model.rotary_scaling = bool(scaling)
        table = model.rotary_pos_emb.inv_freq
        model.rotary_pos_emb.inv_freq = (table * is_mapped).as_subclass(OnGpuStandIn)
        wc.from_megatron(model, config, get=lambda _, live: live)

    driver = types.SimpleNamespace(cuPointerGetAttribute=stand_in_for_the_driver)
    monkeypatch.setattr(_settings.ctypes, "CDLL", lambda _: driver)
    send(config_of("llama", head_dim=64))
    for wrong in {"rope_theta": 1e6}, {"partial_rotary_factor": 0.5}, {"rope_scaling": dict(YARN)}:
        with pytest.raises(wc.ModelError, match=next(iter(wrong))):
            send(config_of("llama", head_dim=64, **wrong))
    llama3 = config_of("llama", head_dim=64, rope_scaling=dict(LLAMA3))
    with pytest.raises(wc.Error, match="divisor=8" if is_mapped else "before you offload"):
        send(llama3, rope_scaling=True)
    if is_mapped:
        send(llama3, rope_scaling=True, rope_scaling_factor=32)


def test_deepseeks_yarn_must_be_the_configs(monkeypatch):
    on_cpu = functools.partial(YarnRotaryEmbedding, use_cpu_initialization=True)
    monkeypatch.setattr(YarnRotaryEmbedding, "_set_cos_sin_cache", lambda *_, **__: None)
    monkeypatch.setattr(multi_latent_attention, "YarnRotaryEmbedding", on_cpu)
    with pytest.raises(wc.ModelError, match="YaRN's factor=40"):
        wc.from_megatron(build(DEEPSEEK, rope_type="yarn"), DEEPSEEK)

    scaling = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
    config = config_of("deepseek_v3", rope_scaling=dict(scaling))
    settings = scaling | {"rotary_scaling_factor": 4}
    del settings["factor"]
    wc.from_megatron(build(config, **settings), config)
    for option, value in ("beta_fast", 1), ("mscale", 0.5), ("mscale_all_dim", 0.0):
        with pytest.raises(wc.ModelError, match=option):
            wc.from_megatron(build(config, **settings | {option: value}), config)


def test_an_engine_compares_the_config_with_its_own(model):
    other = config_of("qwen3", rms_norm_eps=1e-5)
    trainer, engine = wc.from_megatron(model, QWEN), build(other)
    with pytest.raises(wc.ModelError, match="rms_norm_eps"):
        wc.into_megatron(engine, other).check_config(trainer.config)
    wc.into_megatron(engine, other, config_differences=["rms_*"]).check_config(trainer.config)


def test_skip_is_not_advised_for_a_lora_adapter(model):
    model.decoder.layers[0].mlp.linear_fc1.adapter = torch.nn.Linear(2, 2)
    with pytest.raises(wc.ModelError, match="merge the adapter") as raised:
        wc.from_megatron(model, QWEN)
    assert "skip" not in str(raised.value)


def test_from_module_takes_a_megatron_model_only_if_it_is_whole(model):
    assert NORM in sent(wc.from_module(model))
    for size in "tensor", "expert", "pipeline":
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config, f"{size}_model_parallel_size", 2)
            with pytest.raises(wc.UsageError, match="one rank's part of a Megatron model"):
                wc.from_module(model)


def test_a_stream_takes_a_parameter_only_if_it_is_whole(model, monkeypatch):
    def gathered():
        for name, parameter in model.named_parameters():
            whole = parameter.detach().clone()
            vars(whole).update(vars(parameter))
            yield name, whole

    assert NORM in sent(wc.from_stream(model.named_parameters))
    monkeypatch.setattr(parallel_state, "get_tensor_model_parallel_world_size", lambda: 2)
    assert NORM in sent(wc.from_stream(gathered))
    with pytest.raises(wc.Error, match=r"word_embeddings\.weight is one rank's slice"):
        sent(wc.from_stream(model.named_parameters))


def test_an_option_that_reorders_rows_is_refused_though_every_shape_fits():
    with pytest.raises(wc.ModelError, match="build the model with rotary_interleaved=False"):
        wc.from_megatron(build(rotary_interleaved=True), QWEN)


@pytest.mark.parametrize("rule", _options._ALWAYS + _options._WHEN_RECEIVING)
def test_each_refused_option_is_one_of_megatrons_and_off_by_default(model, rule):
    defaults = MLATransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    for field, supported in rule.fields.items():
        assert getattr(defaults, field) == supported
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(model.config, field, 2, raising=False)
            with pytest.raises(wc.ModelError, match=f"{field}=2 .* with {field}={supported}"):
                wc.into_megatron(model, QWEN)


def test_fp8_arithmetic_does_not_hinder_sending(model):
    model.config.fp8 = "e4m3"
    assert_equal(sent(wc.from_megatron(model, QWEN)), exported(model))


def test_fsdp_is_refused(model):
    wrapper = TorchFullyShardedDataParallel.__new__(TorchFullyShardedDataParallel)
    torch.nn.Module.__init__(wrapper)  # its own constructor needs a GPU
    wrapper.module = model
    with pytest.raises(wc.ModelError, match="TorchFullyShardedDataParallel shards parameters"):
        wc.from_megatron(wrapper, QWEN)


def test_a_quantised_parameter_is_refused(model):
    model.decoder.final_layernorm.weight = torch.nn.Parameter(GroupedTensor((32,), torch.zeros(32)))
    model.decoder.final_layernorm.weight.rowwise_data = torch.zeros(32, dtype=torch.uint8)
    with pytest.raises(wc.ModelError, match=f"Not plain memory: {NORM} is a GroupedTensor"):
        wc.from_megatron(model, QWEN)


def test_wrong_arguments_are_refused(model):
    for chunks, config, skip, message in [
        ([], QWEN, (), "no model chunks"),
        ([model, model], QWEN, (), "give each of this rank's chunks once"),
        (model.decoder, QWEN, (), "a chunk is a TransformerBlock"),
        (model, model.config, (), "config is a TransformerConfig"),
        (model, QWEN, "mtp.*", "skip is .* must be a list of names"),
    ]:
        with pytest.raises(wc.UsageError, match=message):
            wc.from_megatron(chunks, config, skip=skip)


def test_a_missing_virtual_stage_is_refused(model):
    model.config.virtual_pipeline_model_parallel_size = 2
    with pytest.raises(wc.UsageError, match=r"has 2 virtual stages .* those of \[0\]"):
        wc.from_megatron(model, QWEN)


def test_a_receiver_that_was_rebound_refuses_the_update_untouched(model):
    engine, calls = build(seed=1), []
    rollout = wc.into_megatron(engine, QWEN, initial_version=0, pause=lambda: calls.append("pause"))
    with ranks.broadcasters([wc.from_megatron(model, QWEN)], [[rollout]]) as (sender, receiver):
        with receiver.serve():
            sender.update(1)
            before = exported(engine)
            models.randomise(model, seed=2)
            engine.get_parameter(NORM).data = engine.get_parameter(NORM).data.clone()
            for call in (lambda: sender.update(2), sender.check):
                with pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
                    call()
        assert receiver.gate.version == 1

    assert calls == ["pause"]
    assert_equal(exported(engine), before)


def test_a_check_notices_that_a_receiver_which_casts_was_rebound(model):
    engine, config = build(seed=1), config_of("qwen3", dtype="bfloat16")
    roles = [wc.from_megatron(model, config)], [[wc.into_megatron(engine, config)]]
    with ranks.broadcasters(*roles) as (sender, receiver), receiver.serve():
        sender.update(1)
        engine.get_parameter(NORM).data = torch.zeros(32)
        with pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
            sender.check()


def test_a_receiver_that_is_not_paused_still_notices_rebinding(model):
    engine = build(seed=1)
    rollout = dataclasses.replace(wc.into_megatron(engine, QWEN), pause=None)
    with ranks.broadcasters([wc.from_megatron(model, QWEN)], [[rollout]]) as (sender, receiver):
        engine.decoder.final_layernorm.weight = torch.nn.Parameter(torch.zeros(32))
        with receiver.serve(), pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
            sender.update(1)
        assert receiver.gate.version is None
