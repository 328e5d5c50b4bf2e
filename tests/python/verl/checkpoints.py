"""A tiny Qwen3 in bfloat16, also as a base and an adapter whose sum it is exactly."""

import peft
import torch
import transformers
from tokenizers import Tokenizer, models

VOCABULARY = 512
LORA_RANK = 4


def save_checkpoints(folder):
    """Writes `whole`, `base` and `adapter`, and returns the model's bytes."""
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=VOCABULARY,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=128,
        initializer_range=0.2,
    )
    model = transformers.Qwen3ForCausalLM(config).to(torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if "o_proj" in name:
            parameter.zero_()
    save(model, folder / "base")

    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", r=LORA_RANK, lora_alpha=LORA_RANK, target_modules=["o_proj"]
    )
    adapted = peft.get_peft_model(model, lora)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:  # eighths, whose products need no rounding
            parameter.data.copy_(torch.randint(-3, 4, parameter.shape) / 8)
    adapted.save_pretrained(folder / "adapter")
    save(adapted.merge_and_unload(), folder / "whole")
    return sum(it.nbytes for it in model.parameters())


def save(model, folder):
    """With a tokenizer that has a word for each number."""
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(it): it for it in range(VOCABULARY)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="1", pad_token="0", chat_template="{{ 2 }}"
    ).save_pretrained(folder)
