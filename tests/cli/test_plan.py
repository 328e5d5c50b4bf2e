"""`weightcast plan`. That its bytes are those of `sync` is checked with each family."""

import json
from pathlib import Path

import pytest
from launching import alone, plan, plan_refusal, sync
from tensors import read_checkpoint, read_file


def test_it_needs_neither_weights_nor_mpi(models, copy_of):
    folder = copy_of("llama", weights=False)
    result = alone("plan", "--model", folder, "--json", OMPI_MCA_pml="none-such")
    assert (result.returncode, result.stderr) == (0, "")
    payload = sum(x.array.nbytes for x in read_checkpoint(models / "llama").values())
    assert json.loads(result.stdout)["bytes_received_max"] == payload


def test_stored_dtypes_outrank_the_config(models, copy_of):
    config = copy_of("llama") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": "float32"}))
    stored = plan(config.parent, "tp=1", "tp=1")
    assert stored == plan(models / "llama", "tp=1", "tp=1")

    (config.parent / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    result = alone("plan", "--model", config.parent, "--json")
    assert "Git LFS pointer" in result.stderr
    assert json.loads(result.stdout)["bytes_sent_max"] == 2 * stored["bytes_sent_max"]


def test_modelopts_folder_is_not_taken_for_bfloat16(copy_of):
    folder = copy_of("llama", weights=False)
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert "hf_quant_config.json: declares ModelOpt's NVFP4 weights" in plan_refusal(folder)


def test_a_family_that_would_drop_tensors_is_refused(models, copy_of):
    assert "its family is qwen3" in plan_refusal(
        copy_of("qwen3", weights=False), "--family", "llama"
    )
    assert "k_norm.weight" in plan_refusal(models / "qwen3", "--family", "llama")


def test_weights_decide_where_the_config_leaves_a_doubt(models, copy_of):
    config = copy_of("llama") / "config.json"
    strange = {"model_type": "alpaca", "architectures": None, "memory_slots": 16}
    config.write_text(json.dumps(json.loads(config.read_text()) | strange))
    forecast = plan(config.parent, "tp=1", "tp=1", "--family", "llama")
    assert forecast == plan(models / "llama", "tp=1", "tp=1")


def test_weights_that_do_not_fit_their_config_are_refused(edited):
    with edited("llama") as (folder, tensors):
        tensors["model.layers.0.self_attn.sinks"] = tensors["model.norm.weight"]
    assert "Unknown: model.layers.0.self_attn.sinks" in plan_refusal(folder)


@pytest.mark.parametrize(("link", "bytes_a_second"), [("400mbit", 50e6), ("50GB/s", 50e9)])
def test_the_least_time_is_that_of_the_busiest_link(models, link, bytes_a_second):
    flags = ["--ranks-per-node", 2, "--link", link]
    forecast = plan(models / "llama", "tp=2", "replicas=4", *flags)
    # A relay takes the model out of the trainer's node once, and into each other node once.
    model = forecast["model_bytes"]
    assert [node["bytes_received"] for node in forecast["nodes"]] == [0, model, model]
    assert forecast["nodes"][0]["bytes_sent"] == model
    assert forecast["least_seconds"] == pytest.approx(model / bytes_a_second)
    assert [rank["engine"] for rank in forecast["ranks"]] == [None, None, 0, 1, 2, 3]
    assert [rank["node"] for rank in forecast["ranks"]] == [0, 0, 1, 1, 2, 2]


def test_the_prediction_follows_the_flags(models):
    def predict(*flags):
        job = ["--ranks-per-node", 2, "--bucket-size", "1GiB", "--round-cost", "250us", *flags]
        return plan(models / "llama", "tp=1", "replicas=2", *job)

    # The one bucket goes to the trainer's neighbour, and from there to the next node.
    forecast = predict("--nics", 2, "--link", "1MB/s", "--nvlink", "4MB/s")
    model = forecast["model_bytes"]
    assert forecast["predicted_seconds"] == pytest.approx(model / 4e6 + model / 1e6 + 500e-6)
    assert forecast["least_seconds"] == pytest.approx(model / 2e6)
    assert (forecast["nics"], forecast["nics_in_use"], forecast["nic_bytes_max"]) == (2, 1, model)

    for flags, sent in [([], [model, 0]), (["--no-pxn"], [0, model])]:
        forecast = predict("--nics", 2, "--transport", "nccl", *flags)
        assert [nic["bytes_sent"] for nic in forecast["nodes"][0]["nics"]] == sent
        assert forecast["pxn"] == (not flags)


def test_a_job_over_a_store_has_its_own_bucket_size(copy_of):
    config = copy_of("llama", weights=False) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": 1 << 22}))
    job = [config.parent, "tp=1", "tp=1", "--ranks-per-node", 1, "--transport"]
    assert [plan(*job, it)["bucket_bytes"] >> 10 for it in ("mpi", "torch")] == [512, 1024]


def test_extra_memory_is_the_ring_and_what_a_layout_opens(models):
    plain = plan(models / "mixtral", "tp=1", "tp=1")
    assert plain["ranks"][1]["open_bytes"] == 0
    forecast = plan(models / "mixtral", "tp=1", "tp=1", "--layout", "transposed")
    extra = [rank["ring_bytes"] + rank["open_bytes"] for rank in forecast["ranks"]]
    assert forecast["ranks"][1]["open_bytes"] > 0
    assert forecast["extra_bytes_max"] == max(extra)
    assert forecast["nodes"][0]["extra_bytes"] == sum(extra)


def test_nccls_own_buffers_count_for_each_peer_on_the_node(models):
    job = [models / "llama", "tp=2", "tp=1"]
    assert [rank["nccl_bytes"] for rank in plan(*job)["ranks"]] == [0, 0, 0]
    forecast = plan(*job, "--transport", "nccl")
    assert [rank["nccl_bytes"] >> 20 for rank in forecast["ranks"]] == [32, 32, 320]
    engine = forecast["ranks"][2]
    assert forecast["extra_bytes_max"] == engine["ring_bytes"] + engine["nccl_bytes"]


def test_staging_adds_a_copy_of_what_each_rollout_rank_holds(models, dump):
    job = [models / "mixtral", "tp=1", "pp=2,replicas=2", "--layout", "fp8-channel"]
    in_place, staged = plan(*job), plan(*job, "--mode", "staged")
    assert plan(*job, "--mode", "in_place") == in_place
    sync(*job, "--mode", "staged", "--dump", dump)
    held = [sum(x.array.nbytes for x in read_file(it).values()) for it in sorted(dump.iterdir())]
    assert [rank["staged_bytes"] for rank in in_place["ranks"]] == [0] * 5
    assert [rank["staged_bytes"] for rank in staged["ranks"]] == [0, *held]
    extra = [it["ring_bytes"] + it["open_bytes"] + it["staged_bytes"] for it in staged["ranks"]]
    assert (staged["extra_bytes_max"], staged["nodes"][0]["extra_bytes"]) == (
        max(extra),
        sum(extra),
    )


def test_the_table_for_1280_ranks_fits_a_screen(models):
    sizes = ["--trainer", "tp=4,pp=4,dp=16,ep=4", "--rollout", "tp=4,ep=4,replicas=256"]
    result = alone("plan", "--model", models / "deepseek_v3", *sizes)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 100
    for start in ["trainer rank", "rollout rank", "node", "At least", "NICs in use", "Predicted"]:
        assert any(line.startswith(start) for line in lines), start


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--trainer tp=3", "tp=3"),
        ("--trainer pp=3,first_layers=1", "leaves 3 of num_hidden_layers (4)"),
        ("--rollout tp=4,ep=2", "ep"),
        ("--trainer tp=2,tp=2", "--trainer: tp is given twice"),
        ("--rollout vpp=2", "--rollout: unknown size 'vpp'"),
        ("--rollout dp=2", "use replicas=2"),
        ("--trainer dp=1000000,tp=4", "limit of 1048576"),
        ("--trainer dp=65536,tp=65536", "limit of 1048576"),
        ("--rollout replicas=1000000", "limit of 32768 ranks"),
        ("--trainer dp=16385 --rollout replicas=16384", "limit of 32768 ranks"),
        ("--link 400", "--link: '400' is not a rate"),
        ("--nics 0", "--nics: '0'"),
        ("--nics 9", "9 NICs are more than its 8 ranks"),
        ("--nvlink fast", "--nvlink: 'fast' is not a rate"),
        ("--round-cost soon", "--round-cost: 'soon' is not a time"),
        ("--ranks-per-node 0", "--ranks-per-node: '0'"),
        ("--bucket-size 2GiB", "--bucket-size: '2GiB' is not from 8 bytes to 1 GiB"),
        ("--schedule ring", "--schedule: 'ring' is not one of relay, broadcast"),
        ("--layout transposed,transposed", "transposed is given twice"),
        ("--layout int3", "int3"),
        ("--mode lazy", "--mode: 'lazy' is not one of in-place, staged"),
        ("--family gpt2", "gpt2"),
        ("--trainer tp=2 --trainer pp=2", "--trainer"),
        ("--dump here", "--dump"),
        ("--bucket-size 64 MiB", "put quotes round a value with spaces"),
    ],
)
def test_bad_flags_are_named(models, flags, cause):
    assert cause in plan_refusal(models / "llama", *flags.split())


