"""The converters that `from_megatron` takes, behind one interface."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

import torch

from weightcast import ModelError, UsageError
from weightcast._adapters.megatron._state import Member
from weightcast._text import abridged

Named: TypeAlias = Iterable[tuple[str, torch.Tensor]]
Function: TypeAlias = Callable[[str, torch.Tensor], Named]


class AutoBridge(Protocol):
    """Megatron-Bridge's class of this name."""

    def export_hf_weights(self, model: Any) -> Any: ...


class Converter(Protocol):
    def steps(self) -> list[list[Member]]:
        """The tensors that must be converted in one call, in an order that all ranks share."""

    def convert(self, tensors: dict[str, torch.Tensor]) -> Named:
        """Gives the checkpoint's tensors, from this rank's slices of one or more steps."""


def converter_of(
    given: AutoBridge | Function, models: Sequence[Any], members: list[Member], skip: Sequence[str]
) -> Converter:
    if hasattr(given, "export_hf_weights"):
        return _Bridge(given, models, members, skip)
    if not callable(given):
        raise UsageError(
            f"converter is a {type(given).__name__}; give Megatron-Bridge's AutoBridge, or a "
            "function of a name and a tensor"
        )
    return _OneByOne(given, members)


@dataclasses.dataclass
class _OneByOne:
    function: Function
    members: list[Member]

    def steps(self) -> list[list[Member]]:
        return [[member] for member in self.members]

    def convert(self, tensors: dict[str, torch.Tensor]) -> Named:
        for name, tensor in tensors.items():
            yield from self.function(name, tensor)


class _Bridge:
    """Megatron-Bridge's export of this pipeline stage. All use of its private names is here."""

    def __init__(
        self, bridge: Any, models: Sequence[Any], members: list[Member], skip: Sequence[str]
    ) -> None:
        self._models, self._pretrained = list(models), bridge.hf_pretrained
        self._bridge = bridge._model_bridge  # One instance, since some keep tensors between tasks.
        # A few bridges end each export with frozen tensors that they read from the checkpoint.
        self._bridge._should_emit_hf_passthrough = lambda *_, **__: False

        # Older releases only warn of a tensor that they do not know, and cannot leave one out.
        build = self._bridge.build_conversion_tasks
        options = {}
        if skip and "exclude_param_patterns" in inspect.signature(build).parameters:
            patterns = tuple(re.sub(r"^model[\d*]+\.", "", it) for it in skip)
            options = {"exclude_param_patterns": patterns}
        try:
            tasks = build(self._pretrained, self._models, **options)
        except ValueError as error:
            first, *names = str(error).splitlines()
            raise ModelError(
                f"Megatron-Bridge cannot export the model. {first} "
                f"{abridged([it.strip() for it in names if it.startswith(' ')])}. If engines do "
                "not compute with a tensor, name it in skip"
            ) from error

        # This comes after the bridge's collective, since other stages may have no adapters.
        if adapters := [it.name for it in members if ".adapter." in it.name]:
            raise ModelError(
                f"the model has Megatron-Bridge's LoRA adapters, such as {adapters[0]}, which "
                "from_megatron cannot merge; send bridge.export_hf_weights with from_stream"
            )

        places = {(id(it.model), it.path): it for it in members}
        self._tasks: dict[str, Any] = {}
        self._steps: dict[object, list[Member]] = {}
        for task in (it for it in tasks if it is not None and it.param_weight is not None):
            model = self._models[task.vp_stage]
            member = places.get((id(model), task.param_name))
            if member is not None and not _is_second_embedding(member):
                self._tasks[member.name] = _without_tensor(task)
                is_stacked = getattr(task.mapping, "is_grouped_export", False)
                key = task.mapping.group_key if is_stacked else member.name
                self._steps.setdefault(key, []).append(member)

    def steps(self) -> list[list[Member]]:
        return list(self._steps.values())

    def convert(self, tensors: dict[str, torch.Tensor]) -> Named:
        tasks = [
            dataclasses.replace(self._tasks[name], param_weight=tensor)
            for name, tensor in tensors.items()
        ]
        with _as_the_only_stage():
            exported = self._bridge.stream_weights_megatron_to_hf(
                self._models,
                self._pretrained,
                cpu=False,
                show_progress=False,
                conversion_tasks=tasks,
                merge_adapter_weights=False,
            )
            return list(exported)


def _without_tensor(task: Any) -> Any:
    """Returns a copy of the task that holds no tensor, and has a matrix's dtype.

    Without a dtype, some bridges quantise matrices as their published checkpoints are quantised.
    """
    weight = task.param_weight
    is_matrix = weight.dim() > 1 and hasattr(task, "weight_dtype")
    dtype = {"weight_dtype": weight.dtype} if is_matrix else {}
    return dataclasses.replace(task, param_weight=None, **dtype)


def _is_second_embedding(member: Member) -> bool:
    """Whether this is the MTP stage's copy of the embedding, which the bridge does not export."""
    return member.path.endswith("word_embeddings.weight") and not member.model.pre_process


@contextlib.contextmanager
def _as_the_only_stage() -> Iterator[None]:
    """Keeps Megatron-Bridge from broadcasting each tensor to the other pipeline stages."""
    from megatron.bridge.models.conversion.param_mapping import MegatronParamMapping

    stages = MegatronParamMapping.pp_size
    MegatronParamMapping.pp_size = 1
    try:
        yield
    finally:
        MegatronParamMapping.pp_size = stages
