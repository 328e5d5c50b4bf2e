"""What the ranks see, and their links. diagnosis_test.cpp has what cannot be staged here."""

import json
import os

import torch
from launching import alone, finish, mpirun, only_error, ranks_for, refusal, started, succeed


def doctor(count, script='exec "$@"', *flags):
    with started(
        mpirun([["doctor", "--json", *flags]] * count, script), CUDA_VISIBLE_DEVICES=""
    ) as job:
        result = finish(job)
    assert result.returncode == 0, result.stderr
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    return {
        kind: [it for it in lines if it["kind"] == kind] for kind in ("rank", "link", "warning")
    }


def test_it_shows_each_rank_measures_a_ring_and_names_what_differs():
    script = '[ $OMPI_COMM_WORLD_RANK = 1 ] && export NCCL_IB_HCA=mlx5_0; exec "$@"'
    found = doctor(3, script)
    version = alone("--version").stdout.split()[1]
    for rank, view in enumerate(found["rank"]):
        assert (view["rank"], view["weightcast"], view["gpu"]) == (rank, version, None)
        assert os.uname().nodename.startswith(view["host"])
        assert torch.__version__.startswith(view["torch"])
        assert view["mpi"].startswith("Open MPI v5")
    assert [(link["from"], link["to"]) for link in found["link"]] == [(0, 1), (1, 2), (2, 0)]
    for link in found["link"]:
        assert (link["transport"], link["between_hosts"], link["failure"]) == ("mpi", False, "")
        assert link["bytes_per_second"] > 0
    difference = "NCCL_IB_HCA differs: unset on ranks 0, 2; mlx5_0 on rank 1"
    assert sum(difference in warning["message"] for warning in found["warning"]) == 1


def test_it_shows_the_devices_of_ucx_and_measures_it():
    found = doctor(2, 'UCX_TLS=tcp exec "$@"', "--transport", "ucx")
    for view in found["rank"]:
        ucx = view["ucx"]
        assert ucx["version"].startswith("1.")
        assert (ucx["devices"], ucx["has_rdma"], ucx["has_cuda"]) == (["tcp/lo"], False, False)
    assert [(it["transport"], it["bytes_per_second"] > 0) for it in found["link"]] == [
        ("ucx", True)
    ] * 2


def test_ucx_listens_on_no_tcp_port_unless_it_is_told_to():
    found = doctor(2, 'unset UCX_TLS; exec "$@"', "--transport", "ucx")
    for view in found["rank"]:
        transports = {device.partition("/")[0] for device in view["ucx"]["devices"]}
        assert "posix" in transports
        assert not transports & {"tcp", "sysv"}


def test_a_rank_whose_ucx_cannot_start_is_named():
    script = '[ $OMPI_COMM_WORLD_RANK = 1 ] && export UCX_TLS=none-such; exec "$@"'
    with started(mpirun([["doctor", "--transport", "ucx"]] * 2, script)) as job:
        result = finish(job)
    assert result.returncode == 1
    assert "UCX on rank 1: UCX failed while opening its devices" in result.stdout
    assert "the ucx transport was asked for, but on rank 1, UCX failed" in result.stdout


def test_a_rank_on_one_core_is_named():
    core = min(os.sched_getaffinity(0))
    [warning] = [
        it["message"]
        for it in doctor(1, f'exec taskset -c {core} "$@"')["warning"]
        if "core" in it["message"]
    ]
    assert warning.startswith("rank 0: one core")


def test_the_table_has_a_row_for_each_rank_and_link():
    ranks, *parts, verdict = succeed([["doctor"]] * 2).split("\n\n")
    [links] = [part for part in parts if part.startswith("link")]
    assert verdict.startswith("No errors")
    assert [row.split()[0] for row in ranks.splitlines()] == ["rank", "0", "1"]
    assert [row[:11] for row in links.splitlines()[1:]] == ["rank 0 to 1", "rank 1 to 0"]


def test_a_link_that_fails_is_an_error_with_its_cause():
    with started(mpirun([["doctor", "--transport", "nccl"]] * 2), CUDA_VISIBLE_DEVICES="") as job:
        result = finish(job)
    assert result.returncode == 1
    assert "a job would fail on these links" in only_error(result)
    assert result.stdout.count("the nccl transport was asked for") == 2


def test_ranks_that_run_different_commands_are_refused(models):
    ranks = [["doctor"], ranks_for(models / "llama", "tp=1", "tp=1")[0]]
    assert "the command: doctor on rank 0; sync on rank 1" in refusal(ranks)
