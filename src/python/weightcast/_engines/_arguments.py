"""What `attach` and `add` refuse before they make any request."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import get_args

from weightcast import Options, Server, Trainer, UsageError
from weightcast._engines._member import check_mode
from weightcast._lora import SEND_MERGED, LoRATrainer
from weightcast._names import list_of_names
from weightcast._server import Pause, Staging


def check_arguments(
    trainer: Trainer, engines: Sequence[Server], pause: Pause, staging: Staging, options: Options
) -> None:
    if not isinstance(trainer, Trainer) or trainer.servers:
        raise UsageError("attach() takes a Trainer that has no `servers` of its own")
    if not isinstance(engines, Sequence) or not all(isinstance(it, Server) for it in engines):
        raise UsageError("engines must be a list such as [weightcast.VLLM('http://host:8000')]")
    if not engines:
        raise UsageError("engines must list at least one engine")
    ServerRules(trainer, engines, options).check_newcomers(engines)
    if pause not in get_args(Pause):
        raise UsageError(f"pause is {pause!r}; choose 'abort', 'wait' or 'keep'")
    if staging not in get_args(Staging):
        raise UsageError(f"staging is {staging!r}; choose 'host' or 'gpu'")
    least, most = options.min_engines, len(engines)
    if least is not None and not (isinstance(least, int) and 1 <= least <= most):
        raise UsageError(f"Options.min_engines is {least!r}; give a number from 1 to {most}")


def check_servers(servers: Sequence[Server]) -> None:
    if not all(isinstance(it, Server) for it in servers):
        raise UsageError("each argument must be a server, as in add(weightcast.VLLM(url))")
    endpoints = [endpoint for server in servers for endpoint in server._endpoints()]
    for server in servers:
        if any(endpoints.count(it) > 1 for it in server._endpoints()):
            raise UsageError(f"{server.name} is repeated; give each server once, and none twice")


class ServerRules:
    """What the trainer and the first servers demand of every server."""

    def __init__(self, trainer: Trainer, first: Sequence[Server], options: Options) -> None:
        self._is_lora, self._mode = isinstance(trainer, LoRATrainer), options.mode
        self._frozen_by_any = {name for it in first for name in it._frozen}
        self._frozen_by_all = self._frozen_by_any.intersection(*(it._frozen for it in first))

    def less_frozen(self, trainer: Trainer) -> Trainer:
        """A copy of the trainer, which ignores what every server keeps `frozen`."""
        trainer = copy.copy(trainer)
        trainer.ignore = [*list_of_names("ignore", trainer.ignore), *sorted(self._frozen_by_all)]
        return trainer

    def check_newcomers(self, servers: Sequence[Server]) -> None:
        check_servers(servers)
        for server in servers:
            check_mode(server, self._mode)
            if self._is_lora and not server._serves_lora:
                raise UsageError(f"{server.name} cannot take an adapter alone; {SEND_MERGED}")
            if self._is_lora and server._frozen:
                raise UsageError(
                    f"{server.name} has `frozen` tensors, but an adapter travels whole, and leaves "
                    "all of the base model as it is; leave `frozen` out"
                )
            if not self._frozen_by_all <= set(server._frozen) <= self._frozen_by_any:
                raise UsageError(
                    f"{server.name} has frozen={list(server._frozen)}, and would not hold the "
                    f"others' weights; give it frozen={sorted(self._frozen_by_all)}"
                )
