"""Pairs each tensor of a live Megatron model with its entry in the tables."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightcast import Box, LocalTensor, ModelError, Part, Shard, TensorSpec, _core, shards_of
from weightcast._adapters.megatron._state import Member, memory_of, prefixed, state_of
from weightcast._adapters.megatron._tables import EMBEDDING, HEAD, Section, Tables
from weightcast._adapters.module import Getter
from weightcast._names import Names
from weightcast._text import abridged

# Maps other layer specs' names to the tables' names. An exact match is tried first.
_ALIASES = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
    "self_attention.q_layernorm.weight": "self_attention.linear_q_up_proj.layer_norm_weight",
    "self_attention.kv_layernorm.weight": "self_attention.linear_kv_up_proj.layer_norm_weight",
    "decoder.final_norm.weight": "decoder.final_layernorm.weight",
}
_SEQUENTIAL_EXPERT = re.compile(r"mlp\.experts\.local_experts\.(\d+)\.(.+)")
_LAYER = re.compile(r"decoder\.layers\.\d+\.")
# The local spec cuts these by rows, and Transformer Engine's keeps them whole.
_DOWN_PROJECTIONS = (
    "self_attention.linear_q_down_proj.weight",
    "self_attention.linear_kv_down_proj.weight",
)


@dataclasses.dataclass(frozen=True)
class Slot(Member):
    """A member, with what the tables say that it holds."""

    expected: LocalTensor

    def local(self, dtype: torch.dtype) -> LocalTensor:
        """Describes the tensor as `dtype`. A dtype other than the checkpoint's declares a cast."""
        spec = TensorSpec(self.name, dtype, self.expected.spec.shape)
        return LocalTensor(spec, self.expected.parts, padding=self.expected.padding)


def find_slots(models: Sequence[Any], tables: Tables, skip: Names) -> list[Slot]:
    """A slot for each tensor that `skip` does not name, or one ModelError with every fault."""
    matcher = _SlotMatcher(tables, skip)
    for prefix, model in prefixed(models):
        _check_agreement(model, tables)
        matcher.add(model, prefix)
    matcher.refuse_faults()
    return matcher.slots


def shards_in(slots: Sequence[Slot], get: Getter | None) -> Iterator[Shard]:
    for slot in slots:
        data = slot.memory(get)
        yield from shards_of(slot.local(data.dtype), data)


