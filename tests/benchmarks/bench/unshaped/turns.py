"""Gives each mover its turns, times them, and checks what arrived."""

import faulthandler
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import torch

from bench.unshaped import plain, updates
from bench.unshaped.pair import PATIENCE, Mover, Pair

Makers: TypeAlias = dict[str, Callable[[Pair], Mover]]
MOVERS: Makers = {
    "socket": plain.PlainSocket,
    "tcp": updates.over_tcp,
    "mpi": updates.over_mpi,
    "ucx": updates.over_ucx,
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


def main(makers: Makers, model: str, steps: str, *names: str) -> None:
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    pair = Pair(Path(model))
    movers = [(name, makers[name](pair)) for name in names]
    for version in range(int(steps)):
        pair.weights.neg_()
        times = {name: take_turn(pair, name, mover, version) for name, mover in movers}
        if pair.sends:
            print(json.dumps(times | {"bytes": pair.weights.nbytes}), flush=True)
        movers.append(movers.pop(0))  # so that each has every place in the order
