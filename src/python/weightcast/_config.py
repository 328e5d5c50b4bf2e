"""Whether two Hugging Face configs describe the same computation.

A field that both sides have is compared unless it is known to be harmless, so new models are
covered. If the installed transformers knows the model, it fills in defaults and normalises names.
A field that one side still lacks was added by an engine or a training framework, and is compared
only if `_UNSET` gives its default.
"""

from __future__ import annotations

import copy
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from weightcast._errors import ModelError, UsageError
from weightcast._names import Names
from weightcast._text import abridged


class TransformersConfig(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


ConfigSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | TransformersConfig
_Fields: TypeAlias = dict[str, Any]

SENDS_STORED_CODES = "_weightcast_sends_stored_codes"
"""A field by which a trainer says that any codes which it sends follow its config's scheme."""

# These fields change how quantised codes are decoded, even if names, dtypes and shapes agree.
_SCHEME_FIELDS = (
    *("bits", "num_bits", "group_size", "weight_block_size", "sym", "symmetric", "desc_act"),
    *("checkpoint_format", "transform_config"),
)

_HARMLESS = Names(
    "harmless",
    " ".join(
        [
            # Where the model came from, and how it is stored and run.
            "_* *_path transformers_version unsloth_* architectures auto_map model_type *dtype",
            "*quantization_config compression_config *_implementation *_backend *_plan *_kernels",
            "use_flash_attn* use_cache return_dict output_attentions output_hidden_states",
            "output_router_logits torchscript use_bfloat16 pretraining_tp ep_size chunk_size",
            "chunk_size_feed_forward *logits_to_keep *_in_fp32 transformers.js_config",
            # Training, and heads that a policy does not sample from.
            "*dropout* *pdrop *layerdrop drop_path* *jitter* *loss* seq_aux initializer_* init_*",
            "rescale_prenorm_residual time_step_floor time_step_max gradient_checkpointing",
            "id2label label2id num_labels problem_type finetuning_task task_specific_params",
            "summary_* *nextn* *mtp*",
            # Tokens and sampling.
            "*token_id *token_ids *token_index tokenizer_class max_length min_length do_sample",
            "temperature top_p num_beams repetition_penalty *suppress_tokens",
            # Limits on length. Where one changes the rotary embedding, it is compared with that.
            "*max_position_embeddings max_sequence_length model_max_length context_len",
            # Sizes that do nothing but shape tensors. The plan compares those, and engines pad.
            "*vocab_size* *intermediate_size",
        ]
    ).split(),
)

# The value that an absent field has in every model.
_UNSET = (
    (
        None,
        Names(
            "off",
            [
                *("*rope_scaling", "sliding_window", "attention_chunk_size", "*softcap*"),
                *("clip_qkv", "swiglu_limit", "alibi", "dual_chunk_attention_config"),
            ],
        ),
    ),
    (1, Names("one", ["*partial_rotary_factor", "*_multiplier", "logit_scale", "logits_scaling"])),
    (True, Names("on", ["is_causal"])),
)

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor", "rope_scaling")
_SCALING_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}

# Synonyms, some of which vLLM and SGLang write into their configs.
_SAME_MODEL = {"mistral": "llama", "kimi_k2": "deepseek_v3", "deepseek_v32": "deepseek_v3"}
_SAME_ROPE = {
    "deepseek_yarn": "yarn",
    "deepseek_llama_scaling": "yarn",
    "su": "longrope",
    "mrope": "default",
}
_SAME_VALUE = {
    "swish": "silu",
    "gelu_new": "gelu_pytorch_tanh",
    "gelu_fast": "gelu_pytorch_tanh",
    "attention": "full_attention",
    "mamba": "linear_attention",
}
# SGLang pads these for some numbers of ranks, and keeps the true ones under other names.
_UNPADDED = {
    "original_num_attention_heads": "num_attention_heads",
    "original_total_num_kv_heads": "num_key_value_heads",
}


def config_text(config: ConfigSource) -> str:
    """The text of `config.json`, from its folder, a dict or a transformers config."""
    if isinstance(config, str | os.PathLike):
        path = Path(config, "config.json")
        try:
            return path.read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"cannot read the config: {error}") from error
    if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
        raise UsageError(
            f"config is a {type(config).__name__}; give the Hugging Face config, as a folder, a "
            "dict or a transformers config"
        )
    return json.dumps(config, default=_as_json)


def check_config(trainer: str, engine: str, differences: Sequence[str] = ()) -> None:
    """Raises ModelError if the two texts of `config.json` compute differently with equal weights.

    Args:
        differences: The engine's `config_differences`: fields that differ on purpose.
    """
    allowed = Names("config_differences", differences)
    if trainer == engine:
        return
    configs = [parse_config(trainer, "the trainer's"), parse_config(engine, "the engine's")]
    found = [
        (name, ours, theirs)
        for name, ours, theirs in (*_differences(*_with_defaults(configs)), *_schemes(*configs))
        if not is_named(name, allowed)
    ]
    if found:
        told = [
            f"{name} ({_shown(ours)} in the trainer, {_shown(theirs)} in the engine)"
            for name, ours, theirs in found
        ]
        raise ModelError(
            f"the engine would compute another model, because the configs differ in "
            f"{abridged(told, 8)}. Give both sides the same config. Only if a difference is made "
            "on purpose, name its field in `config_differences`"
        )


