"""Refuses SGLang servers whose flags would make an update wrong or impossible."""

from __future__ import annotations

import logging
import os
import socket
from collections.abc import Sequence
from urllib.parse import urlsplit

from weightcast import EngineError, UsageError
from weightcast._engines.sglang._routes import LOADER, Routes
from weightcast._store import address_towards

_log = logging.getLogger("weightcast")

# Stores of KV entries that /flush_cache does not reach. SGLang's route for clearing some of them
# reports success whether or not it has.
_OUTER_CACHES = (
    "enable_flexkv",
    "enable_lmcache",
    "enable_unified_cache_external_linker",
    "hicache_storage_backend",
    "radix_cache_backend",
)

# These flags make the server compute with copies of its weights that its loader does not write.
_WEIGHT_COPY_FLAGS = (
    "dcp_replicate_q_proj",
    "kt_weight_path",
    "offload_group_size",
    "weight_cache_mode",
)


def check_topology(server: Routes, host: str) -> None:
    arguments = server.arguments
    if arguments.get("dp_size", 1) > 1 and not arguments.get("enable_dp_attention"):
        raise EngineError("SGLang cannot update --dp-size replicas; start a server for each")
    if server.url and _is_loopback(address_towards(host, 1)) and not _is_local(server.url):
        raise EngineError(
            f"the server is on another host, and cannot reach the store at {host}; "
            "give attach() an `address` of this one"
        )


def check_distinct(servers: Sequence[Routes]) -> None:
    first: dict[str, Routes] = {}
    for server in servers:
        if server.process and (other := first.setdefault(server.process, server)) is not server:
            raise UsageError(f"{other.name} and {server.name} are one server; list it once")


def check_one_stage(server: Routes) -> None:
    if server.stages > 1:
        raise EngineError(
            "in the gateway's group, the server's pipeline stages would all claim the same ranks; "
            f"use --pp-size 1, or start it with --custom-weight-loader {LOADER} and give it its "
            "own SGLang(url)"
        )


def check_caches(server: Routes) -> None:
    for argument in _OUTER_CACHES:
        if server.arguments.get(argument):
            raise EngineError(
                f"the server's --{argument.replace('_', '-')} may keep cache entries of the old "
                "weights; start the server without that flag"
            )


def check_cumem(server: Routes) -> None:
    """Compares NCCL_CUMEM_ENABLE with the server's, which only the server's flags can show."""
    ours = os.environ.get("NCCL_CUMEM_ENABLE")
    if server.arguments.get("enable_symm_mem"):
        if ours == "0":
            raise EngineError(
                "--enable-symm-mem gives the server NCCL_CUMEM_ENABLE=1, but the trainer has 0; "
                "start the trainer with 1"
            )
    elif ours != "0":
        _log.warning(
            "NCCL_CUMEM_ENABLE is %s here, and SGLang at %s has set it to 0 unless its own "
            "environment has it. Broadcasts hang if they differ",
            ours or "unset",
            server.name,
        )


def check_storage(server: Routes) -> None:
    for argument in _WEIGHT_COPY_FLAGS:
        if server.arguments.get(argument) not in (None, False, -1, "", "off"):
            raise EngineError(
                f"the server's --{argument.replace('_', '-')} keeps weights where no update "
                "reaches them; start the server without that flag"
            )


def check_base(server: Routes) -> None:
    """Refuses a partial update unless the server still holds the last version."""
    if not server.holds_last_version:
        raise EngineError("the server has no complete version to update; send a full update")


def check_started(server: Routes) -> None:
    """Refuses a server that is warming up, since SGLang exits if a pause delays that too long."""
    if server.is_generating() is False:
        raise EngineError(
            "the server is not ready; if it is not warming up but paused, resume it or add it again"
        )


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _is_local(url: str) -> bool:
    """Whether the URL names this host. A socket can be bound only to a local address."""
    host = urlsplit(url).hostname
    for family, kind, _, _, place in socket.getaddrinfo(host, 0, type=socket.SOCK_DGRAM):
        try:
            with socket.socket(family, kind) as probe:
                probe.bind(place)
        except OSError:
            continue
        return True
    return False
