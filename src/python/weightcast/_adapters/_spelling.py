"""Spells a model's tensors as the checkpoint that its config names does.

transformers loads several spellings of one tensor, and servers take only the published one. Saving
does not always give that back: it keeps a prefix only if this process has loaded it, and reverses
some renamings too widely. The checkpoint's list of names is the same for every rank.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from typing import Any

from weightcast._folders import find_folder


def checkpoint_names(config: Any) -> set[str]:
    """The tensors of the checkpoint that `config` came from, if this host has its index or file."""
    path = config.name_or_path
    folder = find_folder(path, getattr(config, "_commit_hash", None)) if path else None
    if folder is None:
        return set()
    if (single := folder / "model.safetensors").is_file():  # from_pretrained prefers it too
        from safetensors import safe_open

        opener: Any = safe_open
        with opener(single, "pt") as file:
            return set(file.keys())
    if (index := folder / "model.safetensors.index.json").is_file():
        return set(json.loads(index.read_text())["weight_map"])
    return set()


def respelling(names: Collection[str], pairs: Mapping[str, str]) -> dict[str, str]:
    """Extends `pairs`, which gives some names a spelling, to the other tensors of their modules."""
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
