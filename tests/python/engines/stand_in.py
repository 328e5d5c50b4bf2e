"""A stand-in for a vLLM server. It imitates the routes, and its workers run the real Receiver."""

import contextlib
import functools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import torch
from ranks import in_threads
from torch import nn

from weightcast._engines._live import LiveModel, like
from weightcast._engines._receiver import Receiver

ROWS, HIDDEN = 8, 4


def weights(version, rows=ROWS):
    """The toy model's checkpoint."""
    generator = torch.Generator().manual_seed(version)
    shapes = {"embed": (6, HIDDEN), "gate": (rows, HIDDEN), "up": (rows, HIDDEN), "norm": (HIDDEN,)}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def layer_of(*shape):
    layer = nn.Module()
    layer.weight = nn.Parameter(torch.zeros(shape), requires_grad=False)
    return layer


class Toy(LiveModel):
    """It has a tied head, and a fused matrix that its kernels want flipped."""

    def __init__(self, engine, rank, size):
        module = nn.ModuleDict(
            {
                "embed": layer_of(6, HIDDEN),
                "head": nn.Module(),
                "gate_up": layer_of(2 * ROWS // size, HIDDEN),
                "norm": layer_of(HIDDEN),
            }
        )
        module.head.weight = module.embed.weight
        super().__init__(module, '{"model_type": "toy"}', torch.device("cpu"), size)
        self.engine, self.rank, self.rows = engine, rank, ROWS // size
        self.forms = {it: like(it.weight, it.weight.data.to("meta")) for it in module.values()}
        self.process(module.gate_up)

    def load(self, tensors):
        for name, tensor in tensors:
            if name in ("gate", "up"):
                half = self.module.gate_up.weight.data.chunk(2)[name == "up"]
                half.copy_(tensor.narrow(0, self.rank * self.rows, self.rows))
            elif name in self.module:
                self.module[name].weight.data.copy_(tensor)

    def checkpoint_folder(self):
        return self.engine.folder

    def load_time(self, layer):
        return {"weight": self.forms[layer]} if layer in self.forms else {}

    def is_processed(self, layer):
        return layer in (self.module.gate_up, self.module.head)

    def is_processed_together(self, layer):
        return self.engine.collective is not None and self.is_processed(layer)

    def process(self, layer):
        if self.is_processed_together(layer):
            self.engine.collective(self.rank, layer is self.module.head)
        if layer is self.module.gate_up:
            self.engine.before("process")
            layer.weight = nn.Parameter(layer.weight.flip(0).t().contiguous(), requires_grad=False)
        if layer is self.module.head:
            layer.total = layer.weight.sum(1)

    def is_asleep(self):
        return self.engine.is_asleep

    def facts(self):
        return {"in_session": self.engine.is_in_session, "steps_together": False}

    def holds(self, checkpoint):
        own = slice(self.rank * self.rows, (self.rank + 1) * self.rows)
        fused = torch.cat([checkpoint["gate"][own], checkpoint["up"][own]])
        return (
            self.module.gate_up.weight.equal(fused.flip(0).t())
            and self.module.head.weight is self.module.embed.weight
            and self.module.head.weight.equal(checkpoint["embed"])
            and self.module.head.total.equal(checkpoint["embed"].sum(1))
            and self.module.norm.weight.equal(checkpoint["norm"])
        )


class RefusedError(Exception):
    """A hook raises it to answer with a status of its choice."""

    def __init__(self, status, reason="refused"):
        super().__init__(reason)
        self.status = status


class StandIn:
    def __init__(self, size=1, model=Toy, log=None):
        self.hooks = {}  # run before a route, or before "process"
        self.log = [] if log is None else log
        self.is_paused = self.is_asleep = self.is_in_session = self.is_down = False
        self.collective = self.version = self.mode = self.folder = None
        self.transfer_config = {"backend": "weightcast"}
        self.model_config = {"model": "toy", "dtype": "torch.float32", "quantization": None}
        self.models = [model(self, rank, size) for rank in range(size)]
        self.restart()

    def restart(self):
        self.receivers = [Receiver(model, rank) for rank, model in enumerate(self.models)]

    def kill(self):
        """Until `start`, it fails every request."""
        self.is_down = True
        for receiver in self.receivers:
            receiver.close()

    def start(self, model=Toy):
        """Like a new process at the same address."""
        self.is_paused = self.is_in_session = False
        self.version = None
        self.models = [model(self, rank, len(self.models)) for rank in range(len(self.models))]
        self.restart()
        self.is_down = False

    def holds(self, checkpoint):
        return all(model.holds(checkpoint) for model in self.models)

    def before(self, step):
        self.log.append(step)
        self.hooks.get(step, lambda: None)()

    def __call__(self, route, arguments):
        if self.is_down:
            raise ConnectionError("it is down")
        self.before(route)
        match route:
            case "/is_paused":
                return {"is_paused": self.is_paused}
            case "/version":
                return {"version": "0.32.0"}
            case "/v1/models":
                return {"data": []}
            case "/server_info":
                return {"vllm_config": self._config()}
            case "/get_world_size":
                return {"world_size": len(self.models)}
            case "/pause":
                self.is_paused, self.mode = True, arguments["mode"]
            case "/wake_up":
                self.is_paused = False
            case "/start_weight_update" | "/finish_weight_update":
                assert self.is_in_session == (route == "/finish_weight_update")
                self.is_in_session = not self.is_in_session
            case "/init_weight_transfer_engine":
                self.hand_out(arguments["init_info"]["order"])
            case "/update_weights":
                assert self.is_paused
                assert self.is_in_session
                self.hand_out(arguments["update_info"]["order"])
            case "/reset_prefix_cache" | "/reset_encoder_cache":
                return {"success": True}
            case "/weight_info":
                return {"weight_version": self.version or "default"}
            case "/update_weight_version":
                self.version = arguments["new_version"]
            case _:
                raise KeyError(route)
        return {}

    def _config(self):
        sizes = {"tensor": len(self.models), "pipeline": 1, "data": 1}
        return {
            "model_config": self.model_config,
            "parallel_config": {f"{name}_parallel_size": it for name, it in sizes.items()},
            "weight_transfer_config": self.transfer_config,
        }

    def hand_out(self, order):
        in_threads(*(functools.partial(it.carry_out, order) for it in self.receivers))


@contextlib.contextmanager
def served(engine):
    """Gives the URL at which `engine` answers. An error gives its `status`, or else 500."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            url = urlsplit(self.path)
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
            try:
                status, reply = 200, engine(url.path, dict(parse_qsl(url.query)) | body)
            except Exception as error:
                status, reply = getattr(error, "status", 500), {"error": str(error)}
            with contextlib.suppress(ConnectionError):  # the client may have timed out
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        do_GET = do_POST  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
