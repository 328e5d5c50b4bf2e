"""Builds a real Megatron model in this process, and collects what a trainer sends of it."""

import contextlib

import export
import models
import ranks
import torch
from models import Build, config_of

import weightcast as wc

QWEN = config_of("qwen3")
DEEPSEEK = config_of("deepseek_v3", dtype="bfloat16")
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NORM = "decoder.final_layernorm.weight"


def build(config=QWEN, seed=0, **settings):
    return models.build_chunks(config, Build(settings=settings), seed)[0]


def exported(model, config=QWEN):
    return export.export([models.snapshot([model])], config)


def sent(trainer):
    """The whole tensors that an update delivers."""
    with loading(trainer) as update:
        return update()


@contextlib.contextmanager
def loading(trainer):
    received = {}
    rollout = wc.into_loader(lambda name, tensor: received.update({name: tensor.clone()}))
    with ranks.broadcasters([trainer], [[rollout]]) as (sender, receiver), receiver.serve():

        def update():
            received.clear()
            sender.update(sender.ticket + 1)
            return dict(received)

        yield update


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
