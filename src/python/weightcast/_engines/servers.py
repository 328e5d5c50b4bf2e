"""How users name their inference servers to `attach`, which alone drives them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from weightcast._engines._engine import Engine
from weightcast._engines._http import Call
from weightcast._engines.sglang._client import SGLangEngine
from weightcast._engines.vllm._client import VLLMEngine, answer


class VLLM:
    """One vLLM server, with all of its workers.

    Args:
        server: Its URL, or a callable that takes a route and a dict of arguments, such as one that
            ends in `VLLM.answer`.
        frozen: Tensors that the trainer does not send. `*` matches any text.
        config_differences: Fields of `config.json` in which the server differs from the trainer on
            purpose. Any other difference that changes what the model computes is refused.
        headers: Go with each request: an API key, say.
    """

    def __init__(
        self,
        server: str | Call,
        *,
        frozen: Sequence[str] = (),
        config_differences: Sequence[str] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._engine: Engine = VLLMEngine(server, frozen, config_differences, headers)

    @staticmethod
    def answer(llm: Any, route: str, arguments: dict[str, Any]) -> object:
        """Does to a `vllm.LLM` what a server would for this request."""
        return answer(llm, route, arguments)


class SGLang:
    """An SGLang server, or a list of them.

    The workers of a server that was started with `--custom-weight-loader
    weightcast.sglang.receive` take their shards themselves. Any other server, and any in a
    list, gets whole tensors from a gateway in trainer rank 0's process. A list shares one gateway.

    Args:
        server: A URL, or a callable that takes a route and its arguments, and returns the reply.
            It raises NotImplementedError for a route that its server lacks.
        admin_key: The server's `--admin-api-key`, without which SGLang 1.0 takes no update.
        api_key: The server's `--api-key`.
        frozen: Tensors that the trainer does not send. `*` matches any text.
        config: For the gateway, a folder with the server's `config.json`, and its checkpoint if
            possible. It is needed if this host lacks the server's `--model-path`.
        config_differences: Fields in which the server's config differs from the trainer's on
            purpose.
        gateway_bytes: What the gateway sends at a time. Larger tensors go alone.
    """

    def __init__(
        self,
        server: str | Call | Sequence[str | Call],
        *,
        admin_key: str | None = None,
        api_key: str | None = None,
        frozen: Sequence[str] = (),
        config: str | os.PathLike[str] | None = None,
        config_differences: Sequence[str] = (),
        gateway_bytes: int = 256 << 20,
    ) -> None:
        self._engine: Engine = SGLangEngine(
            server, admin_key, api_key, frozen, config, config_differences, gateway_bytes
        )
