"""Trainer rank 0's handle on SGLang servers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from weightcast import UsageError
from weightcast.engines._engine import Engine, Meeting, Pause, Status
from weightcast.engines._server import Call
from weightcast.engines._workers import list_of_names
from weightcast.engines.sglang._checks import check_caches, check_topology
from weightcast.engines.sglang._gateway import Gateway
from weightcast.engines.sglang._inside import LOADER, Inside
from weightcast.engines.sglang._routes import Routes
from weightcast.engines.sglang._threads import on_each


class SGLang(Engine):
    """An SGLang server, or a list of them, for `attach`.

    The workers of a server that was started with `--custom-weight-loader
    weightcast.engines.sglang.receive` take their shards themselves. Any other server, and any in a
    list, gets whole tensors from a gateway in trainer rank 0's process. A list shares one gateway.

    Args:
        server: A URL, or a callable that takes a route and its arguments, and returns the reply.
            It raises NotImplementedError for a route that its server lacks.
        admin_key: The server's `--admin-api-key`, without which SGLang 1.0 takes no update.
        api_key: The server's `--api-key`.
        frozen: Tensors that the trainer does not send. `*` matches any text.
        config: A folder with the server's `config.json`, against which the gateway checks the
            trainer's tensors. By default the server's `--model-path`, if this host has it.
        bucket_bytes: What the gateway sends at a time. Larger tensors go alone.
    """

    def __init__(
        self,
        server: str | Call | Sequence[str | Call],
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        frozen: Sequence[str] = (),
        config: str | os.PathLike[str] | None = None,
        bucket_bytes: int = 256 << 20,
    ) -> None:
        self._is_list = isinstance(server, Sequence) and not isinstance(server, str)
        targets = (
            [server] if isinstance(server, str) or not isinstance(server, Sequence) else server
        )
        self._servers = [Routes(target, api_key, admin_key) for target in targets]
        if not targets or any(targets.count(target) > 1 for target in targets):
            raise UsageError("SGLang() needs at least one server, and none twice")
        if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
            raise UsageError(f"bucket_bytes is {bucket_bytes!r}; it must be a positive integer")
        first, others = self._servers[0].name, len(self._servers) - 1
        self.name = f"SGLang at {first}" + (f" and {others} more" if others else "")
        self._config = None if config is None else Path(config)
        self._frozen, self._bucket_bytes = list_of_names(frozen), bucket_bytes
        self._chosen: Gateway | Inside | None = None

    def meet(self, meeting: Meeting) -> None:
        self._meeting, self._chosen = meeting, None
        self._gpu = meeting.options.gpu
        if self._gpu is None and torch.cuda.is_available():
            self._gpu = torch.cuda.current_device()  # other threads have another
        for server in self._servers:
            server.start_over(meeting.options.timeout)

    def inspect(self, partial: bool) -> Status:
        on_each(self._servers, Routes.survey)
        if self._chosen is None:
            on_each(self._servers, lambda server: check_topology(server, self._meeting.host))
            on_each(self._servers, check_caches)
            self._chosen = self._choose()
        self._members.inspect(partial)
        return Status(
            members=self._members.members,
            paused=any(server.is_paused for server in self._servers),
        )

    def join(self) -> None:
        self._members.join()

    def pause(self, mode: Pause) -> None:
        on_each(self._servers, lambda it: it.pause(mode, self._meeting.options.join_timeout))
        self._members.prepare()

    def receive(self, after: int) -> None:
        self._members.receive(after)

    def finish(self) -> None:
        self._members.finish()

    def label(self, version: int) -> None:
        on_each(self._servers, lambda server: server.label(str(version)))

    def resume(self) -> None:
        on_each(self._servers, Routes.resume)

    def abandon(self) -> bool:
        if is_intact := self._members.is_intact():
            on_each(self._servers, Routes.take_label_back)
        return is_intact

    def check(self, after: int) -> None:
        self._members.receive(after)

    def release(self) -> None:
        self._members.release()

    def close(self) -> None:
        if self._chosen:
            self._chosen.close()

    @property
    def _members(self) -> Gateway | Inside:
        assert self._chosen
        return self._chosen

    def _choose(self) -> Gateway | Inside:
        first = self._servers[0]
        if not self._is_list and LOADER in (first.arguments.get("custom_weight_loader") or ()):
            return Inside(self.name, first, self._meeting, self._frozen)
        if self._meeting.options.min_engines is not None:
            raise UsageError(
                "min_engines does not work through the gateway, which outlives its servers. Leave "
                f"it out, or start each server with --custom-weight-loader {LOADER} and give each "
                "its own SGLang(url)"
            )
        return Gateway(
            self._servers, self._meeting, self._gpu, self._frozen, self._config, self._bucket_bytes
        )
