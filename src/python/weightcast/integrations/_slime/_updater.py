"""The object through which slime's actor updates its servers."""

from __future__ import annotations

import importlib
import os
import secrets
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from weightcast import Attachment, Report, SGLang, UsageError, attach
from weightcast.integrations._slime._ranks import on_all_ranks
from weightcast.integrations._slime._servers import Needs, keys_of, survey
from weightcast.integrations._slime._settings import settings_of
from weightcast.integrations._slime._weights import ActorWeights

# The actor calls one of these names of its own module. Later releases have only the first.
_UPDATERS = ("create_weight_updater", "UpdateWeightFromTensor", "UpdateWeightFromDistributed")


class Updater(ABC):
    """Every rank of the actor has one, and makes the same calls.

    It has no `disconnect_rollout_engines`, which slime would call before each sleep beside a
    critic. An attachment holds no process group, and once released no GPU memory, so it can stay.
    """

    package: ClassVar[str]
    needs: ClassVar[Sequence[tuple[str, str]]]
    """Flags and their values. With any other, the actor would not choose this updater."""

    @classmethod
    def install(cls, args: Namespace) -> None:
        settings_of(args)
        for flag, value in cls.needs:
            if (given := getattr(args, flag, value)) != value:
                spelt = f"--{flag.replace('_', '-')} {given}"
                raise UsageError(f"{spelt} does not work with weightcast; leave it out")
        actor = cls.module("actor")
        if not (names := [name for name in _UPDATERS if hasattr(actor, name)]):
            raise UsageError(
                f"{actor.__name__} has none of {', '.join(_UPDATERS)}, so weightcast cannot "
                f"replace its updater; use a release of {cls.package} that docs/support.md names"
            )
        for name in names:
            setattr(actor, name, cls)

    @classmethod
    def module(cls, name: str) -> Any:
        return importlib.import_module(f"{cls.package}.backends.megatron_utils.{name}")

    def __init__(
        self,
        args: Namespace,
        model: Sequence[nn.Module],
        weights_getter: Callable[[], Mapping[str, torch.Tensor]],
        *,
        model_name: str,
        quantization_config: object,
    ) -> None:
        """The actor is awake here. The servers' own configs say how to quantise."""
        self.args, self.weight_version = args, 0
        self._model, self._weights_getter = model, weights_getter
        self._settings = settings_of(args)
        self._engines: list[Any] = []
        self._attached: tuple[list[Any], Attachment] | None = None
        self._metrics: dict[str, float] = {}
        convert = self.module("megatron_to_hf").convert_to_hf
        self._weights = ActorWeights(
            args,
            model,
            self.live_weights(),
            get=self.actor_weights,
            convert=lambda name, it: convert(args, model_name, name, self.gather(name, it)),
            settings=self._settings,
            group=self._gloo_group(),
        )
        # Ray's nodes seldom share a home folder, which holds the default secret.
        secret = on_all_ranks(secrets.token_hex, self._gloo_group())[0]
        os.environ.setdefault("WEIGHTCAST_SECRET", secret)

    @abstractmethod
    def gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The framework's own gather across tensor-parallel ranks, which is traced."""

    @staticmethod
    @abstractmethod
    def ask_for_url(engine: Any) -> Any:
        """Calls an engine's Ray actor."""

    @staticmethod
    def url_in(answer: Any) -> str | None:
        """None unless the answer is from the first node of an engine, which alone has a URL."""
        return str(answer) if answer else None

    def live_weights(self) -> dict[str, torch.Tensor]:
        """By slime's names. They may be those of the reference or the teacher, or be unmapped."""
        named = self.module("update_weight.common").named_params_and_buffers
        return dict(named(self.args, self._model))

    def actor_weights(self) -> Mapping[str, torch.Tensor]:
        return self._weights_getter()

    def connect_rollout_engines(
        self, rollout_engines: Sequence[Any], rollout_engine_lock: object = None, **_: object
    ) -> None:
        """Only takes note, since the memory saver may be paused, and nothing may be allocated."""
        self._engines = [it for it in rollout_engines if it is not None]

    def update_weights(self) -> None:
        """The actor calls this with the memory saver disabled."""
        if self._attached and self._attached[0] != self._engines:
            self.detach()
        if self._engines:
            try:
                report = self._update(self.weight_version + 1)
            except BaseException:
                self.detach()  # which frees the GPU, and leaves a paused server paused
                raise
            self._metrics = report.metrics()
        self.weight_version += 1

    def pop_metrics(self) -> dict[str, float]:
        """The actor logs these with its `perf/` metrics, after its next training step."""
        metrics, self._metrics = self._metrics, {}
        return metrics

    def detach(self) -> None:
        attached, self._attached = self._attached, None
        if attached:
            attached[1].close()

    def _update(self, version: int) -> Report:
        if self._attached is None:
            self._attached = self._engines, self._attach()
        attachment = self._attached[1]
        if not (self.args.offload_train or self.args.colocate):
            return attachment.update(version)
        # A server that generates would finish its requests before it released its buffers.
        report = attachment.update(version, resume=False)
        attachment.release()
        attachment.resume()
        return report

    def _attach(self) -> Attachment:
        import ray

        args, settings = self.args, self._settings

        def ask_servers() -> list[Needs]:
            if dist.get_rank() != 0:
                return []
            answers = ray.get([self.ask_for_url(it) for it in self._engines])
            urls = [url for it in answers if (url := self.url_in(it))]
            return survey(args, urls, settings.options.timeout)

        def client_of(servers: list[Needs]) -> SGLang:
            return SGLang(
                [it.url for it in servers] if settings.gateway else servers[0].url,
                frozen=[*settings.frozen, *self._weights.unwanted_by(servers)],
                config_differences=settings.config_differences,
                **keys_of(args),
            )

        servers = on_all_ranks(ask_servers, self._gloo_group())[0]
        aborts = getattr(args, "pause_generation_mode", "abort") == "abort"
        return attach(
            self._weights.trainer_for(servers),
            [client_of(servers)] if settings.gateway else [client_of([it]) for it in servers],
            pause="abort" if aborts else "keep",
            options=settings.options,
            address=ray.util.get_node_ip_address(),
        )

    def _gloo_group(self) -> Any:
        """It is looked up each time, because the actor destroys it whenever it sleeps."""
        return importlib.import_module(f"{self.package}.utils.distributed_utils").get_gloo_group()
