"""Adds `weight_versions` to the choices of vLLM's completions and chats, in its API server.

vLLM records which label each token was sampled under, but only /inference/v1/generate reports that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import AsyncGenerator, Callable
from typing import Any

from weightcast._engines.vllm import BACKEND
from weightcast._engines.vllm._releases import optional

_ROUTES = "vllm.entrypoints.generate.api_router"
_EVENT = "data: "


@functools.cache  # a process may load its plug-ins twice
def report_versions() -> None:
    """Takes effect when an API server sets up its routes, and only if it has our backend."""
    set_up = optional(_ROUTES, "init_generate_state")
    if not set_up or not optional("vllm.outputs", "WeightVersionSpan"):
        return

    @functools.wraps(set_up)
    async def set_up_and_extend(engine: Any, state: Any, *rest: Any, **named: Any) -> None:
        await set_up(engine, state, *rest, **named)
        config = engine.vllm_config.weight_transfer_config
        if config is None or config.backend != BACKEND:
            return
        completions, chats = state.openai_serving_completion, state.openai_serving_chat
        _extend(completions, "request_output_to_completion_response", _completion)
        _extend(completions, "completion_stream_generator", _stream)
        _extend(chats, "chat_completion_full_generator", _chat)
        _extend(chats, "chat_completion_stream_generator", _stream)

    vars(sys.modules[_ROUTES])[set_up.__name__] = set_up_and_extend


def _extend(handler: Any, name: str, extension: Callable[..., Any]) -> None:
    """Has `extension` called in the method's place, with the method and its arguments by name."""
    if (method := getattr(handler, name, None)) is None:
        return
    bind = inspect.signature(method).bind
    setattr(handler, name, lambda *args, **named: extension(method, bind(*args, **named).arguments))


def _completion(respond: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    response = respond(**arguments)
    outputs = [output for result in arguments["final_res_batch"] for output in result.outputs]
    for choice, output in zip(response.choices, outputs, strict=True):
        choice.weight_versions = _spans_of(output)
    return response


async def _chat(respond: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    ended = _watch(arguments)
    response = await respond(**arguments)
    for choice in getattr(response, "choices", ()):  # an error has none
        choice.weight_versions = ended.get(choice.index)
    return response


async def _stream(respond: Callable[..., Any], arguments: dict[str, Any]) -> AsyncGenerator[str]:
    ended = _watch(arguments)
    async with contextlib.aclosing(respond(**arguments)) as events:
        async for event in events:
            yield _stamp(event, ended) if ended and event.startswith(_EVENT + "{") else event


def _stamp(event: str, ended: dict[int, object]) -> str:
    chunk = json.loads(event.removeprefix(_EVENT))
    for choice in chunk.get("choices", ()):
        if choice.get("finish_reason"):
            choice["weight_versions"] = ended.pop(choice["index"], None)
    return f"{_EVENT}{json.dumps(chunk, ensure_ascii=False, separators=(',', ':'))}\n\n"


def _watch(arguments: dict[str, Any]) -> dict[int, object]:
    """Gives a dict that gains each choice's spans, as the engine's last output for it is read."""
    ended: dict[int, object] = {}
    samples = arguments["request"].n or 1

    async def watched(results: Any) -> AsyncGenerator[object]:
        async with contextlib.aclosing(results):
            async for item in results:
                prompt, result = item if isinstance(item, tuple) else (0, item)
                for output in result.outputs:
                    if output.finished():
                        ended[prompt * samples + output.index] = _spans_of(output)
                yield item

    arguments["result_generator"] = watched(arguments["result_generator"])
    return ended


def _spans_of(output: Any) -> list[dict[str, Any]] | None:
    spans = output.weight_versions
    return None if spans is None else [dataclasses.asdict(it) for it in spans]
