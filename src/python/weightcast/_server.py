"""The client interface for an inference server, whose workers act only on request."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from weightcast._options import Options

if TYPE_CHECKING:
    from weightcast._engines._collective_queue import CollectiveQueue
    from weightcast._engines._member import Member
    from weightcast._lora import LoRA

Pause = Literal["abort", "wait", "keep"]
Staging = Literal["host", "gpu"]


@dataclass(frozen=True, kw_only=True)
class JoinInfo:
    """What a server needs from `attach`. It can be pickled."""

    store: str
    """For `join_engine`, as "host:port"."""
    engine: int
    """For `join_engine`: the server's place in the list, which `Attachment.add` continues."""
    secret: str = field(repr=False)
    """For `join_engine`. It belongs to this attachment alone, and must not be logged."""
    options: Options
    """For each worker's Broadcaster: the trainer's, without `gpu`, `trace` and `on_wait`."""
    pause: Pause
    """What `Server.pause` should do to running requests."""
    staging: Staging = "host"
    """Where workers keep the next version in staged mode."""
    take_over: bool = True
    """If False, `inspect` and `join` raise UsageError while another live trainer has the server."""
    _config: str | None = field(default=None, repr=False)  # the trainer's `config.json`
    _lora: LoRA | None = field(default=None, repr=False)  # if the trainer sends an adapter alone
    _is_late: bool = field(default=False, repr=False)  # it joins after `attach` has returned
    _is_returning: bool = field(default=False, repr=False)  # and nobody called `add` for it


class Server(ABC):
    """Trainer rank 0's client for one server, whose workers join the job as one engine.

        attach, add       prepare, inspect, join
        update, catch_up  inspect, pause, receive, finish, set_version, resume
        check             inspect, receive
        resume            check_whole, wake
        a failed update   abandon, and then resume if no server was written to

    In staged mode the workers are in `Broadcaster.serve`, and receive before `pause`.

    Each step runs on all servers at once, on threads of the library's, and ends on all before the
    next begins. A step that raises, or outlasts `Options.timeout`, fails the call with an
    EngineError, or under `Options.min_engines` drops that server. A UsageError never drops one.
    """

    name: str = "the server"
    """For messages: "vLLM at http://host:8000"."""
    engine: int = 0
    """The number with which its workers join. `attach` sets it."""
    pause_timeout: float | None = None
    """Replaces `Options.timeout` for `pause`. `attach` sets it if requests are waited for."""
    can_stage: bool = False
    """Whether its workers receive in the background when `JoinInfo.options` say "staged"."""
    can_rejoin: bool = False
    """Whether it may be prepared and joined again at any time. It must then obey `take_over`."""
    _collectives: CollectiveQueue  # set by `attach`, for a client that uses the trainer's GPU
    _member: Member | None = None  # its place in the latest attachment that was given it

    def prepare(self, info: JoinInfo) -> None:  # noqa: B027
        """Forgets any earlier join, before each new one. It sends no request."""

    @abstractmethod
    def inspect(self, is_partial: bool) -> bool:
        """Changes nothing, and raises unless the server is ready. Returns whether it generates."""

    @abstractmethod
    def join(self, info: JoinInfo) -> None:
        """Has each worker close any earlier Broadcaster, call `join_engine`, and make a new one."""

    @abstractmethod
    def pause(self) -> None:
        """Returns once nothing reads the weights. The server may be paused already."""

    @abstractmethod
    def receive(self, after: int, is_check: bool) -> None:
        """Has each worker call `Broadcaster.receive(after=after)`, and returns when all have.

        It should not pass on what that call raises, since the trainer hears of it by itself. In
        staged mode, workers with `Rollout.installs_on_request` call `install`, and others nothing.
        """

    @abstractmethod
    def finish(self) -> None:
        """Flushes what the server has computed with the old weights, such as a prefix cache."""

    @abstractmethod
    def resume(self) -> None:
        """Undoes `pause`."""

    @abstractmethod
    def release(self) -> None:
        """Has each worker call `Broadcaster.release`."""

    @abstractmethod
    def close(self) -> None:
        """Has each worker close its Broadcaster, if it has one. It neither pauses nor resumes."""

    def set_version(self, version: int) -> None:  # noqa: B027
        """Sets the version that the server reports. By then, every server holds it."""

    def version(self) -> int | None:
        """Asks the server for its version. None: it holds no committed one, as after a restart.

        It works from any thread or process, attached or not, and during an update.
        """
        raise NotImplementedError(f"{self.name} does not report a version")

    def abandon(self, is_written: bool) -> bool:
        """Tidies up after a failure in `pause` or later, and never resumes.

        `is_written` says that the update may have changed weights. Returns False if the server must
        stay paused in any case, as when its weights are asleep.
        """
        return True

    def check_whole(self) -> None:  # noqa: B027
        """Raises if the server may have lost the last version that it was sent."""

    def wake(self) -> None:
        """Resumes after `update(resume=False)`, for which a server may have to wake its cache."""
        self.resume()

    def retire(self) -> None:
        """Stops a server that was dropped. Another step may still be running, and nobody waits.

        If that step resumes the server, this is called again once it has ended.
        """
        try:
            self._hold()
        finally:
            self.close()

    _serves_lora = False  # whether it takes an adapter alone
    _frozen: Sequence[str] = ()  # `attach` sends nothing that all of its servers name here
    _is_callable = False  # its owner may be using it, so no background thread takes it back
    _why_not_async: str | None = None  # after `inspect`: why it cannot take `update_async`

    def _hold(self) -> None:
        """Stops a server that waits for a version. `join` may follow, and must not resume it."""
        self.pause()

    def _is_generating(self) -> bool | None:
        """Asks the server, as `version` does. None if it does not tell."""
        return None

    def _worker_ids(self) -> Sequence[str]:
        """After `inspect`, they reveal one server that has two addresses."""
        return ()

    def _endpoints(self) -> list[object]:
        """Two clients that drive the same server have an equal item."""
        return [id(self)]

    def _begin_update(self) -> None:  # noqa: B027
        """Precedes each `Attachment.update`, even one that fails before `inspect`."""
