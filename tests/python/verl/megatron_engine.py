"""Lets verl's real Megatron engine start on a CPU. An actor imports it before `init_model`."""

import importlib
import sys
from pathlib import Path
from unittest import mock

from cpu_platform import Accelerator
from vllm_servers import ROOT

sys.path += map(str, ROOT.glob(".env-bridge/lib/python*/site-packages"))
sys.path.append(str(Path(__file__).parents[1] / "bridge"))

import bridge_shims  # noqa: F401

# isort: split
import te_stand_in
import torch
from megatron.core import tensor_parallel
from megatron.core.distributed import DistributedDataParallelConfig

# verl imports checkpoint writers that this megatron-core has dropped, and Bridge's training stack.
sys.modules |= {
    "megatron.core.dist_checkpointing.strategies.async_utils": mock.Mock(),
    "megatron.core.dist_checkpointing.strategies.filesystem_async": mock.Mock(),
    "megatron.bridge.training.utils.train_utils": mock.Mock(),
    "megatron.bridge.training.utils.config_utils": mock.Mock(
        create_ddp_config=lambda **_: DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True
        )
    ),
}
transformer_impl = importlib.import_module("verl.workers.engine.megatron.transformer_impl")


class OnlyAccelerator(str):
    """With this as the device's name, the engine tells the host apart, and really offloads."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return isinstance(other, Accelerator | OnlyAccelerator)


def initialize(engine, original=transformer_impl.MegatronEngine.initialize):
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    streams = mock.patch.multiple(torch.cuda, Stream=mock.Mock(), stream=mock.MagicMock())
    with streams, te_stand_in.installed(single_grouped_weight=False):
        original(engine)


def empty(*sizes, pin_memory=False, original=torch.empty, **others):
    return original(*sizes, **others)


transformer_impl.get_device_name = lambda: OnlyAccelerator("cpu")
transformer_impl.MegatronEngine.initialize = initialize
transformer_impl.MegatronCheckpointManager = mock.Mock()
transformer_impl.register_megatron_training_hooks = mock.Mock()  # it needs an older megatron-core
torch.empty = empty
