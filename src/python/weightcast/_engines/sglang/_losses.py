"""Tells a worker's Contents what SGLang does to its weights: dummy loads and releases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from weightcast._engines._contents import DUMMY, Loss, parameters_of
from weightcast._engines._live import LiveModel
from weightcast._engines.sglang._models import SGLangModel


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


def watch_releases(updater: Any, models: Sequence[SGLangModel]) -> None:
    """Marks the weights as lost at each release, and now, since one may have happened already.

    `models` is the target model, followed by its drafts.
    """

    def lose() -> None:
        for live in models:
            flag = f"--enable-{'' if live is models[0] else 'draft-'}weights-cpu-backup"
            remedy = f"have the trainer send them, or start it with {flag}"
            # SGLang itself saves the buffers, and each update restores the cache's scales.
            lost = parameters_of(live.module).keys() - live.cache_scales
            live.contents.lose(Loss("a release may have dropped the weights", remedy), lost)

    def pause(tag: str) -> object:
        if tag == "weights":
            lose()
        return release(tag)

    lose()
    saver = updater.memory_saver_adapter
    release, saver.pause = saver.pause, pause
