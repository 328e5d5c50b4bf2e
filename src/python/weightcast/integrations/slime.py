"""Makes slime update its SGLang servers with weightcast. Add two flags to its `train.py`:

--custom-megatron-init-path weightcast.integrations.slime.install
--sglang-custom-weight-loader weightcast.sglang.receive
"""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import torch

from weightcast.integrations._slime import Updater

__all__ = ["install"]


def install(args: Namespace) -> None:
    """Replaces slime's weight updaters in this actor, or raises if its flags do not allow that.

    If you have a `--custom-megatron-init-path` of your own, call this from it.
    """
    _SlimeUpdater.install(args)


class _SlimeUpdater(Updater):
    package = "slime"
    needs = (("update_weight_mode", "full"), ("update_weight_transport", "nccl"))

    def gather(self, name: str, tensor: torch.Tensor) -> Any:
        return self.module("update_weight.common").all_gather_param(name, tensor)

    @staticmethod
    def ask_for_url(engine: Any) -> Any:
        return engine.get_url.remote()
