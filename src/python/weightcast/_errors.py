"""Errors, grouped by what the caller does next. docs/errors.md gives the state that each leaves."""


class Error(Exception):
    """The base of everything that weightcast raises."""


class UsageError(Error):
    """An argument or a call is wrong."""


class ModelError(Error):
    """A `config.json` is unknown, or cannot be sharded as asked."""


class CheckpointError(Error):
    """A checkpoint cannot be read or written, or contradicts itself or its model."""


class PlanError(Error):
    """The ranks disagree on options or tensors. Every rank raises it, and no weight has changed."""


class ClosedError(Error):
    """The Broadcaster is closed, or its engine was dropped. No more updates will arrive."""


class AsleepError(Error):
    """A rank's memory is released, or its weights were dropped. Wake it, or send a full update."""


class RankError(Error):
    """A rank failed. Every rank that can be reached raises it, and the update may be tried again.

    `rank` is the rank that failed, which need not be the one that raises. It is None while the
    ranks are still joining.
    """

    def __init__(self, message: str, rank: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank


class HookError(RankError):
    """A hook or a layout raised. On its own rank, that exception is the `__cause__`."""


class EngineError(HookError):
    """An engine's server could not be reached, or refused a request. The message has its reply."""


class MismatchError(RankError):
    """`check()` found weights that differ. The message names each tensor and rank."""


class WeightsError(RankError):
    """The trainer's weights must not be served: they hold a NaN, a new infinity or a value that a
    cast would overflow, they differ where an engine ties them, or they changed while being sent."""


class OutOfMemoryError(RankError):
    """A rank ran out of host memory, GPU memory or threads."""


class InternalError(RankError):
    """An invariant of the library does not hold. This is a bug, and retrying will not help."""


class TransportError(RankError):
    """MPI, NCCL, UCX, CUDA, a store or a torch backend reported a failure."""


class ChecksumError(TransportError):
    """A bucket was corrupted on its way to `rank`. Nothing was committed."""


class LostRankError(RankError):
    """A rank has left, fell silent, or made no progress within the timeout."""


class InDoubtError(LostRankError):
    """This rank was ready to commit, but lost the coordinator before it learnt the outcome.

    Its gate stays closed, since other engines may or may not have the new version.
    """


class DroppedError(LostRankError):
    """The job went on without this rank's engine, whose gate is now permanently closed."""


def reason_for(error: BaseException) -> str:
    """The error's message, prefixed by its class name unless it is a weightcast error."""
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
