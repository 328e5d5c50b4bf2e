"""The trainer's side of an engine whose workers each run a `Receiver`.

An order is JSON text that the engine hands to every worker. Engines drop what a worker returns,
and an exception in a worker can end the server, so each worker answers through the store instead.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from weightcast import EngineError, JoinInfo, UsageError
from weightcast._engines._signed_store import SignedStore
from weightcast._engines._threads import without_secret

DISCONNECTED = "the server has restarted, or was dropped or detached"

_log = logging.getLogger("weightcast")
_serials = itertools.count()  # With these, workers can tell an earlier join's late orders.


class DetachedError(EngineError):
    """A worker has no attachment, although its old connection may still seem open."""


class TakenError(UsageError):
    """The server belongs to another trainer than the one that gives the order."""


class InUseError(TakenError):
    """The other trainer has committed nothing, so the server may yet come back."""


_KINDS = {it.__name__: it for it in (DetachedError, TakenError, InUseError)}


def loss_key(engine: int) -> str:
    """Where an engine's workers post why they no longer hold the last version."""
    return f"losses/{engine}"


class Workers:
    """`send` hands an order to every worker, and returns when all have carried it out."""

    def __init__(
        self,
        name: str,
        info: JoinInfo,
        send: Callable[[str], object],
        frozen: Sequence[str] = (),
        config_differences: Sequence[str] = (),
    ) -> None:
        self._name, self._info, self._send = name, info, send
        self._store = SignedStore(info.store, info.secret)
        self._frozen, self._config_differences = list(frozen), list(config_differences)
        self._serial, self._orders = next(_serials), itertools.count()
        self.ids: list[str] = []
        """The unique id of each worker that answered the first `inspect`."""
        self._workers: list[int] = []
        self._has_joined = self._may_have_joined = False

    def inspect(self, is_partial: bool) -> list[dict[str, Any]]:
        """Gives each worker's answer, with its `LiveModel.facts`."""
        if self._has_joined:
            return self._ask("inspect", partial=is_partial, has_joined=True)
        answers = self._ask(
            "inspect",
            has_joined=False,
            config=self._info._config,
            config_differences=self._config_differences,
        )
        self._workers = sorted(answer["worker"] for answer in answers)
        self.ids = [answer["id"] for answer in answers]
        if rival := next(filter(None, (answer["rival"] for answer in answers)), None):
            _log.warning("taking %s over from the live trainer at %s", self._name, rival)
        return answers

    def describe(self, count: int, seconds: float) -> list[dict[str, Any]]:
        """Gives the `Description` of each of `count` workers that answers within `seconds`.

        A worker whose weightcast is too old for this order answers with an `error` instead.
        """
        differences = self._config_differences
        key = self._give("describe", config=self._info._config, config_differences=differences)
        deadline = time.monotonic() + seconds
        while len(answers := self._store.messages(key)) < count and time.monotonic() < deadline:
            time.sleep(0.02)
        return sorted(answers, key=lambda answer: answer["worker"])

    def join(self) -> None:
        self._may_have_joined = True
        self._ask(
            "join",
            name=self._name,
            engine=self._info.engine,
            workers=self._workers,
            options=dataclasses.asdict(self._info.options),
            staging=self._info.staging,
            is_late=self._info._is_late,
            frozen=self._frozen,
            config_differences=self._config_differences,
            lora=self._info._lora and dataclasses.asdict(self._info._lora),
        )
        self._has_joined = True

    def receive(self, after: int, send: Callable[[str], object] | None = None) -> None:
        """Has the workers receive an update or a check. `send` replaces the usual route."""
        self._ask("receive", send, after=after)

    def check_attached(self) -> None:
        """Raises if the server has restarted, or has been taken, since it joined."""
        self._ask("check_attached")

    def find_loss(self, *, must_be_attached: bool) -> str | None:
        """Why some worker's weights must not be served, if they must not."""
        answers = self._ask("find_loss", must_be_attached=must_be_attached)
        return next((answer["loss"] for answer in answers if answer["loss"]), None)

    def release(self) -> None:
        if self._has_joined:
            self._ask("release")

    def close(self) -> None:
        may_have_joined = self._may_have_joined
        self._workers, self._has_joined, self._may_have_joined = [], False, False
        if may_have_joined:  # Otherwise the server may be attached under another address.
            self._ask("close")

    def _give(
        self, action: str, send: Callable[[str], object] | None = None, **details: object
    ) -> str:
        """Sends an order, and returns the store's key under which the workers answer it."""
        info = self._info
        key = f"answers/{self._serial}/{next(self._orders)}"
        order = {
            "action": action,
            "store": info.store,
            "secret": info.secret,
            "key": key,
            "serial": self._serial,
            "take_over": info.take_over,
            "is_returning": info._is_returning,
        }
        without_secret(partial(send or self._send, json.dumps(order | details)))
        return key

    def _ask(
        self, action: str, send: Callable[[str], object] | None = None, **details: object
    ) -> list[dict[str, Any]]:
        """Gives an order, and raises unless every worker has carried it out."""
        key = self._give(action, send, **details)
        answers: list[dict[str, Any]] = self._store.messages(key)
        self._store.delete(key)
        if not answers:
            raise EngineError(
                f"no worker answered at the trainer's store, {self._info.store}; see the engine's "
                "log, and if the engine is on another host, give attach() an `address`"
            )
        if failures := [answer for answer in answers if "error" in answer]:
            first = min(failures, key=lambda answer: answer["worker"])
            kind = _KINDS.get(first["kind"], EngineError)
            raise kind(f"worker {first['worker']}: {first['error']}")
        if silent := sorted(set(self._workers) - {answer["worker"] for answer in answers}):
            raise EngineError(f"workers {silent} did not answer; see the engine's log")
        return answers
