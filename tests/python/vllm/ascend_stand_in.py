"""Stand-ins for vllm-ascend's worker and layers, and for torch_npu, over the double of an NPU.

They have the habits that matter to an update, and compute nothing. The worker has only the methods
that every release of vllm-ascend has.
"""

import sys
from types import SimpleNamespace

import foreign_device
import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

from weightcast._engines.vllm._worker import WeightcastEngine

SIZE = 8  # all matrices are square, so no shape shows whether one is transposed
SHAPES = {
    "norm.weight": (SIZE,),
    "kv_b_proj.weight": (SIZE, SIZE),
    **{f"{name}.weight": (2, SIZE, SIZE) for name in ("plain", "blocked", "listed")},
}
_ND, _NZ = 2, 29


class _NZTensors(torch.utils._python_dispatch.TorchDispatchMode):
    """Refuses a view of a tensor in the NZ format, which on an NPU may be a copy."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_view = operator.is_view and operator is not torch.ops.aten.detach.default
        assert not (is_view and _format_of(args[0]) == _NZ), f"{operator} of a tensor in NZ"
        return operator(*args, **kwargs or {})


def _format_of(tensor):
    return getattr(tensor.untyped_storage(), "npu_format", _ND)


def _weight(layer, name):
    layer.weight = nn.Parameter(torch.zeros(SHAPES[f"{name}.weight"]), requires_grad=False)
    return layer


class _ExpertsMethod(QuantizeMethodBase):
    create_weights = apply = None

    def __init__(self, kind):
        self.kind = kind

    def process_weights_after_loading(self, layer):
        layer.weight = nn.Parameter(layer.weight.mT.contiguous(), requires_grad=False)
        if self.kind == "blocked":
            layer.weight.untyped_storage().npu_format = _NZ
        if self.kind == "listed":
            layer.weight_list = [expert.clone() for expert in layer.weight]
            del layer.weight


class _LatentAttention(nn.Module, AttentionLayerBase):
    """It has one matrix as a view of the projection, and its backend has a copy of another."""

    get_attn_backend = get_kv_cache_spec = None

    def __init__(self, projection):
        super().__init__()
        self.kv_b_proj, self.impl = projection, SimpleNamespace()
        self.kv_cache = torch.zeros(SIZE)

    def process_weights_after_loading(self, dtype):
        self.W_UV = nn.Parameter(self.kv_b_proj.weight.data[: SIZE // 2], requires_grad=False)
        self.impl.W_UK_T = self.kv_b_proj.weight[SIZE // 2 :].T.contiguous()


class _Model(nn.Module):
    def __init__(self):
        super().__init__()
        for name in SHAPES:
            name = name.removesuffix(".weight")
            self.add_module(name, layer := _weight(nn.Module(), name))
            if layer.weight.dim() == 3:
                layer.quant_method = _ExpertsMethod(name)
        self.attention = _LatentAttention(self.kv_b_proj)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            self.get_parameter(name).data.copy_(tensor)


class StandInWorker:
    """`folder` holds the config of any model, and `tensors` are the checkpoint."""

    def __init__(self, folder, tensors):
        self.vllm_config = config = EngineArgs(
            str(folder), skip_tokenizer_init=True, enforce_eager=True, dtype="float32"
        ).create_engine_config()
        self.model_config, self.speculative_config = config.model_config, None
        self.model_config.enable_sleep_mode = True
        self.settings = SimpleNamespace(
            weight_nz_mode=0, eplb_config=SimpleNamespace(dynamic_eplb=False)
        )
        sys.modules["torch_npu"] = SimpleNamespace(get_npu_format=_format_of)
        sys.modules["vllm_ascend.ascend_config"] = SimpleNamespace(
            get_ascend_config=lambda: self.settings
        )

        device = foreign_device.install()
        with device:
            self.model = model = _Model()
        record_metadata_for_reloading(model)
        model.load_weights(tensors.items())
        for layer in (model.plain, model.blocked, model.listed):
            layer.quant_method.process_weights_after_loading(layer)
        model.attention.process_weights_after_loading(torch.float32)
        self._pools = {
            "weights": [*self.weights().values()],
            "kv_cache": [model.attention.kv_cache],
        }
        self._asleep = {}
        self.device, self.weight_transfer_engine = device, None
        with set_current_vllm_config(config):
            self.weight_transfer_engine = WeightcastEngine(None, config, device, model)
        self.routes = []

    def weights(self):
        """All that a forward pass would read."""
        model = self.model
        return {
            **{name: it.data for name, it in model.named_parameters()},
            **{f"listed.{at}": it for at, it in enumerate(model.listed.weight_list)},
            "W_UK_T": model.attention.impl.W_UK_T,
        }

    def sleep(self, level=1):
        for tag, tensors in self._pools.items():
            is_saved = level == 1 and tag == "weights"
            self._asleep[tag] = [(it, it.cpu()) for it in tensors if is_saved]
            for tensor in tensors:
                foreign_device.release(tensor)

    def wake_up(self, tags=None):
        for tag in self._asleep.keys() & (tags or self._pools):
            for tensor in self._pools[tag]:
                foreign_device.map_again(tensor)
            for tensor, values in self._asleep.pop(tag):
                tensor.copy_(values)

    def answer(self, route, arguments):
        """What a server with this one worker would do."""
        self.routes.append(route)
        engine = self.weight_transfer_engine
        with _NZTensors():
            match route:
                case "/wake_up":
                    self.wake_up([arguments["tags"]])
                case "/init_weight_transfer_engine":
                    engine.init_transfer_engine(engine.parse_init_info(arguments["init_info"]))
                case "/update_weights":
                    engine.update_weights(arguments["update_info"])
        state = {"is_paused": bool(self._asleep), "weight_version": "default"}
        return state | {"world_size": 1, "success": True}
