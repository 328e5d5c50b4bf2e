"""A weight updater for slime. To use it, have slime's `create_weight_updater` choose this class:

    from slime_updater import UpdateWeightWithWeightcast as update_weight_cls

With `--sglang-custom-weight-loader weightcast.sglang.receive`, each of SGLang's workers
takes only its shard. Engines that share the trainer's GPUs need that.
"""

from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

import ray
import torch
from slime.backends.megatron_utils.update_weight.common import named_params_and_buffers
from slime.backends.megatron_utils.update_weight.hf_weight_iterator_direct import (
    HfWeightIteratorDirect,
)

import weightcast as wc


def refusal_on_any_rank(call: Callable[[], object]) -> str | None:
    """Only some pipeline stages may refuse, but all ranks must take the same way."""
    refusal = None
    try:
        call()
    except wc.ModelError as error:
        refusal = str(error)
    refusals: list[str | None] = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(refusals, refusal)
    return next(filter(None, refusals), None)


class UpdateWeightWithWeightcast:
    config_differences: Sequence[str] = ()
    """The config's fields from which Megatron's arguments differ on purpose."""

    def __init__(
        self,
        args: Namespace,
        model: Sequence[torch.nn.Module],
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        *,
        model_name: str,
        quantization_config: dict[str, Any] | None,
    ) -> None:
        self.args, self._model, self._weights_getter = args, model, weights_getter
        self._names: dict[torch.Tensor, str] = {}  # slime's, for the live model's tensors
        self._actor: Mapping[str, torch.Tensor] = {}
        self.weight_version = 0
        self._attachment: wc.Attachment | None = None
        self._metrics: dict[str, float] = {}
        config, differences = args.hf_checkpoint, self.config_differences

        def check() -> None:
            wc.check_megatron(model, config, config_differences=differences)

        def send_shards() -> None:
            # This gathers nothing. The live model may be the reference's or the teacher's.
            self._trainer = wc.from_megatron(
                model, config, get=self._of_actor, config_differences=differences
            )

        # However its weights are sent, engines would serve another model than the one that trains.
        if refusal := refusal_on_any_rank(check):
            raise wc.ModelError(refusal)
        if not quantization_config and not args.offload_train:
            if not (refusal := refusal_on_any_rank(send_shards)):
                return
            print(f"weightcast sends what slime gathers: {refusal}")
        gather = HfWeightIteratorDirect(
            args=args, model=model, model_name=model_name, quantization_config=quantization_config
        ).get_hf_weight_chunks
        self._trainer = wc.from_stream(
            lambda: chain.from_iterable(gather(weights_getter())), config=config
        )

    def connect_rollout_engines(
        self, rollout_engines: Sequence[Any], rollout_engine_lock: object, **_: object
    ) -> None:
        """slime calls this on every rank, at first and whenever it has replaced an engine."""
        self.disconnect_rollout_engines()
        urls = [url for url in ray.get([it.get_url.remote() for it in rollout_engines]) if url]
        has_loader = "weightcast.sglang.receive" in (self._sglang("custom_weight_loader") or ())
        engines = [
            wc.SGLang(it, admin_key=self._sglang("admin_api_key"), api_key=self._sglang("api_key"))
            for it in (urls if has_loader else [urls])
        ]
        self._find_actor()
        address = ray.util.get_node_ip_address()
        self._attachment = wc.attach(self._trainer, engines, address=address)

    def disconnect_rollout_engines(self) -> None:
        if self._attachment:
            self._attachment.close()

    def update_weights(self) -> None:
        assert self._attachment, "connect_rollout_engines comes first"
        self._find_actor()
        report = self._attachment.update(self.weight_version + 1)
        self.weight_version = report.version
        self._metrics = {"weightcast/seconds": report.seconds, "weightcast/changed": report.changed}
        if self.args.colocate:
            self._attachment.release()

    def pop_metrics(self) -> dict[str, float]:
        metrics, self._metrics = self._metrics, {}
        return metrics

    def _find_actor(self) -> None:
        self._names = {it: name for name, it in named_params_and_buffers(self.args, self._model)}
        self._actor = self._weights_getter()

    def _of_actor(self, _: str, live: torch.Tensor) -> torch.Tensor:
        """slime keeps no copy of a buffer that is the same in all of its models."""
        return self._actor[self._names[live]] if live in self._names else live

    def _sglang(self, argument: str) -> Any:
        return getattr(self.args, f"sglang_{argument}", None)
