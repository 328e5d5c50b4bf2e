"""The ranks of a job as processes, whose methods a test calls through pipes."""

import concurrent.futures
import contextlib
import logging
import multiprocessing
import os
import resource
import signal
import socket
import tempfile
import time
import warnings
from pathlib import Path

import remote_calls
import sample
import torch.distributed as dist

import weightcast as wc

DEADLINE = 60
# Each process is a fork of one that has imported torch and has no threads.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["weightcast"])


def descriptors():
    return [int(it.name) for it in Path("/proc/self/fd").iterdir()]


def listening():
    """The host and port of each socket on which this process listens."""
    found = set()
    for number in descriptors():
        with contextlib.suppress(OSError):
            it = socket.socket(fileno=number)
            try:
                if it.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                    found.add(it.getsockname()[:2])
            finally:
                it.detach()
    return found


class Rank:
    """What a process can be asked to do. A `store` is a port, or "host:port"."""

    def __init__(self):
        self._held = sample.weights()

    def log_everything(self):
        logging.basicConfig(format="%(levelname)s %(name)s: %(message)s", force=True)
        logging.getLogger("weightcast").setLevel(logging.DEBUG)

    def host_store(self):
        self._store, port = wc.host_store()
        return port

    def join(self, store, join=wc.join_engine, **seat):
        store = store if isinstance(store, str) else dist.TCPStore("127.0.0.1", store)
        self._world = join(store, **{"join_timeout": DEADLINE} | seat)

    def train(self, store, options, **seat):
        self.join(store, wc.join_trainer, **seat)
        self._broadcaster = wc.Broadcaster(self._world, sample.trainer(self._held), options=options)

    def load(self, store, options, kills=None, **seat):
        """Once it has written an update, this engine kills the process `kills`."""

        def kill():
            os.kill(kills, signal.SIGKILL)

        self.join(store, **seat)
        rollout = sample.rollout(self._held, invalidate_caches=kills and kill)
        self._broadcaster = wc.Broadcaster(self._world, rollout, options=options)

    def serve(self, store, options, **seat):
        self.load(store, options, **seat)
        self._service = self._broadcaster.serve()

    def call(self, method, *arguments):
        return getattr(self._broadcaster, method)(*arguments)

    def update(self, version):
        for name, tensor in sample.weights(int(version)).items():
            self._held[name].copy_(tensor)
        return self._broadcaster.update(version)

    def try_each(self, calls, until_one_works=False):
        """Says which of the calls worked. Each is the name of a method, and its arguments."""
        worked = []
        for method, *arguments in calls:
            try:
                result = self.call(method, *arguments)
                if method == "update_async":
                    result.result()
                worked.append(True)
                if until_one_works:
                    break
            except (wc.Error, TypeError) as error:
                print(method, *arguments, "failed:", error, flush=True)
                worked.append(False)
        return worked

    def look(self, timeout=0):
        """The version that a step sees, or None if the gate is closed."""
        try:
            with self._broadcaster.gate.enter(timeout) as version:
                assert sample.equal(self._held, sample.weights(version))
                return version
        except TimeoutError:
            return None

    def version(self):
        return self._broadcaster.gate.version

    def queue_at_gate(self):
        self._queued = concurrent.futures.ThreadPoolExecutor().submit(self.look, None)

    def hear_from_gate(self):
        return self._queued.result()

    def await_service(self):
        self._service.join()

    def fork(self):
        """Starts a child that only waits, as a data loader's worker may."""
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if child == 0:
            time.sleep(2 * DEADLINE)
            os._exit(0)
        return child

    def limit_descriptors(self, spare):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(descriptors()) + spare,) * 2)

    listening = staticmethod(listening)


def _run(pipe, log, environment):
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.clear()
    os.environ.update({name: str(it) for name, it in environment.items() if it is not None})
    remote_calls.obey(Rank(), pipe)
    os._exit(0)


class Member:
    """A process with a Rank. A variable that `environment` gives as None is removed."""

    def __init__(self, log, environment):
        self._log = log
        self._pipe, theirs = _CONTEXT.Pipe()
        arguments = (theirs, log, os.environ | environment)
        self.process = _CONTEXT.Process(target=_run, args=arguments, daemon=True)
        with theirs:
            self.process.start()

    def tell(self, method, *arguments, **keywords):
        remote_calls.tell(self._pipe, method, *arguments, **keywords)
        return self

    def hear(self):
        return remote_calls.hear(self._pipe, DEADLINE)

    def ask(self, method, *arguments, **keywords):
        return self.tell(method, *arguments, **keywords).hear()

    def signal(self, number):
        os.kill(self.process.pid, number)

    def kill(self):
        self.process.kill()
        self.process.join()

    def output(self):
        return self._log.read_text(errors="replace")


def hear_all(*members):
    return [member.hear() for member in members]


@contextlib.contextmanager
def starter():
    """Gives a function that starts a Member. At the end all are killed, and their output shown."""
    members = []

    def start(**environment):
        log = folder / f"{len(members)}.log"
        log.touch()
        members.append(Member(log, environment))
        return members[-1]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            yield start
        finally:
            outputs = [member.output() for member in members]
            for member in members:
                member.kill()
            for number, output in enumerate(outputs):
                print(f"--- process {number}\n{output}" * bool(output), end="")
    for output in outputs:
        assert "frame #" not in output, "a process has printed a C++ stack trace"
