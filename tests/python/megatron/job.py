"""The ranks of test_jobs.py. Each runs every case, and saves what it ended up holding.

mpirun -np 5 python -m mpi4py job.py FOLDER [CASE...]
"""

import argparse
import contextlib
import dataclasses
import functools
import sys
from pathlib import Path
from unittest import mock

import models
import torch
import transformers
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from models import Build, config_of
from mpi4py import MPI

import weightcast as wc

sys.path.append(str(Path(__file__).parents[3] / "examples"))

import megatron_trainer as example

RANKS = 5


@dataclasses.dataclass
class Case:
    """The first ranks send, the next are a Megatron engine if any, and the rest transformers'."""

    config: transformers.PretrainedConfig
    trainer: Build
    receiver: Build | None = None


TIED = config_of("qwen3", tie_word_embeddings=True)
SHARDINGS = {
    "biases, in another rank order": Case(config_of("llama"), Build(2, 2, order="pp-tp-cp-ep-dp")),
    "fewer key heads than tp": Case(config_of("qwen2", num_key_value_heads=2), Build(tp=4)),
    "ranks of nothing but padding": Case(TIED, Build(tp=4, vocabulary=256)),
    "virtual stages": Case(TIED, Build(pp=2, vpp=2)),
    "uneven first and last stages": Case(
        config_of("qwen3_moe", num_hidden_layers=6),
        Build(
            pp=3,
            settings={
                "num_layers_in_first_pipeline_stage": 1,
                "num_layers_in_last_pipeline_stage": 2,
            },
        ),
    ),
    "a custom layout with empty chunks": Case(
        TIED, Build(pp=2, vpp=2, settings={"pipeline_model_parallel_layout": "E|ttt|t|L"})
    ),
    "multi-token prediction on a stage of its own": Case(
        TIED,
        Build(pp=3, settings={"mtp_num_layers": 1, "pipeline_model_parallel_layout": "Et|ttt|mL"}),
    ),
    "etp and ep, in another rank order": Case(
        config_of("mixtral"), Build(dp=4, ep=2, etp=2, order="ep-tp-cp-dp-pp")
    ),
    "DeepSeek-V3": Case(config_of("deepseek_v3"), Build(tp=2, dp=2, ep=4, etp=1)),
    "HybridModel": Case(config_of("qwen3_moe"), Build(pp=2, dp=2, ep=2, pattern="*E*|-*E*E")),
    "stand-in for TE": Case(config_of("qwen3_moe"), Build(tp=2, dp=2, ep=2, stand_in="weightN")),
    "stand-in for TE, DeepSeek-V3 in grouped tensors": Case(
        config_of("deepseek_v3"), Build(tp=2, dp=2, ep=2, stand_in="grouped tensor")
    ),
}
RESHARDINGS = {
    "tp to tied virtual stages": Case(TIED, Build(tp=2), Build(pp=2, vpp=2, vocabulary=104)),
    "one rank to tp with padding": Case(TIED, Build(vocabulary=100), Build(tp=4, vocabulary=256)),
    "ep to the stand-in's grouped tensors": Case(
        config_of("deepseek_v3"), Build(dp=2, ep=2), Build(tp=2, stand_in="grouped tensor")
    ),
}


@contextlib.contextmanager
def process_group(store=None, rank=0, size=0):
    """Without a store, it only ends the group that its body starts."""
    if store:
        torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    yield
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        parallel_state.destroy_model_parallel()
        torch.distributed.destroy_process_group()


def megatron_record(role, chunks):
    # The snapshot comes first, because a forward pass would finish any gather itself.
    return models.snapshot(chunks) | {"role": role, "logits": models.logits_of(chunks)}


@torch.no_grad()
def engine_record(model):
    record = {"role": "engine", "tensors": model.state_dict()}
    if model.dtype == torch.bfloat16:
        record["bfloat16_logits"] = model(models.TOKENS).logits
    return record | {"logits": model.float()(models.TOKENS).logits}


def receive_all(rollout):
    with wc.Broadcaster(wc.mpi_world(), rollout) as broadcaster:
        while broadcaster.receive():
            pass


