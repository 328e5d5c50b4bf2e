"""Tiny random checkpoints, which transformers makes."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from servers import FORKS

import weightcast as wc

_TEXT = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_GROUPED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_DELTA_NET = _EXPERTS | {
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 128,
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
    "patch_size": 4,
}
_MARKS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_MARK_IDS = {
    "vision_start_token_id": 252,
    "vision_end_token_id": 253,
    "image_token_id": 254,
    "video_token_id": 255,
}
IMAGE_PROMPT = [5, 252, 254, 253, 17, 101]

CONFIGS = {
    "llama": _TEXT,
    "qwen3_moe": _TEXT | _EXPERTS,
    "qwen3_next": _TEXT | _DELTA_NET,
    "glm4_moe": _TEXT | _GROUPED_EXPERTS,
    "gpt_oss": _TEXT | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 64},
    "gemma3_text": _TEXT
    | {
        "tie_word_embeddings": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "deepseek_v3": _TEXT
    | _GROUPED_EXPERTS
    | {
        "num_key_value_heads": 4,
        "head_dim": 32,
        "moe_layer_freq": 1,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 32,
        "v_head_dim": 64,
        "rope_parameters": {  # the only kind that SGLang has for MLA on a CPU
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 2.0,
            "original_max_position_embeddings": 128,
        },
    },
    "qwen3_vl": _MARK_IDS
    | {
        "text_config": _TEXT | {"rope_parameters": _ROPE | {"mrope_section": [12, 10, 10]}},
        "vision_config": _VISION | {"deepstack_visual_indexes": [0]},
        "tie_word_embeddings": False,
    },
    "qwen3_5_moe": _MARK_IDS
    | {
        "text_config": _TEXT
        | _DELTA_NET
        | {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "partial_rotary_factor": 0.25}},
        "vision_config": _VISION | {"deepstack_visual_indexes": []},
        "tie_word_embeddings": False,
    },
}


def save(folder, model_type, seed, **changes):
    """Writes a checkpoint, and gives its tensors."""
    process = FORKS.Process(target=_save, args=(folder, model_type, CONFIGS[model_type] | changes))
    process.start()
    process.join()
    tensors = with_noise(load_file(folder / "model.safetensors"), seed)
    rewrite(folder, tensors)
    return tensors


def save_pair(folder, model_type, **changes):
    """Writes `first/target` and `second/target`, and gives the tensors of both."""
    first = save(folder / "first/target", model_type, 1, **changes)
    shutil.copytree(folder / "first", folder / "second")
    second = with_noise(first, 2)
    rewrite(folder / "second/target", second)
    return first, second


def with_noise(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (it + 0.05 * torch.randn(it.shape, generator=generator)).to(it.dtype)
        for name, it in sorted(tensors.items())
    }


def rewrite(folder, tensors, **changes):
    """Replaces a checkpoint's tensors, and changes its config."""
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: it.clone() for name, it in tensors.items()}, folder / "model.safetensors")
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def quantised(tensors, quantisation, is_chosen):
    """The tensors of a quantised checkpoint."""
    stored = {}
    for name, tensor in tensors.items():
        if not is_chosen(name):
            stored[name] = tensor
            continue
        specs = quantisation.outputs(wc.TensorSpec(name, tensor.dtype, tuple(tensor.shape)))
        stored |= zip((spec.name for spec in specs), quantisation.quantise(tensor), strict=True)
        if quantisation.format == "int4":
            stored[f"{name}_shape"] = torch.tensor(tensor.shape)
    return stored


def _save(folder, model_type, settings):
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(model_type, **settings)
    kind = transformers.AutoModelForCausalLM
    if "vision_config" in settings:
        kind = transformers.AutoModelForImageTextToText
        _save_processor(folder)
    torch.manual_seed(0)
    kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def _save_processor(folder):
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate([*map(str, range(252)), *_MARKS])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, additional_special_tokens=_MARKS, eos_token="2", pad_token="0"
    )
    sizes = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 1024}}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**sizes),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**sizes),
    ).save_pretrained(folder)
