"""A stand-in for an SGLang server, whose workers are threads that receive over Gloo.

Its fields, defaults, status codes and order of work are those of these dialects:

    session   SGLang 1.0.1
    bare      SGLang 0.5.15.post1
    slime     that, with slime's /post_process_weights

It is stricter in one way: it refuses fields that it does not know.

Tests use it for what ../real cannot reach: the older releases, faults at chosen moments, and flags
that need a GPU. What a real server can show is tested there.
"""

import base64
import contextlib
import importlib
import io
import json
import math
import pickle
import threading
import time
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import torch
import torch.distributed as dist
from ranks import in_threads
from stand_in_model import CONFIG, Loader, Model

REQUIRED = object()
_LOADING = {
    "load_format": None,
    "flush_cache": True,
    "abort_all_requests": False,
    "weight_version": None,
    "selector": "all",
}
_GROUP = {"group_name": "weight_update_group"}
_FIELDS = {
    "model_info": {},
    "server_info": {},
    "flush_cache": {},
    "pause_generation": {"mode": "abort", "rid": None},
    "abort_request": {"abort_all": REQUIRED},
    "set_internal_state": {"server_args": REQUIRED, "rid": None},
    "continue_generation": {},
    "update_weight_version": {"new_version": REQUIRED, "abort_all_requests": True},
    "init_weights_update_group": _GROUP
    | dict.fromkeys(["master_address", "master_port", "rank_offset", "world_size"], REQUIRED)
    | {"backend": "nccl"},
    "destroy_weights_update_group": _GROUP,
    "update_weights_from_distributed": _GROUP
    | _LOADING
    | dict.fromkeys(["names", "dtypes", "shapes"], REQUIRED),
}
_TENSORS = _LOADING | {"serialized_named_tensors": REQUIRED}
_WITHOUT_SESSIONS = {
    "update_weights_from_tensor": {name: it for name, it in _TENSORS.items() if name != "selector"}
    | {"disable_draft_model": None}
}
_DIALECTS = {
    "session": {
        "begin_weight_update": {"selector": "all"},
        "end_weight_update": {},
        "update_weights_from_tensor": _TENSORS,
    },
    "slime": _WITHOUT_SESSIONS
    | {
        "post_process_weights": dict.fromkeys(
            ["restore_weights_before_load", "post_process_quantization"], False
        )
    },
    "bare": _WITHOUT_SESSIONS,
}
_READS = ("model_info", "server_info")
_NO_SESSION = "it must run between begin_weight_update() and end_weight_update()"

# What the workers' receiver imports of SGLang.
MODEL_LOADER = SimpleNamespace(
    set_default_torch_dtype=contextlib.nullcontext,
    _get_quantization_config=lambda *_: None,
    _initialize_model=lambda config, *_: config.construct(),
)


class RefusedError(Exception):
    """A reply of 400. Any other exception kills SGLang's scheduler, and with it the server."""


class SetInternalStateReq(SimpleNamespace):
    pass


class SetInternalStateReqOutput(SimpleNamespace):
    updated: bool


class ReleaseMemoryOccupationReqInput(SimpleNamespace):
    pass


class UpdateWeightsFromTensorReqInput(SimpleNamespace):
    pass


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert (module, name) == ("torch", "Tensor")
        return super().find_class(module, name)


