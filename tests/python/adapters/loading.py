"""Loads tensors into a transformers model through `into_transformers`."""

from jobs import alone, sending

import weightcast as wc

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(tensors, engine, **arguments):
    with alone(sending(tensors), wc.into_transformers(engine, **arguments)) as job:
        job.update(1)
        job.check()
    return engine


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}
