"""A toy trainer, attached to stand-in engines."""

import dataclasses
import functools
import time

from ranks import free_port, in_threads
from stand_in import Toy, layer_of, weights

import weightcast as wc
from weightcast._engines._live import like

# Long enough that a test which waited for it would fail.
OPTIONS = wc.Options(timeout=300, join_timeout=300)
SPARING = dataclasses.replace(OPTIONS, min_engines=1)


class Source:
    """A trainer whose weights follow from the version."""

    def __init__(self, names=None):
        self.held = {k: v for k, v in weights(0).items() if names is None or k in names}
        shards = [wc.Shard.whole(name, tensor) for name, tensor in self.held.items()]
        self.trainer = wc.Trainer(shards=shards, source_ready=self.step)

    def step(self, version):
        for name, tensor in self.held.items():
            tensor.copy_(weights(version)[name])


def attach(*targets, options=OPTIONS, **settings):
    engines = [wc.VLLM(target) for target in targets]
    return wc.attach(Source().trainer, engines, options=options, **settings)


def on_two_ranks(targets, work, options=OPTIONS):
    """What `work(attachment, rank)` gives on each rank of a trainer."""
    port = free_port()

    def train(rank):
        trainer = Source([("embed", "gate"), ("up", "norm")][rank]).trainer
        servers = [wc.VLLM(it) for it in targets]
        with wc.attach(trainer, servers, options=options, rank=rank, size=2, port=port) as engines:
            return work(engines, rank)

    return in_threads(*(functools.partial(train, rank) for rank in (0, 1)))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def fail(reason):
    def hook():
        raise RuntimeError(reason)

    return hook


class OtherModel(Toy):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.module["extra"] = layer = layer_of(3)
        self.forms[layer] = like(layer.weight, layer.weight.data.to("meta"))


def serves(engine, version):
    """The weights come last, since a server that is joining has none to read."""
    is_running = (engine.version, engine.is_paused) == (str(version), False)
    return is_running and engine.holds(weights(version))


def is_held(engine):
    return (engine.is_paused, engine.version) == (True, "incomplete")


def fitness(engines):
    return [it.is_fit for it in engines.status()]


def await_reason(engines, place, words):
    eventually(lambda: words in (engines.status()[place].reason or ""))
