"""The extension. Whatever `weightcast` does not export is internal."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NoReturn, TypeAlias, final

import torch
import torch.distributed as dist

from weightcast._errors import Error
from weightcast._family import Block, Family, RolloutSizes, Size, TrainerSizes
from weightcast._layout import Layout, LayoutRule, Overwrite, Parameter
from weightcast._options import Options, Transport
from weightcast._quantisation import Quantisation
from weightcast._report import Fleet, Report
from weightcast._roles import Rollout, Trainer
from weightcast._server import Server
from weightcast._tensors import LocalTensor, Shape, Shard, TensorSpec

_Path: TypeAlias = str | os.PathLike[str]

_BUILD_ID: int

# The log

def forward_log(emit: Callable[[bool, bytes, float], object]) -> None:
    """`emit` gets each line: whether it is a warning, its text, and its `time.time()`."""

# Tensors and checkpoints

def check_tensor(name: str, tensor: torch.Tensor) -> None: ...
def shards_of(local: LocalTensor, data: torch.Tensor) -> list[Shard]:
    """One shard for each part of `local`, as views of `data`, which has its shape and dtype."""

def survey_module(
    model: torch.nn.Module, before_reading: Callable[[torch.nn.Module], bool]
) -> tuple[list[torch.Tensor], int | None]:
    """`before_reading` gets each module with `state_dict` pre-hooks. False gives no digest."""

_Row: TypeAlias = tuple[str, Shape, Shape, Shape, int, Shape, Sequence[int], torch.dtype | None]

@final
class ShardTable:
    """Where shards lie in some tensors, which it does not keep.

    A row has a shard's name, whole shape, offset and extent; its source's number, the offset there
    and the source's dimension for each of its own, or -1; and what a castable source is sent as.
    """

    def __init__(self, source_shapes: Iterable[Shape], rows: Iterable[_Row]) -> None: ...
    def misfits(self, sources: list[torch.Tensor]) -> list[int]:
        """The numbers of the sources that are not dense, plain tensors of their shapes."""
    def shards(self, sources: list[torch.Tensor], more: list[Shard]) -> TableShards: ...

@final
class TableShards:
    """The core takes these from `get_shards` with no Python object for each."""

    def __iter__(self) -> Iterator[Shard]: ...

@final
class Checkpoint:
    """A folder with one safetensors file, or an index and many. Any number of threads may read."""

    @staticmethod
    def open(folder: _Path, expected: Iterable[TensorSpec] = ()) -> Checkpoint:
        """Reads no weights. Fused experts are listed one by one if `expected` names them so."""
    def tensors(self) -> list[TensorSpec]:
        """In order of name."""
    def read(self, shard: Shard) -> None:
        """Fills the shard's view, converting to its dtype, and reads no byte outside its box."""
    def fingerprint(self) -> int:
        """A hash of every name, dtype and shape, and of 64 KiB of values at most."""

def write_safetensors(
    path: _Path, tensors: Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]
) -> None:
    """Takes any strides and any device. `path` gets the whole file, or is left as it was."""

# Layouts. docs/layouts.md gives their formulas.

@final
class BuiltInLayout(Layout):
    def in_place(self) -> bool: ...
    def invertible(self) -> bool: ...
    def stageable(self) -> bool: ...
    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]: ...
    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]: ...
    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None: ...

def check_quantisation(quantisation: Quantisation) -> None: ...
def needs_largest(quantisation: Quantisation) -> bool: ...
def quantised_outputs(quantisation: Quantisation, weight: TensorSpec) -> list[TensorSpec]: ...
def quantise(
    quantisation: Quantisation, weight: torch.Tensor, largest: torch.Tensor | None
) -> list[torch.Tensor]: ...
def default_restore(parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]: ...
def plain_layout() -> Layout:
    """The runtime form is the canonical one, and copies land in place."""

def layout_rule(names: str) -> LayoutRule:
    """The rule for a comma-separated list of built-in names, such as "fp8-block,mla"."""

def quantised_layout(quantisation: Quantisation) -> Layout:
    """Quantises a weight. The runtime tensors are the quantisation's outputs."""

