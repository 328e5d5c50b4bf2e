"""Reads PEFT's layers: which adapters each one applies now, and by which formula.

PEFT is never imported here. A model that has its layers has imported it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from weightcast._adapters.peft._formulas import Addend, Formula, LowRank, Tokens

_LORA = "peft.tuners.lora"
_LOW_RANK = {
    *(f"{_LORA}.layer.{it}" for it in ("Linear", "Embedding", "ParamWrapper")),
    *(f"{_LORA}.layer.Conv{it}d" for it in (1, 2, 3)),
    *(f"{_LORA}.bnb.{it}" for it in ("Linear4bit", "Linear8bitLt")),
}
_TOKENS = "peft.tuners.trainable_tokens.layer.TrainableTokensLayer"
_DORA = {f"Dora{it}Variant" for it in ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")}

Gather = Callable[[torch.Tensor], torch.Tensor]  # from a parameter to all of its values


def is_a(module: nn.Module, path: str) -> bool:
    """Whether the module is an instance of the class that PEFT has under this path."""
    package, _, name = f"peft.{path}".rpartition(".")
    return isinstance(module, getattr(sys.modules.get(package), name, ()))


def has_adapters(model: nn.Module) -> bool:
    kinds = "peft_model.PeftModel", "tuners.tuners_utils.BaseTunerLayer"
    return "peft" in sys.modules and any(is_a(it, kind) for it in model.modules() for kind in kinds)


class Layer:
    """One of PEFT's adapter layers, which wraps a layer of the base model."""

    def __init__(self, path: str, module: Any) -> None:
        self.path, self._module = path, module
        self._kind = f"{type(module).__module__}.{type(module).__name__}"

    def changes(self, attribute: str) -> bool:
        """Whether any of its adapters, active or not, bears on that tensor of the base layer."""
        if attribute == "bias" and any(vars(self._module).get("lora_bias", {}).values()):
            return True
        return attribute == str(vars(self._module).get("parameter_name", "weight"))

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yields the adapters' parameters, without the base layer's."""
        own = {id(it) for it in self._module.base_layer.parameters()}
        return (it for it in self._module.parameters() if id(it) not in own)

    def why_unmergeable(self) -> str | None:
        """The cause, if the formulas would not give what the layer now computes with."""
        module, pending = self._module, self._pending()
        if module.merged and (module.disable_adapters or pending):
            state = "its adapters are disabled" if module.disable_adapters else "others are active"
            return (
                f"{self.path} has the adapter '{module.merged_adapters[0]}' merged while {state}; "
                "call unmerge_adapter() first"
            )
        for adapter in pending:
            if kind := self._unknown_kind(adapter):
                return (
                    f"the adapter '{adapter}' of {self.path} is {kind}, which from_module cannot "
                    "merge; call merge_adapter() before from_module and before each update, if "
                    "PEFT can merge it"
                )
        return None

    def formulas(
        self, attribute: str, ndim: int, gather: Gather
    ) -> Iterator[tuple[Formula, torch.Tensor | None]]:
        """What the adapters that are still to merge do to a tensor, each with DoRA's magnitude."""
        module = self._module
        for adapter in self._pending():
            if self._kind == _TOKENS:
                rows = gather(module.trainable_tokens_delta[adapter])
                yield Tokens(list(module.token_indices[adapter]), rows), None
            elif attribute != "bias":
                magnitudes = module.lora_magnitude_vector
                magnitude = gather(magnitudes[adapter].weight) if adapter in magnitudes else None
                yield self._low_rank(adapter, ndim, magnitude is not None, gather), magnitude
            elif module.lora_bias[adapter]:
                yield Addend(gather(module.lora_B[adapter].bias) * module.scaling[adapter]), None

    def _pending(self) -> list[str]:
        module = self._module
        if module.disable_adapters:
            return []
        own = module._all_available_adapter_names()
        return [
            it for it in module.active_adapters if it in own and it not in module.merged_adapters
        ]

    def _unknown_kind(self, adapter: str) -> str | None:
        module = self._module
        if self._kind == _TOKENS:
            return None
        if self._kind not in _LOW_RANK:
            return f"of the kind {self._kind.split('.')[-3].upper()} ({self._kind})"
        variant = module.lora_variant.get(adapter)
        if variant is not None and type(variant).__name__ not in _DORA:
            return f"a variant of LoRA ({type(variant).__name__})"
        base = module.get_base_layer()
        if getattr(base, "groups", 1) != 1:
            return "LoRA on a grouped convolution"
        if module.lora_bias[adapter] and getattr(base, "bias", None) is None:
            return "LoRA with `lora_bias` on a layer that has no bias"
        if vars(module).get("parameter_name", "weight") not in base._parameters:
            return f"LoRA on a {type(base).__name__} that has no plain weight"
        return None

    def _low_rank(self, adapter: str, ndim: int, is_dora: bool, gather: Gather) -> LowRank:
        module, scaling = self._module, self._module.scaling[adapter]
        if adapter in module.lora_embedding_A:
            a, b = (
                gather(module.lora_embedding_A[adapter]),
                gather(module.lora_embedding_B[adapter]),
            )
            return LowRank(a, b, scaling, is_transposed=True, rounds_first=not is_dora)
        a, b = gather(module.lora_A[adapter].weight), gather(module.lora_B[adapter].weight)
        targets_parameter = "parameter_name" in vars(module)
        if targets_parameter and ndim == 3:
            a = a.reshape(module.num_experts, -1, a.shape[1])
            b = b.reshape(len(b), -1, module.num_experts).permute(2, 0, 1)
            is_transposed = not getattr(module, "_did_swap_in_out_features", False)
            return LowRank(a, b, scaling, is_transposed, rounds_first=True)
        is_transposed = bool(getattr(module, "fan_in_fan_out", False))
        return LowRank(a, b.flatten(1), scaling, is_transposed, rounds_first=targets_parameter)