class Worker:
    """One rank's scheduler."""

    def __init__(self, rank, size, kind, config, path):
        self.rank, self.model = rank, Model(rank, size, **kind)
        model_config = SimpleNamespace(
            hf_config=SimpleNamespace(to_dict=lambda: dict(config)),
            model_path=path,
            revision=None,
            dtype=torch.bfloat16,
            construct=lambda: Model(rank, size, seed=None, **kind).to(
                self.model.lm_head.weight.dtype
            ),
        )
        runner = SimpleNamespace(model=self.model, model_config=model_config, load_config=None)
        runner.weight_update_scope = contextlib.nullcontext
        self.tp_worker, self.draft_worker = SimpleNamespace(model_runner=runner), None
        stage = SimpleNamespace(rank_in_group=0, is_last_rank=True)
        self._handlers = {
            SetInternalStateReq: lambda _: SetInternalStateReqOutput(updated=False),
            ReleaseMemoryOccupationReqInput: self._release,
            UpdateWeightsFromTensorReqInput: self._call_loader,
        }
        self._session = None
        dispatcher = SimpleNamespace(_mapping=self._handlers)
        self.scheduler = SimpleNamespace(pp_group=stage, _request_dispatcher=dispatcher)
        self.groups = {}
        self.offload_tags = set()
        self.memory_saver_adapter = SimpleNamespace(pause=lambda tag: None)

    def dispatch(self, request):
        return self._handlers[type(request)](request)

    def _release(self, request):
        for tag in request.tags:
            self.memory_saver_adapter.pause(tag)

    def init_group(self, master_address, master_port, rank_offset, world_size, group_name, backend):
        assert backend == "gloo"
        timeout = timedelta(minutes=30)
        store = dist.TCPStore(master_address, master_port, world_size, timeout=timeout)
        for prefix in (group_name, f"{group_name}/", "cpu/"):
            store = dist.PrefixStore(prefix, store)
        options = dist.ProcessGroupGloo._Options()
        options._timeout = timeout
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        rank = rank_offset + self.rank
        self.groups[group_name] = dist.ProcessGroupGloo(store, rank, world_size, options)

    def receive(self, names, dtypes, shapes, group_name, load_format):
        assert load_format == "flattened_bucket"
        dtypes = [getattr(torch, dtype) for dtype in dtypes]
        sizes = [math.prod(shape) * it.itemsize for shape, it in zip(shapes, dtypes, strict=True)]
        data = torch.empty(sum(sizes), dtype=torch.uint8)
        pieces = zip(names, data.split(sizes), dtypes, shapes, strict=True)
        weights = [(name, piece.view(dtype).view(shape)) for name, piece, dtype, shape in pieces]
        self.groups[group_name].broadcast(data, 0).wait()
        self.model.load_weights(weights)

    def _call_loader(self, request):
        if request.needs_session and not self._session:
            raise RefusedError(_NO_SESSION)
        payload = base64.b64decode(request.payloads[self.rank], validate=True)
        pairs = _TensorsOnly(io.BytesIO(payload)).load()
        module, _, function = request.load_format.rpartition(".")
        loader = getattr(importlib.import_module(module), function)
        loader(self.model, [(name, tensor.to("cpu")) for name, tensor in pairs])


