"""Whether the trainer's tensors are those of the model behind the gateway.

SGLang's loader skips names that it does not know, and casts whatever it is given. A stock server
runs none of weightcast's code, so its loader cannot be traced. The offer is compared with a
built-in family's table if there is one, and otherwise with the server's checkpoint. Only the table
can vouch for a server with dummy weights, or for a folder that holds just a config.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence

import torch

from weightcast import CheckpointError, EngineError, Model, ModelError, TensorSpec
from weightcast._core import explain_names
from weightcast._engines.sglang._routes import LOADER, Dialect, Routes
from weightcast._engines.sglang._served import Served
from weightcast._names import Names
from weightcast._tensors import CASTABLE
from weightcast._text import abridged
from weightcast._unused import is_unused

ENCODER = re.compile(r"(^|\.)(\w*(visual|vision|audio)\w*|(multi_modal|mm)_projector|mlp1)\.")
HEAD = re.compile(r"(^|\.)lm_head\.weight$")

# These scales come from calibration, and are never trained.
_CACHE_SCALE = re.compile(r"\.(k|v|kv|q|prob|prob_output|output)_(scale|zero_point)$")
_INPUT_SCALE = re.compile(r"[._](input|activation)_(global_)?(scale(_ub)?|zero_point)$")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight(_scale_inv)?")
# The types whose loaders take experts both stacked and one by one. The others skip one spelling.
_TAKES_BOTH = ("gemma4", "lfm2_moe", "qwen3_5_moe", "qwen3_omni_moe", "qwen3_vl_moe", "qwen4_exp")
# A checkpoint with one of these was saved from the base model, without its prefix.
_BASE_EMBEDDINGS = ("wte.weight", "embed_tokens.weight", "decoder.embed_tokens.weight")


def check_fit(served: Served, offered: Sequence[TensorSpec], frozen: Names) -> None:
    server = served.server
    if server.dialect is Dialect.bare and (reason := _runtime_layout(served, offered)):
        raise EngineError(
            f"{reason}, and SGLang {server.arguments.get('version')} has no route that makes their "
            "layout again after an update; use a release that has /end_weight_update"
        )
    _check_copied(served, offered, frozen)
    _check_quantised_alike(served, offered)
    if model := _known_model(served):
        unsent = _fit_family(served, model, offered, frozen)
    else:
        unsent = _fit_checkpoint(served, offered, frozen)
    if kept := unsent + _unsent_cache_scales(served, offered):
        _check_kept(server, kept)
    if any(name in frozen for name in unsent):
        check_checkpoint_form(served, offered)


def _known_model(served: Served) -> Model | None:
    # Its trainers may stack the experts or leave out the vision tower, unlike its family's table.
    if str(served.config.get("model_type")).startswith("qwen3_5"):
        return None
    try:
        return Model.parse(json.dumps(served.config))
    except ModelError:
        return None


def check_checkpoint_form(served: Served, offered: Sequence[TensorSpec]) -> None:
    """Refuses to leave tensors unsent if the server may have repacked its weights."""
    if reason := _runtime_layout(served, offered):
        raise EngineError(f"{reason}, and SGLang post-processes all weights or none; send them all")


def key_of(served: Served, name: str) -> str:
    """The name without the prefixes that SGLang's loaders treat as optional."""
    if "text_config" in served.config or "vision_config" in served.config:
        return re.sub(r"^(model\.|language_model\.){1,2}", "", name)
    if any(it in served.names for it in _BASE_EMBEDDINGS):
        return re.sub(r"^(model|transformer)\.", "", name)
    return name


def _check_copied(served: Served, offered: Sequence[TensorSpec], frozen: Names) -> None:
    """Some layers compute with a copy of a weight that they make in their first forward pass."""
    model_type, arguments = str(served.config.get("model_type")), served.server.arguments
    is_old = served.server.dialect is not Dialect.session
    for what, ending, is_copied in (
        (
            "GLM's old routers",
            ".mlp.gate.weight",
            is_old and model_type.startswith(("glm4_moe", "glm4v_moe")),
        ),
        (
            "its old hyper-connections",
            ".input_mix_weight_up.weight",
            arguments.get("device") != "cpu",
        ),
        (
            "HunYuan's old norms",
            "_norm.weight",
            model_type == "hy_v3" and arguments.get("attention_backend") == "hpc_ops",
        ),
    ):
        if is_copied and any(it.name.endswith(ending) and it.name not in frozen for it in offered):
            raise EngineError(
                f"this SGLang would go on computing with {what}; start it with "
                f'--custom-weight-loader {LOADER}, or name "*{ending}" in `frozen` if they are not '
                "trained"
            )


