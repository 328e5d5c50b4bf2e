"""The rows in which the cluster's links set the time.

An update's time is the `seconds` of `weightcast sync`. No step is discarded as a warm-up, and each
has other weights than the one before. A run counts only if every engine's tensors then equal those
of one dense update from an unsharded trainer, and the baselines must match them too. The baselines'
loading, making of groups and planning are not timed, and they neither pause, vote nor checksum.

The delta rows' `drift` stands in for training at any share. With about 1% changed, it moves 90.3%
of the changed values by one bfloat16 step and 3.1% by more than four; Adam, 89.8% and 3.3%.
"""

import contextlib
import functools
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from bench.figures import MIB, Figure, Times, mebibytes
from bench.testbed import Run, Testbed, Work, program, records_of

LLAMA = "llama-256mib"
DENSE = Work(LLAMA, "tp=2", "tp=2,replicas=3")
FP8 = replace(DENSE, layout="fp8-block")
MOE = Work("moe-256mib", "tp=2,pp=2,ep=2", "tp=2,ep=2,replicas=2")
BASELINES = {
    "per-tensor": "Gather, then broadcast each tensor",
    "packed": "Packed, double-buffered broadcast",
    "direct": "Direct sends, by Megatron's resharding",
}
OF_LIMIT = "x the limit"
FASTER = "x faster than dense"


@functools.cache
def limit(testbed: Testbed, work: Work) -> Run:
    """A plain stream of the bytes that the busiest link cannot avoid."""
    return testbed.stream(max(node["unavoidable_bytes"] for node in testbed.plan(work)["nodes"]))


@functools.cache
def relay(testbed: Testbed, work: Work) -> Run:
    return testbed.sync(work)


def ratio(run: Run, yardstick: Run, key: str = "seconds") -> float:
    return run.times(key).median / yardstick.times(key).median


def dense(testbed: Testbed) -> Iterator[Figure]:
    least, run = limit(testbed, DENSE), relay(testbed, DENSE)
    work = f"`{DENSE.trainer}` to `{DENSE.rollout}`"
    evidence = f"{run}; the limit is {least}"
    yield Figure(work, ratio(run, least), OF_LIMIT, evidence, at_most=1.05, bar="weightcast")
    prepare = Times([step["phases"]["prepare"] for step in run.steps])
    share = 100 * prepare.median / run.times().median
    yield Figure("Preparing, with the guards", share, "% of that update", prepare, at_most=2)
    run = testbed.sync(DENSE, "--schedule", "broadcast")
    yield Figure("The update with `--schedule broadcast`", ratio(run, least), OF_LIMIT, run)


def baselines(testbed: Testbed) -> Iterator[Figure]:
    runs = {}
    for name, title in BASELINES.items():
        run = runs[name] = testbed.baseline(name, DENSE, "--tp", "2", "--replicas", "3")
        value = ratio(run, limit(testbed, DENSE))
        yield Figure(title, value, OF_LIMIT, run, bar=title, is_baseline=True)
    best = min(runs, key=lambda name: runs[name].times().median)
    value = ratio(runs[best], relay(testbed, DENSE))
    yield Figure("weightcast, against the best of those", value, "x faster", "", at_least=2.5)


def moe(testbed: Testbed) -> Iterator[Figure]:
    least, run = limit(testbed, MOE), relay(testbed, MOE)
    work = f"MoE, `{MOE.trainer}` to `{MOE.rollout}`"
    yield Figure(work, ratio(run, least), OF_LIMIT, f"{run}; the limit is {least}", at_most=1.1)
    for layout in ("transposed", "flashinfer"):
        run = relay(testbed, replace(MOE, layout=layout))
        yield Figure(f"The same, `{layout}`", ratio(run, least), OF_LIMIT, run, at_most=1.1)


def fan_out(testbed: Testbed) -> Iterator[Figure]:
    one, seven = (relay(testbed, Work(LLAMA, "tp=1", f"replicas={count}")) for count in (1, 7))
    work, evidence = "One trainer to 7 engines", f"{seven}; to one, {one}"
    yield Figure(work, ratio(seven, one), "x as long as to 1", evidence, at_most=1.1)


