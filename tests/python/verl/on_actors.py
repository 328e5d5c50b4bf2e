"""What the tests do inside verl's actor workers, and inside vLLM's."""

import torch
from cpu_platform import Accelerator
from verl.plugin.platform import get_platform


def parameters(worker):
    module = worker.actor.engine.module
    chunks = module if isinstance(module, list) else [module]
    return [it for chunk in chunks for it in chunk.parameters()]


def bytes_on_the_device(worker):
    """Megatron's engine frees the storage of what it offloads."""
    return sum(it.untyped_storage().nbytes() for it in parameters(worker))


def local_parameters(worker):
    """This rank's shards of the parameters that train."""
    trained = [it.data for it in parameters(worker) if it.requires_grad]
    return [it.to_local() if hasattr(it, "to_local") else it for it in trained]


def scale(worker, factor):
    """Stands for a training step. A power of two can be undone exactly."""
    with worker.actor.engine.train_mode():
        for shard in local_parameters(worker):
            shard.mul_(factor)


def emulate_offloading(worker):
    """verl's copies to the host change nothing here, so offloaded shards are filled with NaNs."""
    engine = worker.actor.engine
    worker.offloaded = []

    def to(device, model=True, original=engine.to, **others):
        original(device, model=model, **others)
        if model and isinstance(device, Accelerator):
            for shard, values in zip(local_parameters(worker), worker.offloaded, strict=False):
                shard.copy_(values)
            worker.offloaded = []
        elif model and not worker.offloaded:
            worker.offloaded = [it.clone() for it in local_parameters(worker)]
            for shard in local_parameters(worker):
                shard.fill_(torch.nan)

    engine.to = to
    engine.to("cpu", optimizer=False, grad=False)


def allocator_settings(_):
    return get_platform().allocator_settings


def is_offloaded(worker):
    return bool(worker.offloaded)


def fail_once(worker):
    """Runs in vLLM's workers. The second one fails once everything has been written."""
    from weightcast._engines.vllm import _model

    def fail(_, original=_model.keeping_storage):
        _model.keeping_storage = original
        raise RuntimeError("out of luck")

    if worker.rank == 1:
        _model.keeping_storage = fail
