"""Random transformers models, small enough to build in milliseconds."""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers as hf
from jobs import scramble
from safetensors.torch import load_file

TEXT = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# More than ten, so that their names do not sort as their numbers do.
EXPERTS = {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "num_heads": 2, "patch_size": 2}
CLIP = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
DEEPSEEK = (
    TEXT
    | LATENT
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
    | {"first_k_dense_replace": 1, "n_group": 2, "topk_group": 1, "v_head_dim": 8}
)

ARCHITECTURES = {
    "llama": ("LlamaForCausalLM", TEXT),
    "llama-tied": ("LlamaForCausalLM", TEXT | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "mixtral": ("MixtralForCausalLM", TEXT | {"num_local_experts": 3}),
    "qwen3-moe": ("Qwen3MoeForCausalLM", TEXT | EXPERTS),
    # Its router's bias is a persistent buffer, which stays in float32.
    "deepseek-v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    # Its checkpoint fuses what the live model keeps apart.
    "hrm": ("HrmTextForCausalLM", TEXT | {"head_dim": 8}),
    "t5": (
        "T5ForConditionalGeneration",
        {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {"text_config": TEXT, "vision_config": CLIP | {"image_size": 8, "patch_size": 4}},
    ),
    # Its converters are found by the class's name.
    "qwen2-vl": (
        "Qwen2VLForConditionalGeneration",
        {"text_config": TEXT, "vision_config": QWEN_VISION | {"embed_dim": 8}},
    ),
    # Its converters transpose, and deal one list of experts out to two modules.
    "ernie-vl-moe": (
        "Ernie4_5_VLMoeForConditionalGeneration",
        {
            "text_config": TEXT
            | {"moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": [12, 6]}
            | {"hidden_size": 256},
            "vision_config": QWEN_VISION | {"intermediate_size": 12},
        },
    ),
    "qwen3-vl-moe": (
        "Qwen3VLMoeForConditionalGeneration",
        {
            "text_config": TEXT | EXPERTS,
            "vision_config": QWEN_VISION
            | {"intermediate_size": 12, "out_hidden_size": 16, "deepstack_visual_indexes": [0]},
        },
    ),
}
QWEN_3_5 = TEXT | EXPERTS | {"layer_types": ["full_attention"] * 2, "head_dim": 8}
QWEN_3_5 |= {"shared_expert_intermediate_size": 12}
# For single tests. Older releases lack Kimi-K2.5.
OTHERS = {
    "qwen3.5-moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "text_config": QWEN_3_5,
            "vision_config": QWEN_VISION | {"intermediate_size": 12, "out_hidden_size": 16},
        },
    ),
    "qwen3.5-moe-text": ("Qwen3_5MoeForCausalLM", QWEN_3_5),
    # Its vision tower has the published number of rows, which its converter permutes one by one.
    "kimi-k2.5": (
        "Kimi_K25ForConditionalGeneration",
        {
            "text_config": DEEPSEEK,
            "vision_config": {"num_hidden_layers": 1, "intermediate_size": 8, "patch_size": 2}
            | {"pos_emb_height": 2, "pos_emb_width": 2, "merge_kernel_size": (1, 1)},
            "tie_word_embeddings": False,
        },
    ),
}


def tiny(architecture, seed=0):
    class_name, sizes = (ARCHITECTURES | OTHERS)[architecture]
    cls = getattr(hf, class_name)
    torch.manual_seed(seed)
    config = cls.config_class(
        **{k: dict(v) if isinstance(v, dict) else v for k, v in sizes.items()}
    )
    config._experts_implementation = "eager"  # The default needs larger matrices.
    return scramble(cls(config), seed).eval()


def checkpoint_of(model, folder):
    model.save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def saved_with(model, weights):
    """The checkpoint of an unsharded model with these weights, for every rank of a group."""
    saved = [None]
    if dist.get_rank() == 0:  # Newer releases save on no other.
        model.load_state_dict(weights)
        with tempfile.TemporaryDirectory() as folder:
            saved = [checkpoint_of(model, Path(folder))]
    dist.broadcast_object_list(saved)
    return saved[0]
