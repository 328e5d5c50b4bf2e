"""`weightcast plan` for the models under launch/models, in bytes and in predicted time."""

import json
from pathlib import Path

import pytest
from launching import alone, plan

MODELS = Path(__file__).parents[2] / "launch" / "models"
KIB, MIB = 1 << 10, 1 << 20

ROWS = [
    ("llama-256mib", "tp=2", "tp=2,replicas=3"),
    ("moe-256mib", "tp=2,pp=2,ep=2", "tp=2,ep=2,replicas=2"),
    ("llama-256mib", "tp=1", "replicas=7"),
]


def changed(name, folder, **fields):
    config = json.loads((MODELS / name / "config.json").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def assert_near_the_bound(forecast):
    ratios = [
        max(node["bytes_sent"], node["bytes_received"]) / node["unavoidable_bytes"]
        for node in forecast["nodes"]
    ]
    assert 1 <= forecast["link_ratio_max"] == pytest.approx(max(ratios))
    assert max(ratios) <= 1.1
    # A round gives each rank two buckets.
    busiest = max(forecast["bytes_sent_max"], forecast["bytes_received_max"])
    assert forecast["rounds"] <= 1.1 * busiest / (2 * forecast["bucket_bytes"])


@pytest.mark.parametrize(("name", "trainer", "rollout"), ROWS)
def test_no_link_of_a_small_cluster_carries_much_more_than_it_must(name, trainer, rollout):
    assert_near_the_bound(plan(MODELS / name, trainer, rollout, "--ranks-per-node", 1))


def test_nor_does_any_for_deepseek_v3_on_1280_ranks():
    sizes = ["pp=16,dp=16,ep=16", "tp=32,replicas=32"]
    forecast = plan(MODELS / "deepseek-v3", *sizes, "--transport", "nccl")
    # Its published 671 billion parameters, of which the routers' biases are float32.
    assert forecast["model_bytes"] == 2 * 671_026_419_200 + 2 * 58 * 256
    assert_near_the_bound(forecast)

    # A node of an engine needs a quarter of what is cut, and all that is not.
    whole = 61 * (7168 * (1536 + 576 + 2) + 1536 + 512) + 58 * 256 * (7168 + 2) + 7168
    needed = (forecast["model_bytes"] - 2 * whole) // 4 + 2 * whole
    assert {node["unavoidable_bytes"] for node in forecast["nodes"][32:]} == {needed}


def test_deepseek_v3_plans_in_fp8_too(tmp_path):
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    folder = changed("deepseek-v3", tmp_path, quantization_config=fp8)
    forecast = plan(folder, "pp=16,dp=16,ep=16", "tp=16,ep=16,replicas=4", "--transport", "nccl")
    assert 671e9 < forecast["model_bytes"] < 675e9
    assert_near_the_bound(forecast)


def on_eight_nics(name, trainer, rollout):
    return plan(MODELS / name, trainer, rollout, "--transport", "nccl", "--nics", 8)


def test_deepseek_v3_is_predicted_near_the_bound_of_eight_nics():
    forecast = on_eight_nics("deepseek-v3", "pp=16,dp=16,ep=16", "tp=32,replicas=8")
    assert 1 <= forecast["predicted_seconds"] / forecast["least_seconds"] <= 1.25


@pytest.mark.parametrize("rollout", ["tp=1,replicas=32", "tp=2,replicas=16", "tp=4,replicas=8"])
def test_small_engines_load_all_nics_evenly(rollout):
    forecast = on_eight_nics("llama-8b", "dp=8", rollout)
    assert forecast["nics_in_use"] == 8
    assert forecast["nic_bytes_max"] <= 1.02 * forecast["model_bytes"] / 8


def test_a_broadcast_shows_as_far_above_the_bound():
    flags = ["--ranks-per-node", 1, "--schedule", "broadcast"]
    forecast = plan(MODELS / "llama-256mib", "tp=2", "tp=2,replicas=3", *flags)
    assert forecast["link_ratio_max"] == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("name", "trainer", "rollout"), [*ROWS, ("llama-256mib", "tp=2", "tp=16,replicas=16")]
)
def test_a_host_ring_does_not_grow_with_the_model(tmp_path, name, trainer, rollout):
    layers = json.loads((MODELS / name / "config.json").read_text())["num_hidden_layers"]
    folders = [changed(name, tmp_path / str(n), num_hidden_layers=n * layers) for n in [1, 12, 120]]
    forecasts = [plan(folder, trainer, rollout) for folder in folders]
    assert forecasts[1]["model_bytes"] > 10 * forecasts[0]["model_bytes"]
    bucket = 256 * KIB if len(forecasts[0]["nodes"]) > 1 else 512 * KIB
    assert [it["extra_bytes_max"] for it in forecasts] == [8 * bucket] * 3


def test_the_table_says_where_the_bucket_size_came_from():
    def said(*flags):
        lines = alone("plan", "--model", MODELS / "llama-256mib", *flags).stdout.splitlines()
        return next(line for line in lines if line.startswith("Buckets"))

    assert "512 KiB, chosen for a host transport" in said()
    assert "4 MiB, chosen for NCCL" in said("--transport", "nccl")
    assert "3 MiB, as given" in said("--bucket-size", 3 * MIB)
