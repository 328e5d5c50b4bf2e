"""An adapter that travels alone to a real SGLang, against PEFT's folder and PEFT's own model."""

import copy
import itertools

import httpx
import pytest
import torch
from models import save
from servers import KEY, PROMPT, started

import weightcast as wc

pytestmark = pytest.mark.slow

FLAGS = """--tp-size 2 --enable-lora --max-lora-rank 8 --lora-backend torch_native
    --lora-target-modules qkv_proj o_proj gate_up_proj --max-device-loras 2 --max-host-loras 2"""
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"]
NUMBERS = itertools.count()


def unpinned(factory):
    return lambda *arguments, pin_memory=False, **named: factory(*arguments, **named)


def without_pinned_memory():
    """SGLang pins its offsets, which needs a GPU."""
    torch.Tensor.pin_memory = lambda tensor, *_: tensor
    for name in ("empty", "tensor", "zeros"):
        setattr(torch, name, unpinned(getattr(torch, name)))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    import without_kernels  # noqa: F401 (transformers needs it for torchvision)
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("model")
    save(folder, "llama", seed=1)
    with started(folder, FLAGS, without_pinned_memory) as server:
        server.model = AutoModelForCausalLM.from_pretrained(folder)
        yield server


def adapted(server, **settings):
    import peft

    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": TARGETS} | settings)
    return train(peft.get_peft_model(copy.deepcopy(server.model), config))


@torch.no_grad()
def train(policy):
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter += 0.05 * torch.randn_like(parameter)
    return policy


def attach(server, policy, name="policy", mode="in_place"):
    trainer = wc.from_lora(policy, name, dtype=torch.bfloat16)
    return wc.attach(trainer, [wc.SGLang(server.url, admin_key=KEY)], options=wc.Options(mode=mode))


def top(server, name):
    """The likeliest next tokens with their log-probabilities."""
    reply = server.generate(1, lora_path=name, top_logprobs_num=10)
    return {token: it for it, token, _ in reply["meta_info"]["output_top_logprobs"][0]}


def cold(server, policy, folder):
    name = f"cold{next(NUMBERS)}"
    policy.save_pretrained(folder / name)
    server.ask("/load_lora_adapter", lora_name=name, lora_path=str(folder / name))
    return top(server, name)


@torch.no_grad()
def distance(found, policy):
    own = policy(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)
    return max(abs(own[token] - it) for token, it in found.items())


def test_updates_and_evictions(server, tmp_path):
    policy = adapted(server)
    size = sum(2 * it.numel() for it in policy.parameters() if it.requires_grad)
    base = top(server, None)
    with attach(server, policy) as engines:
        for version in (1, 2):
            train(policy)
            assert engines.update(version).bytes_received_max == size
            served = top(server, "policy")
            assert served == cold(server, policy, tmp_path) != base
        engines.check()
        assert server.version() == "2"
        assert distance(served, policy) < 0.05 < distance(base, policy) / 4

        for _ in range(2):  # which evict it from its slot, and from the server's host memory
            cold(server, policy, tmp_path)
        listed = httpx.get(f"{server.url}/v1/models", trust_env=False).json()["data"]
        assert "policy" not in [it["id"] for it in listed]
        assert top(server, "policy") == served
        with pytest.raises(wc.EngineError, match="already has a model named cold"):
            attach(server, policy, f"cold{next(NUMBERS) - 1}")


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_what_sglang_would_drop_from_a_folder_is_applied(server, mode):
    patterns = {"rank_pattern": {"up_proj": 8}, "alpha_pattern": {"1.self_attn.v_proj": 20}}
    policy = adapted(server, target_modules=["v_proj", "up_proj"], use_rslora=True, **patterns)
    with attach(server, policy, mode=mode) as engines:
        engines.update(1)
    assert distance(top(server, "policy"), policy) < 0.05 < distance(top(server, None), policy) / 4


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"r": 16}, "rank 16.*--max-lora-rank 8"),
        ({"target_modules": ["down_proj"]}, "down_proj has no LoRA there"),
        ({"target_modules": ["lm_head"]}, "lm_head, because it is in none of"),
    ],
)
def test_what_the_server_would_not_apply_is_refused(server, settings, reason):
    before = server.version()
    with pytest.raises(wc.Error, match=reason):
        attach(server, adapted(server, **settings))
    assert server.version() == before
    assert top(server, None)


def test_the_gateway_is_refused(server):
    with pytest.raises(wc.Error, match="cannot go through the gateway"):
        wc.attach(wc.from_lora(adapted(server)), [wc.SGLang([server.url], admin_key=KEY)])
