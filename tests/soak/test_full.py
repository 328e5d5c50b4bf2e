"""The soak: seeded jobs, each with as many faults as it can outlive.

SOAK_FAULTS and SOAK_SEED change the number of faults and the seed. SOAK_JOB runs only the jobs
with those numbers, such as 3,17. SOAK_AT_ONCE is how many jobs run side by side.
"""

import itertools
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from faults import POINTS, Fault
from job import Setup
from joining import JOIN_POINTS, Fate, fate_of
from scenario import run_scenario

FAULTS = int(os.environ.get("SOAK_FAULTS", "200"))
SEED = int(os.environ.get("SOAK_SEED", "1"))
JOBS_AT_ONCE = int(os.environ.get("SOAK_AT_ONCE", "4"))  # they mostly wait
FAULTS_PER_JOB = 5
ROLES = ("trainer rank 0", "trainer rank 1", "engine", "engine")
# The control of each job in turn, and whether its faults are cut links.
KINDS = (
    *(("mpi-sm", False), ("store", False), ("store", True), ("mpi-tcp", False)),
    *(("store", False), ("mpi-tcp", True), ("store-in-trainer", False), ("mpi-sm", False)),
    *(("store-in-trainer", True), ("store", False), ("mpi-tcp", False), ("store", True)),
)


def deck(dice, points):
    """Deals every role at every point, before it deals any pair again."""
    cards = list(itertools.product(points, ROLES))
    while True:
        yield from dice.sample(cards, len(cards))


def draw_setup(dice, control):
    return Setup(
        control,
        mode=dice.choice(["in_place", "staged"]),
        schedule=dice.choice(["relay", "relay", "broadcast"]),
        share_rings=dice.random() < 0.4,
        min_engines=dice.choice([None, 1, 1]),
        elastic=control.startswith("store") and dice.random() < 0.6,
    )


def draw_victim(dice, setup, role, engines):
    if role != "engine":
        return None, ROLES.index(role)
    engine = dice.choice(engines)
    return engine, dice.randrange(setup.engines[engine])


def draw_faults(dice, setup, cuts, join_card, cards, count):
    """Only the last may be one that the job cannot outlive."""
    engines = list(range(len(setup.engines)))
    faults = []
    if join_card:
        point, role = join_card
        fault = Fault("cut" if cuts else "kill", point, *draw_victim(dice, setup, role, engines))
        faults.append(fault)
        fate = fate_of(setup, fault)
        if fate is Fate.FAILS and setup.control != "store":
            return faults
        if fate is Fate.DROPS:
            engines.remove(fault.engine)
    for point, role in itertools.islice(cards, count - len(faults)):
        engine, rank = draw_victim(dice, setup, role, engines)
        drops = engine is not None and len(engines) > (setup.min_engines or len(engines))
        is_replaced = setup.elastic and (engine is not None or setup.control == "store")
        may_be_final = drops or is_replaced or len(faults) == count - 1
        is_final = not cuts and may_be_final and dice.random() < 0.8
        blow = "cut" if cuts else "kill" if is_final and dice.random() < 0.85 else "stop"
        delay = dice.uniform(0, 0.04)
        faults.append(Fault(blow, point, engine, rank, recovers=not is_final, delay=delay))
        if drops and not (is_final and is_replaced):
            engines.remove(engine)
    return faults


def draw_jobs():
    dice = random.Random(SEED)
    in_updates = {cuts: deck(dice, POINTS) for cuts in (False, True)}
    in_joins = {cuts: deck(dice, JOIN_POINTS) for cuts in (False, True)}
    under_mpi = deck(dice, JOIN_POINTS[1:])  # where mpirun gives the seats
    left = FAULTS
    for control, cuts in itertools.cycle(KINDS):
        if left == 0:
            return
        setup = draw_setup(dice, control)
        if control.startswith("store"):
            join_card = next(in_joins[cuts])
        else:
            join_card = next(under_mpi) if dice.random() < 0.4 else None
        count = min(left, FAULTS_PER_JOB)
        faults = draw_faults(dice, setup, cuts, join_card, in_updates[cuts], count)
        left -= len(faults)
        yield setup, faults


def summarise(results):
    def victim(fault):
        return "engine" if fault.engine is not None else f"trainer rank {fault.rank}"

    yield f"{len(results)} faults"
    for describe in (
        lambda it: f"{it.fault.blow} under {it.setup.control}",
        lambda it: f"{it.fault.blow} at {it.fault.point}",
        lambda it: f"{it.fault.blow} of {victim(it.fault)}",
        lambda it: it.setup.mode,
    ):
        counts = Counter(map(describe, results))
        yield ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))
    for drops, outcome in ((False, "failed"), (True, "finished without an engine")):
        if some := [it for it in results if it.seconds is not None and it.drops == drops]:
            yield f"{len(some)} updates {outcome}; slowest: {max(some, key=lambda it: it.seconds)}"


def test_no_fault_hangs_a_rank_or_serves_a_wrong_byte(tmp_path):
    only = os.environ.get("SOAK_JOB")
    with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
        runs = [
            pool.submit(run_scenario, setup, faults, tmp_path / f"job{number}")
            for number, (setup, faults) in enumerate(draw_jobs())
            if only is None or str(number) in only.split(",")
        ]
    assert runs
    print(
        *summarise([one for run in runs if not run.exception() for one in run.result()]), sep="\n"
    )
    if errors := [run.exception() for run in runs if run.exception()]:
        raise ExceptionGroup(f"{len(errors)} of {len(runs)} jobs failed", errors)
