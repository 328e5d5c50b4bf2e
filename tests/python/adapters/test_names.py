"""Ranks that build one model in different ways offer the same tensors."""

import json
import shutil

import pytest
import torch
from jobs import assert_same, sent_by
from safetensors.torch import save_file
from tiny_models import checkpoint_of, tiny
from transformers import AutoConfig

import weightcast as wc

HALF = torch.bfloat16


def offered_by(model):
    return {(it.name, it.shape, it.dtype) for it in wc.from_module(model, dtype=HALF).get_shards()}


def from_config(cls, folder):
    with torch.device("meta"):
        model = cls(AutoConfig.from_pretrained(folder))
    return model.to_empty(device="cpu")


def publish(model, tensors, folder):
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3.5-moe", "hrm", "llava", "qwen2-vl"])
def test_a_checkpoint_under_the_live_names_changes_no_name(architecture, tmp_path):
    model = tiny(architecture)
    model.save_pretrained(tmp_path, save_original_format=False)
    expected = offered_by(model)
    assert offered_by(type(model).from_pretrained(tmp_path, dtype=HALF)) == expected
    assert offered_by(from_config(type(model), tmp_path)) == expected


# What the published checkpoints have, and a model that was built from its config does not save.
PUBLISHED = {
    "llava": ("vision_tower.", "vision_tower.vision_model."),
    "qwen3.5-moe-text": ("model.", "model.language_model."),
}


@pytest.mark.parametrize("architecture", PUBLISHED)
def test_every_rank_has_the_prefixes_of_the_configs_checkpoint(architecture, tmp_path):
    model, folder = tiny(architecture), tmp_path / "published"
    saved = checkpoint_of(model, tmp_path / "saved")
    published = {name.replace(*PUBLISHED[architecture], 1): it for name, it in saved.items()}
    assert published.keys() != saved.keys()
    loaded = publish(model, published, folder)
    assert_same(sent_by(wc.from_module(loaded)), published)
    expected = offered_by(loaded)
    assert offered_by(from_config(type(model), folder)) == expected

    (folder / "model.safetensors").unlink()  # A host needs only the index.
    index = {"weight_map": dict.fromkeys(published, "elsewhere")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert offered_by(from_config(type(model), folder)) == expected
    shutil.rmtree(folder)
    assert offered_by(loaded) == expected


def test_a_checkpoint_without_the_base_prefix_changes_no_name(tmp_path):
    model = tiny("gpt2")
    loaded = publish(model, model.transformer.state_dict(), tmp_path)
    assert offered_by(loaded) == offered_by(model)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1"),
        ("model.safetensors.index.json", '{"weight_map": {"lm_head'),
        ("model.safetensors.index.json", "{}"),
    ],
    ids=["Git LFS pointer", "cut short", "no map"],
)
def test_a_damaged_checkpoint_beside_the_config_is_named(tmp_path, file, text):
    model = tiny("llama")
    model.config.save_pretrained(tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(wc.CheckpointError, match=f"{file} .*download that file again"):
        wc.from_module(from_config(type(model), tmp_path))
