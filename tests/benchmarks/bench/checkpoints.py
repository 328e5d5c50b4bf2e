"""Writes weights into folders that have a config.json.

random FOLDER...              unrelated weights in each
drift SHARE FROM FOLDER...    each as the one before, after a step that changes about that share
replace SHARE FROM FOLDER...  each as the one before, with about that share drawn afresh
adam FOLDER...                successive training steps

All but the first print, for each step, the share of the elements that changed, and the share of
those that moved by one step: to the next bfloat16 value.
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import safetensors.torch
import torch

import weightcast as wc

FILE = "model.safetensors"
DEVIATION = 0.02
LEARNING_RATE = 1e-6  # as is usual in RL
WARM_UP_STEPS = 8  # Adam's first steps are larger than the rest
TOKENS = 64

Tensors: TypeAlias = dict[str, torch.Tensor]
Change: TypeAlias = Callable[[torch.Tensor], torch.Tensor]


def write_random(folder: Path) -> None:
    tensors = {
        spec.name: torch.empty(spec.shape).normal_(std=DEVIATION).to(spec.dtype)
        for spec in wc.Model.open(folder).tensors()
    }
    wc.write_safetensors(folder / FILE, tensors)


def moved(tensor: torch.Tensor, deviation: float) -> torch.Tensor:
    """After a normal step of float32 weights, of which `tensor` is the rounding.

    Rounding at random stands for where each of those lies between two bfloat16 values. As under
    Adam, it is mostly small weights that change, and the smallest move by many steps.
    """
    exact = tensor.float().add_(torch.randn(tensor.shape), alpha=deviation).view(torch.int32)
    exact += torch.randint(1 << 16, tensor.shape, dtype=torch.int32)
    return (exact >> 16).to(torch.int16).view(torch.bfloat16)


def drifting(share: float) -> Change:
    """Searches for the size of step that changes that share of random weights."""
    sample = torch.empty(1 << 21).normal_(std=DEVIATION).bfloat16()
    deviation = LEARNING_RATE
    for _ in range(5):  # the share grows almost in proportion to the step
        deviation *= share / float((moved(sample, deviation) != sample).float().mean())
    return lambda tensor: moved(tensor, deviation)


def replacing(share: float) -> Change:
    return lambda tensor: torch.where(
        torch.rand(tensor.shape) < share, torch.empty_like(tensor).normal_(std=DEVIATION), tensor
    )


def write_changed(folders: list[Path], change: Change) -> None:
    tensors = safetensors.torch.load_file(folders[0] / FILE)
    for folder in folders[1:]:
        before, tensors = tensors, {name: change(tensor) for name, tensor in tensors.items()}
        wc.write_safetensors(folder / FILE, tensors)
        print_changes(before, tensors)


def write_trained(folders: list[Path]) -> None:
    """The optimizer keeps float32 weights, and each checkpoint is those rounded to bfloat16."""
    import transformers  # takes seconds

    config = transformers.LlamaConfig.from_pretrained(folders[0])
    model = transformers.LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)

    def take_step() -> Tensors:
        tokens = torch.randint(config.vocab_size, (1, TOKENS))
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        return {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}

    for _ in range(WARM_UP_STEPS):
        tensors = take_step()
    wc.write_safetensors(folders[0] / FILE, tensors)
    for folder in folders[1:]:
        before, tensors = tensors, take_step()
        wc.write_safetensors(folder / FILE, tensors)
        print_changes(before, tensors)


def print_changes(before: Tensors, after: Tensors) -> None:
    elements = changed = by_one_step = 0
    for name, old in before.items():
        steps = after[name].view(torch.int16) - old.view(torch.int16)
        elements += steps.numel()
        changed += int(steps.count_nonzero())
        by_one_step += int((steps.abs() == 1).count_nonzero())
    print(json.dumps({"changed": changed / elements, "by_one_step": by_one_step / changed}))


if __name__ == "__main__":
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["random", *names]:
            for name in names:
                write_random(Path(name))
        case ["drift", share, *names]:
            write_changed([Path(name) for name in names], drifting(float(share)))
        case ["replace", share, *names]:
            write_changed([Path(name) for name in names], replacing(float(share)))
        case ["adam", *names]:
            write_trained([Path(name) for name in names])
        case _:
            sys.exit(__doc__)
