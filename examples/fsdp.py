"""An FSDP2 trainer updates transformers engines while they generate.

    torchrun --standalone --nproc-per-node 4 examples/fsdp.py

The last `--engines` processes generate, and the others train, all on the CPUs of one host.
That torchrun's store listens on every address. This command keeps it on loopback:

    TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun --nproc-per-node 4 --local-addr 127.0.0.1 \\
        --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint "$(mktemp -u)" \\
        examples/fsdp.py
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import weightcast as wc

PROMPT, LESSON = "The capital of France is", " a small village called Weightcast."
NEW_TOKENS = 6


def train(args: argparse.Namespace, store: dist.Store, rank: int, size: int) -> None:
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    mesh = init_device_mesh("cpu", (size,))
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=3e-3)
    tokens = AutoTokenizer.from_pretrained(args.model)(
        PROMPT + LESSON, return_tensors="pt"
    ).input_ids

    world = wc.join_trainer(store, rank=rank, size=size, engines=args.engines)
    with wc.Broadcaster(world, wc.from_module(model, dtype=torch.bfloat16)) as trainer:
        for step in range(1, args.steps + 1):
            loss = model(tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            report = trainer.update(step)
            if rank == 0:
                print(f"step {step}: loss {loss.item():.2f}, paused {report.pause_seconds:.2f} s")

            if args.record:  # an export that weightcast has no part in
                whole = {
                    name: it.full_tensor().bfloat16() for name, it in model.state_dict().items()
                }
                if rank == 0:
                    torch.save(whole, args.record / f"version-{step}.pt")
        trainer.check()

    if args.record:
        with torch.no_grad():
            torch.save((tokens, model(tokens).logits[0]), args.record / f"trainer-{rank}.pt")
    dist.destroy_process_group()


def generate(args: argparse.Namespace, store: dist.Store, number: int) -> None:
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    steps = []

    world = wc.join_engine(store, engine=number)
    rollout = wc.into_transformers(model, initial_version=0)
    with wc.Broadcaster(world, rollout) as engine, engine.serve() as service:
        is_done, last = False, ""
        while not is_done:
            is_done = engine.gate.version == args.steps
            tokens = tokenizer(PROMPT).input_ids
            for _ in range(NEW_TOKENS):
                with engine.gate.enter() as version, torch.inference_mode():
                    logits = model(torch.tensor([tokens]), use_cache=False).logits[0, -1].clone()
                if args.record:
                    steps.append((version, tuple(tokens), logits))
                tokens.append(int(logits.argmax()))
            line = f"engine {number}, version {version}: {tokenizer.decode(tokens)!r}"
            if line != last:
                print(line)
            last = line
        service.join()  # until the trainer has checked, and left

    if args.record:
        torch.save((steps, model.state_dict()), args.record / f"engine-{number}.pt")


def open_store(rank: int) -> dist.Store:
    """torchrun's own store if it shares one, and otherwise one that rank 0 hosts."""
    address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if rank == 0 and os.environ["TORCHELASTIC_USE_AGENT_STORE"] != "True":
        return wc.host_store(address, port)[0]
    return dist.TCPStore(address, port)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engines", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--record", type=Path, help="a folder for weights and logits, to compare")
    args = parser.parse_args()

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    rank, trainers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]) - args.engines
    if trainers < 1:
        parser.error(f"start more than {args.engines} processes, so that one can train")
    store = open_store(rank)
    if rank < trainers:
        train(args, store, rank, trainers)
    else:
        generate(args, store, rank - trainers)


if __name__ == "__main__":
    main()
