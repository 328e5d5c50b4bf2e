"""A model inside an engine's worker, and how its layers are loaded again into their storage."""

from __future__ import annotations

import contextlib
from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from weightcast import AsleepError, Checkpoint, CheckpointError, ModelError
from weightcast._engines._contents import Contents, Place
from weightcast._engines._kernel_tensors import KernelTensors
from weightcast._engines._snapshot import tables_of
from weightcast._tracing._sandbox import same_view

if TYPE_CHECKING:
    from weightcast._engines._lora import LoRAHost

_TABLE_BYTES = 1 << 16


class LiveModel(ABC):
    """The engine-specific side of a worker's model. Parameters never change their storage."""

    draft: LiveModel | None = None
    """A model for speculative decoding, which the same updates write. It may have one in turn."""
    lora_host: LoRAHost | None = None
    """Serves the adapters that arrive alone, if the engine runs with LoRA enabled."""
    prefix = ""
    """What the trainer puts before the names that this model's loader takes."""
    may_try_processing = True
    """Whether `process` may run on made-up values, to learn if it leaves them as they are."""

    def __init__(self, module: nn.Module, config: str, device: torch.device, sharers: int) -> None:
        self.module = module
        self.config = config  # the text of its `config.json`
        self.device = device  # a GPU has its index
        self.sharers = sharers  # the most workers among which it may split one tensor
        # The adapter calls `lose` for dummy weights and for each sleep that drops the weights, and
        # `reload` when the engine loads weights other than through weightcast.
        self.contents = Contents(module, self.is_strided)
        self.kernel_tensors = KernelTensors()
        self.exclusively: Callable[[], contextlib.AbstractContextManager[object]]
        """The adapter enters this context to unmap or replace weights, including its drafts'.

        No other thread reads the weights meanwhile, and a staged update that is under way fails.
        """
        self.exclusively = contextlib.nullcontext  # A Receiver replaces it.
        self._tables: dict[torch.UntypedStorage, torch.Tensor] = {}

    @abstractmethod
    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> object:
        """Runs the engine's own loader, on any of the checkpoint's tensors, with data or not."""

    def check(self) -> None:
        """Raises ModelError if no update of this engine can be trusted."""
        self.check_settings()

    def check_settings(self) -> None:  # noqa: B027
        """The part of `check` that is quick and changes nothing, which `weightcast doctor` runs."""

    def checkpoint_folder(self) -> Path | None:
        """The folder from which the server was started, if it is on this host."""
        return None

    def config_differences(self, trainer: str) -> list[str]:
        """Fields in which the engine may differ from this `config.json`, and compute the same."""
        return []

    def unsent(self) -> dict[Place, str]:
        """Parameters that no update can reach, with their names."""
        return {}

    def name_of(self, parameter: str) -> str:
        """What messages call a live parameter."""
        return parameter

    def load_time(self, layer: nn.Module) -> dict[str, torch.Tensor]:
        """A layer's own parameters as its loader expects them. Their data is not used."""
        return dict(layer.named_parameters(recurse=False))

    def default_of(self, form: torch.Tensor) -> float | None:
        """The value of a load-time parameter that checkpoints may lack."""
        return None

    def elements_to_load(self, form: torch.Tensor) -> int:
        """How much of a load-time parameter is not padding."""
        return form.numel()

    def is_strided(self, tensor: torch.Tensor) -> bool:
        """False if a live tensor is in its device's own format, which its strides do not show."""
        return True

    def loads_at_once(self) -> bool:
        """Whether `load` fails unless one call brings all of the model's tensors."""
        return False

    def needs_loader(self, layer: nn.Module) -> str | None:
        """Why the layer's loader must run in every update, if no trace would show that."""
        return None

    def is_processed(self, layer: nn.Module) -> bool:
        """Whether `process` has anything to do."""
        return False

    def is_processed_together(self, layer: nn.Module) -> bool:
        """Whether `process` may call a collective of the engine's workers."""
        return False

    def process(self, layer: nn.Module) -> None:  # noqa: B027
        """The engine's own post-processing of one layer, which may replace its parameters."""

    def is_finished(self, layer: nn.Module) -> bool:
        """Whether `finish`, and not `process`, makes the parameters that `load_time` lacks."""
        return False

    def finish(self) -> None:  # noqa: B027
        """Recomputes what is derived from several layers. It runs last, before the vote."""

    def is_asleep(self) -> bool:
        """Whether the weights' memory is released."""
        return False

    def facts(self) -> dict[str, object]:
        """JSON that goes with each answer to the trainer."""
        return {}

    # Adapters override nothing below.

    def with_drafts(self) -> list[LiveModel]:
        return [self, *(self.draft.with_drafts() if self.draft else ())]

    def open_checkpoint(self) -> Checkpoint | None:
        """The checkpoint from which the server was started, if it is here and in safetensors."""
        folder = self.checkpoint_folder()
        try:
            return Checkpoint.open(folder) if folder else None
        except CheckpointError:
            return None

    def remember_tables(self) -> None:
        """Copies small integer buffers, such as the map of experts, which a loader may read."""
        for buffer in self.module.buffers():
            size = buffer.untyped_storage().nbytes()
            is_elsewhere = not buffer.is_cpu and not buffer.is_meta
            if is_elsewhere and not buffer.is_floating_point() and size <= _TABLE_BYTES:
                whole = buffer.as_strided([size // buffer.itemsize], [1], 0)
                self._tables[buffer.untyped_storage()] = whole.cpu()

    def read_asleep(self, tensor: torch.Tensor) -> torch.Tensor:
        """What a loader reads in the place of a tensor whose memory may be released."""
        if tensor.is_cpu:
            return tensor
        if (table := self._tables.get(tensor.untyped_storage())) is None:
            raise AsleepError(
                "the server is asleep, and its loader reads memory that it has released; "
                "wake its `weights` first"
            )
        return same_view(tensor, table)


@dataclass(eq=False)
class Slot:
    """One load-time parameter. If it is tied, it has several places."""

    form: torch.Tensor  # without data, but with the loader's attributes
    names: list[str] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    is_strided: bool = True  # as `LiveModel.is_strided` says of the live tensor

    def live(self) -> torch.Tensor | None:
        """The live tensor, if it can stand in for the load-time one."""
        layer, name = self.places[0]
        if (held := layer._parameters.get(name)) is None or not self.is_strided:
            return None
        tensor = held.data
        return None if tensor.is_meta or format_of(tensor) != format_of(self.form.data) else tensor

    def cached(self) -> torch.Tensor | None:
        """The live tensor that a loader may have cached, if nothing else shares its storage."""
        live = self.live()
        return live if live is not None and live.untyped_storage().nbytes() == live.nbytes else None

    def is_released(self) -> bool:
        """Whether post-processing has left no tensor, or an empty one, under the slot's name."""
        layer, name = self.places[0]
        tensor = layer._parameters.get(name)
        return tensor is None or not tensor.numel()

    def writable(self, device: torch.device) -> torch.Tensor:
        """Memory for new values: the live tensor if it has the right format, else a new one."""
        live = self.live()
        if live is not None and live.device.type == device.type:
            return live
        return self.new(device)

    def new(self, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):
            shape, strides, dtype = format_of(self.form)
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)


@dataclass(eq=False)
class Unit:
    """Layers that share parameters, and so are loaded together. Most units are one layer."""

    name: str
    layers: list[nn.Module] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)
    finished: set[Place] = field(default_factory=set)  # parameters that a reload leaves to `finish`

    def parameters(self) -> dict[Place, nn.Parameter]:
        """The live parameters that a reload makes."""
        return {
            (layer, name): it
            for layer in self.layers
            for name, it in layer._parameters.items()
            if it is not None and (layer, name) not in self.finished
        }

    def runtime(self) -> list[torch.Tensor]:
        return list({id(it): it.data for it in self.parameters().values()}.values())


