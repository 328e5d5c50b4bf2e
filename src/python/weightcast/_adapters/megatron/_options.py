"""The fields of Megatron's TransformerConfig under which the families' tables would be wrong."""

from __future__ import annotations

from typing import Any, NamedTuple

from weightcast import ModelError


class _Rule(NamedTuple):
    effect: str
    fields: dict[str, object]
    """Maps each field to its only supported value. An absent or None field is accepted."""


_ALWAYS = (
    _Rule("adds a gate to each head of linear_qkv", {"attention_output_gate": False}),
    _Rule("stores each norm's weight less one", {"layernorm_zero_centered_gamma": False}),
    _Rule("reorders the rows of each query and key head", {"rotary_interleaved": False}),
    _Rule("keeps parameters quantised", {"fp8_param": False, "fp4_param": False}),
    _Rule(
        "cuts weights beyond tensor parallelism",
        {"gtp_weight_remat_size": 1, "expert_gtp_weight_remat_size": 1},
    ),
    _Rule(
        "interleaves the rows of gate and up",
        {
            "moe_mlp_glu_interleave_size": None,
            "moe_shared_expert_glu_interleave_size": None,
            "use_grouped_gemm_for_dense_mlp": False,
        },
    ),
    _Rule("fuses latent attention's down projections", {"mla_down_proj_fusion": False}),
    _Rule("takes linear_kv_up_proj apart when it first generates", {"cache_mla_latents": False}),
    _Rule(
        "scales the model by factors that are in no weight",
        {"use_mup": False, "mup_embedding_mult": 1.0, "mup_output_mult": 1.0},
    ),
    _Rule(
        "builds layers that the families do not describe",
        {
            "enable_mhc_connections": False,
            "experimental_attention_variant": None,
            "heterogeneous_block_specs": False,
            "moe_latent_size": None,
            "moe_shortcut_connection": False,
            "wide_residual": None,
        },
    ),
)

_WHEN_RECEIVING = (
    _Rule(
        "computes with copies of the weights, which an update would leave stale",
        {
            "fp8": None,
            "fp4": None,
            "inference_moe_nvfp4_recipe": None,
            "moe_megakernel_backend": None,
            "quant_recipe": None,
        },
    ),
)


def check_options(settings: Any, *, receiving: bool) -> None:
    """Raises ModelError for an unsupported field of a TransformerConfig."""
    for rule in _ALWAYS + _WHEN_RECEIVING if receiving else _ALWAYS:
        for field, supported in rule.fields.items():
            value = getattr(settings, field, None)
            if value is not None and value != supported:
                way_out = "" if receiving else ", or give from_megatron the framework's converter"
                raise ModelError(
                    f"Megatron's {field}={value} {rule.effect}, which the families' tables do not "
                    f"describe; build the model with {field}={supported}{way_out}"
                )
