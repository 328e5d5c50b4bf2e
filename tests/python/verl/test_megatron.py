"""verl's real Megatron engine updates a standalone vLLM server, which starts from dummy weights."""

import functools
import importlib

import jobs
import on_actors
import pytest
from checkpoints import save_checkpoints
from verl.workers.rollout.llm_server import LLMServerManager
from vllm_servers import serve


def cold_load(folder):
    """The log-probabilities of the tokens that a plain vLLM generates."""
    with serve(folder, "--tensor-parallel-size=2", "--max-model-len=64") as server:
        choice = server.complete(jobs.TOKENS, max_tokens=6, logprobs=0, ignore_eos=True)
    return choice["logprobs"]["token_logprobs"]


@pytest.mark.slow
def test_offloaded_shards_reach_a_standalone_server(cluster, tmp_path):
    share = save_checkpoints(tmp_path) / 2
    standalone = [f"{jobs.ROLLOUT}.nnodes=1", f"{jobs.ROLLOUT}.n_gpus_per_node=2"]
    sharding = "actor_rollout_ref.actor.megatron.tensor_model_parallel_size=2"
    config = jobs.configure(
        tmp_path / "whole", *jobs.WEIGHTCAST, *jobs.MEGATRON, *standalone, sharding
    )
    actors = jobs.start_actors({"actor": config}, role="actor")["actor"]
    on_ranks = functools.partial(jobs.on_ranks, actors, "actor")
    on_ranks(lambda _: bool(importlib.import_module("megatron_engine")))
    actors.init_model()
    (replica,) = LLMServerManager.create(config).get_replicas()
    manager = jobs.manager_of(config, actors, [replica], is_colocated=False)

    samples = []
    for step, factor in enumerate([1, 2, 0.5]):
        on_ranks(functools.partial(on_actors.scale, factor=factor))
        assert on_ranks(on_actors.bytes_on_the_device) == [0, 0]
        metrics = manager.update_weights(step)
        print(metrics)
        assert on_ranks(on_actors.bytes_on_the_device) == [0, 0]
        assert share <= metrics["weightcast/bytes_sent_max"] <= 1.1 * share
        assert share <= metrics["weightcast/bytes_received_max"] <= 1.1 * share
        samples.append(jobs.generate(replica))

    assert [it.extra_fields["global_steps"] for it in samples] == [0, 1, 2]
    first, changed, restored = (it.log_probs for it in samples)
    assert first == restored != changed
    assert first == cold_load(tmp_path / "whole")
