"""Compares what the trace says with what the real converter does to random values."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from weightcast._adapters.megatron._converters import Converter
from weightcast._adapters.megatron._state import Member
from weightcast._adapters.megatron._trace import Unit, cause_of, peer_name, with_attributes
from weightcast._tensors import TensorSpec, view_of
from weightcast._tracing._gathers import LocalGathers

_MOST_BYTES = 64 << 20  # larger units are not checked, since a check makes them whole on the host


def prove(units: Sequence[Unit], converter: Converter) -> None:
    """Checks the trace on real values, and sets the `obstacle` of each unit that fails.

    Once a unit passes, others with the same names and shapes, but for layer numbers, are not tried.
    A unit above `_MOST_BYTES` is not tried either, and relies on its trace.

    The other ranks' boxes are compared too, so that every rank reaches the same verdict.
    """
    proven = set()
    for unit in units:
        size = sum(output.spec.bytes for output in unit.outputs)
        if unit.obstacle or not 0 < size <= _MOST_BYTES:
            continue
        kind = (
            tuple(re.sub(r"\d+(?=\.|$)(?<!fc\d)", "", it.name) for it in unit.members),
            tuple((it.spec.shape, it.spec.dtype) for it in unit.outputs),
        )
        if kind not in proven:
            try:
                unit.obstacle = _difference(unit, converter)
            except Exception as error:
                unit.obstacle = cause_of(error)
            if not unit.obstacle:
                proven.add(kind)


def random_like(like: TensorSpec | torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    values = torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu")
    return values.mul_(1 if like.dtype.is_floating_point else 100).to(like.dtype)


def _difference(unit: Unit, converter: Converter) -> str:
    generator = torch.Generator().manual_seed(0)
    sources = {it.name: random_like(it.spec(), generator) for it in unit.members}
    made: dict[str, torch.Tensor] = {}
    for step in unit.steps:
        made |= _convert(step, converter, sources, generator)
    for output in unit.outputs:
        name, dtype = output.spec.name, output.spec.dtype
        real = made.get(name)
        if real is None or (real.dtype, real.shape) != (dtype, output.spec.shape):
            return f"it does not give {name} for real values as it did in the trace"
        traced = [(it.box, it.view_of(sources[it.source]).to(dtype)) for it in output.views]
        traced += [(it.box, it.make(sources, dtype)) for it in output.rearranged]
        if not all(torch.equal(view_of(real, box).cpu(), values) for box, values in traced):
            return f"it puts real values elsewhere in {name} than the trace shows"
    return ""


def _convert(
    step: list[Member],
    converter: Converter,
    sources: dict[str, torch.Tensor],
    generator: torch.Generator,
) -> dict[str, torch.Tensor]:
    """Runs one step, and adds what stands for the other ranks' tensors to `sources`."""
    before = len(sources)

    def peer(rank: int, like: torch.Tensor) -> torch.Tensor:
        name = peer_name(step, len(sources) - before, rank)
        return sources.setdefault(name, random_like(like, generator))

    given = {it.name: with_attributes(sources[it.name].clone(), it) for it in step}
    with torch.no_grad(), LocalGathers(peer):
        return dict(converter.convert(given))
