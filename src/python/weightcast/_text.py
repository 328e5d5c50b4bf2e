"""Building the text of messages."""

import re
from collections.abc import Sequence

_QUERY = re.compile(r"[?#].*", re.DOTALL)


def abridged(names: Sequence[str], shown: int = 4) -> str:
    """Joins the first `shown` names, and says how many more there are."""
    more = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + more


def without_secrets(address: str) -> str:
    """Removes the user, the password and the query from what follows a URL's scheme."""
    user, _, rest = address.rpartition("@")
    if _QUERY.search(user):  # Either the password has a "?", or the query has an "@".
        return "..."
    return _QUERY.sub("", rest)


def printable(text: str) -> str:
    """Escapes control characters, so that a terminal shows them and does not obey them."""
    return "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
