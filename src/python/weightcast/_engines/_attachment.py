"""Joins a trainer to inference servers. From then on the core's coordinator drives them."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Self

from weightcast import (
    Broadcaster,
    ClosedError,
    Options,
    PendingUpdate,
    Report,
    Stream,
    Trainer,
    UsageError,
    join_trainer,
)
from weightcast._engines._arguments import ServerRules, check_arguments, check_servers
from weightcast._engines._collective_queue import CollectiveQueue
from weightcast._engines._member import Member
from weightcast._engines._rendezvous import Rendezvous
from weightcast._engines._roster import CLOSE_SECONDS, Roster, unanswered
from weightcast._engines._status import ServerStatus, survey
from weightcast._engines._summary import log_summary
from weightcast._engines._threads import Requests, spawn
from weightcast._gate import seconds_of
from weightcast._lora import LoRATrainer
from weightcast._progress import progress, waiting_for
from weightcast._server import JoinInfo, Pause, Server, Staging
from weightcast._store import LOOPBACK, launched_as


def attach(
    trainer: Trainer,
    engines: Sequence[Server],
    *,
    pause: Pause = "abort",
    options: Options | None = None,
    staging: Staging = "host",
    take_over: bool = True,
    address: str = LOOPBACK,
    port: int = 0,
    rank: int | None = None,
    size: int | None = None,
) -> Attachment:
    """Joins the trainer to running engines. Every trainer rank calls it, and rank 0 talks to them.

    The engines are sent a secret for this attachment. The trainer's own ranks must share the job's
    default secret, as they do on one machine or with one home folder.

    For deltas, attach while the servers are awake. On a CPU, deltas double the memory of vLLM's
    matrices, since a worker keeps a copy of each to patch.

    Args:
        pause: What an update does to running requests: `abort` them, `wait` for them, or `keep`
            them, to go on with the new weights.
        options: With `min_engines`, the attachment starts without servers that are down, and
            updates go on without those that fail or fall silent, until they are back.
        staging: Where workers keep the next version in staged mode: in pinned `host` memory, or
            in spare `gpu` memory.
        take_over: If False, a server that another live trainer has is refused.
        address: Where rank 0 hosts the store. Name one of its addresses if any trainer rank or
            engine is on another host.
        port: The store's. By default the system picks it, and torch.distributed tells the others.
        rank: With `size`, this rank's place in the trainer. By default that in torch.distributed.
    """
    options = options or Options()
    check_arguments(trainer, engines, pause, staging, options)
    if rank is None and size is None:
        rank, size = launched_as()
    if rank is None or size is None or not 0 <= rank < size:
        raise UsageError(f"rank is {rank} and size is {size}; give both, with 0 <= rank < size")
    make_info = partial(
        JoinInfo,
        options=dataclasses.replace(options, on_wait=None, trace=None, gpu=None),
        pause=pause,
        staging=staging,
        take_over=take_over,
        _config=trainer.config,
        _lora=trainer.describe() if isinstance(trainer, LoRATrainer) else None,
    )
    with progress("attach", is_shown=rank == 0):
        rendezvous = Rendezvous(rank, size, address, port, options)
        return Attachment(trainer, engines, options, rendezvous, make_info)


class Attachment:
    """What `attach` returns. Every trainer rank makes the same calls, with the same outcome.

    Only `status` is for rank 0 alone. Any other call first waits for a pending `update_async`.
    """

    def __init__(
        self,
        trainer: Trainer,
        engines: Sequence[Server],
        options: Options,
        rendezvous: Rendezvous,
        make_info: Callable[..., JoinInfo],
    ) -> None:
        self._options, self._rendezvous = options, rendezvous
        self._rules = ServerRules(trainer, engines, options)
        self._roster: Roster | None = None  # it lists no servers, except on rank 0
        self._broadcaster: Broadcaster | None = None
        self._joining: Requests[Member] | None = None
        self._pending: PendingUpdate | None = None
        self._thread = threading.current_thread()
        try:
            self._join(self._rules.less_frozen(trainer), engines, make_info)
        except BaseException as error:
            try:
                rendezvous.give_up(error)
            finally:
                self._close(logging.DEBUG)
            raise

    def update(
        self, version: int, *, only: Iterable[str] | None = None, resume: bool = True
    ) -> Report:
        """Sends `version`, and returns once every engine has paused, taken it and resumed.

        In staged mode they pause only after the transfer. After a failure that wrote anything, all
        engines stay paused until an update succeeds.

        The report's `seconds` are those of the update on rank 0. Its `pause_seconds` run from the
        first request to pause until the last engine has resumed, or else until the call ends.

        A request to a server may take up to `Options.timeout`. With `pause="wait"`, the pause may
        take up to `Options.join_timeout`, and on SGLang half of that.

        Args:
            only: Sends only these tensors, as in `Broadcaster.update`.
            resume: If False, the engines stay paused for the caller to wake or `resume`.
        """
        with self._showing(f"update {version}"):
            broadcaster = self._begin_update(only, overlaps=False)
            return broadcaster.update(version, only=only, resume=resume)

    def update_async(self, version: int, *, only: Iterable[str] | None = None) -> PendingUpdate:
        """Starts `update`, and returns. The weights must not change before `wait_source_free`.

        Do not use a `vllm.LLM` in this process until the update has ended.
        """
        with self._showing(f"update {version}"):
            pending = self._begin_update(only, overlaps=True).update_async(version, only=only)
        self._pending = pending
        spawn(partial(self._outlive, pending))
        return pending

    def catch_up(self) -> Report:
        """Sends the current version to the servers that wait for one. The others get no request.

        Call it before the trainer's weights change again, or it raises WeightsError.

        The servers that it admits are resumed, even after `update(resume=False)`.
        """
        with self._showing("catch-up"):
            broadcaster, roster = self._settled()
            with broadcaster._monitor.recording_failure():
                self._rendezvous.on_rank_0(broadcaster, roster.take_back)
            return broadcaster.catch_up()

    def add(self, *servers: Server) -> None:
        """Adds all the servers or none. They are paused until a full update or `catch_up`.

        Their running requests are aborted whatever `pause` says, because those began under other
        weights. Partial updates, `check` and `resume` leave these servers out until they have a
        version.
        """
        broadcaster, roster = self._settled()

        def add() -> None:
            self._rules.check_newcomers(servers)
            roster.add(servers)
            log_summary(self._rendezvous.store, (it.name for it in servers))

        with self._showing("add"):
            self._rendezvous.on_rank_0(broadcaster, add)

    def remove(self, *servers: Server) -> None:
        """Detaches the servers with these addresses, and leaves each paused or running as it is."""
        broadcaster, roster = self._settled()

        def remove() -> None:
            check_servers(servers)
            roster.remove(servers)

        self._rendezvous.on_rank_0(broadcaster, remove)

    def status(self, timeout: float = 2.0) -> list[ServerStatus]:
        """Asks every server whether it is fit for traffic. One that is silent for `timeout` is not.

        It is for rank 0, on any thread, and during an update too. A server that is given as a
        callable is asked only on the thread that attached, since its owner may be using it.
        """
        broadcaster, roster = self._open()
        if self._rendezvous.rank != 0:
            raise UsageError("only trainer rank 0 talks to the servers, so call status() there")
        asks_all = threading.current_thread() is self._thread
        store = self._rendezvous.store
        return survey(roster.listed, broadcaster, store, seconds_of(timeout), asks_all)

    def resume(self) -> None:
        """Resumes the engines after `update(resume=False)`, and wakes vLLM's KV cache.

        It refuses unless all of them still hold a whole version.
        """
        self._settled()[0].resume_servers()

    def check(self) -> None:
        """Proves that the engines hold what the trainer does, as `Broadcaster.check`."""
        self._settled()[0].check()

    def release(self) -> None:
        """Frees the rings and communicators on both sides. The next update makes them again."""
        broadcaster, roster = self._settled()
        timeout = self._options.timeout
        # Destroying an NCCL communicator waits for the node's other ranks, so all begin together.
        broadcaster.together(lambda: None)
        releasing = Requests(roster.links, "release its buffers", lambda it: it.release())
        broadcaster.release()
        if self._options.min_engines is None:
            broadcaster.together(lambda: releasing.wait(timeout))
        else:  # the next update drops a server that has failed
            broadcaster.together(lambda: releasing.log_failures(timeout))

    def close(self) -> None:
        """Detaches, and leaves each engine paused or running as it is. It may be called twice."""
        try:
            self._await_pending()
        finally:
            self._close(logging.WARNING)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(
        self, trainer: Trainer, engines: Sequence[Server], make_info: Callable[..., JoinInfo]
    ) -> None:
        rendezvous, options = self._rendezvous, self._options
        store = rendezvous.await_trainers()
        collectives = CollectiveQueue(trainer.gpu if options.gpu is None else options.gpu)
        info = make_info(store=store.address, secret=store.secret, engine=0)
        roster = self._roster = Roster(info, collectives)
        self._stop_roster = weakref.finalize(self, roster.stop)  # or its thread would never end
        ready = roster.gather(engines) if rendezvous.rank == 0 else []
        count = rendezvous.share("engines", len(ready))

        weak = weakref.ref(self)  # since the roster's thread holds the world and the broadcaster

        def on_wait() -> object:
            return (it := weak()) and it._on_wait()

        joining = self._joining = Requests(ready, "join", Member.join)
        with waiting_for(unanswered(joining, "join")):
            world = join_trainer(
                store.client,
                rank=rendezvous.rank,
                size=rendezvous.size,
                engines=count,
                elastic=True,
                join_timeout=options.join_timeout,
                on_wait=on_wait,
                secret=store.secret,
            )
            trainer.servers = [member.first_link() for member in ready]
            if isinstance(stream := trainer.stream, Stream):
                open_in_order = partial(collectives.read, stream.open)
                trainer.stream = dataclasses.replace(stream, open=open_in_order)
            self._broadcaster = Broadcaster(
                world,
                trainer,
                options=dataclasses.replace(options, on_wait=on_wait),
            )
            self._broadcaster.together(lambda: joining.wait(options.timeout))
        self._joining = None
        if rendezvous.rank == 0:
            log_summary(store, (it.name for it in ready))
            roster.watch(self._broadcaster)

    def _showing(self, title: str) -> contextlib.AbstractContextManager[object]:
        return progress(title, is_shown=self._rendezvous.rank == 0)

    def _begin_update(self, only: Iterable[str] | None, *, overlaps: bool) -> Broadcaster:
        broadcaster, roster = self._settled()

        def begin() -> None:
            for server in (member.server for member in roster.listed):
                if overlaps and server._why_not_async:
                    raise UsageError(
                        f"{server.name} cannot take update_async(): {server._why_not_async}"
                    )
                server._begin_update()
            roster.has_updated = True
            roster.take_back()
            roster.require_all(is_partial=only is not None)

        with broadcaster._monitor.recording_failure():
            self._rendezvous.on_rank_0(broadcaster, begin)
        return broadcaster

    def _on_wait(self) -> object:
        if self._joining:
            self._joining.raise_failures()
            self._rendezvous.raise_if_given_up()
        return self._options.on_wait() if self._options.on_wait else None

    def _open(self) -> tuple[Broadcaster, Roster]:
        broadcaster, roster = self._broadcaster, self._roster
        if broadcaster is None or roster is None:
            raise ClosedError("this Attachment is closed; attach again")
        return broadcaster, roster

    def _settled(self) -> tuple[Broadcaster, Roster]:
        self._await_pending()
        return self._open()

    def _outlive(self, pending: PendingUpdate) -> None:
        """Keeps this object and its store alive until the update ends, if the caller drops it."""
        pending._ended.wait()

    def _await_pending(self) -> None:
        """Raises nothing if the update has failed: its `result` does, or else it is logged."""
        if self._pending:
            self._pending._await_end()
            self._pending = None

    def _close(self, log_level: int) -> None:
        broadcaster, self._broadcaster = self._broadcaster, None
        roster, self._roster = self._roster, None
        if roster:
            self._stop_roster.detach()
            with roster.closing(log_level), contextlib.suppress(ClosedError):  # as in `release`
                if broadcaster:
                    broadcaster.leave()  # so that no worker waits for another trainer
        if self._joining:  # a worker that has yet to reach the store would wait for it to start
            self._joining.log_failures(CLOSE_SECONDS / 2, log_level)
        self._joining = None
        self._rendezvous.close()
