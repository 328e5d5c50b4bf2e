"""vLLM starts with dummy weights, and must then say what transformers says."""

import dataclasses
import json
import os
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download
from ranks import succeed
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm_servers import serve

import weightcast as wc
from weightcast._push._command import main

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Longer than a block of the prefix cache, so a cache that was not flushed would show.
PROMPT = "One, two, three, four, five, six, seven, eight. " * 8 + "The capital of France is"
TOKENS = 12


class Pretrained:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        # Other processes get the downloaded folder, and so need not ask the hub again.
        self.folder = Path(hf_hub_download(name, "config.json")).parent
        self.trainer = wc.from_module(self.model)
        self.first_text = self.text()

    def text(self):
        prompt = self.tokenizer(PROMPT, return_tensors="pt")
        tokens = self.model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        return self.tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :])

    @torch.no_grad()
    def train(self, seed):
        generator = torch.Generator().manual_seed(seed)
        for parameter in self.model.parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            parameter += 0.2 * parameter.std() * noise


@pytest.fixture(scope="module")
def smol():
    return Pretrained(SMOL)


@pytest.fixture(scope="module")
def server(smol):
    with serve(smol.folder, "--load-format=dummy", "--dtype=float32") as server:
        yield server


def text_of(server):
    return server.complete(PROMPT, max_tokens=TOKENS)["text"]


def test_a_server_with_dummy_weights_gives_the_pretrained_text_and_then_other_text(smol, server):
    first = smol.first_text
    assert "Paris" in first
    assert text_of(server) != first
    client = wc.VLLM(server.url)
    with wc.attach(smol.trainer, [client]) as engines:
        engines.update(1)
        assert text_of(server) == first
        engines.check()

        smol.train(seed=2)
        engines.update(2)
        assert text_of(server) == smol.text() != first
        reply = server.http.post("/v1/completions", json={"prompt": "Once", "max_tokens": 2}).json()
        assert wc.versions_of(reply)[0].single == 2
        assert client._workers._info.secret not in server.log()
    assert server.get("/weight_info") == {"weight_version": "2"}


def test_an_update_that_fails_part_way_leaves_it_paused_for_a_new_trainer_to_heal(smol, server):
    tensors = [(shard.name, shard.view) for shard in smol.trainer.get_shards()]
    manifest = [wc.TensorSpec(name, tensor.dtype, tensor.shape) for name, tensor in tensors]

    def break_off():
        yield from ((name, torch.zeros_like(tensor)) for name, tensor in tensors[:100])
        raise OSError("the disk is gone")

    options = wc.Options(max_open_bytes=8 << 20)
    broken = wc.from_stream(break_off, manifest=manifest)
    with (
        wc.attach(broken, [wc.VLLM(server.url)], options=options) as engines,
        pytest.raises(wc.HookError, match="the disk is gone"),
    ):
        engines.update(3)
    assert server.get("/is_paused") == {"is_paused": True}

    with wc.attach(smol.trainer, [wc.VLLM(server.url)]) as engines:
        engines.update(4, resume=False)
        assert server.get("/is_paused") == {"is_paused": True}
        engines.resume()
    assert text_of(server) == smol.text()


@pytest.mark.parametrize(
    ("pause", "tokens", "ending"),
    [("abort", 500, "abort"), ("keep", 40, "length"), ("wait", 40, "length")],
)
def test_a_running_request_is_aborted_kept_or_awaited(smol, server, pause, tokens, ending):
    has_begun, lines, arrivals = threading.Event(), [], []
    body = {"prompt": "Once", "max_tokens": tokens, "ignore_eos": True, "stream": True}

    def generate():
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            for line in reply.iter_lines():
                lines.append(line)
                has_begun.set()
                arrivals.append(time.monotonic())

    request = threading.Thread(target=generate, daemon=True)
    trainer = dataclasses.replace(
        smol.trainer, source_ready=lambda _: (request.start(), has_begun.wait(100))
    )
    with wc.attach(trainer, [wc.VLLM(server.url)], pause=pause) as engines:
        report = engines.update(5)
        ended = time.monotonic()
    request.join(200)
    if pause == "wait":  # The request was still generating in the time that counts as paused.
        assert sum(at > ended - report.pause_seconds for at in arrivals) > len(arrivals) / 4
    assert f'"finish_reason":"{ending}"' in "".join(lines)
    chunks = [json.loads(it[6:]) for it in lines if it.startswith("data: {")]
    assert wc.versions_of(chunks[-1])[0].spans[-1].end <= tokens


def test_the_example_teaches_the_server_a_sentence(smol, server):
    example = Path(__file__).parents[3] / "examples/vllm_trainer.py"
    output = succeed([sys.executable, example, smol.folder, server.url])
    assert "weightcast" in output.splitlines()[-1]


def test_push_swaps_a_tuned_model_in_and_rolls_back_to_the_hubs(smol, server, tmp_path, capsys):
    def push(checkpoint, *flags):
        status = main([str(checkpoint), server.url, "--json", *flags])
        output, errors = capsys.readouterr()
        return errors if status else json.loads(output.splitlines()[-1])  # vLLM logs here too

    smol.train(seed=3)
    smol.model.save_pretrained(tmp_path, max_shard_size="200MB")
    tuned = push(tmp_path, "--label=7")
    assert (tuned["mode"], tuned["bytes"]) == ("staged", 4 * smol.model.num_parameters())
    assert text_of(server) == smol.text() != smol.first_text

    os.truncate(next(tmp_path.glob("model-00002-*")), 1 << 20)
    assert "truncated" in push(tmp_path)
    assert server.get("/weight_info") == {"weight_version": "7"}

    original = push(SMOL, "--revision=main")
    assert original["servers"] == [{"name": f"vLLM at {server.url}", "former_version": 7}]
    assert server.get("/weight_info") == {"weight_version": str(original["version"])}
    assert text_of(server) == smol.first_text


def test_a_trainer_with_another_model_is_refused(server):
    other = wc.Trainer(shards=[wc.Shard.whole("model.norm.weight", torch.ones(64))])
    with pytest.raises(wc.EngineError, match=f"{server.url}.*another model"):
        wc.attach(other, [wc.VLLM(server.url)])
    assert server.get("/is_paused") == {"is_paused": False}
