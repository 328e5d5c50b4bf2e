"""from_stream, into_loader and TensorReceiver."""

import signal
import sys
import threading
import weakref

import pytest
import torch
from jobs import DEADLINE, alone, assert_same, options, sending, sent_by, trainer_thread
from ranks import broadcasters, in_threads, succeed

import weightcast as wc


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    layers = {f"layers.{i}.weight": torch.randn(16, 16) for i in range(6)}
    return layers | {"steps": torch.tensor(7), "nothing": torch.empty(0, 3)}


def manifest_of(tensors):
    return [wc.TensorSpec(name, it.dtype, it.shape) for name, it in tensors.items()]


@pytest.mark.parametrize("is_declared", [True, False])
def test_a_stream_is_cast_and_read_once_an_update(tensors, is_declared):
    readings = []

    def read():
        readings.append(None)
        yield from tensors.items()

    manifest = manifest_of(tensors) if is_declared else None
    trainer = wc.from_stream(read, manifest=manifest, dtype=torch.bfloat16, keep_dtype=["layers.*"])
    assert_same(sent_by(trainer), tensors | {"nothing": tensors["nothing"].bfloat16()})
    assert len(readings) == (1 if is_declared else 2)


def test_a_stream_may_reuse_its_buffer(tensors):
    layers = {name: it for name, it in tensors.items() if name.startswith("layers")}
    buffer = torch.empty(16, 16)
    trainer = wc.from_stream(lambda: ((name, buffer.copy_(it)) for name, it in layers.items()))
    assert_same(sent_by(trainer), layers)


def test_a_stream_takes_a_getter_and_names_to_ignore(tensors):
    trainer = wc.from_stream(tensors.items, get=lambda _, it: it + 1, ignore=["layers.*"])
    assert_same(sent_by(trainer), {name: tensors[name] + 1 for name in ("steps", "nothing")})


def test_a_stream_that_can_be_read_only_once_is_refused(tensors):
    with pytest.raises(wc.UsageError, match="pass the function that makes it"):
        wc.from_stream(item for item in tensors.items())


def test_a_stream_can_be_read_on_and_closed_after_its_getter_has_failed(tensors):
    source = (item for item in tensors.items())
    trainer = wc.from_stream(lambda: source, get=lambda name, it: None if ".0." in name else it)
    reading = trainer.stream.open()
    with pytest.raises(wc.UsageError, match=r"`get` gave NoneType for layers\.0\.weight"):
        next(reading)
    assert next(reading)[0] == "layers.1.weight"
    reading.close()
    assert list(source) == []


def test_a_loader_is_staged_but_a_receiver_refuses_to_be(tensors):
    loaded = {}
    with alone(sending(tensors), wc.into_loader(loaded.__setitem__), mode="staged") as job:
        job.update(1)
    assert_same(loaded, tensors)

    refusal = "TensorReceiver cannot take staged updates"
    with (
        trainer_thread(sending(tensors), print, mode="staged") as (world, trainer),
        pytest.raises(wc.Error, match=refusal),
    ):
        wc.TensorReceiver(world, options=options(mode="staged"))
    with pytest.raises(wc.Error, match=refusal):
        trainer.result()


def test_a_loader_that_nobody_awaits_fails_the_update(tensors):
    async def load(name, tensor):
        pass

    with alone(sending(tensors), wc.into_loader(load)) as job:
        with pytest.raises(wc.HookError, match="returned a coroutine"):
            job.update(1)
        assert job.gate.version is None


def test_a_loader_may_keep_and_change_its_tensors(tensors):
    received = {}
    with alone(sending(tensors), wc.into_loader(received.__setitem__)) as job:
        job.update(1)
        first, expected = dict(received), {name: it.clone() for name, it in tensors.items()}
        tensors["layers.0.weight"].neg_()
        job.update(2)
        job.check()
    assert_same(first, expected)
    assert_same(received, tensors)
    assert not any(tensor.is_inference() for tensor in received.values())


def test_a_loader_gets_neither_frozen_tensors_nor_those_that_an_update_leaves_out(tensors):
    names = []
    rollout = wc.into_loader(lambda name, _: names.append(name), frozen=["layers.*"])
    other = wc.into_loader(lambda *_: None)  # some engine must want what is offered
    with broadcasters([(sending(tensors), rollout)], [[other]], options()) as jobs, jobs[1].serve():
        jobs[0].update(1)
        jobs[0].update(2, only=["steps"])
    assert sorted(names) == ["nothing", "steps", "steps"]


def test_a_loader_holds_no_more_scratch_than_it_is_allowed(tensors, monkeypatch):
    alive, counts = weakref.WeakSet(), []
    empty = torch.empty

    def counted_empty(*arguments, **keywords):
        tensor = empty(*arguments, **keywords)
        if tensor.numel() > 1:
            alive.add(tensor.untyped_storage())
        counts.append(len(alive))
        return tensor

    limit = 2 * tensors["layers.0.weight"].nbytes
    with alone(sending(tensors), wc.into_loader(lambda *_: None), max_open_bytes=limit) as job:
        monkeypatch.setattr(torch, "empty", counted_empty)
        job.update(1)
    assert max(counts) == 2
    assert not alive


