"""Fits weightcast into SGLang's scheduler: its handlers, its sessions and its pipeline's relay."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from weightcast._engines._callers import find_caller
from weightcast._engines.sglang._routes import HOOKS, LOADER

_Handler = Callable[[Any], object]


def calling_updater() -> Any:
    """Finds the scheduler's object that updates and releases weights, which calls the loader."""
    return find_caller("offload_tags", "SGLang's scheduler")


def stage_of(updater: Any) -> int:
    return int(updater.scheduler.pp_group.rank_in_group)


def dispense_with_sessions(updater: Any) -> None:
    """Lets later orders come without a session, which would restore and post-process a draft.

    SGLang 1.0 calls a custom loader only inside a session, so the first order comes in one. This
    also keeps the end of that first session from post-processing the drafts.
    """
    session, speculator = updater._session, updater.draft_worker

    def handle_order(handle: _Handler, request: Any) -> object:
        if request.load_format != LOADER or updater._session is not None:
            return handle(request)
        updater._session = session
        try:
            return handle(request)
        finally:
            updater._session = None

    def no_runners_once() -> list[object]:
        del speculator.weight_update_runners
        return []

    _wrap(updater, "UpdateWeightsFromTensorReqInput", handle_order)
    if speculator is not None:
        speculator.weight_update_runners = no_runners_once


def install_hooks(updater: Any, carry_out: Callable[[str], None]) -> None:
    """Serves the requests that `Routes` marks for the hooks."""

    def take_order(handle: _Handler, request: Any) -> object:
        if HOOKS not in request.server_args:
            return handle(request)
        is_taken = True
        if request.server_args[HOOKS]:
            is_taken = join(request.rid)
        elif request.rid is not None:
            carry_out(request.rid)
        reply = sys.modules[type(request).__module__].SetInternalStateReqOutput
        others: dict[str, object] = (
            {"server_args": {}} if "server_args" in reply.__annotations__ else {}
        )  # 0.5.15
        return reply(updated=is_taken, **others)

    def join(order: str) -> bool:
        """Runs the engine's loading code, so it prepares as SGLang 1.0 does for its loader."""
        scheduler = updater.scheduler
        if not hasattr(scheduler, "wait_for_launched_forward") or updater._session is not None:
            return False
        scheduler.wait_for_launched_forward()
        scheduler.cur_batch_for_debug = None  # or the watchdog would end the server in a long wait
        with updater.tp_worker.model_runner.weight_update_scope():
            carry_out(order)
        return True

    def pause(handle: _Handler, request: Any) -> object:
        """Ignores a marked pause, so that new requests wait while the running ones finish."""
        return None if request.rid == HOOKS else handle(request)

    _wrap(updater, "SetInternalStateReq", take_order)
    _wrap(updater, "PauseGenerationReqInput", pause)


def guard_weights(updater: Any, exclusively: Callable[[], AbstractContextManager[object]]) -> None:
    """Has SGLang release or write the weights only while no update arrives in the background."""
    touches_weights: dict[str, Callable[[Any], bool]] = {
        "ReleaseMemoryOccupation": lambda it: not it.tags or "weights" in it.tags,
        "UpdateWeights?From": lambda it: getattr(it, "load_format", None) != LOADER,
        "(Begin|Plugin)WeightUpdate|PostProcessWeights": lambda _: True,
        "EndWeightUpdate": lambda _: updater._session is not None,
        "CheckWeights": lambda it: it.action == "reset_tensors",
    }

    def guarded(applies: Callable[[Any], bool], handle: _Handler, request: Any) -> object:
        if not applies(request):
            return handle(request)
        with exclusively():
            return handle(request)

    for kinds, applies in touches_weights.items():
        _wrap(updater, f"({kinds}).*", partial(guarded, applies))


def after_relay(updater: Any, work: Callable[[], None]) -> None:
    """Runs `work` once the next pipeline stage has the request, since `work` may wait for it.

    A stage handles a request before it passes it on.
    """
    scheduler = updater.scheduler
    if scheduler.pp_group.is_last_rank:
        work()
        return
    # The last thing that a stage sends before it schedules a batch, in 1.0 and in 0.5.15.
    name = next(
        it
        for it in ("_pp_send_capacity_digest", "_pp_send_pyobj_to_next_stage")
        if hasattr(scheduler, it)
    )
    send = getattr(scheduler, name)

    def send_and_work(*args: object, **kwargs: object) -> object:
        vars(scheduler).pop(name, None)
        sent = send(*args, **kwargs)
        work()
        return sent

    setattr(scheduler, name, send_and_work)


def _wrap(updater: Any, kinds: str, wrapper: Callable[[_Handler, Any], object]) -> None:
    """Puts `wrapper` before the handler of each kind of request whose name matches."""
    handlers = updater.scheduler._request_dispatcher._mapping
    for kind in [it for it in handlers if re.fullmatch(kinds, it.__name__)]:
        handlers[kind] = partial(wrapper, handlers[kind])
