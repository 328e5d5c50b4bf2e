"""Tiny random models of the architectures that people train, as transformers builds them."""

import torch
import transformers
from in_process import SIZES, tiny, train
from tokenizers import Tokenizer, models

_TEXT = {"vocab_size": 256, "intermediate_size": 256, "head_dim": 64}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
_ROUTED = _EXPERTS | {"n_routed_experts": 8, "n_shared_experts": 1, "first_k_dense_replace": 1}
_ROUTED |= {"n_group": 2, "topk_group": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_SHARED = _EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 128}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 512, "num_key_value_heads": 4}
_IMAGE_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
IMAGE_PROMPT = [2, 0, 3]  # one image, between its start and its end

FIELDS = {
    "qwen3_5_moe_text": _DELTA_NET | _MROPE | _SHARED,
    "qwen3_next": _DELTA_NET | _SHARED,
    "glm4_moe": _ROUTED,
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "sliding_window": 16},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16},
    "deepseek_v3": _ROUTED | _LATENT | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "qwen3_moe": _EXPERTS | {"num_experts": 8},
    "llama4_text": {"num_local_experts": 8, "intermediate_size_mlp": 256},
    "phi3": {"head_dim": 32},
    "granitemoe": {"num_local_experts": 4, "head_dim": 32},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 16},
}
_VISION = {
    "qwen3_5": _DELTA_NET | _MROPE,
    "qwen3_vl": {
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e4,
            "mrope_section": [12, 10, 10],
            "mrope_interleaved": True,
        }
    },
}


def has_vision(model_type):
    return model_type in _VISION


def save(folder, model_type, seed=0, dtype=torch.bfloat16):
    """Gives the model. One with a vision tower comes with the processor that vLLM then needs."""
    if has_vision(model_type):
        model = _with_vision(model_type, seed, dtype)
        _processor().save_pretrained(folder)
    else:
        model = tiny(model_type, seed, dtype, **_TEXT | FIELDS[model_type])
    model.save_pretrained(folder)
    return model


def _with_vision(model_type, seed, dtype):
    torch.manual_seed(seed)
    vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}
    vision |= {"out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 64}
    if model_type == "qwen3_vl":
        vision["deepstack_visual_indexes"] = [0]
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=SIZES | _TEXT | _VISION[model_type],
        vision_config=vision,
        **{name: at for at, name in enumerate(_IMAGE_TOKENS)},
    )
    return train(transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).eval())


def _processor():
    special = list(_IMAGE_TOKENS.values())
    words = [*special, *map(str, range(_TEXT["vocab_size"] - len(special)))]
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=Tokenizer(models.WordLevel({it: at for at, it in enumerate(words)}, "0")),
        extra_special_tokens=special,
    )
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "patch_size": 16}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixels, max_pixels=64 * 64),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**pixels),
    )
