"""A Qwen3.5-MoE in Megatron, as slime builds it, and a stand-in for slime's export of it.

slime has a gated delta net of its own, which tensor parallelism does not cut. The model here has
its parameters, but no forward pass.
"""

import copy
import json
import re
from pathlib import Path

import cpu_shims  # noqa: F401
import te_stand_in
import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import ModuleSpec, TransformerConfig, multi_token_prediction
from torch import nn

WRAPPERS = "module.module."

multi_token_prediction.is_inference_column_parallel_linear = lambda _: False  # it names a TE type


class DeltaNet(nn.Module):
    def __init__(self, *, text, **_):
        super().__init__()
        hidden, heads = text["hidden_size"], text["linear_num_value_heads"]
        values = heads * text["linear_value_head_dim"]
        mixed = values + 2 * text["linear_num_key_heads"] * text["linear_key_head_dim"]
        self.input_layernorm = nn.RMSNorm(hidden)
        net = self.linear_attn = nn.Module()
        net.A_log, net.dt_bias = (nn.Parameter(torch.zeros(heads)) for _ in range(2))
        net.conv1d = nn.Conv1d(mixed, mixed, 4, groups=mixed, bias=False)
        for name, rows in {"qkv": mixed, "z": values, "b": heads, "a": heads}.items():
            net.add_module(f"in_proj_{name}", nn.Linear(hidden, rows, bias=False))
        net.norm = nn.RMSNorm(text["linear_value_head_dim"])
        net.out_proj = nn.Linear(values, hidden, bias=False)


def text_config(args):
    return json.loads(Path(args.hf_checkpoint, "config.json").read_text())["text_config"]


def own_spec(args, settings, stage):
    text = text_config(args)
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(settings, True)
    first = parallel_state.get_pipeline_model_parallel_rank() * len(spec.layer_specs)
    for index, layer in enumerate(spec.layer_specs):
        if text["layer_types"][first + index] == "linear_attention":
            layer = spec.layer_specs[index] = copy.deepcopy(layer)
            layer.submodules.self_attention = ModuleSpec(DeltaNet, params={"text": text})
    return spec


