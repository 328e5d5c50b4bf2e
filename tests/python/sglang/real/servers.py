"""Real SGLang servers on the CPU, with torch-native kernels.

Importing SGLang is slow, so one process does it, and every server's processes are forks of that.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import torch
from ranks import free_port

KEY = "secret"
PROMPT = [5, 17, 101, 42]

_FLAGS = f"""--host 127.0.0.1 --admin-api-key {KEY} --custom-weight-loader weightcast.sglang.receive
    --device cpu --attention-backend torch_native --sampling-backend pytorch --grammar-backend none
    --max-total-tokens 8192 --skip-tokenizer-init --skip-server-warmup"""
_USED = ("deepseek_nextn", "deepseek_v2", "gemma3_causal", "glm4_moe", "gpt_oss", "llama", "qwen3")
_MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt" / "models"
_CACHE = tempfile.TemporaryDirectory()

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_CACHE_DIR=_CACHE.name,
    SGLANG_DISABLED_MODEL_ARCHS=",".join(  # importing them is slow
        path.stem for path in _MODELS.glob("*.py") if not path.stem.startswith(_USED)
    ),
    SGLANG_HOST_IP="127.0.0.1",
    TORCHDYNAMO_DISABLE="1",
    HF_HUB_OFFLINE="1",
    OMP_NUM_THREADS="1",
)
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["without_kernels", "sglang.srt.entrypoints.http_server", "sglang.srt.models.registry"]
)


class Server:
    def __init__(self, port, log):
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log

    def ask(self, route, **body):
        reply = httpx.request(
            "GET" if route.endswith("_info") else "POST",
            self.url + route,
            json=body,
            headers={"Authorization": f"Bearer {KEY}"},
            timeout=120,
            trust_env=False,
        )
        assert reply.is_success, reply.text
        return reply.json() if reply.content else None

    def generate(self, tokens=8, n=1, **request):
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True, "n": n}
        request = {"input_ids": PROMPT} | request
        return self.ask("/generate", sampling_params=sampling, return_logprob=True, **request)

    def state(self, **request):
        """SGLang's own checksum of every rank's weights, and its greedy log-probabilities."""
        checksum = self.ask("/weights_checker", action="checksum")["per_engine_checksum"]
        return checksum, self.generate(**request)["meta_info"]["output_token_logprobs"]

    def snapshot(self, workers):
        """Every tensor that the workers hold, with its address and whether it is a parameter."""
        with tempfile.TemporaryDirectory() as folder:
            self.ask("/get_weights_by_name", name=folder)
            deadline = time.monotonic() + 60
            while len(files := list(Path(folder).glob("*.pt"))) < workers:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            return {name: it for file in files for name, it in torch.load(file).items()}

    def version(self):
        return self.ask("/model_info")["weight_version"]

    def is_busy(self):
        """If it is not, its cache is flushed."""
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.post(f"{self.url}/flush_cache", headers=headers, trust_env=False).is_error

    def count(self, route):
        """How many requests for the route it has answered."""
        return self.log.read_text().count(f" {route} HTTP/")

    @contextlib.contextmanager
    def long_request(self):
        """Gives the future of a running request, which outlasts the block unless it is aborted."""
        with ThreadPoolExecutor() as pool:
            request = pool.submit(self.generate, 4000, input_ids=[7, 7, 7])
            try:
                while not request.done() and not self.is_busy():
                    time.sleep(0.005)
                yield request
            finally:
                if not request.done():
                    self.ask("/abort_request", abort_all=True)


@contextlib.contextmanager
def started(model, flags="--tp-size 2", prepare=None, port=None, overlaps=False):
    """`prepare` runs first in the server's process. The server is killed at the end."""
    port = port or free_port()
    flags += " --disable-overlap-schedule" * (not overlaps)
    if "--attn-dp-size" in flags:  # It takes several ports from here on, so none may be ephemeral.
        flags += f" --dist-init-addr 127.0.0.1:{20_000 + port % 10_000}"
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        log.touch()
        arguments = f"{_FLAGS} --model-path {model} --port {port} {flags}".split()
        process = FORKS.Process(target=_serve, args=(arguments, folder, prepare))
        process.start()
        try:
            deadline = time.monotonic() + 480
            while not all(it in log.read_text() for it in ("ready to roll", "Uvicorn running")):
                assert process.is_alive(), "the server has ended"
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield Server(port, log)
        except BaseException:
            print(log.read_text()[-8000:])
            raise
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.join()


def _serve(arguments, folder, prepare):
    import without_kernels  # noqa: F401

    os.setsid()
    log = os.open(f"{folder}/log", os.O_WRONLY | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    is_parallel = not {"--tp-size", "--pp-size"}.isdisjoint(arguments)
    cores = sorted(os.sched_getaffinity(0))
    os.environ.update(
        SGLANG_CPU_OMP_THREADS_BIND=f"{cores[0]}|{cores[-1]}" if is_parallel else "all",
        SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE=f"file://{folder}/store",  # listens nowhere
    )
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    _answer_with_snapshots()
    if prepare:
        prepare()
    sys.argv[1:] = arguments
    runpy.run_module("sglang.launch_server", run_name="__main__")


def _answer_with_snapshots():
    """Has a route for debugging save all tensors, since SGLang's checksum omits derived ones."""
    from sglang.srt.managers.io_struct import GetWeightsByNameReqOutput
    from sglang.srt.managers.scheduler_components import weight_updater

    def save(updater, request):
        runners = [updater.tp_worker.model_runner]
        if updater.draft_worker:
            runners.append(updater.draft_worker.draft_worker.draft_runner)
        rank = torch.distributed.get_rank()
        tensors = {
            f"{rank}:{role}:{path}.{name}": (
                it.data.clone(),
                it.data_ptr(),
                name in layer._parameters,
            )
            for role, runner in zip(("target", "draft"), runners, strict=False)
            for path, layer in runner.model.named_modules()
            for name, it in (vars(layer) | layer._parameters | layer._buffers).items()
            if isinstance(it, torch.Tensor)
        }
        torch.save(tensors, file := Path(request.name, str(rank)))
        file.rename(file.with_suffix(".pt"))
        return GetWeightsByNameReqOutput(parameter=[0])

    weight_updater.SchedulerWeightUpdaterManager.get_weights_by_name = save
