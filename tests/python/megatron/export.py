"""An export from Megatron to Hugging Face, by gathering and renaming, without weightcast."""

import re

import torch

RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "decoder.final_norm": "model.norm",
    "output_layer": "lm_head",
    "self_attention.linear_qkv.layer_norm_": "input_layernorm.",
    "self_attention.linear_q_up_proj.layer_norm_": "self_attn.q_a_layernorm.",
    "self_attention.linear_kv_up_proj.layer_norm_": "self_attn.kv_a_layernorm.",
    "mlp.linear_fc1.layer_norm_": "post_attention_layernorm.",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.linear_q_down_proj": "self_attn.q_a_proj",
    "self_attention.linear_q_up_proj": "self_attn.q_b_proj",
    "self_attention.linear_kv_down_proj": "self_attn.kv_a_proj_with_mqa",
    "self_attention.linear_kv_up_proj": "self_attn.kv_b_proj",
    "self_attention.kv_layernorm": "self_attn.kv_a_layernorm",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "self_attention": "self_attn",
    "router.expert_bias": "gate.e_score_correction_bias",
    "router": "gate",
    "linear_fc2": "down_proj",
}
RENAMED_IN = {
    "deepseek_v3": {"q_norm": "q_a_layernorm"},
    "mixtral": {"mlp": "block_sparse_moe", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"},
}


def export(snapshots, config):
    """The checkpoint's tensors, from what each Megatron rank holds."""
    checkpoint = {}
    for name, slices in gather(snapshots, config).items():
        for old, new in RENAMED.items():
            name = name.replace(old, new)
        for part, tensor in join(name, slices, config).items():
            for old, new in RENAMED_IN.get(config.model_type, {}).items():
                part = part.replace(old, new)
            dtype = torch.float32 if "correction_bias" in part else config.dtype
            checkpoint[part] = tensor.to(dtype).contiguous()
    if config.tie_word_embeddings and "lm_head.weight" in checkpoint:
        assert checkpoint.pop("lm_head.weight").equal(checkpoint["model.embed_tokens.weight"])
    return checkpoint


def gather(snapshots, config):
    """Each tensor's slices, in the order of their ranks. Replicas must agree."""
    names = [name for snapshot in snapshots for name in snapshot["tensors"]]
    layers = 1 + max(int(it[1]) for name in names if (it := re.match(r"layers\.(\d+)", name)))
    halves = layers // config.num_hidden_layers  # a HybridModel has two layers for each
    ep = 1 + max(snapshot["ep"] for snapshot in snapshots)

    slices = {}
    for snapshot in snapshots:
        for name, tensor in snapshot["tensors"].items():
            name = re.sub(
                r"^layers\.(\d+)", lambda it: f"model.layers.{int(it[1]) // halves}", name
            )
            name = re.sub(
                r"experts\.(\w+)\.weight(\d+)", r"experts.local_experts.\2.\1.weight", name
            )
            index = snapshot["tp"]
            if match := re.search(r"local_experts\.(\d+)", name):
                first = snapshot["ep"] * config.num_local_experts // ep
                name = name.replace(match[0], str(first + int(match[1])))
                index = snapshot["etp"]
            replica = slices.setdefault(name, {}).setdefault(index, tensor)
            assert replica.equal(tensor), f"replicas of {name} differ"
    return {name: [held[index] for index in sorted(held)] for name, held in slices.items()}


def join(name, slices, config):
    if "linear_qkv" in name:
        groups = config.num_key_value_heads
        queries = config.num_attention_heads // groups
        heads = torch.cat(slices).unflatten(0, (groups, queries + 2, -1)).split([queries, 1, 1], 1)
        return {
            name.replace("linear_qkv", f"{letter}_proj"): tensor.flatten(0, 2)
            for letter, tensor in zip("qkv", heads, strict=True)
        }
    if "linear_fc1" in name:
        return {
            name.replace("linear_fc1", half): torch.cat([it.chunk(2)[index] for it in slices])
            for index, half in enumerate(("gate_proj", "up_proj"))
        }
    if name.endswith(("o_proj.weight", "down_proj.weight")):
        return {name: torch.cat(slices, 1)}
    if name.endswith(("embed_tokens.weight", "lm_head.weight")):
        return {name: torch.cat(slices)[: config.vocab_size]}
    # No two slices of a random tensor are equal, so those that are must be copies.
    return {name: slices[0] if all(map(slices[0].equal, slices)) else torch.cat(slices)}
