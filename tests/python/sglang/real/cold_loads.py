"""Compares a server that has been updated with one that was started from the same weights."""

import base64
import io

import torch
from models import IMAGE_PROMPT
from PIL import Image
from servers import KEY, started

import weightcast as wc


def with_image():
    file = io.BytesIO()
    Image.linear_gradient("L").resize((16, 16)).convert("RGB").save(file, "PNG")
    data = base64.b64encode(file.getvalue()).decode()
    return {"input_ids": IMAGE_PROMPT, "image_data": f"data:image/png;base64,{data}"}


def assert_equals_cold_load(folder, weights, flags, prepare=None, request=None, dummy=False):
    """The folder's `first` and `second` each hold a `target` checkpoint, and perhaps a `draft`.

    In each mode, a server that was started from the first takes other values and then `weights`. It
    must then hold what one that was started from the second does, at its former addresses. If there
    is a `request`, both must also give the same log-probabilities for it. Returns the largest ratio
    of bytes that a worker received to those that it holds.
    """

    workers = 2 if "-size 2" in flags else 1

    def start(name):
        own = flags.format(draft=folder / name / "draft")
        own += " --load-format dummy" * (dummy and name == "first")
        return started(folder / name / "target", own, prepare)

    def scores(server):
        if request is not None:
            return server.generate(**request)["meta_info"]["output_token_logprobs"]
        return None

    with start("second") as server:
        cold, cold_scores = server.snapshot(workers), scores(server)
    with start("first") as server:
        before, old_scores = server.snapshot(workers), scores(server)
        assert differing(before, cold, cold)
        assert request is None or cold_scores != old_scores, cold_scores
        sent = {name: it.clone() for name, it in weights.items()}
        config = (folder / "second/target/config.json").read_text()
        trainer = wc.Trainer(shards=[wc.Shard.whole(*it) for it in sent.items()], config=config)
        hot, received = before, 0
        for mode in ("staged", "in_place"):
            engine, options = wc.SGLang(server.url, admin_key=KEY), wc.Options(mode=mode)
            with wc.attach(trainer, [engine], options=options) as attachment:
                assert not differing(server.snapshot(workers), hot, cold)
                for version, factor in enumerate((0.5, 1)):
                    for name, it in weights.items():
                        if it.is_floating_point() and it.itemsize > 1:
                            sent[name].copy_(it * factor)
                    received = max(received, attachment.update(version).bytes_received_max)
                attachment.check()
            hot = server.snapshot(workers)
            assert not differing(hot, cold, cold), mode
            assert not [name for name in cold if hot[name][1] != before[name][1]], mode
            assert scores(server) == cold_scores, mode
    return received / max(_held(hot, rank) for rank in range(workers))


def differing(one, other, names):
    return [name for name in names if not _are_same(one[name][0], other[name][0])]


def _are_same(one, other):
    def bytes_of(tensor):
        return tensor.flatten().contiguous().view(torch.uint8)

    return (one.shape, one.dtype) == (other.shape, other.dtype) and (
        not one.numel() or bytes_of(one).equal(bytes_of(other))
    )


def _held(snapshot, rank):
    """The bytes of a worker's parameters."""
    own = (it for name, it in snapshot.items() if name.startswith(f"{rank}:") and it[2])
    return sum({address: tensor.nbytes for tensor, address, _ in own}.values())
