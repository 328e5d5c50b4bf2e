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
    """What a server's workers need in order to join the trainer's job. It can be pickled.

    Attributes:
        store: The store's address as "host:port", for `join_engine`.
        engine: The engine's number for `join_engine`, in the order given to `attach` and `add`.
        secret: The secret for `join_engine`. Each attachment has its own, which must not be logged.
        options: Options for the workers: the trainer's, without `gpu`, `trace` and `on_wait`.
        pause: What `Server.pause` should do to running requests.
        staging: Where workers keep the next version in staged mode.
        take_over: If False, `inspect` and `join` raise UsageError while another live trainer has
            the server.
    """

    store: str
    engine: int
    secret: str = field(repr=False)
    options: Options
    pause: Pause
    staging: Staging = "host"
    take_over: bool = True
    _config: str | None = field(default=None, repr=False)  # the trainer's `config.json`
    _lora: LoRA | None = field(default=None, repr=False)  # if the trainer sends an adapter alone
    _is_late: bool = field(default=False, repr=False)  # the server joins after `attach` returned
    _is_returning: bool = field(default=False, repr=False)  # it rejoins by itself, without `add`


class Server(ABC):
    """Trainer rank 0's client for one server, whose workers join the job as one engine.

    `VLLM` and `SGLang` implement it. Subclass it to give `attach` another kind of server. Each call
    on the left runs the methods on the right, which are called steps:

        attach, add       prepare, inspect, join
        update, catch_up  inspect, pause, receive, finish, set_version, resume
        check             inspect, receive
        resume            check_whole, wake
        a failed update   abandon, and then resume if no server was written to

    In staged mode the workers are in `Broadcaster.serve`, and receive before `pause`.

    Each step runs on all servers at once, on the library's threads, and ends on all before the next
    begins. A step that raises, or outlasts `Options.timeout`, fails the call with an EngineError.
    Under `Options.min_engines` that server is dropped instead, unless it raised a UsageError.

    Attributes:
        name: What messages call the server, such as "vLLM at http://host:8000".
        engine: The number with which its workers join. `attach` sets it.
        pause_timeout: Replaces `Options.timeout` for `pause`. `attach` sets it if requests are
            waited for.
        can_stage: Whether its workers receive in the background when `JoinInfo.options` say
            "staged".
        can_rejoin: Whether `prepare` and `join` may run again at any time. They must then obey
            `take_over`.
    """

    name: str = "the server"
    engine: int = 0
    pause_timeout: float | None = None
    can_stage: bool = False
    can_rejoin: bool = False
    _collectives: CollectiveQueue  # set by `attach`, for a client that uses the trainer's GPU
    _member: Member | None = None  # its place in the latest attachment that was given it

    def __repr__(self) -> str:
        return f"<{self.name}>"

    def prepare(self, info: JoinInfo) -> None:  # noqa: B027
        """Resets the client's own state before each `join`. It sends no request."""

    @abstractmethod
    def inspect(self, is_partial: bool) -> bool:
        """Raises unless the server can take an update, and returns whether it is generating.

        It changes nothing. `is_partial` says that the update will send only some of the tensors.
        """

    @abstractmethod
    def join(self, info: JoinInfo) -> None:
        """Has each worker close any earlier Broadcaster, call `join_engine`, and make a new one."""

    @abstractmethod
    def pause(self) -> None:
        """Returns once nothing reads the weights. The server may be paused already."""

    @abstractmethod
    def receive(self, after: int, is_check: bool) -> None:
        """Has each worker call `Broadcaster.receive(after=after)`, and returns when all have.

        It should not raise the workers' errors, since the library reports those to the trainer. In
        staged mode, workers with `Rollout.installs_on_request` call `install` instead, and other
        workers do nothing.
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
        """Sets the version that the server reports. It is called once every server holds it."""

    def version(self) -> int | None:
        """Asks the server for its version. Returns None if it has none, as after a restart.

        It works from any thread or process, attached or not, and during an update.
        """
        raise NotImplementedError(f"{self.name} does not report a version")

    def abandon(self, is_written: bool) -> bool:
        """Cleans up after an update has failed in `pause` or later. It must not resume.

        `is_written` says that the update may have changed weights. Returns False if the server must
        stay paused in any case, as when its weights are asleep.
        """
        return True

    def check_whole(self) -> None:  # noqa: B027
        """Raises if the server may have lost the last version that it was sent."""

    def wake(self) -> None:
        """Resumes after `update(resume=False)`, and wakes the KV cache first if need be."""
        self.resume()

    def retire(self) -> None:
        """Pauses and disconnects a server that has been dropped from the job.

        It runs in the background, possibly while another step is still running. If that step
        resumes the server, `retire` is called again afterwards.
        """
        try:
            self._hold()
        finally:
            self.close()

    _serves_lora = False  # whether it takes a LoRA adapter without the base model
    _frozen: Sequence[str] = ()  # `attach` sends nothing that all of its servers name here
    _is_callable = False  # reached through the program's callable, which no background thread uses
    _why_not_async: str | None = None  # after `inspect`: why it cannot take `update_async`

    def _hold(self) -> None:
        """Pauses a server until it gets a version. `join` may follow, and must not resume it."""
        self.pause()

    def _is_generating(self) -> bool | None:
        """Asks the server whether it is generating. Returns None if it does not report that."""
        return None

    def _worker_ids(self) -> Sequence[str]:
        """Returns the workers' ids after `inspect`. Equal ids reveal one server under two URLs."""
        return ()

    def _endpoints(self) -> list[object]:
        """Returns values that identify the server. Two clients of one server share at least one."""
        return [id(self)]

    def _begin_update(self) -> None:  # noqa: B027
        """Runs at the start of each `Attachment.update`, even one that fails before `inspect`."""
