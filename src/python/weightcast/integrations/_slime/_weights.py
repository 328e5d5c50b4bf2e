"""Makes a Trainer of this rank's slices of slime's actor."""

from __future__ import annotations

import copy
import re
from argparse import Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from weightcast import Shard, Trainer, from_megatron
from weightcast.integrations._slime._encoders import UntrainedEncoders, encoder_of
from weightcast.integrations._slime._ranks import on_all_ranks
from weightcast.integrations._slime._servers import Needs
from weightcast.integrations._slime._settings import Settings

_Named = Iterable[tuple[str, torch.Tensor]]
_EXPERT = re.compile(r"\.experts\.\d+\.")  # a few patterns are matched faster than many names


class ActorWeights:
    """All ranks construct it together, and it traces the converter once.

    Args:
        live: The model's tensors by slime's names, which number layers and experts globally.
        get: Gives the actor's values by the same names.
        convert: Turns one rank's slice, by slime's name, into the checkpoint's whole tensors.
        group: A Gloo group of all ranks, which is not kept.
    """

    def __init__(
        self,
        args: Namespace,
        model: Sequence[nn.Module],
        live: Mapping[str, torch.Tensor],
        *,
        get: Callable[[], Mapping[str, torch.Tensor]],
        convert: Callable[[str, torch.Tensor], _Named],
        settings: Settings,
        group: Any,
    ) -> None:
        # Given the wrappers, an update would finish their gathers, in memory that may be unmapped.
        chunks = [_bare(chunk) for chunk in model]
        self._names = _slimes_names(chunks, live)
        self._get, self._convert, self._values = get, convert, get()
        self._of_encoders: set[str] = set()
        self._of_mtp: set[str] = set()

        def trace() -> tuple[set[str], set[str]]:
            self._trainer = from_megatron(
                chunks,
                args.hf_checkpoint,
                converter=self._converter,
                get=lambda name, _: self._values[self._names[name]],
                skip=settings.skip,
                config_differences=settings.config_differences,
            )
            return self._of_encoders, self._of_mtp

        of_encoders, of_mtp = zip(*on_all_ranks(trace, group), strict=True)
        self._mtp = sorted(set().union(*of_mtp))
        self._encoders = UntrainedEncoders(args.hf_checkpoint, set().union(*of_encoders))

    def trainer_for(self, servers: Sequence[Needs]) -> Trainer:
        encoders = self._encoders.shards if any(it.encoders for it in servers) else []

        def get_shards() -> list[Shard]:
            assert self._trainer.get_shards
            return [*self._trainer.get_shards(), *encoders]

        trainer = copy.copy(self._trainer)
        trainer.get_shards, trainer.source_ready = get_shards, self._look_up
        return trainer

    def unwanted_by(self, servers: Sequence[Needs]) -> list[str]:
        """The tensors that these servers all keep as they are, or have no place for."""
        encoders = [] if any(it.encoders for it in servers) else self._encoders.patterns
        return encoders + ([] if any(it.mtp for it in servers) else self._mtp)

    def _look_up(self, version: int) -> None:
        self._values = self._get()

    def _converter(self, name: str, tensor: torch.Tensor) -> _Named:
        if name not in self._names:  # slime exports no buffer but the routers' biases
            return []
        converted = list(self._convert(self._names[name], tensor))
        self._of_encoders.update(it for it, _ in converted if encoder_of(it))
        if ".mtp." in self._names[name]:
            self._of_mtp.update(_EXPERT.sub(".experts.*.", it) for it, _ in converted)
        return converted


def _bare(chunk: nn.Module) -> nn.Module:
    inner = getattr(chunk, "module", None)
    return _bare(inner) if isinstance(inner, nn.Module) else chunk


def _slimes_names(chunks: Sequence[nn.Module], live: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Maps the names that `from_megatron` gives its callbacks to slime's."""
    by_tensor = {id(tensor): name for name, tensor in live.items()}
    return {
        f"model{stage}.{name}" if len(chunks) > 1 else name: by_tensor[id(tensor)]
        for stage, chunk in enumerate(chunks)
        for name, tensor in (*chunk.named_parameters(), *chunk.named_buffers())
        if id(tensor) in by_tensor
    }
