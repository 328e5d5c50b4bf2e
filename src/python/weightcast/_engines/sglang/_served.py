"""What the gateway can learn of a server's model, from its flags and its checkpoint's folder."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Any

from weightcast import Checkpoint, CheckpointError, EngineError, TensorSpec
from weightcast._config import settings_of
from weightcast._engines.sglang._routes import Routes
from weightcast._folders import find_folder

_QUANTISING_FLAGS = ("quantization", "modelopt_quant", "torchao_config")
_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")
_CHECKED_FLAGS = (
    *("attention_backend", "device", "dp_size", "dtype", "enable_memory_saver", "language_only"),
    *("enable_weights_cpu_backup", "load_format", "moe_runner_backend", "pp_size"),
    *("kv_cache_dtype", "rl_on_policy_target"),
)


class Served:
    def __init__(self, server: Routes, folder: Path | None) -> None:
        self.server, self.name = server, server.name
        self.path: str = server.model_info["model_path"]
        self.folder = (
            folder or find_folder(self.path, server.arguments.get("revision")) or Path(self.path)
        )
        self._overrides = json.loads(server.arguments.get("json_model_override_args") or "{}")
        self.config = self._read_config()
        self.checkpoint = self._open_checkpoint()
        # The checkpoint's tensors by name. This is empty if the folder holds only a config.
        self.stored: dict[str, TensorSpec] = {
            spec.name: spec for spec in (self.checkpoint.tensors() if self.checkpoint else ())
        }
        self.names = list(self.stored) or self._read_index()  # of the checkpoint's tensors
        # The checks and the plan depend on these, so a restart must not change them.
        flags = [server.arguments.get(flag) for flag in (*_QUANTISING_FLAGS, *_CHECKED_FLAGS)]
        self.traits = self.config, self.stored, self.names, server.dialect, flags

    def field(self, name: str) -> Any:
        """A field of the config, which a multimodal model may keep with its language model's."""
        return self.config.get(name, (self.config.get("text_config") or {}).get(name))

    @property
    def is_quantised(self) -> bool:
        return (
            any(self.server.arguments.get(flag) for flag in _QUANTISING_FLAGS)
            or bool(self.field("quantization_config") or self.field("compression_config"))
            or (self.folder / "hf_quant_config.json").is_file()
        )

    @property
    def overrides_scheme(self) -> bool:
        """Whether its flags say how it is quantised, so that its folder's dtypes may not."""
        sections = (self._overrides, self._overrides.get("text_config") or {})
        return any("quantization_config" in it for it in sections)

    @property
    def quantises_cache(self) -> bool:
        chosen = self.server.arguments.get("kv_cache_dtype", "auto")
        if chosen != "auto":
            return "fp8" in chosen or "fp4" in chosen
        scheme = self.field("quantization_config") or {}
        is_declared = any(scheme.get(it) for it in ("kv_cache_quant_algo", "kv_cache_scheme"))
        return is_declared or (self.folder / "hf_quant_config.json").is_file()

    @property
    def is_float16(self) -> bool:
        """Whether the server runs in float16, as it does by default for float32, except Gemma's."""
        chosen = self.server.arguments.get("dtype", "auto")
        if chosen != "auto":
            return chosen in ("float16", "half")
        stored = self.field("dtype") or self.field("torch_dtype") or "float32"
        is_gemma = str(self.config.get("model_type")).startswith("gemma")
        return stored == "float16" or (stored == "float32" and not is_gemma)

    @property
    def ties_embeddings(self) -> bool:
        tied = self.field("tie_word_embeddings")
        if tied is None:
            tied = settings_of(json.dumps(self.config)).get("tie_word_embeddings")
        return bool(tied)

    def _read_config(self) -> dict[str, Any]:
        path = self.folder / "config.json"
        try:
            config: dict[str, Any] = json.loads(path.read_bytes())
            ours, theirs = config.get("model_type"), self.server.model_info.get("model_type")
        except (OSError, ValueError, AttributeError) as error:
            raise EngineError(
                f"the gateway needs the server's config.json, and cannot read {path} on this host "
                f"({type(error).__name__}); copy that file into a folder, and give the folder as "
                "`config`"
            ) from error
        if str(self.folder) != self.path and theirs and not _is_same_type(ours, theirs):
            raise EngineError(
                f"the server runs a model of type {theirs}, but {path} is of type {ours}"
            )
        for name, value in self._overrides.items():
            is_section = name in ("text_config", "vision_config", "audio_config", "llm_config")
            config[name] = (config.get(name) or {}) | value if is_section else value
        return config

    def _read_index(self) -> list[str]:
        for path in (self.folder / name for name in _INDEXES):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                return list(json.loads(path.read_bytes())["weight_map"])
        return []

    def _open_checkpoint(self) -> Checkpoint | None:
        try:
            return Checkpoint.open(self.folder)
        except CheckpointError:
            return None


def _is_same_type(stored: object, running: str) -> bool:
    """SGLang runs some of DeepSeek-V3's relatives under its name."""
    return stored == running or (running, stored) in (
        ("deepseek_v3", "deepseek_v32"),
        ("deepseek_v3", "kimi_k2"),
    )
