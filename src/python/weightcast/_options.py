"""How an update travels."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

Mode: TypeAlias = Literal["in_place", "staged"]
Schedule: TypeAlias = Literal["relay", "broadcast"]
Transport: TypeAlias = Literal["auto", "mpi", "nccl", "ucx", "torch"]


@dataclass(kw_only=True)
class Options:
    """Alike on all ranks, but for `join_timeout`, `trace`, `gpu`, `on_wait` and where noted."""

    mode: Mode = "in_place"
    """With "staged", engines generate while a second copy arrives, and pause for one local copy."""
    schedule: Schedule = "relay"
    transport: Transport = "auto"
    share_rings: bool = True
    """Ranks that share a GPU, or have none and share a host, may read one another's rings."""
    checksums: bool = True
    """No update commits unless each bucket arrived with the checksum that its source made."""
    delta: bool = False
    """Sends only what changed. Each trainer rank keeps a copy of what it sends, in host memory."""
    delta_base_on_gpu: bool = False
    """A trainer rank on a GPU keeps that copy there, and so compares faster. Ranks may differ."""
    bucket_bytes: int | None = None
    """The largest message. The result never depends on it. Without it, the plan chooses one."""
    ring_slots: int = 8
    """Buckets that a rank holds at once: 2 to 256."""
    max_open_bytes: int = 1 << 30
    """A rank's scratch for layouts. It also bounds what a trainer rank holds of a stream."""
    timeout: float = 120.0
    """An update fails once a rank has been silent for this long, or none has made progress."""
    join_timeout: float = 1800.0
    """How long the constructor waits for the other ranks, which may still be loading."""
    min_engines: int | None = None
    """An update drops an engine that has lost a rank if this many are left. Otherwise it fails."""
    trace: str | os.PathLike[str] | None = None
    """A file to which the first trainer rank writes a timeline of all ranks, for Perfetto."""
    gpu: int | None = None
    """This rank's CUDA device. By default that of its tensors; name it if all are on the host."""
    on_wait: Callable[[], object] | None = None
    """Runs about ten times a second in any wait. By raising, it makes this rank give up."""
