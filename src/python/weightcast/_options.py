"""The settings of a Broadcaster or an attachment."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["in_place", "staged"]
Schedule: TypeAlias = Literal["relay", "broadcast"]
Transport: TypeAlias = Literal["auto", "mpi", "nccl", "ucx", "torch"]


@dataclass(kw_only=True)
class Options:
    """Settings for `Broadcaster` and `attach`. Times are in seconds.

    All ranks must give the same values, except for `join_timeout`, `trace`, `gpu`, `on_wait` and
    `delta_base_on_gpu`.

    Attributes:
        mode: With "in_place", engines pause for the whole transfer. With "staged", they generate
            while a second copy of the weights arrives, and pause only for a local copy.
        schedule: With "relay", a bucket passes along the ranks that need it, and enters each node
            once. With "broadcast", every bucket goes to every rank.
        transport: What carries the weights. If every rank has a GPU, "auto" means NCCL in place,
            and in staged mode UCX where it has RDMA or CUDA IPC. Otherwise it means the World's own
            transport: "mpi", or "torch" for TCP or the backend that `join_trainer` was given.
        share_rings: Lets ranks on one GPU, or ranks without a GPU on one host, read each other's
            buffers.
        checksums: Verifies each bucket's checksum on arrival. A mismatch fails the update.
        delta: Sends only what changed. Each trainer rank keeps a copy of what it sends, in host
            memory.
        delta_base_on_gpu: Keeps the copy for `delta` on this rank's GPU, where the comparison is
            faster.
        bucket_bytes: The size of the largest message. By default the plan chooses it.
        ring_slots: The number of buckets that a rank holds at once, from 2 to 256.
        max_open_bytes: Bounds a rank's temporary memory for layouts, and what a trainer rank holds
            of a stream.
        timeout: An update fails once a rank has been silent for this long, or none has made
            progress.
        join_timeout: How long the constructor waits for the other ranks, which may still be
            loading.
        min_engines: If this is set, an update goes on without an engine that has lost a rank,
            provided that this many engines are left. Otherwise the update fails.
        trace: A file to which the first trainer rank writes a timeline of all ranks, for Perfetto.
        gpu: This rank's CUDA device. By default that of its tensors; name it if all are on the
            host.
        on_wait: A hook that runs about ten times a second while this rank waits. It may raise to
            give up.
    """

    mode: Mode = "in_place"
    schedule: Schedule = "relay"
    transport: Transport = "auto"
    share_rings: bool = True
    checksums: bool = True
    delta: bool = False
    delta_base_on_gpu: bool = False
    bucket_bytes: int | None = None
    ring_slots: int = 8
    max_open_bytes: int = 1 << 30
    timeout: float = 120.0
    join_timeout: float = 1800.0
    min_engines: int | None = None
    trace: str | os.PathLike[str] | None = None
    gpu: int | None = None
    on_wait: Callable[[], object] | None = None
