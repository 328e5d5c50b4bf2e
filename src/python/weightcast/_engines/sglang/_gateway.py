"""The gateway, which joins the job as one engine and forwards each update to stock servers.

It runs in trainer rank 0's process, and receives into host memory, as a rank without a GPU. That
keeps the library's own transfer off NCCL, which must not be active on this GPU during a broadcast
to a server.

Only a server's first rank reports a failed load, and an exception in SGLang's post-processing ends
the server.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

import torch

from weightcast import (
    Broadcaster,
    EngineError,
    Error,
    JoinInfo,
    ModelError,
    Parameter,
    Rollout,
    TensorSpec,
    UsageError,
    join_engine,
)
from weightcast._config import check_config
from weightcast._engines._collective_queue import CollectiveQueue
from weightcast._engines._http import RefusalError
from weightcast._engines._threads import on_each
from weightcast._engines.sglang._buckets import Bucket, Buckets
from weightcast._engines.sglang._checks import check_cumem
from weightcast._engines.sglang._fit import check_checkpoint_form, check_fit
from weightcast._engines.sglang._group import Group
from weightcast._engines.sglang._routes import Routes
from weightcast._engines.sglang._served import Served
from weightcast._engines.sglang._wanted import parameters_for
from weightcast._names import Names
from weightcast._store import split_address


class Gateway:
    def __init__(
        self,
        name: str,
        servers: Sequence[Routes],
        info: JoinInfo,
        collectives: CollectiveQueue,
        gpu: int | None,
        frozen: Sequence[str],
        config: Path | None,
        differences: Sequence[str],
        bucket_bytes: int,
    ) -> None:
        self._servers, self._info, self._config = servers, info, config
        self._collectives = collectives
        self._name, self._frozen, self._differences = name, frozen, differences
        kinds = {server.arguments.get("device") for server in servers}
        if not kinds <= {"cuda", "cpu"}:
            raise EngineError(f"the gateway serves CUDA and CPU servers, but the device is {kinds}")
        if info.options.transport == "nccl":
            raise UsageError(
                "the gateway's broadcasts could deadlock beside the nccl transport. Leave "
                "Options.transport out, or use weightcast's loader"
            )
        device = torch.device("cpu")
        if kinds == {"cuda"} and gpu is not None:
            device = torch.device("cuda", gpu)
            on_each(servers, check_cumem)
        self._device = device
        collectives.expect_broadcasts(device)
        timeout = info.options.timeout / 2  # so that a silent server is named, not the gateway
        host, _ = split_address(info.store)
        self._groups = [Group(server, host, device, timeout) for server in servers]
        self._buckets = Buckets(self._send, bucket_bytes)
        self._sending: list[Future[None]] = []  # buckets that may still be in the queue
        self._broadcaster: Broadcaster | None = None
        self._is_closed = False
        self._taken: Sequence[TensorSpec] = ()  # what the trainer offers, less what is frozen
        self._models: dict[Routes, Served] = {}
        on_each(servers, lambda server: self._models.update({server: Served(server, config)}))
        self._generations = {server: server.generation for server in servers}
        self._has_sent = False  # in the current update

    def inspect(self, is_partial: bool) -> None:
        self._has_sent = False
        self._collectives.begin_update()
        on_each(self._groups, self._follow_restart)
        if is_partial:
            on_each(self._servers, self._check_partial)
        elif self._broadcaster and not all(map(self._takes_partial, self._servers)):
            self._broadcaster.forget_delta_base()  # so that the untrained tensors travel too

    def join(self) -> None:
        info = self._info
        self.prepare()
        world = join_engine(
            info.store,
            engine=info.engine,
            join_timeout=info.options.join_timeout,
            on_wait=self._give_up_joining,
            secret=info.secret,
        )
        rollout = Rollout(
            get_parameters=self._parameters,
            frozen=self._frozen,
            check_config=self._check_config,
            invalidate_caches=self._post_process,
        )
        self._broadcaster = Broadcaster(world, rollout, options=info.options)
        if self._is_closed:
            self._broadcaster.close()

    def prepare(self) -> None:
        on_each(self._groups, Group.open)

    def receive(self, after: int) -> None:
        assert self._broadcaster
        try:
            # The library reports a failure to the trainer, so it is not raised here.
            with contextlib.suppress(Error, TimeoutError):
                self._broadcaster.receive(self._info.options.timeout, after=after)
        finally:
            self._buckets.take()
            sending, self._sending = self._sending, []
            wait(sending)

    def finish(self) -> None:
        """Does nothing, since `_post_process` has flushed the servers' caches before the commit."""

    def find_loss(self, has_failed: bool) -> str | None:
        """Says why a server's weights may be lost, or returns None.

        A successful update replaces whatever a release has dropped, so only a failed one leaves a
        loss.
        """
        if has_failed and any(server.may_lose_weights for server in self._servers):
            return "the last update failed, and a release before it may have dropped the weights"
        return None

    def may_resume(self) -> bool:
        return not any(it.may_lose_weights and not it.is_still_dummy for it in self._servers)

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

    def _check_config(self, trainer: str) -> None:
        for server in self._servers:
            try:
                check_config(trainer, json.dumps(self._models[server].config), self._differences)
            except ModelError as error:
                raise ModelError(f"SGLang at {server.name}: {error}") from error

    def _parameters(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        frozen = Names("frozen", self._frozen)
        self._taken = [spec for spec in offered if spec.name not in frozen]
        models = [self._models[server] for server in self._servers]
        on_each(models, lambda served: check_fit(served, self._taken, frozen))
        return parameters_for(models, offered, self._taken, self._buckets)

    def _follow_restart(self, group: Group) -> None:
        """Closes the group of a server that has restarted, and checks its model again."""
        server = group.routes
        if self._generations[server] == server.generation:
            return
        if Served(server, self._config).traits != self._models[server].traits:
            raise EngineError("the server now has another model or other flags; attach again")
        with contextlib.suppress(RefusalError):
            group.close()
        self._generations[server] = server.generation

    def _takes_partial(self, server: Routes) -> bool:
        try:
            self._check_partial(server)
        except EngineError:
            return False
        return server.holds_last_version

    def _check_partial(self, server: Routes) -> None:
        check_checkpoint_form(self._models[server], self._taken)
        if server.may_lose_weights:
            raise EngineError(
                "the server does not say whether it has released its weights, which loses them; "
                "send a full update, or start it with --enable-weights-cpu-backup"
            )

    def _send(self, bucket: Bucket) -> None:
        if not self._has_sent:
            self._has_sent = True
            on_each(self._servers, Routes.restore)
        # SGLang leaves no gaps between tensors, so only widest first keeps each one aligned.
        bucket.sort(key=lambda item: -item[1].element_size())
        specs = [TensorSpec(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in bucket]
        pieces = [tensor.reshape(-1).view(torch.uint8) for _, tensor in bucket]
        data = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        del bucket[:], pieces
        work = partial(self._broadcast, specs, data)
        self._sending.append(self._collectives.broadcast(self._name, work))

    def _broadcast(self, specs: Sequence[TensorSpec], data: torch.Tensor) -> None:
        """Sends to one server at a time. Each loads the bucket while the next ones receive it."""
        data = data.to(self._device)
        loading: dict[Group, Future[None]] = {}
        for group in self._groups:
            if any(load.done() and load.exception() for load in loading.values()):
                break
            loading[group] = group.send(specs, data)
        on_each(self._groups, lambda group: group in loading and loading[group].result())

    def _post_process(self) -> None:
        self._buckets.flush()
        for bucket in self._sending:
            bucket.result()
        if self._has_sent:
            on_each(self._servers, Routes.post_process)
        on_each(self._servers, Routes.flush)
