"""`weightcast push`."""

from __future__ import annotations

import dataclasses
import ipaddress
import json
import logging
import os
import socket
import time
from collections.abc import Sequence
from functools import partial
from urllib.parse import urlsplit

from weightcast import (
    Error,
    LostRankError,
    Mode,
    Options,
    Report,
    Server,
    Trainer,
    UsageError,
    attach,
)
from weightcast._engines._threads import at_once
from weightcast._engines.sglang._routes import LOADER
from weightcast._names import Names
from weightcast._push._arguments import Arguments, parse_arguments
from weightcast._push._launch import launched
from weightcast._push._ranks import Ranks
from weightcast._push._servers import (
    Kind,
    client_of,
    has_drafts,
    identify,
    label_of,
    pauses_to_join,
    state_of,
)
from weightcast._push._source import is_hub_name
from weightcast._push._terminal import ByteCounts, Interrupts, Notes, show_result, tell
from weightcast._push._trainer import Stage, open_trainer
from weightcast._store import address_towards
from weightcast._versions import version_in


@dataclasses.dataclass
class _Plan:
    """What rank 0 finds out from the servers, and tells the other ranks."""

    kinds: list[Kind]
    mode: Mode
    version: int
    former_versions: list[int | None]
    address: str
    port: int


def main(words: Sequence[str]) -> int:
    """Gives the exit status. Every rank meets the same errors, so only rank 0 shows them.

    The status is 0 on success, 1 after an error, and 128 plus the signal's number after a signal.
    With `--json`, the output is one object with `version`, `mode`, `bytes`, `seconds`,
    `pause_seconds`, `checked` and `servers`. Each server has a `name` and a `former_version`.
    """
    interrupts, notes, log = Interrupts(), Notes(logging.WARNING), logging.getLogger("weightcast")
    is_first = True
    log.addHandler(notes)
    try:
        with interrupts.handled():
            arguments = parse_arguments(words)
            with launched(arguments.ranks, words) as ranks:
                is_first = ranks.rank == 0
                _push(arguments, ranks, interrupts)
    except (Error, KeyboardInterrupt) as error:
        if not is_first and isinstance(error, LostRankError) and not error.rank:
            tell("error", "rank 0 has gone; see its log, and push again")
        elif is_first:
            tell("error", "the push was interrupted" if interrupts.received else error)
            for note in getattr(error, "__notes__", ()):
                tell("note", note)
        return 128 + interrupts.received if interrupts.received else 1
    finally:
        log.removeHandler(notes)
    return 0


def _push(arguments: Arguments, ranks: Ranks, interrupts: Interrupts) -> None:
    # This comes before any download, which a mistyped URL would waste.
    plan = _Plan(**ranks.from_first(lambda: dataclasses.asdict(_make_plan(arguments, ranks.size))))
    servers = _clients(arguments, plan.kinds)
    counts, is_attached = ByteCounts(ranks), False

    def progress(stage: Stage, size: int) -> None:
        if stage == "checking" or plan.mode == "staged":  # Servers still have their old weights.
            interrupts.raise_if_received()
        counts.advance(stage, size)

    def on_wait() -> None:
        if ranks.on_wait and not is_attached:  # From then on, the library notices a lost rank.
            ranks.on_wait()

    def are_drafts_wanted() -> bool:
        pairs = zip(arguments.urls, plan.kinds, strict=True)
        return bool(ranks.from_first(lambda: any(has_drafts(*it, arguments) for it in pairs)))

    if ranks.rank == 0 and is_hub_name(arguments.checkpoint):
        tell("note", f"there is no folder {arguments.checkpoint}, so it is taken from the Hub")
    trainer = open_trainer(
        arguments.checkpoint,
        arguments.revision,
        arguments.ignore,
        arguments.unchecked,
        are_drafts_wanted,
        progress,
        ranks,
    )
    counts.total = sum(ranks.gather(sum(shard.view.nbytes for shard in trainer.shards)))
    if arguments.take_over:  # A damaged checkpoint must not cost a trainer its servers.
        with ranks.together(), counts.showing("reading"):
            _read_all(trainer, arguments.frozen)
    # Only rank 0 knows whether a server is paused for its join. If it ends, it ends the others.
    interrupts.must_defer = lambda: (
        is_attached or ranks.rank != 0 or any(map(pauses_to_join, servers))
    )
    engines = attach(
        trainer,
        servers,
        pause=arguments.pause,
        options=Options(mode=plan.mode, timeout=arguments.timeout, on_wait=on_wait),
        staging=arguments.staging,
        take_over=arguments.take_over,
        address=plan.address,
        port=plan.port,
        rank=ranks.rank,
        size=ranks.size,
    )
    try:
        with engines:
            is_attached = True
            with counts.showing():
                report = engines.update(plan.version)
            if is_checked := arguments.check and not interrupts.received:
                engines.check()
            if ranks.rank == 0:
                size = counts.bytes_checked()
                show_result(_result(arguments, plan, servers, report, size, is_checked))
    except (Error, KeyboardInterrupt) as error:
        if ranks.rank == 0:  # Until the attachment has closed, it may still pause a server.
            known = zip(servers, arguments.urls, plan.kinds, plan.former_versions, strict=True)
            for state in at_once([partial(state_of, *it, arguments) for it in known]):
                error.add_note(state)
        raise


