"""Drives inference servers through each update, from the trainer."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import logging
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Self, TypeVar

from weightcast import (
    Broadcaster,
    ClosedError,
    EngineError,
    Error,
    HookError,
    LostRankError,
    Options,
    RankError,
    Report,
    Stream,
    Trainer,
    join_trainer,
)
from weightcast._engines._arguments import (
    check_options,
    check_pause,
    checked_engines,
    checked_place,
    checked_version,
)
from weightcast._engines._engine import Aftermath, Engine, Meeting, Pause
from weightcast._engines._fleet import Fleet
from weightcast._engines._outcome import Outcome
from weightcast._engines._rendezvous import Rendezvous, raise_if_given_up
from weightcast._engines._requests import Requests
from weightcast._engines._turns import Turns
from weightcast._engines.servers import VLLM, SGLang
from weightcast._names import list_of_names
from weightcast._store import LOOPBACK, address_towards

Result = TypeVar("Result")

_log = logging.getLogger("weightcast")
_SIZES = "attach/sizes"
_CLOSE_SECONDS = 10.0


def attach(
    trainer: Trainer,
    engines: Sequence[VLLM | SGLang],
    *,
    pause: Pause = "abort",
    options: Options | None = None,
    address: str = LOOPBACK,
    port: int = 0,
    rank: int | None = None,
    size: int | None = None,
) -> Attachment:
    """Joins the trainer to running engines. Every trainer rank calls it, and rank 0 talks to them.

    Args:
        pause: What an update does to running requests: `abort` them, `wait` for them, or `keep`
            them, to go on with the new weights.
        options: With `min_engines`, an engine that fails a request or falls silent is left out
            from then on, and never resumed. Staged mode is refused.
        address: Where rank 0 hosts the store. Name one of its addresses if any trainer rank or
            engine is on another host. Whoever can reach it can join.
        port: The store's. By default the system picks it, and torch.distributed tells the others.
        rank: With `size`, this rank's place in the trainer. By default that in torch.distributed.
    """
    driven = checked_engines(engines)
    check_pause(pause)
    rank, size = checked_place(rank, size)
    options = options or Options()
    check_options(options, len(engines))
    rendezvous = Rendezvous(rank, size, address, port, options)
    return Attachment(trainer, driven, pause, options, rendezvous, rank, size)


class Attachment:
    """What `attach` returns. Every trainer rank makes the same calls, with the same outcome."""

    def __init__(
        self,
        trainer: Trainer,
        engines: Sequence[Engine],
        pause: Pause,
        options: Options,
        rendezvous: Rendezvous,
        rank: int,
        size: int,
    ) -> None:
        self._fleet = Fleet(engines if rank == 0 else [])
        self._pause, self._options, self._rank, self._size = pause, options, rank, size
        self._source_ready = trainer.source_ready
        self._rendezvous: Rendezvous | None = rendezvous
        self._broadcaster: Broadcaster | None = None
        self._pending: Requests[None] | None = None  # those whose failure ends the call in hand
        self._seats: list[tuple[str, range]] = []  # each engine's name, and its ranks in the World
        self._has_updated = False  # until then, an earlier trainer may have left them torn
        self._has_failed = False  # the latest update, at whichever step
        self._is_torn = False
        self._is_attached = False
        try:
            self._join(trainer, len(engines), rendezvous)
        except BaseException as error:
            try:
                rendezvous.give_up(error)
            finally:
                self.close()
            raise

    def update(
        self, version: int, *, only: Iterable[str] | None = None, resume: bool = True
    ) -> Report:
        """Pauses the engines, sends `version`, and resumes them once all of them hold it.

        After a failure that wrote anything, all engines stay paused until an update succeeds.

        The report's `seconds` are those of this call on rank 0. Its `pause_seconds` run from the
        first request to pause until the last engine has resumed, or else until the call ends.

        Args:
            only: Sends only these tensors, as in `Broadcaster.update`.
            resume: If False, the engines stay paused for the caller to wake or `resume`.
        """
        broadcaster = self._open()
        assert self._rendezvous
        outcome = Outcome(self._rendezvous.store)
        self._has_failed = True
        # Refused here, before any engine is paused for it.
        version = checked_version(version)
        only = None if only is None else list_of_names("only", only)
        running: list[Engine] = []

        def inspect() -> object:
            result = self._source_ready(version) if self._source_ready else None
            statuses = self._ask("get ready", lambda engine: engine.inspect(only is not None))
            running.extend(engine for engine, status in statuses.items() if not status.paused)
            return result  # the library refuses a coroutine, which has not run

        def pause() -> None:
            drains = self._pause == "wait"
            timeout = self._options.join_timeout if drains else self._options.timeout
            outcome.end("prepare")
            self._ask("pause", lambda engine: engine.pause(self._pause), timeout)
            outcome.end("drain")

        def finish(receiving: Requests[None]) -> None:
            self._fleet.follow(report.dropped)
            self._fleet.results(receiving, self._options.timeout)
            self._ask("finish the update", lambda engine: engine.finish())
            self._ask("take the version", lambda engine: engine.label(version))
            outcome.end("transfer")

        broadcaster.together(inspect)
        with self._watching(None):
            broadcaster._validate(version, only)
        receiving = None
        try:
            broadcaster.together(pause)
            after = broadcaster.ticket
            receiving = self._fleet.start("receive", lambda engine: engine.receive(after))
            with self._watching(receiving):
                report = broadcaster.update(version, only=only)
            broadcaster.together(lambda: finish(receiving))
        except BaseException as error:
            self._recover(error, lambda: self._back_out(receiving, running))
            raise
        self._is_torn, self._has_failed, self._has_updated = False, False, True
        return self._conclude(report, outcome, resume)

    def resume(self) -> None:
        """Resumes the engines after `update(resume=False)`, and wakes vLLM's KV cache.

        It refuses unless all of them still hold a whole version.
        """
        self._open().together(self._resume)

    def check(self) -> None:
        """Proves that the engines hold what the trainer does, as `Broadcaster.check`."""
        broadcaster = self._open()
        self._together("get ready", lambda engine: engine.inspect(False))
        after = broadcaster.ticket
        checking = self._fleet.start("take part in the check", lambda engine: engine.check(after))
        try:
            with self._watching(checking):
                broadcaster.check()
        except BaseException as error:
            self._recover(error, lambda: self._successes(checking))
            raise
        broadcaster.together(lambda: self._fleet.results(checking, self._options.timeout))

    def release(self) -> None:
        """Frees the rings and communicators on both sides. The next update makes them again."""
        broadcaster = self._open()
        # Destroying an NCCL communicator waits for the node's other ranks, so all begin together.
        broadcaster.together(lambda: None)
        releasing = self._fleet.start("release its buffers", lambda engine: engine.release())
        broadcaster.release()
        broadcaster.together(lambda: self._fleet.results(releasing, self._options.timeout))

    def close(self) -> None:
        """Detaches, and leaves each engine paused or running as it is. Twice is harmless."""
        closing = self._fleet.start("detach", lambda engine: engine.close())  # as in `release`
        if self._broadcaster:
            self._broadcaster.close()
        self._fleet.min_engines = None
        try:
            self._fleet.results(closing, _CLOSE_SECONDS)
        except EngineError as error:
            _log.log(logging.WARNING if self._is_attached else logging.DEBUG, "%s", error)
        self._fleet, self._broadcaster, self._rendezvous = Fleet([]), None, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(self, trainer: Trainer, engines: int, rendezvous: Rendezvous) -> None:
        store, options = rendezvous.store, self._options
        rendezvous.await_trainers()
        gpu = trainer.gpu if options.gpu is None else options.gpu
        shared = dataclasses.replace(options, on_wait=None, trace=None, gpu=gpu)
        turns = Turns()
        for number, engine in enumerate(self._fleet.engines):
            engine.meet(
                Meeting(
                    store=store,
                    host=rendezvous.host,
                    port=rendezvous.port,
                    engine=number,
                    options=shared,
                    token=uuid.uuid4().hex,
                    turns=turns,
                )
            )
        statuses = self._ask("get ready", lambda engine: engine.inspect(False))
        if self._rank == 0:
            store.set(_SIZES, json.dumps([(it.name, statuses[it].members) for it in statuses]))

        joining = self._fleet.start("join", lambda engine: engine.join())
        with self._watching(joining):
            world = join_trainer(
                store,
                rank=self._rank,
                size=self._size,
                engines=engines,
                address=address_towards(rendezvous.host, rendezvous.port),
                join_timeout=options.join_timeout,
                on_wait=self._on_wait,
            )
            first = self._size
            for name, members in json.loads(store.get(_SIZES)):
                self._seats.append((name, range(first, first + members)))
                first += members
            self._broadcaster = Broadcaster(
                world,
                _driven(trainer, turns),
                options=dataclasses.replace(options, on_wait=self._on_wait),
            )
        self._broadcaster.together(lambda: self._fleet.results(joining, options.timeout))
        self._fleet.min_engines = options.min_engines  # only now, since all must join
        self._is_attached = True

    def _conclude(self, report: Report, outcome: Outcome, resume: bool) -> Report:
        """Resumes the engines if asked to, and gives every rank the same report."""

        def conclude() -> None:
            if resume:
                self._ask("resume", lambda engine: engine.resume())
            outcome.end("resume")
            if self._rank == 0:
                outcome.publish(self._fleet)

        amended: list[Report] = []
        ranks = [ranks for _, ranks in self._seats]
        self._open().together(conclude)
        # Together, so that rank 0 neither closes the store nor publishes again too early.
        self._open().together(lambda: amended.append(outcome.amend(report, ranks)))
        return amended[0]

    def _resume(self) -> None:
        if self._rank != 0:  # only rank 0 hears from the engines what a failure has left
            return
        if self._is_torn:
            raise EngineError("the last update failed part-way; update again before resuming")
        if not self._has_updated:
            raise EngineError("what the engines hold is unknown; update them before resuming")

        def check_whole(engine: Engine) -> None:
            if loss := engine.find_loss(self._has_failed):
                raise EngineError(f"{loss}; send a full update, with its weights awake")

        self._ask("resume", check_whole)
        self._ask("resume", lambda engine: engine.wake())

    def _back_out(self, receiving: Requests[None] | None, running: list[Engine]) -> None:
        """Resumes the engines that this update paused, if it is known to have written nothing.

        One whose weights were asleep or lost before stays paused.
        """
        was_torn, self._is_torn = self._is_torn, True
        if receiving:
            self._successes(receiving)
        left = self._successes(self._fleet.start("abandon the update", lambda it: it.abandon()))
        if left and Aftermath.written not in left.values():
            # No rank writes before all have agreed to, so one engine's word covers any that is
            # silent. With min_engines it may not, since the update can go on without that engine.
            is_sure = self._options.min_engines is None or len(left) == len(self._fleet.engines)
            self._is_torn = was_torn or not is_sure
            if not was_torn:
                paused = [engine for engine in running if left.get(engine) is Aftermath.intact]
                resuming = Requests(paused, "resume", lambda engine: engine.resume())
                self._fleet.results(resuming, self._options.timeout)

    def _recover(self, error: BaseException, work: Callable[[], object]) -> None:
        """Runs `work` on rank 0, while the trainer's other ranks wait if they still can."""
        undone = [work]
        try:
            if not (isinstance(error, LostRankError) and self._owner_of(error) is None):
                self._open().together(lambda: undone.pop()())
        except Error as another:
            error.add_note(f"Then: {another}")
        try:
            if undone:
                work()
        except Error as another:
            error.add_note(f"Then: {another}")

    @contextlib.contextmanager
    def _watching(self, requests: Requests[None] | None) -> Iterator[None]:
        """Ends the call inside if a failed request must, and names the engine behind a rank."""
        self._pending = requests
        try:
            yield
        except Error as error:
            owner = self._owner_of(error)
            if owner and isinstance(error, HookError):
                raise EngineError(f"{owner}: {error}", error.rank) from error
            for name, ranks in self._seats:
                error.add_note(f"{name} has ranks {ranks[0]} to {ranks[-1]}.")
            raise
        finally:
            self._pending = None

    def _owner_of(self, error: Error) -> str | None:
        rank = error.rank if isinstance(error, RankError) else None
        return next((name for name, ranks in self._seats if rank in ranks), None)

    def _on_wait(self) -> object:
        if pending := self._pending:
            self._fleet.look(pending)
        if self._rendezvous and not self._is_attached:
            raise_if_given_up(self._rendezvous.store)
        return self._options.on_wait() if self._options.on_wait else None

    def _open(self) -> Broadcaster:
        if self._broadcaster is None:
            raise ClosedError("this Attachment is closed; attach again")
        return self._broadcaster

    def _ask(
        self, doing: str, step: Callable[[Engine], Result], timeout: float | None = None
    ) -> dict[Engine, Result]:
        return self._fleet.results(self._fleet.start(doing, step), timeout or self._options.timeout)

    def _successes(self, requests: Requests[Result]) -> dict[Engine, Result]:
        return requests.among(self._fleet.engines).outcomes(self._options.timeout)[0]

    def _together(self, doing: str, step: Callable[[Engine], object]) -> None:
        self._open().together(lambda: self._ask(doing, step))


def _driven(trainer: Trainer, turns: Turns) -> Trainer:
    """The trainer without `source_ready`, which runs before the pause, and with a stream that takes
    turns. It is a plain Trainer, since an adapter's own class may put its hook back."""
    fields = {field.name: getattr(trainer, field.name) for field in dataclasses.fields(Trainer)}
    if isinstance(stream := trainer.stream, Stream):
        fields["stream"] = dataclasses.replace(stream, open=partial(turns.read, stream.open))
    return Trainer(**fields | {"source_ready": None})
