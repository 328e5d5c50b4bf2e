"""Converts between a transformers model's live tensors and its checkpoint's, by its own rules.

transformers renames, fuses and splits tensors as it loads them, and undoes that as it saves. Both
directions are traced here, so this file has no table of architectures. Every use of transformers'
private interfaces is in this file.

Those interfaces change between releases. One that is missing or takes other arguments is refused by
`_private_interfaces`, and one whose meaning has changed by `check_against_saving`.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from weightcast._adapters._saving import Saved, sources_like, trace_saving
from weightcast._adapters._spelling import checkpoint_names, respelling
from weightcast._adapters._unwrap import shallow_copy, unwrap
from weightcast._config import config_text
from weightcast._errors import UsageError
from weightcast._tracing._regions import Composite, Region
from weightcast._tracing._tracer import Tracer

_OLDEST_RELEASE = (5, 0)

_log = logging.getLogger("weightcast")


def _is_pretrained_model(module: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def is_transformers_model(model: nn.Module) -> bool:
    return _is_pretrained_model(unwrap(model))


def transformers_models_in(model: nn.Module) -> list[Any]:
    """The model if it is one of transformers', or else the outermost such models inside it."""
    if _is_pretrained_model(model):
        return [model]
    return [it for child in model.children() for it in transformers_models_in(child)]


def warn_of_wrapper(model: nn.Module) -> None:
    """Warns if `model` is an unknown wrapper around one transformers model, and gives its path."""
    inside = transformers_models_in(model)
    if len(inside) == 1 and inside[0] is not model:
        path = next(name for name, it in model.named_modules() if it is inside[0])
        _log.warning(
            "from_module was given a %s, so its tensors travel under its own names, which only "
            "another %s takes; for a server or a transformers engine, pass the %s inside it, `.%s`",
            *(type(it).__name__ for it in (model, model, inside[0])),
            path,
        )


def config_of(model: nn.Module) -> str:
    """The config of the transformers model that this is or wraps, or "" unless there is one."""
    texts = {config_text(it.config) for it in transformers_models_in(model)}
    return texts.pop() if len(texts) == 1 else ""


def unquantised(model: nn.Module) -> nn.Module:
    """A shallow copy that is saved by the architecture's rules, without those of its quantiser."""
    return shallow_copy(model, hf_quantizer=None)


def initialiser_of(module: nn.Module) -> Any:
    """The function that initialises each module inside a transformers model, or None."""
    return getattr(module, "_init_weights", None) if _is_pretrained_model(module) else None


def missing_from_checkpoint(model: nn.Module) -> set[int]:
    """The ids of the parameters that `from_pretrained` did not find, and so initialised.

    transformers marks each parameter that it loads, and each module that it visits. A deep copy
    loses the parameters' marks, and gives no result. The program may have loaded a parameter since,
    so one counts only if it was written just once and its values still look newly initialised.
    """

    def is_marked(it: object) -> bool:
        return bool(vars(it).get("_is_hf_initialized"))

    return {
        id(parameter)
        for pretrained in transformers_models_in(model)
        if any(map(is_marked, pretrained.parameters()))
        for module in filter(is_marked, pretrained.modules())
        for parameter in module.parameters(recurse=False)
        if not is_marked(parameter) and not parameter.is_inference() and parameter._version == 1
        if _is_like_initial(parameter, pretrained.config.get_text_config())
    }


def _is_like_initial(parameter: torch.Tensor, config: Any) -> bool:
    """Whether the parameter is constant, or has about the config's `initializer_range` as std."""
    sample = parameter.detach().flatten()[: 2**20].float()
    if len(sample) < 2 or not (deviation := sample.std().item()):
        return True
    initial = getattr(config, "initializer_range", None) or 0.02
    return bool(abs(deviation / initial - 1) < 4 / len(sample) ** 0.5 + 2**-8)


def _unsupported(reason: str) -> UsageError:
    import transformers

    return UsageError(
        f"this adapter does not support transformers {transformers.__version__}: {reason}. Install "
        "a release that docs/support.md lists as tested, or use from_stream and into_loader"
    )


@contextlib.contextmanager
def _private_interfaces() -> Iterator[None]:
    try:
        yield
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        reason = f"its loading code is not as expected ({type(error).__name__}: {error})"
        raise _unsupported(reason) from error


