"""Updates to and from a double of a device without kernels, whose memory the host cannot read.

The double changes torch for good, so test_processes.py gives these tests a process of their own.
"""

import contextlib
import functools

import foreign_device
import pytest
import ranks
import sample
import torch
from torch.utils._pytree import tree_leaves

import weightcast as wc

NPU = foreign_device.install()
SMALL_BUCKETS = {"bucket_bytes": 1000}  # which cut rows and matrices


def weights(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    shapes = {
        "stack": (3, 17, 32),
        "matrix": (40, 64),
        "vector": (7,),
        "scalar": (),
        "none": (0, 3),
    }
    return {name: torch.randn(it, generator=generator).to(device) for name, it in shapes.items()}


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def whole(name, tensor):
    spec = wc.TensorSpec(name, tensor.dtype, tensor.shape)
    return wc.LocalTensor(spec, [wc.Part(spec, wc.Box.whole(spec.shape), (0,) * tensor.dim())])


@contextlib.contextmanager
def accesses(monkeypatch):
    """Gives a list that gains a tensor of the device each time that its elements are touched."""
    seen = []
    view = foreign_device._host_view
    with monkeypatch.context() as patch:
        patch.setattr(foreign_device, "_host_view", lambda it: seen.append(it) or view(it))
        yield seen


@pytest.mark.parametrize("mode", ["in_place", "staged"])
@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize(("source", "target"), [(NPU, NPU), (NPU, "cpu"), ("cpu", NPU)], ids=str)
def test_updates_arrive_and_pass_their_check(source, target, mode, delta):
    sent, held = weights(0, source), weights(1, target)
    for tensors in sent, held:
        tensors["matrix"] = tensors["matrix"].t().contiguous().t()
    options = wc.Options(mode=mode, delta=delta, checksums=True, **SMALL_BUCKETS)
    with sample.served(sample.trainer(sent), sample.rollout(held), options) as (trainer, _):
        first = trainer.update(1)
        assert sample.equal(on_host(held), weights(0))
        sent["stack"][1, 5, 7] = sent["matrix"][39, 0] = 9
        second = trainer.update_async(2).result()
        assert sample.equal(on_host(held), on_host(sent))
        assert (second.bytes_received_max < first.bytes_received_max / 10) == delta
        trainer.check()
        held["stack"][2, 0, 0] = 9
        with pytest.raises(wc.MismatchError, match="stack"):
            trainer.check()


def test_shards_are_cut_cast_fused_and_padded_and_a_frozen_part_is_kept():
    values = weights(0)["matrix"]
    spec, other = (wc.TensorSpec(name, torch.bfloat16, (40, 64)) for name in ("matrix", "frozen"))
    halves = [
        wc.Shard("matrix", (40, 64), (0, at), values.to(NPU)[:, at : at + 32], dtype=spec.dtype)
        for at in (0, 32)
    ]
    local = wc.LocalTensor(
        wc.TensorSpec("fused", torch.bfloat16, (16, 40)),
        [
            wc.Part(spec, wc.Box((5, 10), (10, 40)), (0, 0)),
            wc.Part(other, wc.Box((0, 0), (4, 40)), (10, 0)),
        ],
        padding=[wc.Box((14, 0), (2, 40))],
    )
    parameter = wc.Parameter.allocate([local], wc.plain_layout(), NPU)
    parameter.runtime[0].fill_(3)
    rollout = wc.Rollout(parameters=[parameter], frozen=["frozen"], initial_version=0)
    options = wc.Options(bucket_bytes=208)
    with sample.served(wc.Trainer(shards=halves, ignore=["matrix"]), rollout, options) as (
        trainer,
        _,
    ):
        trainer.update(1)
        trainer.check()
    expected = torch.cat([values[5:15, 10:50], torch.full((4, 40), 3), torch.zeros(2, 40)])
    assert torch.equal(parameter.runtime[0].cpu(), expected.bfloat16())


def test_a_stream_may_reuse_its_buffer():
    def stream():
        buffer = torch.empty(4096, device=NPU)
        for name, tensor in weights(0).items():
            yield name, buffer[: tensor.numel()].view(tensor.shape).copy_(tensor)

    held = weights(1, NPU)
    sender = wc.Trainer(stream=wc.Stream(stream))
    with sample.served(sender, sample.rollout(held), wc.Options(**SMALL_BUCKETS)) as (trainer, _):
        trainer.update(1)
        trainer.check()
    assert sample.equal(on_host(held), weights(0))


class Doubled(wc.Layout):
    def post_process(self, parameter, canonical):
        assert canonical[0].device == parameter.runtime[0].device
        parameter.runtime[0].copy_(canonical[0] * 2)


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_layouts_give_the_bytes_that_they_do_on_the_host(mode):
    layouts = [
        Doubled(),
        wc.transposed_layout(),
        wc.fp8_layout("channel"),  # which the trainer quantises
        wc.transposed_layout(wc.int4_layout()),
        wc.fp8_layout("tensor"),  # which the engine quantises, on the device
        wc.quantised_layout(wc.Quantisation("nvfp4", (1, 16))),
    ]

    def runtime_on(device):
        stack = weights(0, device)["stack"]
        names = [str(index) for index in range(len(layouts))]
        parameters = [
            wc.Parameter.allocate([whole(name, stack)], layout, device)
            for name, layout in zip(names, layouts, strict=True)
        ]
        sender = sample.trainer(dict.fromkeys(names, stack))
        options = wc.Options(mode=mode, **SMALL_BUCKETS)
        with sample.served(sender, wc.Rollout(parameters=parameters), options) as (trainer, _):
            trainer.update(1)
            trainer.check()
        return tree_leaves([it.runtime for it in parameters])

    for found, expected in zip(runtime_on(NPU), runtime_on("cpu"), strict=True):
        assert torch.equal(found.cpu().view(torch.uint8), expected.view(torch.uint8))


def test_a_nan_is_refused_before_anything_is_written():
    sent, held = weights(0, NPU), weights(1, NPU)
    sent["stack"][2, 16, 31] = torch.nan
    with (
        sample.served(sample.trainer(sent), sample.rollout(held)) as (trainer, _),
        pytest.raises(wc.WeightsError, match="a NaN in stack"),
    ):
        trainer.update(1)
    assert sample.equal(on_host(held), weights(1))


@pytest.mark.parametrize("mode", ["in_place", "staged"])
def test_tied_tensors_must_agree(mode):
    sent = {name: weights(0, NPU)["matrix"] for name in ("embedding", "head")}
    memory = torch.zeros(41, 64, device=NPU)
    rollout = sample.rollout({"embedding": memory[1:], "head": memory[1:]})
    with sample.served(sample.trainer(sent), rollout, wc.Options(mode=mode)) as (trainer, _):
        trainer.update(1)
        sent["head"][0, 0] = 9
        with pytest.raises(wc.WeightsError, match="embedding and head"):
            trainer.update(2)
    assert torch.equal(memory.cpu(), torch.cat([torch.zeros(1, 64), weights(0)["matrix"]]))


def test_each_tensor_is_written_whole_and_once(monkeypatch):
    held = weights(1, NPU)
    del held["none"]
    sender = sample.trainer(weights(0), ignore=["none"])
    with (
        sample.served(sender, sample.rollout(held), wc.Options(**SMALL_BUCKETS)) as (trainer, _),
        accesses(monkeypatch) as touched,
    ):
        trainer.update(1)
    assert sorted(map(id, touched)) == sorted(map(id, held.values()))


def test_parameters_that_land_on_the_host_count_as_open():
    open_now, most = set(), []

    class Watched(wc.Layout):
        def in_place(self):
            return True

        def restore(self, parameter, overwrite):
            open_now.add(parameter.name)
            most.append(len(open_now))
            return parameter.runtime

        def post_process(self, parameter, canonical):
            open_now.remove(parameter.name)

    sent = {name: torch.ones(256) for name in "abcd"}
    parameters = [wc.Parameter.allocate([whole(*it)], Watched(), NPU) for it in sent.items()]
    rollout, options = wc.Rollout(parameters=parameters), wc.Options(max_open_bytes=2048)
    with sample.served(sample.trainer(sent), rollout, options) as (trainer, _):
        trainer.update(1)
    assert max(most) == 2


@pytest.mark.parametrize("cut", [32, 40])  # The second cuts a group, so the engine quantises.
def test_derived_parts_are_fed_from_floats(cut):
    values = weights(0)["matrix"]
    quantisation = wc.Quantisation("mxfp4", (1, 32))
    source = wc.TensorSpec("w", values.dtype, values.shape)
    names = [it.name for it in quantisation.outputs(source)]
    expected = quantisation.quantise(values)
    plain = wc.Parameter.allocate(list(map(whole, names, expected)), wc.plain_layout(), NPU)
    derived = {name: wc.Derived(source, quantisation, index) for index, name in enumerate(names)}
    rollout = wc.Rollout(parameters=[wc.derived_parameter(plain, derived)])
    halves = zip((0, cut), values.to(NPU).tensor_split([cut], 1), strict=True)
    senders = [wc.Trainer(shards=[wc.Shard("w", values.shape, (0, at), it)]) for at, it in halves]
    with ranks.broadcasters(senders, [[rollout]]) as (*trainers, engine), engine.serve():
        ranks.in_threads(*(functools.partial(it.update, 1) for it in trainers))
    assert all(map(torch.equal, (it.cpu() for it in plain.runtime), expected))


def test_sleep_keeps_the_weights_and_the_buffers():
    held, table = weights(1, NPU), torch.arange(5.0).to(NPU)
    asleep = [table, *held.values()]
    memory = wc.Memory(
        buffers=[table],
        unmap=lambda tag: tag == "weights" and [foreign_device.release(it) for it in asleep],
        map=lambda tag: tag == "weights" and [foreign_device.map_again(it) for it in asleep],
    )
    rollout = sample.rollout(held, memory=memory)
    with sample.served(sample.trainer(weights(0)), rollout) as (trainer, engine):
        trainer.update(1)
        engine.sleep(1)
        engine.wake_up()
        trainer.check()
    assert sample.equal(on_host(held), weights(0))
    assert table.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_a_devices_error_fails_the_update_and_the_next_one_works(side):
    sent, held = weights(0, NPU), weights(1, NPU)
    lost = (sent if side == "trainer" else held)["matrix"]
    with sample.served(sample.trainer(sent), sample.rollout(held)) as (trainer, _):
        foreign_device.release(lost)
        with pytest.raises(wc.Error, match="nothing is mapped"):
            trainer.update(1)
        foreign_device.map_again(lost)
        trainer.update(2)
    assert sample.equal(on_host(held), on_host(sent))


@pytest.mark.parametrize("side", ["trainer", "engine"])
def test_a_meta_tensor_is_refused(side):
    sent, held = weights(0, NPU), weights(1, NPU)
    (sent if side == "trainer" else held)["matrix"] = torch.empty(40, 64, device="meta")
    with (
        sample.served(sample.trainer(sent), sample.rollout(held)) as (trainer, _),
        pytest.raises(wc.Error, match="matrix is on the meta device"),
    ):
        trainer.update(1)