class StandIn:
    def __init__(self, dialect="session", tp=1, *, blocked=True, config=CONFIG, **arguments):
        self.dialect = dialect
        self.arguments = {
            "version": "1.0.1" if dialect == "session" else "0.5.15.post1",
            "load_format": "auto",
            "dtype": "auto",
            "offload_group_size": -1,
            "random_seed": 1,
            "device": "cpu",
            "tp_size": tp,
            "moe_runner_backend": "flashinfer_trtllm_routed" if blocked else "auto",
            "custom_weight_loader": [],
            "api_key": None,
            "admin_api_key": "secret",
        } | arguments
        self._kind = {"blocked": blocked, "keeps_halves": dialect == "session"}
        self._config = config
        self._start_workers(tp)
        self.is_paused, self.is_dead, self.version = False, False, "default"
        self.running, self.waiting, self.aborted, self.has_cache = 0, 0, 0, True
        self.awaited = 0  # requests for whose end an update route has waited
        self.is_warming_up = False
        self.log, self._former_workers = [], []
        self.before = {}  # by route: a function that runs first, and may raise RefusedError
        self._scheduler = threading.Lock()
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.stand_in = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def as_callable(self, lacks=()):
        def call(route, arguments):
            method = "GET" if route.endswith("_info") else "POST"
            if route in lacks:
                raise NotImplementedError(route)
            status, reply = self.answer(method, route[1:], "Bearer secret", arguments)
            if status == 404 or route == "/ready":
                raise NotImplementedError(route)
            return reply

        return call

    def close(self):
        self._http.shutdown()
        self._http.server_close()

    def restart(self, **arguments):
        """It comes back with its first checkpoint, and with the version that `--weight-version`
        gives. Its former workers stay connected, as if their host had vanished."""
        self._former_workers += self.workers
        self._start_workers(len(self.workers))
        self.arguments |= {"random_seed": self.arguments["random_seed"] + 1} | arguments
        self.version = arguments.get("weight_version", "default")
        self.is_paused = self.is_dead = False

    def disconnect_former_workers(self):
        for worker in self._former_workers:
            vars(worker.model)["_weightcast_receiver"].close()

    def release_and_resume(self, tag):
        """The memory keeps its bytes, so that only hearing of the release can tell."""
        for worker in self.workers:
            worker.dispatch(ReleaseMemoryOccupationReqInput(tags=[tag]))

    def holds(self, seed):
        """Whether each rank has the bytes and shapes that a cold load of that checkpoint gives."""
        for worker in self.workers:
            held = worker.model.runtime()
            cold = Model(worker.rank, len(self.workers), seed=seed, **self._kind).runtime()
            if not all(torch.equal(held[name], cold[name]) for name in cold):
                return False
        return True

    def answer(self, method, route, key, body):
        fields = (_FIELDS | _DIALECTS[self.dialect]).get(route)
        api_key, admin_key = self.arguments["api_key"], self.arguments["admin_api_key"]
        is_admin = fields is not None and route not in _READS
        if is_admin and self.dialect == "session" and route != "flush_cache" and not admin_key:
            return 403, {"error": "This endpoint requires admin API key (--admin-api-key)."}
        wanted = (is_admin and admin_key) or api_key
        if wanted and key != f"Bearer {wanted}":
            return 401, {"error": "Unauthorized"}
        if route == "ready" and self.dialect == "session":
            return (503 if self.is_paused or self.is_warming_up else 200), ""
        if fields is None:
            return 404, {"detail": "Not Found"}
        if route != "flush_cache" and (method == "GET") != (route in _READS):
            return 405, {"detail": "Method Not Allowed"}
        if fields and body is None:
            return 400, {"message": "the body is missing"}
        request = fields | (body or {})
        if request.keys() != fields.keys() or REQUIRED in request.values():
            return 400, {"message": f"{route} takes {list(fields)}"}
        self.log.append("hold_new_requests" if request.get("mode") == "in_place" else route)
        try:
            self.before.get(route, lambda: None)()
            with self._scheduler:
                return 200, getattr(self, route)(**request) or {"success": True, "message": "ok"}
        except RefusedError as refusal:
            return 400, {"success": False, "message": str(refusal)}

    def model_info(self):
        config = self._config
        return {
            "model_path": self.arguments["model_path"],
            "model_type": config["model_type"],
            "has_image_understanding": "vision_config" in config,
            "weight_version": self.version,
        }

    def server_info(self):
        return {name: value for name, value in self.arguments.items() if "key" not in name}

    def flush_cache(self):
        if self.running or (self.waiting and not (self.is_paused and self.dialect == "session")):
            raise RefusedError("Flush cache failed.")
        self.has_cache = False
        return "Cache flushed."

    def set_internal_state(self, **request):
        replies = []
        self._on_workers(lambda it: replies.append(it.dispatch(SetInternalStateReq(**request))))
        return [replies[0].updated]

    def abort_request(self, abort_all):
        assert abort_all
        self._abort()

    def pause_generation(self, mode, rid):
        assert mode != "in_place" or rid  # which the real server's tests follow further
        self.is_paused = True
        if mode == "abort":
            self._abort()
        elif mode == "retract":
            self.running, self.waiting = 0, self.waiting + self.running
        return {"message": "Generation paused successfully.", "status": "ok"}

    def continue_generation(self):
        self.is_paused = False
        self.running, self.waiting = self.running + self.waiting, 0
        return {"message": "Generation continued successfully.", "status": "ok"}

    def update_weight_version(self, new_version, abort_all_requests):
        assert isinstance(new_version, str)
        if abort_all_requests:
            self._abort()
        self.version = new_version

    def init_weights_update_group(self, **request):
        self._on_workers(lambda worker: worker.init_group(**request), "Failed to initialize")

    def destroy_weights_update_group(self, group_name):
        if None in [worker.groups.pop(group_name, None) for worker in self.workers]:
            raise RefusedError("The group to be destroyed does not exist.")

    def update_weights_from_distributed(self, names, dtypes, shapes, group_name, **request):
        self._start_loading(request)
        if self.dialect == "session" and not self.workers[0]._session:
            raise RefusedError(_NO_SESSION)
        self._on_workers(
            lambda it: it.receive(names, dtypes, shapes, group_name, request["load_format"]),
            "Failed to update parameter online",
        )

    def update_weights_from_tensor(self, serialized_named_tensors, **request):
        if self.dialect == "session" and len(serialized_named_tensors) != len(self.workers):
            raise RefusedError("serialized_named_tensors must hold one payload per engine rank")
        self._start_loading(request)
        assert request["load_format"] in self.arguments["custom_weight_loader"]
        order = UpdateWeightsFromTensorReqInput(
            load_format=request["load_format"],
            payloads=serialized_named_tensors,
            needs_session=self.dialect == "session",
        )
        self._on_workers(lambda worker: worker.dispatch(order))

    def begin_weight_update(self, selector):
        self._take_writer_lock()
        if self.workers[0]._session:
            raise RefusedError("a weight-update session is already open; call end_weight_update()")
        self._swap_session(selector)
        if selector != "draft":
            self._on_workers(lambda it: Loader.restore_weights_before_loading(it.model, "cpu"))

    def end_weight_update(self):
        self._take_writer_lock()
        selector = self._swap_session(None)
        if selector is None:
            raise RefusedError("no weight-update session is open; call begin_weight_update() first")
        if selector != "draft":
            self._on_workers(lambda worker: Loader.postprocess_weights(worker.model, "cpu"))
            if halves := [
                it for w in self.workers for it in w.model.discard_pending_weight_halves()
            ]:
                raise RefusedError(f"The update sent only one half of fused weights: {halves}")

    def post_process_weights(self, restore_weights_before_load, post_process_quantization):
        self._take_writer_lock()
        if restore_weights_before_load:
            self._on_workers(lambda it: Loader.restore_weights_before_loading(it.model, "cpu"))
        if post_process_quantization:
            self._on_workers(lambda it: Loader.postprocess_weights(it.model, "cpu"), "Failed")

    def _start_workers(self, size):
        path = self.arguments["model_path"]
        if self.dialect == "session":
            self.arguments["startup_time"] = {"load_weight": time.perf_counter()}
        self.workers = [Worker(rank, size, self._kind, self._config, path) for rank in range(size)]
        for worker in self.workers if self.dialect == "session" else ():
            worker.scheduler.wait_for_launched_forward = lambda: None

    def _start_loading(self, request):
        assert not request["flush_cache"]
        assert not request["abort_all_requests"]
        self._take_writer_lock()

    def _swap_session(self, selector):
        former = self.workers[0]._session
        for worker in self.workers:
            worker._session = selector
        return former

    def _take_writer_lock(self):
        """Unless it is paused, SGLang lets its requests finish first."""
        if not self.is_paused:
            self.awaited += self.running + self.waiting
            self.running = self.waiting = 0

    def _abort(self):
        self.running, self.waiting, self.aborted = 0, 0, self.aborted + self.running + self.waiting

    def _on_workers(self, step, caught_as=None):
        try:
            in_threads(*(lambda worker=worker: step(worker) for worker in self.workers))
        except Exception as error:
            if caught_as is None:
                raise
            raise RefusedError(f"{caught_as}: {error}") from None


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server.stand_in
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "null")
        if server.is_dead:
            return
        try:
            key = self.headers["Authorization"]
            status, reply = server.answer(self.command, self.path[1:], key, body)
        except Exception:
            server.is_dead = True
            for worker in server.workers:
                worker.groups.clear()
            raise
        self.send_response(status)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *_):
        pass
