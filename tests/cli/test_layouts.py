"""Every layout's dumps equal the oracle's, byte for byte, and what it cannot take is refused."""

import numpy as np
import pytest
from launching import alone, plan, plan_refusal, ranks_for, refusal, run, sync
from oracle import check_dumps
from tensors import read_checkpoint, read_file, to_floats

# With tp=2, the wide experts are square in w13, and with ep in w2.
CASES = [
    ("llama", "fp8-block", "tp=4", "tp=2", "--bucket-size 30011"),
    ("llama", "fp8-channel", "tp=2", "tp=4", ""),
    ("llama", "fp8-tensor", "pp=2", "tp=2", "--schedule broadcast"),
    ("llama", "int4", "tp=2", "pp=2", ""),
    ("qwen3_moe", "fp8-block,ue8m0", "tp=2,ep=2", "tp=2,ep=2", ""),
    ("qwen3_moe", "fp8-channel,transposed", "tp=2,etp=2", "tp=2", ""),
    ("qwen3_moe", "fp8-tensor,transposed", "tp=1", "tp=2,ep=2", ""),
    ("qwen3_moe", "int4,transposed", "dp=2,ep=2", "tp=2", "--max-open-size 1k"),
    ("qwen3_moe", "mxfp4,transposed", "tp=2,etp=2", "tp=2", ""),
    ("qwen3_moe", "nvfp4", "tp=2,ep=2", "tp=2,ep=2", ""),
    ("qwen3_moe", "flashinfer", "tp=2,etp=2", "tp=2,ep=2", ""),
    ("qwen3_moe", "flashinfer", "tp=1", "tp=4", ""),  # pads 64 to 128
    ("mixtral", "flashinfer", "tp=2,etp=2", "tp=1", ""),  # pads 136 to 256
    ("deepseek_v3", "mla", "tp=1", "tp=4,ep=4", ""),
    ("deepseek_v3", "flashinfer,mla", "pp=2", "tp=2", ""),
    ("deepseek_v3", "fp8-block", "tp=1", "tp=2,ep=2", ""),
    ("deepseek_v3", "fp8-block,transposed,mla", "tp=4,etp=4", "tp=2", ""),
    ("deepseek_v3", "mla,transposed,fp8-block", "tp=1", "replicas=2", ""),
    ("deepseek_v3", "int4,mla", "tp=2", "tp=2", ""),
]
GATE = "model.layers.1.mlp.experts.2.gate_proj.weight"


@pytest.mark.parametrize(("family", "layout", "trainer", "rollout", "flags"), CASES)
def test_a_b_a_leaves_what_a_cold_load_would(models, dump, family, layout, trainer, rollout, flags):
    a, b = models / f"{family}-wide", models / f"{family}-wide-next"
    flags = ["--layout", layout, *flags.split()]
    # B comes first too, or whatever is computed only once would be right in the end.
    reports = sync(
        b, trainer, rollout, "--model", a, "--steps", 4, "--check", "--dump", dump, *flags
    )
    check_dumps(dump, a, rollout, layout)

    forecast = plan(a, trainer, rollout, *flags)
    assert [report["bytes_sent_max"] for report in reports] == [forecast["bytes_sent_max"]] * 4


@pytest.mark.parametrize("layout", ["fp8-block", "fp8-tensor"])
def test_quantised_bytes_do_not_depend_on_the_trainers_sharding(models, tmp_path, layout):
    dumps = set()
    for trainer in ["tp=1", "tp=4,etp=4"]:  # the second cuts through blocks
        flags = ["--layout", layout, "--dump", tmp_path / trainer]
        sync(models / "deepseek_v3-wide", trainer, "tp=1", *flags)
        dumps.add((tmp_path / trainer / "engine0-rank0.safetensors").read_bytes())
    assert len(dumps) == 1


@pytest.mark.parametrize("layout", ["fp8-channel", "int4"])
def test_routers_norms_embeddings_and_heads_stay_unquantised(models, dump, layout):
    sync(models / "deepseek_v3-wide", "tp=1", "tp=1", "--layout", layout, "--dump", dump)
    held = read_file(dump / "engine0-rank0.safetensors")
    stored = read_checkpoint(models / "deepseek_v3-wide")
    kept = {name for name in stored if "_proj" not in name}
    assert {"lm_head.weight", "model.layers.1.mlp.gate.weight", "model.norm.weight"} < kept
    for name in kept:
        assert held[name].dtype == stored[name].dtype, name
        assert np.array_equal(held[name].array[: len(stored[name].array)], stored[name].array), name
    assert not [
        name
        for name in held.keys() - kept
        if name.endswith("weight") and held[name].dtype == "BF16"
    ]


