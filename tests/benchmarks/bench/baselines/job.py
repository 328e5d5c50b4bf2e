"""One rank's place in the job, and the work that the two broadcasting baselines share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from bench.baselines.llama import Weight

Step = Callable[[], None]


@dataclass
class Job:
    rank: int
    size: int
    tp: int
    shards: dict[Weight, Tensor]

    @property
    def is_trainer(self) -> bool:
        return self.rank < self.tp

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp

    def tp_group(self) -> dist.ProcessGroup:
        """This rank's trainer or engine. Every rank must call it."""
        group: dist.ProcessGroup = dist.new_subgroups(self.tp)[0]
        return group

    def broadcast_group(self) -> dist.ProcessGroup:
        """Rank 0 and all engine ranks. Every rank must call it, but no other may use it."""
        return cast(dist.ProcessGroup, dist.new_group([0, *range(self.tp, self.size)]))

    def gather(self, group: dist.ProcessGroup) -> Iterator[tuple[str, Tensor]]:
        """Gives rank 0 the checkpoint's tensors, in order, and other trainer ranks nothing."""
        for weight, shard in self.shards.items():
            if weight.split is None or self.tp == 1:
                if self.rank == 0:
                    yield from weight.to_checkpoint([shard])
            elif self.rank == 0:
                shards = [torch.empty_like(shard) for _ in range(self.tp)]
                dist.gather(shard, shards, dst=0, group=group)
                yield from weight.to_checkpoint(shards)
            else:
                # The originals all-gather, but only rank 0 uses the result.
                dist.gather(shard, dst=0, group=group)

    def help_gather(self, group: dist.ProcessGroup) -> None:
        for _ in self.gather(group):
            pass

    def load(self, name: str, tensor: Tensor) -> None:
        """Copies this engine rank's share out of one of the checkpoint's tensors."""
        weight, view = self._places[name]
        view.copy_(weight.share(tensor, self.tp_rank))

    @cached_property
    def _places(self) -> dict[str, tuple[Weight, Tensor]]:
        return {
            name: (weight, view)
            for weight, shard in self.shards.items()
            for name, view in weight.vllm_views(shard).items()
        }


def broadcast(tensor: Tensor, group: dist.ProcessGroup) -> dist.Work:
    """Starts one from rank 0."""
    work = dist.broadcast(tensor, src=0, group=group, async_op=True)
    assert work is not None
    return work
