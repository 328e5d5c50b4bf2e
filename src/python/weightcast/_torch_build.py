"""Picks the build of the extension that matches this torch, since torch has no stable C++ ABI.

Each build is a folder under `_builds`. CMake runs this file on torch's version.py, and records the
answer in that folder.
"""

import runpy
import shlex
import sys
from collections.abc import Mapping, MutableSequence
from pathlib import Path


def describe(version: Mapping[str, object]) -> str:
    """Names the ABI of a torch, from the variables of `torch.version`.

    Packages of one commit for CUDA 13.0 and 13.2 get the same name, as they share a CUDA runtime.
    """
    release = str(version["__version__"]).partition("+")[0]
    facts = [
        f"{label} {str(version[key]).partition('.')[0][:8]}"
        for label, key in {"CUDA": "cuda", "HIP": "hip", "commit": "git_version"}.items()
        if version.get(key) not in (None, "", "Unknown")
    ]
    return f"{release} ({', '.join(facts)})" if facts else release


def add_matching_build(package_path: MutableSequence[str]) -> None:
    """Loads torch, and extends the package's `__path__` so that `weightcast._core` is found."""
    import torch

    builds = {
        record.read_text().strip(): record.parent
        for folder in package_path
        for record in Path(folder).glob("_builds/*/torch_build.txt")
    }
    found = describe(vars(torch.version))
    if found not in builds:
        held = f"builds for torch {', '.join(sorted(builds))}" if builds else "no compiled build"
        raise ImportError(
            f"This weightcast has {held}, but this is torch {found}. To build it for this torch, "
            "run this in a checkout of weightcast: "
            f"launch/wheel --install {shlex.quote(sys.executable)}"
        )
    package_path.insert(0, str(builds[found]))


if __name__ == "__main__":
    print(describe(runpy.run_path(sys.argv[1])))
else:
    add_matching_build(sys.modules["weightcast"].__path__)