@pytest.mark.parametrize(
    "layout", ["fp8-block", "fp8-block,ue8m0", "fp8-channel", "fp8-tensor", "int4"]
)
def test_zeros_get_a_finite_scale(edited, dump, layout):
    with edited("qwen3_moe-wide") as (folder, tensors):
        tensors[GATE].array[:] = 0
        tensors[GATE.replace("gate_proj", "up_proj")].array[:] = 0
    sync(folder, "tp=1", "tp=1", "--layout", layout, "--dump", dump)
    check_dumps(dump, folder, "tp=1", layout)
    held = read_file(dump / "engine0-rank0.safetensors")
    (scales,) = (
        to_floats(x) for name, x in held.items() if "1.mlp.experts.w13_weight_scale" in name
    )
    assert np.all((scales[2] > 0) & (scales[2] < 1e-4))


@pytest.mark.parametrize(
    ("layout", "bits"),
    [
        ("fp8-block", 0x7FC0),
        ("fp8-block,ue8m0,transposed", 0xFF80),
        ("fp8-channel", 0x7F80),
        ("fp8-tensor", 0xFFC1),
        ("int4", 0x7FC0),
        ("int4", 0x7F80),
    ],
)
def test_a_nan_or_an_infinity_fails_the_update_by_name(edited, dump, layout, bits):
    with edited("qwen3_moe-wide") as (folder, tensors):
        tensors[GATE].array[200, 77] = bits
    message = refusal(
        ranks_for(folder, "tp=1", "tp=2", "--layout", layout, "--dump", dump, "--json")
    )
    assert GATE in message
    assert not list(dump.iterdir())


@pytest.mark.parametrize(
    ("name", "layout", "rollout", "words"),
    [
        ("llama-wide", "fp8-block", "tp=4", ["k_proj", "64", "128"]),
        ("qwen3_moe", "flashinfer", "tp=1", ["w13_weight", "32", "64"]),
        ("llama", "int4", "tp=2", ["o_proj", "16", "32"]),
        ("llama-wide-block", "int4", "tp=1", ["qkv_proj", "int4"]),
        ("llama-wide-block", "fp8-channel", "tp=1", ["qkv_proj", "fp8-channel"]),
        ("qwen3_moe-wide-block", "flashinfer", "tp=1", ["w13_weight", "flashinfer"]),
        ("qwen3_moe-wide", "fp8-block,int4", "tp=1", ["fp8-block", "int4"]),
    ],
)
def test_sync_and_plan_give_the_same_refusal(models, dump, name, layout, rollout, words):
    planned = plan_refusal(models / name, "--rollout", rollout, "--layout", layout)
    assert all(word in planned for word in words), planned
    ranks = ranks_for(models / name, "tp=1", rollout, "--layout", layout, "--dump", dump)
    assert planned in refusal(ranks)
    assert not list(dump.glob("*"))


@pytest.mark.parametrize("layout", ["ue8m0", "flashinfer,transposed", "flashinfer,fp8-block"])
def test_names_that_make_no_sense_together_are_refused(models, layout):
    message = plan_refusal(models / "qwen3_moe-wide", "--layout", layout)
    assert all(name in message for name in layout.split(","))


@pytest.mark.parametrize(
    ("name", "idle"), [("llama", ["mla", "transposed"]), ("mixtral", ["mla"]), ("deepseek_v3", [])]
)
def test_a_layout_that_applies_to_no_tensor_gets_a_note(models, name, idle):
    result = alone("plan", "--model", models / name, "--layout", "transposed,mla")
    assert result.returncode == 0, result.stderr
    assert [line.split()[3] for line in result.stderr.splitlines()] == idle


def test_sync_gives_that_note_once(models):
    result = run(ranks_for(models / "llama", "tp=1", "tp=2", "--layout", "transposed"))
    assert result.returncode == 0
    assert result.stderr.count("note: --layout transposed applies to no tensor") == 1
