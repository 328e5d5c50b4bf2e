"""Usage: cut_link.py CONTROL FOLDER

Cuts an engine's link in mid-transfer on the simulated cluster, and brings it back: first while the
job can spare the engine, and then while it cannot.
"""

import sys
from pathlib import Path

from faults import Fault, suffer
from job import ULFM, Job, Setup

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "launch/lib"))
import cluster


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


def main(control, folder):
    cluster.isolate()
    setup = Setup(control, mode="staged", min_engines=2, trainers=1, engines=(1, 1, 1))
    with Job(setup, folder, OnTheCluster(hosts=5)) as job:
        suffer(job, Fault("cut", "transfer", engine=0))
        # Just past one of TCP's tries, so that the next is more than a timeout away.
        suffer(job, Fault("cut", "transfer", engine=1, lingers=4.5))


if __name__ == "__main__":
    main(*sys.argv[1:])
