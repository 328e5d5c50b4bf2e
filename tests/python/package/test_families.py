"""Every causal model of transformers, under each family's name, is right or is refused."""

import json

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import weightcast as wc

# These have no default config.
COMPOSITE = {"musicgen", "musicgen_melody"}


def shortened(config):
    """The fields of a config, with at most four layers."""
    fields = json.loads(config.to_json_string())
    layers = fields.get("num_hidden_layers")
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == layers:
            fields[name] = value[:4]
    fields["head_dim"] = fields.get("head_dim", 0) or getattr(config, "head_dim", 0) or 64
    return fields | {"num_hidden_layers": min(layers or 4, 4)}


def saved_shapes(config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
    return {name: tuple(it.shape) for name, it in revert_weight_conversion(model, state).items()}


def test_a_named_family_gives_transformers_tensors_or_is_refused():
    right, wrong = set(), set()
    for kind, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items():
        if kind in COMPOSITE:
            continue
        config = transformers.AutoConfig.for_model(kind, architectures=[architecture])
        fields = shortened(config)
        for family in wc.built_in_families():
            try:
                model = wc.Model.parse(json.dumps(fields), family.name)
            except wc.ModelError:
                continue
            shapes = {spec.name: tuple(spec.shape) for spec in model.tensors()}
            is_right = shapes == saved_shapes(config.from_dict(dict(fields)))
            (right if is_right else wrong).add((kind, family.name))
    assert wrong == set()
    relatives = ["ernie4_5", "gemma", "granite", "helium", "ministral", "mistral", "smollm3"]
    assert right >= {(kind, "llama") for kind in relatives} | {("seed_oss", "qwen2")}
