"""Lets the real Megatron-Bridge build and export a language model on a CPU. Import it first."""

import importlib
import importlib.util
import logging
import sys
from pathlib import Path
from unittest import mock

sys.path.append(str(Path(__file__).parents[1] / "megatron"))

import cpu_shims  # noqa: F401
from megatron.core.ssm.gated_delta_net import common

# These packages' own __init__ would import every model and the training stack.
for name in ("megatron.bridge", "megatron.bridge.models", "megatron.bridge.models.qwen"):
    sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))

# Nothing here calls Triton's kernels, or flash-linear-attention's, or Bridge's LoRA layers.
sys.modules["megatron.core.ssm.ops.mamba2.batch_invariant_decode"] = mock.Mock()
common.HAVE_FLA = True
logging.disable(logging.INFO)
importlib.import_module("megatron.bridge.peft.adapter_wrapper")
sys.modules["transformer_engine"] = sys.modules["transformer_engine.pytorch"] = mock.MagicMock()
importlib.import_module("megatron.bridge.peft.lora_layers")
del sys.modules["transformer_engine"], sys.modules["transformer_engine.pytorch"]

# Importing a model's bridge registers it.
for name in ("gpt_oss", "qwen.qwen3_bridge", "qwen.qwen3_moe_bridge", "qwen.qwen3_next_bridge"):
    importlib.import_module(f"megatron.bridge.models.{name}")
AutoBridge = importlib.import_module("megatron.bridge.models.conversion.auto_bridge").AutoBridge
sys.modules["megatron.bridge"].AutoBridge = AutoBridge
logging.disable(logging.NOTSET)
