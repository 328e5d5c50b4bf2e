"""Three vLLM servers on their hosts, their clients, and the two versions that they take in turn."""

import contextlib
import io
import itertools
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
from cluster import Cluster, die
from vllm_servers import Server, serve  # type: ignore[import-not-found]

from bench.testbed import program

SERVER_HOSTS = ("host1", "host2", "host3")
CLIENT_HOST = "host4"
PROBE = list(range(100, 132))
FLAGS = ("--skip-tokenizer-init", "--dtype=bfloat16")
# The worker then runs in the engine's process, as on one GPU. As two processes, each spins for a
# second after every message from the other, so a server would take two cores.
VARIABLES = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# Where oneDNN can pack bfloat16 weights, the baseline's reload differs from a cold load.
VARIABLES["ONEDNN_MAX_CPU_ISA"] = "AVX2"

Record = dict[str, Any]


class Rig:
    def __init__(self, versions: list[Path]) -> None:
        self._folders = versions
        self._versions = [safetensors.torch.load_file(it / "model.safetensors") for it in versions]
        self._cold_scores: list[list[float]] = []
        self.tensors = {name: tensor.clone() for name, tensor in self._versions[0].items()}
        self.servers: list[Server] = []
        self.version = 0

    @contextlib.contextmanager
    def serving(self, *flags: str) -> Iterator[None]:
        """Starts the servers from the two versions' checkpoints, which gives the cold loads."""

        def start(index: int) -> Server:
            host = SERVER_HOSTS[index]
            server = serve(
                self._folders[index % 2],
                *FLAGS,
                *flags,
                host=socket.gethostbyname(host),
                wrap=lambda command: Cluster.on(host, command),
                **VARIABLES,
            )
            return stack.enter_context(server)

        logs = io.StringIO()  # each server prints its log as it ends
        try:
            with contextlib.redirect_stdout(logs), contextlib.ExitStack() as stack:
                with ThreadPoolExecutor() as pool:
                    self.servers = list(pool.map(start, range(len(SERVER_HOSTS))))
                self._cold_scores = [server.scores(PROBE) for server in self.servers[:2]]
                if self._cold_scores[0] == self._cold_scores[1]:
                    die("the two versions give the same log-probabilities")
                yield
        except BaseException:
            print(logs.getvalue(), file=sys.stderr)
            raise

    def train(self) -> int:
        """Gives the trainer the weights that it did not have, and returns their version."""
        self.version += 1
        for name, tensor in self._versions[self.version % 2].items():
            self.tensors[name].copy_(tensor)
        return self.version

    def is_current(self, server: Server) -> bool:
        """Whether it gives a cold load's log-probabilities, bit for bit."""
        return bool(server.scores(PROBE) == self._cold_scores[self.version % 2])

    @contextlib.contextmanager
    def measuring(self, updated: Sequence[Server], loaded: Sequence[Server]) -> Iterator[Record]:
        """Times the block, which must bring `updated` to this version while `loaded` generate."""
        if any(map(self.is_current, updated)):
            die("a server holds the version before it was sent")
        record: Record = {}
        pauses = count_pauses(loaded)
        with load(loaded) as arrivals:
            start = time.monotonic()
            yield record
            end = time.monotonic()
        if not all(map(self.is_current, updated)):
            die("a server's log-probabilities differ from those of a cold load")
        gaps = [gap for times in arrivals for gap in gaps_between(times, start, end)]
        ordinary = [gap for times in arrivals for gap in gaps_between(times, 0, start)[:-1]]
        record |= {"seconds": end - start, "longest_gap": max(gaps)}
        record |= {"ordinary_gap": statistics.median(ordinary)}
        record |= {"pauses": count_pauses(loaded) - pauses}


@contextlib.contextmanager
def load(servers: Sequence[Server]) -> Iterator[list[list[float]]]:
    """The servers generate throughout the block. The list then gets each one's token times."""
    command = Cluster.on(CLIENT_HOST, program("serving.clients", *(it.url for it in servers)))
    arrivals: list[list[float]] = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as clients:
        assert clients.stdout is not None
        clients.stdout.readline()
        yield arrivals
        output, _ = clients.communicate()
    if clients.returncode != 0:
        die("a client's request failed")
    arrivals += json.loads(output)


def gaps_between(times: list[float], start: float, end: float) -> list[float]:
    """The gaps between tokens that overlap the period, each in full."""
    return [
        late - early for early, late in itertools.pairwise(times) if late > start and early < end
    ]


def count_pauses(servers: Sequence[Server]) -> int:
    return sum(server.log().count('"POST /pause') for server in servers)
