"""Finds out what runs at a URL, and makes its client."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from weightcast import VLLM, EngineError, Server, SGLang
from weightcast._engines._http import HttpClient, RefusalError
from weightcast._engines.sglang._routes import LOADER
from weightcast._engines.vllm._client import HOW_TO_START
from weightcast._push._arguments import API_KEY, Arguments

Kind: TypeAlias = Literal["vllm", "sglang", "sglang's gateway"]


class _Probe:
    """Sends only requests that change nothing."""

    def __init__(self, url: str, arguments: Arguments) -> None:
        self._http = HttpClient(url, _bearer(arguments.api_key))
        self._http.timeout, self.name = arguments.timeout, self._http.name
        self.wants_key = False

    def ask(self, route: str) -> Mapping[str, Any]:
        """The reply is empty if the server lacks the route."""
        try:
            reply = self._http.get(route)
        except RefusalError as refusal:
            self.wants_key |= refusal.status in (401, 403)
            return {}
        except EngineError as error:
            raise EngineError(f"{self.name}: {error}") from error
        return reply if isinstance(reply, Mapping) else {}


def identify(url: str, arguments: Arguments) -> Kind:
    probe = _Probe(url, arguments)
    if "model_path" in probe.ask("/model_info"):
        loaders = probe.ask("/server_info").get("custom_weight_loader") or ()
        return "sglang" if LOADER in loaders else "sglang's gateway"
    if "is_paused" in probe.ask("/is_paused"):
        return "vllm"
    if "version" in probe.ask("/version"):
        raise EngineError(f"vLLM at {probe.name} takes no weights; {HOW_TO_START}")
    if probe.wants_key:
        raise EngineError(f"{probe.name} wants its API key; set {API_KEY}, or give --api-key")
    raise EngineError(
        f"{probe.name} answers as neither vLLM nor SGLang; give the address of a server itself, "
        "without /v1, and not that of a router"
    )


def has_drafts(url: str, kind: Kind, arguments: Arguments) -> bool:
    """Whether the server speculates with layers of the model's own checkpoint."""
    info = _Probe(url, arguments).ask("/server_info")
    if kind == "vllm":
        return "SpeculativeConfig(method='mtp'" in str(info.get("vllm_config"))
    is_own = info.get("speculative_draft_model_path") in (None, info.get("model_path"))
    return is_own and info.get("speculative_algorithm") in ("EAGLE", "NEXTN")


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
