"""vLLM's real quantised layers, on a processor that lacks their kernels. They cannot generate.

The choice of a kernel, which checks the hardware, is replaced, and so is the repacking that belongs
to a kernel. Parameters, loaders and the linear methods' own post-processing are vLLM's.
"""

import gc
import importlib
import sys

import torch

_PACKAGE = "vllm.model_executor.layers.quantization"
_EXPERTS = f"{_PACKAGE}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_MODULES = [
    *(f"{_PACKAGE}.{it}" for it in ("fp8", "fbgemm_fp8", "modelopt", "mxfp4")),
    *(f"{_EXPERTS}_{it}" for it in ("w8a8_fp8", "w8a8_int8", "w8a8_mxfp8", "wna16")),
    *(f"{_EXPERTS}_{it}" for it in ("w4a4_mxfp4", "w4a4_nvfp4")),
]


class StandInKernel:
    def __init__(self, *_, **__):
        pass

    @staticmethod
    def is_monolithic():
        return False

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        pass


def remove_attention_kernel():
    """Lets a server with an FP8 cache start. Its kernel needs AVX-512, so it cannot generate."""
    from vllm.v1.attention.backends import cpu_attn
    from vllm.v1.worker.cpu_worker import CPUWorker

    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    CPUWorker._should_warm_up_model = lambda _: False


def remove_kernels():
    """Returns a dict that gets each layer's load-time parameters whenever it is post-processed."""
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
    from vllm.model_executor.layers.linear import LinearMethodBase
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    loaded = {}

    def recording(process):
        def record(method, layer):
            parameters = layer.named_parameters(recurse=False)
            loaded[layer] = {name: it.data.clone() for name, it in parameters}
            if not isinstance(method, FusedMoEMethodBase):
                process(method, layer)

        return record

    for name in _MODULES:
        importlib.import_module(name)
    for module in [it for name, it in sys.modules.items() if name.startswith(_PACKAGE)]:
        for name, value in list(vars(module).items()):
            if name.startswith(("init_", "select_")) and name.endswith("linear_kernel"):
                setattr(module, name, StandInKernel)
            elif name == "choose_mp_linear_kernel":
                setattr(module, name, lambda *_: StandInKernel)
            elif name.startswith("select_") and name.endswith("moe_backend"):
                setattr(module, name, lambda *_, **__: (None, StandInKernel))
            elif (
                isinstance(value, type)
                and issubclass(value, FusedMoEMethodBase | LinearMethodBase)
                and value.__module__ == module.__name__
            ):
                value.process_weights_after_loading = recording(value.process_weights_after_loading)
    compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    # The kernels for gpt-oss want padded experts.
    padded = "mxfp4_round_up_hidden_size_and_intermediate_size"
    setattr(
        sys.modules[f"{_PACKAGE}.mxfp4"],
        padded,
        lambda _, hidden, inner: (hidden + 128, inner + 64),
    )
    current_platform.has_device_capability = lambda *_, **__: True
    # Fused layers with a scale for each tensor are quantised again, by an operator for GPUs.
    _custom_ops.scaled_fp8_quant = lambda weight, scale: (
        (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn),
        scale,
    )
    remove_attention_kernel()
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again
    gc.collect = lambda *_: 0  # which would take most of each engine's start
    return loaded
