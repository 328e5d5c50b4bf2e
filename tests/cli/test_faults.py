"""`sync` under `mpirun --with-ft ulfm`, with a rank that is killed or stopped."""

import contextlib
import fcntl
import json
import os
import resource
import signal
import socket
import threading
import time

import pytest
from launching import DEADLINE, ERROR, mpirun, ranks_for, started
from oracle import check_dumps

KILL, STOP = signal.SIGKILL, signal.SIGSTOP
ROLLOUT = "tp=2,replicas=2"  # ranks 1 and 2, and ranks 3 and 4
STEPS = 31
# Rank 0 writes into a pipe that the test reads, and that holds fewer lines than there are steps.
SCRIPT = """
cd "$FOLDER"; rank=$OMPI_COMM_WORLD_RANK
[ $rank = 0 ] && exec > reports
"$@" 2> errors$rank & echo $! > pid$rank
wait $!; echo $? > new$rank; mv new$rank status$rank
"""


class Job:
    def __init__(self, folder, size, pipe):
        self._folder, self._size = folder, size
        self.reports = [json.loads(pipe.readline())]
        self.reader = threading.Thread(
            target=lambda: self.reports.extend(map(json.loads, pipe)), daemon=True
        )
        self.stopped = []

    def pid(self, rank):
        return int((self._folder / f"pid{rank}").read_text())

    def strike(self, rank, number):
        os.kill(self.pid(rank), number)
        if number == STOP:
            self.stopped.append(rank)
        self.reader.start()

    def ends(self, without):
        """The status and the errors of each other rank, once all of them have exited."""
        ranks = [rank for rank in range(self._size) if rank != without]
        deadline = time.monotonic() + DEADLINE / 4
        while late := [it for it in ranks if not (self._folder / f"status{it}").exists()]:
            assert time.monotonic() < deadline, f"ranks {late} still run"
            time.sleep(0.02)
        return {
            rank: (
                int((self._folder / f"status{rank}").read_text()),
                (self._folder / f"errors{rank}").read_text(),
            )
            for rank in ranks
        }


@pytest.fixture
def running(models, dump, tmp_path):
    """Gives a Job that has sent its first version, and cannot end before a rank is struck."""

    @contextlib.contextmanager
    def run(trainer, rollout, *flags):
        flags = ["--model", models / "llama-next", "--json", "--dump", dump, *flags]
        ranks = ranks_for(models / "llama", trainer, rollout, *flags)
        launcher, *command = mpirun(ranks, SCRIPT)
        os.mkfifo(tmp_path / "reports")
        with (
            started([launcher, "--with-ft", "ulfm", *command], FOLDER=str(tmp_path)) as process,
            (tmp_path / "reports").open() as pipe,
        ):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 4096)
            job = Job(tmp_path, len(ranks), pipe)
            try:
                yield job
            finally:
                for rank in job.stopped:  # mpirun would wait for it
                    os.kill(job.pid(rank), KILL)
                process.terminate()
                job.reader.join(DEADLINE)

    return run


@pytest.mark.parametrize(
    ("rank", "number"), [(0, KILL), (0, STOP), (1, KILL), (3, KILL), (2, STOP)]
)
def test_every_survivor_names_the_lost_rank_and_fails(running, dump, rank, number):
    with running("tp=2", "replicas=2", "--steps", 10**9, "--timeout", 3) as job:
        job.strike(rank, number)
        for survivor, (status, errors) in job.ends(without=rank).items():
            assert status == 1, (survivor, errors)
            assert f"rank {rank} on {socket.gethostname()}" in errors.split(ERROR)[1], survivor
    assert not list(dump.iterdir())


@pytest.mark.parametrize(("number", "mode"), [(KILL, "in-place"), (STOP, "staged")])
def test_min_engines_finishes_on_the_other_engine(running, models, dump, number, mode):
    flags = ["--steps", STEPS, "--timeout", 4, "--min-engines", 1, "--mode", mode]
    dump.mkdir()
    (dump / "engine0-rank0.safetensors").write_text("from an earlier run")
    with running("tp=1", ROLLOUT, *flags) as job:
        job.strike(2, number)
        ends = job.ends(without=2)
    assert [status for status, _ in ends.values()] == [0] * 4, ends
    assert "stops here" in ends[1][1]
    reports = job.reports
    assert [report["version"] for report in reports] == list(range(1, STEPS + 1))
    (dropped,) = (engine for report in reports for engine in report["dropped"])
    assert (dropped["engine"], dropped["ranks"], reports[-1]["engines"]) == (0, [1, 2], 1)
    assert "rank 2" in dropped["reason"]
    check_dumps(dump, models / "llama", ROLLOUT, engines=[1])


def test_min_engines_holds_for_an_engine_that_is_lost_after_the_last_update(running, models, dump):
    with running("tp=1", ROLLOUT, "--steps", STEPS, "--min-engines", 1) as job:
        resource.prlimit(job.pid(4), resource.RLIMIT_CORE, (0, 0))
        resource.prlimit(job.pid(4), resource.RLIMIT_FSIZE, (1000, 1000))  # so its dump kills it
        job.reader.start()
        ends = job.ends(without=4)
    assert [status for status, _ in ends.values()] == [0] * 4, ends
    assert "dropped engine 1 (ranks 3-4)" in ends[0][1]
    for unfinished in dump.glob("*engine1-rank1.safetensors?*"):
        unfinished.unlink()
    check_dumps(dump, models / "llama", ROLLOUT, engines=[0])


def test_min_engines_is_a_floor(running):
    with running("tp=1", "replicas=2", "--steps", 10**9, "--min-engines", 2) as job:
        job.strike(1, KILL)
        for status, errors in job.ends(without=1).values():
            assert (status, "rank 1 on" in errors) == (1, True), errors


def test_every_survivor_names_a_trainer_that_dies_over_ucx(running):
    rank = 1
    flags = ["--steps", 10**9, "--timeout", 2, "--transport", "ucx", "--no-share-rings"]
    with running("tp=2", "replicas=2", *flags) as job:
        job.strike(rank, KILL)
        for survivor, (status, errors) in job.ends(without=rank).items():
            assert status == 1, (survivor, errors)
            assert f"rank {rank} on {socket.gethostname()}" in errors.split(ERROR)[1], survivor
