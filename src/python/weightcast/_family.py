"""Parallel sizes, and the table of tensors that makes a model family. See docs/models.md."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from weightcast._core import Config
from weightcast._tensors import LatentHead, Role, Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainerSizes:
    """Megatron's parallel sizes. Its ranks are in Megatron's order."""

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int = 1
    first_layers: int = 0
    """Megatron's `num_layers_in_first_pipeline_stage`, or 0 for a share like the others'."""
    last_layers: int = 0
    """The same for the last stage. If both are 0, these two stages absorb any shortfall."""

    @property
    def ranks(self) -> int:
        return self.tp * self.dp * self.pp


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutSizes:
    """vLLM's parallel sizes. Within an engine, rank = (d * pp + stage) * tp + t."""

    tp: int = 1
    pp: int = 1
    dp: int = 1
    """Data-parallel groups within one engine. Each has its own attention; all share the experts."""
    ep: int = 1
    """1, or `tp * dp` for `--enable-expert-parallel`."""
    replicas: int = 1

    @property
    def ranks_per_engine(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def ranks(self) -> int:
        return self.ranks_per_engine * self.replicas


@dataclass(frozen=True, slots=True)
class Size:
    """A number, and the field of `config.json` that it came from, for messages."""

    value: int = 0
    name: str = ""


class Split(enum.StrEnum):
    """How tensor parallelism cuts a tensor."""

    none = "none"
    rows = "rows"
    columns = "columns"
    kv_heads = "kv_heads"
    """By rows; Megatron interleaves what is fused with it, and vLLM may repeat heads."""
    vocabulary = "vocabulary"
    """By rows, after each side's padding."""


@dataclass(slots=True)
class Row:
    """One tensor of the checkpoint. Rows with the same name on one side are fused there."""

    name: str
    """In the checkpoint. With `{}` in it, the row stands for one tensor per routed expert."""
    shape: Shape
    megatron: str
    """For experts, `{}` is the number within the rank."""
    _: KW_ONLY
    vllm: str = ""
    """Empty means `name`. Experts are stacked under one name."""
    split: Split = Split.none
    units: Size = field(default_factory=Size)
    """What the split dimension counts, such as heads. The parallel size must divide it."""
    role: Role = Role.other
    float32: bool = False
    """The trainer holds it as float32, whatever the checkpoint's dtype."""
    tied_to: str = ""
    """For a row of the last stage: the first stage's tensor that it shares."""
    head: LatentHead = field(default_factory=LatentHead)
    segments: list[int] = field(default_factory=list)
    """For a tensor that is stored fused: the lengths of its pieces, which are cut one by one."""
    gated: bool = False
    """Each unit is a query head and then its gate, which Megatron puts after a group's queries."""
    shared_expert: bool = False
    """vLLM leaves a shared expert whole on every rank once `tp`, `dp` and `ep` are all above 1."""


class Place(enum.StrEnum):
    first_stage = "first_stage"
    layers = "layers"
    last_stage = "last_stage"


@dataclass(slots=True)
class Block:
    rows: list[Row]
    """In layers, names leave out `model.layers.N.` and `decoder.layers.N.`."""
    _: KW_ONLY
    place: Place = Place.layers
    in_layer: Callable[[int], bool] | None = None
    """Which layers have it; None means all."""
    experts: Size = field(default_factory=Size)
    """How many routed experts there are, if any row is theirs."""


@dataclass(slots=True)
class Table:
    blocks: list[Block]
    _: KW_ONLY
    ignored_suffixes: list[str] = field(default_factory=lambda: [".rotary_emb.inv_freq"])
    """Endings of the names of tensors that checkpoints may store and nobody needs."""
    ignored_layers: int = 0
    """How many layers a checkpoint may store after the last one, for nobody to use."""
    max_rollout_tp: Size | None = None
    """A bound that vLLM's class for the family puts on `tp`."""
    ignored_prefixes: list[str] = field(default_factory=list)
    """Like `ignored_suffixes`, for the starts of names."""
    layers: Size | None = None
    """How many layers there are, if not the config's own `num_hidden_layers`."""
    layer_prefix: str = "model.layers."
    megatron_layer_prefix: str = "decoder.layers."


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    """Its `model_type`."""
    table: Callable[[Config], Table]
    _: KW_ONLY
    architecture: str = ""
    """For a built-in one, its entry in `architectures`."""
    defaults: str = "{}"
    """A JSON object: the values of fields that a config leaves out."""
