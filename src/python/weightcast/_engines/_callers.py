"""Finds the engine's own object that has called a plug-in without passing itself."""

import sys
import traceback
from typing import Any

from weightcast import EngineError


def find_caller(attribute: str, description: str) -> Any:
    """The nearest `self` up the stack that has `attribute`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if hasattr(caller := frame.f_locals.get("self"), attribute):
            return caller
    raise EngineError(f"weightcast cannot find {description}; use a release that it supports")
