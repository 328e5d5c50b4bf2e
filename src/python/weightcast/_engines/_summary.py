"""What `attach` logs: the bytes that each worker takes, and the layers that fell back."""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from weightcast._engines._load_groups import Way
from weightcast._engines._lora import LoRAParameters
from weightcast._engines._parameters import Parameters
from weightcast._engines._signed_store import SignedStore
from weightcast._text import abridged

_log = logging.getLogger("weightcast")
_KEY = "summaries"
_NAMES_SHOWN = 2


def post_summary(
    store: SignedStore, server: str, worker: int, parameters: Parameters | LoRAParameters
) -> None:
    """Runs in a worker, and posts what `log_summary` will say of that worker."""
    if isinstance(parameters, LoRAParameters):
        summary = {"bytes": parameters.bytes, "ways": {}, "fallbacks": [], "is_costly": False}
    else:
        summary = _summary_of(parameters)
    store.post(f"{_KEY}/{server}", {"worker": worker} | summary)


def _summary_of(parameters: Parameters) -> dict[str, object]:
    """Post-processed layers are listed only if deltas are on, since those take none."""
    groups = [group for group in parameters.groups if group.landings]
    notable = (Way.loader, Way.whole, *([Way.processed] if parameters.delta else ()))
    fallbacks = defaultdict(list)
    for group in groups:
        if group.way in notable:
            fallbacks[f"{group.way.capitalize()}, because {group.reason}"].append(
                group.units[0].name
            )
    if parameters.unsent_drafts:
        fallbacks["Not updated in the draft model, because nothing is sent"] = (
            parameters.unsent_drafts
        )
    parts = (part for group in groups for it in group.landings for part in it.local.parts)
    return {
        "bytes": sum(math.prod(it.box.extent) * it.tensor.dtype.itemsize for it in parts),
        "ways": Counter(group.way for group in groups),
        "fallbacks": [
            f"{why}: {abridged(names, _NAMES_SHOWN)}" for why, names in fallbacks.items()
        ],
        "is_costly": bool(parameters.unsent_drafts) or any(it.way is Way.whole for it in groups),
    }


def log_summary(store: SignedStore, joined: Iterable[str]) -> None:
    """Logs one message about the named servers. Servers with equal summaries share lines."""
    summaries, servers = [], defaultdict(list)
    for server in sorted(set(joined)):
        if own := sorted(store.messages(f"{_KEY}/{server}"), key=lambda it: it["worker"]):
            store.delete(f"{_KEY}/{server}")
            summaries += own
            servers[_describe(own)].append(server)
    if servers:
        level = logging.WARNING if any(it["is_costly"] for it in summaries) else logging.INFO
        lines = (f"{abridged(names)}: {text}" for text, names in servers.items())
        _log.log(level, "weightcast has attached %s", "\n".join(lines))


def _describe(workers: list[dict[str, Any]]) -> str:
    sizes = [f"{it['bytes'] / 2**20:,.2f}" for it in workers]
    if len(workers) == 1:
        taken = f"its worker takes {sizes[0]} MiB"
    elif len(set(sizes)) == 1:
        taken = f"each of its {len(workers)} workers takes {sizes[0]} MiB"
    else:
        taken = f"its workers take {', '.join(sizes)} MiB"
    counts = {way: max(it["ways"].get(way, 0) for it in workers) for way in Way}
    ways = ", ".join(f"{count} {way}" for way, count in counts.items() if count)
    fallbacks = dict.fromkeys(line for it in workers for line in it["fallbacks"])
    arrival = f" A worker's layers arrive: {ways}." if ways else ""
    return "\n  ".join([f"{taken} of an update.{arrival}", *fallbacks])
