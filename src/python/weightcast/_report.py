"""What an update did, and which engines hold it."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True, kw_only=True)
class DroppedEngine:
    """An engine that the job went on without."""

    engine: int | None
    """Its number, if it had one."""
    ranks: list[int]
    reason: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    """The job's engines, by number. One that is lost or dropped is in neither list."""

    version: int | None
    """The last that was committed. None while an update overwrites it, or has left it torn."""
    current: list[int]
    """They hold `version`, if there is one."""
    waiting: list[int]
    """They came late, and have yet to get their first version."""


@dataclass(frozen=True, slots=True, kw_only=True)
class PhaseTimes:
    """Seconds, which add up to those of the update."""

    prepare: float
    """Until every rank had entered the update, planned it and found its tensors."""
    drain: float
    """Until the last generation step had ended."""
    transfer: float
    """Until the last rank had post-processed."""
    resume: float
    """In staged mode, with the local copy."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Report:
    """The same on every rank. Bytes are payload between ranks, with what a rank relays."""

    version: int
    seconds: float
    """From the announcement until the last rank had resumed."""
    pause_seconds: float
    """The longest that this update kept any gate closed."""
    phases: PhaseTimes
    slowest_rank: int
    """The rank that spent longest on its own work, as against waiting for others."""
    slowest_seconds: float
    bytes_sent_max: int
    bytes_received_max: int
    buckets: int
    delta_buckets: int
    """Of those, the ones that carried only changes."""
    dense_bytes: dict[str, int] = field(default_factory=dict)
    """With `Options.delta`, the bytes that all trainer ranks together sent whole, by cause."""
    engines: int
    """How many now serve `version`."""
    dropped: list[DroppedEngine]
    """The engines that were dropped since the last update that succeeded."""
    joined: list[int]
    """The numbers of the engines that this update admitted."""
    changed: bool
    """False if it sent no bytes, or the same as the update before."""
    is_check: bool
    """`receive()` took part in a `check()`, which passed, and not in an update."""
    diverged: list[str] = field(default_factory=list)
    """Tensors whose replicas on the trainer differ. Engines got the values of the lowest rank."""
