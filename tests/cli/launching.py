"""Runs the command, alone or under mpirun. CTest says where both are."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from oracle import parse_sizes

WEIGHTCAST = shutil.which("weightcast")
MPIRUN = os.environ.get("MPIRUN", "mpirun")
DEADLINE = 240
ERROR = "weightcast: error: "


@contextlib.contextmanager
def started(command, **changes):
    pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
    arguments = [str(argument) for argument in command]
    # In a session of its own, it has no terminal to draw on.
    with subprocess.Popen(
        arguments, env=os.environ | changes, text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # mpirun then ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()  # under ULFM it can deadlock once they have gone


def finish(process):
    stdout, stderr = process.communicate(timeout=DEADLINE)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def alone(*arguments, **changes):
    with started([WEIGHTCAST, *arguments], **changes) as process:
        return finish(process)


def mpirun(ranks, script='exec "$@"'):
    """The command that gives each rank its own arguments. Each runs as "$@" in `script`."""
    command = [MPIRUN]
    for arguments in ranks:
        command += ["-np", "1", "sh", "-c", script, "sh", WEIGHTCAST, *arguments, ":"]
    return command[:-1]


def ranks_for(model, trainer, rollout, *flags):
    """The same `sync` arguments for each rank that these sizes need."""
    a, b = parse_sizes(trainer), parse_sizes(rollout)
    count = a["tp"] * a["dp"] * a["pp"] + b["tp"] * b["dp"] * b["pp"] * b["replicas"]
    return [["sync", "--model", model, "--trainer", trainer, "--rollout", rollout, *flags]] * count


def run(ranks):
    with started(mpirun(ranks)) as process:
        return finish(process)


def succeed(ranks):
    result = run(ranks)
    assert result.returncode == 0, result.stderr
    return result.stdout


def sync(model, trainer, rollout, *flags):
    """Gives the report of each version."""
    output = succeed(ranks_for(model, trainer, rollout, "--json", *flags))
    return [json.loads(line) for line in output.splitlines()]


def plan(model, trainer, rollout, *flags):
    result = alone(
        "plan", "--model", model, "--trainer", trainer, "--rollout", rollout, "--json", *flags
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def only_error(result):
    """The one message of a run that failed."""
    assert result.stderr.count(ERROR) == 1, result.stderr
    return result.stderr.split(ERROR)[1]


def plan_refusal(model, *flags):
    result = alone("plan", "--model", model, *flags, OMPI_MCA_pml="none-such")
    assert (result.returncode, result.stdout) == (1, "")
    return only_error(result)


def refusal(ranks, meanwhile=None, warnings=0):
    """The one message of a job whose every rank exits by itself with a failure."""
    with tempfile.TemporaryDirectory() as folder:
        # The shell exits with 0, so that mpirun ends no rank on another's account.
        script = '"$@"; echo $? > "$STATUSES/$OMPI_COMM_WORLD_RANK"'
        with started(mpirun(ranks, script), STATUSES=folder) as process:
            if meanwhile:
                meanwhile(process)
            result = finish(process)
        statuses = [int(path.read_text()) for path in Path(folder).iterdir()]
    assert statuses == [1] * len(ranks), result.stderr
    assert result.stderr.split("\n", warnings)[-1].startswith(ERROR), result.stderr
    assert meanwhile or result.stdout == ""
    return only_error(result)
