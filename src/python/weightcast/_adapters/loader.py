"""A rollout that passes whole tensors to the user's load function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from weightcast._devices import resolve_device
from weightcast._layout import Layout, Overwrite, Parameter
from weightcast._roles import Rollout
from weightcast._tensors import LocalTensor, TensorSpec, whole_tensor


def into_loader(
    load: Callable[[str, torch.Tensor], object],
    device: torch.device | str = "cpu",
    *,
    frozen: Sequence[str] = (),
    initial_version: int | None = None,
) -> Rollout:
    """Returns a Rollout that calls `load(name, tensor)` with each whole tensor, on `device`.

    `load` runs on the thread that takes the update, in inference mode and before the commit, so an
    exception from it fails the update on every rank. The tensors come in no set order, and `load`
    may keep them. Tensors in transit take at most `Options.max_open_bytes`, or the size of one if
    that is larger. In staged mode all of them wait in host memory, and `load` runs after the
    commit.

    If the update starts over without a lost engine, `load` gets tensors a second time. `check()`
    verifies what arrived, and not what `load` did with it.

    Args:
        frozen: Tensors that this engine does not receive. `*` matches any text.
        initial_version: The version that the engine holds already. With it, the first update may be
            partial.
    """
    place = resolve_device(device)
    layout = _CallLoader(load, place)

    def get_parameters(offered: Sequence[TensorSpec]) -> list[Parameter]:
        return [Parameter(spec.name, [whole_tensor(spec)], [], layout) for spec in offered]

    return Rollout(
        get_parameters=get_parameters,
        frozen=frozen,
        initial_version=initial_version,
        gpu=place.index if place.type == "cuda" else None,
    )


class _CallLoader(Layout):
    def __init__(self, load: Callable[[str, torch.Tensor], object], device: torch.device) -> None:
        self._load = load
        self._device = device

    def stageable(self) -> bool:
        return False

    def runtime_specs(self, canonical: Sequence[LocalTensor]) -> list[TensorSpec]:
        return []

    def restore(self, parameter: Parameter, overwrite: Overwrite) -> list[torch.Tensor]:
        spec = parameter.canonical[0].spec
        with torch.inference_mode(False):  # `load` may keep the tensor, and write or train it
            return [torch.empty(spec.shape, dtype=spec.dtype, device=self._device)]

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> Any:
        return self._load(parameter.name, canonical[0])  # the library refuses a coroutine
