"""Cases that four ranks run together, over Gloo. Each rank trains, and also receives everything."""

import copy
import itertools
import threading

import pytest
import torch
from gloo_ranks import assert_sends, job
from jobs import assert_same, scramble
from tiny_models import TEXT, saved_with, tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

import weightcast as wc

RANKS = 4
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def mlp(*widths):
    return scramble(nn.Sequential(*itertools.starmap(nn.Linear, itertools.pairwise(widths))), 0)


def weights_of(model):
    return copy.deepcopy(model.state_dict())


def line():
    return init_device_mesh("cpu", (RANKS,))


def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


@case
def ddp_leaves_no_prefix(store):
    model = mlp(3, 5, 2)
    assert_sends(
        store, wc.from_module(nn.parallel.DistributedDataParallel(model)), weights_of(model)
    )


@case
def fsdp_and_hsdp_send_uneven_and_empty_shards(store):
    for mesh in (line(), square()):
        model = mlp(3, 9, 5, 1)
        expected = weights_of(model)
        model[1] = fully_shard(checkpoint_wrapper(model[1]), mesh=mesh)
        assert_sends(store, wc.from_module(fully_shard(model, mesh=mesh)), expected)


@case
def fsdp_splits_what_tensor_parallelism_left(store):
    model, mesh = mlp(4, 8, 6, 7, 3, 1), square()
    expected = weights_of(model)
    styles = {str(i): RowwiseParallel() if i == 1 else ColwiseParallel() for i in range(5)}
    fully_shard(parallelize_module(model, mesh["inner"], styles), mesh=mesh["outer"])
    assert isinstance(model[0].weight.placements[0], _StridedShard)
    assert_sends(store, wc.from_module(model), expected)


@case
def any_placement_is_sent_as_boxes(store):
    whole = torch.arange(13.0 * 7).reshape(13, 7)
    grid, pair = square(), DeviceMesh("cpu", [1, 3])
    layouts = {
        "nested": (grid, [Shard(0), Shard(0)]),
        "crossed": (grid, [Shard(1), Shard(0)]),
        "replicated": (grid, [Replicate(), Shard(1)]),
        "striped": (grid, [_StridedShard(0, split_factor=3), _StridedShard(1, split_factor=2)]),
        "on_two_ranks": (pair, [Shard(0)]),
    }
    model = nn.Module()
    for name, (mesh, placements) in layouts.items():
        model.register_buffer(name, distribute_tensor(whole, mesh, placements, src_data_rank=None))
    assert_sends(store, wc.from_module(model), dict.fromkeys(layouts, whole))


@case
def gathered_copies_are_never_sent(store):
    # The root manages the parameters, and after a forward pass it holds their gathered copies.
    root = fully_shard(nn.Sequential(mlp(3, 9, 2)), mesh=line())
    optimizer, received = torch.optim.SGD(root.parameters(), lr=0.5), {}
    masters = dict(root[0].named_parameters())
    with job(store, wc.from_module(root[0]), received) as broadcaster:
        for version in (1, 2):
            root(torch.ones(1, 3)).sum().backward()
            with torch.no_grad():
                root(torch.ones(1, 3))
            assert not isinstance(root[0][0].weight, DTensor)
            optimizer.step()
            broadcaster.update(version)
            assert_same(received, {name: it.full_tensor() for name, it in masters.items()})


@case
def the_getter_may_return_local_copies(store):
    model = mlp(3, 9, 1)
    expected = {name: -tensor for name, tensor in weights_of(model).items()}
    fully_shard(model, mesh=line())
    copies = {name: -it.detach().to_local() for name, it in model.named_parameters()}
    assert_sends(store, wc.from_module(model, get=lambda name, _: copies[name]), expected)


@case
def sharded_transformers_models_send_their_checkpoints(store):
    def by_rows(parameter):
        return Shard(1) if parameter.ndim == 3 else None  # which cuts through every expert

    for architecture, placement in [
        ("llama-tied", None),
        ("mixtral", None),
        ("qwen3-moe", by_rows),
        ("hrm", None),
        ("qwen2-vl", None),
    ]:
        model = tiny(architecture)
        saved = saved_with(model, model.state_dict())
        fully_shard(model, mesh=line(), shard_placement_fn=placement)
        assert_sends(store, wc.from_module(model), saved)


@case
def a_stream_runs_collectives_on_the_calling_thread(store):
    model = mlp(40, 33, 30, 17, 9)
    expected, caller = weights_of(model), threading.current_thread()
    fully_shard(model, mesh=line())

    def gather():
        for name, tensor in model.state_dict().items():
            assert threading.current_thread() is caller
            yield name, tensor.full_tensor()

    assert_sends(store, wc.from_stream(gather), expected, max_open_bytes=4096, bucket_bytes=1024)


@case
def what_has_no_boxes_is_refused(_):
    model = nn.Module()
    model.register_buffer("sum", DTensor.from_local(torch.ones(2), line(), [Partial()]))
    with pytest.raises(wc.UsageError, match=r"sum is placed as Partial.*redistribute"):
        wc.from_module(model)
    with pytest.raises(wc.UsageError, match="is sharded or packed inside a DTensor"):
        wc.into_transformers(fully_shard(tiny("llama"), mesh=line()))


@case
def the_tensor_parallelism_of_transformers_is_refused(_):
    sizes = {"vocab_size": 40, "num_attention_heads": RANKS, "num_key_value_heads": RANKS}
    model = LlamaForCausalLM(LlamaConfig(**TEXT | sizes))
    # This is the step of from_pretrained that distributes. The whole of it would need accelerate.
    if hasattr(model, "maybe_distribute_model"):
        config, _, mesh = model.prepare_distribute_model(DistributedConfig(tp_size=RANKS))
        model = model.maybe_distribute_model(model, config, mesh)
    else:
        from transformers.integrations.tensor_parallel import distribute_model

        model = distribute_model(model, "auto", None, line(), RANKS)
    with pytest.raises(wc.UsageError, match="tp_plan slices parameters"):
        wc.from_module(model)


@case
def sharding_after_from_module_is_refused(store):
    model = mlp(4, 4)
    trainer = wc.from_module(model)
    fully_shard(model, mesh=line())
    with pytest.raises(wc.Error, match="sharded in another way"):
        job(store, trainer, {})
