"""Finds the command's other ranks, which a launcher has started, or else starts them."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta

import torch.distributed as dist

from weightcast._core import host_store
from weightcast._errors import LostRankError, UsageError
from weightcast._push._ranks import Ranks
from weightcast._push._terminal import tell
from weightcast._store import LOOPBACK

_CONNECT_SECONDS = 300
_LEAVE_SECONDS = 10.0
_IS_OWN = "_WEIGHTCAST_STARTED_BY_PUSH"


@contextlib.contextmanager
def launched(count: int | None, words: Sequence[str]) -> Iterator[Ranks]:
    """With no launcher, this process is rank 0 of `count`, and starts the others with `words`."""
    if "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
        with _joined(count) as ranks:
            yield ranks
    elif count and count > 1:
        with _started(count, words) as ranks:
            yield ranks
    else:
        yield Ranks(dist.HashStore(), 0, 1)


@contextlib.contextmanager
def _joined(count: int | None) -> Iterator[Ranks]:
    try:
        rank, size, port = (int(os.environ[it]) for it in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
        host = os.environ["MASTER_ADDR"]
    except (KeyError, ValueError) as error:
        raise UsageError(
            "RANK and WORLD_SIZE are set, so they must be numbers, and MASTER_ADDR and MASTER_PORT "
            f"must be set too ({error}); unset them to push from this process alone"
        ) from None
    if not 0 <= rank < size:
        raise UsageError(f"RANK is {rank}, and must be from 0 to WORLD_SIZE - 1")
    if count not in (None, size):
        raise UsageError(f"--ranks is {count}, but WORLD_SIZE is {size}; leave out --ranks")
    if _IS_OWN not in os.environ:  # A shell in a training job has these variables too.
        tell(
            "note",
            f"RANK and WORLD_SIZE make this rank {rank} of {size}, so it waits for the others at "
            f"{host}:{port}; unset them to push from this process alone",
        )
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        timeout = timedelta(seconds=_CONNECT_SECONDS)
        store = host_store(host, port)[0] if is_host else dist.TCPStore(host, port, timeout=timeout)
    except dist.DistError as error:
        raise LostRankError(f"rank {rank} cannot reach rank 0 at {host}:{port}") from error
    ranks = _within(store, rank, size)
    try:
        yield ranks
    finally:  # Rank 0 leaves last, since the store may end with it.
        deadline = time.monotonic() + (_LEAVE_SECONDS if rank == 0 else 0)
        with contextlib.suppress(dist.DistError):
            ranks.store.add("left", 1)
            while time.monotonic() < deadline and ranks.store.add("left", 0) < size:
                time.sleep(0.02)


@contextlib.contextmanager
def _started(size: int, words: Sequence[str]) -> Iterator[Ranks]:
    store, port = host_store(LOOPBACK)
    variables = {"WORLD_SIZE": str(size), "MASTER_ADDR": LOOPBACK, "MASTER_PORT": str(port)}
    variables["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # torch warns with a stack trace if rank 0 is killed
    command = [sys.executable, "-P", "-m", "weightcast", "push", *words]
    others: list[subprocess.Popen[bytes]] = []

    def raise_if_ended() -> None:
        for rank, process in enumerate(others, 1):
            if process.poll():
                raise LostRankError(f"rank {rank} has ended with status {process.returncode}")

    ranks = _within(store, 0, size)
    ranks.on_wait = raise_if_ended
    try:
        for rank in range(1, size):  # In a group of their own, they leave Ctrl-C to rank 0.
            own = os.environ | variables | {"RANK": str(rank), _IS_OWN: "1"}
            others.append(subprocess.Popen(command, env=own, process_group=0))
        yield ranks
    finally:  # They only read files, so nothing is lost.
        for process in others:
            process.kill()
            process.wait()


def _within(store: dist.Store, rank: int, size: int) -> Ranks:
    """torchrun's store outlives the workers that it restarts."""
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return Ranks(dist.PrefixStore(f"weightcast/push/{attempt}", store), rank, size)
