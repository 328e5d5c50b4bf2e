"""examples/rl_loop, run as a user runs it."""

import re
import subprocess
from statistics import mean

import pytest

STEP = re.compile(r"step +(\d+) +sample (\d+) +reward ([\d.]+) +update +([\d.]+) ms")


def run(*flags, ranks=4):
    command = ["mpirun", "-np", str(ranks), "rl_loop", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def steps_of(result):
    assert result.returncode == 0, result.stderr
    *steps, last = result.stdout.splitlines()
    assert last.startswith("check passed")
    return [STEP.fullmatch(step).groups() for step in steps]


@pytest.mark.parametrize("flags", [[], ["--layout", "INT4, Transposed"]])
def test_the_reward_rises_from_chance(flags):
    steps = steps_of(run(*flags))
    assert [int(step[0]) for step in steps] == list(range(1, 31))
    rewards = [float(step[2]) for step in steps]
    assert rewards[0] < 0.25
    assert mean(rewards[-5:]) > 0.8


def test_two_runs_sample_the_same_digits():
    first, second = (steps_of(run("--layout=flashinfer", "--steps=4")) for _ in range(2))
    assert len(first) == 4
    assert [step[:3] for step in first] == [step[:3] for step in second]


@pytest.mark.parametrize(
    ("flags", "ranks", "cause"),
    [
        (["--layout", "fp7"], 4, "fp7"),
        (["--steps", "3x"], 2, "--steps is '3x'"),
        (["--steps", "0"], 1, "--steps is '0'"),
        (["--steps"], 1, "--steps needs a value"),
        (["--json"], 1, "no flag '--json'"),
        (["int4"], 1, "no flag 'int4'"),
        ([], 3, "start 4 ranks"),
    ],
)
def test_a_bad_command_is_refused_once(flags, ranks, cause):
    result = run(*flags, ranks=ranks)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count(cause) == 1
