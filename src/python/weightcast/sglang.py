"""What an SGLang server loads, with `--custom-weight-loader weightcast.sglang.receive`."""

from weightcast._engines.sglang._loader import receive

__all__ = ["receive"]
