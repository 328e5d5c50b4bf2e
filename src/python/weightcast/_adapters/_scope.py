"""Some of a model's modules, which can be read at each update without a walk over the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from torch import nn

from weightcast._adapters._unwrap import shallow_copy, unwrap, wrapped_by

Scope: TypeAlias = "Mapping[str, Scope] | None"
"""The children in the scope, by their names in the unwrapped model. None is the whole module."""

Replaced = Mapping[nn.Module, Mapping[str, nn.Parameter | None]]


def scope_of(module: nn.Module, is_wanted: Callable[[nn.Module], bool]) -> Scope:
    """The wanted modules of an unwrapped model, each with all that is inside it."""
    if is_wanted(module):
        return None
    inner = ((name, it) for name, it in module._modules.items() if it is not None)
    scopes = {name: scope for name, it in inner if (scope := scope_of(it, is_wanted)) != {}}
    return None if scopes and _has_own_state_dict(module) else scopes


def modules_in(module: nn.Module, scope: Scope, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The live modules in the scope, and those around them, with their paths."""
    if scope is None:
        yield from module.named_modules(prefix=path)
        return
    yield path, module
    if (wrapped := wrapped_by(module)) is not None:
        yield from modules_in(wrapped, scope, path)
        return
    for name, inner in scope.items():
        yield from modules_in(module.get_submodule(name), inner, f"{path}.{name}".lstrip("."))


def unwrap_within(module: nn.Module, scope: Scope, replaced: Replaced | None = None) -> nn.Module:
    """What `unwrap` gives, less every tensor outside the scope."""
    if scope is None:
        return unwrap(module, replaced)
    if (wrapped := wrapped_by(module)) is not None:
        return unwrap_within(wrapped, scope, replaced)
    children = {
        name: unwrap_within(module.get_submodule(name), inner, replaced)
        for name, inner in scope.items()
    }
    return shallow_copy(module, _modules=children, _parameters={}, _buffers={})


def _has_own_state_dict(module: nn.Module) -> bool:
    """Whether the module customises `state_dict`, and so may need all of its tensors."""
    methods = "state_dict", "_save_to_state_dict", "get_extra_state"
    is_overridden = any(getattr(type(module), it) is not getattr(nn.Module, it) for it in methods)
    return is_overridden or bool(module._state_dict_hooks)
