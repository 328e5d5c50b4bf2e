"""The weight-transfer engine that runs in each of vLLM's workers."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.device_allocator import get_mem_allocator_instance
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.model_executor.layers.attention import is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import (
    BaseKVCacheMethod,
    KVCacheScaleParameter,
)
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS, to_meta_tensor
from vllm.model_executor.model_loader.reload.sanitize import restore_layer_refs
from vllm.model_executor.model_loader.reload.utils import get_tensor_load_numel
from vllm.utils.torch_utils import set_default_torch_dtype

from weightcast import ModelError
from weightcast._config import settings_of
from weightcast._engines._contents import Place, parameters_of
from weightcast._engines._folders import find_folder
from weightcast._engines._live import LiveModel
from weightcast._engines._receiver import Receiver
from weightcast._engines.vllm._losses import calling_worker, unsent_parameters, watch

_DEFAULT = "weightcast_default"  # an attribute of load-time parameters that checkpoints may lack


@dataclass
class Order(WeightTransferInitInfo, WeightTransferUpdateInfo):  # type: ignore[misc]
    order: str = field(repr=False)  # it holds the secret


class WeightcastEngine(WeightTransferEngine):  # type: ignore[misc]
    """Carries out the trainer's orders, and never raises.

    After a worker's exception, vLLM leaves the other workers' replies unread, and takes them for
    the replies to its next calls.
    """

    init_info_cls = Order
    update_info_cls = Order
    supports_draft_weight_update = False

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        _log_as_vllm()
        vllm_worker = calling_worker()
        self._live = _VLLMModel(model, vllm_config, device, unsent_parameters(vllm_worker, model))
        with set_current_vllm_config(vllm_config):
            watch(vllm_worker, self._live)
        parallel = vllm_config.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._receiver = Receiver(self._live, worker)

    def init_transfer_engine(self, init_info: Order) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._receiver.carry_out(init_info.order)

    def start_weight_update(self) -> None:
        self._live.is_in_session = True

    def receive_weights(self, update_info: Order) -> None:
        self._receiver.carry_out(update_info.order)

    def finish_weight_update(self) -> None:
        """Only ends the session, because post-processing has already run before the vote."""
        self._live.is_in_session = False

    def shutdown(self) -> None:
        self._receiver.close()


class _VLLMModel(LiveModel):
    def __init__(
        self, module: Any, vllm_config: Any, device: torch.device, unsent: dict[Place, str]
    ) -> None:
        self._model_config, self._parallel = vllm_config.model_config, vllm_config.parallel_config
        parallel = self._parallel
        sharers = parallel.world_size_across_dp // parallel.pipeline_parallel_size
        super().__init__(module, _config_of(self._model_config, module), device, sharers)
        self.is_in_session = False
        self._offload, self._unsent = vllm_config.offload_config, unsent
        self._load_weights = module.load_weights  # before `watch` wraps it

    def check(self) -> None:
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
        if hasattr(self.module, "process_weights_after_loading"):
            raise ModelError(
                f"{type(self.module).__name__} post-processes the model as a whole, "
                "which vLLM does only once"
            )

    def config_differences(self, trainer: str) -> list[str]:
        own, theirs = self._model_config, settings_of(trainer)

        def is_out_of_reach(name: str) -> bool:
            return (
                isinstance(length := theirs.get(name), int | float) and own.max_model_len <= length
            )

        harmless = {
            "tie_word_embeddings": own.word_embeddings_untied_by_checkpoint,  # the tensors decide
            # vLLM overwrites these two, which act only on positions beyond a certain length.
            "attn_temperature_tuning": is_out_of_reach("floor_scale"),
            "sliding_window": own.disable_sliding_window and is_out_of_reach("sliding_window"),
        }
        return [name for name, is_harmless in harmless.items() if is_harmless]

    def checkpoint_folder(self) -> Path | None:
        return find_folder(self._model_config.model, self._model_config.revision)

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        return self._load_weights(tensors)

    def unsent(self) -> dict[Place, str]:
        return self._unsent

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
            vars(form)[_DEFAULT] = _default_of(layer, name, form)
        return forms

    def default_of(self, form: torch.Tensor) -> float | None:
        return vars(form).get(_DEFAULT)

    def elements_to_load(self, form: torch.Tensor) -> int:
        return int(get_tensor_load_numel(form))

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
        with set_default_torch_dtype(self._model_config.dtype):
            method.process_weights_after_loading(layer)

    def finish(self) -> None:
        with torch.no_grad(), set_default_torch_dtype(self._model_config.dtype):
            for layer in filter(is_deferred_attention_layer, self.module.modules()):
                layer.process_weights_after_loading(self._model_config.dtype)

    def is_asleep(self) -> bool:
        if self.device.type == "cpu" or not self._model_config.enable_sleep_mode:
            return False
        allocations = get_mem_allocator_instance().pointer_to_data.values()
        return any(it.tag == "weights" and it.is_asleep for it in allocations)

    def facts(self) -> dict[str, object]:
        steps_together = self._parallel.data_parallel_size > 1
        return {"in_session": self.is_in_session, "steps_together": steps_together}


def _config_of(model_config: Any, module: nn.Module) -> str:
    """The text of the config that vLLM runs, with `--hf-overrides` applied."""
    config = json.loads(model_config.hf_config.to_json_string(False))
    # vLLM unties a head that the checkpoint stores, and ties it again if it equals the embedding.
    parameters = [id(getattr(*place)) for place in parameters_of(module) if place[1] == "weight"]
    if model_config.word_embeddings_untied_by_checkpoint and len(set(parameters)) < len(parameters):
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


def _log_as_vllm() -> None:
    own, theirs = logging.getLogger("weightcast"), logging.getLogger("vllm")
    if theirs.handlers and not own.handlers:
        own.handlers, own.propagate = list(theirs.handlers), False
        own.setLevel(theirs.level)