@pytest.mark.parametrize(
    ("fields", "flags", "cause"),
    [
        ({"num_experts": 512}, "--rollout tp=64", "limit of 6000000 shards"),
        (
            {"num_hidden_layers": 1, "moe_intermediate_size": 8, "vocab_size": 8192}
            | dict.fromkeys(["num_experts", "num_attention_heads"], 8192),
            "--trainer dp=1024,ep=1024 --rollout tp=8192,ep=8192",
            "limit of 16000000 pieces",
        ),
        ({"num_hidden_layers": 1}, "--rollout replicas=30000", "limit of 500000000; raise"),
        ({"num_hidden_layers": 8}, "--trainer dp=30000", "limit of 500000000; raise"),
        ({"num_hidden_layers": 1}, "--bucket-size 8", "limit of 4194304 buckets"),
    ],
)
def test_a_job_too_large_to_plan_is_refused_by_its_limit(tmp_path, fields, flags, cause):
    config = Path(__file__).parents[2] / "launch" / "models" / "qwen3-235b" / "config.json"
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config.read_text()) | fields))
    assert cause in plan_refusal(tmp_path, *flags.split())


def test_the_most_ranks_that_the_limit_allows_are_planned(models):
    forecast = plan(models / "llama", "dp=16384", "replicas=16384")
    received = [rank["bytes_received"] for rank in forecast["ranks"]]
    assert received == [0] * 16384 + [forecast["model_bytes"]] * 16384


def test_deltas_cost_the_trainer_one_copy_of_the_model(models):
    dense, delta = (plan(models / "llama", "pp=2", "tp=1", *it) for it in ([], ["--delta"]))
    assert [rank["delta_bytes"] for rank in dense["ranks"]] == [0, 0, 0]
    copies = [rank["delta_bytes"] for rank in delta["ranks"]]
    assert copies[-1] == 0
    assert sum(copies) == pytest.approx(delta["model_bytes"], rel=0.02)
