"""Between a transformers model's live tensors and its checkpoint's, by transformers' own rules.

transformers renames, fuses and splits tensors as it loads them, and undoes that as it saves. Both
directions run here on patchworks. Every use of its private interfaces is in this file.
"""

from __future__ import annotations

import copy
import re
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from weightcast._adapters._patchwork import Patchwork
from weightcast._adapters._unwrap import twin_of, unwrap
from weightcast._errors import UsageError

T = TypeVar("T", Patchwork, torch.Tensor)


def is_transformers_model(model: nn.Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(unwrap(model), modeling.PreTrainedModel)


@dataclass
class Recipe:
    """How loading makes the live tensor `target`, and any siblings, of checkpoint tensors."""

    model: Any
    target: str
    converter: Any  # None if the one input is only renamed
    inputs: dict[str, str | None] = field(default_factory=dict)  # with the pattern that each met

    def apply(self, tensors: Mapping[str, T]) -> dict[str, T]:
        if self.converter is None:
            (name,) = self.inputs
            return {self.target: tensors[name]}
        converter = copy.deepcopy(self.converter)  # it collects its inputs
        for name, pattern in self.inputs.items():
            converter.add_tensor(self.target, name, pattern, tensors[name])
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: it[0] if isinstance(it, list) else it for name, it in made.items()}


class Conversion:
    def __init__(self, model: nn.Module) -> None:
        import transformers

        if int(transformers.__version__.partition(".")[0]) < 5:
            raise UsageError(
                f"this adapter needs transformers 5, not {transformers.__version__}; upgrade it, "
                "or use from_stream and into_loader"
            )
        self._model: Any = unwrap(model)
        if self._model._tp_size not in (None, 1):
            raise UsageError(
                "transformers' tp_plan slices parameters without recording where they lie; shard "
                "the model with DTensor, or use from_stream and into_loader"
            )

    def saved_names(self, live: Mapping[str, torch.Tensor]) -> list[str]:
        """The live tensors that a checkpoint has: not the second name of a tie, nor constants."""
        ties = self._model.get_expanded_tied_weights_keys(all_submodels=True)
        constants = self._model._keys_to_ignore_on_save or ()
        return [
            name
            for name, tensor in live.items()
            if not (name in ties and live.get(ties[name]) is tensor)
            and not (name in constants and not tensor.requires_grad)
        ]

    def kept_in_float32(self, names: Collection[str], dtype: torch.dtype) -> set[str]:
        """The live tensors that `from_pretrained(dtype=dtype)` would not round."""
        patterns = [it.replace("*", ".*") for it in self._model._get_dtype_plan(dtype)]
        return {name for name in names if any(re.search(it, name) for it in patterns)}

    def as_saved(self, live: Mapping[str, Patchwork]) -> dict[str, Patchwork]:
        """What `save_pretrained` would make of these live tensors."""
        from transformers.core_model_loading import revert_weight_conversion

        # Reversing a converter edits its patterns, so the model's own are kept out of reach.
        converters = copy.deepcopy(getattr(self._model, "_weight_conversions", None))
        revert: Any = revert_weight_conversion
        try:
            return dict(revert(twin_of(self._model, _weight_conversions=converters), dict(live)))
        except (TypeError, AttributeError, NotImplementedError) as error:
            raise UsageError(
                f"the checkpoint of {type(self._model).__name__} has tensors that are not views "
                f"of its parameters ({type(error).__name__}: {error}); convert them on the "
                "trainer, and send them with from_stream"
            ) from error

    def recipes(self, offered: Collection[str], live: Mapping[str, torch.Tensor]) -> list[Recipe]:
        """How `from_pretrained` would load these names. Those that it has no use for are left."""
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        rules = get_model_conversion_mapping(self._model)
        renamings = [it for it in rules if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in rules if isinstance(it, loading.WeightConverter)]
        by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
        scope: dict[str, Any] = {"prefix": self._model.base_model_prefix, "meta_state_dict": live}

        fused: dict[str, Recipe] = {}
        renamed: list[Recipe] = []
        for name in sorted(offered, key=loading.dot_natural_key):  # expert 2 before expert 10
            target, pattern = loading.rename_source_key(name, renamings, converters, **scope)
            if target not in live:  # perhaps it is spelt as the live tensor is
                target, pattern = loading.rename_source_key(name, [], [], **scope)
            if target not in live:
                continue
            if pattern is None:
                renamed.append(Recipe(self._model, target, None, {name: None}))
            else:
                recipe = fused.setdefault(target, Recipe(self._model, target, by_pattern[pattern]))
                recipe.inputs[name] = pattern
        return [*renamed, *fused.values()]
