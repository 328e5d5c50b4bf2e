"""Whether a PEFT model is its base model plus plain LoRA on linear layers, as servers apply it.

PEFT's layers are recognised by their attributes, so it is not imported.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from weightcast._errors import UsageError
from weightcast._lora import SEND_MERGED

# These leave the base weights as they are. The others, such as PiSSA and LoftQ, rewrite them.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_UNSERVED_SETTINGS = (
    "use_dora",
    "modules_to_save",
    "trainable_token_indices",
    "target_parameters",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "use_qalora",
    "use_bdlora",
)


class UnservableError(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"a server cannot apply this adapter alone, since {cause}; {SEND_MERGED}")
        self.cause = cause


class ActiveAdapter(NamedTuple):
    name: str
    """PEFT's name for it, such as "default"."""
    prefix: str
    """What the model's `state_dict` has before the base model's names."""
    scales: dict[str, float]
    """As in `LoRA.scales`."""


def active_adapter(model: nn.Module, trained: Iterable[str]) -> ActiveAdapter:
    """Returns the unwrapped model's one active adapter, or raises if a server cannot apply it.

    `trained` names the tensors that require a gradient.
    """
    prefix, base, configs = _base_of(model)
    layers: dict[str, Any] = {path: it for path, it in base.named_modules() if _is_tuned(it)}
    active = sorted({name for layer in layers.values() for name in layer.active_adapters})
    if len(active) != 1:
        raise UnservableError(f"the model has {len(active)} active adapters, and a request takes 1")
    [name] = active
    if cause := next(_faults_of_config(configs[name]), None):
        raise UnservableError(cause)
    for path, layer in layers.items():
        if layer.merged_adapters or layer.disable_adapters:
            state = "merged into its base weight" if layer.merged_adapters else "disabled"
            raise UsageError(f"the adapter of {path} is {state}; undo that before each update")

    scales = {}
    for path, layer in layers.items():
        if name in getattr(layer, "scaling", ()):
            if cause := _why_unserved(layer, name):
                raise UnservableError(f"{path} {cause}")
            scales[path] = float(layer.scaling[name])
    for path in trained:
        if ".lora_" not in path:
            raise UnservableError(f"{path.removeprefix(prefix)} trains too")
    return ActiveAdapter(name, prefix, scales)


def _base_of(model: nn.Module) -> tuple[str, nn.Module, Mapping[str, Any]]:
    """Returns the base model's prefix, the base model, and the adapters' configs.

    PEFT sets `peft_config` on the base model and on each wrapper, so the innermost owner is taken.
    """
    owners = [(path, it) for path, it in model.named_modules() if "peft_config" in vars(it)]
    if not owners:
        raise UsageError(
            f"{type(model).__name__} has no adapter layers; give from_lora the PEFT model, or "
            "send the weights with from_module"
        )
    path, base = owners[-1]
    if not all(path.startswith(other) for other, _ in owners):
        raise UsageError(f"{type(model).__name__} holds several PEFT models; give from_lora one")
    return path and f"{path}.", base, vars(base)["peft_config"]


def _is_tuned(module: nn.Module) -> bool:
    return "base_layer" in module._modules and hasattr(module, "active_adapters")


def _faults_of_config(config: Any) -> Iterator[str]:
    if (kind := config.peft_type.value) != "LORA":
        yield f"it is of the kind {kind}"
        return
    yield from (f"it has `{it}`" for it in _UNSERVED_SETTINGS if getattr(config, it, None))
    if config.bias != "none":
        yield f"it has bias={config.bias!r}"
    if config.init_lora_weights not in _PLAIN_INITS:
        yield f"init_lora_weights={config.init_lora_weights!r} may have changed the base weights"


def _why_unserved(layer: Any, name: str) -> str | None:
    if variant := getattr(layer, "lora_variant", {}).get(name):
        return f"is a {type(variant).__name__}"
    if name not in layer.lora_A or not isinstance(layer.lora_A[name], nn.Linear):
        return "is no linear layer"
    return None
