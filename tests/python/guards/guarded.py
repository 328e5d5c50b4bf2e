"""Jobs of whole tensors, whose engines are serving."""

import contextlib

import ranks

import weightcast as wc


def shards(tensors, dtype=None):
    return [
        wc.Shard(name, it.shape, (0,) * it.dim(), it, dtype=dtype) for name, it in tensors.items()
    ]


def sending(tensors, dtype=None, **fields):
    return wc.Trainer(shards=shards(tensors, dtype), **fields)


def streaming(tensors, **arguments):
    return wc.from_stream(tensors.items, **arguments)


def taking(tensors, dtype=None, **fields):
    parameters = [wc.Parameter.from_shards(it.name, [it]) for it in shards(tensors, dtype)]
    return wc.Rollout(parameters=parameters, **fields)


class Job:
    def __init__(self, trainers, engines):
        self.trainers, self.engines = trainers, engines

    def on_all(self, call):
        """What `call` gave on every trainer rank alike, or else the error that all raised."""

        def outcome(trainer):
            try:
                return call(trainer)
            except wc.Error as error:
                return error

        first, *others = ranks.in_threads(*(lambda it=it: outcome(it) for it in self.trainers))
        assert all(type(it) is type(first) and str(it) == str(first) for it in others)
        if isinstance(first, wc.Error):
            raise first
        return first

    def update(self, version, **arguments):
        return self.on_all(lambda it: it.update(version, **arguments))

    def check(self):
        self.on_all(wc.Broadcaster.check)

    def versions(self):
        """What each engine serves, which it must do without waiting for another update."""
        served = []
        for engine in self.engines:
            with engine.gate.enter(10) as version:
                served.append(version)
        return served


@contextlib.contextmanager
def job(trainers, rollouts, **options):
    engines = [[rollout] for rollout in rollouts]
    with (
        ranks.broadcasters(trainers, engines, wc.Options(**options)) as made,
        contextlib.ExitStack() as services,
    ):
        for engine in made[len(trainers) :]:
            services.enter_context(engine.serve(on_error=lambda _: None))
        yield Job(made[: len(trainers)], made[len(trainers) :])
