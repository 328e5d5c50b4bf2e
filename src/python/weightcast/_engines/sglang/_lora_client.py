"""The trainer's side of an SGLang server that takes an adapter alone."""

from __future__ import annotations

from collections.abc import Sequence

from weightcast import EngineError, JoinInfo
from weightcast._engines._lora_name import LoRAName
from weightcast._engines.sglang._loader_client import LoaderClient
from weightcast._engines.sglang._routes import LOADER, Routes
from weightcast._lora import SEND_MERGED, LoRA


class LoRAClient(LoaderClient):
    def __init__(
        self, name: str, server: Routes, info: JoinInfo, lora: LoRA, differences: Sequence[str]
    ) -> None:
        arguments = server.arguments
        if not server.has_loader:
            raise EngineError(
                f"an adapter cannot go through the gateway; start SGLang with "
                f"--custom-weight-loader {LOADER}, or {SEND_MERGED}"
            )
        if not arguments.get("enable_lora"):
            raise EngineError(
                f"LoRA is not enabled; start SGLang with --enable-lora, or {SEND_MERGED}"
            )
        check_lora_layout(server)
        self._name = LoRAName(
            lora,
            server._open,
            lambda body: server.order("/load_lora_adapter", blocks=False, **body),
        )
        super().__init__(name, server, info, (), differences)

    def inspect(self, is_partial: bool) -> None:
        self._name.is_listed()
        super().inspect(is_partial)

    def finish(self) -> None:
        self._name.register()
        super().finish()


def check_lora_layout(server: Routes) -> None:
    if server.stages > 1 or server.arguments.get("enable_dp_attention"):
        raise EngineError(
            f"an adapter cannot go alone with --pp-size or --enable-dp-attention; {SEND_MERGED}"
        )
