"""The faults that every run of the suite deals to real processes."""

import signal

import pytest
from faults import Fault, Incident, suffer
from job import Job, Setup
from scenario import run_scenario

ONE_SENDER = {"trainers": 1, "engines": (1, 1, 1)}


@pytest.mark.parametrize("control", ["mpi-tcp", "store-in-trainer"])
def test_a_receiver_that_throws_or_exits_strands_nobody(control, tmp_path):
    with Job(Setup(control, **ONE_SENDER), tmp_path) as job:
        suffer(job, Fault("throw", "transfer", engine=1))
        Incident(job, Fault("exit", "transfer", engine=1)).run()


def test_the_soak_sees_an_engine_that_serves_other_words_than_its_version_has(tmp_path):
    setup = Setup("store", trainers=1, engines=(1,), mislabels=True)
    with pytest.raises(AssertionError, match="served wrong words"), Job(setup, tmp_path):
        pass


def test_a_restarted_sender_reattaches_with_a_lower_version(tmp_path):
    with Job(Setup("store", elastic=True, trainers=1, engines=(1, 1)), tmp_path) as job:
        suffer(job, Fault("kill", "idle", engine=None))
        suffer(job, Fault("kill", "transfer", engine=None))


def test_a_restarted_engine_serves_nothing_until_it_has_the_current_version(tmp_path):
    with Job(
        Setup("store", min_engines=1, elastic=True, trainers=1, engines=(1, 1)), tmp_path
    ) as job:
        suffer(job, Fault("kill", "idle", engine=1))


def test_an_engine_that_is_killed_in_the_set_up_is_replaced(tmp_path):
    setup = Setup("store", elastic=True, **ONE_SENDER)
    run_scenario(setup, [Fault("kill", "set-up", engine=0)], tmp_path)


@pytest.mark.parametrize("control", ["mpi-sm", "store-in-trainer"])
def test_updates_finish_without_lost_engines_but_not_without_their_leader(control, tmp_path):
    setup = Setup(control, mode="staged", share_rings=control != "mpi-sm", min_engines=1)
    with Job(setup, tmp_path) as job:
        suffer(job, Fault("stop", "transfer", engine=0, rank=1))
        suffer(job, Fault("kill", "vote", engine=1))
        Incident(job, Fault("kill", "vote", engine=None)).run()


def test_under_ulfm_survivors_outlive_sigpipe_and_hear_of_a_death_from_mpi(tmp_path):
    with Job(Setup("mpi-tcp", schedule="broadcast", trainers=1, engines=(1, 1)), tmp_path) as job:
        for worker in job.members:
            worker.signal(signal.SIGPIPE)
        incident = Incident(job, Fault("kill", "idle", engine=0))
        incident.run()
        assert all("died" in event.fields[2] for event in incident.heard.values())
