"""What the built-in model families are made of. Each gives a `Block` for a `Table`."""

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
