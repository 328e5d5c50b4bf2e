"""Tells a worker's Contents what vLLM does to its weights: dummy loads, sleeps and reloads."""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable, Iterable, Iterator
from fnmatch import fnmatch
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention.attention import set_default_quant_scales
from vllm.model_executor.layers.fusion.mm_input_norm import FusedMMInputNorm, build_mm_input_norm
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
from vllm.model_executor.model_loader.reload.meta import SKIP_MODULES, SKIP_TENSORS
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.platforms import current_platform

from weightcast._engines._callers import find_caller
from weightcast._engines._contents import DUMMY, Loss, Place, parameters_of
from weightcast._engines._live import LiveModel

_DRAFT = "draft."  # vLLM's prefix for the draft model's parameters
_CACHE_SCALES = ("_q_scale", "_k_scale", "_v_scale", "_prob_scale")

_DUMMY_DRAFT = Loss(
    "the server's draft model was started with dummy weights",
    "start it without --load-format dummy",
)
_SLEEP = Loss(
    "a level-2 sleep has dropped its weights",
    "have the trainer send them, or start the server again and attach before it sleeps",
)


def calling_worker() -> Any:
    """Finds the calling worker, which vLLM does not pass to its weight-transfer engine."""
    return find_caller("weight_transfer_engine", "vLLM's worker")


def unsent_parameters(worker: Any, model: nn.Module) -> dict[Place, str]:
    """The draft model's own parameters, and those of which vLLM records no load-time form."""
    unsent = {
        (layer, name): path
        for (layer, name), path in parameters_of(model).items()
        if type(layer).__name__ in SKIP_MODULES
    }
    if worker.vllm_config.speculative_config and (draft := worker.get_draft_model()) is not None:
        shared = {id(it) for it in model.parameters()}
        for (layer, name), path in parameters_of(draft).items():
            if id(getattr(layer, name)) not in shared:
                unsent[layer, name] = _DRAFT + path
    return unsent


def watch(worker: Any, live: LiveModel) -> None:
    """Installs the hooks. It runs after the model is loaded, and before CUDA graph capture."""
    config, contents = worker.vllm_config, live.contents
    if config.load_config.load_format == "dummy":
        contents.lose(DUMMY)
        for layer in live.module.modules():
            restored = _restore_constants(layer, live.module, config)
            contents.lose(DUMMY, ((layer, it) for it in _randomised(layer) if it not in restored))
    # The other kinds of draft model are loaded like the target, whatever `draft_load_config` says.
    has_own_loader = config.speculative_config and config.speculative_config.use_eagle()
    draft_loading = get_draft_load_config(config) if has_own_loader else config.load_config
    if draft_loading.load_format == "dummy":
        draft = (place for place, name in live.unsent().items() if name.startswith(_DRAFT))
        contents.lose(_DUMMY_DRAFT, draft)

    def everything() -> list[Place]:
        return [*parameters_of(live.module), *live.unsent()]

    @contextlib.contextmanager
    def sleep(level: int = 1) -> Iterator[None]:
        settings = worker.model_config
        if level == 1 or not (settings.enable_sleep_mode or settings.enable_cumem_allocator):
            yield
            return
        # vLLM offloads the parameters that these patterns name. Add those that no update sends.
        patterns = settings.sleep_preserve_parameter_names
        names = {id(it): name for name, it in worker._get_sleep_parameters(live.module).items()}
        saved = []
        lost = []
        for layer, attribute in everything():
            name = names.get(id(getattr(layer, attribute)), "")
            is_wanted = (layer, attribute) in contents.kept or (layer, attribute) in live.unsent()
            is_wanted |= any(fnmatch(name, pattern) for pattern in patterns)
            if name and is_wanted and not _has_unsaved_tensors(live, layer):
                saved.append(glob.escape(name))
            else:
                lost.append((layer, attribute))
        contents.lose(_SLEEP, lost)
        settings.sleep_preserve_parameter_names = [*patterns, *saved]
        try:
            yield
        finally:
            settings.sleep_preserve_parameter_names = patterns

    @contextlib.contextmanager
    def discard(tags: Iterable[str]) -> Iterator[None]:
        yield
        if "weights" in tags:
            buffers = ((layer, it) for layer in live.module.modules() for it in layer._buffers)
            contents.lose(Loss("the server's weights were discarded"), [*everything(), *buffers])

    @contextlib.contextmanager
    def reset_weights() -> Iterator[None]:
        contents.lose(Loss("the server's weights were reset"))
        yield

    @contextlib.contextmanager
    def load_weights(*_: object, **__: object) -> Iterator[None]:
        contents.reload()
        yield

    @contextlib.contextmanager
    def reload_weights(weights_iterator: object = None, *_: object, **__: object) -> Iterator[None]:
        contents.reload()
        yield
        if weights_iterator is None:  # so it has read a whole checkpoint
            contents.reload(it for it in parameters_of(live.module) if it not in live.unsent())

    for hook in (sleep, discard, reset_weights, reload_weights):
        _wrap(worker, hook)
    _wrap(live.module, load_weights)


def _wrap(owner: object, hook: Callable[..., contextlib.AbstractContextManager[None]]) -> None:
    """Runs the hook around the owner's method of the same name."""
    method = getattr(owner, hook.__name__)

    @functools.wraps(method)
    def wrapped(*args: object, **kwargs: object) -> object:
        with hook(*args, **kwargs):
            return method(*args, **kwargs)

    setattr(owner, hook.__name__, wrapped)


def _has_unsaved_tensors(live: LiveModel, layer: nn.Module) -> bool:
    """A sleep saves parameters and buffers, but not what a quantised layer's kernels own."""
    saved = {it.untyped_storage() for it in (*layer.parameters(), *layer.buffers())}
    owned = live.kernel_tensors.of(layer)
    return any(not it.is_cpu and it.untyped_storage() not in saved for it in owned)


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
    if isinstance(layer, FusedMMInputNorm) and "nemotron" not in type(model).__module__:
        fresh = build_mm_input_norm(config.model_config).state_dict()
        with torch.no_grad():
            for name, value in fresh.items():
                getattr(layer, name).copy_(value)
        return list(fresh)
    return ()
