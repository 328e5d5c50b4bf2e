"""Implements `LiveModel` for an SGLang worker's target model and its drafts.

The tracer learns each architecture from `load_weights`. This file has only what a trace cannot
show: how to call SGLang's loader and post-processing, and the state that they keep.
"""

from __future__ import annotations

import contextlib
import functools
import json
import logging
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from weightcast import AsleepError, ModelError
from weightcast._engines._contents import Loss
from weightcast._engines._live import LiveModel
from weightcast._engines._loader_trace import HOST, dry_run, reader_of
from weightcast._engines.sglang._cache_scales import find_cache_scales, restore_cache_scales
from weightcast._engines.sglang._forward_caches import refresh_forward_caches
from weightcast._engines.sglang._load_time import DEFAULT, LoadTime
from weightcast._engines.sglang._post_load import PostLoad, has_post_load
from weightcast._engines.sglang._runners import Runner
from weightcast._tracing._sandbox import Sandbox

USE_GATEWAY = "put its URL in a list, SGLang([url]), to update it through the gateway"

_Named = Iterable[tuple[str, torch.Tensor]]

_log = logging.getLogger("weightcast")
_MTP_COPY = re.compile(r"model\.layers\.\d+\.(embed_tokens|shared_head\.head)\.weight")
_RESTORED = Loss("SGLang restored the draft's quantised layers for an update", is_by_design=True)
# A layer with one of these is not kept as it was loaded.
_REPACKED = ("quant_config", "use_flashinfer_trtllm_moe", "use_intel_amx_backend")


