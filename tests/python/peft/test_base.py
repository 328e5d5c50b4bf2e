"""How the base model inside a PEFT model is read."""

import sys

import pytest
import torch
from jobs import assert_same, sent_by
from policies import lora, merged, policy_of, quantised
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoModelForCausalLM

import weightcast as wc


@pytest.mark.parametrize("kind", ["load_in_4bit", "load_in_8bit"])
def test_the_checkpoint_may_be_stored_quantised(tmp_path, kind):
    model, plain = quantised(**{kind: True})
    model.config.save_pretrained(tmp_path)
    tensors = {name: it.contiguous() for name, it in model.state_dict().items()}
    save_file(tensors, tmp_path / "model.safetensors")
    stored = policy_of(AutoModelForCausalLM.from_pretrained(tmp_path, device_map="cpu"), lora())
    sent = sent_by(wc.from_module(stored))
    assert sent.keys() == plain.state_dict().keys()
    assert_same(sent, sent_by(wc.from_module(policy_of(model, lora()))))
    assert {it.name for it in wc.from_lora(stored).describe().base} < sent.keys()


def with_plain_layers(count):
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count))
    return policy_of(nn.ModuleDict({"q_proj": nn.Linear(2, 2), "plain": layers}), lora())


def calls_of(work):
    """How many Python functions `work` calls."""
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        work()
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("adapter", [wc.from_module, lambda it: wc.from_lora(it, check_base=False)])
def test_plain_layers_add_no_python_call_to_an_update(adapter):
    few, many = (adapter(with_plain_layers(count)).get_shards for count in (10, 200))
    few()
    many()
    assert calls_of(many) <= calls_of(few)


def test_modules_may_be_wrapped_and_parameters_replaced_later():
    policy = policy_of("llama-tied", lora())
    trainer = wc.from_module(policy)
    layers = policy.model.model.layers
    state = {name: it + 1 for name, it in layers.state_dict().items()}
    layers.load_state_dict(state, assign=True)
    expected = merged(policy)
    layers[0] = checkpoint_wrapper(layers[0])
    assert_same(sent_by(trainer), expected)


def test_a_model_whose_adapter_was_unloaded_is_sent_as_it_is():
    policy = policy_of("llama", lora())
    expected = merged(policy)
    policy.merge_and_unload()
    assert_same(sent_by(wc.from_module(policy)), expected)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda it: it.model.norm.register_buffer("new", torch.ones(1)), "gained or lost"),
        (lambda it: setattr(it.model.norm.weight, "tensor_model_parallel", True), "slice"),
        (lambda it: setattr(it.lm_head, "weight", nn.Parameter(it.lm_head.weight + 1)), "tied"),
    ],
)
def test_guards_still_cover_layers_without_an_adapter(change, reason):
    policy = policy_of("llama-tied", lora())
    trainer = wc.from_module(policy)
    trainer.get_shards()
    change(policy.get_base_model())
    with pytest.raises(wc.UsageError, match=reason):
        trainer.get_shards()
