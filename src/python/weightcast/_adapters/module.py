"""A trainer from an `nn.Module`, plain or sharded by FSDP, DTensor or DeepSpeed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import nn

from weightcast._adapters._checkpoint import Checkpoint
from weightcast._adapters._conversion import config_of
from weightcast._adapters._gathered import GatheredShards
from weightcast._adapters._held import HeldShards
from weightcast._adapters._live import LiveTensors
from weightcast._adapters._memory import Getter as Getter
from weightcast._adapters._memory import Memory
from weightcast._adapters.peft._layers import has_adapters
from weightcast._adapters.peft.shards import PeftShards
from weightcast._devices import gpu_of
from weightcast._names import Names
from weightcast._roles import Trainer
from weightcast._tensors import Shard


def from_module(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    keep_dtype: Sequence[str] = (),
    get: Getter | None = None,
    ignore: Sequence[str] = (),
) -> Trainer:
    """Returns a Trainer that sends this rank's part of the model's parameters and buffers.

    Call it after the model is sharded, whether by FSDP, DTensor or DeepSpeed. A transformers
    model's tensors are sent under its checkpoint's names. Any other model's have their `state_dict`
    names, without the prefixes of wrappers. Non-persistent buffers are not sent. A PEFT model is
    sent with its adapters merged, as docs/lora.md describes.

    Where replicas differ, as DDP's batch statistics may, engines get the lowest rank's tensor, and
    `Report.diverged` names it. A weight that a parametrization derives is sent as the tensors that
    it is derived from. Inside `summon_full_params` or `GatheredParameters`, a rank sends its part
    of the gathered copy, with the program's edits.

    Args:
        dtype: The dtype in which floating-point parameters are sent. Buffers keep their own, as do
            the modules that transformers keeps in float32.
        keep_dtype: Further tensors that `dtype` does not apply to, named as in `ignore`.
        get: Takes each name of `named_parameters()` or `named_buffers()` with its live tensor, and
            returns what to send, shaped like that tensor or its local part. It is called when a
            Broadcaster is made, and at each update and check. Under FSDP1 and ZeRO-3 it is given
            this rank's elements as a vector, and may return such a vector or the whole tensor. For
            a PEFT model it is called before the adapters are merged, and it must itself merge any
            adapter that `ignore` names.
        ignore: Tensors that engines may lack, by the checkpoint's names. `*` matches any text.
    """
    kind = PeftShards if has_adapters(model) else _ModuleShards
    shards = kind(model, dtype, keep_dtype, get, Names("ignore", ignore))
    hooks = _Hooks(shards)
    return Trainer(
        get_shards=hooks.get_shards,
        gather=hooks.gather,
        ignore=ignore,
        untrained=shards.untrained,
        config=shards.config,
        gpu=gpu_of(model.parameters()),
    )


class _Hooks:
    """Tells `shards` whether all ranks are about to read them, so that it may run collectives."""

    def __init__(self, shards: Callable[[bool], Iterable[Shard]]) -> None:
        self._shards, self._is_reading = shards, False

    def gather(self) -> None:
        self._is_reading = True

    def get_shards(self) -> Iterable[Shard]:
        is_reading, self._is_reading = self._is_reading, False
        return self._shards(is_reading)


class _ModuleShards:
    """Computes the shards' boxes once, and looks up their memory again at each call."""

    untrained: Sequence[str] = ()

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None,
        keep_dtype: Sequence[str],
        get: Getter | None,
        ignore: Names,
    ) -> None:
        self.config = config_of(model)
        self._live = LiveTensors(model)
        saved = Checkpoint(*self._live.look(), dtype, keep_dtype, ignore, get is not None)
        memory = Memory(model, self._live, get)
        self._held = HeldShards(memory, saved.sources, saved.composites, saved.cast_of)
        self._gathered = GatheredShards(memory, saved.untraced, saved.cast_of)
        self._checkpoint = saved

    def __call__(self, is_reading: bool) -> Iterable[Shard]:
        live = self._live.now()
        gathered = self._gathered(live, is_reading)  # first, because other ranks wait for it
        self._checkpoint.check_ties(live)
        return self._held(live, more=gathered)
