"""into_module with plain modules. test_transformers*.py have transformers' models."""

import copy

import pytest
import torch
from jobs import alone, assert_same, scramble, sending
from torch import nn
from torch.nn.utils import prune

import weightcast as wc

EMBEDDING, HEAD = "0.weight", "3.weight"


def net(seed, tied=False):
    model = nn.Sequential(
        nn.Embedding(6, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 6, bias=False)
    )
    if tied:
        model[3].weight = model[0].weight
    model[2].num_batches_tracked += seed
    return scramble(model, seed)


def push(trainer, rollout, **options):
    with alone(trainer, rollout, **options) as job:
        job.update(1)
        job.check()


@pytest.mark.parametrize("options", [{}, {"mode": "staged"}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("tied", [False, True])
def test_an_engine_holds_what_load_state_dict_would_load(tied, dtype, options):
    model, engine = net(1, tied), net(2, tied).to(dtype)
    expected = copy.deepcopy(engine)
    expected.load_state_dict(model.state_dict())
    push(wc.from_module(model), wc.into_module(nn.DataParallel(engine)), **options)
    assert_same(engine.state_dict(), expected.state_dict())


def swap_memory(engine):
    engine[2].weight.data, engine[2].bias.data = engine[2].bias.data, engine[2].weight.data


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.half(),
        lambda it: it.double().float(),
        lambda it: it.to("meta"),
        lambda it: it.load_state_dict(net(3).state_dict(), assign=True),
        lambda it: it.__setitem__(1, nn.Linear(4, 4)),
        lambda it: it.append(nn.Linear(6, 6)),
        lambda it: setattr(it[2], "running_mean", torch.zeros(4)),
        lambda it: setattr(it[1].weight, "data", it[1].weight.data.t()),
        lambda it: prune.identity(it[1], "weight"),
        swap_memory,
    ],
    ids=[
        "cast",
        "back",
        "moved",
        "assigned",
        "swapped",
        "grown",
        "buffer",
        "turned",
        "pruned",
        "exchanged",
    ],
)
def test_updates_and_checks_fail_once_the_tensors_have_moved(change):
    engine = net(2)
    with alone(wc.from_module(net(1)), wc.into_module(engine)) as job:
        job.update(1)
        change(engine)
        for call in job.check, lambda: job.update(2):
            with pytest.raises(wc.HookError, match="is not the memory that updates write"):
                call()
        assert job.gate.version == 1


def test_a_model_may_move_until_the_broadcaster_is_made():
    model, engine = net(1), net(2)
    roles = wc.from_module(model), wc.into_module(engine)
    model.half()
    engine.half()
    push(*roles)
    assert_same(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn])
def test_nothing_is_cast_between_floats_and_codes(codes):
    floats, packed = (nn.ParameterDict() for _ in range(2))
    floats.register_buffer("table", torch.ones(4))
    packed.register_buffer("table", torch.ones(4).to(codes))
    for model, engine in (floats, packed), (packed, floats):
        with pytest.raises(wc.PlanError, match="table is"):
            alone(wc.from_module(model, dtype=torch.bfloat16), wc.into_module(engine))


def copy_data(layer, state):
    for name, parameter in layer.named_parameters():
        parameter.data.copy_(state[name])


@pytest.mark.parametrize(
    "load",
    [
        nn.Module.load_state_dict,
        lambda it, state: it.load_state_dict(state, assign=True),
        copy_data,
    ],
    ids=["loaded", "assigned", "copied"],
)
def test_a_frozen_layer_is_kept_however_it_was_built_and_loaded(load):
    model, engine = net(1), net(2)
    offered = {k: v for k, v in model.state_dict().items() if not k.startswith("1.")}
    for layer in nn.Linear(4, 4), nn.utils.skip_init(nn.Linear, 4, 4):
        engine[1] = layer
        load(layer, net(1)[1].state_dict())
        push(sending(offered), wc.into_module(engine, frozen=["1.*"]))
        assert_same(engine.state_dict(), model.state_dict())


def test_a_buffer_that_is_still_on_the_meta_device_is_refused():
    engine = net(2)
    engine.register_buffer("table", torch.ones(3, device="meta"), persistent=False)
    with pytest.raises(wc.Error, match="no update writes table"):
        push(wc.from_module(net(1)), wc.into_module(engine))
