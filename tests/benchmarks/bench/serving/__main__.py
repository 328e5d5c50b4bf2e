"""The trainer: `serving STEPS FOLDER FOLDER` prints a record for each step of each case."""

import json
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import weightcast as wc
from bench.serving import packed
from bench.serving.rig import Record, Rig

STAGED = wc.Options(mode="staged")
ELASTIC = wc.Options(mode="staged", min_engines=1)
# For each case: the numbers of servers, and the arguments of `attach`.
CASES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "in place": ((1, 3), {}),
    "staged": ((1, 3), {"options": STAGED}),
    "min_engines": ((1, 3), {"options": ELASTIC}),
    "in place, keep": ((1,), {"pause": "keep"}),
    "staged, keep": ((1,), {"options": STAGED, "pause": "keep"}),
}
PROGRESS = "{case}, {servers} of the servers: {seconds:.2f} s, with a gap of {longest_gap:.3f} s"


def attach(rig: Rig, count: int, **arguments: Any) -> wc.Attachment:
    trainer = wc.Trainer(shards=[wc.Shard.whole(*item) for item in rig.tensors.items()])
    address = socket.gethostbyname(socket.gethostname())
    servers = [wc.VLLM(server.url) for server in rig.servers[:count]]
    return wc.attach(trainer, servers, address=address, **arguments)


def updates(rig: Rig, count: int, steps: int, **arguments: Any) -> Iterator[Record]:
    servers = rig.servers[:count]
    with attach(rig, count, **arguments) as engines:
        engines.update(rig.train())
        for _ in range(steps):
            version = rig.train()
            with rig.measuring(servers, servers) as record:
                start = time.monotonic()
                pending = engines.update_async(version)
                pending.wait_source_free()
                record["stall"] = time.monotonic() - start
                record["reported_pause"] = pending.result().pause_seconds
            yield record | {"servers": count}


def catch_ups(rig: Rig, steps: int) -> Iterator[Record]:
    """After each catch-up, the other servers generate for as long again, with nothing going on."""
    *others, newcomer = rig.servers
    with attach(rig, len(others), options=ELASTIC) as engines:
        for _ in range(steps):
            handle = wc.VLLM(newcomer.url)
            engines.update(rig.train())
            with rig.measuring([newcomer], others) as record:
                engines.add(handle)
                engines.catch_up()
            engines.remove(handle)
            yield record | {"case": "catch-up", "servers": len(others)}
            with rig.measuring([], others) as control:
                time.sleep(record["seconds"])
            yield control | {"case": "no catch-up", "servers": len(others)}


def packed_updates(rig: Rig, count: int, steps: int) -> Iterator[Record]:
    servers = rig.servers[:count]
    with packed.connect([server.url for server in servers], rig.tensors) as update:
        update()
        for _ in range(steps):
            rig.train()
            with rig.measuring(servers, servers) as record:
                update()
            yield record | {"case": "packed", "servers": count}


def measure(rig: Rig, steps: int) -> Iterator[Record]:
    with rig.serving():
        for case, (counts, arguments) in CASES.items():
            for count in counts:
                yield from (it | {"case": case} for it in updates(rig, count, steps, **arguments))
        yield from catch_ups(rig, steps)
    with rig.serving(*packed.FLAGS):
        for count in (1, 3):
            yield from packed_updates(rig, count, steps)


if __name__ == "__main__":
    steps, *folders = sys.argv[1:]
    output = sys.stdout  # the rig redirects it while the servers run
    for record in measure(Rig([Path(folder) for folder in folders]), int(steps)):
        print(json.dumps(record), file=output, flush=True)
        print(PROGRESS.format_map(record), file=sys.stderr)