def fp8_layout(scales: Literal["block", "block_ue8m0", "channel", "tensor"] = "block") -> Layout:
    """Quantises to float8_e4m3fn. The runtime tensors are the codes and their scales."""

def int4_layout() -> Layout:
    """Quantises to compressed-tensors' symmetric INT4, in groups of 32 columns."""

def stored_fp8_layout() -> Layout:
    """For a weight that arrives as float8_e4m3fn, followed by its scale."""

def transposed_layout(first: Layout = ...) -> Layout:
    """What `first` gives, by default the plain form, with the last two dimensions exchanged."""

def flashinfer_layout() -> Layout:
    """The blocks that FlashInfer's TRT-LLM kernels read, for bfloat16 experts."""

def mla_layout(first: Layout = ...) -> Layout:
    """A `kv_b_proj` lands in place, and `W_UK_T` and `W_UV` are derived from it."""

def parameter_from_shards(name: str, shards: Sequence[Shard]) -> Parameter: ...
def allocate_parameter(
    canonical: Sequence[LocalTensor], layout: Layout, device: torch.device | str
) -> Parameter: ...
def allocate_parameters(
    tensors: Iterable[LocalTensor],
    rule: LayoutRule | None = None,
    device: torch.device | str = "cpu",
) -> list[Parameter]:
    """One parameter for each weight that `Model.rollout_tensors` lists; plain without a rule."""

# Models

@final
class Config:
    """The fields of a `config.json`. A wrong one raises ModelError, which names it.

    Except in `size` and `object`, an absent or null field is zero, false or empty.
    """

    @property
    def origin(self) -> str: ...
    def has(self, field: str) -> bool:
        """Whether the field is there and not null."""
    def size(self, field: str, fallback: Size | None = None) -> Size:
        """A positive number, which must be there unless there is a fallback."""
    def count(self, field: str) -> int: ...
    def counts(self, field: str) -> list[int]: ...
    def flag(self, field: str) -> bool: ...
    def string(self, field: str) -> str: ...
    def strings(self, field: str) -> list[str]: ...
    def object(self, field: str) -> Config: ...
    def fields(self) -> list[str]: ...
    def refuse(self, reason: str) -> NoReturn:
        """Raises ModelError, with the file's name before `reason`."""

def embedding(config: Config) -> Block: ...
def head(config: Config) -> Block:
    """The final norm and the head, which follows `tie_word_embeddings`."""

def attention(
    config: Config,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    qk_norm: bool = False,
    output_gate: bool = False,
) -> Block:
    """Grouped-query attention, and the norm before it."""

def latent_attention(config: Config) -> Block:
    """DeepSeek's multi-head latent attention, and the norm before it."""

def gated_delta_net(config: Config, *, quantised: bool = False) -> Block:
    """Qwen3.5's linear attention, and the norm before it. `quantised` is for an FP8 checkpoint."""

def dense_mlp(config: Config, *, bias: bool = False) -> Block:
    """A gated MLP, and the norm before it."""

def experts(
    config: Config,
    *,
    count: Size,
    intermediate: Size,
    shared_intermediate: Size | None = None,
    router_bias: bool = False,
    module: str = "mlp",
    gate: str = "gate_proj",
    up: str = "up_proj",
    down: str = "down_proj",
    shared: str = "shared_experts",
    shared_gate: bool = False,
) -> Block:
    """A router, routed and shared experts, and the norm before them, by the checkpoint's names."""

def built_in_families() -> list[Family]: ...
def explain_names(offered: list[str], wanted: list[str]) -> str | None:
    """Why the two sides' whole lists of names differ and what to do, if the cause is known."""

