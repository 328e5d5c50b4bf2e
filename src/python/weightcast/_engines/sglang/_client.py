"""Trainer rank 0's handle on SGLang servers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from weightcast import UsageError
from weightcast._engines._engine import Aftermath, Engine, Meeting, Pause, Status
from weightcast._engines._http import Call
from weightcast._engines._threads import on_each
from weightcast._engines.sglang._checks import (
    check_base,
    check_caches,
    check_storage,
    check_topology,
)
from weightcast._engines.sglang._gateway import Gateway
from weightcast._engines.sglang._inside import Inside
from weightcast._engines.sglang._routes import LOADER, Routes
from weightcast._names import list_of_names


class SGLangEngine(Engine):
    def __init__(
        self,
        server: str | Call | Sequence[str | Call],
        admin_key: str | None,
        api_key: str | None,
        frozen: Sequence[str],
        config: str | os.PathLike[str] | None,
        config_differences: Sequence[str],
        gateway_bytes: int,
    ) -> None:
        self._is_list = isinstance(server, Sequence) and not isinstance(server, str)
        targets = (
            [server] if isinstance(server, str) or not isinstance(server, Sequence) else server
        )
        self._servers = [Routes(target, api_key, admin_key) for target in targets]
        self.servers = [server.identity for server in self._servers]
        if not targets or any(self.servers.count(it) > 1 for it in self.servers):
            raise UsageError("SGLang() needs at least one server, and none twice")
        if not isinstance(gateway_bytes, int) or gateway_bytes < 1:
            raise UsageError(f"gateway_bytes is {gateway_bytes!r}; it must be a positive integer")
        first, others = self._servers[0].name, len(self._servers) - 1
        self.name = f"SGLang at {first}" + (f" and {others} more" if others else "")
        self._config = None if config is None else Path(config)
        self._frozen, self._gateway_bytes = list_of_names("frozen", frozen), gateway_bytes
        self._differences = list_of_names("config_differences", config_differences)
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
        on_each(self._servers, check_caches)
        on_each(self._servers, check_storage)
        if self._chosen is None:
            on_each(self._servers, lambda server: check_topology(server, self._meeting.host))
            self._chosen = self._choose()
        self._members.inspect(partial)
        if partial:
            on_each(self._servers, check_base)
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

    def find_loss(self, has_failed: bool) -> str | None:
        on_each(self._servers, Routes.survey)
        if loss := self._members.find_loss(has_failed):
            return loss
        is_whole = all(server.holds_last_version for server in self._servers)
        return None if is_whole else "it no longer reports the last version that it was sent"

    def abandon(self) -> Aftermath:
        aftermath = self._members.aftermath()
        if aftermath is Aftermath.intact:
            on_each(self._servers, Routes.take_label_back)
        return aftermath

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
            return Inside(self.name, first, self._meeting, self._frozen, self._differences)
        if self._meeting.options.min_engines is not None:
            raise UsageError(
                "min_engines does not work through the gateway, which outlives its servers. Leave "
                f"it out, or start each server with --custom-weight-loader {LOADER} and give each "
                "its own SGLang(url)"
            )
        return Gateway(
            self.name,
            self._servers,
            self._meeting,
            self._gpu,
            self._frozen,
            self._config,
            self._differences,
            self._gateway_bytes,
        )
