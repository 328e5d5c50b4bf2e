"""A worker's model runners, across SGLang's releases: the target's, and those of its drafts."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from weightcast._folders import find_folder

_FACTORIES = (torch.empty, torch.empty_strided, torch.full, torch.ones, torch.randn, torch.zeros)
_SMALL_ELEMENTS = 4096


@dataclass(frozen=True)
class Runner:
    """One of SGLang's `ModelRunner`s. A draft's has the speculative worker that owns it."""

    runner: Any
    speculator: Any = None

    @property
    def model(self) -> Any:
        return self.runner.model

    @property
    def model_path(self) -> str:
        return str(self.runner.model_config.model_path)

    @property
    def hot_tokens(self) -> torch.Tensor | None:
        """The rows of the target's head that make up this draft's, by `--speculative-token-map`."""
        if getattr(self.model, "hot_token_id", None) is not None:  # the draft has its own head
            return None
        return getattr(getattr(self.speculator, "draft_worker", None), "hot_token_id", None)

    def checkpoint_folder(self) -> Path | None:
        return find_folder(self.model_path, self.runner.model_config.revision)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Sets what SGLang had set when it built and loaded this model."""
        dtype = self.runner.model_config.dtype
        with contextlib.ExitStack() as stack, torch.no_grad():
            stack.enter_context(_sglang("model_loader.loader").set_default_torch_dtype(dtype))
            for scope in self._draft_scopes() if self.speculator else ():
                stack.enter_context(scope)
            yield

    def build_again(self, device: torch.device) -> nn.Module:
        """Constructs the model as SGLang did. Only its small tensors have data."""
        loader, load_config = _sglang("model_loader.loader"), self.runner.load_config
        config = copy.copy(self.runner.model_config)
        config.hf_config = copy.deepcopy(config.hf_config)  # constructors may change it
        with self.loading():
            quantisation = loader._get_quantization_config(config, load_config)
            with device, _WithoutLargeTensors():
                model: nn.Module = loader._initialize_model(config, load_config, quantisation)
        return model

    def _draft_scopes(self) -> Iterator[contextlib.AbstractContextManager[object]]:
        """A draft may have parallel groups and MoE backends of its own."""
        owner, groups = self.speculator.draft_worker, _sglang("speculative.spec_utils")
        if hasattr(self.runner, "model_context"):
            layout = getattr(self.speculator, "draft_parallel_layout", None)
            if layout := getattr(owner, "parallel_layout", layout):
                yield groups.draft_tp_context(layout)
            yield groups.draft_pp_context()
            yield self.runner.model_context()
        else:  # 0.5.15
            if self.runner.tp_group is not _sglang("distributed").get_tp_group():
                yield groups.draft_tp_context(self.runner.tp_group)
            yield _sglang("layers.moe.utils").speculative_moe_backend_context()
            yield _sglang("layers.moe.utils").speculative_moe_a2a_backend_context()


def draft_runners(speculator: Any) -> list[Runner]:
    """Speculation may need no model, as with n-grams, or one for each step."""
    if hasattr(speculator, "weight_update_runners"):
        runners = [runner for _, runner in speculator.weight_update_runners()]
    else:  # 0.5.15
        owner = getattr(speculator, "draft_worker", None)
        only = getattr(speculator, "draft_model_runner", getattr(owner, "draft_runner", None))
        runners = getattr(owner, "draft_runner_list", [only])
    return [Runner(runner, speculator) for runner in runners if runner is not None]


def _sglang(module: str) -> Any:
    return importlib.import_module(f"sglang.srt.{module}")


class _WithoutLargeTensors(TorchFunctionMode):
    """Makes large tensors on the meta device. Constructors compute with the small ones."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES and "out" not in kwargs:
            empty = func(*args, **kwargs | {"device": "meta", "pin_memory": False})
            if empty.numel() > _SMALL_ELEMENTS:
                return empty
        return func(*args, **kwargs)
