"""One step, run on all engines at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from weightcast import EngineError, Error
from weightcast.engines._engine import Engine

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

    def raise_failures(self) -> None:
        """Raises one EngineError for all requests that have failed so far."""
        done = [future for future in self._futures.values() if future.done()]
        failures = [failure for future in done if (failure := future.exception())]
        if failures:
            raise EngineError("\n".join(map(str, failures))) from failures[0].__cause__

    def successes(self, timeout: float) -> dict[Engine, Result]:
        """Waits for all requests, and leaves out those that fail or are late."""
        done, _ = wait(self._futures.values(), min(timeout, threading.TIMEOUT_MAX))
        return {
            engine: future.result()
            for engine, future in self._futures.items()
            if future in done and not future.exception()
        }

    def results(self, timeout: float) -> dict[Engine, Result]:
        """Waits for all requests, and raises unless all succeed in time."""
        results = self.successes(timeout)
        self.raise_failures()
        if late := [engine.name for engine in self._futures if engine not in results]:
            raise EngineError(
                f"{', '.join(late)} did not {self._doing} within {timeout:g} s; "
                "see whether it is alive, or raise Options.timeout"
            )
        return results
