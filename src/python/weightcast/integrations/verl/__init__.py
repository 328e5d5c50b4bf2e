"""Weight updates for verl, colocated or on separate GPUs. Choose them with these overrides:

    actor_rollout_ref.rollout.checkpoint_engine.backend=weightcast
    actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module=weightcast.integrations.verl
    +actor_rollout_ref.rollout.engine_kwargs.vllm.weight_transfer_config.backend=weightcast

For SGLang, the last one is:

    +actor_rollout_ref.rollout.engine_kwargs.sglang.custom_weight_loader=[weightcast.sglang.receive]

verl then imports this module in its driver and in its workers. The import registers the checkpoint
engine, makes verl's manager hand over the updates of the replicas that name this backend, and adds
their metrics to verl's log.
"""

from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry
from verl.utils.tracking import Tracking

from weightcast.integrations.verl._checkpoint_engine import WeightcastCheckpointEngine
from weightcast.integrations.verl._manager import extend_manager
from weightcast.integrations.verl._settings import BACKEND
from weightcast.integrations.verl._tracking import extend_tracking

__all__ = ["WeightcastCheckpointEngine"]

CheckpointEngineRegistry.register(BACKEND)(WeightcastCheckpointEngine)
extend_manager(CheckpointEngineManager)
extend_tracking(Tracking)