def settings_of(config: str) -> dict[str, Any]:
    """Returns the fields of a `config.json` that affect computation, normalised, with defaults."""
    return _canonical(*_with_defaults([parse_config(config)]))


def is_same_value(one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return all(is_same_value(one.get(key), other.get(key)) for key in one | other)
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(is_same_value, one, other))
    if isinstance(one, int | float) and isinstance(other, int | float):
        # A value may have been through float32.
        exact = isinstance(one, int) and isinstance(other, int)
        return math.isclose(one, other, rel_tol=0 if exact else 1e-7)
    if isinstance(one, str) and isinstance(other, str):
        return _SAME_VALUE.get(one, one) == _SAME_VALUE.get(other, other)
    return not one and not other


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "to_dict"):
        return value.to_dict()
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.tolist() if hasattr(value, "tolist") else str(value).removeprefix("torch.")


def parse_config(text: str, whose: str = "the") -> _Fields:
    try:
        fields = json.loads(text, object_hook=_decode)
    except ValueError as error:
        raise ModelError(f"{whose} config is not the text of a config.json: {error}") from error
    if not isinstance(fields, dict):
        raise ModelError(f"{whose} config is not the text of a config.json: it is no JSON object")
    return fields


def _decode(fields: _Fields) -> Any:
    if fields.keys() == {"__float__"}:  # how transformers writes an infinity
        return float(fields["__float__"])
    for key in ("rope_type", "type"):
        if isinstance(fields.get(key), str):
            fields[key] = _SAME_ROPE.get(fields[key], fields[key])
    return fields | {name: fields[it] for it, name in _UNPADDED.items() if it in fields}


def _with_defaults(configs: list[_Fields]) -> list[_Fields]:
    """The configs as transformers loads them, or all unchanged if it cannot load one."""
    try:
        return [_load(fields) for fields in configs]
    except Exception:  # It is not installed, or lacks the model, or its class rejects a field.
        return configs


def _load(fields: _Fields) -> _Fields:
    import transformers
    from transformers.models.auto import configuration_auto

    # Engines register classes of their own, which do not read every spelling that these do.
    model, classes = fields["model_type"], vars(configuration_auto)["CONFIG_MAPPING_NAMES"]
    class_name = classes.get(model) or classes[_SAME_MODEL[model]]
    given = {name: it for name, it in copy.deepcopy(fields).items() if not name.startswith("_")}
    return parse_config(config_text(getattr(transformers, class_name)(**given)), "the loaded")


def _differences(trainer: _Fields, engine: _Fields) -> Iterator[tuple[str, Any, Any]]:
    kinds = [_text_section(it).get("model_type") for it in (trainer, engine)]
    if all(kinds) and _model_names(trainer).isdisjoint(_model_names(engine)):
        yield "model_type", kinds[0], kinds[1]
    yield from _compare(_canonical(trainer), _canonical(engine), "")


def _schemes(trainer: _Fields, engine: _Fields) -> Iterator[tuple[str, Any, Any]]:
    """Yields the fields in which the trainer's quantisation scheme differs from the engine's."""
    sections = [
        [fields.get(name) for name in ("quantization_config", "compression_config")]
        for fields in (it | _text_section(it) for it in (trainer, engine))
    ]
    if trainer.get(SENDS_STORED_CODES) and all(map(any, sections)):
        for name in _SCHEME_FIELDS:
            ours, theirs = (sorted(set(_values_of(name, it))) for it in sections)
            if ours != theirs:
                one, other = (list(map(json.loads, it)) or None for it in (ours, theirs))
                yield f"quantization_config.{name}", one, other


def _values_of(field: str, tree: Any) -> Iterator[str]:
    """Yields each value of `field` at any depth, as JSON. Values that mean "unset" are skipped."""
    if isinstance(tree, dict) and tree.get(field) and tree[field] != "gptq":
        yield json.dumps(tree[field], sort_keys=True)
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _values_of(field, branch)


def _model_names(config: _Fields) -> set[str]:
    """Returns the model's types and architectures, since an engine may change its `model_type`."""
    kinds = (str(it.get("model_type")) for it in (config, _text_section(config)))
    names = {_SAME_MODEL.get(it, it).removesuffix("_text") for it in kinds} - {"None", ""}
    return names | set(map(str, config.get("architectures") or ()))


