"""An adapter that travels alone must equal the same adapter, loaded cold from PEFT's folder."""

import copy
import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from architectures import save
from in_process import PROMPT, attach, launch, refused, saved, tiny, worker_of
from test_architectures import TP, workers
from test_guards import launch_sleeper, nap

import weightcast as wc
from weightcast._engines._http import RefusalError

FORKED = True
LORA = {"enable_lora": True, "max_lora_rank": 8, "enable_prefix_caching": True}
LONG_PROMPT = list(range(4, 204))  # longer than a block of the prefix cache
NUMBERS = itertools.count(2)


def adapted(model, **settings):
    import peft

    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    return train(peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**settings)))


@torch.no_grad()
def train(policy):
    for name, parameter in policy.named_parameters():
        if ".lora_" in name:
            parameter += 0.05 * torch.randn_like(parameter)
    return policy


def request(path="weightcast:policy", number=1):
    from vllm.lora.request import LoRARequest

    return LoRARequest(str(path), number, str(path))


def cold(policy, folder):
    number = next(NUMBERS)
    policy.save_pretrained(folder / str(number), save_embedding_layers=False)
    return request(folder / str(number), number)


def generate(llm, lora, prompt=LONG_PROMPT):
    """The likeliest next tokens with their log-probabilities, for which the cache is read."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=10, detokenize=False)
    [output] = llm.generate(
        {"prompt_token_ids": prompt}, sampling, lora_request=lora, use_tqdm=False
    )
    return {token: it.logprob for token, it in output.outputs[0].logprobs[0].items()}


def uncached(llm, lora):
    llm.reset_prefix_cache()
    return generate(llm, lora)


@torch.no_grad()
def distance(llm, lora, policy):
    found = generate(llm, lora, PROMPT)
    own = policy(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)
    return max(abs(own[token] - it) for token, it in found.items())


def scramble_slots(llm):
    """A GPU's level-2 sleep drops the slots, which are neither parameters nor buffers."""
    for layer in worker_of(llm).model_runner.lora_manager._adapter_manager.modules.values():
        for slots in (layer.lora_a_stacked, layer.lora_b_stacked):
            for tensor in slots if isinstance(slots, tuple) else [slots]:
                tensor.data.fill_(1)


