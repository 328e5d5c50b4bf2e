"""The parts of the built-in model families. Each function returns a `Block` for a `Table`."""

from weightcast._core import (
    attention,
    dense_mlp,
    embedding,
    experts,
    gated_delta_net,
    head,
    latent_attention,
)

__all__ = [
    "attention",
    "dense_mlp",
    "embedding",
    "experts",
    "gated_delta_net",
    "head",
    "latent_attention",
]
