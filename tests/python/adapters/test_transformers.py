"""transformers models on both sides, with save_pretrained and from_pretrained as the oracle."""

import pytest
import torch
from jobs import alone, assert_same, options, scramble, sending, sent_by
from loading import EMBEDDING, HEAD, copy_of, load
from ranks import broadcasters
from safetensors.torch import save_file
from tiny_models import ARCHITECTURES, checkpoint_of, tiny

import weightcast as wc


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


@pytest.mark.parametrize("left_out", [None, HEAD, EMBEDDING])
def test_tied_weights_stay_tied_under_either_name_or_both(left_out):
    live = tiny("llama-tied").state_dict()
    engine = load({k: v for k, v in live.items() if k != left_out}, tiny("llama-tied", seed=1))
    assert engine.lm_head.weight is engine.model.embed_tokens.weight
    assert_same(engine.state_dict(), live)
