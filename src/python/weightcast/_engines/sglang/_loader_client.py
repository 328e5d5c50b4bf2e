"""The trainer's side of a server whose workers receive for themselves."""

from __future__ import annotations

import base64
import json
import pickle
import time
from collections.abc import Sequence

import torch

from weightcast import EngineError, JoinInfo
from weightcast._engines._signed_store import SignedStore
from weightcast._engines._workers import DetachedError, Workers
from weightcast._engines.sglang._checks import check_started
from weightcast._engines.sglang._models import USE_GATEWAY
from weightcast._engines.sglang._routes import Routes

_POLL_SECONDS = 0.002

# Each puts weights where a worker's model does not show them, or moves them between updates.
_UNSUPPORTED = (
    "cpu_offload_gb",
    "elastic_ep_backend",
    "enable_eplb",
    "enable_lora",
    "enable_paged_experts",
    "ep_num_redundant_experts",
    "torchao_config",
)
# These quantise outside the model's own loader and post-processing.
_UNSUPPORTED_FORMATS = ("bitsandbytes", "flash_rl", "gguf")


class LoaderClient:
    """Sends orders to a server's workers, through the loader or through the scheduler's hooks.

    A running server lets its requests finish before each call of the loader. So an update calls the
    loader only during the pause, and orders that need no idle server go to the hooks.
    """

    def __init__(
        self,
        name: str,
        server: Routes,
        info: JoinInfo,
        frozen: Sequence[str],
        differences: Sequence[str],
    ) -> None:
        check_loader_flags(server, sends_adapter=info._lora is not None)
        self._server, self._info = server, info
        self._generation: int | None = None  # the server's `generation` when it last had no session
        self._is_staged = info.options.mode == "staged"
        # Freeing a communicator waits for all stages, and a stage relays an order only afterwards.
        may_free = server.stages == 1 or self._is_staged
        self._for_hooks = {"inspect", "find_loss", *("release", "close") * may_free}
        self._for_hooks |= {"join"} if server.stages == 1 else set()  # A join waits for all too.
        self._store = SignedStore(info.store, info.secret)
        self._workers = Workers(name, info, self._send, frozen, differences)
        self._has_joined = self._is_partial = self._is_inspected = False
        self._uses_hooks = server.tell(None)
        is_fresh = self._uses_hooks is False
        if is_fresh and info._is_returning and not server.is_paused:
            check_started(server)
        # A server that has had no order belongs to no trainer, so its first order can wait for
        # `join`. By then a restarted server is paused, and `process` has exposed a repeated one.
        if not (is_fresh and (info._is_returning or server.process)):
            self._workers.inspect(is_partial=False)

    @property
    def worker_ids(self) -> Sequence[str]:
        return self._workers.ids

    def inspect(self, is_partial: bool) -> None:
        self._is_partial, self._is_inspected = is_partial, False
        if self._has_joined and self._uses_hooks:
            self._workers.inspect(is_partial)
            self._is_inspected = self._generation == self._server.generation

    def join(self) -> None:
        if not self._workers.ids:
            self._workers.inspect(is_partial=False)
        self._uses_hooks = self._server.tell(None)
        self._workers.join()
        self._has_joined, self._uses_hooks = True, self._server.tell(None)

    def prepare(self) -> None:
        if not self._is_inspected:
            self._end_session()
            self._workers.inspect(self._is_partial)

    def receive(self, after: int) -> None:
        self._workers.receive(after)

    def finish(self) -> None:
        """Flushes again after a long pause, during which others may have resumed the server."""
        if not self._is_staged:
            self._server.flush()

    def find_loss(self, has_failed: bool) -> str | None:
        return self._workers.find_loss(must_be_attached=True)

    def may_resume(self) -> bool:
        # A server that has restarted is not attached, but holds what it was started with.
        return not (self._server.is_paused and self._workers.find_loss(must_be_attached=False))

    def release(self) -> None:
        self._workers.release()

    def close(self) -> None:
        self._workers.close()

    def _send(self, order: str) -> None:
        action, key = map(json.loads(order).get, ("action", "key"))
        if self._uses_hooks and action in self._for_hooks:
            if self._server.tell(order, is_join=action == "join"):
                if action == "join":  # which the hooks decline while a session is open
                    self._generation = self._server.generation
                self._await_answers(key)
                return
            if action == "inspect":
                raise DetachedError("the server has restarted")
        self._end_session()
        send_to_loader(self._server, order)
        if self._server.stages > 1:
            self._await_answers(key)

    def _end_session(self) -> None:
        if self._generation != self._server.generation:
            self._server.end_session()
            self._generation = self._server.generation

    def _await_answers(self, key: str) -> None:
        """Waits for the other workers, since the server replies as soon as its first one has."""
        deadline = time.monotonic() + self._info.options.timeout
        workers = self._server.ranks * self._server.stages
        while 0 < (answers := len(self._store.messages(key))) < workers:
            if time.monotonic() > deadline:
                raise EngineError(f"only {answers} of {workers} workers answered; see its log")
            time.sleep(_POLL_SECONDS)


def check_loader_flags(server: Routes, *, sends_adapter: bool) -> None:
    """Refuses a server whose flags keep its workers from receiving for themselves."""
    for argument in _UNSUPPORTED:
        if server.arguments.get(argument) and not (sends_adapter and argument == "enable_lora"):
            raise EngineError(f"the server has --{argument.replace('_', '-')}; {USE_GATEWAY}")
    if (kind := server.arguments.get("load_format")) in _UNSUPPORTED_FORMATS:
        raise EngineError(f"the server has --load-format {kind}; {USE_GATEWAY}")
    if server.arguments.get("init_expert_location", "trivial") != "trivial":
        raise EngineError(f"the server has --init-expert-location; {USE_GATEWAY}")
    if server.arguments.get("enable_dp_attention_local_control_broadcast"):
        raise EngineError(
            "with --enable-dp-attention-local-control-broadcast the server's workers take an "
            "order at different times, and wait for each other; start it without that flag"
        )
    if server.stages > 1 and server.arguments.get("disaggregation_mode", "null") != "null":
        raise EngineError(
            "orders cannot reach the later stages of a disaggregated server; use --pp-size 1"
        )


def send_to_loader(server: Routes, order: str) -> None:
    """A server that is not paused lets its running requests finish first."""
    _call_loader(server, order)
    if server.stages > 1:  # The first stage replies before it carries out the order.
        _call_loader(server, None)


def _call_loader(server: Routes, order: str | None) -> None:
    arguments = server.arguments
    draft_format = arguments.get("speculative_draft_load_format") or arguments["load_format"]
    message = {
        "order": order,
        "size": server.ranks,
        "is_dummy": server.has_dummy_weights,
        "may_lose": server.may_lose_weights,
        "is_draft_dummy": draft_format == "dummy",
        "is_draft_saved": bool(arguments.get("enable_draft_weights_cpu_backup")),
    }
    # 1.0 wants a payload for each worker. 0.5.15 gives the first stage's to every stage.
    payloads = [_payload(message | {"rank": rank}) for rank in range(server.ranks)]
    server.call_loader(payloads * server.stages)


def _payload(message: dict[str, object]) -> str:
    """The route demands pickled, named tensors. One that is empty will do, with JSON for a name."""
    return base64.b64encode(pickle.dumps([(json.dumps(message), _EmptyTensor())])).decode()


class _EmptyTensor:
    """A real tensor's pickle names a function that Megatron replaces with one of its own.

    SGLang ends when a pickle names anything that it does not know.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return torch.Tensor, ()
