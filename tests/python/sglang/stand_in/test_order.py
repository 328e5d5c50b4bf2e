"""The gateway's GPU runs one collective at a time. Gloo stands in for NCCL, and the host for it."""

import contextlib
import threading
import time

import pytest
from jobs import Job, engine
from ranks import free_port, in_threads
from stand_in import RefusedError
from stand_in_model import checkpoint

import weightcast as wc
from weightcast._engines.sglang import _gateway
from weightcast._engines.sglang._group import Group

LOAD = "update_weights_from_distributed"


class Collectives:
    """Notes how many were active as each one began."""

    def __init__(self):
        self.active, self.found = [], []

    @contextlib.contextmanager
    def running(self):
        self.active.append(None)
        self.found.append(len(self.active))
        try:
            time.sleep(0.002)
            yield
        finally:
            self.active.pop()


@pytest.fixture
def collectives(monkeypatch):
    noted, make_backend = Collectives(), Group._make_backend

    class Backend:
        def __init__(self, *arguments):
            self.gloo = make_backend(*arguments)

        def broadcast(self, data, root):
            with noted.running():
                work = self.gloo.broadcast(data, root)
                work.wait()
            return work

    monkeypatch.setattr(Group, "_make_backend", lambda *arguments: Backend(*arguments))
    return noted


def test_broadcasts_do_not_overlap_within_a_gateway_or_between_two(serve, collectives):
    servers = [serve(), serve(tp=2), serve()]
    gateways = [engine(*some, gateway_bytes=100_000) for some in (servers[:2], servers[2:])]
    with Job(gateways) as job:
        job.update(1)
    assert all(server.holds(1) for server in servers)
    assert collectives.found == [1] * sum(server.log.count(LOAD) for server in servers)


def test_a_server_loads_its_bucket_while_the_next_receives_it(serve):
    first, second = serve(), serve()
    asked, load, seen = threading.Event(), first.workers[0].model.load_weights, []
    second.before[LOAD] = asked.set
    first.workers[0].model.load_weights = lambda it: (seen.append(asked.wait(20)), load(it))
    with Job([engine(first, second)]) as job:
        job.update(1)
    assert seen == [True]


def test_broadcasts_neither_overlap_the_gathers_of_a_stream_nor_hold_them_up(serve, collectives):
    """Rank 0 waits in each gather for rank 1, which may still be sending to the gateway."""
    server, both, port = serve(), threading.Barrier(2), free_port()

    def train(rank):
        def gather():
            for item in checkpoint(1).items():
                with collectives.running() if rank == 0 else contextlib.nullcontext():
                    both.wait(20)
                yield item

        options = wc.Options(timeout=60, bucket_bytes=1 << 12, ring_slots=2, max_open_bytes=1 << 17)
        gateway = engine(server, gateway_bytes=1)
        place = {"rank": rank, "size": 2, "port": port}
        with wc.attach(wc.from_stream(gather), [gateway], options=options, **place) as engines:
            engines.update(1)

    in_threads(lambda: train(0), lambda: train(1))
    assert server.holds(1)
    assert set(collectives.found) == {1}


def test_silent_servers_cost_one_timeout_together(serve):
    silent, healthy, wake = [serve() for _ in range(3)], serve(), threading.Event()

    def say_nothing():
        wake.wait(120)
        raise RefusedError("too late")

    for server in silent:
        server.before[LOAD] = say_nothing
    gateways = [engine(silent[0], healthy, silent[1]), engine(silent[2])]
    with Job(gateways, timeout=12) as job:
        with pytest.raises(wc.EngineError, match=r"more than 6 s|waiting 6000ms") as caught:
            job.update(1)
        (asked,) = [server for server in silent if LOAD in server.log]
        assert asked.url in str(caught.value)
        for server in silent:
            server.before.clear()
        job.update(2)
        wake.set()
    assert all(server.holds(2) for server in (*silent, healthy))


def test_the_gateway_joins_without_a_gpu_so_that_the_library_keeps_off_nccl(serve, monkeypatch):
    """The library chooses NCCL only if every rank has a GPU."""
    gpus = []

    def broadcaster(world, rollout, options):
        gpus.extend([rollout.gpu, options.gpu])
        return wc.Broadcaster(world, rollout, options=options)

    monkeypatch.setattr(_gateway, "Broadcaster", broadcaster)
    monkeypatch.setattr(_gateway.Gateway, "prepare", lambda _: None)  # which would need the GPU
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.current_device", lambda: 0)
    with Job([engine(serve(device="cuda"))]) as job:
        assert gpus == [None, None]
        with pytest.raises(wc.UsageError, match=r"update_async.*could deadlock"):
            job.attachment.update_async(1)


def test_the_nccl_transport_is_refused(serve):
    trainer = wc.Trainer(shards=[wc.Shard.whole(*item) for item in checkpoint(0).items()])
    with pytest.raises(wc.EngineError, match="could deadlock beside the nccl transport"):
        wc.attach(trainer, [engine(serve())], options=wc.Options(transport="nccl"))
