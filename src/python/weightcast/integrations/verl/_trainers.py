"""What an actor rank sends, for each of verl's training engines."""

from __future__ import annotations

import logging
from typing import Any

import torch

from weightcast import Trainer, from_megatron, from_module, from_stream
from weightcast.integrations.verl._settings import Settings

_log = logging.getLogger("weightcast")


def trainer_of(engine: Any, dtype: torch.dtype, settings: Settings) -> Trainer:
    """`dtype` is the servers'. The engine's parameters must not be offloaded."""
    config = engine.model_config.hf_config
    if cause := _why_gathered(engine):
        if torch.distributed.get_rank() == 0:
            _log.warning("weightcast sends the whole tensors that verl gathers, because %s", cause)
        return from_stream(
            lambda: engine.get_per_tensor_param()[0], ignore=settings.ignore, config=config
        )
    if engine.engine_config.strategy == "megatron":
        return from_megatron(
            engine.module,
            config,
            converter=engine.bridge,
            skip=settings.skip,
            ignore=settings.ignore,
            config_differences=settings.config_differences,
        )
    return from_module(engine.module, dtype=dtype, ignore=settings.ignore)


def _why_gathered(engine: Any) -> str | None:
    """Why the shards of this engine cannot be read, if they cannot."""
    strategy = engine.engine_config.strategy
    if strategy in ("fsdp", "fsdp2"):
        return None
    if strategy != "megatron":
        return f"it cannot read the shards of the {strategy} engine"
    if engine.engine_config.vanilla_mbridge:
        return "it traces only Megatron-Bridge, and vanilla_mbridge is set"
    if engine.engine_config.use_megatron_fsdp:
        return "use_megatron_fsdp is set"
    if any(getattr(engine.tf_config, it, False) for it in ("fp8_param", "fp4_param")):
        return "the model's parameters are quantised"
    if engine.peft_cls is not None:
        return "only Megatron-Bridge can merge the model's adapters"
    return None
