"""A few values of a PEFT model's base weights, which tell one base model from another."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import nn

from weightcast._adapters._conversion import conversion_of, unquantised
from weightcast._adapters._live import LiveTensors, Present
from weightcast._adapters._memory import is_freed
from weightcast._adapters._saving import Tensors
from weightcast._errors import UsageError
from weightcast._lora import SEND_MERGED, Sample
from weightcast._tensors import CASTABLE
from weightcast._tracing._regions import Region

_SAMPLED_TENSORS = 32
_SAMPLED_VALUES = 16
_ROUNDING = 2**-20  # what merging and unmerging may leave in float32, relative to the largest value

_log = logging.getLogger("weightcast")


class BaseSamples:
    """Samples the base model's weights. Their live names start with `prefix`."""

    def __init__(self, live: LiveTensors, prefix: str) -> None:
        self._live, self._prefix = live, prefix
        now = live.now()
        self._names = [
            name
            for name, it in live.holdings.items()
            if name.endswith(".weight") and ".lora_" not in name and name.startswith(prefix)
            if it.boxes and len(it.shape) in (1, 2) and is_plain(now[name])
        ]
        adapted = [name for name in self._names if ".base_layer." in name]  # a merge changes these
        self._watched = list(dict.fromkeys([*_spread(self._names), *_spread(adapted)]))
        self._first: dict[str, torch.Tensor] = {}

    def for_servers(self) -> list[Sample]:
        """Values from all over the base model, under the names that its checkpoint has."""
        model, tensors = self._live.look()
        own = {
            self._base_name(name): it
            for name, it in tensors.items()
            if name.startswith(self._prefix) and ".lora_" not in name and is_plain(it)
        }
        saved = _saved_names(model.get_submodule(self._prefix.removesuffix(".")), own)
        names = _spread([it for it in self._names if self._base_name(it) in saved])
        samples = []
        for name, values in self._read(names, self._live.now()):
            holding, dtype = self._live.holdings[name], str(values.dtype).removeprefix("torch.")
            place = holding.shape, holding.boxes[0].offset
            samples.append(Sample(saved[self._base_name(name)], *place, dtype, values.tolist()))
        if not samples:
            _log.warning(
                "rank 0 can read no plain weight of the base model, so attach cannot check that "
                "the servers run the same one"
            )
        return samples

    def check_unchanged(self, now: Present) -> None:
        """Raises if a sampled weight differs from the first values that were read of it.

        In 16 bits, merging and unmerging an adapter leaves rounding errors in the base weights, and
        those count as a change.
        """
        for name, values in self._read(self._watched, now):
            if not _is_rounded(self._first.setdefault(name, values), values):
                raise UsageError(
                    f"the base weight {self._base_name(name)} has changed since attach, as by a "
                    f"merge or load_state_dict, and the servers keep the old one; {SEND_MERGED}, "
                    "or start them from the new base model and call from_lora again"
                )

    def _base_name(self, name: str) -> str:
        return name.removeprefix(self._prefix).replace(".base_layer.", ".")

    def _read(self, names: Iterable[str], now: Present) -> Iterator[tuple[str, torch.Tensor]]:
        """A copy of the first values that this rank holds of each weight that is in memory."""
        for name in names:
            holding = self._live.holdings[name]
            try:
                local = holding.local(now[name]).detach()
            except UsageError:
                continue  # DeepSpeed has swapped it out, or holds it quantised.
            if local.is_meta or is_freed(local) or not local.numel():
                continue
            view = holding.views(local)[0]
            yield name, (view if view.ndim == 1 else view[0])[:_SAMPLED_VALUES].to("cpu", copy=True)


def is_plain(tensor: torch.Tensor) -> bool:
    is_torchs = type(tensor).__module__.partition(".")[0] == "torch"
    return is_torchs and tensor.dtype in CASTABLE


def _spread(names: Sequence[str]) -> Sequence[str]:
    """Picks evenly spaced names. The step is odd, so that it does not always hit one kind."""
    return names[:: len(names) // _SAMPLED_TENSORS | 1]


def _saved_names(base: nn.Module, tensors: Tensors) -> dict[str, str]:
    """The checkpoint's name for each of the base model's tensors that saving only renames."""
    try:
        conversion = conversion_of(unquantised(base))
        saved = conversion.as_saved({it: tensors[it] for it in conversion.saved_names(tensors)})
    except UsageError:
        return {name: name for name in tensors}  # A server that has none of these says so.
    return {
        region.source: name
        for name, whole in saved.composites.items()
        for region in whole.regions
        if whole.shape == tensors[region.source].shape
        if region == Region.whole(region.source, whole.shape)
    }


def _is_rounded(first: torch.Tensor, now: torch.Tensor) -> bool:
    """Whether `now` is `first`, as it was or after a cast of the model."""
    margin = _ROUNDING * first.double().nan_to_num().abs().max().item()
    casts = (first.to(it).double() for it in (now.dtype, torch.bfloat16, torch.float16))
    return first.shape == now.shape and any(
        now.double().allclose(it, rtol=0, atol=margin, equal_nan=True) for it in casts
    )
