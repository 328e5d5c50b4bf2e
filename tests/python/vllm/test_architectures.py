"""Two workers of a real vLLM take only their shards, and then equal a cold load bit for bit."""

import contextlib
import functools
import logging.handlers
import multiprocessing
import os
import zlib

import pytest
import torch
from architectures import IMAGE_PROMPT, has_vision, save
from in_process import PROMPT, attach, launch

import weightcast as wc

FORKED = True
TP = {"tensor_parallel_size": 2}
EP = TP | {"enable_expert_parallel": True}


@contextlib.contextmanager
def workers(folder, model_type, settings):
    """The workers are forks of this process, which spares them the import of vLLM."""
    from vllm.model_executor.models import registry
    from vllm.v1.executor import multiproc_executor

    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    registry._run_in_subprocess = lambda inspect: inspect()
    multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
    if has_vision(model_type):
        settings = settings | {"skip_tokenizer_init": False, "skip_mm_profiling": True}
        settings["limit_mm_per_prompt"] = {"image": 1, "video": 0}
    llm = launch(folder, distributed_executor_backend="mp", **settings)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def log_probabilities(llm, model_type):
    from PIL import Image
    from vllm import SamplingParams

    prompt = {"prompt_token_ids": PROMPT[1:]}
    if has_vision(model_type):
        pixels = bytes(at * at % 251 for at in range(64 * 64 * 3))
        prompt["prompt_token_ids"] = IMAGE_PROMPT + PROMPT[1:]
        prompt["multi_modal_data"] = {"image": Image.frombytes("RGB", (64, 64), pixels)}
    sampling = SamplingParams(
        temperature=0,
        max_tokens=3,
        ignore_eos=True,
        prompt_logprobs=0,
        logprobs=0,
        detokenize=False,
    )
    [output] = llm.generate(prompt, sampling, use_tqdm=False)
    steps = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    found = torch.tensor([entry.logprob for step in steps for entry in step.values()])
    assert found.isfinite().all()
    return found.tolist()


def forms_held(worker):
    """The parameters as vLLM made them, before its kernels took them or derived others."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info
    from vllm.model_executor.model_loader.reload.meta import SKIP_TENSORS

    forms = {}
    for layer in worker.get_model().modules():
        made, _ = get_layerwise_info(layer).restore_metadata
        for name, live in layer.named_parameters(recurse=False):
            if name in made or name in SKIP_TENSORS:
                forms[id(live)] = made.get(name, live)
    return forms.values()


def bytes_held(worker):
    return sum(form.nbytes for form in forms_held(worker))


def shapes_held(worker):
    return [tuple(form.shape) for form in forms_held(worker)]


def digests(worker):
    """Of all that a worker's layers hold, but for the matrices that a CPU keeps in handles."""
    tensors = dict(worker.get_model().named_parameters())
    return {
        name: zlib.crc32(it.detach().float().contiguous().numpy()) for name, it in tensors.items()
    }


def assert_equals_cold_load(folder, model_type, settings, observe):
    model = save(folder / "trained", model_type, seed=1)
    with workers(folder / "trained", model_type, settings) as llm:
        cold = observe(llm)

    log = logging.handlers.BufferingHandler(100)
    logging.getLogger("weightcast").addHandler(log)
    save(folder / "initial", model_type)
    with workers(folder / "initial", model_type, settings) as llm:
        assert observe(llm) != cold
        logging.getLogger("weightcast").setLevel(logging.INFO)
        with attach(wc.from_module(model), llm) as engines:
            report = engines.update(1)
            engines.check()
        assert observe(llm) == cold
        ratio = report.bytes_received_max / max(llm.collective_rpc(bytes_held))
    [summary] = [it.getMessage() for it in log.buffer]
    print(f"{model_type}: {ratio:.3f} times the bytes held. {summary}", flush=True)
    assert ratio <= 1.1
    assert "whole" not in summary


FURTHER = ["qwen3_next", "qwen3_vl", "glm4_moe", "gpt_oss", "gemma3_text", "phi3", "granitemoe"]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_moe_text", "deepseek_v3", "falcon_h1", *map(slow, FURTHER)]
)
def test_tensor_parallel_workers(tmp_path, model_type):
    assert_equals_cold_load(
        tmp_path, model_type, TP, lambda llm: log_probabilities(llm, model_type)
    )


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [("qwen3_moe", EP), slow("llama4_text", EP), slow("qwen3_moe", {"pipeline_parallel_size": 2})],
)
def test_other_parallel_workers(tmp_path, model_type, settings):
    """vLLM's CPU build cannot generate in these ways without compiling."""
    assert_equals_cold_load(tmp_path, model_type, settings, lambda it: it.collective_rpc(digests))


def test_padded_experts(tmp_path):
    """The CPU's kernels need no padding, so this asks for it, and zeroes it, as FlashInfer's do."""
    from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod as Method

    def round_up(self, hidden_size, intermediate_size_per_partition, *_, **__):
        return hidden_size, intermediate_size_per_partition + 32

    def create_zeros(self, layer, *arguments, create=Method.create_weights, **keywords):
        create(self, layer, *arguments, **keywords)
        for parameter in (layer.w13_weight, layer.w2_weight):
            parameter.data.zero_()

    def observe(llm):
        assert (8, 128, 64 + 32) in llm.collective_rpc(shapes_held)[0]
        return log_probabilities(llm, "qwen3_moe")

    Method.maybe_roundup_sizes, Method.create_weights = round_up, create_zeros
    assert_equals_cold_load(tmp_path, "qwen3_moe", TP, observe)


def test_a_frozen_vision_tower_is_named_once_and_deltas_reach_the_rest(tmp_path):
    """vLLM calls the tower `visual`, and keeps the matrices in handles on a CPU."""
    model = save(tmp_path / "initial", "qwen3_vl")
    trainer, frozen = wc.from_module(model), ["model.visual.*"]
    with workers(tmp_path / "initial", "qwen3_vl", TP) as llm:
        with attach(trainer, llm, options=wc.Options(delta=True), frozen=frozen) as engines:
            dense = engines.update(1)
            for parameter in model.parameters():
                parameter.data.view(-1)[::200] *= -2
            sparse = engines.update(2)
            engines.check()
        hot = log_probabilities(llm, "qwen3_vl")
    assert not sparse.dense_bytes
    assert sparse.bytes_received_max < 0.03 * dense.bytes_received_max

    expected = save(tmp_path / "expected", "qwen3_vl")
    model.model.visual.load_state_dict(expected.model.visual.state_dict())
    model.save_pretrained(tmp_path / "expected")
    with workers(tmp_path / "expected", "qwen3_vl", TP) as llm:
        assert log_probabilities(llm, "qwen3_vl") == hot
