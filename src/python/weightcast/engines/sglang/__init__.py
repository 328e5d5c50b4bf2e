"""SGLang servers. Nothing here imports SGLang."""

from weightcast.engines.sglang._client import SGLang
from weightcast.engines.sglang._loader import receive

__all__ = ["SGLang", "receive"]
