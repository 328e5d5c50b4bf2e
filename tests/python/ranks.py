"""Runs the ranks of a test's job: as threads, or under mpirun or torchrun. All use loopback."""

import atexit
import contextlib
import functools
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

DEADLINE = 240


def environment(**changes):
    """For a child process, which can import the helpers of this folder."""
    paths = [os.environ.get("PYTHONPATH"), str(Path(__file__).parent)]
    settings = {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    return os.environ | settings | changes


def free_port():
    """The port stays bound, so that the kernel gives it only to one who asks for it by number."""
    placeholder = socket.socket()
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(("127.0.0.1", 0))
    atexit.register(placeholder.close)
    return placeholder.getsockname()[1]


def in_threads(*functions, timeout=DEADLINE):
    """Calls all at once, and gives their results. The first exception is raised at once."""
    finished = queue.SimpleQueue()

    def run(index, function):
        try:
            finished.put((index, function(), None))
        except BaseException as error:
            finished.put((index, None, error))

    for index, function in enumerate(functions):
        threading.Thread(target=run, args=(index, function), daemon=True).start()
    results = {}
    deadline = time.monotonic() + timeout
    while len(results) < len(functions):
        try:
            index, result, error = finished.get(timeout=max(0, deadline - time.monotonic()))
        except queue.Empty:
            stuck = [index for index in range(len(functions)) if index not in results]
            raise AssertionError(f"threads {stuck} still run after {timeout} s") from None
        if error is not None:
            raise error
        results[index] = result
    return [results[index] for index in range(len(functions))]


def worlds(trainers=1, engines=(1,), store=None, **options):
    """The Worlds of one job in this process: the trainer's ranks, then each engine's.

    `engines` has the size of each, and `options` go to every join.
    """
    import torch.distributed as dist

    import weightcast as wc

    store = dist.HashStore() if store is None else store
    options = {"join_timeout": DEADLINE} | options
    trainer = functools.partial(wc.join_trainer, store, engines=len(engines), **options)
    engine = functools.partial(wc.join_engine, store, **options)
    joins = [functools.partial(trainer, rank=rank, size=trainers) for rank in range(trainers)]
    for number, size in enumerate(engines):
        joins += [functools.partial(engine, engine=number, rank=r, size=size) for r in range(size)]
    return in_threads(*joins)


def run_ranks(trainers, engines, **options):
    """Calls each function with its own World, on a thread, and gives their results in order.

    `trainers` is a list of functions, and `engines` has such a list for each engine.
    """
    functions = [*trainers, *(function for engine in engines for function in engine)]
    made = worlds(len(trainers), [len(engine) for engine in engines], **options)
    return in_threads(*map(functools.partial, functions, made))


@contextlib.contextmanager
def broadcasters(trainers, engines, options=None, **join_options):
    """Gives a Broadcaster for each role, in order, and closes them.

    `trainers` is a list of Trainers, or of pairs (Trainer, Rollout), and `engines` has a list of
    Rollouts for each engine.
    """
    import weightcast as wc

    def maker(role):
        roles = role if isinstance(role, tuple) else (role,)
        return lambda world: wc.Broadcaster(world, *roles, options=options)

    makers = [[maker(role) for role in engine] for engine in engines]
    with contextlib.ExitStack() as stack:
        made = run_ranks([maker(role) for role in trainers], makers, **join_options)
        yield [stack.enter_context(broadcaster) for broadcaster in made]


@contextlib.contextmanager
def started(command, stdin=subprocess.DEVNULL, **changes):
    """A process whose output and errors come through one pipe. It ends with the block."""
    with subprocess.Popen(
        [str(argument) for argument in command],
        env=environment(**changes),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            process.terminate()  # a launcher then ends its ranks
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


def succeed(command, timeout=DEADLINE, **changes):
    """The output of a command that must end well, and in time."""
    with started(command, **changes) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired as late:
            so_far = (late.output or b"").decode(errors="replace")
            raise AssertionError(f"it still ran after {timeout} s:\n{so_far}") from None
    assert process.returncode == 0, output
    return output


def mpirun(ranks, *arguments, **options):
    """Runs Python with `arguments` on each rank, as in `succeed`. A rank's exception ends all."""
    return succeed(["mpirun", "-np", ranks, sys.executable, "-m", "mpi4py", *arguments], **options)


def torchrun(ranks, *arguments, **options):
    """Runs a script and its arguments on each rank, as in `succeed`.

    torchrun's TCPStore would listen on every address, so it meets in a file and shares no store.
    """
    launcher = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
    with tempfile.TemporaryDirectory() as folder:
        meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
        meeting += [f"--rdzv-endpoint={folder}/meeting", f"--nproc-per-node={ranks}"]
        command = [*launcher, *meeting, *arguments]
        return succeed(command, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1", **options)
