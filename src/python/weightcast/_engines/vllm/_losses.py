"""Tells a worker's Contents what vLLM does to its weights: dummy loads, sleeps and reloads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS
from vllm.platforms import current_platform

from weightcast._engines._contents import DUMMY, Loss, Place, parameters_of
from weightcast._engines._live import tensors_held
from weightcast._engines.vllm._draft import PREFIX, DraftModel
from weightcast._engines.vllm._model import VLLMModel
from weightcast._engines.vllm._releases import optional

_InputNorm = optional("vllm.model_executor.layers.fusion.mm_input_norm", "FusedMMInputNorm")
_build_input_norm = optional(
    "vllm.model_executor.layers.fusion.mm_input_norm", "build_mm_input_norm"
)

_CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")

_DUMMY_DRAFT = Loss(
    "the server's draft model was started with dummy weights", DUMMY.remedy, is_by_design=True
)
_SLEEP = Loss(
    "a level-2 sleep has dropped its weights",
    "have the trainer send them, or start the server again and attach before it sleeps",
)


def watch(worker: Any, target: VLLMModel, draft: DraftModel | None) -> None:
    """Installs the hooks. It runs after the models are loaded, and before graph capture."""
    config = worker.vllm_config
    models = [target, draft] if draft else [target]
    if config.load_config.load_format == "dummy":
        _note_dummy(target, DUMMY, config)
    if draft:
        draft.contents.kept = dict.fromkeys(_weights_of(draft), "")  # until a trainer attaches
        if draft.is_dummy:
            _note_dummy(draft, _DUMMY_DRAFT, config)
    saved: list[tuple[torch.Tensor, torch.Tensor]] = []  # each with its copy on the host

    def set_released(is_released: bool) -> None:
        for model in models:
            model.is_released = is_released

    # The allocators of CUDA and Ascend differ in what they record, so these hooks keep the state.
    @contextlib.contextmanager
    def sleep(level: int = 1) -> Iterator[None]:
        settings = worker.model_config
        has_pools = settings.enable_sleep_mode or settings.enable_cumem_allocator
        with target.exclusively():
            if has_pools and not target.is_released:
                patterns = getattr(settings, "sleep_preserve_parameter_names", ())
                for model in models if level > 1 else ():
                    saved.extend((it, it.to("cpu", copy=True)) for it in _give_up(model, patterns))
                set_released(True)
            yield

    @contextlib.contextmanager
    def wake_up(tags: Iterable[str] | None = None) -> Iterator[None]:
        yield
        if tags is None or "weights" in tags:
            with torch.inference_mode():
                for tensor, values in saved:
                    tensor.copy_(values)
            saved.clear()
            if target.lora_host and target.is_released:
                target.lora_host.wake()
            set_released(False)

    @contextlib.contextmanager
    def discard(tags: Iterable[str]) -> Iterator[None]:
        if "weights" not in tags:
            yield
            return
        with target.exclusively():
            yield
            set_released(True)
            for model in models:
                buffers = ((layer, it) for layer in model.module.modules() for it in layer._buffers)
                loss = Loss("the server's weights were discarded")
                model.contents.lose(loss, [*_weights_of(model), *buffers])

    @contextlib.contextmanager
    def load_weights(*_: object, **__: object) -> Iterator[None]:
        with target.exclusively():
            for model in models:  # a draft may share the target's layers
                model.contents.reload()
            yield

    @contextlib.contextmanager
    def reset_weights() -> Iterator[None]:
        with load_weights():
            target.contents.lose(Loss("the server's weights were reset"), _weights_of(target))
            yield

    @contextlib.contextmanager
    def reload_weights(weights_iterator: object = None, *_: object, **__: object) -> Iterator[None]:
        with load_weights():
            yield
            if weights_iterator is None:  # so it has read a whole checkpoint
                unsent = target.unsent()
                target.contents.reload(it for it in _weights_of(target) if it not in unsent)

    for hook in (sleep, wake_up, discard, reset_weights, reload_weights):
        if hasattr(worker, hook.__name__):  # vllm-ascend's worker may lack some
            _wrap(worker, hook)
    for model in models:
        _wrap(model.module, load_weights)


def _wrap(owner: object, hook: Callable[..., contextlib.AbstractContextManager[None]]) -> None:
    """Runs the hook around the owner's method of the same name."""
    method = getattr(owner, hook.__name__)

    @functools.wraps(method)
    def wrapped(*args: object, **kwargs: object) -> object:
        with hook(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(owner, hook.__name__, wrapped)


def _weights_of(model: VLLMModel) -> list[Place]:
    """Its own parameters, and those that post-processing has replaced by other tensors."""
    replaced = [
        (layer, name)
        for layer in model.module.modules()
        for name in get_layerwise_info(layer).restore_metadata[0]
        if layer._parameters.get(name) is None and model.is_processed(layer)
        if not isinstance(layer, AttentionLayerBase)  # whose scales have become buffers
    ]
    return [
        *(model.own if isinstance(model, DraftModel) else parameters_of(model.module)),
        *replaced,
    ]


def _give_up(model: VLLMModel, patterns: Sequence[str]) -> list[torch.Tensor]:
    """Marks what a level-2 sleep loses, and returns the tensors that no update would restore.

    vLLM itself saves the buffers, and the parameters that `patterns` name.
    """
    prefix = PREFIX if isinstance(model, DraftModel) else ""
    names = {id(it): prefix + name for name, it in model.module.named_parameters()}
    kept = model.contents.kept.keys() | model.unsent().keys()
    lost = []
    wanted: dict[int, torch.Tensor] = {}
    for place in _weights_of(model):
        layer, attribute = place
        parameter = layer._parameters.get(attribute)
        name = names.get(id(parameter))
        is_preserved = name and any(fnmatch(name, pattern) for pattern in patterns)
        if not (place in kept or is_preserved) or _has_unsaved_tensors(model, layer):
            lost.append(place)
            continue
        tensors: list[torch.Tensor] = [] if is_preserved or parameter is None else [parameter]
        if model.is_processed(layer) and not isinstance(layer, AttentionLayerBase):
            tensors += [it for value in vars(layer).values() for it in tensors_held(value)]
        wanted |= {id(it): it.data for it in tensors if it.device.type == model.device.type}
    model.contents.lose(_SLEEP, lost)
    return list(wanted.values())


def _has_unsaved_tensors(live: VLLMModel, layer: nn.Module) -> bool:
    """A sleep saves parameters and buffers, but not what a quantised layer's kernels own."""
    saved = {it.untyped_storage() for it in (*layer.parameters(), *layer.buffers())}
    owned = live.kernel_tensors.of(layer)
    return any(not it.is_cpu and it.untyped_storage() not in saved for it in owned)


def _note_dummy(model: VLLMModel, loss: Loss, config: Any) -> None:
    model.contents.lose(loss, _weights_of(model))
    for layer in model.module.modules():
        restored = _restore_constants(layer, model.module, config)
        model.contents.lose(loss, ((layer, it) for it in _randomised(layer) if it not in restored))


def _randomised(layer: nn.Module) -> list[str]:
    """What the dummy loader has left wrong in a layer, besides its live parameters."""
    parameters, buffers = get_layerwise_info(layer).restore_metadata
    names = [
        name
        for name, it in layer.named_buffers(recurse=False)
        if (name in buffers or name in SKIP_TENSORS)  # or post-processing made it afterwards
        and name not in layer._non_persistent_buffers_set
        and (it.is_floating_point() or (current_platform.is_rocm() and name in buffers))
    ]
    scheme = getattr(getattr(layer, "quant_method", None), "quant_config", None)
    is_calibrated = any(
        getattr(scheme, it, None) for it in ("kv_cache_scheme", "kv_cache_quant_method")
    )
    if is_calibrated and getattr(layer, "kv_cache_dtype", "auto").startswith(("fp8", "nvfp4")):
        names += parameters.keys() & {"k_scale", "v_scale"}  # which the checkpoint holds
    return names


def _restore_constants(layer: Any, model: nn.Module, config: Any) -> Iterable[str]:
    """Recomputes the buffers that no checkpoint holds, and returns their names."""
    if all(name in layer._buffers for name in _CACHE_SCALES):
        set_default_quant_scales(layer)
        return _CACHE_SCALES
    # Nemotron's normalisation of images does not come from the model's configuration.
    if _InputNorm and isinstance(layer, _InputNorm) and "nemotron" not in type(model).__module__:
        fresh = _build_input_norm(config.model_config).state_dict()
        with torch.no_grad():
            for name, value in fresh.items():
                getattr(layer, name).copy_(value)
        return list(fresh)
    return ()
