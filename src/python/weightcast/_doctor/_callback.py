"""Has a server's workers connect back to this host, and judges what they say of themselves."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Callable, Sequence
from typing import cast
from urllib.parse import urlsplit

from weightcast import JoinInfo, Options, host_store
from weightcast._doctor._arguments import Arguments
from weightcast._doctor._findings import Examination
from weightcast._engines._description import Description, Releases, own_releases
from weightcast._engines._signed_store import join_address
from weightcast._engines._workers import Workers
from weightcast._store import LOOPBACK, address_towards
from weightcast._text import abridged

_LONGEST_WAIT = 12.0  # A worker gives up connecting after 10 s.
_INSTALL = "install the same release or commit of weightcast for the trainer and every server"


class Callback:
    """Hosts a store as `attach` does, for the workers of all servers."""

    def __init__(self, arguments: Arguments, config: str | None) -> None:
        """`config` is the text of the trainer's `config.json`, if --checkpoint has named one."""
        self.config, self._arguments = config, arguments
        self.host = arguments.address or LOOPBACK
        self._store, port = host_store(self.host, arguments.port)
        self._address = join_address(self.host, port)

    def check_workers(self, server: Examination, count: int, send: Callable[[str], object]) -> None:
        """`send` hands an order to each of the server's `count` workers."""
        info = JoinInfo(
            store=self._address,
            engine=0,
            secret=secrets.token_hex(),
            options=Options(),
            pause="keep",
            take_over=False,
            _config=self.config,
        )
        workers = Workers(server.name, info, send, (), self._arguments.config_differences)
        answers = workers.describe(count, min(self._arguments.timeout / 2, _LONGEST_WAIT))
        reached = f"{len(answers)} of {count} reached this host at {self._address}"
        if len(answers) < count:
            server.add("failed", "workers", f"{reached}; {self._advice(server.name)}")
        else:
            server.add("ok", "workers", reached)

        if any("error" in it for it in answers):
            message = f"the server's weightcast is too old to describe itself; {_INSTALL}"
            server.add("failed", "releases", message)
        elif answers:
            descriptions = cast("list[Description]", answers)
            _judge_releases(server, descriptions)
            _judge_state(server, descriptions)
            self._judge_config(server, descriptions)

    def _judge_config(self, server: Examination, workers: Sequence[Description]) -> None:
        server.config = workers[0]["config"]
        if self.config is not None:
            server.add_config(next(filter(None, (it["config_refusal"] for it in workers)), None))

    def _advice(self, url: str) -> str:
        route = address_towards(urlsplit(url).hostname or "", 80)
        if route != self.host and not ipaddress.ip_address(route).is_loopback:
            return (
                f"the route to the server leaves this host from {route}, so give attach() "
                f'address="{route}", and check that with --address {route}'
            )
        return (
            "see the server's log. If it runs in a container or behind a tunnel or firewall, find "
            "an address and a port of this host that it can reach with --address and --port, and "
            "give those to attach()"
        )


def format_releases(releases: Releases) -> str:
    return "weightcast {weightcast} (build {build}), torch {torch}".format_map(releases)


def _judge_releases(server: Examination, workers: Sequence[Description]) -> None:
    """The releases of torch may differ, since each process has a build for its own."""
    ours = own_releases()
    groups: dict[str, list[Description]] = {}
    for worker in workers:
        groups.setdefault(format_releases(worker["releases"]), []).append(worker)
    for text, group in groups.items():
        theirs, numbers = group[0]["releases"], abridged([str(it["worker"]) for it in group])
        found = text if len(groups) == 1 else f"{text} on worker {numbers}"
        if theirs["build"] != ours["build"]:
            message = f"{found}, but this host has build {ours['build']}; {_INSTALL}"
            server.add("failed", "releases", message)
        elif theirs["weightcast"] != ours["weightcast"]:
            message = f"{found}, but this host has weightcast {ours['weightcast']}; {_INSTALL}"
            server.add("warning", "releases", message)
        else:
            server.add("ok", "releases", found)


def _judge_state(server: Examination, workers: Sequence[Description]) -> None:
    server.ids.update(it["id"] for it in workers)
    for refusal in dict.fromkeys(filter(None, (it["settings_refusal"] for it in workers))):
        server.add("failed", "flags", refusal)
    if trainer := next(filter(None, (it["trainer"] for it in workers)), None):
        server.add(
            "warning",
            "trainer",
            f"a live trainer at {trainer} is attached, and a new attach() would take the server "
            "from it; end that job first, or use another server",
        )
    if any(it["is_asleep"] for it in workers):
        server.add("warning", "state", "the weights are asleep; wake them before an update")
