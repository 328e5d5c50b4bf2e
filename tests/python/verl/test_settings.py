"""What is refused before verl starts a server, and what is left to verl."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import jobs
import pytest
from verl.checkpoint_engine import CheckpointEngineRegistry

import weightcast as wc
import weightcast.integrations.verl
from weightcast.integrations.verl._settings import Settings, check_rollout

SGLANG = [
    f"{jobs.ROLLOUT}.name=sglang",
    f"+{jobs.ROLLOUT}.engine_kwargs.sglang.custom_weight_loader=[weightcast.sglang.receive]",
]


def check(*overrides):
    config = jobs.configure("model", *overrides).actor_rollout_ref
    check_rollout(config.rollout, config.model)


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        ([], jobs.WEIGHTCAST[-1]),
        (SGLANG[:1], SGLANG[-1]),
        ([*jobs.WEIGHTCAST, "actor_rollout_ref.model.lora_rank=8"], "model.lora.merge=True"),
    ],
)
def test_a_refusal_names_the_override_that_mends_it(overrides, remedy):
    with pytest.raises(wc.UsageError) as refusal:
        check(*overrides)
    advice = str(refusal.value).rpartition("add ")[2]
    assert advice.endswith(remedy)
    check(*overrides, advice)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        (f"{jobs.ROLLOUT}.name=trtllm", "name is trtllm"),
        ("actor_rollout_ref.actor.fsdp_config.qat.enable=True", "quantisation-aware"),
    ],
)
def test_servers_that_cannot_be_updated_are_refused(override, cause):
    with pytest.raises(wc.UsageError, match=cause):
        check(*jobs.WEIGHTCAST, override)


def test_settings_are_options_and_lists_of_names():
    settings = Settings.parse({"delta": True, "frozen": "model.visual.*", "ignore": ["a", "b"]})
    assert settings == Settings(wc.Options(delta=True), ["model.visual.*"], ["a", "b"], [], [])
    assert Settings.parse({"mode": "staged"}).options.mode == "staged"
    with pytest.raises(wc.UsageError, match="cannot have min_engines, timeot; it takes"):
        Settings.parse({"timeot": 3, "min_engines": 1})


def test_a_manager_that_streams_whole_tensors_is_refused():
    engine = CheckpointEngineRegistry.new("weightcast", bucket_size=1)
    with pytest.raises(wc.UsageError, match=r"CheckpointEngineManager\.update_weights"):
        asyncio.run(engine.send_weights([]))


def test_other_backends_are_left_to_verl():
    config = jobs.configure("model")
    actors, replica = mock.Mock(), SimpleNamespace(config=config.actor_rollout_ref.rollout)
    with mock.patch("ray.get"):
        jobs.manager_of(config, actors, [replica], is_colocated=True).update_weights(5)
    assert actors.mock_calls == [mock.call.update_weights(global_steps=5, mode="naive")]
