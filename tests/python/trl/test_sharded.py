"""GRPOTrainer on two ranks, which accelerate wraps in DDP, FSDP or DeepSpeed, against a real vLLM.

The tests that send adapters come first, since the others overwrite the base model.
"""

import faulthandler
import importlib
import multiprocessing
import os
import time

import pytest
import torch
import torch.distributed as dist
from program import LORA, train_and_compare, trainer_for
from ranks import DEADLINE
from vllm_servers import Server

from weightcast.integrations import trl

RANKS = 2
ZERO_3 = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 1 << 16},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "zero_force_ds_cpu_optimizer": False,
}
STRATEGIES = {
    "ddp": {},
    "fsdp1": {
        "fsdp": True,
        "fsdp_config": {"version": 1, "use_orig_params": True, "sync_module_states": False},
    },
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero3": {"deepspeed": ZERO_3},
}
WRAPPERS = {
    "ddp": "DistributedDataParallel",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp2": "FSDPModule",
    "zero3": "DeepSpeedEngine",
}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload([__name__, "deepspeed", "trl.trainer.grpo_trainer"])


def shard_on_the_cpu():
    """accelerate shards only over accelerators, so it is told that each rank has one."""
    from accelerate import DistributedType, PartialState

    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))
    # DeepSpeed would compile this optional kernel.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def run_rank(rank, strategy, method, url, folder, output):
    faulthandler.dump_traceback_later(DEADLINE, exit=True)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    os.environ.update(LOCAL_WORLD_SIZE=str(RANKS))
    dist.init_process_group("gloo", f"file://{output}/store", rank=rank, world_size=RANKS)
    if strategy != "ddp":
        shard_on_the_cpu()
    trl.enable(check=True, merge_lora=method == "merged")
    settings = STRATEGIES[strategy] | {"use_cpu": strategy == "ddp", "optim": "adamw_torch"}
    trainer = trainer_for(url, folder, output, lora=None if method == "full" else LORA, **settings)
    trained = [it for it in trainer.model.parameters() if it.requires_grad]
    sizes = [2 * getattr(it, "ds_numel", it.numel()) for it in trained]  # ZeRO-3 has emptied some
    report = train_and_compare(trainer, Server(url, None))

    classes = [it.__name__ for it in type(trainer.model_wrapped).__mro__]
    assert WRAPPERS[strategy] in classes
    assert trainer.vllm_generation.lora_sync == (method == "adapter")
    if method != "merged":
        assert report.bytes_received_max == sum(sizes)
    if strategy in ("fsdp2", "zero3"):  # which split every tensor evenly
        assert report.bytes_sent_max <= 1.1 * report.bytes_received_max / RANKS
    dist.barrier()


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("method", ["adapter", "merged", "full"])
def test_the_server_follows_the_trainer(server, folder, tmp_path, method, strategy):
    arguments = (strategy, method, server.url, folder, tmp_path)
    ranks = [FORKS.Process(target=run_rank, args=(it, *arguments)) for it in range(RANKS)]
    try:
        for process in ranks:
            process.start()
        while {it.exitcode for it in ranks} in ({None}, {None, 0}):  # each has a deadline
            time.sleep(0.1)
        assert [it.exitcode for it in ranks] == [0] * RANKS
    finally:
        for process in ranks:
            process.kill()
