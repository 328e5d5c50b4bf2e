"""Small models of each family, as transformers describes them and as Megatron builds them."""

import contextlib
import dataclasses
import functools
import re
import zlib

import cpu_shims  # noqa: F401
import te_stand_in
import torch
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.backends import LocalSpecProvider
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import (
    MLATransformerConfig,
    ModuleSpec,
    TransformerConfig,
    dot_product_attention,
    multi_latent_attention,
    multi_token_prediction,
)
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

TOKENS = torch.randint(100, (4, 12), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(12).expand(4, 12)

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000,
    "dtype": "float32",
}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {},
    "qwen3": {"head_dim": 8},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [1],
        "norm_topk_prob": True,
    },
    "deepseek_v3": {
        "num_key_value_heads": 8,
        "q_lora_rank": 20,
        "kv_lora_rank": 12,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "n_group": 1,
        "topk_group": 1,
    },
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)


@dataclasses.dataclass
class Build:
    """How Megatron is to hold a model."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int | None = None
    vpp: int | None = None
    order: str = "tp-cp-ep-dp-pp"
    vocabulary: int = 128
    stand_in: str | None = None  # for Transformer Engine: "weightN" or "grouped tensor"
    pattern: str | None = None  # of a HybridModel
    settings: dict = dataclasses.field(default_factory=dict)

    @property
    def ranks(self):
        return self.tp * self.pp * self.dp


# Latent attention and multi-token prediction assume Transformer Engine: they name its types, and
# pass sizes that only its attention takes.
class DotProductAttention(dot_product_attention.DotProductAttention):
    def __init__(self, *args, k_channels=None, v_channels=None, **options):
        super().__init__(*args, **options)


LocalSpecProvider.core_attention = lambda _: DotProductAttention
multi_latent_attention.QuantizedTensor = ()
multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


def settings_of(config, build):
    family = config.model_type
    settings = {
        "tensor_model_parallel_size": build.tp,
        "pipeline_model_parallel_size": build.pp,
        "virtual_pipeline_model_parallel_size": build.vpp,
        "expert_model_parallel_size": build.ep,
        "expert_tensor_parallel_size": build.etp,
        "num_layers": config.num_hidden_layers * (2 if build.pattern else 1),
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "v_head_dim", getattr(config, "head_dim", None)),
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "qk_layernorm": family in ("qwen3", "qwen3_moe", "deepseek_v3"),
        "add_bias_linear": family == "llama",
        "add_qkv_bias": family == "qwen2",
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "pipeline_dtype": torch.float32,
        "transformer_impl": "transformer_engine" if build.stand_in else "local",
        "moe_token_dispatcher_type": "allgather",
        "use_cpu_initialization": True,
    }
    if family == "mixtral":
        settings["num_moe_experts"] = config.num_local_experts
    if family == "qwen3_moe":
        layers = range(config.num_hidden_layers)
        settings |= {
            "num_moe_experts": config.num_experts,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_layer_freq": [int(layer not in config.mlp_only_layers) for layer in layers],
        }
        if build.pattern:
            del settings["moe_layer_freq"]
    if family != "deepseek_v3":
        return TransformerConfig(**settings | build.settings)
    layers = range(config.num_hidden_layers)
    settings |= {
        "q_lora_rank": config.q_lora_rank,
        "kv_lora_rank": config.kv_lora_rank,
        "qk_head_dim": config.qk_nope_head_dim,
        "qk_pos_emb_head_dim": config.qk_rope_head_dim,
        "v_head_dim": config.v_head_dim,
        "rope_type": "rope",
        "num_moe_experts": config.n_routed_experts,
        "moe_ffn_hidden_size": config.moe_intermediate_size,
        "moe_shared_expert_intermediate_size": config.moe_intermediate_size,
        "moe_layer_freq": [int(layer >= config.first_k_dense_replace) for layer in layers],
        "moe_router_score_function": "sigmoid",
        "moe_router_enable_expert_bias": True,
        "moe_router_topk_scaling_factor": config.routed_scaling_factor,
    }
    return MLATransformerConfig(**settings | build.settings)


def hybrid_spec(settings):
    """Megatron's GPT layers, each taken apart into its attention and its MLP."""
    make = functools.partial(
        gpt_layer_specs.get_gpt_layer_local_submodules,
        qk_layernorm=settings.qk_layernorm,
        normalization="RMSNorm",
    )

    def half(layer, *names):
        submodules = TransformerLayerSubmodules(**{name: getattr(layer, name) for name in names})
        return ModuleSpec(TransformerLayer, submodules=submodules)

    mlp = ("pre_mlp_layernorm", "mlp", "mlp_bda")
    submodules = HybridStackSubmodules(
        attention_layer=half(make(), "input_layernorm", "self_attention", "self_attn_bda"),
        mlp_layer=half(make(), *mlp),
        moe_layer=half(make(num_experts=settings.num_moe_experts), *mlp),
        final_norm=make().input_layernorm,
    )
    return ModuleSpec(HybridStack, submodules=submodules)


