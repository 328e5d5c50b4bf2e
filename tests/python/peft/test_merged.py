"""`from_module` on one rank's real PEFT model. The oracle is what `merge_and_unload()` saves."""

import copy
import json

import peft
import pytest
import torch
from jobs import alone, assert_same, scramble, sent_by
from policies import EXPERTS, lora, merged, policy_of, quantised, saved, train, with_adapters_of
from tiny_models import TEXT, tiny
from torch import nn
from transformers import GptOssConfig, GptOssForCausalLM

import weightcast as wc

BF16 = torch.bfloat16
Q = "model.layers.0.self_attn.q_proj.weight"
TOKENS = torch.arange(3, 11).view(1, 8)


def gpt_oss():
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8}
    return scramble(GptOssForCausalLM(GptOssConfig(**TEXT | sizes)), 0)


class Receiving:
    """A job whose engine keeps all that it was ever sent, and knows what came last."""

    def __init__(self, policy, **arguments):
        self.held, self._latest = {}, {}
        self.job = alone(
            wc.from_module(policy, **arguments), wc.into_loader(self._latest.__setitem__)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.job.close()

    def update(self):
        self._latest.clear()
        self.job.update(1)
        self.job.check()
        self.held |= self._latest
        return set(self._latest)


EXACT = {
    "lora": lambda: policy_of("llama-tied", lora()),
    "bfloat16 base": lambda: policy_of(tiny("llama").to(BF16), lora("all-linear")),
    "bfloat16 adapter": lambda: policy_of(
        tiny("llama").to(BF16), lora(), autocast_adapter_dtype=False
    ),
    "rslora and patterns": lambda: policy_of(
        "llama", lora(use_rslora=True, rank_pattern={"q_proj": 2}, alpha_pattern={"v_proj": 9})
    ),
    "dora": lambda: policy_of("llama", lora(use_dora=True)),
    "transposed, with biases": lambda: policy_of(
        "gpt2", lora(["c_attn"], fan_in_fan_out=True, bias="all")
    ),
    "its own bias": lambda: policy_of(
        "gpt2", lora(["c_attn"], fan_in_fan_out=True, lora_bias=True)
    ),
    "embedding and head": lambda: policy_of(
        tiny("llama").to(BF16), lora(["embed_tokens", "lm_head"])
    ),
    "modules_to_save": lambda: policy_of("llama", lora(modules_to_save=["lm_head", "norm"])),
    "a copy that unties": lambda: policy_of("llama-tied", lora(modules_to_save=["lm_head"])),
    "tied copies": lambda: policy_of(
        "llama-tied", lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    ),
    "tokens": lambda: policy_of("llama", lora(trainable_token_indices=[5, 30, 2])),
    "experts": lambda: policy_of("qwen3-moe", lora(target_parameters=EXPERTS)),
    "transposed experts": lambda: policy_of(gpt_oss(), lora(target_parameters=EXPERTS)),
    "renamed": lambda: policy_of("llava", lora()),
    "fused in the checkpoint": lambda: policy_of("hrm", lora()),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_sends_what_merge_and_unload_saves_and_then_only_what_trains(name):
    policy = EXACT[name]()
    with Receiving(policy) as engine:
        engine.update()
        assert_same(engine.held, first := merged(policy))

        before = copy.deepcopy(train(policy, 2).state_dict())
        again = engine.update()
        assert_same(policy.state_dict(), before)
        assert_same(engine.held, second := merged(policy))
    assert again == {name for name in first if not torch.equal(first[name], second[name])}


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gpt2", lora(["c_attn"], fan_in_fan_out=True, use_dora=True)),
        ("llama", lora(["embed_tokens"], use_dora=True)),
        ("llava", lora(["patch_embedding"])),
        ("llava", lora(["patch_embedding"], use_dora=True)),
    ],
)
def test_sums_in_another_order_differ_only_by_rounding(architecture, config):
    policy = policy_of(architecture, config)
    torch.testing.assert_close(sent_by(wc.from_module(policy)), merged(policy))


def test_a_transformers_model_may_have_the_adapter_itself():
    model = tiny("llama")
    model.add_adapter(lora())
    twin = policy_of("llama", lora())
    twin.get_base_model().load_state_dict(train(model, 2).state_dict())
    assert_same(sent_by(wc.from_module(model)), merged(twin))


@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        (lora(["embed_tokens"], ensure_weight_tying=True), True),
        (lora(trainable_token_indices=[5, 3]), True),
        (lora(["embed_tokens"]), False),
        (lora(["lm_head"]), False),
        (lora(modules_to_save=["lm_head"]), False),
    ],
)
def test_a_tied_head_computes_what_the_trainers_does(config, stays_tied):
    policy, tied = policy_of("llama-tied", config), tiny("llama-tied", 1)
    trainer = wc.from_module(policy)
    assert json.loads(trainer.config)["tie_word_embeddings"] == stays_tied
    if not stays_tied:
        with (
            alone(trainer, wc.into_transformers(tied)) as job,
            pytest.raises(wc.WeightsError, match="in the same memory"),
        ):
            job.update(1)
    engine = tied if stays_tied else tiny("llama", 1)
    with alone(trainer, wc.into_transformers(engine)) as job:
        job.update(1)
    torch.testing.assert_close(engine(TOKENS).logits, policy(TOKENS).logits)


def test_each_update_follows_the_adapters_that_are_active_then():
    policy = policy_of("llama", lora(modules_to_save=["norm"]))
    policy.add_adapter("other", lora(["q_proj", "up_proj"], r=2))
    policy.set_adapter("other")
    train(policy, 2)
    with Receiving(policy) as engine:
        for adapter in ("other", "default"):
            policy.set_adapter(adapter)
            engine.update()
            assert_same(engine.held, merged(policy))
        with policy.disable_adapter():
            engine.update()
        assert_same(engine.held, saved(tiny("llama")))


