"""A platform for verl whose accelerator is the CPU. verl imports it in each of its processes."""

import sys
import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


class Accelerator(str):
    """Equal to "cpu", but told apart from the host by `isinstance`."""


class Index(str):
    """verl gives a device's index to `Tensor.to`, and also formats it after the device's name."""

    def __format__(self, _):
        return "0"


def nothing(*_, **__):
    return 0


device_module = types.SimpleNamespace(
    **vars(torch.cpu)
    | dict.fromkeys(
        (
            "empty_cache",
            "manual_seed",
            "max_memory_allocated",
            "max_memory_reserved",
            "memory_allocated",
            "memory_reserved",
        ),
        nothing,
    )
    | {"mem_get_info": lambda *_: (0, 0), "get_device_name": lambda *_: "CPU"}
)


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name = Accelerator("cpu")
    device_module = device_module
    empty_cache = set_device = synchronize = nothing
    allocator_settings = None

    def set_allocator_settings(self, settings):
        self.allocator_settings = settings

    def is_available(self):
        return True

    def current_device(self):
        return Index("cpu")

    def communication_backend_name(self):
        return "gloo"


def init_process_group(
    backend=None, *args, original=torch.distributed.init_process_group, **kwargs
):
    if backend == "cpu:gloo,cpu:gloo":  # a training worker's, for the host and the accelerator
        from torch.distributed.fsdp import _init_utils

        _init_utils._check_module_states_for_sync_module_states = nothing  # it demands a GPU
        backend = "gloo"
    return original(backend, *args, **kwargs)


torch.distributed.init_process_group = init_process_group
# vLLM's environment has a TRL that verl cannot import, and a DeepSpeed that is slow to import.
sys.modules["trl"] = sys.modules["deepspeed"] = None
