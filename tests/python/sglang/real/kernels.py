"""Stand-ins for kernels that repack weights, with which SGLang's own post-processing runs here.

Each public function prepares a server's process. A server with such a kernel cannot generate.
"""

import importlib.machinery
import sys
import types

import torch


def as_on_a_gpu():
    """Quantised layers take their GPU's branches, most of which need only torch."""
    import sglang.srt.layers.quantization.compressed_tensors.compressed_tensors as schemes

    _set_everywhere("sglang.srt.layers.quantization", "_is_cpu", False)
    schemes.CompressedTensorsConfig._check_scheme_supported = lambda *_, **__: True
    _set_everywhere("sglang.srt.layers.quantization", "gptq_marlin_moe_repack", _marlin, True)
    _set_everywhere("sglang.srt.layers.quantization", "marlin_make_workspace", _workspace)


def with_absorbed_attention():
    """torch_native reads keys from the cache, which holds only MLA's absorbed form of them."""
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    handlers.AttentionBackendRegistry.register("torch_native", handlers._dispatch_mla_subtype)


def with_drafts():
    from sglang.srt.speculative.draft_utils import DraftBackendFactory

    with_flashinfer()
    DraftBackendFactory._create_backend = lambda *_, **__: None  # torch_native has none for drafts
    torch.cuda.synchronize = lambda *_: None
    _set_everywhere("sglang.kernels", "copy_all_layer_kv_cache_cpu", lambda *_: None)


def with_amx():
    _set_everywhere("sglang.srt.layers.amx_utils", "cpu_has_amx_support", lambda: True)
    for package in ("layers.quantization", "layers.vocab_parallel_embedding", "models"):
        _set_everywhere(f"sglang.srt.{package}", "_is_cpu_amx_available", True)
    for name in ("convert_weight_packed", "causal_conv1d_weight_pack"):
        setattr(torch.ops.sgl_kernel, name, lambda weight: weight.roll(1, -1).contiguous())


def with_flashinfer():
    core = types.ModuleType("flashinfer.fused_moe.core")
    core.__spec__ = importlib.machinery.ModuleSpec(core.__name__, None)
    core._maybe_get_cached_w3_w1_permute_indices = lambda _, tile, *__, **___: _rows(tile, 2)
    core.get_w2_permute_indices_with_cache = lambda _, tile, *__: _rows(tile, 4)
    core.convert_to_block_layout = lambda tile, width: torch.stack(tile.split(width, dim=1))
    sys.modules[core.__name__] = core


def with_memory_saver():
    """A stand-in for torch_memory_saver, which gives back other memory than it took."""
    from sglang.srt.managers.scheduler_components import weight_updater
    from sglang.srt.utils import torch_memory_saver_adapter as adapters

    adapters.TorchMemorySaverAdapter.create = lambda enable: adapters._TorchMemorySaverAdapterNoop()
    save_buffers = weight_updater._export_static_state

    def release(model):
        for parameter in model.parameters():
            parameter.data.untyped_storage().fill_(0xFF)
        return save_buffers(model)

    weight_updater._export_static_state = release


def _rows(tile, groups):
    return torch.arange(len(tile)).view(groups, -1).t().flatten()


def _marlin(codes, *_):
    experts, rows, columns = codes.shape
    return codes.roll(1, -1).reshape(experts, rows // 2, columns * 2)


def _workspace(*_):
    return torch.zeros(4, dtype=torch.int32)


def _set_everywhere(package, name, value, if_absent=False):
    for path, module in list(sys.modules.items()):
        if path.startswith(package) and (if_absent or name in vars(module)):
            setattr(module, name, value)
