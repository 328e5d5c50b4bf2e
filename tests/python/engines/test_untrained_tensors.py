"""Under `attach`, untrained tensors travel whenever a server may lack them."""

import pytest
import torch
from driving import OPTIONS, fail
from stand_in import StandIn, weights

import weightcast as wc


def test_a_server_gets_them_again_once_it_may_have_lost_them():
    held, engine = weights(0), StandIn()
    shards = [wc.Shard.whole(name, tensor) for name, tensor in held.items()]
    trainer = wc.Trainer(shards=shards, untrained=["embed", "up", "norm"])
    module = engine.models[0].module
    whole = sum(it.nbytes for it in held.values())
    fused = held["gate"].nbytes + held["up"].nbytes  # Its layer is post-processed.

    def step():
        held["gate"] += 1
        engine.log.clear()
        report = engines.update(1)
        assert engine.holds(held)
        assert engine.log.count("/pause") == engine.log.count("/update_weights") == 1
        engines.check()
        return report.bytes_received_max

    def tear():
        engine.hooks["process"] = fail("out of memory")
        with pytest.raises(wc.EngineError):
            engines.update(2)
        engine.hooks.clear()

    with wc.attach(trainer, [wc.VLLM(engine)], options=OPTIONS) as engines:
        for loss in (
            lambda: None,
            lambda: [it.data.zero_() for it in module.parameters()],
            lambda: module.norm.weight.data.copy_(torch.ones(4)),
            engine.models[0].contents.reload,
            tear,
        ):
            loss()
            assert [step(), step()] == [whole, fused]