def find_units(live: LiveModel, targets: Sequence[LiveModel] = ()) -> list[Unit]:
    """In the model's order, which is the same on all workers of a pipeline stage.

    A draft model's layers are left out if they, or all their parameters, are those of `targets`.
    """
    theirs = {
        id(it) for other in targets for it in (*other.module.modules(), *other.module.parameters())
    }
    prefixes: dict[nn.Module, list[str]] = {}
    for prefix, layer in live.module.named_modules(remove_duplicate=False):
        own = [id(it) for it in layer.parameters(recurse=False)]
        if id(layer) not in theirs and not (own and theirs.issuperset(own)):
            prefixes.setdefault(layer, []).append(prefix)

    units: list[Unit] = []
    tied: dict[int, tuple[Slot, Unit]] = {}  # by the live parameter
    for layer, paths in prefixes.items():
        forms = live.load_time(layer)
        keys = {name: id(it) for name, it in layer._parameters.items() if it is not None}
        owners = list(dict.fromkeys(tied[keys[it]][1] for it in forms if keys.get(it) in tied))
        if len(owners) > 1:
            raise ModelError(f"{paths[0]} shares parameters with several other layers")
        unit = owners[0] if owners else Unit(paths[0] or "the model")
        units.extend([] if owners else [unit])
        unit.layers.append(layer)
        if live.is_finished(layer):
            unit.finished.update((layer, name) for name in keys if name not in forms)
        for name, form in forms.items():
            if keys.get(name) in tied:
                slot = tied[keys[name]][0]
            else:
                slot = Slot(like(form, form.data.to("meta")))
                slot.is_strided = name not in keys or live.is_strided(getattr(layer, name))
                unit.slots.append(slot)
                if name in keys:
                    tied[keys[name]] = slot, unit
            slot.places.append((layer, name))
            slot.names += [live.name_of(f"{path}.{name}".lstrip(".")) for path in paths]
    return units


