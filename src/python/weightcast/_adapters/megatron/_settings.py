"""Compares how a live Megatron model computes with what its Hugging Face config says.

Engines are given that config, so a setting that differs here would make them serve another model.
"""

from __future__ import annotations

import ctypes
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from weightcast import ModelError, UsageError
from weightcast._config import is_named, is_same_value
from weightcast._names import Names
from weightcast._text import abridged

Fields = Mapping[str, Any]

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "fast_gelu": "gelu_pytorch_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "squared_relu": "relu2",
}
# No Hugging Face config has a field for these options, and no built-in family uses them.
_OFF_IN_BUILT_IN_FAMILIES = (
    "apply_residual_connection_post_layernorm",
    "qk_l2_norm",
    "glu_linear_offset",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "moe_apply_probs_on_input",
)
_MULTIPLIERS = ("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale")
# What these models do whether or not their configs say so.
_IMPLIED: dict[str | None, dict[str, Any]] = {
    "mixtral": {"scoring_func": "softmax", "norm_topk_prob": True},
    "qwen3_moe": {"scoring_func": "softmax"},
    "deepseek_v3": {"scoring_func": "sigmoid"},
}
_CU_POINTER_ATTRIBUTE_MAPPED = 13


class _Pair(NamedTuple):
    field: str
    stated: Any
    option: str
    built: Any


def check_settings(
    model: Any, fields: Fields, family: str | None, differences: Sequence[str]
) -> None:
    """Raises ModelError, naming each setting that differs.

    Args:
        fields: What `settings_of` makes of the config.
        family: The name of the built-in family, or None for a user's own.
        differences: The user's `config_differences`.
    """
    on_purpose = Names("config_differences", differences)
    pairs = [*_position_pairs(model, fields, family), *_shape_pairs(model, fields)]
    for layer in model.decoder.layers:
        pairs += _layer_pairs(layer.config, fields, family)
        if hasattr(getattr(layer, "self_attention", None), "core_attention"):
            pairs += _attention_pairs(layer, fields, model.max_sequence_length)
            pairs += _no_rope_pairs(layer, fields, family)
        if hasattr(getattr(layer, "mlp", None), "router"):
            pairs += _routing_pairs(layer.config, fields, family)
    found = {
        f"{it.field}={it.stated} in the config, but {it.option}={it.built} in the model": None
        for it in pairs
        if not is_same_value(it.stated, it.built)
        and not any(is_named(name, on_purpose) for name in _names_in(it))
    }
    if found:
        raise ModelError(
            "the Megatron model does not compute what its config says: "
            f"{abridged(list(found), 8)}. Build the model as the config says, or give the config "
            "that describes it. Only if a difference is made on purpose, name its field in "
            "`config_differences`"
        )


def _names_in(pair: _Pair) -> list[str]:
    return re.findall(r"\w+", f"{pair.field} {pair.option}")


def _stated(fields: Fields, field: str, option: str, built: Any) -> Iterator[_Pair]:
    """Yields a comparison only if the config has the field, since its default is unknown."""
    if fields.get(field) is not None:
        yield _Pair(field, fields[field], option, built)


def _shape_pairs(model: Any, fields: Fields) -> Iterator[_Pair]:
    """Settings that can differ although every tensor has the shape that the config gives it."""
    settings = model.config
    yield from _stated(
        fields, "num_attention_heads", "num_attention_heads", settings.num_attention_heads
    )
    is_tied = model.share_embeddings_and_output_weights
    yield from _stated(
        fields, "tie_word_embeddings", "share_embeddings_and_output_weights", is_tied
    )


def _layer_pairs(settings: Any, fields: Fields, family: str | None) -> Iterator[_Pair]:
    for field in ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"):
        yield from _stated(fields, field, "layernorm_epsilon", settings.layernorm_epsilon)
    activation = _ACTIVATIONS.get(getattr(settings.activation_func, "__name__", ""))
    # The config of gpt-oss says silu, for an activation of its own that has an offset.
    if activation and not getattr(settings, "glu_linear_offset", None):
        yield from _stated(fields, "hidden_act", "activation_func", activation)
    for field, option in [
        ("swiglu_limit", "activation_func_clamp_value"),
        ("attn_logit_softcapping", "attn_logit_softcapping"),
    ]:
        yield _Pair(field, fields.get(field), option, getattr(settings, option, None))
    if family is not None:
        for option in _OFF_IN_BUILT_IN_FAMILIES:
            if built := getattr(settings, option, None):
                yield _Pair("model_type", family, option, built)
        if settings.softmax_type != "vanilla":
            yield _Pair("model_type", family, "softmax_type", settings.softmax_type)
        for field in _MULTIPLIERS:  # as when Llama's family is given for Granite
            yield from _stated(fields, field, "the multiplier", 1)
        yield from _stated(fields, "final_logit_softcapping", "the soft cap", None)
        if not settings.multi_latent_attention:
            usual = settings.kv_channels**-0.5
            stated = fields.get("attention_multiplier") or usual
            built = settings.softmax_scale or usual
            yield _Pair("attention's scale", f"{stated:.4g}", "softmax_scale", f"{built:.4g}")


