"""The `weightcast` section of the YAML file that `--custom-config-path` adds to slime's flags."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from weightcast import Options, UsageError
from weightcast._engines.sglang._routes import LOADER
from weightcast._names import list_of_names


@dataclass(kw_only=True)
class Settings:
    options: Options = field(default_factory=Options)
    config_differences: Sequence[str] = ()
    """Fields of the config from which Megatron's flags, or SGLang's, differ on purpose."""
    frozen: Sequence[str] = ()
    """Tensors besides an encoder's that the servers hold and the actor does not."""
    skip: Sequence[str] = ()
    """Tensors of the actor that servers do not compute with, by Megatron's names."""
    gateway: bool = False
    """Sends whole tensors through rank 0, to servers that the loader refuses."""


def settings_of(args: Namespace) -> Settings:
    section = _checked("weightcast", getattr(args, "weightcast", None), Settings)
    options = Options(**_checked("weightcast.options", section.get("options"), Options))
    settings = Settings(**section | {"options": options})
    for key in ("config_differences", "frozen", "skip"):
        list_of_names(f"weightcast.{key}", getattr(settings, key))
    if settings.gateway and args.colocate:
        raise UsageError(
            "the gateway cannot reach servers on the actor's own GPUs; with --colocate, leave "
            "out weightcast.gateway"
        )
    if not settings.gateway and LOADER not in (args.sglang_custom_weight_loader or ()):
        raise UsageError(
            f"SGLang was started without weightcast's loader; add --sglang-custom-weight-loader "
            f"{LOADER}"
        )
    return settings


def _checked(name: str, section: object, kind: type) -> dict[str, Any]:
    keys = [it.name for it in fields(kind)]
    if section is None:
        return {}
    if not isinstance(section, Mapping) or not section.keys() <= set(keys):
        raise UsageError(
            f"`{name}` in the file of --custom-config-path is {section!r}; it must be a mapping "
            f"with some of the keys {', '.join(keys)}"
        )
    return dict(section)
