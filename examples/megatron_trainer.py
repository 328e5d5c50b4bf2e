"""A Megatron-core trainer that updates transformers engines after each step, on one host.

    mpirun -np 4 python -m mpi4py examples/megatron_trainer.py --tp 2    # or --pp 2, or --ep 2

The first tp * pp * ep ranks train. Each of the others is an engine. It needs GPUs.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from mpi4py import MPI

import weightcast as wc

BATCH, LENGTH = 8, 16


def train(world: wc.World, config: Any, args: argparse.Namespace) -> list[Any]:
    chunks = [build_model(config, args)]
    settings = OptimizerConfig(lr=3e-3, bf16=True, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(settings, chunks)

    with wc.Broadcaster(world, wc.from_megatron(chunks, config)) as broadcaster:
        for step in range(1, args.steps + 1):
            train_step(chunks, optimizer)
            broadcaster.update(step)
        broadcaster.check()
    return chunks


def generate(world: wc.World, config: Any) -> Any:
    model = transformers.AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    model.cuda().eval()

    with wc.Broadcaster(world, wc.into_transformers(model)) as broadcaster:
        while report := broadcaster.receive():
            if not report.is_check:
                tokens = model.generate(torch.tensor([[1]]).cuda(), max_new_tokens=7)
                print(f"version {report.version} counts {tokens[0].tolist()}", flush=True)
    return model


# The rest is what a trainer has anyway. Its model learns to count.


def build_model(config: Any, args: argparse.Namespace) -> Any:
    parallel_state.initialize_model_parallel(args.tp, args.pp, expert_model_parallel_size=args.ep)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    torch.manual_seed(0)
    settings = TransformerConfig(
        tensor_model_parallel_size=args.tp,
        pipeline_model_parallel_size=args.pp,
        expert_model_parallel_size=args.ep,
        num_layers=config.num_hidden_layers,
        hidden_size=config.hidden_size,
        ffn_hidden_size=config.intermediate_size,
        num_attention_heads=config.num_attention_heads,
        num_query_groups=config.num_key_value_heads,
        kv_channels=config.head_dim,
        num_moe_experts=getattr(config, "num_experts", None),
        normalization="RMSNorm",
        layernorm_epsilon=config.rms_norm_eps,
        qk_layernorm=True,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        bf16=True,
        params_dtype=torch.bfloat16,
        pipeline_dtype=torch.bfloat16,
        transformer_impl="local",
        moe_token_dispatcher_type="allgather",
        use_cpu_initialization=True,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        settings,
        get_gpt_decoder_block_spec(settings, use_transformer_engine=False),
        vocab_size=config.vocab_size,
        max_sequence_length=LENGTH,
        position_embedding_type="rope",
        share_embeddings_and_output_weights=config.tie_word_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        pg_collection=ProcessGroupCollection.use_mpu_process_groups(),
    )
    ddp = DistributedDataParallelConfig(
        use_distributed_optimizer=True, overlap_grad_reduce=True, overlap_param_gather=True
    )
    return DistributedDataParallel(settings, ddp, Float16Module(settings, model.cuda()))


def train_step(chunks: list[Any], optimizer: Any, microbatches: int = 2) -> None:
    def forward(_: Iterator[None], model: torch.nn.Module) -> Any:
        tokens = (torch.arange(BATCH)[:, None] + torch.arange(LENGTH)).cuda()
        future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1).cuda()
        return model(tokens, None, future, labels=tokens + 1), lambda loss: (loss.mean(), {})

    for chunk in chunks:
        chunk.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=[None] * len(chunks),
        model=chunks,
        num_microbatches=microbatches,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
    )
    optimizer.step()


def small_config(experts: bool) -> Any:
    moe = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
    return transformers.AutoConfig.for_model(
        "qwen3_moe" if experts else "qwen3",
        vocab_size=200,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=16,
        dtype="bfloat16",
        **moe | {"norm_topk_prob": True} if experts else {"tie_word_embeddings": True},
    )


def main(argv: list[str] | None = None) -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"--tp": 1, "--pp": 1, "--ep": 1, "--steps": 8}.items():
        parser.add_argument(flag, type=int, default=default)
    args = parser.parse_args(argv)
    config = small_config(experts=args.ep > 1)

    rank, trainers = MPI.COMM_WORLD.rank, args.tp * args.pp * args.ep
    torch.cuda.set_device(rank % torch.cuda.device_count())
    store, port = wc.host_store() if rank == 0 else (None, None)
    port = MPI.COMM_WORLD.bcast(port)
    if rank >= trainers:
        return generate(wc.mpi_world(), config)
    store = store or torch.distributed.TCPStore("127.0.0.1", port)
    torch.distributed.init_process_group(store=store, rank=rank, world_size=trainers)
    return train(wc.mpi_world(), config, args)


if __name__ == "__main__":
    main()
