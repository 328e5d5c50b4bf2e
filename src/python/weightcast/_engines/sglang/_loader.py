"""What runs inside an SGLang worker."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from weightcast import LocalTensor, Model, ModelError, Role, RolloutSizes
from weightcast._engines._live import LiveModel, like
from weightcast._engines._receiver import Receiver
from weightcast._engines.sglang._experts import expert_shape, share_of_experts
from weightcast._engines.sglang._losses import calling_updater, watch

USE_GATEWAY = "put its URL in a list, SGLang([url]), to update it through the gateway"

_log = logging.getLogger("weightcast")
_RECEIVER = "_weightcast_receiver"


def receive(model: nn.Module, named_tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
    """SGLang's `--custom-weight-loader`. It never raises, because that would end the server."""
    try:
        message = json.loads(named_tensors[0][0])
        if _RECEIVER not in vars(model):
            updater = calling_updater()
            live = _SGLangModel(model, updater, message["rank"], message["size"])
            watch(updater, live, is_dummy=message["is_dummy"], may_lose=message["may_lose"])
            vars(model)[_RECEIVER] = Receiver(live, message["rank"])
        vars(model)[_RECEIVER].carry_out(message["order"])
    except Exception:
        _log.exception("weightcast's loader was called with something other than its own orders")


class _SGLangModel(LiveModel):
    """Each layer is loaded into its load-time form, and post-processed by its `quant_method`."""

    def __init__(self, module: Any, updater: Any, rank: int, size: int) -> None:
        config = json.dumps(module.config.to_dict(), default=str)
        super().__init__(module, config, next(module.parameters()).device, size)
        self._updater, self._rank = updater, rank

    def check(self) -> None:
        # SGLang keeps no record of a quantised layer's load-time form.
        if any(getattr(layer, "quant_config", None) for layer in self.module.modules()):
            raise ModelError(f"the server's weights are quantised; {USE_GATEWAY}")

    def local_tensors(self, model: Model) -> list[LocalTensor]:
        """Dense layers are sharded as in vLLM. Each MoE layer describes its own sharding."""
        whole = {local.spec.name: local for local in model.rollout_tensors(RolloutSizes(), 0)}
        share = model.rollout_tensors(RolloutSizes(tp=self.sharers), self._rank)
        layers = dict(self.module.named_modules())
        held = {local.spec.name: local for local in share}
        for name, local in whole.items():
            path = name.rpartition(".")[0]
            if local.role in (Role.experts_gate_up, Role.experts_down) and path in layers:
                sources = [local]
                if getattr(layers[path], "num_fused_shared_experts", 0):
                    matrix = "gate_up_proj" if local.role == Role.experts_gate_up else "down_proj"
                    shared = f"{path.removesuffix('experts')}shared_experts.{matrix}.weight"
                    sources += [whole[shared]] if held.pop(shared, None) else []
                held[name] = share_of_experts(layers[path], sources)
        return list(held.values())

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        model: Any = self.module
        with contextlib.ExitStack() as stack:
            if hasattr(model, "post_load_weights"):  # it would read layers that have not come yet
                vars(model)["post_load_weights"] = lambda *_, **__: None
                stack.callback(vars(model).pop, "post_load_weights")
            return model.load_weights(tensors)

    def name_of(self, parameter: str) -> str:
        return parameter.replace("fused_qkv_a_proj_with_mqa", "fused_qkv_a_proj")

    def load_time(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        forms = super().load_time(layer)
        for name in forms.keys() & {"w13_weight", "w2_weight"}:
            if forms[name].dim() == 4:  # in FlashInfer's blocks
                shape = expert_shape(layer, forms[name].numel(), is_down=name == "w2_weight")
                forms[name] = like(forms[name], forms[name].data.to("meta").view(shape))
        return forms

    def elements_to_load(self, form: torch.Tensor) -> int:
        """SGLang does not say how much of a vocabulary or an expert is padding."""
        owner = getattr(getattr(form, "weight_loader", None), "__self__", None)
        if indices := getattr(owner, "shard_indices", None):
            return int(indices.num_org_elements) * form.shape[1:].numel()
        return 0 if getattr(owner, "use_padded_loading", False) else form.numel()

    def is_processed(self, layer: nn.Module) -> bool:
        return getattr(layer, "quant_method", None) is not None

    def process(self, layer: Any) -> None:
        if self.is_processed(layer):
            layer.quant_method.process_weights_after_loading(layer)

    def finish(self) -> None:
        if derive := getattr(self.module, "post_load_weights", None):  # MLA's w_kc and w_vc
            derive()

    def is_asleep(self) -> bool:
        return "weights" in self._updater.offload_tags
