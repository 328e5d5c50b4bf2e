"""slime's schedule: rank 0 gathers a bucket of whole tensors, then broadcasts them one by one."""

import torch
import torch.distributed as dist
from torch import Tensor

from bench.baselines.job import Job, Step, broadcast
from bench.baselines.llama import DTYPE, Shape

FLUSH_BYTES = 512 * 2**20


def prepare(job: Job) -> Step:
    trainers, group = job.tp_group(), job.broadcast_group()
    if job.rank == 0:
        return lambda: send(job, trainers, group)
    if job.is_trainer:
        return lambda: job.help_gather(trainers)
    return lambda: receive(job, group)


def announce(shapes: dict[str, Shape], group: dist.ProcessGroup) -> dict[str, Shape]:
    """Rank 0's `shapes`, on every rank. It stands for slime's request to each engine."""
    message = [shapes]
    dist.broadcast_object_list(message, src=0, group=group)
    return message[0]


def send(job: Job, trainers: dist.ProcessGroup, group: dist.ProcessGroup) -> None:
    bucket: dict[str, Tensor] = {}
    filled = 0
    for name, tensor in job.gather(trainers):
        if bucket and filled + tensor.nbytes > FLUSH_BYTES:
            flush(bucket, group)
            bucket, filled = {}, 0
        bucket[name] = tensor
        filled += tensor.nbytes
    flush(bucket, group)


def flush(bucket: dict[str, Tensor], group: dist.ProcessGroup) -> None:
    announce({name: tuple(tensor.shape) for name, tensor in bucket.items()}, group)
    for work in [broadcast(tensor, group) for tensor in bucket.values()]:
        work.wait()


def receive(job: Job, group: dist.ProcessGroup) -> None:
    missing = sum(len(weight.parts) for weight in job.shards)
    while missing:
        shapes = announce({}, group)
        bucket = {name: torch.empty(shape, dtype=DTYPE) for name, shape in shapes.items()}
        works = [broadcast(tensor, group) for tensor in bucket.values()]
        # Each tensor is loaded while later ones travel, where slime's engines wait for them all.
        for (name, tensor), work in zip(bucket.items(), works, strict=True):
            work.wait()
            job.load(name, tensor)
        missing -= len(bucket)
