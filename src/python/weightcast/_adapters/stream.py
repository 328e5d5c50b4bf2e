"""A trainer from a stream of whole tensors, for models that no adapter knows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from weightcast._adapters._cast import Cast
from weightcast._adapters._whole import why_not_gathered
from weightcast._config import ConfigSource, config_text
from weightcast._errors import UsageError
from weightcast._roles import Stream, Trainer
from weightcast._tensors import TensorSpec

_Item = tuple[str, torch.Tensor]


def from_stream(
    open: Callable[[], Iterable[tuple[str, torch.Tensor]]],
    *,
    manifest: Iterable[TensorSpec] | None = None,
    dtype: torch.dtype | None = None,
    keep_dtype: Sequence[str] = (),
    get: Callable[[str, torch.Tensor], torch.Tensor] | None = None,
    ignore: Sequence[str] = (),
    config: ConfigSource | None = None,
) -> Trainer:
    """Returns a Trainer that sends the `(name, tensor)` pairs that `open()` yields.

    The tensors must be whole, and have the checkpoint's names.

    At each update and check, every trainer rank reads its stream to the end, in order and on the
    calling thread, so the streams may run collectives. A stream may reuse a tensor's memory for
    the next.

    Args:
        manifest: The tensors that `open()` yields, in order, before `dtype` applies. Without it,
            making the Broadcaster reads the stream once.
        dtype: The dtype in which floating-point tensors are sent. That includes buffers, which a
            stream does not tell apart from parameters.
        keep_dtype: Tensors that `dtype` does not apply to, named as in `ignore`.
        get: Takes each pair, and returns the tensor to send in its place.
        ignore: Tensors that engines may lack. `*` matches any text.
        config: The model's Hugging Face config, as `from_megatron` takes it. Engines that have one
            of their own refuse the trainer if the two describe different models.
    """
    if not callable(open):
        raise UsageError(
            f"from_stream was given a {type(open).__name__}, but each update reads the stream "
            "anew; pass the function that makes it"
        )
    cast = Cast(dtype, keep_dtype)

    def convert(name: str, tensor: torch.Tensor) -> _Item:
        if get is not None:
            tensor = get(name, tensor)
        if not isinstance(tensor, torch.Tensor):
            giver = "the stream" if get is None else "`get`"
            raise UsageError(f"{giver} gave {type(tensor).__name__} for {name}, and not a tensor")
        if cause := why_not_gathered(name, tensor):
            raise UsageError(
                f"{name} {cause}; gather or dequantise it in the stream, and give the whole weight"
            )
        return name, tensor.detach()

    stream = Stream(
        open=lambda: _ConvertingIterator(open(), convert, cast),
        manifest=None if manifest is None else list(manifest),
        dtype_of=lambda held: cast.dtype_of(held.name, held.dtype),
    )
    return Trainer(
        stream=stream, ignore=ignore, config="" if config is None else config_text(config)
    )


class _ConvertingIterator(Iterator[_Item]):
    """Converts a stream's items. Unlike a generator, it goes on after an error.

    The other ranks are waiting in the collectives of the stream's remaining items.
    """

    def __init__(
        self, items: Iterable[_Item], convert: Callable[[str, torch.Tensor], _Item], cast: Cast
    ) -> None:
        self._items = iter(items)
        self._convert, self._cast = convert, cast
        self._names: list[str] = []

    def __next__(self) -> _Item:
        try:
            name, tensor = next(self._items)
        except StopIteration:
            self._cast.review(self._names)
            raise
        self._names.append(name)
        return self._convert(name, tensor)

    def close(self) -> None:
        if close := getattr(self._items, "close", None):
            close()
