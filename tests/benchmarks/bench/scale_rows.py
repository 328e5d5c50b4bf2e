"""The rows for joining and control, which `benchmark_scale` measures within one host.

The kernel counts the bytes, descriptors, CPU time and wake-ups.

On the wire  All that crosses loopback, headers included, until every constructor has returned.
DeepSeek-V3  pp=16,dp=16,ep=16 to tp=32,replicas=32. TCP_INFO gives each connection's payload.
CPU time     The same with 24 replicas, as the median of 9 updates. Over loopback the kernel also
             charges rank 0 for delivering its messages, which is about a third of the figure.
1 KiB        The median of 201 calls of update(), 10 ms apart. It can double on a busy host.
Descriptors  Those that a rank other than rank 0 has opened by the end of an update over TCP.
Wake-ups     The context switches of an engine in serve(), from 6 to 11 s after an update. Under
             MPI, an engine wakes about 500 more times during the first 5 s.
"""

from collections.abc import Iterator
from typing import Any

from bench.figures import MIB, Figure, Times, mebibytes
from bench.testbed import MODELS, Testbed


def measure(testbed: Testbed, row: str, mpi_ranks: int = 0) -> dict[str, Any]:
    size, model = ("tiny", "moe-256mib") if testbed.is_tiny else ("full", "deepseek-v3")
    command = ["benchmark_scale", size, str(MODELS / model), row]
    [record] = testbed.within_host(mpi_ranks, command) if mpi_ranks else testbed.on_host(command)
    return record


def joining(testbed: Testbed) -> Iterator[Figure]:
    work = "On the wire to join: 16 row-sharded trainer ranks, 16 engines, 3,000 tensors"
    yield Figure(work, measure(testbed, "join")["bytes"] / 1e6, "MB", "", at_most=20)

    found = measure(testbed, "manifests")
    work = f"The most that a rank receives to join: DeepSeek-V3, {found['ranks']:,} ranks"
    sent, received = mebibytes(found["root_sent"]), mebibytes(found["root_received"])
    evidence = f"Rank 0 sends {sent} in all, and receives {received}"
    yield Figure(work, found["most_received"] / MIB, "MiB", evidence, at_most=2)


def control(testbed: Testbed) -> Iterator[Figure]:
    found = measure(testbed, "control")
    times = Times(found["cpu_seconds"])
    work = f"Rank 0's CPU time for one update's control, {found['ranks']:,} ranks"
    evidence = f"{times}, with {found['checksums']:,} checksums"
    yield Figure(work, 1000 * times.median, "ms", evidence, at_most=100)

    for row, work in {
        "latency-tcp": "A 1 KiB update without MPI, 2 ranks, over TCP",
        "latency-ring": "The same through a shared ring",
    }.items():
        times = Times(measure(testbed, row)["seconds"])
        yield Figure(work, 1000 * times.median, "ms", times, at_most=2)


def descriptors(testbed: Testbed) -> Iterator[Figure]:
    constants, evidence = [], []
    for row in ("descriptors-few", "descriptors-many"):
        found = measure(testbed, row)
        ordinary = list(zip(found["descriptors"], found["peers"], strict=True))[1:]
        held, peers = max(ordinary, key=lambda it: (it[0] - it[1], it[0]))
        constants.append(held - peers)
        evidence.append(f"{held} for {peers} peers among {len(found['peers'])} ranks")
    work = "An ordinary rank's descriptors, less one for each peer"
    growth = constants[1] / constants[0]
    yield Figure(work, growth, "x as many in the larger job", "; ".join(evidence), at_most=1)


def idling(testbed: Testbed) -> Iterator[Figure]:
    for row, mpi_ranks, work in (
        ("idle-store", 0, "Wake-ups of an idle engine, over a store"),
        ("idle-elastic", 0, "The same, elastic and with `min_engines`"),
        ("idle-mpi", 2, "The same under MPI"),
    ):
        yield Figure(work, measure(testbed, row, mpi_ranks)["wake_ups"], "a second", "", at_most=25)


def scale(testbed: Testbed) -> Iterator[Figure]:
    for rows in (joining, control, descriptors, idling):
        yield from rows(testbed)
