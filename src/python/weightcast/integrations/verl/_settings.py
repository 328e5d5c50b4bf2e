"""What the integration reads from verl's configuration, and what it refuses there."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from weightcast import Options, UsageError
from weightcast._engines.sglang._routes import LOADER
from weightcast._engines.vllm import BACKEND as VLLM_BACKEND

BACKEND = "weightcast"

_ROLLOUT = "actor_rollout_ref.rollout"
_NAME_LISTS = ("frozen", "ignore", "skip", "config_differences")
# verl keeps sending requests to every replica, so none may be dropped.
_OPTIONS = {it.name for it in dataclasses.fields(Options)} - {"min_engines", "on_wait"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The entries of `checkpoint_engine.engine_kwargs.weightcast`."""

    options: Options
    frozen: list[str]
    ignore: list[str]
    skip: list[str]
    config_differences: list[str]

    @classmethod
    def parse(cls, entries: Mapping[str, Any]) -> Settings:
        if unknown := sorted(entries.keys() - {*_NAME_LISTS, *_OPTIONS}):
            raise UsageError(
                f"{_ROLLOUT}.checkpoint_engine.engine_kwargs.{BACKEND} cannot have "
                f"{', '.join(unknown)}; it takes {', '.join([*_NAME_LISTS, *sorted(_OPTIONS)])}"
            )
        options = Options(**{name: entries[name] for name in entries.keys() & _OPTIONS})
        return cls(options, *(_as_list(entries.get(name, ())) for name in _NAME_LISTS))


def check_rollout(rollout: Any, model: Any) -> None:
    """Raises unless the servers that verl starts from these two configs can take an update."""
    flags = rollout.engine_kwargs.get(rollout.name) or {}
    prefix = f"+{_ROLLOUT}.engine_kwargs.{rollout.name}"
    if rollout.name == "vllm":
        transfer = flags.get("weight_transfer_config")
        if not isinstance(transfer, Mapping) or transfer.get("backend") != VLLM_BACKEND:
            raise UsageError(
                "vLLM would start without weightcast's plug-in; add "
                f"{prefix}.weight_transfer_config.backend={VLLM_BACKEND}"
            )
    elif rollout.name == "sglang":
        if LOADER not in (flags.get("custom_weight_loader") or ()):
            raise UsageError(
                "SGLang would start without weightcast's loader; add "
                f"{prefix}.custom_weight_loader=[{LOADER}]"
            )
    else:
        raise UsageError(
            f"weightcast updates vLLM and SGLang, but {_ROLLOUT}.name is {rollout.name}; "
            "choose one of those, or another checkpoint engine"
        )
    if (rollout.get("qat") or {}).get("enable"):
        raise UsageError(
            "for quantisation-aware training, verl replaces the server's post-processing with "
            "one that only its own updates can run; turn qat off, or choose another "
            "checkpoint engine"
        )
    has_lora = model.get("lora_rank", 0) > 0 or model.lora.get("rank", 0) > 0
    if has_lora and not model.lora.get("merge"):
        raise UsageError(
            "weightcast sends verl's LoRA adapters merged into the weights, and the servers would "
            "expect them apart; add actor_rollout_ref.model.lora.merge=True"
        )


def _as_list(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
