"""Batches whole tensors for SGLang's loader, keeping together those that it fuses."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch

from weightcast import Layout, LocalTensor, Overwrite, Parameter, TensorSpec

Bucket = list[tuple[str, torch.Tensor]]

# Modules that SGLang fuses with another, and drops unless one call to its loader brings both.
# The gateway cannot trace a server's loader, so it needs this list.
_PARTNERS = [
    (re.compile(r"\.kv_a_proj_with_mqa$"), ".q_a_proj"),
    (re.compile(r"\.indexer\.weights_proj$"), ".indexer.wk"),
    (re.compile(r"\.compressor\.wgate$"), ".compressor.wkv"),
    (re.compile(r"attn\.wkv$"), "attn.wq_a"),
]


class OnHost(Layout):
    """Receives whole tensors into host memory, and discards them."""

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return []

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        specs = [local.spec for local in parameter.canonical]
        return [torch.empty(spec.shape, dtype=spec.dtype, device="cpu") for spec in specs]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        pass


class Buckets(OnHost):
    """Gives `load` about `capacity` bytes at a time, and the rest at `flush`."""

    def __init__(self, load: Callable[[Bucket], object], capacity: int) -> None:
        super().__init__()
        self._load, self._capacity = load, capacity
        self._held: Bucket = []
        self._bytes = 0

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        self.add(list(zip((it.spec.name for it in parameter.canonical), canonical, strict=True)))

    def add(self, tensors: Bucket) -> None:
        size = sum(tensor.nbytes for _, tensor in tensors)
        if self._bytes + size > self._capacity:
            self.flush()
        self._held += tensors
        self._bytes += size

    def flush(self) -> None:
        if bucket := self.take():
            self._load(bucket)

    def take(self) -> Bucket:
        bucket, self._held, self._bytes = self._held, [], 0
        return bucket


class Tied(OnHost):
    """For tensors that a server keeps as one, and loads only under `name`.

    Their Parameters share `memory`, so the core checks that the trainer's tensors are equal.
    """

    def __init__(self, buckets: Buckets, name: str) -> None:
        super().__init__()
        self._buckets, self._name = buckets, name
        self.memory = torch.zeros(1, dtype=torch.uint8, device="cpu")

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return [TensorSpec(self._name, self.memory.dtype, self.memory.shape)]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        self._buckets.add([(self._name, canonical[0])])


def groups_of(offered: Sequence[TensorSpec]) -> list[list[TensorSpec]]:
    """Groups a module's tensors, such as a weight and its scale, with those it is fused with.

    Each group is one Parameter, so its tensors arrive together. A partial update that splits one
    is refused when it is planned.
    """
    groups: dict[str, list[TensorSpec]] = {}
    for spec in offered:
        groups.setdefault(_group_of(spec), []).append(spec)
    return list(groups.values())


def _group_of(spec: TensorSpec) -> str:
    if len(spec.shape) > 2 and ".experts." in spec.name:  # stacked, and too large to pair up
        return re.sub(r"_(scale|bias|blocks).*$", "", spec.name)
    module = spec.name.rpartition(".")[0] or spec.name
    for pattern, partner in _PARTNERS:
        module = pattern.sub(partner, module)
    return module
