"""Runs the command's ranks on however few GPUs there are, and prints all that they say."""

import json
import subprocess

import pytest
from launching import mpirun, started

# NCCL refuses two ranks on one GPU, unless it takes them for two hosts. Those then talk over
# loopback, and must not look for a network plug-in, InfiniBand or an NVLink between them.
AS_HOSTS = 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$@"'
LOOPBACK = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
}
NCCL = ["--transport", "nccl", "--no-share-rings"]
# Both are within launch/test-gpu's limits, so that a hang fails one case, and ranks name its cause.
RANK_TIMEOUT = 40
DEADLINE = 70


def output_of(ranks, script):
    """Gives the job's status, which is None after a hang, and its lines of JSON."""
    with started(mpirun(ranks, script), **LOOPBACK) as process:
        try:
            stdout, stderr = process.communicate(timeout=DEADLINE)
        except subprocess.TimeoutExpired as hang:
            stdout, stderr = (
                (it or b"").decode(errors="replace") for it in (hang.stdout, hang.stderr)
            )
        status = process.returncode
    print(stdout, stderr, sep="", end="")  # NCCL warns on standard output
    return status, [json.loads(line) for line in stdout.splitlines() if line.startswith("{")]


def lines_of(ranks, script=AS_HOSTS):
    status, lines = output_of([[*rank, "--timeout", RANK_TIMEOUT] for rank in ranks], script)
    if status != 0:
        ending = f"hung for {DEADLINE} s" if status is None else f"exited with {status}"
        pytest.fail(f"The job {ending}. Its output is above.", pytrace=False)
    return lines


def own_view():
    """What `doctor` sees, whether or not it has a complaint."""
    _, lines = output_of([["doctor", "--json"]], AS_HOSTS)
    assert lines, "weightcast doctor printed no report"
    return lines[0]


def require_gpus():
    """Without this, a job that found no GPU could pass on the host."""
    view = own_view()
    assert view["torch_has_cuda"], "the command has not loaded libtorch_cuda.so"
    assert view["torch_sees_gpu"], "torch sees no GPU"
    assert view["gpus"], "weightcast sees no GPU"
    return view["gpus"]
