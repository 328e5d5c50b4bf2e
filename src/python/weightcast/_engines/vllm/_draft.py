"""vLLM's draft models for speculative decoding, whose loaders are written to run only once."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from weightcast import ModelError
from weightcast._engines._contents import Place, parameters_of
from weightcast._engines._live import keeping_storage, like
from weightcast._engines._loader_trace import reader_of, reason_of
from weightcast._engines._snapshot import restoring
from weightcast._engines.vllm._model import VLLMModel
from weightcast._engines.vllm._releases import optional
from weightcast._tracing._tracer import Tracer

PREFIX = "draft."

_METHODS_IN_TARGET_CHECKPOINT = ("mtp", "dspark")
_METHODS_WITH_LOAD_CONFIG = ("eagle", "eagle3", "mtp", "dflash", "dspark")
_FUSE = "_build_fused_kv_buffers"  # with which the loaders of DFlash and DSpark end

_allowing_subsets = (
    optional("vllm.model_executor.model_loader.mtp_validation", "disable_mtp_completeness_check")
    or contextlib.nullcontext
)


def find_draft(worker: Any, target: VLLMModel) -> DraftModel | None:
    """Only the last pipeline stage has one, and some methods, such as n-grams, have none."""
    module = worker.model_runner.get_draft_model() if worker.speculative_config else None
    if not isinstance(module, nn.Module) or next(module.parameters(), None) is None:
        return None
    return DraftModel(module, worker, target)


class DraftModel(VLLMModel):
    def __init__(self, module: Any, worker: Any, target: VLLMModel) -> None:
        config, settings = worker.vllm_config, worker.speculative_config
        super().__init__(module, config, settings.draft_model_config, target.device)
        sources = (target.model_config.model, target.model_config.model_weights)
        is_stored_with_target = (
            settings.method in _METHODS_IN_TARGET_CHECKPOINT and self.model_config.model in sources
        )
        self.prefix = "" if is_stored_with_target else PREFIX
        loading = settings.method in _METHODS_WITH_LOAD_CONFIG and settings.draft_load_config
        self.is_dummy = (loading or config.load_config).load_format == "dummy"
        self._proposer: Any = getattr(worker.model_runner, "drafter", None)
        self._inner: Any = getattr(module, "model", module)
        self._wrongly_shared: list[str] = []

        theirs = {id(it) for it in (*target.module.modules(), *target.module.parameters())}
        self.own = [it for it in parameters_of(module) if id(getattr(*it)) not in theirs]
        """The parameters that it does not share with the target."""
        # vLLM loads a draft's own embedding and head, and then may put the target's in their place.
        self._placeholders: dict[Place, nn.Module] = {
            (parent, name): self._placeholder_for(child)
            for parent in module.modules()
            for name, child in parent._modules.items()
            if child is not None and id(child) in theirs and id(parent) not in theirs
            if name in ("embed_tokens", "lm_head", "head")
        }

    def name_of(self, parameter: str) -> str:
        return PREFIX + super().name_of(parameter)

    def check(self) -> None:
        super().check()
        if self._wrongly_shared:
            raise ModelError(
                f"the trainer sends the draft model's {self._wrongly_shared[0]}, but the server "
                "uses the target's; start it from a checkpoint of the draft that holds its own, "
                "without --load-format dummy, or leave that tensor out"
            )
        if hasattr(self._inner, _FUSE) and not self._can_fuse():
            raise ModelError(
                "the server has freed the projections from which its draft model derives "
                "a matrix; leave the draft's tensors out"
            )

    def loads_at_once(self) -> bool:
        return self._failure_without_tensors is not None

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        is_trace = isinstance(_get_current_dispatch_mode(), Tracer)
        if is_trace and self.loads_at_once():
            tensors = list(tensors)
            if self._is_unsent(tensors):
                return None
        with self._as_at_first_load():
            loaded = super().load(tensors)
            claimed = self._claimed()
        if is_trace:
            self._wrongly_shared = sorted(claimed - self._claimed())
        return loaded

    def finish(self) -> None:
        """Also derives again what the draft's loader, or vLLM's proposer, derives from weights."""
        super().finish()
        module: Any = self.module
        proposer = self._proposer
        with torch.inference_mode(), keeping_storage([module, self._inner]):
            if hasattr(self._inner, _FUSE) and self._can_fuse():
                getattr(self._inner, _FUSE)()
            if getattr(module, "_stable_full_lm_head_weight", None) is not None:  # in Gemma 4
                module._stable_full_lm_head_weight = None
                module._get_full_lm_head_weight()
            masked = getattr(proposer, "parallel_drafting_hidden_state_tensor", None)
            if masked is not None:
                state = module.mask_hidden.flatten()
                is_combined = proposer.eagle3_use_aux_hidden_state
                masked.copy_(module.combine_hidden_states(state) if is_combined else state)

    def _can_fuse(self) -> bool:
        return all(it.numel() for name, it in self._inner.named_parameters() if "qkv_proj" in name)

    def _claimed(self) -> set[str]:
        """The shared layers for which, as the loader notes, the draft has weights of its own."""
        shared = (name for _, name in self._placeholders)
        return {name for name in shared if getattr(self.module, f"has_own_{name}", False)}

    def _placeholder_for(self, layer: nn.Module) -> nn.Module:
        """A layer that loads like a shared one, and keeps nothing."""
        layer = getattr(layer, "base_layer", layer)  # under LoRA
        placeholder = copy.copy(layer)
        placeholder._parameters = {
            name: like(form, form.data.to("meta")) for name, form in self.load_time(layer).items()
        }
        return placeholder

    @contextlib.contextmanager
    def _as_at_first_load(self) -> Iterator[None]:
        """Hides the target's layers, and undoes what the loader concludes from a few tensors.

        Such a loader notes which tensors it saw, and removes layers of which it saw none.
        """
        children = [(it._modules, dict(it._modules)) for it in self.module.modules()]
        attributes = [(vars(it), dict(vars(it))) for it in (self.module, self._inner)]
        for (parent, name), placeholder in self._placeholders.items():
            parent._modules[name] = placeholder
        if hasattr(self._inner, _FUSE):
            vars(self._inner)[_FUSE] = lambda: None  # it reads all layers, so `finish` calls it
        try:
            with _allowing_subsets():
                yield
        finally:
            for table, before in attributes:  # a new tensor stays, for the trace to find
                before |= {name: it for name, it in table.items() if isinstance(it, torch.Tensor)}
            for table, before in (*children, *attributes):
                table.clear()
                table.update(before)

    def _is_unsent(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> bool:
        if self.prefix:
            return not tensors
        return self._failure_with(tensors) == self._failure_without_tensors

    @functools.cached_property
    def _failure_without_tensors(self) -> str | None:
        return self._failure_with([])

    def _failure_with(self, tensors: Sequence[tuple[str, torch.Tensor]]) -> str | None:
        """Tries the loader on tensors without data. Nothing is written, or recorded by a trace."""
        with _disable_current_modes(), restoring(self.module.modules()), self._as_at_first_load():
            try:
                with torch.no_grad(), Tracer(reader_of(self)):
                    super().load(tensors)
            except Exception as error:
                return reason_of(error)
        return None
