"""A rollout that updates an `nn.Module` in place."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from weightcast import _core
from weightcast._adapters._constants import wrong_constants
from weightcast._adapters._conversion import (
    Recipe,
    config_of,
    conversion_of,
    is_transformers_model,
    missing_from_checkpoint,
    transformers_models_in,
)
from weightcast._adapters._converted import Converted, sent_as
from weightcast._adapters._saving import Saved
from weightcast._adapters._unwrap import live_tensors, unwrap
from weightcast._adapters._whole import merged_adapters, why_partial, why_unreadable
from weightcast._config import check_config
from weightcast._devices import gpu_of, is_same_memory
from weightcast._errors import UsageError
from weightcast._layout import Parameter
from weightcast._names import Names, list_of_names
from weightcast._roles import Rollout
from weightcast._tensors import Shard, TensorSpec
from weightcast._text import abridged
from weightcast._tracing._regions import Composite
from weightcast._tracing._tracer import Tracer


def into_module(
    model: nn.Module,
    *,
    frozen: Sequence[str] = (),
    initial_version: int | None = None,
    config_differences: Sequence[str] = (),
    pause: Callable[[], object] | None = None,
    invalidate_caches: Callable[[], object] | None = None,
    resume: Callable[[int], object] | None = None,
) -> Rollout:
    """Returns a Rollout that writes each update into the model's own parameters and buffers.

    It accepts what `from_module` sends of a model of the same architecture, in float32, bfloat16 or
    float16. An update or a check is refused if one of the model's tensors has been moved, cast or
    replaced since the Broadcaster was made.

    Args:
        frozen: Tensors that keep their values, by the checkpoint's names. `*` matches any text.
            The program must have loaded these itself.
        initial_version: The version that the model holds already. Without it, the gate stays closed
            until the first update.
        config_differences: Fields of a transformers model's config that differ from the trainer's
            on purpose.
        pause, invalidate_caches, resume: As in `Rollout`.
    """
    engine = _Engine(model, frozen, config_differences)
    return Rollout(
        get_parameters=engine.bind,
        frozen=frozen,
        initial_version=initial_version,
        check_config=engine.check_config,
        target_ready=engine.check_bound,
        pause=pause,
        invalidate_caches=invalidate_caches,
        resume=resume,
        gpu=engine.gpu,
    )


def into_transformers(
    model: nn.Module,
    *,
    frozen: Sequence[str] = (),
    initial_version: int | None = None,
    config_differences: Sequence[str] = (),
    pause: Callable[[], object] | None = None,
    invalidate_caches: Callable[[], object] | None = None,
    resume: Callable[[int], object] | None = None,
) -> Rollout:
    """Like `into_module`, but raises UsageError unless the model is a transformers model.

    It accepts the names that `from_pretrained` does: the checkpoint's or the live ones, with or
    without a tied head or the base model's prefix.
    """
    if not is_transformers_model(model):
        raise UsageError(
            f"{type(model).__name__} is not a transformers PreTrainedModel; use into_module"
        )
    return into_module(
        model,
        frozen=frozen,
        initial_version=initial_version,
        config_differences=config_differences,
        pause=pause,
        invalidate_caches=invalidate_caches,
        resume=resume,
    )


class _Engine:
    def __init__(
        self, model: nn.Module, frozen: Sequence[str], config_differences: Sequence[str]
    ) -> None:
        self.gpu = gpu_of(_writable_tensors(model).values())
        self._model = model
        self._conversion = conversion_of(model)
        self._frozen = Names("frozen", frozen)
        self._differences = list_of_names("config_differences", config_differences)
        self._bound: dict[str, torch.Tensor] = {}
        self._trainer_config = ""
        # `tie_word_embeddings` may differ if the trainer sends both tensors. `bind` finds that out.
        self._tying_matters = False

    def check_config(self, trainer: str) -> None:
        self._trainer_config = trainer
        if trainer and (own := config_of(self._model)):
            excused = [] if self._tying_matters else ["tie_word_embeddings"]
            check_config(trainer, own, self._differences + excused)

    def bind(self, offered: Sequence[TensorSpec]) -> list[Parameter]:
        live = _writable_tensors(self._model)
        self._check_constants()
        self._bound = {name: tensor.detach() for name, tensor in live.items()}
        specs = {spec.name: spec for spec in offered}

        parameters = []
        views: dict[str, Composite] = {}
        viewed: list[Recipe] = []
        fed: set[str] = set()
        for recipe in self._conversion.recipes(specs, live):
            if recipe.target in fed:
                continue  # offered in two spellings; the plan reports the second as unwanted
            inputs = [specs[name] for name in recipe.inputs]
            made = self._trace(recipe, inputs)
            fed |= made.keys()
            composites = {name: it for name, it in made.items() if it}
            if len(composites) < len(made):
                runtime = {name: self._bound[name] for name in made}
                parameters.append(Converted(recipe, runtime).parameter(inputs))
            elif made:
                views |= composites
                viewed.append(recipe)
        self._conversion.check_against_saving(viewed, live)

        ties: defaultdict[int, list[Parameter]] = defaultdict(list)
        for name, made_of in views.items():
            ties[id(live[name])].append(self._in_place(name, made_of, specs))
        for tied in ties.values():
            self._check_tie(tied)
            parameters += tied

        # Ask for the other tensors by their checkpoint names. The plan reports them unless frozen.
        covered = {id(live[name]) for name in fed}
        rest = [it for it in self._conversion.saved_names(live) if id(live[it]) not in covered]
        parameters += self._as_saved(rest, specs)
        if len(fed & self._embedding_names(live)) < 2:
            self._tying_matters = True
            self.check_config(self._trainer_config)
        self._check_frozen(parameters, list(specs), live)
        return parameters

    def check_bound(self) -> None:
        if merged := merged_adapters(self._model):
            raise UsageError(
                f"{merged[0]} has its adapter merged, so it would not apply the one that an update "
                "writes; call unmerge_adapter() first"
            )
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

    def _embedding_names(self, live: Mapping[str, torch.Tensor]) -> set[str]:
        """The names of the input and output embeddings."""
        weights = set()
        for model in transformers_models_in(self._model):
            with contextlib.suppress(NotImplementedError, AttributeError):
                ends = model.get_input_embeddings(), model.get_output_embeddings()
                weights |= {id(it.weight) for it in ends}
        return {name for name, tensor in live.items() if id(tensor) in weights}

    def _check_constants(self) -> None:
        on_purpose = Names("config_differences", self._differences)
        if wrong := [it for it in wrong_constants(unwrap(self._model)) if it not in on_purpose]:
            raise UsageError(
                f"no update writes {abridged(wrong)}, and the values there are not those that the "
                "model computes, as after `to_empty`; build the model on a real device. Only if "
                "you changed such a buffer on purpose, name it in `config_differences`"
            )

    def _check_frozen(
        self, parameters: Sequence[Parameter], offered: list[str], live: Mapping[str, torch.Tensor]
    ) -> None:
        """Refuses `frozen` names that match nothing, or that would keep random initial values."""
        names = [tensor.spec.name for parameter in parameters for tensor in parameter.canonical]
        if unmatched := self._frozen.unmatched(names):
            advice = f"spell it as the trainer does, like {abridged(names[-1:])}"
            raise UsageError(
                f"`frozen` has {unmatched[0]}, which names no tensor of this model; "
                f"{_core.explain_names(offered, names) or advice}"
            )
        missing = missing_from_checkpoint(unwrap(self._model))
        random = [
            tensor.spec.name
            for parameter in parameters
            for tensor in parameter.canonical
            if tensor.spec.name in self._frozen and id(live[parameter.name]) in missing
        ]
        if random:
            raise UsageError(
                f"`frozen` would keep {abridged(random)} at random values, because from_pretrained "
                "did not load them; load them with load_state_dict, or let the trainer send them"
            )

    def _trace(self, recipe: Recipe, inputs: Sequence[TensorSpec]) -> dict[str, Composite | None]:
        """Each output of the recipe, with its boxes if it can be written through views.

        There are none if the recipe fails on these inputs, or a shape differs.
        """
        try:
            with Tracer() as tracer:
                made = recipe.apply(
                    {it.name: tracer.source(it.name, it.dtype, it.shape) for it in inputs}
                )
            fits = all(tensor.shape == self._bound[name].shape for name, tensor in made.items())
        except UsageError:
            raise
        except Exception:
            return {}
        return {name: tracer.composite(tensor) for name, tensor in made.items()} if fits else {}

    def _in_place(
        self, name: str, made_of: Composite, specs: Mapping[str, TensorSpec]
    ) -> Parameter:
        shards = []
        for region in made_of.regions:
            spec, box = specs[region.source], region.reversed(name)
            view = box.view_of(self._bound[name])
            shards.append(
                Shard(spec.name, spec.shape, box.offset, view, dtype=sent_as(view.dtype, spec))
            )
        return Parameter.from_shards(name, shards)

    def _as_saved(self, names: list[str], specs: Mapping[str, TensorSpec]) -> Iterator[Parameter]:
        live = {name: self._bound[name] for name in names}
        shards: defaultdict[str, list[Shard]] = defaultdict(list)
        saved = self._conversion.as_saved(live) if live else Saved({}, [])
        for name, whole in saved.composites.items():
            for region in whole.regions:
                view = region.view_of(self._bound[region.source])
                dtype = sent_as(view.dtype, specs.get(name))
                shards[region.source].append(
                    Shard(name, tuple(whole.shape), region.offset, view, dtype=dtype)
                )
        for name, its_shards in shards.items():
            yield Parameter.from_shards(name, its_shards)
        for untraced in saved.untraced:
            for recipe in self._conversion.recipes(untraced.outputs, self._bound):
                inputs = [untraced.outputs[name] for name in recipe.inputs]
                runtime = {name: self._bound[name] for name in untraced.inputs}
                yield Converted(recipe, runtime).parameter(inputs)

    def _check_tie(self, tied: list[Parameter]) -> None:
        """Refuses a partly frozen tie, because an update compares only the tensors it sends."""
        names = [tensor.spec.name for parameter in tied for tensor in parameter.canonical]
        if len(tied) > 1 and len({name in self._frozen for name in names}) > 1:
            raise UsageError(f"this model ties {' and '.join(names)}; freeze all or none")


def _writable_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    def refuse(cause: str) -> UsageError:
        return UsageError(
            f"{cause}, so it cannot be written in place; load the whole model onto one device, or "
            "use into_loader"
        )

    if cause := why_partial(model, for_writing=True):
        raise refuse(cause)
    live = live_tensors(model)
    for name, tensor in live.items():
        if cause := why_unreadable(tensor):
            raise refuse(f"{name} {cause}")
    return live
