"""Inference servers, which the trainer drives through each update."""

from weightcast.engines._driver import Attachment, attach
from weightcast.engines.sglang import SGLang
from weightcast.engines.vllm import VLLM

__all__ = ["VLLM", "Attachment", "SGLang", "attach"]
