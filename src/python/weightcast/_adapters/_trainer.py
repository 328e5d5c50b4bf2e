"""A trainer whose adapter has work of its own at the start of each update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from weightcast._roles import Trainer


@dataclass(kw_only=True)
class AdapterTrainer(Trainer):
    """Calls `after_ready` after `source_ready`, even if the user replaces or clears that hook."""

    after_ready: Callable[[], None]

    def __post_init__(self) -> None:
        self.source_ready = self.source_ready  # __setattr__ can now chain `after_ready` to it

    def __setattr__(self, name: str, value: Any) -> None:
        is_bare = name == "source_ready" and not isinstance(value, _ChainedHook)
        if is_bare and "after_ready" in vars(self):  # the constructor sets `after_ready` last
            value = _ChainedHook(value, self.after_ready)
        super().__setattr__(name, value)


@dataclass(frozen=True)
class _ChainedHook:
    hook: Callable[[int], object] | None
    after: Callable[[], None]

    def __call__(self, version: int) -> object:
        result = self.hook(version) if self.hook else None  # first, as it may undo an offload
        self.after()
        return result
