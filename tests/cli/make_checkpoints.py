"""Has transformers save a small checkpoint of each family: make_checkpoints.py FOLDER."""

import json
import re
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

# No vocabulary here is a multiple of 64.
DENSE = {
    "vocab_size": 203,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
TIED = {"tie_word_embeddings": True}
QWEN3_MOE = {"head_dim": 12, "num_experts": 4, "moe_intermediate_size": 16}
MIXTRAL = {"num_local_experts": 4, "intermediate_size": 32}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "q_lora_rank": 20,
    "kv_lora_rank": 12,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "first_k_dense_replace": 1,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "moe_intermediate_size": 24,
    "n_group": 1,
    "topk_group": 1,
}
QWEN3_5 = {
    "head_dim": 12,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 4,
}
QWEN3_5_MOE = QWEN3_5 | QWEN3_MOE | {"shared_expert_intermediate_size": 20, "num_experts": 6}
TOWER = {
    "depth": 2,
    "hidden_size": 16,
    "intermediate_size": 28,
    "num_heads": 4,
    "patch_size": 2,
    "num_position_embeddings": 9,
    "out_hidden_size": 32,
}
FUSED = {"save_original_format": False}

# Wide enough for several quantisation blocks. DeepSeek's kv_a_proj and kv_b_proj end within one.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
WIDE_FAMILIES = {
    "llama": {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64},
    "qwen3_moe": QWEN3_MOE
    | {"num_key_value_heads": 1, "head_dim": 128, "moe_intermediate_size": 256},
    "mixtral": MIXTRAL | {"hidden_size": 64, "intermediate_size": 136},
    "deepseek_v3": DEEPSEEK
    | {
        "q_lora_rank": 128,
        "kv_lora_rank": 160,
        "qk_nope_head_dim": 64,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "moe_intermediate_size": 256,
    },
}
WIDE_QWEN3_5_MOE = (
    QWEN3_5_MOE
    | WIDE
    | {
        "head_dim": 128,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "moe_intermediate_size": 128,
        "num_experts": 4,
        "shared_expert_intermediate_size": 256,
    }
)
UNQUANTISED = ["lm_head", "model.layers.1.mlp.gate", "model.layers.0.self_attn.o_proj"]
FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
QUANTISATIONS = {
    "block": transformers.FineGrainedFP8Config(modules_to_not_convert=UNQUANTISED).to_dict(),
    "channel": {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "ignore": UNQUANTISED,
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": FP8 | {"strategy": "channel", "dynamic": False},
                "input_activations": FP8 | {"strategy": "token", "dynamic": True},
            }
        },
    },
}


def save(folder, family, settings, *, seed=0, dtype=torch.bfloat16, **saving):
    has_experts = "moe" in family or family in {"mixtral", "deepseek_v3"}
    fields = DENSE | ({"num_experts_per_tok": 2} if has_experts else {}) | settings
    kind = transformers.AutoModelForCausalLM
    if family in {"qwen3_5", "qwen3_5_moe"}:
        kind = transformers.AutoModelForImageTextToText
        tied = fields["tie_word_embeddings"]
        fields = {"text_config": fields, "vision_config": TOWER, "tie_word_embeddings": tied}
    model = kind.from_config(transformers.AutoConfig.for_model(family, **fields)).to(dtype)
    for module in model.modules():
        if hasattr(module, "e_score_correction_bias"):
            module.e_score_correction_bias.data = module.e_score_correction_bias.float()
        if hasattr(module, "A_log"):  # Qwen3.5 is published so.
            for parameter in [module.A_log, module.norm.weight]:
                parameter.data = parameter.data.float()
    # Norms start as ones and biases as zeros, which would hide a mix-up.
    generator = torch.Generator().manual_seed(seed)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape, generator=generator))
    model.save_pretrained(folder, **saving)


