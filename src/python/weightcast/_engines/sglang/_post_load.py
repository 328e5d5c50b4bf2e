"""Runs a model's `post_load_weights`, which derives tensors such as MLA's `w_kc` and `w_vc`.

In a cold load it runs after every layer is loaded, and before any is post-processed. An update
post-processes each layer as it arrives, so the few that it reads are also kept as they were loaded.
"""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from weightcast import EngineError, ModelError
from weightcast._engines._live import like
from weightcast._tracing._operators import Kind, Mode, kind_of, tensors_in, written_by

_HOOK = "post_load_weights"
_MLA = ".kv_b_proj"


def has_post_load(model: nn.Module) -> bool:
    return any(hasattr(module, _HOOK) for module in model.modules())


class PostLoad:
    def __init__(
        self, model: nn.Module, twin: nn.Module | None, is_repacked: Callable[[nn.Module], bool]
    ) -> None:
        self._model = model
        self._paths = {layer: path for path, layer in model.named_modules()}
        self._owners = {it: path for it, path in self._paths.items() if hasattr(it, _HOOK)}
        self._keywords: dict[nn.Module, dict[str, Any]] = {}  # that the loader gives the hook
        self._loaded: dict[nn.Module, dict[str, nn.Parameter]] = {}  # on the host
        read, written = _trace_hook(twin) if twin and self._owners else (set(), set())
        kinds = {layer: _kind(path) for layer, path in self._paths.items() if self._owners}
        self.rewritten = {layer for layer, kind in kinds.items() if kind in written}
        """Layers whose parameters the hook changes, which it must do only once for each load."""
        self._read = {it for it, kind in kinds.items() if kind in read or kind.endswith(_MLA)}
        self.kept = set(filter(is_repacked, self._read)) | self.rewritten
        """Layers that the hook reads in their loaded form, which is not their served form."""

    @contextlib.contextmanager
    def postponed(self) -> Iterator[None]:
        """Keeps the loader from calling the hook, which would read layers that have not arrived."""
        for owner in self._owners:
            keywords = self._keywords.setdefault(owner, {})
            vars(owner)[_HOOK] = lambda *_, into=keywords, **given: into.update(given)
        try:
            yield
        finally:
            for owner in self._owners:
                del vars(owner)[_HOOK]

    def keep(self, layer: nn.Module) -> None:
        """Saves a copy of a loaded layer before it is post-processed, if the hook will need one."""
        if layer in self.kept:
            self._loaded[layer] = {
                name: like(it, it.data.to("cpu", copy=True))
                for name, it in layer.named_parameters(recurse=False)
            }

    def run(self, device: torch.device) -> None:
        """Raises if the hook has changed a served parameter, which it would do in every update."""
        if not self._owners:
            return
        with _Watch(self._model) as watch:
            self._run(device)
        # MLA's own scales are derived afresh before they are changed.
        changed = {it for it in watch.changed if not it.endswith((_MLA, "self_attn"))}
        if unforeseen := sorted(changed - {_kind(self._paths[it]) for it in self.rewritten}):
            raise ModelError(
                f"the server's {_HOOK} changes {unforeseen[0]} in place, which its trial without "
                "data did not show; start the server again, and update it through the gateway"
            )

    def _run(self, device: torch.device) -> None:
        for owner, path in _outermost(self._owners):
            inside = [it for it in owner.modules() if it in self._read]
            needed = [it for it in inside if it in self.kept]
            keywords = {k: v for k, v in self._keywords.get(owner, {}).items() if k == "is_nextn"}
            hook = getattr(owner, _HOOK)
            is_by_layer = (
                needed
                and all(self._paths[it].endswith(_MLA) for it in inside)
                and "weight_names" in inspect.signature(hook).parameters
            )
            if not is_by_layer:
                if missing := [self._paths[it] for it in needed if it not in self._loaded]:
                    raise EngineError(
                        f"the server derives tensors from {missing[0]} as it was loaded, and no "
                        "update has sent it; have the trainer send it"
                    )
                with self._as_loaded(needed, owner.modules(), device):
                    hook(**keywords)
                continue
            for layer in inside:  # one at a time, to bound memory and to skip frozen layers
                if layer in self._loaded or layer not in needed:
                    name = f"{self._paths[layer].removeprefix(path).lstrip('.')}.weight"
                    with self._as_loaded([layer], self._parent(layer).modules(), device):
                        hook(weight_names=[name], **keywords)
                    self._loaded.pop(layer, None)

    def _parent(self, layer: nn.Module) -> nn.Module:
        return self._model.get_submodule(self._paths[layer].rpartition(".")[0])

    @contextlib.contextmanager
    def _as_loaded(
        self, layers: Sequence[nn.Module], modules: Iterable[nn.Module], device: torch.device
    ) -> Iterator[None]:
        """Installs the layers as they were loaded. What is then derived keeps its storage."""
        before = {module: _tensors_of(module) for module in modules}
        own = {layer: dict(layer._parameters) for layer in layers if layer in self._loaded}
        # On the CPU, MLA's matrices are packed afterwards, so they must be derived afresh.
        packed: list[Any] = [
            parent
            for parent in map(self._parent, layers)
            if "w_kc" in getattr(getattr(parent, "quant_method", None), "weight_names", ())
        ]
        try:
            for layer in own:
                loaded = self._loaded[layer].items()
                layer._parameters.clear()
                layer._parameters.update(
                    {name: like(it, it.data.to(device, copy=True)) for name, it in loaded}
                )
            for parent in packed:
                del parent.w_kc, parent.w_vc
                parent.w_kc = parent.w_vc = None
            yield
            for parent in packed:
                parent.quant_method.process_weights_after_loading(parent)
            for module, tensors in before.items():
                if module not in own or module in self.rewritten:
                    self._copy_back(module, tensors)
        finally:
            for layer, parameters in own.items():
                layer._parameters.clear()
                layer._parameters.update(parameters)
            for module, tensors in before.items():
                for name, tensor in tensors.items():
                    if module not in own and getattr(module, name, None) is not tensor:
                        module._parameters.pop(name, None)
                        setattr(module, name, tensor)

    def _copy_back(self, module: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
        for name, old in tensors.items():
            new = getattr(module, name, None)
            if new is old or not isinstance(new, torch.Tensor):
                continue
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ModelError(
                    f"the server derived {list(new.shape)} {new.dtype} for "
                    f"{self._paths[module]}.{name}, which is {list(old.shape)} {old.dtype}"
                )
            with torch.inference_mode(old.is_inference()):
                old.data.copy_(new.data)


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    members = vars(module) | module._parameters | module._buffers
    return {name: it for name, it in members.items() if isinstance(it, torch.Tensor)}


def _outermost(owners: dict[nn.Module, str]) -> list[tuple[nn.Module, str]]:
    """Leaves out the owners that are inside another, since a wrapper's hook calls theirs."""
    inner = {it for owner in owners for it in owner.modules() if it is not owner}
    return [(owner, path) for owner, path in owners.items() if owner not in inner]


def _kind(path: str) -> str:
    """Removes the numbers from a path, so that one layer has the same kind in every block."""
    return re.sub(r"\.\d+", "", path)


def _trace_hook(twin: nn.Module) -> tuple[set[str], set[str]]:
    """The kinds of layer whose parameters the hook reads, and those that it changes."""
    watch, before = _Watch(twin), _memory_of(twin)
    owners = {it: path for path, it in twin.named_modules() if hasattr(it, _HOOK)}
    for owner, _ in _outermost(owners):
        # It ends at the first kernel that needs data, which is enough to know MLA's layers.
        with contextlib.suppress(Exception), _WithoutKernels(), watch:
            getattr(owner, _HOOK)()
    after = _memory_of(twin)  # no operator shows an assignment to `data`
    rebound = {path for (path, name), it in before.items() if after.get((path, name)) != it}
    return watch.read, watch.written | set(map(_kind, rebound))


def _memory_of(model: nn.Module) -> dict[tuple[str, str], object]:
    return {
        (path, name): (parameter.untyped_storage(), parameter.shape, parameter.stride())
        for path, layer in model.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
    }


class _WithoutKernels(TorchFunctionMode):
    """Keeps a kernel that bypasses torch from being launched on a tensor without data."""

    def __torch_function__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.Tensor.data_ptr and args[0].is_meta:
            raise NotImplementedError
        return func(*args, **kwargs or {})


class _Watch(Mode):  # type: ignore[no-untyped-call]
    """Notes the kinds of layer whose parameters operators read, write, and change in place."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._kinds = {
            parameter.untyped_storage(): _kind(path)
            for path, layer in model.named_modules()
            for parameter in layer.parameters(recurse=False)
        }
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.changed: set[str] = set()  # by an operator that gives another result when repeated

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        inputs, written = tensors_in((args, kwargs)), written_by(func, args, kwargs)
        self.read |= self._kinds_of(inputs)
        self.written |= self._kinds_of(written)
        if kind_of(func) is not Kind.copy:
            self.changed |= self._kinds_of(written)
        if any(it.is_meta for it in inputs):  # a twin's small tensors have data, and others none
            args, kwargs = tree_map_only(torch.Tensor, lambda it: it.to("meta"), (args, kwargs))
        return func(*args, **kwargs)

    def _kinds_of(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        storages = (it.untyped_storage() for it in tensors)
        return {self._kinds[it] for it in storages if it in self._kinds}
