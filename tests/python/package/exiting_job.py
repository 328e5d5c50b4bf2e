"""Forks while a service and an update run, and then exits while hooks are inside Python."""

import ctypes
import functools
import os
import sys
import threading
import time
import warnings

import ranks
import sample

import weightcast as wc


def broadcasters(trainer, rollouts, options=None):
    """Nothing closes these."""
    make = functools.partial(wc.Broadcaster, options=options)
    pairs = zip(ranks.worlds(engines=[1] * len(rollouts)), [trainer, *rollouts], strict=True)
    return ranks.in_threads(*(functools.partial(make, *pair) for pair in pairs))


def fork():
    """The child's exit must neither wait for its parent's threads nor end the job."""
    latch = threading.Event()
    source, engine = broadcasters(sample.trainer(), [sample.rollout(pause=latch.wait)])
    engine.serve()
    latch.set()
    finished = source.update_async(1)
    finished.result()
    latch.clear()
    pending = source.update_async(2)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if child == 0:
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    latch.set()
    assert (pending.result().version, engine.gate.version) == (2, 2)
    source.close()


def spin():
    while True:
        time.sleep(0.001)


def return_at_exit():
    while threading.main_thread().is_alive():
        time.sleep(0.001)
    time.sleep(0.05)
    raise ValueError("too late")


def unwind():
    """A stand-in for what Python before 3.13.8 does to a thread that takes the GIL at exit."""
    ctypes.CDLL(None).pthread_exit(None)


class Stuck(wc.Server):
    join = pause = receive = finish = resume = release = close = print

    def __init__(self, engine, hook):
        self.engine, self._hook = engine, hook

    def inspect(self, is_partial):
        return self._hook()


def abandon_hooks():
    """The update gives up on each server's `inspect`, whose thread is left running."""
    hooks = [spin, return_at_exit, threading.Event().wait, unwind]
    servers = [Stuck(*it) for it in enumerate(hooks)]
    rollouts = [sample.rollout() for _ in hooks]
    made = broadcasters(sample.trainer(servers=servers), rollouts, wc.Options(timeout=2))
    (error,) = sample.outcomes(lambda: made[0].update(1))
    print("gave up with", type(error).__name__, flush=True)
    return made


if __name__ == "__main__":
    fork()
    still_open = abandon_hooks()