def build(args, get_spec=own_spec):
    """This rank's only chunk, in two wrappers."""
    text = text_config(args)
    settings = TransformerConfig(
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        expert_model_parallel_size=args.ep,
        num_layers=text["num_hidden_layers"],
        mtp_num_layers=args.mtp_num_layers,
        hidden_size=text["hidden_size"],
        num_attention_heads=text["num_attention_heads"],
        num_query_groups=text["num_key_value_heads"],
        kv_channels=text["head_dim"],
        attention_output_gate=True,
        qk_layernorm=True,
        normalization="RMSNorm",
        layernorm_epsilon=text["rms_norm_eps"],
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        num_moe_experts=text["num_experts"],
        moe_router_topk=args.moe_router_topk,
        moe_ffn_hidden_size=text["moe_intermediate_size"],
        moe_shared_expert_intermediate_size=text["shared_expert_intermediate_size"],
        moe_shared_expert_gate=True,
        moe_grouped_gemm=True,
        moe_token_dispatcher_type="allgather",
        pipeline_dtype=torch.bfloat16,
        use_cpu_initialization=True,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    is_last = parallel_state.is_pipeline_last_stage()
    with te_stand_in.installed(False):
        spec = get_spec(args, settings, None)
        mtp = None
        if args.mtp_num_layers and is_last:
            mtp = gpt_layer_specs.get_gpt_mtp_block_spec(settings, spec, True)
        model = GPTModel(
            settings,
            spec,
            vocab_size=text["vocab_size"] + 16,  # with padding
            max_sequence_length=text["max_position_embeddings"],
            pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=is_last,
            position_embedding_type="rope",
            rotary_percent=text["rope_parameters"]["partial_rotary_factor"],
            mtp_block_spec=mtp,
        ).bfloat16()
    settings.layernorm_zero_centered_gamma = True  # torch's norm cannot be built with it
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # as Transformer Engine marks them
            vars(parameter).update(tensor_model_parallel=True, partition_dim=int("fc2" in name))
        for attribute, value in ("tensor_model_parallel", False), ("partition_stride", 1):
            vars(parameter).setdefault(attribute, value)
    for _ in range(2):
        model = nn.ModuleDict({"module": model})
        model.config = settings
    return [model]


def named_params_and_buffers(args, model):
    """Layers and experts have their numbers in the whole model."""
    (chunk,) = model
    layers = chunk.module.module.decoder.layers
    first_expert = parallel_state.get_expert_model_parallel_rank() * args.num_experts // args.ep
    for name, tensor in chunk.named_parameters():
        name = re.sub(
            r"(?<=decoder\.layers\.)\d+", lambda it: str(layers[int(it[0])].layer_number - 1), name
        )
        yield re.sub(r"(?<=weight)\d+$", lambda it: str(first_expert + int(it[0])), name), tensor


def all_gather_param(name, tensor):
    if not tensor.tensor_model_parallel:
        return tensor.data
    group = parallel_state.get_tensor_model_parallel_group()
    if ".experts." in name:
        group = parallel_state.get_expert_tensor_parallel_group()
    if group.size() == 1:
        return tensor.data
    slices = [torch.empty_like(tensor.data) for _ in range(group.size())]
    dist.all_gather(slices, tensor.data, group=group)
    if "linear_fc1" in name:  # each slice has its rows of the gate, and then those of `up`
        gates, ups = zip(*(it.chunk(2) for it in slices), strict=True)
        slices = [*gates, *ups]
    return torch.cat(slices, tensor.partition_dim)


_RENAMED = {
    r"embedding\.word_embeddings": "model.language_model.embed_tokens",
    r"output_layer": "lm_head",
    r"decoder\.final_layernorm": "model.language_model.norm",
    r"decoder\.layers": "model.language_model.layers",
    r"mtp\.layers\.0\.enorm": "mtp.pre_fc_norm_embedding",
    r"mtp\.layers\.0\.hnorm": "mtp.pre_fc_norm_hidden",
    r"mtp\.layers\.0\.eh_proj": "mtp.fc",
    r"mtp\.layers\.0\.final_layernorm": "mtp.norm",
    r"mtp_model_layer\.": "",
    r"self_attention\.(linear_attn|input_layernorm)": r"\1",
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"self_attention\.(q|k)_layernorm": r"self_attn.\1_norm",
    r"self_attention\.linear_proj": "self_attn.o_proj",
    r"pre_mlp_layernorm": "post_attention_layernorm",
    r"router": "gate",
    r"shared_experts\.gate_weight": "shared_expert_gate.weight",
    r"shared_experts": "shared_expert",
    r"(linear_fc\d\.weight)(\d+)": r"\2.\1",
    r"linear_fc2": "down_proj",
}


def convert_to_hf(args, model_name, name, tensor, quantization_config=None):
    assert model_name == "qwen3_5moeconfig"
    assert name.startswith(WRAPPERS)
    assert quantization_config is None, "slime's quantisers need a GPU"
    name = name.removeprefix(WRAPPERS)
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    if "embed_tokens" in name or "lm_head" in name:
        return [(name, tensor[: args.vocab_size])]
    if "linear_fc1" in name:
        names = (name.replace("linear_fc1", it) for it in ("gate_proj", "up_proj"))
        return list(zip(names, tensor.chunk(2), strict=True))
    if "linear_qkv" not in name:
        return [(name, tensor)]
    # A group has its queries, their gates, a key and a value. The checkpoint's queries and gates
    # take turns.
    groups = tensor.view(args.num_query_groups, -1, args.kv_channels, args.hidden_size)
    queries = groups[:, :-2].unflatten(1, (2, -1)).transpose(1, 2)
    parts = {"q": queries, "k": groups[:, -2], "v": groups[:, -1]}
    return [
        (name.replace("self_attention.linear_qkv", f"self_attn.{kind}_proj"), it.flatten(0, -2))
        for kind, it in parts.items()
    ]
