"""The checkpoint that a model would save, and the dtypes in which its tensors travel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain

import torch
from torch import nn

from weightcast._adapters._cast import Cast
from weightcast._adapters._conversion import conversion_of, warn_of_wrapper
from weightcast._adapters._holding import outdated
from weightcast._errors import UsageError
from weightcast._names import Names


class Checkpoint:
    """Describes each checkpoint tensor by the names of the live `tensors`, and keeps none of them.

    Args:
        has_getter: The program has given a `get`, whose results decide the buffers' dtypes.
    """

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, torch.Tensor],
        dtype: torch.dtype | None,
        keep_dtype: Sequence[str],
        ignore: Names,
        has_getter: bool,
    ) -> None:
        warn_of_wrapper(model)
        conversion = conversion_of(model)
        self.sources = conversion.saved_names(tensors)
        sent = {name: tensors[name] for name in self.sources}
        self.composites, self.untraced = conversion.as_saved(sent)
        self._leave_out_complex(tensors, ignore)

        senders = {id(it): name for name, it in sent.items()}
        unsent = tensors.keys() - sent.keys()
        self._ties = {it: senders[id(tensors[it])] for it in unsent if id(tensors[it]) in senders}

        self._cast = Cast(dtype, keep_dtype)
        self._cast.review(chain(self.composites, *(it.outputs for it in self.untraced)))
        uncast = conversion.kept_in_float32(sent, dtype) if dtype else set()
        self._own_casts: dict[str, torch.dtype | None] = dict.fromkeys(uncast)
        buffers = {id(it) for it in model.buffers()}
        for name, tensor in sent.items():
            if id(tensor) in buffers:  # FSDP1 narrows buffers as late as the first forward pass.
                stays_wide = tensor.dtype == torch.float32 and not has_getter
                self._own_casts[name] = torch.float32 if stays_wide else None

    def cast_of(self, name: str, source: str) -> torch.dtype | None:
        """The dtype in which `name` travels, if that may differ from its source's."""
        return self._own_casts[source] if source in self._own_casts else self._cast.target_of(name)

    def check_ties(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for name, sent_name in self._ties.items():
            if tensors[name] is not tensors[sent_name]:
                raise outdated(f"{name} is no longer tied to {sent_name}, and would not be sent")

    def _leave_out_complex(self, tensors: Mapping[str, torch.Tensor], ignore: Names) -> None:
        """Drops ignored complex tensors, such as rotary tables, and refuses any others."""
        for name, whole in list(self.composites.items()):
            if any(tensors[region.source].is_complex() for region in whole.regions):
                if name not in ignore:
                    raise UsageError(
                        f"{name} is complex, and cannot be sent; send its view_as_real with "
                        "from_stream, or if training never changes it, name it in `ignore`"
                    )
                del self.composites[name]
