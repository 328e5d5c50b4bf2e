"""Real vLLM servers on the CPU, for tests in any environment. They run in .env-vllm."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
import tomllib
from pathlib import Path

import httpx
from ranks import environment, free_port

ROOT = Path(__file__).parents[2]
START_SECONDS = 600
# Keeps vLLM on loopback, silent towards the outside and quick to start.
VARIABLES = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",  # Without AVX-512, attention fails if the number changes in mid-step.
    "TORCHDYNAMO_DISABLE": "1",  # Even in eager mode, vLLM would compile its log-probabilities.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
SETTINGS = {
    "enforce_eager": True,
    "kv_cache_memory_bytes": 128 << 20,
    "max_model_len": 512,
    "max_num_seqs": 4,
}
# What `vllm serve` runs. That command fails in vllm-cpu, as it looks for a package named vllm.
# vLLM would import itself once more, in another process, to inspect the model's class.
# On a CPU it always spawns its processes, even if it is told to fork them, which is quicker.
_LAUNCHER = """
import os, runpy
from vllm.utils import system_utils
if os.environ["VLLM_WORKER_MULTIPROC_METHOD"] == "fork":
    system_utils._maybe_force_spawn = lambda: os.environ.update(VLLM_WORKER_MULTIPROC_METHOD="fork")
from vllm.model_executor.models import registry
registry._run_in_subprocess = lambda inspect: inspect()
runpy.run_module("vllm.entrypoints.launchers.api_server.entry", run_name="__main__", alter_sys=True)
"""


class Server:
    def __init__(self, url, log, process=None):
        self.url, self._log, self.pid = url, log, process and process.pid
        # A server closes idle connections as it thaws, even one that has a new request.
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=url, timeout=200, trust_env=False, limits=limits)

    def signal(self, number):
        """Sends it to all of the server's processes."""
        os.killpg(self.pid, number)

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def get(self, route):
        return self.http.get(route).raise_for_status().json()

    def complete(self, prompt, **settings):
        body = {"prompt": prompt, "temperature": 0} | settings
        return self.http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]

    def scores(self, tokens, **settings):
        """The log-probability of each token after the first."""
        steps = self.complete(tokens, max_tokens=1, prompt_logprobs=0, **settings)
        return [it["logprob"] for step in steps["prompt_logprobs"][1:] for it in step.values()]


def write_plug_in(site):
    """The checkout's build is not installed, so this writes the metadata that pip would."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = site / "weightcast-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: weightcast\nVersion: 0\n")
    with (metadata / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)


def _environment(folder, changes):
    write_plug_in(Path(folder))
    own = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_CACHE_ROOT": f"{folder}/cache"}
    variables = environment(**VARIABLES | own | changes)
    variables["PYTHONPATH"] += os.pathsep + folder
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # the environment comes without bytecode
    return variables


@contextlib.contextmanager
def serve(model, *flags, host="127.0.0.1", port=None, wrap=list, **variables):
    """A server with the plug-in. `flags` outrank the usual ones, and `variables` likewise.

    `wrap` turns the server's command into the one that is run.
    """
    port = port or free_port()
    command = [str(ROOT / ".env-vllm/bin/python"), "-c", _LAUNCHER]
    command += [f"--model={model}", f"--host={host}", f"--port={port}", "--enable-prefix-caching"]
    command += ['--weight-transfer-config={"backend": "weightcast"}']
    for name, value in SETTINGS.items():
        command.append("--" + name.replace("_", "-") + ("" if value is True else f"={value}"))
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            wrap([*command, *flags]),
            env=_environment(folder, variables),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        server = Server(f"http://{host}:{port}", log, process)
        try:
            await_health(server, process)
            yield server
        finally:
            print(server.log())  # pytest shows it after a failure
            server.http.close()
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                server.signal(signal.SIGKILL)


def await_health(server, process):
    deadline = time.monotonic() + START_SECONDS
    while True:
        assert process.poll() is None, "vLLM ended while starting"
        assert time.monotonic() < deadline, f"vLLM did not start within {START_SECONDS} s"
        with contextlib.suppress(httpx.TransportError):
            if server.http.get("/health").is_success:
                return
        time.sleep(0.2)
