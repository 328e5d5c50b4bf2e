"""Real SGLang servers, as slime's rollout manager runs them."""

import contextlib
import functools
import shutil

import torch
from actors import ActorError
from cold_loads import differing
from delta_net import FEW_STATES, with_delta_net
from kernels import with_memory_saver
from models import rewrite
from safetensors.torch import load_file
from servers import started

TOKENS = list(range(3, 250, 11))


def write_checkpoint(folder, base, tensors, **changes):
    """An export has only the language model, and gets the rest from `--hf-checkpoint`."""
    shutil.copytree(base, folder)
    tower = {
        name: it for name, it in load_file(base / "model.safetensors").items() if "visual" in name
    }
    rewrite(folder, tensors | tower, **changes)
    return folder


class Engine:
    """It remembers what it held after its cold load."""

    def __init__(self, server, folder, is_colocated):
        self.server, self.url, self.is_colocated = server, server.url, is_colocated
        self.fault, self._marks = folder / "fault", folder / "marks"
        self.cold = self.snapshot()

    def snapshot(self):
        return self.server.snapshot(workers=2)

    def differs_from(self, cold):
        return differing(self.snapshot(), cold, cold)

    def scores(self):
        """The log-probabilities of fixed tokens."""
        reply = self.server.generate(1, input_ids=TOKENS, logprob_start_len=0)
        return [score for score, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]

    def post_processings(self):
        return self._marks.stat().st_size

    def take_update(self, actor):
        """Gives what the actor's ranks say of it, which must agree."""
        if self.is_colocated:
            self.server.ask("/release_memory_occupation")
            self.server.ask("/resume_memory_occupation", tags=["weights"])
        try:
            first, second = actor.update()
        except ActorError:
            print(self.server.log.read_text()[-8000:])
            raise
        if self.is_colocated:
            self.server.ask("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])
        assert self.server.version() == str(first["version"])
        first["holds_ring"] |= second.pop("holds_ring")
        assert first == first | second
        return first


@contextlib.contextmanager
def serving(folder, is_colocated, flags="", prepare=with_delta_net):
    flags += f" --tp-size 2 --sleep-on-idle {FEW_STATES}" + " --enable-memory-saver" * is_colocated
    with started(folder, flags, functools.partial(_prepare, folder, prepare)) as server:
        yield Engine(server, folder, is_colocated)


def _prepare(folder, prepare):
    prepare()
    with_memory_saver()
    _watch_post_processing(folder)


def _watch_post_processing(folder):
    from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod as Experts

    process = Experts.process_weights_after_loading

    def watched(method, layer):
        if (folder / "fault").exists():
            raise torch.OutOfMemoryError("in post-processing")
        with (folder / "marks").open("a") as marks:
            marks.write(".")
        process(method, layer)

    Experts.process_weights_after_loading = watched