def save_fp8(folder, source, scheme, scale_dtype, seed):
    """Codes and scales are arbitrary, so that quantising them again would change them."""
    generator = torch.Generator().manual_seed(seed)
    tensors = load_file(source / "model.safetensors")
    for name, weight in list(tensors.items()):
        is_left = name.removesuffix(".weight") in UNQUANTISED or re.search(r"in_proj_[ab]\.", name)
        if "_proj" in name and not is_left:
            suffix, shape = {
                "block": ("_scale_inv", [-(-size // 128) for size in weight.shape]),
                "channel": ("_scale", [len(weight), 1]),
            }[scheme]
            tensors[name] = (weight * 30).to(torch.float8_e4m3fn)
            tensors[name + suffix] = (torch.rand(shape, generator=generator) + 0.1).to(scale_dtype)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = QUANTISATIONS[scheme]
    (folder / "config.json").write_text(json.dumps(config))


def save_wide(root, seed, ending):
    for family, settings in WIDE_FAMILIES.items():
        save(root / f"{family}-wide{ending}", family, WIDE | settings, seed=seed)
    for family, scheme, scale_dtype in [
        ("llama", "block", torch.float32),
        ("qwen3_moe", "block", torch.bfloat16),
        ("deepseek_v3", "block", torch.float32),
        ("llama", "channel", torch.float32),
        ("deepseek_v3", "channel", torch.bfloat16),
    ]:
        source = root / f"{family}-wide{ending}"
        save_fp8(root / f"{family}-wide-{scheme}{ending}", source, scheme, scale_dtype, seed)


def save_qwen3_5(root):
    save(root / "qwen3_5", "qwen3_5", QWEN3_5 | TIED)
    save(root / "qwen3_5_text", "qwen3_5_text", QWEN3_5)
    save(root / "qwen3_5_moe_text", "qwen3_5_moe_text", QWEN3_5_MOE)

    # The published checkpoints have fused experts, and a draft model that transformers lacks.
    published = root / "qwen3_5_moe"
    save(published, "qwen3_5_moe", QWEN3_5_MOE, **FUSED)
    tensors = load_file(published / "model.safetensors")
    last = "model.language_model.layers.3."
    draft = {n.replace(last, "mtp.layers.0."): x.clone() for n, x in tensors.items() if last in n}
    save_file(tensors | draft, published / "model.safetensors")

    # A trainer of the language model alone starts from the whole model, and saves this.
    language_model = transformers.AutoModelForCausalLM.from_pretrained(root / "qwen3_5")
    language_model.save_pretrained(root / "qwen3_5-language")

    wide = root / "qwen3_5_moe-wide"
    save(wide, "qwen3_5_moe", WIDE_QWEN3_5_MOE)
    save_fp8(root / "qwen3_5_moe-wide-block", wide, "block", torch.bfloat16, 0)


def main(root):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    shutil.rmtree(root, ignore_errors=True)
    save(root / "llama", "llama", {})
    save(root / "llama-next", "llama", {}, seed=1, max_shard_size="20KB")
    save(root / "llama-float16", "llama", {}, dtype=torch.float16)
    save(root / "llama-biased", "llama", {"attention_bias": True, "mlp_bias": True})
    save(root / "qwen2", "qwen2", TIED | {"num_hidden_layers": 5}, dtype=torch.float32)
    save(root / "qwen3", "qwen3", TIED | {"head_dim": 16, "num_key_value_heads": 1})
    # Their experts are square: 2I = H in the first, and I = H in the second.
    save(root / "qwen3_moe", "qwen3_moe", QWEN3_MOE, max_shard_size="30KB")
    save(root / "mixtral", "mixtral", MIXTRAL)
    save(root / "qwen3_moe-fused", "qwen3_moe", QWEN3_MOE, **FUSED)
    save(root / "mixtral-fused", "mixtral", MIXTRAL, **FUSED)
    save(root / "deepseek_v3", "deepseek_v3", DEEPSEEK)
    save(root / "deepseek_v3-plain-q", "deepseek_v3", DEEPSEEK | {"q_lora_rank": None})
    save(root / "mistral", "mistral", {})
    save_qwen3_5(root)
    save_wide(root, 0, "")
    save_wide(root, 1, "-next")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
