"""A model in one of vLLM's workers: how it is loaded, post-processed and finished."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention import MMEncoderAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import (
    BaseKVCacheMethod,
    KVCacheScaleParameter,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_MODULES, SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.utils.torch_utils import set_default_torch_dtype

from weightcast import ModelError
from weightcast._config import settings_of
from weightcast._engines._contents import Place, parameters_of
from weightcast._engines._live import LiveModel, keeping_storage
from weightcast._engines.vllm import _ascend
from weightcast._engines.vllm._padding import unpadded_elements
from weightcast._engines.vllm._releases import optional
from weightcast._folders import find_folder

_DEFAULT = "weightcast_default"  # an attribute of load-time parameters that checkpoints may lack
_HOOK = "process_weights_after_loading"

# Where vLLM has this function, any module may have the hook, and must allow it to run again.
_run_all_hooks = optional("vllm.model_executor.model_loader.weight_utils", "finalize_model_weights")


class VLLMModel(LiveModel):
    def __init__(
        self, module: Any, vllm_config: Any, model_config: Any, device: torch.device
    ) -> None:
        self.model_config = model_config
        self._parallel = parallel = vllm_config.parallel_config
        sharers = parallel.world_size_across_dp // parallel.pipeline_parallel_size
        super().__init__(module, _config_of(model_config, module), device, sharers)
        self.is_in_session = False
        self.is_released = False  # by a sleep
        self._offload = vllm_config.offload_config
        self._load_weights = module.load_weights  # before `watch` wraps it

    def check_settings(self) -> None:
        offload = self._offload
        if offload.offload_backend != "uva" and offload.prefetch.offload_group_size > 0:
            raise ModelError(
                "the server's offloaded layers share buffers, which it refills from copies that "
                "no update reaches; start it without --offload-group-size"
            )
        if self._parallel.enable_eplb:
            raise ModelError(
                "the server moves experts between workers; start it without --enable-eplb"
            )
        if hasattr(self.module, _HOOK) and not _run_all_hooks:
            raise ModelError(
                f"{type(self.module).__name__} post-processes the model as a whole, "
                "which vLLM does only once"
            )
        for path, layer in self.module.named_modules():
            projection = getattr(layer, "kv_b_proj", None) if _is_attention(layer) else None
            if projection is not None and not all(it.numel() for it in projection.parameters()):
                raise ModelError(
                    f"the server has freed the kv_b_proj from which {path} derives its matrices; "
                    "use an attention backend, or a release of it, that keeps that weight"
                )
        if self.device.type == _ascend.DEVICE:
            _ascend.check_settings()

    def config_differences(self, trainer: str) -> list[str]:
        own, theirs = self.model_config, settings_of(trainer)

        def is_out_of_reach(name: str) -> bool:
            return (
                isinstance(length := theirs.get(name), int | float) and own.max_model_len <= length
            )

        harmless = {
            "tie_word_embeddings": _is_untied_by_checkpoint(own),  # the tensors decide
            # vLLM overwrites these two, which act only on positions beyond a certain length.
            "attn_temperature_tuning": is_out_of_reach("floor_scale"),
            "sliding_window": own.disable_sliding_window and is_out_of_reach("sliding_window"),
        }
        return [name for name, is_harmless in harmless.items() if is_harmless]

    def checkpoint_folder(self) -> Path | None:
        return find_folder(self.model_config.model, self.model_config.revision)

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        return self._load_weights(tensors)

    def unsent(self) -> dict[Place, str]:
        """vLLM records no load-time form of these."""
        return {
            (layer, name): self.name_of(path)
            for (layer, name), path in parameters_of(self.module).items()
            if type(layer).__name__ in SKIP_MODULES
        }

    def name_of(self, parameter: str) -> str:
        return parameter.replace(".routed_experts.", ".").replace(".base_layer.", ".")

    def load_time(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        recorded, _ = get_layerwise_info(layer).restore_metadata
        unrecorded = {
            name: it for name, it in super().load_time(layer).items() if name in SKIP_TENSORS
        }
        forms = {name: to_meta_tensor(form) for name, form in (recorded | unrecorded).items()}
        for name, form in forms.items():
            restore_layer_refs(form, layer)
            # Online quantisation wraps the loader, for the first load. A `partial` has no name.
            loader: Any = getattr(form, "weight_loader", None)
            while getattr(loader, "__name__", "") == "online_process_loader":
                form.weight_loader = loader = loader.__wrapped__
            form.weight_loader_numel = unpadded_elements(layer, name, form)
            vars(form)[_DEFAULT] = _default_of(layer, name, form)
        return forms

    def default_of(self, form: torch.Tensor) -> float | None:
        return vars(form).get(_DEFAULT)

    def elements_to_load(self, form: torch.Tensor) -> int:
        return int(vars(form)["weight_loader_numel"])

    def is_strided(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type != _ascend.DEVICE or _ascend.is_strided(tensor)

    def is_processed(self, layer: nn.Module) -> bool:
        return isinstance(getattr(layer, "quant_method", None), QuantizeMethodBase)

    def is_processed_together(self, layer: nn.Module) -> bool:
        """Online quantisers, which start on the meta device, all-reduce their scales."""
        method = getattr(layer, "quant_method", None)
        return self.sharers > 1 and getattr(method, "uses_meta_device", False)

    def process(self, layer: Any) -> None:
        if not self.is_processed(layer):
            return
        method = layer.quant_method
        vars(layer).pop("_already_called_process_weights_after_loading", None)
        if getattr(method, "processed", False):  # Humming's experts would skip all later passes
            method.processed = False
        if self.device.type == "cpu" and isinstance(method, UnquantizedFusedMoEMethod):
            method.moe_kernel = None  # the CPU's experts are packed only along with a new kernel
        with set_default_torch_dtype(self.model_config.dtype):
            method.process_weights_after_loading(layer)

    def is_finished(self, layer: nn.Module) -> bool:
        return _is_attention(layer)

    def finish(self) -> None:
        """Derives MLA's matrices and the like again. A layer's backend, `impl`, may hold them."""
        dtype = self.model_config.dtype
        hooked = [it for it in self.module.modules() if callable(getattr(it, _HOOK, None))]
        owners = [*hooked, *(it.impl for it in hooked if hasattr(it, "impl"))]
        with torch.no_grad(), set_default_torch_dtype(dtype), keeping_storage(owners):
            if _run_all_hooks:
                _run_all_hooks(self.module)
            else:
                for layer in filter(_is_attention, hooked):
                    getattr(layer, _HOOK)(dtype)

    def is_asleep(self) -> bool:
        return self.is_released

    def facts(self) -> dict[str, object]:
        return {
            "in_session": self.is_in_session,
            "steps_together": self._parallel.data_parallel_size > 1,
            "serves_lora": self.lora_host is not None,
        }


def _is_attention(layer: nn.Module) -> bool:
    return isinstance(layer, AttentionLayerBase | MMEncoderAttention)


def _is_untied_by_checkpoint(model_config: Any) -> bool:
    return getattr(model_config, "word_embeddings_untied_by_checkpoint", False)


def _config_of(model_config: Any, module: nn.Module) -> str:
    """The text of the config that vLLM runs, with `--hf-overrides` applied."""
    config = json.loads(model_config.hf_config.to_json_string(False))
    # vLLM unties a head that the checkpoint stores, and ties it again if it equals the embedding.
    parameters = [id(getattr(*place)) for place in parameters_of(module) if place[1] == "weight"]
    if _is_untied_by_checkpoint(model_config) and len(set(parameters)) < len(parameters):
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = True
    return json.dumps(config)


def _default_of(layer: nn.Module, name: str, form: torch.Tensor) -> float | None:
    """What vLLM's own load leaves in a parameter if the checkpoint has nothing for it."""
    method: Any = getattr(layer, "quant_method", None)
    if isinstance(form, KVCacheScaleParameter):
        return float(KVCacheScaleParameter())
    if isinstance(method, BaseKVCacheMethod) and name.endswith(("_scale", "_zero_point")):
        return float(name.endswith("_scale"))
    if name == "input_scale_ub":
        return float(method.quant_config.input_scale_ub)
    return None
