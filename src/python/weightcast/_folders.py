"""Finds the folder of a model that a server names by its path or as the Hugging Face Hub does."""

from __future__ import annotations

from pathlib import Path


def find_folder(path: str, revision: str | None) -> Path | None:
    """A name on the Hub is looked up in this host's cache, and never downloaded."""
    if Path(path).is_dir():
        return Path(path)
    try:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(path, "config.json", revision=revision)
    except (ImportError, ValueError):  # The package is optional, and refuses what is no such name.
        return None
    return Path(cached).parent if isinstance(cached, str) else None
