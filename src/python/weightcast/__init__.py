"""Moves each new version of an LLM's weights from a trainer into its rollout engines."""

from weightcast import _torch_build  # noqa: F401  # first, since it finds `_core`

# isort: split
from weightcast import _logging, blocks  # noqa: F401  # importing _logging forwards the C++ log
from weightcast._broadcaster import Broadcaster
from weightcast._core import (
    Checkpoint,
    Config,
    Model,
    World,
    allocate_parameters,
    built_in_families,
    flashinfer_layout,
    fp8_layout,
    host_store,
    int4_layout,
    layout_rule,
    mla_layout,
    plain_layout,
    quantised_layout,
    shards_of,
    stored_fp8_layout,
    transposed_layout,
    write_safetensors,
)
from weightcast._derived import Derived, derived_parameter
from weightcast._errors import (
    AsleepError,
    CheckpointError,
    ChecksumError,
    ClosedError,
    DroppedError,
    EngineError,
    Error,
    HookError,
    InDoubtError,
    InternalError,
    LostRankError,
    MismatchError,
    ModelError,
    OutOfMemoryError,
    PlanError,
    RankError,
    TransportError,
    UsageError,
    WeightsError,
)
from weightcast._family import (
    Block,
    Family,
    Place,
    RolloutSizes,
    Row,
    Size,
    Split,
    Table,
    TrainerSizes,
)
from weightcast._gate import Gate
from weightcast._layout import Layout, LayoutRule, Overwrite, Parameter
from weightcast._mpi import mpi_world
from weightcast._options import Mode, Options, Schedule, Transport
from weightcast._pending import PendingUpdate
from weightcast._quantisation import Quantisation
from weightcast._report import DroppedEngine, Fleet, PhaseTimes, Report
from weightcast._roles import Memory, Rollout, Stream, Trainer
from weightcast._server import JoinInfo, Server
from weightcast._service import Service
from weightcast._store import join_engine, join_trainer
from weightcast._tensors import Box, LatentHead, LocalTensor, Part, Role, Shape, Shard, TensorSpec
from weightcast._versions import Versions, VersionSpan, versions_of

# The rest is built on the names above.
# isort: split
from weightcast._adapters.in_place import into_module, into_transformers
from weightcast._adapters.loader import into_loader
from weightcast._adapters.megatron import check_megatron, from_megatron, into_megatron
from weightcast._adapters.module import from_module
from weightcast._adapters.peft.alone import from_lora
from weightcast._adapters.receiver import TensorReceiver, TensorUpdate
from weightcast._adapters.stream import from_stream
from weightcast._engines._attachment import Attachment, attach
from weightcast._engines._status import ServerStatus
from weightcast._engines.sglang._client import SGLang
from weightcast._engines.vllm._client import VLLM
from weightcast._push._trainer import from_checkpoint

__all__ = [
    "VLLM",
    "AsleepError",
    "Attachment",
    "Block",
    "Box",
    "Broadcaster",
    "Checkpoint",
    "CheckpointError",
    "ChecksumError",
    "ClosedError",
    "Config",
    "Derived",
    "DroppedEngine",
    "DroppedError",
    "EngineError",
    "Error",
    "Family",
    "Fleet",
    "Gate",
    "HookError",
    "InDoubtError",
    "InternalError",
    "JoinInfo",
    "LatentHead",
    "Layout",
    "LayoutRule",
    "LocalTensor",
    "LostRankError",
    "Memory",
    "MismatchError",
    "Mode",
    "Model",
    "ModelError",
    "Options",
    "OutOfMemoryError",
    "Overwrite",
    "Parameter",
    "Part",
    "PendingUpdate",
    "PhaseTimes",
    "Place",
    "PlanError",
    "Quantisation",
    "RankError",
    "Report",
    "Role",
    "Rollout",
    "RolloutSizes",
    "Row",
    "SGLang",
    "Schedule",
    "Server",
    "ServerStatus",
    "Service",
    "Shape",
    "Shard",
    "Size",
    "Split",
    "Stream",
    "Table",
    "TensorReceiver",
    "TensorSpec",
    "TensorUpdate",
    "Trainer",
    "TrainerSizes",
    "Transport",
    "TransportError",
    "UsageError",
    "VersionSpan",
    "Versions",
    "WeightsError",
    "World",
    "allocate_parameters",
    "attach",
    "blocks",
    "built_in_families",
    "check_megatron",
    "derived_parameter",
    "flashinfer_layout",
    "fp8_layout",
    "from_checkpoint",
    "from_lora",
    "from_megatron",
    "from_module",
    "from_stream",
    "host_store",
    "int4_layout",
    "into_loader",
    "into_megatron",
    "into_module",
    "into_transformers",
    "join_engine",
    "join_trainer",
    "layout_rule",
    "mla_layout",
    "mpi_world",
    "plain_layout",
    "quantised_layout",
    "shards_of",
    "stored_fp8_layout",
    "transposed_layout",
    "versions_of",
    "write_safetensors",
]
