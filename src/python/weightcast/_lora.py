"""What both sides know of a LoRA adapter that travels alone."""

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
    """It is sent to the workers as JSON."""

    name: str
    """What requests give as their model."""
    scales: dict[str, float]
    """For each adapted layer, by its name in the base model, the factor of B @ A."""
    base: Sequence[Sample]

    @property
    def path(self) -> str:
        """What the server has in the place of the adapter's folder."""
        return PATH_PREFIX + self.name


@dataclass(kw_only=True)
class LoRATrainer(Trainer):
    describe: Callable[[], LoRA]


def factor_names(layer: str) -> tuple[str, str]:
    """The names of a layer's A and B in PEFT's files, under which they travel."""
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"
