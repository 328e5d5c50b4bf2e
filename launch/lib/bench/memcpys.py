"""Usage: mpirun -np 2 python -m bench.memcpys BYTES TENSORS STEPS

Each step times a memcpy of that many bytes, an update of them as a few tensors, and one as many.
Rank 0 sends, and prints the three times.
"""

import ctypes
import json
import sys
import time

import torch
from mpi4py import MPI

import weightcast as wc

FEW = 16
SENDS = MPI.COMM_WORLD.rank == 0


class Job:
    """Tensors that are allocated one by one, and are together a copy of `words`."""

    def __init__(self, words: torch.Tensor, count: int) -> None:
        self._slices = words.tensor_split(count)
        self._tensors = [torch.zeros_like(part) for part in self._slices]
        shards = [wc.Shard.whole(f"weight.{index}", it) for index, it in enumerate(self._tensors)]
        world = wc.mpi_world()
        if SENDS:
            self._broadcaster = wc.Broadcaster(world, wc.Trainer(shards=shards))
        else:
            parameters = [wc.Parameter.from_shards(shard.name, [shard]) for shard in shards]
            self._broadcaster = wc.Broadcaster(world, wc.Rollout(parameters=parameters))

    def time_update(self, version: int) -> float:
        pairs = list(zip(self._tensors, self._slices, strict=True))
        if SENDS:
            for tensor, words in pairs:
                tensor.copy_(words)
        MPI.COMM_WORLD.Barrier()
        report = self._broadcaster.update(version) if SENDS else self._broadcaster.receive()
        if report is None or not all(torch.equal(*pair) for pair in pairs):
            raise RuntimeError(f"version {version} did not arrive as it was sent")
        MPI.COMM_WORLD.Barrier()
        return report.seconds


def time_memcpy(source: torch.Tensor, target: torch.Tensor) -> float:
    start = time.perf_counter()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return time.perf_counter() - start


def main(size: int, count: int, steps: int) -> None:
    torch.manual_seed(0)
    words = torch.empty(size // 8, dtype=torch.int64).random_()
    copy = words.clone()
    jobs = {"few": Job(words, FEW), "many": Job(words, count)}
    for version in range(steps):
        words += 1
        times = {name: job.time_update(version) for name, job in jobs.items()}
        if SENDS:
            print(json.dumps(times | {"memcpy": time_memcpy(words, copy)}), flush=True)
        MPI.COMM_WORLD.Barrier()  # the other rank leaves memory alone meanwhile


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
