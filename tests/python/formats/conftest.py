"""Keeps compressed-tensors from compiling its FP4 rounding, which would take most of the time."""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"
