"""Traces the code that makes a checkpoint of live tensors, one converter at a time if need be."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch

from weightcast._errors import UsageError
from weightcast._tensors import TensorSpec
from weightcast._tracing._regions import Composite
from weightcast._tracing._tracer import Tracer

_T = TypeVar("_T")
Tensors = Mapping[str, torch.Tensor]
Save = Callable[[Tensors], dict[str, torch.Tensor]]


@dataclass(frozen=True)
class Untraced:
    """Checkpoint tensors that are not boxes of live ones, so `save` needs their inputs whole."""

    inputs: Sequence[str]
    outputs: Mapping[str, TensorSpec]
    save: Save

    def renamed(self, names: Mapping[str, str]) -> Untraced:
        def rename(tensors: Mapping[str, _T]) -> dict[str, _T]:
            return {names.get(name, name): it for name, it in tensors.items()}

        outputs = {name: replace(it, name=name) for name, it in rename(self.outputs).items()}
        return Untraced(self.inputs, outputs, lambda inputs: rename(self.save(inputs)))


class Saved(NamedTuple):
    composites: dict[str, Composite]
    untraced: list[Untraced]

    def names(self) -> list[str]:
        return [*self.composites, *(name for it in self.untraced for name in it.outputs)]

    def renamed(self, names: Mapping[str, str]) -> Saved:
        composites = {names.get(name, name): it for name, it in self.composites.items()}
        return Saved(composites, [it.renamed(names) for it in self.untraced])


def sources_like(tracer: Tracer, live: Tensors) -> dict[str, torch.Tensor]:
    return {name: tracer.source(name, it.dtype, it.shape) for name, it in live.items()}


def trace_saving(
    live: Tensors, save: Save, converted_together: Callable[[Collection[str]], list[list[str]]]
) -> Saved:
    """Traces `save`, and sets apart the tensors whose converter cannot be traced.

    `converted_together` gives the inputs of each converter that `save` runs.
    """
    composites, suspects = _trace(live, save)
    if not suspects:
        return Saved(composites, [])

    groups = [it for it in converted_together(live) if not suspects.isdisjoint(it)]
    if not composites:  # A converter raised, so every input is suspect.
        groups = [it for it in groups if _trace({name: live[name] for name in it}, save)[1]]
        rest = live.keys() - set().union(*groups)
        composites, suspects = _trace({name: it for name, it in live.items() if name in rest}, save)
    inputs: set[str] = set().union(*groups)
    if stray := suspects - inputs:
        raise UsageError(
            f"saving {min(stray)} changes it outside any converter; convert it on the trainer, and "
            "send it with from_stream"
        )
    return Saved(
        {
            name: whole
            for name, whole in composites.items()
            if not any(region.source in inputs for region in whole.regions)
        },
        [Untraced(it, _outputs({name: live[name] for name in it}, save), save) for it in groups],
    )


def _trace(live: Tensors, save: Save) -> tuple[dict[str, Composite], set[str]]:
    """The tensors that are boxes of live ones, and the live tensors that the others may need."""
    try:
        with Tracer() as tracer:
            saved = save(sources_like(tracer, live))
    except Exception:
        return {}, set(live)
    composites, suspects = {}, set(tracer.inspected)
    for name, tensor in saved.items():
        if composite := tracer.composite(tensor):
            composites[name] = composite
        else:
            suspects |= {move.source for move in tracer.moves_of(tensor)} - {""} or live.keys()
    return (composites, suspects) if len(suspects) < len(live) or not suspects else ({}, suspects)


def _outputs(inputs: Tensors, save: Save) -> dict[str, TensorSpec]:
    """Learns a converter's outputs by running it on meta tensors, or failing that, on real ones."""

    def ones(device: str) -> Tensors:
        return {
            name: torch.ones(it.shape, dtype=it.dtype, device=device) for name, it in inputs.items()
        }

    try:
        saved = save(ones("meta"))
    except Exception:
        try:
            saved = save(ones("cpu"))
        except Exception as error:
            raise UsageError(
                f"the converter that saves {min(inputs)} fails ({type(error).__name__}: {error}); "
                "convert it on the trainer, and send it with from_stream"
            ) from error
    return {name: TensorSpec(name, it.dtype, tuple(it.shape)) for name, it in saved.items()}
