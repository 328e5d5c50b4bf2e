"""What only some releases of vLLM have. vllm-ascend follows other releases than we test."""

import importlib
from typing import Any


def optional(module: str, name: str) -> Any:
    """The module's attribute, or None if this release of vLLM lacks either."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        return None
