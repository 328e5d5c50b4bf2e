"""Refuses a torch other than the one that the extension was built against, before it is loaded.

The build runs this file on torch's version.py, to record which that is.
"""

import importlib.util
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path

_REBUILD = (
    "In weightcast's source folder, run: "
    "pip install --no-build-isolation --force-reinstall --no-deps --no-cache-dir ."
)


def describe(version: Mapping[str, object]) -> str:
    """Names a build of torch, from the variables of `torch.version`."""
    facts = {"commit": "git_version", "CUDA": "cuda", "HIP": "hip"}
    known = [
        f"{label} {version[key]}"
        for label, key in facts.items()
        if version.get(key) not in (None, "Unknown")
    ]
    return ", ".join([str(version["__version__"]), *known])


def check() -> None:
    import torch

    extension = importlib.util.find_spec("weightcast._core")
    if extension is None or extension.origin is None:
        raise ImportError(f"weightcast's extension is not built for this Python. {_REBUILD}")
    built = Path(extension.origin).with_name("torch_build.txt").read_text().strip()
    found = describe(vars(torch.version))
    if built != found:
        raise ImportError(
            f"weightcast was built against torch {built}, but this is torch {found}. {_REBUILD}"
        )


if __name__ == "__main__":
    print(describe(runpy.run_path(sys.argv[1])))
else:
    check()
