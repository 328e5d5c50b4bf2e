"""Reads a server's quantisation config, and lists the formats that its layers may have."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from weightcast import ModelError, Quantisation, UsageError
from weightcast._tensors import CASTABLE

_Section = dict[str, Any]

_MODELOPT_FILE = "hf_quant_config.json"
_CHANNEL, _TENSOR = (1, None), (None, None)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in CASTABLE}


@dataclass(frozen=True)
class Scheme:
    """One way in which a config quantises layers."""

    quantisation: Quantisation
    is_calibrated: bool = False  # its activations have scales that the checkpoint stores


@dataclass(frozen=True)
class QuantisationConfig:
    method: str
    schemes: tuple[Scheme, ...]
    unsupported: tuple[str, ...]  # the names of the schemes that weightcast cannot make


class _UnsupportedError(Exception):
    """Names a scheme that weightcast cannot make."""


def read_config(config: str, folder: Path | None) -> QuantisationConfig | None:
    """Takes the text of the server's `config.json`. Gives None if no quantisation is declared."""
    try:
        section = _find_section(json.loads(config), folder)
        if section is None:
            return None
        method = str(section.get("quant_method") or "modelopt" * ("quant_algo" in section)).lower()
        schemes, unsupported = [], []
        for read in _readers(method, section):
            try:
                schemes.append(read())
            except (_UnsupportedError, UsageError) as error:
                unsupported.append(str(error))
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise ModelError(
            f"the server's quantisation config cannot be read ({type(error).__name__}: {error}); "
            f"correct its config.json or {_MODELOPT_FILE}"
        ) from error
    return QuantisationConfig(
        method, tuple(dict.fromkeys(schemes)), tuple(dict.fromkeys(unsupported))
    )


def _find_section(config: _Section, folder: Path | None) -> _Section | None:
    """Looks where the engines look, in their order."""
    holders = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    section: _Section = next((it[key] for key in keys for it in holders if it.get(key)), {})
    section = section | section.get("quantization", {})
    lacks_layers = _algorithm(section) == "MIXED_PRECISION" and "quantized_layers" not in section
    if (not section or lacks_layers) and folder and (folder / _MODELOPT_FILE).exists():
        file = json.loads((folder / _MODELOPT_FILE).read_bytes())
        return {"quant_method": "modelopt", **file, **file.get("quantization", {})}
    return section or None


def _readers(method: str, section: _Section) -> Iterable[Callable[[], Scheme]]:
    """One function for each scheme, so that an unsupported one does not hide the others."""
    if method in ("compressed-tensors", "compressed_tensors"):
        groups = (section.get("config_groups") or {}).values()
        return [partial(_compressed_tensors, section, it) for it in groups if it.get("weights")]
    if method.startswith("modelopt"):
        is_mixed = _algorithm(section) == "MIXED_PRECISION"
        layers = section["quantized_layers"].values() if is_mixed else [section]
        return [partial(_modelopt, layer) for layer in layers]
    readers = [partial(_by_method, method, section)]
    if section.get("store_dtype") == "mxfp4":  # the experts of an FP8 checkpoint
        readers.append(partial(_by_method, "mxfp4", section))
    return readers


def _by_method(method: str, section: _Section) -> Scheme:
    match method:
        case "fp8":
            if "e5m2" in str(section.get("fmt")):
                raise _UnsupportedError("FP8 in E5M2")
            rows, columns = (
                map(int, sides) if (sides := section.get("weight_block_size")) else _TENSOR
            )
            is_ue8m0 = bool(sides) and section.get("scale_fmt") == "ue8m0"
            return Scheme(
                Quantisation("fp8_ue8m0" if is_ue8m0 else "fp8", (rows, columns), "slime"),
                is_calibrated=section.get("activation_scheme") == "static",
            )
        case "fbgemm_fp8" | "w8a8_fp8":
            return Scheme(Quantisation("fp8", _CHANNEL, scale_dtype=torch.float32))
        case "w8a8_int8":
            return Scheme(Quantisation("int8", _CHANNEL))
        case "mxfp8":
            return Scheme(Quantisation("mxfp8", (1, 32), "modelopt"))
        case "mxfp4" | "gpt_oss_mxfp4":
            return Scheme(Quantisation("mxfp4", (1, 32), "torchao"))
    raise _UnsupportedError(method or "a quantisation without a quant_method")


