"""One step, run on all engines at once."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, wait
from typing import Generic, Self, TypeVar

from weightcast import EngineError, Error
from weightcast._engines._engine import Engine

Result = TypeVar("Result")


class Requests(Generic[Result]):
    """Starts `step` for each engine. The threads are daemons, because a callable may hang."""

    def __init__(
        self, engines: Sequence[Engine], doing: str, step: Callable[[Engine], Result]
    ) -> None:
        self._doing = doing
        self._futures: dict[Engine, Future[Result]] = {engine: Future() for engine in engines}
        for engine in engines:
            threading.Thread(
                target=self._run, args=(engine, step), name="weightcast request", daemon=True
            ).start()

    def _run(self, engine: Engine, step: Callable[[Engine], Result]) -> None:
        try:
            self._futures[engine].set_result(step(engine))
        except Exception as error:
            reason = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            failure = EngineError(f"{engine.name} failed to {self._doing}: {reason}")
            failure.__cause__ = error
            self._futures[engine].set_exception(failure)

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