@final
class Model:
    """A model's tensors, and how each side shards them."""

    @staticmethod
    def open(folder: _Path, family: Family | str | None = None) -> Model:
        """Reads a folder's `config.json`. A `family` overrides its `model_type`."""
    @staticmethod
    def parse(json: str, family: Family | str | None = None) -> Model:
        """The same, from the text of a `config.json`."""
    @property
    def family(self) -> str: ...
    def tensors(self) -> list[TensorSpec]:
        """Every tensor, as the checkpoint names and shapes it."""
    def adopt(self, stored: Iterable[TensorSpec]) -> None:
        """Checks a checkpoint's tensors against the model, and takes their dtypes."""
    def ignored(self) -> list[str]:
        """The stored tensors that the last `adopt` knew to be harmless and left out."""
    def check(self, sizes: TrainerSizes | RolloutSizes) -> None:
        """Raises ModelError unless Megatron, or vLLM, can shard the model in this way."""
    def trainer_tensors(self, sizes: TrainerSizes, rank: int) -> list[LocalTensor]:
        """What a trainer rank holds, under Megatron's names."""
    def rollout_tensors(self, sizes: RolloutSizes, rank: int) -> list[LocalTensor]:
        """What a rank of an engine holds, under vLLM's names."""

# Worlds

@final
class World:
    """The processes that take part in updates. It serves one Broadcaster at a time."""

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...

@final
class OwnStore: ...

HAS_MPI: bool

def running_mpi() -> str | None: ...
def mpi_world(handle: int) -> World: ...
def host_store(address: str = "127.0.0.1", port: int = 0) -> tuple[dist.Store, int]:
    """Starts a TCPStore that listens on `address` alone, and gives it with its port."""

def derive_key(purpose: str) -> bytes:
    """A key for one purpose, which follows from the job's default secret."""

def host_own_store(address: str, port: int) -> OwnStore: ...
def connect_own_store(address: str, port: int, options: dict[str, object]) -> OwnStore: ...
def join_trainer(
    store: dist.Store | OwnStore, rank: int, size: int, engines: int, options: dict[str, object]
) -> World: ...
def join_engine(
    store: dist.Store | OwnStore, engine: int, rank: int, size: int, options: dict[str, object]
) -> World: ...

# The Broadcaster

@final
class Stop:
    def __init__(self) -> None: ...
    def request(self) -> None: ...
    @property
    def requested(self) -> bool: ...

@final
class Step:
    @property
    def version(self) -> int: ...
    def leave(self) -> None: ...

@final
class Gate:
    def try_enter(self, timeout: float) -> Step | None: ...
    @property
    def version(self) -> int | None: ...
    @property
    def invalidations(self) -> int: ...

@final
class PendingUpdate:
    def wait_source_free(self, timeout: float) -> bool: ...
    def when_done(self, callback: Callable[[], object]) -> None: ...
    def source_free(self) -> bool: ...
    def result(self) -> Report: ...

def is_library_thread() -> bool: ...

@final
class Broadcaster:
    @staticmethod
    def make(
        world: World,
        trainer: Trainer | None,
        rollout: Rollout | None,
        options: Options,
        give_up: Stop,
    ) -> Broadcaster: ...
    def close(self) -> None: ...
    def update(self, version: int, only: Iterable[str] | None) -> Report: ...
    def update_async(self, version: int, only: Iterable[str] | None) -> PendingUpdate: ...
    def leave(self) -> None: ...
    def check(self) -> None: ...
    def together(self, work: Callable[[], object]) -> None: ...
    def update_paused(self, version: int, only: Iterable[str] | None) -> Report: ...
    def resume_servers(self) -> None: ...
    def catch_up(self) -> Report: ...
    def fleet(self) -> Fleet: ...
    def add_server(self, server: Server) -> None: ...
    def remove_server(self, engine: int) -> None: ...
    def install(self, after: int) -> None: ...
    def receive(self, stop: Stop, after: int) -> Report | None: ...
    def serve(
        self, stop: Stop, on_update: Callable[[Report], object], on_error: Callable[[Error], object]
    ) -> None: ...
    def sleep(self, level: int) -> None: ...
    def wake_up(self, tags: Iterable[str]) -> None: ...
    def forget_delta_base(self) -> None: ...
    def release(self) -> None: ...
    def gate(self) -> Gate: ...
    def ticket(self) -> int: ...
    def transport(self) -> Transport: ...

# The command

def run_command(arguments: list[bytes]) -> int: ...