def _fit_family(
    served: Served, model: Model, offered: Sequence[TensorSpec], frozen: Names
) -> list[str]:
    """Checks the offer against a known family, and returns the names that will not be sent."""
    known = model.tensors()
    kept = [spec for spec in known if spec.name in frozen]
    # No family lists the KV cache's scales, so those that the checkpoint has are accepted.
    offered = [
        it for it in offered if not (_CACHE_SCALE.search(it.name) and it.name in served.names)
    ]
    try:
        model.adopt([*kept, *offered])
    except CheckpointError as error:
        cause = explain_names([it.name for it in (*offered, *kept)], [it.name for it in known])
        raise _another_model(served, cause or error) from error
    is_as_stored = served.stored and not served.overrides_scheme
    _check_codes(offered, served.stored if is_as_stored else {spec.name: spec for spec in known})
    return [spec.name for spec in kept]


def _fit_checkpoint(served: Served, offered: Sequence[TensorSpec], frozen: Names) -> list[str]:
    """Like `_fit_family`, but checks against the checkpoint, for a model of no known family."""
    server, names = served.server, [spec.name for spec in offered]
    if server.has_dummy_weights:  # The dummy loader also randomises buffers.
        raise EngineError(
            "the server was started with --load-format dummy, and the gateway cannot tell what "
            f"would stay random in a model of type {served.config.get('model_type')}; start it "
            f"from its checkpoint, or with --custom-weight-loader {LOADER}"
        )
    if not served.names:
        raise EngineError(
            f"SGLang skips names that it does not know, and nothing in {served.folder} lists those "
            f"of a model of type {served.config.get('model_type')}; give as `config` a folder with "
            f"its config.json and its safetensors or their index, or start it with "
            f"--custom-weight-loader {LOADER}"
        )

    ours, theirs = _by_key(served, names), _by_key(served, served.names)
    _match_experts(served, offered, ours, theirs)
    unknown = [name for key, name in ours.items() if key not in theirs]
    unsent = [name for key, name in theirs.items() if key not in ours]
    unsent = [name for name in unsent if not _CACHE_SCALE.search(name)]
    encoders = {found[0].lstrip(".") for name in names if (found := ENCODER.search(name))}

    def is_untrained(name: str) -> bool:
        """A trainer of the language model alone has no part of an encoder."""
        is_apart = (found := ENCODER.search(name)) and found[0].lstrip(".") not in encoders
        return bool(is_apart or name in frozen or _INPUT_SCALE.search(name))

    lacking = [name for name in unsent if not is_untrained(name)]
    if unknown or lacking:
        wanted = [name for key, name in ours.items() if key in theirs] + lacking
        if cause := explain_names(list(ours.values()), wanted):
            raise _another_model(served, cause)
        if unknown:
            raise _another_model(served, f"the checkpoint lacks {abridged(unknown)}")
        raise EngineError(
            f"the server's checkpoint has {abridged(lacking)}, which the trainer does not send; "
            "send them, or name those that are not trained in `frozen`"
        )
    for spec in offered:
        stored = served.stored.get(spec.name, spec)
        if stored.shape != spec.shape:
            shapes = f"{list(stored.shape)}, where the trainer's is {list(spec.shape)}"
            raise _another_model(served, f"its {spec.name} is {shapes}")
    _check_codes(offered, served.stored)
    return unsent


def _by_key(served: Served, names: Sequence[str]) -> dict[str, str]:
    """The names that the server computes with, indexed by `key_of`."""
    layers = served.field("num_hidden_layers")
    return {
        key_of(served, name): name
        for name in names
        if not is_unused(name, layers if isinstance(layers, int) else None)
        and not (HEAD.search(name) and served.ties_embeddings)
    }


