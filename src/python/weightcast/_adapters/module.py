"""A trainer from an `nn.Module`, plain or sharded by FSDP, DTensor or DeepSpeed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain

import torch
from torch import nn

from weightcast._adapters._cast import Cast
from weightcast._adapters._conversion import config_of, conversion_of, warn_of_wrapper
from weightcast._adapters._gathered import GatheredShards
from weightcast._adapters._held import HeldShards
from weightcast._adapters._holding import outdated
from weightcast._adapters._live import LiveTensors
from weightcast._adapters._memory import Getter as Getter
from weightcast._adapters._memory import Memory
from weightcast._adapters._trainer import AdapterTrainer
from weightcast._adapters._unwrap import unwrap
from weightcast._adapters._whole import merged_adapters
from weightcast._devices import gpu_of
from weightcast._errors import UsageError
from weightcast._names import Names
from weightcast._roles import Trainer
from weightcast._tensors import Shard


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
        self._live = LiveTensors(model)

        unsharded, tensors = self._live.look()
        warn_of_wrapper(unsharded)
        conversion = conversion_of(unsharded)
        sent = conversion.saved_names(tensors)
        self._checkpoint, untraced = conversion.as_saved({name: tensors[name] for name in sent})
        self._leave_out_complex(tensors)
        self._left_out = self._leave_out_adapters()
        self._adapters = [it for it in self._checkpoint if ".lora_" in it]
        self._ties = _ties_of(tensors, sent)

        cast = Cast(dtype, keep_dtype)
        cast.review(chain(self._checkpoint, *(it.outputs for it in untraced)))
        uncast = conversion.kept_in_float32(sent, dtype) if dtype else set()
        buffers = {id(it) for it in unsharded.buffers()}
        own_dtypes = {name: tensors[name].dtype for name in sent if id(tensors[name]) in buffers}

        def cast_of(name: str, source: str) -> torch.dtype | None:
            if source in own_dtypes:  # FSDP1 narrows buffers as late as the first forward pass.
                return torch.float32 if own_dtypes[source] == torch.float32 and not get else None
            return None if source in uncast else cast.target_of(name)

        memory = Memory(model, self._live, get)
        self._held = HeldShards(memory, sent, self._checkpoint, cast_of)
        self._gathered = GatheredShards(memory, untraced, cast_of)

    def __call__(self) -> Iterable[Shard]:
        live = self._live.now()
        gathered = self._gathered(live)  # first, because other ranks wait for its collectives
        for name, sent_name in self._ties.items():
            if live[name] is not live[sent_name]:
                raise outdated(f"{name} is no longer tied to {sent_name}, and would not be sent")
        self._check_unmerged()
        return self._held(live, more=gathered)

    def check_training_is_sent(self) -> None:
        """Runs at each update, because a program may merge its adapters only for that time."""
        if not self._left_out or self._get is not None or merged_adapters(self._model):
            return
        live = self._live.now()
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


def _ties_of(live: dict[str, torch.Tensor], sent: Sequence[str]) -> dict[str, str]:
    """Maps each tied name that is not sent to the name under which its tensor is sent."""
    senders = {id(live[name]): name for name in sent}
    unsent = live.keys() - set(sent)
    return {name: senders[id(live[name])] for name in unsent if id(live[name]) in senders}
