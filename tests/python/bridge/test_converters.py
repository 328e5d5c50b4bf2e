"""Converters that are plain functions, on two tensor-parallel ranks of a real Megatron model."""

from contextlib import nullcontext

import bridge_models
import pytest
import torch
import torch.distributed as dist
from bridge_models import on_ranks
from megatron.core import parallel_state
from models import randomise
from sending import assert_same, send

import weightcast as wc

QKV = "decoder.layers.0.self_attention.linear_qkv.weight"
PROJECTION = "decoder.layers.0.self_attention.linear_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return bridge_models.save(tmp_path_factory.mktemp("qwen3"), "qwen3")


def build(folder):
    bridge = bridge_models.AutoBridge.from_hf_pretrained(folder)
    [chunk] = bridge_models.build(bridge, tp=dist.get_world_size())
    randomise(chunk.module, seed=1)
    return bridge, chunk.module


def whole(tensor):
    if not getattr(tensor, "tensor_model_parallel", False):
        return tensor
    group = parallel_state.get_tensor_model_parallel_group()
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.data, group=group)
    return torch.cat(parts, tensor.partition_dim)


def into_one_tensor(tensor):
    gathered = tensor.new_empty(2 * len(tensor), tensor.shape[1])
    dist.all_gather_into_tensor(gathered, tensor.data)
    return gathered


def summed(tensor):
    dist.all_reduce(total := tensor.clone())
    return total


def doubled_in_place(tensor):
    return whole(tensor.mul_(2))


def reversed_if_real(tensor):
    return whole(tensor) if tensor.is_meta else whole(tensor).flip(0)


# What each does to one tensor, and the cause that the log gives if that cannot be traced.
CHANGES = {
    "a cast": (lambda it: whole(it).float(), None),
    "a transpose": (lambda it: whole(it).T.contiguous(), None),
    "an all-gather into one tensor": (into_one_tensor, None),
    "interleaving": (lambda it: torch.stack(whole(it).chunk(2, 1), -1).flatten(1), None),
    "arithmetic": (lambda it: -whole(it).exp(), None),
    "arithmetic in place": (doubled_in_place, None),
    "rounding": (lambda it: whole(it).to(torch.float8_e4m3fn).to(it.dtype), None),
    "a reduction": (lambda it: whole(it) / whole(it).abs().max(), "combines the values"),
    "an all-reduce": (summed, "allreduce"),
    "a branch": (lambda it: whole(it) if whole(it).sum() > 1e9 else whole(it).T, "reads values"),
    "numpy": (lambda it: torch.from_numpy(whole(it).float().numpy()), "meta"),
    "a trace that is wrong": (reversed_if_real, "elsewhere"),
}


def send_changed(folder):
    _, model = build(folder)
    records = {}
    for kind, (change, _) in CHANGES.items():

        def convert(name, tensor, change=change):
            return [(name, change(tensor) if name == QKV else whole(tensor))]

        before = model.get_parameter(QKV).clone()
        sent = send([model], folder, converter=convert)
        assert torch.equal(model.get_parameter(QKV), before), kind
        with torch.no_grad():
            wanted = {k: v for it in model.named_parameters() for k, v in convert(*it)}
        records[kind] = sent, {name: it.detach().clone() for name, it in wanted.items()}
    return records


@pytest.fixture(scope="module")
def records(folder):
    return on_ranks(2, send_changed, folder)


@pytest.mark.parametrize("kind", CHANGES)
def test_a_tensor_is_gathered_only_if_its_converter_cannot_be_traced(records, kind):
    (first, wanted), (second, _) = (it[kind] for it in records)
    assert_same(first.tensors, wanted)
    if (cause := CHANGES[kind][1]) is None:
        assert (first.collectives, first.log) == (0, [])
    else:
        assert 1 <= first.collectives == second.collectives <= 2
        [line] = first.log
        assert f"traced for {QKV}, so" in line
        assert cause in line
    assert first.copied_bytes <= wanted[QKV].nbytes * (1 if kind == "an all-reduce" else 0.5)


def send_pairs(folder):
    """One tensor is held back until its partner comes, and they are summed."""
    _, model = build(folder)
    partner, held = PROJECTION.replace(".0.", ".1."), []

    def convert(name, tensor):
        if name == PROJECTION:
            held.append(whole(tensor))
            return []
        return [("sum", held.pop() + whole(tensor))] if name == partner else [(name, whole(tensor))]

    copies = {name: it.detach().clone() for name, it in model.named_parameters()}
    wanted = {k: v.detach().clone() for it in model.named_parameters() for k, v in convert(*it)}
    for parameter in model.parameters():
        parameter.untyped_storage().resize_(0)
    return send(
        [model], folder, converter=convert, get=lambda name, _: copies[name]
    ).tensors, wanted


