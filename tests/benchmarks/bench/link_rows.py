"""The rows in which the cluster's links set the time."""

import functools
import shutil
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from bench.figures import Figure, Times, mebibytes
from bench.testbed import Run, Testbed, Work, program, records_of

LLAMA = "llama-256mib"
DENSE = Work(LLAMA, "tp=2", "tp=2,replicas=3")
MOE = Work("moe-256mib", "tp=2,pp=2,ep=2", "tp=2,ep=2,replicas=2")
BASELINES = {
    "per-tensor": "Gather, then broadcast each tensor",
    "packed": "Packed, double-buffered broadcast",
    "direct": "Direct sends, by Megatron's resharding",
}
OF_LIMIT = "x the limit"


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
    yield Figure("The same, `--schedule broadcast`", ratio(run, least), OF_LIMIT, run)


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
    work = replace(DENSE, layout="fp8-block")
    # From an unsharded trainer, so that a block which travels unquantised counts against the run.
    nodes = testbed.plan(replace(work, trainer="tp=1"))["nodes"]
    least = testbed.stream(max(node["unavoidable_bytes"] for node in nodes[1:]))
    run = relay(testbed, work)
    unit, evidence = f"{OF_LIMIT} for FP8", f"{run}; the limit is {least}"
    yield Figure("`fp8-block` engines", ratio(run, least), unit, evidence, at_most=1.1)


def send_deltas(testbed: Testbed, versions: list[Path]) -> Run:
    """Without the first step, which is dense. It removes the later versions, to save memory."""
    run = testbed.sync(DENSE, "--delta", versions=versions)
    for folder in versions[1:]:
        shutil.rmtree(folder)
    steps = run.steps[1:]
    return Run(steps, statistics.median(step["bytes_received_max"] for step in steps))


def delta(testbed: Testbed) -> Iterator[Figure]:
    whole = relay(testbed, DENSE)
    whole_bytes = whole.steps[-1]["bytes_received_max"]
    base = testbed.versions(LLAMA)[-1]
    for share in (0.0005, 0.01, 0.05, 1):
        changed = [testbed.config(LLAMA) for _ in range(testbed.steps)]
        records_of(program("checkpoints", "change", share, base, *changed))
        run = send_deltas(testbed, [base, *changed])
        work, speed = f"`--delta`, {100 * share:g}% changed", ratio(whole, run)
        if share == 1:
            yield Figure(work, 1 / speed, "x as long as dense", run, at_most=1.1)
        elif share == 0.01:
            fewer, evidence = whole_bytes / run.link_bytes, mebibytes(run.link_bytes)
            yield Figure(work, speed, "x faster than dense", run.times(), at_least=15)
            yield Figure("The same", fewer, "x fewer bytes", evidence, at_least=55)
        else:
            yield Figure(work, speed, "x faster than dense", run)

    trained = [testbed.config(LLAMA) for _ in range(testbed.steps + 1)]
    changes = records_of(program("checkpoints", "adam", *trained))
    share = statistics.median(step["changed"] for step in changes)
    run = send_deltas(testbed, trained)
    work = f"`--delta`, Adam's steps: {share:.1%} changed"
    yield Figure(work, ratio(whole, run), "x faster than dense", run)


def pause(testbed: Testbed) -> Iterator[Figure]:
    work, key = replace(DENSE, rollout="tp=2"), "pause_seconds"
    in_place, staged = relay(testbed, work), testbed.sync(work, "--mode", "staged")
    percent = 100 * ratio(staged, in_place, key)
    evidence = f"{staged.times(key)}; in place, {in_place.times(key)}"
    yield Figure("The staged pause, to `tp=2`", percent, "% of that in place", evidence, at_most=5)
