"""A toy trainer, attached to stand-in engines."""

from stand_in import weights

import weightcast as wc

# Long enough that a test which waited for it would fail.
OPTIONS = wc.Options(timeout=300, join_timeout=300)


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


def fail(reason):
    def hook():
        raise RuntimeError(reason)

    return hook