class SGLangModel(LiveModel):
    """Each layer is loaded into its load-time form, and post-processed by its `quant_method`."""

    def __init__(self, runner: Runner, updater: Any, size: int) -> None:
        module = runner.model
        config = json.dumps(runner.runner.model_config.hf_config.to_dict(), default=str)
        super().__init__(module, config, next(module.parameters()).device, size)
        self._runner, self._updater = runner, updater
        self.cache_scales = find_cache_scales(module)
        self._paths = {layer: path for path, layer in module.named_modules()}
        self._own = {it: dict(it._parameters) for it in self._paths if _method_of(it)}
        for layer in self._own:  # cache this property now, or the trace sees a side effect
            getattr(layer, "use_padded_loading", None)

    def check(self) -> None:
        for layer in self._post_load.rewritten:
            if _is_repacked(layer):
                raise ModelError(
                    f"the server changes {self._paths[layer]} between loading and post-processing "
                    f"it; {USE_GATEWAY}"
                )

    def checkpoint_folder(self) -> Path | None:
        return self._runner.checkpoint_folder()

    def load(self, tensors: _Named) -> object:
        model: Any = self.module
        quantisation = getattr(model, "quant_config", None)
        if quantisation and quantisation.get_name() == "mxfp8":  # as SGLang's own loader does
            tensors = ((f"{n}_inv" if n.endswith(".weight_scale") else n, it) for n, it in tensors)
        installed = [
            layer
            for layer, own in self._own.items()
            if any(it is not own.get(name) for name, it in layer._parameters.items())
        ]
        with (
            self._runner.loading(),
            self._load_time.loading(installed),
            self._post_load.postponed(),
            self._on_this_thread(),
        ):
            self._forget_loads()
            try:
                return model.load_weights(tensors)
            finally:
                self._forget_loads()

    def loads_at_once(self) -> bool:
        """Whether the loader insists on getting every tensor in one call."""
        try:
            with dry_run(self, {}), Sandbox(HOST, reader_of(self)):
                self.load([])
        except AsleepError:
            raise
        except Exception:
            return True
        return False

    def needs_loader(self, layer: nn.Module) -> str | None:
        if layer in self._post_load.kept:
            return "other tensors are derived from it as it was loaded"
        return self._refusals.get(layer)

    def load_time(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        return {} if layer in self._all_padding else self._load_time.forms(layer)

    def default_of(self, form: torch.Tensor) -> float | None:
        return vars(form).get(DEFAULT)

    def elements_to_load(self, form: torch.Tensor) -> int:
        """Counts the elements that a load must write, without padding that no loader writes."""
        owner = getattr(getattr(form, "weight_loader", None), "__self__", None)
        if indices := getattr(owner, "shard_indices", None):
            return int(indices.num_org_elements) * form.shape[1:].numel()
        is_mxfp4 = type(getattr(owner, "quant_method", None)).__name__ == "Mxfp4MoEMethod"
        return len(form) if is_mxfp4 else form.numel()

    def is_processed(self, layer: nn.Module) -> bool:
        has_method = bool(_method_of(layer) and self.load_time(layer))
        return has_method or layer in self._post_load.rewritten

    def is_processed_together(self, layer: nn.Module) -> bool:
        """True for a layer that `finish` rewrites, since its digest cannot be taken before that."""
        return layer in self._post_load.rewritten

    def process(self, layer: Any) -> None:
        if not self.is_processed(layer):
            return
        self._post_load.keep(layer)
        if _method_of(layer):
            with self._runner.loading(), self._load_time.processing(layer):
                layer.quant_method.process_weights_after_loading(layer)

    def finish(self) -> None:
        with self._runner.loading():
            self._post_load.run(self.device)
            if refresh := getattr(self.module, "_refresh_after_direct_weight_update", None):
                refresh()
        refresh_forward_caches(self.module)
        restore_cache_scales(self.cache_scales)
        for layer in self._all_padding:  # no tensor reaches it, and a release may have dropped it
            for parameter in layer.parameters(recurse=False):
                parameter.data.zero_()

    def is_asleep(self) -> bool:
        return "weights" in self._updater.offload_tags

    @property
    def _load_time(self) -> LoadTime:
        return self._from_twin[0]

    @property
    def _post_load(self) -> PostLoad:
        return self._from_twin[1]

    @functools.cached_property
    def _from_twin(self) -> tuple[LoadTime, PostLoad]:
        """Constructs the model a second time only if the live one does not tell enough."""
        model, twin = self.module, None
        load_time = LoadTime(model, None)
        is_needed = self.device.type not in ("cpu", "cuda") or any(map(_is_repacked, self._own))
        try:
            if is_needed or has_post_load(model):
                twin = self._runner.build_again(self.device)
                with self._runner.loading():
                    load_time = LoadTime(model, twin)
        except Exception as error:
            problem = f"{type(model).__name__} could not be constructed again without weights"
            if is_needed:
                raise ModelError(f"{problem}: {error}; {USE_GATEWAY}") from error
            _log.warning("weightcast: %s: %s", problem, error)
        with self._runner.loading():
            return load_time, PostLoad(model, twin, _is_repacked)

    @functools.cached_property
    def _all_padding(self) -> set[nn.Module]:
        """Embeddings and heads of whose vocabulary this worker has no token."""
        shards = ((layer, getattr(layer, "shard_indices", None)) for layer in self._paths)
        return {layer for layer, shard in shards if shard and not shard.num_org_elements}

    @functools.cached_property
    def _refusals(self) -> dict[nn.Module, str]:
        """The modules that SGLang marks as not to be written directly, with its reason for each."""
        return {
            layer: str(reason)
            for module in self._paths
            if (reason := getattr(module, "_direct_weight_update_error", None))
            for layer in module.modules()
        }

    @functools.cached_property
    def _threaded_loaders(self) -> list[Any]:
        names = {kind.__module__ for it in set(map(type, self._paths)) for kind in it.__mro__}
        return [
            sys.modules[it] for it in names if hasattr(sys.modules.get(it), "should_async_load")
        ]

    @contextlib.contextmanager
    def _on_this_thread(self) -> Iterator[None]:
        """Turns off the thread pool in which some loaders copy, since a trace sees one thread."""
        before = {source: source.should_async_load for source in self._threaded_loaders}
        for source in before:
            source.should_async_load = lambda _: False
        try:
            yield
        finally:
            for source, function in before.items():
                source.should_async_load = function

    def _forget_loads(self) -> None:
        """Drops what a loader keeps between calls: its parameters, and halves of fused ones."""
        for module in self._holders_of_state:
            vars(module).pop("_cached_params_dict", None)
            if discard := getattr(module, "discard_pending_weight_halves", None):
                discard()

    @functools.cached_property
    def _holders_of_state(self) -> list[nn.Module]:
        names = ("load_weights", "discard_pending_weight_halves")
        return [module for module in self._paths if any(hasattr(module, it) for it in names)]


class DraftModel(SGLangModel):
    """A speculative draft. Weights that it shares with the target are updated through that."""

    def __init__(self, runner: Runner, updater: Any, size: int, target: SGLangModel) -> None:
        super().__init__(runner, updater, size)
        self.prefix = "" if runner.model_path == target._runner.model_path else "draft."
        self._target: Any = target.module
        head = getattr(getattr(self.module, "lm_head", None), "weight", None)
        is_own = all(head is not it for it in self._target.parameters())
        self._hot_head = head if is_own and runner.hot_tokens is not None else None

    def undo_restore(self) -> None:
        """Packs again what SGLang unpacked when it opened the session of the first order.

        The draft's weights must be awake at the server's first attach. Marlin's experts and online
        NVFP4 cannot be packed again, so the trainer must send such a draft.
        """
        for layer in self._own:
            marks = [name for name, it in vars(layer).items() if it is not None]
            is_emptied = "_original_shapes" in marks or "_packed_weight_buf" in marks
            is_blocked = type(layer.quant_method).__name__ == "UnquantizedFusedMoEMethod" and (
                layer.use_flashinfer_trtllm_moe
            )
            is_unpacked = is_blocked or any(
                name.startswith("_packed_") and name.endswith("_buf") for name in marks
            )
            if is_emptied or is_unpacked:
                before = {name: getattr(layer, name, None) for name in ("workspace",)}
                with self._runner.loading():
                    layer.quant_method.process_weights_after_loading(layer)
                vars(layer).update({name: it for name, it in before.items() if it is not None})
            if is_emptied:
                self.contents.lose(_RESTORED, [(layer, name) for name in layer._parameters])

    def load(self, tensors: _Named) -> object:
        return super().load(self._for_loader(tensors))

    def load_time(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        has_hot_head = self._hot_head is not None and layer is self.module.lm_head
        return {} if has_hot_head else super().load_time(layer)

    def finish(self) -> None:
        if self._hot_head is not None:
            _, head = self._target.get_embed_and_head()
            self._hot_head.data.copy_(head.data[self._runner.hot_tokens])
        super().finish()

    def _for_loader(self, tensors: _Named) -> _Named:
        """Filters the tensors for the draft's loader.

        A checkpoint's MTP layer has copies of the embedding and the head, which the loader skips.
        They are passed to the target's parameters here, so that the trace learns to receive and
        drop them.
        """
        for name, tensor in tensors:
            if not self.prefix and (found := _MTP_COPY.fullmatch(name)):
                shared = self._target.get_embed_and_head()[found[1] != "embed_tokens"]
                shared.weight_loader(shared, tensor)
            elif name not in ("d2t", "t2d"):  # EAGLE-3's map of tokens, which its worker copied
                yield name, tensor


def _method_of(layer: nn.Module) -> object:
    return getattr(layer, "quant_method", None)


def _is_repacked(layer: nn.Module) -> bool:
    return bool(_method_of(layer)) and any(getattr(layer, it, None) for it in _REPACKED)
