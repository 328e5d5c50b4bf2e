"""Finds out what runs at a URL, and makes its client."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from weightcast import VLLM, EngineError, Server, SGLang
from weightcast._engines._http import HttpClient, RefusalError
from weightcast._engines.sglang._routes import LOADER
from weightcast._push._arguments import API_KEY, Arguments

Kind: TypeAlias = Literal["vllm", "sglang", "sglang's gateway"]


def identify(url: str, arguments: Arguments) -> Kind:
    """Sends only requests that change nothing."""
    http = HttpClient(url, _bearer(arguments.api_key))
    http.timeout = arguments.timeout
    statuses = set()

    def ask(route: str) -> Mapping[str, Any]:
        try:
            reply = http.get(route)
        except RefusalError as refusal:
            statuses.add(refusal.status)
            return {}
        except EngineError as error:
            raise EngineError(f"{http.name}: {error}") from error
        return reply if isinstance(reply, Mapping) else {}

    if "model_path" in ask("/model_info"):
        loaders = ask("/server_info").get("custom_weight_loader") or ()
        return "sglang" if LOADER in loaders else "sglang's gateway"
    # A vLLM without its development routes has only the second. `attach` says how to start it.
    if "is_paused" in ask("/is_paused") or "version" in ask("/version"):
        return "vllm"
    if statuses & {401, 403}:
        raise EngineError(f"{http.name} wants its API key; set {API_KEY}, or give --api-key")
    raise EngineError(
        f"{http.name} answers as neither vLLM nor SGLang; give the address of a server itself, "
        "without /v1, and not that of a router"
    )


def client_of(url: str, kind: Kind, arguments: Arguments) -> Server:
    frozen, differences = arguments.frozen, arguments.config_differences
    if kind == "vllm":
        headers = _bearer(arguments.api_key)
        return VLLM(url, frozen=frozen, config_differences=differences, headers=headers)
    return SGLang(
        url,
        admin_key=arguments.admin_key,
        api_key=arguments.api_key,
        frozen=frozen,
        config=arguments.gateway_config,
        config_differences=differences,
    )


def _bearer(key: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}
