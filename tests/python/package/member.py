"""One rank of an elastic job. It takes an order from each line of input, and answers in JSON."""

import dataclasses
import json
import sys

import sample
import torch.distributed as dist

import weightcast as wc

PATIENCE = 60
OPTIONS = wc.Options(min_engines=1, timeout=5, join_timeout=PATIENCE)


class Member:
    def __init__(self, port):
        self._store = dist.TCPStore("127.0.0.1", port)
        self._held = sample.weights()

    def train(self, engines):
        world = wc.join_trainer(self._store, engines=engines, elastic=True, join_timeout=PATIENCE)
        self._broadcaster = wc.Broadcaster(world, sample.trainer(self._held), options=OPTIONS)

    def update(self, version):
        for name, tensor in sample.weights(version).items():
            self._held[name].copy_(tensor)
        return dataclasses.asdict(self._broadcaster.update(version))

    def leave(self):
        self._broadcaster.leave()

    def serve(self, engine):
        world = wc.join_engine(self._store, engine=engine, join_timeout=PATIENCE)
        self._broadcaster = wc.Broadcaster(world, sample.rollout(self._held), options=OPTIONS)
        self._service = self._broadcaster.serve()

    def look(self):
        try:
            with self._broadcaster.gate.enter(timeout=0) as version:
                is_right = sample.equal(self._held, sample.weights(version))
                return {"version": version, "is_right": is_right}
        except TimeoutError:
            return {"version": None}

    def join(self):
        self._service.join(PATIENCE)


if __name__ == "__main__":
    member = Member(int(sys.argv[1]))
    for order, *numbers in map(str.split, sys.stdin):
        print(json.dumps(getattr(member, order)(*map(int, numbers)) or {}), flush=True)
