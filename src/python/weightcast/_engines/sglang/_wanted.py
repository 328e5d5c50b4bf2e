"""What the gateway asks the trainer for, and in which dtypes.

The gateway cannot see a server's dtypes. So it asks for float32 for the small tensors that models
often keep in float32, and leaves any rounding to SGLang's loader.
"""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence

import torch

from weightcast import EngineError, LocalTensor, Parameter, TensorSpec
from weightcast._engines.sglang._buckets import Buckets, OnHost, Tied, groups_of
from weightcast._engines.sglang._encoder import FixedEncoder
from weightcast._engines.sglang._fit import ENCODER, HEAD, first_codes
from weightcast._engines.sglang._served import Served
from weightcast._tensors import CASTABLE, whole_tensor

_ROUTER = re.compile(r"(\.gate|\.wg|_gate|router\S*|weights_proj|\.score)\.weight$|gate_weight$")
_LARGE = re.compile(r"proj|embed|lm_head")
_EMBEDDING = re.compile(r"(embed_tokens|wte|embeddings)\.weight$")
_THIN = 32  # the most rows of a tensor that counts as a few vectors, such as a convolution


def parameters_for(
    models: Sequence[Served],
    offered: Sequence[TensorSpec],
    taken: Sequence[TensorSpec],
    buckets: Buckets,
) -> list[Parameter]:
    """Returns the gateway's parameters, one for each group of tensors that load together.

    Frozen tensors stay in their groups, so that the core refuses to freeze a part of one.
    """
    encoder, dtypes = FixedEncoder(models, taken), _Dtypes(models)
    tied = _tied(models, taken)
    parameters = []
    if tied:
        layout = Tied(buckets, tied[0].name)
        for spec in tied:
            canonical = [_cast(spec, dtypes.of(tied[0]))]
            parameters.append(Parameter(spec.name, canonical, [layout.memory], layout))
    for group in groups_of([spec for spec in offered if spec not in tied]):
        name, has_codes = group[0].name, first_codes(group) is not None
        canonical = [_cast(spec, dtypes.of(spec, has_codes)) for spec in group]
        parameters.append(Parameter(name, canonical, [], encoder if name in encoder else buckets))
    if any(served.is_float16 for served in models):
        parameters += list(_float16_copies(parameters))
    return parameters


class _Dtypes:
    def __init__(self, models: Sequence[Served]) -> None:
        self._wide = {name for served in models for name in _stored_wide(served)}
        self._is_float16 = all(served.is_float16 for served in models)

    def of(self, spec: TensorSpec, has_codes: bool = False) -> torch.dtype:
        if spec.dtype not in CASTABLE:
            return spec.dtype
        if spec.name in self._wide or spec.name.endswith("weight_scale_inv"):
            return torch.float32
        if has_codes:  # A quantised layer's loader refuses to round.
            return spec.dtype
        if _is_small(spec):
            return torch.float32
        return torch.float16 if self._is_float16 else spec.dtype


def _float16_copies(parameters: Sequence[Parameter]) -> Iterator[Parameter]:
    """Unused float16 copies of what a server will cast, so that the core checks for overflow."""
    for local in (local for parameter in parameters for local in parameter.canonical):
        if local.spec.dtype in (torch.float32, torch.bfloat16) and "_scale" not in local.spec.name:
            copy = _cast(local.parts[0].tensor, torch.float16)
            yield Parameter(f"{local.spec.name} in float16", [copy], [], OnHost())


def _cast(spec: TensorSpec, dtype: torch.dtype) -> LocalTensor:
    return dataclasses.replace(whole_tensor(spec), spec=dataclasses.replace(spec, dtype=dtype))


def _is_small(spec: TensorSpec) -> bool:
    if len(spec.shape) < 2 or _ROUTER.search(spec.name):
        return True
    return math.prod(spec.shape) <= _THIN * max(spec.shape) and not _LARGE.search(spec.name)


def _stored_wide(served: Served) -> list[str]:
    """The tensors that a checkpoint has in float32 beside narrower ones."""
    if not any(it.dtype in (torch.bfloat16, torch.float16) for it in served.stored.values()):
        return []
    return [name for name, spec in served.stored.items() if spec.dtype == torch.float32]


def _tied(models: Sequence[Served], offered: Sequence[TensorSpec]) -> list[TensorSpec]:
    """The embedding and the head, if the trainer sends both and the servers keep only one."""
    head = next((spec for spec in offered if HEAD.search(spec.name)), None)
    ties = [served.ties_embeddings for served in models] if head else []
    if head is None or not any(ties):
        return []
    if not all(ties):
        raise EngineError("only some of these servers tie their embeddings; give all one config")
    for spec in offered:
        is_embedding = _EMBEDDING.search(spec.name) and not ENCODER.search(spec.name)
        if is_embedding and spec.shape == head.shape:
            return [spec, head]
    raise EngineError(
        f"the server ties {head.name} to its embedding, and loads only that; send the embedding too"
    )
