"""What slime's servers need, which `--sglang-config` can make differ from one to the next."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from weightcast import EngineError
from weightcast._engines._threads import spawn
from weightcast._engines.sglang._routes import Routes


@dataclass(frozen=True)
class Needs:
    url: str
    encoders: bool
    """It has lost the checkpoint's image and audio encoders, or will."""
    mtp: bool
    """Its draft is the model's own layer for multi-token prediction."""


def keys_of(args: Namespace) -> dict[str, Any]:
    admin_key = getattr(args, "sglang_admin_api_key", None)
    admin_key = admin_key or os.environ.get("SGLANG_ADMIN_API_KEY")
    return {"api_key": args.sglang_api_key, "admin_key": admin_key}


def survey(args: Namespace, urls: Sequence[str], timeout: float) -> list[Needs]:
    asked = [spawn(partial(_needs_of, args, url, timeout)) for url in urls]
    return [it.result() for it in asked]


def _needs_of(args: Namespace, url: str, timeout: float) -> Needs:
    server = Routes(url, **keys_of(args))
    server.start_over(timeout)
    try:
        server.survey()
    except EngineError as error:
        raise EngineError(f"SGLang at {server.name}: {error}") from error
    flags = server.arguments
    # slime releases a colocated server's weights even before the first update, and saves none.
    is_lost = server.may_lose_weights or server.has_dummy_weights
    is_lost |= args.check_weight_update_equal  # which scrambles them before the first update
    has_draft = flags.get("speculative_algorithm") not in (None, "NGRAM")
    return Needs(
        url,
        encoders=is_lost and not flags.get("language_only"),
        mtp=has_draft and flags.get("speculative_draft_model_path") in (None, flags["model_path"]),
    )
