"""This rank's memory of a live tensor, or what the program's `get` gives in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import torch
from torch import nn

from weightcast._adapters._failures import DeferredFailure
from weightcast._adapters._holding import Holding
from weightcast._adapters._live import LiveTensors, Present
from weightcast._adapters._whole import is_dtensor, why_unreadable
from weightcast._errors import UsageError

Getter = Callable[[str, torch.Tensor], torch.Tensor]


class Memory:
    def __init__(self, model: nn.Module, live: LiveTensors, get: Getter | None) -> None:
        self.live = live
        self.get = get
        named = chain(model.named_parameters(), model.named_buffers())
        own_names = {id(it): name for name, it in named}
        self._own_names = {name: own_names.get(id(it), name) for name, it in live.now().items()}
        self._gotten_dtypes: dict[str, torch.dtype] = {}

    def is_direct(self, name: str) -> bool:
        """Whether the memory is the live tensor itself."""
        return self.get is None and type(self.live.holdings[name]) is Holding

    def local(self, name: str, present: Present) -> torch.Tensor:
        """Returns this rank's part, of shape `local_shape`. It has no storage if that was freed."""
        holding, own_name = self.live.holdings[name], self._own_names[name]
        local = holding.local(present[name]) if self.get is None else self._gotten(name, present)
        if cause := why_unreadable(local):
            raise UsageError(
                f"{own_name} {cause}, so it cannot be sent; return its values as a plain tensor "
                "from `get`, or send whole tensors with from_stream"
            )
        if not holding.boxes or local.shape == holding.local_shape:
            return local.detach()
        if is_freed(local):
            return without_storage(holding.local_shape, local.dtype)
        raise UsageError(
            f"this rank's part of {own_name} should have shape {list(holding.local_shape)} but "
            f"has {list(local.shape)}; if it was resized, call from_module again"
        )

    def gather(self, name: str, present: Present, failure: DeferredFailure) -> torch.Tensor:
        """Gathers the whole tensor. A rank that cannot read its part still joins the collective."""
        holding = self.live.holdings[name]
        dtype = self._gotten_dtypes.get(name) or holding.dtype_of(present[name])
        read = partial(self.local, name, present)
        return holding.gather(failure.values(read, name, holding.local_shape, dtype))

    def learn_dtypes(self, names: Iterable[str], present: Present) -> None:
        """Calls `get` early, so that `gather` knows the dtype even if `get` raises in an update."""
        if self.get is not None:
            for name in names:
                if name not in self._gotten_dtypes:
                    self._gotten(name, present)

    def is_live(self, name: str, view: torch.Tensor, present: Present) -> bool:
        """Whether a view of what `local` gave is the model's own memory."""
        own = self.live.holdings[name].local(present[name])
        return not why_unreadable(own) and own.untyped_storage() is view.untyped_storage()

    def _gotten(self, name: str, present: Present) -> torch.Tensor:
        assert self.get is not None
        holding, own_name = self.live.holdings[name], self._own_names[name]
        given = self.get(own_name, holding.for_getter(present[name]))
        if not isinstance(given, torch.Tensor):
            raise UsageError(f"`get` returned {type(given).__name__} for {own_name}")
        local = holding.substitute(given)
        if local is None or is_dtensor(local):
            raise UsageError(f"`get` returned {own_name} with other placements than it has")
        self._gotten_dtypes[name] = local.dtype
        return local


def is_freed(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == 0


def without_storage(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """A tensor with a shape and no memory, which is enough for planning. An update refuses it."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    tensor.untyped_storage().resize_(0)
    return tensor
