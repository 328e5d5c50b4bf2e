"""The rows that need only one host."""

import json
import os
import subprocess
import time
from collections.abc import Iterator

from cluster import die

from bench.figures import MIB, Figure, Times, mebibytes
from bench.link_rows import LLAMA
from bench.testbed import MODELS, Testbed, Work, program

WAVE_BYTES = 64 * MIB
OF_MEMCPY = "x one `memcpy`"


def host(testbed: Testbed) -> Iterator[Figure]:
    size, count = (4 * MIB, 200) if testbed.is_tiny else (1024 * MIB, 20_000)
    # These steps are short, and the machine's other work shows in them.
    steps = testbed.within_host(2, program("memcpys", size, count, 5 * testbed.steps))
    times = {key: Times([step[key] for step in steps]) for key in steps[0]}
    memcpy, few, many = times["memcpy"], times["few pause"], times["many pause"]
    work = f"The pause for 2 ranks on one host, {size // MIB} MiB"
    evidence = f"{few}; `memcpy`, {memcpy}"
    yield Figure(work, few.median / memcpy.median, OF_MEMCPY, evidence, at_most=1.5)
    work = f"The same as {count:,} tensors"
    yield Figure(work, many.median / few.median, "x as long", many, at_most=1.25)
    for job, work in {
        "few": "Preparing, with the guards, before that pause",
        "many": f"The same as {count:,} tensors",
        "cast": "The same bytes as float32, sent as bfloat16",
    }.items():
        prepare = times[f"{job} prepare"]
        yield Figure(work, prepare.median / memcpy.median, OF_MEMCPY, prepare, at_most=0.6)


def memory(testbed: Testbed) -> Iterator[Figure]:
    models = [testbed.config(LLAMA, depth) for depth in (1, 10)]
    [small], [large] = (
        testbed.within_host(2, program("footprint", model, "plain", WAVE_BYTES)) for model in models
    )
    evidence = "; ".join(
        f"{mebibytes(it['ring'])} of {mebibytes(it['extra'])} in all" for it in (large, small)
    )
    work = "Transfer buffers, for a model ten times larger"
    yield Figure(work, large["ring"] / small["ring"], "x as large", evidence, at_most=1)

    scratched = Work(LLAMA, "tp=1", "tp=1", "fp8-tensor")
    [found] = testbed.within_host(2, program("footprint", models[1], scratched.layout, WAVE_BYTES))
    planned = testbed.plan(scratched, models[1], "--max-open-size", str(WAVE_BYTES))
    allowed = planned["extra_bytes_max"]
    work = f"Extra memory for that model, `{scratched.layout}`"
    evidence = f"{mebibytes(found['extra'])} of {mebibytes(allowed)}"
    yield Figure(work, found["extra"] / allowed, "x what `plan` allows", evidence, at_most=1)


def plan(testbed: Testbed) -> Iterator[Figure]:
    trainer, rollout = "pp=16,dp=16,ep=16", "tp=32,replicas=32"
    if testbed.is_tiny:
        trainer, rollout = "pp=8", "tp=8"
    sizes = ["--trainer", trainer, "--rollout", rollout, "--ranks-per-node", "8"]
    command = ["weightcast", "plan", "--model", str(MODELS / "deepseek-v3"), *sizes, "--json"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as planner:
        assert planner.stdout is not None
        output = planner.stdout.read()
        _, status, usage = os.wait4(planner.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        die(f"weightcast plan ended with status {os.waitstatus_to_exitcode(status)}")

    yield Figure(f"`plan`, DeepSeek-V3, `{trainer}` to `{rollout}`", seconds, "s", "", at_most=5)
    yield Figure("The memory of `plan`", usage.ru_maxrss / 1024, "MiB", "", at_most=1024)
    worst = json.loads(output)["link_ratio_max"]
    yield Figure("That plan's worst link", worst, "x its unavoidable bytes", "", at_most=1.1)
