"""Trainer rank 0's handle on SGLang servers."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from weightcast import EngineError, JoinInfo, Server, UsageError
from weightcast._engines._http import Call
from weightcast._engines._threads import on_each
from weightcast._engines.sglang._checks import (
    check_base,
    check_caches,
    check_distinct,
    check_one_stage,
    check_storage,
    check_topology,
)
from weightcast._engines.sglang._gateway import Gateway
from weightcast._engines.sglang._loader_client import LoaderClient
from weightcast._engines.sglang._lora_client import LoRAClient
from weightcast._engines.sglang._routes import LOADER, Routes
from weightcast._names import list_of_names
from weightcast._store import split_address

_USE_LOADER = (
    f"start each server with --custom-weight-loader {LOADER} and give each its own SGLang(url)"
)


class SGLang(Server):
    """An SGLang server, or a list of them.

    The workers of a server that was started with `--custom-weight-loader
    weightcast.sglang.receive` take their shards themselves. Any other server, and any in a
    list, gets whole tensors from a gateway in trainer rank 0's process. A list shares one gateway.

    Args:
        server: A URL, or a callable that takes a route and its arguments, and returns the reply.
            It raises NotImplementedError for a route that its server lacks.
        admin_key: The server's `--admin-api-key`, without which SGLang 1.0 takes no update.
        api_key: The server's `--api-key`.
        frozen: Tensors that are not trained, by the checkpoint's names. `*` matches any text.
        config: For the gateway, a folder with the server's `config.json`, and its checkpoint if
            possible. It is needed if this host lacks the server's `--model-path`.
        config_differences: Fields in which the server's config differs from the trainer's on
            purpose.
        gateway_bytes: What the gateway sends at a time. Larger tensors go alone.
    """

    can_stage = True  # `inspect` refuses a server that needs the gateway
    _serves_lora = True

    def __init__(
        self,
        server: str | Call | Sequence[str | Call],
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        frozen: Sequence[str] = (),
        config: str | os.PathLike[str] | None = None,
        config_differences: Sequence[str] = (),
        gateway_bytes: int = 256 << 20,
    ) -> None:
        self._is_list = isinstance(server, Sequence) and not isinstance(server, str)
        targets = (
            [server] if isinstance(server, str) or not isinstance(server, Sequence) else server
        )
        self._servers = [Routes(target, api_key, admin_key) for target in targets]
        endpoints = self._endpoints()
        if not targets or any(endpoints.count(it) > 1 for it in endpoints):
            raise UsageError("SGLang() needs at least one server, and none twice")
        if not isinstance(gateway_bytes, int) or gateway_bytes < 1:
            raise UsageError(f"gateway_bytes is {gateway_bytes!r}; it must be a positive integer")
        first, others = self._servers[0].name, len(self._servers) - 1
        self.name = f"SGLang at {first}" + (f" and {others} more" if others else "")
        self._config = None if config is None else Path(config)
        self._frozen, self._gateway_bytes = list_of_names("frozen", frozen), gateway_bytes
        self._differences = list_of_names("config_differences", config_differences)
        self._chosen: Gateway | LoaderClient | None = None
        self._is_callable = any(map(callable, targets))
        self.can_rejoin = not self._is_list

    def prepare(self, info: JoinInfo) -> None:
        self._info, self._chosen, self._why_not_async = info, None, None
        self.can_rejoin = not self._is_list
        self._has_failed = False  # whether the latest update has failed, at any step
        self._gpu = self._collectives.gpu
        if self._gpu is None and torch.cuda.is_available():
            self._gpu = torch.cuda.current_device()  # It differs between threads.
        for server in self._servers:
            server.start_over(info.options.timeout)

    def inspect(self, is_partial: bool) -> bool:
        on_each(self._servers, Routes.survey)
        on_each(self._servers, check_caches)
        on_each(self._servers, check_storage)
        if self._chosen is None:
            host, _ = split_address(self._info.store)
            on_each(self._servers, lambda server: check_topology(server, host))
            self._chosen = self._choose()
        if is_partial:
            on_each(self._servers, check_base)
        self._members.inspect(is_partial)
        return not any(server.is_paused for server in self._servers)

    def join(self, info: JoinInfo) -> None:
        self._members.join()

    def pause(self) -> None:
        info = self._info
        on_each(self._servers, lambda it: it.pause(info.pause, info.options.join_timeout))
        self._members.prepare()

    def receive(self, after: int, is_check: bool) -> None:
        self._members.receive(after)

    def finish(self) -> None:
        self._members.finish()

    def set_version(self, version: int) -> None:
        on_each(self._servers, lambda server: server.label(str(version)))
        self._has_failed = False

    def version(self) -> int | None:
        """A list has a version only if all of its servers report that one."""
        found: set[int | None] = set()
        on_each(self._servers, lambda it: found.add(it.version()))
        return found.pop() if len(found) == 1 else None

    def resume(self) -> None:
        on_each(self._servers, Routes.resume)

    def check_whole(self) -> None:
        on_each(self._servers, Routes.survey)
        loss = self._members.find_loss(self._has_failed)
        if not loss and not all(server.holds_last_version for server in self._servers):
            loss = "the server no longer reports the last version that it was sent"
        if loss:
            raise EngineError(f"{loss}; send a full update, with its weights awake")

    def abandon(self, is_written: bool) -> bool:
        if is_written or not self._members.may_resume():
            return False
        on_each(self._servers, Routes.restore_label)
        return True

    def retire(self) -> None:
        try:
            self._hold()
        finally:
            self.close()

    def release(self) -> None:
        self._members.release()

    def close(self) -> None:
        for server in self._servers:
            server.forget_label()
        if self._chosen:
            self._chosen.close()

    def _hold(self) -> None:
        on_each(self._servers, Routes.hold)

    def _is_generating(self) -> bool | None:
        found: set[bool | None] = set()
        on_each(self._servers, lambda it: found.add(it.is_generating()))
        return False if False in found else None if None in found else True

    def _worker_ids(self) -> Sequence[str]:
        workers = self._chosen.worker_ids if isinstance(self._chosen, LoaderClient) else ()
        return [*workers, *filter(None, (it.process for it in self._servers))]

    def _endpoints(self) -> list[object]:
        return [server.identity for server in self._servers]

    def _begin_update(self) -> None:
        self._has_failed = True

    @property
    def _members(self) -> Gateway | LoaderClient:
        assert self._chosen
        return self._chosen

    def _choose(self) -> Gateway | LoaderClient:
        first = self._servers[0]
        if lora := self._info._lora:
            if self._is_list:
                raise UsageError(
                    "an adapter cannot go through the gateway; give each server its own SGLang(url)"
                )
            return LoRAClient(self.name, first, self._info, lora, self._differences)
        if not self._is_list and first.has_loader:
            return LoaderClient(self.name, first, self._info, self._frozen, self._differences)
        if self._info._is_returning:
            raise EngineError(
                f"it has restarted without --custom-weight-loader {LOADER}; start it with that"
            )
        self.can_rejoin = False  # the gateway cannot tell whether another trainer has a server
        if self._info.options.mode == "staged":
            raise UsageError(
                "the gateway cannot stage an update; leave Options.mode at 'in_place', or "
                + _USE_LOADER
            )
        if self._gpu is not None and first.arguments.get("device") == "cuda":
            self._why_not_async = (
                "the gateway's broadcasts could deadlock beside the trainer's own collectives; "
                f"call update(), or {_USE_LOADER}"
            )
        check_distinct(self._servers)
        on_each(self._servers, check_one_stage)
        return Gateway(
            self.name,
            self._servers,
            self._info,
            self._collectives,
            self._gpu,
            self._frozen,
            self._config,
            self._differences,
            self._gateway_bytes,
        )
