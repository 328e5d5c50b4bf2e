"""The weight-transfer engine that runs in each of vLLM's workers."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import Any

from vllm.config import set_current_vllm_config
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)

from weightcast import UsageError
from weightcast._engines._callers import find_caller
from weightcast._engines._receiver import Receiver
from weightcast._engines.vllm._draft import find_draft
from weightcast._engines.vllm._lora import VLLMLoRAHost
from weightcast._engines.vllm._losses import watch
from weightcast._engines.vllm._model import VLLMModel


@dataclass
class Order(WeightTransferInitInfo, WeightTransferUpdateInfo):  # type: ignore[misc]
    order: str = field(repr=False)  # it holds the secret


class WeightcastEngine(WeightTransferEngine):  # type: ignore[misc]
    """Carries out the trainer's orders, and never raises.

    After a worker's exception, vLLM leaves the other workers' replies unread, and takes them for
    the replies to its next calls.
    """

    init_info_cls = Order
    update_info_cls = Order
    supports_draft_weight_update = False  # a draft model is written in the target's session

    def __init__(self, *arguments: Any) -> None:
        # The arguments differ between releases of vLLM, and none of them is the worker.
        super().__init__(*arguments)
        _log_as_vllm()
        vllm_worker = find_caller("weight_transfer_engine", "vLLM's worker")
        self.vllm_config = vllm_config = vllm_worker.vllm_config
        model, device = self.model, vllm_worker.device
        self._live = VLLMModel(model, vllm_config, vllm_config.model_config, device)
        self._live.draft = draft = find_draft(vllm_worker, self._live)
        if vllm_config.lora_config:
            self._live.lora_host = VLLMLoRAHost(vllm_worker.model_runner)
        with set_current_vllm_config(vllm_config):
            watch(vllm_worker, self._live, draft)
        parallel = vllm_config.parallel_config
        worker = parallel.data_parallel_index * parallel.world_size + parallel.rank
        self._receiver = Receiver(self._live, worker)

    def init_transfer_engine(self, init_info: Order) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._receiver.carry_out(init_info.order)

    def start_weight_update(self) -> None:
        self._live.is_in_session = True

    def receive_weights(self, update_info: Order) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._receiver.carry_out(update_info.order)

    def finish_weight_update(self) -> None:
        """Only ends the session, because post-processing has already run before the vote."""
        self._live.is_in_session = False

    def shutdown(self) -> None:
        self._receiver.close()

    @staticmethod
    def trainer_send_weights(iterator: object, trainer_args: object) -> None:
        """Some releases of vLLM require this method."""
        raise UsageError("a trainer sends its weights to this engine with weightcast.attach")


def _log_as_vllm() -> None:
    own, theirs = logging.getLogger("weightcast"), logging.getLogger("vllm")
    if theirs.handlers and not own.handlers:
        own.handlers, own.propagate = list(theirs.handlers), False
        own.setLevel(theirs.level)
