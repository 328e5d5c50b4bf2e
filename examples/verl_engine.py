"""A checkpoint engine for verl, for rollouts on GPUs of their own. Choose it with:

    actor_rollout_ref.rollout.checkpoint_engine.backend=weightcast
    actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=verl_engine

verl's stream can be read only once, so each actor rank keeps its share of it until the update ends.
All of them then send at once. Workers get the tensors in the stream's order, since an engine's
loader may drop a tensor whose neighbour comes in another call.
"""

import secrets
import uuid
from collections.abc import AsyncIterator, Iterable
from typing import Any

import ray
import torch
from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

import weightcast as wc

Weight = tuple[str, torch.Tensor]
PerRank = dict[str, list[Any]]


@CheckpointEngineRegistry.register("weightcast")
class WeightcastCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    def __init__(self, bucket_size: int, is_master: bool = False, **options: Any) -> None:
        """verl's `engine_kwargs` are those of `wc.Options`."""
        # verl's workers wait for each other at each bucket, so all must get a tensor at one time.
        self._options = wc.Options(schedule="broadcast", max_open_bytes=bucket_size, **options)
        self._address = ray.util.get_node_ip_address().strip("[]")
        self._store: object = None
        self._store, self._port = wc.host_store(self._address) if is_master else (None, 0)
        self._secret = secrets.token_hex()  # all ranks get the master's, through Ray
        self._identity = uuid.uuid4().hex
        self._team: str | None = None
        self._member: Any = None  # a Broadcaster or a TensorReceiver
        self._shards: list[wc.Shard] = []

    def prepare(self) -> dict[str, Any]:
        return {"identity": self._identity, "store": (self._address, self._port, self._secret)}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[PerRank, PerRank]:
        team = uuid.uuid5(uuid.NAMESPACE_OID, "".join(it["identity"] for it in metadata)).hex
        plan = team, metadata[0]["store"], actor_wg_world_size, rollout_world_size
        seats = [(*plan, rank) for rank in range(len(metadata))]
        return {"seat": seats[:actor_wg_world_size]}, {"seat": seats[actor_wg_world_size:]}

    def init_process_group(self, seat: tuple[str, tuple[str, int, str], int, int, int]) -> None:
        """verl calls this before each update. The plan is kept until replicas come or go."""
        team, (host, port, secret), self._actors, workers, self._rank = seat
        if team == self._team:
            return
        if self._member:
            self._member.close()
        store = torch.distributed.TCPStore(host, port)
        place: dict[str, Any] = {"name": team, "address": self._address, "secret": secret}
        if self._rank < self._actors:
            world = wc.join_trainer(
                store, rank=self._rank, size=self._actors, engines=workers, **place
            )
        else:
            world = wc.join_engine(store, engine=self._rank, **place)
        self._team, self._world, self._member = team, world, None

    def finalize(self) -> None:
        self._shards = []

    async def send_weights(
        self, weights: Iterable[Weight], global_steps: int | None = None
    ) -> dict[str, float]:
        # Each tensor goes to the rank that has least so far, so they arrive nearly in order.
        self._shards, loads = [], [0] * self._actors
        for index, (name, tensor) in enumerate(weights):
            sender = loads.index(min(loads))
            loads[sender] += tensor.nbytes
            if sender == self._rank:
                self._shards.append(wc.Shard.whole(f"{index:08}:{name}", tensor.detach().clone()))
        if self._member is None:
            trainer = wc.Trainer(get_shards=lambda: self._shards)
            self._member = wc.Broadcaster(self._world, trainer, options=self._options)
        return {"weightcast/seconds": self._member.update(global_steps or 0).seconds}

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Weight]:
        if self._member is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
            self._member = wc.TensorReceiver(self._world, device, options=self._options)
        early: dict[int, Weight] = {}
        due = 0
        for label, tensor in next(self._member):
            index, _, name = label.partition(":")
            early[int(index)] = name, tensor
            while due in early:
                yield early.pop(due)
                due += 1
