"""A trainer from an `nn.Module`, plain or made of DTensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain

import torch
from torch import nn

from weightcast._adapters._cast import Cast
from weightcast._adapters._conversion import config_of, conversion_of
from weightcast._adapters._trainer import AdapterTrainer
from weightcast._adapters._unwrap import live_tensors, unwrap
from weightcast._adapters._whole import is_dtensor, merged_adapters, why_partial, why_unreadable
from weightcast._devices import gpu_of
from weightcast._errors import UsageError
from weightcast._names import Names
from weightcast._roles import Trainer
from weightcast._tensors import Shard
from weightcast._text import abridged
from weightcast._tracing._regions import Composite, Region

Getter = Callable[[str, torch.Tensor], torch.Tensor]


def from_module(
    model: nn.Module,
    *,
    dtype: torch.dtype | None = None,
    keep_dtype: Sequence[str] = (),
    get: Getter | None = None,
    ignore: Sequence[str] = (),
) -> Trainer:
    """Sends what this rank holds of the model's parameters and persistent buffers.

    Call it once the model is sharded. A transformers model's tensors travel as `save_pretrained`
    would write them, and any other's as its `state_dict` has them, less the wrappers' prefixes.

    Args:
        dtype: What floating-point parameters travel as. Buffers keep their own dtype, as do the
            modules that transformers keeps in float32.
        keep_dtype: Further tensors that `dtype` does not apply to, named as in `ignore`.
        get: Takes each name of `named_parameters()` or `named_buffers()` with its live tensor,
            and returns what to send, shaped like that tensor or its local part. It is called
            when a Broadcaster is made, and at each update and check.
        ignore: Tensors that engines may lack, by the checkpoint's names. `*` matches any text.
    """
    shards = _ModuleShards(model, dtype, keep_dtype, get, ignore)
    return AdapterTrainer(
        get_shards=shards,
        after_ready=shards.check_training_is_sent,
        ignore=ignore,
        config=config_of(model),
        gpu=gpu_of(model.parameters()),
    )


class _ModuleShards:
    """Computes the shards' boxes once, and looks up their memory again at each call."""

    def __init__(
        self,
        model: nn.Module,
        dtype: torch.dtype | None,
        keep_dtype: Sequence[str],
        get: Getter | None,
        ignore: Sequence[str],
    ) -> None:
        self._model = model
        self._get = get
        self._ignore = Names("ignore", ignore)
        self._cast = Cast(dtype, keep_dtype)

        live = _whole_tensors(model)
        conversion = conversion_of(model)
        sent = conversion.saved_names(live)
        held = {name: _held_part(name, live[name]) for name in sent}
        saved = conversion.as_saved({name: live[name] for name in sent})
        self._checkpoint = {name: _held_regions(whole, held) for name, whole in saved.items()}
        self._leave_out_complex(live)
        self._left_out = self._leave_out_adapters()
        self._adapters = [it for it in self._checkpoint if ".lora_" in it]
        self._cast.review(self._checkpoint)

        self._placements = {name: _placement_of(tensor) for name, tensor in live.items()}
        self._local_shapes = {name: _local_shape(it) for name, it in held.items() if it.regions}
        own_names = {
            id(it): name for name, it in chain(model.named_parameters(), model.named_buffers())
        }
        self._own_names = {name: own_names.get(id(live[name]), name) for name in sent}
        buffers = {id(it) for it in model.buffers()}
        self._uncast = {name for name in sent if id(live[name]) in buffers}
        if dtype:
            self._uncast |= conversion.kept_in_float32(sent, dtype)
        self._ties = _ties_of(live, sent)

    def __call__(self) -> list[Shard]:
        live = _whole_tensors(self._model)
        self._check_unchanged(live)
        self._check_unmerged()
        local = {name: self._local_tensor(name, live[name]) for name in self._own_names}
        shards = []
        for name, whole in self._checkpoint.items():
            for region in whole.regions:
                source = local[region.source]
                view = (
                    _view_without_storage(region, source)
                    if _is_freed(source)
                    else region.view_of(source)
                )
                uncast = region.source in self._uncast
                dtype = view.dtype if uncast else self._cast.dtype_of(name, view.dtype)
                shards.append(Shard(name, tuple(whole.shape), region.offset, view, dtype=dtype))
        return shards

    def check_training_is_sent(self) -> None:
        """Runs at each update, because a program may merge its adapters only for that time."""
        if not self._left_out or self._get is not None or merged_adapters(self._model):
            return
        live = live_tensors(self._model)
        trained = [name for name in self._left_out if live[name].requires_grad]
        if trained and not any(
            live[region.source].requires_grad
            for name, whole in self._checkpoint.items()
            if name not in self._ignore
            for region in whole.regions
        ):
            raise UsageError(
                f"`ignore` names every parameter that trains, such as {trained[0]}, so engines "
                "would get only the untrained base weights; call merge_adapter() before each "
                "update, or send the adapters to engines that apply them"
            )

    def _leave_out_adapters(self) -> list[str]:
        """Drops ignored LoRA adapters, so that no engine applies one that is also merged.

        Returns their live names.
        """
        left_out = []
        for name, whole in list(self._checkpoint.items()):
            base = f"{name.partition('.lora_')[0]}.base_layer.weight"
            if ".lora_" in name and name in self._ignore and base not in self._ignore:
                left_out += [region.source for region in whole.regions]
                del self._checkpoint[name]
        return left_out

    def _leave_out_complex(self, live: dict[str, torch.Tensor]) -> None:
        """Drops ignored complex tensors, such as rotary tables, and refuses any others."""
        for name, whole in list(self._checkpoint.items()):
            if any(live[region.source].is_complex() for region in whole.regions):
                if name not in self._ignore:
                    raise UsageError(
                        f"{name} is complex, and cannot be sent; send its view_as_real with "
                        "from_stream, or if training never changes it, name it in `ignore`"
                    )
                del self._checkpoint[name]

    def _check_unchanged(self, live: dict[str, torch.Tensor]) -> None:
        if changed := live.keys() ^ self._placements.keys():
            raise _outdated(f"the model has gained or lost {abridged(sorted(changed))}")
        for name, sent_name in self._ties.items():
            if live[name] is not live[sent_name]:
                raise _outdated(f"{name} is no longer tied to {sent_name}, and would not be sent")
        for name, tensor in live.items():
            if _placement_of(tensor) != self._placements[name]:
                raise _outdated(f"{name} has been sharded in another way")

    def _check_unmerged(self) -> None:
        if not self._adapters:
            return
        layers = set(merged_adapters(unwrap(self._model)))
        for name in self._adapters:
            if name.partition(".lora_")[0] in layers:
                raise UsageError(
                    f"{name} is also merged into its base weight, so an engine could apply it "
                    "twice; call unmerge_adapter() first, or send what merge_and_unload() gives"
                )

    def _local_tensor(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        own_name = self._own_names[name]
        if self._get is not None:
            tensor = self._get(own_name, tensor)
            if not isinstance(tensor, torch.Tensor):
                raise UsageError(f"`get` returned {type(tensor).__name__} for {own_name}")
            if _placement_of(tensor) not in (None, self._placements[name]):
                raise UsageError(f"`get` returned {own_name} with other placements than it has")
        with torch.no_grad():
            local: torch.Tensor = tensor.to_local() if is_dtensor(tensor) else tensor
        if cause := why_unreadable(local):
            raise UsageError(
                f"{own_name} {cause}, so it cannot be sent; return its values as a plain tensor "
                "from `get`, or send whole tensors with from_stream"
            )
        if name not in self._local_shapes or _is_freed(local):
            return local
        if local.shape != self._local_shapes[name]:
            raise UsageError(
                f"this rank's part of {own_name} should have shape "
                f"{list(self._local_shapes[name])} but has {list(local.shape)}; "
                "if it was resized, call from_module again"
            )
        return local.detach()


def _whole_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    if cause := why_partial(model, for_writing=False):
        raise UsageError(
            f"{cause}, so from_module cannot send it; make each whole weight, and send it with "
            "from_stream"
        )
    return live_tensors(model)


def _is_freed(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() == 0


def _view_without_storage(region: Region, freed: torch.Tensor) -> torch.Tensor:
    """A view with a shape and no memory, which is enough for planning. An update refuses it."""
    view = torch.empty(region.extent, dtype=freed.dtype, device="cpu")
    view.untyped_storage().resize_(0)
    return view


def _placement_of(tensor: torch.Tensor) -> object:
    return (tensor.device_mesh, tensor.placements) if is_dtensor(tensor) else None


def _held_part(name: str, tensor: torch.Tensor) -> Composite:
    if not is_dtensor(tensor):
        return Composite.whole(name, tensor.shape)
    from weightcast._adapters._dtensor import held_part

    return held_part(name, tensor)


def _held_regions(whole: Composite, held: Mapping[str, Composite]) -> Composite:
    """What this rank has of a checkpoint's tensor, in terms of its local tensors."""
    clipped = (it.within(own) for it in whole.regions for own in held[it.source].regions)
    return Composite(whole.shape, [region for region in clipped if region])


def _local_shape(held: Composite) -> torch.Size:
    last = held.regions[-1]
    return torch.Size(at + size for at, size in zip(last.source_offset, last.extent, strict=True))


def _ties_of(live: dict[str, torch.Tensor], sent: Sequence[str]) -> dict[str, str]:
    """Maps each tied name that is not sent to the name under which its tensor is sent."""
    senders = {id(live[name]): name for name in sent}
    unsent = live.keys() - set(sent)
    return {name: senders[id(live[name])] for name in unsent if id(live[name]) in senders}


def _outdated(change: str) -> UsageError:
    return UsageError(f"{change} since from_module; call it again, and make new Broadcasters")
