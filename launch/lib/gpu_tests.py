"""The body of launch/test-gpu, which holds the usage and chooses the Python that runs this."""

import argparse
import math
import os
import sys
import time
from pathlib import Path

from gpu import RefusalError, build, machine, offline, pack, say, stages
from gpu.jobs import Job, Outcome
from gpu.report import Report
from gpu.scheduler import Scheduler

OFFLINE_MINUTES = 9
PART_FOR_THE_BUILD = 2 / 3


def positive(text: str) -> float:
    if not float(text) > 0:
        raise ValueError
    return float(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("launch/test-gpu", usage="see launch/test-gpu --help")
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--pack", action="store_true")
    mode.add_argument("--offline", action="store_true")
    mode.add_argument("--build", type=Path, help="a folder that is configured already")
    parser.add_argument("--out", type=Path)
    parser.add_argument("--minutes", type=positive)
    parser.add_argument("name", nargs="?", default="")
    return parser.parse_args()


def build_and_test(
    folder: Path, name: str, has_gpu: bool, seconds: float, scheduler: Scheduler
) -> None:
    report, setups = scheduler.report, dict[str, Job]()

    def plan() -> list[list[Job]]:
        tests, files = build.list_tests(folder), build.linked_files(folder)
        planner = stages.Planner(tests, files, seconds, scheduler.ranks, setups)
        groups = planner.on_the_gpu(name)
        if not any(groups):
            raise RefusalError(f"no GPU test has '{name}' in its name. Leave NAME out to run all.")
        if not has_gpu:
            setups.clear()
        return groups if has_gpu else planner.on_the_host()

    plan()  # finds the fixtures, and refuses a wrong NAME, before the build
    compilers = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(machine.cores())
    ninja = ["ninja", "-C", str(folder), "-j", compilers, "-k", "0", "gpu_tests"]
    building = stages.build_job("build", ninja, seconds * PART_FOR_THE_BUILD)
    beside = [stages.describe_machine(seconds), *setups.values()] if has_gpu else []
    report.jobs += [building, *beside]
    say(f"building with {compilers} compilers; the logs are in {report.folder}")
    scheduler.run([building, *beside])
    if building.outcome is not Outcome.PASSED:
        build.remove_outdated(folder)

    groups = plan()
    report.jobs += [job for group in groups for job in group]
    for group in groups:
        scheduler.run(group)


def test(arguments: argparse.Namespace) -> int:
    start = time.monotonic()
    seconds = 60 * (arguments.minutes or (OFFLINE_MINUTES if arguments.offline else math.inf))
    gpus, no_gpu = [], None
    try:
        gpus = machine.find_gpus()
    except machine.NoGpuError as error:
        no_gpu = error
    machine.check_loopback()
    folder = arguments.build or offline.BUILD
    steps = [stages.build_job("configure", offline.prepare(gpus))] if arguments.offline else []

    report = Report(arguments.out or folder / "logs", stages.LOGS, start)
    scheduler = Scheduler(report, start + seconds, machine.ranks_at_once(gpus))
    report.jobs += steps
    scheduler.run(steps)
    if all(step.outcome is Outcome.PASSED for step in steps):
        build_and_test(folder, arguments.name, bool(gpus), seconds, scheduler)

    faults = [str(no_gpu)] if no_gpu else []
    if others := sum(job.outcome is not Outcome.PASSED for job in report.jobs):
        count = f"{others} of {len(report.jobs)} steps did not pass"
        faults.append(f"{count}. The logs are in {report.folder}.")
    success = f"all {len(report.jobs)} steps passed in {report.clock()}."
    report.save_table("\n".join(f"test-gpu: {line}" for line in faults or [success]))
    print(f"\n{report.table()}\n", flush=True)
    for line in faults or [success]:
        say(line)
    return 1 if faults else 0


def main() -> int:
    arguments = parse()
    try:
        if arguments.pack:
            pack.fill(Path(sys.prefix))
            return 0
        return test(arguments)
    except RefusalError as refusal:
        say(str(refusal))
        return 1


if __name__ == "__main__":
    sys.exit(main())
