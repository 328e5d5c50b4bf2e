"""`from_checkpoint` gives a real vLLM what a cold load of the same folder does."""

import pytest
import torch
from in_process import attach, launch_another, saved, scores, tiny
from quantised_checkpoints import FORMATS, quantised, save
from safetensors.torch import load_file
from test_draft import MTP, behaviour, cold, rewrite, save_with_mtp, start
from test_quantised import versions_of

import weightcast as wc
from weightcast._push import _trainer

FORKED = True
pytestmark = pytest.mark.slow


def check_push(folder, served, like=None):
    _trainer._PIECE_BYTES = 20_000  # so that most tensors are read in pieces
    expected = scores(launch_another(like or folder))
    llm = launch_another(served)
    assert not scores(llm).equal(expected)
    with attach(wc.from_checkpoint(folder), llm) as engines:
        engines.update(1)
        engines.check()
    assert scores(llm).equal(expected)


@pytest.mark.parametrize("sent", ["codes", "floats"])
def test_a_quantised_server_takes_codes_or_floats(tmp_path, sent):
    model, form = versions_of("llama", tmp_path), FORMATS["INT8"]
    codes, served = (
        save(tmp_path / name, model.config, form, quantised(floats, form))
        for name, floats in (("codes", model.first), ("served", model.second))
    )
    check_push(codes if sent == "codes" else tmp_path / "floats 0", served, codes)


def test_a_tied_head_and_a_rotary_table_may_be_stored(tmp_path):
    served, folder = (
        saved(tiny("llama", seed, torch.bfloat16, tie_word_embeddings=True), tmp_path / str(seed))
        for seed in (0, 1)
    )
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    rewrite(folder, tensors | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)})
    check_push(folder, served)


def test_a_server_without_a_draft_takes_a_checkpoint_with_one(tmp_path):
    for seed in (0, 1):
        save_with_mtp(tmp_path / str(seed), "glm4_moe", seed)
    check_push(tmp_path / "1", tmp_path / "0")


def test_a_server_with_a_draft_takes_that_too(tmp_path):
    for seed in (0, 1):
        save_with_mtp(tmp_path / str(seed), "glm4_moe", seed)
    expected = cold(tmp_path / "1", MTP)
    llm = start(tmp_path / "0", MTP)
    assert "SpeculativeConfig(method='mtp'" in str(llm.llm_engine.vllm_config)  # as push asks
    with attach(wc.from_checkpoint(tmp_path / "1", drafts=True), llm) as engines:
        engines.update(1)
    assert behaviour(llm) == expected
