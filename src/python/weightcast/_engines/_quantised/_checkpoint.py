"""Reads calibrated activation and KV-cache scales from the checkpoint that a server started from.

They cannot be taken from the live layers, whose post-processing merges, inverts or deletes them.
"""

from __future__ import annotations

import torch

from weightcast import Shard, TensorSpec
from weightcast._engines._live import LiveModel

ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point")
CACHE_SCALES = (
    *(f".{it}_scale" for it in ("q", "k", "v", "kv", "prob", "prob_output")),
    *(f".{it}_zero_point" for it in "qkv"),
    *(f".{it}_proj.output_scale" for it in "qkv"),
)


class ServerCheckpoint:
    """The server's checkpoint, with the model's prefix on each name. It is empty without files."""

    def __init__(self, live: LiveModel) -> None:
        self._checkpoint = live.open_checkpoint()
        stored = self._checkpoint.tensors() if self._checkpoint else []
        self._prefix = live.prefix
        self.specs = {
            live.prefix + it.name: TensorSpec(live.prefix + it.name, it.dtype, it.shape)
            for it in stored
        }

    def read(self, name: str) -> torch.Tensor:
        assert self._checkpoint
        spec = self.specs[name]
        with torch.inference_mode(False):
            tensor = torch.empty(spec.shape, dtype=spec.dtype, device="cpu")
        self._checkpoint.read(Shard.whole(name.removeprefix(self._prefix), tensor))
        return tensor
