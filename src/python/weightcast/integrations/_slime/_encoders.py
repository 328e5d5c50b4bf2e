"""The image and audio encoders that SGLang builds, and that an actor for text does not have."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

import torch
import torch.distributed as dist

from weightcast import Checkpoint, Shard
from weightcast._engines.sglang._fit import ENCODER
from weightcast._folders import find_folder


class UntrainedEncoders:
    """The checkpoint's encoders of which no rank sends any tensor."""

    def __init__(self, path: str, sent: Iterable[str]) -> None:
        folder = find_folder(path, None)
        self._checkpoint = None
        if folder and any(folder.glob("*.safetensors")):
            self._checkpoint = Checkpoint.open(folder)
        others = {None, *map(encoder_of, sent)}
        stored = self._checkpoint.tensors() if self._checkpoint else []
        self._specs = [it for it in stored if encoder_of(it.name) not in others]
        found = (ENCODER.search(it.name) for it in self._specs)
        self.patterns = sorted({f"{it.string[: it.end()]}*" for it in found if it})

    @functools.cached_property
    def shards(self) -> list[Shard]:
        """This rank's share of the checkpoint's values, in host memory."""
        by_size = sorted(self._specs, key=lambda it: math.prod(it.shape), reverse=True)
        shards = [
            Shard.whole(it.name, torch.empty(it.shape, dtype=it.dtype, device="cpu"))
            for it in by_size[dist.get_rank() :: dist.get_world_size()]
        ]
        for shard in shards:
            assert self._checkpoint
            self._checkpoint.read(shard)
        return shards


def encoder_of(name: str) -> str | None:
    """The module of the encoder that has this tensor, such as `visual`."""
    found = ENCODER.search(name)
    return found[2] if found else None
