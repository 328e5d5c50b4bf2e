"""Lets Megatron-core train on a CPU, by answering for the GPU that it takes for granted.

Import it before Megatron. As a program, it runs another under the shims:

    python cpu_shims.py examples/megatron_trainer.py --tp 2

Only devices, streams and random states are faked. Megatron's layers, schedules, gradient buffers
and optimizer are its own, and its collectives run on Gloo.
"""

import contextlib
import logging
import os
import runpy
import sys
import warnings
from unittest import mock

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its activations
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import torch
import torch.utils._device


def on_cpu(function):
    """Wraps a function that takes a device, as a keyword or as its second argument."""

    def cpu_for(value):
        is_gpu = isinstance(value, int | str | torch.device) and str(value) in (
            "0",
            "cuda",
            "cuda:0",
        )
        return "cpu" if is_gpu else value

    def wrapper(*args, **kwargs):
        if "device" in kwargs:
            kwargs["device"] = cpu_for(kwargs["device"])
        elif function.__name__ == "to" and len(args) > 1:
            args = (args[0], cpu_for(args[1]), *args[2:])
        return function(*args, **kwargs)

    return wrapper


def cuda_type(tensor, *args):
    """Megatron's optimizer sorts parameters by names such as torch.cuda.BFloat16Tensor."""
    result = torch.Tensor.type(tensor, *args)
    return result if args else result.replace("torch.", "torch.cuda.")


def install():
    warnings.filterwarnings("ignore", module="megatron")  # it misses Transformer Engine and Apex
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated")
    logging.getLogger("megatron").setLevel(logging.ERROR)

    torch.cuda.current_device = lambda: 0
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_rng_state = lambda *_, **__: torch.get_rng_state()
    for name in ("set_device", "synchronize", "manual_seed", "current_stream"):
        setattr(torch.cuda, name, lambda *_, **__: mock.Mock())
    # `with torch.device(...)` must go on knowing the functions that are about to be wrapped.
    torch.utils._device._device_constructors()
    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.Tensor.to = on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor

    # These modules hold Triton kernels, which nothing here calls.
    for name in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
        sys.modules[f"megatron.core.{name}"] = mock.Mock()
    from megatron.core.tensor_parallel import random

    random._set_cuda_rng_state = lambda *_, **__: None
    random.CudaRNGStatesTracker.fork = lambda *_, **__: contextlib.nullcontext()

    torch.nn.Parameter.type = cuda_type


install()

if __name__ == "__main__":
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
