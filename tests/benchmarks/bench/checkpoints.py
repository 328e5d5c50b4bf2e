"""Writes weights into folders that have a config.json.

random FOLDER...             unrelated weights in each
change SHARE FROM FOLDER...  each as the one before, with about that share of the elements changed
adam FOLDER...               successive training steps; prints the share that each changed
"""

import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path

import safetensors.torch
import torch

import weightcast as wc

FILE = "model.safetensors"
DEVIATION = 0.02
LEARNING_RATE = 1e-6  # as is usual in RL
WARM_UP_STEPS = 8  # Adam's first steps are larger than the rest
TOKENS = 64


def write_random(folder: Path) -> None:
    tensors = {
        spec.name: torch.empty(spec.shape).normal_(std=DEVIATION).to(spec.dtype)
        for spec in wc.Model.open(folder).tensors()
    }
    wc.write_safetensors(folder / FILE, tensors)


def write_changed(source: Path, target: Path, share: float) -> None:
    tensors = safetensors.torch.load_file(source / FILE)
    for name, tensor in tensors.items():
        nudges = torch.rand(tensor.shape) < share
        tensors[name] = (tensor.view(torch.int16) + nudges).view(tensor.dtype)
    wc.write_safetensors(target / FILE, tensors)


def write_trained(folders: list[Path]) -> None:
    """The optimizer keeps float32 weights, and each checkpoint is those rounded to bfloat16."""
    import transformers  # takes seconds

    config = transformers.LlamaConfig.from_pretrained(folders[0])
    model = transformers.LlamaForCausalLM(config)  # type: ignore[no-untyped-call]
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE, fused=True)

    def take_step() -> dict[str, torch.Tensor]:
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
        print(json.dumps({"changed": share_changed(before.values(), tensors.values())}))


def share_changed(before: Iterable[torch.Tensor], after: Iterable[torch.Tensor]) -> float:
    changes = [old != new for old, new in zip(before, after, strict=True)]
    return sum(int(it.count_nonzero()) for it in changes) / sum(it.numel() for it in changes)


if __name__ == "__main__":
    torch.manual_seed(0)
    match sys.argv[1:]:
        case ["random", *names]:
            for name in names:
                write_random(Path(name))
        case ["change", share, *names]:
            for source, target in itertools.pairwise(names):
                write_changed(Path(source), Path(target), float(share))
        case ["adam", *names]:
            write_trained([Path(name) for name in names])
        case _:
            sys.exit(__doc__)