def attempt(broadcaster, version):
    try:
        return broadcaster.update(version).version
    except wc.HookError as error:
        return str(error)


def test_a_receiver_yields_each_update_until_the_trainer_leaves(tensors):
    expected = [(4, {name: it.clone() for name, it in tensors.items()})]
    expected.append((9, {"steps": torch.tensor(8)}))

    def train(broadcaster):
        broadcaster.update(4)
        broadcaster.check()
        tensors["steps"] += 1
        broadcaster.update(9, only=["steps"])

    with trainer_thread(sending(tensors), train) as (world, trained):
        with wc.TensorReceiver(world, options=options()) as receiver:
            found = [(dict(update), update.version) for update in receiver]
        trained.result(DEADLINE)
    for (received, version), (its_version, its_tensors) in zip(found, expected, strict=True):
        assert version == its_version
        assert_same(received, its_tensors)


@pytest.mark.parametrize("taken", [0, 1, 8], ids=["none", "the first", "even the last"])
def test_a_consumer_that_breaks_off_fails_that_update_alone(tensors, taken):
    def train(broadcaster):
        return [attempt(broadcaster, version) for version in (1, 2)]

    with trainer_thread(sending(tensors), train) as (world, trained):
        with wc.TensorReceiver(world, options=options()) as receiver:
            first = next(receiver)
            assert len(list(zip(range(taken), first, strict=False))) == taken
            second = next(receiver)
            assert_same(dict(second), tensors)
        failure, version = trained.result(DEADLINE)
    assert "consumer stopped reading" in failure
    assert version == second.version == 2
    with pytest.raises(wc.UsageError, match="not committed"):
        _ = first.version
    with pytest.raises(wc.UsageError, match="only once"):
        dict(first)


def test_a_consumer_that_raises_fails_the_update(tensors):
    def consume(world):
        with wc.TensorReceiver(world, options=options()) as receiver:
            for update in receiver:
                for _ in update:
                    raise KeyError("no such weight")

    with trainer_thread(sending(tensors), lambda it: attempt(it, 1)) as (world, trained):
        with pytest.raises(KeyError, match="no such weight"):
            consume(world)
        assert "consumer stopped reading" in trained.result(DEADLINE)


def test_a_failure_elsewhere_reaches_the_consumer(tensors):
    def read():
        yield from list(tensors.items())[:4]
        raise OSError("the disk has gone")

    trainer = wc.from_stream(read, manifest=manifest_of(tensors))
    small = {"max_open_bytes": 1024, "bucket_bytes": 1024}
    with trainer_thread(trainer, lambda it: attempt(it, 1), **small) as (world, trained):
        with wc.TensorReceiver(world, options=options(**small)) as receiver:
            with pytest.raises(wc.HookError, match="the disk has gone"):
                dict(next(receiver))
            assert list(receiver) == []
        assert "the disk has gone" in trained.result(DEADLINE)


def test_a_receiver_goes_on_after_ctrl_c_and_closes_while_it_waits(tensors):
    turns = threading.Semaphore(0)

    def train(broadcaster):
        turns.acquire(timeout=DEADLINE)
        broadcaster.update(1)
        turns.acquire(timeout=DEADLINE)

    def interrupt_a_wait(receiver):
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        target = (threading.get_ident(), signal.SIGINT)
        threading.Timer(0.2, signal.pthread_kill, target).start()
        next(receiver)

    with trainer_thread(sending(tensors), train) as (world, trained):
        with wc.TensorReceiver(world, options=options()) as receiver:
            with pytest.raises(KeyboardInterrupt):
                interrupt_a_wait(receiver)
            turns.release()
            assert_same(dict(next(receiver)), tensors)
            with pytest.raises(KeyboardInterrupt):
                interrupt_a_wait(receiver)
        turns.release()
        trained.result(DEADLINE)
    with pytest.raises(wc.ClosedError):
        next(receiver)


def test_a_program_that_ends_in_mid_update_fails_it_and_exits(tensors):
    store, port = wc.host_store()
    program = (
        "import weightcast as wc;"
        f"receiver = wc.TensorReceiver(wc.join_engine('127.0.0.1:{port}'));"
        "next(receiver)"
    )

    def train():
        world = wc.join_trainer(store, rank=0, size=1, join_timeout=DEADLINE)
        with wc.Broadcaster(world, sending(tensors)) as broadcaster:
            return attempt(broadcaster, 1)

    failure, _ = in_threads(train, lambda: succeed([sys.executable, "-c", program], DEADLINE))
    assert "consumer stopped reading" in failure
