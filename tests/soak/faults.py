"""Deals a job one fault, checks what every rank then hears and serves, and repairs the job."""

import re
import signal
import time
from dataclasses import dataclass, replace

from job import DEADLINE, TIMEOUT, numbers

SLACK = 3  # seconds on top of the timeout, and as many again to finish without an engine
RECONNECTING = ("exchange", "connect", "handshake")  # an update has these after a release()
POINTS = ("idle", "prepare", *RECONNECTING, "hold", "pause", "transfer", "vote", "resume", "random")
PHASE = (
    "while (preparing|reconnecting|connecting|holding the gate|pausing|reaching its peers"
    "|transferring|resuming)"
)
OUTCOMES = ("committed", "failed")


@dataclass(frozen=True)
class Fault:
    # kill, stop, cut (a link), or what a Trap can do by itself: exit or throw
    blow: str
    point: str
    engine: int | None  # with None, the victim is a trainer rank
    rank: int = 0  # within that
    recovers: bool = True  # a stopped rank is continued, or a link comes back
    lingers: float = 0  # seconds from the failed update until then
    delay: float = 0  # for the point `random`: seconds from the call of update()


def takes_store(setup, fault):
    """Whether the victim hosts the store."""
    return setup.control == "store-in-trainer" and (fault.engine, fault.rank) == (None, 0)


