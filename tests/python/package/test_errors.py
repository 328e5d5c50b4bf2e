import re
import traceback
from pathlib import Path

import pytest
import ranks
import sample
import torch

import weightcast as wc

HEADER = Path(__file__).parents[3] / "include/weightcast/error.hpp"


def test_the_exceptions_have_the_hierarchy_of_the_header():
    classes = re.findall(r"class (\w+) : public (\w+Error|Error)", HEADER.read_text())
    assert len(classes) > 10
    for name, base in classes:
        assert getattr(wc, name).__bases__ == (getattr(wc, base),)


def failed_update(trainer, rollout):
    with sample.pair(trainer, rollout) as (source, engine):
        return sample.outcomes(lambda: source.update(1), engine.receive)


def test_a_hooks_exception_is_the_cause_on_its_own_rank_alone():
    cause = ValueError("no room for ü")
    theirs, own = failed_update(sample.trainer(), sample.rollout(pause=sample.raising(cause)))
    for error in theirs, own:
        assert (type(error), error.rank) == (wc.HookError, 1)
        assert "ValueError: no room for ü" in str(error)
    assert (theirs.__cause__, own.__cause__) == (None, cause)
    assert traceback.extract_tb(cause.__traceback__)[-1].name == "hook"


def test_an_engine_error_keeps_its_class_on_every_rank():
    trainer = sample.trainer(source_ready=sample.raising(wc.EngineError("the server said 503")))
    for error in failed_update(trainer, sample.rollout()):
        assert (type(error), error.rank) == (wc.EngineError, 0)
        assert "the server said 503" in str(error)


def test_an_exit_from_a_hook_is_raised_as_itself():
    leaving = SystemExit(3)
    theirs, own = failed_update(sample.trainer(), sample.rollout(pause=sample.raising(leaving)))
    assert (type(theirs), own) == (wc.HookError, leaving)


def test_work_that_fails_on_one_trainer_rank_fails_on_all():
    cause = OSError("disk full")
    with ranks.broadcasters([sample.trainer()] * 2, [[sample.rollout()]]) as (first, second, _):
        errors = sample.outcomes(
            lambda: first.together(lambda: None), lambda: second.together(sample.raising(cause))
        )
    assert [(type(error), error.rank, error.__cause__) for error in errors] == [
        (wc.HookError, 1, None),
        (wc.HookError, 1, cause),
    ]


def test_on_wait_ends_a_wait_by_raising():
    cause, armed = RuntimeError("enough"), []
    options = wc.Options(on_wait=lambda: armed and sample.raising(cause)())
    with sample.pair(sample.trainer(), sample.rollout(), options) as (_, engine):
        armed.append(True)
        with pytest.raises(wc.HookError) as caught:
            engine.receive()
    assert caught.value.__cause__ is cause


def test_a_coroutine_hook_is_refused_and_not_skipped():
    async def pause():
        pass

    for error in failed_update(sample.trainer(), sample.rollout(pause=pause)):
        assert "coroutine" in str(error)


def test_so_is_a_generator():
    def pause():
        yield

    for error in failed_update(sample.trainer(), sample.rollout(pause=pause)):
        assert "generator" in str(error)


def test_ranks_that_disagree_both_raise():
    with pytest.raises(wc.PlanError, match="extra"):
        sample.pair(sample.trainer({"extra": torch.ones(1)}), sample.rollout()).__enter__()


def test_a_wrapper_tensor_points_to_from_module():
    class Wrapper(torch.Tensor):
        """A stand-in for DTensor, which is made in the same way."""

        @classmethod
        def __torch_dispatch__(cls, *_):
            return NotImplemented

    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2,))
    with pytest.raises(wc.UsageError, match=r"norm: a Wrapper .*from_module"):
        wc.Shard.whole("norm", wrapper)


@pytest.mark.parametrize(
    ("trainer", "options", "message"),
    [
        ({"ignore": "lm_head.*"}, {}, "Trainer.ignore: expected a list"),
        ({"source_ready": 1}, {}, "Trainer.source_ready: expected a callable, not int"),
        ({"shards": [torch.ones(1)]}, {}, "expected a weightcast.Shard, not Tensor"),
        ({"shards": [wc.Shard("a", (1.5,), (0,), torch.ones(1))]}, {}, "Shard.shape: .* not float"),
        ({"shards": [wc.Shard("a", (1,), (0,), torch.ones(1), dtype="half")]}, {}, "Shard.dtype"),
        ({}, {"schedule": "ring"}, "'ring' is not one of relay, broadcast"),
        ({}, {"ring_slots": 1 << 40}, "Options.ring_slots: .* out of range"),
        ({}, {"bucket_bytes": 1 << 70}, "Options.bucket_bytes: .* 64 bits"),
        ({}, {"timeout": "1m"}, "Options.timeout: expected a number of seconds"),
    ],
)
def test_a_wrong_field_is_named(trainer, options, message):
    [world] = ranks.worlds(engines=())
    with pytest.raises(wc.UsageError, match=message):
        wc.Broadcaster(world, wc.Trainer(**trainer), options=wc.Options(**options))


def test_calls_that_do_not_suit_the_rank_are_refused():
    with sample.pair(sample.trainer(), sample.rollout()) as (source, engine):
        for call in (
            source.serve,
            source.receive,
            lambda: source.gate,
            lambda: source.update(1, only="a"),
            lambda: source.together(None),
            lambda: engine.update(1),
            lambda: engine.receive(timeout=float("nan")),
            lambda: engine.receive(after=-1),
            lambda: wc.Broadcaster(None, sample.rollout()),
            lambda: wc.Broadcaster(None, sample.rollout(), wc.Options()),
            lambda: wc.Broadcaster(None, sample.trainer(gpu=0), sample.rollout(gpu=1)),
        ):
            with pytest.raises(wc.UsageError):
                call()
        ranks.in_threads(lambda: source.update(1), engine.receive)
