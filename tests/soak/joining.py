"""Deals a job one fault while it forms, and checks what becomes of every rank."""

import signal
import time
from enum import Enum, auto

from faults import SLACK, strike, takes_store
from job import TIMEOUT

# The victim has applied for its seat; has it, and is loading; or is in the set-up attempt.
JOIN_POINTS = ("seat", "load", "set-up")
SETTLE = 0.4  # seconds for the messages of one step to arrive, where no hook can say that they have


class Fate(Enum):
    WAITS = auto()  # the job forms once the link is back
    REPLACES = auto()  # it forms with a replacement for the victim's engine, or its trainer rank
    DROPS = auto()  # it forms without the victim's engine
    FAILS = auto()  # every rank gets an error


def fate_of(setup, fault):
    if setup.elastic and fault.engine is not None:
        return Fate.REPLACES
    if fault.point == "set-up":
        return Fate.DROPS if setup.min_engines and fault.engine is not None else Fate.FAILS
    if fault.blow == "cut":
        return Fate.WAITS
    return Fate.REPLACES if fault.point == "seat" and not takes_store(setup, fault) else Fate.FAILS


def bystanders(setup, fault):
    """Two engines that are not the victim's."""
    return [engine for engine in range(len(setup.engines)) if engine != fault.engine][-2:]


def holds_for(setup, fault):
    """Where to keep a rank, so that the job cannot form before the victim is struck."""
    if fault.point == "load":
        return {(fault.engine, fault.rank): "load"}
    return {(bystanders(setup, fault)[1], 0): "seat" if fault.point == "seat" else "describe"}


class JoinIncident:
    """For a Job that was made with `holds_for` this fault."""

    def __init__(self, job, fault):
        self.job, self.fault = job, fault
        self.fate = fate_of(job.setup, fault)
        self.unit = job.ranks_of(fault.engine)
        self.victim = self.unit[fault.rank]
        self.struck = None

    def run(self):
        """Returns whether the job can go on."""
        self.job.note(self.fault)
        self._strike_in_join()
        {
            Fate.WAITS: self._wait_for_link,
            Fate.REPLACES: self._replace,
            Fate.DROPS: self._check_drop,
            Fate.FAILS: self._check_failure,
        }[self.fate]()
        return self.fate is not Fate.FAILS or self._start_again()

    def _strike_in_join(self):
        job, fault = self.job, self.fault
        [((engine, rank), hold)] = holds_for(job.setup, fault).items()
        held = job.ranks_of(engine)[rank]
        for worker in job.members:
            point = "load" if hold == "describe" and worker.engine is None else hold
            job.await_event(worker, 0, "reached", where=lambda e, it=point: e.fields == [it])
        time.sleep(SETTLE)
        if fault.point == "set-up":
            # The set-up has no hook, but it cannot end while one of its ranks is frozen.
            frozen = job.ranks_of(bystanders(job.setup, fault)[0])[0]
            frozen.signal(signal.SIGSTOP)
            held.order("go")
            time.sleep(SETTLE)
            self._strike()
            frozen.signal(signal.SIGCONT)
        else:
            self._strike()
            time.sleep(SETTLE)
            held.order("go")

    def _strike(self):
        assert not any(self.job.find(it, 0, "ready", "refused") for it in self.job.members)
        self.struck = strike(self.job, self.victim, self.fault.blow)

    def _restore_link(self):
        self.job.note("revived", self.victim.number)
        self.job.place.set_link(self.victim, "up")
        self.victim.is_victim = False

    def _await_refusal(self, worker):
        event = self.job.await_event(worker, 0, "ready", "refused")
        assert event.kind == "refused", event
        return event

    def _wait_for_link(self):
        assert not any(self.job.find(it, 0, "ready", "refused") for it in self.job.members)
        self._restore_link()
        self.job.await_ready()
        self.job.update()

    def _replace(self):
        job, engine = self.job, self.fault.engine
        if engine is None:
            job.retire([self.victim])
            job.start_trainer(ranks=[self.fault.rank])
        else:
            # A supervisor ends the engine's other ranks, but cannot reach one that is cut off.
            job.retire(self.unit)
            job.kill([worker for worker in self.unit if worker is not self.victim])
            job.start_engine(engine)
        job.await_ready()
        # The victim was a member only if the job had formed with it.
        was_member = [engine] if self.fault.point == "set-up" else []
        job.update(joined=was_member, dropped=was_member)
        if self.fault.blow == "cut":
            self._check_stays_out()

    def _check_stays_out(self):
        """The victim comes back after its replacement, and must neither displace it nor serve."""
        job, victim = self.job, self.victim
        self._restore_link()
        has_joined = job.await_event(victim, 0, "ready", "refused").kind == "ready"
        job.update()
        if has_joined:
            if len(self.unit) == 1:  # only a complete engine gets an answer
                assert job.await_event(victim, 0, "failed").fields[0].endswith("DroppedError")
            assert job.gate(victim) in ("paused", "closed")

    def _check_drop(self):
        job = self.job
        job.retire(self.unit)
        job.await_ready()
        job.update(dropped=[self.fault.engine])
        if self.fault.blow == "cut":
            self._restore_link()
        for worker in self.unit:
            if not worker.is_victim:
                self._await_refusal(worker)

    def _check_failure(self):
        job, victim = self.job, self.victim
        took_store = takes_store(job.setup, self.fault)
        for worker in job.members:
            if worker is not victim:
                event = self._await_refusal(worker)
                assert event.time - self.struck < TIMEOUT + SLACK, event
                assert took_store or event.fields[0].endswith("LostRankError"), event
                assert took_store or int(event.fields[1]) == victim.rank, event
        if self.fault.blow == "cut":
            self._await_refusal(victim)
            self._restore_link()

    def _start_again(self):
        """Whatever the failed job has left in a store of its own must not hinder the next."""
        job = self.job
        if job.setup.control != "store":
            return False
        job.retire(job.members)
        job.start_all()
        job.await_ready()
        job.update()
        return True
