"""examples/verl_engine.py, on verl's own base class, registry and manager. Threads stand in for
Ray's workers, and a consumer in lockstep for verl's server adapter."""

import asyncio
import functools
import gc
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import ray
import torch
from ranks import in_threads
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry

import weightcast as wc

EXAMPLES = Path(__file__).parents[3] / "examples"


def weights(step):
    """As verl gives them: once, and perhaps through one buffer."""
    generator = torch.Generator().manual_seed(step)
    buffer = torch.empty(20_000)
    for index in range(40):
        tensor = buffer[: 1 + (index * 7919) % 20_000].normal_(generator=generator)
        yield f"layers.{index}.weight", tensor.bfloat16() if index % 3 else tensor
        if index == 20:
            yield "empty", buffer[:0]


class WorkerGroup:
    """Stands in for a RayWorkerGroup. Its calls are deferred until `ray.get`."""

    def __init__(self, size, is_actor):
        self.engines = []
        self.grow(size, is_actor)

    def grow(self, size, is_actor=False):
        for rank in range(size):
            role = {"is_master": rank == 0} if is_actor else {}
            self.engines.append(
                CheckpointEngineRegistry.new(
                    "weightcast", bucket_size=1 << 17, bucket_bytes=1 << 13, **role
                )
            )
        self.world_size = len(self.engines)

    def shrink(self, size):
        """Ends the other workers, as Ray would."""
        while len(self.engines) > size:
            engine = self.engines.pop()
            engine._member.close()
            engine._member = engine._world = None
            gc.collect()  # its World must go before the first actor's store
        self.world_size = size

    def execute_checkpoint_engine(self, method, **per_rank):
        return [
            functools.partial(
                getattr(engine, method[rank]), **{key: it[rank] for key, it in per_rank.items()}
            )
            for rank, engine in enumerate(self.engines)
        ]


@pytest.fixture
def job(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(ray, "get", lambda calls: in_threads(*calls))
    monkeypatch.setattr(ray.util, "get_node_ip_address", lambda: "127.0.0.1")
    config = SimpleNamespace(backend="weightcast", custom_backend_module="verl_engine")
    manager = CheckpointEngineManager(config, None, [])
    manager.actor_wg = WorkerGroup(3, is_actor=True)
    rollout = WorkerGroup(2, is_actor=False)
    yield manager, rollout
    rollout.shrink(0)
    manager.actor_wg.shrink(0)


def update(manager, rollout, step, breaks=False):
    """Gives each actor's outcome, and what each rollout worker received, in its order."""
    lockstep = threading.Barrier(rollout.world_size)

    async def consume(engine):
        received = []
        async for weight in engine.receive_weights(global_steps=step):
            received.append(weight)
            if breaks:
                raise RuntimeError("the server refused")
            lockstep.wait(60)  # verl's workers gather each bucket's handles
        return received

    def run(work):
        try:
            return asyncio.run(work)
        except (wc.Error, RuntimeError) as error:
            return error

    actors = manager.actor_wg
    manager.build_process_group(rollout)
    work = [engine.send_weights(weights(step), global_steps=step) for engine in actors.engines]
    outcomes = ray.get(
        [functools.partial(run, it) for it in [*work, *map(consume, rollout.engines)]]
    )
    for group in (actors, rollout):
        ray.get(group.execute_checkpoint_engine(["finalize"] * group.world_size))
    return outcomes[: actors.world_size], outcomes[actors.world_size :]


def check_update(manager, rollout, step):
    metrics, received = update(manager, rollout, step)
    assert all(it["weightcast/seconds"] > 0 for it in metrics), metrics
    sent = {name: tensor.clone() for name, tensor in weights(step)}
    for pairs in received:
        assert [name for name, _ in pairs] == list(sent)
        torch.testing.assert_close(dict(pairs), sent, rtol=0, atol=0)


def test_every_worker_gets_every_version_in_the_sources_order_as_replicas_come_and_go(job):
    manager, rollout = job
    for step in (0, 1):
        check_update(manager, rollout, step)
    rollout.grow(2)
    check_update(manager, rollout, 2)
    rollout.shrink(2)
    check_update(manager, rollout, 3)


def test_a_failed_load_fails_the_actors_and_the_next_update_works(job):
    manager, rollout = job
    outcomes, _ = update(manager, rollout, 1, breaks=True)
    assert all(isinstance(it, wc.HookError) for it in outcomes), outcomes
    check_update(manager, rollout, 2)


def test_a_worker_holds_back_little_to_restore_the_order(job, monkeypatch):
    manager, rollout = job
    arrivals, hand_over = {}, wc.TensorReceiver._load

    def record(receiver, label, tensor):
        arrivals.setdefault(receiver, []).append((label, tensor.nbytes))
        hand_over(receiver, label, tensor)

    monkeypatch.setattr(wc.TensorReceiver, "_load", record)
    check_update(manager, rollout, 1)
    for pairs in arrivals.values():
        arrived = [it for it in pairs if it[1]]  # A tensor without bytes has no turn.
        for at, (label, _) in enumerate(arrived):
            assert sum(size for other, size in arrived[:at] if other > label) <= 1 << 17