def _match_experts(
    served: Served, offered: Sequence[TensorSpec], ours: dict[str, str], theirs: dict[str, str]
) -> None:
    """Removes from both dicts the experts that one side stacks and the other lists one by one."""
    if not str(served.config.get("model_type")).startswith(_TAKES_BOTH):
        return
    sent = {spec.name: spec for spec in offered}
    pairs = [(key, keys, [key]) for key, keys in _stacks(ours).items() if key in theirs]
    pairs += [(key, [key], keys) for key, keys in _stacks(theirs).items() if key in ours]
    for stack, our_keys, their_keys in pairs:
        if stack in ours and stack in theirs:
            continue
        if not served.stored:
            raise EngineError(
                f"the server and the trainer differ in whether they stack {stack}, and an index "
                "cannot show that every expert is sent; give as `config` a folder with its "
                "safetensors"
            )
        given = sum(math.prod(sent[ours.pop(key)].shape) for key in our_keys)
        held = sum(math.prod(served.stored[theirs.pop(key)].shape) for key in their_keys)
        if given != held:
            raise _another_model(
                served,
                f"the server's {stack} has {held} elements, where the trainer sends {given}; send "
                "the experts of every rank",
            )


def _stacks(keys: Iterable[str]) -> dict[str, list[str]]:
    """Single experts' tensors, by the name that they have when stacked."""
    stacks: dict[str, list[str]] = {}
    for key in keys:
        if found := _ONE_EXPERT.fullmatch(key):
            matrix = "down_proj" if found[2] == "down" else "gate_up_proj"
            stacks.setdefault(f"{found[1]}.{matrix}{found[3] or ''}", []).append(key)
    return stacks


def _unsent_cache_scales(served: Served, offered: Sequence[TensorSpec]) -> list[str]:
    """The checkpoint's KV cache scales that are not sent. Absent scales default to 1."""
    if not served.quantises_cache:
        return []
    sent = {key_of(served, spec.name) for spec in offered}
    return [it for it in served.names if _CACHE_SCALE.search(it) and key_of(served, it) not in sent]


def _check_kept(server: Routes, names: Sequence[str]) -> None:
    if server.has_dummy_weights:
        raise EngineError(
            f"the server was started with --load-format dummy, so {abridged(names)} would stay "
            "random; send every tensor, or start it from its checkpoint"
        )
    if server.may_lose_weights:
        raise EngineError(
            f"releasing its weights would lose {abridged(names)}; send every tensor, or start it "
            "with --enable-weights-cpu-backup"
        )


def _check_quantised_alike(served: Served, offered: Sequence[TensorSpec]) -> None:
    sent = first_codes(offered)
    if served.is_quantised and not sent:
        raise EngineError(
            "the server's weights are quantised, but the trainer's are not; send them as its "
            "checkpoint stores them, with their scales"
        )
    if sent and not served.is_quantised:
        raise EngineError(
            f"the server's weights are not quantised, but {sent.name} comes as {sent.dtype}"
        )
    names = {spec.name for spec in offered}
    for spec in offered:
        scales = names & {f"{spec.name}_scale", f"{spec.name}_scale_inv"}
        if scales and spec.dtype in CASTABLE and spec.name.endswith(".weight"):
            raise EngineError(
                f"{spec.name} comes as {spec.dtype} beside {min(scales)}, which is for quantised "
                "codes; send the codes that belong to that scale"
            )


def _check_codes(offered: Sequence[TensorSpec], kept: Mapping[str, TensorSpec]) -> None:
    for spec in offered:
        dtype = kept.get(spec.name, spec).dtype
        casts = dtype in CASTABLE and spec.dtype in CASTABLE
        if dtype != spec.dtype and not casts and len(spec.shape) > 1:
            raise EngineError(
                f"the server's checkpoint has {spec.name} as {dtype}, but it comes as "
                f"{spec.dtype}, and quantised codes cannot be cast; send it as the checkpoint "
                "stores it"
            )


def _runtime_layout(served: Served, offered: Sequence[TensorSpec]) -> str | None:
    """Why the server may keep weights in another form than the checkpoint's, if it may."""
    arguments = served.server.arguments
    if served.is_quantised or first_codes(offered):
        return "the server's weights are quantised"
    if arguments.get("moe_runner_backend", "auto") not in ("auto", "triton"):
        return f"the server's experts run on {arguments['moe_runner_backend']}"
    if arguments.get("attention_backend") in ("aiter", "intel_amx"):
        return f"the server runs on {arguments['attention_backend']}"
    return None


def first_codes(offered: Sequence[TensorSpec]) -> TensorSpec | None:
    matrices = (spec for spec in offered if len(spec.shape) > 1 and spec.dtype != torch.int64)
    return next((spec for spec in matrices if spec.dtype not in CASTABLE), None)


def _another_model(served: Served, cause: object) -> EngineError:
    return EngineError(f"the server runs {served.path}, which is not the trainer's model: {cause}")
