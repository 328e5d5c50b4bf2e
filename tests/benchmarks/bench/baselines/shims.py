"""Lets megatron.core.resharding run on a CPU with its files unedited."""

import contextlib
import importlib.metadata
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

RELEASE = "0.21"  # the stubs follow what this one imports


def no(*_: object) -> bool:
    return False


def stub(name: str, **members: object) -> None:
    sys.modules[name] = module = ModuleType(name)
    vars(module).update(members)


def find_megatron() -> str:
    """The folder of megatron.core."""
    try:
        package = importlib.metadata.distribution("megatron-core")
    except importlib.metadata.PackageNotFoundError:
        package = None
    if package is None or not package.version.startswith(f"{RELEASE}."):
        sys.exit(f"baselines: `direct` needs `pip install 'megatron-core=={RELEASE}.*'`")
    return str(package.locate_file("megatron/core"))


def install() -> None:
    # These packages' __init__ files would import all of Megatron, which is slow and needs Triton.
    core = find_megatron()
    stub("megatron", __path__=[])
    stub("megatron.core", __path__=[core])
    stub("megatron.core.resharding", __path__=[f"{core}/resharding"])
    stub("megatron.core.resharding.copy_services", __path__=[f"{core}/resharding/copy_services"])

    # Plain BF16 parameters reach nothing that is None here.
    stub("megatron.core.utils", copy_parameter_metadata=None, unwrap_model=None)
    stub("megatron.core.tensor_parallel", gtp_api=SimpleNamespace(HAVE_GTP=False))
    stub("megatron.core.transformer.module", MegatronModule=type("MegatronModule", (), {}))
    stub(
        "megatron.core.fp8_utils",
        is_float8tensor=no,
        is_grouped_tensor=no,
        is_mxfp8tensor=no,
        dequantize_fp8_tensor=None,
        get_grouped_tensor_members=None,
    )
    stub(
        "megatron.core.inference.quantization.mxfp8_tensor",
        MXFP8Backend=None,
        MXFP8Tensor=None,
        ensure_mxfp8_scale_dtype=None,
        validate_mxfp8_tensor=None,
    )

    stream = SimpleNamespace(synchronize=no, wait_stream=no)
    vars(torch.cuda).update(
        Stream=lambda: stream,
        current_stream=lambda: stream,
        stream=contextlib.nullcontext,
        synchronize=no,
    )

    empty = torch.empty

    def unpinned(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Any:
        return empty(*args, **kwargs)

    vars(torch).update(empty=unpinned)
