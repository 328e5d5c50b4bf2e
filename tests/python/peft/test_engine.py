"""A PEFT model as an engine, which takes its adapter's tensors as they are."""

import pytest
from jobs import alone, assert_same, sending
from policies import lora, policy_of, train

import weightcast as wc


def test_an_engine_whose_adapter_is_merged_is_refused():
    """It would never apply the adapter that it is sent."""
    policy, engine = train(policy_of("llama", lora()), seed=2), policy_of("llama", lora())
    with alone(sending(policy.state_dict()), wc.into_module(engine)) as job:
        job.update(1)
        assert_same(engine.state_dict(), policy.state_dict())
        engine.merge_adapter()
        with pytest.raises(wc.HookError, match="unmerge_adapter"):
            job.update(2)
