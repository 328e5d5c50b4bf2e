"""What a worker takes, and what it refuses, in a stand-in engine."""

import json

import pytest
import torch
from stand_in import ROWS, StandIn, weights
from torch import nn

import weightcast as wc
from weightcast._engines._live import LiveModel

LLAMA = json.dumps(
    {
        "model_type": "llama",
        "torch_dtype": "float32",
        "vocab_size": 128,
        "hidden_size": 8,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
)


def attach(checkpoint, engine, ignore=(), **settings):
    shards = [wc.Shard.whole(name, tensor) for name, tensor in checkpoint.items()]
    return wc.attach(wc.Trainer(shards=shards, ignore=ignore), [wc.VLLM(engine, **settings)])


def without(checkpoint, missing):
    return {name: tensor for name, tensor in checkpoint.items() if name != missing}


@pytest.mark.parametrize(
    ("checkpoint", "kind", "reason"),
    [
        (without(weights(1), "norm"), wc.EngineError, "never writes norm.weight;"),
        (without(weights(1), "up"), wc.EngineError, r"gate_up.weight \(but for 32 of 64"),
        (weights(1) | {"value": torch.ones(2)}, wc.PlanError, "value"),
        (weights(1, rows=2 * ROWS), wc.EngineError, "takes only 32 elements of gate"),
        (weights(1, rows=ROWS // 2), wc.EngineError, r"loader failed at gate, \[4, 4\]"),
        (weights(1) | {"norm": torch.ones(5)}, wc.EngineError, r"loader failed at norm, \[5\]"),
        (weights(1) | {"head": torch.ones(6, 4)}, wc.EngineError, "embed, head in one tensor"),
    ],
)
def test_what_the_loader_would_skip_is_refused_with_nothing_touched(checkpoint, kind, reason):
    engine = StandIn()
    with attach(weights(2), engine) as engines:
        engines.update(2)
    engine.log.clear()
    with pytest.raises(kind, match=reason):
        attach(checkpoint, engine)
    assert engine.holds(weights(2))
    assert "/pause" not in engine.log


def test_the_loader_of_a_sleeping_engine_is_not_run():
    engine = StandIn()
    engine.is_asleep = True
    with pytest.raises(wc.EngineError, match="asleep"):
        attach(weights(1), engine)


def test_frozen_layers_keep_their_values_and_ignored_tensors_stay_away():
    engine = StandIn()
    checkpoint = without(weights(1), "norm") | {"value": torch.ones(2)}
    with attach(checkpoint, engine, ignore=["value"], frozen=["norm*"]) as engines:
        engines.update(1)
    assert engine.holds(weights(1) | {"norm": torch.zeros(4)})


def test_layers_that_call_collectives_are_processed_in_the_models_order():
    engine, calls = StandIn(2), [[], []]
    engine.collective = lambda rank, is_head: calls[rank].append(is_head)
    backwards = {name: weights(1)[name] for name in ("up", "gate", "norm", "embed")}
    with attach(backwards, engine) as engines:
        engines.update(1)
        engines.check()
    assert calls == [[True, False]] * 2
    assert engine.holds(weights(1))


class Llama(LiveModel):
    """Has a known family's parameters, under the defaults of LiveModel."""

    def __init__(self, engine, rank, size):
        super().__init__(nn.Module(), LLAMA, torch.device("cpu"), size)
        self.engine, self.rank = engine, rank
        for local in self.local_tensors(wc.Model.parse(LLAMA)):
            *path, name = local.spec.name.split(".")
            layer = self.module
            for step in path:
                layer = layer._modules.setdefault(step, nn.Module())
            blank = torch.zeros(local.spec.shape, dtype=torch.bfloat16)
            layer.register_parameter(name, nn.Parameter(blank, requires_grad=False))

    def local_tensors(self, model):
        return model.rollout_tensors(wc.RolloutSizes(tp=self.sharers), self.rank)

    def load(self, tensors):
        raise NotImplementedError("the loader was asked")

    def facts(self):
        return {"in_session": self.engine.is_in_session, "steps_together": False}


def llama_checkpoint():
    torch.manual_seed(0)
    return {spec.name: torch.randn(spec.shape) for spec in wc.Model.parse(LLAMA).tensors()}


def test_a_known_family_receives_only_its_shard_and_never_into_memory_that_it_has_left():
    engine, checkpoint = StandIn(2, Llama), llama_checkpoint()
    fused = engine.models[1].module.get_parameter("model.layers.0.mlp.gate_up_proj.weight")
    with attach(checkpoint, engine) as engines:
        fused.data = fused.data.clone()
        with pytest.raises(wc.EngineError, match=r"gate_up_proj\.weight has moved.*attach again"):
            engines.update(1)
    with attach(checkpoint, engine) as engines:
        report = engines.update(1)
    halves = [checkpoint[f"model.layers.0.mlp.{it}_proj.weight"][8:] for it in ("gate", "up")]
    assert fused.equal(torch.cat(halves).bfloat16())
    assert report.bytes_received_max < 0.6 * sum(it.nbytes for it in checkpoint.values())


def test_a_model_that_differs_from_its_family_goes_through_its_loader(caplog):
    engine = StandIn(1, Llama)
    engine.models[0].module.model.norm.bias = nn.Parameter(torch.zeros(8))
    with pytest.raises(wc.EngineError, match="the loader was asked"):
        attach(llama_checkpoint(), engine)
    assert "it has model.norm.bias, which llama lacks" in caplog.text


def test_another_model_is_named():
    checkpoint = llama_checkpoint() | {"model.norm.weight": torch.ones(16)}
    with pytest.raises(wc.EngineError, match=r"StandIn.*another model.*norm.weight is \[8\]"):
        attach(checkpoint, StandIn(2, Llama))
