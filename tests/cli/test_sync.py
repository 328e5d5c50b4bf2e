"""Versions, random weights, output, and input as people have it."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
from launching import DEADLINE, alone, mpirun, ranks_for, refusal, succeed, sync
from oracle import check_dumps
from tensors import read_file, to_floats


@pytest.mark.parametrize(
    ("flags", "versions", "last"),
    [([], 2, "llama-next"), (["--steps", 3], 3, "llama"), (["--steps", 1], 1, "llama")],
)
def test_steps_cycle_through_the_models(models, dump, flags, versions, last):
    flags = ["--model", models / "llama-next", "--dump", dump, *flags]
    reports = sync(models / "llama", "tp=2", "replicas=2", *flags)
    assert [report["version"] for report in reports] == list(range(1, versions + 1))
    for report in reports:
        assert 0 < report["pause_seconds"] <= report["seconds"]
    check_dumps(dump, models / last, "replicas=2")


def test_delta_sends_only_what_changed(models, edited, dump):
    with edited("llama") as (folder, tensors):
        for tensor in tensors.values():
            tensor.array.flat[::100] = 0
    flags = ["--model", folder, "--delta", "--dump", dump]
    dense, delta = sync(models / "llama", "tp=2", "replicas=2", *flags)
    check_dumps(dump, folder, "replicas=2")
    assert (dense["delta_buckets"], delta["delta_buckets"]) == (0, delta["buckets"])
    assert (list(dense["dense_bytes"]), delta["dense_bytes"]) == (["first_update"], {})
    assert 0 < delta["bytes_received_max"] < dense["bytes_received_max"] / 10


def test_a_staged_run_reports_its_phases_and_traces_every_rank(models, dump, tmp_path):
    trace = tmp_path / "trace.json"
    flags = ["--model", models / "llama-next", "--dump", dump, "--check", "--no-checksums"]
    reports = sync(
        models / "llama", "tp=2", "replicas=2", *flags, "--mode", "staged", "--trace", trace
    )
    check_dumps(dump, models / "llama-next", "replicas=2")
    for report in reports:
        assert (report["mode"], report["engines"], report["dropped"]) == ("staged", 2, [])
        assert list(report["phases"]) == ["prepare", "drain", "transfer", "resume"]
        assert sum(report["phases"].values()) == pytest.approx(report["seconds"], rel=1e-3)
        assert report["pause_seconds"] <= report["seconds"] - report["phases"]["transfer"]
        assert report["slowest_rank"] in range(4)
        assert 0 < report["slowest_seconds"] <= report["seconds"]
    assert all(f"rank {rank}" in json.dumps(json.loads(trace.read_text())) for rank in range(4))


def test_each_version_says_whether_it_changed_anything_and_was_checked(models):
    flags = ["--model", models / "llama", "--model", models / "llama-next"]
    reports = sync(models / "llama", "tp=2,dp=2", "tp=2", *flags, "--check")
    assert [report["changed"] for report in reports] == [True, False, True]
    assert [report["checked"] for report in reports] == [True, True, True]
    assert not any("checked" in report for report in sync(models / "llama", "tp=1", "tp=1"))

    rows = succeed(ranks_for(models / "llama", "tp=1", "tp=1", *flags, "--check")).splitlines()[2:]
    assert ["changed nothing" in row for row in rows] == [False, True, False]
    assert all("checked" in row for row in rows)


def test_check_finds_a_replica_whose_copy_differs_in_one_bit(models, edited, dump):
    name = "model.layers.1.mlp.up_proj.weight"
    with edited("llama-wide") as (folder, tensors):
        tensors[name].array[300, 100] ^= 1
    flags = ["--check", "--json", "--dump", dump]
    ranks = ranks_for(models / "llama-wide", "dp=2", "tp=1", *flags)
    ranks[1] = ranks_for(folder, "dp=2", "tp=1", *flags)[0]
    assert name in refusal(ranks, warnings=1)
    assert not list(dump.iterdir())


def test_a_transposed_square_is_right_after_an_even_number_of_updates(models, dump):
    sync(models / "mixtral", "tp=1", "tp=1", "--layout", "transposed", "--steps", 2, "--dump", dump)
    check_dumps(dump, models / "mixtral", "tp=1", "transposed")


def test_bytes_are_those_of_the_checkpoint_when_one_rank_sends_to_one(models):
    stored = read_file(models / "llama" / "model.safetensors")
    (report,) = sync(models / "llama", "tp=1", "tp=1")
    payload = sum(tensor.array.nbytes for tensor in stored.values())
    assert report["bytes_sent_max"] == report["bytes_received_max"] == payload


@pytest.fixture
def random_dump(copy_of, tmp_path_factory):
    config_only = copy_of("qwen3_moe", weights=False)

    def run(trainer, rollout, *flags):
        folder = tmp_path_factory.mktemp("dump")
        sync(config_only, trainer, rollout, "--random", "--dump", folder, *flags)
        return [read_file(path) for path in sorted(folder.iterdir())]

    return run


def test_random_weights_depend_on_seed_and_version_but_not_on_sharding(random_dump):
    (first,) = random_dump("tp=1", "tp=1", "--seed", 7)
    (resharded,) = random_dump("tp=4,pp=2,ep=2,etp=2", "tp=1", "--seed", 7)
    (reseeded,) = random_dump("tp=1", "tp=1", "--seed", 8)
    (second,) = random_dump("tp=1", "tp=1", "--seed", 7, "--steps", 2)
    assert first.keys() == resharded.keys()
    for name, tensor in first.items():
        assert np.array_equal(tensor.array, resharded[name].array), name
        assert not np.array_equal(tensor.array, reseeded[name].array), name
        assert not np.array_equal(tensor.array, second[name].array), name


def test_random_weights_look_like_weights(random_dump):
    (held,) = random_dump("tp=1", "tp=1")
    assert len({tensor.array.tobytes() for tensor in held.values()}) == len(held)
    assert {tensor.dtype for tensor in held.values()} == {"BF16"}
    values = {n: to_floats(x) for n, x in held.items()}
    assert all(np.isfinite(array).all() for array in values.values())
    assert values["model.norm.weight"].mean() == pytest.approx(1, abs=0.02)
    experts = values["model.layers.0.mlp.experts.w13_weight"]
    assert experts.mean() == pytest.approx(0, abs=0.002)
    assert experts.std() == pytest.approx(0.02, rel=0.1)
    rows = experts.reshape(-1, experts.shape[-1])
    assert len(np.unique(rows, axis=0)) == len(rows)


def test_ranks_may_spell_the_same_options_differently(models, copy_of, dump):
    model, copy = models / "llama", copy_of("llama")
    plain = ["--trainer", "tp=2", "--bucket-size", "1536", "--dump", dump, "--timeout", "120"]
    typed = ["--trainer", " TP = 2, pp=1,", "--bucket-size", "1.5 KiB", "--dump", f"{dump}/./"]
    defaults = ["--layout", "Plain", "--schedule", "RELAY", "--steps", "1", "--family", "llama"]
    succeed(
        [
            ["sync", "--model", model, *plain],
            ["sync", "--model", copy, *typed, "--timeout", "2min"],
            ["sync", "--model", f"{model}/", *plain, *defaults],
        ]
    )
    check_dumps(dump, model, "tp=1")


def test_a_hub_cache_with_stray_files_and_a_marked_index_reads_the_same(models, copy_of, dump):
    folder = copy_of("llama-next")
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text(), encoding="utf-8-sig", newline="\r\n")
    blobs = folder.with_name("blobs")
    blobs.mkdir()
    for number, path in enumerate(sorted(folder.iterdir())):
        path.rename(blobs / str(number))
        path.symlink_to(f"../blobs/{number}")
    (folder / "consolidated.safetensors").write_bytes(b"not even a header")
    sync(folder, "tp=2", "tp=1", "--dump", dump)
    check_dumps(dump, models / "llama-next", "tp=1")


def test_family_stands_in_for_an_unknown_model_type(models, copy_of, dump):
    config = copy_of("llama") / "config.json"
    renamed = {"model_type": "alpaca", "architectures": ["AlpacaForCausalLM"]}
    config.write_text(json.dumps(json.loads(config.read_text()) | renamed))
    sync(config.parent, "tp=1", "tp=1", "--family", "llama", "--dump", dump)
    check_dumps(dump, models / "llama", "tp=1")


def test_the_table_has_a_row_for_each_version_and_no_bar_in_a_pipe(models):
    output = succeed(ranks_for(models / "llama", "tp=1", "tp=1", "--steps", 2))
    assert [line.split()[0] for line in output.splitlines()] == ["Trainer", "version", "1", "2"]
    assert "\x1b" not in output


def test_a_terminal_gets_a_bar_and_then_the_table(models):
    ours, theirs = pty.openpty()
    subprocess.run(
        mpirun(ranks_for(models / "llama", "tp=1", "tp=1", "--steps", "2")),
        preexec_fn=lambda: os.login_tty(theirs),
        timeout=DEADLINE,
        check=True,
    )
    os.write(theirs, b"<end>")
    screen = b""
    while not screen.endswith(b"<end>"):
        screen += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert screen.index(b"] sending version 2 of 2") < screen.index(b"most received")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [(["--help"], "plan"), (["sync", "--help"], "--dump"), (["--version"], "weightcast 0.")],
)
def test_help_and_version_need_no_mpi(arguments, shown):
    result = alone(*arguments, OMPI_MCA_pml="none-such")
    assert (result.returncode, result.stderr) == (0, "")
    assert shown in result.stdout


@pytest.mark.parametrize(
    ("family", "extra"),
    [("qwen3", "lm_head.weight"), ("deepseek_v3", "model.layers.{layers}.eh_proj.weight")],
)
def test_a_stored_tied_head_or_prediction_layer_changes_nothing(
    models, edited, dump, family, extra
):
    with edited(family) as (folder, tensors):
        config = json.loads((folder / "config.json").read_text())
        name = extra.format(layers=config["num_hidden_layers"])
        assert name not in tensors
        tensors[name] = tensors["model.embed_tokens.weight"]
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    sync(folder, "tp=1", "tp=1", "--dump", dump)
    check_dumps(dump, models / family, "tp=1")
