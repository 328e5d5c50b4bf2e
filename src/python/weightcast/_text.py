"""Building the text of messages."""

from collections.abc import Sequence


def abridged(names: Sequence[str], shown: int = 4) -> str:
    """Joins the first `shown` names, and says how many more there are."""
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more
