"""Serves the adapters that arrive alone through the LoRA manager of one of SGLang's workers.

SGLang's own reader drops what it does not expect, such as `v_proj` without `q_proj`, and knows
only one rank and one scale. So the adapter is stacked here, in the form that its pool takes.
"""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from sglang.srt.lora.utils import get_stacked_multiply, get_target_module_name

from weightcast import EngineError, ModelError
from weightcast._engines._lora import Factors, LoRAHost, check_shape, output_sizes, unserved
from weightcast._lora import PATH_PREFIX, SEND_MERGED, LoRA

# A layer of the language model, and not of a vision tower.
_DECODER_LAYER = re.compile(r"(?:(?:model|language_model)\.)*layers\.(\d+)\.(.+)")
# The fused layer of which each of these is a part, and the range of its matrices.
_FUSED = {
    "q_proj": ("qkv_proj", range(1)),
    "k_proj": ("qkv_proj", range(1, 2)),
    "v_proj": ("qkv_proj", range(2, 3)),
    "gate_proj": ("gate_up_proj", range(1)),
    "up_proj": ("gate_up_proj", range(1, 2)),
    "in_proj_qkv": ("in_proj_qkvz", range(3)),
    "in_proj_z": ("in_proj_qkvz", range(3, 4)),
}


class _Target(NamedTuple):
    """One of SGLang's layers with LoRA."""

    block: int
    name: str
    inputs: int
    outputs: tuple[int, ...]  # of each matrix that has an A of its own


class _Stacked(NamedTuple):
    config: dict[str, Any]
    factors: dict[_Target, tuple[torch.Tensor, torch.Tensor]]


class SGLangLoRAHost(LoRAHost):
    """Holds the adapters that trainers have sent, for as long as the server runs."""

    def __init__(self, manager: Any) -> None:
        self._manager, self.max_rank = manager, manager.max_lora_rank
        self._places: dict[str, tuple[_Target, range]] = {}
        self._served: dict[str, _Stacked] = {}  # by path
        self._load_folder = manager.load_lora_adapter
        manager.load_lora_adapter = self._load

    def place(self, layers: Mapping[str, Factors]) -> list[str]:
        if not hasattr(self._manager.memory_pool, "remove_lora"):
            raise ModelError(
                f"this SGLang cannot empty an adapter's slot; use 1.0, or {SEND_MERGED}"
            )
        for layer, factors in layers.items():
            target, matrices = self._places[layer] = self._place_of(layer)
            check_shape(layer, factors, target.inputs, sum(target.outputs[it] for it in matrices))
        return list(layers)

    def serve(self, lora: LoRA, layers: Mapping[str, Factors]) -> None:
        self._served[lora.path] = self._stack(layers)
        for reference in list(self._manager.lora_refs.values()):
            if reference.lora_path == lora.path:  # It keeps its id, which requests may hold.
                _check(self._manager.unload_lora_adapter(reference))
                _check(self._load(reference))

    def _load(self, reference: Any) -> Any:
        manager, path = self._manager, reference.lora_path
        if not path.startswith(PATH_PREFIX):
            return self._load_folder(reference)
        if path not in self._served:
            return manager.create_lora_update_result(False, f"no trainer has sent {path} yet")
        config, factors = self._served[path]
        result = manager.load_lora_adapter_from_tensors(reference, {}, config)
        if result.success:
            for target, (a, b) in factors.items():
                weights = manager.loras[reference.lora_id].layers[target.block].weights
                weights |= {f"{target.name}.lora_A.weight": a, f"{target.name}.lora_B.weight": b}
        return result

    def _stack(self, layers: Mapping[str, Factors]) -> _Stacked:
        """Stacks the factors with one rank and one scale, as SGLang's pool needs.

        Smaller ranks and matrices without an adapter are padded with zeros. Any other scale is
        multiplied into B.
        """
        rank = max(it.rank for it in layers.values())
        scale = statistics.mode(it.scale for it in layers.values()) or 1.0
        parts = defaultdict(list)
        for layer, factors in layers.items():
            target, matrices = self._places[layer]
            parts[target].append((matrices, factors))
        stacked = {}
        for target, own in parts.items():
            a = torch.zeros(len(target.outputs), rank, target.inputs, **self._format)
            b = torch.zeros(sum(target.outputs), rank, **self._format)
            for matrices, it in own:
                a[matrices.start : matrices.stop, : it.rank] = it.a
                row = sum(target.outputs[: matrices.start])
                b[row : row + len(it.b), : it.rank] = it.b.float() * (it.scale / scale)
            stacked[target] = a.flatten(0, 1), b
        modules = sorted({self._pool_name(it.name) for it in stacked})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale * rank}
        return _Stacked(config | {"target_modules": modules}, stacked)

    @property
    def _format(self) -> dict[str, Any]:
        return {"dtype": self._manager.dtype, "device": "cpu"}

    def _pool_name(self, name: str) -> str:
        """The pool has a buffer of this name for each block."""
        return str(get_target_module_name(name, self._manager.target_modules))

    def _place_of(self, layer: str) -> tuple[_Target, range]:
        blocks = self._manager.lora_modules
        if not (match := _DECODER_LAYER.fullmatch(layer)) or int(match[1]) >= len(blocks):
            raise unserved(layer, "it is in none of the language model's blocks")
        block, (parent, dot, last) = int(match[1]), match[2].rpartition(".")
        modules = {
            found[2].removeprefix("self_attn."): (name, it)  # which Qwen3.5's blocks lack
            for name, it in blocks[block].items()
            if (found := _DECODER_LAYER.fullmatch(name))
        }
        fused, matrices = _FUSED.get(last, (last, None))
        if (key := f"{parent}{dot}{fused}".removeprefix("self_attn.")) not in modules:
            raise unserved(layer, f"{fused} has no LoRA there; check --lora-target-modules")
        name, module = modules[key]
        if fused == "kv_b_proj":
            raise unserved(layer, "latent attention decodes with copies of its base weight")
        pool_name = self._pool_name(name)
        if any(it != name and pool_name in it for it in blocks[block]):
            raise unserved(layer, f"other layers of its block share the buffer {pool_name}")

        sizes = output_sizes(module.base_layer)
        stacks = get_stacked_multiply(pool_name, self._manager.base_model)
        if stacks == 1 and matrices is None:
            sizes = [sum(sizes)]
        if stacks != len(sizes) or (matrices and matrices.stop > stacks):
            raise unserved(layer, f"SGLang keeps LoRA for other matrices than {name} has")
        target = _Target(block, name, module.base_layer.input_size, tuple(sizes))
        self._check_pool(layer, module, target)
        return target, matrices or range(stacks)

    def _check_pool(self, layer: str, module: Any, target: _Target) -> None:
        """Refuses a slice that does not fit its buffer, which would crash the first request."""
        pool, name = self._manager.memory_pool, self._pool_name(target.name)
        a = module.slice_lora_a_weights(torch.empty(1, target.inputs, device="meta"))
        b = module.slice_lora_b_weights(torch.empty(sum(target.outputs), 1, device="meta"))
        room = (
            pool.A_buffer[name][target.block].shape[-1],
            pool.B_buffer[name][target.block].shape[-2],
        )
        if (a.shape[1], len(b)) != room:
            raise unserved(layer, f"SGLang's buffer for {target.name} has another shape")


def _check(result: Any) -> None:
    if not result.success:
        raise EngineError(f"SGLang could not replace the adapter: {result.error_message}")
