"""A trainer whose shards are read from a checkpoint's files when an update needs them."""

from __future__ import annotations

import json
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias

import torch

from weightcast._config import SENDS_STORED_CODES
from weightcast._core import Checkpoint
from weightcast._errors import CheckpointError, UsageError
from weightcast._names import Names, list_of_names
from weightcast._push._ranks import Ranks
from weightcast._push._source import fetch_folder
from weightcast._push._values import check_values
from weightcast._roles import Trainer
from weightcast._tensors import Box, Shard, TensorSpec
from weightcast._unused import is_constant, is_draft

Stage: TypeAlias = Literal["checking", "sending"]
Progress: TypeAlias = Callable[[Stage, int], object]

_PIECE_BYTES = 8 << 20
_BLOCK_ROWS = 128  # No quantiser has larger blocks, and a rank quantises only whole ones.


def from_checkpoint(
    checkpoint: str | os.PathLike[str],
    *,
    revision: str | None = None,
    ignore: Sequence[str] = (),
    unchecked: Sequence[str] = (),
    drafts: bool = False,
    progress: Progress | None = None,
) -> Trainer:
    """Sends a Hugging Face checkpoint from its safetensors files, a few MiB at a time.

    An update reads what the engines take, and nothing else: once to check the values before any
    engine pauses, and once to send them. With torch.distributed every rank calls this, and each
    reads its own share.

    This call raises CheckpointError for a problem in the files. Damaged values, or a file that
    changes later, fail the update with a HookError whose cause is a CheckpointError.

    Args:
        checkpoint: A folder, or the name of a model on the Hub, which is then downloaded.
        revision: A branch, tag or commit on the Hub.
        ignore: Tensors that engines may lack, besides rotary tables and attention masks. `*`
            matches any text.
        unchecked: Tensors that hold NaNs, infinities or many zeros on purpose, named likewise.
        drafts: Sends the layers for multi-token prediction too. Some engine must then take them.
        progress: Is called with "checking" or "sending" and the size of each piece, when this rank
            first reads the piece for that purpose in an update. By raising, it fails the update.
    """
    ranks = Ranks.of_torch()
    return open_trainer(checkpoint, revision, ignore, unchecked, lambda: drafts, progress, ranks)


def open_trainer(
    checkpoint: str | os.PathLike[str],
    revision: str | None,
    ignore: Sequence[str],
    unchecked: Sequence[str],
    are_drafts_wanted: Callable[[], bool],
    progress: Progress | None,
    ranks: Ranks,
) -> Trainer:
    """`are_drafts_wanted` is called on all ranks, if the checkpoint has such layers."""
    with ranks.together():
        if not isinstance(checkpoint, str | os.PathLike):
            raise UsageError(f"checkpoint is {checkpoint!r}; give a folder, or a name on the Hub")
        ignore = list_of_names("ignore", ignore)
        unchecked = list_of_names("unchecked", unchecked)
        folder = fetch_folder(checkpoint, revision)
        config, files = _read_config(folder), Checkpoint.open(folder)
        fingerprint, layers = files.fingerprint(), _layers_before_drafts(config)
    fingerprints = ranks.gather(fingerprint)
    if others := [rank for rank, it in enumerate(fingerprints) if it != fingerprints[0]]:
        raise CheckpointError(
            f"rank {others[0]} has other weights under {checkpoint} than rank 0; give every host "
            "the same checkpoint, and wait until it is completely written"
        )

    specs, reader = files.tensors(), _Reader(files, Names("unchecked", unchecked), progress)
    ignore += [spec.name for spec in specs if is_constant(spec.name)]
    drafts = [spec.name for spec in specs if is_draft(spec.name, layers)]
    if drafts and not are_drafts_wanted():
        ignore += drafts
    return Trainer(
        shards=[reader.shard(spec, box) for spec, box in _share_of(specs, ranks.rank, ranks.size)],
        ignore=ignore,
        non_finite=unchecked,
        source_ready=reader.begin,
        config=json.dumps(config | {SENDS_STORED_CODES: True}),
    )


class _Reader:
    def __init__(self, files: Checkpoint, unchecked: Names, progress: Progress | None) -> None:
        self._files, self._unchecked, self._progress = files, unchecked, progress
        self._reads: Counter[tuple[str, Box]] = Counter()  # in this update

    def shard(self, spec: TensorSpec, box: Box) -> Shard:
        form = torch.empty((), dtype=spec.dtype, device="cpu").expand(box.extent)
        return Shard(
            spec.name, spec.shape, box.offset, form, compute=partial(self._read, spec, box)
        )

    def begin(self, version: int) -> None:
        self._reads.clear()

    def _read(self, spec: TensorSpec, box: Box) -> torch.Tensor:
        values = torch.empty(box.extent, dtype=spec.dtype, device="cpu")
        self._files.read(Shard(spec.name, spec.shape, box.offset, values))
        self._reads[spec.name, box] += 1
        reads = self._reads[spec.name, box]
        if reads == 1 and spec.name not in self._unchecked:
            check_values(spec, box, values)
        if self._progress and reads <= 2:
            self._progress("checking" if reads == 1 else "sending", values.nbytes)
        return values


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        config = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(config, dict) or not config:
        raise CheckpointError(f"cannot read {path}: it is no JSON object with a model's settings")
    return config


def _layers_before_drafts(config: dict[str, Any]) -> int | None:
    """None unless the config declares layers for multi-token prediction."""
    text = config.get("text_config")
    fields = config | (text if isinstance(text, dict) else {})
    declared = [it for name, it in fields.items() if "nextn" in name or "mtp" in name]
    layers = fields.get("num_hidden_layers")
    if layers is None or not any(it and it != "0" for it in declared):
        return None
    if not (count := re.fullmatch(r"([0-9]{1,9})(\.0)?", str(layers))):
        raise CheckpointError(
            f"num_hidden_layers is {layers!r} in config.json, so the layers for multi-token "
            "prediction cannot be told from the others; make it a whole number"
        )
    return int(count[1])


def _share_of(
    specs: Sequence[TensorSpec], rank: int, size: int
) -> Iterator[tuple[TensorSpec, Box]]:
    """Deals the tensors out by size. Only a large one is split among ranks, since some quantisers
    need a whole matrix."""
    loads = [0] * size
    most = sum(spec.bytes for spec in specs) / (8 * size)
    for spec in specs:
        for at, box in enumerate(_pieces(Box.whole(spec.shape), spec.dtype.itemsize)):
            if at == 0 or spec.bytes > most:
                owner = loads.index(min(loads))
            loads[owner] += math.prod(box.extent) * spec.dtype.itemsize
            if owner == rank:
                yield spec, box


def _pieces(box: Box, itemsize: int, dim: int = 0) -> Iterator[Box]:
    """Cuts the box into pieces of at most `_PIECE_BYTES`, each of which is one run of its file."""
    if math.prod(box.extent) * itemsize <= _PIECE_BYTES:
        yield box
        return
    step = max(1, _PIECE_BYTES // (math.prod(box.extent[dim + 1 :]) * itemsize))
    step -= step % _BLOCK_ROWS if step > _BLOCK_ROWS else 0
    for start in range(0, box.extent[dim], step):
        offset, extent = list(box.offset), list(box.extent)
        offset[dim], extent[dim] = start, min(step, box.extent[dim] - start)
        yield from _pieces(Box(tuple(offset), tuple(extent)), itemsize, dim + 1)
