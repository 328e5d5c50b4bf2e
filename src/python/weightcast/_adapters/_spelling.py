"""Names a model's tensors as they are named in the checkpoint that its config came from.

transformers accepts several names for one tensor, but servers accept only the published one.
Tracing `save_pretrained` does not always give that name: it keeps a prefix only if this process has
loaded it, and it reverses some renamings too widely. So the names are read from the checkpoint,
which gives every rank the same ones.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from weightcast._errors import CheckpointError, reason_for
from weightcast._folders import find_folder


def checkpoint_names(config: Any) -> set[str]:
    """The tensors of the checkpoint that `config` came from, if this host has its index or file."""
    path = config.name_or_path
    folder = find_folder(path, getattr(config, "_commit_hash", None)) if path else None
    if folder is None:
        return set()
    # from_pretrained also prefers the single file.
    paths = (folder / "model.safetensors", folder / "model.safetensors.index.json")
    return next((_names_in(it) for it in paths if it.is_file()), set())


def _names_in(path: Path) -> set[str]:
    from safetensors import SafetensorError, safe_open

    try:
        if path.suffix == ".json":
            return set(json.loads(path.read_bytes())["weight_map"])
        opener: Any = safe_open
        with opener(path, "pt") as file:
            return set(file.keys())
    except (OSError, ValueError, LookupError, TypeError, SafetensorError) as error:
        raise CheckpointError(
            f"cannot read the names of the model's tensors from {path} ({reason_for(error)}); "
            "download that file again, or remove it"
        ) from error


def respelling(names: Collection[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """Returns a name for each of `names`, given the checkpoint's names for some in `pairs`.

    A tensor that is not in `pairs` is renamed as the other tensors of its module are.
    """
    modules: dict[str, set[str]] = {}
    for ours, theirs in pairs.items():
        while ours and theirs:
            (ours, _, last), (theirs, _, their_last) = ours.rpartition("."), theirs.rpartition(".")
            if last != their_last:
                break
            modules.setdefault(ours, set()).add(theirs)

    def spelt(name: str) -> str:
        module = name
        while module := module.rpartition(".")[0]:
            if spellings := modules.get(module):
                is_clear = len(spellings) == 1
                return (min(spellings) + name[len(module) :]).lstrip(".") if is_clear else name
        return name

    return {name: pairs.get(name) or spelt(name) for name in names}
