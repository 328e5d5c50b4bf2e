"""What is refused before any weight moves. SGLang's loader would take most of it in silence."""

from __future__ import annotations

import json
import logging
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import torch

from weightcast import CheckpointError, EngineError, Model, ModelError, TensorSpec
from weightcast._engines.sglang._routes import Dialect, Routes
from weightcast._names import Names
from weightcast._store import address_towards
from weightcast._tensors import CASTABLE

_log = logging.getLogger("weightcast")

# Stores of KV entries that /flush_cache does not reach. SGLang's route for clearing some of them
# reports success whether or not it has.
_OUTER_CACHES = (
    "enable_flexkv",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "hicache_storage_backend",
    "radix_cache_backend",
)


def check_topology(server: Routes, host: str) -> None:
    arguments = server.arguments
    if arguments.get("pp_size", 1) > 1:
        raise EngineError("its pipeline stages would all claim the same ranks; use --pp-size 1")
    if arguments.get("dp_size", 1) > 1 and not arguments.get("enable_dp_attention"):
        raise EngineError("SGLang updates no --dp-size replicas; start a server for each")
    if server.url and _is_loopback(address_towards(host, 1)) and not _is_here(server.url):
        raise EngineError(
            f"it is on another host, and cannot reach the store at {host}; "
            "give attach() an `address` of this one"
        )


def check_caches(server: Routes) -> None:
    for argument in _OUTER_CACHES:
        if server.arguments.get(argument):
            raise EngineError(
                f"its --{argument.replace('_', '-')} may keep cache entries of the old weights; "
                "start it without"
            )


def check_cumem(server: Routes) -> None:
    """SGLang reports neither its NCCL version nor this variable, but its flags can imply it."""
    ours = os.environ.get("NCCL_CUMEM_ENABLE")
    if server.arguments.get("enable_symm_mem"):
        if ours == "0":
            raise EngineError(
                "--enable-symm-mem gives it NCCL_CUMEM_ENABLE=1, but the trainer has 0; "
                "start the trainer with 1"
            )
    elif ours != "0":
        _log.warning(
            "NCCL_CUMEM_ENABLE is %s here, and SGLang at %s has set it to 0 unless its own "
            "environment has it. Broadcasts hang if they differ",
            ours or "unset",
            server.name,
        )


def check_partial(server: Routes, offered: Sequence[TensorSpec]) -> None:
    _check_checkpoint_form(server, offered)
    if not server.holds_last_version:
        raise EngineError("it has no whole version to build on; send a full update")


def _check_checkpoint_form(server: Routes, offered: Sequence[TensorSpec]) -> None:
    if reason := _runtime_layout(server, offered):
        raise EngineError(f"{reason}, and SGLang post-processes all weights or none; send them all")


def _runtime_layout(server: Routes, offered: Sequence[TensorSpec]) -> str | None:
    """Why the server may keep weights in another form than the checkpoint's, if it may."""
    arguments = server.arguments
    if arguments.get("quantization") or _first_quantised(offered):
        return "its weights are quantised"
    if arguments.get("moe_runner_backend", "auto") not in ("auto", "triton"):
        return f"its experts run on {arguments['moe_runner_backend']}"
    if arguments.get("attention_backend") in ("aiter", "intel_amx"):
        return f"it runs on {arguments['attention_backend']}"
    return None


def check_model(
    server: Routes, offered: Sequence[TensorSpec], frozen: Sequence[str], folder: Path | None
) -> None:
    """For the gateway, which sees nothing of the server's model but its `config.json`."""
    if server.dialect is Dialect.bare and (reason := _runtime_layout(server, offered)):
        raise EngineError(
            f"{reason}, and SGLang {server.arguments.get('version')} has no route that makes their "
            "layout again after an update; use a release that has /end_weight_update"
        )
    if frozen:
        _check_checkpoint_form(server, offered)
    config = _read_config(server, folder)
    _check_quantisation(server.arguments.get("quantization"), config, offered)
    try:
        if config is None:
            raise ModelError("its config.json is not on this host; name its folder as `config`")
        model = Model.parse(json.dumps(config))
        names = Names("frozen", frozen)
        kept = [spec for spec in model.tensors() if spec.name in names]
        model.adopt({spec.name: spec for spec in (*kept, *offered)}.values())
    except ModelError as error:
        _log.warning("the tensors' names are not checked for SGLang at %s: %s", server.name, error)
    except CheckpointError as error:
        path = server.model_info["model_path"]
        raise EngineError(f"it runs {path}, which is not the trainer's model: {error}") from error


def _check_quantisation(
    flag: str | None, config: dict[str, Any] | None, offered: Sequence[TensorSpec]
) -> None:
    """SGLang's loader casts what it is given, and keeps the old scales."""
    is_quantised = bool(flag or (config or {}).get("quantization_config"))
    sent = _first_quantised(offered)
    if is_quantised and not sent:
        raise EngineError(
            "its weights are quantised, but the trainer's are not; send them as its checkpoint "
            "stores them, with their scales"
        )
    if sent and config is not None and not is_quantised:
        raise EngineError(f"its weights are not quantised, but {sent.name} comes as {sent.dtype}")


def _first_quantised(offered: Sequence[TensorSpec]) -> TensorSpec | None:
    matrices = (spec for spec in offered if len(spec.shape) > 1 and spec.dtype != torch.int64)
    return next((spec for spec in matrices if spec.dtype not in CASTABLE), None)


def _read_config(server: Routes, folder: Path | None) -> dict[str, Any] | None:
    path = (folder or Path(server.model_info["model_path"])) / "config.json"
    try:
        config: dict[str, Any] = json.loads(path.read_bytes())
        config |= json.loads(server.arguments.get("json_model_override_args") or "{}")
    except (OSError, ValueError, TypeError) as error:
        if folder is None:
            return None
        raise ModelError(f"cannot read {path}: {error}") from error
    ours, theirs = config.get("model_type"), server.model_info.get("model_type")
    if folder and theirs and theirs != ours:
        raise EngineError(f"it runs a model of type {theirs}, but {path} is of type {ours}")
    return config


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _is_here(url: str) -> bool:
    """A socket can be bound only to this host's own addresses."""
    host = urlsplit(url).hostname
    for family, kind, _, _, place in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(place)
        except OSError:
            continue
        return True
    return False
