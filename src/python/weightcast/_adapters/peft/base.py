"""The base model inside a PEFT model, as `merge_and_unload()` would leave it."""

from __future__ import annotations

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import nn

from weightcast._adapters._conversion import config_of, transformers_models_in, unquantised
from weightcast._adapters._live import LiveTensors, Present, Unsharded
from weightcast._adapters._scope import Scope, scope_of
from weightcast._adapters._unwrap import live_tensors, shallow_copy
from weightcast._adapters._whole import why_unreadable
from weightcast._adapters.peft._layers import Layer, is_a
from weightcast._adapters.peft._quantised import EightBit, FourBit, is_quantised, packing_of
from weightcast._errors import UsageError
from weightcast._tensors import CASTABLE

_LAYERS = (
    "tuners.tuners_utils.BaseTunerLayer",
    "utils.other.ModulesToSaveWrapper",
    "utils.other.TrainableTokensWrapper",
)


@dataclass(frozen=True)
class Weight:
    """Where one of the base model's tensors comes from."""

    source: str  # its name among the live tensors
    layers: list[Layer]  # those that change it, in the order in which PEFT merges them
    packing: FourBit | EightBit | None
    is_replaceable: bool  # it is in `modules_to_save`, so the active adapter decides its source

    @property
    def is_plain(self) -> bool:
        return not (self.layers or self.packing or self.is_replaceable)


class BaseModel:
    """The base model as it is now. It shares the model's memory, so do not keep it.

    Args:
        scope: With `adapted_scope`, it has only the tensors that need a new look at each update.
    """

    def __init__(self, live: LiveTensors, present: Present, scope: Scope = None) -> None:
        self._holdings, self._present = live.holdings, present
        self._look = live.look(scope)  # keeps alive the tensors whose ids are used below
        self._sources = {id(it): name for name, it in self._look.tensors.items()}
        self._first_users: dict[int, object] = {}
        self._wrappers: defaultdict[str, list[Layer]] = defaultdict(list)
        self._packings: dict[str, FourBit | EightBit] = {}
        self._replaceable: list[str] = []

        stripped = self._strip(self._look.model, "")
        self.model = unquantised(stripped) if self._packings else stripped
        """A shallow copy without PEFT's layers, which is good for its names and shapes."""
        self.tensors = live_tensors(self.model)
        self.weights = {name: self._weight(name, it) for name, it in self.tensors.items()}
        self.layers = [layer for its in self._wrappers.values() for layer in its]

    def source_of(self, tensor: torch.Tensor) -> str:
        """The live name of a parameter of one of `layers`."""
        return self._sources[id(tensor)]

    def config(self) -> str:
        """The text of the config, which says so if the adapters have untied the head."""
        if not (text := config_of(self.model)):
            return text
        config = json.loads(text)
        if self._packings:
            config.pop("quantization_config", None)
        model = transformers_models_in(self.model)[0]
        with contextlib.suppress(AttributeError, NotImplementedError):  # It has no such layers.
            if model.get_input_embeddings().weight is not model.get_output_embeddings().weight:
                for section in (config, config.get("text_config") or {}):
                    if section.get("tie_word_embeddings"):
                        section["tie_word_embeddings"] = False
        return json.dumps(config)

    def _strip(self, module: Any, path: str) -> nn.Module:
        """Returns a shallow copy without PEFT's layers. `path` is empty, or ends in a dot."""
        if is_a(module, "peft_model.PeftModel") or is_a(module, "mixed_model.PeftMixedModel"):
            _check_changes_weights(module)
            return self._strip(module.base_model, path)
        if is_a(module, "tuners.tuners_utils.BaseTuner"):
            return self._strip(module.model, path)
        if is_a(module, "utils.other.TrainableTokensWrapper"):
            return self._strip(module.token_adapter, path)
        if is_a(module, "utils.other.ModulesToSaveWrapper"):
            self._replaceable.append(path)
            return self._strip(_active_copy(module), path)
        if is_a(module, "tuners.tuners_utils.BaseTunerLayer"):
            self._wrappers[path].append(Layer(path.removesuffix("."), module))
            return self._strip(module.base_layer, path)

        children = {
            name: it if it is None else self._strip(it, f"{path}{name}.")
            for name, it in module._modules.items()
        }
        parameters: dict[str, Any] = {
            name: it if it is None else self._untied(path, name, it)
            for name, it in module._parameters.items()
        }
        if not is_quantised(module):
            return shallow_copy(module, _modules=children, _parameters=parameters)
        plain = nn.Module()  # whose state_dict has no scales
        plain._parameters = parameters | {"weight": self._unpacked(path, module)}
        return plain

    def _untied(self, path: str, attribute: str, tensor: torch.Tensor) -> torch.Tensor:
        """Returns `tensor`, or a placeholder if it is tied to a layer that has other adapters."""
        layers = self._layers_of(path, attribute)
        adapters = {_memory_of(it) for layer in layers for it in layer.parameters()}
        if self._first_users.setdefault(id(tensor), adapters) == adapters:
            return tensor
        return self._placeholder(tensor, tensor.shape, tensor.dtype)

    def _unpacked(self, path: str, module: nn.Module) -> nn.Parameter:
        packed: Any = module._parameters["weight"]
        name, source = f"{path}weight", self._sources[id(packed)]
        packing = packing_of(name, module, self._present[source], self._holdings[source])
        self._packings[name] = packing
        return self._placeholder(packed, packing.shape, packing.dtype or self._float_dtype())

    def _float_dtype(self) -> torch.dtype:
        dtypes = (it.dtype_of(self._present[name]) for name, it in self._holdings.items())
        return next(filter(CASTABLE.__contains__, dtypes), torch.float32)

    def _placeholder(self, original: torch.Tensor, shape: Any, dtype: torch.dtype) -> nn.Parameter:
        whole = torch.empty(shape, dtype=dtype, device="meta")
        placeholder = nn.Parameter(whole, original.requires_grad)
        self._sources[id(placeholder)] = self._sources[id(original)]
        return placeholder

    def _layers_of(self, path: str, attribute: str) -> list[Layer]:
        return [it for it in self._wrappers.get(path, ()) if it.changes(attribute)]

    def _weight(self, name: str, tensor: torch.Tensor) -> Weight:
        if id(tensor) not in self._sources:
            raise UsageError(
                f"the model's state_dict computes {name}, which from_module cannot follow in a "
                "PEFT model; send what merge_and_unload() gives"
            )
        attribute = name.rpartition(".")[2]
        return Weight(
            self._sources[id(tensor)],
            self._layers_of(name.removesuffix(attribute), attribute),
            self._packings.get(name),
            name.startswith(tuple(self._replaceable)),
        )


