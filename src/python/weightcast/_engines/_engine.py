"""What the driver asks of an inference engine."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from weightcast import EngineError, Options
from weightcast._engines._turns import Turns

Pause = Literal["abort", "wait", "keep"]


class TakenError(EngineError):
    """The engine is another trainer's now. It is not dropped, since that would pause it."""


@dataclass(frozen=True, kw_only=True)
class Meeting:
    """Where and how one engine's members join the trainer."""

    store: dist.Store  # trainer rank 0's handle, for calls that do not block
    host: str
    port: int
    engine: int  # this engine's number
    options: Options  # without `on_wait` and `trace`; `gpu` is trainer rank 0's, if it named one
    token: str  # tells this attachment from all others
    turns: Turns  # for collectives in trainer rank 0's process; all engines share it


@dataclass(frozen=True, kw_only=True)
class Status:
    members: int  # how many ranks it adds to the World
    paused: bool  # as far as is known; a failed update leaves such an engine paused


class Aftermath(enum.Enum):
    """What a failed update has left in an engine."""

    intact = enum.auto()  # it is certain that nothing was written
    unfit = enum.auto()  # the same, but its weights were already asleep or lost
    written = enum.auto()  # something may have been


class Engine(ABC):
    """Trainer rank 0's handle on one engine.

    The driver runs each step on all engines at once, each on a thread of its own, and begins the
    next when all have returned. It keeps the deadlines, and adds `name` to what a step raises.

        attach    meet, inspect, join
        update    inspect, pause, receive, finish, label, resume
        resume    find_loss, wake
        failure   abandon, and resume only if it is intact and nothing was written to any
        drop      pause and close, while an earlier step may still be under way
    """

    name: str  # for messages: "vLLM at http://..."
    servers: list[object]  # the `identity` of each

    @abstractmethod
    def meet(self, meeting: Meeting) -> None:
        """Takes note of the meeting. It comes first."""

    @abstractmethod
    def inspect(self, partial: bool) -> Status:
        """Touches nothing, and raises unless the engine can take a (partial) update."""

    @abstractmethod
    def join(self) -> None:
        """Has each member make its World and Broadcaster, while the trainer makes its own."""

    @abstractmethod
    def pause(self, mode: Pause) -> None:
        """Returns once nothing reads the weights. The engine may be paused already."""

    @abstractmethod
    def receive(self, after: int) -> None:
        """Has each member call `receive(after=after)`, while the trainer calls `update`.

        If this raises, the trainer gives up at once. So it should not pass on what a member's
        `receive` raises, which the trainer hears by itself, with the right blame.
        """

    @abstractmethod
    def finish(self) -> None:
        """Does whatever the members could not do before their vote, and flushes the caches."""

    @abstractmethod
    def label(self, version: int) -> None:
        """Sets the weight version that the engine reports."""

    @abstractmethod
    def resume(self) -> None:
        """Undoes `pause`. An engine whose cache sleeps must go on waiting for it."""

    @abstractmethod
    def find_loss(self, has_failed: bool) -> str | None:
        """Why the last whole version may be gone. `has_failed` is true of the latest update."""

    def wake(self) -> None:
        """Like `resume`, and also wakes the cache if waking it is what resumes this engine."""
        self.resume()

    @abstractmethod
    def abandon(self) -> Aftermath:
        """Tidies up after a failure in any step from `pause` on, and never resumes."""

    @abstractmethod
    def check(self, after: int) -> None:
        """Like `receive`, while the trainer calls `check` and without a `pause` before it."""

    @abstractmethod
    def release(self) -> None:
        """Has each member call `release`."""

    @abstractmethod
    def close(self) -> None:
        """Has each member leave, however far it came. The engine stays paused or running."""