@dataclass
class Recipe:
    """How loading makes the live tensor `target`, and any siblings, of checkpoint tensors."""

    model: Any
    target: str
    converter: Any  # None if the one input is only renamed
    inputs: dict[str, str | None] = field(default_factory=dict)  # name -> the pattern it matched

    def apply(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            (name,) = self.inputs
            return {self.target: tensors[name]}
        converter = copy.deepcopy(self.converter)  # add_tensor stores inputs in the converter
        with _private_interfaces():
            for name, pattern in self.inputs.items():
                converter.add_tensor(self.target, name, pattern, tensors[name])
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


class Conversion:
    """The identity conversion, for a plain module whose checkpoint is its `state_dict`."""

    def saved_names(self, live: Mapping[str, torch.Tensor]) -> list[str]:
        """The live tensors that a checkpoint has."""
        return list(live)

    def kept_in_float32(self, names: Collection[str], dtype: torch.dtype) -> set[str]:
        """The live tensors that loading the model as `dtype` would not round."""
        return set()

    def as_saved(self, live: Mapping[str, torch.Tensor]) -> Saved:
        """What saving would make of these live tensors. Their data is not used."""
        return Saved({name: Composite.whole(name, it.shape) for name, it in live.items()}, [])

    def recipes(self, offered: Collection[str], live: Mapping[str, torch.Tensor]) -> list[Recipe]:
        """How the offered tensors would be loaded. Those that the model lacks are left out."""
        return [Recipe(None, name, None, {name: None}) for name in offered if name in live]

    def check_against_saving(
        self, recipes: Sequence[Recipe], live: Mapping[str, torch.Tensor]
    ) -> None:
        """Refuses recipes that put an element elsewhere than saving takes it from."""


def _is_unmoved(region: Region) -> bool:
    sides = enumerate(zip(region.extent, region.source_dims, strict=True))
    is_upright = all(size == 1 or along == dim for dim, (size, along) in sides)
    return is_upright and region.offset == region.source_offset


def conversion_of(model: nn.Module) -> Conversion:
    return _TransformersConversion(model) if is_transformers_model(model) else Conversion()


class _TransformersConversion(Conversion):
    """The conversion that `save_pretrained` and `from_pretrained` apply."""

    def __init__(self, model: nn.Module) -> None:
        import transformers

        if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _OLDEST_RELEASE:
            raise _unsupported("it is older than {}.{}".format(*_OLDEST_RELEASE))
        self._model: Any = unwrap(model)
        with _private_interfaces():
            is_sliced = self._model.tp_size not in (None, 1)
        if is_sliced:
            raise UsageError(
                "transformers' tp_plan slices parameters without recording where they lie; shard "
                "the model with DTensor, or use from_stream and into_loader"
            )

    @_private_interfaces()
    def saved_names(self, live: Mapping[str, torch.Tensor]) -> list[str]:
        """Leaves out the second name of a tied weight, and constants that are not saved."""
        ties = self._model.get_expanded_tied_weights_keys(all_submodels=True)
        constants = self._model._keys_to_ignore_on_save or ()
        return [
            name
            for name, tensor in live.items()
            if not (name in ties and live.get(ties[name]) is tensor)
            and not (name in constants and not tensor.requires_grad)
        ]

    @_private_interfaces()
    def kept_in_float32(self, names: Collection[str], dtype: torch.dtype) -> set[str]:
        patterns = [it.replace("*", ".*") for it in self._model._get_dtype_plan(dtype)]
        return {name for name in names if any(re.search(it, name) for it in patterns)}

    def as_saved(self, live: Mapping[str, torch.Tensor]) -> Saved:
        with _private_interfaces():
            self._revert({})  # With no tensors, a failure is not a converter's.
        saved = trace_saving(live, self._revert, self._converted_together)
        return saved.renamed(self._respelling(saved.names(), live))

    @_private_interfaces()
    def _converted_together(self, names: Collection[str]) -> list[list[str]]:
        """Groups live tensors by the converter that saves them. Renamed ones are left out."""
        from transformers import core_model_loading as loading

        reverses = [it.reverse_transform() for it in reversed(self._saving_rules())]
        converters = [it for it in reverses if isinstance(it, loading.WeightConverter)]
        groups: dict[str, list[str]] = {}
        for name in names:
            target, pattern = loading.rename_source_key(name, [], converters)
            if pattern is not None:
                groups.setdefault(target, []).append(name)
        return list(groups.values())

    def check_against_saving(
        self, recipes: Sequence[Recipe], live: Mapping[str, torch.Tensor]
    ) -> None:
        """`recipes` imitates transformers' loader, so it must undo the real saving code."""
        with _private_interfaces():
            self._revert({})
        with Tracer() as tracer:
            try:
                saved = self._revert(
                    sources_like(tracer, {name: live[name] for name in self.saved_names(live)})
                )
            except Exception:
                return  # Saving needs the values, so it gives no boxes to compare.
            for recipe in recipes:
                if not saved.keys() >= recipe.inputs.keys():
                    continue
                for target, tensor in recipe.apply(saved).items():
                    made = tracer.composite(tensor)
                    for region in made.regions if made else ():
                        if live[region.source] is not live[target] or not _is_unmoved(region):
                            raise _unsupported(
                                f"{target} of {type(self._model).__name__} would not be loaded to "
                                "the place that it is saved from"
                            )

    def _revert(self, live: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        revert: Any = revert_weight_conversion
        model = shallow_copy(self._model, _weight_conversions=self._saving_rules())
        return dict(revert(model, dict(live)))

    def _saving_rules(self) -> list[Any]:
        """The architecture's rules, and not only those that this process's loading has used.

        They are copies, because reversing a converter edits its patterns.
        """
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        used = getattr(self._model, "_weight_conversions", None)
        if used is not None and getattr(self._model, "hf_quantizer", None) is not None:
            return list(copy.deepcopy(used))  # The quantiser has added rules of its own.
        # Whether a checkpoint has a prefix is for `_respelling` to find, if it can be read.
        prefixes = [] if self._published else used or []
        kept = [(it.source_patterns, getattr(it, "scope_prefix", None)) for it in prefixes]
        return [
            copy.deepcopy(it)
            for it in get_model_conversion_mapping(self._model, add_legacy=False)
            if not isinstance(it, getattr(loading, "PrefixChange", ()))
            or (it.source_patterns, getattr(it, "scope_prefix", None)) in kept
        ]

    @functools.cached_property
    def _published(self) -> set[str]:
        return checkpoint_names(self._model.config)

    def _respelling(self, names: list[str], live: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """The names that the config's checkpoint spells in another way, with that spelling."""
        if not self._published or self._published.issuperset(names):
            return {}
        ours, theirs = self.recipes(names, live), self.recipes(self._published, live)
        stored = {it.target: min(it.inputs) for it in theirs if it.converter is None}
        if all(target == name for target, name in stored.items()):
            return {}  # It was saved under the live names, which servers need not know.
        pairs = {
            min(it.inputs): stored[it.target]
            for it in ours
            if it.converter is None and it.target in stored
        }
        base = f"{self._model.base_model_prefix}."
        if all(a in (b, base + b) or b == base + a for a, b in pairs.items()):
            return {}  # Every loader takes these with or without the base model's prefix.

        spelt = respelling([it for it in names if it not in self._published], pairs)
        before = {it.target: [spelt.get(name, name) for name in it.inputs] for it in ours}
        after = self.recipes([spelt.get(name, name) for name in names], live)
        return spelt if before == {it.target: list(it.inputs) for it in after} else {}

    @_private_interfaces()
    def recipes(self, offered: Collection[str], live: Mapping[str, torch.Tensor]) -> list[Recipe]:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(self._model)
        renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in rules if isinstance(it, loading.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        scope: Any = self._model.base_model_prefix, live  # Releases differ in the keywords.

        fused: dict[str, Recipe] = {}
        renamed: list[Recipe] = []
        for name in sorted(offered, key=loading.dot_natural_key):  # expert 2 before expert 10
            target, pattern = loading.rename_source_key(name, renamings, converters, *scope)
            if target not in live:  # perhaps it is spelt as the live tensor is
                target, pattern = loading.rename_source_key(name, [], [], *scope)
            if target not in live:
                continue
            if pattern is None:
                renamed.append(Recipe(self._model, target, None, {name: None}))
            else:
                recipe = fused.setdefault(target, Recipe(self._model, target, by_pattern[pattern]))
                recipe.inputs[name] = pattern
        return [*renamed, *fused.values()]
