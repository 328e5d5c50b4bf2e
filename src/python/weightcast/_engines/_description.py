"""What a worker tells `weightcast doctor` about itself.

The order for it arrives by the same route as a trainer's, and the answer goes through a store in
the same way. So a caller who can ask for it could also attach to the server.
"""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import threading
from collections.abc import Mapping
from typing import Any, TypedDict

import torch

from weightcast import _core
from weightcast._engines._signed_store import SignedStore
from weightcast._engines._threads import spawn

_log = logging.getLogger("weightcast")
_threads = threading.Semaphore(4)  # Repeated orders must not start threads without a limit.


class Releases(TypedDict):
    weightcast: str
    build: str
    """A hash of the C++ sources. Processes whose builds differ refuse each other."""
    torch: str


class Description(TypedDict):
    worker: int
    id: str
    """No other worker of any server has it."""
    releases: Releases
    config: str
    """The text of the `config.json` that the worker runs."""
    trainer: str | None
    """The address of the live trainer that is attached to it."""
    is_asleep: bool
    settings_refusal: str | None
    """Why `attach` would refuse the server's settings."""
    config_refusal: str | None
    """Why `attach` would refuse a trainer that has the order's config."""


@functools.cache
def own_releases() -> Releases:
    try:
        version = importlib.metadata.version("weightcast")
    except importlib.metadata.PackageNotFoundError:
        version = "(not installed)"  # It runs from a build tree.
    build = _core._BUILD_ID
    return Releases(weightcast=version, build=f"{build:08x}", torch=str(torch.__version__))


def post_in_background(order: Mapping[str, Any], description: Description) -> None:
    """The worker goes on generating, even if a firewall makes the connection time out."""

    def post() -> None:
        try:
            SignedStore(order["store"], order["secret"]).post(order["key"], description)
        except Exception as error:
            _log.warning("this worker could not answer `weightcast doctor`: %s", error)
        finally:
            _threads.release()

    if _threads.acquire(blocking=False):
        spawn(post)
    else:
        _log.warning("this worker ignores `weightcast doctor` until its earlier answers have left")
