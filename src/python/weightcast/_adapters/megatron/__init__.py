"""Megatron-core models, as trainers and as engines. megatron-core is never imported."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from torch import nn

from weightcast import (
    Family,
    Model,
    ModelError,
    Parameter,
    Rollout,
    Shard,
    Trainer,
    UsageError,
    built_in_families,
)
from weightcast._adapters._trainer import AdapterTrainer
from weightcast._adapters.megatron._converters import AutoBridge, Function, converter_of
from weightcast._adapters.megatron._export import Export
from weightcast._adapters.megatron._options import check_options
from weightcast._adapters.megatron._settings import check_settings
from weightcast._adapters.megatron._slots import Slot, find_slots, shards_in
from weightcast._adapters.megatron._state import members_of
from weightcast._adapters.megatron._tables import Tables, unquantised
from weightcast._adapters.megatron._wrappers import finish_gathers, language_models_in, unwrap
from weightcast._adapters.module import Getter
from weightcast._config import ConfigSource, check_config, config_text, settings_of
from weightcast._devices import gpu_of, is_same_memory
from weightcast._names import Names, list_of_names
from weightcast._text import abridged

__all__ = ["check_megatron", "from_megatron", "into_megatron"]

Chunks = nn.Module | Sequence[nn.Module]


def from_megatron(
    chunks: Chunks,
    config: ConfigSource,
    *,
    converter: AutoBridge | Function | None = None,
    family: str | Family | None = None,
    get: Getter | None = None,
    skip: Sequence[str] = (),
    ignore: Sequence[str] = (),
    config_differences: Sequence[str] = (),
) -> Trainer:
    """Returns a Trainer that sends this rank's part of a Megatron-core model.

    Every trainer rank must call it. Parameters and persistent buffers are sent under the Hugging
    Face checkpoint's names. Each update first finishes an overlapped parameter gather, and then
    looks up every tensor again.

    Args:
        chunks: This rank's model, or one for each of its virtual stages, bare or wrapped.
        config: The Hugging Face config: its folder, a dict, or a transformers config. The
            model must compute as it says, and engines compare it with their own.
        converter: The framework's own export, which is traced: Megatron-Bridge's `AutoBridge`, or a
            function. That takes a name and this rank's slice, may all-gather it, and gives the
            checkpoint's tensors with their names. Without one, a family's tables are used. The
            function may hold a tensor back, and return it with a later one.
        family: As for `Model.open`, if there is no `converter`.
        get: Takes each tensor's name and the live tensor, and returns what to send in its place.
            It is called when a Broadcaster is made, and at each update and check. Names are the
            bare model's, after `model0.` or the like where there are several chunks.
        skip: Tensors that are not sent, named as for `get`. `*` matches any text.
        ignore: Tensors that engines may lack, by the checkpoint's names.
        config_differences: Fields of the config, or options of Megatron, in which the model differs
            from the config on purpose.
    """
    wrapped = _listed(chunks)
    skipped = Names("skip", skip)
    models = unwrap(wrapped)
    members = members_of(models, skipped)
    names = {it.name for it in members}
    shards: Callable[[], Iterable[Shard]]
    if converter is None:
        slots = _resolve(wrapped, config, family, skipped, config_differences, receiving=False)
        shards, gather = partial(shards_in, slots, get), None
    elif family is not None:
        raise UsageError("give from_megatron a converter or a family, but not both")
    else:
        # The converter comes first, since it may wait for ranks whose layers the check refuses.
        export = Export(converter_of(converter, models, members, list(skip)), members, get)
        check_megatron(models, config, config_differences=config_differences)
        shards, gather = export.shards, export.gather

    def get_shards() -> list[Shard]:
        if changed := names ^ {it.name for it in members_of(models, skipped)}:
            raise UsageError(
                f"the model has gained or lost {abridged(sorted(changed))} since "
                "from_megatron; call it again, and make new Broadcasters"
            )
        return list(shards())

    return AdapterTrainer(
        after_ready=lambda: finish_gathers(wrapped),
        gather=gather,
        get_shards=get_shards,
        ignore=ignore,
        config=config_text(config),
        gpu=gpu_of(tensor for chunk in wrapped for tensor in chunk.parameters()),
    )


def into_megatron(
    chunks: Chunks,
    config: ConfigSource,
    *,
    family: str | Family | None = None,
    engine: int | None = None,
    skip: Sequence[str] = (),
    frozen: Sequence[str] = (),
    initial_version: int | None = None,
    config_differences: Sequence[str] = (),
    pause: Callable[[], object] | None = None,
    invalidate_caches: Callable[[], object] | None = None,
    resume: Callable[[int], object] | None = None,
) -> Rollout:
    """Returns a Rollout that writes each update into a Megatron-core model's own tensors.

    The model must belong to a `Family`, since converters only export. An update is refused if a
    parameter or persistent buffer has been rebound to other memory since this call.

    Updates zero the vocabulary's padding and write both copies of a tied head. They do not write an
    optimizer's float32 copies.

    Args:
        chunks, config, family: As for `from_megatron`.
        skip: Tensors that are left alone, by Megatron's names. `*` matches any text.
        config_differences: As for `from_megatron`. These fields may also differ from the
            trainer's config.
        engine, frozen, initial_version, pause, invalidate_caches, resume: As in `Rollout`. The
            ranks of one engine must hold the whole model between them.
    """
    wrapped = _listed(chunks)
    own_config = config_text(config)
    differences = list_of_names("config_differences", config_differences)
    slots = _resolve(wrapped, config, family, Names("skip", skip), differences, receiving=True)
    for module in (module for chunk in wrapped for module in chunk.modules()):
        # Float16Module casts a router's bias, which the router rebinds at its next forward pass.
        if restore_float32 := getattr(module, "_maintain_float32_expert_bias", None):
            restore_float32()
    bound = [(slot, slot.memory()) for slot in slots]

    def check_bound() -> None:
        for slot, data in bound:
            if not is_same_memory(slot.memory(), data):
                raise UsageError(
                    f"{slot.name} has been rebound to other memory since into_megatron; call that "
                    "again, and make new Broadcasters. Inference-optimized experts rebind in their "
                    "first forward pass, so run one beforehand"
                )

    return Rollout(
        parameters=[Parameter(slot.name, [slot.local(data.dtype)], [data]) for slot, data in bound],
        engine=engine,
        frozen=frozen,
        initial_version=initial_version,
        check_config=lambda trainer: check_config(trainer, own_config, differences),
        target_ready=check_bound,
        pause=pause,
        invalidate_caches=invalidate_caches,
        resume=resume,
    )


def check_megatron(
    chunks: Chunks, config: ConfigSource, *, config_differences: Sequence[str] = ()
) -> None:
    """Raises ModelError if the model's settings, such as its rotary base, differ from `config`.

    It checks no tensor. `from_megatron` makes this check by itself, so call it only for a model
    that you export with `from_stream`, which may be of any architecture. The arguments are those of
    `from_megatron`.
    """
    models = [model for chunk in _listed(chunks) for model in language_models_in(chunk)]
    if not models:
        raise UsageError("the chunks hold no GPTModel or HybridModel of megatron-core")
    text = config_text(config)
    fields = settings_of(text)
    try:
        family = Model.parse(unquantised(text)).family
    except ModelError:
        family = None
    for model in models:
        check_settings(model, fields, family, config_differences)


def _listed(chunks: Chunks) -> list[nn.Module]:
    return list(chunks) if isinstance(chunks, Sequence | nn.ModuleList) else [chunks]


def _resolve(
    chunks: Sequence[nn.Module],
    config: ConfigSource,
    family: str | Family | None,
    skip: Names,
    differences: Sequence[str],
    *,
    receiving: bool,
) -> list[Slot]:
    models = unwrap(chunks)
    for model in models:
        if not hasattr(model, "decoder"):
            raise UsageError(
                f"a chunk is a {type(model).__name__}, which no family describes; give its "
                "GPTModel or HybridModel, or give from_megatron the framework's converter"
            )
        for module in (model, *model.decoder.layers):
            check_options(module.config, receiving=receiving)
    tables = Tables(config, family, models[0])
    slots = find_slots(models, tables, skip)
    is_built_in = tables.family in (it.name for it in built_in_families())
    fields = settings_of(tables.config)
    for model in models:
        check_settings(model, fields, tables.family if is_built_in else None, differences)
    return slots
