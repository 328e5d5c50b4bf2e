"""The rows in which the links have no limit, so that the hosts set the time."""

from collections.abc import Iterator

from bench.figures import Figure, Times
from bench.link_rows import LLAMA
from bench.testbed import Testbed, program

OF_SOCKET = "x a plain socket"


def in_turns(testbed: Testbed, *movers: str) -> dict[str, Times]:
    """The times of a plain socket and of each mover, for a Llama of 512 MiB."""
    # These steps are short, and the machine's other work shows in them.
    model, count = testbed.config(LLAMA, depth=2), 5 * testbed.steps
    command = program("unshaped", model, count, "socket", *movers)
    # torch's store would warn that it cannot look up its clients' names.
    steps = testbed.unshaped(["env", "TORCH_CPP_LOG_LEVEL=ERROR", *command])
    return {name: Times([step[name] for step in steps]) for name in steps[0]}


def unshaped(testbed: Testbed) -> Iterator[Figure]:
    times = in_turns(testbed, "tcp", "mpi")
    socket, tcp, mpi = times["socket"], times["tcp"], times["mpi"]
    work, evidence = "Unshaped, 512 MiB over TCP", f"{tcp}; the socket, {socket}"
    yield Figure(work, tcp.median / socket.median, OF_SOCKET, evidence, at_most=1.35)
    yield Figure("The same over MPI", mpi.median / socket.median, OF_SOCKET, mpi, at_most=1.35)