def _compare(ours: _Fields, theirs: _Fields, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    for name in ours | theirs:
        if name in ours and name in theirs:
            one, other = ours[name], theirs[name]
        elif unset := [value for value, names in _UNSET if name in names]:
            one, other = (unset[0] if it.get(name) is None else it[name] for it in (ours, theirs))
        else:
            continue
        if _is_section(name, one) and _is_section(name, other):
            yield from _compare(_canonical(one), _canonical(other), f"{prefix}{name}.")
        elif _is_section(name, one or other) and "model_type" in (one or other):
            continue  # One side lacks a tower, such as vision. The plan checks its tensors.
        elif not is_same_value(one, other):
            yield prefix + name, one, other


def _is_section(name: str, value: Any) -> bool:
    return isinstance(value, dict) and name.endswith("config")


def _text_section(config: _Fields) -> _Fields:
    return next((config[it] for it in _TEXT_SECTIONS if isinstance(config.get(it), dict)), config)


def _canonical(config: _Fields) -> _Fields:
    """The fields that matter, normalised, with the language model's at the top level."""
    text = _text_section(config)
    fields = {name: it for name, it in (config | text).items() if name not in _TEXT_SECTIONS}
    if "tie_word_embeddings" in config:  # The head belongs to the outer model.
        fields["tie_word_embeddings"] = config["tie_word_embeddings"]
    if "ffn_hidden_size" in fields and "moe_num_experts" in fields:
        fields.pop("hidden_size", None)  # Only some releases copy DBRX's into its ffn_config.
    _settle_heads(fields)
    _settle_windows(fields)
    rope = _rope_fields(fields)
    for name in (*_ROPE_FIELDS, "rope_parameters"):
        fields.pop(name, None)
    return {name: it for name, it in fields.items() if name not in _HARMLESS} | rope


def _settle_heads(fields: _Fields) -> None:
    heads, hidden = fields.get("num_attention_heads"), fields.get("hidden_size")
    if not (isinstance(heads, int) and heads and isinstance(hidden, int)):
        return
    fields["num_key_value_heads"] = fields.get("num_key_value_heads") or heads
    # With latent attention, each library means something else by head_dim, and none reads it.
    fields["head_dim"] = fields.get("qk_rope_head_dim") or fields.get("head_dim") or hidden // heads
    if fields.get("v_head_dim") in (None, 0, fields["head_dim"]):
        fields.pop("v_head_dim", None)


def _settle_windows(fields: _Fields) -> None:
    if fields.pop("use_sliding_window", None) is False:
        fields["sliding_window"] = None
    if not fields.get("sliding_window") or fields.get("layer_types"):
        fields.pop("max_window_layers", None)


def _rope_fields(fields: _Fields) -> _Fields:
    """The normalised `_ROPE_FIELDS`, prefixed by layer type where the types differ."""
    rope = fields.get("rope_scaling") or fields.get("rope_parameters")
    rope = rope if isinstance(rope, dict) else {}
    by_layer = {name: _one_rope(it, fields) for name, it in rope.items() if isinstance(it, dict)}
    first, *others = by_layer.values() or [_one_rope(rope, fields)]
    if all(it == first for it in others):
        return first
    return {f"{layer}.{name}": it for layer, one in by_layer.items() for name, it in one.items()}


def _one_rope(rope: _Fields, fields: _Fields) -> _Fields:
    scaling = {
        name: it for name, it in rope.items() if it not in (None, _SCALING_DEFAULTS.get(name))
    }
    older_kind = scaling.pop("type", "default")
    kind = scaling.setdefault("rope_type", older_kind)

    share = fields.get("partial_rotary_factor") or fields.get("rotary_pct")
    if not share and fields.get("rotary_dim") and fields.get("head_dim"):
        share = fields["rotary_dim"] / fields["head_dim"]
    made = {"partial_rotary_factor": scaling.pop("partial_rotary_factor", share or 1)}
    if base := scaling.pop("rope_theta", fields.get("rope_theta") or fields.get("rotary_emb_base")):
        made["rope_theta"] = base
    # These place images, and change nothing for text. So a text-only trainer may lack them.
    made |= {name: scaling.pop(name) for name in list(scaling) if name.startswith("mrope_")}

    longest, original = fields.get("max_position_embeddings"), "original_max_position_embeddings"
    if kind in ("llama3", "yarn", "longrope"):
        scaling[original] = fields.get(original) or scaling.get(original) or longest
    else:
        scaling.pop(original, None)
    if kind == "dynamic" or (kind in ("yarn", "longrope") and "factor" not in scaling):
        scaling["max_position_embeddings"] = longest
    return made | {"rope_scaling": None if kind == "default" else scaling}


def is_named(field: str, differences: Names) -> bool:
    """Whether `differences` names the field, under any alias, or a section that holds it."""
    parts = field.split(".")
    names = [field, f"text_config.{field}", *parts[:-1]]
    if parts[-1] in _ROPE_FIELDS:
        names += [parts[-1], "rope_parameters", f"rope_parameters.{field}"]
    return any(it in differences for it in names)


def _shown(value: Any) -> str:
    text = "unset" if value is None else json.dumps(value)
    return text if len(text) <= 160 else f"{text[:156]} ..."
