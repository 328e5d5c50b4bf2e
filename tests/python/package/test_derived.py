"""Engines that hold boxes of a quantised checkpoint, while the trainer offers floats.

The oracle quantises each whole tensor, and then slices it with torch.
"""

import contextlib
import itertools
import math
import random
from dataclasses import replace

import pytest
import ranks
import torch

import weightcast as wc

INT8 = wc.Quantisation("int8", (1, None))
FP8_TENSOR = wc.Quantisation("fp8", (None, None))
NVFP4 = wc.Quantisation("nvfp4", (1, 16))
QUANTISATIONS = [
    INT8,
    FP8_TENSOR,
    NVFP4,
    wc.Quantisation("fp8", (16, 16), "slime"),
    wc.Quantisation("fp8_ue8m0", (128, 128), "slime"),
    wc.Quantisation("int4", (1, 32)),
    wc.Quantisation("int4", (1, None)),
    wc.Quantisation("mxfp8", (1, 32)),
    wc.Quantisation("mxfp4", (1, 32), "torchao"),
]


def cut(tensor, box):
    return tensor[
        tuple(slice(at, at + size) for at, size in zip(box.offset, box.extent, strict=True))
    ]


def split(box, dim, *edges):
    """The boxes between edges, which count from the origin of `box`."""
    boxes = []
    for begin, end in itertools.pairwise([0, *edges, box.extent[dim]]):
        offset, extent = list(box.offset), list(box.extent)
        offset[dim], extent[dim] = offset[dim] + begin, end - begin
        boxes.append(wc.Box(offset, extent))
    return boxes


def as_bytes(tensor):
    return tensor.reshape(-1).clone(memory_format=torch.contiguous_format).view(torch.uint8)


def poisoned(spec):
    return torch.full([spec.bytes], 0x55, dtype=torch.uint8).view(spec.dtype).view(spec.shape)


class Copying(wc.Layout):
    """Takes its canonical tensors in scratch, as the layout that reloads a layer does."""

    def post_process(self, parameter, canonical):
        for runtime, tensor in zip(parameter.runtime, canonical, strict=True):
            runtime.copy_(tensor)


class Model:
    """The trainer's floats, and the tensors that are derived from them."""

    def __init__(self, dtype=torch.bfloat16, **shapes):
        self.specs = {name: wc.TensorSpec(name, dtype, shape) for name, shape in shapes.items()}
        self.floats = {name: torch.empty(shape, dtype=dtype) for name, shape in shapes.items()}
        self.derived = {}
        self.generator = torch.Generator().manual_seed(0)
        self.train()

    def train(self):
        for tensor in self.floats.values():
            # Magnitudes vary widely, so that a scale from too few elements is another scale.
            normal = torch.randn([2, *tensor.shape], generator=self.generator)
            tensor.copy_(normal[0] * normal[1].exp())

    def derive(self, name, quantisation, partners=(), transposed=False):
        """The specs of the outputs."""
        weight = self.floats[name].mT if transposed else self.floats[name]
        outputs = quantisation.outputs(wc.TensorSpec(name, weight.dtype, weight.shape))
        outputs = [replace(it, name=f"{it.name}.{len(self.derived)}") for it in outputs]
        shared = [self.specs[partner] for partner in partners]
        for index, output in enumerate(outputs):
            self.derived[output.name] = wc.Derived(
                self.specs[name], quantisation, index, shared, transposed
            )
        return outputs

    def whole(self, name):
        if name not in self.derived:
            return self.floats[name]
        it = self.derived[name]
        weight = self.floats[it.source.name]
        largest = None
        if it.partners:
            each = [
                self.floats[spec.name].abs().amax((-2, -1)) for spec in (it.source, *it.partners)
            ]
            largest = torch.stack(each).amax(0).float().reshape(-1)
        weight = weight.mT.contiguous() if it.transposed else weight
        return it.quantisation.quantise(weight, largest)[it.output]

    def shard(self, name, box=None):
        box = box or wc.Box.whole(self.specs[name].shape)
        return wc.Shard(name, self.specs[name].shape, box.offset, cut(self.floats[name], box))

    def trainer(self, **fields):
        return wc.Trainer(shards=[self.shard(name) for name in self.floats], **fields)

    def parameter(self, canonical, layout=None):
        runtime = [poisoned(tensor.spec) for tensor in canonical]
        made = wc.Parameter(canonical[0].spec.name, canonical, runtime, layout or wc.plain_layout())
        return wc.derived_parameter(made, self.derived)

    def assert_held(self, rollouts):
        for parameter in (parameter for it in rollouts for parameter in it.parameters):
            for local, found in zip(parameter.canonical, parameter.runtime, strict=True):
                expected = torch.zeros(local.spec.shape, dtype=local.spec.dtype)
                for part in local.parts:
                    stacked = (1,) * (len(part.at) - len(part.box.extent))
                    whole = self.whole(part.tensor.name).view(part.tensor.shape)
                    place = cut(expected, wc.Box(part.at, stacked + part.box.extent))
                    place.copy_(cut(whole, part.box))
                assert torch.equal(as_bytes(found), as_bytes(expected)), local


