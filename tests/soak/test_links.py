"""Faults on the simulated cluster, which needs iproute2, and root or user namespaces."""

import pytest
from faults import Fault
from job import Setup
from scenario import run_scenario


@pytest.mark.parametrize("control", ["mpi-tcp", "store"])
def test_a_link_is_cut_in_mid_transfer_and_comes_back(control, tmp_path):
    """First while the job can spare the engine, and then while it cannot."""
    setup = Setup(control, mode="staged", min_engines=2, trainers=1, engines=(1, 1, 1))
    faults = [
        Fault("cut", "transfer", engine=0),
        # Just past one of TCP's tries, so that the next is more than a timeout away.
        Fault("cut", "transfer", engine=1, lingers=4.5),
    ]
    run_scenario(setup, faults, tmp_path)


def test_an_engine_that_is_cut_off_while_it_loads_loses_its_seat_to_a_replacement(tmp_path):
    setup = Setup("store", elastic=True, trainers=1, engines=(1, 1))
    run_scenario(setup, [Fault("cut", "load", engine=0)], tmp_path)
