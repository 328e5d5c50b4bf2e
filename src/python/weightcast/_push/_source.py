"""Finds a checkpoint's folder, on this host or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from weightcast._errors import CheckpointError, UsageError

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def fetch_folder(checkpoint: str | os.PathLike[str], revision: str | None) -> Path:
    """Links are resolved, so that repointing a link such as `latest` cannot disturb a push."""
    if checkpoint == "":
        raise UsageError("the checkpoint's name is empty")
    path = Path(checkpoint)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    if is_folder:
        if revision is not None:
            raise UsageError(f"{path} is a folder, and only a model on the Hub has a revision")
        _check_kind(str(path), lambda name: os.path.lexists(path / name))
        return path.resolve()
    if exists:
        raise CheckpointError(f"{path} is a file; give the folder that holds it and {_CONFIG}")
    if not isinstance(checkpoint, str) or not is_hub_name(checkpoint):
        raise CheckpointError(f"there is no folder {path}")
    return _download(checkpoint, revision)


def is_hub_name(checkpoint: str) -> bool:
    """False if anything on this host has that name, even a broken link."""
    return bool(_HUB_NAME.fullmatch(checkpoint)) and not os.path.lexists(checkpoint)


def _check_kind(checkpoint: str, has: Callable[[str], object]) -> None:
    if has(_CONFIG):
        return
    if has(_ADAPTER_CONFIG):
        raise CheckpointError(
            f"{checkpoint} is a PEFT adapter, and not a whole model; save the result of "
            "merge_and_unload() and push that, or load the adapter and send it with from_lora"
        )
    raise CheckpointError(
        f"{checkpoint} has no {_CONFIG}, which shows whether the servers run this model; copy the "
        "model's own beside the weights"
    )


def download_config(name: str, revision: str | None) -> Path:
    """Takes only the config of a model on the Hub, and gives the folder that holds it."""
    config = _fetch(name, _CONFIG, revision, may_lack=False)
    assert config
    return config.parent


def _fetch(name: str, file: str, revision: str | None, *, may_lack: bool) -> Path | None:
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError as error:
        raise CheckpointError(
            f"there is no folder {name}; for a model on the Hub, install huggingface_hub"
        ) from error
    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except Exception as error:  # Each release has another HTTP library, with its own errors.
        is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
        is_absent = isinstance(error, errors.EntryNotFoundError) and not is_uncached
        # Offline, the cache may not know that a model has no index.
        if may_lack and (is_absent or (is_uncached and file == _INDEX)):
            return None
        at = f" at revision {revision}" if revision else ""
        raise CheckpointError(
            f"there is no folder {name}, and neither the Hub nor its cache gives the {file} of "
            f"such a model{at}: {' '.join(str(error).split())}"
        ) from error


def _download(name: str, revision: str | None) -> Path:
    """Takes the config, the index and the files that it names, all from one commit."""

    def fetch(file: str, *, may_lack: bool = True) -> Path | None:
        return _fetch(name, file, revision, may_lack=may_lack)

    config = fetch(_CONFIG)
    _check_kind(name, lambda file: config if file == _CONFIG else fetch(file))
    assert config
    revision = config.parent.name  # the commit, which stays when a branch moves
    if index := fetch(_INDEX):
        for file in _files_in(index):
            fetch(file, may_lack=False)
    elif not fetch(_SINGLE_FILE):
        raise CheckpointError(
            f"{name} has neither {_SINGLE_FILE} nor {_INDEX}; if its weights are pickled (.bin), "
            "convert them with save_pretrained"
        )
    return config.parent


def _files_in(index: Path) -> list[str]:
    try:
        files = set(json.loads(index.read_bytes())["weight_map"].values())
        return sorted(it for it in files if not it.startswith("/") and ".." not in it.split("/"))
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        return []  # Opening the checkpoint says what is wrong with its index.
