"""What `from_lora` sends, and which PEFT models it refuses. No server is needed."""

import peft
import pytest
import torch
from policies import lora, policy_of, quantised, train
from safetensors.torch import load_file
from tiny_models import checkpoint_of, tiny
from transformers import AutoModelForCausalLM

import weightcast as wc


def test_it_sends_what_peft_saves_of_the_active_adapter(tmp_path):
    policy = policy_of("llama", lora("all-linear"))
    policy.add_adapter("ref", lora(["q_proj", "lm_head"]))
    policy.save_pretrained(tmp_path, selected_adapters=["default"], save_embedding_layers=False)
    expected = load_file(tmp_path / "adapter_model.safetensors")
    for model in (policy, torch.compile(policy), policy.get_base_model()):
        sent = {it.name: it.view for it in wc.from_lora(model).get_shards()}
        torch.testing.assert_close(sent, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["load_in_4bit", "load_in_8bit"])
def test_the_base_may_be_quantised(kind):
    model, plain = quantised(**{kind: True})
    policy = policy_of(model, lora())
    trainer = wc.from_lora(policy)
    sent = {it.name: it.view for it in trainer.get_shards()}
    torch.testing.assert_close(
        sent, peft.get_peft_model_state_dict(policy, save_embedding_layers=False), rtol=0, atol=0
    )
    samples = trainer.describe().base
    assert samples
    for name, _, _, _, values in samples:
        assert "_proj" not in name
        assert values == plain.get_parameter(name).flatten()[: len(values)].tolist()


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias='all'"),
        ({"init_lora_weights": "pissa"}, "'pissa' may have changed the base weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens is no linear layer"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "target_parameters"),
    ],
)
def test_other_kinds_of_lora_are_refused(settings, reason):
    policy = policy_of("qwen3-moe", lora(**settings))
    with pytest.raises(wc.UsageError, match=f"{reason}.*merged weights with from_module"):
        wc.from_lora(policy)


def test_other_models_are_refused():
    with pytest.raises(wc.UsageError, match="LlamaForCausalLM has no adapter"):
        wc.from_lora(tiny("llama"))
    with pytest.raises(wc.UsageError, match="of the kind IA3"):
        wc.from_lora(peft.get_peft_model(tiny("llama"), peft.IA3Config()))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda it: it.merge_adapter(), "is merged into its base weight"),
        (lambda it: it.base_model.disable_adapter_layers(), "is disabled"),
        (lambda it: it.set_adapter("second"), "another adapter is active"),
        (lambda it: it.base_model.set_adapter(["default", "second"]), "2 active adapters"),
        (lambda it: it.model.model.layers[0].self_attn.q_proj.scale_layer(2), "scale has changed"),
        (lambda it: it.model.lm_head.requires_grad_(), "lm_head.weight trains too"),
    ],
)
def test_later_changes_are_refused(change, reason):
    policy = policy_of("llama", lora())
    policy.add_adapter("second", lora())
    trainer = wc.from_lora(policy)
    trainer.get_shards()
    change(policy)
    with pytest.raises(wc.UsageError, match=reason):
        trainer.get_shards()


@pytest.mark.parametrize(
    ("architecture", "loader"),
    [
        ("llama-tied", None),
        ("llava", None),
        ("qwen2-vl", None),
        ("ernie-vl-moe", None),
        ("qwen3.5-moe", AutoModelForCausalLM),
    ],
)
def test_samples_of_the_base_have_the_checkpoints_names(tmp_path, architecture, loader):
    model = tiny(architecture)
    checkpoint = checkpoint_of(model, tmp_path)
    policy = policy_of((loader or type(model)).from_pretrained(tmp_path), lora())
    samples = wc.from_lora(policy).describe().base
    assert len(samples) >= 16
    for name, shape, _, _, values in samples:
        assert checkpoint[name].shape == shape
        assert checkpoint[name].flatten()[: len(values)].tolist() == values


def merge_and_start_anew(policy):
    """This is what ReLoRA does."""
    for layer in policy.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.base_layer.weight.data += layer.get_delta_weight("default")
            layer.lora_B["default"].weight.data.zero_()


def load_another_norm(policy):
    policy.load_state_dict({"base_model.model.model.norm.weight": torch.ones(16)}, strict=False)


@pytest.mark.parametrize(
    ("change", "name"), [(merge_and_start_anew, "q_proj"), (load_another_norm, "model.norm")]
)
def test_a_base_weight_that_changes_is_refused(change, name):
    policy = policy_of("llama", lora())
    trainer, unchecked = wc.from_lora(policy), wc.from_lora(policy, check_base=False)
    trainer.get_shards()
    unchecked.get_shards()
    change(policy)
    with pytest.raises(wc.UsageError, match=f"{name}.weight has changed since attach"):
        trainer.get_shards()
    assert unchecked.get_shards()


def test_training_and_casts_are_no_change_of_the_base():
    policy = policy_of("llama", lora())
    trainer = wc.from_lora(policy)
    count = len(trainer.get_shards())
    policy.merge_adapter()
    policy.unmerge_adapter()
    for change in (train, torch.nn.Module.bfloat16, torch.nn.Module.float):
        change(policy)
        assert len(trainer.get_shards()) == count
