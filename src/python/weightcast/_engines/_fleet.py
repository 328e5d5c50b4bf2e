"""The engines that an attachment still drives, and those that it has dropped."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from weightcast import DroppedEngine, EngineError
from weightcast._engines._engine import Engine, TakenError
from weightcast._engines._requests import Requests

Result = TypeVar("Result")

_log = logging.getLogger("weightcast")


class Fleet:
    """Trainer rank 0's. On the other ranks it has no engines, so their steps are empty.

    The core drops an engine whose workers fall silent, and this one whose server fails a request.
    Either way it takes part in no later step, and so is never resumed.
    """

    def __init__(self, engines: Sequence[Engine]) -> None:
        self.engines = list(engines)
        self.min_engines: int | None = None
        self._numbered = list(engines)
        self._unreported: list[tuple[int, str]] = []

    def start(self, doing: str, step: Callable[[Engine], Result]) -> Requests[Result]:
        return Requests(self.engines, doing, step)

    def look(self, requests: Requests[Result]) -> None:
        """Drops the engines whose requests have failed so far, or raises if it may not."""
        self._drop_or_raise(requests.among(self.engines).failures())

    def results(self, requests: Requests[Result], timeout: float) -> dict[Engine, Result]:
        """Waits for the requests, and treats those that are late as failed."""
        results, failures = requests.among(self.engines).outcomes(timeout)
        self._drop_or_raise(failures)
        return results

    def follow(self, dropped: Sequence[DroppedEngine]) -> None:
        """Drops what the core has."""
        for number, engine in enumerate(self._numbered):
            for gone in dropped:
                if gone.engine == number and engine in self.engines:
                    self._drop(engine, f"{engine.name}: {gone.reason}")

    def take_news(self) -> list[tuple[int, str]]:
        """The number of each engine that was dropped since the last call, with the reason."""
        news, self._unreported = self._unreported, []
        return news

    def _drop_or_raise(self, failures: dict[Engine, EngineError]) -> None:
        if not failures:
            return
        left = len(self.engines) - len(failures)
        is_taken = any(isinstance(it.__cause__, TakenError) for it in failures.values())
        if self.min_engines is not None and left >= self.min_engines and not is_taken:
            for engine, failure in failures.items():
                self._drop(engine, str(failure))
            return
        lines = [str(failure) for failure in failures.values()]
        if self.min_engines is not None and left < self.min_engines:
            lines.append(f"That would leave {left} engines, and min_engines is {self.min_engines}.")
        raise EngineError("\n".join(lines)) from next(iter(failures.values())).__cause__

    def _drop(self, engine: Engine, reason: str) -> None:
        _log.warning("going on without an engine: %s", reason)
        self.engines.remove(engine)
        self._unreported.append((self._numbered.index(engine), reason))
        Requests([engine], "retire", _retire)


def _retire(engine: Engine) -> None:
    """Nobody waits for this. Detaching spares the core its wait for workers that will not come."""
    with contextlib.suppress(Exception):
        engine.pause("abort")
    engine.close()
