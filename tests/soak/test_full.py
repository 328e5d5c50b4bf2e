"""The soak: seeded jobs, each with as many faults as it can outlive.

SOAK_FAULTS and SOAK_SEED change the number of faults and the seed. SOAK_JOB runs one job alone.
"""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from faults import POINTS, Fault, Incident
from job import Job, Setup

FAULTS = int(os.environ.get("SOAK_FAULTS", "200"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
CONTROLS = ("mpi-sm", "store", "mpi-tcp", "store", "mpi-sm", "store-in-trainer", "mpi-tcp")
FAULTS_PER_JOB = 5
JOBS_AT_ONCE = 3  # they mostly wait


def draw_setup(dice, control):
    return Setup(
        control,
        mode=dice.choice(["in_place", "staged"]),
        schedule=dice.choice(["relay", "relay", "broadcast"]),
        share_rings=dice.random() < 0.4,
        min_engines=dice.choice([None, 1, 1]),
        elastic=control.startswith("store") and dice.random() < 0.6,
    )


def draw_faults(dice, setup, points):
    """Only the last may be one that the job cannot outlive."""
    engines = list(range(len(setup.engines)))
    faults = []
    for point in points:
        engine = dice.choice([None, None, *engines])
        drops = engine is not None and len(engines) > (setup.min_engines or len(engines))
        is_replaced = setup.elastic and (engine is not None or setup.control == "store")
        may_be_final = drops or is_replaced or len(faults) == len(points) - 1
        is_final = may_be_final and dice.random() < 0.8
        faults.append(
            Fault(
                "kill" if is_final and dice.random() < 0.85 else "stop",
                point,
                engine,
                rank=dice.randrange(setup.trainers if engine is None else setup.engines[engine]),
                recovers=not is_final,
                delay=dice.uniform(0, 0.04),
            )
        )
        if drops and not (is_final and is_replaced):
            engines.remove(engine)
    return faults


def draw_jobs():
    dice = random.Random(SEED)
    points = [POINTS[index % len(POINTS)] for index in range(FAULTS)]
    dice.shuffle(points)
    for number, first in enumerate(range(0, FAULTS, FAULTS_PER_JOB)):
        setup = draw_setup(dice, CONTROLS[number % len(CONTROLS)])
        yield number, setup, draw_faults(dice, setup, points[first : first + FAULTS_PER_JOB])


def run_job(setup, faults, folder):
    results = []
    with Job(setup, folder) as job:
        for fault in faults:
            incident = Incident(job, fault)
            results.append((incident.run(), incident.drops, setup, fault))
            assert incident.mend() or fault is faults[-1]
    return results


def summarise(results):
    def victim(fault):
        return "engine" if fault.engine is not None else f"trainer rank {fault.rank}"

    yield f"{len(results)} faults"
    for describe in (
        lambda setup, fault: f"{fault.blow} under {setup.control}",
        lambda _, fault: fault.point,
        lambda _, fault: victim(fault),
        lambda setup, _: setup.mode,
    ):
        counts = Counter(describe(setup, fault) for *_, setup, fault in results)
        yield ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))
    for drops, outcome in ((False, "failed"), (True, "finished without an engine")):
        if some := [result for result in results if result[1] == drops]:
            seconds, _, setup, fault = max(some, key=lambda result: result[0])
            yield f"{len(some)} updates {outcome}, within {seconds:.2f} s: {fault} in {setup}"


def test_no_fault_hangs_a_rank_or_serves_a_wrong_byte(tmp_path):
    only = os.environ.get("SOAK_JOB")
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        runs = [
            pool.submit(run_job, setup, faults, tmp_path / f"job{number}")
            for number, setup, faults in draw_jobs()
            if only in (None, str(number))
        ]
    assert runs
    print(
        *summarise([one for run in runs if not run.exception() for one in run.result()]), sep="\n"
    )
    if errors := [run.exception() for run in runs if run.exception()]:
        raise ExceptionGroup(f"{len(errors)} of {len(runs)} jobs failed", errors)
