"""The checks of an SGLang server, with weightcast's loader or without."""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path

from weightcast import EngineError, ModelError
from weightcast._config import check_config
from weightcast._doctor._arguments import Arguments
from weightcast._doctor._callback import Callback
from weightcast._doctor._findings import Examination, ServedModel
from weightcast._engines._http import RefusalError
from weightcast._engines.sglang._checks import (
    check_caches,
    check_one_stage,
    check_storage,
    check_topology,
)
from weightcast._engines.sglang._loader_client import check_loader_flags, send_to_loader
from weightcast._engines.sglang._lora_client import check_lora_layout
from weightcast._engines.sglang._models import USE_GATEWAY
from weightcast._engines.sglang._routes import LOADER, Dialect, Routes
from weightcast._engines.sglang._served import Served
from weightcast._push._arguments import ADMIN_KEY

_UNCHECKED = "their releases and their route to this host are not checked"
_WAITING = "the loader was still starting, which waits for running requests, so use an idle server"
_OPEN_SESSION = (
    ". A weight update session may still be open; end it with a POST to /end_weight_update, or "
    "attach a trainer"
)


def examine_sglang(server: Examination, url: str, arguments: Arguments, callback: Callback) -> None:
    routes = Routes(url, arguments.api_key, arguments.admin_key)
    routes.start_over(arguments.timeout)
    routes.survey()
    server.add("ok", "server", f"SGLang {routes.arguments.get('version')} answers")
    server.ids.update(filter(None, [routes.process]))
    is_admin = _check_admin_key(server, routes)
    is_generating = routes.is_generating()
    server.add_state(routes.model_info.get("weight_version"), is_generating)
    are_flags_fit = _check_flags(server, routes, callback.host)

    count = routes.ranks * routes.stages
    if not routes.has_loader:
        server.add(
            "warning",
            "plug-in",
            "this is a stock SGLang, which gets whole tensors through weightcast's gateway; for "
            "sharded and staged updates, install weightcast in its environment and start it with "
            f"--custom-weight-loader {LOADER}",
        )
        server.add("skipped", "workers", "a stock SGLang cannot be asked to reach this host")
    elif routes.has_hooks:
        server.add("ok", "plug-in", "weightcast's loader is running")
        with server.checking("workers"):
            callback.check_workers(server, count, routes.tell)
    else:
        server.add("ok", "plug-in", f"the server has --custom-weight-loader {LOADER}")
        if not (is_admin and are_flags_fit):
            server.add("skipped", "workers", f"after the failure above, {_UNCHECKED}")
        elif not arguments.start_loader:
            message = f"no trainer has started the loader, so {_UNCHECKED}; give --start-loader"
            server.add("skipped", "workers", message)
        elif routes.is_paused or is_generating is False:  # A job's gateway may be writing weights.
            server.add("skipped", "workers", f"the server is not generating, so {_UNCHECKED}")
        else:
            with server.checking("workers"):
                callback.check_workers(server, count, partial(_start_loader, server, routes))

    if server.config is None:
        _check_folder(server, routes, arguments, callback.config)
    server.add_model(_model_of(routes, server.config))


def _check_admin_key(server: Examination, routes: Routes) -> bool:
    """Sends the hooks an empty order, which also shows whether they are installed."""
    try:
        routes.tell(None)
    except RefusalError as refusal:
        if refusal.status not in (401, 403):
            raise EngineError(f"{refusal}; see the server's log") from refusal
        cause = (
            "the server has no --admin-api-key, and takes no update without one; start it with one"
            if refusal.status == 403
            else f"the server's key is missing or wrong; set {ADMIN_KEY} to its --admin-api-key"
        )
        server.add("failed", "admin key", f"{cause}, and give SGLang() that key as `admin_key`")
        return False
    server.add("ok", "admin key", "the server lets this host use its routes for weights")
    return True


def _check_flags(server: Examination, routes: Routes, host: str) -> bool:
    """Runs the checks of `attach`, and returns whether all have passed."""
    has_lora = bool(routes.arguments.get("enable_lora"))  # Such a server takes an adapter alone.
    own = partial(check_loader_flags, sends_adapter=has_lora)
    before = len(server.findings)
    for check in (check_caches, check_storage, own if routes.has_loader else check_one_stage):
        with server.checking("flags"):
            check(routes)
    if has_lora and routes.has_loader:
        with server.checking("LoRA"):
            check_lora_layout(routes)
            server.add("ok", "LoRA", f"it takes an adapter alone; for a whole model, {USE_GATEWAY}")
    with server.checking("topology"):
        check_topology(routes, host)
    return all(it.status != "failed" for it in server.findings[before:])


def _start_loader(server: Examination, routes: Routes, order: str) -> None:
    server.timeout_advice = _WAITING + (_OPEN_SESSION if routes.dialect is Dialect.session else "")
    try:
        send_to_loader(routes, order)
    except EngineError as error:
        raise EngineError(
            f"{error}; see the server's log, and that weightcast is installed in its environment"
        ) from error
    finally:
        server.timeout_advice = None


def _check_folder(
    server: Examination, routes: Routes, arguments: Arguments, trainer: str | None
) -> None:
    """Reads the server's config from its folder, as the gateway does, since no worker has told."""
    folder = Path(arguments.gateway_config) if arguments.gateway_config else None
    try:
        server.config = json.dumps(Served(routes, folder).config)
    except EngineError as error:
        if folder or not routes.has_loader:
            server.add("failed", "config", f"{error} (here, as --gateway-config)")
        return
    if trainer is not None:
        try:
            check_config(trainer, server.config, arguments.config_differences)
        except ModelError as error:
            server.add_config(str(error))
        else:
            server.add_config(None)


def _model_of(routes: Routes, config: str | None) -> ServedModel:
    """SGLang reports its flags, which may leave the dtype and the quantisation to the config."""
    flags, fields = routes.arguments, json.loads(config or "{}")
    fields = (fields.get("text_config") or {}) | {name: it for name, it in fields.items() if it}
    dtype = flags.get("dtype", "auto")
    if dtype == "auto":
        stored = fields.get("dtype") or fields.get("torch_dtype")
        # SGLang runs a float32 checkpoint in one of the two narrower types.
        dtype = stored if stored in ("float16", "bfloat16") else "--dtype auto"
    scheme = (fields.get("quantization_config") or {}).get("quant_method")
    sizes = {name: flags.get(f"{name}_size", 1) for name in ("tp", "pp", "dp")}
    quantisation = flags.get("quantization") or scheme
    return ServedModel(routes.model_info["model_path"], dtype, quantisation, sizes)