def adapted_scope(look: Unsharded) -> Scope:
    """PEFT's layers, quantised ones, and those with a tied tensor, which an adapter may untie.

    No other module can become one of PEFT's unless the model gains a tensor, which is refused.
    """
    uses = Counter(map(id, look.tensors.values()))

    def is_wanted(module: nn.Module) -> bool:
        if is_a(module, "tuners.tuners_utils.BaseTuner"):  # Its layers may have been unloaded.
            return not any(map(_is_pefts, module.modules()))
        own = chain(module._parameters.values(), module._buffers.values())
        return _is_pefts(module) or is_quantised(module) or any(uses[id(it)] > 1 for it in own)

    return scope_of(look.model, is_wanted)


def _is_pefts(module: nn.Module) -> bool:
    return any(is_a(module, it) for it in _LAYERS)


def _active_copy(wrapper: Any) -> nn.Module:
    """The module that a ModulesToSaveWrapper's forward pass runs."""
    copies: Mapping[str, nn.Module] = wrapper.modules_to_save
    active = [] if wrapper.disable_adapters else wrapper.active_adapters
    is_copied = active and all(it in copies for it in active)
    return copies[active[0]] if is_copied else wrapper.original_module


def _memory_of(tensor: torch.Tensor) -> int:
    return id(tensor) if why_unreadable(tensor) else tensor.untyped_storage()._cdata


def _check_changes_weights(model: Any) -> None:
    """Refuses the methods that work beside the base model's layers, or choose among adapters."""
    for name, config in model.peft_config.items():
        kind = getattr(config.peft_type, "value", config.peft_type)
        if config.is_prompt_learning or config.is_adaption_prompt or kind == "XLORA":
            raise UsageError(
                f"the adapter '{name}' is of the kind {kind}, which no merged weights can express; "
                "train LoRA instead, or send its tensors with from_stream to an engine that has it"
            )
