"""A model's layers as they were before their first load, of which SGLang keeps no record.

They are read from a twin: the same model, constructed again without its weights.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from weightcast import ModelError
from weightcast._engines._live import like

DEFAULT = "weightcast_default"  # an attribute of load-time parameters that checkpoints may lack

_KEPT_WITH_KERNEL = "_flashinfer_megamoe_"  # settings that a second pass reads from the first
# The objects on which post-processing leaves flags and sizes, by their path from the layer.
_HOLDERS = (
    "",
    "quant_method",
    "quant_method.kernel",
    "scheme",
    "scheme.kernel",
    "moe_runner_config",
)
_LOADERS = ("weight_loader", "_weight_loader")
_SHARDING = ("tp_rank", "tp_size", "moe_tp_rank", "moe_tp_size", "moe_ep_rank", "moe_ep_size")
_EXPERT_SCALES = ("w13_weight_scale", "w2_weight_scale")
_ABSENT = object()
_OTHER = object()  # stands for an attribute that is no setting, such as a tensor, and is left alone

_Settings = dict[tuple[str, str], object]  # by the holder's path, and the attribute's name


@dataclass
class _Layer:
    forms: dict[str, nn.Parameter]
    unset: list[str]  # parameters that were registered as None
    settings: _Settings  # as they were constructed
    loaded: _Settings = field(default_factory=dict)  # those that the latest load changed
    # Views of a parameter that other modules took, each with its name and the view's geometry.
    views: list[tuple[torch.Tensor, str, torch.Tensor]] = field(default_factory=list)


class LoadTime:
    """Gives the layers that have a `quant_method` their load-time form, if there is a twin."""

    def __init__(self, model: nn.Module, twin: nn.Module | None) -> None:
        self._layers: dict[nn.Module, _Layer] = {}
        if twin is None:
            return
        twins = dict(twin.named_modules(remove_duplicate=False))
        pairs = {it: twins[path] for path, it in model.named_modules() if path in twins}
        live = {
            id(theirs): own
            for layer, other in pairs.items()
            for path, theirs in _holders(other).items()
            if (own := _holder(layer, path)) is not None
        }
        for path, layer in model.named_modules():
            if getattr(layer, "quant_method", None) is not None and layer in pairs:
                _check_same(path, layer, pairs[layer])
                self._layers[layer] = _describe(layer, pairs[layer], live)
        self._find_views(pairs)

    def forms(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        known = self._layers.get(layer)
        return dict(known.forms if known else layer.named_parameters(recurse=False))

    @contextlib.contextmanager
    def loading(self, layers: Iterable[nn.Module]) -> Iterator[None]:
        """Gives the layers their first settings while a loader runs."""
        known = {it: self._layers[it] for it in layers if it in self._layers}
        before = {layer: _apply(layer, it.settings) for layer, it in known.items()}
        try:
            yield
        finally:
            for layer, it in known.items():
                it.loaded = _changes(it.settings, _apply(layer, before[layer]))

    @contextlib.contextmanager
    def processing(self, layer: nn.Module) -> Iterator[None]:
        """Undoes the flags of the last post-processing, which would change or skip this one."""
        if (known := self._layers.get(layer)) is None:
            yield
            return
        for name in known.unset:
            if not hasattr(layer, name):
                layer._parameters[name] = None
        storage = {name: it.data for name, it in layer.named_parameters(recurse=False)}
        first = known.settings | known.loaded
        after = _apply(layer, first)
        try:
            yield
            after |= _changes(first, _settings(layer))
        finally:
            _apply(layer, after)
        # The CPU's convolutions are packed into their first storage too, and read from there.
        for view, name, place in known.views:
            offset = storage[name].storage_offset() + place.storage_offset()
            view.copy_(storage[name].as_strided(place.shape, place.stride(), offset))

    def _find_views(self, pairs: Mapping[nn.Module, nn.Module]) -> None:
        """Finds the views whose parameter has since moved to other storage."""
        owners = {
            _storage(parameter): (layer, name)
            for layer in self._layers
            for name, parameter in pairs[layer].named_parameters(recurse=False)
        }
        for module, twin in pairs.items():
            for attribute, place in vars(twin).items():
                view = vars(module).get(attribute)
                if not (isinstance(place, torch.Tensor) and isinstance(view, torch.Tensor)):
                    continue
                layer, name = owners.get(_storage(place), (None, ""))
                now = getattr(layer, name, None)
                if layer is not None and (now is None or _storage(now) != _storage(view)):
                    self._layers[layer].views.append((view.data, name, place.data))


def _check_same(path: str, layer: nn.Module, twin: nn.Module) -> None:
    def traits(it: nn.Module) -> list[object]:
        kinds = [type(_holder(it, name)) for name in ("", "quant_method", "scheme")]
        return [*kinds, *(getattr(it, name, None) for name in _SHARDING)]

    if traits(layer) != traits(twin):
        raise ModelError(f"its {path} came out with another quantisation or sharding")


def _describe(layer: nn.Module, twin: nn.Module, live: Mapping[int, object]) -> _Layer:
    forms = {}
    for name, made in twin.named_parameters(recurse=False, remove_duplicate=False):
        form = forms[name] = like(made, made.data.to("meta"))
        for key, value in vars(form).items():
            vars(form)[key] = _rebind(value, live)
        # A loader that has survived post-processing is the very one that loaded the layer.
        kept = getattr(layer._parameters.get(name), "__dict__", {})
        vars(form).update({key: kept[key] for key in _LOADERS if key in kept and key in vars(form)})
        vars(form)[DEFAULT] = _default(twin, name, made)
    unset = [name for name, parameter in twin._parameters.items() if parameter is None]
    return _Layer(forms, unset, _settings(twin))


def _rebind(value: Any, live: Mapping[int, object], depth: int = 4) -> Any:
    """The same loader, acting on the live layers in place of the twin's."""
    if id(value) in live or not depth:
        return live.get(id(value), value)

    def inner(it: object) -> Any:
        return _rebind(it, live, depth - 1)

    if isinstance(value, types.MethodType):
        return types.MethodType(value.__func__, inner(value.__self__))
    if isinstance(value, functools.partial):
        keywords = {key: inner(it) for key, it in value.keywords.items()}
        return functools.partial(inner(value.func), *map(inner, value.args), **keywords)
    if isinstance(value, types.FunctionType) and value.__closure__:
        cells = [types.CellType() for _ in value.__closure__]
        for new, old in zip(cells, value.__closure__, strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                new.cell_contents = inner(old.cell_contents)
        function = types.FunctionType(
            value.__code__, value.__globals__, value.__name__, value.__defaults__, tuple(cells)
        )
        function.__kwdefaults__ = value.__kwdefaults__
        return function
    return value


def _default(layer: Any, name: str, made: torch.Tensor) -> float | None:
    """What a cold load leaves in a parameter that checkpoints may lack, or else None."""
    if any(it.__name__ == "BaseKVCacheMethod" for it in type(layer.quant_method).__mro__):
        return float(made.flatten()[0])
    is_reordered = getattr(_holder(layer, "scheme"), "actorder", None) == "group"
    if name.endswith(("_sort_indices", "_swizzled")) or (
        name.endswith("_g_idx") and not is_reordered
    ):
        return 0.0  # post-processing makes these
    weights = [it for key, it in layer.named_parameters(recurse=False) if key.endswith("weight")]
    are_floats = weights and all(it.dtype == torch.get_default_dtype() for it in weights)
    if are_floats and name.startswith(_EXPERT_SCALES):
        return 1.0  # the server quantises these experts itself
    return None


def _holder(layer: nn.Module, path: str) -> Any:
    holder: Any = layer
    for name in filter(None, path.split(".")):
        holder = getattr(holder, name, None)
    return holder


def _holders(layer: nn.Module) -> dict[str, Any]:
    return {path: it for path in _HOLDERS if hasattr(it := _holder(layer, path), "__dict__")}


def _is_setting(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return value is None or isinstance(value, bool | int | float | str | torch.dtype)


def _settings(layer: nn.Module) -> _Settings:
    return {
        (path, name): value if _is_setting(value) else _OTHER
        for path, holder in _holders(layer).items()
        for name, value in vars(holder).items()
        if name != "training" and not name.startswith(_KEPT_WITH_KERNEL)
    }


def _changes(old: _Settings, new: _Settings) -> _Settings:
    keys = old.keys() | new.keys()
    return {key: it for key in keys if (it := new.get(key, _ABSENT)) != old.get(key, _ABSENT)}


def _apply(layer: nn.Module, settings: _Settings) -> _Settings:
    """Gives the layer these settings and no others, and returns those that it had."""
    before, holders = _settings(layer), _holders(layer)
    for (path, name), value in _changes(before, settings).items():
        if path not in holders or _OTHER in (value, before.get((path, name))):
            continue
        if value is _ABSENT:
            del vars(holders[path])[name]
        elif not (path == "" and (name in layer._parameters or name in layer._buffers)):
            vars(holders[path])[name] = copy.copy(value)
    return before


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
