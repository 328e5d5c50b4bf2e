"""Usage: mpirun -np 2 python -m bench.memcpys BYTES TENSORS STEPS

Each step times a memcpy of that many bytes, an update of them as a few tensors, one as many, and
one as float32 that is sent as bfloat16. Rank 0 sends, and prints the times.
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
    """Tensors that are allocated one by one, and are together a copy of `values`."""

    def __init__(self, values: torch.Tensor, count: int, held: torch.dtype) -> None:
        self._slices = values.tensor_split(count)
        self._tensors = [
            torch.zeros_like(part, dtype=held if SENDS else part.dtype) for part in self._slices
        ]
        shards = [
            wc.Shard(f"weight.{index}", it.shape, (0,), it, dtype=values.dtype)
            for index, it in enumerate(self._tensors)
        ]
        world = wc.mpi_world()
        if SENDS:
            self._broadcaster = wc.Broadcaster(world, wc.Trainer(shards=shards))
        else:
            parameters = [wc.Parameter.from_shards(shard.name, [shard]) for shard in shards]
            self._broadcaster = wc.Broadcaster(world, wc.Rollout(parameters=parameters))

    def time_update(self, version: int) -> dict[str, float]:
        pairs = list(zip(self._tensors, self._slices, strict=True))
        if SENDS:
            for tensor, values in pairs:
                tensor.copy_(values)
        MPI.COMM_WORLD.Barrier()
        report = self._broadcaster.update(version) if SENDS else self._broadcaster.receive()
        if report is None or not (SENDS or all(torch.equal(*pair) for pair in pairs)):
            raise RuntimeError(f"version {version} did not arrive as it was sent")
        MPI.COMM_WORLD.Barrier()
        return {"pause": report.pause_seconds, "prepare": report.phases.prepare}


def time_memcpy(source: torch.Tensor, target: torch.Tensor) -> float:
    start = time.perf_counter()
    ctypes.memmove(target.data_ptr(), source.data_ptr(), source.nbytes)
    return time.perf_counter() - start


def main(size: int, count: int, steps: int) -> None:
    torch.manual_seed(0)
    values = torch.randn(size // 2, dtype=torch.bfloat16)
    copy = values.clone()
    jobs = {
        "few": Job(values, FEW, values.dtype),
        "many": Job(values, count, values.dtype),
        "cast": Job(values[: size // 4], FEW, torch.float32),
    }
    for version in range(steps):
        values.neg_()
        times = {
            f"{name} {phase}": seconds
            for name, job in jobs.items()
            for phase, seconds in job.time_update(version).items()
        }
        if SENDS:
            print(json.dumps(times | {"memcpy": time_memcpy(values, copy)}), flush=True)
        MPI.COMM_WORLD.Barrier()  # the other rank leaves memory alone meanwhile


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
