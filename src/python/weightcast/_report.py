"""What an update did, and which engines hold it."""

from dataclasses import asdict, dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class DroppedEngine:
    """An engine that the job went on without.

    Attributes:
        engine: Its number, if it had one.
    """

    engine: int | None
    ranks: list[int]
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    """The job's engines, by number. One that is lost or dropped is in neither list.

    Attributes:
        version: The last committed version. None while an update overwrites it, or has failed
            part-way.
        current: The engines that hold `version`, if there is one.
        waiting: The engines that joined late, and have yet to get their first version.
    """

    version: int | None
    current: list[int]
    waiting: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseTimes:
    """The seconds of each phase, which add up to `Report.seconds`.

    Attributes:
        prepare: Until every rank had entered the update, planned it and found its tensors.
        drain: Until the last generation step had ended.
        transfer: Until the last rank had post-processed.
        resume: Until the last engine had resumed. In staged mode it includes installing the new
            copy.
    """

    prepare: float
    drain: float
    transfer: float
    resume: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """What an update did, the same on every rank. Bytes are payload, relayed payload included.

    Attributes:
        seconds: From the announcement until the last rank had resumed.
        pause_seconds: The longest that this update kept any gate closed.
        slowest_rank: The rank that spent longest on its own work, as against waiting for others.
        delta_buckets: How many of the buckets carried only changes.
        dense_bytes: With `Options.delta`, the bytes that all trainer ranks together sent whole, by
            cause.
        engines: How many engines now serve `version`.
        dropped: The engines that were dropped since the last update that succeeded.
        joined: The numbers of the engines that this update admitted.
        changed: False if the update sent no bytes, or the same bytes as the update before.
        is_check: `receive()` took part in a `check()`, which passed, and not in an update.
        diverged: Tensors whose replicas on the trainer differ. Engines got the values of the lowest
            rank.
    """

    version: int
    seconds: float
    pause_seconds: float
    phases: PhaseTimes
    slowest_rank: int
    slowest_seconds: float
    bytes_sent_max: int
    bytes_received_max: int
    buckets: int
    delta_buckets: int
    dense_bytes: dict[str, int] = field(default_factory=dict)
    engines: int
    dropped: list[DroppedEngine]
    joined: list[int]
    changed: bool
    is_check: bool
    diverged: list[str] = field(default_factory=list)

    def metrics(self, prefix: str = "weightcast/") -> dict[str, float]:
        """Flat numbers for wandb, TensorBoard and the like. Every report gives the same keys.

        Each phase is `<phase>_seconds`, a list gives its length, and `dense_bytes` gives its sum.
        """
        values = {
            "version": self.version,
            "seconds": self.seconds,
            "pause_seconds": self.pause_seconds,
            **{f"{phase}_seconds": it for phase, it in asdict(self.phases).items()},
            "slowest_rank": self.slowest_rank,
            "slowest_seconds": self.slowest_seconds,
            "bytes_sent_max": self.bytes_sent_max,
            "bytes_received_max": self.bytes_received_max,
            "buckets": self.buckets,
            "delta_buckets": self.delta_buckets,
            "dense_bytes": sum(self.dense_bytes.values()),
            "engines": self.engines,
            "dropped": len(self.dropped),
            "joined": len(self.joined),
            "changed": self.changed,
            "diverged": len(self.diverged),
        }
        return {prefix + name: float(value) for name, value in values.items()}
