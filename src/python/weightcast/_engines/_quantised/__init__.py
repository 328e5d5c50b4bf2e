"""Feeds a server that was started from a quantised checkpoint with a trainer's floats.

The server's loader is traced against the tensors that a quantised checkpoint of the trainer's
model would hold. The core then makes those from the floats. docs/quantised.md has the formats.

The server's layers decide which tensors are quantised, so no list of ignored layers is read. Blocks
are counted from the origin of the checkpoint's tensor. NVFP4 and FP8 by tensor need a whole matrix,
so if no trainer rank holds it, each worker receives all of its floats.
"""

from weightcast._engines._quantised._checkpoint import ServerCheckpoint
from weightcast._engines._quantised._derivation import stored_offer
from weightcast._engines._quantised._dtypes import changes_meaning, is_code
from weightcast._engines._quantised._offer import StoredOffer

__all__ = ["ServerCheckpoint", "StoredOffer", "changes_meaning", "is_code", "stored_offer"]