def test_updates_evictions_and_sleeps(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    patterns = {"rank_pattern": {"k_proj": 8}, "alpha_pattern": {"up_proj": 20}}
    policy = adapted(model, use_rslora=True, **patterns)
    llm = launch_sleeper(saved(model, tmp_path), **LORA, max_loras=1, max_cpu_loras=1)
    base = uncached(llm, None)
    size = sum(2 * it.numel() for it in policy.parameters() if it.requires_grad)

    with attach(wc.from_lora(policy, dtype=torch.bfloat16), llm) as engines:
        for version in (1, 2):
            train(policy)
            assert engines.update(version).bytes_sent_max == size
            served = generate(llm, request())  # whose prefix the last round has left in the cache
            assert served == uncached(llm, cold(policy, tmp_path)) != base  # which evicts it
            assert served == uncached(llm, request())
        engines.check()
        assert llm.get_weight_version() == "2"
        assert distance(llm, request(), policy) < 0.25 < distance(llm, None, policy) / 4
        assert uncached(llm, None) == base

        uncached(llm, request())
        llm.sleep(2)
        scramble_slots(llm)
        llm.wake_up()
        assert uncached(llm, request()) == served

        train(policy)
        with pytest.raises(wc.MismatchError, match="lora_"):
            engines.check()
        llm.sleep(2)
        llm.wake_up(["weights"])
        engines.update(3, resume=False)
        engines.resume()
        served = generate(llm, request())
        assert served == uncached(llm, cold(policy, tmp_path))

        last = policy.base_model.model.model.layers[1].mlp.down_proj.lora_B["default"].weight
        last.data += 0.1
        engines.update(4, only=["*.1.mlp.down_proj.lora_B.weight"])
        assert served != (served := generate(llm, request()))
        assert served == uncached(llm, cold(policy, tmp_path))

        last.data[0, 0] = torch.nan
        with refused(llm, wc.WeightsError, "down_proj.lora_B"):
            engines.update(5)
    assert uncached(llm, request()) == served  # it outlives the attachment


def without_the_lora_route(llm, route, arguments):
    if route != "/v1/load_lora_adapter":
        return wc.VLLM.answer(llm, route, arguments)
    refusal = RefusalError(f"{route} answered 404")
    refusal.status = 404
    raise refusal


def test_what_the_server_would_not_apply_is_refused(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    targets = ["qkv_proj", "gate_up_proj", "lm_head"]
    llm = launch_sleeper(saved(model, tmp_path), **LORA, lora_target_modules=targets)

    def refuse(base, reason, kind=wc.Error, **settings):
        policy = adapted(base, **{"target_modules": ["q_proj", "up_proj"]} | settings)
        with refused(llm, kind, reason):
            attach(wc.from_lora(policy), llm)

    refuse(model, "rank 16.*--max-lora-rank 8", rank_pattern={"up_proj": 16})
    refuse(model, r"no layer model\.layers\.0\.self_attn\.o_proj", target_modules=["o_proj"])
    refuse(model, "lm_head is no linear layer", target_modules=["lm_head"])
    refuse(tiny("llama", rms_norm_eps=0.1), "rms_norm_eps")
    refuse(tiny("llama", intermediate_size=64), r"up_proj is \[64, 128\] in the trainer")
    refuse(tiny("llama", seed=1), "base model has another model.embed_tokens.weight")
    trainer = wc.from_lora(adapted(model, target_modules=["q_proj"]))
    lora = trainer.describe()
    renamed = replace(lora, base=[it._replace(name=it.name.upper()) for it in lora.base])
    with refused(llm, wc.Error, "none of the trainer's sampled base weights.*check_base=False"):
        attach(replace(trainer, describe=lambda: renamed), llm)
    with refused(llm, wc.UsageError, "leave `frozen` out"):
        attach(wc.from_lora(adapted(model)), llm, frozen=["lm_head.weight"])
    with refused(llm, wc.EngineError, "RUNTIME_LORA_UPDATING=1.*--api-server-count 1"):
        wc.attach(wc.from_lora(adapted(model)), [wc.VLLM(partial(without_the_lora_route, llm))])
    other = adapted(tiny("llama", seed=1), target_modules=["q_proj"])
    attach(wc.from_lora(other, check_base=False), llm).close()

    with attach(wc.from_module(model), llm) as engines:
        engines.update(1)
        refuse(model, "an earlier trainer has written")


def test_a_server_without_lora_is_refused(tmp_path):
    model = tiny("llama", dtype=torch.bfloat16)
    llm = launch(saved(model, tmp_path))
    with refused(llm, wc.EngineError, "LoRA is not enabled.*--enable-lora"):
        attach(wc.from_lora(adapted(model)), llm)


@pytest.mark.parametrize("loss", ["dummy weights", "level-2 sleep"])
def test_a_lost_base_model_is_refused(tmp_path, loss):
    model = tiny("llama", dtype=torch.bfloat16)
    load_format = "dummy" if loss == "dummy weights" else "auto"
    llm = launch_sleeper(saved(model, tmp_path), **LORA, load_format=load_format)
    if load_format == "auto":
        nap(llm, 2)
    with refused(llm, wc.EngineError, loss):
        attach(wc.from_lora(adapted(model)), llm)


@pytest.mark.parametrize(
    ("model_type", "key_heads"), [("llama", 1), pytest.param("phi3", 2, marks=pytest.mark.slow)]
)
def test_tensor_parallelism(tmp_path, model_type, key_heads):
    """Both workers have Llama's one key head, and Phi-3's checkpoint has fused matrices."""
    model = tiny(model_type, dtype=torch.bfloat16, num_key_value_heads=key_heads)
    policy = adapted(model)
    with (
        workers(saved(model, tmp_path), model_type, TP | LORA) as llm,
        attach(wc.from_lora(policy), llm) as engines,
    ):
        for version in (1, 2):
            train(policy)
            engines.update(version)
            assert generate(llm, request()) == uncached(llm, cold(policy, tmp_path))
        engines.check()
        assert distance(llm, request(), policy) < 0.25 < distance(llm, None, policy)


def sums_of_slots(worker):
    layers = worker.model_runner.lora_manager._adapter_manager.modules.values()
    slots = (it for layer in layers for it in (*layer.lora_a_stacked, *layer.lora_b_stacked))
    return [it.double().abs().sum().item() for it in slots]


@pytest.mark.slow
def test_a_pipeline_stage_without_an_adapter(tmp_path):
    """The CPU's pipeline does not generate in this process, so the slots are compared."""
    model = tiny("llama", dtype=torch.bfloat16)
    policy = adapted(model, target_modules=["q_proj", "down_proj"], layers_to_transform=[1])
    with (
        workers(saved(model, tmp_path), "llama", LORA | {"pipeline_parallel_size": 2}) as llm,
        attach(wc.from_lora(policy), llm) as engines,
    ):
        engines.update(1)
        engines.check()
        llm.llm_engine.add_lora(request())
        first, second = llm.collective_rpc(sums_of_slots)
        assert any(second)
        assert not any(first)
        llm.llm_engine.add_lora(cold(policy, tmp_path))
        assert llm.collective_rpc(sums_of_slots) == [first, second]


@pytest.mark.slow
def test_the_language_model_of_qwen3_5(tmp_path):
    """vLLM would load this trainer's folder without a word, and apply none of it."""
    from transformers import AutoModelForCausalLM

    save(tmp_path, "qwen3_5")
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    policy = adapted(model)
    llm = launch(
        tmp_path,
        **LORA | {"enable_prefix_caching": False},
        language_model_only=True,
        skip_tokenizer_init=False,
    )
    with refused(llm, wc.Error, r"unless .*in_proj_qkv has one too"):
        attach(wc.from_lora(adapted(model, target_modules=["in_proj_z"])), llm)
    with attach(wc.from_lora(policy), llm) as engines:
        engines.update(1)
    assert distance(llm, request(), policy) < 0.25 < distance(llm, None, policy)
    assert generate(llm, cold(policy, tmp_path)) == generate(llm, None)


@pytest.mark.slow
def test_attention_of_a_mixture_of_experts(tmp_path):
    """With LoRA enabled, vLLM's experts need Triton, so the slots are compared."""
    model = save(tmp_path, "qwen3_moe")
    policy = adapted(model, target_modules=["q_proj", "v_proj", "o_proj"])
    llm = launch(tmp_path, **LORA, lora_target_modules=["qkv_proj", "o_proj"])
    with attach(wc.from_lora(policy), llm) as engines:
        engines.update(1)
    llm.llm_engine.add_lora(request())
    assert any(sums := sums_of_slots(worker_of(llm)))
    llm.llm_engine.add_lora(cold(policy, tmp_path))
    assert sums_of_slots(worker_of(llm)) == sums
