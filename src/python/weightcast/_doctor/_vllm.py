"""The checks of a vLLM server."""

from __future__ import annotations

from weightcast import VLLM, EngineError
from weightcast._doctor._arguments import Arguments
from weightcast._doctor._callback import Callback
from weightcast._doctor._findings import Examination, ServedModel
from weightcast._engines._http import HttpClient, RefusalError, bearer
from weightcast._engines.vllm import BACKEND
from weightcast._engines.vllm._client import HOW_TO_START
from weightcast._push._arguments import API_KEY

_SIZES = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size", "dp": "data_parallel_size"}


def examine_vllm(server: Examination, url: str, arguments: Arguments, callback: Callback) -> None:
    """`identify` has found one of the routes that only dev mode has."""
    client = VLLM(url, headers=bearer(arguments.api_key))
    http = client._server
    http.timeout = arguments.timeout
    server.add("ok", "server", f"vLLM {http.get('/version')['version']} answers")
    has_key = _check_key(server, http, arguments)

    config = http.get("/server_info", query={"config_format": "json"})["vllm_config"]
    model, parallel = config["model_config"], config["parallel_config"]
    dtype = model["dtype"].removeprefix("torch.")
    sizes = {name: parallel[field] for name, field in _SIZES.items()}
    server.add_model(ServedModel(model["model"], dtype, model["quantization"], sizes))
    server.add_state(client._read_label(), client._is_generating())

    # Without the plug-in, an order makes the workers raise, and vLLM then mixes up their replies.
    backend = (config["weight_transfer_config"] or {}).get("backend")
    if backend != BACKEND:
        found = f"the weight transfer backend is {backend}" if backend else "it is not enabled"
        message = f"{found}; with weightcast installed, {HOW_TO_START}"
        server.add("failed", "plug-in", message)
        return
    server.add("ok", "plug-in", "it is enabled, and the server runs in dev mode")
    if config.get("lora_config") and has_key:
        _check_lora(server, client)
    with server.checking("workers"):
        callback.check_workers(server, client._count_workers(), client._order)


def _check_lora(server: Examination, client: VLLM) -> None:
    """A failure is only a warning, since such a server still takes a whole model."""
    try:
        client._check_lora_route()
    except EngineError as error:
        server.add("warning", "LoRA", f"the server cannot take an adapter alone: {error}")
    else:
        server.add("ok", "LoRA", "the server can take an adapter alone")


def _check_key(server: Examination, http: HttpClient, arguments: Arguments) -> bool:
    """Whether this host may use the /v1 routes. vLLM's key does not guard those for weights."""
    try:
        http.get("/v1/models")
    except RefusalError as refusal:
        if refusal.status not in (401, 403):
            raise EngineError(f"{refusal}; see the server's log") from refusal
        advice = f"set {API_KEY} to its --api-key, and give VLLM() the same key in `headers`"
        if arguments.api_key:
            server.add("failed", "API key", f"the server refuses this key; {advice}")
        else:
            message = f"the server wants one to generate and to take a LoRA adapter; {advice}"
            server.add("warning", "API key", message)
        return False
    if arguments.api_key:
        server.add("ok", "API key", "the server accepts it")
    return True
