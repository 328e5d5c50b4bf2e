"""What a rank sends or receives, and how an update travels."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

import torch

from weightcast._layout import Parameter
from weightcast._tensors import Shard, TensorSpec

Mode: TypeAlias = Literal["in_place", "staged"]
Schedule: TypeAlias = Literal["relay", "broadcast"]
Transport: TypeAlias = Literal["auto", "mpi", "nccl", "torch"]


@dataclass
class Stream:
    """Whole tensors that a trainer makes one after another, perhaps by gathering them.

    In each update and check, every trainer rank reads its stream to the end, on the calling thread
    and while it has nothing on the wire. So the n-th items of all ranks may share collectives.
    """

    open: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    """A tensor's memory may be reused once the next is asked for. A failure closes the iterator."""
    _: KW_ONLY
    manifest: Sequence[TensorSpec] | None = None
    """What every reading gives, in order. Without it, the Broadcaster first reads it once."""


@dataclass(kw_only=True)
class Trainer:
    """What a rank sends: `shards`, `get_shards` or `stream`.

    Hooks, here and in Rollout, run on the thread that takes the update.
    """

    shards: Sequence[Shard] = ()
    """Ranks that hold the same elements must hold the same values, and share the sending."""
    get_shards: Callable[[], Iterable[Shard]] | None = None
    """For tensors that are offloaded or rebound. It gives the same boxes at every update."""
    stream: Stream | None = None
    ignore: Sequence[str] = ()
    """Tensors that engines may lack, as whole names in which `*` matches anything."""
    source_ready: Callable[[int], object] | None = None
    """Returns when the shards hold the version. Engines are still generating."""
    gpu: int | None = None
    """The default for `Options.gpu`."""


@dataclass(kw_only=True)
class Memory:
    """What an engine gives up while it sleeps, under the tags `weights` and `kv_cache`."""

    kv_cache: Sequence[torch.Tensor] = ()
    """Dropped by any sleep."""
    buffers: Sequence[torch.Tensor] = ()
    """Lie among the weights, but nobody sends them: rotary tables, say. Any sleep keeps them."""
    unmap: Callable[[str], object] | None = None
    """The engine's allocator unmaps and maps a tag's GPU memory. Host memory needs no hook."""
    map: Callable[[str], object] | None = None


@dataclass(kw_only=True)
class Rollout:
    """What a rank receives."""

    parameters: Sequence[Parameter] = ()
    get_parameters: Callable[[Sequence[TensorSpec]], Iterable[Parameter]] | None = None
    """Called once, with the tensors that the trainer offers. It adds to `parameters`."""
    engine: int | None = None
    """Ranks with one number generate together. By default, that with which the rank joined."""
    frozen: Sequence[str] = ()
    """Tensors that keep their present values, named as in `Trainer.ignore`."""
    initial_version: int | None = None
    """Says that the parameters are already loaded. Otherwise the first update opens the gate."""
    target_ready: Callable[[], object] | None = None
    """Runs first in each update and check, while the engine generates. It raises to refuse."""
    pause: Callable[[], object] | None = None
    """Stops an engine that does not pass the gate. It alternates with `resume`."""
    invalidate_caches: Callable[[], object] | None = None
    """Drops what was computed from the old weights. It runs before the last vote, so it can fail
    it. In staged mode the old weights are then still in place."""
    resume: Callable[[int], object] | None = None
    memory: Memory = field(default_factory=Memory)
    gpu: int | None = None
    """The default for `Options.gpu`."""


@dataclass(kw_only=True)
class Options:
    """The same on every rank, except for `join_timeout`, `trace`, `gpu` and `on_wait`."""

    mode: Mode = "in_place"
    """With "staged", engines generate while a second copy arrives, and pause for one local copy."""
    schedule: Schedule = "relay"
    transport: Transport = "auto"
    share_rings: bool = True
    """Ranks that share a GPU, or without NCCL a host, read buckets from one another's rings."""
    checksums: bool = True
    """No update commits unless each bucket arrived with the checksum that its source made."""
    delta: bool = False
    """Sends only what changed. Each trainer rank keeps a copy of what it sends, in host memory."""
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


@dataclass(frozen=True, slots=True, kw_only=True)
class DroppedEngine:
    """An engine that the job went on without."""

    engine: int | None
    """Its number, if it had one."""
    ranks: list[int]
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseTimes:
    """Seconds, which add up to those of the update."""

    prepare: float
    """Until every rank had come, planned and found its tensors."""
    drain: float
    """Until the last generation step had ended."""
    transfer: float
    """Until the last rank had post-processed."""
    resume: float
    """In staged mode, with the local copy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The same on every rank. Bytes are payload between ranks, with what a rank relays."""

    version: int
    seconds: float
    """From the announcement until the last rank had resumed."""
    pause_seconds: float
    """The longest that this update kept any gate shut."""
    phases: PhaseTimes
    slowest_rank: int
    """The rank that spent longest on its own work, as against waiting for others."""
    slowest_seconds: float
    bytes_sent_max: int
    bytes_received_max: int
    buckets: int
    delta_buckets: int
    """Of those, the ones that carried only changes."""
    engines: int
    """How many now serve `version`."""
    dropped: list[DroppedEngine]
    """Since the last update that succeeded."""
    joined: list[int]
    """The numbers of the engines that this update admitted."""
    changed: bool
    """False if it sent no bytes, or the same as the update before."""
    is_check: bool
    """`receive()` took part in a `check()`, which passed, and not in an update."""
