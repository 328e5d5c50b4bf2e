"""A rollout that updates a transformers model in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import nn

from weightcast._adapters._conversion import Conversion, Recipe, is_transformers_model
from weightcast._adapters._patchwork import Patchwork
from weightcast._adapters._transformers_layouts import Converted, Tied
from weightcast._adapters._unwrap import live_tensors
from weightcast._devices import gpu_of, is_same_memory
from weightcast._errors import UsageError
from weightcast._layout import Parameter
from weightcast._names import Names
from weightcast._roles import Rollout
from weightcast._tensors import CASTABLE, Shard, TensorSpec

T = TypeVar("T", Patchwork, torch.Tensor)


def into_transformers(
    model: nn.Module,
    *,
    frozen: Sequence[str] = (),
    initial_version: int | None = None,
    pause: Callable[[], object] | None = None,
    invalidate_caches: Callable[[], object] | None = None,
    resume: Callable[[int], object] | None = None,
) -> Rollout:
    """Writes each update into the model's own parameters and persistent buffers.

    It takes what `from_pretrained` would: the checkpoint's names or the live ones, with or without
    a tied head or the base model's prefix, in any of float32, bfloat16 and float16. An update or
    a check is refused if a tensor of the model has been rebound since the Broadcaster was made.

    Args:
        frozen: Tensors that keep their values, by the checkpoint's names. `*` matches any text.
        initial_version: Says that the model is loaded. Otherwise the first update opens the gate.
        pause, invalidate_caches, resume: As in `Rollout`.
    """
    if not is_transformers_model(model):
        raise UsageError(
            f"{type(model).__name__} is not a transformers PreTrainedModel; pass the one that it "
            "wraps, or use into_loader"
        )
    engine = _Engine(model, frozen)
    return Rollout(
        get_parameters=engine.bind,
        frozen=frozen,
        initial_version=initial_version,
        target_ready=engine.check_bound,
        pause=pause,
        invalidate_caches=invalidate_caches,
        resume=resume,
        gpu=engine.gpu,
    )


class _Engine:
    def __init__(self, model: nn.Module, frozen: Sequence[str]) -> None:
        self._model = model
        self._conversion = Conversion(model)
        self._frozen = Names("frozen", frozen)
        self._bound: dict[str, torch.Tensor] = {}

        live = live_tensors(model)
        for name, tensor in live.items():
            if tensor.is_meta or type(tensor.detach()) is not torch.Tensor:
                raise UsageError(
                    f"{name} is offloaded, sharded or packed, so it cannot be written in place; "
                    "load the whole model onto one device, or use into_loader"
                )
        self.gpu = gpu_of(live.values())

    def bind(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        live = live_tensors(self._model)
        self._bound = {name: tensor.detach() for name, tensor in live.items()}
        specs = {spec.name: spec for spec in offered}

        parameters = []
        views: dict[str, Patchwork] = {}
        fed: set[str] = set()
        for recipe in self._conversion.recipes(specs, live):
            if recipe.target in fed:
                continue  # offered in two spellings; the plan reports the second as unwanted
            inputs = [specs[name] for name in recipe.inputs]
            patchworks = {it.name: Patchwork.whole(it.name, it.shape) for it in inputs}
            if made := self._try(recipe, patchworks):
                views |= made
                fed |= made.keys()
            elif blanks := self._try(recipe, {it.name: _blank(it) for it in inputs}):
                runtime = {name: self._bound[name] for name in blanks}
                parameters.append(Converted(recipe, runtime).parameter(inputs))
                fed |= blanks.keys()

        shapes = {name: spec.shape for name, spec in specs.items()}
        self._conversion.check_against_saving(views, shapes, live)

        ties: defaultdict[int, list[Parameter]] = defaultdict(list)
        for name, made_of in views.items():
            ties[id(live[name])].append(self._in_place(name, made_of, specs))
        parameters += [self._tie(twins) for twins in ties.values()]

        # The rest are wanted under their checkpoint's names: the plan reports any not frozen.
        covered = {id(live[name]) for name in fed}
        rest = [it for it in self._conversion.saved_names(live) if id(live[it]) not in covered]
        parameters += self._as_saved(rest, specs)
        self._check_frozen(parameters)
        return parameters

    def check_bound(self) -> None:
        live = live_tensors(self._model)
        for name in sorted(live.keys() | self._bound.keys()):
            now, then = live.get(name), self._bound.get(name)
            if (
                now is None
                or then is None
                or now.dtype != then.dtype
                or not is_same_memory(now, then)
            ):
                raise UsageError(
                    f"the model's {name} is not the memory that updates write: it was moved, cast, "
                    "replaced, added or removed. Change it in place, or make new Broadcasters"
                )

    def _check_frozen(self, parameters: Sequence[Parameter]) -> None:
        """With several spellings about, a name that freezes nothing is an easy mistake."""
        names = [tensor.spec.name for parameter in parameters for tensor in parameter.canonical]
        if unmatched := self._frozen.unmatched(names):
            raise UsageError(
                f"`frozen` has {unmatched[0]}, which names no tensor of this model; spell it as "
                f"the trainer does, like {names[-1]}"
            )

    def _try(self, recipe: Recipe, inputs: Mapping[str, T]) -> dict[str, T]:
        """What the recipe makes, if it works on these stand-ins and that fits the model."""
        try:
            made = recipe.apply(inputs)
            fits = all(tensor.shape == self._bound[name].shape for name, tensor in made.items())
        except UsageError:
            raise
        except Exception:
            return {}
        return made if fits else {}

    def _in_place(
        self, name: str, made_of: Patchwork, specs: Mapping[str, TensorSpec]
    ) -> Parameter:
        shards = []
        for patch in made_of.patches:
            spec, box = specs[patch.source], patch.reversed(name)
            view = box.view_of(self._bound[name])
            shards.append(
                Shard(spec.name, spec.shape, box.offset, view, dtype=_sent_as(view, spec))
            )
        return Parameter.from_shards(name, shards)

    def _as_saved(self, names: list[str], specs: Mapping[str, TensorSpec]) -> Iterator[Parameter]:
        live = {name: Patchwork.whole(name, self._bound[name].shape) for name in names}
        shards: defaultdict[str, list[Shard]] = defaultdict(list)
        for name, whole in (self._conversion.as_saved(live) if live else {}).items():
            for patch in whole.patches:
                view = patch.view_of(self._bound[patch.source])
                dtype = _sent_as(view, specs.get(name))
                shards[patch.source].append(
                    Shard(name, tuple(whole.shape), patch.offset, view, dtype=dtype)
                )
        return (Parameter.from_shards(name, its_shards) for name, its_shards in shards.items())

    def _tie(self, twins: list[Parameter]) -> Parameter:
        """One parameter for a tensor that is offered under one name, or several."""
        first = twins[0]
        if len(twins) == 1:
            return first
        canonical = [tensor for twin in twins for tensor in twin.canonical]
        names = [tensor.spec.name for tensor in canonical]
        frozen = {name in self._frozen for name in names}
        alike = all(
            len(it.runtime) == 1 and it.runtime[0].is_set_to(first.runtime[0]) for it in twins
        )
        if len(frozen) > 1 or not alike:
            raise UsageError(
                f"this model ties {' and '.join(names)}, which differ in form or in being frozen; "
                "freeze all or none, or have the trainer `ignore` all but one"
            )
        return Parameter(first.name, canonical, first.runtime, Tied())


def _blank(spec: TensorSpec) -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device="meta")


def _sent_as(view: torch.Tensor, offer: TensorSpec | None) -> torch.dtype:
    """Declares the cast where there is one to declare. The plan reports any other difference."""
    return offer.dtype if offer and {offer.dtype, view.dtype} <= set(CASTABLE) else view.dtype
