"""The trainer's side of a server whose workers receive for themselves."""

from __future__ import annotations

import base64
import json
import pickle
from collections.abc import Sequence

import torch

from weightcast import EngineError, JoinInfo
from weightcast._engines._workers import Workers
from weightcast._engines.sglang._loader import USE_GATEWAY
from weightcast._engines.sglang._routes import LOADER, Dialect, Routes

# Each puts weights where a worker's model does not show them, or moves them between updates.
_UNSUPPORTED = (
    "cpu_offload_gb",
    "elastic_ep_backend",
    "enable_eplb",
    "enable_lora",
    "enable_paged_experts",
    "ep_num_redundant_experts",
    "speculative_algorithm",
)


class LoaderClient:
    """A running server lets its requests finish before each order, so updates send none until
    they have paused it."""

    def __init__(
        self,
        name: str,
        server: Routes,
        info: JoinInfo,
        frozen: Sequence[str],
        differences: Sequence[str],
    ) -> None:
        if server.dialect is not Dialect.session:
            raise EngineError(f"the server is too old for weightcast's loader; {USE_GATEWAY}")
        for argument in _UNSUPPORTED:
            if server.arguments.get(argument):
                raise EngineError(f"the server has --{argument.replace('_', '-')}; {USE_GATEWAY}")
        if server.arguments.get("init_expert_location", "trivial") != "trivial":
            raise EngineError(f"the server has --init-expert-location; {USE_GATEWAY}")
        self._server = server
        self._workers = Workers(name, info, self._send, frozen, differences)
        self._workers.inspect(is_partial=False)
        self._is_partial = False

    def inspect(self, is_partial: bool) -> None:
        self._is_partial = is_partial

    def join(self) -> None:
        self._workers.join()

    def prepare(self) -> None:
        self._workers.inspect(self._is_partial)

    def receive(self, after: int) -> None:
        self._workers.receive(after)

    def finish(self) -> None:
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
        message = {
            "order": order,
            "size": self._server.ranks,
            "is_dummy": self._server.has_dummy_weights,
            "may_lose": self._server.may_lose_weights,
        }
        payloads = [_payload(message | {"rank": rank}) for rank in range(self._server.ranks)]
        with self._server.empty_session():
            self._server.order(
                "/update_weights_from_tensor",
                blocks=True,
                serialized_named_tensors=payloads,
                load_format=LOADER,
                selector="target",
                flush_cache=False,
            )


def _payload(message: dict[str, object]) -> str:
    """The route demands pickled, named tensors. One that is empty will do, with JSON for a name."""
    name = json.dumps(message)
    return base64.b64encode(pickle.dumps([(name, torch.empty(0, dtype=torch.uint8))])).decode()
