"""Quantised checkpoints of tiny models, made without weightcast.

compressed-tensors makes its own formats. The others follow their published formulas in torch.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import save_file

FP8 = torch.float8_e4m3fn
ROUTERS = [f"model.layers.{at}.mlp.gate" for at in range(2)]
FUSED = [
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
]


@dataclass
class Format:
    config: dict
    # Takes a layer's name, its weight, and the largest magnitude of what the engine fuses it with.
    # Gives the layer's tensors, by the ends of their names.
    quantise: Callable
    file: str = "config.json"


def blocks_of(weight, rows, columns):
    """[row blocks, rows, column blocks, columns], with zeros beyond the edges."""
    rows, columns = rows or weight.shape[0], columns or weight.shape[1]
    padding = (0, -weight.shape[1] % columns, 0, -weight.shape[0] % rows)
    return (
        torch.nn.functional.pad(weight, padding)
        .unflatten(1, (-1, columns))
        .unflatten(0, (-1, rows))
    )


def calibrated(name):
    """A scale that differs between layers, and is the same for those that share an input."""
    name = next(
        (name.replace(it, names[0]) for names in FUSED for it in names if name.endswith(f".{it}")),
        name,
    )
    return torch.tensor([1 + sum(name.encode()) % 97 / 64]) / 8


def by_library(scheme, storage, name, weight, largest):
    arguments, state = scheme.weights, {"weight": weight}
    block = {
        "block": arguments.block_structure,
        "channel": (1, None),
        "tensor": (None, None),
    }.get(arguments.strategy, (1, arguments.group_size))
    if arguments.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(-largest, largest)
    blocks = blocks_of(weight, *block)
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, state["weight_zero_point"] = calculate_qparams(
        *extremes, arguments, state.get("weight_global_scale")
    )
    state["weight_scale"] = scale.flatten() if arguments.strategy == "tensor" else scale
    if arguments.symmetric:
        del state["weight_zero_point"]
    state = BaseCompressor.get_value_from_registry(storage).compress(state, scheme)
    inputs = scheme.input_activations
    if inputs and inputs.dynamic is not True:
        state["input_global_scale" if inputs.dynamic else "input_scale"] = calibrated(name)
    return state


def group(preset, storage, targets="Linear", **weights):
    scheme = preset_name_to_scheme(preset, [targets])
    if weights:
        scheme.weights = QuantizationArgs(**scheme.weights.model_dump() | weights)
    scheme.format = storage
    return scheme, storage


def compressed_tensors(*groups, **more):
    def quantise(name, weight, largest):
        for scheme, storage in groups:
            [target] = scheme.targets
            if target == "Linear" or re.match(target.removeprefix("re:"), name):
                return by_library(scheme, storage, name, weight, largest)
        return {"weight": weight}

    config = {
        "quant_method": "compressed-tensors",
        "format": groups[0][1] if len(groups) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{at}": json.loads(scheme.model_dump_json())
            for at, (scheme, _) in enumerate(groups)
        },
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }
    return Format(config | more, quantise)


def fp8_blocks(weight, is_ue8m0):
    blocks = blocks_of(weight.float(), 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    scale = scale.log2().ceil().exp2() if is_ue8m0 else scale
    codes = (blocks * (1 / scale)).flatten(2).flatten(0, 1)[: len(weight), : weight.shape[1]]
    return {"weight": codes.clamp(-448, 448).to(FP8), "weight_scale_inv": scale[:, 0, :, 0]}


def fp8_scaled(weight, *dims, rounded=torch.float32):
    scale = weight.float().abs().amax(dims, keepdim=bool(dims)) / 448
    codes = (weight.float() / scale).to(rounded).clamp(-448, 448)
    return {"weight": codes.to(FP8), "weight_scale": scale}


def packed_fp4(values, is_negative):
    """The nearest of E2M1's magnitudes. The even codes come first, and so win ties."""
    codes = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes]
    nibbles = codes[(values.abs()[..., None] - magnitudes).abs().argmin(-1)] + 8 * is_negative
    return (nibbles[..., ::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def modelopt_nvfp4(name, weight, largest):
    groups, overall = weight.float().unflatten(1, (-1, 16)), largest.float() / (6 * 448)
    scale = (groups.abs().amax(2, keepdim=True) / (6 * overall)).to(FP8)
    values = (groups / (scale.float() * overall)).flatten(1)
    return {
        "weight": packed_fp4(values, values < 0),
        "weight_scale": scale[..., 0],
        "weight_scale_2": overall,
        "input_scale": calibrated(name)[0],
    }


def mxfp8(_name, weight, _largest):
    groups = weight.float().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
    codes = (groups / exponents.exp2()).flatten(1).to(FP8)
    return {"weight": codes, "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}


def gpt_oss_experts(stack):
    groups = stack.float().mT.unflatten(2, (-1, 32))
    exponents = groups.abs().amax(3, keepdim=True).log2().floor() - 2
    return {
        "blocks": packed_fp4(groups / exponents.exp2(), groups.signbit()),
        "scales": (exponents[..., 0] + 127).to(torch.uint8),
    }


def fp8(quantise, **more):
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ROUTERS}
    return Format(config | more, quantise)


def modelopt(algorithm, quantise):
    settings = {"quant_algo": algorithm, "group_size": 16, "kv_cache_quant_algo": None}
    settings["exclude_modules"] = ["lm_head", "*mlp.gate"]
    config = {"producer": {"name": "modelopt"}, "quantization": settings}
    return Format(config, quantise, "hf_quant_config.json")


FORMATS = {
    "fp8 by block": fp8(lambda _, it, __: fp8_blocks(it, False), weight_block_size=[128, 128]),
    "fp8 ue8m0": fp8(
        lambda _, it, __: fp8_blocks(it, True), weight_block_size=[128, 128], scale_fmt="ue8m0"
    ),
    "fp8 by tensor": fp8(
        lambda name, it, _: fp8_scaled(it, rounded=it.dtype) | {"input_scale": calibrated(name)[0]},
        activation_scheme="static",
    ),
    "fbgemm_fp8": Format(
        {
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": 1200.0,
            "modules_to_not_convert": ROUTERS,
        },
        lambda name, it, _: {"weight": it} if ".experts." in name else fp8_scaled(it, 1),
    ),
    "mxfp8": Format({"quant_method": "mxfp8", "ignored_layers": ["lm_head", "*mlp.gate"]}, mxfp8),
    "ModelOpt FP8": modelopt(
        "FP8", lambda name, it, _: fp8_scaled(it) | {"input_scale": calibrated(name)[0]}
    ),
    "ModelOpt MXFP8": Format(
        {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ["lm_head", "*mlp.gate"]},
        mxfp8,
    ),
    "ModelOpt NVFP4": modelopt("NVFP4", modelopt_nvfp4),
    "INT8": compressed_tensors(group("W8A8", "int-quantized")),
    **{
        preset: compressed_tensors(group(preset, storage))
        for preset, storage in {
            "FP8_BLOCK": "float-quantized",
            "FP8_DYNAMIC": "float-quantized",
            "FP8": "float-quantized",
            "W4A16": "pack-quantized",
            "MXFP8": "mxfp8-quantized",
            "MXFP4": "mxfp4-pack-quantized",
            "NVFP4": "nvfp4-pack-quantized",
            "NVFP4A16": "nvfp4-pack-quantized",
        }.items()
    },
    "several groups": compressed_tensors(
        group("FP8_BLOCK", "float-quantized", r"re:.*\.0\.self_attn\..*proj$"),
        group("FP8_DYNAMIC", "float-quantized", r"re:.*\.1\.self_attn\.o_proj$"),
        group("W4A16", "pack-quantized", r"re:.*\.0\.mlp\..*proj$"),
        group("W4A16", "pack-quantized", r"re:.*\.1\.mlp\..*proj$", group_size=32),
    ),
}
MODELOPT_CHANNELS = Format(
    {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN", "ignore": ["lm_head"]},
    lambda _, weight, __: {end: it.squeeze(1) for end, it in fp8_scaled(weight, 1).items()},
)
GPT_OSS = Format({"quant_method": "mxfp4"}, lambda _, weight, __: {"weight": weight})


def one_by_one(tensors):
    """Splits stacks of [experts, out, in] into matrices, as quantised checkpoints have them."""
    for name, tensor in tensors.items():
        parent, _, end = name.rpartition(".")
        if tensor.dim() == 3 and end.endswith("_proj") and f"{name}_bias" not in tensors:
            parts = ["down_proj"] if end == "down_proj" else ["gate_proj", "up_proj"]
            for at, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    yield f"{parent}.{at}.{part}.weight", matrix
        else:
            yield name, tensor


def quantised(tensors, form):
    tensors, stored = dict(one_by_one(tensors)), {}
    for name, tensor in tensors.items():
        layer = name.removesuffix(".weight")
        parent, _, own = layer.rpartition(".")
        if tensor.dim() == 3 and own.endswith("_proj"):
            stored |= {f"{name}_{end}": it for end, it in gpt_oss_experts(tensor).items()}
        elif tensor.dim() == 2 and "_proj" in own and layer != name:
            fused = next((names for names in FUSED if own in names), [own])
            largest = max(tensors[f"{parent}.{it}.weight"].abs().max() for it in fused)
            made = form.quantise(layer, tensor, largest)
            stored |= {f"{layer}.{end}": it for end, it in made.items()}
        else:
            stored[name] = tensor
    return {name: it.detach().clone().contiguous() for name, it in stored.items()}


def save(folder, config, form, stored=None):
    """Without `stored`, the folder has no weights."""
    config.save_pretrained(folder)
    path = folder / form.file
    is_own_file = form.file != "config.json"
    fields = {} if is_own_file else json.loads(path.read_text())
    path.write_text(
        json.dumps(form.config if is_own_file else fields | {"quantization_config": form.config})
    )
    if stored:
        save_file(stored, folder / "model.safetensors")
    return folder
