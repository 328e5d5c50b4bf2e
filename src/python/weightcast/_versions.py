"""Which versions made a sample. A server stamps each token with the label of its latest update."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightcast._errors import UsageError

# A server's label from its pause until its update is complete.
INCOMPLETE = "incomplete"

_WHERE_TO_FIND_THEM = (
    "vLLM 0.32 reports them if it runs with weightcast's plug-in and backend, except in beam "
    "search. SGLang 1.0 reports them on /generate, and on its OpenAI routes without streaming, "
    "where a chat with several choices needs return_meta_info"
)


class VersionSpan(NamedTuple):
    """The generated tokens `[start:end]` were sampled by `version`.

    Attributes:
        version: None for weights that no update committed, such as a restarted server's checkpoint.
    """

    version: int | None
    start: int
    end: int


@dataclass(frozen=True)
class Versions:
    """The weight versions that generated one choice's tokens.

    `first`, `last` and `single` are None if the choice has no tokens.

    Attributes:
        spans: The runs of tokens that share a version, in order.
    """

    spans: tuple[VersionSpan, ...]

    @property
    def first(self) -> int | None:
        """The version that generated the first token."""
        return self.spans[0].version if self.spans else None

    @property
    def last(self) -> int | None:
        """The version that generated the last token."""
        return self.spans[-1].version if self.spans else None

    @property
    def single(self) -> int | None:
        """The version that generated every token, or None if there were several.

        `first == last` does not show this, since an update may roll back to an earlier version.
        """
        return self.first if len(self.spans) == 1 else None


def versions_of(reply: object) -> dict[int, Versions]:
    """The versions of each choice that ends in this reply, by the choice's index.

    It sends no request, and needs no attachment.

    The spans cover the generated tokens, and not the prompt. Any number in the server's weight
    version counts as a version, even one from SGLang's `--weight-version 7`. Even with
    `pause="wait"`, a request that vLLM has preempted can span two versions.

    Args:
        reply: What vLLM or SGLang answered, or one chunk of a stream: parsed JSON, an object of the
            OpenAI client, or a `vllm.RequestOutput`.

    Raises:
        UsageError: It is no such reply, or a choice has ended without naming its versions.
    """
    found = {}
    for index, finish_reason, spans in _choices_of(reply):
        if finish_reason is None:
            continue
        if spans is None:
            raise UsageError(f"choice {index} has no weight versions. {_WHERE_TO_FIND_THEM}")
        parsed = (
            VersionSpan(version_in(_field(it, "version")), _field(it, "start"), _field(it, "end"))
            for it in spans
        )
        found[index] = Versions(tuple(it for it in parsed if it.start < it.end))
    return found


def version_in(label: object) -> int | None:
    """The version that an update wrote as this label. Any other label gives None."""
    is_number = isinstance(label, str) and re.fullmatch("0|-?[1-9][0-9]*", label)
    return int(str(label)) if is_number else None


def _choices_of(reply: object) -> Iterator[tuple[int, object, Any]]:
    """Yields each choice's index, reason to finish and spans."""
    if isinstance(reply, list):  # SGLang's /generate, for several prompts or samples
        for index, item in enumerate(reply):
            info = _field(item, "meta_info")
            reason = _field(info, "finish_reason")
            if reason is None or _field(item, "index") not in (None, index):
                raise UsageError(
                    "versions_of() takes a list only if it is one whole reply of SGLang's "
                    "/generate; call it on each reply, or on each chunk of a stream"
                )
            yield index, reason, _spans_in(info)
    elif (info := _field(reply, "meta_info")) is not None:
        yield _field(reply, "index") or 0, _field(info, "finish_reason"), _spans_in(info)
    elif (choices := _field(reply, "choices", "outputs")) is not None:
        for choice in choices:
            index = _field(choice, "index")
            # SGLang's `metadata` describes only the first choice.
            metadata = _field(reply, "metadata") if index == 0 else None
            spans = _spans_in(choice, _field(choice, "meta_info"), metadata, _field(reply, "usage"))
            yield index, _field(choice, "finish_reason"), spans
    else:
        raise UsageError(
            "versions_of() takes a server's parsed reply to a request for tokens, which has "
            f"`choices`, `outputs` or `meta_info`, and got {reply!r:.300}"
        )


def _spans_in(*places: object) -> Any:
    for place in places:
        if (spans := _field(place, "weight_versions")) is not None:
            return spans
        if _field(place, "completion_tokens") == 0:  # as when SGLang aborts before it dispatches
            return ()
    return None


def _field(holder: object, *names: str) -> Any:
    """The first of these keys or attributes that is set, or None."""
    for name in names:
        value = holder.get(name) if isinstance(holder, Mapping) else getattr(holder, name, None)
        if value is not None:
            return value
    return None
