"""Tells a worker's Contents what SGLang does to its weights: dummy loads and releases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weightcast._engines._contents import DUMMY, Loss
from weightcast._engines._live import LiveModel


def note_dummy_weights(live: LiveModel) -> None:
    live.contents.lose(DUMMY)
    # The dummy loader fills all floats in the state dict, and so persistent buffers too.
    randomised = (
        (layer, name)
        for layer in live.module.modules()
        for name, buffer in layer.named_buffers(recurse=False)
        if buffer.is_floating_point() and name not in layer._non_persistent_buffers_set
    )
    live.contents.lose(DUMMY, randomised)


def watch_releases(updater: Any, models: Sequence[LiveModel]) -> None:
    """Takes the target and then drafts, whose weights may have been released before this call."""

    def lose() -> None:
        for live in models:
            flag = f"--enable-{'' if live is models[0] else 'draft-'}weights-cpu-backup"
            remedy = f"have the trainer send them, or start it with {flag}"
            # SGLang itself saves the buffers.
            live.contents.lose(Loss("a release may have dropped the weights", remedy))

    def pause(tag: str) -> object:
        if tag == "weights":
            lose()
        return release(tag)

    lose()
    saver = updater.memory_saver_adapter
    release, saver.pause = saver.pause, pause
