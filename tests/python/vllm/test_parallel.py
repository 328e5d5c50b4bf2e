"""Tiny models on two workers: a hot update must equal vLLM's own cold load, bit for bit."""

import pytest
import torch
from in_process import PROMPT, tiny
from safetensors.torch import load_file
from servers import serve
from transformers import AutoModelForCausalLM

import weightcast as wc

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
MODELS = {
    "qwen3_moe": EXPERTS | {"head_dim": 32},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 128},
}


def save(folder, model_type, seed):
    tiny(model_type, seed, torch.bfloat16, **MODELS[model_type]).save_pretrained(folder)
    return load_file(folder / "model.safetensors")


def log_probabilities(server):
    choice = server.complete(PROMPT, max_tokens=1, prompt_logprobs=0)
    return [entry["logprob"] for token in choice["prompt_logprobs"][1:] for entry in token.values()]


@torch.no_grad()
def oracle(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    scores = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(-1)
    return scores[range(len(scores)), PROMPT[1:]].tolist()


@pytest.mark.parametrize(
    ("model_type", "way"),
    [("qwen3_moe", "takes its own shards"), ("qwen2_moe", "takes whole tensors")],
)
def test_a_hot_update_equals_a_cold_load(tmp_path, model_type, way):
    cold, other = (save(tmp_path / str(seed), model_type, seed) for seed in (0, 1))
    held = dict(other)
    trainer = wc.Trainer(get_shards=lambda: [wc.Shard.whole(*item) for item in held.items()])
    with serve(tmp_path / "0", "--skip-tokenizer-init", "--tensor-parallel-size=2") as server:
        expected = log_probabilities(server)
        with wc.attach(trainer, [wc.VLLM(server.url)], pause="wait") as engines:
            engines.update(1)
            # The median, since rounding may route a token to another expert.
            errors = torch.tensor(log_probabilities(server)) - torch.tensor(oracle(tmp_path / "1"))
            assert errors.abs().median() < 0.06
            with pytest.raises(wc.PlanError, match="nothing"):
                engines.update(2, only=["nothing"])

            held.update(cold)
            engines.update(2)
            engines.check()
            assert log_probabilities(server) == expected
        assert server.log().count(way) == 2
