"""Looks up a rank's tensors in a family's tables, where there is no converter to trace.

Two calls need the tables. `from_megatron` without a `converter` has no export code to run, since
megatron-core has none. `into_megatron` writes into the model, which no converter does.
"""

from __future__ import annotations

import functools
import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeAlias

from weightcast import Family, LocalTensor, Model, ModelError, TrainerSizes, built_in_families
from weightcast._config import ConfigSource, config_text, parse_config

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")


Section: TypeAlias = dict[str, LocalTensor]


class Tables:
    """One rank's tensors, under the names of Transformer Engine's spec with grouped experts."""

    def __init__(self, config: ConfigSource, family: str | Family | None, model: Any) -> None:
        self.config = config_text(config)
        checkpoint, self.fields = _open(config, self.config, family)
        self.family = checkpoint.family
        self.tp_rank, self.tp = _coordinate(model.pg_collection.tp)
        etp_rank, etp, ep_rank, ep = 0, 1, 0, 1
        if model.config.num_moe_experts:
            etp_rank, etp = _coordinate(model.pg_collection.expt_tp)
            ep_rank, ep = _coordinate(model.pg_collection.ep)

        # With a single stage, layers have their global numbers. The tables' rank order need not be
        # the model's, so dense and expert tensors each come from a rank with the right coordinates.
        sizes = TrainerSizes(tp=self.tp, dp=etp * ep, ep=ep, etp=etp)
        held_by = functools.cache(lambda rank: checkpoint.trainer_tensors(sizes, rank))

        self.first_stage: Section = {}
        self.layers: dict[int, Section] = defaultdict(dict)
        self.last_stage: Section = {}
        for first, dense, expert in zip(
            held_by(0), held_by(self.tp_rank), held_by(etp_rank + etp * ep_rank), strict=True
        ):
            name = dense.spec.name
            if match := _LAYER.fullmatch(name):
                self.layers[int(match[1])][match[2]] = expert if ".experts." in name else dense
            else:
                # The model pads its vocabulary as it likes. Only rank 0 is sure to have a part.
                section = self.last_stage if self.layers else self.first_stage
                section[name] = first if name in (EMBEDDING, HEAD) else dense


def _coordinate(group: Any) -> tuple[int, int]:
    return (0, 1) if group is None else (group.rank(), group.size())


def _open(
    config: ConfigSource, text: str, family: str | Family | None
) -> tuple[Model, Mapping[str, Any]]:
    # Passing a Family skips the check of the config's type. The live model is checked instead.
    family = next((known for known in built_in_families() if known.name == family), family)
    fields = parse_config(text)
    try:
        if isinstance(config, str | os.PathLike) and not fields.get("quantization_config"):
            return Model.open(config, family), fields
        return Model.parse(unquantised(text), family), fields
    except ModelError as error:
        raise ModelError(
            f"{error}. With the framework's `converter`, from_megatron needs no family"
        ) from None


def unquantised(config: str) -> str:
    """Megatron holds floats, whatever form the checkpoint and the engines keep them in."""
    return json.dumps({k: v for k, v in json.loads(config).items() if k != "quantization_config"})