def test_several_active_adapters_add_up():
    policy = policy_of("llama", lora())
    policy.add_adapter("other", lora(["q_proj", "up_proj"], r=2))
    policy.base_model.set_adapter(["other", "default"])
    assert_same(sent_by(wc.from_module(train(policy))), merged(policy))
    policy.merge_adapter(["other"])
    with pytest.raises(wc.UsageError, match="'other' merged while others are active"):
        wc.from_module(policy)


@pytest.mark.parametrize("config", [lora(), peft.IA3Config(target_modules=["v_proj"])], ids=type)
def test_a_program_may_merge_for_each_update_and_ignore_the_adapter(config):
    policy = policy_of("llama", config)
    with Receiving(policy, ignore=["*lora_*", "*ia3_*"]) as engine:
        for seed in (2, 3):
            expected = merged(train(policy, seed))
            policy.merge_adapter()
            engine.update()
            policy.unmerge_adapter()
            assert_same(engine.held, expected)
        if isinstance(config, peft.IA3Config):
            with pytest.raises(wc.HookError, match="IA3"):
                engine.update()


def test_a_get_that_merges_ignored_adapters_is_left_to_do_so():
    policy = policy_of("llama", lora())

    def get(name, tensor):
        layer = policy.get_submodule(name.rpartition(".base_layer.")[0])
        return tensor + layer.get_delta_weight("default") if ".base_layer." in name else tensor

    assert_same(sent_by(wc.from_module(policy, get=get, ignore=["*lora_*"])), merged(policy))


def test_get_may_give_a_copy_of_the_adapters():
    policy = policy_of("llama", lora())
    old = copy.deepcopy(policy)
    trainer = wc.from_module(train(policy), get=lambda name, _: old.get_parameter(name))
    assert_same(sent_by(trainer), merged(old))


def test_a_base_weight_that_changes_after_all_is_sent():
    policy = policy_of("llama", lora())
    head = policy.get_base_model().lm_head.weight

    def restart_as_relora_does():
        for layer in policy.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.base_layer.weight.data += layer.get_delta_weight("default")
                layer.reset_lora_parameters("default", True)

    with Receiving(policy) as engine:
        engine.update()
        for change in (
            restart_as_relora_does,
            lambda: policy.load_state_dict(scramble(copy.deepcopy(policy), 5).state_dict()),
            lambda: train(policy, head.requires_grad_().numel()),
        ):
            change()
            engine.update()
            assert_same(engine.held, merged(policy))


@pytest.mark.parametrize(
    "settings",
    [
        {"load_in_4bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_8bit": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_dora", [False, True])
def test_a_quantised_base_is_dequantised(settings, is_dora):
    model, plain = quantised(**settings)
    policy = policy_of(model, config := lora(use_dora=is_dora)).train()
    assert "quantization_config" not in wc.from_module(policy).config
    with Receiving(policy, dtype=BF16) as engine:
        engine.update()
        train(policy, 2)(TOKENS)  # which moves the 8-bit scales to the layer
        assert engine.update() == {it for it in engine.held if "q_proj" in it or "v_proj" in it}
    assert_same(engine.held, merged(with_adapters_of(policy, plain, config)))


def test_autocast_and_another_thread_change_nothing():
    policy = policy_of("llama", lora())
    with Receiving(policy) as engine, torch.autocast("cpu"):
        engine.job.update_async(1).result()
        engine.job.check()
        engine.update()
    assert torch.equal(engine.held[Q], merged(policy)[Q])


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (peft.IA3Config(target_modules=["v_proj"]), "IA3"),
        (peft.LoHaConfig(target_modules=["v_proj"]), "LOHA"),
        (peft.AdaLoraConfig(target_modules=["v_proj"], total_step=9), "ADALORA"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING"),
        (lora(task_type="CAUSAL_LM", alora_invocation_tokens=[3]), "ALora"),
    ],
)
def test_other_kinds_are_refused_by_name(config, words):
    with pytest.raises(wc.UsageError, match=f"adapter 'default'.*{words}"):
        wc.from_module(peft.get_peft_model(tiny("llama"), config))


def test_a_base_in_another_format_is_refused():
    policy = policy_of(nn.Sequential(nn.Linear(4, 4)), lora(["0"]))
    policy.base_model.model[0].base_layer.to(torch.float8_e4m3fn)
    with pytest.raises(wc.UsageError, match=r"0\.weight has an adapter and is stored as .*float8"):
        wc.from_module(policy)


@pytest.mark.parametrize("layer", ["base_layer", "lora_A.default"])
def test_memory_may_be_away_until_the_update(layer):
    policy = policy_of("llama", lora())
    expected = merged(policy)
    weight = policy.get_parameter(f"base_model.model.{Q}".replace("weight", f"{layer}.weight"))
    kept = weight.detach().clone()
    weight.untyped_storage().resize_(0)
    with Receiving(policy) as engine:
        with pytest.raises(wc.Error, match="bring it back first"):
            engine.update()
        weight.untyped_storage().resize_(kept.nbytes)
        weight.data.copy_(kept)
        engine.update()
    assert_same(engine.held, expected)


def test_shards_that_are_taken_apart_never_send_the_base_weights():
    trainer = wc.from_module(policy_of("llama", lora()))
    with pytest.raises(wc.HookError, match="keep the `gather`"):
        sent_by(wc.Trainer(get_shards=trainer.get_shards))
    shards = [wc.Shard(it.name, it.shape, it.offset, it.view) for it in trainer.get_shards()]
    with pytest.raises(wc.WeightsError, match="a NaN"):
        sent_by(wc.Trainer(shards=shards))
