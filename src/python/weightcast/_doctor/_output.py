"""Prints the findings. Their text comes from servers and users, and may hold anything."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from urllib.parse import unquote

from weightcast._doctor._callback import format_releases
from weightcast._doctor._findings import Examination
from weightcast._engines._description import own_releases
from weightcast._text import printable

_LONGEST_TEXT = 2000
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_AUTHORIZATION = r"\b(?:Basic|Bearer) [\w+/=.~-]+"
_PASSWORD = re.compile(r"://[^/:]*:([^/]+)@")


class Printer:
    def __init__(self, keys: Iterable[str | None], urls: Iterable[str]) -> None:
        """The keys and the passwords in the URLs stay hidden, even if a server quotes them."""
        passwords = [it[1] for it in map(_PASSWORD.search, urls) if it]
        hidden = {it for it in (*keys, *passwords, *map(unquote, passwords)) if it}
        # A short key such as "a" is hidden only where it is a word of its own.
        patterns = [
            re.escape(it) if len(it) >= 8 else rf"(?<![\w-]){re.escape(it)}(?![\w-])"
            for it in sorted(hidden, key=len, reverse=True)
        ]
        self._credentials = re.compile("|".join([_AUTHORIZATION, *patterns]))

    def clean(self, text: object) -> str:
        """Gives one line of bounded length, without credentials or control characters."""
        hidden = _USER_INFO.sub("", self._credentials.sub("...", str(text)))
        line = " ".join(hidden.split())
        shown = line if len(line) <= _LONGEST_TEXT else f"{line[:_LONGEST_TEXT]} ..."
        return printable(shown)

    def as_text(self, servers: Sequence[Examination]) -> str:
        lines = [f"This host has {format_releases(own_releases())}."]
        for server in servers:
            lines += ["", self.clean(server.name)]
            for it in server.findings:
                status = "FAILED" if it.status == "failed" else it.status
                lines.append(f"  {status:<8} {it.check:<10} {self.clean(it.message)}")
        counts = Counter(it.status for server in servers for it in server.findings)
        summary = (
            f"Checks: {counts['ok']} passed, {counts['failed']} failed, "
            f"{counts['warning']} warned, {counts['skipped']} skipped."
        )
        return "\n".join([*lines, "", summary])

    def as_json(self, servers: Sequence[Examination]) -> str:
        def entry(server: Examination) -> dict[str, object]:
            checks = [vars(it) | {"message": self.clean(it.message)} for it in server.findings]
            return {"url": self.clean(server.name), "checks": checks}

        return json.dumps({"releases": own_releases(), "servers": list(map(entry, servers))})
