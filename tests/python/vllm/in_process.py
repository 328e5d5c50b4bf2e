"""A real `vllm.LLM` in a test's own process, and tiny models for it.

vLLM is slow to import, and a process can hold only one engine. So one process imports it, and
forks for each test.
"""

import contextlib
import gc
import multiprocessing
import os
import traceback

import pytest
import torch
from ranks import DEADLINE
from vllm_servers import SETTINGS

import weightcast as wc

ARCHITECTURES = {
    "ApertusForCausalLM": "apertus",
    "CohereForCausalLM": "commandr",
    "GPT2LMHeadModel": "gpt2",
    "GraniteForCausalLM": "granite",
    "LlamaForCausalLM": "llama",
    "MiniMaxM2ForCausalLM": "minimax_m2",
    "Qwen2MoeForCausalLM": "qwen2_moe",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Qwen3_5ForConditionalGeneration": "qwen3_5",
}
PROMPT = list(range(3, 43))
ENGINES = []  # Freeing one would destroy the process groups of the next.
SIZES = {
    "vocab_size": 300,  # which vLLM pads
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
}

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "in_process",
        "vllm.entrypoints.llm",
        "vllm.v1.worker.cpu_worker",
        "weightcast._engines.vllm._worker",
        *(f"vllm.model_executor.models.{name}" for name in ARCHITECTURES.values()),
        "transformers.models.llama.modeling_llama",
        "peft",
    ]
)


def in_a_fork(function, **arguments):
    ours, theirs = _FORKS.Pipe(duplex=False)
    process = _FORKS.Process(target=_report, args=(theirs, function, arguments))
    process.start()
    theirs.close()
    try:
        assert ours.poll(DEADLINE), f"{function.__name__} still runs after {DEADLINE} s"
        failure = ours.recv()
    finally:
        process.kill()
        process.join()
    if failure:
        pytest.fail(failure, pytrace=False)


def _report(pipe, function, arguments):
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    torch.set_num_threads(1)
    gc.freeze()  # vLLM collects garbage several times as it starts
    try:
        function(**arguments)
        pipe.send(None)
    except BaseException:
        pipe.send(traceback.format_exc())


def inspect_models():
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect: inspect()
    for name in ARCHITECTURES:
        registry.ModelRegistry.models[name].inspect_model_cls()


def launch(folder, **settings):
    from vllm import LLM

    own = {
        "dtype": "bfloat16",
        "distributed_executor_backend": "uni",
        "skip_tokenizer_init": True,
        "weight_transfer_config": {"backend": "weightcast"},
    }
    llm = LLM(str(folder), **SETTINGS | own | settings)
    llm.routes = []
    return llm


def launch_another(folder, **settings):
    """The engines that this process has started before stop working."""
    from vllm import distributed

    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()
    settings |= {"allow_deprecated_quantization": True, "kv_cache_memory_bytes": 8 << 20}
    ENGINES.append(launch(folder, **settings))
    return ENGINES[-1]


def worker_of(llm):
    return llm.collective_rpc(lambda worker: worker.worker)[0]


def attach(trainer, llm, options=None, **settings):
    def answer(route, arguments):
        llm.routes.append(route)
        return wc.VLLM.answer(llm, route, arguments)

    return wc.attach(trainer, [wc.VLLM(answer, **settings)], options=options)


@contextlib.contextmanager
def refused(llm, kind, reason):
    """The block must raise this before the server is paused, and advise no `ignore`."""
    llm.routes.clear()
    with pytest.raises(kind, match=reason) as caught:
        yield caught
    assert "/pause" not in llm.routes
    assert "ignore" not in str(caught.value)


def sending(tensors):
    return wc.Trainer(get_shards=lambda: [wc.Shard.whole(*item) for item in tensors.items()])


def scores(llm):
    """The log-probabilities of the prompt's tokens."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    [output] = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    steps = zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
    return torch.tensor([step[token].logprob for step, token in steps])


@torch.no_grad()
def distance(llm, model):
    """How far the server's log-probabilities are from the trainer's."""
    own = model(torch.tensor([PROMPT])).logits[0, :-1].float().log_softmax(-1)
    return (scores(llm) - own[range(len(own)), PROMPT[1:]]).abs().max()


def tiny(model_type, seed=0, dtype=torch.float32, **fields):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(model_type, **SIZES | tokens | fields)
    return train(AutoModelForCausalLM.from_config(config, dtype=dtype).eval())


@torch.no_grad()
def train(model):
    for parameter in model.parameters():  # norms and biases start alike for every seed
        parameter += 0.05 * torch.randn_like(parameter)
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder
