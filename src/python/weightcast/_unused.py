"""Tensors that checkpoints hold, but that only a draft model reads, or nothing does."""

import re

_CONSTANT = re.compile(
    r"\.(inv_freq|(cos|sin)_cached|position_ids|(attn|attention)\.(masked_)?bias)$"
)
_DRAFT = re.compile(r"(^|\.)mtp[._]")
_LAYER = re.compile(r"model\.(?:language_model\.)?layers\.(\d+)\.")


def is_unused(name: str, layers: int | None) -> bool:
    return is_constant(name) or is_draft(name, layers)


def is_constant(name: str) -> bool:
    """Whether it is a rotary table, a mask or the like, which engines compute for themselves."""
    return bool(_CONSTANT.search(name))


def is_draft(name: str, layers: int | None) -> bool:
    """Whether it is for multi-token prediction, whose layers may be numbered from `layers` on."""
    layer = _LAYER.match(name)
    return bool(_DRAFT.search(name) or (layer and layers is not None and int(layer[1]) >= layers))
