"""vLLM, from the trainer."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from weightcast import EngineError, JoinInfo, Server, UsageError
from weightcast._engines._http import Call, HttpClient, RefusalError
from weightcast._engines._lora_name import LoRAName
from weightcast._engines._threads import at_once
from weightcast._engines._workers import Workers
from weightcast._engines.vllm import BACKEND
from weightcast._lora import SEND_MERGED
from weightcast._names import list_of_names
from weightcast._server import Pause
from weightcast._versions import INCOMPLETE, version_in

HOW_TO_START = (
    "start vLLM with VLLM_SERVER_DEV_MODE=1 and "
    f"""--weight-transfer-config '{{"backend": "{BACKEND}"}}'"""
)
_HOW_TO_ENABLE_LORA = (
    "start vLLM with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 and --enable-lora (and with "
    "--api-server-count 1 if it has --data-parallel-size)"
)
_LOAD_LORA = "/v1/load_lora_adapter"


class VLLM(Server):
    """One vLLM server, with all of its workers.

    Args:
        server: Its URL, or a callable that takes a route and a dict of arguments, such as one that
            ends in `VLLM.answer`.
        frozen: Tensors that are not trained, by the checkpoint's names. `*` matches any text. A
            worker finds their layers from the safetensors files that the server was started from.
            If it has none, list vLLM's own names for them too.
        config_differences: Fields of `config.json` in which the server differs from the trainer on
            purpose. Any other difference that changes what the model computes is refused.
        headers: Go with each request: an API key, say.
    """

    can_stage = can_rejoin = _serves_lora = True

    def __init__(
        self,
        server: str | Call,
        *,
        frozen: Sequence[str] = (),
        config_differences: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._server = HttpClient(server, headers)
        self._is_callable = self._server.is_callable
        self._frozen = list_of_names("frozen", frozen)
        self._config_differences = list_of_names("config_differences", config_differences)
        self.name = f"vLLM at {self._server.name}"
        self._size: int | None = None
        self._is_paused = False
        self._is_in_session = False  # between vLLM's start_weight_update and finish_weight_update
        self._steps_together = False
        self._true_label: str | None = None  # the weight version that INCOMPLETE has replaced

    @staticmethod
    def answer(llm: Any, route: str, arguments: dict[str, Any]) -> object:
        """Does to a `vllm.LLM` what a server would for this request.

        For an LLM in a Ray actor, give the actor a method that calls this one, and give `VLLM` a
        function that calls the actor's method.
        """
        # An LLM is not thread-safe, and `Attachment.status` may ask during an update.
        with vars(llm).setdefault("_weightcast_lock", threading.Lock()):
            return _answer(llm, route, arguments)

    def prepare(self, info: JoinInfo) -> None:
        self._server.timeout, self._mode, self._size = info.options.timeout, info.pause, None
        self._true_label, self._is_paused = None, False
        self._workers = Workers(
            self.name, info, self._order, self._frozen, self._config_differences
        )
        load = functools.partial(self._server.post, _LOAD_LORA)
        self._lora = LoRAName(info._lora, self._server, load) if info._lora else None

    def inspect(self, is_partial: bool) -> bool:
        inspect = functools.partial(self._workers.inspect, is_partial)
        requests: list[Callable[[], Any]] = [self._is_generating, self._read_label, inspect]
        try:
            if self._size is None or self._is_callable:
                replies = [request() for request in requests]
            else:  # a generating server reads requests between its steps, so these share one wait
                replies = at_once(requests)
        except RefusalError as error:
            if self._size is None:
                raise EngineError(f"{error}; {HOW_TO_START}") from error
            raise
        is_generating, self._label, answers = replies
        self._is_paused = not is_generating
        if self._size is None:
            self._size = self._count_workers()
        if len(answers) != self._size:
            raise EngineError(
                f"{len(answers)} of {self._size} workers answered; see the engine's log"
            )
        if self._lora:
            self._inspect_lora(self._lora, answers[0]["serves_lora"])
        self._is_in_session = answers[0]["in_session"]  # a trainer may have died in one
        self._steps_together = answers[0]["steps_together"]
        return not self._is_paused

    def join(self, info: JoinInfo) -> None:
        with self._between_steps():
            self._workers.join()

    def pause(self) -> None:
        # `wait` would let the requests that an earlier pause kept run on, perhaps on torn weights.
        self._pause("keep" if self._is_paused else self._mode)

    def receive(self, after: int, is_check: bool) -> None:
        def send(order: str) -> None:
            self._server.post("/update_weights", {"update_info": {"order": order}}, blocks=True)

        if is_check:
            with self._between_steps():
                self._workers.receive(after)
            return
        self._true_label = self._true_label or self._label
        self._set_label(INCOMPLETE)  # This label stays if the trainer dies.
        if self._lora:  # the end of a session would unload the server's other adapters
            self._workers.receive(after)
            return
        if not self._is_in_session:
            self._server.post("/start_weight_update")
            self._is_in_session = True
        self._workers.receive(after, send)

    def finish(self) -> None:
        self._end_session()
        if self._lora:
            self._lora.register()
        # Requests that were kept go back to the queue, and compute their context again.
        query = {"reset_running_requests": True, "reset_external": True}
        reply = self._server.post("/reset_prefix_cache", query=query)
        if not reply["success"]:
            raise EngineError(f"/reset_prefix_cache answered {reply}")
        self._server.post("/reset_encoder_cache")

    def set_version(self, version: int) -> None:
        self._workers.check_attached()
        self._true_label = None
        self._set_label(str(version))

    def version(self) -> int | None:
        return version_in(self._read_label())

    def resume(self) -> None:
        self._workers.check_attached()
        self._resume()

    def check_whole(self) -> None:
        if loss := self._workers.find_loss(must_be_attached=True):
            raise EngineError(f"{loss}; send a full update, with its weights awake")

    def wake(self) -> None:
        self._workers.check_attached()
        self._restore_label()
        # vLLM resumes once all of it is awake, even if this tag was not asleep.
        self._server.post("/wake_up", query={"tags": "kv_cache"})

    def abandon(self, is_written: bool) -> bool:
        if is_written:
            self._true_label = None
        self._end_session()
        if is_written or self._workers.find_loss(must_be_attached=True):
            return False
        self._restore_label()
        return True

    def release(self) -> None:
        self._workers.release()

    def close(self) -> None:
        if self._size is not None:
            self._workers.close()

    def _hold(self) -> None:
        self._pause("abort")
        self._is_paused, self._true_label = True, None
        self._set_label(INCOMPLETE)

    def _is_generating(self) -> bool:
        return not self._server.get("/is_paused")["is_paused"]

    def _worker_ids(self) -> Sequence[str]:
        return self._workers.ids

    def _endpoints(self) -> list[object]:
        return [self._server.identity]

    def _inspect_lora(self, lora: LoRAName, is_enabled: bool) -> None:
        if not is_enabled:
            raise EngineError(f"LoRA is not enabled; {_HOW_TO_ENABLE_LORA}, or {SEND_MERGED}")
        if not lora.is_listed():
            self._check_lora_route()

    def _check_lora_route(self) -> None:
        try:  # A server that has the route answers an empty request with 400.
            self._server.post(_LOAD_LORA, {"lora_name": "", "lora_path": ""})
        except RefusalError as error:
            if error.status != 400:
                raise EngineError(f"{error}; {_HOW_TO_ENABLE_LORA}") from error

    def _pause(self, mode: Pause) -> None:
        query = {"mode": mode, "clear_cache": False}
        self._server.post("/pause", query=query, blocks=mode == "wait")

    def _resume(self) -> None:
        # Unlike /resume, this waits for a cache that still sleeps.
        self._server.post("/wake_up", query={"tags": "scheduling"})

    def _count_workers(self) -> int:
        return int(self._server.get("/get_world_size")["world_size"])

    def _read_label(self) -> str:
        return str(self._server.get("/weight_info")["weight_version"])

    def _set_label(self, label: str) -> None:
        self._server.post("/update_weight_version", {"new_version": label})

    def _restore_label(self) -> None:
        if self._true_label is not None:
            self._set_label(self._true_label)
            self._true_label = None

    def _end_session(self) -> None:
        if self._is_in_session:
            self._server.post("/finish_weight_update")
            self._is_in_session = False

    def _order(self, order: str) -> None:
        """Only this route reaches the plug-in at any time, and changes nothing in vLLM."""
        body = {"init_info": {"order": order}}
        self._server.post("/init_weight_transfer_engine", body, blocks=True)

    @contextlib.contextmanager
    def _between_steps(self) -> Iterator[None]:
        """Data-parallel experts step together, so no rank may wait while another is in a step."""
        holds = self._steps_together and not self._is_paused
        try:
            if holds:
                self._pause("keep")
            yield
        finally:
            if holds:
                self._resume()


def _answer(llm: Any, route: str, arguments: dict[str, Any]) -> object:
    match route:
        case "/get_world_size":
            return {"world_size": llm.get_world_size()}
        case "/is_paused":
            return {"is_paused": llm.llm_engine.is_sleeping()}
        case "/weight_info":
            return {"weight_version": llm.get_weight_version()}
        case "/pause":
            llm.sleep(level=0, mode=arguments["mode"])
        case "/wake_up":
            llm.wake_up([arguments["tags"]])
        case "/reset_prefix_cache":
            return {"success": llm.reset_prefix_cache(True, True)}
        case "/reset_encoder_cache":
            llm.llm_engine.reset_encoder_cache()
        case "/v1/models" | "/v1/load_lora_adapter":  # an LLM's requests bring their adapters
            return {"data": []}
        case "/init_weight_transfer_engine" | "/update_weights":
            getattr(llm, route[1:])(arguments)
        case "/start_weight_update" | "/finish_weight_update" | "/update_weight_version":
            getattr(llm, route[1:])(**arguments)
        case _:
            raise UsageError(f"{route} is not among the routes that weightcast uses")
    return {}
