"""`into_megatron` refuses to write to memory that the model no longer uses."""

import dataclasses

import models
import pytest
import ranks
import torch
from models import config_of
from one_rank import NORM, QWEN, assert_equal, build, exported

import weightcast as wc

pytestmark = pytest.mark.usefixtures("process_group")


def test_a_receiver_that_was_rebound_refuses_the_update_untouched(model):
    engine, calls = build(seed=1), []
    rollout = wc.into_megatron(engine, QWEN, initial_version=0, pause=lambda: calls.append("pause"))
    with ranks.broadcasters([wc.from_megatron(model, QWEN)], [[rollout]]) as (sender, receiver):
        with receiver.serve():
            sender.update(1)
            before = exported(engine)
            models.randomise(model, seed=2)
            engine.get_parameter(NORM).data = engine.get_parameter(NORM).data.clone()
            for call in (lambda: sender.update(2), sender.check):
                with pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
                    call()
        assert receiver.gate.version == 1

    assert calls == ["pause"]
    assert_equal(exported(engine), before)


def test_a_check_notices_that_a_receiver_which_casts_was_rebound(model):
    engine, config = build(seed=1), config_of("qwen3", dtype="bfloat16")
    roles = [wc.from_megatron(model, config)], [[wc.into_megatron(engine, config)]]
    with ranks.broadcasters(*roles) as (sender, receiver), receiver.serve():
        sender.update(1)
        engine.get_parameter(NORM).data = torch.zeros(32)
        with pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
            sender.check()


def test_a_receiver_that_is_not_paused_still_notices_rebinding(model):
    engine = build(seed=1)
    rollout = dataclasses.replace(wc.into_megatron(engine, QWEN), pause=None)
    with ranks.broadcasters([wc.from_megatron(model, QWEN)], [[rollout]]) as (sender, receiver):
        engine.decoder.final_layernorm.weight = torch.nn.Parameter(torch.zeros(32))
        with receiver.serve(), pytest.raises(wc.HookError, match=f"{NORM} has been rebound"):
            sender.update(1)
        assert receiver.gate.version is None
