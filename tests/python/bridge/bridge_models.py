"""Tiny models that the real Megatron-Bridge builds and loads, on ranks forked from this process."""

import multiprocessing
import tempfile
from datetime import timedelta

from bridge_shims import AutoBridge

# isort: split
import te_stand_in
import torch
import torch.distributed as dist
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.module import Float16Module

DEADLINE = 200
SIZES = {
    "vocab_size": 250,  # which Megatron pads
    "hidden_size": 128,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "tie_word_embeddings": False,
}
FIELDS = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 128},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 128,
    },
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 16, "intermediate_size": 320},
}


def save(folder, model_type, **fields):
    """A checkpoint with random weights, in which every element matters."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | FIELDS[model_type] | fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    return folder


def build(bridge, tp=1, pp=1, ep=1, etp=None, vpp=None, **settings):
    """This rank's chunks, without weights. Transformer Engine's layers are stand-ins."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        tp, pp, vpp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    provider = bridge.to_megatron_provider(load_weights=False)
    settings |= {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "virtual_pipeline_model_parallel_size": vpp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp or tp,
        "pipeline_dtype": torch.bfloat16,
        "should_pad_vocab": True,
        "use_cpu_initialization": True,
        "perform_initialization": False,
        "gdn_kernel_backend": "torch",
        "moe_permute_fusion": False,
        "moe_token_dispatcher_type": "allgather",
        "gradient_accumulation_fusion": False,
        "_pg_collection": ProcessGroupCollection.use_mpu_process_groups(),
    }
    vars(provider).update(settings)
    provider.finalize()
    with te_stand_in.installed(single_grouped_weight=False):
        models = [provider.provide(vp_stage=stage) for stage in (range(vpp) if vpp else [None])]
    return [Float16Module(provider, model) for model in models]


def loaded(folder, **sharding):
    """The bridge of a checkpoint, and this rank's chunks with its weights."""
    bridge = AutoBridge.from_hf_pretrained(folder)
    chunks = build(bridge, **sharding)
    bridge.load_hf_weights(chunks)
    return bridge, chunks


def exported(bridge, chunks):
    """Megatron-Bridge's own export, which gathers every tensor on every rank."""
    return {name: it.clone() for name, it in bridge.export_hf_weights(chunks, show_progress=False)}


def on_ranks(size, function, *arguments):
    """What the function returns on each rank of a Gloo group."""
    forks = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            forks.Process(target=_run, args=(folder, rank, size, function, arguments))
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        try:
            for process in ranks:
                process.join(DEADLINE)
                assert process.exitcode == 0, "a rank has failed or is late; its output says why"
        finally:
            for process in ranks:
                process.kill()
        return [torch.load(f"{folder}/{rank}.pt", weights_only=False) for rank in range(size)]


def _run(folder, rank, size, function, arguments):
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=DEADLINE), size, rank
    )
    torch.save(function(*arguments), f"{folder}/{rank}.pt")
    dist.barrier()