def held(spec, box=None):
    box = box or wc.Box.whole(spec.shape)
    at = (0,) * len(spec.shape)
    return wc.LocalTensor(replace(spec, shape=box.extent), [wc.Part(spec, box, at)])


@contextlib.contextmanager
def job(trainers, rollouts, **options):
    """Gives a function that makes one call on all trainer ranks. The rollouts are one engine."""
    options = wc.Options(timeout=ranks.DEADLINE, **options)
    with ranks.broadcasters(trainers, [rollouts], options) as made, contextlib.ExitStack() as stack:
        for engine in made[len(trainers) :]:
            stack.enter_context(engine.serve(on_error=lambda error: None))

        def call(method, *arguments, **keywords):
            calls = [getattr(source, method) for source in made[: len(trainers)]]
            return ranks.in_threads(*(lambda it=it: it(*arguments, **keywords) for it in calls))[0]

        yield call


class Scenario:
    """Two trainer ranks and two engine ranks, which shard some tensors at random."""

    def __init__(self, seed):
        self.dice = dice = random.Random(seed)
        stack = dice.choice([(), (), (3,)])
        shapes = {"q": (*stack, 160, 96), "k": (*stack, 32, 96), "bias": (24,)}
        self.model = Model(dice.choice([torch.bfloat16, torch.float16, torch.float32]), **shapes)
        self.trainers = self.streams() if dice.random() < 0.2 else self.shards()
        self.rollouts = [wc.Rollout(parameters=[]), wc.Rollout(parameters=[])]
        for quantisation in (QUANTISATIONS[seed % len(QUANTISATIONS)], dice.choice(QUANTISATIONS)):
            self.want(quantisation)
        self.options = {
            "bucket_bytes": dice.choice([1001, 6000, 1 << 20]),
            "max_open_bytes": dice.choice([0, 1 << 30]),
            "mode": dice.choice(["in_place", "staged"]),
            "delta": self.trainers[0].stream is None and dice.random() < 0.3,
        }

    def streams(self):
        return [wc.Trainer(stream=wc.Stream(self.model.floats.items), ignore=["*"])] * 2

    def halves(self, box):
        dim = self.dice.randrange(len(box.extent))
        size = box.extent[dim]
        return split(box, dim, min(self.dice.choice([1, 16, 32, 128, size // 2]), size))

    def shards(self):
        shards = [], []
        for name, spec in self.model.specs.items():
            whole = wc.Box.whole(spec.shape)
            kind = self.dice.choice(["replicated", "first", "first", "split"])
            by_rank = {"replicated": [whole] * 2, "first": [whole], "split": self.halves(whole)}
            for own, box in zip(shards, by_rank[kind], strict=False):
                boxes = self.halves(box) if self.dice.random() < 0.3 else [box]
                own += [self.model.shard(name, it) for it in boxes]
        return [wc.Trainer(shards=own, ignore=["*"]) for own in shards]

    def want(self, quantisation):
        dice = self.dice
        partners = ["q", "k"] if quantisation.needs_largest and dice.random() < 0.6 else []
        transposed = dice.random() < 0.25
        specs = [self.model.specs["bias"]]
        if dice.random() < 0.2:
            specs.append(self.model.specs["q"])
        for name in dice.choice([["q"], ["q", "k"]]):
            specs += self.model.derive(name, quantisation, partners, transposed)
        for rollout in self.rollouts:
            canonical = [self.local(spec) for spec in specs]
            edge = dice.randint(1, len(canonical))
            for tensors in filter(None, (canonical[:edge], canonical[edge:])):
                parameter = self.model.parameter(tensors, dice.choice([None, Copying()]))
                if dice.random() < 0.3:
                    strided = [torch.stack([it, it], -1)[..., 0] for it in parameter.runtime]
                    parameter = replace(parameter, runtime=strided)
                rollout.parameters.append(parameter)

    def local(self, spec):
        """A stack of any box in two parts, of padding, and perhaps of the same box again."""
        dice = self.dice
        box = wc.Box.whole(spec.shape)
        for _ in range(dice.randint(0, 2)):
            box = dice.choice([it for it in self.halves(box) if math.prod(it.extent)])
        zeros = (0,) * len(box.extent)
        parts = [
            wc.Part(spec, it, (0, *(a - b for a, b in zip(it.offset, box.offset, strict=True))))
            for it in self.halves(box)
        ]
        parts += [wc.Part(spec, box, (2, *zeros))] * dice.randint(0, 1)
        is_widened = spec.dtype == torch.bfloat16 and dice.random() < 0.5
        dtype = torch.float32 if is_widened else spec.dtype
        local = wc.TensorSpec(spec.name, dtype, (len(parts), *box.extent))
        return wc.LocalTensor(local, parts, padding=[wc.Box((1, *zeros), (1, *box.extent))])


@pytest.mark.parametrize("seed", range(36, 48))
def test_a_delta_of_any_box_equals_that_of_the_whole_tensor_quantised(seed):
    scenario = Scenario(seed)
    for rollout in scenario.rollouts:
        rollout.parameters = [replace(it, layout=wc.plain_layout()) for it in rollout.parameters]
    trainers = scenario.shards() if seed % 2 else [scenario.model.trainer(ignore=["*"])]
    with job(trainers, scenario.rollouts, **scenario.options | {"delta": True}) as call:
        scenario.model.train()
        call("update", 1)
        for floats in scenario.model.floats.values():
            floats[..., 5::31] *= 0.9
        report = call("update", 2)
        # Only shards can cut a block, and then its floats travel.
        causes = {"cast", "many_changes", *(["quantised"] if len(trainers) > 1 else [])}
        assert report.dense_bytes.keys() <= causes
        assert report.delta_buckets > 0 or "cast" in report.dense_bytes
        scenario.model.assert_held(scenario.rollouts)
        call("check")


@pytest.mark.parametrize("seed", range(36))
def test_any_box_equals_that_of_the_whole_tensor_quantised(seed):
    scenario = Scenario(seed)
    with job(scenario.trainers, scenario.rollouts, **scenario.options) as call:
        for version in (1, 2):
            scenario.model.train()
            call("update", version)
            scenario.model.assert_held(scenario.rollouts)
        call("check")


def row_parallel(model, quantisation, partners=()):
    """Two ranks, each with half the columns of the codes, and the scales that those need."""
    outputs = [spec for name in model.floats for spec in model.derive(name, quantisation, partners)]

    def share(spec, rank):
        whole = wc.Box.whole(spec.shape)
        return split(whole, -1, spec.shape[-1] // 2)[rank] if spec.shape[-1] > 2 else whole

    return [
        wc.Rollout(parameters=[model.parameter([held(it, share(it, rank)) for it in outputs])])
        for rank in range(2)
    ]


@pytest.mark.parametrize(
    ("quantisation", "partners", "dim", "trainer_quantises"),
    [
        (INT8, (), 1, True),
        (INT8, (), 2, False),
        (FP8_TENSOR, (), 0, True),
        (FP8_TENSOR, (), 1, False),
        (NVFP4, ("gate", "up"), 0, True),
        (NVFP4, ("gate", "up"), None, False),
    ],
)
def test_only_the_wanted_boxes_travel_if_the_trainer_holds_whole_blocks(
    quantisation, partners, dim, trainer_quantises
):
    model = Model(gate=(2, 32, 128), up=(2, 32, 128))
    if dim is None:
        shards = [[model.shard("gate")], [model.shard("up")]]
    else:
        whole = wc.Box.whole((2, 32, 128))
        boxes = split(whole, dim, whole.extent[dim] // 2)
        shards = [[model.shard(name, box) for name in model.floats] for box in boxes]
    rollouts = row_parallel(model, quantisation, partners)
    with job([wc.Trainer(shards=own) for own in shards], rollouts) as call:
        received = call("update", 1).bytes_received_max
    model.assert_held(rollouts)
    kept = sum(tensor.nbytes for tensor in rollouts[0].parameters[0].runtime)
    assert received == (kept if trainer_quantises else 2 * model.floats["gate"].nbytes)


def test_frozen_and_only_name_the_floats():
    model = Model(a=(8, 32), b=(8, 32), c=(8, 32))
    rollouts = [replace(it, frozen=["c"], initial_version=0) for it in row_parallel(model, INT8)]
    runtime = rollouts[0].parameters[0].runtime
    with job([model.trainer(ignore=["c"])], rollouts) as call:
        call("update", 1)
        before = [tensor.clone() for tensor in runtime]
        model.train()
        call("update", 2, only=["b"])
        changed = [not torch.equal(*pair) for pair in zip(before, runtime, strict=True)]
        assert changed == [False, False, True, True, False, False]
        assert (as_bytes(runtime[4]) == 0x55).all()
        with pytest.raises(wc.MismatchError, match=r"trainer: a \(on rank 1\), a \(on rank 2\)\."):
            call("check")


def test_partners_are_written_or_frozen_together():
    model = Model(q=(8, 32), k=(8, 32))
    rollouts = row_parallel(model, NVFP4, ["q", "k"])
    with job([model.trainer()], rollouts) as call:
        call("update", 1)
        with pytest.raises(wc.PlanError, match="share a global scale with one that it writes: k"):
            call("update", 2, only=["q"])
    frozen = [replace(it, frozen=["k"]) for it in rollouts]
    with pytest.raises(wc.PlanError, match="freeze both"), job([model.trainer()], frozen):
        pass


@pytest.mark.parametrize("dim", [0, 1], ids=["on the trainer", "on the engine"])
@pytest.mark.parametrize("quantisation", [INT8, wc.Quantisation("int4", (1, 64))])
def test_a_nan_is_refused_by_the_name_of_the_floats(quantisation, dim):
    model = Model(w=(64, 128))
    model.floats["w"][40, 100] = math.nan
    shards = [model.shard("w", box) for box in split(wc.Box.whole((64, 128)), dim, 8)]
    for exempt, error, message in [
        ([], wc.WeightsError, "a NaN in w"),
        (["w"], wc.HookError, r"w\[40, 100\] is NaN"),
    ]:
        trainers = [wc.Trainer(shards=[shard], non_finite=exempt) for shard in shards]
        rollouts = row_parallel(model, quantisation)
        with job(trainers, rollouts) as call, pytest.raises(error, match=message):
            call("update", 1)


def test_a_missing_source_is_named():
    model = Model(a=(8, 32), b=(8, 32))
    trainer = wc.Trainer(shards=[model.shard("a")])
    rollouts = row_parallel(model, INT8)
    with pytest.raises(wc.PlanError, match=r"rank holds: b \("), job([trainer], rollouts):
        pass


@pytest.mark.parametrize(
    ("part", "derived", "message"),
    [
        ({"dtype": torch.uint8}, {}, r"declared as uint8\[8, 32\], but int8 makes int8\[8, 32\]"),
        ({"shape": (32, 8)}, {}, r"declared as int8\[32, 8\]"),
        ({}, {"output": 2}, "has only 2"),
        ({}, {"partners": [wc.TensorSpec("k", torch.bfloat16, (8, 32))]}, "has partners"),
        ({}, {"source": wc.TensorSpec("w", torch.int8, (8, 32))}, "cannot take"),
    ],
)
def test_a_part_that_is_not_of_its_derived_tensor_is_refused(part, derived, message):
    model = Model(w=(8, 32))
    codes = replace(model.derive("w", INT8)[0], **part)
    model.derived[codes.name] = replace(model.derived[codes.name], **derived)
    rollout = wc.Rollout(parameters=[model.parameter([held(codes)])])
    with pytest.raises(wc.Error, match=message), job([model.trainer()], [rollout]):
        pass


def test_parts_that_share_memory_are_tied_by_their_floats():
    model = Model(a=(8, 32), b=(8, 32))
    model.floats["b"].copy_(model.floats["a"])
    first, second = (model.parameter([*map(held, model.derive(it, INT8))]) for it in "ab")
    rollout = wc.Rollout(parameters=[first, replace(second, runtime=first.runtime)])
    with job([model.trainer()], [rollout]) as call:
        call("update", 1)
        model.assert_held([rollout])
        model.train()
        with pytest.raises(wc.Error, match="a and b"):
            call("update", 2)
