"""transformers models on both sides, with save_pretrained and from_pretrained as the oracle."""

import copy
import dataclasses
import sys

import pytest
import torch
from jobs import alone, assert_same, options, scramble, sending, sent_by
from ranks import broadcasters
from safetensors.torch import save_file
from tiny_models import ARCHITECTURES, checkpoint_of, tiny
from transformers import PreTrainedModel, conversion_mapping, core_model_loading
from transformers.core_model_loading import ConversionOps, WeightConverter

import weightcast as wc

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def load(tensors, engine, **arguments):
    with alone(sending(tensors), wc.into_transformers(engine, **arguments)) as job:
        job.update(1)
        job.check()
    return engine


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def cold_load(model, tensors, folder, **arguments):
    model.config.save_pretrained(folder)
    save_file({name: it.contiguous() for name, it in tensors.items()}, folder / "model.safetensors")
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, **arguments)
    assert not any(report.values()), report
    return loaded


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_trainer_sends_what_save_pretrained_writes(architecture, tmp_path):
    model = tiny(architecture)
    assert_same(sent_by(wc.from_module(model)), checkpoint_of(model, tmp_path / "built"))

    loaded = type(model).from_pretrained(tmp_path / "built")
    assert_same(sent_by(wc.from_module(loaded)), checkpoint_of(loaded, tmp_path / "loaded"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_engine_holds_what_from_pretrained_loads(architecture, tmp_path):
    model = tiny(architecture)
    checkpoint = checkpoint_of(model, tmp_path)
    expected = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    engine = scramble(type(model).from_pretrained(tmp_path, dtype=torch.bfloat16), seed=1)
    addresses = [tensor.data_ptr() for tensor in engine.state_dict().values()]

    assert_same(load(checkpoint, engine).state_dict(), expected.state_dict())
    assert [tensor.data_ptr() for tensor in engine.state_dict().values()] == addresses


@pytest.mark.parametrize("architecture", ["llama-tied", "mixtral", "hrm", "t5", "llava"])
def test_an_engine_takes_the_live_names_too(architecture):
    live = tiny(architecture).state_dict()
    assert_same(load(live, tiny(architecture, seed=1)).state_dict(), live)


@pytest.mark.parametrize("architecture", ["llama-tied", "mixtral", "hrm"])
@pytest.mark.parametrize("send", [wc.from_module, lambda model: sending(model.state_dict())])
def test_a_staged_engine_is_untouched_until_it_has_paused(architecture, send):
    model, engine = tiny(architecture), tiny(architecture, seed=1)
    before = copy_of(engine)
    rollout = wc.into_transformers(engine, pause=lambda: assert_same(engine.state_dict(), before))
    with alone(send(model), rollout, mode="staged") as job:
        job.update_async(1).result()
        job.check()
    assert_same(engine.state_dict(), model.state_dict())


def test_the_base_prefix_may_be_missing():
    model = tiny("gpt2")
    engine = load(model.transformer.state_dict(), tiny("gpt2", seed=1))
    assert_same(engine.state_dict(), model.state_dict())


def test_experts_that_are_stored_transposed_land_as_from_pretrained_puts_them(tmp_path):
    model = tiny("qwen3-vl-moe")
    stored = {
        name: tensor.transpose(1, 2) if ".experts." in name else tensor
        for name, tensor in model.state_dict().items()
    }
    engine = load(stored, tiny("qwen3-vl-moe", seed=1))
    assert_same(engine.state_dict(), cold_load(model, stored, tmp_path).state_dict())


def test_a_cast_leaves_alone_what_transformers_keeps_in_float32(tmp_path):
    model = tiny("t5")
    model.save_pretrained(tmp_path / "masters")
    half = type(model).from_pretrained(tmp_path / "masters", dtype=torch.float16)
    expected = checkpoint_of(half, tmp_path / "half")
    assert {it.dtype for it in expected.values()} == {torch.float16, torch.float32}
    assert_same(sent_by(wc.from_module(model, dtype=torch.float16)), expected)


def test_what_the_engine_keeps_in_float32_arrives_unrounded():
    model, engine = tiny("llama"), tiny("llama", seed=1).bfloat16()
    engine.model.norm.float()
    expected = {name: model.state_dict()[name].to(it.dtype) for name, it in copy_of(engine).items()}
    with alone(wc.from_module(model, dtype=torch.bfloat16), wc.into_transformers(engine)) as job:
        job.update(1)
        job.check()
    assert_same(engine.state_dict(), expected)


def test_every_update_reaches_a_generating_model():
    model, engine = tiny("qwen3-moe"), tiny("qwen3-moe", seed=1)
    tokens = torch.tensor([[3, 1, 4, 1, 5]])
    with alone(wc.from_module(model), wc.into_transformers(engine)) as job, torch.no_grad():
        assert job.gate.version is None
        for version in (2, 3):
            scramble(model, seed=version)
            job.update(version)
            with job.gate.enter(timeout=0) as found:
                assert found == version
                assert torch.equal(engine(tokens).logits, model(tokens).logits)


def test_a_partial_update_writes_one_expert():
    model, engine = tiny("mixtral"), tiny("mixtral", seed=1)
    fused = "model.layers.1.mlp.experts.gate_up_proj"
    expected = copy_of(engine)
    expected[fused][2, 24:] = model.state_dict()[fused][2, 24:]
    with alone(wc.from_module(model), wc.into_transformers(engine, initial_version=0)) as job:
        job.update(1, only=["model.layers.1.block_sparse_moe.experts.2.w3.weight"])
    assert_same(engine.state_dict(), expected)


@pytest.mark.parametrize("is_offered", [True, False])
def test_frozen_tensors_keep_their_values(is_offered, tmp_path):
    model, engine = tiny("mixtral"), tiny("mixtral", seed=1)
    checkpoint = checkpoint_of(model, tmp_path / "trainer")
    kept = {k: v for k, v in checkpoint_of(engine, tmp_path / "old").items() if ".1.w1." in k}
    offered = {k: v for k, v in checkpoint.items() if is_offered or k not in kept}
    rollout = wc.into_transformers(engine, frozen=["*.experts.1.w1.weight"])
    other = wc.into_loader(lambda *_: None)  # some engine must want what is offered
    with broadcasters([(sending(offered), rollout)], [[other]], options()) as jobs, jobs[1].serve():
        jobs[0].update(1)
    assert_same(checkpoint_of(engine, tmp_path / "new"), checkpoint | kept)


def test_a_frozen_name_in_another_spelling_is_refused():
    rollout = wc.into_transformers(tiny("mixtral"), frozen=["*.gate_up_proj"])
    with pytest.raises(wc.Error, match=r"gate_up_proj, which names no tensor"):
        alone(wc.from_module(tiny("mixtral")), rollout)


def test_missing_unknown_and_misshapen_tensors_are_named(tmp_path):
    checkpoint = checkpoint_of(tiny("mixtral"), tmp_path)
    expert = "model.layers.0.block_sparse_moe.experts.1.w3.weight"
    for offered, message in [
        ({k: v for k, v in checkpoint.items() if k != expert}, f"no trainer rank holds: {expert}"),
        (checkpoint | {"value_head.weight": torch.ones(2)}, "no engine wants: value_head.weight"),
        (checkpoint | {"norm.weight": torch.ones(16)}, "no engine wants: norm.weight"),
        (checkpoint | {expert: torch.ones(16, 24)}, f"{expert} has shape"),
        (checkpoint | {HEAD: checkpoint[HEAD].to(torch.int8)}, f"{HEAD} is .*int8"),
    ]:
        with pytest.raises(wc.PlanError, match=message):
            load(offered, tiny("mixtral"))


@pytest.mark.parametrize("left_out", [None, HEAD, EMBEDDING])
def test_tied_weights_stay_tied_under_either_name_or_both(left_out):
    live = tiny("llama-tied").state_dict()
    engine = load({k: v for k, v in live.items() if k != left_out}, tiny("llama-tied", seed=1))
    assert engine.lm_head.weight is engine.model.embed_tokens.weight
    assert_same(engine.state_dict(), live)


def test_a_tied_engine_refuses_a_head_that_differs():
    with alone(wc.from_module(tiny("llama")), wc.into_transformers(tiny("llama-tied"))) as job:
        with pytest.raises(wc.WeightsError, match=HEAD):
            job.update(1)
        assert job.gate.version is None


def test_a_tied_engine_takes_an_untied_trainer_whose_tensors_are_equal():
    model, engine = tiny("llama"), tiny("llama-tied", seed=1)
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight)
    with alone(wc.from_module(model), wc.into_transformers(engine)) as job:
        job.update(1)
        job.check()
    assert_same(engine.state_dict(), model.state_dict())


def test_leaving_the_head_out_does_not_get_round_a_difference_in_tying():
    for trainer, rollout in [
        (wc.from_module(tiny("llama"), ignore=[HEAD]), wc.into_transformers(tiny("llama-tied"))),
        (wc.from_module(tiny("llama-tied")), wc.into_transformers(tiny("llama"), frozen=[HEAD])),
    ]:
        with pytest.raises(wc.Error, match="differ in tie_word_embeddings"):
            alone(trainer, rollout)


@pytest.mark.parametrize("wrap", [lambda it: it, torch.nn.DataParallel, torch.nn.Sequential])
def test_another_rotary_base_is_refused_unless_it_is_named(wrap):
    model = tiny("llama")
    config = copy.deepcopy(model.config)
    config.rope_parameters["rope_theta"] = 10.0
    engine = type(model)(config)
    with pytest.raises(wc.PlanError, match=r"rope_theta \(10000.0 in the trainer, 10.0 in"):
        alone(wc.from_module(wrap(model)), wc.into_module(wrap(engine)))
    rollout = wc.into_module(wrap(engine), config_differences=["rope_theta"])
    with alone(wc.from_module(wrap(model)), rollout) as job:
        job.update(1)
    assert_same(engine.state_dict(), model.state_dict())


def emptied(model):
    """Built with no weights. Zeros stand for whatever `to_empty` would leave."""
    with torch.device("meta"):
        engine = type(model)(model.config)
    for buffer in engine.to_empty(device="cpu").buffers():
        buffer.zero_()
    return engine


def test_a_rotary_table_that_to_empty_left_is_not_served():
    model = tiny("llama")
    engine = emptied(model)
    engine.load_state_dict(model.state_dict())
    with pytest.raises(wc.Error, match=r"no update writes model.rotary_emb.inv_freq.*to_empty"):
        load(model.state_dict(), engine, initial_version=0)
    engine.model.rotary_emb = copy.deepcopy(model.model.rotary_emb)
    state = torch.get_rng_state()
    load(model.state_dict(), engine.half())
    assert torch.equal(torch.get_rng_state(), state)

    engine.model.rotary_emb.inv_freq /= 2
    load(model.state_dict(), engine, config_differences=["*.inv_freq"])


def test_a_frozen_tensor_that_was_never_loaded_is_not_served(tmp_path):
    model = tiny("llama")
    offered = {k: v for k, v in checkpoint_of(model, tmp_path / "whole").items() if k != HEAD}
    model.save_pretrained(tmp_path / "headless", state_dict=dict(offered))
    headless = type(model).from_pretrained(tmp_path / "headless")
    for version in None, 0:
        with pytest.raises(wc.Error, match=f"would keep {HEAD} at random values"):
            load(offered, headless, frozen=[HEAD], initial_version=version)

    built, empty, copied = type(model)(model.config), emptied(model), type(model)(model.config)
    empty.model.rotary_emb = model.model.rotary_emb
    for engine in built, empty, headless:
        engine.load_state_dict(model.state_dict())
    copied.lm_head.weight.data.copy_(model.lm_head.weight)
    pretrained = type(model).from_pretrained(tmp_path / "whole")
    resized = type(model).from_pretrained(tmp_path / "whole")
    for size in 40, 37:
        resized.resize_token_embeddings(size, mean_resizing=False)
    for engine in built, empty, headless, copied, copy.deepcopy(pretrained), pretrained, resized:
        assert_same(load(offered, engine, frozen=[HEAD]).state_dict(), model.state_dict())


def test_looking_for_unloaded_tensors_changes_none(monkeypatch):
    """xLSTM, for one, initialises its embedding through `self`."""
    engine = tiny("llama", seed=1)
    before = copy_of(engine)
    for model in engine, engine.model:
        monkeypatch.setattr(model, "_init_weights", lambda _: engine.lm_head.weight.data.zero_())
    alone(sending(before), wc.into_transformers(engine)).close()
    assert_same(engine.state_dict(), before)


def test_a_wrappers_prefix_is_named_and_nothing_harmful_is_advised():
    wrapper = torch.nn.ModuleDict({"policy": tiny("llama")})
    for frozen in [], ["policy.lm_head.weight"]:
        with pytest.raises(wc.Error, match=r"the prefix `policy\.`") as raised:
            alone(wc.from_module(wrapper), wc.into_transformers(tiny("llama"), frozen=frozen))
        assert "ignore" not in str(raised.value)


def test_an_unknown_wrapper_is_sent_as_it_is_with_a_pointer_to_the_model_inside(caplog):
    wrapper = torch.nn.ModuleDict({"pretrained_model": tiny("mixtral"), "v": torch.nn.Linear(2, 1)})
    assert_same(sent_by(wc.from_module(wrapper)), wrapper.state_dict())
    [warning] = caplog.messages
    assert warning.endswith("pass the MixtralForCausalLM inside it, `.pretrained_model`")


def test_half_of_a_tie_cannot_be_frozen():
    with pytest.raises(wc.Error, match="freeze all or none"):
        load(tiny("llama-tied").state_dict(), tiny("llama-tied"), frozen=[HEAD])


def test_a_trainer_notices_that_its_tie_has_come_undone():
    model = tiny("llama-tied")
    with alone(wc.from_module(model), wc.into_transformers(tiny("llama-tied"))) as job:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        with pytest.raises(wc.HookError, match=f"{HEAD} is no longer tied"):
            job.update(1)


@pytest.mark.parametrize(
    "rebind",
    [
        lambda engine: engine.to(torch.bfloat16),
        lambda engine: engine.load_state_dict(copy_of(engine), assign=True),
        lambda engine: setattr(engine, "lm_head", torch.nn.Linear(16, 37, bias=False)),
    ],
    ids=["cast", "assigned", "replaced"],
)
def test_an_update_is_refused_once_the_engine_is_rebound(rebind):
    engine, calls = tiny("llama", seed=1), []
    rollout = wc.into_transformers(
        engine,
        pause=lambda: calls.append("pause"),
        invalidate_caches=lambda: calls.append("invalidate"),
        resume=calls.append,
    )
    with alone(wc.from_module(tiny("llama")), rollout) as job:
        job.update(1)
        rebind(engine)
        with pytest.raises(wc.HookError, match=f"{HEAD} is not the memory that updates write"):
            job.update(2)
        assert job.gate.version == 1
    assert calls == ["pause", "invalidate", 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as sent", "cast"])
def test_a_check_fails_once_the_engine_is_rebound(dtype):
    engine = tiny("llama", seed=1).to(dtype)
    with alone(wc.from_module(tiny("llama")), wc.into_transformers(engine)) as job:
        job.update(1)
        job.update(2, only=[HEAD])
        job.check()
        engine.lm_head.weight.data = torch.zeros_like(engine.lm_head.weight)
        with pytest.raises(wc.HookError, match=f"{HEAD} is not the memory that updates write"):
            job.check()


def test_a_rebound_engine_stays_shut_though_its_hooks_were_replaced():
    engine = tiny("llama", seed=1)
    rollout = dataclasses.replace(wc.into_transformers(engine), pause=None, invalidate_caches=None)
    with alone(wc.from_module(tiny("llama")), rollout) as job:
        engine.to(torch.bfloat16)
        with pytest.raises(wc.HookError, match="is not the memory that updates write"):
            job.update(1)
        assert job.gate.version is None


@pytest.mark.parametrize("hook", ["pause", "invalidate_caches"])
def test_a_hook_that_nobody_awaits_fails_the_update(hook):
    async def never_runs():
        pass

    with pytest.raises(wc.HookError, match="returned a coroutine"):
        load(tiny("llama").state_dict(), tiny("llama"), **{hook: never_runs})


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


def test_models_that_cannot_be_written_in_place_are_refused():
    with pytest.raises(wc.UsageError, match="Linear is not a transformers PreTrainedModel"):
        wc.into_transformers(torch.nn.Linear(2, 2))
    with pytest.raises(wc.UsageError, match=f"{EMBEDDING} is offloaded"):
        wc.into_transformers(tiny("llama").to("meta"))