def fp8(testbed: Testbed) -> Iterator[Figure]:
    # From an unsharded trainer, so that a block which travels unquantised counts against the run.
    nodes = testbed.plan(replace(FP8, trainer="tp=1"))["nodes"]
    least = testbed.stream(max(node["unavoidable_bytes"] for node in nodes[1:]))
    run = relay(testbed, FP8)
    unit, evidence = f"{OF_LIMIT} for FP8", f"{run}; the limit is {least}"
    yield Figure("`fp8-block` engines", ratio(run, least), unit, evidence, at_most=1.1)


@dataclass(frozen=True)
class Series:
    """Successive checkpoints, and what a median step between them changes."""

    versions: list[Path]
    changed: float
    by_one_step: float

    def __str__(self) -> str:
        return f"{self.changed:.2%} changed, {self.by_one_step:.0%} of those by one step"


@contextlib.contextmanager
def series(testbed: Testbed, kind: str, share: float | None = None) -> Iterator[Series]:
    """A kind with a `share` starts from random weights. Its checkpoints are in memory meanwhile."""
    given = [testbed.versions(LLAMA)[-1]] if share else []
    made = [testbed.config(LLAMA) for _ in range(testbed.steps + 1 - len(given))]
    steps = records_of(program("checkpoints", kind, *([share] if share else []), *given, *made))
    medians = {key: statistics.median(step[key] for step in steps) for key in steps[0]}
    yield Series([*given, *made], **medians)
    for folder in made:
        shutil.rmtree(folder)


def payload(steps: list[dict[str, Any]]) -> float:
    """The bytes that the busiest receiver takes in a median step."""
    return float(statistics.median(step["bytes_received_max"] for step in steps))


def deltas(testbed: Testbed, versions: list[Path], work: Work = DENSE) -> Run:
    """Without the first step, which is dense."""
    steps = testbed.sync(work, "--delta", versions=versions).steps[1:]
    return Run(steps, payload(steps))


def saving(work: str, run: Run, dense: Run, note: object, at_least: float = 0) -> Figure:
    part, whole = payload(run.steps), payload(dense.steps)
    evidence = f"{part / MIB:.2f} of {mebibytes(whole)}; {note}"
    return Figure(work, whole / part, "x fewer bytes", evidence, at_least=at_least)


def delta(testbed: Testbed) -> Iterator[Figure]:
    whole = relay(testbed, DENSE)
    for share in (0.0005, 0.05):
        with series(testbed, "drift", share) as drifted:
            run = deltas(testbed, drifted.versions)
        yield Figure(f"`--delta`, {100 * share:g}% changed", ratio(whole, run), FASTER, run)

    with series(testbed, "drift", 0.01) as drifted:
        run, codes = (deltas(testbed, drifted.versions, work) for work in (DENSE, FP8))
    yield Figure("`--delta`, 1% changed", ratio(whole, run), FASTER, run.times(), at_least=15)
    yield saving("The same", run, whole, drifted, at_least=130)
    work = f"The same into `{FP8.layout}` engines, against dense FP8"
    yield saving(work, codes, relay(testbed, FP8), codes.times(), at_least=100)

    with series(testbed, "replace", 0.01) as replaced:
        run = deltas(testbed, replaced.versions)
    yield saving("`--delta`, 1% changed to unrelated values", run, whole, run.times(), at_least=55)

    with series(testbed, "replace", 1) as replaced:
        run = deltas(testbed, replaced.versions)
    yield Figure(
        "`--delta`, all values new", ratio(run, whole), "x as long as dense", run, at_most=1.1
    )

    with series(testbed, "adam") as trained:
        run = deltas(testbed, trained.versions)
    yield Figure("`--delta`, Adam's steps", ratio(whole, run), FASTER, run.times())
    yield saving("The same", run, whole, trained)


def pause(testbed: Testbed) -> Iterator[Figure]:
    work, key = replace(DENSE, rollout="tp=2"), "pause_seconds"
    in_place, staged = relay(testbed, work), testbed.sync(work, "--mode", "staged")
    percent = 100 * ratio(staged, in_place, key)
    evidence = f"{staged.times(key)}; in place, {in_place.times(key)}"
    yield Figure("The staged pause, to `tp=2`", percent, "% of that in place", evidence, at_most=5)
