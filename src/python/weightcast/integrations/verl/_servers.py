"""verl's rollout servers, each of which is a Ray actor around a vLLM or SGLang engine."""

from __future__ import annotations

import inspect
from dataclasses import dataclass, field
from typing import Any

import ray

from weightcast import EngineError, JoinInfo, Server, SGLang
from weightcast._engines._http import HttpClient
from weightcast._engines._workers import Workers
from weightcast.integrations.verl._settings import Settings


@dataclass(frozen=True)
class RolloutServer:
    """What the driver tells the actor ranks about one server, which its URL identifies."""

    url: str
    actor: Any = field(compare=False)
    config: Any = field(compare=False, repr=False)  # verl's RolloutConfig
    workers: int = field(compare=False)
    is_colocated: bool = field(compare=False)

    @property
    def sleeps(self) -> bool:
        """Whether verl puts it to sleep before each update."""
        return self.is_colocated and self.config.free_cache_engine

    def wake(self, tag: str) -> None:
        if self.config.name == "vllm":
            ray.get(self.actor.wake_up.remote(tags=[tag]))
            return
        # verl's actor refuses to wake a colocated SGLang.
        key = self._flag("admin_api_key") or self._flag("api_key")
        routes = HttpClient(self.url, {"Authorization": f"Bearer {key}"} if key else None)
        routes.post("/resume_memory_occupation", {"tags": [tag]})

    def client(self, settings: Settings) -> Server:
        if self.config.name == "vllm":
            return _VLLM(self, settings)
        return SGLang(
            self.url,
            frozen=settings.frozen,
            config_differences=settings.config_differences,
            admin_key=self._flag("admin_api_key"),
            api_key=self._flag("api_key"),
        )

    def _flag(self, name: str) -> Any:
        return self.config.engine_kwargs[self.config.name].get(name)


class _VLLM(Server):
    """Goes through verl's actor, which holds back new requests while the engine is paused.

    So the server needs none of vLLM's development routes, which verl would open to the network.
    """

    can_stage = True

    def __init__(self, server: RolloutServer, settings: Settings) -> None:
        self.name = f"vLLM at {server.url}"
        self._actor, self._size, self._settings = server.actor, server.workers, settings
        self._frozen = settings.frozen
        self._steps_together = False

    def prepare(self, info: JoinInfo) -> None:
        differences = self._settings.config_differences
        self._workers = Workers(self.name, info, self._order, self._frozen, differences)

    def inspect(self, is_partial: bool) -> bool:
        answers = self._workers.inspect(is_partial)
        if len(answers) != self._size:
            raise EngineError(
                f"{len(answers)} of {self._size} workers answered; see the engine's log"
            )
        self._steps_together = answers[0]["steps_together"]
        return False  # verl does not say whether it is paused, so no failed update may resume it

    def join(self, info: JoinInfo) -> None:
        ray.get(self._actor.__ray_call__.remote(_allow_pausing))
        if self._steps_together:  # no data-parallel rank may wait while another is in a step
            self.pause()  # the update that follows resumes it
        self._workers.join()

    def pause(self) -> None:
        ray.get(self._actor.abort_all_requests.remote())

    def receive(self, after: int, is_check: bool) -> None:
        self._workers.receive(after)

    def finish(self) -> None:
        ray.get(self._actor.clear_kv_cache.remote())

    def resume(self) -> None:
        ray.get(self._actor.resume_generation.remote())

    def check_whole(self) -> None:
        if loss := self._workers.find_loss(must_be_attached=True):
            raise EngineError(f"{loss}; update it again")

    def release(self) -> None:
        self._workers.release()

    def close(self) -> None:
        self._workers.close()

    def _worker_ids(self) -> list[str]:
        return self._workers.ids

    def _order(self, order: str) -> None:
        arguments = {"init_info": {"order": order}}
        ray.get(self._actor.collective_rpc.remote("init_weight_transfer_engine", kwargs=arguments))


def _allow_pausing(actor: Any) -> None:
    """Runs in verl's actor, which pauses with a keyword that vLLM 0.32 no longer takes."""
    pause = actor.engine.pause_generation
    if "wait_for_inflight_requests" in inspect.signature(pause).parameters:
        return

    async def pause_generation(*, wait_for_inflight_requests: bool = False, **others: Any) -> None:
        await pause(**{"mode": "wait" if wait_for_inflight_requests else "abort"} | others)

    actor.engine.pause_generation = pause_generation
