"""Usage: launch/cluster --hosts 2 --unshaped python -m bench.unshaped MODEL STEPS MOVER...

In each step, every mover takes a turn to bring the model's weights from the first host to the
second, which then compares every byte. The first prints the seconds of each turn, a line a step.
"""

import faulthandler
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from bench.unshaped import plain, updates
from bench.unshaped.pair import PATIENCE, Mover, Pair

MOVERS: dict[str, Callable[[Pair], Mover]] = {
    "socket": plain.PlainSocket,
    "tcp": updates.over_tcp,
    "mpi": updates.over_mpi,
}


def with_weights(tensors: list[torch.Tensor], pair: Pair) -> list[tuple[torch.Tensor, ...]]:
    """Each tensor beside its part of the weights, both as whole words, which compare exactly."""
    words = [tensor.view(-1).view(torch.int64) for tensor in tensors]
    parts = pair.weights.view(torch.int64).split_with_sizes([len(it) for it in words])
    return list(zip(words, parts, strict=True))


def take_turn(pair: Pair, name: str, mover: Mover, version: int) -> float:
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    parts = with_weights(mover.tensors, pair)
    for tensor, weights in parts:
        # The receiver must owe nothing to an earlier turn.
        tensor.copy_(weights) if pair.sends else tensor.zero_()
    pair.exchange()
    start = time.perf_counter()
    mover.send(version) if pair.sends else mover.receive()
    seconds = time.perf_counter() - start
    pair.exchange()
    if not pair.sends and not all(torch.equal(*part) for part in parts):
        sys.exit(f"unshaped: over {name}, version {version} did not arrive as it was sent")
    pair.exchange()
    return seconds


def main(model: str, steps: str, *names: str) -> None:
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    pair = Pair(Path(model))
    movers = [(name, MOVERS[name](pair)) for name in names]
    for version in range(int(steps)):
        pair.weights.neg_()
        times = {name: take_turn(pair, name, mover, version) for name, mover in movers}
        if pair.sends:
            print(json.dumps(times), flush=True)
        movers.append(movers.pop(0))  # so that each has every place in the order


if __name__ == "__main__":
    main(*sys.argv[1:])
