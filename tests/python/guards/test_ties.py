"""An engine's parameters that share memory."""

import pytest
import torch
from guarded import job, sending, streaming, taking

import weightcast as wc


def halves(name, tensor, rank):
    rows = len(tensor) // 2
    return wc.Shard(name, tensor.shape, (rank * rows, 0), tensor[rank * rows :][:rows])


@pytest.mark.parametrize("options", [{}, {"mode": "staged"}, {"delta": True}])
def test_a_tie_works_for_as_long_as_the_trainers_tensors_are_equal(options):
    embed, head, tied = torch.ones(64, 8), torch.ones(64, 8), torch.zeros(64, 8)
    # As in a pipeline: the two are on other ranks, and are cut in other ways.
    trainers = [wc.Trainer(shards=[halves("embed", embed, rank)]) for rank in range(2)]
    trainers.append(sending({"head": head}))
    with job(trainers, [taking({"embed": tied, "head": tied})], **options) as it:
        for version in (1, 2):
            embed[version, 0] = head[version, 0] = 5
            it.update(version)
            it.check()
        embed[40, 3] = 2
        for only in (None, ["embed"], ["head"]):
            with pytest.raises(wc.WeightsError, match="embed and head in the same memory"):
                it.update(3, only=only)
        assert it.versions() == [2]
        assert torch.equal(tied, head)


@pytest.mark.parametrize("options", [{}, {"mode": "staged", "max_open_bytes": 32}])
def test_a_tie_that_a_stream_breaks_is_never_served(options):
    source, tied = {"embed": torch.ones(8), "head": torch.ones(8)}, torch.zeros(8)
    with job([streaming(source)], [taking({"embed": tied, "head": tied})], **options) as it:
        it.update(1)
        source["head"] += 1
        with pytest.raises(wc.WeightsError, match="embed and head"):
            it.update(2)
        assert it.versions() == [1]
        assert tied.eq(1).all()


def test_a_box_of_another_parameter_is_tied_to_that_box():
    padded, memory = torch.arange(48.0).view(12, 4), torch.zeros(12, 4)
    head = padded[2:10].clone()
    trainer = sending({"embed": padded, "head": head})
    with job([trainer], [taking({"head": memory[2:10], "embed": memory})]) as it:
        padded[11] = -1
        it.update(1)
        padded[9, 3] = -1
        with pytest.raises(wc.WeightsError, match="embed and head"):
            it.update(2)


def test_freezing_one_name_of_a_tie_does_not_hide_that_the_trainers_differ():
    source, tied = {"embed": torch.ones(8), "head": torch.zeros(8)}, torch.zeros(8)
    rollout = taking({"embed": tied, "head": tied}, frozen=["head"])
    with (
        job([sending(source, ignore=["head"])], [rollout]) as it,
        pytest.raises(wc.WeightsError, match="embed and head"),
    ):
        it.update(1)
    with job([sending({"embed": source["embed"]})], [rollout]) as it:
        it.update(1)


@pytest.mark.parametrize(
    "views",
    [
        lambda it: (it[:3], it[2:5]),
        lambda it: (it[:, :4], it[:, 3:]),
        lambda it: (it, it.T),
        lambda it: (it[0], it[0].view(torch.int32)),
    ],
)
def test_any_other_overlap_is_refused_at_once(views):
    target = dict(zip("ab", views(torch.zeros(6, 6)), strict=True))
    trainer = sending({name: it.clone() for name, it in target.items()})
    with pytest.raises(wc.UsageError, match="overlap in memory"), job([trainer], [taking(target)]):
        pass


def test_views_that_interleave_do_not_overlap():
    memory = torch.zeros(6, 6)
    target = {"gate": memory[:, ::2], "up": memory[:, 1::2]}
    with job(
        [sending({"gate": torch.ones(6, 3), "up": -torch.ones(6, 3)})], [taking(target)]
    ) as it:
        it.update(1)
    assert memory[5].tolist() == [1, -1] * 3


def test_a_tie_that_is_made_later_is_refused():
    target = {"a": torch.zeros(4), "b": torch.zeros(4)}
    with job([sending({"a": torch.ones(4), "b": -torch.ones(4)})], [taking(target)]) as it:
        it.update(1)
        target["b"].data = target["a"].data
        with pytest.raises(wc.PlanError, match="tied or untied"):
            it.update(2)


def test_a_frozen_parameter_may_be_another_in_a_second_form_but_not_merely_overlap_it():
    memory, trainer = torch.zeros(6, 4), sending({"embed": torch.ones(4, 4)})
    with job(
        [trainer], [taking({"embed": memory[:4], "head": memory[:4].T}, frozen=["head"])]
    ) as it:
        it.update(1)
    rollout = taking({"embed": memory[:4], "head": memory[2:]}, frozen=["head"])
    with pytest.raises(wc.UsageError, match="overlap in memory"), job([trainer], [rollout]):
        pass
