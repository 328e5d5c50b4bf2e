"""Runs one job through its faults. Those that cut links get a simulated cluster to themselves.

As a program, it is the inside of that cluster: scenario.py FOLDER
"""

import pickle
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from faults import Fault, Incident
from job import ULFM, Job, Setup
from joining import JOIN_POINTS, JoinIncident, holds_for

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "launch/lib"))
import cluster


@dataclass(frozen=True)
class Result:
    setup: Setup
    fault: Fault
    seconds: float | None = None  # until the last survivor knew, for a fault in an update
    drops: bool = False


class OnTheCluster:
    """Each worker has a host of its own."""

    def __init__(self, hosts):
        self.cluster = cluster.Cluster(hosts, cluster.rate("400mbit"))

    def address(self, worker):
        return f"10.77.0.{worker.number + 1}"

    def alone(self, worker, command):
        return self.cluster.on(self.cluster.hosts[worker.number], command)

    def mpirun(self, _setup, ranks, command):
        return self.cluster.mpirun(self.cluster.hosts[:ranks], 1, [*ULFM, *map(str, command)])

    def set_link(self, worker, state):
        cluster.set_up(f"ip link set {self.cluster.hosts[worker.number]} {state}")


def deal(setup, faults, folder, place=None):
    """Only the first fault may be one in joining, and only the last one that ends the job."""
    holds = holds_for(setup, faults[0]) if faults[0].point in JOIN_POINTS else None
    results = []
    with Job(setup, folder, place, holds) as job:
        for fault in faults:
            if fault.point in JOIN_POINTS:
                goes_on = JoinIncident(job, fault).run()
                results.append(Result(setup, fault))
            else:
                incident = Incident(job, fault)
                results.append(Result(setup, fault, incident.run(), incident.drops))
                goes_on = incident.recover()
            assert goes_on or fault is faults[-1]
    return results


def run_scenario(setup, faults, folder):
    """Returns a Result for each fault."""
    if all(fault.blow != "cut" for fault in faults):
        return deal(setup, faults, folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "scenario").write_bytes(pickle.dumps((setup, faults)))
    command = [sys.executable, "-B", __file__, folder]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    timings = pickle.loads((folder / "timings").read_bytes())
    return [Result(setup, fault, *timing) for fault, timing in zip(faults, timings, strict=True)]


def main(folder):
    cluster.isolate()
    setup, faults = pickle.loads((folder / "scenario").read_bytes())
    ranks = setup.trainers + sum(setup.engines)
    # The store, the ranks, and as many again that may replace them.
    results = deal(setup, faults, folder, OnTheCluster(hosts=1 + 2 * ranks))
    (folder / "timings").write_bytes(pickle.dumps([(it.seconds, it.drops) for it in results]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