def _attention_pairs(layer: Any, fields: Fields, longest: int) -> Iterator[_Pair]:
    settings, number = layer.config, layer.layer_number
    skip = settings.window_attn_skip_freq
    slides = skip is None or (number % skip if isinstance(skip, int) else skip[number - 1])
    # Megatron leaves the token itself out of the count, but conversions differ on that.
    built = settings.window_size[0] if settings.window_size and slides else None
    stated, kinds = fields.get("sliding_window"), fields.get("layer_types")
    if kinds and len(kinds) == settings.num_layers and kinds[number - 1] != "sliding_attention":
        stated = None
    if min(stated or longest, longest) - min(built or longest, longest) not in (0, 1):
        yield _Pair("sliding_window", stated, "window_size", built and settings.window_size)

    if settings.multi_latent_attention:
        yield from _stated(fields, "rope_interleave", "multi_latent_attention", True)
        scaling = fields["rope_scaling"] or {}
        yield _Pair(
            "rope_scaling's mscale_all_dim",
            scaling.get("mscale_all_dim") if scaling.get("factor", 1) > 1 else None,
            "mscale_all_dim",
            settings.mscale_all_dim if settings.rotary_scaling_factor > 1 else None,
        )


def _no_rope_pairs(layer: Any, fields: Fields, family: str | None) -> Iterator[_Pair]:
    """Compares which layers have a rotary embedding.

    The config marks those that have one with 1, and Megatron marks those that have none.
    """
    settings, number = layer.config, layer.layer_number
    stated, interval = fields.get("no_rope_layers"), fields.get("no_rope_layer_interval")
    if stated and len(stated) == settings.num_layers:
        has_rope = bool(stated[number - 1])
    elif interval:
        has_rope = number % interval != 0
    elif family is not None:
        has_rope = True
    else:
        return
    built = getattr(settings, "no_rope_freq", None)
    if has_rope == bool(built and built[number - 1]):
        told = f"{stated} (0 for no rotary embedding)"
        yield _Pair("no_rope_layers", told, "no_rope_freq", built and f"{built} (1 for none)")


def _routing_pairs(settings: Any, fields: Fields, family: str | None) -> Iterator[_Pair]:
    chosen, scoring = settings.moe_router_topk, settings.moe_router_score_function
    fields = {**_IMPLIED.get(family, {}), **fields}
    yield from _stated(fields, "num_experts_per_tok", "moe_router_topk", chosen)
    yield from _stated(fields, "scoring_func", "moe_router_score_function", scoring)
    if scoring == "softmax":
        normalises = not settings.moe_router_pre_softmax
        yield from _stated(fields, "norm_topk_prob", "(not moe_router_pre_softmax)", normalises)
    else:
        yield from _stated(fields, "norm_topk_prob", "(moe_router_topk > 1)", chosen > 1)
    yield _Pair(
        "routed_scaling_factor",
        fields.get("routed_scaling_factor") or 1,
        "moe_router_topk_scaling_factor",
        settings.moe_router_topk_scaling_factor or 1,
    )
    yield _Pair(
        "(n_group, topk_group)",
        _group_limit(fields.get("n_group"), fields.get("topk_group")),
        "(moe_router_num_groups, moe_router_group_topk)",
        _group_limit(settings.moe_router_num_groups, settings.moe_router_group_topk),
    )


def _group_limit(groups: int | None, chosen: int | None) -> list[int] | None:
    return [groups, chosen] if groups and chosen and chosen < groups else None


def _position_pairs(model: Any, fields: Fields, family: str | None) -> Iterator[_Pair]:
    if "rope_theta" not in fields:
        return
    owners = [model, *(getattr(it, "self_attention", None) for it in model.decoder.layers)]
    embeddings = [it for owner in owners if (it := getattr(owner, "rotary_pos_emb", None))]
    if not embeddings and family is not None and not model.config.multi_latent_attention:
        kind = model.position_embedding_type
        yield _Pair("rope_theta", fields["rope_theta"], "position_embedding_type", kind)
    scaling = fields["rope_scaling"] or {}
    for embedding in embeddings[:1]:  # Those of latent attention's layers are all made alike.
        if hasattr(embedding, "beta_fast"):
            yield from _yarn_pairs(embedding, fields, scaling)
        else:
            yield from _frequency_pairs(embedding, _frequencies(model, embedding), fields, scaling)


