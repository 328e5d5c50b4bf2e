"""Parallel sizes, and the table of tensors that makes a model family. See docs/command.md."""

import enum
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field

from weightcast._core import Config
from weightcast._tensors import LatentHead, Role, Shape


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainerSizes:
    """A Megatron trainer's parallel sizes. Ranks are numbered in Megatron's order.

    `tp`, `pp`, `dp` and `ep` are the tensor, pipeline, data and expert parallel sizes. `vpp` is the
    number of virtual stages on each rank, and `etp` the experts' tensor parallel size.

    Attributes:
        first_layers: Megatron's `num_layers_in_first_pipeline_stage`, or 0 for as many as the other
            stages.
        last_layers: The same for the last stage. If both are 0, these two stages get fewer layers
            when the layers do not divide evenly.
    """

    tp: int = 1
    pp: int = 1
    vpp: int = 1
    dp: int = 1
    ep: int = 1
    etp: int = 1
    first_layers: int = 0
    last_layers: int = 0

    @property
    def ranks(self) -> int:
        return self.tp * self.dp * self.pp


@dataclass(frozen=True, slots=True, kw_only=True)
class RolloutSizes:
    """vLLM's parallel sizes. Within an engine, rank = (d * pp + stage) * tp + t.

    Attributes:
        dp: Data-parallel groups in one engine. Each has its own attention, and all share the
            experts.
        ep: 1, or `tp * dp` for `--enable-expert-parallel`.
        replicas: The number of engines.
    """

    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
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
    """How tensor parallelism cuts a tensor.

    Attributes:
        kv_heads: By rows, in whole key-value heads. Megatron interleaves them with the query heads,
            and vLLM repeats them if there are more ranks than heads.
        vocabulary: By rows, after Megatron or vLLM has padded the vocabulary.
    """

    none = "none"
    rows = "rows"
    columns = "columns"
    kv_heads = "kv_heads"
    vocabulary = "vocabulary"


@dataclass(slots=True)
class Row:
    """One tensor of the checkpoint. Rows that share a `megatron` or `vllm` name are fused there.

    Attributes:
        name: The name in the checkpoint. If it contains `{}`, there is one tensor per routed
            expert.
        megatron: The name in Megatron. For experts, `{}` is the expert's index within its rank.
        vllm: The name in vLLM, if it differs from `name`. Experts are stacked under one name.
        units: What the split dimension counts, such as heads. The parallel size must divide it.
        float32: If True, the trainer holds the tensor as float32, whatever the checkpoint's dtype.
        tied_to: For a row of the last stage, the name of the first stage's tensor that it is tied
            to.
        segments: For a tensor that is stored fused, the lengths of its pieces. Each is split
            separately.
        gated: If True, each unit is a query head followed by its gate. Megatron stores the gates
            after the queries of their group.
        shared_expert: vLLM leaves a shared expert whole on every rank once `tp`, `dp` and `ep` are
            all above 1.
    """

    name: str
    shape: Shape
    megatron: str
    _: KW_ONLY
    vllm: str = ""
    split: Split = Split.none
    units: Size = field(default_factory=Size)
    role: Role = Role.other
    float32: bool = False
    tied_to: str = ""
    head: LatentHead = field(default_factory=LatentHead)
    segments: list[int] = field(default_factory=list)
    gated: bool = False
    shared_expert: bool = False


class Place(enum.StrEnum):
    """Where in the model a `Block` is: before the decoder layers, in them, or after them."""

    first_stage = "first_stage"
    layers = "layers"
    last_stage = "last_stage"


@dataclass(slots=True)
class Block:
    """The tensors of one part of a model, such as its attention. `weightcast.blocks` has some.

    Attributes:
        rows: For `Place.layers`, names omit the prefixes `model.layers.N.` and `decoder.layers.N.`.
        in_layer: Takes a layer's index, and says whether that layer has the block. None means all.
        experts: The number of routed experts, if any row's name contains `{}`.
    """

    rows: list[Row]
    _: KW_ONLY
    place: Place = Place.layers
    in_layer: Callable[[int], bool] | None = None
    experts: Size = field(default_factory=Size)


@dataclass(slots=True)
class Table:
    """Lists every tensor of a model, and how Megatron and vLLM name and split each.

    Attributes:
        ignored_suffixes: Name endings of tensors that a checkpoint may store, but that are never
            sent.
        ignored_layers: The number of unused layers that a checkpoint may store after the model's
            last one.
        max_rollout_tp: A bound that vLLM's class for the family puts on `tp`.
        ignored_prefixes: Like `ignored_suffixes`, for the starts of names.
        layers: How many layers there are, if not the config's own `num_hidden_layers`.
    """

    blocks: list[Block]
    _: KW_ONLY
    ignored_suffixes: list[str] = field(default_factory=lambda: [".rotary_emb.inv_freq"])
    ignored_layers: int = 0
    max_rollout_tp: Size | None = None
    ignored_prefixes: list[str] = field(default_factory=list)
    layers: Size | None = None
    layer_prefix: str = "model.layers."
    megatron_layer_prefix: str = "decoder.layers."


@dataclass(frozen=True, slots=True)
class Family:
    """A model architecture, described by a table of its tensors.

    `Model`, `into_megatron` and the `sync` and `plan` commands need a family, as does
    `from_megatron` without a converter. `from_module` and servers with weightcast's plug-in need
    none.

    Attributes:
        name: The `model_type` in the configs of this family.
        table: Makes the table for one model, from that model's config.
        architecture: For a built-in family, its entry in the config's `architectures`.
        defaults: A JSON object: the values of fields that a config leaves out.
    """

    name: str
    table: Callable[[Config], Table]
    _: KW_ONLY
    architecture: str = ""
    defaults: str = "{}"
