"""Launching without `mpirun`: processes meet at a store, and none needs a global rank."""

import os
import socket
import urllib.parse
from collections.abc import Callable

import torch
import torch.distributed as dist

from weightcast import _core
from weightcast._backend import BackendFactory, resolve_backend
from weightcast._errors import UsageError

LOOPBACK = "127.0.0.1"


def join_trainer(
    store: dist.Store | str,
    *,
    rank: int | None = None,
    size: int | None = None,
    engines: int = 1,
    elastic: bool = False,
    name: str = "weightcast",
    address: str | None = None,
    backend: str | BackendFactory | None = None,
    backend_device: torch.device | str | None = None,
    join_timeout: float = 1800.0,
    on_wait: Callable[[], object] | None = None,
    secret: str | None = None,
) -> _core.World:
    """Joins a job as one of the trainer's `size` ranks, and waits until `engines` have joined.

    `rank` and `size` default to torch.distributed's, or torchrun's, or else a lone rank. A `store`
    given as "host:port" is hosted by rank 0.

    Only processes with the same `secret` can join. By default it is WEIGHTCAST_SECRET, or else the
    contents of ~/.weightcast/secret, which is made on first use.

    With `elastic`, more engines may join at any time. Engines then outlive the trainer unless it
    calls `leave`. If the store outlives it too, they join the next trainer with the same `name`.

    `name` separates this job from others in the same store. This rank listens on `address`, which
    defaults to this host's address on the route to a TCPStore, or to loopback for any other store.
    `backend`, such as "gloo", replaces the built-in TCP transport, and has its tensors on
    `backend_device`. `on_wait` is as in `Options`.
    """
    if rank is None and size is None:
        rank, size = launched_as()
    elif rank is None or size is None:
        raise UsageError("give both rank and size, or neither")
    options = _options(store, name, address, backend, backend_device, join_timeout, on_wait, secret)
    reached = _reach(store, options, is_host=rank == 0)
    world = _core.join_trainer(reached, rank, size, engines, options | {"elastic": elastic})
    return _keeping(store, world)


def join_engine(
    store: dist.Store | str,
    *,
    engine: int = 0,
    rank: int = 0,
    size: int = 1,
    name: str = "weightcast",
    address: str | None = None,
    backend: str | BackendFactory | None = None,
    backend_device: torch.device | str | None = None,
    join_timeout: float = 1800.0,
    on_wait: Callable[[], object] | None = None,
    secret: str | None = None,
) -> _core.World:
    """Joins a job as `rank` of the `size` ranks of one engine. Each engine has its own number.

    The call returns at once if an elastic job has already started. The other arguments are as for
    `join_trainer`.
    """
    options = _options(store, name, address, backend, backend_device, join_timeout, on_wait, secret)
    reached = _reach(store, options, is_host=False)
    return _keeping(store, _core.join_engine(reached, engine, rank, size, options))


def split_address(text: str) -> tuple[str, int]:
    """The two halves of "host:port". An IPv6 host is in brackets."""
    try:
        url = urllib.parse.urlsplit(f"//{text}")
        if url.netloc == text and "@" not in text and url.hostname and url.port:
            return url.hostname, url.port
    except ValueError:
        pass
    raise UsageError(
        f"the store is {text!r}; write it as host:port or [IPv6]:port, with a port from 1 to 65535"
    )


def address_towards(host: str, port: int) -> str:
    """This machine's address on the route to `host`. Connecting a UDP socket sends nothing."""
    reason: OSError | UnicodeError | None = None
    try:
        candidates = socket.getaddrinfo(host, port, type=socket.SOCK_DGRAM)
    except (OSError, UnicodeError) as error:
        candidates, reason = [], error
    for family, kind, _, _, target in candidates:
        try:
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0])
        except OSError as error:
            reason = error
    raise UsageError(f"found no route to the store's host {host!r}: {reason}")


def launched_as() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    if dist.is_torchelastic_launched():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _options(
    store: dist.Store | str,
    name: str,
    address: str | None,
    backend: str | BackendFactory | None,
    device: torch.device | str | None,
    join_timeout: float,
    on_wait: Callable[[], object] | None,
    secret: str | None,
) -> dict[str, object]:
    if secret == "":
        raise UsageError("the secret is empty; leave it out to use WEIGHTCAST_SECRET or the file")
    make_backend, device = resolve_backend(backend, device, lambda: address or _route_to(store))
    return {
        "name": name,
        "address": address or "",
        "elastic": False,
        "backend": make_backend,
        "backend_device": device,
        "join_timeout": join_timeout,
        "on_wait": on_wait,
        "secret": secret or "",
    }


def _route_to(store: dist.Store | str) -> str:
    """The library's default for `address`, which Gloo must be given."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return address_towards(store.host, store.port)
    return address_towards(*split_address(store)) if isinstance(store, str) else LOOPBACK


def _reach(
    store: dist.Store | str, options: dict[str, object], *, is_host: bool
) -> dist.Store | _core.OwnStore:
    if not isinstance(store, str):
        return store
    host, port = split_address(store)
    if is_host:
        return _core.host_own_store(host, port)
    return _core.connect_own_store(host, port, options)


def _keeping(store: dist.Store | str, world: _core.World) -> _core.World:
    vars(world)["_store"] = store  # a store written in Python needs its Python object kept alive
    return world
