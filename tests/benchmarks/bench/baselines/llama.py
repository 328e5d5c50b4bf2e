"""A Llama's weights in three forms: the checkpoint's, Megatron's shards and vLLM's shards."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

DTYPE = torch.bfloat16
VOCABULARY_MULTIPLE = 128  # for each rank; neither Megatron nor vLLM then pads it

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Weight:
    """One tensor of a rank. It has the same shape in the trainer and in an engine."""

    megatron_name: str
    vllm_name: str
    parts: dict[str, Shape]  # the checkpoint's tensors, whose rows it joins in this order
    tp: int
    split: int | None = None  # the dimension that ranks share out; None if each holds it all
    groups: int = 1  # Megatron interleaves the parts this many times in each shard

    @property
    def part_shapes(self) -> list[Shape]:
        """Of one rank's share of each part."""
        return [
            tuple(size // self.tp if dim == self.split else size for dim, size in enumerate(shape))
            for shape in self.parts.values()
        ]

    @property
    def shape(self) -> Shape:
        return (sum(shape[0] for shape in self.part_shapes), *self.part_shapes[0][1:])

    def share(self, part: Tensor, tp_rank: int) -> Tensor:
        return part if self.split is None else part.chunk(self.tp, self.split)[tp_rank]

    def to_megatron(self, parts: list[Tensor], tp_rank: int) -> Tensor:
        shares = [self._grouped(self.share(part, tp_rank)) for part in parts]
        return torch.cat(shares, 1).flatten(0, 1)

    def to_checkpoint(self, shards: list[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """The parts, from every rank's Megatron shard."""
        by_part = zip(*map(self._shares_in, shards), strict=True)
        for name, shares in zip(self.parts, by_part, strict=True):
            yield name, torch.cat(shares, 2 if self.split == 1 else 0).flatten(0, 1)

    def to_vllm(self, shard: Tensor) -> Tensor:
        """From the same rank's Megatron shard."""
        return torch.cat([share.flatten(0, 1) for share in self._shares_in(shard)])

    def vllm_views(self, shard: Tensor) -> dict[str, Tensor]:
        """Where each part lies in a vLLM shard."""
        rows = [shape[0] for shape in self.part_shapes]
        return dict(zip(self.parts, shard.split_with_sizes(rows), strict=True))

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.groups, -1, *tensor.shape[1:])

    def _shares_in(self, shard: Tensor) -> tuple[Tensor, ...]:
        rows = [shape[0] // self.groups for shape in self.part_shapes]
        return self._grouped(shard).split_with_sizes(rows, 1)


def describe(folder: Path, tp: int) -> list[Weight]:
    """The weights of the model in `folder`, which is refused unless it is a plain Llama."""
    config = json.loads((folder / "config.json").read_text())
    if not isinstance(config, dict) or config.get("model_type") != "llama":
        raise ValueError("its model_type is not llama")
    for key in ("tie_word_embeddings", "attention_bias", "mlp_bias", "quantization_config"):
        if config.get(key):
            raise ValueError(f"{key} is not supported")

    def size(key: str, multiple: int = 1, default: int | None = None) -> int:
        value = config.get(key) or default
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{key} is not a positive whole number")
        if value % multiple:
            raise ValueError(f"{key} is {value}, and must be a multiple of {multiple}")
        return value

    hidden, inner = size("hidden_size"), size("intermediate_size", tp)
    kv_heads = size("num_key_value_heads", tp, default=size("num_attention_heads"))
    heads = size("num_attention_heads", kv_heads)
    head = size("head_dim", default=hidden // heads)
    table = (size("vocab_size", VOCABULARY_MULTIPLE * tp), hidden)
    q, kv, mlp = (heads * head, hidden), (kv_heads * head, hidden), (inner, hidden)

    weights = []

    def add(
        megatron: str, vllm: str, shapes: dict[str, Shape], split: int | None, groups: int = 1
    ) -> None:
        parent = vllm[: vllm.rfind(".") + 1]
        parts = {f"{parent}{name}.weight": shape for name, shape in shapes.items()}
        weights.append(Weight(f"{megatron}.weight", f"{vllm}.weight", parts, tp, split, groups))

    def add_plain(megatron: str, vllm: str, shape: Shape, split: int | None = None) -> None:
        add(megatron, vllm, {vllm.rpartition(".")[2]: shape}, split)

    add_plain("embedding.word_embeddings", "model.embed_tokens", table, 0)
    for layer in range(size("num_hidden_layers")):
        m, v = f"decoder.layers.{layer}", f"model.layers.{layer}"
        qkv: dict[str, Shape] = {"q_proj": q, "k_proj": kv, "v_proj": kv}
        add_plain(f"{m}.input_layernorm", f"{v}.input_layernorm", (hidden,))
        add(f"{m}.self_attention.linear_qkv", f"{v}.self_attn.qkv_proj", qkv, 0, kv_heads // tp)
        add_plain(f"{m}.self_attention.linear_proj", f"{v}.self_attn.o_proj", q[::-1], 1)
        add_plain(f"{m}.pre_mlp_layernorm", f"{v}.post_attention_layernorm", (hidden,))
        add(f"{m}.mlp.linear_fc1", f"{v}.mlp.gate_up_proj", {"gate_proj": mlp, "up_proj": mlp}, 0)
        add_plain(f"{m}.mlp.linear_fc2", f"{v}.mlp.down_proj", mlp[::-1], 1)
    add_plain("decoder.final_layernorm", "model.norm", (hidden,))
    add_plain("output_layer", "lm_head", table, 0)
    _check_file(folder, weights)
    return weights


def _open(folder: Path) -> Any:
    return safe_open(folder / "model.safetensors", "pt")  # type: ignore[no-untyped-call]


def _check_file(folder: Path, weights: list[Weight]) -> None:
    wanted = {name: f"BF16 {list(shape)}" for w in weights for name, shape in w.parts.items()}
    with _open(folder) as file:
        names = file.keys()
        stored = {name: file.get_slice(name) for name in names}
        found = {name: f"{t.get_dtype()} {t.get_shape()}" for name, t in stored.items()}
    for name in wanted | found:
        is_, should_be = found.get(name, "absent"), wanted.get(name, "absent")
        if is_ != should_be:
            raise ValueError(f"{name} is {is_}, and should be {should_be}")


def load_megatron(folder: Path, weights: list[Weight], tp_rank: int) -> dict[Weight, Tensor]:
    with _open(folder) as file:
        return {
            weight: weight.to_megatron([file.get_tensor(name) for name in weight.parts], tp_rank)
            for weight in weights
        }
