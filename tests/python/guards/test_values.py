"""NaNs, infinities, casts that overflow, and casts that must not round."""

import math
import mmap

import pytest
import ranks
import torch
from guarded import job, sending, streaming, taking

import weightcast as wc

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize("options", [{}, {"mode": "staged"}, {"delta": True}, {"checksums": False}])
@pytest.mark.parametrize(
    ("value", "sent", "kept", "words"),
    [
        (math.nan, BF16, BF16, "a NaN in decay"),
        (-math.inf, F32, F32, "a new infinity in decay"),
        (7e4, F16, F16, "overflows float16 in decay"),  # in the trainer's cast
        (7e4, BF16, F16, "overflows float16 in decay"),  # in the engine's
    ],
)
def test_a_bad_value_is_refused_by_name_and_the_engine_never_pauses(
    value, sent, kept, words, options
):
    source = {"fine": torch.ones(9), "decay": torch.ones(64)}
    target, pauses = {name: it.to(kept) * 0 for name, it in source.items()}, []
    rollout = taking(target, sent, pause=lambda: pauses.append(1))
    with job([sending(source, sent)], [rollout], **options) as it:
        it.update(1)
        source["fine"] += 1
        source["decay"][3] = value
        with pytest.raises(wc.WeightsError, match=words) as refusal:
            it.update(2)
        assert "fine" not in str(refusal.value)
        assert (it.versions(), pauses) == ([1], [1])
        assert all(tensor.eq(1).all() for tensor in target.values())

        source["decay"][3] = 1
        it.update(3)
        it.check()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float64])
def test_a_nan_is_refused_in_the_dtypes_that_no_cast_takes(dtype):
    source = torch.tensor([1, math.nan, 2]).to(dtype)
    with (
        job([sending({"w": source})], [taking({"w": torch.zeros_like(source)})]) as it,
        pytest.raises(wc.WeightsError, match="a NaN in w"),
    ):
        it.update(1)


def test_a_nan_in_a_replica_that_would_not_send_it_is_refused():
    replicas = [{"w": torch.ones(4)}, {"w": torch.tensor([1, 1, math.nan, 1])}]
    with job([*map(sending, replicas)], [taking({"w": torch.zeros(4)})]) as it:
        with pytest.raises(wc.WeightsError, match="rank 1") as refusal:
            it.update(1)
        assert refusal.value.rank == 1


def test_infinities_that_were_there_from_the_start_go_on_arriving_but_a_nan_beside_them_does_not():
    source = {"bounds": torch.tensor([-math.inf, math.inf]), "mask": torch.zeros(4)}
    source["mask"][2:] = torch.finfo(F32).min
    target = {name: torch.zeros_like(it, dtype=BF16) for name, it in source.items()}
    with job([sending(source, BF16)], [taking(target)]) as it:
        for version in (1, 2):
            it.update(version)
        assert all(torch.equal(target[name], source[name].to(BF16)) for name in source)
        source["bounds"][0] = math.nan
        with pytest.raises(wc.WeightsError, match="a NaN in bounds"):
            it.update(3)


def test_what_is_named_or_not_sent_may_hold_anything():
    source = {name: torch.ones(3) for name in ("marks.0", "critic", "old", "new")}
    target = {name: torch.zeros(3) for name in ("marks.0", "old", "new")}
    with job([sending(source, ignore=["critic"], non_finite=["marks.*"])], [taking(target)]) as it:
        source["critic"][0] = source["marks.0"][0] = math.nan
        it.update(1)
        assert target["marks.0"][0].isnan()
        source["old"][0] = math.nan
        it.update(2, only=["new"])


