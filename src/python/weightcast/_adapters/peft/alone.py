"""A trainer that sends only the LoRA adapter of a PEFT model."""

from __future__ import annotations

import torch
from torch import nn

from weightcast._adapters._cast import Cast
from weightcast._adapters._conversion import config_of
from weightcast._adapters._holding import Holding
from weightcast._adapters._live import LiveTensors
from weightcast._adapters._scope import unwrap_within
from weightcast._adapters.peft._quantised import recognise
from weightcast._adapters.peft._samples import BaseSamples, is_plain
from weightcast._adapters.peft._servable import active_adapter
from weightcast._adapters.peft.base import adapted_scope
from weightcast._devices import gpu_of
from weightcast._errors import UsageError
from weightcast._lora import LoRA, LoRATrainer, factor_names
from weightcast._roles import Trainer
from weightcast._tensors import Shard


def from_lora(
    model: nn.Module,
    name: str = "policy",
    *,
    dtype: torch.dtype | None = None,
    check_base: bool = True,
) -> Trainer:
    """Returns a Trainer that sends only the active LoRA adapter of a PEFT model.

    Call it after the model is sharded. The servers must run its base model, with LoRA enabled.

    The tensors have the names of PEFT's `adapter_model.safetensors`, which `only` also takes.
    `check()` covers the workers' copy in host memory, and not the copy in a LoRA slot.

    Args:
        name: The model name by which requests select the adapter.
        dtype: The dtype in which the adapter is sent. By default it is the trainer's, which is
            usually float32. Servers cast it to their own.
        check_base: Whether `attach` compares a few base weights with the server's checkpoint,
            and each update checks that they have not changed.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"name is {name!r}; give the name by which requests choose the adapter")
    adapter = _Adapter(model, Cast(dtype, ()), check_base)
    base = adapter.base
    return LoRATrainer(
        get_shards=adapter.shards,
        describe=lambda: LoRA(name, adapter.scales, base.for_servers() if base else []),
        config=config_of(model),
        gpu=gpu_of(model.parameters()),
    )


class _Adapter:
    def __init__(self, model: nn.Module, cast: Cast, check_base: bool) -> None:
        self._model, self._cast = model, cast
        self._live = LiveTensors(model, _as_it_is)
        look = self._live.look()
        self._active = active = active_adapter(look.model, self._live.now().trained())
        self._scope = adapted_scope(look)
        self.base = BaseSamples(self._live, active.prefix) if check_base else None
        self.scales = active.scales
        self._live_names = {
            sent: f"{active.prefix}{layer}.{factor}.{active.name}.weight"
            for layer in active.scales
            for factor, sent in zip(("lora_A", "lora_B"), factor_names(layer), strict=True)
        }

    def shards(self) -> list[Shard]:
        now = self._live.now()
        if active_adapter(unwrap_within(self._model, self._scope), now.trained()) != self._active:
            raise UsageError(
                "another adapter is active, or its scale has changed, since from_lora; call that "
                "again, and attach again"
            )
        if self.base:
            self.base.check_unchanged(now)
        shards = []
        for sent, name in self._live_names.items():
            holding = self._live.holdings[name]
            for box, view in zip(holding.boxes, _views(holding, now[name]), strict=True):
                dtype = self._cast.dtype_of(sent, view.dtype)
                shards.append(Shard(sent, holding.shape, box.offset, view, dtype=dtype))
        return shards


def _views(holding: Holding, tensor: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return holding.views(holding.local(tensor).detach()) if holding.boxes else []


def _as_it_is(module: nn.Module, tensor: torch.Tensor) -> Holding | None:
    """Accepts any packed base weight as it is, since base weights are not sent."""
    return recognise(module, tensor) or (None if is_plain(tensor) else Holding(tensor.shape))
