"""Makes miles update its SGLang servers with weightcast. Add two flags to its `train.py`:

--custom-megatron-init-path weightcast.integrations.miles.install
--sglang-custom-weight-loader weightcast.sglang.receive
"""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch

from weightcast import UsageError
from weightcast.integrations._slime import Updater

__all__ = ["install"]


def install(args: Namespace) -> None:
    """Replaces miles's weight updaters in this actor, or raises if its flags do not allow that.

    If you have a `--custom-megatron-init-path` of your own, call this from it.
    """
    _MilesUpdater.install(args)


class _MilesUpdater(Updater):
    package = "miles"
    needs = (("update_weight_transfer_mode", "broadcast"), ("megatron_to_hf_mode", "raw"))

    def __init__(self, *arguments: Any, is_lora: bool = False, **options: Any) -> None:
        if is_lora:
            raise UsageError(
                "this plug-in does not send miles's LoRA adapters; for this run, leave out "
                "--custom-megatron-init-path"
            )
        super().__init__(*arguments, **options)
        self._is_fresh = False

    def gather(self, name: str, tensor: torch.Tensor) -> Any:
        return self.module("update_weight.common").all_gather_param(self.args, name, tensor)

    @staticmethod
    def ask_for_url(engine: Any) -> Any:
        return engine.get_topology_info.remote()

    @staticmethod
    def url_in(answer: Any) -> Any:
        return answer["url"] if answer["node_rank"] == 0 else None

    def actor_weights(self) -> Mapping[str, torch.Tensor]:
        """miles makes no copy if the actor is its only model and is not colocated."""
        return super().actor_weights() or self.live_weights()

    def connect_rollout_engines(self, *arguments: Any, **options: Any) -> None:
        super().connect_rollout_engines(*arguments, **options)
        self._is_fresh = True

    def is_rollout_engines_fresh(self) -> bool:
        return self._is_fresh

    def mark_engine_connection_stale(self) -> None:
        """Another group of actors may have taken the servers meanwhile."""
        self.detach()
        self._is_fresh = False
