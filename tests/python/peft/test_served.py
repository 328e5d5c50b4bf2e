"""A LoRA policy against a real vLLM."""

import pytest
import torch
from policies import lora, policy_of, train
from tiny_models import TEXT
from transformers import Qwen3Config, Qwen3ForCausalLM
from vllm_servers import serve

import weightcast as wc

TOKENS = list(range(3, 35))


def qwen3(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "vocab_size": 256}
    return Qwen3ForCausalLM(Qwen3Config(**TEXT | sizes, initializer_range=0.1))


def scores(model):
    steps = model(torch.tensor([TOKENS])).logits[0, :-1].log_softmax(-1)
    return steps[range(len(steps)), TOKENS[1:]].tolist()


def test_the_server_follows_the_policy_and_gets_only_its_adapted_layers(tmp_path):
    qwen3(1).save_pretrained(tmp_path)
    policy = policy_of(qwen3(0), lora())
    base = policy.get_base_model()
    matrix = base.model.layers[0].self_attn.k_proj.weight.nbytes * len(base.model.layers)
    adapted = 2 * matrix, 3 * matrix  # `k_proj` comes too, if the server repacks its fused layer
    with (
        serve(tmp_path, "--dtype=float32", "--skip-tokenizer-init") as server,
        wc.attach(wc.from_module(policy), [wc.VLLM(server.url)]) as engines,
    ):

        def step(version):
            before = scores(policy)
            after = scores(train(policy, version))
            report = engines.update(version)
            engines.check()
            assert server.scores(TOKENS) == pytest.approx(after, abs=1e-3)
            assert before != pytest.approx(after, abs=0.1)
            return report.bytes_received_max

        whole = step(2)
        assert whole > 10 * matrix
        assert step(3) in adapted
        base.model.norm.weight.data *= 2
        assert step(4) == whole
        assert step(5) in adapted
