"""The versions that a real server's replies name, judged by cold loads of those versions."""

import asyncio
import contextlib
import functools

import httpx
import openai
import pytest
from rollouts import PROMPTS, Sample, chunks_of, roll_back_under_one_request, update_under_load
from safetensors.torch import load_file
from versioned import GREEDY, Checkpoints, complete, record

import weightcast as wc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def server(checkpoints):
    with checkpoints.serve("--enable-scale-out", "--served-model-name=tiny") as server:
        yield server


@contextlib.contextmanager
def attached(server, checkpoints, mode, pause):
    weights = load_file(checkpoints[None] / "model.safetensors")
    weights = {name: it.clone() for name, it in weights.items()}
    trainer = wc.Trainer(shards=[wc.Shard.whole(*item) for item in weights.items()])

    def update(version, **arguments):
        for name, tensor in load_file(checkpoints[version] / "model.safetensors").items():
            weights[name].copy_(tensor)
        engines.update(version, **arguments)

    options = wc.Options(mode=mode)
    with wc.attach(trainer, [wc.VLLM(server.url)], pause=pause, options=options) as engines:
        yield engines, update


def two_samples_of_two_prompts(server, stream, prompt, tokens):
    return complete(server, [Sample(it) for it in (prompt,) * 2 + ([7],) * 2], tokens, stream)


def chat_with_asyncio(server, stream, prompt, tokens):
    samples = [Sample(prompt)]

    async def chat():
        http = httpx.AsyncClient(trust_env=False)
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="none", http_client=http
        ) as client:
            reply = await client.chat.completions.create(
                model="tiny",
                messages=[{"role": "user", "content": " ".join(f"t{it}" for it in prompt)}],
                max_tokens=tokens,
                logprobs=True,
                stream=stream,
                extra_body=GREEDY | {"return_token_ids": True},
            )
            for chunk in [it async for it in reply] if stream else [reply]:
                record(samples, chunk.model_dump(), wc.versions_of(chunk))

    asyncio.run(chat())
    return samples


def tokens_in_and_out(server, stream, prompt, tokens):
    samples, sampling = [Sample(prompt)], GREEDY | {"max_tokens": tokens, "logprobs": 0}
    body = {"token_ids": prompt, "sampling_params": sampling, "stream": stream}
    for chunk in chunks_of(server.http, "/inference/v1/generate", body):
        record(samples, chunk, wc.versions_of(chunk))
    return samples


def clients_of(server):
    routes = (two_samples_of_two_prompts, chat_with_asyncio, tokens_in_and_out)
    return [functools.partial(it, server, stream) for it in routes for stream in (False, True)]


def test_the_checkpoint_that_a_server_started_from_is_no_version(server, checkpoints):
    samples = [sample for client in clients_of(server) for sample in client(PROMPTS[0], 4)]
    assert all(it.versions.spans == ((None, 0, 4),) for it in samples)
    checkpoints.judge(samples)

    samples[0].versions = wc.Versions((wc.VersionSpan(None, 0, 3), wc.VersionSpan(1, 3, 4)))
    with pytest.raises(pytest.fail.Exception, match="is not version 1's"):
        checkpoints.judge(samples[:1])


@pytest.mark.parametrize("pause", ["abort", "keep", "wait"])
@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_replies_name_the_version_of_every_token(server, checkpoints, mode, pause):
    def stream(sample, tokens):
        return complete(server, [sample], tokens, stream=True)[0]

    def abort_all():
        server.http.post("/pause?mode=abort").raise_for_status()
        server.http.post("/resume").raise_for_status()

    with attached(server, checkpoints, mode, pause) as (engines, update):
        samples = roll_back_under_one_request(pause, update, engines.resume, stream, abort_all)
        samples += update_under_load(pause, update, clients_of(server))
    checkpoints.judge(samples)
