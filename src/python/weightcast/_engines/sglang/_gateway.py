"""The member that stands for unmodified servers. It lives in trainer rank 0's process."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import torch

from weightcast import (
    Broadcaster,
    EngineError,
    Error,
    Parameter,
    Rollout,
    TensorSpec,
    join_engine,
)
from weightcast._engines._engine import Meeting
from weightcast._engines._rendezvous import connect
from weightcast._engines._threads import on_each
from weightcast._engines.sglang._buckets import Bucket, Buckets
from weightcast._engines.sglang._checks import check_cumem, check_model, check_partial
from weightcast._engines.sglang._group import Group
from weightcast._engines.sglang._routes import Routes
from weightcast._store import address_towards


class Gateway:
    members = 1

    def __init__(
        self,
        servers: Sequence[Routes],
        meeting: Meeting,
        gpu: int | None,
        frozen: Sequence[str],
        config: Path | None,
        bucket_bytes: int,
    ) -> None:
        self._servers, self._meeting, self._config = servers, meeting, config
        self._frozen = frozen
        kinds = {server.arguments.get("device") for server in servers}
        if not kinds <= {"cuda", "cpu"}:
            raise EngineError(f"the gateway serves CUDA and CPU servers, but the device is {kinds}")
        self._gpu = gpu if kinds == {"cuda"} else None
        device = torch.device("cpu") if self._gpu is None else torch.device("cuda", self._gpu)
        if self._gpu is not None:
            on_each(servers, check_cumem)
        timeout = meeting.options.timeout / 2  # so that a silent server is named, not the gateway
        self._groups = [Group(server, meeting.host, device, timeout) for server in servers]
        self._buckets = Buckets(self._send, device, bucket_bytes)
        self._broadcaster: Broadcaster | None = None
        self._is_closed = False
        self._offered: Sequence[TensorSpec] = ()
        # Of the update in hand: whether any rank may have written, and whether this one has.
        self._has_begun = self._is_written = False

    def inspect(self, partial: bool) -> None:
        self._has_begun = self._is_written = False
        if partial:
            on_each(self._servers, lambda server: check_partial(server, self._offered))

    def join(self) -> None:
        meeting = self._meeting
        self.prepare()
        world = join_engine(
            connect(meeting.host, meeting.port, meeting.options.timeout),
            engine=meeting.engine,
            address=address_towards(meeting.host, meeting.port),
            join_timeout=meeting.options.join_timeout,
            on_wait=self._give_up_joining,
        )
        rollout = Rollout(
            get_parameters=self._parameters,
            frozen=self._frozen,
            pause=self._begin,
            invalidate_caches=self._post_process,
        )
        options = dataclasses.replace(meeting.options, gpu=self._gpu)
        self._broadcaster = Broadcaster(world, rollout, options=options)
        if self._is_closed:
            self._broadcaster.close()

    def prepare(self) -> None:
        on_each(self._groups, Group.open)

    def receive(self, after: int) -> None:
        assert self._broadcaster
        try:
            # The trainer hears of a failure by itself.
            with contextlib.suppress(Error, TimeoutError):
                self._broadcaster.receive(self._meeting.options.timeout, after=after)
        finally:
            self._buckets.take()

    def finish(self) -> None:
        """All was done before the vote."""

    def is_intact(self) -> bool:
        """The driver takes this word for silent engines too, whose bytes are not held back."""
        return not (self._has_begun or self._is_written)

    def release(self) -> None:
        assert self._broadcaster
        self._broadcaster.release()
        on_each(self._groups, Group.close)

    def close(self) -> None:
        self._is_closed = True
        if self._broadcaster:
            self._broadcaster.close()
        on_each(self._groups, Group.close)

    def _give_up_joining(self) -> None:
        if self._is_closed:
            raise EngineError("the trainer has detached")

    def _parameters(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        self._offered = offered
        on_each(self._servers, lambda it: check_model(it, offered, self._frozen, self._config))
        return self._buckets.parameters(offered)

    def _begin(self) -> None:
        self._has_begun = True

    def _send(self, bucket: Bucket) -> None:
        if not self._is_written:
            self._is_written = True
            on_each(self._servers, Routes.restore)
        # SGLang leaves no gaps between tensors, so only widest first keeps each one aligned.
        bucket.sort(key=lambda item: -item[1].element_size())
        specs = [TensorSpec(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in bucket]
        pieces = [tensor.reshape(-1).view(torch.uint8) for _, tensor in bucket]
        data = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        del bucket[:], pieces
        if data.is_cuda:
            torch.cuda.current_stream(data.device).synchronize()  # other threads send it
        on_each(self._groups, lambda group: group.send(specs, data))

    def _post_process(self) -> None:
        self._buckets.flush()
        if self._is_written:
            on_each(self._servers, Routes.post_process)
        on_each(self._servers, Routes.flush)
