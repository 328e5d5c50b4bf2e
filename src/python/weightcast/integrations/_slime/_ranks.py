"""Gives all of the actor's ranks the same outcome, even if only some of them fail."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from weightcast import Error

_Result = TypeVar("_Result")


def on_all_ranks(work: Callable[[], _Result], group: Any) -> list[_Result]:
    """Gives what `work` returns on each rank, or raises on all of them."""
    outcomes: list[Any] = [None] * dist.get_world_size()
    try:
        result = work()
    except Exception as error:
        kind = type(error) if isinstance(error, Error) else Error
        dist.all_gather_object(outcomes, (None, kind(f"rank {dist.get_rank()}: {error}")), group)
        raise
    dist.all_gather_object(outcomes, (result, None), group)
    if failure := next((it for _, it in outcomes if it), None):
        raise failure
    return [it for it, _ in outcomes]
