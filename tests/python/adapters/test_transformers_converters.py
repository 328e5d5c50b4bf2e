"""Converters that are no plain views, and releases of transformers whose loading code differs."""

import sys

import pytest
import torch
from jobs import alone, assert_same, scramble, sending, sent_by
from loading import copy_of, load
from tiny_models import checkpoint_of, tiny
from transformers import PreTrainedModel, conversion_mapping, core_model_loading
from transformers.core_model_loading import ConversionOps, WeightConverter

import weightcast as wc


class AddOne(ConversionOps):
    def __init__(self, amount=1):
        self.amount = amount

    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: tensor + self.amount}

    @property
    def reverse_op(self):
        return AddOne(-self.amount)


def give_llama(converter, monkeypatch):
    conversion_mapping.get_checkpoint_conversion_mapping("llama")  # fills the table
    monkeypatch.setitem(
        conversion_mapping._checkpoint_conversion_mapping_cache, "llama", [converter]
    )


@pytest.fixture
def arithmetic_converter(monkeypatch):
    """Makes Llama's checkpoint hold its last norm less one."""
    give_llama(
        WeightConverter("model.norm.offset", "model.norm.weight", operations=[AddOne()]),
        monkeypatch,
    )


@pytest.mark.usefixtures("arithmetic_converter")
def test_an_engine_runs_a_converter_that_is_not_a_view(tmp_path):
    model = tiny("llama")
    checkpoint = checkpoint_of(model, tmp_path)
    assert "model.norm.offset" in checkpoint
    engine = load(checkpoint, tiny("llama", seed=1))
    assert_same(engine.state_dict(), type(model).from_pretrained(tmp_path).state_dict())
    staged = tiny("llama", seed=2)
    with alone(sending(checkpoint), wc.into_transformers(staged), mode="staged") as job:
        job.update(1)
        job.check()
    assert_same(staged.state_dict(), engine.state_dict())


@pytest.mark.usefixtures("arithmetic_converter")
@pytest.mark.parametrize("codes", [torch.int8, torch.float8_e4m3fn])
def test_a_converter_casts_nothing_between_floats_and_codes(codes, tmp_path):
    checkpoint, engine = checkpoint_of(tiny("llama"), tmp_path), tiny("llama")
    name = "model.norm.offset"
    with pytest.raises(wc.PlanError, match=name):
        load(checkpoint | {name: checkpoint[name].to(codes)}, engine)
    engine.model.norm.weight = torch.nn.Parameter(torch.ones(16).to(codes), requires_grad=False)
    with pytest.raises(wc.PlanError, match=name):
        load(checkpoint, engine)


@pytest.mark.usefixtures("arithmetic_converter")
def test_a_cast_before_a_converter_cannot_overflow(tmp_path):
    checkpoint = checkpoint_of(tiny("llama"), tmp_path)
    checkpoint["model.norm.offset"][3] = 7e4
    with pytest.raises(wc.WeightsError, match=r"model\.norm\.offset"):
        load(checkpoint, tiny("llama").half())


@pytest.mark.usefixtures("arithmetic_converter")
def test_a_trainer_runs_a_converter_that_is_not_a_view_and_says_so_once(tmp_path, caplog):
    model, received = tiny("llama"), {}
    with alone(wc.from_module(model), wc.into_loader(received.__setitem__)) as job:
        for version in 1, 2:
            scramble(model, seed=version)
            job.update(version)
            job.check()
            assert_same(received, checkpoint_of(model, tmp_path / str(version)))
    [warning] = [it.message for it in caplog.records if it.name == "weightcast"]
    assert warning.startswith("the converter of model.norm.offset cannot be traced")


@pytest.mark.usefixtures("arithmetic_converter")
def test_a_tensor_with_such_a_converter_may_be_frozen_and_not_offered(tmp_path):
    model, engine, name = tiny("llama"), tiny("llama", seed=1), "model.norm.offset"
    expected = model.state_dict() | {"model.norm.weight": engine.model.norm.weight.detach().clone()}
    offered = {k: v for k, v in checkpoint_of(model, tmp_path).items() if k != name}
    assert_same(load(offered, engine, frozen=[name]).state_dict(), expected)


class ThroughNumpy(AddOne):
    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: torch.from_numpy(tensor.detach().numpy()[::-1].copy())}

    @property
    def reverse_op(self):
        return self


def test_a_converter_that_needs_values_costs_only_its_own_tensors(monkeypatch, tmp_path):
    give_llama(WeightConverter("up_proj.back", "up_proj.weight", [ThroughNumpy()]), monkeypatch)
    model = tiny("llama")
    trainer = wc.from_module(model)
    assert_same(sent_by(trainer), checkpoint_of(model, tmp_path))
    live = {it.data_ptr() for it in model.parameters()}
    made = [it.name for it in trainer.get_shards() if it.view.data_ptr() not in live]
    assert made == [f"model.layers.{layer}.mlp.up_proj.back" for layer in range(2)]

    model.model.layers[1].mlp.up_proj.weight.data = torch.empty(0)
    with pytest.raises(wc.HookError, match=r"layers\.1\.mlp\.up_proj\.weight has no memory"):
        sent_by(trainer)


class Rotate(ConversionOps):
    def __init__(self, first):
        self.first = first

    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {
            target_patterns[0]: torch.cat(torch.split(tensor, [self.first, 16 - self.first])[::-1])
        }

    @property
    def reverse_op(self):
        return Rotate(16 - self.first)


def test_a_converter_that_splits_unevenly_is_a_view(monkeypatch, tmp_path):
    give_llama(
        WeightConverter("model.norm.turned", "model.norm.weight", operations=[Rotate(5)]),
        monkeypatch,
    )
    model, engine = tiny("llama"), tiny("llama", seed=1)
    assert_same(sent_by(wc.from_module(model)), checkpoint_of(model, tmp_path))
    with alone(wc.from_module(model), wc.into_transformers(engine), mode="staged") as job:
        job.update(1)
    assert_same(engine.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("owner", "name", "changed", "reason"),
    [
        ("transformers", "__version__", "4.57.6", "it is older than"),
        (core_model_loading, "rename_source_key", lambda key: key, "TypeError"),
        (core_model_loading, "revert_weight_conversion", lambda model: model, "TypeError"),
        (core_model_loading, "WeightRenaming", None, "TypeError"),
        (WeightConverter, "add_tensor", lambda self, tensor: None, "TypeError"),
        (PreTrainedModel, "get_expanded_tied_weights_keys", lambda self: {}, "TypeError"),
        # With this order, expert 10 would be loaded in the place of expert 2.
        (core_model_loading, "dot_natural_key", str, "experts.* the place that it is saved from"),
    ],
)
def test_a_release_whose_loading_code_differs_is_refused(
    owner, name, changed, reason, monkeypatch, tmp_path
):
    checkpoint, engine = checkpoint_of(tiny("qwen3-moe"), tmp_path), tiny("qwen3-moe", seed=1)
    before = copy_of(engine)
    monkeypatch.setattr(sys.modules.get(owner, owner), name, changed)
    with pytest.raises(wc.Error, match=rf"does not support transformers \d.*{reason}"):
        load(checkpoint, engine)
    assert_same(engine.state_dict(), before)
