"""Adapters that `ignore` names, which a program that gives `get` must merge by itself."""

import pytest
from policies import lora, policy_of

import weightcast as wc


def read(trainer):
    trainer.gather()
    return list(trainer.get_shards())


def test_an_ignored_adapter_that_nothing_merges_is_refused():
    policy = policy_of("llama", lora())
    trainer = wc.from_module(policy, get=lambda _, it: it, ignore=["*lora_*"])
    with pytest.raises(wc.UsageError, match="would be sent without its adapter"):
        read(trainer)
    with policy.disable_adapter():
        assert read(trainer)
    policy.merge_adapter()
    assert read(trainer)


def test_an_adapter_that_is_left_to_get_is_warned_of_once(caplog):
    policy = policy_of("llama", lora())
    trainer = wc.from_module(policy, get=lambda _, it: it.clone(), ignore=["*lora_*"])
    read(trainer)
    read(trainer)
    assert caplog.text.count("only if `get` merges it") == 1
