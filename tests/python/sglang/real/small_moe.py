"""A small Qwen3-MoE, whose checkpoint of each seed is also that version, and a trainer of it."""

import contextlib
import json

import torch
from safetensors.torch import save_file
from servers import KEY

import weightcast as wc

CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 250,
    "hidden_size": 128,
    "intermediate_size": 256,
    "moe_intermediate_size": 128,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
SPECS = wc.Model.parse(json.dumps(CONFIG)).tensors()
OPTIONS = wc.Options(timeout=120, join_timeout=120)


def checkpoint(seed):
    generator = torch.Generator().manual_seed(seed)
    noise = {spec.name: 0.1 * torch.randn(spec.shape, generator=generator) for spec in SPECS}
    return {name: (it + ("norm" in name)).bfloat16() for name, it in noise.items()}


def write(folder, seed):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(checkpoint(seed), folder / "model.safetensors")
    return folder


def loads_from_disk(server, folder, seeds):
    """By seed, the server's state after it has loaded that checkpoint by itself."""
    states = {}
    for seed in seeds:
        path = str(write(folder / str(seed), seed))
        server.ask("/update_weights_from_disk", model_path=path, load_format="auto")
        states[seed] = server.state()
    for part in zip(*states.values(), strict=True):
        assert len(set(map(str, part))) == len(seeds)
    return states


def client(target):
    return wc.SGLang(target, admin_key=KEY, gateway_bytes=200_000)


@contextlib.contextmanager
def attached(*targets, options=OPTIONS, **arguments):
    """Gives the attachment, and a function that sends the checkpoint of a seed."""
    weights = checkpoint(0)
    trainer = wc.Trainer(shards=[wc.Shard.whole(name, it) for name, it in weights.items()])
    engines = [it if isinstance(it, wc.SGLang) else client(it) for it in targets]

    def update(seed, **arguments):
        for name, tensor in checkpoint(seed).items():
            weights[name].copy_(tensor)
        return attachment.update(seed, **arguments)

    with wc.attach(trainer, engines, options=options, **arguments) as attachment:
        yield attachment, update