def strike(job, victim, blow):
    """Returns the time."""
    if blow == "cut":
        job.place.set_link(victim, "down")
    elif blow in ("kill", "stop"):
        victim.signal(signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
    victim.is_victim = blow != "throw"
    return job.note("struck", victim.number)


class Incident:
    def __init__(self, job, fault):
        self.job, self.fault = job, fault
        self.unit = job.ranks_of(fault.engine)  # the victim's engine, or the trainer
        self.victim = self.unit[fault.rank]
        self.leads = self.victim is job.members[0]
        self.old_version = str(job.version)
        spare = len(job.engines) > (job.setup.min_engines or len(job.engines))
        self.drops = spare and fault.engine is not None and fault.blow != "throw"
        self.since = self.struck = None
        self.heard = {}  # outcomes, by worker

    def run(self):
        """Returns the seconds until the last survivor knew."""
        self.job.note(self.fault)
        self._strike_in_update()
        self._hear_outcomes()
        if self._came_too_late():
            self.fault = replace(self.fault, point="idle")
            self.old_version = str(self.job.version)
            self.since, self.struck = self.job.begin_update(), time.monotonic()
            self._hear_outcomes()
        if self.drops:
            self._check_drop()
        else:
            self._check_failure()
        seconds = max((e.time - self.struck for e in self.heard.values()), default=0)
        limit = TIMEOUT + SLACK * (2 if self.drops else 1)
        assert seconds < limit, f"the last survivor heard after {seconds:.1f} s"
        return seconds

    def recover(self):
        """Returns whether the job can go on."""
        job, fault = self.job, self.fault
        if fault.blow == "throw":
            job.update()
        elif fault.blow in ("stop", "cut") and fault.recovers:
            self._bring_back()
        elif job.setup.elastic and fault.engine is not None:
            self._replace_engine()
        elif job.setup.elastic and job.setup.control == "store":
            self._replace_trainer()
        else:
            return self.drops
        return True

    def _trigger(self):
        """Who holds the update, and where. Some phases have no hook, nor has a trainer after
        `prepare`: there another rank holds the phase before, until the victim is struck."""
        point = self.fault.point
        engines = [w for w in self.job.members if w.engine is not None]
        other = next((w for w in reversed(engines) if w not in self.unit), self.victim)
        if point == "hold":
            return other, "last-bucket" if self.job.setup.mode == "staged" else "prepare"
        if point in RECONNECTING:
            follows_pause = point == "handshake" and self.job.setup.mode == "in_place"
            return other, "pause" if follows_pause else "prepare"
        has_hook = self.fault.engine is not None or point == "prepare"
        return self.victim if has_hook else other, point

    def _strike_in_update(self):
        job, fault = self.job, self.fault
        if fault.point == "idle":
            self._strike()
            self.since = job.begin_update()
        elif fault.point == "random":
            self.since = job.begin_update()
            time.sleep(fault.delay)
            self._strike()
        else:
            trigger, point = self._trigger()
            since = job.mark()
            trigger.order("trap", point, fault.blow)
            job.await_event(trigger, since, "armed")
            if fault.point in RECONNECTING:
                job.members[0].order("release")
            self.since = job.begin_update()
            job.await_event(trigger, since, "trapped")
            if fault.point in ("hold", *RECONNECTING):
                time.sleep(0.2)  # for the victim to answer the phase before
            if fault.point == "connect":
                self._strike_after_exchange(trigger)
            else:
                self._strike()
                trigger.order("go")

    def _strike_after_exchange(self, trigger):
        """The exchange cannot end while a bystander is frozen, if the job still has one."""
        frozen = [w for w in self.job.members[1:] if w not in (trigger, self.victim)][:1]
        for worker in frozen:
            worker.signal(signal.SIGSTOP)
        trigger.order("go")
        time.sleep(0.2 if frozen else 0)
        self._strike()
        for worker in frozen:
            worker.signal(signal.SIGCONT)

    def _strike(self):
        self.struck = strike(self.job, self.victim, self.fault.blow)

    def _hear_outcomes(self):
        job = self.job
        self.heard = {}
        if self.leads and len(self.unit) == 1:
            time.sleep(0.2)  # with no other trainer rank to wait for, let any announcement arrive
        for worker in job.members:
            # An engine waits without a deadline for an update that was never announced.
            is_idle = self.leads and worker.engine is not None
            if not worker.is_victim and not (
                is_idle and not job.find(worker, self.since, "engaged")
            ):
                self.heard[worker.number] = job.await_event(worker, self.since, *OUTCOMES)

    def _came_too_late(self):
        """Whether the victim had done its part, so that only the next update can miss it."""
        had_answered = self.fault.point == "resume" and self.fault.engine is None
        return (had_answered or self.fault.point == "random") and all(
            event.kind == "committed" and not event.fields[3] for event in self.heard.values()
        )

    def _check_names_victim(self, message):
        if self.fault.blow == "throw":
            assert f"rank {self.victim.rank}" in message, message
            assert "this engine rejects the tensor" in message, message
        else:
            assert f"rank {self.victim.rank} on {self.victim.host}" in message, message
            may_be_unannounced = self.leads and self.fault.point in ("idle", "random")
            assert re.search(PHASE, message) or may_be_unannounced, message

    def _check_drop(self):
        job = self.job
        job.retire(self.unit)
        for worker in job.members:
            event = self.heard[worker.number]
            assert event.kind == "committed", event
            assert numbers(event.fields[3]) == [self.fault.engine], event
            self._check_names_victim(event.fields[4])
        job.expect_served(self.since)
        for worker in self.unit:
            if worker is not self.victim:
                self._check_names_victim(self._await_dismissal(worker).fields[2])
        if self.fault.blow == "cut" and not job.is_mpi:
            self._check_stops_serving()

    def _check_stops_serving(self):
        """The victim is still cut off, so nobody can have told it that it was dropped."""
        while (gate := self.job.gate(self.victim)) not in ("paused", "closed"):
            assert time.monotonic() < self.struck + TIMEOUT + SLACK, f"it still serves {gate}"
            time.sleep(0.1)

    def _await_dismissal(self, worker):
        event = self.job.await_event(
            worker, self.since, "failed", where=lambda e: e.fields[0].endswith("DroppedError")
        )
        assert self.job.gate(worker) == "closed"
        return event

    def _check_failure(self):
        job, point = self.job, self.fault.point
        for event in self.heard.values():
            if event.kind == "committed":
                assert self.leads, "only a leader's end can part those who hear the outcome"
            else:
                assert int(event.fields[1]) == self.victim.rank, event
                self._check_names_victim(event.fields[2])

        gates = job.gates()
        new_version = str(job.version)
        served = set(gates.values()) - {"paused", "closed"}
        assert served in (set(), {self.old_version}, {new_version}), gates
        # A trainer rank other than the leader may have voted before it was struck.
        is_helper = self.fault.engine is None and not self.leads
        may_have_voted = is_helper and point in ("pause", "transfer", "vote")
        if point == "resume" and not self.leads:
            assert set(gates.values()) <= {new_version}, gates
        elif point not in ("resume", "random") and not may_have_voted:
            assert new_version not in served, gates

        is_untouched = job.setup.mode == "staged" or point in ("idle", "prepare", *RECONNECTING)
        # An engine that could be dropped pauses while rank 0 is silent, unless the store of an
        # elastic World shows that rank 0 has stopped.
        has_lease = not job.is_mpi and (job.setup.elastic or job.setup.min_engines)
        is_excused = job.setup.elastic and not takes_store(job.setup, self.fault)
        if has_lease and self.leads and not is_excused and self.fault.blow != "kill":
            return
        for number, gate in gates.items():
            event = self.heard.get(number)
            if event and event.fields[0].endswith("InDoubtError"):
                assert self.leads, event
                assert gate not in served, gates
            elif is_untouched or (event and event.kind == "committed"):
                assert gate in served, gates

    def _bring_back(self):
        job, victim = self.job, self.victim

        def revive():
            job.note("revived", victim.number)
            if self.fault.blow == "cut":
                job.place.set_link(victim, "up")
            else:
                victim.signal(signal.SIGCONT)
            victim.is_victim = False

        if self.drops:
            job.update(meanwhile=revive)
            self._await_dismissal(victim)
        else:
            time.sleep(self.fault.lingers)
            revive()
            # A trainer rank first ends each call that it was ordered to make.
            if victim.engine is None:
                self._await_calls(victim)
            if self.fault.blow == "cut":
                self._update_until_tcp_resumes()
        job.update()

    def _update_until_tcp_resumes(self):
        """TCP doubles its pause at each try, so a socket may stay silent for longer than the
        timeout after its link is back. Updates must fail cleanly meanwhile."""
        job = self.job
        deadline = time.monotonic() + DEADLINE
        while True:
            since = job.begin_update()
            outcome = job.await_event(job.members[0], since, *OUTCOMES)
            if outcome.kind == "committed":
                job.expect_committed(since)
                return
            assert outcome.fields[0].endswith("LostRankError"), outcome
            assert str(job.version) not in job.gates().values()
            assert time.monotonic() < deadline, f"the link is back, and still {outcome}"

    def _await_calls(self, worker):
        def calls_and_outcomes():
            self.job.mark()
            events = self.job.events[self.job.events.index(self.job.find(worker, 0, "ready")) :]
            return (
                sum(e.kind == "driver" and e.fields[0] == "update" for e in events),
                sum(e.worker == worker.number and e.kind in OUTCOMES for e in events),
            )

        deadline = time.monotonic() + DEADLINE
        while len(set(calls_and_outcomes())) > 1:
            assert time.monotonic() < deadline, f"worker {worker.number} hangs in update()"
            time.sleep(0.01)

    def _replace_engine(self):
        job, engine = self.job, self.fault.engine
        job.retire(self.unit)
        before = job.gates()
        job.start_engine(engine, initial_version=0)
        job.await_ready()
        assert job.gates() == before | {worker.number: "paused" for worker in job.ranks_of(engine)}
        job.update(joined=[engine], dropped=[] if self.drops else [engine])

    def _replace_trainer(self):
        job = self.job
        job.retire(self.unit)
        job.kill(self.unit)
        job.start_trainer()
        job.await_ready()
        job.version -= 20
        job.update()


def suffer(job, fault):
    """One fault, after which the job must go on."""
    incident = Incident(job, fault)
    incident.run()
    assert incident.recover()
