"""Drives the ranks of `job.py`, as slime's `train.py` drives its actors."""

import contextlib
import os
import signal
import socket
import subprocess
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

import torch
from ranks import DEADLINE, environment
from remote_calls import hear, tell
from servers import KEY

HERE = Path(__file__).parent
PROGRAM = [HERE.parents[2] / ".env-megatron/bin/python", HERE / "job.py"]

# What slime's parser makes of the two flags and its defaults.
FLAGS = {
    "sglang_custom_weight_loader": ["weightcast.sglang.receive"],
    "sglang_admin_api_key": KEY,
    "sglang_api_key": None,
    "update_weight_mode": "full",
    "update_weight_transport": "nccl",
    "update_weight_start_version": 0,
    "check_weight_update_equal": False,
    "colocate": False,
    "offload_train": False,
    "use_critic": False,
    "lora_rank": 0,
    "mtp_num_layers": None,
    "moe_router_topk": 2,
}
COLOCATED = {"colocate": True, "offload_train": True}
_STAND_INS = {"tp": 1, "pp": 1, "ep": 1, "framework": "slime", "has_factory": False}


class ActorError(Exception):
    """Every rank has raised. This has their tracebacks."""


class Actor:
    def __init__(self, connections):
        self._connections = connections

    def __getattr__(self, command):
        """Runs a command of `job.Rank` on both ranks, and gives each one's result."""

        def call(*arguments):
            for connection in self._connections:
                tell(connection, command, *arguments)
            results, errors = zip(*map(_answer_of, self._connections), strict=True)
            if all(errors):
                raise ActorError("\n".join(errors))
            assert not any(errors), next(filter(None, errors))
            return results

        return call

    def exported(self):
        """The framework's own export, and how many collectives it took."""
        with tempfile.TemporaryDirectory() as folder:
            collectives = max(self.export(folder))
            parts = [torch.load(file) for file in Path(folder).iterdir()]
        return {name: it for part in parts for name, it in part.items()}, collectives


def _answer_of(connection):
    """The result and the traceback, of which one is None."""
    try:
        return hear(connection, DEADLINE), None
    except Exception as error:
        if error.__cause__ is None:  # the rank is silent or dead
            raise
        return None, str(error.__cause__)


@contextlib.contextmanager
def launcher():
    """Gives a context manager that starts an actor with the given flags."""
    changes = environment()
    changes["PYTHONPATH"] += f"{os.pathsep}{HERE.parent / 'megatron'}"
    options = {"stdin": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(PROGRAM, env=changes, **options) as process:
        try:
            yield lambda checkpoint, **flags: _started(process, checkpoint, flags)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _started(process, checkpoint, flags):
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        listener = stack.enter_context(socket.create_server(f"{folder}/s", family=socket.AF_UNIX))
        listener.settimeout(DEADLINE)
        print(f"{folder}/s", file=process.stdin, flush=True)
        actor = Actor(
            [stack.enter_context(Connection(listener.accept()[0].detach())) for _ in range(2)]
        )
        flags = FLAGS | _STAND_INS | flags
        hook = f"weightcast.integrations.{flags['framework']}.install"
        own = {"hf_checkpoint": str(checkpoint), "store": f"{folder}/store"}
        actor.start(flags | own | {"custom_megatron_init_path": hook})
        yield actor
