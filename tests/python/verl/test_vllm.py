"""verl's real manager, actor workers, FSDP engine and vLLM server, as Ray actors on the CPU.

Two actor ranks update one server of two workers. That server starts from the checkpoint, and so
gives the log-probabilities of a cold load before anything is sent. A worker group that
attaches takes the server from the last one, so the tests of each group follow one another.
"""

import copy
import functools
import json
from types import SimpleNamespace

import jobs
import on_actors
import pytest
import ray
from checkpoints import LORA_RANK, save_checkpoints
from verl.utils.tracking import Tracking
from verl.workers.rollout.llm_server import LLMServerManager
from verl.workers.rollout.replica import RolloutMode

import weightcast as wc

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"


def trainers_in(folder):
    lora = [
        f"{MODEL}.path={folder / 'base'}",
        f"{MODEL}.lora_adapter_path={folder / 'adapter'}",
        f"{MODEL}.lora_rank={LORA_RANK}",
        f"{MODEL}.lora.merge=True",
    ]
    return {
        "fsdp1": [f"{ACTOR}.fsdp_config.param_offload=True"],
        "fsdp2": [f"{ACTOR}.strategy=fsdp2", f"{ACTOR}.fsdp_config.param_offload=True"],
        "lora1": lora,
        "lora2": [f"{ACTOR}.strategy=fsdp2", *lora],
    }


@pytest.fixture(scope="module")
def job(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    model_bytes = save_checkpoints(folder)
    common = [*jobs.WEIGHTCAST, f"{jobs.ROLLOUT}.load_format=auto"]
    configs = {
        name: jobs.configure(folder / "whole", *common, *own)
        for name, own in trainers_in(folder).items()
    }
    groups = jobs.start_actors(configs)
    for name, actors in groups.items():
        actors.init_model()
        if name.startswith("fsdp"):
            jobs.on_ranks(actors, name, on_actors.emulate_offloading)
    servers = LLMServerManager.create(configs["fsdp1"], worker_group=groups["fsdp1"])
    (replica,) = servers.get_replicas()
    cold = jobs.generate(replica).log_probs
    return SimpleNamespace(
        configs=configs, groups=groups, replica=replica, cold=cold, model_bytes=model_bytes
    )


class Trainer:
    """One of the job's worker groups, with a manager for the server."""

    def __init__(self, job, name, *, is_colocated):
        self.on_ranks = functools.partial(jobs.on_ranks, job.groups[name], name)
        replica = copy.copy(job.replica)
        if not is_colocated:  # test_megatron.py starts a server that is standalone in earnest
            replica.rollout_mode = RolloutMode.STANDALONE
        self.is_colocated = is_colocated
        self.manager = jobs.manager_of(
            job.configs[name], job.groups[name], [replica], is_colocated=is_colocated
        )

    def step(self, factor, global_steps):
        if self.is_colocated:
            self.manager.sleep_replicas()
        self.on_ranks(functools.partial(on_actors.scale, factor=factor))
        return self.manager.update_weights(global_steps)


@pytest.mark.parametrize("is_colocated", [True, False], ids=["colocated", "standalone"])
@pytest.mark.parametrize("name", ["fsdp1", "fsdp2"])
def test_each_side_moves_only_its_shards(job, name, is_colocated):
    trainer = Trainer(job, name, is_colocated=is_colocated)
    trainer.step(2, global_steps=7)
    sample = jobs.generate(job.replica)
    assert sample.log_probs != job.cold
    assert sample.extra_fields["global_steps"] == 7

    metrics = trainer.step(0.5, global_steps=8)
    sample = jobs.generate(job.replica)
    assert sample.log_probs == job.cold
    assert sample.extra_fields["global_steps"] == 8
    assert trainer.on_ranks(on_actors.is_offloaded) == [True, True]
    if is_colocated:
        assert trainer.on_ranks(on_actors.allocator_settings) == ["expandable_segments:True"] * 2
    print(f"{job.model_bytes=}, {metrics}")
    share = job.model_bytes / 2
    assert share <= metrics["weightcast/bytes_sent_max"] <= 1.1 * share
    assert share <= metrics["weightcast/bytes_received_max"] <= 1.1 * share


def test_verls_own_log_gets_the_metrics(job, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_PATH", str(tmp_path / "log.jsonl"))
    tracking = Tracking("project", "run", ["file"])
    Trainer(job, "fsdp2", is_colocated=True).step(1, global_steps=9)
    tracking.log({"loss": 0.5}, 9)
    tracking.finish()
    assert json.loads((tmp_path / "log.jsonl").read_text())["data"]["weightcast/version"] == 9


def test_an_update_without_a_step_keeps_the_label(job):
    trainer = Trainer(job, "fsdp2", is_colocated=True)
    trainer.step(1, global_steps=3)
    trainer.step(1, global_steps=None)
    assert jobs.generate(job.replica).extra_fields["global_steps"] == 3


@pytest.mark.parametrize("is_colocated", [True, False], ids=["colocated", "standalone"])
def test_nothing_is_generated_after_a_failed_update(job, is_colocated):
    trainer = Trainer(job, "fsdp2", is_colocated=is_colocated)
    trainer.step(1, global_steps=1)
    ray.get(job.replica.server_handle.collective_rpc.remote(on_actors.fail_once))
    with pytest.raises(wc.Error, match="out of luck"):
        trainer.step(2, global_steps=2)
    assert trainer.on_ranks(on_actors.is_offloaded) == [True, True]

    waiting = jobs.request(job.replica)
    for resume in ("resume_generation_replicas", "resume_kv_cache_replicas", "wake_up_replicas"):
        with pytest.raises(wc.UsageError, match="call update_weights again"):
            getattr(trainer.manager, resume)()
    assert ray.wait([waiting], timeout=1)[0] == []

    trainer.on_ranks(functools.partial(on_actors.scale, factor=0.5))
    trainer.manager.update_weights(3)
    sample = ray.get(waiting, timeout=300)
    assert (sample.log_probs, sample.extra_fields["global_steps"]) == (job.cold, 3)
    trainer.manager.resume_generation_replicas()


@pytest.mark.parametrize("name", ["lora1", "lora2"])
def test_adapters_arrive_merged(job, name):
    trainer = Trainer(job, name, is_colocated=True)
    trainer.step(2, global_steps=1)
    assert jobs.generate(job.replica).log_probs != job.cold
    metrics = trainer.step(0.5, global_steps=2)
    assert jobs.generate(job.replica).log_probs == job.cold
    adapted = 2 * 128 * 128 * 2  # the bytes of both layers' o_proj
    assert metrics["weightcast/bytes_received_max"] == adapted / 2
