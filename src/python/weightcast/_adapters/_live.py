"""A trainer's parameters and persistent buffers, however it is wrapped and sharded."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn

from weightcast._adapters._fsdp1 import flattened_by
from weightcast._adapters._holding import Holding, outdated
from weightcast._adapters._scope import Scope, modules_in, unwrap_within
from weightcast._adapters._survey import Survey, survey
from weightcast._adapters._unwrap import live_tensors
from weightcast._adapters._whole import is_dtensor, is_flattened, why_partial
from weightcast._adapters._zero import Zero3Holding, is_partitioned
from weightcast._errors import UsageError
from weightcast._text import abridged

Recogniser = Callable[[nn.Module, torch.Tensor], Holding | None]


class Unsharded(NamedTuple):
    """The model as it was before it was wrapped. It shares the model's memory, so do not keep it.

    A flattened or packed parameter is replaced by one of the whole shape, on the meta device.
    """

    model: nn.Module
    tensors: dict[str, torch.Tensor]


class Present(Mapping[str, torch.Tensor]):
    """The model's tensors at one moment, by name, in the form that `Holding.local` takes."""

    def __init__(
        self, numbers: Mapping[str, int], tensors: list[torch.Tensor], places: Sequence[int]
    ) -> None:
        self._numbers, self._tensors, self._places = numbers, tensors, places

    def numbered(self, numbers: Iterable[int]) -> list[torch.Tensor]:
        """Returns the tensors with these indices, which are those of `LiveTensors.numbers`."""
        return list(map(self._tensors.__getitem__, map(self._places.__getitem__, numbers)))

    def trained(self) -> Iterator[str]:
        """The names of the tensors that require a gradient."""
        tensors = self.numbered(range(len(self)))
        return compress(self._numbers, map(attrgetter("requires_grad"), tensors))

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[self._places[self._numbers[name]]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)


class _Inspection(NamedTuple):
    unsharded: Unsharded
    tensors: dict[str, torch.Tensor]  # in the form that `Holding.local` takes
    holdings: dict[str, Holding]


