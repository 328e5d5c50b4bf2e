"""Describes a LoRA adapter that is sent without its base model, for trainers and workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightcast._roles import Trainer

SEND_MERGED = "send the merged weights with from_module"
PATH_PREFIX = "weightcast:"


class Sample(NamedTuple):
    """Consecutive values of one of the trainer's base weights, along its last dimension."""

    name: str
    shape: Sequence[int]
    offset: Sequence[int]
    dtype: str
    values: Sequence[float]


@dataclass(frozen=True)
class LoRA:
    """The adapter's name and scales, and samples of its base model. Workers receive it as JSON."""

    name: str
    """The model name by which requests select the adapter."""
    scales: dict[str, float]
    """For each adapted layer, by its name in the base model, the factor of B @ A."""
    base: Sequence[Sample]

    @property
    def path(self) -> str:
        """The path that the server is given in place of a folder with the adapter."""
        return PATH_PREFIX + self.name


@dataclass(kw_only=True)
class LoRATrainer(Trainer):
    describe: Callable[[], LoRA]


def factor_names(layer: str) -> tuple[str, str]:
    """The names of a layer's A and B in PEFT's files, under which they travel."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"
