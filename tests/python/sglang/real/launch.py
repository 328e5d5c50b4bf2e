"""Starts SGLang's own server, unmodified, where its compiled extensions are missing.

SGLang's processes each import this file first.
"""

import importlib.machinery
import runpy
import sys
import types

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

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
