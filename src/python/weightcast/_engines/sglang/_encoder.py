"""Refuses changes to an image or audio encoder that the server could not apply."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from weightcast import EngineError, Parameter, Shard, TensorSpec
from weightcast._engines._threads import on_each
from weightcast._engines.sglang._buckets import OnHost
from weightcast._engines.sglang._fit import ENCODER, key_of
from weightcast._engines.sglang._routes import Dialect, Routes
from weightcast._engines.sglang._served import Served
from weightcast._tensors import CASTABLE


class FixedEncoder(OnHost):
    """Compares the encoder's tensors with the checkpoint's, and passes none of them on.

    Trainers that do not train the encoder often send it all the same, so only values can tell.
    """

    def __init__(self, models: Sequence[Served], offered: Sequence[TensorSpec]) -> None:
        super().__init__()
        self._models = [served for served in models if _obstacle(served.server)]
        self._offered = {it.name: it for it in offered if self._models and ENCODER.search(it.name)}
        self._stored: dict[Served, dict[str, TensorSpec]] = {}
        if self._offered:
            on_each(models, self._find_stored)

    def __contains__(self, name: str) -> bool:
        return name in self._offered

    def post_process(self, parameter: Parameter, canonical: Sequence[torch.Tensor]) -> None:
        for local, tensor in zip(parameter.canonical, canonical, strict=True):
            for served, specs in self._stored.items():
                self._compare(served, specs[local.spec.name], tensor)

    def _find_stored(self, served: Served) -> None:
        server = served.server
        stored = {key_of(served, name): spec for name, spec in served.stored.items()}
        is_there = all(key_of(served, name) in stored for name in self._offered)
        if not is_there or server.has_dummy_weights or server.may_lose_weights:
            raise EngineError(
                f"the trainer sends {next(iter(self._offered))}, which no checkpoint shows to be "
                f"unchanged, and {_obstacle(self._models[0].server)}. Only an encoder that is not "
                "trained may be named in `frozen`"
            )
        self._stored[served] = {name: stored[key_of(served, name)] for name in self._offered}

    def _compare(self, served: Served, spec: TensorSpec, tensor: torch.Tensor) -> None:
        assert served.checkpoint
        held = torch.empty(spec.shape, dtype=spec.dtype)
        served.checkpoint.read(Shard.whole(spec.name, held))
        # The trainer may hold the checkpoint's values rounded to either narrow dtype.
        dtypes = CASTABLE if held.dtype in CASTABLE else [held.dtype]
        if not any(held.to(dtype).to(tensor.dtype).equal(tensor) for dtype in dtypes):
            raise EngineError(
                f"the trainer has changed {spec.name}, but {_obstacle(self._models[0].server)}"
            )


def _obstacle(server: Routes) -> str | None:
    arguments, model = server.arguments, server.model_info
    if arguments.get("language_only"):
        return (
            f"SGLang at {server.name} runs its encoder elsewhere; start it without --language-only"
        )
    has_encoder = model.get("has_image_understanding") or model.get("has_audio_understanding")
    # --rl-on-policy-target turns the cache off.
    has_cache = has_encoder and not arguments.get("rl_on_policy_target")
    if has_cache and server.dialect is not Dialect.session:
        return (
            f"SGLang {arguments.get('version')} at {server.name} cannot flush the embeddings "
            "that it has cached of images and audio; use SGLang 1.0"
        )
    return None
