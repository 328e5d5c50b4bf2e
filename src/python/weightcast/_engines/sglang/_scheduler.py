"""Fits weightcast's orders into SGLang's scheduler: its sessions, and its pipeline's relay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from weightcast._engines._callers import find_caller
from weightcast._engines.sglang._routes import LOADER


def calling_updater() -> Any:
    """Finds the scheduler's object that updates and releases weights, which calls the loader."""
    return find_caller("offload_tags", "SGLang's scheduler")


def stage_of(updater: Any) -> int:
    return int(updater.scheduler.pp_group.rank_in_group)


def dispense_with_sessions(updater: Any) -> None:
    """Lets later orders come without a session, which would restore and post-process a draft.

    SGLang 1.0 calls a custom loader only inside a session, so the first order comes in one. The end
    of that one is made to leave the drafts alone.
    """
    session, speculator = updater._session, updater.draft_worker
    handlers = updater.scheduler._request_dispatcher._mapping
    (kind,) = (it for it in handlers if it.__name__ == "UpdateWeightsFromTensorReqInput")
    handle = handlers[kind]

    def handle_order(request: Any) -> object:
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

    handlers[kind] = handle_order
    if speculator is not None:
        speculator.weight_update_runners = no_runners_once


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
