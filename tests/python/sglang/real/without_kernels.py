"""Lets SGLang be imported, unmodified, where its compiled extensions are missing."""

import importlib.machinery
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
for package in ("sgl_kernel", "sgl_kernel.mamba"):
    kernels = sys.modules[package] = types.ModuleType(package)
    kernels.__spec__ = importlib.machinery.ModuleSpec(package, None)
    kernels.__getattr__ = missing_kernel
for operator in """fused_gdn_gating_cpu fused_qk_gemma_rmsnorm_cpu fused_sigmoid_mul_cpu
    fused_qk_gemma_rmsnorm_with_gate_cpu fused_qkvzba_split_reshape_cat_contiguous_cpu
    fused_qkvzba_split_reshape_cat_cpu fused_sigmoid_gating_delta_rule_update_cpu""".split():  # noqa: SIM905
    setattr(torch.ops.sgl_kernel, operator, missing_kernel(operator))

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
