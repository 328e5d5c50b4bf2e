"""Lists of tensors' names, in which `*` matches any text and nothing else is special."""

import re
from collections.abc import Iterable

from weightcast._errors import UsageError


def list_of_names(argument: str, names: Iterable[str]) -> list[str]:
    """Returns `names` as a list. A single string is refused, since it would be read as letters."""
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else None
    if listed is None or not all(isinstance(name, str) for name in listed):
        example = names if isinstance(names, str) else "model.norm.weight"
        raise UsageError(f"{argument} is {names!r}; it must be a list of names, like {[example]}")
    return listed


class Names:
    def __init__(self, argument: str, patterns: Iterable[str]) -> None:
        self._patterns = {
            text: re.compile(".*".join(map(re.escape, text.split("*"))), re.DOTALL)
            for text in list_of_names(argument, patterns)
        }

    def __bool__(self) -> bool:
        return bool(self._patterns)

    def __contains__(self, name: str) -> bool:
        return any(pattern.fullmatch(name) for pattern in self._patterns.values())

    def unmatched(self, names: Iterable[str]) -> list[str]:
        """The patterns that match none of `names`."""
        listed = list(names)
        return [text for text, it in self._patterns.items() if not any(map(it.fullmatch, listed))]
