"""Feeds a server that was started from a quantised checkpoint with a trainer's floats.

The server's loader is traced against the tensors that a quantised checkpoint of the trainer's
model would hold. The core then makes those from the floats. docs/quantised.md has the rules.
"""

from weightcast._engines._quantised._checkpoint import ServerCheckpoint
from weightcast._engines._quantised._derivation import stored_offer
from weightcast._engines._quantised._dtypes import changes_meaning, is_code
from weightcast._engines._quantised._offer import StoredOffer

__all__ = ["ServerCheckpoint", "StoredOffer", "changes_meaning", "is_code", "stored_offer"]
