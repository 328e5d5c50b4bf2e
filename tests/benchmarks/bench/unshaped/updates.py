"""weightcast: a whole update, with default options, over each of its transports."""

import itertools
import secrets

import weightcast as wc
from bench.unshaped.pair import PATIENCE, PORT, SENDER_HOST, Pair

STORE_PORTS = itertools.count(PORT + 1)


class Updates:
    def __init__(self, pair: Pair, world: wc.World, options: wc.Options | None = None) -> None:
        self.tensors = list(pair.tensors.values())
        shards = [wc.Shard.whole(name, tensor) for name, tensor in pair.tensors.items()]
        if pair.sends:
            self._broadcaster = wc.Broadcaster(world, wc.Trainer(shards=shards), options=options)
        else:
            parameters = [wc.Parameter.from_shards(shard.name, [shard]) for shard in shards]
            rollout = wc.Rollout(parameters=parameters)
            self._broadcaster = wc.Broadcaster(world, rollout, options=options)

    def send(self, version: int, /) -> None:
        self._broadcaster.update(version)

    def receive(self) -> None:
        if self._broadcaster.receive() is None:
            raise ConnectionError("the trainer has left")


def store_world(pair: Pair) -> wc.World:
    """A World as inference servers join it, without MPI."""
    store = f"{SENDER_HOST}:{next(STORE_PORTS)}"
    secret = max(mine := secrets.token_hex(), pair.exchange(mine))
    if pair.sends:
        return wc.join_trainer(store, rank=0, size=1, secret=secret, join_timeout=PATIENCE)
    return wc.join_engine(store, secret=secret, join_timeout=PATIENCE)


def over_tcp(pair: Pair) -> Updates:
    return Updates(pair, store_world(pair))


def over_mpi(pair: Pair) -> Updates:
    return Updates(pair, wc.mpi_world())


def over_ucx(pair: Pair) -> Updates:
    return Updates(pair, store_world(pair), wc.Options(transport="ucx"))
