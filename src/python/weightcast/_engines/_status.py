"""Which servers are fit for traffic."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial

from weightcast import Broadcaster, Fleet, Server
from weightcast._engines._member import Member
from weightcast._engines._signed_store import SignedStore
from weightcast._engines._threads import spawn
from weightcast._engines._workers import loss_key
from weightcast._errors import reason_for


@dataclass(frozen=True, kw_only=True)
class ServerStatus:
    """One server in `Attachment.status`. The fit servers of one list all have the same version.

    Attributes:
        engine: Its number in a Report's `joined` and `dropped`.
        version: What it reports now. None if that is no version, or if it does not answer.
        is_fit: It is attached, holds the last committed version, and is not paused.
        reason: Why it is not fit.
    """

    server: Server
    name: str
    engine: int
    version: int | None
    is_fit: bool
    reason: str | None


def survey(
    members: Sequence[Member],
    broadcaster: Broadcaster,
    store: SignedStore,
    timeout: float,
    asks_callables: bool,
) -> list[ServerStatus]:
    asked = [it for it in members if asks_callables or not it.server._is_callable]
    for member in asked:
        if member.question is None or member.question.done():  # a frozen server is asked once
            member.question = spawn(partial(_ask, member.server))
    questions = {it: it.question for it in asked if it.question}
    wait(questions.values(), min(timeout, threading.TIMEOUT_MAX))
    losses = {it: store.messages(loss_key(it.engine)) for it in members}
    fleet = broadcaster.fleet()  # after the answers, so that all are judged by one version

    statuses = []
    for member in members:
        question = questions.get(member)
        version, is_generating, silence = None, None, None
        if question and not question.done():
            silence = f"it did not answer within {timeout:g} s"
        elif not question or isinstance(error := question.exception(), NotImplementedError):
            version = fleet.version if member.engine in fleet.current else None
        elif error:
            silence = reason_for(error)
        else:
            version, is_generating = question.result()
        reason = _find_absence(member, fleet) or silence
        if not reason and losses[member]:
            reason = f"it no longer holds the version, since {losses[member][0]}"
        reason = reason or _find_flaw(member, fleet, version, is_generating)
        statuses.append(
            ServerStatus(
                server=member.server,
                name=member.name,
                engine=member.engine,
                version=version,
                is_fit=reason is None,
                reason=reason,
            )
        )
    return statuses


def _ask(server: Server) -> tuple[int | None, bool | None]:
    return server.version(), server._is_generating()


def _find_absence(member: Member, fleet: Fleet) -> str | None:
    if not member.is_present or member.engine not in (*fleet.current, *fleet.waiting):
        return str(member.absence)
    if fleet.version is None:
        return "no version is committed: the first is to come, or an update has begun to write"
    if member.engine in fleet.waiting:
        return "it waits for a version, from the next full update or catch_up()"
    return None


def _find_flaw(
    member: Member, fleet: Fleet, version: int | None, is_generating: bool | None
) -> str | None:
    if is_generating is None and member.link:
        is_generating = not member.link.is_paused
    if not is_generating:
        return "it is paused"
    if version != fleet.version:
        return f"it reports version {version}, and the last committed one is {fleet.version}"
    return None
