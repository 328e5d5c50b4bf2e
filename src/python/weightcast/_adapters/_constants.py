"""Finds a model's uninitialised buffers that no update would write.

The check runs transformers' initialisation on a meta-device copy of each module.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from weightcast._adapters._conversion import initialiser_of
from weightcast._adapters._unwrap import shallow_copy


def wrong_constants(model: nn.Module) -> list[str]:
    """The buffers that no checkpoint holds, and that are not what the model would compute.

    `to_empty` leaves buffers uninitialised, and `load_state_dict` skips non-persistent ones.
    """
    found, guard = [], _InitGuard(model)
    for path, module, initialise in _modules(model, "", None):
        constants = {
            name: buffer
            for name, buffer in module._buffers.items()
            if buffer is not None and name in module._non_persistent_buffers_set
        }
        if not constants:
            continue
        # Initialisation computes a buffer if the result is the same whether it starts as 0 or 1.
        first, second = (_computed(module, initialise, constants, it, guard) for it in (0, 1))
        for name, buffer in constants.items():
            is_known = name in first and name in second and torch.equal(first[name], second[name])
            if buffer.is_meta or (is_known and not _is_rounded(buffer, first[name])):
                found.append(path + name)
    return found


def _modules(module: nn.Module, path: str, initialise: Any) -> Iterator[tuple[str, nn.Module, Any]]:
    """Each module, with the function by which transformers initialises it, or None."""
    initialise = initialiser_of(module) or initialise
    yield path, module, initialise
    for name, child in module.named_children():
        yield from _modules(child, f"{path}{name}.", initialise)


def _computed(
    module: nn.Module,
    initialise: Any,
    constants: dict[str, torch.Tensor],
    fill_value: int,
    guard: _InitGuard,
) -> dict[str, torch.Tensor]:
    if initialise is None:
        return {}
    clone = _meta_copy(module)
    for name, buffer in constants.items():
        clone._buffers[name] = torch.full(
            buffer.shape, fill_value, dtype=buffer.dtype, device="cpu"
        )
    with torch.device("cpu"):
        guard.run(initialise, clone)
    made = {name: clone._buffers[name] for name in constants}
    if any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope")):
        # These change with the length of the input, and their originals are kept beside them.
        made = {name: it for name, it in made.items() if "original" in name}
    return {
        name: it
        for name, it in made.items()
        if it is not None and it.is_cpu and it.shape == constants[name].shape
    }


def _is_rounded(held: torch.Tensor, true: torch.Tensor) -> bool:
    """Whether `held` equals `true`, allowing for a cast to 16 bits and back."""
    if not held.is_floating_point():
        return torch.equal(held.cpu(), true)
    return torch.allclose(held.cpu().double(), true.double(), rtol=2**-6, atol=2**-23)


def _meta_copy(module: nn.Module) -> nn.Module:
    def blank(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    with torch.inference_mode(False):
        return shallow_copy(
            module,
            _parameters={
                name: it if it is None else nn.Parameter(blank(it), requires_grad=False)
                for name, it in module._parameters.items()
            },
            _buffers={
                name: it if it is None else blank(it) for name, it in module._buffers.items()
            },
            _modules={
                name: it if it is None else _meta_copy(it) for name, it in module._modules.items()
            },
            _non_persistent_buffers_set=set(module._non_persistent_buffers_set),
            **{
                name: blank(it) for name, it in vars(module).items() if isinstance(it, torch.Tensor)
            },
        )


class _InitGuard(TorchFunctionMode):
    """Runs initialisation on a module's copy, and stops it if it uses the model's own tensors."""

    def __init__(self, model: nn.Module) -> None:
        self._real = {id(it) for it in chain(model.parameters(), model.buffers())}

    def run(self, initialise: Any, module: nn.Module) -> None:
        """Ignores an initialiser that raises, and restores the random number generator."""
        with contextlib.suppress(Exception), torch.random.fork_rng([]), torch.no_grad(), self:
            initialise(module)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if any(id(it) in self._real for it in chain(args, (kwargs or {}).values())):
            raise RuntimeError("this initialisation is not confined to the module that it is given")
        return func(*args, **(kwargs or {}))
