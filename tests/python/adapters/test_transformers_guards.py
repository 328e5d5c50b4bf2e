"""What would leave a transformers engine with wrong weights is refused."""

import copy
import dataclasses

import pytest
import torch
from jobs import alone, assert_same, sending, sent_by
from loading import EMBEDDING, HEAD, copy_of, load
from tiny_models import checkpoint_of, tiny

import weightcast as wc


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


def test_models_that_cannot_be_written_in_place_are_refused():
    with pytest.raises(wc.UsageError, match="Linear is not a transformers PreTrainedModel"):
        wc.into_transformers(torch.nn.Linear(2, 2))
    with pytest.raises(wc.UsageError, match=f"{EMBEDDING} is offloaded"):
        wc.into_transformers(tiny("llama").to("meta"))
