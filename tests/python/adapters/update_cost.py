"""Measures what `from_module` adds to each update of a model with 140,000 checkpoint tensors.

The tensors are tiny, and the engine is another process, so the trainer's CPU time is overhead.
"Fixed shards" is the same update from a list of shards that is made once: the core's own cost.

    launch/env python tests/python/adapters/update_cost.py
"""

import multiprocessing
import os
import secrets
import statistics
import time

import torch
from torch import nn
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import weightcast as wc

LAYERS, EXPERTS, REPEATS = 61, 768, 5


def fused_experts():
    sizes = {"hidden_size": 4, "moe_intermediate_size": 2, "vocab_size": 8, "head_dim": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen3MoeConfig(num_hidden_layers=LAYERS, num_experts=EXPERTS, **sizes, **heads)
    return Qwen3MoeForCausalLM(config)


def separate_experts():
    def expert():
        return nn.ModuleDict({name: nn.Linear(4, 2, bias=False) for name in ("gate", "up", "down")})

    return nn.ModuleList(nn.ModuleList(expert() for _ in range(EXPERTS)) for _ in range(LAYERS))


def receive(port):
    def parameters(offered):
        for spec in offered:
            memory = torch.empty(spec.shape, dtype=spec.dtype)
            yield wc.Parameter.from_shards(spec.name, [wc.Shard.whole(spec.name, memory)])

    world = wc.join_engine(f"127.0.0.1:{port}")
    with wc.Broadcaster(world, wc.Rollout(get_parameters=parameters)) as engine:
        while engine.receive():
            pass


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def measure(label, trainer, one):
    store, port = wc.host_store()
    engine = multiprocessing.get_context("spawn").Process(target=receive, args=[port], daemon=True)
    engine.start()
    versions = iter(range(1, 100))
    with wc.Broadcaster(wc.join_trainer(store, rank=0, size=1), trainer) as job:
        job.update(next(versions))
        seconds = [
            statistics.median(
                cpu_seconds(lambda only=only: job.update(next(versions), only=only))
                for _ in range(REPEATS)
            )
            for only in ([one], None)
        ]
    engine.join()
    print(f"  {label}: one tensor {seconds[0]:.3f} s, all {seconds[1]:.3f} s", flush=True)


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", WEIGHTCAST_SECRET=secrets.token_hex())
    for make in fused_experts, separate_experts:
        model = make()
        trainer = wc.from_module(model)
        shards = list(trainer.get_shards())
        print(f"{len(shards)} tensors in {len(list(model.parameters()))} parameters")
        measure("from_module", trainer, shards[0].name)
        measure("fixed shards", wc.Trainer(shards=shards), shards[0].name)
