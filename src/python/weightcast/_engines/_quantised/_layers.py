"""Finds the quantised layer that each of a trainer's float matrices belongs to, and its format."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from weightcast import Quantisation, TensorSpec
from weightcast._engines._live import LiveModel, Slot, Unit
from weightcast._engines._loader_trace import Load, trace_loader
from weightcast._engines._quantised._dtypes import is_code
from weightcast._tensors import CASTABLE

# Both engines keep a layer's experts in `w13_*` (gate and up) and `w2_*` (down).
_CODES = re.compile(r"(w13_|w2_|)(weight|weight_packed|qweight)")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_SCALES = ("weight_scale", "weight_scale_inv")
_CODES_PER_ELEMENT = {torch.int32: 8, torch.uint8: 2}


@dataclass(eq=False)
class QuantisedWeight:
    """A layer's load-time codes, with the parameters that go with them."""

    slot: Slot
    prefix: str
    codes: str  # the name of the codes without the prefix, as a checkpoint ends it
    forms: dict[str, torch.Tensor]  # by their names without the prefix

    def endings(self, quantisation: Quantisation) -> list[str]:
        """How this layer ends the names of the outputs. Empty if it does not hold them."""
        any_weight = TensorSpec("weight", torch.bfloat16, (1, 8 * (quantisation.block[1] or 1)))
        codes, scales, *rest = quantisation.outputs(any_weight)
        scale = next((it for it in (scales.name, *_SCALES) if it in self.forms), None)
        if scale is None or codes.dtype != self.slot.form.dtype:
            return []
        dtypes = {scales.dtype, self.forms[scale].dtype}
        if len(dtypes) > 1 and not dtypes.issubset(CASTABLE):
            return []
        names = [self.codes, scale, *(it.name for it in rest)]
        return names if all(it in self.forms for it in names) else []

    def has_blocks_of(self, quantisation: Quantisation) -> bool:
        """Whether the layer has about as many scales as these blocks need.

        The count is not exact, since each part of a fused matrix may end in a partial block.
        """
        scales, codes = self._scales(), self.slot.form
        count = scales.numel() // math.prod(codes.shape[:-2])
        is_per_tensor = scales.dim() < codes.dim() and count < codes.shape[-2]
        if is_per_tensor or quantisation.block == (None, None):
            return is_per_tensor == (quantisation.block == (None, None))
        sides = zip(self._matrix(), quantisation.block, strict=True)
        wanted = math.prod(math.ceil(size / (side or size)) for size, side in sides)
        return wanted < 2 * count < 4 * wanted

    def adapt(self, quantisation: Quantisation) -> Quantisation:
        """Rounds 16-bit scales before the codes are made, and not afterwards in the layer."""
        dtype = self._scales().dtype
        is_narrow = dtype in (torch.bfloat16, torch.float16)
        return dataclasses.replace(quantisation, scale_dtype=dtype) if is_narrow else quantisation

    def _scales(self) -> torch.Tensor:
        return next(self.forms[it] for it in _SCALES if it in self.forms)

    def _matrix(self) -> tuple[int, int]:
        """The shape of the floats that one matrix of the codes stands for."""
        codes = self.slot.form
        rows, columns = codes.shape[-2:]
        if getattr(codes, "is_transposed", False):
            rows, columns = columns, rows
        return rows, columns * _CODES_PER_ELEMENT.get(codes.dtype, 1)


def quantised_weights(units: Sequence[Unit]) -> list[QuantisedWeight]:
    weights = []
    for unit in units:
        forms = {name: slot.form for slot in unit.slots for _, name in slot.places}
        for slot in unit.slots:
            match = _CODES.fullmatch(slot.places[0][1])
            if match and is_code(slot.form.dtype) and slot.form.dim() >= 2:
                prefix, codes = match.groups()
                own = {it.removeprefix(prefix): forms[it] for it in forms if it.startswith(prefix)}
                weights.append(QuantisedWeight(slot, prefix, codes, own))
    return weights


def find_destinations(
    live: LiveModel,
    units: Sequence[Unit],
    weights: Sequence[QuantisedWeight],
    floats: Sequence[TensorSpec],
    load: Load,
) -> dict[str, QuantisedWeight]:
    """The quantised weight that each of `floats` would be loaded into, if there is one.

    The loader is traced on the floats while every layer's codes pose as an unquantised weight that
    accepts anything. So the engine's own code maps the names, and no list of ignored layers is
    read. One expert stands for all of its layer, whether or not this worker holds it.
    """
    patterns = [_EXPERT_NUMBER.sub("*", spec.name) for spec in floats]
    samples: dict[str, TensorSpec] = {}
    for pattern, spec in zip(patterns, floats, strict=True):
        samples.setdefault(pattern, spec)

    def load_anything(tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        for weight in weights:
            for layer, name in weight.slot.places:
                if (codes := layer._parameters.pop(name, None)) is not None:
                    layer._parameters[f"{weight.prefix}weight"] = _accepting_anything(codes)
        return load(tensors)

    with _without_dtype_warnings():
        trace = trace_loader(live, units, list(samples.values()), load_anything)
    reached = {
        _EXPERT_NUMBER.sub("*", move.source): weight
        for weight in weights
        for move in trace.moves[weight.slot]
    }
    pairs = zip(floats, patterns, strict=True)
    return {spec.name: reached[pattern] for spec, pattern in pairs if pattern in reached}


@contextlib.contextmanager
def _without_dtype_warnings() -> Iterator[None]:
    """vLLM would warn for each layer that floats are loaded into codes, which only a trace does."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith("Attempted to load weight")

    logger = logging.getLogger("vllm.model_executor.models.utils")
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def _accepting_anything(codes: nn.Parameter) -> nn.Parameter:
    """A parameter over the same storage, whose loader writes the sum of whatever it gets.

    The sum depends on every source, also where a model has joined several tensors into one.
    """
    seen: set[torch.UntypedStorage] = set()  # a stack comes once for each expert

    def weight_loader(
        param: nn.Parameter, loaded_weight: torch.Tensor, *_: object, **__: object
    ) -> bool:
        if loaded_weight.untyped_storage() not in seen:
            seen.add(loaded_weight.untyped_storage())
            param.data[(0,) * param.dim()].copy_(loaded_weight.sum())
        return True

    parameter = nn.Parameter(codes.data, requires_grad=False)
    vars(parameter).update(vars(codes), weight_loader=weight_loader)
    return parameter
