"""Joins a trainer to inference servers. From then on the core's coordinator drives them."""

from __future__ import annotations

import copy
import dataclasses
import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self, get_args

from weightcast import (
    Broadcaster,
    ClosedError,
    EngineError,
    Options,
    Report,
    Stream,
    Trainer,
    UsageError,
    join_trainer,
)
from weightcast._engines._collective_queue import CollectiveQueue
from weightcast._engines._rendezvous import Rendezvous
from weightcast._engines._summary import log_summary
from weightcast._engines._threads import Requests
from weightcast._lora import SEND_MERGED, LoRATrainer
from weightcast._names import list_of_names
from weightcast._server import JoinInfo, Pause, Server, Staging
from weightcast._store import LOOPBACK, launched_as

_log = logging.getLogger("weightcast")
_CLOSE_SECONDS = 10.0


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

    Args:
        pause: What an update does to running requests: `abort` them, `wait` for them, or `keep`
            them, to go on with the new weights.
        options: With `min_engines`, an engine that fails a request or falls silent is left out
            from then on, and never resumed.
        staging: Where workers keep the next version in staged mode: in pinned `host` memory, or
            in spare `gpu` memory.
        take_over: If False, a server that another live trainer has is refused.
        address: Where rank 0 hosts the store. Name one of its addresses if any trainer rank or
            engine is on another host.
        port: The store's. By default the system picks it, and torch.distributed tells the others.
        rank: With `size`, this rank's place in the trainer. By default that in torch.distributed.
    """
    options = options or Options()
    _check_arguments(trainer, engines, pause, staging, options)
    if rank is None and size is None:
        rank, size = launched_as()
    if rank is None or size is None or not 0 <= rank < size:
        raise UsageError(f"rank is {rank} and size is {size}; give both, with 0 <= rank < size")
    rendezvous = Rendezvous(rank, size, address, port, options)
    return Attachment(trainer, engines, pause, staging, take_over, options, rendezvous)


class Attachment:
    """What `attach` returns. Every trainer rank makes the same calls, with the same outcome."""

    def __init__(
        self,
        trainer: Trainer,
        engines: Sequence[Server],
        pause: Pause,
        staging: Staging,
        take_over: bool,
        options: Options,
        rendezvous: Rendezvous,
    ) -> None:
        self._options, self._rendezvous = options, rendezvous
        self._servers = list(engines) if rendezvous.rank == 0 else []
        self._broadcaster: Broadcaster | None = None
        self._joining: Requests | None = None
        try:
            self._join(_less_frozen(trainer, engines), len(engines), pause, staging, take_over)
        except BaseException as error:
            try:
                rendezvous.give_up(error)
            finally:
                self._close(logging.DEBUG)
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
        for server in self._servers:
            server._begin_update()
        report = self._open().update(version, only=only, resume=resume)
        dropped = {it.engine for it in report.dropped}
        self._servers = [server for server in self._servers if server.engine not in dropped]
        return report

    def resume(self) -> None:
        """Resumes the engines after `update(resume=False)`, and wakes vLLM's KV cache.

        It refuses unless all of them still hold a whole version.
        """
        self._open().resume_servers()

    def check(self) -> None:
        """Proves that the engines hold what the trainer does, as `Broadcaster.check`."""
        self._open().check()

    def release(self) -> None:
        """Frees the rings and communicators on both sides. The next update makes them again."""
        broadcaster = self._open()
        # Destroying an NCCL communicator waits for the node's other ranks, so all begin together.
        broadcaster.together(lambda: None)
        releasing = Requests(self._servers, "release its buffers", lambda it: it.release())
        broadcaster.release()
        if self._options.min_engines is None:
            broadcaster.together(lambda: releasing.wait(self._options.timeout))
        else:  # the next update drops a server that has failed
            broadcaster.together(lambda: _log_failures(releasing, self._options.timeout))

    def close(self) -> None:
        """Detaches, and leaves each engine paused or running as it is. Twice is harmless."""
        self._close(logging.WARNING)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _join(
        self, trainer: Trainer, engines: int, pause: Pause, staging: Staging, take_over: bool
    ) -> None:
        rendezvous, options = self._rendezvous, self._options
        store = rendezvous.await_trainers()
        collectives = CollectiveQueue(trainer.gpu if options.gpu is None else options.gpu)
        shared = dataclasses.replace(options, on_wait=None, trace=None, gpu=None)
        info = partial(
            JoinInfo,
            store=store.address,
            secret=store.secret,
            options=shared,
            pause=pause,
            staging=staging,
            take_over=take_over,
            _lora=trainer.describe() if isinstance(trainer, LoRATrainer) else None,
        )
        for number, server in enumerate(self._servers):
            server.engine, server._collectives = number, collectives
            server.pause_timeout = options.join_timeout if pause == "wait" else None
            server.prepare(info(engine=number))
        Requests(self._servers, "get ready", lambda it: it.inspect(False)).wait(options.timeout)

        joining = Requests(self._servers, "join", lambda it: it.join(info(engine=it.engine)))
        self._joining = joining
        world = join_trainer(
            store.client,
            rank=rendezvous.rank,
            size=rendezvous.size,
            engines=engines,
            join_timeout=options.join_timeout,
            on_wait=self._on_wait,
            secret=store.secret,
        )
        trainer.servers = self._servers
        if isinstance(stream := trainer.stream, Stream):
            open_in_order = partial(collectives.read, stream.open)
            trainer.stream = dataclasses.replace(stream, open=open_in_order)
        self._broadcaster = Broadcaster(
            world, trainer, options=dataclasses.replace(options, on_wait=self._on_wait)
        )
        self._broadcaster.together(lambda: joining.wait(options.timeout))
        self._joining = None
        if self._servers:
            log_summary(store, (it.name for it in self._servers))

    def _on_wait(self) -> object:
        if self._joining:
            self._joining.raise_failures()
            self._rendezvous.raise_if_given_up()
        return self._options.on_wait() if self._options.on_wait else None

    def _open(self) -> Broadcaster:
        if self._broadcaster is None:
            raise ClosedError("this Attachment is closed; attach again")
        return self._broadcaster

    def _close(self, log_level: int) -> None:
        closing = Requests(self._servers, "detach", lambda it: it.close())  # as in `release`
        if self._broadcaster:
            self._broadcaster.close()
        _log_failures(closing, _CLOSE_SECONDS, log_level)
        if self._joining:  # a worker that has yet to reach the store would wait for it to start
            _log_failures(self._joining, _CLOSE_SECONDS / 2, log_level)
        self._servers, self._broadcaster, self._joining = [], None, None
        self._rendezvous.close()


def _less_frozen(trainer: Trainer, engines: Sequence[Server]) -> Trainer:
    """A copy of the trainer, which ignores what every server keeps `frozen`."""
    frozen = [name for name in engines[0]._frozen if all(name in it._frozen for it in engines)]
    trainer = copy.copy(trainer)
    trainer.ignore = [*list_of_names("ignore", trainer.ignore), *frozen]
    return trainer


def _log_failures(requests: Requests, timeout: float, level: int = logging.WARNING) -> None:
    try:
        requests.wait(timeout)
    except EngineError as error:
        _log.log(level, "%s", error)


def _check_arguments(
    trainer: Trainer, engines: Sequence[Server], pause: Pause, staging: Staging, options: Options
) -> None:
    if not isinstance(trainer, Trainer) or trainer.servers:
        raise UsageError("attach() takes a Trainer that has no `servers` of its own")
    if not isinstance(engines, Sequence) or not all(isinstance(it, Server) for it in engines):
        raise UsageError("engines must be a list such as [weightcast.VLLM('http://host:8000')]")
    endpoints = [endpoint for server in engines for endpoint in server._endpoints()]
    if not endpoints or any(endpoints.count(it) > 1 for it in endpoints):
        raise UsageError("engines must list at least one engine, and none twice")
    for server in engines if isinstance(trainer, LoRATrainer) else ():
        if not server._serves_lora:
            raise UsageError(f"{server.name} cannot take an adapter alone; {SEND_MERGED}")
        if server._frozen:
            raise UsageError(
                f"{server.name} has `frozen` tensors, but an adapter travels whole, and leaves all "
                "of the base model as it is; leave `frozen` out"
            )
    if pause not in get_args(Pause):
        raise UsageError(f"pause is {pause!r}; choose 'abort', 'wait' or 'keep'")
    if staging not in get_args(Staging):
        raise UsageError(f"staging is {staging!r}; choose 'host' or 'gpu'")
    for server in engines if options.mode == "staged" else ():
        if not server.can_stage:
            raise UsageError(
                f"{server.name} cannot stage an update; leave Options.mode at 'in_place'"
            )
    least, most = options.min_engines, len(engines)
    if least is not None and not (isinstance(least, int) and 1 <= least <= most):
        raise UsageError(f"Options.min_engines is {least!r}; give a number from 1 to {most}")
