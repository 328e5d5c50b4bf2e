"""Whole jobs in GPU memory, against the same oracle as on the host. Run by launch/test-gpu."""

import pytest
from gpu_jobs import AS_HOSTS, NCCL, lines_of, require_gpus
from launching import ranks_for
from oracle import check_dumps
from test_layouts import CASES


@pytest.fixture(scope="module", autouse=True)
def gpus():
    return require_gpus()


@pytest.fixture
def cycle(models, dump):
    """Sends B, A, B and A, checks every byte, and gives the last report."""

    def run(family, trainer, rollout, *flags, layout="plain", script=AS_HOSTS):
        a, b = models / f"{family}-wide", models / f"{family}-wide-next"
        flags = ["--model", a, "--steps", 4, "--layout", layout, "--check", "--json", *flags]
        reports = lines_of(ranks_for(b, trainer, rollout, "--dump", dump, *flags), script)
        check_dumps(dump, a, rollout, layout)
        return reports[-1]

    return run


@pytest.mark.parametrize(
    "flags", ["", "--schedule broadcast", "--bucket-size 30011", "--mode staged", "--delta"]
)
def test_a_relay_over_nccl(cycle, flags):
    report = cycle("llama", "tp=2", "replicas=2", *NCCL, *flags.split())
    assert report["transport"] == "nccl"


@pytest.mark.parametrize(("family", "layout", "trainer", "rollout", "flags"), CASES)
def test_each_layout(cycle, family, layout, trainer, rollout, flags):
    report = cycle(family, trainer, rollout, *NCCL, *flags.split(), layout=layout)
    assert report["transport"] == "nccl"


def test_gpu_weights_over_mpi(cycle):
    assert cycle("llama", "tp=2", "tp=2", "--transport", "mpi")["transport"] == "mpi"


def test_engines_on_the_trainers_gpu_read_its_ring(cycle):
    one_gpu = "CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*}; CUDA_VISIBLE_DEVICES="
    one_gpu += '${CUDA_VISIBLE_DEVICES:-0} exec "$@"'
    assert cycle("llama", "tp=1", "tp=2", script=one_gpu)["transport"] == "nccl"


def test_nccl_as_it_would_be_chosen(cycle, gpus):
    """With two GPUs or more, this is NCCL's own path within a host."""
    ranks = min(len(gpus), 4) if len(gpus) > 1 else 2
    report = cycle("llama", "tp=1", f"replicas={ranks - 1}", script='exec "$@"')
    assert report["transport"] == "nccl"
