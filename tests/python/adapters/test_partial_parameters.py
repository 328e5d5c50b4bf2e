"""Parameters that are not whole, plain weights. fsdp1_cases.py has FullyShardedDataParallel.

The stand-ins set the attributes that DeepSpeed 0.20, bitsandbytes 0.51 and Megatron-core 0.21 do.
"""

import sys
import types

import pytest
import torch
from jobs import alone, assert_same, sent_by
from torch import nn
from torch.nn.utils import parametrizations, prune

import weightcast as wc


def net():
    return nn.ModuleDict({"layer": nn.Linear(4, 4)})


def zero_3_stand_in(layer, status="NOT_AVAILABLE"):
    status = types.SimpleNamespace(name=status)
    vars(layer.weight).update(ds_id=0, ds_shape=layer.weight.shape, ds_status=status)
    if status.name == "NOT_AVAILABLE":
        layer.weight.data = torch.empty(0)


def params_4bit_stand_in(layer):
    """With bnb_4bit_quant_storage, the codes even have a floating-point dtype."""
    layer.weight.data = torch.zeros(4, 1, dtype=torch.bfloat16)
    layer.weight.quant_state = object()


def int8_params_stand_in(layer):
    """After the first forward pass, the layer has the scales and the parameter has not."""
    layer.weight = nn.Parameter(torch.zeros(4, 4, dtype=torch.int8), requires_grad=False)
    layer.weight.SCB = None


class WrapperStandIn(torch.Tensor):
    """Like torchao's tensors, it has the weight's shape and dtype, and no memory of its own."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (4, 4))

    @classmethod
    def __torch_dispatch__(cls, *_):
        return cls()


def replaced(tensor):
    return lambda layer: setattr(layer, "weight", nn.Parameter(tensor))


CHANGES = {
    "partitioned by DeepSpeed ZeRO-3": zero_3_stand_in,
    "packed by bitsandbytes": params_4bit_stand_in,
    "quantised and packed by bitsandbytes": int8_params_stand_in,
    "packed inside a WrapperStandIn": replaced(WrapperStandIn()),
    "packed as torch.sparse_coo": replaced(torch.eye(4).to_sparse()),
    "offloaded": lambda layer: layer.to("meta"),
    "lazy module": lambda layer: setattr(layer, "weight", nn.UninitializedParameter()),
    "one rank's slice": lambda layer: setattr(layer.weight, "tensor_model_parallel", True),
    "tensor-parallel": lambda it: vars(it).update(out_features=8, output_size_per_partition=4),
    "numbers anew": lambda it: vars(it.weight).update(allreduce=False, group_name="ep_size_2"),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_both_adapters_refuse_with_the_cause(cause):
    model = net()
    CHANGES[cause](model.layer)
    with pytest.raises(wc.Error, match=rf"layer\.weight .*{cause}"):
        sent_by(wc.from_module(model))
    with pytest.raises(wc.UsageError, match=rf"layer\.weight .*{cause}"):
        wc.into_module(model)


@pytest.mark.parametrize("cause", CHANGES)
def test_a_trainer_that_changes_later_is_refused_too(cause):
    model, received = net(), {}
    with alone(wc.from_module(model), wc.into_loader(received.__setitem__)) as job:
        CHANGES[cause](model.layer)
        with pytest.raises(wc.HookError, match=rf"layer\.weight .*{cause}"):
            job.update(1)
    assert not received


@pytest.mark.parametrize("cause", [it for it in CHANGES if "ZeRO" in it or "bitsandbytes" in it])
def test_a_stream_is_refused_too_unless_the_getter_gives_the_values(cause):
    model = net()
    values = {name: it.clone() for name, it in model.state_dict().items()}
    CHANGES[cause](model.layer)
    with pytest.raises(wc.Error, match=rf"layer\.weight .*{cause}"):
        sent_by(wc.from_stream(model.named_parameters))
    trainer = wc.from_stream(model.named_parameters, get=lambda name, _: values[name])
    assert_same(sent_by(trainer), values)


def test_a_stream_of_zero_3s_state_dict_is_refused_though_it_has_no_marks(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", types.ModuleType("stand_in"))
    model = net()
    zero_3_stand_in(model.layer)
    with pytest.raises(wc.Error, match=r"layer\.weight is partitioned"):
        sent_by(wc.from_stream(model.state_dict().items))


def test_what_only_looks_partial_is_sent():
    model = net()
    zero_3_stand_in(model.layer, "AVAILABLE")  # as inside GatheredParameters
    model.layer.bias.tensor_model_parallel, model.layer.tp_size = True, 1
    assert_same(sent_by(wc.from_module(model)), model.state_dict())
    assert_same(sent_by(wc.from_stream(model.named_parameters)), model.state_dict())
    with pytest.raises(wc.UsageError, match="ZeRO-3"):
        wc.into_module(model)


@pytest.mark.parametrize("cause", ["offloaded", "packed inside a WrapperStandIn"])
def test_the_getter_may_give_the_values(cause):
    model = net()
    values = {name: it.clone() for name, it in model.state_dict().items()}
    CHANGES[cause](model.layer)
    assert_same(sent_by(wc.from_module(model, get=lambda name, _: values[name])), values)


@pytest.mark.parametrize(
    "derive",
    [parametrizations.weight_norm, lambda it: prune.random_unstructured(it, "weight", 0.5)],
    ids=["weight_norm", "pruned"],
)
def test_a_derived_weight_goes_only_to_an_engine_that_derives_it_too(derive):
    model, engine, tokens = net(), net(), torch.ones(4)
    derive(model.layer)
    with pytest.raises(wc.PlanError, match="computes a weight from other tensors"):
        alone(wc.from_module(model), wc.into_module(engine))
    derive(engine.layer)
    with alone(wc.from_module(model), wc.into_module(engine)) as job:
        job.update(1)
    assert torch.equal(engine.layer(tokens), model.layer(tokens))