class LiveTensors:
    """Looks up a live model's tensors by their names in the unwrapped model's `state_dict`.

    No tensor is kept between calls.

    Args:
        recognise: Given a module and one of its parameters, may say how that is held. Such a
            parameter is not refused for being packed.
    """

    def __init__(self, model: nn.Module, recognise: Recogniser | None = None) -> None:
        self._model, self._recognise = model, recognise
        found = survey(model)
        first = self._inspect()
        self.holdings = first.holdings
        self.numbers = {name: number for number, name in enumerate(self.holdings)}
        self._remember(found, first)

    def look(self, scope: Scope = None) -> Unsharded:
        """Returns the unwrapped model. With a `scope`, it skips the checks for partial weights."""
        return self._unshard(scope)[0]

    def now(self) -> Present:
        """Returns the present tensors. Raises if one was added, removed or sharded differently."""
        found = survey(self._model)
        if self._is_as_remembered(found):
            found.tensors.extend(self._flattened)
            return Present(self.numbers, found.tensors, self._places)

        latest = self._inspect()
        if changed := latest.holdings.keys() ^ self.holdings.keys():
            raise outdated(f"the model has gained or lost {abridged(sorted(changed))}")
        for name, holding in latest.holdings.items():
            if holding.sharding() != self.holdings[name].sharding():
                raise outdated(f"{name} has been sharded in another way")
        self._remember(found, latest)
        tensors = [latest.tensors[name] for name in self.numbers]
        return Present(self.numbers, tensors, range(len(tensors)))

    def _is_as_remembered(self, found: Survey) -> bool:
        if found.outline is None or found.outline != self._outline:
            return False
        return all(found.tensors[one] is found.tensors[other] for one, other in self._ties)

    def _remember(self, found: Survey, inspection: _Inspection) -> None:
        """Notes where a survey finds each tensor, so that only a change needs an inspection."""
        self._outline: int | None = None
        self._places: list[int] = []
        self._ties: list[tuple[int, int]] = []
        self._flattened: list[torch.Tensor] = []  # FSDP1's, which their modules may not have
        slots: dict[int, int] = {}
        for place, tensor in enumerate(found.tensors):
            if (first := slots.setdefault(id(tensor), place)) != place:
                self._ties.append((first, place))
        for name in self.numbers:
            tensor = inspection.tensors[name]
            if is_flattened(tensor):
                self._places.append(len(found.tensors) + len(self._flattened))
                self._flattened.append(tensor)
            elif id(tensor) in slots:
                self._places.append(slots[id(tensor)])
            else:
                return  # `state_dict` computes it.
        self._outline = found.outline

    def _unshard(self, scope: Scope) -> tuple[Unsharded, dict[int, tuple[Holding, torch.Tensor]]]:
        """Returns the unwrapped model, and each placeholder's holding and original by its id."""
        replaced: defaultdict[nn.Module, dict[str, nn.Parameter | None]] = defaultdict(dict)
        actual = dict(self._restore(replaced, scope))
        model = unwrap_within(self._model, scope, replaced)
        if scope is None and (cause := why_partial(model, for_writing=False)):
            raise UsageError(f"{cause}, so from_module cannot send it; {_advice(cause)}")
        whole = live_tensors(model)
        if self._recognise:
            _drop_extras(whole, model, actual)
        return Unsharded(model, whole), actual

    def _inspect(self) -> _Inspection:
        unsharded, actual = self._unshard(None)
        tensors, holdings = {}, {}
        for name, tensor in unsharded.tensors.items():
            holding, tensors[name] = actual.get(id(tensor)) or (_holding_of(name, tensor), tensor)
            holdings[name] = holding
        return _Inspection(unsharded, tensors, holdings)

    def _restore(
        self, replaced: Mapping[nn.Module, dict[str, nn.Parameter | None]], scope: Scope
    ) -> Iterator[tuple[int, tuple[Holding, torch.Tensor]]]:
        """Fills `replaced` with placeholders. Gives each one's id, its holding and its original."""
        placeholders: dict[int, nn.Parameter] = {}  # by the original's id, so that ties are kept
        modules: list[tuple[str, Any]] = list(modules_in(self._model, scope))
        for _, wrapper in modules:
            for holding, original, names in flattened_by(wrapper):
                replaced[wrapper.module]["_flat_param"] = None
                whole = placeholders[id(original)] = _placeholder(holding, original)
                if self._recognise and self._recognise(names[0][0], original):
                    vars(whole).clear()
                for module, name in names:
                    replaced[module][name] = whole
                yield id(whole), (holding, original)

        for path, module in modules:
            for name, parameter in module._parameters.items():
                if parameter is None or name in replaced.get(module, ()):
                    continue
                if id(parameter) not in placeholders:
                    packed = self._recognise(module, parameter) if self._recognise else None
                    if packed is None and not is_partitioned(parameter):
                        continue
                    held = packed or Zero3Holding(f"{path}.{name}".lstrip("."), parameter)
                    whole = placeholders[id(parameter)] = _placeholder(held, parameter)
                    if packed:
                        vars(whole).clear()
                    yield id(whole), (held, parameter)
                replaced[module][name] = placeholders[id(parameter)]


def _placeholder(holding: Holding, original: torch.Tensor) -> nn.Parameter:
    """Makes a meta parameter with the whole shape.

    It keeps the attributes that other libraries have set, so that what they have sliced or packed
    is still refused.
    """
    whole = torch.empty(holding.shape, dtype=holding.dtype_of(original), device="meta")
    parameter = nn.Parameter(whole, original.requires_grad)
    marks = vars(original).items()
    vars(parameter).update(it for it in marks if not it[0].startswith(("ds_", "_fsdp_")))
    return parameter


def _drop_extras(
    tensors: dict[str, torch.Tensor], model: nn.Module, placeholders: Collection[int]
) -> None:
    """Drops what a layer with a packed weight adds to its `state_dict`, such as its scales."""
    paths = {
        name.rpartition(".")[0] + "." for name, it in tensors.items() if id(it) in placeholders
    }
    own = {id(it) for it in chain(model.parameters(), model.buffers())}
    for name in [name for name, it in tensors.items() if id(it) not in own]:
        if name.startswith(tuple(paths)):
            del tensors[name]


def _holding_of(name: str, tensor: torch.Tensor) -> Holding:
    if not is_dtensor(tensor):
        return Holding(tensor.shape)
    from weightcast._adapters._dtensor import DTensorHolding

    return DTensorHolding(name, tensor)


def _advice(cause: str) -> str:
    if "FullyShardedDataParallel" in cause:
        return "pass the outermost FullyShardedDataParallel, and not a module inside it"
    return "make each whole weight, and send it with from_stream"
