"""The trainer's side of an engine whose workers each run a `Receiver`.

An order is JSON text that the engine hands to every worker. Engines drop what a worker returns,
and take badly what it raises, so each worker answers through the store instead.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Any

from weightcast import EngineError
from weightcast._engines._engine import Meeting, TakenError

_UNSHARED_OPTIONS = ("gpu", "on_wait")


class Workers:
    """`send` hands an order to every worker, and returns when all have carried it out."""

    def __init__(
        self,
        name: str,
        meeting: Meeting,
        send: Callable[[str], object],
        frozen: Sequence[str] = (),
        config_differences: Sequence[str] = (),
    ) -> None:
        self._name, self._meeting, self._send = name, meeting, send
        self._frozen, self._config_differences = list(frozen), list(config_differences)
        self._orders = itertools.count()
        self._workers: list[int] = []
        self._has_joined = False
        self._after: int | None = None  # of the update in hand

    def inspect(self, partial: bool) -> list[dict[str, Any]]:
        """Gives each worker's answer, with its `LiveModel.facts`."""
        answers = self._ask("inspect", partial=partial, has_joined=self._has_joined)
        if not self._has_joined:
            self._workers = sorted(answer["worker"] for answer in answers)
        self._after = None
        return answers

    def join(self) -> None:
        meeting = self._meeting
        options = {
            field.name: getattr(meeting.options, field.name)
            for field in dataclasses.fields(meeting.options)
            if field.name not in _UNSHARED_OPTIONS
        }
        self._ask(
            "join",
            name=self._name,
            engine=meeting.engine,
            workers=self._workers,
            options=options,
            frozen=self._frozen,
            config_differences=self._config_differences,
        )
        self._has_joined = True

    def receive(self, after: int, send: Callable[[str], object] | None = None) -> None:
        """Serves for an update or a check. It may go by a `send` of its own."""
        self._after = after
        self._ask("receive", send, after=after)

    def abandon(self) -> tuple[bool, list[dict[str, Any]]]:
        """Whether no worker was touched since `inspect`, and each one's answer."""
        answers = self._ask("report")
        return all(self._after is None or it["touched"] != self._after for it in answers), answers

    def find_loss(self, *, must_be_attached: bool) -> str | None:
        """Why some worker's weights must not be served, if they must not."""
        answers = self._ask("find_loss", must_be_attached=must_be_attached)
        return next((answer["loss"] for answer in answers if answer["loss"]), None)

    def release(self) -> None:
        self._ask("release")

    def close(self) -> None:
        if self._workers:
            self._ask("close")

    def _ask(
        self, action: str, send: Callable[[str], object] | None = None, **details: object
    ) -> list[dict[str, Any]]:
        meeting = self._meeting
        key = f"answers/{meeting.token}/{next(self._orders)}"
        place = {"host": meeting.host, "port": meeting.port, "token": meeting.token, "key": key}
        (send or self._send)(json.dumps({"action": action, **place, **details}))

        if not meeting.store.check([key]):
            raise EngineError(
                f"no worker answered at the trainer's store, {meeting.host}:{meeting.port}; see "
                "the engine's log, and if it is on another host, give attach() an `address`"
            )
        answers = [json.loads(line) for line in meeting.store.get(key).splitlines()]
        meeting.store.delete_key(key)
        if failures := [answer for answer in answers if "error" in answer]:
            first = min(failures, key=lambda answer: answer["worker"])
            kind = TakenError if first["is_taken"] else EngineError
            raise kind(f"worker {first['worker']}: {first['error']}")
        if silent := sorted(set(self._workers) - {answer["worker"] for answer in answers}):
            raise EngineError(f"workers {silent} did not answer; see the engine's log")
        return answers
