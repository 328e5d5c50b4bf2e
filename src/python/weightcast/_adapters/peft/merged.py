"""Shards of a PEFT model's weights, which are merged and dequantised as an update reads them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from weightcast._adapters._failures import DeferredFailure
from weightcast._adapters._held import CastOf, parts_of, views_of
from weightcast._adapters._holding import outdated
from weightcast._adapters._live import Present
from weightcast._adapters._memory import Memory, is_freed, without_storage
from weightcast._adapters.peft._formulas import Formula, LowRank
from weightcast._adapters.peft._layers import Layer
from weightcast._adapters.peft.base import BaseModel, Weight
from weightcast._errors import UsageError
from weightcast._names import Names
from weightcast._tensors import CASTABLE, Box, Shape, Shard, slices_of
from weightcast._tracing._regions import Composite, Region

_log = logging.getLogger("weightcast")


@dataclass(frozen=True)
class _Block:
    """One box that this rank holds of a weight."""

    box: Box
    weight: Weight
    memory: torch.Tensor  # the box itself, or all of this rank's part of a packed weight
    dtype: torch.dtype
    formulas: list[Formula] | None = None  # for this box, once the adapters have been gathered

    @cached_property
    def nan(self) -> torch.Tensor:
        """A placeholder for the values, which an update refuses if `compute` is lost."""
        return self.memory.new_full((), torch.nan, dtype=self.dtype)

    def base(self, within: Box) -> torch.Tensor:
        if self.weight.packing is None:
            return self.memory[slices_of(within)]
        offset = tuple(map(int.__add__, self.box.offset, within.offset))
        return self.weight.packing.values(self.memory, Box(offset, within.extent)).to(self.dtype)

    def merged(self, part: Region) -> torch.Tensor:
        if self.formulas is None:
            raise UsageError("its adapters were not gathered; keep the `gather` of from_module")
        within = part.reversed("").box
        with torch.no_grad(), torch.autocast(self.memory.device.type, enabled=False):
            values = self.base(within)
            for formula in self.formulas:
                values = formula.cropped(within).apply(values)
        return replace(part, source_offset=(0,) * values.ndim).view_of(values)


class MergedShards:
    """What this rank holds of the tensors that adapters change, or that are quantised.

    Each update gathers the adapters' matrices, so all ranks must have the same active adapters.

    Args:
        checkpoint: Those tensors, as boxes of the base model's.
        ignore: If the program has a `get`, the adapters that this names are left for it to merge.
    """

    def __init__(
        self,
        memory: Memory,
        base: BaseModel,
        checkpoint: Mapping[str, Composite],
        cast_of: CastOf,
        ignore: Names,
    ) -> None:
        self._memory, self._ignore = memory, ignore
        self._failure = DeferredFailure()
        self._has_warned = False
        self._boxes = {
            region.source: self._boxes_of(base.weights[region.source])
            for whole in checkpoint.values()
            for region in whole.regions
        }
        self._rows: list[tuple[str, Shape, int, Region, torch.dtype | None]] = [
            (name, whole.shape, number, part, cast_of(name, region.source))
            for name, whole in checkpoint.items()
            for region in whole.regions
            for number, part in parts_of(region, self._boxes[region.source])
        ]
        # A program that ignores an adapter may merge it for each update, and not before.
        self._check(base, [it for it in base.layers if not self._is_ignored(base, it)])

    def __call__(self, base: BaseModel, present: Present, is_reading: bool) -> list[Shard]:
        """Returns the shards. Unless `is_reading`, they have no values and no collective runs."""
        with self._failure, torch.no_grad():
            if is_reading:
                with self._failure.deferred():
                    self._check(base, [it for it in base.layers if self._merges(base, it)])
            blocks = {name: self._blocks(name, base, present, is_reading) for name in self._boxes}
        shards = []
        for name, shape, number, part, cast in self._rows:
            block = blocks[part.source][number]
            is_computed = block.formulas != [] or block.weight.packing
            if is_freed(block.memory):
                view = without_storage(part.extent, block.dtype)
            else:
                view = block.nan.expand(part.extent) if is_computed else part.view_of(block.memory)
            compute = partial(block.merged, part) if is_computed else None
            dtype = cast if cast and block.dtype in CASTABLE else block.dtype
            shards.append(Shard(name, shape, part.offset, view, dtype=dtype, compute=compute))
        return shards

    def _check(self, base: BaseModel, layers: Sequence[Layer]) -> None:
        for layer in layers:
            if cause := layer.why_unmergeable():
                raise UsageError(cause)
        for name in self._boxes:
            if base.weights[name].layers and (dtype := base.tensors[name].dtype) not in CASTABLE:
                raise UsageError(
                    f"{name} has an adapter and is stored as {dtype}, which from_module cannot "
                    "merge into; load the base model in bfloat16, or with bitsandbytes"
                )

    def _is_ignored(self, base: BaseModel, layer: Layer) -> bool:
        return all(base.source_of(it) in self._ignore for it in layer.parameters())

    def _merges(self, base: BaseModel, layer: Layer) -> bool:
        return self._memory.get is None or not self._is_ignored(base, layer)

    def _boxes_of(self, weight: Weight) -> list[Box]:
        return (weight.packing or self._memory.live.holdings[weight.source]).boxes

    def _blocks(
        self, name: str, base: BaseModel, present: Present, is_reading: bool
    ) -> list[_Block]:
        weight, tensor, boxes = base.weights[name], base.tensors[name], self._boxes[name]
        blocks: list[_Block] = []
        with self._failure.deferred():
            blocks = self._unmerged(name, base, present)
            if is_reading:
                self._check_left_to_get(name, base, present, blocks)
        if not weight.layers:
            return [replace(it, formulas=[]) for it in blocks]
        layers = [it for it in weight.layers if self._merges(base, it) and not it.why_unmergeable()]
        if not is_reading:
            sources = (
                source for it in layers for source in _sources_of(it, name, base, self._memory)
            )
            self._memory.learn_dtypes(sources, present)
            return blocks

        # Each rank keeps only the rows and columns of the adapters that its own boxes need.
        keep = torch.Tensor.detach if boxes == [Box.whole(tensor.shape)] else torch.clone
        formulas = list(self._formulas(name, layers, base, present, blocks))
        with self._failure.deferred():
            return [
                replace(it, formulas=[f.cropped(it.box, keep) for f in formulas]) for it in blocks
            ]
        return []

    def _unmerged(self, name: str, base: BaseModel, present: Present) -> list[_Block]:
        weight, boxes = base.weights[name], self._boxes[name]
        if self._boxes_of(weight) != boxes:
            raise outdated(f"{name} has been replaced by a copy that is sharded in another way")
        if weight.packing:
            local = self._memory.local(weight.source, present)
            return [_Block(box, weight, local, base.tensors[name].dtype) for box in boxes]
        views = zip(boxes, views_of(self._memory, weight.source, present), strict=True)
        return [_Block(box, weight, view, view.dtype) for box, view in views]

    def _check_left_to_get(
        self, name: str, base: BaseModel, present: Present, blocks: Sequence[_Block]
    ) -> None:
        """Refuses an ignored adapter that neither PEFT nor `get` has merged, or warns if unsure."""
        weight = base.weights[name]
        left = (it for it in weight.layers if not self._merges(base, it))
        if not any(
            it.why_unmergeable() or _sources_of(it, name, base, self._memory) for it in left
        ):
            return
        remedy = "take the adapter out of `ignore`, or call merge_adapter() before each update"
        if any(self._memory.is_live(weight.source, it.memory, present) for it in blocks):
            raise UsageError(
                f"{name} would be sent without its adapter, since `ignore` names that and `get` "
                f"returns the base weight itself; {remedy}"
            )
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "`ignore` names the adapter of %s, so engines get it only if `get` merges it; if "
                "`get` does not, %s",
                name,
                remedy,
            )

    def _formulas(
        self,
        name: str,
        layers: Sequence[Layer],
        base: BaseModel,
        present: Present,
        blocks: Sequence[_Block],
    ) -> Iterator[Formula]:
        def gather(parameter: torch.Tensor) -> torch.Tensor:
            return self._memory.gather(base.source_of(parameter), present, self._failure)

        weight, attribute = base.weights[name], name.rpartition(".")[2]
        for layer in layers:
            for formula, magnitude in layer.formulas(attribute, base.tensors[name].ndim, gather):
                if isinstance(formula, LowRank) and magnitude is not None:
                    norms = self._norms(weight, formula, blocks)
                    norms = norms.to(torch.promote_types(base.tensors[name].dtype, formula.b.dtype))
                    yield replace(formula, gain=magnitude.flatten() / norms.to(magnitude.device))
                else:
                    yield formula

    def _norms(self, weight: Weight, formula: LowRank, blocks: Sequence[_Block]) -> torch.Tensor:
        """DoRA's norm for each output. Ranks may hold parts of one, so they add up the squares."""
        squares = formula.b.new_zeros(len(formula.b), dtype=torch.float64)
        with self._failure.deferred():
            for block in blocks:
                if is_freed(block.memory):
                    continue  # The update is refused when it reads that block.
                with torch.autocast(block.memory.device.type, enabled=False):
                    values = block.base(Box.whole(block.box.extent))
                    merged = formula.cropped(block.box).added_to(values)
                rows = merged.movedim(formula.output_dim, 0).flatten(1)
                dtype = torch.promote_types(rows.dtype, torch.float32)
                norms = torch.linalg.vector_norm(rows, dim=1, dtype=dtype).to(squares)
                squares[slices_of(block.box)[formula.output_dim]] += norms.square()
        return self._memory.live.holdings[weight.source].sum(squares).sqrt()


def _sources_of(layer: Layer, name: str, base: BaseModel, memory: Memory) -> list[str]:
    """Names the adapter tensors that are still to be merged into `name`. No collective runs."""
    sources = []

    def note(parameter: torch.Tensor) -> torch.Tensor:
        sources.append(base.source_of(parameter))
        return torch.empty(memory.live.holdings[sources[-1]].shape, device="meta")

    list(layer.formulas(name.rpartition(".")[2], base.tensors[name].ndim, note))
    return sources
