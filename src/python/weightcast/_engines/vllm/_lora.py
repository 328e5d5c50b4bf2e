"""Serves the adapters that arrive alone through the LoRA manager of one of vLLM's workers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.models.utils import is_pp_missing_parameter

from weightcast import EngineError
from weightcast._engines._lora import Factors, LoRAHost, check_shape, output_sizes, unserved
from weightcast._lora import PATH_PREFIX, LoRA

_Pair = tuple[torch.Tensor, torch.Tensor]  # A, and B times the scale


class VLLMLoRAHost(LoRAHost):
    """Outlives attachments, as the server's list of models does."""

    def __init__(self, runner: Any) -> None:
        self._runner, self._manager = runner, runner.lora_manager
        self._slots = slots = self._manager._adapter_manager
        self.max_rank = slots.lora_config.max_lora_rank
        # vLLM's layer for each name that an adapter may have. A fused layer takes several names.
        self._owners = {name: name for name in slots.modules}
        self._owners |= {it: name for name, parts in slots.packed_modules.items() for it in parts}
        self._served: dict[str, dict[str, _Pair]] = {}  # by path, and by vLLM's name for the layer
        self._ids: dict[int, str] = {}  # the path of each adapter that vLLM has loaded from here
        self._load_folder = self._manager._load_adapter
        self._manager._load_adapter = self._load

    def place(self, layers: Mapping[str, Factors]) -> list[str]:
        names = {layer: self._name_of(layer) for layer in layers}
        own = [
            it for it in layers if not is_pp_missing_parameter(f"{names[it]}.", self._slots.model)
        ]
        adapted = set(names.values())
        for layer in own:
            check_shape(layer, layers[layer], *self._sizes_of(layer, names[layer], adapted))
        return own

    def serve(self, lora: LoRA, layers: Mapping[str, Factors]) -> None:
        dtype = self._slots.lora_config.lora_dtype
        # vLLM too casts before it scales, so the values are those that it loads from a folder.
        served = {
            self._name_of(layer): (it.a.to(dtype, copy=True), it.b.to(dtype) * it.scale)
            for layer, it in layers.items()
        }
        self._served[lora.path] = served
        for number in [number for number, path in self._ids.items() if path == lora.path]:
            self._manager.remove_adapter(number)  # the next request loads it again
            del self._ids[number]

    def wake(self) -> None:
        """Unloads the adapters, since a sleep loses their slots and vLLM does not notice."""
        if self._served:
            getattr(self._runner, "reset_lora_state", self._manager.remove_all_adapters)()

    def _load(self, request: Any) -> Any:
        path, number = request.lora_path, request.lora_int_id
        if not path.startswith(PATH_PREFIX):
            self._ids.pop(number, None)
            return self._load_folder(request)
        if path not in self._served:
            raise EngineError(f"no trainer has sent {path} yet; update it before any request")
        self._ids[number] = path
        layers = {
            name: LoRALayerWeights(name, len(a), len(a), a, b, scaling=1)
            for name, (a, b) in self._served[path].items()
        }
        if not layers:  # this pipeline stage has none, but vLLM cannot load an empty adapter
            layers[""] = LoRALayerWeights("", 1, 1, torch.zeros(1, 1), torch.zeros(1, 1))
        return LoRAModel(number, max(it.rank for it in layers.values()), layers)

    def _name_of(self, layer: str) -> str:
        model = self._slots.model
        name, mapper = f"{layer}.lora_A.weight", getattr(model, "hf_to_vllm_mapper", None)
        if mapper is not None:
            renamer = mapper.get_rename_mapper() if hasattr(mapper, "get_rename_mapper") else mapper
            name = renamer._map_name(name) or name
        if self._slots.supports_mm and not hasattr(model, name.partition(".")[0]):
            # The trainer has loaded only the language model of a multimodal checkpoint.
            name = f"{self._slots.mm_mapping.language_model[0].rstrip('.')}.{name}"
        return name.removesuffix(".lora_A.weight")

    def _sizes_of(self, layer: str, name: str, adapted: set[str]) -> tuple[int, int]:
        """The inputs and outputs of a layer to which vLLM applies an adapter in full."""
        if (owner := self._owners.get(name)) is None:
            raise unserved(layer, f"vLLM has no layer {name} with LoRA")
        base = getattr(self._slots.modules[owner], "base_layer", None)
        if not isinstance(base, LinearBase):
            raise unserved(layer, f"{owner} is no linear layer in vLLM")
        if owner.endswith(".kv_b_proj"):
            raise unserved(layer, "latent attention decodes with copies of its base weight")
        sizes = output_sizes(base)
        parts = self._slots.packed_modules.get(owner, [owner])
        if name not in parts:
            raise unserved(layer, f"vLLM wants it split into {', '.join(parts)}")
        if extra := len(sizes) - len(parts):  # the first part covers several, as in_proj_qkv does
            if parts[0] not in adapted:
                raise unserved(layer, f"vLLM cannot place it unless {parts[0]} has one too")
            sizes[: extra + 1] = [sum(sizes[: extra + 1])]
        return base.input_size, sizes[parts.index(name)]
