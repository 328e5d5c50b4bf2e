"""Models that compute differently from what their Hugging Face config says."""

import dataclasses
import functools
import types

import models
import pytest
import torch
import transformers
from megatron.core.models.common.embeddings import RotaryEmbedding, YarnRotaryEmbedding
from megatron.core.transformer import multi_latent_attention
from megatron.core.transformer.module import Float16Module
from models import config_of
from one_rank import DEEPSEEK, FP8, QWEN, build

import weightcast as wc
from weightcast._adapters.megatron import _settings

pytestmark = pytest.mark.usefixtures("process_group")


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
