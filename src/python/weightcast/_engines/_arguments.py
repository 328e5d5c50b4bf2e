"""Checks the arguments of `attach` and `update` before any request is sent."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import get_args

from weightcast import Options, UsageError
from weightcast._engines._engine import Engine, Pause
from weightcast._engines.servers import VLLM, SGLang
from weightcast._store import launched_as


def checked_engines(engines: Sequence[VLLM | SGLang]) -> list[Engine]:
    if not isinstance(engines, Sequence) or not all(
        isinstance(it, VLLM | SGLang) for it in engines
    ):
        raise UsageError("engines must be a list such as [weightcast.VLLM('http://host:8000')]")
    driven = [it._engine for it in engines]
    servers = [server for engine in driven for server in engine.servers]
    if not servers or any(servers.count(server) > 1 for server in servers):
        raise UsageError("engines must list at least one engine, and none twice")
    return driven


def check_pause(pause: Pause) -> None:
    if pause not in get_args(Pause):
        raise UsageError(f"pause is {pause!r}; choose 'abort', 'wait' or 'keep'")


def checked_place(rank: int | None, size: int | None) -> tuple[int, int]:
    if rank is None and size is None:
        rank, size = launched_as()
    if rank is None or size is None or not 0 <= rank < size:
        raise UsageError(f"rank is {rank} and size is {size}; give both, with 0 <= rank < size")
    return rank, size


def check_options(options: Options, engines: int) -> None:
    if options.mode == "staged":
        raise UsageError(
            "attach() cannot stage an update: vLLM and SGLang load and post-process weights in "
            "their live layers, with the server paused. Leave Options.mode at 'in_place'"
        )
    least = options.min_engines
    if least is not None and not (isinstance(least, int) and 1 <= least <= engines):
        raise UsageError(f"Options.min_engines is {least!r}; give a number from 1 to {engines}")


def checked_version(version: int) -> int:
    if not hasattr(version, "__index__") or not -(2**63) <= operator.index(version) < 2**63:
        raise UsageError(f"version is {version!r}; it must be an integer of 64 bits")
    return operator.index(version)
