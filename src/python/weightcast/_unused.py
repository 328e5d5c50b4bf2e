"""Tensors that checkpoints hold, but that only a draft model reads, or nothing does."""

import re

_UNUSED = re.compile(
    r"(^|\.)mtp[._]|\.(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)$"
)
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def is_unused(name: str, layers: int | None) -> bool:
    """Layers for multi-token prediction are numbered from `layers` on, if that is given."""
    layer = _LAYER.match(name)
    return bool(_UNUSED.search(name) or (layer and layers is not None and int(layer[1]) >= layers))
