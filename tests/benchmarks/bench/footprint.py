"""Usage: mpirun -np 2 python -m bench.footprint MODEL LAYOUT MAX_OPEN_BYTES

Prints the bytes of the sender's ring, and the most that either rank's memory grew from before it
had a Broadcaster until after two updates. Pages of program files do not count.
"""

import json
import re
import sys
from pathlib import Path

import torch
from mpi4py import MPI

import weightcast as wc

PROCESS = Path("/proc/self")


def resident_bytes(field: str) -> int:
    status = (PROCESS / "status").read_text()
    kibibytes = dict(re.findall(r"(\w+):\s+(\d+) kB", status))
    return 1024 * (int(kibibytes[field]) - int(kibibytes["RssFile"]))


def ring_bytes() -> int:
    """The ring is the library's largest segment of shared memory."""
    spans = re.findall(r"(?m)^(\w+)-(\w+) .*memfd:weightcast", (PROCESS / "maps").read_text())
    return max(int(end, 16) - int(begin, 16) for begin, end in spans)


def make_trainer(model: wc.Model) -> wc.Trainer:
    shards = []
    for local in model.trainer_tensors(wc.TrainerSizes(), 0):
        shards += wc.shards_of(local, torch.ones(local.spec.shape, dtype=local.spec.dtype))
    return wc.Trainer(shards=shards)


def make_rollout(model: wc.Model, layout: str) -> wc.Rollout:
    tensors = model.rollout_tensors(wc.RolloutSizes(), 0)
    parameters = wc.allocate_parameters(tensors, wc.layout_rule(layout))
    for parameter in parameters:
        for tensor in parameter.runtime:
            tensor.zero_()  # makes it resident
    return wc.Rollout(parameters=parameters)


def main(folder: str, layout: str, max_open_bytes: str) -> None:
    model, world = wc.Model.open(folder), wc.mpi_world()
    sends = world.rank == 0
    role = make_trainer(model) if sends else make_rollout(model, layout)
    options = wc.Options(max_open_bytes=int(max_open_bytes))

    (PROCESS / "clear_refs").write_text("5")  # forgets the peak
    before = resident_bytes("VmRSS")
    with wc.Broadcaster(world, role, options=options) as broadcaster:
        for version in (1, 2):
            broadcaster.update(version) if sends else broadcaster.receive()
        extra = MPI.COMM_WORLD.allreduce(resident_bytes("VmHWM") - before, MPI.MAX)
        broadcaster.check() if sends else broadcaster.receive()
        if sends:
            print(json.dumps({"ring": ring_bytes(), "extra": extra}))


if __name__ == "__main__":
    main(*sys.argv[1:])