def like(form: torch.Tensor, data: torch.Tensor) -> nn.Parameter:
    """A parameter over `data`, with the class and the attributes of `form`."""
    with torch.inference_mode(False):
        parameter = nn.Parameter(data, requires_grad=False)
    parameter.__class__ = type(form)  # type: ignore[assignment]
    vars(parameter).update(vars(form))
    return parameter


def install(tensors: dict[Slot, torch.Tensor]) -> None:
    for slot, tensor in tensors.items():
        parameter = like(slot.form, tensor)
        for layer, name in slot.places:
            vars(layer).pop(name, None)
            layer._parameters[name] = parameter


@contextlib.contextmanager
def keeping_storage(owners: Iterable[object]) -> Iterator[None]:
    """Where the block replaces an object's tensor, the old tensor takes the values and stays."""
    before = [(it, dict(ChainMap(*tables_of(it)))) for it in owners]
    yield
    for owner, attributes in before:
        _put_back(owner, attributes)


@contextlib.contextmanager
def reloading(
    live: LiveModel, units: Sequence[Unit], tensors: dict[Slot, torch.Tensor]
) -> Iterator[None]:
    """Installs `tensors` as the layers' parameters. The `with` block may then fill them.

    Then the engine post-processes them, and the results are copied into the tensors that the layers
    had, whose addresses CUDA graphs captured. The layers get those back even after an error.
    """
    layers = [layer for unit in units for layer in unit.layers]
    remade = {place: it for unit in units for place, it in unit.parameters().items()}
    before = [(dict(it._parameters), dict(it._buffers), dict(vars(it))) for it in layers]
    try:
        with torch.inference_mode(False), torch.no_grad():
            for layer, name in remade:
                del layer._parameters[name]
            install(tensors)
            yield
            for layer in layers:
                live.process(layer)
        _copy_back(remade)
        for layer, (_, buffers, attributes) in zip(layers, before, strict=True):
            _put_back(layer, buffers | attributes)
            live.kernel_tensors.copy_back(layer)
    finally:
        for layer, (parameters, _, _) in zip(layers, before, strict=True):
            layer._parameters.clear()
            layer._parameters.update(parameters)


def _copy_back(parameters: dict[Place, nn.Parameter]) -> None:
    for (layer, name), old in parameters.items():
        new = getattr(layer, name, None)
        if not (isinstance(new, torch.Tensor) and _copy(old, new)):
            made = f"{list(new.shape)} {new.dtype}" if isinstance(new, torch.Tensor) else "nothing"
            raise ModelError(
                f"post-processing made {made} for {name}, which is {list(old.shape)} {old.dtype}"
            )
        # Post-processing may hang tensors on a parameter, such as a copy for another kernel.
        for key, held in list(vars(old).items()):
            fresh = vars(new).get(key)
            are_tensors = isinstance(held, torch.Tensor) and isinstance(fresh, torch.Tensor)
            if are_tensors and fresh is not held and not _copy(held, fresh):  # type: ignore[arg-type]
                vars(old)[key] = fresh


def _put_back(owner: object, attributes: dict[str, object]) -> None:
    """Moves new values into the attributes' old tensors, and gives the owner those again."""
    for name, old in attributes.items():
        if (new := getattr(owner, name, None)) is not old:
            olds, news = tensors_held(old), tensors_held(new)
            if olds and len(olds) == len(news) and all(map(_copy, olds, news)):
                setattr(owner, name, old)


def tensors_held(attribute: object) -> Sequence[torch.Tensor]:
    """The attribute itself if it is a tensor, or its items if it is a list of tensors."""
    items: Sequence[Any] = attribute if isinstance(attribute, list | tuple) else [attribute]
    return items if all(isinstance(it, torch.Tensor) for it in items) else []


def _copy(old: torch.Tensor, new: torch.Tensor) -> bool:
    old, new = old.data, new.data  # each attribute of an engine's subclass would call into Python
    if (old.shape, old.dtype) != (new.shape, new.dtype):
        return False
    if not old.is_set_to(new):
        overlaps = old.untyped_storage().data_ptr() == new.untyped_storage().data_ptr()
        with torch.inference_mode():  # in which `old` may have been made
            old.copy_(new.clone() if overlaps else new)
    return True


def format_of(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype]:
    return tensor.shape, tensor.stride(), tensor.dtype
