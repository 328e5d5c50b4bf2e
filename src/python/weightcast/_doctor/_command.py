"""`weightcast doctor URL...`: checks all servers at once, and prints what it has found."""

from __future__ import annotations

import copy
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import wait
from functools import partial

from weightcast import Error
from weightcast._doctor._arguments import Arguments, parse_arguments
from weightcast._doctor._callback import Callback
from weightcast._doctor._findings import Examination
from weightcast._doctor._models import compare_servers, read_config
from weightcast._doctor._output import Printer
from weightcast._doctor._sglang import examine_sglang
from weightcast._doctor._vllm import examine_vllm
from weightcast._engines._http import HttpClient
from weightcast._engines._threads import spawn
from weightcast._errors import reason_for
from weightcast._push._servers import identify

_TIMEOUT_ADVICE = "see whether the server is frozen or in a long update, or raise --timeout"


def main(words: Sequence[str]) -> int:
    """Gives the exit status, which is 1 if any check has failed or none could be made."""
    printer = Printer((), words)
    try:
        arguments = parse_arguments(words)
        printer = Printer((arguments.api_key, arguments.admin_key), arguments.urls)
        servers = _examine_all(arguments)
    except Error as error:
        print(f"weightcast: error: {printer.clean(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    print(printer.as_json(servers) if arguments.json else printer.as_text(servers), flush=True)
    return int(any(it.status == "failed" for server in servers for it in server.findings))


def _examine_all(arguments: Arguments) -> list[Examination]:
    servers = [Examination(HttpClient(url).name) for url in arguments.urls]
    checkpoint = arguments.checkpoint
    config = None if checkpoint is None else read_config(checkpoint, arguments.revision)
    callback = Callback(arguments, config)
    futures = [
        spawn(partial(_examine, server, url, arguments, callback))
        for server, url in zip(servers, arguments.urls, strict=True)
    ]
    _, unfinished = wait(futures, arguments.timeout)
    servers = copy.deepcopy(servers)  # An unfinished check may still add to the originals.
    for server, future in zip(servers, futures, strict=True):
        if future in unfinished:
            late = f"the checks did not end within {arguments.timeout:g} s"
            server.add("failed", "server", f"{late}; {server.timeout_advice or _TIMEOUT_ADVICE}")
        if config is not None and all(it.check != "config" for it in server.findings):
            server.add("skipped", "config", "the server's config is unknown, so it is not compared")
    compare_servers(servers, arguments.config_differences)
    return servers


def _examine(server: Examination, url: str, arguments: Arguments, callback: Callback) -> None:
    try:
        examine = examine_vllm if identify(url, arguments) == "vllm" else examine_sglang
        examine(server, url, arguments, callback)
    except Error as error:
        server.add("failed", "server", str(error).removeprefix(f"{server.name}: "))
    except Exception as error:  # A reply lacks a field, or has one of another type.
        server.add(
            "failed",
            "server",
            f"a reply has an unknown form ({reason_for(error)}); give the address of the server "
            "itself, and use a release that docs/support.md lists",
        )
