"""How a rollout notices that its model no longer uses the memory that updates write."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from weightcast._layout import Layout, Overwrite, Parameter

Hook = Callable[[], object]


def preceded_by(look: Hook, hook: Hook | None) -> Hook:
    def run() -> object:
        look()
        return None if hook is None else hook()  # the library refuses a coroutine

    return run


def watchman(look: Hook) -> Parameter:
    """A parameter with no tensors. It calls `look` in each check and before each full update's
    vote, neither of which need run a hook.
    """
    return Parameter("the watch for rebound tensors", [], [], _Watching(look))


class _Watching(Layout):
    def __init__(self, look: Hook) -> None:
        self._look = look

    def in_place(self) -> bool:
        return True

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> Sequence[torch.Tensor]:
        return []

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        self._look()
