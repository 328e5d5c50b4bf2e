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

    Attributes:
        open: Starts one reading of the stream, which yields `(name, tensor)` pairs. A tensor's
            memory may be reused once the next is requested. A failure closes the iterator.
        manifest: The tensors that `open` yields, in order. Without it, the stream is read once to
            learn them.
        dtype_of: Returns the dtype in which a tensor is sent. It is called once for each tensor.
    """

    open: Callable[[], Iterable[tuple[str, torch.Tensor]]]
    _: KW_ONLY
    manifest: Sequence[TensorSpec] | None = None
    dtype_of: Callable[[TensorSpec], torch.dtype] | None = None


@dataclass(kw_only=True)
class Trainer:
    """The weights that a trainer rank sends. Give one of `shards`, `get_shards` and `stream`.

    `from_module`, `from_megatron` and the other adapters make a Trainer from a live model.

    Hooks, here and in Rollout, run on the thread that takes the update.

    Attributes:
        shards: This rank's parts of the weights. Ranks that hold the same elements share the work
            of sending them. If their values differ, the lowest rank's are sent.
        get_shards: Returns the shards at each update, for tensors that are offloaded or replaced in
            between. Their names, shapes and offsets must not change.
        stream: Yields whole tensors one at a time, in place of shards.
        ignore: Tensors that engines may lack, as whole names in which `*` matches anything.
        source_ready: Takes the version, and returns once the shards hold it. Engines are still
            generating.
        non_finite: Tensors that may hold NaNs, or gain infinities, on purpose. They are named as in
            `ignore`.
        config: The text of the model's `config.json`, if it has one, for `Rollout.check_config`.
        servers: Clients for the inference servers to update. `attach` sets it, on the first trainer
            rank.
        untrained: Tensors that training does not change, named as in `ignore`. An update omits them
            while every engine is known to hold them. Their checksums are still compared, and one
            that has changed is sent.
        gather: Runs on every trainer rank in each update and check, just before `get_shards`. This
            is the place for collectives, since the constructor and `sleep` call `get_shards`
            without it.
        gpu: The default for `Options.gpu`.
    """

    shards: Sequence[Shard] = ()
    get_shards: Callable[[], Iterable[Shard]] | None = None
    stream: Stream | None = None
    ignore: Sequence[str] = ()
    source_ready: Callable[[int], object] | None = None
    non_finite: Sequence[str] = ()
    config: str = ""
    servers: Sequence[Server] = ()
    untrained: Sequence[str] = ()
    gather: Callable[[], object] | None = None
    gpu: int | None = None


@dataclass(kw_only=True)
class Memory:
    """The memory that `Broadcaster.sleep` releases, under the tags `weights` and `kv_cache`.

    Attributes:
        kv_cache: The KV cache, which every sleep drops.
        buffers: Tensors under the `weights` tag that are never sent, like rotary tables. Sleep
            keeps them.
        unmap: A hook that takes a tag, and has the engine's allocator unmap that tag's GPU memory.
            Host memory needs no hook.
        map: A hook that takes a tag, and maps its GPU memory again.
    """

    kv_cache: Sequence[torch.Tensor] = ()
    buffers: Sequence[torch.Tensor] = ()
    unmap: Callable[[str], object] | None = None
    map: Callable[[str], object] | None = None


@dataclass(kw_only=True)
class Rollout:
    """The weights that an engine's rank receives, and the hooks that run around an update.

    `into_module`, `into_megatron` and `into_loader` make a Rollout for a live model.

    Attributes:
        get_parameters: Called once, with the tensors that the trainer offers. It returns more
            `parameters`.
        engine: Ranks with the same number form one engine. By default it is the number with which
            the rank joined.
        frozen: Tensors that keep their present values, named as in `Trainer.ignore`.
        initial_version: The version that the parameters hold already. Without it, the first update
            opens the gate.
        target_ready: Runs first in each update and check, while the engine generates. It may raise
            to refuse.
        pause: Stops generation, for an engine that does not use the gate. Calls alternate with
            `resume`.
        invalidate_caches: Drops what was computed from the old weights, such as a prefix cache. It
            runs before the commit, so an error fails the update. In staged mode the old weights are
            still in place then.
        resume: Takes the version that the engine now holds, and restarts generation after `pause`.
        memory: What `Broadcaster.sleep` releases besides the parameters.
        check_config: Called with `Trainer.config` whenever this rank joins a trainer that has one,
            before `get_parameters`. A ModelError from it refuses that trainer, as a PlanError on
            every rank.
        finish: Derives what depends on several parameters, once all of them hold the new version.
            In staged mode that is after the commit.
        stages_on_host: In staged mode, keeps the new version in pinned host memory, not beside the
            parameters.
        installs_on_request: In staged mode, leaves the paused part of each update to the thread
            that calls `Broadcaster.install`. That part begins with a second call of `target_ready`.
        gpu: The default for `Options.gpu`.
    """

    parameters: Sequence[Parameter] = ()
    get_parameters: Callable[[Sequence[TensorSpec]], Iterable[Parameter]] | None = None
    engine: int | None = None
    frozen: Sequence[str] = ()
    initial_version: int | None = None
    target_ready: Callable[[], object] | None = None
    pause: Callable[[], object] | None = None
    invalidate_caches: Callable[[], object] | None = None
    resume: Callable[[int], object] | None = None
    memory: Memory = field(default_factory=Memory)
    check_config: Callable[[str], object] | None = None
    finish: Callable[[], object] | None = None
    stages_on_host: bool = False
    installs_on_request: bool = False
    gpu: int | None = None
