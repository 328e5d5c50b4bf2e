"""What SGLang calls inside each worker."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from weightcast._engines._receiver import Receiver
from weightcast._engines.sglang._losses import note_dummy_weights, watch_releases
from weightcast._engines.sglang._models import DraftModel, SGLangModel
from weightcast._engines.sglang._runners import Runner, draft_runners
from weightcast._engines.sglang._scheduler import (
    after_relay,
    calling_updater,
    dispense_with_sessions,
    guard_weights,
    install_hooks,
    stage_of,
)

_log = logging.getLogger("weightcast")
_RECEIVER = "_weightcast_receiver"


def receive(model: nn.Module, named_tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
    """SGLang's `--custom-weight-loader`. It never raises, because that would end the server."""
    try:
        message = json.loads(named_tensors[0][0])
        order, updater = message["order"], calling_updater()
        if _RECEIVER not in vars(model):
            vars(model)[_RECEIVER] = _first_call(updater, message)
        if order is not None:
            after_relay(updater, functools.partial(vars(model)[_RECEIVER].carry_out, order))
    except Exception:
        _log.exception("weightcast's loader could not read its order, or the server's model")


def _first_call(updater: Any, message: dict[str, Any]) -> Receiver:
    size, is_in_session = message["size"], getattr(updater, "_session", None) is not None
    runners = draft_runners(updater.draft_worker)
    target = SGLangModel(Runner(updater.tp_worker.model_runner), updater, size)
    if manager := getattr(updater.tp_worker.model_runner, "lora_manager", None):
        from weightcast._engines.sglang._lora import SGLangLoRAHost

        target.lora_host = SGLangLoRAHost(manager)
    drafts = [DraftModel(it, updater, size, target) for it in runners]
    for live, draft in zip([target, *drafts], drafts, strict=False):
        live.draft = draft
        if is_in_session:
            draft.undo_restore()
    if is_in_session:  # after an earlier failure, the session's end packs the drafts instead
        dispense_with_sessions(updater)
    for live in [target] * message["is_dummy"] + drafts * message["is_draft_dummy"]:
        note_dummy_weights(live)
    if message["may_lose"]:
        watch_releases(updater, [target] if message["is_draft_saved"] else [target, *drafts])
    receiver = Receiver(target, stage_of(updater) * size + message["rank"])
    guard_weights(updater, target.exclusively)
    install_hooks(updater, receiver.carry_out)
    return receiver
