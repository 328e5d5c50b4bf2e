"""What Megatron wraps a model chunk in: DistributedDataParallel, Float16Module and the like."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from weightcast import ModelError, UsageError


def _nesting(chunk: object) -> Iterator[Any]:
    """The wrappers from the outermost in, and last the model."""
    while isinstance(chunk, torch.nn.Module):
        yield chunk
        chunk = getattr(chunk, "module", None)


def unwrap(chunks: Sequence[torch.nn.Module]) -> list[Any]:
    """This rank's models, in the order of their virtual stages."""
    if not chunks:
        raise UsageError("there are no model chunks; give all of this rank's")
    models = sorted(map(_unwrap, chunks), key=_stage_of)
    stages = list(map(_stage_of, models))
    count = language_models_in(models[0])[0].config.virtual_pipeline_model_parallel_size or 1
    if stages != list(range(count)):
        raise UsageError(
            f"the model has {count} virtual stages on each rank, but the chunks are those of "
            f"{stages}; give each of this rank's chunks once"
        )
    return models


def language_models_in(chunk: torch.nn.Module) -> list[Any]:
    """The chunk's GPTModel or HybridModel, which may lie beside a vision tower."""
    marks = ("decoder", "max_sequence_length", "pg_collection", "vp_stage")
    return [it for it in chunk.modules() if all(hasattr(it, mark) for mark in marks)]


def _stage_of(model: torch.nn.Module) -> int:
    return language_models_in(model)[0].vp_stage or 0


def _unwrap(chunk: torch.nn.Module) -> Any:
    model: Any = chunk
    for model in _nesting(chunk):
        if any("FullySharded" in kind.__name__ for kind in type(model).__mro__):
            raise ModelError(
                f"{type(model).__name__} shards parameters across data-parallel ranks, and is not "
                "supported; wrap the model in Megatron's DistributedDataParallel, or send your own "
                "export with from_stream"
            )
    if not isinstance(model, torch.nn.Module) or not language_models_in(model):
        raise UsageError(
            f"a chunk is a {type(model).__name__}; give a GPTModel or HybridModel of "
            "megatron-core, bare or wrapped"
        )
    return model


def finish_gathers(chunks: Sequence[torch.nn.Module]) -> None:
    """Completes what overlap_param_gather leaves to the next forward pass.

    After a step of the distributed optimizer, a rank has new values for only its own slice of each
    bucket. Buckets that are already gathered are skipped, because their memory and their process
    group may have been released.
    """
    for wrapper in (wrapper for chunk in chunks for wrapper in _nesting(chunk)):
        if not hasattr(wrapper, "bucket_groups") or not wrapper.ddp_config.overlap_param_gather:
            continue
        for buckets in wrapper.bucket_groups + wrapper.expert_parallel_bucket_groups:
            dispatched = buckets.param_gather_dispatched
            pending = not dispatched or buckets.param_gather_handle is not None
            if pending and getattr(buckets, "param_sync_via_bucket_group", True):
                with torch.no_grad():
                    buckets.start_param_sync(force_sync=True)
                # Megatron clears this in the backward pass, not in the step. Were it left set, a
                # step that is still to come would never be gathered.
                buckets.param_gather_dispatched = dispatched