def _frequencies(model: Any, embedding: Any) -> torch.Tensor:
    """The rotary frequencies. Megatron keeps these, but not all the arguments behind them."""
    table: torch.Tensor = embedding.inv_freq
    if _is_mapped(table):
        return table.cpu().double()
    if getattr(model, "rotary_scaling", True):
        raise UsageError(
            "the model's rotary table is offloaded, and its scaling cannot be checked; make "
            "this call before you offload the model"
        )
    return _unscaled(model.rotary_base, len(table))


def _is_mapped(tensor: torch.Tensor) -> bool:
    """Whether the tensor can be read. A trainer may unmap GPU memory and keep its addresses."""
    if tensor.is_meta or tensor.untyped_storage().nbytes() == 0:
        return False
    if not tensor.is_cuda or torch.version.hip:
        return True
    mapped = ctypes.c_uint64()
    status = ctypes.CDLL("libcuda.so.1").cuPointerGetAttribute(
        ctypes.byref(mapped), _CU_POINTER_ATTRIBUTE_MAPPED, ctypes.c_uint64(tensor.data_ptr())
    )
    return bool(status == 0 and mapped.value)


def _unscaled(base: float, count: int) -> torch.Tensor:
    return torch.pow(base, -torch.arange(count, dtype=torch.float64, device="cpu") / count)


def _frequency_pairs(
    embedding: Any, built: torch.Tensor, fields: Fields, scaling: Fields
) -> Iterator[_Pair]:
    if "head_dim" in fields:
        stated = int(fields["head_dim"] * fields["partial_rotary_factor"])
        yield _Pair("head_dim * partial_rotary_factor", stated, "rotary size", 2 * len(built))
    slowed = built / (embedding.seq_len_interpolation_factor or 1)

    def fits(plain: torch.Tensor, tolerance: float) -> bool:
        expected = _scaled(plain, scaling)
        return expected is not None and torch.allclose(slowed, expected, rtol=tolerance, atol=0)

    plain = _unscaled(fields["rope_theta"], len(built))
    if fits(plain, 1e-5):
        return
    # Scaling leaves the high frequencies as they are, so the second gives the base.
    base = built[1].item() ** -len(built) if len(built) > 1 else fields["rope_theta"]
    has_other_base = not math.isclose(base, fields["rope_theta"], rel_tol=1e-3)
    if has_other_base:
        yield _Pair("rope_theta", fields["rope_theta"], "rotary_base", float(f"{base:.4g}"))
        plain = _unscaled(base, len(built))
    if not has_other_base or not fits(plain, 1e-3):
        divisor = f"{(plain[-1] / slowed[-1]).item():.6g}"
        yield _Pair("rope_scaling", scaling or None, "the lowest frequency's divisor", divisor)


def _scaled(frequencies: torch.Tensor, scaling: Fields) -> torch.Tensor | None:
    """Applies the config's rope scaling. Returns None if Megatron's plain embedding cannot."""
    kind, factor = scaling.get("rope_type"), scaling.get("factor", 1)
    if kind == "linear" or (factor == 1 and kind in (None, "yarn")):
        return frequencies.div(factor)
    if kind != "llama3":
        return None
    turns = frequencies * scaling["original_max_position_embeddings"] / math.tau
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    return torch.lerp(frequencies / factor, frequencies, ((turns - low) / (high - low)).clamp(0, 1))


def _yarn_pairs(embedding: Any, fields: Fields, scaling: Fields) -> Iterator[_Pair]:
    yield _Pair("rope_theta", fields["rope_theta"], "rotary_base", embedding.rotary_base)
    factor = embedding.scaling_factor
    if scaling.get("rope_type") != "yarn":
        if scaling or factor != 1:
            yield _Pair("rope_scaling", scaling or None, "YaRN's factor", factor)
        return
    for field, default, option in [
        ("factor", factor, "scaling_factor"),
        ("original_max_position_embeddings", None, "original_max_position_embeddings"),
        ("beta_fast", 32, "beta_fast"),
        ("beta_slow", 1, "beta_slow"),
        ("truncate", True, "correction_range_round_to_int"),
    ]:
        stated = scaling.get(field, default)
        yield _Pair(f"rope_scaling's {field}", stated, option, getattr(embedding, option))

    def gain(mscale: float | None, all_dim: float | None) -> float:
        pair = (1, 0) if mscale is None or all_dim is None else (mscale, all_dim)
        above, below = (1 + 0.1 * it * math.log(max(factor, 1)) for it in pair)
        return above / below

    stated = scaling.get("attention_factor") or gain(
        scaling.get("mscale"), scaling.get("mscale_all_dim")
    )
    built = gain(embedding.mscale, embedding.mscale_all_dim)
    yield _Pair("rope_scaling's attention_factor", round(stated, 4), "mscale's", round(built, 4))
