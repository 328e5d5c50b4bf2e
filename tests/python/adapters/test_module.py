"""from_module on one rank. test_distributed.py has the sharded models."""

import dataclasses
import gc
import weakref

import pytest
import torch
from jobs import alone, assert_same, scramble, sent_by
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import weightcast as wc


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.module = nn.Linear(3, 5)  # named as DDP's prefix is
        self.norm = nn.BatchNorm1d(5)
        self.register_buffer("table", torch.ones(4), persistent=False)

    def get_extra_state(self):
        return {"not": "a tensor"}


def weights_of(model):
    return {k: v.clone() for k, v in model.state_dict().items() if k != "_extra_state"}


@pytest.fixture
def net():
    model = Net()
    scramble(model.module, seed=0)
    scramble(model.norm, seed=1)
    return model


def test_parameters_and_persistent_buffers_are_sent(net):
    sent = sent_by(wc.from_module(net))
    assert "norm.running_mean" in sent
    assert_same(sent, weights_of(net))


def test_wrappers_leave_no_trace_in_the_names(net):
    expected = weights_of(net)
    net.module = checkpoint_wrapper(net.module)
    net.norm = torch.compile(checkpoint_wrapper(net.norm), backend="eager")
    assert_same(sent_by(wc.from_module(torch.compile(net, backend="eager"))), expected)


def test_a_plain_module_sends_both_names_of_a_tie():
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4, bias=False))
    model[1].weight = model[0].weight
    assert_same(sent_by(wc.from_module(model)), model.state_dict())
    assert list(sent_by(wc.from_module(model, ignore=["1.*"]))) == ["0.weight"]


def test_dtype_casts_parameters_alone(net):
    expected = weights_of(net)
    for name in ("module.weight", "norm.weight"):
        expected[name] = expected[name].bfloat16()
    assert_same(sent_by(wc.from_module(net, dtype=torch.bfloat16, keep_dtype=["*.bias"])), expected)


def test_a_keep_dtype_that_matches_nothing_is_warned_of_once(net, caplog):
    settings = {"dtype": torch.bfloat16, "keep_dtype": ["*.bias", "nrom.*"]}
    for make in (
        lambda: wc.from_module(net, **settings),
        lambda: wc.from_stream(weights_of(net).items, **settings),
    ):
        caplog.clear()
        sent_by(make())
        [warning] = caplog.messages
        assert warning.startswith("keep_dtype has nrom.*, which")


def test_a_cast_that_is_not_offered_is_refused(net):
    with pytest.raises(wc.UsageError, match="choose float32, bfloat16 or float16"):
        wc.from_module(net, dtype=torch.int8)


def test_a_complex_buffer_is_refused_until_it_is_ignored(net):
    expected = weights_of(net)
    net.register_buffer("freqs_cis", torch.ones(4, dtype=torch.complex64))
    with pytest.raises(wc.UsageError, match=r"freqs_cis is complex.*`ignore`"):
        wc.from_module(net)
    assert_same(sent_by(wc.from_module(net, ignore=["freqs_*"])), expected)


def test_rebound_tensors_are_followed_and_the_old_ones_let_go(net):
    received = {}
    with alone(wc.from_module(net), wc.into_loader(received.__setitem__)) as job:
        job.update(1)
        old = weakref.ref(net.module.weight.untyped_storage())
        net.module = nn.Linear(3, 5)
        net.norm.weight.data = torch.randn(10)[::2]
        net.norm.running_mean = torch.randn(5)
        gc.collect()
        assert old() is None
        job.update(2)
    assert_same(received, weights_of(net))


def test_what_hooks_make_of_a_state_dict_is_sent_at_every_update(net):
    def double(module, state, prefix, _):
        state[f"{prefix}bias"] = 2 * module.bias

    def step(module, *_):
        module.weight.data += 1

    received, weight = {}, net.norm.weight.clone()
    with alone(wc.from_module(net), wc.into_loader(received.__setitem__)) as job:
        job.update(1)
        hook = net.module.register_state_dict_post_hook(double)
        for version in 2, 3:
            net.module.bias.data += 1
            job.update(version)
            assert torch.equal(received["module.bias"], 2 * net.module.bias)
        hook.remove()
        net.norm.register_state_dict_pre_hook(step)
        for version in 4, 5:
            job.update(version)
            assert (received["norm.weight"] > weight).all()
            weight = received["norm.weight"]


def test_the_getter_stands_in_for_offloaded_memory(net):
    expected, received = weights_of(net), {}
    model = torch.compile(net, backend="eager")
    copies = {k: v.detach().clone() for k, v in [*model.named_parameters(), *model.named_buffers()]}
    trainer = wc.from_module(model, get=lambda name, _: copies[name])
    with alone(trainer, wc.into_loader(received.__setitem__)) as job:
        net.module.weight.untyped_storage().resize_(0)
        net.module.bias.data = torch.empty(0)
        expected["module.weight"] = copies["_orig_mod.module.weight"] = torch.randn(5, 3)
        job.update(1)
    assert_same(received, expected)


def test_memory_may_be_away_until_the_source_is_ready(net):
    expected, storage = weights_of(net), net.module.weight.untyped_storage()

    def bring_back(_):
        storage.resize_(expected["module.weight"].nbytes)
        net.module.weight.data.copy_(expected["module.weight"])

    storage.resize_(0)
    assert_same(
        sent_by(dataclasses.replace(wc.from_module(net), source_ready=bring_back)), expected
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net.module.bias, "data", torch.empty(0)), r"module.bias .*offloaded"),
        (lambda net: setattr(net.module.bias, "data", torch.ones(9)), r"module.bias should have"),
        (lambda net: net.module.bias.untyped_storage().resize_(0), r"module.bias .*offloaded"),
        (lambda net: setattr(net, "lora", nn.Linear(1, 1)), "gained or lost lora.bias"),
        (lambda net: setattr(net.module, "bias", None), "gained or lost module.bias"),
        (lambda net: net.register_buffer("table", net.table), "gained or lost table"),
    ],
    ids=["emptied", "resized", "freed", "grown", "shrunk", "made persistent"],
)
def test_a_model_that_no_longer_fits_its_plan_is_refused(net, change, message):
    received = {}
    with alone(wc.from_module(net), wc.into_loader(received.__setitem__)) as job:
        change(net)
        with pytest.raises(wc.Error, match=message):
            job.update(1)
    assert not received
