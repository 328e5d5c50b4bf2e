"""The versions that a real server's replies name, judged by cold loads of those versions."""

import contextlib
import functools
import json

import httpx
import pytest
import servers
import torch
from rollouts import (
    PROMPTS,
    Sample,
    chunks_of,
    claims_by_version,
    roll_back_under_one_request,
    save_tokenizer,
    update_under_load,
)
from safetensors.torch import save_file
from servers import KEY, started

import weightcast as wc

pytestmark = pytest.mark.slow

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
FLAGS = "--dtype float32 --sleep-on-idle"
GREEDY = {"temperature": 0, "ignore_eos": True}


def checkpoint(version):
    """Version None is what the server starts from."""
    generator = torch.Generator().manual_seed(version or 0)
    specs = wc.Model.parse(json.dumps(CONFIG)).tensors()
    noise = {spec.name: 0.1 * torch.randn(spec.shape, generator=generator) for spec in specs}
    return {name: it + ("norm" in name) for name, it in noise.items()}


@contextlib.contextmanager
def cold_load(version, folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(checkpoint(version), folder / "model.safetensors")
    save_tokenizer(folder)
    with (
        started(folder, FLAGS) as server,
        httpx.Client(base_url=server.url, timeout=200, trust_env=False) as server.http,
    ):
        yield server


def generate(server, samples, tokens, stream):
    body = {"sampling_params": GREEDY | {"max_new_tokens": tokens}, "return_logprob": True}
    prompts = [it.prompt for it in samples]
    body |= {"input_ids": prompts if prompts[1:] else prompts[0], "stream": stream}
    for chunk in chunks_of(server.http, "/generate", body):
        for place, item in enumerate(chunk if isinstance(chunk, list) else [chunk]):
            sample, info = samples[item.get("index", place)], item["meta_info"]
            steps = info.get("output_token_logprobs", ())
            sample.steps = [(token, score) for score, token, _ in steps]
            sample.is_aborted = (info["finish_reason"] or {}).get("type") != "length"
        for index, versions in wc.versions_of(chunk).items():
            samples[index].versions = versions
    return samples


def two_prompts(server, stream, prompt, tokens):
    return generate(server, [Sample(prompt), Sample([7, 8])], tokens, stream)


def run(server, way, mode, pause):
    weights = checkpoint(None)
    trainer = wc.Trainer(shards=[wc.Shard.whole(*item) for item in weights.items()])

    def update(version, **arguments):
        for name, tensor in checkpoint(version).items():
            weights[name].copy_(tensor)
        engines.update(version, **arguments)

    def stream(sample, tokens):
        return generate(server, [sample], tokens, stream=True)[0]

    abort_all = functools.partial(server.ask, "/abort_request", abort_all=True)
    clients = [functools.partial(two_prompts, server, stream) for stream in (False, True)]
    engine = wc.SGLang([server.url] if way == "gateway" else server.url, admin_key=KEY)
    options = wc.Options(mode=mode, join_timeout=120)
    with wc.attach(trainer, [engine], pause=pause, options=options) as engines:
        samples = roll_back_under_one_request(pause, update, engines.resume, stream, abort_all)
        if (way, pause) == ("gateway", "wait"):  # which waits until the server is idle
            return samples
        return samples + update_under_load(pause, update, clients)


@pytest.mark.parametrize(
    ("way", "mode"), [("loader", "in_place"), ("loader", "staged"), ("gateway", "in_place")]
)
def test_replies_name_the_version_of_every_token(tmp_path, monkeypatch, way, mode):
    monkeypatch.setattr(servers, "_FLAGS", servers._FLAGS.replace("--skip-tokenizer-init", ""))
    with cold_load(None, tmp_path) as server:
        samples = two_prompts(server, False, PROMPTS[0], 4)
        assert all(it.versions.spans == ((None, 0, 4),) for it in samples)
        for pause in ("abort", "keep", "wait"):
            samples += run(server, way, mode, pause)
        check_the_openai_routes(server)

    for version, by_context in claims_by_version(samples).items():
        with cold_load(version, tmp_path) as cold:
            for context, claimed in by_context.items():
                for steps in set(map(tuple, claimed)):
                    assert_scored_alike(cold, context, steps)


def check_the_openai_routes(server):
    def singles(route, **request):
        body = {"model": "tiny", "max_tokens": 2, "stream": False} | request
        replies = [wc.versions_of(it) for it in chunks_of(server.http, route, body)]
        return [versions.single for reply in replies for versions in reply.values()]

    version, messages = int(server.version()), [{"role": "user", "content": "t5 t6"}]
    assert singles("/v1/completions", prompt=PROMPTS[0]) == [version]
    chat = functools.partial(singles, "/v1/chat/completions", messages=messages)
    assert chat() == [version]
    assert chat(n=2, return_meta_info=True) == [version, version]
    for request in ({"n": 2}, {"stream": True}):
        with pytest.raises(wc.UsageError, match="has no weight versions"):
            chat(**request)


def assert_scored_alike(server, context, steps):
    """Batches change the last bits. Another version's scores differ by whole units."""
    tokens, scores = zip(*steps, strict=True)
    reply = server.generate(0, input_ids=[*context, *tokens], logprob_start_len=len(context) - 1)
    cold = [score for score, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
    assert scores == pytest.approx(cold, abs=1e-4)
