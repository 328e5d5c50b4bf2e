"""The schedule of vLLM and checkpoint-engine: rank 0 broadcasts from two buffers in turn."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from bench.baselines.job import Job, Step, broadcast
from bench.baselines.llama import DTYPE, Shape

ALIGNMENT = 16 // DTYPE.itemsize  # every size and offset here counts elements
IN_FLIGHT = 2
# vLLM's buffer of 1 GiB would swallow a small model whole, and packing would then overlap with
# nothing. A share of the model gives the pipeline that a large model gets.
BUCKETS = 16


@dataclass(frozen=True)
class Piece:
    """A tensor, or the run of its elements that one bucket has room for."""

    name: str
    shape: Shape
    start: int  # in the tensor
    view: Tensor  # of a buffer

    @property
    def stop(self) -> int:
        return self.start + len(self.view)


@dataclass(frozen=True)
class Bucket:
    pieces: list[Piece]
    message: Tensor


def prepare(job: Job) -> Step:
    trainers, group = job.tp_group(), job.broadcast_group()
    if job.is_trainer and job.rank != 0:
        return lambda: job.help_gather(trainers)
    shapes = {name: shape for weight in job.shards for name, shape in weight.parts.items()}
    buckets = plan(shapes)
    if job.rank == 0:
        return lambda: send(job, buckets, trainers, group)
    scratch = torch.zeros(max(map(math.prod, shapes.values())), dtype=DTYPE)
    return lambda: receive(job, buckets, scratch, group)


def aligned(count: int) -> int:
    return count + -count % ALIGNMENT


def plan(shapes: dict[str, Shape]) -> list[Bucket]:
    """Every rank makes the same cuts once, so a step sends no metadata."""
    total = sum(aligned(math.prod(shape)) for shape in shapes.values())
    capacity = aligned(math.ceil(total / BUCKETS))
    buffers = torch.zeros(IN_FLIGHT, capacity, dtype=DTYPE)
    buckets = [
        Bucket([], buffers[index % IN_FLIGHT, : total - start])
        for index, start in enumerate(range(0, total, capacity))
    ]
    position = 0
    for name, shape in shapes.items():
        start, count = 0, math.prod(shape)
        while start < count:
            index, offset = divmod(position + start, capacity)
            view = buckets[index].message[offset : offset + count - start]
            buckets[index].pieces.append(Piece(name, shape, start, view))
            start += len(view)
        position += aligned(count)
    return buckets


def send(
    job: Job, buckets: list[Bucket], trainers: dist.ProcessGroup, group: dist.ProcessGroup
) -> None:
    tensors = job.gather(trainers)
    works: list[dist.Work] = []
    for bucket in buckets:
        if len(works) == IN_FLIGHT:
            works.pop(0).wait()
        for piece in bucket.pieces:
            if piece.start == 0:
                _, tensor = next(tensors)
            piece.view.copy_(tensor.view(-1)[piece.start : piece.stop])
        works.append(broadcast(bucket.message, group))
    for work in works:
        work.wait()


def receive(job: Job, buckets: list[Bucket], scratch: Tensor, group: dist.ProcessGroup) -> None:
    works = [broadcast(bucket.message, group) for bucket in buckets[:IN_FLIGHT]]
    for index, bucket in enumerate(buckets):
        works.pop(0).wait()
        for piece in bucket.pieces:
            unpack(job, piece, scratch)
        if index + IN_FLIGHT < len(buckets):
            works.append(broadcast(buckets[index + IN_FLIGHT].message, group))


def unpack(job: Job, piece: Piece, scratch: Tensor) -> None:
    """An engine loads only whole tensors, so one that was cut is put together in `scratch`."""
    count = math.prod(piece.shape)
    if len(piece.view) == count:
        job.load(piece.name, piece.view.view(piece.shape))
        return
    scratch[piece.start : piece.stop] = piece.view
    if piece.stop == count:
        job.load(piece.name, scratch[:count].view(piece.shape))
