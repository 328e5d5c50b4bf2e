"""Variants of the stand-in's checkpoint for a trainer to offer, and checks of their refusal."""

import dataclasses
import json

import pytest
import torch
from jobs import Job, engine
from stand_in_model import CONFIG, checkpoint

import weightcast as wc

NOVEL = CONFIG | {"model_type": "novel"}
EMBEDDING, HEAD, NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"
OUTPUT = "model.layers.0.self_attn.o_proj.weight"
FP8 = torch.float8_e4m3fn


def without(*names):
    return {name: it for name, it in checkpoint(0).items() if name not in names}


def floats():
    """Master weights, which bfloat16 cannot hold."""
    return {name: it.float() + 1e-4 for name, it in checkpoint(1).items()}


def sending(weights, dtype=None, config=None):
    shards = [
        dataclasses.replace(wc.Shard.whole(name, it), dtype=dtype if it.itemsize > 1 else None)
        for name, it in weights.items()
    ]
    return wc.Trainer(shards=shards, config=json.dumps(config) if config else "")


def refused(server, message, weights=None, trainer=None, **arguments):
    with pytest.raises(wc.Error, match=f"(?s){message}"):
        Job([engine(server, **arguments)], weights, trainer=trainer)
    assert "pause_generation" not in server.log


def record_loads(server):
    loaded = {}
    server.workers[0].model.load_weights = loaded.update
    return loaded
