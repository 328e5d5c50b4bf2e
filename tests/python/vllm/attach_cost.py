"""Measures what attaching a model of 140,000 tensors costs each worker of a real vLLM.

The model has DeepSeek-V3's sizes with 800 experts, and lies on the meta device. Two tensor-parallel
workers build it beside a tiny model, and attach it in that one's place. The trainer's tensors have
no memory either, and nothing is updated.

    launch/test real_vllm  # makes the environment
    PYTHONPATH=build/python:tests/python .env-vllm/bin/python tests/python/vllm/attach_cost.py
"""

import os
import tempfile
import time
from pathlib import Path

import conftest  # noqa: F401 (it keeps vLLM on loopback)
import torch
from architectures import save
from in_process import attach
from test_architectures import TP, workers

import weightcast as wc
from weightcast._engines._receiver import Receiver
from weightcast._engines.vllm import register

SIZES = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 800,
}


def swap_in_the_large_model(worker):
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    from weightcast._engines.vllm._model import VLLMModel

    config = worker.vllm_config
    config.model_config.hf_config.update(SIZES)
    config.model_config.model_arch_config = config.model_config.get_model_arch_config()
    config.compilation_config.static_forward_context.clear()
    meta = torch.device("meta")
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), meta:
        model = initialize_model(config)
    live = VLLMModel(model, config, config.model_config, meta)
    worker.weight_transfer_engine._receiver = Receiver(live, worker.rank)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak of the resident memory


def usage(worker):
    """Seconds of CPU, and the present and the peak resident memory in MiB."""
    status = dict(it.split(":", 1) for it in Path("/proc/self/status").read_text().splitlines())
    return time.process_time(), *(int(status[it].split()[0]) >> 10 for it in ("VmRSS", "VmHWM"))


def without_memory(spec):
    view = torch.empty(1, dtype=spec.dtype).expand(spec.shape)
    return wc.Shard.whole(spec.name, view)


def main():
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    torch.set_num_threads(1)
    register()
    with tempfile.TemporaryDirectory() as name:
        config = save(Path(name), "deepseek_v3").config
        config.update(SIZES)
        specs = wc.Model.parse(config.to_json_string(False)).tensors()
        with workers(name, "deepseek_v3", TP) as llm:
            llm.collective_rpc(swap_in_the_large_model)
            before = llm.collective_rpc(usage)
            with attach(wc.Trainer(shards=list(map(without_memory, specs))), llm):
                after = llm.collective_rpc(usage)
    for (start, held, _), (end, _, peak) in zip(before, after, strict=True):
        print(f"{len(specs):,} tensors: {end - start:.1f} s of CPU, {peak - held} MiB more at most")


if __name__ == "__main__":
    main()