class _SlotMatcher:
    def __init__(self, tables: Tables, skip: Names) -> None:
        self.slots: list[Slot] = []
        self._tables = tables
        self._skip = skip
        self._unknown: list[str] = []
        self._missing: list[str] = []
        self._misshapen: list[str] = []
        self._wrapped: list[str] = []

    def add(self, model: Any, prefix: str) -> None:
        unclaimed = _sections(model, self._tables)
        for path, tensor in state_of(model):
            name = prefix + path
            layer = match[0] if (match := _LAYER.match(path)) else ""
            expected = self._claim(unclaimed[layer], path.removeprefix(layer), tensor)
            if name in self._skip:
                continue
            if expected is None:
                self._unknown.append(name)
            elif type(memory_of(tensor)) is not torch.Tensor:
                self._wrapped.append(f"{name} is a {type(tensor).__name__}")
            elif tuple(tensor.shape) != expected.spec.shape:
                wanted = list(expected.spec.shape)
                self._misshapen.append(f"{name} is {list(tensor.shape)} and not {wanted}")
            else:
                self.slots.append(Slot(name, model, path, expected))
        names = (prefix + layer + rest for layer, section in unclaimed.items() for rest in section)
        self._missing += [name for name in names if name not in self._skip]

    def _claim(self, section: Section, name: str, tensor: torch.Tensor) -> LocalTensor | None:
        """Takes a live tensor's entry out of the section, and fits it to the model's choices."""
        if match := _SEQUENTIAL_EXPERT.fullmatch(name):
            name = f"mlp.experts.{match[2]}{match[1]}"
        elif name not in section:
            name = _ALIASES.get(name, name)

        if name.startswith("mlp.experts.") and f"{name}0" in section:  # a single grouped tensor
            return _stacked([section.pop(it) for it in list(section) if it.startswith(name)])

        expected = section.pop(name, None)
        if expected is None or tensor.dim() != 2:
            return expected
        is_cut = name in _DOWN_PROJECTIONS and tuple(tensor.shape) != expected.spec.shape
        if is_cut or name in (EMBEDDING, HEAD):
            whole = expected.parts[0].tensor
            least = -(-whole.shape[0] // self._tables.tp)
            return _rows(whole, least if is_cut else max(least, len(tensor)), self._tables.tp_rank)
        return expected

    def refuse_faults(self) -> None:
        faults = {
            "No rule maps": self._unknown,
            "Missing": self._missing,
            "Wrongly shaped": self._misshapen,
            "Not plain memory": self._wrapped,
        }
        if found := [f"{kind}: {abridged(names)}." for kind, names in faults.items() if names]:
            raise ModelError(
                f"the Megatron model does not fit the {self._tables.family} config. "
                f"{' '.join(found)} {self._advice()}"
            )

    def _advice(self) -> str:
        """Advises `skip` only if extra tensors are the model's sole fault."""
        fitting = [slot.name for slot in self.slots]
        if cause := _core.explain_names(fitting + self._unknown, fitting + self._missing):
            return f"The cause is that {cause}"
        if self._missing or self._misshapen or self._wrapped:
            return "Give the config that belongs to the model, and keep its parameters unquantised"
        return (
            "If engines do not compute with these tensors, name them in skip, as in "
            'skip=["mtp.*"] for multi-token prediction'
        )


def _layers_per_block(model: Any) -> int:
    """Returns 2 for a HybridModel, in which attention and the MLP are separate layers."""
    return 2 if hasattr(model.decoder, "layer_config_list") else 1


def _check_agreement(model: Any, tables: Tables) -> None:
    """Compares the settings that can differ from the config although every local shape fits."""
    heads = tables.fields.get("num_attention_heads")
    blocks = model.config.num_layers / _layers_per_block(model)
    tied = HEAD not in tables.last_stage
    for field, stated, built in [
        ("num_hidden_layers", len(tables.layers), blocks),
        ("tie_word_embeddings", tied, model.share_embeddings_and_output_weights),
        *(
            ("num_attention_heads", heads, it.config.num_attention_heads)
            for it in model.decoder.layers
        ),
    ]:
        if stated not in (None, built):
            raise ModelError(
                f"the config has {field}={stated}, but the Megatron model is built for "
                f"{str(built).removesuffix('.0')}; give the config that belongs to the model"
            )


def _sections(model: Any, tables: Tables) -> dict[str, Section]:
    """What a chunk should have, by the prefix of its layer. The rest is under the empty prefix."""
    ends: Section = {}
    if model.pre_process or getattr(model, "mtp_process", False):
        ends |= tables.first_stage
    if model.post_process:
        ends |= tables.last_stage
        if HEAD not in ends and not model.pre_process:
            ends[HEAD] = tables.first_stage[EMBEDDING]

    sections = {"": ends}
    halves = _layers_per_block(model)
    for index, layer in enumerate(model.decoder.layers):
        number, half = divmod(layer.layer_number - 1, halves)
        sections[f"decoder.layers.{index}."] = {
            name: local
            for name, local in tables.layers[number].items()
            if halves == 1 or name.startswith(("mlp.", "pre_mlp_")) == (half == 1)
        }

    if model.config.mtp_num_layers and halves == 1:
        # The final norm then follows the last layer, which need not be on the last stage.
        norm = "decoder.final_layernorm.weight"
        ends.pop(norm, None)
        if any(layer.layer_number == model.config.num_layers for layer in model.decoder.layers):
            ends[norm] = tables.last_stage[norm]
    return sections


def _rows(whole: TensorSpec, rows: int, rank: int) -> LocalTensor:
    """A rank's slice of a matrix. Rows beyond the matrix's end are padding."""
    height, width = whole.shape
    real = max(0, min(rows, height - rank * rows))
    return LocalTensor(
        TensorSpec(whole.name, whole.dtype, (rows, width)),
        [Part(whole, Box((rank * rows, 0), (real, width)), (0, 0))] if real else [],
        padding=[Box((real, 0), (rows - real, width))] if real < rows else [],
    )


def _stacked(experts: Sequence[LocalTensor]) -> LocalTensor:
    first = experts[0].spec
    return LocalTensor(
        TensorSpec(first.name, first.dtype, (len(experts), *first.shape)),
        [
            Part(part.tensor, part.box, (index, *part.at))
            for index, expert in enumerate(experts)
            for part in expert.parts
        ],
    )
