"""The command line of `weightcast doctor URL...`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from weightcast._push._arguments import Parser, ServerArguments
from weightcast._store import LOOPBACK


@dataclass(frozen=True, kw_only=True)
class Arguments(ServerArguments):
    checkpoint: str | None
    start_loader: bool


def parse_arguments(words: Sequence[str]) -> Arguments:
    parser = Parser(
        "doctor URL",
        "Checks running vLLM and SGLang servers, and neither pauses nor changes them. Run it on "
        "the host of trainer rank 0. Without URLs and under mpirun, `weightcast doctor` instead "
        "compares the ranks of a job and measures their links.",
    )
    parser.prog = "weightcast doctor"
    parser.add_argument(
        "--checkpoint",
        metavar="NAME",
        help="The trainer's model, as a Hugging Face folder or a name on the Hub. Only its "
        "config.json is read",
    )
    parser.add_argument(
        "--start-loader",
        action="store_true",
        help="Ask the workers of an SGLang server that no trainer has attached to yet. SGLang "
        "holds new requests back until the running ones have ended, and exits if it cannot import "
        "weightcast",
    )
    parser.add_server_arguments(
        address=f"{LOOPBACK}, as in attach()",
        timeout=60,
        timeout_help="Fail a server whose checks take longer than this",
    )
    return Arguments(**parser.read(words))
