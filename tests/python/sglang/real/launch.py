"""Starts SGLang's own server, unmodified, where its compiled extensions are missing.

SGLang's processes each import this file first.
"""

import importlib.machinery
import runpy
import sys
import types
from unittest import mock

import torch


def missing_kernel(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def kernel(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return kernel


# SGLang publishes no CPU build of its kernels. It imports them, but torch_native calls none.
kernels = sys.modules["sgl_kernel"] = types.ModuleType("sgl_kernel")
kernels.__spec__ = importlib.machinery.ModuleSpec("sgl_kernel", None)
kernels.__getattr__ = missing_kernel

# torchvision's operators need CUDA's libraries, and importing it needs these two to be declared.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")

# Triton's wheel is a gigabyte of GPU compilers, and torch_native launches none of its kernels.
# SGLang has a stand-in for it, which it installs only on a Mac, and which cannot launch one either.
importlib.import_module("torch._dynamo")  # first, so that torch knows that Triton is missing
stubs = importlib.import_module("sglang._platform_stubs")
with (
    mock.patch("sys.platform", "darwin"),
    mock.patch("platform.machine", return_value="arm64"),
    mock.patch("torch.backends.mps.is_available", return_value=True),
    mock.patch("torch.mps", types.SimpleNamespace()),
    mock.patch.object(stubs, "_patch_non_blocking"),
):
    stubs.install_platform_stubs()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
