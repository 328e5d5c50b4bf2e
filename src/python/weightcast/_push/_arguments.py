"""The command line of `weightcast push`."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, get_args

from weightcast._errors import UsageError
from weightcast._options import Mode, Options
from weightcast._server import Pause, Staging

API_KEY, ADMIN_KEY = "WEIGHTCAST_API_KEY", "WEIGHTCAST_ADMIN_KEY"


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Each field is the flag of that name."""

    checkpoint: str
    urls: list[str]
    revision: str | None
    label: int | None
    mode: Mode | None
    staging: Staging
    pause: Pause
    take_over: bool
    check: bool
    ignore: list[str]
    unchecked: list[str]
    frozen: list[str]
    config_differences: list[str]
    gateway_config: str | None
    api_key: str | None
    admin_key: str | None
    address: str | None
    port: int
    ranks: int | None
    timeout: float
    json: bool


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see push --help")


def parse_arguments(words: Sequence[str]) -> Arguments:
    parser = _Parser(
        prog="weightcast push",
        description="Loads a checkpoint into running vLLM or SGLang servers: into all, or none.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("checkpoint", metavar="CHECKPOINT", help="A Hugging Face folder, or a name on the Hub")
    add("urls", metavar="URL", nargs="+", help="A server, as in http://host:8000")
    add("--revision", metavar="NAME", help="A branch, tag or commit on the Hub [main]")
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
    add("--take-over", action="store_true", help="Take servers from a trainer that is attached")
    add("--check", action="store_true", help="Then prove by digests that servers hold the bytes")
    for flag, meaning in (
        ("--ignore", "Tensors of the checkpoint that servers may lack"),
        ("--unchecked", "Tensors that hold NaNs, infinities or many zeros on purpose"),
        ("--frozen", "Tensors that servers keep as they are"),
        ("--config-differences", "Fields of config.json in which servers differ on purpose"),
    ):
        about = f"{meaning}. * matches any text"
        add(flag, metavar="NAME,...", type=_names, action="extend", default=[], help=about)
    add("--gateway-config", metavar="DIR", help="For SGLang's gateway, the server's own folder")
    for flag, variable, meaning in (
        ("--api-key", API_KEY, "The servers' --api-key"),
        ("--admin-key", ADMIN_KEY, "SGLang's --admin-api-key"),
    ):
        add(flag, metavar="KEY", default=os.environ.get(variable), help=f"{meaning} [${variable}]")
    add("--address", help="Where servers reach this host [its address on the route to them]")
    add("--port", metavar="N", type=_integer(0, 65535), default=0, help="The store's port [any]")
    add("--ranks", metavar="N", type=_integer(1, 256), help="Processes that share the reading [1]")
    add(
        "--timeout",
        metavar="SECONDS",
        type=_seconds,
        default=Options.timeout,
        help=f"Fail once a server or a rank has been silent for this long [{Options.timeout:g}]",
    )
    add("--json", action="store_true", help="Print one JSON object")
    return Arguments(**vars(parser.parse_intermixed_args(words)))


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
