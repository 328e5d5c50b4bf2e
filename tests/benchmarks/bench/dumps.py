"""Reads the safetensors files that rollout ranks leave, whoever wrote them."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import TypeAlias

Fingerprints: TypeAlias = dict[str, tuple[str, list[int], bytes]]
"""The dtype, shape and hash of each tensor of each file."""


def take_fingerprints(folder: Path) -> Fingerprints:
    """Removes the folder, which takes up memory."""
    fingerprints = {}
    for file in folder.glob("*.safetensors"):
        contents = memoryview(file.read_bytes())
        start = 8 + int.from_bytes(contents[:8], "little")
        for name, entry in json.loads(bytes(contents[8:start])).items():
            if name != "__metadata__":
                begin, end = entry["data_offsets"]
                digest = hashlib.sha256(contents[start + begin : start + end]).digest()
                fingerprints[f"{name} in {file.name}"] = (entry["dtype"], entry["shape"], digest)
    shutil.rmtree(folder)
    return fingerprints


def first_difference(actual: Fingerprints, expected: Fingerprints) -> str | None:
    places = sorted(actual.keys() | expected.keys())
    return next((place for place in places if actual.get(place) != expected.get(place)), None)