def build_chunk(config, build, settings, stage):
    where = {"ignore_virtual": False, "vp_stage": stage} if build.vpp else {}
    common = {
        "vocab_size": build.vocabulary,
        "max_sequence_length": 16,
        "position_embedding_type": "rope",
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "pre_process": parallel_state.is_pipeline_first_stage(**where),
        "post_process": parallel_state.is_pipeline_last_stage(**where),
        "vp_stage": stage,
        "pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
    if build.pattern:
        spec = hybrid_spec(settings)
        return HybridModel(settings, spec, hybrid_layer_pattern=build.pattern, **common)
    engine = build.stand_in is not None
    spec = gpt_layer_specs.get_gpt_decoder_block_spec(settings, engine, vp_stage=stage)
    if settings.mtp_num_layers:
        layer = gpt_layer_specs.get_gpt_decoder_layer_specs(settings, engine)[-1]
        common["mtp_block_spec"] = gpt_layer_specs.get_gpt_mtp_block_spec(settings, layer, engine)
    return GPTModel(settings, spec, **common)


def build_chunks(config, build, seed=0):
    """This rank's chunks, with random weights. torch.distributed must have `build.ranks` ranks."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        build.tp,
        build.pp,
        build.vpp,
        expert_model_parallel_size=build.ep,
        expert_tensor_parallel_size=build.etp,
        order=build.order,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    settings = settings_of(config, build)
    with contextlib.ExitStack() as stack:
        if build.stand_in:
            stack.enter_context(te_stand_in.installed(build.stand_in == "grouped tensor"))
        stages = range(build.vpp) if build.vpp else [None]
        chunks = [build_chunk(config, build, settings, stage).eval() for stage in stages]
    for chunk in chunks:
        randomise(chunk, seed)
    return chunks


def bare(chunk):
    return bare(chunk.module) if hasattr(chunk, "module") else chunk


def tensors_of(chunk):
    """Views of the chunk's state, in which layers have their global numbers."""
    model = bare(chunk)

    def renumber(match):
        return f"layers.{model.decoder.layers[int(match[1])].layer_number - 1}."

    tensors = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        name = re.sub(r"^decoder\.layers\.(\d+)\.", renumber, name)
        if isinstance(tensor, te_stand_in.GroupedTensor):
            tensors |= {
                f"{name}{index}": matrix
                for index, matrix in enumerate(tensor.rowwise_data.view(tensor.shape))
            }
        elif tensor is not None:
            tensors[name] = tensor
    return tensors


def coordinates():
    return {
        "tp": parallel_state.get_tensor_model_parallel_rank(),
        "etp": parallel_state.get_expert_tensor_parallel_rank(),
        "ep": parallel_state.get_expert_model_parallel_rank(),
    }


@torch.no_grad()
def randomise(chunk, seed):
    """Every element differs, norms and padding too, but for replicas and tied copies."""
    at = coordinates()
    for name, tensor in tensors_of(chunk).items():
        if name == "output_layer.weight" and chunk.share_embeddings_and_output_weights:
            name = "embedding.word_embeddings.weight"
        if ".experts." in name:
            name += f" {at['etp']} {at['ep']}"
        elif getattr(tensor, "tensor_model_parallel", False):
            name += f" {at['tp']}"
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        tensor.copy_(torch.randn(tensor.shape, generator=generator) / 5 + ("norm" in name))


@torch.no_grad()
def logits_of(chunks):
    """This rank's slice of the vocabulary, from Megatron's own forward pass, on the last stage."""

    def forward(_, model):
        future = torch.ones(1, 1, TOKENS.shape[1], TOKENS.shape[1], dtype=torch.bool).triu(1)
        return model(TOKENS, POSITIONS, future), lambda logits, non_loss_data: logits

    outputs = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(chunks),
        model=chunks,
        num_microbatches=parallel_state.get_pipeline_model_parallel_world_size(),
        micro_batch_size=TOKENS.shape[0],
        seq_length=TOKENS.shape[1],
        forward_only=True,
        collect_non_loss_data=True,
    )
    return outputs[0] if outputs else None


def snapshot(chunks):
    """What export.py takes from each rank."""
    tensors = {name: it for chunk in chunks for name, it in tensors_of(chunk).items()}
    kept = {name: it.detach().clone() for name, it in tensors.items() if not name.startswith("mtp")}
    return coordinates() | {"tensors": kept}
