"""The process group in which an unmodified server receives, with the gateway as its rank 0.

Each server has its own group. In a shared one, a server that refused a bucket would leave the
others inside a broadcast, from which no request can recall them.
"""

from __future__ import annotations

import contextlib
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Future, wait
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from weightcast import EngineError, TensorSpec, host_store
from weightcast._backend import make_gloo
from weightcast._engines._threads import spawn
from weightcast._engines.sglang._routes import Routes
from weightcast._store import address_towards

Result = TypeVar("Result")

_NCCL_ADVICE = (
    "The trainer and SGLang need the same NCCL version, GPUs of their own, and the same "
    "NCCL_CUMEM_ENABLE, which SGLang sets to 0 unless its own environment has it"
)
_GRACE_SECONDS = 2.0  # how long to wait for the server's error after the gateway's side fails
_FOREVER = 1e7

_torch_groups = threading.Lock()


class Group:
    def __init__(self, routes: Routes, host: str, device: torch.device, timeout: float) -> None:
        self.name = routes.name
        self.routes, self._host, self._device, self._timeout = routes, host, device, timeout
        self._key = ""
        self._store: dist.Store | None = None  # dropping it frees workers that wait at it
        self._backend: Any = None

    def open(self) -> None:
        if self._backend is not None:
            return
        self._key = f"weightcast-{uuid.uuid4().hex}"
        self._store, port = host_store(self._host)
        size, key, keys = 1 + self.routes.ranks, self._key, self._store.num_keys()

        def make_backend() -> Any:
            # Gloo would wait at the store, and print a C++ stack trace if the server never came.
            while self._device.type != "cuda" and self._count_keys(key) == keys:
                time.sleep(0.005)
            return self._make_backend(port, size)

        self._backend = self._alongside(
            make_backend,
            "/init_weights_update_group",
            master_address=self._host,
            master_port=port,
            rank_offset=1,
            world_size=size,
            group_name=self._key,
            backend="nccl" if self._device.type == "cuda" else "gloo",
        )

    def send(self, specs: Sequence[TensorSpec], data: torch.Tensor) -> Future[None]:
        """Broadcasts the tensors whose bytes `data` holds, end to end.

        Returns once the broadcast has ended or failed. The future ends when the server has loaded
        them, and has the reason for any failure.
        """
        backend = self._backend
        sent: Future[None] = Future()

        def broadcast() -> None:
            backend.broadcast(data, 0).wait()
            if data.is_cuda:
                torch.cuda.current_stream(data.device).synchronize()
            sent.set_result(None)

        load = partial(
            self._alongside,
            broadcast,
            "/update_weights_from_distributed",
            names=[spec.name for spec in specs],
            dtypes=[str(spec.dtype).removeprefix("torch.") for spec in specs],
            shapes=[list(spec.shape) for spec in specs],
            group_name=self._key,
            load_format="flattened_bucket",
            flush_cache=False,
        )
        loaded: Future[None] = spawn(load)
        wait([sent, loaded], return_when=FIRST_COMPLETED)
        return loaded

    def close(self) -> None:
        if self._backend is not None:
            self._destroy(*self._detach())

    def _detach(self) -> tuple[str, Any]:
        backend, self._backend, self._store = self._backend, None, None
        return self._key, backend

    def _destroy(self, key: str, backend: Any) -> None:
        """Destroys the group on both sides, which also ends a broadcast that is still waiting."""
        if backend is not None and self._device.type == "cuda":
            dist.distributed_c10d._abort_process_group(backend)
        self.routes.order("/destroy_weights_update_group", group_name=key)

    def _alongside(self, own_half: Callable[[], Result], route: str, **body: Any) -> Result:
        """Runs `own_half` during a request. Both block, and if one fails the other may hang."""
        theirs = spawn(lambda: self.routes.order(route, **body))
        ours = spawn(own_half)
        halves: list[Future[Any]] = [theirs, ours]
        wait(halves, self._timeout, FIRST_EXCEPTION)
        wait([theirs], _GRACE_SECONDS)
        cause = _failure(theirs) or _failure(ours)
        if theirs.done() and ours.done() and not cause:
            return ours.result()

        spawn(partial(self._destroy, *self._detach()))  # the server may never answer
        reason = str(cause) if cause else f"{route} took more than {self._timeout:g} s"
        if self._device.type == "cuda" and ("NCCL" in reason or not _failure(theirs)):
            reason = f"{reason}\n{_NCCL_ADVICE}"
        raise EngineError(reason) from cause

    def _count_keys(self, key: str) -> int:
        if (store := self._store) is None or key != self._key:
            raise EngineError("the server did not join the process group")
        return store.num_keys()

    def _make_backend(self, port: int, size: int) -> Any:
        timeout = timedelta(seconds=min(self._timeout, _FOREVER))
        store = dist.PrefixStore(self._key, dist.TCPStore(self._host, port, timeout=timeout))
        if self._device.type == "cuda":
            return torch_group("nccl", store, self._key, size, timeout)
        # This builds the group as torch would, but listens on the address that the user chose.
        store = dist.PrefixStore("cpu/", dist.PrefixStore(f"{self._key}/", store))
        return make_gloo(address_towards(self._host, port), store, 0, size, timeout)


def torch_group(backend: str, store: dist.Store, name: str, size: int, timeout: timedelta) -> Any:
    """Rank 0 of a group outside the trainer's world, made by the call that SGLang's ranks use."""
    c10d: Any = dist.distributed_c10d
    with _torch_groups, contextlib.ExitStack() as stack:
        # torch would split it from a default group that is bound to a device.
        default = dist.group.WORLD
        if default is not None and default.bound_device_id is not None:
            stack.callback(setattr, default, "bound_device_id", default.bound_device_id)
            default.bound_device_id = None
        group, _ = c10d._new_process_group_helper(
            size, 0, [], backend, store, name, timeout=timeout
        )
        c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def _failure(future: Future[Any]) -> BaseException | None:
    return future.exception() if future.done() else None
