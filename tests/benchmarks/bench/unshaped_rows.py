"""The rows in which the links have no limit, so that the hosts set the time.

The machine's speed drifts, so the movers take turns in the same two processes, in a rotating order.
Before each turn the receiver zeroes its memory, and afterwards it compares every byte. Connecting
and registering are not timed. Mooncake and NIXL take no checksums, pause nothing and do not vote.
"""

import sys
from collections.abc import Iterator

from cluster import die

from bench.figures import Figure, Times
from bench.link_rows import LLAMA
from bench.testbed import ROOT, Testbed

OF_SOCKET = "x a plain socket"
MORE_STEPS = 5  # these steps are short, and the machine's other work shows in them
SETTINGS = [
    "TORCH_CPP_LOG_LEVEL=ERROR",  # its store warns that it cannot look up its clients' names
    *("UCX_TLS=tcp", "UCX_NET_DEVICES=eth0"),  # the simulated hosts could share memory
    "UCX_LOG_FILE=stderr",
]
PEERS_SETTINGS = [
    *("MC_FORCE_TCP=1", "MC_TE_METRIC=0", "MC_LOG_LEVEL=ERROR"),
    *("NIXL_TELEMETRY_ENABLE=n", "NIXL_LOG_LEVEL=WARN"),
    # Their defaults of 64 KiB and less are slower.
    *("MC_TCP_SLICE_SIZE=1048576", "UCX_TCP_TX_SEG_SIZE=1M", "UCX_TCP_RX_SEG_SIZE=1M"),
]


def in_turns(testbed: Testbed, program: list[str], *movers: str) -> list[Times]:
    """The times of each mover, for a Llama of 512 MiB."""
    model, steps = testbed.config(LLAMA, depth=2), MORE_STEPS * testbed.steps
    run = testbed.unshaped(["env", *SETTINGS, *program, str(model), str(steps), *movers])
    if run.link_bytes < len(movers) * run.steps[0]["bytes"]:
        die(f"one of {', '.join(movers)} did not send the weights over the hosts' link")
    return [run.times(name) for name in movers]


def unshaped(testbed: Testbed) -> Iterator[Figure]:
    program = [sys.executable, "-m", "bench.unshaped"]
    socket, tcp, mpi, ucx = in_turns(testbed, program, "socket", "tcp", "mpi", "ucx")
    work, evidence = "Unshaped, 512 MiB over TCP", f"{tcp}; the socket, {socket}"
    yield Figure(work, tcp.median / socket.median, OF_SOCKET, evidence, at_most=1.35)
    yield Figure("The same over MPI", mpi.median / socket.median, OF_SOCKET, mpi, at_most=1.35)
    yield Figure("The same over UCX's TCP", ucx.median / socket.median, OF_SOCKET, ucx)


def peers(testbed: Testbed) -> Iterator[Figure]:
    program = [*PEERS_SETTINGS, f"{ROOT}/.env-peers/bin/python", "-m", "bench.unshaped.peers"]
    socket, ours, *theirs = in_turns(testbed, program, "socket", "tcp", "mooncake", "nixl")
    evidence = f"{ours}; the socket, {socket}"
    yield Figure("weightcast, 512 MiB over TCP", ours.median / socket.median, OF_SOCKET, evidence)
    for name, times in zip(("Mooncake's transfer engine", "NIXL"), theirs, strict=True):
        yield Figure(name, times.median / socket.median, OF_SOCKET, times)
        speed = times.median / ours.median
        yield Figure("weightcast, against that", speed, "x as fast", "", at_least=1)