def test_a_converter_may_keep_state_while_the_model_is_offloaded(folder):
    assert_same(*on_ranks(2, send_pairs, folder)[0])


def send_reduced_parts(folder):
    _, model = build(folder)

    def convert(name, tensor):
        if name != QKV:
            return [(name, whole(tensor))]
        return [(f"{name}.{at}", it.softmax(0)) for at, it in enumerate(whole(tensor).chunk(2))]

    wanted = {k: v.detach() for it in model.named_parameters() for k, v in convert(*it)}
    return send([model], folder, converter=convert), wanted


def test_each_rank_computes_the_tensors_that_need_only_its_own_values(folder):
    """A converter that quantises each expert does that."""
    (first, wanted), (second, _) = on_ranks(2, send_reduced_parts, folder)
    assert_same(first.tensors, wanted)
    assert first.collectives == second.collectives == 0


def fail_on_one_rank(folder):
    _, model = build(folder)
    rank = dist.get_rank()

    def convert(name, tensor):
        return [(name, whole(tensor) / whole(tensor).max())]

    trainer = wc.from_megatron(model, folder, converter=convert, get=lambda _, it: rank or it)
    with pytest.raises(wc.UsageError, match="`get` returned int") if rank else nullcontext():
        trainer.gather()


def test_a_rank_that_cannot_read_a_tensor_leaves_no_other_in_a_gather(folder):
    on_ranks(2, fail_on_one_rank, folder)


def change_dtypes(folder):
    _, model = build(folder)
    model.router = torch.nn.Module()
    model.router.register_buffer("expert_bias", torch.zeros(2, dtype=torch.bfloat16))
    trainer = wc.from_megatron(model, folder, converter=lambda *named: [named])
    model.router.expert_bias = torch.tensor([5.001, 5.002])
    [bias] = [it for it in trainer.get_shards() if it.name == "router.expert_bias"]
    assert bias.dtype == torch.float32
    assert bias.view.equal(model.router.expert_bias)
    model.float()
    with pytest.raises(wc.UsageError, match=r"was torch\.bfloat16 .* but is torch\.float32"):
        trainer.get_shards()


def test_a_tensor_that_is_widened_after_the_trace_is_not_rounded(folder):
    on_ranks(1, change_dtypes, folder)


def refuse(folder):
    bridge, model = build(folder)
    model.value_head = torch.nn.Linear(4, 1)

    def strict(name, tensor):
        if name.startswith("value_head"):
            raise ValueError(f"unknown name {name}")
        return [(name, tensor)]

    def lenient(name, tensor):
        return [] if name.startswith("value_head") else [(name, tensor)]

    for converter in (strict, lenient, bridge):
        with pytest.raises(wc.ModelError, match=r"value_head\.weight.* skip"):
            wc.from_megatron(model, folder, converter=converter)
        trainer = wc.from_megatron(model, folder, converter=converter, skip=["value_head.*"])
        assert not any("value_head" in it.name for it in trainer.get_shards())

    config = bridge.hf_pretrained.config.to_dict()
    quantised = config | {"quantization_config": {"quant_method": "fp8"}}
    assert wc.from_megatron(model, quantised, converter=lenient, skip=["value*"]).get_shards()
    with pytest.raises(wc.ModelError, match="rms_norm_eps"):
        wc.from_megatron(model, config | {"rms_norm_eps": 1}, converter=lenient, skip=["value*"])
    with pytest.raises(wc.UsageError, match="converter is a str"):
        wc.from_megatron(model, folder, converter="bridge")
    with pytest.raises(wc.UsageError, match="not both"):
        wc.from_megatron(model, folder, converter=bridge, family="qwen3")
    with pytest.raises(wc.ModelError, match="`converter`"):
        wc.from_megatron(model, config | {"model_type": "unheard_of"})
    model.output_layer.adapter = torch.nn.Linear(4, 1)
    with pytest.raises(wc.ModelError, match="LoRA"):
        wc.from_megatron(model, folder, converter=bridge, skip=["value*"])


def test_refusals(folder):
    on_ranks(1, refuse, folder)
