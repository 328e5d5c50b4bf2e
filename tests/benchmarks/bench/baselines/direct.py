"""Megatron-core's own resharding: each trainer rank sends every replica its slices."""

from types import SimpleNamespace

import torch.distributed as dist
from torch import nn

from bench.baselines import shims
from bench.baselines.job import Job, Step


def prepare(job: Job) -> Step:
    shims.install()
    from megatron.core.resharding.copy_services.gloo_copy_service import GlooCopyService
    from megatron.core.resharding.execution import execute_reshard_plan
    from megatron.core.resharding.planner import build_local_reshard_plan

    model = megatron_model(job)
    source, destination = (model, None) if job.is_trainer else (None, model)
    plan = build_local_reshard_plan(source, destination)
    service = GlooCopyService()
    return lambda: execute_reshard_plan(plan, source, destination, service)


def megatron_model(job: Job) -> nn.Module:
    """The shards, with the names, attributes and groups by which the planner knows a GPTModel."""
    model = nn.Module()
    for weight, shard in job.shards.items():
        parameter = nn.Parameter(shard, requires_grad=False)
        if weight.split is not None:
            vars(parameter).update(
                tensor_model_parallel=True,
                partition_dim=weight.split,
                partition_stride=2 if "linear_fc1" in weight.megatron_name else 1,
            )
        *path, leaf = weight.megatron_name.split(".")
        module = model
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = module.get_submodule(name)
        module.register_parameter(leaf, parameter)

    trainers = [[rank] for rank in range(job.tp)]
    replicas = [list(range(job.tp + rank, job.size, job.tp)) for rank in range(job.tp)]
    dp_group, _ = dist.new_subgroups_by_enumeration(trainers + replicas)
    vars(model).update(pg_collection=SimpleNamespace(tp=job.tp_group(), dp=dp_group))
    return model
