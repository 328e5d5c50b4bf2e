"""Runs each rank of a job in a process of its own, with its tensors on WEIGHTCAST_TEST_DEVICE.

That is "cuda", and all ranks then share the first GPU, or else "cpu". All traffic is on loopback.
"""

import datetime
import enum
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import time
import traceback

import torch
import torch.distributed as dist

import weightcast as wc

DEVICE = {"cpu": "cpu", "cuda": "cuda:0"}[os.environ.get("WEIGHTCAST_TEST_DEVICE", "cuda")]
ON_GPU = DEVICE != "cpu"
DEADLINE = 80 if ON_GPU else 120
"""The seconds that a job may take. It has hung after that."""
TIMEOUT = 30

# Forking saves each rank its imports, but a child cannot use CUDA if any of them has touched it.
CONTEXT = multiprocessing.get_context("spawn" if ON_GPU else "forkserver")
if not ON_GPU:
    CONTEXT.set_forkserver_preload(
        ["pytest", "weightcast", "transformers.models.llama.modeling_llama"]
    )


class Route(enum.StrEnum):
    """How buckets reach the engines."""

    wire = "wire"
    """Over NCCL, which takes each rank for a host of its own. Without a GPU, over Gloo."""
    colocated = "colocated"
    """From the trainer's ring, through CUDA IPC. Without a GPU, through shared memory."""
    host = "host"
    """From GPU tensors through host memory, over Gloo."""

    @staticmethod
    def among(*names):
        """Without a GPU, `host` would only repeat `wire`."""
        return [Route(name) for name in names if ON_GPU or name != Route.host]

    @property
    def transport(self):
        return "nccl" if ON_GPU and self != Route.host else "torch"

    def environment(self, rank):
        # A colocated engine has no NCCL_HOSTID, so NCCL would refuse it a place on the wire.
        hosts = {"NCCL_HOSTID": f"rank{rank}"} if self == Route.wire else {}
        return hosts | {
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_NET": "Socket",
            "NCCL_MNNVL_ENABLE": "0",
        }


class Rank:
    """What a rank's function gets. Trainer ranks come first, and each engine is one rank."""

    def __init__(self, number, trainers, engines, route, port):
        self.number = number
        self.trainers = trainers
        self.engines = engines
        self._route = route
        self._port = port

    def join(self, role, **options):
        """This rank's Broadcaster."""
        if self.number < self.trainers:
            seat = {"rank": self.number, "size": self.trainers, "engines": self.engines}
            world = wc.join_trainer(self._connect(), **seat, join_timeout=DEADLINE)
        else:
            engine = self.number - self.trainers
            world = wc.join_engine(self._connect(), engine=engine, join_timeout=DEADLINE)
        defaults = {
            "transport": self._route.transport,
            "share_rings": self._route == Route.colocated,
            "timeout": TIMEOUT,
            "join_timeout": DEADLINE,
        }
        return wc.Broadcaster(world, role, options=wc.Options(**defaults | options))

    def tell(self, event):
        """Any thread may call this and the next two."""
        self._connect().set(f"test/{event}", "")

    def wait_for(self, event):
        self._connect().wait([f"test/{event}"])

    def meet(self, event):
        """Returns once every rank has called it."""
        self.tell(f"{event}/{self.number}")
        for other in range(self.trainers + self.engines):
            self.wait_for(f"{event}/{other}")

    def _connect(self):
        return dist.TCPStore("127.0.0.1", self._port, timeout=datetime.timedelta(seconds=DEADLINE))


def run_rank(function, rank, environment, pipe):
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        torch.zeros(1, device=DEVICE)  # Without the GPU, the test fails here.
        pipe.send((function(rank), None))
    except BaseException:
        pipe.send((None, traceback.format_exc()))


class Job:
    """Calls each function with its Rank. No process outlives the `with` block.

    `environments` has further variables for some ranks, by their numbers.
    """

    def __init__(self, route, trainers, engines, environments=None):
        self._store, port = wc.host_store()
        self._deadline = time.monotonic() + DEADLINE
        self._processes = []
        self._pipes = {}  # of the ranks that have yet to answer
        self._results = {}
        for number, function in enumerate([*trainers, *engines]):
            rank = Rank(number, len(trainers), len(engines), route, port)
            environment = route.environment(number) | (environments or {}).get(number, {})
            self._pipes[number], pipe = CONTEXT.Pipe(duplex=False)
            with pipe:
                arguments = (function, rank, environment, pipe)
                self._processes.append(
                    CONTEXT.Process(target=run_rank, args=arguments, daemon=True)
                )
                self._processes[-1].start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        # After a failure, each rank that is left prints where its threads are.
        for process in self._processes:
            if process.is_alive():
                os.kill(process.pid, signal.SIGUSR1)
                process.join(0.2)
        for process in self._processes:
            process.kill()
            process.join()

    def tell(self, event):
        self._store.set(f"test/{event}", "")

    def wait_for(self, event):
        while not self._store.check([f"test/{event}"]):
            assert self._pipes, f"the ranks ended without {event!r}: {self._results}"
            self._listen(f"no rank reached {event!r}")

    def kill(self, number):
        self._processes[number].kill()
        self._processes[number].join()
        del self._pipes[number]

    def results(self, within=DEADLINE):
        """What the ranks that were not killed return, in order. Each must then exit by itself."""
        self._deadline = min(self._deadline, time.monotonic() + within)
        while self._pipes:
            self._listen(f"ranks {list(self._pipes)} did not finish")
        for number in self._results:
            process = self._processes[number]
            process.join(max(self._deadline - time.monotonic(), 0))
            assert process.exitcode is not None, f"rank {number} finished but did not exit"
            assert process.exitcode == 0, f"rank {number} exited with {process.exitcode}"
        return [result for _, result in sorted(self._results.items())]

    def _listen(self, complaint):
        assert time.monotonic() < self._deadline, f"{complaint} in time"
        ready = multiprocessing.connection.wait(self._pipes.values(), timeout=0.02)
        failures = []
        for number, pipe in list(self._pipes.items()):
            if pipe in ready:
                try:
                    self._results[number], failure = self._pipes.pop(number).recv()
                except EOFError:
                    failure = "Its process died."
                failures += [f"Rank {number} failed:\n{failure}"] if failure else []
        assert not failures, "\n".join(failures)


def run(route, trainers, engines, environments=None):
    with Job(route, trainers, engines, environments) as job:
        return job.results()
