"""The command line of `weightcast push`, and the flags that `weightcast doctor` shares."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, get_args

from weightcast._errors import UsageError
from weightcast._options import Mode, Options
from weightcast._server import Pause, Staging

API_KEY, ADMIN_KEY = "WEIGHTCAST_API_KEY", "WEIGHTCAST_ADMIN_KEY"


@dataclass(frozen=True, kw_only=True)
class ServerArguments:
    """What `push` and `doctor` both take. Each field is the flag of that name."""

    urls: list[str]
    revision: str | None
    config_differences: list[str]
    gateway_config: str | None
    api_key: str | None
    admin_key: str | None
    address: str | None
    port: int
    timeout: float
    json: bool


@dataclass(frozen=True, kw_only=True)
class Arguments(ServerArguments):
    checkpoint: str
    label: int | None
    mode: Mode | None
    staging: Staging
    pause: Pause
    take_over: bool
    check: bool
    ignore: list[str]
    unchecked: list[str]
    frozen: list[str]
    ranks: int | None


class Parser(argparse.ArgumentParser):
    """Raises UsageError for a bad command line."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(f"weightcast {command}", description=description, allow_abbrev=False)
        self._command = command

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self._command} --help")

    def read(self, words: Sequence[str]) -> dict[str, Any]:
        """The value of an unknown flag may be a key, so the error names only the flag."""
        found, unknown = self.parse_known_intermixed_args(words)
        if unknown:
            self.error(f"unrecognized arguments: {unknown[0].partition('=')[0]}")
        return vars(found)

    def add_names(self, flag: str, meaning: str) -> None:
        about = f"{meaning}. * matches any text"
        self.add_argument(
            flag, metavar="NAME,...", type=_names, action="extend", default=[], help=about
        )

    def add_server_arguments(self, *, address: str, timeout: float, timeout_help: str) -> None:
        """Adds those of `ServerArguments`. `address` describes the default of --address."""
        add = self.add_argument
        add("urls", metavar="URL", nargs="+", help="A server, as in http://host:8000")
        add("--revision", metavar="NAME", help="A branch, tag or commit on the Hub [main]")
        self.add_names(
            "--config-differences", "Fields of config.json in which servers differ on purpose"
        )
        add("--gateway-config", metavar="DIR", help="For SGLang's gateway, the server's own folder")
        for flag, variable, meaning in (
            ("--api-key", API_KEY, "The servers' --api-key"),
            ("--admin-key", ADMIN_KEY, "SGLang's --admin-api-key"),
        ):
            about = f"{meaning} [${variable}]"
            add(flag, metavar="KEY", default=os.environ.get(variable), help=about)
        add("--address", help=f"Where servers reach this host [{address}]")
        add(
            "--port", metavar="N", type=_integer(0, 65535), default=0, help="The store's port [any]"
        )
        about = f"{timeout_help} [{timeout:g}]"
        add("--timeout", metavar="SECONDS", type=_seconds, default=timeout, help=about)
        add("--json", action="store_true", help="Print one JSON object")


def parse_arguments(words: Sequence[str]) -> Arguments:
    parser = Parser(
        "push", "Loads a checkpoint into running vLLM or SGLang servers: into all, or none."
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="A Hugging Face folder, or a name on the Hub")
    add(
        "--label",
        metavar="N",
        type=_integer(0, 2**63 - 1),
        help="The weight version that servers then report [the time in UTC, as 20270131235959]",
    )
    add(
        "--mode",
        choices=get_args(Mode),
        type=lambda typed: typed.lower().replace("-", "_"),
        metavar="NAME",
        help="staged: servers generate while a second copy arrives. in-place: they pause for the "
        "whole transfer [staged, if all of them can]",
    )
    add(
        "--staging",
        choices=get_args(Staging),
        default="host",
        help="Where servers keep the second copy [host]",
    )
    add(
        "--pause",
        choices=get_args(Pause),
        default="keep",
        help="Running requests are ended, are waited for, or go on with the new weights [keep]",
    )
    add(
        "--take-over",
        action="store_true",
        help="Take servers from a trainer that is attached. If the push is then refused, they stay "
        "paused until that trainer's next full update",
    )
    add("--check", action="store_true", help="Then prove by digests that servers hold the bytes")
    parser.add_names("--ignore", "Tensors of the checkpoint that servers may lack")
    parser.add_names("--unchecked", "Tensors that hold NaNs, infinities or many zeros on purpose")
    parser.add_names("--frozen", "Tensors that servers keep as they are")
    add("--ranks", metavar="N", type=_integer(1, 256), help="Processes that share the reading [1]")
    parser.add_server_arguments(
        address="its address on the route to them",
        timeout=Options.timeout,
        timeout_help="Fail once a server or a rank has been silent for this long",
    )
    return Arguments(**parser.read(words))


def _integer(least: int, most: int) -> Callable[[str], int]:
    def integer(typed: str) -> int:
        if not least <= int(typed) <= most:
            raise argparse.ArgumentTypeError(f"'{typed}' is not from {least} to {most}")
        return int(typed)

    return integer


def _seconds(typed: str) -> float:
    try:
        seconds = float(typed.removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 1e6:
        raise argparse.ArgumentTypeError(f"'{typed}' is no number of seconds up to 1,000,000")
    return seconds


def _names(typed: str) -> list[str]:
    return typed.replace(",", " ").split()
