"""Makes a torch.distributed backend that belongs to no process group."""

import functools
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from weightcast._devices import resolve_device
from weightcast._errors import UsageError

BackendFactory: TypeAlias = Callable[[dist.Store, int, int, timedelta], object]
"""Makes one rank of a backend from a store, a rank, a size and a timeout, as torch's do."""


def resolve_backend(
    backend: str | BackendFactory | None,
    device: torch.device | str | None,
    find_address: Callable[[], str],
) -> tuple[Callable[[dist.Store, int, int, float], object] | None, torch.device]:
    """Returns a function that makes `backend`, and the device of the backend's tensors.

    The function is None for the built-in TCP transport. Gloo listens on the address that
    `find_address` gives.
    """
    if backend in (None, "gloo") and torch.device(device or "cpu").type != "cpu":
        raise UsageError(
            f"{backend or 'TCP'} moves host memory, not that of {device}; name a backend that can"
        )
    if backend is None:
        return None, torch.device("cpu")
    if backend == "nccl":
        raise UsageError("leave out backend: weightcast uses NCCL itself if every rank has a GPU")
    factory: BackendFactory
    if backend == "gloo":
        factory = functools.partial(make_gloo, find_address())
    elif isinstance(backend, str):
        factory = _registered(backend)
        device = device or _device_type(backend)
    elif callable(backend):
        factory = backend
    else:
        raise UsageError(f"backend must be a name or a callable, not {type(backend).__name__}")
    place = resolve_device(device or "cpu")
    in_python: list[object] = []

    def make(store: dist.Store, rank: int, size: int, timeout: float) -> object:
        if place.type != "cpu":
            torch.get_device_module(place).set_device(place)  # `make` runs on a library thread
        made = factory(store, rank, size, timedelta(seconds=timeout))
        # A subclass that is written in Python works only while its object lives.
        in_python[:] = [made] if hasattr(made, "__dict__") else []
        return made

    return make, place


def make_gloo(address: str, store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
    """Makes one rank of a Gloo backend that listens on `address`."""
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
    return gloo(store, rank, size, options)


def _registered(name: str) -> BackendFactory:
    if load_entry_point := getattr(dist.Backend, "_ensure_backend_registered", None):
        load_entry_point(name)
    plugin = dist.Backend._plugins.get(name.upper())
    if plugin is None:
        raise UsageError(
            f"torch.distributed has no backend {name!r}. First import the package that registers "
            "it, as torch_npu does for 'hccl'"
        )

    def make(store: dist.Store, rank: int, size: int, timeout: timedelta) -> object:
        if not plugin.extended_api:
            return plugin.creator_fn(store, rank, size, timeout)
        options: Any = torch._C._distributed_c10d._DistributedBackendOptions()
        options.store, options.timeout = store, timeout
        options.group_rank, options.group_size = rank, size
        # All ranks must agree on the group's name, which no other communicator may have.
        proposal = f"weightcast-{uuid.uuid4().hex}"
        options.group_id = store.compare_set("group_id", "", proposal).decode()
        return plugin.creator_fn(options, None)

    return make


def _device_type(name: str) -> str:
    types = dist.Backend.backend_capability[name.lower()]
    return "cpu" if "cpu" in types else types[0]