def _read_all(trainer: Trainer, frozen: Sequence[str]) -> None:
    unsent = Names("ignore", [*trainer.ignore, *frozen])
    for shard in trainer.shards:
        if shard.compute and shard.name not in unsent:
            shard.compute()


def _make_plan(arguments: Arguments, size: int) -> _Plan:
    kinds = [identify(url, arguments) for url in arguments.urls]
    servers = _clients(arguments, kinds)
    mode = arguments.mode or "staged"
    if mode == "staged" and "sglang's gateway" in kinds:
        name = servers[kinds.index("sglang's gateway")].name
        reason = (
            f"{name} cannot stage, since it was started without --custom-weight-loader {LOADER}"
        )
        if arguments.mode:
            raise UsageError(f"{reason}; start it with that, or give --mode in-place")
        tell("note", f"{reason}; so all servers pause for the whole transfer")
        mode = "in_place"

    former = [
        version_in(label_of(*it, arguments)) for it in zip(arguments.urls, kinds, strict=True)
    ]
    version = arguments.label
    if version is None:
        version = int(time.strftime("%Y%m%d%H%M%S", time.gmtime()))
        while version in former:
            version += 1
    elif version in former:
        raise UsageError(
            f"{servers[former.index(version)].name} already reports version {version}, and replies "
            "could not tell the two sets of weights apart; give another --label or none, or leave "
            "out each server that has this checkpoint already"
        )
    address = arguments.address or _address_for(arguments.urls)
    port = arguments.port or (_free_port(address) if size > 1 else 0)
    return _Plan(kinds, mode, version, former, address, port)


def _clients(arguments: Arguments, kinds: Sequence[Kind]) -> list[Server]:
    return [client_of(url, it, arguments) for url, it in zip(arguments.urls, kinds, strict=True)]


def _address_for(urls: Sequence[str]) -> str:
    """This host's address on the route to the first server, or rank, that is on another host."""
    hosts = [urlsplit(url).hostname or "" for url in urls]
    hosts += [os.environ.get("MASTER_ADDR", hosts[0])] if "RANK" in os.environ else []
    for host in hosts:
        address = address_towards(host, 80)
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return address_towards(hosts[0], 80)


def _free_port(address: str) -> int:
    try:
        family, kind, _, _, target = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(target)
            return int(probe.getsockname()[1])
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--address {address} is not an address of this host: {error}") from error


def _result(
    arguments: Arguments,
    plan: _Plan,
    servers: Sequence[Server],
    report: Report,
    size: int,
    is_checked: bool,
) -> str:
    formers = list(zip(servers, plan.former_versions, strict=True))
    if arguments.json:
        result = {
            "version": report.version,
            "mode": plan.mode.replace("_", "-"),
            "bytes": size,
            "seconds": report.seconds,
            "pause_seconds": report.pause_seconds,
            "checked": is_checked,
            "servers": [{"name": it.name, "former_version": former} for it, former in formers],
        }
        return json.dumps(result)
    lines = [
        f"{it.name} serves version {report.version}"
        + ("" if former is None else f", in place of version {former}")
        for it, former in formers
    ]
    lines.append(
        f"{size / 2**20:,.1f} MiB in {report.seconds:.2f} s, {plan.mode.replace('_', ' ')}, "
        f"with a pause of {report.pause_seconds:.3f} s" + (", checked" if is_checked else "")
    )
    return "\n".join(lines)
