"""What a worker takes, and what it refuses, in a stand-in engine."""

from types import SimpleNamespace

import pytest
import torch
from stand_in import ROWS, StandIn, Toy, weights
from torch import nn
from torch.nn.functional import pad

import weightcast as wc
from weightcast._engines._live import like


def attach(checkpoint, engine, ignore=(), **settings):
    shards = [wc.Shard.whole(name, tensor) for name, tensor in checkpoint.items()]
    return wc.attach(wc.Trainer(shards=shards, ignore=ignore), [wc.VLLM(engine, **settings)])


def started_from(folder, checkpoint, engine):
    wc.write_safetensors(folder / "model.safetensors", checkpoint)
    engine.folder = folder
    return engine


def without(checkpoint, missing):
    return {name: tensor for name, tensor in checkpoint.items() if name != missing}


@pytest.mark.parametrize(
    ("checkpoint", "kind", "reason"),
    [
        (without(weights(1), "norm"), wc.EngineError, "never writes norm.weight;"),
        (without(weights(1), "up"), wc.EngineError, r"gate_up.weight \(except 32 of 64"),
        (weights(1) | {"value": torch.ones(2)}, wc.PlanError, "value"),
        (weights(1, rows=2 * ROWS), wc.EngineError, "takes only 32 elements of gate"),
        (weights(1, rows=ROWS // 2), wc.EngineError, r"loader failed at gate, \[4, 4\]"),
        (weights(1) | {"norm": torch.ones(5)}, wc.EngineError, r"loader failed at norm, \[5\]"),
        (without(weights(1), "norm") | {"nrom": torch.ones(4)}, wc.EngineError, "skips.*nrom; see"),
        (weights(1) | {"norm": torch.ones(4, dtype=torch.int8)}, wc.EngineError, "dequantised"),
    ],
)
def test_what_the_loader_would_skip_is_refused_with_nothing_touched(checkpoint, kind, reason):
    engine = StandIn()
    with attach(weights(2), engine) as engines:
        engines.update(2)
    engine.log.clear()
    with pytest.raises(kind, match=reason):
        attach(checkpoint, engine)
    assert engine.holds(weights(2))
    assert "/pause" not in engine.log


def test_a_sleeping_engine_can_be_attached():
    engine = StandIn()
    engine.is_asleep = True
    with attach(weights(1), engine) as engines:
        engine.is_asleep = False
        engines.update(1)
    assert engine.holds(weights(1))


def test_frozen_layers_keep_their_values_and_ignored_tensors_stay_away():
    engine = StandIn()
    checkpoint = without(weights(1), "norm") | {"value": torch.ones(2)}
    with attach(checkpoint, engine, ignore=["value"], frozen=["norm*"]) as engines:
        engines.update(1)
    assert engine.holds(weights(1) | {"norm": torch.zeros(4)})


@pytest.mark.parametrize("is_held", [True, False])
def test_a_frozen_part_is_named_once_as_the_checkpoint_spells_it(tmp_path, is_held):
    """The engine calls the layer `gate_up`."""
    engine = started_from(tmp_path, weights(0), StandIn(2))
    checkpoint = weights(1) if is_held else without(without(weights(1), "gate"), "up")
    with attach(checkpoint, engine, frozen=["gate", "up"]) as engines:
        engines.update(1)
    assert engine.holds(weights(1) | dict.fromkeys(["gate", "up"], torch.zeros(ROWS, 4)))


def test_a_part_may_be_frozen_on_one_server_alone():
    keeping, taking = StandIn(), StandIn()
    shards = [wc.Shard.whole(*item) for item in weights(1).items()]
    servers = [wc.VLLM(keeping, frozen=["norm"]), wc.VLLM(taking)]
    with wc.attach(wc.Trainer(shards=shards), servers) as engines:
        engines.update(1)
    assert keeping.holds(weights(1) | {"norm": torch.zeros(4)})
    assert taking.holds(weights(1))


def wipe(engine):
    """What a sleep that drops the weights leaves, in an engine that says nothing of it."""
    for model in engine.models:
        for layer in model.module.values():
            layer.weight.data.zero_()


@pytest.mark.parametrize("layer", ["embed", "gate_up", "norm"])
def test_a_partial_update_is_refused_if_any_tensor_of_any_engine_has_changed(layer):
    sound, changed = StandIn(), StandIn(2)
    shards = [wc.Shard.whole(*item) for item in weights(1).items()]
    with wc.attach(wc.Trainer(shards=shards), [wc.VLLM(sound), wc.VLLM(changed)]) as engines:
        engines.update(1)
        changed.models[1].module[layer].weight.data.mul_(1.01)
        sound.log.clear()
        changed.log.clear()
        with pytest.raises(wc.EngineError, match=r"changed outside any update.*full update"):
            engines.update(2, only=["norm"])
        assert "/pause" not in sound.log + changed.log
        engines.update(2)
        engines.update(3, only=["norm"])
    assert changed.holds(weights(1))


def test_a_partial_update_is_refused_after_one_worker_failed_part_way():
    sound, failing = StandIn(), StandIn()
    shards = [wc.Shard.whole(*item) for item in weights(1).items()]
    with wc.attach(wc.Trainer(shards=shards), [wc.VLLM(sound), wc.VLLM(failing)]) as engines:
        engines.update(1)
        failing.hooks["process"] = lambda: 1 / 0
        with pytest.raises(wc.EngineError, match="ZeroDivisionError"):
            engines.update(2)
        failing.hooks.clear()
        sound.log.clear()
        with pytest.raises(wc.EngineError, match=r"failed part-way; send a full update"):
            engines.update(3, only=["norm"])
        assert "/pause" not in sound.log

    # Nor can a new trainer freeze what that update was writing.
    with pytest.raises(wc.EngineError, match=r"failed part-way.*restore norm\.weight"):
        attach(without(weights(1), "norm"), failing, frozen=["norm*"])


@pytest.mark.parametrize("norm", [torch.ones(4), torch.zeros(4)])
def test_a_full_update_is_refused_once_a_frozen_tensor_is_lost(norm):
    """Even one whose sampled bytes were zeros before."""
    engine = StandIn()
    engine.models[0].module.norm.weight.data.copy_(norm)
    checkpoint = without(weights(1), "norm")
    with attach(checkpoint, engine, frozen=["norm*"]) as engines:
        engines.update(1)
        wipe(engine)
        engine.log.clear()
        with pytest.raises(wc.EngineError, match=r"no update would restore norm\.weight"):
            engines.update(2)
    with pytest.raises(wc.EngineError, match=r"no update would restore norm\.weight"):
        attach(checkpoint, engine, frozen=["norm*"])
    assert "/pause" not in engine.log

    with attach(weights(1), engine) as engines:
        engines.update(2)
    assert engine.holds(weights(1))


def test_a_new_trainer_cannot_freeze_what_an_earlier_one_has_written():
    engine, checkpoint = StandIn(), without(weights(1), "norm")
    attach(weights(2), engine).close()  # which writes nothing
    for version in (1, 2):
        with attach(checkpoint, engine, frozen=["norm*"]) as engines:
            engines.update(version)
    with attach(weights(2), engine) as engines:
        engines.update(3)
    for frozen in ("norm*", "norm.weight"):  # the second is only the engine's name for it
        with pytest.raises(wc.EngineError, match=r"earlier trainer has written norm.*send them"):
            attach(checkpoint, engine, frozen=[frozen])


def test_nor_can_it_freeze_another_part_of_a_fused_parameter(tmp_path):
    class Unprocessed(Toy):
        def process(self, layer):
            pass

    engine = started_from(tmp_path, weights(0), StandIn(1, Unprocessed))
    for version in (1, 2):
        with attach(weights(version), engine, frozen=["up"]) as engines:
            engines.update(version)
    assert engine.models[0].module.gate_up.weight.equal(pad(weights(2)["gate"], (0, 0, 0, ROWS)))
    with pytest.raises(wc.EngineError, match="earlier trainer has written gate"):
        attach(weights(1), engine, frozen=["gate"])


@pytest.mark.parametrize("fault", ["partial", "NaN", "after the pause", "none", "asleep"])
def test_an_engine_that_has_lost_its_weights_is_not_resumed(fault):
    sound, lost, checkpoint = StandIn(), StandIn(2), weights(1)
    shards = [wc.Shard.whole(*item) for item in checkpoint.items()]
    with wc.attach(wc.Trainer(shards=shards), [wc.VLLM(sound), wc.VLLM(lost)]) as engines:
        engines.update(1, resume=fault == "after the pause")
        if fault == "asleep":
            lost.is_asleep = True
        else:
            wipe(lost)
        if fault == "NaN":
            checkpoint["norm"][0] = torch.nan
        sound.hooks["/start_weight_update"] = lambda: 1 / 0
        if fault != "none":
            with pytest.raises(wc.Error):
                engines.update(2, only=["norm"] if fault == "partial" else None, resume=False)
        with pytest.raises(wc.EngineError, match=r"resume: .*s weights.*send a full update"):
            engines.resume()
        assert (sound.is_paused, lost.is_paused) == (fault != "after the pause", True)

        sound.hooks, lost.is_asleep = {}, False
        checkpoint["norm"].copy_(weights(1)["norm"])
        engines.update(2, resume=False)
        engines.resume()
    assert (lost.holds(weights(1)), lost.is_paused) == (True, False)


def test_a_post_processed_parameter_that_has_moved_is_refused():
    engine = StandIn()
    with attach(weights(1), engine) as engines:
        fused = engine.models[0].module.gate_up.weight
        fused.data = fused.data.clone()
        with pytest.raises(wc.EngineError, match=r"gate_up\.weight has moved.*attach again"):
            engines.update(1)
    assert "/pause" not in engine.log


def test_tied_tensors_that_a_loader_would_both_write_must_be_equal(tmp_path):
    checkpoint = weights(1) | {"head": weights(1)["embed"]}
    engine = started_from(tmp_path, checkpoint, StandIn(2))
    with attach(checkpoint, engine) as engines:
        engines.update(1)
        engines.check()
        checkpoint["head"][-1, -1] += 1
        engine.log.clear()
        with pytest.raises(wc.WeightsError, match="head"):
            engines.update(2)
    assert "/pause" not in engine.log
    assert engine.holds(weights(1))
    with pytest.raises(wc.EngineError, match="only one of them is `frozen`"):
        attach(checkpoint, engine, frozen=["head"])


def with_norm(dtype, convert=lambda tensor: tensor):
    """A Toy whose norm has this dtype, and whose loader passes it through `convert`."""

    class Changed(Toy):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            norm = self.module.norm
            norm.weight = nn.Parameter(norm.weight.to(dtype), requires_grad=False)
            self.forms[norm] = like(norm.weight, norm.weight.data.to("meta"))

        def load(self, tensors):
            super().load((name, convert(it) if name == "norm" else it) for name, it in tensors)

    return StandIn(1, Changed)


@pytest.mark.parametrize(
    ("sent", "kept", "convert"),
    [
        (torch.float32, torch.int8, lambda it: it),
        (torch.bfloat16, torch.float8_e4m3fn, lambda it: it.to(torch.float8_e4m3fn).clone()),
        (torch.float32, torch.int32, lambda it: torch.cat(it.chunk(2))),
        (torch.float8_e4m3fn, torch.bfloat16, lambda it: it.float()),
        (torch.int8, torch.float8_e4m3fn, lambda it: it),
        (torch.float8_e5m2, torch.float8_e4m3fn, lambda it: it),
    ],
)
def test_no_cast_crosses_between_floats_and_codes(sent, kept, convert):
    with pytest.raises(
        wc.EngineError, match=f"norm is {sent}, which the server would cast to {kept}"
    ):
        attach(weights(1) | {"norm": torch.ones(4).to(sent)}, with_norm(kept, convert))


@pytest.mark.parametrize(
    ("sent", "kept", "convert"),
    [
        (torch.float32, torch.int8, lambda it: (it * 2).to(torch.int8)),
        (torch.int8, torch.bfloat16, lambda it: it.float() * 2),
    ],
)
def test_a_loader_may_quantise_or_dequantise(sent, kept, convert):
    engine = with_norm(kept, convert)
    with attach(weights(1) | {"norm": torch.arange(4).to(sent)}, engine) as engines:
        engines.update(1)
    assert engine.models[0].module.norm.weight.tolist() == [0, 2, 4, 6]


@pytest.mark.parametrize("convert", [lambda it: it, lambda it: it + 1])
def test_what_a_loader_would_overflow_is_refused(convert):
    engine = with_norm(torch.float16, convert)
    with (
        attach(weights(1) | {"norm": torch.full([4], 1e5)}, engine) as engines,
        pytest.raises(wc.WeightsError, match="norm"),
    ):
        engines.update(1)
    assert "/pause" not in engine.log


def test_tensors_that_a_kernel_owns_keep_their_addresses():
    """A stand-in for a quantised layer, whose post-processing builds a new kernel."""

    class WithKernel(Toy):
        def process(self, layer):
            super().process(layer)
            if layer is self.module.gate_up:
                scale = 1 / layer.weight.abs().max().clamp(min=0.1)
                kernel = SimpleNamespace(scales=(scale.expand(3), {"rows": layer.weight.sum(1)}))
                layer.quant_method = getattr(layer, "quant_method", SimpleNamespace(layer=layer))
                layer.quant_method.kernel = kernel

    def owned():
        scale, more = layer.quant_method.kernel.scales
        return scale, more["rows"]

    engine = StandIn(1, WithKernel)
    layer = engine.models[0].module.gate_up
    captured = owned()  # as by a graph
    for version in (1, 2):
        with attach(weights(version), engine) as engines:
            engines.update(version)
        assert captured[0].equal((1 / layer.weight.abs().max()).expand(3))
        assert captured[1].equal(layer.weight.sum(1))
        assert [it.data_ptr() for it in owned()] == [it.data_ptr() for it in captured]


def test_layers_that_call_collectives_are_processed_in_the_models_order():
    engine, calls = StandIn(2), [[], []]
    engine.collective = lambda rank, is_head: calls[rank].append(is_head)
    backwards = {name: weights(1)[name] for name in ("up", "gate", "norm", "embed")}
    with attach(backwards, engine) as engines:
        engines.update(1)
        engines.check()
    assert calls == [[True, False]] * 2
    assert engine.holds(weights(1))
