"""Finds out what runs at a URL and what it serves, and makes its client."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from weightcast import VLLM, EngineError, Error, Server, SGLang
from weightcast._engines._http import HttpClient, RefusalError, bearer
from weightcast._engines.sglang._routes import LOADER
from weightcast._engines.vllm._client import HOW_TO_START
from weightcast._push._arguments import API_KEY, Arguments, ServerArguments
from weightcast._versions import INCOMPLETE, version_in

Kind: TypeAlias = Literal["vllm", "sglang", "sglang's gateway"]


class _Probe:
    """Sends only requests that change nothing."""

    def __init__(self, url: str, arguments: ServerArguments) -> None:
        self._http = HttpClient(url, bearer(arguments.api_key))
        self._http.timeout, self.name = arguments.timeout, self._http.name
        self.refusals: list[RefusalError] = []

    def ask(self, route: str, *, may_refuse: bool = False) -> Mapping[str, Any]:
        """The reply is empty if the server lacks the route, or else if it may refuse and does."""
        try:
            reply = self._http.get(route)
        except RefusalError as error:
            if not (may_refuse or error.status == 404):
                raise EngineError(f"{self.name}: {error}") from error
            self.refusals += [error] if error.status != 404 else []
            return {}
        except EngineError as error:
            raise EngineError(
                f"{self.name}: {error}; see that the server is running, and that its --host and "
                "any firewall let this host connect"
            ) from error
        return reply if isinstance(reply, Mapping) else {}


def identify(url: str, arguments: ServerArguments) -> Kind:
    probe = _Probe(url, arguments)
    if "model_path" in probe.ask("/model_info", may_refuse=True):
        loaders = probe.ask("/server_info").get("custom_weight_loader") or ()
        return "sglang" if LOADER in loaders else "sglang's gateway"
    if "is_paused" in probe.ask("/is_paused", may_refuse=True):
        return "vllm"
    # vLLM wants its key for any path under /v1, even one that it lacks.
    if any(it.status in (401, 403) for it in probe.refusals) and not probe.name.endswith("/v1"):
        raise EngineError(f"{probe.name} wants its API key; set {API_KEY}, or give --api-key")
    if not probe.refusals and "version" in probe.ask("/version", may_refuse=True):
        raise EngineError(f"vLLM at {probe.name} takes no weights; {HOW_TO_START}")
    refusal = f" ({probe.refusals[0]})" if probe.refusals else ""
    raise EngineError(
        f"{probe.name} answers as neither vLLM nor SGLang{refusal}; give the address of a server "
        "itself, without /v1, and not that of a router"
    )


def label_of(url: str, kind: Kind, arguments: ServerArguments) -> object:
    route = "/weight_info" if kind == "vllm" else "/model_info"
    return _Probe(url, arguments).ask(route).get("weight_version")


def state_of(server: Server, url: str, kind: Kind, former: int | None, arguments: Arguments) -> str:
    """What a failed push has left, as the server itself reports it."""
    try:
        label, is_generating = label_of(url, kind, arguments), server._is_generating()
    except Error:
        return f"{server.name} does not answer"
    if is_generating is False or (is_generating is None and label == INCOMPLETE):
        return f"{server.name} is paused; push again to have it serve"
    if (version := version_in(label)) is not None:
        return f"{server.name} serves version {version}"
    if former is None and label != INCOMPLETE:
        return f"{server.name} serves weights that have no version, as before"
    return f"{server.name} serves, but has lost its version, as in a restart; push again"


def pauses_to_join(server: Server) -> bool:
    """Known once `attach` has inspected it. This process resumes it when its join has ended."""
    return isinstance(server, VLLM) and server._steps_together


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
        headers = bearer(arguments.api_key)
        return VLLM(url, frozen=frozen, config_differences=differences, headers=headers)
    return SGLang(
        url,
        admin_key=arguments.admin_key,
        api_key=arguments.api_key,
        frozen=frozen,
        config=arguments.gateway_config,
        config_differences=differences,
    )
