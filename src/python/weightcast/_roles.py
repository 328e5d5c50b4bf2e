"""What a rank sends or receives."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field

import torch

from weightcast._layout import Parameter
from weightcast._server import Server
from weightcast._tensors import Shard, TensorSpec


@dataclass
class Stream:
    """Whole tensors that a trainer makes one after another, perhaps by gathering them.

    In each update and check, every trainer rank reads its stream to the end, on the calling thread
    and with no transfer in flight. So the n-th items of all ranks may share collectives.
    """

    open: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    """A tensor's memory may be reused once the next is asked for. A failure closes the iterator."""
    _: KW_ONLY
    manifest: Sequence[TensorSpec] | None = None
    """What every reading gives, in order. Without it, the Broadcaster first reads it once."""
    dtype_of: Callable[[TensorSpec], torch.dtype] | None = None
    """Declares casts, as `Shard.dtype` does. It is asked once for each tensor of the manifest."""


@dataclass(kw_only=True)
class Trainer:
    """What a rank sends: `shards`, `get_shards` or `stream`.

    Hooks, here and in Rollout, run on the thread that takes the update.
    """

    shards: Sequence[Shard] = ()
    """Ranks that hold the same elements share the sending. If they differ, the lowest sends."""
    get_shards: Callable[[], Iterable[Shard]] | None = None
    """For tensors that are offloaded or rebound. It gives the same boxes at every update."""
    stream: Stream | None = None
    ignore: Sequence[str] = ()
    """Tensors that engines may lack, as whole names in which `*` matches anything."""
    source_ready: Callable[[int], object] | None = None
    """Returns when the shards hold the version. Engines are still generating."""
    non_finite: Sequence[str] = ()
    """Tensors that may hold NaNs, or gain infinities, on purpose. They are named as in `ignore`."""
    config: str = ""
    """The text of the model's `config.json`, if it has one, for `Rollout.check_config`."""
    servers: Sequence[Server] = ()
    """The engines that act only on request. `attach` fills it in, on the first trainer rank."""
    untrained: Sequence[str] = ()
    """Tensors that training does not change, named as in `ignore`. An update omits them while every
    engine is known to hold them. Digests check that, so one that changes after all is sent."""
    gather: Callable[[], object] | None = None
    """Runs on every trainer rank in each update and check, just before `get_shards`. This is the
    place for collectives, since the constructor and `sleep` call `get_shards` without it."""
    gpu: int | None = None
    """The default for `Options.gpu`."""


@dataclass(kw_only=True)
class Memory:
    """What an engine gives up while it sleeps, under the tags `weights` and `kv_cache`."""

    kv_cache: Sequence[torch.Tensor] = ()
    """The KV cache, which every sleep drops."""
    buffers: Sequence[torch.Tensor] = ()
    """Tensors under the `weights` tag that are never sent, like rotary tables. Sleep keeps them."""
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
    """Drops what was computed from the old weights. It runs before the last vote, so an error fails
    the update. In staged mode the old weights are still in place when it runs."""
    resume: Callable[[int], object] | None = None
    memory: Memory = field(default_factory=Memory)
    check_config: Callable[[str], object] | None = None
    """Called with `Trainer.config` whenever this rank joins a trainer that has one, before
    `get_parameters`. A ModelError from it refuses that trainer, as a PlanError on every rank."""
    finish: Callable[[], object] | None = None
    """Derives what depends on several parameters, once all of them hold the new version. In staged
    mode that is after the commit."""
    stages_on_host: bool = False
    """In staged mode, keeps the new version in pinned host memory, not beside the parameters."""
    installs_on_request: bool = False
    """In staged mode, leaves the paused part of each update to the thread that calls
    `Broadcaster.install`. That part begins with a second call of `target_ready`."""
    gpu: int | None = None
    """The default for `Options.gpu`."""
