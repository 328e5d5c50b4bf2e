"""Which differences between a trainer's config and an engine's are refused."""

import copy
import json
import sys

import pytest
import torch
import transformers

import weightcast as wc
from weightcast._config import check_config, config_text

SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
UNKNOWN = "a_model_of_next_year"


def written(kind, **fields):
    """As a file has it, with no defaults."""
    return json.dumps({"model_type": kind} | SIZES | fields)


def loaded(kind, **fields):
    return config_text(transformers.AutoConfig.for_model(kind, **copy.deepcopy(SIZES | fields)))


def rewritten(text, **fields):
    return json.dumps(json.loads(text) | fields)


HARMFUL = [
    ("llama", {"rope_theta": 10.0}),
    ("llama", {"rope_scaling": YARN}),
    ("llama", {"partial_rotary_factor": 0.5}),
    ("llama", {"rms_norm_eps": 1e-5}),
    ("llama", {"hidden_act": "gelu"}),
    ("llama", {"tie_word_embeddings": True}),
    ("llama", {"num_attention_heads": 8}),
    ("llama", {"num_key_value_heads": 4}),
    ("llama", {"sliding_window": 16}),
    ("llama", {"is_causal": False}),
    ("mistral", {"sliding_window": None}),
    ("qwen3", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 1}),
    ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}),
    ("gemma2", {"final_logit_softcapping": None}),
    ("gemma2", {"query_pre_attn_scalar": 16}),
    ("granite", {"residual_multiplier": 0.2}),
    ("qwen3_moe", {"num_experts_per_tok": 4}),
    ("qwen3_moe", {"norm_topk_prob": True}),
    ("deepseek_v3", {"routed_scaling_factor": 1.0}),
    ("deepseek_v3", {"topk_group": 2}),
]


@pytest.mark.parametrize("form", [written, loaded])
@pytest.mark.parametrize(("kind", "change"), HARMFUL, ids=str)
def test_a_field_that_changes_the_computation_is_named(kind, change, form):
    field = next(iter(change))
    for pair in (loaded(kind), form(kind, **change)), (form(kind, **change), written(kind)):
        with pytest.raises(wc.ModelError, match=rf"{field} \("):
            check_config(*pair)


def test_the_message_has_each_field_with_both_values():
    engine = loaded("llama", rope_theta=5e5, rope_scaling=YARN)
    with pytest.raises(wc.ModelError) as raised:
        check_config(loaded("llama", rope_theta=10.0), engine)
    assert "rope_theta (10.0 in the trainer, 500000.0 in the engine)" in str(raised.value)
    assert 'rope_scaling (unset in the trainer, {"' in str(raised.value)


def test_a_difference_on_purpose_excuses_only_itself():
    trainer, engine = loaded("llama"), loaded("llama", rope_scaling=YARN)
    check_config(trainer, engine, ["rope_scaling"])
    check_config(trainer, engine, ["rope_parameters"])
    with pytest.raises(wc.ModelError, match=r"in rope_theta \([^)]*\)\. "):
        check_config(trainer, loaded("llama", rope_scaling=YARN, rope_theta=5.0), ["rope_scaling"])
    with pytest.raises(wc.UsageError, match="config_differences"):
        check_config(trainer, trainer, "rope_scaling")


@pytest.mark.parametrize(
    "change",
    [
        {
            "_name_or_path": "elsewhere",
            "transformers_version": "4.51.0",
            "architectures": ["Other"],
        },
        {
            "torch_dtype": "float16",
            "dtype": "float16",
            "quantization_config": {"quant_method": "fp8"},
        },
        {"use_cache": False, "attention_dropout": 0.1, "_attn_implementation": "eager"},
        {"pad_token_id": 3, "eos_token_id": [4, 5], "max_position_embeddings": 99},
        {"output_router_logits": True, "router_aux_loss_coef": 0.5},
        {"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 1},
        {"hidden_act": "swish", "rms_norm_eps": torch.tensor(1e-6).item()},
        {
            "head_dim": 16,
            "v_head_dim": 16,
            "swa_head_dim": 16,
            "context_len": 9,
        },  # SGLang adds these
        {"num_attention_heads": 8, "original_num_attention_heads": 4},  # and pads heads
        {"value_head_prefix": "score", "unsloth_fixed": True},
    ],
    ids=lambda it: next(iter(it)),
)
def test_harmless_differences_pass(change):
    plain = loaded("qwen3_moe")
    check_config(plain, rewritten(plain, **change))
    check_config(written("qwen3_moe", **change), plain)


@pytest.fixture(params=["with transformers", "without"])
def either_way(request, monkeypatch):
    if request.param == "without":
        monkeypatch.setitem(sys.modules, "transformers", None)


def test_both_spellings_of_the_rotary_embedding_agree(either_way):
    old = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 32}
    trainer = written("deepseek_v3", rope_theta=50000, rope_scaling=old)
    new = YARN | {"rope_theta": 5e4, "rope_type": "deepseek_yarn"}  # as both engines rename it
    check_config(trainer, written("deepseek_v3", rope_parameters=new))
    for change, field in ({"factor": 8}, "rope_scaling"), ({"rope_theta": 1e4}, "rope_theta"):
        with pytest.raises(wc.ModelError, match=field):
            check_config(trainer, written("deepseek_v3", rope_parameters=new | change))


