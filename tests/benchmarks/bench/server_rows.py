"""The rows for real vLLM servers under load, which `bench.serving` measures.

The trainer, each server and the clients have a host each. The trainer sends the model and a copy
with every element changed, in turns, and each case starts with an update that is not timed.

Each request has one token in and 16 out, because a CPU takes so long for a longer prompt that its
gaps would hide a short pause. The pause is the longest gap between two tokens that overlaps the
update, and the ordinary gap is the median gap of the request before it. A staged pause includes
vLLM's post-processing, a sleep of 20 ms in its `/pause`, and the step that makes the next token.

The baseline is vLLM's `nccl` backend with `packed=True`, between `/pause?mode=abort` and `/resume`,
on three new servers. Its two buffers hold 1/16 of the model each, since the default of 1 GiB would
hold all of it and loading would overlap nothing. oneDNN is held to AVX2 on all servers, because
with its bfloat16 kernels the baseline's log-probabilities differ from those of a cold load.
"""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.figures import Figure, Times
from bench.link_rows import LLAMA, OF_LIMIT
from bench.testbed import ROOT, Run, Testbed, new_folder, program, records_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOADED = "WEIGHTCAST_BENCHMARK_MODEL"  # carries the model's folder into the cluster
WEIGHTS = "model.safetensors"
SERVERS = {1: "one server", 3: "three servers"}


def download() -> None:
    if DOWNLOADED not in os.environ:
        from huggingface_hub import snapshot_download  # only this row needs it

        os.environ[DOWNLOADED] = snapshot_download(MODEL, allow_patterns=["config.json", WEIGHTS])


def checkpoints(testbed: Testbed) -> list[Path]:
    """The model, and the same with every element changed."""
    first = testbed.versions(LLAMA)[-1] if testbed.is_tiny else Path(os.environ[DOWNLOADED])
    second = new_folder()
    shutil.copy(first / "config.json", second)
    records_of(program("checkpoints", "replace", 1, first, second))
    return [first, second]


@dataclass(frozen=True)
class Steps:
    records: list[dict[str, Any]]

    def times(self, case: str, servers: int, key: str) -> Times:
        chosen = (it for it in self.records if (it["case"], it["servers"]) == (case, servers))
        return Times([it[key] for it in chosen])

    def gaps(self, case: str, servers: int) -> str:
        ordinary = 1000 * self.times(case, servers, "ordinary_gap").median
        return f"{self.times(case, servers, 'longest_gap')}; ordinary gap {ordinary:.0f} ms"


def pauses(steps: Steps) -> Iterator[Figure]:
    for work, count, suffix in (
        ("The staged pause, one server", 1, ""),
        ('The same with `pause="keep"`', 1, ", keep"),
        ("The staged pause, three servers", 3, ""),
    ):
        cases = (f"staged{suffix}", f"in place{suffix}")
        staged, in_place = (steps.times(it, count, "longest_gap") for it in cases)
        reported = steps.times(cases[0], count, "reported_pause").median
        evidence = f"{steps.gaps(cases[0], count)}; reported {reported:.3g} s"
        evidence += f"; in place, {in_place}"
        percent = 100 * staged.median / in_place.median
        yield Figure(work, percent, "% of that in place", evidence, at_most=5)


def stalls(steps: Steps) -> Iterator[Figure]:
    for case, work in {
        "staged": "The trainer's stall with `update_async`, three servers",
        "min_engines": "The same with `min_engines`",
    }.items():
        one, three = (steps.times(case, count, "stall") for count in SERVERS)
        evidence = f"{three}; for one, {one}"
        yield Figure(work, three.median / one.median, "x that for one", evidence, at_most=1.1)


def whole_updates(steps: Steps, limit: Run) -> Iterator[Figure]:
    least, note = limit.times().median, f"; the limit is {limit}"
    for case in ("in place", "staged"):
        for count, servers in SERVERS.items():
            times = steps.times(case, count, "seconds")
            work, evidence = f"A whole update, {case}, {servers}", f"{times}{note}"
            yield Figure(work, times.median / least, OF_LIMIT, evidence, at_most=1.1)
            note = ""  # the four rows share one limit


def catch_up(steps: Steps) -> Iterator[Figure]:
    requests = sum(steps.times("catch-up", 2, "pauses").each)
    updated = sum(steps.times("staged", 3, "pauses").each)
    evidence = f"The staged updates of three servers made {updated}"
    work = "Two servers, while a third is added and catches up"
    yield Figure(work, requests, "requests to pause", evidence, at_most=0)
    during, without = (steps.times(it, 2, "longest_gap") for it in ("catch-up", "no catch-up"))
    evidence = f"{steps.gaps('catch-up', 2)}; without, {without}"
    yield Figure("Their longest gap", during.median / without.median, "x that without", evidence)


def baseline(steps: Steps, limit: Run) -> Iterator[Figure]:
    for count, servers in SERVERS.items():
        times = steps.times("packed", count, "seconds")
        work = f"vLLM's packed broadcast, {servers}"
        yield Figure(work, times.median / limit.times().median, OF_LIMIT, times)
        packed, staged = (steps.times(it, count, "longest_gap") for it in ("packed", "staged"))
        evidence = steps.gaps("packed", count)
        yield Figure("Its pause", packed.median / staged.median, "x the staged pause", evidence)


def servers(testbed: Testbed) -> Iterator[Figure]:
    folders = checkpoints(testbed)
    limit = testbed.stream((folders[0] / WEIGHTS).stat().st_size)
    paths = [os.environ["PYTHONPATH"], str(ROOT / "launch/lib"), str(ROOT / "tests/python")]
    settings = [f"PYTHONPATH={os.pathsep.join(paths)}", "OMP_NUM_THREADS=1"]
    settings += ["VLLM_LOGGING_STREAM=ext://sys.stderr"]
    _, *arguments = program("serving", testbed.steps, *folders)
    steps = Steps(testbed.on_host(["env", *settings, f"{ROOT}/.env-vllm/bin/python", *arguments]))
    yield from pauses(steps)
    yield from stalls(steps)
    yield from whole_updates(steps, limit)
    yield from catch_up(steps)
    yield from baseline(steps, limit)
