"""Tiny PEFT models, and what PEFT itself makes of them."""

import copy
import tempfile
from pathlib import Path

import peft
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from tiny_models import checkpoint_of, saved_with, tiny
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

ATTENTION = ["q_proj", "v_proj"]
EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=ATTENTION, **settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets} | settings)


def train(policy, seed=1):
    """Moves every parameter that trains, in place."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn(parameter.shape, generator=generator) / 8
    return policy


def policy_of(base, config, **arguments):
    base = tiny(base) if isinstance(base, str) else base
    torch.manual_seed(0)
    return train(peft.get_peft_model(base, config, **arguments))


def saved(model):
    if dist.is_initialized():
        return saved_with(model, model.state_dict())
    with tempfile.TemporaryDirectory() as folder:
        return {name: it.clone() for name, it in checkpoint_of(model, Path(folder)).items()}


def merged(policy):
    return saved(copy.deepcopy(policy).merge_and_unload())


def quantised(**settings):
    """A Llama that bitsandbytes has quantised, and a plain one with its dequantised weights."""
    plain = tiny("llama").bfloat16()
    with tempfile.TemporaryDirectory() as folder:
        plain.config.to_json_file(f"{folder}/config.json")
        save_file(plain.state_dict(), f"{folder}/model.safetensors")
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu"
        )
    for name, layer in model.named_modules():
        if type(layer).__module__.startswith("bitsandbytes"):
            weight = peft.utils.integrations.dequantize_module_weight(copy.deepcopy(layer))
            plain.get_submodule(name).weight.data.copy_(weight)
    return model, plain


def with_adapters_of(policy, plain, config):
    """`plain`, with the adapters that `policy` has."""
    twin = peft.get_peft_model(plain, config)
    adapters = {name: it for name, it in policy.named_parameters() if "lora_" in name}
    assert not twin.load_state_dict(adapters, strict=False).unexpected_keys
    return twin