def run_engine(config):
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    receive_all(wc.into_transformers(model))
    return engine_record(model)


def run_example(flag, folder, rank):
    before_last_step = {}

    def train_step(chunks, optimizer, step=example.train_step):
        before_last_step.update(models.snapshot(chunks))
        step(chunks, optimizer)

    with process_group(), mock.patch.object(example, "train_step", train_step):
        result = example.main([f"--{flag}", "2"])
        if not before_last_step:
            return engine_record(result)
        record = megatron_record("trainer", result)
        build = Build(**{flag: 2}, vocabulary=models.bare(result[0]).vocab_size)
        [in_float32] = models.build_chunks(example.small_config(flag == "ep"), build)
        in_float32.load_state_dict(models.bare(result[0]).state_dict())
        return record | {
            "before_last_step": before_last_step,
            "bfloat16_logits": record["logits"],
            "logits": models.logits_of([in_float32]),
        }


def run_case(case, folder, rank):
    senders = case.trainer.ranks
    if rank < senders:
        with process_group(folder / "trainer", rank, senders):
            chunks = models.build_chunks(case.config, case.trainer)
            trainer = wc.from_megatron(chunks, case.config, skip=["mtp.*"])
            with wc.Broadcaster(wc.mpi_world(), trainer) as sender:
                sender.update(1)
                sender.check()
            return megatron_record("trainer", chunks)
    if case.receiver and rank < senders + case.receiver.ranks:
        with process_group(folder / "receiver", rank - senders, case.receiver.ranks):
            chunks = models.build_chunks(case.config, case.receiver, seed=1)
            receive_all(wc.into_megatron(chunks, case.config, engine=0))
            return megatron_record("receiver", chunks)
    return run_engine(case.config)


def run_overlap(folder, rank):
    """Two replicas train twice alike: alone, and with updates at each point of a gather's life."""
    config = example.small_config(experts=False)
    if rank >= 2:
        return run_engine(config)

    def start():
        parallel_state.destroy_model_parallel()
        chunks = [example.build_model(config, argparse.Namespace(tp=1, pp=1, ep=1))]
        settings = OptimizerConfig(lr=3e-3, bf16=True, use_distributed_optimizer=True)
        return chunks, get_megatron_optimizer(settings, chunks)

    with process_group(folder / "trainer", rank, 2):
        chunks, optimizer = start()
        for _ in range(4):
            example.train_step(chunks, optimizer)
        ungathered = models.snapshot(chunks)
        chunks[0].start_param_sync(force_sync=True)
        undisturbed = models.snapshot(chunks)

        chunks, optimizer = start()
        with wc.Broadcaster(wc.mpi_world(), wc.from_megatron(chunks, config)) as sender:
            example.train_step(chunks, optimizer)
            chunks[0].start_param_sync()
            sender.update(1)  # while a gather is in flight
            sender.check()
            example.train_step(chunks, mock.Mock(zero_grad=optimizer.zero_grad))
            sender.update(2)  # between the backward pass and the step
            optimizer.step()
            example.train_step(chunks, optimizer)
            example.train_step(chunks, optimizer)
            sender.update(3)  # before any gather has begun
        return megatron_record("trainer", chunks) | {
            "ungathered": ungathered,
            "undisturbed": undisturbed,
        }


RUNS = {
    **{flag: functools.partial(run_example, flag) for flag in ("tp", "pp", "ep")},
    **{name: functools.partial(run_case, it) for name, it in (SHARDINGS | RESHARDINGS).items()},
    "overlap": run_overlap,
}


def folder_of(records, name):
    return Path(records, str(list(RUNS).index(name)))


if __name__ == "__main__":
    rank = MPI.COMM_WORLD.rank
    for name in sys.argv[2:] or RUNS:
        if rank == 0:
            print(f"running: {name}", flush=True)
        folder = folder_of(sys.argv[1], name)
        folder.mkdir(exist_ok=True)
        torch.save(RUNS[name](folder, rank), folder / f"{rank}.pt")