def test_the_length_counts_where_it_changes_the_rotary_embedding():
    dynamic = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    with pytest.raises(wc.ModelError, match="max_position_embeddings"):
        check_config(
            loaded("llama", **dynamic), written("llama", max_position_embeddings=9, **dynamic)
        )
    yarn = {"rope_scaling": YARN}
    check_config(loaded("llama", **yarn), written("llama", max_position_embeddings=512, **yarn))


def test_each_layer_type_has_its_own_rotary_base():
    check_config(written("gemma3_text", rope_local_base_freq=1e4), loaded("gemma3_text"))
    with pytest.raises(wc.ModelError, match=r"sliding_attention\.rope_theta"):
        check_config(written("gemma3_text", rope_local_base_freq=5.0), loaded("gemma3_text"))


def test_a_model_that_nobody_has_listed():
    trainer = written(UNKNOWN, novel_gain=2.0)
    check_config(trainer, written(UNKNOWN, novel_gain=2, use_cache=False, added_by_engine=7))
    for change in {"novel_gain": 3.0}, {"rope_scaling": YARN}, {"attn_logit_softcapping": 5}:
        with pytest.raises(wc.ModelError, match=next(iter(change))):
            check_config(trainer, rewritten(trainer, **change))


def test_another_architecture_with_the_same_tensors():
    with pytest.raises(wc.ModelError, match="model_type"):
        check_config(written("llama"), written("gemma"))
    check_config(written("llama"), written("mistral", sliding_window=None))


def test_a_multimodal_server():
    def server(vision=None, **text):
        config = transformers.Gemma3Config(text_config=SIZES | text, vision_config=vision)
        return config_text(config)

    check_config(loaded("gemma3_text"), server())
    with pytest.raises(wc.ModelError, match="rms_norm_eps"):
        check_config(loaded("gemma3_text"), server(rms_norm_eps=0.1))
    with pytest.raises(wc.ModelError, match=r"vision_config\.layer_norm_eps"):
        check_config(server(), server({"layer_norm_eps": 0.1}))
    check_config(server(), server({"layer_norm_eps": 0.1}), ["vision_config"])


def test_every_form_of_a_config(tmp_path):
    config = transformers.AutoConfig.for_model("mamba2", dtype=torch.bfloat16)  # has an infinity
    config.save_pretrained(tmp_path)
    for form in tmp_path, str(tmp_path), config.to_dict() | {"dtype": torch.float16}:
        check_config(config_text(config), config_text(form))
    with pytest.raises(wc.ModelError, match=r"config\.json"):
        config_text(tmp_path / "missing")
    with pytest.raises(wc.UsageError, match="config is a int"):
        config_text(3)
    for text in "a path", "[]":
        with pytest.raises(wc.ModelError, match="the trainer's config"):
            check_config(text, config_text(config))


def test_dbrx_agrees_whether_or_not_a_release_copies_its_hidden_size(either_way):
    def dbrx(**changes):
        ffn = {"ffn_hidden_size": 8, "moe_num_experts": 4, "moe_top_k": 2} | changes
        return json.dumps({"model_type": "dbrx", "d_model": 64, "n_heads": 4, "ffn_config": ffn})

    check_config(dbrx(hidden_size=64), dbrx(hidden_size=6144))
    with pytest.raises(wc.ModelError, match="moe_top_k"):
        check_config(dbrx(), dbrx(moe_top_k=1))
