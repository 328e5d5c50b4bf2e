"""Tracks whether a worker's tensors hold a complete version, valid values or garbage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import nn

from weightcast import EngineError
from weightcast._names import Names
from weightcast._text import abridged

Place = tuple[nn.Module, str]  # a layer, and its name for one of its parameters or buffers

_SAMPLE_BYTES = 32


@dataclass(frozen=True)
class Loss:
    """Why some tensors no longer hold valid values."""

    cause: str
    remedy: str = "have the trainer send them, or start the server again from the checkpoint"
    is_by_design: bool = False  # the server was started this way, and may serve until an update


DUMMY = Loss(
    "the server was started with dummy weights",
    "have the trainer send them, or start it without --load-format dummy",
    is_by_design=True,
)
_FAILED_UPDATE = Loss("an update failed part-way")
_CHANGED = Loss("the server's weights changed outside any update, as in a sleep that drops them")


class Contents:
    """The state of a worker's weights, across attachments. Adapters call `lose` and `reload`.

    To catch changes that no adapter reports, it also compares a few bytes of every parameter.
    """

    def __init__(self, module: nn.Module, is_strided: Callable[[torch.Tensor], bool]) -> None:
        self.kept: Mapping[Place, str] = {}
        """The tensors that the latest trainer's updates do not write, with names for messages."""
        self.on_version: Callable[[str | None], object] = lambda _: None
        """Called with the reason when the weights stop being a version, and with None after one."""
        self._module, self._is_strided = module, is_strided
        self._written: list[Place] = []
        self._sent: list[str] = []  # the checkpoint's names for what is written
        # The unions of those two over all trainers since the engine last loaded its checkpoint.
        self._ever_written: set[Place] = set()
        self._ever_sent: set[str] = set()
        self._lost: dict[Place, Loss] = {}
        self._no_version: str | None = "this trainer has not sent one yet"
        self._windows: dict[Place, torch.Tensor] = {}
        self._sample: torch.Tensor | None = None

    def lose(self, loss: Loss, places: Iterable[Place] | None = None) -> None:
        """Marks `places`, by default all parameters, as invalid until an update writes them."""
        places = parameters_of(self._module) if places is None else places
        self._lost = dict.fromkeys(places, loss) | self._lost
        self._note(loss.cause, None)

    def reload(self, places: Iterable[Place] = ()) -> None:
        """Records a load that bypassed weightcast. `places` now hold the checkpoint's values."""
        for place in places:
            self._lost.pop(place, None)
            self._ever_written.discard(place)
            self._ever_sent.clear()
        self._note("something else has loaded weights into it", None)

    def attach(
        self,
        kept: Mapping[Place, str],
        written: Iterable[Place],
        sent: Iterable[str],
        frozen: Names,
        is_asleep: bool,
    ) -> None:
        """Raises unless a full update from a new trainer would leave every tensor valid."""
        if not is_asleep:
            self._detect_changes()
        self._check_kept(kept)
        # Names tell apart the parts of a fused parameter, which share a place.
        stale = sorted(name for name in self._ever_sent if name in frozen)
        if stale := stale or [name for it, name in kept.items() if it in self._ever_written]:
            raise EngineError(
                f"an earlier trainer has written {abridged(stale)}, which this one would leave as "
                "it is; have this trainer send them, or start the server again from the checkpoint"
            )
        self.kept, self._written = kept, [place for place in written if place not in kept]
        self._sent = list(sent)
        self._no_version = "this trainer has not sent one yet"
        if not is_asleep:
            self._windows, self._sample = {}, None  # parameters may have moved
            self._detect_changes()

    def check(self, partial: bool) -> None:
        """Raises unless the next update would leave every tensor valid. Call it only when awake."""
        self._detect_changes()
        self._check_kept(self.kept)
        if partial and self._no_version:
            raise EngineError(
                f"the server has no complete version to update, since {self._no_version}; "
                "send a full update"
            )

    def has_version(self) -> bool:
        """Whether the weights are still as the last update left them."""
        return self._no_version is None

    def loss(self) -> str | None:
        """Why the weights must not be served, or None. Call it only while the engine is awake."""
        self._detect_changes()
        return next((it.cause for it in self._lost.values() if not it.is_by_design), None)

    def commit(self) -> None:
        self._note_writes()
        self._lost = {place: loss for place, loss in self._lost.items() if place in self.kept}
        self._note(None, self._take_sample())

    def tear(self) -> None:
        self._note_writes()
        self.lose(_FAILED_UPDATE, self._written)

    def _note(self, no_version: str | None, sample: torch.Tensor | None) -> None:
        had_version = self.has_version()
        self._no_version, self._sample = no_version, sample
        if self.has_version() != had_version:
            self.on_version(no_version)

    def _note_writes(self) -> None:
        self._ever_written.update(self._written)
        self._ever_sent.update(self._sent)

    def _check_kept(self, kept: Mapping[Place, str]) -> None:
        lost = {name: self._lost[it] for it, name in kept.items() if it in self._lost}
        if loss := next(iter(lost.values()), None):
            names = [name for name, it in lost.items() if it == loss]
            raise EngineError(
                f"{loss.cause}, and no update would restore {abridged(names)}; {loss.remedy}"
            )

    def _detect_changes(self) -> None:
        if not self._windows:
            self._windows = _windows_of(self._module, self._is_strided)
        before, now = self._sample, self._take_sample()
        if before is not None and not before.equal(now):
            sizes = [len(window) for window in self._windows.values()]
            pairs = zip(*(torch.split(it.cpu(), sizes) for it in (before, now)), strict=True)
            changed, zeros = set(), set()
            for place, (old, new) in zip(self._windows, pairs, strict=True):
                changed |= set() if old.equal(new) else {place}
                zeros |= set() if new.any() else {place}
            # Dropped memory comes back as zeros, which hides the loss of what was mostly zeros.
            self.lose(_CHANGED, changed | zeros if changed & zeros else changed)
        self._sample = now

    def _take_sample(self) -> torch.Tensor:
        """Copies the sampled bytes in one operation, without synchronising with the GPU."""
        return torch.cat(list(self._windows.values())) if self._windows else torch.empty(0)


def parameters_of(module: nn.Module) -> dict[Place, str]:
    return {
        (layer, name): f"{path}.{name}".lstrip(".")
        for path, layer in module.named_modules()
        for name, _ in layer.named_parameters(recurse=False, remove_duplicate=False)
    }


def bytes_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """A view that can be read whatever the dtype, if the tensor is dense."""
    dense = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    if tensor.is_meta or not tensor.numel() or not dense.is_contiguous():
        return None
    return dense.view(-1).view(torch.uint8)


def _windows_of(
    module: nn.Module, is_strided: Callable[[torch.Tensor], bool]
) -> dict[Place, torch.Tensor]:
    """Strided byte samples of each parameter. An odd step reaches every byte of an element."""
    views = {(layer, name): getattr(layer, name).data for layer, name in parameters_of(module)}
    is_on_gpu = any(not (view.is_cpu or view.is_meta) for view in views.values())
    return {
        place: flat[:: len(flat) // _SAMPLE_BYTES | 1][:_SAMPLE_BYTES]
        for place, view in views.items()
        if view.is_cpu != is_on_gpu and is_strided(view) and (flat := bytes_of(view)) is not None
    }
