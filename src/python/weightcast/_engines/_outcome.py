"""What only trainer rank 0 knows of an update under `attach`, and every rank must report."""

from __future__ import annotations

import dataclasses
import json
import time
from collections.abc import Sequence

import torch.distributed as dist

from weightcast import DroppedEngine, PhaseTimes, Report
from weightcast._engines._fleet import Fleet

_KEY = "attach/outcome"


class Outcome:
    """The core sees only the transfer, so the phases are timed here, from when this is made."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._phases: dict[str, float] = {}
        self._since = time.perf_counter()

    def end(self, phase: str) -> None:
        """Ends a field of `PhaseTimes`, and begins the next."""
        now = time.perf_counter()
        self._phases[phase], self._since = now - self._since, now

    def publish(self, fleet: Fleet) -> None:
        """For rank 0, once all phases have ended."""
        self._store.set(_KEY, json.dumps([self._phases, len(fleet.engines), fleet.take_news()]))

    def amend(self, report: Report, ranks: Sequence[range]) -> Report:
        """The core's report with what rank 0 has published. `ranks` are those of each engine."""
        seconds, engines, news = json.loads(self._store.get(_KEY))
        phases = PhaseTimes(**seconds)
        paused = phases.drain + phases.transfer + phases.resume
        return dataclasses.replace(
            report,
            seconds=phases.prepare + paused,
            pause_seconds=paused,
            phases=phases,
            engines=engines,
            dropped=[
                DroppedEngine(engine=number, ranks=list(ranks[number]), reason=reason)
                for number, reason in news
            ],
        )
