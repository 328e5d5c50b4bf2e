"""A one-rank trainer that holds the stand-in's checkpoints, and the handles on its servers."""

import json

from stand_in_model import CONFIG, checkpoint

import weightcast as wc

LOADER = "weightcast.sglang.receive"


class Job:
    def __init__(self, engines, weights=None, timeout=60, trainer=None, **arguments):
        self.weights = checkpoint(0) if weights is None else weights
        shards = [wc.Shard.whole(name, tensor) for name, tensor in self.weights.items()]
        chosen = {it: arguments.pop(it) for it in ("min_engines", "mode") if it in arguments}
        options = wc.Options(timeout=timeout, join_timeout=60, bucket_bytes=1 << 16, **chosen)
        self.attachment = wc.attach(
            trainer or wc.Trainer(shards=shards), engines, options=options, **arguments
        )

    def update(self, seed, only=None, **arguments):
        """Sends the checkpoint of that seed, which is also its version."""
        for name, tensor in checkpoint(seed).items():
            if name in self.weights:
                self.weights[name].copy_(tensor)
        return self.attachment.update(seed, only=only, **arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.attachment.close()


def engine(*servers, **arguments):
    urls = [server.url for server in servers]
    return wc.SGLang(urls if len(urls) > 1 else urls[0], **{"admin_key": "secret"} | arguments)


def folder_with_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return str(folder)
