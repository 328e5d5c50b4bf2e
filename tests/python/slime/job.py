"""The two ranks of a training actor, in Megatron's environment. `actors.py` drives them.

Imports are slow, so this does those of a rank once, and forks two ranks for each line of input.
"""

import dataclasses
import faulthandler
import os
import signal
import sys
import zlib
from argparse import Namespace
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace

import qwen
import torch
import torch._dynamo
import torch.distributed as dist
from megatron.core import parallel_state
from memory_saver import torch_memory_saver
from remote_calls import obey
from transformers import AutoConfig, Qwen3_5MoeConfig  # noqa: F401

from weightcast.integrations._slime import _updater

ray = SimpleNamespace(
    get=lambda it: it, util=SimpleNamespace(get_node_ip_address=lambda: "127.0.0.1")
)


def remote(function):
    return SimpleNamespace(remote=function)


@dataclasses.dataclass(frozen=True)
class Engine:
    """A handle on a Ray actor. Handles on one actor are equal, and a new actor has a new id."""

    id: int
    url: str | None  # None on an engine's further nodes

    @property
    def get_url(self):
        return remote(lambda: self.url)

    @property
    def get_topology_info(self):
        return remote(
            lambda: {"url": self.url or "http://127.0.0.1:1", "node_rank": int(not self.url)}
        )


class RolloutManager:
    def __init__(self):
        self.urls, self.has_new_engines = {}, False

    def engines(self):
        return [Engine(*it) for it in self.urls.items()]


@torch.no_grad()
def randomise(named, seed):
    """Every element differs, but for replicas."""
    for name, tensor in named:
        place = parallel_state.get_tensor_model_parallel_rank() * tensor.tensor_model_parallel
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {place}".encode(), seed))
        tensor.copy_(torch.randn(tensor.shape, generator=generator) / 10)


def count_collectives():
    return sum(it._get_sequence_number_for_group() for it in dist.distributed_c10d._world.pg_map)


def holds_ring():
    """A few pages of shared memory hold only counters."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (it.split()[0].split("-") for it in lines if "memfd:weightcast" in it)
    return any(int(end, 16) - int(start, 16) > 1 << 16 for start, end in spans)


class Rank:
    """Its public methods are the commands."""

    def __init__(self, number, make_actor):
        self._number, self._make_actor, self._manager = number, make_actor, RolloutManager()
        self._attachments = self._collectives = 0
        attach = _updater.attach

        def counted_attach(*arguments, **options):
            assert torch_memory_saver.is_disabled or not torch_memory_saver.is_paused
            self._attachments += 1
            return attach(*arguments, **options)

        _updater.attach = counted_attach

    def start(self, flags):
        os.environ.pop("WEIGHTCAST_SECRET", None)  # and the ranks share no home folder
        os.environ["HOME"] = f"{flags['store']}.home{self._number}"
        args = Namespace(rank=self._number, **flags)
        text = qwen.text_config(args)
        args.hidden_size, args.vocab_size = text["hidden_size"], text["vocab_size"]
        args.num_query_groups, args.kv_channels = text["num_key_value_heads"], text["head_dim"]
        args.num_experts = text["num_experts"]
        self._actor = self._make_actor(args, self._manager, randomise)
        update = self._actor.weight_updater.update_weights

        def counted_update():
            before = count_collectives()
            update()
            self._collectives = count_collectives() - before

        self._actor.weight_updater.update_weights = counted_update

    def train(self, seed):
        self._actor.train(seed)

    def export(self, folder):
        """Returns how many collectives that took, if the actor does not sleep."""
        before = count_collectives()
        exported = {name: it.clone() for name, it in self._actor.export().items()}
        torch.save(exported, Path(folder, f"{self._number}.pt"))
        return count_collectives() - before

    def set_engines(self, urls):
        self._manager.urls, self._manager.has_new_engines = urls, True

    def update(self):
        self._actor.update_weights()
        updater = self._actor.weight_updater
        metrics = {name.partition("/")[2]: it for name, it in updater.pop_metrics().items()}
        assert not updater.pop_metrics()
        return metrics | {
            "version": updater.weight_version,
            "attachments": self._attachments,
            "collectives": self._collectives,
            "holds_ring": holds_ring(),
        }


def main(make_actor):
    sys.modules["ray"] = ray
    faulthandler.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for address in sys.stdin:
        for number in range(2):
            if os.fork() == 0:
                try:
                    obey(Rank(number, make_actor), Client(address.strip()))
                finally:
                    os._exit(0)


if __name__ == "__main__":
    import stand_in

    main(stand_in.make_actor)
