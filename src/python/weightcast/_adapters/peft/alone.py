"""A trainer that sends only the LoRA adapter of a PEFT model."""

from __future__ import annotations

import torch
from torch import nn

from weightcast._adapters._cast import Cast
from weightcast._adapters._conversion import config_of
from weightcast._adapters._holding import Holding
from weightcast._adapters._live import LiveTensors
from weightcast._adapters._unwrap import unwrap
from weightcast._adapters.peft._quantised import recognise
from weightcast._adapters.peft._servable import active_adapter
from weightcast._devices import gpu_of
from weightcast._errors import UsageError
from weightcast._lora import LoRA, LoRATrainer, Sample, factor_names
from weightcast._roles import Trainer
from weightcast._tensors import CASTABLE, Shard

_SAMPLED_TENSORS = 32
_SAMPLED_VALUES = 16


def from_lora(
    model: nn.Module,
    name: str = "policy",
    *,
    dtype: torch.dtype | None = None,
    check_base: bool = True,
) -> Trainer:
    """Sends what this rank holds of the model's active LoRA adapter, and no base weight.

    Call it once the model is sharded. The servers must run its base model, with LoRA enabled.

    Args:
        name: What requests give as their model, to generate with the adapter.
        dtype: What the adapter travels as. PEFT keeps it in float32, and servers in their dtype.
        check_base: Whether `attach` compares a few base weights with the server's checkpoint.
    """
    if not isinstance(name, str) or not name:
        raise UsageError(f"name is {name!r}; give the name by which requests choose the adapter")
    adapter = _Adapter(model, Cast(dtype, ()))
    return LoRATrainer(
        get_shards=adapter.shards,
        describe=lambda: LoRA(name, adapter.scales, adapter.base_samples() if check_base else []),
        config=config_of(model),
        gpu=gpu_of(model.parameters()),
    )


class _Adapter:
    def __init__(self, model: nn.Module, cast: Cast) -> None:
        self._model, self._cast = model, cast
        self._live = LiveTensors(model, _as_it_is)
        self._active = active = active_adapter(*self._live.look())
        self.scales = active.scales
        self._live_names = {
            sent: f"{active.prefix}{layer}.{factor}.{active.name}.weight"
            for layer in active.scales
            for factor, sent in zip(("lora_A", "lora_B"), factor_names(layer), strict=True)
        }

    def shards(self) -> list[Shard]:
        now = self._live.now()
        if active_adapter(unwrap(self._model), now) != self._active:
            raise UsageError(
                "another adapter is active, or its scale has changed, since from_lora; call that "
                "again, and attach again"
            )
        shards = []
        for sent, name in self._live_names.items():
            holding = self._live.holdings[name]
            for box, view in zip(holding.boxes, _views(holding, now[name]), strict=True):
                dtype = self._cast.dtype_of(sent, view.dtype)
                shards.append(Shard(sent, holding.shape, box.offset, view, dtype=dtype))
        return shards

    def base_samples(self) -> list[Sample]:
        """The first values that this rank holds of tensors from all over the base model."""
        now, holdings, prefix = self._live.now(), self._live.holdings, self._active.prefix
        names = [
            name
            for name, it in holdings.items()
            if name.endswith(".weight") and ".lora_" not in name and name.startswith(prefix)
            if it.boxes and len(it.shape) in (1, 2) and _is_plain(now[name])
        ]
        samples = []
        # An odd step reaches every kind of tensor in layers that have an even number of them.
        for name in names[:: len(names) // _SAMPLED_TENSORS | 1]:
            holding = holdings[name]
            local = holding.local(now[name])
            if local.is_meta or not local.untyped_storage().nbytes() or not local.numel():
                continue
            view = _views(holding, now[name])[0]
            samples.append(
                Sample(
                    name.removeprefix(prefix).replace(".base_layer.", "."),
                    holding.shape,
                    holding.boxes[0].offset,
                    str(view.dtype).removeprefix("torch."),
                    (view if view.ndim == 1 else view[0])[:_SAMPLED_VALUES].tolist(),
                )
            )
        return samples


def _views(holding: Holding, tensor: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return holding.views(holding.local(tensor).detach()) if holding.boxes else []


def _is_plain(tensor: torch.Tensor) -> bool:
    is_torchs = type(tensor).__module__.partition(".")[0] == "torch"
    return is_torchs and tensor.dtype in CASTABLE


def _as_it_is(module: nn.Module, tensor: torch.Tensor) -> Holding | None:
    """A quantised base weight is not sent, so its packing does not matter."""
    return recognise(module, tensor) or (None if _is_plain(tensor) else Holding(tensor.shape))