@pytest.mark.parametrize(("value", "words"), [(math.nan, "a NaN in b"), (7e4, "overflows")])
@pytest.mark.parametrize("mode", ["in_place", "staged"])
@pytest.mark.parametrize("waves", [1, 2])
def test_a_streams_bad_value_is_never_written(waves, mode, value, words):
    source = {"a": torch.ones(64), "b": torch.ones(64)}
    target = {name: torch.zeros(64, dtype=F16) for name in source}
    trainers = [streaming(source, dtype=F16) for _ in range(2)]
    with job(trainers, [taking(target)], mode=mode, max_open_bytes=512 // waves) as it:
        it.update(1)
        source["b"][5] = value
        with pytest.raises(wc.WeightsError, match=words):
            it.update(2)
        assert target["b"].eq(1).all()
        is_closed = mode == "in_place" and waves > 1
        assert it.engines[0].gate.version is None if is_closed else it.versions() == [1]
        source["b"][5] = 2
        it.update(3)
        it.check()


@pytest.mark.parametrize("offer", [sending, streaming])
@pytest.mark.parametrize("declared", [None, BF16])
def test_each_engine_gets_what_a_cold_load_would_give_it(offer, declared):
    torch.manual_seed(0)
    source = {"w": torch.randn(64), "A_log": torch.randn(64)}
    mixed = {"w": torch.zeros(64, dtype=BF16), "A_log": torch.zeros(64)}
    narrow = {name: torch.zeros(64, dtype=BF16) for name in source}
    rollouts = [taking(mixed, declared), taking(narrow)]
    with job([offer(source, dtype=BF16)], rollouts) as it:
        assert it.update(1).bytes_received_max == 64 * (2 + 4)
        it.check()
    for target in (mixed, narrow):
        assert all(torch.equal(it, source[name].to(it.dtype)) for name, it in target.items())


def test_an_engine_that_is_all_float32_takes_the_cast_that_was_asked_for():
    source, target = torch.full((64,), 1.001), torch.zeros(64)
    with job([sending({"w": source}, BF16)], [taking({"w": target}, BF16)]) as it:
        assert it.update(1).bytes_received_max == 64 * 2
    assert target.eq(1).all()


@pytest.mark.parametrize("codes", [torch.int8, torch.uint8, torch.float8_e4m3fn])
def test_no_cast_crosses_between_floats_and_codes(codes):
    floats, coded = {"w": torch.ones(4)}, {"w": torch.ones(4).to(codes)}
    for trainer, rollout in [
        (sending(floats), taking(coded, F32)),
        (sending(floats, codes), taking(coded)),
        (sending(coded), taking(floats, codes)),
    ]:
        with (
            pytest.raises(wc.UsageError, match="casts are offered only"),
            job([trainer], [rollout]),
        ):
            pass


def test_a_tensor_that_arrives_unrounded_is_not_judged_by_the_cast_that_it_skips():
    source = {"w": torch.ones(4), "mask": torch.full((4,), -1e9)}
    target = {"w": torch.zeros(4, dtype=F16), "mask": torch.zeros(4)}
    with job([sending(source, F16)], [taking(target)]) as it:
        it.update(1)
    assert target["mask"].eq(-1e9).all()


def test_an_infinity_that_follows_a_refused_nan_was_not_there_from_the_start():
    source = torch.tensor([1, math.nan])
    with job([sending({"w": source})], [taking({"w": torch.zeros(2)})]) as it:
        for words in ("a NaN", "a new infinity"):
            with pytest.raises(wc.WeightsError, match=words):
                it.update(1)
            source[1] = math.inf


def test_a_late_engine_whose_dtype_is_too_narrow_is_dropped_and_the_others_go_on():
    store, source = torch.distributed.HashStore(), {"w": torch.full((4,), 7e4)}
    first, narrow = {"w": torch.zeros(4)}, {"w": torch.zeros(4, dtype=F16)}
    trainer, engine = ranks.in_threads(
        lambda: wc.Broadcaster(
            wc.join_trainer(store, rank=0, size=1, engines=1, elastic=True), sending(source)
        ),
        lambda: wc.Broadcaster(wc.join_engine(store, engine=0), taking(first)),
    )
    with (
        trainer,
        engine,
        engine.serve(),
        wc.Broadcaster(wc.join_engine(store, engine=1), taking(narrow, F32)) as late,
        late.serve(on_error=lambda _: None),
    ):
        report = trainer.update(1)
        assert (report.engines, [it.engine for it in report.dropped]) == (1, [1])
        assert "overflows float16" in report.dropped[0].reason
        trainer.leave()


def test_a_staged_engine_without_room_for_a_second_copy_is_told_to_update_in_place():
    """The two rows of this view are further apart than any address space reaches."""
    with mmap.mmap(-1, 4096) as page:
        storage = torch._C._construct_storage_from_data_pointer(
            torch.frombuffer(page, dtype=torch.uint8).data_ptr(), torch.device("cpu"), 1 << 59
        )
        target = torch.empty(0).set_(storage, 0, (2,), (1 << 55,))
        with (
            job([sending({"w": torch.ones(2)})], [taking({"w": target})], mode="staged") as it,
            pytest.raises(wc.OutOfMemoryError, match="update in place"),
        ):
            it.update(1)
