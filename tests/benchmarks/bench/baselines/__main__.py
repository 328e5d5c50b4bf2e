"""Moves a Llama's weights from a trainer to its engines as another system would.

Start it with mpirun, on tp trainer ranks and then tp ranks for each engine. Rank 0 prints one line
of JSON with the seconds of each step.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import save_file

from bench.baselines import direct, llama, packed, per_tensor
from bench.baselines.job import Job, Step

BASELINES = {"per-tensor": per_tensor.prepare, "packed": packed.prepare, "direct": direct.prepare}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.baselines", description=__doc__)
    parser.add_argument("baseline", choices=BASELINES)
    parser.add_argument("--model", type=Path, required=True, help="a Hugging Face folder, in BF16")
    parser.add_argument("--tp", type=int, required=True, help="of the trainer and each engine")
    parser.add_argument("--replicas", type=int, default=1, help="engines; default: %(default)s")
    parser.add_argument("--steps", type=int, default=1, help="default: %(default)s")
    parser.add_argument("--meet", required=True, help="a new file, at a path that all ranks share")
    parser.add_argument("--dump", type=Path, help="a folder for the engines' tensors")
    arguments = parser.parse_args()
    if min(arguments.tp, arguments.replicas, arguments.steps) < 1:
        parser.error("--tp, --replicas and --steps must be positive")
    return arguments


def load(arguments: argparse.Namespace) -> Job:
    tp, size = arguments.tp, arguments.tp * (1 + arguments.replicas)
    if os.environ.get("OMPI_COMM_WORLD_SIZE") != str(size):
        sys.exit(f"baselines: this --tp and --replicas need `mpirun -np {size}`")
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    try:
        weights = llama.describe(arguments.model, tp)
    except (OSError, SafetensorError, ValueError) as error:
        sys.exit(f"baselines: cannot use {arguments.model}: {error}")
    if rank < tp:
        return Job(rank, size, tp, llama.load_megatron(arguments.model, weights, rank))
    return Job(rank, size, tp, {w: torch.empty(w.shape, dtype=llama.DTYPE) for w in weights})


def timed(job: Job, step: Step) -> float:
    if not job.is_trainer:
        # The dump must owe nothing to an earlier step.
        for shard in job.shards.values():
            shard.view(torch.uint8).fill_(0xFF)
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def dump(job: Job, folder: Path, from_megatron: bool) -> None:
    tensors = {
        weight.vllm_name: weight.to_vllm(shard) if from_megatron else shard
        for weight, shard in job.shards.items()
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / f"engine{job.rank // job.tp - 1}-rank{job.tp_rank}.safetensors")


def main() -> None:
    arguments = parse_arguments()
    # Some builds of Gloo report their connections on standard output.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    job = load(arguments)
    store = dist.FileStore(arguments.meet, job.size)
    dist.init_process_group("gloo", store=store, rank=job.rank, world_size=job.size)
    step = BASELINES[arguments.baseline](job)
    for _ in range(arguments.steps):
        seconds = timed(job, step)
        if job.rank == 0:
            print(json.dumps({"seconds": seconds}), file=results, flush=True)
    if arguments.dump and not job.is_trainer:
        dump(job, arguments.dump, from_megatron=arguments.baseline == "direct")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
