"""Watches what a Megatron rank sends, and what it does to send it."""

import logging
import uuid
from dataclasses import dataclass

import torch
import torch.distributed as dist
from ranks import in_threads
from torch.utils._python_dispatch import TorchDispatchMode

import weightcast as wc


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += "c10d" in func.namespace
        return func(*args, **kwargs or {})


@dataclass
class Sent:
    tensors: dict
    """What an engine received. The first rank has it."""
    held_bytes: int
    offered_bytes: int
    copied_bytes: int
    """Of the shards' memory, what is not the model's own."""
    collectives: int
    """How many ran to make the shards of one update."""
    log: list


def send(chunks, config, **arguments):
    """Updates one engine, which takes whole tensors, and is a thread of the first rank."""
    log, handler = [], logging.Handler()
    handler.emit = lambda record: log.append(record.getMessage())
    logging.getLogger("weightcast").addHandler(handler)
    trainer = wc.from_megatron(chunks, config, **arguments)
    with Collectives() as collectives:
        trainer.gather()
        shards = list(trainer.get_shards())
    tensors = _update(trainer)
    # What is computed on demand is let go at once, unless it has been gathered.
    kept = [it.compute() if it.compute and collectives.count else it.view for it in shards]
    logging.getLogger("weightcast").removeHandler(handler)
    live = [it for chunk in chunks for it in chunk.parameters()]
    own = {it.untyped_storage() for it in live}
    copies = {it.untyped_storage() for it in kept} - own
    return Sent(
        tensors,
        held_bytes=sum(it.nbytes for it in live),
        offered_bytes=sum(it.view.nbytes for it in shards),
        copied_bytes=sum(it.nbytes() for it in copies),
        collectives=collectives.count,
        log=log,
    )


def _update(trainer):
    job, tensors = [uuid.uuid4().hex], {}
    dist.broadcast_object_list(job)
    store = dist.PrefixStore(job[0], dist.distributed_c10d._get_default_store())
    rank, size = dist.get_rank(), dist.get_world_size()

    def train():
        world = wc.join_trainer(store, rank=rank, size=size, engines=1, address="127.0.0.1")
        with wc.Broadcaster(world, trainer) as sender:
            sender.update(1)
            sender.check()

    def receive():
        world = wc.join_engine(store, engine=0, address="127.0.0.1")
        with wc.Broadcaster(world, wc.into_loader(tensors.__setitem__)) as receiver:
            while receiver.receive():
                pass

    in_threads(*[train, receive][: 1 if rank else 2])
    return tensors


def assert_same(sent, wanted):
    assert sent.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert sent[name].dtype == tensor.dtype, name
        assert torch.equal(sent[name], tensor), name
