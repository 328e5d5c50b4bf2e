"""Whole tensors for SGLang's own loader, grouped so that it finds each one's partners."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch

from weightcast import Layout, LocalTensor, Overwrite, Parameter, TensorSpec
from weightcast._tensors import whole_tensor

Bucket = list[tuple[str, torch.Tensor]]

# Modules that SGLang fuses with another, and drops unless one call to its loader brings both.
_PARTNERS = [
    (re.compile(r"\.kv_a_proj_with_mqa$"), ".q_a_proj"),
    (re.compile(r"\.indexer\.weights_proj$"), ".indexer.wk"),
    (re.compile(r"\.compressor\.wgate$"), ".compressor.wkv"),
    (re.compile(r"attn\.wkv$"), "attn.wq_a"),
]


class Buckets(Layout):
    """Gives `load` about `capacity` bytes at a time, and the rest at `flush`.

    A module's tensors (a weight and its scale, say) and its partner's are one Parameter. So they
    arrive together, and a partial update that would part them is refused when it is planned.
    """

    def __init__(
        self, load: Callable[[Bucket], object], device: torch.device, capacity: int
    ) -> None:
        super().__init__()
        self._load, self._device, self._capacity = load, device, capacity
        self._held: Bucket = []
        self._bytes = 0

    def parameters(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        groups: dict[str, list[LocalTensor]] = {}
        for spec in offered:
            groups.setdefault(_group_of(spec), []).append(whole_tensor(spec))
        return [Parameter(group[0].spec.name, group, [], self) for group in groups.values()]

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return []

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        specs = [local.spec for local in parameter.canonical]
        return [torch.empty(spec.shape, dtype=spec.dtype, device=self._device) for spec in specs]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in canonical)
        if self._bytes + size > self._capacity:
            self.flush()
        self._held += zip((it.spec.name for it in parameter.canonical), canonical, strict=True)
        self._bytes += size

    def flush(self) -> None:
        if bucket := self.take():
            self._load(bucket)

    def take(self) -> Bucket:
        bucket, self._held, self._bytes = self._held, [], 0
        return bucket


def _group_of(spec: TensorSpec) -> str:
    if len(spec.shape) > 2 and ".experts." in spec.name:  # stacked, and too large to pair up
        return re.sub(r"_(scale|bias|blocks).*$", "", spec.name)
    module = spec.name.rpartition(".")[0] or spec.name
    for pattern, partner in _PARTNERS:
        module = pattern.sub(partner, module)
    return module
