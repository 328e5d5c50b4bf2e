"""Tells a worker's Contents what SGLang does to its weights: dummy loads and releases."""

from __future__ import annotations

from typing import Any

from weightcast._engines._callers import find_caller
from weightcast._engines._contents import DUMMY, Loss
from weightcast._engines._live import LiveModel

_RELEASE = Loss(
    "a release may have dropped the weights",
    "have the trainer send them, or start it with --enable-weights-cpu-backup",
)


def calling_updater() -> Any:
    """Finds the scheduler's object that releases memory, which is the loader's caller."""
    return find_caller("offload_tags", "SGLang's scheduler")


def watch(updater: Any, live: LiveModel, *, is_dummy: bool, may_lose: bool) -> None:
    """Installs the hooks at the first request. The weights may have been released before it."""
    contents = live.contents
    if is_dummy:
        contents.lose(DUMMY)
        # The dummy loader fills all floats in the state dict, and so persistent buffers too.
        randomised = (
            (layer, name)
            for layer in live.module.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if buffer.is_floating_point() and name not in layer._non_persistent_buffers_set
        )
        contents.lose(DUMMY, randomised)
    if may_lose:
        contents.lose(_RELEASE)  # SGLang itself saves the buffers
        saver = updater.memory_saver_adapter
        release = saver.pause

        def pause(tag: str) -> object:
            if tag == "weights":
                contents.lose(_RELEASE)
            return release(tag)

        saver.pause = pause
