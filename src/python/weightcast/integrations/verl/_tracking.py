"""Adds each update's metrics to verl's log.

Only some of verl's trainers log what `update_weights` returns, and its default ones discard it. All
of them log through `Tracking`, in the process that has the manager.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

_unlogged: list[Mapping[str, float]] = []  # at most the latest update's


def log_with_next_step(metrics: Mapping[str, float]) -> None:
    _unlogged[:] = [metrics]


def extend_tracking(tracking_class: Any) -> None:
    method = tracking_class.log

    @functools.wraps(method)
    def log(tracking: Any, data: Mapping[str, Any], *arguments: Any, **named: Any) -> Any:
        if _unlogged:
            data = {**_unlogged.pop(), **data}
        return method(tracking, data, *arguments, **named)

    tracking_class.log = log