def _algorithm(section: _Section) -> str:
    return str(section.get("quant_algo")).upper()


def _modelopt(section: _Section) -> Scheme:
    match algorithm := _algorithm(section):
        case "FP8":
            return Scheme(Quantisation("fp8", _TENSOR, scale_dtype=torch.float32), True)
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return Scheme(Quantisation("fp8", _CHANNEL, scale_dtype=torch.float32))
        case "MXFP8":
            return _by_method("mxfp8", section)
        case "NVFP4" | "W4A16_NVFP4":
            groups = (section.get("config_groups") or {}).values()
            has_activations = not groups or any(it.get("input_activations") for it in groups)
            return Scheme(
                Quantisation("nvfp4", (1, int(section.get("group_size") or 16)), "modelopt"),
                is_calibrated=algorithm == "NVFP4" and has_activations,
            )
    raise _UnsupportedError(f"ModelOpt's {algorithm}")


def _compressed_tensors(section: _Section, group: _Section) -> Scheme:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    kind, bits = str(weights.get("type", "int")).lower(), int(weights.get("num_bits", 8))
    size = int(weights.get("group_size") or 0)
    implied = "group" if size > 0 else "channel" if size else "tensor"
    strategy = str(weights.get("strategy") or implied).lower()
    storage = group.get("format") or section.get("format")
    is_packed = storage == "pack-quantized"
    name = f"{'FP' if kind == 'float' else kind.upper()}{bits} by {strategy}"

    # The orderings `weight` and `static` act only while calibrating, and store nothing.
    is_reordered = weights.get("actorder") not in (None, False, "weight", "static")
    sparsity = section.get("sparsity_config") or {}
    for feature, is_used in {
        "transforms": section.get("transform_config"),
        "sparsity": sparsity.get("format", "dense") != "dense"
        or sparsity.get("sparsity_structure") == "2:4",
        "asymmetric weights": not weights.get("symmetric", True),
        "activation ordering": is_reordered,
    }.items():
        if is_used:
            raise _UnsupportedError(f"compressed-tensors' {name} with {feature}")

    scale_dtype = _DTYPES.get(str(weights.get("scale_dtype")).removeprefix("torch."))
    block = {"channel": _CHANNEL, "tensor": _TENSOR}.get(strategy, (1, size))
    match kind, bits, strategy:
        case "float", 8, "block":
            sides = weights["block_structure"]
            rows, columns = map(int, sides.split("x") if isinstance(sides, str) else sides)
            quantisation = Quantisation("fp8", (rows, columns), scale_dtype=scale_dtype)
        case "float", 8, "channel" | "tensor":
            quantisation = Quantisation("fp8", block, scale_dtype=scale_dtype)
        case "float", 8, "group" if size == 32:
            quantisation = Quantisation("mxfp8", block)
        case "float", 4, "group" if size == 32:
            quantisation = Quantisation("mxfp4", block)
        case "float", 4, "tensor_group":
            quantisation = Quantisation("nvfp4", block)
        case "int", 8, "channel" | "tensor" if not is_packed:
            quantisation = Quantisation("int8", block, scale_dtype=scale_dtype)
        case "int", 4, "group" | "channel" if is_packed:
            quantisation = Quantisation("int4", block, scale_dtype=scale_dtype)
        case _:
            raise _UnsupportedError(f"compressed-tensors' {name}, stored as {storage}")
    # NVFP4's activations are dynamic only within a group ("local"), under a calibrated scale.
    return Scheme(quantisation, is_calibrated=bool(inputs) and inputs.get("dynamic") is not True)
