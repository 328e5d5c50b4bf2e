"""Has TRL's trainers update their vLLM server through weightcast. See docs/trl.md."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from accelerate.utils import broadcast_object_list
from torch import nn
from transformers import Trainer
from trl.generation.vllm_client import VLLMClient
from trl.generation.vllm_generation import VLLMGeneration

import weightcast as wc
from weightcast._adapters.peft._servable import UnservableError
from weightcast._engines._callers import find_caller
from weightcast._errors import reason_for
from weightcast._names import list_of_names
from weightcast._store import LOOPBACK

__all__ = ["Updater", "enable"]

_log = logging.getLogger("weightcast")
_LORA_NAME = "policy"


@dataclass(frozen=True)
class _Settings:
    merge_lora: bool
    check: bool
    address: str
    options: wc.Options | None
    frozen: Sequence[str]
    ignore: Sequence[str]
    config_differences: Sequence[str]


class _ServerFacts(NamedTuple):
    url: str
    model: str
    dtype: str
    serves_lora: bool


def enable(
    *,
    merge_lora: bool = False,
    check: bool = False,
    address: str = LOOPBACK,
    options: wc.Options | None = None,
    frozen: Sequence[str] = (),
    ignore: Sequence[str] = (),
    config_differences: Sequence[str] = (),
) -> None:
    """Applies to every trainer that is made afterwards. Each rank calls it.

    `address` and `options` go to `attach`, `frozen` and `config_differences` to `VLLM`, and
    `ignore` to `from_module`.

    Args:
        merge_lora: Sends merged weights even if the server could take the adapter alone.
        check: Follows each update with `Attachment.check`.
    """
    settings = _Settings(
        merge_lora,
        check,
        address,
        options,
        list_of_names("frozen", frozen),
        list_of_names("ignore", ignore),
        list_of_names("config_differences", config_differences),
    )
    if not hasattr(VLLMGeneration, "_init_vllm"):
        raise wc.UsageError("this release of TRL starts vLLM in another way; install TRL 1.21")

    def connect(generation: Any) -> None:
        generation.weightcast = Updater(generation, settings)
        generation.sync_weights = generation.weightcast.update

    VLLMGeneration._init_vllm = connect


class Updater:
    """A trainer has one as `trainer.vllm_generation.weightcast`. Each rank makes the same calls."""

    def __init__(self, generation: Any, settings: _Settings) -> None:
        if generation.mode != "server":
            raise wc.UsageError(
                f'vllm_mode is "{generation.mode}", but weightcast serves only vllm_mode="server". '
                "Set that, or to colocate vLLM, leave out weightcast.integrations.trl.enable()"
            )
        self._generation, self._settings = generation, settings
        self._server = _connect(generation)
        self._attachment: wc.Attachment | None = None
        self._prepared: nn.Module | None = None
        self._version = 0
        self.report: wc.Report | None = None
        """The report of the latest update."""
        self._trainer_metrics = _metrics_of_calling_trainer()

    def update(self) -> None:
        """Sends the model as it is now. It takes the place of TRL's `sync_weights`.

        The first update is version 1, and each later one adds 1.
        """
        generation = self._generation
        # A trainer shards its model only when it first trains or evaluates.
        prepared = _prepared_model(generation) or self._prepared
        if self._attachment is None or prepared is not self._prepared:
            self.close()
            self._attachment, self._prepared = self._attach(prepared or generation.model), prepared
        self._version += 1
        self.report = self._attachment.update(self._version)
        if self._trainer_metrics is not None:
            for name, value in self.report.metrics().items():
                self._trainer_metrics["train"].setdefault(name, []).append(value)
        if self._settings.check:
            self._attachment.check()
        # The server keeps the adapter even after merged weights have taken its place.
        generation.lora_name = _LORA_NAME if generation.lora_sync else None
        if generation.accelerator.is_main_process:
            generation.vllm_client.model = generation.lora_name or self._server.model

    def close(self) -> None:
        """Detaches from the server. Another update attaches again."""
        attachment, self._attachment = self._attachment, None
        if attachment:
            attachment.close()

    def _attach(self, model: nn.Module) -> wc.Attachment:
        settings, accelerator = self._settings, self._generation.accelerator
        dtype = getattr(torch, self._server.dtype)
        adapter = self._adapter_alone(model, dtype)
        self._generation.lora_sync = adapter is not None
        server = wc.VLLM(
            self._server.url,
            frozen=() if adapter else settings.frozen,
            config_differences=settings.config_differences,
        )
        return wc.attach(
            adapter or wc.from_module(model, dtype=dtype, ignore=settings.ignore),
            [server],
            options=settings.options,
            address=settings.address,
            rank=accelerator.process_index,
            size=accelerator.num_processes,
        )

    def _adapter_alone(self, model: nn.Module, dtype: torch.dtype) -> wc.Trainer | None:
        is_peft = hasattr(self._generation.model, "peft_config")
        if not is_peft or not self._server.serves_lora or self._settings.merge_lora:
            return None
        try:
            return wc.from_lora(model, _LORA_NAME, dtype=dtype)
        except UnservableError as error:
            if self._generation.accelerator.is_main_process:
                _log.warning("weightcast sends merged weights, since %s", error.cause)
            return None


def _metrics_of_calling_trainer() -> dict[str, dict[str, list[float]]] | None:
    """Each of TRL's trainers keeps lists of values there, by mode, and logs their means.

    Gives None in a program that generates without a trainer, even if it has `_metrics` of its own.
    """
    with contextlib.suppress(wc.EngineError):
        caller = find_caller("_metrics", "TRL's trainer")
        metrics: dict[str, dict[str, list[float]]] = caller._metrics
        if isinstance(caller, Trainer):
            return metrics
    return None


def _connect(generation: Any) -> _ServerFacts:
    """Gives the main process TRL's own client for generating. All ranks have the same outcome."""
    outcome: _ServerFacts | str = ""
    if generation.accelerator.is_main_process:
        url = generation.server_base_url
        url = url or f"http://{generation.server_host}:{generation.server_port}"
        try:
            client = VLLMClient(base_url=url, connection_timeout=generation.server_timeout)
            generation.vllm_client = client
            outcome = _facts_of(client.base_url, client.model, client.get_server_info())
        except Exception as error:
            outcome = reason_for(error)
    [outcome] = broadcast_object_list([outcome])
    if isinstance(outcome, str):
        raise wc.EngineError(outcome)
    return outcome


def _facts_of(url: str, model: str, config: dict[str, Any]) -> _ServerFacts:
    if (config["weight_transfer_config"] or {}).get("backend") != "weightcast":
        raise wc.EngineError(
            f"""start vLLM at {url} with --weight-transfer-config '{{"backend": "weightcast"}}'"""
        )
    dtype = config["model_config"]["dtype"].removeprefix("torch.")
    return _ServerFacts(url, model, dtype, config["lora_config"] is not None)


def _prepared_model(generation: Any) -> nn.Module | None:
    """What accelerate has made of the model. TRL has only what is inside its wrappers."""
    prepared: list[nn.Module] = generation.accelerator._models
    holders = (it for it in reversed(prepared) if generation.model in it.modules())
    return next(holders, None)
