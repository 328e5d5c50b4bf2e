"""Sends itself SIGINT in each kind of wait, and prints the name of each that was interrupted.

It then exits with threads waiting, an update under way and nothing closed.
"""

import contextlib
import os
import signal
import threading

import ranks
import sample
import torch.distributed as dist

import weightcast as wc


def interrupt():
    os.kill(os.getpid(), signal.SIGINT)


@contextlib.contextmanager
def interrupted(name, after=0.3):
    if after:
        threading.Timer(after, interrupt).start()
    try:
        yield
    except KeyboardInterrupt:
        os.write(1, f"\ninterrupted {name}\n".encode())  # whole, among other threads' logs


def in_background(function):
    threading.Thread(target=sample.outcomes, args=[function], daemon=True).start()


def stall(*_):
    interrupt()
    threading.Event().wait()


class Stalling(wc.Layout):
    post_process = stall


def joining():
    with interrupted("join"):
        wc.join_trainer(dist.HashStore())
    with interrupted("connect"):
        wc.join_engine(f"127.0.0.1:{ranks.free_port()}")
    world, _absent = ranks.worlds()
    with interrupted("constructor"):
        wc.Broadcaster(world, sample.trainer())


def waiting():
    with sample.pair(sample.trainer(), sample.rollout()) as (source, engine):
        with interrupted("receive"):
            engine.receive()
        with interrupted("gate"), engine.gate.enter():
            pass
        with engine.serve() as service, interrupted("service"):
            service.join()
        with interrupted("update"):
            source.update(1)

        pending = source.update_async(2)
        with interrupted("source"):
            pending.wait_source_free()
        with interrupted("result"):
            pending.result()

        engine.serve()
        assert pending.result().version == 2
        with engine.gate.enter(), interrupted("sleep"):
            engine.sleep(1)


def inside_user_code():
    with (
        sample.served(sample.trainer(source_ready=stall), sample.rollout()) as (source, _),
        interrupted("hook", after=None),
    ):
        source.update(1)

    parameters = [
        wc.Parameter.allocate(it.canonical, Stalling()) for it in sample.rollout().parameters
    ]
    with sample.pair(sample.trainer(), wc.Rollout(parameters=parameters)) as (source, engine):
        in_background(lambda: source.update(1))
        with interrupted("layout", after=None):
            engine.receive()
        assert engine.gate.version is None


def leaving_all_open():
    def enter(gate):
        with gate.enter():
            pass

    roles = sample.trainer(), sample.rollout(resume=lambda _: None)
    makers = [lambda world, role=role: wc.Broadcaster(world, role) for role in roles]
    source, engine = ranks.run_ranks(makers[:1], [makers[1:]])
    engine.serve()
    source.update(1)
    idle = ranks.run_ranks(makers[:1], [makers[1:]], store=f"127.0.0.1:{ranks.free_port()}")
    in_background(idle[1].receive)
    in_background(lambda: enter(idle[1].gate))
    in_background(lambda: wc.join_trainer(dist.HashStore()))

    def resume(_):
        threading.Event().wait(0.5)
        print("resumed at exit", flush=True)

    [world] = ranks.worlds(engines=())
    wc.Broadcaster(world, sample.trainer(), sample.rollout(resume=resume)).update_async(1)
    return source, idle


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may have had it ignored
    joining()
    waiting()
    inside_user_code()
    still_open = leaving_all_open()
