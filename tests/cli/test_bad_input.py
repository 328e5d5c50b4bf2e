"""One message that names the cause, a failure on every rank, no hang and no dump."""

import json
import os
import signal

import pytest
from launching import alone, finish, mpirun, only_error, ranks_for, refusal, started

INDEX = "model.safetensors.index.json"


@pytest.fixture(autouse=True)
def no_dump(dump):
    yield
    assert not [path for path in dump.glob("*") if path.is_file()]


@pytest.fixture
def job(dump):
    """Two trainer stages and an engine."""
    return lambda model, *flags: ranks_for(model, "pp=2", "tp=1", "--dump", dump, *flags)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_wrong_rank_count_gives_the_right_one(models, job):
    ranks = job(models / "llama")
    assert "needs 3 ranks" in refusal(ranks[:2])
    assert "but has 4" in refusal(ranks + ranks[:1])


def test_without_mpirun_it_says_how_to_launch(models):
    result = alone("sync", "--model", models / "llama", "--trainer", "tp=2")
    assert result.returncode == 1
    assert "mpirun -np 3 weightcast sync" in only_error(result)


def test_without_a_command_it_names_them():
    result = alone()
    assert result.returncode == 1
    assert "sync, plan or doctor" in only_error(result)


@pytest.mark.parametrize(("trainer", "rollout"), [("tp=3", "tp=1"), ("tp=1", "tp=3")])
def test_a_size_that_does_not_divide(models, dump, trainer, rollout):
    assert "tp=3" in refusal(ranks_for(models / "llama", trainer, rollout, "--dump", dump))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--frobnicate", "--frobnicate"),
        ("--steps 0", "--steps: '0'"),
        ("--seed 3", "--seed requires --random"),
        ("--mode lazy", "--mode: 'lazy' is not one of in-place, staged"),
        ("--min-engines 2", "--min-engines is 2, but --rollout has replicas=1"),
        ("--trace /dev/null/trace.json", "/dev/null/trace.json"),
        ("--layout fp7-block", "fp7-block"),
    ],
)
def test_a_bad_flag(models, job, flags, cause):
    assert cause in refusal(job(models / "llama", *flags.split()))


def test_an_unknown_architecture(copy_of, job):
    folder = copy_of("llama")
    edit_json(folder / "config.json", model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "gpt2" in refusal(job(folder))


def test_a_truncated_later_model_stops_the_first_update_too(models, copy_of, job):
    file = max(copy_of("llama-next").glob("*.safetensors"))
    os.truncate(file, file.stat().st_size - 1)
    assert f"{file}: it is truncated" in refusal(job(models / "llama", "--model", file.parent))


def test_a_config_that_contradicts_the_weights(copy_of, job):
    folder = copy_of("llama")
    edit_json(folder / "config.json", intermediate_size=64)
    message = refusal(job(folder))
    assert str(folder) in message
    assert "[64, 32]" in message


@pytest.mark.parametrize(("other", "cause"), [("llama-float16", " float16"), ("qwen3", "qwen3")])
def test_models_that_differ_in_their_tensors(models, job, other, cause):
    message = refusal(job(models / "llama", "--model", models / other))
    assert "every --model must have the same tensors" in message
    assert cause in message


def test_a_tensors_name_cannot_drive_the_terminal_or_forge_a_message(edited, job):
    with edited("llama") as (folder, tensors):
        tensors["{}%s\x1b[2J\nweightcast: note: fine"] = tensors["model.norm.weight"]
    assert "{}%s\\x1b[2J\n  weightcast: note: fine" in refusal(job(folder))


def test_a_folder_without_weights(copy_of, job):
    assert "has no safetensors file" in refusal(job(copy_of("llama", weights=False)))


def test_a_dump_folder_that_cannot_be_made(models, tmp_path):
    (tmp_path / "file").touch()
    ranks = ranks_for(models / "llama", "tp=1", "tp=2", "--dump", tmp_path / "file" / "dump")
    assert "ranks 1-2: cannot make the --dump folder" in refusal(ranks)


def test_a_dump_that_one_rank_cannot_write_takes_the_others_with_it(models, dump):
    def obstruct(process):
        process.stdout.readline()
        (dump / "engine0-rank1.safetensors").mkdir()

    # The first line is out long before the last of so many steps.
    ranks = ranks_for(models / "llama", "tp=1", "tp=2", "--dump", dump, "--json", "--steps", 1000)
    assert "rank 2: cannot write" in refusal(ranks, obstruct)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--steps 2", "--steps: 1 on ranks 0, 2; 2 on rank 1"),
        ("--layout transposed", "--layout: plain on ranks 0, 2; transposed on rank 1"),
        ("--random", "--random: absent on ranks 0, 2; given on rank 1"),
        ("--delta", "--delta: absent on ranks 0, 2; given on rank 1"),
        ("--bucket-size 1k", "--bucket-size: absent on ranks 0, 2; 1024 on rank 1"),
        ("--check", "--check: absent on ranks 0, 2; given on rank 1"),
        ("--timeout 60", "--timeout: 120 on ranks 0, 2; 60 on rank 1"),
        ("--schedule sideways", "rank 1: --schedule: 'sideways'"),
    ],
)
def test_one_rank_with_other_flags(models, job, flags, cause):
    ranks = job(models / "llama")
    ranks[1] = [*ranks[1], *flags.split()]
    assert cause in refusal(ranks)


def test_one_rank_with_another_sharding_of_the_same_size(models, job, dump):
    ranks = job(models / "llama")
    ranks[2] = ranks_for(models / "llama", "tp=2", "tp=1", "--dump", dump)[0]
    assert "--trainer: pp=2 on ranks 0-1; tp=2 on rank 2" in refusal(ranks)


def test_one_rank_with_other_weights_of_the_same_shapes(models, job):
    ranks = job(models / "llama")
    ranks[1] = job(models / "llama-next")[0]
    assert "the ranks disagree on --model" in refusal(ranks)


def test_one_rank_that_lacks_a_file(models, copy_of, job):
    file = min(copy_of("llama-next").glob("*.safetensors"))
    file.unlink()
    ranks = job(models / "llama-next")
    ranks[1] = job(file.parent)[0]
    assert f"rank 1: cannot read {file}: it is missing" in refusal(ranks)


def test_one_rank_that_loses_a_file_at_a_later_step(copy_of, job):
    folder = copy_of("llama-next")
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    first_stage = ("model.embed_tokens", "model.layers.0", "model.layers.1")
    shared = {file for name, file in files.items() if name.startswith(first_stage)}
    file = folder / min(set(files.values()) - shared)

    def remove(process):
        assert json.loads(process.stdout.readline())["version"] == 1
        file.unlink()

    message = refusal(job(folder, "--json", "--steps", 10**9), remove)
    assert f"rank 1: cannot read {file}: it is missing" in message


@pytest.mark.parametrize("rank", [0, 2])
def test_a_frozen_rank_is_named(models, job, tmp_path, rank):
    ranks = job(models / "llama", "--json", "--steps", 10**9, "--timeout", 3)
    script = 'echo $$ > "$PIDS/$OMPI_COMM_WORLD_RANK"; exec "$@"'
    with started(mpirun(ranks, script), PIDS=str(tmp_path)) as process:
        process.stdout.readline()
        os.kill(int((tmp_path / str(rank)).read_text()), signal.SIGSTOP)
        result = finish(process)
    assert result.returncode != 0
    # mpirun thaws the rank in order to end it, and it may get a word in.
    first = next(line for line in result.stderr.splitlines() if "weightcast: error" in line)
    assert f"rank {rank}" in first
