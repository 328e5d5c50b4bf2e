"""A tiny model with a tokenizer, and a real vLLM server for it."""

import os
import sys

import pytest
from vllm_servers import VARIABLES, serve

# The environment comes without bytecode. The first process to import a file compiles it for all.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ.update(VARIABLES, HF_HUB_OFFLINE="1", DS_ACCELERATOR="cpu")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    import torch
    import transformers
    from program import WORDS
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{it}": it for it in range(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=words, pad_token="w0", eos_token="w2"
    )
    tokenizer.save_pretrained(folder)
    config = transformers.Qwen3Config(
        vocab_size=WORDS,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=512,
        initializer_range=0.05,
        pad_token_id=0,
        eos_token_id=2,
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--enable-lora", "--max-lora-rank=8", "--logprobs-mode=processed_logprobs"]
    with serve(folder, *flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1") as server:
        yield server
