"""The ranks that share the reading of a checkpoint. Until they attach, they use a store."""

from __future__ import annotations

import contextlib
import itertools
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch.distributed as dist

from weightcast import _errors
from weightcast._errors import Error, LostRankError, reason_for
from weightcast._options import Options

_groups = itertools.count()  # all ranks make equally many


class Ranks:
    """Every rank makes the same calls. `on_wait` raises to give up on a rank that is late."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, on_wait: Callable[[], object] | None = None
    ) -> None:
        self.store, self.rank, self.size, self.on_wait = store, rank, size, on_wait
        self._rounds = itertools.count()

    @classmethod
    def of_torch(cls) -> Self:
        """Those of torch.distributed, or else a lone rank."""
        if not dist.is_initialized():
            return cls(dist.HashStore(), 0, 1)
        prefix = f"weightcast/checkpoint/{next(_groups)}"
        store = dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())
        return cls(store, dist.get_rank(), dist.get_world_size())

    def gather(self, value: object) -> list[Any]:
        """Every rank's value, as it comes back from JSON."""
        round_ = next(self._rounds)
        keys = [f"{round_}/{rank}" for rank in range(self.size)]
        deadline = time.monotonic() + Options.join_timeout
        try:
            self.store.set(keys[self.rank], json.dumps(value))
            while not self.store.check(keys):
                if self.on_wait:
                    self.on_wait()
                if time.monotonic() > deadline:
                    late = [rank for rank, key in enumerate(keys) if not self.store.check([key])]
                    raise LostRankError(f"ranks {late} were silent for {Options.join_timeout:g} s")
                time.sleep(0.02)
            return [json.loads(self.store.get(key)) for key in keys]
        except dist.DistError as error:
            raise LostRankError("the store of the ranks has gone; see the log of rank 0") from error

    def from_first(self, work: Callable[[], object]) -> Any:
        """What `work` gives on rank 0, which alone runs it."""
        with self.together():
            own = work() if self.rank == 0 else None
        return self.gather(own)[0]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.gather([type(error).__name__, reason_for(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise getattr(_errors, failure[0], Error)(f"rank {rank}: {failure[1]}")
