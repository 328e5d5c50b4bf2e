"""What the checks find out about one server."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from weightcast import Error
from weightcast._versions import INCOMPLETE, version_in

Status: TypeAlias = Literal["ok", "warning", "skipped", "failed"]


@dataclass(frozen=True)
class Finding:
    status: Status
    check: str
    message: str


@dataclass(frozen=True)
class ServedModel:
    path: str
    dtype: str
    quantisation: str | None
    sizes: dict[str, int]
    """Its parallel sizes, by their short names."""

    @property
    def precision(self) -> str:
        return f"{self.dtype}, " + (
            f"quantised as {self.quantisation}" if self.quantisation else "not quantised"
        )


@dataclass
class Examination:
    """The checks of one server add to it as they go, so that a timeout loses no finding."""

    name: str
    """The server's URL, without credentials."""
    findings: list[Finding] = field(default_factory=list)
    model: ServedModel | None = None
    config: str | None = None
    """The text of the `config.json` that the server runs, if that is known."""
    ids: set[str] = field(default_factory=set)
    """Two URLs that share one of these lead to the same server."""
    timeout_advice: str | None = None
    """What to tell the user if the time runs out during the current step."""

    def add(self, status: Status, check: str, message: object) -> None:
        self.findings.append(Finding(status, check, str(message)))

    @contextlib.contextmanager
    def checking(self, check: str) -> Iterator[None]:
        """An error in the block fails this check, and the later checks still run."""
        try:
            yield
        except Error as error:
            self.add("failed", check, error)

    def add_model(self, model: ServedModel) -> None:
        self.model = model
        sizes = " ".join(f"{name}={size}" for name, size in model.sizes.items())
        self.add("ok", "model", f"{model.path}, {model.precision}, {sizes}")

    def add_config(self, refusal: str | None) -> None:
        """`refusal` is what the guard of `attach` has said of the checkpoint's config."""
        if refusal:
            self.add("failed", "config", refusal)
        else:
            self.add("ok", "config", "the server's config matches the checkpoint's")

    def add_state(self, label: object, is_generating: bool | None) -> None:
        """`label` is the weight version that the server reports."""
        if label == INCOMPLETE:
            self.add(
                "warning",
                "state",
                "an update is under way or has failed; if no job is running, send a full update "
                "or push a checkpoint",
            )
        elif is_generating is False:
            self.add(
                "warning",
                "state",
                "the server is paused, asleep or still starting; if no job has paused it and it "
                "has started, resume it",
            )
        elif (version := version_in(label)) is None:
            self.add("ok", "state", "the server has had no version from weightcast")
        else:
            self.add("ok", "state", f"the server serves version {version}")
