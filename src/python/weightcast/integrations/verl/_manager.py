"""The driver's part of an update, which takes the place of that in verl's manager.

A checkpoint engine alone cannot do it. verl's default trainer calls none for colocated replicas,
and ignores `checkpoint_manager_class`. So the manager's own class is extended.
"""

from __future__ import annotations

import asyncio
import functools
import secrets
import weakref
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from verl.utils.net_utils import is_valid_ipv6_address
from verl.utils.ray_utils import auto_await
from verl.workers.rollout.replica import RolloutMode

from weightcast import UsageError
from weightcast.integrations.verl._servers import RolloutServer
from weightcast.integrations.verl._settings import BACKEND
from weightcast.integrations.verl._tracking import log_with_next_step

_RESUMING = ("resume_generation_replicas", "resume_kv_cache_replicas", "wake_up_replicas")

_Method = Callable[..., Awaitable[Any]]
_updaters: weakref.WeakKeyDictionary[Any, _Updater] = weakref.WeakKeyDictionary()


def extend_manager(manager_class: Any) -> None:
    """Managers whose replicas name another backend go on as before."""
    manager_class.update_weights = _updating(manager_class.update_weights)
    for name in _RESUMING:
        setattr(manager_class, name, _unless_torn(getattr(manager_class, name)))


def _updating(method: _Method) -> Any:
    @functools.wraps(method)
    async def update_weights(manager: Any, global_steps: int | None = None) -> Any:
        # Trainers set the backend of a colocated manager to "naive", but leave the replicas' alone.
        backends = {it.config.checkpoint_engine.backend for it in manager.replicas}
        if BACKEND not in {manager.backend, *backends}:
            return await method(manager, global_steps)
        updater = _updaters.setdefault(manager, _Updater(manager.actor_wg))
        return await updater.update(manager.replicas, global_steps)

    return auto_await(update_weights)


def _unless_torn(method: _Method) -> Any:
    @functools.wraps(method)
    async def guarded(manager: Any) -> Any:
        if manager in _updaters and _updaters[manager].may_be_torn:
            raise UsageError(
                f"{method.__name__} is refused, because the last weight update has not succeeded "
                "and the servers may hold parts of two versions; call update_weights again"
            )
        return await method(manager)

    return auto_await(guarded)


class _Updater:
    """Updates the replicas of one manager."""

    def __init__(self, actors: Any) -> None:
        self.may_be_torn = False
        self._actors = actors
        self._version = 0
        self._awake: set[RolloutServer] = set()  # SGLang ends if it is woken twice

    async def update(self, replicas: Iterable[Any], global_steps: int | None) -> dict[str, float]:
        found = await asyncio.gather(*map(_servers_of, replicas))
        servers = tuple(server for own in found for server in own)
        if not servers:
            return {}
        if global_steps is not None:
            self._version = global_steps
        sleepers = {it for it in servers if it.sleeps}
        is_colocated = any(it.is_colocated for it in servers)
        self.may_be_torn = True
        try:
            await self._on_actors("load", servers, secrets.token_hex())
            await _wake(sleepers - self._awake, "weights")
            self._awake |= sleepers
            metrics: dict[str, float] = await self._on_actors("send", servers, self._version)
            if global_steps is not None:  # verl labels each sample with it
                await asyncio.gather(
                    *(it.actor.set_global_steps.remote(global_steps) for it in servers)
                )
            await self._on_actors("release" if is_colocated else "resume", servers)
        finally:
            await self._on_actors("finalize")
        if is_colocated:  # only now is there room for the KV cache
            await _wake(sleepers, "kv_cache")
            await self._on_actors("resume", servers)
        self._awake.clear()
        self.may_be_torn = False
        log_with_next_step(metrics)
        return metrics

    async def _on_actors(self, method: str, *arguments: object) -> Any:
        """Calls the checkpoint engine on every actor rank, and returns the first one's result."""
        per_rank = ([it] * self._actors.world_size for it in (method, *arguments))
        return (await asyncio.gather(*self._actors.execute_checkpoint_engine(*per_rank)))[0]


async def _servers_of(replica: Any) -> list[RolloutServer]:
    """A replica is one server on one or more hosts, or one for prefill and several for decoding."""
    config = replica.config
    sizes = [replica.world_size]
    if (split := config.disaggregation).enabled:
        prefill = config.tensor_model_parallel_size
        decode = split.decode_tensor_model_parallel_size or prefill
        sizes = [prefill] * split.prefill_replicas + [decode] * split.decode_replicas
    is_colocated = replica.rollout_mode == RolloutMode.HYBRID
    servers = []
    for actor, size in zip(replica.servers[: len(sizes)], sizes, strict=True):
        host, port = await actor.get_server_address.remote()
        url = f"http://[{host}]:{port}" if is_valid_ipv6_address(host) else f"http://{host}:{port}"
        servers.append(RolloutServer(url, actor, config, size, is_colocated))
    return servers


async def _wake(servers: Iterable[RolloutServer], tag: str) -> None:
    await asyncio.gather(*(asyncio.to_thread(it.wake, tag) for it in servers))
