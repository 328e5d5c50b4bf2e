"""Each family's dumps equal the oracle's slices, over shardings that differ on the two sides."""

import re

import pytest
from launching import plan, sync
from oracle import check_dumps
from tensors import read_checkpoint, write_file

CASES = [
    ("llama", "tp=2,pp=2,vpp=2", "tp=4", ""),
    ("llama", "tp=4", "pp=3,replicas=2", "--bucket-size 1001"),
    ("llama-biased", "tp=2,dp=2", "tp=2,pp=2", "--schedule broadcast"),
    ("qwen2", "tp=4", "tp=2,pp=3", ""),
    ("qwen2", "dp=2", "tp=4", "--schedule broadcast --bucket-size 4093"),
    ("qwen2", "tp=2,pp=3", "pp=2", ""),
    ("qwen2", "pp=3,first_layers=3", "tp=2", ""),
    ("deepseek_v3", "pp=2,dp=2,ep=2,first_layers=1,last_layers=3", "tp=2", ""),
    ("qwen3", "tp=2,pp=2", "tp=2,replicas=2", "--bucket-size 37"),
    ("qwen3", "tp=4", "pp=2", "--mode in-place --transport mpi"),
    ("qwen3_moe", "tp=2,dp=2,ep=2,etp=2", "tp=4,ep=4", ""),
    ("qwen3_moe", "tp=2,pp=2,ep=2", "tp=2,replicas=2", "--layout transposed --bucket-size 333"),
    ("qwen3_moe", "dp=4,ep=4", "tp=2,ep=2", "--layout transposed --schedule broadcast"),
    ("mixtral", "tp=2,pp=2,etp=2", "tp=2,pp=2,ep=2", "--layout transposed --max-open-size 1k"),
    ("mixtral", "dp=4,ep=2", "tp=4", "--schedule broadcast"),
    ("deepseek_v3", "tp=2,pp=2,vpp=2,ep=2", "tp=2,ep=2,replicas=2", ""),
    ("deepseek_v3", "tp=4,ep=2,etp=2", "tp=2,pp=2", "--layout transposed --bucket-size 250"),
    ("deepseek_v3-plain-q", "tp=2", "tp=4,ep=4", "--schedule broadcast"),
    ("mistral", "tp=2", "tp=2", ""),
    ("qwen3_5", "tp=4", "tp=2,pp=2", ""),
    ("qwen3_5_text", "tp=2,pp=2", "tp=4", ""),
    ("qwen3_5_moe", "tp=2,ep=2", "tp=2,dp=2,ep=4", "--bucket-size 1001"),
    ("qwen3_5_moe_text", "tp=2,etp=2", "dp=5,ep=5", ""),
    ("qwen3_5_moe-wide", "tp=1", "tp=2,ep=2", "--layout fp8-block"),
    ("qwen3_5_moe-wide-block", "tp=4,ep=2", "tp=2,ep=2", ""),
    ("qwen3_moe", "tp=1", "tp=2,dp=2", ""),
    ("deepseek_v3", "tp=1", "pp=3,dp=2,ep=2", ""),
]


@pytest.mark.parametrize(("name", "trainer", "rollout", "flags"), CASES)
def test_dumps_are_slices_of_the_checkpoint(models, dump, name, trainer, rollout, flags):
    (report,) = sync(models / name, trainer, rollout, "--dump", dump, *flags.split())
    layout = re.search(r"--layout (\S+)", flags)
    check_dumps(dump, models / name, rollout, layout[1] if layout else "plain")

    forecast = plan(models / name, trainer, rollout, "--ranks-per-node", 64, *flags.split())
    for key in ["bytes_sent_max", "bytes_received_max", "buckets"]:
        assert report[key] == forecast[key] > 0, key


@pytest.mark.parametrize("name", ["qwen3_moe", "mixtral"])
def test_fused_experts_arrive_like_those_stored_one_by_one(models, dump, name):
    fused = models / f"{name}-fused"
    assert "model.layers.0.mlp.experts.gate_up_proj" in read_checkpoint(fused)
    assert "model.layers.0.mlp.experts.gate_up_proj" not in read_checkpoint(models / name)
    sync(fused, "tp=2,etp=2", "tp=2,ep=2", "--dump", dump)
    check_dumps(dump, models / name, "tp=2,ep=2")


def test_a_language_model_keeps_no_prefix_of_the_model_that_it_came_from(models, copy_of, dump):
    saved, renamed = models / "qwen3_5-language", copy_of("qwen3_5-language")
    tensors = read_checkpoint(saved)
    assert "model.language_model.embed_tokens.weight" in tensors
    bare = {name.replace("language_model.", ""): it for name, it in tensors.items()}
    write_file(renamed / "model.safetensors", bare)
    sync(saved, "tp=1", "tp=2", "--dump", dump)
    check_dumps(dump, renamed, "tp=2")
