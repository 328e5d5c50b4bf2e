"""One worker's end of an attachment. It carries out the orders of `Workers`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import json
import logging
import secrets
from collections.abc import Callable
from typing import Any

from weightcast import (
    EngineError,
    Error,
    LostRankError,
    ModelError,
    Options,
    Rollout,
    TransportError,
    UsageError,
    join_engine,
)
from weightcast._config import check_config
from weightcast._engines._description import Description, own_releases, post_in_background
from weightcast._engines._live import LiveModel
from weightcast._engines._lora import LoRAParameters
from weightcast._engines._parameters import Parameters
from weightcast._engines._signed_store import FAILURES, SignedStore
from weightcast._engines._summary import post_summary
from weightcast._engines._updates import Updates, raise_if_trainer_lost
from weightcast._engines._workers import (
    DISCONNECTED,
    DetachedError,
    InUseError,
    TakenError,
    loss_key,
)
from weightcast._errors import reason_for
from weightcast._lora import LoRA

_log = logging.getLogger("weightcast")

_TAKEN = "another trainer has taken the server; remove it, or add it again"


class Receiver:
    """Lives as long as its worker, and serves one trainer after another."""

    def __init__(self, live: LiveModel, worker: int) -> None:
        """`worker` is any number that no other worker of this engine has."""
        self._live, self._worker = live, worker
        self._store: SignedStore | None = None  # the store of the latest order
        self._updates: Updates | None = None
        self._id = secrets.token_hex(8)
        self._trainer: SignedStore | None = None  # the store of the attached trainer
        self._serial = 0  # the serial number of that trainer's join
        self._may_return: dict[str, bool] = {}
        """By each attachment's secret: whether no other trainer has committed since it joined."""
        live.exclusively = self._exclusively
        if not live.is_asleep():
            for model in live.with_drafts():
                model.remember_tables()

    def carry_out(self, text: str) -> None:
        """Never raises. What goes wrong is logged, and is sent to the trainer if it can be."""
        try:
            order = json.loads(text)
            if order["action"] == "describe":
                post_in_background(order, self._describe(order))
                return
            if self._store is None or self._store.secret != order["secret"]:
                self._store = SignedStore(order["store"], order["secret"])
            store = self._store
            store.post(order["key"], self._answer(order, store))
        except (LostRankError, TransportError) as error:
            _log.warning("weightcast could not answer the trainer: %s", error)
        except Exception:
            _log.exception("weightcast could not answer the trainer")

    def close(self) -> None:
        updates, self._updates, self._trainer = self._updates, None, None
        if updates:
            updates.close()

    def _exclusively(self) -> contextlib.AbstractContextManager[object]:
        return self._updates.exclusively() if self._updates else contextlib.nullcontext()

    def _answer(self, order: dict[str, Any], store: SignedStore) -> dict[str, object]:
        try:
            if self._updates and self._updates.is_closed:
                self.close()
            match order["action"]:
                case "inspect":
                    self._inspect(order)
                case "join":
                    self._join(order, store)
                case "check_attached":
                    self._attached(order)
                    return {"worker": self._worker}
                case "receive":
                    self._attached(order).receive(order["after"])
                case "release":
                    self._attached(order).release()
                case "find_loss":
                    return {"worker": self._worker, "loss": self._find_loss(order)}
                case "close" if self._is_own(order) and order["serial"] >= self._serial:
                    self.close()
                case "close":
                    pass
                case unknown:
                    raise UsageError(
                        f"this worker does not know the order {unknown!r}; install the same "
                        "release of weightcast for the trainer and every server"
                    )
            own = {"worker": self._worker, "id": self._id, "rival": self._rival(order)}
            return own | self._live.facts()
        except Exception as error:
            raise_if_trainer_lost(error)
            reason = reason_for(error)
            trace = not isinstance(error, Error)
            _log.error("weightcast could not %s: %s", order["action"], reason, exc_info=trace)
            return {"worker": self._worker, "error": reason, "kind": type(error).__name__}

    def _describe(self, order: dict[str, Any]) -> Description:
        """Changes nothing, and so may come while another trainer has the worker."""

        def refusal_of(check: Callable[[], None]) -> str | None:
            try:
                check()
            except Exception as error:  # Without an answer, the doctor would blame the network.
                return reason_for(error)
            return None

        config = order["config"]
        return Description(
            worker=self._worker,
            id=self._id,
            releases=own_releases(),
            config=self._live.config,
            trainer=self._rival(order),
            is_asleep=self._live.is_asleep(),
            settings_refusal=refusal_of(self._live.check_settings),
            config_refusal=config and refusal_of(lambda: self._check_config(order, config)),
        )

    def _is_own(self, order: dict[str, Any]) -> bool:
        return self._trainer is not None and self._trainer.secret == order["secret"]

    def _rival(self, order: dict[str, Any]) -> str | None:
        """The address of another trainer that has this worker, and is alive."""
        trainer = self._trainer
        if trainer is None or self._is_own(order) or not trainer.is_alive():
            return None
        return trainer.address

    def _check_free(self, order: dict[str, Any]) -> None:
        may_return = self._may_return.get(order["secret"]) if order["is_returning"] else None
        if may_return is False:
            raise TakenError(_TAKEN)
        if not order["take_over"] and (rival := self._rival(order)):
            raise (InUseError if may_return else TakenError)(
                f"the server belongs to another trainer, at {rival}; remove it there first, or "
                "take it with attach() or with push --take-over"
            )

    def _attached(self, order: dict[str, Any]) -> Updates:
        if self._trainer and not self._is_own(order):
            raise TakenError(_TAKEN)
        if self._updates is None:
            raise DetachedError(DISCONNECTED)
        return self._updates

    def _find_loss(self, order: dict[str, Any]) -> str | None:
        if order["must_be_attached"]:
            self._attached(order)
        if self._live.is_asleep():
            return "the server's weights are asleep"
        return next(filter(None, (it.contents.loss() for it in self._live.with_drafts())), None)

    def _inspect(self, order: dict[str, Any]) -> None:
        if order["has_joined"]:
            self._attached(order).inspect(order["partial"])
            return
        # The weights are not inspected here, since a server can be attached while it sleeps.
        self._check_free(order)
        # The join would refuse another model too, but only after disconnecting the other trainer.
        if order["config"] and (rival := self._rival(order)):
            try:
                self._check_config(order, order["config"])
            except ModelError as error:
                raise TakenError(f"the server stays with its trainer at {rival}: {error}") from None

    def _check_config(self, order: dict[str, Any], trainer: str) -> None:
        differences = order["config_differences"] + self._live.config_differences(trainer)
        check_config(trainer, self._live.config, differences)

    def _join(self, order: dict[str, Any], store: SignedStore) -> None:
        # A server that joins late fails alone.
        failures = f"{order['key']}/failures" if order["is_late"] else FAILURES

        on_wait = functools.partial(store.raise_if_given_up, failures)
        self._check_free(order)
        self.close()
        self._trainer, self._serial = store, order["serial"]
        self._may_return[store.secret] = True
        for model in self._live.with_drafts():
            model.contents.on_version = functools.partial(self._post_version, order["engine"])
        options = Options(**order["options"])
        try:
            world = join_engine(
                store.address,
                engine=order["engine"],
                rank=order["workers"].index(self._worker),
                size=len(order["workers"]),
                join_timeout=options.join_timeout,
                on_wait=on_wait,
                secret=store.secret,
            )
            parameters = (
                LoRAParameters(self._live, LoRA(**order["lora"]))
                if order["lora"]
                else Parameters(
                    self._live, order["frozen"], options.delta, is_staged=options.mode == "staged"
                )
            )
            try:
                self._updates = Updates(
                    self._live,
                    parameters,
                    world,
                    self._rollout(order),
                    dataclasses.replace(options, on_wait=on_wait),
                    store.is_alive,
                )
                post_summary(store, order["name"], self._worker, parameters)
            except Error as error:  # In `attach`, every trainer rank gets this error too.
                if order["is_late"]:
                    raise
                raise_if_trainer_lost(error)
                _log.warning("weightcast could not attach: %s", error)
        except Exception as error:  # the request waits for this engine's other workers
            raise_if_trainer_lost(error)
            store.give_up(EngineError(f"{order['name']}: worker {self._worker}: {error}"), failures)
            raise

    def _post_version(self, engine: int, loss: str | None) -> None:
        """Tells `Attachment.status` of a loss, which the server's own label would not show."""
        if not (store := self._trainer):
            return
        with contextlib.suppress(TransportError):  # the trainer has gone
            if loss:
                store.post(loss_key(engine), loss)
            else:
                self._may_return = {it: it == store.secret for it in self._may_return}
                store.delete(loss_key(engine))

    def _rollout(self, order: dict[str, Any]) -> Rollout:
        device = self._live.device
        return Rollout(
            frozen=order["frozen"],
            check_config=functools.partial(self._check_config, order),
            gpu=device.index if device.type == "cuda" else None,
            stages_on_host=order["staging"] == "host",
        )
