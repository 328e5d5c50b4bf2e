"""A worker's end of an adapter that travels alone.

Engines copy an adapter into a slot on the GPU when a request needs it, and may evict it at any
time. So it arrives in host memory, where the engine finds it in the place of a folder.
"""

from __future__ import annotations

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from weightcast import ModelError, Parameter, Shard, TensorSpec
from weightcast._engines._contents import parameters_of
from weightcast._engines._live import LiveModel, find_units
from weightcast._lora import SEND_MERGED, LoRA, Sample, factor_names
from weightcast._names import Names
from weightcast._tensors import CASTABLE, whole_tensor

_log = logging.getLogger("weightcast")


@dataclass(frozen=True)
class Factors:
    """One layer's update, which is `scale * b @ a`."""

    a: torch.Tensor
    b: torch.Tensor
    scale: float

    @property
    def rank(self) -> int:
        return len(self.a)


class LoRAHost(ABC):
    """An engine's own support for LoRA. Layers have their names in the trainer's base model."""

    max_rank: int

    @abstractmethod
    def place(self, layers: Mapping[str, Factors]) -> Sequence[str]:
        """The layers that this worker needs. Raises `unserved` for one that it would not apply."""

    @abstractmethod
    def serve(self, lora: LoRA, layers: Mapping[str, Factors]) -> None:
        """Has later requests for the adapter compute with a copy of these values."""

    def wake(self) -> None:  # noqa: B027
        """Runs when the weights' memory is back, in which the slots may hold anything."""


def unserved(layer: str, cause: str) -> ModelError:
    return ModelError(
        f"the server would not apply the adapter of {layer}, because {cause}; leave that layer "
        f"out of `target_modules`, or {SEND_MERGED}"
    )


def output_sizes(linear: Any) -> list[int]:
    """The rows that the checkpoint has for each matrix in one of vLLM's or SGLang's layers."""
    sizes = list(getattr(linear, "output_sizes", None) or [linear.output_size])
    if copies := getattr(linear, "num_kv_head_replicas", None):  # which `output_sizes` counts
        sizes[1:3] = [it // copies for it in sizes[1:3]]
    return sizes


def check_shape(layer: str, factors: Factors, inputs: int, outputs: int) -> None:
    """Engines would pad an adapter that is too small."""
    found = [len(factors.b), factors.a.shape[1]]
    if found != [outputs, inputs]:
        raise ModelError(
            f"{layer} is {found} in the trainer and {[outputs, inputs]} in the server; start the "
            "server from the adapter's base model"
        )


class LoRAParameters:
    """Takes the place of `Parameters`. The base model is not written, and must stay intact."""

    def __init__(self, live: LiveModel, lora: LoRA) -> None:
        self._live, self._lora = live, lora
        self._layers: dict[str, Factors] = {}
        self.bytes = 0

    def make(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        host = self._host()
        specs = {spec.name: spec for spec in offered}
        with torch.inference_mode(False):
            tensors = {
                it.name: torch.empty(it.shape, dtype=it.dtype, device="cpu") for it in offered
            }
        layers = {}
        for layer, scale in self._lora.scales.items():
            a, b = factor_names(layer)
            layers[layer] = Factors(tensors[a], tensors[b], scale)
        if (rank := max(it.rank for it in layers.values())) > host.max_rank:
            raise ModelError(
                f"the adapter has rank {rank}, and the server --max-lora-rank {host.max_rank}; "
                f"start it with at least {rank}"
            )
        self._layers = {layer: layers[layer] for layer in host.place(layers)}
        for model in self._live.with_drafts():
            _keep_all(model)
        _check_base(self._live, self._lora.base)
        names = [name for layer in self._layers for name in factor_names(layer)]
        self.bytes = sum(specs[name].bytes for name in names)
        return [Parameter(name, [whole_tensor(specs[name])], [tensors[name]]) for name in names]

    def check_bound(self) -> None:
        """The memory is this object's own, and cannot move."""

    def finish(self) -> None:
        self._host().serve(self._lora, self._layers)

    def _host(self) -> LoRAHost:
        if self._live.lora_host is None:
            raise ModelError(f"LoRA is not enabled; start it with --enable-lora, or {SEND_MERGED}")
        return self._live.lora_host


def _keep_all(live: LiveModel) -> None:
    """Raises unless the model holds its checkpoint, and has later sleeps preserve that."""
    names = {place: live.name_of(path) for place, path in parameters_of(live.module).items()}
    for unit in find_units(live):  # post-processing may have replaced a parameter
        names |= {place: slot.names[0] for slot in unit.slots for place in slot.places}
    for path, layer in live.module.named_modules():
        names |= {(layer, name): live.name_of(f"{path}.{name}") for name in layer._buffers}
    live.contents.attach(names, (), (), Names("frozen", ["*"]), live.is_asleep())
    live.kernel_tensors.find(filter(live.is_processed, live.module.modules()))


def _spec_of(sample: Sample, specs: Mapping[str, TensorSpec]) -> TensorSpec | None:
    """A checkpoint may lack the base model's prefix, as GPT-2's does."""
    spec = specs.get(sample.name) or specs.get(sample.name.partition(".")[2])
    return spec if spec and spec.shape == tuple(sample.shape) else None


def _check_base(live: LiveModel, samples: Sequence[Sample]) -> None:
    """A base model and its instruction-tuned one have the same config, but other weights."""
    if not samples:
        return
    is_quantised = json.loads(live.config).get("quantization_config")  # which may rescale norms
    if is_quantised or not (checkpoint := live.open_checkpoint()):
        _log.warning(
            "the server's checkpoint is %s, so it is not compared with the adapter's base model",
            "quantised" if is_quantised else "not on this host as safetensors",
        )
        return
    specs = {spec.name: spec for spec in checkpoint.tensors() if spec.dtype in CASTABLE}
    pairs = [(spec, it) for it in samples if (spec := _spec_of(Sample(*it), specs))]
    if not pairs:
        name, shape, *_ = samples[0]
        raise ModelError(
            f"the server's checkpoint has none of the trainer's sampled base weights, such as "
            f"{name} of shape {list(shape)}; start the server from the adapter's base model, or "
            "if that only names its tensors in another way, give from_lora check_base=False"
        )
    for spec, (name, shape, offset, dtype, values) in pairs:
        theirs = torch.tensor(values, dtype=getattr(torch, dtype), device="cpu")
        theirs = theirs.view(*[1] * (len(shape) - 1), -1)
        own = torch.empty_like(theirs, dtype=spec.dtype)
        checkpoint.read(Shard(spec.name, spec.shape, tuple(offset), own))
        if not (own.to(theirs.dtype).equal(theirs) or own.equal(theirs.to(own.dtype))):
            raise ModelError(
                f"the trainer's base model has another {name} than the server's checkpoint; start "
                f"the server from the adapter's base model, or {SEND_MERGED}"
            )
