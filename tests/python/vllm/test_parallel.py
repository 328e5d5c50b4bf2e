"""A server with two workers, over HTTP: a hot update must equal its cold load, bit for bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from architectures import save as save_model
from in_process import PROMPT
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from vllm_servers import serve

import weightcast as wc
from weightcast._doctor._command import main as doctor

STAGED = wc.Options(mode="staged")


def save(folder, seed):
    save_model(folder, "qwen3_moe", seed)
    return load_file(folder / "model.safetensors")


@torch.no_grad()
def oracle(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scores = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return scores[range(len(scores)), PROMPT[1:]].tolist()


def check_with_doctor(server, folder, capsys):
    """A job is attached, and goes on afterwards."""
    status = doctor([server.url, "--checkpoint", str(folder)])
    report = capsys.readouterr().out
    assert status == 0, report
    assert f"{folder}, bfloat16, not quantised, tp=2 pp=1 dp=1" in report
    for words in ("serves version 1", "2 of 2 reached", "a live trainer", "config matches"):
        assert words in report


def test_a_hot_update_equals_a_cold_load(tmp_path, capsys):
    cold, other = (save(tmp_path / str(seed), seed) for seed in (0, 1))
    held = dict(other)
    trainer = wc.Trainer(get_shards=lambda: [wc.Shard.whole(*item) for item in held.items()])
    with serve(tmp_path / "0", "--skip-tokenizer-init", "--tensor-parallel-size=2") as server:
        expected = server.scores(PROMPT)
        with wc.attach(trainer, [wc.VLLM(server.url)], pause="wait") as engines:
            engines.update(1)
            check_with_doctor(server, tmp_path / "0", capsys)
            # The median, since rounding may route a token to another expert.
            errors = torch.tensor(server.scores(PROMPT)) - torch.tensor(oracle(tmp_path / "1"))
            assert errors.abs().median() < 0.06
            with pytest.raises(wc.PlanError, match="nothing"):
                engines.update(2, only=["nothing"])

            held.update(cold)
            engines.update(2)
            engines.check()
            assert server.scores(PROMPT) == expected

        with (
            wc.attach(trainer, [wc.VLLM(server.url)], options=STAGED, pause="wait") as engines,
            ThreadPoolExecutor(1) as client,
        ):
            held.update(other)
            engines.update(3)
            allowed = [server.scores(PROMPT), expected]
            assert allowed[0] != expected
            held.update(cold)
            requests = [client.submit(server.scores, PROMPT) for _ in range(20)]
            engines.update(4)
            assert all(it.result() in allowed for it in requests)
            engines.check()
            assert server.scores(PROMPT) == expected
