"""verl's own workers, servers and manager, put together as its default trainer does it."""

import uuid
from pathlib import Path

import ray
import verl
from hydra import compose, initialize_config_dir
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker

TOKENS = [5, 77, 301, 12, 9, 450, 33, 128]
ROLLOUT = "actor_rollout_ref.rollout"
WEIGHTCAST = [
    f"{ROLLOUT}.checkpoint_engine.backend=weightcast",
    f"{ROLLOUT}.checkpoint_engine.custom_backend_module=weightcast.integrations.verl",
    f"+{ROLLOUT}.engine_kwargs.vllm.weight_transfer_config.backend=weightcast",
]
SMALL = [
    "trainer.n_gpus_per_node=2",
    "+actor_rollout_ref.model.override_config.attn_implementation=eager",
    "actor_rollout_ref.model.use_remove_padding=False",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.actor.optim.total_training_steps=10",
    f"{ROLLOUT}.name=vllm",
    f"{ROLLOUT}.tensor_model_parallel_size=2",
    f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1",
    f"{ROLLOUT}.enforce_eager=True",
    f"{ROLLOUT}.max_model_len=64",
    f"{ROLLOUT}.max_num_seqs=4",
    f"{ROLLOUT}.max_num_batched_tokens=256",
    f"{ROLLOUT}.gpu_memory_utilization=0.05",
    f"+{ROLLOUT}.enable_sleep_mode=False",
    f"+{ROLLOUT}.engine_kwargs.vllm.kv_cache_memory_bytes={32 << 20}",
]
MEGATRON = [
    "model_engine=megatron",
    "actor_rollout_ref.actor.megatron.param_offload=True",
    "actor_rollout_ref.actor.megatron.sequence_parallel=False",  # which needs Apex's norms
    *(
        f"++actor_rollout_ref.actor.megatron.override_transformer_config.{it}"
        for it in (
            "use_cpu_initialization=True",
            "gradient_accumulation_fusion=False",
            "attention_backend=auto",
        )
    ),
]


def configure(model, *overrides):
    folder = Path(verl.__file__).parent / "trainer/config"
    with initialize_config_dir(str(folder), version_base=None):
        return compose("ppo_trainer", [f"actor_rollout_ref.model.path={model}", *SMALL, *overrides])


def start_actors(configs, role="actor_rollout"):
    """A worker group for each config. All of them share two Ray actors, to start sooner."""
    classes = {
        name: RayClassWithInitArgs(
            ray.remote(ActorRolloutRefWorker), config=it.actor_rollout_ref, role=role
        )
        for name, it in configs.items()
    }
    group = RayWorkerGroup(RayResourcePool([2]), create_colocated_worker_cls(classes))
    return group.spawn(configs.keys())


def manager_of(config, actors, replicas, *, is_colocated):
    settings = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    if is_colocated:
        settings.backend = "naive"  # as verl's trainers do
    return CheckpointEngineManager(settings, actors, replicas)


def on_ranks(actors, name, function):
    """Calls `function` with the worker of that name in each of the Ray actors."""
    calls = [
        it.__ray_call__.remote(lambda self: function(self.worker_dict[name]))
        for it in actors.workers
    ]
    return ray.get(calls, timeout=300)


def request(replica):
    sampling = {"max_tokens": 6, "temperature": 0, "logprobs": True, "ignore_eos": True}
    return replica.server_handle.generate.remote(TOKENS, sampling, uuid.uuid4().hex)


def generate(replica):
    return ray.get(request(replica), timeout=300)
