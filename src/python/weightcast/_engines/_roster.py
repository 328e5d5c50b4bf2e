"""Trainer rank 0's list of servers. The core knows which are connected, and their version."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial

from weightcast import Broadcaster, ClosedError, EngineError, JoinInfo, Server, UsageError
from weightcast._engines._collective_queue import CollectiveQueue
from weightcast._engines._link import Link
from weightcast._engines._member import Member
from weightcast._engines._threads import Requests, raise_all, spawn
from weightcast._progress import Awaited, servers_to, waiting_for

_log = logging.getLogger("weightcast")

_WATCH_SECONDS = 0.1
CLOSE_SECONDS = 10.0


def unanswered(requests: Requests[Member], action: str) -> Awaited:
    """Tells the progress line which servers have yet to answer."""
    futures = requests.futures
    return lambda: servers_to(action, (it.name for it in futures if not futures[it].done()))


def _ask_all(
    members: Sequence[Member], action: str, step: Callable[[Member], object], timeout: float
) -> dict[Member, EngineError]:
    """Runs `step` on all servers at once, and gives the failures."""
    requests = Requests(members, action, step)
    with waiting_for(unanswered(requests, action)):
        return requests.failures(timeout)


class Roster:
    """Joins the first servers, adds and removes others, and takes back those that are absent."""

    def __init__(self, info: JoinInfo, collectives: CollectiveQueue) -> None:
        self._info, self._options, self._collectives = info, info.options, collectives
        self._numbers = itertools.count()
        self._lock = threading.RLock()
        self._members: list[Member] = []  # includes those that are being added or detached
        self._being_added: set[Member] = set()  # the background thread leaves these alone
        self.has_updated = False
        """An update has begun. Since then, a server must not generate without a version."""
        self._stopped = threading.Event()
        self._broadcaster: Broadcaster

    @property
    def listed(self) -> list[Member]:
        with self._lock:
            return [it for it in self._members if it.is_listed]

    @property
    def links(self) -> list[Link]:
        """The links of the listed servers that have not been retired or revoked."""
        return [it.link for it in self.listed if it.link and not it.link.is_over]

    def gather(self, servers: Sequence[Server]) -> list[Member]:
        """Lists the first servers, and gives those that are ready to join."""
        members = [self._member_for(server) for server in servers]
        for member in members:
            member.is_listed = True
        failures = _ask_all(members, "get ready", Member.claim, self._options.timeout)
        ready = [it for it in members if it not in failures]
        for member in ready:  # on this thread, whose GPU a client may use
            member.prepare(self._info)
        failures |= _ask_all(ready, "get ready", self._inspect, self._options.timeout)
        ready = [it for it in ready if it not in failures]
        least = self._options.min_engines
        is_wrong = any(isinstance(it.__cause__, UsageError) for it in failures.values())
        if least is None or is_wrong:
            raise_all(failures.values())
        elif len(ready) < least:
            raise_all(failures.values(), f"That leaves {len(ready)}, and min_engines is {least}.")
        for member, failure in failures.items():
            member.note_absence(EngineError(str(failure).replace(member.name, "it", 1)))
        return ready

    def watch(self, broadcaster: Broadcaster) -> None:
        """From now on, a thread takes servers back. It makes no request to one that is present."""

        def run() -> None:
            with contextlib.suppress(ClosedError):
                while not self._stopped.wait(_WATCH_SECONDS):
                    for member in self._absent():
                        is_due = member.next_attempt <= time.monotonic()
                        if is_due and not member.server._is_callable:
                            self._start_attempt(member)

        weak = weakref.ref(self)  # a cycle would keep a dropped attachment's sockets open

        def list_servers() -> dict[int, str]:
            return {it.engine: it.name for it in roster.listed} if (roster := weak()) else {}

        self._broadcaster, broadcaster._monitor.list_servers = broadcaster, list_servers
        threading.Thread(target=run, name="weightcast roster", daemon=True).start()

    def take_back(self) -> None:
        """Before a version is sent, tries once to rejoin the absent servers that the call needs.

        It also tries each server that is given as a callable, which no background thread may ask,
        and each server that refused to join, which would otherwise fail the call.
        """
        deadline = time.monotonic() + self._options.timeout
        tried: set[Member] = set()  # an attempt that is under way may have been too early
        while (left := min(deadline - time.monotonic(), threading.TIMEOUT_MAX)) > 0:
            absent, count = self._absent(), len(self.listed)
            are_needed = count - len(absent) < (self._options.min_engines or count)
            awaited = {}
            for it in {*absent, *tried}:
                is_needed = are_needed or it.is_refused
                if not (is_needed or it.server._is_callable):
                    continue
                if it not in tried and self._start_attempt(it):
                    tried.add(it)
                is_early = is_needed and it.may_rejoin and it not in tried
                if it.attempt and (is_early or (it in tried and not it.attempt.done())):
                    awaited[it.attempt] = it.name
            if not awaited:
                return
            with waiting_for(partial(servers_to, "come back", awaited.values())):
                wait(awaited, left, FIRST_COMPLETED)

    def require_all(self, is_partial: bool) -> None:
        """Without `min_engines`, an update must not go on without a server that is listed."""
        if self._options.min_engines is not None:
            return
        lines = [f"{it.name} is absent: {it.absence}" for it in self._absent()]
        lines += [
            f"{it.name} is back, and needs a full update or catch_up() before a partial one"
            for it in self.listed
            if is_partial and it.is_present and it.is_returning
        ]
        if lines:
            advice = "To go on without a server, remove() it, or set Options.min_engines."
            raise EngineError("\n".join([*lines, advice]))

    def add(self, servers: Sequence[Server]) -> None:
        """Adds all of them, or leaves all as they were."""
        self._absent()
        namesakes = [self._find(server) for server in servers]
        for server, it in zip(servers, namesakes, strict=True):
            if it and (it.is_present or (it.may_rejoin and not it.is_refused)):
                raise UsageError(f"{server.name} is added twice: it is engine {it.engine} already")
            if (owner := server._member) and owner.is_listed and owner is not it:
                raise EngineError(
                    f"{server.name} belongs to another trainer; remove it there first"
                )
        with self._lock:
            self._being_added = {it for it in namesakes if it}
        try:
            self._await_requests(servers)
            members = [self._member_for(*pair) for pair in zip(servers, namesakes, strict=True)]
            self._join_late(members)
            with self._lock:
                for member, namesake in zip(members, namesakes, strict=True):
                    if namesake and namesake is not member:
                        namesake.is_listed = False
                        self._members.remove(namesake)
                    member.is_listed = True
        finally:
            self._being_added = set()
        if self.has_updated:
            Requests(members, "pause", Member.hold).log_failures(self._options.timeout)

    def remove(self, servers: Sequence[Server]) -> None:
        members = []
        for server in servers:
            member = self._find(server)
            if member is None or member in members:
                raise UsageError(f"{server.name} is not among the servers, or is given twice")
            if len(server._endpoints()) < len(member.server._endpoints()):
                raise UsageError(f"{server.name} is part of {member.name}; remove all of that")
            members.append(member)
        left, least = len(self.listed) - len(members), self._options.min_engines or 1
        if left < least:
            raise UsageError(
                f"that would leave {left} servers, and the attachment needs {least}; add others "
                "first, or close it"
            )
        for member in members:
            member.is_listed = False
            self._broadcaster.remove_server(member.engine)
        self._detach(members, logging.WARNING)

    def stop(self) -> None:
        """Ends the thread, and lets go of every server without a request."""
        self._stopped.set()
        for member in self.listed:
            member.is_listed = False

    @contextlib.contextmanager
    def closing(self, log_level: int) -> Iterator[None]:
        """Detaches every server while the caller closes the trainer's side."""
        members = self.listed
        self.stop()
        idle = [it for it in members if not it.is_busy]  # the others may be frozen
        detaching = Requests(members, "detach", Member.detach)
        yield
        detaching.log_failures(CLOSE_SECONDS, log_level, among=idle)

    def _member_for(self, server: Server, namesake: Member | None = None) -> Member:
        if namesake and namesake is server._member:
            return namesake
        engine = namesake.engine if namesake else next(self._numbers)
        member = Member(server, engine, self._collectives)
        with self._lock:
            self._members.append(member)
        return member

    def _find(self, server: Server) -> Member | None:
        return next((it for it in self.listed if it.shares_endpoint(server)), None)

    def _await_requests(self, servers: Sequence[Server]) -> None:
        """Waits for the requests that earlier members with these addresses left running."""
        with self._lock:
            former = [it for it in self._members if any(map(it.shares_endpoint, servers))]
        for member in former:
            if member.link:
                member.link.revoke(member.absence)
            requests = [it for it in (member.leaving, member.attempt) if it]
            if wait(requests, self._options.timeout).not_done:
                raise EngineError(
                    f"{member.name} has yet to answer an earlier request; see whether it is alive"
                )

    def _join_late(self, members: Sequence[Member]) -> None:
        """Joins all the servers. If one fails, it detaches them all."""
        info = dataclasses.replace(self._info, take_over=False, _is_late=True)

        def get_ready(member: Member) -> None:
            with member.turn:
                member.prepare(info)
                self._inspect(member)

        def join(member: Member) -> None:
            with member.turn:
                member.join()
                member.enter(self._broadcaster)

        try:
            raise_all(_ask_all(members, "get ready", get_ready, self._options.timeout).values())
            raise_all(_ask_all(members, "join", join, self._options.join_timeout).values())
        except BaseException:
            self._detach(members, logging.DEBUG)
            raise

    def _inspect(self, member: Member) -> None:
        member.inspect()
        ids = frozenset(member.server._worker_ids())
        with self._lock:
            for other in self._members:
                if other.engine != member.engine and other.worker_ids & ids:
                    raise UsageError(f"it is the same server as {other.name}; give each one once")
            member.worker_ids = ids

    def _absent(self) -> list[Member]:
        links = [(it, it.link) for it in self.listed]  # first, so that the core knows all of them
        fleet = self._broadcaster.fleet()
        for member, link in links:
            if link and member.engine not in (*fleet.current, *fleet.waiting):
                link.is_lost = True
        return [member for member, _ in links if not member.is_present]

    def _start_attempt(self, member: Member) -> bool:
        with self._lock:
            is_trying = member.attempt is not None and not member.attempt.done()
            if (
                is_trying
                or member.is_present
                or not member.may_rejoin
                or member in self._being_added
            ):
                return False
            member.attempt = spawn(partial(self._rejoin, member))
            return True

    def _rejoin(self, member: Member) -> None:
        info = dataclasses.replace(self._info, take_over=False, _is_late=True, _is_returning=True)
        is_joining = False
        with member.turn:
            if not (member.is_listed and member.may_rejoin):
                return
            try:
                member.prepare(info)
                if member.is_listed:
                    self._inspect(member)
                is_joining, is_held = True, self.has_updated
                if member.is_listed and is_held:  # since joining may take minutes
                    member.server._hold()
                if not member.is_listed:
                    return
                member.join()
                member.enter(self._broadcaster, is_held)
            except Exception as error:
                member.note_absence(error, was_joining=is_joining)
                if is_joining:
                    with contextlib.suppress(Exception):  # the first error says more
                        member.detach()
                return
            if member.is_listed:
                if self.has_updated:  # the first update may have begun meanwhile
                    member.hold()
                _log.warning("%s is back, and waits for a version", member.name)

    def _detach(self, members: Sequence[Member], log_level: int) -> None:
        def detach(member: Member) -> None:
            with member.turn:  # a join that is under way ends first
                try:
                    # After a failed `add`, the number may still be that of an absent server.
                    if all(it.engine != member.engine for it in self.listed):
                        self._broadcaster.remove_server(member.engine)
                    member.detach()
                finally:
                    member.worker_ids = frozenset()
                    if member.link:
                        member.link.await_requests()
                    with self._lock:
                        if not member.is_listed:
                            self._members.remove(member)

        idle = [it for it in members if not it.is_busy]
        detaching = Requests(members, "detach", detach)
        for member, future in detaching.futures.items():
            member.leaving = future
        detaching.log_failures(CLOSE_SECONDS, log_level, among=idle)
