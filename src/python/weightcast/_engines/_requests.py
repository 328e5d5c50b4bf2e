"""One step, run on all engines at once."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Generic, Self, TypeVar

from weightcast import EngineError
from weightcast._engines._engine import Engine
from weightcast._engines._threads import spawn
from weightcast._errors import reason_for

Result = TypeVar("Result")


class Requests(Generic[Result]):
    """Starts `step` for each engine."""

    def __init__(
        self, engines: Sequence[Engine], doing: str, step: Callable[[Engine], Result]
    ) -> None:
        self._doing = doing
        self._futures = {engine: spawn(partial(self._run, engine, step)) for engine in engines}

    def _run(self, engine: Engine, step: Callable[[Engine], Result]) -> Result:
        try:
            return step(engine)
        except Exception as error:
            reason = reason_for(error)
            raise EngineError(f"{engine.name} failed to {self._doing}: {reason}") from error

    def among(self, engines: Collection[Engine]) -> Self:
        """The same requests, without those to other engines."""
        some = copy.copy(self)
        some._futures = {it: future for it, future in self._futures.items() if it in engines}
        return some

    def failures(self) -> dict[Engine, EngineError]:
        """Those that have failed so far."""
        return {
            engine: failure
            for engine, future in self._futures.items()
            if future.done() and isinstance(failure := future.exception(), EngineError)
        }

    def outcomes(self, timeout: float) -> tuple[dict[Engine, Result], dict[Engine, EngineError]]:
        """Waits for all requests, and gives those that succeeded in time, and then the rest."""
        done, _ = wait(self._futures.values(), min(timeout, threading.TIMEOUT_MAX))
        results, failures = {}, self.failures()
        for engine, future in self._futures.items():
            if future not in done:
                failures[engine] = EngineError(
                    f"{engine.name} did not {self._doing} within {timeout:g} s; "
                    "see whether it is alive, or raise Options.timeout"
                )
            elif engine not in failures:
                results[engine] = future.result()
        return results, failures
