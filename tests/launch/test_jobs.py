"""launch/mpirun and launch/slurm on one host, with test doubles for nvidia-smi and srun."""

import os
import subprocess
from pathlib import Path

import pytest

LAUNCH = Path(__file__).resolve().parents[2] / "launch"
SHOW = ["--", "sh", "-c", 'echo "${OMPI_COMM_WORLD_RANK:-$SLURM_LOCALID} $CUDA_VISIBLE_DEVICES $0"']
DOUBLES = {
    "nvidia-smi": '#!/bin/sh\n[ -z "${NO_DRIVER:-}" ] && printf "GPU-a\\nGPU-b\\n"\n',
    "srun": """#!/bin/sh
while [ "${1#--}" != "$1" ]; do echo "$1" >&2; shift; done
for rank in 0 1 2; do SLURM_LOCALID=$rank "$@" || exit; done
""",
}


@pytest.fixture
def launch(tmp_path):
    for name, text in DOUBLES.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    base = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    base["PATH"] = f"{tmp_path}:{base['PATH']}"

    def run(script, *arguments, **variables):
        command = [LAUNCH / script, *arguments]
        return subprocess.run(
            command, env=base | variables, capture_output=True, text=True, timeout=60
        )

    return run


@pytest.mark.parametrize(
    ("flags", "variables", "gpus"),
    [
        ("--ranks-per-node 2", {}, ["GPU-a", "GPU-b"]),
        ("--ranks-per-node=3 --ranks-per-gpu=2", {}, ["GPU-a", "GPU-a", "GPU-b"]),
        ("--ranks-per-node 2", {"CUDA_VISIBLE_DEVICES": "5, 3"}, ["5", "3"]),
        ("--ranks-per-node 2 --no-gpu", {"CUDA_VISIBLE_DEVICES": "5"}, ["", ""]),
    ],
)
def test_each_rank_sees_its_own_gpu(launch, flags, variables, gpus):
    result = launch("mpirun", *flags.split(), *SHOW, "a  $word", **variables)
    expected = [f"{rank} {gpu} a  $word" for rank, gpu in enumerate(gpus)]
    assert sorted(result.stdout.splitlines()) == expected, result.stderr


@pytest.mark.parametrize(
    ("arguments", "variables", "cause"),
    [
        ("--ranks-per-node 3 -- true", {}, "no GPU is left for local rank 2, of the 2 here"),
        ("--ranks-per-node 1 -- true", {"CUDA_VISIBLE_DEVICES": ""}, "of the 0 here"),
        ("--ranks-per-node 1 -- true", {"NO_DRIVER": "1"}, "pass --no-gpu"),
        ("--ranks-per-gpu 0 -- true", {}, "--ranks-per-gpu is '0'"),
        ("--ranks-per-node 1 true", {}, "put -- and a command"),
    ],
)
def test_a_job_that_cannot_be_placed_says_why(launch, arguments, variables, cause):
    result = launch("mpirun", *arguments.split(), **variables)
    assert result.returncode != 0
    assert cause in result.stderr


def test_slurm_asks_for_enough_gpus_and_binds_ranks_itself(launch):
    flags = ["--nodes=4", "--ranks-per-node", "3", "--ranks-per-gpu", "2"]
    result = launch("slurm", *flags, *SHOW, "x", CUDA_VISIBLE_DEVICES="6,7")
    assert result.stdout.splitlines() == ["0 6 x", "1 6 x", "2 7 x"]
    asked = {"--nodes=4", "--ntasks-per-node=3", "--gpus-per-node=2", "--gpu-bind=none"}
    assert asked <= set(result.stderr.split())


def test_the_gpu_tests_fail_without_a_gpu(launch):
    result = launch("test-gpu", NO_DRIVER="1")
    assert result.returncode == 1
    assert "these tests need a GPU" in result.stderr
