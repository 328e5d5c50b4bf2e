"""Kimi-K2.5, whose converter permutes the rows of its vision tower's attention one by one."""

import copy
import math

import pytest
import torch
from gloo_ranks import assert_offers_its_share, assert_sends
from jobs import alone, assert_same, sent_by
from safetensors.torch import save_file
from tiny_models import checkpoint_of, saved_with, tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import weightcast as wc

# The names that vLLM's and SGLang's loaders read, where save_pretrained writes others.
PUBLISHED = {
    "language_model.model.blocks.": "language_model.model.layers.",
    "model.mm_projector.": "mm_projector.",
    "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
}


def test_only_the_permuted_tensors_are_converted_at_each_update(tmp_path, caplog):
    model, engine = tiny("kimi-k2.5"), tiny("kimi-k2.5", seed=1)
    trainer = wc.from_module(model)
    [warning] = caplog.messages
    assert "blocks.0.wqkv.weight" in warning
    assert_same(sent_by(trainer), checkpoint_of(model, tmp_path))
    live = {it.untyped_storage().data_ptr() for it in model.state_dict().values()}
    for shard in trainer.get_shards():
        assert (shard.view.untyped_storage().data_ptr() in live) != (".wqkv." in shard.name)
    with alone(trainer, wc.into_transformers(engine)) as job:
        job.update(1)
        job.check()
    assert_same(engine.state_dict(), model.state_dict())


def test_it_is_spelt_as_its_checkpoint_whose_experts_are_quantised(tmp_path):
    model, published = tiny("kimi-k2.5"), {}
    for name, tensor in checkpoint_of(model, tmp_path / "saved").items():
        saved = next((it for it in PUBLISHED if name.startswith(it)), "")
        published[PUBLISHED.get(saved, "") + name.removeprefix(saved)] = tensor
    stored = {k + "_packed" * (".experts." in k): it for k, it in published.items()}
    save_file(stored, tmp_path / "model.safetensors")
    model.config.name_or_path = tmp_path
    assert_same(sent_by(wc.from_module(model)), published)


def send_sharded(store, way):
    model = tiny("kimi-k2.5")
    expected = saved_with(copy.deepcopy(model), model.state_dict())
    if way == "fully_shard":
        fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    else:
        model = FullyShardedDataParallel(model, device_id=torch.device("cpu"))
    trainer = wc.from_module(model)
    assert_sends(store, trainer, expected)
    gathered = [it for it in trainer.get_shards() if it.name.endswith("wqkv.weight")]
    assert sum(it.view.numel() for it in gathered) == math.prod(gathered[0].shape) // 3
    if way == "fully_shard":
        assert_offers_its_share(trainer, expected, 3)


@pytest.mark.parametrize("way", ["fully_shard", "FullyShardedDataParallel"])
def test_each_rank_keeps_a_share_of_what_is_gathered(on_ranks, way):
    on_ranks(send_sharded, way)
