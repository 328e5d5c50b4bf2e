"""Updates that would put a new version's number on other weights."""

import pytest
import torch
from guarded import job, sending, taking

import weightcast as wc


def tensors(value):
    return {"base": torch.full((9,), float(value)), "extra": torch.full((9,), float(value))}


def test_a_partial_update_needs_engines_of_one_version():
    targets = [tensors(3), tensors(7)]
    rollouts = [taking(it, initial_version=int(it["base"][0])) for it in targets]
    with job([sending(tensors(8))], rollouts) as it:
        with pytest.raises(wc.PlanError, match=r"holds version 3 but .* holds version 7"):
            it.update(8, only=["extra"])
        assert it.versions() == [3, 7]
        it.update(8, only=["*"])  # which leaves nothing of either
        it.update(9, only=["extra"])
        it.check()


def test_a_partial_update_that_failed_can_be_sent_again():
    fails = [True]

    def drop_caches():
        if fails.pop():
            raise RuntimeError("no luck")

    rollouts = [taking(tensors(1), initial_version=1) for _ in range(2)]
    rollouts[1].invalidate_caches = drop_caches
    with job([sending(tensors(1))], rollouts) as it:
        with pytest.raises(wc.HookError):
            it.update(2, only=["extra"])
        fails.append(False)
        it.update(3, only=["extra"])
        assert it.versions() == [3, 3]


@pytest.mark.parametrize("only", [[], ["critic"], ["base"], ["empty"]])
@pytest.mark.parametrize("overlaps", [False, True])
def test_an_update_that_would_write_nothing_is_refused(only, overlaps):
    source = tensors(1) | {"critic": torch.ones(2), "empty": torch.ones(0)}
    target = tensors(0) | {"empty": torch.ones(0)}
    trainer = sending(source, ignore=["critic", "base"])
    with job([trainer], [taking(target, frozen=["base"])]) as it:
        it.update(1)
        send = it.trainers[0].update_async if overlaps else it.trainers[0].update
        with pytest.raises(wc.PlanError, match="names no tensor that an engine takes"):
            send(2, only=only).result()
        assert it.versions() == [1]


def test_engines_that_freeze_everything_are_refused():
    trainer, rollout = sending(tensors(1), ignore=["*"]), taking(tensors(0), frozen=["*"])
    with pytest.raises(wc.PlanError, match="frozen all"), job([trainer], [rollout]):
        pass


@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_views_that_a_model_has_left_behind_are_refused(side):
    models = {"trainer": torch.nn.Linear(4, 4), "engine": torch.nn.Linear(4, 4)}
    source, target = ({"a": it.weight[:2], "b": it.weight[2:]} for it in models.values())
    with job([sending(source)], [taking(target)]) as it:
        it.update(1)
        models[side].double().float()
        for call in (lambda: it.update(2), it.check):
            with pytest.raises(wc.Error, match="has since moved to other memory"):
                call()
        assert it.versions() == [1]


def test_an_adapter_that_is_ignored_is_still_named_as_the_cause_of_a_mismatch():
    names = ["peft.q.base_layer.weight", "peft.q.lora_A.default.weight"]
    trainer = sending({name: torch.ones(2) for name in names}, ignore=["*lora_*"])
    with (
        pytest.raises(wc.PlanError, match="LoRA adapter"),
        job([trainer], [taking({"q.weight": torch.zeros(2)})]),
    ):
        pass
