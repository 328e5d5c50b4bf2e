"""The KV cache's scales in a quantised model, which most checkpoints lack.

No update sends them, and releasing the weights drops them. They are restored from the Python floats
that SGLang also keeps.
"""

from __future__ import annotations

from torch import nn

from weightcast._engines._contents import Place


def find_cache_scales(model: nn.Module) -> list[Place]:
    return [
        (layer, name)
        for layer in model.modules()
        for name in ("k_scale", "v_scale")
        if layer._parameters.get(name) is not None
        and isinstance(vars(layer).get(f"{name}_float"), float)
    ]


def restore_cache_scales(scales: list[Place]) -> None:
    for layer, name in scales:
        getattr(layer, name).data.fill_(getattr(layer, f"{name}_float"))
